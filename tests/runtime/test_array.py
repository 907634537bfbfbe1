"""`Array`: making it, viewing it, copying it and handing it on."""

import copy
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import numbakern as nk
from numbakern.base import dtypes
from numbakern.runtime import dlpack
from tests.support.checks import random

pytestmark = pytest.mark.targets("numpy", "sm_90")


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.data())
def test_views_match_numpy(data):
    shape = data.draw(arrays.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=5))
    want = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    with nk.options(backend="numpy"):
        key = data.draw(arrays.basic_indices(shape, allow_newaxis=True))
        got, want = nk.asarray(want)[key], np.asarray(want[key])
        order = data.draw(st.permutations(range(want.ndim)))
        got, want = got.transpose(order), want.transpose(order)
        target = data.draw(st.sampled_from([(want.size,), (1, *want.shape[::-1]), (*want.shape, 1)]))
        np.testing.assert_array_equal(nk.asnumpy(got.reshape(target)), want.reshape(target), strict=True)


@pytest.mark.parametrize("dtype", sorted(dtypes.STORABLE, key=str), ids=str)
def test_every_dtype_makes_the_round_trip(backend, rng, dtype):
    x = rng.integers(0, 2, (3, 5 * dtype.itemsize), np.uint8).view(dtype)
    for view in (x, x.T, x[::-1, ::2], x[0, 0, ...], x[:0]):
        back = nk.asnumpy(nk.asarray(view))
        assert (back.dtype, back.shape, back.tobytes()) == (dtype, view.shape, view.tobytes())


@pytest.mark.parametrize(
    ("source", "target"),
    [("f4", nk.bfloat16), ("f8", "f2"), ("f2", "i4"), ("i1", "c8"), ("c16", "?"), ("?", "f4")],
)
def test_casts_match_numpy(backend, rng, source, target):
    x = random(rng, (37, 70), source)
    x.flat[0] = 1 + 2**-11 + 2**-40  # through float32 this rounds to the wrong float16
    for view in (lambda x: x, lambda x: x.T, lambda x: x[::2, 1::3]):
        got = nk.asnumpy(view(nk.asarray(x)).astype(target))
        np.testing.assert_array_equal(got, view(x).astype(target), strict=True)


def test_bfloat16_is_rounded_without_its_instruction():
    x = np.array([1 + 2**-8, 1 + 3 * 2**-8, np.nan, -np.inf, 3.4e38, 1e-40, -0.0, 0.1], np.float32)
    with nk.options(backend="emulator:sm_75"):
        got = nk.asnumpy(nk.asarray(x).astype(nk.bfloat16))
    np.testing.assert_array_equal(got.astype(np.float32), x.astype(nk.bfloat16).astype(np.float32))


def test_slices_are_assigned_as_in_numpy(backend):
    want = np.arange(120, dtype=np.float32).reshape(4, 5, 6)
    got = nk.asarray(want)
    for x in (got, want):
        x[1] = -1
        x[:, 2, ::-2] = [7, 8, 9]
        x[1:, :, 1:] = x[:-1, :, :-1]
        x[..., 0] = np.ones((1, 4, 1), np.float32)
    np.testing.assert_array_equal(nk.asnumpy(got), want)


def test_the_copy_on_the_device_is_its_own(backend):
    x = np.ones(4, np.float32)
    array = nk.asarray(x)
    x[:] = 2
    nk.asnumpy(array)[:] = 3
    assert nk.asarray(array) is array and nk.asnumpy(array).tolist() == [1] * 4


def test_an_element_is_a_copy_and_an_ellipsis_gives_a_view(backend):
    x = nk.asarray(np.array([[1, 2, 3]], np.float32))
    x[0, 0], x[0, 1] = x[0, 1], x[0, 0]
    view, elements = x[0, 2, ...], [*x[0], x[0, 2, ...][()]]
    assert nk.asnumpy(x).tolist() == [[2, 1, 3]]
    x[...] = 0
    assert float(view) == 0 and [float(each) for each in elements] == [2, 1, 3, 3]


def test_an_out_that_is_only_read_as_a_copy_is_refused(backend):
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"a": np.zeros(2), "b": np.zeros(2, np.float32)})
    with pytest.raises(TypeError, match="out is DataFrame; expected an array that can be written in place"):
        nk.relu(np.ones((2, 2)), out=frame)


def test_constructors(backend):
    assert nk.asnumpy(nk.zeros((2, 3))).tolist() == [[0] * 3] * 2
    assert nk.full(3, 7).dtype == np.int64 and nk.asnumpy(nk.full(3, 7)).tolist() == [7] * 3
    assert float(nk.full((), 1.5, nk.bfloat16)) == 1.5
    assert nk.empty((0, 4), np.int8).nbytes == 0
    assert nk.asarray([1, 2], np.float32).dtype == np.float32


def test_pickles_and_copies(backend):
    array = nk.asarray(np.arange(6, dtype=np.float32).reshape(2, 3)).T
    for twin in (pickle.loads(pickle.dumps(array)), copy.deepcopy(array), array.copy()):
        assert nk.asnumpy(twin).tolist() == [[0, 3], [1, 4], [2, 5]]
        twin[...] = 0
    assert float(array[2, 1]) == 5


@pytest.mark.targets("numpy", "sm_90", gpu=False)
def test_dlpack_shares_memory_and_keeps_it_alive(backend):
    array = nk.asarray(np.arange(6, dtype=np.float32).reshape(2, 3))
    shared = np.from_dlpack(array.T)
    array[0, 1] = 9
    del array
    nk.empty(1)
    assert shared.tolist() == [[0, 3], [9, 4], [2, 5]]


def test_dlpack_copies_when_it_is_asked_to(backend):
    array = nk.asarray(np.arange(6, dtype=np.float32).reshape(2, 3))
    assert np.from_dlpack(array.T, device="cpu").tolist() == [[0, 3], [1, 4], [2, 5]]
    for source, copy_, copied in ((array, None, False), (array, True, True), (array[::-1], None, True)):
        capsule = source.__dlpack__(max_version=(1, 0), copy=copy_)
        assert bool(dlpack.contents(capsule)[1].flags & dlpack.IS_COPIED) == copied
    if backend == "cuda":
        with pytest.raises(BufferError, match="only as a copy"):
            np.from_dlpack(array, device="cpu", copy=False)


@pytest.mark.parametrize("dtype", sorted(dtypes.STORABLE, key=str), ids=str)
def test_every_dtype_comes_in_by_dlpack(backend, rng, dtype):
    host = rng.integers(0, 2, (3, 5 * dtype.itemsize), np.uint8).view(dtype)
    array = nk.asarray(host).T
    foreign = SimpleNamespace(__dlpack__=array.__dlpack__, __dlpack_device__=array.__dlpack_device__)
    back = nk.asnumpy(foreign)
    assert back.dtype == dtype and back.tobytes() == host.T.tobytes()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: x[2], IndexError, "index 2 is out of bounds for axis 0 with size 2"),
        (lambda x: x[0, 0, 0], IndexError, "does not fit"),
        (lambda x: x.reshape(4, -1), ValueError, "holds 6 elements"),
        (lambda x: x.transpose(0), ValueError, "all 2 axes"),
        (lambda x: nk.asarray(x, str), TypeError, "has dtype <U"),
        (bool, ValueError, "expected one element"),
        (lambda x: x.__setitem__(0, np.ones(4)), ValueError, r"value has shape \(4,\)"),
        (lambda x: nk.empty(-1), ValueError, "no negative length"),
        (lambda x: nk.empty(1.5), TypeError, "shape is 1.5"),
        (lambda x: nk.empty(1, device=99), ValueError, "device is 99"),
        (lambda x: nk.empty(2**57), nk.DeviceError, "memory"),
    ],
)
def test_bad_arguments(backend, call, error, message):
    x = nk.zeros((2, 3))
    with pytest.raises(error, match=message):
        call(x)
    assert not nk.asnumpy(x.copy()).any()
