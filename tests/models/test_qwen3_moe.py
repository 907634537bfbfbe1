"""Qwen3-MoE's sparse block, against transformers' own on seeded weights."""

import pytest

import numbakern as nk
from tests.support.checks import assert_close

torch = pytest.importorskip("torch")
modeling = pytest.importorskip("transformers.models.qwen3_moe.modeling_qwen3_moe")


def seeded_block(normalize):
    sizes = {"hidden_size": 64, "moe_intermediate_size": 48, "num_experts": 16, "num_experts_per_tok": 4}
    config = modeling.Qwen3MoeConfig(**sizes, norm_topk_prob=normalize, experts_implementation="eager")
    block, generator = modeling.Qwen3MoeSparseMoeBlock(config), torch.Generator().manual_seed(0)
    for parameter in block.parameters():
        torch.nn.init.normal_(parameter, std=0.125, generator=generator)
    return block, generator


def our_block(ops, x, router, gate_up, down, normalize):
    return ops.moe(x, gate_up, down, *ops.route(ops.linear(x, router), 4, normalize=normalize))


def parameters(block):
    return block.gate.weight, block.experts.gate_up_proj, block.experts.down_proj


@pytest.mark.targets("numpy", exhaustive=["sm_90"])
@pytest.mark.parametrize(("shape", "normalize"), [((1, 1), True), ((2, 37), True), ((2, 37), False)])
def test_the_block(backend, shape, normalize):
    block, generator = seeded_block(normalize)
    x = torch.randn(*shape, 64, generator=generator)
    arrays = (nk.asarray(tensor.detach().numpy()) for tensor in (x, *parameters(block)))
    assert_close(our_block(nk, *arrays, normalize), block(x).detach().numpy(), 1e-6, 2e-5)


@pytest.mark.targets("numpy", gpu=False)
def test_its_gradients(backend):
    import numbakern.torch as nkt

    block, generator = seeded_block(normalize=True)
    x, dy = (torch.randn(2, 37, 64, generator=generator) for _ in range(2))
    inputs = x.requires_grad_(), *parameters(block)
    ours, theirs = (torch.autograd.grad(y, inputs, dy) for y in (our_block(nkt, *inputs, True), block(x)))
    for got, want in zip(ours, theirs, strict=True):
        assert_close(got.numpy(), want.numpy(), 1e-6, 2e-5)
