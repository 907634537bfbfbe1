"""Stored entries keep matching the library's problems and configs, whatever the code calls them."""

import contextlib
import json
from dataclasses import replace
from pathlib import Path

import pytest

from numbakern.base import options
from numbakern.base.hardware import H100
from numbakern.base.options import Options
from numbakern.base.stable_ids import leaves, problem_id
from numbakern.bench import catalogue
from numbakern.bench.dry_run import dry_run
from numbakern.bench.state import Skipped
from numbakern.dispatch import tables
from numbakern.dispatch.selection import select
from numbakern.tuning import tuner

DATA = Path(__file__).with_name("data")
H200 = replace(H100, l2_bytes=60 << 20)
"""The shipped table's card. The norms' distance of prefetch follows the size of L2."""
SHIPPED = tables.shipped_path(H100)
ADVICE = (
    'Above the class of each renamed field, write @stable_ids(new_name="id"), with the last part of the lost id. '
    'Give each new field a default. See "Changing a problem or a config" in docs/internals/tuning.md.'
)


@pytest.fixture(scope="module")
def choices():
    """The cost model's choice for each problem of the benchmark."""
    found = {}
    for case in catalogue.select(catalogue.built_in()):
        with contextlib.suppress(Skipped), options.override(pins=()):
            for program in dry_run(case, H100).timed:
                found |= {choice.problem: choice for choice in program.choices}
    return list(found.values())


def test_no_id_is_lost_and_each_new_one_has_a_default(choices):
    """ids.json has, for each kind of problem and each kernel's config, the ids that users' tables hold."""
    records = {}
    for choice in choices:
        family = problem_id(choice.problem)
        assert "." not in family, f'{family} needs @stable_ids("its_id") above its @dataclass'
        records.setdefault(family, []).append(choice.problem)
        for kernel in choice.kernels:
            if not kernel.declines(choice.problem, H100):
                records.setdefault(f"{family} {kernel.name}", []).append(kernel.choose(choice.problem, H100))
    stored, faults = json.loads((DATA / "ids.json").read_text()), []
    for name in stored.keys() - records.keys():
        faults.append(f"Nothing is called {name!r}. The ids of problems and the names of kernels must stay.")
    for name, values in records.items():
        scalars = [list(leaves(value)) for value in values]
        assert all(len({leaf.id for leaf in each}) == len(each) for each in scalars), f"{name} uses an id twice"
        ids = {leaf.id for each in scalars for leaf in each}
        if name not in stored:
            faults.append(f'Add to tests/tuning/data/ids.json: "{name}": "{" ".join(sorted(ids))}",')
            continue
        known, defaulted = set(stored[name].split()), {leaf.id for each in scalars for leaf in each if leaf.at_default}
        if known - ids or ids - known - defaulted:
            kind = f"{type(values[0]).__module__}.{type(values[0]).__qualname__}"
            faults.append(f"{kind} has lost the ids {sorted(known - ids)} and gained {sorted(ids - known)}. {ADVICE}")
    if faults:
        pytest.fail("\n".join(faults), pytrace=False)


@pytest.mark.parametrize(("source", "path"), [("shipped", SHIPPED), ("user", DATA / "shipped-v1.json")])
def test_every_entry_matches_its_benchmark_problem_and_is_what_dispatch_picks(choices, folders, source, path):
    place = tables.user_path(H100) if source == "user" else tables.shipped_path(H100)
    place.parent.mkdir(parents=True)
    place.write_bytes(path.read_bytes())
    tuner.forget()
    described = [(tables.describe(choice.problem), choice) for choice in choices]
    # "tf32x3" runs the kernels of the default precision, so nothing poses that entry's problem.
    entries = [entry for entry in tables.read(path).entries if entry.problem.traits.get("precision") != "tf32x3"]
    assert len(entries) >= (156 if source == "user" else 207)
    for entry in entries:
        own = [choice for problem, choice in described if problem.distance(entry.problem) == 0]
        assert own, f"No benchmark poses {entry.problem}. Was a field, or a string that one holds, renamed? {ADVICE}"
        choice = select(own[0].kernels, own[0].problem, H200 if source == "shipped" else H100, Options())
        picked = tables.Pick.of(choice.kernel.name, choice.config)
        assert choice.table == source and picked.matches(entry.best), f"{picked} is not {entry.best}. {ADVICE}"


def test_version_1_migrates_whole(tmp_path):
    table = tables.read(DATA / "shipped-v1.json")
    families = {entry.problem.family for entry in table.entries}
    assert len(families) == 18 and families <= json.loads((DATA / "ids.json").read_text()).keys()
    assert table.entries[0].problem.sizes == {"batch": 1, "m": 1024, "n": 1024, "k": 1024, "epilogue.run": 4}
    tables.write(tmp_path / "again.json", table)
    assert json.loads((tmp_path / "again.json").read_text())["version"] == 2
    assert tables.read(tmp_path / "again.json") == table and len(table.entries) == 157
