"""The docs' links lead somewhere, and the first samples that a user meets run."""

import re

import pytest

import numbakern as nk
from tests.support.processes import ROOT


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r"\]\(([\w./-]+\.(?:md|py|png|svg))[#)]", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize(("page", "name", "shape"), [("README.md", "y", (512, 512)), ("docs/gemm.md", "y", (64, 1536))])
def test_samples(page, name, shape):
    scope = {}
    with nk.options(backend="numpy"):
        for sample in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL):
            exec(sample, scope)
    assert scope[name].shape == shape
