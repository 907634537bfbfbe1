"""On the GPU: against PyTorch's autograd on a plain formulation, at sizes where blocks run side by side."""

import pytest

import numbakern as nk
from numbakern.bench.peers import to_torch
from tests.attention.backward.oracle import KERNELS
from tests.attention.oracle import forcing

pytestmark = pytest.mark.gpu
attention = nk.scaled_dot_product_attention


@pytest.fixture
def torch():
    module = pytest.importorskip("torch")
    module.manual_seed(0)
    return module


def tensors(torch, batch, heads, kv_heads, queries, keys, head_dim, dtype):
    """q, k, v and dy."""
    shapes = (heads, queries), (kv_heads, keys), (kv_heads, keys), (heads, queries)
    return [torch.randn(batch, *shape, head_dim, device="cuda", dtype=getattr(torch, dtype)) for shape in shapes]


def plain_gradients(torch, q, k, v, dy, causal=False, window=None, softcap=None):
    q, k, v = leaves = [x.detach().requires_grad_() for x in (q, k, v)]
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    scores = q @ k.mT * q.shape[-1] ** -0.5
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    queries, keys = scores.shape[-2:]
    ahead = torch.arange(keys, device="cuda") - torch.arange(keys - queries, keys, device="cuda")[:, None]
    left, right = window or (keys, 0 if causal else keys)
    scores = scores.masked_fill((ahead < -left) | (ahead > right), -torch.inf)
    return torch.autograd.grad(scores.softmax(-1) @ v, leaves, dy)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(
    ("shape", "dtype", "settings"),
    [
        ((2, 8, 8, 1500, 1500, 64), "bfloat16", {"causal": True}),
        ((6, 16, 4, 700, 1500, 128), "bfloat16", {}),
        ((1, 8, 1, 2000, 2100, 64), "bfloat16", {"window": (300, 70)}),
        pytest.param((2, 4, 2, 900, 900, 128), "float16", {"causal": True, "softcap": 3}, marks=pytest.mark.exhaustive),
    ],
)
def test_no_worse_than_twice_plain_half_precision(torch, kernel, shape, dtype, settings):
    q, k, v, dy = arrays = tensors(torch, *shape, dtype)
    want = plain_gradients(torch, *(x.float() for x in arrays), **settings)
    plain = plain_gradients(torch, *arrays, **settings)
    pullback = nk.vjp(attention, q, k, v, **settings)[1]
    for deterministic in (True, False):
        with forcing(kernel):
            got = pullback(dy, deterministic=deterministic)
        for name, theirs, true in zip("qkv", plain, want, strict=True):
            error, allowed = to_torch(got[name]).float() - true, theirs.float() - true
            assert error.norm() <= 1.5 * allowed.norm(), name
            assert error.abs().max() <= 2 * allowed.abs().max(), name


@pytest.mark.parametrize("head_dim", [64, 128])
@pytest.mark.parametrize("causal", [False, True])
def test_bits_repeat(torch, head_dim, causal):
    q, k, v, dy = tensors(torch, 2, 8, 4, 4000, 4000, head_dim, "bfloat16")
    pullback = nk.vjp(attention, q, k, v, causal=causal)[1]
    first = pullback(dy)
    for _ in range(10):
        assert all(torch.equal(to_torch(x), to_torch(first[name])) for name, x in pullback(dy).items())


def test_more_heads_than_a_grid_axis_holds(torch):
    q, k, v, dy = tensors(torch, 1, 65540, 65540, 2, 3, 64, "bfloat16")
    whole = nk.vjp(attention, q, k, v)[1](dy)
    last = nk.vjp(attention, q[:, -600:], k[:, -600:], v[:, -600:])[1](dy[:, -600:])
    for name in "qkv":
        torch.testing.assert_close(to_torch(whole[name])[:, -600:], to_torch(last[name]), atol=0.03, rtol=0.03)
