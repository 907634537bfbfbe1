"""Gradients, integrals, polynomials and choices, and calls that mix an `Array` with what only the host holds."""

import numpy as np
import pytest

import numbakern as nk
from tests.support.strategies import assert_same

on_host = pytest.mark.targets("numpy", gpu=False)
DAYS = np.arange("2020-01-01", "2020-01-07", dtype="datetime64[D]")
NAMES = np.array(list("abcdef"))

OURS = {
    "gradient": np.gradient,
    "gradient along an axis": lambda x: np.gradient(x, 0.5, axis=-1),
    "gradient with two spacings": lambda x: np.gradient(x[:2], 2, abs(x[0, 0]) + 1),
    "gradient of a host array": lambda x: np.gradient(np.eye(3), abs(x[0, 0]) + 1),
    "trapezoid": np.trapezoid,
    "trapezoid at points": lambda x: np.trapezoid(x, [0, 1, 3, 7], axis=0),
    "trapezoid of a host array": lambda x: np.trapezoid(np.ones((4, 6)), x),
    "trapezoid of one sample": lambda x: np.trapezoid(x[0, :1], dx=0.1),
    "polyval": lambda x: np.polyval([1, 2.5, -1], x),
    "polyval at a number": lambda x: np.polyval(x[0], 2),
    "select": lambda x: np.select([x.real > 1, x[0].real > 0], [x, 2], 0.5),
    "select among numbers": lambda x: np.select([x.real > 1, np.eye(4, 6) > 0], [1, 2]),
    "unravel_index": lambda x: np.unravel_index(x.real.argmax(1), (2, 1, 3)),
    "unravel_index of one": lambda x: np.unravel_index(x.real.argmax(), x.shape),
    "insert at a result": lambda x: np.insert(x, x[0].real.argmax(), x[1, 1], axis=1),
    "a running maximum": np.maximum.accumulate,
    "a host array's clip": lambda x: np.arange(9.0).clip(x.real.min(), x.real.max()),
    "equal to None": lambda x: (x == None, x != "a"),  # noqa: E711
}
HOST_ONLY = {
    "labels": lambda i: np.where(i > 2, "high", "low"),
    "labels in arrays": lambda i: np.where(i > 2, NAMES, NAMES[::-1]),
    "None": lambda i: np.where(i > 2, i, None),
    "select": lambda i: np.select([i > 2, i > 0], ["high", "low"], "none"),
    "take": lambda i: np.take(NAMES, i),
    "a table": lambda i: np.column_stack([NAMES, i]),
    "astype": lambda i: i.astype(str),
    "durations": lambda i: i.astype("timedelta64[D]"),
    "dates on the left": lambda i: DAYS + i,
    "dates on the right": lambda i: i + DAYS,
    "a date": lambda i: i + DAYS[0],
    "zeros_like": lambda i: np.zeros_like(i, dtype=object),
}


def check(call, host):
    got, want = call(nk.asarray(host)), call(host)
    for ours, theirs in zip(got, want, strict=True) if isinstance(want, tuple) else [(got, want)]:
        assert isinstance(ours, nk.Array)
        np.testing.assert_allclose(
            nk.asnumpy(ours), theirs, rtol=20 * np.finfo(host.dtype.type(1) / 1).eps, strict=True
        )


@on_host
@pytest.mark.parametrize("dtype", ["f4", "f8", "c16", "i8", "u1"])
@pytest.mark.parametrize("name", OURS)
def test_against_numpy(backend, name, dtype, rng):
    real, imaginary = rng.uniform(0, 4, (2, 4, 6))
    check(OURS[name], (real + 1j * imaginary if dtype == "c16" else real).astype(dtype))


@pytest.mark.parametrize("name", ["gradient", "polyval", "select", "unravel_index"])
def test_on_kernels_and_in_a_graph(backend, name, rng):
    def replayed(x):
        return nk.capture(OURS[name], x * 0)(x) if isinstance(x, nk.Array) else OURS[name](x)

    check(replayed, rng.uniform(0, 4, (4, 6)))


@on_host
@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda x: np.gradient(x[:1]), ValueError),
        (lambda x: np.gradient(x, 1, 2, 3), TypeError),
        (lambda x: np.select([x], [1]), TypeError),
        (lambda x: np.select([x > 0], [1, 2]), ValueError),
        (lambda x: nk.asnumpy(np.unravel_index(x, (1, 3))[0]), ValueError),
        (lambda x: nk.asnumpy(np.unravel_index(-x, (9,))[0]), ValueError),
        (lambda x: x + NAMES[:2], TypeError),
        (lambda x: np.select([x > 0], ["high"]), TypeError),
        (float, TypeError),
        (lambda x: x.astype("no dtype"), TypeError),
    ],
)
def test_errors_are_numpys(backend, call, error):
    for port in (np.asarray, nk.asarray):
        with pytest.raises(error):
            call(port([[0, 1], [2, 3]]))


@on_host
@pytest.mark.parametrize("name", HOST_ONLY)
def test_strings_dates_and_objects_come_back_as_numpys(backend, name):
    host = np.array([1, 2, 0, 2, 5, 3])
    got = HOST_ONLY[name](nk.asarray(host))
    assert type(got) is np.ndarray
    np.testing.assert_array_equal(got, HOST_ONLY[name](host), strict=True)


@pytest.mark.targets("numpy", "sm_90")
def test_a_write_to_a_host_array_gives_no_warning(backend):
    counts = np.zeros(3)
    np.add.at(counts, nk.asarray([0, 2, 2]), 1)
    np.putmask(counts, nk.asarray([False, True, False]), 7)
    assert_same(counts, np.array([1.0, 7, 2]))
