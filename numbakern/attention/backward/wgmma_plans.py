"""Planning the backward kernel for Hopper."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from numbakern.attention.backward.launches import (
    BackwardOperands,
    BackwardProblem,
    preprocess,
    redo_overflows,
    with_gradients,
)
from numbakern.attention.backward.params import (
    BLOCK_N,
    CONSUMERS,
    DELTA,
    DQ_EMPTY,
    DQ_PART_BYTES,
    LSE_LOG2,
    PLANES,
    POSTPROCESS_LAYOUT,
    PROCESS_THREADS,
    Gradient,
    ProcessConfig,
    TmaSources,
)
from numbakern.attention.classify_plans import Tiling, with_lists
from numbakern.attention.params import mappable, tma_source
from numbakern.attention.problem import KernelTraits, Traits
from numbakern.base.hardware import Hardware
from numbakern.base.kernel_ref import KernelRef
from numbakern.base.shared_layout import (
    MBARRIER_BYTES,
    Repeated,
    SharedLayout,
    aligned,
    pipeline_barriers,
)
from numbakern.base.stable_ids import stable_ids
from numbakern.call.program import Program
from numbakern.compiler.parameters import Arguments
from numbakern.dispatch.kernel import Kernel

if TYPE_CHECKING:
    import numbakern.attention.backward.epilogue
    import numbakern.attention.backward.wgmma

_MOST_STAGES = 4
_WGMMA_HEAD_DIMS = (64, 128)
_QUERY_BYTES = 8
"""The bytes for each entry of a query: q, dO, and the float32 dQ."""
_POSTPROCESS = KernelRef("attention_bwd_postprocess", lambda: numbakern.attention.backward.epilogue.build_postprocess)


def shared_planes(traits: Traits) -> range:
    """The planes that the Hopper kernel brings to shared memory. They are the last of those that it is given."""
    return range(PLANES) if traits.capped else range(DELTA, LSE_LOG2 + 1)


@stable_ids(
    head_dim="size", kv_stages="key_stages", dq_by_tma="staged", v_in_registers="values_in_registers", l2_mib="band_mib"
)
@dataclass(frozen=True)
class WgmmaConfig:
    head_dim: int
    """Both head sizes are padded to this: 64 or 128."""
    ordered: bool
    """Whether the tiles of keys add to dQ in a fixed order."""
    stages: int = 3
    kv_stages: int = 1
    dq_by_tma: bool = True
    """Whether dQ leaves through shared memory and TMA. Otherwise each thread adds its part atomically, in no order."""
    v_in_registers: bool = False
    l2_mib: int = 16
    """Heads are worked on together while their Q, dO and dQ fit in so much of L2."""

    @property
    def block_m(self) -> int:
        return CONSUMERS * 64 * 64 // self.head_dim

    @property
    def threads(self) -> int:
        return 128 * (CONSUMERS + 1)

    def layout(self, traits: Traits) -> SharedLayout:
        kv_bytes, q_bytes = 2 * BLOCK_N * self.head_dim, 2 * self.block_m * self.head_dim
        return SharedLayout(
            ds=Repeated(2, 2 * BLOCK_N * self.block_m),
            dq=Repeated(CONSUMERS, self.dq_by_tma * DQ_PART_BYTES),
            kv_stage=Repeated(self.kv_stages, k=kv_bytes, v=kv_bytes),
            q_stage=Repeated(self.stages, q=q_bytes, do=q_bytes),
            statistics=Repeated(self.stages, len(shared_planes(traits)) * 4 * self.block_m),
            kv_barriers=pipeline_barriers(_MOST_STAGES),
            q_barriers=pipeline_barriers(_MOST_STAGES),
            barrier=Repeated(DQ_EMPTY + CONSUMERS, MBARRIER_BYTES),
            # The loads run ahead of an entry's last reader by at most their pipeline's stages, and two iterations more.
            work_tiles=aligned(256, Repeated(4, 48)),
            q_blocks=aligned(256, Repeated(8, 32)),
        )


class Wgmma(Kernel[BackwardProblem, WgmmaConfig]):
    name = "wgmma"
    builder = KernelRef("attention_bwd_wgmma", lambda: numbakern.attention.backward.wgmma.build)

    def declines(self, problem: BackwardProblem, hardware: Hardware) -> str | None:
        if not hardware.hopper:
            return "it needs compute capability 9.0"
        if problem.traits.largest_head > _WGMMA_HEAD_DIMS[-1]:
            return f"its backward pass takes head sizes up to {_WGMMA_HEAD_DIMS[-1]}"
        return problem.declines_tensor_cores(hardware)

    def candidates(self, problem: BackwardProblem, hardware: Hardware) -> Iterator[WgmmaConfig]:
        traits = problem.traits
        head_dim = next(size for size in _WGMMA_HEAD_DIMS if traits.largest_head <= size)
        usual = WgmmaConfig(
            head_dim, problem.deterministic, v_in_registers=head_dim == 64 and not (traits.prescaled or traits.masked)
        )
        # The statistics of 128 queries an iteration leave no room for a third stage, unless dQ needs none.
        pipelines = usual, replace(usual, stages=2, kv_stages=2), replace(usual, stages=2)
        best = next(config for config in pipelines if config.layout(traits).nbytes <= hardware.shared_per_block)
        yield from (best, replace(best, l2_mib=32))
        if not problem.deterministic:
            yield from (replace(best, ordered=True), replace(usual, dq_by_tma=False))

    def launch(
        self, program: Program, problem: BackwardProblem, config: WgmmaConfig, operands: BackwardOperands
    ) -> None:
        forward, head_dim, block_m = operands.forward, config.head_dim, config.block_m
        traits = replace(
            problem.traits, head_dim=head_dim, head_dim_v=head_dim, windowed=False, mask_vector=1, sinks=None
        )
        process = ProcessConfig(block_m, shared_planes(traits).stop)
        do, saved, shared = preprocess(program, problem, operands, process, dq_accum=True, ordered=config.ordered)
        q, k, v, do = (mappable(program, view, traits.dtype) for view in (forward.q, forward.k, forward.v, do))
        sources = TmaSources(
            q=tma_source(q, block_m),
            k=tma_source(k, BLOCK_N),
            v=tma_source(v, BLOCK_N),
            do=tma_source(do, block_m),
            heads_per_tile=problem.heads_per_tile(program.hardware, BLOCK_N),
        )
        tiling = Tiling(BLOCK_N, block_m, heads=sources.heads_per_tile, keys_are_rows=True, in_order=config.ordered)
        shared["seqlens"] = with_lists(program, problem, forward, shared["seqlens"], tiling)
        # A causal tile meets half of the queries, on average.
        l2_group = (config.l2_mib << 20 + problem.uneven) // (problem.seqlen_q * head_dim * _QUERY_BYTES)
        schedule = problem.l2_schedule(problem.seqlen_k, BLOCK_N, problem.heads // sources.heads_per_tile, l2_group)
        q_blocks = problem.tiles(problem.seqlen_q, block_m, problem.heads)

        def launch(dq: Gradient, dk: Gradient, dv: Gradient) -> None:
            program.launch(
                self.builder,
                KernelTraits(traits, replace(config, l2_mib=WgmmaConfig.l2_mib)),
                Arguments(sources=sources, dk=dk, dv=dv, **shared, schedule=schedule),
                grid=min(schedule.tiles, program.hardware.multiprocessors),
                block=config.threads,
                shared=config.layout(traits).nbytes,
            )
            program.launch(
                _POSTPROCESS,
                KernelTraits(Traits(traits.dtype, 0, 0, packed=traits.packed), ProcessConfig(block_m)),
                Arguments(dq=dq, workspace=shared["workspace"], seqlens=shared["seqlens"], schedule=q_blocks),
                grid=q_blocks.tiles,
                block=PROCESS_THREADS,
                shared=POSTPROCESS_LAYOUT.nbytes,
            )

        with_gradients(program, operands, problem.group // sources.heads_per_tile, launch)
        inputs = problem.inputs(program, forward, q, k, v)
        redo_overflows(program, problem, operands, block_m, inputs=inputs, saved=saved, **shared)
