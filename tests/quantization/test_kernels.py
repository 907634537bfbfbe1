"""The kernels give the bits of the NumPy reference."""

import numpy as np
import pytest

import numbakern as nk
from numbakern.quantization.formats import FORMATS
from tests.quantization.samples import WRITTEN, assert_same_bits, assert_same_values, awkward, on_host, random_bits
from tests.support.checks import guarded

exhaustive = pytest.mark.exhaustive


def check_quantize(x, format, **settings):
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
