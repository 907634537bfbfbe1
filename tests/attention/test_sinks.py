"""`sinks`: one more logit in each softmax, on every op and kernel, with its gradient."""

import numpy as np
import pytest

import numbakern as nk
from tests.attention.oracle import check, forcing, in_pages, inputs
from tests.support.checks import assert_close, epsilon, random, wide

attention, exhaustive = nk.scaled_dot_product_attention, pytest.mark.exhaustive
SINKS = np.array([2.5, -1.0, -np.inf, 7.0], np.float32)


def gradients(op, q, k, v, *others, cotangents, **settings):
    return nk.vjp(op, q, k, v, *others, return_lse=True, **settings)[1](*cotangents)


@pytest.mark.targets("numpy")
def test_a_sink_is_a_key_with_a_fixed_score_and_no_value(backend, rng):
    q, k, v = inputs(rng, 2, 4, 2, 5, 7, 8, dtype=np.float64)
    longer = [np.pad(x, ((0, 0), (0, 0), (0, 1), (0, 0))) for x in (k, v)]
    mask = np.zeros((4, 1, 8))
    mask[:, 0, -1] = SINKS
    settings = {"softcap": 3.0, "scale": 0.7}
    got, want = (
        attention(q, k, v, sinks=SINKS, return_lse=True, **settings),
        attention(q, *longer, mask=mask, return_lse=True, **settings),
    )
    for found, true in zip(got, want, strict=True):
        np.testing.assert_allclose(found, true, atol=1e-14)
    cotangents = [rng.standard_normal(x.shape) for x in got]
    found = gradients(attention, q, k, v, sinks=wide(SINKS), cotangents=cotangents, **settings)
    true = gradients(attention, q, *longer, mask=mask, cotangents=cotangents, **settings)
    for name in "qkv":
        np.testing.assert_allclose(found[name], true[name][:, :, : found[name].shape[2]], atol=1e-13)

    def loss(sinks):
        results = attention(q, k, v, sinks=sinks, return_lse=True, **settings)
        return sum(np.vdot(x, dx) for x, dx in zip(results, cotangents, strict=True))

    slopes = [(loss(SINKS + step) - loss(SINKS - step)) / 2e-6 for step in 1e-6 * np.eye(4)]
    np.testing.assert_allclose(found["sinks"], slopes, atol=1e-7)


@pytest.mark.parametrize(
    ("kernel", "dtype", "queries", "keys"),
    [
        ("wgmma", nk.bfloat16, 40, 48),
        ("stream", nk.bfloat16, 3, 640),
        ("tiled", np.float32, 9, 32),
        pytest.param("decode", np.float16, 3, 1280, marks=exhaustive),
        pytest.param("mma", nk.bfloat16, 40, 48, marks=exhaustive),
        pytest.param("bf16x6_wgmma", np.float32, 40, 48, marks=exhaustive),
        pytest.param("bf16x6_mma", np.float32, 40, 48, marks=exhaustive),
        pytest.param("dmma", np.float64, 40, 48, marks=exhaustive),
    ],
)
def test_every_kernel(backend, rng, kernel, dtype, queries, keys):
    """The second sequence has a query that sees no key, whose lse is its sink, and padding, whose lse is -inf."""
    q, k, v = inputs(rng, 2, 4, 2, queries, keys, dtype=dtype)
    settings = {"sinks": SINKS.astype(dtype)[::-1], "q_lengths": [queries, 2], "kv_lengths": [keys, 1], "causal": True}
    check(kernel, attention, q, k, v, **settings)


@exhaustive
@pytest.mark.parametrize("kernel", ["wgmma", "decode"])
def test_packed_and_paged(backend, rng, kernel):
    q, k, v = inputs(rng, 1, 4, 2, 12, 1600)
    check(kernel, nk.paged_attention, q, *in_pages(rng, k, v, 16), [1500], sinks=SINKS)
    packed = (x[0].swapaxes(0, 1) for x in (q, k, v))
    check(kernel, nk.varlen_attention, *packed, [0, 3, 10], [0, 1, 1600], sinks=SINKS, causal=True)


def assert_gradients(op, arrays, *others, **settings):
    dtype, lse_shape = arrays[0].dtype, arrays[0].shape[:3] if op is attention else arrays[0].shape[1::-1]
    rng = np.random.default_rng(1)
    cotangents = random(rng, arrays[0].shape, dtype), random(rng, lse_shape, np.float32)
    got = gradients(op, *arrays, *others, sinks=SINKS, cotangents=cotangents, **settings)
    with nk.options(backend="numpy"):
        want = gradients(
            op, *map(wide, arrays), *others, sinks=wide(SINKS), cotangents=map(wide, cotangents), **settings
        )
    assert got["sinks"].dtype == np.float32
    for name in ("q", "k", "v", "sinks"):
        rms = epsilon(dtype) * (1 if dtype.itemsize == 2 else 16)
        assert_close(got[name], want[name], rms, 100 * rms)


@pytest.mark.parametrize(
    ("kernel", "dtype"),
    [
        ("wgmma", nk.bfloat16),
        *(pytest.param(*case, marks=exhaustive) for case in [("mma", np.float16), ("tiled", np.float32)]),
        pytest.param("bf16x6_mma", np.float32, marks=exhaustive),
    ],
)
def test_gradients(backend, rng, kernel, dtype):
    with forcing(kernel):
        arrays = inputs(rng, 2, 4, 2, 40, 48, dtype=dtype)
        assert_gradients(attention, arrays, q_lengths=[40, 9], kv_lengths=[48, 6], causal=True)


@exhaustive
def test_packed_gradients(backend, rng):
    arrays = [x[0].swapaxes(0, 1) for x in inputs(rng, 1, 4, 2, 40, 48)]
    assert_gradients(nk.varlen_attention, arrays, [0, 9, 35], [0, 6, 48], causal=True)


@pytest.mark.targets("numpy", "sm_90")
def test_with_no_keys_all_the_weight_is_the_sink_s(backend, rng):
    q, k, v = inputs(rng, 2, 4, 2, 3, 0)
    (y, lse), pullback = nk.vjp(attention, q, k, v, sinks=SINKS, q_lengths=[3, 1], return_lse=True)
    assert not wide(y).any()
    live = np.arange(3) < np.array([3, 1])[:, None, None]
    np.testing.assert_array_equal(lse, np.where(live, SINKS[:, None], -np.inf))
    found = pullback(np.ones_like(y), np.ones_like(lse))
    assert not wide(found["q"]).any() and found["sinks"].tolist() == [4, 4, 0, 4]


@pytest.mark.targets("numpy", "sm_90")
def test_a_sink_far_from_the_scores(backend, rng):
    q, k, v = inputs(rng, 1, 4, 2, 9, 32, dtype=np.float32)
    sinks = np.array([1e30, -1e30, 200, np.nan], np.float32)
    y, lse = attention(q, k, v, sinks=sinks, return_lse=True)
    np.testing.assert_array_equal(lse[0, [0, 2, 3]], np.repeat(sinks[[0, 2, 3], None], 9, axis=1))
    assert not y[0, [0, 2]].any() and np.isnan(y[0, 3]).all()
    np.testing.assert_array_equal(y[0, 1], attention(q, k, v, sinks=np.full(4, -np.inf, np.float32))[0, 1])


@pytest.mark.parametrize(("sinks", "error"), [(np.zeros(2), ValueError), (0.0, ValueError), ([1] * 4, TypeError)])
def test_bad_sinks_are_named(backend, rng, sinks, error):
    with pytest.raises(error, match="sinks has"):
        attention(*inputs(rng, 1, 4, 2, 3, 3), sinks=sinks)
