"""Inputs and comparisons that the quantization tests share."""

import numpy as np

import numbakern as nk
from numbakern.quantization.formats import FORMATS
from numbakern.quantization.scheme import Parts, scheme_for

WRITTEN = [name for name, format in FORMATS.items() if format.rule]
GGUF = [name for name, format in FORMATS.items() if format.gguf]


def on_host(op, *args, **kwargs):
    with nk.options(backend="numpy", kernel=None):
        return op(*args, **kwargs)


def awkward(rng, shape, dtype, *, extremes=True):
    """Normal values. With `extremes`, the first rows hold zeros, ties, tiny and huge values, NaN and infinities."""
    x = rng.standard_normal(shape)
    rows = x.reshape(-1, shape[-1])
    if extremes:
        rows[0], rows[1], rows[2, ::3] = 0.0, -0.0, -0.0
        rows[3], rows[4] = rng.integers(-12, 13, shape[-1]) / 4, np.abs(rows[4]) + 1
        rows[5:10] *= np.array([[1e-43], [1e-37], [1e-7], [1e4], [5e37]])
        rows[10] *= 2.0 ** rng.integers(-36, 1, shape[-1])
        rows[11, 1], rows[12, -1], rows[13, 0] = np.nan, np.inf, -np.inf
    with np.errstate(over="ignore"):
        return x.astype(dtype)


def random_bits(rng, format, shape, group_size=None):
    """An array whose every byte is random, so that it has codes and scales which `quantize` never gives."""
    specs = scheme_for(FORMATS[format], shape, group_size).specs

    def draw(shape, dtype):
        return np.frombuffer(rng.bytes(int(np.prod(shape)) * dtype.itemsize), dtype).reshape(shape)

    return nk.QuantizedArray(format, shape, *(spec and draw(*spec) for spec in specs), group_size=group_size)


def assert_same_bits(got, want):
    assert (got.format, got.shape, got.group_size) == (want.format, want.shape, want.group_size)
    for name, ours, theirs in zip(Parts._fields, got.to_host()._parts, want.to_host()._parts, strict=True):
        assert (ours is None) == (theirs is None), name
        if ours is not None:
            assert ours.dtype == theirs.dtype, name
            bits = f"u{ours.itemsize}"
            np.testing.assert_array_equal(ours.view(bits), theirs.view(bits), err_msg=name, strict=True)


def assert_same_values(got, want):
    """Equal, with NaN in the same places."""
    got = nk.asnumpy(got)
    assert got.dtype == want.dtype
    np.testing.assert_array_equal(got.astype(np.float64), want.astype(np.float64), strict=True)
