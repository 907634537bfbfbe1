"""NumPy's sorting, searching, set, histogram and scattering functions, each against NumPy itself."""

import itertools
import warnings

import numpy as np
import pytest

import numbakern as nk
from tests.support.memory import with_peak

everywhere = pytest.mark.targets("numpy", "sm_90")
DTYPES = ["?", "u1", "i2", "i4", "i8", "f2", "f4", "f8", "c8"]
METHODS = """linear lower higher midpoint nearest inverted_cdf averaged_inverted_cdf closest_observation
    interpolated_inverted_cdf hazen weibull median_unbiased normal_unbiased""".split()  # noqa: SIM905


class Draws:
    """Small arrays with many ties, and some NaN."""

    def __init__(self, seed, dtype=None):
        self.rng, self.fixed = np.random.default_rng(seed), dtype
        self.dtype = np.dtype(dtype or self.one(*DTYPES))
        lengths = [5, 8] if dtype else [0, 1, 2, 5, 5, 8, 8]
        self.shape = tuple(self.one(*lengths) for _ in range(2 if dtype else self.one(1, 1, 2, 3)))
        self.x, self.axis = self.values(self.shape), self.one(*range(-len(self.shape), len(self.shape)))
        self.length = self.shape[self.axis]

    def one(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def flag(self):
        return self.one(False, True)

    def values(self, shape, nan=True):
        x = self.rng.integers(0, 9, shape) if self.dtype.kind in "bu" else self.rng.integers(-9, 9, shape) / 2
        x = x + 1j * self.rng.integers(2, size=shape) if self.dtype.kind == "c" else x
        if self.dtype.kind == "f" and nan and self.flag():
            x = np.where(self.rng.random(shape) < 0.2, np.nan, x)
        return np.asarray(x).astype(self.dtype)

    def filled(self):
        """For functions that NumPy gets wrong, or never ends, on some empty arrays."""
        return self.x if self.x.size else self.values([max(extent, 1) for extent in self.shape])

    def mask(self, shape):
        return self.rng.random(shape) < 0.4

    def indices(self, length, shape):
        return self.rng.integers(-length, max(length, 1), shape)

    def axes(self):
        return self.one(None, self.axis, self.axis, tuple(range(0, self.x.ndim, 2)))

    def q(self, whole, flat):
        q = self.one(
            0.5, 0.3, 1, 0.0, [0.25, 0.75, 1], np.array([0.1, 0.5] if flat else [[0.1], [0.5]]), np.float32(0.75)
        )
        return [each * whole for each in q] if isinstance(q, list) else q * whole


def written(function):
    """A function that writes to its first argument, as one that returns it."""
    return lambda x, *args, **kwargs: (function(x, *args, **kwargs), x)[1]


def partitioned(x, kth, axis):
    """All that NumPy promises of a partition, and of its positions."""
    both = np.partition(x, kth, axis), np.take_along_axis(x, np.argpartition(x, kth, axis), axis)
    return tuple(np.sort(part, axis) for y in both for part in np.split(y, [kth, kth + 1], axis))


def quantiles(function, whole):
    flat = function.__name__.startswith("nan")  # NumPy misplaces the second axis of q
    return lambda d: (
        function,
        d.filled(),
        d.q(whole, flat),
        {"axis": d.axes(), "method": d.one(*METHODS), "keepdims": d.flag()},
    )


def at(d):
    names = "add subtract multiply divide maximum minimum fmax fmin bitwise_or logical_and logical_xor".split()  # noqa: SIM905
    ufunc, places = getattr(np, "add" if d.fixed else d.one(*names)), d.indices(d.length, d.one(0, 4, (2, 2)))
    key = (*(slice(None),) * (d.axis % d.x.ndim), places)
    shape = (*d.shape[: len(key) - 1], *places.shape, *d.shape[len(key) :])
    values = d.one(d.values(shape), d.values(shape[-1:]), 2, 2.5, d.rng.integers(1, 4, shape))
    if ufunc is np.divide:
        d.x, values = d.x.real.copy(), d.one(2, d.rng.integers(1, 4, shape))
    return written(lambda x, places, values: ufunc.at(x, (*key[:-1], places), values)), d.x, places, values, {}


def reduceat(d):
    ufunc = np.add if d.fixed else d.one(np.add, np.multiply, np.maximum, np.fmin, np.logical_or, np.bitwise_and)
    return ufunc.reduceat, d.x, d.rng.integers(max(d.length, 1), size=d.one(0, 1, 4)), {"axis": d.axis}


def histogram(d):
    d.dtype = np.dtype("f4") if d.dtype.kind in "bc" or d.dtype == "f2" else d.dtype
    x, bins = d.values(d.shape, nan=d.flag()), d.one(1, 7, [-3, 0, 0.5, 4], np.array([-1, 1, 1, 2]))
    weights = d.one(None, d.rng.integers(5, size=d.shape), d.values(d.shape, nan=False))
    return np.histogram, x, bins, {"range": d.one(None, (-2, 3), (1.0, 1.0)), "density": d.flag(), "weights": weights}


def unique(d):
    flags = {name: d.flag() for name in ("return_index", "return_inverse", "return_counts")}
    flags |= {"axis": d.one(None, d.axis), "equal_nan": d.flag()}
    unordered = flags["axis"] is not None or (flags["return_inverse"] and not flags["equal_nan"])
    return np.unique, np.nan_to_num(d.x) if unordered else d.x, flags  # NumPy leaves the order of its NaN open


def bincount(d):
    x = d.rng.integers(d.one(0, 0, 0, -1), 9, d.length).astype(d.one("i4", "i8", "u1") if not d.fixed else "i8")
    return np.bincount, x, {"weights": d.one(None, d.rng.random(d.length)), "minlength": d.one(0, 20)}


CALLS = {
    "sort": lambda d: (np.sort, d.x, {"axis": d.one(None, d.axis), "kind": d.one(None, "stable", "bad")}),
    "argsort": lambda d: (np.argsort, d.x, {"axis": d.one(None, d.axis), "stable": True}),
    "partition": lambda d: (partitioned, d.x, d.one(0, 1, 4), d.axis, {}),
    "lexsort": lambda d: (lambda *keys: np.lexsort(keys, d.axis), d.x, d.mask(d.shape), d.values(d.shape), {}),
    **{
        name: lambda d, name=name: (getattr(np, name), d.filled(), {"axis": d.axes(), "keepdims": d.flag()})
        for name in ("median", "nanmedian")
    },
    **{name: quantiles(getattr(np, name), 1) for name in ("quantile", "nanquantile")},
    **{name: quantiles(getattr(np, name), 100) for name in ("percentile", "nanpercentile")},
    **{
        name: lambda d, name=name: (getattr(np, name), d.x, {})
        for name in ("nonzero", "flatnonzero", "argwhere", "where", "unique_all", "unique_counts")
    },
    "unique_values": lambda d: (lambda x: np.sort(np.unique_values(x)), d.x, {}),
    "unique_inverse": lambda d: (np.unique_inverse, np.nan_to_num(d.x), {}),
    "unique": unique,
    "compress": lambda d: (np.compress, d.mask(d.one(d.length, 3)), d.filled(), {"axis": d.one(None, d.axis)}),
    "extract": lambda d: (np.extract, d.values(d.shape), d.x, {}),
    "take": lambda d: (np.take, d.filled(), d.indices(9, 3), {"axis": d.axis, "mode": d.one("wrap", "clip")}),
    "searchsorted": lambda d: (
        np.searchsorted,
        np.sort(d.values(9)),
        d.one(d.x, 1.5),
        {"side": d.one("left", "right")},
    ),
    "sorter": lambda d: (lambda a, v: np.searchsorted(a, v, sorter=np.argsort(a)), d.values(9), d.x, {}),
    "digitize": lambda d: (
        np.digitize,
        d.x,
        d.one([0, 1, 1, 3], np.array([3.5, 0, -2]), [0, 2, 1], []),
        {"right": d.flag()},
    ),
    "repeat": lambda d: (np.repeat, d.x, d.one(0, 3, -1, d.rng.integers(4, size=d.length)), {"axis": d.axis}),
    "isin": lambda d: (np.isin, d.x, d.one(d.values((2, 3)), [1, 2.5], [], 3), {"invert": d.flag()}),
    **{
        name: lambda d, name=name: (getattr(np, name), d.x, d.values(5), {})
        for name in ("union1d", "intersect1d", "setdiff1d")
    },
    "bincount": bincount,
    "histogram": histogram,
    "put": lambda d: (
        written(lambda x, *args, **mode: np.put(x.T if d.axis else x, *args, **mode)),
        *(d.x, d.indices(d.x.size + d.flag(), 5), d.one(1, d.values(d.one(0, 2, 5, 9)))),
        {"mode": d.one("raise", "wrap", "clip")},
    ),
    "put_along_axis": lambda d: (
        *(written(np.put_along_axis), d.x, d.indices(d.length, d.shape), d.one(1, d.values(d.shape))),
        {"axis": d.axis},
    ),
    **{
        name: lambda d, name=name: (
            written(getattr(np, name)),
            d.x,
            d.mask(d.shape),
            d.one(1, d.values(3), d.x * 0),
            {},
        )
        for name in ("putmask", "place")
    },
    "at": at,
    "reduceat": reduceat,
}
"""Each draws a function, its arguments and its keywords."""


def assert_like(got, want):
    if isinstance(want, tuple):
        assert type(got) is type(want)
        for pair in zip(got, want, strict=True):
            assert_like(*pair)
        return
    assert isinstance(got, nk.Array)
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    tolerance = 4 * np.finfo(want.dtype).eps if want.dtype.kind in "fc" else 0
    np.testing.assert_allclose(nk.asnumpy(got), want, rtol=tolerance, atol=tolerance)


def check(function, *args):
    """The same result as NumPy's, or the same kind of error. Any array but the first may stay on the host."""
    *args, keywords = args
    moved = itertools.cycle([True, *(x.size % 3 > 0 for x in args[1:] if isinstance(x, np.ndarray))])
    ours = [nk.asarray(x) if isinstance(x, np.ndarray) and next(moved) else x for x in args]
    try:
        with warnings.catch_warnings(action="ignore"):
            want = function(*(x.copy() if isinstance(x, np.ndarray) else x for x in args), **keywords)
    except (TypeError, ValueError, IndexError) as error:
        with pytest.raises(next(kind for kind in (TypeError, IndexError, ValueError) if isinstance(error, kind))):
            function(*ours, **keywords)
            nk.synchronize()
    else:
        assert_like(function(*ours, **keywords), want)


@pytest.mark.targets("numpy", gpu=False)
@pytest.mark.parametrize("name", CALLS)
def test_by_definition(backend, name):
    for seed in range(150):
        try:
            check(*CALLS[name](Draws(seed)))
        except BaseException as error:
            error.add_note(f"seed {seed}: {CALLS[name](Draws(seed))}")
            raise


_WITH_KERNELS = ("nonzero", "place", "reduceat")


@pytest.mark.parametrize(
    "name", [name if name in _WITH_KERNELS else pytest.param(name, marks=pytest.mark.exhaustive) for name in CALLS]
)
def test_on_the_device(backend, name):
    for seed in range(6):
        check(*CALLS[name](Draws(seed, "f4")))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *(("add", "?"), ("maximum", "?"), ("logical_xor", "?"), ("bitwise_and", "u1"), ("minimum", "i2")),
        *(("maximum", "u8"), ("add", "f2"), ("logical_or", "f4"), ("fmin", "f4"), ("maximum", "f8")),
        *(("multiply", "c8"), ("minimum", "c16")),
    ],
)
def test_each_kind_of_reduction_on_the_device(backend, name, dtype):
    d, ufunc = Draws(3, dtype), getattr(np, name)
    rows = 6 if name == "multiply" else 70
    values = d.values((rows, 4))
    check(written(ufunc.at), d.values((3, 4)), d.indices(3, rows), values, {})
    check(ufunc.reduceat, values, np.array([0, 5, 2, 2]), {})


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", ["?", "u8", "f2", "c8"])
def test_each_kind_of_search_on_the_device(backend, dtype):
    d = Draws(3, dtype)
    check(np.searchsorted, np.sort(d.values(9)), d.x, {})
    check(np.isin, d.x, d.values(5), {"invert": True})


def test_the_searches_on_the_device(backend, rng):
    x, edges = rng.integers(9, size=40).astype("f4"), np.array([1, 2, 2, 6], "f4")
    check(np.searchsorted, edges, x, {"side": "right"})
    check(np.isin, x, edges, {})
    check(lambda x: np.histogram(x, edges), x, {})
    check(lambda x: np.repeat(x, np.arange(40) % 3), x, {})


@everywhere
def test_at_casts_after_each_term(backend):
    check(written(np.add.at), np.zeros(3, int), np.array([0, 0, 1, 1]), np.array([0.5, 0.5, 1.5, 1.5]), {})


@pytest.mark.targets("numpy", exhaustive=["sm_90"])
def test_at_takes_terms_in_turn_where_it_must(backend):
    places = np.array([0, 0, 1, 1])
    check(written(np.add.at), np.zeros(3, bool), places, np.array([2, -1, 256, 0]), {})
    check(written(np.divide.at), np.full(3, 1e38, "f4"), places, np.array([1e30, 1e30, 0, 2], "f4"), {})


@everywhere
@pytest.mark.parametrize("count", [300, pytest.param(70_000, marks=pytest.mark.exhaustive)])
def test_bincount_of_many(backend, rng, count):
    check(np.bincount, rng.integers(count, size=40_001), {})


@pytest.mark.targets("numpy", exhaustive=["sm_90"])
def test_results_of_known_shape_can_be_captured(backend, rng):
    def step(x, edges, places):
        y = x.copy()
        np.add.at(y, places, 1)
        np.place(y, y > 1, edges)
        np.put_along_axis(y, np.argpartition(x, 0)[:, :1], 9, 1)
        statistics = (
            np.median(x, 1),
            np.nanpercentile(x, [10, 90], axis=0),
            np.quantile(x, edges),
            np.quantile(x, [0.2]),
        )
        bins = *np.histogram(x, 4), np.digitize(x, edges), np.searchsorted(edges, 0.3), np.isin(places, places[:1])
        return y, *statistics, *bins, np.repeat(x, 2), np.add.reduceat(x, places)

    args = rng.standard_normal((4, 6)), np.array([0.1, 0.5]), np.array([0, 3, 3])
    replay = nk.capture(step, *map(nk.asarray, args))
    assert_like(replay(*map(nk.asarray, args)), step(*args))
    for function in (np.unique, np.nonzero, np.bincount):
        with pytest.raises(ValueError, match=r"inside nk\.capture"):
            nk.capture(function, args[2])


@pytest.mark.targets("numpy", exhaustive=["sm_90"])
def test_bad_values_on_the_device_are_errors(backend):
    x = nk.asarray([0, 2, 1], "f4")
    for call, message in [(np.quantile, "q is out of range"), (np.histogram, "bins must increase")]:
        with pytest.raises(ValueError, match=message):
            call(x, x)
            nk.synchronize()


@everywhere
def test_statistics_of_no_values(backend):
    for function in (np.median, np.nanmedian, lambda x, axis: np.nanquantile(x, 0.5, axis)):
        check(function, np.zeros((2, 0), "f4"), 1, {})
    check(np.quantile, np.zeros(0, "f4"), 0.5, {})


def test_out_and_bfloat16():
    with nk.options(backend="numpy"):
        x, out = nk.asarray([[1, 2, 6], [8, 3, 4]], nk.bfloat16), nk.empty(2)
        assert np.median(x, 1, out) is out
        assert nk.asnumpy(out).tolist() == [2, 4]
        found = np.quantile(x, 0.5), np.unique(x)[-1], np.histogram(x, 2)[1][1]
        assert [(each.dtype, float(each)) for each in found] == [(x.dtype, value) for value in (3.5, 8, 4.5)]


@pytest.mark.targets("numpy", gpu=False)
@pytest.mark.parametrize(("shape", "axis"), [((701, 1000), 0), ((701, 1000), 1), ((50, 2000, 7), 1)])
def test_with_no_gpu_order_statistics_that_skip_nan_do_not_copy_the_array(backend, rng, shape, axis):
    x = np.where(rng.random(shape) < 0.1, np.nan, rng.random(shape))
    a = nk.asarray(x)
    found, peak = with_peak(lambda: np.nanmedian(a, axis))
    assert peak < x.nbytes / 3
    np.testing.assert_array_equal(nk.asnumpy(found), np.nanmedian(x, axis))
    for q in 0.3, [0.1, 0.9]:
        np.testing.assert_allclose(nk.asnumpy(np.nanquantile(a, q, axis)), np.nanquantile(x, q, axis), rtol=1e-14)


@pytest.mark.targets("numpy", "sm_90")
@pytest.mark.parametrize(("kth", "axis"), [(7, 1), (-1, 1), ([2, 30], 1), (1, 0), (50, None)])
def test_a_partition_has_one_order_on_every_back_end(backend, rng, kth, axis):
    host = rng.choice([*range(-9, 9), -0.0, np.inf, -np.inf, np.nan], (4, 40)).astype("f4")
    assert_stable_partition(host, kth, axis)


@pytest.mark.targets("numpy", gpu=False)
@pytest.mark.parametrize("dtype", ["?", "u1", "f2", "i8", "f8"])
@pytest.mark.parametrize(("kth", "axis"), [(7, 1), ([0, 200], 0)])
def test_a_large_partition_has_that_order_too(backend, rng, dtype, kth, axis):
    assert_stable_partition(rng.integers(0, 99, (300, 500)).astype(dtype), kth, axis)


def assert_stable_partition(host, kth, axis):
    keys = np.nan_to_num(host.astype("f8"), nan=np.inf, posinf=1e9)
    keys = keys.reshape(-1) if axis is None else keys
    pivots = (np.take(np.sort(keys, axis), [k], axis) for k in np.atleast_1d(kth))
    order = np.argsort(sum(np.add(keys > pivot, keys >= pivot, dtype=int) for pivot in pivots), axis, stable=True)
    np.testing.assert_array_equal(nk.asnumpy(np.argpartition(nk.asarray(host), kth, axis)), order, strict=True)
    found = np.partition(nk.asarray(host), kth, axis)
    assert found.flags.c_contiguous and nk.asnumpy(found).tobytes() == np.take_along_axis(host, order, axis).tobytes()
