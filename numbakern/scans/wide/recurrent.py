"""The wide-key recurrence with the state in registers, cut among blocks along the keys, the values and time.

A block reads only its own slice of the keys, so its results are partial sums. Segments of time are as in Mamba-1's
kernel: a first launch finds what each adds to the state.
"""

import math
from typing import Any

from numba import cuda

from numbakern.compiler.language import Registers, device, i32, i64, registers, shared_memory, u32, unrolled
from numbakern.compiler.parameters import I32, I64, Address
from numbakern.ptx.arithmetic import divide
from numbakern.ptx.warp import LANES, lane, vote_any, warp
from numbakern.scans.powers import Powers, times
from numbakern.scans.tokens import TokenTensor
from numbakern.scans.tokens_device import Column, token_at
from numbakern.scans.varlen import Varlen
from numbakern.scans.varlen_device import check_and_pad, sequence_bounds
from numbakern.scans.wide.plans.recurrent import CHUNK, THREADS, WARPS, RecurrentVariant
from numbakern.tiles.elements import Elements, fill


@device
def _short_power(base: float, exponent: int, one: float) -> float:
    """For an exponent of at most `CHUNK`."""
    result = one
    for bit in unrolled(_CHUNK_BITS):
        result = result * base if exponent >> bit & 1 else result
        base = base * base
    return result


_CHUNK_BITS = CHUNK.bit_length()


def build(variant: RecurrentVariant) -> Any:
    working, normalised, summarizes = variant.working, variant.normalised, variant.result is None
    down, across, real = variant.config.keys, variant.config.values, working.type
    block_keys, block_values, size = down * WARPS, across * LANES, working.itemsize
    numbers, results, powers = Elements(working), Elements(variant.result or working), Powers(working)
    retries = variant.retries
    own_keys, own_values = Elements(working, down, "shared"), Elements(working, across, "shared")
    key_rows, value_rows = THREADS // block_keys, THREADS // block_values
    qs, readers_in = (Column(dtype, CHUNK // key_rows, key_rows) for dtype in (variant.q, working))
    vs = Column(variant.v, CHUNK // value_rows, value_rows)
    # Shared memory has a chunk of writers, one of readers, one of values, and each warp's share of the results.
    key_pitch, value_pitch = block_keys * size, block_values * size
    readers_at, values_at, shares_at = CHUNK * key_pitch, 2 * CHUNK * key_pitch, CHUNK * (2 * key_pitch + value_pitch)

    @device
    def decay_of(decay: int, head: int, key: int, keys: int) -> float:
        index = head * keys + min(key, keys - 1) if normalised else head
        return numbers.read(decay + index * size) if decay else real(1)

    @device
    def add_state(rho: Registers, address: int, keys_left: int, values_left: int, values: int) -> None:
        """A thread's values are a warp apart, so that each access of the warp is contiguous."""
        loaded = registers(down * across, real)
        for k in unrolled(down):
            for e in unrolled(across):
                loaded[k * across + e] = 0
                if k < keys_left and e * LANES < values_left:
                    loaded[k * across + e] = numbers.read(address + (k * values + e * LANES) * size)
        for i in unrolled(down * across):
            rho[i] += loaded[i]

    @device
    def store_state(address: int, rho: Registers, keys_left: int, values_left: int, values: int) -> None:
        for k in unrolled(down):
            for e in unrolled(across):
                if k < keys_left and e * LANES < values_left:
                    numbers.write(address + (k * values + e * LANES) * size, rho[k * across + e])

    @device
    def scale_state(rho: Registers, key: int, factor: float) -> None:
        for e in unrolled(across):
            rho[key * across + e] *= factor

    @device
    def advance(rho: Registers, decays: Registers, token: int, own_warp: int) -> None:
        """One token of the chunk. In a summary the writers have their decay already, and nothing is read."""
        writers, readers = registers(down, real), registers(down, real)
        v, y = registers(across, real), registers(across, real)
        keys = shared_memory() + token * key_pitch + own_warp * own_keys.nbytes
        own_keys.load(writers, keys)
        own_values.load(v, shared_memory() + values_at + token * value_pitch + lane() * own_values.nbytes)
        if not summarizes:
            own_keys.load(readers, keys + readers_at)
        fill(y, across, 0)
        for k in unrolled(down):
            for e in unrolled(across):
                if summarizes:
                    rho[k * across + e] += writers[k] * v[e]
                else:
                    y[e] += readers[k] * rho[k * across + e]
                    rho[k * across + e] = decays[k] * rho[k * across + e] + writers[k] * v[e]
        if not summarizes:
            share = shares_at + (token * WARPS + own_warp) * value_pitch + lane() * own_values.nbytes
            own_values.store(shared_memory() + share, y)

    @device
    def emit(result: int, sums: int, values_left: int, first: bool, last: bool, own_warp: int) -> None:
        """Sum the warps' shares, a token for each warp. Until the `last` slice of the keys, they go to `sums`."""
        y, share = registers(across, real), registers(across, real)
        fill(y, across, 0)
        for other in unrolled(WARPS):
            place = shares_at + (own_warp * WARPS + other) * value_pitch + lane() * own_values.nbytes
            own_values.load(share, shared_memory() + place)
            for e in unrolled(across):
                y[e] += share[e]
        for e in unrolled(across):
            if e * LANES < values_left:
                total = y[e] if first else y[e] + numbers.read(sums + e * LANES * size)
                if retries and not last:
                    numbers.write(sums + e * LANES * size, total)
                else:
                    results.write(result + e * LANES * results.size, total)

    @device
    def is_finite(address: int, values_left: int) -> bool:
        """Of the block's values of one token."""
        total = real(0)
        for e in unrolled(across):
            if e * LANES < values_left:
                total += results.read(address + e * LANES * results.size)
        return not vote_any(not math.isfinite(total))

    @cuda.jit(launch_bounds=(THREADS, 1))
    def wide_recurrent(
        result: Address,
        sums: Address,
        result_size: I64,
        q: TokenTensor,
        readers: TokenTensor,
        v: TokenTensor,
        decay: Address,
        initial: Address,
        final: Address,
        added: Address,
        varlen: Varlen,
        heads: I32,
        keys: I32,
        values: I32,
        splits: I32,
        segments: I32,
        segment_length: I32,
    ) -> None:
        check_and_pad(varlen)
        rest, strip = divide(cuda.blockIdx.x, divide(values + block_values - 1, block_values)[0])
        rest, split = divide(rest, splits)
        row, segment = divide(rest, segments)
        sequence, head = divide(row, heads)
        batch, start, length = sequence_bounds(varlen, sequence)
        first, end = i32(segment * segment_length), i32(min(length, (segment + 1) * segment_length))
        if (segments > 1 and end == length) if summarizes else (segment > 0 and first >= length):
            return
        value, last, own_warp = strip * block_values + lane(), i32(end - 1), warp()
        values_left, state_bytes = i32(values - value), i64(varlen.sequences) * heads * keys * values * size
        key_row, key_column = divide(cuda.threadIdx.x, block_keys)
        value_row, value_column = divide(cuda.threadIdx.x, block_values)
        value_slot = values_at + ((value_column & LANES - 1) * across + value_column // LANES) * size
        v_at = token_at(v, batch, start, head, min(strip * block_values + value_column, values - 1))
        y_at = split * result_size + ((i64(batch) * varlen.length + start + own_warp) * heads + head) * values + value
        if retries:  # noqa: SIM102 (the outer test is folded away)
            if is_finite(result + (y_at + i64(last - own_warp) * heads * values) * results.size, values_left):
                return

        rho, decays = registers(down * across, real), registers(down, real)
        q_words, v_words = registers(qs.words, u32), registers(vs.words, u32)
        reader_words = registers(readers_in.words, u32)
        fill(q_words, qs.words, 0)
        fill(v_words, vs.words, 0)
        fill(reader_words, readers_in.words, 0)
        first_key = i32(split * block_keys)
        while first_key < keys:
            key, staged_key = first_key + own_warp * down, min(first_key + key_column, keys - 1)
            keys_left, state = i32(keys - key), ((i64(row) * keys + key) * values + value) * size
            q_at, readers_from = (
                token_at(q, batch, start, head, staged_key),
                token_at(readers, batch, start, head, staged_key),
            )
            staged_decay = decay_of(decay, head, staged_key, keys)
            for k in unrolled(down):
                decays[k] = decay_of(decay, head, key + k, keys)
            fill(rho, down * across, 0)

            # Each turn starts loading the next chunk. The first has no chunk yet, and loads the state instead.
            token = i32(first - CHUNK)
            while token < end:
                count = i32(min(end - token, CHUNK))
                if token >= first:
                    for i in unrolled(qs.count):
                        own = key_row + i * key_rows
                        place = shared_memory() + own * key_pitch + key_column * size
                        writer = real(qs.value(q_words, i)) if first_key + key_column < keys else real(0)
                        if not summarizes:
                            reader = real(readers_in.value(reader_words, i)) if normalised else writer
                            own_keys.write(place + readers_at, reader if first_key + key_column < keys else real(0))
                        if summarizes:
                            writer *= _short_power(staged_decay, count - 1 - own, real(1))
                        own_keys.write(place, writer if normalised else writer * staged_decay)
                    for i in unrolled(vs.count):
                        place = shared_memory() + (value_row + i * value_rows) * value_pitch + value_slot
                        own_values.write(place, vs.value(v_words, i))
                if token + CHUNK < end:
                    qs.fetch(q_words, q_at, q.token_stride, token + CHUNK + key_row, last)
                    vs.fetch(v_words, v_at, v.token_stride, token + CHUNK + value_row, last)
                    if normalised and not summarizes:
                        readers_in.fetch(
                            reader_words, readers_from, readers.token_stride, token + CHUNK + key_row, last
                        )

                if token >= first:
                    cuda.syncthreads()
                    if summarizes:
                        for k in unrolled(down):
                            scale_state(rho, k, _short_power(decays[k], count, real(1)))
                    for step in range(count):
                        advance(rho, decays, step, own_warp)
                    cuda.syncthreads()
                    if not summarizes and own_warp < count:
                        place = y_at + i64(token) * heads * values
                        opens, closes = first_key < splits * block_keys, first_key + splits * block_keys >= keys
                        emit(result + place * results.size, sums + place * size, values_left, opens, closes, own_warp)
                elif not summarizes:
                    for earlier in range(0 if initial else 1, segment + 1):
                        source = added + (earlier - 1) * state_bytes if earlier else initial
                        if earlier:
                            for k in unrolled(down):
                                power = powers.of(decays[k], segment_length)
                                for e in unrolled(across):
                                    rho[k * across + e] = times(rho[k * across + e], power)
                        add_state(rho, source + state, keys_left, values_left, values)
                token = i32(token + CHUNK)

            if summarizes:
                store_state(added + segment * state_bytes + state, rho, keys_left, values_left, values)
            elif final and end == length:
                store_state(final + state, rho, keys_left, values_left, values)
            first_key = i32(first_key + splits * block_keys)

    return wide_recurrent
