"""The `numpy` back end normalizes large float32 arrays with compiled loops."""

import numpy as np
import pytest

import numbakern as nk


@pytest.mark.targets("numpy", gpu=False)
@pytest.mark.parametrize("shape", [(1_050_001,), (3, 350_001), (7, 301, 499)])
def test_they_round_the_float64_result_once(backend, rng, shape):
    x, weight = 1e25 * rng.standard_normal(shape, np.float32), rng.standard_normal(shape[-1], np.float32)
    x[..., 0] = 0
    for axis in range(len(shape)):
        np.testing.assert_allclose(nk.normalize(x, axis=axis), nk.normalize(x.astype("f8"), axis=axis), rtol=6e-8)
    np.testing.assert_allclose(nk.rms_norm(x, weight), nk.rms_norm(x.astype("f8"), weight.astype("f8")), rtol=6e-8)


@pytest.mark.targets("numpy", gpu=False)
@pytest.mark.parametrize("function", [nk.softmax, nk.log_softmax])
@pytest.mark.parametrize("axis", [0, 1])
def test_so_does_a_softmax(backend, rng, function, axis):
    x = 1e3 + 10 * rng.standard_normal((1031, 1027), np.float32)
    x[0, 0], x[1, 1], x[2, 2], x[3], x[:, 4] = -np.inf, np.inf, np.nan, -np.inf, -np.inf
    np.testing.assert_allclose(function(x, axis), function(x.astype("f8"), axis), rtol=6e-8, atol=1e-15)
