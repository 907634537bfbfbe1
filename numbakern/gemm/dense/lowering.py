"""From operands of any rank and strides to one batch of matrices, and on to a kernel.

A complex product becomes one real product of twice the N and twice the K.

    [re(c), im(c)] = sum over k of [re(a), im(a)] @ [[re(b), im(b)], [-im(b), re(b)]]

A and the result are only viewed as real, and one pass expands B. These are the four multiplications of a plain loop, so
the errors, infinities and NaNs are a plain loop's too, which Gauss's three would not give. The real product is
dispatched like any other, so every kernel and `precision` for float32 and float64 serves complex numbers.
"""

import math
from dataclasses import replace
from typing import TYPE_CHECKING

from numbakern.base import dtypes
from numbakern.base.activations import Activation
from numbakern.base.dtypes import COMPLEX64, COMPLEX128, FLOAT32, FLOAT64, DType
from numbakern.base.integers import ceil_div, round_up
from numbakern.base.kernel_ref import KernelRef
from numbakern.call import copies
from numbakern.call.program import Program
from numbakern.call.view import VECTOR_BYTES, View
from numbakern.compiler.parameters import Arguments
from numbakern.dispatch.selection import select
from numbakern.gemm.dense.bf16x6_plans import Bf16x6Mma, Bf16x6Wgmma
from numbakern.gemm.dense.dmma_plans import Dmma
from numbakern.gemm.dense.ozaki_plans import OzakiMma, OzakiWgmma
from numbakern.gemm.dense.plans import MOST_GEMV_ROWS, Gemv, Mma, Operands, Problem, Simt, is_transposed
from numbakern.gemm.dense.reference import accumulator_for
from numbakern.gemm.dense.thin_plans import LongK, ShortK, mirrors_itself
from numbakern.gemm.dense.wgmma_plans import Wgmma
from numbakern.gemm.params import Output, are_uniform, mirror, partial_output, reduce_partials, ungated_shape

if TYPE_CHECKING:
    import numbakern.gemm.dense.complex_expand

KERNELS = (
    *(ShortK(), LongK(), Gemv()),
    *(Bf16x6Wgmma(), Bf16x6Mma(), OzakiWgmma(), OzakiMma()),
    *(Wgmma(), Dmma(), Mma(), Simt()),
)
"""The kernels are in order of preference."""
_GLU_KERNELS = tuple(kernel for kernel in KERNELS if type(kernel) in (Gemv, Wgmma, Mma, Simt))

_LONGEST = 2**31 - 2**16
"""Kernels count rows, columns and K in 32 bits, with room for a tile past the end."""
_SHORTEST_STAGED_K = 1024
"""From this K on, half of a product's work outweighs one more pass over its result."""


def lower_product(
    program: Program,
    result: View,
    a: View,
    b: View,
    *,
    bias: View | None = None,
    residual: View | None = None,
    activation: Activation | None = None,
    alpha: complex = 1,
    beta: complex = 1,
    precision: str = "highest",
    symmetric: bool = False,
    glu: bool = False,
) -> None:
    """Record `result = activation(alpha * a @ b + bias) + beta * residual`, with `np.matmul`'s rules for shapes.

    `symmetric` says that `b` holds the elements of `a.mT`. `glu` is `Output.glu`.
    """
    dtype = dtypes.promote(a.dtype, b.dtype)
    # Give every view two axes of its own, and the batch axes of the result.
    shapes = result.shape, ungated_shape(result.shape, glu), result.shape
    missing = (..., *((None,) if a.ndim == 1 else (slice(None),)), *((None,) if b.ndim == 1 else (slice(None),)))
    terms = zip((result, bias, residual), shapes, strict=True)
    results = [view and view.broadcast_to(shape)[missing] for view, shape in terms]
    a, b = a[None] if a.ndim == 1 else a, b[None] if b.ndim == 1 else b.mT
    (*batch, m, _), n = results[0].shape, b.shape[-2]  # type: ignore[union-attr]
    a, b = (view.broadcast_to((*batch, *view.shape[-2:])) for view in (a, b))

    # With one B for the whole batch, the batch is just more rows.
    count = math.prod(batch)
    one_b = not symmetric and math.prod(b.distinct().shape[:-2]) <= 1
    if one_b and all(view is None or view.try_reshape(count * m, view.shape[-1]) for view in (a, *results)):
        count, m, b = 1, count * m, b[(0,) * len(batch)]
    a = _batched(program, a, count, m)
    b = a if symmetric else _batched(program, b, count, n)
    out, bias, residual = (view and _batched(program, view, count, m) for view in results)
    assert out is not None
    output = Output(out, accumulator_for(dtype, result.dtype), bias, residual, activation, alpha, beta, glu=glu)
    multiply(program, Operands(a, b, output), dtype, precision)


def _batched(program: Program, view: View, count: int, rows: int) -> View:
    """The view with one batch axis. Batch axes that broadcast in part have no single stride, and are spelled out."""
    shape = count, rows, view.shape[-1]
    if (direct := view.try_reshape(*shape)) is not None:
        return direct
    if is_transposed(view):
        return copies.reshape(program, view.mT, count, view.shape[-1], rows).mT
    return copies.reshape(program, view, *shape)


def multiply(program: Program, operands: Operands, dtype: DType, precision: str) -> None:
    """Record the product of two batches of matrices, whose elements are taken as `dtype`.

    If `a` and `b` are one object, the product is symmetric.
    """
    a, b, output = operands
    (batch, m, k), n = a.shape, b.shape[1]
    symmetric = a is b and are_uniform(output.bias, output.residual)
    if k == 0:
        zeros = program.scratch((1, 1, n), output.accumulator)
        copies.fill(program, zeros)
        reduce_partials(program, zeros.broadcast_to((batch, m, n)), output)
    elif output.glu and not _fuses_glu(program, operands, dtype, precision):
        _multiply_staged(program, operands, dtype, precision)
    elif max(m, n) > _LONGEST:
        _in_halves(program, operands, dtype, precision)
    elif k > _LONGEST:
        splits = ceil_div(k, _LONGEST)
        partials = partial_output(program, output, splits).result
        for i in range(splits):
            k_range, partial = slice(i * _LONGEST, (i + 1) * _LONGEST), partials[i * batch : (i + 1) * batch]
            a_part = a[..., k_range]
            split = Operands(a_part, a_part if a is b else b[..., k_range], Output(partial, partial.dtype))
            multiply(program, split, dtype, precision)
        reduce_partials(program, partials, output)
    elif a is b and not symmetric and k >= max(m, _SHORTEST_STAGED_K):
        # The terms differ between the two triangles, so the epilogue follows the mirror.
        _multiply_staged(program, operands, dtype, precision)
    elif _pays_as_real(program, operands, dtype):
        _multiply_as_real(program, operands, dtype, precision)
        if symmetric:
            mirror(program, output.result)
    else:
        problem, place = _problem(program, operands, dtype, precision, symmetric), len(program.choices)
        program.dispatch(_GLU_KERNELS if output.glu else KERNELS, problem, operands)
        if symmetric and not mirrors_itself(program.choices[place]):
            mirror(program, output.result)


def _problem(program: Program, operands: Operands, dtype: DType, precision: str, symmetric: bool) -> Problem:
    a, b, output = operands
    (batch, m, k), n = a.shape, b.shape[1]
    precision = _precision_used(program, dtype, precision, min(m, n))
    return Problem(batch, m, n, k, dtype, precision, is_transposed(a), is_transposed(b), output.epilogue, symmetric)


def _multiply_staged(program: Program, operands: Operands, dtype: DType, precision: str) -> None:
    """The unrounded sums go to scratch memory, and a second launch applies the epilogue."""
    product = partial_output(program, operands.output, 1)
    multiply(program, operands._replace(output=product), dtype, precision)
    reduce_partials(program, product.result, operands.output)


def _fuses_glu(program: Program, operands: Operands, dtype: DType, precision: str) -> bool:
    """Whether the kernel that suits the plain product can gate it. B's second half must start on a vector."""
    gated = _problem(program, operands, dtype, precision, symmetric=False)
    if max(gated.m, gated.n) > _LONGEST or (gated.b_transposed and gated.n // 2 * dtype.itemsize % VECTOR_BYTES):
        return False
    plain = replace(gated, epilogue=replace(gated.epilogue, glu=False))
    kernel = select(KERNELS, plain, program.hardware, program.options).kernel
    return kernel in _GLU_KERNELS and not kernel.declines(gated, program.hardware)


def _precision_used(program: Program, dtype: DType, precision: str, narrowest: int) -> str:
    """A lower precision is a permission. Where it would gain nothing, as `"tf32x3"` never does, it is not taken."""
    if precision == "tf32" and dtype == dtypes.FLOAT32 and program.hardware.capability >= (8, 0):
        forced = program.options.kernel
        return precision if forced in ("wgmma", "mma") or (forced is None and narrowest > MOST_GEMV_ROWS) else "highest"
    return precision if precision == "high" and dtype in (dtypes.FLOAT32, dtypes.FLOAT64) else "highest"


def _in_halves(program: Program, operands: Operands, dtype: DType, precision: str) -> None:
    a, b, output = operands
    by_rows = a.shape[1] > b.shape[1]
    middle = round_up(max(a.shape[1], b.shape[1]) // 2, 256)
    for half in (slice(middle), slice(middle, None)):
        key = (slice(None), half) if by_rows else (..., half)
        pair = (a[:, half], b) if by_rows else (a, b[:, half])
        multiply(program, Operands(*pair, output.part(key)), dtype, precision)


# Complex products

REAL = {COMPLEX64: FLOAT32, COMPLEX128: FLOAT64}
EXPAND_THREADS = 256

_GEMM_EXPAND_COMPLEX = KernelRef("gemm_expand_complex", lambda: numbakern.gemm.dense.complex_expand.build)

_COMPLEX_KERNELS = ("short_k", "long_k", "gemv", "simt")
"""These multiply complex numbers themselves."""
_PRODUCTS_PER_ELEMENT = 12
"""The complex multiply-adds in which the real kernels save the time to read or write one element."""
_FEWEST_PRODUCTS = 1 << 17
"""The complex multiply-adds in which the real kernels save the time of the expansion's launch."""


def _pays_as_real(program: Program, operands: Operands, dtype: DType) -> bool:
    """Whether this is a complex product that is worth the extra passes, or is forced on a kernel for real ones."""
    if dtype not in REAL or program.options.kernel in _COMPLEX_KERNELS:
        return False
    if program.options.kernel is not None:
        return True
    if program.options.frugal:
        return False
    (batch, m, n), k = operands.output.result.shape, operands.a.shape[2]
    moved = min(_moved_elements(each, dtype) for each in _either_way(operands))
    return min(m, n, k) > MOST_GEMV_ROWS and batch * m * n * k >= _FEWEST_PRODUCTS + _PRODUCTS_PER_ELEMENT * moved


def _multiply_as_real(program: Program, operands: Operands, dtype: DType, precision: str) -> None:
    (a, b, output), real = min(_either_way(operands), key=lambda each: _moved_elements(each, dtype)), REAL[dtype]
    a = _as_real(a if _viewable(a, dtype) else copies.repack(program, a, dtype))
    b = _expanded(program, b, dtype)
    if _fuses(output):
        bias, residual = (view and _as_real(view) for view in (output.bias, output.residual))
        multiply(program, Operands(a, b, Output(_as_real(output.result), real, bias, residual)), real, precision)
        return
    product = program.scratch(output.result.shape, dtype)
    multiply(program, Operands(a, b, Output(_as_real(product), real)), real, precision)
    if output.epilogue.scaled or output.bias is not None or output.residual is not None:
        reduce_partials(program, product, output)
    else:
        copies.copy(program, output.result, product)


def _either_way(operands: Operands) -> tuple[Operands, Operands]:
    """The product, and its transpose, which expands A."""
    return operands, Operands(operands.b, operands.a, operands.output.transposed())


def _moved_elements(operands: Operands, dtype: DType) -> int:
    """What the extra passes read and write."""
    a, b = (view[: view.distinct().shape[0]] for view in operands[:2])
    copied = a.size * (not _viewable(a, dtype)) + operands.output.result.size * (not _fuses(operands.output))
    return 3 * b.size + 2 * copied


def _viewable(view: View, dtype: DType) -> bool:
    return view.dtype == dtype and view.unit_stride()


def _fuses(output: Output) -> bool:
    """A real epilogue can add complex terms. Scales, real terms and other strides take one more pass."""
    views = (view for view in (output.result, output.bias, output.residual) if view is not None)
    return not output.epilogue.scaled and all(view.dtype in REAL and view.unit_stride() for view in views)


def _as_real(view: View) -> View:
    return view.view(REAL[view.dtype])


def _expanded(program: Program, b: View, dtype: DType) -> View:
    """The real (batch, 2 N, 2 K) form of B. It has the layout of B, so that both are passed over in order."""
    n_major = is_transposed(b)
    source = (b.mT if n_major else b)[: b.distinct().shape[0]]
    batch, rows, columns = source.shape
    expanded = program.scratch((batch, 2 * rows, 2 * columns), REAL[dtype], aligned_rows=True)
    arguments = Arguments(
        expanded=expanded.tensor(),
        source=source.tensor(),
        batches=batch,
        rows=rows,
        columns=columns,
        transposed=not n_major,
    )
    grid = ceil_div(source.size, EXPAND_THREADS)
    program.launch(_GEMM_EXPAND_COMPLEX, (source.dtype, dtype), arguments, grid=grid, block=EXPAND_THREADS)
    expanded = expanded.broadcast_to((b.shape[0], *expanded.shape[1:]))
    return expanded.mT if n_major else expanded
