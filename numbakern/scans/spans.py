"""A kernel's view of where its sequence starts and ends."""

from numbakern.base import dtypes
from numbakern.compiler.language import device, i32, i64
from numbakern.scans.sequences import Packing
from numbakern.tiles.elements import Elements

_NARROW, _WIDE = Elements(dtypes.INT32), Elements(dtypes.INT64)


@device
def boundary(packing: Packing, index: int) -> int:
    """Entry `index` of `cu_seqlens`, clamped to the time axis. The first counts as 0 and the last as the length."""
    address = packing.boundaries + index * packing.stride
    value = _WIDE.read(address) if packing.wide else i64(_NARROW.read(address))
    if index == 0 or index == packing.sequences:
        value = i64(packing.length if index else 0)
    return i32(min(max(value, 0), packing.length))


@device
def span(packing: Packing, sequence: int) -> tuple[int, int, int]:
    """The sequence's row of the batch, its first token, and its length. Its row of the state is `sequence` itself."""
    if packing.boundaries == 0:
        return i32(sequence), i32(0), packing.length
    start = boundary(packing, sequence)
    return i32(0), start, i32(max(boundary(packing, sequence + 1) - start, 0))
