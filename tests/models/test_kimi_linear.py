"""Kimi Linear's delta attention, built from our ops, against transformers' own module on seeded weights."""

import numpy as np
import pytest

import numbakern as nk
from tests.scans.linear_attention.models import inputs, with_random_state
from tests.support.checks import assert_close

HIDDEN, HEADS, HEAD_DIM = 48, 2, 24


@pytest.fixture
def modeling(plain_modeling):
    return plain_modeling("kimi_linear")


def delta_attention(w, x, eps, state=(None, None)):
    """One layer. `state` is the convolution's and the recurrence's, and is returned too."""

    def project(x, *names):
        for name in names:
            x = nk.linear(x, w[f"{name}.weight"])
        return x

    def by_head(x):
        return x.reshape(*x.shape[:2], -1, HEAD_DIM)

    def sigmoid(x):
        return 1 / (1 + np.exp(-x))

    qkv = nk.concatenate([project(x, f"{name}_proj") for name in "qkv"], axis=-1)
    qkv, window = nk.causal_conv1d(
        qkv, w["conv1d.weight"][:, 0], activation="silu", initial_state=state[0], return_state=True
    )
    q, k, v = np.split(by_head(qkv), 3, axis=2)
    gate = project(x, "forget_gate.f_a_proj", "forget_gate.f_b_proj") + w["forget_gate.dt_bias"]
    log_decay = -np.exp(w["forget_gate.A_log"]) * np.logaddexp(by_head(gate), 0)
    beta = sigmoid(project(x, "b_proj"))
    y, matrix = nk.gated_delta_rule(
        nk.normalize(q), nk.normalize(k), v, log_decay, beta, initial_state=state[1], return_state=True
    )
    y = nk.rms_norm(y, w["o_norm.weight"], eps=eps) * sigmoid(by_head(project(x, "g_a_proj", "g_b_proj")))
    return project(y.reshape(*x.shape[:2], -1), "o_proj"), (window, matrix)


@pytest.mark.targets("numpy", exhaustive=["sm_90"])
def test_a_prompt_and_then_steps_match_transformers(backend, rng, modeling):
    """One head forgets slowly, and the other by far more than float32's range within a chunk."""
    torch = modeling.torch
    sizes = {"hidden_size": HIDDEN, "linear_num_heads": HEADS, "linear_head_dim": HEAD_DIM}
    config = modeling.KimiLinearConfig(**sizes)
    layer = modeling.KimiLinearDeltaAttention(config, layer_idx=0)
    w = {name: rng.normal(0, p.shape[-1] ** -0.5, p.shape).astype(np.float32) for name, p in layer.named_parameters()}
    w["forget_gate.A_log"] = np.log(np.float32([0.02, 16])).reshape(w["forget_gate.A_log"].shape)
    layer.load_state_dict({name: torch.from_numpy(value) for name, value in w.items()})
    x = rng.standard_normal((2, 70, HIDDEN), np.float32)
    with torch.inference_mode():
        want = layer(torch.from_numpy(x)).numpy()

    pieces, state = [], (None, None)
    for piece in np.split(x, [67, 68, 69], axis=1):
        y, state = delta_attention(w, piece, config.rms_norm_eps, state)
        pieces.append(y)
    assert_close(np.concatenate(pieces, axis=1), want, 2e-5)


@pytest.mark.targets("numpy")
def test_the_gradients_match_autograd(backend, rng, modeling):
    torch, rule = modeling.torch, modeling.recurrent_kimi_delta_attention
    given = with_random_state(rng, "kimi", inputs(rng, "kimi", np.float32, batch=2, keys=24, values=24))
    tensors = {name: torch.tensor(value, requires_grad=True) for name, value in given.items()}
    results = rule(*tensors.values(), True)
    cotangents = [rng.standard_normal(result.shape, np.float32) for result in results]
    torch.autograd.backward(results, list(map(torch.from_numpy, cotangents)))
    for name, gradient in nk.vjp(nk.gated_delta_rule, **given, return_state=True)[1](*cotangents).items():
        assert_close(gradient, tensors[name].grad.numpy(), 1e-5)
