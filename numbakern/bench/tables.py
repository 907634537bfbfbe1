"""Results as tables: Markdown, which also suits a terminal, and CSV."""

import csv
import io
import math
from collections.abc import Iterable, Sequence
from typing import Any

from numbakern.bench.measurement import Measurement
from numbakern.bench.results import PeerResult, Result

_CSV_SUMMARIES = (
    *("mode", "median", "mean", "min", "max", "noise", "cpu_time", "throttled", "stopped_by"),
    *("elements_per_second", "bytes_per_second", "bandwidth_share", "flops_per_second"),
)
_CSV_COLUMNS = (
    *("case", "benchmark", "timed", "status", "reason", "samples", "first_quartile", "third_quartile"),
    *(*_CSV_SUMMARIES, "ratio", "error", "peak_bytes"),
)


def _scaled(value: float | None, units: Sequence[str], smallest: float = 1, base: int = 1000) -> str:
    if value is None:
        return ""
    step = min(max(math.floor(math.log(value / smallest, base)), 0), len(units) - 1) if value > 0 else 0
    number = value / smallest / base**step
    return f"{number:.{max(0, 2 - math.floor(math.log10(number))) if number else 0}f} {units[step]}"


def duration(seconds: float | None) -> str:
    return _scaled(seconds, ("ns", "µs", "ms", "s"), 1e-9)


def size(nbytes: float | None) -> str:
    return (
        f"{nbytes:.0f} B"
        if nbytes is not None and nbytes < 1024
        else _scaled(nbytes, ("B", "KiB", "MiB", "GiB"), base=1024)
    )


def rate(per_second: float | None, unit: str) -> str:
    return _scaled(per_second, [f"{prefix}{unit}/s" for prefix in ("", "k", "M", "G", "T")])


def bandwidth(measurement: Measurement) -> str:
    share = measurement.bandwidth_share
    return rate(measurement.bytes_per_second, "B") + (f" ({share:.0%})" if share is not None else "")


def markdown_table(rows: Sequence[dict[str, str]]) -> str:
    """Columns that are empty in every row are left out."""
    cells = [{name: " ".join(cell.split()).replace("|", "\\|") for name, cell in row.items()} for row in rows]
    names = [name for name in dict.fromkeys(name for row in cells for name in row) if any(r.get(name) for r in cells)]
    widths = [max(len(name), *(len(row.get(name, "")) for row in cells)) for name in names]
    lines = [names, ["-" * width for width in widths], *([row.get(name, "") for name in names] for row in cells)]
    return "".join("| " + " | ".join(map(str.ljust, line, widths)) + " |\n" for line in lines) if names else ""


def peer_cell(result: Result, peer: PeerResult) -> str:
    ratio = result.ratio_to(peer)
    return f"{peer.name} {duration(peer.seconds)} ({ratio:.2f}×)" if ratio else ""


def axes_cell(result: Result) -> str:
    return ", ".join(str(value) if isinstance(value, str) else f"{name} {value}" for name, value in result.axes.items())


def _row(result: Result) -> dict[str, str]:
    row = {name: str(value) for name, value in result.axes.items()}
    ours = result.measurement
    if ours is None:
        return row | {"Status": result.status}
    first, _, third = ours.quartiles
    on_gpu = ours.mode in ("cold", "batch")
    return row | {
        "Samples": f"{len(ours.samples)}" + (f" ({ours.throttled} throttled)" if ours.throttled else ""),
        "GPU time" if on_gpu else f"{ours.mode.capitalize()} time": duration(ours.median),
        "Quartiles": f"{duration(first)}, {duration(third)}",
        "Noise": f"{ours.noise:.1%}" if math.isfinite(ours.noise) else "",
        "CPU time": duration(ours.cpu_time) if on_gpu else "",
        "Batch": duration(result.batch.median) if result.batch else "",
        "Elements": rate(ours.elements_per_second, ""),
        "Bandwidth": bandwidth(ours),
        "Arithmetic": rate(ours.flops_per_second, "FLOP"),
        "Memory": size(result.peak_bytes),
        "Peers": "; ".join(filter(None, (peer_cell(result, peer) for peer in result.peers))),
    }


def notes(results: Iterable[Result]) -> list[str]:
    """What was not timed and why, with each cause once."""
    causes: dict[tuple[str, str, str], list[str]] = {}
    for result in results:
        if result.status != "ok":
            causes.setdefault(("", result.status, result.reason), []).append(result.name)
        for peer in result.peers:
            if peer.status != "ok":
                causes.setdefault((f"The peer {peer.name} in ", peer.status, peer.reason), []).append(result.name)
    return [
        f"{who}{f'`{names[0]}`' if len(names) == 1 else f'{len(names)} cases'} {status}: {reason}"
        for (who, status, reason), names in causes.items()
    ]


def as_markdown(results: Sequence[Result]) -> str:
    """A table for each benchmark that was timed, then the notes."""
    sections = []
    for benchmark in dict.fromkeys(result.benchmark for result in results if result.measurement):
        sections.append(f"## {benchmark}\n\n" + markdown_table([_row(r) for r in results if r.benchmark == benchmark]))
    return "\n".join([*sections, "".join(f"- {note}\n" for note in notes(results))]).rstrip() + "\n"


def as_csv(results: Sequence[Result]) -> str:
    """A row for our call, for its batches and for each peer. Units are seconds and bytes."""
    text = io.StringIO()
    axes = dict.fromkeys(f"axis_{name}" for result in results for name in result.axes)
    writer = csv.DictWriter(text, [*_CSV_COLUMNS, *axes], lineterminator="\n")
    writer.writeheader()
    for result in results:
        case = {"case": result.name, "benchmark": result.benchmark, "timed": "ours"}
        case |= {f"axis_{name}": str(value) for name, value in result.axes.items()}
        ours = {name: getattr(result, name) for name in ("status", "reason", "ratio", "error", "peak_bytes")}
        writer.writerow(case | ours | _summaries(result.measurement))
        if result.batch:
            writer.writerow(case | {"status": "ok"} | _summaries(result.batch))
        for peer in result.peers:
            theirs = {"timed": peer.name, "status": peer.status, "reason": peer.reason, "ratio": result.ratio_to(peer)}
            writer.writerow(case | theirs | {"median": peer.seconds})
    return text.getvalue()


def _summaries(measurement: Measurement | None) -> dict[str, Any]:
    if measurement is None:
        return {}
    first, _, third = measurement.quartiles
    spread = {"samples": len(measurement.samples), "first_quartile": first, "third_quartile": third}
    return spread | {name: getattr(measurement, name) for name in _CSV_SUMMARIES}
