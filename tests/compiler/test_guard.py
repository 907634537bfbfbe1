"""Ctrl-C and `fork` in the middle of a compile."""

import signal

import pytest

from numbakern.compiler import guard
from tests.support.processes import run_python

PRELUDE = """
import os, signal, sys, threading, time
import numpy as np
import numbakern as nk
from numbakern.compiler import guard

def ours(dtype="f4"):
    return nk.asnumpy(nk.asarray([1, 2]).astype(dtype)).tolist() == [1, 2]

def users(function=nk.elementwise(lambda x: 2 * x + 1)):
    return function(np.ones(2, "f4")).tolist() == [3, 3]

def in_a_child(call):
    if os.fork() == 0:
        signal.alarm(60)
        try:
            print(call(), flush=True)
        except RuntimeError as error:
            print(error, flush=True)
        finally:
            os._exit(0)
    assert os.wait()[1] == 0
"""

INTERRUPTED = """
def interrupt(event, arguments):
    if event in ("import", "subprocess.Popen") and str(arguments[0]).endswith({point!r}) and not sent:
        sent.append(event)
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)

sent = []
sys.addaudithook(interrupt)
try:
    {call}()
except KeyboardInterrupt:
    print({call}(), ours("i2"), signal.getsignal(signal.SIGINT) is signal.default_int_handler)
"""


@pytest.fixture(autouse=True)
def cold(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBAKERN_CACHE_DIR", str(tmp_path))


@pytest.fixture(autouse=True)
def interruptible():
    """A shell starts background jobs with SIGINT ignored, and children inherit that unless we have a handler."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def output(code, backend="emulator:sm_80"):
    return run_python(PRELUDE + code, NUMBAKERN_BACKEND=backend).stdout


@pytest.mark.parametrize(
    ("point", "call", "target"),
    [
        ("numba.core.types.scalars", "ours", "emulator:sm_80"),
        ("numba.cuda.types.scalars", "users", "numpy"),
        pytest.param("numba.cuda.np.npdatetime", "ours", "emulator:sm_80", marks=pytest.mark.exhaustive),
        pytest.param("ptxas", "users", "emulator:sm_80", marks=pytest.mark.exhaustive),
    ],
)
def test_an_interrupted_first_call_works_again(point, call, target):
    assert output(INTERRUPTED.format(point=point, call=call), target) == "True True True\n"


def test_an_interrupt_is_raised_when_the_compile_ends():
    ended = []
    with pytest.raises(KeyboardInterrupt), guard.compiling():
        with guard.compiling():
            signal.raise_signal(signal.SIGINT)
        ended.append(True)
    assert ended


def test_a_repeated_interrupt_escapes_an_endless_compile(monkeypatch):
    monkeypatch.setattr(guard, "_PATIENCE", -1)
    sent = 0
    with pytest.raises(KeyboardInterrupt), guard.compiling():
        while sent < 5:
            sent += 1
            signal.raise_signal(signal.SIGINT)
    assert sent == 2


def test_a_fork_waits_for_another_threads_compile():
    code = """
thread = threading.Thread(target=ours)
thread.start()
while "numba" not in sys.modules:
    time.sleep(0.001)
guard._PATIENCE = 200
in_a_child(lambda: ours() and ours("i2"))
"""
    assert output(code) == "True\n"


@pytest.mark.parametrize("holder", ["guard.compiling()", "__import__('numba').core.compiler_lock.global_compiler_lock"])
def test_a_child_that_cannot_compile_raises(holder):
    code = f"""
def hold():
    with {holder}:
        held.set()
        time.sleep(600)

guard._PATIENCE, held = 0.01, threading.Event()
threading.Thread(target=hold, daemon=True).start()
held.wait()
in_a_child(ours)
"""
    assert "forked while another thread was inside Numba" in output(code)


def test_the_first_compile_may_come_after_the_main_thread_has_ended(tmp_path):
    code = "import atexit, numbakern as nk; atexit.register(lambda: print(nk.relu([-1.0, 2.0])))"
    done = run_python(code, NUMBAKERN_BACKEND="emulator:sm_90", NUMBAKERN_CACHE_DIR=tmp_path)
    assert done.stdout == "[0. 2.]\n", done.stderr
