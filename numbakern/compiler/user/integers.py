"""Python's integer operators in 64 bits: each gives the true value, or is flawed. Bounds rule out most checks.

With `lenient`, an operator has NumPy's results where Python would raise.
"""

import functools
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from numbakern.compiler.user import prelude
from numbakern.compiler.user.conversions import as_real, is_negative, settled, widened
from numbakern.compiler.user.values import (
    DOUBLE,
    INT32,
    INT64,
    INT128,
    LARGEST,
    LARGEST_UNSIGNED,
    SMALLEST,
    UINT64,
    Number,
    here,
    integer,
    number,
)

_LONGEST_PRODUCT = 64


def _is_unsigned(low: int, like: Number) -> bool:
    return low >= 0 or (like.dtype is not None and like.dtype == UINT64)


def _fitted(bits: Any, low: int, high: int, like: Number, wide: Callable[[], Any]) -> Number:
    """The result with these true bounds. If 64 bits may not hold it, they are compared with the 128 of `wide()`."""
    if (low >= SMALLEST and high <= LARGEST) or (low >= 0 and high <= LARGEST_UNSIGNED):
        return integer(bits, low, high, like.dtype)
    least, most = (0, LARGEST_UNSIGNED) if _is_unsigned(low, like) and high > LARGEST else (SMALLEST, LARGEST)
    result = integer(bits, min(max(low, least), most), max(min(high, most), least), like.dtype)
    return replace(result, flaws=((here.builder.icmp_signed("!=", widened(result), wide()), "overflow"),))


def _ring(name: str, a: Number, b: Number, low: int, high: int) -> Number:
    """An operation whose low bits depend only on its operands' low bits, so that their flaws can wait."""
    builder = here.builder
    emit = getattr(builder, name)
    bits = emit(a.value, b.value)
    result = _fitted(bits, low, high, a, lambda: emit(widened(a), widened(b)))
    if result.flaws and max(a.high, b.high, result.high) <= LARGEST and (overflows := _overflows(name, a, b, bits)):
        result = replace(result, flaws=((overflows, "overflow"),))
    result = replace(result, flaws=tuple({id(flaw): flaw for flaw in (*a.flaws, *b.flaws, *result.flaws)}.values()))
    if name in ("add", "sub", "mul") and (a.as_float or b.as_float):
        return _with_float(result, getattr(builder, f"f{name}")(*map(_approximation, (a, b))))
    return result


def _overflows(name: str, a: Number, b: Number, bits: Any) -> Any:
    """A test of signed overflow that is cheaper than 128 bits, and vectorizes. None if there is none."""
    builder = here.builder
    if name in ("add", "sub"):
        other = builder.xor(b.value, bits if name == "add" else a.value)
        return builder.icmp_signed("<", builder.and_(builder.xor(a.value, bits), other), INT64(0))
    x, factor = (b, a) if a.low == a.high else (a, b)
    if name == "mul" and factor.low == factor.high > 0:
        below = builder.icmp_signed("<", x.value, INT64(-(-SMALLEST // factor.low)))
        return builder.or_(below, builder.icmp_signed(">", x.value, INT64(LARGEST // factor.low)))
    return None


def _approximation(x: Number) -> Any:
    if x.as_float is None and x.flaws:
        x = settled(x)
    return as_real(x, DOUBLE)


def _with_float(x: Number, approximation: Any) -> Number:
    def as_float() -> Any:
        flawed = functools.reduce(here.builder.or_, (condition for condition, _ in x.flaws))
        return here.builder.select(flawed, approximation, as_real(replace(x, flaws=()), DOUBLE))

    return replace(x, as_float=as_float) if x.flaws else x


def add(a: Number, b: Number, lenient: bool = False) -> Number:
    return _ring("add", a, b, a.low + b.low, a.high + b.high)


def sub(a: Number, b: Number, lenient: bool = False) -> Number:
    return _ring("sub", a, b, a.low - b.high, a.high - b.low)


def mul(a: Number, b: Number, lenient: bool = False) -> Number:
    corners = [x * y for x in (a.low, a.high) for y in (b.low, b.high)]
    return _ring("mul", a, b, min(corners), max(corners))


def _bitwise(name: str, a: Number, b: Number, lenient: bool = False) -> Number:
    masks = [each.high for each in (a, b) if each.low >= 0 and not each.flaws]
    if name == "and_" and masks:
        flaws = tuple(flaw for flaw in (*a.flaws, *b.flaws) if flaw[1] != "overflow")
        return replace(integer(here.builder.and_(a.value, b.value), 0, min(masks), a.dtype), flaws=flaws)
    size = 1 << max(max(bound, ~bound).bit_length() for each in (a, b) for bound in (each.low, each.high))
    return _ring(name, a, b, 0 if min(a.low, b.low) >= 0 else -size, size - 1)


and_, or_, xor = (functools.partial(_bitwise, name) for name in ("and_", "or_", "xor"))


def _count(b: Number, lenient: bool) -> tuple[Any, Any, int, int]:
    """A shift's count up to 63, whether it is more, and the former's bounds."""
    b, builder = settled(b), here.builder
    if not lenient:
        here.fail_if(is_negative(b), "shift")
    beyond = builder.icmp_unsigned(">", b.value, INT64(63))
    most = 63 if b.low < 0 and lenient else min(max(b.high, 0), 63)
    return builder.select(beyond, INT64(63), b.value), beyond, min(max(b.low, 0), 63), most


def lshift(a: Number, b: Number, lenient: bool = False) -> Number:
    builder, (count, beyond, least, most) = here.builder, _count(b, lenient)
    if b.low >= 0 and b.high < 64:
        return mul(a, integer(builder.shl(INT64(1), count), 1 << least, 1 << most))
    factor = integer(builder.select(beyond, INT64(0), builder.shl(INT64(1), count)), 0, 1 << 63)
    lost = builder.and_(beyond, builder.icmp_signed("!=", a.value, INT64(0)))
    result = mul(replace(a, as_float=None), factor)
    return replace(result, flaws=(*result.flaws, (builder.and_(lost, builder.not_(is_negative(b))), "overflow")))


def rshift(a: Number, b: Number, lenient: bool = False) -> Number:
    a, builder, (count, beyond, least, most) = settled(a), here.builder, _count(b, lenient)
    if a.high > LARGEST:
        return integer(builder.select(beyond, INT64(0), builder.lshr(a.value, count)), 0, a.high >> least, a.dtype)
    corners = [bound >> shift for bound in (a.low, a.high) for shift in (least, most)]
    return integer(builder.ashr(a.value, count), min(corners), max(corners), a.dtype)


def absolute(a: Number) -> Number:
    result = settled(a)
    bits = here.builder.select(is_negative(result), here.builder.neg(a.value), a.value)
    return integer(bits, 0, max(-a.low, a.high), a.dtype)


def _divide(a: Number, b: Number, lenient: bool) -> tuple[Number, Number]:
    """The floor of the quotient, and the remainder, from an unsigned division of the magnitudes."""
    a, b, builder = settled(a), settled(b), here.builder
    top, bottom = absolute(a), absolute(b)
    zero = builder.icmp_signed("==", b.value, INT64(0))
    if not lenient and b.low <= 0 <= b.high:
        here.fail_if(zero, "zero")
    width = INT32 if max(top.high, bottom.high) < 2**32 else INT64
    dividend = builder.trunc(builder.select(zero, INT64(0), top.value), width)
    divisor = builder.trunc(builder.select(zero, INT64(1), bottom.value), width)
    size, rest = (builder.zext(emit(dividend, divisor), INT64) for emit in (builder.udiv, builder.urem))
    opposite = builder.xor(is_negative(a), is_negative(b))
    down = builder.and_(opposite, builder.icmp_signed("!=", rest, INT64(0)))
    size = builder.add(size, builder.zext(down, INT64))
    rest = builder.select(down, builder.sub(bottom.value, rest), rest)

    def signed(negative: Any, magnitude: Any) -> Any:
        return builder.select(negative, builder.neg(magnitude), magnitude)

    least = max(b.low, 1)
    low, high = (min(a.low // least, 0), max(a.high // least, 0)) if b.low >= 0 else (-top.high, top.high)
    quotient = _fitted(signed(opposite, size), low, high, a, lambda: signed(opposite, builder.zext(size, INT128)))
    return quotient, integer(signed(is_negative(b), rest), min(b.low + 1, 0), max(b.high - 1, 0), a.dtype)


def floordiv(a: Number, b: Number, lenient: bool = False) -> Number:
    return _divide(a, b, lenient)[0]


def mod(a: Number, b: Number, lenient: bool = False) -> Number:
    if b.low == b.high > 0 and b.low & (b.low - 1) == 0 and not b.flaws:
        return _bitwise("and_", a, number(b.low - 1))
    return _divide(a, b, lenient)[1]


def by_squaring(base: Any, exponent: int, multiply: Callable[[Any, Any], Any]) -> Any:
    if exponent == 1:
        return base
    half = by_squaring(base, exponent // 2, multiply)
    return multiply(multiply(half, half), base) if exponent % 2 else multiply(half, half)


def pow(a: Number, b: Number, lenient: bool = False) -> Number:
    if b.low == b.high and 0 < b.low <= _LONGEST_PRODUCT and not b.flaws:
        return by_squaring(a, b.low, mul)
    a, b, builder = settled(a), settled(b), here.builder
    bits, size = here.call(prelude.integer_power, a, absolute(b))
    bits, size = number(bits).value, as_real(number(size), DOUBLE)
    low, high = (0, LARGEST_UNSIGNED) if a.low >= 0 else (SMALLEST, LARGEST)
    flaws = [(builder.fcmp_ordered(">=", here.target.math("fabs", size), DOUBLE(float(high + 1))), "overflow")]
    if b.low < 0:
        flaws.insert(0, (is_negative(b), "power"))
    approximation = builder.select(is_negative(b), builder.fdiv(DOUBLE(1), size), size)
    return _with_float(replace(integer(bits, low, high, a.dtype), flaws=tuple(flaws)), approximation)


def compare(symbol: str, a: Number, b: Number) -> Any:
    a, b, builder = settled(a), settled(b), here.builder
    if max(a.high, b.high) <= LARGEST:
        return builder.icmp_signed(symbol, a.value, b.value)
    negative = builder.or_(is_negative(a), is_negative(b))
    by_sign = builder.icmp_unsigned(symbol, is_negative(b), is_negative(a))
    return builder.select(negative, by_sign, builder.icmp_unsigned(symbol, a.value, b.value))


OPERATORS: dict[Any, Callable[..., Number]] = {
    getattr(operator, name): globals()[name]
    for name in ("add", "sub", "mul", "and_", "or_", "xor", "lshift", "rshift", "floordiv", "mod", "pow")
}
