"""A repeated call skips the general path, and keeps its checks."""

import numpy as np
import pytest

import numbakern as nk
from numbakern.call.op import Op
from numbakern.call.repeats import Repeats
from numbakern.inline.arguments import read_only
from numbakern.inline.engine import Elementwise
from tests.support.strategies import assert_same

VALUES = np.arange(8, dtype="f4")


def test_a_repeat_goes_straight_to_its_plan(backend, monkeypatch):
    def work(values, number):
        x, y = nk.asarray(values), nk.empty(8, "f4")
        y[...] = number * (x * number)
        y *= x
        assert_same(y * x, number * (values * number) * values * values)
        assert_same(-x, -values)

    work(VALUES, 2.0)
    monkeypatch.delattr(Op, "_call_generally")
    monkeypatch.delattr(Elementwise, "__call__")
    work(VALUES + 1, -3.0)


def test_a_repeated_assignment_goes_straight_to_its_launch(backend, monkeypatch):
    """Neither view is aligned."""
    x, y = nk.asarray(VALUES), nk.zeros(8, "f4")
    y[1:] = nk.zeros(9, "f4")[2:]
    source = nk.concatenate([x[:1], x])[2:]
    monkeypatch.delattr(Repeats, "apply")
    y[1:] = source
    assert_same(y, VALUES)


def test_a_repeated_update_still_minds_overlap_and_read_only_arrays(backend):
    want = np.arange(2**14, dtype="f4")
    x, other = nk.asarray(want), nk.empty(want.shape, "f4")
    other[...] = x[::-1]
    x[...] = x[::-1]
    assert_same(x, want[::-1])
    with pytest.raises(ValueError, match="is read-only"):
        read_only(other)[...] = x[::-1]


def test_a_repeated_augmented_assignment_still_minds_overlap_and_read_only_arrays(backend):
    want = np.arange(2**14 + 4, dtype="f4") % 5
    x, other = nk.asarray(want), nk.asarray(want)
    for source in (other, other, x):
        target = alias = x[4:]
        target *= source[:-4]
        assert target is alias
    want[4:] *= want[:-4] ** 2
    want[4:] *= want[:-4]
    assert_same(x, want)
    target = read_only(x[4:])
    with pytest.raises(ValueError, match="is read-only"):
        target *= other[:-4]


def test_a_repeated_augmented_assignment_still_minds_the_result_s_shape(backend):
    row, rows = nk.asarray(VALUES), nk.asarray(np.stack([VALUES, VALUES]))
    assert_same(row * rows, np.stack([VALUES, VALUES]) ** 2)
    with pytest.raises(ValueError, match="shape"):
        row *= rows


def test_a_repeat_on_views_that_are_not_aligned(backend):
    x = nk.asarray(VALUES)
    for _ in range(2):
        assert_same(x[1:] * x[:-1], VALUES[1:] * VALUES[:-1])


def test_a_repeated_scalar_keeps_its_sign_and_its_warning(backend):
    x = nk.asarray(VALUES + 1)
    for zero in (0.0, -0.0, 0.0, -0.0):
        assert (np.signbit(nk.asnumpy(x * zero)) == np.signbit(zero)).all()
        with pytest.warns(RuntimeWarning, match="overflow"):
            x * 1e300


def test_a_new_value_to_fill_with_needs_no_new_plan(backend, monkeypatch):
    """The view is not aligned, and a complex number takes both words."""
    x = nk.zeros(8, "c16")
    x[1:] = 1
    y = nk.zeros(8, "f4")
    y[1:] = 1
    monkeypatch.delattr(Repeats, "apply")
    for value in (0.0, -0.0, 0, 2.5, True, np.float16(3)):
        y[1:] = value
        assert nk.asnumpy(y).tobytes() == np.array([0, *[value] * 7], "f4").tobytes()
    x[1:] = 2 - 3j
    assert_same(x, np.array([0, *[2 - 3j] * 7]))


def test_a_repeated_fill_keeps_its_checks(backend):
    x = nk.full(8, 7, "u1")
    with pytest.raises(ValueError, match="is read-only"):
        read_only(x)[...] = 1
    for kind in (OverflowError, ValueError):
        with pytest.raises(kind, match="value is 300; expected a number that fits uint8"):
            x[...] = 300
    assert_same(x, np.full(8, 7, "u1"))


def test_a_remembered_view_still_refuses_what_is_no_integer():
    with nk.options(backend="numpy"):
        x = nk.zeros((2, 3))
    for view in (lambda one: x.reshape(one, 6), lambda one: x.transpose(one, 0), lambda one: x.swapaxes(0, one)):
        assert view(1).size == 6
        with pytest.raises(TypeError):
            view(1.0)


def test_a_repeated_update_by_a_scalar(backend, monkeypatch):
    x = alias = nk.asarray(VALUES)
    x -= 1.0
    frozen = read_only(x)
    with pytest.raises(ValueError, match="is read-only"):
        frozen -= 2.0
    monkeypatch.delattr(Repeats, "_fits")
    x -= 3.0
    assert x is alias
    assert_same(x, VALUES - 4)
