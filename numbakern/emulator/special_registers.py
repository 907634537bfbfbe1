"""The special registers whose value a thread keeps for life."""

from collections.abc import Callable
from typing import Any

from numbakern.emulator.launch import coordinates
from numbakern.emulator.ptx_types import WARP
from numbakern.emulator.warps import LockstepWarps


def _block(warps: LockstepWarps) -> tuple[Any, Any, Any]:
    return coordinates(warps.wave.blocks[warps.block], warps.launch.geometry.grid)


def _in_clusters(warps: LockstepWarps, blocks: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
    return blocks[0] // warps.launch.geometry.cluster, blocks[1], blocks[2]


def _axis(vector: Callable[[LockstepWarps], tuple[Any, Any, Any]], axis: int) -> Callable[[LockstepWarps], Any]:
    return lambda warps: vector(warps)[axis]


_VECTORS: dict[str, Callable[[LockstepWarps], tuple[Any, Any, Any]]] = {
    "%tid": lambda warps: coordinates(warps.thread, warps.launch.geometry.block),
    "%ntid": lambda warps: warps.launch.geometry.block,
    "%ctaid": _block,
    "%nctaid": lambda warps: warps.launch.geometry.grid,
    "%clusterid": lambda warps: _in_clusters(warps, _block(warps)),
    "%nclusterid": lambda warps: _in_clusters(warps, warps.launch.geometry.grid),
    "%cluster_ctaid": lambda warps: (warps.rank, 0, 0),
    "%cluster_nctaid": lambda warps: (warps.launch.geometry.cluster, 1, 1),
}

SPECIAL_REGISTERS: dict[str, Callable[[LockstepWarps], Any]] = {
    **{
        f"{name}.{letter}": _axis(vector, axis)
        for name, vector in _VECTORS.items()
        for axis, letter in enumerate("xyz")
    },
    "%laneid": lambda warps: warps.lane,
    "%warpid": lambda warps: warps.thread // WARP,
    "%nwarpid": lambda warps: warps.launch.hardware.threads_per_multiprocessor // WARP,
    "%smid": lambda warps: warps.wave.blocks[warps.block] % warps.launch.hardware.multiprocessors,
    "%nsmid": lambda warps: warps.launch.hardware.multiprocessors,
    "%lanemask_eq": lambda warps: 1 << warps.lane,
    "%lanemask_lt": lambda warps: (1 << warps.lane) - 1,
    "%lanemask_le": lambda warps: (2 << warps.lane) - 1,
    "%lanemask_gt": lambda warps: -(2 << warps.lane),
    "%lanemask_ge": lambda warps: -(1 << warps.lane),
    "%cluster_ctarank": lambda warps: warps.rank,
    "%cluster_nctarank": lambda warps: warps.launch.geometry.cluster,
    "%dynamic_smem_size": lambda warps: warps.launch.geometry.shared_bytes,
    "%total_smem_size": lambda warps: warps.launch.shared_bytes,
}
