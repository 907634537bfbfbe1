"""Qwen3-Next's Gated DeltaNet layer, served from state slots, against transformers' own on seeded weights."""

import numpy as np
import pytest

import numbakern as nk
from tests.support.checks import assert_close

WIDTH, KEY_HEADS, VALUE_HEADS, KEYS, VALUES, TAPS, SLOTS = 48, 2, 4, 32, 16, 4, 5
CHANNELS = 2 * KEY_HEADS * KEYS + VALUE_HEADS * VALUES


def seeded_layer(rng, modeling):
    """Its weights, and a function that runs it on one whole sequence."""
    torch = modeling.torch
    config = modeling.Qwen3NextConfig(
        hidden_size=WIDTH,
        num_hidden_layers=1,
        linear_num_key_heads=KEY_HEADS,
        linear_num_value_heads=VALUE_HEADS,
        linear_key_head_dim=KEYS,
        linear_value_head_dim=VALUES,
        linear_conv_kernel_dim=TAPS,
    )
    layer = modeling.Qwen3NextGatedDeltaNet(config, 0)
    weights = {name: rng.normal(0, x.shape[-1] ** -0.5, x.shape).astype("f") for name, x in layer.state_dict().items()}
    weights["A_log"] -= 2  # so that a state lasts for many tokens
    layer.load_state_dict({name: torch.from_numpy(x) for name, x in weights.items()})
    layer = layer.eval().requires_grad_(False)
    return weights, lambda hidden: layer(torch.from_numpy(hidden)[None])[0].numpy()


def gated_delta_net(weights, hidden, pools, **sequences):
    """The layer, for (B, T, WIDTH). `sequences` are `state_indices` and any `cu_seqlens`."""
    tokens, shared = hidden.shape[:2], VALUE_HEADS // KEY_HEADS
    qkvz = nk.linear(hidden, weights["in_proj_qkvz.weight"]).reshape(*tokens, KEY_HEADS, -1)
    q, k, v, z = np.split(qkvz, [KEYS, 2 * KEYS, 2 * KEYS + shared * VALUES], -1)
    ba = nk.linear(hidden, weights["in_proj_ba.weight"]).reshape(*tokens, KEY_HEADS, -1)
    b, a = (x.reshape(*tokens, VALUE_HEADS) for x in np.split(ba, 2, -1))

    qkv = np.concatenate([x.reshape(*tokens, -1) for x in (q, k, v)], -1)
    qkv = nk.causal_conv1d(qkv, weights["conv1d.weight"][:, 0], activation="silu", state=pools[0], **sequences)
    q, k, v = np.split(nk.asnumpy(qkv), [KEY_HEADS * KEYS, 2 * KEY_HEADS * KEYS], -1)
    q, k, v = (x.reshape(*tokens, -1, size) for x, size in ((q, KEYS), (k, KEYS), (v, VALUES)))

    log_decay, beta = -np.exp(weights["A_log"]) * np.logaddexp(a + weights["dt_bias"], 0), 1 / (1 + np.exp(-b))
    y = nk.gated_delta_rule(q, k, v, log_decay, beta, normalize_qk=True, state=pools[1], **sequences)
    y = nk.rms_norm(y, weights["norm.weight"], gate=z.reshape(y.shape))
    return nk.asnumpy(nk.linear(y.reshape(*tokens, -1), weights["out_proj.weight"]))


@pytest.mark.targets("numpy", exhaustive=["sm_90"])
def test_packed_prompts_and_then_decoding_on_slots(backend, rng, plain_modeling):
    weights, whole = seeded_layer(rng, plain_modeling("qwen3_next"))
    prompts, slots, steps = np.array([21, 2, 9]), np.array([3, 0, 4]), 4
    requests = [rng.standard_normal((length + steps, WIDTH), np.float32) for length in prompts]
    pools = nk.zeros((SLOTS, TAPS - 1, CHANNELS), "f"), nk.zeros((SLOTS, VALUE_HEADS, KEYS, VALUES), "f")

    packed = np.concatenate([hidden[:length] for hidden, length in zip(requests, prompts, strict=True)])
    borders = np.cumulative_sum(prompts, include_initial=True)
    y = gated_delta_net(weights, packed[None], pools, state_indices=slots, cu_seqlens=borders)
    outputs = [list(part) for part in np.split(y[0], borders[1:-1])]

    # The batch has two rows, which the requests take in turn. -1 is an idle row
    for rows in [(0, 1), (2, 0), (1, -1), (1, 2), (-1, 0), (2, 1), (0, 2)]:
        tokens = np.stack([requests[row][len(outputs[row])] for row in rows])
        y = gated_delta_net(weights, tokens[:, None], pools, state_indices=np.append(slots, -1)[list(rows)])
        for row, token in zip(rows, y[:, 0], strict=True):
            if row >= 0:
                outputs[row].append(token)
    for hidden, output in zip(requests, outputs, strict=True):
        assert_close(np.stack(output), whole(hidden), 1e-5, 2e-4)
