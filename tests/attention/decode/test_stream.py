"""The kernel that decodes on Hopper: wherever Stream-K splits the sequences, it agrees with float64."""

from dataclasses import replace

import numpy as np
import pytest

import numbakern as nk
from numbakern.attention.decode.plans import StreamConfig
from numbakern.base import options
from numbakern.base.hardware import A100, H100
from numbakern.call.explain import program_of
from tests.attention.oracle import check, expected, forcing, in_pages, inputs
from tests.support.checks import assert_close, hardware
from tests.support.compiling import compiled, float64_arithmetic

attention = nk.scaled_dot_product_attention
exhaustive = pytest.mark.exhaustive


def on_blocks(blocks, op, *arrays, **settings):
    with forcing("stream"):
        config = nk.explain(op, *arrays, **settings).config
    return options.override(config=replace(config, blocks=blocks))


def cache_of(batch, keys, head_dim=128, queries=1):
    return tuple(
        np.empty((batch, heads, length, head_dim), nk.bfloat16)
        for heads, length in ((32, queries), (8, keys), (8, keys))
    )


@pytest.mark.parametrize("blocks", [1, 3, 7, 40])
def test_stream_k_splits_sequences_anywhere(backend, rng, blocks):
    q, k, v = inputs(rng, 4, 6, 2, 2, 700)
    settings = {"kv_lengths": [700, 0, 1, 257], "q_lengths": [2, 2, 1, 2], "causal": True}
    for sequence, length in enumerate(settings["kv_lengths"]):
        k[sequence, :, length:] = v[sequence, :, length:] = np.nan
    q[2, :, 1] = np.nan
    with on_blocks(blocks, attention, q, k, v, **settings):
        check("stream", attention, q, k, v, **settings)


def test_more_sequences_than_a_warp_has_threads(backend, rng):
    check("stream", attention, *inputs(rng, 70, 1, 1, 1, 140), kv_lengths=rng.integers(0, 141, 70))


@pytest.mark.parametrize(("batch", "head_dim", "head_dim_v"), [(1, 64, 64), (4, 56, 52)])
def test_without_lengths(backend, rng, batch, head_dim, head_dim_v):
    q, k, v = inputs(rng, batch, 3, 1, 1, 600, head_dim, head_dim_v)
    check("stream", attention, q, k, np.broadcast_to(v[:1], v.shape))


def test_two_heads_that_share_their_keys(backend, rng):
    q, k, v = inputs(rng, 3, 8, 4, 1, 200)
    k = np.broadcast_to(k[:, :1], k.shape)
    with options.override(config=StreamConfig(1, 2, 2, 64, 4, blocks=5)):
        check("stream", attention, q, k, v, kv_lengths=[200, 7, 130])


@pytest.mark.parametrize("page_size", [16, *(pytest.param(size, marks=exhaustive) for size in (8, 48, 384))])
def test_pages(backend, rng, page_size):
    q, k, v = inputs(rng, 2, 16, 8, 1, 768, 128)
    k[1, :, 131:] = v[1, :, 131:] = np.nan
    k_pages, v_pages, table = in_pages(rng, k, v, page_size)
    table[1, 131 // page_size + 1 :] = -1
    check("stream", nk.paged_attention, q, k_pages, v_pages, table, [768, 131])


def test_one_graph_serves_every_length_with_the_bits_of_a_call(backend, rng):
    arrays = [nk.asarray(array) for array in inputs(rng, 2, 4, 1, 1, 600)]

    def step(lengths):
        return attention(*arrays, kv_lengths=lengths)

    with forcing("stream"):
        graph = nk.capture(step, nk.asarray([1, 1]))
        for lengths in map(nk.asarray, ([600, 3], [0, 0], [130, 599])):
            got = nk.asnumpy(graph(lengths))
            assert got.tobytes() == nk.asnumpy(step(lengths)).tobytes()
            assert_close(got, expected(attention, *arrays, kv_lengths=nk.asnumpy(lengths))[0], 0.005)


@pytest.mark.parametrize(
    ("queries", "head_dim", "head_dim_v"),
    [(7, 40, 80), pytest.param(16, 256, 256, marks=exhaustive), pytest.param(1, 192, 128, marks=exhaustive)],
)
def test_every_keyword(backend, rng, queries, head_dim, head_dim_v):
    arrays, mask = (
        inputs(rng, 2, 8, 2, queries, 400, head_dim, head_dim_v, np.float16),
        rng.random((2, 8, queries, 400)) < 0.7,
    )
    settings = {"window": (150, 2), "softcap": 3.0, "score_mod": lambda s, b, h, i, j: s + 0.01 * j * (h - b) - i}
    with on_blocks(5, attention, *arrays):
        check("stream", attention, *arrays, mask=mask, kv_lengths=[400, 199], **settings)


@exhaustive
@pytest.mark.parametrize("paged", [False, True])
def test_every_candidate(backend, rng, paged):
    q, k, v = inputs(rng, 3, 32, 8, 1, 208, 128)
    op, arrays = (nk.paged_attention, (q, *in_pages(rng, k, v, 16), [200, 0, 77])) if paged else (attention, (q, k, v))
    with forcing("stream"):
        choice = program_of(op, arrays, {}).choices[0]
    for config in choice.kernel.candidates(choice.problem, hardware()):
        with options.override(config=config):
            check("stream", op, *arrays)


@pytest.mark.parametrize(
    ("card", "keys", "kernel"), [(H100, 8192, "stream"), (H100, 100, "decode"), (A100, 8192, "decode")]
)
def test_long_caches_are_streamed_on_hopper(card, keys, kernel):
    assert program_of(attention, cache_of(2, keys), {}, card).choices[0].kernel.name == kernel


def test_sequences_that_no_block_splits_need_no_combine():
    program = program_of(attention, cache_of(32, 8192), {}, H100)
    assert (len(program.launches), program.scratch_bytes) == (1, 0)


@pytest.mark.parametrize("head_dim", [64, *(pytest.param(head_dim, marks=exhaustive) for head_dim in (128, 256))])
def test_it_compiles_cleanly(head_dim):
    binaries = compiled(H100, attention, *cache_of(1, 8192, head_dim))
    assert "cp.async.bulk.tensor" in binaries[0].ptx
    assert not any(map(float64_arithmetic, binaries))
