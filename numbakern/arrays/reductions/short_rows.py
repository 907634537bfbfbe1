"""`any`, `all` and `count_nonzero` along the short rows of a dense matrix of bytes.

    out[row] = finish(popc(bits[row * columns : (row + 1) * columns]))

Such rows are seldom whole vectors. So a block reads a tile of them as one flat stream, and keeps a bit for each byte in
shared memory. A thread then counts the bits of whole rows. All warps have the same role.
"""

from typing import Any

import numpy as np
from numba import cuda

from numbakern.arrays.reductions.monoids import map_reduce
from numbakern.arrays.reductions.params import SHORT_ROWS_LAYOUT, SHORT_ROWS_TILE, THREADS, Constants, Reduction
from numbakern.base import dtypes
from numbakern.compiler.language import device, i32, i64, registers, u32, unrolled
from numbakern.compiler.parameters import Address
from numbakern.ptx.bits import funnel_shift_right
from numbakern.tiles.elements import Elements
from numbakern.tiles.narrow import rows_in_tile
from numbakern.tiles.narrow_shape import NarrowShape
from numbakern.tiles.nonzero import NonzeroBits
from numbakern.tiles.shared import SharedMemory

_WORD_BITS = 32
_HALF_WORD, _WORD = Elements(np.dtype(np.uint16), 1, "shared"), Elements(dtypes.UINT32, 1, "shared")
X, smem = NonzeroBits(THREADS, SHORT_ROWS_TILE), SharedMemory(SHORT_ROWS_LAYOUT)


@device
def _word_at(bit: int) -> int:
    """The 32 bits from that one on."""
    address = i32(smem.bits() + (bit >> 3 & -_WORD.size))
    return funnel_shift_right(_WORD.read(address), _WORD.read(address + _WORD.size), bit)


def build(reduction: Reduction) -> Any:
    store, result_bytes = map_reduce(reduction).store, reduction.result.itemsize

    @cuda.jit(launch_bounds=THREADS)
    def reduce_short_rows(x: Address, out: Address, shape: NarrowShape, constants: Constants) -> None:
        # Pack the tile into bits
        tile, bits = cuda.blockIdx.x, registers(X.vectors, u32)
        first, rows = i64(tile) * shape.tile_rows, rows_in_tile(shape, tile)
        X.load(bits, x + first * shape.columns, i32(rows * shape.columns))
        for i in unrolled(X.vectors):
            _HALF_WORD.write(smem.bits() + X.offset(i), bits[i])
        cuda.syncthreads()

        # Count. A row is some whole words, and then 1 to 32 bits
        whole, row = i32(shape.columns - 1 & -_WORD_BITS), i32(cuda.threadIdx.x)
        last_bits, target = (
            u32(u32(0xFFFFFFFF) >> u32(-shape.columns & _WORD_BITS - 1)),
            out + (first + row) * result_bytes,
        )
        while row < rows:
            bit = i32(row * shape.columns)
            end = i32(bit + whole)
            count = i32(cuda.popc(u32(_word_at(end) & last_bits)))
            while bit < end:
                count, bit = i32(count + cuda.popc(_word_at(bit))), i32(bit + _WORD_BITS)
            store(target, (i64(count),), constants)
            row, target = i32(row + THREADS), target + THREADS * result_bytes

    return reduce_short_rows
