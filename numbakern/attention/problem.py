"""One attention call as the kernels see it: its traits, its sizes and its operands."""

import math
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from numbakern.attention import checks
from numbakern.attention.checks import Faults
from numbakern.attention.kv_scales import FP8, NO_SCALES, as_kv_scale
from numbakern.attention.params import (
    LONGEST,
    ROW_THREADS,
    Inputs,
    PagedKV,
    Schedule,
    ScoreParams,
    SeqlenInfo,
    accumulator_scalar,
    as_heads,
    as_indices,
    as_paged_kv,
)
from numbakern.attention.settings import Settings
from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.base.functions import UserFunction
from numbakern.base.hardware import Hardware
from numbakern.base.integers import ceil_div, round_up
from numbakern.base.precision import planes_for
from numbakern.base.stable_ids import stable_ids
from numbakern.call.program import Program
from numbakern.call.staging import readable
from numbakern.call.view import View
from numbakern.compiler.parameters import (
    Tensor,
)

Config = TypeVar("Config")
_LARGEST_TENSOR_CORE_HEAD = 256
_SWIZZLED_ROWS = 8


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
