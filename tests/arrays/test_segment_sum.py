import numpy as np
import pytest

import numbakern as nk
from numbakern.base.hardware import H100, T4
from tests.support.checks import assert_close, guarded, random, wide
from tests.support.compiling import compiled, float64_arithmetic
from tests.support.memory import with_peak
from tests.support.strategies import assert_same

everywhere = pytest.mark.targets("numpy", "sm_90")
SKEWS = {
    "uniform": lambda rng, n, count: rng.integers(count, size=n),
    "one": lambda rng, n, count: np.full(n, count - 1),
    "zipf": lambda rng, n, count: rng.zipf(1.5, n) % count,
    "chunks": lambda rng, n, count: np.arange(n) // 32 % count,
}


def added(x, ids, count):
    total = np.zeros((count, *x.shape[ids.ndim :]), x.dtype)
    np.add.at(total, ids, x)
    return total


@everywhere
@pytest.mark.parametrize("skew", SKEWS)
@pytest.mark.parametrize(("rows", "width", "count"), [(1100, 8, 300), (70, 3, 5)])
def test_any_skew(backend, rng, skew, rows, width, count):
    x, ids = rng.integers(-99, 99, (rows, width)).astype("f4"), SKEWS[skew](rng, rows, count)  # the sums are exact
    with guarded((count, width), "f4") as y:
        assert_same(nk.segment_sum(x, ids, count, out=y), added(x, ids, count))


@pytest.mark.targets("numpy", gpu=False)
def test_a_large_result_by_definition(backend, rng):
    x, ids = rng.integers(99, size=(50, 9)).astype("f4"), rng.integers(20, size=50) * 1000
    assert_same(nk.segment_sum(x, ids, 20_000), added(x, ids, 20_000))


@pytest.mark.targets("numpy", gpu=False)
@pytest.mark.parametrize(("shape", "count"), [((140_000,), 100_001), ((50_000, 3), 70_000), ((2**18,), 1)])
def test_with_no_gpu_float32_adds_in_float64_within_twice_its_memory(backend, rng, shape, count):
    x, ids = rng.random(shape, "f4"), rng.integers(count, size=shape[0], dtype="i4")
    y, peak = with_peak(lambda: nk.segment_sum(x, ids, count))
    assert_same(y, added(wide(x), ids, count).astype("f4"))
    assert peak < 2 * y.nbytes + 300_000


@everywhere
def test_halves_add_in_float32(backend, rng):
    x, ids = 1 + random(rng, (2, 1500, 4), np.float16), rng.integers(2, size=(2, 1500))
    assert_close(nk.segment_sum(x, ids, 2), added(wide(x), ids, 2), rms=5e-4)


@everywhere
@pytest.mark.parametrize(
    ("dtype", "result"),
    [("?", "i8"), *(pytest.param(*pair, marks=pytest.mark.exhaustive) for pair in (("u1", "u8"), ("c16", "c16")))],
)
def test_dtypes_are_those_of_sum(backend, dtype, result):
    assert_same(nk.segment_sum(np.ones(300, dtype), np.ones(300, int), 2), np.array([0, 300], result))


@everywhere
def test_empty_arrays(backend):
    assert_same(nk.segment_sum(np.zeros((0, 2), "f4"), [], 3), np.zeros((3, 2), "f4"))
    assert nk.segment_sum(np.zeros((2, 0)), [0, 1], 3).shape == (3, 0)


@everywhere
@pytest.mark.parametrize(("bad", "count"), [(-1, 3), (3, 3), (0, 0)])
@pytest.mark.parametrize("move", [np.asarray, nk.asarray])
def test_an_id_out_of_range(backend, bad, count, move):
    with pytest.raises(IndexError, match=f"segment_ids holds {bad};.* which is {count}"):
        nk.asnumpy(nk.segment_sum(np.ones(2, "f4"), move([0, bad]), count))


def test_bad_arguments():
    with nk.options(backend="numpy"):
        with pytest.raises(TypeError, match="segment_ids has dtype float64"):
            nk.segment_sum([1.0], [0.0], 1)
        with pytest.raises(ValueError, match=r"segment_ids has shape \(2,\)"):
            nk.segment_sum([1.0], [0, 0], 1)
        with pytest.raises(ValueError, match="count is -1"):
            nk.segment_sum([1.0], [0], -1)


@everywhere
def test_the_gradient(backend, rng):
    x, ids, dy = random(rng, (9, 8), "f4"), rng.integers(4, size=9), random(rng, (4, 8), "f4")
    assert_same(nk.vjp(nk.segment_sum, x, ids, 4)[1](dy)["x"], dy[ids])


@pytest.mark.gpu
@pytest.mark.parametrize("skew", SKEWS)
def test_every_run_gives_the_same_bits(rng, skew):
    x, ids = random(rng, (300_000, 20), "f4"), SKEWS[skew](rng, 300_000, 1000)
    first, *others = (nk.segment_sum(x, ids, 1000) for _ in range(5))
    rows = np.bincount(ids, minlength=1000)[:, None]
    filled, scale = rows[:, 0] > 0, np.sqrt(np.maximum(rows, 1))  # each sum is judged by its own size
    assert_close((wide(first) / scale)[filled], (added(wide(x), ids, 1000) / scale)[filled], rms=1e-6)
    assert all(other.tobytes() == first.tobytes() for other in others)


@pytest.mark.parametrize("card", [H100, pytest.param(T4, marks=pytest.mark.exhaustive)])
def test_nothing_spills(card):
    binaries = compiled(card, nk.segment_sum, np.empty((1000, 128), "f4"), np.zeros(1000, int), 10)
    assert not any(map(float64_arithmetic, binaries))
