"""The product for a few rows, which is bound by the time to read B. Each thread streams vectors of B, once."""

from typing import Any

from numba import cuda

from numbakern.compiler.language import device, i32, part, registers, shared_memory, u32, unrolled
from numbakern.compiler.parameters import I32, Tensor3
from numbakern.gemm.dense.params import Variant
from numbakern.gemm.dense.plans.gemv import GemvConfig
from numbakern.gemm.epilogue import Epilogue
from numbakern.gemm.params import EpilogueParams
from numbakern.gemm.work import Work, locate
from numbakern.ptx import memory
from numbakern.ptx.arithmetic import divide
from numbakern.tiles.elements import Elements, fill


def build(variant: Variant[GemvConfig]) -> Any:
    config, transposed = variant.config, variant.b_transposed
    rows, lines, threads, threads_k, threads_n = (
        config.rows,
        config.lines,
        config.threads,
        config.threads_k,
        config.threads_n,
    )
    columns, depth = config.patch(variant.dtype, transposed)
    block_n = columns * threads_n
    a_run = Elements(variant.dtype, 1 if transposed else depth)
    b_run = Elements(variant.dtype, columns if transposed else depth, hints=memory.READ_ONCE)
    sums, epilogue = Elements(variant.finish.accumulator, 1, "shared"), Epilogue(variant.finish, 1)

    @device
    def line_address(b: Tensor3, column: int, deep: int, line: int, n: int, k: int) -> int:
        """Past an edge, the last line is read again."""
        if transposed:
            return min(column, (n - 1) & -columns) * b_run.size + min(deep + line, k - 1) * b.strides[2]
        return min(column + line, n - 1) * b.strides[1] + deep * b_run.size

    @cuda.jit(launch_bounds=(threads, 1))
    def gemm_gemv(a: Tensor3, b: Tensor3, to: EpilogueParams, work: Work, k: I32) -> None:
        tile = locate(work, cuda.blockIdx.x)
        if transposed:
            thread_k, thread_n = divide(cuda.threadIdx.x, threads_n)
        else:
            thread_n, thread_k = divide(cuda.threadIdx.x, threads_k)
        column = i32(tile.across * block_n + thread_n * columns)
        a_matrix, b_matrix = a.address + tile.batch * a.strides[0], b.address + tile.batch * b.strides[0]
        total, words = registers(rows * columns, epilogue.value), registers(lines * b_run.words, u32)
        a_values, b_values = registers(rows * depth, a_run.value), registers(b_run.count, b_run.value)
        fill(total, rows * columns, 0)

        # Each thread sums its own stretches of K.
        deep = (tile.first_step * threads_k + thread_k) * depth
        end = min(k, (tile.first_step + tile.steps) * threads_k * depth)
        while deep < end:
            for line in unrolled(lines):
                b_run.fetch(part(words, line * b_run.words), b_matrix + line_address(b, column, deep, line, to.n, k))
            for row in unrolled(rows):
                start = a_matrix + min(row, to.m - 1) * a.strides[1]
                for i in unrolled(depth // a_run.count):
                    a_run.load(part(a_values, row * depth + i), start + min(deep + i, k - 1) * a_run.size)
            for line in unrolled(lines):
                b_run.unpack(b_values, part(words, line * b_run.words))
                if not transposed or deep + line < k:
                    for row in unrolled(rows):
                        for i in unrolled(b_run.count):
                            own, along = (i, line) if transposed else (line, i)
                            product = epilogue.value(a_values[row * depth + along]) * epilogue.value(b_values[i])
                            total[row * columns + own] += product
            deep += threads_k * depth

        # Row by row, the threads' sums meet in shared memory, and one thread adds up each column in order.
        value = registers(1, epilogue.value)
        for row in unrolled(rows):
            cuda.syncthreads()
            for i in unrolled(columns):
                slot = (thread_n * columns + i) * (threads_k + 1) + thread_k
                sums.write(shared_memory() + slot * sums.size, total[row * columns + i])
            cuda.syncthreads()
            own = cuda.threadIdx.x
            while own < block_n:
                value[0] = 0
                for other in range(threads_k):
                    value[0] += sums.read(shared_memory() + (own * (threads_k + 1) + other) * sums.size)
                epilogue.apply(value, to, tile.matrix, row, tile.across * block_n + own)
                epilogue.store(value, to, tile.matrix, row, tile.across * block_n + own)
                own += threads

    return gemm_gemv
