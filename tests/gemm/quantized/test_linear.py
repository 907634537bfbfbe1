"""Products with quantized operands, against float64 products of the values that they stand for."""

from dataclasses import replace

import numpy as np
import pytest

import numbakern as nk
from numbakern.base import options
from numbakern.base.hardware import A100, B200, H100, RTX_4090, T4
from numbakern.bench.inputs import random_array
from numbakern.call.explain import program_of
from numbakern.gemm.quantized.params import MmaConfig, SmallMConfig, WgmmaConfig
from numbakern.quantization.formats import FORMATS
from tests.gemm.quantized.samples import assert_each_is_close, beyond_float16, quantized, values
from tests.support.checks import assert_close, epsilon, guarded, hardware, random, skip_unless_hopper, wide
from tests.support.compiling import compiled, float64_arithmetic

BF16, F16, F32, F64 = nk.bfloat16, np.float16, np.float32, np.float64
HOPPER_KERNELS = "streaming_halves", "decoding_wgmma"
exhaustive = pytest.mark.exhaustive


def empty_int4(n, k, group_size):
    groups = n, k // group_size
    parts = np.empty((n, k // 2), np.uint8), np.zeros(groups, F16), np.zeros(groups, np.uint8)
    return nk.QuantizedArray("int4", (n, k), *parts, group_size=group_size)


def check(kernel, x, weight, rms, config=None):
    want = values(x) @ values(weight).T
    with options.override(kernel=kernel, config=config), guarded(want.shape, getattr(x, "dtype", F32)) as out:
        nk.linear(x, weight, out=out)
    assert_close(out, want, rms, 20 * rms)


@pytest.mark.parametrize(
    ("format", "group_size", "dtype", "shape", "config"),
    [
        ("int4", 128, BF16, (13, 75, 1216), MmaConfig(16, 2, 2)),
        ("int4", 128, BF16, (70, 107, 1216), MmaConfig(64, 3, 2)),
        ("int4", 128, F16, (70, 40, 576), None),
        ("ternary", None, BF16, (1, 75, 333), None),
        ("fp8_e4m3", (16, 128), F16, (5, 40, 576), None),
        ("nvfp4", None, BF16, (5, 40, 208), None),
    ],
)
def test_dequant_mma(backend, rng, format, group_size, dtype, shape, config):
    m, n, k = shape
    check(
        "decoding_mma",
        random(rng, (m, k), dtype),
        quantized(rng, (n, k), format, group_size),
        epsilon(dtype) * 0.6,
        config,
    )


@pytest.mark.parametrize(
    ("format", "group_size", "dtype", "shape", "config"),
    [
        ("int4", 128, BF16, (29, 300, 1184), None),
        ("int4", 256, F16, (70, 75, 1216), WgmmaConfig(64, splits=2)),
        ("int4", None, BF16, (5, 140, 607), None),
        ("binary", 128, F16, (19, 75, 1280), None),
        ("fp8_e4m3", (16, 128), F16, (5, 40, 592), None),
    ],
)
def test_dequant_wgmma(backend, rng, format, group_size, dtype, shape, config):
    skip_unless_hopper()
    m, n, k = shape
    x, weight = random(rng, (m, k), dtype), quantized(rng, (n, k), format, group_size)
    check("decoding_wgmma", x, weight, epsilon(dtype) * 0.6, config)


def wide_tile(block_m, consumer_tiles=1, **fields):
    return WgmmaConfig(block_m, 2, consumer_tiles, 1, 1, **fields)


@pytest.mark.parametrize(
    ("format", "group_size", "dtype", "shape", "config"),
    [
        ("int4", 128, BF16, (300, 141, 1184), wide_tile(160, permutes=False)),
        ("q6_k", None, BF16, (100, 300, 512), wide_tile(128, 2)),
        pytest.param("int4", 128, F16, (70, 75, 1216), wide_tile(96, 2, permutes=False, splits=2), marks=exhaustive),
        pytest.param("int4", 256, BF16, (70, 75, 1216), WgmmaConfig(64, permutes=False), marks=exhaustive),
        pytest.param("int4", "row", BF16, (250, 75, 320), wide_tile(256, permutes=False), marks=exhaustive),
        pytest.param("q5_0", None, F16, (130, 75, 32), None, marks=exhaustive),
        pytest.param("q5_k", None, BF16, (250, 130, 768), wide_tile(256), marks=exhaustive),
        pytest.param("fp8_e4m3", (16, 128), F16, (190, 40, 592), wide_tile(192), marks=exhaustive),
        pytest.param("int8", None, BF16, (190, 40, 592), wide_tile(192), marks=exhaustive),
        pytest.param("binary", 128, BF16, (100, 40, 1408), WgmmaConfig(128, 2, 2, 1, 2), marks=exhaustive),
    ],
)
def test_many_rows(backend, rng, format, group_size, dtype, shape, config):
    skip_unless_hopper()
    m, n, k = shape
    weight, x = quantized(rng, (n, k), format, group_size), nk.asarray(random(rng, (m, k + 8), dtype))
    for view in (x[:, :k], x[::-1, 1 : k + 1]):
        check("decoding_wgmma", view, weight, epsilon(dtype) * 0.6, config)


@pytest.mark.parametrize("last_wave", [0.25, 0.75, 1])
def test_persistent_blocks_end_on_a_wave_of_stream_k(backend, rng, last_wave):
    """Both edges are ragged. The last tile along N overlaps one that is summed in another order."""
    skip_unless_hopper()
    tiles_n = int(hardware().multiprocessors * (1 + last_wave)) // 2
    x, weight = random(rng, (300, 2976), BF16), quantized(rng, (128 * tiles_n - 37, 2976), "int4", 128)
    check("decoding_wgmma", x, weight, epsilon(BF16) * 0.6, wide_tile(160, permutes=False))


@pytest.mark.parametrize(
    "format", ["q5_1", *(pytest.param(name, marks=exhaustive) for name in FORMATS if name not in ("q5_1", "binary"))]
)
def test_scales_and_high_bits_are_fetched_across_tiles(backend, rng, format):
    """A lane fetches for four K tiles at once. Neither K nor Stream-K's part of it is a multiple of that."""
    skip_unless_hopper()
    tiles_n = hardware().multiprocessors * 3 // 4
    x, weight = random(rng, (300, 2816), BF16), quantized(rng, (128 * tiles_n - 37, 2816), format)
    check("decoding_wgmma", x, weight, epsilon(BF16) * 0.6, wide_tile(160))


@pytest.mark.parametrize(
    ("kernel", "format", "dtype", "m", "config"),
    [
        ("decoding_wgmma", "q4_k", BF16, 90, wide_tile(96)),
        ("streaming_halves", "q5_k", BF16, 5, None),
        pytest.param("streaming_halves", "int4", F16, 11, None, marks=exhaustive),
        pytest.param("streaming_digits", "int4", BF16, 1, None, marks=exhaustive),
        pytest.param("decoding_wgmma", "q4_k", F16, 40, WgmmaConfig(64, splits=2), marks=exhaustive),
        pytest.param("decoding_wgmma", "int4", BF16, 5, None, marks=exhaustive),
        pytest.param("decoding_mma", "q6_k", BF16, 20, None, marks=exhaustive),
        pytest.param("decoding_gemv", "int4", F16, 3, None, marks=exhaustive),
        pytest.param("dequantized", "mxfp4", F16, 20, None, marks=exhaustive),
    ],
)
def test_a_gated_epilogue(backend, rng, kernel, format, dtype, m, config):
    if kernel.endswith(("wgmma", "halves", "digits")):
        skip_unless_hopper()
    x, weight = random(rng, (m, 1024), dtype), quantized(rng, (2 * 75, 1024), format)
    bias, residual = random(rng, 2 * 75, dtype), random(rng, (m, 75), dtype)
    gate, up = np.split(wide(x) @ values(weight).T + wide(bias), 2, 1)
    with options.override(kernel=kernel, config=config), guarded((m, 75), F32) as out:
        nk.linear(x, weight, bias, activation="relu", residual=residual, gated=True, out_dtype=F32, out=out)
    assert_close(out, np.maximum(gate, 0) * up + wide(residual), epsilon(dtype), 40 * epsilon(dtype))


WIDE, NARROW = WgmmaConfig(16, 4, 1, 1, 4), WgmmaConfig(8, 2, 1, 2, 4)


@pytest.mark.parametrize(
    ("format", "group_size", "dtype", "shape", "config"),
    [
        ("int4", 128, BF16, (13, 300, 4576), WIDE),  # a lane fetches the scales of four K tiles at once
        ("int4", 128, F16, (5, 140, 3616), replace(NARROW, splits=2)),  # and of one
        ("int4", 32, F16, (16, 270, 1664), WIDE),
        ("q4_1", None, BF16, (3, 75, 1152), NARROW),
        ("ternary", None, BF16, (1, 75, 1344), None),
        pytest.param("int4", 128, BF16, (8, 33, 2816), replace(WIDE, block_m=8), marks=exhaustive),
        pytest.param("int4", 64, F16, (9, 230, 2560), replace(NARROW, block_m=16), marks=exhaustive),
        pytest.param("int4", 64, BF16, (3, 1, 1408), replace(WIDE, block_m=8), marks=exhaustive),
        pytest.param("int4", 384, F16, (8, 33, 3072), None, marks=exhaustive),
        pytest.param("int4", "row", BF16, (16, 1, 32), None, marks=exhaustive),
        pytest.param("binary", 128, F16, (16, 75, 1280), WIDE, marks=exhaustive),
        pytest.param("binary", None, BF16, (4, 75, 2176), None, marks=exhaustive),
        pytest.param("ternary", (16, 128), F16, (7, 75, 1280), None, marks=exhaustive),
    ],
)
def test_raw_codes(backend, rng, format, group_size, dtype, shape, config):
    """No weight is rounded, so the bound is that of rounding the result."""
    skip_unless_hopper()
    m, n, k = shape
    weight, x = quantized(rng, (n, k), format, group_size), nk.asarray(random(rng, (m, k + 8), dtype))
    with options.override(kernel="decoding_wgmma", config=config):
        assert "dequant_raw_wgmma" in nk.explain(nk.linear, x[:, :k], weight).launches
    for view in (x[:, :k], x[::-1, 1 : k + 1]):
        check("decoding_wgmma", view, weight, epsilon(dtype) * 0.3, config)


@pytest.mark.parametrize(
    ("format", "group_size", "m", "config"),
    [
        ("int4", 128, 13, WIDE),
        ("int4", None, 5, WgmmaConfig(8, 2, 1)),
        pytest.param("int4", 32, 5, NARROW, marks=exhaustive),
        pytest.param("int4", "row", 13, WIDE, marks=exhaustive),
        pytest.param("int4", "row", 13, WgmmaConfig(16, 2, 2), marks=exhaustive),
        pytest.param("ternary", None, 5, NARROW, marks=exhaustive),
        pytest.param("int8", None, 40, WgmmaConfig(64, 2, 1), marks=exhaustive),
        pytest.param("fp8_e4m3", (16, 128), 16, WgmmaConfig(16, 2, 2), marks=exhaustive),
    ],
)
def test_stream_k(backend, rng, format, group_size, m, config):
    """There are three tiles for each idle SM. The scales differ by rows, and the last tile and K tile are ragged."""
    skip_unless_hopper()
    n, k = hardware().multiprocessors * 3 // 4 * config.block_n - 37, 39 * 128 - 64 * (group_size != 32)
    x, weight = random(rng, (m, k), BF16), quantized(rng, (n, k), format, group_size)
    with options.override(kernel="decoding_wgmma", config=config):
        assert program_of(nk.linear, (x, weight), {}).launches[-1].geometry.grid[0] == hardware().multiprocessors
    check("decoding_wgmma", x, weight, epsilon(BF16) * 0.6, config)


@pytest.mark.parametrize(
    ("kernel", "format", "group_size", "dtype", "shape", "config"),
    [
        ("streaming_digits", "int4", 128, BF16, (2, 700, 2496), SmallMConfig(4, 4, 2, 2, 4)),
        ("streaming_digits", "ternary", None, F16, (1, 75, 1344), None),
        ("streaming_digits", "int4", None, BF16, (1, 75, 2624), None),
        ("streaming_halves", "int4", 128, BF16, (13, 170, 3648), SmallMConfig(2, 2, 4, 2, 8, 16)),
        ("streaming_halves", "int4", None, F16, (5, 75, 576), None),
        ("streaming_halves", "q6_k", None, BF16, (3, 75, 2816), None),
        ("streaming_digits", "q6_k", None, BF16, (1, 75, 2816), None),
        pytest.param("streaming_digits", "q4_k", None, BF16, (1, 75, 2816), None, marks=exhaustive),
        pytest.param("streaming_digits", "int4", 16, F16, (1, 75, 1216), None, marks=exhaustive),
        pytest.param("streaming_halves", "q5_1", None, F16, (9, 300, 1152), None, marks=exhaustive),
        pytest.param("streaming_halves", "int4", 64, BF16, (3, 40, 1152), None, marks=exhaustive),
        pytest.param("streaming_halves", "int4", 48, BF16, (3, 40, 1152), None, marks=exhaustive),
        pytest.param("streaming_halves", "int8", (16, 32), BF16, (3, 40, 1152), None, marks=exhaustive),
        pytest.param("streaming_digits", "q4_1", None, F16, (1, 200, 1216), None, marks=exhaustive),
        pytest.param("streaming_digits", "binary", 32, BF16, (1, 20, 1152), None, marks=exhaustive),
        pytest.param("streaming_digits", "binary", 128, BF16, (2, 3, 5248), None, marks=exhaustive),
        pytest.param("streaming_digits", "int4", 256, F16, (1, 300, 64), None, marks=exhaustive),
        pytest.param("streaming_digits", "int4", "row", BF16, (1, 1, 5248), None, marks=exhaustive),
        pytest.param("streaming_halves", "binary", 128, F16, (16, 75, 1280), None, marks=exhaustive),
        pytest.param("streaming_halves", "fp8_e4m3", (16, 128), F16, (5, 40, 5184), None, marks=exhaustive),
        pytest.param("streaming_halves", "nvfp4", None, BF16, (9, 1, 64), None, marks=exhaustive),
    ],
)
def test_small_m(backend, rng, kernel, format, group_size, dtype, shape, config):
    skip_unless_hopper()
    m, n, k = shape
    weight, x = quantized(rng, (n, k), format, group_size), nk.asarray(random(rng, (m, k + 8), dtype))
    for view in (x[:, :k], x[::-1, 1 : k + 1], x[:1, :k]):
        check(kernel, view, weight, epsilon(dtype) * 0.6, config)


def limbs_in_float32(x, weight):
    skip_unless_hopper()
    with options.override(kernel="streaming_digits"):
        return wide(nk.linear(x, weight, out_dtype=F32))


@pytest.mark.parametrize("size", [1e-37, 1, 1e35])
def test_int8_limbs_keep_the_range_and_precision_of_x(backend, rng, size):
    """One row is of one sign, so the zero points cancel most of each sum. The other spans 20 binades in each K tile."""
    spread = rng.standard_normal(512) * 2.0 ** rng.integers(-20, 1, 512)
    x, weight = (size * np.stack([rng.random(512), spread])).astype(BF16), quantized(rng, (40, 512), "int4", 128)
    for got, want in zip(limbs_in_float32(x, weight), wide(x) @ values(weight).T, strict=True):
        assert_close(got / size, want / size, 2e-6)


@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan])
def test_int8_limbs_keep_what_is_not_finite_as_the_definition_does(backend, rng, value):
    x, weight = np.zeros((2, 512), BF16), quantized(rng, (40, 512), "int4", 128)
    x[1, 300] = value
    with np.errstate(invalid="ignore"):
        want = wide(x[:, 300, None]) * wide(nk.dequantize(weight, dtype=F32))[:, 300]
    np.testing.assert_array_equal(limbs_in_float32(x, weight), want)


@pytest.mark.parametrize(
    ("shape", "group_size", "launches"),
    [
        ((1, 28672, 8192), 128, ("dequant_small_m_int8",)),
        ((2, 4096, 28672), 128, ("dequant_permute_raw", "dequant_raw_wgmma", "split_k_reduce")),
        ((1, 4096, 4096), 32, ("dequant_small_m_int8",)),
        ((2, 4096, 4096), 32, ("dequant_small_m_half",)),
        ((16, 4096, 4096), 128, ("dequant_small_m_half",)),
        ((16, 28672, 8192), 128, ("dequant_permute_raw", "dequant_raw_wgmma")),
        ((16, 28672, 8192), 32, ("dequant_permute_raw", "dequant_raw_wgmma")),
        ((17, 4096, 4096), 128, ("dequant_wgmma", "split_k_reduce")),
    ],
)
def test_the_launches_for_a_few_rows_on_hopper(shape, group_size, launches):
    m, n, k = shape
    with options.override(hardware=H100):
        assert nk.explain(nk.linear, np.empty((m, k), BF16), empty_int4(n, k, group_size)).launches == launches


def raw_in_float32(x, weight):
    skip_unless_hopper()
    with options.override(kernel="decoding_wgmma", config=WIDE):
        return wide(nk.linear(x, weight, out_dtype=F32))


@pytest.mark.parametrize(
    ("dtype", "sizes"), [(BF16, (1e-35, 1e-10, 1, 1e35)), pytest.param(F16, (1e-6, 1, 6e4), marks=exhaustive)]
)
@pytest.mark.parametrize("group_size", [128, pytest.param(32, marks=exhaustive)])
def test_raw_codes_keep_the_range_and_precision_of_x(backend, rng, dtype, sizes, group_size):
    """`x` is of one sign, so the zero points cancel most of each sum. Its rows differ in size, and rise along K."""
    sizes = np.array([*sizes, 0])[:, None]
    x = (sizes * rng.random((len(sizes), 3584)) * np.geomspace(1e-3, 1, 3584)).astype(dtype)
    weight = quantized(rng, (300, 3584), "int4", group_size)
    *got, zero = raw_in_float32(x, weight)
    for row, want, size in zip(got, wide(x) @ values(weight).T, sizes, strict=False):
        assert_close(row / size, want / size, 5e-5)
    assert (zero == 0).all()


def with_infinities(rng, m, k):
    """Row 0 has one infinity, row 1 two of opposite signs, row 2 a NaN, and any other row neither."""
    x = random(rng, (max(m, 3), k), BF16)
    x[0, 700], x[1, 5], x[1, -3], x[2, 900] = np.inf, np.inf, -np.inf, np.nan
    return x[:m]


def assert_same_infinities(got, x, weight):
    with np.errstate(invalid="ignore"):
        want = (wide(x)[:, None] * values(weight)).sum(-1)
    assert {np.inf, -np.inf} <= set(want[0])
    np.testing.assert_allclose(wide(got), want, atol=1e-4 * np.abs(values(weight)).sum(-1).max())


@pytest.mark.parametrize(
    ("kernel", "format", "shape", "config"),
    [
        ("streaming_digits", "int4", (2, 150, 1024), None),
        ("streaming_digits", "q4_k", (1, 150, 1024), None),
        ("decoding_wgmma", "int4", (4, 300, 3584), WIDE),
        ("decoding_wgmma", "int4", (4, 40, 1024), replace(WIDE, splits=2)),
        ("decoding_mma", "int4", (4, 40, 1024), None),
    ],
)
def test_infinities_in_x_spread_as_in_a_plain_sum(backend, rng, kernel, format, shape, config):
    skip_unless_hopper()
    m, n, k = shape
    x, weight = with_infinities(rng, m, k), quantized(rng, (n, k), format, 128 if format == "int4" else None)
    with options.override(kernel=kernel, config=config):
        assert_same_infinities(nk.linear(x, weight, out_dtype=F32), x, weight)


def test_an_infinity_that_a_fused_norm_makes_spreads_too(backend, rng):
    x, norm_weight = random(rng, (1, 1024), BF16), with_infinities(rng, 1, 1024)[0]
    weight = quantized(rng, (150, 1024), "int4", 128)
    got = nk.rms_norm_linear(x, norm_weight, weight, out_dtype=F32)
    assert_same_infinities(got, wide(x) * wide(norm_weight), weight)


@pytest.mark.parametrize(
    ("kernel", "format", "group_size", "shape", "config"),
    [
        ("streaming_halves", "int4", None, (5, 75, 576), None),
        ("decoding_mma", "int8", 32, (5, 38, 333), None),
        ("decoding_wgmma", "mxfp4", None, (5, 70, 1056), WgmmaConfig(8, 2, 1, splits=2)),
        ("dequantized", "fp8_e4m3", None, (9, 38, 333), None),
        pytest.param("streaming_halves", "ternary", 32, (9, 75, 576), None, marks=exhaustive),
        ("streaming_halves", "nvfp4", None, (3, 40, 192), None),
        pytest.param("decoding_wgmma", "nvfp4", None, (3, 70, 1056), WgmmaConfig(8, 2, 1, splits=2), marks=exhaustive),
        pytest.param("decoding_mma", "nvfp4", None, (3, 38, 208), None, marks=exhaustive),
        pytest.param("streaming_digits", "binary", 32, (1, 40, 1152), None, marks=exhaustive),
        pytest.param("decoding_mma", "q4_1", None, (20, 38, 320), None, marks=exhaustive),
        pytest.param("decoding_mma", "fp8_e5m2", 128, (5, 38, 320), None, marks=exhaustive),
        pytest.param("decoding_wgmma", "q8_0", None, (33, 140, 288), WgmmaConfig(64), marks=exhaustive),
        pytest.param("decoding_wgmma", "binary", 32, (2, 347, 4992), WgmmaConfig(8, 2, 1), marks=exhaustive),
        pytest.param("decoding_wgmma", "ternary", "row", (5, 40, 576), None, marks=exhaustive),
        pytest.param("decoding_gemv", "int8", 32, (5, 38, 333), None, marks=exhaustive),
        pytest.param("dequantized", "int4", None, (9, 38, 4200), None, marks=exhaustive),
    ],
)
def test_weights_beyond_the_range_of_float16(backend, rng, kernel, format, group_size, shape, config):
    if kernel in ("streaming_halves", "streaming_digits", "decoding_wgmma"):
        skip_unless_hopper()
    m, n, k = shape
    x, weight = random(rng, (m, k), F16), beyond_float16(rng, (n, k), format, group_size)
    with options.override(kernel=kernel, config=config), guarded((m, n), F32) as out:
        nk.linear(x, weight, out_dtype=F32, out=out)
    assert_each_is_close(out, wide(x), values(weight).T)


@pytest.mark.targets("numpy", "sm_90")
def test_a_quantized_x_beyond_the_range_of_float16(backend, rng):
    """The result also takes the place of the residual, which the redo must still find."""
    x, weight = beyond_float16(rng, (2, 6, 333), "fp8_e4m3", None), random(rng, (40, 333), F16)
    want = values(x) @ wide(weight).T
    y = nk.asarray((0.01 * want).astype(F32))
    nk.linear(x, weight, residual=y, out_dtype=F32, out=y)
    assert_each_is_close(wide(y) / 1.01, values(x), wide(weight).T)


@pytest.mark.targets("numpy", "sm_90")
def test_the_gradient_through_weights_beyond_the_range_of_float16(backend, rng):
    """Row i of `dy` meets only every fourth row of the weight, and makes up for their size."""
    x, weight = np.zeros((4, 333), F16), beyond_float16(rng, (38, 333), "fp8_e4m3", None)
    dy = (np.eye(4)[:, np.arange(38) % 4] * rng.uniform(1, 2, 38) * [[1e-3], [1], [3e4], [1e-3]]).astype(F16)
    dx, want = nk.vjp(nk.linear, x, weight)[1](dy)["x"], wide(dy) @ values(weight)
    for row, wanted in zip(wide(dx), want, strict=True):
        assert_close(row, wanted, 1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("format", "group_size", "m"),
    [
        ("int4", 128, 1),
        ("int4", 128, 16),
        ("int4", 128, 32),
        ("int4", 32, 8),
        ("int4", 32, 16),
        ("int4", 32, 64),
        ("int4", 32, 256),
        ("ternary", "tensor", 1),
    ],
)
@pytest.mark.parametrize("n", [2048, 28672])
def test_a_large_product_repeats_its_bits(format, group_size, m, n):
    """Each weight is fresh from the launch before, and the memory is busy while stages are refilled."""
    x, dense = (random_array((rows, 8192), np.dtype(BF16), False, 1, 0, rows) for rows in (m, n))
    results = [nk.linear(x, nk.quantize(dense, format, group_size=group_size)) for _ in range(300)]
    assert len({nk.asnumpy(result).tobytes() for result in results}) == 1


@pytest.mark.parametrize(
    "format", [name if name in ("q4_k", "q4_0") else pytest.param(name, marks=exhaustive) for name in FORMATS]
)
@pytest.mark.parametrize(
    ("kernel", "dtype", "rms"),
    [
        (None, BF16, 5e-3),
        pytest.param(None, F16, 6e-4, marks=exhaustive),
        ("decoding_wgmma", BF16, 5e-3),
        ("decoding_mma", BF16, 5e-3),
        ("decoding_gemv", F32, 5e-7),
    ],
)
def test_every_format(backend, rng, format, kernel, dtype, rms):
    if kernel == "decoding_wgmma":
        skip_unless_hopper()
    x, weight = random(rng, (3, 512), dtype), quantized(rng, (37, 512), format)
    check(kernel, x, weight, rms)
    if kernel is None:
        check(kernel, x[:1], weight, rms)


@pytest.mark.parametrize("dtype", [BF16, pytest.param(F16, marks=exhaustive)])
@pytest.mark.parametrize("format", ["q4_1", *(pytest.param(name, marks=exhaustive) for name in ("q5_k", "iq4_xs"))])
def test_each_weight_is_in_effect_rounded_once(backend, rng, format, dtype):
    """Rounding a scale or a minimum would shift a whole group, and most of all its values near 0."""
    weight, x = quantized(rng, (40, 256), format), np.eye(256, dtype=dtype)[::8]
    with options.override(kernel="decoding_mma"):
        got, want = wide(nk.linear(x, weight, out_dtype=F32)), values(weight).T[::8]
    step = np.abs(values(weight)).reshape(40, -1, 32).max(-1).repeat(4, -1).T / 2 ** (FORMATS[format].bits - 1)
    assert (np.abs(got - want) <= epsilon(dtype) * (np.abs(want) + step)).all()


@pytest.mark.parametrize("kernel", ["decoding_mma", *(pytest.param(name, marks=exhaustive) for name in HOPPER_KERNELS)])
def test_zero_points_of_8_bits_under_one_scale_for_a_k_tile(backend, rng, kernel):
    if kernel in HOPPER_KERNELS:
        skip_unless_hopper()
    codes, zeros = rng.integers(256, size=(40, 640), dtype=np.uint8), rng.integers(256, size=(40, 5), dtype=np.uint8)
    weight = nk.QuantizedArray("uint8", (40, 640), codes, random(rng, (40, 5), F32), zeros, group_size=128)
    check(kernel, random(rng, (3, 640), BF16), weight, epsilon(BF16) * 0.6)


@pytest.mark.targets("sm_75")
@pytest.mark.parametrize(("dtype", "m"), [(F16, 1), (F64, 9)])
def test_dequant_gemv_takes_anything(backend, rng, dtype, m):
    check("decoding_gemv", random(rng, (m, 333), dtype), quantized(rng, (21, 333), "int4", 128), 2 * epsilon(dtype))


def test_many_rows_go_through_a_dense_copy(backend, rng):
    x, weight = random(rng, (2, 2060, 192), BF16), quantized(rng, (72, 192), "int4")
    assert nk.explain(nk.linear, x, weight).launches == ("dequantize", "gemm_wgmma")
    check(None, x, weight, 5e-3)


# Hopper adds the 128 fp8 products of one K tile with about 14 bits.
@pytest.mark.parametrize(
    ("format", "x_group", "weight_group", "rms"),
    [
        ("int8", "row", "row", 3e-7),
        ("int8", 128, 256, 3e-7),
        ("fp8_e4m3", 128, (128, 128), 3e-4),
        pytest.param("fp8_e4m3", "row", 128, 3e-4, marks=exhaustive),
        ("fp8_e5m2", "tensor", "row", 3e-4),
    ],
)
@pytest.mark.targets("sm_89", "sm_90")
def test_both_sides_quantized(backend, rng, format, x_group, weight_group, rms):
    x, weight = quantized(rng, (2, 35, 576), format, x_group), quantized(rng, (200, 576), format, weight_group)
    check("scaled", x, weight, rms)
    if backend == "cuda":
        check("mma", x, weight, rms)


@pytest.mark.parametrize("x_group", [128, pytest.param("row", marks=exhaustive)])
@pytest.mark.targets("sm_89", "sm_90")
def test_a_large_product_transposes_its_scales(backend, rng, monkeypatch, x_group):
    x, weight = quantized(rng, (2, 36, 640), "int8", x_group), quantized(rng, (200, 640), "int8", 128)
    before = len(program_of(nk.linear, (x, weight), {}).launches)
    monkeypatch.setattr("numbakern.gemm.quantized.plans._LEAST_TRANSPOSING", 0)
    assert len(program_of(nk.linear, (x, weight), {}).launches) == before + 1 + (x_group == 128)
    check("scaled", x, weight, 3e-7)


@pytest.mark.targets("numpy", "sm_90")
def test_other_pairs_are_dequantized(backend, rng):
    x = quantized(rng, (3, 512), "int4")
    check(None, x, quantized(rng, (37, 512), "q4_0"), 5e-7)
    check(None, x, random(rng, (37, 512), F32), 1e-6)


@pytest.mark.targets("numpy", "sm_90")
@pytest.mark.parametrize(("format", "m"), [("ternary", 5), ("binary", 130), ("int8", 130)])
def test_bitlinear(backend, rng, format, m):
    x, weight = random(rng, (m, 256), F32), random(rng, (72, 256), F32)
    with nk.options(backend="numpy"):
        stored = nk.quantize(weight, format)
        want = values(nk.quantize(x, "int8")) @ values(stored).T
    for each in (weight, stored):
        assert_close(nk.bitlinear(x, each, weight_format=format), want, 1e-6)


@pytest.mark.targets("numpy", "sm_90")
@pytest.mark.parametrize("x_format", [None, "int8"])
def test_the_epilogue_is_that_of_dense_linear(backend, rng, x_format):
    x = quantized(rng, (2, 3, 256), x_format) if x_format else random(rng, (2, 3, 256), F16)
    weight, bias, residual = quantized(rng, (40, 256), "int8"), random(rng, 40, F32), random(rng, (3, 40), F32)
    got = nk.linear(x, nk.asarray(weight), bias, activation="relu", residual=residual, out_dtype=F32)
    assert isinstance(got, nk.Array) and got.dtype == F32
    assert_close(got, np.maximum(values(x) @ values(weight).T + bias, 0) + residual, 1e-6)


@pytest.mark.targets("numpy", "sm_90")
def test_by_hand_and_empty(backend):
    weight = nk.QuantizedArray("int8", (2, 2), np.array([[1, 2], [3, -4]], np.int8), np.array([[0.5], [2]], F32))
    assert nk.linear(np.array([10, 1], F32), weight).tolist() == [6, 52]
    assert nk.linear(np.ones((0, 2), F32), weight).shape == (0, 2)
    assert nk.linear(np.ones((1, 0), F32), nk.quantize(np.ones((2, 0), F32), "int8")).tolist() == [[0, 0]]


@pytest.mark.targets("numpy")
@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda q: nk.linear(np.ones((2, 31)), q), ValueError, r"weight has shape \(4, 32\); expected \(N, 31\)"),
        (lambda q: nk.linear(np.ones((2, 32), int), q), TypeError, "x has dtype int64"),
        (lambda q: nk.linear(None, q), TypeError, "x is None"),
        (lambda q: nk.linear(q, q, np.ones(3)), ValueError, r"bias has shape \(3,\)"),
        (lambda q: nk.linear(q, q, out_dtype=int), TypeError, "out_dtype is int64"),
        (lambda q: nk.bitlinear(q, q, weight_format="int4"), ValueError, "weight_format is 'int4'"),
        (lambda q: nk.matmul(q, q), TypeError, "nk.dequantize"),
    ],
)
def test_bad_arguments(backend, rng, call, error, message):
    with pytest.raises(error, match=message):
        call(quantized(rng, (4, 32), "int4"))


@pytest.mark.parametrize("hardware", [T4, A100, RTX_4090, H100, B200], ids=lambda card: card.architecture)
@pytest.mark.parametrize("dtype", [BF16, F32])
def test_few_rows_make_no_dense_copy(rng, hardware, dtype):
    weight = quantized(rng, (2048, 512), "int4", 128)
    with options.override(hardware=hardware):
        assert nk.explain(nk.linear, np.empty((24, 512), dtype), weight).scratch_bytes <= 128 * 512 * 2


@pytest.mark.parametrize(("dtype", "m", "fused"), [(BF16, 400, "decoding_mma"), (F32, 100, "decoding_gemv")])
def test_a_card_with_slower_memory_dequantizes_in_registers_for_more_rows(rng, dtype, m, fused):
    x, weight = np.empty((m, 512), dtype), quantized(rng, (2048, 512), "int4", 128)
    for card, kernel in ((RTX_4090, fused), (A100, "dequantized")):
        with options.override(hardware=card):
            assert nk.explain(nk.linear, x, weight).kernel == kernel


@pytest.mark.parametrize(
    ("hardware", "m"),
    [(H100, 1), (H100, 16), (H100, 64), *(pytest.param(card, 1, marks=exhaustive) for card in (T4, A100, B200))],
)
def test_int4_compiles_cleanly(rng, hardware, m):
    for binary in compiled(hardware, nk.linear, np.empty((m, 512), BF16), quantized(rng, (64, 512), "int4", 128)):
        assert not float64_arithmetic(binary)


@pytest.mark.parametrize(("m", "group_size"), [(16, 128), (8, 32)])
def test_raw_codes_compile_without_a_spill(m, group_size):
    """A spilled scale is waited for as soon as it is asked for, which costs a quarter of the speed."""
    *_, product = compiled(H100, nk.linear, np.empty((m, 8192), BF16), empty_int4(28672, 8192, group_size))
    assert product.name.endswith("dequant_raw_wgmma") and not product.resources.spilled_bytes


@exhaustive
@pytest.mark.parametrize(("hardware", "m"), [(H100, 16), (H100, 64), (A100, 32), (H100, 1024)])
@pytest.mark.parametrize("format", ["int4", "nvfp4", "fp8_e4m3"])
def test_the_float32_redo_compiles_cleanly(rng, hardware, m, format):
    weight = quantized(rng, (64, 1024), format, None if format == "nvfp4" else 32)
    for binary in compiled(hardware, nk.linear, np.empty((m, 1024), F16), weight):
        assert not float64_arithmetic(binary) and not binary.resources.spilled_bytes
