"""One attention call as the kernels see it, and the parameters and launches that all of their plans share."""

import math
import numbers
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

import numpy as np

from numbakern.attention import checks
from numbakern.attention.checks import Faults
from numbakern.attention.kv_scales import FP8, NO_SCALES, KVScale, Numbers, as_kv_scale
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
from numbakern.call.staging import copy_back, readable, writable
from numbakern.call.view import View, tensor_of
from numbakern.compiler.parameters import (
    F32,
    I32,
    I64,
    Address,
    Arguments,
    Scalar,
    Tensor,
    Tensor1,
    Tensor2,
    Tensor3,
    Tensor4,
    TensorMap,
    as_scalar,
)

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
LARGE_PRODUCT = {dtypes.FLOAT32: 2.0**112, dtypes.FLOAT64: 2.0**1000}
"""For each accumulator, the bound on the terms of a q · k under which their sum cannot overflow."""
_CHECK_THREADS = 128
_FEW_SPLITS = 4
_LARGEST_TENSOR_CORE_HEAD = 256
_SWIZZLED_ROWS = 8
_ORDINARY_SCALES = (1e-12, 1e12)
"""A scale between these can wait until the exponential: it keeps the scores' order, and nothing over- or underflows."""
_HUGE_FACTOR = 2.0**126

_COMBINE = KernelRef("attention_combine", lambda: numbakern.attention.decode.combine.build)
_CHECK_LENGTHS = KernelRef("attention_check_lengths", lambda: numbakern.attention.paged_kv.build_check_lengths)


# The kernels' parameters. A `Tensor3` is (batch, heads, tokens), of whole rows


class Indices(NamedTuple):
    """A vector or a matrix of lengths, pages or positions. Its address is 0 if it was not given."""

    array: Tensor2
    is_int64: I32


class PagedKV(NamedTuple):
    table: Indices
    page_size: I32
    pages: I32


class BlockLists(NamedTuple):
    """For each work tile, the blocks that a mask does not hide wholly. `classify_plans.py` describes the table."""

    table: Tensor3
    heads_first: I32
    """Whether tiles are scheduled head by head, so that the sequences which share a head's mask find it in L2."""


class SeqlenInfo(NamedTuple):
    batch: I32
    seqlen_q: I32
    seqlen_k: I32
    """These two are the room for each sequence, or for all of them if they are packed."""
    q_lengths: Indices
    kv_lengths: Indices
    """If the sequences are packed, these two are `cu_seqlens`. Keys in pages are never packed."""
    group: I32
    """The query heads for each KV head."""
    window_left: I32
    window_right: I32
    """The keys that a query sees on each side of its own position. A causal mask has 0 on the right."""
    lists: BlockLists = BlockLists(table=tensor_of(None, 3), heads_first=False)


class Schedule(NamedTuple):
    """The work tiles of a launch. A batch-head is one head of one sequence, or of all the packed ones."""

    tiles: I32
    batch_heads: I32
    m_blocks: I32
    """The tiles of each batch-head."""
    l2_group: I32
    """The batch-heads that are worked on together, longest tiles first, so that their operands stay in L2."""
    heads: I32
    pack_gqa: I32
    """A tile's rows for each query: the group, if its heads share the tile, and else 1."""


class ScoreParams(NamedTuple):
    scale: Scalar
    """The scale, divided by the softcap if there is one."""
    softcap: Scalar
    mask: Tensor4


class TmaSource(NamedTuple):
    map: TensorMap
    batched: I32
    headed: I32
    """Each of these two is 1, or 0 if one matrix serves the whole axis."""


NO_TMA = TmaSource._make((None, False, False))


class Inputs(NamedTuple):
    """What the kernels read without TMA. In a paged cache, the pages stand where the batch would."""

    q: Tensor3
    k: Tensor3
    v: Tensor3
    paged_kv: PagedKV
    head_dim: I32
    head_dim_v: I32
    k_scale: KVScale
    v_scale: KVScale


class Output(NamedTuple):
    o: Tensor3
    """The result, or with split-KV the unnormalised partials, each row followed by its row_max and its row_sum."""
    lse: Tensor3
    statistics: Tensor3
    """Each row's row_max and log(row_sum). The address of these or of the lse is 0 if they are not wanted."""
    head_dim_v: I32
    splits: I32
    split_stride: I64
    sinks: Tensor1


class SplitKVArguments(NamedTuple):
    """What every kernel with pack-GQA tiles and split-KV takes."""

    inputs: Inputs
    out: Output
    params: ScoreParams
    seqlens: SeqlenInfo
    schedule: Schedule
    faults: Faults
    final: Output
    """The call's own result. Without split-KV, so is `out`."""


class Redo(NamedTuple):
    """How a bf16x6 kernel hands rows to the plain one."""

    flags: Tensor3
    """For each row of the result, a byte for each split of the keys."""
    largest_score: F32
    """A row whose `row_max` is finite and of a greater magnitude is flagged too."""


class Partials(NamedTuple):
    """What the combine kernel reads."""

    o: Tensor3
    splits: I32
    split_stride: I64
    split_ranges: Address
    """0, or for each set of heads and each sequence, the slot of its first split and its count of splits.

    Slots then stand for the batch in `o`. A count of 1 means that the result is already written.
    """
    heads_in_set: I32


# The call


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
    kv_scales: Numbers = NO_SCALES

    def returned(self, result: Any, lse: Any, statistics: Any) -> Any:
        """What the op returns: `result`, with `lse` and `statistics` if they were asked for."""
        extras = (lse,) * self.return_lse + (statistics,) * self.return_statistics
        return (result, *extras) if extras else result

    def among(self, returned: Any) -> tuple[Any, Any, Any]:
        """The reverse: all three, with None for one that is not returned."""
        if not (self.return_lse or self.return_statistics):
            return returned, None, None
        return returned[0], returned[1] if self.return_lse else None, returned[-1] if self.return_statistics else None

    def scale_for(self, head_dim: int) -> float:
        return head_dim**-0.5 if self.scale is None else self.scale

    def working_dtype(self, dtype: DType) -> DType:
        """The kernels' dtype for a result of `dtype`.

        Under an extreme scale, a score of ordinary size has a q · k that float32 cannot hold, so they work in float64.
        """
        scale, cap = abs(self.scale or 1), self.softcap or 1
        return dtype if _is_ordinary(scale) and max(cap, cap / scale, scale / cap) < _HUGE_FACTOR else dtypes.FLOAT64

    def prescales(self, dtype: DType, mask: DType | None) -> bool:
        """The `prescaled` of `Traits`."""
        modified = self.softcap is not None or self.score_mod is not None or (mask is not None and mask != dtypes.BOOL)
        return modified or dtype not in dtypes.HALVES or not _is_ordinary(self.scale_for(1))


def _is_ordinary(scale: float) -> bool:
    return _ORDINARY_SCALES[0] < scale < _ORDINARY_SCALES[1]


def as_settings(
    causal: Any,
    window: Any,
    scale: Any,
    softcap: Any,
    score_mod: Any,
    return_lse: Any,
    precision: Any = "highest",
    kv_scales: Numbers = NO_SCALES,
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
    return Settings(
        window, _number("scale", scale), cap, function, with_lse, as_precision(precision), kv_scales=kv_scales
    )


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
class Traits:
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
    sinks: DType | None = None
    fp8: DType | None = None
    """The dtype of K and V, if it is one of fp8."""

    @property
    def kv_dtype(self) -> DType:
        return self.dtype if self.fp8 is None else self.fp8

    @property
    def accumulator(self) -> DType:
        return dtypes.computed_as(self.dtype)

    @property
    def masked(self) -> bool:
        return self.mask is not None

    @property
    def largest_head(self) -> int:
        return max(self.head_dim, self.head_dim_v)

    @property
    def chunk_columns(self) -> int:
        """The columns of K or V that a SIMT kernel holds at once: 16 bytes of accumulator for each thread of a row."""
        return ROW_THREADS * 16 // self.accumulator.itemsize


@dataclass(frozen=True)
class KernelTraits(Generic[Config]):
    """All that a builder compiles from."""

    traits: Traits
    config: Config
    split_kv: bool = False
    """Whether a block takes only a range of the keys, and leaves its partial result for the combine kernel."""
    page_rows: int = 0
    """The keys that one TMA box takes from a page. It is 0 for pages that are gathered by `cp.async`."""
    decode_rows: int = 0
    """In `mixed`, the most pack-GQA rows that a sequence may have for `stream` to take it."""


@stable_ids(
    "attention", traits="features", seqlen_q="queries", seqlen_k="keys", window_left="left", window_right="right"
)
@dataclass(frozen=True)
class Problem:
    traits: Traits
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
    mask_mappable: bool = False
    """Whether TMA can load the mask as it lies."""

    @property
    def group(self) -> int:
        return self.heads // max(self.kv_heads, 1)

    @property
    def typical_queries(self) -> int:
        return ceil_div(self.seqlen_q, self.batch) if self.traits.packed else self.seqlen_q

    @property
    def typical_keys(self) -> int:
        """The keys that one sequence's queries see between them."""
        keys = ceil_div(self.seqlen_k, self.batch) if self.traits.packed and not self.traits.paged else self.seqlen_k
        return min(keys, self.window_left + self.typical_queries)

    @property
    def uneven(self) -> bool:
        """Whether some tiles of queries see more keys than others."""
        return self.ragged or self.traits.masked or self.window_right < self.seqlen_q

    def tiles(self, tokens: int, block: int, heads: int, pack_gqa: int = 1) -> Schedule:
        """The schedule for tiles of `block` rows of the queries or of the keys, one batch-head after another."""
        packed, rows = self.traits.packed, tokens * pack_gqa
        batch_heads = heads if packed else self.batch * heads
        m_blocks = rows // block + self.batch if packed else ceil_div(rows, block)
        tiles = batch_heads * m_blocks
        return Schedule(
            tiles=tiles, batch_heads=batch_heads, m_blocks=m_blocks, l2_group=1, heads=heads, pack_gqa=pack_gqa
        )

    def schedule(self, hardware: Hardware, block_m: int, pack_gqa: int) -> Schedule:
        """The forward pass's schedule, for tiles of `block_m` rows that `pack_gqa` heads share."""
        schedule = self.tiles(self.seqlen_q, block_m, self.heads // pack_gqa, pack_gqa)
        l2_group = self.group // pack_gqa
        if self.uneven:  # as many batch-heads as have their K and V in half of L2, in groups of equal size
            traits, kv_heads = self.traits, schedule.batch_heads // l2_group
            kv_bytes = self.seqlen_k * (traits.head_dim + traits.head_dim_v) * traits.kv_dtype.itemsize
            l2_group *= ceil_div(kv_heads, ceil_div(kv_heads, max(hardware.l2_bytes // 2 // kv_bytes, 1)))
        return schedule._replace(l2_group=l2_group)

    def declines_halves(self, hardware: Hardware) -> str | None:
        if self.traits.dtype not in dtypes.HALVES:
            return "it takes bfloat16 and float16"
        if self.traits.dtype == dtypes.BFLOAT16 and hardware.capability < (8, 0):
            return "bfloat16 needs compute capability 8.0"
        return None

    def declines_tensor_cores(self, hardware: Hardware) -> str | None:
        large = self.traits.largest_head > _LARGEST_TENSOR_CORE_HEAD
        return self.declines_halves(hardware) or (
            f"it takes head sizes up to {_LARGEST_TENSOR_CORE_HEAD}" if large else None
        )

    def declines_tma(self, hardware: Hardware) -> str | None:
        if not hardware.hopper:
            return "it needs compute capability 9.0"
        return self.declines_tensor_cores(hardware)

    def page_rows(self, block_n: int) -> int:
        """The `page_rows` of `KernelTraits`. A box must be whole groups of the 8 rows that are swizzled together."""
        return math.gcd(self.page_size, block_n) if self.traits.paged and self.page_size % _SWIZZLED_ROWS == 0 else 0

    def seqlen_info(self, program: Program, operands: "Operands") -> SeqlenInfo:
        packed, paged = self.traits.packed, self.traits.paged
        return SeqlenInfo(
            batch=self.batch,
            seqlen_q=self.seqlen_q,
            seqlen_k=self.seqlen_k,
            q_lengths=as_indices(program, operands.q_lengths, self.batch + packed),
            kv_lengths=as_indices(program, operands.kv_lengths, self.batch + (packed and not paged)),
            group=self.group,
            window_left=self.window_left,
            window_right=self.window_right,
        )

    def paged_kv(self, program: Program, operands: "Operands") -> PagedKV:
        return as_paged_kv(program, operands.page_table, self.page_size, operands.k.shape[0])

    def inputs(
        self,
        program: Program,
        operands: "Operands",
        q: View | None = None,
        k: View | None = None,
        v: View | None = None,
    ) -> Inputs:
        """q, k and v are given if they are already as the kernel takes them: of its dtype, with contiguous rows."""
        traits, (k_number, v_number) = self.traits, operands.settings.kv_scales
        return Inputs(
            q=as_heads(q or readable(program, operands.q, traits.dtype)),
            k=as_heads(k or readable(program, operands.k, traits.kv_dtype)),
            v=as_heads(v or readable(program, operands.v, traits.kv_dtype)),
            paged_kv=self.paged_kv(program, operands),
            head_dim=operands.q.shape[-1],
            head_dim_v=operands.v.shape[-1],
            k_scale=as_kv_scale(program, operands.kv_scales[0], k_number, self.kv_heads),
            v_scale=as_kv_scale(program, operands.kv_scales[1], v_number, self.kv_heads),
        )

    def faults(self, program: Program) -> Faults:
        return checks.faults(program, ragged=self.ragged, packed=self.traits.packed, paged=self.traits.paged)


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
    sinks: View | None = None
    kv_scales: tuple[View | None, View | None] = NO_SCALES

    @property
    def scale(self) -> float:
        return self.settings.scale_for(self.q.shape[-1])

    def score_params(self) -> ScoreParams:
        cap, dtype, (address, strides) = self.settings.softcap or 1.0, self.o.dtype, as_heads(self.mask)
        return ScoreParams(
            scale=accumulator_scalar(dtype, self.scale / cap),
            softcap=accumulator_scalar(dtype, cap),
            mask=Tensor(address, (*strides, self.mask.strides[-1] if self.mask else 0)),
        )


def as_one_batch(x: Any) -> Any:
    """Packed sequences, as a view, an array or None, in the layout of `Operands`. An lse has heads first already."""
    return None if x is None else (x.swapaxes(0, 1) if x.ndim == 3 else x)[None]


def pose(operands: Operands, packed: bool) -> tuple[Problem, Operands]:
    """The problem, and its operands with the mask broadcast."""
    o, _, _, q, k, v, settings, mask, q_lengths, kv_lengths, page_table = operands[:11]
    batch, heads, seqlen_q, head_dim = q.shape
    page_size = k.shape[2] if page_table else 0
    seqlen_k = page_table.shape[1] * page_size if page_table else k.shape[2]
    if packed and q_lengths:
        batch = q_lengths.shape[0] - 1

    mask = mask and mask.broadcast_to((batch, heads, seqlen_q, seqlen_k))
    left, right = (LONGEST if side is None else min(side, LONGEST) for side in settings.window)
    traits = Traits(
        o.dtype,
        round_up(head_dim, 16),
        round_up(v.shape[-1], 16),
        packed=packed,
        paged=page_table is not None,
        windowed=left < LONGEST,
        mask=mask.dtype if mask else None,
        mask_vector=2 if mask and mask.vectorizable(2) else 1,
        capped=settings.softcap is not None,
        score_mod=settings.score_mod,
        prescaled=settings.prescales(o.dtype, mask.dtype if mask else None),
        sinks=operands.sinks.dtype if operands.sinks else None,
        fp8=k.dtype if k.dtype in FP8 else None,
    )
    ragged = bool(q_lengths or kv_lengths)
    planes = planes_for(settings.precision if o.dtype == dtypes.FLOAT32 else "highest")
    sizes = batch, heads, k.shape[1], seqlen_q, seqlen_k
    problem = Problem(traits, *sizes, left, right, ragged, page_size, planes, bool(mask and mask.mappable))
    return problem, operands._replace(mask=mask)


# Arguments


def as_heads(view: View | None) -> Tensor:
    """The `Tensor3` of a view whose first axes are the batch, heads and tokens. An axis of length 1 gets stride 0."""
    address, strides = tensor_of(view, 3)
    return Tensor(address, tuple(stride if view and view.shape[axis] > 1 else 0 for axis, stride in enumerate(strides)))


def as_indices(program: Program, view: View | None, *shape: int) -> Indices:
    """`view`, broadcast to one or two axes."""
    if view is None:
        return Indices(array=tensor_of(None, 2), is_int64=False)
    if view.dtype not in (dtypes.INT32, dtypes.INT64):
        view = copies.contiguous(program, view, dtypes.INT64)
    strides = view.broadcast_to(shape).strides
    return Indices(array=Tensor(view.address, (strides[0], strides[-1])), is_int64=view.dtype == dtypes.INT64)


def as_paged_kv(program: Program, table: View | None, page_size: int, pages: int) -> PagedKV:
    return PagedKV(table=as_indices(program, table, *(table.shape if table else ())), page_size=page_size, pages=pages)


def mappable(program: Program, view: View, dtype: DType) -> View:
    """`view`, or a copy of it, that TMA can load as `dtype`."""
    fits = view.mappable and view.dtype == dtype and view.distinct().shape[2:] == view.shape[2:]
    return view if fits else copies.repack(program, view, dtype)


def tma_source(view: View, rows: int, heads: int = 1, swizzle: int = 128) -> TmaSource:
    """For boxes of `heads` by `rows`, each of `swizzle` bytes."""
    batched, headed = (extent > 1 for extent in view.distinct().shape[:2])
    box = 1, heads, rows, swizzle // view.itemsize
    return TmaSource(map=view.tensor_map(box, swizzle), batched=batched, headed=headed)


def accumulator_scalar(dtype: DType, value: float) -> Any:
    """A `Scalar` of the type that `dtype` is computed in."""
    with np.errstate(over="ignore"):
        return as_scalar(np.array(value, dtypes.computed_as(dtype)).tobytes())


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


# Launches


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
