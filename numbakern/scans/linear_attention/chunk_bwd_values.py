"""The chunked passes by values, which are flash-linear-attention's `chunk_fwd_h` and `chunk_bwd_dhu` with `dv`.

Forward, which `summary` traits ask for, it takes h through `chunk_fwd`'s recurrence with no outputs. It leaves v_new
or RWKV-7's u, and a checkpoint of h at the start of each segment. Backward it takes the chunks last first:

    dv = weight * exp(g_last - g) * (k @ dh.T) + Aqk.T @ do + D * do
    dh = exp(g_last) * dh + (scale * exp(g) * do).T @ q

    delta rule:  dv = inverse.T @ dv;  dh -= (exp(g) * dv).T @ k
    RWKV-7:      du = inverse.T @ (b @ dh.T + Aqb.T @ do);  dv += Aak.T @ du;  dh += du.T @ a

It leaves dv, du, and a checkpoint of dh at the end of each interval. The tiles and the warps' roles are `chunk_fwd`'s:
producers prepare a chunk each, here with its matrices transposed, and consumers hold 16 rows of the state each.
"""

from dataclasses import replace
from typing import Any

from numba import cuda

from numbakern.compiler.language import Registers, device, f32, i32, part, registers, u32, unrolled
from numbakern.compiler.parameters import F32, I32
from numbakern.ptx import memory
from numbakern.ptx.arithmetic import divide, opaque
from numbakern.ptx.sync import barrier_sync
from numbakern.ptx.warp import shfl_idx, syncwarp, warp
from numbakern.scans.linear_attention.access import Block, find_sequence, first_checkpoint, flag_head, not_finite
from numbakern.scans.linear_attention.chunk_bwd_tiles import (
    LANE_TOKENS,
    CheckpointedState,
    Rotation,
    first_phases,
    gather_dts,
    transpose,
)
from numbakern.scans.linear_attention.chunk_prepare import (
    STAGE_BARRIER,
    ChunkSmem,
    decay_per_key,
    load_chunk,
    prepare_chunk,
)
from numbakern.scans.linear_attention.chunk_tiles import (
    FRAGMENT,
    TILE,
    chunk_token,
    load_fragments,
    load_token_vector,
    store_fragments,
)
from numbakern.scans.linear_attention.layouts import CHUNK, LANE_PAIRS, MATRIX_BYTES, WARP_ROWS, ChunkLayout
from numbakern.scans.linear_attention.problem import BackwardParams, States
from numbakern.scans.linear_attention.recurrence import GATE_WORDS
from numbakern.tiles.elements import fill


@device
def _transpose_matrix(matrix: int) -> None:
    words = registers(4, u32)
    load_fragments(words, matrix)
    transpose(words)
    store_fragments(matrix, words)


@device
def _decay_state(smem: ChunkSmem, h: Registers, decay: Registers, weight_at_end: Registers, slot: int) -> None:
    """`h *= exp(g_last)`. It also loads the two column vectors, which are ones where the tiles hold their decays."""
    if smem.traits.per_key_decay:
        decay_per_key(smem, h, slot)
        fill(decay, 4, f32(1))
        fill(weight_at_end, 4, f32(1))
    else:
        load_token_vector(decay, slot + smem.decay)
        load_token_vector(weight_at_end, slot + smem.weight_at_end)
        smem.H.scale(h, shfl_idx(decay[3], 3))


@device
def _update_weighted(
    state: CheckpointedState, h: Registers, x: Registers, weights: Registers, scale: float, tile: int
) -> None:
    """`h += (x * weights * scale) @ tile`."""
    weighted = TILE.registers()
    for i in unrolled(FRAGMENT):
        weighted[i] = x[i] * (weights[TILE.column_slot(i)] * scale)
    state.update(h, weighted, tile)


@device
def _apply_inverse(smem: ChunkSmem, x: Registers, operand: Registers, slot: int) -> None:
    """Replace `x` by its product with the chunk's inverse, which `operand` gets too, rounded."""
    smem.V.to_operand(operand, x)
    smem.V.zero(x)
    smem.A.mma_split(x, operand, slot + smem.inverse)
    smem.V.to_operand(operand, x)


@device
def _forward_step(smem: ChunkSmem, state: CheckpointedState, h: Registers, slot: int, row: int) -> None:
    """v_new or u replaces the warp's columns of v in shared memory."""
    traits, V = smem.traits, smem.V
    v, u, operand = V.registers(), V.registers(), V.operand()
    decay, weight_at_end = V.column_vector(), V.column_vector()
    smem.value_tile.by_token.load_a(operand, slot + smem.v, row, 0)
    V.from_operand(v, operand)

    # Inter-chunk
    if traits.dplr:
        state.read(u, h, i32(slot + smem.solved), slot)
    _decay_state(smem, h, decay, weight_at_end, slot)

    # Solve the WY form, and update the state
    if traits.rwkv:
        smem.A.mma(u, operand, slot + smem.Aak)
        _apply_inverse(smem, u, operand, slot)
        state.update(h, u, slot + smem.b)
    if traits.delta:
        for i in unrolled(FRAGMENT):
            v[i] -= u[i] * decay[V.column_slot(i)]
        _apply_inverse(smem, v, operand, slot)
        # The pass by keys adds up v_new as it is stored. If this state holds just that, the next chunk corrects its
        # rounding too. So what weighting it rounds away is written as well.
        rounded = V.operand()
        V.from_operand(u, operand)
        V.mul_columns(u, weight_at_end)
        V.to_operand(rounded, u)
        V.from_operand(v, rounded)
        for i in unrolled(FRAGMENT):
            v[i] = u[i] - v[i]
        state.update(h, u, slot + smem.k)
        if not traits.per_key_decay:
            state.update(h, v, slot + smem.k)
    else:
        _update_weighted(state, h, v, weight_at_end, f32(1), slot + smem.k)
    if traits.dplr:
        smem.value_tile.store_transposed(slot + smem.v, row, operand)


@device
def _backward_step(
    smem: ChunkSmem, state: CheckpointedState, dh: Registers, slot: int, row: int, scale: float, D: float
) -> bool:
    """The tile of v holds do, and gets dv. That of z gets RWKV-7's du. Returns whether dv has an infinity or a NaN."""
    traits, V, A = smem.traits, smem.V, smem.A
    do, dv = V.registers(), registers(2 * FRAGMENT, f32)
    du, do_operand, operand = part(dv, FRAGMENT), V.operand(), V.operand()
    decay, weight_at_end = V.column_vector(), V.column_vector()
    smem.value_tile.by_token.load_a(do_operand, slot + smem.v, row, 0)
    V.from_operand(do, do_operand)

    # Inter-chunk: read dh as it was at the chunk's end
    state.read(dv, dh, i32(slot + smem.k), i32(slot + smem.b))
    _decay_state(smem, dh, decay, weight_at_end, slot)
    for i in unrolled(FRAGMENT):
        dv[i] *= weight_at_end[V.column_slot(i)]
        if traits.skips:
            dv[i] += D * do[i]

    # Intra-chunk, and the outputs' part of dh
    A.mma(dv, do_operand, slot + smem.Aqk)
    _update_weighted(state, dh, do, decay, scale, slot + smem.q)

    # Back through the WY form
    if traits.rwkv:
        A.mma(du, do_operand, slot + smem.Aqb)
        _apply_inverse(smem, du, operand, slot)
        A.mma(dv, operand, slot + smem.Aak)
        state.update(dh, du, slot + smem.a)
        smem.value_tile.store_transposed(slot + smem.z, row, operand)
    if traits.delta:
        _apply_inverse(smem, dv, operand, slot)
        _update_weighted(state, dh, dv, decay, f32(-1), slot + smem.solved)
    V.to_operand(operand, dv)
    smem.value_tile.store_transposed(slot + smem.v, row, operand)
    return not_finite(dv, FRAGMENT)


def build(layout: ChunkLayout) -> Any:
    smem, chunks, threads, block_v = ChunkSmem.of(layout), layout.chunks, layout.threads, layout.block_v
    traits, ahead, backward = smem.traits, layout.stages - 2, layout.traits.outputs
    ends = replace(smem.thread_state, traits=replace(traits, types=(), summary=False))
    state, wait_for_oldest = (
        CheckpointedState(smem.key_tile, 1 + (backward and traits.rwkv)),
        memory.cp_async_wait(ahead),
    )
    rotation, rotates = Rotation(smem.key_tile, smem.angle_tile, queries=backward), layout.pairs > 0
    lane_phases, whole = max(LANE_PAIRS * rotation.groups, 1), backward or traits.dplr

    @device
    def first_token(block: Block, index: int) -> int:
        """The first token of the chunk that is taken as number `index`. If there is none, it is past the end."""
        first = i32((block.length - 1 & -CHUNK) - CHUNK * index if backward else CHUNK * index)
        return i32(first if first >= 0 else block.length)

    @device
    def store_chunk(params: BackwardParams, block: Block, slot: int, first: int) -> None:
        grads, work, sizes = params.grads, params.work, params.sizes
        values, row = smem.value_tile, i32(block.tile * block_v)
        if backward:
            values.store(slot + smem.v, grads.v, block, first, row, sizes.dim_v)
            if traits.rwkv:
                values.store(slot + smem.z, work.du, block, first, row, sizes.dim_v)
        elif traits.dplr:
            values.store(slot + smem.v, work.u, block, first, row, sizes.dim_v)

    @device
    def rotate(
        params: BackwardParams,
        phases: Registers,
        origin: int,
        block: Block,
        slot: int,
        index: int,
        dt: float,
        chunk: int,
    ) -> None:
        """Backward it finds the chunk's phases, which lie from `origin` on. Forward it fetches those of the next."""
        work, sizes = params.work, params.sizes
        first = first_token(block, index if backward else i32(index + chunks))
        address = origin + (first >> 4) * work.phases.strides[0]
        pairs = i32(sizes.pairs * ((first < block.length) & (block.tile * backward == 0)))
        angles, dts = registers(rotation.words, u32), registers(LANE_TOKENS, f32)
        rotation.load_angles(angles, i32(slot + smem.angles))
        gather_dts(dts, dt)
        if backward:
            rotation.rotate_from_end(smem, slot, chunk, angles, dts, phases, address, pairs)
        else:
            rotation.rotate(slot, i32(slot + smem.k), angles, dts, phases)
            rotation.fetch_phases(phases, address, pairs)

    @device
    def producer(params: BackwardParams, block: Block, iters: int, scale: float) -> None:
        tokens, _, work, varlen, sizes = params
        chunk, dt_bias, gate_words = warp(), traits.head_constants(tokens, block)[0], registers(GATE_WORDS, u32)
        token = i32(first_token(block, chunk) + chunk_token())
        traits.fetch_gates(gate_words, tokens, block, token)
        phases, origin = registers(lane_phases, f32), first_phases(work.phases, varlen, block)
        if rotates:
            pairs = i32(0 if backward or CHUNK * chunk >= block.length else sizes.pairs)
            rotation.fetch_phases(phases, origin + chunk * work.phases.strides[0], pairs)
        for k_iter in range(i32(-ahead), i32(iters + 2)):
            # Store what the consumers finished in the last iteration, and start to refill its slot
            index, slot = i32(k_iter * chunks + chunk), smem.slot(k_iter + ahead, chunk)
            if k_iter >= 2:
                store_chunk(params, block, slot, first_token(block, i32(index - 2 * chunks)))
            if k_iter + ahead < iters:
                first = first_token(block, i32(index + ahead * chunks))
                load_chunk(smem, tokens, tokens.o if backward else tokens.v, sizes, block, slot, first)
            memory.cp_async_commit()

            # Prepare the chunk whose loads are the oldest
            if 0 <= k_iter < iters:
                gates, slot = traits.gates(gate_words, dt_bias, token < block.length), smem.slot(k_iter, chunk)
                token = i32(first_token(block, i32(index + chunks)) + chunk_token())
                traits.fetch_gates(gate_words, tokens, block, token)
                wait_for_oldest()
                syncwarp()
                if rotates:
                    rotate(params, phases, origin, block, slot, index, gates.dt, chunk)
                prepare_chunk(smem, slot, smem.workspace(chunk), gates, scale)
                if backward:
                    _transpose_matrix(i32(slot + smem.Aqk))
                    if traits.dplr:
                        _transpose_matrix(i32(slot + smem.inverse))
                        _transpose_matrix(i32(slot + smem.inverse + MATRIX_BYTES))
                    if traits.rwkv:
                        _transpose_matrix(i32(slot + smem.Aqb))
                        _transpose_matrix(i32(slot + smem.Aak))
            if 0 <= k_iter <= iters:
                barrier_sync(STAGE_BARRIER, threads)

    @device
    def consumer(
        params: BackwardParams, states: States, block: Block, iters: int, base: int, interval: int, scale: float
    ) -> None:
        """The sequence's checkpoints are `interval` tokens apart, from number `base` on. Backward, `h` is dh."""
        tokens, work, sizes = params.tokens, params.work, params.sizes
        first_row, D = i32(WARP_ROWS * (warp() - chunks)), traits.head_constants(tokens, block)[1]
        row, h = i32(block.tile * block_v + first_row), smem.H.registers()
        ends.load(h, tokens, states, sizes, block, i32(row + TILE.row(0)), TILE.column(0))
        checkpoints, dim_k = work.dh if backward else work.h, i32(sizes.dim_k if row < sizes.dim_v else 0)
        last = divide(max(block.seqlen - 1, 0), interval)[0]
        saved, failed = last if backward else i32(0), False
        if block.seqlen:
            state.save(h, checkpoints, i32(base + saved), block.head, row, dim_k)
        barrier_sync(STAGE_BARRIER, threads)
        for k_iter in range(iters):
            slot, index = smem.slot(k_iter, 0), i32(k_iter * chunks)
            end = i32(min(index + chunks, block.length + CHUNK - 1 >> 4))
            while index < end:
                first = first_token(block, index)
                if backward:
                    failed |= _backward_step(smem, state, h, slot, first_row, scale, D)
                    due = (first == i32(saved * interval)) & (saved > 0)
                else:
                    _forward_step(smem, state, h, slot, first_row)
                    due = (i32(first + CHUNK) == i32((saved + 1) * interval)) & (saved < last)
                if due:
                    saved = i32(saved - 1 if backward else saved + 1)
                    state.save(h, checkpoints, i32(base + saved), block.head, row, dim_k)
                slot, index = i32(slot + smem.slot_bytes), i32(index + 1)
            barrier_sync(STAGE_BARRIER, threads)
        if backward:  # if the store shared the columns' numbers with the load, they would take up registers throughout
            ends.store(h, tokens, states, sizes, block, i32(row + TILE.row(0)), i32(opaque(TILE.column(0))))
            if failed or not_finite(h, smem.H.count):
                flag_head(work.failed, sizes.heads, block.sequence, block.head)

    @cuda.jit(launch_bounds=(threads, 1))
    def chunk_bwd_values(params: BackwardParams, states: States, interval: I32, scale: F32) -> None:
        varlen, sizes = params.varlen, params.sizes
        # With no u to find, the forward pass ends at its last checkpoint.
        sequence, segment, head, group, tile, batch, start, length, remaining, seqlen = find_sequence(varlen, sizes)
        needed = length if whole else i32(divide(max(length - 1, 0), interval)[0] * interval)
        block = Block(sequence, segment, head, group, tile, batch, start, needed, remaining, seqlen)
        iters = divide(needed + CHUNK * chunks - 1, CHUNK * chunks)[0]
        if warp() < chunks:
            producer(params, block, iters, scale)
        else:
            base = first_checkpoint(varlen, block.sequence, interval)
            consumer(params, states, block, iters, base, interval, scale)

    return chunk_bwd_values
