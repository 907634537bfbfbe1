"""The wide-key kernels, at the edges that are their own."""

import numpy as np
import pytest

import numbakern as nk
from numbakern.base import options
from numbakern.base.hardware import H100
from numbakern.call.explain import program_of
from numbakern.scans.wide_keys.plans import PanelsConfig, RecurrentConfig
from tests.scans import sequence_ops as ops
from tests.scans.sequence_ops import check, expected, with_random_state
from tests.support.checks import assert_close, epsilon, guarded

both = pytest.mark.targets("sm_90", "numpy")
exhaustive = pytest.mark.exhaustive


@pytest.mark.parametrize("model", [ops.recurrent_attention, ops.rwkv8], ids=["bdh", "rwkv8"])
@pytest.mark.parametrize(
    ("length", "sizes"),
    [
        (13, {"heads": 1, "keys": 530, "values": 3, "value_heads": 1}),
        (270, {"keys": 37, "values": 131, "value_heads": 1}),
    ],
    ids=["wide", "long"],
)
def test_triangle(backend, rng, model, length, sizes):
    with nk.options(kernel="triangle"):
        check(model, model(rng, np.float32, 1, length, **sizes))


@pytest.mark.parametrize("kernel", ["triangle", "recurrent"])
def test_rwkv8_with_decays_whose_inverse_powers_overflow(backend, rng, kernel):
    given = ops.rwkv8(rng, np.float32, 1, 128)
    given["decay"][:, :3] = 0, 1e-9, 1
    given["q"] += 0.1
    with nk.options(kernel=kernel):
        check(ops.rwkv8, given)


def test_recurrent_blocks_take_several_tiles_of_the_keys(backend, rng):
    given = ops.recurrent_attention(rng, np.float32, 1, 11, keys=300, values=130)
    with options.override(kernel="recurrent", config=RecurrentConfig(16, 4)):
        check(ops.recurrent_attention, with_random_state(rng, ops.recurrent_attention, given))


@both
@pytest.mark.parametrize("dtype", [np.float32, nk.bfloat16, pytest.param(np.float64, marks=exhaustive)])
def test_dense_attention_in_panels(backend, rng, dtype):
    given = ops.recurrent_attention(rng, dtype, 2, 45, value_heads=1)
    want = expected(ops.recurrent_attention, given)[0]
    with options.override(kernel="panels", config=PanelsConfig(24)), guarded(want.shape, dtype) as y:
        assert_close(
            nk.dense_causal_attention(**given, out=y), want, epsilon(dtype) * (1 if dtype is nk.bfloat16 else 4)
        )


def test_attention_holds_no_square_of_scores():
    def scratch(length):
        q = np.empty((1, length, 1, 64), np.float32)
        return program_of(nk.dense_causal_attention, (q, q), {}, H100).scratch_bytes

    assert scratch(1 << 16) < 2**32 // 4 and scratch(1 << 16) <= 10 * scratch(1 << 13)
