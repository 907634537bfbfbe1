"""Errors that kernels find, on their way to the host."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import numbakern as nk
from tests.support.processes import run_python

MESSAGE = "7"


@pytest.fixture
def gather(backend):
    """`gather(index)` takes one of three elements, and does not wait. Any thread may call it."""
    table, indices = nk.asarray(np.array([10, 20, 30], np.float32)), {i: nk.asarray([i]) for i in (0, 7)}

    def take(index):
        with nk.options(backend=backend):
            return nk.take(table, indices[index])

    return take


@pytest.mark.parametrize("wait", ["download", "synchronize", "download another"])
def test_the_next_wait_raises_once(gather, wait):
    good, bad = gather(0), gather(7)
    with pytest.raises(IndexError, match=MESSAGE):
        nk.synchronize() if wait == "synchronize" else nk.asnumpy(bad if wait == "download" else good)
    assert nk.asnumpy(gather(0)).tolist() == [10]
    nk.synchronize()


def test_a_loop_that_never_waits_through_us_still_hears(gather):
    with pytest.raises(IndexError, match=MESSAGE):
        for _ in range(200):
            gather(7)
            time.sleep(0.01)
    nk.synchronize()


def test_an_error_follows_the_data_to_another_thread_and_spares_the_rest(gather):
    with ThreadPoolExecutor(1) as pool:
        bad = pool.submit(gather, 7).result()
        assert nk.asnumpy(gather(0)).tolist() == [10]
        with pytest.raises(IndexError, match=MESSAGE):
            nk.asnumpy(bad.copy())
        assert nk.asnumpy(pool.submit(gather, 0).result()).tolist() == [10]


def test_a_replay_raises_too(backend):
    table = nk.asarray(np.array([10, 20, 30], np.float32))
    replay = nk.capture(lambda indices: nk.take(table, indices), np.array([0]))
    for _ in range(2):
        with pytest.raises(IndexError, match=MESSAGE):
            replay(np.array([7]))
        assert replay(np.array([1])).tolist() == [20]


def test_an_error_that_nobody_waited_for_is_shown_at_exit(backend):
    code = "import numbakern as nk; nk.take(nk.asarray([10, 20, 30], 'f4'), nk.asarray([7]))"
    assert "take" in run_python(code, NUMBAKERN_BACKEND=backend).stderr
