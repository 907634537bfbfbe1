"""The backward kernels' constants and parameters. Nothing here imports Numba."""

from dataclasses import dataclass
from typing import NamedTuple

from numbakern.attention.params import Inputs, Schedule, ScoreParams, SeqlenInfo, TmaSource
from numbakern.base.shared_layout import (
    Repeated,
    SharedLayout,
)
from numbakern.compiler.parameters import I32, Address, Scalar, Tensor1, Tensor3

BLOCK_N = 128
CONSUMERS = 2
"""A tile of the Hopper kernel has 64 keys for each of its consumer warpgroups."""
DQ_WRITERS = 3
DS_FULL, RAGGED, DQ_FULL, DQ_EMPTY = 0, 1, 2, 2 + CONSUMERS * DQ_WRITERS
"""The Hopper kernel's barriers that belong to no pipeline. A consumer has a `DQ_FULL` for each writer."""
DQ_PART_BYTES = 64 * 64 * 4
"""The float32 part of dQ that one of those warpgroups makes at each iteration."""
SWEEP_BLOCK_M = 64
"""The queries in a block of the statistics that sweeps read."""
PROCESS_THREADS = 256
"""The threads in a block of the preprocess and postprocess kernels."""
ROW_MAX, LOG_SUM, DELTA, LSE_LOG2 = range(4)
"""The planes of a block's statistics, which `softmax.py` describes."""
PLANES = 3
"""The planes without `LSE_LOG2`, which only the Hopper kernel reads."""
STORE_BYTES = 16 * 128
"""The shared memory of each warp that stores a gradient from accumulators."""
POSTPROCESS_LAYOUT = SharedLayout(store=Repeated(PROCESS_THREADS // 32, STORE_BYTES))


class Saved(NamedTuple):
    """What the forward pass gave, and the cotangents. That of the lse may have the address 0."""

    o: Tensor3
    statistics: Tensor3
    do: Tensor3
    d_lse: Tensor3
    head_dim_v: I32
    sinks: Tensor1
    sink_terms: Tensor3


class Workspace(NamedTuple):
    """Arrays with an entry for each block of queries. An address is 0 if the kernel has no use for the array."""

    statistics: Address
    """These are (blocks, planes, block_m)."""
    dq_accum: Address
    """dQ in float32, in the order of the accumulators that made it."""
    dq_semaphores: Address
    """For each part of `dq_accum`, the count of tiles of keys up to the last that has added to it."""
    tile_counter: Address
    """One count, of the tiles of keys that have been taken."""
    marks: Address
    """A byte for each warp of the preprocess kernel: whether the forward pass redid one of its rows."""
    heads: I32
    m_blocks: I32


class Gradient(NamedTuple):
    array: Tensor3
    """Its rows are whole vectors, with padding after `head_dim` if need be."""
    head_dim: I32
    scale: Scalar
    """What the accumulator is multiplied by on its way out."""


class TmaSources(NamedTuple):
    q: TmaSource
    k: TmaSource
    v: TmaSource
    do: TmaSource
    heads_per_tile: I32


class Side(NamedTuple):
    """The arrays of the queries, or those of the keys."""

    qk: Tensor3
    """q or k, whose product is s."""
    dov: Tensor3
    """dO or v, whose product is dp."""
    group: I32
    """The query heads for each of its heads."""


class Sides(NamedTuple):
    resident: Side
    streamed: Side
    head_dim: I32
    head_dim_v: I32
    heads_per_tile: I32


class SweepArguments(NamedTuple):
    sides: Sides
    d_qk: Gradient
    dv: Gradient
    workspace: Workspace
    params: ScoreParams
    seqlens: SeqlenInfo
    schedule: Schedule


class OverflowArguments(NamedTuple):
    inputs: Inputs
    saved: Saved
    statistics: Tensor3
    """Scratch, of four numbers for each query."""
    dq: Tensor3
    dk: Tensor3
    dv: Tensor3
    scale: Scalar
    workspace: Workspace
    params: ScoreParams
    seqlens: SeqlenInfo


@dataclass(frozen=True)
class ProcessConfig:
    """A block of the preprocess or postprocess kernel takes `block_m` queries."""

    block_m: int
    planes: int = 0
