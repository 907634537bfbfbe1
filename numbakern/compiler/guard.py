"""Keeping Numba's state whole across threads, Ctrl-C and `fork`. This module does not import Numba.

Numba fills its registries as it is imported, and goes on filling them throughout the compiles that first need each
part. Nothing undoes half of that, so a compile that is cut short leaves every later one broken.
"""

import contextlib
import logging  # noqa: F401 (a fork then takes its lock after ours, and a compile that we wait for can still log)
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from types import FrameType

_PATIENCE = 15.0
"""The seconds for which a fork, or a user who repeats Ctrl-C, waits for a compile to end."""
_INTERRUPTS = [getattr(signal, name) for name in ("SIGINT", "SIGALRM") if hasattr(signal, name)]

_lock = threading.RLock()
_forking = threading.RLock()
_this_thread = threading.local()
_forked_in_a_compile = False


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Surround all that imports or runs Numba. Other threads' compiles, interrupts and forks wait for its end."""
    if _forked_in_a_compile:
        raise RuntimeError(
            "This process was forked while another thread was inside Numba, so it cannot compile. "
            'Start processes with multiprocessing\'s "spawn" or "forkserver" method.'
        )
    if getattr(_this_thread, "compiling", False):
        yield
        return
    try:
        with _lock, _uninterrupted(), _simulator_named():
            try:
                _this_thread.compiling = True
                yield
            finally:
                _this_thread.compiling = False
    finally:
        with _forking:  # a fork that waited for this compile goes first, while this thread holds no other lock
            pass


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    with contextlib.ExitStack() as held:
        if threading.current_thread() is threading.main_thread():  # no other thread runs a signal's handler
            for number in _INTERRUPTS:
                held.enter_context(_deferred(number))
        yield


@contextlib.contextmanager
def _simulator_named() -> Iterator[None]:
    try:
        yield
    except (ImportError, AttributeError) as error:
        if getattr(sys.modules.get("numba.core.config"), "ENABLE_CUDASIM", False):
            raise ImportError(
                "NUMBA_ENABLE_CUDASIM is set, and Numba's simulator takes the place of its CUDA compiler. Unset it. "
                "To run kernels with no GPU, set NUMBAKERN_BACKEND=emulator:sm_90."
            ) from error
        raise


@contextlib.contextmanager
def _deferred(number: int) -> Iterator[None]:
    """Run the signal's handler at the end. A repeat after `_PATIENCE` runs it at once, to escape an endless compile."""
    handler = signal.getsignal(number)
    if not callable(handler):
        yield
        return
    first_arrival: float | None = None

    def defer(number: int, frame: FrameType | None) -> None:
        nonlocal first_arrival
        if _forked_in_a_compile or (first_arrival is not None and time.monotonic() - first_arrival > _PATIENCE):
            first_arrival = None
            handler(number, frame)
        elif first_arrival is None:
            first_arrival = time.monotonic()

    try:
        signal.signal(number, defer)
        yield
    finally:
        signal.signal(number, handler)
        if first_arrival is not None:
            handler(number, sys._getframe())


def _before_fork() -> None:
    for lock in (_forking, _lock):
        lock.acquire(timeout=_PATIENCE)


def _after_fork() -> None:
    for lock in (_lock, _forking):
        with contextlib.suppress(RuntimeError):  # the wait for it timed out
            lock.release()


def _after_fork_in_child() -> None:
    """Only the forking thread lives on, so a lock or an import that another one had begun never ends."""
    global _forked_in_a_compile, _forking
    _after_fork()
    _forking = threading.RLock()
    numba_lock = getattr(sys.modules.get("numba.core.compiler_lock"), "global_compiler_lock", None)
    for lock in (_lock, numba_lock._lock) if numba_lock else (_lock,):
        if lock.acquire(blocking=False):
            lock.release()
        else:
            _forked_in_a_compile = True
    specs = (getattr(sys.modules.get(name), "__spec__", None) for name in ("numba", "numba.cuda"))
    _forked_in_a_compile |= any(getattr(spec, "_initializing", False) for spec in specs)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child)
