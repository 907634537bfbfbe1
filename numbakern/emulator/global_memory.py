"""Global memory: separate allocations with exact bounds, and nothing mapped between them."""

from bisect import bisect_right
from typing import NamedTuple

import numpy as np

from numbakern.base.errors import DeviceError
from numbakern.base.integers import round_up
from numbakern.emulator.faults import Violation
from numbakern.emulator.ptx_types import POISON, UNITS, Array

CAPACITY = 8 << 30
_FIRST_ADDRESS = 0x7_0000_0000
_ALIGNMENT = 256
# Wide enough that a wrong index seldom reaches a neighbour, and no rounder than an allocation is promised to be.
_GAP = (1 << 26) + _ALIGNMENT


class Allocation(NamedTuple):
    address: int
    nbytes: int
    data: Array
    """The allocation's bytes, padded so that they can be viewed in units of any access."""


class GlobalMemory:
    """Addresses are never used twice, so a stale one always faults."""

    def __init__(self) -> None:
        self._starts: list[int] = []
        self._allocations: dict[int, Allocation] = {}
        self._next = _FIRST_ADDRESS
        self.used = 0

    def allocate(self, nbytes: int) -> int:
        if nbytes < 0:
            raise ValueError(f"nbytes must not be negative, but is {nbytes}")
        try:
            if self.used + nbytes > CAPACITY:
                raise MemoryError
            data = np.full(round_up(nbytes, max(UNITS)), POISON, np.uint8)
        except MemoryError:
            raise DeviceError(
                f"out of memory: {nbytes} bytes were asked for, and the emulated GPU has {CAPACITY} with "
                f"{self.used} in use. Free some arrays or use a smaller problem."
            ) from None
        address = self._next
        self._next += round_up(nbytes, _ALIGNMENT) + _GAP
        self._allocations[address] = Allocation(address, nbytes, data)
        self._starts.append(address)
        self.used += nbytes
        return address

    def free(self, address: int) -> None:
        # The garbage collector may call this in the middle of `find`, so `_starts` is replaced rather than changed.
        if address not in self._allocations:
            raise DeviceError(f"cannot free {address:#x}: no live allocation starts there")
        self.used -= self._allocations.pop(address).nbytes
        if len(self._starts) > 2 * len(self._allocations):
            self._starts = sorted(self._allocations)

    def find(self, address: int, nbytes: int) -> Allocation:
        """The allocation that holds all these bytes."""
        starts = self._starts
        index = bisect_right(starts, address) - 1
        allocation = self._allocations.get(starts[index]) if index >= 0 else None
        if allocation and address + nbytes <= allocation.address + allocation.nbytes:
            return allocation
        problem = f"out-of-bounds access to {nbytes} bytes of global memory at {address:#x}"
        nearby = [
            near
            for near in list(self._allocations.values())
            if -_GAP // 2 < address - near.address < near.nbytes + _GAP // 2
        ]
        if not nearby:
            raise Violation(f"{problem}, which was freed or never allocated")
        raise Violation(f"{problem}: offset {address - nearby[0].address} of an allocation of {nearby[0].nbytes} bytes")

    def view(self, address: int, nbytes: int) -> Array:
        allocation = self.find(address, nbytes)
        start = address - allocation.address
        return allocation.data[start : start + nbytes]
