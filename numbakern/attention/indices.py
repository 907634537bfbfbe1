"""Arrays of lengths, pages and positions, on the host: their checks, and the form in which kernels take them."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from numbakern.base import dtypes
from numbakern.base.launch import Fault
from numbakern.call import copies
from numbakern.call.program import Program
from numbakern.call.view import View


def check_indices(name: str, view: View | None, shape: tuple[int, ...], meaning: str) -> None:
    """Check that `view`, if given, holds integers and broadcasts to `shape`."""
    if view is not None:
        dtypes.require_dtype(name, view.dtype, dtypes.INTEGERS)
        try:
            view.broadcast_to(shape)
        except ValueError:
            raise ValueError(f"{name} has shape {view.shape}; expected {shape}, {meaning}") from None


def on_host(operand: Any) -> NDArray[Any] | None:
    """The operand, if its values can be checked without waiting for a device."""
    return operand if isinstance(operand, np.ndarray) else None


class Range(NamedTuple):
    """An argument whose values must lie from 0 to some limit. The host and the kernels raise the same error for it."""

    name: str
    meaning: str
    """Of the limit."""

    @property
    def message(self) -> str:
        return f"{self.name} holds {{value}}; expected values from 0 to {{limit}}, {self.meaning}"

    def check(self, values: NDArray[Any] | None, limit: int) -> None:
        """Check `values`, if they are on the host."""
        if values is not None and values.size:
            for value in (int(values.min()), int(values.max())):
                if not 0 <= value <= limit:
                    raise ValueError(self.message.format(value=value, limit=limit))

    def fault(self, program: Program) -> Fault:
        return program.fault(ValueError, self.message)


def check_page_table(page_table: View, batch: int) -> None:
    dtypes.require_dtype("page_table", page_table.dtype, dtypes.INTEGERS)
    if page_table.ndim != 2 or page_table.shape[0] != batch:
        raise ValueError(f"page_table has shape {page_table.shape}; expected ({batch}, pages of one sequence)")


def as_indices(program: Program, view: View | None, *shape: int) -> tuple[Any, ...]:
    """The argument `addressing.Indices`, of `view` broadcast to one or two axes."""
    if view is None:
        return None, 0, 0, False
    if view.dtype not in (dtypes.INT32, dtypes.INT64):
        view = copies.contiguous(program, view, dtypes.INT64)
    strides = view.broadcast_to(shape).strides
    return view, strides[0], strides[-1], view.dtype == dtypes.INT64


def as_heads(view: View | None) -> tuple[Any, ...]:
    """The argument `addressing.Heads`, of a view whose first axes are the batch, the heads and the tokens."""
    if view is None:
        return None, 0, 0, 0
    return view, *(stride if extent > 1 else 0 for extent, stride in zip(view.shape[:3], view.strides, strict=False))
