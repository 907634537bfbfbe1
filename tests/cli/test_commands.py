"""`numbakern demo`, `info` and `cache`."""

import re

import numbakern as nk
from numbakern.cli.main import main
from tests.support.processes import finish, start_python


def rows(text):
    """The kernel and the error on each line of the demo."""
    return re.findall(r"(\w+) +(\d\.\de[-+]\d+) .* ms", text)


def test_the_demo_says_when_there_is_no_gpu():
    text = finish(start_python("-m", "numbakern", "demo", "--size", 64, CUDA_VISIBLE_DEVICES="")).stdout
    assert text.startswith("No GPU can be used.") and "Back end: numpy" in text
    assert {kernel for kernel, _ in rows(text)} == {"numpy"}


def test_the_demo_runs_our_kernels(backend, capsys):
    assert main(["demo", "--size", "128"]) == 0
    found = rows(capsys.readouterr().out)
    assert all(float(error) < bound for (_, error), bound in zip(found[:4], (1e-6, 1e-14, 1e-6, 2e-6), strict=True))
    assert all(kernel != "numpy" and float(error) < 5e-3 for kernel, error in found)


def test_a_bad_argument_is_one_line(capsys):
    with nk.options(backend="numpy"):
        assert main(["demo", "--size", "0"]) == 2
    assert capsys.readouterr().err == "numbakern demo: --size is 0; expected at least 1\n"


def test_info_names_what_is_missing():
    text = finish(start_python("-m", "numbakern", "info", CUDA_VISIBLE_DEVICES="")).stdout
    assert re.search(r"GPU +missing\. .*(Install|Check)", text) and re.search(r"assembler +ptxas V\d", text)


def test_the_cache_is_shown_and_cleared(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("NUMBAKERN_CACHE_DIR", str(tmp_path))
    (tmp_path / "kernels").mkdir()
    for name in ("one.kernel", "notes.txt"):
        (tmp_path / "kernels" / name).touch()
    assert [main(words) for words in (["cache"], ["cache", "clear"], ["cache"])] == [0, 0, 0]
    assert re.findall(r"(\d+) kernels", capsys.readouterr().out) == ["1", "1", "0"]
    assert (tmp_path / "kernels/notes.txt").exists()
