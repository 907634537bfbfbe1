"""The real form of a complex matrix: each element `re + im i` becomes the 2×2 block that multiplies by it.

    expanded[2 r : 2 r + 2, 2 c : 2 c + 2] = [[re, im], [-im, re]],    or its transpose

Each thread casts one element to complex, and stores its two rows. See lowering.py.
"""

from typing import Any

from numba import cuda

from numbakern.base.dtypes import DType
from numbakern.compiler.language import at, registers
from numbakern.compiler.parameters import I32, I64, Tensor3
from numbakern.gemm.dense.lowering import EXPAND_THREADS, REAL
from numbakern.ptx.arithmetic import divide_wide
from numbakern.tiles.elements import Elements


def build(source_and_complex: tuple[DType, DType]) -> Any:
    element, pair = Elements(source_and_complex[0]), Elements(REAL[source_and_complex[1]], 2)

    @cuda.jit(launch_bounds=EXPAND_THREADS)
    def gemm_expand_complex(
        expanded: Tensor3, source: Tensor3, batches: I64, rows: I64, columns: I64, transposed: I32
    ) -> None:
        rest, column = divide_wide(cuda.blockIdx.x * EXPAND_THREADS + cuda.threadIdx.x, columns)
        batch, row = divide_wide(rest, rows)
        if batch >= batches:
            return
        value = element.read(at(source, batch, row, column))
        re, im = pair.value(value.real), pair.value(value.imag)
        upper, lower = registers(2, pair.value), registers(2, pair.value)
        upper[0], upper[1] = re, -im if transposed else im
        lower[0], lower[1] = -upper[1], re
        pair.store(at(expanded, batch, 2 * row) + column * pair.nbytes, upper)
        pair.store(at(expanded, batch, 2 * row + 1) + column * pair.nbytes, lower)

    return gemm_expand_complex
