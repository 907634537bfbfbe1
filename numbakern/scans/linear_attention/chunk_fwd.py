"""The recurrence of `problem` in chunks of 16 tokens on `mma.sync`: the chunkwise parallel form (Mamba-2's SSD, GLA),
with the WY form for the delta rule and RWKV-7. For one chunk, with g its cumulative log decay and h [V, K] the state:

    o = scale * exp(g) * (q @ h.T) + Aqk @ v                        o_inter + o_intra
    h = exp(g_last) * h + (v * weight * exp(g_last - g)).T @ k

    delta rule:  v_new = inverse @ (v - (k * exp(g)) @ h.T) takes the place of v
    RWKV-7:      u = inverse @ (a @ h.T + Aak @ v) is written with b, and read through Aqb, as v is with k and Aqk

Unlike flash-linear-attention's, it is one fused kernel, and h stays in registers from the first token to the last.
A block takes `block_v` rows of one head's state, and its warps are specialized:

- `chunks` producers take one chunk each in every iteration. They load its tiles by `cp.async`, rotate q and k for
  Mamba-3, work out Aqk, the inverse and the decays (`chunk_prepare`), and store the outputs.
- `state_warps` consumers hold 16 rows of h each, as an accumulator [16, block_k], and take them through the chunks
  that were prepared an iteration before. Once rounded, h is an A operand as it lies. Their other tiles are those rows
  by the chunk's tokens, such as v.T and o.T, so nothing passes between them.

A stage has a slot for each producer, and one barrier ends each iteration.
"""

from typing import Any

from numba import cuda
from numba.cuda import libdevice

from numbakern.base import dtypes
from numbakern.compiler.language import Registers, device, f32, i32, part, registers, u32, unrolled
from numbakern.compiler.parameters import F32
from numbakern.ptx import memory
from numbakern.ptx.arithmetic import divide, opaque
from numbakern.ptx.sync import bar_sync, barrier_sync
from numbakern.ptx.warp import LANES, shfl_idx, syncwarp, warp
from numbakern.scans.linear_attention.access import Block, clear_flag, find_segment, not_finite, set_flag
from numbakern.scans.linear_attention.chunk_prepare import (
    ROTATION_BARRIER,
    STAGE_BARRIER,
    ChunkSmem,
    decay_per_key,
    load_chunk,
    normalize_qk,
    prefetch_chunk,
    prepare_chunk,
    rotate_tile,
)
from numbakern.scans.linear_attention.chunk_tiles import (
    FRAGMENT,
    SINGLE,
    TILE,
    chunk_token,
    load_token_vector,
    own_pair,
)
from numbakern.scans.linear_attention.layouts import CHUNK, WARP_ROWS, ChunkLayout
from numbakern.scans.linear_attention.problem import Retry, Sizes, States, Tokens
from numbakern.scans.linear_attention.recurrence import GATE_WORDS
from numbakern.scans.varlen import Varlen
from numbakern.scans.varlen_device import check_and_pad
from numbakern.tiles.accumulator import Accumulator
from numbakern.tiles.activations import activation_function

_silu = activation_function("silu", dtypes.FLOAT32)
_O_AND_U = Accumulator(2 * WARP_ROWS, CHUNK)
"""The two tiles that read the state, one above the other."""

# The producers' rotation of q and k, for Mamba-3. A lane has one pair of keys in each 32.


@device
def _rotate_pair(smem: ChunkSmem, phase: float, slot: int, chunk: int, dt: float, pair: int, pairs: int) -> float:
    """All producers call this together, lane t with the `dt` of token t. Returns the phase after their chunks."""
    within, sines, cosines, angle_sum = registers(CHUNK, f32), registers(CHUNK, f32), registers(CHUNK, f32), f32(0)
    for t in unrolled(CHUNK):
        angle = smem.angle_tile.pair.read(smem.angle_tile.address(slot + smem.angles, t, pair))
        angle_sum += f32(angle) * shfl_idx(dt, t)
        within[t] = angle_sum
    SINGLE.write(smem.workspace(chunk) + smem.angle_sums + 4 * pair, angle_sum)
    bar_sync(ROTATION_BARRIER, LANES * smem.chunks)

    start = end = phase
    for other in unrolled(smem.chunks):
        start = end if other == chunk else start
        end += SINGLE.read(smem.workspace(other) + smem.angle_sums + 4 * pair)
    if pair < pairs:
        for t in unrolled(CHUNK):
            sines[t], cosines[t] = libdevice.fast_sinf(start + within[t]), libdevice.fast_cosf(start + within[t])
        rotate_tile(smem.key_tile, slot + smem.k, pair, sines, cosines)
        if smem.traits.outputs:
            rotate_tile(smem.key_tile, slot + smem.q, pair, sines, cosines)
    return smem.traits.phases.wrap(end)


# The consumers' step


@device
def chunk_step(smem: ChunkSmem, h: Registers, slot: int, row: int, scale: float, D: float) -> bool:
    """Take the warp's 16 rows of h, which start at the block's `row`, through one chunk.

    The outputs replace those columns of v in shared memory. Returns whether any of them is infinite or NaN.
    """
    traits, H, V = smem.traits, smem.H, smem.V
    A, keys, values = smem.A, smem.key_tile.by_token, smem.value_tile
    state, o_and_u, v = smem.warp_state, _O_AND_U.registers(), V.registers()
    o, u = o_and_u, part(o_and_u, FRAGMENT)
    v_operand, operand, decay, weight_at_end = V.operand(), V.operand(), V.column_vector(), V.column_vector()
    values.by_token.load_a(v_operand, slot + smem.v, row, 0)
    V.from_operand(v, v_operand)
    if not traits.per_key_decay:
        load_token_vector(decay, slot + smem.decay)
        load_token_vector(weight_at_end, slot + smem.weight_at_end)

    # Inter-chunk: read the state as it was at the chunk's start, and then decay it to the chunk's end
    _O_AND_U.zero(o_and_u)
    if traits.outputs:
        state.read(o_and_u, h, i32(slot + smem.q), i32(slot + smem.solved))
    elif traits.dplr:
        state.read(u, h, i32(slot + smem.solved), slot)
    if traits.per_key_decay:  # the tiles of q, k, a and b hold their decays already
        decay_per_key(smem, h, slot)
    else:
        H.scale(h, shfl_idx(decay[3], 3))
        _O_AND_U.mul_columns(o_and_u, decay)

    # WY form: solve for v_new, which replaces v, or for RWKV-7's u
    if traits.dplr:
        if traits.rwkv:
            A.mma(u, v_operand, slot + smem.Aak)
        else:
            for i in unrolled(FRAGMENT):
                u[i] = v[i] - u[i]
        V.to_operand(operand, u)
        V.zero(v)
        A.mma_split(v, operand, slot + smem.inverse)
        V.to_operand(operand if traits.rwkv else v_operand, v)

    # Update the state
    if traits.per_key_decay:
        H.mma(h, v_operand, keys, slot + smem.k, 0)
        if traits.rwkv:
            H.mma(h, operand, keys, slot + smem.b, 0)
    else:
        weighted = V.registers()
        V.times_columns(weighted, v, weight_at_end)
        V.to_operand(operand, weighted)
        H.mma(h, operand, keys, slot + smem.k, 0)

    failed = False
    if traits.outputs:
        # Intra-chunk
        for i in unrolled(FRAGMENT):
            o[i] = o[i] * scale + D * v[i] if traits.skips else o[i] * scale
        A.mma(o, v_operand, slot + smem.Aqk)
        if traits.rwkv:
            A.mma(o, operand, slot + smem.Aqb)
        failed = not_finite(o, FRAGMENT)

        # Gate the output, and leave it for the producer
        if traits.gated:
            z = V.registers()
            values.by_token.load_a(operand, slot + smem.z, row, 0)
            V.from_operand(z, operand)
            for i in unrolled(FRAGMENT):
                o[i] *= _silu(z[i])
        V.to_operand(operand, o)
        values.store_transposed(slot + smem.v, row, operand)
    return failed


def build(layout: ChunkLayout) -> Any:
    smem, chunks, threads, block_v = ChunkSmem.of(layout), layout.chunks, layout.threads, layout.block_v
    traits, ahead = smem.traits, layout.stages - 2
    state, lane_pairs, wait_for_oldest = smem.thread_state, smem.lane_pairs, memory.cp_async_wait(ahead)

    @device
    def producer(tokens: Tokens, states: States, sizes: Sizes, block: Block, iters: int, scale: float) -> None:
        chunk, dt_bias = warp(), traits.head_constants(tokens, block)[0]
        gate_words, phases = registers(GATE_WORDS, u32), registers(lane_pairs, f32)
        token = i32(CHUNK * chunk + chunk_token())
        traits.fetch_gates(gate_words, tokens, block, token)
        if traits.rotates:
            for n in unrolled(lane_pairs):
                phases[n] = state.load_phase(states, sizes, block, own_pair(n))

        for k_iter in range(i32(-ahead), i32(iters + 2)):
            # Store the outputs that the consumers finished in the last iteration, and start to refill their slot
            first, slot = i32(CHUNK * (k_iter * chunks + chunk)), smem.slot(k_iter + ahead, chunk)
            if traits.outputs:  # noqa: SIM102 (the outer test is folded away)
                if k_iter >= 2:
                    done = i32(first - 2 * CHUNK * chunks)
                    smem.value_tile.store(slot + smem.v, tokens.o, block, done, i32(block.tile * block_v), sizes.dim_v)
            if k_iter + ahead < iters:
                load_chunk(smem, tokens, tokens.v, sizes, block, slot, i32(first + ahead * CHUNK * chunks))
            memory.cp_async_commit()
            if ahead == 0:
                prefetch_chunk(smem, tokens, sizes, block, i32(first + CHUNK * chunks))

            # Prepare the chunk whose loads are the oldest
            if 0 <= k_iter < iters:
                gates = traits.gates(gate_words, dt_bias, token < block.length)
                token, slot = i32(token + CHUNK * chunks), smem.slot(k_iter, chunk)
                traits.fetch_gates(gate_words, tokens, block, token)
                wait_for_oldest()
                syncwarp()
                if traits.normalize_qk:
                    normalize_qk(smem, slot)
                if traits.rotates:
                    for n in unrolled(smem.pairs // LANES):
                        phases[n] = _rotate_pair(smem, phases[n], slot, chunk, gates.dt, own_pair(n), sizes.pairs)
                    syncwarp()
                prepare_chunk(smem, slot, smem.workspace(chunk), gates, scale)
            if 0 <= k_iter <= iters:
                barrier_sync(STAGE_BARRIER, threads)

        if traits.rotates:  # noqa: SIM102
            if chunk == 0 and block.tile == 0:
                for n in unrolled(lane_pairs):
                    state.store_pair(phases[n], tokens, states, sizes, block, own_pair(n))

    @device
    def consumer(
        tokens: Tokens, states: States, sizes: Sizes, block: Block, iters: int, scale: float, retry: Retry
    ) -> None:
        first_row, D = i32(WARP_ROWS * (warp() - chunks)), traits.head_constants(tokens, block)[1]
        row, h = i32(block.tile * block_v + first_row + TILE.row(0)), smem.H.registers()
        state.load(h, tokens, states, sizes, block, row, TILE.column(0))
        barrier_sync(STAGE_BARRIER, threads)
        for k_iter in range(iters):
            slot, tokens_left = smem.slot(k_iter, 0), i32(min(block.length - k_iter * CHUNK * chunks, CHUNK * chunks))
            while tokens_left > 0:
                if chunk_step(smem, h, slot, first_row, scale, D):
                    set_flag(retry.failed, sizes, block)
                slot, tokens_left = i32(slot + smem.slot_bytes), i32(tokens_left - CHUNK)
            barrier_sync(STAGE_BARRIER, threads)
        # If the store shared the columns' numbers with the load, they would take up registers throughout.
        state.store(h, tokens, states, sizes, block, row, i32(opaque(TILE.column(0))))
        if not_finite(h, smem.H.count):
            set_flag(retry.failed, sizes, block)

    @cuda.jit(launch_bounds=(threads, 1))
    def chunk_fwd(tokens: Tokens, states: States, varlen: Varlen, sizes: Sizes, scale: F32, retry: Retry) -> None:
        check_and_pad(varlen)
        block = find_segment(varlen, sizes, traits.summary)
        if block.length < 0:
            return
        clear_flag(retry.failed, sizes, block)
        iters = divide(block.length + CHUNK * chunks - 1, CHUNK * chunks)[0]
        if warp() < chunks:
            producer(tokens, states, sizes, block, iters, scale)
        else:
            consumer(tokens, states, sizes, block, iters, scale, retry)

    return chunk_fwd
