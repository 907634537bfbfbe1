"""The backward pass's problem, and the launches that run before and after each of its kernels."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from numbakern.arrays.reductions.lowering import lower_reduction
from numbakern.attention.backward.params import (
    CONSUMERS,
    DQ_PART_BYTES,
    PROCESS_THREADS,
    Gradient,
    OverflowArguments,
    ProcessConfig,
    Saved,
    Workspace,
)
from numbakern.attention.params import Schedule, accumulator_scalar, as_heads
from numbakern.attention.problem import KernelTraits, Operands, Problem, Traits
from numbakern.base import dtypes
from numbakern.base.hardware import Hardware
from numbakern.base.integers import ceil_div, round_up
from numbakern.base.kernel_ref import KernelRef
from numbakern.base.stable_ids import stable_ids
from numbakern.call.program import Program
from numbakern.call.staging import copy_back, readable, writable
from numbakern.call.view import View, tensor_of
from numbakern.compiler.parameters import Arguments

if TYPE_CHECKING:
    import numbakern.attention.backward.overflow
    import numbakern.attention.backward.preprocess

_LEAST_WAVES = 2
"""With fewer waves of tiles of keys, a group's heads are divided among blocks."""

_PREPROCESS = KernelRef("attention_bwd_preprocess", lambda: numbakern.attention.backward.preprocess.build)
_OVERFLOW = KernelRef("attention_bwd_overflow", lambda: numbakern.attention.backward.overflow.build)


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


def preprocess(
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


def redo_overflows(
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


def with_gradients(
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
