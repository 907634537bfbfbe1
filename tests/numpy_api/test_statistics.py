"""NumPy's reductions, norms, averages and running sums on an `Array`, against NumPy's own on wider floats."""

import functools
import warnings

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import numbakern as nk
from numbakern.arrays.reductions.op import reduce
from numbakern.base import dtypes
from numbakern.base.hardware import H100, T4
from tests.support.checks import guarded
from tests.support.compiling import compiled, float64_arithmetic
from tests.support.memory import with_peak
from tests.support.strategies import seeded, twins

exhaustive = pytest.mark.exhaustive
on_host = pytest.mark.targets("numpy", gpu=False)
everywhere = pytest.mark.targets("numpy", "sm_90")

SUMS = ["sum", "prod", "nansum", "nanprod"]
EXTREMES = ["max", "min", "nanmax", "nanmin"]
POSITIONS = ["argmax", "argmin", "nanargmax", "nanargmin"]
SPREADS = ["var", "std", "nanvar", "nanstd"]
NAMES = [*SUMS, *EXTREMES, *POSITIONS, *SPREADS, "mean", "nanmean", "any", "all", "count_nonzero", "ptp", "average"]
NUMPYS_DTYPES = [dtype for dtype in dtypes.NUMBERS if dtype != nk.bfloat16]


def moved(value):
    return nk.asarray(value) if isinstance(value, np.ndarray) else value


def widened(value):
    inexact = isinstance(value, np.ndarray) and value.dtype.kind in "fc"
    return value.astype(np.result_type(value.dtype, np.float64)) if inexact else value


def check(function, host, *args, on_device=None, **keywords):
    """NumPy's error, or its dtype and shape. The values are those that it gives for float64."""

    def ours():
        x = nk.asarray(host) if on_device is None else on_device
        results = function(x, *map(moved, args), **{name: moved(value) for name, value in keywords.items()})
        results = results if isinstance(results, tuple) else (results,)
        assert all(isinstance(result, nk.Array) for result in results)
        return [nk.asnumpy(result) for result in results]

    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        try:
            wants = function(host, *args, **keywords)
        except (ValueError, TypeError, ZeroDivisionError, RuntimeError) as error:
            wants = next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
        else:
            exacts = function(widened(host), *args, **keywords)
            pairs = zip(*(each if isinstance(each, tuple) else (each,) for each in (wants, exacts)), strict=True)
            wants = [np.asarray(exact).astype(np.asarray(want).dtype) for want, exact in pairs]
    if isinstance(wants, type):
        with pytest.raises(wants):
            ours()
        return
    for got, want in zip(ours(), wants, strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        if want.dtype.kind not in "fc":
            np.testing.assert_array_equal(got, want)
            continue
        eps = max(np.finfo(each.dtype).eps for each in (want, host) if each.dtype.kind in "fc")
        tolerance = min(32 * float(eps), 2e-3)
        np.testing.assert_allclose(widened(got), widened(want), rtol=tolerance, atol=tolerance)


def draw_array(data, dtype, lengths=(0, 1, 2, 3, 4, 8, 13), ranks=(0, 4)):
    """Small multiples of a half where the dtype has them, and maybe NaNs, in any layout."""
    shape = data.draw(st.lists(st.sampled_from(lengths), min_size=ranks[0], max_size=ranks[1]))
    host, x = data.draw(twins(shape, dtype))
    rng = np.random.default_rng(data.draw(st.integers(0, 99)))
    values = rng.integers(0 if host.dtype.kind == "u" else -3, 4, shape).astype(dtype)
    if host.dtype.kind in "fc":
        values = values / 2 + (0.5j * rng.integers(-2, 3, shape) if host.dtype.kind == "c" else 0)
        values = np.where(rng.random(shape) < data.draw(st.sampled_from([0, 0, 0.2, 0.9])), np.nan, values)
    host[...] = values
    x[...] = host
    return host, x, rng


def draw_axis(data, ndim, several=True):
    axes = st.integers(-ndim, ndim - 1) if ndim else st.nothing()
    if ndim and several:
        axes |= st.lists(st.integers(0, ndim - 1), unique=True).map(tuple)
    return data.draw(st.none() | axes)


def check_any_call(data, name, dtype, all_keywords=True):
    multiplies = "prod" in name  # few factors, so that no product overflows
    host, x, rng = draw_array(data, dtype, *([(0, 1, 2, 3), (0, 3)] if multiplies else []))
    keywords = {"axis": draw_axis(data, host.ndim, name not in POSITIONS), "keepdims": data.draw(st.booleans())}
    choices = {"ddof": st.sampled_from([1, 2, 0.5])} if name in SPREADS else {}
    if all_keywords:
        mask = np.asarray(rng.random(host.shape[data.draw(st.integers(0, 1)) :]) < 0.7)
        if name in (*SUMS, *EXTREMES):
            choices["initial"] = st.sampled_from([0, 1, 2.5])
        if name in (*SUMS, *EXTREMES, *SPREADS, "mean", "nanmean", "any", "all"):
            choices["where"] = st.just(mask)
        if name in (*SUMS, *SPREADS, "mean", "nanmean"):
            kinds = ["c16", "c8"] if host.dtype.kind == "c" else ["f8", "f4"]
            choices["dtype"] = st.sampled_from(kinds + ["i4", "?"] * (name in SUMS and host.dtype.kind in "biu"))
        if name == "average":
            choices = {"weights": st.just(np.asarray(rng.integers(1, 5, host.shape))), "returned": st.booleans()}
    keywords |= data.draw(st.fixed_dictionaries({}, optional=choices))
    # Where its result is empty, NumPy's plain average divides by that size.
    assume(name != "average" or "weights" in keywords or host.sum(keywords["axis"]).size)
    check(getattr(np, name), host, on_device=x, **keywords)


@on_host
@pytest.mark.parametrize("name", NAMES)
@seeded(30)
@given(data=st.data())
def test_any_dtype_layout_and_keywords(backend, name, data):
    check_any_call(data, name, data.draw(st.sampled_from(NUMPYS_DTYPES)))


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("nanstd", "f4"), *(pytest.param(*each, marks=exhaustive) for each in (("all", "?"), ("prod", "f4")))],
)
@seeded(25)
@given(data=st.data())
def test_the_kernels_on_any_layout(backend, name, dtype, data):
    check_any_call(data, name, np.dtype(dtype), all_keywords=False)


@exhaustive
@pytest.mark.parametrize("name", NAMES)
@seeded(12)
@given(data=st.data())
def test_the_kernels_on_any_dtype_and_keywords(backend, name, data):
    check_any_call(data, name, data.draw(st.sampled_from(NUMPYS_DTYPES)))


@pytest.mark.parametrize(
    ("function", "dtype", "keywords"),
    [
        (np.var, "c16", {"ddof": 1}),
        (np.nanmean, "f4", {}),
        (np.nanmin, "f2", {"initial": 7, "where": np.arange(333) % 3 > 0}),
        pytest.param(np.nanargmax, "c8", {}, marks=exhaustive),
        pytest.param(np.count_nonzero, "f8", {}, marks=exhaustive),
        (np.linalg.norm, "c8", {}),
        pytest.param(np.linalg.norm, "i2", {"ord": 3}, marks=exhaustive),
    ],
)
def test_a_sample_of_the_other_kernels(backend, rng, function, dtype, keywords):
    x = rng.integers(-9, 9, (5, 333)) + (1j * rng.integers(-9, 9, (5, 333)) if dtype[0] == "c" else 0.0)
    if "nan" in function.__name__:
        x[rng.random(x.shape) < 0.3] = np.nan
    check(function, x.astype(dtype), axis=1, **keywords)


TALL_AND_WIDE = [((3, 70001), 1), ((9000, 24), 0), ((33000, 3), 0), ((33000, 3), 1)]


@everywhere
@pytest.mark.parametrize(("shape", "axis"), TALL_AND_WIDE)
def test_a_mean_far_above_the_spread_costs_no_digits(backend, rng, shape, axis):
    x = (1e6 + rng.standard_normal(shape)).astype(np.float32)
    x[rng.random(shape) < 0.1] = np.nan
    x[(0,) * x.ndim] = 0  # an outlier that comes first makes a poor pivot
    with warnings.catch_warnings(action="ignore"):
        want = np.nanstd(x.astype(np.float64), axis)
    with guarded(want.shape, np.float32) as out:
        np.nanstd(nk.asarray(x), axis, out=out)
    np.testing.assert_allclose(nk.asnumpy(out), want, rtol=2e-6)


@on_host
def test_nor_in_float64_or_under_a_mask(backend, rng):
    noise = rng.integers(-100, 100, 5000)
    np.testing.assert_allclose(float(np.var(nk.asarray(noise + 1e15))), noise.var(), rtol=1e-14)
    x = nk.asarray((noise + 1e7).astype(np.float32))
    np.testing.assert_allclose(float(np.var(x, where=noise > 0)), noise.var(where=noise > 0), rtol=1e-6)


@everywhere
def test_the_spread_of_constants_infinities_and_too_few(backend):
    x = np.full((5, 40), 0.1, np.float32)
    x[1, 0], x[2, -1], x[3, 1:], x[4] = np.inf, -np.inf, np.nan, np.nan
    for ddof, single in ((0, 0), (1, np.nan)):
        got = np.nanstd(nk.asarray(x), 1, ddof=ddof)
        np.testing.assert_array_equal(nk.asnumpy(got), [0, np.nan, np.nan, single, np.nan])


@everywhere
def test_no_partial_product_overflows(backend):
    """The threads meet every other element, or only those after the zero."""
    x = np.stack([np.tile([1e30, 1e-30], 500), np.arange(1000), np.full(1000, -2), np.full(1000, 0.5)])
    got = np.prod(nk.asarray(x, np.float32), 1)
    np.testing.assert_allclose(nk.asnumpy(got), [1, 0, np.inf, 0], rtol=1e-4)


@everywhere
@pytest.mark.parametrize("count", [2, 333])
@pytest.mark.parametrize("dtype", ["f4", pytest.param("c16", marks=exhaustive)])
def test_a_product_may_leave_the_range_and_come_back(backend, dtype, count):
    large = 2.0 ** (np.finfo(dtype).maxexp - 9)
    rows = np.repeat([[large, 1 / large], [1 / large, large]], count, 1)
    got = np.prod(nk.asarray(np.column_stack([rows, [3, -5]]), dtype), 1)
    np.testing.assert_array_equal(nk.asnumpy(got), np.array([3, -5], dtype), strict=True)


@pytest.mark.targets("numpy", exhaustive=["sm_90"])
@pytest.mark.parametrize("function", [np.sum, np.nansum, np.prod, np.mean, np.var])
def test_a_wider_out_is_what_floats_accumulate_in(backend, function):
    host, out = np.array([[60000, 50000, 3]], "f2"), nk.empty(1, "f8")
    np.testing.assert_allclose(nk.asnumpy(function(nk.asarray(host), 1, out=out)), function(host.astype("f8"), 1))


@everywhere
@pytest.mark.parametrize("axis", [0, 1])
def test_bytes_are_counted_four_to_a_word(backend, rng, axis):
    """A bool that was viewed from other bytes is true unless it is 0."""
    raw = rng.choice(np.array([0, 0, 1, 0x80, 0x7F, 0xFF], np.uint8), (1031, 1048))
    raw[5], raw[:, 9] = 0x80, 0x7F
    for part in (np.s_[:], np.s_[:, 4:], np.s_[:, 3:]):
        x = nk.asarray(raw).view(bool)[part]
        np.testing.assert_array_equal(nk.asnumpy(np.count_nonzero(x, axis)), (raw[part] != 0).sum(axis))
    np.testing.assert_array_equal(nk.asnumpy(np.all(x, axis)), (raw[part] != 0).all(axis))


@on_host
@pytest.mark.parametrize("name", [name for name in NAMES if "prod" not in name])
def test_bfloat16_gives_what_float32_does(backend, name):
    x = np.array([[1, np.nan, 3, 300], [0.5, -2, 7, 256]], np.float32)
    got, want = nk.asnumpy(getattr(np, name)(nk.asarray(x, nk.bfloat16), 1)), getattr(np, name)(x, 1)
    assert got.dtype == (nk.bfloat16 if want.dtype == np.float32 else want.dtype)
    np.testing.assert_allclose(got.astype(float), want.astype(float), rtol=2**-8)


@on_host
def test_keywords_as_people_write_them(backend):
    host = np.arange(12.0).reshape(3, 4) ** 2
    check(np.std, host, axis=1, mean=host.mean(1, keepdims=True), correction=1)
    check(np.nanvar, np.where(host == 4, np.nan, host), 0, mean=2.0, ddof=2)
    check(np.std, host, ddof=1, correction=1)
    check(np.mean, host.astype(int), 0, int)
    check(np.nansum, np.where(host == 4, np.nan, host), dtype=int)
    check(np.sum, host, where=[True, False, True, True])
    check(np.max, host, where=host > 500, initial=-np.inf)
    check(np.sum, host, where=np.ones(3, bool))
    check(np.sum, host, where=np.ones(4))
    check(lambda x: x.sum(0, np.float32, None, True, 5) + x.std(0, ddof=1) + x.prod(0) + x.any(0), host)
    check(lambda x: x.max(1, initial=x.mean()), host)
    for call in (np.var, np.ptp, np.nanmean, lambda x, axis, out: np.mean(x, axis, out=out, where=host > 3)):
        for out in (nk.zeros(4), np.zeros(4, np.float32)):
            assert call(nk.asarray(host), 0, out=out) is out
            np.testing.assert_allclose(nk.asnumpy(out), call(host, 0, out=None), rtol=1e-6)


@on_host
@seeded(100)
@given(data=st.data())
def test_norms(backend, data):
    host, x, _ = draw_array(data, data.draw(st.sampled_from(NUMPYS_DTYPES)), (1, 2, 3, 8), (1, 3))
    ord, keepdims = (
        data.draw(st.sampled_from([None, "fro", 0, 1, -1, 3, 0.5, np.inf, -np.inf])),
        data.draw(st.booleans()),
    )
    axis = draw_axis(data, host.ndim)
    check(np.linalg.norm, host, ord, axis, keepdims, on_device=x)
    check(np.linalg.matrix_norm, host, ord=ord, keepdims=keepdims, on_device=x)
    check(
        np.linalg.vector_norm, host, ord=2 if ord in (None, "fro") else ord, axis=axis, keepdims=keepdims, on_device=x
    )


@everywhere
def test_norms_of_nothing(backend):
    for ord, want in ((2, 0), (np.inf, 0), (-1, np.inf), (3, 0)):
        np.testing.assert_array_equal(nk.asnumpy(np.linalg.norm(nk.zeros((2, 0)), ord, 1)), [want] * 2)


@on_host
@pytest.mark.parametrize("ord", [2, -2, "nuc"])
def test_norms_of_singular_values_are_lent(backend, rng, ord):
    host = rng.standard_normal((4, 3))
    with pytest.warns(nk.LendingWarning, match="norm"):
        np.testing.assert_allclose(float(np.linalg.norm(nk.asarray(host), ord)), np.linalg.norm(host, ord))


@on_host
def test_weights_along_axes(backend, rng):
    host = rng.standard_normal((2, 3, 4)).astype(np.float32)
    for axis, shape in [(1, 3), ((2, 0), (4, 2)), (None, 3), (1, 4), ((0, 2), (4, 2))]:
        check(np.average, host, axis, rng.random(shape).astype(np.float32), True)
    check(np.average, host, 0, [1, 3], keepdims=True)


@on_host
@seeded(80)
@given(data=st.data())
def test_covariances(backend, data):
    dtype = data.draw(st.sampled_from(["f8", "f4", "i4", "?", "c16"]))
    host, x, rng = draw_array(data, np.dtype(dtype), (1, 2, 3, 8), (1, 2))
    rowvar, y = data.draw(st.booleans()), data.draw(st.none() | st.just(rng.standard_normal(host.shape)))
    count = host.shape[-1 if rowvar else 0]
    choices = {
        "bias": st.booleans(),
        "ddof": st.sampled_from([0, 1]),
        "fweights": st.just(rng.integers(2, 4, count)),
        "aweights": st.just(rng.integers(1, 4, count) / 4),
    }
    check(np.cov, host, y, rowvar, on_device=x, **data.draw(st.fixed_dictionaries({}, optional=choices)))
    check(np.corrcoef, host, y, rowvar, on_device=x)


@everywhere
@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: np.nanargmax(x * np.nan, 1), ValueError, "All-NaN slice"),
        pytest.param(lambda x: np.average(x, 1, [1, -1, 0]), ZeroDivisionError, "weights sum", marks=exhaustive),
        pytest.param(lambda x: np.cov(x, fweights=[1, 1.5, 1]), TypeError, "fweights", marks=exhaustive),
        pytest.param(lambda x: np.cov(x, aweights=[1, -2, 3]), ValueError, "aweights", marks=exhaustive),
    ],
)
def test_bad_values_are_errors(backend, call, error, message):
    with pytest.raises(error, match=message):
        nk.asnumpy(call(nk.asarray(np.ones((2, 3), np.float32))))


@on_host
@pytest.mark.parametrize("name", ["nancumsum", "nancumprod", "cumulative_sum", "cumulative_prod"])
@seeded(40)
@given(data=st.data())
def test_running_sums_and_products(backend, name, data):
    host, x, _ = draw_array(data, data.draw(st.sampled_from(NUMPYS_DTYPES)), (0, 1, 2, 3), (0, 2))
    keywords = {} if "nan" in name else {"include_initial": data.draw(st.booleans())}
    check(getattr(np, name), host, on_device=x, axis=draw_axis(data, host.ndim, several=False), **keywords)


@on_host
@pytest.mark.parametrize("function", [np.sum, np.mean, np.nanmean, np.std, np.nanvar, np.linalg.norm])
@pytest.mark.parametrize("shape", [(2001, 1500), (1_000_003, 3)])
def test_with_no_gpu_large_ones_are_accurate_and_copy_nothing(backend, rng, function, shape):
    host = 10 + rng.standard_normal(shape, np.float32)
    if "nan" in function.__name__:
        host[::7, 1] = np.nan
    x = nk.asarray(host)
    for axis in (None, 0, 1):
        with warnings.catch_warnings(action="ignore"):
            want = function(host.astype(np.float64), axis=axis)
        got, peak = with_peak(functools.partial(function, x, axis=axis))
        assert peak < got.nbytes + host.nbytes / 2
        np.testing.assert_allclose(nk.asnumpy(got), want, rtol=2e-7)


@everywhere
def test_a_graph_replays_them(backend, rng):
    def standardized(x):
        return (x - np.nanmean(x, 1, keepdims=True)) / np.nanstd(x, 1, keepdims=True)

    first, second = rng.standard_normal((2, 5, 333), np.float32)
    np.testing.assert_allclose(nk.capture(standardized, first)(second), standardized(second), atol=1e-5)


@pytest.mark.parametrize("card", [H100, pytest.param(T4, marks=exhaustive)])
def test_compiles_cleanly(card):
    for name, dtype in (("nanstd", "f4"), ("count_nonzero", "?")):
        for axis in (0, 1):
            binaries = compiled(card, reduce, name, np.empty((9000, 4096), dtype), axis)
            assert not any(map(float64_arithmetic, binaries))


@pytest.mark.gpu
def test_large_ones_are_accurate_and_repeat(rng):
    host = 100 + rng.standard_normal((3000, 3000), np.float32)
    x = nk.asarray(host)
    for function in (np.std, np.nanmean, np.linalg.norm):
        for axis in (None, 0, 1):
            first = nk.asnumpy(function(x, axis=axis))
            np.testing.assert_allclose(first, function(host.astype(np.float64), axis=axis), rtol=1e-6)
            np.testing.assert_array_equal(nk.asnumpy(function(x, axis=axis)), first)


@pytest.mark.targets("numpy", gpu=False)
@pytest.mark.parametrize("axis", [None, 0, 1, 2, (1, 0), (1, 2), (0, 2)])
def test_with_no_gpu_the_moments_of_a_large_float32_array_are_float64s(backend, rng, axis):
    host = 1e4 + rng.standard_normal((17, 251, 249), np.float32)
    for function in (np.sum, np.mean, np.var, lambda x, axis: np.std(x, axis, ddof=1)):
        got = nk.asnumpy(function(nk.asarray(host), axis))
        assert got.dtype == np.float32
        np.testing.assert_allclose(got, function(host.astype("f8"), axis), rtol=2e-7)
    assert not np.var(nk.full(host.shape, 0.1, "f4"), axis).any()
