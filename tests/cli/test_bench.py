"""`numbakern bench` and `numbakern compare`, and the file between them."""

import csv
import json
import re

import pytest
from pytest import approx

import numbakern as nk
from numbakern.bench import results, targets
from numbakern.bench.results import Result
from numbakern.cli import bench, compare
from tests.cli.commands import run
from tests.support.processes import ROOT, finish, start_python

VERSION_1 = ROOT / "tests/bench/data/results-v1.json"

SIMULATED = """
from numbakern.bench import Target, benchmark, timing

@benchmark(axes={{"n": [1, 2]}}, target=Target("Spin", floor=1, goal=2))
def spin(state):
    stream = timing.timer_for(0)
    state.bytes = 1e8 * state["n"]
    state.limit("limit", 300e-6)
    state.exec(lambda launch: stream.kernel(state["n"] * {seconds}))
"""

MISBEHAVING = """
import os, time
from numbakern.bench import benchmark

@benchmark(axes={"way": ["exits", "hangs", "raises", "works"]})
def case(state):
    ways = {"exits": lambda: os._exit(3), "hangs": lambda: time.sleep(600), "raises": lambda: 1 / 0, "works": int}
    ways[state["way"]]()
    state.exec(lambda launch: None, mode="wall")
"""


def spin(folder, name, seconds, *words):
    (folder / "mine.py").write_text(SIMULATED.format(seconds=seconds))
    assert run(bench, "-f", folder / "mine.py", "--in-process", "--quick", "--json", folder / name, *words) == 0
    return folder / name


def test_bench_writes_every_form(gpu_clock, tmp_path, capsys):
    outputs = ("--csv", tmp_path / "a.csv", "--markdown", tmp_path / "new" / "a.md", "--report", tmp_path / "page.md")
    saved = spin(tmp_path, "a.json", 100e-6, *outputs)
    printed = capsys.readouterr()
    assert "[2/2" in printed.err and printed.out == (tmp_path / "new" / "a.md").read_text(encoding="utf-8")
    assert re.search(r"\| 2 +\| 15 +\| 400 µs .*500 GB/s \(50%\) \| limit 300 µs \(0.75×\)", printed.out)
    rows = list(csv.DictReader((tmp_path / "a.csv").read_text().splitlines()))
    assert [(row["timed"], row["axis_n"], float(row["median"])) for row in rows[2:]] == [
        ("ours", "2", approx(400e-6)),
        ("limit", "2", approx(300e-6)),
    ]
    page = (tmp_path / "page.md").read_text(encoding="utf-8")
    assert re.search(r"Spin: n 1 \| limit \| 1.50 .* floor met", page)
    assert re.search(r"Spin: n 2 \| limit \| 0.75 .* \*\*under the floor\*\*", page)
    assert "(page.svg)" in page and "<svg" in (tmp_path / "page.svg").read_text(encoding="utf-8")

    assert run(bench, "--load", saved, "--report", tmp_path / "again" / "page.md") == 0
    assert (tmp_path / "again" / "page.md").read_text(encoding="utf-8") == page


def test_the_report_plots_each_format_against_its_rows(gpu_clock, tmp_path):
    saved = json.loads(spin(tmp_path, "a.json", 100e-6).read_text())
    for rows, case in enumerate(saved["cases"], 1):
        case["axes"] = {"format": "q4_k", "rows": rows}
    (tmp_path / "a.json").write_text(json.dumps(saved))
    assert run(bench, "--load", tmp_path / "a.json", "--report", tmp_path / "page.md") == 0
    assert "(page-rows.svg)" in (tmp_path / "page.md").read_text(encoding="utf-8")
    assert "q4_k" in (tmp_path / "page-rows.svg").read_text(encoding="utf-8")


def test_compare_flags_a_slowed_kernel(gpu_clock, tmp_path, capsys):
    old, new = spin(tmp_path, "old.json", 100e-6), spin(tmp_path, "new.json", 110e-6, "-a", "n=2,3")
    assert run(compare, old, new, "--fail-on-regression") == 1
    assert capsys.readouterr().out.endswith("1 removed, 1 slower, 1 added\n")
    assert run(compare, old, new) == 0
    assert run(compare, new, old, "--fail-on-regression") == 0
    assert run(compare, old, new, "--fail-on-regression", "--threshold", 20) == 0
    with pytest.raises(ValueError, match="no case was timed in both"):
        run(compare, old, VERSION_1)


def test_a_crash_or_a_hang_costs_one_case(tmp_path):
    (tmp_path / "bad.py").write_text(MISBEHAVING)
    with nk.options(backend="numpy"):
        words = ("-f", tmp_path / "bad.py", "--samples", 3, "--json", tmp_path / "a.json")
        assert run(bench, *words, "-x", "hangs") == 1
        exits, raises, works = results.load(tmp_path / "a.json").cases
        assert run(bench, *words, "hangs", "--case-timeout", 1) == 1
    assert "status 3" in exits.reason and "ZeroDivisionError" in raises.reason and len(works.measurement.samples) == 3
    assert results.load(tmp_path / "a.json").cases[-1].reason == "it did not end in 1 s"


def test_with_no_gpu_the_cases_are_skipped_and_the_page_is_kept(tmp_path, capsys):
    (tmp_path / "page.md").write_text("measured")
    with nk.options(backend="numpy"), pytest.raises(ValueError, match="no case was timed"):
        run(bench, "gemm.float32", "--in-process", "--report", tmp_path / "page.md")
    assert " cases skipped: it needs a GPU" in capsys.readouterr().out
    assert (tmp_path / "page.md").read_text() == "measured"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--plot", "a.gif"], "ends in .svg"),
        (["--json", "."], "is a folder"),
        (["--json", "a", "--csv", "a"], "each once"),
        (["--file", "absent.py"], "expected a Python file"),
        (["--samples", "0"], "samples is 0"),
        (["gemm", "--load", VERSION_1], "--load came with"),
    ],
)
def test_bad_arguments_stop_before_the_run(tmp_path, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=message):
        run(bench, *words)
    assert not list(tmp_path.iterdir())


def test_a_case_that_now_fails_is_a_regression(tmp_path):
    saved = results.load(VERSION_1)
    saved.cases[0] = Result(saved.cases[0].benchmark, saved.cases[0].axes, "failed", "wrong")
    results.save(tmp_path / "new.json", saved)
    assert run(compare, VERSION_1, tmp_path / "new.json", "--fail-on-regression") == 1


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: "", "is empty"),
        (lambda text: text[:200], "not valid JSON"),
        (lambda text: "[]", "the top level is []; expected an object"),
        (lambda text: "[" * 200_000, "nested too deeply"),
        (lambda text: text.replace("numbakern-benchmarks", "other"), 'format is "other"'),
        (lambda text: text.replace('"version": 1', '"version": 2'), "needs a newer numbakern"),
        (lambda text: text.replace('"version": 1', '"version": 1, "version": 1'), "'version' twice"),
        (lambda text: text.replace("0.000098", "NaN"), "cases[0].measurement.samples[0] is NaN"),
        (lambda text: text.replace("0.000098", "-1"), "samples[0] is -1"),
        (lambda text: text.replace("0.000098", '"0,1"'), 'samples[0] is "0,1"'),
        (lambda text: text.replace('"measurement"', '"timing"'), "cases[0].measurement is missing"),
        (lambda text: text.replace('"skipped"', '"done"'), "expected one of ok, skipped, failed"),
        (lambda text: json.dumps(json.loads(text) | {"cases": json.loads(text)["cases"] * 2}), "cases[2] is example"),
    ],
)
def test_a_malformed_file_is_named_with_its_cause(tmp_path, damage, message):
    (tmp_path / "bad.json").write_text(damage(VERSION_1.read_text()))
    with pytest.raises(ValueError, match=r"bad\.json.*" + re.escape(message)):
        run(compare, VERSION_1, tmp_path / "bad.json")


def test_cases_that_the_budget_leaves_out_still_belong_to_their_set(tmp_path):
    with nk.options(backend="numpy"):
        assert run(bench, "half[dtype=bfloat16", "--in-process", "--budget", 1e-9, "--json", tmp_path / "a.json") == 0
    (row,) = targets.score(results.load(tmp_path / "a.json").cases)
    assert (row.label, len(row.results), row.results[-1].reason) == ("bfloat16 GEMM", 14, "the time ran out")


def test_an_interrupted_run_keeps_its_results(gpu_clock, tmp_path):
    source = SIMULATED.format(seconds=1e-4) + "    if state['n'] == 2:\n        raise KeyboardInterrupt\n"
    (tmp_path / "mine.py").write_text(source)
    assert run(bench, "-f", tmp_path / "mine.py", "--in-process", "--quick", "--json", tmp_path / "a.json") == 130
    assert [case.status for case in results.load(tmp_path / "a.json").cases] == ["ok", "skipped"]


def test_results_print_in_an_ascii_locale():
    printed = finish(start_python("-m", "numbakern", "bench", "--load", VERSION_1, PYTHONIOENCODING="ascii")).stdout
    assert "100 ?s" in printed
