"""Sizes that only a GPU can run."""

import numpy as np
import pytest

import numbakern as nk
from tests.support.checks import assert_close, random, skip_unless_hopper, wide

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("dtype", "precision", "rms"),
    [
        (nk.bfloat16, "highest", 4e-3),
        (np.float32, "highest", 2e-6),
        (np.float32, "tf32x3", 2e-6),
        (np.float32, "high", 1e-5),
        (np.float32, "tf32", 6e-4),
        (np.float64, "highest", 4e-15),
    ],
)
def test_many_waves_of_ragged_tiles(rng, dtype, precision, rms):
    a, b = random(rng, (3001, 1000), dtype), random(rng, (1000, 2504), dtype)
    assert_close(nk.matmul(a, b, precision=precision), wide(a) @ wide(b), rms, 15 * rms)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_more_products_than_the_second_axis_of_a_grid(rng, dtype):
    a, b = (rng.integers(-4, 4, (65536 + 3, 2, 2)).astype(dtype) for _ in range(2))
    np.testing.assert_array_equal(nk.matmul(a, b), a @ b)


@pytest.mark.parametrize("kernel", ["wgmma", "mma", "simt", "gemv"])
def test_offsets_past_32_bits(rng, kernel):
    if kernel == "wgmma":
        skip_unless_hopper()
    rows, weight = random(rng, (3, 64), np.float16), random(rng, (64, 64), np.float16)
    view = nk.empty(2**31 + 64, np.float16)
    view = view._derive(0, (3, 64), (2**31, 2), view.dtype)
    view[...] = rows
    with nk.options(kernel=kernel):
        assert_close(nk.linear(view, weight), wide(rows) @ wide(weight).T, 5e-4)


def test_a_dot_product_longer_than_32_bits():
    x = nk.zeros(2**31 + 16, np.int8)
    x[:: 2**20] = 2
    assert int(nk.matmul(x, x)) == 4 * (2**11 + 1)


def test_split_k_repeats_its_bits(rng):
    a, b = (nk.asarray(random(rng, shape, np.float16)) for shape in ((16, 8192), (8192, 512)))
    assert nk.explain(nk.matmul, a, b).config.splits > 1
    assert len({nk.asnumpy(a @ b).tobytes() for _ in range(20)}) == 1
