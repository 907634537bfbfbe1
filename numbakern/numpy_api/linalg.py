"""NumPy's products, as `matmul`, `einsum` and elementwise products. Factorizations have no definition, and are lent."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from numbakern.arrays.protocols import implements
from numbakern.arrays.ranges import eye
from numbakern.base import dtypes
from numbakern.base.axes import as_integer
from numbakern.base.integers import as_shape
from numbakern.call.creation import empty, require_cast, resident
from numbakern.gemm.dense.op import matmul
from numbakern.gemm.einsum.op import einsum
from numbakern.gemm.einsum.subscripts import LETTERS, parse, relabelled
from numbakern.runtime.array import Array


def promoted_matmul(a: Any, b: Any, out: Any = None) -> Any:
    """`matmul` in the operands' promoted dtype, which for two of int8 is int8."""
    return matmul(a, b, out_dtype=dtypes.promote(a.dtype, b.dtype), out=out)


def _conjugate(x: Array) -> Any:
    return np.conjugate(x) if x.dtype.kind == "c" else x


def _require_equal(a: Array, a_axis: int, b: Array, b_axis: int) -> None:
    """Axes that are summed must match, where `einsum` would broadcast them."""
    if a.shape[a_axis] != b.shape[b_axis]:
        raise ValueError(
            f"b has shape {b.shape}; expected {a.shape[a_axis]} along axis {b_axis}, as a has shape {a.shape}"
        )


def _tensordot(a: Any, b: Any, axes: Any = 2, out: Any = None) -> Any:
    a, b = resident(a, b)
    if not np.iterable(axes):
        axes = range(-as_integer("axes", axes), 0), range(axes)
    a_axes, b_axes = (normalize_axis_tuple(as_shape(own), x.ndim, "axes") for x, own in zip((a, b), axes, strict=True))
    if len(a_axes) != len(b_axes):
        raise ValueError(f"axes is {axes}; expected as many axes of a as of b")
    a_term, b_term = LETTERS[: a.ndim], list(LETTERS[a.ndim : a.ndim + b.ndim])
    for a_axis, b_axis in zip(a_axes, b_axes, strict=True):
        _require_equal(a, a_axis, b, b_axis)
        b_term[b_axis] = a_term[a_axis]
    return einsum(f"{a_term},{''.join(b_term)}", a, b, out=out)  # the letters that occur once, in order


def _dot(a: Any, b: Any, out: Any = None) -> Any:
    a, b = resident(a, b)
    if a.ndim and 1 <= b.ndim <= 2:
        return promoted_matmul(a, b, out)
    return _tensordot(a, b, (-1, -2) if a.ndim and b.ndim else 0, out)


def _inner(a: Any, b: Any) -> Any:
    return _tensordot(a, b, (-1, -1) if np.ndim(a) and np.ndim(b) else 0)


def _vdot(a: Any, b: Any) -> Any:
    a, b = resident(a, b)
    return promoted_matmul(_conjugate(a).reshape(-1), b.reshape(-1))


def _outer(a: Any, b: Any, out: Any = None) -> Any:
    a, b = resident(a, b)
    return np.multiply(np.ravel(a)[:, None], np.ravel(b), out=out)


def _outer_of_vectors(a: Any, b: Any) -> Any:
    if np.ndim(a) != 1 or np.ndim(b) != 1:
        raise ValueError(f"x1 and x2 have shapes {np.shape(a)} and {np.shape(b)}; expected two vectors")
    return _outer(a, b)


def _vecdot(a: Any, b: Any, out: Any = None, *, axis: int = -1, keepdims: bool = False) -> Any:
    if keepdims and out is not None:
        return NotImplemented
    a, b = (np.moveaxis(x, axis, -1) for x in resident(a, b))
    _require_equal(a, -1, b, -1)
    y = einsum("...k,...k", _conjugate(a), b, out=out)
    return np.expand_dims(y, axis) if keepdims else y


def _with_vectors(subscripts: str, conjugates: bool) -> Callable[..., Any]:
    """`matvec`, or `vecmat`, which `conjugates` its vector."""

    def product(a: Any, b: Any, out: Any = None) -> Any:
        a, b = resident(a, b)
        parse(subscripts, (a.ndim, b.ndim))
        _require_equal(a, -1, b, -2 if conjugates else -1)
        return einsum(subscripts, _conjugate(a) if conjugates else a, b, out=out)

    return product


def _kron(a: Any, b: Any) -> Any:
    a, b = resident(a, b)
    rank = max(a.ndim, b.ndim)
    a, b = (x[(*(None,) * (rank - x.ndim), ...)] for x in (a, b))
    y = a[(*(slice(None), None) * rank, ...)] * b[(*(None, slice(None)) * rank, ...)]
    return y.reshape([m * n for m, n in zip(a.shape, b.shape, strict=True)])


def _cross(a: Any, b: Any, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None) -> Any:
    """Of vectors of three elements. Those of two, which NumPy deprecates, are lent."""
    if axis is not None:
        axisa = axisb = axisc = axis
    a, b = (np.moveaxis(x, own, -1) for x, own in zip(resident(a, b), (axisa, axisb), strict=True))
    if a.shape[-1] != 3 or b.shape[-1] != 3:
        return NotImplemented
    y: Any = empty(np.broadcast_shapes(a.shape, b.shape), dtypes.promote(a.dtype, b.dtype), device=a.device)
    for i, j, k in ((0, 1, 2), (1, 2, 0), (2, 0, 1)):
        part = a[..., j] * b[..., k]
        part -= a[..., k] * b[..., j]
        y[..., i] = part
    return np.moveaxis(y, -1, normalize_axis_index(axisc, y.ndim))


def _cross_in_space(a: Any, b: Any, axis: int = -1) -> Any:
    if np.shape(a)[axis] != 3 or np.shape(b)[axis] != 3:
        raise ValueError(f"x1 and x2 have shapes {np.shape(a)} and {np.shape(b)}; expected 3 along axis {axis}")
    return _cross(a, b, axis=axis)


def _matrix_power(a: Array, n: int) -> Any:
    if a.ndim < 2 or a.shape[-2] != a.shape[-1]:
        raise np.linalg.LinAlgError(f"a has shape {a.shape}; expected square matrices")
    if not (n := as_integer("n", n)):
        return np.broadcast_to(eye(a.shape[-1], dtype=a.dtype, device=a.device), a.shape).copy()
    base = y = a if n > 0 else np.linalg.inv(a)
    for bit in f"{abs(n):b}"[1:]:
        y = promoted_matmul(y, y)
        y = promoted_matmul(y, base) if bit == "1" else y
    return y


def _multi_dot(arrays: Sequence[Any], *, out: Any = None) -> Any:
    arrays, most = resident(*arrays), len(LETTERS) - 1
    if len(arrays) < 2:
        raise ValueError(f"arrays holds {len(arrays)}; expected at least two")
    if len(arrays) == 2:
        return _dot(arrays[0], arrays[1], out)
    if len(arrays) > most:
        return _multi_dot([_multi_dot(arrays[:most]), *arrays[most:]], out=out)
    terms = [LETTERS[number : number + 2] for number in range(len(arrays))]
    terms[0], terms[-1] = terms[0][-arrays[0].ndim :], terms[-1][: arrays[-1].ndim]
    for number, x in enumerate(arrays):
        if not x.ndim or x.ndim != len(terms[number]):
            raise np.linalg.LinAlgError(f"arrays[{number}] has shape {x.shape}; expected a matrix")
        if number:
            _require_equal(arrays[number - 1], -1, x, 0)
    return einsum(",".join(terms), *arrays, out=out)


def _einsum(
    *given: Any, out: Any = None, dtype: Any = None, order: Any = "K", casting: str = "safe", optimize: Any = False
) -> Any:
    """The order of the contractions is always ours, whatever `optimize` says."""
    if isinstance(given[0], str):
        subscripts, operands = given[0], resident(*given[1:])
    else:  # each operand is followed by the numbers of its axes, and the last may be followed by the result's
        paired = len(given) // 2 * 2
        subscripts = "->".join([",".join(map(_term, given[1:paired:2])), *map(_term, given[paired:])])
        operands = resident(*given[:paired:2])
    if dtype is not None:
        for number, x in enumerate(operands):
            require_cast(f"operands[{number}]", x.dtype, np.dtype(dtype), casting)
        operands = [x.astype(dtype, copy=False) for x in operands]
    if len(operands) == 1 and out is None:
        (x,), equation = operands, parse(subscripts, (operands[0].ndim,))
        if x.ndim and set(equation.terms[0]) == set(equation.output):  # nothing is summed, so NumPy gives a view
            equation.check([x.shape])
            return relabelled(x, equation.terms[0], equation.output)
    y = einsum(subscripts, *operands, out=out)
    return y if out is not None else y.astype(y.dtype, order, copy=False)


def _term(axes: Sequence[Any]) -> str:
    if not all(axis is Ellipsis or 0 <= as_integer("a subscript", axis) < len(LETTERS) for axis in axes):
        raise ValueError(f"the subscripts are {axes}; expected `...` or numbers from 0 to {len(LETTERS) - 1}")
    return "".join("..." if axis is Ellipsis else LETTERS[axis] for axis in axes)


def _trace(x: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None, out: Any = None) -> Any:
    return np.sum(np.diagonal(x, offset, axis1, axis2), -1, dtype, out)


implements(np.dot, _dot)
implements(np.vdot, _vdot)
implements(np.inner, _inner)
implements(np.outer, _outer)
implements(np.tensordot, _tensordot)
implements(np.vecdot, _vecdot)
implements(np.matvec, _with_vectors("...mk,...k->...m", conjugates=False))
implements(np.vecmat, _with_vectors("...k,...kn->...n", conjugates=True))
implements(np.kron, _kron)
implements(np.cross, _cross)
implements(np.einsum, _einsum)
implements(np.trace, _trace)
implements(np.linalg.matmul, matmul)
implements(np.linalg.outer, _outer_of_vectors)
implements(np.linalg.tensordot, _tensordot)
implements(np.linalg.vecdot, _vecdot)
implements(np.linalg.cross, _cross_in_space)
implements(np.linalg.matrix_power, _matrix_power)
implements(np.linalg.multi_dot, _multi_dot)
implements(np.linalg.trace, functools.partial(_trace, axis1=-2, axis2=-1))
