"""A bounded cache whose hits cost one dictionary look-up."""

from typing import TypeVar

from numbakern.base.locks import new_lock

Key = TypeVar("Key")
Value = TypeVar("Value")


class FifoCache(dict[Key, Value]):
    """A dictionary that forgets its oldest entry when `remember` would take it past `capacity`."""

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self.capacity = capacity
        self._lock = new_lock()

    def remember(self, key: Key, value: Value) -> Value:
        with self._lock:
            while len(self) >= self.capacity:
                del self[next(iter(self))]
            self[key] = value
        return value
