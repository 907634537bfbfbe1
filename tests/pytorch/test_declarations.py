"""What `numbakern.torch` makes of an op's declaration: shapes while tracing, and calls that can be exported."""

import inspect
import io
import math

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

import numbakern as nk
import numbakern.torch as nkt
from numbakern.autodiff import rules
from numbakern.call import declaration
from numbakern.call.gradient import RESULTS, Rule
from numbakern.torch import calls, library
from tests.hardening.catalogue import leaves
from tests.pytorch.test_every_op import each_op, tensors_for, through_torch

pytestmark = pytest.mark.targets("numpy", gpu=False)


def test_every_public_op_is_declared_by_its_own_parameters(backend):
    public = filter(inspect.isfunction, (getattr(nk, name) for name in nk.__all__))
    assert {op for op in public if "out" in inspect.signature(op).parameters} == set(declaration.DECLARED)
    for op, declared in declaration.DECLARED.items():
        read = inspect.signature(declared.shape).parameters if declared.shape else ()
        assert {*read, *declared.updates, *declared.autocast} <= set(inspect.signature(op).parameters)


def assert_traced_as_run(function, tensors):
    """The shapes agree, and tracing makes no length a constant."""
    with (mode := FakeTensorMode(shape_env=ShapeEnv(duck_shape=False), allow_non_fake_inputs=True)):
        fakes = {name: mode.from_tensor(x, static_shapes=False) for name, x in tensors.items()}
        traced = leaves(function(fakes))
    assert all(n.node.expr.free_symbols for x in fakes.values() for n in x.shape if not isinstance(n, int))
    assert [(x.shape, x.dtype) for x in traced] == [(x.shape, x.dtype) for x in leaves(function(tensors))]


@each_op
@pytest.mark.parametrize("choice", [0, -1])
def test_shape_rules(backend, op, choice):
    assert_traced_as_run(through_torch(op, choice), tensors_for(op))


def packed(x):
    return nkt.causal_conv1d(x[None], x.T[:, :3], cu_seqlens=[0, 1, 2, 4], return_state=True)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: nkt.matmul(x[None, None], x.T.expand(3, -1, -1)),
        lambda x: nkt.matmul(x[0], x.T),
        lambda x: nkt.where(x[:, :1] > 0, 1.5, x[0]),
        lambda x: nkt.concatenate([x, x[:, 1:]], -1),
        lambda x: nkt.concatenate([x, x[0]], None),
        lambda x: nkt.take(x, [[0, 1]], -2),
        lambda x: nkt.take(x, 2),
        lambda x: nkt.take_along_axis(x, torch.zeros(1, 3, dtype=torch.int64)),
        lambda x: nkt.sum(x[None], (0, -1)),
        lambda x: nkt.cumsum(x),
        lambda x: nkt.linear_recurrence(0.5, x, axis=0, return_state=True),
        lambda x: nkt.associative_scan(lambda a, b: (a[0] + b[0],), (x,)),
        lambda x: nkt.quantize(x, "int8")[2:4],
        lambda x: nkt.quantize(x, "int4", group_size=(2, 2))[2:5],
        packed,
    ],
)
def test_shape_rules_of_rarer_calls(backend, function):
    assert_traced_as_run(lambda tensors: function(tensors["x"]), {"x": torch.ones(4, 6)})


@pytest.mark.parametrize(
    "value",
    [
        None,
        True,
        1,
        -0.0,
        math.inf,
        -(2**63),
        2**64 - 1,
        -(10**40),
        1 - 2j,
        "end",
        "tensor",
        (),
        (None, (1, "str"), 2.5),
    ],
    ids=repr,
)
def test_a_setting_passes_through_an_operator_unchanged(backend, value):
    lists = [], ["setting"], [], []
    calls.flatten("setting", value, lists)
    assert all(-(2**63) <= integer < 2**63 for integer in lists[2])
    assert repr(calls.unflatten([], lists[1:])) == repr({"setting": value})


class Block(torch.nn.Module):
    def forward(self, x, weight, cache):
        y, total = nkt.rms_norm(x, eps=1e-3, residual=x, return_sum=True)
        y = nkt.silu_and_mul(nkt.linear(y, weight, activation="relu"))[None, None]
        nkt.append_kv(cache, cache.clone(), y[:, :, :1], y[:, :, :1], [1])
        y = nkt.scaled_dot_product_attention(y, y, y, window=(2, None))
        return nkt.where(y > 1, -math.inf, y), nkt.sum(total, -1, torch.float64)


@pytest.mark.parametrize("strict", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_an_exported_program_is_saved_with_a_free_length(backend, strict):
    def inputs(length):
        return (
            torch.arange(4.0 * length).view(length, 4).sin(),
            torch.arange(24.0).view(6, 4).cos(),
            torch.zeros(1, 1, 2, 3),
        )

    free = {0: torch.export.Dim("length", min=2)}, None, None
    torch.export.save(torch.export.export(Block(), inputs(5), dynamic_shapes=free, strict=strict), file := io.BytesIO())
    ours, theirs = inputs(9), inputs(9)
    torch.testing.assert_close((torch.export.load(file).module()(*ours), ours), (Block()(*theirs), theirs))


def test_a_new_op_needs_only_its_declaration_and_its_rule(backend, monkeypatch):
    def outer(u, v, *, out=None, stream=None):
        return nk.matmul(u[:, None], v[None], out=out, stream=stream)

    def backward(step):
        return {"u": step.cotangent @ step.arguments["v"], "v": step.arguments["u"] @ step.cotangent}

    monkeypatch.setitem(declaration.DECLARED, outer, declaration.Declaration(lambda u, v: (*u, *v)))
    monkeypatch.setitem(rules.every(), outer, Rule(outer, ("u", "v"), backward, unread=RESULTS))
    function = library.define(outer)
    u, v = (torch.arange(length, dtype=torch.float64, requires_grad=True) for length in (3, 4))
    assert torch.autograd.gradcheck(function, (u, v))
    assert_traced_as_run(lambda tensors: function(**tensors), {"u": u, "v": v})


def test_a_wrong_shape_rule_is_caught(backend, monkeypatch):
    def first_row(x, *, out=None, stream=None):
        return nk.relu(x[0], out=out, stream=stream)

    monkeypatch.setitem(declaration.DECLARED, first_row, declaration.Declaration())
    with pytest.raises(AssertionError, match=r"gives the shape \(3,\), but its shape rule says \(2, 3\)"):
        library.define(first_row)(torch.ones(2, 3, device="meta"))
