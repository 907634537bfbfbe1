"""`k_scale` and `v_scale`: a cache of fp8 holds codes, and its keys or values are those times their KV head's scale.

A scale is a number, which is one of the call's settings, or an array, which the kernels read. Both count as float32.
"""

import math
import numbers
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.call import copies
from numbakern.call.program import Program
from numbakern.call.view import View, tensor_of
from numbakern.compiler.parameters import F32, Tensor1

FP8 = (dtypes.FP8_E4M3, dtypes.FP8_E5M2)
CACHE_DTYPES = (*dtypes.FLOATS, *FP8)
NO_SCALES = (None, None)

Numbers = tuple[float | None, float | None]
"""The two scales, where they are numbers."""


class KVScale(NamedTuple):
    """A scale as a kernel's parameter."""

    heads: Tensor1
    number: F32
    """It serves every head, if the address of `heads` is 0."""


def split_scales(k_scale: Any, v_scale: Any) -> tuple[tuple[Any, Any], Numbers]:
    """The scales that are arrays, and those that are numbers. Each has None where it is the other kind."""
    if k_scale is None and v_scale is None:
        return NO_SCALES, NO_SCALES
    (k_array, k_number), (v_array, v_number) = _split("k_scale", k_scale), _split("v_scale", v_scale)
    return (k_array, v_array), (k_number, v_number)


def _split(name: str, scale: Any) -> tuple[Any, float | None]:
    if not isinstance(scale, numbers.Real):
        return scale, None
    if not math.isfinite(scale):
        raise ValueError(f"{name} is {scale!r}; expected a finite number")
    with np.errstate(over="ignore"):
        return None, float(np.float32(scale))


def check_scale(name: str, array: View | None, number: float | None, cache: View | None, kv_heads: int) -> None:
    if (array or number is not None) and not (cache and cache.dtype in FP8):
        found = f"its cache has dtype {cache.dtype}" if cache else "it has no cache"
        raise TypeError(f"{name} is given, but {found}; expected a cache of {FP8[0]} or {FP8[1]}")
    if array:
        dtypes.require_dtype(name, array.dtype, dtypes.FLOATS)
        if array.shape not in ((), (1,), (kv_heads,)):
            raise ValueError(f"{name} has shape {array.shape}; expected () or ({kv_heads},), a scale for each KV head")


def result_dtype(q: Any, k: Any, v: Any) -> DType:
    """That of attention over these views or arrays. A cache of fp8 has no say."""
    return q.dtype if k.dtype in FP8 else dtypes.promote(q.dtype, k.dtype, v.dtype)


def scale_on_host(array: Any, number: float | None) -> NDArray[np.float32]:
    """The scales of the heads, as a column that broadcasts to (heads, head_dim)."""
    return np.asarray((1 if number is None else number) if array is None else array).astype(np.float32).reshape(-1, 1)


def as_kv_scale(program: Program, array: View | None, number: float | None, kv_heads: int) -> KVScale:
    if array and array.dtype != dtypes.FLOAT32:
        array = copies.contiguous(program, array, dtypes.FLOAT32)
    return KVScale(
        heads=tensor_of(array and array.broadcast_to((kv_heads,)), 1), number=1.0 if number is None else number
    )
