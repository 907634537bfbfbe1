"""Group a grid's warps into crews, and run them in a seeded order until all have exited.

A NumPy call costs about the same for 32 lanes as for 1000, so a crew takes warps from many blocks. The warps of each
block are dealt at random into two crews, and each crew runs as far as it can before the other moves. A missing
barrier therefore shows as a read of poison or of stale data.
"""

import math

import numpy as np

from numbakern.emulator.blocks import Batch, Launch
from numbakern.emulator.crew import Crew
from numbakern.emulator.faults import KernelFault
from numbakern.emulator.formats import WARP, WARPGROUP
from numbakern.emulator.limits import resident_blocks
from numbakern.emulator.program import Trait

_THREADS_PER_BATCH = 8192
_REGISTER_VALUES_PER_BATCH = 1 << 24
# Both count rounds in which threads ran, but did nothing that another could be waiting for.
_ROUNDS_BEFORE_MORE_BLOCKS = 8
_ROUNDS_BEFORE_DEADLOCK = 4000
_WAITS_REPORTED = 12


def run_grid(launch: Launch) -> None:
    """Blocks start in order. More join those that are running only when these seem to wait for them."""
    total, cluster = math.prod(launch.geometry.grid), launch.geometry.cluster
    per_batch = _blocks_per_batch(launch)
    capacity = resident_blocks(launch) if Trait.POLLS in launch.program.traits else per_batch
    crews: list[Crew] = []
    started = idle = 0
    ran = True
    while crews or started < total:
        if not crews or not ran or idle >= _ROUNDS_BEFORE_MORE_BLOCKS:
            running = sum(int(np.count_nonzero(batch.live)) for batch in {crew.batch for crew in crews})
            count = min(per_batch, total - started, capacity - running) // cluster * cluster
            if count > 0:
                crews += _crews(launch, list(range(started, started + count)))
                started, idle = started + count, 0
            elif not ran or idle >= _ROUNDS_BEFORE_DEADLOCK:
                raise _deadlock(launch, crews, total - started)
        progress = launch.progress
        launch.order.shuffle(crews)
        ran = sum(crew.run() for crew in crews) > 0
        crews = [crew for crew in crews if crew.paths]
        idle = idle + 1 if launch.progress == progress else 0


def _by_cluster(launch: Launch) -> bool:
    return launch.geometry.cluster > 1 or Trait.ONE_CLUSTER in launch.program.traits


def _blocks_per_batch(launch: Launch) -> int:
    if _by_cluster(launch):
        return launch.geometry.cluster
    threads = min(_THREADS_PER_BATCH, _REGISTER_VALUES_PER_BATCH // (len(launch.program.dtypes) + 1))
    return max(1, threads // max(launch.threads, WARP))


def _crews(launch: Launch, blocks: list[int]) -> list[Crew]:
    by_cluster = _by_cluster(launch)
    if not by_cluster:
        launch.order.shuffle(blocks)  # the order in which their atomics take effect
    batch = Batch(launch, blocks)
    members: dict[tuple[int, int], list[tuple[int, int]]] = {}
    for block in range(len(blocks)):
        for warp, side in enumerate(_deal(launch)):
            members.setdefault((block if by_cluster else 0, side), []).append((block, warp))
    return [Crew(batch, warps) for warps in members.values()]


def _deal(launch: Launch) -> list[int]:
    """Which crew each warp of a block joins."""
    warps, traits = range(-(-launch.threads // WARP)), launch.program.traits
    if Trait.WARPGROUPS in traits:
        return [warp * WARP // WARPGROUP for warp in warps]
    if Trait.COOPERATES not in traits:
        return [0] * len(warps)
    return launch.order.sample([warp % 2 for warp in warps], len(warps))


def _deadlock(launch: Launch, crews: list[Crew], unstarted: int) -> KernelFault:
    waits = sorted(
        f"  {crew.describe(int(mask.argmax()), launch.program.segments[rank].origin)}, "
        f"with {np.count_nonzero(mask) - 1} more"
        for crew in crews
        for rank, mask in crew.paths.items()
    )
    lines = [f"deadlock in kernel {launch.binary.name}: every thread waits or loops without end"]
    lines += waits[:_WAITS_REPORTED]
    if unstarted:
        lines.append(f"  {unstarted} more blocks cannot start until these make room")
    return KernelFault("\n".join(lines))
