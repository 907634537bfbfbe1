"""The launches of a captured function, with the memory that they use. It is the same on every back end."""

import collections
import contextlib
import weakref
from collections.abc import Iterator, Sequence

from numbakern.runtime.device import Device, Launch, Storage, recordings


class Loan(Storage):
    """A recording's block, for as long as one array of the captured function uses it."""

    __slots__ = ("__weakref__", "block")

    def __init__(self, block: Storage) -> None:
        super().__init__(block.device, block.address, block.nbytes, block if block.owner is None else block.owner)
        self.block = block


def lasting(storage: Storage) -> Storage:
    """The storage that a replay uses in place of this one."""
    return storage.block if type(storage) is Loan else storage


class Recording:
    """Work that is sent to its `stream` is noted here and not run."""

    def __init__(self, device: Device) -> None:
        self.device, self.stream = device, id(self)  # no real stream has this address
        self.launches: list[tuple[Launch, Sequence[int]]] = []
        self.first_write: dict[Storage, int] = {}
        self.last_use: dict[Storage, int] = {}
        """With `first_write`, the number of an op for each storage. They keep it alive."""
        self.loans: dict[Storage, weakref.ref[Loan]] = {}
        """The latest loan of each of its own blocks. A replay needs the same addresses, so the blocks are kept."""
        self.in_place_of_views = weakref.WeakKeyDictionary[Storage, Storage]()
        """Each copy that NumPy would give as a view, with the storage that it came from."""
        self.unsaved: set[Storage] = set()
        """Those that have been written to, and not assigned back."""
        self._by_size: dict[int, list[Storage]] = collections.defaultdict(list)

    @contextlib.contextmanager
    def started(self) -> Iterator[None]:
        try:
            recordings[self.stream] = self
            yield
        finally:
            del recordings[self.stream]

    def allocate(self, device: Device, nbytes: int) -> Storage:
        """Replayed launches run in order, so a later one may reuse a block that an earlier one is done with."""
        self._require(device)
        block = next((block for block in self._by_size[nbytes] if self.loans[block]() is None), None)
        if block is None:
            self._by_size[nbytes].append(block := device.allocate(nbytes, 0))
        loan = Loan(block)
        self.loans[block] = weakref.ref(loan)
        return loan

    def lends(self) -> bool:
        """Whether an array that was made during the recording is still alive."""
        return any(loan() is not None for loan in self.loans.values())

    def note(
        self,
        device: Device,
        launches: Sequence[Launch],
        addresses: Sequence[int],
        reads: Sequence[Storage],
        writes: Sequence[Storage],
    ) -> None:
        self._require(device)
        if launches:
            for storage in writes:
                self.first_write.setdefault(lasting(storage), len(self.launches))
                if type(storage) is Loan and storage in self.in_place_of_views:
                    self.unsaved.add(storage)
            self.last_use.update(dict.fromkeys(map(lasting, (*reads, *writes)), len(self.launches)))
            self.launches += [(launch, addresses) for launch in launches]

    def replay(self, addresses: Sequence[int], stream: int) -> int:
        """A `Launch` that makes the launches one by one."""
        status = 0
        for launch, noted in self.launches:
            status |= launch(noted, stream) or 0
        return status

    def _require(self, device: Device) -> None:
        if device is not self.device:
            raise ValueError(f"an array inside nk.capture is on {device}; expected it on {self.device}")


def refused(what: str, remedy: str) -> ValueError:
    """The error for something that a captured function must not do."""
    return ValueError(f"{what} inside nk.capture, because a replay could not repeat it. {remedy}")


def refused_transfer(what: str) -> ValueError:
    return refused(what, "Pass it as an argument, or move it with nk.asarray or nk.asnumpy outside the function.")
