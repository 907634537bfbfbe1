"""Lending: a NumPy function that has no definition on `Array` runs in CuPy, or else in NumPy on the host.

No write is lost. NumPy gets read-only arguments, but for `out`, which is copied back. A result that is a view of an
argument is refused, since it would be a view of a copy. CuPy has no read-only arrays, so it gets no call that could
write: none with `out`, `copy=False` or a callback.
"""

import contextlib
import functools
import importlib
import pkgutil
import sys
import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numbakern.base import options, trees
from numbakern.base.dtypes import BFLOAT16, NUMBERS, STORABLE, is_host_only
from numbakern.base.errors import LendingWarning
from numbakern.call.creation import asarray, asnumpy, assign
from numbakern.runtime import backends, staging
from numbakern.runtime.array import Array, host_view, mark_scalar, overlap
from numbakern.runtime.host import as_bytes
from numbakern.runtime.recording import refused


def _in_numpy(names: str) -> frozenset[str]:
    return frozenset(f"numpy.{name}" for name in names.split())


WRITES = _in_numpy("copyto fill_diagonal place put put_along_axis putmask")
"""These, and each ufunc's `at`, write to their first argument."""
VIEWS = _in_numpy("""
    array_split atleast_1d atleast_2d atleast_3d broadcast_arrays broadcast_to diag diagonal dsplit expand_dims flip
    fliplr flipud hsplit imag ix_ lib.stride_tricks.sliding_window_view linalg.diagonal linalg.matrix_transpose
    matrix_transpose may_share_memory moveaxis ravel real reshape rollaxis rot90 shares_memory split squeeze swapaxes
    transpose trim_zeros unstack vsplit
""")
"""These return views, or ask about them."""
_FILES = _in_numpy("save savetxt savez savez_compressed")
LIKE = _in_numpy("""
    arange array asanyarray asarray ascontiguousarray asfortranarray empty eye frombuffer fromfile fromfunction fromiter
    fromstring full genfromtxt identity loadtxt ones require tri zeros
""")
"""These reach us only through `like=`."""
_ONLY_READ = _in_numpy("convolve correlate interp")
"""Each required argument of these is an array. They never write, and would copy one that is read-only."""
_NAMED_RESULTS = _in_numpy("linalg.eig linalg.eigh linalg.qr linalg.slogdet linalg.svd")

warned: set[str] = set()


def lend(function: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], like: Array) -> Any:
    """`function(*args, **kwargs)`, with `Array`s on the device of `like` for the arrays that it returns.

    The optional arguments are among `kwargs`.
    """
    writes = name in WRITES or name.endswith(".at")
    if name in VIEWS or (writes and isinstance(args[0], Array)):
        raise _unsafe(name, "writes to an argument" if writes else "works on views")
    if options.current.get().capture is not None:
        raise refused(f"{name} would be lent to another library, so it cannot run", "Call it outside the function.")
    leaves = trees.leaves((args, kwargs))
    for _, x in leaves:
        if isinstance(x, Array) and (held := x._storage.device) is not like._storage.device:
            raise ValueError(f"the arguments of {name} are on {held} and {like._storage.device}; expected one device")
    kwargs = {key: value for key, value in kwargs.items() if key != "overwrite_input"}  # it promises no write
    with options.override(backend=like._storage.device.backend):
        made = name in LIKE and not any(isinstance(x, Array) for _, x in leaves)
        if made or name in _FILES or (writes and isinstance(args[0], np.ndarray)) or needs_host(args, kwargs):
            return on_host(function, name, args, kwargs, like)  # the data must cross anyway
        may_write = writes or kwargs.get("out") is not None or kwargs.get("copy", True) is not True
        if backends.backend() != "cuda":
            remedy = "With a GPU, install CuPy to keep the data there"
        elif (cupy := _cupy()) is None:
            remedy = "Install CuPy to keep the data on the GPU"
        elif may_write or not all(_suits_cupy(x) for _, x in leaves) or _in_cupy(name) is None:
            remedy = "CuPy cannot take this call"
        else:
            try:
                return _on_cupy(cupy, function, name, args, kwargs, like)
            except _DeclinedError as error:
                remedy = f"CuPy cannot take this call ({error})"
        result = on_host(function, name, args, kwargs, like)
    _warn(name, remedy)
    return result


def needs_host(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether a call is given an array of strings, dates or objects, or asks for one. Only NumPy holds those."""
    dtypes = [x.dtype for _, x in trees.leaves((args, kwargs)) if isinstance(x, np.ndarray | np.generic)]
    with contextlib.suppress(TypeError):
        dtypes.append(np.dtype(kwargs.get("dtype")))
    return any(map(is_host_only, dtypes))


def _unsafe(name: str, because: str) -> TypeError:
    return TypeError(
        f"numbakern has no {name} for these arguments, and cannot lend it, as it {because}. "
        "Call it on `nk.asnumpy(x)`, and assign the outcome back."
    )


def _warn(name: str, remedy: str) -> None:
    if name not in warned:
        frame, level = sys._getframe(), 1
        while frame.f_back and frame.f_globals.get("__name__", "").startswith("numbakern."):
            frame, level = frame.f_back, level + 1
        message = (
            f"{name} runs in NumPy on the host, since numbakern has no kernel for this call. {remedy}. "
            "To compute on the host with no warning, call it on `nk.asnumpy(x)`."
        )
        warnings.warn(message, LendingWarning, stacklevel=level)
        warned.add(name)  # after the warning, which may be an error


def _on_a_device(x: Any) -> bool:
    return isinstance(x, Array) or hasattr(x, "__cuda_array_interface__")


def on_host(function: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], like: Array) -> Any:
    """The call in NumPy, with no warning."""
    shared = like._storage.device is backends.HOST
    lent: list[tuple[Array, NDArray[Any]]] = []
    written: list[tuple[Array, NDArray[Any]]] = []

    def for_numpy(path: str, x: Any) -> Any:
        if not _on_a_device(x):
            return x
        x = asarray(x)
        host, is_out = host_view(x) if shared else asnumpy(x), path.startswith("kwargs['out']")
        host.flags.writeable = (is_out and x._writable) or name in _ONLY_READ
        (written if is_out else lent).append((x, host))
        return host

    def for_caller(_: str, result: Any) -> Any:
        if not (type(result) is np.ndarray or isinstance(result, np.generic)) or result.dtype not in STORABLE:
            return result
        for x, host in (*written, *lent):
            if result is host:
                return x
        if any(result is x for _, x in trees.leaves(kwargs.get("out"))):
            return result
        if any(np.may_share_memory(result, host) for _, host in lent):
            raise _unsafe(name, "returns a view")
        if isinstance(result, np.generic):
            return mark_scalar(asarray(result, device=like.device))
        theirs = (x for _, x in trees.leaves((args, kwargs)) if isinstance(x, np.ndarray))
        fresh = shared and not any(np.may_share_memory(result, x) for x in theirs)
        return _wrapped(result) if fresh else asarray(result, device=like.device)

    host_args, host_kwargs = trees.mapped(for_numpy, args), trees.mapped(for_numpy, kwargs, "kwargs")
    try:
        # Without NumPy's dispatch, which would come back here for an `Array` in any other kind of container.
        results = getattr(function, "__wrapped__", function)(*host_args, **host_kwargs)
    except ValueError as error:
        if "read-only" in str(error) and all(x._writable for x, _ in written):
            raise _unsafe(name, "writes to an argument") from error
        raise
    for x, host in () if shared else written:
        assign(x, host)
    return trees.mapped(for_caller, results)


def _wrapped(result: NDArray[Any]) -> Array:
    """A result as an array of the `numpy` back end: on the same memory, if NumPy allocated it and it has no gaps."""
    packed = result.transpose(staging.memory_order(result))
    owner = result.base if isinstance(result.base, np.ndarray) else result
    if not (packed.flags.c_contiguous and packed.flags.writeable and owner.flags.owndata and packed.size):
        return asarray(result)
    storage = backends.HOST.adopt(as_bytes(packed))
    return Array(storage, storage.address, result.shape, result.strides, result.dtype)


@functools.cache
def _cupy() -> Any:
    with contextlib.suppress(ImportError):
        return importlib.import_module("cupy")
    return None


@functools.cache
def _in_cupy(name: str) -> Any:
    """CuPy's function for NumPy's or SciPy's, or None."""
    with contextlib.suppress(ImportError, AttributeError, ValueError):
        return pkgutil.resolve_name(
            "cupy" + name.removeprefix("numpy") if name.startswith("numpy.") else f"cupyx.{name}"
        )
    return None


class _DeclinedError(Exception):
    """CuPy raised. If the fault is the caller's, NumPy will raise its own error for it."""


def _suits_cupy(x: Any) -> bool:
    """Whether an argument is no callback, and no array of a dtype that CuPy lacks."""
    if isinstance(x, Array | np.ndarray):
        return type(x) in (Array, np.ndarray) and x.dtype in NUMBERS and x.dtype != BFLOAT16
    return isinstance(x, type) or not callable(x)


def _on_cupy(cupy: Any, function: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], like: Array) -> Any:
    """It runs on the default stream, as NumPy's functions of ours do, and DLPack orders it after our work."""
    lent: list[tuple[Array, Any]] = []

    def as_array(_: str, x: Any) -> Any:
        return asarray(x, device=like.device) if _on_a_device(x) or (isinstance(x, np.ndarray) and x.ndim) else x

    def for_cupy(_: str, x: Any) -> Any:
        if not isinstance(x, Array):
            return x
        writable = Array(x._storage, x._address, x.shape, x.strides, x.dtype)  # CuPy takes no other
        lent.append((x, cupy.from_dlpack(writable)))
        return lent[-1][1]

    def for_caller(_: str, result: Any) -> Any:
        if not isinstance(result, cupy.ndarray | np.ndarray | np.generic):
            return result
        array = asarray(result, device=like.device)
        for x, view in lent:
            if result is view:
                return x
            array._storage.status |= x._storage.status  # a fault behind an argument is raised at the wait for a result
        if any(overlap(array, x) for x, _ in lent):
            raise _unsafe(name, "returns a view")
        return mark_scalar(array)

    # CuPy takes no list where NumPy takes an array.
    numbers = [type(x) is list and all(isinstance(y, int | float | complex) for y in x) for x in args]
    args = tuple(np.asarray(x) if listed else x for x, listed in zip(args, numbers, strict=True))
    if name in _ONLY_READ:  # nor a tuple or a number, which elsewhere may be an axis or a shape
        args = tuple(asarray(x, device=like.device) for x in args)
    arguments = trees.mapped(as_array, (args, kwargs))
    with cupy.cuda.Device(like.device), cupy.cuda.Stream.null, sys.modules["cupyx"].errstate(linalg="raise"):
        args, kwargs = trees.mapped(for_cupy, arguments)
        try:
            results = _in_cupy(name)(*args, **kwargs)
        except np.linalg.LinAlgError:
            raise
        except Exception as error:
            raise _DeclinedError(f"{type(error).__name__}: {error}") from error
        results = trees.mapped(for_caller, results)
    if not isinstance(results, tuple | list):
        return results
    return function(np.eye(1))._make(results) if name in _NAMED_RESULTS else tuple(results)
