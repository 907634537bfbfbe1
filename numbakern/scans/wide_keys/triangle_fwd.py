"""The quadratic form in exact float32, for short sequences with wide keys: a split-K SIMT GEMM, then its reduction.

    s[t, j] = Σ_l w[t, l] k[j, l] d_l^(t-1-j)        for j < t; BDH leaves its γ^(t-j) to the second kernel
    y[t] = Σ_{j<t} s[t, j] v[j]

`build_scores`: a block takes one `TILE` × `TILE` tile of the lower triangle, and one split of the keys, which it loads
through a `cp.async` pipeline. All warps are alike. A thread has 8 × 8 scores, whose rows and columns are `THREAD_GRID`
apart. On a diagonal tile every thread then has the same triangle of scores that are never stored, so the compiler
keeps 36 of its 64 products. Splitting the decay's power between w and k would overflow, so each product takes its own,
which costs one more multiplication. No exponent is ever negative.

`build_output`: a block takes `block_m` tokens and `TILE` values. Its groups of `TILE` threads first divide the splits
among them, and then the earlier tokens.
"""

import math
from typing import Any

from numba import cuda

from numbakern.base import dtypes
from numbakern.compiler.language import Registers, device, f32, i32, i64, part, registers, u32, unrolled
from numbakern.compiler.parameters import I32, Address
from numbakern.ptx import memory
from numbakern.ptx.arithmetic import divide, mad_wide
from numbakern.ptx.warp import lane, warp
from numbakern.scans.varlen import TokenTensor
from numbakern.scans.varlen_device import Column, token_at
from numbakern.scans.wide_keys.plans import POWER_ROWS, THREAD_GRID, TILE, VECTOR, OutputTraits, ScoresTraits
from numbakern.tiles.elements import Elements, fill
from numbakern.tiles.pipeline import CpAsyncPipeline
from numbakern.tiles.shared import SharedMemory

_THREADS, _THREAD_TILE = THREAD_GRID * THREAD_GRID, TILE // THREAD_GRID
_GLOBAL, _SHARED = Elements(dtypes.FLOAT32), Elements(dtypes.FLOAT32, VECTOR, "shared")


@device
def _scale(values: Registers, factors: Registers) -> None:
    for i in unrolled(VECTOR):
        values[i] *= factors[i]


def build_scores(traits: ScoresTraits) -> Any:
    block_k, stages, pitch = traits.config.block_k, traits.config.stages, traits.config.pitch
    normalised, diagonal, pipeline = traits.normalised, traits.diagonal, CpAsyncPipeline(stages)
    smem, w_to_k = SharedMemory(traits.layout), 0 if traits.one_operand else traits.layout["k"].offset
    rows_at_once, powers_at_once = _THREADS * VECTOR // block_k, _THREADS // block_k
    lowest = 0 if diagonal else 1 - _THREAD_TILE
    diagonals = _THREAD_TILE - lowest

    @device
    def load_tile(tile: int, source: int, stride: int, token: int, length: int, key: int, end: int) -> None:
        """Zeros stand in past the last token, and past the `end` of the block's keys."""
        first_row, vector = divide(cuda.threadIdx.x, block_k // VECTOR)
        valid = key + vector * VECTOR < end
        start = source + (key + vector * VECTOR) * 4 if valid else source
        for i in unrolled(TILE // rows_at_once):
            row = i32(first_row + i * rows_at_once)
            address = mad_wide(start, min(i32(token + row), i32(length - 1)), stride)
            memory.cp_async(tile + row * pitch + vector * _SHARED.nbytes, address, valid & (token + row < length))

    @device
    def tabulate(powers: int, decay: float, gap: int) -> None:
        """Each key's decay to the powers 0 to `THREAD_GRID`, and last to the power `gap`."""
        row, key = divide(cuda.threadIdx.x, block_k)
        while row < POWER_ROWS - diagonal:
            _SHARED.write(powers + row * pitch + key * 4, math.pow(decay, f32(row if row <= THREAD_GRID else gap)))
            row = i32(row + powers_at_once)

    @device
    def find_factors(factors: Registers, powers: int, row: int, column: int) -> None:
        """The decay for each diagonal from the `lowest`. Past the main one, each lags `THREAD_GRID` tokens more."""
        first, other, ratio = part(factors, diagonal * VECTOR), registers(VECTOR, f32), registers(VECTOR, f32)
        _SHARED.load(first, powers + row * pitch)
        _SHARED.load(other, powers + (THREAD_GRID - 1 - column) * pitch)
        _SHARED.load(ratio, powers + THREAD_GRID * pitch)
        _scale(first, other)
        if diagonal:
            _SHARED.load(factors, powers + max(row - column - 1, 0) * pitch)
        else:
            _SHARED.load(other, powers + (THREAD_GRID + 1) * pitch)
            _scale(first, other)
        for i in unrolled((diagonals - diagonal - 1) * VECTOR):
            first[i + VECTOR] = first[i] * ratio[i % VECTOR]

    @device
    def multiply(acc: Registers, w_tile: int, k_tile: int, powers: int, row: int, column: int) -> None:
        """Add `VECTOR` keys. The scores on one diagonal of a thread's square share their power of the decay."""
        w, k = registers(_THREAD_TILE * VECTOR, f32), registers(_THREAD_TILE * VECTOR, f32)
        factors = registers(diagonals * VECTOR, f32)
        if normalised:
            find_factors(factors, powers, row, column)
        for i in unrolled(_THREAD_TILE):
            _SHARED.load(part(w, i * VECTOR), w_tile + (i * THREAD_GRID + row) * pitch)
            _SHARED.load(part(k, i * VECTOR), k_tile + (i * THREAD_GRID + column) * pitch)
        for key in unrolled(VECTOR):
            for i in unrolled(_THREAD_TILE):
                for j in unrolled(_THREAD_TILE):
                    decayed = k[j * VECTOR + key]
                    if normalised:
                        decayed *= factors[max(i - j - lowest, 0) * VECTOR + key]
                    acc[i * _THREAD_TILE + j] += w[i * VECTOR + key] * decayed

    @cuda.jit(launch_bounds=(_THREADS, 1))
    def scores(
        s: Address,
        flags: Address,
        w: TokenTensor,
        k: TokenTensor,
        decay: Address,
        length: I32,
        heads: I32,
        head_dim: I32,
        splits: I32,
        split_keys: I32,
        tiles: I32,
    ) -> None:
        # The block's tile and keys. A warp is 4 × 8 threads
        partial, tile_n = divide(cuda.blockIdx.x, tiles)
        batch_head, split = divide(partial, splits)
        batch, head = divide(batch_head, heads)
        tile_m = tile_n if diagonal else i32(1)
        while not diagonal and tile_n >= tile_m:  # the tiles below the diagonal are numbered row by row
            tile_m, tile_n = i32(tile_m + 1), i32(tile_n - tile_m)
        m0, n0 = i32(tile_m * TILE), i32(tile_n * TILE)
        first, end = i32(split * split_keys), i32(min((split + 1) * split_keys, head_dim))
        w_at, k_at = token_at(w, batch, 0, head, 0), token_at(k, batch, 0, head, 0)
        (warp_m, warp_n), (lane_m, lane_n) = divide(warp(), 2), divide(lane(), 8)
        row, column = 4 * warp_m + lane_m, 8 * warp_n + lane_n
        decays, table_key = decay + i64(head) * head_dim * 4, cuda.threadIdx.x & block_k - 1

        # Main loop. Its first iterations only load: `key` is what is multiplied, and `ahead` what is loaded
        acc = registers(_THREAD_TILE * _THREAD_TILE, f32)
        fill(acc, _THREAD_TILE * _THREAD_TILE, 0)
        powers, next_decay = i32(smem.powers(0)), f32(0)
        key, stage = i32(first - (stages - 1) * block_k), i32(1)
        while key < end:
            if key >= first:
                if normalised:
                    tabulate(powers, next_decay, m0 - n0 - TILE)
                pipeline.consumer_wait()
            ahead = i32(key + (stages - 1) * block_k)
            free = smem.w((stage or stages) - 1)
            if ahead < end:
                load_tile(free, w_at, w.token_stride, m0, length, ahead, end)
                if w_to_k:
                    load_tile(free + w_to_k, k_at, k.token_stride, n0, length, ahead, end)
            pipeline.producer_commit()
            if normalised:
                next_decay = _GLOBAL.read(decays + min(max(key + block_k + table_key, 0), head_dim - 1) * 4)
            if key >= first:
                for vector in unrolled(block_k // VECTOR):
                    w_tile = smem.w(stage) + vector * _SHARED.nbytes
                    multiply(acc, w_tile, w_tile + w_to_k, powers + vector * _SHARED.nbytes, row, column)
            key, stage = i32(key + block_k), i32(stage + 1 if stage + 1 < stages else 0)
            powers = i32(smem.powers(0) + smem.powers(1) - powers)  # the other table

        # Clear the head's flag, and store the split's partial scores
        if diagonal and cuda.threadIdx.x == 0:
            _GLOBAL.write(flags + batch_head * 4, 0)
        columns = (length + TILE - 1) & -TILE
        corner = s + ((i64(partial) * length + m0 + row) * columns + n0 + column) * 4
        for i in unrolled(_THREAD_TILE):
            if m0 + row + i * THREAD_GRID < length:
                for j in unrolled(_THREAD_TILE):
                    if j <= i or not diagonal:
                        _GLOBAL.write(corner + (i * columns + j) * THREAD_GRID * 4, acc[i * _THREAD_TILE + j])

    return scores


def build_output(traits: OutputTraits) -> Any:
    block_m, groups, ys = traits.block_m, traits.groups, Elements(traits.y)
    smem = SharedMemory(traits.layout)
    tokens, in_flight, pitch = TILE // groups, 16 if block_m == 1 else 1, TILE * 4
    vs = Column(traits.v, tokens, 1)

    @device
    def sum_groups(partials: int, row: int) -> float:
        acc = f32(0)
        for group in unrolled(groups):
            acc += _SHARED.read(partials + (group * block_m + row) * pitch)
        return acc

    @cuda.jit(launch_bounds=(TILE * groups, 1))
    def output(
        y: Address,
        flags: Address,
        s: Address,
        v: TokenTensor,
        gamma: Address,
        length: I32,
        heads: I32,
        head_dim_v: I32,
        splits: I32,
    ) -> None:
        # The block's tokens and values
        rest, tile_v = divide(cuda.blockIdx.x, divide(head_dim_v + TILE - 1, TILE)[0])
        batch_head, tile_m = divide(rest, divide(length + block_m - 1, block_m)[0])
        batch, head = divide(batch_head, heads)
        group, column = divide(cuda.threadIdx.x, TILE)
        m0, value, columns = i32(tile_m * block_m), tile_v * TILE + column, (length + TILE - 1) & -TILE
        last_row = i32(min(m0 + block_m, length) - 1)
        v_at = token_at(v, batch, 0, head, min(value, head_dim_v - 1))
        decay = _GLOBAL.read(gamma + head * 4) if gamma else f32(1)
        s_at = s + (((i64(batch_head) * splits + group) * length + m0) * columns + column) * 4
        s_stride, partials = groups * length * columns * 4, smem.partials() + column * 4

        acc, sums = registers(block_m, f32), registers(block_m, f32)
        loaded, p, words = registers(block_m * in_flight, f32), registers(VECTOR, f32), registers(vs.words, u32)
        fill(acc, block_m, 0)
        fill(words, vs.words, 0)
        n0 = i32(0)
        while n0 < last_row:
            vs.fetch(words, v_at, v.token_stride, n0 + group * tokens, i32(last_row - 1))

            # Sum the splits of one tile of s, under the causal mask
            fill(sums, block_m, 0)
            split, corner = group, s_at + n0 * 4
            while split < splits:
                for i in unrolled(in_flight):
                    for m in unrolled(block_m):
                        loaded[i * block_m + m] = 0
                        visible = (i32(n0 + column) < i32(m0 + m)) & (i32(m0 + m) < length)
                        if visible & (i32(split + i * groups) < splits):
                            loaded[i * block_m + m] = _GLOBAL.read(corner + i32(m * columns * 4))
                    corner += s_stride
                for i in unrolled(in_flight * block_m):
                    sums[i % block_m] += loaded[i]
                split = i32(split + in_flight * groups)
            for m in unrolled(block_m):
                _SHARED.write(partials + (group * block_m + m) * pitch, sums[m])
            cuda.syncthreads()

            # p = s γ^lag
            row = group
            while row < block_m:
                lag = m0 + row - n0 - column
                score = sum_groups(partials, row)
                if gamma and lag > 0:
                    score *= math.pow(decay, f32(lag))
                _SHARED.write(smem.p() + row * pitch + column * 4, score)
                row += groups
            cuda.syncthreads()

            # acc += p @ v, over the group's tokens
            for i in unrolled(tokens // VECTOR):
                for m in unrolled(block_m):
                    _SHARED.load(p, smem.p() + m * pitch + (group * tokens + i * VECTOR) * 4)
                    for j in unrolled(VECTOR):
                        acc[m] += p[j] * f32(vs.value(words, i * VECTOR + j))
            n0 = i32(n0 + TILE)

        # Epilogue: sum over the groups
        for m in unrolled(block_m):
            _SHARED.write(partials + (group * block_m + m) * pitch, acc[m])
        cuda.syncthreads()
        row = group
        while row < block_m and m0 + row < length and value < head_dim_v:
            result = sum_groups(partials, row)
            ys.write(y + (((i64(batch) * length + m0 + row) * heads + head) * head_dim_v + value) * ys.size, result)
            if not math.isfinite(result):
                _GLOBAL.write(flags + batch_head * 4, 1)
            row += groups

    return output
