"""Each op of `numbakern.torch` against the op itself, and under PyTorch's own checks and compiler."""

import pickle

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import numbakern as nk
import numbakern.torch as nkt
from numbakern.autodiff import rules
from numbakern.base.dtypes import FP8_E4M3
from tests.hardening.catalogue import OPS, leaves
from tests.support.checks import random

pytestmark = pytest.mark.targets("numpy", gpu=False)
PLAIN = [op for op in OPS if op.function is getattr(nk, op.name, None)]
SMALL = {"B": 2, "H": 3, "T": 5, "S": 30, "D": 8, "E": 6}
TRACED = ("linear", "scaled_dot_product_attention", "rwkv8", "silu_and_mul")
each_op = pytest.mark.parametrize("op", PLAIN, ids=repr)
some_ops = pytest.mark.parametrize(
    "op", [pytest.param(op, marks=() if op.name in TRACED else pytest.mark.exhaustive) for op in PLAIN], ids=repr
)


def tensors_for(op, **sizes):
    rule = rules.every().get(op.function)
    arrays = op.inputs(np.float64, **SMALL | sizes)
    return {name: as_tensor(x).requires_grad_(bool(rule) and name in rule.parameters) for name, x in arrays.items()}


def as_tensor(x):
    return torch.tensor(x.view(np.uint8)).view(torch.float8_e4m3fn) if x.dtype == FP8_E4M3 else torch.tensor(x)


def through_torch(op, choice=0):
    function, options = getattr(nkt, op.name), {name: values[choice] for name, values in op.options.items()}
    return lambda tensors: function(**tensors, **options)


def gradients_of(result, tensors, cotangents):
    tracked = {name: x for name, x in tensors.items() if x.requires_grad}
    floats = [place for place, y in enumerate(leaves(result)) if y.is_floating_point()]
    results, cotangents = ([each[place] for place in floats] for each in (leaves(result), cotangents))
    found = torch.autograd.grad(results, list(tracked.values()), cotangents) if tracked else ()
    return dict(zip(tracked, found, strict=True))


def test_every_op_is_there(backend):
    assert set(nkt.__all__) >= {op.name for op in OPS if hasattr(nk, op.name)} - {"elementwise"}
    assert pickle.loads(pickle.dumps(nkt.matmul)) is nkt.matmul


@each_op
@pytest.mark.parametrize("choice", [0, -1])
def test_results_and_gradients_are_the_ops_own(backend, rng, op, choice):
    tensors, options = tensors_for(op), {name: values[choice] for name, values in op.options.items()}
    arrays = op.inputs(np.float64, **SMALL)
    got, want = through_torch(op, choice)(tensors), op.function(**arrays, **options)
    assert type(got) is (type(want) if isinstance(want, tuple) else torch.Tensor)
    for ours, theirs in zip(leaves(got), leaves(want), strict=True):
        assert ours.is_contiguous() and not ours._is_view()
        np.testing.assert_allclose(ours.detach().numpy(), theirs, 1e-12, strict=True)
    if op.function in rules.every():
        cotangents = [random(rng, x.shape, x.dtype) for x in leaves(want)]
        state = cotangents[1] if len(cotangents) == 2 else tuple(cotangents[1:]) or None
        wanted = nk.vjp(op.function, **arrays, **options)[1](cotangents[0], state)
        found = gradients_of(got, tensors, list(map(torch.tensor, cotangents)))
        assert found.keys() == wanted.keys()
        for name in wanted:
            np.testing.assert_array_equal(found[name].numpy(), wanted[name], strict=True)


def assert_no_shared_memory(function, tensors):
    result = function(tensors)
    cotangents = [torch.ones_like(x) for x in leaves(result)]
    everything = [*tensors.values(), *leaves(result), *cotangents, *gradients_of(result, tensors, cotangents).values()]
    assert len({x.untyped_storage().data_ptr() for x in everything}) == len(everything)


@each_op
@pytest.mark.parametrize("choice", [0, -1])
def test_no_two_tensors_share_memory(backend, op, choice):
    assert_no_shared_memory(through_torch(op, choice), tensors_for(op))


@some_ops
def test_no_two_tensors_of_a_graph_share_memory(backend, op):
    assert_no_shared_memory(torch.compile(through_torch(op), backend="aot_eager", fullgraph=True), tensors_for(op))


class Operators(torch.overrides.TorchFunctionMode):
    def __init__(self):
        self.calls = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if getattr(function, "namespace", None) == "numbakern":
            self.calls.append((function, args))
        return function(*args, **kwargs or {})


@some_ops
def test_opcheck(backend, op):
    with Operators() as operators:
        through_torch(op)(tensors_for(op))
    ((operator, args),) = operators.calls
    torch.library.opcheck(operator, args)


@some_ops
def test_one_trace_serves_every_length(backend, op):
    counter, eager = CompileCounterWithBackend("aot_eager"), through_torch(op, -1)
    compiled = torch.compile(eager, backend=counter, fullgraph=True, dynamic=True)
    traces = []
    for length in (7, 21):
        tensors = tensors_for(op, T=length)
        got, want = compiled(tensors), eager(tensors)
        torch.testing.assert_close(got, want, rtol=0, atol=0)
        cotangents = [torch.ones_like(x) for x in leaves(want)]
        torch.testing.assert_close(*(gradients_of(y, tensors, cotangents) for y in (got, want)), rtol=0, atol=0)
        traces.append(counter.frame_count)
    assert traces[0] == traces[1]


def test_append_kv_changes_its_caches(backend):
    def step(cache, k, positions):
        nkt.append_kv(cache[0], cache[1], k, 2 * k, positions)
        return cache.sum()

    k, positions = torch.ones(2, 1, 2, 4), torch.tensor([0, 3])
    for function in (step, torch.compile(step, backend="aot_eager", fullgraph=True)):
        cache = torch.zeros(2, 2, 1, 6, 4)
        assert function(cache, k, positions) == 48 and cache._version > 0
        assert cache[1, :, 0, :, 0].tolist() == [[2, 2, 0, 0, 0, 0], [0, 0, 0, 2, 2, 0]]
    with Operators() as operators:
        nkt.append_kv(cache[0].clone(), cache[1].clone(), k, k, positions)
    torch.library.opcheck(*operators.calls[0])


def test_append_kv_returns_the_rotated_queries(backend):
    def step(cache, x, cos, sin):
        return nkt.append_kv(cache[0], cache[1], x[:, 2:3], x[:, 3:], [1], q=x[:, :2], cos=cos, sin=sin)

    x, cos, sin = torch.arange(8.0).reshape(1, 4, 1, 2), *torch.eye(2)[..., None]
    for function in (step, torch.compile(step, backend="aot_eager", fullgraph=True)):
        cache = torch.zeros(2, 1, 1, 2, 2)
        assert function(cache, x, cos, sin).ravel().tolist() == [-1, 0, -3, 2]
        assert cache.ravel().tolist() == [0, 0, -5, 4, 0, 0, 6, 7]
    with Operators() as operators:
        nkt.append_kv(cache[0].clone(), cache[1].clone(), x[:, :1], x[:, :1], [0], q=x, cos=cos, sin=sin)
    torch.library.opcheck(*operators.calls[0])


def test_append_kv_to_a_cache_of_fp8_with_no_values(backend):
    def step(cache, k, scale):
        nkt.append_kv(cache, None, k, None, [1], k_scale=scale)
        return cache.float()

    for function in (step, torch.compile(step, backend="aot_eager", fullgraph=True)):
        cache = torch.zeros(1, 2, 4).to(torch.float8_e4m3fn)
        assert function(cache, torch.ones(1, 1, 4), torch.tensor(0.25))[0, :, 0].tolist() == [0, 4]


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
@pytest.mark.parametrize(
    ("dynamic", "mode"), [(False, torch.no_grad), (True, torch.no_grad), (False, torch.inference_mode)]
)
@pytest.mark.parametrize(
    "views", [lambda x: (x[0:1], x[1:2]), lambda x: (x[None, 0, :, 1:], x[None, 1, :, 1:])], ids=["slices", "strided"]
)
def test_a_graph_appends_to_its_views_of_a_cache_at_any_offset(backend, compiler, dynamic, mode, views):
    def step(cache, k):
        nkt.append_kv(*views(cache), k, 2 * k, [1])
        return cache

    compiled, k = torch.compile(step, backend=compiler, fullgraph=True, dynamic=dynamic), torch.ones(1, 3, 1, 4)
    for layer in (1, 0, 2):
        got, want = torch.zeros(2, 4, 2, 3, 5, 4).clone().unbind()
        with mode():
            compiled(got[layer], k)
            step(want[layer], k)
        assert want.sum() == 36 and torch.equal(got, want)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("compiled", [False, True])
def test_autograd_notices_append_kv(backend, mode, compiled):
    q, k = torch.ones(1, 1, 1, 4, requires_grad=True), torch.ones(1, 1, 1, 4)
    caches = torch.zeros(1, 1, 3, 4), torch.zeros(1, 1, 3, 4)
    y = nkt.scaled_dot_product_attention(q, *caches)
    with mode():
        torch.compile(nkt.append_kv, backend="aot_eager", fullgraph=True, disable=not compiled)(*caches, k, k, [1])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("target", [(torch.bfloat16,), (float,), (torch.ones(1),), ("cpu", torch.float16)])
def test_a_quantized_tensor_is_moved_but_never_cast(backend, target):
    quantized = nkt.quantize(torch.ones(2, 64), "int8")
    with pytest.raises(TypeError, match="dequantize gives its values"):
        quantized.to(*target)
    with pytest.raises(TypeError, match="dequantize gives its values"):
        nkt.QuantizedTensor.from_array(nk.quantize(np.ones((2, 64)), "int8"), torch.float16)
    moved = quantized.to("meta", non_blocking=True)
    assert moved.codes.is_meta and moved.codes.dtype == torch.int8


@pytest.mark.parametrize("format", ["int4", "int8", "fp8_e4m3", "nvfp4"])
def test_quantized_parts_that_a_module_has_cast_are_refused(backend, format):
    module, quantized = torch.nn.Module(), nkt.quantize(torch.ones(2, 64), format)
    for name in ("codes", "scales"):
        module.register_buffer(name, getattr(quantized, name))
    with pytest.raises(TypeError, match=r"(codes|scales) has dtype bfloat16"):
        nkt.dequantize(quantized._replace(**dict(module.bfloat16().named_buffers())))


@pytest.mark.parametrize(("format", "keywords"), [("int4", {}), ("nvfp4", {}), ("fp8_e4m3", {"scale": 0.5})])
def test_quantized_weights(backend, rng, format, keywords):
    def layer(x, weight):
        quantized = nkt.quantize(weight, format, **keywords)
        return nkt.linear(x, quantized), nkt.dequantize(quantized)

    x, weight = random(rng, (3, 64), "f"), random(rng, (5, 64), "f")
    quantized, tensor = nk.quantize(weight, format, **keywords), torch.tensor(x, requires_grad=True)
    for function in (layer, torch.compile(layer, backend="aot_eager", fullgraph=True)):
        y, values = function(tensor, torch.tensor(weight))
        np.testing.assert_array_equal(values, nk.dequantize(quantized))
        torch.testing.assert_close(torch.autograd.grad(y.sum(), tensor)[0], values.sum(0).expand(3, 64))
    torch.testing.assert_close(nkt.linear(tensor, nkt.QuantizedTensor.from_array(quantized, "cpu")), y)


def test_a_gated_linear_unit(backend, rng):
    def layer(x, weight):
        return nkt.linear(x, weight, activation="silu", gated=True)

    inputs = [torch.tensor(random(rng, shape, "d"), requires_grad=True) for shape in ((2, 3, 5), (8, 5))]
    for function in (layer, torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)):
        gate, up = torch.nn.functional.linear(*inputs).chunk(2, -1)
        y, want = function(*inputs), torch.nn.functional.silu(gate) * up
        torch.testing.assert_close(y, want)
        torch.testing.assert_close(*(torch.autograd.grad(each.sum(), inputs) for each in (y, want)))


def test_quantized_experts(backend, rng):
    def layer(x, gate_up, down, counts):
        weights = nkt.quantize(gate_up, "int4"), nkt.quantize(down, "mxfp4", row_counts=counts)
        rows = nkt.grouped_linear(x, weights[0], torch.tensor([0, 1, 3]), gated=True)
        y = nkt.moe(x, *weights, torch.ones(3, 1), torch.tensor([[0], [1], [1]]))
        return y + rows, [nkt.dequantize(weight) for weight in weights]

    x, gate_up, down = (torch.tensor(random(rng, shape, "f")) / 4 for shape in ((3, 32), (2, 64, 32), (2, 32, 32)))
    x.requires_grad_()
    for function in (layer, torch.compile(layer, backend="aot_eager", fullgraph=True)):
        y, values = function(x, gate_up, down, torch.tensor([32, 20]))
        gate, up = (values[0][[0, 1, 1]] @ x[..., None]).chunk(2, 1)
        want = (values[1][[0, 1, 1]] @ (torch.nn.functional.silu(gate) * up) + gate * up)[..., 0]
        torch.testing.assert_close(y, want)
        torch.testing.assert_close(*(torch.autograd.grad(each.sum(), x)[0] for each in (y, want)))


def test_sequences_of_tensors(backend):
    def joined(x, y):
        sums = nkt.associative_scan(lambda a, b: (a[0] + b[0], a[1] * b[1]), (x, x))
        return nkt.concatenate([*sums, y]), nkt.cumsum(x[None].expand(2, -1))

    compiled = torch.compile(joined, backend="aot_eager", fullgraph=True, dynamic=True)
    for length in (3, 4):
        x, y = torch.arange(1.0, length + 1), torch.zeros(2)
        want = torch.cat([x.cumsum(0), x.cumprod(0), y]), x.repeat(2).cumsum(0)
        torch.testing.assert_close(joined(x, y), want)
        torch.testing.assert_close(compiled(x, y), want)
