"""What the kernels that decode a weight for tensor cores share."""

from dataclasses import dataclass

from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.base.hardware import Hardware
from numbakern.call.program import Program
from numbakern.call.view import VECTOR_BYTES, View
from numbakern.gemm.params import Output
from numbakern.gemm.quantized.plans.dense import in_simple_bands
from numbakern.gemm.quantized.problem import Operands, Problem, scales_sums
from numbakern.quantization.source import Decoding, Source, as_source

RUN = 32
"""The elements of one weight row that a thread decodes in a step."""
SHARED_STEPS = 4
"""So many lanes share a row of the weight, and each fetches the scales of one step for all."""
ARRANGE_THREADS = 128


@dataclass(frozen=True)
class Unpacking:
    """What `unpacker.Unpacker` is compiled for."""

    dtype: DType
    decoding: Decoding
    scales_sums: bool

    @property
    def pair_distance(self) -> int:
        """How far apart the two elements that share a register are. Small unsigned codes are masked out in pairs."""
        format = self.decoding.format
        plain = self.decoding.piece == RUN and format.zeros in (None, "point")
        return 16 // format.bits if plain and format.code == dtypes.UINT8 and format.bits in (2, 4) else 1


def box_bytes(row_bytes: int) -> int:
    """The width in which TMA loads codes, and swizzles them."""
    return min(row_bytes, 128)


def declines_tensor_cores(problem: Problem) -> str | None:
    if problem.x is None:
        return None if problem.dtype in dtypes.HALVES else f"tensor cores would round {problem.dtype}"
    by_row = problem.x.format.name == "int8" and problem.x.groups[2] == 1 and in_simple_bands(problem.x)
    return None if by_row and scales_sums(problem.weight) else "tensor cores would round these scaled values"


def declines_tma(problem: Problem, hardware: Hardware) -> str | None:
    if not hardware.hopper:
        return "it needs compute capability 9.0"
    if problem.weight.format.high_bits:
        return "it takes codes of 1, 2, 4 or 8 bits"
    if problem.weight.specs.codes.shape[-1] % VECTOR_BYTES:
        return f"a row of codes must be a multiple of {VECTOR_BYTES} bytes"
    return declines_tensor_cores(problem)


def prepare(program: Program, problem: Problem, operands: Operands) -> tuple[View, Unpacking, Source, Output]:
    """`x` as a matrix, how and where the weight is read, and the output with the scales of `x`, if it has any."""
    x, weight, output, _ = operands
    if x.scheme is None:
        rows, dtype = x.rows(program, problem.dtype), problem.dtype
    else:  # bfloat16 holds each code exactly
        rows, dtype = x.codes(program), dtypes.BFLOAT16
        output = output._replace(a_scales=x.scales(program))
    decoding, source = as_source(program, weight.parts, problem.weight, RUN)
    return rows, Unpacking(dtype, decoding, scales_sums(problem.weight)), source, output
