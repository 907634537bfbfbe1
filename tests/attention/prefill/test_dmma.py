"""float64 attention on tensor cores. Most tests keep to a head size of 16, so that they share a small kernel."""

import math

import numpy as np
import pytest

import numbakern as nk
from numbakern.base import options
from numbakern.base.hardware import A100, H100, RTX_4090, T4
from numbakern.call.explain import program_of
from tests.attention.oracle import check, forcing, in_pages, inputs
from tests.support.checks import hardware

attention = nk.scaled_dot_product_attention
exhaustive = pytest.mark.exhaustive


def doubles(rng, *shape, head_dim=16, head_dim_v=None):
    return inputs(rng, *shape, head_dim, head_dim_v, np.float64)


def run(kernel, *arrays, **settings):
    with forcing(kernel):
        return attention(*arrays, **settings)


@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        ((1, 2, 2, 130, 257), {}),
        ((2, 3, 1, 50, 50), {"causal": True}),
        ((1, 2, 1, 70, 3), {"causal": True}),
        ((3, 2, 1, 40, 200), {"causal": True, "q_lengths": [40, 0, 17], "kv_lengths": [0, 200, 131]}),
        ((1, 1, 1, 33, 100), {"window": (None, 5), "scale": -0.3}),
    ],
)
def test_ragged_shapes(backend, rng, shape, settings):
    check("dmma", attention, *doubles(rng, *shape, head_dim=13, head_dim_v=7), **settings)


def test_packed_sequences_with_a_window_and_a_cap(backend, rng):
    q, k, v = (x[0].swapaxes(0, 1) for x in doubles(rng, 1, 2, 1, 105, 210, head_dim_v=32))
    k[200:] = v[200:] = q[100:] = np.nan
    check("dmma", nk.varlen_attention, q, k, v, [0, 0, 3, 100], [0, 5, 5, 200], window=(37, 11), softcap=2.5)


def test_pages_and_splits_of_the_keys(backend, rng):
    q, k, v = doubles(rng, 1, 2, 1, 9, 1200)
    arrays = q, *in_pages(rng, k, v, 12), [1190]
    with forcing("dmma"):
        assert len(nk.explain(nk.paged_attention, *arrays).launches) == 2
    check("dmma", nk.paged_attention, *arrays)


@exhaustive
@pytest.mark.parametrize("dtype", [bool, np.float64, np.float32])
def test_masks(backend, rng, dtype):
    mask = (rng.random((2, 1, 40, 70)) < 0.5) if dtype is bool else rng.standard_normal((2, 1, 40, 70)).astype(dtype)
    mask[0, 0, 3] = False if dtype is bool else -np.inf
    got = check("dmma", attention, *doubles(rng, 2, 2, 1, 40, 70), mask=mask, kv_lengths=[69, 70])
    assert not got[0, :, 3].any()


def alibi(score, batch, head, q_index, k_index):
    return score - 2.0 ** -(head + 1) * abs(q_index - k_index) + 0.01 * batch * math.sin(k_index)


@exhaustive
def test_score_mod(backend, rng):
    check("dmma", attention, *doubles(rng, 2, 4, 2, 9, 70), score_mod=alibi, causal=True)


@exhaustive
@pytest.mark.targets("sm_80", "sm_90")
@pytest.mark.parametrize(("head_dim", "head_dim_v"), [(64, 64), (128, 128), (80, 100)])
def test_every_candidate(backend, rng, head_dim, head_dim_v):
    arrays = doubles(rng, 1, 2, 1, 100, 150, head_dim=head_dim, head_dim_v=head_dim_v)
    with forcing("dmma"):
        choice = program_of(attention, arrays, {}).choices[0]
    for config in choice.kernel.candidates(choice.problem, hardware()):
        with options.override(config=config):
            check("dmma", attention, *arrays, causal=True)


def test_the_exponential_is_within_a_unit_down_to_the_subnormal_numbers(backend, rng):
    """Two keys have the scores 0 and x, and the values 0 and 1. Below -37, the result is exp(x) itself."""
    x = np.concatenate([rng.uniform(-708, -37, 800), rng.uniform(-750, -708, 200), [-1e300, -(2.0**52), -1100]])
    q, k = np.zeros((1, 1, len(x), 16)), np.zeros((1, 1, 2, 16))
    q[..., 0], k[..., 1, 0] = x, 1
    want = np.exp(x.astype(np.longdouble))
    error = abs(run("dmma", q, k, k, scale=1)[0, 0, :, 0] - want)
    assert (error <= np.spacing(want.astype(np.float64))).all()


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1.7e308, 1e-310])
@pytest.mark.parametrize("operand", range(3))
def test_extreme_values_give_what_the_plain_kernel_gives(backend, rng, operand, value):
    arrays = doubles(rng, 1, 1, 1, 20, 70)
    arrays[operand][..., 5, 3] = value
    for got, want in zip(*(run(kernel, *arrays, return_lse=True) for kernel in ("dmma", "tiled")), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-13, atol=1e-14)


def test_nan_in_the_padding_changes_no_bit(backend, rng):
    (q, k, v), results = doubles(rng, 2, 2, 1, 5, 60), []
    for padding in (0, np.nan):
        q[1, :, 2:] = k[0, :, 13:] = v[0, :, 13:] = padding
        results.append(run("dmma", q, k, v, q_lengths=[5, 2], kv_lengths=[13, 60]).tobytes())
    assert results[0] == results[1]


@pytest.mark.gpu
def test_the_backward_pass_rounds_its_scores_alike(rng):
    """Each query's weights sum to 1, so with dy = 1 a column of dv sums to the number of queries.

    The tensor cores round as the backward kernel's chain of FMAs does, which the emulator does not model.
    """
    q, k, v = doubles(rng, 1, 1, 1, 40, 40)
    dv = nk.vjp(attention, 1e8 * q, 1e8 * k, v)[1](np.ones_like(q))["v"]
    np.testing.assert_allclose(dv.sum(axis=2), 40, rtol=1e-12)


@pytest.mark.parametrize(("card", "kernel"), [(H100, "dmma"), (A100, "dmma"), (RTX_4090, "tiled"), (T4, "tiled")])
def test_which_cards_use_it(card, kernel):
    def chosen(queries, head_dim):
        q, k = np.empty((1, 4, queries, head_dim)), np.empty((1, 4, 500, head_dim))
        return program_of(attention, (q, k, k), {}, card).choices[0].kernel.name

    assert (chosen(500, 128), chosen(500, 256), chosen(1, 64)) == (kernel, "tiled", "tiled")


@exhaustive
@pytest.mark.parametrize("card", [A100, H100], ids=lambda card: card.architecture)
@pytest.mark.parametrize("head_dim", [64, 128])
def test_it_compiles(card, head_dim):
    """The widest tiles may spill a value or two, and are still the fastest."""
    q = np.empty((4, 16, 2048, head_dim))
    binary = program_of(attention, (q, q, q), {}, card).launches[0].binary()
    assert ".f64.f64.f64.f64" in binary.ptx and binary.resources.stack_bytes <= 32


@pytest.mark.gpu
@pytest.mark.parametrize("head_dim", [64, 128])
def test_long_sequences_repeat_their_bits(rng, head_dim):
    arrays = doubles(rng, 2, 4, 2, 1500, 3000, head_dim=head_dim)
    assert check("dmma", attention, *arrays, causal=True).tobytes() == run("dmma", *arrays, causal=True).tobytes()
