"""Tiles in shared memory as TMA writes them and wgmma reads them."""

from collections.abc import Callable
from dataclasses import dataclass

from numbakern.base.dtypes import DType
from numbakern.compiler.language import Static, device, i32, u32, unrolled
from numbakern.ptx import sync, tma, wgmma
from numbakern.ptx.mma import MMA_K_BYTES


@dataclass(frozen=True)
class SwizzledTile(Static):
    """A tile of `rows` by `columns`, stored as boxes that are `swizzle` bytes wide, one after another.

    In a box the 16-byte vectors of each row are permuted, so that eight rows of one column lie in different banks.
    A tile's address must be a multiple of 8 * `swizzle`. Its tensor map has `rank` axes, the tile's own two last,
    and the box `(1, ..., rows // multicast, box_columns)`.
    """

    dtype: DType
    rows: int
    columns: int
    rank: int = 2
    swizzle: int = 128
    multicast: int = 1
    """The blocks of a cluster that want the same tile, a power of two. Each multicasts its slice of the rows to all."""
    multicast_stride: int = 1
    """The distance between those blocks' ranks in the cluster."""
    evict_first: bool = False
    """Whether no other load of the launch wants the same data. It is not for multicast tiles."""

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
        """The address of one element."""
        inside = row * self.swizzle + (column & self.box_columns - 1) * self.size
        return i32(tile + column // self.box_columns * self.box_bytes + (inside ^ inside >> 3 & self.swizzle - 16))

    @device
    def offset_address(self, address: int, rows: int, columns: int) -> int:
        """From one element's address to another's, if its row and column share no bit with these constants."""
        inside = rows * self.swizzle + (columns & self.box_columns - 1) * self.size
        return i32((address ^ inside ^ inside >> 3 & self.swizzle - 16) + columns // self.box_columns * self.box_bytes)

    @device
    def load(self, tile: int, source: int, barrier: int, row: int, column: int, outer: tuple[int, ...]) -> None:
        """Start loading from (`row`, `column`) of a tensor map. `outer` has its other coordinates, innermost first."""
        first = self.multicast_first_row()
        for box in unrolled(self.columns // self.box_columns):
            target, left = tile + box * self.box_bytes + first * self.swizzle, column + box * self.box_columns
            if self.multicast > 1:
                self._load_multicast(target, source, barrier, self._cta_mask(), left, row + first, *outer)
            else:
                self._load(target, source, barrier, left, row, *outer)

    @device
    def multicast_first_row(self) -> int:
        """The first row of the slice that this block loads."""
        return i32(self._slice() * (self.rows // self.multicast))

    @device
    def store(self, tile: int, target: int, row: int, column: int, outer: tuple[int, ...]) -> None:
        """Start storing the tile, as one group."""
        for box in unrolled(self.columns // self.box_columns):
            self._store(tile + box * self.box_bytes, target, column + box * self.box_columns, row, *outer)
        tma.store_commit()

    @device
    def k_major_descriptor(self, tile: int, row: int, k_step: int) -> int:
        """wgmma's descriptor of the rows from `row` on, for a K-major operand, whose K runs along each row."""
        box, inside = k_step * MMA_K_BYTES // self.swizzle, k_step * MMA_K_BYTES % self.swizzle
        return self._k_major(tile + row * self.swizzle) + (box * self.box_bytes + inside >> 4)

    @device
    def mn_major_descriptor(self, tile: int, column: int, k_step: int) -> int:
        """The descriptor of the columns from `column` on, for an MN-major operand, whose K runs down each column."""
        first = self._mn_major(tile + column // self.box_columns * self.box_bytes)
        return first + k_step * (MMA_K_BYTES // self.size * self.swizzle >> 4)

    @device
    def _slice(self) -> int:
        return (
            i32(u32(sync.cluster_rank()) // u32(self.multicast_stride) & self.multicast - 1)
            if self.multicast > 1
            else i32(0)
        )

    @device
    def _cta_mask(self) -> int:
        return i32(self._first_cta_mask << sync.cluster_rank() - self._slice() * self.multicast_stride)

    @property
    def _first_cta_mask(self) -> int:
        return sum(1 << i * self.multicast_stride for i in range(self.multicast))

    @property
    def _k_major(self) -> Callable[[int], int]:
        return wgmma.make_descriptor(self.swizzle, 16, 8 * self.swizzle)

    @property
    def _mn_major(self) -> Callable[[int], int]:
        return wgmma.make_descriptor(self.swizzle, self.box_bytes, 8 * self.swizzle)

    @property
    def _load(self) -> Callable[..., None]:
        return tma.load(self.rank, evict_first=self.evict_first)

    @property
    def _load_multicast(self) -> Callable[..., None]:
        return tma.multicast(self.rank)

    @property
    def _store(self) -> Callable[..., None]:
        return tma.store(self.rank)
