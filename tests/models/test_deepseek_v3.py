"""DeepSeek-V3's attention and mixture of experts, built from our ops, against transformers' own on seeded weights."""

import numpy as np
import pytest

import numbakern as nk
from tests.support.checks import assert_close

torch = pytest.importorskip("torch")
modeling = pytest.importorskip("transformers.models.deepseek_v3.modeling_deepseek_v3")

HIDDEN, HEADS, LATENT, ROTARY, HEAD_DIM = 96, 4, 512, 64, 128
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 40.0, "mscale": 1.0, "mscale_all_dim": 1.0}


def seeded(module, rng):
    """Gives the module random weights and buffers, and returns them."""
    w = {name: rng.normal(x.ndim == 1, x.shape[-1] ** -0.5, x.shape) for name, x in module.state_dict().items()}
    module.load_state_dict({name: torch.from_numpy(value) for name, value in w.items()})
    return {name.removesuffix(".weight"): value for name, value in w.items()}


def by_head(x):
    return x.reshape(*x.shape[:2], HEADS, -1).swapaxes(1, 2)


def attention(w, x, rotary, scale, pages, page_table, past):
    """One layer, which appends to the cache. A prompt is expanded to keys and values, and later steps are absorbed."""
    tokens = x.shape[1]

    def rope(x):
        return nk.rope(x, *rotary, positions=past + np.arange(tokens), interleaved=True)

    q = nk.rms_norm(nk.linear(x, w["q_a_proj"]), w["q_a_layernorm"], eps=1e-6)
    q_nope, q_rope = np.split(by_head(nk.linear(q, w["q_b_proj"])), [HEAD_DIM], axis=-1)
    latent, k_rope = np.split(nk.linear(x, w["kv_a_proj_with_mqa"]), [LATENT], axis=-1)
    latent, q_rope, k_rope = nk.rms_norm(latent, w["kv_a_layernorm"], eps=1e-6), rope(q_rope), rope(k_rope[:, None])
    nk.append_kv(pages, None, nk.concatenate([latent, k_rope[:, 0]], axis=-1), None, past, page_table=page_table)

    if past:
        w_k, w_v = np.split(w["kv_b_proj"].reshape(HEADS, -1, LATENT), [HEAD_DIM], axis=1)
        q = nk.concatenate([nk.einsum("bhsd,hdc->bhsc", q_nope, w_k), q_rope], axis=-1)
        y = nk.einsum("bhsc,hdc->bhsd", nk.mla_attention(q, pages, page_table, past + tokens, scale=scale), w_v)
    else:
        k_nope, v = np.split(by_head(nk.linear(latent, w["kv_b_proj"])), [HEAD_DIM], axis=-1)
        k = nk.concatenate([k_nope, np.broadcast_to(k_rope, q_rope.shape)], axis=-1)
        y = nk.scaled_dot_product_attention(nk.concatenate([q_nope, q_rope], axis=-1), k, v, causal=True, scale=scale)
    return nk.linear(y.swapaxes(1, 2).reshape(*x.shape[:2], -1), w["o_proj"])


@pytest.mark.targets("numpy", exhaustive=["sm_90"])
@pytest.mark.parametrize(("dtype", "rms"), [(np.float32, 5e-6), (np.float16, 3e-3)])
def test_a_prompt_and_then_absorbed_steps(backend, rng, dtype, rms):
    sizes = {"hidden_size": HIDDEN, "num_attention_heads": HEADS, "num_key_value_heads": HEADS, "q_lora_rank": 64}
    config = modeling.DeepseekV3Config(
        **sizes,
        max_position_embeddings=40 * 4096,
        rope_parameters=YARN | {"original_max_position_embeddings": 4096},
        attn_implementation="eager",
    )
    layer, x = modeling.DeepseekV3Attention(config, layer_idx=0).double(), rng.standard_normal((2, 72, HIDDEN))
    w = {name: nk.asarray(value.astype(dtype)) for name, value in seeded(layer, rng).items()}
    with torch.inference_mode():
        tables = modeling.DeepseekV3RotaryEmbedding(config)(torch.from_numpy(x), torch.arange(72)[None])
        want = layer(torch.from_numpy(x), tables, torch.full((72, 72), -torch.inf).triu(1))[0].numpy()

    rotary = [table[0, :, : ROTARY // 2].float().numpy() for table in tables]
    cache = nk.zeros((4, 64, LATENT + ROTARY), dtype), np.array([[2, 0], [1, 3]])
    for past, end in [(0, 62), (62, 63), (63, 71), (71, 72)]:
        y = attention(w, nk.asarray(x[:, past:end].astype(dtype)), rotary, layer.scaling, *cache, past)
        assert_close(y, want[:, past:end], rms)


def grouped_route(logits, bias, config):
    """The bias and the best groups decide which experts are chosen, but the weights are the plain scores."""
    biased = (1 / (1 + np.exp(-logits)) + bias).reshape(len(logits), config.n_group, -1)
    groups = nk.topk(biased, 2)[0].sum(axis=-1)
    biased = np.where((groups >= nk.topk(groups, config.topk_group)[0][:, -1:])[..., None], biased, -np.inf)
    chosen = nk.topk(biased.reshape(logits.shape), config.num_experts_per_tok)[1]
    weights, ranks = nk.route(np.take_along_axis(logits, chosen, 1), chosen.shape[1], scoring="sigmoid")
    return weights * config.routed_scaling_factor, np.take_along_axis(chosen, ranks, 1)


@pytest.mark.targets("numpy", exhaustive=["sm_90"])
def test_the_mixture_of_experts(backend, rng):
    sizes = {"hidden_size": HIDDEN, "moe_intermediate_size": 48, "n_routed_experts": 32, "num_experts_per_tok": 4}
    config = modeling.DeepseekV3Config(**sizes, n_group=4, topk_group=2, experts_implementation="eager")
    block, x = modeling.DeepseekV3MoE(config), rng.standard_normal((37, HIDDEN), np.float32)
    w = {name: nk.asarray(value.astype(np.float32)) for name, value in seeded(block, rng).items()}
    with torch.inference_mode():
        want = block(torch.from_numpy(x)).numpy()

    x = nk.asarray(x)
    routing = grouped_route(nk.linear(x, w["gate"]), w["gate.e_score_correction_bias"], config)
    routed = nk.moe(x, w["experts.gate_up_proj"], w["experts.down_proj"], *routing)
    gate, up, down = (w[f"shared_experts.{name}_proj"] for name in ("gate", "up", "down"))
    assert_close(routed + nk.linear(nk.linear(x, gate, activation="silu") * nk.linear(x, up), down), want, 2e-6)
