"""Tiles in shared memory for `mma.sync`: filled by `cp.async`, and read as fragments."""

from dataclasses import dataclass

from numba import cuda

from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.base.shared_layout import is_swizzled, padded_pitch, swizzled_pitch
from numbakern.compiler.language import Registers, Static, device, f32, i32, part, reinterpret, unrolled
from numbakern.ptx import convert, memory, mma
from numbakern.ptx.arithmetic import divide, opaque_word
from numbakern.ptx.warp import lane

_ldmatrix, _load_transposed = mma.ldmatrix(), mma.ldmatrix(transposed=True)


@dataclass(frozen=True)
class PaddedTile(Static):
    """A tile of `rows` by `columns`, with each row padded so that a fragment's rows lie in different banks.

    As an operand its rows are M or N and its columns K, unless it is `transposed`, which 8-bit types cannot be.
    """

    dtype: DType
    rows: int
    columns: int
    transposed: bool = False
    swizzled: bool = False
    """Whether rows of whole 128-byte lines are swizzled and not padded. `cp.async` fills an aligned line quicker."""

    @property
    def size(self) -> int:
        return self.dtype.itemsize

    @property
    def pitch(self) -> int:
        return (swizzled_pitch if self.swizzled else padded_pitch)(self.columns, self.size, self.transposed)

    @property
    def nbytes(self) -> int:
        return self.rows * self.pitch

    @property
    def k_steps(self) -> int:
        """The number of MMAs that cover its K."""
        return (self.rows if self.transposed else self.columns) * self.size // mma.MMA_K_BYTES

    @device
    def address(self, tile: int, row: int, column: int) -> int:
        if self._is_swizzled:
            return i32(tile + row * self.pitch + (column * self.size ^ (row & 7) << 4))
        return i32(tile + row * self.pitch + column * self.size)

    @device
    def _moved(self, tile: int, offset: int, rows: int, columns: int) -> int:
        """The address of what lies further on than `offset` by a multiple of 8 rows, and of 32 bytes in a row."""
        if self._is_swizzled:
            return i32(tile + (offset ^ columns * self.size & 96) + rows * self.pitch + (columns * self.size & -128))
        return i32(tile + offset + rows * self.pitch + columns * self.size)

    @device
    def load(self, tile: int, source: int, stride: int, rows: int, columns: int, threads: int) -> None:
        """All `threads` start copying the tile from `source`. Past the first `rows` and `columns` it gets zeros.

        `source`, `stride` and the bytes of `columns` must be multiples of 16.
        """
        vectors = self.columns * self.size // 16
        for i in unrolled((self.rows * vectors + threads - 1) // threads):
            # Where the threads cover whole rows, each copy lies a constant count of rows after the thread's first.
            later = i * (threads // vectors) if threads % vectors == 0 else 0
            row, vector = divide(cuda.threadIdx.x + i * threads - later * vectors, vectors)
            if self.rows * vectors % threads == 0 or row + later < self.rows:
                valid = (i32(rows - row) > later) & (i32(vector * (16 // self.size)) < i32(columns))
                offset = opaque_word(self.address(0, row + (later & 7), vector * (16 // self.size)))
                target = self._moved(tile, offset, later & -8, 0)
                memory.cp_async(target, source + (row * stride + 16 * vector) + later * stride, valid)

    @device
    def load_a(self, words: Registers, tile: int, first: int, k_step: int) -> None:
        """Load A's fragment, of 4 words, for the 16 of M from `first` on."""
        self._load_fragment(words, tile, first, k_step, False)

    @device
    def load_b(self, words: Registers, tile: int, first: int, k_step: int) -> None:
        """Load B's two fragments, of 2 words each, for the 16 of N from `first` on."""
        self._load_fragment(words, tile, first, k_step, True)

    @device
    def _load_fragment(self, words: Registers, tile: int, first: int, k_step: int, k_first: bool) -> None:
        """A fragment is four quarters of 8 by 16 bytes. A lists them down M first, and B along K first."""
        half, k = 16 // self.size, k_step * (mma.MMA_K_BYTES // self.size)
        if self._by_matrices:
            odd, upper = lane() >> 3 & 1, lane() >> 4
            lane_mn, lane_k = 8 * (upper if k_first else odd), half * (odd if k_first else upper)
            if self.transposed:
                lane_offset = opaque_word(self.address(0, lane_k + (lane() & 7), lane_mn))
                _load_transposed(words, self._moved(tile, lane_offset, k, first))
            else:
                lane_offset = opaque_word(self.address(0, lane_mn + (lane() & 7), lane_k))
                _ldmatrix(words, self._moved(tile, lane_offset, first, k))
        else:
            for i in unrolled(half):
                far, deep = (i >> 1, i & 1) if k_first and self.size == 4 else (i & 1, i >> 1)
                outer, inner = first + (lane() >> 2) + 8 * far, k + (lane() & 3) + 4 * deep
                address = self.address(tile, inner, outer) if self.transposed else self.address(tile, outer, inner)
                self._load_element(part(words, i * (self.size // 4)), address)
        if self._tf32:
            for i in unrolled(4):
                words[i] = convert.round_to_tf32(reinterpret(words[i], f32))

    @property
    def _is_swizzled(self) -> bool:
        return self.swizzled and is_swizzled(self.columns, self.size, self.transposed)

    @property
    def _by_matrices(self) -> bool:
        """`ldmatrix` transposes only 16-bit values, and would split a float64."""
        return self.size == 2 or (self.size != 8 and not self.transposed)

    @property
    def _load_element(self) -> memory.Load:
        return memory.load("shared", self.size, unit=self.size)

    @property
    def _tf32(self) -> bool:
        return self.dtype == dtypes.FLOAT32
