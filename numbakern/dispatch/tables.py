"""Tuned tables: configs that were timed on a card, and the problems that they stand for. docs/tuning.md has the format.

A config is never built from a file. An entry only picks among a kernel's valid configs, so no table can make a call
wrong.
"""

import dataclasses
import functools
import math
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from numbakern.base.documents import Format, Node
from numbakern.base.files import cache_directory
from numbakern.base.hardware import Hardware
from numbakern.base.version import __version__

FORMAT = Format("numbakern-tuned-table", 1, 4 << 20)
REACH = 1.5
"""An entry serves problems whose every size is within this factor of its own."""

_SHIPPED = Path(__file__).with_name("shipped")


class Description(NamedTuple):
    """A problem as plain data."""

    family: str
    traits: dict[str, Any]
    """Dtypes, layouts and features, which must match."""
    sizes: dict[str, int]
    """Its integers, which need only be near."""

    def distance(self, other: "Description") -> float | None:
        """None if the other problem is of another kind, or beyond reach."""
        if (self.family, self.traits, self.sizes.keys()) != (other.family, other.traits, other.sizes.keys()):
            return None
        pairs = [sorted((size, other.sizes[name])) for name, size in self.sizes.items() if size != other.sizes[name]]
        if any(low <= 0 or high / REACH > low for low, high in pairs):
            return None
        return sum(math.log(high / low) for low, high in pairs)


class Pick(NamedTuple):
    """A kernel and its config as plain data."""

    kernel: str
    config: dict[str, Any]

    @classmethod
    def of(cls, kernel: str, config: Any) -> "Pick":
        return cls(kernel, dict(_leaves(config)))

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
        return self._replace(entries=(*(old for old in self.entries if old.problem != entry.problem), entry))

    def nearest(self, problem: Description, heuristic: Pick) -> Entry | None:
        """An entry for the very problem was measured, so it holds whatever the cost model has come to choose."""
        alike = (entry for entry in self.entries if entry.heuristic == heuristic or entry.problem == problem)
        distances = [(problem.distance(entry.problem), entry) for entry in alike]
        within = [(distance, entry) for distance, entry in distances if distance is not None]
        return min(within, key=lambda pair: pair[0])[1] if within else None


def describe(problem: Any) -> Description:
    leaves = dict(_leaves(problem))
    sizes = {name: value for name, value in leaves.items() if type(value) is int}
    family = f"{type(problem).__module__.removeprefix('numbakern.')}.{type(problem).__qualname__}"
    return Description(family, {name: value for name, value in leaves.items() if name not in sizes}, sizes)


def _leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """The scalars in nested dataclasses and tuples, by dotted name."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        members: Any = [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    elif isinstance(value, tuple):
        members = zip(getattr(value, "_fields", range(len(value))), value, strict=True)
    else:
        yield path, value if isinstance(value, int | str | None) else str(value)
        return
    for name, member in members:
        yield from _leaves(member, f"{path}.{name}".lstrip("."))


def read(path: Path) -> Table:
    root = FORMAT.read(path)
    library, card, architecture = (root.get(name, str) for name in ("library", "card", "architecture"))
    entries = tuple(map(_read_entry, root.items("entries")))
    return Table(library, card, architecture, root.get("multiprocessors", int), entries)


def _read_entry(node: Node) -> Entry:
    sizes = {name: node.child("sizes").get(name, int) for name in node.get("sizes", dict)}
    picks = (node.child(name) for name in ("best", "heuristic"))
    best, heuristic = (Pick(pick.get("kernel", str), pick.scalars("config")) for pick in picks)
    problem = Description(node.get("family", str), node.scalars("traits"), sizes)
    return Entry(problem, best, heuristic, node.get("speedup", float))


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


def usable(path: Path, hardware: Hardware, *, shipped: bool = False) -> Table | None:
    """The table at `path`, if there is one. One that is damaged or stale is ignored, with a warning."""
    try:
        if not path.exists():
            return None
        table = read(path)
        if (table.architecture, table.multiprocessors) != (hardware.architecture, hardware.multiprocessors):
            raise ValueError(f"{path} is for another card, the {table.card}")
        if table.library != __version__ and not shipped:
            raise ValueError(f"{path} is stale: numbakern {table.library} made it, and this is {__version__}")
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
        "shipped": usable(shipped_path(hardware), hardware, shipped=True),
    }
    return {source: table for source, table in found.items() if table is not None}
