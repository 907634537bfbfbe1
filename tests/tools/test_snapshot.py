"""The snapshot reaches every kernel, and tells real changes from renames."""

import ast
import copy
import json
from pathlib import Path

import pytest

import numbakern
from numbakern.base import options
from numbakern.base.kernel_ref import KernelRef
from numbakern.compiler.assembler import assemble
from numbakern.dispatch.kernel import Kernel
from tests.support.compiling import compiled
from tools.snapshot import comparison, cubins, recording
from tools.snapshot.__main__ import main
from tools.snapshot.cases import CASES

PACKAGE = Path(numbakern.__file__).parent


@pytest.fixture(scope="module")
def sources():
    paths = {".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")}
    return {module: ast.parse(path.read_text()) for module, path in paths.items()}


@pytest.fixture(scope="module")
def builders(sources):
    return {
        f"{module}.{node.name}"
        for module, tree in sources.items()
        for node in tree.body
        if isinstance(node, ast.FunctionDef) and node.name.partition("_")[0] == "build"
    }


@pytest.fixture(scope="module")
def planned():
    return [(case, card, recording.plan(case, card) or []) for case in CASES for card in recording.CARDS]


def test_each_builder_has_one_reference_and_an_id_of_its_own(sources, builders):
    calls = (node for tree in sources.values() for node in ast.walk(tree) if isinstance(node, ast.Call))
    references = [call.args for call in calls if getattr(call.func, "id", None) == "KernelRef"]
    assert sorted(ast.unparse(builder.body) for _, builder in references) == sorted(builders)
    ids = [id.value for id, _ in references]
    assert len(set(ids)) == len(ids) and all(map(str.isidentifier, ids))


def test_a_reference_imports_nothing():
    absent = KernelRef("absent", lambda: numbakern.absent.absent.build_it)
    assert (absent.module, absent.function) == ("numbakern.absent.absent", "build_it")


def test_the_cases_compile_every_builder(planned, builders):
    programs = (program for case, card, programs in planned if card in case.compiled_for for program in programs)
    reached = {launch.source.builder for program in programs for launch in program.launches}
    ops = {name for name in builders if not name.startswith("numbakern.bench.")}  # the timer's kernels belong to no op
    assert {f"{each.module}.{each.function}" for each in reached} == ops, "add a case to tools/snapshot/cases.py"


def test_the_cases_choose_every_kernel(planned):
    def descendants(kind):
        return {kind}.union(*map(descendants, kind.__subclasses__()))

    ours = {kind for kind in descendants(Kernel) if kind.__module__.startswith("numbakern.") and hasattr(kind, "name")}
    assert {type(choice.kernel) for *_, programs in planned for each in programs for choice in each.choices} == ours


def test_each_case_has_its_own_name_and_runs_on_the_cards_that_it_is_compiled_for(planned):
    assert len({case.name for case in CASES}) == len(CASES)
    assert [(case.name, card) for case, card, programs in planned if card in case.compiled_for and not programs] == []


def test_the_hash_ignores_names_and_sees_code_and_parameters():
    with options.override(backend="numpy"):
        (binary,) = compiled(recording.CARDS["a100"], numbakern.relu, numbakern.empty(64, "f4"))

    def described(ptx=binary.ptx, name=binary.name, parameters=binary.parameters):
        return cubins.describe(assemble(ptx, name, binary.architecture, parameters))

    original = cubins.describe(binary)
    assert original["instructions"] > 4 and original["registers"] > 0
    assert described(binary.ptx.replace(binary.name, "a_much_longer_name"), "a_much_longer_name") == original
    assert described(binary.ptx.replace("%tid.x", "%tid.y"))["hash"] != original["hash"]
    assert described(parameters=(*binary.parameters, "i"))["hash"] != original["hash"]


def test_each_kind_of_difference_is_named(tmp_path, capsys):
    whole, part = tmp_path / "whole.json", tmp_path / "part.json"
    assert main(["take", str(whole), "arrays", "--plan-only"]) == 0
    assert main(["take", str(part), "arrays.add", "--card", "a100", "--emulate", "--against", str(whole)]) == 0
    assert capsys.readouterr().out.endswith("same plan: 1\n")
    assert main(["take", str(whole), "arrays.add", "--card", "a100", "--emulate", "--against", str(part)]) == 0
    assert capsys.readouterr().out.endswith("same bits: 1, same: 1\n")
    before = json.loads(part.read_text())

    def verdicts(call=(), launch=(), cubin=()):
        after = copy.deepcopy(before)
        record = after["records"]["arrays.add a100"]
        record["launches"][0]["cubin"].update(cubin)
        record["launches"][0].update(launch)
        record.update(call)
        return {each.verdict: each.detail for each in comparison.compare(before, after) if "same" not in each.verdict}

    assert verdicts() == {}
    assert verdicts(launch={"geometry": "other"}).keys() == {"geometry differs"}
    assert verdicts(launch={"packed": ["00"]}).keys() == {"arguments differ"}
    assert verdicts(launch={"kernel": "other"}) == {"launches differ": "operator -> other"}
    assert verdicts(launch={"error": "it broke"}) == {"failed": "it broke"}
    assert verdicts(call={"bits": ["0"], "choices": ["other"]}).keys() == {"bits differ", "choice differs"}
    assert "spills 0 -> 8" in verdicts(cubin={"hash": "0", "spills": 8})["cubin differs"]
    before["records"]["arrays.add a100"]["scratch"] = [1]
    whole.write_text(json.dumps(before))
    assert main(["compare", str(part), str(whole)]) == 1
