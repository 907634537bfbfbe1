"""A complex product as one real product of twice the N and twice the K.

    [re(c), im(c)] = sum over k of [re(a), im(a)] @ [[re(b), im(b)], [-im(b), re(b)]]

A and the result are only viewed as real, and one pass expands B. These are the four multiplications of a plain loop, so
the errors, infinities and NaNs are a plain loop's too, which Gauss's three would not give. The real product is
dispatched like any other, so every kernel and `precision` for float32 and float64 serves complex numbers.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

from numbakern.base.dtypes import COMPLEX64, COMPLEX128, FLOAT32, FLOAT64, DType
from numbakern.base.integers import ceil_div
from numbakern.base.kernel_ref import KernelRef
from numbakern.call import copies
from numbakern.call.program import Program
from numbakern.call.view import View
from numbakern.compiler.parameters import Arguments
from numbakern.gemm.dense.params import Operands
from numbakern.gemm.dense.plans import MOST_GEMV_ROWS, is_transposed
from numbakern.gemm.params import Output, reduce_partials

if TYPE_CHECKING:
    import numbakern.gemm.dense.complex_expand

REAL = {COMPLEX64: FLOAT32, COMPLEX128: FLOAT64}
EXPAND_THREADS = 256

_GEMM_EXPAND_COMPLEX = KernelRef("gemm_expand_complex", lambda: numbakern.gemm.dense.complex_expand.build)

_COMPLEX_KERNELS = ("short_k", "long_k", "gemv", "simt")
"""These multiply complex numbers themselves."""
_PRODUCTS_PER_ELEMENT = 12
"""The complex multiply-adds in which the real kernels save the time to read or write one element."""
_FEWEST_PRODUCTS = 1 << 17
"""Those in which they save the time of the expansion's launch."""


def pays_as_real(program: Program, operands: Operands, dtype: DType) -> bool:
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


def multiply_as_real(
    program: Program, operands: Operands, dtype: DType, multiply: Callable[[Operands, DType], None]
) -> None:
    """Record a complex product, given the function that records a real one."""
    (a, b, output), real = min(_either_way(operands), key=lambda each: _moved_elements(each, dtype)), REAL[dtype]
    a = _as_real(a if _viewable(a, dtype) else copies.repack(program, a, dtype))
    b = _expanded(program, b, dtype)
    if _fuses(output):
        bias, residual = (view and _as_real(view) for view in (output.bias, output.residual))
        multiply(Operands(a, b, Output(_as_real(output.result), real, bias, residual)), real)
        return
    product = program.scratch(output.result.shape, dtype)
    multiply(Operands(a, b, Output(_as_real(product), real)), real)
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
