"""The emulator behind the runtime's device interface."""

import os
import struct
import threading
from collections.abc import Sequence

import numpy as np

from numbakern.base.hardware import EMULATED
from numbakern.base.launch import Argument, Binary, Geometry, Pointer
from numbakern.emulator.machine import Machine
from numbakern.runtime.device import Bytes, Device, Launch, Storage


class EmulatedDevice(Device):
    """It runs each launch to its end at once, so streams mean nothing to it."""

    def __init__(self, backend: str) -> None:
        self.backend, self.hardware = backend, EMULATED[backend.partition(":")[2]]
        self.machine = Machine(self.hardware, int(os.environ.get("NUMBAKERN_EMULATOR_SEED", "0")))
        self._lock = threading.RLock()
        self._dead: list[int] = []

    def allocate(self, nbytes: int, stream: int) -> Storage:
        with self._lock:
            self._bury()
            return Storage(self, self.machine.allocate(nbytes) if nbytes else 0, nbytes)

    def free(self, storage: Storage) -> None:
        if storage.nbytes:  # the collector may call this in the middle of a launch
            self._dead.append(storage.address)

    def _bury(self) -> None:
        while self._dead:
            self.machine.free(self._dead.pop())

    def on_host(self, storage: Storage) -> Bytes:
        with self._lock:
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
            with self._lock:
                self._bury()
                packed = [pack(*pair, addresses) for pair in zip(arguments, binary.parameters, strict=True)]
                self.machine.launch(binary, geometry, packed)

        return launch
