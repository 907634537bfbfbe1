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
