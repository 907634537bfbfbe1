"""Status words: how a kernel tells the host of a bad argument, with no wait in the call.

Each thread that launches a checking kernel has a status word in host memory that the device can write. Only a kernel
that finds a fault touches it. The host raises the error at that thread's next wait or next checking call, or when any
thread reads an array that depends on the kernel, or at exit, whichever comes first.
The GPU stays usable.

A word is a page of 16-byte slots. Slot `i` holds the `value` and `limit` of message `i`, and slot 0 the address of the
slot that was written last, or 0. `tiles.status.report` is the kernel's half.
"""

import atexit
import itertools
import os
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from numbakern.base.launch import STATUS_BYTES, Fault

_SLOT_BYTES = 16
_faults: list[Fault] = []


def offset_of(fault: Fault) -> int:
    """Where a fault's slot lies in every word."""
    if fault not in _faults:
        _faults.append(fault)
    offset = (_faults.index(fault) + 1) * _SLOT_BYTES
    assert offset < STATUS_BYTES, "a fault's message must be fixed text"
    return offset


class Word(NamedTuple):
    address: int
    """As kernels see it. It is a multiple of `STATUS_BYTES`."""
    slots: Any
    """The memory, as int64."""
    bit: int
    """What stands for this word in `Storage.status`."""


class StatusWords:
    """The words of one device. `page()` maps new host memory, and `wait()` waits for all of the device's work."""

    def __init__(self, page: Callable[[int], tuple[int, NDArray[np.uint8]]], wait: Callable[[], None]) -> None:
        self._page, self._wait = page, wait
        self._bits = itertools.count()
        self.words: dict[int, Word] = {}
        """Under each thread's identifier. Those are reused, so threads that come and go share a few words."""

    def for_launch(self) -> Word:
        """This thread's word. An error that it already holds is raised, for users who never wait through us."""
        word = self.words.get(threading.get_ident())
        if word is None:
            if not self.words:
                atexit.register(self._at_exit, os.getpid())
            address, memory = self._page(2 * STATUS_BYTES)
            start = -address % STATUS_BYTES
            memory[:] = 0
            slots = memory[start : start + STATUS_BYTES].data.cast("q")
            word = self.words[threading.get_ident()] = Word(address + start, slots, 1 << next(self._bits))
        elif word.slots[0]:
            self._raise(word)
        return word

    def check(self, bits: int = -1) -> None:
        """Raise what this thread's word holds, or one that `bits` names: by default, any."""
        for thread, word in list(self.words.items()):
            if word.slots[0] and (word.bit & bits or thread == threading.get_ident()):
                self._raise(word)

    def _at_exit(self, process: int) -> None:
        if process == os.getpid():
            self._wait()
            self.check()

    def _raise(self, word: Word) -> None:
        self._wait()  # or else the kernel's other threads would report the same fault again
        address, word.slots[0] = word.slots[0], 0
        if address:
            slot = (address - word.address) // _SLOT_BYTES
            fault = _faults[slot - 1]
            error = fault.error(fault.message.format(value=word.slots[2 * slot], limit=word.slots[2 * slot + 1]))
            error.add_note("A kernel found this after its call had returned. That call's results are not valid.")
            raise error
