"""How a plan cuts an array with a few columns into the tiles of `narrow.py`. Nothing here imports Numba."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from numbakern.base.dtypes import DType
from numbakern.base.integers import ceil_div
from numbakern.base.shared_layout import SharedLayout
from numbakern.compiler.parameters import I32, I64

THREADS, MAX_COLUMNS = 256, 32
MIN_ROWS = 1 << 15
"""Fewer rows take little more than a launch in any kernel, and are not worth compiling another."""
_BANKS_BYTES = 128
"""The bytes of one word in each bank of shared memory."""
_ROW_BYTES_PER_THREAD, _VECTOR_BYTES = 64, 16


class NarrowShape(NamedTuple):
    """A kernel's parameter."""

    rows: I64
    columns: I32
    tile_rows: I32
    log2_run: I32
    """A *run* of consecutive lanes copies consecutive rows of one column, where a tile goes element by element."""

    @property
    def tiles(self) -> int:
        return ceil_div(self.rows, self.tile_rows)


@dataclass(frozen=True)
class NarrowConfig:
    tile_rows: int
    prefetch_tiles: int = 0
    """How many tiles ahead a block prefetches into L2, or 0 if it does not."""

    log2_run: int = 3
    """A block must have the threads for a run of every column."""

    def shape(self, rows: int, columns: int) -> NarrowShape:
        return NarrowShape(rows=rows, columns=columns, tile_rows=self.tile_rows, log2_run=self.log2_run)

    @classmethod
    def for_rows(cls, columns: int, dtype: DType) -> "NarrowConfig":
        """The config of a kernel in which a thread takes whole rows."""
        return cls(THREADS * ceil_div(_ROW_BYTES_PER_THREAD, columns * dtype.itemsize), log2_run=_log2_run(columns))

    @classmethod
    def for_columns(cls, columns: int, dtype: DType) -> "NarrowConfig":
        """The config of a kernel in which a thread takes a segment of a column. Every tile must start on 16 bytes."""
        together = _VECTOR_BYTES // math.gcd(_VECTOR_BYTES, columns * dtype.itemsize)
        return cls(THREADS // columns // together * together * segment_length(dtype), log2_run=_log2_run(columns))


def _log2_run(columns: int) -> int:
    """In Fortran order, longer runs load whole cache lines, but with more columns they share banks."""
    return 5 if columns < 8 else 4 if columns < 16 else 3


def segment_length(dtype: DType) -> int:
    """One more than the elements that span the banks, so that for any number of columns no two lanes share a bank."""
    return _BANKS_BYTES // dtype.itemsize + 1


def narrow_layout(shape: NarrowShape, dtype: DType, partial_bytes: int = 0) -> SharedLayout:
    """`partial_bytes` is what each thread needs to pass its partial results to the others."""
    return SharedLayout(partials=THREADS * partial_bytes, tile=shape.tile_rows * shape.columns * dtype.itemsize)


def narrow_declines(columns: int, dtype: DType) -> str | None:
    if dtype.itemsize not in (4, 8) or dtype.kind == "c":
        return "it takes real elements of 4 or 8 bytes"
    return f"it takes a matrix of at most {MAX_COLUMNS} columns" if columns > MAX_COLUMNS else None


def narrow_defers(rows: int, columns: int, dtype: DType, whole_rows: bool) -> str | None:
    if whole_rows and columns * dtype.itemsize % _BANKS_BYTES == 0:
        return "rows of whole cache lines need no staging, and would all start in one bank"
    return f"it is for at least {MIN_ROWS} rows" if rows < MIN_ROWS else None
