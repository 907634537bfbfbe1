"""The strided copy and cast, `dst[..., j] = src[..., j]`, and the fill, `dst[...] = value`.

Each thread moves `vec_size` elements of one row: as a vector where they are aligned, and otherwise striped across the
row, so that a warp's stores are coalesced. A launch may batch several small copies, one for each `blockIdx.y`.
"""

from typing import Annotated, Any

from numba import cuda

from numbakern.base import dtypes
from numbakern.call.copies import THREADS, RowsConfig, copy_params
from numbakern.compiler.language import Registers, device, f32, part, registers, unrolled
from numbakern.compiler.parameters import Scalar
from numbakern.ptx.arithmetic import divide_wide
from numbakern.ptx.convert import round_to_float16
from numbakern.tiles.elements import Elements, fill, scalar
from numbakern.tiles.order import offset_of


def rounding_once(source: dtypes.DType, target: dtypes.DType) -> Any:
    """`round_once(values, count)`, before a cast. From float64 to float16 it must not round to float32 on the way."""
    needed = target == dtypes.FLOAT16 and source in (dtypes.FLOAT64, dtypes.COMPLEX128)

    @device
    def round_once(values: Registers, count: int) -> None:
        if needed:
            for i in unrolled(count):
                values[i] = f32(round_to_float16(values[i].real))

    return round_once


def build(config: RowsConfig) -> Any:
    vec_size, rank, batch, constant = config.vec_size, config.rank, config.batch, config.constant
    vector_load, vector_store = config.vector_load, config.vector_store
    src_vec, dst_vec = Elements(config.source, vec_size), Elements(config.target, vec_size)
    dst_element, round_once = Elements(config.target), rounding_once(config.source, config.target)
    structs = (copy_params(rank),) * batch

    @cuda.jit(launch_bounds=THREADS)
    def copy_rows(copies: Annotated[tuple[Any, ...], structs], value: Scalar) -> None:
        # Find this block's copy, and this thread's elements
        copy = copies[0]
        for i in unrolled(batch):  # parameters that were indexed at run time would be copied to local memory
            if cuda.blockIdx.y == i:
                copy = copies[i]
        dst, src, width = copy.dst, copy.src, copy.width
        index = cuda.blockIdx.x * THREADS + cuda.threadIdx.x
        if index >= copy.num_vectors:
            return
        row, vector = divide_wide(index, copy.vectors_per_row)
        src_row = src.address + offset_of(row, copy.shape, src.strides)
        dst_row = dst.address + offset_of(row, copy.shape, dst.strides)
        first, spacing = (vector * vec_size, 1) if vector_store else (vector, copy.vectors_per_row)
        full = first + vec_size <= width

        # Load
        values = registers(vec_size, src_vec.value)
        if constant:
            fill(values, vec_size, scalar(value, src_vec.value))
        elif vector_load and full:
            src_vec.load(values, src_row + first * src_vec.size)
        else:
            for i in unrolled(vec_size):
                values[i] = src_vec.read(src_row + min(first + i * spacing, width - 1) * src.strides[rank])

        # Cast and store
        round_once(values, vec_size)
        if vector_store and full:
            dst_vec.store(dst_row + first * dst_vec.size, values)
        else:
            for i in unrolled(vec_size):
                if first + i * spacing < width:
                    dst_element.store(dst_row + (first + i * spacing) * dst.strides[rank], part(values, i))

    return copy_rows
