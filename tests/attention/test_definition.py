"""What attention means, on values that can be worked out on paper, and what it refuses."""

import numpy as np
import pytest

import numbakern as nk
from tests.attention.oracle import in_pages, inputs

attention = nk.scaled_dot_product_attention
pytestmark = [pytest.mark.targets("numpy", "sm_75"), pytest.mark.usefixtures("backend")]
on_the_host = pytest.mark.targets("numpy", gpu=False)


def column(*values):
    return np.float32(values).reshape(1, 1, -1, 1)


def test_causal_is_aligned_bottom_right():
    v = column(0, 1, 2, 3, 4)
    np.testing.assert_allclose(attention(column(0, 0), v, v, causal=True).ravel(), [1.5, 2])


def test_a_window_counts_keys_beside_the_position():
    v = column(0, 1, 2, 3)
    np.testing.assert_allclose(attention(0 * v, v, v, causal=True, window=(1, 0)).ravel(), [0, 0.5, 1.5, 2.5])
    np.testing.assert_allclose(attention(0 * v, v, v, window=(0, 2)).ravel(), [1, 2, 2.5, 3])


def test_queries_that_see_no_key():
    result, lse = attention(column(0, 0, 0, 0), column(1, 1), column(2, 4), causal=True, q_lengths=[3], return_lse=True)
    np.testing.assert_allclose(result.ravel(), [0, 2, 3, 0])
    np.testing.assert_allclose(lse.ravel(), [-np.inf, 0, np.log(2), -np.inf], atol=1e-7)


@on_the_host
def test_a_score_is_scaled_capped_modified_and_masked_in_that_order():
    settings = {"scale": 0.5, "softcap": 2, "score_mod": lambda score, b, h, i, j: 3 * score + j, "return_lse": True}
    result, lse = attention(column(2), column(1, 3), column(10, 20), mask=np.float32([0.25, -1]), **settings)
    weights = np.exp([6 * np.tanh(0.5) + 0.25, 6 * np.tanh(1.5) + 1 - 1])
    np.testing.assert_allclose(
        [result.item(), lse.item()], [weights @ [10, 20] / weights.sum(), np.log(weights.sum())], 1e-6
    )


def test_q_index_is_the_position_of_the_query():
    def own_key(score, batch, head, q_index, k_index):
        return score if q_index == k_index else -np.inf

    q, v = column(0, 0), column(10, 11, 12, 13, 14, 15)
    assert attention(q, v, v, score_mod=own_key).ravel().tolist() == [14, 15]
    assert attention(q, v, v, score_mod=own_key, q_lengths=[1], kv_lengths=[3]).ravel().tolist() == [12, 0]
    assert attention(q, v, v, score_mod=own_key, kv_lengths=[1]).ravel().tolist() == [0, 10]
    q, v = q.reshape(2, 1, 1), v.reshape(6, 1, 1)
    assert nk.varlen_attention(q, v, v, [0, 1, 2], [0, 2, 6], score_mod=own_key).ravel().tolist() == [11, 15]
    q, pages = q.reshape(1, 1, 2, 1), v.reshape(3, 2, 1, 1)
    assert nk.paged_attention(q, pages, pages, [[2, 0]], [3], score_mod=own_key).ravel().tolist() == [15, 10]


@on_the_host
def test_neighbouring_heads_share_their_keys():
    v = np.float32([5, 7]).reshape(1, 2, 1, 1)
    assert attention(np.ones((1, 4, 1, 1), np.float32), v, v).ravel().tolist() == [5, 5, 7, 7]


@on_the_host
def test_packed_and_paged_equal_dense(rng):
    q, k, v = inputs(rng, 2, 4, 2, 3, 8, head_dim=5, head_dim_v=2, dtype=np.float64)
    want = attention(q, k, v, causal=True, kv_lengths=[8, 5])
    np.testing.assert_allclose(nk.paged_attention(q, *in_pages(rng, k, v, 4), [8, 5]), want)
    packed = [np.concatenate(x.swapaxes(1, 2)) for x in (q, k, v, want)]
    np.testing.assert_allclose(nk.varlen_attention(*packed[:3], [0, 3, 6], [0, 8, 13], causal=True), packed[3])


@pytest.mark.parametrize("shape", [(0, 2, 1, 3, 4), (2, 2, 1, 0, 4), (2, 2, 1, 3, 0), (2, 0, 0, 3, 4)])
def test_empty_inputs(rng, shape):
    q, k, v = inputs(rng, *shape, head_dim=4, head_dim_v=3, dtype=np.float32)
    result, lse = attention(q, k, v, return_lse=True)
    assert result.shape == (*q.shape[:3], 3)
    assert not result.any() and (lse == -np.inf).all()


def test_no_sequences():
    x = np.ones((3, 1, 2), np.float32)
    assert not nk.varlen_attention(x, x, x, [0], [0]).any()


def test_dtypes_promote():
    q, k = column(1).astype(nk.bfloat16), column(1, 1).astype(np.float16)
    result, lse = attention(q, k, k, return_lse=True)
    assert (result.dtype, lse.dtype, result.item()) == (np.float32, np.float32, 1)


def test_out_may_be_an_input():
    v = nk.asarray(column(0, 2, 4))
    attention(0 * column(0, 2, 4), v, v, causal=True, out=v)
    np.testing.assert_allclose(nk.asnumpy(v).ravel(), [0, 1, 2])


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": zeros(4, 3, 8)}, r"q has shape \(4, 3, 8\); expected \(B, Hq, Sq, D\)"),
        ({"q": zeros(2, 4, 3, 8, dtype=int)}, "q has dtype int64"),
        ({"q": zeros(2, 3, 3, 8)}, "k has 2 heads; expected a number that divides the 3"),
        ({"q": zeros(1, 4, 3, 8)}, "k has shape .* expected a batch of 1"),
        ({"k": zeros(2, 2, 5, 7)}, "k has shape .* expected a head size of 8"),
        ({"v": zeros(2, 2, 6, 8)}, r"v has shape .* start with \(2, 2, 5\)"),
        ({"v": zeros(2, 2, 5, 513)}, "v has shape .* from 1 to 512"),
        ({"mask": zeros(3, 5, dtype=int)}, "mask has dtype int64"),
        ({"mask": zeros(3, 4)}, "mask has shape"),
        ({"kv_lengths": [1, 6]}, "kv_lengths holds 6; expected values from 0 to 5"),
        ({"kv_lengths": [1.0, 2.0]}, "kv_lengths has dtype float64"),
        ({"q_lengths": [-1, 2]}, "q_lengths holds -1"),
        ({"q_lengths": [1, 2, 3]}, r"q_lengths has shape \(3,\); expected \(2,\)"),
        ({"window": 3}, "window is 3"),
        ({"window": (-1, 0)}, "window is .* not negative"),
        ({"softcap": 0}, "softcap is 0"),
        ({"scale": np.nan}, "scale is nan"),
        ({"precision": "low"}, "precision is 'low'; expected one of highest, high"),
        ({"causal": "yes"}, "causal is 'yes'"),
        ({"score_mod": lambda score: score}, "score_mod takes 1 arguments"),
    ],
)
def test_bad_arguments(changes, message):
    arguments = {"q": zeros(2, 4, 3, 8), "k": nk.asarray(zeros(2, 2, 5, 8)), "v": zeros(2, 2, 5, 8)} | changes
    with pytest.raises((TypeError, ValueError), match=message):
        attention(**arguments)


@pytest.mark.parametrize(
    ("q_starts", "k_starts", "message"),
    [
        ([0, 7], [0, 6], "cu_seqlens_q holds 7"),
        ([1, 6], [0, 6], "cu_seqlens_q starts at 1; expected it to start at 0"),
        ([0, 2, 6], [0, 4, 3], "cu_seqlens_k falls from 4 to 3; expected it never to fall"),
        ([0, 2, 6], [0, 6], "cu_seqlens_k has shape"),
    ],
)
def test_bad_boundaries(q_starts, k_starts, message):
    with pytest.raises(ValueError, match=message):
        nk.varlen_attention(*[zeros(6, 1, 4)] * 3, q_starts, k_starts)


@pytest.mark.parametrize(
    ("table", "lengths", "message"),
    [
        ([[0, 3]], [5], "page_table holds 3"),
        ([[0, 1]], [9], "kv_lengths holds 9"),
        ([0, 1], [1], "page_table has shape"),
    ],
)
def test_bad_pages(table, lengths, message):
    with pytest.raises(ValueError, match=message):
        nk.paged_attention(zeros(1, 1, 1, 2), zeros(3, 4, 1, 2), zeros(3, 4, 1, 2), table, lengths)
