"""`Plan`: the bound launches of one call, and how they are run on the arrays of each repeat."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from numbakern.base.errors import DeviceError
from numbakern.base.fifo_cache import FifoCache
from numbakern.runtime import streams
from numbakern.runtime.array import Array, Signature, filling
from numbakern.runtime.device import Device, Launch, Storage

Scalars = Sequence[int]
_new = object.__new__


@dataclass(frozen=True, slots=True)
class Plan:
    """All that a repeated call needs. Its buffers are the operands, then the results, then the scratch."""

    device: Device
    stream: int
    """That of a call that names none."""
    template: Any
    results: list[tuple[Signature, int]]
    """Each with its size in bytes."""
    updated: Sequence[int] = ()
    """The operands that are changed in place."""
    scratch_bytes: int = 0
    launches: Sequence[Launch] = ()
    simple: bool = False
    """Whether its operands are aligned to 16 bytes, and all that it writes is its one result."""
    in_place: bool = False
    """Whether it is simple, and its result may be written over its first operand."""
    assigns: bool = False
    """Whether all that it writes is its first operand, and no values are checked on the host."""
    nbytes: int = 0
    """The size of all its buffers."""
    frugal: Callable[[], "Plan"] | None = None
    """Plans the same call without the scratch-hungry kernels."""

    def run(
        self, operands: Sequence[Any], targets: Sequence[Array | None], stream: int, scalars: Scalars
    ) -> list[Array]:
        """Launch it, into `targets` where they are given, and else into fresh arrays."""
        addresses, reads, writes = [], [], []
        arrays: list[Array] = []
        for operand in operands:
            if operand is None:
                addresses.append(0)
            else:
                addresses.append(operand._address & ~15)  # the low bits are in the plan
                reads.append(operand._storage)
        for signature, nbytes in self.results:
            array = targets[len(arrays)] if targets else None
            if array is None:
                array = filling(self.device.allocate(nbytes, stream), signature)
            arrays.append(array)
            addresses.append(array._address)
            writes.append(array._storage)
        if self.scratch_bytes:
            try:
                writes.append(self.device.allocate(self.scratch_bytes, stream))
            except DeviceError:
                if self.frugal is None or (smaller := self.frugal()).scratch_bytes >= self.scratch_bytes:
                    raise
                return smaller.run(operands, arrays, stream, scalars)
            addresses.append(writes[-1].address)
        for index in self.updated:
            writes.append(operands[index]._storage)
        if scalars:
            addresses += scalars[::-1]
        self.device.run(self.launches, addresses, stream, reads, writes)
        return arrays

    def run_simply(self, addresses: list[int], reads: Sequence[Storage], stream: Any, scalars: Scalars = ()) -> Array:
        """`run` for a simple plan and a fresh result, given the operands' addresses and the caller's `stream`."""
        handle = self.stream if stream is None else streams.handle_of(stream)
        signature, nbytes = self.results[0]
        storage = self.device.allocate(nbytes, handle)
        addresses.append(storage.address)
        if scalars:
            addresses += scalars[::-1]
        self.device.run(self.launches, addresses, handle, reads, (storage,))
        array = _new(Array)  # `filling`, with no call
        array._storage, array._address, array._writable = storage, storage.address, True
        array._shape, array._strides, array._dtype, _ = array._signature = signature
        return array


replays: FifoCache[tuple[Any, ...], Any] = FifoCache(2048)
"""The calls of `numbakern.torch`, which hold the launches of plans."""


class _Plans(FifoCache[tuple[Any, ...], Plan]):
    def clear(self) -> None:
        super().clear()
        replays.clear()


plans = _Plans(2048)
"""Under `(op, options, settings, *signatures, device)`, or `Op._key_on_host` on the `numpy` back end.

No key's options capture, so a captured call finds none.
"""
