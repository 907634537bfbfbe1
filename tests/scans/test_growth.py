"""Cutting time into pieces forms powers of a decay, and products with later tokens, that the definition does not."""

import numpy as np
import pytest

import numbakern as nk
from numbakern.base.options import override
from numbakern.scans.linear_attention.plans import ChunkedConfig, RecurrentConfig
from tests.scans import sequence_ops as ops
from tests.scans.linear_attention import models
from tests.support.checks import assert_close, epsilon

exhaustive = pytest.mark.exhaustive
SIZE = {"keys": 24, "values": 24}


def grown(rng, model, dtype, length):
    """The state is zero until the last tokens, and meanwhile grows by e⁸ with each."""
    given = models.inputs(rng, model, dtype, length=length, heads=1, **SIZE)
    models.main_operand(given)[:, :-3] = 0
    if model == "mamba2":
        given["A"][...], given["dt"][:, :-3], given["dt"][:, -3:] = 1, 8, -2
    else:
        given["log_decay"][:, :-3] = 8
    return given


@pytest.mark.parametrize(
    ("model", "dtype", "segments"),
    [
        ("delta", nk.bfloat16, 1),
        *(
            pytest.param(*case, marks=exhaustive)
            for case in [("delta", np.float32, 4), ("mamba2", np.float16, 3), ("rwkv7", nk.bfloat16, 1)]
        ),
    ],
)
def test_a_zero_matrix_stays_zero_however_much_it_grows(backend, rng, model, dtype, segments):
    with override(config=RecurrentConfig(segments) if dtype == np.float32 else ChunkedConfig(2, segments=segments)):
        models.check(model, grown(rng, model, dtype, 70))


@pytest.mark.parametrize("model", ["delta", *(pytest.param(name, marks=exhaustive) for name in ("mamba3", "keyed"))])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_nan_reaches_no_earlier_token_of_its_chunk(backend, rng, model, value):
    given = models.inputs(rng, model, nk.bfloat16, **SIZE)
    want = models.expected(model, given)[0]
    models.main_operand(given)[0, 25, 1, 3] = value
    y = models.OPS[model](**given)
    assert not np.isfinite(y[0, 25:, 1, 3]).any()
    y[0, 25:, 1, 3] = want[0, 25:, 1, 3]
    assert_close(y, want, epsilon(nk.bfloat16))


@exhaustive
def test_a_score_may_outgrow_float16(backend):
    q, v = np.full((1, 20, 1, 24), 300, np.float16), np.full((1, 20, 1, 24), 2.0**-14, np.float16)
    y = nk.linear_attention(q, q, v, scale=1)
    np.testing.assert_allclose(y[0, :, 0, 0], np.arange(1, 21) * 24 * 300**2 * 2.0**-14, rtol=1e-3)


@pytest.mark.targets("sm_90", "numpy")
@pytest.mark.parametrize(
    ("kernel", "dtype"), [("triangle", np.float32), pytest.param("panels", nk.bfloat16, marks=exhaustive)]
)
def test_the_quadratic_forms_agree_with_the_recurrence(backend, rng, kernel, dtype):
    given = ops.recurrent_attention(rng, dtype, 1, 60)
    given["decay"][0], given["v"][:, :-3, 0] = 8, 0
    given["v"][0, 50, 1, 2] = np.nan
    want = ops.expected(ops.recurrent_attention, given)[0]
    with nk.options(kernel=kernel):
        y = nk.dense_causal_attention(**given)
    np.testing.assert_array_equal(np.isnan(y), np.isnan(want))
    assert_close(np.where(np.isnan(y), 0, y), np.nan_to_num(want), 8 * epsilon(np.float32) + epsilon(dtype) / 2)


@pytest.mark.parametrize(
    "model",
    [ops.mamba1_scan, *(pytest.param(model, marks=exhaustive) for model in (ops.recurrent_attention, ops.rwkv8))],
    ids=lambda model: model.__name__,
)
@pytest.mark.parametrize("late", [False, True], ids=["gradients", "results"])
def test_a_zero_state_grows_over_whole_segments(backend, rng, model, late):
    """Either the state is zero until the last tokens, or it is always zero and its cotangent is until the first."""
    sizes = {} if model is ops.mamba1_scan else {"heads": 1, "keys": 8, "value_heads": 1}
    given, op = model(rng, np.float32, 1, 330, **sizes), getattr(nk, model.__name__)
    if model is ops.mamba1_scan:
        given["A"][...], given["dt"][...], given["dt_bias"][...] = 1.5, 1, 0
    else:
        given["decay"][...] = 8
    given["x" if "x" in given else "q"][:, : -3 if late else None] = 0
    if model is ops.rwkv8:
        given["eps"] = 1.0
    with nk.options(kernel="fused" if model is ops.mamba1_scan else "recurrent"):
        assert nk.explain(op, **given).config.segments > 1
        y, pullback = nk.vjp(op, **given)
        if late:
            assert_close(y, ops.expected(model, given)[0], 2e-6, 1e-3)
            return
        dy = np.zeros_like(y)
        dy[:, :3] = 1
        found = pullback(dy)
    with nk.options(backend="numpy"):
        for name, want in nk.vjp(op, **given)[1](dy).items():
            np.testing.assert_allclose(found[name], want, rtol=0, atol=1e-5 * abs(want).max(), equal_nan=False)
