"""float32 attention on tensor cores, against float64 and the plain kernel. Most tests share a head size of 64."""

import math

import numpy as np
import pytest

import numbakern as nk
from numbakern.base import options
from numbakern.base.hardware import A100, B200, H100, RTX_4090, RTX_5090, T4
from numbakern.call.explain import program_of
from tests.attention.oracle import check, expected, forcing, in_pages, inputs
from tests.support.checks import assert_close, hardware, wide
from tests.support.compiling import compiled, float64_arithmetic

attention = nk.scaled_dot_product_attention
exhaustive = pytest.mark.exhaustive
both_kernels = pytest.mark.parametrize("kernel", ["bf16x6_wgmma", "bf16x6_mma"])
wgmma_first = pytest.mark.parametrize("kernel", ["bf16x6_wgmma", pytest.param("bf16x6_mma", marks=exhaustive)])


def floats(rng, *shape, **sizes):
    return inputs(rng, *shape, dtype=np.float32, **sizes)


def run(kernel, op, *arrays, **settings):
    with forcing(kernel):
        return op(*arrays, **settings)


def assert_not_redone(got, op, *arrays, **settings):
    """The plain kernel would pass every check of accuracy, but it rounds differently."""
    assert (got != run("tiled", op, *arrays, **settings))[got != 0].mean() > 0.25


def check_fast(kernel, op, *arrays, **settings):
    got = check(kernel, op, *arrays, **settings)
    assert_not_redone(got, op, *arrays, **settings)
    return got


@both_kernels
@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        ((1, 2, 2, 130, 257), {}),
        ((2, 3, 1, 150, 150), {"causal": True}),
        ((3, 2, 1, 40, 200), {"causal": True, "q_lengths": [40, 0, 17], "kv_lengths": [0, 200, 131]}),
        ((1, 1, 1, 70, 3), {"window": (None, 5), "scale": -0.3}),
    ],
)
def test_ragged_shapes(backend, rng, kernel, shape, settings):
    check_fast(kernel, attention, *floats(rng, *shape), **settings)


@wgmma_first
@pytest.mark.parametrize(
    "sizes",
    [(128, 128), *(pytest.param(sizes, marks=exhaustive) for sizes in ((1, 3), (16, 128), (96, 80), (112, 30)))],
)
@pytest.mark.targets(exhaustive=["sm_90"])
def test_head_sizes(backend, rng, kernel, sizes):
    check_fast(kernel, attention, *floats(rng, 1, 4, 4, 70, 520, *sizes), causal=True)


@wgmma_first
@pytest.mark.targets(exhaustive=["sm_90"])
def test_a_window_a_cap_and_a_mask_on_odd_heads(backend, rng, kernel):
    q, k, v = floats(rng, 1, 2, 1, 140, 300, 37, 78)
    mask = rng.random((140, 300)) < 0.7
    mask[3] = False
    assert not check_fast(kernel, attention, q, k, v, window=(37, 11), softcap=2.5, mask=mask)[:, :, 3].any()


def clipped_alibi(score, batch, head, q_index, k_index):
    return (min(score, 2.0) if score > -2 else -2.0) - 2.0 ** -(head + 3) * abs(q_index - k_index)


@exhaustive
@both_kernels
def test_score_mod_and_a_bias(backend, rng, kernel):
    q, k, v = floats(rng, 1, 2, 1, 40, 90)
    settings = {"score_mod": clipped_alibi, "mask": rng.standard_normal((2, 40, 90), np.float32)}
    check_fast(kernel, attention, q, k, v, **settings)
    k[0, 0, 5, 7] = 1e30  # its NaN must outlast the function, which would take it for -2
    check(kernel, attention, q, k, v, **settings)


@wgmma_first
def test_packed_sequences(backend, rng, kernel):
    starts = [0, 0, 3, 3, 140, 141, 200], [0, 5, 9, 9, 160, 300, 300]
    q, k, v = (x[0].swapaxes(0, 1).copy() for x in floats(rng, 1, 4, 2, 205, 310))
    k[:5] = v[:5] = v[300:] = q[200:] = np.nan
    got = check_fast(kernel, nk.varlen_attention, q, k, v, *starts, causal=True)
    assert not got[141:].any()
    v[160:] = np.nan  # a neighbour's NaN must stay its own
    spoilt = run(kernel, nk.varlen_attention, q, k, v, *starts, causal=True)
    assert spoilt[:140].tobytes() == got[:140].tobytes() and np.isnan(spoilt[140]).all()
    wild = nk.asarray([7, 900, -4, 100, 50, 2**40, 3])  # they must not hang or overrun
    with pytest.raises(ValueError, match="cu_seqlens_"):
        nk.asnumpy(run(kernel, nk.varlen_attention, q, k, v, wild, wild))


@exhaustive
@both_kernels
def test_pages(backend, rng, kernel):
    q, k, v = floats(rng, 2, 4, 2, 33, 192)
    k[0, :, 150:] = v[0, :, 150:] = np.nan
    k_pages, v_pages, table = in_pages(rng, k, v, 3)
    table[1, 34:] = -1
    check_fast(kernel, nk.paged_attention, q, k_pages, v_pages, table, [150, 100])
    with pytest.raises(ValueError, match="page_table holds -1"):
        nk.asnumpy(run(kernel, nk.paged_attention, q, k_pages, v_pages, nk.asarray(table), [150, 103]))


@wgmma_first
@pytest.mark.targets(exhaustive=["sm_90"])
def test_split_keys(backend, rng, kernel):
    q, k, v = floats(rng, 1, 1, 1, 100, 2000)
    with forcing(kernel):
        assert nk.explain(attention, q, k, v).config.splits > 1
    for length in (2000, 70):
        check_fast(kernel, attention, q, k, v, kv_lengths=[length], causal=True)
    v[0, 0, 1990] *= 1e30  # only the last split of a few rows sees it
    check(kernel, attention, q, k, v, causal=True)


# Accuracy


def data_of_kind(rng, kind, queries, keys, head_dim):
    q, k, v = floats(rng, 1, 2, 2, queries, keys, head_dim)
    if kind == "sharp":
        q *= 8
    elif kind == "positive":
        q, k, v = abs(q), abs(k), abs(v)
    elif kind == "lognormal":
        v = np.exp(4 * v)
    elif kind == "scaled":
        factors = np.exp2(rng.uniform(-30, 30, head_dim)).astype(np.float32)
        q, k, v = q * factors, k / factors, v * factors
    elif kind == "bumps":
        places = np.arange(head_dim) - rng.uniform(0, head_dim, (3, 1, 2, keys, 1))
        q, k, v = np.exp(-((8 * places / head_dim) ** 2)).astype(np.float32)
        q = q[:, :, :queries]
    return q, k, v


def plain_loop(q, k, v):
    """Attention in float32, one term after another."""
    s = np.zeros((*q.shape[:3], k.shape[2]), np.float32)
    for i in range(q.shape[-1]):
        s += q[..., i, None] * k[..., None, :, i]
    s *= np.float32(q.shape[-1] ** -0.5)
    p = np.exp(s - s.max(axis=-1, keepdims=True))
    acc_o, row_sum = np.zeros_like(q), np.zeros_like(q[..., :1])
    for j in range(k.shape[2]):
        acc_o += p[..., j, None] * v[..., j, None, :]
        row_sum += p[..., j, None]
    return acc_o / row_sum


def assert_no_worse_than_a_loop(kernel, q, k, v):
    """Each element's error is taken relative to its p @ |v|."""
    want, size = expected(attention, q, k, v)[0], expected(attention, q, k, abs(v))[0]
    got = run(kernel, attention, q, k, v)
    assert_not_redone(got, attention, q, k, v)
    ours, plain = (abs(result - want) / size for result in (got, plain_loop(q, k, v)))
    assert np.linalg.norm(ours) <= np.linalg.norm(plain)
    assert ours.max() <= plain.max()


every_kind = pytest.mark.parametrize("kind", ["normal", "sharp", "positive", "lognormal", "scaled", "bumps"])


@both_kernels
@every_kind
def test_no_more_error_than_a_plain_loop(backend, rng, kernel, kind):
    assert_no_worse_than_a_loop(kernel, *data_of_kind(rng, kind, 64, 200, 64))


@pytest.mark.gpu
@both_kernels
@every_kind
@pytest.mark.parametrize("head_dim", [64, 128])
def test_no_more_error_on_a_long_sequence(rng, kernel, kind, head_dim):
    assert_no_worse_than_a_loop(kernel, *data_of_kind(rng, kind, 128, 2048, head_dim))


@pytest.mark.gpu
@both_kernels
@pytest.mark.parametrize("head_dim", [64, 128])
def test_several_waves_repeat_their_bits(rng, kernel, head_dim):
    q, k, v = floats(rng, 3, 12, 4, 1333, 1333, head_dim)
    results = [run(kernel, attention, q, k, v, causal=True) for _ in range(4)]
    assert all(results[0].tobytes() == other.tobytes() for other in results)
    assert_close(results[0], run("tiled", attention, q, k, v, causal=True), 1e-6, 1e-4)


@both_kernels
def test_a_weight_of_one_copies_its_value(backend, rng, kernel):
    v = floats(rng, 1, 1, 1, 64, 64)[2]
    keys = 50 * np.eye(64, dtype=np.float32)[None, None]
    assert run(kernel, attention, keys[:, :, ::-1], keys, v).tobytes() == v[:, :, ::-1].tobytes()


@both_kernels
def test_the_smallest_weights_keep_their_bits(backend, kernel):
    """Key 0 takes all the weight and has the value 0, so each result is the weight of key 1, times 2⁴⁰."""
    q, k, v = (np.zeros((1, 1, length, 64), np.float32) for length in (64, 2, 2))
    q[..., 0], k[..., 1, 0], v[..., 1, :] = np.arange(37, 101), -8, 2.0**40
    np.testing.assert_allclose(run(kernel, attention, q, k, v), expected(attention, q, k, v)[0], rtol=1e-5)


@wgmma_first
def test_high_keeps_16_bits(backend, rng, kernel):
    q, k, v = floats(rng, 1, 2, 1, 70, 300)
    got = run(kernel, attention, q, k, v, precision="high")
    assert_close(got, expected(attention, q, k, v)[0], 2.0**-16)
    assert (got != run(kernel, attention, q, k, v)).mean() > 0.5
    assert run(kernel, nk.vjp, attention, q, k, v, precision="high")[0].tobytes() == got.tobytes()


# Guards


@both_kernels
@pytest.mark.parametrize("operand", range(3))
@pytest.mark.parametrize("value", [math.inf, -math.inf, math.nan, 3.4e38, 1e20, 1e-36, 1e-44])
def test_a_value_out_of_range_gives_the_plain_result(backend, rng, kernel, operand, value):
    arrays = floats(rng, 1, 2, 2, 50, 100)
    ordinary = run(kernel, attention, *arrays)
    arrays[operand][0, 1, 33, 45] = value
    (got, lse), (want, want_lse) = (run(name, attention, *arrays, return_lse=True) for name in (kernel, "tiled"))
    np.testing.assert_array_equal(got[:, 1], want[:, 1])
    np.testing.assert_array_equal(lse[:, 1], want_lse[:, 1])
    assert got[:, 0].tobytes() == ordinary[:, 0].tobytes()


@both_kernels
@pytest.mark.parametrize("factors", [(1e-36, 1e36, 1), (1e36, 1e-36, 1), (1, 1, 1e-38), (1, 1, 1e36)])
def test_operands_near_the_ends_of_the_range(backend, rng, kernel, factors):
    q, k, v = (x * np.float32(factor) for x, factor in zip(floats(rng, 1, 1, 1, 50, 100), factors, strict=True))
    assert run(kernel, attention, q, k, v).tobytes() == run("tiled", attention, q, k, v).tobytes()


@both_kernels
def test_nan_in_the_padding_changes_no_bit(backend, rng, kernel):
    q, k, v = floats(rng, 2, 2, 1, 5, 160)
    results = []
    for padding in (0, np.nan):
        q[1, :, 2:] = k[0, :, 13:] = v[0, :, 13:] = k[1, :, 140:] = v[1, :, 140:] = padding
        results.append(run(kernel, attention, q, k, v, q_lengths=[5, 2], kv_lengths=[13, 140]).tobytes())
    assert results[0] == results[1]


@wgmma_first
def test_padding_that_only_a_mask_hides(backend, rng, kernel):
    q, k, v = floats(rng, 1, 2, 1, 140, 300, 37, 78)
    settings = {"window": (37, 11), "softcap": 2.5, "mask": np.broadcast_to(np.arange(300) < 250, (140, 300))}
    want = expected(attention, q, k, v, **settings)[0]
    k[:, :, 250:], v[:, :, 250:] = np.nan, 3.4e38
    assert_close(run(kernel, attention, q, k, v, **settings), want, 1e-6, 1e-4)


@both_kernels
def test_huge_scores_are_plain_only_ahead_of_a_backward_pass(backend, rng, kernel):
    q, k, v = floats(rng, 1, 1, 1, 50, 100)
    q[..., 0] = k[..., 0] = 40
    assert_not_redone(run(kernel, attention, q, k, v), attention, q, k, v)
    assert run(kernel, nk.vjp, attention, q, k, v)[0].tobytes() == run("tiled", attention, q, k, v).tobytes()


# Plans


def empty(queries, keys, head_dim):
    return tuple(np.empty((4, 16, length, head_dim), np.float32) for length in (queries, keys, keys))


@pytest.mark.parametrize(
    ("card", "queries", "head_dim", "kernel"),
    [
        (H100, 2048, 128, "bf16x6_wgmma"),
        (A100, 2048, 128, "bf16x6_mma"),
        (B200, 2048, 64, "bf16x6_mma"),
        (H100, 2048, 144, "tiled"),
        (H100, 1, 64, "tiled"),
        *((card, 2048, 64, "tiled") for card in (T4, RTX_4090, RTX_5090)),
    ],
)
def test_the_kernel_suits_the_card_and_the_size(card, queries, head_dim, kernel):
    assert program_of(attention, empty(queries, 2048, head_dim), {}, card).choices[0].kernel.name == kernel


@pytest.mark.parametrize("card", [H100, A100], ids=lambda card: card.architecture)
def test_scratch_is_a_byte_for_each_query(card):
    assert program_of(attention, empty(16384, 16384, 128), {}, card).scratch_bytes == 4 * 16 * 16384


@pytest.mark.parametrize("head_dim", [64, 128])
@pytest.mark.parametrize(
    ("card", "instruction"), [(H100, "wgmma.mma_async"), pytest.param(A100, "mma.sync", marks=exhaustive)]
)
def test_kernels_compile_cleanly(card, instruction, head_dim):
    binary, redo = compiled(card, attention, *empty(2048, 2048, head_dim))
    assert instruction in binary.ptx
    assert not float64_arithmetic(binary) + float64_arithmetic(redo)


@exhaustive
@both_kernels
@pytest.mark.parametrize("head_dim", [64, 128])
@pytest.mark.parametrize("precision", ["highest", "high"])
def test_every_candidate(backend, rng, kernel, head_dim, precision):
    arrays, settings = floats(rng, 1, 3, 1, 200, 520, head_dim), {"causal": True, "precision": precision}
    want = expected(attention, *arrays, causal=True)[0]
    with forcing(kernel):
        choice = program_of(attention, tuple(arrays), settings).choices[0]
    for config in choice.kernel.candidates(choice.problem, hardware()):
        with options.override(config=config):
            got = wide(run(kernel, attention, *arrays, **settings))
        assert_close(got, want, 2.0**-16 if precision == "high" else 1e-6, 1e-3)
