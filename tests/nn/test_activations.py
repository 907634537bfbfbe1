import math

import numpy as np
import pytest
import scipy.special

import numbakern as nk
from tests.support.checks import epsilon, guarded, random, wide

pytestmark = pytest.mark.targets("numpy", "sm_90")


def silu(x):
    return x * scipy.special.expit(x)


def gelu(x):
    return x * scipy.special.ndtr(x)


def gelu_tanh(x):
    return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


def assert_near(got, want):
    inner = min(epsilon(got.dtype), epsilon(np.float32))
    np.testing.assert_allclose(wide(got), want, rtol=epsilon(got.dtype) / 2 + 4 * inner, atol=4 * inner)


@pytest.mark.parametrize(
    "dtype",
    [np.float32, *(pytest.param(each, marks=pytest.mark.exhaustive) for each in (np.float16, nk.bfloat16, np.float64))],
)
def test_plain_activations(backend, dtype):
    x = np.concatenate([np.linspace(-12, 12, 1001), [-60000, -200, 200, 60000, np.nan]]).astype(dtype)
    np.testing.assert_array_equal(wide(nk.relu(x)), np.maximum(wide(x), 0))
    assert_near(nk.silu(x), silu(wide(x)))
    assert_near(nk.gelu(x), gelu(wide(x)))
    assert_near(nk.gelu(x, approximate="tanh"), gelu_tanh(wide(x)))


@pytest.mark.targets("numpy", gpu=False)
def test_the_definition_of_gelu_keeps_its_digits_far_into_the_tail(backend):
    """The rounding of erfc's argument alone can cost x² / 2 units in the last place."""
    x = np.linspace(-37, 9, 50001)
    want = x * 0.5 * np.array([math.erfc(each / -math.sqrt(2)) for each in x])
    assert (np.abs(nk.gelu(x) - want) <= (4 + x**2 / 10) * epsilon(np.float64) * np.abs(want)).all()


@pytest.mark.parametrize("dtype", [np.float32, pytest.param(np.float64, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize(("op", "settings"), [(nk.silu, {}), (nk.gelu, {}), (nk.gelu, {"approximate": "tanh"})])
def test_the_limits_at_infinity(backend, op, settings, dtype):
    largest = np.finfo(dtype).max
    x = np.array([-np.inf, -largest, largest, np.inf, np.nan], dtype)
    y, pullback = nk.vjp(op, x, **settings)
    np.testing.assert_array_equal(y, [0, 0, largest, np.inf, np.nan])
    np.testing.assert_array_equal(pullback(np.ones_like(x))["x"], [0, 0, 1, 1, np.nan])


def test_minus_infinity_closes_a_gate(backend):
    x = np.array([-np.inf, 3], np.float32)
    y, pullback = nk.vjp(nk.silu_and_mul, x)
    assert (y.tolist(), pullback(np.ones_like(y))["x"].tolist()) == ([0], [0, 0])
    assert nk.linear(x[1:], x[1:, None], x[:1], activation="gelu").tolist() == [0]


@pytest.mark.parametrize(("op", "gate", "half"), [(nk.silu_and_mul, silu, 24), (nk.gelu_and_mul, gelu, 13)])
def test_gated_activations(backend, rng, op, gate, half):
    x = random(rng, (3, 5, 2 * half), nk.bfloat16)
    first, second = np.split(wide(x), 2, -1)
    with guarded(first.shape, x.dtype) as out:
        op(x, out=out)
    assert_near(out, gate(first) * second)
    assert_near(op(x, reverse=True), gate(second) * first)
    assert op(x[:0]).shape == (0, 5, half)


def test_bad_arguments(backend):
    with pytest.raises(ValueError, match=r"x has shape \(2, 3\); expected a last axis of even length"):
        nk.silu_and_mul(np.ones((2, 3)))
    with pytest.raises(ValueError, match="approximate is 'erf'"):
        nk.gelu(np.ones(2), "erf")
    with pytest.raises(TypeError, match="x has dtype complex128"):
        nk.relu(np.ones(2, complex))
