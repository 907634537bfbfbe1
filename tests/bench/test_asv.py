"""The asv suite's own logic, as asv's runner calls it. `make asv` runs the suite itself."""

import math
import types

import pytest
from asv.benchmarks import Benchmarks
from asv_runner.benchmarks.track import TrackBenchmark

import numbakern
from benchmarks import gpu, kernels, series
from numbakern.base.kernel_ref import KernelRef
from numbakern.bench import catalogue, session
from numbakern.bench.measurement import Measurement
from numbakern.bench.results import Result
from numbakern.compiler.cache import Request


@pytest.fixture
def ran(monkeypatch):
    """The cases that a made-up GPU has run. It takes 2 s for 10^12 FLOP, skips 1 token and fails on 32."""
    names = []

    def run(case):
        names.append(case.name)
        status = {1: "skipped", 32: "failed"}.get(case.values.get("tokens"), "ok")
        measurement = Measurement((2.0,), "cold", flops=1e12) if status == "ok" else None
        return Result(case.benchmark.name, case.values, status, "why", measurement=measurement, peak_bytes=7)

    monkeypatch.setattr(session, "ChildProcess", lambda *_: types.SimpleNamespace(run=run, close=lambda: None))
    monkeypatch.setattr(session, "present_card", lambda: None)
    return names


def suite(name):
    return gpu._suite(next(each for each in catalogue.built_in() if each.name == name))()


def select(monkeypatch, *words):
    patterns = series.patterns_among(words)
    monkeypatch.setattr(series, "_patterns", lambda: patterns)


@pytest.mark.parametrize("pattern", [r"nn_rms_norm\.", r"gpu.*time\('float16', '1024x", r"forward.*True\)$"])
def test_only_what_asv_selects_is_measured(ran, monkeypatch, pattern):
    described = [
        vars(TrackBenchmark(f"gpu.{type(each).__name__}.track_time", each.track_time, [each]))
        for each in (gpu._suite(benchmark)() for benchmark in catalogue.built_in())
    ]
    chosen = Benchmarks(types.SimpleNamespace(benchmark_dir=""), described, pattern).benchmark_selection
    cases = [
        each.cases()[i] for each, indices in zip(catalogue.built_in(), chosen.values(), strict=True) for i in indices
    ]
    select(monkeypatch, "asv", "run", "--quick", "-b", "nothing", f"--bench={pattern}")
    assert list(gpu.setup_cache()) == ran == [case.name for case in cases] != []


def test_a_case_is_measured_once_for_all_its_figures(ran, monkeypatch):
    select(monkeypatch, "asv", "run")
    measured = gpu.setup_cache()
    assert [getattr(suite("experts.moe_prefill"), name)(measured, 4096) for name in gpu._FIGURES] == [2, 2, 7]
    assert math.isnan(suite("experts.moe_decode").track_time(measured, 1))
    with pytest.raises(RuntimeError, match="why"):
        suite("experts.moe_batch").track_time(measured, 32)
    assert ran == [case.name for case in catalogue.select(catalogue.built_in())]


def test_a_case_that_was_not_measured_ahead_is_measured_by_its_tracker(ran):
    assert suite("experts.moe_prefill").track_time({}, 4096) == 2
    assert ran == ["experts.moe_prefill[tokens=4096]"]


def test_a_kernel_that_does_not_compile_fails_its_own_series(monkeypatch):
    absent = Request(KernelRef("absent", lambda: numbakern.bench.kernels.absent), None, "sm_80")
    monkeypatch.setitem(kernels._requests, "absent", absent)
    measured = {"absent": kernels._compile("absent"), "unused": None}
    assert math.isnan(kernels.Kernels().track_registers(measured, "unused"))
    with pytest.raises(RuntimeError, match="AttributeError"):
        kernels.Kernels().track_registers(measured, "absent")
