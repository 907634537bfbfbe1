"""The `numpy` back end computes large transposed operands a tile at a time."""

import math

import numpy as np
import pytest

import numbakern as nk
from tests.support.memory import with_peak

LAYOUTS = [((512, 512), (1, 0)), ((301, 640), (1, 0)), ((2100, 67), (1, 0)), ((301, 703), (1, 0))]
LAYOUTS += [((3, 300, 32, 4), (0, 3, 2, 1)), ((257, 1, 6, 64), (3, 2, 0, 1))]
CALLS = {
    "scalar": lambda x: x + 1,
    "two": lambda x: x * x[::-1],
    "broadcast": lambda x: x > x[0],
    "mixed": lambda x: x - x[::-1].copy(),
    "where": lambda x: np.where(x[..., :1] > 9, x, -1),
    "results": lambda x: np.divmod(x, 7)[1],
    "copy": lambda x: x.copy(),
    "cast": lambda x: x.astype(np.float16),
}


@pytest.fixture(autouse=True)
def on_host():
    with nk.options(backend="numpy"):
        yield


def values(*shape):
    return np.random.default_rng(0).integers(0, 2000, math.prod(shape), np.int32).reshape(shape)


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
@pytest.mark.parametrize(("shape", "axes"), LAYOUTS)
def test_results_are_numpys_and_contiguous(shape, axes, call):
    x = values(*shape)
    found = call(nk.asarray(x).transpose(axes))
    assert found.flags.c_contiguous
    np.testing.assert_array_equal(nk.asnumpy(found), call(x.transpose(axes)), strict=True)


def test_an_out_may_be_transposed_or_overlap_the_input():
    x = values(512, 512)
    a, b = nk.asarray(x), nk.asarray(x)
    np.add(a, 1, out=b.T)
    np.testing.assert_array_equal(nk.asnumpy(b), x.T + 1)
    np.add(a.T, 1, out=a)
    np.testing.assert_array_equal(nk.asnumpy(a), x.T + 1)
    a[...] = a.T
    np.testing.assert_array_equal(nk.asnumpy(a), x + 1)


def test_a_negative_exponent_in_the_last_tile_writes_nothing():
    exponents, out = nk.asarray(values(512, 512) % 3), nk.zeros((512, 512), np.int32)
    exponents[-1, -1] = -1
    with pytest.raises(ValueError, match="exponent is -1"):
        np.power(2, exponents.T, out=out)
    assert not out.any()


def test_the_operand_is_not_copied():
    x = nk.asarray(values(1024, 1024))
    assert with_peak(lambda: x.T + 1)[1] < 1.25 * x.nbytes


@pytest.mark.parametrize("dtype", ["u1", "i2", "f4", "f8", "c16"])
@pytest.mark.parametrize("shape", [(1031, 1027), (19, 60_001), (60_001, 19)])
def test_a_large_matrix_is_transposed_in_vectors(dtype, shape):
    x = values(*shape).astype(dtype)
    np.testing.assert_array_equal(nk.asnumpy(nk.asarray(x).T + 1), x.T + 1, strict=True)
    out = nk.zeros((shape[1], shape[0] + 1), dtype)
    np.add(nk.asarray(x), 1, out=out[::-1, 1:].T)
    np.testing.assert_array_equal(nk.asnumpy(out), np.pad(x.T[::-1] + 1, [(0, 0), (1, 0)]))
