"""The copy and cast between layouts whose contiguous axes differ: a square passes through shared memory."""

from typing import Annotated, Any, NamedTuple

from numba import cuda

from numbakern.call.copies import THREADS, TransposeConfig
from numbakern.call.copy_rows import rounding_once
from numbakern.compiler.language import part, registers, shared_memory, u32, unrolled
from numbakern.compiler.parameters import I64, Address
from numbakern.ptx.arithmetic import divide, divide_wide
from numbakern.tiles.elements import Elements
from numbakern.tiles.order import offset_of


def build(config: TransposeConfig) -> Any:
    side, pitch = config.side, config.pitch
    lines, turns = THREADS // side, side * side // THREADS
    sources, staged, targets = Elements(config.source), Elements(config.source, 1, "shared"), Elements(config.target)
    adjust = rounding_once(config.source, config.target)
    axes = ("q",) * config.rank

    class Matrices(NamedTuple):
        address: Address
        strides: Annotated[tuple[int, ...], axes]
        row_stride: I64
        column_stride: I64

    @cuda.jit(launch_bounds=THREADS)
    def copy_transposed(
        target: Matrices, source: Matrices, shape: Annotated[tuple[int, ...], axes], rows: I64, columns: I64
    ) -> None:
        rest, across = divide_wide(cuda.blockIdx.x, (columns + side - 1) // side)
        matrix, down = divide_wide(rest, (rows + side - 1) // side)
        top, left = down * side, across * side
        line, place = divide(cuda.threadIdx.x, side)

        # Read down the columns. Past an edge, the last element is read again.
        reading = (
            source.address + offset_of(matrix, shape, source.strides) + min(top + place, rows - 1) * source.row_stride
        )
        words = registers(turns * sources.words, u32)
        for turn in unrolled(turns):
            column = min(left + line + turn * lines, columns - 1)
            sources.fetch(part(words, turn * sources.words), reading + column * source.column_stride)
        for turn in unrolled(turns):
            slot = shared_memory() + (line + turn * lines) * pitch + place * staged.size
            staged.put(slot, part(words, turn * sources.words))
        cuda.syncthreads()

        # Write along the rows.
        writing = target.address + offset_of(matrix, shape, target.strides) + (left + place) * target.column_stride
        values = registers(1, staged.value)
        for turn in unrolled(turns):
            row = line + turn * lines
            staged.load(values, shared_memory() + place * pitch + row * staged.size)
            adjust(values, 1)
            if top + row < rows and left + place < columns:
                targets.store(writing + (top + row) * target.row_stride, values)

    return copy_transposed
