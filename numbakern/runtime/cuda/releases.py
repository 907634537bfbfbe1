"""Giving things back to the driver at a safe moment.

An object can die at any time: inside another library's graph capture, which most driver calls would invalidate, in a
forked child, or at exit. So its death only puts it in a queue, and a later call of ours releases it.
"""

import collections

from numbakern.runtime.device import joins, recordings

pending: collections.deque["Deferred"] = collections.deque()


class Deferred:
    """Its `release` runs at the first `collect` after its death, even if its `__init__` did not finish."""

    __slots__ = ()
    __del__ = joins(pending)

    def release(self) -> None:
        raise NotImplementedError


def collect() -> None:
    """Release what has died. It is put off during `nk.capture`, which may have a stream capturing."""
    while pending and not recordings:
        try:
            dead = pending.popleft()
        except IndexError:  # another thread took the last one
            return
        dead.release()
