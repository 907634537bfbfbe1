"""Repeated calls, which replay their launches and go around the dispatcher when nothing could tell."""

import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import numbakern as nk
import numbakern.torch as nkt
from numbakern.base.hardware import H100
from numbakern.call.plan import plans, replays
from numbakern.runtime import backends
from numbakern.runtime.dry_run import DryRunDevice
from numbakern.torch import backward, library, memory, operators
from tests.hardening.catalogue import leaves
from tests.pytorch.test_every_op import Operators, each_op, gradients_of, tensors_for, through_torch


class Listening(DryRunDevice):
    """It compiles nothing. Each run notes its kernels and their addresses."""

    def __init__(self):
        super().__init__("listening", H100)
        self.runs = []

    def launches_for(self, program):
        return [[launch.source for launch in program.launches]]

    def run(self, launches, addresses, stream, reads, writes):
        if launches:
            self.runs.append((launches, addresses))


@pytest.fixture
def runs(monkeypatch):
    """What was launched on CPU tensors, which are lent as CUDA's are."""
    backends.install(device := Listening())
    monkeypatch.setattr(memory, "_Emulated", memory.Lent)
    memory._place.cache_clear()
    with nk.options(backend="numpy"), nk.base.options.override(backend=device.backend):
        yield device.runs
    plans.clear()


def without_replays(monkeypatch):
    for module in (library, operators):
        monkeypatch.setattr(module, "replayed", lambda *_: None)


@each_op
@pytest.mark.parametrize("choice", [0, -1])
def test_a_replay_launches_what_the_op_does(runs, monkeypatch, op, choice):
    kept, empty, allocate = [], torch.empty, memory.Lent.allocate  # no address is used twice while these are kept
    monkeypatch.setattr(torch, "empty", lambda *shape, **rest: kept.append(empty(*shape, **rest)) or kept[-1])
    monkeypatch.setattr(memory.Lent, "allocate", lambda *given: kept.append(allocate(*given)) or kept[-1])

    def both_passes():
        """The runs, with each address as the buffer's turn and an offset, and then the same for the results."""
        runs.clear()
        tensors = tensors_for(op)
        result = through_torch(op, choice)(tensors)
        cotangents = [torch.ones_like(x) for x in leaves(result)]
        made = [*leaves(result), *gradients_of(result, tensors, cotangents).values()]
        given = [*tensors.values(), *cotangents, *kept]
        owners = [x.untyped_storage() if isinstance(x, torch.Tensor) else x.owner for x in given]
        spans, turns = [(x.data_ptr(), x.nbytes()) for x in owners], {}

        def named(address):
            start = next((start for start, size in spans if start <= address < start + size), 0)
            return turns.setdefault(start, len(turns)), address - start

        found = [(launches, list(map(named, addresses))) for launches, addresses in runs]
        return found, [(x.shape, x.dtype, x.stride(), named(x.data_ptr())) for x in made]

    first, second = both_passes(), both_passes()
    assert any(replays.values())
    without_replays(monkeypatch)
    assert first == second == both_passes()


def test_a_repeat_reaches_neither_the_dispatcher_nor_the_op(runs, monkeypatch):
    x, weight = torch.ones(4, 8), torch.nn.Parameter(torch.ones(6, 8))

    def step():
        with torch.no_grad():
            nkt.linear(x, weight)
        nkt.append_kv(cache, None, x[None], None, lengths)
        torch.autograd.grad(y := nkt.linear(x, weight), weight, torch.ones_like(y))

    cache, lengths = torch.ones(1, 9, 8), torch.zeros(1, dtype=torch.int32)
    step()
    monkeypatch.setattr(torch._ops.OpOverload, "__call__", None)
    monkeypatch.setattr(nk.call.op.Op, "apply", None)
    step()
    assert len(runs) == 8 and (cache._version, x._version) == (2, 0)


class Dispatched(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.calls += [(function, args)] * (function.namespace == "numbakern")
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("tracked", [False, True])
def test_observers_see_a_repeated_call(runs, tracked):
    class Watched(torch.Tensor):
        pass

    nkt.relu(x := torch.ones(4, requires_grad=tracked))
    for mode in (Operators(), Dispatched()):
        with mode:
            nkt.relu(x)
        assert len(mode.calls) == 1
    with torch.autograd.profiler.profile() as profile:
        nkt.relu(x)
    assert "numbakern::relu" in [event.name for event in profile.function_events]
    assert type(nkt.relu(x.as_subclass(Watched))) is Watched


def test_calls_that_differ_only_a_little_are_not_mistaken(runs):
    memory, mask = torch.ones(3, 64, 64), torch.ones(4, dtype=torch.bool)
    x, y, skewed = memory[0], memory[1], memory.view(-1)[1 : 1 + 64 * 64].view(64, 64)
    for a, b in ((x, y.T), (x, x.T), (x, y), (skewed, y)):
        nkt.matmul(a, b)
    for zero in (0.0, -0.0):
        nkt.where(mask, x[0, :4], zero)
    assert len(replays) == 6 and runs[-1][1][-2:] != runs[-2][1][-2:]
    memory.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="freed storage"):
        nkt.matmul(y, x)


def test_what_a_call_overwrites_is_copied_first(runs):
    cache, lengths = torch.ones(1, 9, 8), torch.zeros(1, dtype=torch.int32)
    nkt.append_kv(cache, None, cache.clone()[:, 1:3], None, lengths)
    nkt.append_kv(cache, None, cache[:, 1:3], None, lengths)
    assert len(runs) == 3


def test_a_graphs_function_is_read_again_and_determinism_too(runs, monkeypatch):
    x, factor = torch.ones(4, 4), [2.0]
    activation = lambda value: factor[0] * value  # noqa: E731
    compiled = torch.compile(lambda x: nkt.linear(x, x, activation=activation), backend="eager", fullgraph=True)
    compiled(x)
    factor[0] = 3.0
    compiled(x)
    assert runs[0][0] != runs[1][0]
    for deterministic in (True, False):
        monkeypatch.setattr(backward, "_deterministic", deterministic)
        nkt.relu(x.requires_grad_()).backward(x)
    assert sum(map(bool, replays.values())) == 3


@pytest.mark.targets("sm_90")
def test_replays_give_the_values_of_each_calls_tensors(device):
    for value in (1.0, 2.0):
        x = (value * torch.arange(-3.0, 5, device=device))[1:].requires_grad_()
        (y := nkt.relu(x)).backward(x.detach())
        assert torch.equal(y, x.relu()) and torch.equal(x.grad, y)


def test_a_temporary_is_dropped_after_its_last_use(runs, monkeypatch):
    made, alive, empty = weakref.WeakValueDictionary(), [], torch.empty
    monkeypatch.setattr(torch, "empty", lambda *shape, **rest: made.setdefault(object(), empty(*shape, **rest)))
    monkeypatch.setattr(Listening, "run", lambda *_: alive.append(len(made)))
    operators.run(lambda arrays, layout: [arrays[0] * 2 * 2 * 2 * 2], [torch.ones(4)], [])
    assert alive == [1, 2, 2, 2]
