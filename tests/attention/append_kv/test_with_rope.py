"""`append_kv` with `cos` and `sin`, against `rope` and a plain `append_kv` on the host."""

import numpy as np
import pytest

import numbakern as nk
from numbakern.base.dtypes import FP8_E4M3
from numbakern.base.hardware import H100, T4
from numbakern.call.explain import program_of
from tests.attention.oracle import assert_refused
from tests.support.checks import guarded, random, wide

pytestmark = pytest.mark.targets("numpy", "sm_75")
exhaustive = pytest.mark.exhaustive


def eighths(rng, shape, dtype):
    """Sums of their products are exact in float32, so every order of evaluation gives the same bits."""
    return (rng.integers(-40, 40, shape) / 8).astype(dtype)


@pytest.mark.parametrize(
    ("dtype", "cache", "table", "head_dim", "pairs", "interleaved", "paged", "packed"),
    [
        (nk.bfloat16, nk.bfloat16, np.float32, 48, 16, False, False, False),
        (np.float16, FP8_E4M3, np.float16, 32, 8, True, True, True),
        (np.float32, np.float16, np.float64, 7, 3, True, True, False),
        pytest.param(np.float16, np.float64, np.float32, 16, 8, False, False, True, marks=exhaustive),
        pytest.param(np.float64, np.float64, nk.bfloat16, 8, 4, True, False, False, marks=exhaustive),
        pytest.param(nk.bfloat16, FP8_E4M3, np.float32, 16, 5, False, True, True, marks=exhaustive),
        pytest.param(np.float16, np.float16, np.float32, 8, 0, False, False, False, marks=exhaustive),
    ],
)
@pytest.mark.parametrize("own_positions", [False, True])
def test_it_is_rope_and_then_append(
    backend, rng, dtype, cache, table, head_dim, pairs, interleaved, paged, packed, own_positions
):
    """q, k and v are slices of one product. A sequence is empty, one is skipped, and the padding holds NaN."""
    lengths, positions = np.array([3, 0, 2, 4]), np.array([1, 9, -1, 2])
    qkv, (cos, sin) = eighths(rng, (4, 4, 9, head_dim), dtype), eighths(rng, (2, 8, pairs), table)
    real = np.arange(4) < lengths[:, None]
    written = real & (positions >= 0)[:, None]
    rows = rng.integers(8, size=(4, 4)) if own_positions else positions[:, None] + np.arange(4)
    qkv[~real], rows[~written] = np.nan, 99
    want = np.zeros((2, *((8, 3, 2) if paged else (4, 2, 6)), head_dim), cache)
    common = {"page_table": rng.permutation(8).reshape(4, 2) if paged else None}
    common |= {"k_scale": np.float32([0.3, 2]), "v_scale": 0.7} if cache == FP8_E4M3 else {}
    got, x = nk.asarray(want.copy()), qkv.swapaxes(1, 2)
    with nk.options(backend="numpy"):
        qk = nk.rope(x[:, :7], cos, sin, positions=np.where(written, rows, 0), interleaved=interleaved)
        nk.append_kv(*want, qk[:, 5:], x[:, 7:], positions, lengths=lengths, **common)
    want_q = np.where(written[:, None, :, None], wide(qk[:, :5]), 0)

    if packed:
        order = np.argsort(~real.ravel(), kind="stable")[:11]
        x, rows = nk.asarray(qkv.reshape(16, 9, -1)[order]), rows.ravel()[order]
        want_q, common["cu_seqlens"] = want_q.swapaxes(1, 2).reshape(16, 5, -1)[order], np.cumsum([0, *lengths])
    else:
        x, common["lengths"] = nk.asarray(qkv).swapaxes(1, 2), lengths
    common |= {"cos": cos, "sin": sin, "interleaved": interleaved, "rope_positions": rows if own_positions else None}
    with guarded(want_q.shape, dtype) as q:
        assert nk.append_kv(*got, x[:, 5:7], x[:, 7:], positions, q=x[:, :5], out=q, **common) is q
    np.testing.assert_array_equal(wide(q), want_q)
    np.testing.assert_array_equal(wide(got), wide(want))


@pytest.mark.parametrize("card", [H100, T4])
def test_it_is_one_launch(card):
    x, pages = np.empty((1, 48, 128), nk.bfloat16), np.empty((2, 64, 16, 8, 128), FP8_E4M3)
    cos, table, starts = np.empty((1024, 64), np.float32), np.zeros((1, 64), int), np.arange(2)
    keywords = {"q": x[:, :32], "cos": cos, "sin": cos, "page_table": table, "cu_seqlens": starts}
    program = program_of(nk.append_kv, (*pages, x[:, 32:40], x[:, 40:], starts[:1]), keywords, card)
    assert len(program.launches) == 1 and not program.scratch_bytes


def test_one_graph_decodes_every_token(backend, rng):
    qkv, (cos, sin) = random(rng, (5, 1, 4, 1, 16), nk.bfloat16), map(nk.asarray, eighths(rng, (2, 5, 8), np.float32))
    cache = nk.zeros((2, 1, 1, 5, 16), dtype=nk.bfloat16)

    def step(x, position):
        return nk.append_kv(*cache, x[:, 2:3], x[:, 3:], position, q=x[:, :2], cos=cos, sin=sin)

    graph = nk.capture(step, nk.asarray(qkv[0]), nk.asarray([-1]))
    q = np.concatenate([nk.asnumpy(graph(nk.asarray(x), nk.asarray([t]))) for t, x in enumerate(qkv)], axis=2)
    whole, tables = np.concatenate(qkv, axis=2), (nk.asnumpy(cos), nk.asnumpy(sin))
    got = np.concatenate([q, *nk.asnumpy(cache)], axis=1)
    with nk.options(backend="numpy"):
        np.testing.assert_array_equal(got, np.concatenate([nk.rope(whole[:, :3], *tables), whole[:, 3:]], axis=1))


@pytest.mark.targets("numpy")
def test_keys_alone_and_a_result_in_place(backend):
    cos, sin = np.array([[1.0], [0.0]]), np.array([[0.0], [1.0]])
    pages, x = np.zeros((1, 2, 3)), np.array([[[[1.0, 2, 3]]]])
    assert nk.append_kv(pages, None, x[0], None, [1], page_table=[[0]], cos=cos, sin=sin) is None
    nk.append_kv(pages, None, x[0], None, [0], page_table=[[0]], q=x, cos=cos, sin=sin, rope_positions=1, out=x)
    assert pages.tolist() == [[[-2, 1, 3]] * 2] and x.ravel().tolist() == [-2, 1, 3]


@pytest.mark.parametrize(
    ("position", "rows", "message"),
    [
        (2, None, "positions holds 2; expected values from 0 to 1, so that the new tokens have rows of cos"),
        (2, [[9, 9], [3, 3]], "rope_positions holds 3; expected values from 0 to 2, the rows of cos"),
        (2, [[9, 9], [-1, -1]], "rope_positions holds -1;"),
        (3, [[0, 0], [0, 0]], "positions holds 3; expected values from 0 to 2, so that the new tokens fit the cache"),
    ],
)
def test_a_token_with_no_angles_is_not_written(backend, position, rows, message):
    new, cache = np.ones((2, 1, 2, 16), nk.bfloat16), nk.zeros((2, 2, 1, 4, 16), dtype=nk.bfloat16)
    table = np.ones((3, 8), np.float32)

    def append(positions, rows=None):
        nk.append_kv(*cache, new, new, positions, q=new, cos=table, sin=table, rope_positions=rows)

    assert_refused(message, append, [-1, position], *[rows] * (rows is not None))
    assert not nk.asnumpy(cache).any()


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"sin": None}, TypeError, "sin is None; expected an array, as cos is given"),
        ({"cos": None, "sin": None}, TypeError, "cos is None; expected an array, as q is given"),
        ({"cos": np.ones((3, 3))}, ValueError, "with R at most 2, half of k's D"),
        ({"q": np.ones((1, 2, 2, 4))}, ValueError, r"q has shape \(1, 2, 2, 4\); expected \(1, Hq, 1, 4\)"),
        ({"q": np.ones((1, 2, 1, 4), np.int32)}, TypeError, "q has dtype int32"),
        ({"rope_positions": [0, 1]}, ValueError, r"rope_positions has shape \(2,\); expected \(1, 1\)"),
        ({"q": None, "out": np.ones(1)}, TypeError, "append_kv has no result without q"),
    ],
)
def test_arguments_that_do_not_go_together(changes, error, message):
    new, table = np.ones((1, 2, 1, 4)), np.ones((3, 2))
    with pytest.raises(error, match=message):
        nk.append_kv(*np.zeros((2, *new.shape)), new, new, 0, **{"q": new, "cos": table, "sin": table} | changes)
