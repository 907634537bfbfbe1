"""Decoding from a short cache in one launch, where a cluster's blocks combine their own splits."""

import numpy as np
import pytest

import numbakern as nk
from numbakern.attention.prefill.plans import MmaConfig
from numbakern.base import options
from numbakern.base.hardware import H100
from tests.attention.oracle import check, expected, in_pages, inputs
from tests.attention.test_overflow import overflowing
from tests.support.checks import assert_close, epsilon, skip_unless_hopper

attention = nk.scaled_dot_product_attention
CLUSTER = MmaConfig(1, 4, 64, 3, cluster=8)
exhaustive = pytest.mark.exhaustive


def test_a_step_of_one_sequence_takes_one_launch(rng):
    with options.override(backend="numpy", hardware=H100):
        found = nk.explain(attention, *inputs(rng, 1, 32, 8, 1, 1024, 128), kv_lengths=[700])
    assert found.launches == ("attention_mma",) and found.config == CLUSTER


@pytest.mark.parametrize(
    "settings",
    [
        {},
        pytest.param({"window": (100, 0), "sinks": np.linspace(-1, 3, 3, dtype=np.float32)}, marks=exhaustive),
        pytest.param({"mask": np.arange(600) // 70 % 3 == 0}, marks=exhaustive),
    ],
)
def test_some_blocks_have_no_keys(backend, rng, settings):
    skip_unless_hopper()
    (q, k, v), lengths = inputs(rng, 3, 3, 1, 2, 600), [600, 0, 70]
    for sequence, length in enumerate(lengths):
        k[sequence, :, length:] = v[sequence, :, length:] = np.nan
    settings = settings | {"kv_lengths": lengths, "q_lengths": [2, 2, 1], "causal": True}
    with options.override(config=CLUSTER):
        check("decode", attention, q, k, v, **settings)


@exhaustive
def test_pages_and_an_odd_head(backend, rng):
    skip_unless_hopper()
    q, k, v = inputs(rng, 1, 4, 1, 1, 320, 56, 52, np.float16)
    with options.override(config=CLUSTER):
        check("decode", nk.paged_attention, q, *in_pages(rng, k, v, 16), [317])


def test_a_score_that_overflows_in_one_split(backend, rng):
    skip_unless_hopper()
    arrays, tame, mask = overflowing(rng, nk.bfloat16, 130)
    with options.override(kernel="decode", config=CLUSTER):
        got = attention(*arrays)
    assert_close(got, expected(attention, *tame, mask=mask)[0], epsilon(nk.bfloat16))
