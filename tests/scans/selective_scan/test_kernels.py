"""Mamba-1's kernels, at the edges that are their own."""

import numpy as np
import pytest

import numbakern as nk
from tests.scans import sequence_ops as ops
from tests.scans.sequence_ops import check, expected, with_random_state
from tests.support.checks import assert_close

both = pytest.mark.targets("sm_90", "numpy")
exhaustive = pytest.mark.exhaustive


@pytest.mark.parametrize(
    ("length", "size"), [(21, 3), (1, 7), (9, 140), (5, 0), pytest.param(200, 60, marks=exhaustive)]
)
def test_mamba1_of_any_state_size(backend, rng, length, size):
    given = ops.mamba1_scan(rng, np.float32, 1, length, 70, size, 1)
    check(ops.mamba1_scan, with_random_state(rng, ops.mamba1_scan, given))


@both
def test_mamba1_with_no_options(backend, rng):
    given = ops.mamba1_scan(rng, np.float32, 2, 20)
    check(
        ops.mamba1_scan,
        {"x": given["x"], "dt": abs(given["dt"]), "A": given["A"]} | {n: given[n][:, :, 0] for n in "BC"},
    )


@both
def test_softplus_keeps_the_digits_of_small_and_large_steps(backend, rng):
    given = ops.mamba1_scan(rng, np.float32, 1, 2, 10)
    dt = np.array([-30, -12, -7, -1, 0, 0.3, 2, 15, 90, 1e4], np.float32)
    ones = {name: np.ones_like(given[name]) for name in "xBC"}
    given |= ones | {"dt": np.zeros_like(given["dt"]), "dt_bias": dt, "A": np.full_like(given["A"], -np.inf)}
    state = nk.mamba1_scan(**given, return_state=True)[1]
    np.testing.assert_allclose(state[0, :, 0], np.logaddexp(dt.astype(float), 0), rtol=3e-6)


@pytest.mark.gpu
def test_mamba1_definition_against_transformers(rng):
    torch = pytest.importorskip("torch")
    theirs = pytest.importorskip("transformers.models.mamba.modeling_mamba").mamba_selective_scan
    given = ops.mamba1_scan(rng, np.float32, 2, 50, groups=1)
    given |= {name: given[name][:, :, 0] for name in "BC"}
    tensors = {name: torch.from_numpy(value) for name, value in given.items() if name != "dt_softplus"}
    x, dt, B, C, z = (tensors[name].mT for name in ("x", "dt", "B", "C", "z"))
    y = theirs(x, dt, tensors["A"], B, C, D=tensors["D"], z=z, delta_bias=tensors["dt_bias"], delta_softplus=True)
    assert_close(y.mT.numpy(), expected(ops.mamba1_scan, given)[0], 1e-6, 4e-5)
