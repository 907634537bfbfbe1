"""The plans that hand on to the dense kernels."""

from dataclasses import dataclass

from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.base.hardware import Hardware
from numbakern.base.integers import next_power_of_two
from numbakern.call import copies
from numbakern.call.program import Program
from numbakern.dispatch.kernel import Kernel
from numbakern.gemm.dense import params as dense
from numbakern.gemm.dense.lowering import multiply
from numbakern.gemm.quantized.problem import MOST_DECODED_ROWS, STEP, Operands, Problem, scales_sums
from numbakern.quantization.plans import record_dequantize
from numbakern.quantization.scheme import Scheme

_AS_INT8 = ("ternary", "binary")


@dataclass(frozen=True)
class NoChoice:
    """The config of a plan that only hands on to the dense kernels."""


def multiply_dense(program: Program, dtype: DType, operands: Operands) -> None:
    a, b = (operand.rows(program, dtype)[None] for operand in operands[:2])
    multiply(program, dense.Operands(a, b, operands.output), dtype, operands.precision)


class Scaled(Kernel[Problem, NoChoice]):
    """Both sides have 8-bit codes, which the dense kernels multiply as they are and then scale."""

    name = "scaled"

    def declines(self, problem: Problem, hardware: Hardware) -> str | None:
        if problem.x is None:
            return "x is not quantized"
        format, weight = problem.x.format.name, problem.weight.format.name
        if format not in ("int8", "fp8_e4m3", "fp8_e5m2") or format != ("int8" if weight in _AS_INT8 else weight):
            return "it takes int8 by int8, ternary or binary, or the same fp8 on both sides"
        if format != "int8" and hardware.capability < (8, 9):
            return "tensor cores take fp8 only from compute capability 8.9"
        if not all(scales_sums(scheme) and in_simple_bands(scheme) for scheme in (problem.x, problem.weight)):
            return f"a group must be a power of two high, and a whole row or a multiple of {STEP} wide"
        return None

    def defers(self, problem: Problem, hardware: Hardware) -> str | None:
        if problem.weight.format.name in _AS_INT8 and problem.m <= MOST_DECODED_ROWS:
            return "few rows do not repay widening the weight to int8"
        return None

    def choose(self, problem: Problem, hardware: Hardware) -> NoChoice:
        return NoChoice()

    def launch(self, program: Program, problem: Problem, config: NoChoice, operands: Operands) -> None:
        x, weight, output, _ = operands
        if problem.weight.format.name in _AS_INT8:
            ones, b = program.scratch(*problem.weight.specs.scales), program.scratch(weight.shape, dtypes.INT8)
            copies.fill(program, ones, 1)
            record_dequantize(program, b, weight.parts._replace(scales=ones), problem.weight)
        else:
            b = weight.codes(program)
        output = output._replace(a_scales=x.scales(program), b_scales=weight.scales(program))
        multiply(program, dense.Operands(x.codes(program)[None], b[None], output), b.dtype, "highest")


def in_simple_bands(scheme: Scheme) -> bool:
    """Whether a shift of a row's number, counted through all the matrices, gives its group's."""
    (matrices, rows, _), height = scheme.stack, scheme.group[0]
    whole = matrices == 1 or rows % height == 0
    return (matrices == 1 and height >= rows) or (whole and height == next_power_of_two(height))


class Dequantized(Kernel[Problem, NoChoice]):
    name = "dequantized"

    def choose(self, problem: Problem, hardware: Hardware) -> NoChoice:
        return NoChoice()

    def launch(self, program: Program, problem: Problem, config: NoChoice, operands: Operands) -> None:
        multiply_dense(program, problem.dtype, operands)
