"""Indexing and iterating arrays, tuples and ranges. Every index is checked."""

import functools
import math
import operator
from dataclasses import replace
from typing import Any

import numpy as np

from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.compiler.user import merging, prelude
from numbakern.compiler.user.conversions import assigned, from_register, index, is_negative, load, store
from numbakern.compiler.user.values import (
    INT64,
    LARGEST,
    Array,
    Number,
    Opaque,
    Refusal,
    Sequence,
    describe,
    here,
    integer,
    is_constant,
    number,
    present,
)

_MOST_BYTES = {"local": 500 << 10, "shared": 48 << 10}
LONGEST = 2**56
"""No array has more elements or bytes."""


class Matrix(tuple[Any, ...]):
    """A small array that is a value, and has no address: the tuple of its rows. `matrices` computes with these."""

    def __bool__(self) -> bool:
        raise Refusal("This is an array, which is neither true nor false; expected `.any()` or `.all()` of it")


def not_in_place(value: Any) -> Any:
    """The left side of `+=` or its like. Another name may hold the same array, and would not see the change."""
    if isinstance(value, Matrix | Array):
        raise Refusal("This changes an array in place; expected a new one, as in `a = a + b`")
    return value


def _product(a: Any, b: Any) -> Any:
    """Of lengths and strides, which cannot overflow."""
    if is_constant(a) and is_constant(b):
        return int(a) * int(b)
    a, b = index(a), index(b)
    return integer(here.builder.mul(a.value, b.value), 0 if min(a.low, b.low) >= 0 else -LONGEST, LONGEST)


def size_of(array: Array) -> Any:
    return functools.reduce(_product, array.shape, 1)


def dense(data: Any, shape: tuple[Any, ...], dtype: DType, writable: int = 1) -> Array:
    strides = [functools.reduce(_product, shape[axis + 1 :], dtype.itemsize) for axis in range(len(shape))]
    return Array(Opaque(data), shape, tuple(strides), dtype, writable, True)


def table(values: Any) -> Array:
    """A NumPy array, compiled in."""
    if type(values) not in (np.ndarray, np.memmap) or values.dtype.newbyteorder("=") not in dtypes.NUMBERS:
        raise Refusal(f"This is a {type(values).__name__} of {values.dtype}; expected a plain array of numbers")
    values = values.astype(values.dtype.newbyteorder("="))
    return dense(here.target.constant(values.tobytes()), values.shape, values.dtype, writable=False)


def allocate(space: str, shape: Any, dtype: Any, alignment: Any = None) -> Array:
    """`cuda.local.array` or `cuda.shared.array`."""
    shape, dtype = shape if isinstance(shape, tuple) else (shape,), as_dtype(dtype)
    if not all(isinstance(extent, int | np.integer) and extent >= 0 for extent in shape):
        raise Refusal(f"The shape is {describe(shape)}; expected lengths that are known when compiling")
    shape = tuple(map(int, shape))
    if math.prod(shape) * dtype.itemsize > _MOST_BYTES[space]:
        raise Refusal(f"This {space} array has the shape {shape}; expected at most {_MOST_BYTES[space]} bytes")
    data, nbytes = here.target.allocate(space, dtype, math.prod(shape), alignment or dtype.itemsize)
    return dense(data, shape if nbytes is None else (here.call(operator.floordiv, nbytes, dtype.itemsize),), dtype)


def as_dtype(value: Any) -> DType:
    named = type(value).__module__.startswith("numba.")  # as `numba.float32` is
    try:
        return dtypes.as_dtype("dtype", str(value) if named else value, dtypes.NUMBERS)
    except TypeError as error:
        raise Refusal(str(error)) from None


def _position(key: Any, length: Any) -> Any:
    """An index from either end, as one from the start."""
    if number(key).kind != "i":
        raise Refusal(f"An index is {describe(key)}; expected an integer")
    i, n, builder = index(key), index(length), here.builder
    position = builder.select(is_negative(i), builder.add(i.value, n.value), i.value) if i.low < 0 else i.value
    if not (i.low >= -n.low and i.high < n.low):
        outside = builder.icmp_unsigned(">=", position, n.value)
        here.fail_if(here.target.unless_checked(outside, i, n), "index", i.value, n.value)
    return position


def _moved(data: Any, position: Any, stride: Any) -> Any:
    return here.builder.gep(data, [here.builder.mul(position, index(stride).value)], inbounds=True)


def view(array: Array, key: Any) -> Array:
    """`array[key]`, where an element is an array of no axes."""
    keys = list(key) if isinstance(key, tuple) else [key]
    missing = len(array.shape) - sum(each is not None and each is not ... for each in keys)
    if missing < 0:
        raise Refusal(f"There are {len(keys)} indices; expected at most {len(array.shape)}")
    place = next((i for i, each in enumerate(keys) if each is ...), len(keys))
    keys[place : place + 1] = [slice(None)] * missing
    data, axes, contiguous = array.data.value, zip(array.shape, array.strides, strict=True), array.contiguous
    kept: list[tuple[Any, Any]] = []
    for each in keys:
        length, stride = (1, 0) if each is None else next(axes)
        if each is None or (isinstance(each, slice) and all(x is None for x in (each.start, each.stop, each.step))):
            contiguous &= each is not None
            kept.append((length, stride))
        elif isinstance(each, slice):
            step = 1 if each.step is None else _step(each.step)
            ends = (None if end is None else index(end) for end in (each.start, each.stop))
            start, count = here.call(prelude.slice_bounds, *ends, step, length)
            data, contiguous = _moved(data, index(start).value, stride), contiguous and not kept
            contiguous &= each.step is None
            kept.append((integer(index(count).value, 0, LONGEST), _product(stride, step)))
        else:
            data, contiguous = _moved(data, _position(each, length), stride), contiguous and not kept
    shape, strides = (tuple(axis[i] for axis in kept) for i in range(2))
    return Array(Opaque(data), shape, strides, array.dtype, array.writable, contiguous)


def _step(value: Any) -> Any:
    step = index(value)
    if step.low <= 0 <= step.high:
        here.fail_if(here.builder.icmp_signed("==", step.value, INT64(0)), "value")
    return int(value) if is_constant(value) and value else step


def _element(array: Array) -> Any:
    return array if array.shape else from_register(load(array.data.value, array.dtype), array.dtype)


def getitem(owner: Any, key: Any) -> Any:
    owner = present(owner)
    if isinstance(owner, Array):
        return _element(view(owner, key))
    if isinstance(owner, tuple | range):
        if isinstance(key, slice) and not any(isinstance(x, Number) for x in (key.start, key.stop, key.step)):
            return owner[key]
        if isinstance(key, int | np.integer) and -len(owner) <= key < len(owner):
            return owner[key]
    items = sequence(owner)
    return items.item(integer(_position(int(key) if type(key) is bool else _whole(key), items.length), 0, LARGEST))


def _whole(key: Any) -> Any:
    """A tuple, unlike an array, takes a bool as an index."""
    return index(key) if isinstance(key, Number) and key.kind == "b" else key


def require_writable(array: Any) -> None:
    if isinstance(array, Matrix):
        raise Refusal("This array is a value, whose elements cannot be assigned; expected cuda.local.array")
    if not isinstance(array, Array) or not array.writable:
        raise Refusal(f"This {describe(array)} is read-only; expected an array that can be written")
    here.target.written |= array.writable >> 1


def _depth(value: Any) -> int:
    return 1 + _depth(value[0]) if isinstance(value, Matrix) else 0


def setitem(owner: Any, key: Any, value: Any) -> None:
    owner = present(owner)
    require_writable(owner)
    target = view(owner, key)
    if not target.shape:
        store(assigned(value, target.dtype), target.data.value, target.dtype)
    elif isinstance(value, Array) and len(value.shape) == len(target.shape):
        first, second = (here.builder.ptrtoint(each.data.value, INT64) for each in (target, value))
        here.fail_if(here.builder.icmp_signed("!=", index(target.shape[0]).value, index(value.shape[0]).value), "value")
        here.call(prelude.copy, target, value, Number(here.builder.icmp_unsigned(">", first, second), "b"))
    elif isinstance(value, tuple) and len(target.shape) == (_depth(value) or 1):
        for i, item in enumerate(unpack(value, len(value))):
            here.fail_if(here.builder.icmp_signed("!=", index(target.shape[0]).value, INT64(len(value))), "value")
            setitem(target, i, item)
    else:
        here.call(prelude.fill, target, value)


def reshape(array: Array, *shape: Any) -> Array:
    shape = shape[0] if len(shape) == 1 and isinstance(shape[0], tuple) else shape
    if not array.contiguous:
        raise Refusal("This array may have gaps; expected a contiguous one")
    unknown = [is_constant(extent) and extent == -1 for extent in shape]
    known = functools.reduce(_product, (n for n, free in zip(shape, unknown, strict=True) if not free), 1)
    rest = here.call(operator.floordiv, size_of(array), known) if any(unknown) else None
    lengths = [index(rest if free else n) for n, free in zip(shape, unknown, strict=True)]
    result = dense(array.data.value, tuple(integer(n.value, 0, LONGEST) for n in lengths), array.dtype, array.writable)
    differ = here.builder.icmp_signed("!=", index(size_of(result)).value, index(size_of(array)).value)
    here.fail_if(functools.reduce(here.builder.or_, map(is_negative, lengths), differ), "value")
    return result


def reinterpret(array: Array, dtype: Any) -> Array:
    """`array.view(dtype)`."""
    dtype = as_dtype(dtype)
    if dtype.itemsize == array.dtype.itemsize:
        return replace(array, dtype=dtype)
    if not array.contiguous or not array.shape:
        raise Refusal("This array may have gaps; expected a contiguous one")
    last = here.call(operator.floordiv, _product(array.shape[-1], array.dtype.itemsize), dtype.itemsize)
    return dense(array.data.value, (*array.shape[:-1], last), dtype, array.writable)


def sequence(value: Any) -> Sequence:
    value = present(value)
    if isinstance(value, Sequence):
        return value
    if isinstance(value, range):
        return make_range(value.start, value.stop, value.step)
    if isinstance(value, Array) and value.shape:

        def row(i: Any) -> Any:
            data = Opaque(_moved(value.data.value, index(i).value, value.strides[0]))
            return _element(replace(value, data=data, shape=value.shape[1:], strides=value.strides[1:]))

        return Sequence(value.shape[0], row)
    if not isinstance(value, tuple):
        raise Refusal(f"This is {describe(value)}; expected an array, a tuple or a range")

    def item(i: Any) -> Any:
        if not len(value):
            raise here.fail("index", index(i).value, INT64(0))
        chosen = value[0]
        for place, other in enumerate(value[1:], 1):
            chosen = merging.select(here.builder.icmp_signed("==", index(i).value, INT64(place)), other, chosen)
        return chosen

    return Sequence(len(value), item)


def make_range(*arguments: Any) -> Sequence:
    start, stop, step = (0, arguments[0], 1) if len(arguments) == 1 else (*arguments, 1)[:3]
    start, stop = (int(end) if isinstance(end, int | np.integer) else index(end) for end in (start, stop))
    step, (first, last) = _step(step), map(index, (start, stop))
    length = here.call(prelude.range_length, start, stop, step)
    low, high = min(first.low, last.low), max(first.high, last.high)
    if index(step).low > 0:
        low, high = first.low, max(last.high - 1, first.low)
    if low < 0 and high > LARGEST:
        high = LARGEST

    def item(i: Any) -> Number:
        return integer(here.builder.add(first.value, here.builder.mul(index(i).value, index(step).value)), low, high)

    return Sequence(length if is_constant(length) else integer(index(length).value, 0, LARGEST), item)


def unpack(value: Any, count: int) -> tuple[Any, ...]:
    value = present(value)
    if isinstance(value, tuple):
        if len(value) != count:
            raise Refusal(f"This tuple has {len(value)} items; expected {count}")
        return value
    items = sequence(value)
    here.fail_if(here.builder.icmp_signed("!=", index(items.length).value, INT64(count)), "value")
    return tuple(map(items.item, range(count)))


class Iterator:
    """The state of a `for` loop."""

    def __init__(self, value: Any) -> None:
        self._items, self._position = sequence(value), here.variable(INT64)
        self._length = index(self._items.length).value
        here.builder.store(INT64(0), self._position)

    def advance(self) -> tuple["Pending", Number]:
        """The next item, and whether there is one."""
        builder = here.builder
        position = builder.load(self._position)
        builder.store(builder.add(position, INT64(1)), self._position)
        more = builder.icmp_signed("<", position, self._length)
        return Pending(lambda: self._items.item(integer(position, 0, LARGEST - 1))), Number(more, "b")


class Pending:
    """A loop's item, which may be read only once the loop is known to go on."""

    def __init__(self, read: Any) -> None:
        self.read = read
