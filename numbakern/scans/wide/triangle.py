"""The scores of tokens against earlier ones, in exact float32, for one tile and one share of the keys.

A thread's rows, and its columns, are `SIDE` apart. On a diagonal tile every thread then has the same triangle of
scores that are never stored, so the compiler keeps 36 of its 64 products.

With a decay for each key, a score is `Σ_l w[t, l] q[s, l] d[l]^(t-1-s)`. Splitting that power between w and q would
overflow, so each product takes its own, which costs one more multiplication. No exponent is ever negative.
"""

import math
from typing import Any

from numba import cuda

from numbakern.base import dtypes
from numbakern.compiler.language import Registers, device, f32, i32, i64, part, registers, shared_memory, unrolled
from numbakern.compiler.parameters import I32, Address
from numbakern.ptx import memory
from numbakern.ptx.arithmetic import divide, mad_wide
from numbakern.ptx.warp import lane
from numbakern.scans.tokens import TokenTensor
from numbakern.scans.tokens_device import token_at
from numbakern.scans.wide.plans.quadratic import POWERS, RUN, SIDE, TILE, ScoresVariant
from numbakern.tiles.elements import Elements, fill

THREADS, OWN = SIDE * SIDE, TILE // SIDE
_NUMBERS, _RUNS = Elements(dtypes.FLOAT32), Elements(dtypes.FLOAT32, RUN, "shared")


def build(variant: ScoresVariant) -> Any:
    depth, stages, pitch = variant.config.depth, variant.config.stages, variant.config.pitch
    normalised, diagonal, stage_bytes = variant.normalised, variant.diagonal, variant.stage_bytes
    columns_at, table_bytes = (variant.tiles - 1) * TILE * pitch, POWERS * pitch
    rows_at_once, wait_for_stage = THREADS * RUN // depth, memory.cp_async_wait(stages - 2)
    lowest = 0 if diagonal else 1 - OWN
    diagonals, power_rows = OWN - lowest, THREADS // depth

    @device
    def copy_tile(tile: int, source: int, stride: int, token: int, length: int, key: int, end: int) -> None:
        """Zeros stand in past the last token, and past the `end` of the block's keys."""
        row, run = divide(cuda.threadIdx.x, depth // RUN)
        inside = key + run * RUN < end
        start = source + (key + run * RUN) * 4 if inside else source
        for i in unrolled(TILE // rows_at_once):
            own = i32(row + i * rows_at_once)
            address = mad_wide(start, min(i32(token + own), i32(length - 1)), stride)
            memory.cp_async(tile + own * pitch + run * _RUNS.nbytes, address, inside & (token + own < length))

    @device
    def tabulate(table: int, decay: float, gap: int) -> None:
        """Each key's decay to the powers 0 to `SIDE`, and last to the power `gap`."""
        row, key = divide(cuda.threadIdx.x, depth)
        while row < POWERS - diagonal:
            _RUNS.write(table + row * pitch + key * 4, math.pow(decay, f32(row if row <= SIDE else gap)))
            row = i32(row + power_rows)

    @device
    def find_factors(factors: Registers, powers: int, down: int, across: int) -> None:
        """For each diagonal from the `lowest`. Past the main one, each lags `SIDE` tokens more than the one before."""
        first, other, stride = part(factors, diagonal * RUN), registers(RUN, f32), registers(RUN, f32)
        _RUNS.load(first, powers + down * pitch)
        _RUNS.load(other, powers + (SIDE - 1 - across) * pitch)
        _RUNS.load(stride, powers + SIDE * pitch)
        _scale(first, other)
        if diagonal:
            _RUNS.load(factors, powers + max(down - across - 1, 0) * pitch)
        else:
            _RUNS.load(other, powers + (SIDE + 1) * pitch)
            _scale(first, other)
        for i in unrolled((diagonals - diagonal - 1) * RUN):
            first[i + RUN] = first[i] * stride[i % RUN]

    @device
    def multiply(total: Registers, rows: int, columns: int, powers: int, down: int, across: int) -> None:
        """`RUN` keys. The scores on one diagonal of a thread's square share their power of the decay."""
        w, q = registers(OWN * RUN, f32), registers(OWN * RUN, f32)
        factors = registers(diagonals * RUN, f32)
        if normalised:
            find_factors(factors, powers, down, across)
        for i in unrolled(OWN):
            _RUNS.load(part(w, i * RUN), rows + (i * SIDE + down) * pitch)
            _RUNS.load(part(q, i * RUN), columns + (i * SIDE + across) * pitch)
        for k in unrolled(RUN):
            for i in unrolled(OWN):
                for j in unrolled(OWN):
                    column = q[j * RUN + k]
                    if normalised:
                        column *= factors[max(i - j - lowest, 0) * RUN + k]
                    total[i * OWN + j] += w[i * RUN + k] * column

    @cuda.jit(launch_bounds=(THREADS, 1))
    def triangle_scores(
        scores: Address,
        readers: TokenTensor,
        q: TokenTensor,
        decay: Address,
        length: I32,
        heads: I32,
        keys: I32,
        splits: I32,
        share: I32,
        count: I32,
    ) -> None:
        rest, column_tile = divide(cuda.blockIdx.x, count)
        matrix, split = divide(rest, splits)
        batch, head = divide(matrix, heads)
        row_tile = column_tile if diagonal else i32(1)
        while not diagonal and column_tile >= row_tile:  # the tiles below the diagonal are numbered row by row
            row_tile, column_tile = i32(row_tile + 1), i32(column_tile - row_tile)
        top, left = i32(row_tile * TILE), i32(column_tile * TILE)
        first, end = i32(split * share), i32(min((split + 1) * share, keys))
        rows_from, columns_from = token_at(readers, batch, 0, head, 0), token_at(q, batch, 0, head, 0)
        down, across = (cuda.threadIdx.x >> 6 << 2) + (lane() >> 3), (cuda.threadIdx.x >> 2 & 8) + (lane() & 7)
        decays, own_key = decay + i64(head) * keys * 4, cuda.threadIdx.x & depth - 1

        total = registers(OWN * OWN, f32)
        fill(total, OWN * OWN, 0)
        table, upcoming = shared_memory() + stages * stage_bytes, f32(0)
        # The first turns only load. `key` is what is multiplied, and `ahead` what is loaded.
        key, stage = i32(first - (stages - 1) * depth), i32(1)
        while key < end:
            if key >= first:
                if normalised:
                    tabulate(table, upcoming, top - left - TILE)
                wait_for_stage()
                cuda.syncthreads()
            ahead, free = (
                i32(key + (stages - 1) * depth),
                shared_memory() + (stage or stages) * stage_bytes - stage_bytes,
            )
            if ahead < end:
                copy_tile(free, rows_from, readers.token_stride, top, length, ahead, end)
                if columns_at:
                    copy_tile(free + columns_at, columns_from, q.token_stride, left, length, ahead, end)
            memory.cp_async_commit()
            if normalised:
                upcoming = _NUMBERS.read(decays + min(max(key + depth + own_key, 0), keys - 1) * 4)
            if key >= first:
                for run in unrolled(depth // RUN):
                    rows = shared_memory() + stage * stage_bytes + run * _RUNS.nbytes
                    multiply(total, rows, rows + columns_at, table + run * _RUNS.nbytes, down, across)
            key, stage = i32(key + depth), i32(stage + 1 if stage + 1 < stages else 0)
            table = i32(2 * (shared_memory() + stages * stage_bytes) + table_bytes - table)

        side = (length + TILE - 1) & -TILE
        corner = scores + ((i64(rest) * length + top + down) * side + left + across) * 4
        for i in unrolled(OWN):
            if top + down + i * SIDE < length:
                for j in unrolled(OWN):
                    if j <= i or not diagonal:
                        _NUMBERS.write(corner + (i * side + j) * SIDE * 4, total[i * OWN + j])

    return triangle_scores


@device
def _scale(values: Registers, factors: Registers) -> None:
    for k in unrolled(RUN):
        values[k] *= factors[k]
