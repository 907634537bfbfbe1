"""The flags by which a fast pass asks for a head of a sequence to be run again. `segments` says why."""

import math

from numba import cuda

from numbakern.base import dtypes
from numbakern.compiler.language import Registers, device, i32, i64, unrolled
from numbakern.ptx.votes import any_lane
from numbakern.ptx.warp import LANES, lane
from numbakern.scans.recurrent.access import Place
from numbakern.scans.recurrent.parameters import Retry, Sizes
from numbakern.tiles.elements import Elements

_FLAGS = Elements(dtypes.INT32)


@device
def _first_flag(retry: Retry, sizes: Sizes, place: Place) -> int:
    return retry.flags + (i64(place.sequence) * sizes.heads + place.head) * retry.count * _FLAGS.size


@device
def add_up(total: float, values: Registers, count: int) -> float:
    """A sum that is finite only if all its terms are."""
    for i in unrolled(count):
        total += values[i]
    return total


@device
def set_flag(retry: Retry, sizes: Sizes, place: Place, total: float) -> None:
    """Every warp of a fast pass ends with this, so the flags need no clearing."""
    if retry.flags and not retry.second:
        failed = any_lane(not math.isfinite(total))
        own = (place.segment * sizes.slices + place.slice) * (cuda.blockDim.x >> 5) + (cuda.threadIdx.x >> 5)
        if lane() == 0:
            _FLAGS.write(_first_flag(retry, sizes, place) + own * _FLAGS.size, failed)


@device
def is_flagged(retry: Retry, sizes: Sizes, place: Place) -> bool:
    index, flags = lane(), i32(0)
    while index < retry.count:
        flags = i32(flags | _FLAGS.read(_first_flag(retry, sizes, place) + index * _FLAGS.size))
        index = i32(index + LANES)
    return any_lane(flags != 0)
