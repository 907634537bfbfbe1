"""Inputs, outputs and bounds that every family's tests share."""

import contextlib

import ml_dtypes
import numpy as np
import pytest

import numbakern as nk
from numbakern.runtime import backends

GUARD_BYTES, GUARD = 256, 0xA5


def random(rng, shape, dtype):
    """Normal values, or small integers, already rounded to `dtype`."""
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return rng.random(shape) < 0.1
    if dtype.kind in "iu":
        return rng.integers(max(np.iinfo(dtype).min, -128), 128, shape).astype(dtype)
    values = rng.standard_normal(shape)
    return np.asarray(values + 1j * rng.standard_normal(shape) if dtype.kind == "c" else values).astype(dtype)


def wide(x):
    """As float64, or complex128, on the host."""
    x = nk.asnumpy(x)
    return x.astype(np.complex128 if x.dtype.kind == "c" else np.float64)


def epsilon(dtype):
    return float(ml_dtypes.finfo(dtype).eps)


def assert_close(got, want, rms, worst=None):
    """Bound the RMS error and the worst element's, both relative to the RMS of `want`. NaN never passes."""
    got, want = wide(got), wide(want)
    assert got.shape == want.shape
    if want.size:
        error, scale = np.abs(got - want), np.sqrt(np.mean(np.abs(want) ** 2))
        assert np.sqrt(np.mean(error**2)) <= rms * scale
        assert error.max() <= (10 * rms if worst is None else worst) * scale, np.unravel_index(
            error.argmax(), error.shape
        )


@contextlib.contextmanager
def guarded(shape, dtype):
    """An `out` that is full of NaN, between guard bytes that must survive the block."""
    nbytes = int(np.prod(shape)) * np.dtype(dtype).itemsize
    memory = np.full(nbytes + 2 * GUARD_BYTES, GUARD, np.uint8)
    memory[GUARD_BYTES:-GUARD_BYTES] = 0xFF
    buffer = nk.asarray(memory)
    yield buffer[GUARD_BYTES:-GUARD_BYTES].view(dtype).reshape(shape)
    after = nk.asnumpy(buffer)
    assert (after[:GUARD_BYTES] == GUARD).all() and (after[-GUARD_BYTES:] == GUARD).all()


def hardware():
    """The description of the card behind the back end that is in force."""
    return backends.device().hardware


def skip_unless_hopper():
    if not hardware().hopper:
        pytest.skip("it needs a Hopper GPU")
