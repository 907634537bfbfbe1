"""A warp's 16 rows or columns of h or dh in the chunked backward kernels, and their checkpoints."""

import math
from dataclasses import dataclass

from numbakern.base import dtypes
from numbakern.compiler.language import Registers, Static, at, device, f32, i32, part, registers, u32, unrolled
from numbakern.compiler.parameters import Tensor4
from numbakern.ptx import mma
from numbakern.ptx.arithmetic import opaque
from numbakern.ptx.warp import lane, movmatrix, vote_any
from numbakern.scans.linear_attention.chunk_tiles import FRAGMENT, GROW, SHRINK, TILE, TokenTile
from numbakern.scans.linear_attention.layouts import MATRIX_BYTES, checkpoint_planes
from numbakern.tiles.accumulator import Accumulator, ldmatrix_a, ldmatrix_b
from numbakern.tiles.elements import Elements, fill

_PLANE = Elements(dtypes.BFLOAT16, FRAGMENT)
ldmatrix, ldmatrix_trans = mma.ldmatrix(), mma.ldmatrix(transposed=True)


@device
def pinned(address: int) -> int:
    """The same shared address. Constants added to it end up in the accesses, and not in the lane's own terms."""
    return i32(opaque(address))


@device
def transpose(words: Registers) -> None:
    """Transpose a warp's 16×16 matrix of halves."""
    words[0], words[3] = movmatrix(words[0]), movmatrix(words[3])
    words[1], words[2] = movmatrix(words[2]), movmatrix(words[1])


@dataclass(frozen=True)
class WarpState(Static):
    """An accumulator as long as the rows of `tile`, through which the tokens read and write it."""

    tile: TokenTile
    readers: int
    """How many tiles read it at once: 1 or 2."""

    @property
    def H(self) -> Accumulator:
        return Accumulator(16, self.tile.columns, self.tile.dtype)

    @property
    def square(self) -> Accumulator:
        """One of its 16×16 `squares`, or its product with a chunk's tokens."""
        return Accumulator(16, 16, self.tile.dtype)

    @property
    def squares(self) -> int:
        return self.tile.columns // 16

    @property
    def planes(self) -> int:
        return checkpoint_planes(self.tile.dtype)

    @property
    def checkpoint_words(self) -> int:
        return 4 * self.planes * self.squares

    @device
    def read(self, acc: Registers, h: Registers, first: int, second: int) -> None:
        """`h @ tile.T` for each reader's tile. A state that outgrows float16 is read again, scaled down."""
        self._read(acc, h, first, second, f32(1))
        if self.planes > 1:
            checksum, again = f32(0), registers(self.readers * FRAGMENT, f32)
            for i in unrolled(self.readers * FRAGMENT):
                checksum += acc[i]
            if vote_any(not math.isfinite(checksum)):
                self._read(again, h, first, second, SHRINK)
                for i in unrolled(self.readers * FRAGMENT):
                    acc[i] = acc[i] if math.isfinite(acc[i]) else again[i] * GROW

    @device
    def update(self, h: Registers, x: Registers, tile: int) -> None:
        """`h += x @ tile`, where `x` is a `TILE`."""
        a, b = self.square.operand(), self.square.operand()
        self.square.to_operand(a, x)
        token, column = ldmatrix_a()
        corner = pinned(self.tile.address(tile, token, column))
        for n in unrolled(self.squares):
            ldmatrix_trans(b, self.tile.address(corner, 0, 16 * n))
            self.square.mma_fragments(part(h, FRAGMENT * n), a, b)

    @device
    def decay(self, h: Registers, upper: float, lower: float) -> None:
        """Multiply by a factor for each of the thread's two rows."""
        for i in unrolled(self.H.count):
            h[i] *= lower if i & 2 else upper

    @device
    def save(self, h: Registers, checkpoints: Tensor4, index: int, head: int, row: int, dim_k: int) -> None:
        """Write 16 rows, so that `fetch` finds 16 columns. A square is kept as the lanes' fragments."""
        address = opaque(at(checkpoints, index, head, 0, 0) + (row >> 4) * self.planes * MATRIX_BYTES) + 16 * lane()
        low, high, words = TILE.registers(), TILE.registers(), registers(4, u32)
        for n in unrolled(self.squares):
            square = part(h, FRAGMENT * n)
            for plane in unrolled(self.planes):
                _PLANE.pack(words, low if plane else square)
                _PLANE.unpack(high, words)
                for i in unrolled(FRAGMENT):
                    low[i] = square[i] - high[i]
                transpose(words)
                if 16 * n < dim_k:
                    _PLANE.put(address + n * checkpoints.strides[2] + plane * MATRIX_BYTES, words)

    @device
    def fetch(self, words: Registers, checkpoints: Tensor4, index: int, head: int, key: int, dim_v: int) -> None:
        """Start the loads for `restore`."""
        address = opaque(at(checkpoints, index, head, key >> 4, 0)) + 16 * lane()
        fill(words, self.checkpoint_words, 0)
        for i in unrolled(self.planes * self.squares):
            if 16 * (i // self.planes) < dim_v:
                _PLANE.fetch(part(words, 4 * i), address + i * MATRIX_BYTES)

    @device
    def restore(self, h: Registers, words: Registers) -> None:
        low = TILE.registers()
        for n in unrolled(self.squares):
            _PLANE.unpack(part(h, FRAGMENT * n), part(words, 4 * self.planes * n))
            if self.planes > 1:
                _PLANE.unpack(low, part(words, 8 * n + 4))
                for i in unrolled(FRAGMENT):
                    h[FRAGMENT * n + i] += low[i]
            else:  # a state that starts as bits would stay in integer registers, to be moved in each iteration
                for i in unrolled(FRAGMENT):
                    h[FRAGMENT * n + i] += f32(0)

    @device
    def _read(self, acc: Registers, h: Registers, first: int, second: int, factor: float) -> None:
        a, b, scaled = self.square.operand(), self.square.operand(), self.square.registers()
        fill(acc, self.readers * FRAGMENT, f32(0))
        token, column = ldmatrix_b()
        corner = pinned(self.tile.address(first, token, column))
        for n in unrolled(self.squares):
            if self.planes > 1:
                for i in unrolled(FRAGMENT):
                    scaled[i] = h[FRAGMENT * n + i] * factor
                self.square.to_operand(a, scaled)
            else:  # a plain copy, too, would put the state in integer registers
                self.square.to_operand(a, part(h, FRAGMENT * n))
            for reader in unrolled(self.readers):
                ldmatrix(b, self.tile.address(corner + reader * (second - first), 0, 16 * n))
                self.square.mma_fragments(part(acc, FRAGMENT * reader), a, b)
