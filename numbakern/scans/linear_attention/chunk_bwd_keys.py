"""Both chunked passes by keys, which are flash-linear-attention's `chunk_bwd_dqkwg`, with h recomputed in registers.

    dq = scale * exp(g) * (do @ h) + dA @ (weight * k),            dA = tril(scale * do @ v.T * exp(g_i - g_j))
    dk = weight * (exp(g_last - g) * (v @ dh) + dA.T @ q)
    dg = dg_last + reverse_cumsum(Σ q * dq - Σ k * dk),            dg_last = Σ dh ⊙ h at the interval's end

Under the delta rule v is v_new, and k also reads the state, with -du in place of do.

A block takes `block_k` keys of one head, an interval of up to 96 tokens at a time, so that each token is read once.
A warp holds 16 columns of the state, as an accumulator [16, block_v]. It sweeps h forward through the interval for dq,
and then dh back through it for dk, from the checkpoint at its end. The warps share only the interval's tiles and
tables. Where neither sweep needs the other's results and the registers allow, the warps are specialized: half make
each sweep, side by side.

The file has the interval's tiles, the steps for one decay for each token, those for a decay of each key, Mamba-3's
rotation, and then the kernel.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from numba import cuda

from numbakern.base import dtypes
from numbakern.compiler.language import (
    Registers,
    Static,
    at,
    device,
    f32,
    i32,
    i64,
    part,
    registers,
    reinterpret,
    shared_memory,
    u32,
    unrolled,
)
from numbakern.compiler.parameters import F32, I32, Tensor4
from numbakern.ptx import memory, mma
from numbakern.ptx.arithmetic import divide, exp2, maximum, opaque
from numbakern.ptx.sync import bar_sync, barrier_sync
from numbakern.ptx.warp import LANES, lane, shfl_idx, shfl_xor, syncwarp, uniform, vote_any, warp
from numbakern.scans.linear_attention.access import (
    Block,
    at_token,
    find_interval,
    first_checkpoint,
    flag_head,
    not_finite,
)
from numbakern.scans.linear_attention.chunk_bwd_tiles import (
    LANE_KEYS,
    LANE_TOKENS,
    Rotation,
    WarpState,
    first_phases,
    gather_dts,
    lane_pair,
    lane_token,
    ldmatrix,
    ldmatrix_trans,
    pinned,
    rotate_keys,
    sum_over_tokens,
)
from numbakern.scans.linear_attention.chunk_prepare import ROTATION_BARRIER, STAGE_BARRIER, clamped_log2, cumsum_log2
from numbakern.scans.linear_attention.chunk_tiles import (
    FRAGMENT,
    QUAD,
    SINGLE,
    TILE,
    Smem,
    Square,
    TokenTile,
    chunk_token,
    fragment_offset,
    load_shared,
    store_global,
    store_word,
    token_slot,
)
from numbakern.scans.linear_attention.layouts import (
    CHUNK,
    GROUP_PAIRS,
    HEAD_LANES,
    LANE_PAIRS,
    MATRIX_BYTES,
    TOKEN_VECTOR_BYTES,
    WARP_KEYS,
    KeysLayout,
)
from numbakern.scans.linear_attention.problem import SUMS, BackwardParams, Scratch, Sizes, Tokens
from numbakern.scans.linear_attention.recurrence import GATE_WORDS, Gates, Recurrence
from numbakern.tiles.accumulator import quad_lane, quad_sum
from numbakern.tiles.elements import Elements, fill
from numbakern.tiles.reductions import Reduction, add

# An interval in shared memory, and the copies into and out of it. A `TILE` is a warp's 16 keys by a chunk's tokens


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
    def h(self) -> WarpState:
        return WarpState(self.value_tile, self.readers)

    @property
    def dh(self) -> WarpState:
        return WarpState(self.value_tile, self.writers)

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
    def decay_entry(self) -> Elements:
        return Elements(self.decay_tile.dtype)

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
            self._copier_out.cursor(grads.q, block, block.head, key, keys),
            self._copier_out.cursor(grads.k, block, block.head, key, keys),
            self._copier_out.cursor(grads.a, block, block.head, key, keys),
            self._copier_out.cursor(grads.b, block, block.head, key, keys),
            self._copier_out.cursor(grads.log_decay, block, block.head, key, keys),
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
    def store_keys(self, values: Registers, coord: WarpCoord, target: Cursor) -> None:
        self._store_staged(values, i32(coord.workspace + self.outgoing), target, coord.first)

    @device
    def store_gradient(self, values: Registers, coord: WarpCoord, target: Cursor, backward: bool) -> None:
        """Store dq, or `backward` dk. Where the keys are rotated, it waits in shared memory to be rotated back."""
        if self.pairs:  # noqa: SIM102 (the outer test is folded away)
            if coord.column < 2 * self.pairs:
                words, tile = registers(4, u32), self.dk if backward else self.dq
                self.K.to_operand(words, values)
                self.rotated_tile.store_transposed(
                    self.rotation_of(coord.shared, coord.chunk) + tile, coord.column, words
                )
                return
        role = self.roles - 1 if backward else 0
        self._store_staged(values, i32(coord.workspace + self.outgoing + role * MATRIX_BYTES), target, coord.first)

    @device
    def load_dA(self, words: Registers, coord: WarpCoord, index: int, backward: bool) -> None:
        """Load a matrix as a B operand that takes from earlier tokens, or `backward` from later ones."""
        matrix = self.table(coord.stage, coord.chunk) + self.dA + index * MATRIX_BYTES
        if backward:
            ldmatrix_trans(words, matrix + 16 * lane())
        else:  # the two middle quarters change places
            ldmatrix(words, matrix + 16 * (lane() & 7 | (lane() & 8) << 1 | (lane() & 16) >> 1))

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
            for i in unrolled(4):  # each quarter is a matrix for `ldmatrix`
                store_word(table + self.dA + n * MATRIX_BYTES + 128 * i + 4 * lane(), part(words, i))

    @device
    def _store_staged(self, values: Registers, tile: int, target: Cursor, first: int) -> None:
        """Store by way of shared memory, so that each lane writes 16 bytes."""
        words = registers(4, u32)
        self.K.to_operand(words, values)
        syncwarp()
        self._copier_out.tile.store_transposed(tile, 0, words)
        syncwarp()
        self._copier_out.store(tile, target, first)

    @property
    def _copier_out(self) -> Copier:
        return Copier(_Outgoing(self.traits.dtype, WARP_KEYS), LANES)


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


# One decay for each token

_DG, _DWEIGHT, _DCARRY = range(3)
"""A warp's sums over its keys: what the readers add to dg, and the gradients of the two weights."""
_RECORD = Elements(dtypes.FLOAT32, SUMS)
_WARP_SUM = Reduction(add, dtypes.FLOAT32)
_cp_async_wait = memory.cp_async_wait(0)

# Each product of two tokens is added to dg at the reader, and taken off again at the writer. What fails to cancel
# stays for the rest of the interval, so within a chunk both sweeps use the same dA, and exact keys.


@device
def _prepare(smem: KeysSmem, coord: WarpCoord, gates: Gates, scale: float) -> None:
    """Fill the chunk's table. Each half of the warp has the gates of the chunk's tokens, one in each lane."""
    token, factors = chunk_token(), TILE.registers()
    g = cumsum_log2(gates.g, token)
    decay_to_end, weight_later = exp2(shfl_idx(g, CHUNK - 1) - g), gates.weight + gates.carry
    entry = smem.table(coord.stage, coord.chunk) + 4 * token_slot(token)
    if lane() < CHUNK:
        SINGLE.write(entry + smem.decay, exp2(g))
        SINGLE.write(entry + smem.decay_to_end, decay_to_end)
        SINGLE.write(entry + smem.weight_at_end, weight_later * decay_to_end)
        SINGLE.write(entry + smem.weight, gates.weight)
        SINGLE.write(entry + smem.weight_later, weight_later)
    for i in unrolled(FRAGMENT):
        factors[i] = exp2(shfl_idx(g, TILE.row(i)) - shfl_idx(g, TILE.column(i)))
    smem.prepare_dA(coord, factors, scale)


@device
def _sum_at(smem: KeysSmem, workspace: int, which: int, token: int) -> int:
    return i32(workspace + smem.sums + 4 * (which * smem.chunks * CHUNK + token))


@device
def _store_sums(smem: KeysSmem, coord: WarpCoord, which: int, value: float) -> None:
    """Store what `sum_four` made of a column vector, in `token_slot`'s order."""
    if lane() & 4 == 0:  # the first of the two lanes that got each sum. Each 8 lanes have the next term
        token = i32(CHUNK * coord.chunk + 4 * quad_lane() + (lane() >> 3))
        SINGLE.write(_sum_at(smem, coord.workspace, which, token), value)


@device
def _intra_chunk(
    smem: KeysSmem, acc: Registers, keys: Registers, coord: WarpCoord, matrix: int, backward: bool
) -> None:
    """`acc += keys @ dA.T`, or `backward` `keys @ dA`."""
    a, b = smem.K.operand(), smem.K.operand()
    smem.K.to_operand(a, keys)
    smem.load_dA(b, coord, matrix, backward)
    smem.K.mma_fragments(acc, a, b)


@device
def _mark_overflow(smem: KeysSmem, sums: Registers, values: Registers) -> None:
    """Make a sum NaN, which asks for the retry, if float16 cannot hold `values` that are not yet a result."""
    if smem.traits.float16:
        operand, rounded = smem.K.operand(), smem.K.registers()
        smem.K.to_operand(operand, values)
        smem.K.from_operand(rounded, operand)
        sums[0] = f32(math.nan) if not_finite(rounded, FRAGMENT) else sums[0]


@device
def _forward_step(smem: KeysSmem, h: Registers, coord: WarpCoord, grads: Targets, scale: float) -> None:
    """Store dq. Under the delta rule, also keep `dk_read`, which reading the state takes from dk."""
    traits, K = smem.traits, smem.K
    q, k, weighted, dq = K.registers(), K.registers(), K.registers(), registers(2 * FRAGMENT, f32)
    decay, weight_at_end, weight = K.column_vector(), K.column_vector(), K.column_vector()
    weight_later, rounded, operand = K.column_vector(), K.registers(), K.operand()
    dk_read, diagonal, dg = part(dq, FRAGMENT), K.column_vector(), K.column_vector()
    smem.load_keys(q, coord, smem.q)
    smem.load_keys(k, coord, smem.k)
    vectors = smem.token_vectors(coord)
    QUAD.load(decay, vectors + smem.decay)
    QUAD.load(weight_at_end, vectors + smem.weight_at_end)
    QUAD.load(weight_later, vectors + smem.weight_later)
    if traits.rotates:
        QUAD.load(weight, vectors + smem.weight)
    QUAD.load(diagonal, vectors + smem.diagonals)
    chunk_decay = SINGLE.read(smem.table(coord.stage, coord.chunk) + smem.decay + 4 * (CHUNK - 1))

    # Inter-chunk, and update the state
    smem.h.read(dq, h, smem.values(coord, smem.do), smem.values(coord, smem.du))
    smem.h.H.scale(h, chunk_decay)
    K.times_columns(weighted, k, weight_at_end)
    smem.h.update(h, weighted, smem.values(coord, smem.v))

    # Intra-chunk: from the token itself, and then from earlier ones
    for i in unrolled(FRAGMENT):
        t = K.column_slot(i)
        weighted[i] = k[i] * weight_later[t]
        weight_now = weight[t] if traits.rotates else weight_later[t]
        dq[i] = dq[i] * (scale * decay[t]) + k[i] * (scale * weight_now * diagonal[t])
        if traits.delta:
            dk_read[i] *= decay[t]
    for _ in unrolled(2):  # the second time, with what rounding took from the first
        _intra_chunk(smem, dq, weighted, coord, 0, False)
        if traits.delta:
            _intra_chunk(smem, dk_read, weighted, coord, 1, False)
        K.to_operand(operand, weighted)
        K.from_operand(rounded, operand)
        for i in unrolled(FRAGMENT):
            weighted[i] -= rounded[i]
    if traits.delta:
        smem.kept_tile.store(smem.kept_at(coord, 0), dk_read)

    # The readers' part of dg
    fill(dg, 4, f32(0))
    for i in unrolled(FRAGMENT):
        dg[K.column_slot(i)] += q[i] * dq[i] - k[i] * dk_read[i] if traits.delta else q[i] * dq[i]
    if traits.delta or smem.pairs > 0:
        _mark_overflow(smem, dg, dk_read if traits.delta else dq)
    _store_sums(smem, coord, _DG, sum_four(dg, 4))
    smem.store_gradient(dq, coord, grads.q, False)


@device
def _backward_step(smem: KeysSmem, dh: Registers, coord: WarpCoord, grads: Targets, scale: float) -> None:
    """Store dk, and the gradients of its weights."""
    traits, K = smem.traits, smem.K
    q, k, dk = K.registers(), K.registers(), K.registers()
    decay, decay_to_end, weight = K.column_vector(), K.column_vector(), K.column_vector()
    weight_later, weighted, diagonal = K.column_vector(), K.registers(), K.column_vector()
    dweight, dcarry = K.column_vector(), K.column_vector()
    smem.load_keys(q, coord, smem.q)
    smem.load_keys(k, coord, smem.k)
    vectors = smem.token_vectors(coord)
    QUAD.load(decay, vectors + smem.decay)
    chunk_decay = SINGLE.read(smem.table(coord.stage, coord.chunk) + smem.decay + 4 * (CHUNK - 1))

    # Inter-chunk, and update dh. The first chunk need not, but a branch costs more than a short row
    smem.dh.read(dk, dh, smem.values(coord, smem.v), coord.stage)
    if smem.dh.squares <= 4 or coord.chunk:
        smem.dh.H.scale(dh, chunk_decay)
        for i in unrolled(FRAGMENT):
            weighted[i] = q[i] * (scale * decay[K.column_slot(i)])
        smem.dh.update(dh, weighted, smem.values(coord, smem.do))
        if traits.delta:
            for i in unrolled(FRAGMENT):
                weighted[i] = -k[i] * decay[K.column_slot(i)]
            smem.dh.update(dh, weighted, smem.values(coord, smem.du))

    # Intra-chunk: from later tokens
    QUAD.load(decay_to_end, vectors + smem.decay_to_end)
    for i in unrolled(FRAGMENT):
        dk[i], weighted[i] = dk[i] * decay_to_end[K.column_slot(i)], -k[i]
    _intra_chunk(smem, dk, q, coord, 0, True)
    if traits.delta:
        _intra_chunk(smem, dk, weighted, coord, 1, True)
        smem.kept_tile.load(weighted, smem.kept_at(coord, 0))

    # Add the token's own part, and apply the weights
    if traits.rotates:
        QUAD.load(weight_later, vectors + smem.weight_later)
    QUAD.load(weight, vectors + smem.weight)
    QUAD.load(diagonal, vectors + smem.diagonals)
    fill(dweight, 4, f32(0))
    fill(dcarry, 4, f32(0))
    for i in unrolled(FRAGMENT):
        t = K.column_slot(i)
        from_later, from_all = dk[i], dk[i] + q[i] * (scale * diagonal[t])
        dweight[t] += k[i] * from_all
        dk[i] = weight[t] * from_all
        if traits.rotates:
            dcarry[t] += k[i] * from_later
            dk[i] += (weight_later[t] - weight[t]) * from_later
        if traits.delta:
            dk[i] -= weighted[i]
    if smem.pairs:
        _mark_overflow(smem, dweight, dk)
    sums = sum_four(dweight, 4), sum_four(dcarry, 4) if traits.rotates else f32(0)
    _store_sums(smem, coord, _DWEIGHT, sums[0])
    if traits.rotates:
        _store_sums(smem, coord, _DCARRY, sums[1])
    smem.store_gradient(dk, coord, grads.k, True)


@device
def _sum_over_warps(smem: KeysSmem, shared: int, which: int, token: int) -> float:
    acc = f32(0)
    for warp_id in unrolled(smem.warps):
        acc += SINGLE.read(_sum_at(smem, smem.workspace(shared, warp_id), which, token))
    return acc


@device
def _store_scalars(
    smem: KeysSmem, shared: int, stage: int, work: Scratch, sizes: Sizes, block: Block, first: int
) -> None:
    """One warp writes the `SUMS` of an interval's tokens, from the last to the segment's token `first`."""
    record, dg_later = registers(SUMS, f32), f32(0)
    for warp_id in unrolled(smem.warps):
        dg_later += SINGLE.read(smem.workspace(shared, warp_id) + smem.dg_last)
    for n in unrolled((smem.chunks + 1) // 2):
        token, change = i32(CHUNK * smem.chunks - 1 - LANES * n - lane()), f32(0)
        valid = (token >= 0) & (first + token < block.length)
        fill(record, SUMS, f32(0))
        if valid:
            index = token_slot(token & CHUNK - 1)
            entry, kept = smem.table(stage, token >> 4) + 4 * index, i32(token & -CHUNK | index)
            weight, record[1] = SINGLE.read(entry + smem.weight), _sum_over_warps(smem, shared, _DWEIGHT, kept)
            change = _sum_over_warps(smem, shared, _DG, kept) - weight * record[1]
            if smem.traits.rotates:
                carries = first + token + 1 < block.remaining
                record[2] = _sum_over_warps(smem, shared, _DCARRY, kept) if carries else f32(0)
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


# A decay for each key, as in GLA and RWKV-7.
#
#     dq = scale * exp(g) * (do @ h) + exp(g) * (dA @ (k * exp(-g))),            dA = tril(scale * do @ v.T)
#     dk = exp(g_last - g) * (v @ dh) + exp(-g) * (dA.T @ (q * exp(g)))
#     dg = dg_last + reverse_cumsum(q * dq - k * dk)
#
# As in the forward pass, the two factors of `exp(g_i - g_j)` go to the two sides of a tf32 product. Where the decay is
# too steep for that, the tokens take part one at a time. RWKV-7 has a second tile of each kind: a and du beside q and
# do, and b and u beside k and v.

_STEEPEST = f32(60)
"""The log2 of the largest factor. Gradients can be tiny, so this leaves them more range than the forward pass does."""
_VANISHED = f32(-126)
_HALF_UNIT = 1 << 12
"""Half a unit in tf32's last place. Tensor cores truncate, so adding this rounds."""
_BOTH = 2 * FRAGMENT
_mma_tf32 = mma.mma_sync(dtypes.FLOAT32)


@device
def _per_key_prepare(smem: KeysSmem, coord: WarpCoord, scale: float) -> None:
    factors = TILE.registers()
    fill(factors, FRAGMENT, f32(1))
    smem.prepare_dA(coord, factors, scale)


@device
def _from_quad(value: float, position: int) -> float:
    """The value of the lane at that `quad_lane`, among the four that have the same keys."""
    return shfl_idx(value, lane() & 28 | position)


@device
def _cumsum(values: Registers, carried: Registers, backward: bool) -> None:
    """Sum along the tokens of a `TILE`. `carried` has what came before for the thread's two keys, and moves on."""
    position = quad_lane()
    for n in unrolled(4):
        row_slot, half = n & 1, 1 - (n >> 1) if backward else n >> 1
        early, late = 4 * half + 2 * row_slot + backward, 4 * half + 2 * row_slot + 1 - backward
        acc = values[early] + values[late]
        for i in unrolled(2):
            source = position + (1 << i) if backward else position - (1 << i)
            other = _from_quad(acc, source & 3)
            acc += other if source & 4 == 0 else f32(0)
        values[early], values[late] = carried[row_slot] + (acc - values[late]), carried[row_slot] + acc
        carried[row_slot] += _from_quad(acc, 0 if backward else 3)


@device
def _cumsum_decays(smem: KeysSmem, g: Registers, g_last: Registers, coord: WarpCoord) -> bool:
    """`g` gets the log2 decay up to each token, then up to just before it. Returns whether it is too steep."""
    before, largest = part(g, FRAGMENT), f32(0)
    if smem.decays_like_keys:
        smem.load_keys(before, coord, smem.log_decay)
    else:
        for i in unrolled(FRAGMENT):
            token, key = CHUNK * coord.chunk + TILE.column(i), coord.column + TILE.row(i)
            before[i] = smem.decay_tile.pair.read(smem.decay_tile.address(coord.stage + smem.log_decay, token, key))
    for i in unrolled(FRAGMENT):
        g[i] = before[i] = clamped_log2(before[i])
    fill(g_last, 2, f32(0))
    _cumsum(g, g_last, False)
    for i in unrolled(FRAGMENT):
        before[i], largest = g[i] - before[i], maximum(largest, abs(g[i]))
    return vote_any(largest > _STEEPEST)


@device
def _mma_dA(smem: KeysSmem, products: Registers, sources: Registers, coord: WarpCoord, backward: bool) -> None:
    """Multiply each kind of source by each dA. A lane's two tokens stand for those that tf32 expects."""
    rows, words, matrix = registers(4, u32), registers(4, u32), TILE.registers()
    for n in unrolled(smem.writers * smem.writers):
        target, source = (n & 1, n >> 1) if backward else (n >> 1, n & 1)
        smem.load_dA(words, coord, n, backward)
        smem.K.from_operand(matrix, words)
        for quarter in unrolled(4):
            if quarter != (2 if backward else 1):  # that one is wholly beyond the diagonal
                for i in unrolled(4):
                    value = sources[FRAGMENT * source + 4 * (quarter & 1) + (i >> 1) + 2 * (i & 1)]
                    rows[i] = reinterpret(value, u32) + _HALF_UNIT
                acc = part(products, FRAGMENT * target + 4 * (quarter >> 1))
                _mma_tf32(acc, rows, reinterpret(part(matrix, 2 * quarter), u32))


@device
def _per_key_intra_chunk(
    smem: KeysSmem, acc: Registers, keys: Registers, g: Registers, steep: bool, coord: WarpCoord, backward: bool
) -> None:
    """Add what the chunk's own tokens give: forward from k and b to q and a, and `backward` the other way."""
    count = smem.writers * FRAGMENT
    sources, products, pivots = registers(count, f32), registers(count, f32), registers(2, f32)
    if not steep:
        for i in unrolled(count):
            sources[i] = keys[i] * exp2(g[i] if backward else -g[i % FRAGMENT])
        fill(products, count, f32(0))
        _mma_dA(smem, products, sources, coord, backward)
        for i in unrolled(count):
            acc[i] += products[i] * exp2(-g[i % FRAGMENT] if backward else g[i])
    pivot = i32(0 if steep else CHUNK)
    while pivot < CHUNK:
        # `a` sees the state as the token before it left it.
        for i in unrolled(count):
            sources[i] = keys[i] if TILE.column(i % FRAGMENT) == pivot + (backward & (i >= FRAGMENT)) else f32(0)
        fill(products, count, f32(0))
        _mma_dA(smem, products, sources, coord, backward)
        for row_slot in unrolled(2):
            near = g[2 * row_slot + 1] if pivot & 1 else g[2 * row_slot]
            far = g[2 * row_slot + 5] if pivot & 1 else g[2 * row_slot + 4]
            pivots[row_slot] = _from_quad(far if pivot & 8 else near, pivot >> 1 & 3)
        for i in unrolled(count):
            log = pivots[TILE.row_slot(i)] - g[i % FRAGMENT] if backward else g[i] - pivots[TILE.row_slot(i)]
            acc[i] += products[i] * exp2(log) if products[i] != f32(0) else f32(0)
        pivot = i32(pivot + 1)


@device
def _store_decays(
    smem: KeysSmem, dg: Registers, coord: WarpCoord, grads: Targets, tensor: Tensor4, block: Block
) -> None:
    if smem.staged_decay:
        smem.store_keys(dg, coord, grads.log_decay)
    else:
        corner = at_token(tensor, block, coord.first, block.head, coord.key)
        for i in unrolled(FRAGMENT):
            if (TILE.column(i) < block.length - coord.first) & (TILE.row(i) < coord.dim_k - coord.key):
                smem.decay_entry.write(
                    corner + TILE.column(i) * tensor.strides[1] + TILE.row(i) * tensor.strides[3], dg[i]
                )


@device
def _per_key_forward_step(smem: KeysSmem, h: Registers, coord: WarpCoord, grads: Targets, scale: float) -> None:
    """Store dq and da. They are also kept, without what a token takes from itself."""
    g, keys, dq = registers(_BOTH, f32), registers(_BOTH, f32), registers(_BOTH, f32)
    weighted, g_last, diagonal = TILE.registers(), TILE.row_vector(), TILE.column_vector()
    steep = _cumsum_decays(smem, g, g_last, coord)

    # Inter-chunk, and update the state
    smem.h.read(dq, h, smem.values(coord, smem.do), smem.values(coord, smem.du))
    smem.h.decay(h, exp2(g_last[0]), exp2(g_last[1]))
    for n in unrolled(smem.writers):
        smem.load_keys(part(keys, n * FRAGMENT), coord, smem.b if n else smem.k)
        for i in unrolled(FRAGMENT):
            weighted[i] = keys[n * FRAGMENT + i] * exp2(g_last[TILE.row_slot(i)] - g[i])
            dq[n * FRAGMENT + i] *= exp2(g[n * FRAGMENT + i]) * (f32(1) if n else scale)
        smem.h.update(h, weighted, smem.values(coord, smem.u if n else smem.v))

    # Intra-chunk: from earlier tokens, and then from the token itself
    _per_key_intra_chunk(smem, dq, keys, g, steep, coord, False)
    for n in unrolled(smem.writers):
        smem.kept_tile.store(smem.kept_at(coord, n), part(dq, n * FRAGMENT))
    for n in unrolled(smem.writers):
        QUAD.load(diagonal, smem.token_vectors(coord) + smem.diagonals + n * TOKEN_VECTOR_BYTES)
        for i in unrolled(FRAGMENT):
            dq[i] += keys[n * FRAGMENT + i] * (scale * diagonal[TILE.column_slot(i)])
    smem.store_keys(dq, coord, grads.q)
    if smem.traits.rwkv:
        smem.store_keys(part(dq, FRAGMENT), coord, grads.a)


@device
def _per_key_backward_step(
    smem: KeysSmem,
    dh: Registers,
    dg_later: Registers,
    coord: WarpCoord,
    grads: Targets,
    decays: Tensor4,
    block: Block,
    scale: float,
) -> None:
    """Store dk, db and dg. `dg_later` is `Σ dh ⊙ h` of the thread's keys, and moves to the chunk's start."""
    g, queries, dk, weighted = registers(_BOTH, f32), registers(_BOTH, f32), registers(_BOTH, f32), TILE.registers()
    g_last, diagonal, dg, dq = TILE.row_vector(), TILE.column_vector(), TILE.registers(), TILE.registers()
    steep = _cumsum_decays(smem, g, g_last, coord)

    # Inter-chunk
    smem.dh.read(dk, dh, smem.values(coord, smem.v), smem.values(coord, smem.u))
    for n in unrolled(smem.writers):
        smem.load_keys(part(queries, n * FRAGMENT), coord, smem.a if n else smem.q)
        for i in unrolled(FRAGMENT):
            dk[n * FRAGMENT + i] *= exp2(g_last[TILE.row_slot(i)] - g[i])

    # Update dh
    smem.dh.decay(dh, exp2(g_last[0]), exp2(g_last[1]))
    for n in unrolled(smem.writers):
        for i in unrolled(FRAGMENT):
            weighted[i] = queries[n * FRAGMENT + i] * exp2(g[n * FRAGMENT + i]) * (f32(1) if n else scale)
        smem.dh.update(dh, weighted, smem.values(coord, smem.du if n else smem.do))

    # Intra-chunk: from later tokens, and then from the token itself, whose part cancels in dg
    _per_key_intra_chunk(smem, dk, queries, g, steep, coord, True)
    TILE.zero(dg)
    for n in unrolled(smem.writers):
        dk_or_db = part(dk, n * FRAGMENT)
        smem.load_keys(weighted, coord, smem.b if n else smem.k)
        smem.kept_tile.load(dq, smem.kept_at(coord, n))
        QUAD.load(diagonal, smem.token_vectors(coord) + smem.diagonals + n * TOKEN_VECTOR_BYTES)
        for i in unrolled(FRAGMENT):
            dq[i] *= queries[n * FRAGMENT + i]
            dg[i] += dq[i] - weighted[i] * dk_or_db[i]
            dk_or_db[i] += queries[i] * (scale * diagonal[TILE.column_slot(i)])
        if not smem.traits.float16:  # a diagonal that has overflowed must reach dg too, to ask for the retry
            dg[0] += f32(0) * (diagonal[0] + diagonal[1] + diagonal[2] + diagonal[3])
        smem.store_keys(dk_or_db, coord, grads.b if n else grads.k)

    # The decay's gradient
    _cumsum(dg, dg_later, True)
    for i in unrolled(FRAGMENT):
        if smem.traits.rwkv:  # `a` reads the state before its own token's decay
            dg[i] -= dq[i]
        dg[i] = f32(0) if g[i] - g[FRAGMENT + i] < _VANISHED else dg[i]
    _store_decays(smem, dg, coord, grads, decays, block)


# Mamba-3's rotation, around an interval whose q and k the kernel rotates itself. A warp takes one chunk.
#
# The sweeps leave the gradients of the rotated keys in shared memory, and they are rotated back on their way out.
# For a rotated pair x, the gradient of its angle is `x[0] dx[1] - x[1] dx[0]`. A phase's gradient dphase is the sum of
# those of the later tokens' q and k, and at the interval's end that sum is the state's own, negated.

_DDT = Elements(dtypes.FLOAT32)


class RotationCursors(NamedTuple):
    """A lane's cursors, at its first token and pair. Those that it reads start at its warp's chunk."""

    angles: Cursor
    phases: Cursor
    """This cursor counts chunks."""
    dq: Cursor
    dk: Cursor
    dangles: Cursor
    ddt: Cursor
    """This one is at the token whose sum the lane gets from `sum_four`."""
    pairs: int
    """The pairs that the arrays have from the block's first on, and likewise `keys`."""
    keys: int


@device
def _rotation_cursors(params: BackwardParams, smem: KeysSmem, block: Block, chunk: int) -> RotationCursors:
    """A warp past the last `chunk` reads nothing."""
    tokens, grads, work, varlen, sizes = params
    first, head, token = i32(block.tile * (smem.key_tile.columns // 2)), block.head, lane_token(0)
    pair, pairs = i32(first + lane_pair(0)), i32(sizes.pairs if chunk < smem.chunks else 0)
    phases = first_phases(work.phases, varlen, block) + chunk * work.phases.strides[0] + 4 * first
    return RotationCursors(
        cursor_at(tokens.angles, block, i32(CHUNK * chunk + token), head, pair, pairs),
        Cursor(opaque(phases), work.phases.strides[0], i32((block.length + CHUNK - 1 >> 4) - chunk)),
        cursor_at(grads.q, block, token, head, i32(2 * pair), sizes.dim_k),
        cursor_at(grads.k, block, token, head, i32(2 * pair), sizes.dim_k),
        cursor_at(grads.angles, block, token, head, pair, pairs),
        cursor_at(work.ddt, block, lane_token(lane() >> 1 & 3), head, i32(first >> 5), sizes.pairs),  # as `sum_four`
        i32(pairs - first),
        i32(sizes.dim_k - 2 * first),
    )


@device
def _fetch_rotation(smem: KeysSmem, words: Registers, phases: Registers, cursors: RotationCursors, first: int) -> None:
    """Start the loads for `_rotate_chunk`, of the interval that begins at token `first`."""
    rotation = smem.rotation
    for group in unrolled(rotation.groups):
        for i in unrolled(LANE_TOKENS):
            source, valid = seek(cursors.angles, first + i)
            valid &= lane_pair(group) < cursors.pairs
            source += group * GROUP_PAIRS * rotation.angles.size
            rotation.global_angles.fetch(rotation.words_of(words, group, i), source, 0, i32(valid))
    source, valid = seek(cursors.phases, first >> 4)
    rotation.fetch_phases(phases, source, i32(cursors.pairs if valid else 0))


@device
def _rotate_chunk(smem: KeysSmem, coord: WarpCoord, words: Registers, phases: Registers, dt: float) -> None:
    """Rotate the chunk's q and k. Lane t has the `dt` of token t."""
    dts = registers(LANE_TOKENS, f32)
    gather_dts(dts, dt)
    smem.rotation.rotate(smem.keys(coord, smem.q), smem.keys(coord, smem.k), words, dts, phases)


@device
def _keep_rotation(smem: KeysSmem, coord: WarpCoord, words: Registers, phases: Registers, dt: float) -> None:
    """Keep what `_rotate_chunk` was given for `_unrotate_gradients`, which must have finished the interval before."""
    buffers = smem.rotation_of(coord.shared, coord.chunk)
    smem.rotation.store_angles(i32(buffers + smem.angles), words)
    if lane() < CHUNK:
        SINGLE.write(buffers + smem.dt + 4 * lane(), dt)
    for group in unrolled(smem.rotation.groups):
        if lane() < HEAD_LANES:
            QUAD.store(buffers + smem.phases + 4 * lane_pair(group), part(phases, LANE_PAIRS * group))


@device
def _store_keys(
    smem: KeysSmem, terms: Registers, within: Registers, coord: WarpCoord, group: int, cursors: RotationCursors
) -> None:
    """Write dq and dk, given the tokens' phases `within` the chunk. `terms` gets their parts of dphase."""
    rotation, buffers, column = smem.rotation, smem.rotation_of(coord.shared, coord.chunk), i32(2 * lane_pair(group))
    start, keys, both = registers(LANE_PAIRS, f32), registers(LANE_KEYS, f32), registers(2 * LANE_KEYS, f32)
    words = registers(4, u32)
    QUAD.load(start, buffers + smem.phases + 2 * column)
    for i in unrolled(LANE_TOKENS):
        for which in unrolled(2):
            gradient, staged = part(both, LANE_KEYS * which), buffers + (smem.dk if which else smem.dq)
            rotation.keys.load(gradient, smem.rotated_tile.address(staged, lane_token(i), column))
            rotation.keys.load(
                keys, rotation.key_tile.address(smem.keys(coord, smem.k if which else smem.q), lane_token(i), column)
            )
            for j in unrolled(LANE_PAIRS):
                terms[LANE_PAIRS * i + j] += keys[2 * j] * gradient[2 * j + 1]
                terms[LANE_PAIRS * i + j] -= keys[2 * j + 1] * gradient[2 * j]
        for j in unrolled(LANE_PAIRS):
            within[LANE_PAIRS * i + j] += start[j]
        rotate_keys(both, part(within, LANE_PAIRS * i), f32(-1))
        for which in unrolled(2):
            rotation.keys.pack(words, part(both, LANE_KEYS * which))
            target, valid = seek(cursors.dk if which else cursors.dq, coord.first + i)
            if valid & (column < cursors.keys):
                store_global(target + group * 2 * GROUP_PAIRS * rotation.keys.size, words)


@device
def _later_dphase(smem: KeysSmem, dphase: Registers, terms: Registers, coord: WarpCoord, group: int) -> None:
    """The gradient of the phase after the lane's last token. All the chunks' warps call this together."""
    partial, offset = registers(LANE_PAIRS, f32), 4 * lane_pair(group)
    for j in unrolled(LANE_PAIRS):
        partial[j] = terms[j]
        for i in unrolled(LANE_TOKENS - 1):
            partial[j] += terms[LANE_PAIRS * (i + 1) + j]
    sum_over_tokens(partial, dphase, True)
    if lane() < HEAD_LANES:
        QUAD.store(smem.rotation_of(coord.shared, coord.chunk) + smem.dphase + offset, partial)
    bar_sync(ROTATION_BARRIER, LANES * smem.chunks)
    for other in unrolled(smem.chunks - 1):
        QUAD.load(partial, smem.rotation_of(coord.shared, other + 1) + smem.dphase + offset)
        for j in unrolled(LANE_PAIRS):
            dphase[j] = dphase[j] + partial[j] if other + 1 > coord.chunk else dphase[j]
    QUAD.load(partial, smem.state_dphase(coord.shared) + offset)
    for j in unrolled(LANE_PAIRS):
        dphase[j] -= partial[j]


@device
def _unrotate_gradients(smem: KeysSmem, coord: WarpCoord, cursors: RotationCursors, block: Block) -> None:
    """Write the chunk's dq and dk, the gradients of its angles, and each group's part of that of Δ."""
    rotation, buffers = smem.rotation, smem.rotation_of(coord.shared, coord.chunk)
    terms, within = registers(LANE_TOKENS * LANE_PAIRS, f32), registers(LANE_TOKENS * LANE_PAIRS, f32)
    words, dts, ddts = registers(rotation.words, u32), registers(LANE_TOKENS, f32), registers(LANE_TOKENS, f32)
    dphase, angles, dangles = registers(LANE_PAIRS, f32), registers(LANE_PAIRS, f32), registers(LANE_PAIRS, f32)
    QUAD.load(dts, buffers + smem.dt + 4 * lane_token(0))
    for group in unrolled(rotation.groups):
        fill(terms, LANE_TOKENS * LANE_PAIRS, f32(0))
        if coord.first < block.length:
            rotation.load_angles(words, i32(buffers + smem.angles))
            rotation.cumsum(within, dphase, words, dts, group)
            _store_keys(smem, terms, within, coord, group, cursors)
        _later_dphase(smem, dphase, terms, coord, group)

        rotation.load_angles(words, i32(buffers + smem.angles))  # again, to spare the registers
        fill(ddts, LANE_TOKENS, f32(0))
        for back in unrolled(LANE_TOKENS):
            i = LANE_TOKENS - 1 - back
            rotation.angles.unpack(angles, rotation.words_of(words, group, i))
            for j in unrolled(LANE_PAIRS):
                dphase[j] += terms[LANE_PAIRS * i + j]
                dangles[j] = dphase[j] * dts[i]
                ddts[i] += dphase[j] * angles[j]
            target, valid = seek(cursors.dangles, coord.first + i)
            valid &= lane_pair(group) < cursors.pairs
            rotation.global_angles.store(target + group * GROUP_PAIRS * rotation.angles.size, 0, i32(valid), dangles)
        ddt, (target, valid) = sum_four(ddts, 1), seek(cursors.ddt, coord.first)
        if valid & (lane() & 1 == 0) & (GROUP_PAIRS * group < cursors.pairs):  # two lanes got each sum
            _DDT.write(target + 4 * group, ddt)


# The kernel
class _Sources(NamedTuple):
    """The cursors from which a stage's tiles are loaded."""

    q: Cursor
    k: Cursor
    a: Cursor
    b: Cursor
    log_decay: Cursor
    v: Cursor
    do: Cursor
    u: Cursor
    du: Cursor


def _build_role(layout: KeysLayout, forward: bool, backward: bool) -> Any:
    """The work of warps that make one sweep or both. The forward role prepares, and the backward one loads."""
    smem, threads, interval, block_k = KeysSmem.of(layout), LANES * layout.warps, CHUNK * layout.chunks, layout.block_k
    traits, state, keeps_state = smem.traits, smem.h, layout.keeps_state
    key_copier, value_copier = Copier(smem.key_tile, threads), Copier(smem.value_tile, threads)
    decay_copier = Copier(smem.decay_tile, threads)
    rotation, rotates = smem.rotation, layout.pairs > 0
    all_threads, unrotates, stores_scalars = layout.threads, rotates and backward, forward and not traits.per_key_decay
    angle_words, lane_phases = max(rotation.words, 1), max(LANE_PAIRS * rotation.groups, 1)
    dphase_entry = Elements(dtypes.FLOAT32, space="shared" if rotates else "global")

    @device
    def sources_of(tokens: Tokens, work: Scratch, sizes: Sizes, block: Block) -> _Sources:
        key, head, group, start = i32(block.tile * block_k), block.head, block.group, i32(0)
        return _Sources(
            key_copier.cursor(tokens.q, block, group, key, sizes.dim_k),
            key_copier.cursor(tokens.k, block, group, key, sizes.dim_k),
            key_copier.cursor(tokens.a, block, group, key, sizes.dim_k),
            key_copier.cursor(tokens.b, block, group, key, sizes.dim_k),
            decay_copier.cursor(tokens.log_decay, block, head, key, sizes.dim_k),
            value_copier.cursor(work.u if traits.delta else tokens.v, block, head, start, sizes.dim_v),
            value_copier.cursor(tokens.o, block, head, start, sizes.dim_v),
            value_copier.cursor(work.u, block, head, start, sizes.dim_v),
            value_copier.cursor(work.du, block, head, start, sizes.dim_v),
        )

    @device
    def load(sources: _Sources, coord: WarpCoord) -> None:
        """All the role's warps start to copy one chunk."""
        key_copier.load(smem.keys(coord, smem.q), sources.q, coord.first)
        key_copier.load(smem.keys(coord, smem.k), sources.k, coord.first)
        if traits.rwkv:
            key_copier.load(smem.keys(coord, smem.a), sources.a, coord.first)
            key_copier.load(smem.keys(coord, smem.b), sources.b, coord.first)
        if traits.per_key_decay:
            decays = smem.decay_tile.address(coord.stage + smem.log_decay, CHUNK * coord.chunk, 0)
            decay_copier.load(decays, sources.log_decay, coord.first)
        value_copier.load(smem.values(coord, smem.do), sources.do, coord.first)
        value_copier.load(smem.values(coord, smem.v), sources.v, coord.first)
        if traits.dplr:
            value_copier.load(smem.values(coord, smem.du), sources.du, coord.first)
        if traits.rwkv:
            value_copier.load(smem.values(coord, smem.u), sources.u, coord.first)
        memory.cp_async_commit()

    @device
    def coord_of(home: WarpCoord, index: int, chunk: int) -> WarpCoord:
        stage, first = smem.stage(home.shared, index), i32(index * interval + CHUNK * chunk)
        return WarpCoord(home.shared, stage, home.workspace, chunk, first, home.column, home.key, home.dim_k)

    @device
    def store_state_dphase(h: Registers, dh: Registers, target: int, key: int, pairs: int) -> None:
        """The gradient of a rotation of the state's keys. A pair's two keys are in lanes four apart."""
        if key >= 2 * pairs:
            return
        halves = registers(2, f32)
        fill(halves, 2, f32(0))
        for i in unrolled(state.H.count):
            halves[TILE.row_slot(i)] += h[i] * shfl_xor(dh[i], 4)
        for row_slot in unrolled(2):
            half, pair = quad_sum(halves[row_slot]), key + TILE.row(2 * row_slot) >> 1
            dphase = half - shfl_xor(half, 4)
            if lane() & 7 == 0 and pair < pairs:
                dphase_entry.write(target + 4 * pair, dphase)

    @device
    def find_dg_last(dg_later: Registers, h: Registers, dh: Registers, workspace: int) -> None:
        """`Σ dh ⊙ h` at the interval's end: for each of the thread's keys, or else for the warp."""
        fill(dg_later, 2, f32(0))
        for i in unrolled(state.H.count):
            dg_later[TILE.row_slot(i)] += h[i] * dh[i]
        if traits.per_key_decay:
            dg_later[0], dg_later[1] = quad_sum(dg_later[0]), quad_sum(dg_later[1])
        else:
            dg_last = _WARP_SUM.in_warp(dg_later[0] + dg_later[1])
            if lane() == 0:
                SINGLE.write(workspace + smem.dg_last, dg_last)

    @device
    def run(params: BackwardParams, block: Block, start: int, warp_id: int, scale: float) -> None:
        """`start` is the segment's checkpoint of h, and `warp_id` the warp's number in its role."""
        tokens, grads, work, varlen, sizes = params
        intervals = divide(block.length + interval - 1, interval)[0]
        key = i32(block.tile * block_k + WARP_KEYS * warp_id)
        base = first_checkpoint(varlen, block.sequence, interval)
        base = i32(base + divide(block.seqlen - block.remaining, interval)[0])
        values, dt_bias = i32(sizes.dim_v if key < sizes.dim_k else 0), traits.head_constants(tokens, block)[0]
        # Through `uniform` they stay in registers. The assembler would work them out again at each use.
        shared, zero = uniform(shared_memory()), i32(0)
        workspace = uniform(smem.workspace(shared, warp_id))
        home = WarpCoord(shared, shared, workspace, zero, zero, i32(WARP_KEYS * warp_id), key, sizes.dim_k)
        h, dh, dg_later = state.H.registers(), state.H.registers(), registers(2, f32)
        stored, gate_words = registers(state.checkpoint_words, u32), registers(GATE_WORDS, u32)
        angles, phases, dt = registers(angle_words, u32), registers(lane_phases, f32), f32(0)
        token = i32(CHUNK * warp_id + chunk_token())
        sources, targets = sources_of(tokens, work, sizes, block), smem.targets(grads, block, key, sizes.dim_k)
        if rotates:
            cursors = _rotation_cursors(params, smem, block, warp_id)
        if forward:
            traits.fetch_gates(gate_words, tokens, block, token)
            if rotates:
                _fetch_rotation(smem, angles, phases, cursors, zero)
            state.fetch(stored, work.h, start, block.head, key, values)
            state.restore(h, stored)

        for index in range(i32(intervals + 1 if keeps_state else 2)):
            # Write what the last interval has left. With one stage, this one can only then be loaded
            ended, checkpoint = index == (intervals if keeps_state else 1), i32(base + index)
            if smem.stages > 1:
                _cp_async_wait()
            barrier_sync(STAGE_BARRIER, all_threads)
            if not forward:
                state.fetch(stored, work.dh, checkpoint, block.head, key, zero if ended else values)
            if unrotates:
                if index > 0 and warp_id < smem.chunks:
                    _unrotate_gradients(smem, coord_of(home, i32(index - 1), warp_id), cursors, block)
                if smem.stages == 1:
                    barrier_sync(STAGE_BARRIER, all_threads)
            loads = not ended and (smem.stages == 1 or index == 0)
            if backward:
                for chunk in range(i32(smem.chunks if loads else 0)):
                    load(sources, coord_of(home, index, chunk))
            if stores_scalars:  # noqa: SIM102 (the outer test is folded away)
                if index > 0 and warp_id == smem.warps - 1:
                    before = i32((index - 1) * interval)
                    _store_scalars(smem, shared, smem.stage(shared, index - 1), work, sizes, block, before)
            if ended:
                break
            if loads:
                _cp_async_wait()
                barrier_sync(STAGE_BARRIER, all_threads)

            # A warp prepares each chunk, and then starts the loads for its next.
            if forward:  # noqa: SIM102
                if warp_id < smem.chunks:
                    if traits.per_key_decay:
                        _per_key_prepare(smem, coord_of(home, index, warp_id), scale)
                    else:
                        gates = traits.gates(gate_words, dt_bias, token + index * interval < block.length)
                        _prepare(smem, coord_of(home, index, warp_id), gates, scale)
                        if rotates:
                            dt = gates.dt
                            _rotate_chunk(smem, coord_of(home, index, warp_id), angles, phases, dt)
            barrier_sync(STAGE_BARRIER, all_threads)
            if forward:
                if warp_id < smem.chunks:
                    traits.fetch_gates(gate_words, tokens, block, i32(token + (index + 1) * interval))
                    if rotates:
                        _keep_rotation(smem, coord_of(home, index, warp_id), angles, phases, dt)
                if keeps_state:
                    state.fetch(stored, work.dh, checkpoint, block.head, key, values)

            # The forward sweep. The next interval is loaded a chunk at a time: all at once, its copies would hold
            # up every other access
            chunks = i32(min(block.length - index * interval + CHUNK - 1 >> 4, smem.chunks))
            more = smem.stages > 1 and index + 1 < intervals
            if forward:
                chunk = zero
                while chunk < chunks:
                    if backward:  # noqa: SIM102
                        if more:
                            load(sources, coord_of(home, i32(index + 1), chunk))
                    if traits.per_key_decay:
                        _per_key_forward_step(smem, h, coord_of(home, index, chunk), targets, scale)
                    else:
                        _forward_step(smem, h, coord_of(home, index, chunk), targets, scale)
                    chunk = i32(chunk + 1)

            # Load dh at the interval's end, and find the gradients of the decay and the phases there
            if not keeps_state:
                state.fetch(stored, work.dh, checkpoint, block.head, key, values)
            state.restore(dh, stored)
            if forward:
                find_dg_last(dg_later, h, dh, home.workspace)
                if rotates:
                    store_state_dphase(h, dh, smem.state_dphase(shared), home.column, smem.pairs)
                    _fetch_rotation(smem, angles, phases, cursors, i32((index + 1) * interval))
                elif traits.rotates:
                    store_state_dphase(h, dh, at(work.dphase, checkpoint, block.head, 0, 0), key, sizes.pairs)

            # The backward sweep
            if backward:
                chunk = chunks
                while chunk > 0:
                    chunk = i32(chunk - 1)
                    if not forward:  # noqa: SIM102
                        if more:
                            load(sources, coord_of(home, i32(index + 1), chunk))
                    coord = coord_of(home, index, chunk)
                    if traits.per_key_decay:
                        _per_key_backward_step(smem, dh, dg_later, coord, targets, grads.log_decay, block, scale)
                    else:
                        _backward_step(smem, dh, coord, targets, scale)
                if traits.per_key_decay:  # noqa: SIM102
                    if not_finite(dg_later, 2):
                        flag_head(work.failed, sizes.heads, block.sequence, block.head)

    return run


def build(layout: KeysLayout) -> Any:
    warps, specialized = layout.warps, layout.roles == 2
    first_role, second_role = _build_role(layout, True, not specialized), _build_role(layout, False, True)

    @cuda.jit(launch_bounds=(layout.threads, layout.blocks_per_sm))
    def chunk_bwd_keys(params: BackwardParams, segment: I32, scale: F32) -> None:
        varlen, sizes = params.varlen, params.sizes
        (block, start), warp_id = find_interval(varlen, sizes, segment), warp()
        if block.length == 0:
            return
        if specialized:  # noqa: SIM102 (the outer test is folded away)
            if warp_id >= warps:
                # Counting these from the end spreads the warps that have a chunk evenly over the schedulers.
                second_role(params, block, start, i32(2 * warps - 1 - warp_id), scale)
                return
        first_role(params, block, start, warp_id, scale)

    return chunk_bwd_keys
