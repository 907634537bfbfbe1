"""The arguments of a user's own kernel, which may write any array that it is given."""

import struct
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numbakern.base import dtypes, options
from numbakern.base.hardware import Hardware
from numbakern.base.launch import Pointer
from numbakern.base.recent import Recent
from numbakern.call.op import Planned, _device_of, deliver
from numbakern.call.program import Program, Step
from numbakern.compiler.kinds import ArrayKind, TupleKind
from numbakern.inline import scalars
from numbakern.runtime import backends, staging, streams
from numbakern.runtime import strides as arithmetic
from numbakern.runtime.array import Array
from numbakern.runtime.device import Device, Launch
from numbakern.runtime.importing import adopt

_WORD, _DOUBLE = struct.Struct("<q"), struct.Struct("<d")
_PASSED_AS_THEY_ARE = {dtypes.computed_as(dtype).type for dtype in dtypes.NUMBERS}
_launches: Recent[tuple[Any, ...], Launch] = Recent(1024)


class Arguments:
    """A tree of arrays and scalars, read into what a launch is planned from and what changes at each call.

    `layout` has a node for each argument: an array's signature and whether it is writable, a scalar's dtype, None,
    or a tuple's class followed by its nodes. `words` has each array's address and each scalar's bits, in order.
    """

    def __init__(self, values: Sequence[Any], names: Sequence[str]) -> None:
        self.words: list[int] = []
        self.resident: list[tuple[str, Array]] = []
        self.hosted: list[tuple[int, NDArray[Any]]] = []
        """The NumPy arrays, each after its place in `words`."""
        self.layout = tuple(map(self._read, names, values))

    def _read(self, name: str, value: Any) -> Any:
        kind = type(value)
        if kind is not Array:
            if kind is float:
                self.words += _WORD.unpack(_DOUBLE.pack(value))
                return dtypes.FLOAT64
            if kind is int and -(2**63) <= value < 2**63:
                self.words.append(value)
                return dtypes.INT64
            if value is None:
                return None
            if isinstance(value, tuple):
                names = [f"{name}.{field}" for field in getattr(value, "_fields", ())] or [name] * len(value)
                return (kind if hasattr(value, "_fields") else tuple, *map(self._read, names, value))
            if scalars.is_scalar(value) and kind is not np.ndarray:
                return self._read_scalar(name, value)
            value = as_array(name, value)
            if isinstance(value, np.ndarray):
                self.hosted.append((len(self.words), value))
                self.words.append(0)
                return staging.layout_on_device(value), value.flags.writeable
        self.resident.append((name, value))
        self.words.append(value._address)
        return value._signature, value._writable

    def _read_scalar(self, name: str, value: Any) -> Any:
        value = as_scalar(name, value)
        for part in (value.real, value.imag) if value.dtype.kind == "c" else (value,):
            self.words.append(int.from_bytes(part.tobytes(), "little", signed=True))
        return value.dtype

    def device(self) -> Device:
        """The device that holds the arrays, or the current one."""
        device = self.resident[0][1]._storage.device if self.resident else None
        for _, array in self.resident:
            if array._storage.device is not device:
                return _device_of(self.resident)
        return device if device is not None and device.backend == backends.backend() else _device_of(self.resident)

    def launch(self, device: Device, key: Hashable, plan: Callable[[Hardware], Step], stream: Any) -> None:
        """Run the step that `plan` gives. It is called only if `key` and the layout are new."""
        chosen = options.current.get()
        hardware = chosen.hardware or device.hardware
        assert hardware is not None
        if chosen.explaining:
            program = Program(hardware, chosen, 0)
            program.steps.append(plan(hardware))
            raise Planned(program)
        whole_key = device, key, self.layout
        launch = _launches.get(whole_key) or _launches.remember(whole_key, plan(hardware).bind(device))
        handle = streams.for_call(stream)
        arrays = [array for _, array in self.resident]
        staged = self._upload(device, handle) if self.hosted else []
        arrays += [copy for _, copy in staged]
        reads = [array._storage for array in arrays if not array._writable]
        device.run((launch,), self.words, handle, reads, [array._storage for array in arrays if array._writable])
        if staged:
            _write_back([pair for pair in staged if pair[0].flags.writeable], handle)

    def _upload(self, device: Device, stream: int) -> list[tuple[NDArray[Any], Array]]:
        staged: dict[tuple[Any, ...], tuple[NDArray[Any], Array]] = {}
        for place, array in self.hosted:
            view = array.ctypes.data, array.shape, array.strides, array.dtype, array.flags.writeable
            if view not in staged:
                staged[view] = array, staging.upload(device, array, stream)
            self.words[place] = staged[view][1]._address
        return list(staged.values())


def as_scalar(name: str, value: Any) -> Any:
    """As the NumPy scalar that the kernel gets."""
    if type(value) in _PASSED_AS_THEY_ARE:
        return value
    array = np.asarray(value)
    if array.dtype == object:
        raise ValueError(f"{name} is {value!r}; expected a number that fits 64 bits")
    return array.astype(dtypes.computed_as(dtypes.as_dtype(name, array.dtype, dtypes.NUMBERS)))[()]


def as_array(name: str, value: Any) -> Array | NDArray[Any]:
    """An array that had to be made, as from a list, is read-only: a write to it would be lost."""
    array = adopt(name, value)
    return read_only(array) if isinstance(array, np.ndarray) and array is not value and array.flags.owndata else array


def read_only(array: Any) -> Any:
    if isinstance(array, Array):
        return Array(array._storage, array._address, array.shape, array.strides, array.dtype, writable=False)
    view = array.view()
    view.flags.writeable = False
    return view


def _write_back(staged: list[tuple[NDArray[Any], Array]], stream: int) -> None:
    """Arrays that overlap had a copy each, so only their changed elements return, lest one undo another's."""
    changes = []
    for array, copy in staged:
        if any(other is not array and np.may_share_memory(array, other) for other, _ in staged):
            after, bits = np.empty(array.shape, array.dtype), f"V{array.itemsize}"
            deliver(copy, after, stream)
            changes.append((array, after, after.view(bits) != array.view(bits)))
        else:
            deliver(copy, array, stream)
    for array, after, changed in changes:
        np.copyto(array, after, where=changed)


def require_aligned(name: str, signature: tuple[Any, ...]) -> None:
    shape, strides, dtype, start = signature
    steps = (stride for extent, stride in zip(shape, strides, strict=True) if extent > 1)
    if not dtype.isnative or any(step % dtype.alignment for step in (start, *steps)):
        raise ValueError(f"{name} is not aligned, or not in native byte order; expected `{name}.copy()`")


def describe(name: str, node: Any, slots: Iterator[int]) -> tuple[Any, list[Any]]:
    """The kind of a node of a layout, and the parameters that Numba flattens it into. `slots` counts the words."""
    if node is None:
        return None, [None]
    if isinstance(node, np.dtype):
        return node, [Pointer(next(slots), 0) for _ in range(2 if node.kind == "c" else 1)]
    if isinstance(node[0], type):
        names = [f"{name}.{field}" for field in getattr(node[0], "_fields", ())] or [name] * (len(node) - 1)
        items = [describe(each, item, slots) for each, item in zip(names, node[1:], strict=True)]
        return TupleKind(node[0], tuple(kind for kind, _ in items)), [value for _, flat in items for value in flat]
    signature, writable = node
    shape, strides, dtype, _ = signature
    require_aligned(name, signature)
    dtypes.require_dtype(name, dtype, dtypes.NUMBERS)
    kind = ArrayKind(dtype, len(shape), arithmetic.is_dense(shape, strides, dtype.itemsize), writable)
    return kind, [None, None, int(np.prod(shape)), dtype.itemsize, Pointer(next(slots), 0), *shape, *strides]
