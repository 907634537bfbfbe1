"""Caches of fp8, pages of any size, and packed queries on a paged cache."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import numbakern as nk
from numbakern.base import options
from numbakern.base.dtypes import FP8_E4M3, FP8_E5M2
from numbakern.base.hardware import A100, H100, T4
from numbakern.call.explain import program_of
from tests.attention.oracle import assert_refused, check, expected, forcing, in_pages, inputs
from tests.support.checks import assert_close, random, wide
from tests.support.compiling import compiled, float64_arithmetic

attention, paged = nk.scaled_dot_product_attention, nk.paged_attention
exhaustive, on_numpy = pytest.mark.exhaustive, pytest.mark.targets("numpy")
SCALES = {"k_scale": np.float32([0.03, -0.05]), "v_scale": 0.7}


def rarely(*values):
    return pytest.param(*values, marks=exhaustive)


def as_codes(x, fp8):
    return (32 * wide(x)).astype(fp8)


def hide_tails(lengths, *caches):
    for sequence, length in enumerate(lengths):
        for cache in caches:
            cache[sequence, :, length:] = np.nan


def step(rng, queries, keys, page_size, *, padding=0, fp8=None, heads=(8, 2), head_dim=64, dtype=nk.bfloat16):
    """The arguments of a packed call. Slots past a length hold NaN, and pages past it do not exist."""
    room = -(-max(keys) // page_size) * page_size
    _, k, v = inputs(rng, len(keys), *heads, 1, room, head_dim, dtype=dtype)
    k, v = (x if fp8 is None else as_codes(x, fp8) for x in (k, v))
    hide_tails(keys, k, v)
    k_pages, v_pages, table = in_pages(rng, k, v, page_size)
    table[np.arange(table.shape[1]) * page_size >= np.array(keys)[:, None]] = -1
    q = random(rng, (sum(queries) + padding, heads[0], head_dim), dtype)
    q[sum(queries) :] = np.nan
    return (q, k_pages, v_pages, table, np.int32(keys)), {"cu_seqlens_q": np.cumsum([0, *queries])}


# fp8


@pytest.mark.parametrize(
    ("kernel", "dtype", "fp8", "queries", "sizes"),
    [
        ("stream", nk.bfloat16, FP8_E4M3, 2, (40, 80)),
        ("decode", np.float16, FP8_E5M2, 2, (48, 80)),
        ("tiled", np.float32, FP8_E4M3, 2, (80, 40)),
        rarely("stream", np.float16, FP8_E5M2, 9, (128, 128)),
        rarely("stream", nk.bfloat16, FP8_E5M2, 1, (256, 192)),
        rarely("wgmma", nk.bfloat16, FP8_E4M3, 150, (128, 128)),
        rarely("wgmma", np.float16, FP8_E5M2, 150, (192, 80)),
        rarely("wgmma", nk.bfloat16, FP8_E4M3, 70, (256, 256)),
        rarely("mma", nk.bfloat16, FP8_E4M3, 70, (256, 144)),
        rarely("tiled", np.float64, FP8_E5M2, 20, (48, 48)),
        rarely("tiled", nk.bfloat16, FP8_E4M3, 2, (320, 64)),
    ],
)
def test_a_dense_cache_of_fp8(backend, rng, kernel, dtype, fp8, queries, sizes):
    q, k, v = inputs(rng, 3, 4, 2, queries, 300, *sizes, dtype)
    k, v, lengths = as_codes(k, fp8), as_codes(v, fp8), [300, 0, 171]
    hide_tails(lengths, k, v)
    check(kernel, attention, q, k, v, kv_lengths=lengths, causal=True, **SCALES)


@pytest.mark.targets("sm_75")
@pytest.mark.parametrize("fp8", [FP8_E4M3, rarely(FP8_E5M2)])
def test_every_code_keeps_its_value(backend, fp8):
    """Each sequence has one key, so its result is that key's value, subnormal, infinite or NaN."""
    v = np.arange(256, dtype=np.uint8).view(fp8).reshape(4, 1, 1, 64)
    got = attention(np.ones(v.shape, np.float16), np.zeros_like(v), v)
    assert got.dtype == np.float16
    np.testing.assert_array_equal(wide(got), wide(v))


@on_numpy
def test_fp8_on_the_host(backend, rng):
    q, k, v = inputs(rng, 2, 4, 2, 5, 12, 8, dtype=np.float32)
    k, v = as_codes(k, FP8_E4M3), as_codes(v, FP8_E4M3)
    packed = [x[0].swapaxes(0, 1) for x in (q, k, v)]
    for op, arrays in (
        (attention, (q, k, v)),
        (paged, (q, *in_pages(rng, k, v, 3), [12, 7])),
        (nk.varlen_attention, (*packed, [0, 2, 5], [0, 9, 12])),
    ):
        got = op(*arrays, **SCALES)
        assert got.dtype == np.float32
        assert_close(got, expected(op, *arrays, **SCALES)[0], 1e-7)


@pytest.mark.parametrize("card", [H100, A100, T4])
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("queries", [1, 512])
@pytest.mark.parametrize(("fp8", "page_size"), [(True, 16), (True, 1), (False, 3)])
def test_no_kernel_copies_the_cache(card, dtype, queries, fp8, page_size):
    q, table = np.empty((4, 32, queries, 128), dtype), np.zeros((4, 49152 // page_size), np.int32)
    pages = np.empty((4 * table.shape[1], page_size, 8, 128), FP8_E4M3 if fp8 else dtype)
    program = program_of(paged, (q, pages, pages, table, np.zeros(4, np.int32)), {}, card)
    assert program.scratch_bytes < pages.nbytes
    if card is H100 and dtype == np.float16:
        assert program.choices[0].kernel.name == ("stream" if queries == 1 else "wgmma")


@pytest.mark.gpu
@pytest.mark.parametrize(("kernel", "queries"), [("stream", 1), ("decode", 1), ("wgmma", 64)])
def test_fp8_is_accurate_over_a_long_context(rng, kernel, queries):
    """The values have one sign, so that a sum which drops its low bits would drift."""
    q, k, v = inputs(rng, 1, 2, 2, queries, 131072, 64)
    check(kernel, attention, q, as_codes(k, FP8_E4M3), as_codes(abs(v), FP8_E4M3), **SCALES)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": np.zeros((1, 2, 1, 4), FP8_E4M3)}, TypeError, "q has dtype float8_e4m3fn; expected float64"),
        ({"v": np.zeros((1, 2, 3, 4), FP8_E5M2)}, TypeError, "v has dtype float8_e5m2; expected float8_e4m3fn"),
        (dict.fromkeys("kv", np.zeros((1, 2, 3, 4))), TypeError, "k_scale is given, but its cache has dtype float64"),
        ({"v_scale": np.ones((2, 1))}, ValueError, r"v_scale has shape \(2, 1\); expected \(\) or \(2,\)"),
        ({"v_scale": [1, 2]}, TypeError, "v_scale has dtype int64"),
    ],
)
def test_bad_fp8_arguments(changes, error, message):
    cache = np.zeros((1, 2, 3, 4), FP8_E4M3)
    with pytest.raises(error, match=message):
        attention(**{"q": np.zeros((1, 2, 1, 4)), "k": cache, "v": cache, "k_scale": 2} | changes)


def test_fp8_has_no_gradient():
    cache = np.zeros((1, 2, 3, 4), FP8_E4M3)
    with pytest.raises(ValueError, match="a cache of fp8 has no gradient"):
        nk.vjp(attention, np.zeros((1, 2, 1, 4)), cache, cache)


# Pages of any size


@pytest.mark.parametrize(
    ("kernel", "queries", "head_dim"),
    [
        ("stream", 1, 64),
        ("wgmma", 140, 64),
        rarely("stream", 5, 128),
        rarely("wgmma", 140, 128),
        rarely("wgmma", 9, 184),
    ],
)
def test_small_pages(backend, rng, kernel, queries, head_dim):
    for page_size in (1, 3, 20):
        (_, *cache), _ = step(rng, [0] * 3, [300, 141, 0], page_size, head_dim=head_dim)
        check(kernel, paged, random(rng, (3, 8, queries, head_dim), nk.bfloat16), *cache)
    cache[2][0, -1] = 1 << 20
    with forcing(kernel), pytest.raises(ValueError, match="page_table holds 1048576"):
        nk.asnumpy(paged(random(rng, (3, 8, queries, head_dim), nk.bfloat16), *map(nk.asarray, cache)))


@exhaustive
@pytest.mark.parametrize("fp8", [None, FP8_E4M3])
def test_gathering_wraps_round_its_stages_and_tiles(backend, rng, fp8):
    """Few blocks, so that each goes through many segments or draws many tiles."""
    arrays, packing = step(rng, [1, 1, 1, 1], [700, 65, 1, 1300], 3, fp8=fp8)
    arrays = arrays[0][:, :, None], *arrays[1:]
    with forcing("stream"):
        config = nk.explain(paged, *arrays).config
    with options.override(config=replace(config, blocks=2)):
        check("stream", paged, *arrays, **SCALES if fp8 else {})
    arrays, packing = step(rng, [130, 2, 260], [200, 65, 260], 3, fp8=fp8, heads=(32, 2))
    check("wgmma", paged, *arrays, **packing, **SCALES if fp8 else {})


# Packed queries


@on_numpy
def test_packed_queries_get_what_each_sequence_gets_alone(backend, rng):
    queries, settings = [5, 0, 1, 3], {"window": (4, 0), "sinks": rng.standard_normal(8), "return_lse": True}
    (q, *cache, table, lengths), packing = step(rng, queries, [9, 4, 7, 2], 3, padding=2, head_dim=4, dtype=np.float64)
    got, lse = paged(q, *cache, table, lengths, **packing, **settings)
    for b, (start, count) in enumerate(zip(packing["cu_seqlens_q"], queries, strict=False)):
        own = slice(start, start + count)
        want, want_lse = paged(q[own].swapaxes(0, 1)[None], *cache, table[b : b + 1], lengths[b], **settings)
        np.testing.assert_allclose(got[own], want[0].swapaxes(0, 1))
        np.testing.assert_allclose(lse[:, own], want_lse[0])
    assert not got[-2:].any() and (lse[:, -2:] == -np.inf).all()


@pytest.mark.parametrize(
    ("kernel", "dtype"),
    [
        ("mixed", nk.bfloat16),
        ("mma", nk.bfloat16),
        rarely("wgmma", nk.bfloat16),
        rarely("tiled", np.float32),
        rarely("bf16x6_wgmma", np.float32),
        rarely("bf16x6_mma", np.float32),
        rarely("dmma", np.float64),
    ],
)
def test_prefill_and_decode_share_a_call(backend, rng, kernel, dtype):
    queries, keys = [1, 140, 0, 4, 5, 1, 3, 0], [600, 200, 50, 131, 5, 0, 2, 0]
    arrays, packing = step(rng, queries, keys, 16, padding=3, dtype=dtype)
    assert not check(kernel, paged, *arrays, **packing)[-3:].any()


@pytest.mark.parametrize("page_size", [3, rarely(16)])
@pytest.mark.targets(exhaustive=["sm_90"])
def test_everything_at_once(backend, rng, page_size):
    arrays, packing = step(rng, [2, 135, 1], [500, 300, 77], page_size, padding=1, fp8=FP8_E4M3)
    arrays[3][0, : 250 // page_size] = -1  # behind the window
    settings = {"window": (200, 0), "softcap": 5.0, "sinks": random(rng, 8, np.float32)}
    check("mixed", paged, *arrays, **packing, **settings, **SCALES)


@pytest.mark.targets(exhaustive=["sm_90"])
def test_one_graph_serves_every_step(backend, rng):
    """The steps have only prefills, both kinds, only decodes, and nothing. The cache is written by the same graph."""
    tokens, batch = 170, 40
    q, k, v = (nk.asarray(random(rng, (tokens, heads, 64), nk.bfloat16)) for heads in (8, 2, 2))
    pages = [nk.zeros((batch * 12, 16, 2, 64), dtype=nk.bfloat16) for _ in range(2)]
    table = nk.asarray(rng.permutation(batch * 12).reshape(batch, -1))

    def serve(positions, kv_lengths, cu_seqlens):
        nk.append_kv(*pages, k, v, positions, page_table=table, cu_seqlens=cu_seqlens)
        return paged(q, *pages, table, kv_lengths, cu_seqlens_q=cu_seqlens)

    cached = np.zeros(batch, int)
    graph = nk.capture(serve, *map(nk.asarray, (cached, cached, np.zeros(batch + 1, int))))
    for new in ({0: 20, 37: 150}, {0: 1, 5: 9, 37: 1}, {0: 1, 5: 2, 37: 1, 39: 1}, {}):
        counts = np.array([new.get(sequence, 0) for sequence in range(batch)])
        indices, cached = (cached, cached + counts, np.cumsum([0, *counts])), cached + counts
        got = nk.asnumpy(graph(*map(nk.asarray, indices)))
        assert_close(got, expected(paged, q, *pages, nk.asnumpy(table), cached, cu_seqlens_q=indices[2])[0], 0.005, 0.5)
        assert got.tobytes() == nk.asnumpy(serve(*map(nk.asarray, indices))).tobytes()


@pytest.mark.targets("numpy", "sm_90")
@pytest.mark.parametrize(
    ("cu_seqlens", "lengths", "page", "message"),
    [
        ([0, 1, 99], [3, 9], 1, "cu_seqlens_q holds 99; expected values from 0 to 9, the tokens of q"),
        ([1, 1, 9], [3, 9], 1, "cu_seqlens_q starts at 1;"),
        ([0, 7, 2], [3, 9], 1, "cu_seqlens_q falls from 7 to 2;"),
        ([0, 1, 9], [3, 17], 1, "kv_lengths holds 17; expected values from 0 to 16"),
        ([0, 8, 9], [9, 9], 2, "page_table holds 2; expected values from 0 to 1"),
        ([0, 1, 9], [9, 9], -1, "page_table holds -1;"),
    ],
)
def test_bad_packed_indices(backend, cu_seqlens, lengths, page, message):
    q, pages = np.ones((9, 8, 64), nk.bfloat16), np.ones((2, 16, 2, 64), nk.bfloat16)

    def attend(table, lengths, cu_seqlens):
        return paged(q, pages, pages, table, lengths, cu_seqlens_q=cu_seqlens)

    assert_refused(message, attend, [[0], [page]], lengths, cu_seqlens)


@pytest.mark.targets("numpy", "sm_90")
def test_packed_queries_with_no_sequence_or_no_token(backend):
    q, pages = np.ones((3, 8, 64), nk.bfloat16), np.ones((2, 16, 2, 64), nk.bfloat16)
    assert not paged(q, pages, pages, np.zeros((0, 1), int), np.zeros(0, int), cu_seqlens_q=[0]).any()
    assert paged(q[:0], pages, pages, [[0]], [3], cu_seqlens_q=[0, 0]).shape == (0, 8, 64)
    assert_refused("kv_lengths holds 17;", partial(paged, q[:0], pages, pages, [[0]], cu_seqlens_q=[0, 0]), [17])
    with pytest.raises(TypeError, match="q_lengths is given; expected None, as the queries are packed"):
        paged(q, pages, pages, [[0]], [3], cu_seqlens_q=[0, 3], q_lengths=[3])


@exhaustive
@pytest.mark.parametrize("head_dim", [64, 128, 256])
@pytest.mark.parametrize(("fp8", "page_size"), [(None, 16), (None, 1), (FP8_E4M3, 16), (FP8_E4M3, 1)])
def test_a_mixed_step_compiles_cleanly(rng, request, head_dim, fp8, page_size):
    request.applymarker(pytest.mark.xfail((head_dim, fp8, page_size) == (256, FP8_E4M3, 1), reason="it spills a word"))
    arrays, packing = step(rng, [1, 200], [16, 208], page_size, fp8=fp8, head_dim=head_dim)
    assert not any(map(float64_arithmetic, compiled(H100, paged, *arrays, **packing)))
