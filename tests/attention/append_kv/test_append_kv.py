from functools import partial

import numpy as np
import pytest

import numbakern as nk
from numbakern.base.dtypes import FP8_E4M3, FP8_E5M2
from tests.attention.oracle import assert_refused
from tests.support.checks import random

pytestmark = [pytest.mark.targets("numpy", "sm_75"), pytest.mark.usefixtures("backend")]
exhaustive = pytest.mark.exhaustive


@pytest.mark.parametrize("place", [nk.asarray, np.array])
@pytest.mark.parametrize("paged", [False, True])
def test_only_the_new_tokens_change(rng, place, paged):
    table, positions = np.array([[3, 0, 5], [1, 4, 2]]), [2, 9]
    new = random(rng, (2, 2, 3, 16), np.float16), random(rng, (2, 3, 2, 5), np.float32).swapaxes(1, 2)
    wanted = [random(rng, (*((6, 4, 2) if paged else (2, 2, 12)), x.shape[3]), np.float16) for x in new]
    caches = [place(cache.copy()) for cache in wanted]
    assert nk.append_kv(*caches, *new, positions, page_table=table if paged else None) is None
    for cache, want, x in zip(caches, wanted, new, strict=True):
        for batch, token in np.ndindex(2, 3):
            at = positions[batch] + token
            want[(table[batch, at // 4], at % 4) if paged else (batch, slice(None), at)] = x[batch, :, token]
        np.testing.assert_array_equal(nk.asnumpy(cache), want)


@pytest.mark.parametrize("place", [nk.asarray, np.array])
def test_a_negative_position_skips_its_sequence(place):
    new, cache = np.ones((3, 1, 2, 4), np.float32), nk.zeros((2, 3, 1, 3, 4), dtype=np.float32)
    nk.append_kv(cache[0], cache[1], new, new, place([-1, 1, -(2**33)]))
    assert nk.asnumpy(cache)[:, :, 0, :, 0].tolist() == [[[0, 0, 0], [0, 1, 1], [0, 0, 0]]] * 2


@pytest.mark.parametrize("place", [nk.asarray, np.array])
def test_padding_is_not_written(place):
    """The tables are padded with another sequence's page, and with one that does not exist."""
    new = np.arange(1, 16, dtype=np.float32).reshape(3, 1, 5, 1).repeat(4, axis=3)
    pages, table = nk.zeros((2, 3, 2, 1, 4), dtype=np.float32), place([[0, 1], [2, 0], [-1, -1]])
    nk.append_kv(pages[0], pages[1], new, new, place([0, 1, 9]), page_table=table, lengths=place([3, 1, 0]))
    assert nk.asnumpy(pages)[..., 0, 0].tolist() == [[[1, 2], [3, 0], [0, 6]]] * 2

    cache = nk.zeros((2, 3, 1, 3, 4), dtype=np.float32)
    nk.append_kv(cache[0], cache[1], new, new, place([0, 2, 3]), lengths=place(np.uint8([2, 1, 0])))
    assert nk.asnumpy(cache)[:, :, 0, :, 0].tolist() == [[[1, 2, 0], [0, 0, 6], [0, 0, 0]]] * 2


@pytest.mark.parametrize(
    ("positions", "lengths", "page", "message"),
    [
        ([-1, 3], [2, 2], 1, "positions holds 3; expected values from 0 to 2, so that the new tokens fit the cache"),
        ([-1, 4], [2, 1], 1, "positions holds 4; expected values from 0 to 3"),
        ([-1, 2**33], [2, 2], 1, "positions holds 8589934592;"),
        (np.uint64([0, 2**64 - 1]), [0, 2], 1, "positions holds"),
        ([-1, 0], [2, 3], 1, "lengths holds 3; expected values from 0 to 2"),
        ([-1, 0], [-1, 0], 1, "lengths holds -1;"),
        ([-1, 2], [2, 2], 2, "page_table holds 2; expected values from 0 to 1, the pages of k_cache"),
        ([-1, 2], [2, 1], -(2**32), "page_table holds -4294967296;"),
    ],
)
def test_a_token_with_no_place_is_an_error(positions, lengths, page, message):
    new, pages = np.ones((2, 1, 2, 4), np.float32), nk.zeros((2, 2, 2, 1, 4), dtype=np.float32)

    def append(positions, lengths, table):
        nk.append_kv(pages[0], pages[1], new, new, positions, page_table=table, lengths=lengths)

    assert_refused(message, append, positions, lengths, [[-1, -1], [0, page]])
    assert not nk.asnumpy(pages).any()


def test_a_full_dense_cache_is_an_error():
    new, cache = np.ones((1, 1, 1, 4), np.float32), nk.zeros((2, 1, 1, 3, 4), dtype=np.float32)
    assert_refused("positions holds 3;", lambda positions: nk.append_kv(cache[0], cache[1], new, new, positions), [3])
    assert not nk.asnumpy(cache).any()


@pytest.mark.parametrize(
    ("shape", "positions", "table", "message"),
    [
        ((1, 2, 4, 8), [3], None, "positions holds 3; expected values from 0 to 2"),
        ((1, 3, 4, 8), [0], None, r"k_cache has shape \(1, 3, 4, 8\); expected \(1, 2, 4, 8\)"),
        ((1, 2, 1, 8), [0], None, "k has 2 tokens"),
        ((3, 4, 2, 8), [3], [[0, 3]], "page_table holds 3"),
    ],
)
def test_bad_arguments_write_nothing(shape, positions, table, message):
    caches, new = np.zeros((2, *shape)), np.ones((1, 2, 2, 8))
    with pytest.raises(ValueError, match=message):
        nk.append_kv(*caches, new, new, positions, page_table=table)
    assert not caches.any()


@pytest.mark.parametrize("place", [nk.asarray, np.array])
@pytest.mark.parametrize("paged", [False, True])
def test_packed_tokens_go_where_padded_ones_do(rng, place, paged):
    """One sequence is empty, one is skipped, and the last two tokens are padding."""
    lengths, positions, table = [3, 0, 2, 4], place([1, 9, -1, 2]), place(rng.permutation(8).reshape(4, 2))
    padded = random(rng, (2, 4, 2, 4, 8), np.float16)
    packed = np.concatenate([padded[:, b, :, :n] for b, n in enumerate(lengths)] + [padded[:, 0, :, :2]], axis=2)
    got, want = nk.zeros((2, 2, *((8, 3, 2) if paged else (4, 2, 6)), 8), dtype=np.float16)
    common = {"positions": positions, "page_table": table if paged else None}
    nk.append_kv(*want, *padded, lengths=lengths, **common)
    nk.append_kv(*got, *packed.swapaxes(1, 2), cu_seqlens=place(np.cumsum([0, *lengths])), **common)
    assert np.count_nonzero(nk.asnumpy(got)) == 2 * 7 * 2 * 8
    np.testing.assert_array_equal(nk.asnumpy(got), nk.asnumpy(want))


@pytest.mark.parametrize(
    ("cu_seqlens", "message"),
    [
        ([0, 1, 2, 4], "cu_seqlens holds 4; expected values from 0 to 3, the tokens of k"),
        ([0, -1, 2, 3], "cu_seqlens holds -1;"),
        ([1, 1, 2, 3], "cu_seqlens starts at 1;"),
        ([0, 2, 1, 3], "cu_seqlens falls from 2 to 1;"),
        ([0, 3, 3, 3], "positions holds 0; expected values from 0 to -1"),
    ],
)
def test_bad_cu_seqlens_reach_no_other_cache(cu_seqlens, message):
    new, cache = np.ones((3, 1, 8), np.float16), nk.zeros((2, 5, 1, 2, 8), dtype=np.float16)
    append = partial(nk.append_kv, *cache[:, 1:4], new, new)
    assert_refused(message, lambda positions, starts: append(positions, cu_seqlens=starts), [0, 0, 0], cu_seqlens)
    assert not nk.asnumpy(cache)[:, ::4].any()


def test_packed_tokens_of_no_sequence_are_padding():
    new, pages = np.ones((3, 1, 8), np.float16), nk.zeros((2, 2, 2, 1, 8), dtype=np.float16)
    nk.append_kv(*pages, new, new, np.zeros(0, int), page_table=np.zeros((0, 1), int), cu_seqlens=nk.asarray([0]))
    assert not nk.asnumpy(pages).any()


@pytest.mark.parametrize("packed", [False, True])
def test_a_cache_with_no_values_and_no_heads(packed):
    pages, new = nk.zeros((3, 2, 8), dtype=np.float16), np.arange(1, 5, dtype=np.float16).repeat(8).reshape(2, 2, 8)
    new, starts = (new.reshape(4, 8), [0, 2, 4]) if packed else (new, None)
    nk.append_kv(pages, None, new, None, [1, 0], page_table=[[2, 0], [1, -1]], cu_seqlens=starts)
    assert nk.asnumpy(pages)[..., 7].tolist() == [[2, 0], [3, 4], [0, 1]]


@pytest.mark.parametrize(
    ("fp8", "dtype", "size"),
    [(FP8_E4M3, nk.bfloat16, 16), (FP8_E5M2, np.float32, 5), pytest.param(FP8_E4M3, np.float64, 6, marks=exhaustive)],
)
def test_fp8_is_divided_by_its_scale_and_rounded_once(rng, fp8, dtype, size):
    new = (random(rng, (2, 2, 3, 9, size), np.float64) * 2.0 ** rng.integers(-12, 6, size)).astype(dtype)
    caches, scales = nk.asarray(np.zeros(new.shape, fp8)), np.float32([[0.3, 1.7, -2], [0.7] * 3])
    nk.append_kv(*caches, *new, 0, k_scale=nk.asarray(scales[0]), v_scale=0.7)
    want = (new.astype(np.float32) / scales[:, None, :, None, None]).astype(fp8)
    assert nk.asnumpy(caches).tobytes() == want.tobytes()


@pytest.mark.parametrize(("fp8", "largest"), [(FP8_E4M3, 448), (FP8_E5M2, 57344)])
def test_fp8_saturates_and_keeps_zeros(fp8, largest):
    new = np.float32([largest, largest * 1.1, -1e30, np.inf, np.nan, 0, 1e-40]).reshape(1, 1, 1, 7)
    caches = nk.asarray(np.zeros((2, *new.shape), fp8))
    nk.append_kv(*caches, new, new, 0, v_scale=0)
    common = [largest, largest, -largest, largest, np.nan, 0]
    np.testing.assert_array_equal(nk.asnumpy(caches).astype(float).reshape(2, 7), [[*common, 0], [*common, largest]])


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"v": None}, TypeError, "v is None; expected an array, or None for both"),
        ({"v_scale": 2.0}, TypeError, "v_scale is given, but its cache has dtype float64"),
        ({"v": None, "v_cache": None, "v_scale": 1}, TypeError, "v_scale is given, but it has no cache"),
        ({"k_scale": np.ones(3)}, ValueError, r"k_scale has shape \(3,\); expected \(\) or \(2,\)"),
        ({"k_scale": np.nan}, ValueError, "k_scale is nan; expected a finite number"),
        ({"cu_seqlens": [0, 1]}, ValueError, r"k has shape \(1, 2, 1, 4\); expected \(T, Hkv, D\)"),
    ],
)
def test_arguments_that_do_not_go_together(changes, error, message):
    new = np.ones((1, 2, 1, 4))
    arguments = {"k_cache": np.zeros(new.shape, FP8_E4M3), "v_cache": np.zeros(new.shape), "k": new, "v": new}
    with pytest.raises(error, match=message):
        nk.append_kv(positions=0, **arguments | changes)
