"""The standard's functions that make an array from nothing, or from another library's. A `dtype` of None is float64."""

from typing import Any

from numbakern.arrays import ranges
from numbakern.numpy_api.creation import array
from numbakern.runtime.array import Array


def arange(start: Any, /, stop: Any = None, step: Any = 1, *, dtype: Any = None, device: int | None = None) -> Array:
    """The numbers from `start` by `step`, up to but without `stop`.

    >>> nk.array_api.arange(3).tolist()
    [0, 1, 2]
    """
    return ranges.arange(start, stop, step, dtype, device=device)


def asarray(obj: Any, /, *, dtype: Any = None, device: int | None = None, copy: bool | None = None) -> Array:
    """`obj` as an `Array`. It is copied always if `copy` is True, and never if it is False.

    >>> nk.array_api.asarray([1, 2], dtype=nk.array_api.float32).dtype
    dtype('float32')
    """
    return array(obj, dtype, copy=copy, device=device)


def from_dlpack(x: Any, /, *, device: int | None = None, copy: bool | None = None) -> Array:
    """Another library's array as an `Array`: a view if it is on that GPU, and else a copy.

    >>> nk.array_api.from_dlpack(np.arange(2)).tolist()
    [0, 1]
    """
    if not hasattr(x, "__dlpack__"):
        raise AttributeError(f"x is {type(x).__name__}; expected an array with a __dlpack__ method")
    try:
        return array(x, copy=copy, device=device)
    except ValueError as error:
        raise BufferError(str(error)) from None


def eye(
    n_rows: int, n_cols: int | None = None, /, *, k: int = 0, dtype: Any = None, device: int | None = None
) -> Array:
    """Zeros, with ones on the diagonal that lies `k` above the main one.

    >>> nk.array_api.eye(1, 2, k=1).tolist()
    [[0.0, 1.0]]
    """
    return ranges.eye(n_rows, n_cols, k, dtype, device=device)


def linspace(
    start: Any, stop: Any, /, num: int, *, dtype: Any = None, device: int | None = None, endpoint: bool = True
) -> Array:
    """`num` evenly spaced numbers from `start` to `stop`.

    >>> nk.array_api.linspace(0, 1, 2, endpoint=False).tolist()
    [0.0, 0.5]
    """
    return ranges.linspace(start, stop, num, endpoint, dtype=dtype, device=device)
