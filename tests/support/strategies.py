"""Seeded Hypothesis settings, and arrays in awkward layouts with their twins on the device."""

import numpy as np
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

import numbakern as nk
from tests.support.checks import random


def seeded(examples, **more):
    """The same examples in every run, and ten times as many with `--hypothesis-profile=long`.

    A back end holds for a whole test, and a compile takes its time.
    """
    patient = {"database": None, "deadline": None, "suppress_health_check": list(HealthCheck)}
    return settings(max_examples=examples * settings().max_examples // 100, derandomize=True, **patient, **more)


@st.composite
def twins(draw, shape, dtype):
    """A NumPy array and an `Array` with the same values, which may be sliced, reversed, transposed or misaligned."""
    rng = np.random.default_rng(draw(st.integers(0, 3)))
    if draw(st.booleans()):
        host = random(rng, shape, dtype)
        return np.asarray(host), nk.asarray(np.asarray(host))
    order = draw(st.permutations(range(len(shape))))
    steps = [draw(st.sampled_from([1, 1, 2, -1])) for _ in shape]
    start = draw(st.integers(0, 1))
    whole = np.asarray(random(rng, [start + shape[axis] * abs(steps[axis]) for axis in order], dtype))
    back = tuple(int(axis) for axis in np.argsort(order))

    def view(array):
        return array.transpose(back)[(*(slice(start, None) for _ in shape), ...)][
            (*(slice(None, None, step) for step in steps), ...)
        ]

    return view(whole), view(nk.asarray(whole))


def assert_same(got, want):
    """The same dtype, shape and values, the sign of zero included. Any NaN equals any other."""
    got, want = nk.asnumpy(got), np.asarray(want)
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    if want.dtype == nk.bfloat16:
        got, want = got.astype(np.float32), want.astype(np.float32)
    np.testing.assert_array_equal(got, want)
    if want.dtype.kind == "f":
        np.testing.assert_array_equal(np.signbit(got)[want == 0], np.signbit(want)[want == 0])
