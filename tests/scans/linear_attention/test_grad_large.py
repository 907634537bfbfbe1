"""The gradients in half precision beside PyTorch's autograd on plain formulations, and what only a GPU reaches."""

import numpy as np
import pytest

import numbakern as nk
from tests.scans.linear_attention.grad_bounds import check, rms_bounds
from tests.scans.linear_attention.models import BF16, OPS, inputs, main_operand
from tests.support.checks import assert_close, random, wide

pytestmark = pytest.mark.gpu
HEADS = {"mamba2": (128, 64), "mamba3": (128, 64), "linear": (128, 64), "delta": (128, 128), "kimi": (128, 128)}


def scan(torch, q, k, v, log_decay, beta=None, a=None, b=None):
    """With a state of keys by values."""
    state, outputs = v.new_zeros((*k[:, 0].shape, v.shape[3])), []
    decay = (log_decay if log_decay.ndim == 4 else log_decay[..., None]).exp()[..., None]
    q, k, v = q[..., None], k[..., None], v[..., None, :]
    for t in range(v.shape[1]):
        replaced = 0 if a is None else b[:, t, ..., None] * (a[:, t, ..., None] * state).sum(-2, keepdim=True)
        state, written = state * decay[:, t] + replaced, v[:, t]
        if beta is not None:
            written = beta[:, t, :, None, None] * (written - (k[:, t] * state).sum(-2, keepdim=True))
        state = state + k[:, t] * written
        outputs.append((q[:, t] * state).sum(-2))
    return torch.stack(outputs, 1)


def mamba2(torch, x, dt, A, B, C, D, z, dt_bias, dt_softplus):
    step = torch.nn.functional.softplus(dt + dt_bias)
    return (scan(torch, C, B, x * step[..., None], step * A) + D[:, None] * x) * z * z.sigmoid()


def mamba3(torch, x, dt, A, B, C, trapezoid, angles, D, z):
    phase, end = (angles * dt[..., None]).cumsum(1), 2 * angles.shape[3]

    def rotated(keys):
        first, second = keys[..., 0:end:2], keys[..., 1:end:2]
        pairs = first * phase.cos() - second * phase.sin(), first * phase.sin() + second * phase.cos()
        return torch.cat([*pairs, keys[..., end:]], -1)

    def previous(tokens):
        return torch.cat([torch.zeros_like(tokens[:, :1]), tokens[:, :-1]], 1)

    q, k, carry = rotated(C), rotated(B), (1 - trapezoid) * dt * (dt * A).exp()
    y = scan(torch, q, k, x * (trapezoid * dt)[..., None], dt * A)
    y = y + scan(torch, q, previous(k), previous(x) * carry[..., None], dt * A)
    return (y + D[:, None] * x) * z * z.sigmoid()


def attention(torch, q, k, v, log_decay, beta=None):
    return scan(torch, q, k, v, log_decay, beta) * k.shape[3] ** -0.5


def rwkv7(torch, r, log_decay, k, v, a, b):
    return scan(torch, r, k, v, log_decay, a=a, b=b)


PLAIN = {"mamba2": mamba2, "mamba3": mamba3, "rwkv7": rwkv7}


@pytest.mark.parametrize(("model", "dtype"), [*((model, BF16) for model in OPS), ("delta", np.float16)])
def test_half_precision_agrees_with_autograd_and_repeats(rng, model, dtype):
    """PyTorch runs in double precision on the same rounded values."""
    torch = pytest.importorskip("torch")
    keys, values = HEADS.get(model, (64, 64))
    given = inputs(rng, model, dtype, length=203, heads=8, keys=keys, values=values)
    dy, pullback = random(rng, main_operand(given).shape, dtype), nk.vjp(OPS[model], **given)[1]
    found, bounds = pullback(dy), rms_bounds(dtype)
    tensors = {name: torch.tensor(wide(given[name]), device="cuda", requires_grad=True) for name in found}
    PLAIN.get(model, attention)(torch, **given | tensors).backward(torch.tensor(wide(dy), device="cuda"))
    assert found.keys() == given.keys() - {"dt_softplus"}
    for name, gradient in found.items():
        rms = bounds.get(name, bounds[...])
        assert_close(gradient, tensors[name].grad.cpu().numpy(), rms, 40 * rms)
    for _ in range(3):
        assert all(np.array_equal(again, found[name]) for name, again in pullback(dy).items())


@pytest.mark.parametrize("kernel", ["chunked", "recurrent"])
@pytest.mark.parametrize("sizes", [{"batch": 65536, "heads": 1}, {"batch": 1, "heads": 65536}])
def test_more_sequences_or_heads_than_a_grid_axis_holds(rng, kernel, sizes):
    given = inputs(rng, "delta", BF16, length=2, keys=8, values=8, **sizes)
    dy = random(rng, given["v"].shape, BF16)
    last = np.s_[-4:] if sizes["heads"] == 1 else np.s_[:, :, -4:]
    with nk.options(kernel=kernel):
        whole = nk.vjp(nk.gated_delta_rule, **given)[1](dy)
        alone = nk.vjp(nk.gated_delta_rule, **{name: value[last] for name, value in given.items()})[1](dy[last])
    for name, gradient in alone.items():
        assert_close(whole[name][last], gradient, 0)


def test_a_long_sequence_gathers_no_error(rng):
    given = inputs(rng, "mamba3", BF16, length=1501, heads=1, keys=24, values=24)
    check("mamba3", given)
