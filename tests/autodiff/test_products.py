import numpy as np
import pytest

import numbakern as nk
from numbakern.runtime import backends
from tests.support.checks import assert_close, random, wide
from tests.support.gradients import check_against_numpy, check_differences

on_host = pytest.mark.targets("numpy", gpu=False)
ACTIVATIONS = [None, "relu", "gelu", "gelu_tanh", "silu"]
SHAPES = [
    ((3, 4), (4, 5)),
    ((4,), (4,)),
    ((4,), (2, 4, 5)),
    ((2, 3, 4), (4,)),
    ((2, 3, 4), (4, 5)),
    ((3, 4), (2, 4, 5)),
    ((2, 1, 3, 4), (6, 4, 5)),
    ((1, 2, 1, 4), (3, 2, 4, 1)),
    ((0, 3, 4), (4, 5)),
    ((3, 0), (0, 5)),
]


@on_host
@pytest.mark.parametrize("kinds", ["dd", "DD", "dD", "Dd"])
@pytest.mark.parametrize(("left", "right"), SHAPES)
def test_matmul(backend, rng, left, right, kinds):
    check_differences(nk.matmul, random(rng, left, kinds[0]), random(rng, right, kinds[1]), expect="ab")


@on_host
@pytest.mark.parametrize(("kind", "alpha", "beta"), [("d", 1, 1), ("d", -0.5, 3), ("d", 2, 0), ("D", 1 + 2j, -1j)])
def test_addmm(backend, rng, kind, alpha, beta):
    c, a, b = (random(rng, shape, kind) for shape in ((3, 1), (2, 3, 4), (4, 5)))
    check_differences(nk.addmm, c, a, b, alpha=alpha, beta=beta, expect="abc")


@on_host
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(("rows", "residual"), [((2, 3), None), ((2, 3), (3, 5)), ((), (5,)), ((0,), None)])
def test_linear(backend, rng, activation, rows, residual):
    x, weight, bias = (random(rng, shape, "d") for shape in ((*rows, 4), (5, 4), 5))
    keywords = {"activation": activation, "residual": residual and random(rng, residual, "d")}
    assert len(check_differences(nk.linear, x, weight, bias, **keywords)) == 3 + bool(residual)


@pytest.mark.exhaustive
def test_the_kernels_pass_central_differences(backend, rng):
    x, weight, bias, residual = (random(rng, shape, "d") for shape in ((2, 9, 20), (24, 20), 24, (2, 9, 24)))
    check_differences(nk.linear, x, weight, bias, residual=residual, activation="gelu")


@pytest.mark.exhaustive
def test_complex_kernels(backend, rng):
    check_differences(nk.matmul, random(rng, (2, 9, 12), "D"), random(rng, (12, 10), "D"))


@pytest.mark.targets("numpy", exhaustive=["sm_90"])
@pytest.mark.parametrize("activation", ["silu", pytest.param("relu", marks=pytest.mark.exhaustive)])
def test_linear_in_half_precision(backend, rng, activation):
    x, weight, bias = (random(rng, shape, nk.bfloat16) for shape in ((2, 20, 48), (56, 48), 56))
    check_against_numpy(nk.linear, x, weight, bias, activation=activation, rms=6e-3)
    y, _ = nk.vjp(nk.linear, x, weight, bias, activation=activation)
    assert y.dtype == x.dtype
    assert_close(y, nk.linear(wide(x), wide(weight), wide(bias), activation=activation), 2e-3, 3e-2)


@on_host
def test_gradients_have_their_arguments_dtypes(backend, rng):
    x, weight, bias = random(rng, (6, 8), np.float16), random(rng, (40, 8), np.float16), random(rng, 40, np.float32)
    check_against_numpy(nk.linear, x, weight, bias, activation="gelu", out_dtype=np.float32, rms=1e-3)
    check_against_numpy(nk.matmul, x, weight.T.astype(np.float32), rms=1e-3)
    check_differences(nk.matmul, random(rng, (6, 8), np.int32), wide(weight.T), expect="b")


@on_host
@pytest.mark.parametrize("op", [nk.matmul, nk.linear])
def test_a_shared_weight_makes_no_buffer_for_each_batch(backend, rng, monkeypatch, op):
    x, weight = nk.asarray(random(rng, (50, 2, 64), "f")), nk.asarray(random(rng, (64, 64), "f"))
    y, pullback = nk.vjp(op, x, weight)
    sizes, adopt = [], backends.HOST.adopt
    monkeypatch.setattr(backends.HOST, "adopt", lambda memory: sizes.append(memory.size) or adopt(memory))
    pullback(y)
    assert sorted(sizes) == [weight.nbytes, x.nbytes]


@on_host
def test_a_quantized_operand_is_a_constant(backend, rng):
    x, weight = random(rng, (3, 64), "d"), random(rng, (5, 64), "d")
    check_differences(nk.linear, x, nk.quantize(weight, "int4"), activation="silu", expect=["x"])
    check_differences(nk.linear, nk.quantize(x, "int8"), weight, expect=["weight"])
    y, pullback = nk.vjp(nk.linear, x, nk.asarray(nk.quantize(weight, "int4")))
    assert type(y) is type(pullback(x[:, :5])["x"]) is nk.Array


@pytest.mark.parametrize("backend_name", ["numpy", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("format", ["ternary", "binary", "int8"])
def test_bitlinear_passes_gradients_straight_through(backend_name, rng, format):
    x, weight, bias, dy = (random(rng, shape, "f") for shape in ((2, 3, 32), (5, 32), 5, (2, 3, 5)))
    with nk.options(backend=backend_name):
        got = nk.vjp(nk.bitlinear, x, weight, bias, weight_format=format, activation="gelu")[1](dy)
    with nk.options(backend="numpy"):
        rounded = (nk.dequantize(nk.quantize(*pair), np.float64) for pair in ((x, "int8"), (weight, format)))
        want = nk.vjp(nk.linear, *rounded, bias, activation="gelu")[1](dy)
    assert got.keys() == want.keys()
    for name in want:
        assert_close(got[name], want[name], 5e-6)


@pytest.mark.targets("numpy", exhaustive=["sm_90"])
@pytest.mark.parametrize("op", [nk.matmul, nk.linear])
@pytest.mark.parametrize(("dy", "operand"), [(2.0**20, 2.0**-12), (2.0**-26, 2.0**12)])
def test_a_wide_cotangent_keeps_its_range(backend, op, dy, operand):
    x = np.full((16, 16), operand, np.float16)
    for gradient in nk.vjp(op, x, x, out_dtype=np.float32)[1](np.full(x.shape, dy)).values():
        assert gradient.dtype == np.float16 and (gradient == 16 * dy * operand).all()


@pytest.mark.targets("numpy", exhaustive=["sm_90"])
@pytest.mark.parametrize(("dy", "factor", "operand"), [(2.0**10, 2.0**10, 2.0**-12), (2.0**-13, 2.0**-13, 2.0**12)])
def test_addmm_scales_unrounded_sums(backend, dy, factor, operand):
    x = np.full((16, 16), operand, np.float16)
    found = nk.vjp(nk.addmm, np.float32(0), x, x, alpha=factor, beta=factor)[1](np.full(x.shape, dy))
    assert found["c"] == 256 * dy * factor
    assert (found["a"] == 16 * dy * factor * operand).all() and (found["b"] == found["a"]).all()
