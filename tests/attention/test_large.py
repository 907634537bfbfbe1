"""Sizes that only a GPU can run, against PyTorch's attention."""

import numpy as np
import pytest

import numbakern as nk
from tests.attention.oracle import forcing

pytestmark = pytest.mark.gpu
attention = nk.scaled_dot_product_attention


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def normal(torch, *shapes, dtype="bfloat16"):
    generator = torch.Generator("cuda").manual_seed(0)
    return [torch.randn(shape, device="cuda", dtype=getattr(torch, dtype), generator=generator) for shape in shapes]


def by_torch(torch, q, k, v, **settings):
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return torch.nn.functional.scaled_dot_product_attention(
            q.double(), k.double(), v.double(), enable_gqa=True, **settings
        )


def worst_row(torch, got, want):
    got = got if isinstance(got, torch.Tensor) else torch.from_dlpack(got)
    return ((got.double() - want).norm(dim=-1) / want.norm(dim=-1)).max().item()


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("kernel", "head_dim"), [("wgmma", 64), ("wgmma", 128), ("wgmma", 256), ("mma", 64), ("tiled", 64)]
)
def test_prefill_agrees_with_pytorch_and_with_itself(torch, kernel, head_dim, causal):
    q, k, v = normal(torch, (3, 12, 1333, head_dim), (3, 4, 1333, head_dim), (3, 4, 1333, head_dim))
    q *= 3  # so that running maxima move
    with forcing(kernel):
        results = [torch.from_dlpack(attention(q, k, v, causal=causal)) for _ in range(5)]
    assert worst_row(torch, results[0], by_torch(torch, q, k, v, is_causal=causal)) < 0.008
    assert all(torch.equal(results[0], other) for other in results)


@pytest.mark.parametrize(("kernel", "queries"), [("stream", 1), ("decode", 1), ("wgmma", 300)])
def test_ragged_pages(torch, kernel, queries):
    q, k, v = normal(torch, (5, 8, queries, 64), (5, 2, 4096, 64), (5, 2, 4096, 64))
    lengths, order = torch.tensor([4096, 301, 2049, 777, 3000], device="cuda"), torch.randperm(5 * 256, device="cuda")
    visible = torch.arange(4096, device="cuda") < lengths[:, None, None, None]
    want = by_torch(torch, q, k, v, attn_mask=visible)
    pages = [x.masked_fill(~visible.mT, np.nan).transpose(1, 2).reshape(-1, 16, 2, 64)[order] for x in (k, v)]
    with forcing(kernel):
        got = nk.paged_attention(q, *pages, order.argsort().reshape(5, -1), lengths, causal=False)
    assert worst_row(torch, got, want) < 0.008


@pytest.mark.parametrize("batch", [1, 70])
def test_streamed_keys_agree_with_pytorch_and_with_themselves(torch, batch):
    q, k, v = normal(torch, (batch, 8, 1, 128), (batch, 2, 3000, 128), (batch, 2, 3000, 128))
    lengths = 3000 - torch.arange(batch, device="cuda") * 997 % 3000
    want = by_torch(torch, q, k, v, attn_mask=torch.arange(3000, device="cuda") < lengths[:, None, None, None])
    with forcing("stream"):
        results = [torch.from_dlpack(attention(q, k, v, kv_lengths=lengths)) for _ in range(5)]
    assert worst_row(torch, results[0], want) < 0.008
    assert all(torch.equal(results[0], other) for other in results)


@pytest.mark.parametrize("kernel", ["wgmma", "decode", "tiled"])
@pytest.mark.parametrize("shape", [(65537, 1, 2, 64), (1, 65537, 2, 64)])
def test_more_than_65535_sequences_or_heads(torch, kernel, shape):
    q, k, v = normal(torch, shape, shape, shape)
    with forcing(kernel):
        assert worst_row(torch, attention(q, k, v), by_torch(torch, q, k, v)) < 0.008


@pytest.mark.parametrize("kernel", ["wgmma", "stream", "decode", "tiled"])
def test_offsets_beyond_32_bits(torch, kernel):
    (small,) = normal(torch, (1, 1, 3, 64))
    spread = torch.empty(2**31 + 64, device="cuda", dtype=small.dtype).as_strided(small.shape, (0, 0, 2**30, 1))
    spread.copy_(small)
    with forcing(kernel):
        assert worst_row(torch, attention(spread, spread, spread), by_torch(torch, small, small, small)) < 0.008


def test_a_length_of_131072(torch):
    q, k, v = normal(torch, *[(1, 2, 131072, 128)] * 3)
    assert nk.explain(attention, q, k, v, causal=True).scratch_bytes < 1024
    last = torch.from_dlpack(attention(q, k, v, causal=True))[:, :, -1:]
    assert worst_row(torch, last, by_torch(torch, q[:, :, -1:], k, v)) < 0.008
