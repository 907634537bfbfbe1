"""Sampling callables in turn until the stopping criterion is met."""

import dataclasses
import statistics
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

from numbakern.base.garbage import collector_paused
from numbakern.bench.measurement import MODES, Measurement
from numbakern.bench.sampling import Launcher, Sample, Sampler
from numbakern.bench.stopping import MOST_SAMPLES, Settings, StoppingCriterion, check_amount
from numbakern.bench.stream_timer import CpuTimer, StreamTimer
from numbakern.runtime import backends, streams

_FEWEST_SAMPLES = 5
"""Even the timeout waits for so many, unless fewer were asked for."""
_RECOVERY_SECONDS = 0.01


substitute: ContextVar[Callable[[int], StreamTimer] | None] = ContextVar("numbakern timer", default=None)
"""Tests set this to a function that makes a simulated timer for a stream."""


def has_gpu() -> bool:
    return substitute.get() is not None or backends.backend() == "cuda"


def timer_for(stream: int) -> StreamTimer:
    if make := substitute.get():
        return make(stream)
    if not has_gpu():
        return CpuTimer()
    from numbakern.bench.cuda_timer import CudaEventTimer

    return CudaEventTimer(stream)


def measure(
    fn: Callable[[], Any],
    *,
    mode: str = "cold",
    bytes: float | None = None,
    flops: float | None = None,
    elements: float | None = None,
    stream: Any = None,
    sync: bool = False,
    **settings: Any,
) -> Measurement:
    """Time `fn()`, which queues work on the default stream, or on `stream`.

    `mode` is `"cold"` (one call after a flush of L2), `"batch"` (calls back to back), `"host"` (the time to queue a
    call) or `"wall"` (a call and the wait for it, by the host's clock). Pass `sync=True` if `fn` waits for the GPU.
    `bytes`, `flops` and `elements` are the work of one call. `settings` are `stopping` (`"noise"`, `"entropy"` or
    `"count"`), `min_samples`, `min_time`, `max_noise`, `max_angle`, `samples`, `timeout`, `throttle_threshold` and
    `deadlock_timeout`. Giving `samples` alone selects `"count"`.

    >>> x = nk.ones(1000)
    >>> len(nk.bench.measure(lambda: x + x, mode="wall", samples=5).samples)
    5
    """
    work: dict[str, Any] = {"bytes": bytes, "flops": flops, "elements": elements}
    return measure_in_turn({"fn": fn}, mode=mode, stream=stream, sync=sync, **work, **settings)["fn"]


def measure_in_turn(
    fns: Mapping[str, Callable[[], Any]],
    *,
    mode: str = "cold",
    bytes: float | None = None,
    flops: float | None = None,
    elements: float | None = None,
    stream: Any = None,
    sync: bool = False,
    **settings: Any,
) -> dict[str, Measurement]:
    """`measure` for several named callables. They take turns, so all meet the same clocks and their ratios hold.

    >>> x = nk.ones(1000)
    >>> times = nk.bench.measure_in_turn({"add": lambda: x + x, "scale": lambda: 2 * x}, mode="wall", samples=5)
    >>> list(times), times["add"].median > 0
    (['add', 'scale'], True)
    """
    if not isinstance(fns, Mapping) or not fns:
        raise TypeError(f"fns is {fns!r}; expected a dictionary from names to callables, with at least one")
    for name, fn in fns.items():
        if not callable(fn):
            raise TypeError(f"{name} is {fn!r}; expected a callable that takes no arguments")
    check_mode(mode)
    work = checked_work(bytes=bytes, flops=flops, elements=elements)
    rule = Settings().changed(**settings)
    stream_timer = timer_for(0 if stream is None else streams.handle_of(stream))
    found = time_in_turn(stream_timer, [Launcher(fn, sync=sync) for fn in fns.values()], mode, rule)
    return {name: dataclasses.replace(each, **work) for name, each in zip(fns, found, strict=True)}


def check_mode(mode: object) -> None:
    if mode not in MODES:
        raise ValueError(f"mode is {mode!r}; expected one of {', '.join(MODES)}")


def checked_work(**work: float | None) -> dict[str, Any]:
    for name, amount in work.items():
        if amount is not None:
            check_amount(name, amount)
    return {name: float(amount) for name, amount in work.items() if amount is not None}


def time_in_turn(
    stream_timer: StreamTimer, launchers: Sequence[Launcher], mode: str, settings: Settings
) -> list[Measurement]:
    """A round is one sample of each callable. If one was throttled the whole round is dropped, to keep ratios fair."""
    samplers = [Sampler(stream_timer, launcher, mode, settings.deadlock_timeout) for launcher in launchers]
    criteria = [StoppingCriterion(settings) for _ in launchers]
    slowest_clock = settings.throttle_threshold * (stream_timer.full_clock or 0)
    fewest = min(_FEWEST_SAMPLES, settings.samples if settings.stopping == "count" else settings.min_samples)
    kept: list[list[Sample]] = []
    dropped: list[list[Sample]] = []
    for sampler in samplers:
        sampler.warm_up()

    if mode == "cold":
        _round(samplers, 0)  # it loads the timer's own kernels
    deadline = stream_timer.now() + settings.timeout * len(launchers)
    while True:
        count = len(kept) + len(dropped)
        if all(criterion.met() for criterion in criteria):
            stopped_by = settings.stopping
            break
        if count >= fewest and (stream_timer.now() >= deadline or len(kept) >= MOST_SAMPLES):
            stopped_by = "timeout"
            break
        samples = _round(samplers, count)
        if any(sample.clock is not None and sample.clock < slowest_clock for sample in samples):
            dropped.append(samples)
            stream_timer.sleep(_RECOVERY_SECONDS)
            continue
        kept.append(samples)
        for criterion, sample in zip(criteria, samples, strict=True):
            criterion.add(sample.seconds)

    rounds = kept if len(kept) >= fewest else kept + dropped
    return [_summarise(stream_timer, column, mode, stopped_by, len(dropped)) for column in zip(*rounds, strict=True)]


def _round(samplers: Sequence[Sampler], number: int) -> list[Sample]:
    """Every other round runs backwards, so that no callable always inherits the same one's heat."""
    direction = -1 if number % 2 else 1
    with collector_paused():  # a collection is a pause, and may free something that waits for the held stream
        return [sampler.sample() for sampler in samplers[::direction]][::direction]


def _summarise(
    stream_timer: StreamTimer, samples: Sequence[Sample], mode: str, stopped_by: str, throttled: int
) -> Measurement:
    clocks = [sample.clock for sample in samples if sample.clock is not None]
    return Measurement(
        tuple(sample.seconds for sample in samples),
        mode,
        cpu_time=statistics.median(sample.cpu_seconds for sample in samples),
        stopped_by=stopped_by,
        throttled=throttled,
        clock=statistics.median(clocks) if clocks else None,
        peak_bandwidth=stream_timer.peak_bandwidth,
    )
