"""The dense products in plain NumPy, and their rules for dtypes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from numbakern.base import dtypes
from numbakern.base.activations import Activation, activate
from numbakern.base.dtypes import DType

_MIRROR_TILE = 256


def result_dtype(a: DType, b: DType) -> DType:
    return dtypes.INT32 if a == b == dtypes.INT8 else dtypes.promote(a, b)


def accumulator_for(operands: DType, result: DType) -> DType:
    """Floats add up in at least float32. Integers add up in 32 bits, or in 64 where the result could tell."""
    if operands.kind not in "biu":
        return dtypes.computed_as(operands)
    wide = result.itemsize == 8 if result.kind in "iu" else operands.itemsize > 1
    return np.dtype(f"{'u' if operands.kind == 'u' else 'i'}{8 if wide or operands.itemsize == 8 else 4}")


def product(
    a: NDArray[Any],
    b: NDArray[Any],
    dtype: DType,
    *,
    bias: NDArray[Any] | None = None,
    residual: NDArray[Any] | None = None,
    activation: Activation | None = None,
    alpha: complex = 1,
    beta: complex = 1,
    symmetric: bool = False,
    glu: bool = False,
) -> NDArray[Any]:
    """`activation(alpha * a @ b + bias) + beta * residual`, rounded to `dtype` once, at the end.

    `symmetric` says that `b` holds the elements of `a.mT`.
    """
    operands = dtypes.promote(a.dtype, b.dtype)
    accumulator = accumulator_for(operands, dtype)
    a, b = (x.astype(operands, copy=False).astype(accumulator, copy=False) for x in (a, b))
    acc = np.asarray(a @ b)
    if symmetric:
        mirror(acc)
    return epilogue(acc, dtype, bias, residual, activation, alpha, beta, glu)


def mirror(c: Any) -> None:
    """Copy the lower triangle of each matrix over its upper one, in place, by tiles that stay in the cache."""
    for start in range(0, c.shape[-1], _MIRROR_TILE):
        end = min(start + _MIRROR_TILE, c.shape[-1])
        for left in range(0, start, _MIRROR_TILE):
            c[..., left : left + _MIRROR_TILE, start:end] = c[..., start:end, left : left + _MIRROR_TILE].mT
        for row in range(start, end - 1):
            c[..., row, row + 1 : end] = c[..., row + 1 : end, row]


def epilogue(
    acc: NDArray[Any],
    dtype: DType,
    bias: NDArray[Any] | None = None,
    residual: NDArray[Any] | None = None,
    activation: Activation | None = None,
    alpha: complex = 1,
    beta: complex = 1,
    glu: bool = False,
) -> NDArray[Any]:
    """The epilogue, in the dtype of `acc`. With `glu`, the activation of the first half is multiplied by the second."""
    accumulator = acc.dtype
    if alpha != 1:
        acc = acc * np.array(alpha).astype(accumulator)
    if bias is not None:
        acc = acc + bias.astype(accumulator)
    if glu:
        gate, up = np.split(acc, 2, -1)
        acc = activate(activation, gate) * up
    else:
        acc = activate(activation, np.asarray(acc))
    if residual is not None:
        term = residual.astype(accumulator)
        acc = acc + (term if beta == 1 else np.array(beta).astype(accumulator) * term)
    return np.asarray(acc).astype(dtype, copy=False)
