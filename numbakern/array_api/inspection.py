"""The standard's dtypes, and what it lets a program ask about them and about the devices."""

from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.runtime import backends

DTYPES = {dtype.name: dtype.type for dtype in dtypes.NUMBERS}
"""The standard's, and the two half types."""


class FloatInfo(NamedTuple):
    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType


def _dtype_of(value: Any) -> DType:
    return np.dtype(value if isinstance(value, type) else getattr(value, "dtype", value))


def finfo(type: Any, /) -> FloatInfo:
    """The limits of a dtype of floats, or of an array's, as Python numbers. A complex dtype has those of its parts.

    >>> nk.array_api.finfo(nk.array_api.complex64).bits
    32
    """
    info = ml_dtypes.finfo(_dtype_of(type))
    limits = {name: float(getattr(info, name)) for name in ("eps", "max", "min", "smallest_normal")}
    return FloatInfo(bits=info.bits, dtype=info.dtype, **limits)


def iinfo(type: Any, /) -> Any:
    """The limits of a dtype of integers, or of an array's.

    >>> nk.array_api.iinfo(nk.array_api.int8).max
    127
    """
    return np.iinfo(_dtype_of(type))


def isdtype(dtype: Any, kind: Any) -> bool:
    """Whether `dtype` is of a kind such as "integral", is a given dtype, or fits any in a tuple of these.

    >>> nk.array_api.isdtype(nk.array_api.bfloat16, "real floating")
    True
    """
    if isinstance(kind, tuple):
        return any(isdtype(dtype, each) for each in kind)
    return np.isdtype(dtypes.computed_as(np.dtype(dtype)), kind) if isinstance(kind, str) else np.dtype(dtype) == kind


class __array_namespace_info__:
    """The standard's inspection functions. A device is a GPU's number, and every one has the same dtypes.

    >>> nk.array_api.__array_namespace_info__().default_dtypes()["real floating"]
    dtype('float64')
    """

    def capabilities(self) -> dict[str, Any]:
        return dict(np.__array_namespace_info__().capabilities())

    def default_device(self) -> int:
        return backends.device().index

    def devices(self) -> tuple[int, ...]:
        return tuple(range(backends.device_count()))

    def default_dtypes(self, *, device: int | None = None) -> dict[str, Any]:
        return dict(np.__array_namespace_info__().default_dtypes())

    def dtypes(self, *, device: int | None = None, kind: Any = None) -> dict[str, Any]:
        return dict(np.__array_namespace_info__().dtypes(kind=kind))
