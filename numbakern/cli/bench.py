"""Time the library's ops, or your own benchmarks, beside their peers."""

import argparse
import contextlib
import os
import signal
import time
from pathlib import Path
from typing import Any

from numbakern.base.files import write_atomically
from numbakern.cli import selecting
from numbakern.cli.selecting import positive, say

_INTERRUPTED = "the run was interrupted"
_SETTINGS = {
    "stopping": (str, "noise (the default), entropy or count"),
    "samples": (int, "take exactly so many samples"),
    "min_samples": (int, "the fewest samples that the rule may stop at"),
    "min_time": (float, "the least sum of the samples, in seconds"),
    "max_noise": (float, "stop at this standard deviation over the mean, such as 0.005"),
    "timeout": (float, "seconds of sampling for each callable"),
    "throttle_threshold": (float, "drop samples under this share of the full clock, such as 0.75"),
}


def configure(parser: argparse.ArgumentParser) -> None:
    selecting.configure(parser)
    add = parser.add_argument
    add("--list", action="store_true", help="print the names of the cases, and run nothing")
    add("--peers", action="store_true", help="also time other libraries, where they are installed")
    add("--without", action="append", default=[], metavar="PACKAGE", help="skip the peers that need it, such as fla")
    add("--load", nargs="+", type=Path, metavar="JSON", help="run nothing, and report these saved results")
    add("--compile-only", action="store_true", help="fill the cache, and time nothing")
    add("--in-process", action="store_true", help="run the cases in this process, for a debugger or a profiler")
    add("--case-timeout", type=positive, default=600, metavar="SECONDS", help="fail a case that takes longer")

    add = parser.add_argument_group("sampling").add_argument
    add("--quick", action="store_true", help="about 15 samples of each callable, and no batches")
    for name, (kind, text) in _SETTINGS.items():
        add(f"--{name.replace('_', '-')}", type=kind, help=text)

    add = parser.add_argument_group("files to write").add_argument
    add("--json", type=Path, help="every sample, for `compare` and --load; added to the file after each case")
    add("--markdown", type=Path, help="the tables that are printed")
    add("--csv", type=Path, help="the summaries, in seconds and bytes")
    add("--plot", type=Path, help="an .svg, .png or .pdf; it needs matplotlib")
    add("--report", type=Path, help="a page of ratios, floors and goals, with its plots beside it")


def run(arguments: argparse.Namespace) -> int:
    from numbakern.bench import results

    _check_outputs(arguments)
    saved = results.load(arguments.json) if _has_contents(arguments.json) else None  # we replace no other kind of file
    if arguments.load:
        if arguments.patterns or arguments.exclude or arguments.axis or arguments.file:
            raise ValueError("--load came with a choice of cases; expected only files to write, as it runs nothing")
        loaded = results.merge(list(map(results.load, arguments.load)))
        for case in loaded.cases:
            if case.later_failure:
                say(f"Warning: {case.name} has failed since it was timed: {case.later_failure}")
        _report(loaded, saved, arguments)
        return 0

    selection, options = selecting.selection(arguments), _run_options(arguments)
    cases = selection.cases()
    if arguments.list:
        print("\n".join(case.name for case in cases))
        return 0
    if arguments.compile_only:
        _compile(cases, arguments)
        return 0
    finished = _measure(selection, cases, options, saved, arguments)
    _report(finished, saved, arguments)
    if any(case.reason == _INTERRUPTED for case in finished.cases):
        return 128 + signal.SIGINT
    return int(any(case.status == "failed" for case in finished.cases))


def _check_outputs(arguments: argparse.Namespace) -> None:
    from numbakern.bench import plots, report

    beside_report = report.plot_paths(arguments.report) if arguments.report else ()
    drawings = [path for path in (arguments.plot, *beside_report) if path]
    paths = [path for path in (arguments.json, arguments.markdown, arguments.csv, arguments.report, *drawings) if path]
    for path in drawings:
        plots.check(path)
    if len(set(map(os.path.realpath, paths))) < len(paths):
        raise ValueError(f"the files to write are {', '.join(map(str, paths))}; expected each once")
    inputs = set(map(os.path.realpath, [*arguments.file, *(arguments.load or ())]))
    for path in paths:
        if path is not arguments.json and os.path.realpath(path) in inputs:
            raise ValueError(f"{path} is both read and written; expected another file to write")
        selecting.check_writable(path)


def _has_contents(path: Path | None) -> bool:
    return path is not None and path.is_file() and path.stat().st_size > 0


def _save(path: Path, finished: Any, saved: Any) -> None:
    """Add the run to the results that the file held before it. Times from two kinds of card never share a file."""
    from numbakern.bench import results

    if saved is None or not saved.timed:
        results.save(path, finished)
    elif saved.card == finished.card:
        results.save(path, results.updated(saved, finished))
    elif finished.timed or finished.machine.get("card"):
        raise ValueError(f"{path} holds times from {saved.card}; expected another file for those from {finished.card}")


def _run_options(arguments: argparse.Namespace) -> Any:
    from numbakern.bench.definition import split_list
    from numbakern.bench.runner import RunOptions
    from numbakern.bench.stopping import QUICK, Settings

    given = {name: value for name in _SETTINGS if (value := getattr(arguments, name)) is not None}
    settings = (QUICK if arguments.quick else Settings()).changed(**given)
    without = tuple(package for text in arguments.without for package in split_list(text))
    return RunOptions(settings, arguments.peers, without, batches=not arguments.quick)


def _compile(cases: list[Any], arguments: argparse.Namespace) -> None:
    from numbakern.bench import precompile, session

    if card := session.present_card():
        # A user's function may call other libraries as it sets up, so only ours get a dry run.
        requests = precompile.requests_for([case for case in cases if case.benchmark.built_in], card)
        precompile.compile_ahead(requests, card, arguments.jobs or precompile.default_jobs(), say)


def _measure(selection: Any, cases: list[Any], options: Any, saved: Any, arguments: argparse.Namespace) -> Any:
    from numbakern.bench import session

    finished = session.new_run(options)
    if saved and saved.timed:
        _save(arguments.json, finished, saved)  # another card's file is refused now, and not after the compiles
    try:
        with contextlib.closing(_results(selection, cases, options, arguments)) as arriving:
            for result in arriving:
                finished.cases.append(result)
                if arguments.json:
                    _save(arguments.json, finished, saved)
    except KeyboardInterrupt:
        say("Interrupted. These are the results so far.")
        finished.cases += [
            session.without_result(case, "skipped", _INTERRUPTED) for case in cases[len(finished.cases) :]
        ]
    return finished


def _results(selection: Any, cases: list[Any], options: Any, arguments: argparse.Namespace) -> Any:
    from numbakern.bench import session, tables

    deadline = time.monotonic() + arguments.budget
    worker = (
        session.InProcess(options)
        if arguments.in_process
        else session.ChildProcess(selection, options, arguments.case_timeout)
    )
    with contextlib.closing(worker):
        _compile(cases, arguments)
        for number, case in enumerate(cases, 1):
            began = time.monotonic()
            if began > deadline:
                yield session.without_result(case, "skipped", "the time ran out")
                continue
            result = worker.run(case)
            outcome = f"{result.status}: {result.reason}"
            if result.measurement:
                peers = (tables.peer_cell(result, peer) or f"{peer.name} {peer.status}" for peer in result.peers)
                outcome = ", ".join([tables.duration(result.measurement.median), *peers])
            say(f"[{number}/{len(cases)}, {time.monotonic() - began:.1f} s] {case.name}: {outcome}")
            yield result


def _report(finished: Any, saved: Any, arguments: argparse.Namespace) -> None:
    from numbakern.bench import plots, report, tables

    text = f"# {finished.card}\n\n{tables.as_markdown(finished.cases)}"
    if arguments.json:
        _save(arguments.json, finished, saved)
        timed = {case.key for case in finished.cases if case.measurement}
        if saved and (kept := sum(bool(case.measurement) and case.key not in timed for case in saved.cases)):
            say(f"{arguments.json} keeps its earlier times for the {kept} of its cases that were not timed again.")
    for path, contents in ((arguments.markdown, text), (arguments.csv, tables.as_csv(finished.cases))):
        if _has_contents(path) and not finished.timed:
            say(f"No case was timed, so {path} was left as it was.")
        elif path:
            write_atomically(path, contents.encode())
    print(text, end="")
    if (arguments.plot or arguments.report) and not finished.timed:
        raise ValueError("no case was timed, so the plot and the report were left as they were")
    if arguments.plot:
        plots.draw(arguments.plot, finished)
    if arguments.report:
        report.write(arguments.report, finished)
