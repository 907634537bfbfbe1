"""Attention's tiles in shared memory: gathering rows by `cp.async`, clearing rows, and products on ordinary cores."""

from dataclasses import dataclass
from typing import Any

from numba import cuda

from numbakern.attention.checks import Faults
from numbakern.attention.fp8 import Fp8
from numbakern.attention.paged_kv import find_page, report_page
from numbakern.attention.params import BOX_COLUMNS, ROW_THREADS, Inputs, SeqlenInfo
from numbakern.attention.scheduler import WorkTile, unpack_gqa
from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.compiler.language import Registers, Static, at, device, i32, i64, part, registers, u32, unrolled
from numbakern.ptx import mbarrier, memory, tma
from numbakern.ptx.warp import LANES, lane, shfl, syncwarp
from numbakern.tiles.elements import Elements, fill
from numbakern.tiles.lanes import group_in_warp, lane_in_group
from numbakern.tiles.padded import PaddedTile
from numbakern.tiles.swizzled import SwizzledTile

COPY_THREADS = 8
"""The neighbouring threads that copy one row, 128 bytes at a time."""
_VECTOR = Elements(dtypes.INT32, 4, "shared")
_shfl_address = shfl("idx", 2)


@dataclass(frozen=True)
class KVCache(Static):
    """Finds rows in a dense, packed or paged cache."""

    paged: bool

    @device
    def find(self, inputs: Inputs, tile: WorkTile, key: int, missing: Registers) -> tuple[int, int, bool]:
        """The addresses of a key and of its value, and whether they may be read. If not, they count as zeros.

        `missing` keeps the last key whose page does not exist, or -1. A branch here would make the lookups serial.
        """
        matrix, token, valid = tile.batch, i32(tile.k_start + key), key < tile.kv_length
        if self.paged:
            matrix, token, exists = find_page(inputs.paged_kv, tile.batch, key if valid else 0)
            missing[0] = max(missing[0], i32(key if valid & (not exists) else -1))
            valid &= exists
        return at(inputs.k, matrix, tile.head, token), at(inputs.v, matrix, tile.head, token), valid

    @device
    def report(self, inputs: Inputs, seqlens: SeqlenInfo, faults: Faults, tile: WorkTile, missing: Registers) -> None:
        if self.paged and missing[0] >= 0:
            report_page(seqlens, inputs.paged_kv, faults, tile.batch, missing[0])


@device
def interleaved_row(row: int) -> int:
    """Each 8 rows in the order 0, 4, 1, 5, ..., so that neighbours get rows that are 4 apart, in different banks."""
    return row & -8 | (row & 1) << 2 | row >> 1 & 3


@device
def copy_row(shape: PaddedTile, tile: int, row: int, source: int, columns: int, valid: bool) -> None:
    """`COPY_THREADS` threads start copying one row. It gets zeros past `columns`, and throughout unless `valid`."""
    _copy_row(shape, shape.size, COPY_THREADS, tile, row, source, columns, valid)


@device
def _copy_row(shape: Any, size: int, threads: int, tile: int, row: int, source: int, columns: int, valid: bool) -> None:
    """The source's elements have `size` bytes."""
    vector = 16 // size
    for i in unrolled((shape.columns + vector * threads - 1) // (vector * threads)):
        column = vector * (i * threads + lane_in_group(threads))
        if shape.columns % (vector * threads) == 0 or column < shape.columns:
            memory.cp_async(shape.address(tile, row, column), source + column * size, valid & (column < columns))


@dataclass(frozen=True)
class CacheRows(Static):
    """Copies rows of a cache, whose dtype is `stored`, into a tile.

    Codes of fp8 land where the first of their values belong. The thread that copied them later widens them in place,
    which takes neither a buffer nor a barrier.
    """

    shape: PaddedTile | SwizzledTile
    stored: DType

    @property
    def size(self) -> int:
        return self.stored.itemsize

    @property
    def threads(self) -> int:
        """Those that share a row. In a swizzled tile they take one box at a time, or they would meet in its banks."""
        return self.shape.box_columns * self.size // 16 if isinstance(self.shape, SwizzledTile) else COPY_THREADS

    @device
    def copy(self, tile: int, row: int, source: int, columns: int, valid: bool) -> None:
        """As `copy_row`."""
        _copy_row(self.shape, self.size, self.threads, tile, row, source, columns, valid)

    @device
    def widen(self, tile: int, row: int) -> None:
        """After this thread's `copy` of the row has completed."""
        codes, words, size = registers(4, u32), registers(4 * self.shape.size, u32), self.shape.size
        for i in unrolled((self.shape.columns + 16 * self.threads - 1) // (16 * self.threads)):
            column = 16 * (i * self.threads + lane_in_group(self.threads))
            if self.shape.columns % (16 * self.threads) == 0 or column < self.shape.columns:
                _VECTOR.fetch(codes, self.shape.address(tile, row, column))
                for j in unrolled(4):
                    self._fp8.widen(part(words, j * size), codes[j])
                for j in unrolled(size):
                    _VECTOR.put(self.shape.address(tile, row, column + j * (16 // size)), part(words, 4 * j))

    @device
    def gather(self, tile: int, first_row: int, rows: int, source: int, columns: int) -> None:
        """A warp starts copying up to 32 `rows`. Lane i has the address of row i as its `source`, or 0 for zeros."""
        mine, theirs = registers(1, i64), registers(1, i64)
        mine[0] = source
        for i in unrolled(rows * self.threads // LANES):
            row = i32(i * (LANES // self.threads) + group_in_warp(self.threads))
            _shfl_address(theirs, mine, row)
            self.copy(tile, i32(first_row + row), theirs[0], columns, theirs[0] != 0)

    @device
    def widen_gathered(self, tile: int, first_row: int, rows: int) -> None:
        for i in unrolled(rows * self.threads // LANES):
            self.widen(tile, i32(first_row + i * (LANES // self.threads) + group_in_warp(self.threads)))

    @property
    def _fp8(self) -> Fp8:
        return Fp8(self.stored, self.shape.dtype)


@device
def load_q(shape: Any, target: int, inputs: Inputs, seqlens: SeqlenInfo, tile: WorkTile, threads: int) -> None:
    """Start copying the queries of a pack-GQA tile, as one group of copies."""
    row = i32(cuda.threadIdx.x // COPY_THREADS)
    while row < shape.rows:
        head, index = unpack_gqa(seqlens, tile, row)
        source = at(inputs.q, tile.batch, head, tile.q_start + index)
        copy_row(shape, target, row, source, inputs.head_dim, index < tile.q_length)
        row = i32(row + threads // COPY_THREADS)
    memory.cp_async_commit()


@device
def commit_without_load(full_barrier: int) -> None:
    """A producer warp completes a stage that TMA has no load in flight for."""
    syncwarp()
    if lane() == 0:
        mbarrier.arrive(full_barrier)


@device
def commit_ragged(shape: SwizzledTile, address: int, tiles: int, first_row: int, full_barrier: int) -> None:
    """It first clears the rows past a sequence's end in adjacent `tiles`, since p = 0 would not hide a NaN there."""
    zeros = registers(_VECTOR.count, i32)
    fill(zeros, _VECTOR.count, 0)
    offset = i32(first_row * shape.swizzle + _VECTOR.nbytes * lane())
    while offset < shape.box_bytes:
        for box in unrolled(tiles * shape.columns // BOX_COLUMNS):
            _VECTOR.store(address + box * shape.box_bytes + offset, zeros)
        offset = i32(offset + _VECTOR.nbytes * LANES)
    tma.fence_proxy_async()
    commit_without_load(full_barrier)


@dataclass(frozen=True)
class SimtMma(Static):
    """Products with one chunk of a head's columns, which is the tile `b`. `ROW_THREADS` threads share `rows` rows.

    `row0` is the first of those rows, and `thread` counts among those threads.
    """

    rows: int
    b: PaddedTile

    @property
    def vector(self) -> int:
        """A thread's columns of a chunk."""
        return self.b.columns // ROW_THREADS

    @device
    def qk(self, s: Registers, a_tile: PaddedTile, a: int, column: int, b: int, row0: int, thread: int) -> None:
        """`s += a[:, column:] @ b.T`. Of each row of s, a thread has every `ROW_THREADS`th column."""
        vector, columns = self.vector, self.b.rows // ROW_THREADS
        a_values, b_values = registers(self.rows * self.vector, self._value), registers(self.vector, self._value)
        for k in range(ROW_THREADS):
            for i in unrolled(self.rows):
                self._operands.load(part(a_values, i * vector), a_tile.address(a, row0 + i, column + k * vector))
            for j in unrolled(columns):
                self._operands.load(b_values, self.b.address(b, thread + j * ROW_THREADS, k * vector))
                for i in unrolled(self.rows * vector):
                    s[i // vector * columns + j] += a_values[i] * b_values[i % vector]

    @device
    def pv(self, acc: Registers, pitch: int, p_tile: PaddedTile, p: int, b: int, row0: int, thread: int) -> None:
        """`acc += p @ b`, where a thread's rows of `acc` are `pitch` registers apart.

        Each tile is summed by itself first, which keeps the rounding errors of a long sequence small.
        """
        vector = self.vector
        p_values, b_values = registers(self.rows * self.vector, self._value), registers(self.vector, self._value)
        partial = registers(self.rows * self.vector, self._value)
        fill(partial, self.rows * vector, 0)
        for k in range(self.b.rows // vector):
            for i in unrolled(self.rows):
                self.p_elements.load(part(p_values, i * vector), p_tile.address(p, row0 + i, k * vector))
            for j in unrolled(vector):
                self._operands.load(b_values, self.b.address(b, k * vector + j, thread * vector))
                for i in unrolled(self.rows * vector):
                    partial[i] += p_values[i // vector * vector + j] * b_values[i % vector]
        for i in unrolled(self.rows * vector):
            acc[i // vector * pitch + i % vector] += partial[i]

    @property
    def p_elements(self) -> Elements:
        return Elements(dtypes.computed_as(self.b.dtype), self.vector, "shared")

    @property
    def _operands(self) -> Elements:
        return Elements(self.b.dtype, self.vector, "shared")

    @property
    def _value(self) -> Any:
        return self._operands.value
