"""The GEMV, for up to 8 rows of A. It is bound by the time to read B, so each thread streams vectors of B, once.

    result[m, n] = activation(alpha * sum over k of a[m, k] * b[n, k] + bias[m, n]) + beta * residual[m, n]

A block's threads form a grid of `threads_n` by `threads_k`, with neighbours along B's contiguous axis. Each takes all
the rows by `thread_n` columns, and `thread_k` of every K tile. The block then reduces over `threads_k` (sliced-K).

For a gated linear unit, the second half of `threads_n` takes the same columns as the first, N rows further in B.
"""

from typing import Any

from numba import cuda

from numbakern.compiler.language import Registers, at, device, i32, i64, part, registers, u32, unrolled
from numbakern.compiler.parameters import I32, Tensor3
from numbakern.gemm.dense.plans import GemvConfig, Traits
from numbakern.gemm.epilogue import Epilogue
from numbakern.gemm.grouped.scheduler import TileScheduler
from numbakern.gemm.params import EpilogueParams
from numbakern.gemm.scheduler import WorkTile
from numbakern.ptx import memory
from numbakern.ptx.arithmetic import divide
from numbakern.tiles.elements import Elements, fill
from numbakern.tiles.shared_array import SharedArray


def build(traits: Traits[GemvConfig]) -> Any:
    config, transposed, accumulator = traits.config, traits.b_transposed, traits.epilogue.accumulator
    threads, threads_k, threads_n, vectors = config.threads, config.threads_k, config.threads_n, config.vectors
    thread_n, thread_k = config.thread_tile(traits.dtype, transposed)
    block_m, block_n = config.block_m, thread_n * threads_n
    a_vector = Elements(traits.dtype, 1 if transposed else thread_k)
    b_vector = Elements(traits.dtype, thread_n if transposed else thread_k, hints=memory.READ_ONCE)
    partials, pitch = SharedArray(config.layout(block_n, accumulator)["partials"], accumulator), threads_k + 1
    epilogue, scheduler = Epilogue(traits.epilogue, 1), TileScheduler(traits.grouping, block_m, threads_k * thread_k)
    glu, stored_n = traits.epilogue.glu, block_n // 2 if traits.epilogue.glu else block_n

    @cuda.jit(launch_bounds=(threads, 1))
    def gemv(a: Tensor3, b: Tensor3, out: EpilogueParams, schedule: scheduler.params, k: I32) -> None:  # type: ignore[name-defined]
        if scheduler.is_spare(schedule, cuda.blockIdx.x):
            return
        tile = scheduler.work_tile(schedule, cuda.blockIdx.x)
        if scheduler.by_rows:
            m0, tile_out = scheduler.rows(schedule, tile, out)
            if m0 < tile_out.m:
                multiply(a, b, tile_out, schedule, tile, m0, k)
        else:
            multiply(a, b, out, schedule, tile, 0, k)

    @device
    def multiply(a: Tensor3, b: Tensor3, out: EpilogueParams, schedule: Any, tile: WorkTile, m0: int, k: int) -> None:
        if transposed:
            slice_k, slice_n = divide(cuda.threadIdx.x, threads_n)
        else:
            slice_n, slice_k = divide(cuda.threadIdx.x, threads_k)
        if glu:
            half, within = divide(slice_n * thread_n, stored_n)
        n0 = i32(tile.tile_n * stored_n + (within if glu else slice_n * thread_n))
        a_matrix, b_matrix = at(a, tile.batch), at(b, tile.batch, half * out.n) if glu else at(b, tile.batch)
        if scheduler.by_rows:
            sources = registers(block_m, i64)
            for row in unrolled(block_m):
                sources[row] = scheduler.source(schedule, min(m0 + row, out.m - 1))
        acc, b_words = registers(block_m * thread_n, epilogue.value), registers(vectors * b_vector.words, u32)
        a_values, b_values = registers(block_m * thread_k, a_vector.value), registers(b_vector.count, b_vector.value)
        fill(acc, block_m * thread_n, 0)

        # Mainloop: each thread sums its own slice of every K tile
        k0 = (tile.first_k_tile * threads_k + slice_k) * thread_k
        k_end = min(k, (tile.first_k_tile + tile.k_tiles) * threads_k * thread_k)
        while k0 < k_end:
            for v in unrolled(vectors):
                b_vector.fetch(part(b_words, v * b_vector.words), b_matrix + b_offset(b, n0, k0, v, out.n, k))
            for row in unrolled(block_m):
                a_row = a_matrix + (sources[row] if scheduler.by_rows else min(row, out.m - 1)) * a.strides[1]
                for i in unrolled(thread_k // a_vector.count):
                    a_vector.load(part(a_values, row * thread_k + i), a_row + min(k0 + i, k - 1) * a_vector.size)
            for v in unrolled(vectors):
                b_vector.unpack(b_values, part(b_words, v * b_vector.words))
                if not transposed or k0 + v < k:
                    for row in unrolled(block_m):
                        for i in unrolled(b_vector.count):
                            column, k_step = (i, v) if transposed else (v, i)
                            product = epilogue.value(a_values[row * thread_k + k_step]) * epilogue.value(b_values[i])
                            acc[row * thread_n + column] += product
            k0 += threads_k * thread_k

        # Reduction and epilogue: row by row the slices meet in shared memory, and one thread adds each column in order
        value, up = registers(1, epilogue.value), registers(1, epilogue.value)
        for row in unrolled(block_m):
            cuda.syncthreads()
            for i in unrolled(thread_n):
                partials.write((slice_n * thread_n + i) * pitch + slice_k, acc[row * thread_n + i])
            cuda.syncthreads()
            column = cuda.threadIdx.x
            while column < stored_n:
                add_slices(value, column)
                n = tile.tile_n * stored_n + column
                if glu:
                    add_slices(up, column + stored_n)
                    epilogue.apply_glu(value, up, out, tile.out_batch, m0 + row, n)
                else:
                    epilogue.apply(value, out, tile.out_batch, m0 + row, n)
                epilogue.store(value, out, tile.out_batch, m0 + row, n)
                column += threads

    @device
    def add_slices(total: Registers, column: int) -> None:
        total[0] = 0
        for other in range(threads_k):
            total[0] += partials.read(column * pitch + other)

    @device
    def b_offset(b: Tensor3, n0: int, k0: int, v: int, n: int, k: int) -> int:
        """The offset of a thread's vector number `v`. Past an edge, the last one is read again."""
        if transposed:
            return min(n0, (n - 1) & -thread_n) * b_vector.size + min(k0 + v, k - 1) * b.strides[2]
        return min(n0 + v, n - 1) * b.strides[1] + k0 * b_vector.size

    return gemv
