"""Each format's definition, checked apart from the reference's own machinery."""

import ml_dtypes
import numpy as np
import pytest

import numbakern as nk
from tests.quantization.samples import WRITTEN, assert_same_bits

E2M1 = ml_dtypes.float4_e2m1fn
f32 = np.float32


@pytest.fixture(autouse=True)
def _on_the_host():
    with nk.options(backend="numpy"):
        yield


def nibbles(packed):
    return np.stack([packed & 15, packed >> 4], axis=-1).reshape(*packed.shape[:-1], -1)


def around_every_value(dtype):
    """Each finite value and each midpoint, with their neighbours in float32, in rows of 32 led by the largest."""
    values = np.arange(2 ** ml_dtypes.finfo(dtype).bits, dtype=np.uint8).view(dtype).astype(f32)
    values = np.sort(values[np.isfinite(values)])
    points = np.concatenate([values, (values[1:] + values[:-1]) / 2])
    points = np.concatenate([points, np.nextafter(points, f32(0)), np.nextafter(points, np.sign(points) * values[-1])])
    rows = np.resize(points, (-(-points.size // 31), 31))
    return np.hstack([np.full((len(rows), 1), values[-1]), rows])


@pytest.mark.targets("numpy", "sm_75", "sm_90")
@pytest.mark.parametrize(
    ("format", "dtype"), [("fp8_e4m3", ml_dtypes.float8_e4m3fn), ("fp8_e5m2", ml_dtypes.float8_e5m2), ("mxfp4", E2M1)]
)
def test_small_floats_round_as_ml_dtypes(backend, format, dtype):
    x = around_every_value(dtype)
    with nk.options(backend=backend):
        q = nk.quantize(np.tile(x, 4), format, group_size=32 if dtype is E2M1 else 128)
    assert (q.scales.astype(f32) == 1).all()
    codes = nibbles(q.codes) if dtype is E2M1 else q.codes.view(np.uint8)
    np.testing.assert_array_equal(codes, np.tile(x.astype(dtype).view(np.uint8), 4))


def test_int8():
    q = nk.quantize([[254.0, 1, 3, 5, -254], [0, 0, 0, 0, 0]], "int8")
    assert q.codes.tolist() == [[127, 0, 2, 2, -127], [0] * 5]
    assert q.scales.tolist() == [[2], [0]]
    assert (q.codes.dtype, q.scales.dtype, q.zeros, q.group_size, q.nbytes) == (np.int8, f32, None, "row", 18)


def test_int4():
    q = nk.quantize([-3.0, 12, 0.5, 1.5, 15, 30, 3, 7, -7.5], "int4", group_size=4)
    assert (q.scales.tolist(), q.zeros.tolist()) == ([1, 2, 0.5], [3, 0, 15])
    assert nibbles(q.codes).tolist() == [0, 15, 3, 5, 8, 15, 2, 4, 0, 0]
    assert (q.scales.dtype, q.zeros.dtype) == (np.float16, np.uint8)
    assert nk.dequantize(q).tolist() == [-3, 12, 0, 2, 16, 30, 4, 8, -7.5]


def test_symmetric_int4():
    q = nk.quantize([-14.0, 14, 1, 3], "int4", symmetric=True)
    assert (q.scales.tolist(), q.zeros.tolist(), nibbles(q.codes).tolist()) == ([2], [8], [1, 15, 8, 10])
    assert (q.symmetric, q.nbytes) == (True, 4)


def test_fp8_gives_zeros_a_scale():
    q = nk.quantize(np.array([[0, 0], [896, -1]], f32), "fp8_e4m3")
    assert q.scales.tolist() == [[f32(1e-10) / f32(448)], [2]]
    assert q.codes.astype(f32).tolist() == [[0, 0], [448, -0.5]]


def test_nvfp4_has_a_scale_for_each_matrix(rng):
    x = rng.standard_normal((2, 3, 32), f32) * np.array([1, 1000], f32)[:, None, None]
    q = nk.quantize(x, "nvfp4")
    np.testing.assert_array_equal(q.global_scale, np.abs(x).max(axis=(1, 2)) / f32(6 * 448))
    groups, overall = x.reshape(2, 3, 2, 16), q.global_scale[:, None, None]
    scales = (np.abs(groups).max(axis=-1) / f32(6) / overall).astype(ml_dtypes.float8_e4m3fn)
    np.testing.assert_array_equal(q.scales.view(np.uint8), scales.view(np.uint8))
    steps = (scales.astype(f32) * overall)[..., None]
    codes = np.clip(groups / steps, -6, 6).astype(E2M1)
    np.testing.assert_array_equal(nibbles(q.codes), codes.view(np.uint8).reshape(x.shape))
    np.testing.assert_array_equal(nk.dequantize(q), (codes.astype(f32) * steps).reshape(x.shape))


def test_mxfp4_saturates_above_six():
    q = nk.quantize([[63.0, -4], [64, 8], [0, 0]], "mxfp4")
    assert q.scales.astype(np.float64).tolist() == [[8], [16], [2.0**-127]]
    assert nk.dequantize(q).tolist() == [[48, -4], [64, 8], [0, 0]]


def test_ternary_and_binary():
    w = np.array([[-4, -1, -0.5, 0, 4.5], [1, 0.5, -0.0, 4, -4.5]])
    ternary, binary = nk.quantize(w, "ternary"), nk.quantize(w, "binary")
    assert ternary.scales.tolist() == binary.scales.tolist() == [[2]]
    assert ternary.codes.tolist() == [[0b01_01_00_00, 0b10], [0b10_01_01_10, 0b00]]
    assert binary.codes.tolist() == [[0b11000], [0b01111]]
    assert nk.dequantize(binary).tolist() == [[-2, -2, -2, 2, 2], [2, 2, 2, 2, -2]]
    assert nk.dequantize(nk.quantize(w, "ternary", threshold=0)).tolist() == (2 * np.sign(w)).tolist()


@pytest.mark.parametrize(
    ("group_size", "scales", "last"),
    [
        (128, (2, 5, 5), np.s_[1, 4, 512:]),
        (1000, (2, 5, 1), np.s_[1, 4]),
        ((2, 128), (2, 3, 5), np.s_[1, 4:, 512:]),
        ((3, 576), (2, 2, 1), np.s_[1, 3:]),
        ("row", (2, 5, 1), np.s_[1, 4]),
        ("tensor", (1, 1, 1), np.s_[:]),
    ],
)
def test_the_last_group_may_be_short(rng, group_size, scales, last):
    x = rng.standard_normal((2, 5, 576), f32)
    q = nk.quantize(x, "int8", group_size=group_size)
    assert (q.scales.shape, q.group_size) == (scales, group_size)
    assert q.scales[-1, -1, -1] == np.abs(x[last]).max() / f32(127)
    assert np.abs(nk.dequantize(q) - x)[last].max() <= 0.5001 * q.scales[-1, -1, -1]
    mean = nk.quantize(x, "binary", group_size=group_size).scales[-1, -1, -1]
    assert mean == f32(np.abs(x[last]).mean(dtype=np.float64))


@pytest.mark.parametrize("format", WRITTEN)
@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
def test_what_is_not_finite_spoils_its_group_alone(rng, format, poison):
    x = rng.standard_normal((2, 2, 64))
    x[0, 1, 40] = poison
    group = np.s_[0] if format == "nvfp4" else np.s_[0, 1, 32:]
    spoiled = np.zeros(x.shape, bool)
    spoiled[group] = True
    q = nk.quantize(x, format, group_size=32)
    np.testing.assert_array_equal(np.isnan(nk.dequantize(q)), spoiled)
    x[group] = 0
    assert q.codes.tobytes() == nk.quantize(x, format, group_size=32).codes.tobytes()


@pytest.mark.parametrize("format", ["int8", "fp8_e4m3", "mxfp4", "q8_0"])
def test_quantizing_again_changes_no_code(rng, format):
    q = nk.quantize(rng.standard_normal((8, 64)), format)
    again = nk.quantize(nk.dequantize(q), format)
    assert again.codes.tobytes() == q.codes.tobytes()


def test_float64_is_first_rounded_to_float32(rng):
    x = rng.standard_normal((8, 64))
    assert_same_bits(nk.quantize(x, "int4"), nk.quantize(x.astype(f32), "int4"))
