"""Reading an argument as a NumPy array on the host, or as an `Array` on another library's GPU memory."""

import functools
import sys
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numbakern.base import options
from numbakern.base.dtypes import DType, as_dtype
from numbakern.runtime import backends, dlpack, streams
from numbakern.runtime import strides as arithmetic
from numbakern.runtime.array import Array
from numbakern.runtime.device import Sharer
from numbakern.runtime.strides import Shape

Operand = Array | NDArray[Any]

tensor_types: set[type] = set()
"""The classes of PyTorch's tensors that have been seen, which is the quickest test for one."""


def adopt(name: str, value: Any) -> Operand:
    """The argument `name` where it lies, never copied between the host and a GPU."""
    if isinstance(value, Array):
        return value
    if type(value) in tensor_types:
        return _from_torch(name, value)
    if not isinstance(value, (np.ndarray, np.generic, list, tuple, float, int)):
        torch = sys.modules.get("torch")
        if torch is not None and isinstance(value, torch.Tensor):
            tensor_types.add(type(value))
            return _from_torch(name, value)
        if hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] in (dlpack.CUDA, dlpack.MANAGED):
            return _from_dlpack(name, value)
        if hasattr(value, "__cuda_array_interface__"):
            return _from_interface(name, value)
        if hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
            return _from_dlpack(name, value)
    if type(value) is not np.ndarray:
        value = _from_array_like(name, value)
    as_dtype(name, value.dtype)
    return value


def _from_array_like(name: str, value: Any) -> NDArray[Any]:
    if "numpy.ma" in sys.modules and isinstance(value, np.ma.MaskedArray):
        raise TypeError(f"{name} is a masked array, whose mask would be lost; expected `{name}.filled(...)`")
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} cannot be read as an array: {error}") from None
    if array.dtype == object and not array.ndim:
        raise TypeError(f"{name} is {type(value).__name__ if value is not None else None}; expected an array")
    return array


def _from_torch(name: str, tensor: Any) -> Operand:
    """Read a tensor's fields ourselves: `StridedMemoryView` misses its lazy flags, and refuses fp8."""
    torch = sys.modules["torch"]
    if tensor.requires_grad:
        raise ValueError(
            f"{name} is a tensor that requires a gradient, which this call would lose; expected `{name}.detach()`. "
            "The ops of numbakern.torch keep gradients"
        )
    if tensor.is_conj() or tensor.is_neg():
        raise ValueError(f"{name} is lazily conjugated or negated; expected `{name}.resolve_conj().resolve_neg()`")
    if tensor.layout != torch.strided or not (tensor.is_cuda or tensor.is_cpu):
        raise TypeError(f"{name} is a {tensor.layout} tensor on {tensor.device}; expected a dense one, on CUDA or CPU")
    if tensor.is_cpu:
        dtype = _torch_dtype(name, tensor.dtype)
        bits = {1: torch.uint8, 2: torch.int16}.get(dtype.itemsize, tensor.dtype)
        return tensor.view(bits).numpy().view(dtype)
    device, their_streams, shape, strides, dtype, nbytes = _torch_layout(
        name, backends.backend(), tensor.get_device(), tensor.shape, tensor.stride(), tensor.dtype
    )
    # The storage, and not the tensor, which can be given other memory while our work is queued.
    address, memory = tensor.data_ptr(), tensor.untyped_storage()
    if nbytes > (held_bytes := memory.nbytes()):
        raise ValueError(f"{name} has a freed storage; expected a tensor with its values")
    storage = device.borrow(address, nbytes, memory)
    wrote = functools.partial(torch.autograd.graph.increment_version, tensor)
    storage.sharer = tuple.__new__(Sharer, (their_streams, wrote, held_bytes))  # quicker than a call of `Sharer`
    return Array(storage, address, shape, strides, dtype)


def _torch_dtype(name: str, dtype: Any) -> DType:
    return as_dtype(name, str(dtype).removeprefix("torch."))


@functools.lru_cache(arithmetic.REMEMBERED)
def _torch_layout(name: str, backend: str, index: int, shape: Shape, steps: Shape, torch_dtype: Any) -> tuple[Any, ...]:
    """All of a CUDA tensor's `Array` that does not depend on its memory. `backend` is the one in force."""
    dtype, current_stream = _torch_dtype(name, torch_dtype), sys.modules["torch"]._C._cuda_getCurrentRawStream
    _require_cuda(name)
    shape, strides = tuple(shape), tuple(step * dtype.itemsize for step in steps)
    nbytes = arithmetic.span(shape, strides, dtype.itemsize)[1]
    return backends.device(index), lambda: (current_stream(index),), shape, strides, dtype, nbytes


def note_write(array: NDArray[Any]) -> None:
    """If a NumPy array shows a tensor's memory, tell autograd that the tensor changes."""
    base: Any = array
    while isinstance(base, np.ndarray):
        base = base.base
    if (torch := sys.modules.get("torch")) is not None and isinstance(base, torch.Tensor):
        torch.autograd.graph.increment_version(base)


def _from_dlpack(name: str, value: Any) -> Operand:
    """The capsule is never marked as consumed, so it keeps the memory alive and calls the deleter itself."""
    stream = None
    if on_gpu := value.__dlpack_device__()[0] in (dlpack.CUDA, dlpack.MANAGED):
        _require_cuda(name)
        # The producer orders the default stream after its work, and the device orders any other stream after that.
        # Inside `capture` CuPy's stream is being watched, and each replay orders itself after CuPy's work.
        watched = options.current.get().capture is not None and type(value).__module__.startswith("cupy")
        stream = -1 if watched else streams.LEGACY
    try:
        capsule = value.__dlpack__(stream=stream, max_version=(1, 0))
    except TypeError:  # the standard's way to tell a producer from before version 1
        capsule = value.__dlpack__(stream=stream)
    tensor, managed = dlpack.contents(capsule)
    dtype, shape = dlpack.dtype_of(name, tensor), tuple(tensor.shape[: tensor.ndim])
    strides = (
        tuple(_signed(step * dtype.itemsize) for step in tensor.strides[: tensor.ndim]) if tensor.strides else None
    )
    address = (tensor.data or 0) + tensor.byte_offset
    writable = not managed.flags & (dlpack.READ_ONLY | dlpack.IS_COPIED) and not type(value).__module__.startswith(
        "jax"
    )
    if on_gpu:
        sharer = Sharer(functools.partial(_streams_of, value, tensor.device_id))
        return _foreign(name, capsule, tensor.device_id, address, shape, strides, dtype, sharer, writable)
    if 0 in shape:
        return np.empty(shape, dtype)
    interface = {"shape": shape, "strides": strides, "typestr": f"|V{dtype.itemsize}", "data": (address, not writable)}
    return np.asarray(SimpleNamespace(__array_interface__=interface | {"version": 3}, owner=capsule)).view(dtype)


def _signed(stride: int) -> int:
    """CuPy divides a negative stride by the item size as if it were unsigned, so its bytes come out modulo 2⁶⁴."""
    return (stride + 2**63) % 2**64 - 2**63


def _from_interface(name: str, value: Any) -> Array:
    from numbakern.runtime.cuda import driver

    _require_cuda(name)
    interface = value.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise TypeError(f"{name} has a mask, which would be lost; expected a plain array")
    dtype, (address, readonly) = np.dtype(interface["typestr"]), interface["data"]
    as_dtype(name, dtype)
    index = driver.index_of(name, address) if address else None
    shape, strides = tuple(interface["shape"]), interface.get("strides")
    sharer = Sharer(functools.partial(_streams_of, value, index or 0))
    return _foreign(name, value, index, address or 0, shape, strides, dtype, sharer, not readonly)


def _streams_of(value: Any, index: int) -> list[int]:
    """The stream that a producer says it works on. JAX names none, and CuPy cannot speak of every dtype."""
    try:
        return [streams.handle_of(value.__cuda_array_interface__.get("stream") or 0)]
    except (AttributeError, RuntimeError, TypeError):
        return streams.of_other_libraries(index)


def _require_cuda(name: str) -> None:
    if backends.backend() != "cuda":
        raise ValueError(f"{name} is on a GPU; expected an array of the {backends.backend()} back end, or of NumPy")


def _foreign(
    name: str,
    owner: Any,
    index: int | None,
    address: int,
    shape: Shape,
    strides: Shape | None,
    dtype: DType,
    sharer: Sharer,
    writable: bool = True,
) -> Array:
    _require_cuda(name)
    strides = arithmetic.dense(shape, dtype.itemsize) if strides is None else tuple(strides)
    low, high = arithmetic.span(shape, strides, dtype.itemsize)
    storage = backends.device(index).borrow(address + low, high - low, owner)
    storage.sharer = sharer
    return Array(storage, address, shape, strides, dtype, writable)
