"""Operands and results that pass through scratch memory, where a kernel cannot take them as they lie."""

from typing import Any

from numbakern.base.dtypes import DType
from numbakern.call import copies
from numbakern.call.program import Program
from numbakern.call.view import VECTOR_BYTES, View


def in_vectors(view: View, dtype: DType) -> bool:
    """Whether the view's rows are whole, aligned vectors of `dtype`."""
    return view.dtype == dtype and view.vectorizable(VECTOR_BYTES // dtype.itemsize)


def readable(program: Program, view: View, dtype: DType) -> View:
    """`view`, or a copy of it that is padded with zeros, whose rows are whole vectors of `dtype`."""
    return view if in_vectors(view, dtype) else copies.repack(program, view, dtype, zero_padding=True)


def writable(program: Program, result: View, dtype: DType) -> View:
    """`result`, or a stand-in for it, whose rows can be stored as whole vectors of `dtype`."""
    return result if in_vectors(result, dtype) else program.scratch(result.shape, dtype, aligned_rows=True)


def stand_in(program: Program, result: View | None, dtype: DType) -> Any:
    """A view of `dtype` to compute `result` in: itself, if it has that dtype."""
    return result and (result if result.dtype == dtype else program.scratch(result.shape, dtype))


def copy_back(program: Program, *pairs: tuple[Any, Any]) -> None:
    """For each `(result, computed)` in which `computed` is a stand-in, copy and cast it to the result."""
    for result, computed in pairs:
        if computed is not result:
            copies.copy(program, result, computed)
