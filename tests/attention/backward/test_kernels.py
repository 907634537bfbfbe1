"""Each backward kernel against float64. Most tests keep to a head size of 64, so that they share compiled kernels."""

import numpy as np
import pytest

import numbakern as nk
from numbakern.base import options
from numbakern.call.explain import program_of
from tests.attention.backward.oracle import KERNELS, backward, check
from tests.attention.oracle import forcing, inputs
from tests.support.checks import hardware, random

every_kernel = pytest.mark.parametrize("kernel", KERNELS)
exhaustive = pytest.mark.exhaustive


def on(*kernels):
    """The given kernels by default, and the others in the exhaustive suite."""
    return pytest.mark.parametrize(
        "kernel", [name if name in kernels else pytest.param(name, marks=exhaustive) for name in KERNELS]
    )


def bits(gradients):
    return [nk.asnumpy(x).tobytes() for x in gradients]


@every_kernel
@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        ((1, 2, 2, 130, 257), {}),
        ((2, 3, 1, 150, 150), {"causal": True}),
        ((1, 2, 1, 270, 3), {"causal": True}),
        ((1, 4, 4, 1, 9), {}),
        ((3, 2, 1, 140, 200), {"causal": True, "q_lengths": [140, 0, 17], "kv_lengths": [0, 200, 131]}),
        ((1, 1, 1, 33, 300), {"window": (None, 5), "scale": 0.3}),
        ((1, 1, 1, 400, 530), {"window": (37, 11)}),
        ((2, 4, 1, 40, 200), {"window": (3, 0)}),
    ],
)
def test_ragged_shapes(backend, rng, kernel, shape, settings):
    check(kernel, *inputs(rng, *shape), **settings)


def test_unordered_sums(backend, rng):
    arrays = inputs(rng, 2, 2, 1, 200, 270, 128)
    check("wgmma", *arrays, causal=True, kv_lengths=[270, 100], deterministic=False)


@every_kernel
def test_a_cotangent_for_the_lse(backend, rng, kernel):
    """That of a query that sees no key counts for nothing, even if it is NaN."""
    d_lse = 5 * random(rng, (1, 2, 70), np.float32)
    d_lse[..., :20] = np.nan
    dq, _, _ = check(kernel, *inputs(rng, 1, 2, 1, 70, 50), causal=True, d_lse=d_lse)
    assert not dq[:, :, :20].any()


@exhaustive
@every_kernel
def test_a_cap_and_a_boolean_mask(backend, rng, kernel):
    q, k, v = inputs(rng, 2, 2, 1, 70, 150, head_dim=40, head_dim_v=80, dtype=np.float16)
    mask = rng.random((2, 1, 70, 150)) < 0.5
    mask[0, 0, 3], mask[1, 0, :, :130] = False, False
    dq, dk, dv = check(kernel, q, k, v, mask=mask, softcap=2.5, kv_lengths=[149, 150])
    assert not (dq[0, :, 3].any() or dk[1, :, :130].any() or dv[1, :, :130].any())
    check(kernel, q, k, v, mask=mask[0, 0, 0], softcap=2.5, causal=True)


@on("wgmma")
@pytest.mark.parametrize("dtype", [np.float32, pytest.param(np.float64, marks=exhaustive)])
@pytest.mark.targets(exhaustive=["sm_90"])
def test_additive_mask_counts_every_finite_score(backend, rng, kernel, dtype):
    """A row that is masked throughout by the lowest float keeps its even weights."""
    mask = random(rng, (2, 20, 91), dtype)
    mask[0, 0], mask[0, 1:9], mask[1, :, :70] = -np.inf, np.finfo(np.float32).min, -1e30
    dq, _, _ = check(kernel, *inputs(rng, 1, 2, 2, 20, 91), mask=mask, causal=True, softcap=4)
    assert not dq[0, 0, 0].any()


@every_kernel
def test_nan_in_the_padding_changes_no_bit(backend, rng, kernel):
    q, k, v = inputs(rng, 2, 2, 1, 5, 160)
    dy, d_lse, results = random(rng, q.shape, q.dtype), random(rng, q.shape[:3], np.float32), []
    for padding in (0, np.nan):
        q[1, :, 2:] = dy[1, :, 2:] = d_lse[1, :, 2:] = padding
        k[0, :, 13:] = v[0, :, 13:] = k[1, :, 140:] = v[1, :, 140:] = padding
        results.append(check(kernel, q, k, v, dy=dy, d_lse=d_lse, q_lengths=[5, 2], kv_lengths=[13, 140]))
    assert bits(results[0]) == bits(results[1])


@on("wgmma", "mma")
def test_views(backend, rng, kernel):
    fused = nk.asarray(random(rng, (2, 50, 4, 2, 64), nk.bfloat16))
    q, k, v, dy = (fused[:, :length, i].swapaxes(1, 2) for i, length in enumerate((7, 45, 45, 7)))
    check(kernel, q, k, v, dy=dy, causal=True)
    with forcing(kernel):
        assert not any("copy" in name for name in nk.explain(backward(q, k, v, dy=dy)).launches)
    q, k, v = inputs(rng, 2, 2, 2, 18, 40)
    shifted, dy = nk.asarray(np.append(q.flat[:1], q))[1:].reshape(q.shape), np.broadcast_to(q[0, 0, 0, :1], q.shape)
    check(kernel, shifted, nk.asarray(k)[:, :, ::-1], np.broadcast_to(v[:1, :1], v.shape), dy=dy)


@every_kernel
def test_an_odd_head_size_reads_nothing_beyond_it(backend, rng, kernel):
    arrays = [*inputs(rng, 1, 2, 1, 5, 30), random(rng, (1, 2, 5, 64), nk.bfloat16)]
    for array in arrays:
        array[..., 60:] = 1e30
    q, k, v, dy = (nk.asarray(array)[..., :60] for array in arrays)
    check(kernel, q, k, v, dy=dy)


@on("wgmma")
def test_packed_sequences(backend, rng, kernel):
    starts = [0, 0, 3, 3, 140, 141, 200], [0, 5, 9, 9, 160, 300, 300]
    q, k, v = (x[0].swapaxes(0, 1).copy() for x in inputs(rng, 1, 2, 1, 205, 310))
    k[:5] = v[:5] = k[300:] = v[300:] = q[141:] = np.nan
    for causal in (False, True):
        got = check(kernel, q, k, v, *starts, causal=causal, d_lse=random(rng, (2, 205), np.float32) * (not causal))
        assert not (got[0][141:].any() or got[1][300:].any() or got[2][:5].any())
    k[160:] = v[160:] = q[140:] = np.nan  # a neighbour's NaN must stay its own
    with forcing(kernel):
        call = backward(q, k, v, *starts, causal=True)
        assert bits(x[:140] for x in call()) == bits(x[:140] for x in got)
        for wild in ([7, 900, -4, 100, 50, 2**40, 3], [0, 0, 0, 300, 10, 310, 310]):  # they must not hang or overrun
            with pytest.raises(ValueError, match="cu_seqlens_"):
                nk.asnumpy(call.func(*call.args[:8], nk.asarray(wild), nk.asarray(wild), **call.keywords)[0])


@pytest.mark.targets("sm_75")
@pytest.mark.parametrize(
    ("kernel", "dtype", "head_dim", "head_dim_v"),
    [
        ("tiled", np.float64, 512, 512),
        pytest.param("tiled", np.float32, 300, 3, marks=exhaustive),
        pytest.param("tiled", np.float32, 1, 70, marks=exhaustive),
        pytest.param("mma", np.float16, 96, 40, marks=exhaustive),
    ],
)
def test_the_oldest_card(backend, rng, kernel, dtype, head_dim, head_dim_v):
    check(kernel, *inputs(rng, 1, 1, 1, 37, 50, head_dim, head_dim_v, dtype), causal=True)


@pytest.mark.targets(exhaustive=["sm_90"])
def test_large_heads_take_a_sweep_for_each_gradient(backend, rng):
    q, k, v = (x[0].swapaxes(0, 1) for x in inputs(rng, 1, 2, 1, 90, 110, 176, 96))
    check("mma", q, k, v, [0, 70, 70, 85], [0, 67, 69, 110], causal=True)


@exhaustive
@every_kernel
@pytest.mark.parametrize("head_dim", [64, 128])
@pytest.mark.parametrize("deterministic", [False, True])
def test_every_candidate(backend, rng, kernel, head_dim, deterministic):
    arrays, settings = inputs(rng, 1, 4, 2, 300, 420, head_dim), {"causal": True, "deterministic": deterministic}
    with forcing(kernel):
        choice = program_of(backward(*arrays, **settings), (), {}).choices[0]
    for config in choice.kernel.candidates(choice.problem, hardware()):
        with options.override(config=config):
            check(kernel, *arrays, **settings)


@exhaustive
@every_kernel
@pytest.mark.parametrize("scale", [-0.2, 0.0])
def test_scales_that_are_not_positive(backend, rng, kernel, scale):
    check(kernel, *inputs(rng, 1, 1, 1, 9, 70), scale=scale, causal=True)
