"""Operators on numbers of any kind."""

import operator
from dataclasses import replace
from typing import Any

from numbakern.base import dtypes
from numbakern.compiler.user import integers, prelude
from numbakern.compiler.user.conversions import (
    as_integer,
    as_real,
    converted,
    from_parts,
    parts,
    promote,
    truth,
    wrapped,
)
from numbakern.compiler.user.values import (
    DOUBLE,
    LARGEST_UNSIGNED,
    SMALLEST,
    Number,
    Refusal,
    describe,
    here,
    number,
)

COMPARISONS = {
    operator.lt: "<",
    operator.le: "<=",
    operator.eq: "==",
    operator.ne: "!=",
    operator.ge: ">=",
    operator.gt: ">",
}
_LOGICAL = {operator.and_: "and_", operator.or_: "or_", operator.xor: "xor"}
_NUMPY_LOGICAL = _LOGICAL | {operator.add: "or_", operator.mul: "and_"}
_REAL = {operator.add: "fadd", operator.sub: "fsub", operator.truediv: "fdiv"}
_LONGEST_PRODUCT = {"f": 8, "c": 100}
"""A constant power up to this is multiplied out."""


def _operands(function: Any, first: Any, second: Any) -> tuple[Number, Number]:
    """Constants beyond 64 bits can still meet a float, and 2⁶⁴ can be a modulus."""
    values = [first, second]
    for own, other in ((0, 1), (1, 0)):
        if type(values[own]) is int and not SMALLEST <= values[own] <= LARGEST_UNSIGNED:
            inexact = function is operator.truediv or function in COMPARISONS or number(values[other]).kind in "fc"
            values[own] = float(values[own]) if inexact else values[own]
    return number(values[0]), number(values[1])


def binary(function: Any, first: Any, second: Any, lenient: bool = False) -> Number:
    """`lenient` is for NumPy's functions, which give NumPy's results where Python's operators would raise."""
    if function is operator.mod and type(second) is int and second == 2**64 and number(first).kind == "i":
        function, second = operator.and_, LARGEST_UNSIGNED
    a, b = _operands(function, first, second)
    if function in COMPARISONS:
        return Number(_compare(COMPARISONS[function], a, b), "b", dtypes.BOOL, lenient or a.strict or b.strict)
    like = promote(a, b)
    if like.kind == "b":
        numpy = like.strict or lenient
        if name := (_NUMPY_LOGICAL if numpy else _LOGICAL).get(function):
            return Number(getattr(here.builder, name)(a.value, b.value), "b", dtypes.BOOL, numpy)
        if numpy and function is operator.sub:
            raise Refusal("NumPy does not subtract bools; expected `^`, or int(x) - int(y)")
        like = Number(None, "i", dtypes.INT8 if like.strict else None, like.strict)
    if like.kind == "i":
        if function is operator.truediv or (function is operator.pow and b.high < 0 and not (like.strict or lenient)):
            like = Number(None, "f", dtypes.FLOAT64 if like.strict else None, like.strict)
        elif function in integers.OPERATORS:
            result = integers.OPERATORS[function](converted(a, like), converted(b, like), lenient or like.strict)
            return wrapped(result, like.dtype) if like.strict and like.dtype else result
    x = plain(converted(a, like))
    if function is operator.pow and b.kind == "i" and b.low == b.high and 0 < abs(b.low) <= _LONGEST_PRODUCT[like.kind]:
        base = x if b.low > 0 else binary(operator.truediv, 1, x)
        return converted(integers.by_squaring(base, abs(b.low), lambda p, q: binary(operator.mul, p, q)), like)
    y = plain(converted(b, like))
    if like.kind == "f" and function in _REAL:
        return converted(replace(x, value=getattr(here.builder, _REAL[function])(x.value, y.value)), like)
    if like.kind == "f" and function in (operator.mul, operator.pow):
        return converted(replace(x, value=here.target.math(function.__name__, x.value, y.value)), like)
    definition = getattr(prelude, f"{'real' if like.kind == 'f' else 'complex'}_{function.__name__}", None)
    if definition is None:
        raise Refusal(f"There is no `{function.__name__.strip('_')}` of {describe(a)} and {describe(b)}")
    return converted(number(here.call(definition, x, y)), like)


def plain(x: Number) -> Number:
    """As a Python number, in the same precision."""
    return replace(x, strict=False, dtype=x.dtype and dtypes.computed_as(x.dtype))


def _compare(symbol: str, a: Number, b: Number) -> Any:
    builder = here.builder
    if a.kind in "bi" and b.kind in "bi":
        return integers.compare(symbol, a, b)
    like = promote(a, b)
    if like.kind == "c":
        if symbol not in ("==", "!="):
            raise Refusal("Complex numbers have no order")
        pairs = zip(parts(converted(a, like)), parts(converted(b, like)), strict=True)
        return (builder.and_ if symbol == "==" else builder.or_)(*(_compare(symbol, *pair) for pair in pairs))
    emit = builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered
    size = max((max(-each.low, each.high) for each in (a, b) if each.kind == "i"), default=0)
    if like.strict or size <= 2**24:
        return emit(symbol, converted(a, like).value, converted(b, like).value)
    # Python compares an integer with a float exactly. Where they round to the same float64, integers decide.
    x, y = as_real(a, DOUBLE), as_real(b, DOUBLE)
    whole = a if a.kind == "i" else b
    if size <= 2**53 or whole.as_float:
        return emit(symbol, x, y)
    order = number(here.call(prelude.rounding_error, whole, Number(x if whole is a else y, "f")))
    tied = integers.compare(symbol, *((order, number(0)) if whole is a else (number(0), order)))
    return builder.select(builder.fcmp_ordered("==", x, y), tied, emit(symbol, x, y))


def unary(function: Any, value: Any) -> Number:
    """`-x`, `+x`, `~x` or `abs(x)`."""
    x = number(value)
    if x.kind == "b":
        if x.strict and function in (operator.invert, abs):
            return x if function is abs else replace(x, value=here.builder.not_(truth(x)), low=0, high=1)
        if x.strict or function is operator.invert:
            raise Refusal("`~` of Python's bool is -1 or -2, and NumPy's bool has no sign; expected `not x`, or int(x)")
        x = as_integer(x)
    if function is operator.pos:
        return x
    if x.kind == "i":
        start = replace(number(-1 if function is operator.invert else 0), dtype=x.dtype)
        result = integers.absolute(x) if function is abs else integers.sub(start, x)
        return wrapped(result, x.dtype) if x.strict and x.dtype else result
    if function is operator.invert:
        raise Refusal(f"There is no `~` of {describe(x)}")
    if x.kind == "f":
        negated = here.builder.fsub(x.type(-0.0), x.value)
        return replace(x, value=here.target.math("fabs", x.value) if function is abs else negated)
    real, imaginary = parts(x)
    if function is abs:
        return replace(real, value=here.target.math("hypot", real.value, imaginary.value))
    return from_parts(unary(function, real), unary(function, imaginary), x)
