"""Device code for `quantize(row_counts=)`: the rows of a matrix from its count on are *padding*, and are not read.

One launch checks the counts and stores them as int32 within range. The other kernels read those through a `RowMask`.
"""

from dataclasses import dataclass
from typing import Any

from numba import cuda

from numbakern.base.dtypes import INT32, DType
from numbakern.compiler.language import Static, at, device, i32, i64
from numbakern.compiler.parameters import I32, Address, Tensor1
from numbakern.ptx.arithmetic import fast_divmod
from numbakern.quantization.plans import THREADS, RowCounts
from numbakern.tiles.elements import Elements
from numbakern.tiles.status import report

_count = Elements(INT32)


@dataclass(frozen=True)
class RowMask(Static):
    """Tells data from padding. Unless it is `counted`, every row is data. Rows are numbered through all matrices."""

    counted: bool

    @device
    def valid(self, counts: RowCounts, row: int, elements: int) -> int:
        """So many `elements` of the row may be read, or none if it is padding."""
        if self.counted and elements > 0:
            matrix, matrix_row = fast_divmod(i32(row), counts.matrix_rows)
            return i32(elements) if matrix_row < _count.read(counts.address + _count.size * i64(matrix)) else i32(0)
        return elements

    @device
    def group_size(self, counts: RowCounts, row: int, height: int, width: int) -> int:
        """The elements of a group that are data, over which a mean is taken. It is 1 if there are none."""
        if not self.counted:
            return i64(height) * width
        (matrix, first), rows = fast_divmod(i32(row), counts.matrix_rows), i32(0)
        while height > 0:
            rows = i32(rows + max(min(_count.read(counts.address + _count.size * i64(matrix)) - first, height), 0))
            matrix, first, height = i32(matrix + 1), i32(0), i32(height - (counts.matrix_rows.divisor - first))
        return max(i64(rows) * width, 1)


def build(dtype: DType) -> Any:
    given = Elements(dtype)

    @cuda.jit(launch_bounds=THREADS)
    def quantize_row_counts(checked: Address, row_counts: Tensor1, matrices: I32, rows: I32, fault: Address) -> None:
        matrix = i64(cuda.blockIdx.x) * THREADS + cuda.threadIdx.x
        if matrix < matrices:
            count = i64(given.read(at(row_counts, matrix)))
            if not 0 <= count <= rows:
                report(fault, count, rows)
            _count.write(checked + _count.size * matrix, i32(min(max(count, 0), rows)))

    return quantize_row_counts
