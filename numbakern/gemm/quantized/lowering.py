"""From a `linear` with a quantized operand to a kernel."""

import math

from numbakern.base import dtypes
from numbakern.base.activations import Activation
from numbakern.call import copies
from numbakern.call.program import Program
from numbakern.call.view import View
from numbakern.gemm.params import Output
from numbakern.gemm.quantized.plans.decoding import DecodingGemv, DecodingMma
from numbakern.gemm.quantized.plans.dense import Dequantized, Scaled, multiply_dense
from numbakern.gemm.quantized.plans.streaming import StreamingDigits, StreamingHalves
from numbakern.gemm.quantized.plans.wgmma import DecodingWgmma
from numbakern.gemm.quantized.problem import Operand, Operands, Problem, working_dtype

KERNELS = (
    Scaled(),
    StreamingDigits(),
    StreamingHalves(),
    DecodingWgmma(),
    DecodingMma(),
    DecodingGemv(),
    Dequantized(),
)
"""In order of preference."""


def lower_linear(
    program: Program,
    result: View,
    x: Operand,
    weight: Operand,
    bias: View | None,
    residual: View | None,
    activation: Activation | None,
    precision: str,
) -> None:
    m, (n, k), dtype = math.prod(x.shape[:-1]), weight.shape, working_dtype(x, weight)
    bias, residual = (
        None if term is None else copies.reshape(program, term.broadcast_to(result.shape), 1, m, n)
        for term in (bias, residual)
    )
    output = Output(result.reshape(1, m, n), dtypes.computed_as(dtype), bias, residual, activation)
    operands = Operands(x, weight, output, precision)
    if weight.scheme is None or not k:
        multiply_dense(program, dtype, operands)
    else:
        program.dispatch(KERNELS, Problem(m, n, k, dtype, x.scheme, weight.scheme), operands)
