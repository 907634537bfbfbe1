"""The value of an assignment through a mask or indices. A scalar travels as a kernel's argument, with no transfer."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from numbakern.base.dtypes import DType
from numbakern.call import copies
from numbakern.call.program import Program
from numbakern.call.runtime_scalars import SCALARS, pack_scalar, unpack_scalar
from numbakern.call.view import View
from numbakern.runtime.importing import Operand, adopt
from numbakern.runtime.strides import Shape


def read(value: Any, dtype: DType, ndim: int) -> tuple[Operand | None, tuple[int, ...]]:
    """An operand with no leading axes of length 1 beyond `ndim`, or else None and the runtime scalars."""
    if isinstance(value, SCALARS):
        return None, pack_scalar("value", value, dtype)
    array = adopt("value", value)
    if isinstance(value, list | tuple) and isinstance(array, np.ndarray):  # Python's numbers have no dtype to keep
        array = np.asarray(value, dtype)
    while array.ndim > ndim and array.shape[0] == 1:
        array = array[0, ...]
    return array, ()


def check(value: View | None, shape: Shape, dtype: DType) -> None:
    if value is not None:
        copies.check_cast(value.broadcast_to(shape, "value"), dtype)


def on_host(value: Any, dtype: DType, scalars: Sequence[int]) -> Any:
    if value is None:
        return unpack_scalar(scalars, dtype)
    return value if value.dtype == dtype else copies.cast_on_host(value, dtype)


def on_device(program: Program, value: View | None, shape: Shape, dtype: DType) -> View:
    """The value in `dtype`, broadcast to `shape`."""
    if value is None:
        value = program.scratch((), dtype)
        copies.fill_with(program, value, (program.scalar(0), program.scalar(1)))
    elif value.dtype != dtype:
        value = copies.contiguous(program, value.distinct(), dtype)
    return value.broadcast_to(shape)
