"""Mask so large that an lse could not hold the log of the softmax's sum, from the forward kernel to the backward."""

import numpy as np
import pytest

import numbakern as nk
from tests.attention.oracle import expected, forcing, inputs
from tests.support.checks import assert_close, epsilon, wide
from tests.support.gradients import check_against_numpy

attention = nk.scaled_dot_product_attention
exhaustive = pytest.mark.exhaustive
CASES = [
    ("wgmma", nk.bfloat16),
    ("mma", nk.bfloat16),
    ("tiled", nk.bfloat16),
    ("tiled", np.float32),
    *(pytest.param(kernel, np.float16, marks=exhaustive) for kernel in ("wgmma", "mma", "tiled")),
    pytest.param("tiled", np.float64, marks=exhaustive),
]


def assert_even_weights(op, shape, dtype, *others, **settings):
    ones = np.ones(shape, dtype)
    for size in (30, 3000, -3000, 6e4 if dtype == np.float16 else 1e15):
        q = np.full(shape, size, dtype)
        y, pullback = nk.vjp(op, q, abs(q), ones, *others, **settings)
        gradients = pullback(ones)
        np.testing.assert_allclose(wide(y), 1, rtol=2 * epsilon(dtype))
        np.testing.assert_allclose(wide(gradients["v"]), 1, rtol=4 * epsilon(dtype))
        assert np.isfinite(wide(gradients["q"])).all() and np.isfinite(wide(gradients["k"])).all()


@pytest.mark.parametrize(("kernel", "dtype"), CASES)
def test_equal_scores_share_their_weight(backend, kernel, dtype):
    with forcing(kernel):
        for scale in (None, 0.37):
            assert_even_weights(attention, (1, 1, 24, 64), dtype, scale=scale)


@pytest.mark.parametrize("kernel", ["wgmma", *(pytest.param(name, marks=exhaustive) for name in ("mma", "tiled"))])
def test_packed_sequences(backend, kernel):
    with forcing(kernel):
        assert_even_weights(nk.varlen_attention, (30, 2, 64), nk.bfloat16, [0, 24, 30], [0, 24, 30])


@exhaustive
@pytest.mark.parametrize(("kernel", "dtype"), CASES[:4])
@pytest.mark.parametrize("settings", [{"mask": np.float32(0.3)}, {"mask": np.True_}, {"softcap": 1e9}], ids=str)
def test_scores_that_are_modified(backend, kernel, dtype, settings):
    with forcing(kernel):
        assert_even_weights(attention, (1, 1, 24, 64), dtype, scale=0.37, **settings)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [np.float16, nk.bfloat16, np.float32])
@pytest.mark.parametrize(
    ("queries", "keys", "head_dim"), [(300, 300, 64), (2, 3000, 128), (8, 300, 64), (300, 300, 256)]
)
def test_both_passes_round_their_scores_alike(rng, dtype, queries, keys, head_dim):
    """Each query's weights sum to 1, so with dy = 1 a column of dv sums to the number of queries."""
    q, k, v = inputs(rng, 1, 2, 2, queries, keys, head_dim, dtype=dtype)
    q, k = ((3000 * wide(x)).astype(dtype) for x in (q, k))
    dv = nk.vjp(attention, q, k, v)[1](np.ones_like(q))["v"]
    np.testing.assert_allclose(wide(dv).sum(axis=2), queries, rtol=0.01)


def near_ties(rng, queries, keys):
    """Products of 2²³ and a few units more or less, which float32 holds exactly, but not once they are scaled."""
    q, k, v = inputs(rng, 1, 1, 1, queries, keys)
    q[...] = k[...] = 0
    q[..., 0], k[..., 0], q[..., 32], k[..., 32] = 4096, 2048, 1, rng.integers(-6, 7, keys)
    return q, k, v


@pytest.mark.parametrize("kernel", ["wgmma", "mma", "tiled"])
def test_near_ties_beside_ordinary_queries(backend, rng, kernel):
    """The first component of q and k, whose gradient is their rounding errors times 4096, is left out."""
    q, k, v = near_ties(rng, 200, 150)
    q[..., :131, 0] = 0
    dy = rng.standard_normal(q.shape).astype(q.dtype)
    with forcing(kernel):
        got = nk.vjp(attention, q, k, v, scale=0.37, causal=True)[1](dy)
    with nk.options(backend="numpy"):
        want = nk.vjp(attention, wide(q), wide(k), wide(v), scale=0.37, causal=True)[1](wide(dy))
    assert_close(got["v"], want["v"], epsilon(q.dtype), 40 * epsilon(q.dtype))
    for name in "qk":
        assert_close(got[name][..., 32], want[name][..., 32], 2 * epsilon(q.dtype), 40 * epsilon(q.dtype))


@pytest.mark.parametrize("kernel", ["decode", "stream", "tiled"])
def test_near_ties_across_splits_of_the_keys(backend, rng, kernel):
    q, k, v = near_ties(rng, 2, 2600)
    k[..., 32] -= (np.arange(2600) // 100 % 7).astype(k.dtype) + 7 * (np.arange(2600) > 1300).astype(k.dtype)
    with forcing(kernel):
        assert len(nk.explain(attention, q, k, v).launches) == 2
        y, lse = attention(q, k, v, scale=0.37, return_lse=True)
    want, want_lse = expected(attention, q, k, v, scale=0.37)
    assert_close(y, want, 0.6 * epsilon(q.dtype))
    np.testing.assert_allclose(lse, want_lse, rtol=2e-7)


def test_the_combine_leaves_the_statistics_for_the_backward_pass(backend, rng):
    arrays, rms = inputs(rng, 1, 4, 1, 2, 2600), epsilon(nk.bfloat16)
    assert len(nk.explain(attention, *arrays).launches) == 2
    check_against_numpy(attention, *arrays, rms=rms, worst=40 * rms)
