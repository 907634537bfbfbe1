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

The steps here are for one decay for each token. `chunk_bwd_per_key` has those for a decay of each key,
`chunk_bwd_rotation` has Mamba-3's rotation, and `chunk_bwd_interval` the shared memory.
"""

import math
from typing import Any, NamedTuple

from numba import cuda

from numbakern.base import dtypes
from numbakern.compiler.language import (
    Registers,
    at,
    device,
    f32,
    i32,
    part,
    registers,
    shared_memory,
    u32,
    unrolled,
)
from numbakern.compiler.parameters import F32, I32
from numbakern.ptx import memory
from numbakern.ptx.arithmetic import divide, exp2
from numbakern.ptx.sync import barrier_sync
from numbakern.ptx.warp import LANES, lane, shfl_idx, shfl_xor, uniform, warp
from numbakern.scans.linear_attention.access import (
    Block,
    find_interval,
    first_checkpoint,
    flag_head,
    not_finite,
)
from numbakern.scans.linear_attention.chunk_bwd_interval import (
    DCARRY,
    DG,
    DWEIGHT,
    Copier,
    Cursor,
    KeysSmem,
    Targets,
    WarpCoord,
    store_scalars,
    store_sums,
    sum_four,
)
from numbakern.scans.linear_attention.chunk_bwd_per_key import (
    per_key_backward_step,
    per_key_forward_step,
    per_key_prepare,
)
from numbakern.scans.linear_attention.chunk_bwd_rotation import (
    fetch_rotation,
    keep_rotation,
    rotate_chunk,
    rotation_cursors,
    unrotate_gradients,
)
from numbakern.scans.linear_attention.chunk_prepare import STAGE_BARRIER, cumsum_log2
from numbakern.scans.linear_attention.chunk_tiles import (
    FRAGMENT,
    QUAD,
    SINGLE,
    TILE,
    chunk_token,
    token_slot,
)
from numbakern.scans.linear_attention.layouts import (
    CHUNK,
    LANE_PAIRS,
    WARP_KEYS,
    KeysLayout,
)
from numbakern.scans.linear_attention.problem import BackwardParams, Scratch, Sizes, Tokens
from numbakern.scans.linear_attention.recurrence import GATE_WORDS, Gates
from numbakern.tiles.accumulator import quad_sum
from numbakern.tiles.elements import Elements, fill
from numbakern.tiles.reductions import Reduction, add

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
    store_sums(smem, coord, DG, sum_four(dg, 4))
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
    store_sums(smem, coord, DWEIGHT, sums[0])
    if traits.rotates:
        store_sums(smem, coord, DCARRY, sums[1])
    smem.store_gradient(dk, coord, grads.k, True)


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
    all_threads, unrotates, stores_scalars = layout.threads, rotates and backward, forward and traits.has_scalars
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
            cursors = rotation_cursors(params, smem, block, warp_id)
        if forward:
            traits.fetch_gates(gate_words, tokens, block, token)
            if rotates:
                fetch_rotation(smem, angles, phases, cursors, zero)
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
                    unrotate_gradients(smem, coord_of(home, i32(index - 1), warp_id), cursors, block)
                if smem.stages == 1:
                    barrier_sync(STAGE_BARRIER, all_threads)
            loads = not ended and (smem.stages == 1 or index == 0)
            if backward:
                for chunk in range(i32(smem.chunks if loads else 0)):
                    load(sources, coord_of(home, index, chunk))
            if stores_scalars:  # noqa: SIM102 (the outer test is folded away)
                if index > 0 and warp_id == smem.warps - 1:
                    before = i32((index - 1) * interval)
                    store_scalars(smem, shared, smem.stage(shared, index - 1), work, sizes, block, before)
            if ended:
                break
            if loads:
                _cp_async_wait()
                barrier_sync(STAGE_BARRIER, all_threads)

            # A warp prepares each chunk, and then starts the loads for its next.
            if forward:  # noqa: SIM102
                if warp_id < smem.chunks:
                    gates = traits.gates(gate_words, dt_bias, token + index * interval < block.length)
                    if traits.per_key_decay:
                        per_key_prepare(smem, coord_of(home, index, warp_id), gates, scale)
                    else:
                        _prepare(smem, coord_of(home, index, warp_id), gates, scale)
                        if rotates:
                            dt = gates.dt
                            rotate_chunk(smem, coord_of(home, index, warp_id), angles, phases, dt)
            barrier_sync(STAGE_BARRIER, all_threads)
            if forward:
                if warp_id < smem.chunks:
                    traits.fetch_gates(gate_words, tokens, block, i32(token + (index + 1) * interval))
                    if rotates:
                        keep_rotation(smem, coord_of(home, index, warp_id), angles, phases, dt)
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
                        per_key_forward_step(smem, h, coord_of(home, index, chunk), targets, scale)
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
                    fetch_rotation(smem, angles, phases, cursors, i32((index + 1) * interval))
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
                        per_key_backward_step(smem, dh, dg_later, coord, targets, scale)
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
