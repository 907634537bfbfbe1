"""A panel of scores, decayed by their lag, with zeros from the diagonal on."""

import math
from typing import Any

from numba import cuda

from numbakern.base.dtypes import DType
from numbakern.compiler.language import registers, unrolled
from numbakern.compiler.parameters import I32, I64, Address
from numbakern.ptx.arithmetic import divide_wide
from numbakern.scans.wide.plans.quadratic import MASK_RUN, MASK_THREADS
from numbakern.tiles.elements import Elements


def build(variant: tuple[DType, DType]) -> Any:
    sources, targets = (Elements(dtype, MASK_RUN) for dtype in variant)
    real = variant[0].type

    @cuda.jit(launch_bounds=MASK_THREADS)
    def mask_scores(
        masked: Address,
        scores: Address,
        gamma: Address,
        heads: I32,
        first: I32,
        height: I32,
        rows: I32,
        pitch: I32,
        runs: I32,
        total: I64,
    ) -> None:
        index = cuda.blockIdx.x * MASK_THREADS + cuda.threadIdx.x
        if index >= total:
            return
        rest, run = divide_wide(index, runs)
        matrix, row = divide_wide(rest, height)
        place, values = (matrix * rows + row) * pitch + run * MASK_RUN, registers(MASK_RUN, real)
        sources.load(values, scores + place * sources.size)

        # From the run's last score, which has the shortest lag, to its first.
        lag = first + row - (run + 1) * MASK_RUN + 1
        decay = sources.read(gamma + divide_wide(matrix, heads)[1] * sources.size) if gamma else real(1)
        weight = math.pow(decay, real(max(lag, 1)))
        for i in unrolled(MASK_RUN):
            if lag + i > 0:
                values[MASK_RUN - 1 - i] *= weight
                weight *= decay
            else:
                values[MASK_RUN - 1 - i] = 0
        targets.store(masked + place * targets.size, values)

    return mask_scores
