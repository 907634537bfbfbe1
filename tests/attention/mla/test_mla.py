"""`mla_attention` against float64: its two kernels wherever Stream-K splits the sequences, and the general ones."""

from dataclasses import replace

import numpy as np
import pytest

import numbakern as nk
from numbakern.base import options
from numbakern.base.hardware import A100, H100, KNOWN, T4
from numbakern.call.explain import program_of
from tests.attention.oracle import assert_refused
from tests.support.checks import assert_close, epsilon, guarded, hardware, random, wide
from tests.support.compiling import compiled, float64_arithmetic

exhaustive = pytest.mark.exhaustive
KERNELS = ["mla_wgmma", "mla_mma"]
SCALE = 192**-0.5


def forcing(kernel):
    if kernel == "mla_wgmma" and not hardware().hopper:
        pytest.skip("it needs a Hopper GPU")
    return nk.options(kernel=kernel)


def inputs(rng, lengths, heads, queries=1, page_size=64, size=576, dtype=np.float16):
    """Shuffled pages. Every slot past a length holds NaN, and every unused entry of the table -1."""
    batch, entries = len(lengths), -(-max(lengths) // page_size) + 1
    keys = random(rng, (batch, entries * page_size, size), dtype)
    keys[np.arange(keys.shape[1]) >= np.array(lengths)[:, None]] = np.nan
    order = rng.permutation(batch * entries)
    table = order.argsort().reshape(batch, entries).astype(np.int32)
    table[np.arange(entries) * page_size >= np.array(lengths)[:, None]] = -1
    q = random(rng, (batch, heads, queries, size), dtype)
    return q, keys.reshape(-1, page_size, size)[order], table, np.array(lengths, np.int32)


def definition(q, pages, table, lengths, scale=SCALE, value_size=512, causal=True, sinks=None):
    o, lse = np.zeros((*q.shape[:3], value_size)), np.zeros(q.shape[:3])
    for b, length in enumerate(lengths):
        keys = wide(pages[table[b]]).reshape(-1, q.shape[-1])[:length]
        scores = wide(q[b]) @ keys.T * scale
        if causal:
            scores[:, np.arange(length) > np.arange(length - q.shape[2], length)[:, None]] = -np.inf
        lse[b] = np.logaddexp(np.logaddexp.reduce(scores, axis=-1), -np.inf if sinks is None else wide(sinks)[:, None])
        o[b] = np.exp(scores - np.where(np.isinf(lse[b]), 0, lse[b])[..., None]) @ keys[:, :value_size]
    return o, lse


def check(*arrays, scale=SCALE, **settings):
    (want, want_lse), dtype = definition(*arrays, scale, **settings), arrays[0].dtype
    half = dtype.itemsize == 2
    lse_dtype = np.float32 if half else dtype
    with guarded(want.shape, dtype) as got, guarded(want_lse.shape, lse_dtype) as lse:
        nk.mla_attention(*arrays, scale=scale, return_lse=True, out=(got, lse), **settings)
    rms = epsilon(dtype) * (0.6 if half else 24)
    assert_close(got, want, rms, 40 * rms)
    tolerance = 200 * epsilon(lse_dtype)
    np.testing.assert_allclose(wide(lse), want_lse, rtol=tolerance, atol=tolerance)
    return nk.asnumpy(got)


def on_blocks(kernel, blocks, arrays):
    with forcing(kernel):
        config = nk.explain(nk.mla_attention, *arrays, scale=SCALE).config
    return options.override(kernel=kernel, config=replace(config, blocks=blocks))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("with_sinks", [False, True])
def test_the_definition(rng, causal, with_sinks):
    arrays, sinks = inputs(rng, [13, 0, 2], 3, 4, 5, 24, np.float64), rng.standard_normal(3) if with_sinks else None
    with nk.options(backend="numpy"):
        check(*arrays, value_size=10, causal=causal, sinks=sinks)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("blocks", [1, 3, 9])
def test_stream_k_splits_sequences_anywhere(backend, rng, kernel, blocks):
    arrays = inputs(rng, [200, 0, 1, 65], 20, 2)
    with on_blocks(kernel, blocks, arrays):
        check(*arrays)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("causal", [False, True])
def test_many_queries_take_several_tiles(backend, rng, kernel, causal):
    with forcing(kernel):
        check(*inputs(rng, [100, 70], 1, 90), causal=causal)


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_rising_maximum_rescales_every_slice_of_the_result(backend, rng, kernel):
    q, pages, table, lengths = arrays = inputs(rng, [250], 20)
    for entry in range(4):
        pages[table[0, entry]] *= np.float16(1 + 4 * entry)
    with on_blocks(kernel, 1, arrays):
        check(q, pages, table, lengths)


@pytest.mark.parametrize(
    ("kernel", "page_size"),
    [("mla_mma", 1), ("mla_mma", 7), ("mla_wgmma", 192), pytest.param("mla_wgmma", 8, marks=exhaustive)],
)
def test_page_sizes(backend, rng, kernel, page_size):
    with forcing(kernel):
        check(*inputs(rng, [300, 9], 17, page_size=page_size))


@pytest.mark.parametrize("kernel", [KERNELS[0], pytest.param(KERNELS[1], marks=exhaustive)])
def test_sinks_in_bfloat16_on_smaller_keys(backend, rng, kernel):
    arrays = inputs(rng, [200, 0, 30], 5, page_size=16, size=148, dtype=nk.bfloat16)
    with forcing(kernel):
        check(*arrays, value_size=124, sinks=np.array([-np.inf, 0, 3, 9, -2], np.float32))


def test_compute_capability_7_5(rng):
    with nk.options(backend="emulator:sm_75"):
        arrays = inputs(rng, [150, 0, 33], 18, page_size=16)
        assert nk.explain(nk.mla_attention, *arrays, scale=SCALE).kernel == "mla_mma"
        check(*arrays)


@pytest.mark.parametrize(
    ("dtype", "size", "value_size"),
    [
        (np.float32, 576, 512),
        pytest.param(np.float64, 768, 512, marks=exhaustive),
        pytest.param(np.float16, 41, 19, marks=exhaustive),
        pytest.param(nk.bfloat16, 640, 400, marks=exhaustive),
    ],
)
def test_other_problems_take_the_general_kernels(backend, rng, dtype, size, value_size):
    check(*inputs(rng, [70, 0, 3], 3, 2, 5, size, dtype), value_size=value_size)


@pytest.mark.parametrize("kernel", KERNELS)
def test_views_and_repeats_give_the_same_bits(backend, rng, kernel):
    q, pages, table, lengths = inputs(rng, [130, 40], 10, 2)
    layers = nk.asarray(np.stack([pages, pages], axis=1))
    by_tokens = nk.asarray(q.swapaxes(1, 2).copy()).swapaxes(1, 2)
    with forcing(kernel):
        want = check(q, pages, table, lengths)
        got = nk.mla_attention(by_tokens, layers[:, 1], table.astype(np.int64), lengths.astype(np.int64), scale=SCALE)
    np.testing.assert_array_equal(nk.asnumpy(got), want)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("blocks", [1, 2])
def test_any_real_score_counts_and_no_half_sum_overflows(backend, rng, kernel, blocks):
    q, pages, _, _ = arrays = inputs(rng, [128], 20)
    q[...], pages[...] = -60000, 60000
    with on_blocks(kernel, blocks, arrays):
        assert (nk.mla_attention(*arrays, scale=SCALE) == 60000).all()


@pytest.mark.parametrize("kernel", KERNELS)
def test_out_may_be_the_queries_own_memory(backend, rng, kernel):
    q, *cache = arrays = inputs(rng, [130, 40], 20)
    with on_blocks(kernel, 3, arrays):
        want, q = check(*arrays), nk.asarray(q)
        nk.mla_attention(q, *cache, scale=SCALE, out=q[..., 64:])
    np.testing.assert_array_equal(nk.asnumpy(q), np.concatenate([arrays[0][..., :64], want], axis=-1))


@pytest.mark.parametrize("kernel", KERNELS)
def test_bad_lengths_and_pages(backend, rng, kernel):
    q, pages, table, lengths = inputs(rng, [70, 3], 20)

    def call(table, lengths):
        nk.mla_attention(q, pages, table, lengths, scale=SCALE)

    with forcing(kernel):
        for length in (-1, 193):
            assert_refused(
                f"kv_lengths holds {length}; expected values from 0 to 192", call, table, np.array([70, length])
            )
        table[0, 1] = 6
        assert_refused("page_table holds 6; expected values from 0 to 5", call, table, lengths)


def test_one_graph_serves_every_step(backend, rng):
    q, pages, table, _ = inputs(rng, [130, 70], 20)
    lengths, given = nk.asarray(np.zeros(2, np.int32)), [nk.asarray(x) for x in (q, pages, table)]
    out = nk.empty((2, 20, 1, 512), np.float16)
    graph = nk.capture(lambda: nk.mla_attention(*given, lengths, scale=SCALE, out=out))
    for step in ([130, 1], [5, 70]):
        lengths[...] = np.array(step, np.int32)
        graph()
        assert_close(out, definition(q, pages, table, step)[0], 0.6 * epsilon(np.float16))


@pytest.mark.parametrize("shape", [(0, 2, 1), (2, 0, 1), (2, 2, 0)])
def test_no_queries(backend, shape):
    q, pages = np.zeros((*shape, 576), np.float16), np.zeros((1, 4, 576), np.float16)
    assert nk.mla_attention(q, pages, np.zeros((shape[0], 1), int), 0, scale=1).shape == (*shape, 512)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": np.zeros((2, 1, 8))}, ValueError, "q has shape"),
        ({"q": np.zeros((1, 2, 1, 769)), "pages": np.zeros((1, 4, 769))}, ValueError, "D from 1 to 768"),
        ({"pages": np.zeros((1, 4, 1, 8))}, ValueError, "pages has shape"),
        ({"pages": np.zeros((1, 4, 9))}, ValueError, "expected keys of 8"),
        ({"pages": np.zeros((1, 4, 8), int)}, TypeError, "pages has dtype"),
        ({"value_size": 9}, ValueError, "value_size is 9"),
        ({"value_size": 4.0}, TypeError, "value_size is 4.0"),
        ({"scale": None}, TypeError, "scale is None"),
        ({"sinks": np.zeros(3)}, ValueError, "sinks has shape"),
        ({"page_table": [0]}, ValueError, "page_table has shape"),
    ],
)
def test_bad_arguments(change, error, message):
    given = {"q": np.zeros((1, 2, 1, 8)), "pages": np.zeros((1, 4, 8)), "page_table": [[0]], "kv_lengths": [1]}
    with nk.options(backend="numpy"), pytest.raises(error, match=message):
        nk.mla_attention(**given | {"scale": 1.0, "value_size": 4} | change)


def decoding(heads, dtype=np.float16, size=576):
    q, pages = np.empty((64, heads, 1, size), dtype), np.empty((8, 64, size), dtype)
    return q, pages, np.zeros((64, 64), np.int32), np.zeros(64, np.int32)


@pytest.mark.parametrize("card", KNOWN, ids=lambda card: card.name)
def test_every_card_has_a_plan_that_fits(card):
    for arrays in (decoding(16), decoding(128), decoding(128, nk.bfloat16), decoding(16, np.float64, 768)):
        program = program_of(nk.mla_attention, arrays, {"scale": SCALE}, card)
        assert all(launch.geometry.shared_bytes <= card.shared_per_block for launch in program.launches)
        assert program.choices[0].kernel.name in KERNELS or arrays[0].dtype != np.float16


@pytest.mark.parametrize("card", [H100, *(pytest.param(card, marks=exhaustive) for card in (T4, A100))], ids=str)
def test_it_compiles_for_tensor_cores_without_spills(card):
    binary = compiled(card, nk.mla_attention, *decoding(128), scale=SCALE)[0]
    assert ("wgmma" if card.hopper else "mma.sync") in binary.ptx and not float64_arithmetic(binary)


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("heads", [20, 128])
def test_a_ragged_batch_that_fills_the_card(rng, kernel, heads):
    arrays = inputs(rng, [*rng.integers(0, 500, 40), 1500], heads)
    with forcing(kernel):
        first = check(*arrays)
        given = [nk.asarray(x) for x in arrays]
        for _ in range(10):
            np.testing.assert_array_equal(nk.asnumpy(nk.mla_attention(*given, scale=SCALE)), first)


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", KERNELS)
def test_pages_beyond_32_bit_offsets(rng, kernel):
    q, pages, table, lengths = inputs(rng, [200, 70], 20)
    cache = nk.empty((2**32 // pages[0].nbytes + 1 + len(pages), *pages.shape[1:]), pages.dtype)
    cache[-len(pages) :] = pages
    with forcing(kernel):
        got = nk.mla_attention(q, cache, table + (len(cache) - len(pages)), lengths, scale=SCALE)
        np.testing.assert_array_equal(nk.asnumpy(got), check(q, pages, table, lengths))


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", KERNELS)
def test_more_than_65535_sequences(rng, kernel):
    q, pages, table, lengths = arrays = inputs(rng, [3, 0, 64], 1)
    which = np.arange(65538) % 3
    with forcing(kernel):
        got = nk.mla_attention(q[which], pages, table[which], lengths[which], scale=SCALE)
        np.testing.assert_array_equal(got[:3], got[-3:])
    assert_close(got[-3:], definition(*arrays)[0], 0.6 * epsilon(np.float16))
