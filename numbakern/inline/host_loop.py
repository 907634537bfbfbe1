"""`parallel_for` on the `numpy` back end: a plain loop, whose body sees the values that it would on a GPU."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np

from numbakern.base import dtypes
from numbakern.base.functions import UserFunction, _without_exceptions
from numbakern.inline import scalars
from numbakern.inline.arguments import as_array, as_scalar, read_only
from numbakern.runtime.array import Array, host_view


class _Widening(np.ndarray):
    """An array whose elements are read as float32 if they are of a half type, or as int64 if of a narrower one."""

    def __getitem__(self, key: Any) -> Any:
        item = super().__getitem__(key)
        if isinstance(item, np.ndarray):
            return item
        return np.float32(item) if item.dtype in dtypes.HALVES else np.int64(item)

    def __setitem__(self, key: Any, value: Any) -> None:
        super().__setitem__(key, np.asarray(value).astype(self.dtype))  # an integer that does not fit wraps


def _on_host(name: str, value: Any) -> Any:
    if isinstance(value, tuple):
        items = [_on_host(name, item) for item in value]
        return value._make(items) if hasattr(value, "_make") else tuple(items)
    if value is None or (scalars.is_scalar(value) and not isinstance(value, np.ndarray)):
        return None if value is None else as_scalar(name, value)
    array = as_array(name, value)
    if isinstance(array, Array):
        array = host_view(array) if array._writable else read_only(host_view(array))
    dtype = dtypes.as_dtype(name, array.dtype, dtypes.NUMBERS)
    return array.view(_Widening) if dtype in dtypes.HALVES or (dtype.kind in "iu" and dtype.itemsize < 8) else array


def _stand_in(value: Any) -> Any:
    if isinstance(value, ModuleType) and value.__name__ == "numba.cuda":
        from numbakern.compiler.user_code import cuda_on_host

        return cuda_on_host()
    return _without_exceptions(value)


def run_on_host(count: int, function: UserFunction, values: Sequence[Any], names: Sequence[str]) -> None:
    arguments = list(map(_on_host, names, values))
    body = function.rebuilt(lambda plain: plain, _stand_in)
    with np.errstate(all="ignore"):
        for index in map(np.int64, range(count)):
            body(index, *arguments)
