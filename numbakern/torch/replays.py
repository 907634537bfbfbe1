"""An operator's call as a `Replay`: all that it allocates and launches, noted once for its layouts and settings.

An op, or a pass of its gradient rule, reads no values. So it runs once on a device that only takes notes, and each
call then costs a look-up, PyTorch's allocations and the launches. The addresses on that device lie far beyond 64 bits,
which tells them from the runtime scalars that travel with them, and names the buffer that they point into.
"""

import functools
import marshal
from collections.abc import Callable, Sequence
from contextvars import ContextVar, copy_context
from typing import Any, NamedTuple

import torch

from numbakern.base import options
from numbakern.call.plan import replays
from numbakern.runtime import backends
from numbakern.runtime.array import Array
from numbakern.runtime.device import Bytes, Launch, Storage
from numbakern.runtime.strides import span
from numbakern.torch import calls
from numbakern.torch.memory import TORCH_DTYPES, Lent, Place, dtype_of, from_host, options_for, place_of
from numbakern.torch.observers import is_plain
from numbakern.torch.results import Work

_BUFFER_BITS = 80
"""Buffer number `n` starts at `n << _BUFFER_BITS`. A scalar, or a null address, is an offset in buffer 0."""
_LONGEST_SETTINGS = 4096
"""Settings of more bytes than this hold a list of data, which is not worth keeping."""
_UNSEEN: Any = object()


class _Step(NamedTuple):
    """The launches of one plan."""

    makes: list[Callable[[], Any]]
    """They make the next buffers, before the launches."""
    launches: Sequence[Launch]
    pointers: list[tuple[int, int]]
    """Each address is a buffer's number and an offset."""
    writes: list[int]
    drops: list[int]
    """No later step uses these buffers."""


class _Notes:
    """What a call has done so far. Its tensors are the buffers from 1 on, and its allocations follow them."""

    def __init__(self, tensors: int) -> None:
        self.shapes: list[Any] = [None] * (1 + tensors)
        """Each allocation has a shape and a dtype here."""
        self.uploads: dict[int, Bytes] = {}
        self.runs: list[tuple[int, Sequence[Launch], Sequence[int], list[int]]] = []
        """Each has the number of buffers so far, its launches, their addresses, and the buffers that they write."""


_notes: ContextVar[_Notes] = ContextVar("numbakern.torch notes")


class _Tracer(Lent):
    """The device that takes notes. The `owner` of its storage is the number of the buffer."""

    def allocate(self, nbytes: int, stream: int) -> Storage:
        shapes = _notes.get().shapes
        shapes.append(((nbytes,), torch.uint8))
        return Storage(self, len(shapes) - 1 << _BUFFER_BITS, nbytes, len(shapes) - 1)

    def upload(self, storage: Storage, source: Bytes, stream: int) -> None:
        _notes.get().uploads[storage.owner] = source.copy()

    def run(self, launches: Sequence[Launch], addresses: Sequence[int], stream: int, reads: Any, writes: Any) -> None:
        if launches:
            notes = _notes.get()
            notes.runs.append((len(notes.shapes), launches, addresses, [storage.owner for storage in writes]))

    def stand_in(self, tensor: Any, buffer: int) -> Array:
        dtype, shape, address = dtype_of(tensor), tuple(tensor.shape), (buffer << _BUFFER_BITS) + tensor.data_ptr() % 16
        strides = tuple([step * dtype.itemsize for step in tensor.stride()])
        storage = Storage(self, address, span(shape, strides, dtype.itemsize)[1], buffer)
        return Array(storage, address, shape, strides, dtype)


@functools.cache
def _tracer_for(place: Place) -> _Tracer:
    tracer = _Tracer(backends.device(place.place.index), place.place)
    backends.install(tracer)
    return tracer


def _maker(place: Any, spec: tuple[Any, Any], upload: Bytes | None) -> Callable[[], Any]:
    shape, dtype = spec
    if upload is not None:
        return functools.partial(from_host(upload).view(-1).view(dtype).view(shape).to, place, copy=True)
    return functools.partial(torch.empty, *shape or [()], dtype=dtype, device=place)  # a tuple would be slower


class Replay:
    """The steps of a call. `starts` has the address of each buffer: 0, and then those of the `tensors`."""

    def __init__(self, place: Place, work: Work, tensors: Any, starts: list[int], settings: Any, updated: int) -> None:
        tracer, notes = _tracer_for(place), _Notes(len(tensors))
        # Tensors at one address share a buffer, since an op may notice that, as `matmul` does in `x.T @ x`.
        arrays = [x if x is None else tracer.stand_in(x, starts.index(starts[n])) for n, x in enumerate(tensors, 1)]
        context = copy_context()
        context.run(_notes.set, notes)
        context.run(options.current.set, options_for(options.current.get(), tracer.backend, 0))
        results = context.run(work, arrays, *settings)
        self._place, self._updated, self._results = place, updated, [x._storage.owner for x in results]
        for x in results:
            notes.shapes[x._storage.owner] = x.shape, TORCH_DTYPES[x.dtype]
        sizes = [(n, x._storage.nbytes) for n, x in enumerate(arrays, 1) if x is not None]
        self._apart = [(*written, *read) for written in sizes[:updated] for read in sizes[updated:]]
        """The steps hold only while these pairs of buffers, each with its size, do not overlap."""
        self._steps = self._steps_of(notes, starts)

    def _steps_of(self, notes: _Notes, starts: list[int]) -> list[_Step]:
        steps, made, last_use = [], len(starts), {}
        if not notes.runs or notes.runs[-1][0] < len(notes.shapes):
            notes.runs.append((len(notes.shapes), (), (), []))
        for count, launches, addresses, writes in notes.runs:
            makes = [_maker(self._place.place, notes.shapes[n], notes.uploads.get(n)) for n in range(made, count)]
            steps.append(step := _Step(makes, launches, [], writes, []))
            for address in addresses:
                n = address + (1 << _BUFFER_BITS - 1) >> _BUFFER_BITS
                step.pointers.append((n, address - (n << _BUFFER_BITS) - (starts[n] % 16 if n < len(starts) else 0)))
                last_use[n] = step
            made = count
        for n, step in last_use.items():
            if n >= len(starts) and n not in self._results and step is not steps[-1]:
                step.drops.append(n)
        return steps

    def run(self, tensors: Sequence[Any], starts: list[int]) -> list[Any] | None:
        for written, size, read, other_size in self._apart:
            if starts[written] < starts[read] + other_size and starts[read] < starts[written] + size:
                return None
        buffers: list[Any] = [None, *tensors]
        stream = self._place.begin(tensors, self._updated)
        for makes, launches, pointers, writes, drops in self._steps:
            for make in makes:
                buffers.append(make())
                starts.append(buffers[-1].data_ptr())
            self._place.launch(launches, [starts[n] + offset for n, offset in pointers], stream, buffers, writes)
            for n in drops:
                buffers[n] = None
        return [buffers[n] for n in self._results]


def replayed(work: Work, tensors: Sequence[Any], settings: tuple[Any, ...], updated: int = 0) -> list[Any] | None:
    """The results of `operators.run`, or None if nothing was done because this call needs more than a replay."""
    # Marshalled settings can be hashed, and they tell -0.0 from 0.0.
    key: list[Any] = [work, options.current.get(), backends.backend(), marshal.dumps(settings, 2)]
    starts = [0]
    for x in tensors:
        if x is None:
            key.append(None)
            starts.append(0)
        elif is_plain(x):
            starts.append(start := x.data_ptr())
            freed = not x.untyped_storage().nbytes()
            key += x.shape, x.stride(), x.dtype, x.get_device(), start % 16, starts.index(start), freed
        else:
            return None
    replay = replays.get(found := tuple(key), _UNSEEN)
    if replay is _UNSEEN:
        if len(found[3]) > _LONGEST_SETTINGS:
            return None
        place = place_of(tensors)
        given = [x for x in tensors if x is not None]
        fits = all(x.device == place.place and (x.untyped_storage().nbytes() or not x.numel()) for x in given)
        usable = fits and place.device.hardware is not None and calls.is_fixed(settings[0])
        replay = replays.remember(found, Replay(place, work, tensors, starts, settings, updated) if usable else None)
    return replay and replay.run(tensors, starts)
