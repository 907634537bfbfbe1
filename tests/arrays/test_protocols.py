"""NumPy's functions on an `Array`, and the glue inside a graph."""

import numpy as np
import pytest

import numbakern as nk
from tests.support.checks import random
from tests.support.strategies import assert_same

on_host = pytest.mark.targets("numpy", gpu=False)
A = np.arange(12.0).reshape(3, 4)


@on_host
@pytest.mark.parametrize(
    "call",
    [
        lambda x: np.matmul(x, A.T),
        lambda x: A.T @ x,
        lambda x: A - x,
        lambda x: np.float32(2) * x,
        lambda x: x**2,
        lambda x: 2**x,
        lambda x: np.take(a=x, indices=[1], axis=1, mode="raise"),
        lambda x: np.take(x, indices=[1]),
        lambda x: np.concatenate([A, x], axis=1),
        lambda x: np.reshape(x, (2, 6)),
        lambda x: np.ravel(x),
        lambda x: np.transpose(x, (1, 0)),
        lambda x: np.swapaxes(x, 0, 1),
        lambda x: np.expand_dims(x, (0, -1)),
        lambda x: np.squeeze(x[None, :, :1]),
        lambda x: x[None, :, :1].squeeze(-1),
        lambda x: np.any(x > 6, 1),
        lambda x: np.all(x, axis=0, keepdims=True),
        lambda x: x[:0].all(0),
        lambda x: np.copy(x),
        lambda x: np.astype(x, "f4"),
        lambda x: np.zeros_like(x, "i4"),
        lambda x: np.ones_like(x, shape=2),
        lambda x: np.full_like(x, 7),
    ],
)
def test_results_stay_arrays(backend, call):
    got = call(nk.asarray(A))
    assert isinstance(got, nk.Array)
    assert_same(got, call(A))


@on_host
def test_ravel_copies_where_numpy_does(backend):
    x = nk.asarray(A)
    np.ravel(x[:, 0])[...] = -1
    assert_same(x, A)


@on_host
def test_questions(backend):
    x = nk.asarray(A)
    assert (np.shape(x), np.ndim(x), np.size(x), np.size(x, 1), np.result_type(x, 1)) == ((3, 4), 2, 12, 4, "f8")
    assert np.empty_like(x).shape == (3, 4)


@pytest.mark.targets("numpy", "sm_90")
def test_a_pipeline_in_a_graph(backend, rng):
    weights = random(rng, (9, 8), "f4")

    def step(x, tokens, table, total):
        rows = table[tokens] * 0.5 - np.take(x, 1, axis=0)
        total -= rows
        return np.concatenate([np.where(rows > 0, rows, np.float32(0)), x])

    table, total, expected_total = nk.asarray(weights), nk.zeros((3, 8), "f4"), np.zeros((3, 8), "f4")
    replay = nk.capture(lambda x, tokens: step(x, tokens, table, total), weights[:2], np.arange(3))
    for _ in range(2):
        x, tokens = random(rng, (2, 8), "f4"), rng.integers(0, 9, 3)
        total * 7.0  # another value through the same plan must not reach the graph
        assert_same(replay(x, tokens), step(x, tokens, weights, expected_total))
    assert_same(total, expected_total)
