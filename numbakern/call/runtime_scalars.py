"""A scalar as two int64 arguments of a launch, so that a new value needs no new plan."""

import functools
import math
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from numbakern.base.dtypes import DType

PYTHON_NUMBERS = (float, int)
SCALARS = (*PYTHON_NUMBERS, np.generic, complex)
_TWO_INT64 = struct.Struct("<qq")


class UnfitError(OverflowError, ValueError):
    """A number that a dtype cannot hold. It is what NumPy raises, and what our other checks do."""


def pack_scalar(name: str, value: Any, dtype: DType) -> tuple[int, ...]:
    """A scalar in `dtype`, as two int64.

    They are remembered for +0 and within float16's normal range, where no cast warns and equal numbers have equal bits.
    """
    usual = type(value) in PYTHON_NUMBERS and (1e-4 < abs(value) < 6e4 or (not value and math.copysign(1, value) > 0))
    return (_recently_packed if usual else _packed)(name, value, dtype)


def unpack_scalar(scalars: Sequence[int], dtype: DType) -> Any:
    return np.frombuffer(_TWO_INT64.pack(*scalars), dtype, 1)[0]


def _packed(name: str, value: Any, dtype: DType) -> tuple[int, ...]:
    try:
        return _TWO_INT64.unpack(np.asarray(value, dtype).tobytes().ljust(_TWO_INT64.size, b"\0"))
    except OverflowError:
        raise UnfitError(f"{name} is {value!r}; expected a number that fits {dtype}") from None


_recently_packed = functools.lru_cache(256, typed=True)(_packed)
