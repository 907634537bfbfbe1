"""A child process that runs jobs on the GPU, and is replaced if one faults the card, crashes or hangs."""

import contextlib
import multiprocessing
import signal
from collections.abc import Callable
from typing import Any

from numbakern.base import options
from numbakern.bench import runner
from numbakern.runtime import backends

SetUp = Callable[[], Callable[[Any], Any]]


class WorkerLost(Exception):
    """A job gave no answer. The message says why."""


class Worker:
    """It starts at once. Each new process calls `set_up`, which must pickle, for the function that runs a job."""

    def __init__(self, set_up: SetUp, timeout: float) -> None:
        self._arguments, self._timeout = (set_up, backends.backend()), timeout
        self._process: Any = None
        self._start()

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, *self._arguments))
        self._process.start()
        theirs.close()

    def run(self, job: Any) -> Any:
        if self._process is None:
            self._start()
        try:
            self._pipe.send(job)
            if self._pipe.poll(self._timeout):
                answer, healthy = self._pipe.recv()
                if not healthy:
                    self.close()
                return answer
            reason = f"it did not end in {self._timeout:g} s"
        except (EOFError, OSError):
            self._process.join(self._timeout)
            reason = f"its process ended with status {self._process.exitcode}"
        self.close()
        raise WorkerLost(reason)

    def close(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._pipe.close()
            self._process = None


def _serve(pipe: Any, set_up: SetUp, backend: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends this process
    with options.override(backend=backend), contextlib.suppress(EOFError):
        run = set_up()
        while True:
            pipe.send((run(pipe.recv()), runner.recover()))
