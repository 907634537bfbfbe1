"""Every public function's docstring has an example, which runs on the `numpy` back end with `np` and `nk` defined."""

import ast
import doctest
import inspect

import numpy as np
import pytest

import numbakern as nk
import numbakern.array_api as xp
import numbakern.numpy_api
from tests.support.processes import ROOT


def public():
    """Our functions by name, with the methods of the classes that hold data. The rest of `xp` is NumPy's own."""
    owners = {each: each.__all__ for each in (nk, nk.random, nk.bench, xp, xp.linalg, xp.fft)}
    owners |= {each: dir(each) for each in (nk.Array, nk.QuantizedArray, nk.random.Generator)}
    for owner, names in owners.items():
        for name in names:
            value = getattr(owner, name)
            is_function = name[0] != "_" and (inspect.isfunction(value) or inspect.ismethod(value))
            if is_function and (inspect.isclass(owner) or value.__module__.startswith("numbakern")):
                yield f"{owner.__name__}.{name}", value.__doc__ or ""


def written():
    """The docstrings in the source that have an example, private ones too."""
    for path in sorted(ROOT.glob("numbakern/**/*.py")):
        if ">>>" in (source := path.read_text()):
            for node in ast.walk(ast.parse(source)):
                if isinstance(node, ast.FunctionDef | ast.ClassDef) and ">>>" in (
                    text := ast.get_docstring(node) or ""
                ):
                    yield f"{path.relative_to(ROOT)}:{node.name}", text


PUBLIC = dict(public())
NAMES = {inspect.cleandoc(text): name for name, text in (*written(), *PUBLIC.items()) if ">>>" in text}


def test_every_public_function_has_one():
    assert {"numbakern.matmul", "numbakern.bench.measure", "Array.sum", "Generator.normal"} <= PUBLIC.keys()
    assert [name for name, text in PUBLIC.items() if ">>>" not in text] == []


@pytest.mark.filterwarnings("ignore::numbakern.LendingWarning")
@pytest.mark.parametrize("text", NAMES, ids=NAMES.get)
def test_it_gives_what_it_shows(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = doctest.DocTestParser().get_doctest(
        text, {"np": np, "nk": nk, "__name__": "example"}, NAMES[text], None, 0
    )
    report = []
    with nk.options(backend="numpy"):
        outcome = doctest.DocTestRunner(verbose=False).run(example, out=report.append)
    assert outcome.attempted and not outcome.failed, "".join(report)
