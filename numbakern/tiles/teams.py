"""Teams of threads, each of which works on one line of an array. Their shape is a run-time argument.

`call/lines.py` plans them. A team is part of a warp, or reaches across the whole block. Up to 32 teams may stand
*abreast*, with their members taking turns across the lanes, so that lines which are neighbours in memory are read
together.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from numba import cuda

from numbakern.base.dtypes import INT32, DType
from numbakern.compiler.language import Registers, Static, device, i32, registers, shared_memory, unrolled
from numbakern.compiler.parameters import I32
from numbakern.ptx.warp import LANES, lane, shfl
from numbakern.tiles.elements import Elements

LANE_BITS = 5
_SLOT_BYTES = 16


class Teams(NamedTuple):
    size: I32
    """Threads in each."""
    per_block: I32
    abreast_bits: I32
    span_bits: I32
    """The low bits of a thread's index that place it among teams that stand abreast."""


@device
def place(teams: Teams) -> tuple[int, int]:
    """This thread's team in the block, and its number in the team."""
    thread = i32(cuda.threadIdx.x)
    team = i32(thread >> teams.span_bits << teams.abreast_bits) + _low(thread, teams.abreast_bits)
    return i32(team), i32(_low(thread, teams.span_bits) >> teams.abreast_bits)


@device
def within_warp(teams: Teams) -> Teams:
    """The part of each block-wide team that is in this warp, as a team of its own."""
    return Teams(i32(LANES >> teams.abreast_bits), teams.per_block, teams.abreast_bits, i32(LANE_BITS))


@device
def _low(value: int, bits: int) -> int:
    return i32(value & (1 << bits) - 1)


@dataclass(frozen=True)
class TeamReduction(Static):
    """Combines a value from each member of a team, in a fixed order, and gives every member the result.

    `dtype` has 4, 8 or 16 bytes, and `combine` is a commutative device function. The whole block must take part.
    """

    combine: Callable[[Any, Any], Any]
    dtype: DType

    @device
    def over(self, teams: Teams, value: Any, identity: Any, turn: int) -> Any:
        """`turn` picks one of two buffers of shared memory. Two calls in a row need one odd and one even."""
        distances = i32(_low(LANES - 1, teams.span_bits) >> teams.abreast_bits << teams.abreast_bits)
        result = self._butterfly(value, distances)
        if teams.span_bits > LANE_BITS:
            slots = i32(cuda.blockDim.x >> LANE_BITS << teams.abreast_bits)
            buffer = i32(shared_memory() + (turn & 1) * slots * _SLOT_BYTES)
            if lane() >> teams.abreast_bits == 0:
                own = (cuda.threadIdx.x >> LANE_BITS << teams.abreast_bits) + lane()
                self._shared.write(buffer + own * self._shared.size, result)
            cuda.syncthreads()
            result = self._shared.value(identity)
            if lane() < slots:
                result = self._shared.read(buffer + lane() * self._shared.size)
            if teams.abreast_bits > 0 and slots > LANES:
                slot = i32(lane() + LANES)
                while slot < slots:
                    result = self._shared.value(
                        self.combine(result, self._shared.read(buffer + slot * self._shared.size))
                    )
                    slot = i32(slot + LANES)
            result = self._butterfly(result, distances)
        return result

    @device
    def _butterfly(self, value: Any, distances: int) -> Any:
        """Exchange with the lane at each distance that is a set bit of `distances`."""
        mine, theirs = registers(1, self._shared.value), registers(1, self._shared.value)
        mine[0] = value
        if distances == LANES - 1:
            for i in unrolled(LANE_BITS):
                self._exchange(theirs, mine, 1 << i)
                mine[0] = self.combine(mine[0], theirs[0])
        else:
            left = i32(distances)
            while left:
                self._exchange(theirs, mine, left & -left)
                mine[0] = self.combine(mine[0], theirs[0])
                left = i32(left & left - 1)
        return mine[0]

    @property
    def _shared(self) -> Elements:
        return Elements(self.dtype, 1, "shared")

    @property
    def _exchange(self) -> Callable[[Registers, Registers, int], None]:
        return shfl("bfly", self.dtype.itemsize // 4)


_counts = Elements(INT32, 1, "shared")
_exchange_count = shfl("bfly", 1)


@device
def running_count(teams: Teams, count: int, turn: int) -> tuple[int, int]:
    """The sum of `count` over the earlier members, and over all. Teams must not stand abreast."""
    total, theirs = registers(1, i32), registers(1, i32)
    total[0], before = count, i32(0)
    for i in unrolled(LANE_BITS):
        if i < teams.span_bits:
            _exchange_count(theirs, total, 1 << i)
            before = i32(before + (theirs[0] if lane() >> i & 1 else 0))
            total[0] += theirs[0]
    if teams.span_bits > LANE_BITS:
        warp, warps = cuda.threadIdx.x >> LANE_BITS, cuda.blockDim.x >> LANE_BITS
        buffer = shared_memory() + (turn & 1) * warps * _SLOT_BYTES
        if lane() == 0:
            _counts.write(buffer + warp * _counts.size, total[0])
        cuda.syncthreads()
        total[0] = 0
        for other in range(warps):
            theirs[0] = _counts.read(buffer + other * _counts.size)
            before = i32(before + (theirs[0] if other < warp else 0))
            total[0] += theirs[0]
    return before, total[0]
