"""A `linear` with a quantized operand: its problem, its operands, and the plans of the kernels for any card."""

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.base.hardware import Hardware
from numbakern.base.integers import ceil_div, next_power_of_two, round_up
from numbakern.base.kernel_ref import KernelRef
from numbakern.base.stable_ids import stable_ids
from numbakern.call import copies
from numbakern.call.program import Program
from numbakern.call.view import VECTOR_BYTES, View
from numbakern.compiler.parameters import Arguments, divmod_by
from numbakern.dispatch.kernel import Kernel
from numbakern.gemm.dense import plans as dense
from numbakern.gemm.dense.lowering import multiply
from numbakern.gemm.grouped.params import Grouping, Groups
from numbakern.gemm.grouped.routing import Routing
from numbakern.gemm.params import Output, ScaleParams, partial_output, reduce_partials
from numbakern.gemm.quantized import params
from numbakern.gemm.quantized.params import (
    COPY_SMEM,
    COPY_THREADS,
    PERMUTE_THREADS,
    QUAD_K_TILES,
    THREAD_K,
    TILE_K,
    VEC_SIZE,
    DequantTraits,
    GemvConfig,
    MmaConfig,
)
from numbakern.quantization.params import CodeTraits, QTensor, code_traits, contiguous_parts, qtensor
from numbakern.quantization.plans import record_dequantize
from numbakern.quantization.scheme import Parts, Scheme

if TYPE_CHECKING:
    import numbakern.gemm.quantized.dense_copy
    import numbakern.gemm.quantized.dequant_gemv
    import numbakern.gemm.quantized.dequant_mma
    import numbakern.gemm.quantized.permute

_COPY = KernelRef("dequant_copy", lambda: numbakern.gemm.quantized.dense_copy.build_copy)
_REDO = KernelRef("dequant_redo", lambda: numbakern.gemm.quantized.dense_copy.build_redo)
_ADD_LOST = KernelRef("dequant_add_lost", lambda: numbakern.gemm.quantized.dense_copy.build_add_lost)
_GEMV = KernelRef("dequant_gemv", lambda: numbakern.gemm.quantized.dequant_gemv.build)
_MMA = KernelRef("dequant_mma", lambda: numbakern.gemm.quantized.dequant_mma.build)
_PERMUTE_FRAGMENTS = KernelRef("dequant_permute_fragments", lambda: numbakern.gemm.quantized.permute.build_fragments)

_MOST_FUSED_ROWS, _FEW_ROWS = 512, 128
_DEQUANTIZING = 1 / 700
"""The cycles that `decoding_mma` adds to each multiply-add of its widest tile."""
_MOST_MMA_RATE = 1260
"""The multiply-adds in a cycle that `mma.sync` reaches, even where the peak is higher."""
_LEAST_TRANSPOSING = 1 << 33
"""The multiply-adds that repay transposing the scales, where each row of the weight has its own for each K tile."""
_AS_INT8 = ("ternary", "binary")
NO_GROUPS = Groups(table=0, most_tiles=0, experts=1)


class Operand(NamedTuple):
    """Either `dense`, or `parts` with their `scheme`. They are views, or NumPy arrays."""

    dense: Any
    parts: Parts
    scheme: Scheme | None

    @classmethod
    def of(cls, dense: Any) -> "Operand":
        return cls(dense, Parts(None, None), None)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.dense.shape) if self.scheme is None else self.scheme.shape

    def matrices(self, first: int, last: int) -> "Operand":
        """A range along the first of a quantized operand's three axes. A scale that all share is kept."""
        assert self.scheme is not None
        count = self.shape[0]
        parts = Parts(*(part if part is None or part.shape[0] < count else part[first:last] for part in self.parts))
        return Operand(None, parts, self.scheme.with_rows(last - first))

    def values(self, program: Program, dtype: DType) -> View:
        """The values as a matrix: the dense array itself, or a dequantized copy in `dtype`."""
        dense = self.dense
        if self.scheme is not None:
            dense = program.scratch(self.shape, dtype)
            record_dequantize(program, dense, self.parts, self.scheme)
        return copies.reshape(program, dense, math.prod(self.shape[:-1]), self.shape[-1])

    def codes(self, program: Program) -> View:
        """8-bit codes as a matrix."""
        return copies.reshape(program, self.parts.codes, math.prod(self.shape[:-1]), self.shape[-1])

    def scales(self, program: Program, transposes: bool = False) -> ScaleParams:
        """The float32 scales of a scheme that has `scales_accumulator` and `_shiftable_rows`.

        With `transposes`, those of neighbouring rows are copied side by side, so that a warp's load takes one line.
        """
        assert self.scheme is not None
        (group_rows, group_k), (matrices, scale_rows, groups) = self.scheme.group, self.scheme.groups
        shift = 31 if matrices * scale_rows == 1 else group_rows.bit_length() - 1
        scales = copies.reshape(program, self.parts.scales, matrices * scale_rows, groups)
        transposes = transposes and group_rows == 1 and groups > 1
        return ScaleParams(
            address=copies.contiguous(program, scales.mT if transposes else scales).address,
            row_shift=shift,
            row_stride=1 if transposes else groups,
            group_stride=scales.shape[0] if transposes else int(groups > 1),
            group_k=divmod_by(group_k),
        )


class Norm(NamedTuple):
    """The RMS norm that `x` has yet to go through."""

    weight: View
    eps: float


class Operands(NamedTuple):
    x: Operand
    weight: Operand
    output: Output
    precision: str
    routing: Routing | None = None
    norm: Norm | None = None

    def groups(self, program: Program, block_m: int) -> Groups:
        """The row tiles. A plain product's are only counted."""
        if self.routing is None:
            return NO_GROUPS._replace(most_tiles=ceil_div(self.output.result.shape[1], block_m))
        return self.routing.groups(program, block_m)


@stable_ids("quantized_gemm")
@dataclass(frozen=True)
class Problem:
    m: int
    n: int
    k: int
    dtype: DType
    """The dtype of `x`, or float32 if it is quantized."""
    x: Scheme | None
    weight: Scheme
    grouping: Grouping | None = None
    """With one, the weight is (experts, N, K), and `m` counts the rows of all the experts."""

    @property
    def experts(self) -> int:
        return math.prod(self.weight.shape[:-2])

    @property
    def is_unsorted(self) -> bool:
        return self.grouping is not None and self.grouping.unsorted is not None

    @property
    def rows_per_expert(self) -> int:
        """The mean, rounded up."""
        return 1 if self.is_unsorted else ceil_div(self.m, self.experts)

    @property
    def tile_rows(self) -> int:
        """So many rows of `x` hold those of most experts."""
        return self.m if self.grouping is None else 1 if self.is_unsorted else min(2 * self.rows_per_expert, self.m)

    def tiles_m(self, block_m: int) -> int:
        """An estimate of the row tiles."""
        return min(self.experts * ceil_div(self.rows_per_expert, block_m), self.m)

    @property
    def k_tiles(self) -> int:
        return ceil_div(self.k, TILE_K)

    @property
    def bits(self) -> int:
        return self.weight.format.bits

    @property
    def blockwise(self) -> bool:
        """Whether the scale of a row of the weight changes along K."""
        return self.weight.groups[2] > 1

    @property
    def redo(self) -> CodeTraits | None:
        """The `DequantTraits.redo` of a kernel that multiplies raw codes. A quantized `x` holds no infinity."""
        return None if self.x else code_traits(self.weight, VEC_SIZE)


def scales_accumulator(scheme: Scheme) -> bool:
    """Whether the accumulator can be scaled: a row's scale is the same over each K tile, with no minimum beside it."""
    whole_tiles = scheme.groups[2] == 1 or scheme.group[1] % TILE_K == 0
    return whole_tiles and scheme.format.zeros in (None, "point")


def _shiftable_rows(scheme: Scheme) -> bool:
    """Whether a shift of a row's number, counted through all the matrices, gives its group's."""
    (matrices, rows, _), height = scheme.stack, scheme.group[0]
    whole = matrices == 1 or rows % height == 0
    return (matrices == 1 and height >= rows) or (whole and height == next_power_of_two(height))


def too_many_rows(problem: Problem, max_m: int) -> str | None:
    return f"past {max_m} rows it would dequantize the weight too often" if problem.rows_per_expert > max_m else None


def _break_even(problem: Problem, hardware: Hardware, dequantizing: float) -> int:
    """The rows past which a dense copy and a dense GEMM are quicker than dequantizing in registers.

    `dequantizing` is the cycles that this adds to each multiply-add. The copy is written once and read once.
    """
    copy_cycles = 2.2 * problem.dtype.itemsize / hardware.bytes_per_cycle * hardware.multiprocessors
    return min(round_up(int(copy_cycles / dequantizing), 8), _MOST_FUSED_ROWS)


def _declines_tensor_cores(problem: Problem) -> str | None:
    if problem.x is None:
        return None if problem.dtype in dtypes.HALVES else f"tensor cores would round {problem.dtype}"
    by_row = problem.x.format.name == "int8" and problem.x.groups[2] == 1 and _shiftable_rows(problem.x)
    return None if by_row and scales_accumulator(problem.weight) else "tensor cores would round these scaled values"


def declines_tma(problem: Problem, hardware: Hardware) -> str | None:
    if not hardware.hopper:
        return "it needs compute capability 9.0"
    if problem.weight.specs.codes.shape[-1] % VECTOR_BYTES:
        return f"a row of codes must be a multiple of {VECTOR_BYTES} bytes"
    return _declines_tensor_cores(problem)


class MixedInput(NamedTuple):
    """The operands as the tensor-core kernels take them."""

    x: View
    w: QTensor
    codes: View
    dequant: DequantTraits
    output: Output
    """It has the scales of `x`, if that is quantized."""
    high_codes: View | None


def mixed_input(program: Program, problem: Problem, operands: Operands, may_scale_acc: bool = True) -> MixedInput:
    x, weight, output, *_ = operands
    if x.scheme is None:
        matrix, dtype = x.values(program, problem.dtype), problem.dtype
    else:  # bfloat16 holds each code exactly
        matrix, dtype = x.codes(program), dtypes.BFLOAT16
        output = output._replace(a_scales=x.scales(program))
    parts = contiguous_parts(program, weight.parts)
    scale_acc = may_scale_acc and scales_accumulator(problem.weight)
    codes, redo = code_traits(problem.weight, THREAD_K), None
    if dtype == dtypes.FLOAT16 and not scale_acc:
        if codes.format.global_scale:
            # Without that scale float16 holds nvfp4 exactly, so it is applied to the sums, as one of `x` would be.
            codes = replace(codes, format=replace(codes.format, global_scale=False))
            shift = 31 if problem.grouping is None else 0
            output = output._replace(a_scales=ScaleParams(parts.global_scale.address, row_shift=shift, row_stride=1))
        else:
            redo = code_traits(problem.weight, VEC_SIZE)
    dequant = DequantTraits(dtype, codes, scale_acc, redo)
    return MixedInput(matrix, qtensor(parts, problem.weight), parts.codes, dequant, output, parts.high_codes)


def tile_scales(problem: Problem, dequant: DequantTraits) -> CodeTraits | None:
    """How a lane fetches a whole K tile's scales. They must be neighbours, and a thread's must lie in one word."""
    tile, width = code_traits(problem.weight, TILE_K), problem.weight.group[1]
    neighbours = tile.scale_vec_size in (width, TILE_K) and not tile.ragged
    fits = THREAD_K // tile.scale_vec_size * tile.format.scale_bytes <= 4 and tile.scale_vec_size >= 16
    return replace(tile, format=dequant.codes.format) if neighbours and fits and not dequant.scale_acc else None


@contextmanager
def ungated(program: Program, operands: Operands) -> Iterator[Operands]:
    """The operands for a kernel that has no gated epilogue. If one is wanted, a further launch applies it."""
    output = operands.output
    sums = partial_output(program, output, 1) if output.glu else output
    yield operands._replace(output=sums)
    if output.glu:
        reduce_partials(program, sums.result, output)


# The plans that hand on to the dense kernels


@dataclass(frozen=True)
class NoChoice:
    """The config of a plan that only hands on to the dense kernels."""


def multiply_dense(program: Program, dtype: DType, operands: Operands) -> None:
    x, weight, output, precision, *_ = operands
    if dtype != dtypes.FLOAT16 or not x.shape[-1] or not (x.scheme or weight.scheme):
        a, b = x.values(program, dtype), weight.values(program, dtype)
        multiply(program, dense.Operands(a[None], b[None], output), dtype, precision)
        return
    # One operand is dense, since that sets the dtype. If it is the weight, the redo takes the transposed product.
    plain, quantized = (x, weight) if x.scheme is None else (weight, x)
    matrix, (copy, lost) = plain.values(program, dtype), _float16_copy(program, quantized)
    a, b = (matrix, copy) if plain is x else (copy, matrix)
    multiply(program, dense.Operands(a[None], b[None], output), dtype, precision)
    lost.redo(program, matrix, output if plain is x else output.transposed())


def multiply_untransposed(program: Program, y: View, x: View, weight: Operand) -> None:
    """`y = x @ dequantize(weight)`, for float16 matrices."""
    copy, lost = _float16_copy(program, weight)
    multiply(program, dense.Operands(x[None], copy.T[None], Output(y[None], dtypes.FLOAT32)), y.dtype, "highest")
    lost.add(program, y, x)


class _Lost(NamedTuple):
    """What a float16 copy lacks, and the launches that make up for it. Their `groups` have a tile for each expert."""

    codes: CodeTraits
    flags: View
    w: QTensor

    def redo(
        self, program: Program, x: View, output: Output, grouping: Grouping | None = None, groups: Groups = NO_GROUPS
    ) -> None:
        """Correct the `output` of `x @ copy.T`."""
        arguments = Arguments(x=x.tensor(), flags=self.flags.tensor(), w=self.w, out=output.params, groups=groups)
        grid = self._grid(program, output.result.shape[1], self.flags.size // groups.experts, groups)
        program.launch(
            _REDO, (self.codes, output.epilogue.narrowed(1), grouping), arguments, grid=grid, block=COPY_THREADS
        )

    def add(
        self, program: Program, y: View, x: View, grouping: Grouping | None = None, groups: Groups = NO_GROUPS
    ) -> None:
        """Correct `y = x @ copy`."""
        inputs = {"x": x.tensor(), "flags": self.flags.tensor(), "w": self.w, "y": y.tensor()}
        arguments = Arguments(**inputs, rows=y.shape[0], w_rows=x.shape[1], groups=groups)
        grid = self._grid(program, y.shape[0], ceil_div(y.shape[1], VEC_SIZE), groups)
        traits = self.codes, y.dtype, grouping
        program.launch(_ADD_LOST, traits, arguments, grid=grid, block=COPY_THREADS, shared=COPY_SMEM.nbytes)

    @staticmethod
    def _grid(program: Program, rows: int, lanes: int, groups: Groups) -> tuple[int, int, int]:
        """As many blocks for the rows as make about one wave, since they seldom have work."""
        across, wave = ceil_div(lanes, 32), 8 * program.hardware.multiprocessors
        return across, min(ceil_div(rows, COPY_THREADS // 32), ceil_div(wave, across * groups.experts)), groups.experts


def dense_copy(program: Program, operand: Operand, dtype: DType) -> tuple[View, _Lost | None]:
    """The values as a matrix of `dtype`, and what that lacks if it is float16."""
    return _float16_copy(program, operand) if dtype == dtypes.FLOAT16 else (operand.values(program, dtype), None)


def _float16_copy(program: Program, operand: Operand) -> tuple[View, _Lost]:
    assert operand.scheme is not None
    rows, codes = math.prod(operand.shape[:-1]), code_traits(operand.scheme, VEC_SIZE)
    copy = program.scratch((rows, operand.shape[-1]), dtypes.FLOAT16, aligned_rows=True)
    flags, w = program.scratch((rows,), dtypes.INT32), qtensor(contiguous_parts(program, operand.parts), operand.scheme)
    arguments = Arguments(dense=copy.tensor(1), flags=flags.tensor(), w=w)
    program.launch(_COPY, codes, arguments, grid=rows, block=COPY_THREADS, shared=COPY_SMEM.nbytes)
    return copy, _Lost(codes, flags, w)


class Dequantized(Kernel[Problem, NoChoice]):
    name = "dequantized"

    def choose(self, problem: Problem, hardware: Hardware) -> NoChoice:
        return NoChoice()

    def launch(self, program: Program, problem: Problem, config: NoChoice, operands: Operands) -> None:
        multiply_dense(program, problem.dtype, operands)


class Scaled(Dequantized):
    """W8A8: both sides have 8-bit codes, which the dense kernels multiply as they are and then scale."""

    name = "scaled"

    def declines(self, problem: Problem, hardware: Hardware) -> str | None:
        if problem.x is None:
            return "x is not quantized"
        format, weight = problem.x.format.name, problem.weight.format.name
        if format not in ("int8", "fp8_e4m3", "fp8_e5m2") or format != ("int8" if weight in _AS_INT8 else weight):
            return "it takes int8 by int8, ternary or binary, or the same fp8 on both sides"
        if format != "int8" and hardware.capability < (8, 9):
            return "tensor cores take fp8 only from compute capability 8.9"
        if not all(scales_accumulator(scheme) and _shiftable_rows(scheme) for scheme in (problem.x, problem.weight)):
            return f"a group must be a power of two high, and a whole row or a multiple of {TILE_K} wide"
        return None

    def defers(self, problem: Problem, hardware: Hardware) -> str | None:
        if problem.weight.format.name in _AS_INT8 and problem.m <= _FEW_ROWS:
            return "few rows do not repay widening the weight to int8"
        return None

    def launch(self, program: Program, problem: Problem, config: NoChoice, operands: Operands) -> None:
        x, weight, *_ = operands
        if problem.weight.format.name in _AS_INT8:
            ones, b = program.scratch(*problem.weight.specs.scales), program.scratch(weight.shape, dtypes.INT8)
            copies.fill(program, ones, 1)
            record_dequantize(program, b, weight.parts._replace(scales=ones), problem.weight)
        else:
            b = weight.codes(program)
        with ungated(program, operands) as sums:
            by_column = problem.blockwise and problem.weight.group[0] == 1
            transposes = by_column and problem.m * problem.n * problem.k >= _LEAST_TRANSPOSING
            a_scales, b_scales = (each.scales(program, transposes) for each in (x, weight))
            output = sums.output._replace(a_scales=a_scales, b_scales=b_scales)
            multiply(program, dense.Operands(x.codes(program)[None], b[None], output), b.dtype, "highest")


# The kernels for any card


class DequantGemv(Kernel[Problem, GemvConfig]):
    name = "decoding_gemv"

    def defers(self, problem: Problem, hardware: Hardware) -> str | None:
        rate = hardware.rates.float64 if problem.dtype == dtypes.FLOAT64 else hardware.rates.float32
        return too_many_rows(problem, _break_even(problem, hardware, (1 / 0.33 - 1) / rate))  # at 0.33 of the peak

    def choose(self, problem: Problem, hardware: Hardware) -> GemvConfig:
        rows = problem.tile_rows
        return GemvConfig(1 if rows == 1 else 4 if rows <= 4 or problem.dtype == dtypes.FLOAT64 else 8)

    def launch(self, program: Program, problem: Problem, config: GemvConfig, operands: Operands) -> None:
        x, output, vec_size = operands.x.values(program, problem.dtype), operands.output, VEC_SIZE
        if not x.vectorizable(vec_size):
            padded = program.scratch((x.shape[0], round_up(problem.k, vec_size)), x.dtype)
            copies.copy(program, padded[:, : problem.k], x)
            copies.fill(program, padded[:, problem.k :])
            x = padded
        w = qtensor(contiguous_parts(program, operands.weight.parts), problem.weight)
        groups, codes = operands.groups(program, config.block_m), code_traits(problem.weight, vec_size)
        program.launch(
            _GEMV,
            params.GemvTraits(config, x.dtype, codes, output.epilogue.narrowed(1), problem.grouping),
            Arguments(x=x[None].tensor(), w=w, whole=output.params, groups=groups),
            grid=ceil_div(problem.n, params.GEMV_WARP_N * params.GEMV_WARPS) * groups.most_tiles,
            block=32 * params.GEMV_WARPS,
        )


class DequantMma(Kernel[Problem, MmaConfig]):
    name = "decoding_mma"

    def declines(self, problem: Problem, hardware: Hardware) -> str | None:
        if hardware.capability < (8, 0) and problem.dtype != dtypes.FLOAT16:
            return "below compute capability 8.0 it takes only float16"
        return _declines_tensor_cores(problem)

    def defers(self, problem: Problem, hardware: Hardware) -> str | None:
        return too_many_rows(problem, _break_even(problem, hardware, _DEQUANTIZING))

    def choose(self, problem: Problem, hardware: Hardware) -> MmaConfig:
        def cycles(config: MmaConfig) -> float:
            blocks = ceil_div(problem.n, params.MMA_WARP_N * config.warps_n) * problem.tiles_m(config.block_m)
            k_tiles = round_up(ceil_div(problem.k_tiles, config.warps_k), QUAD_K_TILES)
            # Each of four schedulers dequantizes, multiplies and loads `x` for its warps. One warp cannot keep it busy.
            mma = 4 * params.MMA_WARP_N * TILE_K / min(hardware.rates.half, _MOST_MMA_RATE)
            k_tile = 680 + config.block_m * (7 + mma + 10 / config.warps_n)
            warps = config.warps_n * config.warps_k
            each, resident = ceil_div(blocks, hardware.multiprocessors), config.max_warps // warps
            turns = max(ceil_div(min(each, resident) * warps, 4), 1.5) * max(each / resident, 1)
            return (k_tiles + 2) * (k_tile * turns + 40 * each * warps)

        return min(self.candidates(problem, hardware), key=cycles)

    def candidates(self, problem: Problem, hardware: Hardware) -> Iterator[MmaConfig]:
        widest = min(max(next_power_of_two(problem.tile_rows), 8), 64)
        for block_m, warps_n in itertools.product(sorted({widest, max(widest // 2, min(widest, 16))}), range(1, 9)):
            base = MmaConfig(block_m, warps_n)
            most = min(base.max_warps // warps_n, ceil_div(problem.k_tiles, QUAD_K_TILES))
            for warps_k in sorted({most, 1 << most.bit_length() - 1, max(most // 2, 1)}):
                if (config := replace(base, warps_k=warps_k)).smem.nbytes <= hardware.shared_per_block:
                    yield config

    def launch(self, program: Program, problem: Problem, config: MmaConfig, operands: Operands) -> None:
        x, w, _, dequant, output, _ = mixed_input(program, problem, operands)
        k_tiles, groups = problem.k_tiles, operands.groups(program, config.block_m)
        fragments = program.scratch((groups.most_tiles * config.block_m // 8, k_tiles, 8 * TILE_K), dequant.dtype)
        program.launch(
            _PERMUTE_FRAGMENTS,
            params.PermuteTraits(x.dtype, dequant.dtype, dequant.pair_distance, problem.grouping),
            Arguments(
                permuted=fragments.address,
                x=x[None].tensor(),
                m=problem.m,
                k=problem.k,
                k_tiles=k_tiles,
                block_m=config.block_m,
                groups=groups,
            ),
            grid=fragments.shape[0] * k_tiles,
            block=PERMUTE_THREADS,
        )
        program.launch(
            _MMA,
            params.MmaTraits(MmaConfig(config.block_m), dequant, output.epilogue.narrowed(1), problem.grouping),
            Arguments(
                x=fragments.address,
                w=w,
                whole=output.params,
                k_tiles=k_tiles,
                k_tiles_per_warp=round_up(ceil_div(k_tiles, config.warps_k), QUAD_K_TILES),
                warps_n=config.warps_n,
                warps_k=config.warps_k,
                plain_x=x.tensor(),
                groups=groups,
            ),
            grid=ceil_div(problem.n, params.MMA_WARP_N * config.warps_n) * groups.most_tiles,
            block=32 * config.warps_n * config.warps_k,
            shared=config.smem.nbytes,
        )
