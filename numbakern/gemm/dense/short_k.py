"""The product over a short K, at the speed of memory: a tall matrix by a small one, or a batch of tiny ones.

    result[m, n] = activation(alpha * sum over k of a[m, k] * b[n, k] + bias[m, n]) + beta * residual[m, n]

A block takes several whole matrices, or many rows or many columns of one, with all of K. Each thread adds up one tile
of `thread_m` by `thread_n`, in the order of K. There is no pipeline: blocks are small, and while one multiplies, the
others of its multiprocessor wait for their loads. The result leaves through shared memory, so that its stores coalesce.
"""

from typing import Any

from numba import cuda

from numbakern.base.shared_layout import Union
from numbakern.call.view import VECTOR_BYTES
from numbakern.compiler.language import Registers, device, i32, part, registers, unrolled
from numbakern.gemm.dense.thin_plans import MOST_THREADS, PanelParams, ShortKParams, ThinTraits
from numbakern.gemm.dense.thin_tiles import Panel, ThreadTile, fast_divide
from numbakern.gemm.epilogue import Epilogue
from numbakern.gemm.params import EpilogueParams
from numbakern.ptx.arithmetic import divide
from numbakern.tiles.elements import Elements, fill
from numbakern.tiles.pipeline import CpAsyncPipeline
from numbakern.tiles.shared import SharedMemory

smem = SharedMemory(Union(panels=0, result=0))
"""Their sizes are run-time arguments."""

Triple = tuple[int, int, int]
"""Along the batch, M and N."""


def build(traits: ThinTraits) -> Any:
    k_step, flat_result = VECTOR_BYTES // traits.dtype.itemsize, traits.flat_result
    accumulator, width = traits.epilogue.accumulator, traits.epilogue.vector_width
    epilogue, pipeline = Epilogue(traits.epilogue, width), CpAsyncPipeline(2)
    A, B = Panel(traits.dtype, traits.a, k_step), Panel(traits.dtype, traits.b, k_step)
    C = ThreadTile(A, B, epilogue.value)
    staged = Elements(accumulator, B.vector.count if traits.b.transposed and not flat_result else 1, "shared")
    stored = Elements(accumulator, width, "shared")

    @cuda.jit(launch_bounds=MOST_THREADS)
    def gemm_short_k(a: PanelParams, b: PanelParams, out: EpilogueParams, params: ShortKParams) -> None:
        outer, block = divide(cuda.blockIdx.x, params.blocks_m * params.blocks_n)
        tile_m, tile_n = (block, i32(0)) if params.blocks_n == 1 else divide(block, params.blocks_n)
        batch, m0, n0 = i32(outer * params.block_batches), i32(tile_m * params.block_m), i32(tile_n * params.block_n)
        matrices = min(params.block_batches, i32(params.batches - batch))
        rows, columns = min(params.block_m, i32(params.m - m0)), min(params.block_n, i32(params.n - n0))

        # Load both panels
        A.load(smem.panels(), a, (batch, m0, 0), (matrices, rows, params.k))
        B.load(smem.panels(), b, (batch, n0, 0), (matrices, columns, params.k))
        pipeline.producer_commit()
        rest, thread_n = fast_divide(cuda.threadIdx.x, params.threads_n)
        matrix, thread_m = fast_divide(rest, params.threads_m)
        a_offsets, b_offsets = registers(A.groups, i32), registers(B.groups, i32)
        A.find_rows(a_offsets, a, matrix, thread_m, params.threads_m.value, rows)
        B.find_rows(b_offsets, b, matrix, thread_n, params.threads_n.value, columns)
        pipeline.producer_tail()

        # Multiply
        acc = registers(C.count, epilogue.value)
        fill(acc, C.count, 0)
        if matrix < matrices:
            C.accumulate(acc, smem.panels(), (a, a_offsets), (b, b_offsets), params.k, 0, 1)
        cuda.syncthreads()

        # Epilogue: the tiles take the panels' place, and the threads then store neighbouring vectors
        if matrix < matrices:
            stage_tile(acc, params, (matrix, thread_m, thread_n), rows, columns)
        cuda.syncthreads()
        if flat_result:
            store_flat(out, (batch * params.m + m0) * params.n + n0, i32(matrices * rows * columns))
        else:
            store_rows(out, params, (batch, m0, n0), matrices)

    @device
    def stage_tile(acc: Registers, params: ShortKParams, thread: Triple, rows: int, columns: int) -> None:
        for i in unrolled(A.rows):
            row = A.row(i, thread[1], params.threads_m.value)
            address = i32(smem.result() + thread[0] * params.matrix_pitch + row * params.row_pitch)
            for j in unrolled(B.rows // staged.count):
                column = B.row(j * staged.count, thread[2], params.threads_n.value)
                if (row < rows) & (column < columns):
                    staged.store(address + column * staged.size, part(acc, i * B.rows + j * staged.count))

    @device
    def store_flat(out: EpilogueParams, first: int, count: int) -> None:
        index = i32(cuda.threadIdx.x * width)
        while index < count:
            store_vector(out, smem.result() + index * stored.size, 0, 0, i32(first + index))
            index = i32(index + cuda.blockDim.x * width)

    @device
    def store_rows(out: EpilogueParams, params: ShortKParams, origin: Triple, matrices: int) -> None:
        index = i32(cuda.threadIdx.x)
        while index < i32(matrices * params.rows.value * params.vectors.value):
            rest, vector = fast_divide(index, params.vectors)
            matrix, row = fast_divide(rest, params.rows)
            address = smem.result() + matrix * params.matrix_pitch + row * params.row_pitch + vector * stored.nbytes
            m, n = i32(origin[1] + row), i32(origin[2] + vector * width)
            if (m < out.m) & (n < out.n):
                store_vector(out, address, i32(origin[0] + matrix), m, n)
            index = i32(index + cuda.blockDim.x)

    @device
    def store_vector(out: EpilogueParams, address: int, batch: int, row: int, column: int) -> None:
        values = registers(width, epilogue.value)
        stored.load(values, address)
        epilogue.finish(values, out, batch, row, column)

    return gemm_short_k
