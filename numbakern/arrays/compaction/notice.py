"""A count that a kernel writes straight into host memory, so that the host has it while later kernels still run."""

import collections
from typing import Any, NamedTuple, Self

from numbakern.runtime import streams
from numbakern.runtime.array import Array
from numbakern.runtime.device import Device

_UNSET, _NBYTES = -1, 8
_MOST_POLLS = 1 << 12
"""They take about 0.2 ms. A longer wait lets other threads have the GIL."""
_idle: dict[Device, list[Any]] = collections.defaultdict(list)


class Notice(NamedTuple):
    """One is used again only once its count has come, so a call that is interrupted cannot mislead a later one."""

    address: int
    """As kernels see it."""
    memory: Any

    @classmethod
    def take(cls, device: Device) -> Self:
        try:
            notice: Self = _idle[device].pop()
        except IndexError:
            address, memory = device.mapped_page(_NBYTES)
            notice = cls(address, memory.data.cast("q"))
        notice.memory[0] = _UNSET
        return notice

    def wait(self, result: Array) -> int:
        """The count, from the call that makes `result`. As any wait does, it raises the faults behind that."""
        memory, storage = self.memory, result._storage
        for _ in range(_MOST_POLLS):
            if memory[0] != _UNSET:
                break
        else:
            storage.device.fence(streams.for_call(None))()
        count: int = memory[0]
        _idle[storage.device].append(self)
        storage.device.status.check(storage.status)
        return count
