"""`@nk.elementwise`."""

import functools
import inspect
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import TYPE_CHECKING, Any

import numpy as np

from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.base.fifo_cache import FifoCache
from numbakern.base.functions import Signature, UserFunction, current, from_library
from numbakern.base.kernel_ref import KernelRef
from numbakern.compiler import host
from numbakern.inline import scalars, wrappers
from numbakern.inline.engine import Elementwise, Loop
from numbakern.inline.scalars import Kind

if TYPE_CHECKING:
    import numbakern.inline.user_kernels

BUILDER = KernelRef("elementwise", lambda: numbakern.inline.user_kernels.build)

_PLAIN = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
_ops: FifoCache[tuple[UserFunction, Any], Elementwise] = FifoCache(256)


class ElementwiseFunction:
    """A function of scalars as a broadcasting op. Other kernels can still call it on scalars."""

    def __init__(self, function: Any, results: tuple[DType, ...] | None) -> None:
        known = callable(function) and from_library(function) and not hasattr(function, "py_func")
        self.py_func = function if known else wrappers.python_function("function", function)
        functools.update_wrapper(self, self.py_func, updated=() if known else functools.WRAPPER_UPDATES)
        self._name, self._results = self.py_func.__name__, results
        self._read_parameters()
        self._last: tuple[Any, Any, Any, Any] = None, None, None, None
        self._known: UserFunction | None = None

    def _refresh(self) -> Any:
        """The op of the function as it is at this moment."""
        plain, function = self.py_func, current(self._name, self.py_func)
        if function is not self._known:
            self._read_parameters()  # its code or its defaults may have been replaced
        key = function, (self._results, self._operands)
        op = _ops.get(key) or _ops.remember(key, _make_op(function, self._operands, self._results))
        self._known = function
        if function.function is plain and isinstance(plain, FunctionType):  # the snapshot watches its very cells
            self._last = function.snapshot.holds, plain.__code__, plain.__defaults__, op
        else:
            self._last = None, None, None, None
        return op

    def _read_parameters(self) -> None:
        if isinstance(self.py_func, np.ufunc):
            names = (f"x{number + 1}" for number in range(self.py_func.nin))
            self._signature = inspect.Signature([inspect.Parameter(name, _PLAIN[0]) for name in names])
        else:
            self._signature = inspect.signature(self.py_func, follow_wrapped=False)
        self._operands = tuple(self._signature.parameters)
        if not self._operands or any(each.kind not in _PLAIN for each in self._signature.parameters.values()):
            raise TypeError(f"{self._name} takes {self._signature}; expected one or more plain parameters")

    def __reduce__(self) -> tuple[Any, ...]:
        return ElementwiseFunction, (wrappers.for_pickling(self), self._results)

    def __call__(self, *args: Any, out: Any = None, stream: Any = None, **kwargs: Any) -> Any:
        plain, (holds, code, defaults, op) = self.py_func, self._last
        if holds is None or plain.__code__ is not code or plain.__defaults__ is not defaults or not holds():
            op = self._refresh()
        if kwargs or len(args) != len(self._operands):
            bound = self._signature.bind(*args, **kwargs)
            bound.apply_defaults()
            args = bound.args
        return op(*args, out=out, stream=stream)


def elementwise(function: Callable[..., Any] | None = None, /, *, dtype: Any = None) -> Any:
    """Make a broadcasting op, with `out=` and `stream=`, of a Python function of scalars.

    The function returns a number, or a tuple of them for several results. A result has the arguments' promoted
    dtype if it is of that kind: a comparison still gives bool, the root of an integer float64, and a NumPy scalar its
    own type. `dtype`, or a tuple of them, casts it instead. Half types are computed in float32. Integers are Python's,
    so one that does not fit its result raises `OverflowError`.

    >>> @nk.elementwise
    ... def leaky_relu(x, slope):
    ...     return x if x > 0 else slope * x
    >>> leaky_relu(nk.asarray([-2.0, 3.0]), 0.1)
    Array([-0.2,  3. ])
    """
    wanted = None if dtype is None else dtype if isinstance(dtype, tuple) else (dtype,)
    results = None if wanted is None else tuple(dtypes.as_dtype("dtype", each, dtypes.NUMBERS) for each in wanted)
    if function is None:
        return lambda function: ElementwiseFunction(function, results)
    return ElementwiseFunction(function, results)


class _UsersOp(Elementwise):
    def loop(self, kinds: Sequence[Kind], given: Sequence[Any]) -> Loop:
        return self.resolve(kinds, [isinstance(value, np.integer) for value in given])


def _make_op(function: UserFunction, operands: tuple[str, ...], results: tuple[DType, ...] | None) -> Elementwise:
    def resolve(kinds: Sequence[Kind], numpy_integers: list[bool]) -> Loop:
        common, name = scalars.promote(*kinds), function.name
        given = tuple(_given(kind, common) for kind in kinds)
        inputs = tuple(
            "int" if kind is int and dtype == dtypes.INT64 else "np." * numpy + dtype.name
            for kind, dtype, numpy in zip(kinds, given, numpy_integers, strict=True)
        )
        found, _ = host.returned(Signature(function, inputs))
        if results is not None:
            if len(results) != len(found):
                raise TypeError(f"dtype names {len(results)} results; expected {len(found)}, as {name} returns")
            if any(each.kind == "c" and wanted.kind != "c" for each, wanted in zip(found, results, strict=True)):
                raise TypeError(f"dtype is {', '.join(map(str, results))}; expected complex, as {name} returns")
        stored = results or tuple(each.stored_as(common) for each in found)
        signature = Signature(function, inputs, tuple(x.name for x in stored), casts=results is not None)
        return Loop(given, stored, operation=signature)

    return _UsersOp(function.name, operands, resolve, _on_host, BUILDER, None)


def _on_host(signature: Signature, *arrays: Any, outs: Sequence[Any]) -> Any:
    results = host.apply(signature, arrays, outs)
    return tuple(results) if len(results) > 1 else results[0]


def _given(kind: Kind, common: DType) -> DType:
    """The dtype in which the function gets an argument. Floats have the precision of all the arguments together."""
    letter = kind.__name__[0] if isinstance(kind, type) else dtypes.computed_as(kind).kind
    if letter in "biu":
        return kind if not isinstance(kind, type) else common if common == np.uint64 else dtypes.INT64
    precise = dtypes.computed_as(common)
    return np.finfo(precise).dtype if letter == "f" else precise
