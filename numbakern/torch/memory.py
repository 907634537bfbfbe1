"""Tensors as `Array`s and back, with no copy.

While an op runs for PyTorch, all its memory is PyTorch's, and all its work is on PyTorch's current stream. So the
caching allocator and CUDA graphs see it as they see their own ops, and nothing needs an event.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from numbakern.base import dtypes, options
from numbakern.runtime import backends
from numbakern.runtime.array import Array
from numbakern.runtime.device import Bytes, Device, Launch, Storage
from numbakern.runtime.host import as_bytes

TORCH_DTYPES = {dtype: getattr(torch, dtype.name) for dtype in dtypes.STORABLE if hasattr(torch, dtype.name)}
_DTYPES = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}
_CPU = torch.device("cpu")


def dtype_of(tensor: Any) -> dtypes.DType:
    if tensor.dtype not in _DTYPES:
        raise TypeError(f"a tensor has dtype {tensor.dtype}; expected one that NumPy or ml_dtypes has too")
    return _DTYPES[tensor.dtype]


def from_host(array: NDArray[Any]) -> Any:
    """A tensor on the memory of a C-contiguous array."""
    if not array.size:
        return torch.empty(array.shape, dtype=TORCH_DTYPES[array.dtype], device=_CPU)
    return _viewed(torch.from_numpy(as_bytes(array)).untyped_storage(), array, _CPU)


def _viewed(memory: Any, like: Any, place: Any) -> Any:
    """Not by `view`, since autograd forbids changing a view that a function returned."""
    return torch.empty(0, dtype=TORCH_DTYPES[like.dtype], device=place).set_(memory, 0, like.shape)


def _bytes_of(memory: Any) -> Bytes:
    """Through `__array_interface__`, since `Tensor.numpy` forbids resizing the tensor ever after."""
    interface = {"version": 3, "shape": (memory.nbytes(),), "typestr": "|u1", "data": (memory.data_ptr(), False)}
    holder = type("Bytes", (), {"__array_interface__": interface, "memory": memory})
    return np.asarray(holder()) if memory.nbytes() else np.empty(0, np.uint8)


class Lent(Device):
    """A device of ours that works in PyTorch's memory. It is the only one of a private back end."""

    def __init__(self, inner: Device, place: Any) -> None:
        self.backend, self.index, self.hardware = f"torch:{inner!r}:{id(self):x}", inner.index, inner.hardware
        self._inner, self._place, self.status = inner, place, inner.status

    def adopt(self, memory: Any) -> Storage:
        return Storage(self, memory.data_ptr(), memory.nbytes(), memory)

    def allocate(self, nbytes: int, stream: int) -> Storage:
        return self.adopt(torch.UntypedStorage(nbytes, device=self._place))

    def upload(self, storage: Storage, source: Bytes, stream: int) -> None:
        _viewed(storage.owner, source, self._place).copy_(from_host(source.copy()))

    def launches_for(self, program: Any) -> list[Launch]:
        return self._inner.launches_for(program)

    def run(self, launches: Sequence[Launch], addresses: Sequence[int], stream: int, reads: Any, writes: Any) -> None:
        self._inner.run(launches, addresses, stream, (), ())

    def run_on(self, launches: Sequence[Launch], addresses: list[int], stream: int, tensors: Any, writes: Any) -> None:
        """`run` for addresses that lie in `tensors`, of which some may be None. `writes` are places in that list."""
        self._inner.run(launches, addresses, stream, (), ())


class _Emulated(Lent):
    """The emulator has memory of its own, so each call's buffers are copied into it and back."""

    def run(self, launches: Sequence[Launch], addresses: Sequence[int], stream: int, reads: Any, writes: Any) -> None:
        moved, twins = list(addresses), {}
        for storage in {storage.address: storage for storage in (*reads, *writes) if storage.nbytes}.values():
            start, skew = storage.address & ~15, storage.address & 15
            room = self._inner.allocate(skew + storage.nbytes, stream)
            twin = self._inner.on_host(room)[skew:]
            twin[:], twins[storage.address] = _bytes_of(storage.owner), (twin, room)
            for slot, address in enumerate(addresses):
                if start <= address < storage.address + storage.nbytes:
                    moved[slot] = room.address + address - start
        super().run(launches, moved, stream, reads, writes)
        for storage in writes:
            if storage.nbytes:
                _bytes_of(storage.owner)[:] = twins[storage.address][0]
        self.status.check(0)  # copying back is a wait

    def run_on(self, launches: Sequence[Launch], addresses: list[int], stream: int, tensors: Any, writes: Any) -> None:
        storages = {n: self.adopt(x.untyped_storage()) for n, x in enumerate(tensors) if x is not None}
        self.run(launches, addresses, stream, storages.values(), [storages[n] for n in writes if n])


class Place:
    """Where the tensors of a call lie, and the device that works on them."""

    def __init__(self, backend: str, place: Any) -> None:
        if (backend == "cuda") != (place.type == "cuda"):
            expected = "CUDA tensors" if backend == "cuda" else "CPU tensors"
            raise ValueError(
                f"the tensors are on {place}; expected {expected} on the {backend} back end, which nk.options chooses"
            )
        self.place, self._index, self.device = place, place.index, backends.device(place.index)
        self._status = self.device.status
        self._borrow: Callable[[Any], Storage] = lambda memory: backends.HOST.adopt(_bytes_of(memory))
        if self.device.hardware is not None:
            lent = self.device = (Lent if backend == "cuda" else _Emulated)(self.device, place)
            self._borrow = lent.adopt
            self.launch = lent.run_on
            backends.install(lent)

    def begin(self, tensors: Sequence[Any], updated: int) -> int:
        """Start a call that changes its first `updated` tensors in place, and return its stream."""
        if self._status.words:
            self._status.check(0)  # PyTorch's waits know nothing of an error that an earlier kernel found
        if updated:  # here, as autograd's own key is skipped in inference mode
            torch.autograd.graph.increment_version(tensors[:updated])
        return 0 if self._index is None else torch._C._cuda_getCurrentRawStream(self._index)

    def options(self, stream: int) -> options.Options:
        return options_for(options.current.get(), self.device.backend, stream)

    def array(self, tensor: Any) -> Any:
        """Integers may be on the CPU beside CUDA tensors, as lengths often are. They are then checked, and copied."""
        dtype = dtype_of(tensor)
        if tensor.device != self.place:
            if not tensor.is_cpu or dtype.kind not in "iu":
                raise ValueError(f"a tensor is on {tensor.device}; expected it on {self.place}, where the others are")
            return tensor.numpy()
        storage, size = self._borrow(tensor.untyped_storage()), dtype.itemsize
        if not storage.nbytes and tensor.numel():
            raise ValueError(
                f"a tensor of shape {tuple(tensor.shape)} has a freed storage; expected one with its values"
            )
        address = storage.address + tensor.storage_offset() * size
        return Array(storage, address, tuple(tensor.shape), tuple([step * size for step in tensor.stride()]), dtype)

    def tensor(self, array: Array) -> Any:
        """For an array that is contiguous and fills its storage."""
        owner = array._storage.owner
        if isinstance(owner, np.ndarray):
            return from_host(owner.view(array.dtype).reshape(array.shape))
        return _viewed(owner, array, self.place)


_place = functools.cache(Place)


@functools.lru_cache(maxsize=64)
def options_for(current: options.Options, backend: str, stream: int) -> options.Options:
    return current._replace(backend=backend, stream=stream, capture=None)


def device_of(tensors: Sequence[Any]) -> Any:
    for tensor in tensors:
        if tensor is not None and not tensor.is_cpu:
            return tensor.device
    return _CPU


def place_of(tensors: Sequence[Any]) -> Place:
    return _place(backends.backend(), device_of(tensors))
