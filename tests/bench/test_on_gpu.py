"""The timer on a real stream. The bounds are loose, as other work may share the card."""

import time

import numpy as np
import pytest

import numbakern as nk
from numbakern.bench import DeadlockError, benchmark, measure
from numbakern.bench.runner import RunOptions, run_case
from numbakern.bench.stopping import Settings
from numbakern.call.creation import assign

pytestmark = pytest.mark.gpu


def test_the_hosts_delay_stays_outside_the_events():
    x = nk.zeros(1024, np.float32)

    def late():
        time.sleep(0.1)
        x.copy()

    assert 0 < measure(late, samples=3, throttle_threshold=0).min < 0.05
    assert measure(late, samples=2, throttle_threshold=0, sync=True).min > 0.05


def test_a_wait_behind_the_blocking_kernel_is_reported_and_the_gpu_goes_on():
    with pytest.raises(DeadlockError):
        measure(nk.synchronize, deadlock_timeout=0.05)
    assert nk.asnumpy(nk.full(3, 2.0)).tolist() == [2, 2, 2]


def test_another_stream_is_timed():
    from cuda.core import Device

    Device().set_current()
    stream, x, y = Device().create_stream(), nk.zeros(1 << 28, np.uint8), nk.empty(1 << 28, np.uint8)
    found = measure(lambda: assign(y, x, stream=stream), stream=stream, bytes=2 * x.nbytes, samples=3, timeout=0.2)
    assert 0 < found.bandwidth_share < 1.2


def test_a_case_has_its_peers_its_check_and_its_memory():
    pytest.importorskip("torch")

    @benchmark
    def copies(state):
        x = state.normal((1024, 4096), nk.bfloat16).T
        state.bytes = 2 * x.nbytes
        state.copy_peer()
        state.torch_peer("PyTorch", lambda torch, x: x.contiguous(), x, tolerance=0)
        state.exec(lambda launch: x.copy())

    result = run_case(copies.cases()[0], RunOptions(Settings("count", samples=2, throttle_threshold=0), peers=True))
    assert (result.status, result.reason, result.error, result.peak_bytes) == ("ok", "", 0, 8 << 20)
    assert [(peer.name, peer.reason) for peer in result.peers if peer.seconds] == [("copy", ""), ("PyTorch", "")]
    assert result.batch.median > 0
