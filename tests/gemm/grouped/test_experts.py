"""What `route`, `grouped_linear` and `moe` mean, on every back end."""

import numpy as np
import pytest

import numbakern as nk
from tests.support.checks import assert_close, epsilon, guarded, random, wide
from tests.support.experts import assert_gradients, exact_grouped, exact_moe, layer, scaled

BF16, F16, F32, F64 = nk.bfloat16, np.float16, np.float32, np.float64
exhaustive = pytest.mark.exhaustive
mostly_numpy = pytest.mark.targets("numpy", exhaustive=["sm_90"])


def exact_route(logits, k, scoring, normalize):
    logits = wide(logits)
    experts = np.argsort(-logits, axis=-1, kind="stable")[..., :k]
    odds = np.exp(logits)
    scores = odds / (1 + odds if scoring == "sigmoid" else odds.sum(-1, keepdims=True))
    weights = np.take_along_axis(scores, experts, -1)
    return weights / weights.sum(-1, keepdims=True) if normalize else weights, experts


@pytest.mark.targets("numpy", "sm_90")
@pytest.mark.parametrize(
    ("dtype", "scoring", "normalize"),
    [
        (F32, "sigmoid", True),
        pytest.param(BF16, "softmax", True, marks=exhaustive),
        pytest.param(F64, "softmax", False, marks=exhaustive),
        pytest.param(F16, "sigmoid", False, marks=exhaustive),
    ],
)
def test_route(backend, rng, dtype, scoring, normalize):
    """Logits tie, are masked, or are so low that their scores vanish in float32."""
    logits = (2 * rng.standard_normal((2, 3, 70))).round(1).astype(dtype)
    logits[0, 0], logits[0, 1, 2:], logits[0, 2] = 1, -np.inf, logits[0, 2] - 200
    for k in (5, 40):
        weights, experts = nk.route(logits, k, scoring=scoring, normalize=normalize)
        want = exact_route(logits, k, scoring, normalize)
        np.testing.assert_array_equal(experts, want[1], strict=True)
        assert weights.dtype == dtype
        assert_close(weights, want[0], 2 * epsilon(dtype))
    logits[1, 0, [9, 50]] = np.nan
    assert (nk.route(logits, 3, scoring=scoring, normalize=normalize).experts == nk.topk(logits, 3).indices).all()


@pytest.mark.targets("numpy", "sm_90")
@pytest.mark.parametrize(
    ("offsets", "message"),
    [
        ([1, 2, 3, 4], "offsets starts with 1; expected 0"),
        ([0, 5, 2, 99], "offsets holds 2 after 5"),
        ([0, -3, 2, 4], "offsets holds -3 after 0"),
        ([0, 2, 2**40, 2**41], f"offsets holds {2**40}; expected at most the 200 rows"),
    ],
)
@pytest.mark.parametrize("n", [136, 0])
def test_bad_offsets(backend, offsets, message, n):
    x, weight, bias = np.ones((200, 88), BF16), np.ones((3, n, 88), BF16), np.ones((3, n), BF16)
    for given in (offsets, nk.asarray(offsets)):
        with guarded((200, n), BF16) as y, pytest.raises(ValueError, match=f"grouped_linear: {message}"):
            nk.asnumpy(nk.grouped_linear(x, weight, given, bias, activation="silu", out=y))


@pytest.mark.targets("numpy", "sm_90")
@pytest.mark.parametrize("tokens", [1, 150])
@pytest.mark.parametrize("value", [5, -2, 2**32])
def test_an_expert_out_of_range(backend, rng, tokens, value):
    *arguments, experts = layer(rng, BF16, tokens)
    experts[-1, 1] = value
    for given in (experts, nk.asarray(experts)):
        with guarded((tokens, 72), BF16) as y, pytest.raises(ValueError, match=f"moe: experts holds {value}; .* to 4"):
            nk.asnumpy(nk.moe(*arguments, given, out=y))


@pytest.mark.targets("numpy", "sm_90")
@pytest.mark.parametrize("tokens", [1, 150])
def test_one_graph_serves_any_routing(backend, rng, tokens):
    *arguments, first = layer(rng, BF16, tokens)
    resident, experts = list(map(nk.asarray, arguments)), nk.asarray(first)
    step = nk.capture(lambda experts: nk.moe(*resident, experts), experts)
    for chosen in (first, np.full_like(first, 3), np.full_like(first, -1), 4 - first):
        assert_close(step(nk.asarray(chosen)), exact_moe(*arguments, chosen), epsilon(BF16), 20 * epsilon(BF16))


@pytest.mark.targets("numpy", "sm_90")
def test_padding_changes_no_bit(backend, rng):
    x, gate_up, down, weights, experts = layer(rng, BF16, 150)
    experts[140:] = -1
    clean = nk.moe(x, gate_up, down, weights, experts)
    x[140:] = weights[140:] = np.nan
    np.testing.assert_array_equal(wide(nk.moe(x, gate_up, down, weights, experts)), wide(clean))
    assert not wide(clean)[140:].any()


@pytest.mark.parametrize(("x_scale", "down_scale"), [(1000, 2**-8), (2**-13, 2**14)])
@mostly_numpy
def test_a_float16_hidden_layer_neither_overflows_nor_vanishes(backend, rng, x_scale, down_scale):
    x, gate_up, down, *routed = layer(rng, F16, 9)
    arguments = x * F16(x_scale), gate_up, down * F16(down_scale), *routed
    assert_close(nk.moe(*arguments), exact_moe(*arguments), epsilon(F16), 20 * epsilon(F16))


@pytest.mark.parametrize(
    "sizes", [{"experts": 40, "tokens": 700}, {"width": 13, "inner": 7}, {"top_k": 11}, {"top_k": 0}, {"inner": 0}]
)
@mostly_numpy
def test_odd_sizes(backend, rng, sizes):
    arguments = layer(rng, F32, **{"tokens": 6, "width": 16, "inner": 8} | sizes)
    assert_close(nk.moe(*arguments), exact_moe(*arguments), 4 * epsilon(F32), 100 * epsilon(F32))


@mostly_numpy
def test_mixed_dtypes_promote(backend, rng):
    x, gate_up, down, weights, experts = layer(rng, F32, 6)
    arguments = x, gate_up.astype(BF16), down.astype(F16), weights.astype(F64), experts.astype(np.uint8)
    y = nk.moe(*arguments, activation=lambda value: value if value > 0 else 0.0)
    assert y.dtype == F32
    assert_close(y, exact_moe(*arguments, "relu"), 4 * epsilon(F32))


@mostly_numpy
def test_empty_products(backend, rng):
    x, weight, bias = np.ones((5, 0), F32), np.ones((2, 4, 0), F32), random(rng, (2, 4), F32)
    want = exact_grouped(x, weight, [0, 1, 3], bias, "relu")
    np.testing.assert_array_equal(nk.grouped_linear(x, weight, [0, 1, 3], bias, activation="relu"), want)
    with guarded((5, 3), F16) as y:
        assert not wide(nk.grouped_linear(np.ones((5, 8), F16), np.ones((0, 3, 8), F16), [0], out=y)).any()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"gate_up": np.ones((5, 79, 72))}, ValueError, r"gate_up has shape \(5, 79, 72\); expected \(E, 2 I, 72\)"),
        ({"down": np.ones((5, 40, 72))}, ValueError, r"down has shape \(5, 40, 72\); expected \(5, 72, 40\)"),
        ({"weights": np.ones((3, 1))}, ValueError, "weights has shape"),
        ({"experts": np.ones((4, 2), int)}, ValueError, r"experts has shape \(4, 2\); expected \(3, k\)"),
        ({"experts": np.ones((3, 2))}, TypeError, "experts has dtype float64"),
    ],
)
def test_bad_arguments(rng, change, error, message):
    arguments = dict(zip(("x", "gate_up", "down", "weights", "experts"), layer(rng, F64, 3), strict=True))
    with nk.options(backend="numpy"), pytest.raises(error, match=message):
        nk.moe(**arguments | change)


@pytest.mark.parametrize("dtype", [F64, BF16])
@pytest.mark.parametrize("activation", [None, "relu", "silu"])
@pytest.mark.parametrize("gated", [False, True])
@mostly_numpy
def test_the_gradients_of_grouped_linear(backend, rng, dtype, activation, gated):
    arguments = {"x": random(rng, (30, 24), dtype), "weight": scaled(rng, (4, 16, 24), dtype)}
    arguments |= {"offsets": np.array([0, 9, 9, 10, 27]), "bias": random(rng, (16,) if gated else (4, 16), dtype)}
    assert_gradients(rng, nk.grouped_linear, exact_grouped, arguments, dtype, activation=activation, gated=gated)


@pytest.mark.parametrize("dtype", [F64, BF16, F16])
@mostly_numpy
def test_the_gradients_of_moe(backend, rng, dtype):
    x, gate_up, down, weights, experts = layer(rng, dtype, 12)
    experts[experts == 1], weights = -1, weights.astype(dtype)
    batched = {"x": x, "weights": weights, "experts": experts}
    arguments = {name: each.reshape(3, 4, -1) for name, each in batched.items()} | {"gate_up": gate_up, "down": down}
    assert_gradients(rng, nk.moe, exact_moe, arguments, dtype)


@mostly_numpy
def test_float16_gradients_are_finite_where_the_true_ones_are(backend, rng):
    x, gate_up, down, *routed = layer(rng, F16, 9)
    arguments, dy = (x * F16(1000), gate_up, down * F16(2**-8), *routed), random(rng, x.shape, F16) * F16(2**-9)
    exact = nk.vjp(nk.moe, *map(wide, arguments[:4]), routed[1])[1](wide(dy))
    for name, gradient in nk.vjp(nk.moe, *arguments)[1](dy).items():
        assert_close(gradient, exact[name], epsilon(F16), 40 * epsilon(F16))


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
@pytest.mark.parametrize("normalize", [False, True])
@mostly_numpy
def test_the_gradient_of_route(backend, rng, scoring, normalize):
    arguments, settings = {"logits": random(rng, (2, 5, 9), F64)}, {"k": 3, "scoring": scoring, "normalize": normalize}
    assert_gradients(rng, nk.route, lambda **given: exact_route(**given)[0], arguments, F64, **settings)
