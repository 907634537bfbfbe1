"""Compiling users' own Python: the types of its arguments and results."""

import contextlib
import dis
import linecache
import traceback
from collections.abc import Iterator, Sequence
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np
from numba.core.errors import NumbaError
from numba.cuda import types
from numba.cuda.core.ir import Loc
from numba.cuda.np import numpy_support

from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.base.errors import CompileError, DeviceError
from numbakern.base.functions import UserFunction
from numbakern.base.hardware import T4
from numbakern.base.launch import Binary
from numbakern.compiler.diagnostics import _ERRORS, short_errors
from numbakern.compiler.frontend import compile_typed
from numbakern.compiler.halves import StoredHalf
from numbakern.compiler.kinds import ArrayKind, TupleKind, parameter_codes
from numbakern.compiler.literals import with_weak_literals
from numbakern.compiler.numpy_scalars import compilable
from numbakern.compiler.startup import compiling_for


@contextlib.contextmanager
def _located_errors() -> Iterator[None]:
    """`short_errors`, also for a failure that Numba reports with no line. The frames that it came through have one."""
    with short_errors():
        try:
            yield
        except (CompileError, DeviceError):
            raise
        except Exception as error:  # what Numba lacks may fail as any kind of error
            frames = [frame.f_locals for frame, _ in traceback.walk_tb(error.__traceback__)]
            found = [getattr(names.get(name), "loc", None) for names in reversed(frames) for name in ("inst", "self")]
            lines = [f'File "{place.filename}", line {place.line}' for place in found if isinstance(place, Loc)]
            if not lines:
                raise
            cause = str(error) if isinstance(error, _ERRORS) else f"Numba lacks this ({error!r})"
            raise NumbaError("\n".join([cause, *lines])) from error


def _refusal(function: FunctionType, line: int, cause: str) -> CompileError:
    file = function.__code__.co_filename
    text = linecache.getline(file, line).strip()
    return CompileError(f'This cannot be compiled for the GPU:\n  File "{file}", line {line}\n    {text}\n{cause}')


def _without_raising(function: FunctionType) -> Any:
    for step in dis.get_instructions(function):
        if step.opname == "RAISE_VARARGS":
            line = (step.positions and step.positions.lineno) or function.__code__.co_firstlineno
            raise _refusal(function, line, "A GPU cannot report `raise` or `assert`. Return or store a flag instead.")
    return with_weak_literals(function)


def scalar_function(function: UserFunction) -> Any:
    """The device function for `elementwise` or `parallel_for`: typed as in NumPy, and sure to run to its end."""
    return function.rebuilt(_without_raising, compilable)


def numba_type(kind: Any) -> Any:
    if isinstance(kind, TupleKind):
        items = [numba_type(item) for item in kind.items]
        return types.BaseTuple.from_types(items, None if kind.kind is tuple else kind.kind)
    if isinstance(kind, ArrayKind):
        return types.Array(numba_type(kind.dtype), kind.ndim, "C" if kind.contiguous else "A", not kind.writable)
    if kind is None:
        return types.none
    return StoredHalf(kind.name) if kind in dtypes.HALVES else numpy_support.from_dtype(kind)


def compile_for_kinds(kernel: Any, kinds: Sequence[Any], architecture: str) -> Binary:
    """Compile a `@cuda.jit` function for arguments that are described as in `kinds`."""
    codes = tuple(code for kind in kinds for code in parameter_codes(kind))
    with _located_errors():
        return compile_typed(kernel, [numba_type(kind) for kind in kinds], codes, architecture)


def returned_dtypes(function: UserFunction, given: Sequence[DType]) -> tuple[DType, ...]:
    """The dtype of what a function of scalars returns, or of each item of the tuple that it returns."""
    arguments = tuple(map(numba_type, given))
    try:
        with compiling_for(T4.capability), _located_errors():
            returned = scalar_function(function).compile_device(arguments).signature.return_type
    except DeviceError:  # the `numpy` back end needs no CUDA compiler, and Numba's own for the host infers alike
        import numba

        with short_errors():
            dispatcher = function.rebuilt(numba.njit)
            dispatcher.compile(arguments)
        returned = dispatcher.nopython_signatures[0].return_type
    items = [types.unliteral(item) for item in (returned if isinstance(returned, types.BaseTuple) else [returned])]
    single = isinstance(returned, types.BaseTuple) and len(items) < 2
    if single or not all(isinstance(item, types.Number | types.Boolean) for item in items):
        cause = f"{function.name} returns {returned}; expected a number, or a tuple of two or more, on every path"
        raise _refusal(function.function, function.function.__code__.co_firstlineno, cause)
    return tuple(np.dtype(item.name) for item in items)


def cuda_on_host() -> SimpleNamespace:
    """A stand-in for `numba.cuda` with what makes sense in a plain loop: atomics and local arrays."""
    from numba.cuda.simulator import kernelapi

    return SimpleNamespace(atomic=kernelapi.FakeCUDAAtomic(), local=kernelapi.FakeCUDALocal())
