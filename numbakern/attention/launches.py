"""The launches around every attention kernel: the combine of split-KV, and those that stand in for an empty call."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from numbakern.attention.params import (
    COMBINE_THREADS,
    PARTIAL_EXTRAS,
    Output,
    Partials,
    accumulator_scalar,
    as_heads,
    as_indices,
)
from numbakern.attention.problem import Operands, Problem
from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.base.integers import ceil_div
from numbakern.base.kernel_ref import KernelRef
from numbakern.call import copies
from numbakern.call.program import Program
from numbakern.call.staging import copy_back, writable
from numbakern.call.view import View, tensor_of
from numbakern.compiler.parameters import (
    Arguments,
)

if TYPE_CHECKING:
    import numbakern.attention.decode.combine
    import numbakern.attention.paged_kv

_CHECK_THREADS = 128
_FEW_SPLITS = 4

_COMBINE = KernelRef("attention_combine", lambda: numbakern.attention.decode.combine.build)
_CHECK_LENGTHS = KernelRef("attention_check_lengths", lambda: numbakern.attention.paged_kv.build_check_lengths)


def output(o: View | None, head_dim_v: int, splits: int, split_stride: int, final: Operands | None = None) -> Output:
    """With `final`, those operands' sinks count, and the lse and the statistics that they ask for are written too."""
    lse, statistics = (as_heads(view) for view in ((final.lse, final.statistics) if final else (None, None)))
    return Output(
        o=as_heads(o),
        lse=lse,
        statistics=statistics,
        head_dim_v=head_dim_v,
        splits=splits,
        split_stride=split_stride,
        sinks=tensor_of(final and final.sinks, 1),
    )


Launch = Callable[[View, Output], None]


def with_output(program: Program, problem: Problem, operands: Operands, launch: Launch, splits: int = 1) -> None:
    """Call `launch` with a view to write and its `Output`, and record the combine or the copy that must follow."""
    o, traits = operands.o, problem.traits
    if splits > 1:
        partials = program.scratch((splits, *o.shape[:3], traits.head_dim_v + PARTIAL_EXTRAS), traits.accumulator)
        sizes = o.shape[-1], splits, partials.strides[0]
        launch(partials[0], output(partials[0], *sizes))
        launch_combine(program, problem, operands, partials[0], output(o, *sizes, operands), *sizes[1:])
        return
    stored = writable(program, o, o.dtype)
    launch(stored, output(stored, o.shape[-1], 1, 0, operands))
    copy_back(program, (o, stored))


@dataclass(frozen=True)
class CombineConfig:
    dtype: DType
    columns: int
    """The columns of a row that one warp takes. With fewer, it reads more splits at once."""
    sinks: DType | None = None
    mixed: bool = False
    """Whether the rows are those of the packed sequences that decode: the ones with few enough queries."""


def launch_combine(
    program: Program,
    problem: Problem,
    operands: Operands,
    partials: View,
    out: Output,
    splits: int,
    stride: int,
    split_ranges: int = 0,
) -> None:
    """Combine `splits` that lie `stride` bytes apart. With `split_ranges`, that is only their usual count."""
    traits = problem.traits
    mixed = traits.packed and bool(split_ranges)
    batch, seqlen_q = 1 if traits.packed and not mixed else problem.batch, partials.shape[2]
    config = CombineConfig(traits.dtype, 128 if splits <= _FEW_SPLITS else 16, traits.sinks, mixed)
    warps = batch * problem.heads * seqlen_q * ceil_div(traits.head_dim_v, config.columns)
    arguments = Arguments(
        partials=Partials(
            o=as_heads(partials),
            splits=splits,
            split_stride=stride,
            split_ranges=split_ranges,
            heads_in_set=partials.shape[1],
        ),
        out=out,
        scale=accumulator_scalar(traits.dtype, 1.0 if traits.prescaled else operands.scale),
        batches=batch,
        heads=problem.heads,
        seqlen_q=seqlen_q,
        padded_dim=traits.head_dim_v,
        warps=warps,
        q_lengths=as_indices(
            program, operands.q_lengths if mixed or operands.sinks else None, problem.batch + traits.packed
        ),
        sequences=problem.batch if traits.packed else 0,
        tokens=problem.seqlen_q,
    )
    program.launch(_COMBINE, config, arguments, grid=ceil_div(32 * warps, COMBINE_THREADS), block=COMBINE_THREADS)


def launch_if_empty(program: Program, problem: Problem, operands: Operands, fills: Any) -> bool:
    """If there are no queries or no keys, fill each view of `fills` with its value, and check the lengths and pages."""
    if problem.batch and problem.seqlen_k and operands.q.size and operands.k.size:
        return False
    for view, value in fills:
        if view:
            copies.fill(program, view, value)
    if problem.ragged:
        seqlens, paged_kv = problem.seqlen_info(program, operands), problem.paged_kv(program, operands)
        arguments = Arguments(seqlens=seqlens, paged_kv=paged_kv, faults=problem.faults(program))
        grid = ceil_div(problem.batch + 1, _CHECK_THREADS)
        program.launch(_CHECK_LENGTHS, _CHECK_THREADS, arguments, grid=grid, block=_CHECK_THREADS)
    return True


def with_unused_key(program: Program, problem: Problem, operands: Operands) -> Operands:
    """For a call that has sinks but no keys: one key for the kernels to load, and lengths of 0 that hide it."""
    (batch, heads), packed = operands.q.shape[:2], problem.traits.packed
    key, zero = program.scratch(operands.q.shape[-1:], operands.o.dtype), program.scratch((1,), dtypes.INT32)
    value = program.scratch(operands.o.shape[-1:], operands.o.dtype)
    for view in (key, value, zero):
        copies.fill(program, view)
    k, v = (view.broadcast_to((batch, heads, 1, *view.shape)) for view in (key, value))
    return operands._replace(
        k=k, v=v, mask=None, kv_lengths=zero.broadcast_to((problem.batch + packed,)), page_table=None
    )
