"""Planning the forward kernels, with each sequence cut into segments where there are too few to fill the card.

A segment takes the state h to `h M + L`. A first pass, the summary, finds L by starting from zero. It finds M from
extra rows of the state, the probes, whose values are 0: they start as the identity, or as one row of ones where M is
diagonal. A small kernel combines the summaries into each segment's starting state, and the last pass gives the outputs.

Segments and chunks form products that the definition does not: M, a score in a half type, or zero times a later
token. So they can give an infinity or a NaN where it gives none. A head of a sequence in which they give one is
therefore flagged, and run again token by token, by launches whose blocks otherwise end at once.
"""

import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeVar

from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.base.hardware import Hardware
from numbakern.base.integers import ceil_div, next_power_of_two, round_up
from numbakern.base.kernel_ref import KernelRef
from numbakern.base.precision import planes_for
from numbakern.base.stable_ids import stable_ids
from numbakern.call import copies
from numbakern.call.program import Program
from numbakern.call.staging import copy_back, in_vectors, writable
from numbakern.call.view import View
from numbakern.compiler.parameters import Arguments
from numbakern.dispatch.kernel import Kernel
from numbakern.scans.linear_attention.layouts import (
    CHUNK,
    MOST_COMBINED_KEYS,
    MOST_THREADS,
    REDUCTION_BYTES,
    RUN,
    THREADS,
    WARP_ROWS,
    Bf16x6Layout,
    ChunkLayout,
    CombineConfig,
    RecurrentLayout,
)
from numbakern.scans.linear_attention.problem import (
    Flags,
    Inputs,
    Operands,
    Problem,
    Retry,
    Sizes,
    State,
    Traits,
    UpdateRule,
    as_parts,
    as_state,
    as_states,
    as_tokens,
    for_each_head,
    inputs_on_four_axes,
    sizes_of,
    state_on_four_axes,
    traits_for,
)
from numbakern.scans.sequence_op import split_result
from numbakern.scans.slots import Pool, SlotKernel, Slots
from numbakern.scans.varlen import Faults, Varlen, count_segments, is_packed, make_varlen, segment_length
from numbakern.tiles.group_shape import GroupShape

if TYPE_CHECKING:
    import numbakern.scans.linear_attention.chunk_fwd
    import numbakern.scans.linear_attention.chunk_fwd_bf16x6
    import numbakern.scans.linear_attention.recurrent_fwd
    import numbakern.scans.linear_attention.segments_combine

_CHUNKED_FWD = KernelRef("chunked_fwd", lambda: numbakern.scans.linear_attention.chunk_fwd.build)
_CHUNKED_FWD_BF16X6 = KernelRef("chunked_fwd_bf16x6", lambda: numbakern.scans.linear_attention.chunk_fwd_bf16x6.build)
_RECURRENT_FWD = KernelRef("recurrent_fwd", lambda: numbakern.scans.linear_attention.recurrent_fwd.build)
_SEGMENTS_COMBINE = KernelRef("segments_combine", lambda: numbakern.scans.linear_attention.segments_combine.build)

Config = TypeVar("Config")

MOST_KEYS = 256
_OPERANDS = ("q", "k", "v", "z", "a", "b")
_SHORTEST_CHUNKED = 4
"""The least mean length for the chunked kernel. Below it, the time goes on moving the state."""
_SHORTEST_CHUNKED_SEGMENT, _SHORTEST_RECURRENT_SEGMENT = 256, 64
_STEP_BLOCKS = 6
"""The blocks on a multiprocessor that keep enough of the state's loads in flight, in a step of few tokens."""
_BUSY_THREADS = 512
"""The threads on a multiprocessor that hide the recurrent kernel's wait for each token's loads."""

# Segments


class Pass(NamedTuple):
    """How one pass is launched."""

    kernel: KernelRef[Any]
    config: Any
    block_v: int
    threads: int
    shared: int
    arguments: Mapping[str, Any] = {}
    """Those that only this kernel takes."""


def _fewest_segments(traits: Traits) -> int:
    """Two passes take twice the time of one, and probes for a dense M as much again."""
    return 4 if traits.dplr else 3


def choose_segments(problem: Problem, spare: int, shortest: int) -> int:
    """The segments in a row of the batch. `spare` is how many times over the card could hold one sequence's blocks.

    No segment is under `shortest` tokens, and each adds to the combine. Packed sequences are planned for the case that
    one has nearly all the tokens, and the kernel cuts only those that are long enough to gain.
    """
    length = problem.tokens - problem.sequences + 1 if problem.packed else problem.mean_length
    spare = spare if problem.packed else spare // max(problem.sequences, 1)
    most = math.isqrt(max(length, 0)) if problem.dim_k <= MOST_COMBINED_KEYS else 1
    return count_segments(spare, length, shortest, fewest=_fewest_segments(problem.traits), most=most)


def _cut(problem: Problem, length: int, segments: int) -> dict[str, int]:
    """The fields of `Sizes` that cut a time axis of `length` into at most `segments`."""
    tokens = segment_length(length, segments, CHUNK)
    if tokens >= length:
        return {}
    segments = ceil_div(length, tokens)
    uncut = min(_fewest_segments(problem.traits), segments) - 1 if problem.packed else 1
    return {"segments": segments, "segment_length": tokens, "longest_uncut": uncut * tokens}


class SegmentedKernel(Kernel[Problem, Config]):
    """A forward kernel of the recurrence. Its config has a field `segments`."""

    retry_waits: ClassVar[bool] = False
    """Whether the retry forgoes an early launch, which would crowd its blocks onto the first SMs to be free."""

    @abstractmethod
    def prepare(self, program: Program, problem: Problem, operands: Operands) -> Operands:
        """The operands in a layout that the kernel takes. If `o` is another view, it is copied back."""

    @abstractmethod
    def plan_pass(
        self, program: Program, problem: Problem, config: Config, operands: Operands, traits: Traits, rows: int
    ) -> Pass:
        """The pass over a state of `rows` rows."""

    @abstractmethod
    def retry_with(self, problem: Problem, config: Config, hardware: Hardware) -> "RecurrentConfig | None":
        """How `Recurrent` runs the flagged heads again, unless `config` follows the definition itself."""

    def launch(
        self, program: Program, problem: Problem, config: Any, operands: Operands, only: Flags | None = None
    ) -> None:
        """A retry has the flags that pick its heads, `only`."""
        (batch, length), dim_v = operands.o.shape[:2], problem.dim_v
        prepared, again = self.prepare(program, problem, operands), self.retry_with(problem, config, program.hardware)
        traits = replace(problem.traits, types=prepared.inputs.types)
        varlen = make_varlen(program, batch, length, operands.cu_seqlens, prepared.o)
        varlen = varlen._replace(faults=Faults()) if only else varlen
        plan = self.plan_pass(program, problem, config, prepared, traits, dim_v)
        cut = _cut(problem, length, config.segments)
        sizes = _sizes(problem, prepared, plan, dim_v, cut)
        failed = make_flags(program, problem, sizes.tiles * plan.threads // 32)[0] if again else Flags()

        starts, retry = State(), Retry(only or Flags(), failed)
        if cut:
            rows = dim_v + (problem.dim_k if traits.dplr else 1)
            summaries, starts = (
                _segment_states(program, problem, _count_cuts(varlen, sizes), count) for count in (rows, dim_v)
            )
            first = self.plan_pass(program, problem, config, prepared, replace(traits, summary=True), rows)
            tall = _sizes(problem, prepared, first, rows, cut)
            _run(program, first, prepared._replace(final=summaries), State(), varlen, tall, Retry(retry.only))
            _combine(program, problem, summaries, starts, varlen, tall, retry)
        _run(program, plan, prepared, starts, varlen, sizes, retry)
        copy_back(program, (operands.o, prepared.o))
        if again:
            if self.retry_waits:
                program.forgo_early_launch()
            Recurrent().launch(program, problem, again, operands, failed)


def make_flags(program: Program, problem: Problem, count: int) -> tuple[Flags, View]:
    view = program.scratch((problem.sequences, problem.heads, count), dtypes.INT32)
    return Flags(view.address, count), view


def _sizes(problem: Problem, operands: Operands, plan: Pass, rows: int, cut: dict[str, int]) -> Sizes:
    return sizes_of(problem, operands.inputs, tiles=max(ceil_div(rows, plan.block_v), 1), rows=rows)._replace(**cut)


def _count_cuts(varlen: Varlen, sizes: Sizes) -> int:
    """The numbers that `access.next_cut` can give."""
    return (sizes.segments - 1) * (1 if is_packed(varlen) else varlen.sequences)


def _run(
    program: Program, plan: Pass, operands: Operands, starts: State, varlen: Varlen, sizes: Sizes, retry: Retry
) -> None:
    """Launch a pass. A summary leaves out the last segment of each sequence."""
    tokens, states = as_tokens(operands.inputs, operands.o), as_states(operands.initial, starts, operands.final)
    arguments = Arguments(
        tokens=tokens, states=states, varlen=varlen, sizes=sizes, scale=operands.scale, retry=retry, **plan.arguments
    )
    grid = (_count_cuts(varlen, sizes) + varlen.sequences * plan.config.traits.outputs) * sizes.heads * sizes.tiles
    program.launch(plan.kernel, plan.config, arguments, grid=grid, block=plan.threads, shared=plan.shared)


def _segment_states(program: Program, problem: Problem, cuts: int, rows: int) -> State:
    outer, dtype = (cuts, problem.heads), problem.traits.accumulator
    phase = program.scratch((*outer, 1, problem.pairs), dtype) if problem.traits.rotates else None
    return State(program.scratch((*outer, rows, problem.dim_k), dtype), phase)


def _combine(
    program: Program, problem: Problem, summaries: State, starts: State, varlen: Varlen, sizes: Sizes, retry: Retry
) -> None:
    traits = problem.traits
    config = CombineConfig(traits.accumulator, traits.dplr, traits.rotates, max(next_power_of_two(problem.dim_k), 32))
    sizes = sizes._replace(tiles=max(ceil_div(problem.dim_v, config.rows), 1))
    items = ceil_div(varlen.length, sizes.longest_uncut) if is_packed(varlen) else varlen.sequences
    program.launch(
        _SEGMENTS_COMBINE,
        config,
        Arguments(summaries=as_state(summaries), starts=as_state(starts), varlen=varlen, sizes=sizes, retry=retry),
        grid=items * problem.heads * sizes.tiles,
        block=(config.columns, config.rows),
        shared=config.shared.nbytes,
    )


# The chunked kernel


@stable_ids(state_warps="row_warps")
@dataclass(frozen=True)
class ChunkedConfig:
    state_warps: int
    chunks: int = 4
    stages: int = 3
    segments: int = 1


def _most_state_warps(problem: Problem) -> int:
    """The most whose rows of the state fit in the registers."""
    return 8 if problem.dim_k <= MOST_KEYS // 2 else 4


def _fewest_warps(rows: int, most_warps: int) -> int:
    """The fewest warps in a block that cover `rows` in the fewest blocks."""
    warps = ceil_div(rows, WARP_ROWS)
    return ceil_div(warps, ceil_div(warps, most_warps))


def aligned_operand(program: Program, view: View, dtype: DType) -> View:
    if in_vectors(view, dtype):
        return view
    source = view.restride((*view.distinct().shape[:3], view.shape[3]), view.strides)
    padded = copies.repack(program, source, dtype, zero_padding=True)
    return padded.broadcast_to((*view.shape[:3], padded.shape[3]))


class Chunked(SegmentedKernel[ChunkedConfig]):
    name = "chunked"
    kernel: ClassVar[KernelRef[Any]] = _CHUNKED_FWD
    takes: ClassVar[tuple[DType, ...]] = (dtypes.BFLOAT16, dtypes.FLOAT16)

    def pipelines(self, traits: Traits) -> list[tuple[int, int]]:
        """Its chunks and stages, best first. A decay for each key needs producers more than it needs loads ahead."""
        return [(chunks, stages) for chunks in (4, 3, 2, 1) for stages in (3, 2)[: 1 + traits.per_key_decay]]

    def declines(self, problem: Problem, hardware: Hardware) -> str | None:
        traits = problem.traits
        if traits.dtype not in self.takes:
            return f"it takes {' and '.join(dtype.name for dtype in self.takes)}"
        if hardware.capability < (8, 0):
            return "it needs compute capability 8.0"
        if not (0 < problem.dim_k <= MOST_KEYS and problem.dim_v):
            return f"it takes 1 to {MOST_KEYS} keys, and at least one value"
        others = {dtype for name, dtype in traits.types if name in _OPERANDS} - {traits.dtype}
        if traits.dtype == dtypes.FLOAT16 and others:
            return "an operand of another dtype might overflow float16"
        if not any(self._shapes(problem, hardware)):
            return "a chunk does not fit in shared memory"
        return None

    def defers(self, problem: Problem, hardware: Hardware) -> str | None:
        return "the sequences are too short to fill a chunk" if problem.mean_length < _SHORTEST_CHUNKED else None

    def choose(self, problem: Problem, hardware: Hardware) -> ChunkedConfig:
        config = next(self._shapes(problem, hardware))
        spare = hardware.multiprocessors // (problem.heads * ceil_div(problem.dim_v, WARP_ROWS * config.state_warps))
        segments = choose_segments(problem, spare, _SHORTEST_CHUNKED_SEGMENT)
        if (
            problem.traits.dplr
            and not problem.packed
            and 4 <= spare // problem.sequences <= 5
            and config.state_warps > 4
        ):
            return replace(config, state_warps=ceil_div(config.state_warps, 4))  # so few segments do not repay probes
        if segments == 1 and spare >= 2 * problem.sequences and config.state_warps > 4:
            return replace(config, state_warps=ceil_div(config.state_warps, 2))
        return replace(config, segments=segments)

    def candidates(self, problem: Problem, hardware: Hardware) -> Iterator[ChunkedConfig]:
        best = self.choose(problem, hardware)
        others = (replace(shape, segments=best.segments) for shape in self._shapes(problem, hardware))
        yield from dict.fromkeys((best, replace(best, segments=1), *others))

    def _shapes(self, problem: Problem, hardware: Hardware) -> Iterator[ChunkedConfig]:
        most = _most_state_warps(problem)
        for warps in dict.fromkeys(_fewest_warps(problem.dim_v, count) for count in (most, most // 2)):
            for chunks, stages in self.pipelines(problem.traits):
                config = ChunkedConfig(warps, chunks, stages)
                if self._layout(problem, problem.traits, config).shared.nbytes <= hardware.shared_per_block:
                    yield config

    def _layout(self, problem: Problem, traits: Traits, config: ChunkedConfig) -> ChunkLayout:
        keys = max(next_power_of_two(problem.dim_k), 32)
        pairs = round_up(max(problem.pairs, 1), 32) if traits.rotates else 0
        return ChunkLayout(traits, keys, pairs, config.state_warps, config.chunks, config.stages)

    def prepare(self, program: Program, problem: Problem, operands: Operands) -> Operands:
        traits, inputs = problem.traits, operands.inputs._asdict()
        for name, view in inputs.items():
            if view is not None and name in _OPERANDS:
                inputs[name] = aligned_operand(program, view, traits.dtype)
            elif view is not None and (name == "angles" or (name == "log_decay" and traits.per_key_decay)):
                inputs[name] = aligned_operand(program, view, view.dtype)
        o = writable(program, operands.o, operands.o.dtype)
        return operands._replace(o=o, inputs=operands.inputs._replace(**inputs))

    def retry_with(self, problem: Problem, config: ChunkedConfig, hardware: Hardware) -> "RecurrentConfig":
        return RecurrentConfig()

    def plan_pass(
        self, program: Program, problem: Problem, config: ChunkedConfig, operands: Operands, traits: Traits, rows: int
    ) -> Pass:
        layout = self._layout(problem, traits, config)
        if traits.summary:
            # With no q there is room for one more warp, which spares the probes a block of their own.
            wider = replace(
                layout, state_warps=_fewest_warps(rows, _most_state_warps(problem) + (layout.block_k < MOST_KEYS))
            )
            layout = wider if wider.shared.nbytes <= program.hardware.shared_per_block else layout
        return Pass(self.kernel, layout, layout.block_v, layout.threads, layout.shared.nbytes)


class ChunkedBf16x6(Chunked):
    name = "chunked_bf16x6"
    kernel = _CHUNKED_FWD_BF16X6
    takes = (dtypes.FLOAT32,)
    retry_waits = True

    def pipelines(self, traits: Traits) -> list[tuple[int, int]]:
        """A fifth producer would cost the consumers a third of their registers, and Mamba-3's phases need a second."""
        return [(4, 1), (3, 1), (2, 1)]

    def defers(self, problem: Problem, hardware: Hardware) -> str | None:
        if not hardware.splits_float32:
            return "this card's tensor cores are under six times as fast as its float32 units"
        side = 64 if problem.traits.dplr or problem.traits.per_key_decay or problem.traits.rotates else 32
        if min(problem.dim_k, problem.dim_v) < WARP_ROWS or problem.dim_k * problem.dim_v < side * side:
            return "the state is too small to repay the work on each chunk"
        # On shorter sequences it gains little, and with its retry it takes up to twice the plain kernel's time.
        return "the sequences are shorter than 16 chunks" if problem.mean_length < 16 * CHUNK else None

    def retry_with(self, problem: Problem, config: ChunkedConfig, hardware: Hardware) -> "RecurrentConfig":
        """Ordinary finite data can defeat the split, so its retry is all that `Recurrent` would have done."""
        return Recurrent().choose(problem, hardware)

    def _layout(self, problem: Problem, traits: Traits, config: ChunkedConfig) -> ChunkLayout:
        return Bf16x6Layout(**vars(super()._layout(problem, traits, config)), planes=planes_for(problem.precision))


# The recurrent kernel


@dataclass(frozen=True)
class RecurrentConfig:
    segments: int = 1


def _is_light(traits: Traits) -> bool:
    """Whether a thread can do with 128 registers. Other traits take up to twice as many."""
    return not (traits.rotates or traits.per_key_decay) and traits.accumulator.itemsize == 4


def split_row(keys: int) -> tuple[int, int, int]:
    """The lanes that hold a row of `keys` entries, the runs of each lane, and the rows that they hold together."""
    runs = next_power_of_two(ceil_div(keys, RUN))
    if runs <= 4 * 32:
        lanes = min(max(runs // 2, 1), 32)
        return lanes, runs // lanes, RUN
    return MOST_THREADS, ceil_div(keys, RUN * MOST_THREADS), 1


class Recurrent(SegmentedKernel[RecurrentConfig], SlotKernel[Problem, RecurrentConfig]):
    name = "recurrent"

    def choose(self, problem: Problem, hardware: Hardware) -> RecurrentConfig:
        lanes, _, rows = split_row(problem.dim_k)
        threads = problem.heads * round_up(lanes * ceil_div(problem.dim_v, rows), 32)
        threads_per_sm = _BUSY_THREADS if _is_light(problem.traits) else _BUSY_THREADS // 2
        spare = hardware.multiprocessors * threads_per_sm // threads if threads and problem.dim_k else 1
        return RecurrentConfig(choose_segments(problem, spare, _SHORTEST_RECURRENT_SEGMENT))

    def candidates(self, problem: Problem, hardware: Hardware) -> Iterator[RecurrentConfig]:
        segments = self.choose(problem, hardware).segments
        yield from map(RecurrentConfig, sorted({1, segments, 2 * segments - 1}))

    def takes_pool(self, problem: Problem, config: RecurrentConfig, pool: View) -> bool:
        return config.segments == 1

    def prepare(self, program: Program, problem: Problem, operands: Operands) -> Operands:
        return operands

    def plan_pass(
        self, program: Program, problem: Problem, config: RecurrentConfig, operands: Operands, traits: Traits, rows: int
    ) -> Pass:
        (lanes, runs, thread_rows), given = split_row(problem.dim_k), operands.inputs
        wide = (operands.o, given.q, given.k, given.v, given.z, given.a, given.b)
        views = (*wide, given.log_decay if traits.per_key_decay else None)
        vectors = all(view.vectorizable(RUN) for view in views if view is not None)
        matrices = [view for view in (operands.initial.matrix, operands.final.matrix) if view is not None]
        axes = (axis for axis in (3, 2) if all(view.vectorizable(RUN, axis) for view in matrices))
        state_axis = next(axes, None) if config.segments == 1 else None
        steps = problem.mean_length < _SHORTEST_CHUNKED and traits.accumulator == dtypes.FLOAT32
        light = (steps or _is_light(traits)) and vectors and runs <= 2 and lanes <= 32
        blocks = (_STEP_BLOCKS if steps else _BUSY_THREADS // THREADS) if light else 1
        threads, buffers = recurrent_threads(rows, lanes, thread_rows), 8 if traits.normalize_qk else 4
        interleave = threads // lanes if steps and state_axis == 2 and threads == THREADS and 4 <= lanes <= 32 else 1
        shared = max(
            buffers * REDUCTION_BYTES * (lanes > 32), GroupShape(lanes, interleave).shared_bytes * (interleave > 1)
        )
        pool, pool_dtype = operands.pool or Pool(), matrices[0].dtype if operands.pool else None
        layout = RecurrentLayout(traits, lanes, runs, thread_rows, vectors, state_axis, blocks, pool_dtype, interleave)
        return Pass(_RECURRENT_FWD, layout, threads // lanes * thread_rows, threads, shared, {"pool": pool})

    def retry_with(self, problem: Problem, config: RecurrentConfig, hardware: Hardware) -> RecurrentConfig | None:
        return RecurrentConfig() if config.segments > 1 else None


def recurrent_threads(rows: int, lanes: int, thread_rows: int, most: int = THREADS) -> int:
    return max(min(round_up(lanes * ceil_div(rows, thread_rows), 32), most), lanes, 32)


# From an op to the kernels

KERNELS = (Chunked(), ChunkedBf16x6(), Recurrent())


def state_as(program: Program, state: State, dtype: DType) -> State:
    return State._make(x if x is None or x.dtype == dtype else copies.contiguous(program, x, dtype) for x in state)


def lower_recurrence(
    program: Program,
    rule: UpdateRule,
    result: Any,
    inputs: Inputs,
    initial: Any,
    cu_seqlens: View | None,
    *,
    return_state: bool,
    precision: str,
    scale: float = 1.0,
    transposed: bool = False,
    slots: Slots | None = None,
    **optional: Any,
) -> None:
    """The views are in the op's own shapes. `transposed` says that it keeps its state as keys by values.

    The `optional` settings are fields of `Traits`.
    """
    o, final = split_result(result, return_state)
    inputs = for_each_head(inputs_on_four_axes(inputs), o.shape[:3])
    traits = traits_for(rule, o.dtype, inputs, **optional)
    problem = Problem.of(traits, inputs, cu_seqlens, precision if o.dtype == dtypes.FLOAT32 else "highest")

    def operands_with(initial: State, final: State, pool: Pool | None = None) -> Operands:
        initial, final = (state_on_four_axes(state, transposed) for state in (initial, final))
        initial = initial if pool else state_as(program, initial, traits.accumulator)
        return Operands(o, inputs, initial, final, cu_seqlens, scale, pool)

    if slots is None:
        program.dispatch(KERNELS, problem, operands_with(as_parts(initial), as_parts(final)))
        return
    # All the blocks of a head read Mamba-3's other parts, and one writes them, so those are never updated in place.
    matrix, *others = filter(None, as_parts(slots.pools if traits.rotates else slots.pools[0]))
    with slots.gathered(*others) as (before, after):

        def bind(initial: View, final: View, pool: Pool | None = None) -> Operands:
            return operands_with(State(initial, *before), State(final, *after), pool)

        slots.dispatch(KERNELS, problem, matrix, bind)
