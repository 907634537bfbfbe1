"""Streams, the caching allocator and CUDA graphs."""

import gc

import pytest
import torch

import numbakern as nk
import numbakern.torch as nkt
from numbakern.runtime import backends

pytestmark = pytest.mark.gpu
DELAY = 100_000_000  # cycles


def step(x, weight):
    y = nkt.linear(nkt.rms_norm(x), weight, activation="silu")
    return y.detach(), *torch.autograd.grad(y, (x, weight), y.detach())


@pytest.fixture
def inputs():
    """With their step compiled, so that no compile hides a missing wait."""
    tensors = [torch.randn(rows, 48, device="cuda", dtype=torch.bfloat16, requires_grad=True) for rows in (40, 56)]
    step(*tensors)
    torch.cuda.synchronize()
    return tensors


def test_both_passes_run_on_the_current_stream(inputs):
    want, side = step(*inputs), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        late = [torch.zeros_like(x) for x in inputs]
        torch.cuda._sleep(DELAY)
        got = step(*(y.copy_(x.detach()).requires_grad_() for x, y in zip(inputs, late, strict=True)))
        assert all(map(torch.equal, got, want))


def test_memory_is_pytorchs_and_nothing_is_copied():
    x, pool = torch.ones(1024, 512, device="cuda", dtype=torch.bfloat16)[:, :256], backends.device().pool
    gc.collect()
    before, ours = torch.cuda.memory_allocated(), pool.in_use()
    torch.cuda.reset_peak_memory_stats()
    y = nkt.rms_norm(x)
    assert torch.cuda.max_memory_allocated() - before == y.nbytes and pool.in_use() <= ours
    del y
    assert torch.cuda.memory_allocated() == before


def test_a_cuda_graph_replays_both_passes(inputs):
    graph, static = torch.cuda.CUDAGraph(), [torch.zeros_like(x, requires_grad=True) for x in inputs]
    with torch.cuda.graph(graph):
        got = step(*static)
    for x, y in zip(inputs, static, strict=True):
        y.detach().copy_(x.detach())
    graph.replay()
    assert all(map(torch.equal, got, step(*inputs)))


def test_floats_on_the_cpu_are_not_moved_unasked(inputs):
    with pytest.raises(ValueError, match="a tensor is on cpu; expected it on cuda:0"):
        nkt.rms_norm(inputs[0], torch.ones(48))


@pytest.mark.parametrize("library", [nk, nkt], ids=["nk", "nkt"])
def test_repeats_follow_the_current_stream_and_their_own_tensors(library):
    x, weight = torch.ones(2, 64, 64, device="cuda")
    for value, stream in enumerate([torch.cuda.default_stream(), torch.cuda.Stream()] * 2):
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            late = torch.zeros_like(x)
            torch.cuda._sleep(DELAY)
            y = library.linear(late.fill_(value), weight)
            late.fill_(-1)
            assert (torch.from_dlpack(y) == 64 * value).all()


def test_an_input_of_another_streams_pool_outlives_our_read():
    side = torch.cuda.Stream()
    for delay in (1, DELAY):  # the first turn loads every kernel
        with torch.cuda.stream(side):
            x = torch.ones(64, 64, device="cuda")
        torch.cuda.synchronize()
        torch.cuda._sleep(delay)
        y = nk.relu(x)
        del x
        other = torch.ones(64, 64, device="cuda")
        for _ in range(100):
            nk.relu(other)
        with torch.cuda.stream(side):
            reusing = [torch.zeros(64, 64, device="cuda") for _ in range(20)]
        assert (nk.asnumpy(y) == 1).all() and not reusing[0].any()
