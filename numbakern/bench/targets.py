"""Results set against their targets."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

from numbakern.bench.definition import Target
from numbakern.bench.results import Result
from numbakern.bench.tables import axes_cell

GOAL, FLOOR, UNDER, FAILED, UNMEASURED = "goal met", "floor met", "under the floor", "failed", "not measured"
VERDICTS = (GOAL, FLOOR, UNDER, FAILED, UNMEASURED)


class Score(NamedTuple):
    """How one case, or one set of cases, did against its target."""

    label: str
    target: Target
    results: list[Result]

    @property
    def ratios(self) -> list[float]:
        return [result.ratio for result in self.results if result.ratio]

    @property
    def ratio(self) -> float | None:
        """The case's ratio, or the geometric mean of a set's."""
        return statistics.geometric_mean(self.ratios) if self.ratios else None

    @property
    def peers(self) -> str:
        """The peers that the ratios are to."""
        return ", ".join(dict.fromkeys(result.best_peer.name for result in self.results if result.best_peer))

    @property
    def verdict(self) -> str:
        if any(result.status == "failed" for result in self.results):
            return FAILED
        if self.ratio is None:
            return UNMEASURED
        worst_floor, worst_goal = self.target.worst or (0, 0)
        if self.ratio < self.target.floor or min(self.ratios) < worst_floor:
            return UNDER
        if len(self.ratios) < len(self.results):  # the missing case could be the worst
            return UNMEASURED
        return GOAL if self.ratio >= self.target.goal and min(self.ratios) >= worst_goal else FLOOR


def score(results: Sequence[Result]) -> list[Score]:
    groups: dict[tuple[Target, str], list[Result]] = {}
    for result in results:
        if result.target is not None:
            groups.setdefault((result.target, "" if result.target.worst else result.name), []).append(result)
    rows = [target.row for target, _ in groups]
    found = []
    for (target, name), members in groups.items():
        label = target.row
        if name and rows.count(target.row) > 1:
            siblings = [other[0] for (each, _), other in groups.items() if each.row == target.row]
            label += f": {_distinction(members[0], siblings)}"
        found.append(Score(label, target, members))
    return found


def _distinction(result: Result, siblings: list[Result]) -> str:
    """What tells a case from the others of its row."""
    benchmark = result.benchmark.partition(".")[2] if any(r.benchmark != result.benchmark for r in siblings) else ""
    varying = {name: value for name, value in result.axes.items() if any(r.axes.get(name) != value for r in siblings)}
    return ", ".join(filter(None, (benchmark, axes_cell(Result(result.benchmark, varying)))))
