"""Settings that hold for the current thread or task."""

import numbers
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from numbakern.base.hardware import EMULATED, Hardware

BACKENDS = ("cuda", "numpy", *(f"emulator:{target}" for target in EMULATED))


class Options(NamedTuple):
    """`backend`, `kernel` and `memory_limit` are public. The rest serve tuning, `explain`, `capture` and `vjp`."""

    backend: str | None = None
    kernel: str | None = None
    config: Hashable | None = None
    """Used in place of the forced kernel's own choice."""
    hardware: Hardware | None = None
    """The card that `explain` plans for, in place of the back end's."""
    explaining: bool = False
    capture: Any = None
    """The graph that calls are being recorded into."""
    stream: int = 0
    """That of the calls that name none."""
    pins: tuple[Any, ...] | None = None
    """The tuner's choices for exact problems. They take the place of the tuned tables, so `()` turns those off."""
    memory_limit: float | None = None
    frugal: bool = False
    """Whether a call is being planned again, because there was no room for its scratch memory."""


current: ContextVar[Options] = ContextVar("numbakern options", default=Options())  # noqa: B039 (it is immutable)


def check_backend(name: str, backend: object) -> None:
    if backend not in BACKENDS:
        raise ValueError(f"{name} is {backend!r}; expected one of {', '.join(BACKENDS)}")


@contextmanager
def override(**changes: Any) -> Iterator[None]:
    """Change any fields of the current `Options` for the length of a `with` block."""
    token = current.set(current.get()._replace(**changes))
    try:
        yield
    finally:
        current.reset(token)


def options(
    *, backend: str | None = None, kernel: str | None = None, memory_limit: float | None = None
) -> AbstractContextManager[None]:
    """Choose the back end, force a kernel by name, or limit memory, for the current thread or task.

    `backend` is `"cuda"`, `"numpy"` or an emulator such as `"emulator:sm_90"`. A back end that was asked for never
    falls back to another. `nk.explain` lists an op's kernels. `memory_limit` is the most device memory, in bytes,
    that a call on host arrays may use. A call that needs more is streamed in blocks, if its op can be.
    What is left out keeps its value from outside.

    >>> with nk.options(backend="numpy"):
    ...     nk.relu([-1.0, 2.0])
    array([0., 2.])
    """
    if backend is not None:
        check_backend("backend", backend)
    if not isinstance(kernel, str | None):
        raise TypeError(f"kernel is {kernel!r}; expected a kernel's name")
    if memory_limit is not None:
        if isinstance(memory_limit, bool) or not isinstance(memory_limit, numbers.Real):
            raise TypeError(f"memory_limit is {memory_limit!r}; expected a number of bytes")
        if not float(memory_limit) >= 1:
            raise ValueError(f"memory_limit is {memory_limit!r}; expected a positive number of bytes")
        memory_limit = float(memory_limit)
    given = {"backend": backend, "kernel": kernel, "memory_limit": memory_limit}
    return override(**{name: value for name, value in given.items() if value is not None})
