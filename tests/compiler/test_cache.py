"""The cubin cache never races and never goes stale."""

import math
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import numbakern as nk
from numbakern.base.functions import UserFunction
from numbakern.base.launch import Binary, Resources
from numbakern.compiler import cache, toolchain
from tests.support.processes import ROOT, finish, run_python, start_python

CALL = """
import sys, numbakern as nk
print(nk.asnumpy(nk.asarray([1, 2]).astype("f4")).tolist(), "numba" in sys.modules)
"""
EMULATOR = {"NUMBAKERN_BACKEND": "emulator:sm_80"}
BINARY = Binary("kernel", "sm_80", ("q", "128s"), "text\n", b"\n\0cubin", Resources(32, 0, 0, 0, ("warning",)))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBAKERN_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_racing_processes_and_then_a_warm_start_without_numba(folder):
    racers = [start_python("-c", CALL, **EMULATOR) for _ in range(8)]
    assert all(finish(racer).stdout.startswith("[1.0, 2.0]") for racer in racers)
    assert len(list(cache.directory().iterdir())) == 1
    assert run_python(CALL, **EMULATOR).stdout == "[1.0, 2.0] False\n"


def test_an_edited_helper_is_compiled_again(folder, tmp_path):
    shutil.copytree(ROOT / "numbakern", tmp_path / "numbakern")
    code = f"import sys; sys.path.insert(0, {str(tmp_path)!r})" + CALL
    assert run_python(code, **EMULATOR).stdout == "[1.0, 2.0] True\n"
    helper = tmp_path / "numbakern/tiles/elements.py"
    helper.write_text(helper.read_text().replace("[i] = values[i].real", "[i] = -values[i].real"))
    assert run_python(code, **EMULATOR).stdout == "[-1.0, -2.0] True\n"


def test_the_entries_that_were_used_longest_ago_make_room(folder, monkeypatch):
    made = []

    def fetch(name):
        cache.stored(name, lambda: made.append(name) or BINARY)
        for path in cache.entries():  # a second passes
            os.utime(path, (path.stat().st_mtime - 1,) * 2)

    fetch("a")
    monkeypatch.setattr(cache, "_MOST_BYTES", 2 * cache.entries()[0].stat().st_size)
    for name in "bacab":
        fetch(name)
    assert made == ["a", "b", "c", "b"] and len(cache.entries()) == 2


def test_few_writes_trim_and_the_cache_stays_bounded(folder, monkeypatch):
    cache.stored("first", lambda: BINARY)
    trims, trim = [], cache._trim
    monkeypatch.setattr(cache, "_trim", lambda: trims.append(trim()))
    monkeypatch.setattr(cache, "_MOST_BYTES", 100 * cache.entries()[0].stat().st_size)
    monkeypatch.setattr(cache, "_TRIMS_PER_FILL", 20)
    for name in range(400):
        cache.stored(str(name), lambda: BINARY)
    assert 20 < len(trims) < 140 and 100 <= len(cache.entries()) < 200


@pytest.mark.parametrize("damage", [lambda data: data[:-1], lambda data: b"", lambda data: data.replace(b"32", b"33")])
def test_a_damaged_entry_is_made_again(folder, damage):
    made = []

    def fetch():
        return cache.stored("identity", lambda: made.append(1) or BINARY)

    fetch()
    assert vars(fetch()) == vars(BINARY) and len(made) == 1
    (entry,) = cache.entries()
    entry.write_bytes(damage(entry.read_bytes()))
    assert vars(fetch()) == vars(fetch()) == vars(BINARY) and len(made) == 2


def test_other_tools_get_other_entries(folder, monkeypatch):
    assert "numba_cuda-" in toolchain.fingerprint()
    cache.stored("identity", lambda: BINARY)
    monkeypatch.setattr(toolchain, "fingerprint", lambda: "newer")
    cache.stored("identity", lambda: BINARY)
    assert cache.clear() == 2 and not cache.entries()


def test_numbas_settings_get_other_entries(folder, tmp_path, monkeypatch):
    def entries():
        cache.stored("identity", lambda: BINARY)
        return len(cache.entries())

    monkeypatch.chdir(tmp_path)
    assert entries() == 1
    monkeypatch.setenv("NUMBA_NUM_THREADS", "1")
    assert entries() == 1
    monkeypatch.setenv("NUMBA_BOUNDSCHECK", "1")
    assert entries() == 2
    for count, text in enumerate(("opt: 0", "opt: 1"), 3):
        (tmp_path / ".numba_config.yaml").write_text(text)
        assert entries() == entries() == count


@pytest.mark.parametrize("call", [CALL, "import numbakern as nk; nk.elementwise(lambda x: x + 1)(nk.zeros(2))"])
def test_numbas_simulator_is_named(folder, call):
    last = run_python(call, check=False, NUMBA_ENABLE_CUDASIM=1, **EMULATOR).stderr.splitlines()[-1]
    assert "NUMBA_ENABLE_CUDASIM is set" in last


@pytest.mark.parametrize(
    ("version", "old"), [("12.6.85", True), ("12.8.93", True), ("12.9.41", False), ("13.0.48", False)]
)
def test_an_old_assembler_is_reported(tmp_path, version, old):
    stand_in = tmp_path / "ptxas"
    stand_in.write_text(f'#!/bin/sh\n[ "$1" = --version ] && echo "V{version}" || exec "{toolchain.ptxas()}" "$@"\n')
    stand_in.chmod(0o755)
    done = run_python(f"""
from numbakern.cli import info
from numbakern.compiler import assembler, toolchain
toolchain.ptxas = lambda: {str(stand_in)!r}
print(info._assembler())
for _ in range(2):
    assembler.assemble(".version 8.0\\n.target sm_90a\\n.address_size 64\\n.entry k() {{ret;}}", "k", "sm_90a", ())
""")
    assert version in done.stdout
    assert done.stdout.count("older than 12.9") == done.stderr.count("older than 12.9") == old


def test_a_folder_that_cannot_be_written_only_warns(folder):
    folder.write_text("a file, which not even root can write into")
    with pytest.warns(RuntimeWarning, match="NUMBAKERN_CACHE_DIR"):
        assert cache.stored("identity", lambda: BINARY) is BINARY


def test_threads_make_their_first_calls_at_once():
    def work(value):
        with nk.options(backend="emulator:sm_89"):
            return nk.asnumpy(nk.asarray(np.full(40, value, np.int16)).astype(np.uint32)).tolist() == [value] * 40

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(8)))


def test_a_function_is_known_by_all_that_it_reads():
    def digest(source="lambda x: helper(x) * scale + table[0]", **changes):
        scope = {"math": math, "scale": 2.0, "table": np.arange(2000.0), "inner": 1} | changes
        exec("def helper(x): return math.exp(x) + inner", scope)
        return UserFunction("f", eval(source, scope)).digest

    table = np.arange(2000.0)
    table[1000] = 0
    others = [digest(scale=2), digest(scale=np.float32(2)), digest(inner=2), digest(table=table), digest("lambda x: x")]
    assert digest() == digest() and len({digest(), *others}) == 6


@pytest.mark.parametrize(
    ("sabotage", "cause"),
    [
        ("import cuda.pathfinder as p; p.find_nvidia_binary_utility = lambda name: None", "ptxas, was not found"),
        ("from numba.cuda.cudadrv import nvvm\ndef fail(): raise OSError('gone')\nnvvm.NVVM = fail", "NVVM"),
    ],
)
def test_a_missing_tool_names_the_remedy(folder, sabotage, cause):
    last = run_python(sabotage + CALL, check=False, **EMULATOR).stderr.splitlines()[-1]
    assert "DeviceError" in last and cause in last and "cu13" in last
