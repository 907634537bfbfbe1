"""What our time is set against: other libraries, the card's copy engine, or a computed limit."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from numbakern.call.creation import empty
from numbakern.runtime import backends
from numbakern.runtime.array import Array
from numbakern.runtime.strides import span

_COPY_BYTES = 1 << 30
_COPY_SHARE = 16
"""The two buffers take at most an eighth of the card's memory."""


class Peer(NamedTuple):
    name: str
    make: Callable[..., Callable[[], Any]] | None = None
    """A function that takes the modules in `needs`, and returns what to time."""
    needs: tuple[str, ...] = ()
    seconds: float | None = None
    """The computed time of a limit. With neither this nor `make`, the peer is the copy."""
    counts: bool = True
    sync: bool = False
    tolerance: float | None = None


class _Bytes:
    """An array's memory for PyTorch to adopt. DLPack would mark it as shared, which slows our own calls on it."""

    def __init__(self, array: Array) -> None:
        self._array = array
        nbytes = span(array.shape, array.strides, array.itemsize)[1]
        self.__cuda_array_interface__ = {
            "shape": (nbytes,),
            "typestr": "|u1",
            "data": (array._address, False),
            "version": 2,
        }


def to_torch(value: Any) -> Any:
    """An `Array` as a tensor on the same memory, for use on the default stream. Anything else is left as it is."""
    if not isinstance(value, Array):
        return value
    if value._storage.device.backend != "cuda":
        raise ValueError("value is an array with no GPU under it; expected one of the cuda back end")
    import torch

    flat = torch.as_tensor(_Bytes(value), device=f"cuda:{value.device}").view(getattr(torch, value.dtype.name))
    return flat.as_strided(value.shape, [stride // value.itemsize for stride in value.strides])


def large_copy() -> tuple[Callable[[], None], int]:
    """The driver's copy from device to device, and the bytes that it reads and writes."""
    from cuda.bindings import driver as cu

    from numbakern.runtime.cuda.driver import checked

    device: Any = backends.device()
    with device.context.current():
        nbytes = min(_COPY_BYTES, 1 << int(math.log2(checked(cu.cuDeviceTotalMem(device.index)) / _COPY_SHARE)))
    source, target = empty(nbytes, "u1"), empty(nbytes, "u1")

    def copy() -> None:
        with device.context.current():
            checked(cu.cuMemcpyDtoDAsync(target._address, source._address, nbytes, cu.CU_STREAM_LEGACY))

    return copy, 2 * nbytes
