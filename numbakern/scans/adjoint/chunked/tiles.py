"""A span in shared memory, as the pass by keys sees it. Its fragments are a warp's 16 keys by a chunk's tokens."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from numbakern.compiler.language import (
    Registers,
    Static,
    device,
    f32,
    i32,
    part,
    registers,
    u32,
    unrolled,
)
from numbakern.ptx import memory, mma
from numbakern.ptx.warp import LANES, lane, syncwarp
from numbakern.scans.adjoint.chunked.cursors import Copier, Cursor
from numbakern.scans.adjoint.chunked.layout import VECTOR_BYTES, WARP_KEYS, SpanLayout
from numbakern.scans.adjoint.chunked.rotation import Rotation
from numbakern.scans.adjoint.chunked.strips import Strip, settled_shared
from numbakern.scans.chunked.layout import CHUNK, MATRIX_BYTES
from numbakern.scans.chunked.tiles import FRAGMENT, SINGLE, TokenTile, column_of, row_of, spread_index
from numbakern.scans.recurrent.access import Place
from numbakern.scans.recurrent.parameters import Tokens
from numbakern.scans.recurrent.recurrence import Recurrence
from numbakern.tiles.elements import Elements, fill

_store_word, _load_plain, _load_transposed = (
    memory.store("shared", 4),
    mma.ldmatrix(),
    mma.ldmatrix(transposed=True),
)


class Spot(NamedTuple):
    """Where a warp is working."""

    shared: int
    """The address of the block's memory, as `own` is that of the warp's."""
    stage: int
    own: int
    chunk: int
    """Of the span."""
    first: int
    """The chunk's first token, in the segment."""
    column: int
    """The warp's first key in the tiles, and `key` in the arrays."""
    key: int
    keys: int


class Targets(NamedTuple):
    """Of the gradients of a warp's keys."""

    q: Cursor
    k: Cursor
    a: Cursor
    b: Cursor
    log_decay: Cursor


@dataclass(frozen=True)
class _Outgoing(TokenTile):
    """A warp's keys. In place of padding, the halves of a row change places in every other four rows."""

    @device
    def address(self, tile: int, token: int, column: int) -> int:
        return i32(tile + 2 * (WARP_KEYS * token + (column ^ (token & 4) << 1)))


@dataclass(frozen=True)
class Span(Static):
    """The parts of a `SpanLayout`. Those that its form lacks must not be used."""

    form: Recurrence
    warps: int
    crews: int
    chunks: int
    stages: int
    staged_decay: bool
    pairs: int
    stage_bytes: int
    table_bytes: int
    own_bytes: int
    turning_bytes: int
    key_tile: TokenTile
    value_tile: TokenTile
    decay_tile: TokenTile
    q: int
    """From here on they are offsets: in a stage, from `matrices` in a table, and from `outgoing` in a warp's own."""
    k: int
    a: int
    b: int
    log_decay: int
    v: int
    """What a token writes with its k: under the delta rule, its correction."""
    dy: int
    u: int
    du: int
    tables: int
    matrices: int
    """For dy and then du, their products with each earlier token's v and then u."""
    diagonals: int
    """The products of dy with its own token's."""
    since: int
    """The decay from the chunk's start to each token, and `until` from there to its end."""
    until: int
    written: int
    """With which a token is in the state at the chunk's end."""
    weight: int
    lasting: int
    outgoing: int
    kept: int
    """Fragments that the forward sweep leaves for the backward one."""
    sums: int
    anchor: int
    dq: int
    """This and the rest are offsets in a chunk's `turning`. The gradients are those of the rotated keys."""
    dk: int
    angles: int
    steps: int
    phases: int
    twists: int

    @classmethod
    def of(cls, layout: SpanLayout) -> Self:
        form, stage, table, own = layout.form, layout.stage, layout.table, layout.own
        parts: dict[str, Any] = {**stage, **table, **own, **layout.turning}
        del parts["end"]
        keys, values = (TokenTile(form.dtype, columns) for columns in (layout.keys, layout.values))
        counts = layout.warps, layout.crews, layout.chunks, layout.stages, layout.staged_decay, layout.pairs
        sizes = stage["end"], table["end"], own["end"], layout.turning["end"]
        decays = TokenTile(form.type_of("log_decay"), layout.keys)
        return cls(Recurrence.of(form), *counts, *sizes, keys, values, decays, **parts)

    @property
    def readers(self) -> int:
        """Vectors of values that read the state: dy, and du."""
        return 1 + self.form.corrects

    @property
    def writers(self) -> int:
        """Those that write it: v, and u."""
        return 1 + self.form.rwkv

    @property
    def state(self) -> Strip:
        return Strip(self.value_tile, self.readers)

    @property
    def dstate(self) -> Strip:
        return Strip(self.value_tile, self.writers)

    @property
    def fragment(self) -> Elements:
        return Elements(self.form.dtype, FRAGMENT, "shared")

    @property
    def decays_like_keys(self) -> bool:
        return self.decay_tile == self.key_tile

    @property
    def decay_entry(self) -> Elements:
        return Elements(self.decay_tile.dtype)

    @property
    def rotation(self) -> Rotation:
        return Rotation(self.key_tile, TokenTile(self.form.type_of("angles"), self.pairs), queries=True)

    @property
    def turned_tile(self) -> TokenTile:
        return TokenTile(self.form.dtype, 2 * self.pairs)

    @device
    def stage(self, shared: int, index: int) -> int:
        return i32(shared + (index & self.stages - 1) * self.stage_bytes)

    @device
    def own(self, shared: int, warp: int) -> int:
        return i32(shared + self.stages * self.stage_bytes + warp * self.own_bytes)

    @device
    def turning(self, shared: int, chunk: int) -> int:
        return i32(self.own(shared, self.warps) + chunk * self.turning_bytes)

    @device
    def state_twists(self, shared: int) -> int:
        return self.turning(shared, self.chunks)

    @device
    def table(self, stage: int, chunk: int) -> int:
        return i32(stage + self.tables + chunk * self.table_bytes)

    @device
    def values(self, spot: Spot, tile: int) -> int:
        """The address of the chunk's rows of a tile of values."""
        return self.value_tile.address(spot.stage + tile, CHUNK * spot.chunk, 0)

    @device
    def keys(self, spot: Spot, tile: int) -> int:
        return self.key_tile.address(spot.stage + tile, CHUNK * spot.chunk, 0)

    @device
    def targets(self, found: Tokens, place: Place, key: int, keys: int) -> Targets:
        return Targets(
            self._outgoing.cursor(found.q, place, place.head, key, keys),
            self._outgoing.cursor(found.k, place, place.head, key, keys),
            self._outgoing.cursor(found.a, place, place.head, key, keys),
            self._outgoing.cursor(found.b, place, place.head, key, keys),
            self._outgoing.cursor(found.log_decay, place, place.head, key, keys),
        )

    @device
    def load_keys(self, values: Registers, spot: Spot, tile: int) -> None:
        words = registers(4, u32)
        self.key_tile.by_token.load_a(words, spot.stage + tile, spot.column, spot.chunk)
        self.fragment.unpack(values, words)

    @device
    def store_keys(self, values: Registers, spot: Spot, target: Cursor) -> None:
        self._send(values, i32(spot.own + self.outgoing), target, spot.first)

    @device
    def put_gradient(self, values: Registers, spot: Spot, target: Cursor, backward: bool) -> None:
        """Of q, or `backward` of k. Where the keys are rotated, it waits in shared memory to be turned back."""
        if self.pairs:  # noqa: SIM102 (the outer test is folded away)
            if spot.column < 2 * self.pairs:
                words, tile = registers(4, u32), self.dk if backward else self.dq
                self.fragment.pack(words, values)
                self.turned_tile.put_transposed(self.turning(spot.shared, spot.chunk) + tile, spot.column, words)
                return
        crew = self.crews - 1 if backward else 0
        self._send(values, i32(spot.own + self.outgoing + crew * MATRIX_BYTES), target, spot.first)

    @device
    def kept_at(self, spot: Spot, index: int) -> int:
        return i32(spot.own + self.kept + (index * self.chunks + spot.chunk) * MATRIX_BYTES + 16 * lane())

    @device
    def vectors(self, spot: Spot) -> int:
        """Add the offset of a vector in the chunk's table, and `QUAD` finds it at the lane's four tokens."""
        return settled_shared(self.table(spot.stage, spot.chunk) + 16 * (lane() & 3))

    @device
    def load_matrix(self, words: Registers, spot: Spot, index: int, backward: bool) -> None:
        """As a B operand that takes from earlier tokens, or `backward` from later ones."""
        matrix = self.table(spot.stage, spot.chunk) + self.matrices + index * MATRIX_BYTES
        if backward:
            _load_transposed(words, matrix + 16 * lane())
        else:  # the two middle quarters change places
            _load_plain(words, matrix + 16 * (lane() & 7 | (lane() & 8) << 1 | (lane() & 16) >> 1))

    @device
    def prepare_matrices(self, spot: Spot, factors: Registers, scale: float) -> None:
        """One warp does so for a chunk. `factors` is a fragment of the decays between its tokens."""
        count = self.readers * self.writers
        products, table = registers(count * FRAGMENT, f32), self.table(spot.stage, spot.chunk)
        rows, columns, words = registers(8, u32), registers(8, u32), registers(4, u32)
        fill(products, count * FRAGMENT, f32(0))
        for step in unrolled(self.state.blocks):
            for i in unrolled(self.readers):
                self.value_tile.plain.load_a(part(rows, 4 * i), self.values(spot, self.du if i else self.dy), 0, step)
            for j in unrolled(self.writers):
                self.value_tile.plain.load_b(part(columns, 4 * j), self.values(spot, self.u if j else self.v), 0, step)
            for n in unrolled(count):
                reader, writer = part(rows, 4 * (n // self.writers)), part(columns, 4 * (n % self.writers))
                self.state.multiply(part(products, n * FRAGMENT), reader, writer)

        for n in unrolled(count):
            product = part(products, n * FRAGMENT)
            for i in unrolled(FRAGMENT):
                if n < self.writers and row_of(i) == column_of(i):
                    SINGLE.write(table + self.diagonals + n * VECTOR_BYTES + 4 * spread_index(row_of(i)), product[i])
                scaled = product[i] * factors[i] * (scale if n < self.writers else f32(1))
                product[i] = scaled if column_of(i) < row_of(i) else f32(0)
            self.fragment.pack(words, product)
            for i in unrolled(4):  # each quarter is a matrix for `ldmatrix`
                _store_word(table + self.matrices + n * MATRIX_BYTES + 128 * i + 4 * lane(), part(words, i))

    @device
    def _send(self, values: Registers, tile: int, target: Cursor, first: int) -> None:
        """By way of shared memory, so that each lane writes 16 bytes."""
        words = registers(4, u32)
        self.fragment.pack(words, values)
        syncwarp()
        self._outgoing.tile.put_transposed(tile, 0, words)
        syncwarp()
        self._outgoing.store(tile, target, first)

    @property
    def _outgoing(self) -> Copier:
        return Copier(_Outgoing(self.form.dtype, WARP_KEYS), LANES)
