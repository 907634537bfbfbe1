"""Planning the backward kernels: their problems, parameters, tiles and launches."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from numbakern.arrays.reductions.lowering import lower_reduction
from numbakern.attention.classify_plans import Tiling, with_lists
from numbakern.attention.prefill.plans import Bf16x6Mma
from numbakern.attention.problem import (
    ROW_THREADS,
    Inputs,
    KernelTraits,
    Operands,
    Problem,
    Schedule,
    ScoreParams,
    SeqlenInfo,
    TmaSource,
    Traits,
    accumulator_scalar,
    as_heads,
    mappable,
    tma_source,
)
from numbakern.base import dtypes
from numbakern.base.hardware import Hardware
from numbakern.base.integers import ceil_div, round_up
from numbakern.base.kernel_ref import KernelRef
from numbakern.base.shared_layout import (
    MBARRIER_BYTES,
    Repeated,
    SharedLayout,
    Union,
    aligned,
    padded_pitch,
    pipeline_barriers,
)
from numbakern.base.stable_ids import stable_ids
from numbakern.call import copies
from numbakern.call.program import Program
from numbakern.call.staging import copy_back, readable, writable
from numbakern.call.view import View, tensor_of
from numbakern.compiler.parameters import I32, Address, Arguments, Scalar, Tensor1, Tensor3
from numbakern.dispatch.kernel import Kernel

if TYPE_CHECKING:
    import numbakern.attention.backward.bf16x6
    import numbakern.attention.backward.epilogue
    import numbakern.attention.backward.mma
    import numbakern.attention.backward.overflow
    import numbakern.attention.backward.preprocess
    import numbakern.attention.backward.simt
    import numbakern.attention.backward.wgmma

BLOCK_N = 128
CONSUMERS = 2
"""A tile of the Hopper kernel has 64 keys for each of its consumer warpgroups."""
DS_FULL, RAGGED, DQ_FULL, DQ_EMPTY = 0, 1, 2, 2 + CONSUMERS
"""The Hopper kernel's barriers that belong to no pipeline. Each consumer has one of each of the last two."""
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
_STORE_BYTES = 16 * 128
"""The shared memory of each warp that stores a gradient from accumulators."""
POSTPROCESS_LAYOUT = SharedLayout(store=Repeated(PROCESS_THREADS // 32, _STORE_BYTES))
_LEAST_WAVES = 2
"""With fewer waves of tiles of keys, a group's heads are divided among blocks."""
_MOST_STAGES = 4
_WGMMA_HEAD_DIMS = (64, 128)
_QUERY_BYTES = 8
"""The bytes for each entry of a query: q, dO, and the float32 dQ."""

_PREPROCESS = KernelRef("attention_bwd_preprocess", lambda: numbakern.attention.backward.preprocess.build)
_OVERFLOW = KernelRef("attention_bwd_overflow", lambda: numbakern.attention.backward.overflow.build)
_POSTPROCESS = KernelRef("attention_bwd_postprocess", lambda: numbakern.attention.backward.epilogue.build_postprocess)


@stable_ids("attention_backward")
@dataclass(frozen=True)
class BackwardProblem(Problem):
    deterministic: bool = True

    def l2_schedule(self, tokens: int, block: int, heads: int, l2_group: int) -> Schedule:
        """`tiles`, in groups of equal size that have about `l2_group` batch-heads."""
        schedule = self.tiles(tokens, block, heads)
        groups = max(schedule.batch_heads // max(l2_group, 1), 1)
        return schedule._replace(l2_group=ceil_div(schedule.batch_heads, groups))

    def heads_per_tile(self, hardware: Hardware, block_n: int) -> int:
        """The query heads that one tile of keys serves: as many of its group as leave the card enough tiles."""
        tiles, least = self.tiles(self.seqlen_k, block_n, self.heads).tiles, _LEAST_WAVES * hardware.multiprocessors
        divisors = (count for count in range(self.group, 1, -1) if self.group % count == 0)
        return next((count for count in divisors if tiles // count >= least), 1)


class BackwardOperands(NamedTuple):
    """Views as in the forward pass."""

    forward: Operands
    do: View
    d_lse: View | None
    sink_terms: View | None
    """Each query's term of its sink's gradient."""
    dq: View
    dk: View
    dv: View


# The kernels' parameters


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


# What runs before and after


@dataclass(frozen=True)
class ProcessConfig:
    """A block of the preprocess or postprocess kernel takes `block_m` queries."""

    block_m: int
    planes: int = 0


def _preprocess(
    program: Program,
    problem: BackwardProblem,
    operands: BackwardOperands,
    config: ProcessConfig,
    *,
    dq_accum: bool = False,
    ordered: bool = False,
) -> tuple[View, Saved, dict[str, Any]]:
    """Record the launch that fills the workspace. Returns dO, and its arguments that later kernels take."""
    traits, forward = problem.traits, operands.forward
    schedule = problem.tiles(problem.seqlen_q, config.block_m, problem.heads)
    o, do = (readable(program, x, traits.dtype) for x in (forward.o, operands.do))
    blocks = schedule.tiles
    workspace = Workspace(
        statistics=program.scratch((blocks, config.planes, config.block_m), traits.accumulator).address,
        dq_accum=program.scratch((blocks, CONSUMERS * DQ_PART_BYTES), dtypes.UINT8).address if dq_accum else 0,
        dq_semaphores=program.scratch((blocks, CONSUMERS), dtypes.INT32).address if ordered else 0,
        tile_counter=program.scratch((1,), dtypes.INT32).address if dq_accum else 0,
        marks=program.scratch((blocks, PROCESS_THREADS // 32), dtypes.UINT8).address,
        heads=problem.heads,
        m_blocks=schedule.m_blocks,
    )
    seqlens = problem.seqlen_info(program, forward)
    shared = {"workspace": workspace, "params": forward.score_params(), "seqlens": seqlens}
    saved = Saved(
        o=as_heads(o),
        statistics=as_heads(forward.statistics),
        do=as_heads(do),
        d_lse=as_heads(operands.d_lse),
        head_dim_v=forward.o.shape[-1],
        sinks=tensor_of(forward.sinks, 1),
        sink_terms=as_heads(operands.sink_terms),
    )
    compiled = Traits(
        traits.dtype, 0, traits.head_dim_v, packed=traits.packed, prescaled=traits.prescaled, sinks=traits.sinks
    )
    program.launch(
        _PREPROCESS,
        KernelTraits(compiled, config),
        Arguments(saved=saved, **shared, schedule=schedule, faults=problem.faults(program)),
        grid=blocks,
        block=PROCESS_THREADS,
    )
    return do, saved, shared


def _redo_overflows(
    program: Program, problem: BackwardProblem, operands: BackwardOperands, block_m: int, **arguments: Any
) -> None:
    """Record the last launch, which takes the `arguments` of the earlier ones."""
    traits, columns = problem.traits, round_up(problem.traits.largest_head, 128)
    compiled = replace(traits, head_dim=columns, head_dim_v=columns, windowed=False, mask_vector=1, prescaled=False)
    args = OverflowArguments(
        statistics=as_heads(program.scratch((*operands.dq.shape[:3], 4), traits.accumulator)),
        dq=as_heads(operands.dq),
        dk=as_heads(operands.dk),
        dv=as_heads(operands.dv),
        scale=accumulator_scalar(traits.dtype, operands.forward.scale),
        **arguments,
    )
    kernel, grid = KernelTraits(compiled, ProcessConfig(block_m)), problem.batch * problem.kv_heads
    program.launch(_OVERFLOW, kernel, Arguments(args=args), grid=grid, block=PROCESS_THREADS)


def _with_gradients(
    program: Program, operands: BackwardOperands, kv_splits: int, launch: Callable[[Gradient, Gradient, Gradient], None]
) -> None:
    """Call `launch` with dQ, dK and dV, and record what must follow. A KV head's gradients come in `kv_splits`."""
    targets, splits, scale = (operands.dq, operands.dk, operands.dv), (1, kv_splits, kv_splits), operands.forward.scale
    stored = [
        writable(program, view, view.dtype)
        if count == 1
        else program.scratch((view.shape[0], view.shape[1] * count, *view.shape[2:]), view.dtype, aligned_rows=True)
        for view, count in zip(targets, splits, strict=True)
    ]
    dq, dk, dv = (
        Gradient(array=as_heads(view), head_dim=view.shape[-1], scale=accumulator_scalar(view.dtype, factor))
        for view, factor in zip(stored, (scale, scale, 1.0), strict=True)
    )
    launch(dq, dk, dv)
    for target, view, count in zip(targets, stored, splits, strict=True):
        if count > 1:
            partials = view.reshape(*target.shape[:2], count, *target.shape[2:])
            if target.contiguous:
                lower_reduction(program, "sum", target, partials, (2,))
            else:  # packed tokens come before heads
                lower_reduction(program, "sum", target.swapaxes(1, 2), partials.moveaxis(3, 1), (3,))
        else:
            copy_back(program, (target, view))


# The Hopper kernel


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
        do, saved, shared = _preprocess(program, problem, operands, process, dq_accum=True, ordered=config.ordered)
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
        l2_group = (config.l2_mib << 20) // (problem.seqlen_q * head_dim * _QUERY_BYTES)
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

        _with_gradients(program, operands, problem.group // sources.heads_per_tile, launch)
        inputs = problem.inputs(program, forward, q, k, v)
        _redo_overflows(program, problem, operands, block_m, inputs=inputs, saved=saved, **shared)


# The kernels that work in sweeps


@dataclass(frozen=True)
class MmaSweep:
    wanted: str
    """Whose gradients it finds: `"q"`, `"kv"`, or for large heads `"k"` and `"v"` apart."""
    warps: int
    """Each warp takes 16 resident rows."""
    columns: int
    """The streamed rows of one iteration, which are the columns of s."""

    @property
    def rows(self) -> int:
        return 16 * self.warps

    @property
    def threads(self) -> int:
        return 32 * self.warps

    def head_splits(self, traits: Traits) -> int:
        return 1

    def layout(self, traits: Traits) -> SharedLayout:
        qk, dov, columns = padded_pitch(traits.head_dim, 2), padded_pitch(traits.head_dim_v, 2), self.columns
        stage = Repeated(2, streamed_qk=columns * qk, streamed_dov=columns * dov, statistics=4 * PLANES * columns)
        mainloop = SharedLayout(resident_qk=self.rows * qk, resident_dov=self.rows * dov, stage=stage)
        return Union(mainloop=mainloop, store=Repeated(self.warps, _STORE_BYTES))


@dataclass(frozen=True)
class SimtSweep:
    wanted: str
    """Whose gradients it finds: `"q"` or `"kv"`."""
    rows: int
    """The resident rows, and also the streamed rows of one iteration."""
    chunks: int
    """The chunks of each gradient's columns that one block finds. A wider head is split among several blocks."""

    @property
    def threads(self) -> int:
        return ROW_THREADS * ROW_THREADS

    @property
    def columns(self) -> int:
        return self.rows

    def head_splits(self, traits: Traits) -> int:
        size = traits.head_dim if self.wanted == "q" else traits.largest_head
        return ceil_div(size, self.chunks * traits.chunk_columns)

    def layout(self, traits: Traits) -> SharedLayout:
        chunk = self.rows * padded_pitch(traits.chunk_columns, traits.dtype.itemsize)
        scores = self.rows * padded_pitch(self.rows, traits.accumulator.itemsize)
        return SharedLayout(stage=Repeated(2, streamed=chunk, resident=chunk), ds=scores, p=scores)


@dataclass(frozen=True)
class SweepsConfig:
    sweeps: tuple[MmaSweep | SimtSweep, ...]


class Pass(NamedTuple):
    """The sweeps of one kernel, with statistics of their own."""

    builder: KernelRef[Any]
    traits: Traits
    config: SweepsConfig
    arguments: dict[str, Any]
    """The pass's own arguments, which follow those that every sweep has."""


class Sweeps(Kernel[BackwardProblem, SweepsConfig]):
    builder: ClassVar[KernelRef[Any]]

    @abstractmethod
    def configs(self, problem: BackwardProblem) -> Iterator[SweepsConfig]:
        """The best config first, and then smaller ones for cards with less shared memory."""

    def declines(self, problem: BackwardProblem, hardware: Hardware) -> str | None:
        return None if any(self.candidates(problem, hardware)) else "its tiles would not fit in shared memory"

    def compiled(self, traits: Traits) -> Traits:
        """The traits without those that make no difference to the code."""
        return replace(traits, windowed=False, mask_vector=1, sinks=None)

    def candidates(self, problem: BackwardProblem, hardware: Hardware) -> Iterator[SweepsConfig]:
        for config in self.configs(problem):
            if all(sweep.layout(problem.traits).nbytes <= hardware.shared_per_block for sweep in config.sweeps):
                yield config

    def passes(
        self, program: Program, problem: BackwardProblem, config: SweepsConfig, operands: BackwardOperands
    ) -> list[Pass]:
        return [Pass(self.builder, self.compiled(problem.traits), config, {})]

    def launch(
        self, program: Program, problem: BackwardProblem, config: SweepsConfig, operands: BackwardOperands
    ) -> None:
        traits, forward, hardware = problem.traits, operands.forward, program.hardware
        passes, process = self.passes(program, problem, config, operands), ProcessConfig(SWEEP_BLOCK_M, PLANES)
        preprocessed = [_preprocess(program, problem, operands, process) for _ in passes]
        q, k, v = (readable(program, view, traits.dtype) for view in (forward.q, forward.k, forward.v))
        queries = Side(qk=as_heads(q), dov=as_heads(preprocessed[0][0]), group=1)
        keys = Side(qk=as_heads(k), dov=as_heads(v), group=problem.group)
        for_dq = Sides(resident=queries, streamed=keys, head_dim=q.shape[-1], head_dim_v=v.shape[-1], heads_per_tile=1)
        heads_per_tile = problem.heads_per_tile(hardware, config.sweeps[-1].rows)
        for_dkv = for_dq._replace(resident=keys, streamed=queries, heads_per_tile=heads_per_tile)

        listed = cache(partial(with_lists, program, problem, forward, preprocessed[0][2]["seqlens"]))

        def launch(dq: Gradient, dk: Gradient, dv: Gradient) -> None:
            for each, (*_, shared) in zip(passes, preprocessed, strict=True):
                for sweep in each.config.sweeps:
                    if sweep.wanted == "q":
                        sides, d_qk, d_v, resident, streamed = for_dq, dq, dq, problem.seqlen_q, problem.seqlen_k
                    else:
                        sides, d_qk, d_v, resident, streamed = for_dkv, dk, dv, problem.seqlen_k, problem.seqlen_q
                    streamed_bytes = streamed * sides.heads_per_tile * (q.shape[-1] + v.shape[-1]) * q.itemsize
                    l2_group = hardware.l2_bytes // 2 // streamed_bytes if problem.uneven else 1
                    heads = problem.heads // sides.heads_per_tile
                    schedule = problem.l2_schedule(resident, sweep.rows, heads, l2_group)
                    args = SweepArguments(sides, d_qk=d_qk, dv=d_v, **shared, schedule=schedule)
                    if each.builder is not _REDO:
                        args = args._replace(
                            seqlens=listed(
                                Tiling(sweep.rows, sweep.columns, sides.heads_per_tile, keys_are_rows=sides is for_dkv)
                            )
                        )
                    program.launch(
                        each.builder,
                        KernelTraits(each.traits, sweep),
                        Arguments(args=args, **each.arguments),
                        grid=schedule.tiles * sweep.head_splits(traits),
                        block=sweep.threads,
                        shared=sweep.layout(traits).nbytes,
                    )

        _with_gradients(program, operands, problem.group // heads_per_tile, launch)
        (_, saved, shared), inputs = preprocessed[0], problem.inputs(program, forward, q, k, v)
        _redo_overflows(program, problem, operands, SWEEP_BLOCK_M, inputs=inputs, saved=saved, **shared)


class Mma(Sweeps):
    name = "mma"
    builder = KernelRef("attention_bwd_mma", lambda: numbakern.attention.backward.mma.build)

    def declines(self, problem: BackwardProblem, hardware: Hardware) -> str | None:
        return problem.declines_tensor_cores(hardware) or super().declines(problem, hardware)

    def configs(self, problem: BackwardProblem) -> Iterator[SweepsConfig]:
        traits = problem.traits
        both = traits.head_dim + traits.head_dim_v
        of_keys = ("kv",) if both <= 256 else ("k", "v")  # by the registers that their accumulators take
        widest = 64 if both <= 128 and traits.mask is None else 32
        for warps, columns in ((4, widest), (8, widest), (4, 16), (2, 16)):
            yield SweepsConfig(tuple(MmaSweep(wanted, warps, columns) for wanted in ("q", *of_keys)))


class Tiled(Sweeps):
    name = "tiled"
    builder = KernelRef("attention_bwd_tiled", lambda: numbakern.attention.backward.simt.build)

    def compiled(self, traits: Traits) -> Traits:
        return replace(super().compiled(traits), head_dim=0, head_dim_v=0)

    def configs(self, problem: BackwardProblem) -> Iterator[SweepsConfig]:
        traits = problem.traits
        needed = ceil_div(traits.largest_head, traits.chunk_columns)
        for rows in (64, 32, 16) if traits.accumulator.itemsize == 4 else (32, 16):
            chunks = ceil_div(needed, ceil_div(needed, 3 if rows == 64 else 4))
            yield SweepsConfig((SimtSweep("q", rows, chunks), SimtSweep("kv", rows, chunks)))


# float32 on tensor cores

K_COLUMNS = 32
"""The entries of a row that are split at once. Head sizes are padded to a multiple of it."""
_ROWS, _LEAST_KEYS_OF_FEW_TILES = 128, 256

_REDO = KernelRef("attention_bwd_tiled_redo", lambda: numbakern.attention.backward.simt.build_redo)


@dataclass(frozen=True)
class Bf16x6Sweep(MmaSweep):
    planes: int = 3

    def layout(self, traits: Traits) -> SharedLayout:
        qk, dov = (round_up(size, K_COLUMNS) for size in (traits.head_dim, traits.head_dim_v))
        return SharedLayout(
            resident_qk=self.rows * padded_pitch(qk, 4, transposed=True),
            resident_dov=self.rows * padded_pitch(dov, 4, transposed=True),
            loaded_qk=self.columns * padded_pitch(qk, 4),
            loaded_dov=self.columns * padded_pitch(dov, 4),
            planes_qk=self.planes * self.columns * padded_pitch(qk, 2),
            planes_dov=self.planes * self.columns * padded_pitch(dov, 2),
            statistics=Repeated(2, 4 * PLANES * self.columns),
        )


class Bf16x6(Sweeps):
    """The kernel flags the heads that it cannot vouch for, and launches of the plain one then redo them."""

    name = Bf16x6Mma.name
    builder = KernelRef("attention_bwd_bf16x6", lambda: numbakern.attention.backward.bf16x6.build)

    def declines(self, problem: BackwardProblem, hardware: Hardware) -> str | None:
        return Bf16x6Mma().declines(problem, hardware) or super().declines(problem, hardware)

    def defers(self, problem: BackwardProblem, hardware: Hardware) -> str | None:
        tiles = problem.tiles(problem.seqlen_q, _ROWS, problem.heads).tiles
        if problem.typical_keys < _LEAST_KEYS_OF_FEW_TILES and tiles < hardware.multiprocessors:
            return "so small a problem would not repay its further launches"
        return Bf16x6Mma().defers(problem, hardware)

    def compiled(self, traits: Traits) -> Traits:
        head_dim, head_dim_v = (round_up(size, K_COLUMNS) for size in (traits.head_dim, traits.head_dim_v))
        return replace(super().compiled(traits), head_dim=head_dim, head_dim_v=head_dim_v, sinks=traits.sinks)

    def configs(self, problem: BackwardProblem) -> Iterator[SweepsConfig]:
        traits = problem.traits
        widest = 64 if traits.head_dim + traits.head_dim_v <= 128 and traits.mask is None else 32
        for warps, columns in ((8, widest), (8, 32), (4, 32), (2, 16)):
            yield SweepsConfig(tuple(Bf16x6Sweep(wanted, warps, columns, problem.planes) for wanted in ("q", "kv")))

    def passes(
        self, program: Program, problem: BackwardProblem, config: SweepsConfig, operands: BackwardOperands
    ) -> list[Pass]:
        flags, plain = program.scratch((problem.batch, problem.kv_heads, 2), dtypes.INT32), Tiled()
        copies.fill(program, flags)
        redo = {"redo": tensor_of(flags, 2)}
        own = {"d_lse": as_heads(operands.d_lse), "sinks": tensor_of(operands.forward.sinks, 1)}
        return [
            Pass(self.builder, self.compiled(problem.traits), config, redo | own),
            Pass(_REDO, plain.compiled(problem.traits), plain.choose(problem, program.hardware), redo),
        ]
