"""Taking a snapshot: plan each case for each card, compile what it launches, and run it if asked."""

import functools
import hashlib
import multiprocessing
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

import numbakern as nk
from numbakern.base import hardware, options
from numbakern.base.launch import Fault, Pointer
from numbakern.base.stable_ids import leaves, problem_id
from numbakern.call import program as programs
from numbakern.call.program import KernelLaunch, Program
from numbakern.compiler import cache
from numbakern.dispatch.selection import Choice
from numbakern.emulator.device import EmulatedDevice
from numbakern.emulator.machine import Machine
from numbakern.runtime import backends
from numbakern.runtime.device import Launch
from numbakern.runtime.dry_run import DryRunDevice
from tools.snapshot import cubins
from tools.snapshot.case import Case
from tools.snapshot.cases import CASES

CARDS = {"h100": hardware.H100, "a100": hardware.A100, "rtx4090": hardware.RTX_4090, "t4": hardware.T4}


class _Planner(DryRunDevice):
    """It notes each program in place of running it."""

    def __init__(self, card: str) -> None:
        super().__init__(f"snapshot:{card}", CARDS[card])
        self.programs: list[Program] = []
        backends.install(self)

    def launches_for(self, program: Any) -> list[Launch]:
        return [lambda addresses, stream: self.programs.append(program)]


class _Emulator(EmulatedDevice):
    """It has all of the card's multiprocessors, so that it runs the very kernels that were planned for the card."""

    def __init__(self, card: str) -> None:
        super().__init__("emulator:sm_{}{}".format(*CARDS[card].capability))
        self.backend, self.hardware, self.machine = f"emulator:{card}", CARDS[card], Machine(CARDS[card], 0)
        backends.install(self)


_planner, _emulator = functools.cache(_Planner), functools.cache(_Emulator)


def plan(case: Case, card: str) -> list[Program] | None:
    """The programs of the case's call, or None if the kernel that it forces declines on this card."""
    planner = _planner(card)
    with options.override(backend=planner.backend):
        call = case.prepare(data=False)
        planner.programs = []
        try:
            call()
        except ValueError as error:
            if str(error).startswith(f"kernel is {case.kernel!r}, which cannot run"):
                return None
            raise
    return planner.programs


def take(
    names: Sequence[str] = ("*",),
    kernels: Sequence[str] = ("*",),
    cards: Sequence[str] = tuple(CARDS),
    *,
    compile: bool = True,
    emulate: bool = False,
    gpu: bool = False,
    jobs: int = 1,
    say: Callable[[str], None] = print,
) -> dict[str, dict[str, Any]]:
    """A record for each `"case card"` that the patterns select. One that fails has an `error`."""
    records: dict[str, dict[str, Any]] = {}
    launches: dict[cache.Request, list[tuple[KernelLaunch, dict[str, Any]]]] = {}
    runs = []
    for case, card in ((case, card) for case in CASES if _matches(case.name, names) for card in cards):
        key = f"{case.name} {card}"
        try:
            planned = plan(case, card)
        except Exception as error:
            records[key] = _failure(error)
            continue
        recorded_launches = [
            (recorded, _launch(recorded)) for program in planned or () for recorded in program.launches
        ]
        chosen = [(recorded, launch) for recorded, launch in recorded_launches if _matches(launch["kernel"], kernels)]
        if not planned or not chosen:
            continue
        choices = [_choice(choice) for program in planned for choice in program.choices]
        scratch = [program.scratch_bytes for program in planned]
        records[key] = {"choices": choices, "scratch": scratch, "launches": [launch for _, launch in recorded_launches]}
        if card in case.compiled_for:
            for recorded, launch in chosen:
                assert isinstance(recorded.source, cache.Request)
                launches.setdefault(recorded.source, []).append((recorded, launch))
            runs += [(case.name, card)] * (emulate and not case.large)
    say(f"Planned {len(records)} calls, with {len(launches)} distinct kernels to compile")
    if compile:
        say(f"Compiling the {sum(not cache.has(request) for request in launches)} that are not in the cache")
        for (request, uses), cubin in zip(launches.items(), _each(_compile, list(launches), jobs), strict=True):
            for recorded, launch in uses:
                launch |= (
                    cubin if "error" in cubin else {"cubin": cubin} | _packed(recorded, cache.load(request).parameters)
                )
    if gpu:
        runs += [(name, "cuda") for name in dict.fromkeys(key.split()[0] for key in records)]
    if runs:
        say(f"Running {len(runs)} calls")
        for (name, card), bits in zip(runs, _each(_run, runs, jobs), strict=True):
            records.setdefault(f"{name} {card}", {}).update(bits)
    return records


def _matches(name: str, patterns: Sequence[str]) -> bool:
    """A pattern takes in the names under it: `gemm` matches `gemm.f16`."""
    return any(fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*") for pattern in patterns)


def _each(function: Callable[[Any], Any], items: list[Any], jobs: int) -> list[Any]:
    if jobs == 1:
        return list(map(function, items))
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        return list(pool.map(function, items))


def _failure(error: Exception) -> dict[str, Any]:
    return {"error": f"{type(error).__name__}: {error}"}


def _choice(choice: Choice) -> str:
    """In stable ids, and without the fields that have their defaults, so that a new one changes nothing."""
    fields = sorted(f"{leaf.id}={leaf.value}" for leaf in leaves(choice.config) if not leaf.at_default)
    return f"{problem_id(choice.problem)}: {choice.kernel.name}({', '.join(fields)})"


def _launch(launch: KernelLaunch) -> dict[str, Any]:
    assert isinstance(launch.source, cache.Request)
    return {
        "kernel": launch.source.builder.id,
        "geometry": repr(tuple(launch.geometry)),
        "arguments": list(map(_spelled, programs._flatten(launch.arguments))),
    }


def _spelled(argument: Any) -> str:
    """A fault by its message, a pointer as `@slot+offset` with any tensor map's layout, and a number by its value."""
    if isinstance(argument, Fault):
        return argument.message
    if isinstance(argument, Pointer):
        return f"@{argument.slot}+{argument.offset}" + (f" {tuple(argument.layout)}" if argument.layout else "")
    if isinstance(argument, bytes):
        return argument.hex()
    return repr(float(argument) if isinstance(argument, float | np.floating) else int(argument or 0))


def _packed(launch: KernelLaunch, codes: tuple[str, ...]) -> dict[str, Any]:
    try:
        pairs = zip(codes, programs._flatten(launch.arguments), strict=True)
        packed = [value if isinstance(value, Fault) else programs._pack(code, value) for code, value in pairs]
    except ValueError as error:
        return {"error": f"the arguments do not fit the kernel's {len(codes)} parameters: {error}"}
    return {"packed": list(map(_spelled, packed))}


def _compile(request: cache.Request) -> dict[str, Any]:
    try:
        return cubins.describe(cache.load(request))
    except Exception as error:
        return _failure(error)


def _run(run: tuple[str, str]) -> dict[str, Any]:
    name, card = run
    (case,) = (case for case in CASES if case.name == name)
    try:
        with options.override(backend="cuda" if card == "cuda" else _emulator(card).backend):
            arrays = list(_arrays(case.prepare(data=True)()))
            nk.synchronize()
    except Exception as error:
        return {} if "which cannot run this call" in str(error) else _failure(error)
    return {"bits": [hashlib.sha256(array.tobytes()).hexdigest()[:16] for array in arrays]}


def _arrays(result: Any) -> Iterator[Any]:
    if isinstance(result, dict):
        result = tuple(result[name] for name in sorted(result))
    if isinstance(result, nk.QuantizedArray):
        result = result.codes, result.scales, result.zeros
    if isinstance(result, tuple):
        for member in result:
            yield from _arrays(member)
    elif result is not None:
        yield nk.asnumpy(result)
