"""The results of a run, and their file. docs/benchmarking.md has the format."""

from collections.abc import Hashable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from numbakern.base.documents import Format, Node
from numbakern.bench.definition import Target, Value, case_name
from numbakern.bench.measurement import MODES, Measurement

FORMAT = Format("numbakern-benchmarks", 1, 256 << 20)
STATUSES = ("ok", "skipped", "failed")

_OPTIONAL_NUMBERS = ("cpu_time", "clock", "elements", "bytes", "flops", "peak_bandwidth")


@dataclass
class PeerResult:
    name: str
    counts: bool = True
    status: str = "ok"
    reason: str = ""
    seconds: float | None = None
    """The median, or a computed time, for the same work as ours."""
    measurement: Measurement | None = None


@dataclass
class Result:
    benchmark: str
    axes: dict[str, Value]
    status: str = "ok"
    reason: str = ""
    target: Target | None = None
    measurement: Measurement | None = None
    batch: Measurement | None = None
    peers: list[PeerResult] = field(default_factory=list)
    error: float | None = None
    """The largest relative RMS error of its checks. None if it was not checked."""
    peak_bytes: int | None = None
    """The most device memory that the call took at once, with its results and without its inputs."""
    later_failure: str = ""
    """Why the case failed in a later run, which left these times in their file."""

    @property
    def name(self) -> str:
        return case_name(self.benchmark, self.axes)

    @property
    def key(self) -> Hashable:
        """What makes two results the same case. The order of the axes does not matter: a tool may have sorted them."""
        return self.benchmark, frozenset(self.axes.items())

    @property
    def best_peer(self) -> PeerResult | None:
        timed = [peer for peer in self.peers if peer.counts and peer.seconds]
        return min(timed, key=lambda peer: peer.seconds or 0, default=None)

    def ratio_to(self, peer: PeerResult | None) -> float | None:
        """The peer's time over ours."""
        if peer is None or not peer.seconds or self.measurement is None or not self.measurement.median:
            return None
        return peer.seconds / self.measurement.median

    @property
    def ratio(self) -> float | None:
        return self.ratio_to(self.best_peer)


@dataclass
class Run:
    created: str
    machine: dict[str, Any]
    """`card`, `driver`, and the versions of numbakern and of its peers."""
    settings: dict[str, Any]
    cases: list[Result] = field(default_factory=list)

    @property
    def card(self) -> str:
        return str(self.machine.get("card") or "no GPU")

    @property
    def timed(self) -> bool:
        return any(case.measurement for case in self.cases)


def save(path: Path, run: Run) -> None:
    FORMAT.write(path, vars(run) | {"cases": list(map(_as_plain, run.cases))})


def _as_plain(result: Result) -> dict[str, Any]:
    def fields(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        present = {name: value for name, value in pairs if value is not None and value != ""}
        if "samples" in present:  # six digits are finer than either clock
            present["samples"] = [float(f"{sample:.6g}") for sample in present["samples"]]
        return present

    return asdict(result, dict_factory=fields)


def load(path: Path) -> Run:
    root = FORMAT.read(path)
    cases: dict[Hashable, Result] = {}
    for node in root.items("cases"):
        result = _read_result(node)
        if cases.setdefault(result.key, result) is not result:
            raise ValueError(f"{path}: {node.place} is {result.name} again; expected each case once")
    return Run(root.get("created", str), root.scalars("machine"), root.scalars("settings"), list(cases.values()))


def merge(runs: list[Run]) -> Run:
    """One run of several on one card. A later result replaces an earlier one, unless it was only skipped."""
    cards = sorted({run.card for run in runs})
    if len(cards) > 1:
        raise ValueError(f"the files come from {' and '.join(cards)}; expected one kind of card, as times differ")
    cases: dict[Hashable, Result] = {}
    machine: dict[str, Any] = {}
    for run in runs:
        machine |= run.machine
        cases |= {each.key: each for each in run.cases if each.status != "skipped" or each.key not in cases}
    return Run(runs[-1].created, machine, runs[-1].settings, list(cases.values()))


def updated(saved: Run, run: Run) -> Run:
    """What a file that holds `saved` is to hold after `run`, on the same card. Only a time replaces a time."""
    cases = {case.key: case for case in saved.cases}
    for case in run.cases:
        old = cases.get(case.key)
        if case.measurement or old is None or old.measurement is None:
            cases[case.key] = case
        elif case.status == "failed":
            cases[case.key] = replace(old, later_failure=case.reason or "it failed")
    described = replace(run, machine=saved.machine | run.machine) if run.timed else saved
    return replace(described, cases=list(cases.values()))


def _read_result(node: Node) -> Result:
    status = node.among("status", STATUSES)
    return Result(
        node.get("benchmark", str),
        node.scalars("axes"),
        status,
        node.get("reason", str, ""),
        _read_target(node.child("target")) if node.has("target") else None,
        _read_measurement(node, "measurement", required=status == "ok"),
        _read_measurement(node, "batch"),
        list(map(_read_peer, node.items("peers"))) if node.has("peers") else [],
        node.get("error", float, None),
        node.get("peak_bytes", int, None),
        node.get("later_failure", str, ""),
    )


def _read_target(node: Node) -> Target:
    worst = None
    if node.has("worst"):
        bounds = [bound.read(float) for bound in node.items("worst")]
        if len(bounds) != 2:
            raise node.child("worst").fault("a floor and a goal")
        worst = bounds[0], bounds[1]
    return Target(node.get("row", str), node.get("floor", float), node.get("goal", float), worst)


def _read_peer(node: Node) -> PeerResult:
    return PeerResult(
        node.get("name", str),
        node.get("counts", bool, True),
        node.among("status", STATUSES),
        node.get("reason", str, ""),
        node.get("seconds", float, None),
        _read_measurement(node, "measurement"),
    )


def _read_measurement(parent: Node, name: str, required: bool = False) -> Measurement | None:
    if not required and not parent.has(name):
        return None
    node = parent.child(name)
    samples = tuple(sample.read(float) for sample in node.items("samples"))
    if not samples:
        raise node.child("samples").fault("at least one time")
    return Measurement(
        samples,
        node.among("mode", MODES),
        stopped_by=node.get("stopped_by", str, "count"),
        throttled=node.get("throttled", int, 0),
        **{number: node.get(number, float, None) for number in _OPTIONAL_NUMBERS},
    )
