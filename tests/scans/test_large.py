"""Sizes that only a GPU reaches."""

import numpy as np
import pytest

import numbakern as nk
from tests.scans import sequence_ops as ops
from tests.scans.sequence_ops import check, with_random_state
from tests.support.checks import random

pytestmark = pytest.mark.gpu


def test_a_line_longer_than_32_bits_count():
    length = 2**31 + 5000
    y = nk.cumsum(nk.full(length, 1, dtype=np.uint8), dtype=np.uint8)
    np.testing.assert_array_equal(y[-9000:], (np.arange(length - 9000, length) + 1).astype(np.uint8))


@pytest.mark.parametrize(("shape", "axis"), [((1 << 25,), 0), ((1 << 18, 32), 0), ((66000, 40), 1)])
def test_sums_are_right_and_repeat_their_bits(rng, shape, axis):
    whole = rng.integers(-2, 3, shape, np.int8).astype(np.float32)
    np.testing.assert_array_equal(nk.cumsum(whole, axis), whole.cumsum(axis))
    x = nk.asarray(whole * np.float32(np.pi))
    first = nk.asnumpy(nk.cumsum(x, axis))
    assert all(np.array_equal(nk.asnumpy(nk.cumsum(x, axis)), first) for _ in range(5))


def test_rows_far_apart(rng):
    room, rows = nk.empty((3, 2**30), dtype=np.float16), random(rng, (3, 24), np.float16)
    room[:, :24] = rows
    weight = random(rng, (24, 2), np.float16)
    np.testing.assert_array_equal(nk.cumsum(room[:, :24], 0), nk.cumsum(rows, 0))
    np.testing.assert_array_equal(nk.causal_conv1d(room[None, :, :24], weight), nk.causal_conv1d(rows[None], weight))


def test_the_callers_stream_is_used():
    torch = pytest.importorskip("torch")
    x, side = torch.zeros(1024, device="cuda"), torch.cuda.Stream()
    nk.cumsum(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(10_000_000)
        x.fill_(1)
        y = nk.cumsum(x, stream=side)
    assert nk.asnumpy(y)[-1] == 1024


@pytest.mark.parametrize("model", [ops.recurrent_attention, ops.rwkv8], ids=["bdh", "rwkv8"])
def test_the_widest_keys(rng, model):
    given = model(rng, np.float32, 1, 20, heads=1, keys=65536, values=8, value_heads=1)
    check(model, with_random_state(rng, model, given))
    with nk.options(kernel="triangle"):
        check(model, given)


def test_mamba1_of_a_models_size(rng):
    check(ops.mamba1_scan, ops.mamba1_scan(rng, nk.bfloat16, 1, 1000, 768, groups=1))
