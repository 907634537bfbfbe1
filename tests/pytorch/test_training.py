"""Against PyTorch's autograd on plain formulations: single ops in half precision, and a small model as it trains."""

from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional

import numbakern.torch as nkt

pytestmark = pytest.mark.targets("numpy")
BATCH, TIME, HEADS, HEAD, WIDTH, WORDS = 2, 48, 2, 32, 64, 16


def gated(activation):
    return lambda x: activation(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1]


def plain_linear(x, weight, bias=None, *, activation=None, residual=0):
    y = functional.linear(x, weight, bias)
    return (y if activation is None else getattr(functional, activation)(y)) + residual


def plain_mamba2(x, dt, A, B, C, *, D, z, dt_softplus):
    steps = functional.softplus(dt) if dt_softplus else dt
    total = (steps * A).cumsum(1).transpose(1, 2)
    later = torch.ones(TIME, TIME, dtype=torch.bool, device=x.device).triu(1)
    decays = (total[..., :, None] - total[..., None, :]).masked_fill(later, -torch.inf).exp()
    weights = torch.einsum("btgn,bsgn->bgts", C, B) * decays
    return (torch.einsum("bhts,bshp->bthp", weights, x * steps[..., None]) + D[:, None] * x) * functional.silu(z)


def plain_bdh(q, v, decay):
    times = torch.arange(TIME, device=q.device)
    powers = (decay[:, None, None] ** (times[:, None] - times).clamp(min=0)).tril(-1)
    return torch.einsum("bhts,bshe->bthe", torch.einsum("bthl,bshl->bhts", q, q) * powers, v)


def plain_attention(q, k, v, *, causal):
    later = torch.ones(TIME, TIME, dtype=torch.bool, device=q.device).triu(1) & causal
    return (q @ k.mT * HEAD**-0.5).masked_fill(later, -torch.inf).softmax(-1) @ v


PLAIN = SimpleNamespace(
    matmul=torch.matmul,
    linear=plain_linear,
    rms_norm=lambda x, weight: functional.rms_norm(x, weight.shape, weight, 1e-6),
    layer_norm=lambda x, weight, bias: functional.layer_norm(x, weight.shape, weight, bias),
    softmax=lambda x: x.softmax(-1),
    log_softmax=lambda x: x.log_softmax(-1),
    normalize=lambda x: functional.normalize(x, dim=-1),
    relu=torch.relu,
    silu=functional.silu,
    gelu=functional.gelu,
    silu_and_mul=gated(functional.silu),
    gelu_and_mul=gated(functional.gelu),
    scaled_dot_product_attention=plain_attention,
    mamba2_scan=plain_mamba2,
    recurrent_attention=plain_bdh,
)
ROWS = (3, 40, 64)


@pytest.mark.parametrize(
    ("name", "shapes", "keywords"),
    [
        ("matmul", [ROWS, (64, 48)], {}),
        ("linear", [ROWS, (48, 64), (48,)], {"activation": "gelu"}),
        ("rms_norm", [ROWS, (64,)], {}),
        ("layer_norm", [ROWS, (64,), (64,)], {}),
        *((name, [ROWS], {}) for name in ("softmax", "log_softmax", "normalize", "relu", "silu", "gelu")),
        *((name, [ROWS], {}) for name in ("silu_and_mul", "gelu_and_mul")),
    ],
)
def test_half_precision_is_as_near_the_truth_as_pytorchs(device, name, shapes, keywords):
    def gradients(library, dtype):
        generator = torch.Generator().manual_seed(0)
        inputs = [torch.randn(shape, generator=generator).bfloat16().to(device, dtype) for shape in shapes]
        y = getattr(library, name)(*[x.requires_grad_() for x in inputs], **keywords)
        return torch.autograd.grad(y, inputs, torch.randn(y.shape, generator=generator).bfloat16().to(y))

    runs = gradients(nkt, torch.bfloat16), gradients(PLAIN, torch.bfloat16), gradients(PLAIN, torch.float64)
    for ours, theirs, exact in zip(*runs, strict=True):
        assert ours.dtype == theirs.dtype
        assert (ours - exact).norm() <= 2 * (theirs - exact).norm()


def initial_weights(device):
    generator = torch.Generator().manual_seed(0)
    matrices = {"qkv": 3 * WIDTH, "mamba": 2 * WIDTH + 2 * HEAD + HEADS, "bdh": WIDTH, "words": WORDS, "up": 2 * WIDTH}
    matrices |= {f"out {index}": WIDTH for index in range(4)}
    weights = {name: torch.randn(rows, WIDTH, generator=generator) / WIDTH**0.5 for name, rows in matrices.items()}
    weights |= {f"norm {index}": torch.ones(WIDTH) for index in range(5)}
    weights |= {name: torch.linspace(0.5, 1.5, HEADS) for name in ("A", "D", "decay")}
    return {name: weight.to(device).requires_grad_() for name, weight in weights.items()}


def loss_of(ops, weights, tokens):
    """Of predicting each next token, by attention, a Mamba-2 layer, BDH attention and a gated feed-forward layer."""

    def heads(x):
        return x.unflatten(-1, (-1, HEAD))

    def attention(x):
        q, k, v = heads(ops.linear(x, weights["qkv"])).transpose(1, 2).chunk(3, 1)
        return ops.scaled_dot_product_attention(q, k, v, causal=True).transpose(1, 2)

    def mamba(x):
        *parts, dt = ops.linear(x, weights["mamba"]).split([WIDTH, WIDTH, HEAD, HEAD, HEADS], -1)
        x, z, B, C = map(heads, parts)
        return ops.mamba2_scan(x, dt, -weights["A"].exp(), B / HEAD, C, D=weights["D"], z=z, dt_softplus=True)

    def bdh(x):
        q = heads(ops.linear(x, weights["bdh"], activation="silu")) / HEAD**0.5
        return ops.recurrent_attention(q, heads(x), weights["decay"].sigmoid())

    x = weights["words"][tokens[:, :-1]]
    for index, mix in enumerate((attention, mamba, bdh, lambda x: ops.silu_and_mul(ops.linear(x, weights["up"])))):
        mixed = mix(ops.rms_norm(x, weights[f"norm {index}"])).flatten(2)
        x = ops.linear(mixed, weights[f"out {index}"], residual=x)
    scores = ops.log_softmax(ops.linear(ops.rms_norm(x, weights["norm 4"]), weights["words"]))
    return -scores.gather(-1, tokens[:, 1:, None]).mean()


def loss_curve(ops, device, loss=loss_of):
    weights, curve = initial_weights(device), []
    tokens = torch.randint(WORDS, (BATCH, TIME + 1), generator=torch.Generator().manual_seed(1)).to(device)
    for _ in range(16):
        curve.append(loss(ops, weights, tokens))
        with torch.no_grad():
            for weight, gradient in zip(
                weights.values(), torch.autograd.grad(curve[-1], [*weights.values()]), strict=True
            ):
                weight -= 0.1 * gradient
    return torch.stack(curve).detach()


def test_a_model_trains_as_in_plain_pytorch(device):
    ours, theirs = loss_curve(nkt, device), loss_curve(PLAIN, device)
    assert theirs[-1] < 0.5 * theirs[0]
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=0)


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.exhaustive)])
def test_the_compiled_model_trains_alike(device, compiler):
    compiled = torch.compile(loss_of, backend=compiler, fullgraph=True)
    torch.testing.assert_close(loss_curve(nkt, device, compiled), loss_curve(nkt, device), rtol=1e-4, atol=0)
