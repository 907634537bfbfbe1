"""A warp's tile of a tensor core's accumulator, and operations on the whole of it.

`mma.sync` and wgmma share one layout. A 16×8 fragment gives lane `4 g + t` four values: columns `2 t` and `2 t + 1`
of row `g`, and then of row `g + 8`. A tile is such fragments side by side, and then its next 16 rows. So a thread
holds parts of 2 rows in every 16, and of 2 columns in every 8. The four lanes that share a row are a *quad*.

A *row vector* has a register for each of the thread's rows, and a *column vector* one for each of its columns.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numba import cuda

from numbakern.base.dtypes import FLOAT16, DType
from numbakern.compiler.language import Registers, Static, device, i32, part, registers, registers_of, u32, unrolled
from numbakern.ptx import mma
from numbakern.ptx.arithmetic import maximum
from numbakern.ptx.warp import lane, shfl_xor
from numbakern.tiles.elements import Elements


@device
def fragment_row() -> int:
    """`g`, the first of a thread's rows."""
    return lane() >> 2


@device
def quad_lane() -> int:
    """`t`, a thread's place among the four that share its rows."""
    return lane() & 3


@device
def quad_leader() -> int:
    """`4 g`, the first lane of a thread's quad."""
    return lane() & -4


@device
def fragment_column() -> int:
    """`2 t`, the first of a thread's columns."""
    return 2 * (lane() & 3)


@device
def warp_row() -> int:
    """The first row of this warp, in a block whose warps each take the next 16. That is how warpgroups hold wgmma's."""
    return 16 * (cuda.threadIdx.x >> 5)


@device
def thread_row() -> int:
    """The first of a thread's two rows in such a block. The other is 8 further."""
    return i32(warp_row() + fragment_row())


@device
def quad_sum(value: float) -> float:
    """The sum over the lanes that share a row. Each of them gets it."""
    value += shfl_xor(value, 1)
    return value + shfl_xor(value, 2)


@device
def quad_max(value: float) -> float:
    value = maximum(value, shfl_xor(value, 1))
    return maximum(value, shfl_xor(value, 2))


@device
def ldmatrix_a() -> tuple[int, int]:
    """The row and column whose address a lane gives to `ldmatrix` or `stmatrix`, for 16×16 halves in A's order.

    That is also an accumulator's order, and, with `.trans`, B's for a tile whose rows are K.
    """
    return lane() & 15, 8 * (lane() >> 4)


@device
def ldmatrix_b() -> tuple[int, int]:
    """The same in B's order for a tile whose rows are N, and, with `.trans`, in A's for one whose rows are K."""
    return 8 * (lane() >> 4) + (lane() & 7), lane() & 8


@dataclass(frozen=True)
class Accumulator(Static):
    """`rows` by `columns`, for operands of `dtype`. Its methods take the thread's registers, `acc`, first."""

    rows: int
    columns: int
    dtype: DType = FLOAT16
    """Of the operands that are multiplied into it, and of the one that it is rounded to."""
    row_step: int = 16
    """From one 16 rows of a warp to its next: 64 in a warpgroup's accumulator, where the other warps lie between."""

    @property
    def count(self) -> int:
        """A thread's registers."""
        return self.rows * self.columns // 32

    @property
    def thread_rows(self) -> int:
        return self.rows // 8

    @property
    def thread_columns(self) -> int:
        return self.columns // 4

    @property
    def operand_words(self) -> int:
        """A thread's registers once the tile is rounded to `dtype`."""
        return self.count * self.dtype.itemsize // 4

    @property
    def value(self) -> Any:
        """The scalar type that is accumulated."""
        return mma.accumulator_of(self.dtype).type

    @property
    def registers(self) -> Callable[[], Registers]:
        """`acc = tile.registers()`, uninitialised."""
        return registers_of(self.count, self.value)

    @property
    def operand(self) -> Callable[[], Registers]:
        """`a = tile.operand()`: the registers that `to_operand` fills."""
        return registers_of(self.operand_words, np.uint32)

    @property
    def row_vector(self) -> Callable[[], Registers]:
        return registers_of(self.thread_rows, self.value)

    @property
    def column_vector(self) -> Callable[[], Registers]:
        return registers_of(self.thread_columns, self.value)

    # Where a register lies

    @device
    def row_slot(self, i: int) -> int:
        """The place in a row vector of register `i`."""
        return i // (self.columns // 2) * 2 + (i >> 1 & 1) if self.rows > 16 else i >> 1 & 1

    @device
    def column_slot(self, i: int) -> int:
        """The place in a column vector of register `i`."""
        return (i % (self.columns // 2) >> 2) * 2 + (i & 1)

    @device
    def index(self, row_slot: int, column_slot: int) -> int:
        """The register at those places."""
        return (row_slot >> 1) * (self.columns // 2) + 4 * (column_slot >> 1) + 2 * (row_slot & 1) + (column_slot & 1)

    @device
    def slot_row(self, row_slot: int) -> int:
        """The tile's row that a place in a row vector stands for."""
        return fragment_row() + (8 * (row_slot & 1) + self.row_step * (row_slot >> 1))

    @device
    def column_offset(self, column_slot: int) -> int:
        """The constant part of a column: how far it lies past `fragment_column()`."""
        return 8 * (column_slot >> 1) + (column_slot & 1)

    @device
    def slot_column(self, column_slot: int) -> int:
        return fragment_column() + self.column_offset(column_slot)

    @device
    def row(self, i: int) -> int:
        """The tile's row that register `i` is in."""
        return i32(self.slot_row(self.row_slot(i)))

    @device
    def column(self, i: int) -> int:
        return i32(self.slot_column(self.column_slot(i)))

    # Elementwise operations

    @device
    def zero(self, acc: Registers) -> None:
        for i in unrolled(self.count):
            acc[i] = 0

    @device
    def copy(self, acc: Registers, other: Registers) -> None:
        for i in unrolled(self.count):
            acc[i] = other[i]

    @device
    def add(self, acc: Registers, other: Registers) -> None:
        for i in unrolled(self.count):
            acc[i] += other[i]

    @device
    def mul(self, acc: Registers, other: Registers) -> None:
        for i in unrolled(self.count):
            acc[i] *= other[i]

    @device
    def scale(self, acc: Registers, factor: float) -> None:
        for i in unrolled(self.count):
            acc[i] *= factor

    @device
    def mul_rows(self, acc: Registers, row_vector: Registers) -> None:
        for i in unrolled(self.count):
            acc[i] *= row_vector[self.row_slot(i)]

    @device
    def sub_rows(self, acc: Registers, row_vector: Registers) -> None:
        for i in unrolled(self.count):
            acc[i] -= row_vector[self.row_slot(i)]

    @device
    def mul_columns(self, acc: Registers, column_vector: Registers) -> None:
        for i in unrolled(self.count):
            acc[i] *= column_vector[self.column_slot(i)]

    @device
    def mask(self, acc: Registers, row_slot: int, begin: int, end: int, value: float) -> None:
        """In one of the thread's rows, put `value` outside the columns from `begin` up to `end`."""
        start, count = i32(begin - fragment_column()), max(i32(end - begin), i32(0))
        for slot in unrolled(self.thread_columns):
            if u32(self.column_offset(slot) - start) >= u32(count):
                acc[self.index(row_slot, slot)] = value

    @device
    def tril(self, acc: Registers, diagonal: int) -> None:
        """Zero what lies above that diagonal, as `np.tril` does."""
        for i in unrolled(self.count):
            acc[i] = acc[i] if self.column(i) <= self.row(i) + diagonal else self.value(0)

    # Reductions, of float32. Every lane must take part, and gets the results of its own rows

    @device
    def row_max(self, acc: Registers, row_slot: int) -> float:
        """It passes over NaN."""
        top = acc[self.index(row_slot, 0)]
        for slot in unrolled(self.thread_columns - 1):
            top = maximum(top, acc[self.index(row_slot, slot + 1)])
        return quad_max(top)

    @device
    def row_sum(self, acc: Registers, row_slot: int) -> float:
        total = acc[self.index(row_slot, 0)]
        for slot in unrolled(self.thread_columns - 1):
            total += acc[self.index(row_slot, slot + 1)]
        return quad_sum(total)

    # Products

    @device
    def to_operand(self, a: Registers, acc: Registers) -> None:
        """Round to a 16-bit `dtype`. That gives the A operand whose K runs along the columns, with no exchange."""
        self._rounded.pack(a, acc)

    @device
    def from_operand(self, acc: Registers, a: Registers) -> None:
        self._rounded.unpack(acc, a)

    @device
    def mma_fragments(self, acc: Registers, a: Registers, b: Registers) -> None:
        """`acc += a @ b` over one MMA's K. `a` has 4 words for each 16 rows, and `b` 2 for each 8 columns."""
        for m in unrolled(self.rows // 16):
            for n in unrolled(self.columns // 8):
                self._mma(part(acc, 4 * (m * (self.columns // 8) + n)), part(a, 4 * m), part(b, 2 * n))

    @device
    def mma_step(self, acc: Registers, a: Registers, b_tile: Any, b: int, n0: int, k_step: int) -> None:
        """The same with B in a `PaddedTile` at the address `b`: from `n0` along N, at one step of K."""
        fragment = registers(4, u32)
        for n in unrolled(self.columns // 16):
            b_tile.load_b(fragment, b, n0 + 16 * n, k_step)
            for m in unrolled(self.rows // 16):
                first = m * (self.columns // 2) + 8 * n
                self._mma(part(acc, first), part(a, 4 * m), fragment)
                self._mma(part(acc, first + 4), part(a, 4 * m), part(fragment, 2))

    @device
    def mma(self, acc: Registers, a: Registers, b_tile: Any, b: int, n0: int) -> None:
        """`mma_step` over all of the tile's K. `a` is as `to_operand` leaves it: by 16 rows, and then by steps."""
        fragments = registers(self.rows // 4, u32)
        for k_step in unrolled(b_tile.k_steps):
            for i in unrolled(self.rows // 4):
                fragments[i] = a[4 * (i // 4 * b_tile.k_steps + k_step) + i % 4]
            self.mma_step(acc, fragments, b_tile, b, n0, k_step)

    @device
    def mma_shared(self, acc: Registers, a_tile: Any, a: int, m0: int, b_tile: Any, b: int, n0: int) -> None:
        """`mma` with A in shared memory too, from `m0` along M."""
        fragments = registers(self.rows // 4, u32)
        for k_step in unrolled(b_tile.k_steps):
            for m in unrolled(self.rows // 16):
                a_tile.load_a(part(fragments, 4 * m), a, m0 + 16 * m, k_step)
            self.mma_step(acc, fragments, b_tile, b, n0, k_step)

    @device
    def load_operand(self, words: Registers, a_tile: Any, a: int, m0: int) -> None:
        """Load all of A's K from shared memory, as `mma` takes it."""
        for i in unrolled(self.rows // 16 * a_tile.k_steps):
            a_tile.load_a(part(words, 4 * i), a, m0 + 16 * (i // a_tile.k_steps), i % a_tile.k_steps)

    @property
    def _rounded(self) -> Elements:
        return Elements(self.dtype, self.count)

    @property
    def _mma(self) -> Callable[..., None]:
        return mma.mma_sync(self.dtype)
