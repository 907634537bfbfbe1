"""The warp scheduler: it starts a grid's blocks in waves, and runs their warps in a seeded order until all exit.

A NumPy call costs about the same for 32 lanes as for 1000, so warps from many blocks run in lockstep. The warps of each
block are split at random into two such sets, and each set runs as far as it can before the other moves. A missing
barrier therefore shows as a read of poison or of stale data.
"""

import math

import numpy as np

from numbakern.emulator.control_flow import Program
from numbakern.emulator.faults import KernelFault
from numbakern.emulator.kernel_info import Trait
from numbakern.emulator.launch import Launch, Wave
from numbakern.emulator.launch_limits import resident_blocks
from numbakern.emulator.ptx_types import WARP, WARPGROUP
from numbakern.emulator.simt import SimtExecutor
from numbakern.emulator.warps import LockstepWarps

_THREADS_PER_WAVE = 8192
_REGISTER_VALUES_PER_WAVE = 1 << 24
# Both count rounds in which threads ran, but did nothing that another could be waiting for.
_ROUNDS_BEFORE_MORE_BLOCKS = 8
_ROUNDS_BEFORE_DEADLOCK = 4000
_WAITS_REPORTED = 12


def run_grid(launch: Launch, program: Program) -> None:
    """Blocks start in order. More join those that are running only when these seem to wait for them."""
    total, cluster = math.prod(launch.geometry.grid), launch.geometry.cluster
    per_wave = _blocks_per_wave(launch)
    capacity = resident_blocks(launch) if Trait.POLLS in launch.kernel.traits else per_wave
    executors: list[SimtExecutor] = []
    started = idle = 0
    ran = True
    while executors or started < total:
        if not executors or not ran or idle >= _ROUNDS_BEFORE_MORE_BLOCKS:
            running = sum(int(np.count_nonzero(wave.live)) for wave in {each.warps.wave for each in executors})
            count = min(per_wave, total - started, capacity - running) // cluster * cluster
            if count > 0:
                blocks = list(range(started, started + count))
                executors += [SimtExecutor(program, warps) for warps in _start_wave(launch, blocks)]
                started, idle = started + count, 0
            elif not ran or idle >= _ROUNDS_BEFORE_DEADLOCK:
                raise _deadlock(launch, executors, total - started)
        progress = launch.progress
        launch.order.shuffle(executors)
        ran = sum(executor.run() for executor in executors) > 0
        executors = [executor for executor in executors if executor.paths]
        idle = idle + 1 if launch.progress == progress else 0


def _by_cluster(launch: Launch) -> bool:
    return launch.geometry.cluster > 1 or Trait.ONE_CLUSTER in launch.kernel.traits


def _blocks_per_wave(launch: Launch) -> int:
    if _by_cluster(launch):
        return launch.geometry.cluster
    threads = min(_THREADS_PER_WAVE, _REGISTER_VALUES_PER_WAVE // (len(launch.kernel.dtypes) + 1))
    return max(1, threads // max(launch.threads, WARP))


def _start_wave(launch: Launch, blocks: list[int]) -> list[LockstepWarps]:
    by_cluster = _by_cluster(launch)
    if not by_cluster:
        launch.order.shuffle(blocks)  # the order in which their atomics take effect
    wave = Wave(launch, blocks)
    members: dict[tuple[int, int], list[tuple[int, int]]] = {}
    for block in range(len(blocks)):
        for warp, part in enumerate(_partition(launch)):
            members.setdefault((block if by_cluster else 0, part), []).append((block, warp))
    return [LockstepWarps(wave, each) for each in members.values()]


def _partition(launch: Launch) -> list[int]:
    """For each warp of a block, the number of the lockstep set that it joins."""
    warps, traits = range(-(-launch.threads // WARP)), launch.kernel.traits
    if Trait.WARPGROUPS in traits:
        return [warp * WARP // WARPGROUP for warp in warps]
    if Trait.COOPERATES not in traits:
        return [0] * len(warps)
    return launch.order.sample([warp % 2 for warp in warps], len(warps))


def _deadlock(launch: Launch, executors: list[SimtExecutor], unstarted: int) -> KernelFault:
    waits = sorted(
        f"  {executor.warps.describe(int(mask.argmax()), executor.program.basic_blocks[pc].origin)}, "
        f"with {np.count_nonzero(mask) - 1} more"
        for executor in executors
        for pc, mask in executor.paths.items()
    )
    lines = [f"deadlock in kernel {launch.binary.name}: every thread waits or loops without end"]
    lines += waits[:_WAITS_REPORTED]
    if unstarted:
        lines.append(f"  {unstarted} more blocks cannot start until these make room")
    return KernelFault("\n".join(lines))
