"""Running one case: its peers, its checks, its memory and its samples."""

import dataclasses
import functools
import gc
import importlib
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from numbakern.base.errors import DeviceError
from numbakern.bench import peers
from numbakern.bench.checks import Check
from numbakern.bench.definition import Case
from numbakern.bench.measurement import Measurement
from numbakern.bench.peers import Peer
from numbakern.bench.results import PeerResult, Result
from numbakern.bench.sampling import Launcher
from numbakern.bench.state import ExecCall, Skipped, State
from numbakern.bench.stopping import Settings
from numbakern.bench.timing import checked_work, has_gpu, time_in_turn, timer_for
from numbakern.runtime import backends


class RunOptions(NamedTuple):
    """How a run times its cases."""

    settings: Settings = Settings()
    peers: bool = False
    """Whether other libraries are timed. Limits, the copy and our own ops always are."""
    without: tuple[str, ...] = ()
    """Packages to treat as not installed."""
    batches: bool = True


class _TimedPeer(NamedTuple):
    result: PeerResult
    launcher: Launcher
    scale: float = 1.0
    """Our call's work over the peer's."""


def run_case(case: Case, run_options: RunOptions) -> Result:
    """Run one case. Whatever goes wrong in it is reported in its result."""
    result = Result(case.benchmark.name, case.values)
    state = State(case, functools.partial(_on_exec, result, run_options))
    try:
        if not has_gpu() and case.benchmark.built_in:
            state.skip("it needs a GPU")
        state._run()
    except Skipped as why:
        result.status, result.reason = "skipped", str(why)
    except Exception as error:
        result.status, result.reason = "failed", describe(error)
        result.measurement = result.batch = None
    result.target = state.target
    state._peers, state._checks = [], []  # they hold the arrays, and often the state itself
    return result


def describe(error: BaseException) -> str:
    """An error as one line, with the place that raised it."""
    text = " ".join(str(error).split())[:400]
    frames = traceback.extract_tb(error.__traceback__)
    place = f" ({Path(frames[-1].filename).name}:{frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {text}{place}"


def _on_exec(result: Result, run_options: RunOptions, state: State, exec_call: ExecCall) -> None:
    if exec_call.mode in ("cold", "batch") and not has_gpu():
        state.skip("it needs a GPU")
    amounts = checked_work(bytes=state.bytes, flops=state.flops, elements=state.elements)
    checks = list(state._checks)
    timed_peers = [
        timed_peer for peer in state._peers if (timed_peer := _set_up_peer(peer, result, run_options, amounts, checks))
    ]
    if exec_call.reports:
        result.measurement = Measurement(tuple(map(float, exec_call.launcher.call())), exec_call.mode, **amounts)
        if not result.measurement.samples:
            raise ValueError("state.report was given no samples; expected at least one time, in seconds")
        return

    output, result.peak_bytes = _with_peak_memory(exec_call.launcher.run)
    result.error = max((check.error(output) for check in checks), default=None)
    del output, checks

    stream_timer = timer_for(0)
    ours, *theirs = time_in_turn(
        stream_timer,
        [exec_call.launcher, *(timed_peer.launcher for timed_peer in timed_peers)],
        exec_call.mode,
        run_options.settings,
    )
    result.measurement = dataclasses.replace(ours, **amounts)
    for timed_peer, measurement in zip(timed_peers, theirs, strict=True):
        timed_peer.result.measurement, timed_peer.result.seconds = measurement, measurement.median * timed_peer.scale
    if exec_call.batched and run_options.batches:
        result.batch = dataclasses.replace(
            time_in_turn(stream_timer, [exec_call.launcher], "batch", run_options.settings)[0], **amounts
        )


def _set_up_peer(
    peer: Peer, result: Result, run_options: RunOptions, amounts: dict[str, float], checks: list[Check]
) -> _TimedPeer | None:
    """Set a peer up and call it once. One that is missing or fails is noted, and ours is still timed."""
    if peer.needs and not run_options.peers:
        return None
    noted = PeerResult(peer.name, peer.counts, seconds=peer.seconds)
    result.peers.append(noted)
    if peer.seconds is not None:
        return None
    if peer.make is None and "bytes" not in amounts:
        raise ValueError("state.bytes is None; copy_peer expects the bytes that the call reads and writes")
    try:
        if peer.make is None:
            if backends.backend() != "cuda":
                raise Skipped("it needs a GPU")
            copy, moved = peers.large_copy()
            return _TimedPeer(noted, Launcher(copy), amounts["bytes"] / moved)
        call = peer.make(*(_module(name, run_options) for name in peer.needs))
        theirs = call()
    except Skipped as why:
        noted.status, noted.reason = "skipped", str(why)
        return None
    except Exception as error:
        noted.status, noted.reason = "failed", describe(error)
        return None
    if peer.tolerance is not None:
        checks.append(Check(lambda ours: (ours, theirs), peer.tolerance, peer.name))
    return _TimedPeer(noted, Launcher(call, sync=peer.sync, may_sync=True))


def _module(name: str, run_options: RunOptions) -> Any:
    package = name.partition(".")[0]
    if package in run_options.without:
        raise Skipped(f"{package} was left out")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # JAX would take most of the card
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise Skipped(f"{error.name or package} is not installed") from None


def _with_peak_memory(call: Callable[[], Any]) -> tuple[Any, int | None]:
    device: Any = backends.device()
    if device.backend != "cuda":
        return call(), None
    with device.context.current():
        device.synchronize()
        device.pool.drop_spares()  # the driver would count them as in use
        device.synchronize()
        before = device.pool.in_use()
        device.pool.peak(reset=True)
        output = call()
        device.synchronize()
        return output, max(device.pool.peak() - before, 0)


def recover() -> bool:
    """Between cases: if memory is short, give back what the pools hold. False if CUDA cannot go on."""
    if backends.backend() != "cuda":
        return True
    from cuda.bindings import driver as cu

    try:
        device: Any = backends.device()
        device.synchronize()
    except DeviceError:
        return False
    with device.context.current():
        _, free, total = cu.cuMemGetInfo()
    if 2 * free < total:
        gc.collect()
        device.release_memory()
        if torch := sys.modules.get("torch"):
            torch.cuda.empty_cache()
    return True
