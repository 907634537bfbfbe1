"""Arithmetic that Numba would spell more slowly, or with another meaning."""

import math
import struct
from collections.abc import Callable

from numbakern.compiler.language import device, f32, i32, i64, instruction, reinterpret, u32, u64
from numbakern.compiler.parameters import FastDivmod

Unary = Callable[[float], float]

LOG2_E = f32(math.log2(math.e))

# float32, within 2 units in the last place, with subnormal numbers flushed to zero.
exp2: Unary = instruction("ex2.approx.ftz.f32 $0, $1;", "f", "f", pure=True)
log2: Unary = instruction("lg2.approx.ftz.f32 $0, $1;", "f", "f", pure=True)
reciprocal: Unary = instruction("rcp.approx.ftz.f32 $0, $1;", "f", "f", pure=True)
rsqrt: Unary = instruction("rsqrt.approx.ftz.f32 $0, $1;", "f", "f", pure=True)
sqrt: Unary = instruction("sqrt.approx.ftz.f32 $0, $1;", "f", "f", pure=True)

# float32, within 2⁻²⁰ for angles from -π to π.
sin: Unary = instruction("sin.approx.ftz.f32 $0, $1;", "f", "f", pure=True)
cos: Unary = instruction("cos.approx.ftz.f32 $0, $1;", "f", "f", pure=True)

# These return the other operand for a NaN.
maximum: Callable[[float, float], float] = instruction("max.f32 $0, $1, $2;", "f f", "f", pure=True)
minimum: Callable[[float, float], float] = instruction("min.f32 $0, $1, $2;", "f f", "f", pure=True)

selp: Callable[[bool, float, float], float] = instruction(
    "{ .reg .pred first; setp.ne.b32 first, $1, 0; selp.f32 $0, $2, $3, first; }", "r f f", "f", pure=True
)
"""`selp(condition, a, b)`. After `a if condition else b`, NVVM may emit all that follows once for each."""
selp_float64: Callable[[bool, float, float], float] = instruction(
    "{ .reg .pred first; setp.ne.b32 first, $1, 0; selp.f64 $0, $2, $3, first; }", "r d d", "d", pure=True
)

minimum_above: Callable[[float, float, float], float] = instruction(
    "{ .reg .pred above; .reg .f32 kept; setp.gt.f32 above, $2, $3; mov.f32 kept, $1; "
    "@above min.f32 kept, kept, $2; mov.f32 $0, kept; }",
    "f f f",
    "f",
    pure=True,
)
"""`minimum_above(least, value, floor)`: the lesser of the first two if `value > floor`, and else `least`."""


@device
def power_of_two(biased_exponent: int) -> float:
    return reinterpret(i32(biased_exponent << 23), f32)


@device
def divide(count: int, size: int) -> tuple[int, int]:
    """`divmod` for values from 0 to 2³¹ - 1. Python's signed one takes 30 instructions more."""
    quotient = i32(u32(count) // u32(size))
    return quotient, i32(count - quotient * size)


@device
def divide_wide(count: int, size: int) -> tuple[int, int]:
    """`divmod` for any values that are not negative. It is as quick as `divide` while they fit in 32 bits."""
    quotient = i64(u64(count) // u64(size))
    return quotient, count - quotient * size


@device
def fast_divmod(n: int, by: FastDivmod) -> tuple[int, int]:
    """`divmod`, for `n` from 0 to 2³¹ - 1."""
    quotient = i32(u64(u32(n)) * u64(u32(by.multiplier)) >> u64(by.shift & 63))
    return quotient, i32(n - quotient * by.divisor)


mad_wide: Callable[[int, int, int], int] = instruction("mad.wide.s32 $0, $2, $3, $1;", "l i i", "l", pure=True)
"""`mad_wide(address, count, stride)` is `address + count * stride`, for a count and a stride of 32 bits."""

dp4a: Callable[[int, int, int], int] = instruction("dp4a.u32.u32 $0, $1, $2, $3;", "r r r", "r", pure=True)
"""`dp4a(a, b, c)` is `c` plus the dot product of the unsigned bytes of `a` and `b`."""

dp2a_low: Callable[[int, int, int], int] = instruction("dp2a.lo.u32.u32 $0, $1, $2, $3;", "r r r", "r", pure=True)
dp2a_high: Callable[[int, int, int], int] = instruction("dp2a.hi.u32.u32 $0, $1, $2, $3;", "r r r", "r", pure=True)
"""The same for the two halves of `a`, and the low or the high two bytes of `b`."""

mad_wide_unsigned: Callable[[int, int, int], int] = instruction("mad.wide.u32 $0, $2, $3, $1;", "l r r", "l", pure=True)

mul_hi: Callable[[int, int], int] = instruction("mul.hi.u32 $0, $1, $2;", "r r", "r", pure=True)
"""The high word of the product of two unsigned words."""

mul_hi_64: Callable[[int, int], int] = instruction("mul.hi.u64 $0, $1, $2;", "l l", "l", pure=True)
"""The same for two int64, which are read as unsigned."""

add_128: Callable[[int, int, int, int], tuple[int, int]] = instruction(
    "add.cc.u64 $1, $3, $5; addc.u64 $0, $2, $4;", "l l l l", "l l", pure=True
)
"""The sum of two numbers, each of which is its high and then its low int64."""

opaque: Callable[[int], int] = instruction("mov.b64 $0, $1;", "l", "l")
"""An int64, worked out here and once. NVVM otherwise rebuilds an address from its terms in each branch that uses it."""

opaque_word: Callable[[int], int] = instruction("mov.b32 $0, $1;", "i", "i", pure=True)
"""An int32 whose bits NVVM cannot see. It would merge a constant into them, which then is no instruction's offset."""

opaque_float: Callable[[float], float] = instruction("mov.f32 $0, $1;", "f", "f", pure=True)
"""A float32 that NVVM must hold as one. It would keep a float that is only stored in an integer register."""


HIGH_WORD_OF_2_TO_52 = u32(0x43300000)


def multiplier_by_fma(constant: int) -> Callable[[int, int], tuple[int, int, int]]:
    """`high, low, prefix = multiply(a, prefix)`: the unsigned product of an int64 and `constant`, in 128 bits.

    The float64 unit makes two of the four partial products' high words, beside the integer multiplier. A word w under
    `HIGH_WORD_OF_2_TO_52` is the double 2⁵² + w, and one `fma.rz` turns that into 2⁵² + ⌊w m / 2³²⌋.

    Both prefixes are that constant too. The result's lies in the register beside the top word, so passing it along with
    a value made from `high` saves a move.
    """
    m0, m1 = constant & 0xFFFFFFFF, constant >> 32
    times_m0, times_m1 = (
        ", ".join("0d" + struct.pack(">d", x).hex() for x in (m / 2**32, 2.0**52 - m * 2.0**20)) for m in (m0, m1)
    )
    return instruction(
        "{ .reg .b32 a0, a1, w0, w1, w2, w3, unused; .reg .f64 d; mov.b64 {a0, a1}, $3; "
        f"mov.b64 d, {{a0, {HIGH_WORD_OF_2_TO_52}}}; fma.rz.f64 d, d, {times_m0}; mov.b64 {{w1, unused}}, d; "
        f"mul.lo.u32 w0, a0, {m0}; "
        f"mov.b64 d, {{a1, $4}}; fma.rz.f64 d, d, {times_m1}; mov.b64 {{w3, $2}}, d; mul.lo.u32 w2, a1, {m1}; "
        f"mad.lo.cc.u32 w1, a0, {m1}, w1; madc.hi.cc.u32 w2, a0, {m1}, w2; addc.u32 w3, w3, 0; "
        f"mad.lo.cc.u32 w1, a1, {m0}, w1; madc.hi.cc.u32 w2, a1, {m0}, w2; addc.u32 w3, w3, 0; "
        "mov.b64 $0, {w2, w3}; mov.b64 $1, {w0, w1}; }",
        "l r",
        "l l r",
        pure=True,
    )
