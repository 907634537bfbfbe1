"""`linear(gated=True)`: each kernel forced in turn against float64, and what it means on every back end."""

import functools

import numpy as np
import pytest

import numbakern as nk
from numbakern.base import options
from numbakern.base.hardware import KNOWN
from numbakern.call.explain import program_of
from numbakern.gemm.dense.plans import GemvConfig, MmaConfig, SimtConfig
from numbakern.gemm.dense.wgmma_plans import WgmmaConfig
from tests.support.checks import assert_close, epsilon, guarded, random, skip_unless_hopper, wide
from tests.support.experts import assert_gradients, bound, gate, rare, scaled

BF16, F16, F32, F64 = nk.bfloat16, np.float16, np.float32, np.float64
mostly_numpy = pytest.mark.targets("numpy", exhaustive=["sm_90"])


def exact(x, weight, bias=0, residual=0, activation="silu", gated=True):
    return gate(wide(x) @ wide(weight).T + wide(bias), activation) + wide(residual)


def operands(rng, dtype, m, n, k):
    terms = {"bias": random(rng, (2 * n,), dtype), "residual": random(rng, (m, n), dtype)}
    return {"x": random(rng, (m, k), dtype), "weight": scaled(rng, (2 * n, k), dtype)} | terms


@pytest.mark.parametrize(
    ("kernel", "config", "dtype", "m", "transposed"),
    [
        ("wgmma", WgmmaConfig(128, 256, cluster_m=2), BF16, 200, False),
        ("gemv", GemvConfig(2, 32, 4, 4, splits=2), F32, 2, False),
        rare("gemv", None, BF16, 1, False),
        rare("gemv", None, F16, 3, True),
        rare("wgmma", WgmmaConfig(128, 128, pingpong=True, cluster_m=2), F16, 200, True),
        rare("wgmma", WgmmaConfig(192, 160, consumers=3, cluster_n=2), BF16, 200, False),
        rare("wgmma", WgmmaConfig(64, 32, consumers=1), BF16, 5, False),
        rare("wgmma", WgmmaConfig(64, 64, consumers=1, splits=3), BF16, 5, False),
        rare("mma", MmaConfig(128, 128, 2, 2), F16, 140, False),
        rare("mma", None, F64, 9, True),
        rare("simt", SimtConfig(128, 128, 8, 8, 8), F32, 140, False),
        rare("simt", None, F32, 70, True),
        rare("bf16x6_wgmma", None, F32, 70, False),
        rare("dmma", None, F64, 70, False),
        rare("long_k", None, F32, 2, False),
    ],
)
def test_each_kernel(backend, rng, kernel, config, dtype, m, transposed):
    """Halves end inside a tile, are shorter than one, or do not start on a vector."""
    if "wgmma" in kernel or kernel == "dmma":
        skip_unless_hopper()
    for n in (3,) if kernel == "long_k" else (136, 8) if config else (136, 8, 21):
        given = operands(rng, dtype, m, n, 328)
        stored = given | ({"weight": nk.asarray(given["weight"].T.copy()).T} if transposed else {})
        with options.override(kernel=kernel, config=config), guarded((m, n), dtype) as y:
            nk.linear(**stored, activation="silu", gated=True, out=y)
        assert_close(y, exact(**given), bound(dtype, 328), 30 * bound(dtype, 328))


@pytest.mark.targets(exhaustive=["sm_90"])
def test_tf32_takes_the_largest_floats_in_either_half(backend, rng):
    skip_unless_hopper()
    x, weight = np.eye(64, dtype=F32) / 4, np.ones((144, 64), F32)
    weight[3, 5] = weight[72 + 70, 9] = np.finfo(F32).max
    with nk.options(kernel="wgmma"):
        y = nk.linear(x, weight, gated=True, precision="tf32")
    np.testing.assert_allclose(y, exact(x, weight, activation=None), rtol=1e-3)


@pytest.mark.parametrize("rows", [1, 16, 4096])
def test_a_llama_layer_takes_one_launch(rows):
    arguments = np.empty((rows, 4096), F16), np.empty((2 * 14336, 4096), F16)
    for card in KNOWN:
        program = program_of(nk.linear, arguments, {"activation": "silu", "gated": True}, card)
        assert len(program.launches) == 1 and not program.scratch_bytes


@mostly_numpy
def test_terms_broadcast_and_sizes_may_be_zero(backend, rng):
    for x_shape, n in (((16,), 4), ((2, 3, 16), 4), ((300, 16), 1), ((3, 0), 4), ((3, 16), 0)):
        x, weight = random(rng, x_shape, F32), scaled(rng, (2 * n, x_shape[-1]), F32)
        for bias in (F32(0.5), random(rng, (*x_shape[:-1], 2 * n), F32)):
            y = nk.linear(x, weight, bias, residual=F32(2), gated=True)
            np.testing.assert_allclose(y, exact(x, weight, bias, 2, None).astype(F32), atol=1e-5, strict=True)


@mostly_numpy
def test_float16_halves_may_overflow_where_their_product_does_not(backend):
    x, weight = np.full((1, 64), 100, F16), np.repeat(np.array([[100], [2**-20]], F16), 64, 1)
    np.testing.assert_allclose(nk.linear(x, weight, activation="silu", gated=True), exact(x, weight), rtol=1e-3)


@mostly_numpy
def test_a_quantized_weight(backend, rng):
    given = operands(rng, BF16, 3, 64, 256)
    weight = nk.quantize(given["weight"], "int8")
    want = exact(**given | {"weight": nk.dequantize(weight, F32)})
    y, pullback = nk.vjp(nk.linear, **given | {"weight": weight}, activation="silu", gated=True)
    assert_close(y, want, epsilon(BF16))
    assert_close(nk.linear(**given | {"weight": weight}, activation="silu", gated=True), want, epsilon(BF16))
    assert pullback(y)["x"].shape == (3, 256)


@pytest.mark.targets(exhaustive=["sm_90"])
@pytest.mark.parametrize(("m", "k"), [(2000, 32), (8, 2000)])
def test_host_arrays_are_streamed_with_whole_halves(backend, rng, m, k):
    given = operands(rng, F32, m, 32, k)
    with nk.options(memory_limit=200_000):
        y = nk.linear(**given, activation="silu", gated=True)
    assert_close(y, exact(**given), bound(F32, k), 30 * bound(F32, k))


@pytest.mark.parametrize("dtype", [F64, BF16])
@pytest.mark.parametrize("activation", [None, "relu", "silu"])
@mostly_numpy
def test_gradients(backend, rng, dtype, activation):
    assert_gradients(rng, nk.linear, exact, operands(rng, dtype, 9, 8, 24), dtype, activation=activation, gated=True)


@pytest.mark.targets("numpy", gpu=False)
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight": np.ones((7, 4))}, r"weight has shape \(7, 4\); expected an even number"),
        ({"bias": np.ones(3)}, "bias has shape"),
        ({"residual": np.ones(6)}, "residual has shape"),
    ],
)
def test_bad_shapes(backend, change, message):
    for call in (nk.linear, functools.partial(nk.vjp, nk.linear)):
        with pytest.raises(ValueError, match=message):
            call(**{"x": np.ones(4), "weight": np.ones((6, 4)), "gated": True} | change)


@pytest.mark.targets("numpy", gpu=False)
def test_integers_are_refused(backend):
    with pytest.raises(TypeError, match="gated=True expects real floats"):
        nk.linear(np.ones(4, int), np.ones((6, 4), int), gated=True)
