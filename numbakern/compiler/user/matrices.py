"""Small arrays as values: `a @ b`, `np.linalg.solve` and NumPy's other functions, unrolled into scalar code.

NumPy itself does the indexing, broadcasting and looping. It runs when compiling, on object arrays whose elements emit
code as they are added and multiplied.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from numbakern.compiler.user import arrays, library, merging
from numbakern.compiler.user.arrays import Matrix
from numbakern.compiler.user.conversions import converted, promote
from numbakern.compiler.user.library import Builtin
from numbakern.compiler.user.values import Array, Number, Refusal, describe, here, is_constant, number

MOST_ELEMENTS = 1024


def _is_small(value: Any) -> bool:
    if isinstance(value, Array):  # one with no axes is a number
        return bool(value.shape) and all(map(is_constant, value.shape)) and math.prod(value.shape) <= MOST_ELEMENTS
    return isinstance(value, Matrix) or (type(value) is tuple and any(map(_is_small, value)))


def _objects(value: Any) -> Any:
    """An array, a tuple or a number, as an object array."""

    def nested(part: Any) -> Any:
        if isinstance(part, Array) and _is_small(part):
            part = tuple(arrays.getitem(part, i) for i in range(part.shape[0]))
        return list(map(nested, part)) if isinstance(part, tuple) else part if is_constant(part) else number(part)

    return np.array(nested(value), object)


def _value(found: Any) -> Any:
    """The reverse, of what NumPy has returned."""
    if isinstance(found, np.ndarray):
        if not 0 < found.size <= MOST_ELEMENTS:
            raise Refusal(f"This array has the shape {found.shape}; expected 1 to {MOST_ELEMENTS} elements")
        return Matrix(map(_value, found)) if found.ndim else _value(found.item())
    return tuple(map(_value, found)) if isinstance(found, tuple) else found.value if isinstance(found, _Term) else found


class _Term:
    """An element that NumPy can compute with. A product of floats that is added is one multiply-add, as in BLAS."""

    def __init__(self, value: Any, factors: tuple[Any, ...] = ()) -> None:
        self.value, self.factors = value, factors

    def _with(self, function: Any, other: Any) -> "_Term":
        return _Term(here.call(function, self.value, other.item() if isinstance(other, np.generic) else _value(other)))

    def __add__(self, other: Any) -> "_Term":
        factors = getattr(other, "factors", ())
        if factors and all(number(x).kind == "f" for x in (*factors, self.value)):
            return _Term(library.function_of_floats("fma", math, *factors, self.value))
        return self._with(np.add if factors else operator.add, other)

    def __mul__(self, other: Any) -> "_Term":
        return _Term(self._with(np.multiply, other).value, (self.value, _value(other)))

    def __sub__(self, other: Any) -> "_Term":
        return self._with(operator.sub, other)

    def __truediv__(self, other: Any) -> "_Term":
        return self._with(operator.truediv, other)

    __radd__, __rmul__ = __add__, __mul__


def _terms(value: Any) -> Any:
    return np.asarray(np.frompyfunc(_Term, 1, 1)(_objects(value)), object)


def _by_numpy(function: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """`function` only moves, adds and multiplies elements."""

    def given(value: Any) -> Any:
        if type(value) is tuple and _is_small(value):
            return tuple(map(given, value))
        return _terms(value) if _is_small(value) or isinstance(value, Number | Array) else value

    return _value(function(*map(given, arguments), **keywords))


def _create(function: Any, /, *arguments: Any, dtype: Any = None, **keywords: Any) -> Any:
    """With no `dtype` the elements are Python's numbers, which leave float32 as it is."""
    if function in (np.array, np.asarray):
        made = _objects(arguments[0])
    else:
        made = np.asarray(function(*(_objects(x) if _is_small(x) else x for x in arguments), **keywords)).astype(object)
    return _value(made) if dtype is None else _astype(_value(made), dtype)


def _astype(array: Any, dtype: Any) -> Any:
    return _elementwise(arrays.as_dtype(dtype).type, array)


def _elementwise(function: Any, /, *arguments: Any) -> Any:
    return _value(np.frompyfunc(functools.partial(here.call, function), len(arguments), 1)(*map(_objects, arguments)))


def _reduce(function: Any, /, array: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    fold = np.frompyfunc(functools.partial(here.call, function), 2, 1, identity=None)
    array = _elementwise(bool, array) if function in (np.logical_and, np.logical_or) else array
    return _value(fold.reduce(_objects(array), axis, keepdims=keepdims))


def _norm(x: Any, axis: Any = None, keepdims: bool = False) -> Any:
    return here.call(
        np.sqrt, _reduce(operator.add, _elementwise(np.square, _elementwise(abs, x)), axis, keepdims=keepdims)
    )


def _eliminate(a: Any, b: Any) -> tuple[list[Any], Any]:
    """Gaussian elimination of `[a | b]` with partial pivoting: its rows, triangular in `a`, and the swaps' sign."""
    if a.ndim != 2 or a.shape != (len(b), len(b)):
        raise Refusal(f"The shapes are {a.shape} and {b.shape}; expected a square matrix, and as many rows")
    both = np.concatenate([a, b], axis=1)
    like = promote(*map(number, (0.0, *both.flat)))
    rows, sign = [Matrix(converted(number(x), like) for x in row) for row in both], converted(number(1), like)
    for k in range(len(rows)):
        for i in range(k + 1, len(rows)):
            swap = number(here.call(operator.gt, here.call(abs, rows[i][k]), here.call(abs, rows[k][k]))).value
            kept = rows[k], rows[i], sign
            rows[k], rows[i], sign = merging.select(swap, (rows[i], rows[k], here.call(operator.neg, sign)), kept)
        for i in range(k + 1, len(rows)):  # under a pivot of 0 there are only zeros
            ratio = here.call(lambda x, pivot: x / (pivot if pivot != 0 else 1), rows[i][k], rows[k][k])
            rows[i] = here.call(operator.sub, rows[i], here.call(operator.mul, ratio, rows[k]))
    return rows, sign


def _solve(a: Any, b: Any) -> Any:
    """A singular matrix gives infinities or NaNs."""
    b = _objects(b)
    rows, size = _eliminate(_objects(a), b.reshape(len(b), -1))[0], len(b)
    x = [_terms(row[size:]) for row in rows]
    for i in reversed(range(size)):
        for k in range(i + 1, size):
            x[i] = x[i] - x[k] * _terms(rows[i][k])
        x[i] = x[i] / _terms(rows[i][i])
    return _value(np.array(x).reshape(b.shape))


def _det(a: Any) -> Any:
    a = _objects(a)
    rows, sign = _eliminate(a, a[:, :0])
    return functools.reduce(functools.partial(here.call, operator.mul), (row[i] for i, row in enumerate(rows)), sign)


def _named(module: Any, names: str) -> list[Any]:
    return [getattr(module, name) for name in names.split()]


_CREATORS = _named(np, "array asarray eye full identity ones zeros")
_REDUCTIONS = {np.sum: operator.add, np.prod: operator.mul, np.max: np.maximum, np.min: np.minimum}
_REDUCTIONS |= {np.all: np.logical_and, np.any: np.logical_or}
_MOVING = "broadcast_to concatenate copy diag diagonal expand_dims flip hstack matrix_transpose ravel reshape roll"
_MOVING += " squeeze stack swapaxes transpose tril triu vstack"
_OPERATORS = "abs add and_ eq floordiv ge gt le lshift lt mod mul ne neg or_ pos pow rshift sub truediv xor invert"
_LOGICAL = {operator.add: np.add, operator.mul: np.multiply, operator.invert: np.invert}
"""For arrays of bools, these operators are NumPy's and not Python's."""

_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **{f: functools.partial(_elementwise, f) for f in library.FUNCTIONS if isinstance(f, np.ufunc) and f.nout == 1},
    **{f: functools.partial(_elementwise, _LOGICAL.get(f, f)) for f in (abs, *_named(operator, _OPERATORS))},
    **{f: functools.partial(_elementwise, f) for f in _named(np, "clip imag real round where")},
    **{
        f: functools.partial(_by_numpy, f)
        for f in _named(np, f"{_MOVING} cumsum dot einsum inner kron matmul mean outer trace")
    },
    **{f: functools.partial(_create, f) for f in (*_CREATORS, *_named(np, "full_like ones_like zeros_like"))},
    **{f: functools.partial(_reduce, fold) for f, fold in _REDUCTIONS.items()},
    operator.matmul: functools.partial(_by_numpy, np.matmul),
    np.linalg.det: _det,
    np.linalg.inv: lambda a: _solve(a, _create(np.eye, len(_objects(a)))),
    np.linalg.norm: lambda x, *, axis=None, keepdims=False: _norm(x, axis, keepdims),
    np.linalg.solve: _solve,
}


def takes(function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
    """Whether this call of a library's function is for `call`. A whole array in memory is reduced by a loop."""
    if function in _REDUCTIONS and len(arguments) == 1 and isinstance(arguments[0], Array) and not keywords:
        return False
    return function in _CREATORS or (function in _FUNCTIONS and _is_small(arguments))


def call(function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    try:
        return _FUNCTIONS[function](*arguments, **keywords)
    except (ValueError, IndexError) as error:  # NumPy's own words for shapes that do not fit
        raise Refusal(str(error)) from None


def attribute(owner: Any, name: str) -> Any:
    """Of a `Matrix` or of a small array in memory, or None."""
    if not _is_small(owner) or type(owner) is tuple:
        return None
    if name in ("shape", "ndim", "size", "T", "mT"):
        return _value(getattr(_objects(owner), name))
    if name in ("real", "imag"):
        return here.call(getattr(np, name), owner)
    if name == "dtype":
        return number(_objects(owner).flat[0]).dtype
    if name in ("flatten", "reshape", "transpose"):
        return Builtin(_by_numpy, getattr(np.ndarray, name), owner)
    if name == "astype":
        return Builtin(_astype, owner)
    method = getattr(np, name, None) if hasattr(np.ndarray, name) else None
    return Builtin(here.call, method, owner) if method in _FUNCTIONS else None


def getitem(owner: Any, key: Any) -> Any:
    """A `Matrix` takes NumPy's indices where they are known when compiling, and integers where they are not."""
    if not isinstance(owner, Matrix):
        return arrays.getitem(owner, key)
    keys = key if isinstance(key, tuple) else (key,)
    if (axis := next((i for i, each in enumerate(keys) if isinstance(each, Number)), None)) is None:
        return _value(_objects(owner)[key])
    if not all(isinstance(each, Number | slice | int) for each in keys):
        raise Refusal("An index is known only when the code runs; expected only integers and slices beside it")
    chosen = arrays.getitem(_value(np.moveaxis(_objects(owner), axis, 0)), keys[axis])
    return getitem(chosen, keys[:axis] + keys[axis + 1 :]) if len(keys) > 1 else chosen


def unflattened(values: Iterator[Any], shapes: tuple[Any, ...]) -> Any:
    """An argument of `Signature.shapes`, from its scalars."""
    if shapes and isinstance(shapes[0], tuple):
        return tuple(unflattened(values, shape) for shape in shapes)
    return _value(np.fromiter(values, object, math.prod(shapes)).reshape(shapes))


def flattened(name: str, value: Any, shapes: tuple[Any, ...]) -> tuple[Any, ...]:
    """The scalars of what the function `name` has returned."""
    if shapes and isinstance(shapes[0], tuple):
        if not isinstance(value, tuple) or isinstance(value, Matrix) or len(value) != len(shapes):
            raise Refusal(f"{name} returns {describe(value)}; expected a tuple of {len(shapes)}, as it is given")
        return tuple(x for item, shape in zip(value, shapes, strict=True) for x in flattened(name, item, shape))
    if (found := _objects(value)).shape != shapes:
        raise Refusal(f"{name} returns an item of shape {found.shape}; expected {shapes}, as it is given")
    return tuple(found.flat)
