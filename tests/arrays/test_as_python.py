"""An `Array` as text, as Python's values, and in the place of NumPy's scalars."""

import collections
import copy
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

import numbakern as nk
from numbakern.runtime import staging
from tests.support.strategies import assert_same, seeded, twins

on_host = pytest.mark.targets("numpy", gpu=False)
pytestmark = pytest.mark.targets("numpy", "sm_90")
A = np.array([[1.5, -2.25, 3], [4, 0.1, 6]], "f4")


def assert_prints_alike(x, host):
    assert str(x) == f"{x}" == str(host)
    assert repr(x) == repr(host).replace("array", "Array")


@on_host
@seeded(200)
@given(
    data=st.data(),
    shape=array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=12),
    dtype=st.sampled_from(["?", "i1", "i8", "f4", "f8", "c8", nk.bfloat16]),
    settings=st.fixed_dictionaries(
        {},
        optional={
            "threshold": st.integers(1, 30),
            "edgeitems": st.integers(1, 4),
            "precision": st.integers(0, 4),
            "linewidth": st.integers(20, 60),
            "suppress": st.booleans(),
        },
    ),
)
def test_it_prints_as_numpy_does(backend, data, shape, dtype, settings):
    host, x = data.draw(twins(shape, dtype))
    with np.printoptions(**settings):
        assert (str(x), repr(x)) == (str(host), repr(host).replace("array", "Array"))
        assert np.array2string(x, threshold=3, separator=";") == np.array2string(host, threshold=3, separator=";")


def test_only_the_edges_are_fetched(backend, monkeypatch):
    host = np.arange(60_000, dtype="f4").reshape(200, 300)
    x, sizes, download = nk.asarray(host), [], staging.download
    monkeypatch.setattr(staging, "download", lambda array, *rest: sizes.append(array.size) or download(array, *rest))
    assert_prints_alike(x[::-1], host[::-1])
    assert set(sizes) == {36}


def test_printing_inside_capture_shows_no_values(backend):
    texts = []
    nk.capture(lambda x: texts.extend([str(x), repr(x), f"{x[0, 0]:.2f}"]), A)
    assert [text.partition(", dtype")[0] for text in texts] == ["Array(shape=(2, 3)"] * 2 + ["Array(shape=()"]


@pytest.mark.parametrize(
    "use",
    [
        lambda x, n: f"{x[0, 1]:8.3f} {n:03d} {n} {x[0, 0]} {x[1, 1]!s} {x[0, 0] > 0}",
        lambda x, n: "%d %.1f" % (n, x[0, 0]),  # noqa: UP031
        lambda x, n: (round(x[0, 1]), float(round(x[0, 1], 1)), complex(x[0, 0]), int(x[0, 1])),
        lambda x, n: (math.floor(x[0, 1]), math.ceil(x[0, 1]), math.sqrt(x[1, 0]), math.isnan(x[0, 0])),
        lambda x, n: (list(range(n)), "abc"[n], [0] * n, x[:, :n].tolist(), x[:, n].tolist(), A[:, n].tolist()),
        lambda x, n: (x.reshape(n, -1).shape, x.reshape(-1)[:n].reshape(n).shape, np.zeros(n).shape),
        lambda x, n: (3 in x, 7 in x, n in x, n in [1, 2], "text" in x),
        lambda x, n: ({2: "two"}[n], len({n, n + 0, 2}), collections.Counter(x.astype(int)[0] % 2)[1]),
        lambda x, n: (x.item(4), x.item(1, -1), x.item((0, 1)), x.T.tobytes(), n.tolist()),
        lambda x, n: (x.T.flat[1:4].tolist(), float(x.flat[-1]), len(x.flat), [float(y) for y in x.T.flat]),
        lambda x, n: [float(y) for y in (max(x[0]), sum(x[1]), *sorted(x[0]), *divmod(n, 3))],
    ],
)
def test_uses(backend, use):
    assert use(nk.asarray(A), nk.asarray([2])[0]) == use(A, np.int64(2))


@on_host
def test_what_is_no_scalar_is_refused(backend):
    x = nk.asarray(A)
    for use in (lambda: range(x[0, 0]), lambda: range(nk.asarray([2])), lambda: f"{x:.2f}", lambda: {nk.zeros(())}):
        with pytest.raises(TypeError):
            use()
    key = x[0, 0]
    assert {key: 1}[1.5]
    with pytest.raises(ValueError, match="read-only"):
        key[...] = 0


def test_a_result_with_no_axes_is_a_value(backend):
    def script(x):
        total, history = x[0, 0], []
        for row in x:
            total += row.max()
            history.append(total)
        count = (x > 0).sum()
        count /= 2
        grown = x[1, 1]
        grown += x[0]
        return [float(each) for each in history], float(count), grown.tolist(), x.tolist()

    assert script(nk.asarray(A)) == script(A)


def test_an_array_with_no_axes_is_written_in_place(backend):
    x = nk.asarray(A)
    made = [nk.zeros(()), nk.asarray(0.0), nk.asarray(np.array(0), "f4"), nk.zeros(()).copy(), (x - x)[0, 0, ...]]
    for array in made:
        alias = array
        alias += 1
        assert array == 1
    result = x.max()
    result[...] += 1
    assert result == 7


def test_capture_keeps_the_two_apart(backend):
    def bump(step):
        step += 1
        return step

    for step, after in ((nk.asarray(5), 6), (nk.asarray([5])[0], 5)):
        assert nk.capture(bump, step)(step) == 6
        assert step == after


def test_flat_writes_reach_the_array(backend):
    x, host = nk.asarray(A), A.copy()
    for array in (x, host):
        array.flat[::4] += 10
        array.T.flat[1:3] = [7, 8]
        array[:, 2].flat = 0
    assert_same(x, host)


def test_copies_are_independent(backend):
    x = nk.asarray(A)
    for other in (copy.copy(x), copy.deepcopy({"x": x})["x"]):
        other += 1
        assert_same(other, A + 1)
    assert_same(round(x, 1), A.round(1))


@on_host
@pytest.mark.parametrize(
    "call",
    [
        lambda x, n, s: nk.topk(x, n, axis=n - 1)[0],
        lambda x, n, s: nk.argmax(x, n - 1),
        lambda x, n, s: nk.full((n, n), s),
        lambda x, n, s: nk.zeros(n),
        lambda x, n, s: nk.rms_norm(x, eps=s),
        lambda x, n, s: nk.addmm(x, x[:, :2], x, alpha=s, beta=n),
        lambda x, n, s: nk.scaled_dot_product_attention(*[x[None, None]] * 3, scale=s),
        lambda x, n, s: nk.linear_attention(*[x[None, None]] * 3, scale=s),
        lambda x, n, s: nk.parallel_for(n, lambda i, row, s: row[i].fill(s * 2), x, s) or x,
        lambda x, n, s: nk.parallel_for(n, lambda i, y, s: y[i].fill(np.dot(np.ones(2) * s, s).sum()), x, s) or x,
    ],
)
def test_ops_take_them_as_numbers(backend, call):
    got = call(nk.asarray(A), nk.asarray([2])[0], nk.asarray([0.5], "f4")[0])
    assert_same(got, nk.asnumpy(call(nk.asarray(A), 2, np.float32(0.5))))


@on_host
@pytest.mark.filterwarnings("ignore:you are shuffling")
def test_numpys_shuffle_loses_no_row(backend):
    host = np.arange(20).reshape(10, 2)
    x, column = nk.asarray(host), nk.asarray(host[:, 0])
    for shuffler in (np.random.default_rng, np.random.RandomState):
        x[...] = host
        shuffler(0).shuffle(x)
        assert_same(x, shuffler(0).permutation(host))
    x[...] = host
    np.random.default_rng(0).shuffle(column)
    assert_same(column, np.random.default_rng(0).permutation(host[:, 0]))
    x[0] = x[1]
    assert x[0].tolist() == [2, 3]


def test_as_strided_is_refused_since_a_write_would_be_lost(backend):
    with pytest.raises(TypeError, match="sliding_window_view"):
        np.lib.stride_tricks.as_strided(nk.arange(8), (4,), (16,))


@on_host
def test_a_new_dtype_reaches_the_next_op(backend):
    x = nk.ones(4, "f4")
    x + 1
    x.dtype = np.dtype("i4")
    assert_same(x + 1, np.ones(4, "f4").view("i4") + 1)
    with pytest.raises(AttributeError, match="strides"):
        x.strides = (0,)
