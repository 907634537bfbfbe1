"""An emulated GPU: its memory, and the launch of a kernel."""

import random
import re
from collections.abc import Sequence
from weakref import WeakKeyDictionary

import numpy as np

from numbakern.base.errors import DeviceError
from numbakern.base.hardware import Hardware
from numbakern.base.launch import Binary, Geometry, TensorLayout
from numbakern.emulator import tensor_maps
from numbakern.emulator.decoder import decode
from numbakern.emulator.faults import KernelFault, Violation
from numbakern.emulator.global_memory import CAPACITY, GlobalMemory
from numbakern.emulator.kernel_info import KernelInfo
from numbakern.emulator.launch import Launch
from numbakern.emulator.launch_limits import check_launch
from numbakern.emulator.parser import Declaration
from numbakern.emulator.ptx_types import Array, literal
from numbakern.emulator.scheduler import run_grid

_POINTER = re.compile(r"(?:generic\()?([A-Za-z_$][\w$]*)\)?(?:\+(\d+))?")


class Machine:
    """A machine runs kernels one at a time. The same `seed` and launches give the same order of warps."""

    def __init__(self, hardware: Hardware, seed: int = 0) -> None:
        self.hardware = hardware
        self._order = random.Random(seed)
        self._memory = GlobalMemory()
        self._variables: WeakKeyDictionary[Binary, dict[str, int]] = WeakKeyDictionary()
        self._clock = 0

    def allocate(self, nbytes: int) -> int:
        """The address of `nbytes` new bytes, each 0xFF."""
        return self._memory.allocate(int(nbytes))

    @property
    def free_bytes(self) -> int:
        return CAPACITY - self._memory.used

    def free(self, address: int) -> None:
        self._memory.free(int(address))

    def memory(self, address: int, nbytes: int) -> Array:
        """A writable view of bytes that lie in one allocation."""
        try:
            return self._memory.view(int(address), int(nbytes)) if nbytes else np.empty(0, np.uint8)
        except Violation as violation:
            raise DeviceError(str(violation)) from None

    def encode_tensor_map(self, address: int, layout: TensorLayout) -> bytes:
        """The 128 bytes that describe a tensor to this machine's bulk copies."""
        if self.hardware.capability < (9, 0):
            raise DeviceError(f"{self.hardware.architecture} has no tensor maps: they need sm_90 or later")
        return tensor_maps.encode(address, layout)

    def launch(self, binary: Binary, geometry: Geometry, parameters: Sequence[bytes]) -> None:
        """Run a kernel to its end, given the bytes of each parameter."""
        try:
            program = decode(binary.ptx, binary.name)
            kernel = program.kernel
            symbols = dict(self._module_variables(binary, kernel))
            launch = Launch(binary, kernel, geometry, self.hardware, self._memory, symbols, self._order, self._clock)
            check_launch(launch, parameters)
        except Violation as violation:
            raise KernelFault(f"cannot launch kernel {binary.name}: {violation}") from None
        addresses = [self._upload(np.frombuffer(value, np.uint8)) for value in parameters]
        symbols.update(zip((parameter.name for parameter in kernel.entry.parameters), addresses, strict=True))
        try:
            with np.errstate(all="ignore"):
                run_grid(launch, program)
        finally:
            self._clock = launch.clock
            for address in addresses:
                self.free(address)

    def _upload(self, data: Array) -> int:
        address = self.allocate(data.size)
        self.memory(address, data.size)[:] = data
        return address

    def _module_variables(self, binary: Binary, kernel: KernelInfo) -> dict[str, int]:
        """The addresses of the module's variables. As in a loaded module, their values last between launches."""
        if binary not in self._variables:
            addresses = {name: self.allocate(variable.nbytes) for name, variable in kernel.variables.items()}
            for name, variable in kernel.variables.items():
                data = _initial_bytes(variable, addresses).ljust(variable.nbytes, b"\0")
                self.memory(addresses[name], variable.nbytes)[:] = np.frombuffer(data, np.uint8)
            self._variables[binary] = addresses
        return self._variables[binary]


def _initial_bytes(variable: Declaration, addresses: dict[str, int]) -> bytes:
    def value(text: str) -> str:
        pointer = _POINTER.fullmatch(text)
        return str(addresses[pointer[1]] + int(pointer[2] or 0)) if pointer and pointer[1] in addresses else text

    return b"".join(literal(value(text), variable.kind).tobytes() for text in variable.initialiser)
