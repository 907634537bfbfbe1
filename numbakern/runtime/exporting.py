"""Handing our memory to other libraries, by DLPack or `__cuda_array_interface__`."""

import ctypes
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numbakern.base.dtypes import bits_of
from numbakern.runtime import streams
from numbakern.runtime.device import Device, Storage
from numbakern.runtime.strided import Strided

DLPACK_CPU, DLPACK_CUDA, DLPACK_MANAGED = 1, 2, 13
_TYPE_CODES = {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}
_EXTRA_TYPE_CODES = {"bfloat16": 4, "float8_e4m3fn": 10, "float8_e5m2": 12, "float8_e8m0fnu": 14}
_VERSIONED_HEADER_BYTES = 32
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _TensorHead(ctypes.Structure):
    """The start of DLPack's `DLTensor`."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
    )


def dlpack_device(device: Device) -> tuple[int, int]:
    return (DLPACK_CUDA, device.index) if device.backend == "cuda" else (DLPACK_CPU, 0)


def on_host(view: Strided, storage: Storage, address: int) -> NDArray[Any]:
    """A NumPy array on memory that the host can reach."""
    if not view.size:
        return np.empty(view.shape, view.dtype)
    return np.ndarray(view.shape, view.dtype, storage.device.on_host(storage), address - storage.address, view.strides)


def to_dlpack(
    view: Strided, storage: Storage, address: int, writable: bool, stream: int | None, version: tuple[int, int] | None
) -> Any:
    """A DLPack capsule.

    NumPy makes it, from a stand-in that it never reads, and its device and type are then corrected. That leaves
    the capsule's life in the care of NumPy's C code: a deleter written with ctypes can crash at exit.
    """
    device = storage.device
    if device.backend == "cuda":
        device.share(storage, None if stream == -1 else streams.handle_of(stream or 0))
    else:
        address = on_host(view, storage, address).ctypes.data
    interface = _interface(view, address or ctypes.addressof(_NOWHERE), writable, bits_of(view.dtype).str)
    stand_in = np.asarray(SimpleNamespace(__array_interface__=interface, storage=storage))
    capsule = stand_in.__dlpack__(max_version=version)
    versioned = version is not None and version[0] >= 1
    start = _capsule_pointer(capsule, b"dltensor_versioned" if versioned else b"dltensor")
    head = _TensorHead.from_address(start + versioned * _VERSIONED_HEADER_BYTES)
    head.device_type, head.device_id = dlpack_device(device)
    head.type_code = _EXTRA_TYPE_CODES.get(view.dtype.name) or _TYPE_CODES[view.dtype.kind]
    if not view.size:
        head.data = None
    return capsule


_NOWHERE = ctypes.c_int()  # NumPy refuses a null address, even for an empty array


def to_interface(view: Strided, storage: Storage, address: int, writable: bool) -> dict[str, Any]:
    if storage.device.backend != "cuda":
        raise AttributeError(f"an array of the {storage.device.backend} back end has no __cuda_array_interface__")
    if view.dtype.name in _EXTRA_TYPE_CODES:
        raise AttributeError(f"__cuda_array_interface__ cannot name {view.dtype}; use the consumer's from_dlpack")
    storage.device.share(storage, 0)
    return _interface(view, address if view.size else 0, writable, view.dtype.str) | {"stream": streams.LEGACY}


def _interface(view: Strided, address: int, writable: bool, typestr: str) -> dict[str, Any]:
    strides = None if view._dense else view.strides
    return {"version": 3, "shape": view.shape, "strides": strides, "typestr": typestr, "data": (address, not writable)}
