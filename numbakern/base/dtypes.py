"""The dtypes that the library computes with, and how they combine."""

from typing import Any

import ml_dtypes
import numpy as np

DType = np.dtype[Any]

bfloat16 = ml_dtypes.bfloat16

BOOL, INT8, UINT8, INT32, UINT32, INT64 = (np.dtype(name) for name in ("?", "i1", "u1", "i4", "u4", "i8"))
BFLOAT16, FLOAT16, FLOAT32, FLOAT64 = (np.dtype(kind) for kind in (bfloat16, "f2", "f4", "f8"))
COMPLEX64, COMPLEX128 = np.dtype("c8"), np.dtype("c16")
FP8_E4M3, FP8_E5M2 = np.dtype(ml_dtypes.float8_e4m3fn), np.dtype(ml_dtypes.float8_e5m2)

HALVES = (BFLOAT16, FLOAT16)
FLOATS = (*HALVES, FLOAT32, FLOAT64)
INTEGERS = tuple(np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8))
NUMBERS = (BOOL, *INTEGERS, *FLOATS, COMPLEX64, COMPLEX128)
"""What ops compute with."""
STORABLE = frozenset((*NUMBERS, FP8_E4M3, FP8_E5M2, np.dtype(ml_dtypes.float8_e8m0fnu)))
"""What an `Array` may hold. The 8-bit floats can only be moved, not computed with or cast."""

_SPELLINGS = {spelling: dtype for dtype in STORABLE for spelling in (dtype, dtype.type)}
_USUAL_TYPES = frozenset(map(type, _SPELLINGS))
_GROUPS = {
    FLOATS: "float64, float32, float16 or bfloat16",
    INTEGERS: "an integer dtype",
    NUMBERS: "bool, an integer, float16 to float64, bfloat16, complex64 or complex128",
}


def as_dtype(name: str, value: Any, allowed: tuple[DType, ...] | None = None) -> DType:
    """Read the argument `name` as a dtype in native byte order."""
    if allowed is None and type(value) in _USUAL_TYPES and (dtype := _SPELLINGS.get(value)) is not None:
        return dtype
    try:
        dtype = np.dtype(value)
    except TypeError:
        raise TypeError(f"{name} is {value!r}; expected a dtype") from None
    if not dtype.isnative:
        dtype = dtype.newbyteorder("=")
    if allowed is not None or dtype not in STORABLE:
        require_dtype(name, dtype, allowed or NUMBERS)
    return dtype


def is_host_only(dtype: DType) -> bool:
    """Whether it is a dtype of strings, dates or objects, which no `Array` holds.

    Records are not among them: Dask keeps an `argmax` on the device only if asking for records is a `TypeError`.
    """
    return dtype.kind in "SUTMmO"


def require_dtype(name: str, dtype: DType, allowed: tuple[DType, ...]) -> None:
    """Raise a `TypeError` unless the argument `name` has one of the `allowed` dtypes."""
    if dtype not in allowed:
        raise TypeError(f"{name} has dtype {dtype}; expected {_GROUPS.get(allowed) or ' or '.join(map(str, allowed))}")


def promote(*dtypes: DType) -> DType:
    """NumPy's promotion. bfloat16 stands where float16 would, and the two together give float32."""
    if BFLOAT16 not in dtypes:
        return np.result_type(*dtypes)
    result = np.result_type(*(FLOAT16 if dtype == BFLOAT16 else dtype for dtype in dtypes))
    if result != FLOAT16:
        return result
    return FLOAT32 if FLOAT16 in dtypes else BFLOAT16


def can_cast(source: DType, target: DType) -> bool:
    """NumPy's `same_kind` rule, with bfloat16 counted among the floats."""
    if source not in NUMBERS or target not in NUMBERS:
        return source == target
    return np.can_cast(computed_as(source), computed_as(target), "same_kind")


def computed_as(dtype: DType) -> DType:
    """The dtype that holds a value while it is computed with: float32 for the half types."""
    return FLOAT32 if dtype in HALVES else dtype


def bits_of(dtype: DType) -> DType:
    """A dtype of the same size that stands for any value that is only moved."""
    return COMPLEX128 if dtype.itemsize == 16 else np.dtype(f"u{dtype.itemsize}")
