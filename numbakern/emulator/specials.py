"""The special registers whose value a thread keeps for life."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from numbakern.base.launch import Dimensions
from numbakern.emulator.formats import WARP

if TYPE_CHECKING:
    from numbakern.emulator.crew import Crew


def coordinates(index: Any, extent: Dimensions) -> tuple[Any, Any, Any]:
    """The x, y and z of a linear index, or of an array of them."""
    return index % extent[0], index // extent[0] % extent[1], index // (extent[0] * extent[1])


def _block(crew: Crew) -> tuple[Any, Any, Any]:
    return coordinates(crew.batch.blocks[crew.block], crew.launch.geometry.grid)


def _in_clusters(crew: Crew, blocks: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
    return blocks[0] // crew.launch.geometry.cluster, blocks[1], blocks[2]


def _axis(vector: Callable[[Crew], tuple[Any, Any, Any]], axis: int) -> Callable[[Crew], Any]:
    return lambda crew: vector(crew)[axis]


_VECTORS: dict[str, Callable[[Crew], tuple[Any, Any, Any]]] = {
    "%tid": lambda crew: coordinates(crew.thread, crew.launch.geometry.block),
    "%ntid": lambda crew: crew.launch.geometry.block,
    "%ctaid": _block,
    "%nctaid": lambda crew: crew.launch.geometry.grid,
    "%clusterid": lambda crew: _in_clusters(crew, _block(crew)),
    "%nclusterid": lambda crew: _in_clusters(crew, crew.launch.geometry.grid),
    "%cluster_ctaid": lambda crew: (crew.rank, 0, 0),
    "%cluster_nctaid": lambda crew: (crew.launch.geometry.cluster, 1, 1),
}

SPECIAL_REGISTERS: dict[str, Callable[[Crew], Any]] = {
    **{
        f"{name}.{letter}": _axis(vector, axis)
        for name, vector in _VECTORS.items()
        for axis, letter in enumerate("xyz")
    },
    "%laneid": lambda crew: crew.lane,
    "%warpid": lambda crew: crew.thread // WARP,
    "%nwarpid": lambda crew: crew.launch.hardware.threads_per_multiprocessor // WARP,
    "%smid": lambda crew: crew.batch.blocks[crew.block] % crew.launch.hardware.multiprocessors,
    "%nsmid": lambda crew: crew.launch.hardware.multiprocessors,
    "%lanemask_eq": lambda crew: 1 << crew.lane,
    "%lanemask_lt": lambda crew: (1 << crew.lane) - 1,
    "%lanemask_le": lambda crew: (2 << crew.lane) - 1,
    "%lanemask_gt": lambda crew: -(2 << crew.lane),
    "%lanemask_ge": lambda crew: -(1 << crew.lane),
    "%cluster_ctarank": lambda crew: crew.rank,
    "%cluster_nctarank": lambda crew: crew.launch.geometry.cluster,
    "%dynamic_smem_size": lambda crew: crew.launch.geometry.shared_bytes,
    "%total_smem_size": lambda crew: crew.launch.shared_bytes,
}
