"""Each kernel forced in turn, on ragged and uneven groups, against float64."""

from itertools import pairwise

import numpy as np
import pytest

import numbakern as nk
from numbakern.base import options
from numbakern.base.hardware import H100, KNOWN, T4
from numbakern.call.explain import program_of
from numbakern.gemm.dense.plans import GemvConfig, MmaConfig, SimtConfig
from numbakern.gemm.dense.wgmma_plans import WgmmaConfig
from tests.support.checks import assert_close, guarded, random, skip_unless_hopper, wide
from tests.support.compiling import compiled, float64_arithmetic
from tests.support.experts import bound, exact_grouped, exact_moe, layer, rare, scaled

BF16, F16, F32, F64 = nk.bfloat16, np.float16, np.float32, np.float64
WIDE, NARROW = WgmmaConfig(128, 256), WgmmaConfig(64, 128, consumers=1)
PINGPONG = WgmmaConfig(128, 128, pingpong=True)


def forced(kernel, config):
    if kernel == "wgmma":
        skip_unless_hopper()
    return options.override(kernel=kernel, config=config)


@pytest.mark.parametrize(
    ("kernel", "config", "dtype", "transposed", "gated"),
    [
        ("wgmma", WIDE, BF16, False, False),
        ("mma", None, F16, True, True),
        ("simt", None, F32, False, True),
        rare("gemv", None, F32, True, True),
        rare("gemv", None, F64, False, False),
        rare("wgmma", WIDE, F16, True, True),
        rare("wgmma", PINGPONG, BF16, False, True),
        rare("wgmma", NARROW, BF16, True, False),
        rare("mma", MmaConfig(128, 128, 2, 2), BF16, False, True),
        rare("mma", None, F64, False, False),
        rare("simt", SimtConfig(128, 128, 8, 8, 16), F32, False, True),
        rare("simt", SimtConfig(64, 128, 8, 8, 8, 3), F32, True, False),
        rare("simt", None, F64, True, True),
    ],
)
def test_ragged_groups(backend, rng, kernel, config, dtype, transposed, gated):
    """Experts are empty, or end inside a warp's rows or on a tile's edge. The rows past the last hold NaN."""
    sizes = [0, 3, 0, 6, 1, 0] if kernel == "gemv" else [0, 150, 1, 0, 128, 37, 0]
    offsets, n, k = np.cumsum([0, *sizes]), 136 * (1 + gated), 88
    x, weight = random(rng, (offsets[-1] + 5, k), dtype), scaled(rng, (len(sizes), n, k), dtype)
    x[offsets[-1] :], weight[0], bias = np.nan, np.nan, random(rng, (len(sizes), n), dtype)
    stored = nk.asarray(weight.mT.copy()).mT if transposed else weight
    with forced(kernel, config), guarded((len(x), 136), dtype) as y:
        nk.grouped_linear(x, stored, nk.asarray(offsets), bias, activation="silu", gated=gated, out=y)
    assert_close(y, exact_grouped(x, weight, offsets, bias, "silu", gated), bound(dtype, k), 30 * bound(dtype, k))
    assert not wide(y)[offsets[-1] :].any()


@pytest.mark.parametrize(
    ("kernel", "config", "dtype", "tokens"),
    [
        ("gemv", None, BF16, 1),
        ("wgmma", WIDE, BF16, 300),
        rare("wgmma", NARROW, F16, 9),
        rare("wgmma", NARROW, BF16, 1),
        rare("wgmma", PINGPONG, BF16, 300),
        rare("mma", None, F16, 70),
        rare("mma", None, F64, 9),
        rare("gemv", GemvConfig(4, 32, 4, 4), F32, 7),
        rare("simt", None, F32, 200),
        rare("simt", None, F16, 1),
    ],
)
def test_a_layer(backend, rng, kernel, config, dtype, tokens):
    """An expert that no token chooses holds NaN, and so does the weight of a pair that is skipped."""
    x, gate_up, down, weights, experts = layer(rng, dtype, tokens, top_k=3, width=136, inner=72)
    experts[experts == 2], experts[::4, 1] = 4, -1
    gate_up[2], down[2], weights[::4, 1] = np.nan, np.nan, np.nan
    with forced(kernel, config), guarded(x.shape, dtype) as y:
        nk.moe(x, gate_up, down, weights, nk.asarray(experts), out=y)
    error = 1.5 * bound(dtype, 136)
    assert_close(y, exact_moe(x, gate_up, down, weights, experts), error, 20 * error)


@pytest.mark.parametrize(
    ("kernel", "dtype", "n", "k"),
    [("wgmma", BF16, 136, 72), rare(None, F16, 21, 35), rare("mma", F64, 20, 34), rare("simt", F32, 130, 67)],
)
def test_the_gradient_of_the_weights(backend, rng, kernel, dtype, n, k):
    """The NaN in one expert's rows, and in those past the last, must reach no other's sums."""
    offsets = np.cumsum([0, 0, 70, 1, 64, 0, 3, 5])
    x, dy = random(rng, (offsets[-1] + 2, k), dtype), random(rng, (offsets[-1] + 2, n), dtype)
    x[offsets[-2] :] = dy[offsets[-2] :] = np.nan
    with forced(kernel, None):
        dweight = wide(nk.vjp(nk.grouped_linear, x, scaled(rng, (7, n, k), dtype), offsets)[1](dy)["weight"])
    exact = np.array([wide(dy[begin:end]).T @ wide(x[begin:end]) for begin, end in pairwise(offsets[:-1])])
    assert_close(dweight[:-1], exact, bound(dtype, 70), 20 * bound(dtype, 70))
    assert not dweight[[0, 4]].any() and np.isnan(dweight[-1]).all()


def qwen(dtype, tokens):
    shapes = (tokens, 2048), (128, 1536, 2048), (128, 2048, 768), (tokens, 8)
    return *(np.empty(shape, dtype) for shape in shapes), np.zeros((tokens, 8), np.int64)


@pytest.mark.parametrize(("tokens", "launches"), [(1, 3), (32, 4), (4096, 4)])
def test_a_layer_takes_few_launches_and_copies_no_weights(tokens, launches):
    for card in KNOWN:
        program = program_of(nk.moe, qwen(BF16, tokens), {}, card)
        assert len(program.launches) == launches
        assert program.scratch_bytes < tokens * 8 * (2 * (2048 + 768) + 16) + 8192


@pytest.mark.parametrize(
    ("card", "dtype", "tokens"),
    [
        (H100, BF16, 4096),
        *(rare(card, dtype, tokens) for card in (H100, T4) for dtype in (F16, F32, F64) for tokens in (1, 32, 4096)),
    ],
)
def test_it_does_not_spill(card, dtype, tokens):
    for binary in compiled(card, nk.moe, *qwen(dtype, tokens)):
        assert dtype == F64 or not float64_arithmetic(binary)
