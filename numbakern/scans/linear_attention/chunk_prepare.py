"""A producer warp's work on one chunk: all that does not depend on the state. g is the chunk's cumulative log decay.

    Aqk = tril(scale * q @ k.T * exp(g_i - g_j) * weight_j)

In the delta rule and RWKV-7, what a token writes depends on what the earlier ones of its chunk wrote: `u = x + L u`,
with L strictly lower triangular. The UT transform of the WY form inverts `I - L`, so that u is one more product.

    delta rule:  L = -tril(k @ k.T * exp(g_i - g_j) * weight_j, -1)
    RWKV-7:      L = tril(a @ b.T * exp(g_(i-1) - g_j), -1), and likewise Aak and Aqb

`chunk_fwd` and `chunk_bwd_values` both use it, and `chunk_fwd_bf16x6` its loads, rotation and solver. Decays are
kept as base-2 logarithms.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from numbakern.base import dtypes
from numbakern.compiler.language import (
    Registers,
    device,
    f32,
    i32,
    part,
    registers,
    reinterpret,
    u32,
    unrolled,
)
from numbakern.compiler.parameters import Tensor4
from numbakern.ptx.arithmetic import LOG2_E, divide, exp2, maximum
from numbakern.ptx.warp import LANES, lane, shfl_idx, syncwarp, vote_any
from numbakern.scans.linear_attention.access import Block
from numbakern.scans.linear_attention.chunk_tiles import (
    FRAGMENT,
    PAIR,
    QUAD,
    SINGLE,
    TILE,
    ChunkMatrix,
    Smem,
    Square,
    TokenTile,
    WarpState,
    chunk_token,
    own_pair,
    store_token_vector,
)
from numbakern.scans.linear_attention.layouts import CHUNK, SOLVER_PITCH, WARP_ROWS, ChunkLayout
from numbakern.scans.linear_attention.problem import Sizes, Tokens
from numbakern.scans.linear_attention.recurrence import Gates, Recurrence, ThreadState
from numbakern.tiles.accumulator import Accumulator
from numbakern.tiles.elements import fill
from numbakern.tiles.shared import SharedMemory

ROTATION_BARRIER, STAGE_BARRIER = 1, 2
"""The named barriers between the warps that have a chunk each, and of the whole block at the end of an iteration.

Number 0 is for threads that all wait at one place.
"""
_LOWEST = f32(-128)
"""The log2 of a decay that is 0 already. Clamping to it keeps -inf, and any loss of precision, out of the sums."""
_STEEPEST = f32(80)
"""The log2 of the largest factor of a tf32 operand. It leaves 46 bits of float32's range either way."""
_TRUNCATED = f32(2**-10)
"""Tensor cores truncate both sides to tf32. This is the log2 of what that takes from a product, on average."""
_UNTRUNCATED = f32(2**_TRUNCATED)
_QK, _QB, _AK, _AB, _SCORES = (FRAGMENT * i for i in range(5))
"""A producer's scores. The delta rule's k @ k.T takes the place of a @ b.T."""
_TF32 = Accumulator(CHUNK, CHUNK, dtypes.FLOAT32)


@dataclass(frozen=True)
class ChunkSmem(ChunkLayout, Smem):
    """A `ChunkLayout` in a kernel. A `slot` or a `workspace` is the address of one."""

    traits: Recurrence

    @device
    def slot(self, k_iter: int, chunk: int) -> int:
        return self._buffers.slot(divide(k_iter, self.stages)[1] * self.chunks + chunk)

    @device
    def workspace(self, chunk: int) -> int:
        return self._buffers.workspace(chunk)

    @property
    def _buffers(self) -> SharedMemory:
        return SharedMemory(self.shared)

    @property
    def thread_state(self) -> ThreadState:
        """A consumer thread's part of `H`, for the loads and stores at the segment's ends."""
        return ThreadState(self.traits, rows=2, row_step=8, run=2, runs=self.block_k // 8, run_step=8)

    @property
    def lane_pairs(self) -> int:
        """The pairs of keys that each lane of a producer has."""
        return max(self.block_k // 2 // LANES, 1)

    @property
    def H(self) -> Accumulator:
        """A consumer warp's rows of the state."""
        return Accumulator(WARP_ROWS, self.block_k, self.traits.dtype)

    @property
    def warp_state(self) -> WarpState:
        """`H` as the forward pass reads it: with q, and with the tile `solved`."""
        return WarpState(self.key_tile, self.traits.outputs + self.traits.dplr)

    @property
    def V(self) -> Square:
        """The same rows by the chunk's tokens, such as v.T and o.T. It is `TILE`, with the operands' dtype."""
        return Square(WARP_ROWS, CHUNK, self.traits.dtype)

    @property
    def loads_gate(self) -> bool:
        """RWKV-7 has no gate. In its backward pass, the tile of z is for du."""
        return self.traits.gated and not self.traits.rwkv

    @property
    def solved(self) -> int:
        """The tile with which the WY form reads the state: a, k, or with a decay for each key `k * exp(g)`."""
        return self.a if self.traits.rwkv else self.decayed_k if self.traits.per_key_decay else self.k

    @property
    def decayed_k(self) -> int:
        """It takes the place of the log decays, once they are summed."""
        return self.log_decay

    @property
    def A(self) -> ChunkMatrix:
        return ChunkMatrix(self.V)


@device
def load_chunk(smem: ChunkSmem, tokens: Tokens, v: Tensor4, sizes: Sizes, block: Block, slot: int, first: int) -> None:
    """Start copying the tiles of the chunk from token `first` on. The backward pass has do for `v`."""
    traits, zero, row = smem.traits, i32(0), i32(block.tile * smem.block_v)
    smem.key_tile.load(slot + smem.k, tokens.k, block, first, block.group, zero, sizes.dim_k)
    smem.value_tile.load(slot + smem.v, v, block, first, block.head, row, sizes.dim_v)
    if traits.outputs:
        smem.key_tile.load(slot + smem.q, tokens.q, block, first, block.group, zero, sizes.dim_k)
    if smem.loads_gate:
        smem.value_tile.load(slot + smem.z, tokens.z, block, first, block.head, row, sizes.dim_v)
    if traits.per_key_decay:
        smem.decay_tile.load(slot + smem.log_decay, tokens.log_decay, block, first, block.head, zero, sizes.dim_k)
    if traits.rwkv:
        smem.key_tile.load(slot + smem.a, tokens.a, block, first, block.group, zero, sizes.dim_k)
        smem.key_tile.load(slot + smem.b, tokens.b, block, first, block.group, zero, sizes.dim_k)
    if smem.pairs:
        smem.angle_tile.load(slot + smem.angles, tokens.angles, block, first, block.head, zero, sizes.pairs)


@device
def prefetch_chunk(smem: ChunkSmem, tokens: Tokens, sizes: Sizes, block: Block, first: int) -> None:
    """Bring a chunk's large tiles into L2, for a producer that has no stage into which to load ahead."""
    traits, zero = smem.traits, i32(0)
    smem.key_tile.prefetch(tokens.k, block, first, block.group, zero, sizes.dim_k)
    smem.value_tile.prefetch(tokens.v, block, first, block.head, i32(block.tile * smem.block_v), sizes.dim_v)
    if traits.outputs:
        smem.key_tile.prefetch(tokens.q, block, first, block.group, zero, sizes.dim_k)
    if traits.per_key_decay:
        smem.decay_tile.prefetch(tokens.log_decay, block, first, block.head, zero, sizes.dim_k)
    if traits.rwkv:
        smem.key_tile.prefetch(tokens.a, block, first, block.group, zero, sizes.dim_k)
        smem.key_tile.prefetch(tokens.b, block, first, block.group, zero, sizes.dim_k)


@device
def rotate_tile(keys: TokenTile, tile: int, pair: int, sines: Registers, cosines: Registers) -> None:
    """Rotate one pair of keys in each token, for Mamba-3."""
    values = registers(2 * CHUNK, f32)
    for t in unrolled(CHUNK):
        keys.pair.load(part(values, 2 * t), keys.address(tile, t, 2 * pair))
    for t in unrolled(CHUNK):
        first, second = values[2 * t], values[2 * t + 1]
        values[2 * t] = first * cosines[t] - second * sines[t]
        values[2 * t + 1] = first * sines[t] + second * cosines[t]
        keys.pair.store(keys.address(tile, t, 2 * pair), part(values, 2 * t))


@device
def _sum_of_squares(keys: TokenTile, tile: int, factor: float) -> float:
    values, sums = registers(keys.vector.count, f32), registers(4, f32)
    fill(sums, 4, f32(0))
    for column in unrolled(keys.row_vectors):
        keys.vector.load(values, keys.address(tile, chunk_token(), column * keys.vector.count))
        for i in unrolled(keys.vector.count):
            sums[i % 4] += (values[i] * factor) * (values[i] * factor)
    return (sums[0] + sums[1]) + (sums[2] + sums[3])


@device
def normalize_qk(smem: ChunkSmem, slot: int) -> None:
    """In place. A lane takes one token: of k in the warp's first half, and of q in its second."""
    keys, values = smem.key_tile, registers(smem.key_tile.vector.count, f32)
    if lane() < CHUNK or smem.traits.outputs:
        tile = i32(slot + (smem.k if lane() < CHUNK else smem.q))
        squares = _sum_of_squares(keys, tile, f32(1))
        overflowed = math.isinf(squares)
        if overflowed:
            squares = _sum_of_squares(keys, tile, smem.traits.shrink)
        factor = smem.traits.inverse_norm(squares, overflowed)
        for column in unrolled(keys.row_vectors):
            address = keys.address(tile, chunk_token(), column * keys.vector.count)
            keys.vector.load(values, address)
            for i in unrolled(keys.vector.count):
                values[i] *= factor
            keys.vector.store(address, values)
    syncwarp()


@device
def clamped_log2(log_decay: float) -> float:
    scaled = f32(log_decay) * LOG2_E
    return _LOWEST if scaled < _LOWEST else scaled


@device
def cumsum_log2(log_decay: float, token: int) -> float:
    """The cumulative log2 decay g. Each half of the warp has the chunk's tokens, a `token` in each lane."""
    g = clamped_log2(log_decay)
    for i in unrolled(4):
        earlier = shfl_idx(g, token - (1 << i) & CHUNK - 1)
        g += earlier if token >= 1 << i else f32(0)
    return g


@device
def solve_tril(matrix: Registers, scratch: int) -> None:
    """Replace a `TILE` of L by the inverse of `I - L`. What is on or above L's diagonal is not read.

    It is forward substitution in float32, a column for each lane. A product of powers of L would take fewer steps,
    but cancels badly when keys are alike. The inverse is stored split in two: where keys repeat, its entries are equal
    along each diagonal, and their rounding errors add up.
    """
    for i in unrolled(FRAGMENT // 2):
        PAIR.store(scratch + TILE.row(2 * i) * SOLVER_PITCH + 4 * TILE.column(2 * i), part(matrix, 2 * i))
    syncwarp()
    column, row, mine = registers(CHUNK, f32), registers(CHUNK, f32), chunk_token()
    for t in unrolled(CHUNK):
        for quad in unrolled(CHUNK // 4):
            if 4 * quad < t:
                QUAD.load(part(row, 4 * quad), scratch + t * SOLVER_PITCH + 16 * quad)
        column[t] = f32(1) if mine == t else f32(0)
        for s in unrolled(CHUNK):
            if s < t:
                column[t] += row[s] * column[s]
    syncwarp()
    if lane() < CHUNK:
        for t in unrolled(CHUNK):
            SINGLE.write(scratch + t * SOLVER_PITCH + 4 * mine, column[t])
    syncwarp()
    for i in unrolled(FRAGMENT // 2):
        PAIR.load(part(matrix, 2 * i), scratch + TILE.row(2 * i) * SOLVER_PITCH + 4 * TILE.column(2 * i))


# One decay for each token


@device
def _prepare_scalar_decay(smem: ChunkSmem, slot: int, workspace: int, gates: Gates, scale: float) -> None:
    traits, V = smem.traits, smem.V

    # The decays from the chunk's start and to its end
    g = cumsum_log2(gates.g, chunk_token())
    weight_later = gates.weight + gates.carry if traits.rotates else gates.weight
    store_token_vector(slot + smem.decay, exp2(g))
    store_token_vector(slot + smem.weight_at_end, exp2(shfl_idx(g, CHUNK - 1) - g) * weight_later)

    # q @ k.T, and for the delta rule k @ k.T
    Aqk, L = V.registers(), V.registers()
    q, k, k_as_a = V.operand(), V.operand(), V.operand()
    V.zero(Aqk)
    V.zero(L)
    for k_step in unrolled(smem.block_k // 16):
        smem.key_tile.plain.load_b(k, slot + smem.k, 0, k_step)
        if traits.outputs:
            smem.key_tile.plain.load_a(q, slot + smem.q, 0, k_step)
            V.mma_fragments(Aqk, q, k)
        if traits.delta:
            k_as_a[0], k_as_a[1], k_as_a[2], k_as_a[3] = k[0], k[2], k[1], k[3]
            V.mma_fragments(L, k_as_a, k)

    # Decay, weight and mask them
    for i in unrolled(FRAGMENT):
        t, s = V.row(i), V.column(i)
        if i >> 1 == 2:  # this quarter is wholly above the diagonal
            Aqk[i] = 0
        else:
            factor = exp2(shfl_idx(g, t) - shfl_idx(g, s)) * shfl_idx(weight_later, s)
            if traits.rotates:
                weight = shfl_idx(gates.weight, s)
                factor = weight if s == t else factor
            Aqk[i] = Aqk[i] * factor * scale if s <= t else f32(0)
            L[i] *= -factor
    if traits.outputs:
        smem.A.store(slot + smem.Aqk, Aqk)
    if traits.delta:
        solve_tril(L, workspace + smem.solver)
        smem.A.store_split(slot + smem.inverse, L)


# A decay for each key


@device
def _cumsum_per_key(smem: ChunkSmem, slot: int, g: int) -> bool:
    """Row t of the tile `g` gets the log2 of the decay before token t. Returns whether any is too steep."""
    logs, running, largest = registers(2 * CHUNK, f32), registers(2, f32), f32(0)
    for n in unrolled(smem.lane_pairs):
        key = i32(2 * own_pair(n))
        if smem.block_k >= 2 * LANES or key < smem.block_k:
            for t in unrolled(CHUNK):
                smem.decay_tile.pair.load(part(logs, 2 * t), smem.decay_tile.address(slot + smem.log_decay, t, key))
            fill(running, 2, f32(0))
            PAIR.store(g + 4 * key, running)
            for t in unrolled(CHUNK):
                for i in unrolled(2):
                    running[i] += clamped_log2(logs[2 * t + i])
                    largest = maximum(largest, abs(running[i]))
                PAIR.store(g + (t + 1) * smem.g_pitch + 4 * key, running)
            running[0], running[1] = exp2(running[0]), exp2(running[1])
            PAIR.store(slot + smem.decay + 4 * key, running)
    syncwarp()
    return vote_any(largest > _STEEPEST)


class _Factors(NamedTuple):
    """What multiplies a lane's two keys of two tokens, on their way into the scores."""

    reader: Registers
    """Of q, and of the delta rule's k where it reads the state."""
    lagged: Registers
    """Of RWKV-7's a, which reads the state before its own token's decay."""
    writer: Registers
    """Of k and b."""


@device
def _new_factors(values: Registers) -> _Factors:
    return _Factors(values, part(values, 4), part(values, 8))


@device
def _load_pairs(keys: TokenTile, values: Registers, tile: int, key: int) -> None:
    for i in unrolled(2):
        keys.pair.load(part(values, 2 * i), keys.address(tile, TILE.row(2 * i), key))


@device
def _store_pairs(keys: TokenTile, tile: int, key: int, values: Registers, factors: Registers) -> None:
    scaled = registers(4, f32)
    for i in unrolled(4):
        scaled[i] = values[i] * factors[i]
    for i in unrolled(2):
        keys.pair.store(keys.address(tile, TILE.row(2 * i), key), part(scaled, 2 * i))


@device
def _score(scores: Registers, readers: Registers, since: Registers, writers: Registers, until: Registers) -> None:
    """A lane's two keys stand for the two that tf32 expects of it. That reorders the sum alike on both sides."""
    a, b = registers(4, u32), registers(4, u32)
    for i in unrolled(4):
        a[(i >> 1) + 2 * (i & 1)] = reinterpret(readers[i] * since[i], u32)
        b[i] = reinterpret(writers[i] * until[i], u32)
    _TF32.mma_fragments(scores, a, b)


@device
def _score_keys(
    smem: ChunkSmem, scores: Registers, slot: int, key: int, factors: _Factors, to_end: Registers, rescales: bool
) -> None:
    """Add 8 keys to the scores, of which the lane has `key` and the next. It `rescales` the tiles too, if asked."""
    traits, keys = smem.traits, smem.key_tile
    q, k, a, b = registers(4, f32), registers(4, f32), registers(4, f32), registers(4, f32)
    _load_pairs(keys, k, slot + smem.k, key)
    if traits.outputs:
        _load_pairs(keys, q, slot + smem.q, key)
        _score(part(scores, _QK), q, factors.reader, k, factors.writer)
    if traits.delta:
        _score(part(scores, _AB), k, factors.reader, k, factors.writer)
    if traits.rwkv:
        _load_pairs(keys, a, slot + smem.a, key)
        _load_pairs(keys, b, slot + smem.b, key)
        _score(part(scores, _AK), a, factors.lagged, k, factors.writer)
        _score(part(scores, _AB), a, factors.lagged, b, factors.writer)
        if traits.outputs:
            _score(part(scores, _QB), q, factors.reader, b, factors.writer)
    if rescales:
        _store_pairs(keys, slot + smem.k, key, k, to_end)
        if traits.outputs:
            _store_pairs(keys, slot + smem.q, key, q, factors.reader)
        if traits.delta:
            _store_pairs(keys, slot + smem.solved, key, k, factors.reader)
        if traits.rwkv:
            _store_pairs(keys, slot + smem.a, key, a, factors.lagged)
            _store_pairs(keys, slot + smem.b, key, b, to_end)


@device
def _load_decays(smem: ChunkSmem, after: Registers, before: Registers, g: int, key: int) -> None:
    """The log2 decays of a lane's two keys, up to its two tokens and, for RWKV-7, up to just before them."""
    for i in unrolled(2):
        row = g + TILE.row(2 * i) * smem.g_pitch + 4 * key
        PAIR.load(part(after, 2 * i), row + smem.g_pitch)
        if smem.traits.rwkv:
            PAIR.load(part(before, 2 * i), row)


@device
def _score_by_halves(smem: ChunkSmem, scores: Registers, slot: int, g: int, weights: Registers) -> None:
    """The scores under any decay. The chunk is halved again and again, and a cut comes between any two tokens.

    Those after a cut read with the decay since it, and those before it write with the decay until it, so no factor
    exceeds 1. One product serves all the cuts between blocks of `half` tokens, and a `half` of 0 is the diagonal.
    """
    partial, factors, at_cut = registers(_SCORES, f32), _new_factors(registers(12, f32)), registers(4, f32)
    half = i32(0)
    while half < CHUNK:
        fill(partial, _SCORES, f32(0))
        for k_step in range(smem.block_k // 8):
            key = i32(8 * k_step + TILE.column(0))
            _load_decays(smem, factors.reader, factors.lagged, g, key)
            for i in unrolled(2):
                cut = (TILE.row(2 * i) & -2 * half) + half if half else TILE.row(2 * i) + 1
                PAIR.load(part(at_cut, 2 * i), g + cut * smem.g_pitch + 4 * key)
            for i in unrolled(4):
                since_cut = factors.reader[i] - at_cut[i]
                factors.reader[i] = exp2(since_cut if TILE.row(i) & half else -since_cut)
                factors.writer[i] = factors.reader[i] * (weights[i >> 1] * _UNTRUNCATED)
                if smem.traits.rwkv:
                    factors.lagged[i] = exp2(factors.lagged[i] - at_cut[i])
            _score_keys(smem, partial, slot, key, factors, at_cut, False)
        for i in unrolled(_SCORES):  # a later, coarser cut replaces what this one leaves between other tokens
            scores[i] = partial[i] if TILE.row(i % FRAGMENT) ^ TILE.column(i % FRAGMENT) >= half else scores[i]
        half = i32(max(2 * half, 1))


@device
def _prepare_per_key_decay(smem: ChunkSmem, slot: int, workspace: int, gates: Gates, scale: float) -> None:
    """As in GLA, the scores are `(q exp(g)) @ (k exp(-g)).T`, here in tf32 for its range.

    Where the decay is too steep even for that, `_score_by_halves` finds them. The tiles are rescaled in place by
    factors of at most 1: q and a by the decay since the chunk's start, and k and b by the decay until its end. The
    delta rule's k is kept both ways, and has its weight where it writes.
    """
    traits, g, weights = smem.traits, i32(workspace + smem.g), TILE.row_vector()
    scores, steep_scores = registers(_SCORES, f32), registers(_SCORES, f32)
    for i in unrolled(2):
        weights[i] = shfl_idx(gates.weight, TILE.row(2 * i)) if traits.delta else f32(1)
    steep = _cumsum_per_key(smem, slot, g)
    fill(steep_scores, _SCORES, f32(0))
    if steep:
        _score_by_halves(smem, steep_scores, slot, g, weights)

    factors, to_end, g_last = _new_factors(registers(12, f32)), registers(4, f32), registers(2, f32)
    fill(scores, _SCORES, f32(0))
    for k_step in unrolled(smem.block_k // 8):
        key = i32(8 * k_step + TILE.column(0))
        PAIR.load(g_last, g + CHUNK * smem.g_pitch + 4 * key)
        _load_decays(smem, factors.reader, factors.lagged, g, key)
        for i in unrolled(4):
            factors.writer[i] = exp2(_TRUNCATED - factors.reader[i]) * weights[i >> 1]
            to_end[i] = exp2(g_last[i & 1] - factors.reader[i]) * weights[i >> 1]
            factors.reader[i] = exp2(factors.reader[i])
            if traits.rwkv:
                factors.lagged[i] = exp2(factors.lagged[i])
        _score_keys(smem, scores, slot, key, factors, to_end, True)

    # Mask and store them
    for i in unrolled(_SCORES):
        t, s = TILE.row(i % FRAGMENT), TILE.column(i % FRAGMENT)
        score = steep_scores[i] if steep else scores[i]
        scores[i] = (score * scale if s <= t else f32(0)) if i < _AK else (score if s < t else f32(0))
    if traits.outputs:
        smem.A.store(slot + smem.Aqk, part(scores, _QK))
    if traits.rwkv:
        if traits.outputs:
            smem.A.store(slot + smem.Aqb, part(scores, _QB))
        smem.A.store(slot + smem.Aak, part(scores, _AK))
    if traits.delta:
        TILE.scale(part(scores, _AB), f32(-1))
    if traits.dplr:
        solve_tril(part(scores, _AB), workspace + smem.solver)
        smem.A.store_split(slot + smem.inverse, part(scores, _AB))


@device
def prepare_chunk(smem: ChunkSmem, slot: int, workspace: int, gates: Gates, scale: float) -> None:
    if smem.traits.per_key_decay:
        _prepare_per_key_decay(smem, slot, workspace, gates, scale)
    else:
        _prepare_scalar_decay(smem, slot, workspace, gates, scale)


@device
def decay_per_key(smem: ChunkSmem, h: Registers, slot: int) -> None:
    """A consumer's `h *= exp(g_last)`. It loads the column vector two keys at a time, as it needs them."""
    decay = registers(2, f32)
    for n in unrolled(smem.block_k // 8):
        PAIR.load(decay, slot + smem.decay + 4 * (8 * n + TILE.column(0)))
        for i in unrolled(4):
            h[4 * n + i] *= decay[i & 1]
