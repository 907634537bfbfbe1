"""Streams, transfers, threads, forks and other libraries, on a real GPU."""

import gc
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import numbakern as nk
from numbakern.base import dtypes
from numbakern.runtime import backends
from numbakern.runtime.cuda import driver, pinned
from tests.support.processes import run_python

pytestmark = pytest.mark.gpu
F32 = np.float32
DELAY = 100_000_000  # cycles


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def ones():
    """With its product compiled, so that no compile hides a missing wait."""
    x = nk.full((64, 64), 1, F32)
    nk.asnumpy(x @ x)
    return x


@pytest.mark.parametrize("nbytes", [1, 65537, 2**20, 2**25 + 3])
def test_transfers_of_every_size(rng, nbytes):
    x = rng.integers(0, 256, nbytes, np.uint8)
    source = x.copy()
    array = nk.asarray(source)
    source[:] = 0
    first, second = nk.asnumpy(array), nk.asnumpy(array)
    first[:] = 0
    assert (second == x).all()


def test_results_past_the_pinned_cap_are_ordinary_arrays(monkeypatch):
    nk.release_memory()
    results = backends.device().transfers.results
    monkeypatch.setattr(pinned, "CAPACITY", results.held + 2**24)
    kept = [nk.asnumpy(nk.full(2**21, value, F32)) for value in range(4)]
    assert results.held <= pinned.CAPACITY
    assert all((array == value).all() for value, array in enumerate(kept))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e4m3fn", "bool", "complex64"])
def test_torch_shares_memory_both_ways(torch, dtype):
    tensor = torch.ones(4, 6, device="cuda").to(getattr(torch, dtype)).T
    array = nk.asarray(tensor)
    assert array.dtype.name == dtype and (nk.asnumpy(array).astype(np.complex64) == 1).all()
    back = torch.from_dlpack(array)
    assert (back.data_ptr(), back.dtype, back.stride()) == (tensor.data_ptr(), tensor.dtype, tensor.stride())


def test_tensors_that_would_be_misread_are_refused(torch):
    x = torch.ones(2, 2, device="cuda", dtype=torch.complex64)
    with pytest.raises(ValueError, match="b is lazily conjugated"):
        nk.matmul(x, x.conj())
    with pytest.raises(ValueError, match="a is a tensor that requires a gradient"):
        nk.matmul(x.clone().requires_grad_(), x)
    assert nk.matmul(*[torch.ones(2, 2, dtype=torch.bfloat16)] * 2).tolist() == [[2, 2], [2, 2]]


def test_cupy_shares_memory_both_ways():
    cupy = pytest.importorskip("cupy")
    host = np.arange(64, dtype=F32).reshape(8, 8)
    x, out = cupy.asarray(host), cupy.empty((4, 8), F32)
    assert nk.matmul(x[::-2], x, out=out) is out
    np.testing.assert_array_equal(out.get(), host[::-2] @ host)
    array = nk.asarray(x)
    assert cupy.asarray(array).data.ptr == cupy.from_dlpack(array).data.ptr == x.data.ptr


def test_jax_shares_memory_but_is_never_written(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    x = jax.device_put(np.ones((8, 8), nk.bfloat16))
    np.testing.assert_array_equal(np.asarray(jax.dlpack.from_dlpack(nk.matmul(x, x)), F32), 8)
    product = nk.matmul(x, x)
    assert nk.asarray(x)._address == x.unsafe_buffer_pointer()
    assert jax.dlpack.from_dlpack(product).unsafe_buffer_pointer() == product._address
    with pytest.raises(ValueError, match="out is read-only"):
        nk.matmul(x, x, out=x)


def test_the_array_interface_with_any_byte_order_and_alignment():
    x = np.arange(16, dtype=">f4").reshape(4, 4)
    raw = nk.asarray(np.frombuffer(b"\0" + x.tobytes(), np.uint8))
    interface = raw[1:].__cuda_array_interface__ | {"shape": (4, 4), "typestr": ">f4"}
    foreign = SimpleNamespace(__cuda_array_interface__=interface)
    nk.matmul(foreign, foreign, out=foreign)
    np.testing.assert_array_equal(nk.asnumpy(raw)[1:].view(">f4").reshape(4, 4), x @ x)


@pytest.mark.parametrize("same_stream", [True, False])
def test_work_follows_the_producer_and_precedes_the_consumer(torch, ones, same_stream):
    side, other = torch.cuda.Stream(), torch.cuda.Stream()
    with torch.cuda.stream(side):
        x, out = torch.zeros(64, 64, device="cuda"), torch.zeros(64, 64, device="cuda")
        torch.cuda._sleep(DELAY)
        x.fill_(1)
        nk.matmul(x, x, out=out, stream=side if same_stream else other)
        assert (out == 64).all().item()


@pytest.mark.parametrize("library", ["torch", "cupy"])
@pytest.mark.parametrize("ours", [False, True], ids=["theirs", "exported"])
@pytest.mark.parametrize("named", [False, True], ids=["default", "stream="])
def test_the_owner_waits_for_our_reads(torch, library, ours, named):
    module, busy = pytest.importorskip(library), torch.cuda.Stream() if named else torch.cuda.default_stream()
    side = torch.cuda.stream(torch.cuda.Stream()) if library == "torch" else module.cuda.Stream(non_blocking=True)
    for delay in (1, DELAY):  # the first turn loads every kernel
        x = nk.full(64, 1, F32)
        with side:
            theirs = module.from_dlpack(x) if ours else module.from_dlpack(x) + 0
            with torch.cuda.stream(busy):
                torch.cuda._sleep(delay)
            y = nk.relu(x if ours else theirs, stream=busy if named else None)
            theirs *= 0
        assert (nk.asnumpy(y) == 1).all()


def test_jax_gives_8_bit_floats(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    for dtype in (dtypes.FP8_E4M3, dtypes.FP8_E5M2):
        host = np.arange(6).reshape(2, 3).astype(dtype)
        array = nk.asarray(jax.device_put(host))
        assert array.dtype == dtype and nk.asnumpy(array).tobytes() == host.tobytes()


def test_our_arrays_carry_their_order_across_streams(torch, ones):
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        torch.cuda._sleep(DELAY)
    first = nk.matmul(ones, ones, stream=side.cuda_stream)
    ones[...] = 0  # on the default stream, and so after the read
    assert (torch.from_dlpack(first @ first) == 64**3).all().item()


@pytest.mark.parametrize("foreign", [True, False])
def test_a_dropped_input_is_not_reused_too_early(torch, ones, foreign):
    def make(value):
        return torch.full((64, 64), value, device="cuda") if foreign else nk.full((64, 64), value, F32)

    side, held = torch.cuda.Stream(), [make(1.0)]
    with torch.cuda.stream(side):
        torch.cuda._sleep(DELAY)
    result = nk.matmul(held[0], held.pop(), stream=side)
    held += [make(5.0) for _ in range(20)]
    assert (nk.asnumpy(result) == 64).all()


def test_streams_of_other_libraries_may_die_before_their_results(ones):
    from cuda.core import Device
    from numba import cuda

    cupy = pytest.importorskip("cupy")
    Device().set_current()
    results = [nk.matmul(ones, ones, stream=make()) for make in (Device().create_stream, cupy.cuda.Stream, cuda.stream)]
    gc.collect()
    assert all((nk.asnumpy(result) == 64).all() for result in results)


def test_threads_launch_one_kernel_with_different_arguments():
    def work(value):
        with nk.options(backend="cuda"):
            x = nk.full((48, 40), value, np.float16)
            return all((nk.asnumpy(x @ x.T) == 40 * value**2).all() for _ in range(30))

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(8)))


def test_memory_stays_flat(ones):
    def churn():
        for size in range(1, 300):
            nk.matmul(nk.empty((size * 64, 64), F32), ones)
        nk.synchronize()
        return backends.device().pool.in_use()

    assert churn() >= churn()


def test_forking():
    code = """
import os, numpy as np, numbakern as nk
def child(work):
    if not os.fork():
        try:
            print(work(), flush=True)
        except nk.DeviceError as error:
            print("spawn" in str(error), flush=True)
        os._exit(0)
    os.wait()
child(lambda: (nk.asnumpy(nk.asarray([6]))[0].item(), nk.backend()))
result = nk.asnumpy(nk.asarray(np.ones(2**20)))
child(lambda: nk.asarray([6]))
child(result.sum)
"""
    assert run_python(code).stdout.splitlines() == ["(6, 'cuda')", "True", "1048576.0"]


def test_calls_go_to_the_gpu_that_holds_the_arrays(ones):
    if driver.count() < 2:
        pytest.skip("it needs two GPUs")
    there = nk.asarray(ones, device=1)
    assert (there @ there).device == 1 and driver.current_index() == 0
    with pytest.raises(ValueError, match="b is on cuda:1; expected it on cuda:0"):
        nk.matmul(ones, there)


def test_a_freed_block_serves_only_its_own_size_and_few_are_kept():
    device, size = backends.device(), 2 << 20
    gc.collect()
    nk.release_memory()
    before = device.pool.in_use()
    first = nk.empty(size, "u1")._address
    larger, again, second = nk.empty(size + 512, "u1"), nk.empty(size, "u1"), nk.empty(size, "u1")
    assert again._address == first and first not in (larger._address, second._address)
    del larger, again, second
    for extra in range(40):
        nk.empty(size + 512 * extra, "u1")
    nk.synchronize()
    assert device.pool.in_use() - before < 9 * size
    nk.release_memory()
    assert device.pool.in_use() <= before
