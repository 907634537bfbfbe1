"""A kernel's view of packed sequences: where each starts and ends, whether `cu_seqlens` is valid, and the padding."""

from numba import cuda

from numbakern.base import dtypes
from numbakern.compiler.language import device, i32, i64, registers, u32
from numbakern.ptx import memory
from numbakern.scans.sequences import PADDING_BLOCKS, Packing, Rows
from numbakern.tiles import status
from numbakern.tiles.elements import Elements, fill

_NARROW, _WIDE = Elements(dtypes.INT32), Elements(dtypes.INT64)
_store_vector, _store_half = memory.store("global", 16), memory.store("global", 2)


@device
def _entry(packing: Packing, index: int) -> int:
    address = packing.boundaries + index * packing.stride
    return _WIDE.read(address) if packing.wide else i64(_NARROW.read(address))


@device
def boundary(packing: Packing, index: int) -> int:
    """Entry `index` of `cu_seqlens`. It is clamped to the time axis, since a kernel runs on after a fault."""
    return i32(min(max(_entry(packing, index), 0), packing.length))


@device
def span(packing: Packing, sequence: int) -> tuple[int, int, int]:
    """The sequence's row of the batch, its first token, and its length. Its row of the state is `sequence` itself."""
    if packing.boundaries == 0:
        return i32(sequence), i32(0), packing.length
    start = boundary(packing, sequence)
    return i32(0), start, i32(max(boundary(packing, sequence + 1) - start, 0))


@device
def _share() -> tuple[int, int]:
    """The thread's number among those that check and pad, and their count."""
    threads = i64(cuda.blockDim.x)
    return cuda.blockIdx.x * threads + cuda.threadIdx.x, min(i64(cuda.gridDim.x), PADDING_BLOCKS) * threads


@device
def _fault_at(packing: Packing, index: int) -> tuple[int, int, int]:
    """The arguments of `status.report` for one entry. The first is 0 if the entry is valid."""
    value, faults = _entry(packing, index), packing.faults
    if index == 0:
        return faults.start if value else 0, value, 0
    before = _entry(packing, index - 1)
    if value < before:
        return faults.order, value, before
    return faults.end if value > packing.length else 0, value, i64(packing.length)


@device
def zero_padding(packing: Packing, rows: Rows) -> None:
    first = boundary(packing, packing.sequences) * rows.nbytes
    (own, threads), end = _share(), packing.length * rows.nbytes
    size, zeros, plane = 2 if (rows.address | rows.nbytes) & 15 else 16, registers(4, u32), i32(0)
    fill(zeros, 4, 0)
    while plane < rows.planes:
        offset = first + own * size
        while offset < end:
            if size == 16:
                _store_vector(rows.address + plane * end + offset, zeros)
            else:
                _store_half(rows.address + plane * end + offset, zeros)
            offset += threads * size
        plane = i32(plane + 1)


@device
def check_and_pad(packing: Packing) -> None:
    """Every thread of an op's kernel starts with this, so that a packed call needs no further launch.

    A thread that finds a bad entry of `cu_seqlens` reports the first one, so that the error does not depend on timing.
    """
    if packing.faults.start and cuda.blockIdx.x < PADDING_BLOCKS:
        index, threads = _share()
        while index <= packing.sequences:
            if _fault_at(packing, index)[0]:
                first = i64(0)
                while first < index and _fault_at(packing, first)[0] == 0:
                    first += 1
                fault, value, limit = _fault_at(packing, first)
                status.report(fault, value, limit)
                break
            index += threads
        zero_padding(packing, packing.result)
