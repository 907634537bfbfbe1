"""The docs' links lead somewhere, and their samples run."""

import importlib.util
import re

import pytest

import numbakern as nk
from tests.support.processes import ROOT, finish, start_python

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
NEEDS_GPU = ("nk.cuda_kernel(", "nk.bench.measure(", 'device="cuda"', ".cuda()")
TESTED_APART = ("docs/internals/emulator.md", "docs/kernels.md")
NEEDS_KERNELS = "@nk.kernel"


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def samples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links(page):
    targets = re.findall(r"\]\(([\w./-]+\.(?:md|py|png|svg))[#)]", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=name_of)
def test_links_to_headings(page):
    def anchors(path):
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    links = re.findall(r"\]\(([\w./-]+\.md)?#([\w-]+)\)", page.read_text())
    assert [link for link in links if link[1] not in anchors(page.parent / (link[0] or page.name))] == []


def test_the_emulators_sample_is_quoted_from_its_source():
    (sample,) = samples(ROOT / "docs/internals/emulator.md")
    assert any(sample in path.read_text() for path in ROOT.glob("numbakern/emulator/instructions/*.py"))


@pytest.mark.parametrize("where", ["not gpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_the_tutorial_builds_an_op_that_passes_its_tests(tmp_path, monkeypatch, where):
    (tmp_path / "relu2").mkdir()
    for sample in samples(ROOT / "docs/kernels.md"):
        (tmp_path / sample.partition("\n")[0].removeprefix("# ")).write_text(sample)
    monkeypatch.chdir(tmp_path)
    tests = finish(start_python("-m", "pytest", "-q", "-p", "tests.conftest", "-m", where, "relu2"), check=False)
    assert tests.returncode == 0 and re.search(r"\b[45] passed", tests.stdout), tests.stdout
    mode = "--quick" if where == "gpu" else "--list"
    assert "4096" in finish(start_python("-m", "numbakern", "bench", "--file", "relu2/bench.py", mode)).stdout


def pages_to_run():
    """Importing PyTorch takes longer than all the other pages' samples do."""
    for page in PAGES:
        if samples(page) and name_of(page) not in TESTED_APART:
            yield pytest.param(page, marks=[pytest.mark.exhaustive] if page.name == "torch.md" else [])


@pytest.mark.targets("numpy")
@pytest.mark.parametrize("page", list(pages_to_run()), ids=name_of)
def test_samples_run(backend, page, tmp_path, monkeypatch):
    """Those of a page share their names. One that needs a GPU, or PyTorch, is only parsed where there is none."""
    monkeypatch.chdir(tmp_path)
    for package in re.findall(r"^import (dask|gguf)", page.read_text(), re.MULTILINE):
        pytest.importorskip(package)
    emulate = backend == "numpy" and NEEDS_KERNELS in "".join(samples(page))
    scope = {"__name__": page.stem}
    with nk.options(backend="emulator:sm_90" if emulate else backend):
        for sample in samples(page):
            code = compile(sample, page.name, "exec")
            lacks_gpu = backend != "cuda" and any(sign in sample for sign in NEEDS_GPU)
            lacks_torch = re.search(r"\b(torch|nkt)\.", sample) and not importlib.util.find_spec("torch")
            if not (lacks_gpu or lacks_torch):
                exec(code, scope)
        nk.synchronize()
