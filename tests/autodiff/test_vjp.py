"""What `vjp` does for every op."""

import inspect

import numpy as np
import pytest

import numbakern as nk
from numbakern.autodiff import rules
from tests.support.checks import random

pytestmark = pytest.mark.targets("numpy", gpu=False)
ONES = np.ones((2, 2), np.float32)


def test_rules_name_parameters_of_public_ops(backend):
    for op, rule in rules.every().items():
        assert getattr(nk, op.__name__) is op
        assert set(rule.parameters) <= set(inspect.signature(op).parameters)


def test_gradients_lie_where_results_do(backend):
    y, pullback = nk.vjp(nk.matmul, ONES, [[1.0, 2.0], [3.0, 4.0]])
    assert type(y) is np.ndarray and pullback([[1, 0], [0, 1]])["a"].tolist() == [[1, 3], [2, 4]]
    assert type(pullback(nk.asarray(ONES))["b"]) is nk.Array
    y, pullback = nk.vjp(nk.matmul, nk.asarray(ONES), ONES)
    assert type(y) is type(pullback(ONES)["b"]) is nk.Array


def test_any_layout_and_byte_order(backend, rng):
    x, dy = random(rng, (2, 4, 6), "f")
    want = nk.vjp(nk.rms_norm, x, np.ones(6, "f"))[1](dy)
    got = nk.vjp(nk.rms_norm, np.asfortranarray(x, ">f4"), np.broadcast_to(np.float32(1), 6))[1](dy.astype(">f8"))
    for name in want:
        np.testing.assert_allclose(got[name], want[name], 1e-6)


def test_host_arguments_may_change_before_the_pullback(backend):
    x = ONES.copy()
    y, pullback = nk.vjp(nk.matmul, x, x)
    x[...] = y[...] = np.nan
    assert (pullback(ONES)["a"] == 2).all()


def test_either_cotangent_of_two_may_be_left_out(backend, rng):
    x, dy, dsum = random(rng, (3, 2, 5), "d")
    pullback = nk.vjp(nk.rms_norm, x, return_sum=True)[1]
    np.testing.assert_allclose(pullback(dy)["x"] + pullback(None, dsum)["x"], pullback(dy, dsum)["x"])


@pytest.mark.parametrize(
    ("op", "args", "keywords", "error", "message"),
    [
        (nk.topk, (ONES, 1), {}, ValueError, "op is 'topk', which has no gradient; expected one of addmm"),
        ("matmul", (ONES, ONES), {}, ValueError, "op is 'matmul', which has no gradient"),
        (nk.linear, (ONES, ONES), {"activation": lambda x: x}, ValueError, "no gradient: activation is a function"),
        (nk.linear, (ONES, ONES), {"activation": "swish"}, ValueError, "activation is 'swish'"),
        (nk.linear, (ONES, ONES), {"activation": "gelu", "residual": np.ones(3)}, ValueError, "residual has shape"),
        (nk.linear, (None, ONES), {"activation": "gelu"}, TypeError, "x is None; expected an array"),
        (nk.matmul, ([[1]], [[2]]), {}, TypeError, "no gradient: expected an array of floats among a, b"),
        (nk.matmul, (ONES, ONES), {"out": ONES.copy()}, ValueError, "out is given"),
    ],
)
def test_what_has_no_gradient_says_so_at_once(backend, op, args, keywords, error, message):
    with pytest.raises(error, match=message):
        nk.vjp(op, *args, **keywords)


@pytest.mark.parametrize(
    ("cotangents", "error", "message"),
    [
        ((None,), TypeError, "dy is None"),
        ((ONES[0],), ValueError, r"dy has shape \(2,\); expected \(2, 2\)"),
        ((ONES * 1j,), TypeError, "dy has dtype complex64"),
        ((ONES, ONES), TypeError, "dstate is given; expected None"),
    ],
)
def test_bad_cotangents(backend, cotangents, error, message):
    with pytest.raises(error, match=message):
        nk.vjp(nk.relu, ONES)[1](*cotangents)


@pytest.mark.gpu
def test_a_training_step_can_be_captured(rng):
    def step(x, weight):
        y, pullback = nk.vjp(nk.linear, x, weight, activation="silu")
        return pullback(y)

    x, weight = (nk.asarray(random(rng, shape, nk.bfloat16)) for shape in ((40, 48), (56, 48)))
    want, got = step(x, weight), nk.capture(step, x, weight)(x, weight)
    assert all(nk.asnumpy(got[name]).tobytes() == nk.asnumpy(want[name]).tobytes() for name in want)
