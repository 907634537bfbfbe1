"""Each attention kernel against float64. Most tests keep to a head size of 64, so that they share compiled kernels."""

import math

import numpy as np
import pytest

import numbakern as nk
from numbakern.base import options
from numbakern.base.hardware import A100
from numbakern.call.explain import program_of
from tests.attention.oracle import KERNELS, check, expected, forcing, in_pages, inputs
from tests.support.checks import assert_close, hardware, random

attention = nk.scaled_dot_product_attention
every_kernel = pytest.mark.parametrize("kernel", KERNELS)
exhaustive = pytest.mark.exhaustive


def on(*kernels):
    """The given kernels by default, and the others in the exhaustive suite."""
    return pytest.mark.parametrize(
        "kernel", [name if name in kernels else pytest.param(name, marks=exhaustive) for name in KERNELS]
    )


def alibi(score, batch, head, q_index, k_index):
    return score - 2.0 ** -(head + 1) * abs(q_index - k_index) + 0.01 * batch * math.sin(k_index)


@every_kernel
@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        ((1, 2, 2, 130, 257), {}),
        ((2, 3, 1, 150, 150), {"causal": True}),
        ((1, 2, 1, 70, 3), {"causal": True}),
        ((1, 2, 2, 1, 1), {}),
        ((3, 2, 1, 40, 200), {"causal": True, "q_lengths": [40, 0, 17], "kv_lengths": [0, 200, 131]}),
        ((1, 1, 1, 33, 300), {"window": (None, 5), "scale": 0.3}),
    ],
)
def test_ragged_shapes(backend, rng, kernel, shape, settings):
    check(kernel, attention, *inputs(rng, *shape), **settings)


@every_kernel
def test_an_out_that_lies_by_tokens_is_written_directly(backend, rng, kernel):
    q, k, v = map(nk.asarray, inputs(rng, 2, 4, 2, 5, 150))
    out = nk.full((2, 5, 4, 64), np.nan, q.dtype).swapaxes(1, 2)
    with forcing(kernel):
        assert attention(q, k, v, out=out) is out
        assert nk.asnumpy(out).tobytes() == nk.asnumpy(attention(q, k, v)).tobytes()
        assert nk.explain(attention, q, k, v, out=out).kernel == kernel


@on("wgmma")
def test_windows_with_a_cap(backend, rng, kernel):
    q, k, v = inputs(rng, 1, 2, 1, 140, 400, head_dim=40, head_dim_v=80, dtype=np.float16)
    for window, causal in (((37, 11), False), ((150, None), True), ((0, 0), False)):
        check(kernel, attention, q, k, v, window=window, causal=causal, softcap=2.5)


@on("wgmma")
def test_boolean_mask(backend, rng, kernel):
    q, k, v = inputs(rng, 2, 2, 1, 70, 150)
    mask = rng.random((2, 1, 70, 150)) < 0.5
    mask[0, 0, 3], mask[1, 0, :, :130] = False, False
    got = check(kernel, attention, q, k, v, mask=mask, kv_lengths=[149, 150])
    assert not got[0, :, 3].any()
    check(kernel, attention, q, k, v, mask=mask[0, 0, 0], causal=True)


@on("mma")
@pytest.mark.parametrize("dtype", [np.float64, pytest.param(np.float32, marks=exhaustive)])
def test_additive_mask_counts_every_finite_score(backend, rng, kernel, dtype):
    q, k, v = inputs(rng, 1, 2, 2, 20, 91)
    mask = random(rng, (2, 20, 91), dtype)
    mask[0, 0], mask[0, 1], mask[1, :, :70] = -np.inf, np.finfo(np.float32).min, -1e30
    got = check(kernel, attention, q, k, v, mask=mask)
    assert not got[0, 0, 0].any()
    assert_close(got[0, 0, 1], v[0, 0].astype(float).mean(axis=0), 0.01)


@on("decode")
def test_score_mod(backend, rng, kernel):
    check(kernel, attention, *inputs(rng, 2, 4, 2, 9, 70), score_mod=alibi, causal=True, kv_lengths=[70, 31])


@on("decode")
def test_alibi_decoding_equals_prefill(backend, rng, kernel):
    q, k, v = inputs(rng, 2, 4, 2, 40, 40)
    prefill = expected(attention, q, k, v, score_mod=alibi, causal=True)[0]
    with forcing(kernel):
        for length in (40, 17):
            last = np.s_[:, :, length - 1 : length]
            assert_close(
                attention(q[last], k, v, score_mod=alibi, causal=True, kv_lengths=length), prefill[last], 0.005
            )


@every_kernel
@pytest.mark.parametrize("slope", [-40, -0.3, 0.3, 40])
def test_scores_that_drift(backend, rng, kernel, slope):
    """Rising scores move the running maximum at every tile, and steep ones take it beyond where it can be scaled."""
    q, k, v = inputs(rng, 1, 1, 1, 20, 400)
    q[..., 0], k[..., 0] = 8, slope * np.arange(400) - 100
    with forcing(kernel):
        assert_close(attention(q, k, v), expected(attention, q, k, v)[0], 0.005)


@every_kernel
def test_hugely_negative_scores_still_count(backend, kernel):
    q, k, v = (np.zeros((1, 1, 3, 64), nk.bfloat16) for _ in range(3))
    q[..., 0], k[0, 0, :, 0], v[0, 0, :, 0] = 3, [-1.1e30, -1.1e30, -2e30], [1, 2, 100]
    with forcing(kernel):
        assert (attention(q, k, v, scale=0.37)[..., 0] == 1.5).all()


@every_kernel
def test_nan_in_the_padding_changes_no_bit(backend, rng, kernel):
    q, k, v = inputs(rng, 2, 2, 1, 5, 160)
    lengths = {"q_lengths": [5, 2], "kv_lengths": [13, 140]}
    results = []
    for padding in (0, np.nan):
        q[1, :, 2:] = k[0, :, 13:] = v[0, :, 13:] = k[1, :, 140:] = v[1, :, 140:] = padding
        with forcing(kernel):
            results.append(attention(q, k, v, **lengths).tobytes())
    assert results[0] == results[1]


@every_kernel
def test_views_run_without_a_copy(backend, rng, kernel):
    fused = nk.asarray(random(rng, (2, 50, 3, 2, 64), nk.bfloat16))
    q, k, v = (fused[:, :length, i].swapaxes(1, 2) for i, length in enumerate((7, 45, 45)))
    check(kernel, attention, q, k, v, causal=True)
    with forcing(kernel):
        assert nk.explain(attention, q, k, v).scratch_bytes == 0


@on("wgmma", "mma")
def test_awkward_layouts(backend, rng, kernel):
    q, k, v = inputs(rng, 2, 2, 2, 18, 40)
    shifted = nk.asarray(np.append(q.flat[:1], q))[1:].reshape(q.shape)
    check(kernel, attention, shifted, nk.asarray(k)[:, :, ::-1], np.broadcast_to(v[:1, :1], v.shape))


@on("wgmma", "decode")
def test_an_odd_head_size_reads_nothing_beyond_it(backend, rng, kernel):
    arrays = inputs(rng, 1, 2, 1, 5, 30)
    for array in arrays:
        array[..., 60:] = 1e30
    check(kernel, attention, *(nk.asarray(array)[..., :60] for array in arrays))


@on("wgmma", "mma")
def test_packed_sequences(backend, rng, kernel):
    q_starts, k_starts = [0, 0, 3, 3, 140, 141, 200], [0, 5, 9, 9, 160, 300, 300]
    q, k, v = (x[0].swapaxes(0, 1).copy() for x in inputs(rng, 1, 4, 2, 205, 310))
    k[:5] = v[:5] = v[300:] = q[200:] = np.nan
    for causal in (False, True):
        got = check(kernel, nk.varlen_attention, q, k, v, q_starts, k_starts, causal=causal)
        assert not got[141:].any()
    v[160:] = np.nan  # a neighbour's NaN must stay its own
    with forcing(kernel):
        assert nk.varlen_attention(q, k, v, q_starts, k_starts, causal=True)[:140].tobytes() == got[:140].tobytes()
        wild = nk.asarray([7, 900, -4, 100, 50, 2**40, 3])  # they must not hang or overrun
        with pytest.raises(ValueError, match="cu_seqlens_"):
            nk.asnumpy(nk.varlen_attention(q, k, v, wild, wild))


@on("wgmma", "decode")
def test_pages(backend, rng, kernel):
    q, k, v = inputs(rng, 3, 4, 2, 3, 192)
    k[0, :, 150:] = v[0, :, 150:] = np.nan
    for page_size in (16, 48) if kernel == "wgmma" else (1, 3, 64):
        k_pages, v_pages, table = in_pages(rng, k, v, page_size)
        table[2, 64 // page_size + 1 :] = -1
        check(kernel, nk.paged_attention, q, k_pages, v_pages, table, [150, 192, 33], q_lengths=[3, 1, 3])


@pytest.mark.parametrize(
    ("kernel", "dtype"),
    [("decode", nk.bfloat16), ("tiled", np.float32), pytest.param("tiled", np.float64, marks=exhaustive)],
)
def test_split_keys(backend, rng, kernel, dtype):
    q, k, v = inputs(rng, 1, 4, 1, 2, 2600, dtype=dtype)
    with forcing(kernel):
        assert nk.explain(attention, q, k, v).config.splits > 1
    for length in (2600, 700, 1, 0):
        check(kernel, attention, q, k, v, kv_lengths=[length], causal=True)


def test_one_graph_serves_every_step(backend, rng):
    q, k, v = inputs(rng, 2, 4, 1, 1, 40)
    k_cache, v_cache = nk.zeros(k.shape, dtype=k.dtype), nk.zeros(v.shape, dtype=v.dtype)

    def step(q, k, v, positions, lengths):
        nk.append_kv(k_cache, v_cache, k, v, positions)
        return attention(q, k_cache, v_cache, kv_lengths=lengths)

    def arguments(t):
        return map(nk.asarray, (q, k[:, :, t : t + 1], v[:, :, t : t + 1], [t, t], [t + 1, t + 1]))

    graph = nk.capture(step, *arguments(0))
    for t in range(3):
        assert_close(graph(*arguments(t)), expected(attention, q, k, v, kv_lengths=t + 1)[0], 0.005)


@pytest.mark.targets("sm_75")
@pytest.mark.parametrize(
    ("dtype", "head_dim", "head_dim_v"), [(np.float64, 512, 512), (np.float32, 1, 3), (np.float16, 96, 96)]
)
def test_the_oldest_card(backend, rng, dtype, head_dim, head_dim_v):
    q, k, v = inputs(rng, 1, 2, 1, 37, 70, head_dim, head_dim_v, dtype)
    check("mma" if dtype == np.float16 else "tiled", attention, q, k, v, causal=True)


@pytest.mark.parametrize(
    "head_dim", [128, 256, *(pytest.param(head_dim, marks=exhaustive) for head_dim in (32, 96, 160, 192))]
)
@on("wgmma")
def test_head_sizes(backend, rng, kernel, head_dim):
    check(kernel, attention, *inputs(rng, 2, 2, 1, 200, 270, head_dim), causal=True, kv_lengths=[270, 100])


def test_the_tile_of_an_a100_with_32_rows_to_a_warp_and_one_stage(backend, rng):
    arrays, settings = inputs(rng, 2, 2, 1, 150, 200, 128), {"causal": True, "kv_lengths": [200, 70]}
    config = program_of(attention, tuple(arrays), settings, A100).choices[0].config
    assert (config.warp_rows, config.stages) == (32, 1)
    with options.override(config=config):
        check("mma", attention, *arrays, **settings)


@exhaustive
@every_kernel
@pytest.mark.parametrize("head_dim", [64, 128, 256])
@pytest.mark.parametrize("causal", [False, True])
def test_every_candidate(backend, rng, kernel, head_dim, causal):
    arrays = inputs(rng, 1, hardware().multiprocessors - 1, 1, 300 if kernel != "decode" else 7, 420, head_dim)
    with forcing(kernel):
        choice = program_of(attention, tuple(arrays), {"causal": causal}).choices[0]
    for config in choice.kernel.candidates(choice.problem, hardware()):
        with options.override(config=config):
            check(kernel, attention, *arrays, causal=causal)


@exhaustive
@every_kernel
@pytest.mark.parametrize("scale", [-0.2, 0.0])
def test_scales_that_are_not_positive(backend, rng, kernel, scale):
    check(kernel, attention, *inputs(rng, 1, 1, 1, 9, 70), scale=scale, causal=True)
