"""gpt-oss's two blocks against transformers' own on seeded weights: experts in MXFP4, and attention with sinks."""

import numpy as np
import pytest

import numbakern as nk
from numbakern.quantization.formats import E8M0
from tests.support.checks import assert_close, wide

WIDTH, INNER, EXPERTS, TOP_K, HEADS, KV_HEADS, HEAD_DIM, WINDOW = 96, 64, 6, 4, 8, 2, 64, 8
ALPHA, LIMIT = 1.702, 7.0
DTYPES = [(np.float32, 3e-6), pytest.param(nk.bfloat16, 1e-2, marks=pytest.mark.exhaustive)]


def their_code():
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    config = transformers.GptOssConfig(
        hidden_size=WIDTH,
        intermediate_size=INNER,
        num_local_experts=EXPERTS,
        num_experts_per_tok=TOP_K,
        num_attention_heads=HEADS,
        num_key_value_heads=KV_HEADS,
        head_dim=HEAD_DIM,
        sliding_window=WINDOW,
        num_hidden_layers=2,
        attn_implementation="eager",
    )
    return torch, config, pytest.importorskip("transformers.models.gpt_oss.modeling_gpt_oss")


def seed(torch, module, rng, dtype, given=()):
    """Give the module random weights that `dtype` holds, but for those `given`, and return them."""
    shapes = {name: x.shape for name, x in module.state_dict().items()}
    weights = {name: rng.normal(0, shape[-1] ** -0.5, shape).astype(dtype) for name, shape in shapes.items()}
    module.load_state_dict({name: torch.from_numpy(x.astype("f")) for name, x in weights.items()} | dict(given))
    module.eval().requires_grad_(False)
    return weights


def from_checkpoint(blocks, scales):
    """A checkpoint's `_blocks`, (E, N, K / 32, 16), and its `_scales` are mxfp4's parts as they are."""
    experts, n, groups = scales.shape
    return nk.QuantizedArray("mxfp4", (experts, n, 32 * groups), blocks.reshape(experts, n, -1), scales.view(E8M0))


def experts_block(x, gate_up, down, weights):
    """Its experts have biases, and a clamped gate that is interleaved with the up projection."""
    logits = nk.linear(x, weights["router.weight"], weights["router.bias"], out_dtype=np.float32)
    factors, experts = nk.route(logits, TOP_K)
    order = np.argsort(experts.ravel(), kind="stable")
    offsets = np.searchsorted(experts.ravel()[order], np.arange(EXPERTS + 1))
    z = nk.grouped_linear(x[order // TOP_K], gate_up, offsets, weights["experts.gate_up_proj_bias"], out_dtype="f")
    assert (np.abs(z) > LIMIT).mean() > 0.01
    gate, up = np.minimum(z[:, ::2], LIMIT), np.clip(z[:, 1::2], -LIMIT, LIMIT)
    hidden = ((up + 1) * gate * (1 + np.tanh(ALPHA / 2 * gate)) / 2).astype(x.dtype)
    rows = nk.grouped_linear(hidden, down, offsets, weights["experts.down_proj_bias"], out_dtype="f")
    return (rows[np.argsort(order)].reshape(len(x), TOP_K, -1) * factors[..., None]).sum(1)


@pytest.mark.targets("numpy", exhaustive=["sm_90"])
@pytest.mark.parametrize(("dtype", "rms"), DTYPES)
def test_the_experts_in_mxfp4(backend, rng, dtype, rms):
    torch, config, modeling = their_code()
    unpack = pytest.importorskip("transformers.integrations.mxfp4").convert_moe_packed_tensors
    packed = {
        name: (rng.integers(256, size=(*shape, 16), dtype=np.uint8), rng.integers(122, 126, shape, np.uint8))
        for name, shape in {"gate_up": (EXPERTS, 2 * INNER, WIDTH // 32), "down": (EXPERTS, WIDTH, INNER // 32)}.items()
    }
    dense = {f"experts.{name}_proj": unpack(*map(torch.from_numpy, parts)).float() for name, parts in packed.items()}
    theirs, x = modeling.GptOssMLP(config), rng.standard_normal((23, WIDTH)).astype(dtype)
    weights = seed(torch, theirs, rng, dtype, dense)
    got = experts_block(x, *(from_checkpoint(*parts) for parts in packed.values()), weights)
    assert_close(got, theirs(torch.from_numpy(x.astype("f"))[None])[0][0].numpy(), rms, 20 * rms)


def attention_block(x, weights, cos, sin, window):
    def project(name, values):
        return nk.linear(values, weights[f"{name}_proj.weight"], weights[f"{name}_proj.bias"])

    q, k, v = (project(name, x).reshape(*x.shape[:2], -1, HEAD_DIM).swapaxes(1, 2) for name in "qkv")
    q, k = nk.rope(q, cos, sin), nk.rope(k, cos, sin)
    y = nk.scaled_dot_product_attention(q, k, v, causal=True, window=window, sinks=weights["sinks"])
    return project("o", y.swapaxes(1, 2).reshape(*x.shape[:2], -1))


@pytest.mark.targets("numpy", exhaustive=["sm_90"])
@pytest.mark.parametrize(("dtype", "rms"), DTYPES)
@pytest.mark.parametrize("sliding", [True, False])
def test_attention_with_sinks(backend, rng, dtype, rms, sliding):
    torch, config, modeling = their_code()
    theirs, x = modeling.GptOssAttention(config, 0 if sliding else 1), rng.standard_normal((2, 29, WIDTH)).astype(dtype)
    assert theirs.sliding_window == (WINDOW if sliding else None)
    weights, hidden = seed(torch, theirs, rng, dtype), torch.from_numpy(x.astype("f"))
    cos, sin = modeling.GptOssRotaryEmbedding(config)(hidden, torch.arange(29)[None])
    distance = torch.arange(29)[:, None] - torch.arange(29)
    mask = torch.where((distance >= 0) & (distance < (theirs.sliding_window or 29)), 0, -torch.inf)
    want = theirs(hidden, (cos, sin), mask[None, None])[0].numpy()
    got = attention_block(x, weights, cos[0].numpy(), sin[0].numpy(), (WINDOW - 1, 0) if sliding else None)
    assert_close(got, wide(want), rms, 20 * rms)
