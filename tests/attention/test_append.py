import numpy as np
import pytest

import numbakern as nk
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


@pytest.mark.targets("sm_75")
def test_tokens_with_no_place_on_the_device_are_dropped():
    new, cache = np.ones((3, 1, 2, 4), np.float32), nk.zeros((2, 3, 1, 3, 4), dtype=np.float32)
    nk.append_kv(cache[0], cache[1], new, new, nk.asarray([-1, 2, 2**33]))
    assert nk.asnumpy(cache)[:, :, 0, :, 0].tolist() == [[[0, 0, 0], [0, 0, 1], [0, 0, 0]]] * 2

    pages = nk.zeros((2, 2, 1, 1, 4), dtype=np.float32)
    nk.append_kv(pages[0], pages[1], new, new, 0, page_table=nk.asarray([[-1, 2], [9, 1], [-5, 77]]))
    assert nk.asnumpy(pages)[:, :, 0, 0, 0].tolist() == [[0, 1]] * 2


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
