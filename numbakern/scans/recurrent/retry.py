"""The flags by which a fast pass asks for a head of a sequence to be run again. `segments` says why."""

import math

from numba import cuda

from numbakern.base import dtypes
from numbakern.compiler.language import Registers, device, i32, i64, unrolled
from numbakern.ptx.arithmetic import divide
from numbakern.ptx.warp import LANES, lane, syncwarp, vote_any
from numbakern.scans.recurrent.access import Place
from numbakern.scans.recurrent.parameters import Retry, Sizes
from numbakern.tiles.elements import Elements

_FLAGS = Elements(dtypes.INT32)


@device
def not_finite(values: Registers, count: int) -> bool:
    """Of their sum, which is quicker to test than each."""
    total = values[0]
    for i in unrolled(count - 1):
        total += values[i + 1]
    return not math.isfinite(total)


@device
def _write_flag(retry: Retry, value: int) -> None:
    if retry.flags and not retry.second:
        own = i64(cuda.blockIdx.x) * (cuda.blockDim.x >> 5) + (cuda.threadIdx.x >> 5)
        _FLAGS.write(retry.flags + own * _FLAGS.size, value)


@device
def clear_flag(retry: Retry) -> None:
    """Every warp of a fast pass starts with this."""
    if lane() == 0:
        _write_flag(retry, 0)
    syncwarp()


@device
def set_flag(retry: Retry) -> None:
    _write_flag(retry, 1)


@device
def is_flagged(retry: Retry, sizes: Sizes, place: Place) -> bool:
    index, flags = lane(), i32(0)
    while index < retry.segments * retry.warps:
        segment, warp = divide(index, retry.warps)
        row = (i64(place.sequence) * retry.segments + segment) * sizes.heads + place.head
        flags = i32(flags | _FLAGS.read(retry.flags + (row * retry.warps + warp) * _FLAGS.size))
        index = i32(index + LANES)
    return vote_any(flags != 0)
