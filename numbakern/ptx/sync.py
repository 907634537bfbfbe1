"""Named barriers, clusters, and moving registers between warpgroups."""

from collections.abc import Callable

from numbakern.compiler.language import instruction

bar_sync: Callable[[int, int], None] = instruction("bar.sync $0, $1;", "r r")
"""`bar_sync(name, threads)`: arrive, and wait until `threads` have. Names run to 15; `syncthreads` uses 0."""

barrier_sync: Callable[[int, int], None] = instruction("barrier.sync $0, $1;", "r r")
"""A `bar_sync` for warps that wait at different instructions. `bar_sync` promises that all wait at one."""

bar_arrive: Callable[[int, int], None] = instruction("bar.arrive $0, $1;", "r r")

griddepcontrol_wait: Callable[[], None] = instruction("griddepcontrol.wait; griddepcontrol.launch_dependents;")
"""Wait for the launch before this one to end. A kernel that does not call it starts with it.

Before it, global memory may be read only by TMA or with `memory.PAST_L1`, and only what that launch does not write.
"""

griddepcontrol_launch_dependents: Callable[[], None] = instruction("griddepcontrol.launch_dependents;")
"""Let the next launch start. It is for a kernel that runs beside the one before it, and waits only at its end."""

cluster_rank: Callable[[], int] = instruction("mov.u32 $0, %cluster_ctarank;", returns="i", pure=True)
mapa: Callable[[int, int], int] = instruction("mapa.shared::cluster.u32 $0, $1, $2;", "r r", "r", pure=True)
"""`mapa(address, rank)` is the `shared::cluster` address of the same place in another block's shared memory."""
cluster_sync: Callable[[], None] = instruction("barrier.cluster.arrive; barrier.cluster.wait;")
cluster_arrive: Callable[[], None] = instruction("barrier.cluster.arrive.relaxed;")
"""The first half of `cluster_sync`, without its slow fence. It releases only what `mbarrier.fence_init` has."""
cluster_wait: Callable[[], None] = instruction("barrier.cluster.wait;")


def setmaxnreg_dec(count: int) -> Callable[[], None]:
    """Shrink this warpgroup's threads to `count` registers. The kernel needs `launch_bounds=(threads, 1)`."""
    return instruction(f"setmaxnreg.dec.sync.aligned.u32 {count};")


def setmaxnreg_inc(count: int) -> Callable[[], None]:
    """Grow this warpgroup's threads to `count` registers, once others have released enough."""
    return instruction(f"setmaxnreg.inc.sync.aligned.u32 {count};")
