"""`nk.explain`."""

import numpy as np
import pytest

import numbakern as nk
from numbakern.call import op, repeats
from numbakern.call.program import KernelLaunch


@pytest.mark.parametrize("case", ["plain", "overlap", "strided", "cast", "update"])
def test_it_gives_the_launches_that_run(backend, monkeypatch, case):
    x, y = nk.zeros((8, 8), np.float32), nk.zeros((8, 8), np.float32)
    out = {"plain": y, "overlap": x[::-1], "strided": y.T, "cast": np.zeros((8, 8))}.get(case)
    call = (lambda: x.__setitem__(slice(1, None), x[:-1])) if case == "update" else lambda: nk.relu(x, out=out)
    plan, ran = nk.explain(call), []
    monkeypatch.setattr(op, "plans", type(op.plans)(16))
    monkeypatch.setattr(repeats, "_find_plan", op.plans.get)
    monkeypatch.setattr(KernelLaunch, "bind", lambda launch, device: lambda *_: ran.append(launch))
    call()
    assert len(plan.launches) == len(ran) == 1 + (case != "plain")
    assert (plan.scratch_bytes > 0) == (case != "plain")
