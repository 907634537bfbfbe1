"""The float64 exponential of a softmax, in 16 float64 operations with no branch, so that several can interleave.

    x = n ln 2 + r,    |r| ≤ ln 2 / 2,    exp(x) = 2ⁿ (1 + r + r² P(r))

P is the Taylor series of the rest, economized to degree 9 by Chebyshev polynomials. The error is under one unit in the
last place.
"""

import math

from numbakern.compiler.language import device, f64, i64, instruction, reinterpret, u32, unrolled

_P = (
    2.5105245845597667e-08,
    2.762012275502572e-07,
    2.7557255330683724e-06,
    2.4801521223491958e-05,
    0.0001984126987487566,
    0.0013888888917260632,
    0.008333333333326119,
    0.04166666666662403,
    0.1666666666666667,
    0.5000000000000001,
)
_BIAS = 64
"""The polynomial is scaled down, and 2ⁿ up, by this power of two. So 2ⁿ stays normal where the result is subnormal."""
_COEFFICIENTS = tuple(math.ldexp(coefficient, -_BIAS) for coefficient in (*_P, 1, 1))
_ROUNDER = 1.5 * 2**52 + 1023 + _BIAS
"""Adding it rounds to an integer, and leaves the exponent field of 2ⁿ in the lowest bits."""
_LOG2_E, _LN_2, _LN_2_LOW = math.log2(math.e), math.log(2), 2.3190468138462996e-17
_UNDERFLOW, _MINUS_INFINITY = 0xC0875000, 0xFFF00000
"""The high words of -746 and -inf. Comparing integers leaves the float64 units free."""

_fma = instruction("fma.rn.f64 $0, $1, $2, $3;", "d d d", "d", pure=True)
_zero_if = instruction(
    "{ .reg .pred zero; setp.ne.b32 zero, $1, 0; selp.f64 $0, 0d0000000000000000, $2, zero; }", "r d", "d", pure=True
)


@device
def exp_nonpositive(x: float) -> float:
    """`exp(x)` for an x that is at most 0, -inf or NaN."""
    rounded = _fma(x, _LOG2_E, _ROUNDER)
    n = rounded - _ROUNDER
    r, polynomial = _fma(n, -_LN_2_LOW, _fma(n, -_LN_2, x)), _COEFFICIENTS[0]
    for i in unrolled(11):
        polynomial = _fma(polynomial, r, _COEFFICIENTS[i + 1])
    result = polynomial * reinterpret(reinterpret(rounded, i64) << 52, f64)
    return _zero_if(u32((reinterpret(x, i64) >> 32) - _UNDERFLOW) <= u32(_MINUS_INFINITY - _UNDERFLOW), result)
