"""What holds for every op of `numbakern.torch`: memory, autograd's rules, tracing and errors."""

import numpy as np
import pytest
import torch

import numbakern as nk
import numbakern.torch as nkt
from numbakern.autodiff import rules
from tests.support.processes import run_python

pytestmark = pytest.mark.targets("numpy", gpu=False)


def tracked(*shape, **keywords):
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape))).to(**keywords).requires_grad_()


@pytest.mark.targets("numpy", "sm_90")
def test_views_at_any_offset(device):
    memory = tracked(400, dtype=torch.bfloat16, device=device)
    x, weight = memory[8:200].view(8, 24), memory[201:249:2]
    got = nkt.rms_norm(x, weight, residual=x.flip(0), return_sum=True)
    total = x.double() + x.flip(0).double()
    want = torch.nn.functional.rms_norm(total, (24,), weight.double(), 1e-6), total
    torch.testing.assert_close(got, want, check_dtype=False, rtol=1e-2, atol=0)
    gradients = [torch.autograd.grad(y, memory, [torch.ones_like(y[0])] * 2)[0] for y in (got, want)]
    torch.testing.assert_close(*gradients, rtol=3e-2, atol=0.1)


@pytest.mark.targets("numpy", exhaustive=["sm_90"])
def test_numbers_and_lists_reach_the_device(device):
    x = torch.arange(6.0, device=device)
    assert nkt.take(x, [4, 1]).tolist() == nkt.take(x, torch.tensor([4, 1])).tolist() == [4, 1]
    assert nkt.take(x, torch.zeros(0, dtype=torch.int64, device=device)).shape == (0,)


def test_only_what_the_backward_pass_reads_is_kept(backend):
    x, weight, residual = tracked(4, 3), tracked(5, 3), tracked(4, 5)
    y = nkt.linear(x, weight, residual=residual * 1)
    assert [tensor is not None for tensor in y.grad_fn.saved_tensors] == [True, True, False, False]
    y.mul_(2).sum().backward()
    torch.testing.assert_close(x.grad, 2 * weight.sum(0).expand(4, 3))
    assert (residual.grad == 2).all()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        nkt.softmax(x).mul_(2).sum().backward()


def test_a_gradient_that_two_arguments_share_accumulates_apart(backend):
    x, residual = tracked(4, 6), tracked(4, 6)
    for _ in range(2):
        nkt.layer_norm(x, residual=residual).square().mul(torch.arange(6)).sum().backward()
    assert x.grad.data_ptr() != residual.grad.data_ptr()
    torch.testing.assert_close(x.grad, residual.grad, rtol=0, atol=0)


def test_torchs_own_differences_for_complex_arguments_and_unused_results(backend):
    a, b = tracked(2, 2, 3, dtype=torch.cdouble), tracked(3, dtype=torch.cdouble)
    assert torch.autograd.gradcheck(nkt.matmul, (a, b))
    assert torch.autograd.gradcheck(lambda x: nkt.matmul(x.conj(), x.mH), tracked(2, 2, dtype=torch.cdouble))
    assert torch.autograd.gradcheck(lambda x: nkt.rms_norm(x, return_sum=True), tracked(2, 3, dtype=torch.double))


def test_a_state_carries_gradients_between_calls(backend):
    q, v, decay = (tracked(*shape, dtype=torch.double) for shape in ((1, 6, 2, 3), (1, 6, 2, 4), (2, 3)))
    whole = nkt.rwkv8(q.abs(), v, decay.sigmoid())[:, 4:]
    _, state = nkt.rwkv8(q.abs()[:, :4], v[:, :4], decay.sigmoid(), return_state=True)
    rest = nkt.rwkv8(q.abs()[:, 4:], v[:, 4:], decay.sigmoid(), initial_state=state)
    assert state._fields == ("rho", "n")
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), (q, v, decay)) for y in (rest, whole)))


def test_checkpointing_inference_mode_and_meta_tensors(backend):
    x = tracked(3, 4)
    y = torch.utils.checkpoint.checkpoint(nkt.silu_and_mul, x, use_reentrant=False)
    torch.testing.assert_close(*(torch.autograd.grad(z.sum(), x) for z in (y, nkt.silu_and_mul(x))))
    with torch.inference_mode():
        torch.testing.assert_close(nkt.silu_and_mul(x), y)
        assert nkt.topk(x, 2).indices.shape == (3, 2)
    assert nkt.silu_and_mul(x.to("meta")).shape == (3, 2)
    assert nkt.argmax(x) == x.argmax()


def test_the_backward_pass_uses_the_forward_passs_back_end():
    with nk.options(backend="numpy"):
        y = nkt.relu(x := tracked(3))
    with nk.options(backend="cuda"):
        y.sum().backward()
    assert x.grad.tolist() == (x > 0).tolist()


def test_the_deterministic_switch(backend, monkeypatch):
    seen, run = [], rules.run_backward
    monkeypatch.setattr(rules, "run_backward", lambda rule, step: seen.append(step.deterministic) or run(rule, step))
    try:
        for ours, theirs in ((None, False), (False, False), (False, True)):
            if ours is not None:
                nkt.set_deterministic(ours)
            torch.use_deterministic_algorithms(theirs)
            nkt.relu(tracked(3)).sum().backward()
    finally:
        nkt.set_deterministic(True)
        torch.use_deterministic_algorithms(False)
    assert seen == [True, False, True]


def test_autocast_gives_the_products_half_precision(backend):
    def layer(x, weight):
        return nkt.linear(nkt.rms_norm(x), weight)

    x, weight = tracked(3, 4), tracked(5, 4)
    for function in (layer, torch.compile(layer, backend="aot_eager", fullgraph=True)):
        with torch.autocast("cpu", torch.bfloat16):
            y = function(x, weight)
        assert torch.equal(y, nkt.linear(nkt.rms_norm(x).bfloat16(), weight.bfloat16())) and y.dtype == torch.bfloat16
        assert torch.autograd.grad(y.sum(), weight)[0].dtype == function(x, weight).dtype == torch.float32


def test_autocast_leaves_a_cache_of_fp8_as_it_is(backend):
    cache = torch.ones(1, 1, 2, 4).to(torch.float8_e4m3fn)
    with torch.autocast("cpu", torch.bfloat16):
        y = nkt.scaled_dot_product_attention(torch.ones(1, 1, 1, 4), cache, cache, v_scale=torch.tensor([3.0]))
    assert y.dtype == torch.bfloat16 and (y == 3).all()


def test_each_function_gets_its_own_trace(backend):
    def scaling(factor):
        return lambda value: factor * value

    x = torch.eye(2)
    compiled = torch.compile(lambda function: nkt.linear(x, x, activation=function), backend="eager", fullgraph=True)
    assert [compiled(scaling(factor)).sum().item() for factor in (2.0, 3.0)] == [4, 6]


def test_a_function_that_is_defined_in_the_graph_follows_what_it_captures(backend):
    def layer(x, factor):
        return nkt.linear(x, x, activation=lambda value: factor * value)

    compiled = torch.compile(layer, backend="eager", fullgraph=True, dynamic=False)
    assert [compiled(torch.eye(2), factor).sum().item() for factor in (2.0, 3.0, 2.0)] == [4, 6, 4]


def test_a_graph_reads_its_own_functions_constants(backend):
    def scaling(factor):
        return lambda value: factor * value

    x, traced, twin = torch.eye(2), scaling(2.0), scaling(2.0)
    compiled = torch.compile(lambda x: nkt.linear(x, x, activation=traced), backend="eager", fullgraph=True)
    assert compiled(x).sum() == nkt.linear(x, x, activation=twin).sum() == 4
    traced.__closure__[0].cell_contents, twin.__closure__[0].cell_contents = 3.0, 5.0
    assert compiled(x).sum() == 6


def test_settings_that_vary_are_traced_as_constants(backend):
    def best(x, k, eps):
        return nkt.topk(nkt.normalize(x, eps=eps * x.shape[0] ** -0.5), k).values

    compiled = torch.compile(best, backend="aot_eager", fullgraph=True, dynamic=True)
    for arguments in ((torch.arange(4.0), 2, 20.0), (torch.arange(9.0), 3, 90.0)):
        torch.testing.assert_close(compiled(*arguments), best(*arguments))


X = torch.ones(2, 2)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nkt.cummax(tracked(3)), ValueError, "x requires a gradient, but cummax has none"),
        (lambda: nkt.linear(tracked(2, 2), X, activation=abs), ValueError, "no gradient: activation is a function"),
        (lambda: nkt.scaled_dot_product_attention(*[X[None, None]] * 3, mask=tracked(2, 2)), ValueError, "mask requ"),
        (lambda: nkt.append_kv(*[X[None, None]] * 3, tracked(1, 1, 2, 2), [0]), ValueError, "v requires a gradient"),
        (lambda: nkt.append_kv(None, X, X, X, [0]), TypeError, "k_cache is NoneType; expected a tensor"),
        (lambda: torch.autograd.grad(nkt.relu(x := tracked()), x, create_graph=True), RuntimeError, "no second deriv"),
        (lambda: nk.relu(tracked(3)), ValueError, "numbakern.torch"),
        (lambda: nkt.matmul(X, np.ones(2)), TypeError, "b is ndarray; expected a tensor"),
        (lambda: nkt.linear(X, nk.quantize(X, "int8")), TypeError, "QuantizedTensor.from_array"),
        (lambda: nkt.matmul(tracked(2), [1.0, 2.0]), TypeError, "b is a list; expected a tensor"),
        (lambda: nkt.relu(1.0), TypeError, "x is float; expected a tensor"),
        (lambda: nkt.relu(X, out=X), TypeError, "relu was given out"),
        (lambda: nkt.relu(X, X), TypeError, "relu was given 2 arguments"),
        (lambda: nkt.matmul(X), TypeError, "missing a required argument: 'b'"),
        (lambda: nkt.matmul(X, torch.ones(3)), ValueError, r"b has shape \(3,\)"),
        (lambda: nkt.set_deterministic("no"), TypeError, "deterministic is 'no'"),
    ],
)
def test_errors(backend, call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_tensor_whose_storage_was_freed_is_not_read(backend):
    x = torch.ones(4)
    x.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="freed storage"):
        nkt.relu(x)


def test_the_cuda_back_end_takes_no_cpu_tensors():
    with nk.options(backend="cuda"), pytest.raises(ValueError, match="on cpu; expected CUDA tensors"):
        nkt.relu(X)


def test_pytorch_is_optional():
    code = "import sys; sys.modules['torch'] = None; import numbakern; print('imported'); import numbakern.torch"
    finished = run_python(code, check=False)
    assert finished.stdout == "imported\n" and "numbakern.torch needs PyTorch" in finished.stderr
