"""Deterministic all-reduces over a warp or a block, like CUB's `WarpReduce` and `BlockReduce`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from numba import cuda

from numbakern.base.dtypes import DType
from numbakern.compiler.language import Registers, Static, device, registers, unrolled
from numbakern.ptx.warp import LANES, lane, shfl
from numbakern.tiles.elements import Elements

add = device(lambda first, second: first + second)
larger = device(lambda first, second: first if first > second or first != first else second)
"""The maximum, which is NaN if either is."""


@dataclass(frozen=True)
class Butterfly(Static):
    """What the all-reduces share. `dtype` has 4, 8 or 16 bytes, and `combine` is a commutative device function."""

    combine: Callable[[Any, Any], Any]
    dtype: DType

    @device
    def _exchange(self, acc: Registers, lane_mask: int) -> None:
        """One round: combine `acc[0]` with that of lane `lane ^ lane_mask`."""
        received = registers(self._shared.count, self._shared.value)
        self._shfl_xor(received, acc, lane_mask)
        self._combine_into(acc, received)

    @device
    def _combine_into(self, acc: Registers, other: Registers) -> None:
        acc[0] = self.combine(acc[0], other[0])

    @property
    def _shared(self) -> Elements:
        return Elements(self.dtype, 1, "shared")

    @property
    def _shfl_xor(self) -> Callable[[Registers, Registers, int], None]:
        return shfl("bfly", self._shared.words)


@dataclass(frozen=True)
class Reduction(Butterfly):
    """A reduction over groups of `threads` consecutive threads, a power of two. Each gets its group's result.

    Whole warps must take part. With more than 32 `threads` the whole block must, and it needs `dtype.itemsize` bytes of
    shared memory for each warp.
    """

    threads: int = LANES

    @device
    def in_warp(self, value: Any) -> Any:
        return self._butterfly(value, self._warp_rounds)

    @device
    def in_block(self, value: Any, scratch: int) -> Any:
        """Two calls in a row need different `scratch`, or a barrier between them."""
        result = self.in_warp(value)
        if self.threads > LANES:
            warp, warps = cuda.threadIdx.x >> 5, self.threads // LANES
            if lane() == 0:
                self._shared.write(scratch + warp * self._shared.size, result)
            cuda.syncthreads()
            partial = self._shared.read(scratch + ((warp & -warps) + (lane() & warps - 1)) * self._shared.size)
            result = self._butterfly(partial, self._block_rounds)
        return result

    @device
    def _butterfly(self, value: Any, rounds: int) -> Any:
        acc = registers(1, self._shared.value)
        acc[0] = value
        for i in unrolled(rounds):
            self._exchange(acc, 1 << i)
        return acc[0]

    @property
    def _warp_rounds(self) -> int:
        return min(self.threads, LANES).bit_length() - 1

    @property
    def _block_rounds(self) -> int:
        return (self.threads // LANES).bit_length() - 1
