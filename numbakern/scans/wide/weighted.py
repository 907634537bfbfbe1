"""From the triangle's partial scores to the result: their sum, masked and decayed, times the values."""

import math
from typing import Any

from numba import cuda

from numbakern.base import dtypes
from numbakern.compiler.language import f32, i32, i64, registers, shared_memory, u32, unrolled
from numbakern.compiler.parameters import I32, Address
from numbakern.ptx.arithmetic import divide
from numbakern.scans.tokens import TokenTensor
from numbakern.scans.tokens_device import Column, token_at
from numbakern.scans.wide.plans.quadratic import RUN, TILE, ApplyVariant
from numbakern.tiles.elements import Elements, fill

_IN_FLIGHT = 16
_NUMBERS, _SHARED = Elements(dtypes.FLOAT32), Elements(dtypes.FLOAT32, RUN, "shared")
_PITCH = TILE * 4


def build(variant: ApplyVariant) -> Any:
    rows, groups, results = variant.rows, variant.groups, Elements(variant.result)
    tokens, batched = TILE // groups, _IN_FLIGHT if rows == 1 else 1
    vs, shares_at = Column(variant.v, tokens, 1), rows * _PITCH

    @cuda.jit(launch_bounds=(TILE * groups, 1))
    def weighted_values(
        y: Address, scores: Address, v: TokenTensor, gamma: Address, length: I32, heads: I32, values: I32, splits: I32
    ) -> None:
        rest, strip = divide(cuda.blockIdx.x, divide(values + TILE - 1, TILE)[0])
        matrix, band = divide(rest, divide(length + rows - 1, rows)[0])
        batch, head = divide(matrix, heads)
        group, column = divide(cuda.threadIdx.x, TILE)
        top, value, side = i32(band * rows), strip * TILE + column, (length + TILE - 1) & -TILE
        bottom = i32(min(top + rows, length) - 1)
        v_at = token_at(v, batch, 0, head, min(value, values - 1))
        decay = _NUMBERS.read(gamma + head * 4) if gamma else f32(1)
        own_scores = scores + (((i64(matrix) * splits + group) * length + top) * side + column) * 4
        between_splits = groups * length * side * 4
        weights, shares = shared_memory(), shared_memory() + shares_at + column * 4

        total, sums = registers(rows, f32), registers(rows, f32)
        loaded, run, words = registers(rows * batched, f32), registers(RUN, f32), registers(vs.words, u32)
        fill(total, rows, 0)
        fill(words, vs.words, 0)
        left = i32(0)
        while left < bottom:
            vs.fetch(words, v_at, v.token_stride, left + group * tokens, i32(bottom - 1))

            # The groups share out the splits of one tile of scores.
            fill(sums, rows, 0)
            split, corner = group, own_scores + left * 4
            while split < splits:
                for i in unrolled(batched):
                    for row in unrolled(rows):
                        loaded[i * rows + row] = 0
                        seen = (i32(left + column) < i32(top + row)) & (i32(top + row) < length)
                        if seen & (i32(split + i * groups) < splits):
                            loaded[i * rows + row] = _NUMBERS.read(corner + i32(row * side * 4))
                    corner += between_splits
                for i in unrolled(batched * rows):
                    sums[i % rows] += loaded[i]
                split = i32(split + batched * groups)
            for row in unrolled(rows):
                _SHARED.write(shares + (group * rows + row) * _PITCH, sums[row])
            cuda.syncthreads()
            own = group
            while own < rows:
                score, lag = f32(0), top + own - left - column
                for other in unrolled(groups):
                    score += _SHARED.read(shares + (other * rows + own) * _PITCH)
                if gamma and lag > 0:
                    score *= math.pow(decay, f32(lag))
                _SHARED.write(weights + own * _PITCH + column * 4, score)
                own += groups
            cuda.syncthreads()

            # Then they share out its tokens.
            for i in unrolled(tokens // RUN):
                for row in unrolled(rows):
                    _SHARED.load(run, weights + row * _PITCH + (group * tokens + i * RUN) * 4)
                    for k in unrolled(RUN):
                        total[row] += run[k] * f32(vs.value(words, i * RUN + k))
            left = i32(left + TILE)

        for row in unrolled(rows):
            _SHARED.write(shares + (group * rows + row) * _PITCH, total[row])
        cuda.syncthreads()
        own = group
        while own < rows and top + own < length and value < values:
            result = f32(0)
            for other in unrolled(groups):
                result += _SHARED.read(shares + (other * rows + own) * _PITCH)
            results.write(
                y + (((i64(batch) * length + top + own) * heads + head) * values + value) * results.size, result
            )
            own += groups

    return weighted_values
