"""Plots, by matplotlib, which is optional. The path's suffix chooses the format."""

import contextlib
import importlib.util
import io
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from numbakern.base.files import write_atomically
from numbakern.bench import targets
from numbakern.bench.results import Run
from numbakern.bench.targets import Score

SUFFIXES = (".svg", ".png", ".pdf")

_COLOURS = {targets.GOAL: "#0072b2", targets.FLOOR: "#009e73", targets.UNDER: "#d55e00"}
_GREY = "#777777"
_WIDTH, _ROW_HEIGHT, _MARGINS = 12, 0.22, 1.6
_PANELS_ACROSS, _PANEL_HEIGHT = 6, 1.8


def check(path: Path) -> None:
    """Raise now, and not after the run, if the plot cannot be drawn."""
    if path.suffix.lower() not in SUFFIXES:
        raise ValueError(f"the plot is {path}; expected a name that ends in {', '.join(SUFFIXES)}")
    if importlib.util.find_spec("matplotlib") is None:
        raise ValueError("a plot needs matplotlib: install numbakern with its `plots` extra")


def draw(path: Path, run: Run) -> None:
    """Ratios against their targets if any were measured, or else the times."""
    rows = targets.score(run.cases)
    by_target = any(row.ratio for row in rows)
    labels = [row.label for row in rows] if by_target else [case.name for case in run.cases if case.measurement]
    with _figure(path, _MARGINS + _ROW_HEIGHT * len(labels)) as figure:
        axes = figure.subplots()
        axes.set_xscale("log")
        _draw_ratios(axes, rows) if by_target else _draw_times(axes, run)
        axes.set_yticks(range(len(labels)), labels)
        axes.set_ylim(len(labels) - 0.4, -0.6)
        axes.xaxis.set_minor_formatter("")
        axes.tick_params(axis="y", length=0)
        axes.grid(color="#eeeeee")
        axes.set_axisbelow(True)
        axes.spines[["top", "right", "left"]].set_visible(False)
        axes.set_title(run.card, loc="left")
        handles, names = axes.get_legend_handles_labels()
        legend = dict(zip(names, handles, strict=True))
        if legend:
            figure.legend(legend.values(), legend, loc="outside upper right", ncols=6, frameon=False)


def by_rows(run: Run) -> dict[str, dict[Any, list[tuple[Any, float]]]]:
    """For each peer and each format of quantized weights, the counts of rows with their ratios."""
    found: dict[str, dict[Any, list[tuple[Any, float]]]] = {}
    for case in run.cases:
        if case.axes.keys() == {"format", "rows"} and case.best_peer and case.ratio:
            points = found.setdefault(case.best_peer.name, {}).setdefault(case.axes["format"], [])
            points.append((case.axes["rows"], case.ratio))
    return found


def draw_by_rows(path: Path, run: Run) -> None:
    """A panel for each format, with a line for each peer."""
    peers = by_rows(run)
    formats = list(dict.fromkeys(format for lines in peers.values() for format in lines))
    down = math.ceil(len(formats) / _PANELS_ACROSS)
    with _figure(path, _MARGINS + _PANEL_HEIGHT * down) as figure:
        grid = figure.subplots(down, _PANELS_ACROSS, sharex=True, sharey=True, squeeze=False)
        for axes in grid.flat[len(formats) :]:
            axes.remove()
        for axes, format in zip(grid.flat, formats, strict=False):
            axes.axhline(1, color="black", linewidth=0.8)
            for number, (peer, lines) in enumerate(peers.items()):
                axes.plot(*zip(*sorted(lines.get(format, ())), strict=True), "o-", color=f"C{number}", label=peer)
            axes.set(xscale="log", title=format)
            axes.xaxis.set_major_formatter("{x:g}")
            axes.tick_params(labelbottom=True)
            axes.grid(color="#eeeeee")
        figure.supxlabel("Rows of x")
        figure.supylabel(f"The peer's time over ours, on {run.card}")
        figure.legend(*grid.flat[0].get_legend_handles_labels(), loc="outside upper right", ncols=6, frameon=False)


@contextlib.contextmanager
def _figure(path: Path, height: float) -> Iterator[Any]:
    """A figure to draw on, which is then written to `path`."""
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context({"font.size": 9, "svg.hashsalt": "numbakern", "text.parse_math": False}):
        yield (figure := Figure(figsize=(_WIDTH, height), layout="constrained"))
        drawing, format = io.BytesIO(), path.suffix.lower().removeprefix(".")
        figure.savefig(drawing, format=format, dpi=130, metadata={"Date": None} if format == "svg" else None)
    write_atomically(path, drawing.getvalue())


def _draw_ratios(axes: Any, rows: Sequence[Score]) -> None:
    from matplotlib.ticker import LogLocator

    axes.axvline(1, color="black", linewidth=0.8)
    for y, row in enumerate(rows):
        span = [row.target.floor, row.target.goal]
        axes.plot(span, [y, y], color="#d5d5d5", linewidth=8, solid_capstyle="butt", label="from floor to goal")
        colour = _COLOURS.get(row.verdict, _GREY)
        if row.target.worst and row.ratios:
            axes.plot(row.ratios, [y] * len(row.ratios), "|", color=_GREY, label="a case of a set")
        if row.ratio:
            axes.plot(row.ratio, y, "o", color=colour, label=row.verdict)
        text = f"{row.ratio:.2f}× {row.peers}" if row.ratio and row.verdict != targets.FAILED else row.verdict
        axes.text(1.01, y, text, color=colour, va="center", transform=axes.get_yaxis_transform())
    axes.xaxis.set_major_locator(LogLocator(2))
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.set_xlabel("The peer's time over ours: to the right of 1×, numbakern is faster")


def _draw_times(axes: Any, run: Run) -> None:
    from matplotlib.ticker import EngFormatter

    colours: dict[str, str] = {}
    for y, (case, ours) in enumerate((case, case.measurement) for case in run.cases if case.measurement):
        first, median, third = ours.quartiles
        axes.plot([first, third], [y, y], color="C0", linewidth=2)
        axes.plot(median, y, "o", color="C0", label="median and quartiles")
        for peer in case.peers:
            if peer.seconds:
                axes.plot(
                    peer.seconds, y, "x", color=colours.setdefault(peer.name, f"C{len(colours) + 1}"), label=peer.name
                )
    axes.xaxis.set_major_formatter(EngFormatter("s"))
    axes.set_xlabel("Time of one call")
