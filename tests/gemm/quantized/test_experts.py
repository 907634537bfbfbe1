"""`grouped_linear` and `moe` on quantized weights, against float64 products of the values that they stand for."""

import numpy as np
import pytest

import numbakern as nk
from numbakern.base import options
from numbakern.base.hardware import A100, H100, T4
from numbakern.bench.inputs import random_array
from numbakern.call.explain import program_of
from numbakern.gemm.quantized.params import WgmmaConfig
from numbakern.quantization.formats import FORMATS
from numbakern.quantization.scheme import scheme_for
from tests.gemm.quantized.samples import beyond_float16, quantized, values
from tests.support.checks import assert_close, epsilon, guarded, random, skip_unless_hopper, wide
from tests.support.compiling import compiled, float64_arithmetic
from tests.support.experts import exact_grouped, exact_moe

BF16, F16, F32, F64 = nk.bfloat16, np.float16, np.float32, np.float64
OFFSETS, ROWS = np.array([0, 3, 3, 22, 23], np.int32), 27
"""An expert has no rows, one has several tiles, and the last rows have no expert."""


def case(*fields, default=False):
    return pytest.param(*fields, marks=() if default else pytest.mark.exhaustive)


def forcing(kernel, config=None):
    if kernel == "decoding_wgmma":
        skip_unless_hopper()
    return options.override(kernel=kernel, config=config)


def layer(x, gate_up, down, *routing):
    return exact_moe(x, values(gate_up), values(down), *routing)


def check_product(rng, weight, dtype, gated, offsets=OFFSETS, rows=ROWS):
    """The rows that have no expert hold NaN."""
    x, bias = random(rng, (rows, weight.shape[2]), dtype), random(rng, weight.shape[:2], dtype)
    x[offsets[-1] :] = np.nan
    settings = {"activation": "silu", "gated": True} if gated else {}
    want = exact_grouped(x, values(weight), offsets, bias, **settings)
    with guarded(want.shape, dtype) as out:
        nk.grouped_linear(x, weight, nk.asarray(offsets), bias, out=out, **settings)
    rms = max(epsilon(dtype), 1e-6 if dtype == F32 else 1e-14)
    assert_close(out, want, rms, 40 * rms)


def routed(rng, tokens, experts, top_k):
    choices = rng.integers(experts, size=(tokens, top_k))
    choices[0, 1] = -1
    return rng.uniform(0.2, 1, choices.shape).astype(F32), choices


@pytest.mark.targets("numpy")
@pytest.mark.parametrize("format", FORMATS)
def test_every_format_on_the_host(backend, rng, format):
    check_product(rng, quantized(rng, (4, 6, 256), format), F64, gated=False)
    gate_up, down = quantized(rng, (3, 512, 256), format), quantized(rng, (3, 256, 256), format)
    given = random(rng, (5, 256), F64), gate_up, down, *routed(rng, 5, 3, 2)
    assert_close(nk.moe(*given), layer(*given), 1e-14, 1e-12)


@pytest.mark.parametrize(
    ("kernel", "format", "group_size", "dtype", "n", "k", "gated", "config"),
    [
        case("decoding_wgmma", "mxfp4", None, BF16, 400, 352, True, WgmmaConfig(8, 3, 1), default=True),
        case("decoding_wgmma", "q6_k", None, F16, 451, 256, False, WgmmaConfig(16, 3, 1)),
        case("decoding_wgmma", "int4", 128, BF16, 200, 1024, True, WgmmaConfig(8, 3, 1, stage_k_tiles=4)),
        case("decoding_wgmma", "mxfp4", None, BF16, 300, 352, True, WgmmaConfig(8)),
        case("decoding_wgmma", "int4", 128, BF16, 141, 736, False, WgmmaConfig(16, 2, 1)),
        case("decoding_wgmma", "int4", None, BF16, 270, 288, False, WgmmaConfig(128, 2, 2, 1, 1)),
        case("decoding_wgmma", "fp8_e4m3", (16, 128), F16, 72, 272, True, WgmmaConfig(128, 2, 1, 1, 1)),
        case("decoding_wgmma", "binary", None, BF16, 40, 384, False, WgmmaConfig(128, 2, 1, 1, 2)),
        case("decoding_wgmma", "ternary", None, BF16, 40, 512, True, WgmmaConfig(8, stage_k_tiles=4)),
        case("decoding_wgmma", "nvfp4", None, F16, 40, 96, False, None),
        case("decoding_mma", "q6_k", None, BF16, 70, 256, True, None, default=True),
        case("decoding_mma", "int4", (5, 128), F16, 37, 333, False, None),
        case("decoding_mma", "nvfp4", None, F16, 38, 80, True, None),
        case("decoding_gemv", "int8", "tensor", F32, 22, 77, True, None, default=True),
        case("decoding_gemv", "nvfp4", None, F64, 21, 80, False, None),
        case("dequantized", "nvfp4", None, BF16, 48, 80, True, None, default=True),
        case("dequantized", "ternary", None, F32, 21, 77, False, None),
    ],
)
def test_each_kernel(backend, rng, kernel, format, group_size, dtype, n, k, gated, config):
    with forcing(kernel, config):
        check_product(rng, quantized(rng, (4, n, k), format, group_size), dtype, gated)


@pytest.mark.exhaustive
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("dtype", [BF16, F16])
def test_every_format(backend, rng, format, dtype):
    check_product(rng, quantized(rng, (4, 24, 256), format), dtype, gated=False)


@pytest.mark.targets("sm_75")
def test_on_turing(backend, rng):
    check_product(rng, quantized(rng, (4, 21, 96), "mxfp4"), F16, gated=False)


def test_a_block_runs_on_through_many_tiles(backend, rng):
    """There are more output tiles than multiprocessors, and nearly all the rows have one expert."""
    offsets = np.array([0, 1, 1100, 1100, 1103], np.int32)
    with forcing("decoding_wgmma", WgmmaConfig(8)):
        check_product(rng, quantized(rng, (4, 16, 32), "mxfp4"), BF16, True, offsets, 1103)


@pytest.mark.parametrize(
    ("kernel", "format", "dtype", "tokens"),
    [
        case("decoding_wgmma", "int4", BF16, 9, default=True),
        case("decoding_wgmma", "mxfp4", BF16, 1),
        case("decoding_wgmma", "mxfp4", F16, 9),
        case("decoding_mma", "q4_1", BF16, 1),
        case("decoding_mma", "int4", F16, 30),
        case("decoding_gemv", "int4", F32, 1, default=True),
        case("decoding_gemv", "mxfp4", F64, 9),
        case("dequantized", "int4", BF16, 9),
        case("dequantized", "mxfp4", F16, 9),
    ],
)
def test_moe(backend, rng, kernel, format, dtype, tokens):
    gate_up, down = quantized(rng, (5, 128, 96), format), quantized(rng, (5, 96, 64), format)
    given = random(rng, (tokens, 96), dtype), gate_up, down, *routed(rng, tokens, 5, 3)
    with forcing(kernel), guarded((tokens, 96), dtype) as out:
        nk.moe(*given, out=out)
    assert_close(
        out, layer(*given), 1.5 * max(epsilon(dtype), 1e-6 if dtype == F32 else 1e-14), 100 * max(epsilon(dtype), 1e-14)
    )


@pytest.mark.parametrize(
    ("kernel", "format", "group_size"),
    [
        case("decoding_wgmma", "mxfp4", None),
        case("decoding_mma", "int8", 32),
        case("decoding_mma", "nvfp4", None),
        case("dequantized", "fp8_e4m3", None, default=True),
    ],
)
@pytest.mark.parametrize("gated", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_weights_beyond_the_range_of_float16(backend, rng, kernel, format, group_size, gated):
    x, weight = random(rng, (ROWS, 96), F16), beyond_float16(rng, (4, 38, 96), format, group_size)
    with forcing(kernel):
        got = wide(nk.grouped_linear(x, weight, OFFSETS, gated=gated, out_dtype=F32))
    want, bound = (exact_grouped(*pair, OFFSETS) for pair in ((x, values(weight)), (np.abs(x), np.abs(values(weight)))))
    if gated:
        want, bound = want[:, :19] * want[:, 19:], 2 * bound[:, :19] * bound[:, 19:]
    assert (np.abs(got - want) <= 2**-10 * bound).all()


@pytest.mark.targets("numpy", "sm_90")
@pytest.mark.parametrize(("format", "dtype"), [case("nvfp4", BF16, default=True), case("int4", F16), case("q5_k", F32)])
def test_the_gradients_of_grouped_linear(backend, rng, format, dtype):
    weight, x = quantized(rng, (4, 24, 256), format), random(rng, (ROWS, 256), dtype)
    bias, dy = random(rng, (4, 24), dtype), random(rng, (ROWS, 24), dtype)
    dy[OFFSETS[-1] :] = np.nan
    found = nk.vjp(nk.grouped_linear, x, weight, OFFSETS, bias)[1](dy)
    assert set(found) == {"x", "bias"}
    rms = max(epsilon(dtype), 1e-6)
    assert_close(found["x"], exact_grouped(dy, values(weight).mT, OFFSETS), rms, 30 * rms)
    assert_close(found["bias"], [wide(rows).sum(0) for rows in np.split(dy, OFFSETS[1:])[:-1]], rms)


@pytest.mark.targets("numpy", exhaustive=["sm_90"])
@pytest.mark.parametrize("dtype", [BF16, F16])
def test_the_gradients_of_moe_with_one_dense_weight(backend, rng, dtype):
    x, dy, (weights, experts) = random(rng, (9, 96), dtype), random(rng, (9, 96), dtype), routed(rng, 9, 5, 3)
    gate_up, down = quantized(rng, (5, 128, 96), "int4"), random(rng, (5, 96, 64), dtype)
    found = nk.vjp(nk.moe, x, gate_up, down, weights, experts)[1](dy)
    with nk.options(backend="numpy"):
        want = nk.vjp(nk.moe, *map(values, (x, gate_up, down, weights)), experts)[1](wide(dy))
    assert set(found) == {"x", "down", "weights"}
    for name, gradient in found.items():
        assert_close(gradient, want[name], 2 * epsilon(dtype), 100 * epsilon(dtype))


@pytest.mark.targets("numpy", exhaustive=["sm_90"])
def test_the_gradient_through_weights_beyond_the_range_of_float16(backend, rng):
    """Row i of `dy` meets only every fourth row of its weight, and makes up for their size."""
    x, weight = np.zeros((8, 96), F16), beyond_float16(rng, (8, 40, 96), "fp8_e4m3", None)
    dy = np.tile(np.eye(4)[:, np.arange(40) % 4] * rng.uniform(1, 2, 40) * [[1e-3], [1], [3e4], [1e-3]], (2, 1))
    dy, offsets = dy.astype(F16), np.array([0, 0, 4, 4, 4, 4, 4, 4, 8])
    dx = nk.vjp(nk.grouped_linear, x, weight, offsets)[1](dy)["x"]
    for row, want in zip(wide(dx), exact_grouped(dy, values(weight).mT, offsets), strict=True):
        assert_close(row, want, 1e-3)


def test_one_graph_serves_any_routing(backend, rng):
    gate_up, down = (nk.asarray(quantized(rng, shape, "int4")) for shape in ((5, 128, 96), (5, 96, 64)))
    x, (weights, experts) = random(rng, (9, 96), BF16), routed(rng, 9, 5, 3)
    resident = nk.asarray(x), gate_up, down, nk.asarray(weights), nk.asarray(experts)
    y = nk.moe(*resident)
    graph = nk.capture(lambda: nk.moe(*resident, out=y))
    for choices in (np.full_like(experts, 4), np.full_like(experts, -1), experts[::-1]):
        resident[-1][...] = choices
        graph()
        want = layer(x, gate_up.to_host(), down.to_host(), weights, choices)
        assert_close(y, want, 1.5 * epsilon(BF16), 100 * epsilon(BF16))


@pytest.mark.targets("numpy", "sm_90")
@pytest.mark.parametrize("kernel", ["decoding_gemv", pytest.param("dequantized", marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize(
    ("offsets", "message"),
    [([1, 3, 3, 9, 9], "starts with 1"), ([0, 5, 3, 9, 9], "holds 3 after 5"), ([0, 3, 99, 99, 99], "holds 99")],
)
def test_bad_offsets(backend, rng, kernel, offsets, message):
    x, weight = np.ones((ROWS, 77), F32), quantized(rng, (4, 22, 77), "int8", "tensor")
    with forcing(kernel), pytest.raises(ValueError, match=f"grouped_linear: offsets {message}"):
        y = nk.grouped_linear(x, weight, nk.asarray(offsets, np.int32), x[0, :22], activation="silu", gated=True)
        nk.asnumpy(y)


@pytest.mark.targets("numpy", "sm_90")
def test_an_expert_out_of_range(backend, rng):
    gate_up, down = quantized(rng, (5, 128, 96), "int4"), quantized(rng, (5, 96, 64), "int4")
    for experts in (np.array([[0, 5, 1]]), nk.asarray([[0, 5, 1]])):
        with pytest.raises(ValueError, match="moe: experts holds 5; expected values from 0 to 4"):
            nk.asnumpy(nk.moe(np.ones((1, 96), F32), gate_up, down, np.ones((1, 3), F32), experts))


@pytest.mark.targets("numpy", exhaustive=["sm_90"])
@pytest.mark.parametrize("shape", [(0, 2, 8, 32), (3, 0, 8, 32), (3, 2, 0, 32), (3, 2, 8, 0)])
def test_empty_operands(backend, shape):
    rows, experts, n, k = shape
    x, weight, bias = np.ones((rows, k), BF16), unfilled("int4", (experts, n, k)), np.ones(n, BF16)
    offsets = np.minimum(np.arange(experts + 1), rows)
    y, pullback = nk.vjp(nk.grouped_linear, x, weight, offsets, bias)
    np.testing.assert_array_equal(wide(y), np.arange(rows)[:, None] < np.full(n, offsets[-1]))
    np.testing.assert_array_equal(wide(pullback(np.ones((rows, n), BF16))["x"]), np.zeros(x.shape))


@pytest.mark.exhaustive
@pytest.mark.parametrize("kernel", ["decoding_wgmma", "decoding_mma", "decoding_gemv", "dequantized"])
def test_any_strides(backend, rng, kernel):
    weight, x = quantized(rng, (4, 24, 64), "int4"), random(rng, (64, 2 * ROWS), BF16)
    reversed_parts = (nk.asarray(part[::-1].copy())[::-1] for part in weight._parts[:3])
    with forcing(kernel):
        got = nk.grouped_linear(
            nk.asarray(x).T[::-2], nk.QuantizedArray("int4", weight.shape, *reversed_parts), OFFSETS
        )
    assert_close(got, exact_grouped(x.T[::-2], values(weight), OFFSETS), epsilon(BF16), 40 * epsilon(BF16))


def test_bad_arguments():
    x, weight = np.ones((3, 32), F32), unfilled("int4", (2, 8, 32))
    with nk.options(backend="numpy"):
        with pytest.raises(ValueError, match=r"weight has shape \(8, 32\); expected \(E, N, 32\)"):
            nk.grouped_linear(x, unfilled("int4", (8, 32)), [0, 1, 3])
        with pytest.raises(ValueError, match=r"down has shape \(2, 8, 32\); expected \(2, 32, 4\)"):
            nk.moe(x, weight, weight, np.ones((3, 1)), np.zeros((3, 1), int))
        with pytest.raises(TypeError, match="down is None"):
            nk.moe(x, weight, None, np.ones((3, 1)), np.zeros((3, 1), int))
        with pytest.raises(TypeError, match="dequantize"):
            nk.grouped_linear(unfilled("int4", (3, 32)), weight, [0, 1, 3])


def unfilled(format, shape):
    return nk.QuantizedArray(
        format, shape, *(spec and np.zeros(*spec) for spec in scheme_for(FORMATS[format], shape).specs)
    )


def qwen3_layer(format, tokens, dtype=BF16):
    weights = unfilled(format, (128, 1536, 2048)), unfilled(format, (128, 2048, 768))
    return np.zeros((tokens, 2048), dtype), *weights, np.zeros((tokens, 8), F32), np.zeros((tokens, 8), np.int64)


@pytest.mark.parametrize("card", [H100, A100, T4])
@pytest.mark.parametrize("tokens", [1, 32, 16384])
def test_no_dense_copy_of_all_the_weights(card, tokens):
    program = program_of(nk.moe, qwen3_layer("mxfp4", tokens), {}, card)
    rows = 8 * tokens * 2 * (2048 + 768)
    assert program.scratch_bytes < (max(2**29, rows) + 2**21 + rows if tokens > 4096 else 2**24)


@pytest.mark.parametrize(
    ("card", "format", "tokens", "dtype"),
    [
        case(H100, "int4", 32, BF16, default=True),
        *(
            case(H100, format, tokens, BF16)
            for format in ("int4", "mxfp4", "int8", "nvfp4")
            for tokens in (1, 512, 4096)
        ),
        *(case(H100, "mxfp4", tokens, F16) for tokens in (32, 4096)),
        *(case(card, "mxfp4", tokens, BF16) for card in (A100, T4) for tokens in (1, 512)),
    ],
)
def test_the_kernels_do_not_spill(card, format, tokens, dtype):
    assert not any(map(float64_arithmetic, compiled(card, nk.moe, *qwen3_layer(format, tokens, dtype))))


@pytest.mark.gpu
@pytest.mark.parametrize(("format", "tokens"), [("int4", 1), ("int4", 32), ("mxfp4", 32), ("mxfp4", 4096)])
def test_a_large_layer_is_right_and_repeats_its_bits(rng, format, tokens):
    shapes = (64, 1536, 1024), (64, 1024, 768), (tokens, 1024)
    gate_up, down, x = (random_array(shape, np.dtype(BF16), False, 0.1, 0, seed) for seed, shape in enumerate(shapes))
    quantized_weights, routing = [nk.quantize(each, format) for each in (gate_up, down)], routed(rng, tokens, 64, 8)
    routing = [nk.asarray(each) for each in routing]
    results = [nk.moe(x, *quantized_weights, *routing) for _ in range(20)]
    assert len({nk.asnumpy(result).tobytes() for result in results}) == 1
    want = nk.moe(x.astype(F32), *map(nk.dequantize, quantized_weights), *routing)
    assert_close(results[0], want, 1.5 * epsilon(BF16), 100 * epsilon(BF16))
