"""NumPy's products against NumPy, for every kind of dtype."""

import inspect

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import numbakern as nk
from tests.support.scripts import assert_as_numpy
from tests.support.strategies import assert_same, seeded, twins

on_host = pytest.mark.targets("numpy", gpu=False)
SHAPES = st.lists(st.sampled_from([0, 1, 3, 3, 3, 3, 3]), max_size=3).map(tuple)
CALLS = {
    "dot": lambda a, b: (np.dot(a, b), a.dot(2.5), np.dot(np.ones(a.shape[:1], "f4"), a.T)),
    "vdot": np.vdot,
    "inner": np.inner,
    "outer": lambda a, b: np.outer(a, b),
    "linalg.outer": np.linalg.outer,
    "tensordot": lambda a, b, n: np.tensordot(a, b, n),
    "tensordot_axes": lambda a, b, axis: np.linalg.tensordot(a, b, axes=([axis, 1], [-1, 0])),
    "vecdot": lambda a, b, axis: (np.vecdot(a, b, axis=axis), np.linalg.vecdot(a, b)),
    "matvec": lambda a, b: np.matvec(a, b),
    "vecmat": lambda a, b: np.vecmat(a, b),
    "kron": np.kron,
    "cross": lambda a, b: np.linalg.cross(a[None], b[None]),
    "cross_axes": lambda a: np.cross(np.resize(a, (3, 2)), [[1, 2, 3]], 0, 1, 0),
    "matrix_power": lambda a, n: np.linalg.matrix_power(a, 2 * n + n // 2),
    "multi_dot": lambda a, b: np.linalg.multi_dot([a, b, b.T, a.T]),
    "trace": lambda a, axis: (a.trace(axis), np.trace(a, 0, -1, 0, "c16"), np.linalg.trace(a, offset=axis)),
    "einsum": lambda a, b: np.einsum("...i,...i", a, b, optimize=True),
    "einsum_numbers": lambda a, b: np.einsum(a, [0, ...], b, [..., 1], [1, ..., 0]),
    "einsum_views": lambda a: (np.einsum("i...j->j...i", a), np.einsum("ii...->i...", a[None, None])),
    "einsum_dtype": lambda a: np.einsum("i...->...", a[None], dtype="f8"),
}


@on_host
@pytest.mark.parametrize("name", CALLS)
@seeded(50)
@given(data=st.data())
def test_as_numpy(backend, name, data):
    settings = {"n": data.draw(st.integers(0, 2)), "axis": data.draw(st.integers(-1, 0))}
    names = inspect.getfullargspec(CALLS[name]).args if inspect.isfunction(CALLS[name]) else "ab"
    dtypes = st.sampled_from(["?", "i1", "u2", "f8", "c16"])
    arrays = [data.draw(twins(data.draw(SHAPES), data.draw(dtypes))) for each in names if each in ("a", "b")]
    chosen = {each: value for each, value in settings.items() if each in names}
    if name == "multi_dot":  # NumPy's promotes pair by pair
        arrays = [tuple(x.astype("c16") for x in twin) for twin in arrays]
    assert_as_numpy(lambda *given: CALLS[name](*given, **chosen), *arrays, rtol=1e-6)


@on_host
def test_out_is_filled(backend):
    a, out = nk.arange(4.0).reshape(2, 2), nk.empty((2, 2))
    for call in (np.dot, lambda a, b, out: np.einsum("ij,jk", a, b, out=out)):
        out.fill(0)
        assert call(a, a, out=out) is out
        assert_same(out, [[2.0, 3], [6, 11]])


@on_host
def test_a_diagonal_from_einsum_can_be_written(backend):
    x = nk.zeros((2, 2))
    np.einsum("ii->i", x)[:] = 1
    assert_same(x, np.eye(2))


@on_host
def test_a_chain_of_more_matrices_than_there_are_letters(backend):
    assert_same(np.linalg.multi_dot([nk.asarray([[1, 1], [0, 1]])] * 60), [[1, 60], [0, 1]])
