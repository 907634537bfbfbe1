"""Pinned host memory. Pinning costs far more than a copy, so blocks are pooled."""

import collections
import contextlib
import mmap
import threading

import numpy as np
from cuda.bindings import driver as cu

from numbakern.base.integers import round_up
from numbakern.runtime.cuda.context import Context, Event
from numbakern.runtime.cuda.releases import Deferred
from numbakern.runtime.device import Bytes

CAPACITY = 1 << 30
"""The most pinned memory that one GPU's results may hold. Beyond it they are ordinary arrays."""


class Block(Deferred):
    """Ordinary pages that the driver has locked. Unlike `cuMemHostAlloc`'s, a forked child can still read them."""

    def __init__(self, context: Context, nbytes: int) -> None:
        pages = mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY)
        if nbytes >= 2 << 20:
            with contextlib.suppress(OSError):  # a kernel without huge pages refuses
                pages.madvise(mmap.MADV_HUGEPAGE)
        self.memory: Bytes = np.frombuffer(pages, np.uint8)
        self.address: int = self.memory.ctypes.data
        self.busy: Event | None = None
        self._context = context
        # If the system refuses to lock more pages, copies from the block are slower, but still right.
        self._locked = not cu.cuMemHostRegister(self.address, nbytes, cu.CU_MEMHOSTREGISTER_PORTABLE)[0]

    def release(self) -> None:
        if getattr(self, "_locked", False):
            with self._context.current():
                if self.busy is not None:
                    self.busy.wait()
                cu.cuMemHostUnregister(self.address)


class Ring:
    """Blocks of one size for staging, made as they are needed, and reused once the GPU has finished with them."""

    def __init__(self, context: Context, nbytes: int, count: int) -> None:
        self.nbytes, self._context = nbytes, context
        self._count, self._idle = count, collections.deque[Block]()

    def take(self) -> Block:
        try:
            block = self._idle.popleft()
        except IndexError:
            return Block(self._context, self.nbytes)
        if block.busy is not None and not block.busy.reached():
            if len(self._idle) + 1 < self._count:
                self._idle.appendleft(block)
                return Block(self._context, self.nbytes)
            block.busy.wait()
        return block

    def give(self, block: Block, busy: Event | None) -> None:
        block.busy = busy
        self._idle.append(block)

    def clear(self) -> None:
        self._idle.clear()


class Results:
    """Blocks that become the memory of NumPy results, and come back when those die."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._lock = threading.RLock()
        self.idle: list[Block] = []
        self.held = 0

    def take(self, nbytes: int) -> Bytes | None:
        size = round_up(nbytes, 1 << (nbytes.bit_length() - 3))  # four sizes to an octave
        with self._lock:
            block = next((block for block in self.idle if block.memory.size == size), None)
            if block is not None:
                self.idle.remove(block)
            else:
                if self.held - sum(block.memory.size for block in self.idle) + size > CAPACITY:
                    return None
                while self.held + size > CAPACITY:
                    self.held -= self.idle.pop(0).memory.size
                block = Block(self._context, size)
                self.held += size
        return np.asarray(_Loan(self.idle, block, nbytes))

    def clear(self) -> None:
        with self._lock:
            while self.idle:
                self.held -= self.idle.pop().memory.size


class _Loan(Deferred):
    """The base of a result, and so of every view of it."""

    def __init__(self, idle: list[Block], block: Block, nbytes: int) -> None:
        self._idle, self._block = idle, block
        self.__array_interface__ = {"version": 3, "shape": (nbytes,), "typestr": "|u1", "data": (block.address, False)}

    def release(self) -> None:
        if hasattr(self, "_block"):
            self._idle.append(self._block)
