"""The keywords of NumPy's ufuncs, and their methods `reduce`, `accumulate` and `outer`."""

import functools
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from numbakern.arrays.lending import on_host
from numbakern.arrays.operators import UFUNCS, masked_op_of, op_of, resolve, where
from numbakern.arrays.protocols import implements
from numbakern.base import dtypes, options, trees
from numbakern.base.dtypes import DType
from numbakern.call.creation import asarray, full
from numbakern.call.results import check_out, check_writable
from numbakern.call.view import Spec
from numbakern.inline.engine import broadcast_shape
from numbakern.inline.scalars import is_scalar, kind_of
from numbakern.runtime import backends
from numbakern.runtime.array import Array, mark_scalar
from numbakern.runtime.importing import adopt
from numbakern.scans.prefix.op import cummax, cummin, logcumsumexp

_select = where


def _call(
    ufunc: np.ufunc,
    *inputs: Any,
    out: Any = None,
    where: Any = True,
    dtype: Any = None,
    casting: Any = "same_kind",
    order: str = "K",
    subok: bool = True,
) -> Any:
    """`ufunc(*inputs, ...)`. With `where` and no `out`, the other elements hold the ufunc's results too."""
    if order == "F":
        return NotImplemented
    usual = dtype is None and casting == "same_kind"
    if usual and where is True and (out is None or _has_shape_of(out, inputs)):
        return UFUNCS[ufunc](*inputs, out=out)

    # Choose the loop, and cast what the kernel cannot cast as it loads
    device = next(x.device for _, x in trees.leaves((inputs, out, where)) if isinstance(x, Array))
    dtype = None if dtype is None else dtypes.as_dtype("dtype", dtype, dtypes.NUMBERS)
    operands = [x if is_scalar(x) else asarray(x, device=device) for x in inputs]
    kinds = tuple(x.dtype if isinstance(x, Array) else kind_of("an operand", x) for x in operands)
    loop = resolve(ufunc, kinds, dtype, casting)
    for index, (x, given) in enumerate(zip(operands, loop.inputs, strict=True)):
        if isinstance(x, Array) and not usual and (given in dtypes.HALVES or not dtypes.can_cast(x.dtype, given)):
            operands[index] = x.astype(given, copy=False)
    if not any(isinstance(x, Array) for x in operands):
        operands[0] = full((), operands[0], loop.inputs[0], device=device)
    op = UFUNCS[ufunc] if dtype is None else op_of(ufunc, dtype, casting)

    # Check everything before the first write
    mask = where if where is True else asarray(where, None if hasattr(where, "dtype") else bool, device=device)
    if mask is not True:
        dtypes.require_dtype("where", mask.dtype, (dtypes.BOOL,))
    outs = out if isinstance(out, tuple) else (out,) * ufunc.nout
    targets = {index: adopt("out", each) for index, each in enumerate(outs) if each is not None}
    named = {f"x{index + 1}": x for index, x in enumerate(operands)} | {"where": mask}
    named |= {"out" if ufunc.nout == 1 else f"out[{index}]": target for index, target in targets.items()}
    shape = broadcast_shape({name: np.shape(x) for name, x in named.items()})
    for index, target in targets.items():
        check_writable("out", outs[index], target)
        check_out("out", target, Spec(shape, target.dtype if casting == "unsafe" else loop.results[index]))
        if casting not in ("same_kind", "unsafe") and not np.can_cast(loop.results[index], target.dtype, casting):
            raise TypeError(f"out has dtype {target.dtype}; expected {loop.results[index]}, as casting is {casting!r}")

    # Compute
    if loop.fault and mask is not True:  # a negative exponent that is masked out is no error
        operands[1] = _select(mask, operands[1], 0)
    if mask is True and casting != "unsafe" and _has_shape_of(out, operands):
        return op(*operands, out=out)
    fits = mask is not True and isinstance(out, Array) and out.dtype == loop.results[0]
    if fits and (masked := masked_op_of(ufunc, dtype, casting)):
        return masked(*operands, mask, out, out=out)
    results = [*op(*operands)] if ufunc.nout > 1 else [op(*operands)]
    for index, result in enumerate(results):
        if index in targets:
            old = targets[index]
            results[index] = _select(mask, result.astype(old.dtype, copy=False), old, out=outs[index])
        elif result.shape != shape:
            results[index] = full(shape, result, device=device)
    return tuple(results) if ufunc.nout > 1 else results[0]


def _has_shape_of(out: Any, inputs: Any) -> bool:
    """Whether the inputs need no broadcasting to fill `out`."""
    shape = getattr(out, "shape", None)
    for x in inputs:  # noqa: SIM110 (a generator takes twice as long)
        if getattr(x, "shape", ()) == shape:
            return True
    return False


def _outer(ufunc: np.ufunc, a: Any, b: Any, **keywords: Any) -> Any:
    a, b = adopt("a", a), adopt("b", b)
    return ufunc(a[(..., *(None,) * b.ndim)], b, **keywords)


_REDUCTIONS = {
    np.add: np.sum,
    np.multiply: np.prod,
    np.maximum: np.max,
    np.minimum: np.min,
    np.logical_and: np.all,
    np.logical_or: np.any,
}
_FOLDED = "bitwise_and bitwise_or bitwise_xor fmax fmin gcd hypot logaddexp logaddexp2 logical_xor"


def _reduce(function: Any, array: Any, axis: Any = 0, dtype: Any = None, **keywords: Any) -> Any:
    if dtype is not None and function in (np.sum, np.prod):
        keywords["dtype"] = dtype
    elif dtype is not None:
        array = asarray(array, dtype)
    return function(array, axis=None if axis in (0, -1) and not np.ndim(array) else axis, **keywords)


def _fold(
    ufunc: np.ufunc, array: Any, axis: Any = 0, dtype: Any = None, out: Any = None, keepdims: bool = False
) -> Any:
    """`reduce` for an associative and commutative ufunc: it combines the halves of an axis until one row is left."""
    x = asarray(array, dtype)
    axes = tuple(range(x.ndim)) if axis is None or not x.ndim else normalize_axis_tuple(axis, x.ndim)
    kind = resolve(ufunc, (x.dtype, x.dtype)).results[0]
    if backends.backend() == "numpy" and options.current.get().capture is None and kind not in dtypes.HALVES:
        keywords = {"axis": axis, "out": out, "keepdims": keepdims}  # NumPy's own loop needs no temporaries
        return on_host(ufunc.reduce, f"numpy.{ufunc.__name__}.reduce", (x,), keywords, x)
    if any(not x.shape[each] for each in axes):
        if ufunc.identity is None:
            raise ValueError(f"{ufunc.__name__} has no identity; expected no empty axis in the shape {x.shape}")
        shape = [1 if each in axes else extent for each, extent in enumerate(x.shape)]
        x = full(shape, np.array(ufunc.identity).astype(kind)[()], device=x.device)
    elif all(x.shape[each] == 1 for each in axes):
        x = x.astype(kind) if ufunc.identity is None else ufunc(x, np.array(ufunc.identity).astype(kind)[()])
    for each in axes:
        rows = x.swapaxes(0, each)
        while len(rows) > 1:
            half, rest = len(rows) // 2, rows[-1:] if len(rows) % 2 else None
            rows = ufunc(rows[:half].swapaxes(0, each), rows[half : 2 * half].swapaxes(0, each)).swapaxes(0, each)
            if rest is not None:
                ufunc(rows[:1], rest, out=rows[:1])
        x = rows.swapaxes(0, each)
    x = x if keepdims else x.reshape([extent for each, extent in enumerate(x.shape) if each not in axes])
    return mark_scalar(x) if out is None else _select(True, x, x, out=out)


def _running(scan: Any, kinds: str, kind: DType | None = None) -> Any:
    """`accumulate` by a scan that takes these kinds of dtype. The results have the dtype `kind`, or the array's."""

    def accumulate(array: Any, axis: int = 0, dtype: Any = None, out: Any = None) -> Any:
        x = asarray(array, kind if dtype is None else dtype)
        if dtypes.computed_as(x.dtype).kind not in kinds:
            return NotImplemented
        if x.dtype != dtypes.BOOL:
            return scan(x, axis, out=out)
        return np.not_equal(scan(x.view(np.uint8), axis), 0, out=out)

    return accumulate


_ACCUMULATIONS = {
    np.add: lambda array, axis=0, dtype=None, out=None: np.cumsum(array, axis, dtype, out),
    np.multiply: lambda array, axis=0, dtype=None, out=None: np.cumprod(array, axis, dtype, out),
    np.maximum: _running(cummax, "biufc"),
    np.minimum: _running(cummin, "biufc"),
    np.logical_or: _running(cummax, "b", dtypes.BOOL),
    np.logical_and: _running(cummin, "b", dtypes.BOOL),
    np.logaddexp: _running(logcumsumexp, "f"),
}

for _ufunc in UFUNCS:
    implements(_ufunc.__call__, functools.partial(_call, _ufunc))
    if _ufunc.nin == 2:
        implements(_ufunc.outer, functools.partial(_outer, _ufunc))
for _ufunc, _function in _REDUCTIONS.items():
    implements(_ufunc.reduce, functools.partial(_reduce, _function))
for _name in _FOLDED.split():
    implements(getattr(np, _name).reduce, functools.partial(_fold, getattr(np, _name)))
for _ufunc, _function in _ACCUMULATIONS.items():
    implements(_ufunc.accumulate, _function)
