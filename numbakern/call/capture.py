"""`capture`: a sequence of ops as one CUDA graph."""

import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from numbakern.base import options
from numbakern.base.dtypes import as_dtype
from numbakern.call.creation import asarray, asnumpy
from numbakern.call.op import ASSIGN, CAST
from numbakern.runtime import backends, streams
from numbakern.runtime.array import Array, allocate
from numbakern.runtime.importing import adopt

_FROZEN = (type(None), bool, int, float, complex, str, np.generic, np.dtype, type)


class Captured:
    """A recorded function. Call it with arrays of the same shapes and dtypes, and the same scalars."""

    def __init__(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        self._function = function
        self._arguments = _map(lambda name, x: x if isinstance(x, _FROZEN) else _Slot(name, x), arguments, "args")
        self._graph: Any = None
        self._lock = threading.Lock()
        if backends.backend() == "cuda":
            self._record()

    def _record(self) -> None:
        slots = [leaf for _, leaf in _leaves(self._arguments) if isinstance(leaf, _Slot)]
        device: Any = backends.device(next((slot.device for slot in slots if slot.device is not None), None))
        self._inputs = {slot: allocate(device, slot.shape, slot.dtype, 0) for slot in slots}
        inputs = _map(lambda _, leaf: self._inputs[leaf] if isinstance(leaf, _Slot) else leaf, self._arguments, "args")
        with device.capturing() as graph, options.override(capture=graph):
            self._results = self._function(*inputs)
        # Every replay rewrites the results and the arena, so the results stand for all of it between streams.
        self._arrays = [leaf for _, leaf in _leaves(self._results) if isinstance(leaf, Array)]
        self._turn = device.allocate(1, 0)
        self._device, self._graph = device, graph

    def __call__(self, *arguments: Any, stream: Any = None) -> Any:
        """Replay. Results are NumPy arrays if every array argument is, and else fresh `Array`s."""
        given = self._matched(arguments)
        on_host = bool(given) and not any(isinstance(array, Array) for array in given.values())
        if self._graph is None or options.current.get().capture is not None:
            moved = _map(
                lambda _, x: _private(given[x], stream) if isinstance(x, _Slot) else x, self._arguments, "args"
            )
            return _hand_out(self._function(*moved), on_host, stream)
        with self._lock:
            for slot, array in given.items():
                ASSIGN(self._inputs[slot], array, stream=stream)
            graph, handle = self._graph, streams.for_call(stream)
            written = [array._storage for array in self._arrays if array._storage.owner is graph.arena]
            self._device.run([graph], (), handle, list(graph.reads), [*graph.writes, *written, self._turn])
            return _hand_out(self._results, on_host, stream)

    def _matched(self, arguments: tuple[Any, ...]) -> dict["_Slot", Any]:
        expected, found = _leaves(self._arguments), _leaves(arguments)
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
            elif not isinstance(value, _FROZEN) or (value != want and repr(value) != repr(want)):
                raise ValueError(f"{name} is {value!r}; expected {want!r}, since a scalar is frozen. Make it an array")
        return given


class _Slot:
    """An array argument."""

    def __init__(self, name: str, value: Any) -> None:
        array = adopt(name, value)
        self.shape, self.dtype = array.shape, as_dtype(name, array.dtype)
        self.device = array.device if isinstance(array, Array) else None


def capture(fn: Callable[..., Any], /, *args: Any) -> Captured:
    """Record `fn(*args)` as a CUDA graph, without running it, and return a function that replays it in one launch.

    A replay copies its array arguments in, and returns fresh results. Arrays that `fn` closes over are used in
    place, and Python scalars are frozen. Arguments and results may be nested in tuples, lists and dictionaries.
    On the other back ends a replay calls `fn`.
    """
    if not callable(fn):
        raise TypeError(f"fn is {fn!r}; expected a function")
    return Captured(fn, args)


def _private(array: Any, stream: Any) -> Array:
    return CAST(array, dtype=array.dtype, stream=stream) if isinstance(array, Array) else asarray(array, stream=stream)


def _hand_out(results: Any, on_host: bool, stream: Any) -> Any:
    def fresh(_: str, leaf: Any) -> Any:
        if not isinstance(leaf, Array):
            return leaf
        return asnumpy(leaf, stream=stream) if on_host else _private(leaf, stream)

    return _map(fresh, results, "result")


def _map(function: Callable[[str, Any], Any], tree: Any, name: str) -> Any:
    if isinstance(tree, dict):
        return {key: _map(function, value, f"{name}[{key!r}]") for key, value in tree.items()}
    if isinstance(tree, tuple | list):
        branches = [_map(function, value, f"{name}[{index}]") for index, value in enumerate(tree)]
        return tree._make(branches) if hasattr(tree, "_make") else type(tree)(branches)
    return function(name, tree)


def _leaves(tree: Any) -> list[tuple[str, Any]]:
    found: list[tuple[str, Any]] = []
    _map(lambda name, leaf: found.append((name, leaf)), tree, "args")
    return found
