"""A chunk's tiles in shared memory: its tokens, the 16×16 matrices between them, and vectors with a scalar for each."""

import math
from dataclasses import dataclass, fields
from typing import Any, Self

from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.compiler.language import (
    Registers,
    Static,
    architecture,
    device,
    f32,
    i32,
    part,
    registers,
    u32,
    unrolled,
)
from numbakern.compiler.parameters import Tensor4
from numbakern.ptx import memory, mma
from numbakern.ptx.arithmetic import divide, opaque
from numbakern.ptx.warp import LANES, lane, movmatrix, vote_any
from numbakern.scans.linear_attention.access import Block, at_token
from numbakern.scans.linear_attention.layouts import CHUNK, MATRIX_BYTES
from numbakern.scans.linear_attention.recurrence import Recurrence
from numbakern.tiles.accumulator import Accumulator, fragment_column, fragment_row, ldmatrix_a, ldmatrix_b, quad_lane
from numbakern.tiles.elements import Elements, fill
from numbakern.tiles.lanes import group_in_warp
from numbakern.tiles.padded import PaddedTile


@dataclass(frozen=True)
class Square(Accumulator):
    """16×16, with its coordinates in fewer operations. With the general ones, RWKV-7's pass by keys spills."""

    @device
    def row(self, i: int) -> int:
        return i32(fragment_row() + 4 * (i & 2))

    @device
    def column(self, i: int) -> int:
        return i32(fragment_column() + (i & 1) + 2 * (i & 4))

    @device
    def times_columns(self, result: Registers, acc: Registers, column_vector: Registers) -> None:
        """`mul_columns`, into other registers."""
        for i in unrolled(self.count):
            result[i] = acc[i] * column_vector[self.column_slot(i)]


TILE = Square(16, CHUNK)
"""The layout of a warp's 16 rows by a chunk's tokens. A thread has `FRAGMENT` of its values, in 4 columns."""
FRAGMENT = TILE.count
_SHRINK, _GROW = f32(2.0**-24), f32(2.0**24)
"""A state that has outgrown float16 is scaled by these, before and after a product."""

SINGLE, PAIR, QUAD = (Elements(dtypes.FLOAT32, count, "shared") for count in (1, 2, 4))
load_shared, _store_shared = memory.load("shared", 16), memory.store("shared", 16)
_store_word, store_global = memory.store("shared", 4), memory.store("global", 16)
_LINE_BYTES = 128
_ldmatrix, _ldmatrix_trans = mma.ldmatrix(), mma.ldmatrix(transposed=True)
_stmatrix_trans = mma.stmatrix(transposed=True)


@device
def chunk_token() -> int:
    """The token whose scalars this lane has. Each half of the warp has all of a chunk's."""
    return lane() & CHUNK - 1


@device
def own_pair(n: int) -> int:
    """A lane's pair of keys number `n`, where the warp's lanes take one pair each in every 32."""
    return i32(LANES * n + lane())


@device
def pinned(address: int) -> int:
    """The same shared address. Constants added to it end up in the accesses, and not in the lane's own terms."""
    return i32(opaque(address))


# A 16×16 matrix of halves is kept as the lanes' fragments, or, where it is read both ways, as four 8×8 quarters.


@device
def fragment_offset() -> int:
    """Where this lane's 16 bytes lie."""
    return 16 * lane()


@device
def store_fragments(matrix: int, words: Registers) -> None:
    _store_shared(matrix + fragment_offset(), words)


@device
def load_fragments(words: Registers, matrix: int) -> None:
    load_shared(words, matrix + fragment_offset())


@device
def store_quarters(matrix: int, words: Registers) -> None:
    """Store an A operand."""
    for i in unrolled(4):
        _store_word(matrix + 4 * (LANES * i + lane()), part(words, i))


@device
def load_quarters(b: Registers, matrix: int, by_row: bool) -> None:
    """Load it as a B operand whose K runs along each row, or `by_row`."""
    if by_row:
        _ldmatrix_trans(b, matrix + fragment_offset())
    else:  # the two middle quarters change places
        _ldmatrix(b, matrix + 16 * (lane() & 7 | (lane() & 8) << 1 | (lane() & 16) >> 1))


@dataclass(frozen=True)
class TokenTile(Static):
    """A tile with a row for each token of a chunk. One warp moves it, 16 bytes to a lane."""

    dtype: DType
    columns: int

    @property
    def plain(self) -> PaddedTile:
        """The tile as an operand whose K runs along each token's row."""
        return PaddedTile(self.dtype, CHUNK, self.columns)

    @property
    def by_token(self) -> PaddedTile:
        """The tile as an operand whose K runs over the tokens."""
        return PaddedTile(self.dtype, CHUNK, self.columns, transposed=True)

    @property
    def pair(self) -> Elements:
        return Elements(self.dtype, 2, "shared")

    @property
    def vector(self) -> Elements:
        return Elements(self.dtype, 16 // self.dtype.itemsize, "shared")

    @property
    def row_vectors(self) -> int:
        return self.columns * self.dtype.itemsize // 16

    @device
    def address(self, tile: int, token: int, column: int) -> int:
        return self.plain.address(tile, token, column)

    @device
    def load(self, tile: int, tensor: Tensor4, block: Block, first: int, head: int, column: int, columns: int) -> None:
        """Start copying from token `first` and from `column` on. Past the segment and past `columns` it gets zeros."""
        if self._regular:
            token, offset = self._vector(0)
            source = opaque(at_token(tensor, block, i32(first + token), head, i32(column + offset)))
            tokens_left = i32(block.length - first - token if i32(column + offset) < columns else 0)
            for i in unrolled(self._rounds):
                down = i32(i * (LANES // self.row_vectors))
                memory.cp_async(self.address(tile, token + down, offset), source, down < tokens_left)
                source += LANES // self.row_vectors * tensor.strides[1]
        else:
            source = at_token(tensor, block, first, head, column)
            for i in unrolled(self._rounds):
                token, offset = self._vector(i)
                valid = (token < block.length - first) & (offset < columns - column)
                memory.cp_async(
                    self.address(tile, token, offset),
                    source + token * tensor.strides[1] + offset * self.plain.size,
                    valid,
                )

    @device
    def prefetch(self, tensor: Tensor4, block: Block, first: int, head: int, column: int, columns: int) -> None:
        """Bring what `load` would copy into L2. Each half of the warp takes one line of every token at a time."""
        token = i32(first + chunk_token())
        for i in unrolled((self.columns * self.plain.size + 2 * _LINE_BYTES - 1) // (2 * _LINE_BYTES)):
            offset = i32((2 * i + group_in_warp(CHUNK)) * (_LINE_BYTES // self.plain.size))
            if (token < block.length) & (offset < min(columns - column, self.columns)):
                memory.prefetch_to_l2(at_token(tensor, block, token, head, i32(column + offset)))

    @device
    def store(self, tile: int, tensor: Tensor4, block: Block, first: int, column: int, columns: int) -> None:
        """The reverse of `load`. Each lane reads just the vectors that it would load."""
        target, words = opaque(at_token(tensor, block, first, block.head, column)), registers(4 * self._rounds, u32)
        tokens, width = i32(block.length - first), i32(columns - column)
        for i in unrolled(self._rounds):
            token, offset = self._vector(i)
            load_shared(part(words, 4 * i), self.address(tile, token, offset))
        for i in unrolled(self._rounds):
            token, offset = self._vector(i)
            if (token < tokens) & (offset < width):
                store_global(target + token * tensor.strides[1] + offset * self.plain.size, part(words, 4 * i))

    @device
    def store_transposed(self, tile: int, column: int, words: Registers) -> None:
        """Write a rounded `TILE`, whose rows become the 16 columns from `column` on."""
        if architecture() >= 90:
            token, offset = ldmatrix_b()
            _stmatrix_trans(self.address(tile, token, column + offset), words)
        else:
            for i in unrolled(4):
                words[i] = movmatrix(words[i])
                offset = column + 8 * (i & 1) + fragment_column()
                _store_word(self.address(tile, fragment_row() + 4 * (i & 2), offset), part(words, i))

    @device
    def _vector(self, i: int) -> tuple[int, int]:
        """The token and the column of the 16 bytes that this lane moves."""
        if self._regular:  # the same sums, but in a form whose constants fold
            token, vector = divide(lane(), self.row_vectors)
            token = i32(token + i * (LANES // self.row_vectors))
        else:
            token, vector = divide(lane() + i * LANES, self.row_vectors)
        return token, i32(vector * (16 // self.plain.size))

    @property
    def _regular(self) -> bool:
        """Whether a lane's vectors are all in one column."""
        return LANES % self.row_vectors == 0

    @property
    def _rounds(self) -> int:
        return CHUNK * self.row_vectors // LANES


@dataclass(frozen=True)
class ChunkMatrix(Static):
    """A matrix such as A, whose row says how much a token takes from each other one. It is kept as B fragments."""

    tile: Accumulator

    @device
    def store(self, matrix: int, acc: Registers) -> None:
        words = self.tile.operand()
        self.tile.to_operand(words, acc)
        words[1], words[2] = words[2], words[1]
        store_fragments(matrix, words)

    @device
    def mma(self, acc: Registers, a: Registers, matrix: int) -> None:
        """`acc += a @ matrix.T`, where `a` is rows of the state by tokens."""
        words = self.tile.operand()
        load_fragments(words, matrix)
        self.tile.mma_fragments(acc, a, words)

    @device
    def store_split(self, matrix: int, acc: Registers) -> None:
        """Store two matrices: the rounded values, and what rounding took from them."""
        words, low = self.tile.operand(), self.tile.registers()
        self.tile.to_operand(words, acc)
        self.tile.from_operand(low, words)
        for i in unrolled(FRAGMENT):
            low[i] = acc[i] - low[i]
        self.store(matrix, acc)
        self.store(matrix + MATRIX_BYTES, low)

    @device
    def mma_split(self, acc: Registers, a: Registers, matrix: int) -> None:
        self.mma(acc, a, matrix + MATRIX_BYTES)
        self.mma(acc, a, matrix)


@dataclass(frozen=True)
class WarpState(Static):
    """A warp's part of the state: an accumulator as long as the rows of `tile`, by which tokens read and write it."""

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

    @device
    def read(self, acc: Registers, h: Registers, first: int, second: int) -> None:
        """`h @ tile.T` for each reader's tile. A state that outgrows float16 is read again, scaled down."""
        self._read(acc, h, first, second, f32(1))
        if self._float16:
            checksum, again = f32(0), registers(self.readers * FRAGMENT, f32)
            for i in unrolled(self.readers * FRAGMENT):
                checksum += acc[i]
            if vote_any(not math.isfinite(checksum)):
                self._read(again, h, first, second, _SHRINK)
                for i in unrolled(self.readers * FRAGMENT):
                    acc[i] = acc[i] if math.isfinite(acc[i]) else again[i] * _GROW

    @device
    def update(self, h: Registers, x: Registers, tile: int) -> None:
        """`h += x @ tile`, where `x` is a `TILE`."""
        a, b = self.square.operand(), self.square.operand()
        self.square.to_operand(a, x)
        token, column = ldmatrix_a()
        corner = pinned(self.tile.address(tile, token, column))
        for n in unrolled(self.squares):
            _ldmatrix_trans(b, self.tile.address(corner, 0, 16 * n))
            self.square.mma_fragments(part(h, FRAGMENT * n), a, b)

    @device
    def _read(self, acc: Registers, h: Registers, first: int, second: int, factor: float) -> None:
        a, b, scaled = self.square.operand(), self.square.operand(), self.square.registers()
        fill(acc, self.readers * FRAGMENT, f32(0))
        token, column = ldmatrix_b()
        corner = pinned(self.tile.address(first, token, column))
        for n in unrolled(self.squares):
            if self._float16:
                for i in unrolled(FRAGMENT):
                    scaled[i] = h[FRAGMENT * n + i] * factor
                self.square.to_operand(a, scaled)
            else:  # a plain copy, too, would put the state in integer registers
                self.square.to_operand(a, part(h, FRAGMENT * n))
            for reader in unrolled(self.readers):
                _ldmatrix(b, self.tile.address(corner + reader * (second - first), 0, 16 * n))
                self.square.mma_fragments(part(acc, FRAGMENT * reader), a, b)

    @property
    def _float16(self) -> bool:
        return self.tile.dtype == dtypes.FLOAT16


class Smem(Static):
    """The base of a layout as a kernel's constant, which adds the layout's tiles, offsets and strides.

    `smem.k` is the offset of the buffer k in what holds it, and `smem.slot_bytes` the stride from slot to slot.
    """

    traits: Recurrence
    shared: Any

    @classmethod
    def of(cls, layout: Any) -> Self:
        given: dict[str, Any] = {field.name: getattr(layout, field.name) for field in fields(layout)}
        return cls(**given | {"traits": Recurrence.of(layout.traits)})

    def __getattr__(self, name: str) -> int:
        buffer = self.shared.buffers.get(name.removesuffix("_bytes"))
        if buffer is None:
            raise AttributeError(f"the layout has no buffer {name}")
        return buffer.stride if name.endswith("_bytes") else buffer.offset

    @property
    def key_tile(self) -> TokenTile:
        return TokenTile(self.traits.dtype, self.block_k)

    @property
    def value_tile(self) -> TokenTile:
        return TokenTile(self.traits.dtype, self.block_v)

    @property
    def decay_tile(self) -> TokenTile:
        return TokenTile(self.traits.type_of("log_decay"), self.block_k)

    @property
    def angle_tile(self) -> TokenTile:
        return TokenTile(self.traits.type_of("angles"), self.pairs)


@device
def token_slot(token: int) -> int:
    """Where a vector of tokens keeps each, so that one load gives a lane its column vector of a `TILE`."""
    return i32(2 * (token & 6) + (token >> 3) * 2 + (token & 1))


@device
def store_token_vector(address: int, value: float) -> None:
    """Lane `t` writes token `t`'s value."""
    token = lane()
    if token < CHUNK:
        SINGLE.write(address + 4 * token_slot(token), value)


@device
def load_token_vector(column_vector: Registers, address: int) -> None:
    QUAD.load(column_vector, address + 16 * quad_lane())
