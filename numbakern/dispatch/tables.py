"""Tuned tables: configs that were timed on a card, and the problems that they stand for. docs/tuning.md has the format.

A config is never built from a file. An entry only picks among a kernel's valid configs, so no table can make a call
wrong.
"""

import functools
import math
import re
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from numbakern.base.documents import Format, Node
from numbakern.base.files import cache_directory
from numbakern.base.hardware import Hardware
from numbakern.base.stable_ids import Leaf, leaves, problem_id
from numbakern.base.version import __version__
from numbakern.dispatch import version_1

FORMAT = Format("numbakern-tuned-table", 2, 4 << 20)
REACH = 1.5
"""An entry serves problems whose every size is within this factor of its own."""

_SHIPPED = Path(__file__).with_name("shipped")


class Fields(dict[str, Any]):
    """The scalars of a live problem or config, by id."""

    def __init__(self, scalars: Iterable[Leaf]) -> None:
        scalars = list(scalars)
        super().__init__((leaf.id, leaf.value) for leaf in scalars)
        self.at_default = {leaf.id for leaf in scalars if leaf.at_default}


def _known_to(stored: dict[str, Any], fields: dict[str, Any]) -> dict[str, Any]:
    """Leave out the fields that were added after `stored` was written, as long as they have their defaults."""
    added = fields.at_default - stored.keys() if isinstance(fields, Fields) else ()
    return {id: value for id, value in fields.items() if id not in added}


class Description(NamedTuple):
    """A problem as plain data."""

    family: str
    """The stable id of its class."""
    traits: dict[str, Any]
    """Dtypes, layouts and features, which must match."""
    sizes: dict[str, int]
    """Its integers, which need only be near."""

    def distance(self, stored: "Description") -> float | None:
        """0 if an entry's problem is this very one, and None if it is of another kind or beyond reach."""
        if self.family != stored.family:
            return None
        sizes = _known_to(stored.sizes, self.sizes)
        if (_known_to(stored.traits, self.traits), sizes.keys()) != (stored.traits, stored.sizes.keys()):
            return None
        pairs = [sorted((size, stored.sizes[id])) for id, size in sizes.items() if size != stored.sizes[id]]
        if any(low <= 0 or high / REACH > low for low, high in pairs):
            return None
        return sum(math.log(high / low) for low, high in pairs)


class Pick(NamedTuple):
    """A kernel and its config as plain data."""

    kernel: str
    config: dict[str, Any]

    @classmethod
    def of(cls, kernel: str, config: Any) -> "Pick":
        return cls(kernel, Fields(leaves(config)))

    def matches(self, stored: "Pick") -> bool:
        return self.kernel == stored.kernel and _known_to(stored.config, self.config) == stored.config

    def __str__(self) -> str:
        return f"{self.kernel}({', '.join(f'{name}={value}' for name, value in self.config.items())})"


class Entry(NamedTuple):
    problem: Description
    best: Pick
    heuristic: Pick
    """What the cost model chose. Where it chooses otherwise, another problem is of another regime, however near."""
    speedup: float


class Table(NamedTuple):
    library: str
    card: str
    architecture: str
    multiprocessors: int
    entries: tuple[Entry, ...] = ()

    @classmethod
    def empty(cls, hardware: Hardware) -> "Table":
        return cls(__version__, hardware.name, hardware.architecture, hardware.multiprocessors)

    def including(self, entry: Entry) -> "Table":
        others = (old for old in self.entries if entry.problem.distance(old.problem) != 0)
        return self._replace(library=__version__, entries=(*others, entry))

    def nearest(self, problem: Description, heuristic: Pick) -> Entry | None:
        """An entry for the very problem was measured, so it holds whatever the cost model has come to choose."""
        distances = ((problem.distance(entry.problem), entry) for entry in self.entries)
        within = [
            (distance, entry)
            for distance, entry in distances
            if distance == 0 or (distance is not None and heuristic.matches(entry.heuristic))
        ]
        return min(within, key=lambda pair: pair[0])[1] if within else None


def describe(problem: Any) -> Description:
    scalars = list(leaves(problem))
    traits = Fields(leaf for leaf in scalars if type(leaf.value) is not int)
    return Description(problem_id(problem), traits, Fields(leaf for leaf in scalars if leaf.id not in traits))


def read(path: Path) -> Table:
    root = FORMAT.read(path)
    library, card, architecture = (root.get(name, str) for name in ("library", "card", "architecture"))
    entries = tuple(map(_read_entry, root.items("entries")))
    if root.get("version", int) == 1:
        entries = tuple(map(_migrated, entries))
    return Table(library, card, architecture, root.get("multiprocessors", int), entries)


def _read_entry(node: Node) -> Entry:
    sizes = {name: node.child("sizes").get(name, int) for name in node.get("sizes", dict)}
    picks = (node.child(name) for name in ("best", "heuristic"))
    best, heuristic = (Pick(pick.get("kernel", str), pick.scalars("config")) for pick in picks)
    problem = Description(node.get("family", str), node.scalars("traits"), sizes)
    return Entry(problem, best, heuristic, node.get("speedup", float))


def _migrated(entry: Entry) -> Entry:
    """An entry of version 1, in stable ids."""
    name, traits, sizes = entry.problem
    family = version_1.problem_id(name, entry.best.kernel)
    problem = Description(family, version_1.problem_fields(family, traits), version_1.problem_fields(family, sizes))
    best, heuristic = (
        Pick(kernel, version_1.config_fields(family, config)) for kernel, config in (entry.best, entry.heuristic)
    )
    return Entry(problem, best, heuristic, entry.speedup)


def write(path: Path, table: Table) -> None:
    entries = [
        problem._asdict() | {"best": best._asdict(), "heuristic": heuristic._asdict(), "speedup": round(speedup, 3)}
        for problem, best, heuristic, speedup in table.entries
    ]
    FORMAT.write(path, table._asdict() | {"entries": entries})


def user_path(hardware: Hardware) -> Path:
    name = re.sub(r"[^a-z0-9]+", "-", hardware.name.lower()).strip("-")
    return cache_directory() / "tuned" / f"{name}-{hardware.multiprocessors}.json"


def shipped_path(hardware: Hardware) -> Path:
    """One table serves the cards that share a chip, such as the H100 and the H200."""
    return _SHIPPED / f"{hardware.architecture}-{hardware.multiprocessors}.json"


def usable(path: Path, hardware: Hardware) -> Table | None:
    """The table at `path`, if there is one. One that is damaged or for another card is ignored, with a warning."""
    try:
        if not path.exists():
            return None
        table = read(path)
        if (table.architecture, table.multiprocessors) != (hardware.architecture, hardware.multiprocessors):
            raise ValueError(f"{path} is for another card, the {table.card}")
    except (ValueError, OSError) as error:
        message = f"A tuned table is ignored. {error}. Run `numbakern tune` again, or `numbakern tune --clear`."
        warnings.warn(message, RuntimeWarning, stacklevel=1)
        return None
    return table


@functools.cache
def in_force(hardware: Hardware) -> dict[str, Table]:
    """The user's table and then the shipped one. They are read once, so a process keeps giving the same bits."""
    found = {
        "user": usable(user_path(hardware), hardware),
        "shipped": usable(shipped_path(hardware), hardware),
    }
    return {source: table for source, table in found.items() if table is not None}
