"""The steps of `chunk_bwd_keys` for a decay of each key, as in GLA, Kimi delta attention and RWKV-7.

    dq = scale * exp(g) * (do @ h) + exp(g) * (dA @ (k * exp(-g))),            dA = tril(scale * do @ v.T)
    dk = exp(g_last - g) * (v @ dh) + exp(-g) * (dA.T @ (q * exp(g)))
    dg = dg_last + reverse_cumsum(q * dq - k * dk)

As in the forward pass, the two factors of `exp(g_i - g_j)` go to the two sides of a tf32 product. Where the decay is
too steep for that, the tokens take part one at a time. RWKV-7 has a second tile of each kind: a and du beside q and
do, and b and u beside k and v.
"""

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
from numbakern.ptx import mma
from numbakern.ptx.arithmetic import exp2, maximum
from numbakern.ptx.warp import lane, shfl_idx, vote_any
from numbakern.scans.linear_attention.access import (
    Block,
    at_token,
)
from numbakern.scans.linear_attention.chunk_bwd_interval import KeysSmem, Targets, WarpCoord
from numbakern.scans.linear_attention.chunk_prepare import clamped_log2
from numbakern.scans.linear_attention.chunk_tiles import (
    FRAGMENT,
    QUAD,
    TILE,
)
from numbakern.scans.linear_attention.layouts import (
    CHUNK,
    TOKEN_VECTOR_BYTES,
)
from numbakern.tiles.accumulator import quad_lane
from numbakern.tiles.elements import fill

_STEEPEST = f32(60)
"""The log2 of the largest factor. Gradients can be tiny, so this leaves them more range than the forward pass does."""
_VANISHED = f32(-126)
_HALF_UNIT = 1 << 12
"""Half a unit in tf32's last place. Tensor cores truncate, so adding this rounds."""
_BOTH = 2 * FRAGMENT
_mma_tf32 = mma.mma_sync(dtypes.FLOAT32)


@device
def per_key_prepare(smem: KeysSmem, coord: WarpCoord, scale: float) -> None:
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
def per_key_forward_step(smem: KeysSmem, h: Registers, coord: WarpCoord, grads: Targets, scale: float) -> None:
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
def per_key_backward_step(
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
