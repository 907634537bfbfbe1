"""Decaying a panel's overlaps on both sides of the diagonal and its scores after it, and the gradient of γ."""

import math
from typing import Any

from numba import cuda

from numbakern.base.dtypes import DType
from numbakern.compiler.language import i64, registers, unrolled
from numbakern.compiler.parameters import I32, I64, Address
from numbakern.ptx.arithmetic import divide, divide_wide
from numbakern.ptx.warp import LANES, lane
from numbakern.scans.wide.backward.plans.quadratic import MASK_RUN, MASK_THREADS
from numbakern.tiles.elements import Elements, fill
from numbakern.tiles.reductions import Reduction, add


def build(variant: tuple[DType, DType]) -> Any:
    sources, targets = (Elements(dtype, MASK_RUN) for dtype in variant)
    real, reduction = variant[0].type, Reduction(add, variant[0])

    @cuda.jit(launch_bounds=MASK_THREADS)
    def mask_gradients(
        overlaps: Address,
        weights: Address,
        earlier: Address,
        later: Address,
        scores: Address,
        gamma: Address,
        shares: Address,
        between_heads: I64,
        between_sequences: I64,
        heads: I32,
        length: I32,
        first: I32,
        rows: I32,
        pitch: I32,
        blocks: I32,
    ) -> None:
        matrix, block = divide(cuda.blockIdx.x, blocks)
        batch, head = divide(matrix, heads)
        index = block * MASK_THREADS + cuda.threadIdx.x
        row, column = divide_wide(index * MASK_RUN, pitch)
        token, place, total = first + row, (i64(matrix) * rows + row) * pitch + column, real(0)
        if row < rows and token < length:
            own, after, score = registers(MASK_RUN, real), registers(MASK_RUN, real), registers(MASK_RUN, real)
            fill(own, MASK_RUN, 0)
            fill(after, MASK_RUN, 0)
            fill(score, MASK_RUN, 0)
            if column < token:
                sources.load(own, earlier + place * sources.size)
            if column + MASK_RUN > first:
                sources.load(after, later + place * sources.size)
                sources.load(score, scores + place * sources.size)

            # Both loops go outwards from the diagonal. `nearest` is γ to one less than the run's shortest lag.
            decay = sources.read(gamma + head * sources.size) if gamma else real(1)
            nearest = math.pow(decay, real(max(column - token - 1, token - column - MASK_RUN, 0)))
            weight = nearest
            for i in unrolled(MASK_RUN):
                if column + MASK_RUN - 1 - i < token:
                    weight *= decay
                    own[MASK_RUN - 1 - i] *= weight
                else:
                    own[MASK_RUN - 1 - i] = 0
            weight = nearest
            for i in unrolled(MASK_RUN):
                if token < column + i < length:
                    total += real(column + i - token) * weight * after[i] * score[i]
                    weight *= decay
                    own[i], score[i] = after[i] * weight, score[i] * weight
                else:
                    score[i] = 0
            targets.store(overlaps + place * targets.size, own)
            if column + MASK_RUN > first:
                targets.store(weights + place * targets.size, score)
        total = reduction.in_warp(total)
        if shares and lane() == 0:
            share = shares + head * between_heads + batch * between_sequences + index // LANES * sources.size
            sources.write(share, total)

    return mask_gradients
