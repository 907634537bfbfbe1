"""The second half of a symmetric product: `result[b, n, m] = result[b, m, n]` for every n < m, in place.

A block takes one square tile on or below the diagonal, and transposes it through shared memory.
"""

from typing import Any

from numba import cuda

from numbakern.base.dtypes import DType
from numbakern.compiler.language import at, part, registers, unrolled
from numbakern.compiler.parameters import I32, Tensor3
from numbakern.gemm.params import MIRROR_THREADS, MIRROR_TILE, mirror_layout
from numbakern.gemm.scheduler import triangular_order
from numbakern.ptx.arithmetic import divide
from numbakern.tiles.elements import Elements
from numbakern.tiles.shared import SharedMemory

_WARPS = MIRROR_THREADS // MIRROR_TILE
_ROWS, _PITCH, _GROUP = MIRROR_TILE // _WARPS, MIRROR_TILE + 1, 16


def build(bits: DType) -> Any:
    smem, element, shared = SharedMemory(mirror_layout(bits)), Elements(bits), Elements(bits, 1, "shared")

    @cuda.jit(launch_bounds=MIRROR_THREADS)
    def gemm_mirror(result: Tensor3, n: I32, side: I32, tiles: I32) -> None:
        batch, index = divide(cuda.blockIdx.x, tiles)
        tile_m, tile_n = triangular_order(index, side, _GROUP)
        m0, n0 = tile_m * MIRROR_TILE, tile_n * MIRROR_TILE
        first, j = divide(cuda.threadIdx.x, MIRROR_TILE)

        # Load the tile by rows
        values = registers(_ROWS, element.value)
        for step in unrolled(_ROWS):
            row, values[step] = m0 + first + step * _WARPS, 0
            if n0 + j < row < n:
                element.load(part(values, step), at(result, batch, row, n0 + j))
        for step in unrolled(_ROWS):
            shared.write(smem.tile() + ((first + step * _WARPS) * _PITCH + j) * shared.size, values[step])
        cuda.syncthreads()

        # Store its columns as rows
        for step in unrolled(_ROWS):
            i = first + step * _WARPS
            if n0 + i < m0 + j < n:
                value = shared.read(smem.tile() + (j * _PITCH + i) * shared.size)
                element.write(at(result, batch, n0 + i, m0 + j), value)

    return gemm_mirror
