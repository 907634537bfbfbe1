"""The timer's method, on a simulated stream."""

import gc
import itertools
import math
import subprocess
import sys

import pytest
from pytest import approx

import numbakern as nk
from numbakern.base.hardware import KNOWN
from numbakern.bench import DeadlockError, Measurement, cuda_timer, measure, measure_in_turn
from numbakern.compiler import cache
from tests.bench.simulated import FULL_CLOCK, LAUNCH_SECONDS


def test_import_is_lazy_and_starts_no_cuda():
    script = """
import sys, numbakern as nk
assert "numbakern.bench" not in sys.modules
assert callable(nk.bench.measure)
assert not {"numba", "cuda.bindings.driver", "matplotlib"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("mode", "seconds"),
    [("cold", 200e-6), ("batch", 100e-6), ("host", LAUNCH_SECONDS), ("wall", 100e-6 + LAUNCH_SECONDS)],
)
def test_each_mode_times_its_own_part(gpu_clock, mode, seconds):
    found = measure(lambda: gpu_clock.kernel(100e-6), mode=mode, samples=7)
    assert found.samples == approx([seconds] * 7)
    assert (found.mode, found.stopped_by) == (mode, "count")


def test_summaries():
    found = Measurement((1.0, 2.0, 3.0, 4.0, 10.0), elements=6, bytes=30, flops=9, peak_bandwidth=40)
    assert (found.median, found.mean, found.min, found.max, found.quartiles) == (3, 4, 1, 10, (2, 3, 4))
    assert found.noise == approx(math.sqrt(12.5) / 4)
    assert (found.elements_per_second, found.bytes_per_second, found.flops_per_second) == (2, 10, 3)
    assert found.bandwidth_share == 0.25
    assert (Measurement((1.0,)).noise, Measurement((1.0,)).bandwidth_share) == (math.inf, None)


def test_work_and_stream_are_passed_on(gpu_clock):
    found = measure(lambda: gpu_clock.kernel(0.5e-3), bytes=5e8, flops=1e9, stream=77, samples=3)
    assert (found.bandwidth_share, found.flops_per_second, found.cpu_time) == approx((0.5, 1e12, 1e-3))
    assert gpu_clock.streams == [77]


def test_a_callable_that_waits_is_a_deadlock_unless_it_says_so(gpu_clock):
    def waits():
        gpu_clock.kernel(100e-6)
        gpu_clock.synchronize()

    with pytest.raises(DeadlockError, match=r"0\.5 s.*sync=True"):
        measure(waits, deadlock_timeout=0.5)
    assert measure(waits, sync=True, samples=3).median == approx(200e-6 + LAUNCH_SECONDS)


def test_a_callable_that_waits_once_is_timed_again(gpu_clock):
    calls = itertools.count()

    def waits_once():
        gpu_clock.kernel(100e-6)
        if next(calls) == 3:
            gpu_clock.synchronize()

    assert measure(waits_once, samples=5).samples == approx([200e-6] * 5)


def test_an_error_in_the_callable_releases_the_stream(gpu_clock):
    def fails_when_held():
        if gpu_clock.held:
            raise KeyError("inside")

    with pytest.raises(KeyError, match="inside"):
        measure(fails_when_held)
    assert not gpu_clock.held and not gpu_clock.deadlocked and gc.isenabled()


def test_noise_rule_waits_for_both_minimums(gpu_clock):
    def steady():
        gpu_clock.kernel(0.5e-3)

    assert len(measure(steady, min_samples=12, min_time=0).samples) == 12
    found = measure(steady, min_samples=12, min_time=0.0305)
    assert (len(found.samples), found.stopped_by) == (31, "noise")


def test_noise_rule_stops_when_a_high_noise_has_settled(gpu_clock):
    times = itertools.cycle([90e-6, 110e-6])
    found = measure(lambda: gpu_clock.kernel(next(times)), min_time=0)
    assert found.stopped_by == "noise" and found.noise > 0.09 and 64 < len(found.samples) < 200


def test_entropy_rule_takes_longer_for_a_wider_spread(gpu_clock, rng):
    def samples_for(spread):
        found = measure(lambda: gpu_clock.kernel(rng.uniform(1, 1 + spread) * 1e-4), stopping="entropy")
        assert found.stopped_by == "entropy"
        return len(found.samples)

    assert samples_for(0) == 10
    assert samples_for(0.5) > 200


def test_timeout_ends_a_drifting_callable(gpu_clock):
    times = (1e-3 * 1.02**step for step in itertools.count())
    found = measure(lambda: gpu_clock.kernel(next(times)), timeout=0.1)
    assert found.stopped_by == "timeout" and 0.09 < sum(found.samples) < 0.11
    assert len(measure(lambda: gpu_clock.kernel(1.0), timeout=0.1).samples) == 5


def test_throttled_samples_are_dropped(gpu_clock):
    gpu_clock.clocks = itertools.cycle([FULL_CLOCK, FULL_CLOCK / 2])
    found = measure(lambda: gpu_clock.kernel(100e-6), samples=8)
    assert found.samples == approx([200e-6] * 8)
    assert (found.throttled, found.clock) == (8, FULL_CLOCK)


def test_a_card_that_stays_throttled_still_gives_times_and_says_so(gpu_clock):
    gpu_clock.clocks = itertools.repeat(FULL_CLOCK / 2)
    found = measure(lambda: gpu_clock.kernel(100e-6), timeout=0.1)
    assert found.median == approx(400e-6)
    assert (found.stopped_by, found.throttled) == ("timeout", len(found.samples))


def test_turns_keep_a_ratio_while_the_clock_drifts(gpu_clock):
    gpu_clock.clocks = (FULL_CLOCK * (1 - step / 500) for step in itertools.count())
    calls = {"quick": lambda: gpu_clock.kernel(100e-6), "slow": lambda: gpu_clock.kernel(300e-6)}
    found = measure_in_turn(calls, samples=50)
    assert found["quick"].max / found["quick"].min > 1.2
    assert found["slow"].median / found["quick"].median == approx(3, rel=0.003)


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"mode": "hot"}, ValueError, "mode is 'hot'; expected one of cold"),
        ({"stopping": "never"}, ValueError, "stopping is 'never'"),
        ({"samples": 0}, ValueError, "samples is 0"),
        ({"min_samples": 2.5}, ValueError, "min_samples is 2.5"),
        ({"timeout": math.nan}, ValueError, "timeout is nan"),
        ({"bytes": -1}, ValueError, "bytes is -1"),
        ({"throttle_threshold": 75}, ValueError, "throttle_threshold is 75"),
        ({"deadlock_timeout": 0}, ValueError, "deadlock_timeout is 0"),
        ({"rounds": 3}, TypeError, "a keyword is 'rounds'"),
        ({"stream": "default"}, TypeError, "stream is 'default'"),
    ],
)
def test_bad_settings_are_named_before_any_call(gpu_clock, keywords, error, message):
    with pytest.raises(error, match=message):
        measure(pytest.fail, **keywords)


def test_with_no_gpu_only_the_host_has_a_clock():
    with nk.options(backend="numpy"):
        assert measure(lambda: sum(range(1000)), mode="wall", samples=3).min > 0
        with pytest.raises(nk.DeviceError, match="need a GPU, and the back end is numpy"):
            measure(lambda: None)
        with pytest.raises(TypeError, match="fn is 3"):
            measure(3)


@pytest.mark.parametrize(
    "card", [pytest.param(card, marks=() if card.hopper else pytest.mark.exhaustive) for card in KNOWN]
)
def test_the_timers_kernels_compile(card):
    blocking, flush = cuda_timer.blocking_kernel(card), cache.load(cuda_timer.requests(card)[1])
    assert "%globaltimer" in blocking.ptx and "ld.volatile" in blocking.ptx and "launch_dependents" not in blocking.ptx
    assert "ld.global.v4" in flush.ptx
    assert not blocking.resources.stack_bytes and not flush.resources.stack_bytes
