"""The backward pass of the wide-key recurrence, token by token with the state in registers. σ is ∂ρ/∂d.

    dw = ρ dy,    dd += w ⊙ (σ dy),    σ = d σ + ρ,    ρ = d ρ + g k vᵀ

A second launch takes the tokens in `reverse`, with w and k exchanged and dy and v too. Its state is then dρ, and its
result dk.

It is the forward kernel transposed. A block has a `block_k` × `block_v` tile of the state, with lanes along the keys
and warps along the values. It takes the tiles of values one after another, so no partial sums of dw leave it. Where a
sequence is split into segments, a first launch finds what each adds to the state.

`build_retry` follows a quadratic form. It makes all the passes in one launch, for the heads whose flags are raised.
"""

from collections.abc import Callable
from typing import Any

from numba import cuda

from numbakern.base import dtypes
from numbakern.compiler.language import Registers, at, device, i32, i64, part, registers, u32, unrolled
from numbakern.compiler.parameters import I64, Address
from numbakern.ptx.arithmetic import divide
from numbakern.ptx.warp import LANES, lane, warp
from numbakern.scans.powers import Powers, times
from numbakern.scans.varlen_device import Column, sequence_bounds, token_at
from numbakern.scans.wide_keys.plans import CHUNK, THREADS, WARPS
from numbakern.scans.wide_keys.plans_bwd import RecurrentBackwardTraits, Walk
from numbakern.tiles.elements import Elements, fill
from numbakern.tiles.shared import SharedMemory


def _walker(traits: RecurrentBackwardTraits) -> Callable[[Walk, int, int, int], None]:
    """`run(walk, batch_head, segment, tile_k)`, which is all the work of a block in one pass."""
    normalised, decay_grad, reverse = traits.normalised, traits.decay_grad, traits.reverse
    summarizes, adds, rounds = traits.summarizes, traits.adds, traits.rounded is not None
    config, working = traits.config, dtypes.computed_as(traits.v)
    thread_k, thread_v, block_k, block_v = config.thread_k, config.thread_v, config.block_k, config.block_v
    real, size, entries = working.type, working.itemsize, thread_k * thread_v
    scalars, powers, k_rows, v_rows = Elements(working), Powers(working), THREADS // block_k, THREADS // block_v
    ks, vs = Column(traits.k, CHUNK // k_rows, k_rows), Column(traits.v, CHUNK // v_rows, v_rows)
    smem, k_pitch, v_pitch = SharedMemory(config.layout(working)), block_k * size, block_v * size
    k_vector, v_vector = Elements(working, thread_k, "shared"), Elements(working, thread_v, "shared")
    # BDH decays what it writes at once. In reverse, that is a factor of the result.
    decays_last, decays_result = not normalised and not reverse, not normalised and reverse
    reads, results = not summarizes, Elements(traits.rounded or working)

    @device
    def load_row(row: Registers, address: int, valid: bool, values_left: int) -> None:
        for e in unrolled(thread_v):
            row[e] = scalars.read(address + e * size) if valid and e < values_left else real(0)

    @device
    def store_state(address: int, rho: Registers, keys_left: int, values_left: int, head_dim_v: int) -> None:
        """A thread's keys are a warp apart."""
        for c in unrolled(thread_k):
            for e in unrolled(thread_v):
                if c * LANES < keys_left and e < values_left:
                    scalars.write(address + (c * LANES * head_dim_v + e) * size, rho[c * thread_v + e])

    @device
    def stage(address: int, pitch: int, words: Registers, column: Column, row: int, valid: bool) -> None:
        for i in unrolled(column.count):
            value = real(column.value(words, i)) if valid else real(0)
            k_vector.write(address + (row + i * column.spacing) * pitch, value)

    @device
    def partial_at(t: int, warp_id: int) -> int:
        return smem.partials() + (t * WARPS + warp_id) * k_pitch + lane() * k_vector.nbytes

    @device
    def token_step(rho: Registers, sigma: Registers, dd: Registers, decays: Registers, t: int, warp_id: int) -> None:
        k, w, dw = registers(thread_k, real), registers(thread_k, real), registers(thread_k, real)
        v, dy = registers(thread_v, real), registers(thread_v, real)
        along_k, along_v = t * k_pitch + lane() * k_vector.nbytes, t * v_pitch + warp_id * v_vector.nbytes
        k_vector.load(k, smem.k() + along_k)
        v_vector.load(v, smem.v() + along_v)
        if reads:
            v_vector.load(dy, smem.dy() + along_v)
            if decay_grad:
                k_vector.load(w, smem.w() + along_k)
        for c in unrolled(thread_k):
            dw[c], sigma_dy = 0, real(0)
            for e in unrolled(thread_v):
                i = c * thread_v + e
                if reads:
                    dw[c] += rho[i] * dy[e]
                    if decay_grad:
                        sigma_dy += sigma[i] * dy[e]
                decaying = rho[i] + k[c] * v[e] if decays_last else rho[i]
                if decay_grad:
                    sigma[i] = decays[c] * sigma[i] + decaying
                rho[i] = decays[c] * decaying if decays_last else decays[c] * decaying + k[c] * v[e]
            if reads and decay_grad:
                dd[c] += w[c] * sigma_dy
        if reads:
            k_vector.store(partial_at(t, warp_id), dw)

    @device
    def store_sum(address: int, result: int, t: int, gain: float, keys_left: int, accumulates: bool) -> None:
        """Add up the warps' partial sums for one token of the chunk, into `result`, or if that is 0 `address`."""
        acc, partial = registers(thread_k, real), registers(thread_k, real)
        for c in unrolled(thread_k):
            acc[c] = scalars.read(address + c * LANES * size) if accumulates and c * LANES < keys_left else real(0)
        for other in unrolled(WARPS):
            k_vector.load(partial, partial_at(t, other))
            for c in unrolled(thread_k):
                acc[c] += gain * partial[c]
        for c in unrolled(thread_k):
            if rounds and result and c * LANES < keys_left:
                results.write(result + c * LANES * results.size, acc[c])
            elif c * LANES < keys_left:
                scalars.write(address + c * LANES * size, acc[c])

    @device
    def run(walk: Walk, batch_head: int, segment: int, tile_k: int) -> None:
        # The block's tokens and keys, and what the thread stages
        k, w, v, dy, varlen, heads = walk.k, walk.w, walk.v, walk.dy, walk.varlen, walk.heads
        head_dim, head_dim_v, segment_length = walk.head_dim, walk.head_dim_v, walk.segment_length
        decay, initial, final, summaries = walk.decay, walk.initial, walk.final, walk.summaries
        sequence, head = divide(batch_head, heads)
        batch, start, length = sequence_bounds(varlen, sequence)
        first, end = i32(segment * segment_length), i32(min(length, (segment + 1) * segment_length))
        if summarizes and end == length:
            return
        key, warp_id, last = tile_k * block_k + lane(), warp(), i32(end - 1)
        keys_left, state_bytes = i32(head_dim - key), i64(varlen.sequences) * heads * head_dim * head_dim_v * size
        k_row, k_column = divide(cuda.threadIdx.x, block_k)
        v_row, v_column = divide(cuda.threadIdx.x, block_v)
        k_offset = ((k_column & LANES - 1) * thread_k + k_column // LANES) * size
        staged_key = min(tile_k * block_k + k_column, head_dim - 1)
        k_at, w_at = token_at(k, batch, start, head, staged_key), token_at(w, batch, start, head, staged_key)

        rho, sigma, loaded = registers(entries, real), registers(entries, real), registers(thread_v, real)
        decays, dd = registers(thread_k, real), registers(thread_k, real)
        k_words, v_words = registers(2 * ks.words, u32), registers(2 * vs.words, u32)
        w_words, dy_words = part(k_words, ks.words), part(v_words, vs.words)
        fill(k_words, 2 * ks.words, 0)
        fill(v_words, 2 * vs.words, 0)
        for c in unrolled(thread_k):
            index = i64(head) * head_dim + min(key + c * LANES, head_dim - 1) if normalised else head
            decays[c], dd[c] = scalars.read(decay + index * size) if decay else real(1), 0
        v0 = i32(0)
        while v0 < head_dim_v and (segment == 0 or first < length):
            # One tile of values
            value, staged_value = v0 + warp_id * thread_v, min(v0 + v_column, head_dim_v - 1)
            values_left = i32(head_dim_v - value)
            state = ((i64(batch_head) * head_dim + key) * head_dim_v + value) * size
            v_at, dy_at = token_at(v, batch, start, head, staged_value), token_at(dy, batch, start, head, staged_value)

            # ρ and σ at the segment's start
            fill(rho, entries, 0)
            fill(sigma, entries, 0)
            for earlier in range(0 if initial else 1, segment + 1 if reads else 0):
                source = (summaries + (earlier - 1) * (1 + decay_grad) * state_bytes if earlier else initial) + state
                for c in unrolled(thread_k):
                    power = powers.of(decays[c], segment_length - 1)
                    row, valid = source + c * LANES * head_dim_v * size, c * LANES < keys_left
                    if decay_grad:
                        load_row(loaded, row + state_bytes, valid and earlier > 0, values_left)
                        for e in unrolled(thread_v):
                            stepped = decays[c] * sigma[c * thread_v + e] + real(segment_length) * rho[c * thread_v + e]
                            sigma[c * thread_v + e] = times(stepped, power) + loaded[e]
                    load_row(loaded, row, valid, values_left)
                    for e in unrolled(thread_v):
                        rho[c * thread_v + e] = times(decays[c] * rho[c * thread_v + e], power) + loaded[e]

            token = i32(first - CHUNK)
            while token < end:
                # Stage this chunk, and prefetch the next. The first iteration only prefetches
                if token >= first:
                    valid = v0 + v_column < head_dim_v
                    stage(smem.k() + k_offset, k_pitch, k_words, ks, k_row, True)
                    stage(smem.v() + v_column * size, v_pitch, v_words, vs, v_row, valid)
                    if reads:
                        stage(smem.dy() + v_column * size, v_pitch, dy_words, vs, v_row, valid)
                        if decay_grad:
                            stage(smem.w() + k_offset, k_pitch, w_words, ks, k_row, True)
                if token + CHUNK < end:
                    ks.fetch(k_words, k_at, k.token_stride, token + CHUNK + k_row, last)
                    vs.fetch(v_words, v_at, v.token_stride, token + CHUNK + v_row, last)
                    if reads:
                        vs.fetch(dy_words, dy_at, dy.token_stride, token + CHUNK + v_row, last)
                        if decay_grad:
                            ks.fetch(w_words, w_at, w.token_stride, token + CHUNK + k_row, last)

                # The recurrence. Then each warp stores one token's dw
                if token >= first:
                    cuda.syncthreads()
                    for t in range(min(end - token, CHUNK)):
                        token_step(rho, sigma, dd, decays, t, warp_id)
                    cuda.syncthreads()
                    if reads and token + warp_id < end:
                        t, gain = start + token + warp_id, decays[0] if decays_result else real(1)
                        result = token_at(walk.result, batch, t, head, key) if v0 + block_v >= head_dim_v else 0
                        sums_at = token_at(walk.sums, batch, t, head, key)
                        store_sum(sums_at, result, warp_id, gain, keys_left, adds or v0 > 0)
                token = i32(token + CHUNK)

            # ρ and σ at its end
            if summarizes:
                target = summaries + segment * (1 + decay_grad) * state_bytes + state
                store_state(target, rho, keys_left, values_left, head_dim_v)
                if decay_grad:
                    store_state(target + state_bytes, sigma, keys_left, values_left, head_dim_v)
            elif final and end == length:
                if reverse:
                    store_state(final + state, rho, keys_left, values_left, head_dim_v)
                if decay_grad:
                    for c in unrolled(thread_k):
                        row = final + state + c * LANES * head_dim_v * size
                        load_row(loaded, row, c * LANES < keys_left, values_left)
                        for e in unrolled(thread_v):
                            dd[c] += sigma[c * thread_v + e] * loaded[e]
            v0 = i32(v0 + block_v)

        # The segment's partial sum of the decay's gradient
        if reads and decay_grad:
            cuda.syncthreads()
            k_vector.store(partial_at(0, warp_id), dd)
            cuda.syncthreads()
            if warp_id == 0:
                partial = at(walk.ddecay, head, sequence) + (segment * head_dim + key) * size
                store_sum(partial, 0, 0, real(1), keys_left, False)

    return run


def build(traits: RecurrentBackwardTraits) -> Any:
    run, block_k = _walker(traits), traits.config.block_k

    @cuda.jit(launch_bounds=(THREADS, 1))
    def recurrent_bwd(walk: Walk) -> None:
        rest, tile_k = divide(cuda.blockIdx.x, divide(walk.head_dim + block_k - 1, block_k)[0])
        batch_head, segment = divide(rest, walk.segments)
        run(walk, batch_head, segment, tile_k)

    return recurrent_bwd


def build_retry(passes: tuple[RecurrentBackwardTraits, RecurrentBackwardTraits, RecurrentBackwardTraits | None]) -> Any:
    """A block finds dw and dk for a tile of keys, or dv for a tile of values if there is a third pass."""
    find_dw, find_dk, find_dv = (_walker(traits or passes[1]) for traits in passes)
    block_k, scalars, has_dv = (
        passes[0].config.block_k,
        Elements(dtypes.computed_as(passes[0].v)),
        passes[2] is not None,
    )

    @cuda.jit(launch_bounds=(THREADS, 1))
    def retry_bwd(flags: Address, for_dw: Walk, for_dk: Walk, for_dv: Walk, partials: I64) -> None:
        k_tiles = divide(for_dw.head_dim + block_k - 1, block_k)[0]
        v_tiles = divide(for_dw.head_dim_v + block_k - 1, block_k)[0] if has_dv else 0
        batch_head, tile = divide(cuda.blockIdx.x, k_tiles + v_tiles)
        if scalars.read(flags + batch_head * scalars.size) == 0:
            return
        if has_dv and tile >= k_tiles:
            find_dv(for_dv, batch_head, 0, tile - k_tiles)
            return

        # The first pass replaces the first L of the decay's `partials`, so the others are cleared
        (sequence, head), index = divide(batch_head, for_dw.heads), for_dw.head_dim + tile * THREADS + cuda.threadIdx.x
        while index < partials:
            scalars.write(at(for_dw.ddecay, head, sequence) + index * scalars.size, 0)
            index += k_tiles * THREADS
        find_dw(for_dw, batch_head, 0, tile)
        cuda.syncthreads()
        find_dk(for_dk, batch_head, 0, tile)

    return retry_bwd
