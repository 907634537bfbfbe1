"""For `short_k` and `long_k`, the kernels of thin products: the problems that they take, their panels and launches.

Both stage *panels* of A and B in shared memory. A panel is a block's part of an operand: some matrices, some rows of
each, and some of K. It keeps the memory order that the operand has, so it is made of *runs*, along K or along the rows.
Its lengths and pitches are run-time arguments.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

from numbakern.base.dtypes import FLOAT64, DType
from numbakern.base.hardware import Hardware
from numbakern.base.integers import ceil_div, round_up
from numbakern.base.kernel_ref import KernelRef
from numbakern.call.program import Program
from numbakern.call.view import VECTOR_BYTES, View
from numbakern.compiler.parameters import I32, I64, Arguments, Tensor3
from numbakern.dispatch.kernel import Kernel
from numbakern.dispatch.selection import Choice
from numbakern.gemm.dense.plans import Config, Operands, Problem, cast, is_transposed
from numbakern.gemm.params import EpilogueConfig, Output, partial_output, reduce_partials

if TYPE_CHECKING:
    import numbakern.gemm.dense.long_k
    import numbakern.gemm.dense.short_k

_GEMM_SHORT_K = KernelRef("gemm_short_k", lambda: numbakern.gemm.dense.short_k.build)
_GEMM_LONG_K = KernelRef("gemm_long_k", lambda: numbakern.gemm.dense.long_k.build)
_SPLIT_K_COMBINE = KernelRef("split_k_combine", lambda: numbakern.gemm.dense.long_k.build_combine)


MOST_THREADS, LONG_K_STAGES, COMBINE_THREADS = 256, 4, 128
DIVISOR_SHIFT = 30


@dataclass(frozen=True)
class ShortKConfig:
    thread_m: int
    thread_n: int
    threads: int = 128
    shared_bytes: int = 32 << 10
    """The shared memory that a block's panels should come near."""


@dataclass(frozen=True)
class LongKConfig:
    thread_m: int
    thread_n: int
    threads: int = 128
    blocks_per_sm: int = 4
    shared_bytes: int = 48 << 10
    """The shared memory that a block's stages should come near."""


@dataclass(frozen=True)
class PanelLayout:
    """What is compiled in of an operand's panel."""

    thread_rows: int
    transposed: bool
    """Whether its runs lie along the rows (MN-major)."""
    flat: bool
    """Whether it is one contiguous stream that is kept as it is. Otherwise each run is padded to whole vectors."""
    cached: bool
    """Whether its vectors are loaded through L1."""


@dataclass(frozen=True)
class ThinTraits:
    dtype: DType
    a: PanelLayout
    b: PanelLayout
    epilogue: EpilogueConfig
    flat_result: bool = False
    """For `short_k`: whether the output is given as one long row, of which each block writes a contiguous part."""


class Divisor(NamedTuple):
    """A divisor with its reciprocal in fixed point, which is exact while dividend times divisor is under 2³⁰."""

    value: I32
    reciprocal: I32

    @classmethod
    def of(cls, value: int) -> "Divisor":
        return cls(value, ceil_div(1 << DIVISOR_SHIFT, value))


class PanelParams(NamedTuple):
    """An operand, its panel in shared memory, and how the threads divide the copy. All but the counts are in bytes.

    A run is copied in *pieces*. A thread keeps its *position*, which is a piece of a matrix, and steps through the
    matrices. In a panel of one matrix, a position is a piece of a run, and the thread steps through the runs.
    """

    source: Tensor3
    start: I32
    matrix_pitch: I32
    """It is 0 for a panel of one matrix, which may serve a whole batch."""
    run_pitch: I32
    piece_bytes: I32
    """A piece is 16 bytes where alignment allows, and else one element."""
    piece_stride: I64
    pieces: Divisor
    positions: Divisor
    step: I32
    """The threads that share a position."""
    pitch: I32
    stride: I64
    """These lead from one matrix, or run, that a position is in to the next: in shared memory, and in global."""
    step_pitch: I32
    step_stride: I64
    """The same times `step`. The compiler would multiply again for each copy."""


class ShortKParams(NamedTuple):
    batches: I32
    m: I32
    n: I32
    k: I32
    block_batches: I32
    block_m: I32
    block_n: I32
    blocks_m: I32
    blocks_n: I32
    threads_m: Divisor
    threads_n: Divisor
    """The thread tiles of one matrix of a block."""
    rows: Divisor
    vectors: Divisor
    """`block_m`, and the vectors that one row of a block is stored in."""
    matrix_pitch: I32
    row_pitch: I32
    """These are of the block's result in shared memory."""


class LongKParams(NamedTuple):
    batches: I32
    k: I32
    block_k: I32
    splits: I32
    stage_bytes: I32
    threads_m: I32
    threads_n: I32
    tiles: Divisor
    """The thread tiles that are computed."""
    slices: Divisor
    """The threads that share each of them."""
    symmetric: I32


Triple = tuple[int, int, int]

_SHORT_RUN_BYTES = 64


def _has_quick_tiles(problem: Problem, hardware: Hardware) -> bool:
    """Whether tensor cores run the tiled kernels, which then overtake these at a smaller width."""
    return problem.dtype == FLOAT64 and hardware.float64_tensor_cores


def _odd_vectors(nbytes: int) -> int:
    """A pitch that is an odd number of vectors puts the vectors of eight neighbouring rows in different banks."""
    return (ceil_div(nbytes, VECTOR_BYTES) | 1) * VECTOR_BYTES


class Panel(NamedTuple):
    """A block's part of an operand. `shape` is its matrices, rows and K."""

    view: View
    shape: Triple
    thread_rows: int
    padded: bool
    """Whether neighbouring threads read different runs, which padding then puts in different banks."""
    reused: bool = False
    """Whether many blocks load the same panel."""

    @property
    def matrices(self) -> int:
        return self.shape[0] if self.view.strides[0] else 1

    @property
    def axes(self) -> tuple[int, int]:
        """The axis that numbers the runs, and the one that they lie along."""
        return (2, 1) if is_transposed(self.view) else (1, 2)

    @property
    def runs(self) -> int:
        return self.shape[self.axes[0]]

    @property
    def run_bytes(self) -> int:
        return self.shape[self.axes[1]] * self.view.itemsize

    @property
    def flat(self) -> bool:
        """Runs that are no whole vectors can still be loaded as vectors, if they follow one another."""
        (across, along), strides = self.axes, self.view.strides
        whole = self.shape[along] == self.view.shape[along] and self.view.unit_stride(along)
        dense_runs = self.runs == 1 or strides[across] == self.run_bytes
        dense_matrices = self.matrices == 1 or strides[0] == self.runs * self.run_bytes
        several = self.runs * self.matrices > 1
        return self.run_bytes % VECTOR_BYTES != 0 and whole and dense_runs and dense_matrices and several

    @property
    def layout(self) -> PanelLayout:
        """L1 keeps blocks from queueing at L2 for the same lines, and joins the requests of short runs with gaps."""
        gaps = self.pitches[self.matrices == 1] != self.run_bytes * (self.runs if self.matrices > 1 else 1)
        cached = self.reused or (gaps and self.run_bytes <= _SHORT_RUN_BYTES)
        return PanelLayout(self.thread_rows, is_transposed(self.view), self.flat, cached)

    @property
    def pitches(self) -> tuple[int, int]:
        """The bytes from one matrix to the next in shared memory, and from one run to the next."""
        if self.flat:
            return self.runs * self.run_bytes, self.run_bytes
        run_pitch = _odd_vectors(self.run_bytes) if self.padded else round_up(self.run_bytes, VECTOR_BYTES)
        return _odd_vectors(self.runs * run_pitch), run_pitch

    @property
    def nbytes(self) -> int:
        """The last thread's rows may reach past the end of a flat panel."""
        overrun = self.thread_rows * self.view.itemsize if self.flat else 0
        return round_up(self.matrices * self.pitches[0] + overrun, VECTOR_BYTES)

    def params(self, start: int, threads: int) -> PanelParams:
        view, (across, along) = self.view, self.axes
        # A vector starts at each run, or if the panel is flat, only at its own start.
        starts = [
            n * stride for n, length, stride in zip(self.shape, view.shape, view.strides, strict=True) if n < length
        ]
        if not self.flat:
            starts += [view.strides[axis] for axis in (0, across) if self.shape[axis] > 1]
        in_vectors = view.unit_stride(along) and math.gcd(VECTOR_BYTES, view.offset, *starts) == VECTOR_BYTES
        piece_bytes = VECTOR_BYTES if in_vectors else view.itemsize
        pieces = ceil_div(self.run_bytes, piece_bytes)
        positions = pieces * self.runs if self.matrices > 1 else pieces
        step = max(threads // positions, 1)
        pitch, stride = self.pitches[self.matrices == 1], view.strides[0 if self.matrices > 1 else across]
        return PanelParams(
            source=view.tensor(),
            start=start,
            matrix_pitch=self.pitches[0] if self.matrices > 1 else 0,
            run_pitch=self.pitches[1],
            piece_bytes=piece_bytes,
            piece_stride=VECTOR_BYTES if in_vectors else view.strides[along],
            pieces=Divisor.of(pieces),
            positions=Divisor.of(positions),
            step=step,
            pitch=pitch,
            stride=stride,
            step_pitch=step * pitch,
            step_stride=step * stride,
        )


class ThinKernel(Kernel[Problem, Config]):
    """It reads any strides as they are, so only an operand of another dtype is repacked."""

    def declines(self, problem: Problem, hardware: Hardware) -> str | None:
        if problem.epilogue.scaling is not None or problem.dtype.itemsize < 4:
            return "it takes elements of 4 bytes or more"
        return None

    def prepare(self, program: Program, problem: Problem, operands: Operands) -> Operands:
        a, b, output = operands
        prepared = cast(program, a, problem.dtype)
        return Operands(prepared, prepared if b is a else cast(program, b, problem.dtype), output)


def mirrors_itself(choice: Choice) -> bool:
    """Whether a symmetric product needs no mirror. `short_k` adds the same real products in the same order."""
    return isinstance(choice.kernel, LongK) or (isinstance(choice.kernel, ShortK) and choice.problem.dtype.kind != "c")


# short_k

_THREAD_TILE, _TINY, _LONG_ROW_BYTES = 4, 32, 512
_MOST_SHORT_K_BYTES = 48 << 10
"""The limit for the panels of the smallest block."""
_MOST_BLOCK_BYTES = 60 << 10
"""Every card has this much shared memory."""


class ShortK(ThinKernel[ShortKConfig]):
    name = "short_k"

    def declines(self, problem: Problem, hardware: Hardware) -> str | None:
        if reason := super().declines(problem, hardware):
            return reason
        narrow = min(problem.m, problem.n)
        row_bytes = _odd_vectors(problem.k * problem.dtype.itemsize) + VECTOR_BYTES
        if narrow > 128 or (round_up(narrow, 4) + 12) * row_bytes > _MOST_SHORT_K_BYTES:
            return "it takes at most 128 rows or columns, which must fit shared memory with all of K"
        return None

    def defers(self, problem: Problem, hardware: Hardware) -> str | None:
        m, n, k = problem.m, problem.n, problem.k
        if problem.batch * max(m, n) < 4096:
            return "it needs 4096 rows or columns, over the whole batch"
        if min(m, n) == 1 and max(m, n) > _TINY:
            aligned = k * problem.dtype.itemsize % VECTOR_BYTES == 0
            return "gemv is quicker for aligned rows of 256 or more" if aligned and k >= 256 else None
        if max(m, n) <= _TINY:
            limits = [(_TINY, 256)]
        else:
            limits = [(24, 64)] if _has_quick_tiles(problem, hardware) else [(8, 256), (32, 128), (64, 64)]
        if not any(min(m, n) <= widest and k <= longest for widest, longest in limits):
            return "other kernels are quicker for a product as wide, or a K as long"
        return None

    def candidates(self, problem: Problem, hardware: Hardware) -> Iterator[ShortKConfig]:
        tile = [length if length <= 2 else _THREAD_TILE for length in (problem.m, problem.n)]
        narrow, long_axis = min(problem.m, problem.n), int(problem.n > problem.m)
        if narrow <= 8 and problem.k * problem.dtype.itemsize >= _LONG_ROW_BYTES:
            # Few such rows fit a block, so smaller tiles keep more threads at work.
            tile[long_axis] = min(narrow, 2)
        small, large = ShortKConfig(tile[0], tile[1]), ShortKConfig(tile[0], tile[1], MOST_THREADS, 44 << 10)
        # A matrix that only the large block takes whole would otherwise have an operand loaded twice.
        threads = ceil_div(problem.m, tile[0]) * ceil_div(problem.n, tile[1])
        yield from (large, small) if small.threads < threads <= large.threads else (small, large)

    def launch(self, program: Program, problem: Problem, config: ShortKConfig, operands: Operands) -> None:
        a, b, output = self.prepare(program, problem, operands)
        shape = block_batches, block_m, block_n = self._block_shape(problem, config, a, b)
        a_panel, b_panel = self._panels(config, a, b, shape)
        blocks_m, blocks_n = ceil_div(problem.m, block_m), ceil_div(problem.n, block_n)

        # Rows of the result that are no whole vectors are stored as one stream, if a block's part of it is one.
        size = output.accumulator.itemsize
        width = VECTOR_BYTES // size
        flat = _as_one_row(output) if problem.n % width and (blocks_n == 1 or problem.m == 1) else None
        if flat:
            output, row_pitch, matrix_pitch = flat, block_n * size, block_m * block_n * size
            width = math.gcd(width, math.prod(shape), problem.m * problem.n if blocks_m * blocks_n > 1 else 0)
        else:
            row_bytes = round_up(round_up(block_n, config.thread_n) * size, VECTOR_BYTES)
            row_pitch = _odd_vectors(row_bytes) if block_m > config.thread_m else row_bytes
            matrix_pitch = _odd_vectors(block_m * row_pitch)
        epilogue = output.epilogue.narrowed(width)

        params = ShortKParams(
            batches=problem.batch,
            m=problem.m,
            n=problem.n,
            k=problem.k,
            block_batches=block_batches,
            block_m=block_m,
            block_n=block_n,
            blocks_m=blocks_m,
            blocks_n=blocks_n,
            threads_m=Divisor.of(ceil_div(block_m, config.thread_m)),
            threads_n=Divisor.of(ceil_div(block_n, config.thread_n)),
            rows=Divisor.of(block_m),
            vectors=Divisor.of(ceil_div(block_n, epilogue.vector_width)),
            matrix_pitch=matrix_pitch,
            row_pitch=row_pitch,
        )
        threads = config.threads
        program.launch(
            _GEMM_SHORT_K,
            ThinTraits(problem.dtype, a_panel.layout, b_panel.layout, epilogue, flat is not None),
            Arguments(
                a=a_panel.params(0, threads),
                b=b_panel.params(a_panel.nbytes, threads),
                out=output.params,
                params=params,
            ),
            grid=ceil_div(problem.batch, block_batches) * blocks_m * blocks_n,
            block=threads,
            shared=max(a_panel.nbytes + b_panel.nbytes, block_batches * matrix_pitch),
        )

    def _panels(self, config: ShortKConfig, a: View, b: View, shape: Triple) -> tuple[Panel, Panel]:
        (batches, m, n), k = shape, a.shape[2]

        def panel(view: View, rows: int, thread_rows: int, other_is_cut: bool) -> Panel:
            reused = other_is_cut or (view.shape[0] > 1 and not view.strides[0])
            return Panel(view, (batches, rows, k), thread_rows, rows > thread_rows and not is_transposed(view), reused)

        return panel(a, m, config.thread_m, n < b.shape[1]), panel(b, n, config.thread_n, m < a.shape[1])

    def _block_shape(self, problem: Problem, config: ShortKConfig, a: View, b: View) -> Triple:
        """The most matrices that fit the threads and the shared memory, or else the most rows or columns of one."""

        def fits(shape: Triple) -> bool:
            threads = shape[0] * ceil_div(shape[1], config.thread_m) * ceil_div(shape[2], config.thread_n)
            row_bytes = round_up(shape[2], config.thread_n) * problem.epilogue.accumulator.itemsize
            result_bytes = shape[0] * _odd_vectors(shape[1] * _odd_vectors(row_bytes))
            if threads > config.threads or result_bytes > _MOST_BLOCK_BYTES:
                return False
            return sum(panel.nbytes for panel in self._panels(config, a, b, shape)) <= room

        # The narrow operand is in every block, and comes on top of a block's share.
        whole = problem.batch, problem.m, problem.n
        long_axis = 1 if problem.m >= problem.n else 2
        narrow = self._panels(config, a, b, (1, *whole[1:]))[2 - long_axis].nbytes
        room = min(config.shared_bytes + narrow, _MOST_BLOCK_BYTES)
        axis = 0 if fits((1, *whole[1:])) else long_axis

        def shape_of(count: int) -> Triple:
            return (count, *whole[1:]) if axis == 0 else (1, count, whole[2]) if axis == 1 else (1, whole[1], count)

        # Multiples of 4 keep each block's panels aligned, and those of 32 start them on whole cache lines.
        counts = [n for n in range(_THREAD_TILE * config.threads, 0, -1) if n % (32 if n > 128 else 4) == 0]
        counts += [3, 2, 1] if axis == 0 else []
        shapes = (shape_of(min(count, whole[axis])) for count in counts)
        return next(filter(fits, shapes), shape_of(min(counts[-1], whole[axis])))


def _as_one_row(output: Output) -> Output | None:
    size = output.result.size
    views = [view and view.try_reshape(1, 1, size) for view in (output.result, output.bias, output.residual)]
    result, bias, residual = views
    if result is None or (output.bias and not bias) or (output.residual and not residual) or size >= 2**31 - 2**16:
        return None
    return output._replace(result=result, bias=bias, residual=residual)


# long_k

_FEWEST_K_TILES, _MOST_SERIAL_SPLITS = 4, 8
_LOAD_COST = 6
"""The multiply-adds that take as long as one value from shared memory."""


def _widest_tile(rows: int) -> int:
    return 1 if rows == 1 else 4 if rows <= 4 else 8


def _thread_tiles(problem: Problem, thread_m: int, thread_n: int) -> int:
    threads_m = ceil_div(problem.m, thread_m)
    return threads_m * (threads_m + 1) // 2 if problem.symmetric else threads_m * ceil_div(problem.n, thread_n)


class LongK(ThinKernel[LongKConfig]):
    name = "long_k"

    def declines(self, problem: Problem, hardware: Hardware) -> str | None:
        if reason := super().declines(problem, hardware):
            return reason
        config = self._config(problem, hardware)
        too_wide = (problem.m + problem.n) * problem.dtype.itemsize > 2048
        if too_wide or _thread_tiles(problem, config.thread_m, config.thread_n) > config.threads:
            return "its result must fit one block's registers, and its K tiles shared memory"
        return None

    def defers(self, problem: Problem, hardware: Hardware) -> str | None:
        if problem.k <= 256 or problem.batch * problem.k < 8192:
            return "it needs a K of over 256, and of 8192 over the whole batch"
        widest = 64 if not _has_quick_tiles(problem, hardware) else 48 if problem.symmetric else 32
        if min(problem.m, problem.n) > widest:
            return "tiled kernels are quicker for a product as wide"
        return None

    def candidates(self, problem: Problem, hardware: Hardware) -> Iterator[LongKConfig]:
        yield self._config(problem, hardware)

    def _config(self, problem: Problem, hardware: Hardware) -> LongKConfig:
        def cost(tile: tuple[int, int]) -> tuple[bool, int]:
            tiles = _thread_tiles(problem, *tile)
            return tiles > MOST_THREADS, tiles * (math.prod(tile) + _LOAD_COST * sum(tile))

        # A block's accumulators must fit the registers, and at the end shared memory.
        size = problem.epilogue.accumulator.itemsize
        most = min(512, hardware.shared_per_block // (MOST_THREADS + 1)) // size
        sides = [side for side in (8, 6, 4, 2) if side**2 <= most]
        tiles = [(min(side, _widest_tile(problem.m)), min(side, _widest_tile(problem.n))) for side in sides]
        tile = min(tiles, key=cost)
        threads = MOST_THREADS if _thread_tiles(problem, *tile) > 32 else 128
        by_registers = (256 if math.prod(tile) * size > 256 else 512) // threads
        blocks = min(by_registers, hardware.shared_per_multiprocessor // (48 << 10))
        return LongKConfig(*tile, threads, blocks, min(hardware.shared_for(blocks), threads * 768))

    def launch(self, program: Program, problem: Problem, config: LongKConfig, operands: Operands) -> None:
        a, b, output = self.prepare(program, problem, operands)
        problem = replace(problem, symmetric=problem.symmetric and a is b)
        tiles = _thread_tiles(problem, config.thread_m, config.thread_n)
        slices = config.threads // tiles

        def panels(block_k: int) -> tuple[Panel, Panel]:
            return _k_tile(a, block_k, config.thread_m), _k_tile(b, block_k, config.thread_n)

        def stage_bytes(block_k: int) -> int:
            return sum(panel.nbytes for panel in panels(block_k)[: 2 - problem.symmetric])

        # The longest K tile that fits, and if it can be, one that gives every slice the same work.
        most = config.shared_bytes // LONG_K_STAGES
        granule = 4 * slices if stage_bytes(4 * slices) <= most else 4
        block_k = max(min(most // ((problem.m + problem.n * (not problem.symmetric)) * a.itemsize), problem.k), granule)
        block_k -= block_k % granule
        while block_k > granule and stage_bytes(block_k) > most:
            block_k -= granule
        a_panel, b_panel = panels(block_k)

        wanted = config.blocks_per_sm * program.hardware.multiprocessors // problem.batch
        splits = max(min(wanted, problem.k // (_FEWEST_K_TILES * block_k)), 1)
        target = output if splits == 1 else _partials(program, output, splits)
        params = LongKParams(
            batches=problem.batch,
            k=problem.k,
            block_k=block_k,
            splits=splits,
            stage_bytes=stage_bytes(block_k),
            threads_m=ceil_div(problem.m, config.thread_m),
            threads_n=ceil_div(problem.n, config.thread_n),
            tiles=Divisor.of(tiles),
            slices=Divisor.of(slices),
            symmetric=problem.symmetric,
        )
        b_params = b_panel.params(0 if problem.symmetric else a_panel.nbytes, config.threads)
        reduction_bytes = config.thread_m * config.thread_n * (config.threads + 1) * output.accumulator.itemsize
        program.launch(
            _GEMM_LONG_K,
            ThinTraits(problem.dtype, a_panel.layout, b_panel.layout, target.epilogue.narrowed(1)),
            Arguments(a=a_panel.params(0, config.threads), b=b_params, out=target.params, params=params),
            grid=problem.batch * splits,
            block=config.threads,
            shared=max(LONG_K_STAGES * params.stage_bytes, reduction_bytes),
        )
        if splits > _MOST_SERIAL_SPLITS:
            _combine(program, target.result, output)
        elif splits > 1:
            reduce_partials(program, target.result, output)


def _k_tile(view: View, block_k: int, thread_rows: int) -> Panel:
    """Runs of under a cache line load quicker with no gaps, which outweighs a two-way bank conflict, but no worse."""
    rows, row_bytes = view.shape[1], view.shape[1] * view.itemsize
    dense = is_transposed(view) and row_bytes < 128 and not (row_bytes == 64 and rows <= thread_rows)
    return Panel(view, (1, rows, block_k), thread_rows, not dense)


def _partials(program: Program, output: Output, splits: int) -> Output:
    """For `_combine`, the partials of one element are neighbours."""
    if splits <= _MOST_SERIAL_SPLITS:
        return partial_output(program, output, splits)
    batch, m, n = output.result.shape
    return Output(program.scratch((m, n, splits * batch), output.accumulator).moveaxis(2, 0), output.accumulator)


def _combine(program: Program, partials: View, output: Output) -> None:
    batch, config = output.result.shape[0], output.epilogue.narrowed(1)
    arguments = Arguments(
        partials=partials.tensor(), out=output.params, batches=batch, splits=partials.shape[0] // batch
    )
    shared = COMBINE_THREADS // 32 * output.accumulator.itemsize
    program.launch(_SPLIT_K_COMBINE, config, arguments, grid=output.result.size, block=COMBINE_THREADS, shared=shared)
