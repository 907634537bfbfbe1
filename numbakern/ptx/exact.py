"""Float arithmetic with one IEEE rounding each. The assembler never fuses these, so NumPy gives the same bits."""

from collections.abc import Callable

from numbakern.compiler.language import architecture, device, instruction
from numbakern.ptx.arithmetic import maximum

Binary = Callable[[float, float], float]

add: Binary = instruction("add.rn.f32 $0, $1, $2;", "f f", "f", pure=True)
add_towards_zero: Binary = instruction("add.rz.f32 $0, $1, $2;", "f f", "f", pure=True)
multiply: Binary = instruction("mul.rn.f32 $0, $1, $2;", "f f", "f", pure=True)
multiply_float64: Binary = instruction("mul.rn.f64 $0, $1, $2;", "d d", "d", pure=True)
multiply_towards_zero: Binary = instruction("mul.rz.f32 $0, $1, $2;", "f f", "f", pure=True)
divide: Binary = instruction("div.rn.f32 $0, $1, $2;", "f f", "f", pure=True)
inverse: Callable[[float], float] = instruction("rcp.rn.f32 $0, $1;", "f", "f", pure=True)
fma: Callable[[float, float, float], float] = instruction("fma.rn.f32 $0, $1, $2, $3;", "f f f", "f", pure=True)
fma_saturated: Callable[[float, float, float], float] = instruction(
    "fma.rn.sat.f32 $0, $1, $2, $3;", "f f f", "f", pure=True
)
"""An `fma` whose result is clamped to the range from 0 to 1."""
copy_sign: Binary = instruction("copysign.f32 $0, $2, $1;", "f f", "f", pure=True)
"""`copy_sign(magnitude, sign)`."""
negate: Callable[[float], float] = instruction("neg.f32 $0, $1;", "f", "f", pure=True)
magnitude: Callable[[float], float] = instruction("abs.f32 $0, $1;", "f", "f", pure=True)

_maximum_or_nan = instruction("max.NaN.f32 $0, $1, $2;", "f f", "f", pure=True)


@device
def maximum_or_nan(first: float, second: float) -> float:
    """The maximum, which is NaN if either operand is. 0 is greater than -0."""
    if architecture() >= 80:
        return _maximum_or_nan(first, second)
    return maximum(first, second) if first == first and second == second else add(first, second)


@device
def divide_by_known(value: float, divisor: float, reciprocal: float) -> float:
    """`divide(value, divisor)` in three instructions, given `inverse(divisor)`, unless a step underflows or overflows.

    Brisebarre, Muller and Raina prove it in "Accelerating correctly rounded floating-point division when the divisor
    is known in advance" (2004). The residual is taken with the sign that keeps a quotient of -0.
    """
    estimate = multiply(value, reciprocal)
    return fma(negate(fma(estimate, divisor, negate(value))), reciprocal, estimate)
