"""The sum or product of a stretch of steps may lie outside the dtype's range while the running value stays in it."""

import numpy as np
import pytest

import numbakern as nk
from numbakern.base import options
from numbakern.scans.prefix.plans import ScanConfig

exhaustive = pytest.mark.exhaustive
pytestmark = pytest.mark.targets("sm_90", "numpy")
LAYOUTS = [
    (np.float32, 4000, 1, False),
    *(
        pytest.param(*case, marks=exhaustive)
        for case in [
            (np.float32, 13000, 1, True),
            (np.float32, 900, 0, True),
            (np.float32, 32, 0, False),
            (np.float64, 4000, 1, False),
            (np.complex64, 900, 0, False),
            (np.complex128, 2100, 1, True),
        ]
    ),
]


def factors(dtype, length):
    """Lines whose running products are all in range."""
    info = np.finfo(dtype)
    huge, tiny = 2.0 ** (info.maxexp - 8), 2.0 ** (8 - info.maxexp)
    lines = np.ones((6, length), dtype)
    lines[0], lines[0, 0] = 1.5, 0
    lines[1], lines[1, 0] = info.max, 0
    lines[2] = np.resize([huge, huge, tiny, tiny], length)
    lines[3] = np.resize([tiny, tiny, huge, huge], length)
    lines[2:4] = np.roll(lines[2:4], -1, axis=1)[::-1]
    lines[4, 0], lines[4, -20:] = tiny, huge**0.1
    lines[5, 0], lines[5, -20:] = info.max, tiny**0.1
    if np.dtype(dtype).kind == "c":
        lines[:5] *= 1j
    return lines


def laid_out(lines, axis, reverse):
    return np.ascontiguousarray(np.moveaxis(lines[:, :: -1 if reverse else 1], 1, axis))


def assert_same(found, lines, axis, reverse):
    assert np.isfinite(lines).all()
    np.testing.assert_allclose(nk.asnumpy(found), laid_out(lines, axis, reverse), rtol=40 * np.finfo(lines.dtype).eps)


@pytest.mark.parametrize(("dtype", "length", "axis", "reverse"), LAYOUTS)
def test_cumprod(backend, dtype, length, axis, reverse):
    x = factors(dtype, length)
    assert_same(nk.cumprod(laid_out(x, axis, reverse), axis, reverse=reverse), np.cumprod(x, 1), axis, reverse)


@pytest.mark.parametrize(("dtype", "length", "axis", "reverse"), LAYOUTS)
def test_linear_recurrence_and_its_gradient(backend, dtype, length, axis, reverse):
    a = factors(dtype, length)
    b = np.zeros_like(a)
    b[:, 0] = a[:, 0]
    h = nk.linear_recurrence(laid_out(a, axis, reverse), laid_out(b, axis, reverse), axis=axis, reverse=reverse)
    assert_same(h, np.cumprod(a, 1), axis, reverse)

    # The cotangent meets the same factors, from the other end.
    gains, dy = laid_out(np.roll(a, -1, 1).conj(), axis, not reverse), laid_out(b, axis, not reverse)
    found = nk.vjp(nk.linear_recurrence, gains, np.zeros_like(dy), axis=axis, reverse=reverse)[1](dy)
    assert_same(found["b"], np.cumprod(a, 1), axis, not reverse)
    assert not nk.asnumpy(found["a"]).any()


@pytest.mark.parametrize("dtype", [np.float32, pytest.param(np.float64, marks=exhaustive)])
def test_a_product_comes_back_into_range(backend, dtype):
    info = np.finfo(dtype)
    huge, least = 2.0 ** (info.maxexp - 1), info.smallest_subnormal
    x = np.ones((3, 4000), dtype)
    x[0, :1400] = [huge] * 700 + [1 / huge] * 700
    x[1, :30] = [least] * 10 + [huge] * 10 + [2.0 ** (info.nmant - 1)] * 10
    x[2, :1400] = [-huge] * 1399 + [0]
    y = nk.asnumpy(nk.cumprod(x, 1))
    assert y[:, -1].tolist() == [1, 1, 0]
    assert y[:, 0].tolist() == [huge, least, -huge]
    assert y[:, 2].tolist() == [np.inf, 0, -np.inf]


@pytest.mark.parametrize(
    ("dtype", "kernel", "axis", "exclusive"),
    [
        (np.float32, "one_pass", 1, False),
        (np.float32, "narrow", 0, False),
        pytest.param(np.float32, "one_pass", 0, True, marks=exhaustive),
        pytest.param(np.float64, "one_pass", 1, True, marks=exhaustive),
        pytest.param(np.float64, "narrow", 0, True, marks=exhaustive),
    ],
)
def test_factors_at_the_edges_of_moderate(backend, dtype, kernel, axis, exclusive):
    """Products of the largest and least moderate factors, and of their neighbours, leave the range and come back."""
    edge = np.finfo(dtype).maxexp // 6
    steps = np.resize([1] * 12 + [-1] * 24 + [1] * 12, 3000)
    powers = np.array([edge * steps, -edge * steps, 2 * edge * steps, edge * steps + (np.arange(3000) == 1500)])
    with nk.options(kernel=kernel), np.errstate(over="ignore"):
        found = nk.cumprod(laid_out(np.ldexp(dtype(1), powers), axis, False), axis, exclusive=exclusive)
        want = np.ldexp(dtype(1), powers.cumsum(1) - exclusive * powers)
    np.testing.assert_array_equal(found, laid_out(want, axis, False))


@pytest.mark.targets("sm_90")
@pytest.mark.parametrize(
    ("dtype", "axis", "config"),
    [
        (np.float32, 1, ScanConfig(32, 8, 1, look_back=True)),
        (np.float32, 0, ScanConfig(4, 8, 4)),
        pytest.param(np.float32, 1, ScanConfig(32, 1, 2), marks=exhaustive),
        pytest.param(np.float32, 0, ScanConfig(16, 8, 4, look_back=True), marks=exhaustive),
        pytest.param(np.float64, 1, ScanConfig(32, 8, 2, look_back=True), marks=exhaustive),
        pytest.param(np.complex64, 1, ScanConfig(32, 8, 2, look_back=True), marks=exhaustive),
    ],
)
def test_tiles_of_decays_among_tiles_that_need_exponents(backend, rng, dtype, axis, config):
    """Each line meets one edge of the cheap arithmetic, in the second of its tiles of 1,024 steps or fewer."""
    info, length = np.finfo(dtype), 3100
    drop = 2.0 ** -(info.maxexp // 8)
    a, b = np.ones((8, length), dtype), np.zeros((8, length), dtype)
    b[:, 0] = [info.max, info.max, 2.0 ** (info.maxexp // 3), 1, np.inf, np.inf, 1, 1]
    a[0, 1100:1115] = a[1, 1100:2000:60] = a[2, 1100:1110] = a[4, 1100:1200] = drop
    a[3, 1100:1112] = [1 / drop] * 6 + [drop] * 6
    a[5, 1100] = 0
    a[6:], b[6:] = rng.random((2, length)), rng.random((2, length))
    a[7, ::500] = 0
    if np.dtype(dtype).kind == "c":
        b[4:6, 0] = 1
    with np.errstate(invalid="ignore"), nk.options(backend="numpy"):
        want = nk.linear_recurrence(a, b)
    assert want[:4].all()
    # Lines that lie side by side share a tile's verdict, so the ordinary ones also run by themselves.
    for lines in (slice(None), [2, 6, 7, 2, 6, 7, 2, 6]):
        with options.override(kernel="one_pass", config=config):
            h = nk.linear_recurrence(laid_out(a[lines], axis, False), laid_out(b[lines], axis, False), axis=axis)
        np.testing.assert_allclose(nk.asnumpy(h), laid_out(want[lines], axis, False), rtol=40 * info.eps)


def cancelling(dtype, length):
    """Lines whose running sums are exact and in range, and those sums. The last has only subnormal values."""
    info, sums = np.finfo(dtype), np.ones((4, length), np.int64)
    sums[0], sums[1] = np.resize([-1, 0, 1, 0], length), np.resize([-1] * 37 + [0] + [1] * 37 + [0], length)
    sums[2, : length // 2 + 1], sums[3] = [-1] * (length // 2) + [0], np.arange(length)
    scale = np.array([[2.0 ** (info.maxexp - 1)]] * 3 + [[info.smallest_subnormal]])
    unit = 1j if np.dtype(dtype).kind == "c" else 1
    return [(x * scale * unit).astype(dtype) for x in (np.diff(sums, prepend=0), sums)]


@pytest.mark.parametrize(("dtype", "length", "axis", "reverse"), LAYOUTS)
def test_huge_terms_that_cancel(backend, dtype, length, axis, reverse):
    x, sums = (laid_out(lines, axis, reverse) for lines in cancelling(dtype, length))
    np.testing.assert_array_equal(nk.cumsum(x, axis, reverse=reverse), sums)
    ones = np.ones_like(x)
    np.testing.assert_array_equal(nk.linear_recurrence(ones, x, axis=axis, reverse=reverse), sums)
    pullback = nk.vjp(nk.linear_recurrence, ones, np.zeros_like(x), axis=axis, reverse=not reverse)[1]
    np.testing.assert_array_equal(pullback(x)["b"], sums)


@pytest.mark.parametrize("dtype", [np.float32, pytest.param(np.float64, marks=exhaustive)])
def test_huge_terms_that_cancel_down_a_few_columns(backend, dtype):
    x, sums = (laid_out(lines, 0, False) for lines in cancelling(dtype, 7000))
    with nk.options(kernel="narrow"):
        np.testing.assert_array_equal(nk.cumsum(x, 0), sums)


@exhaustive
@pytest.mark.parametrize("dtype", [np.float32, np.complex128, nk.bfloat16])
def test_huge_terms_that_cancel_across_a_look_back(backend, dtype):
    x, sums = (lines[:3].astype(dtype) for lines in cancelling(np.float32 if dtype == nk.bfloat16 else dtype, 9000))
    with options.override(kernel="one_pass", config=ScanConfig(32, 8, 1, look_back=True)):
        np.testing.assert_array_equal(nk.cumsum(x, 1), sums)


@exhaustive
@pytest.mark.parametrize("axis", [0, 1])
def test_huge_terms_that_cancel_in_many_lines(backend, monkeypatch, axis):
    monkeypatch.setattr("numbakern.scans.prefix.plans._MANY_ELEMENTS", 1)
    x, sums = (laid_out(np.tile(lines, (1100, 1)), axis, False) for lines in cancelling(np.float64, 41))
    np.testing.assert_array_equal(nk.cumsum(x, axis), sums)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_sum_comes_back_into_range(backend, dtype):
    big = 2.0 ** (np.finfo(dtype).maxexp - 1)
    y = nk.cumsum(np.array([big, big, big, -big, -big, -big, -np.inf, np.inf], dtype))
    np.testing.assert_array_equal(y, [big, np.inf, np.inf, np.inf, big, 0, -np.inf, np.nan])
