"""What attention would launch on real cards."""

import numpy as np
import pytest

import numbakern as nk
from numbakern.base import options
from numbakern.base.hardware import A100, H100, KIB, KNOWN, RTX_4090, T4
from numbakern.call.explain import program_of
from tests.support.compiling import compiled, float64_arithmetic

attention = nk.scaled_dot_product_attention
exhaustive = pytest.mark.exhaustive


def arrays(queries, keys, head_dim, dtype=nk.bfloat16, batch=2):
    return tuple(
        np.empty((batch, heads, length, head_dim), dtype) for heads, length in ((8, queries), (2, keys), (2, keys))
    )


@pytest.mark.parametrize(
    ("card", "queries", "head_dim", "dtype", "kernel"),
    [
        (H100, 512, 128, nk.bfloat16, "wgmma"),
        (H100, 1, 128, nk.bfloat16, "decode"),
        (H100, 512, 272, np.float16, "tiled"),
        (H100, 1, 64, np.float32, "tiled"),
        (A100, 512, 80, nk.bfloat16, "mma"),
        (T4, 512, 64, np.float16, "mma"),
        (T4, 512, 64, nk.bfloat16, "tiled"),
    ],
)
def test_every_feature_stays_on_the_kernel_of_its_shape(card, queries, head_dim, dtype, kernel):
    features = {"mask": np.ones(600, bool), "softcap": 9, "kv_lengths": [1, 2], "score_mod": lambda s, b, h, i, j: s}
    for settings in ({}, features):
        assert (
            program_of(attention, arrays(queries, 600, head_dim, dtype), settings, card).choices[0].kernel.name
            == kernel
        )


@pytest.mark.parametrize("card", KNOWN, ids=lambda card: card.architecture)
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_tiles_fit_shared_memory(card, dtype):
    for head_dim in (1, 64, 96, 128, 192, 256, 512):
        for queries in (1, 7, 500):
            for launch in program_of(attention, arrays(queries, 500, head_dim, dtype), {}, card).launches:
                assert launch.geometry.shared_bytes <= card.shared_per_block


def test_the_largest_head_fits_48_kib():
    card = type(T4)(**vars(T4) | {"shared_per_block": 48 * KIB})
    (launch,) = program_of(attention, arrays(500, 500, 512, np.float64), {}, card).launches
    assert launch.geometry.shared_bytes <= 48 * KIB


def test_lengths_share_a_few_kernels():
    programs = [program_of(attention, arrays(n, n, 64), {"causal": True}, H100) for n in range(1, 300)]
    assert len({launch.source for program in programs for launch in program.launches}) <= 6


@pytest.mark.parametrize("card", [H100, A100, T4], ids=lambda card: card.architecture)
def test_a_long_sequence_takes_no_scratch(card):
    x = np.empty((1, 1, 131072, 64), np.float16)
    assert program_of(attention, (x, x, x), {"causal": True}, card).scratch_bytes < KIB


@pytest.mark.parametrize(
    ("card", "kernel", "head_dim", "instruction"),
    [
        *((H100, "wgmma", head_dim, "wgmma.mma_async") for head_dim in (64, 128, 256)),
        (H100, "decode", 64, "mma.sync"),
        (H100, "tiled", 64, "fma.rn.f32"),
        *(
            pytest.param(card, "mma", head_dim, "mma.sync", marks=exhaustive)
            for card in KNOWN[1:]
            for head_dim in (128, 256)
        ),
        pytest.param(RTX_4090, "decode", 256, "mma.sync", marks=exhaustive),
        pytest.param(T4, "tiled", 512, "fma.rn.f32", marks=exhaustive),
    ],
)
def test_kernels_compile_cleanly(card, kernel, head_dim, instruction):
    with options.override(kernel=kernel):
        (binary,) = compiled(card, attention, *arrays(1 if kernel == "decode" else 200, 200, head_dim))
    assert instruction in binary.ptx
    assert not float64_arithmetic(binary)


def test_a_float64_mask_is_not_mistaken_for_none():
    """NumPy's float64 dtype equals None, yet their kernels must not share compiled methods."""
    from numba.cuda.typing.typeof import typeof

    from numbakern.attention.mask import Mask
    from numbakern.attention.problem import Traits

    masked, plain = (Mask(Traits(np.dtype("f4"), 16, 16, mask=mask)) for mask in (np.dtype("f8"), None))
    assert typeof(masked) != typeof(plain)
