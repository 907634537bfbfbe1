"""Ordering work across streams, by what each piece reads and writes.

Storage that only the default stream has touched carries no record, and costs nothing. Once another stream is
involved, it keeps an event for its last write and for each stream's last read. A read waits for that write; a write,
or a release, waits for all of them. Readers on different streams never wait for each other.

What another library does with shared memory is unknown, so every use of it comes after the work that the library has
queued, and before the work that it queues later.
"""

from collections.abc import Sequence

from numbakern.runtime.cuda.context import Context, Event
from numbakern.runtime.device import Storage
from numbakern.runtime.streams import PER_THREAD

_READERS_BEFORE_PRUNING = 16

unreleased: set["Usage"] = set()
"""Held until their storage is released. In a cycle of garbage, their events would die and be reused before that."""


class Usage:
    def __init__(self, written: Event | None = None) -> None:
        self.written = written
        self.read: dict[int, Event] = {}
        self.unknown_streams = False
        """Whether another library was given the memory for a stream that we cannot follow."""
        unreleased.add(self)

    def events(self) -> list[Event]:
        return [*self.read.values(), *([self.written] if self.written else [])]


def _wait(stream: int, event: Event | None) -> None:
    if event is not None and (event.stream != stream or stream == PER_THREAD):
        event.precede(stream)


def before(context: Context, stream: int, reads: Sequence[Storage], writes: Sequence[Storage]) -> set[int]:
    """Make `stream` wait for the earlier work that these reads and writes conflict with.

    It returns the other streams on which other libraries work with that memory.
    """
    default = None
    foreign: set[int] = set()
    for storage in (*reads, *writes):
        if storage.usage is None and stream and storage.nbytes:
            default = default or Event(context, 0)
            storage.usage = Usage(default)
        if storage.usage is not None:
            _wait(stream, storage.usage.written)
        if storage.sharer is not None:
            foreign.update(storage.sharer.streams())
    for storage in writes:
        for event in storage.usage.events() if storage.usage else ():
            _wait(stream, event)
    foreign.discard(stream)
    for other in foreign:
        Event(context, other).precede(stream)
    return foreign


def after(
    context: Context, stream: int, reads: Sequence[Storage], writes: Sequence[Storage], foreign: set[int]
) -> None:
    """Note the work that `stream` was just given, and order the `foreign` streams after it."""
    done = None
    for other in foreign:
        done = done or Event(context, stream)
        done.precede(other)
    for storage in reads:
        if (usage := storage.usage) is not None:
            if len(usage.read) >= _READERS_BEFORE_PRUNING:
                usage.read = {other: event for other, event in list(usage.read.items()) if not event.reached()}
            if stream == PER_THREAD and stream in usage.read:  # another thread's stream has the same handle
                usage.read[-id(usage.read[stream])] = usage.read[stream]
            usage.read[stream] = done = done or Event(context, stream)
    for storage in writes:
        if (usage := storage.usage) is not None:
            usage.written = done = done or Event(context, stream)
            usage.read = {}
        if storage.sharer is not None:
            storage.sharer.wrote()
