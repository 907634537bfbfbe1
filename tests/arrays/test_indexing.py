"""Reading and writing through masks and arrays of integers."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import numbakern as nk
from numbakern.arrays.compaction.params import TILE
from numbakern.base import dtypes
from numbakern.call.plan import plans
from tests.support.checks import random
from tests.support.strategies import assert_same, seeded, twins

everywhere = pytest.mark.targets("numpy", "sm_90")


@st.composite
def keys(draw, shape):
    """An index with at least one array. Its arrays broadcast together, and its integers repeat."""
    rng, count = np.random.default_rng(draw(st.integers(0, 99))), draw(st.sampled_from([0, 1, 2, 2, 7]))
    items, axis = [], 0
    while axis < len(shape):
        kind = draw(st.sampled_from(["slice", "slice", "integer", "row", "column", "mask", "mask", "new", "true"]))
        width = {"new": 0, "true": 0, "mask": draw(st.integers(1, len(shape) - axis))}.get(kind, 1)
        covered = shape[axis : axis + width]
        if kind == "mask":
            size = int(np.prod(covered))
            items.append(rng.permutation(np.arange(size) < (count if count <= size else 1)).reshape(covered))
        elif kind in ("integer", "row", "column"):
            chosen = rng.integers(-shape[axis], shape[axis], {"integer": (), "row": count, "column": (3, 1)}[kind])
            items.append(int(chosen) if kind == "integer" else chosen)
        else:
            some = draw(st.sampled_from([slice(None), slice(1, None), slice(None, None, -2)]))
            items.append({"new": None, "true": np.array(True), "slice": some}[kind])
        axis += width
    if not any(isinstance(item, np.ndarray) for item in items):
        items.append(np.array(draw(st.booleans())))
    return (..., *items[1:]) if isinstance(items[0], slice) and items[0] == slice(None) else tuple(items)


def check_any_index(data):
    shape = tuple(data.draw(st.lists(st.integers(1, 4), max_size=4)))
    (host, x), key = data.draw(twins(shape, np.float32)), data.draw(keys(shape))
    ours = tuple(
        nk.asarray(item) if isinstance(item, np.ndarray) and data.draw(st.booleans()) else item for item in key
    )
    want = host[key]
    assert_same(x[ours], want)

    kept = want.shape[data.draw(st.integers(0, want.ndim)) :] if data.draw(st.booleans()) else want.shape
    kept = tuple(data.draw(st.sampled_from([extent, extent, 1])) for extent in kept)
    value, resident = data.draw(twins(kept, np.float32))
    if data.draw(st.integers(0, 4)) == 0:
        value = resident = 2.5
    host[key], x[ours] = np.array(value, order="C"), resident
    assert_same(x, host)


@pytest.mark.targets("numpy", gpu=False)
@seeded(300)
@given(data=st.data())
def test_any_index_by_definition(backend, data):
    check_any_index(data)


@pytest.mark.exhaustive
@seeded(200)
@given(data=st.data())
def test_any_index(backend, data):
    check_any_index(data)


@everywhere
@pytest.mark.parametrize(
    "dtype", ["f4", *(pytest.param(dtype, marks=pytest.mark.exhaustive) for dtype in ("u1", "f2", "i8", "c16"))]
)
@pytest.mark.parametrize("size", [1, TILE, 9 * TILE + 77])
def test_masks(backend, rng, dtype, size):
    host = random(rng, size, dtype)
    mask = rng.random(size) < np.linspace(1.2, -0.2, size)  # from all to none
    x, chosen = nk.asarray(host), nk.asarray(mask)
    assert_same(x[chosen], host[mask])
    values = random(rng, mask.sum(), dtype)
    host[mask], x[chosen] = values, values
    assert_same(x, host)
    host[mask], x[chosen] = 7, 7
    assert_same(x, host)


def test_similar_counts_share_a_plan(backend):
    x = nk.asarray(np.arange(3000, dtype="f4"))
    masks = [nk.asarray(np.arange(3000) < count) for count in range(2120, 2140)]
    x[masks[0]]
    known = set(plans)
    assert [len(x[mask]) for mask in masks] == list(range(2120, 2140))
    assert set(plans) == known


def test_a_guess_of_the_count_changes_no_result_and_wastes_little(backend, rng, monkeypatch):
    monkeypatch.setattr("numbakern.arrays.compaction.op._LEAST_GUESSED", 1)
    host = rng.permutation(10_000).astype("f4")
    x = nk.asarray(host)
    for count in (5000, 5001, 4800, 5600, 9000, 100, 0, 100, 10_000):
        mask = nk.asarray(host < count)
        chosen = x[mask]
        assert_same(chosen, host[host < count])
        assert 7 * chosen._storage.nbytes <= 8 * chosen.nbytes
        assert_same(np.flatnonzero(mask), np.flatnonzero(host < count))


@everywhere
def test_a_mask_whose_bytes_are_not_0_or_1(backend):
    flags = np.arange(256, dtype=np.uint8)
    assert_same(nk.asarray(flags, "f4")[nk.asarray(flags).view(bool)], np.arange(1, 256, dtype="f4"))


@pytest.mark.targets("numpy", exhaustive=["sm_90"])
def test_everyday_writes(backend):
    def script(x):
        x[x > 20] += 1
        x[x[:, 0] > 10] = x[0]
        x[:, x[0] % 2 == 0] = x[:, :3] * 2
        x[[0, 1]] = x[[1, 0]]
        x[1:, 1:][[0, 0, 1], [2, 2, -1]] = [5, 6, 7]
        x[[3, 2, 1, 0]] = x  # the source overlaps the target
        x[0, x[0] >= 0] = x[0, ::-1]
        x[np.argmax(x[:, 1])][0] = -1  # a scalar index gives a view
        return x

    host = np.arange(24, dtype="f4").reshape(4, 6)
    assert_same(script(nk.asarray(host)), script(host.copy()))


@everywhere
@pytest.mark.parametrize("count", [100, pytest.param(9000, marks=pytest.mark.exhaustive)])
def test_the_last_of_equal_indices_wins(backend, rng, count):
    host, values = np.zeros((300, 4), "f4"), random(rng, (count, 4), "f4")
    x, rows = nk.asarray(host), rng.integers(-30, 30, count)
    host[rows], x[nk.asarray(rows)] = values, values
    assert_same(x, host)


@everywhere
def test_writes_need_no_wait_and_a_masked_read_cannot_be_captured(backend):
    def step(x, rows, values):
        x[x < 0] = 0
        x[x[:, 0] > 1] = values
        x[rows] = values
        return x

    host, rows = np.array([[-1, 2], [3, -4], [5, 6]], "f4"), np.array([0, 0])
    values = np.array([[7, 8], [9, 10]], "f4")
    assert_same(nk.capture(step, host.copy(), rows, values)(host.copy(), rows, values), step(host.copy(), rows, values))
    with pytest.raises(ValueError, match=r"sets the result's shape.*np\.where"):
        nk.capture(lambda x: x[x > 0], host)


@everywhere
def test_bad_writes(backend):
    host = np.arange(12, dtype="f4").reshape(3, 4)
    x = nk.asarray(host)
    for key, value, error, message in [
        (x > 8, [1, 2], ValueError, "value has 2 entries.*expected 1, or 3"),
        (x[:, 0] > 0, host, ValueError, "value has 3 entries.*expected 1, or 2"),
        (x > 8, np.ones((1, 3)), TypeError, "at most one axis"),
        ([0, 1], np.ones(3), ValueError, "value has shape"),
        ([0, 3], 1, IndexError, "holds 3, which is out of bounds"),
        (nk.asarray([3, -4]), 1, IndexError, "out of bounds"),
        (np.s_[:0, nk.asarray([4])], 1, IndexError, "out of bounds"),
        (([0, 1], [0, 1, 2]), 1, IndexError, "broadcast together"),
        ([0.5], 1, IndexError, "expected an integer"),
    ]:
        with pytest.raises(error, match=message):
            x[key] = value
            nk.synchronize()
        assert_same(x, host)


@everywhere
def test_8_bit_floats_are_moved(backend):
    host = np.arange(4).astype(dtypes.FP8_E4M3)
    x = nk.asarray(host)
    x[[0]] = x[np.arange(4) == 3]
    assert nk.asnumpy(x).tobytes() == host[[3, 1, 2, 3]].tobytes()


@pytest.mark.gpu
def test_many_blocks(rng):
    host = random(rng, 70_000_001, "f4")
    x, places = nk.asarray(host), rng.integers(0, 10**6, 3 * 10**6)
    for threshold in (1, 1.001, 0):
        assert_same(x[x > threshold], host[host > threshold])
    host[places], x[nk.asarray(places)] = host[-places.size :], x[-places.size :]
    assert_same(x, host)


@pytest.mark.targets("numpy", exhaustive=["sm_90"])
def test_a_write_to_a_row_that_a_scalar_picks_is_not_lost_in_a_graph(backend):
    x, scores = nk.zeros((3, 2)), nk.asarray([1.0, 5.0, 2.0])

    def by_assignment(scores):
        x[scores.argmax()] += 1

    def through_the_row(scores):
        x[scores.argmax()][0] = 7

    nk.capture(by_assignment, scores)(scores)
    assert x.tolist() == [[0, 0], [1, 1], [0, 0]]
    with pytest.raises(ValueError, match="cannot be written as a view"):
        nk.capture(through_the_row, scores)
