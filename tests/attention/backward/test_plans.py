"""What attention's backward pass would launch on real cards."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import numbakern as nk
from numbakern.attention.grad import DENSE_BACKWARD
from numbakern.attention.settings import as_settings
from numbakern.base import dtypes, options
from numbakern.base.hardware import A100, H100, KIB, KNOWN, RTX_4090, T4
from numbakern.call.explain import program_of
from tests.support.compiling import compiled, float64_arithmetic

exhaustive = pytest.mark.exhaustive


def backward(tokens, head_dim, dtype=nk.bfloat16, heads=2, mask=None, deterministic=True):
    x, statistics = (
        np.empty((1, heads, tokens, head_dim), dtype),
        np.empty((1, heads, tokens, 2), dtypes.computed_as(np.dtype(dtype))),
    )
    parsed = as_settings(True, None, None, None, None, True)
    return partial(
        DENSE_BACKWARD,
        x,
        x,
        x,
        x,
        statistics,
        x,
        None,
        None,
        mask,
        None,
        None,
        settings=parsed,
        deterministic=deterministic,
    )


def planned(card, *args, **kwargs):
    return program_of(backward(*args, **kwargs), (), {}, card)


@pytest.mark.parametrize(
    ("card", "head_dim", "dtype", "kernel"),
    [
        (H100, 96, nk.bfloat16, "wgmma"),
        (H100, 256, nk.bfloat16, "mma"),
        (H100, 272, np.float16, "tiled"),
        (H100, 64, np.float32, "bf16x6_mma"),
        (RTX_4090, 64, np.float32, "tiled"),
        (RTX_4090, 256, nk.bfloat16, "mma"),
        (T4, 128, np.float16, "mma"),
        (T4, 256, np.float16, "mma"),
        (T4, 64, nk.bfloat16, "tiled"),
    ],
)
def test_masks_stay_on_the_kernel_of_their_shape(card, head_dim, dtype, kernel):
    for mask in (None, np.ones(500, bool), np.ones(500)):
        assert planned(card, 500, head_dim, dtype, mask=mask).choices[0].kernel.name == kernel


@pytest.mark.parametrize("card", [*KNOWN, replace(T4, shared_per_block=48 * KIB)], ids=lambda card: card.architecture)
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_tiles_fit_shared_memory(card, dtype):
    for head_dim in (1, 64, 96, 128, 192, 256, 512):
        for launch in planned(card, 500, head_dim, dtype, mask=np.ones(500)).launches:
            assert launch.geometry.shared_bytes <= card.shared_per_block


def test_lengths_share_their_kernels():
    assert len({launch.source for tokens in range(1, 300) for launch in planned(H100, tokens, 64).launches}) == 4


@pytest.mark.parametrize(("card", "token_bytes"), [(H100, 4 * 64 + 33), (A100, 29), (T4, 29)])
def test_scratch_grows_with_the_tokens_alone(card, token_bytes):
    assert planned(card, 131072, 64, np.float16, heads=1).scratch_bytes <= 131072 * token_bytes


@pytest.mark.parametrize(
    ("card", "kernel", "head_dim", "deterministic", "instruction"),
    [
        (H100, "wgmma", 64, True, "wgmma.mma_async"),
        (H100, "wgmma", 128, False, "wgmma.mma_async"),
        (H100, "mma", 64, True, "mma.sync"),
        (H100, "tiled", 64, True, "fma.rn.f32"),
        pytest.param(H100, "wgmma", 64, False, "wgmma.mma_async", marks=exhaustive),
        pytest.param(H100, "wgmma", 128, True, "wgmma.mma_async", marks=exhaustive),
        *(
            pytest.param(card, "mma", head_dim, True, "mma.sync", marks=exhaustive)
            for card in (A100, H100)
            for head_dim in (128, 256)
        ),
        pytest.param(H100, "tiled", 192, True, "fma.rn.f32", marks=exhaustive),
        pytest.param(T4, "tiled", 512, True, "fma.rn.f32", marks=exhaustive),
    ],
)
def test_kernels_compile_cleanly(card, kernel, head_dim, deterministic, instruction):
    with options.override(kernel=kernel):
        binaries = compiled(card, backward(200, head_dim, deterministic=deterministic))
    assert instruction in binaries[1].ptx
    assert not any(map(float64_arithmetic, binaries))
