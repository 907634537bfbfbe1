"""Calls on PyTorch's CUDA tensors, on a model of the driver that notes each call and needs no GPU."""

import itertools
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
from cuda.bindings import driver as cu

import numbakern as nk
from numbakern.base.hardware import H100
from numbakern.call.op import Op
from numbakern.runtime import backends, importing
from numbakern.runtime.cuda import clusters, device, driver, memory
from numbakern.runtime.streams import LEGACY

torch = pytest.importorskip("torch")
SUCCESS = cu.CUresult.CUDA_SUCCESS


class OnGpu(torch.Tensor):
    """A CPU tensor that claims to be on GPU number 0."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    is_cuda, is_cpu, get_device = True, False, int


def tensor(*shape):
    return torch.ones(shape).as_subclass(OnGpu)


@pytest.fixture
def gpu(monkeypatch):
    """`calls` are the launches and the calls about events. PyTorch is on `stream`, and events wait while `busy`."""
    model, numbers = SimpleNamespace(calls=[], stream=0, busy=True), itertools.count(1 << 20, 1 << 20)
    answers = {
        "cuDevicePrimaryCtxRetain": lambda index: (SUCCESS, 16),
        "cuCtxGetCurrent": lambda: (SUCCESS, 16),
        **dict.fromkeys(("cuDeviceTotalMem", "cuStreamCreate", "cuMemAlloc"), lambda _: (SUCCESS, next(numbers))),
        "cuMemFree": lambda address: (SUCCESS,),
        "cuCtxSynchronize": lambda: (setattr(model, "busy", False) or SUCCESS,),
        "cuEventCreate": lambda flags: (SUCCESS, next(numbers)),
        "cuEventRecord": lambda event, stream: (model.calls.append(("record", stream)) or SUCCESS,),
        "cuStreamWaitEvent": lambda stream, event, flags: (model.calls.append(("wait", stream)) or SUCCESS,),
        "cuEventQuery": lambda event: (cu.CUresult.CUDA_ERROR_NOT_READY if model.busy else SUCCESS,),
    }
    for name, answer in answers.items():
        monkeypatch.setattr(cu, name, answer)
    for name, value in {"start": None, "count": 1, "describe": H100, "attribute": 0, "current_index": 0}.items():
        monkeypatch.setattr(driver, name, lambda *_, value=value: value)
    monkeypatch.setattr(clusters, "largest", lambda hardware: 8)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: model.stream, raising=False)
    monkeypatch.setitem(backends._devices, ("cuda", 0), card := device.CudaDevice(0))
    card.launches_for = lambda program: [lambda addresses, stream: model.calls.append(("launch", addresses))]
    importing._torch_layout.cache_clear()
    with nk.options(backend="cuda"):
        yield model
        card.pool.collect(keep=0)
    importing._torch_layout.cache_clear()


def test_a_repeated_call_on_the_default_stream_only_launches(gpu, monkeypatch):
    x, weight, bias, out = tensor(4, 8), tensor(6, 8), tensor(6), tensor(4, 6)
    nk.linear(x, weight, bias, out=out)
    gpu.calls.clear()
    monkeypatch.setattr(Op, "_call_generally", None)
    y = nk.linear(x, weight, bias)
    assert nk.linear(x, weight, bias, out=out) is out and (y.shape, y.dtype) == ((4, 6), np.float32)
    operands = [x.data_ptr(), weight.data_ptr(), bias.data_ptr(), 0]
    assert gpu.calls == [("launch", [*operands, result]) for result in (y._address, out.data_ptr())]
    assert (x._version, out._version) == (0, 2)


def test_pytorchs_other_stream_comes_before_and_after_a_read(gpu):
    nk.softmax(x := tensor(4, 8))
    gpu.calls.clear()
    gpu.stream = 7
    nk.softmax(x)
    assert gpu.calls[:2] + gpu.calls[3:] == [("record", 7), ("wait", LEGACY), ("record", LEGACY), ("wait", 7)]


def test_a_repeated_call_still_refuses_what_it_would_misread(gpu):
    nk.softmax(tensor(4))
    freed = tensor(4)
    freed.untyped_storage().resize_(0)
    for x, message in ((tensor(4).requires_grad_(), "requires a gradient"), (freed, "freed storage")):
        with pytest.raises(ValueError, match=message):
            nk.softmax(x)
    with pytest.raises(ValueError, match="lazily conjugated or negated"):
        nk.softmax(torch._neg_view(tensor(4)).as_subclass(OnGpu))
    with nk.options(backend="numpy"), pytest.raises(ValueError, match="x is on a GPU"):
        nk.softmax(tensor(4))


def read_and_dropped(elements):
    """A weak reference to the memory of a dead tensor, of which a call has read the start."""
    values = np.ones(elements, np.float32)
    nk.softmax(torch.from_numpy(values)[:4].as_subclass(OnGpu))
    return weakref.ref(values)


@pytest.mark.parametrize(("elements", "calls"), [(4, 2 * memory._BATCH_OWNERS), (memory._BATCH_BYTES, 1)])
def test_a_dropped_tensor_lives_until_the_gpu_has_read_it_and_little_longer(gpu, elements, calls):
    dropped, x = read_and_dropped(elements), tensor(4)
    for _ in range(2 * memory._BATCH_OWNERS):
        nk.softmax(x)
    assert dropped() is not None and gpu.calls.count(("record", LEGACY)) == 2
    gpu.busy = False
    for _ in range(calls):
        nk.softmax(x)
    assert dropped() is None


def test_a_wait_lets_go_of_every_tensor(gpu):
    dropped = read_and_dropped(4)
    nk.synchronize()
    assert dropped() is None
