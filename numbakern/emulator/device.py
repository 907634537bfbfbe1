"""The emulator behind the runtime's device interface."""

import collections
import os
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from numbakern.base.hardware import EMULATED
from numbakern.base.launch import Argument, Binary, Geometry, Pointer
from numbakern.base.locks import new_lock
from numbakern.emulator.machine import Machine
from numbakern.runtime.device import Bytes, Device, Launch, Storage, joins, recordings

_lock = new_lock()
_dead: collections.deque[Any] = collections.deque()


class _Allocation(Storage):
    """An allocation is freed before the next allocation or launch, since the collector may find it during one."""

    __slots__ = ()
    __del__ = joins(_dead)


def _free_collected() -> None:
    while _dead:
        if hasattr(dead := _dead.pop(), "address"):
            dead.device.machine.free(dead.address)


class EmulatedDevice(Device):
    """This device runs each launch to its end at once, so streams mean nothing to it."""

    def __init__(self, backend: str) -> None:
        self.backend, self.hardware = backend, EMULATED[backend.partition(":")[2]]
        self.machine = Machine(self.hardware, int(os.environ.get("NUMBAKERN_EMULATOR_SEED", "0")))

    def allocate(self, nbytes: int, stream: int) -> Storage:
        if stream in recordings:
            return recordings[stream].allocate(self, nbytes)
        if not nbytes:
            return Storage(self, 0, 0)
        with _lock:
            _free_collected()
            return _Allocation(self, self.machine.allocate(nbytes), nbytes)

    def free_memory(self, wanted: int) -> float:
        with _lock:
            _free_collected()
            return self.machine.free_bytes

    def on_host(self, storage: Storage) -> Bytes:
        with _lock:
            return self.machine.memory(storage.address, storage.nbytes) if storage.nbytes else np.empty(0, np.uint8)

    def bind(self, binary: Binary, geometry: Geometry, arguments: Sequence[Argument]) -> Launch:
        def pack(argument: Argument, code: str, addresses: Sequence[int]) -> bytes:
            if not isinstance(argument, Pointer):
                return argument
            address = addresses[argument.slot] + argument.offset
            return (
                self.machine.encode_tensor_map(address, argument.layout)
                if argument.layout
                else struct.pack("q", address)[: struct.calcsize(code)]  # a scalar may travel as an address does
            )

        def launch(addresses: Sequence[int], stream: int) -> None:
            with _lock:
                _free_collected()
                packed = [pack(*pair, addresses) for pair in zip(arguments, binary.parameters, strict=True)]
                self.machine.launch(binary, geometry, packed)

        return launch
