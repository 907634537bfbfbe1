"""api.txt pins the public names and their signatures. What it lists is released: add to it, and change nothing."""

import inspect
import re

import numpy as np
import pytest

import numbakern as nk
import numbakern.numpy_api
from tests.support.processes import ROOT

WITH_MEMBERS = (
    nk.Array,
    nk.QuantizedArray,
    nk.random.Generator,
    nk.bench.Measurement,
    nk.bench.State,
    nk.bench.Timer,
    nk.bench.Launch,
)
CONSTRUCTED = (nk.QuantizedArray, nk.bench.Target)


def spelled(function, *, bound=False):
    parameters = list(inspect.signature(function).parameters.values())[bound:]
    text = str(inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters]))
    return re.sub(r"<class 'numpy\.(\w+)'>", r"np.\1", text).replace("'", '"')


def members(kind):
    names = sorted(name for name in {*dir(kind), *getattr(kind, "__dataclass_fields__", ())} if name[0] != "_")
    methods = {name: member for name in names if callable(member := getattr(kind, name, None))}
    if attributes := [name for name in names if name not in methods]:
        yield " has " + ", ".join(attributes)
    if numpys := [name for name, method in methods.items() if spelled(method).endswith("*args, **kwargs)")]:
        yield " has, with NumPy's arguments, " + ", ".join(numpys)
        methods = {name: method for name, method in methods.items() if name not in numpys}
    yield from (f".{name}{spelled(method, bound=inspect.isfunction(method))}" for name, method in methods.items())


def described(module, prefix=""):
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.isfunction(value) or any(value is kind for kind in CONSTRUCTED):
            yield prefix + name + spelled(value)
        elif isinstance(value, type) and issubclass(value, Exception):
            yield f"{prefix}{name}: {value.__base__.__name__}"
        elif not any(value is kind for kind in WITH_MEMBERS):
            yield prefix + name
        if any(value is kind for kind in WITH_MEMBERS):
            yield from (prefix + name + member for member in members(value))


def pinned():
    return (ROOT / "tests/api.txt").read_text().splitlines()


def test_every_public_name_and_signature_is_pinned():
    listed = [line for line in pinned() if not line.startswith("torch.")]
    assert sorted(listed) == sorted([*described(nk), *described(nk.bench, "bench."), *described(nk.random, "random.")])


def test_the_names_for_pytorch():
    module, ending = pytest.importorskip("numbakern.torch"), ", out=None, stream=None)"
    ops = {line.removesuffix(ending).removesuffix(", *") + ")" for line in pinned() if line.endswith(ending)}
    others = {line.removeprefix("torch.") for line in pinned() if line.startswith("torch.")}
    found = {name + spelled(getattr(module, name)) for name in module.__all__}
    for name in vars(module.QuantizedTensor).keys() - module.QuantizedTensor._fields:
        if name[0] != "_":
            method = getattr(module.QuantizedTensor, name)
            found.add(f"QuantizedTensor.{name}{spelled(method, bound=inspect.isfunction(method))}")
    assert found == {line for line in ops if not line.startswith("Array.")} | others


@pytest.mark.parametrize("name", ["numbakern", "numbakern.bench", "numbakern.random", "numbakern.torch"])
def test_the_reference_has_every_public_name_with_a_docstring(name):
    """The ops of `numbakern.torch` are described once, under `numbakern`."""
    module, entries = pytest.importorskip(name), {}
    for directive, entry in re.findall(r"^\.\. (\w+):: ([\w.]+)", (ROOT / "docs/api.md").read_text(), re.MULTILINE):
        if directive.endswith("module"):
            current = entry
        elif current == name:
            entries[entry] = directive
    elsewhere = {"numbakern": ["random"], "numbakern.torch": nk.__all__}.get(name, [])
    assert entries.keys() == {*module.__all__} - {*elsewhere}
    assert [entry for entry in entries if entries[entry] != "data" and not getattr(module, entry).__doc__] == []


def test_nothing_else_is_public():
    assert {name for name, value in vars(nk).items() if name[0] != "_" and not inspect.ismodule(value)} <= {*nk.__all__}


def test_the_names_in_results_that_are_tuples():
    x, gate = np.ones((1, 1, 1, 2)), np.ones((1, 1, 1))
    with nk.options(backend="numpy"):
        assert nk.topk(x, 1)._fields == ("values", "indices")
        assert nk.rwkv8(x, x, x[0, 0], return_state=True)[1]._fields == ("rho", "n")
        state = nk.mamba3_scan(x, gate, -gate, x, x, gate, x[..., :1], return_state=True)[1]
        assert state._fields == ("phase", "matrix", "last_k", "last_x")
