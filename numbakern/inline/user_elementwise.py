"""`@nk.elementwise`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.base.errors import DeviceError
from numbakern.base.functions import UserFunction
from numbakern.base.launch import Binary, Resources
from numbakern.base.recent import Recent
from numbakern.compiler import cache, sources
from numbakern.inline import scalars, tracking
from numbakern.inline.engine import Elementwise, Loop
from numbakern.inline.scalars import Kind

BUILDER = "numbakern.inline.user_kernels"

_ops: Recent[tuple[UserFunction, Any], Elementwise] = Recent(256)


class ElementwiseFunction:
    """A function of scalars as a broadcasting op. Other kernels can still call it on scalars."""

    def __init__(self, function: Any, results: tuple[DType, ...] | None) -> None:
        self.py_func = tracking.python_function("function", function)
        functools.update_wrapper(self, self.py_func)
        self._name, self._results = self.py_func.__name__, results
        self._signature = inspect.signature(self.py_func, follow_wrapped=False)
        self._operands = tuple(self._signature.parameters)
        if not self._operands or len(self._operands) != self.py_func.__code__.co_argcount:
            raise TypeError(f"{self._name} takes {self._signature}; expected one or more plain parameters")
        self._last: tuple[UserFunction | None, Any] = None, None

    def __reduce__(self) -> tuple[Any, ...]:
        return ElementwiseFunction, (tracking.for_pickling(self), self._results)

    def __call__(self, *args: Any, out: Any = None, stream: Any = None, **kwargs: Any) -> Any:
        if kwargs or len(args) != len(self._operands):
            bound = self._signature.bind(*args, **kwargs)
            bound.apply_defaults()
            args = bound.args
        function, (known, op) = tracking.current(self._name, self.py_func), self._last
        if function is not known:
            key = function, (self._results, self._operands)
            op = _ops.get(key) or _ops.remember(key, _make_op(function, self._operands, self._results))
            self._last = function, op
        op.operation = function  # equal to the one that it had, which may since have seen its constants change
        return op(*args, out=out, stream=stream)


def elementwise(function: Callable[..., Any] | None = None, /, *, dtype: Any = None) -> Any:
    """Make a broadcasting op, with `out=` and `stream=`, of a Python function of scalars.

    The function returns a number, or a tuple of them for several results. A result has the arguments' promoted
    dtype if it is of that kind: a comparison still gives bool, and the root of an integer float64. `dtype`, or a
    tuple of them, sets it instead. Half types are computed in float32, and integers in 64 bits.
    """
    wanted = None if dtype is None else dtype if isinstance(dtype, tuple) else (dtype,)
    results = None if wanted is None else tuple(dtypes.as_dtype("dtype", each, dtypes.NUMBERS) for each in wanted)
    if function is None:
        return lambda function: ElementwiseFunction(function, results)
    return ElementwiseFunction(function, results)


def _make_op(function: UserFunction, operands: tuple[str, ...], results: tuple[DType, ...] | None) -> Elementwise:
    returned: dict[tuple[DType, ...], tuple[DType, ...]] = {}

    def resolve(*kinds: Kind) -> Loop:
        common = scalars.promote(*kinds)
        given = tuple(_given(kind, common) for kind in kinds)
        found = returned[given] = returned.get(given) or _returned(op.operation, given)
        if results is not None:
            if len(results) != len(found):
                raise TypeError(f"dtype names {len(results)} results; expected {len(found)}, as {op.name} returns")
            if any(each.kind == "c" and wanted.kind != "c" for each, wanted in zip(found, results, strict=True)):
                raise TypeError(f"dtype is {', '.join(map(str, results))}; expected complex, as {op.name} returns")
        return Loop(given, results or tuple(_result(each, common) for each in found))

    def reference(*arrays: Any) -> Any:
        found = returned[tuple(array.dtype for array in arrays)]
        values = op.operation.on_host(*arrays, results=len(found))
        objects = [np.asarray(value, object) for value in (values if len(found) > 1 else (values,))]
        if any(item is None for array in objects for item in array.flat):  # as a stub of `numba.cuda` returns
            raise TypeError(f"{op.name} calls a function that only a GPU has; expected those of `math` or NumPy")
        typed = tuple(array.astype(dtype) for array, dtype in zip(objects, found, strict=True))
        return typed if len(found) > 1 else typed[0]

    op: Any = Elementwise(function.name, operands, resolve, reference, BUILDER, function)
    return op


def _given(kind: Kind, common: DType) -> DType:
    """The dtype in which the function gets an argument. Numba widens integers, so the host does too."""
    if not isinstance(kind, type):
        return dtypes.INT64 if kind.kind in "iu" and kind != np.uint64 else dtypes.computed_as(kind)
    if kind is int:
        return common if common == np.uint64 else dtypes.INT64
    return _real(common) if kind is float and common.kind == "c" else dtypes.computed_as(common)


def _real(dtype: DType) -> DType:
    return np.finfo(dtype).dtype


def _result(returned: DType, common: DType) -> DType:
    """The function decides a result's kind, and the arguments its precision where they have one of that kind."""
    kinds = (returned.kind + dtypes.computed_as(common).kind).replace("u", "i")
    if kinds[0] == kinds[1]:
        return common
    return _real(common) if kinds == "fc" else dtypes.promote(common, dtypes.COMPLEX64) if kinds == "cf" else returned


def _returned(function: Any, given: tuple[DType, ...]) -> tuple[DType, ...]:
    """Numba's answer on every back end. It is kept as a cache entry with no code, so a warm start needs no Numba."""

    def infer() -> Binary:
        from numbakern.compiler.user_code import returned_dtypes

        names = tuple(dtype.name for dtype in returned_dtypes(function, given))
        return Binary(function.name, "", names, "", b"", Resources(0, 0, 0, 0, ()))

    identity = f"results of {function!r} for {given} {sources.digest(BUILDER)}"
    try:
        entry = cache.stored(identity, infer, lambda: sources.unchanged(BUILDER))
    except DeviceError:  # the cache's keys name the CUDA tools, which the `numpy` back end can do without
        entry = infer()
    return tuple(map(np.dtype, entry.parameters))
