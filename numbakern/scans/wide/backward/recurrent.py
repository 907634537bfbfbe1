"""The wide-key state times a vector of values at each token: dw from ρ and dy, or in reverse dk from G and v.

It is the forward kernel on its side. A block keeps a slice of the keys and takes the strips of values in turn, so no
partial sums leave it. Where time is cut into segments, a first launch finds what each adds to the state.
"""

from typing import Any

import numpy as np
from numba import cuda

from numbakern.base import dtypes
from numbakern.compiler.language import Registers, device, i32, i64, part, registers, shared_memory, u32, unrolled
from numbakern.compiler.parameters import I32, I64, Address
from numbakern.ptx.arithmetic import divide
from numbakern.ptx.warp import LANES, lane, warp
from numbakern.scans.powers import Powers, times
from numbakern.scans.tokens import TokenTensor
from numbakern.scans.tokens_device import Column, token_at
from numbakern.scans.varlen import Varlen
from numbakern.scans.varlen_device import sequence_bounds
from numbakern.scans.wide.backward.plans.recurrent import CHUNK, THREADS, WARPS, RecurrentVariant
from numbakern.tiles.elements import Elements, fill


def build(variant: RecurrentVariant) -> Any:
    normalised, derives, reverse, summarizes = variant.normalised, variant.derives, variant.reverse, variant.summarizes
    working, down, across = dtypes.computed_as(variant.values), variant.config.keys, variant.config.values
    real, size, entries = working.type, working.itemsize, down * across
    block_keys, block_values = down * LANES, across * WARPS
    numbers, own_keys, own_values = (
        Elements(working),
        Elements(working, down, "shared"),
        Elements(working, across, "shared"),
    )
    key_rows, value_rows = THREADS // block_keys, THREADS // block_values
    ks, vs = Column(variant.keys, CHUNK // key_rows, key_rows), Column(variant.values, CHUNK // value_rows, value_rows)
    # BDH decays what it writes at once. In reverse, it adds to dw as it goes.
    decays_last, joins, reads = not normalised and not reverse, not normalised and reverse, not summarizes
    # Shared memory has a chunk of writers, of readers, of each warp's sums, and of the values written and read.
    key_pitch, value_pitch = block_keys * size, block_values * size
    readers_at, sums_at, written_at = CHUNK * key_pitch, 2 * CHUNK * key_pitch, (2 + WARPS) * CHUNK * key_pitch
    read_at = written_at + CHUNK * value_pitch

    @device
    def load_row(row: Registers, address: int, wanted: bool, values_left: int) -> None:
        for e in unrolled(across):
            row[e] = numbers.read(address + e * size) if wanted and e < values_left else real(0)

    @device
    def store_state(address: int, rho: Registers, keys_left: int, values_left: int, values: int) -> None:
        """A thread's keys are a warp apart."""
        for k in unrolled(down):
            for e in unrolled(across):
                if k * LANES < keys_left and e < values_left:
                    numbers.write(address + (k * LANES * values + e) * size, rho[k * across + e])

    @device
    def stage(at: int, pitch: int, words: Registers, column: Column, row: int, inside: bool) -> None:
        for i in unrolled(column.count):
            value = real(column.value(words, i)) if inside else real(0)
            own_keys.write(shared_memory() + at + (row + i * column.spacing) * pitch, value)

    @device
    def advance(rho: Registers, sigma: Registers, slopes: Registers, decays: Registers, token: int, own: int) -> None:
        writers, readers, sums = registers(down, real), registers(down, real), registers(down, real)
        written, read = registers(across, real), registers(across, real)
        keys = shared_memory() + token * key_pitch + lane() * own_keys.nbytes
        values = shared_memory() + token * value_pitch + own * own_values.nbytes
        own_keys.load(writers, keys)
        own_values.load(written, values + written_at)
        if reads:
            own_values.load(read, values + read_at)
            if derives:
                own_keys.load(readers, keys + readers_at)
        for k in unrolled(down):
            sums[k], slope = 0, real(0)
            for e in unrolled(across):
                i = k * across + e
                if reads:
                    sums[k] += rho[i] * read[e]
                    if derives:
                        slope += sigma[i] * read[e]
                decaying = rho[i] + writers[k] * written[e] if decays_last else rho[i]
                if derives:
                    sigma[i] = decays[k] * sigma[i] + decaying
                rho[i] = decays[k] * decaying if decays_last else decays[k] * decaying + writers[k] * written[e]
            if reads and derives:
                slopes[k] += readers[k] * slope
        if reads:
            own_keys.store(sums_of(token, own), sums)

    @device
    def sums_of(token: int, own_warp: int) -> int:
        return shared_memory() + sums_at + (token * WARPS + own_warp) * key_pitch + lane() * own_keys.nbytes

    @device
    def emit(address: int, token: int, gain: float, keys_left: int, accumulates: bool) -> None:
        """Add up the warps' sums for one token of the chunk."""
        total, sums = registers(down, real), registers(down, real)
        for k in unrolled(down):
            total[k] = numbers.read(address + k * LANES * size) if accumulates and k * LANES < keys_left else real(0)
        for other in unrolled(WARPS):
            own_keys.load(sums, sums_of(token, other))
            for k in unrolled(down):
                total[k] += gain * sums[k]
        for k in unrolled(down):
            if k * LANES < keys_left:
                numbers.write(address + k * LANES * size, total[k])

    powers = Powers(np.dtype(real))

    @cuda.jit(launch_bounds=(THREADS, 1))
    def recurrent_gradients(
        result: TokenTensor,
        writers: TokenTensor,
        readers: TokenTensor,
        written: TokenTensor,
        read: TokenTensor,
        decay: Address,
        initial: Address,
        final: Address,  # in reverse it is written, and otherwise it is the final state's cotangent
        added: Address,
        shares: Address,
        between_heads: I64,
        between_sequences: I64,
        varlen: Varlen,
        heads: I32,
        keys: I32,
        values: I32,
        segments: I32,
        segment_length: I32,
    ) -> None:
        rest, block = divide(cuda.blockIdx.x, divide(keys + block_keys - 1, block_keys)[0])
        row, segment = divide(rest, segments)
        sequence, head = divide(row, heads)
        batch, start, length = sequence_bounds(varlen, sequence)
        first, end = i32(segment * segment_length), i32(min(length, (segment + 1) * segment_length))
        if summarizes and end == length:
            return
        key, own_warp, last = block * block_keys + lane(), warp(), i32(end - 1)
        keys_left, state_bytes = i32(keys - key), i64(varlen.sequences) * heads * keys * values * size
        key_row, key_column = divide(cuda.threadIdx.x, block_keys)
        value_row, value_column = divide(cuda.threadIdx.x, block_values)
        key_slot = ((key_column & LANES - 1) * down + key_column // LANES) * size
        staged_key = min(block * block_keys + key_column, keys - 1)
        writers_at = token_at(writers, batch, start, head, staged_key)
        readers_from = token_at(readers, batch, start, head, staged_key)

        rho, sigma, loaded = registers(entries, real), registers(entries, real), registers(across, real)
        decays, slopes = registers(down, real), registers(down, real)
        key_words, value_words = registers(2 * ks.words, u32), registers(2 * vs.words, u32)
        fill(key_words, 2 * ks.words, 0)
        fill(value_words, 2 * vs.words, 0)
        for k in unrolled(down):
            index = i64(head) * keys + min(key + k * LANES, keys - 1) if normalised else head
            decays[k], slopes[k] = numbers.read(decay + index * size) if decay else real(1), 0
        strip = i32(0)
        while strip < values and (segment == 0 or first < length):
            value, staged_value = strip + own_warp * across, min(strip + value_column, values - 1)
            values_left, state = i32(values - value), ((i64(row) * keys + key) * values + value) * size
            written_from = token_at(written, batch, start, head, staged_value)
            read_from = token_at(read, batch, start, head, staged_value)

            # The state at the segment's start
            fill(rho, entries, 0)
            fill(sigma, entries, 0)
            for earlier in range(0 if initial else 1, segment + 1 if reads else 0):
                source = (added + (earlier - 1) * (1 + derives) * state_bytes if earlier else initial) + state
                for k in unrolled(down):
                    short = powers.of(decays[k], segment_length - 1)
                    own_row, inside = source + k * LANES * values * size, k * LANES < keys_left
                    if derives:
                        load_row(loaded, own_row + state_bytes, inside and earlier > 0, values_left)
                        for e in unrolled(across):
                            stepped = decays[k] * sigma[k * across + e] + real(segment_length) * rho[k * across + e]
                            sigma[k * across + e] = times(stepped, short) + loaded[e]
                    load_row(loaded, own_row, inside, values_left)
                    for e in unrolled(across):
                        rho[k * across + e] = times(decays[k] * rho[k * across + e], short) + loaded[e]

            # Each turn starts loading the next chunk, and the first does only that.
            token = i32(first - CHUNK)
            while token < end:
                if token >= first:
                    inside = strip + value_column < values
                    stage(key_slot, key_pitch, key_words, ks, key_row, True)
                    stage(written_at + value_column * size, value_pitch, value_words, vs, value_row, inside)
                    if reads:
                        place = read_at + value_column * size
                        stage(place, value_pitch, part(value_words, vs.words), vs, value_row, inside)
                        if derives:
                            stage(readers_at + key_slot, key_pitch, part(key_words, ks.words), ks, key_row, True)
                if token + CHUNK < end:
                    ks.fetch(key_words, writers_at, writers.token_stride, token + CHUNK + key_row, last)
                    vs.fetch(value_words, written_from, written.token_stride, token + CHUNK + value_row, last)
                    if reads:
                        vs.fetch(
                            part(value_words, vs.words), read_from, read.token_stride, token + CHUNK + value_row, last
                        )
                        if derives:
                            ks.fetch(
                                part(key_words, ks.words),
                                readers_from,
                                readers.token_stride,
                                token + CHUNK + key_row,
                                last,
                            )
                if token >= first:
                    cuda.syncthreads()
                    for step in range(min(end - token, CHUNK)):
                        advance(rho, sigma, slopes, decays, step, own_warp)
                    cuda.syncthreads()
                    if reads and token + own_warp < end:
                        place = token_at(result, batch, start + token + own_warp, head, key)
                        emit(place, own_warp, decays[0] if joins else real(1), keys_left, joins or strip > 0)
                token = i32(token + CHUNK)

            # The state at its end
            if summarizes:
                target = added + segment * (1 + derives) * state_bytes + state
                store_state(target, rho, keys_left, values_left, values)
                if derives:
                    store_state(target + state_bytes, sigma, keys_left, values_left, values)
            elif final and end == length:
                if reverse:
                    store_state(final + state, rho, keys_left, values_left, values)
                if derives:
                    for k in unrolled(down):
                        load_row(loaded, final + state + k * LANES * values * size, k * LANES < keys_left, values_left)
                        for e in unrolled(across):
                            slopes[k] += sigma[k * across + e] * loaded[e]
            strip = i32(strip + block_values)

        if reads and derives:
            cuda.syncthreads()
            own_keys.store(sums_of(0, own_warp), slopes)
            cuda.syncthreads()
            if own_warp == 0:
                share = shares + head * between_heads + sequence * between_sequences + (segment * keys + key) * size
                emit(share, 0, real(1), keys_left, False)

    return recurrent_gradients
