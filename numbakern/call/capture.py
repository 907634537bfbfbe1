"""`capture`: a sequence of ops as one CUDA graph.

The function runs once, on every back end, while its launches are recorded. Each array argument has a buffer in the
recording, which a replay fills first, and copies back if the function writes to it.
"""

import copy
import gc
from collections.abc import Callable
from typing import Any

import numpy as np

from numbakern.base import options, trees
from numbakern.base.dtypes import as_dtype
from numbakern.base.locks import new_lock
from numbakern.call import foreign_ops
from numbakern.call.bindings import Bindings
from numbakern.call.creation import EACH_ARRAY, asnumpy
from numbakern.call.op import ASSIGN, CAST, deliver
from numbakern.call.results import check_writable
from numbakern.runtime import backends, streams
from numbakern.runtime.array import Array, allocate, bounds, mark_scalar, overlap
from numbakern.runtime.device import Storage
from numbakern.runtime.importing import adopt
from numbakern.runtime.recording import Recording, lasting, refused, refused_transfer

_FROZEN = (type(None), bool, int, float, complex, str, np.generic, np.dtype, type)
_IN_PLACE = "Return the array, or write into one that exists, as in `state[...] = new`."


class Captured:
    """A recorded function. Call it with arrays of the same shapes and dtypes, and the same scalars."""

    def __init__(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        self._arguments = trees.mapped(
            lambda name, x: x if isinstance(x, _FROZEN) else _Slot(name, x), arguments, "args"
        )
        slots = [leaf for _, leaf in trees.leaves(self._arguments) if isinstance(leaf, _Slot)]
        device = self._device = backends.device(next((slot.device for slot in slots if slot.device is not None), None))
        device.status.check(0)
        recording = Recording(device)
        self._results = self._record(function, recording)
        if recording.unsaved:
            remedy = "Write `x[i, ...] = value`, or change `x[i].copy()`."
            raise refused("What an index on the GPU picks cannot be written as a view", remedy)
        if recording.lends():
            gc.collect()
            if recording.lends():
                raise refused("An array cannot be kept for later", _IN_PLACE)
        for slot in slots:
            slot.settle(recording, slots)
        self._graph = device.graph(recording.replay)
        self._reads = [storage for storage in recording.last_use if storage not in recording.first_write]
        self._writes = list(recording.first_write)
        self._lock = new_lock()

    def _record(self, function: Callable[..., Any], recording: Recording) -> Any:
        """The function's results, on the recording's own storage."""

        def stand_in(_: str, leaf: Any) -> Any:
            if not isinstance(leaf, _Slot):
                return leaf
            array = allocate(recording.device, leaf.shape, leaf.dtype, recording.stream)
            leaf.buffer = _lasting(array)
            return mark_scalar(array) if leaf.scalar else array

        with recording.started():
            inputs = trees.mapped(stand_in, self._arguments, "args")
            bindings = Bindings(function, inputs)
            for name in bindings.numpy_scalars():
                raise refused_transfer(f"The NumPy array `{name}` cannot be read")
            try:
                with foreign_ops.refusing(recording.device), options.override(capture=recording):
                    results = _map_arrays(_lasting, function(*inputs))
            finally:
                rebound = bindings.undo()  # the new arrays hold nothing, since their ops have not run
        if rebound:
            raise refused(f"{rebound[0]} cannot be bound to another array", _IN_PLACE)
        return results

    def __call__(self, *arguments: Any, stream: Any = None) -> Any:
        """Replay. Results are NumPy arrays if every array argument is, and else fresh `Array`s."""
        given = self._matched(arguments)
        on_host = bool(given) and not any(isinstance(array, Array) for array in given.values())
        for slot, array in given.items():
            slot.check_unshared(array, given)
        handle = streams.for_call(stream)
        with self._lock:
            for slot, array in given.items():
                ASSIGN(slot.buffer, array, stream=stream)
            self._device.run([self._graph], (), handle, self._reads, self._writes)
            for slot, array in given.items():
                if slot.written:
                    deliver(slot.buffer, array, handle)
            fresh = asnumpy if on_host else _private
            return _map_arrays(lambda array: fresh(array, stream=stream), self._results)

    def _matched(self, arguments: tuple[Any, ...]) -> dict["_Slot", Any]:
        expected, found = trees.leaves(self._arguments), trees.leaves(arguments)
        if [name for name, _ in found] != [name for name, _ in expected]:
            raise TypeError(
                f"the arguments are {[name for name, _ in found]}; expected {[name for name, _ in expected]}"
            )
        given = {}
        for (name, want), (_, value) in zip(expected, found, strict=True):
            if isinstance(want, _Slot):
                array = given[want] = adopt(name, value)
                if array.shape != want.shape:
                    raise ValueError(f"{name} has shape {array.shape}; expected {want.shape}, as when it was captured")
                if as_dtype(name, array.dtype) != want.dtype:
                    raise TypeError(f"{name} has dtype {array.dtype}; expected {want.dtype}, as when it was captured")
                if want.written:
                    check_writable(name, value, array)
            elif not isinstance(value, _FROZEN) or (value != want and repr(value) != repr(want)):
                raise ValueError(f"{name} is {value!r}; expected {want!r}, since a scalar is frozen. Make it an array")
        return given


class _Slot:
    """An array argument."""

    buffer: Array

    def __init__(self, name: str, value: Any) -> None:
        array = adopt(name, value)
        self.name, self.shape, self.dtype = name, array.shape, as_dtype(name, array.dtype)
        self.device = array.device if isinstance(array, Array) else None
        self.scalar = isinstance(array, Array) and array._is_scalar

    def settle(self, recording: Recording, slots: list["_Slot"]) -> None:
        """Find what the argument must not share memory with, since the function works on a copy of it."""
        first_write, last_use, own = recording.first_write, recording.last_use, self.buffer._storage

        def conflicts(other: Storage) -> bool:
            if own in first_write and other in first_write:
                return True
            pairs = (own, other), (other, own)
            return any(one in first_write and first_write[one] < last_use.get(two, -1) for one, two in pairs)

        self.written = own in first_write
        self._slots = [slot for slot in slots if slot is not self and conflicts(slot.buffer._storage)]
        outside = (storage for storage in last_use if storage not in recording.loans and conflicts(storage))
        self._spans = [(storage.address, storage.address + storage.nbytes) for storage in outside]

    def check_unshared(self, array: Any, given: dict["_Slot", Any]) -> None:
        shared = [slot.name for slot in self._slots if _share_memory(array, given[slot])]
        if self._spans and isinstance(array, Array):
            low, high = bounds(array)
            shared += ["an array that fn closes over" for start, end in self._spans if max(low, start) < min(high, end)]
        if shared:
            raise ValueError(f"{self.name} shares memory with {shared[0]}, and fn writes to it; expected a copy")


def _share_memory(first: Any, second: Any) -> bool:
    if isinstance(first, Array):
        return isinstance(second, Array) and overlap(first, second)
    return not isinstance(second, Array) and np.shares_memory(first, second)


def capture(fn: Callable[..., Any], /, *args: Any) -> Captured:
    """Record `fn(*args)` as a CUDA graph, without running it, and return a function that replays it in one launch.

    A replay copies its array arguments in, copies back those that `fn` writes to, and returns fresh results. Arrays
    that `fn` closes over are used in place, and Python scalars are frozen. Arguments and results may be nested in
    tuples, lists and dictionaries. What a replay could not repeat is a `ValueError`. All back ends work alike.

    >>> replay = nk.capture(lambda x: (x * x).sum(), nk.zeros(2))
    >>> print(replay(nk.asarray([3.0, 4.0])))
    25.0
    """
    if not callable(fn):
        raise TypeError(f"fn is {fn!r}; expected a function")
    return Captured(fn, args)


def _private(array: Array, stream: Any) -> Array:
    return CAST.apply_to_one(array, (("dtype", array.dtype),), None, stream)


def _lasting(array: Array) -> Array:
    return Array(lasting(array._storage), array._address, array.shape, array.strides, array.dtype, array._writable)


def _map_arrays(function: Callable[[Array], Any], results: Any) -> Any:
    """A copy of the results with `function` of each `Array`, also inside a `QuantizedArray` or a user's object."""

    def mapped(_: str, leaf: Any) -> Any:
        return function(leaf) if isinstance(leaf, Array) else copy.deepcopy(leaf, {EACH_ARRAY: function})

    return trees.mapped(mapped, results, "result")
