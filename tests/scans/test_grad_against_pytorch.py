"""The gradients in half precision beside PyTorch's autograd on plain formulations, and what only a GPU reaches."""

import numpy as np
import pytest

import numbakern as nk
from numbakern.base.trees import present
from tests.scans import sequence_ops as ops
from tests.support.checks import assert_close, epsilon, random, wide

pytestmark = pytest.mark.gpu
halves = pytest.mark.parametrize("dtype", [nk.bfloat16, np.float16], ids=["bfloat16", "float16"])
WIDE = [(np.float16, "triangle"), (nk.bfloat16, "recurrent")]


def agrees(rng, op, plain, given, roundings=1.0):
    """`plain(torch, **given)` runs in double precision on the same rounded values."""
    torch = pytest.importorskip("torch")
    y, pullback = nk.vjp(op, **given)
    dy = random(rng, y.shape, y.dtype)
    found = pullback(dy)
    tensors = {name: torch.tensor(wide(given[name]), device="cuda", requires_grad=True) for name in found}
    plain(torch, **given | tensors).backward(torch.tensor(wide(dy), device="cuda"))
    assert found.keys() == {name for name, value in given.items() if isinstance(value, np.ndarray)}
    rms = roundings * epsilon(y.dtype) / 2
    for name, gradient in found.items():
        assert_close(gradient, tensors[name].grad.resolve_conj().cpu().numpy(), rms, 60 * rms)


def cumsum(torch, x, axis):
    return x.cumsum(axis)


def linear_recurrence(torch, a, b, axis, initial_state):
    states = [initial_state]
    for gain, term in zip(a.expand_as(b).unbind(axis), b.unbind(axis), strict=True):
        states.append(gain * states[-1] + term)
    return torch.stack(states[1:], axis)


def causal_conv1d(torch, x, weight, bias, activation):
    windows = torch.nn.functional.pad(x, (0, 0, weight.shape[1] - 1, 0)).unfold(1, weight.shape[1], 1)
    return getattr(torch.nn.functional, activation)((windows * weight).sum(-1) + bias)


def mamba1_scan(torch, x, dt, A, B, C, D, z, dt_bias, dt_softplus):
    delta = torch.nn.functional.softplus(dt + dt_bias)
    added = (delta * x)[..., None] * B
    h = linear_recurrence(torch, (delta[..., None] * A).exp(), added, 1, 0)
    return ((h * C).sum(-1) + D * x) * torch.nn.functional.silu(z)


def bdh(torch, q, v, decay):
    tokens = torch.arange(q.shape[1], device="cuda")
    weights = (decay[:, None, None] ** (tokens[:, None] - tokens).clamp(min=1)).tril(-1)
    q, v = q.transpose(1, 2), v.transpose(1, 2)
    return ((q @ q.mT * weights) @ v).transpose(1, 2)


def rwkv8(torch, q, v, decay):
    rho = linear_recurrence(torch, decay[..., None], q[..., None] * v[:, :, :, None], 1, 0)
    n = linear_recurrence(torch, decay, q, 1, 0)
    readers = q[:, 1:] / (q[:, 1:].sum(-1, keepdim=True) + 1e-6) / (n[:, :-1] + 1e-6)
    return torch.nn.functional.pad((readers[..., None] * rho[:, :-1]).sum(3), (0, 0, 0, 0, 1, 0))


@halves
def test_cumsum(rng, dtype):
    agrees(rng, nk.cumsum, cumsum, {"x": random(rng, (9, 20000), dtype), "axis": 1})


@pytest.mark.parametrize(("dtype", "roundings"), [(nk.bfloat16, 2), (np.float16, 2), (np.complex64, 16)])
def test_linear_recurrence(rng, dtype, roundings):
    a, b = (0.4 * random(rng, (70, 300), dtype)).astype(dtype), random(rng, (3, 70, 300), dtype)
    given = {"a": a, "b": b, "axis": 1, "initial_state": random(rng, (3, 300), dtype)}
    agrees(rng, nk.linear_recurrence, linear_recurrence, given, roundings)


@halves
def test_causal_conv1d(rng, dtype):
    agrees(rng, nk.causal_conv1d, causal_conv1d, ops.causal_conv1d(rng, dtype, 2, 500, 264))


@halves
def test_mamba1_scan(rng, dtype):
    agrees(rng, nk.mamba1_scan, mamba1_scan, ops.mamba1_scan(rng, dtype, 2, 210, 200, groups=1))


@pytest.mark.parametrize(("dtype", "kernel"), [*WIDE, (nk.bfloat16, "panels"), (np.float16, "panels")])
def test_bdh_attention(rng, dtype, kernel):
    with nk.options(kernel=kernel):
        given = ops.recurrent_attention(rng, dtype, 2, 200, keys=304, values=64, value_heads=1)
        given["q"] = (given["q"] / 8).astype(dtype)
        agrees(rng, nk.recurrent_attention, bdh, given, 2)


def test_dense_attention_in_several_panels(rng):
    agrees(rng, nk.dense_causal_attention, bdh, ops.recurrent_attention(rng, nk.bfloat16, 1, 1100, 2, 64, 64), 2)


@pytest.mark.parametrize(("dtype", "kernel"), WIDE)
def test_rwkv8(rng, dtype, kernel):
    with nk.options(kernel=kernel):
        given = ops.rwkv8(rng, dtype, 1, 70, keys=100, values=40)
        agrees(rng, nk.rwkv8, rwkv8, given | {"q": (given["q"] + 0.5).astype(dtype)})


@pytest.mark.parametrize("model", [ops.causal_conv1d, ops.mamba1_scan, ops.recurrent_attention, ops.rwkv8])
def test_more_rows_than_a_grid_has_and_the_same_bits(rng, model):
    """The batch is one row many times over, so each must get that row's gradient."""
    rows, given, op = 66000, model(rng, np.float32, 1, 2), getattr(nk, model.__name__)
    y, pullback = nk.vjp(op, **given)
    dy, timed = random(rng, y.shape, y.dtype), [name for name in given if name in ops.TOKENS]

    def repeated(row):
        many = nk.empty((rows, *row.shape[1:]), dtype=row.dtype)
        many[...] = row
        return many

    alone, pullback = pullback(dy), nk.vjp(op, **given | {name: repeated(given[name]) for name in timed})[1]
    first, second = pullback(repeated(dy)), pullback(repeated(dy))
    for name in timed:
        assert_close(first[name][-1:], alone[name], 1e-4, 1e-2)
    for ours, again in zip(present(tuple(first.values())), present(tuple(second.values())), strict=True):
        assert nk.asnumpy(nk.sum(ours != again)) == 0
