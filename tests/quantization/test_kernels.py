"""The kernels give the bits of the NumPy reference."""

import numpy as np
import pytest

import numbakern as nk
from numbakern.base.dtypes import FLOAT32
from numbakern.call.op import Op
from numbakern.call.view import Spec
from numbakern.quantization import plans
from numbakern.quantization.formats import FORMATS
from numbakern.quantization.scheme import Parts, operand_names
from tests.quantization.samples import WRITTEN, assert_same_bits, assert_same_values, awkward, on_host, random_bits
from tests.support.checks import guarded

exhaustive = pytest.mark.exhaustive
PAIRED = [("int4", nk.bfloat16), ("q8_0", np.float16), ("nvfp4", nk.bfloat16)]


def check_quantize(x, format, **settings):
    if FORMATS[format].scale == np.float16:  # larger values are an error
        x = np.where(np.isfinite(x), np.clip(x, -60000, 60000), x).astype(x.dtype)
    assert_same_bits(nk.quantize(nk.asarray(x), format, **settings), on_host(nk.quantize, x, format, **settings))


def check_dequantize(q, dtype):
    with guarded(q.shape, dtype) as out:
        nk.dequantize(nk.asarray(q), dtype, out=out)
    assert_same_values(out, on_host(nk.dequantize, q, dtype))


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_decodes(backend, rng, format):
    check_dequantize(random_bits(rng, format, (3, 7, 512)), nk.bfloat16 if format in WRITTEN[::2] else np.float32)


@pytest.mark.parametrize("format", WRITTEN)
def test_every_format_in_one_pass(backend, rng, format):
    settings = {"group_size": 128} if FORMATS[format].group_size in ("row", "tensor") else {}
    x = awkward(rng, (3, 15, 576), np.float32)
    x[1] *= 1e-36
    with nk.options(kernel="local"):
        check_quantize(x, format, **settings)
        check_quantize(np.abs(x[1:]).round(2), format, **settings)


@pytest.mark.parametrize(
    ("format", "dtype"),
    [
        pytest.param(format, dtype, marks=() if (format, dtype) in PAIRED else exhaustive)
        for format in WRITTEN
        for dtype in (nk.bfloat16, np.float16)
    ],
)
def test_half_types_are_compared_in_pairs(backend, rng, format, dtype):
    x = awkward(rng, (3, 15, 576), dtype)
    x[1] = rng.integers(-254, 255, x.shape[1:]) / 2  # ties, at a step of 1 in the 8-bit formats
    x[1, :, ::32] = 127
    x[2] *= dtype(2.0**-20)  # float16 scales are then coarse, so codes need the clamp
    check_quantize(x, format, **({"group_size": 64} if FORMATS[format].group_size in ("row", "tensor") else {}))


def test_whole_groups_in_rows_that_lie_apart(backend, rng):
    x = awkward(rng, (2, 15, 96), nk.bfloat16, extremes=False)
    assert_same_bits(nk.quantize(nk.asarray(x)[..., :64], "int4"), on_host(nk.quantize, x[..., :64], "int4"))


@pytest.mark.parametrize(
    ("format", "shape", "dtype", "settings"),
    [
        ("int8", (15, 2048), nk.bfloat16, {}),
        ("fp8_e4m3", (2, 130, 192), nk.bfloat16, {"group_size": (128, 128)}),
        ("int4", (15, 101), np.float16, {"symmetric": True}),
        ("int4", (2, 9, 45), np.float32, {"group_size": (4, 7)}),
        ("ternary", (3, 40, 320), nk.bfloat16, {"threshold": 0.7}),
        ("binary", (15, 77), np.float32, {"group_size": "row"}),
    ],
)
def test_groups(backend, rng, format, shape, dtype, settings):
    for extremes in (False, True):
        check_quantize(awkward(rng, shape, dtype, extremes=extremes), format, **settings)


@pytest.mark.parametrize(
    ("format", "shape", "group_size", "dtype"),
    [
        ("int4", (2, 9, 45), (4, 7), np.float16),
        ("binary", (5, 77), "tensor", np.float64),
        ("nvfp4", (3, 2, 44), None, nk.bfloat16),
        ("fp8_e4m3", (2, 130, 192), (128, 128), nk.bfloat16),
    ],
)
def test_ragged_groups_decode(backend, rng, format, shape, group_size, dtype):
    check_dequantize(random_bits(rng, format, shape, group_size), dtype)


@pytest.mark.targets("sm_75", gpu=False)
@pytest.mark.parametrize("format", ["fp8_e4m3", "fp8_e5m2"])
def test_fp8_without_its_instructions(backend, rng, format):
    check_quantize(awkward(rng, (64, 128), np.float32), format)
    check_dequantize(random_bits(rng, format, (16, 128)), np.float32)


@pytest.mark.targets("numpy", "sm_75", "sm_90")
@pytest.mark.parametrize(("format", "largest"), [("fp8_e4m3", 448), pytest.param("fp8_e5m2", 57344, marks=exhaustive)])
def test_a_fixed_scale_saturates(backend, rng, format, largest):
    x = np.array([1, 1.04, 2.25, -1e30, np.inf, -np.inf, np.nan, 0], np.float32) * largest
    q = nk.quantize(x, format, scale=1)
    assert (q.group_size, q.scales.tolist()) == ("tensor", [1])
    np.testing.assert_array_equal(q.codes.astype(np.float32), np.array([1, 1, 1, -1, 1, -1, np.nan, 0]) * largest)
    for scale in (1e-18, 0.003, 1e18):
        check_quantize(awkward(rng, (15, 24), np.float32), format, scale=scale, group_size="row")


@pytest.mark.parametrize("format", ["ternary", "fp8_e5m2"])
def test_a_group_that_many_blocks_share(backend, rng, format):
    x = awkward(rng, (70, 1040), nk.bfloat16, extremes=False)
    x[-1, -1] = 100
    assert nk.explain(nk.quantize, x, format, group_size="tensor").kernel == "staged"
    check_quantize(x, format, group_size="tensor")


def decoded_in_vectors(program, y, *parts, scheme, count):
    problem, config = plans.Problem(scheme, y.dtype, aligned=False), plans.ElementwiseConfig(count, 1)
    plans.Dequantize().launch(program, problem, config, plans.Operands(y, Parts(*parts)))


IN_VECTORS = Op(
    "decode", operand_names("q"), lambda *parts, scheme, count: Spec(scheme.shape, FLOAT32), None, decoded_in_vectors
)


@pytest.mark.parametrize(
    ("format", "count"),
    [
        pytest.param(
            format, count, marks=() if (format, count) in [("q6_k", 32), ("int4", 32), ("q5_k", 16)] else exhaustive
        )
        for format in FORMATS
        for count in (8, 16, 32)
    ],
)
def test_the_longer_runs_of_other_kernels(backend, rng, format, count):
    for columns in (512,) if FORMATS[format].gguf else (512, 88):
        q = random_bits(rng, format, (3, columns))
        assert_same_values(IN_VECTORS(*q._parts, scheme=q._scheme, count=count), on_host(nk.dequantize, q))


@exhaustive
@pytest.mark.targets("sm_75", "sm_90")
@pytest.mark.parametrize("format", [format for format in WRITTEN if not FORMATS[format].gguf])
@pytest.mark.parametrize(
    ("group_size", "columns", "dtype"),
    [
        (12, 72, np.float16),
        (24, 51, np.float32),
        ((3, 16), 72, np.float16),
        ((2, 5), 51, np.float32),
        ("tensor", 51, np.float16),
    ],
)
def test_every_kind_of_group(backend, rng, format, group_size, columns, dtype):
    if (format, group_size) == ("nvfp4", "tensor"):
        pytest.skip("nvfp4 has a global scale already")
    for extremes in (False, True):
        x = awkward(rng, (2, 16, columns), dtype, extremes=extremes)
        for kernel in (None, "staged"):
            with nk.options(kernel=kernel):
                check_quantize(x, format, group_size=group_size)
    check_dequantize(random_bits(rng, format, x.shape, group_size), dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("format", WRITTEN)
def test_a_large_array(rng, format):
    x = awkward(rng, (515, 4096), nk.bfloat16, extremes=False) * rng.lognormal(0, 3, (515, 1)).astype(nk.bfloat16)
    check_quantize(x, format)
    check_dequantize(on_host(nk.quantize, x, format), nk.bfloat16)
