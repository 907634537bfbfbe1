"""A bad length, `cu_seqlens` or page is the same error on the host, on `numpy`, and from every kernel."""

import numpy as np
import pytest

import numbakern as nk
from numbakern.attention.rope.grad import ROPE_TABLES
from tests.attention.backward.oracle import KERNELS as BACKWARD_KERNELS
from tests.attention.backward.oracle import backward
from tests.attention.oracle import KERNELS, assert_refused, expected, forcing, in_pages, inputs
from tests.support.checks import assert_close

attention = nk.scaled_dot_product_attention
exhaustive = pytest.mark.exhaustive
pytestmark = pytest.mark.targets("numpy", "sm_90")
every_kernel = pytest.mark.parametrize("kernel", [*KERNELS, "stream"])

BAD_LENGTHS = [
    ([4, 4, 3], [0, 21, 20], "kv_lengths holds 21; expected values from 0 to 20, the tokens of k"),
    ([4, 4, 3], [-5, 0, 20], "kv_lengths holds -5;"),
    ([4, 4, 3], [0, 0, 2**32 + 1], "kv_lengths holds 4294967297;"),
    (np.uint8([4, 4, 9]), [0, 0, 20], "q_lengths holds 9; expected values from 0 to 4, the tokens of q"),
]


@pytest.fixture
def forced(backend, kernel):
    with nk.options() if backend == "numpy" else forcing(kernel):
        yield


@every_kernel
def test_bad_lengths(forced, rng):
    q, k, v = inputs(rng, 3, 1, 1, 4, 20)
    for *lengths, message in BAD_LENGTHS:
        assert_refused(message, lambda a, b: attention(q, k, v, q_lengths=a, kv_lengths=b), *lengths)
    assert_close(attention(q, k, v), expected(attention, q, k, v)[0], 0.005)  # the device is still usable


@pytest.mark.parametrize("kernel", BACKWARD_KERNELS)
def test_bad_lengths_in_the_backward_pass(forced, rng):
    call = backward(*inputs(rng, 3, 1, 1, 4, 20))
    for *lengths, message in BAD_LENGTHS[::3]:
        assert_refused(message, lambda a, b: call.func(*call.args[:9], a, b, **call.keywords), *lengths)


@pytest.mark.parametrize("kernel", ["wgmma", "mma", pytest.param("tiled", marks=exhaustive)])
@pytest.mark.parametrize(
    ("q_starts", "k_starts", "message"),
    [
        ([0, 2, 7], [0, 3, 9], "cu_seqlens_q holds 7; expected values from 0 to 6, the tokens of q"),
        ([0, 2, 6], [0, 900, 9], "cu_seqlens_k holds 900;"),
        ([0, -1, 6], [0, 3, 9], "cu_seqlens_q holds -1;"),
        ([1, 2, 6], [0, 3, 9], "cu_seqlens_q starts at 1; expected it to start at 0"),
        ([0, 2, 6], [0, 4, 3], "cu_seqlens_k falls from 4 to 3; expected it never to fall"),
    ],
)
def test_bad_starts(forced, rng, q_starts, k_starts, message):
    q, k, v = (x[0].swapaxes(0, 1) for x in inputs(rng, 1, 1, 1, 6, 9))
    assert_refused(message, lambda *starts: nk.varlen_attention(q, k, v, *starts), q_starts, k_starts)


@pytest.mark.parametrize("kernel", ["wgmma"])
def test_a_bad_start_among_more_than_the_grid_has_threads(forced, rng):
    q, k, v = (x[0].swapaxes(0, 1) for x in inputs(rng, 1, 1, 1, 6, 9))
    starts = np.int32([0] * 600 + [5, 4])
    assert_refused("cu_seqlens_q falls", lambda bad: nk.varlen_attention(q, k, v, bad, 0 * starts), starts)


@pytest.mark.parametrize("kernel", ["wgmma", "decode", "stream", pytest.param("tiled", marks=exhaustive)])
def test_only_the_pages_within_reach_must_exist(forced, rng):
    q, k, v = inputs(rng, 3, 2, 1, 2, 96)
    k_pages, v_pages, table = in_pages(rng, k, v, 16)
    settings = {"window": (20, 0), "q_lengths": [2, 1, 0]}
    table = table.astype(np.int64)
    table[0, :3], table[1, 2:], table[2] = -1, 2**32, -1  # before the window, after the length, and with no queries

    def attend(table, lengths):
        return nk.paged_attention(q, k_pages, v_pages, table, lengths, **settings)

    want = expected(attention, q, k, v, kv_lengths=[70, 32, 50], **settings)[0]
    for place in (np.asarray, nk.asarray):
        assert_close(attend(place(table), place([70, 32, 50])), want, 0.005)
    assert_refused(
        "page_table holds -1; expected values from 0 to 17, the pages of k_pages", attend, table, [69, 32, 0]
    )
    assert_refused("page_table holds 4294967296;", attend, table, [70, 33, 50])
    assert_refused("kv_lengths holds 97; expected values from 0 to 96", attend, table, [70, 97, 50])


def test_a_call_with_no_keys_is_checked_too(backend):
    q, k, pages = (np.ones(shape, np.float32) for shape in ((1, 1, 2, 4), (1, 1, 0, 4), (0, 8, 1, 4)))
    assert_refused("kv_lengths holds 1;", lambda lengths: attention(q, k, k, kv_lengths=lengths), [1])
    assert_refused("page_table holds 0;", lambda *rest: nk.paged_attention(q, pages, pages, *rest), [[0]], [3])
    assert_refused("cu_seqlens_q starts at 1", lambda starts: nk.varlen_attention(*[q[0]] * 3, starts, [0]), [1])
    assert not nk.paged_attention(q, pages, pages, [[0]], [0]).any()


def test_a_graph_reports_the_step_that_overflows_its_cache(backend, rng):
    _, k, v = map(nk.asarray, inputs(rng, 1, 4, 1, 1, 1))
    caches = [nk.zeros((1, 1, 2, 64), dtype=k.dtype) for _ in range(2)]
    graph = nk.capture(lambda positions: nk.append_kv(*caches, k, v, positions), nk.asarray([0]))
    graph(nk.asarray([1]))
    nk.synchronize()
    with pytest.raises(ValueError, match="positions holds 2;"):
        graph(nk.asarray([2]))
        nk.synchronize()


@pytest.mark.parametrize(("heads", "kv_heads", "queries"), [(2, 1, 0), (0, 1, 2), (0, 0, 2)])
def test_attention_with_an_empty_result_is_checked_too(backend, heads, kv_heads, queries):
    shapes = (2, heads, queries, 4), (2, kv_heads, 5, 4), (3, 8, kv_heads, 4)
    q, k, pages = (np.ones(shape, np.float32) for shape in shapes)
    assert_refused("kv_lengths holds 6;", lambda lengths: attention(q, k, k, kv_lengths=lengths), [1, 6])
    assert_refused("q_lengths holds 3;", lambda lengths: attention(q, k, k, q_lengths=lengths), [0, 3])
    call = backward(q, k, k)
    assert_refused("kv_lengths holds 6;", lambda bad: call.func(*call.args[:10], bad, **call.keywords), [1, 6])
    packed = [x[0].swapaxes(0, 1) for x in (q, k, k)]
    assert_refused("cu_seqlens_k falls", lambda bad: nk.varlen_attention(*packed, [0, 0, 0], bad), [0, 4, 3])

    def paged(table, lengths):
        return nk.asnumpy(nk.paged_attention(q, pages, pages, table, lengths))

    table = [[0, 7], [1, -1]]
    assert_refused("kv_lengths holds 17;", paged, table, [8, 17])
    assert paged(nk.asarray(table), nk.asarray([8, 8] if queries else [16, 16])).shape == q.shape
    if queries:
        assert_refused("page_table holds 7;", paged, table, [9, 8])


@pytest.mark.parametrize(("heads", "size", "pairs"), [(0, 4, 2), (1, 0, 0), (1, 4, 0)])
def test_rope_with_nothing_to_rotate_is_checked_too(backend, heads, size, pairs):
    x, table = np.ones((1, heads, 2, size), np.float32), np.ones((3, pairs), np.float32)
    assert_refused("positions holds 3;", lambda bad: nk.rope(x, table, table, positions=bad), [0, 3])
    assert_refused(
        "positions holds 3;", lambda bad: ROPE_TABLES(x, x, bad, shape=(3, pairs), interleaved=False), [0, 3]
    )
    y, pullback = nk.vjp(nk.rope, x, table, table, positions=nk.asarray([0, 2]))
    assert np.array_equal(nk.asnumpy(y), x) and not nk.asnumpy(pullback(x)["cos"]).any()


@pytest.mark.parametrize(("heads", "tokens", "size"), [(0, 2, 4), (1, 2, 0), (1, 0, 4)])
def test_append_kv_with_nothing_to_write_is_checked_too(backend, heads, tokens, size):
    new, pages = np.ones((1, heads, tokens, size), np.float32), np.zeros((2, 4, heads, size), np.float32)

    def append(positions, table, lengths):
        nk.append_kv(pages, pages.copy(), new, new, positions, page_table=table, lengths=lengths)

    assert_refused("lengths holds 3;", append, [0], [[0, 1]], [3])
    if tokens:
        assert_refused("positions holds 7;", append, [7], [[0, 1]], [2])
        assert_refused("page_table holds 2;", append, [3], [[0, 2]], [2])
    append(*map(nk.asarray, ([3], [[0, 1]], [tokens])))
    nk.synchronize()


@pytest.mark.parametrize("place", [np.asarray, nk.asarray])
def test_a_value_that_is_broadcast_to_no_sequence_is_not_checked(backend, place):
    x, table, bad = np.ones((0, 1, 2, 4), np.float32), np.ones((3, 2), np.float32), place([9])
    assert attention(x, x, x, q_lengths=bad, kv_lengths=bad).shape == x.shape
    assert nk.rope(x, table, table, positions=bad).shape == x.shape
    nk.append_kv(x, x.copy(), x, x, bad, lengths=bad)
    nk.synchronize()
