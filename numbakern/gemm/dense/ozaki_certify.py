"""The certificate of Ozaki scheme II: it flags each strip of the result in which an element may be inaccurate.

In units of 2^(e[m] + e[n]), rounding row m of A to integers moves each of its elements by at most 1/2. So it moves an
element of the result by at most ‖B[n]‖₁ / 2, and typically by 0.3 ‖B[n]‖₂. With u = 2⁻⁵³, an element is certified if

    (inexact[m] * weight[n] + inexact[n] * weight[m]) / 2 <= u * L[m, n],    weight = max(‖row‖₁ / 8, 4 ‖row‖₂)

L is the product of the magnitudes, which is at most |A| @ |B|.T. Before the result's own rounding, the error is then
never over 8 u |A||B|, and typically under u |A||B| / 7. Against a row with one nonzero element it is at most a quarter
of u |A||B|, so `A @ I` is exact. The exponents must also rule out overflow and subnormal results, which those of rows
with inf or NaN never do.

A block takes 64×64 of the result, and each warp one strip of that.
"""

from typing import Any

from numba import cuda

from numbakern.base.dtypes import FLOAT32, INT32, UINT8
from numbakern.compiler.language import at, f32, i32, registers, unrolled
from numbakern.compiler.parameters import F32, I32, Address, Tensor3
from numbakern.gemm.dense.bf16x6_guards import flag_address
from numbakern.gemm.dense.bf16x6_plans import STRIP_M, Flags
from numbakern.gemm.dense.ozaki_plans import (
    CERTIFY_LAYOUT,
    CERTIFY_M,
    CERTIFY_N,
    CERTIFY_WARPS,
    NORM_BITS,
    RowScales,
)
from numbakern.ptx.arithmetic import divide
from numbakern.ptx.memory import red_add
from numbakern.ptx.warp import LANES, lane, vote_any, warp
from numbakern.tiles.elements import Elements
from numbakern.tiles.lanes import group_in_warp, lane_in_group
from numbakern.tiles.reductions import Reduction, larger
from numbakern.tiles.shared import SharedMemory

_WIDTH = 4
_ROW_LANES = CERTIFY_N // _WIDTH
_STEP_ROWS = LANES // _ROW_LANES
_LEAST_EXPONENT, _MOST_EXPONENT = -1022, 1023 - 2 * NORM_BITS

_INTS, _FLOATS, _FLAG = Elements(INT32, _WIDTH), Elements(FLOAT32, _WIDTH), Elements(UINT8)
_ANY = Reduction(larger, INT32, LANES * CERTIFY_WARPS)


def build(config: None) -> Any:
    smem = SharedMemory(CERTIFY_LAYOUT)

    @cuda.jit(launch_bounds=LANES * CERTIFY_WARPS)
    def ozaki_certify(
        flags: Flags, counter: Address, bounds: Tensor3, a: RowScales, b: RowScales, m: I32, n: I32, allowance: F32
    ) -> None:
        """`bounds` times `allowance` is 2 u L. If there is a `counter`, each block with a flag adds 1 to it."""
        batch, (tile_m, tile_n) = cuda.blockIdx.y, divide(cuda.blockIdx.x, (n + CERTIFY_N - 1) // CERTIFY_N)
        m0, n0 = tile_m * CERTIFY_M + warp() * STRIP_M, tile_n * CERTIFY_N
        column, failed = n0 + _WIDTH * lane_in_group(_ROW_LANES), False

        # Test each element. For a row past the edge or above a symmetric panel's diagonal, take the nearest again
        first_row, last_row = column if flags.lower else 0, min(m0 + STRIP_M, m) - 1
        if max(m0, first_row) <= last_row and column < n:
            exponents, weights, inexact = registers(_WIDTH, i32), registers(_WIDTH, f32), registers(_WIDTH, i32)
            _INTS.load(exponents, at(b.exponent, batch, column))
            _FLOATS.load(weights, at(b.weight, batch, column))
            _INTS.load(inexact, at(b.inexact, batch, column))
            for step in unrolled(STRIP_M // _STEP_ROWS):
                row = i32(min(max(m0 + _STEP_ROWS * step + group_in_warp(_ROW_LANES), first_row), last_row))
                bound, row_exponent = registers(_WIDTH, i32), _INTS.read(at(a.exponent, batch, row))
                row_weight, row_inexact = _FLOATS.read(at(a.weight, batch, row)), _INTS.read(at(a.inexact, batch, row))
                _INTS.load(bound, at(bounds, batch, row, column))
                for i in unrolled(_WIDTH):
                    error = (weights[i] if row_inexact else f32(0)) + (row_weight if inexact[i] else f32(0))
                    exponent = row_exponent + exponents[i]
                    out_of_range = (exponent < _LEAST_EXPONENT) | (exponent > _MOST_EXPONENT)
                    failed |= (column + i < n) & (out_of_range | (error > allowance * f32(bound[i])))

        # Flag the strip, and count the block
        flagged = vote_any(failed)
        if lane() == 0 and m0 < m:
            _FLAG.write(flag_address(flags, batch, m0, n0), flagged)
        if _ANY.in_block(i32(flagged), smem.votes()) and cuda.threadIdx.x == 0 and counter:
            red_add(counter, 1)

    return ozaki_certify
