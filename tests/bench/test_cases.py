"""Every case of the library is rehearsed, so that one that no longer fits its op fails with no GPU."""

import pytest

from numbakern.base.hardware import A100, H100
from numbakern.bench import catalogue
from numbakern.bench.rehearsal import rehearse
from numbakern.bench.state import Skipped

CASES = catalogue.select(catalogue.built_in())


@pytest.mark.parametrize("hardware", [H100, A100], ids=["H100", "A100"])
@pytest.mark.parametrize("case", CASES, ids=[case.name for case in CASES])
def test_case_plans_its_kernels(case, hardware):
    try:
        rehearsal = rehearse(case, hardware)
    except Skipped as why:
        pytest.skip(str(why))
    assert rehearsal.requests()
    assert rehearsal.timed or rehearsal.mode == "wall"
