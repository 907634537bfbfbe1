"""How dispatch uses tuned tables."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest

from numbakern.base.hardware import H100
from numbakern.base.options import Options
from numbakern.base.stable_ids import stable_ids
from numbakern.dispatch import tables
from numbakern.dispatch.kernel import Kernel
from numbakern.dispatch.selection import select
from numbakern.dispatch.tables import Description, Entry, Pick, Table
from numbakern.tuning import tuner

VERSION_1 = Path(__file__).with_name("data") / "table-v1.json"


@stable_ids("example")
@dataclass(frozen=True)
class Problem:
    length: int
    dtype: np.dtype = np.dtype("f4")  # noqa: RUF009
    causal: bool = False


@dataclass(frozen=True)
class Config:
    tile: int


class Tiled(Kernel):
    name = "tiled"

    def choose(self, problem, hardware):
        return Config(1 if problem.length < 1400 else 5)

    def candidates(self, problem, hardware):
        return [Config(tile) for tile in (1, 2, 4, 5) if problem.length % tile == 0]

    def launch(self, program, problem, config, operands):
        raise NotImplementedError


class Other(Tiled):
    name = "other"

    def declines(self, problem, hardware):
        return "too short" if problem.length < 900 else None


def store(path, *bests):
    table = Table.empty(H100)
    for length, kernel, tile in bests:
        picks = Pick.of(kernel, Config(tile)), Pick.of("tiled", Config(1))
        table = table.including(Entry(tables.describe(Problem(length)), *picks, 1.1))
    tuner.save(path, table)


def chosen(problem, **options):
    choice = select([Tiled(), Other()], problem, H100, Options(**options))
    return choice.kernel.name, choice.config.tile, choice.table


HEURISTIC = ("tiled", 1, None)


def test_the_users_table_then_the_shipped_one_then_the_heuristic(folders):
    assert chosen(Problem(1000)) == HEURISTIC
    store(tables.shipped_path(H100), (1000, "tiled", 2), (100, "tiled", 2))
    assert chosen(Problem(1000)) == ("tiled", 2, "shipped")
    store(tables.user_path(H100), (1000, "tiled", 4))
    assert chosen(Problem(1000)) == ("tiled", 4, "user")
    assert chosen(Problem(100)) == chosen(Problem(1002)) == ("tiled", 2, "shipped")
    assert chosen(Problem(1000), kernel="tiled") == chosen(Problem(1000), pins=()) == HEURISTIC


@pytest.mark.parametrize(
    ("problem", "expected"),
    [
        (Problem(700), ("tiled", 2, "user")),
        (Problem(1080), ("tiled", 2, "user")),
        (Problem(1120), ("tiled", 4, "user")),
        (Problem(600), HEURISTIC),
        (Problem(0), HEURISTIC),
        (Problem(1001), HEURISTIC),
        (Problem(1000, np.dtype("f8")), HEURISTIC),
        (Problem(1000, causal=True), HEURISTIC),
        (Problem(1400), ("tiled", 5, None)),
    ],
)
def test_an_entry_serves_near_problems_of_its_kind_for_which_it_is_valid(folders, problem, expected):
    store(tables.user_path(H100), (1000, "tiled", 2), (1200, "tiled", 4))
    assert chosen(problem) == expected


def test_a_problems_own_entry_outlives_a_change_of_the_cost_model(folders, monkeypatch):
    store(tables.user_path(H100), (1000, "tiled", 4))
    monkeypatch.setattr(Tiled, "valid", Tiled.candidates, raising=False)
    monkeypatch.setattr(Tiled, "choose", lambda *_: Config(2))
    monkeypatch.setattr(Tiled, "candidates", lambda *_: [Config(2)])
    assert chosen(Problem(1000)) == ("tiled", 4, "user")
    assert chosen(Problem(1004)) == ("tiled", 2, None)


def test_an_entry_may_change_the_kernel_only_to_one_that_takes_the_problem(folders):
    store(tables.user_path(H100), (1000, "other", 2), (100, "removed", 2), (10, "tiled", 10))
    assert chosen(Problem(1000)) == ("other", 2, "user")
    assert chosen(Problem(800)) == chosen(Problem(100)) == chosen(Problem(10)) == HEURISTIC


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:-20], "not valid JSON"),
        (lambda text: text.replace('"version": 2', '"version": 9'), "newer numbakern"),
        (lambda text: text.replace("132", "114"), "for another card"),
        (lambda text: text.replace("1000", '"long"'), r"entries\[0\].sizes.length"),
        (lambda text: text.replace("1000", "9" * 400), "at most 64 bits"),
        (lambda text: text + " " * (4 << 20), "over 4 MiB"),
    ],
)
def test_a_damaged_table_is_ignored_with_one_warning(folders, damage, message):
    path = tables.user_path(H100)
    store(tables.shipped_path(H100), (1000, "tiled", 2))
    store(path, (1000, "tiled", 4))
    path.write_text(damage(path.read_text()))
    with pytest.warns(RuntimeWarning, match=message) as warned:
        assert chosen(Problem(1000)) == chosen(Problem(1004)) == ("tiled", 2, "shipped")
    assert len(warned) == 1


def test_a_users_table_serves_after_an_upgrade_wherever_its_entries_are_valid(folders, recwarn):
    path = tables.user_path(H100)
    store(path, (1000, "tiled", 4), (100, "removed", 2), (10, "tiled", 10))
    tuner.save(path, tables.read(path)._replace(library="0.0.1"))
    assert chosen(Problem(1000)) == ("tiled", 4, "user")
    assert chosen(Problem(100)) == chosen(Problem(10)) == HEURISTIC
    assert not recwarn


def test_an_entry_outlives_renames_moves_and_new_fields_with_defaults(folders, monkeypatch):
    store(tables.user_path(H100), (1000, "tiled", 4))

    @stable_ids(None, {"single": "float32"}, element="/dtype", is_causal="/causal")
    @dataclass(frozen=True)
    class Traits:
        element: str = "single"
        is_causal: bool = False
        bias: np.dtype | None = None

    @stable_ids("example", seqlen="length")
    @dataclass(frozen=True)
    class Renamed:
        seqlen: int
        traits: Traits
        window: int = 0

    @stable_ids(block_n="tile")
    @dataclass(frozen=True)
    class Tile:
        block_n: int
        stages: int = 2

    monkeypatch.setattr(Tiled, "choose", lambda *_: Tile(1))
    monkeypatch.setattr(Tiled, "candidates", lambda *_: [Tile(1), Tile(4, 3), Tile(4)])

    def config(problem):
        return select([Tiled()], problem, H100, Options()).config

    assert config(Renamed(1000, Traits())) == config(Renamed(1100, Traits())) == Tile(4)
    assert config(Renamed(1000, Traits(), 1)) == config(Renamed(1000, Traits(bias=np.dtype("f8")))) == Tile(1)
    table = tables.read(tables.user_path(H100))
    again = table.entries[0]._replace(problem=tables.describe(Renamed(1000, Traits())))
    assert table.including(again).entries == (again,)


def test_an_id_for_a_field_that_is_gone_says_what_to_write():
    with pytest.raises(TypeError, match="If it was renamed, write NEW_NAME='block_n'"):
        stable_ids(width="block_n")(Config)


def test_cards_of_one_chip_share_only_the_shipped_table():
    h200 = replace(H100, name="NVIDIA H200")
    assert tables.shipped_path(h200) == tables.shipped_path(H100) and tables.user_path(h200) != tables.user_path(H100)


def test_version_1_opens(tmp_path):
    problem = Description("example.Problem", {"dtype": "float32", "causal": True}, {"length": 1000})
    entry = Entry(problem, Pick("tiled", {"tile": 2}), Pick("tiled", {"tile": 1}), 1.25)
    assert tables.read(VERSION_1) == Table("0.1.0", "Example card", "sm_90a", 4, (entry,))
    tables.write(tmp_path / "again.json", tables.read(VERSION_1))
    assert tables.read(tmp_path / "again.json") == tables.read(VERSION_1)
