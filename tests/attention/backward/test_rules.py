"""`nk.vjp` of attention and of `rope`: the definitions against central differences, and the kernels."""

import numpy as np
import pytest

import numbakern as nk
from tests.attention.oracle import inputs
from tests.attention.rope.test_rope import tables
from tests.support.checks import assert_close, epsilon, random
from tests.support.gradients import check_against_numpy, check_differences

attention = nk.scaled_dot_product_attention
on_the_host = pytest.mark.targets("numpy", gpu=False)
MASKS = np.random.default_rng(2).standard_normal((2, 1, 7, 9))


@on_the_host
@pytest.mark.parametrize("return_lse", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"causal": True, "scale": -0.7},
        {"window": (2, 1), "softcap": 0.8},
        {"causal": True, "q_lengths": [7, 4], "kv_lengths": [3, 8]},
        {"mask": MASKS > 0.8},
        {"mask": np.where(MASKS > 1, -np.inf, MASKS), "softcap": 2, "kv_lengths": [0, 9]},
    ],
)
def test_attention_has_its_gradients(backend, rng, settings, return_lse):
    arrays = inputs(rng, 2, 4, 2, 7, 9, 5, 3, np.float64)
    check_differences(attention, *arrays, return_lse=return_lse, expect="qkv", **settings)


@on_the_host
@pytest.mark.parametrize("only_dy", [False, True])
def test_packed_attention_has_its_gradients(backend, rng, only_dy):
    q, k, v = (x[0].swapaxes(0, 1) for x in inputs(rng, 1, 4, 2, 12, 14, 5, 3, np.float64))
    starts = [0, 0, 4, 9, 11], [0, 2, 9, 12, 12]
    check_differences(nk.varlen_attention, q, k, v, *starts, causal=True, return_lse=True, only_dy=only_dy)


@pytest.mark.targets("sm_75")
def test_float64_kernels_have_the_gradients(backend, rng):
    arrays = inputs(rng, 1, 1, 1, 5, 9, 512, 512, np.float64)
    check_differences(attention, *arrays, causal=True, return_lse=True)


def test_from_the_forward_kernel_to_the_backward(backend, rng):
    arrays, rms = inputs(rng, 2, 3, 1, 150, 150), epsilon(nk.bfloat16)
    check_against_numpy(attention, *arrays, causal=True, return_lse=True, rms=rms, worst=40 * rms)


@on_the_host
def test_each_gradient_has_the_dtype_of_its_argument(backend, rng):
    q, k, v = inputs(rng, 1, 2, 1, 3, 4, 8, dtype=np.float32)
    check_against_numpy(attention, q.astype(np.float16), k, v.astype(nk.bfloat16), rms=0.01)


@pytest.mark.targets("numpy", "sm_90")
@pytest.mark.parametrize("shape", [(0, 2, 1, 3, 4), (1, 2, 1, 0, 4), (1, 2, 1, 3, 0), (1, 0, 1, 3, 4)])
def test_empty_arrays_give_zeros(backend, rng, shape):
    arrays = inputs(rng, *shape)
    y, pullback = nk.vjp(attention, *arrays)
    for gradient, array in zip(pullback(np.ones_like(y)).values(), arrays, strict=True):
        assert gradient.shape == array.shape
        assert not gradient.any()


@on_the_host
def test_what_has_no_gradient_says_so_at_once(backend, rng):
    q, k, v = inputs(rng, 1, 1, 1, 2, 2)
    with pytest.raises(ValueError, match="no gradient: score_mod is given"):
        nk.vjp(attention, q, k, v, score_mod=lambda score, batch, head, i, j: score)
    with pytest.raises(ValueError, match="'paged_attention', which has no gradient"):
        nk.vjp(nk.paged_attention, q, k, v, [[0]], [1])


POSITIONS = [None, np.random.default_rng(3).integers(0, 50, (2, 37)), np.int32([[49], [4]])]


@on_the_host
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("positions", POSITIONS)
def test_rope_has_its_gradients(backend, rng, positions, interleaved):
    x, (cos, sin) = random(rng, (2, 3, 37, 7), np.float64), random(rng, (2, 50, 3), np.float64)
    check_differences(nk.rope, x, cos, sin, positions=positions, interleaved=interleaved, expect=("x", "cos", "sin"))


@pytest.mark.targets("sm_75")
@pytest.mark.parametrize("interleaved", [False, True])
def test_rope_on_the_device(backend, rng, interleaved):
    x = random(rng, (2, 37, 5, 96), nk.bfloat16).swapaxes(1, 2)
    for positions in POSITIONS:
        bounds = {"rms": {"x": epsilon(x.dtype) / 2, ...: 3e-7}, "worst": {"x": 0.03, ...: 1e-5}}
        check_against_numpy(nk.rope, x, *tables(50, 40), positions=positions, interleaved=interleaved, **bounds)


@pytest.mark.targets("numpy", "sm_75")
def test_rope_turns_back(backend, rng):
    x = random(rng, (1, 2, 5, 32), nk.bfloat16)
    y, pullback = nk.vjp(nk.rope, x, *tables(5, 16))
    assert_close(pullback(y)["x"], x, epsilon(x.dtype))
    y, pullback = nk.vjp(nk.rope, x[:0], *tables(5, 16))
    assert not pullback(y)["cos"].any()
