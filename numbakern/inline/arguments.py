"""The arguments of a user's own kernel, which may write any array that it is given."""

import struct
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numbakern.base import dtypes, options
from numbakern.base.fifo_cache import FifoCache
from numbakern.base.launch import Pointer
from numbakern.call.op import Planned, device_of
from numbakern.call.program import Program
from numbakern.call.results import shows
from numbakern.call.staged import Staged
from numbakern.compiler.kinds import ArrayKind, ScalarKind, TupleKind
from numbakern.inline import scalars
from numbakern.runtime import backends, staging, streams
from numbakern.runtime import strides as arithmetic
from numbakern.runtime.array import Array
from numbakern.runtime.device import Device, Launch, Storage
from numbakern.runtime.importing import adopt, note_write

_INT64, _DOUBLE = struct.Struct("<q"), struct.Struct("<d")
_PASSED_AS_THEY_ARE = {dtypes.computed_as(dtype).type for dtype in dtypes.NUMBERS}
_PYTHON_FLOAT, _PYTHON_INT = "float64", "int64"
_launches: FifoCache[tuple[Any, ...], tuple[Launch, int]] = FifoCache(1024)


class UserArguments:
    """A tree of arrays and scalars, read into what a launch is planned from and what changes at each call.

    `layout` has a node for each argument: an array's signature and whether it is writable, a NumPy scalar's dtype, the
    name of a Python scalar's, None, or a tuple's class followed by its nodes. `slots` has each array's address and each
    scalar's bits, in order. NumPy arrays are packed for the device, unless they overlap or are used `in_place`.
    """

    _groups: Sequence[list[int]] = ()
    """The places of NumPy arrays that overlap. Each group gets one copy, in which they keep their strides."""

    def __init__(self, values: Sequence[Any], names: Sequence[str], in_place: bool = False) -> None:
        self.slots: list[int] = []
        self.resident: list[tuple[str, Array]] = []
        self.hosted: list[tuple[int, NDArray[Any]]] = []
        """The NumPy arrays that need a copy, each after its place in `slots`."""
        self._arrays: list[Any] = []
        """All of them, in order. One that was made from a list lives only here."""
        self._in_place = in_place
        self.layout = tuple(map(self._read, names, values))
        if len(self.hosted) > 1 and (groups := _overlapping(self.hosted)):
            self.slots, self.resident, self.hosted, self._arrays, self._groups = [], [], [], [], groups
            self.layout = tuple(map(self._read, names, values))

    def _read(self, name: str, value: Any) -> Any:
        kind = type(value)
        if kind is not Array:
            if kind is float:
                self.slots += _INT64.unpack(_DOUBLE.pack(value))
                return _PYTHON_FLOAT
            if kind is int and -(2**63) <= value < 2**63:
                self.slots.append(value)
                return _PYTHON_INT
            if value is None:
                return None
            if isinstance(value, tuple):
                names = [f"{name}.{field}" for field in getattr(value, "_fields", ())] or [name] * len(value)
                return (kind if hasattr(value, "_fields") else tuple, *map(self._read, names, value))
            if scalars.is_scalar(value) and kind is not np.ndarray:
                return self._read_scalar(name, value)
            value = as_array(name, value)
            if isinstance(value, np.ndarray):
                return self._read_hosted(value)
        self.resident.append((name, value))
        self._arrays.append(value)
        self.slots.append(value._address)
        return value._signature, value._writable

    def _read_hosted(self, array: NDArray[Any]) -> Any:
        place, own = len(self.slots), (array.shape, array.strides, array.dtype, 0)
        self._arrays.append(array)
        if self._in_place and _is_plain(array):
            self.slots.append(array.ctypes.data)
            return own, array.flags.writeable
        self.hosted.append((place, array))
        self.slots.append(0)
        shares = any(place in group for group in self._groups)
        return own if shares else staging.layout_on_device(array), array.flags.writeable

    def _read_scalar(self, name: str, value: Any) -> Any:
        scalar = as_scalar(name, value)
        for part in (scalar.real, scalar.imag) if scalar.dtype.kind == "c" else (scalar,):
            self.slots.append(int.from_bytes(part.tobytes(), "little", signed=True))
        return scalar.dtype if isinstance(value, np.generic) else scalar.dtype.name

    def device(self) -> Device:
        """The device that holds the arrays, or the current one."""
        device = self.resident[0][1]._storage.device if self.resident else None
        for _, array in self.resident:
            if array._storage.device is not device:
                return device_of(self.resident)
        return device if device is not None and device.backend == backends.backend() else device_of(self.resident)

    def launch(self, device: Device, key: Hashable, plan: Callable[[Any], Any], stream: Any) -> None:
        """Run the `KernelLaunch` that `plan(hardware)` gives. It is called only if `key` and the layout are new."""
        chosen = options.current.get()
        hardware = chosen.hardware or device.hardware
        if chosen.explaining:
            assert hardware is not None
            program = Program(hardware, chosen, 0)
            program.launches.append(plan(hardware))
            raise Planned(program)
        whole_key = device, key, self.layout
        if (found := _launches.get(whole_key)) is None:
            planned = plan(hardware)
            found = _launches.remember(whole_key, (planned.bind(device), planned.source.written))
        (launch, written), handle = found, streams.for_call(stream)
        staged = self._upload(device, handle) if self.hosted else ()
        reads: list[Storage] = []
        writes = [each.copy._storage for each in staged] if staged else []
        for array in self._arrays:
            if type(array) is Array:
                (writes if written & 1 and array._writable else reads).append(array._storage)
            elif written & 1 and array.flags.writeable:
                note_write(array)
            written >>= 1
        device.run((launch,), self.slots, handle, reads, writes)
        for each in staged:
            each.write_back(handle)

    def _upload(self, device: Device, stream: int) -> list[Staged]:
        arrays, staged = dict(self.hosted), []
        alone = [[place] for place in arrays if not any(place in group for group in self._groups)]
        for group in (*self._groups, *alone):
            staged.append(Staged(device, [arrays[place] for place in group], stream))
            for place, offset in zip(group, staged[-1].offsets, strict=True):
                self.slots[place] = staged[-1].copy._address + offset
        return staged


def _is_plain(array: NDArray[Any]) -> bool:
    return array.flags.aligned and array.dtype.isnative


def _overlapping(hosted: list[tuple[int, NDArray[Any]]]) -> list[list[int]]:
    """The places of arrays that share memory, in groups."""
    groups: list[dict[int, NDArray[Any]]] = []
    for place, array in hosted:
        joined = {place: array}
        for group in list(groups):
            if any(_share(array, other) for other in group.values()):
                groups[:] = [other for other in groups if other is not group]
                joined |= group
        groups.append(joined)
    return [sorted(group) for group in groups if len(group) > 1]


def _share(first: NDArray[Any], second: NDArray[Any]) -> bool:
    work: Any = 1000  # enough to tell interleaved views apart
    return np.may_share_memory(first, second, max_work=work) and _is_plain(first) and _is_plain(second)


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
    return read_only(array) if isinstance(array, np.ndarray) and not shows(value, array) else array


def read_only(array: Any) -> Any:
    if isinstance(array, Array):
        return Array(array._storage, array._address, array.shape, array.strides, array.dtype, writable=False)
    view = array.view()
    view.flags.writeable = False
    return view


def require_aligned(name: str, signature: tuple[Any, ...]) -> None:
    shape, strides, dtype, start = signature
    steps = (stride for extent, stride in zip(shape, strides, strict=True) if extent > 1)
    if not dtype.isnative or any(step % dtype.alignment for step in (start, *steps)):
        raise ValueError(f"{name} is not aligned, or not in native byte order; expected `{name}.copy()`")


def describe(name: str, node: Any, slots: Iterator[int]) -> tuple[Any, list[Any]]:
    """The kind of a node of a layout, and the parameters that it is flattened into. `slots` numbers them."""
    if node is None:
        return None, []
    if isinstance(node, np.dtype | str):
        scalar = ScalarKind(np.dtype(node), not isinstance(node, str))
        return scalar, [Pointer(next(slots), 0) for _ in range(2 if scalar.dtype.kind == "c" else 1)]
    if isinstance(node[0], type):
        names = [f"{name}.{field}" for field in getattr(node[0], "_fields", ())] or [name] * (len(node) - 1)
        items = [describe(each, item, slots) for each, item in zip(names, node[1:], strict=True)]
        return TupleKind(node[0], tuple(kind for kind, _ in items)), [value for _, flat in items for value in flat]
    signature, writable = node
    shape, strides, dtype, _ = signature
    require_aligned(name, signature)
    dtypes.require_dtype(name, dtype, dtypes.NUMBERS)
    kind = ArrayKind(dtype, len(shape), arithmetic.is_dense(shape, strides, dtype.itemsize), writable)
    return kind, [Pointer(next(slots), 0), *shape, *strides]
