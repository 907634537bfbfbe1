"""Arrays that die at awkward moments, and processes that end or are interrupted, on a real GPU."""

import gc
import mmap

import numpy as np
import pytest

import numbakern as nk
from numbakern.runtime import backends
from numbakern.runtime.cuda import clusters, pinned
from tests.support.processes import run_python

pytestmark = pytest.mark.gpu
F32 = np.float32


def doomed(torch):
    """One of everything that has something to give back to the driver."""
    gc.collect()  # an earlier test's dead `torch.cuda.CUDAGraph` would break the capture in which it was collected
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        exported = torch.from_dlpack(nk.zeros(64, F32))
    x = nk.zeros(64, F32)
    arrays = [nk.zeros(size, F32) for size in (1, 1 << 19, 1 << 23)]
    graph, pinned_result = nk.capture(nk.relu, x), nk.asnumpy(arrays[-1])
    return [*arrays, exported, nk.asarray(torch.ones(64, device="cuda")), nk.relu(x, stream=side), graph, pinned_result]


def test_arrays_may_die_inside_pytorchs_capture():
    torch = pytest.importorskip("torch")
    total, graph, held = torch.zeros(4, device="cuda"), torch.cuda.CUDAGraph(), doomed(torch)
    with torch.cuda.graph(graph):
        total += 1
        held.clear()
        gc.collect()
        total += 1
    graph.replay()
    assert total.tolist() == [2] * 4
    nk.synchronize()


def test_arrays_may_die_inside_our_capture():
    torch = pytest.importorskip("torch")
    pytest.importorskip("cupy")  # whose stream then captures
    held = doomed(torch)

    def step(x):
        held.clear()
        gc.collect()
        return nk.zeros(1 << 22, F32)[:4] + x

    assert nk.capture(step, np.ones(4, F32))(np.ones(4, F32)).tolist() == [1] * 4


def test_a_capture_can_use_the_memory_that_the_pool_holds():
    from cuda.bindings import driver as cu

    def reserved():
        attribute = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT
        return int(cu.cuMemPoolGetAttribute(backends.device().pool._handle, attribute)[1])

    nk.release_memory()
    nk.empty(1 << 30, np.uint8)
    nk.synchronize()
    before, replay = reserved(), nk.capture(lambda: nk.full(1 << 29, 7, np.uint8)[-1:])
    assert reserved() == before
    assert nk.asnumpy(replay()).tolist() == [7]


def test_large_transfers_work_after_the_main_thread_has_ended():
    code = """
import atexit, threading, numpy as np, numbakern as nk
def trip():
    x = np.arange(1 << 24)
    back = np.empty_like(x)
    nk.where(True, x, x, out=back)
    print((back == x).all())
atexit.register(trip)
threading.Thread(target=lambda: (threading.main_thread().join(), trip())).start()
"""
    for warm_up in ("", "nk.asarray(np.arange(1 << 24)); nk.where(True, [1], [1])"):
        done = run_python(code + warm_up)
        assert done.stdout.split() == ["True", "True"], done.stderr


def test_ctrl_c_is_never_swallowed():
    code = """
import signal, time, numpy as np, numbakern as nk
signal.signal(signal.SIGALRM, signal.default_int_handler)
x, big, raised = nk.full(64, 1.0), nk.full(1 << 18, 1.0), 0
def work():
    return (x + x) * 2.0, big + big
work()
for trial in range(1000):
    try:
        end = time.monotonic() + 0.5
        signal.setitimer(signal.ITIMER_REAL, 2e-4 + trial * 1e-6)
        while time.monotonic() < end:
            work()
    except KeyboardInterrupt:
        raised += 1
print(raised, *(float(nk.mean(y)) for y in work()))
"""
    done = run_python(code)
    assert done.stdout.split() == ["1000", "4.0", "2.0"] and "Exception ignored" not in done.stderr


def test_the_per_thread_default_stream_of_the_bindings_changes_nothing():
    code = """
import numpy as np, numbakern as nk
for value in (1, 2, 3):
    a, out = np.full((4096, 4096), value, np.float32), np.zeros((4096, 4096), np.float32)
    print((nk.matmul(a, a, out=out) == 4096 * value**2).all())
"""
    assert run_python(code, CUDA_PYTHON_CUDA_PER_THREAD_DEFAULT_STREAM=1).stdout.split() == ["True"] * 3


def test_uploads_work_without_huge_pages(monkeypatch):
    monkeypatch.setattr(mmap, "MADV_HUGEPAGE", -1)
    with backends.device().context.current():
        assert pinned.Block(backends.device().context, 4 << 20).memory.size == 4 << 20


def test_the_driver_confirms_the_largest_cluster():
    device = backends.device()
    if device.hardware.capability < (9, 0):
        pytest.skip("it needs clusters")
    with device.context.current():
        assert clusters.ask(device.hardware) == device.hardware.max_cluster
