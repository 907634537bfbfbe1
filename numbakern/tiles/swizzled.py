"""Tiles in shared memory as TMA writes them and wgmma reads them."""

from collections.abc import Callable
from dataclasses import dataclass

from numbakern.base.dtypes import DType
from numbakern.compiler.language import Static, device, i32, u32, unrolled
from numbakern.ptx import sync, tma, wgmma
from numbakern.ptx.mma import STEP_BYTES


@dataclass(frozen=True)
class SwizzledTile(Static):
    """`rows` by `columns`, stored as boxes that are `swizzle` bytes wide, one after another.

    In a box the 16-byte pieces of each row are permuted, so that eight rows of one column lie in different banks.
    A tile's address must be a multiple of 8 * `swizzle`. Its tensor map has `rank` axes, the tile's own two last,
    and the box `(1, ..., rows // sharers, box_columns)`.
    """

    dtype: DType
    rows: int
    columns: int
    rank: int = 2
    swizzle: int = 128
    sharers: int = 1
    """Blocks of a cluster that want the same tile, a power of two. Each loads its share of the rows for all of them."""
    apart: int = 1
    """From the rank of one sharer to that of the next."""
    once: bool = False
    """Whether no other load of the launch wants the same data. It is not for tiles with sharers."""

    @property
    def size(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.rows * self.columns * self.size

    @property
    def box_columns(self) -> int:
        return self.swizzle // self.size

    @property
    def box_bytes(self) -> int:
        return self.rows * self.swizzle

    @device
    def address(self, tile: int, row: int, column: int) -> int:
        """Of one element."""
        inside = row * self.swizzle + (column & self.box_columns - 1) * self.size
        return i32(tile + column // self.box_columns * self.box_bytes + (inside ^ inside >> 3 & self.swizzle - 16))

    @device
    def moved(self, address: int, rows: int, columns: int) -> int:
        """From one element's address to another's, if its row and column share no bit with these constants."""
        inside = rows * self.swizzle + (columns & self.box_columns - 1) * self.size
        return i32((address ^ inside ^ inside >> 3 & self.swizzle - 16) + columns // self.box_columns * self.box_bytes)

    @device
    def load(self, tile: int, source: int, barrier: int, row: int, column: int, outer: tuple[int, ...]) -> None:
        """Start loading from (`row`, `column`) of a tensor map. `outer` has its other coordinates, innermost first."""
        share = self.first_own_row()
        for box in unrolled(self.columns // self.box_columns):
            target, left = tile + box * self.box_bytes + share * self.swizzle, column + box * self.box_columns
            if self.sharers > 1:
                self._multicast(target, source, barrier, self._sharer_mask(), left, row + share, *outer)
            else:
                self._load(target, source, barrier, left, row, *outer)

    @device
    def first_own_row(self) -> int:
        """Of the share that this block loads."""
        return i32(self._sharer() * (self.rows // self.sharers))

    @device
    def store(self, tile: int, target: int, row: int, column: int, outer: tuple[int, ...]) -> None:
        """Start storing the tile, as one group."""
        for box in unrolled(self.columns // self.box_columns):
            self._store(tile + box * self.box_bytes, target, column + box * self.box_columns, row, *outer)
        tma.commit_stores()

    @device
    def along_rows(self, tile: int, row: int, step: int) -> int:
        """wgmma's descriptor of the rows from `row` on, for an operand whose K runs along each row."""
        box, inside = step * STEP_BYTES // self.swizzle, step * STEP_BYTES % self.swizzle
        return self._describe_rows(tile + row * self.swizzle) + (box * self.box_bytes + inside >> 4)

    @device
    def down_columns(self, tile: int, column: int, step: int) -> int:
        """The same of the columns from `column` on, for a transposed operand, whose K runs down each column."""
        first = self._describe_columns(tile + column // self.box_columns * self.box_bytes)
        return first + step * (STEP_BYTES // self.size * self.swizzle >> 4)

    @device
    def _sharer(self) -> int:
        return i32(u32(sync.cluster_rank()) // u32(self.apart) & self.sharers - 1) if self.sharers > 1 else i32(0)

    @device
    def _sharer_mask(self) -> int:
        return i32(self._first_sharers << sync.cluster_rank() - self._sharer() * self.apart)

    @property
    def _first_sharers(self) -> int:
        return sum(1 << i * self.apart for i in range(self.sharers))

    @property
    def _describe_rows(self) -> Callable[[int], int]:
        return wgmma.describe(self.swizzle, 16, 8 * self.swizzle)

    @property
    def _describe_columns(self) -> Callable[[int], int]:
        return wgmma.describe(self.swizzle, self.box_bytes, 8 * self.swizzle)

    @property
    def _load(self) -> Callable[..., None]:
        return tma.load(self.rank, once=self.once)

    @property
    def _multicast(self) -> Callable[..., None]:
        return tma.multicast(self.rank)

    @property
    def _store(self) -> Callable[..., None]:
        return tma.store(self.rank)
