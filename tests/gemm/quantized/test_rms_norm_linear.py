"""`rms_norm_linear`, against the two ops that it stands for."""

import numpy as np
import pytest

import numbakern as nk
from numbakern.base import options
from numbakern.base.hardware import H100
from tests.gemm.quantized.samples import quantized, values
from tests.support.checks import assert_close, epsilon, guarded, random, skip_unless_hopper, wide

BF16, F16, F32 = nk.bfloat16, np.float16, np.float32
exhaustive = pytest.mark.exhaustive


def normed(x, norm_weight, eps):
    return wide(x) / np.sqrt(np.mean(wide(x) ** 2, -1, keepdims=True) + eps) * wide(norm_weight)


@pytest.mark.targets("numpy", "sm_90")
@pytest.mark.parametrize(
    ("format", "dtype", "m"),
    [
        ("int4", BF16, 1),
        (None, F16, 3),
        pytest.param("q4_k", F16, 1, marks=exhaustive),
        pytest.param("q6_k", BF16, 1, marks=exhaustive),
        pytest.param("int8", F32, 2, marks=exhaustive),
    ],
)
def test_it_is_the_norm_and_then_the_product(backend, rng, format, dtype, m):
    weight = quantized(rng, (2 * 37, 1280), format) if format else random(rng, (2 * 37, 1280), dtype)
    x, norm_weight, residual = random(rng, (m, 1280), dtype), random(rng, 1280, dtype), random(rng, (m, 37), dtype)
    gate, up = np.split(normed(x, norm_weight, 0.5) @ values(weight).T, 2, 1)
    with guarded((m, 37), dtype) as out:
        nk.rms_norm_linear(x, norm_weight, weight, eps=0.5, activation="relu", gated=True, residual=residual, out=out)
    assert_close(out, np.maximum(gate, 0) * up + wide(residual), max(2 * epsilon(dtype), 2e-6))


def test_a_step_of_decoding_takes_one_launch(rng):
    x, weight = np.zeros((1, 1280), BF16), quantized(rng, (64, 1280), "q4_k")
    with options.override(hardware=H100):
        assert nk.explain(nk.rms_norm_linear, x, x[0], weight, gated=True).launches == ("dequant_small_m_int8",)


@pytest.mark.parametrize(("size", "eps"), [(1e37, 1e-6), (1e-25, 1e-30), (0, 1e-6), (1e-25, 0)])
def test_squares_beyond_the_range_of_float32(backend, rng, size, eps):
    skip_unless_hopper()
    x, norm_weight = (size * rng.standard_normal((1, 1280))).astype(BF16), random(rng, 1280, BF16)
    weight = quantized(rng, (2 * 37, 1280), "int4")
    got = nk.rms_norm_linear(x, norm_weight, weight, eps=eps)
    assert_close(got, normed(x, norm_weight, eps) @ values(weight).T, epsilon(BF16))


@pytest.mark.parametrize("shapes", [((0, 32), (5, 32)), ((2, 0), (5, 0))])
def test_empty_operands(backend, rng, shapes):
    x, weight = (np.ones(shape, F32) for shape in shapes)
    got = nk.rms_norm_linear(x, np.ones(x.shape[1], F32), weight)
    np.testing.assert_array_equal(got, np.zeros((len(x), 5)))


def test_what_it_refuses(rng):
    x = np.ones((2, 32), F32)
    with pytest.raises(ValueError, match=r"norm_weight has shape \(31,\); expected \(32,\)"):
        nk.rms_norm_linear(x, x[0, 1:], x)
    with pytest.raises(TypeError, match="x is a QuantizedArray"):
        nk.rms_norm_linear(quantized(rng, (2, 32), "int8"), x[0], x)
