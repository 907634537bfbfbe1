"""Reductions against NumPy. The elements are small whole numbers where the result should be exact."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import numbakern as nk
from numbakern.base import dtypes
from numbakern.base.hardware import H100, T4
from tests.support.checks import guarded, random, wide
from tests.support.compiling import compiled, float64_arithmetic
from tests.support.strategies import seeded, twins

NAMES = ["sum", "mean", "max", "min", "argmax", "argmin"]
exhaustive = pytest.mark.exhaustive
everywhere = pytest.mark.targets("numpy", "sm_90")


def check(name, host, x=None, **keywords):
    """`x` is `host` on the device."""
    widened = host.astype(np.float32) if host.dtype in dtypes.HALVES else host
    want = getattr(np, name)(widened, **keywords)
    if widened is not host and "arg" not in name and "dtype" not in keywords:
        want = want.astype(host.dtype)
    got = nk.asnumpy(getattr(nk, name)(host if x is None else x, **keywords))
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    if name == "mean":
        np.testing.assert_allclose(wide(got), wide(want), rtol=2e-7)
    else:
        np.testing.assert_array_equal(*(wide(each) if widened is not host else each for each in (got, want)))


def check_any_layout(data, name, dtype):
    shape = data.draw(st.lists(st.sampled_from([1, 2, 3, 4, 8, 13]), max_size=4))
    host, x = data.draw(twins(shape, dtype))
    host[...] = np.random.default_rng(0).integers(0, 9, shape)
    x[...] = host
    axes = st.integers(-len(shape), len(shape) - 1) if shape else st.nothing()
    if shape and "arg" not in name:
        axes |= st.lists(st.integers(0, len(shape) - 1), unique=True).map(tuple)
    axis, keepdims = data.draw(st.none() | axes), data.draw(st.booleans())
    check(name, host, x, axis=axis, keepdims=keepdims)


@everywhere
@pytest.mark.parametrize(("name", "dtype"), [("sum", np.float32), ("argmax", np.float32), ("min", np.int16)])
@seeded(60)
@given(data=st.data())
def test_any_shape_strides_and_axes(backend, name, dtype, data):
    check_any_layout(data, name, dtype)


@exhaustive
@everywhere
@pytest.mark.parametrize("name", NAMES)
@seeded(25)
@given(data=st.data())
def test_any_dtype_too(backend, name, data):
    check_any_layout(data, name, data.draw(st.sampled_from(dtypes.NUMBERS)))


@everywhere
@pytest.mark.parametrize(
    ("name", "dtype"),
    [("sum", "?"), ("sum", "u1"), ("sum", "c8"), ("mean", "i4"), ("max", "u8"), ("argmin", "f8"), ("argmax", "i1")],
)
def test_result_dtypes(backend, rng, name, dtype):
    check(name, rng.integers(-100, 100, (5, 333)).astype(dtype), axis=1)


@everywhere
def test_a_dtype_casts_each_element_first(backend):
    check("sum", np.full(300, 100, np.int8), dtype=np.int8)
    check("sum", np.full(256, 1.75, np.float32), dtype=np.int64)
    check("sum", np.full(256, 1.75, np.float32), dtype=bool)


@pytest.mark.parametrize("name", ["sum", "argmax"])
def test_long_rows_are_split(backend, rng, name):
    for shape, axis in [((300001,), 0), ((3, 70001), 1), ((9000, 24), 0), ((30000, 3), 0), ((5000, 5), 1)]:
        x = rng.integers(-8, 9, shape).astype(np.float32)
        x.flat[rng.integers(0, x.size, 9)] = 9
        want = getattr(np, name)(x, axis)
        with guarded(want.shape, want.dtype) as out:
            getattr(nk, name)(x, axis, out=out)
        np.testing.assert_array_equal(nk.asnumpy(out), want)
    assert len(nk.explain(getattr(nk, name), np.empty(1 << 24, np.float32)).launches) > 1


@everywhere
def test_halves_add_up_in_float32(backend):
    assert nk.mean(np.full(200000, 60000, np.float16)) == pytest.approx(60000, rel=1e-3)
    assert float(nk.sum(np.ones((1024, 8), nk.bfloat16), 0)[3]) == 1024


@everywhere
@pytest.mark.parametrize("name", ["max", "argmax", pytest.param("argmin", marks=exhaustive)])
def test_nan_wins_and_infinities_tie(backend, name):
    x = np.zeros((4, 70000), np.float32)
    x[0, [5, 40001, 69999]] = np.inf, np.nan, np.nan
    x[1], x[2], x[3, 1::2] = -np.inf, np.inf, -0.0
    check(name, x, axis=1)
    check(name, np.ascontiguousarray(x.T), axis=0)


@everywhere
def test_empty(backend):
    x = np.empty((0, 3), np.float32)
    np.testing.assert_array_equal(nk.sum(x, 0), [0, 0, 0])
    assert np.isnan(nk.mean(x)) and nk.argmax(x, 1).shape == (0,)
    with pytest.raises(ValueError, match=r"x has shape \(0, 3\); expected at least one element"):
        nk.max(x, 0)


@pytest.mark.targets("numpy")
def test_methods_and_numpys_functions(backend):
    host = np.arange(12, dtype=np.float32).reshape(3, 4)
    x = nk.asarray(host)
    for name in NAMES:
        for got in (getattr(x, name)(1, keepdims=True), getattr(np, name)(x, 1, keepdims=True)):
            assert isinstance(got, nk.Array)
            np.testing.assert_array_equal(nk.asnumpy(got), getattr(host, name)(1, keepdims=True))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: nk.sum(x, 2), ValueError, "axis 2 is out of bounds"),
        (lambda x: nk.sum(x, (0, -2)), ValueError, "repeated axis"),
        (lambda x: nk.argmax(x, (0, 1)), TypeError, r"axis is \(0, 1\)"),
        (lambda x: nk.mean(x, dtype=int), TypeError, "dtype is int64"),
    ],
)
def test_bad_arguments(call, error, message):
    with nk.options(backend="numpy"), pytest.raises(error, match=message):
        call(np.ones((2, 4), np.float32))


@pytest.mark.parametrize("card", [H100, pytest.param(T4, marks=exhaustive)])
def test_compiles_cleanly(card):
    for op in (nk.sum, nk.argmax):
        for axis in (0, 1):
            assert not any(map(float64_arithmetic, compiled(card, op, np.empty((9000, 4096), np.float32), axis)))


@pytest.mark.gpu
def test_large_sums_are_accurate_and_repeat(rng):
    host = random(rng, (3000, 3000), np.float32) + np.float32(1)
    x = nk.asarray(host)
    for axis in (None, 0, 1):
        first = nk.asnumpy(nk.sum(x, axis))
        np.testing.assert_allclose(first, host.sum(axis, np.float64), rtol=1e-6)
        np.testing.assert_array_equal(nk.asnumpy(nk.sum(x, axis)), first)


@pytest.mark.gpu
def test_positions_beyond_32_bits():
    x = nk.zeros(2**32 + 100, dtype=np.int8)
    x[2**32 + 7] = 3
    assert (int(nk.argmax(x)), int(nk.sum(x)), int(nk.topk(x, 2).indices[0])) == (2**32 + 7, 3, 2**32 + 7)


@everywhere
@pytest.mark.parametrize("width", [2, 3, 16, 31, 32, 33, 100, 512])
@pytest.mark.parametrize("function", [np.count_nonzero, np.any, pytest.param(np.all, marks=exhaustive)])
def test_short_rows_of_bytes(backend, rng, function, width):
    shape = (40_001 // width, width)
    host = (rng.integers(1, 256, shape) * (rng.random(shape) < rng.choice([0, 0.1, 0.9, 1], (shape[0], 1)))).astype(
        "u1"
    )
    with nk.options(kernel="short_rows"):
        got = function(nk.asarray(host), axis=1)
    np.testing.assert_array_equal(nk.asnumpy(got), function(host, axis=1), strict=True)


@pytest.mark.targets("sm_90")
@pytest.mark.parametrize("shape", [(2100, 3), (67, 2049), (64, 514), (1100, 8)])
def test_columns_of_narrow_dtypes_are_folded_into_vectors(backend, rng, monkeypatch, shape):
    monkeypatch.setattr("numbakern.arrays.reductions.lowering._LEAST_FOLDED", 1)
    monkeypatch.setattr("numbakern.arrays.reductions.lowering._LEAST_FOLDED_ROWS", 2)
    host = rng.random(shape) < rng.choice([0, 0.5, 1], shape[1])
    host[-1] ^= rng.random(shape[1]) < 0.5
    for function in (np.any, np.count_nonzero):
        np.testing.assert_array_equal(nk.asnumpy(function(nk.asarray(host), axis=0)), function(host, axis=0))
    halves = (rng.standard_normal(shape) + 100).astype("f2")
    np.testing.assert_allclose(nk.asnumpy(np.var(nk.asarray(halves), 0, "f4")), wide(halves).var(0), rtol=1e-6)
