"""Results: their file, their units, their comparison and their targets."""

from pathlib import Path

import pytest
from pytest import approx

from numbakern.bench import Measurement, Target, comparison, results, tables, targets
from numbakern.bench.results import PeerResult, Result

VERSION_1 = Path(__file__).with_name("data") / "results-v1.json"


@pytest.mark.parametrize(
    ("old", "new", "verdict"),
    [
        ([100, 101] * 5, [110, 111] * 5, "slower"),
        ([100, 101] * 5, [90, 91] * 5, "faster"),
        ([100, 101] * 5, [102, 103] * 5, "same"),
        ([100] * 20, [100] * 19 + [900], "same"),
        ([80, 120] * 5, [90, 130] * 5, "unclear"),
        ([100], [200], "unclear"),
    ],
)
def test_verdicts(old, new, verdict):
    assert comparison.judge(Measurement(tuple(old)), Measurement(tuple(new)), 0.05) == verdict


@pytest.mark.parametrize(
    ("ratios", "verdict"),
    [
        ([1.0, 1.21], "goal met"),
        ([0.9, 2.0], "floor met"),
        ([0.7, 3.0], "under the floor"),
        ([0.9, 0.9], "under the floor"),
        ([2.0, None], "not measured"),
    ],
)
def test_a_set_is_judged_by_its_geomean_and_its_worst(ratios, verdict):
    target, ours = Target("set", 0.95, 1.05, worst=(0.75, 0.95)), Measurement((1.0,))
    cases = [
        Result("a.b", {"n": n}, target=target, measurement=ours, peers=[PeerResult("peer", seconds=ratio)])
        for n, ratio in enumerate(ratios)
    ]
    assert [row.verdict for row in targets.score(cases)] == [verdict]


def test_units():
    assert [tables.duration(x) for x in (0, 1.234e-6, 0.0456, 1500)] == ["0 ns", "1.23 µs", "45.6 ms", "1500 s"]
    assert (tables.size(3 << 20), tables.rate(7.76e14, "FLOP")) == ("3.00 MiB", "776 TFLOP/s")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_version_1_opens(tmp_path, encoding):
    (tmp_path / "a.json").write_text(VERSION_1.read_text(), encoding=encoding, newline="\r\n")
    saved = results.load(tmp_path / "a.json")
    timed, skipped = saved.cases
    assert (saved.card, timed.name) == ("Example card", "example.product[shape=64x64,n=2]")
    assert (timed.measurement.median, timed.ratio, timed.measurement.flops_per_second) == approx((1e-4, 1.5, 2e12))
    assert (timed.target, timed.peak_bytes, timed.batch.mode) == (Target("Example", 1, 2, (0.5, 1)), 8192, "batch")
    assert (skipped.status, skipped.reason) == ("skipped", "too large")
    results.save(tmp_path / "b.json", saved)
    assert results.load(tmp_path / "b.json") == saved


def test_later_files_replace_earlier_results_but_not_by_a_skip():
    first, second = results.load(VERSION_1), results.load(VERSION_1)
    timed, skipped = first.cases
    second.cases = [Result(timed.benchmark, timed.axes, "skipped"), Result(skipped.benchmark, skipped.axes, "failed")]
    assert [case.status for case in results.merge([first, second]).cases] == ["ok", "failed"]
    second.machine["card"] = "Another"
    with pytest.raises(ValueError, match="Another and Example card"):
        results.merge([first, second])
