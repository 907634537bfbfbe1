"""An interval of `chunk_bwd_keys` in shared memory: its tiles, tables and sums, and the copies into and out of it.

A `TILE` is a warp's 16 keys by a chunk's tokens.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from numba import cuda

from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.compiler.language import (
    Registers,
    Static,
    device,
    f32,
    i32,
    i64,
    part,
    registers,
    u32,
    unrolled,
)
from numbakern.compiler.parameters import Tensor4
from numbakern.ptx import memory
from numbakern.ptx.arithmetic import opaque
from numbakern.ptx.warp import LANES, lane, shfl_idx, shfl_xor, syncwarp
from numbakern.scans.linear_attention.access import (
    Block,
    Run,
    at_token,
    flag_head,
)
from numbakern.scans.linear_attention.chunk_bwd_tiles import (
    CheckpointedState,
    Rotation,
)
from numbakern.scans.linear_attention.chunk_tiles import (
    FRAGMENT,
    SINGLE,
    TILE,
    Smem,
    Square,
    TokenTile,
    fragment_offset,
    load_quarters,
    load_shared,
    pinned,
    store_global,
    store_quarters,
    token_slot,
)
from numbakern.scans.linear_attention.layouts import (
    CHUNK,
    LANE_PAIRS,
    MATRIX_BYTES,
    TOKEN_VECTOR_BYTES,
    WARP_KEYS,
    KeysLayout,
)
from numbakern.scans.linear_attention.problem import SUMS, Scratch, Sizes, Tokens
from numbakern.scans.linear_attention.recurrence import Recurrence
from numbakern.tiles.accumulator import quad_lane
from numbakern.tiles.elements import Elements, fill
from numbakern.tiles.lanes import group_in_warp, lane_in_group


class WarpCoord(NamedTuple):
    """A warp's coordinates."""

    shared: int
    """This and the next two are addresses: of the block's memory, of the stage, and of the warp's workspace."""
    stage: int
    workspace: int
    chunk: int
    """The chunk's number in its interval."""
    first: int
    """The chunk's first token in the segment."""
    column: int
    """The warp's first key in the tiles, as `key` is in the arrays."""
    key: int
    dim_k: int


class Cursor(NamedTuple):
    """A thread's way through an array of tokens, worked out once so that each copy takes few instructions."""

    address: int
    """The address of the thread's token and column in the segment's first chunk."""
    stride: int
    tokens: int
    """The tokens from the thread's to the segment's end, or none if the array lacks its column."""


@device
def cursor_at(tensor: Tensor4, block: Block, token: int, head: int, column: int, columns: int) -> Cursor:
    tokens = i32(block.length - token if column < columns else 0)
    return Cursor(opaque(at_token(tensor, block, token, head, column)), tensor.strides[1], tokens)


@device
def seek(cursor: Cursor, tokens: int) -> tuple[int, bool]:
    """The address that many tokens on, and whether it exists."""
    return cursor.address + i64(u32(tokens)) * cursor.stride, i32(tokens) < cursor.tokens


@dataclass(frozen=True)
class Copier(Static):
    """`threads` move a chunk's `tile` together, 16 bytes at a time. They cover a whole number of its rows."""

    tile: TokenTile
    threads: int

    @device
    def cursor(self, tensor: Tensor4, block: Block, head: int, column: int, columns: int) -> Cursor:
        """The cursor for tiles that start at `column`, of an array with `columns`."""
        token, offset = self._vector()
        return cursor_at(tensor, block, token, head, i32(column + offset), columns)

    @device
    def load(self, tile: int, cursor: Cursor, first: int) -> None:
        """Start copying from token `first` on. What does not exist is zeros."""
        token, offset = self._vector()
        for i in unrolled((CHUNK + self._rows - 1) // self._rows):
            if self._rows <= CHUNK or token < CHUNK:
                source, valid = seek(cursor, first + i * self._rows)
                memory.cp_async(self.tile.address(tile, token + i * self._rows, offset), source, valid)

    @device
    def store(self, tile: int, cursor: Cursor, first: int) -> None:
        (token, offset), words = self._vector(), registers(4, u32)
        for i in unrolled(CHUNK // self._rows):
            load_shared(words, self.tile.address(tile, token + i * self._rows, offset))
            target, valid = seek(cursor, first + i * self._rows)
            if valid:
                store_global(target, words)

    @device
    def _vector(self) -> tuple[int, int]:
        """The thread's first token, and its column."""
        thread, vectors = u32(cuda.threadIdx.x & self.threads - 1), self.tile.row_vectors
        return i32(thread // u32(vectors)), i32((thread & vectors - 1) * (16 // self.tile.plain.size))

    @property
    def _rows(self) -> int:
        return self.threads // self.tile.row_vectors


class Targets(NamedTuple):
    """The cursors in the gradients of a warp's keys."""

    q: Cursor
    k: Cursor
    a: Cursor
    b: Cursor
    log_decay: Cursor


@dataclass(frozen=True)
class _Outgoing(TokenTile):
    """A warp's keys, swizzled: in place of padding, the halves of a row change places in every other four rows."""

    @device
    def address(self, tile: int, token: int, column: int) -> int:
        return i32(tile + 2 * (WARP_KEYS * token + (column ^ (token & 4) << 1)))


@dataclass(frozen=True)
class KeysStore(Static):
    """How a warp writes a `TILE` of a gradient: through shared memory if `staged`, or else from its registers."""

    dtype: DType
    staged: bool

    @device
    def cursor(self, tensor: Tensor4, block: Block, key: int, keys: int) -> Cursor:
        if self.staged:
            return self._copier.cursor(tensor, block, block.head, key, keys)
        return cursor_at(tensor, block, TILE.column(0), block.head, i32(key + TILE.row(0)), keys)

    @device
    def store(self, values: Registers, tile: int, coord: WarpCoord, target: Cursor) -> None:
        if self.staged:  # so that each lane writes 16 bytes
            words = registers(4, u32)
            self._square.to_operand(words, values)
            syncwarp()
            self._copier.tile.store_transposed(tile, 0, words)
            syncwarp()
            self._copier.store(tile, target, coord.first)
        else:
            for i in unrolled(FRAGMENT):
                address, valid = seek(target, coord.first + TILE.column_offset(TILE.column_slot(i)))
                if valid & (TILE.row(i) < coord.dim_k - coord.key):
                    self._entry.write(address + 8 * TILE.row_slot(i) * self._entry.size, values[i])

    @property
    def _copier(self) -> Copier:
        return Copier(_Outgoing(self.dtype, WARP_KEYS), LANES)

    @property
    def _square(self) -> Square:
        return Square(WARP_KEYS, CHUNK, self.dtype)

    @property
    def _entry(self) -> Elements:
        return Elements(self.dtype)


@dataclass(frozen=True)
class KeysSmem(KeysLayout, Smem):
    """A `KeysLayout` in a kernel. It also has the offsets of the buffers in a chunk's table."""

    traits: Recurrence

    def __getattr__(self, name: str) -> int:
        table = self.table_layout
        return table[name].start if name in table.buffers else super().__getattr__(name)

    @property
    def table_bytes(self) -> int:
        return self.table_layout.nbytes

    @property
    def readers(self) -> int:
        """The vectors of values that read the state: do, and du."""
        return 1 + self.traits.dplr

    @property
    def writers(self) -> int:
        """The vectors of values that write it: v, and u."""
        return 1 + self.traits.rwkv

    @property
    def h(self) -> CheckpointedState:
        return CheckpointedState(self.value_tile, self.readers)

    @property
    def dh(self) -> CheckpointedState:
        return CheckpointedState(self.value_tile, self.writers)

    @property
    def K(self) -> Square:
        """`TILE`, with the operands' dtype."""
        return Square(WARP_KEYS, CHUNK, self.traits.dtype)

    @property
    def kept_tile(self) -> Elements:
        return Elements(self.traits.dtype, FRAGMENT, "shared")

    @property
    def rotated_tile(self) -> TokenTile:
        return TokenTile(self.traits.dtype, 2 * self.pairs)

    @property
    def decays_like_keys(self) -> bool:
        return self.decay_tile == self.key_tile

    @property
    def keys_store(self) -> KeysStore:
        """For dq and dk, da and db. Those that a group of heads adds up from float16 are float32."""
        dtype = self.traits.gradient_type("q") if self.traits.float16 else self.traits.dtype
        return KeysStore(dtype, dtype == self.traits.dtype)

    @property
    def decay_store(self) -> KeysStore:
        return KeysStore(
            self.traits.type_of("log_decay") if self.traits.per_key_decay else self.traits.dtype, self.staged_decay
        )

    @property
    def lane_dkeys(self) -> Elements:
        """What a lane writes of a token's dq or dk once it is rotated back, as `lane_dangles` is of the angles'."""
        return Elements(self.keys_store.dtype, 2 * LANE_PAIRS)

    @property
    def lane_dangles(self) -> Run:
        return Run(self.traits.gradient_type("angles"), LANE_PAIRS, vector=True)

    @property
    def rotation(self) -> Rotation:
        return Rotation(self.key_tile, self.angle_tile, queries=True)

    # Addresses. The kernel keeps that of the block's memory, `shared`, in a register.

    @device
    def stage(self, shared: int, index: int) -> int:
        return i32(shared + (index & self.stages - 1) * self.stage_bytes)

    @device
    def workspace(self, shared: int, warp: int) -> int:
        return i32(shared + self.stages * self.stage_bytes + warp * self.workspace_bytes)

    @device
    def rotation_of(self, shared: int, chunk: int) -> int:
        return i32(self.workspace(shared, self.warps) + chunk * self.rotation_bytes)

    @device
    def state_dphase(self, shared: int) -> int:
        return self.rotation_of(shared, self.chunks)

    @device
    def table(self, stage: int, chunk: int) -> int:
        return i32(stage + self.tables + chunk * self.table_bytes)

    @device
    def values(self, coord: WarpCoord, tile: int) -> int:
        """The address of the chunk's rows of a tile of values."""
        return self.value_tile.address(coord.stage + tile, CHUNK * coord.chunk, 0)

    @device
    def keys(self, coord: WarpCoord, tile: int) -> int:
        return self.key_tile.address(coord.stage + tile, CHUNK * coord.chunk, 0)

    @device
    def targets(self, grads: Tokens, block: Block, key: int, keys: int) -> Targets:
        return Targets(
            self.keys_store.cursor(grads.q, block, key, keys),
            self.keys_store.cursor(grads.k, block, key, keys),
            self.keys_store.cursor(grads.a, block, key, keys),
            self.keys_store.cursor(grads.b, block, key, keys),
            self.decay_store.cursor(grads.log_decay, block, key, keys),
        )

    @device
    def kept_at(self, coord: WarpCoord, index: int) -> int:
        return i32(coord.workspace + self.kept + (index * self.chunks + coord.chunk) * MATRIX_BYTES + fragment_offset())

    @device
    def token_vectors(self, coord: WarpCoord) -> int:
        """Add the offset of a vector in the chunk's table, and `QUAD` finds it at the lane's four tokens."""
        return pinned(self.table(coord.stage, coord.chunk) + 16 * quad_lane())

    @device
    def load_keys(self, values: Registers, coord: WarpCoord, tile: int) -> None:
        words = registers(4, u32)
        self.key_tile.by_token.load_a(words, coord.stage + tile, coord.column, coord.chunk)
        self.K.from_operand(values, words)

    @device
    def store_gradient(self, values: Registers, coord: WarpCoord, target: Cursor, backward: bool) -> None:
        """Store dq or da, or `backward` dk or db. That of rotated keys waits in shared memory to be rotated back."""
        if self.pairs:  # noqa: SIM102 (the outer test is folded away)
            if coord.column < 2 * self.pairs:
                words, tile = registers(4, u32), self.dk if backward else self.dq
                self.K.to_operand(words, values)
                self.rotated_tile.store_transposed(
                    self.rotation_of(coord.shared, coord.chunk) + tile, coord.column, words
                )
                return
        role = self.roles - 1 if backward else 0
        self.keys_store.store(values, i32(coord.workspace + self.outgoing + role * MATRIX_BYTES), coord, target)

    @device
    def load_dA(self, words: Registers, coord: WarpCoord, index: int, backward: bool) -> None:
        """Load a matrix as a B operand that takes from earlier tokens, or `backward` from later ones."""
        load_quarters(words, self.table(coord.stage, coord.chunk) + self.dA + index * MATRIX_BYTES, backward)

    @device
    def prepare_dA(self, coord: WarpCoord, factors: Registers, scale: float) -> None:
        """One warp stores a chunk's `dA = tril(scale * do @ v.T * factors, -1)`, its diagonal, and their kin."""
        count = self.readers * self.writers
        products, table = registers(count * FRAGMENT, f32), self.table(coord.stage, coord.chunk)
        rows, columns, words = registers(8, u32), registers(8, u32), registers(4, u32)
        fill(products, count * FRAGMENT, f32(0))
        for step in unrolled(self.h.squares):
            for i in unrolled(self.readers):
                self.value_tile.plain.load_a(part(rows, 4 * i), self.values(coord, self.du if i else self.do), 0, step)
            for j in unrolled(self.writers):
                self.value_tile.plain.load_b(part(columns, 4 * j), self.values(coord, self.u if j else self.v), 0, step)
            for n in unrolled(count):
                reader, writer = part(rows, 4 * (n // self.writers)), part(columns, 4 * (n % self.writers))
                self.K.mma_fragments(part(products, n * FRAGMENT), reader, writer)

        for n in unrolled(count):
            product = part(products, n * FRAGMENT)
            for i in unrolled(FRAGMENT):
                if n < self.writers and TILE.row(i) == TILE.column(i):
                    SINGLE.write(
                        table + self.diagonals + n * TOKEN_VECTOR_BYTES + 4 * token_slot(TILE.row(i)), product[i]
                    )
                scaled = product[i] * factors[i] * (scale if n < self.writers else f32(1))
                product[i] = scaled if TILE.column(i) < TILE.row(i) else f32(0)
            self.K.to_operand(words, product)
            store_quarters(table + self.dA + n * MATRIX_BYTES, words)


@device
def sum_four(terms: Registers, nearest: int) -> float:
    """Sum each of four terms over eight lanes, `nearest` apart. Two neighbours among them get each sum, in order.

    Each exchange halves what a lane has to carry.
    """
    far, odd = lane() & 4 * nearest != 0, lane() & 2 * nearest != 0
    for i in unrolled(2):
        terms[i] = (terms[i + 2] if far else terms[i]) + shfl_xor(terms[i] if far else terms[i + 2], 4 * nearest)
    partial = (terms[1] if odd else terms[0]) + shfl_xor(terms[0] if odd else terms[1], 2 * nearest)
    return partial + shfl_xor(partial, nearest)


# The gradients of a token's scalars, which are sums over its keys

DG, DWEIGHT, DCARRY = range(3)
"""A warp's sums over its keys: what the readers add to dg, and the gradients of the two weights."""
_RECORD = Elements(dtypes.FLOAT32, SUMS)


@device
def _sum_at(smem: KeysSmem, workspace: int, which: int, token: int) -> int:
    return i32(workspace + smem.sums + 4 * (which * smem.chunks * CHUNK + token))


@device
def store_sums(smem: KeysSmem, coord: WarpCoord, which: int, value: float) -> None:
    """Store what `sum_four` made of a column vector, in `token_slot`'s order."""
    if lane_in_group(8) < 4:  # the first of the two lanes that got each sum. Each 8 lanes have the next term
        token = i32(CHUNK * coord.chunk + 4 * quad_lane() + group_in_warp(8))
        SINGLE.write(_sum_at(smem, coord.workspace, which, token), value)


@device
def _sum_over_warps(smem: KeysSmem, shared: int, which: int, token: int) -> float:
    acc = f32(0)
    for warp_id in unrolled(smem.warps):
        acc += SINGLE.read(_sum_at(smem, smem.workspace(shared, warp_id), which, token))
    return acc


@device
def store_scalars(
    smem: KeysSmem, shared: int, stage: int, work: Scratch, sizes: Sizes, block: Block, first: int
) -> None:
    """One warp writes the `SUMS` of an interval's tokens, from the last to the segment's token `first`.

    With a decay for each key, only the weight's gradient is read.
    """
    record, dg_later = registers(SUMS, f32), f32(0)
    if not smem.traits.per_key_decay:
        for warp_id in unrolled(smem.warps):
            dg_later += SINGLE.read(smem.workspace(shared, warp_id) + smem.dg_last)
    for n in unrolled((smem.chunks + 1) // 2):
        token, change = i32(CHUNK * smem.chunks - 1 - LANES * n - lane()), f32(0)
        valid = (token >= 0) & (first + token < block.length)
        fill(record, SUMS, f32(0))
        if valid:
            index = token_slot(token & CHUNK - 1)
            entry, kept = smem.table(stage, token >> 4) + 4 * index, i32(token & -CHUNK | index)
            weight, record[1] = SINGLE.read(entry + smem.weight), _sum_over_warps(smem, shared, DWEIGHT, kept)
            readers = f32(0) if smem.traits.per_key_decay else _sum_over_warps(smem, shared, DG, kept)
            change = readers - weight * record[1]
            if smem.traits.rotates:
                carries = first + token + 1 < block.remaining
                record[2] = _sum_over_warps(smem, shared, DCARRY, kept) if carries else f32(0)
                change -= (SINGLE.read(entry + smem.weight_later) - weight) * record[2]
            record[3] = f32(0) if block.tile else SINGLE.read(entry + smem.diagonals)
        for i in unrolled(5):
            other = shfl_idx(change, lane() - (1 << i) & LANES - 1)
            change += other if lane() >= 1 << i else f32(0)
        record[0], dg_later = dg_later + change, dg_later + shfl_idx(change, LANES - 1)
        if valid:
            _RECORD.store(at_token(work.sums, block, i32(first + token), block.head, i32(SUMS * block.tile)), record)
    if not math.isfinite(dg_later):  # it has a term from every dq and dk
        flag_head(work.failed, sizes.heads, block.sequence, block.head)
