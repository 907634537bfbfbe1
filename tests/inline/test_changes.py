"""What changes between calls is seen, and what others do meanwhile is left alone."""

import enum
import os
import subprocess
import sys
import threading
import types

import numpy as np
import pytest
from numba import cuda

import numbakern as nk
from numbakern.base import hardware
from numbakern.base.functions import UserFunction
from numbakern.call.staged import Staged
from numbakern.compiler import startup, static
from tests.support.strategies import assert_same

everywhere = pytest.mark.targets("numpy", "sm_90")
on_numpy = pytest.mark.targets("numpy", gpu=False)


@on_numpy
def test_every_kind_of_change_is_seen(backend):
    def helper(x, gain=1, *, shift=0):
        return x * gain + shift

    class Base:
        value = 0

    class Settings(Base):
        pass

    level, module = enum.IntEnum("Level", {"TOP": 0}), types.ModuleType("mine")
    holder, items, table = types.SimpleNamespace(value=0), [0], np.zeros((), "i8")
    module.inner = types.ModuleType("inner")
    module.inner.other = 0

    def read(owner):
        return owner.other

    op = nk.elementwise(
        lambda x: helper(x) + level.TOP + Settings.value + read(module.inner) + holder.value + items[0] + table
    )
    changes = [
        lambda: setattr(helper, "__defaults__", (2,)),
        lambda: helper.__kwdefaults__.update(shift=1),
        lambda: setattr(helper, "__code__", (lambda x, gain=1, *, shift=0: x * gain + shift + 1).__code__),
        lambda: setattr(Base, "value", 1),
        lambda: setattr(Settings, "value", 2),
        lambda: setattr(module.inner, "other", 1),
        lambda: setattr(holder, "value", 1),
        lambda: items.insert(0, 1),
        lambda: table.fill(1),
    ]
    assert op([1])[0] == 1
    for want, change in enumerate(changes, 2):
        change()
        assert op([1])[0] == want
    level = enum.IntEnum("Level", {"TOP": 10})
    assert op([1])[0] == 20
    own = nk.elementwise(lambda x, gain=2: x * gain)
    assert own([5])[0] == 10
    own.py_func.__defaults__ = (3,)
    assert own([5])[0] == 15
    own.py_func.__code__ = (lambda x, gain: x + gain).__code__
    assert own([5])[0] == 8


@on_numpy
def test_a_function_is_compiled_as_it_was_when_it_was_handed_over(backend):
    gain = 2.0
    function = UserFunction("f", lambda x: x * gain)
    gain = 3.0
    assert function.on_host(np.ones(1))[0] == 2


@on_numpy
def test_what_the_key_cannot_describe_is_refused(backend):
    class Dynamic:
        def __getattr__(self, name):
            return 1

    values, dynamic = {"gain": 2}, Dynamic()
    for function in (
        lambda x: values["gain"],
        lambda x: dynamic.gain,
        lambda x: np.random.rand(),
        lambda x: nk.relu(x),
    ):
        with pytest.raises(nk.CompileError):
            nk.elementwise(function)([1.0])


SCRIPT = """
import enum, sys, numbakern as nk
Level = enum.IntEnum("Level", {"TOP": int(sys.argv[1])})
print(nk.elementwise(lambda x: x + Level.TOP)([1])[0], "numba" in sys.modules)
"""


def test_a_new_process_sees_an_edited_member(tmp_path):
    environment = os.environ | {"NUMBAKERN_BACKEND": "numpy", "NUMBAKERN_CACHE_DIR": str(tmp_path)}
    printed = [
        subprocess.check_output([sys.executable, "-c", SCRIPT, top], env=environment, text=True) for top in "121"
    ]
    assert printed == ["2 True\n", "3 True\n", "2 False\n"]


def test_an_edited_header_is_seen(backend, tmp_path):
    (tmp_path / "outer.h").write_text('#include "inner.h"')
    source, x = "#include <outer.h>\n__global__ void f(double* x) { *x = VALUE; }", np.zeros(1)
    for value in (1, 2):
        (tmp_path / "inner.h").write_text(f"#define VALUE {value}")
        nk.cuda_kernel(source, "f", options=[f"-I{tmp_path}"])[1, 1](x)
        assert x[0] == value


def fill(i, x, first, step, value):
    x[first + i * step] = value


@nk.kernel
def fill_kernel(x, first, step, value):
    fill(cuda.grid(1), x, first, step, value)


FILL = nk.cuda_kernel(
    "__global__ void fill(double* x, int first, int step, double value) { x[first + threadIdx.x * step] = value; }",
    "fill",
)


@pytest.mark.parametrize(
    "launch",
    [lambda *args: nk.parallel_for(4, fill, *args), fill_kernel[1, 4], FILL[1, 4]],
    ids=["loop", "python", "cpp"],
)
@pytest.mark.parametrize("stride", [1, 2])
def test_two_threads_keep_their_writes_to_one_array(backend, monkeypatch, launch, stride):
    x, both_uploaded, write_back = np.zeros(8 * stride)[::stride], threading.Barrier(2, timeout=120), Staged.write_back

    def write_back_late(*args):
        both_uploaded.wait()
        write_back(*args)

    def work(first):
        with nk.options(backend=backend):
            launch(x, first, 2, first + 1.0)

    monkeypatch.setattr(Staged, "write_back", write_back_late)
    threads = [threading.Thread(target=work, args=(first,)) for first in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_same(x, np.tile([1.0, 2.0], 4))


@everywhere
def test_views_of_the_same_memory_see_each_others_writes(backend):
    def body(i, x, bits, backwards):
        x[i] = 1.0
        bits[i] += 1 << 23
        backwards[-1 - i] += 1.0

    x = np.zeros(6, "f4")
    nk.parallel_for(5, body, x[1:], x.view("i4")[1:], x[:0:-1])
    assert_same(x, np.array([0, 3, 3, 3, 3, 3], "f4"))


def test_numbas_own_compiles_are_untouched(monkeypatch):
    from numba.cuda.core.rewrites import rewrite_registry

    with nk.options(backend="emulator:sm_80"):
        nk.elementwise(lambda x: x * 0.5)(np.ones(1, "f4"))
    rules = [rule for kind in rewrite_registry.rewrites.values() for rule in kind]
    assert rules and not [rule for rule in rules if rule.__module__.startswith("numbakern")]
    monkeypatch.setattr(static, "_evaluate", None)
    with startup.compiling_for(hardware.T4.capability):
        _, result = cuda.compile_ptx(lambda x: x * 0.5 + 2 * 3, "(float32,)", device=True, cc=hardware.T4.capability)
    assert str(result) == "float64"
