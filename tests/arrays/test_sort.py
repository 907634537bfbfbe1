import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import numbakern as nk
from numbakern.arrays.sort.params import SortConfig
from numbakern.base import dtypes
from numbakern.base.hardware import H100, T4
from tests.support.checks import guarded, random
from tests.support.compiling import compiled
from tests.support.strategies import seeded, twins

everywhere = pytest.mark.targets("numpy", "sm_90")
TILE = SortConfig(dtypes.FLOAT32).tile
SHAPES = [(70, 5), (11, 48), (3, 200), (200, 49), (2, TILE), (2, 2 * TILE + 1)]
"""For each of the three kernels, with one row and with several in a block."""


def ranked(row, descending):
    """Positions by Python's stable sort. A NaN comes last, and in a complex number first sets its class."""
    sign = -1 if descending else 1

    def key(number):
        parts = (number.real, number.imag)
        return *map(math.isnan, parts), *(0 if math.isnan(part) else sign * part for part in parts)

    keys = list(map(key, row.astype(dtypes.computed_as(row.dtype)).tolist()))
    return sorted(range(len(keys)), key=keys.__getitem__)


def check(host, axis=-1, descending=False, x=None):
    x, flat = host if x is None else x, host.ravel() if axis is None else host
    want = np.apply_along_axis(ranked, axis or 0, flat, descending)
    with guarded(want.shape, host.dtype) as values, guarded(want.shape, np.int64) as indices:
        nk.sort(x, axis, descending=descending, out=values)
        nk.argsort(x, axis, descending=descending, out=indices)
    np.testing.assert_array_equal(nk.asnumpy(indices), want)
    assert nk.asnumpy(values).tobytes() == np.take_along_axis(flat, want, axis or 0).tobytes()


def awkward(rng, shape, dtype):
    """Half of them are extremes, which tie."""
    if dtype.kind == "c":
        return np.stack([awkward(rng, shape, np.finfo(dtype).dtype) for _ in range(2)], -1).view(dtype)[..., 0]
    if dtype in dtypes.FLOATS:
        extremes = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-7, -1e-7, 1]
    else:
        extremes = [0, 1] if dtype.kind == "b" else [np.iinfo(dtype).min, np.iinfo(dtype).max, 0, 1]
    usual = rng.integers(0, 256, (*shape, dtype.itemsize), np.uint8).view(dtype)[..., 0] if dtype.kind in "iu" else None
    usual = random(rng, shape, dtype) if usual is None else usual
    return np.where(rng.random(shape) < 0.5, rng.choice(np.array(extremes, dtype), shape), usual)


@pytest.mark.targets("numpy", gpu=False)
@pytest.mark.parametrize("dtype", dtypes.NUMBERS, ids=str)
def test_the_definition(backend, rng, dtype):
    for shape in ((70, 5), (3, 200), (40000,)):
        for descending in (False, True):
            check(awkward(rng, shape, dtype), descending=descending)


@pytest.mark.parametrize(
    "dtype",
    [dtype if dtype == "f4" else pytest.param(dtype, marks=pytest.mark.exhaustive) for dtype in dtypes.NUMBERS],
    ids=str,
)
def test_each_kernel(backend, rng, dtype):
    for number, shape in enumerate(SHAPES):
        check(awkward(rng, shape, dtype), descending=number % 2)


@pytest.mark.parametrize("dtype", ["c8", "u8", nk.bfloat16])
def test_other_kinds_of_key(backend, rng, dtype):
    for descending in (False, True):
        check(awkward(rng, (3, 50), np.dtype(dtype)), descending=descending)


@everywhere
@seeded(30)
@given(data=st.data())
def test_any_shape_strides_and_axis(backend, data):
    shape = data.draw(st.lists(st.sampled_from([1, 2, 3, 8]), min_size=1, max_size=3))
    host, x = data.draw(twins(shape, np.float32))
    check(host, data.draw(st.none() | st.integers(-len(shape), len(shape) - 1)), data.draw(st.booleans()), x)


@everywhere
def test_empty_arrays_and_bad_arguments(backend):
    assert nk.sort(np.zeros((3, 0))).shape == nk.argsort(np.zeros((3, 0)), 0).shape == (3, 0)
    with pytest.raises(np.exceptions.AxisError):
        nk.sort([1, 2], 1)
    with pytest.raises(TypeError, match="x has dtype float8"):
        nk.argsort(np.zeros(2, dtypes.FP8_E4M3))


@pytest.mark.targets("numpy", exhaustive=["sm_90"])
def test_host_arrays_are_sorted_in_blocks(backend, rng):
    x = random(rng, (200, 40), "f4")
    with nk.options(memory_limit=x.nbytes // 2):
        np.testing.assert_array_equal(nk.sort(x), np.sort(x))
        with pytest.raises(nk.DeviceError):
            nk.sort(x, None)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(3_000_001,), (7, 300_000), (5000, 1000), (100_000, 33)])
@pytest.mark.parametrize("dtype", ["f4", "i8", "u1"])
def test_many_blocks(rng, shape, dtype):
    host = random(rng, shape, dtype)
    x, want = nk.asarray(host), np.argsort(host, kind="stable")
    np.testing.assert_array_equal(nk.asnumpy(nk.argsort(x)), want)
    np.testing.assert_array_equal(nk.asnumpy(nk.sort(x)), np.take_along_axis(host, want, -1))


@pytest.mark.parametrize(
    ("card", "dtype"), [(H100, "f4"), *(pytest.param(card, "f8", marks=pytest.mark.exhaustive) for card in (H100, T4))]
)
def test_keys_stay_in_registers(card, dtype):
    assert [len(compiled(card, nk.argsort, np.empty((500, width), dtype))) for width in (8, 1000)] == [1, 1]
    assert len(compiled(card, nk.argsort, np.empty(10**5, dtype))) == 2 + np.dtype(dtype).itemsize


@pytest.mark.targets("numpy", gpu=False)
@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int64, np.uint64])
@pytest.mark.parametrize("shape", [(70_000,), (2, 35_000), (3500, 20)])
def test_with_no_gpu_integers_of_any_spread_are_sorted_stably(backend, rng, dtype, shape):
    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    wide, few = rng.integers(least, most, shape, dtype, endpoint=True), rng.integers(0, 10, shape, dtype)
    repeated, some_close, outlier = wide.flat[few.astype(int)], wide.copy(), few.copy()
    some_close[..., ::9], outlier[..., 0] = few[..., ::9] + wide.flat[0] // 2, most
    for x in wide, few, few + dtype(least), repeated, some_close, outlier:
        np.testing.assert_array_equal(nk.argsort(x), np.argsort(x, stable=True))
        np.testing.assert_array_equal(nk.argsort(x, descending=True), np.argsort(~x, stable=True))


@pytest.mark.targets("numpy", gpu=False)
@pytest.mark.parametrize("dtype", [np.int32, np.uint64])
@pytest.mark.parametrize("shape", [(140_000,), (7000, 20)])
def test_with_no_gpu_a_few_integers_are_counted(backend, rng, dtype, shape):
    few = rng.integers(0, 8, shape, dtype)
    for x in few + 252, few + np.iinfo(dtype).min, np.iinfo(dtype).max - few, (few // 4).T, few * 0:
        np.testing.assert_array_equal(nk.argsort(x), np.argsort(x, stable=True))
        np.testing.assert_array_equal(nk.argsort(x, descending=True), np.argsort(~x, stable=True))


@pytest.mark.targets("numpy", gpu=False)
@pytest.mark.parametrize("rare", [[], [7], [np.nan], range(30)])
def test_with_no_gpu_a_few_distant_values_are_counted_even_if_a_sample_misses_some(backend, rng, rare):
    x = rng.choice([-np.inf, -0.0, 0.0, 1e30], 140_000).astype("f4")
    x[99_999 : 99_999 + len(rare)] = rare
    np.testing.assert_array_equal(nk.argsort(x), np.argsort(x, stable=True))
    np.testing.assert_array_equal(nk.argsort(x, descending=True), np.argsort(-x, stable=True))
