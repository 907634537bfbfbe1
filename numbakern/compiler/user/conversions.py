"""Promotion, and conversions between numbers and to and from memory."""

from dataclasses import replace
from typing import Any

import numpy as np
from llvmlite import ir

from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.compiler.user.values import (
    BIT,
    BYTE,
    DOUBLE,
    FLOAT,
    INT16,
    INT64,
    INT128,
    LARGEST,
    LARGEST_UNSIGNED,
    SMALLEST,
    UINT64,
    Number,
    Refusal,
    bounds,
    describe,
    here,
    integer,
    kind_of,
    number,
    present,
)

_WEAK = {"b": False, "i": 0, "f": 0.0, "c": 0j}


def promote(*operands: Number) -> Number:
    """The type that numbers are computed in together: by NumPy's rules if one is a NumPy scalar, else by Python's."""
    kind = max((each.kind for each in operands), key="bifc".index)
    strict = [each.dtype for each in operands if each.strict and each.dtype and (each.kind != "b" or kind in "bi")]
    peers = "fc" if kind in "fc" else kind
    plain = [each.dtype for each in operands if not each.strict and each.dtype and each.kind in peers]
    if not strict and not plain:
        return Number(None, kind)
    dtype = dtypes.promote(*strict, *plain)
    if kind == "i" and dtype.kind == "f" and (not strict or dtypes.promote(*strict).kind != "f"):
        dtype = dtypes.promote(*strict) if strict else UINT64  # int64 with uint64, of which one is Python's
    if "bifc".index(kind_of(dtype)) < "bifc".index(kind):
        dtype = np.result_type(dtypes.computed_as(dtype), _WEAK[kind])
    if kind == "i" and not strict:
        for each in operands:  # a literal that the dtype cannot hold widens it
            if each.dtype is None and each.low == each.high and not fits(each, dtype) and dtype != UINT64:
                dtype = UINT64 if each.high > LARGEST else dtypes.INT64
    return Number(None, kind_of(dtype), dtype, bool(strict), *bounds(dtype))


def fits(x: Number, dtype: DType) -> bool:
    low, high = bounds(dtype)
    return low <= x.low and x.high <= high


def settled(x: Number) -> Number:
    """An integer or bool, as an integer whose bits are its true value."""
    for condition, fault in x.flaws:
        here.fail_if(condition, fault)
    return replace(as_integer(x), flaws=(), as_float=None)


def as_integer(x: Number) -> Number:
    if x.kind not in "bi":
        raise Refusal(f"This is {describe(x)}; expected an integer")
    return x if x.kind == "i" else integer(here.builder.zext(x.value, INT64), x.low, x.high)


def index(value: Any) -> Number:
    return replace(settled(number(value)), strict=False, dtype=None)


def widened(x: Number) -> Any:
    return (here.builder.zext if x.low >= 0 else here.builder.sext)(x.value, INT128)


def is_negative(x: Number) -> Any:
    return BIT(0) if x.low >= 0 else here.builder.icmp_signed("<", x.value, INT64(0))


def limited(x: Number, low: int, high: int) -> Number:
    """An integer, checked to lie within bounds."""
    x, builder = settled(x), here.builder
    value = builder.trunc(x.value, here.target.narrowest(min(x.low, high), max(x.high, low)))
    if x.low < low:
        here.fail_if(builder.icmp_signed("<", value, here.target.bound(value.type(low))), "overflow")
    if x.high > high:
        compare = builder.icmp_unsigned if x.low >= 0 else builder.icmp_signed
        here.fail_if(compare(">", value, here.target.bound(value.type(high))), "overflow")
    return replace(
        x, value=builder.sext(value, INT64), low=min(max(x.low, low), high), high=max(min(x.high, high), low)
    )


def wrapped(x: Number, dtype: DType) -> Number:
    """An integer's low bits, as a NumPy scalar."""
    overflows = any(fault == "overflow" for _, fault in x.flaws)
    x = settled(replace(x, flaws=tuple(flaw for flaw in x.flaws if flaw[1] != "overflow")))
    if fits(x, dtype) and not overflows:
        return replace(x, dtype=dtype, strict=True)
    return replace(from_register(here.builder.trunc(x.value, register_type(dtype)), dtype), strict=True)


def truncated(x: Number, unsigned: bool = False) -> Number:
    """`int(x)` of a float."""
    builder, (low, high) = here.builder, (0, LARGEST_UNSIGNED) if unsigned else (SMALLEST, LARGEST)
    whole = here.target.math("trunc", x.value)
    below = builder.fcmp_ordered("<", whole, x.type(float(high + 1)))
    inside = builder.and_(builder.fcmp_ordered(">=", whole, x.type(float(low))), below)
    bits = (builder.fptoui if unsigned else builder.fptosi)(builder.select(inside, whole, x.type(0)), INT64)
    # A mask does not mend these, so they have a name of their own. See `Target.report`.
    flaws = (builder.fcmp_unordered("uno", whole, whole), "nan"), (builder.not_(inside), "overflow of a float")
    return Number(bits, "i", None, False, low, high, flaws, lambda: _resized(builder.fadd(whole, x.type(0)), DOUBLE))


def as_real(x: Number, kind: Any) -> Any:
    """A bool, integer or float as an LLVM float."""
    if x.kind == "c":
        raise Refusal("This is complex; expected a real number")
    if x.kind == "f":
        return _resized(x.value, kind)
    if x.as_float:
        return _resized(x.as_float(), kind)
    x, builder = settled(x), here.builder
    bits = builder.trunc(x.value, ir.IntType(32)) if fits(x, dtypes.INT32) else x.value
    return (builder.uitofp if x.high > LARGEST else builder.sitofp)(bits, kind)


def _resized(value: Any, kind: Any) -> Any:
    if value.type == kind:
        return value
    return (here.builder.fpext if kind == DOUBLE else here.builder.fptrunc)(value, kind)


def parts(z: Number) -> tuple[Number, Number]:
    dtype = z.dtype and np.finfo(z.dtype).dtype
    real, imaginary = (Number(here.builder.extract_value(z.value, i), "f", dtype, z.strict) for i in range(2))
    return real, imaginary


def from_parts(real: Number, imaginary: Number, like: Number) -> Number:
    value = like.type(None)
    for i, part in enumerate((real, imaginary)):
        value = here.builder.insert_value(value, as_real(part, like.type.elements[0]), i)
    return replace(like, value=value)


def truth(x: Number) -> Any:
    if x.kind == "c":
        return here.builder.or_(*map(truth, parts(x)))
    if x.kind == "f":
        return here.builder.fcmp_unordered("!=", x.value, x.type(0))
    return x.value if x.kind == "b" else here.builder.icmp_signed("!=", settled(x).value, INT64(0))


def converted(x: Number, like: Number) -> Number:
    """An operand in the type that `promote` gave."""
    if like.kind == "b":
        return replace(like, value=truth(x), low=0, high=1)
    if like.kind == "c":
        return from_parts(*(parts(x) if x.kind == "c" else (x, number(0.0))), like)
    if like.kind == "f":
        value = as_real(x, like.type)
        if like.dtype is not None and like.dtype in dtypes.HALVES:
            value = here.target.from_half(here.target.to_half(value, like.dtype), like.dtype)
        return replace(like, value=value)
    if not like.strict or like.dtype is None:
        return replace(as_integer(x), dtype=like.dtype, strict=False)
    # As in NumPy, what came from an array of the dtype wraps, and any other integer must fit.
    own = x.dtype is not None and np.can_cast(x.dtype, like.dtype)
    return wrapped(x if own else limited(x, *bounds(like.dtype)), like.dtype)


def cast(value: Any, dtype: DType, wraps: bool = True) -> Number:
    """`dtype.type(value)`. Unless it `wraps`, an integer that does not fit is a fault."""
    x, like = number(value), Number(None, kind_of(dtype), dtype, True)
    if like.kind != "i":
        return converted(x, like)
    if x.kind == "f":
        x = truncated(x, dtype == UINT64)
    return wrapped(x if wraps else limited(x, *bounds(dtype)), dtype)


def assigned(value: Any, dtype: DType, wraps: bool = False) -> Any:
    """What `array[i] = value` stores, as in `register_type`. As in NumPy, its own scalars wrap to an unsigned type."""
    x = number(present(value))
    return in_register(cast(x, dtypes.computed_as(dtype), wraps or (x.strict and dtype.kind == "u")), dtype)


def register_type(dtype: DType) -> Any:
    """How Numba holds a value of the dtype. Half types are float32."""
    return ir.IntType(8 * dtype.itemsize) if dtype.kind in "iu" else Number(None, kind_of(dtype), dtype).type


def in_register(x: Number, dtype: DType) -> Any:
    return here.builder.trunc(x.value, register_type(dtype)) if dtype.kind in "iu" else x.value


def from_register(value: Any, dtype: DType) -> Number:
    """An element of an array, as a Python number."""
    if dtype.kind in "iu":
        value = (here.builder.zext if dtype.kind == "u" else here.builder.sext)(value, INT64)
    return Number(value, kind_of(dtype), dtypes.computed_as(dtype), False, *bounds(dtype))


def memory_type(dtype: DType) -> Any:
    return BYTE if dtype == dtypes.BOOL else INT16 if dtype in dtypes.HALVES else register_type(dtype)


def load(address: Any, dtype: DType) -> Any:
    builder = here.builder
    value = builder.load(builder.bitcast(address, memory_type(dtype).as_pointer()))
    if dtype == dtypes.BOOL:
        return builder.icmp_unsigned("!=", value, BYTE(0))
    return here.target.from_half(value, dtype) if dtype in dtypes.HALVES else value


def store(value: Any, address: Any, dtype: DType) -> None:
    builder = here.builder
    if dtype == dtypes.BOOL:
        value = builder.zext(value, BYTE)
    elif dtype in dtypes.HALVES:
        value = here.target.to_half(_resized(value, FLOAT), dtype)
    builder.store(value, builder.bitcast(address, value.type.as_pointer()))
