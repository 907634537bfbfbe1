"""Every case of the library gets a dry run, so that one that no longer fits its op fails with no GPU."""

import pytest

import numbakern
from numbakern.base.hardware import A100, H100
from numbakern.base.kernel_ref import KernelRef
from numbakern.bench import catalogue, precompile
from numbakern.bench.dry_run import dry_run
from numbakern.bench.state import Skipped
from numbakern.compiler import cache

CASES = catalogue.select(catalogue.built_in())


@pytest.mark.parametrize("hardware", [H100, A100], ids=["H100", "A100"])
@pytest.mark.parametrize("case", CASES, ids=[case.name for case in CASES])
def test_case_plans_its_kernels(case, hardware):
    try:
        planned = dry_run(case, hardware)
    except Skipped as why:
        pytest.skip(str(why))
    assert planned.requests()
    assert planned.timed or planned.mode == "wall"


def test_compiling_ahead_fills_the_cache_once_and_outlives_a_failure(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBAKERN_CACHE_DIR", str(tmp_path))
    said = []
    absent = KernelRef("absent", lambda: numbakern.bench.kernels.absent)
    precompile.compile_ahead([cache.Request(absent, None, "sm_80")] * 2, A100, 1, said.append)
    precompile.compile_ahead([], A100, 1, said.append)
    assert said == ["Compiling 3 kernels in 1 processes", "1 of them could not be compiled ahead"]
    assert len(cache.entries()) == 2
