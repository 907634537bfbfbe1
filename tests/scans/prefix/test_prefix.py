"""`cumsum` and its kin, `associative_scan` and `linear_recurrence`."""

import tracemalloc

import numpy as np
import pytest

import numbakern as nk
from numbakern.base import options
from numbakern.call.explain import program_of
from numbakern.scans.prefix.plans import ScanConfig
from tests.support.checks import assert_close, epsilon, guarded, random, wide

both = pytest.mark.targets("sm_90", "numpy")
exhaustive = pytest.mark.exhaustive
UFUNCS = {"cumsum": np.add, "cumprod": np.multiply, "cummax": np.maximum, "cummin": np.minimum}


def whole_numbers(rng, shape):
    """Their float32 sums are exact in any order, so one misplaced element shows."""
    return rng.integers(-9, 10, shape).astype(np.float32)


def stepped(a, b, axis, h=0.0):
    a, b = (np.moveaxis(x, axis, 0) for x in np.broadcast_arrays(wide(a), wide(b)))
    return np.stack([h := gain * h + value for gain, value in zip(a, b, strict=True)], axis)


@both
@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((), None),
        ((70, 1), 1),
        ((3, 7), None),
        ((130, 31), -1),
        ((33, 300), 1),
        ((9, 8200), 1),
        ((2, 25001), 1),
        ((2, 19, 262), 1),
        ((3, 300, 90), 1),
        ((1500, 37), 0),
    ],
)
def test_cumsum_of_each_layout(backend, rng, shape, axis):
    x = whole_numbers(rng, shape)
    want = np.cumsum(x, axis)
    with guarded(want.shape, np.float32) as out:
        np.testing.assert_array_equal(nk.cumsum(x, axis, out=out), want)


@pytest.mark.targets("sm_75")
@pytest.mark.parametrize(("shape", "axis", "lanes"), [((1024 * 70 + 3,), 0, 32), ((32 * 70 + 1, 9), 0, 4)])
def test_look_back_over_several_levels(backend, rng, shape, axis, lanes):
    x = whole_numbers(rng, shape)
    with options.override(kernel="one_pass", config=ScanConfig(lanes, 8, 1, look_back=True, prefetch_tiles=2)):
        np.testing.assert_array_equal(nk.cumsum(x, axis), np.cumsum(x, axis))


@pytest.mark.exhaustive
@pytest.mark.targets("sm_90")
@pytest.mark.parametrize(
    ("shape", "config"),
    [((16384 * 2 + 5,), ScanConfig(32, 8, 16, True, 2, 1)), ((300, 70), ScanConfig(2, 8, 8, False, 2, 1))],
)
def test_tiles_that_only_the_tuner_picks(backend, rng, shape, config):
    x = whole_numbers(rng, shape)
    with options.override(kernel="one_pass", config=config):
        np.testing.assert_array_equal(nk.cumsum(x, 0), np.cumsum(x, 0))


def test_bits_do_not_depend_on_timing(backend, rng):
    x = nk.asarray(random(rng, 8192 * 5, np.float32))
    first = nk.asnumpy(nk.cumsum(x))
    assert_close(first, wide(x).cumsum(), 4e-7)
    for _ in range(2):
        np.testing.assert_array_equal(nk.cumsum(x), first)


@both
@pytest.mark.parametrize(("shape", "axis"), [((40, 300), 1), ((40, 301), 1), ((20, 12), 0)])
def test_reverse_and_exclusive(backend, rng, shape, axis):
    x = whole_numbers(rng, shape)
    want = np.flip(np.flip(x, axis).cumsum(axis), axis) - x
    np.testing.assert_array_equal(nk.cumsum(x, axis, reverse=True, exclusive=True), want)


@pytest.mark.parametrize("axis", [0, 1])
def test_any_strides(backend, rng, axis):
    host = whole_numbers(rng, (40, 41))
    x = nk.asarray(host)
    for view in (lambda x: x[::2, ::-1], lambda x: x.T[:30], lambda x: x[10:, 1:], lambda x: x[::-2, :20]):
        np.testing.assert_array_equal(nk.cumsum(view(x), axis), view(host).cumsum(axis))
    repeated = np.broadcast_to(host[0, :20], (20, 20))
    np.testing.assert_array_equal(nk.cumsum(repeated, axis), repeated.cumsum(axis))
    nk.cumsum(x[:30, :30], axis, out=x[:30, :30])
    np.testing.assert_array_equal(x[:30, :30], host[:30, :30].cumsum(axis))


@both
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("cumsum", "int8"),
        ("cumprod", "complex64"),
        ("cummax", "bool"),
        ("cummin", "float64"),
        ("cummax", "complex64"),
        pytest.param("cummin", "complex128", marks=exhaustive),
        *(
            pytest.param(name, dtype, marks=exhaustive)
            for name in UFUNCS
            for dtype in ("bool", "uint8", "int16", "uint32", "int64", "uint64", "float32")
        ),
    ],
)
def test_dtypes_as_in_numpy(backend, rng, name, dtype):
    x = random(rng, (3, 21), dtype)
    got, want = getattr(nk, name)(x, 1), UFUNCS[name].accumulate(x, 1)
    assert got.dtype == want.dtype
    if want.dtype.kind in "fc":
        np.testing.assert_allclose(got, want, rtol=20 * epsilon(dtype), atol=20 * epsilon(dtype) * (name == "cumsum"))
    else:
        np.testing.assert_array_equal(got, want)


@both
def test_a_narrower_dtype_casts_first(backend):
    x = np.array([100.9, 100.9, -0.5, 3])
    np.testing.assert_array_equal(nk.cumsum(x, dtype=np.int8), np.array([100, -56, -56, -53], np.int8), strict=True)


@both
def test_half_types_accumulate_in_float32(backend):
    got = nk.cumsum(np.repeat(np.array([1000, -1000], np.float16), 150))
    assert got.dtype == np.float16 and got[149] == np.inf and got[-2] == 1000 and got[-1] == 0


@both
def test_extrema_keep_nan_and_start_from_the_identity(backend):
    got = nk.cummax(np.array([-3, -5, 2, np.nan, 7, 1], np.float32), exclusive=True)
    np.testing.assert_array_equal(got, [-np.inf, -3, -3, 2, np.nan, np.nan])


@both
def test_logcumsumexp_is_stable(backend, rng):
    x = 300 * random(rng, (2, 200), np.float32)
    x[0, :40], x[1, 190:] = -np.inf, np.inf
    np.testing.assert_allclose(nk.logcumsumexp(x, 1), np.logaddexp.accumulate(wide(x), 1), rtol=1e-6)


@both
def test_empty_input(backend):
    assert nk.cumsum(np.zeros((0, 3), np.int32), 0).shape == (0, 3)
    h, last = nk.linear_recurrence(np.ones((2, 0)), np.ones((2, 0)), initial_state=[3.0, 4.0], return_state=True)
    assert h.shape == (2, 0) and last.tolist() == [3, 4]


def test_numpy_functions_dispatch_here(backend):
    got = np.cumsum(nk.asarray(np.ones((2, 3), np.float32)), axis=1)
    assert isinstance(got, nk.Array) and nk.asnumpy(got).tolist() == [[1, 2, 3]] * 2


def last_nonzero(earlier, later):
    return later if later != 0 else earlier


def segmented_sum(earlier, later):
    return earlier[0] or later[0], later[1] if later[0] else earlier[1] + later[1]


@both
def test_a_users_function_need_not_commute(backend, rng):
    x = rng.integers(1, 1000, 300, np.int32) * (rng.random(300) < 0.02)
    x[-1] = 5
    want = x[np.minimum.accumulate(np.where(x, np.arange(300), 300)[::-1])[::-1]]
    np.testing.assert_array_equal(nk.associative_scan(last_nonzero, x, reverse=True), want)


@both
def test_a_tuple_of_mixed_dtypes(backend, rng):
    starts, values = rng.random(9000) < 3e-4, rng.integers(-9, 9, 9000).astype(np.float64)
    seen, sums = nk.associative_scan(segmented_sum, (starts, values))
    np.testing.assert_array_equal(seen, np.maximum.accumulate(starts), strict=True)
    np.testing.assert_array_equal(sums, stepped(~starts, values, 0))


@both
@exhaustive
def test_three_arrays_down_columns(backend, rng):
    def combine(earlier, later):
        return max(earlier[0], later[0]), earlier[1] + later[1], earlier[2]

    x = whole_numbers(rng, (150, 5))
    top, total, first = nk.associative_scan(combine, (x, x, x), 0)
    np.testing.assert_array_equal([top, total, first], [np.maximum.accumulate(x), x.cumsum(0), x[[0] * 150]])


@both
@pytest.mark.parametrize(
    ("shape", "gains", "axis", "dtype"),
    [
        ((2, 13001), (2, 13001), 1, np.float32),
        ((3, 200, 90), (90,), 1, np.float32),
        ((3, 100), (3, 1), -1, np.complex64),
        pytest.param((700, 6), (700, 6), 0, np.complex128, marks=exhaustive),
    ],
)
def test_linear_recurrence(backend, rng, shape, gains, axis, dtype):
    a, b = np.exp(0.1j * random(rng, gains, float) - 0.02 * rng.random(gains)), random(rng, shape, dtype)
    a = (a if b.dtype.kind == "c" else a.real).astype(dtype)
    start = b.take(0, axis)
    with guarded(shape, dtype) as out, guarded(start.shape, dtype) as last:
        nk.linear_recurrence(a, b, axis=axis, initial_state=start, return_state=True, out=(out, last))
        assert_close(out, stepped(a, b, axis, wide(start)), 10 * epsilon(dtype))
        np.testing.assert_array_equal(last, nk.asnumpy(out).take(-1, axis))


@both
def test_a_half_recurrence_keeps_a_float32_state(backend, rng):
    b = random(rng, (30, 9), nk.bfloat16)
    h, last = nk.linear_recurrence(0.999, b, axis=0, reverse=True, return_state=True)
    want = stepped(np.array(0.999), b[::-1], 0)[::-1]
    assert (h.dtype, last.dtype) == (nk.bfloat16, np.float32)
    assert_close(h, want, epsilon(nk.bfloat16) / 2)
    assert_close(last, want[0], 1e-6)


@pytest.mark.targets("sm_90", gpu=False)
def test_lengths_share_a_few_kernels(backend):
    plans = [program_of(nk.cumsum, (np.empty((4, length), np.float32), 1), {}) for length in range(2, 300)]
    assert len({launch.source for plan in plans for launch in plan.launches}) <= 3


@pytest.mark.targets("numpy", gpu=False)
@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: nk.cumsum(x, 2), ValueError, "axis is 2"),
        (lambda x: nk.cumsum(x, 1.0), TypeError, "axis is 1.0"),
        (lambda x: nk.logcumsumexp(x + 1j), TypeError, "x has dtype complex128"),
        (lambda x: nk.logcumsumexp(x, dtype=int), TypeError, "has dtype int64"),
        (lambda x: nk.associative_scan(lambda a: a, x), TypeError, "combine takes 1"),
        (lambda x: nk.associative_scan(last_nonzero, (x, x.T)), ValueError, r"x\[1\] has shape"),
        (lambda x: nk.associative_scan(last_nonzero, ()), ValueError, "x is a tuple of 0"),
        (lambda x: nk.linear_recurrence(x.T, x), ValueError, "a has shape"),
        (lambda x: nk.linear_recurrence(x, x, initial_state=x), ValueError, "initial_state has shape"),
        (lambda x: nk.linear_recurrence(x, x, initial_state=1j), TypeError, "initial_state has dtype"),
    ],
)
def test_bad_arguments(backend, call, error, message):
    with pytest.raises(error, match=message):
        call(np.ones((2, 3)))


@both
def test_complex_extrema_order_as_numpy_does(backend):
    x = np.array([[1 + 1j, 1 + 2j, 9j, 1 - 5j, complex(0, np.nan), 7, np.nan]] * 3, np.complex64)
    np.testing.assert_array_equal(nk.cummax(x, 1).view(np.float32), np.maximum.accumulate(x, 1).view(np.float32))


@pytest.mark.targets("numpy", gpu=False)
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(("shape", "axis"), [((70001,), 0), ((37, 5000), 0), ((3, 1500, 33), 1), ((9000, 5), -1)])
def test_the_cpu_carries_from_block_to_block(backend, rng, shape, axis, reverse):
    def flipped(y):
        return np.flip(y, axis) if reverse else y

    x, settings = whole_numbers(rng, shape), {"axis": axis, "reverse": reverse}
    sums = flipped(flipped(x).cumsum(axis))
    np.testing.assert_array_equal(nk.cumsum(x, **settings, exclusive=True), sums - x)
    h, last = nk.linear_recurrence(1, x, **settings, initial_state=x.take(1, axis), return_state=True)
    np.testing.assert_array_equal(h, sums + x.take([1], axis))
    np.testing.assert_array_equal(last, flipped(h).take(-1, axis))
    powers = 100 * x.astype(int)  # their running sums leave float64's range, and come back
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(
            nk.cumprod(np.ldexp(1.0, powers), **settings), np.ldexp(1.0, 100 * sums.astype(int))
        )


@pytest.mark.targets("numpy", gpu=False)
@pytest.mark.parametrize(
    "call",
    [
        *(nk.cumsum, nk.cumprod, nk.cummax, nk.logcumsumexp),
        lambda x: nk.linear_recurrence(0.5, x),
        lambda x: nk.associative_scan(np.add, x),
        lambda x: nk.causal_conv1d(x, np.ones((x.shape[2], 4), np.float32), activation="silu"),
    ],
)
def test_the_cpu_keeps_no_copy_of_a_large_array(backend, rng, call):
    x = rng.random((2, 2000, 300), np.float32)
    call(x)
    tracemalloc.start()
    call(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.5 * x.nbytes


def test_rows_that_would_leave_most_of_a_warp_idle_share_one(backend, rng):
    for length in (44, 100):
        x = rng.integers(-9, 9, (75, length)).astype(np.float32)
        assert nk.explain(nk.cumsum, x, axis=1).config.lanes_along == 8
        np.testing.assert_array_equal(nk.cumsum(x, axis=1), x.cumsum(axis=1))
