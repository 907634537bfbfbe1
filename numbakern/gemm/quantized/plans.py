"""From a `linear` with a quantized operand to a kernel: what each one takes, its configs, and its launches."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.base.hardware import KIB, Hardware
from numbakern.base.integers import ceil_div, next_power_of_two, round_up
from numbakern.base.kernel_ref import KernelRef
from numbakern.base.stable_ids import stable_ids
from numbakern.call import copies
from numbakern.call.program import Program
from numbakern.call.view import VECTOR_BYTES, View
from numbakern.compiler.parameters import Arguments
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
    TILE_N,
    VEC_SIZE,
    DequantTraits,
    GemvConfig,
    MmaConfig,
    SmallMConfig,
    WgmmaConfig,
)
from numbakern.quantization.params import CodeTraits, QTensor, code_traits, contiguous_parts, qtensor
from numbakern.quantization.plans import record_dequantize
from numbakern.quantization.scheme import Parts, Scheme

if TYPE_CHECKING:
    import numbakern.gemm.quantized.dense_copy
    import numbakern.gemm.quantized.dequant_gemv
    import numbakern.gemm.quantized.dequant_mma
    import numbakern.gemm.quantized.dequant_wgmma
    import numbakern.gemm.quantized.permute
    import numbakern.gemm.quantized.raw_wgmma
    import numbakern.gemm.quantized.small_m

_COPY = KernelRef("dequant_copy", lambda: numbakern.gemm.quantized.dense_copy.build_copy)
_REDO = KernelRef("dequant_redo", lambda: numbakern.gemm.quantized.dense_copy.build_redo)
_ADD_LOST = KernelRef("dequant_add_lost", lambda: numbakern.gemm.quantized.dense_copy.build_add_lost)
_GEMV = KernelRef("dequant_gemv", lambda: numbakern.gemm.quantized.dequant_gemv.build)
_MMA = KernelRef("dequant_mma", lambda: numbakern.gemm.quantized.dequant_mma.build)
WGMMA = KernelRef("dequant_wgmma", lambda: numbakern.gemm.quantized.dequant_wgmma.build)
_RAW_WGMMA = KernelRef("dequant_raw_wgmma", lambda: numbakern.gemm.quantized.raw_wgmma.build)
_PERMUTE_FRAGMENTS = KernelRef("dequant_permute_fragments", lambda: numbakern.gemm.quantized.permute.build_fragments)
_PERMUTE_ROWS = KernelRef("dequant_permute_rows", lambda: numbakern.gemm.quantized.permute.build_rows)
_PERMUTE_RAW = KernelRef("dequant_permute_raw", lambda: numbakern.gemm.quantized.permute.build_raw)

_MAX_M, _WGMMA_MAX_M = 128, 512
"""Up to here a matrix is dequantized in registers. With more rows, a dense copy and a dense GEMM are quicker."""
_AS_INT8 = ("ternary", "binary")
_NO_GROUPS, _NO_SEMAPHORES = Groups(table=0, most_tiles=0, experts=1), params.Semaphores()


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
        return Operand(None, parts, replace(self.scheme, shape=(last - first, *self.shape[1:])))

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

    def scales(self, program: Program) -> ScaleParams:
        """The float32 scales of a scheme that has `scales_accumulator` and `_shiftable_rows`."""
        assert self.scheme is not None
        (group_rows, group_k), (matrices, scale_rows, groups) = self.scheme.group, self.scheme.groups
        shift = 31 if matrices * scale_rows == 1 else group_rows.bit_length() - 1
        address = copies.contiguous(program, self.parts.scales).address
        return ScaleParams(address=address, row_shift=shift, groups=groups, group_k=group_k)


class Operands(NamedTuple):
    x: Operand
    weight: Operand
    output: Output
    precision: str
    routing: Routing | None = None

    def groups(self, program: Program, block_m: int) -> Groups:
        """The row tiles. A plain product's are only counted."""
        if self.routing is None:
            return _NO_GROUPS._replace(most_tiles=ceil_div(self.output.result.shape[1], block_m))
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


def scales_accumulator(scheme: Scheme) -> bool:
    """Whether the accumulator can be scaled: a row's scale is the same over each K tile, with no minimum beside it."""
    whole_tiles = scheme.groups[2] == 1 or scheme.group[1] % TILE_K == 0
    return whole_tiles and scheme.format.zeros in (None, "point")


def _shiftable_rows(scheme: Scheme) -> bool:
    """Whether a shift of a row's number, counted through all the matrices, gives its group's."""
    (matrices, rows, _), height = scheme.stack, scheme.group[0]
    whole = matrices == 1 or rows % height == 0
    return (matrices == 1 and height >= rows) or (whole and height == next_power_of_two(height))


def _too_many_rows(problem: Problem, max_m: int) -> str | None:
    return f"past {max_m} rows it would dequantize the weight too often" if problem.rows_per_expert > max_m else None


def _declines_tensor_cores(problem: Problem) -> str | None:
    if problem.x is None:
        return None if problem.dtype in dtypes.HALVES else f"tensor cores would round {problem.dtype}"
    by_row = problem.x.format.name == "int8" and problem.x.groups[2] == 1 and _shiftable_rows(problem.x)
    return None if by_row and scales_accumulator(problem.weight) else "tensor cores would round these scaled values"


def _declines_tma(problem: Problem, hardware: Hardware) -> str | None:
    if not hardware.hopper:
        return "it needs compute capability 9.0"
    if problem.weight.format.high_bits:
        return "it takes codes of 1, 2, 4 or 8 bits"
    if problem.weight.specs.codes.shape[-1] % VECTOR_BYTES:
        return f"a row of codes must be a multiple of {VECTOR_BYTES} bytes"
    return _declines_tensor_cores(problem)


class _MixedInput(NamedTuple):
    """The operands as the tensor-core kernels take them."""

    x: View
    w: QTensor
    codes: View
    dequant: DequantTraits
    output: Output
    """It has the scales of `x`, if that is quantized."""


def mixed_input(program: Program, problem: Problem, operands: Operands) -> _MixedInput:
    x, weight, output, *_ = operands
    if x.scheme is None:
        matrix, dtype = x.values(program, problem.dtype), problem.dtype
    else:  # bfloat16 holds each code exactly
        matrix, dtype = x.codes(program), dtypes.BFLOAT16
        output = output._replace(a_scales=x.scales(program))
    parts = contiguous_parts(program, weight.parts)
    scale_acc, codes, redo = scales_accumulator(problem.weight), code_traits(problem.weight, THREAD_K), None
    if dtype == dtypes.FLOAT16 and not scale_acc:
        if codes.format.global_scale:
            # Without that scale float16 holds nvfp4 exactly, so it is applied to the sums, as one of `x` would be.
            codes = replace(codes, format=replace(codes.format, global_scale=False))
            shift = 31 if problem.grouping is None else 0
            output = output._replace(a_scales=ScaleParams(parts.global_scale.address, row_shift=shift, groups=1))
        else:
            redo = code_traits(problem.weight, VEC_SIZE)
    dequant = DequantTraits(dtype, codes, scale_acc, redo)
    return _MixedInput(matrix, qtensor(parts, problem.weight), parts.codes, dequant, output)


# The plans that hand on to the dense kernels


@dataclass(frozen=True)
class NoChoice:
    """The config of a plan that only hands on to the dense kernels."""


def multiply_dense(program: Program, dtype: DType, operands: Operands) -> None:
    x, weight, output, precision, _ = operands
    if dtype != dtypes.FLOAT16 or not x.shape[-1]:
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
        self, program: Program, x: View, output: Output, grouping: Grouping | None = None, groups: Groups = _NO_GROUPS
    ) -> None:
        """Mend the `output` of `x @ copy.T`."""
        arguments = Arguments(x=x.tensor(), flags=self.flags.tensor(), w=self.w, out=output.params, groups=groups)
        grid = self._grid(program, output.result.shape[1], self.flags.size // groups.experts, groups)
        program.launch(
            _REDO, (self.codes, output.epilogue.narrowed(1), grouping), arguments, grid=grid, block=COPY_THREADS
        )

    def add(
        self, program: Program, y: View, x: View, grouping: Grouping | None = None, groups: Groups = _NO_GROUPS
    ) -> None:
        """Mend `y = x @ copy`."""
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
        if problem.weight.format.name in _AS_INT8 and problem.m <= _MAX_M:
            return "few rows do not repay widening the weight to int8"
        return None

    def launch(self, program: Program, problem: Problem, config: NoChoice, operands: Operands) -> None:
        x, weight, output, *_ = operands
        if problem.weight.format.name in _AS_INT8:
            ones, b = program.scratch(*problem.weight.specs.scales), program.scratch(weight.shape, dtypes.INT8)
            copies.fill(program, ones, 1)
            record_dequantize(program, b, weight.parts._replace(scales=ones), problem.weight)
        else:
            b = weight.codes(program)
        output = output._replace(a_scales=x.scales(program), b_scales=weight.scales(program))
        multiply(program, dense.Operands(x.codes(program)[None], b[None], output), b.dtype, "highest")


# The kernels for any card


class DequantGemv(Kernel[Problem, GemvConfig]):
    name = "decoding_gemv"

    def defers(self, problem: Problem, hardware: Hardware) -> str | None:
        return _too_many_rows(problem, _MAX_M)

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
        return "it needs compute capability 8.0" if hardware.capability < (8, 0) else _declines_tensor_cores(problem)

    def defers(self, problem: Problem, hardware: Hardware) -> str | None:
        return _too_many_rows(problem, _MAX_M)

    def choose(self, problem: Problem, hardware: Hardware) -> MmaConfig:
        def cycles(config: MmaConfig) -> float:
            blocks = ceil_div(problem.n, params.MMA_WARP_N * config.warps_n) * problem.tiles_m(config.block_m)
            warps = config.warps_n * config.warps_k
            k_tiles = round_up(ceil_div(problem.k_tiles, config.warps_k), QUAD_K_TILES)
            # A K tile costs its issue slots, with `x` coming through L2, or else its own latency.
            issue = 60 + 3 * config.block_m + 6 * min(config.block_m, problem.tile_rows) / config.warps_n
            each = ceil_div(blocks, hardware.multiprocessors)
            return (k_tiles + 2) * max(each * warps * issue, ceil_div(each, config.max_warps // warps) * 900)

        return min(self.candidates(problem, hardware), key=cycles)

    def candidates(self, problem: Problem, hardware: Hardware) -> Iterator[MmaConfig]:
        base = MmaConfig(min(max(next_power_of_two(problem.tile_rows), 8), 32))
        for warps_n in range(1, 9):
            most = min(base.max_warps // warps_n, ceil_div(problem.k_tiles, QUAD_K_TILES))
            for warps_k in sorted({most, 1 << most.bit_length() - 1, max(most // 2, 1)}):
                yield replace(base, warps_n=warps_n, warps_k=warps_k)

    def launch(self, program: Program, problem: Problem, config: MmaConfig, operands: Operands) -> None:
        x, w, _, dequant, output = mixed_input(program, problem, operands)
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


# Hopper: a small M, in one launch


class _SmallM(Kernel[Problem, SmallMConfig]):
    builder: KernelRef[params.SmallMTraits]
    max_m: int
    max_row_bytes: int
    max_pipeline_bytes: int
    shapes: tuple[tuple[int, int, int], ...]
    """Each is `warp_tiles`, `warps_n` and `k_slices`."""

    def x_stage_bytes(self, rows: int, k_tiles: int) -> int:
        return 0

    def limb_bytes(self, problem: Problem) -> int:
        return 0

    @abstractmethod
    def x_arguments(self, program: Program, x: View, dequant: DequantTraits) -> tuple[Any, Any, DequantTraits]:
        """The kernel's first argument, its last ones, and what it is compiled for."""

    def declines(self, problem: Problem, hardware: Hardware) -> str | None:
        if problem.m > self.max_m:
            return f"it takes up to {self.max_m} rows"
        if problem.k % params.X_BOX_COLUMNS:
            return f"K must be a multiple of {params.X_BOX_COLUMNS}"
        return _declines_tma(problem, hardware)

    def choose(self, problem: Problem, hardware: Hardware) -> SmallMConfig:
        """The narrowest blocks that need the fewest waves."""
        return min(self.candidates(problem, hardware), key=lambda each: (_waves(problem, hardware, each), each.block_n))

    def candidates(self, problem: Problem, hardware: Hardware) -> Iterator[SmallMConfig]:
        """Each shape with the longest stages of which a slice of K can have two."""
        many_scales = not scales_accumulator(problem.weight) or (problem.m > 8 and problem.blockwise)
        for shape in self.shapes:
            for k_tiles in (QUAD_K_TILES, 2, 1):
                config = SmallMConfig(*shape, k_tiles, 1, round_up(problem.m, 8))
                smem = config.smem(problem.bits, self.x_stage_bytes(config.block_m, k_tiles))
                room = hardware.shared_per_block - smem["barriers"].nbytes - self.limb_bytes(problem)
                stages = min(min(room, self.max_pipeline_bytes) // smem["stage"].nbytes, params.SMALL_M_MAX_STAGES)
                spills = config.threads > 384 and k_tiles > 1 and many_scales
                rows_fit = 32 <= config.row_bytes(problem.bits) <= self.max_row_bytes
                if stages >= 2 * config.k_slices and rows_fit and not spills:
                    yield replace(config, stages=stages - stages % config.k_slices)
                    break

    def launch(self, program: Program, problem: Problem, config: SmallMConfig, operands: Operands) -> None:
        matrix, w, codes, dequant, output = mixed_input(program, problem, operands)
        x, last, dequant = self.x_arguments(program, matrix, dequant)
        rows = ceil_div(problem.n, _waves(problem, program.hardware, config) * program.hardware.multiprocessors)
        row_bytes, x_bytes = config.row_bytes(problem.bits), self.x_stage_bytes(config.block_m, config.stage_k_tiles)
        work = params.SmallMParams(
            codes=codes.tensor_map((rows, params.swizzle_bytes(row_bytes)), params.swizzle_bytes(row_bytes)),
            rows_per_block=rows,
            k_tiles_per_slice=round_up(ceil_div(problem.k_tiles, config.k_slices), config.stage_k_tiles),
            transaction_bytes=rows * row_bytes + self.x_stage_bytes(problem.m, config.stage_k_tiles),
        )
        program.launch(
            self.builder,
            params.SmallMTraits(config, dequant, problem.blockwise, x_bytes, output.epilogue.narrowed(1)),
            Arguments(x=x, work=work, w=w, out=output.params, **last),
            grid=ceil_div(problem.n, rows),
            block=config.threads,
            shared=config.smem(problem.bits, x_bytes, self.limb_bytes(problem)).nbytes,
        )


class SmallMInt8(_SmallM):
    builder = KernelRef("dequant_small_m_int8", lambda: numbakern.gemm.quantized.small_m.build_int8)
    name, max_m, max_row_bytes = "streaming_digits", 2, 256
    max_pipeline_bytes = 128 * KIB  # with more in flight, the loads of `x` and of the scales wait longer behind it
    shapes = ((2, 8, 1), (2, 4, 2), (2, 2, 4), (1, 2, 4))

    def declines(self, problem: Problem, hardware: Hardware) -> str | None:
        if reason := super().declines(problem, hardware):
            return reason
        if problem.weight.format.code != dtypes.UINT8:
            return "it takes unsigned codes"
        by_thread = problem.m <= 1 and code_traits(problem.weight, THREAD_K).scale_vec_size == THREAD_K
        if not scales_accumulator(problem.weight) and not by_thread:
            return f"a scale must hold for {TILE_K} columns, with no minimum, or for {THREAD_K} if x has one row"
        return None if any(self.candidates(problem, hardware)) else "x must fit in shared memory"

    def limb_bytes(self, problem: Problem) -> int:
        return problem.m * round_up(problem.k, params.LIMB_WARP_K) // TILE_K * params.LIMB_TILE_BYTES

    def x_arguments(self, program: Program, x: View, dequant: DequantTraits) -> tuple[Any, Any, DequantTraits]:
        if not x.vectorizable(THREAD_K):
            x = copies.repack(program, x, x.dtype)
        return x.tensor(1), {}, replace(dequant, dtype=x.dtype, redo=None)


class SmallMHalf(_SmallM):
    builder = KernelRef("dequant_small_m_half", lambda: numbakern.gemm.quantized.small_m.build_half)
    name, max_m, max_row_bytes, max_pipeline_bytes = "streaming_halves", 16, 128, 226 * KIB
    shapes = ((2, 2, 4), (2, 1, 8), (2, 1, 4))

    def defers(self, problem: Problem, hardware: Hardware) -> str | None:
        """It saves a launch or two, but the wgmma kernels dequantize with fewer instructions."""
        large = problem.n > 64 * hardware.multiprocessors or problem.n * problem.k > 2**26
        return "a weight this large is quicker on wgmma" if large else None

    def x_stage_bytes(self, rows: int, k_tiles: int) -> int:
        return rows * k_tiles * TILE_K * 2

    def x_arguments(self, program: Program, x: View, dequant: DequantTraits) -> tuple[Any, Any, DequantTraits]:
        if not x.mappable or x.dtype != dequant.dtype or x.distinct().shape != x.shape:
            x = copies.repack(program, x, dequant.dtype)
        (m, k), columns = x.shape, params.X_BOX_COLUMNS
        folded = x.reshape(m, k // columns, columns).tensor_map((m, TILE_K // columns, columns))
        return folded, {"plain_x": x.tensor()}, dequant


def _waves(problem: Problem, hardware: Hardware, config: SmallMConfig) -> int:
    return ceil_div(problem.n, config.block_n * hardware.multiprocessors)


# Hopper: wgmma, on dequantized or raw codes

WGMMA_SHAPES, _RAW_SHAPES = ((2, 2, 2), (2, 1, 2)), ((4, 1, 1), (2, 1, 2))
"""Each is `consumers`, `consumer_tiles` and `register_buffers`. Four consumers have too few registers to dequantize."""
_FIXUP_K_TILES = 6
"""A Stream-K block ends so much earlier than the others, for its partials to reach them."""


class _StreamK(NamedTuple):
    blocks: int = 0
    tiles_per_block: int = 1
    k_tiles: int = 0


class DequantWgmma(Kernel[Problem, WgmmaConfig]):
    name = "decoding_wgmma"

    def declines(self, problem: Problem, hardware: Hardware) -> str | None:
        return _declines_tma(problem, hardware)

    def defers(self, problem: Problem, hardware: Hardware) -> str | None:
        return _too_many_rows(problem, _WGMMA_MAX_M)

    def choose(self, problem: Problem, hardware: Hardware) -> WgmmaConfig:
        return min(self.candidates(problem, hardware), key=lambda config: _cycles(problem, hardware, config))

    def candidates(self, problem: Problem, hardware: Hardware) -> Iterator[WgmmaConfig]:
        block_m = min(max(next_power_of_two(problem.m), 8), 64)
        raw = _is_raw(problem, WgmmaConfig(block_m, *_RAW_SHAPES[0], stage_k_tiles=QUAD_K_TILES))
        for shape in _RAW_SHAPES if raw else WGMMA_SHAPES:
            config = WgmmaConfig(block_m, *shape, stage_k_tiles=QUAD_K_TILES)  # long reads of each row suit the memory
            if not raw and (not scales_accumulator(problem.weight) or config.stages(problem.bits) < 2):
                config = replace(config, stage_k_tiles=2)
            yield config
            spare = hardware.multiprocessors // _tiles(problem, config)
            if (splits := min(spare, problem.k // (QUAD_K_TILES * TILE_K))) > 1:
                yield replace(config, splits=splits)

    def launch(self, program: Program, problem: Problem, config: WgmmaConfig, operands: Operands) -> None:
        x, w, codes, dequant, output = mixed_input(program, problem, operands)
        (m, k), k_tiles, raw = x.shape, problem.k_tiles, _is_raw(problem, config)
        swizzle = params.swizzle_bytes(config.row_bytes(problem.bits))
        codes_map = codes.tensor_map((TILE_N if raw else config.block_n, swizzle), swizzle)

        # Stream-K or split-K
        tiles, sk = _tiles(problem, config), _stream_k(problem, program.hardware, config)
        k_tiles_per_split = round_up(ceil_div(k_tiles, config.splits), QUAD_K_TILES)
        splits, partials = ceil_div(k_tiles, k_tiles_per_split), (tiles, config.block_n, config.block_m)
        work = params.StreamKParams(
            tiles=tiles,
            tiles_m=ceil_div(m, config.block_m),
            k_tiles=k_tiles,
            k_tiles_per_split=k_tiles_per_split,
            sk_blocks=sk.blocks,
            tiles_per_sk_block=sk.tiles_per_block,
            sk_k_tiles=sk.k_tiles,
            partials=program.scratch(partials, dtypes.FLOAT32).address if sk.blocks else 0,
            semaphores=program.scratch((sk.blocks,), dtypes.INT32).address if sk.blocks else 0,
        )
        semaphores = params.Semaphores(address=work.semaphores, blocks=sk.blocks)
        target, config = partial_output(program, output, splits) if splits > 1 else output, replace(config, splits=1)

        def launch_gemm(kernel: KernelRef[Any], traits: Any, permuted_x: int, shared: int, **last: Any) -> None:
            """The GEMM relies on `x` being permuted by the launch just before it."""
            arguments = Arguments(x=permuted_x, codes=codes_map, w=w, out=target.params, work=work, **last)
            grid = sk.blocks + tiles, splits
            program.launch(kernel, traits, arguments, grid=grid, block=config.threads, shared=shared)

        if raw:
            raw_traits = _raw_traits(problem, config, dequant.dtype, target)
            permuted = program.scratch((ceil_div(k, params.RAW_BLOCK_K), raw_traits.x.nbytes), dtypes.UINT8)
            program.launch(
                _PERMUTE_RAW,
                (x.dtype, raw_traits.x),
                Arguments(permuted=permuted.address, x=x[None].tensor(), m=m, k=k, semaphores=semaphores),
                grid=permuted.shape[0] * config.block_m * 32 // PERMUTE_THREADS,
                block=PERMUTE_THREADS,
            )
            launch_gemm(_RAW_WGMMA, raw_traits, permuted.address, raw_traits.smem.nbytes)
        else:
            first_byte = sk.k_tiles * TILE_K * problem.bits // 8
            prefetch = params.WeightPrefetch(codes_map, ceil_div(problem.n, config.block_n), config.block_n, first_byte)
            x_map = permute_rows(program, problem, config, dequant, x, prefetch, semaphores)
            epilogue = target.epilogue.narrowed(2)
            traits = params.WgmmaTraits(config, dequant, problem.blockwise, m <= config.block_m, epilogue)
            launch_gemm(WGMMA, traits, x_map, config.smem(problem.bits).nbytes, plain_x=x.tensor(), groups=_NO_GROUPS)
        if splits > 1:
            reduce_partials(program, target.result, output)


def permute_rows(
    program: Program,
    problem: Problem,
    config: WgmmaConfig,
    dequant: DequantTraits,
    x: View,
    prefetch: params.WeightPrefetch,
    semaphores: params.Semaphores = _NO_SEMAPHORES,
    groups: Groups = _NO_GROUPS,
) -> Any:
    """Record the launch that must come just before `WGMMA`, and return the tensor map of the permuted `x`."""
    permuted = program.scratch((round_up(problem.m, config.block_m), problem.k_tiles * TILE_K), dequant.dtype)
    arguments = {"permuted": permuted.address, "x": x[None].tensor(), "m": problem.m, "k": problem.k}
    program.launch(
        _PERMUTE_ROWS,
        params.PermuteTraits(x.dtype, dequant.dtype, dequant.pair_distance, problem.grouping),
        Arguments(**arguments, k_tiles=problem.k_tiles, prefetch=prefetch, semaphores=semaphores, groups=groups),
        grid=permuted.size // (8 * PERMUTE_THREADS),
        block=PERMUTE_THREADS,
    )
    return permuted.tensor_map((config.block_m, 64))


def _is_raw(problem: Problem, config: WgmmaConfig) -> bool:
    """Raw codes cost less for each element but more for each accumulator, so they suit one tile of a small M."""
    scheme, group_k = problem.weight, code_traits(problem.weight, TILE_K).scale_vec_size
    small = scheme.format.code == dtypes.UINT8 and problem.bits <= 4
    short_groups = problem.bits == 4 and scheme.group[1] == group_k >= THREAD_K and problem.k % TILE_K == 0
    shaped = problem.m <= config.block_m <= 16 and (config.consumer_tiles, config.stage_k_tiles) == (1, QUAD_K_TILES)
    return small and shaped and (group_k == TILE_K or short_groups)


def _raw_traits(problem: Problem, config: WgmmaConfig, dtype: DType, output: Output) -> params.RawTraits:
    """A lane fetches two or four groups' scales at once if each row has a multiple of so many, which aligns them."""
    scheme, group_k = problem.weight, code_traits(problem.weight, TILE_K).scale_vec_size
    x = params.RawX(dtype, config.block_m, problem.bits, TILE_K // group_k)
    vec_size = math.gcd(scheme.groups[2], 4) * group_k if problem.bits == 4 and scheme.group[1] == group_k else TILE_K
    return params.RawTraits(config, x, code_traits(scheme, vec_size), problem.blockwise, output.epilogue.narrowed(1))


def _tiles(problem: Problem, config: WgmmaConfig) -> int:
    return ceil_div(problem.n, config.block_n) * ceil_div(problem.m, config.block_m)


def _stream_k(problem: Problem, hardware: Hardware, config: WgmmaConfig) -> _StreamK:
    """The most that the idle multiprocessors can take off the tiles, if K is not split and the partials fit a stage."""
    tiles, bits = _tiles(problem, config), problem.bits
    idle = min(hardware.multiprocessors - tiles, PERMUTE_THREADS)
    fits = _is_raw(problem, config) or 4 * config.block_n * config.block_m <= config.smem(bits)["stage"].nbytes
    if idle < 1 or config.splits > 1 or not fits:
        return _StreamK()
    if config.block_m <= 2 * bits and scales_accumulator(problem.weight) and 4 * tiles > 3 * hardware.multiprocessors:
        return _StreamK()  # so many blocks with so little to compute already saturate the memory
    each = ceil_div(tiles, idle)
    k_tiles = (problem.k_tiles - _FIXUP_K_TILES) // (each + 1) & -QUAD_K_TILES
    return _StreamK(ceil_div(tiles, each), each, k_tiles) if k_tiles > QUAD_K_TILES else _StreamK()


def _cycles(problem: Problem, hardware: Hardware, config: WgmmaConfig) -> float:
    """An estimate for the busiest multiprocessor, from the time of `TILE_N` rows by one K tile on an H200."""
    waves = ceil_div(_tiles(problem, config) * config.splits, hardware.multiprocessors)
    k_tiles = ceil_div(problem.k_tiles, config.splits) + 4 - _stream_k(problem, hardware, config).k_tiles
    unit: float = max(50 * problem.bits, 140) + 3 * config.block_m
    if config.consumers == 2:
        unit *= 1.2 if config.consumer_tiles == 1 else 1.05
    reducing = 3000 + config.splits * problem.m * problem.n / 200
    return waves * k_tiles * config.block_n // TILE_N * unit + reducing * (config.splits > 1)


KERNELS = (Scaled(), SmallMInt8(), SmallMHalf(), DequantWgmma(), DequantMma(), DequantGemv(), Dequantized())
"""The kernels, in order of preference."""
