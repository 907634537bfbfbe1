"""The wide-key recurrence token by token, with the state in registers, like flash-linear-attention's `fused_recurrent`.

    y = wᵀρ,    ρ_l = d_l ρ_l + g k_l v

A block has a `block_k` × `block_v` tile of ρ, and a thread `thread_k` × `thread_v` of that. Warps lie along the keys,
so each has a partial y. Chunks of `CHUNK` tokens are prefetched into registers and staged in shared memory, and after a
chunk each warp sums the partial y of one token. Across blocks the keys are a split-K.

Where a sequence is split into segments, a first launch finds what each adds to the state.
"""

import math
from typing import Any

from numba import cuda

from numbakern.compiler.language import Registers, device, i32, i64, registers, u32, unrolled
from numbakern.compiler.parameters import I32, I64, Address
from numbakern.ptx.arithmetic import divide
from numbakern.ptx.warp import LANES, lane, vote_any, warp
from numbakern.scans.powers import Powers, times
from numbakern.scans.slots import Pool
from numbakern.scans.slots_device import slot_of
from numbakern.scans.varlen import TokenTensor, Varlen
from numbakern.scans.varlen_device import Column, check_and_pad, sequence_bounds, token_at
from numbakern.scans.wide_keys.plans import CHUNK, THREADS, WARPS, RecurrentTraits
from numbakern.tiles.elements import Elements, fill
from numbakern.tiles.shared import SharedMemory

_CHUNK_BITS = CHUNK.bit_length()


@device
def _short_power(base: float, exponent: int, one: float) -> float:
    """The exponent is at most `CHUNK`."""
    result = one
    for bit in unrolled(_CHUNK_BITS):
        result = result * base if exponent >> bit & 1 else result
        base = base * base
    return result


def build(traits: RecurrentTraits) -> Any:
    config, working, normalised, retries = traits.config, traits.working, traits.normalised, traits.retries
    thread_k, thread_v, block_k, block_v = config.thread_k, config.thread_v, config.block_k, config.block_v
    real, size, summarizes, pooled = working.type, working.itemsize, traits.y is None, traits.pooled
    scalars, ys, powers = Elements(working), Elements(traits.y or working), Powers(working)
    k_rows, v_rows = THREADS // block_k, THREADS // block_v
    qs, ws = (Column(dtype, CHUNK // k_rows, k_rows) for dtype in (traits.q, working))
    vs = Column(traits.v, CHUNK // v_rows, v_rows)
    smem, k_pitch, v_pitch = SharedMemory(config.layout(working)), block_k * size, block_v * size
    k_vector, v_vector = Elements(working, thread_k, "shared"), Elements(working, thread_v, "shared")

    @device
    def decay_of(decay: int, head: int, key: int, head_dim: int) -> float:
        index = head * head_dim + min(key, head_dim - 1) if normalised else head
        return scalars.read(decay + index * size) if decay else real(1)

    @device
    def add_state(rho: Registers, address: int, keys_left: int, values_left: int, head_dim_v: int) -> None:
        """A thread's values are a warp apart, so that each access of the warp is coalesced."""
        loaded = registers(thread_k * thread_v, real)
        for c in unrolled(thread_k):
            for e in unrolled(thread_v):
                loaded[c * thread_v + e] = 0
                if c < keys_left and e * LANES < values_left:
                    loaded[c * thread_v + e] = scalars.read(address + (c * head_dim_v + e * LANES) * size)
        for i in unrolled(thread_k * thread_v):
            rho[i] += loaded[i]

    @device
    def store_state(address: int, rho: Registers, keys_left: int, values_left: int, head_dim_v: int) -> None:
        for c in unrolled(thread_k):
            for e in unrolled(thread_v):
                if c < keys_left and e * LANES < values_left:
                    scalars.write(address + (c * head_dim_v + e * LANES) * size, rho[c * thread_v + e])

    @device
    def scale_row(rho: Registers, c: int, factor: float) -> None:
        for e in unrolled(thread_v):
            rho[c * thread_v + e] *= factor

    @device
    def partial_at(t: int, warp_id: int) -> int:
        return smem.partials() + (t * WARPS + warp_id) * v_pitch + lane() * v_vector.nbytes

    @device
    def token_step(rho: Registers, decays: Registers, t: int, warp_id: int) -> None:
        """One token of the chunk. In a summary k has its decay already, and nothing is read."""
        k, w = registers(thread_k, real), registers(thread_k, real)
        v, y = registers(thread_v, real), registers(thread_v, real)
        along_k = t * k_pitch + warp_id * k_vector.nbytes
        k_vector.load(k, smem.k() + along_k)
        v_vector.load(v, smem.v() + t * v_pitch + lane() * v_vector.nbytes)
        if not summarizes:
            k_vector.load(w, smem.w() + along_k)
        fill(y, thread_v, 0)
        for c in unrolled(thread_k):
            for e in unrolled(thread_v):
                if summarizes:
                    rho[c * thread_v + e] += k[c] * v[e]
                else:
                    y[e] += w[c] * rho[c * thread_v + e]
                    rho[c * thread_v + e] = decays[c] * rho[c * thread_v + e] + k[c] * v[e]
        if not summarizes:
            v_vector.store(partial_at(t, warp_id), y)

    @device
    def store_y(y: int, sums: int, values_left: int, first: bool, last: bool, t: int) -> None:
        """Sum one token's partial y over the warps. Until its `last` tile of keys, a retry accumulates in `sums`."""
        acc, partial = registers(thread_v, real), registers(thread_v, real)
        fill(acc, thread_v, 0)
        for other in unrolled(WARPS):
            v_vector.load(partial, partial_at(t, other))
            for e in unrolled(thread_v):
                acc[e] += partial[e]
        for e in unrolled(thread_v):
            if e * LANES < values_left:
                result = acc[e] if first else acc[e] + scalars.read(sums + e * LANES * size)
                if retries and not last:
                    scalars.write(sums + e * LANES * size, result)
                else:
                    ys.write(y + e * LANES * ys.size, result)

    @device
    def is_finite(address: int, values_left: int) -> bool:
        """Whether the block's values of one token's y all are."""
        acc = real(0)
        for e in unrolled(thread_v):
            if e * LANES < values_left:
                acc += ys.read(address + e * LANES * ys.size)
        return not vote_any(not math.isfinite(acc))

    @cuda.jit(launch_bounds=(THREADS, 1))
    def recurrent_fwd(
        y: Address,
        sums: Address,
        flags: Address,
        y_size: I64,
        q: TokenTensor,
        w: TokenTensor,
        v: TokenTensor,
        decay: Address,
        initial: Address,
        final: Address,
        summaries: Address,
        varlen: Varlen,
        heads: I32,
        head_dim: I32,
        head_dim_v: I32,
        splits: I32,
        segments: I32,
        segment_length: I32,
        pool: Pool,
    ) -> None:
        # The block's tokens and values, and what the thread stages
        check_and_pad(varlen)
        rest, tile_v = divide(cuda.blockIdx.x, divide(head_dim_v + block_v - 1, block_v)[0])
        rest, split = divide(rest, splits)
        batch_head, segment = divide(rest, segments)
        sequence, head = divide(batch_head, heads)
        batch, start, length = sequence_bounds(varlen, sequence)
        first, end = i32(segment * segment_length), i32(min(length, (segment + 1) * segment_length))
        if (segments > 1 and end == length) if summarizes else (segment > 0 and first >= length):
            return
        state_head = batch_head
        if pooled:
            slot, state_head = slot_of(pool.slots, sequence), head
            if slot < 0:
                return
            initial = final = initial + slot * pool.stride
        value, last, warp_id = tile_v * block_v + lane(), i32(end - 1), warp()
        values_left, state_bytes = i32(head_dim_v - value), i64(varlen.sequences) * heads * head_dim * head_dim_v * size
        k_row, k_column = divide(cuda.threadIdx.x, block_k)
        v_row, v_column = divide(cuda.threadIdx.x, block_v)
        v_offset = ((v_column & LANES - 1) * thread_v + v_column // LANES) * size
        v_at = token_at(v, batch, start, head, min(tile_v * block_v + v_column, head_dim_v - 1))
        y_index = split * y_size + ((i64(batch) * varlen.length + start + warp_id) * heads + head) * head_dim_v + value
        if retries:  # The last token shows a value that is not finite, which a quadratic form multiplies by zeros
            fine = is_finite(y + (y_index + i64(last - warp_id) * heads * head_dim_v) * ys.size, values_left)
            if fine & (scalars.read(flags + batch_head * size) == 0):
                return

        rho, decays = registers(thread_k * thread_v, real), registers(thread_k, real)
        q_words, v_words, w_words = registers(qs.words, u32), registers(vs.words, u32), registers(ws.words, u32)
        fill(q_words, qs.words, 0)
        fill(v_words, vs.words, 0)
        fill(w_words, ws.words, 0)
        k0 = i32(split * block_k)
        while k0 < head_dim:
            # One tile of keys
            key, staged_key = k0 + warp_id * thread_k, min(k0 + k_column, head_dim - 1)
            keys_left, state = i32(head_dim - key), ((i64(state_head) * head_dim + key) * head_dim_v + value) * size
            q_at, w_at = token_at(q, batch, start, head, staged_key), token_at(w, batch, start, head, staged_key)
            staged_decay = decay_of(decay, head, staged_key, head_dim)
            for c in unrolled(thread_k):
                decays[c] = decay_of(decay, head, key + c, head_dim)
            fill(rho, thread_k * thread_v, 0)

            token = i32(first - CHUNK)
            while token < end:
                # Stage this chunk, and prefetch the next
                count = i32(min(end - token, CHUNK))
                if token >= first:
                    for i in unrolled(qs.count):
                        t = k_row + i * k_rows
                        offset = t * k_pitch + k_column * size
                        k_t = real(qs.value(q_words, i)) if k0 + k_column < head_dim else real(0)
                        if not summarizes:
                            w_t = real(ws.value(w_words, i)) if normalised else k_t
                            k_vector.write(smem.w() + offset, w_t if k0 + k_column < head_dim else real(0))
                        if summarizes:
                            k_t *= _short_power(staged_decay, count - 1 - t, real(1))
                        k_vector.write(smem.k() + offset, k_t if normalised else k_t * staged_decay)
                    for i in unrolled(vs.count):
                        v_vector.write(smem.v() + (v_row + i * v_rows) * v_pitch + v_offset, vs.value(v_words, i))
                if token + CHUNK < end:
                    qs.fetch(q_words, q_at, q.token_stride, token + CHUNK + k_row, last)
                    vs.fetch(v_words, v_at, v.token_stride, token + CHUNK + v_row, last)
                    if normalised and not summarizes:
                        ws.fetch(w_words, w_at, w.token_stride, token + CHUNK + k_row, last)

                if token >= first:
                    # The recurrence, and its results
                    cuda.syncthreads()
                    if summarizes:
                        for c in unrolled(thread_k):
                            scale_row(rho, c, _short_power(decays[c], count, real(1)))
                    for row in range(count):
                        token_step(rho, decays, row, warp_id)
                    cuda.syncthreads()
                    if not summarizes and warp_id < count:
                        index = y_index + i64(token) * heads * head_dim_v
                        first_tile, last_tile = k0 < splits * block_k, k0 + splits * block_k >= head_dim
                        store_y(y + index * ys.size, sums + index * size, values_left, first_tile, last_tile, warp_id)
                elif not summarizes:
                    # The first iteration has no chunk yet. It carries the initial state over the earlier segments
                    for earlier in range(0 if initial else 1, segment + 1):
                        source = summaries + (earlier - 1) * state_bytes if earlier else initial
                        if earlier:
                            for c in unrolled(thread_k):
                                power = powers.of(decays[c], segment_length)
                                for e in unrolled(thread_v):
                                    rho[c * thread_v + e] = times(rho[c * thread_v + e], power)
                        add_state(rho, source + state, keys_left, values_left, head_dim_v)
                token = i32(token + CHUNK)

            # The state at the segment's end
            if summarizes:
                store_state(summaries + segment * state_bytes + state, rho, keys_left, values_left, head_dim_v)
            elif final and end == length:
                store_state(final + state, rho, keys_left, values_left, head_dim_v)
            k0 = i32(k0 + splits * block_k)

    return recurrent_fwd
