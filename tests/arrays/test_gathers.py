"""`take`, `take_along_axis`, indexing with arrays and `concatenate`, against NumPy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

import numbakern as nk
from numbakern.base import dtypes, options
from numbakern.base.hardware import H100
from tests.support.checks import guarded, random
from tests.support.compiling import compiled
from tests.support.strategies import assert_same, seeded, twins

everywhere = pytest.mark.targets("numpy", "sm_90")
SHAPES = array_shapes(max_dims=3, max_side=8)


def indices_for(data, length, shape, dtype="i8"):
    rng = np.random.default_rng(data.draw(st.integers(0, 3)))
    return rng.integers(-length, length, shape).astype(dtype)


@everywhere
@seeded(15)
@given(data=st.data(), shape=SHAPES, chosen=array_shapes(min_dims=0, max_dims=2, min_side=0, max_side=4))
def test_take(backend, data, shape, chosen):
    a, x = data.draw(twins(shape, "f4"))
    axis = data.draw(st.none() | st.integers(-len(shape), len(shape) - 1))
    indices = indices_for(data, a.size if axis is None else shape[axis], chosen)
    want = np.take(a, indices, axis)
    with guarded(want.shape, "f4") as out:
        np.take(x, data.draw(st.sampled_from([indices, nk.asarray(indices)])), axis, out)
        assert_same(out, want)


@everywhere
@seeded(12)
@given(data=st.data(), shape=SHAPES, count=st.integers(0, 5))
def test_take_along_axis(backend, data, shape, count):
    a, x = data.draw(twins(shape, "f4"))
    axis = data.draw(st.integers(0, len(shape) - 1))
    chosen = [count if each == axis else data.draw(st.sampled_from([n, 1])) for each, n in enumerate(shape)]
    indices = indices_for(data, shape[axis], chosen)
    assert_same(np.take_along_axis(x, nk.asarray(indices), axis), np.take_along_axis(a, indices, axis))


@everywhere
@pytest.mark.parametrize(
    ("dtype", "index", "width"), [(nk.bfloat16, "i4", 24), ("?", "u1", 5), (dtypes.FP8_E4M3, "i4", 32)]
)
def test_rows_of_a_table(backend, rng, dtype, index, width):
    table, tokens = random(rng, (50, width), "f4").astype(dtype), rng.integers(0, 50, (3, 7)).astype(index)
    got = nk.asnumpy(nk.asarray(table)[nk.asarray(tokens)])
    assert (got.dtype, got.shape, got.tobytes()) == (table.dtype, (3, 7, width), table[tokens].tobytes())


@st.composite
def keys(draw):
    """An index into an array of shape (4, 4, 4, 4) that has at least one array."""
    arrays = st.sampled_from([[1, -1, 0], np.array([[2], [-3]]), np.array([True, False, True, True])])
    basic = st.sampled_from([slice(None), slice(None, 0, -2), -2, np.array(1)])
    items = [draw(arrays), *draw(st.lists(arrays | basic, max_size=2))]
    items += draw(st.sampled_from([[], [None], [...], [None, ...]]))
    return tuple(draw(st.permutations(items)))


def check_key(key):
    a = np.arange(256, dtype="f4").reshape(4, 4, 4, 4)
    assert_same(nk.asarray(a)[key], a[key])


@pytest.mark.targets("numpy", gpu=False)
@seeded(400)
@given(key=keys())
def test_the_places_of_indexed_axes(backend, key):
    check_key(key)


@seeded(10)
@given(key=keys())
def test_indexing(backend, key):
    check_key(key)


@everywhere
def test_masks(backend):
    a = np.arange(12, dtype="f4").reshape(3, 4)
    x = nk.asarray(a)
    assert_same(x[a > 6], a[a > 6])
    assert_same(x[[]], a[[]])
    with pytest.raises(IndexError, match=r"mask has shape \(2,\); expected \(3,\)"):
        x[[True, False]]


@everywhere
def test_out_of_range_on_the_host_is_an_error(backend):
    x = nk.zeros((3, 4), "f4")
    for call in (
        lambda: nk.take(x, [0, 3], 0),
        lambda: nk.take(x, -13),
        lambda: nk.take(x[:0], [0], 0),
        lambda: nk.take_along_axis(x, [[-5]], 1),
        lambda: x[[0], [4]],
    ):
        with pytest.raises(IndexError, match="out of bounds") as caught:
            call()
        assert isinstance(caught.value, ValueError)
    with pytest.raises(TypeError, match="indices has dtype float64"):
        nk.take(x, [0.0])
    with pytest.raises(ValueError, match="expected 2 axes"):
        nk.take_along_axis(x, [0])
    with pytest.raises(ValueError, match="broadcasts"):
        nk.take_along_axis(x, [[0], [0]])


@everywhere
@pytest.mark.parametrize("wild", [3, -4, 2**62, 2**63 - 1, -(2**63)])
def test_out_of_range_on_the_device_is_an_error(backend, wild):
    a = np.arange(1, 13, dtype="f4").reshape(3, 4)
    x, bad, good = nk.asarray(a), nk.asarray([0, wild, -1]), nk.asarray([0, 1, -3])
    for call in (
        lambda: x[bad],
        lambda: x[bad, good],
        lambda: x.T[good, bad],
        lambda: x[:, :0][bad],
        lambda: nk.take(x[:, 0], bad),
        lambda: nk.take_along_axis(x[:, 0], bad),
    ):
        with pytest.raises(IndexError, match=f"holds {wild}, which is out of bounds for an axis with size 3") as caught:
            nk.asnumpy(call())
        assert isinstance(caught.value, ValueError)
        assert_same(x[good], a[[0, 1, -3]])


@everywhere
def test_unsigned_indices_and_empty_axes(backend):
    x = nk.asarray(np.arange(3, dtype="f4"))
    with pytest.raises(IndexError, match=r"holds \d{19}"):
        nk.asnumpy(x[nk.asarray(np.array([2**64 - 1, 1], "u8"))])
    with pytest.raises(IndexError, match="size 0"):
        nk.asnumpy(x[:0][nk.asarray([0, 0])])
    assert nk.asnumpy(x[None][nk.asarray([5]), nk.zeros(0, "i8")]).shape == (0,)


@everywhere
@pytest.mark.parametrize("move", [np.asarray, nk.asarray])
def test_a_fill_value_stands_for_what_is_out_of_range(backend, move):
    a, indices = np.arange(1, 13, dtype="f4").reshape(3, 4), move([3, -4, -(2**63), -1])
    x = nk.asarray(a)
    for fill in (0, -2.5, np.nan):
        assert_same(nk.take(x, indices, 0, fill_value=fill), np.array([[fill] * 4] * 3 + [a[-1]], "f4"))
    assert_same(nk.take(x, indices, fill_value=7), np.array([4, 9, 7, 12], "f4"))
    assert_same(nk.take_along_axis(x, indices[None], 0, fill_value=7), np.array([[7, 7, 7, 12]], "f4"))
    assert_same(nk.take(x[:0], indices, 0, fill_value=7), np.full((4, 4), 7, "f4"))
    assert_same(nk.take(x, move(3), 0, fill_value=7), np.full(4, 7, "f4"))


@pytest.mark.targets("numpy", gpu=False)
@pytest.mark.parametrize(
    ("dtype", "fill", "error"),
    [
        ("u1", -1, ValueError),
        ("u1", np.int64(256), ValueError),
        ("i4", 0.5, ValueError),
        ("i4", np.nan, ValueError),
        ("?", 2, ValueError),
        ("f4", 1j, TypeError),
        ("f4", [0], TypeError),
    ],
)
def test_a_fill_value_must_fit(backend, dtype, fill, error):
    with pytest.raises(error, match="fill_value is"):
        nk.take(np.ones(2, dtype), [2], fill_value=fill)


@everywhere
@seeded(12)
@given(data=st.data(), shape=SHAPES, lengths=st.lists(st.integers(0, 9), min_size=1, max_size=3))
def test_concatenate(backend, data, shape, lengths):
    axis = data.draw(st.none() | st.integers(0, len(shape) - 1))
    shapes = [[n if each == axis else extent for each, extent in enumerate(shape)] for n in lengths]
    host, device = zip(
        *(data.draw(twins(each, data.draw(st.sampled_from(["f4", "i2"])))) for each in shapes), strict=True
    )
    assert_same(np.concatenate(device, axis), np.concatenate(host, axis))


@everywhere
@pytest.mark.parametrize("axis", [0, -1, None])
def test_concatenate_many_small_arrays_and_a_large_one(backend, axis):
    lengths = [3, 0, 1, 8, 250, 2, 5, 4, 7, 1, 6, 14000]
    host = [np.arange(5 * n, dtype="f4").reshape(n, 5) + n for n in lengths]
    device = [nk.asarray(x) for x in host]
    if axis == -1:
        host, device = ([x.T for x in arrays] for arrays in (host, device))
    assert_same(nk.concatenate(device, axis), np.concatenate(host, axis))


@pytest.mark.parametrize(
    ("lengths", "launches"), [([32, 32], 1), ([1, 2, 3, 5, 8], 1), ([4] * 17, 3), ([4, 2**20, 4], 2), ([0, 3], 1)]
)
def test_small_arrays_are_joined_by_few_launches(lengths, launches):
    arrays = [np.empty(n, "f4") for n in lengths]
    with options.override(hardware=H100):
        assert len(nk.explain(nk.concatenate, arrays).launches) == launches


@pytest.mark.targets("numpy", gpu=False)
def test_concatenate_checks(backend):
    a = np.ones((2, 3), "f2")
    assert nk.concatenate([a, a.astype(nk.bfloat16)], -1).dtype == "f4"
    with pytest.raises(ValueError, match=r"arrays\[1\] has shape \(3, 2\)"):
        nk.concatenate([a, a.T])
    with pytest.raises(TypeError, match="same_kind"):
        nk.concatenate([a], dtype="i4")
    with pytest.raises(ValueError, match="empty"):
        nk.concatenate([])


@pytest.mark.parametrize(("gather", "shape"), [(nk.take, (64,)), (nk.take_along_axis, (64, 4096))])
def test_the_range_check_delays_no_load_and_leaves_full_occupancy(gather, shape):
    (binary,) = compiled(H100, gather, np.empty((64, 4096), nk.bfloat16), np.zeros(shape, np.int32), axis=0)
    assert binary.ptx.rindex("ld.global") < binary.ptx.index("st.global")
    assert binary.resources.registers <= 32
