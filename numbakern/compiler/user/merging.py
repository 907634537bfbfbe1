"""Where paths meet, each variable gets one type.

A *pattern* is a value in which the parts that differ between the paths have a type but no LLVM value. Those are its
*leaves*, and each becomes a phi node.
"""

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from numbakern.base import dtypes
from numbakern.compiler.user.conversions import converted, fits, limited, promote
from numbakern.compiler.user.values import (
    LARGEST,
    LARGEST_UNSIGNED,
    SMALLEST,
    UINT64,
    Array,
    Maybe,
    Number,
    Opaque,
    Refusal,
    describe,
    here,
    is_constant,
    number,
)

UNBOUND: Any = object()
"""A variable that has no value."""
ANY: Any = object()
"""In a pattern, what agrees with anything."""
_NOWHERE: Any = object()


@dataclass(frozen=True)
class Conflict:
    """A variable that has no one type. That matters only if it is read."""

    cause: str


def _same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and (is_constant(a) or type(a) is str) and repr(a) == repr(b))


def _is_leaf(pattern: Any) -> bool:
    return isinstance(pattern, Number | Opaque) and pattern.value is None


def _children(value: Any) -> tuple[Any, ...] | None:
    if isinstance(value, Array):
        return value.data, value.shape, value.strides
    if isinstance(value, Maybe):
        return value.present, value.value
    return tuple(value) if isinstance(value, tuple) else None


def _with_children(like: Any, children: Any) -> Any:
    if isinstance(like, tuple):
        return tuple.__new__(type(like), children)
    return replace(like, **dict(zip((field.name for field in dataclasses.fields(like)), children, strict=False)))


def _mapped(change: Callable[[Any], Any], value: Any) -> Any:
    children = _children(value)
    return change(value) if children is None else _with_children(value, [_mapped(change, each) for each in children])


def _as_maybe(value: Any, absent: Any) -> Maybe:
    if isinstance(value, Maybe) and value.absent is absent:
        return value
    return Maybe(False, _NOWHERE, absent) if value is absent else Maybe(True, value, absent)


def join(a: Any, b: Any, loop: bool = False) -> Any:
    """The pattern of both. In a `loop`, bounds are widened so that they soon settle."""
    if a is ANY or b is ANY or _same(a, b):
        return b if a is ANY else a
    if a is _NOWHERE or b is _NOWHERE:
        return _mapped(_blank, b if a is _NOWHERE else a)
    if isinstance(a, Conflict) or isinstance(b, Conflict):
        return a if isinstance(a, Conflict) else b
    for absent in (UNBOUND, None):
        if any(each is absent or (isinstance(each, Maybe) and each.absent is absent) for each in (a, b)):
            a, b = _as_maybe(a, absent), _as_maybe(b, absent)
            break
    if all(isinstance(each, Number) or is_constant(each) for each in (a, b)):
        return _join_numbers(number(a), number(b), loop)
    if isinstance(a, Opaque) and isinstance(b, Opaque) and a.numba_type == b.numba_type:
        return _blank(a)
    first, second = _children(a), _children(b)
    alike = type(a) is type(b) and (not isinstance(a, Array) or (a.dtype, len(a.shape)) == (b.dtype, len(b.shape)))
    if first is None or second is None or not alike or len(first) != len(second):
        return Conflict(f"This is {describe(a)} on one path and {describe(b)} on another; expected one type")
    if isinstance(a, Array):
        a = replace(
            a, writable=a.writable and b.writable and a.writable | b.writable, contiguous=a.contiguous and b.contiguous
        )
    children = [join(x, y, loop) for x, y in zip(first, second, strict=True)]
    return next((each for each in children if isinstance(each, Conflict)), None) or _with_children(a, children)


def _blank(value: Any) -> Any:
    if isinstance(value, Number) or is_constant(value):
        return replace(number(value), value=None, flaws=(), as_float=None)
    return replace(value, value=None) if isinstance(value, Opaque) else value


def _join_numbers(a: Number, b: Number, loop: bool) -> Number:
    kind = max(a.kind, b.kind, key="bifc".index)
    like = promote(*(each if each.kind == kind or each.kind == "f" else Number(None, each.kind) for each in (a, b)))
    weak = any(each.dtype is None or each.kind in "bi" for each in (a, b))
    if loop and weak and a.value is None and like.kind in "fc" and not like.strict and like.dtype is not None:
        like = replace(like, dtype=dtypes.promote(like.dtype, dtypes.FLOAT64))  # as in `total = 0.0`
    if like.kind != "i" or like.dtype is None or not like.strict:
        low, high = min(a.low, b.low), max(a.high, b.high)
    elif any(
        each.dtype is None and max(-each.low, each.high) < 2**31 and not fits(each, like.dtype) for each in (a, b)
    ):
        like, low, high = Number(None, "i", dtypes.INT64), min(a.low, b.low), max(a.high, b.high)
    else:
        return like
    if like.kind != "i":
        return replace(like, low=0, high=1)
    unsigned = like.dtype is not None and like.dtype == UINT64
    if loop:
        most = LARGEST_UNSIGNED if high == LARGEST_UNSIGNED or (unsigned and high > LARGEST) else LARGEST
        low, high = 0 if low >= 0 else SMALLEST, 2**32 - 1 if high < 2**32 and low >= 0 else most
    if low < 0 and high > LARGEST:
        low, high = (0, high) if unsigned else (low, LARGEST)
    return replace(like, low=low, high=high)


def outline(pattern: Any) -> Any:
    """The pattern without its LLVM values and constants, so that it can outlive them."""
    return _mapped(lambda part: part if _is_leaf(part) or isinstance(part, Conflict) else ANY, pattern)


def fingerprint(pattern: Any) -> Any:
    """Equal for patterns that have the same leaves."""
    children = _children(pattern)
    if children is not None:
        flags = (pattern.writable, pattern.contiguous) if isinstance(pattern, Array) else ()
        return type(pattern), flags, [fingerprint(each) for each in children]
    return repr(pattern) if _is_leaf(pattern) else isinstance(pattern, Conflict)


def leaves(value: Any, pattern: Any) -> Iterator[Any]:
    """Emit the value's LLVM value for each of the pattern's leaves."""
    if (children := _children(pattern)) is not None:
        if isinstance(pattern, Maybe) and value is not _NOWHERE:
            value = _as_maybe(value, pattern.absent)
        for own, child in zip(_children(value) or [_NOWHERE] * len(children), children, strict=True):
            yield from leaves(own, child)
    elif not _is_leaf(pattern):
        return
    elif value is _NOWHERE:
        yield pattern.type(None)
    elif isinstance(pattern, Opaque):
        yield value.value
    else:
        x = converted(number(value), pattern)
        yield (limited(x, pattern.low, pattern.high) if x.kind == "i" else x).value


def filled(pattern: Any, make: Callable[[Any], Any]) -> Any:
    """The value whose leaves are `make(LLVM type)`, in the order of `leaves`."""
    return _mapped(lambda part: replace(part, value=make(part.type)) if _is_leaf(part) else part, pattern)


def select(condition: Any, a: Any, b: Any) -> Any:
    """`a if condition else b`, with no branch."""
    pattern = join(a, b)
    if isinstance(pattern, Conflict):
        raise Refusal(pattern.cause)
    pairs = zip(list(leaves(a, pattern)), list(leaves(b, pattern)), strict=True)
    return filled(pattern, lambda kind: here.builder.select(condition, *next(pairs)))
