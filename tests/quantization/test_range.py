"""At any magnitude, `quantize` is as accurate as usual or raises."""

import numpy as np
import pytest

import numbakern as nk
from numbakern.quantization.formats import FORMATS
from tests.quantization.samples import WRITTEN

pytestmark = pytest.mark.targets("numpy", "sm_90")
FLOAT16_SCALES = [format for format in WRITTEN if FORMATS[format].scale == np.float16]


def round_trip(x, format, **settings):
    if FORMATS[format].group_size in ("row", "tensor"):
        settings["group_size"] = 128
    return nk.asnumpy(nk.dequantize(nk.quantize(nk.asarray(x), format, **settings))).astype(np.float64)


def error(x, format, **settings):
    return np.linalg.norm(round_trip(x, format, **settings) - x) / np.linalg.norm(x.astype(np.float64))


@pytest.mark.parametrize("format", WRITTEN)
def test_every_magnitude_is_right_or_refused(backend, rng, format):
    x = rng.standard_normal((4, 576))
    usual, refused = error(x.astype(np.float32), format), []
    factors = [1e-41, 1e-36, 1e-15, 1e-7, 1e-3, 1e4, 1e8, 1e30, np.finfo(np.float32).max / abs(x).max()]
    for factor in factors:
        try:
            assert error((x * factor).astype(np.float32), format) < 1.25 * usual, factor
        except ValueError as refusal:
            assert "Scale x by a constant" in str(refusal)
            refused.append(factor)
    assert refused == (factors[:4] + factors[6:] if format in FLOAT16_SCALES else factors[: format == "mxfp4"])


@pytest.mark.parametrize(
    ("format", "settings"),
    # A group of 12 takes two passes. The warps that share a block of 40 rows reduce it in shared memory.
    [*((format, {}) for format in FLOAT16_SCALES), ("int4", {"group_size": 12}), ("int4", {"group_size": (40, 64)})],
)
def test_tiny_groups_beside_an_ordinary_one_and_zeros_are_legal(backend, rng, format, settings):
    x = np.zeros((40, 576), np.float32)
    assert not round_trip(x, format, **settings).any()
    x[0] = rng.standard_normal(576) * 1e-7
    x[5, 0] = np.nan
    with pytest.raises(ValueError, match="too small"):
        round_trip(x, format, **settings)
    x[5, 0], x[-1, -1] = 0, 1
    assert error(x, format, **settings) < 1e-3


@pytest.mark.parametrize(
    ("format", "value", "settings"),
    [("int4", 1e6, {}), ("int4", -5e5, {"symmetric": True, "group_size": 12}), ("q4_1", -7e4, {})],
)
def test_one_value_may_overflow_its_scale_or_minimum(backend, format, value, settings):
    x = np.ones((4, 576), np.float32)
    x[2, 100] = value
    with pytest.raises(ValueError, match="too large"):
        round_trip(x, format, **settings)


def test_float64_must_lie_within_float32(backend):
    x = np.ones((40, 576))
    with pytest.raises(ValueError, match="too small"):
        round_trip(x * 1e-60, "int8")
    x[-1, -1] = 1e60
    with pytest.raises(ValueError, match="too large"):
        round_trip(x, "int8")
