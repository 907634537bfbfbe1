"""A warpgroup's product of two tiles on Hopper's tensor cores, and its way out to global memory."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from numbakern.base.dtypes import DType
from numbakern.compiler.language import Registers, Static, device, part, registers, u32, unrolled
from numbakern.ptx import mma, tma, wgmma
from numbakern.ptx.warp import lane, sync_warp
from numbakern.tiles.elements import Elements
from numbakern.tiles.swizzled import SwizzledTile

wait_all, wait_all_but_one = wgmma.wait(0), wgmma.wait(1)
_load_matrices, _store_matrices = mma.load_matrices(), mma.store_matrices()
_stores_read, _all_stores_but_one_read = tma.wait_for_stores(0), tma.wait_for_stores(1)


@dataclass(frozen=True)
class Product(Static):
    """`rows` of A times all of B, as `rows / 64` accumulators one after another.

    A tile's rows are M or N and its columns K, unless it is transposed. With no tile `a`, A comes from registers:
    4 words for each step of K, which is what packing an accumulator's values in order gives.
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
    def steps(self) -> int:
        return (self.b.rows if self.b_transposed else self.b.columns) * self.b.size // mma.STEP_BYTES

    @property
    def count(self) -> int:
        """Of a thread's accumulator registers."""
        return self.rows // wgmma.ROWS * self.n // 2

    @property
    def value(self) -> Any:
        return mma.accumulator_of(self.b.dtype).type

    @property
    def pin(self) -> Callable[[Registers], None]:
        """`pin(accumulator)` after waiting for it, and before reading it."""
        return wgmma.pin(self.count, mma.accumulator_of(self.b.dtype))

    @device
    def start(self, accumulator: Registers, a: Any, row: int, b: int, add: bool) -> None:
        """Start one group: the rows of the tile `a` from `row` on, times the tile `b`. It overwrites unless `add`."""
        wgmma.fence()
        for step in unrolled(self.steps):
            right = self.b.down_columns(b, 0, step) if self.b_transposed else self.b.along_rows(b, 0, step)
            for block in unrolled(self.rows // wgmma.ROWS):
                left = self._left(a, row, block, step)
                self._multiply(part(accumulator, block * (self.n // 2)), left, right, add or step > 0)
        wgmma.commit()

    @device
    def _left(self, a: Any, row: int, block: int, step: int) -> Any:
        if self._from_registers:
            return part(a, 4 * (block * self.steps + step))
        if self.a_transposed:
            return self._a.down_columns(a, row + block * wgmma.ROWS, step)
        return self._a.along_rows(a, row, step) + block * (wgmma.ROWS * self._a.swizzle >> 4)

    @property
    def _a(self) -> SwizzledTile:
        assert self.a is not None
        return self.a

    @property
    def _from_registers(self) -> bool:
        return self.a is None

    @property
    def _multiply(self) -> Callable[..., None]:
        return wgmma.multiply(
            self.b.dtype,
            self.n,
            a_in_registers=self.a is None,
            a_transposed=self.a_transposed,
            b_transposed=self.b_transposed,
        )


@dataclass(frozen=True)
class FragmentStore(Static):
    """Stores a warp's 16 rows of an accumulator by TMA, `row_bytes` of each at a time. No other warp is involved.

    Each warp needs 4 KiB of shared memory: two chunks, so that one is filled while the other leaves. The tensor map's
    box is `(1, ..., 16, columns)`, and `dtype` has 2 or 4 bytes.
    """

    dtype: DType
    rank: int = 2
    row_bytes: int = 128

    @property
    def columns(self) -> int:
        return self.row_bytes // self.dtype.itemsize

    @property
    def count(self) -> int:
        """Of a thread's values in one chunk."""
        return self.columns // 2

    @property
    def nbytes(self) -> int:
        return 2 * self._tile.nbytes

    @device
    def store(
        self, buffer: int, turn: int, values: Registers, target: int, row: int, column: int, outer: tuple[int, ...]
    ) -> None:
        """Store one chunk. `turn` counts this warp's chunks."""
        tile = self._claim(buffer, turn)
        if self._tile.size == 2:
            words = registers(4, u32)
            for i in unrolled(self.columns // 16):
                self._eight.pack(words, part(values, 8 * i))
                _store_matrices(self._tile.address(tile, lane() & 15, 16 * i + (lane() >> 4) * 8), words)
        else:
            for i in unrolled(self.count // 2):
                down, across = (lane() >> 2) + 8 * (i & 1), 8 * (i >> 1) + 2 * (lane() & 3)
                self._pair.store(self._tile.address(tile, down, across), part(values, 2 * i))
        tma.publish_shared()
        sync_warp()
        if lane() == 0:
            self._tile.store(tile, target, row, column, outer)

    @device
    def piece(self, index: int) -> tuple[int, int]:
        """The row and column of a lane's piece of 16 bytes, when neighbouring lanes hold neighbouring pieces."""
        in_row = self.row_bytes // 16
        return index * (32 // in_row) + lane() // in_row, (lane() & in_row - 1) * (16 // self._tile.size)

    @device
    def to_fragments(self, buffer: int, turn: int, words: Registers) -> None:
        """Reorder a chunk of halves from `piece`s to an accumulator's order, in the memory that `store` uses next."""
        tile = self._claim(buffer, turn)
        for i in unrolled(self.columns // 16):
            down, across = self.piece(i)
            self._eight.put(self._tile.address(tile, down, across), part(words, 4 * i))
        sync_warp()
        for i in unrolled(self.columns // 16):
            _load_matrices(part(words, 4 * i), self._tile.address(tile, lane() & 15, 16 * i + (lane() >> 4) * 8))

    @device
    def drain(self) -> None:
        """Before the warp exits: its shared memory must outlive the stores."""
        if lane() == 0:
            _stores_read()

    @device
    def _claim(self, buffer: int, turn: int) -> int:
        """A turn's chunk, once the store that last used it has read it."""
        if lane() == 0:
            _all_stores_but_one_read()
        sync_warp()
        return buffer + (turn & 1) * self._tile.nbytes

    @property
    def _tile(self) -> SwizzledTile:
        return SwizzledTile(self.dtype, 16, self.columns, self.rank, self.row_bytes)

    @property
    def _eight(self) -> Elements:
        return Elements(self.dtype, 8, "shared")

    @property
    def _pair(self) -> Elements:
        return Elements(self.dtype, 2, "shared")
