"""The strided copy and cast: each thread moves a few elements of one row. Each row of the grid has one copy."""

from typing import Annotated, Any, NamedTuple

from numba import cuda

from numbakern.base import dtypes
from numbakern.call.copies import THREADS, RowsConfig
from numbakern.compiler.language import Registers, device, f32, part, registers, unrolled
from numbakern.compiler.parameters import I64, Address, Scalar
from numbakern.ptx.arithmetic import divide_wide
from numbakern.ptx.convert import round_to_float16
from numbakern.tiles.elements import Elements, fill, scalar
from numbakern.tiles.order import offset_of


def rounding_once(source: dtypes.DType, target: dtypes.DType) -> Any:
    """`adjust(values, count)`, before a cast. From float64 to float16 it must not round to float32 on the way."""
    needed = target == dtypes.FLOAT16 and source in (dtypes.FLOAT64, dtypes.COMPLEX128)

    @device
    def adjust(values: Registers, count: int) -> None:
        if needed:
            for i in unrolled(count):
                values[i] = f32(round_to_float16(values[i].real))

    return adjust


def build(config: RowsConfig) -> Any:
    count, constant, vector_load, vector_store = config.count, config.constant, config.vector_load, config.vector_store
    sources, targets, one_target = (
        Elements(config.source, count),
        Elements(config.target, count),
        Elements(config.target),
    )
    adjust = rounding_once(config.source, config.target)
    axes, together = ("q",) * config.rank, config.together

    class Rows(NamedTuple):
        address: Address
        strides: Annotated[tuple[int, ...], axes]
        step: I64

    class Copy(NamedTuple):
        target: Rows
        source: Rows
        shape: Annotated[tuple[int, ...], axes]
        width: I64
        chunks: I64
        total: I64

    @cuda.jit(launch_bounds=THREADS)
    def copy_rows(copies: Annotated[tuple[Copy, ...], (Copy,) * together], value: Scalar) -> None:
        own = copies[0]
        for i in unrolled(together):  # parameters that were indexed at run time would be copied to local memory
            if cuda.blockIdx.y == i:
                own = copies[i]
        target, source, shape, width, chunks, total = own
        index = cuda.blockIdx.x * THREADS + cuda.threadIdx.x
        if index >= total:
            return
        row, chunk = divide_wide(index, chunks)
        reading = source.address + offset_of(row, shape, source.strides)
        writing = target.address + offset_of(row, shape, target.strides)
        # Without vectors a thread's elements are spread out, so that each store of a warp covers neighbours.
        first, spacing = (chunk * count, 1) if vector_store else (chunk, chunks)
        whole = first + count <= width

        values = registers(count, sources.value)
        if constant:
            fill(values, count, scalar(value, sources.value))
        elif vector_load and whole:
            sources.load(values, reading + first * sources.size)
        else:
            for i in unrolled(count):
                values[i] = sources.read(reading + min(first + i * spacing, width - 1) * source.step)
        adjust(values, count)

        if vector_store and whole:
            targets.store(writing + first * targets.size, values)
        else:
            for i in unrolled(count):
                if first + i * spacing < width:
                    one_target.store(writing + (first + i * spacing) * target.step, part(values, i))

    return copy_rows
