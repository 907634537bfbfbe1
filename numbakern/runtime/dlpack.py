"""DLPack's structures, read and corrected in place. Libraries' readers know too few dtypes: none takes 8-bit floats."""

import ctypes
from typing import Any

import numpy as np

from numbakern.base import dtypes

CPU, CUDA, MANAGED = 1, 2, 13
READ_ONLY, IS_COPIED = 1, 2

_KINDS = {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}
EXTRA_TYPE_CODES = {"bfloat16": 4, "float8_e4m3fn": 10, "float8_e5m2": 12, "float8_e8m0fnu": 14}

_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Tensor(ctypes.Structure):
    """`DLTensor`."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class Managed(ctypes.Structure):
    """`DLManagedTensorVersioned`."""

    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", Tensor),
    )


def contents(capsule: Any) -> tuple[Tensor, Managed]:
    """A capsule's tensor, and what holds its flags. An unversioned capsule has none, so it gets a blank."""
    name = _name_of(capsule)
    if name == b"dltensor":
        return Tensor.from_address(_pointer_of(capsule, name)), Managed()
    managed = Managed.from_address(_pointer_of(capsule, b"dltensor_versioned"))
    return managed.tensor, managed


def type_code(dtype: np.dtype[Any]) -> int:
    return EXTRA_TYPE_CODES.get(dtype.name) or _KINDS[dtype.kind]


_DTYPES = {(type_code(dtype), 8 * dtype.itemsize, 1): dtype for dtype in dtypes.STORABLE}


def dtype_of(name: str, tensor: Tensor) -> np.dtype[Any]:
    dtype = _DTYPES.get((tensor.type_code, tensor.bits, tensor.lanes))
    if dtype is None:
        raise TypeError(
            f"{name} has DLPack's type {tensor.type_code}, of {tensor.bits} bits; expected a dtype that an Array holds"
        )
    return dtype
