"""Running a call on host arrays block by block, as a pipeline of three streams: upload, compute and download.

The runtime orders the streams by the storage that each reads and writes. The host waits only for the block that is
`IN_FLIGHT` places back, which has usually ended by then. That bounds the device memory.
"""

import collections
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from numbakern.base import options
from numbakern.call.blocking import IN_FLIGHT, Call, Schedule
from numbakern.runtime import staging
from numbakern.runtime.array import Array, allocate, dense_layout
from numbakern.runtime.device import Device
from numbakern.runtime.host import as_bytes

Wait = Callable[[], Any]


def run(call: Call, schedule: Schedule, device: Device, stream: int) -> list[Any]:
    """The call's results, which are also in its targets."""
    if schedule.split.check:
        schedule.split.check(*call.operands)
    outputs: list[Any] = []
    pinned = []
    for index, ((shape, dtype), target) in enumerate(zip(call.specs, call.targets, strict=True)):
        memory = None
        if target is not None and not _overwrites_input(call, schedule, index):
            outputs.append(target)
        elif isinstance(target, np.ndarray):
            outputs.append(np.empty(shape, target.dtype))
        elif call.resident:
            outputs.append(allocate(device, shape, dtype if target is None else target.dtype.newbyteorder("="), stream))
        else:
            memory = device.pinned(dense_layout(shape, dtype)[1])
            outputs.append(np.empty(shape, dtype) if memory is None else memory.view(dtype).reshape(shape))
        pinned.append(memory is not None)
    with options.override(stream=stream, memory_limit=None):
        with device.copy_streams() as (uploads, downloads):
            try:
                _pipeline(call, schedule, device, outputs, pinned, (uploads, stream, downloads))
            finally:  # after an error or Ctrl-C too, or a late copy could land in the next result's memory
                device.fence(downloads)()
        split = schedule.split
        if split.finish and any(schedule.block_shape[loop] < split.lengths[loop] for loop in split.finished_loops):
            split.finish(*outputs)
        for output, target in zip(outputs, call.targets, strict=True):
            if target is not None and target is not output:
                target[...] = output
    return [output[()] if isinstance(output, np.ndarray) else output for output in outputs]


def _pipeline(
    call: Call,
    schedule: Schedule,
    device: Device,
    outputs: Sequence[Any],
    pinned: Sequence[bool],
    streams: tuple[int, int, int],
) -> None:
    uploads, compute, downloads = streams
    computing = collections.deque[Wait]()
    leaving = collections.deque[list[Wait]]()

    def send(index: int, y: Array | None, target: Any) -> Wait:
        """Start a result on its way, and return what finishes that."""
        if y is not None and isinstance(target, Array):
            target[...] = y.reshape(target.shape)
        elif y is not None and pinned[index] and target.flags.c_contiguous:
            device.start_download(y._storage, y._address, as_bytes(target), downloads)
            return functools.partial(_arrived, device.fence(downloads), y)
        elif y is not None:  # the host has to copy it out of pinned chunks, so that is put off until it is computed
            return functools.partial(staging.download, y, downloads, target)
        return lambda: None

    carry, arrays = None, []
    uploaded: dict[Any, Any] = {}
    for block in schedule.blocks():
        if len(computing) == IN_FLIGHT:
            computing.popleft()()
        parts = [schedule.part(index, x, block) for index, x in enumerate(call.operands)]
        arrays = [staging.upload(device, x, uploads, uploaded) if isinstance(x, np.ndarray) else x for x in parts]
        uploaded = {
            key: kept for key, kept in uploaded.items() if any(x is not None and x._storage is kept for x in arrays)
        }

        if len(leaving) == IN_FLIGHT:
            _finish(leaving.popleft())
        ready, carry = schedule.compute(call, block, carry, arrays)
        first = len(call.operands)
        leaving.append([send(i, y, schedule.part(first + i, outputs[i], block)) for i, y in enumerate(ready)])
        computing.append(device.fence(compute))
        del ready
    while leaving:
        _finish(leaving.popleft())


def _finish(waits: list[Wait]) -> None:
    for wait in waits:
        wait()


def _arrived(wait: Wait, y: Array) -> None:
    wait()
    y._storage.device.status.check(y._storage.status)


def _overwrites_input(call: Call, schedule: Schedule, index: int) -> bool:
    """Whether writing a target block by block could change what a later block reads, or another result."""
    target, place = call.targets[index], len(call.operands) + index
    if isinstance(target, Array):
        return call.shares_device_memory(index)
    for other, x in enumerate(call.arrays):
        if other != place and isinstance(x, np.ndarray) and (distance := _distance(x, target)) is not None:
            same = not distance and (x.shape, x.strides, x.itemsize) == (target.shape, target.strides, target.itemsize)
            # In place, each part has been uploaded, for the last time, before it is written.
            if not (same and other < len(call.operands) and schedule.cut_loops(other) == schedule.cut_loops(place)):
                return True
    return False


def _distance(first: NDArray[Any], second: NDArray[Any]) -> int | None:
    """The bytes between two arrays whose bounds overlap, in memory or in a file that both map. Else it is None."""
    (one, start), (two, end) = _file_of(first), _file_of(second)
    shift = end - start if one is not None and one == two else 0
    (low, high), (bottom, top) = byte_bounds(first), byte_bounds(second)
    return first.ctypes.data + shift - second.ctypes.data if max(low + shift, bottom) < min(high + shift, top) else None


def _file_of(array: Any) -> tuple[str | None, int]:
    """The file under a memmap's view, and the address at which its first byte would be."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    if isinstance(array, np.memmap) and array.filename is not None:
        return os.path.realpath(array.filename), array.ctypes.data - array.offset
    return None, 0
