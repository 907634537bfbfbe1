"""Packed `half2` and `bfloat162` arithmetic: two half-precision values in one word."""

from collections.abc import Callable

from numbakern.base.dtypes import DType
from numbakern.compiler.language import instruction
from numbakern.ptx.mma import TYPES


def fma(dtype: DType) -> Callable[[int, int, int], int]:
    """`fma(a, b, c)` is `a * b + c`, rounded once. bfloat16 needs sm_80."""
    return instruction(f"fma.rn.{TYPES[dtype]}x2 $0, $1, $2, $3;", "r r r", "r", pure=True)


def extremum(name: str, dtype: DType) -> Callable[[int, int], int]:
    """The `"max"` or `"min"` of two pairs, which is NaN where either operand is. It needs sm_80."""
    return instruction(f"{name}.NaN.{TYPES[dtype]}x2 $0, $1, $2;", "r r", "r", pure=True)


def larger_magnitude(dtype: DType) -> Callable[[int, int], int]:
    """The larger magnitude of two pairs, with an arbitrary sign, and NaN where either operand is. It needs sm_86."""
    return instruction(f"max.NaN.xorsign.abs.{TYPES[dtype]}x2 $0, $1, $2;", "r r", "r", pure=True)
