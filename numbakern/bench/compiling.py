"""Filling the disk cache in parallel processes, before any time on the GPU is spent."""

import contextlib
import multiprocessing
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor, as_completed

from numbakern.base.hardware import Hardware
from numbakern.bench.definition import Case
from numbakern.bench.rehearsal import rehearse
from numbakern.compiler import cache
from numbakern.compiler.cache import Request


def default_jobs() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def requests_for(cases: Iterable[Case], hardware: Hardware) -> list[Request]:
    requests: list[Request] = []
    for case in cases:
        with contextlib.suppress(Exception):  # the case reports it when it runs
            requests += rehearse(case, hardware, checks=True).requests()
    return requests


def compile_ahead(requests: Iterable[Request], hardware: Hardware, jobs: int, say: Callable[[str], None]) -> None:
    """Compile what the cache lacks, the timer's kernels too. What fails here fails again, with its error, when used."""
    from numbakern.bench import cuda_rig

    missing = [
        request for request in dict.fromkeys((*requests, *cuda_rig.requests(hardware))) if not cache.has(request)
    ]
    if not missing:
        return
    jobs = min(jobs, len(missing))
    say(f"Compiling {len(missing)} kernels in {jobs} processes")
    pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"))
    try:
        futures = [pool.submit(_compile, request) for request in missing]
        failures = sum(future.exception() is not None for future in as_completed(futures))
    finally:
        pool.shutdown(cancel_futures=True)
    if failures:
        say(f"{failures} of them could not be compiled ahead")


def _compile(request: Request) -> None:
    cache.load(request)
