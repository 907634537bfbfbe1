"""Handing our memory to other libraries, by DLPack or `__cuda_array_interface__`."""

import ctypes
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numbakern.base import options
from numbakern.base.dtypes import bits_of
from numbakern.runtime import dlpack, streams
from numbakern.runtime.device import Device, Storage
from numbakern.runtime.recording import refused
from numbakern.runtime.strided import Strided
from numbakern.runtime.strides import is_dense


def dlpack_device(device: Device) -> tuple[int, int]:
    return (dlpack.CUDA, device.index) if device.backend == "cuda" else (dlpack.CPU, 0)


def on_host(view: Strided, storage: Storage, address: int) -> NDArray[Any]:
    """A NumPy array on memory that the host can reach."""
    if not view.size:
        return np.empty(view.shape, view.dtype)
    return np.ndarray(view.shape, view.dtype, storage.device.on_host(storage), address - storage.address, view.strides)


def to_dlpack(
    view: Strided,
    storage: Storage,
    address: int,
    writable: bool,
    stream: int | None,
    version: tuple[int, int] | None,
    copied: bool,
) -> Any:
    """A DLPack capsule of an array where it lies."""
    device = storage.device
    _share(storage, None if stream == -1 else streams.handle_of(stream or 0))
    if device.backend != "cuda":
        address = on_host(view, storage, address).ctypes.data
    return capsule_of(view, address, storage, dlpack_device(device), writable, version, copied)


def capsule_of(
    view: Any,
    address: int,
    owner: Any,
    place: tuple[int, int],
    writable: bool,
    version: tuple[int, int] | None,
    copied: bool,
) -> Any:
    """NumPy makes the capsule, from a stand-in that it never reads, and its device and type are then corrected.

    That leaves the capsule's life in the care of NumPy's C code: a deleter written with ctypes can crash at exit.
    """
    interface = _interface(view, address or ctypes.addressof(_NOWHERE), writable, bits_of(view.dtype).str)
    stand_in = np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))
    capsule = stand_in.__dlpack__(max_version=version)
    tensor, managed = dlpack.contents(capsule)
    tensor.device_type, tensor.device_id = place
    tensor.type_code = dlpack.type_code(view.dtype)
    managed.flags |= dlpack.IS_COPIED * copied
    if not view.size:
        tensor.data = None
    return capsule


def _share(storage: Storage, stream: int | None) -> None:
    if options.current.get().capture is not None:
        raise refused("An Array cannot be handed to another library", "Use numbakern's ops, or do it outside.")
    storage.device.status.check(storage.status)
    storage.device.share(storage, stream)


_NOWHERE = ctypes.c_int()  # NumPy refuses a null address, even for an empty array


def to_interface(view: Strided, storage: Storage, address: int, writable: bool) -> dict[str, Any]:
    if storage.device.backend != "cuda":
        raise AttributeError(f"an array of the {storage.device.backend} back end has no __cuda_array_interface__")
    if view.dtype.name in dlpack.EXTRA_TYPE_CODES:
        raise AttributeError(f"__cuda_array_interface__ cannot name {view.dtype}; use the consumer's from_dlpack")
    _share(storage, 0)
    return _interface(view, address if view.size else 0, writable, view.dtype.str) | {"stream": streams.LEGACY}


def _interface(view: Any, address: int, writable: bool, typestr: str) -> dict[str, Any]:
    strides = None if is_dense(view.shape, view.strides, view.itemsize) else view.strides
    return {"version": 3, "shape": view.shape, "strides": strides, "typestr": typestr, "data": (address, not writable)}
