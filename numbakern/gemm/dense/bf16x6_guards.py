"""The guards of the bf16x6 kernels: which strips of a result may be stored, and which the plain kernel must redo.

With S a sum of magnitudes that takes in all the operands of a strip, an element c is in doubt if

    c is not finite                                     an infinity, a NaN, or a top plane that rounded to infinity
    |c| < 2⁻¹⁰⁸ S, and some operand is below `TINY`     each lost up to 2⁻¹³⁴, which could add up to over 2⁻²⁶ |c|
    0 < |c| < 2⁻¹²⁶ K                                   tensor cores truncate the sums that underflow

So tiny operands cost nothing while the results stay well above them. A strip with an element in doubt is flagged and
is not stored, and `simt.build_redo` then computes it and applies its epilogue.

A small product cannot afford both kernels, so a *screen* runs first. If it finds an element that is neither 0 nor from
2⁻⁴⁸ to 2⁴⁸ in magnitude, the bf16x6 kernel exits at once, and the plain one computes everything. If it finds none, no
product comes near overflow or underflow.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numba import cuda

from numbakern.base.dtypes import FLOAT32, INT32, UINT8, UINT32
from numbakern.compiler.language import (
    Registers,
    Static,
    at,
    device,
    f32,
    i32,
    i64,
    part,
    registers,
    reinterpret,
    u32,
    unrolled,
)
from numbakern.compiler.parameters import Address
from numbakern.gemm.dense.bf16x6_plans import (
    BLOCK_K,
    RANGE_BYTES,
    SCREEN_BLOCKS,
    SCREEN_LAYOUT,
    SCREEN_THREADS,
    STRIP_M,
    STRIP_N,
    Flags,
    ScreenedOperand,
)
from numbakern.gemm.epilogue import Epilogue
from numbakern.gemm.params import EpilogueConfig, EpilogueParams
from numbakern.gemm.scheduler import WorkTile
from numbakern.ptx.arithmetic import divide, divide_wide, minimum, opaque
from numbakern.ptx.warp import LANES, lane, uniform, vote_any
from numbakern.tiles.accumulator import Accumulator, fragment_column
from numbakern.tiles.elements import Elements, fill
from numbakern.tiles.reductions import Reduction, add, larger
from numbakern.tiles.shared import SharedMemory
from numbakern.tiles.split import TINY

_TINY_KEY = 2 * int(np.float32(TINY).view(np.uint32)) - 1
_LOST, _UNDERFLOW = f32(2.0**-108), f32(2.0**-126 * BLOCK_K)
_FLAG, _SHARED_RANGE, _WARP_SUM = Elements(UINT8), Elements(UINT32, 2, "shared"), Reduction(add, FLOAT32)
_VERDICTS = Elements(UINT32)
"""A lane reads the bytes of four of the screen's blocks."""


@dataclass(frozen=True)
class Range(Static):
    """What a thread has `seen` of the operands, in two words: S, and a key of the least magnitude that is not 0."""

    @device
    def reset(self, seen: Registers) -> None:
        seen[0], seen[1] = 0, 0xFFFFFFFF

    @device
    def observe(self, seen: Registers, values: Registers, count: int) -> None:
        for i in unrolled(count):
            # Doubling drops the sign, and zero then wraps round to the largest key.
            self._join(seen, abs(values[i]), u32(2 * reinterpret(values[i], u32) - 1))

    @device
    def publish(self, ranges: int, thread: int, seen: Registers) -> None:
        _SHARED_RANGE.put(ranges + thread * RANGE_BYTES, seen)

    @device
    def gather(self, seen: Registers, ranges: int, threads: int) -> None:
        """Join what `threads` have published to what this warp's lanes have seen."""
        other = registers(2, u32)
        for i in unrolled(threads // LANES):
            _SHARED_RANGE.fetch(other, ranges + (i * LANES + lane()) * RANGE_BYTES)
            self._join(seen, reinterpret(other[0], f32), other[1])

    @device
    def lost_below(self, seen: Registers) -> float:
        """For the whole warp, the magnitude below which a result could show bits that the planes lost, or else 0."""
        total = minimum(_WARP_SUM.in_warp(reinterpret(seen[0], f32)), f32(math.inf))  # a NaN must not lift the limit
        return max(total * _LOST, _UNDERFLOW) if vote_any(seen[1] < u32(_TINY_KEY)) else f32(0)

    @device
    def _join(self, seen: Registers, total: float, key: int) -> None:
        seen[0], seen[1] = reinterpret(reinterpret(seen[0], f32) + total, u32), min(seen[1], key)


@dataclass(frozen=True)
class GuardedEpilogue(Static):
    """The epilogue of a warp's 16 rows by `columns`, straight from its accumulator."""

    config: EpilogueConfig
    columns: int

    @device
    def store(
        self,
        acc: Registers,
        lost_below: float,
        out: EpilogueParams,
        flags: Flags,
        tile: WorkTile,
        rows: tuple[int, int],
        n0: int,
    ) -> None:
        """Flag the strips, and store them unless they are in doubt. `rows` are the two that this thread holds."""
        doubted = self._in_doubt(acc, lost_below, _UNDERFLOW * f32(tile.k_tiles), out, rows, n0)
        if lane() < self.columns // STRIP_N and rows[0] < out.m and n0 + lane() * STRIP_N < out.n:
            _FLAG.write(flag_address(flags, tile.out_batch, rows[0], n0) + lane(), doubted)
        if not doubted:
            for strip in unrolled(self.columns // STRIP_N):
                # `uniform` keeps the compiler from saving one strip's offsets for another, which it would spill
                column = i32(uniform(n0 + strip * STRIP_N) + fragment_column())
                self._store_strip(part(acc, strip * STRIP_N // 2), out, tile.out_batch, rows, column)

    @device
    def _store_strip(self, acc: Registers, out: EpilogueParams, batch: int, rows: tuple[int, int], column: int) -> None:
        for i in unrolled(STRIP_N // 4):
            self._pairs.apply(part(acc, 2 * i), out, batch, rows[i & 1], column + 8 * (i >> 1))
        # Each row has one address and one bound, so that a store takes two instructions
        width, stride = self._result.count, self._result.size if self._result.count > 1 else out.result.strides[2]
        for slot in unrolled(2):
            address = opaque(at(out.result, batch, rows[slot]) + column * stride)
            columns_left = i32(out.n - column) if rows[slot] < out.m else i32(0)
            for i in unrolled(STRIP_N // 4 // width):
                offset = self._tile.column_offset(width * i)
                if i32(offset) < columns_left:
                    self._result.store(address + offset * stride, part(acc, self._tile.index(slot, width * i)))

    @device
    def _in_doubt(
        self, acc: Registers, lost_below: float, underflow: float, out: EpilogueParams, rows: tuple[int, int], n0: int
    ) -> bool:
        # Nearly always, every element is finite and above both limits
        least, poison = f32(math.inf), f32(0)
        for i in unrolled(self._tile.count):
            least, poison = minimum(least, abs(acc[i])), poison + acc[i] * f32(0)
        doubted = poison != poison
        if least < max(lost_below, underflow):
            # Zeros are harmless past the result's edges, and wherever no bits were lost
            for i in unrolled(self._tile.count):
                size, inside = abs(acc[i]), (rows[i >> 1 & 1] < out.m) & (n0 + self._tile.column(i) < out.n)
                doubted |= (inside & (size < lost_below)) | ((size < underflow) & (size > f32(0)))
        return vote_any(doubted)

    @property
    def _tile(self) -> Accumulator:
        return Accumulator(STRIP_M, self.columns)

    @property
    def _result(self) -> Elements:
        return Elements(self.config.dtype, self.config.vector_width)

    @property
    def _pairs(self) -> Epilogue:
        return Epilogue(self.config, 2)


@device
def flag_address(flags: Flags, batch: int, row: int, column: int) -> int:
    """The flag of the strip that holds an element of the result."""
    return at(flags.strips, batch, divide(row, STRIP_M)[0]) + divide(column, STRIP_N)[0]


@device
def is_screened_out(verdicts: int) -> bool:
    """Whether there was a screen, and it left the whole product to the plain kernel. The whole warp must ask."""
    return verdicts != 0 and vote_any(_VERDICTS.read(verdicts + lane() * _VERDICTS.size) != 0)


@device
def is_flagged(flags: Flags, out: EpilogueParams, batch: int, row: int, column: int, screened_out: bool) -> bool:
    """Whether the plain kernel must compute an element. Strips that lie wholly above a diagonal are mirrored later."""
    wanted = row < out.m and column < out.n and (not flags.lower or column & -STRIP_N <= row)
    return wanted and (screened_out or _FLAG.read(flag_address(flags, batch, row, column)) != 0)


_LOADS, _STRIDE = 4, SCREEN_BLOCKS * SCREEN_THREADS
_LEAST_BITS, _MOST_BITS = 127 - 48 << 23, 127 + 48 << 23
_vector, _block_any = Elements(UINT32, 4), Reduction(larger, INT32, SCREEN_THREADS)


def build_screen(config: None) -> Any:
    """The blocks stride over the vectors of A and B, which also brings them into L2."""
    smem = SharedMemory(SCREEN_LAYOUT)

    @cuda.jit(launch_bounds=SCREEN_THREADS)
    def gemm_bf16x6_screen(verdicts: Address, a: ScreenedOperand, b: ScreenedOperand) -> None:
        words, most, least = registers(8 * _LOADS, u32), u32(0), u32(0xFFFFFFFF)  # keys, as in `Range`
        index = i64(cuda.blockIdx.x * SCREEN_THREADS + cuda.threadIdx.x)
        while index < max(a.vectors, b.vectors):
            for i in unrolled(_LOADS):
                _fetch_vector(part(words, 8 * i), a, index + i * _STRIDE)
                _fetch_vector(part(words, 8 * i + 4), b, index + i * _STRIDE)
            for i in unrolled(8 * _LOADS):
                most, least = max(most, u32(2 * words[i])), min(least, u32(2 * words[i] - 1))
            index += _LOADS * _STRIDE
        extreme = (most > u32(2 * _MOST_BITS)) | (least < u32(2 * _LEAST_BITS - 1))
        verdict = _block_any.in_block(i32(extreme), smem.votes())
        if cuda.threadIdx.x == 0:
            _FLAG.write(verdicts + cuda.blockIdx.x, verdict)

    return gemm_bf16x6_screen


@device
def _fetch_vector(words: Registers, operand: ScreenedOperand, index: int) -> None:
    """Past the end it gives zeros. A contiguous operand needs no division, which would set the pace."""
    fill(words, 4, 0)
    if index < operand.vectors:
        address = operand.tensor.address + index * _vector.nbytes
        if not operand.contiguous:
            rest, vector = divide_wide(index, operand.row_vectors)
            batch, row = divide_wide(rest, operand.rows)
            address = at(operand.tensor, batch, row) + vector * _vector.nbytes
        _vector.fetch(words, address)
