"""The state of a launch, and of each wave of its blocks, with their shared memory."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from numbakern.base.hardware import Hardware
from numbakern.base.integers import round_up
from numbakern.base.launch import Binary, Dimensions, Geometry
from numbakern.emulator.faults import Violation
from numbakern.emulator.global_memory import GlobalMemory
from numbakern.emulator.kernel_info import KernelInfo, Trait
from numbakern.emulator.ptx_types import POISON, Array, poisoned

SHARED_START = 1024
"""The address of a block's first byte of shared memory. As on the hardware, what lies below is reserved."""
RANK_SHIFT = 24
"""A shared address holds the block's rank in its cluster from this bit up."""
CHUNK = 16
"""Swizzles, bulk copies and ldmatrix move memory in chunks of this many bytes."""

_State = TypeVar("_State")
_NOBODY = -1


def coordinates(index: Any, extent: Dimensions) -> tuple[Any, Any, Any]:
    """The x, y and z of a linear index, or of an array of them."""
    return index % extent[0], index // extent[0] % extent[1], index // (extent[0] * extent[1])


@dataclass(eq=False)
class Launch:
    """One run of a kernel."""

    binary: Binary
    kernel: KernelInfo
    geometry: Geometry
    hardware: Hardware
    memory: GlobalMemory
    symbols: dict[str, int]
    """The address of each parameter and module variable."""
    order: random.Random
    clock: int
    """The emulated time, in nanoseconds."""
    progress: int = 0
    """The number of events so far that could end another thread's wait."""
    _templates: dict[int, list[Array]] = field(default_factory=dict)

    @property
    def threads(self) -> int:
        return math.prod(self.geometry.block)

    @property
    def shared_bytes(self) -> int:
        if not self.geometry.shared_bytes:
            return self.kernel.static_shared_bytes
        return self.kernel.dynamic_shared_offset + self.geometry.shared_bytes

    def new_register_file(self, width: int) -> list[Array]:
        """A register file for `width` lanes, with the constants in place and poison elsewhere."""
        if width not in self._templates:
            poison = {dtype: poisoned(width, dtype) for dtype in set(self.kernel.dtypes)}
            registers = self._templates[width] = [poison[dtype] for dtype in self.kernel.dtypes]
            for slot, value in self.kernel.constants.items():
                registers[slot] = value.repeat(width)
        return list(self._templates[width])


class Stateful:
    """A holder of state for each group of instructions, which this module need not know."""

    def __init__(self) -> None:
        self._states: dict[Any, Any] = {}

    def state(self, kind: Callable[[Any], _State]) -> _State:
        """This object's instance of `kind`, made by `kind(self)` on first use."""
        if kind not in self._states:
            self._states[kind] = kind(self)
        return self._states[kind]


class Wave(Stateful):
    """Blocks that start together. Their shared memories lie end to end in one array."""

    def __init__(self, launch: Launch, blocks: list[int]) -> None:
        super().__init__()
        self.launch = launch
        self.blocks: Array = np.array(blocks)
        """The linear index in the grid of each block. In a cluster, a block's position here is its rank."""
        self.shared_bytes = launch.shared_bytes
        self.stride = round_up(self.shared_bytes, SHARED_START)
        self.shared = np.full(len(blocks) * self.stride, POISON, np.uint8)
        self.live = np.full(len(blocks), launch.threads)
        """The threads of each block that have not exited."""
        self.exits = 0
        self.on_block_exit: list[Callable[[int], None]] = []
        self.generic_writes = GenericProxyWrites(self) if Trait.ASYNC_PROXY_READS in launch.kernel.traits else None

    def retire(self, blocks: Array) -> None:
        """Note the exit of one thread for each entry of `blocks`."""
        leaving = np.bincount(blocks, minlength=len(self.live))
        self.live -= leaving
        self.exits += 1
        self.launch.progress += 1
        for callback in self.on_block_exit:
            for block in np.flatnonzero((self.live == 0) & (leaving > 0)).tolist():
                callback(block)


class GenericProxyWrites:
    """Ordinary writes to shared memory, which the async proxy (wgmma and TMA) may not see yet.

    Any thread's fence or barrier counts for its whole block, so this never objects to a correct kernel.
    """

    def __init__(self, wave: Wave) -> None:
        self._per_block = wave.stride // CHUNK
        self._unfenced = np.zeros(wave.shared.size // CHUNK, np.bool_)
        self._writer = np.full(wave.shared.size // CHUNK, _NOBODY, np.int8)

    def note(self, chunks: Array, warps: Array) -> None:
        self._unfenced[chunks] = True
        self._writer[chunks] = warps

    def forget(self, chunks: Array) -> None:
        self._unfenced[chunks] = False
        self._writer[chunks] = _NOBODY

    def fence(self, block: int) -> None:
        self._unfenced[block * self._per_block : (block + 1) * self._per_block] = False

    def synchronise(self, block: int) -> None:
        self._writer[block * self._per_block : (block + 1) * self._per_block] = _NOBODY

    def check(self, chunks: Array, warps: Array | int) -> None:
        """Raise unless the asynchronous proxy may read these chunks on behalf of `warps`."""
        if np.count_nonzero(self._unfenced.take(chunks)):
            raise Violation("the instruction reads shared memory that was written with no fence.proxy.async since")
        writers = self._writer.take(chunks)
        if np.count_nonzero((writers != _NOBODY) & (writers != warps)):
            raise Violation("the instruction reads shared memory that another warp wrote, with no barrier since")
