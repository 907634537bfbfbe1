"""Tensors whose memory does not hold their values: lazy conjugates, negatives and zeros, and sparse cotangents."""

import pytest
import torch

import numbakern.torch as nkt
from tests.hardening.catalogue import leaves
from tests.pytorch.test_every_op import each_op, gradients_of, some_ops, tensors_for, through_torch

pytestmark = pytest.mark.targets("numpy", gpu=False)
COMPILERS = [None, "aot_eager", pytest.param("inductor", marks=pytest.mark.exhaustive)]


def compiled(function, compiler):
    return function if compiler is None else torch.compile(function, backend=compiler, fullgraph=True)


def negated(x):
    """The same values, with the negative bit set."""
    return torch._neg_view(-x.detach()).requires_grad_(x.requires_grad)


def check_negative_bits(op, compiler):
    function, tensors = through_torch(op), tensors_for(op)
    lazy = {name: x if x.dtype in (torch.bool, torch.float8_e4m3fn) else negated(x) for name, x in tensors.items()}
    got, want = compiled(function, compiler)(lazy), function(tensors)
    torch.testing.assert_close(got, want)
    cotangents = [torch.arange(x.numel()).view(x.shape).to(x).cos() for x in leaves(want)]
    found = gradients_of(got, lazy, list(map(negated, cotangents)))
    torch.testing.assert_close(found, gradients_of(want, tensors, cotangents))


@each_op
def test_negative_bits(backend, op):
    check_negative_bits(op, None)


@some_ops
def test_negative_bits_in_a_graph(backend, op):
    check_negative_bits(op, "aot_eager")


@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize(
    "expression",
    [
        pytest.param(lambda ops, a, b: ops.matmul(a, b.mH), id="saved"),
        pytest.param(lambda ops, a, b: ops.matmul(a, b).conj(), id="cotangent"),
        pytest.param(lambda ops, a, b: ops.addmm(a.conj(), a.mH, b, alpha=2j, beta=1 - 1j), id="addmm"),
        pytest.param(lambda ops, a, b: ops.matmul(a.conj().imag, b.real) * b, id="imag"),
        pytest.param(lambda ops, a, b: ops.cumsum(a.conj(), 0).conj() * b, id="cumsum"),
    ],
)
@pytest.mark.parametrize("lazy", [False, True])
def test_conjugate_bits(backend, compiler, expression, lazy):
    a, b, dy = torch.randn(3, 4, 4, dtype=torch.cdouble, generator=torch.Generator().manual_seed(0))
    a, b, dy = ((x.clone().conj() if lazy else x.clone()).requires_grad_() for x in (a, b, dy))
    got, want = compiled(expression, compiler)(nkt, a, b), expression(torch, a, b)
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(*(torch.autograd.grad(y, (a, b), dy) for y in (got, want)))


def test_append_kv_writes_through_a_negative_bit(backend):
    k_cache, v_cache = (negated(torch.ones(1, 1, 3, 2)) for _ in range(2))
    k = negated(torch.full((1, 1, 1, 2), 5.0))
    nkt.append_kv(k_cache, v_cache, k, 2 * k, [1])
    assert k_cache[0, 0, :, 0].tolist() == [1, 5, 1] and v_cache[0, 0, :, 0].tolist() == [1, 10, 1]


def test_lazy_zeros_and_sparse_cotangents(backend):
    x, rows = torch.ones(3, 2, requires_grad=True), torch.tensor([2, 2])
    assert not torch.autograd.grad(nkt.silu(x).sgn().sum(), x)[0].any()
    picked = torch.nn.functional.embedding(rows, nkt.relu(x), sparse=True)
    assert torch.autograd.grad(picked.sum(), x)[0][:, 0].tolist() == [0, 0, 2]
