"""A warp's index, and a lane's coordinates where a warp is cut into groups of `size` lanes, a constant power of two.

Those are a tiled partition's `meta_group_rank` and `thread_rank` in CUDA's cooperative groups. accumulator.py has a
lane's coordinates in a tensor core's fragments, and thread_groups.py has groups whose size is a run-time argument.
"""

from numba import cuda

from numbakern.compiler.language import device
from numbakern.ptx.warp import lane


@device
def warp_index() -> int:
    """The warp's number in its block. Unlike `ptx.warp.warp` it takes no shuffle, so lanes may have diverged."""
    return cuda.threadIdx.x >> 5


@device
def group_in_warp(size: int) -> int:
    return lane() // size


@device
def lane_in_group(size: int) -> int:
    return lane() & size - 1
