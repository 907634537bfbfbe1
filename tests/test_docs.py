"""The docs' links lead somewhere, and their samples run."""

import importlib.util
import re

import pytest

import numbakern as nk
from tests.support.processes import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
NEEDS_GPU = ("nk.cuda_kernel(", "nk.bench.measure(", '"cuda"', ".cuda()")
NEEDS_KERNELS = "@nk.kernel"


def samples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r"\]\(([\w./-]+\.(?:md|py|png|svg))[#)]", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_emulators_sample_is_quoted_from_its_source():
    (sample,) = samples(ROOT / "docs/emulator.md")
    assert any(sample in path.read_text() for path in ROOT.glob("numbakern/emulator/instructions/*.py"))


@pytest.mark.targets("numpy")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if samples(page) and page.name != "emulator.md"], ids=lambda page: page.name
)
def test_samples_run(backend, page, tmp_path, monkeypatch):
    """Those of a page share their names. One that needs a GPU, or PyTorch, is only parsed where there is none."""
    monkeypatch.chdir(tmp_path)
    emulate = backend == "numpy" and NEEDS_KERNELS in "".join(samples(page))
    scope = {"__name__": page.stem}
    with nk.options(backend="emulator:sm_90" if emulate else backend):
        for sample in samples(page):
            code = compile(sample, page.name, "exec")
            lacks_gpu = backend != "cuda" and any(sign in sample for sign in NEEDS_GPU)
            lacks_torch = re.search(r"\btorch\.|import torch", sample) and not importlib.util.find_spec("torch")
            if not (lacks_gpu or lacks_torch):
                exec(code, scope)
        nk.synchronize()
