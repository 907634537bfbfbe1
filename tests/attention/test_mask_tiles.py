"""A mask's tiles are classified first: the empty ones are skipped, and only the partial ones read it."""

import numpy as np
import pytest

import numbakern as nk
from numbakern.base.dtypes import FP8_E4M3
from numbakern.base.hardware import A100, H100, T4
from numbakern.call.explain import program_of
from tests.attention.backward import oracle as backward
from tests.attention.oracle import assert_refused, check, forcing, in_pages, inputs
from tests.support.checks import wide

attention, exhaustive = nk.scaled_dot_product_attention, pytest.mark.exhaustive


def documents(queries, keys, *starts):
    """Each document sees itself. The last queries stand at the last keys."""
    document = np.searchsorted(starts, np.arange(keys), side="right")
    return document[-queries:, None] == document


def additive(mask, dtype):
    return np.where(mask, -0.0, -np.inf).astype(dtype)


def slow(*cases):
    return [pytest.param(*case, marks=exhaustive) for case in cases]


FORWARD = [("wgmma", nk.bfloat16), ("mma", nk.bfloat16)]
FORWARD += slow(("tiled", np.float32), ("bf16x6_wgmma", np.float32), ("bf16x6_mma", np.float32), ("dmma", np.float64))
BACKWARD = [("wgmma", nk.bfloat16), *slow(("mma", nk.bfloat16), ("tiled", np.float32), ("bf16x6_mma", np.float32))]


@pytest.mark.parametrize(("kernel", "dtype"), FORWARD)
def test_empty_full_and_partial_tiles(backend, rng, kernel, dtype):
    q, k, v = inputs(rng, 2, 2, 1, 300, 528, dtype=dtype)
    mask = documents(300, 528, 100, 250, 520)
    mask[128:256, 300] = mask[256:] = False  # a hole in a full tile, and a strip with no key at all
    mask[5, 527] = True
    check(kernel, attention, q, k, v, mask=mask)
    check(kernel, attention, q, k, v, mask=mask, causal=True, q_lengths=[300, 140], kv_lengths=[400, 528])


@pytest.mark.parametrize(("kernel", "dtype"), [*FORWARD, ("stream", nk.bfloat16), *slow(("decode", nk.bfloat16))])
def test_a_hidden_tile_is_never_read(backend, rng, kernel, dtype):
    """A NaN among its values would spread if it were."""
    q, k, v = inputs(rng, 2, 2, 1, 4, 1024, dtype=dtype)
    mask = np.ones((2, 1, 1, 1024), bool)
    mask[0, ..., 128:384] = mask[1, ..., 700:] = False
    want = check(kernel, attention, q, k, v, mask=mask)
    v[0, :, 128:384] = v[1, :, 768:] = np.nan
    with forcing(kernel):
        np.testing.assert_array_equal(wide(attention(q, k, v, mask=mask)), wide(want))


@pytest.mark.parametrize("dtype", [nk.bfloat16, *slow((np.float32,), (np.float64,))])
@pytest.mark.parametrize("head_dim", [64, *slow((128,), (256,))])
def test_additive_masks(backend, rng, dtype, head_dim):
    q, k, v = inputs(rng, 2, 2, 1, 200, 400, head_dim)
    bias = additive(np.stack([documents(200, 400, 128), documents(200, 400, 300)]), dtype)
    bias[0, :100, 130:200] = rng.standard_normal((100, 70))
    check("wgmma", attention, q, k, v, mask=bias)
    backward.check("wgmma" if head_dim < 256 else "mma", q, k, v, mask=bias)


LAYOUTS = {
    "odd rows": lambda mask: np.pad(mask, ((0, 0), (3, 2)), constant_values=True),
    "strided": lambda mask: np.repeat(mask, 2, axis=1),
    "transposed": lambda mask: mask.T.copy(),
    "reversed": lambda mask: mask[::-1, ::-1].copy(),
    "of queries": lambda mask: mask[:, 200:201],
    "of sequences": lambda mask: np.array([True, False]).reshape(2, 1, 1, 1),
}
VIEWS = {"odd rows": np.s_[:, 3:-2], "strided": np.s_[:, ::2], "reversed": np.s_[::-1, ::-1]}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides(backend, rng, layout):
    q, k, v = inputs(rng, 2, 1, 1, 150, 301)
    mask = documents(150, 301, 130, 256)
    mask[3, 0] = mask[140, 64] = mask[9, 300] = True
    stored = nk.asarray(LAYOUTS[layout](mask))
    view = stored.T if layout == "transposed" else stored[VIEWS.get(layout, ...)]
    want = check("wgmma", attention, q, k, v, mask=nk.asnumpy(view))
    with forcing("wgmma"):
        np.testing.assert_array_equal(wide(attention(q, k, v, mask=view)), wide(want))


def test_a_large_mask_is_classified_once_for_all_its_sequences(backend, rng):
    q, k, v = inputs(rng, 2, 1, 1, 384, 640)
    settings = {"mask": documents(384, 640, 300, 400), "kv_lengths": [640, 500]}
    check("wgmma", attention, q, k, v, **settings)
    first, second, _ = program_of(attention, (q, k, v), settings, H100).launches
    assert (first.geometry.grid[0], second.geometry.grid[0]) == (2, 2)  # 15 tiles by 8 warps, and then 2 sequences


@pytest.mark.parametrize(("kernel", "dtype"), BACKWARD)
def test_gradients(backend, rng, kernel, dtype):
    """Some blocks of queries are met by tiles of keys that are not neighbours, and some by none."""
    q, k, v = inputs(rng, 1, 2, 1, 400, 512, dtype=dtype)
    mask = documents(400, 512, 128, 390)
    mask[:256, :3], mask[256:384] = True, False
    backward.check(kernel, q, k, v, mask=mask, causal=True, q_lengths=[390], kv_lengths=[500])
    mask[:, 128:256] = False
    first = backward.check(kernel, q, k, v, mask=mask)
    k[:, :, 128:256] = np.nan
    with forcing(kernel):
        for got, want in zip(backward.backward(q, k, v, mask=mask)(), first, strict=True):
            np.testing.assert_array_equal(wide(got), wide(want))


@exhaustive
@pytest.mark.parametrize("settings", [{"softcap": 2.0}, {"deterministic": False}, {"scale": -0.2}], ids=str)
def test_gradients_with_other_settings(backend, rng, settings):
    backward.check("wgmma", *inputs(rng, 1, 2, 1, 300, 400, 128), mask=documents(300, 400, 128, 390), **settings)


@pytest.mark.targets("numpy", "sm_90")
def test_a_hidden_key_still_needs_its_page(backend, rng):
    q, k, v = inputs(rng, 1, 2, 1, 2, 256)
    *pages, table = in_pages(rng, k, v, 16)
    mask = np.arange(256) < 60
    if backend != "numpy":
        check("decode", nk.paged_attention, q, *pages, table, [250], mask=mask)
    table[0, 12] = 99
    assert_refused("page_table holds 99", lambda table: nk.paged_attention(q, *pages, table, [250], mask=mask), table)


@exhaustive
@pytest.mark.parametrize(("kernel", "queries"), [("wgmma", 200), ("stream", 2), ("mma", 200)])
@pytest.mark.parametrize(("dtype", "page_size"), [(nk.bfloat16, 1), (FP8_E4M3, 16)])
def test_small_pages_and_fp8(backend, rng, kernel, queries, dtype, page_size):
    q, k, v = inputs(rng, 2, 2, 1, queries, 656)
    mask = documents(queries, 656, 300, 600) | (np.arange(656) < 3)
    check(
        kernel,
        nk.paged_attention,
        q,
        *in_pages(rng, k.astype(dtype), v.astype(dtype), page_size),
        [656, 620],
        mask=mask,
    )


@pytest.mark.parametrize("card", [H100, A100, T4], ids=lambda card: card.architecture)
def test_the_lists_are_far_smaller_than_the_scores(card):
    x, mask = np.empty((4, 16, 16384, 64), np.float16), np.empty((16384, 16384), bool)
    assert program_of(attention, (x, x, x), {"mask": mask}, card).scratch_bytes < mask.size // 256
