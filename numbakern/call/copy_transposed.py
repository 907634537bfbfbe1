"""The tiled transpose: `dst[..., i, j] = src[..., i, j]`, where `src` is contiguous along i and `dst` along j.

A block passes a square tile, of 64×64 elements or 32×32 wide ones, through padded shared memory. So its loads and its
stores are both coalesced. It casts as it stores.
"""

from typing import Annotated, Any

from numba import cuda

from numbakern.call.copies import THREADS, TransposeConfig
from numbakern.call.copy_rows import rounding_once
from numbakern.compiler.language import part, registers, shared_memory, u32, unrolled
from numbakern.compiler.parameters import I64, Tensor
from numbakern.ptx.arithmetic import divide, divide_wide
from numbakern.tiles.elements import Elements
from numbakern.tiles.order import offset_of


def build(config: TransposeConfig) -> Any:
    tile, pitch, rank = config.tile, config.pitch, config.rank
    block_rows, items = THREADS // tile, tile * tile // THREADS
    src_io, smem_io, dst_io = Elements(config.source), Elements(config.source, 1, "shared"), Elements(config.target)
    round_once = rounding_once(config.source, config.target)
    axes, ndim = ("q",) * rank, rank + 2

    @cuda.jit(launch_bounds=THREADS)
    def copy_transposed(
        dst: Annotated[Tensor, ndim],
        src: Annotated[Tensor, ndim],
        shape: Annotated[tuple[int, ...], axes],
        rows: I64,
        columns: I64,
    ) -> None:
        rest, tile_n = divide_wide(cuda.blockIdx.x, (columns + tile - 1) // tile)
        matrix, tile_m = divide_wide(rest, (rows + tile - 1) // tile)
        row0, column0 = tile_m * tile, tile_n * tile
        ty, tx = divide(cuda.threadIdx.x, tile)

        # Load down the columns. Past an edge, the last element is read again
        src_row = src.address + offset_of(matrix, shape, src.strides) + min(row0 + tx, rows - 1) * src.strides[rank]
        words = registers(items * src_io.words, u32)
        for i in unrolled(items):
            column = min(column0 + ty + i * block_rows, columns - 1)
            src_io.fetch(part(words, i * src_io.words), src_row + column * src.strides[rank + 1])
        for i in unrolled(items):
            slot = shared_memory() + (ty + i * block_rows) * pitch + tx * smem_io.size
            smem_io.put(slot, part(words, i * src_io.words))
        cuda.syncthreads()

        # Store along the rows
        dst_column = dst.address + offset_of(matrix, shape, dst.strides) + (column0 + tx) * dst.strides[rank + 1]
        values = registers(1, smem_io.value)
        for i in unrolled(items):
            row = ty + i * block_rows
            smem_io.load(values, shared_memory() + tx * pitch + row * smem_io.size)
            round_once(values, 1)
            if row0 + row < rows and column0 + tx < columns:
                dst_io.store(dst_column + (row0 + row) * dst.strides[rank], values)

    return copy_transposed
