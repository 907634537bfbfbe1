"""The page of measured speeds, docs/performance.md."""

import collections
from pathlib import Path

from numbakern.base.files import write_atomically
from numbakern.bench import plots, tables, targets
from numbakern.bench.results import Result, Run
from numbakern.bench.targets import Score

_METHOD = """\
## Method

- Our call and its peers take turns in one process, on the same random data, so they meet the same clocks. Absolute
  times drift by about 10% as a card heats, and ratios much less.
- A time is the median of {samples} samples. A kernel's is taken by CUDA events, with L2 flushed and the launch's cost
  left out. Rows marked *host* or *wall* use the host's clock.
- The ratio is to the fastest peer. Peers in parentheses are only shown. The peer *copy* moves the same bytes, read and
  written, at the rate of a large copy on the device.
- *Error* is the relative RMS error of the result in the same run. A case with a wrong result fails, and has no time.
- *Memory* is the most device memory that the call took, with its results and without its inputs.
- Rounds in which the clock fell under {threshold:.0%} of its full rate are dropped, unless too few others remain. That
  touched {throttled} of the {timed} timed cases.

[Benchmarking](benchmarking.md) has the details.
"""


def write(path: Path, run: Run) -> None:
    """The page, and its plots beside it."""
    plot, rows_plot = plot_paths(path)
    plots.draw(plot, run)
    if plots.by_rows(run):
        plots.draw_by_rows(rows_plot, run)
    write_atomically(path, render(run, plot.name, rows_plot.name).encode())


def plot_paths(page: Path) -> tuple[Path, Path]:
    return page.with_suffix(".svg"), page.with_name(f"{page.stem}-rows.svg")


def render(run: Run, plot: str, rows_plot: str) -> str:
    rows = targets.score(run.cases)
    counts = collections.Counter(row.verdict for row in rows)
    tally = ", ".join(f"{counts[verdict]} {verdict}" for verdict in targets.VERDICTS if counts[verdict])
    versions = ", ".join(f"{name} {value}" for name, value in run.machine.items() if name != "card")
    parts = [
        "# Performance\n",
        f"Measured on {run.card}, on {run.created[:10]}, with {versions}.\n",
        "`numbakern bench --peers --quick --report docs/performance.md` writes this page.\n",
        "A ratio is the peer's time over ours, so above 1 numbakern is faster. The floor is the least ratio that the\n"
        "project accepts, and the goal is what it aims for. A set is judged by its geomean and its worst case.\n",
        f"![Each ratio, with its floor and its goal]({plot})\n",
    ]
    if rows:
        parts += [
            "## Targets\n",
            f"Of {len(rows)} targets: {tally}.\n",
            tables.markdown_table(list(map(_summary, rows))),
        ]
    if plots.by_rows(run):
        parts += ["## Quantized weights\n", f"![Each format's ratio, against the count of rows]({rows_plot})\n"]
    for family in dict.fromkeys(_family(result) for result in run.cases):
        members = [_detail(result) for result in run.cases if _family(result) == family]
        parts += [f"## Cases: {family}\n", tables.markdown_table(members)]
    if notes := tables.notes(run.cases):
        parts += ["## Not measured\n", "".join(f"- {note}\n" for note in notes)]
    return "\n".join([*parts, _method(run)])


def _family(result: Result) -> str:
    return result.benchmark.partition(".")[0]


def _summary(row: Score) -> dict[str, str]:
    target, ratio = row.target, f"{row.ratio:.2f}" if row.ratio else ""
    floor, goal = f"{target.floor:.3g}", f"{target.goal:.3g}"
    if target.worst:
        floor, goal = f"{floor}, worst {target.worst[0]:g}", f"{goal}, worst {target.worst[1]:g}"
        ratio += f", worst {min(row.ratios):.2f} ({len(row.ratios)} of {len(row.results)} cases)" if ratio else ""
    verdict = f"**{row.verdict}**" if row.verdict in (targets.UNDER, targets.FAILED) else row.verdict
    return {"Op": row.label, "Peer": row.peers, "Ratio": ratio, "Floor": floor, "Goal": goal, "Verdict": verdict}


def _detail(result: Result) -> dict[str, str]:
    row = {"Case": f"{result.benchmark.partition('.')[2]} {tables.axes_cell(result)}"}
    ours = result.measurement
    if ours is None:
        return row | {"Time": result.status}
    timed = [(peer, f"{peer.name} {tables.duration(peer.seconds)}") for peer in result.peers if peer.seconds]
    return row | {
        "Time": tables.duration(ours.median) + (f" *{ours.mode}*" if ours.mode != "cold" else ""),
        "Peers": "; ".join(text if peer.counts else f"({text})" for peer, text in timed),
        "Ratio": f"{result.ratio:.2f}" if result.ratio else "",
        "Arithmetic": tables.rate(ours.flops_per_second, "FLOP"),
        "Bandwidth": tables.bandwidth(ours),
        "Elements": tables.rate(ours.elements_per_second, ""),
        "Memory": tables.size(result.peak_bytes),
        "Error": "unchecked" if result.error is None else f"{result.error:.1e}" if result.error else "0",
    }


def _method(run: Run) -> str:
    timed = [result.measurement for result in run.cases if result.measurement]
    counts = [len(measurement.samples) for measurement in timed] or [0]
    threshold = run.settings.get("throttle_threshold")
    return _METHOD.format(
        samples=f"{min(counts)} to {max(counts)}",
        threshold=threshold if isinstance(threshold, int | float) else 0,
        throttled=sum(measurement.throttled > 0 for measurement in timed),
        timed=len(timed),
    )
