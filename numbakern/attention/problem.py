"""One attention call as the kernels see it, and the arguments and launches that all of their plans share."""

import math
import numbers
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

import numpy as np

from numbakern.attention import checks
from numbakern.attention.params import (
    Faults,
    Output,
    PagedKV,
    Partials,
    Schedule,
    ScoreParams,
    SeqlenInfo,
    TmaSource,
    as_heads,
    as_indices,
    as_paged_kv,
)
from numbakern.base import dtypes
from numbakern.base.axes import as_number
from numbakern.base.dtypes import DType
from numbakern.base.functions import UserFunction
from numbakern.base.hardware import Hardware
from numbakern.base.integers import ceil_div, round_up
from numbakern.base.kernel_ref import KernelRef
from numbakern.base.precision import as_precision, planes_for
from numbakern.base.stable_ids import stable_ids
from numbakern.call import copies
from numbakern.call.program import Program
from numbakern.call.view import VECTOR_BYTES, View
from numbakern.compiler.parameters import Arguments, Tensor, as_scalar

if TYPE_CHECKING:
    import numbakern.attention.decode.combine
    import numbakern.attention.paged_kv

Config = TypeVar("Config")

LONGEST = 2**29
"""The limit on a sequence's tokens, so that sums of positions and windows fit in 32 bits."""
BOX_COLUMNS = 64
"""The elements of a half type in one 128-byte row of a TMA box."""
ROW_THREADS = 16
"""The threads of a SIMT kernel that share rows."""
PARTIAL_EXTRAS = 4
"""The columns that follow the values in a split's row: its row_max, its row_sum, and padding."""
COMBINE_THREADS = 256
LARGEST_SPLIT_SCORE = 128.0
"""Ahead of a backward pass, a float32 row whose `row_max` has a greater magnitude is computed on ordinary cores.

The backward pass must do the same, since a unit in the last place of a huge score is a large factor in its p. Below
this, the two passes need only agree to within rounding, so each may choose its own kernel.
"""
_CHECK_THREADS = 128
_FEW_SPLITS = 4
_LARGEST_TENSOR_CORE_HEAD = 256
_SWIZZLED_ROWS = 8
_ORDINARY_SCALES = (1e-12, 1e12)
"""A scale between these can wait until the exponential: it keeps the scores' order, and nothing over- or underflows."""

_COMBINE = KernelRef("attention_combine", lambda: numbakern.attention.decode.combine.build)
_CHECK_LENGTHS = KernelRef("attention_check_lengths", lambda: numbakern.attention.paged_kv.build_check_lengths)


class Settings(NamedTuple):
    """What the three ops share: which keys a query sees, and how they are scored."""

    window: tuple[int | None, int | None]
    """The keys that a query sees to the left and to the right of its own position. None is all of them."""
    scale: float | None
    softcap: float | None
    score_mod: UserFunction | None
    return_lse: bool
    precision: str = "highest"
    return_statistics: bool = False
    """For the backward pass: each query's row_max and log(row_sum), (..., 2), which their sum would round off.

    `p = exp((s - row_max) * softmax_scale - log(row_sum))`, where `softmax_scale` is the part of the scale that the
    kernels put off until the exponential. A query that sees no key has the row_max -inf.
    """

    def returned(self, result: Any, lse: Any, statistics: Any) -> Any:
        """Those of the three that the op returns."""
        extras = (lse,) * self.return_lse + (statistics,) * self.return_statistics
        return (result, *extras) if extras else result

    def among(self, returned: Any) -> tuple[Any, Any, Any]:
        """The reverse: all three, with None for one that is not returned."""
        if not (self.return_lse or self.return_statistics):
            return returned, None, None
        return returned[0], returned[1] if self.return_lse else None, returned[-1] if self.return_statistics else None

    def scale_for(self, head_dim: int) -> float:
        return head_dim**-0.5 if self.scale is None else self.scale


def as_settings(
    causal: Any, window: Any, scale: Any, softcap: Any, score_mod: Any, return_lse: Any, precision: Any = "highest"
) -> Settings:
    left, right = (None, None) if window is None else _window(window)
    cap = _number("softcap", softcap)
    if cap is not None and cap <= 0:
        raise ValueError(f"softcap is {softcap!r}; expected a positive number, or None for no cap")
    function = None if score_mod is None else UserFunction("score_mod", score_mod)
    if function is not None:
        function.require_arguments(5)
    window = left, 0 if as_flag("causal", causal) else right
    with_lse = as_flag("return_lse", return_lse)
    return Settings(window, _number("scale", scale), cap, function, with_lse, as_precision(precision))


def as_flag(name: str, value: Any) -> bool:
    if not isinstance(value, int | np.bool_ | np.integer):
        raise TypeError(f"{name} is {value!r}; expected True or False")
    return bool(value)


def _window(window: Any) -> tuple[int | None, int | None]:
    try:
        left, right = (None if side is None else operator.index(side) for side in window)
    except (TypeError, ValueError):
        raise TypeError(f"window is {window!r}; expected (left, right), each an integer or None") from None
    if min(left or 0, right or 0) < 0:
        raise ValueError(f"window is {window!r}; expected sides that are not negative, or None for no limit")
    return left, right


def _number(name: str, value: Any) -> float | None:
    if value is None:
        return None
    number = as_number(value)
    if not isinstance(number, numbers.Real):
        raise TypeError(f"{name} is {value!r}; expected a real number")
    if not math.isfinite(number):
        raise ValueError(f"{name} is {value!r}; expected a finite number")
    return float(number)


@stable_ids(mask_vector="mask_run")
@dataclass(frozen=True)
class Features:
    """The traits of a call that are compiled into its kernels."""

    dtype: DType
    head_dim: int
    head_dim_v: int
    """Both head sizes are rounded up to 16."""
    packed: bool = False
    paged: bool = False
    windowed: bool = False
    """Whether a query may be kept from the first keys. The limit on the right is a run-time argument."""
    mask: DType | None = None
    mask_vector: int = 1
    """The neighbouring entries of the mask that one load can read."""
    capped: bool = False
    score_mod: UserFunction | None = None
    prescaled: bool = False
    """Whether scores are scaled first. If nothing else changes them, the scale rides along in the exponential."""

    @property
    def accumulator(self) -> DType:
        return dtypes.computed_as(self.dtype)

    @property
    def chunk_columns(self) -> int:
        """The columns of K or V that a SIMT kernel holds at once: 16 bytes of accumulator for each thread of a row."""
        return ROW_THREADS * 16 // self.accumulator.itemsize


@dataclass(frozen=True)
class Variant(Generic[Config]):
    """All that a builder compiles from."""

    features: Features
    config: Config
    split_kv: bool = False
    """Whether a block takes only a range of the keys, and leaves its partial result for the combine kernel."""
    page_rows: int = 0
    """The keys that one TMA box takes from a page."""


@stable_ids("attention", seqlen_q="queries", seqlen_k="keys", window_left="left", window_right="right")
@dataclass(frozen=True)
class Problem:
    features: Features
    batch: int
    heads: int
    kv_heads: int
    seqlen_q: int
    seqlen_k: int
    """These two are the room for each sequence, or for all of them if they are packed."""
    window_left: int = LONGEST
    window_right: int = LONGEST
    ragged: bool = False
    """Whether lengths are read on the device."""
    page_size: int = 0
    planes: int = 3
    """The bfloat16 planes into which `precision` lets a kernel split float32 operands."""

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads

    @property
    def typical_queries(self) -> int:
        return ceil_div(self.seqlen_q, self.batch) if self.features.packed else self.seqlen_q

    @property
    def typical_keys(self) -> int:
        """The keys that one sequence's queries see between them."""
        keys = ceil_div(self.seqlen_k, self.batch) if self.features.packed else self.seqlen_k
        return min(keys, self.window_left + self.typical_queries)

    @property
    def uneven(self) -> bool:
        """Whether some tiles of queries see more keys than others."""
        return self.ragged or self.window_right < self.seqlen_q

    def tiles(self, tokens: int, block: int, heads: int, pack_gqa: int = 1) -> Schedule:
        """The schedule for tiles of `block` rows of the queries or of the keys, one batch-head after another."""
        packed, rows = self.features.packed, tokens * pack_gqa
        batch_heads = heads if packed else self.batch * heads
        m_blocks = rows // block + self.batch if packed else ceil_div(rows, block)
        tiles = batch_heads * m_blocks
        return Schedule(
            tiles=tiles, batch_heads=batch_heads, m_blocks=m_blocks, l2_group=1, heads=heads, pack_gqa=pack_gqa
        )

    def schedule(self, hardware: Hardware, block_m: int, pack_gqa: int) -> Schedule:
        """The forward pass's schedule, for tiles of `block_m` rows that `pack_gqa` heads share."""
        schedule, l2_group = (
            self.tiles(self.seqlen_q, block_m, self.heads // pack_gqa, pack_gqa),
            self.group // pack_gqa,
        )
        if self.uneven:  # as many batch-heads as have their K and V in half of L2, in groups of equal size
            features, kv_heads = self.features, schedule.batch_heads // l2_group
            kv_bytes = self.seqlen_k * (features.head_dim + features.head_dim_v) * features.dtype.itemsize
            l2_group *= ceil_div(kv_heads, ceil_div(kv_heads, max(hardware.l2_bytes // 2 // kv_bytes, 1)))
        return schedule._replace(l2_group=l2_group)


class Operands(NamedTuple):
    """Views as (batch, heads, tokens, head_dim). Packed sequences are one batch, and pages stand for the batch."""

    o: View
    lse: View | None
    statistics: View | None
    q: View
    k: View
    v: View
    settings: Settings
    mask: View | None = None
    q_lengths: View | None = None
    kv_lengths: View | None = None
    """For packed sequences, these two are `cu_seqlens`."""
    page_table: View | None = None

    @property
    def scale(self) -> float:
        return self.settings.scale_for(self.q.shape[-1])


def pose(operands: Operands, packed: bool) -> tuple[Problem, Operands]:
    """The problem, and its operands with the mask broadcast."""
    o, _, _, q, k, v, settings, mask, q_lengths, kv_lengths, page_table = operands
    batch, heads, seqlen_q, head_dim = q.shape
    page_size = k.shape[2] if page_table else 0
    seqlen_k = page_table.shape[1] * page_size if page_table else k.shape[2]
    if packed and q_lengths:
        batch = q_lengths.shape[0] - 1

    mask = mask and mask.broadcast_to((batch, heads, seqlen_q, seqlen_k))
    left, right = (LONGEST if side is None else min(side, LONGEST) for side in settings.window)
    ordinary = _ORDINARY_SCALES[0] < operands.scale < _ORDINARY_SCALES[1] and o.dtype in dtypes.HALVES
    features = Features(
        o.dtype,
        round_up(head_dim, 16),
        round_up(v.shape[-1], 16),
        packed=packed,
        paged=page_table is not None,
        windowed=left < LONGEST,
        mask=mask.dtype if mask else None,
        mask_vector=2 if mask and mask.vectorizable(2) and not settings.score_mod else 1,
        capped=settings.softcap is not None,
        score_mod=settings.score_mod,
        prescaled=bool(mask or settings.softcap or settings.score_mod or not ordinary),
    )
    ragged = bool(q_lengths or kv_lengths)
    planes = planes_for(settings.precision if o.dtype == dtypes.FLOAT32 else "highest")
    problem = Problem(features, batch, heads, k.shape[1], seqlen_q, seqlen_k, left, right, ragged, page_size, planes)
    return problem, operands._replace(mask=mask)


def has_keys(problem: Problem, operands: Operands) -> bool:
    return bool(problem.batch and problem.seqlen_k and operands.k.size)


def declines_tensor_cores(problem: Problem, hardware: Hardware) -> str | None:
    features = problem.features
    if features.dtype not in dtypes.HALVES:
        return "it takes bfloat16 and float16"
    if features.dtype == dtypes.BFLOAT16 and hardware.capability < (8, 0):
        return "bfloat16 needs compute capability 8.0"
    if max(features.head_dim, features.head_dim_v) > _LARGEST_TENSOR_CORE_HEAD:
        return f"it takes head sizes up to {_LARGEST_TENSOR_CORE_HEAD}"
    return None


def declines_tma(problem: Problem, hardware: Hardware) -> str | None:
    if not hardware.hopper:
        return "it needs compute capability 9.0"
    if problem.page_size % _SWIZZLED_ROWS:
        return f"it needs a page size that is a multiple of {_SWIZZLED_ROWS}"
    return declines_tensor_cores(problem, hardware)


# Arguments


def readable(program: Program, view: View, dtype: DType) -> View:
    """`view`, or a copy of it, whose rows are whole vectors of `dtype`."""
    if view.dtype == dtype and view.vectorizable(VECTOR_BYTES // view.itemsize):
        return view
    return copies.repack(program, view, dtype, zero_padding=True)


def tma_source(program: Program, view: View, dtype: DType, rows: int, heads: int = 1) -> TmaSource:
    """`view`, or a copy of it, for boxes of `heads` by `rows`."""
    if not view.mappable or view.dtype != dtype or view.distinct().shape[2:] != view.shape[2:]:
        view = copies.repack(program, view, dtype)
    batched, headed = (extent > 1 for extent in view.distinct().shape[:2])
    return TmaSource(map=view.tensor_map((1, heads, rows, BOX_COLUMNS)), batched=batched, headed=headed)


def accumulator_scalar(dtype: DType, value: float) -> Any:
    """A `Scalar` of the type that `dtype` is computed in."""
    with np.errstate(over="ignore"):
        return as_scalar(np.array(value, dtypes.computed_as(dtype)).tobytes())


def score_params(operands: Operands) -> ScoreParams:
    cap, dtype, (address, strides) = operands.settings.softcap or 1.0, operands.o.dtype, as_heads(operands.mask)
    return ScoreParams(
        scale=accumulator_scalar(dtype, operands.scale / cap),
        softcap=accumulator_scalar(dtype, cap),
        mask=Tensor(address, (*strides, operands.mask.strides[-1] if operands.mask else 0)),
    )


def seqlen_info(program: Program, problem: Problem, operands: Operands) -> SeqlenInfo:
    count = problem.batch + problem.features.packed
    return SeqlenInfo(
        batch=problem.batch,
        seqlen_q=problem.seqlen_q,
        seqlen_k=problem.seqlen_k,
        q_lengths=as_indices(program, operands.q_lengths, count),
        kv_lengths=as_indices(program, operands.kv_lengths, count),
        group=problem.group,
        window_left=problem.window_left,
        window_right=problem.window_right,
    )


def paged_kv(program: Program, problem: Problem, operands: Operands) -> PagedKV:
    return as_paged_kv(program, operands.page_table, problem.page_size, operands.k.shape[0])


def faults(program: Program, problem: Problem) -> Faults:
    return checks.faults(program, ragged=problem.ragged, packed=problem.features.packed, paged=problem.features.paged)


def output(o: View | None, head_dim_v: int, splits: int, split_stride: int, final: Operands | None = None) -> Output:
    """With `final`, the lse and the statistics that those operands ask for are written too."""
    lse, statistics = (as_heads(view) for view in ((final.lse, final.statistics) if final else (None, None)))
    return Output(
        o=as_heads(o), lse=lse, statistics=statistics, head_dim_v=head_dim_v, splits=splits, split_stride=split_stride
    )


# Launches


def with_output(
    program: Program, problem: Problem, operands: Operands, launch: Callable[[View, Output], None], splits: int = 1
) -> None:
    """Call `launch` with a view to write and its `Output`, and record the combine or the copy that must follow."""
    o, features = operands.o, problem.features
    if splits > 1:
        partials = program.scratch((splits, *o.shape[:3], features.head_dim_v + PARTIAL_EXTRAS), features.accumulator)
        sizes = o.shape[-1], splits, partials.strides[0]
        launch(partials[0], output(partials[0], *sizes))
        launch_combine(program, problem, operands, partials[0], output(o, *sizes, operands), *sizes[1:])
        return
    whole = o.vectorizable(VECTOR_BYTES // o.itemsize)
    stored = o if whole else program.scratch(o.shape, o.dtype, aligned_rows=True)
    launch(stored, output(stored, o.shape[-1], 1, 0, operands))
    if not whole:
        copies.copy(program, o, stored)


@dataclass(frozen=True)
class CombineConfig:
    dtype: DType
    columns: int
    """The columns of a row that one warp takes. With fewer, it reads more splits at once."""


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
    features = problem.features
    batch = 1 if features.packed else problem.batch
    config = CombineConfig(features.dtype, 128 if splits <= _FEW_SPLITS else 16)
    warps = batch * problem.heads * problem.seqlen_q * ceil_div(features.head_dim_v, config.columns)
    arguments = Arguments(
        partials=Partials(
            o=as_heads(partials),
            splits=splits,
            split_stride=stride,
            split_ranges=split_ranges,
            heads_in_set=partials.shape[1],
        ),
        out=out,
        scale=accumulator_scalar(features.dtype, 1.0 if features.prescaled else operands.scale),
        batches=batch,
        heads=problem.heads,
        seqlen_q=problem.seqlen_q,
        padded_dim=features.head_dim_v,
        warps=warps,
    )
    program.launch(_COMBINE, config, arguments, grid=ceil_div(32 * warps, COMBINE_THREADS), block=COMBINE_THREADS)


def launch_without_keys(program: Program, problem: Problem, operands: Operands) -> None:
    """Every query gives zeros, but bad lengths must still be reported."""
    for view, value in ((operands.o, 0), (operands.lse, -math.inf), (operands.statistics, -math.inf)):
        if view:
            copies.fill(program, view, value)
    if problem.ragged:
        arguments = Arguments(
            seqlens=seqlen_info(program, problem, operands),
            paged_kv=paged_kv(program, problem, operands),
            faults=faults(program, problem),
        )
        grid = ceil_div(problem.batch + 1, _CHECK_THREADS)
        program.launch(_CHECK_LENGTHS, _CHECK_THREADS, arguments, grid=grid, block=_CHECK_THREADS)
