"""Paths and lists as people type them, and files that already hold something."""

import os
import stat

import numpy as np
import pytest

import numbakern as nk
from numbakern.base import files
from numbakern.bench import results
from numbakern.cli.main import main
from tests.bench.simulated import simulated

BENCHMARK = """
import os
from numbakern.bench import benchmark, timing

@benchmark(axes={"n": [1, 2], "dtype": ["float32"]})
def spin(state):
    stream, trouble = timing.timer_for(0), os.environ.get("TROUBLE") if state["n"] == 1 else None
    if trouble == "skips":
        state.skip("not today")
    if trouble in ("fails", "is interrupted"):
        raise ArithmeticError if trouble == "fails" else KeyboardInterrupt
    state.exec(lambda launch: stream.kernel(float(os.environ.get("SECONDS_EACH", 1e-4))))
"""


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "mine.py").write_text(BENCHMARK)
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    with nk.options(backend="numpy"):
        yield tmp_path
    assert not os.listdir()


def bench(*words):
    with simulated():
        return main(["bench", "--file=~/mine.py", "--in-process", "--quick", *words])


def weights():
    return {"w": nk.quantize(np.ones((2, 32), np.float32), "int8")}


def test_every_path_may_start_at_home(home, monkeypatch):
    assert bench("--json=~/a.json", "--csv=~/new/a.csv", "--markdown=~/a.md") == 0
    assert main(["bench", "--load=~/a.json"]) == main(["compare", "~/a.json", "~/a.json"]) == 0
    nk.save_quantized("~/w", weights())
    assert list(nk.load_quantized("~/w")) == ["w"]
    assert all((home / name).is_file() for name in ("a.json", "new/a.csv", "a.md", "w"))
    monkeypatch.setenv("NUMBAKERN_CACHE_DIR", "~/cache")
    assert files.cache_directory() == home / "cache"


def test_every_file_is_written_through_its_link_and_keeps_its_mode(home):
    modes = {"a.json": 0o600, "a.csv": 0o640, "a.md": 0o664, "a.pdf": 0o604, "p.md": 0o660, "p.svg": 0o400, "w": 0o600}
    (home / "real").mkdir()
    for name, mode in modes.items():
        (home / "real" / name).touch()
        (home / "real" / name).chmod(mode)
        (home / name).symlink_to(f"real/{name}")
    before = {name: (home / name).stat().st_ino for name in modes}
    holders = [(home / name).open("rb") for name in modes]
    assert bench("--json=~/a.json", "--csv=~/a.csv", "--markdown=~/a.md", "--plot=~/a.pdf", "--report=~/p.md") == 0
    nk.save_quantized(home / "w", weights())
    for (name, mode), holder in zip(modes.items(), holders, strict=True):
        status = (home / "real" / name).stat()
        assert (home / name).is_symlink() and status.st_size and stat.S_IMODE(status.st_mode) == mode
        with holder:
            assert status.st_ino != before[name] and holder.read() == b""  # a reader keeps the old file, whole
    assert sorted(os.listdir(home / "real")) == sorted(modes)


def test_a_dangling_link_a_long_name_and_a_pipe_are_written(home):
    (home / "link").symlink_to("é" * 127)
    files.write_atomically(home / "link", b"new")
    assert (home / ("é" * 127)).read_bytes() == b"new"
    os.mkfifo(home / "pipe")
    with open(os.open(home / "pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        files.write_atomically(home / "pipe", b"new")
        assert reader.read() == b"new" and (home / "pipe").is_fifo()


def test_a_failed_write_names_its_file(home):
    with pytest.raises(FileNotFoundError, match=r"absent/w'"):
        nk.save_quantized(home / "absent/w", weights())


@pytest.mark.parametrize(("trouble", "status"), [("skips", 0), ("fails", 1), ("is interrupted", 130)])
def test_only_a_time_replaces_a_time(home, monkeypatch, capsys, trouble, status):
    bench("--json=~/a.json", "-a", "n=1,2,3")
    (home / "old.json").write_bytes((home / "a.json").read_bytes())
    monkeypatch.setenv("TROUBLE", trouble)
    monkeypatch.setenv("SECONDS_EACH", "5e-5")
    assert bench("--json=~/a.json", "-a", "n=2,1") == status
    assert "keeps its earlier times for the 2 " in capsys.readouterr().err
    old, new = (results.load(home / name).cases for name in ("old.json", "a.json"))
    ratios = [after.measurement.median / before.measurement.median for before, after in zip(old, new, strict=True)]
    assert ratios == pytest.approx([1, 0.5, 1])
    assert main(["compare", "~/old.json", "~/a.json", "--fail-on-regression"]) == (trouble == "fails")
    monkeypatch.delenv("TROUBLE")
    assert bench("--json=~/a.json") == main(["compare", "~/old.json", "~/a.json", "--fail-on-regression"]) == 0


def test_a_cards_results_outlive_a_run_with_no_gpu(home, capsys):
    bench("--json=~/a.json", "--csv=~/a.csv", "--markdown=~/a.md")
    saved = results.load(home / "a.json")
    saved.machine["card"] = "Example card"
    results.save(home / "a.json", saved)
    before = {name: (home / name).read_bytes() for name in ("a.json", "a.csv", "a.md")}
    assert main(["bench", "gemm.float32", "--in-process", "--json=~/a.json", "--csv=~/a.csv", "--markdown=~/a.md"]) == 0
    assert bench("--json=~/a.json") == 2 and "holds times from Example card" in capsys.readouterr().err
    assert before == {name: (home / name).read_bytes() for name in before}


@pytest.mark.parametrize("words", [["--json=~/notes"], ["--json=~/mine.py"], ["--csv=~/mine.py"]])
def test_a_file_of_another_kind_is_not_replaced(home, words):
    (home / "notes").write_text("notes")
    assert bench(*words) == 2
    assert (home / "notes").read_text() == "notes" and (home / "mine.py").read_text() == BENCHMARK


@pytest.mark.parametrize(
    "words",
    [
        ["-a", "dtype=float16, bfloat16"],
        ["-a", " dtype = float16 ,bfloat16, "],
        ["-a", "dtype=['float16', \"bfloat16\"]"],
        ["-a", "dtype=float16", "-a", "dtype=bfloat16"],
        ["-a", "dtype=float16,int8,bfloat16,int4", "-x", "int8, int4"],
        ["float16, bfloat16", "-a", "dtype=float16,int8,bfloat16"],
        ["n=2, dtype=*float", "-a", "dtype=float16,int8,bfloat16"],
    ],
)
def test_lists_are_read_as_meant(capsys, words):
    assert bench(*words, "-a", "n [pow2] = 1 : 1", "--list") == 0
    assert capsys.readouterr().out == "mine.spin[n=2,dtype=float16]\nmine.spin[n=2,dtype=bfloat16]\n"


def test_packages_may_be_listed(home):
    assert bench("--without", "torch, numpy", "--json=~/a.json") == 0
    assert not {"torch", "numpy"} & set(results.load(home / "a.json").machine)
