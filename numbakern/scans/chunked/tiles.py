"""A chunk in shared memory: its tiles of tokens, and the 16×16 matrices between its tokens."""

from collections.abc import Callable
from dataclasses import dataclass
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
    shared_memory,
    u32,
    unrolled,
)
from numbakern.ptx import memory, mma
from numbakern.ptx.arithmetic import divide, opaque
from numbakern.ptx.warp import LANES, lane, movmatrix
from numbakern.scans.chunked.layout import CHUNK, MATRIX_BYTES, Layout
from numbakern.scans.recurrent.access import Place, at_token
from numbakern.scans.recurrent.parameters import Tensor
from numbakern.scans.recurrent.recurrence import Recurrence
from numbakern.tiles.elements import Elements
from numbakern.tiles.padded import PaddedTile

FRAGMENT = 8
"""A lane's values of a 16×16 matrix, which are two accumulators side by side."""

SINGLE, PAIR, QUAD = (Elements(dtypes.FLOAT32, count, "shared") for count in (1, 2, 4))
_load_shared, _store_shared = memory.load("shared", 16), memory.store("shared", 16)
_store_word, _store_global = memory.store("shared", 4), memory.store("global", 16)
_store_transposed = mma.stmatrix(transposed=True)


@device
def row_of(i: int) -> int:
    """Of value `i` of a lane's fragment."""
    return i32((lane() >> 2) + 4 * (i & 2))


@device
def column_of(i: int) -> int:
    return i32(2 * (lane() & 3) + (i & 1) + 2 * (i & 4))


@device
def column_index(i: int) -> int:
    """Which of the lane's four columns value `i` is in."""
    return (i >> 2) * 2 + (i & 1)


@dataclass(frozen=True)
class TokenTile(Static):
    """A row for each token of a chunk. One warp moves it."""

    dtype: DType
    columns: int

    @property
    def plain(self) -> PaddedTile:
        """As an operand whose K runs along each token's row."""
        return PaddedTile(self.dtype, CHUNK, self.columns)

    @property
    def by_token(self) -> PaddedTile:
        """As an operand whose K runs over the tokens."""
        return PaddedTile(self.dtype, CHUNK, self.columns, transposed=True)

    @property
    def pair(self) -> Elements:
        return Elements(self.dtype, 2, "shared")

    @device
    def address(self, tile: int, token: int, column: int) -> int:
        return self.plain.address(tile, token, column)

    @device
    def load(self, tile: int, tensor: Tensor, place: Place, first: int, head: int, column: int, columns: int) -> None:
        """Start copying from token `first` and from `column` on. Past the segment and past `columns` it gets zeros."""
        if self._regular:
            token, own = self._piece(0)
            source = opaque(at_token(tensor, place, i32(first + token), head, i32(column + own)))
            left = i32(place.length - first - token if i32(column + own) < columns else 0)
            for turn in unrolled(self._turns):
                down = i32(turn * (LANES // self._across))
                memory.cp_async(self.address(tile, token + down, own), source, down < left)
                source += LANES // self._across * tensor.second
        else:
            source = at_token(tensor, place, first, head, column)
            for turn in unrolled(self._turns):
                token, own = self._piece(turn)
                valid = (token < place.length - first) & (own < columns - column)
                memory.cp_async(
                    self.address(tile, token, own), source + token * tensor.second + own * self.plain.size, valid
                )

    @device
    def store(self, tile: int, tensor: Tensor, place: Place, first: int, column: int, columns: int) -> None:
        """The reverse of `load`. Each lane reads just the pieces that it would load."""
        target, words = opaque(at_token(tensor, place, first, place.head, column)), registers(4 * self._turns, u32)
        tokens, width = i32(place.length - first), i32(columns - column)
        for turn in unrolled(self._turns):
            token, own = self._piece(turn)
            _load_shared(part(words, 4 * turn), self.address(tile, token, own))
        for turn in unrolled(self._turns):
            token, own = self._piece(turn)
            if (token < tokens) & (own < width):
                _store_global(target + token * tensor.second + own * self.plain.size, part(words, 4 * turn))

    @device
    def put_transposed(self, tile: int, column: int, words: Registers) -> None:
        """Write a fragment of 16 columns by the tokens."""
        if architecture() >= 90:
            _store_transposed(self.address(tile, (lane() & 7) + (lane() >> 4) * 8, column + (lane() & 8)), words)
        else:
            for i in unrolled(4):
                words[i] = movmatrix(words[i])
                own = column + 8 * (i & 1) + 2 * (lane() & 3)
                _store_word(self.address(tile, (lane() >> 2) + 4 * (i & 2), own), part(words, i))

    @device
    def _piece(self, turn: int) -> tuple[int, int]:
        """The token and the column of the 16 bytes that this lane moves."""
        if self._regular:  # the same sums, but in a form whose constants fold
            token, piece = divide(lane(), self._across)
            token = i32(token + turn * (LANES // self._across))
        else:
            token, piece = divide(lane() + turn * LANES, self._across)
        return token, i32(piece * (16 // self.plain.size))

    @property
    def _regular(self) -> bool:
        """Whether a lane's pieces are all in one column."""
        return LANES % self._across == 0

    @property
    def _across(self) -> int:
        return self.columns * self.dtype.itemsize // 16

    @property
    def _turns(self) -> int:
        return CHUNK * self._across // LANES


@dataclass(frozen=True)
class Mixing(Static):
    """How much each token of a chunk, a row, takes from each other one. It is kept as the lanes' B fragments."""

    dtype: DType

    @device
    def put(self, matrix: int, values: Registers) -> None:
        words = registers(4, u32)
        self._fragment.pack(words, values)
        words[1], words[2] = words[2], words[1]
        _store_shared(matrix + 16 * lane(), words)

    @device
    def apply(self, total: Registers, matrix: int, vectors: Registers) -> None:
        """Add the mixture of `vectors`, an A fragment of rows of the state by tokens."""
        words = registers(4, u32)
        _load_shared(words, matrix + 16 * lane())
        self._multiply(total, vectors, words)
        self._multiply(part(total, 4), vectors, part(words, 2))

    @device
    def put_split(self, matrix: int, values: Registers) -> None:
        """As two matrices: the rounded values, and what rounding took from them."""
        words, rest = registers(4, u32), registers(FRAGMENT, f32)
        self._fragment.pack(words, values)
        self._fragment.unpack(rest, words)
        for i in unrolled(FRAGMENT):
            rest[i] = values[i] - rest[i]
        self.put(matrix, values)
        self.put(matrix + MATRIX_BYTES, rest)

    @device
    def apply_split(self, total: Registers, matrix: int, vectors: Registers) -> None:
        self.apply(total, matrix + MATRIX_BYTES, vectors)
        self.apply(total, matrix, vectors)

    @property
    def _fragment(self) -> Elements:
        return Elements(self.dtype, FRAGMENT)

    @property
    def _multiply(self) -> Callable[..., None]:
        return mma.mma_sync(self.dtype)


@dataclass(frozen=True)
class Chunk(Static):
    """The parts of a `Layout`. Those that its form lacks must not be used."""

    form: Recurrence
    keys: int
    pairs: int
    chunks: int
    stages: int
    sums_pitch: int
    slot_bytes: int
    workspace_bytes: int
    key_tile: TokenTile
    value_tile: TokenTile
    decay_tile: TokenTile
    angle_tile: TokenTile
    q: int
    """This and the rest are offsets: in a slot, and from `solver` on in a workspace."""
    k: int
    a: int
    b: int
    v: int
    z: int
    log_decay: int
    angles: int
    qk: int
    qb: int
    ak: int
    inverse: int
    """It is split in two. Where keys repeat, its entries are equal along each diagonal, and their errors add up."""
    decays: int
    """From the chunk's start to each token, in `spread`'s order; or of each key over the whole chunk."""
    weights: int
    """With which each token is in the state at the chunk's end, in `spread`'s order."""
    solver: int
    sums: int
    turned: int

    @classmethod
    def of(cls, layout: Layout) -> Self:
        form, slot, workspace = layout.form, layout.slot, layout.workspace
        tiles = {
            "key_tile": TokenTile(form.dtype, layout.keys),
            "value_tile": TokenTile(form.dtype, layout.rows),
            "decay_tile": TokenTile(form.type_of("log_decay"), layout.keys),
            "angle_tile": TokenTile(form.type_of("angles"), layout.pairs),
        }
        sizes = {name: getattr(layout, name) for name in ("keys", "pairs", "chunks", "stages", "sums_pitch")}
        parts: dict[str, Any] = {**slot, **workspace, **tiles, **sizes}
        del parts["end"]
        return cls(Recurrence.of(form), slot_bytes=slot["end"], workspace_bytes=workspace["end"], **parts)

    @property
    def mixing(self) -> Mixing:
        return Mixing(self.form.dtype)

    @property
    def narrow(self) -> bool:
        """Whether the operands have less range than float32."""
        return self.form.dtype == dtypes.FLOAT16

    @property
    def fragment(self) -> Elements:
        return Elements(self.form.dtype, FRAGMENT)

    @property
    def multiply(self) -> Callable[..., None]:
        return mma.mma_sync(self.form.dtype)

    @device
    def slot(self, turn: int, chunk: int) -> int:
        return i32(shared_memory() + (divide(turn, self.stages)[1] * self.chunks + chunk) * self.slot_bytes)

    @device
    def workspace(self, chunk: int) -> int:
        return i32(shared_memory() + self.stages * self.chunks * self.slot_bytes + chunk * self.workspace_bytes)


@device
def spread_index(token: int) -> int:
    """Where a vector of tokens keeps each, so that `gather` gives each lane those of its four columns."""
    return i32(2 * (token & 6) + (token >> 3) * 2 + (token & 1))


@device
def spread(address: int, value: float) -> None:
    """Lane `t` writes token `t`'s value."""
    token = lane()
    if token < CHUNK:
        SINGLE.write(address + 4 * spread_index(token), value)


@device
def gather(values: Registers, address: int) -> None:
    QUAD.load(values, address + 16 * (lane() & 3))
