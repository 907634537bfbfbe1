import numpy as np
import pytest

import numbakern as nk
from tests.attention.oracle import assert_refused
from tests.support.checks import random

pytestmark = [pytest.mark.targets("numpy", "sm_75"), pytest.mark.usefixtures("backend")]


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
