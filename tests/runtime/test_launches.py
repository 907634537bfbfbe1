"""Packed launches, spare blocks and the current context, on a model of the driver that needs no GPU."""

import ctypes
import itertools
import struct
from types import SimpleNamespace

import pytest
from cuda.bindings import driver as cu

import numbakern as nk
from numbakern.base.launch import Geometry, Pointer
from numbakern.runtime.cuda import context, driver, launches, memory, ordering
from numbakern.runtime.streams import LEGACY

SUCCESS = cu.CUresult.CUDA_SUCCESS


@pytest.fixture
def kernel(monkeypatch):
    """A launch of two arguments. The driver calls `meanwhile`, and then notes them and the stream in `seen`."""
    module, arguments = SimpleNamespace(function=None), [Pointer(1, 8), struct.pack("q", 5)]
    bound = launches.BoundLaunch(module, Geometry((1, 1, 1), (32, 1, 1)), arguments)
    model = SimpleNamespace(launch=bound.launch, seen=[], meanwhile=[], status=SUCCESS)

    def launch(config, function, parameters, extra):
        while model.meanwhile:
            model.meanwhile.pop()()
        values = (ctypes.POINTER(ctypes.c_uint64) * 2).from_address(parameters)
        model.seen.append((values[0][0], values[1][0], int(config.hStream)))
        return (model.status,)

    monkeypatch.setattr(cu, "cuLaunchKernelEx", launch)
    return model


def test_each_launch_has_its_own_addresses_and_stream(kernel):
    calls = [(256, 0), (256, 0), (512, 0), (512, 7), (256, 0)]
    for address, stream in calls:
        kernel.launch([0, address], stream)
    assert kernel.seen == [(address + 8, 5, stream or LEGACY) for address, stream in calls]


def test_a_launch_in_the_middle_of_another_leaves_its_arguments_alone(kernel):
    kernel.meanwhile.append(lambda: kernel.launch([0, 512], 7))
    kernel.launch([0, 256], 0)
    assert kernel.seen == [(520, 5, 7), (264, 5, LEGACY)]


def test_a_launch_works_after_one_that_failed(kernel):
    with pytest.raises(IndexError):
        kernel.launch([0], 0)
    kernel.status = cu.CUresult.CUDA_ERROR_INVALID_HANDLE
    with pytest.raises(nk.DeviceError, match="`stream` is alive"):
        kernel.launch([0, 256], 7)
    kernel.status = SUCCESS
    kernel.launch([0, 256], 0)
    assert kernel.seen[-1] == (264, 5, LEGACY)


@pytest.fixture
def heap(monkeypatch):
    """`allocate(nbytes)`, with the size of each address that the driver gave in `sizes`, and its returns in `freed`."""
    sizes, freed, addresses = {}, [], itertools.count(1 << 30, 1 << 30)

    def ask(nbytes):
        sizes[address := next(addresses)] = nbytes
        return SUCCESS, address

    monkeypatch.setattr(cu, "cuDeviceTotalMem", lambda index: (SUCCESS, 1 << 30))
    monkeypatch.setattr(cu, "cuMemAlloc", ask)
    monkeypatch.setattr(driver, "attribute", lambda index, name: 0)
    pool = memory.Pool(SimpleNamespace(new_stream=lambda: 9, enter=lambda: False), 0)
    monkeypatch.setattr(pool, "give", lambda storage: freed.append(storage.address))
    device = SimpleNamespace(pool=pool)
    yield SimpleNamespace(
        allocate=lambda nbytes: pool.for_default_stream(device, nbytes), sizes=sizes, freed=freed, collect=pool.collect
    )
    pool.collect(keep=0)


def test_a_spare_block_serves_only_sizes_that_it_can_hold(heap):
    for nbytes in (1, 512, 2, 513, 1024, 1025, 2**20 - 1, 2**20, 2**20 + 1):
        assert heap.sizes[heap.allocate(nbytes).address] >= nbytes
    assert list(heap.sizes.values()) == [512, 1024, 2048, 2**20, 2**20 + 1]
    heap.collect()
    assert [heap.sizes[address] for address in heap.freed] == [2**20 + 1]


def test_spares_are_few_and_were_never_used_by_another_stream(heap):
    blocks = [heap.allocate(100) for _ in range(20)]
    assert len({block.address for block in blocks}) == 20
    blocks[-1].usage = ordering.Usage()
    shared = blocks.pop().address
    assert not heap.freed  # nothing is done at the moment of death
    assert heap.allocate(100).address != shared and heap.freed == [shared]
    blocks.clear()
    heap.collect()
    assert len(heap.freed) == 21 - memory._BLOCKS_OF_A_SIZE


@pytest.mark.parametrize(("current", "pushes"), [(16, False), (32, True), (0, True), (None, True)])
def test_our_context_is_pushed_unless_it_is_current(monkeypatch, current, pushes):
    pushed = []
    monkeypatch.setattr(cu, "cuDevicePrimaryCtxRetain", lambda index: (SUCCESS, cu.CUcontext(16)))
    monkeypatch.setattr(cu, "cuCtxGetCurrent", lambda: (SUCCESS, None if current is None else cu.CUcontext(current)))
    monkeypatch.setattr(cu, "cuCtxPushCurrent", lambda handle: pushed.append(int(handle)) or (SUCCESS,))
    assert context.Context(0).enter() is pushes
    assert pushed == [16] * pushes
