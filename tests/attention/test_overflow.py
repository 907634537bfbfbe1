"""A q · k beyond float32's range gives the true result on every back end and kernel, in both passes."""

import numpy as np
import pytest

import numbakern as nk
from numbakern.base.dtypes import FP8_E4M3
from tests.attention.oracle import expected, forcing, in_pages, inputs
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


@pytest.fixture(params=[16, 1104])
def keys(request, backend):
    """The second is split among blocks."""
    if request.param > 16 and backend.startswith("emulator"):
        pytest.skip("it would take the emulator minutes")
    return request.param


HUGE_COLUMNS = [0, 32, 16, 48, 17, 49]
PLAIN_COLUMNS = np.setdiff1d(np.arange(64), HUGE_COLUMNS)


def overflowing(rng, dtype, keys, heads=1):
    """q, k and v for 7 queries, and then ordinary ones with a mask that has the same result.

    The scores of queries 1 and 2 all overflow, upward and downward. Those of 3 have two terms that overflow and cancel.
    For query 4 and for 5, one key has a partial sum of -inf, though its score is the largest, or is ordinary.
    """
    q, k, v = inputs(rng, 1, heads, 1, 7, keys, dtype=dtype)
    q[..., HUGE_COLUMNS] = k[..., HUGE_COLUMNS] = 0
    tame, huge = (q.copy(), k.copy(), v), 1e160 if dtype == np.float64 else 1e20
    k[..., [0, 32]], k[0, 0, 2, [0, 32]], k[0, 0, -3, [0, 32]] = 2 * huge, 3 * huge, huge
    k[0, 0, 5, [16, 48]], k[0, 0, 6, [17, 49]] = [huge, 2 * huge], huge
    q[0, :, 1, 0], q[0, :, 2, 0] = huge, -huge
    for query, columns in ((3, [0, 32]), (4, [16, 48]), (5, [17, 49])):
        q[0, :, query, columns[0]], q[0, :, query, columns[1]] = -huge, huge
    mask = np.ones((7, keys), bool)
    mask[[1, 2, 4]] = np.arange(keys) == np.array([2, keys - 3, 5])[:, None]
    return (q, k, v), tame, mask


def tolerance(dtype):
    return epsilon(dtype) * (1 if np.dtype(dtype).itemsize == 2 else 16)


@pytest.mark.parametrize(("kernel", "dtype"), exhaustive_but(*CASES[:6]))
def test_scores_that_overflow_give_the_true_result(forced, rng, dtype, keys):
    arrays, tame, mask = overflowing(rng, dtype, keys)
    (y, lse), (want, want_lse) = attention(*arrays, return_lse=True), expected(attention, *tame, mask=mask)
    assert_close(y, want, tolerance(dtype))
    assert lse[0, 0, [1, 2, 4]].tolist() == [np.inf, -np.inf, np.inf]
    assert_close(lse[..., [0, 3, 5, 6]], want_lse[..., [0, 3, 5, 6]], tolerance(lse.dtype))


@pytest.mark.parametrize("kernel", ["stream", pytest.param("decode", marks=pytest.mark.exhaustive)])
def test_in_one_split_of_paged_keys(forced, rng):
    """Only the split that has key 5 or key 6 can know."""
    (q, k, v), tame, mask = overflowing(rng, nk.bfloat16, 528)
    y = nk.paged_attention(q[:, :, 4:6], *in_pages(rng, k, v, 16), [528], causal=False)
    assert_close(y, expected(attention, *tame, mask=mask)[0][:, :, 4:6], tolerance(q.dtype))


@pytest.mark.exhaustive
@pytest.mark.parametrize("kernel", ["stream", "wgmma", "mma", "tiled"])
@pytest.mark.parametrize(("size", "k_scale"), [(1e37, 1.0), (1e37, 1e-37), (1e10, -1e30)])
def test_a_cache_of_fp8(forced, rng, size, k_scale):
    """The product with the codes overflows, or that with their scale does."""
    q, k, v = inputs(rng, 1, 2, 1, 3, 40)
    q, k, v = (size * wide(q)).astype(q.dtype), (32 * wide(k)).astype(FP8_E4M3), v.astype(FP8_E4M3)
    scales = {"k_scale": k_scale, "v_scale": np.float32([0.5]), "scale": 0.01}
    assert_close(attention(q, k, v, **scales), expected(attention, q, k, v, **scales)[0], tolerance(q.dtype))


@pytest.mark.exhaustive
@pytest.mark.parametrize("kernel", ["mixed", "mma"])
@pytest.mark.parametrize("page_size", [16, 1])
def test_packed_queries_on_a_paged_cache(forced, rng, page_size, keys):
    """The first sequence prefills, and the second decodes."""
    (q, k, v), tame, mask = overflowing(rng, nk.bfloat16, keys, heads=2)
    tokens, (*pages, table) = np.r_[0:7, [0] * 60, 4:6], in_pages(rng, k, v, page_size)
    settings = {"causal": False, "cu_seqlens_q": [0, 67, 69]}
    y = nk.paged_attention(q[0].swapaxes(0, 1)[tokens], *pages, table[[0, 0]], [keys, keys], **settings)
    assert_close(y, expected(attention, *tame, mask=mask)[0][0].swapaxes(0, 1)[tokens], tolerance(q.dtype))


@pytest.mark.exhaustive
@pytest.mark.parametrize("kernel", ["mla_wgmma", "mla_mma"])
def test_latent_attention(forced, rng, keys):
    (q, k, _), tame, mask = overflowing(rng, nk.bfloat16, keys)
    v = inputs(rng, 1, 1, 1, 1, keys, 512)[2]
    q, keys_and_values = np.pad(q, [(0, 0)] * 3 + [(512, 0)]), np.concatenate([v, k], axis=-1)
    pages, _, table = in_pages(rng, keys_and_values, v, 16)
    y = nk.mla_attention(q, pages[:, :, 0], table, [keys], scale=0.125, causal=False)
    assert_close(y, expected(attention, *tame[:2], v, mask=mask)[0], tolerance(q.dtype))


def alibi(score, batch, head, q_index, k_index):
    return score - 0.25 * abs(q_index - k_index)


SETTINGS = {
    "bias": {"mask": np.where(np.arange(24) == 2, -np.inf, np.linspace(-1, 1, 24)).astype(nk.bfloat16)},
    "boolean": {"mask": np.arange(24) != 5},
    "softcap": {"softcap": 5.0},
    "sinks": {"sinks": np.float32([1, 2]), "causal": True, "q_lengths": [6], "kv_lengths": [8]},
    "scale": {"scale": -1e11},
}


@pytest.mark.targets("sm_90")
@pytest.mark.parametrize(("kernel", "dtype"), exhaustive_but(CASES[0]))
@pytest.mark.parametrize("name", ["bias", *(pytest.param(x, marks=pytest.mark.exhaustive) for x in [*SETTINGS][1:])])
def test_with_other_settings_the_back_ends_agree(forced, rng, dtype, name):
    arrays = overflowing(rng, dtype, 24, heads=2)[0]
    with nk.options(backend="numpy"):
        want = attention(*arrays, **SETTINGS[name])
    assert_close(attention(*arrays, **SETTINGS[name]), want, 2 * tolerance(dtype))


@pytest.mark.exhaustive
def test_score_mod_sees_a_score_beyond_float32(backend, rng):
    arrays, tame, mask = overflowing(rng, nk.bfloat16, 24)
    want = expected(attention, *tame, mask=mask, score_mod=alibi)[0]
    assert_close(attention(*arrays, score_mod=alibi), want, tolerance(nk.bfloat16))


def test_a_bias_does_not_push_scores_out_of_the_softmax(backend):
    q, k, v = np.zeros((3, 1, 1, 2, 64), nk.bfloat16)
    q[..., 0], k[0, 0, :, 0], v[0, 0, :, 0] = 1e19, [-3e19, -2e19], [1, 2]
    y = attention(q, k, v, mask=np.full((2, 8), -3.38e38, nk.bfloat16)[:, :2])
    assert wide(y)[0, 0, :, 0].tolist() == [2, 2]


@pytest.mark.parametrize(("kernel", "dtype"), exhaustive_but(CASES[0], CASES[2]))
def test_real_infinities_and_nans_spread_as_in_the_definition(forced, rng, dtype):
    q, k, v = inputs(rng, 1, 1, 1, 6, 24, dtype=dtype)
    q[0, 0, :, 0], k[0, 0, 3, 0] = [1, -1, 0, 1, 1, 1], -np.inf  # a score of -inf, +inf, and NaN
    q[0, 0, 3, 1], q[0, 0, 4, 2], k[..., 2] = np.nan, -np.inf, 1
    y, others = wide(attention(q, k, v)), np.arange(24) != 3
    assert np.isnan(y[0, 0, 1:5]).all()
    want = expected(attention, q[:, :, [0, 5]], k[:, :, others], v[:, :, others])[0]
    assert_close(y[:, :, [0, 5]], want, tolerance(dtype))


@pytest.mark.parametrize(("kernel", "dtype"), exhaustive_but(*CASES[:4]))
def test_a_query_that_sees_no_key_still_gives_zeros(forced, rng, dtype):
    y = wide(attention(*overflowing(rng, dtype, 24)[0], kv_lengths=[4], causal=True))
    assert not y[0, 0, :3].any() and np.isfinite(y).all() and y[0, 0, 3:].any(axis=1).all()


def gradients(op, arrays, *others, **settings):
    (y, lse), pullback = nk.vjp(op, *arrays, *others, return_lse=True, **settings)
    dy = np.random.default_rng(1).standard_normal(y.shape).astype(nk.bfloat16).astype(y.dtype)
    return {name: wide(x) for name, x in pullback(dy, np.full(lse.shape, 0.5, lse.dtype)).items()}


def assert_plain_columns_match(got, want, dtype):
    for name, gradient in got.items():
        columns = PLAIN_COLUMNS if name in ("q", "k") else slice(None)
        assert np.isfinite(gradient).all()
        assert_close(gradient[..., columns], want[name][..., columns], 2 * tolerance(dtype), 60 * tolerance(dtype))


BACKWARD = [CASES[0], *(pytest.param(*case, marks=pytest.mark.exhaustive) for case in (CASES[1], CASES[5]))]
BACKWARD += [
    pytest.param(*x, marks=pytest.mark.exhaustive) for x in [("bf16x6_mma", np.float32), ("tiled", np.float64)]
]


@pytest.mark.parametrize(("kernel", "dtype"), BACKWARD)
def test_the_gradients_are_the_true_ones(forced, rng, dtype):
    arrays, tame, mask = overflowing(rng, dtype, 12, heads=2)
    got = gradients(attention, arrays)
    with nk.options(backend="numpy"):
        assert_plain_columns_match(got, gradients(attention, map(wide, tame), mask=mask), dtype)


@pytest.mark.exhaustive
@pytest.mark.targets("sm_90")
@pytest.mark.parametrize("name", ["bias", "boolean", "softcap", "sinks"])
def test_with_other_settings_the_gradients_agree(backend, rng, name):
    arrays = overflowing(rng, nk.bfloat16, 24, heads=2)[0]
    got = gradients(attention, arrays, **SETTINGS[name])
    with nk.options(backend="numpy"):
        assert_plain_columns_match(got, gradients(attention, arrays, **SETTINGS[name]), nk.bfloat16)


@pytest.mark.exhaustive
def test_a_packed_sequence_is_redone_alone(backend, rng):
    arrays, tame, _ = overflowing(rng, nk.bfloat16, 12)
    starts = [0, 7, 14], [0, 12, 24]
    mixed, plain = (
        [np.concatenate(x, axis=2)[0].swapaxes(0, 1) for x in zip(tame, y, strict=True)] for y in (arrays, tame)
    )
    got, alone = (gradients(nk.varlen_attention, x, *starts) for x in (mixed, plain))
    for name, gradient in got.items():
        np.testing.assert_array_equal(gradient[: len(gradient) // 2], alone[name][: len(gradient) // 2])
    with nk.options(backend="numpy"):
        assert_plain_columns_match(got, gradients(nk.varlen_attention, mixed, *starts), nk.bfloat16)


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
