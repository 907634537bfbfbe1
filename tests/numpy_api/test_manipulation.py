"""Views, creation and manipulation against NumPy, on arrays of any rank, layout and dtype."""

import inspect
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view

import numbakern as nk
from tests.support.scripts import assert_as_numpy
from tests.support.strategies import assert_same, seeded, twins

on_host = pytest.mark.targets("numpy", gpu=False)
DTYPES = st.sampled_from(["?", "i1", "i8", "f2", "f4", "c16"])
SHAPES = st.lists(st.sampled_from([0, 1, 2, 3, 3, 4, 4]), max_size=3).map(tuple)
SETTINGS = {
    "axis": st.integers(-2, 2),
    "other": st.integers(-2, 1),
    "axes": st.none() | st.integers(-1, 1) | st.lists(st.integers(-2, 1), min_size=1, max_size=2).map(tuple),
    "k": st.integers(-5, 5),
    "n": st.integers(0, 4),
    "counts": st.lists(st.integers(0, 3), max_size=3).map(tuple),
    "order": st.sampled_from("CF"),
    "flag": st.booleans(),
    "width": st.integers(0, 9) | st.tuples(st.integers(0, 9), st.integers(0, 9)),
}

# Each takes x, perhaps a y of the same shape, and any of `SETTINGS`.
CALLS = {
    "expand_dims": lambda x, axis: (np.expand_dims(x, axis), np.expand_dims(x, (0, -1))),
    "squeeze": lambda x, axes: x.squeeze(axes),
    "moveaxis": lambda x, axis, other: (np.moveaxis(x, axis, other), np.rollaxis(x, axis, other)),
    "matrix_transpose": lambda x: (np.matrix_transpose(x), np.linalg.matrix_transpose(x)),
    "flip": lambda x, axes: np.flip(x, axes),
    "rot90": lambda x, k: (np.fliplr(x), np.flipud(x), np.rot90(x, k)),
    "diagonal": lambda x, k, axis: (x.diagonal(k, axis, -1), np.linalg.diagonal(x, offset=k)),
    "split": lambda x, n, axis: np.split(x, n + 1, axis),
    "array_split": lambda x, n, counts: (np.array_split(x, n + 1), np.hsplit(x, counts)),
    "vsplit": lambda x, counts: (np.vsplit(x, counts), np.dsplit(x[..., None], 1)),
    "unstack": lambda x, axis: np.unstack(x, axis=axis),
    "broadcast_to": lambda x, counts: np.broadcast_to(x, counts + x.shape),
    "broadcast_arrays": lambda x, y: np.broadcast_arrays(x, y[..., None]),
    "atleast": lambda x, y: (np.atleast_1d(x), np.atleast_2d(x, y), np.atleast_3d(x)),
    "sliding_window_view": lambda x, n, axis, flag: sliding_window_view(x, n, axis, writeable=flag),
    "trim_zeros": lambda x, flag: np.trim_zeros(x.flatten() * (x.flatten().real > 0), "fb" if flag else "b"),
    "reshape": lambda x, order, n: (x.reshape(-1, order=order), np.reshape(x, (n, -1), order)),
    "reshape_copy": lambda x, flag: np.reshape(x, -1, copy=flag),
    "ravel": lambda x, order: (x.ravel(order), x.flatten(order), x.view()),
    "flags": lambda x: (x.flags.c_contiguous, x.flags["F_CONTIGUOUS"], x.flags.writeable),
    "copy": lambda x, order: (x.copy(order), x.copy(order).flags[order], x.astype("c16", order).flags[order]),
    "astype": lambda x, flag: x.astype("f4", casting="safe" if flag else "same_kind", copy=False),
    "questions": lambda x: (np.size(x), np.iscomplexobj(x), np.isrealobj(x), np.can_cast(x, "f4")),
    "like": lambda x, order: (np.zeros_like(x, order=order), np.ones_like(x, "i4", shape=2), np.full_like(x, 7)),
    "like=": lambda x, n, k: (
        *(np.zeros(n, like=x), np.ones((n, 2), "i1", "F", like=x), np.full(n, k, like=x), np.arange(n, like=x)),
        *(np.eye(n, 3, k, like=x), np.identity(n, like=x), np.tri(n, 3, k, like=x), np.asarray([k], "f4", like=x)),
    ),
    "array": lambda x: (np.array(x, ndmin=2, like=x), np.asarray(x, like=x), np.ascontiguousarray(x, like=x)),
    "triangles": lambda x, k: (np.tril(x, k), np.triu(x, k)),
    "diag": lambda x, k: (np.diag(x, k), np.diagflat(x, k)),
    "meshgrid": lambda x, y, flag: np.meshgrid(x, y[..., None], [1, 2], indexing="xy" if flag else "ij"),
    "meshgrid_sparse": lambda x, y, flag: tuple(np.meshgrid(x, y.flatten(), sparse=flag, copy=False)),
    "linspace": lambda x, y, n, flag, other: np.linspace(x.real * 1.0, y.real + 0.5, n, flag, axis=other),
    "stack": lambda x, y, axis: np.stack([x, y, np.ones(x.shape, "f4")], axis),
    "stacks": lambda x, y: (np.hstack([x, y]), np.vstack((x, y)), np.dstack([x, y]), np.column_stack([x, y])),
    "hstack_numbers": lambda x: np.hstack([1, x, [2.5]]),
    "casting": lambda x, y: np.concatenate([x.real, y.real], None, dtype="?", casting="unsafe"),
    "block": lambda x, y: (np.block([x, y]), np.block([[x, y], [y, x]]), np.block(x)),
    "append": lambda x, y, other: (np.append(x, 1.5), np.append(x, y, other)),
    "delete": lambda x, k, other: np.delete(x, k, other),
    "delete_many": lambda x, k, n, counts: (np.delete(x, slice(k, n)), np.delete(x, np.s_[::2]), np.delete(x, counts)),
    "insert": lambda x, k, other: (np.insert(x, k, 1, other), np.insert(x, k, [1, 0])),
    "tile": lambda x, counts, n: (np.tile(x, counts), np.tile(x, n)),
    "resize": lambda x, counts: np.resize(x, counts),
    "roll": lambda x, k, axes: np.roll(x[None], k, axes),
    "roll_each": lambda x, k, n: np.roll(x, (k, n), (0, -1)),
    "fftshift": lambda x, axes: (np.fft.fftshift(x[None], axes), np.fft.ifftshift(x[None], axes)),
    "pad": lambda x, width: (np.pad(x[None], width), np.pad(x[None], width, constant_values=(1, 2))),
    **{
        f"pad_{mode}": lambda x, width, *, mode=mode: np.pad(x[None], width, mode)
        for mode in ("edge", "wrap", "reflect", "symmetric")
    },
    "diff": lambda x, n, axis: np.diff(x, n, axis),
    "diff_ends": lambda x, y, other: np.diff(x, axis=other, prepend=0, append=y),
    "copyto": lambda x, y, flag: np.copyto(x, y, "unsafe" if flag and y.dtype.kind != "c" else "same_kind"),
    "copyto_where": lambda x, y, flag: np.copyto(x, 1.5 if flag else x[..., ::-1], where=y.real > 0),
    "fill_diagonal": lambda x, counts, flag: np.fill_diagonal(x, counts, flag),
    "fill": lambda x, n: x.fill(n),
    "flat": lambda x, k, n: (len(x.flat), x.flat[k :: n + 1], x.flat[k]),
    "flat_write": lambda x, n, counts: x.flat.__setitem__(slice(None, None, n + 1), counts),
    "take": lambda x, k, flag: x[None].take([k], 0, None, "wrap" if flag else "clip"),
    "conj": lambda x: x[None].conj(),
    "tobytes": lambda x, order: x.tobytes(order),
}


def assert_drawn_call(name, data, dtypes=DTYPES):
    names, shape = inspect.getfullargspec(CALLS[name]).args, data.draw(SHAPES)
    arrays = [data.draw(twins(shape, data.draw(dtypes))) for each in names if each in "xy"]
    settings = {each: data.draw(SETTINGS[each]) for each in names if each not in "xy"}
    assert_as_numpy(lambda *given: CALLS[name](*given, **settings), *arrays)


@on_host
@pytest.mark.parametrize("name", CALLS)
@seeded(30)
@given(data=st.data())
def test_as_numpy(backend, name, data):
    assert_drawn_call(name, data)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", CALLS)
@seeded(8)
@given(data=st.data())
def test_as_numpy_on_kernels(backend, name, data):
    assert_drawn_call(name, data, st.just("f4"))


REALS = st.integers(-20, 20) | st.floats(-20, 20, width=32).map(lambda value: round(value, 2))


@on_host
@seeded(200)
@given(REALS, REALS, REALS.filter(bool), st.sampled_from([None, None, "i1", "i8", "f2", "f4", "f8"]))
def test_arange(backend, start, stop, step, dtype):
    assert_same(nk.arange(start, stop, step, dtype), np.arange(start, stop, step, dtype))


@on_host
@pytest.mark.parametrize("dtype", ["i1", "i8", "f4", "f8"])
def test_a_long_arange(backend, dtype):
    for bounds in ((200_000,), (0.7, 300_000, 2.3)):
        assert_same(nk.arange(*bounds, dtype=dtype), np.arange(*bounds, dtype=dtype))


@on_host
@seeded(100)
@given(REALS, REALS | st.just(1j), st.integers(0, 30), st.booleans(), st.sampled_from([None, "c8"]))
def test_linspace(backend, start, stop, num, endpoint, dtype):
    got, want = (library.linspace(start, stop, num, endpoint, True, dtype) for library in (nk, np))
    np.testing.assert_equal((nk.asnumpy(got[0]), got[1]), want)
    assert got[0].dtype == want[0].dtype
    assert_same(nk.linspace(start, stop.real, num, dtype=int), np.linspace(start, stop.real, num, dtype=int))


@pytest.mark.parametrize(
    "dtype", ["i8", "f8", *(pytest.param(each, marks=pytest.mark.exhaustive) for each in ("u1", "f2", "f4", "c8"))]
)
@pytest.mark.targets("sm_90", exhaustive=["sm_75"])
def test_the_kernel_of_arange_rounds_as_numpy_does(backend, dtype):
    for bounds in ((0.7, 2000, 1.3), (200, 3, -7), (3, 4), (5, 0)):
        assert_same(nk.arange(*bounds, dtype=dtype), np.arange(*bounds, dtype=dtype))


@pytest.mark.targets("numpy", "sm_90")
def test_creation_and_manipulation_inside_a_graph(backend, rng):
    def step(x, make=nk):
        x = np.pad(np.roll(np.tril(x) + make.eye(6), 2, 0), (1, 2), "edge")
        np.fill_diagonal(x, 5)
        return np.append(np.stack([x[0], make.linspace(0, 1, 9), make.ones(9)]), 0.5)

    replay = nk.capture(step, np.zeros((6, 6)))
    for x in rng.standard_normal((2, 6, 6)):
        assert_same(replay(x), step(x, np))


@on_host
@pytest.mark.parametrize("dtype", ["f4", nk.bfloat16])
@pytest.mark.parametrize(
    "call",
    [
        lambda x: np.pad(np.triu(x), 5, "reflect") + np.pad(x, 5, constant_values=2),
        lambda x: np.diff(np.insert(np.delete(x, 1, 0), 0, 1, 0), prepend=x[0, 0]),
        lambda x: np.block([[np.diag(x[0]), np.tile(x[:, :1], 2)]]),
        lambda x: np.meshgrid(x[0], np.linspace(x.min(), x.max(), 4))[1],
        lambda x: np.einsum("ij,jk,k", x, x, x[0]) + np.linalg.matrix_power(x, 3).trace() + np.cross(x, x.T),
        lambda x: (np.copyto(x, 0, where=x > 4), x.flat.__setitem__(slice(None, None, 4), 9), x)[-1],
    ],
)
def test_nothing_needs_the_host(backend, call, dtype):
    x = np.arange(9).reshape(3, 3).astype(dtype)
    got = nk.capture(call, x.copy())(x.copy())
    np.testing.assert_allclose(got.astype("f4"), call(x.astype("f4")), 0 if dtype == "f4" else 2**-7)


@on_host
@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nk.arange(0, 1, 0), ZeroDivisionError, "step is 0"),
        (lambda: nk.arange(np.inf), ValueError, "finite length"),
        (lambda: nk.arange(np.nan), ValueError, "finite length"),
        (lambda: nk.arange(1j), TypeError, "stop is 1j"),
        (lambda: nk.arange(300, 302, dtype="i1"), ValueError, "start is 300"),
        (lambda: nk.linspace(0, 1, -1), ValueError, "num is -1"),
        (lambda: nk.eye(2.0), TypeError, "N is 2.0"),
        (lambda: np.broadcast_to(nk.ones(2), (2, 2)).fill(0), ValueError, "read-only"),
        (lambda: np.copyto(np.diagonal(nk.eye(2)), 0), ValueError, "read-only"),
        (lambda: nk.ones(2).sort(None), TypeError, "axis is None"),
        (lambda: nk.ones(2).copy("X"), ValueError, "order is 'X'"),
    ],
)
def test_bad_arguments(backend, call, error, message):
    with pytest.raises(error, match=message):
        call()


@on_host
def test_an_array_that_is_made_read_only(backend):
    x = nk.ones(3)
    x += 1
    x.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        x += 1
    with pytest.raises(ValueError, match="read-only"):
        x[1:].setflags(write=True)


@on_host
def test_setting_the_shape(backend):
    x = nk.arange(6)
    x.shape = (2, -1)
    assert_same(x + x, np.arange(0, 12, 2).reshape(2, 3))
    with pytest.raises(AttributeError, match="shape is 6"):
        x.T.shape = 6


@on_host
def test_host_arrays_beside_arrays(backend):
    host, x = np.zeros(3), nk.arange(3.0)
    np.copyto(host, x, where=x > 1)
    assert host.tolist() == [0, 0, 2]
    assert [len(part) for part in np.split(x, nk.asarray([1]))] == [1, 2]
    assert np.atleast_2d(host, x)[0].base is host and not np.shares_memory(host, x)
    assert_same(nk.eye(3)[np.ix_(x > 0, [1, 0])], np.eye(3)[1:, [1, 0]])


@on_host
def test_the_size_of_an_array_counts_its_distinct_elements(backend):
    x = nk.zeros(1000)
    assert 8000 < sys.getsizeof(x) == sys.getsizeof(np.broadcast_to(x, (5, 1000))) < 8200
