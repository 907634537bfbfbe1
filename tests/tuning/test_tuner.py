"""`numbakern tune`, on an op that the emulator runs and a simulated clock times."""

from dataclasses import dataclass

import numpy as np
import pytest

import numbakern as nk
from numbakern.base import options
from numbakern.base.hardware import H100
from numbakern.bench import benchmark, catalogue, timing
from numbakern.call import copies
from numbakern.call.op import Op
from numbakern.call.view import Spec
from numbakern.cli import tune
from numbakern.dispatch import tables
from numbakern.dispatch.kernel import Kernel
from numbakern.runtime import backends
from numbakern.tuning import trials
from tests.bench.simulated import simulated
from tests.cli.commands import run


@dataclass(frozen=True)
class Problem:
    length: int


@dataclass(frozen=True)
class Config:
    way: str


class Copy(Kernel):
    name = "copy"

    def choose(self, problem, hardware):
        return Config("plain")

    def candidates(self, problem, hardware):
        return map(Config, ("plain", "idle", "quick", "invalid", "slow", "close"))

    def launch(self, program, problem, config, operands):
        if config.way == "invalid":
            raise ValueError("it does not fit")
        if config.way != "idle":
            copies.copy(program, *operands)


COPY = Op(
    "copy",
    ("x",),
    lambda x: Spec(x.shape, x.dtype),
    np.copy,
    lambda program, y, x: program.dispatch([Copy()], Problem(x.size), (y, x)),
)


def copying(quick, checked):
    @benchmark(name="test.copying")
    def case(state):
        x = state.normal(64, np.float32)

        def call(launch):
            ways = [pin.config.way for pin in options.current.get().pins]
            for way in ways:
                timing.timer_for(0).kernel({"plain": 1e-4, "idle": 1e-6, "quick": quick, "close": 1e-5}.get(way, 2e-4))
            return COPY(x) * 1.000001 if ways == ["close"] else COPY(x)

        if checked:
            state.check(lambda y: (y, x), 0)
        state.exec(call)

    return case


@pytest.mark.parametrize(
    ("quick", "checked", "best"), [(5e-5, True, "quick"), (5e-5, False, "close"), (0.99e-4, True, "plain")]
)
def test_the_fastest_right_config_is_saved_and_used(folders, monkeypatch, capsys, quick, checked, best):
    """The config "close" agrees with the heuristic's, and only the case's own check tells that it is wrong."""
    monkeypatch.setattr(catalogue, "built_in", lambda: [copying(quick, checked)])
    monkeypatch.setattr("numbakern.bench.precompile.compile_ahead", lambda *_: None)
    with nk.options(backend="emulator:sm_90"), simulated():
        x = np.ones(72, np.float32)
        assert run(tune) == 0
        told = capsys.readouterr().err
        assert "Rejected copy(way=idle): the result differs" in told and "(way=invalid): ValueError" in told
        assert ("Rejected copy(way=close)" in told) == checked
        assert nk.explain(COPY, x).config == Config(best)
        assert run(tune) == run(tune, "--show") == 0
        assert f"copy(way={best})" in capsys.readouterr().out
        (entry,) = tables.read(tables.user_path(backends.device().hardware)).entries
        assert entry.speedup == pytest.approx({"plain": 1, "quick": 2, "close": 10}[best])
        assert run(tune, "--clear") == 0
        assert nk.explain(COPY, x).config == Config("plain")


def test_tune_needs_a_gpu_and_replaces_only_a_table(folders):
    with nk.options(backend="numpy"), pytest.raises(ValueError, match="the back end is numpy"):
        run(tune)
    (folders / "notes.txt").write_text("mine")
    with nk.options(backend="emulator:sm_90"), simulated(), pytest.raises(ValueError, match="not valid JSON"):
        run(tune, "--output", folders / "notes.txt")
    assert (folders / "notes.txt").read_text() == "mine"


def test_every_familys_candidates_can_be_planned_and_told_apart():
    contests, faults = trials.contests(catalogue.select(catalogue.built_in()), H100)
    assert contests and not faults
    for contest in contests:
        assert len({str(pin.pick()) for pin in contest.pins}) == len(contest.pins), contest.case.name


@pytest.mark.gpu
@pytest.mark.exhaustive
def test_tuning_a_product_on_the_gpu(folders):
    assert run(tune, "gemm.float64", "--axis", "shape=256x256x256", "--jobs", 2) == 0
    x = np.ones((256, 256))
    (entry,) = tables.read(tables.user_path(backends.device().hardware)).entries
    plan = nk.explain(nk.matmul, x, x.T)
    assert tables.Pick.of(plan.kernel, plan.config) == entry.best
