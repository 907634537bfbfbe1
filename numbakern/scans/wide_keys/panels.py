"""The decay masks between the GEMMs of BDH's quadratic form, a panel of rows at a time. With M = tril(γ^(t-j), -1):

    s = q qᵀ,     p = M ⊙ s,                   y = p v
    dp = dy vᵀ,   ds = M ⊙ dp + (M ⊙ dp)ᵀ,    dq = ds q,    dv = pᵀ dy,    dγ = Σ ∂M/∂γ ⊙ dp ⊙ s

A thread takes `MASK_VECTOR` neighbours of one row, with one `pow` and then a running product. It raises its
head's flag where a square of what it finds is not finite, which leaves the GEMMs after it room for their sums.
"""

import math
from typing import Any

from numba import cuda

from numbakern.base.dtypes import DType
from numbakern.compiler.language import at, i64, registers, unrolled
from numbakern.compiler.parameters import I32, I64, Address, Tensor2
from numbakern.ptx.arithmetic import divide, divide_wide
from numbakern.ptx.warp import LANES, lane
from numbakern.scans.wide_keys.plans import MASK_THREADS, MASK_VECTOR
from numbakern.tiles.elements import Elements, fill
from numbakern.tiles.reductions import Reduction, add


def build_mask(traits: tuple[DType, DType]) -> Any:
    inputs, outputs = (Elements(dtype, MASK_VECTOR) for dtype in traits)
    real = traits[0].type

    @cuda.jit(launch_bounds=MASK_THREADS)
    def mask(
        p: Address,
        flags: Address,
        s: Address,
        gamma: Address,
        heads: I32,
        first: I32,
        rows: I32,
        block_m: I32,
        pitch: I32,
        row_vectors: I32,
        count: I64,
    ) -> None:
        index = cuda.blockIdx.x * MASK_THREADS + cuda.threadIdx.x
        if index >= count:
            return
        rest, vector = divide_wide(index, row_vectors)
        batch_head, row = divide_wide(rest, rows)
        offset, values = (batch_head * block_m + row) * pitch + vector * MASK_VECTOR, registers(MASK_VECTOR, real)
        inputs.load(values, s + offset * inputs.size)

        # From the vector's last score, which has the shortest lag, to its first
        lag = first + row - (vector + 1) * MASK_VECTOR + 1
        decay = inputs.read(gamma + divide_wide(batch_head, heads)[1] * inputs.size) if gamma else real(1)
        power, squares = math.pow(decay, real(max(lag, 1))), real(0)
        for i in unrolled(MASK_VECTOR):
            if lag + i > 0:
                values[MASK_VECTOR - 1 - i] *= power
                squares += values[MASK_VECTOR - 1 - i] * values[MASK_VECTOR - 1 - i]
                power *= decay
            else:
                values[MASK_VECTOR - 1 - i] = 0
        outputs.store(p + offset * outputs.size, values)
        if not math.isfinite(squares):
            inputs.write(flags + batch_head * inputs.size, 1)

    return mask


def build_mask_bwd(traits: tuple[DType, DType]) -> Any:
    """A suffix `_t` is a transpose. `dp` is read left of the diagonal, and `dp_t` and `s` right of it."""
    inputs, outputs = (Elements(dtype, MASK_VECTOR) for dtype in traits)
    real, reduction = traits[0].type, Reduction(add, traits[0])

    @cuda.jit(launch_bounds=MASK_THREADS)
    def mask_bwd(
        ds: Address,
        p_t: Address,
        flags: Address,
        dp: Address,
        dp_t: Address,
        s: Address,
        gamma: Address,
        dgamma: Tensor2,
        heads: I32,
        length: I32,
        first: I32,
        block_m: I32,
        pitch: I32,
        blocks: I32,
    ) -> None:
        batch_head, block = divide(cuda.blockIdx.x, blocks)
        batch, head = divide(batch_head, heads)
        index = block * MASK_THREADS + cuda.threadIdx.x
        row, column = divide_wide(index * MASK_VECTOR, pitch)
        token, offset, partial = first + row, (i64(batch_head) * block_m + row) * pitch + column, real(0)
        if row < block_m and token < length:
            lower, upper = registers(MASK_VECTOR, real), registers(MASK_VECTOR, real)
            scores = registers(MASK_VECTOR, real)
            fill(lower, MASK_VECTOR, 0)
            fill(upper, MASK_VECTOR, 0)
            fill(scores, MASK_VECTOR, 0)
            if column < token:
                inputs.load(lower, dp + offset * inputs.size)
            if column + MASK_VECTOR > first:
                inputs.load(upper, dp_t + offset * inputs.size)
                inputs.load(scores, s + offset * inputs.size)

            # Both loops go outwards from the diagonal. `nearest` is γ to one less than the vector's shortest lag
            decay = inputs.read(gamma + head * inputs.size) if gamma else real(1)
            nearest = math.pow(decay, real(max(column - token - 1, token - column - MASK_VECTOR, 0)))
            power = nearest
            for i in unrolled(MASK_VECTOR):
                if column + MASK_VECTOR - 1 - i < token:
                    power *= decay
                    lower[MASK_VECTOR - 1 - i] *= power
                else:
                    lower[MASK_VECTOR - 1 - i] = 0
            power, squares = nearest, real(0)
            for i in unrolled(MASK_VECTOR):
                if column + i == token:  # the diagonal shows an input that is not finite, which zeros would multiply
                    squares += upper[i] * upper[i] + scores[i] * scores[i]
                if token < column + i < length:
                    partial += real(column + i - token) * power * upper[i] * scores[i]
                    power *= decay
                    lower[i], scores[i] = upper[i] * power, scores[i] * power
                else:
                    scores[i] = 0
                squares += lower[i] * lower[i] + scores[i] * scores[i]
            if not math.isfinite(squares + partial * partial):
                inputs.write(flags + batch_head * inputs.size, 1)
            outputs.store(ds + offset * outputs.size, lower)
            if column + MASK_VECTOR > first:
                outputs.store(p_t + offset * outputs.size, scores)

        # Each warp's partial sum of dγ
        partial = reduction.in_warp(partial)
        if dgamma.address and lane() == 0:
            inputs.write(at(dgamma, head, batch) + index // LANES * inputs.size, partial)

    return mask_bwd
