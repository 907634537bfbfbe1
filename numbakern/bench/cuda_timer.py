"""Timing by CUDA events, behind NVBench's blocking kernel and L2 flush. No setting of the card changes."""

import functools
import struct
import threading
from typing import TYPE_CHECKING, Any

import numpy as np
from cuda.bindings import driver as cu

from numbakern.base.hardware import Hardware
from numbakern.base.integers import ceil_div
from numbakern.base.kernel_ref import KernelRef
from numbakern.base.launch import Binary, Geometry, Pointer
from numbakern.bench.stream_timer import Reading, StreamTimer
from numbakern.compiler import cache
from numbakern.compiler.assembler import assemble
from numbakern.runtime import backends
from numbakern.runtime.cuda.driver import checked
from numbakern.runtime.cuda.releases import Deferred
from numbakern.runtime.streams import LEGACY

if TYPE_CHECKING:
    import numbakern.bench.kernels

TIMESTAMP = np.dtype([("nanoseconds", "i8"), ("cycles", "i8"), ("multiprocessor", "i8"), ("expired", "i8")])

_MAILBOX = np.dtype([("released", "i8"), ("before", TIMESTAMP), ("after", TIMESTAMP)])
_FLUSH_THREADS = 512
_FLUSHED_L2_SIZES = 3
"""L2 does not evict strictly by age, so a buffer of its own size would leave some lines."""
_SHORTEST_CLOCK_SPAN = 10_000
"""The span is in nanoseconds. Before Hopper the GPU's timer moves in steps of a microsecond."""

_per_thread = threading.local()

_TIMER_HOLD_STREAM = KernelRef("timer_hold_stream", lambda: numbakern.bench.kernels.build_blocking_kernel)
_TIMER_FLUSH_L2 = KernelRef("timer_flush_l2", lambda: numbakern.bench.kernels.build_l2_flush)


def requests(hardware: Hardware) -> tuple[cache.Request, cache.Request]:
    """What to compile for the blocking kernel and for the L2 flush."""
    return (
        cache.Request(_TIMER_HOLD_STREAM, None, hardware.architecture),
        cache.Request(_TIMER_FLUSH_L2, _FLUSH_THREADS, hardware.architecture),
    )


@functools.cache
def blocking_kernel(hardware: Hardware) -> Binary:
    """Our kernels let the next one start early. This one must not, or ours would have a head start on their peers."""
    built = cache.load(requests(hardware)[0])
    ptx = built.ptx.replace("griddepcontrol.launch_dependents;", "")
    identity = f"{built.architecture} {ptx}"
    return cache.stored(identity, lambda: assemble(ptx, built.name, built.architecture, built.parameters))


class _TimerResources(Deferred):
    """The events and the page of host memory that one thread times one GPU with."""

    def __init__(self, device: Any) -> None:
        self._context = device.context
        with self._context.current():
            self.events = [checked(cu.cuEventCreate(0)) for _ in range(2)]
            self._host = int(checked(cu.cuMemHostAlloc(_MAILBOX.itemsize, cu.CU_MEMHOSTALLOC_DEVICEMAP)))
            self.address = int(checked(cu.cuMemHostGetDevicePointer(self._host, 0)))
        memory: Any = np.ctypeslib.as_ctypes_type(np.uint8) * _MAILBOX.itemsize
        self.mailbox = np.frombuffer(memory.from_address(self._host), _MAILBOX)

    def release(self) -> None:
        if hasattr(self, "mailbox"):
            with self._context.current():
                cu.cuMemFreeHost(self._host)
                for event in self.events:
                    cu.cuEventDestroy(event)


class CudaEventTimer(StreamTimer):
    def __init__(self, stream: int) -> None:
        device: Any = backends.device()
        self._device, self.stream = device, stream
        self.full_clock = device.hardware.clock
        self.peak_bandwidth = device.hardware.bandwidth
        kept = vars(_per_thread)
        if str(device) not in kept:
            kept[str(device)] = _TimerResources(device)
        self._resources: _TimerResources = kept[str(device)]
        self._mailbox = self._resources.mailbox
        self._blocking_kernels: dict[tuple[str, float], Any] = {}
        self._l2_flush: Any = None

    def synchronize(self) -> None:
        self._device.synchronize()

    def flush(self) -> None:
        device = self._device
        if self._l2_flush is None:
            blocks = ceil_div(_FLUSHED_L2_SIZES * device.hardware.l2_bytes, 16 * _FLUSH_THREADS)
            self._zeros = device.allocate(blocks * 16 * _FLUSH_THREADS, 0)
            with device.context.current():
                checked(cu.cuMemsetD8(self._zeros.address, 0, self._zeros.nbytes))
            device.synchronize()
            geometry = Geometry((blocks, 1, 1), (_FLUSH_THREADS, 1, 1))
            self._l2_flush = device.bind(cache.load(requests(device.hardware)[1]), geometry, [Pointer(0, 0)])
        device.run([self._l2_flush], [self._zeros.address], self.stream, (), ())

    def start(self, hold: float) -> None:
        self._bound_blocking_kernel("after", 0)  # loading a module waits for the GPU, which is about to be held
        self._mailbox["released"] = 0
        self._timestamp("before", hold)
        self._record(0)

    def stop(self) -> None:
        self._record(1)
        self._timestamp("after", 0)

    def release(self) -> None:
        self._mailbox["released"] = 1

    def read(self) -> Reading:
        with self._device.context.current():
            checked(cu.cuStreamSynchronize(self.stream or LEGACY))
            milliseconds = checked(cu.cuEventElapsedTime(*self._resources.events))
        _, (began, first, _, expired), (ended, last, _, _) = self._mailbox.item()
        readable = ended - began >= _SHORTEST_CLOCK_SPAN  # an old stamp, which no block replaced, lies before
        return Reading(milliseconds / 1e3, (last - first) / (ended - began) * 1e9 if readable else None, bool(expired))

    def _record(self, index: int) -> None:
        with self._device.context.current():
            checked(cu.cuEventRecord(self._resources.events[index], self.stream or LEGACY))

    def _timestamp(self, stamp: str, hold: float) -> None:
        self._device.run([self._bound_blocking_kernel(stamp, hold)], [self._resources.address], self.stream, (), ())

    def _bound_blocking_kernel(self, stamp: str, hold: float) -> Any:
        if (stamp, hold) not in self._blocking_kernels:
            hardware, fields = self._device.hardware, _MAILBOX.fields
            assert fields is not None and TIMESTAMP.fields is not None
            offsets = (
                fields["released"][1],
                fields[stamp][1],
                fields["before"][1] + TIMESTAMP.fields["multiprocessor"][1],
            )
            limit = struct.pack("=q", min(round(hold * 1e9), 2**62))
            geometry = Geometry((1 if stamp == "before" else hardware.multiprocessors, 1, 1), (1, 1, 1))
            arguments = [*(Pointer(0, offset) for offset in offsets), limit]
            self._blocking_kernels[stamp, hold] = self._device.bind(blocking_kernel(hardware), geometry, arguments)
        return self._blocking_kernels[stamp, hold]
