"""Arithmetic on two half-precision values in one word."""

from collections.abc import Callable

from numbakern.base.dtypes import DType
from numbakern.compiler.language import instruction
from numbakern.ptx.mma import TYPES


def fma(dtype: DType) -> Callable[[int, int, int], int]:
    """`fma(a, b, c)` is `a * b + c`, rounded once. bfloat16 needs sm_80."""
    return instruction(f"fma.rn.{TYPES[dtype]}x2 $0, $1, $2, $3;", "r r r", "r", pure=True)
