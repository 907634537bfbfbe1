"""The steps of `chunk_bwd_keys` for a decay of each key, as in GLA, Kimi delta attention and RWKV-7.

    dq = scale * exp(g) * (do @ h) + exp(g) * (dA @ (k * exp(-g))),            dA = tril(scale * do @ v.T)
    dk = exp(g_last - g) * (v @ dh) + exp(-g) * (dA.T @ (q * exp(g)))
    dg = dg_last + reverse_cumsum(q * dq - k * dk)

As in the forward pass, the two factors of `exp(g_i - g_j)` go to the two sides of a tf32 product. Where the decay is
too steep for that, the tokens take part one at a time. RWKV-7 has a second tile of each kind: a and du beside q and
do, and b and u beside k and v. Under the delta rule v is v_new, k writes with its weight, and -k is a second reader.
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
from numbakern.ptx import mma
from numbakern.ptx.arithmetic import exp2, maximum
from numbakern.ptx.warp import shfl_idx, vote_any
from numbakern.scans.linear_attention.chunk_bwd_interval import (
    DWEIGHT,
    KeysSmem,
    Targets,
    WarpCoord,
    store_sums,
    sum_four,
)
from numbakern.scans.linear_attention.chunk_prepare import clamped_log2
from numbakern.scans.linear_attention.chunk_tiles import (
    FRAGMENT,
    QUAD,
    TILE,
    store_token_vector,
)
from numbakern.scans.linear_attention.layouts import (
    CHUNK,
    TOKEN_VECTOR_BYTES,
)
from numbakern.scans.linear_attention.recurrence import Gates
from numbakern.tiles.accumulator import quad_lane, quad_leader
from numbakern.tiles.elements import fill

_STEEPEST = f32(60)
"""The log2 of the largest factor. Gradients can be tiny, so this leaves them more range than the forward pass does."""
_VANISHED = f32(-126)
_HALF_UNIT = 1 << 12
"""Half a unit in tf32's last place. Tensor cores truncate, so adding this rounds."""
_BOTH = 2 * FRAGMENT
_mma_tf32 = mma.mma_sync(dtypes.FLOAT32)


@device
def per_key_prepare(smem: KeysSmem, coord: WarpCoord, gates: Gates, scale: float) -> None:
    factors = TILE.registers()
    if smem.traits.delta:
        store_token_vector(smem.table(coord.stage, coord.chunk) + smem.weight, gates.weight)
    fill(factors, FRAGMENT, f32(1))
    smem.prepare_dA(coord, factors, scale)


@device
def _from_quad(value: float, position: int) -> float:
    """The value of the lane at that `quad_lane`, among the four that have the same keys."""
    return shfl_idx(value, quad_leader() | position)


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
    for n in unrolled(smem.readers * smem.writers):
        target, source = (n % smem.writers, n // smem.writers) if backward else (n // smem.writers, n % smem.writers)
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
def _reader_decay(smem: KeysSmem, g: Registers, i: int) -> float:
    """The log2 decay that entry `i` of the readers sees. RWKV-7's a sees the state as the token before it left it."""
    return g[i if smem.traits.rwkv else i % FRAGMENT]


@device
def _intra_chunk(
    smem: KeysSmem, acc: Registers, keys: Registers, g: Registers, steep: bool, coord: WarpCoord, backward: bool
) -> None:
    """Add what the chunk's own tokens give: forward from the writers to the readers, and `backward` the other way."""
    sources, products, pivots = registers(_BOTH, f32), registers(_BOTH, f32), registers(2, f32)
    inputs = FRAGMENT * (smem.readers if backward else smem.writers)
    outputs = FRAGMENT * (smem.writers if backward else smem.readers)
    if not steep:
        for i in unrolled(smem.readers * FRAGMENT):
            if i < inputs:
                sources[i] = keys[i] * exp2(_reader_decay(smem, g, i) if backward else -g[i % FRAGMENT])
        fill(products, _BOTH, f32(0))
        _mma_dA(smem, products, sources, coord, backward)
        for i in unrolled(smem.readers * FRAGMENT):
            if i < outputs:
                acc[i] += products[i] * exp2(-g[i % FRAGMENT] if backward else _reader_decay(smem, g, i))
    pivot = i32(0 if steep else CHUNK)
    while pivot < CHUNK:
        for i in unrolled(smem.readers * FRAGMENT):
            if i < inputs:
                lag = backward & smem.traits.rwkv & (i >= FRAGMENT)
                sources[i] = keys[i] if TILE.column(i % FRAGMENT) == pivot + lag else f32(0)
        fill(products, _BOTH, f32(0))
        _mma_dA(smem, products, sources, coord, backward)
        for row_slot in unrolled(2):
            near = g[2 * row_slot + 1] if pivot & 1 else g[2 * row_slot]
            far = g[2 * row_slot + 5] if pivot & 1 else g[2 * row_slot + 4]
            pivots[row_slot] = _from_quad(far if pivot & 8 else near, pivot >> 1 & 3)
        for i in unrolled(smem.readers * FRAGMENT):
            if i < outputs:
                at_pivot = pivots[TILE.row_slot(i)]
                log = at_pivot - g[i % FRAGMENT] if backward else _reader_decay(smem, g, i) - at_pivot
                acc[i] += products[i] * exp2(log) if products[i] != f32(0) else f32(0)
        pivot = i32(pivot + 1)


@device
def _load_writers(smem: KeysSmem, keys: Registers, coord: WarpCoord, n: int) -> None:
    """k, with its weight under the delta rule, or as number 1 RWKV-7's b."""
    smem.load_keys(keys, coord, smem.b if n else smem.k)
    if smem.traits.delta:
        weight = TILE.column_vector()
        QUAD.load(weight, smem.token_vectors(coord) + smem.weight)
        TILE.mul_columns(keys, weight)


@device
def per_key_forward_step(smem: KeysSmem, h: Registers, coord: WarpCoord, grads: Targets, scale: float) -> None:
    """Store dq and da. The readers' gradients are also kept, without what a token takes from itself."""
    g, keys, dq = registers(_BOTH, f32), registers(_BOTH, f32), registers(_BOTH, f32)
    weighted, g_last, diagonal = TILE.registers(), TILE.row_vector(), TILE.column_vector()
    steep = _cumsum_decays(smem, g, g_last, coord)

    # Inter-chunk, and update the state
    smem.h.read(dq, h, smem.values(coord, smem.do), smem.values(coord, smem.du))
    smem.h.decay(h, exp2(g_last[0]), exp2(g_last[1]))
    for i in unrolled(smem.readers * FRAGMENT):
        dq[i] *= exp2(_reader_decay(smem, g, i)) * (scale if i < FRAGMENT else f32(1))
    for n in unrolled(smem.writers):
        _load_writers(smem, part(keys, n * FRAGMENT), coord, n)
        for i in unrolled(FRAGMENT):
            weighted[i] = keys[n * FRAGMENT + i] * exp2(g_last[TILE.row_slot(i)] - g[i])
        smem.h.update(h, weighted, smem.values(coord, smem.u if n else smem.v))

    # Intra-chunk: from earlier tokens, and then from the token itself
    _intra_chunk(smem, dq, keys, g, steep, coord, False)
    for n in unrolled(smem.readers):
        smem.kept_tile.store(smem.kept_at(coord, n), part(dq, n * FRAGMENT))
    for n in unrolled(smem.writers):
        QUAD.load(diagonal, smem.token_vectors(coord) + smem.diagonals + n * TOKEN_VECTOR_BYTES)
        for i in unrolled(FRAGMENT):
            dq[i] += keys[n * FRAGMENT + i] * (scale * diagonal[TILE.column_slot(i)])
    smem.store_gradient(dq, coord, grads.q, False)
    if smem.traits.rwkv:
        smem.store_gradient(part(dq, FRAGMENT), coord, grads.a, False)


@device
def _finish_delta(smem: KeysSmem, dk: Registers, minus_k: Registers, dk_read: Registers, coord: WarpCoord) -> None:
    """From the gradient of the weighted k, find that of the weight, and that of k as both writer and reader."""
    weight, dweight = TILE.column_vector(), TILE.column_vector()
    QUAD.load(weight, smem.token_vectors(coord) + smem.weight)
    fill(dweight, TILE.thread_columns, f32(0))
    for i in unrolled(FRAGMENT):
        dweight[TILE.column_slot(i)] -= minus_k[i] * dk[i]
        dk[i] = weight[TILE.column_slot(i)] * dk[i] - dk_read[i]
    store_sums(smem, coord, DWEIGHT, sum_four(dweight, 4))


@device
def per_key_backward_step(
    smem: KeysSmem, dh: Registers, dg_later: Registers, coord: WarpCoord, grads: Targets, scale: float
) -> None:
    """Store dk, db and dg. `dg_later` is `Σ dh ⊙ h` of the thread's keys, and moves to the chunk's start."""
    traits = smem.traits
    g, queries, dk, weighted = registers(_BOTH, f32), registers(_BOTH, f32), registers(_BOTH, f32), TILE.registers()
    g_last, diagonal, dg, dq = TILE.row_vector(), TILE.column_vector(), TILE.registers(), TILE.registers()
    second = part(queries, FRAGMENT)
    steep = _cumsum_decays(smem, g, g_last, coord)

    # Inter-chunk
    smem.dh.read(dk, dh, smem.values(coord, smem.v), smem.values(coord, smem.u))
    for i in unrolled(smem.writers * FRAGMENT):
        dk[i] *= exp2(g_last[TILE.row_slot(i)] - g[i % FRAGMENT])

    # Update dh
    smem.load_keys(queries, coord, smem.q)
    if traits.dplr:
        smem.load_keys(second, coord, smem.a if traits.rwkv else smem.k)
    if traits.delta:
        TILE.scale(second, f32(-1))
    smem.dh.decay(dh, exp2(g_last[0]), exp2(g_last[1]))
    for n in unrolled(smem.readers):
        for i in unrolled(FRAGMENT):
            decay = exp2(_reader_decay(smem, g, n * FRAGMENT + i))
            weighted[i] = queries[n * FRAGMENT + i] * decay * (f32(1) if n else scale)
        smem.dh.update(dh, weighted, smem.values(coord, smem.du if n else smem.do))

    # Intra-chunk: from later tokens, and then from the token itself, whose part cancels in dg
    _intra_chunk(smem, dk, queries, g, steep, coord, True)
    TILE.zero(dg)
    for n in unrolled(smem.readers):
        smem.kept_tile.load(dq, smem.kept_at(coord, n))
        for i in unrolled(FRAGMENT):
            dg[i] += dq[i] * queries[n * FRAGMENT + i]
    for n in unrolled(smem.writers):
        dk_or_db = part(dk, n * FRAGMENT)
        _load_writers(smem, weighted, coord, n)
        QUAD.load(diagonal, smem.token_vectors(coord) + smem.diagonals + n * TOKEN_VECTOR_BYTES)
        for i in unrolled(FRAGMENT):
            dg[i] -= weighted[i] * dk_or_db[i]
            dk_or_db[i] += queries[i] * (scale * diagonal[TILE.column_slot(i)])
        if not traits.float16:  # a diagonal that has overflowed must reach dg too, to ask for the retry
            dg[0] += f32(0) * (diagonal[0] + diagonal[1] + diagonal[2] + diagonal[3])
        if traits.delta:
            _finish_delta(smem, dk, second, dq, coord)
        smem.store_gradient(dk_or_db, coord, grads.b if n else grads.k, True)

    # The decay's gradient
    _cumsum(dg, dg_later, True)
    for i in unrolled(FRAGMENT):
        if traits.rwkv:  # `a` reads the state before its own token's decay
            dg[i] -= dq[i] * second[i]
        dg[i] = f32(0) if g[i] - g[FRAGMENT + i] < _VANISHED else dg[i]
    smem.decay_store.store(dg, i32(coord.workspace + smem.outgoing), coord, grads.log_decay)
