"""Quantized weights that the tests of products share."""

import numpy as np

import numbakern as nk
from numbakern.quantization.formats import FORMATS
from tests.quantization.samples import random_bits
from tests.support.checks import random, wide

F16, F32 = np.float16, np.float32


def quantized(rng, shape, format, group_size=None):
    """With rows and parts of K of different sizes, so that a scale from the wrong place shows."""
    if not FORMATS[format].rule:  # random bits would give NaN for some of the factors
        described, parts = FORMATS[format], random_bits(rng, format, shape)._parts
        size = 2.0**-described.bits / (64 if described.block_scales else 1) / (16 if described.codebook else 1)
        floats = [part is not None and part.dtype in (F16, F32) for part in parts]
        parts = [random(rng, x.shape, x.dtype) * size if wanted else x for x, wanted in zip(parts, floats, strict=True)]
        return nk.QuantizedArray(format, shape, *parts)
    values = rng.standard_normal(shape) * rng.uniform(0.3, 1, (*shape[:-1], 1)) * np.linspace(0.3, 1, shape[-1])
    with nk.options(backend="numpy"):
        return nk.quantize(values.astype(F32), format, **({} if group_size is None else {"group_size": group_size}))


def values(operand):
    with nk.options(backend="numpy"):
        return wide(nk.dequantize(operand) if isinstance(operand, nk.QuantizedArray) else operand)


def beyond_float16(rng, shape, format, group_size):
    """Of every four rows one is too large for float16, one is ordinary, and one flushes. One has a large group."""
    smallest = 1e-3 if FORMATS[format].scale == F16 else 1e-9
    dense = rng.standard_normal(shape) * np.resize([1e5, 1, smallest, 1], shape[-2])[:, None]
    dense[..., 3::4, -32:] *= 1e5 if format != "q4_1" else 0
    if format == "q4_1":  # its minimum is a float16
        dense = np.abs(dense)
    if format == "nvfp4":  # one matrix's scales span only 2¹⁸
        dense = rng.standard_normal(shape) * 1e-9
    with nk.options(backend="numpy"):
        return nk.quantize(dense.astype(F32), format, **({} if group_size is None else {"group_size": group_size}))


def assert_each_is_close(got, a, b):
    """The bound is that of rounding each weight and the result, element by element."""
    assert (np.abs(wide(got) - a @ b) <= 2**-10 * np.abs(a) @ np.abs(b)).all()
