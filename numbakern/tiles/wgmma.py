"""A warpgroup's MMA of two tiles on Hopper's tensor cores, and the TMA store of its accumulator."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from numbakern.base.dtypes import DType
from numbakern.compiler.language import Registers, Static, device, part, registers, u32, unrolled
from numbakern.ptx import mma, tma, wgmma
from numbakern.ptx.warp import lane, syncwarp
from numbakern.tiles.accumulator import Accumulator, fragment_column, fragment_row, ldmatrix_a
from numbakern.tiles.elements import Elements
from numbakern.tiles.swizzled import SwizzledTile

wait_all, wait_all_but_one = wgmma.wait_group(0), wgmma.wait_group(1)
_ldmatrix, _stmatrix = mma.ldmatrix(), mma.stmatrix()
_stores_read, _all_stores_but_one_read = tma.store_wait(0), tma.store_wait(1)


@dataclass(frozen=True)
class Wgmma(Static):
    """Multiplies `rows` of A by all of B, into `rows / 64` accumulators one after another.

    A tile's rows are M or N and its columns K, unless it is transposed. With no tile `a`, A comes from registers:
    4 words for each `k_step`, as `Accumulator.to_operand` leaves them.
    """

    a: SwizzledTile | None
    b: SwizzledTile
    rows: int = wgmma.ROWS
    a_transposed: bool = False
    b_transposed: bool = False

    @property
    def n(self) -> int:
        return self.b.columns if self.b_transposed else self.b.rows

    @property
    def k_steps(self) -> int:
        return (self.b.rows if self.b_transposed else self.b.columns) * self.b.size // mma.MMA_K_BYTES

    @property
    def count(self) -> int:
        """A thread's accumulator registers."""
        return self.rows // wgmma.ROWS * self.n // 2

    @property
    def value(self) -> Any:
        return mma.accumulator_of(self.b.dtype).type

    @property
    def accumulator(self) -> Accumulator:
        """One warp's part of the result."""
        return Accumulator(self.rows // 4, self.n, self.b.dtype, wgmma.ROWS)

    @property
    def fence_operand(self) -> Callable[[Registers], None]:
        """Call `fence_operand(acc)` after waiting for it, and before reading it."""
        return wgmma.fence_operand(self.count, mma.accumulator_of(self.b.dtype))

    @device
    def mma_async(self, acc: Registers, a: Any, row: int, b: int, add: bool) -> None:
        """Issue one group: the rows of the tile `a` from `row` on, times the tile `b`. It overwrites unless `add`."""
        wgmma.fence()
        for k_step in unrolled(self.k_steps):
            b_operand = (
                self.b.mn_major_descriptor(b, 0, k_step)
                if self.b_transposed
                else self.b.k_major_descriptor(b, 0, k_step)
            )
            for block in unrolled(self.rows // wgmma.ROWS):
                a_operand = self._a_operand(a, row, block, k_step)
                self._wgmma(part(acc, block * (self.n // 2)), a_operand, b_operand, add or k_step > 0)
        wgmma.commit_group()

    @device
    def _a_operand(self, a: Any, row: int, block: int, k_step: int) -> Any:
        if self._from_registers:
            return part(a, 4 * (block * self.k_steps + k_step))
        if self.a_transposed:
            return self._a.mn_major_descriptor(a, row + block * wgmma.ROWS, k_step)
        return self._a.k_major_descriptor(a, row, k_step) + block * (wgmma.ROWS * self._a.swizzle >> 4)

    @property
    def _a(self) -> SwizzledTile:
        assert self.a is not None
        return self.a

    @property
    def _from_registers(self) -> bool:
        return self.a is None

    @property
    def _wgmma(self) -> Callable[..., None]:
        return wgmma.mma_async(
            self.b.dtype,
            self.n,
            a_in_registers=self.a is None,
            a_transposed=self.a_transposed,
            b_transposed=self.b_transposed,
        )


@dataclass(frozen=True)
class TmaStore(Static):
    """Stores a warp's 16 rows of an accumulator by TMA, `row_bytes` of each at a time. No other warp is involved.

    Each warp needs 4 KiB of shared memory: two epilogue subtiles, so that one is filled while the other is stored. The
    tensor map's box is `(1, ..., 16, columns)`, and `dtype` has 1, 2 or 4 bytes.
    """

    dtype: DType
    rank: int = 2
    row_bytes: int = 128

    @property
    def columns(self) -> int:
        return self.row_bytes // self.dtype.itemsize

    @property
    def count(self) -> int:
        """A thread's values in one subtile."""
        return self.columns // 2

    @property
    def nbytes(self) -> int:
        return 2 * self._tile.nbytes

    @device
    def store(
        self, buffer: int, subtile: int, values: Registers, target: int, row: int, column: int, outer: tuple[int, ...]
    ) -> None:
        """Store one subtile. `subtile` counts this warp's stores."""
        tile = self._acquire(buffer, subtile)
        if self._tile.size == 2:
            words = registers(4, u32)
            for i in unrolled(self.columns // 16):
                self._eight.pack(words, part(values, 8 * i))
                _stmatrix(self._matrix_address(tile, i), words)
        else:
            for i in unrolled(self.count // 2):
                m, n = fragment_row() + 8 * (i & 1), 8 * (i >> 1) + fragment_column()
                self._pair.store(self._tile.address(tile, m, n), part(values, 2 * i))
        tma.fence_proxy_async()
        syncwarp()
        if lane() == 0:
            self._tile.store(tile, target, row, column, outer)

    @device
    def vector(self, index: int) -> tuple[int, int]:
        """The row and column of a lane's 16-byte vector, when neighbouring lanes hold neighbouring vectors."""
        in_row = self.row_bytes // 16
        return index * (32 // in_row) + lane() // in_row, (lane() & in_row - 1) * (16 // self._tile.size)

    @device
    def to_accumulator_order(self, buffer: int, subtile: int, words: Registers) -> None:
        """Reorder a subtile of halves from `vector`s to an accumulator's order, where `store` will put it."""
        tile = self._acquire(buffer, subtile)
        for i in unrolled(self.columns // 16):
            m, n = self.vector(i)
            self._eight.put(self._tile.address(tile, m, n), part(words, 4 * i))
        syncwarp()
        for i in unrolled(self.columns // 16):
            _ldmatrix(part(words, 4 * i), self._matrix_address(tile, i))

    @device
    def store_tail(self) -> None:
        """Wait for the stores before the warp exits: its shared memory must outlive them."""
        if lane() == 0:
            _stores_read()

    @device
    def _acquire(self, buffer: int, subtile: int) -> int:
        """The memory of a subtile, once the store that last used it has read it."""
        if lane() == 0:
            _all_stores_but_one_read()
        syncwarp()
        return buffer + (subtile & 1) * self._tile.nbytes

    @device
    def _matrix_address(self, tile: int, i: int) -> int:
        row, column = ldmatrix_a()
        return self._tile.address(tile, row, 16 * i + column)

    @property
    def _tile(self) -> SwizzledTile:
        return SwizzledTile(self.dtype, 16, self.columns, self.rank, self.row_bytes)

    @property
    def _eight(self) -> Elements:
        return Elements(self.dtype, 8, "shared")

    @property
    def _pair(self) -> Elements:
        return Elements(self.dtype, 2, "shared")
