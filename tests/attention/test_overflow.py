"""A q · k beyond float32's range gives the same on every back end and kernel: the true result, or NaN."""

import numpy as np
import pytest

import numbakern as nk
from tests.attention.oracle import expected, forcing, inputs
from tests.support.checks import assert_close, epsilon, wide

attention = nk.scaled_dot_product_attention
pytestmark = pytest.mark.targets("numpy", "sm_90")
HALF_KERNELS = ["wgmma", "mma", "decode", "stream", "tiled"]
CASES = [(kernel, nk.bfloat16) for kernel in HALF_KERNELS]
CASES += [("tiled", np.float32), ("bf16x6_wgmma", np.float32), ("dmma", np.float64)]


def exhaustive_but(*kept):
    return [case if case in kept else pytest.param(*case, marks=pytest.mark.exhaustive) for case in CASES]


@pytest.fixture
def forced(backend, kernel):
    with nk.options() if backend == "numpy" else forcing(kernel):
        yield


def overflowing(rng, dtype, queries, keys):
    """The q · k of queries 1, 2 and 3 overflow: upward, downward, and in terms of both signs."""
    q, k, v = inputs(rng, 1, 1, 1, queries, keys, dtype=dtype)
    huge = 1e160 if dtype == np.float64 else 3e19
    q[..., :2], k[..., :2] = 0, huge
    q[0, 0, 1:4, :2] = [huge, 0], [-huge, 0], [-huge, 3 * huge]
    return q, k, v


def assert_only_those_are_nan(q, k, v, **settings):
    y, lse = map(wide, attention(q, k, v, return_lse=True, **settings))
    assert np.isnan(y[0, 0, 1:4]).all() and not np.isfinite(lse[0, 0, 1:4]).any()
    others, want = np.r_[0, 4 : q.shape[2]], expected(attention, q, k, v, **settings)[0]
    assert_close(y[:, :, others], want[:, :, others], epsilon(q.dtype) * (1 if q.dtype.itemsize == 2 else 12))


@pytest.mark.parametrize(("kernel", "dtype"), exhaustive_but(*CASES[:6]))
@pytest.mark.parametrize("keys", [40, 1300])
def test_a_query_whose_scores_overflow_gives_nan(forced, rng, dtype, keys):
    assert_only_those_are_nan(*overflowing(rng, dtype, 6, keys))


@pytest.mark.parametrize(("kernel", "dtype"), exhaustive_but(CASES[0]))
@pytest.mark.parametrize("settings", [{"softcap": 5.0}, {"mask": np.True_}], ids=str)
def test_an_overflow_passes_neither_for_a_capped_score_nor_for_a_masked_one(forced, rng, dtype, settings):
    assert_only_those_are_nan(*overflowing(rng, dtype, 6, 40), **settings)


@pytest.mark.parametrize(("kernel", "dtype"), exhaustive_but(*CASES[:4]))
def test_a_query_that_sees_no_key_still_gives_zeros(forced, rng, dtype):
    y = wide(attention(*overflowing(rng, dtype, 6, 1300), kv_lengths=[3], causal=True))
    assert not y[0, 0, :3].any() and np.isnan(y[0, 0, 3]).all() and np.isfinite(y[0, 0, 4:]).all()


@pytest.mark.parametrize(("kernel", "dtype"), [CASES[0], CASES[1], CASES[5]])
@pytest.mark.parametrize("query", [1, 2])
@pytest.mark.parametrize("softcap", [None, pytest.param(5.0, marks=pytest.mark.exhaustive)])
def test_the_gradients_show_it_too(forced, rng, dtype, query, softcap):
    q, k, v = overflowing(rng, dtype, 6, 40)
    q = q[:, :, [0, query]]
    gradients = nk.vjp(attention, q, k, v, softcap=softcap)[1](np.ones_like(q))
    assert np.isnan(wide(gradients["q"])[0, 0, 1]).all() and np.isnan(wide(gradients["v"])).all()


@pytest.mark.parametrize("dtype", [nk.bfloat16, np.float32])
@pytest.mark.parametrize("power", [70, 120, -90])
def test_an_extreme_scale_gives_the_true_result(backend, rng, dtype, power):
    """q and k are multiplied by a power of two, which the scale undoes. float32 holds neither it nor q · k."""
    q, k, v = inputs(rng, 1, 2, 1, 6, 40, 16, dtype=dtype)
    factor, cotangents = 2.0**power, (q, np.ones(q.shape[:3], np.float32))
    scaled = [(wide(x) * factor).astype(dtype) for x in (q, k)]
    got, pullback = nk.vjp(attention, *scaled, v, scale=0.25 / factor**2, return_lse=True)
    with nk.options(backend="numpy"):
        want, exact_pullback = nk.vjp(attention, wide(q), wide(k), wide(v), return_lse=True)
        exact = exact_pullback(*map(wide, cotangents))
    assert (got[0].dtype, got[1].dtype) == (dtype, np.float32)
    assert_close(got[0], want[0], epsilon(dtype))
    assert_close(got[1], want[1], epsilon(np.float32))
    for name, gradient in pullback(*cotangents).items():
        assert_close(wide(gradient) * (1 if name == "v" else factor), exact[name], 2 * epsilon(dtype))
