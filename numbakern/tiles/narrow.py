"""A tile of an array with a few columns, staged in shared memory as a dense [tile_rows, columns].

Short rows are seldom whole vectors, but a dense run of them is one flat stream of 16-byte vectors, and a block copies
it as such. Other layouts and the last tile go element by element. Between the copies a thread takes either whole rows,
or a *segment* of one column: thread t has column `t % columns`, from row `t // columns * segment_length` on.
"""

import math
from dataclasses import dataclass
from typing import Any

from numba import cuda

from numbakern.base.dtypes import DType
from numbakern.compiler.language import (
    Registers,
    Static,
    architecture,
    at,
    device,
    i32,
    part,
    registers,
    shared_memory,
    u32,
    unrolled,
)
from numbakern.compiler.parameters import Tensor2
from numbakern.ptx import memory
from numbakern.ptx.arithmetic import divide, opaque
from numbakern.tiles.elements import Elements
from numbakern.tiles.narrow_shape import THREADS, NarrowShape, narrow_layout, segment_length

_VECTOR_BYTES = 16
_DIRECT_ROW_BYTES = 32
"""A thread that loads a row of this size by itself keeps enough bytes in flight."""

_load_vector, _store_vector = memory.load("shared", _VECTOR_BYTES), memory.store("global", _VECTOR_BYTES)
_wait_for_copies = memory.cp_async_wait(0)


@device
def rows_in_tile(shape: NarrowShape, tile: int) -> int:
    return i32(min(shape.rows - tile * shape.tile_rows, shape.tile_rows))


@device
def _first_element(shape: NarrowShape) -> tuple[int, int, int]:
    """Where a thread starts an element-wise copy, and the rows from each of its elements to the next in that column."""
    run, column = divide(cuda.threadIdx.x >> shape.log2_run, shape.columns)
    runs = divide(THREADS >> shape.log2_run, shape.columns)[0]
    row = (run << shape.log2_run) + (cuda.threadIdx.x & (1 << shape.log2_run) - 1)
    return i32(row if run < runs else shape.tile_rows), column, i32(runs << shape.log2_run)


@dataclass(frozen=True)
class NarrowTile(Static):
    """`columns` is needed only to take whole rows, and `partial_bytes` is as in `narrow_layout`."""

    dtype: DType
    columns: int = 0
    partial_bytes: int = 0

    @device
    def load(self, x: Tensor2, shape: NarrowShape, tile: int) -> None:
        """The whole block copies tile number `tile` of `x`, and waits for it."""
        source = at(x, tile * shape.tile_rows)
        if self._is_flat(x, shape, tile):
            offset = i32(cuda.threadIdx.x * _VECTOR_BYTES)
            while offset < self._nbytes(shape):
                memory.cp_async(self._address(shape, 0, 0) + offset, source + offset, True)
                offset = i32(offset + THREADS * _VECTOR_BYTES)
        else:
            row, column, step = _first_element(shape)
            target, end = self._address(shape, row, column), self._address(shape, rows_in_tile(shape, tile), 0)
            source += row * x.strides[0] + column * x.strides[1]
            pitch, stride = i32(step * shape.columns * self._shared.size), opaque(step * x.strides[0])
            while target < end:
                self._copy_element(target, source)
                target, source = i32(target + pitch), source + stride
        memory.cp_async_commit()
        _wait_for_copies()
        cuda.syncthreads()

    @device
    def store(self, y: Tensor2, shape: NarrowShape, tile: int) -> None:
        """The whole block waits for the tile to be written, and copies it to `y`."""
        target, words = at(y, tile * shape.tile_rows), registers(4, u32)
        cuda.syncthreads()
        if self._is_flat(y, shape, tile):
            offset = i32(cuda.threadIdx.x * _VECTOR_BYTES)
            while offset < self._nbytes(shape):
                _load_vector(words, self._address(shape, 0, 0) + offset)
                _store_vector(target + offset, words)
                offset = i32(offset + THREADS * _VECTOR_BYTES)
        else:
            row, column, step = _first_element(shape)
            while row < rows_in_tile(shape, tile):
                self._global.write(target + row * y.strides[0] + column * y.strides[1], self.read(shape, row, column))
                row = i32(row + step)

    @device
    def prefetch(self, x: Tensor2, shape: NarrowShape, tile: int) -> None:
        """Ask L2 for a tile that a later block will load, on cards that have a bulk prefetch."""
        if architecture() >= 90:  # noqa: SIM102 (only an `if` on a constant alone compiles one branch)
            if cuda.threadIdx.x == 0 and self._is_flat(x, shape, tile):
                memory.prefetch_bulk(at(x, tile * shape.tile_rows), self._nbytes(shape))

    @device
    def pad(self, shape: NarrowShape, tile: int, padding: Any) -> None:
        """Fill the loaded tile's rows that lie past the array's end."""
        if rows_in_tile(shape, tile) < shape.tile_rows:
            index = i32(rows_in_tile(shape, tile) * shape.columns + cuda.threadIdx.x)
            while index < shape.tile_rows * shape.columns:
                self.write(shape, 0, index, padding)
                index = i32(index + THREADS)
            cuda.syncthreads()

    @device
    def read(self, shape: NarrowShape, row: int, column: int) -> Any:
        return self._shared.read(self._address(shape, row, column))

    @device
    def write(self, shape: NarrowShape, row: int, column: int, value: Any) -> None:
        self._shared.write(self._address(shape, row, column), value)

    @device
    def load_rows(self, x: Tensor2, shape: NarrowShape, tile: int) -> None:
        """`load`, unless `read_row` needs no staging."""
        if not self._reads_directly(x):
            self.load(x, shape, tile)

    @device
    def read_row(self, values: Registers, x: Tensor2, shape: NarrowShape, tile: int, row: int) -> None:
        if self._reads_directly(x):
            address = at(x, tile * shape.tile_rows + row)
            for column in unrolled(self.columns):
                values[column] = self._global.read(address)
                address += x.strides[1]
        else:
            for i in unrolled(self.columns // self._vector.count):
                column = i * self._vector.count
                self._vector.load(part(values, column), self._address(shape, row, column))

    @device
    def write_row(self, shape: NarrowShape, row: int, values: Registers) -> None:
        for i in unrolled(self.columns // self._vector.count):
            column = i * self._vector.count
            self._vector.store(self._address(shape, row, column), part(values, column))

    @property
    def segment_length(self) -> int:
        return segment_length(self.dtype)

    @device
    def _address(self, shape: NarrowShape, row: int, column: int) -> int:
        return i32(shared_memory() + self._start + (row * shape.columns + column) * self._shared.size)

    @device
    def _nbytes(self, shape: NarrowShape) -> int:
        return i32(shape.tile_rows * shape.columns * self._shared.size)

    @device
    def _reads_directly(self, x: Tensor2) -> bool:
        """In Fortran order, the loads of threads that take consecutive rows are coalesced as they are."""
        return (x.strides[0] == self._shared.size) & (self.columns * self._shared.size >= _DIRECT_ROW_BYTES)

    @device
    def _is_flat(self, x: Tensor2, shape: NarrowShape, tile: int) -> bool:
        size = self._shared.size
        dense = (x.strides[0] == shape.columns * size) & ((x.strides[1] == size) | (shape.columns == 1))
        return dense & (x.address & _VECTOR_BYTES - 1 == 0) & ((tile + 1) * shape.tile_rows <= shape.rows)

    @property
    def _start(self) -> int:
        return narrow_layout(NarrowShape(0, 0, 0, 0), self.dtype, self.partial_bytes)["tile"].start

    @property
    def _copy_element(self) -> Any:
        return memory.cp_async_element(self.dtype.itemsize)

    @property
    def _shared(self) -> Elements:
        return Elements(self.dtype, 1, "shared")

    @property
    def _global(self) -> Elements:
        return Elements(self.dtype)

    @property
    def _vector(self) -> Elements:
        """The widest access to which every row is aligned."""
        return Elements(self.dtype, math.gcd(self.columns, _VECTOR_BYTES // self.dtype.itemsize), "shared")
