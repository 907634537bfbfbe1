"""A product with a quantized weight, as dispatch sees it."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.base.stable_ids import stable_ids
from numbakern.call import copies
from numbakern.call.program import Program
from numbakern.call.view import View
from numbakern.gemm.params import Output, ScaleParams
from numbakern.quantization.plans import record_dequantize
from numbakern.quantization.scheme import Parts, Scheme

MOST_DECODED_ROWS = 128
"""Up to here the weight is decoded in registers. With more rows, a dense copy and a dense product are quicker."""
STEP = 128
"""Of K. A scale can be applied to a sum, and not to each element, if its group is made of whole steps."""


class Operand(NamedTuple):
    """Either `dense`, or `parts` with their `scheme`. They are views, or NumPy arrays."""

    dense: Any
    parts: Parts
    scheme: Scheme | None

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.dense.shape) if self.scheme is None else self.scheme.shape

    def rows(self, program: Program, dtype: DType) -> View:
        """The values as a matrix: the dense array itself, or a decoded copy in `dtype`."""
        dense = self.dense
        if self.scheme is not None:
            dense = program.scratch(self.shape, dtype)
            record_dequantize(program, dense, self.parts, self.scheme)
        return copies.reshape(program, dense, math.prod(self.shape[:-1]), self.shape[-1])

    def codes(self, program: Program) -> View:
        """8-bit codes as a matrix."""
        return copies.reshape(program, self.parts.codes, math.prod(self.shape[:-1]), self.shape[-1])

    def scales(self, program: Program) -> ScaleParams:
        """For a scheme that `scales_sums`, with float32 scales."""
        assert self.scheme is not None
        (height, width), (matrices, down, across) = self.scheme.group, self.scheme.groups
        shift = 31 if matrices * down == 1 else height.bit_length() - 1
        return ScaleParams(
            address=copies.contiguous(program, self.parts.scales).address, row_shift=shift, groups=across, group_k=width
        )


def working_dtype(x: Operand, weight: Operand) -> DType:
    dense = [operand.dense.dtype for operand in (x, weight) if operand.scheme is None]
    return dtypes.promote(*dense) if dense else dtypes.FLOAT32


def scales_sums(scheme: Scheme) -> bool:
    """Whether a row's scale is the same over each step, with no minimum beside it."""
    whole_steps = scheme.groups[2] == 1 or scheme.group[1] % STEP == 0
    return whole_steps and scheme.format.zeros in (None, "point")


@stable_ids("quantized_gemm")
@dataclass(frozen=True)
class Problem:
    m: int
    n: int
    k: int
    dtype: DType
    """Of `x`, or float32 if it is quantized."""
    x: Scheme | None
    weight: Scheme


class Operands(NamedTuple):
    x: Operand
    weight: Operand
    output: Output
    precision: str
