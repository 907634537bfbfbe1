"""Planning the kernels of the prefix scans, and the small one that `linear_recurrence`'s gradient adds.

A *line* is one independent scan, and a *step* is one position along it. A block takes a few lines and a *tile* of their
steps. It either loops over its lines' tiles, or takes one tile and looks back at the aggregates of the earlier ones.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import numpy as np

from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.base.functions import Signature
from numbakern.base.hardware import Hardware
from numbakern.base.integers import ceil_div, next_power_of_two, round_up
from numbakern.base.kernel_ref import KernelRef
from numbakern.base.shared_layout import SharedLayout
from numbakern.base.stable_ids import stable_ids
from numbakern.call import copies
from numbakern.call.program import Program
from numbakern.call.view import VECTOR_BYTES, View
from numbakern.compiler.parameters import I32, I64, Address, Arguments, as_scalar
from numbakern.dispatch.kernel import Kernel
from numbakern.runtime import strides as arithmetic
from numbakern.tiles.narrow_shape import NarrowConfig, narrow_declines, narrow_defers, narrow_layout, segment_length

if TYPE_CHECKING:
    import numbakern.scans.prefix.chunks
    import numbakern.scans.prefix.narrow
    import numbakern.scans.prefix.one_pass
    import numbakern.scans.prefix.shift_bwd

LANES, WARPS = 32, 8
THREADS = LANES * WARPS
RECORD_BYTES = 8
"""A record holds one word of a published aggregate, and the flag that says it is there."""
SHIFT_ROUNDS = 4
"""The elements that a thread of `shift_bwd` takes."""
CHUNK_THREADS = 64

_SHORTEST_CHUNK, _CHUNKS_PER_SM = 4, 512
_WORDS_PER_THREAD = 32
_SHORT_LINE, _MEDIUM_LINE = 32, 2048
_LANES_PER_CACHE_LINE = 8
_FEW_LINES = 16
_MANY_ELEMENTS = 1 << 22
_MOST_PREFETCHED_COLUMNS = 4

_PREFIX_SCAN = KernelRef("prefix_scan", lambda: numbakern.scans.prefix.one_pass.build)
_CHUNKS = KernelRef("prefix_scan_chunks", lambda: numbakern.scans.prefix.chunks.build)
_NARROW_ROWS = KernelRef("prefix_scan_narrow_rows", lambda: numbakern.scans.prefix.narrow.build_rows)
_NARROW_COLUMNS = KernelRef("prefix_scan_narrow_columns", lambda: numbakern.scans.prefix.narrow.build_columns)
_PREFIX_SCAN_BWD_SHIFT = KernelRef("prefix_scan_bwd_shift", lambda: numbakern.scans.prefix.shift_bwd.build)


class Component(NamedTuple):
    """One of the arrays that are scanned together."""

    source: DType
    value: DType
    """The dtype that it is computed in."""
    result: DType | None
    """It is None if the component is not stored."""


@stable_ids(None, {"linear_backward": "adjoint"})
@dataclass(frozen=True)
class Scan:
    """What is computed, whatever the shapes."""

    combine: str | Signature
    components: tuple[Component, ...]
    tupled: bool = False
    """Whether `combine` takes and returns tuples."""
    exclusive: bool = False
    stateful: bool = False
    """Whether the last component may start from a state, and leave one."""
    watches: bool = False
    """Whether it is a plain sum of floats, which raises a flag at a value so huge that a stretch might overflow."""

    @property
    def backward(self) -> bool:
        """Whether it is the linear recurrence in which each step takes the conjugate gain of the step before."""
        return self.combine == "linear_backward"

    @property
    def multiplies(self) -> bool:
        """Whether it multiplies the floats of its first component. An item then ends with their exponent."""
        return self.combine in ("product", "linear", "linear_backward") and self.components[0].value.kind in "fc"

    @property
    def is_recurrence(self) -> bool:
        return self.multiplies and self.stateful

    @property
    def is_float_sum(self) -> bool:
        """Whether an item ends with a scaled copy of its sum. No sum of float16 values outgrows float32."""
        first = self.components[0]
        return (
            self.combine == "sum" and first.value.kind in "fc" and first.source != dtypes.FLOAT16 and not self.watches
        )

    @property
    def is_real_product(self) -> bool:
        return self.combine == "product" and self.components[0].value.kind == "f"

    @property
    def offsets(self) -> tuple[int, ...]:
        """The word at which each component starts in an item, then any scaled sum or exponent, and last its end."""
        sizes = [ceil_div(component.value.itemsize, 4) for component in self.components]
        sizes += sizes * self.is_float_sum + [1] * self.multiplies
        starts, end = [], 0
        for size in sizes:
            starts.append(round_up(end, size))
            end = starts[-1] + size
        return (*starts, round_up(end, max(sizes)))

    @property
    def step_words(self) -> int:
        """The registers that a loaded step takes. In a float sum or recurrence, only aggregates have the last field."""
        return self.offsets[-2 if self.is_float_sum or self.is_recurrence else -1]

    def vector(self, rows: bool) -> int:
        """The elements in one access. If they lie across the lines, each has aggregates of its own."""
        stored = [dtype for each in self.components for dtype in (each.source, each.result) if dtype is not None]
        fitting = max(_WORDS_PER_THREAD // 2 // next_power_of_two(self.step_words if rows else self.offsets[-1]), 1)
        return min(VECTOR_BYTES // max(2, *(dtype.itemsize for dtype in stored)), fitting)


@stable_ids("prefix_scan")
@dataclass(frozen=True)
class Problem:
    scan: Scan
    length: int
    outer: int
    width: int
    """The lines are `outer` sets of `width`. Within a set they are evenly spaced in every array."""
    rows: bool
    """Whether the steps of a line are neighbours in the result. Otherwise its lines are."""
    reverse: bool

    @property
    def columns(self) -> int:
        """The lines that a thread takes."""
        return 1 if self.rows else self.vector

    @property
    def vector(self) -> int:
        return self.scan.vector(self.rows)


class Operands(NamedTuple):
    """Views of shape (..., width, length). The states are contiguous, with an element for each line."""

    sources: tuple[View, ...]
    results: tuple[View | None, ...]
    identity: bytes
    """The first component's value before the first step, if the scan is exclusive or has a state."""
    initial: View | None
    final: View | None


@stable_ids(blocks_per_sm="resident", prefetch_tiles="ahead")
@dataclass(frozen=True)
class ScanConfig:
    lanes_along: int
    """The lanes of a warp that share a line. The others take other lines."""
    warps_along: int
    accesses: int
    """The vectors that a thread loads from each array, for each tile."""
    look_back: bool = False
    blocks_per_sm: int = 1
    """The launch bound: an SM must have the registers for this many blocks."""
    prefetch_tiles: int = 0
    """How many tiles ahead a block prefetches into the L2 cache, or 0 if it does not."""

    @property
    def lanes_across(self) -> int:
        return LANES // self.lanes_along

    @property
    def threads_across(self) -> int:
        return self.lanes_across * WARPS // self.warps_along

    def tile(self, problem: Problem) -> int:
        return self.lanes_along * self.warps_along * self.accesses * (problem.vector if problem.rows else 1)

    def line_blocks(self, problem: Problem) -> int:
        return ceil_div(problem.outer * ceil_div(problem.width, problem.columns), self.threads_across)


@dataclass(frozen=True)
class ScanTraits:
    scan: Scan
    config: ScanConfig
    rows: bool
    flipped: bool
    """Whether a vector holds its steps last to first."""
    rank: int
    retries: bool
    """Whether it runs only if the flag is raised."""


@functools.cache
def scan_tensor_type(rank: int) -> Any:
    """The parameter struct for an array of shape (..., width, length), with `rank` axes before those two."""

    class ScanTensor(NamedTuple):
        address: Address
        strides: Annotated[tuple[int, ...], ("q",) * rank]
        line_stride: I64
        step_stride: I64
        vectorized: I32
        """Whether its vectors are contiguous and aligned."""

    return ScanTensor


def shared_layout(scan: Scan, pitch: int, levels: int = 0) -> SharedLayout:
    """`pitch` is the bytes of one aggregate for each of a warp's lines.

    A block that does not look back double-buffers its warps' aggregates, in `level_prefixes`.
    """
    return SharedLayout(
        warp_aggregates=WARPS * pitch,
        warp_gains=WARPS * pitch * scan.is_recurrence,
        level_prefixes=max(WARPS, levels) * pitch,
    )


class OnePass(Kernel[Problem, ScanConfig]):
    name = "one_pass"

    def choose(self, problem: Problem, hardware: Hardware) -> ScanConfig:
        scan = problem.scan
        words = scan.step_words
        accesses = max(_WORDS_PER_THREAD // (problem.vector * words), 1)
        groups = problem.outer * ceil_div(problem.width, problem.columns)
        if problem.length <= _SHORT_LINE:
            return ScanConfig(4, 1, min(accesses, 2)) if problem.rows else ScanConfig(1, 1, accesses)
        if problem.rows and problem.length <= _MEDIUM_LINE:
            by_warp = ScanConfig(LANES, 1, min(accesses, 2))
            if 2 * problem.length <= by_warp.tile(problem):  # most of a warp's lanes would be idle
                return replace(by_warp, lanes_along=8)
            if problem.length <= 2 * by_warp.tile(problem) or groups >= WARPS * hardware.multiprocessors:
                return by_warp
        across = 1 if problem.rows else min(next_power_of_two(groups), _LANES_PER_CACHE_LINE)
        # Only our own functions are known to fit a tighter budget of registers.
        singles = all(each.value == dtypes.FLOAT32 for each in scan.components)
        light = singles and scan.combine in ("sum", "linear", "linear_backward")
        config = ScanConfig(LANES // across, WARPS, accesses, blocks_per_sm=(3 if problem.rows else 2) if light else 1)
        if scan.is_recurrence and scan.components[-1].value == np.complex64:  # unbounded, it takes 133 registers
            config = replace(config, blocks_per_sm=2)
        blocks = config.line_blocks(problem)
        look_back = blocks < 2 * hardware.multiprocessors and problem.length > 2 * config.tile(problem)
        if look_back and light and words == 1 and problem.rows and blocks < _FEW_LINES:
            # Blocks spend half their time waiting for each other, and meanwhile load nothing.
            config = replace(config, blocks_per_sm=4, prefetch_tiles=ceil_div(hardware.multiprocessors, blocks))
        sources_single = all(each.source == dtypes.FLOAT32 for each in scan.components)
        if singles and sources_single and (scan.is_real_product or (scan.is_recurrence and look_back and problem.rows)):
            # Exponents make an aggregate dear, so each should cover more steps.
            config = replace(config, accesses=2 * accesses, blocks_per_sm=2)
        return replace(config, look_back=look_back)

    def candidates(self, problem: Problem, hardware: Hardware) -> Iterator[ScanConfig]:
        chosen = self.choose(problem, hardware)
        yield chosen
        if ahead := chosen.prefetch_tiles:
            yield from (replace(chosen, prefetch_tiles=n) for n in (ceil_div(ahead, 2), 2 * ahead))
            # Longer tiles look back less often, with as many bytes in the registers.
            yield replace(chosen, accesses=2 * chosen.accesses, blocks_per_sm=2, prefetch_tiles=ceil_div(ahead, 2))
        elif chosen.warps_along == WARPS:
            yield replace(chosen, look_back=not chosen.look_back)
            if problem.scan.multiplies and problem.rows and chosen.accesses == 8:
                yield replace(chosen, accesses=4, blocks_per_sm=3)
            if not chosen.look_back and chosen.lanes_across == _LANES_PER_CACHE_LINE:
                # A block that loops over tiles may read two cache lines of each step, or prefetch its next tile.
                wider = replace(chosen, lanes_along=chosen.lanes_along // 2)
                yield from (wider, replace(chosen, prefetch_tiles=1), replace(wider, prefetch_tiles=1))

    def launch(self, program: Program, problem: Problem, config: ScanConfig, operands: Operands) -> None:
        # A scaled copy is free only where a block loops over float32 tiles. A small sum is spared the further launches.
        singles = problem.scan.components[0].source == dtypes.FLOAT32
        if not problem.scan.is_float_sum or (singles and not config.look_back):
            _launch(program, problem, config, operands)
        elif not config.look_back and operands.sources[0].size < _MANY_ELEMENTS:
            _launch(program, problem, replace(config, blocks_per_sm=1), operands)
        else:
            watching = replace(problem, scan=replace(problem.scan, watches=True))
            _retry(program, problem, operands, _launch(program, watching, config, operands))


def _zeroed_records(program: Program, count: int) -> tuple[View, View]:
    """The records of a look-back, and the flag that a scan raises if it `watches`."""
    room = program.scratch((count + 1,), dtypes.INT64)
    copies.fill(program, room)
    return room[:count], room[count:]


def _retry(program: Program, problem: Problem, operands: Operands, flag: View | None) -> None:
    """Sum again, with scaled copies, if the flag is raised. Blocks loop over their tiles, so few have to read it."""
    config = replace(OnePass().choose(problem, program.hardware), look_back=False, blocks_per_sm=1, prefetch_tiles=0)
    if config.line_blocks(problem) > 2 * program.hardware.multiprocessors:  # each costs about 1.5 ns to start and end
        config = ScanConfig(lanes_along=1, warps_along=1, accesses=1)
    _launch(program, problem, config, operands, flag)


def _launch(
    program: Program, problem: Problem, config: ScanConfig, operands: Operands, flag: Any = None
) -> View | None:
    """A `flag` makes it a retry. It returns the flag of a scan that `watches`."""
    scan, shape, retries = problem.scan, operands.sources[0].shape, flag is not None
    tiles, line_blocks = ceil_div(problem.length, config.tile(problem)), config.line_blocks(problem)
    words, rank, records = scan.offsets[-1] * problem.columns * config.lanes_across, len(shape) - 2, None
    levels = ceil_div((tiles - 1).bit_length(), config.lanes_along.bit_length() - 1) if config.look_back else 0
    if config.look_back or scan.watches:
        records, flag = _zeroed_records(program, line_blocks * 2 * tiles * words * config.look_back)
    arguments = Arguments(
        sources=tuple(_scan_tensor(view, problem, rank) for view in operands.sources),
        results=tuple(_scan_tensor(view, problem, rank) for view in operands.results),
        shape=shape[:-2],
        sets=problem.outer,
        width=problem.width,
        length=problem.length,
        tiles=tiles,
        line_blocks=line_blocks,
        identity=as_scalar(operands.identity),
        initial=operands.initial,
        final=operands.final,
        records=records,
        flag=flag,
        levels=levels,
        prefetch_steps=config.prefetch_tiles * config.tile(problem),
    )
    compiled = replace(config, prefetch_tiles=min(config.prefetch_tiles, 1))
    traits = ScanTraits(scan, compiled, problem.rows, problem.rows and problem.reverse, rank, retries)
    grid = line_blocks * (tiles if config.look_back else 1)
    shared = shared_layout(scan, 4 * words, levels).nbytes if config.warps_along > 1 else 0
    program.launch(_PREFIX_SCAN, traits, arguments, grid=grid, block=THREADS, shared=shared)
    return flag


def _scan_tensor(view: View | None, problem: Problem, rank: int) -> Any:
    struct = scan_tensor_type(rank)
    if view is None:
        return struct(address=0, strides=(0,) * rank, line_stride=0, step_stride=0, vectorized=False)
    axis, nbytes = -1 if problem.rows else -2, problem.vector * view.itemsize
    vectorized = view.unit_stride(axis) and view.row_alignment(axis) >= nbytes
    if problem.reverse:
        vectorized = vectorized and not (problem.rows and problem.length % problem.vector)
        view = view[..., ::-1]
    *strides, line_stride, step_stride = view.strides
    return struct(view.address, tuple(strides), line_stride=line_stride, step_stride=step_stride, vectorized=vectorized)


@dataclass(frozen=True)
class NarrowTraits:
    scan: Scan
    reverse: bool
    columns: int = 0
    """It is compiled in only for the kernel that scans along the rows."""

    @property
    def partial_bytes(self) -> int:
        """Along the columns, each thread has two buffers for its segment's aggregate."""
        return 0 if self.columns else 2 * 4 * self.scan.offsets[-1]


class Narrow(Kernel[Problem, NarrowConfig]):
    """For a matrix with a few columns, which are either the lines or their steps. One line is a single column."""

    name = "narrow"

    def declines(self, problem: Problem, hardware: Hardware) -> str | None:
        (first, *others) = problem.scan.components
        if not isinstance(problem.scan.combine, str) or others or len(set(first)) > 1 or problem.outer > 1:
            return "it takes `cumsum` and its kin, of one matrix, with no change of dtype"
        return narrow_declines(self._matrix(problem)[1], first.value)

    def defers(self, problem: Problem, hardware: Hardware) -> str | None:
        return narrow_defers(*self._matrix(problem), problem.scan.components[0].value, self._along_rows(problem))

    def choose(self, problem: Problem, hardware: Hardware) -> NarrowConfig:
        columns, dtype = self._matrix(problem)[1], problem.scan.components[0].value
        if self._along_rows(problem):
            return NarrowConfig.for_rows(columns, dtype)
        prefetch_tiles = hardware.multiprocessors if columns <= _MOST_PREFETCHED_COLUMNS else 0
        return replace(NarrowConfig.for_columns(columns, dtype), prefetch_tiles=prefetch_tiles)

    def launch(self, program: Program, problem: Problem, config: NarrowConfig, operands: Operands) -> None:
        (rows, columns), along_rows, dtype = self._matrix(problem), self._along_rows(problem), operands.sources[0].dtype
        shape = config.shape(rows, columns)
        scan = replace(problem.scan, watches=problem.scan.is_float_sum and not along_rows)
        traits = NarrowTraits(scan, problem.reverse, columns * along_rows)
        x, y = (view[0].moveaxis(0, 1 - along_rows).tensor() for view in (*operands.sources, *operands.results) if view)
        kernel, arguments = _NARROW_ROWS, Arguments(x=x, y=y, shape=shape)
        if not along_rows:
            # Each segment's threads wait for one member of a group, so there are at least as many segments.
            radix_bits = (config.tile_rows // segment_length(dtype)).bit_length() - 1
            records, flag = _zeroed_records(program, 2 * shape.tiles * columns * scan.offsets[-1])
            tree = {"levels": ceil_div((shape.tiles - 1).bit_length(), radix_bits), "radix_bits": radix_bits}
            kernel, ahead = _NARROW_COLUMNS, config.prefetch_tiles
            arguments = Arguments(x=x, y=y, shape=shape, records=records, flag=flag, **tree, prefetch_tiles=ahead)
        smem = narrow_layout(shape, dtype, traits.partial_bytes)
        program.launch(kernel, traits, arguments, grid=shape.tiles, block=THREADS, shared=smem.nbytes)
        if scan.watches:
            _retry(program, problem, operands, flag)

    def _along_rows(self, problem: Problem) -> bool:
        return problem.rows and problem.width > 1

    def _matrix(self, problem: Problem) -> tuple[int, int]:
        return (problem.width, problem.length) if self._along_rows(problem) else (problem.length, problem.width)


KERNELS = (Narrow(), OnePass())


def record_scan(program: Program, scan: Scan, operands: Operands, axis: int, reverse: bool) -> None:
    """Record a scan along `axis` of views that all have one shape. The results are contiguous."""
    shape = operands.sources[0].shape
    rows = math.prod(shape[axis + 1 :]) == 1
    sources = [copies.contiguous(program, view) if rows and _crosses(view, axis) else view for view in operands.sources]
    views = [view and view.moveaxis(axis, -1) for view in (*sources, *operands.results)]
    present = [view for view in views if view is not None]
    lines, strides = arithmetic.merged(present[0].shape[:-1], *(view.strides[:-1] for view in present))
    padding = max(2 - len(lines), 0)
    lines = (1,) * padding + lines
    merged = (
        view.restride((*lines, shape[axis]), (*(0,) * padding, *steps, view.strides[-1]))
        for view, steps in zip(present, strides, strict=True)
    )
    results = [view and next(merged) for view in views]
    sources = [view for view in results[: len(sources)] if view is not None]
    problem = Problem(scan, shape[axis], math.prod(lines[:-1]), lines[-1], rows, reverse)
    program.dispatch(
        KERNELS, problem, operands._replace(sources=tuple(sources), results=tuple(results[len(sources) :]))
    )


def _crosses(view: View, axis: int) -> bool:
    """Whether long lines run across the grain of memory, so that a transposing copy pays for itself."""
    grain = any(n >= LANES and abs(step) == view.itemsize for n, step in zip(view.shape, view.strides, strict=True))
    return grain and view.shape[axis] > _SHORT_LINE and abs(view.strides[axis]) > view.itemsize


def record_item_scan(
    program: Program, combine: Signature, results: Sequence[View], sources: Sequence[View], reverse: bool
) -> None:
    """Record a scan of small arrays. The views are (lines, steps, elements), contiguous, and in the carried dtypes."""
    (lines, length, _), wanted = results[0].shape, program.hardware.multiprocessors * _CHUNKS_PER_SM
    chunk = max(lines * length // wanted, _SHORTEST_CHUNK)
    chunk = length if 2 * chunk >= length else chunk  # two passes take twice as long as one
    chunks, traits = ceil_div(length, chunk), (combine, tuple(y.shape[2] for y in results))

    def launch(targets: Sequence[View], prefixes: Sequence[View], reduces: bool) -> None:
        arrays = {"results": tuple(targets), "sources": tuple(sources), "prefixes": tuple(prefixes)}
        sizes = {"length": length, "chunk": chunk, "chunks": chunks, "threads": lines * chunks}
        arguments = Arguments(**arrays, **sizes, reverse=reverse, reduces=reduces)
        program.launch(_CHUNKS, traits, arguments, grid=ceil_div(lines * chunks, CHUNK_THREADS), block=CHUNK_THREADS)

    totals = results
    if chunks > 1:
        totals = [program.scratch((lines, chunks, y.shape[2]), y.dtype) for y in results]
        launch(totals, totals, True)
        record_item_scan(program, combine, totals, totals, False)
    launch(results, totals, False)


@dataclass(frozen=True)
class ShiftTraits:
    source: DType
    factor: DType
    result: DType


def record_shift(
    program: Program, result: View, source: View, factor: View, edge: View | None, axis: int, by: int
) -> None:
    """`result[t] = conj(source[t + by]) factor[t]` along `axis`. Past the end the source is `edge`, or else 0."""
    source, inner = copies.contiguous(program, source), math.prod(result.shape[axis + 1 :])
    sizes = {"offset": by * inner, "inner": inner, "line": inner * result.shape[axis], "size": result.size}
    arguments = Arguments(result=result, source=source, factor=factor, edge=edge, **sizes)
    traits, grid = ShiftTraits(source.dtype, factor.dtype, result.dtype), ceil_div(result.size, THREADS * SHIFT_ROUNDS)
    program.launch(_PREFIX_SCAN_BWD_SHIFT, traits, arguments, grid=grid, block=THREADS)
