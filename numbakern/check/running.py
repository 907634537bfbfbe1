"""Running checks: a dry run finds their kernels, all cores compile those, and a child process runs them."""

import contextlib
import functools
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import as_completed
from typing import NamedTuple

from tqdm import tqdm

from numbakern.base import options
from numbakern.base.hardware import Hardware
from numbakern.bench import checks, precompile
from numbakern.bench.dry_run import dry_run_device, requests_of
from numbakern.bench.runner import describe
from numbakern.bench.worker import Worker, WorkerLost
from numbakern.check.definition import Check
from numbakern.compiler.cache import Request
from numbakern.runtime import backends


class Outcome(NamedTuple):
    check: Check
    verdict: str
    """`passed`, `wrong`, `error` or `not run`."""
    errors: tuple[float, float] | None = None
    """The relative RMS error, and the worst element's."""
    reason: str = ""
    kernels: tuple[str, ...] = ()


def plan(check: Check, hardware: Hardware) -> list[Request]:
    """The kernels that a check launches on a card, which need not be present."""
    device = dry_run_device(hardware)
    device.programs = []
    with options.override(backend=device.backend):
        check.compute()
    return requests_of(device.programs)


def run(chosen: Sequence[Check], hardware: Hardware, jobs: int, timeout: float) -> Generator[Outcome, None, None]:
    """Each check's outcome, whatever the ones before it did. Progress goes to the standard error."""
    planned: dict[str, list[Request]] = {check.name: [] for check in chosen}

    def requests() -> Iterator[Request]:
        for check in chosen:
            with contextlib.suppress(Exception):  # the check reports it when it runs
                planned[check.name] = plan(check, hardware)
            yield from planned[check.name]

    progress = functools.partial(tqdm, leave=False, disable=None)
    with contextlib.closing(Worker(_set_up, timeout)) as worker:
        with precompile.compiling(requests(), jobs) as futures:
            list(progress(as_completed(futures), "Compiling", len(futures), unit="kernel"))
        for check in (bar := progress(chosen, "Checking", unit="check")):
            bar.set_postfix_str(check.name)
            try:
                outcome = worker.run(check)
            except WorkerLost as reason:
                outcome = Outcome(check, "error", reason=str(reason))
            yield outcome._replace(kernels=tuple(dict.fromkeys(each.builder.id for each in planned[check.name])))


def _set_up() -> Callable[[Check], Outcome]:
    return evaluate


def evaluate(check: Check) -> Outcome:
    """Run a check in this process."""
    try:
        results = check.compute()
        backends.synchronize()
        errors = checks.errors(results, check.reference())
    except Exception as error:
        return Outcome(check, "error", reason=describe(error))
    return Outcome(check, "passed" if checks.within(*errors, check.bound) else "wrong", errors)
