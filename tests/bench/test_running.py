"""Benchmarks, their axes, and the running of one case."""

import math
import re

import numpy as np
import pytest
from pytest import approx

import numbakern as nk
from numbakern.bench import Target, benchmark, catalogue, powers_of_two
from numbakern.bench.checks import Check, WrongResult
from numbakern.bench.definition import Override
from numbakern.bench.inputs import PERIOD
from numbakern.bench.runner import RunOptions, run_case
from numbakern.bench.stopping import Settings

OPTIONS = RunOptions(Settings("count", samples=5), peers=True)


def run(function, options=OPTIONS):
    return run_case(benchmark(function).cases()[0], options)


@benchmark(axes={"n": powers_of_two(2, 4, 2), "share": [1, 0.5], "kind": ["a"]}, name="mine.sweep")
def sweep(state):
    state.skip("never run")


def test_cases_are_the_product_of_the_axes():
    assert [case.name for case in sweep.cases()] == [
        f"mine.sweep[n={n},share={share},kind=a]" for n in (4, 16) for share in (1.0, 0.5)
    ]


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("n=3,5", [3, 5]),
        ("n=1:7:3,20", [1, 4, 7, 20]),
        ("n[pow2]=3:5", [8, 16, 32]),
        ("share=0.1:0.3:0.1", [0.1, 0.2, 0.3]),
        ("kind=x:y,7", ["x:y", "7"]),
    ],
)
def test_overrides(text, values):
    override = Override.parse(text)
    cases = catalogue.select([sweep], overrides=[override])
    assert list(dict.fromkeys(case.values[override.name] for case in cases)) == values


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("n", "--axis is 'n'"),
        ("n=1.5", "axis n is '1.5'; expected int"),
        ("n=5:1", "a rising range"),
        ("n=1:9:0", "a rising range"),
        ("n=1:100000000000", "at most 10000"),
        ("share=nan", "finite"),
        ("n[pow2]=999", "<= 62"),
        ("kind[pow2]=2", "expects an axis of integers"),
        ("m=1", "--axis names m; expected one of kind, n, share"),
    ],
)
def test_bad_overrides(text, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        catalogue.select([sweep], overrides=[Override.parse(text)])


@pytest.mark.parametrize("values", [[], "abc", [1, "a"], [None], [True, 2], 4])
def test_bad_axes(values):
    with pytest.raises(TypeError, match="axis n is"):
        benchmark(axes={"n": values})


def test_patterns_match_parts_of_names_with_plain_brackets():
    assert len(catalogue.select([sweep], ["sweep[n=4,", "n=16*0.5"])) == 3
    with pytest.raises(ValueError, match="pattern is 'other'"):
        catalogue.select([sweep], ["other"])


def test_ratio_is_to_the_fastest_peer_that_counts(gpu_clock):
    def case(state):
        state.flops, state.target = 4e8, Target("row", 1, 2)
        state.peer("slow", lambda: lambda: gpu_clock.kernel(400e-6))
        state.peer("quick", lambda math: lambda: gpu_clock.kernel(150e-6), needs="math")
        state.peer("shown", lambda: lambda: gpu_clock.kernel(50e-6), counts=False)
        state.peer("absent", pytest.fail, needs="a_package_that_is_absent.ops")
        state.peer("faulty", lambda: lambda: 1 / 0)
        state.limit("limit", 1e-3)
        state.exec(lambda launch: gpu_clock.kernel(100e-6))

    result = run(case)
    assert (result.status, result.best_peer.name, result.ratio) == ("ok", "quick", approx(1.5))
    assert (result.measurement.flops_per_second, result.batch.median) == approx((2e12, 100e-6))
    assert [peer.status for peer in result.peers] == ["ok", "ok", "ok", "skipped", "failed", "ok"]
    assert result.peers[3].reason == "a_package_that_is_absent is not installed"
    assert run(case, OPTIONS._replace(peers=False)).ratio == approx(4)
    assert run(case, OPTIONS._replace(without=("math",))).peers[1].reason == "math was left out"


def test_a_peer_may_wait_for_the_gpu(gpu_clock):
    def case(state):
        state.peer("waits", lambda: lambda: (gpu_clock.kernel(100e-6), gpu_clock.synchronize()))
        state.exec(lambda launch: gpu_clock.kernel(100e-6))

    assert run(case).ratio == approx(1.1)


def test_manual_timer_leaves_out_the_rest_and_has_no_batches(gpu_clock):
    def call(launch, timer):
        gpu_clock.kernel(1e-3)
        timer.start()
        gpu_clock.kernel(100e-6)
        timer.stop()
        gpu_clock.kernel(1e-3)
        gpu_clock.synchronize()

    result = run(lambda state: state.exec(call, timer=True))
    assert (result.measurement.median, result.batch) == (approx(200e-6), None)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (lambda state: None, "without calling state.exec"),
        (lambda state: state["n"], "axis is 'n'"),
        (lambda state: state.exec(print, timer=True, batched=True), "batched is True with timer=True"),
        (lambda state: state.exec(lambda launch, timer: None, timer=True), "never called timer.start"),
        (lambda state: state.exec(lambda launch, timer: timer.start(), timer=True), "never called timer.stop"),
        (lambda state: state.exec(lambda launch, timer: timer.stop(), timer=True), "no timer running"),
        (lambda state: [state.exec(id), state.exec(id)], "a second exec came after"),
        (lambda state: [state.exec(id), state.check(id, 0)], "a check came after"),
        (lambda state: [state.copy_peer(), state.exec(id)], "state.bytes is None"),
        (lambda state: state.report(list), "no samples"),
    ],
)
def test_misuse_fails_the_case(gpu_clock, case, message):
    result = run(case)
    assert result.status == "failed" and message in result.reason and result.measurement is None


@pytest.mark.parametrize("by_peer", [False, True])
@pytest.mark.parametrize(("value", "status"), [(1.001, "ok"), (1.1, "failed"), (math.nan, "failed")])
def test_a_wrong_result_has_no_time(gpu_clock, by_peer, value, status):
    def case(state):
        if by_peer:
            state.peer("oracle", lambda: lambda: np.ones(9), tolerance=0.01)
        else:
            state.check(lambda result: (result, np.ones(9)), 0.01)
        state.exec(lambda launch: nk.full(9, value))

    result = run(case)
    assert (result.status, result.measurement is None) == (status, status == "failed")
    assert result.error == (approx(0.001) if status == "ok" else None)


def test_a_check_sees_one_wrong_element_and_a_nan_in_any_member():
    want, got = np.ones(1_000_000), np.ones(1_000_000)
    got[-1] = 0
    for pair in ((got, want), ((want, want * np.nan), (want, want)), (want[:1], want)):
        with pytest.raises(WrongResult):
            Check(lambda _, pair=pair: pair, 0.01).error(None)


def test_random_inputs(gpu_clock):
    arrays = []

    def case(state):
        arrays.extend(nk.asnumpy(state.normal((3, PERIOD // 2), np.float32, mean=2, std=3)) for _ in range(2))
        arrays.append(nk.asnumpy(state.uniform(1000, np.int8, -2, 2)))
        state.skip("only the inputs")

    assert (run(case).status, run(case).reason) == ("skipped", "only the inputs")
    first, second, integers, again = arrays[:4]
    assert (first.mean(), first.std(), first[2].std()) == approx((2, 3, 3), rel=0.02)
    assert abs(np.corrcoef(first.ravel(), second.ravel())[0, 1]) < 0.02
    assert set(integers) == {-2, -1, 0, 1} and np.array_equal(first, again)
