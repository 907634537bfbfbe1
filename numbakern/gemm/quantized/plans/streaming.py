"""Planning the Hopper kernels for a few rows of `x`."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from numbakern.base import dtypes
from numbakern.base.hardware import KIB, Hardware
from numbakern.base.integers import ceil_div, round_up
from numbakern.base.kernel_ref import KernelRef
from numbakern.call import copies
from numbakern.call.program import Program
from numbakern.call.view import View
from numbakern.dispatch.kernel import Kernel
from numbakern.gemm.params import EpilogueConfig
from numbakern.gemm.quantized.plans.unpacking import RUN, SHARED_STEPS, Unpacking, box_bytes, declines_tma, prepare
from numbakern.gemm.quantized.problem import STEP, Operands, Problem, scales_sums
from numbakern.quantization.source import decoding_for

if TYPE_CHECKING:
    import numbakern.gemm.quantized.streaming.digits
    import numbakern.gemm.quantized.streaming.halves

X_COLUMNS = 64
"""Halves of `x` are folded into rows of so many, which lets lanes read their runs from different banks."""
DIGIT_STEP_BYTES = 4 * STEP + 32
PREPARED_COLUMNS = 32 * RUN
"""A warp turns so many into digits at once."""

_MOST_STAGES = 16
_BARRIER_BYTES = 16 * _MOST_STAGES


@dataclass(frozen=True)
class StreamConfig:
    tiles: int
    """Of 16 rows of the weight, for each warp."""
    warps: int
    """That multiply, in each team. One more loads."""
    teams: int
    steps: int
    """In a stage."""
    stages: int
    """Each team has the same number to itself."""
    rows: int = 8
    """Of the accumulators."""

    @property
    def block_n(self) -> int:
        return 16 * self.tiles * self.warps

    @property
    def threads(self) -> int:
        return 32 * (self.warps + 1) * self.teams

    def code_bytes(self, bits: int) -> int:
        """Of one row of the weight in a stage."""
        return self.steps * STEP * bits // 8

    def x_at(self, bits: int) -> int:
        """In a stage, after the codes."""
        return round_up(self.block_n * self.code_bytes(bits), KIB)


@dataclass(frozen=True)
class StreamVariant:
    config: StreamConfig
    unpacking: Unpacking
    stepwise: bool
    """Whether a row's scale changes along K."""
    x_bytes: int
    """In a stage."""
    finish: EpilogueConfig

    @property
    def bits(self) -> int:
        return self.unpacking.decoding.format.bits

    @property
    def stage_bytes(self) -> int:
        return self.config.x_at(self.bits) + self.x_bytes

    @property
    def ring_bytes(self) -> int:
        return self.config.stages * self.stage_bytes + _BARRIER_BYTES


class _Streaming(Kernel[Problem, StreamConfig]):
    builder: KernelRef[StreamVariant]
    most_rows: int
    most_code_bytes: int
    most_ring_bytes: int
    shapes: tuple[tuple[int, int, int], ...]
    """Tiles, warps and teams."""

    @abstractmethod
    def x_bytes(self, rows: int, steps: int) -> int:
        """That a stage has of `x`."""

    @abstractmethod
    def resident_bytes(self, problem: Problem) -> int:
        """That a block keeps of `x` beside its stages."""

    @abstractmethod
    def pass_x(self, program: Program, x: View, unpacking: Unpacking) -> tuple[Any, Unpacking]:
        """The kernel's argument, and what it is compiled for."""

    def declines(self, problem: Problem, hardware: Hardware) -> str | None:
        if problem.m > self.most_rows:
            return f"it takes up to {self.most_rows} rows"
        if problem.k % X_COLUMNS:
            return f"K must be a multiple of {X_COLUMNS}"
        return declines_tma(problem, hardware)

    def choose(self, problem: Problem, hardware: Hardware) -> StreamConfig:
        """The narrowest blocks that need the fewest waves."""
        return min(self.candidates(problem, hardware), key=lambda each: (_waves(problem, hardware, each), each.block_n))

    def candidates(self, problem: Problem, hardware: Hardware) -> Iterator[StreamConfig]:
        """Each shape with the longest stages of which a team can have two."""
        bits = problem.weight.format.bits
        room = min(hardware.shared_per_block - _BARRIER_BYTES - self.resident_bytes(problem), self.most_ring_bytes)
        many_scales = not scales_sums(problem.weight) or (problem.m > 8 and problem.weight.groups[2] > 1)
        for shape in self.shapes:
            for steps in (SHARED_STEPS, 2, 1):
                config = StreamConfig(*shape, steps, 0, round_up(problem.m, 8))
                stage = config.x_at(bits) + self.x_bytes(config.rows, steps)
                each = min(room // stage, _MOST_STAGES) // config.teams
                crowded = config.threads > 384 and steps > 1 and many_scales  # it would spill
                if each >= 2 and not crowded and 32 <= config.code_bytes(bits) <= self.most_code_bytes:
                    yield replace(config, stages=each * config.teams)
                    break

    def launch(self, program: Program, problem: Problem, config: StreamConfig, operands: Operands) -> None:
        rows, unpacking, source, output = prepare(program, problem, operands)
        x, unpacking = self.pass_x(program, rows, unpacking)
        stepwise, x_bytes = problem.weight.groups[2] > 1, self.x_bytes(config.rows, config.steps)
        variant = StreamVariant(config, unpacking, stepwise, x_bytes, output.epilogue.narrowed(1))

        width = ceil_div(problem.n, _waves(problem, program.hardware, config) * program.hardware.multiprocessors)
        codes: Any = source.codes
        row_bytes = config.code_bytes(variant.bits)
        stream = (
            codes.tensor_map((width, box_bytes(row_bytes)), box_bytes(row_bytes)),
            width,
            round_up(ceil_div(problem.k, STEP * config.teams), config.steps),
            width * row_bytes + self.x_bytes(problem.m, config.steps),
        )
        program.launch(
            self.builder,
            variant,
            (x, stream, source, output.params),
            grid=ceil_div(problem.n, width),
            block=config.threads,
            shared=variant.ring_bytes + self.resident_bytes(problem),
        )


class StreamingDigits(_Streaming):
    builder = KernelRef("dequant_small_m_int8", lambda: numbakern.gemm.quantized.streaming.digits.build)
    name, most_rows, most_code_bytes = "streaming_digits", 2, 256
    most_ring_bytes = 128 * KIB  # with more in flight, the loads of `x` and of the scales wait longer behind it
    shapes = ((2, 8, 1), (2, 4, 2), (2, 2, 4), (1, 2, 4))

    def declines(self, problem: Problem, hardware: Hardware) -> str | None:
        if reason := super().declines(problem, hardware):
            return reason
        if problem.weight.format.code != dtypes.UINT8:
            return "it takes unsigned codes"
        if not scales_sums(problem.weight) and (problem.m > 1 or decoding_for(problem.weight, RUN).piece < RUN):
            return f"a scale must hold for {STEP} columns, with no minimum, or for {RUN} if x has one row"
        return None if any(self.candidates(problem, hardware)) else "x must fit in shared memory"

    def x_bytes(self, rows: int, steps: int) -> int:
        return 0

    def resident_bytes(self, problem: Problem) -> int:
        return problem.m * round_up(problem.k, PREPARED_COLUMNS) // STEP * DIGIT_STEP_BYTES

    def pass_x(self, program: Program, x: View, unpacking: Unpacking) -> tuple[Any, Unpacking]:
        if not x.vectorizable(RUN):
            x = copies.repack(program, x, x.dtype)
        return (x, x.strides[0]), replace(unpacking, dtype=x.dtype)


class StreamingHalves(_Streaming):
    builder = KernelRef("dequant_small_m_half", lambda: numbakern.gemm.quantized.streaming.halves.build)
    name, most_rows, most_code_bytes, most_ring_bytes = "streaming_halves", 16, 128, 226 * KIB
    shapes = ((2, 2, 4), (2, 1, 8), (2, 1, 4))

    def defers(self, problem: Problem, hardware: Hardware) -> str | None:
        """It saves a launch or two, but wgmma decodes with fewer instructions."""
        large = problem.n > 64 * hardware.multiprocessors or problem.n * problem.k > 2**26
        return "a weight this large is quicker on wgmma" if large else None

    def x_bytes(self, rows: int, steps: int) -> int:
        return rows * steps * STEP * 2

    def resident_bytes(self, problem: Problem) -> int:
        return 0

    def pass_x(self, program: Program, x: View, unpacking: Unpacking) -> tuple[Any, Unpacking]:
        if not x.mappable or x.dtype != unpacking.dtype or x.distinct().shape != x.shape:
            x = copies.repack(program, x, unpacking.dtype)
        m, k = x.shape
        return x.reshape(m, k // X_COLUMNS, X_COLUMNS).tensor_map((m, STEP // X_COLUMNS, X_COLUMNS)), unpacking


def _waves(problem: Problem, hardware: Hardware, config: StreamConfig) -> int:
    return ceil_div(problem.n, config.block_n * hardware.multiprocessors)
