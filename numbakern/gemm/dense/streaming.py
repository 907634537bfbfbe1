"""How a product of host arrays is cut into blocks: along the batch axes, M, N and K.

Along K each block is a plain product in the accumulator's dtype, and the epilogue is applied once, to their sum.
A symmetric product is cut along M and N only if its result does not fit, and is then mirrored at the end.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.call import copies
from numbakern.call.op import Op
from numbakern.call.program import Program
from numbakern.call.split import Block, Split
from numbakern.call.view import Spec, View
from numbakern.gemm.dense import reference
from numbakern.gemm.dense.symmetry import are_uniform
from numbakern.gemm.params import Output, reduce_partials
from numbakern.runtime.strides import Shape

Terms = tuple[Any, Any, Any, Any]
"""`a`, `b`, `bias` and `residual`."""


def split_product(
    matmul: Op,
    terms: Callable[..., Terms],
    *views: Any,
    out_dtype: DType | None,
    precision: str,
    symmetric: bool = False,
    **epilogue: Any,
) -> Split:
    """The split of `activation(alpha * a @ b + bias) + beta * residual`. `terms` finds them among the op's operands."""
    a, b, *added = terms(*views)
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    *outer, m, n, k = range(len(batch) + 3)
    lengths = (*batch, math.prod(a.shape[-2:-1]), b.shape[-1] if b.ndim > 1 else 1, a.shape[-1])
    result = [*outer, *[m] * (a.ndim > 1), *[n] * (b.ndim > 1)]
    b_axes = [k] if b.ndim == 1 else [*outer, k, n] if any(b is view for view in views) else [n, k]
    operands = [[*outer, m, k] if view is a else b_axes if view and view.slot == b.slot else result for view in views]
    dtype = reference.result_dtype(a.dtype, b.dtype) if out_dtype is None else out_dtype
    accumulator = reference.accumulator_for(dtypes.promote(a.dtype, b.dtype), dtype)

    def settings(shape: Shape) -> dict[str, Any]:
        return {"symmetric": symmetric and (shape[m], shape[n]) == (lengths[m], lengths[n])}

    def step(block: Block, acc: Any, *arrays: Any) -> tuple[list[Any], Any]:
        a, b, bias, residual = terms(*arrays)
        partial = matmul(a, b, out_dtype=accumulator, precision=precision, **settings(block.shape))
        if acc is None:
            acc = partial
        else:
            acc += partial
        del partial
        return [_EPILOGUE(acc, bias, residual, dtype=dtype, **epilogue) if block.last else None], acc

    mirrored = [m, n] if symmetric and are_uniform(*added) else []
    return Split(lengths, operands, [result], [k], step, settings=settings, mended=mirrored, mend=reference.mirror)


def _lower_epilogue(program: Program, y: View, acc: View, *terms: View | None, dtype: DType, **settings: Any) -> None:
    shape = 1, math.prod(y.shape[:-1]), math.prod(y.shape[-1:])
    bias, residual = (view and copies.reshape(program, view.broadcast_to(y.shape), *shape) for view in terms)
    reduce_partials(program, acc.reshape(*shape), Output(y.reshape(*shape), acc.dtype, bias, residual, **settings))


_EPILOGUE = Op(
    "epilogue",
    ("acc", "bias?", "residual?"),
    lambda acc, *terms, dtype, **settings: Spec(acc.shape, dtype),
    lambda acc, *terms, dtype, **settings: reference.epilogue(acc, dtype, *terms, **settings),
    _lower_epilogue,
)
