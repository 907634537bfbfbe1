"""Choosing and launching the wide-key kernels. All three ops are one recurrence, with a state ρ [L, E]:

    y = wᵀρ,    ρ_l = d_l ρ_l + g k_l v,    where k = q

BDH has w = q and d = g = γ. `rwkv8` has g = 1, and a w that holds both of its normalisations. `Recurrent` forms the
state. `Triangle` and `Panels` are quadratic forms, which never do: scores against earlier tokens, times the values.

A *key* is one of the `head_dim` channels of q, and a *value* one of the `head_dim_v` channels of v.

A quadratic form multiplies later values by zero, and its scores and its powers of the decay may overflow. So each head
of each sequence has a *flag*, which a kernel raises at an infinity or a NaN. A last launch retries those by recurrence.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.base.hardware import Hardware
from numbakern.base.integers import ceil_div, round_up
from numbakern.base.kernel_ref import KernelRef
from numbakern.base.shared_layout import Repeated, SharedLayout, padded_pitch
from numbakern.base.stable_ids import stable_ids
from numbakern.call import copies
from numbakern.call.program import Program
from numbakern.call.staging import readable, stand_in
from numbakern.call.view import VECTOR_BYTES, View
from numbakern.compiler.parameters import Arguments
from numbakern.dispatch.kernel import Kernel
from numbakern.gemm.dense.lowering import lower_product
from numbakern.gemm.params import Output, reduce_partials
from numbakern.scans.slots import Pool, SlotKernel, has_dense_slots
from numbakern.scans.varlen import (
    Varlen,
    count_segments,
    is_packed,
    segment_length,
    segments_to_fill,
    token_rows,
    token_tensor,
    walkable,
)

if TYPE_CHECKING:
    import numbakern.scans.wide_keys.normalizers
    import numbakern.scans.wide_keys.panels
    import numbakern.scans.wide_keys.recurrent_fwd
    import numbakern.scans.wide_keys.triangle_fwd

WARP, WARPS = 32, 8
THREADS, CHUNK = WARP * WARPS, WARPS
"""The recurrence takes a chunk of tokens at a time. It has a token for each warp, which reduces its partial sums."""
TILE, THREAD_GRID, VECTOR = 128, 16, 4
"""A block's `THREAD_GRID`² threads compute `TILE`² scores, reading `VECTOR` keys at once."""
POWER_ROWS = THREAD_GRID + 2
"""The rows of the table of a decay's powers."""
MASK_THREADS, MASK_VECTOR = 256, 8
MOST_THREADS, BWD_MOST_THREADS, UNROLL = 1024, 512, 8
"""The largest blocks of `rwkv8`'s normalisers, and the loads that one of their threads has in flight."""

_WIDE_ROW = 4096
"""From this many keys on, a whole block sums a row of q."""
_SHORTEST_SEGMENT = 64
_LONGEST_TRIANGLE = 4 * TILE
_RECURRENT_COST = 3
"""The operations for each entry of the state and each token."""
_TENSOR_CORE_GAIN = 8
_PANEL_BYTES, _TALLEST_PANEL = 256 << 20, 1024
_NOT_FRESH = "it takes no initial state and no packed sequences"

_ROW_SUMS = KernelRef("wide_row_sums", lambda: numbakern.scans.wide_keys.normalizers.build_row_sums)
_BWD_ROW_SUMS = KernelRef("wide_bwd_row_sums", lambda: numbakern.scans.wide_keys.normalizers.build_row_sums_bwd)
_NORMALIZERS = KernelRef("wide_normalizers", lambda: numbakern.scans.wide_keys.normalizers.build)
_RECURRENT = KernelRef("wide_recurrent", lambda: numbakern.scans.wide_keys.recurrent_fwd.build)
_SCORES = KernelRef("wide_triangle", lambda: numbakern.scans.wide_keys.triangle_fwd.build_scores)
_OUTPUT = KernelRef("wide_output", lambda: numbakern.scans.wide_keys.triangle_fwd.build_output)
_MASK = KernelRef("wide_mask", lambda: numbakern.scans.wide_keys.panels.build_mask)


class Operands(NamedTuple):
    """`w`, the decay and the states are contiguous, in the working dtype. `v` has a row for each head."""

    y: View
    q: View
    w: View | None
    """It is None for BDH, which reads the state with q."""
    v: View
    decay: View | None
    initial: View | None
    final: View | None
    varlen: Varlen
    pool: Pool | None = None


@stable_ids(thread_k="keys", thread_v="values")
@dataclass(frozen=True)
class RecurrentConfig:
    """A thread holds `thread_k` × `thread_v` of the state. Warps lie along the keys, and lanes along the values."""

    thread_k: int
    thread_v: int
    segments: int = 1

    @property
    def block_k(self) -> int:
        return self.thread_k * WARPS

    @property
    def block_v(self) -> int:
        return self.thread_v * WARP

    def layout(self, working: DType) -> SharedLayout:
        keys, values = (CHUNK * width * working.itemsize for width in (self.block_k, self.block_v))
        return SharedLayout(k=keys, w=keys, v=values, partials=WARPS * values)


@stable_ids("wide_keys", head_dim="keys", head_dim_v="values")
@dataclass(frozen=True)
class Problem:
    dtype: DType
    sequences: int
    length: int
    heads: int
    head_dim: int
    head_dim_v: int
    normalised: bool
    """Whether it is `rwkv8`."""
    fresh: bool
    """Whether each row of the batch is one sequence, which starts from a zero state."""
    dense: bool
    """Whether the quadratic form was asked for."""

    @classmethod
    def of(cls, operands: Operands, dense: bool) -> Self:
        fresh = operands.initial is None and not is_packed(operands.varlen)
        _, length, heads, head_dim = operands.q.shape
        shape = (operands.varlen.sequences, length, heads, head_dim, operands.y.shape[3])
        return cls(operands.y.dtype, *shape, operands.w is not None, fresh, dense)

    @property
    def working(self) -> DType:
        return dtypes.computed_as(self.dtype)

    @property
    def batch_heads(self) -> int:
        return self.sequences * self.heads

    def split(self, config: RecurrentConfig, blocks: int, hardware: Hardware) -> RecurrentConfig:
        """`config` with the segments that fill the card, at `blocks` for each sequence, head and segment."""
        typical = self.length if self.fresh else self.length // self.sequences
        segments = segments_to_fill(hardware, self.batch_heads * blocks, typical, _SHORTEST_SEGMENT)
        return replace(config, segments=segments)

    def suits(self, large: RecurrentConfig) -> bool:
        """Whether the state covers over half of a large tile each way, and fits its registers."""
        covered = 2 * self.head_dim > large.block_k and 2 * self.head_dim_v > large.block_v
        return covered and self.working == dtypes.FLOAT32


# rwkv8's normalisers


@dataclass(frozen=True)
class RowSumsTraits:
    q: DType
    working: DType
    row_threads: int
    """The threads that sum one row."""
    threads: int
    backward: bool

    @property
    def layout(self) -> SharedLayout:
        return SharedLayout(warp_sums=Repeated(1 + self.backward, self.threads // WARP * self.working.itemsize))


def summaries_layout(working: DType, backward: bool) -> SharedLayout:
    """What a warp's segment adds to n for each lane's key, and in the `backward` pass also to σ and to dn."""
    row, warps = WARP * working.itemsize, (BWD_MOST_THREADS if backward else MOST_THREADS) // WARP
    return SharedLayout(segment=Repeated(warps, n=row, sigma=row * backward, dn=row * backward))


def record_row_sums(program: Program, q: View, working: DType, eps: float, w: Any = None, dw: Any = None) -> View:
    """For each token and head, `1 / (Σq + eps)`. If `dw` is given, `Σ dw w` follows it."""
    (_, length, heads, head_dim), rows, backward = q.shape, math.prod(q.shape[:3]), dw is not None
    block = BWD_MOST_THREADS if backward else MOST_THREADS if head_dim >= _WIDE_ROW else 4 * WARP
    traits = RowSumsTraits(q.dtype, working, block if head_dim >= _WIDE_ROW else WARP, block, backward)
    sums, sizes = (
        program.scratch((rows, 1 + backward), working),
        {"length": length, "heads": heads, "head_dim": head_dim},
    )
    arguments = Arguments(sums=sums, q=token_tensor(q), w=w, dw=dw, rows=rows, **sizes, eps=eps)
    grid = ceil_div(rows * traits.row_threads, block) if head_dim else 0
    kernel = _BWD_ROW_SUMS if backward else _ROW_SUMS
    program.launch(kernel, traits, arguments, grid=grid, block=block, shared=traits.layout.nbytes)
    return sums


def record_w(program: Program, operands: Operands, initial: View | None, final: View | None, eps: float) -> View:
    """`rwkv8`'s `w = q / (Σq + eps) / (n + eps)`. `initial` and `final` are the states of n."""
    q, working, sequences = operands.q, dtypes.computed_as(operands.y.dtype), operands.varlen.sequences
    (batch, length, heads, head_dim), w = q.shape, program.scratch(q.shape, working)
    scales = record_row_sums(program, q, working, eps)

    # Each warp of a block takes a segment of time: as many as it needs to fill the card.
    hardware, grid = program.hardware, sequences * heads * ceil_div(head_dim, WARP)
    spare = hardware.multiprocessors * hardware.threads_per_multiprocessor // 2 // WARP // max(grid, 1)
    segments = count_segments(spare, batch * length // max(sequences, 1), UNROLL, fewest=1, most=MOST_THREADS // WARP)
    states = {"initial": initial and copies.contiguous(program, initial, working), "final": final}
    sizes = {"varlen": operands.varlen, "heads": heads, "head_dim": head_dim}
    arguments = Arguments(w=w, scales=scales, q=token_tensor(q), decay=operands.decay, **states, **sizes, eps=eps)
    shared = summaries_layout(working, False).nbytes
    program.launch(_NORMALIZERS, (q.dtype, working), arguments, grid=grid, block=WARP * segments, shared=shared)
    return w


# The recurrence


@dataclass(frozen=True)
class RecurrentTraits:
    config: RecurrentConfig
    q: DType
    v: DType
    working: DType
    normalised: bool
    y: DType | None
    """It is None if the kernel only finds what each segment adds to the state."""
    retries: bool = False
    """Whether it runs only where a quadratic form has failed."""
    pooled: bool = False


_LARGE, _SMALL = RecurrentConfig(16, 4), RecurrentConfig(4, 2)


def _tiles(problem: Problem, config: RecurrentConfig) -> tuple[int, int]:
    """The state's tiles along the keys and along the values."""
    return ceil_div(problem.head_dim, config.block_k), ceil_div(problem.head_dim_v, config.block_v)


class Recurrent(SlotKernel[Problem, RecurrentConfig]):
    name = "recurrent"
    writes_skipped = True

    def choose(self, problem: Problem, hardware: Hardware) -> RecurrentConfig:
        large, small = (problem.split(each, math.prod(_tiles(problem, each)), hardware) for each in (_LARGE, _SMALL))
        fills = problem.batch_heads * math.prod(_tiles(problem, large)) * large.segments >= hardware.multiprocessors
        return large if fills and problem.suits(large) else small

    def candidates(self, problem: Problem, hardware: Hardware) -> Iterator[RecurrentConfig]:
        chosen = self.choose(problem, hardware)
        tiles = (_LARGE, RecurrentConfig(8, 4), _SMALL) if problem.working == dtypes.FLOAT32 else (_SMALL,)
        return (replace(tile, segments=chosen.segments) for tile in tiles)

    def takes_pool(self, problem: Problem, config: RecurrentConfig, pool: View) -> bool:
        return config.segments == 1 and pool.dtype == problem.working and has_dense_slots(pool)

    def launch(self, program: Program, problem: Problem, config: RecurrentConfig, operands: Operands) -> None:
        y, (k_tiles, v_tiles), summaries = operands.y, _tiles(problem, config), None
        if config.segments > 1:
            state = (problem.sequences, problem.heads, problem.head_dim, problem.head_dim_v)
            summaries = program.scratch((config.segments, *state), problem.working)
            _launch_recurrent(program, problem, config, operands, None, summaries, k_tiles)
        # A block takes several tiles of keys where the card is full anyway, which bounds the partial sums' memory.
        wanted = ceil_div(2 * program.hardware.multiprocessors, problem.batch_heads * v_tiles * config.segments)
        splits = ceil_div(k_tiles, ceil_div(k_tiles, wanted))
        if k_tiles == 1 or (splits == 1 and y.dtype == problem.working):
            _launch_recurrent(program, problem, config, operands, y, summaries, 1)
        else:
            partials = program.scratch((splits, y.size // problem.head_dim_v, problem.head_dim_v), problem.working)
            _launch_recurrent(program, problem, config, operands, partials, summaries, splits)
            reduce_partials(program, partials, Output(y.reshape(1, *partials.shape[1:]), problem.working))


def _launch_recurrent(
    program: Program,
    problem: Problem,
    config: RecurrentConfig,
    operands: Operands,
    y: View | None,
    summaries: View | None,
    splits: int,
    flags: View | None = None,
) -> None:
    """`flags` makes it a retry, which accumulates over the tiles of keys in the working dtype."""
    q, v, working, tile = operands.q, operands.v, problem.working, replace(config, segments=1)
    y_dtype, pooled = y.dtype if y else None, operands.pool is not None
    traits = RecurrentTraits(tile, q.dtype, v.dtype, working, problem.normalised, y_dtype, flags is not None, pooled)
    planes = y and y.reshape(y.size // operands.y.size * q.shape[0], *operands.y.shape[1:])
    arguments = Arguments(
        y=y,
        sums=stand_in(program, y, working) if y and flags else y,
        flags=flags,
        y_size=operands.y.size,
        q=token_tensor(q),
        w=token_tensor(operands.w),
        v=token_tensor(v),
        decay=operands.decay,
        initial=operands.initial,
        final=operands.final,
        summaries=summaries,
        varlen=operands.varlen._replace(result=token_rows(planes)),
        heads=problem.heads,
        head_dim=problem.head_dim,
        head_dim_v=problem.head_dim_v,
        splits=splits,
        segments=config.segments,
        segment_length=segment_length(problem.length, config.segments, CHUNK),
        pool=operands.pool or Pool(),
    )
    grid = problem.batch_heads * _tiles(problem, config)[1] * config.segments * splits
    program.launch(_RECURRENT, traits, arguments, grid=grid, block=THREADS, shared=config.layout(working).nbytes)


# The quadratic forms


def _finish_quadratic(program: Program, problem: Problem, operands: Operands, flags: View) -> None:
    """Run the recurrence for the results that a quadratic form has left infinite or NaN, and for any final state."""
    _launch_recurrent(program, problem, _SMALL, operands._replace(final=None), operands.y, None, 1, flags)
    if operands.final is not None:  # it is the summary of one segment
        config = replace(Recurrent().choose(problem, program.hardware), segments=1)
        _launch_recurrent(program, problem, config, operands, None, operands.final, _tiles(problem, config)[0])


@stable_ids(block_k="depth", blocks_per_sm="blocks_per_multiprocessor")
@dataclass(frozen=True)
class TriangleConfig:
    block_k: int
    stages: int
    blocks_per_sm: int = 1
    """The occupancy that the split-K aims at."""

    @property
    def pitch(self) -> int:
        return padded_pitch(self.block_k, 4)


@dataclass(frozen=True)
class ScoresTraits:
    config: TriangleConfig
    normalised: bool
    diagonal: bool

    @property
    def one_operand(self) -> bool:
        """Whether w and k are one tile, as they are on BDH's diagonal."""
        return self.diagonal and not self.normalised

    @property
    def layout(self) -> SharedLayout:
        tile = TILE * self.config.pitch
        return SharedLayout(
            stage=Repeated(self.config.stages, w=tile, k=0 if self.one_operand else tile),
            powers=Repeated(2, POWER_ROWS * self.config.pitch * self.normalised),
        )


@dataclass(frozen=True)
class OutputTraits:
    v: DType
    y: DType
    block_m: int
    groups: int
    """The groups of `TILE` threads, which divide the partial scores and then the earlier tokens among them."""

    @property
    def layout(self) -> SharedLayout:
        return SharedLayout(p=self.block_m * TILE * 4, partials=self.groups * self.block_m * TILE * 4)


class Triangle(Kernel[Problem, TriangleConfig]):
    name = "triangle"

    def declines(self, problem: Problem, hardware: Hardware) -> str | None:
        if not problem.fresh:
            return _NOT_FRESH
        if problem.length > _LONGEST_TRIANGLE:
            return f"it takes at most {_LONGEST_TRIANGLE} tokens"
        return None if problem.working == dtypes.FLOAT32 else "it computes in float32"

    def defers(self, problem: Problem, hardware: Hardware) -> str | None:
        if problem.dtype in dtypes.HALVES and not problem.normalised:
            return "half types can use tensor cores"
        scores = round_up(problem.length, TILE) ** 2 // 2 * (1 + problem.normalised)
        if not problem.dense and scores > _RECURRENT_COST * problem.length * problem.head_dim_v:
            return "the recurrence takes fewer operations"
        return None

    def candidates(self, problem: Problem, hardware: Hardware) -> Iterator[TriangleConfig]:
        for config in (TriangleConfig(32, 3), TriangleConfig(16, 2), TriangleConfig(16, 4, 2)):
            if ScoresTraits(config, normalised=True, diagonal=False).layout.nbytes <= hardware.shared_per_block:
                yield config

    def launch(self, program: Program, problem: Problem, config: TriangleConfig, operands: Operands) -> None:
        sms, batch_heads, length = program.hardware.multiprocessors, problem.batch_heads, problem.length
        tiles, k_iters = ceil_div(length, TILE), ceil_div(problem.head_dim, config.block_k)
        split_iters = ceil_div(k_iters, max(config.blocks_per_sm * sms // (batch_heads * tiles), 1))
        splits = ceil_div(k_iters, split_iters)
        s = program.scratch((batch_heads, splits, length, tiles * TILE), dtypes.FLOAT32)
        k = walkable(program, readable(program, operands.q, dtypes.FLOAT32))
        flags = program.scratch((batch_heads,), dtypes.FLOAT32)
        w = k if operands.w is None else walkable(program, readable(program, operands.w, dtypes.FLOAT32))
        for diagonal, count in ((True, tiles), (False, tiles * (tiles - 1) // 2)):
            traits = ScoresTraits(replace(config, blocks_per_sm=1), problem.normalised, diagonal)
            arguments = Arguments(
                s=s,
                flags=flags,
                w=token_tensor(w),
                k=token_tensor(k),
                decay=operands.decay,
                length=length,
                heads=problem.heads,
                head_dim=problem.head_dim,
                splits=splits,
                split_keys=split_iters * config.block_k,
                tiles=count,
            )
            grid = batch_heads * splits * count
            program.launch(_SCORES, traits, arguments, grid=grid, block=THREAD_GRID**2, shared=traits.layout.nbytes)

        # With few tokens in all, the partial scores are many, and every block is needed to sum them.
        v_tiles = ceil_div(problem.head_dim_v, TILE)
        block_m, groups = (1, 8) if batch_heads * length * v_tiles < 4 * sms else (8, 4)
        output = OutputTraits(operands.v.dtype, operands.y.dtype, block_m, groups)
        gamma = None if problem.normalised else operands.decay
        sizes = {"length": length, "heads": problem.heads, "head_dim_v": problem.head_dim_v, "splits": splits}
        arguments = Arguments(y=operands.y, flags=flags, s=s, v=token_tensor(operands.v), gamma=gamma, **sizes)
        grid = batch_heads * ceil_div(length, block_m) * v_tiles
        program.launch(_OUTPUT, output, arguments, grid=grid, block=TILE * groups, shared=output.layout.nbytes)
        _finish_quadratic(program, problem, operands, flags)


@stable_ids(block_m="rows")
@dataclass(frozen=True)
class PanelsConfig:
    block_m: int
    """The tokens whose scores are held at once."""


class Panels(Kernel[Problem, PanelsConfig]):
    """Two GEMMs and a mask for each panel of rows, so that memory grows with T and not with T²."""

    name = "panels"

    def declines(self, problem: Problem, hardware: Hardware) -> str | None:
        if problem.normalised:
            return "it takes one decay for each head"
        return None if problem.fresh else _NOT_FRESH

    def defers(self, problem: Problem, hardware: Hardware) -> str | None:
        gain = _TENSOR_CORE_GAIN if problem.dtype in dtypes.HALVES else 1
        quadratic = problem.length * (problem.head_dim + problem.head_dim_v)
        recurrent = _RECURRENT_COST * problem.head_dim * problem.head_dim_v
        if not problem.dense and (problem.length < 16 or quadratic > gain * recurrent):
            return "the recurrence takes fewer operations"
        return None

    def choose(self, problem: Problem, hardware: Hardware) -> PanelsConfig:
        fitting = _PANEL_BYTES // (problem.batch_heads * problem.length * problem.working.itemsize)
        return PanelsConfig(min(max(fitting // TILE, 1) * TILE, _TALLEST_PANEL))

    def launch(self, program: Program, problem: Problem, config: PanelsConfig, operands: Operands) -> None:
        # Scores may be far beyond float16's range, though the result is not.
        rounded = dtypes.FLOAT32 if problem.dtype == dtypes.FLOAT16 else problem.dtype
        q, v = heads_as_batch(program, operands.q, problem.dtype), heads_as_batch(program, operands.v, rounded)
        by_head, shape = operands.y.moveaxis(2, 1), (q.shape[0], problem.length, problem.head_dim_v)
        direct = by_head.try_reshape(*shape)
        y = program.scratch(shape, problem.dtype) if direct is None else direct
        block_m, pitch = min(config.block_m, problem.length), round_up(problem.length, MASK_VECTOR)
        s = program.scratch((q.shape[0], block_m, pitch), problem.working)
        p = stand_in(program, s, rounded)
        flags = program.scratch((problem.batch_heads,), problem.working)
        copies.fill(program, flags)
        for first, end in panels(program, problem.length, block_m):
            rows, vectors = end - first, ceil_div(end, MASK_VECTOR)
            lower_product(program, s[:, :rows, :end], q[:, first:end], q[:, :end].mT)
            count = q.shape[0] * rows * vectors
            arguments = Arguments(
                p=p,
                flags=flags,
                s=s,
                gamma=operands.decay,
                heads=problem.heads,
                first=first,
                rows=rows,
                block_m=block_m,
                pitch=pitch,
                row_vectors=vectors,
                count=count,
            )
            grid = ceil_div(count, MASK_THREADS)
            program.launch(_MASK, (problem.working, rounded), arguments, grid=grid, block=MASK_THREADS)
            lower_product(program, y[:, first:end], p[:, :rows, :end], v[:, :end])
        if direct is None:
            copies.copy(program, by_head, y.reshape(*by_head.shape))
        _finish_quadratic(program, problem, operands, flags)


def panels(program: Program, length: int, block_m: int) -> Iterator[tuple[int, int]]:
    """Each panel's first row and its end. Launches run in order, so all the panels' GEMMs reuse the same scratch."""
    lasting = program.scratch_bytes
    for first in range(0, length, block_m):
        with program.reusing_scratch(lasting):
            yield first, min(first + block_m, length)


def heads_as_batch(program: Program, view: View, dtype: DType) -> View:
    """`view` as (B H, T, channels), with rows that the GEMMs need not copy again for each panel."""
    by_head = view.moveaxis(2, 1)
    shape = (by_head.shape[0] * by_head.shape[1], *by_head.shape[2:])
    direct = by_head.try_reshape(*shape)
    if direct is not None and view.dtype == dtype and view.unit_stride() and view.row_alignment() == VECTOR_BYTES:
        return direct
    packed = program.scratch(by_head.shape, dtype, aligned_rows=True)
    copies.copy(program, packed, by_head)
    return packed.reshape(*shape)


KERNELS = (Triangle(), Panels(), Recurrent())
"""They are in order of preference."""
