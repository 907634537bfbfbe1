"""Filling the disk cache in parallel processes, before any time on the GPU is spent."""

import contextlib
import itertools
import multiprocessing
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor

from numbakern.base.hardware import Hardware
from numbakern.bench.definition import Case
from numbakern.bench.dry_run import dry_run
from numbakern.compiler import cache
from numbakern.compiler.cache import Request


def default_jobs() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def requests_for(cases: Sequence[Case], hardware: Hardware) -> Iterator[Request]:
    """The cases' kernels. Those of the checks come last: they are slow to find, and the others compile meanwhile."""
    for checks in (False, True):
        for case in cases:
            with contextlib.suppress(Exception):  # the case reports it when it runs
                yield from dry_run(case, hardware, checks=checks).requests()


def compile_ahead(requests: Iterable[Request], hardware: Hardware, jobs: int, say: Callable[[str], None]) -> None:
    """Compile what the cache lacks, the timer's kernels too. What fails here fails again, with its error, when used."""
    from numbakern.bench import cuda_timer

    with compiling(itertools.chain(cuda_timer.requests(hardware), requests), jobs) as futures:
        if futures:
            say(f"Compiling {len(futures)} kernels in {min(jobs, len(futures))} processes")
        failures = sum(future.exception() is not None for future in futures)
    if failures:
        say(f"{failures} of them could not be compiled ahead")


@contextlib.contextmanager
def compiling(requests: Iterable[Request], jobs: int) -> Iterator[list[Future[None]]]:
    """A future for each kernel that the cache lacks. Those that have not begun by the end of the block are dropped."""
    futures: dict[Request, Future[None]] = {}
    pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"))  # it starts processes as it needs them
    try:
        with contextlib.suppress(BrokenExecutor):
            for request in requests:
                if request not in futures and not cache.has(request):
                    futures[request] = pool.submit(_compile, request)
        yield list(futures.values())
    finally:
        pool.shutdown(cancel_futures=True)


def _compile(request: Request) -> None:
    cache.load(request)
