"""The gradients of `cumsum` and `linear_recurrence`."""

import numpy as np
import pytest

import numbakern as nk
from tests.support.checks import epsilon, random
from tests.support.gradients import check_against_numpy, check_differences

exhaustive = pytest.mark.exhaustive
SHAPE = (3, 21, 20)


@pytest.mark.parametrize("axis", [None, 0, -1])
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("exclusive", [False, True])
def test_cumsum(rng, axis, reverse, exclusive):
    with nk.options(backend="numpy"):
        for dtype in (np.float64, np.complex128):
            check_differences(nk.cumsum, random(rng, (4, 5), dtype), axis, reverse=reverse, exclusive=exclusive)


@pytest.mark.targets("sm_90", "numpy")
def test_cumsum_counts_the_later_elements(backend):
    y, pullback = nk.vjp(nk.cumsum, np.zeros((2, 3), np.float32))
    np.testing.assert_array_equal(pullback(np.ones_like(y))["x"], [[6, 5, 4], [3, 2, 1]])


def test_a_sum_of_integers_has_no_gradient():
    with nk.options(backend="numpy"), pytest.raises(ValueError, match="no gradient: dtype is int32"):
        nk.vjp(nk.cumsum, np.ones(3), dtype=np.int32)


def recurrence(rng, a_dtype, b_dtype, a_shape, axis, b_shape=SHAPE):
    state = random(rng, np.delete(SHAPE, axis)[-1:], np.complex64 if np.dtype(b_dtype).kind == "c" else np.float32)
    a, b = (0.5 * random(rng, a_shape, a_dtype)).astype(a_dtype), random(rng, b_shape, b_dtype)
    return {"a": a, "b": b, "axis": axis, "initial_state": state, "return_state": True}


@pytest.mark.parametrize("kinds", ["dd", "DD", "dD", "Dd"])
@pytest.mark.parametrize("a_shape", [SHAPE, (21, 1), (20,), ()])
@pytest.mark.parametrize(("axis", "reverse"), [(1, False), (-1, True)])
def test_definition(rng, kinds, a_shape, axis, reverse):
    given = recurrence(rng, *kinds, a_shape, axis) | {"reverse": reverse}
    with nk.options(backend="numpy"):
        check_differences(nk.linear_recurrence, **given, expect={"a", "b", "initial_state"})
        check_differences(nk.linear_recurrence, given["a"], given["b"], axis=axis, reverse=reverse, expect={"a", "b"})


def test_constants_and_a_broadcast_input(rng):
    given = recurrence(rng, "d", "d", SHAPE, 1, (20,))
    with nk.options(backend="numpy"):
        check_differences(nk.linear_recurrence, **given | {"initial_state": 2}, expect={"a", "b"})
        check_differences(nk.linear_recurrence, 0.5 - 0.2j, given["a"], return_state=True, expect={"b"})


@pytest.mark.parametrize(
    ("a_dtype", "b_dtype", "a_shape", "axis", "reverse"),
    [
        ("f", "f", SHAPE, 1, False),
        ("F", "F", SHAPE, 0, True),
        *(
            pytest.param(*case, marks=exhaustive)
            for case in [
                ("f", "f", SHAPE, 2, False),
                ("f", "f", (20,), 1, True),
                ("f", "f", (21, 20), 1, True),
                ("f", "F", (21, 1), 2, True),
                ("D", "f", (), 1, False),
                (nk.bfloat16, nk.bfloat16, SHAPE, 1, False),
                (np.float16, np.float16, (20,), 1, False),
            ]
        ),
    ],
)
def test_kernels(backend, rng, a_dtype, b_dtype, a_shape, axis, reverse):
    given = recurrence(rng, a_dtype, b_dtype, a_shape, axis) | {"reverse": reverse}
    rms = epsilon(b_dtype) * (1 if np.dtype(b_dtype).itemsize == 2 else 8)
    check_against_numpy(nk.linear_recurrence, **given, rms=rms, worst=40 * rms)
    check_against_numpy(nk.linear_recurrence, **given, only_dy=True, rms=rms, worst=40 * rms)
    check_against_numpy(nk.linear_recurrence, **given | {"initial_state": None}, only_dy=True, rms=rms, worst=40 * rms)


@exhaustive
@pytest.mark.targets("sm_90")
@pytest.mark.parametrize(("shape", "reverse"), [((2, 12300), False), ((1, 4099), True), ((1, 700, 36), False)])
def test_lines_of_many_tiles(backend, rng, shape, reverse):
    a, b = rng.uniform(0.8, 1, shape).astype(np.float32), random(rng, shape, np.float32)
    given, rms = {"a": a, "b": b, "axis": 1, "reverse": reverse}, 8 * epsilon(np.float32)
    check_against_numpy(nk.linear_recurrence, **given, rms=rms, worst=40 * rms)
    check_against_numpy(
        nk.linear_recurrence, **given, initial_state=b[:, 0], return_state=True, rms=rms, worst=40 * rms
    )


@pytest.mark.targets("sm_90", "numpy")
@pytest.mark.parametrize("length", [0, 1, 3])
def test_hand_worked(backend, length):
    b = np.ones(length, np.float32)
    _, pullback = nk.vjp(nk.linear_recurrence, 0.5, b, initial_state=np.float32(4), return_state=True)
    found = pullback(b, np.float32(8))
    np.testing.assert_array_equal(found["b"], [3.75, 5.5, 9][3 - length :])
    assert found["initial_state"] == {0: 8, 1: 4.5, 3: 1.875}[length]
