"""The product with a small result and a long K, at the speed of memory: `x.T @ y` of tall, thin matrices.

    result[m, n] = activation(alpha * sum over k of a[m, k] * b[n, k] + bias[m, n]) + beta * residual[m, n]

Every block computes the whole result, over every `splits`-th K tile (split-K), behind a multistage `cp.async` pipeline.
A thread holds one tile of `thread_m` by `thread_n`, and shares each K tile with the other threads that hold the same
one (sliced-K). The slices, and then the splits, are added in a fixed order. So each sum is many short ones, which is
more accurate than one loop. A symmetric product loads one panel, and computes only the lower triangle of tiles.
"""

from typing import Any

from numba import cuda

from numbakern.base.shared_layout import Union
from numbakern.call.view import VECTOR_BYTES
from numbakern.compiler.language import at, device, i32, registers, unrolled
from numbakern.compiler.parameters import I32, Tensor3
from numbakern.gemm.dense.thin_plans import (
    COMBINE_THREADS,
    LONG_K_STAGES,
    MOST_THREADS,
    LongKParams,
    PanelParams,
    ThinTraits,
)
from numbakern.gemm.dense.thin_tiles import Panel, ThreadTile, fast_divide
from numbakern.gemm.epilogue import Epilogue
from numbakern.gemm.params import EpilogueConfig, EpilogueParams
from numbakern.gemm.scheduler import triangular_order
from numbakern.ptx.arithmetic import divide
from numbakern.tiles.elements import Elements, fill
from numbakern.tiles.pipeline import CpAsyncPipeline
from numbakern.tiles.reductions import Reduction, add
from numbakern.tiles.shared import SharedMemory

smem = SharedMemory(Union(stages=0, partials=0))
"""Their sizes are run-time arguments."""


def build(traits: ThinTraits) -> Any:
    # Where a panel's runs lie along K, a thread takes whole vectors of it. A single row is read in either way.
    orders = {layout.transposed for layout in (traits.a, traits.b) if layout.thread_rows > 1}
    k_step, slices_first = 1 if orders == {True} else VECTOR_BYTES // traits.dtype.itemsize, True not in orders
    epilogue, pipeline, stages = Epilogue(traits.epilogue, 1), CpAsyncPipeline(LONG_K_STAGES), LONG_K_STAGES
    A, B = Panel(traits.dtype, traits.a, k_step), Panel(traits.dtype, traits.b, k_step)
    C, partial = ThreadTile(A, B, epilogue.value), Elements(traits.epilogue.accumulator, 1, "shared")

    @cuda.jit(launch_bounds=(MOST_THREADS, 1 if C.count * partial.size > 256 else 2))
    def gemm_long_k(a: PanelParams, b: PanelParams, out: EpilogueParams, params: LongKParams) -> None:
        batch, split = divide(cuda.blockIdx.x, params.splits)
        if slices_first:
            tile, slice_k = fast_divide(cuda.threadIdx.x, params.slices)
        else:
            slice_k, tile = fast_divide(cuda.threadIdx.x, params.tiles)
        active = (tile < params.tiles.value) & (slice_k < params.slices.value)
        thread_m, thread_n = tile_coordinates(params, tile if active else i32(0))
        a_offsets, b_offsets = registers(A.groups, i32), registers(B.groups, i32)
        A.find_rows(a_offsets, a, 0, thread_m, params.threads_m, out.m)
        B.find_rows(b_offsets, b, 0, thread_n, params.threads_n, out.n)
        acc = registers(C.count, epilogue.value)
        fill(acc, C.count, 0)

        # Mainloop: each iteration loads one K tile, and multiplies the one that was loaded `stages - 1` before
        k_iter, k_stride = i32(0), params.splits * params.block_k
        k0 = split * params.block_k - (stages - 1) * k_stride
        while k0 < params.k:
            pipeline.consumer_wait()
            ahead = k0 + (stages - 1) * k_stride
            if ahead < params.k:
                count = min(params.block_k, i32(params.k - ahead))
                A.load(stage_address(params, k_iter), a, (batch, 0, ahead), (1, out.m, count))
                if not params.symmetric:
                    B.load(stage_address(params, k_iter), b, (batch, 0, ahead), (1, out.n, count))
            pipeline.producer_commit()
            if active & (k0 >= 0):
                count, stage = min(params.block_k, i32(params.k - k0)), stage_address(params, k_iter + 1)
                C.accumulate(acc, stage, (a, a_offsets), (b, b_offsets), count, slice_k, params.slices.value)
            k_iter, k0 = i32(k_iter + 1), k0 + k_stride
        pipeline.producer_tail()

        # Reduction: the slices meet in shared memory, and one thread adds up each element
        if active:
            for i in unrolled(C.count):
                partial.write(slot(params, i, tile, slice_k), acc[i])
        cuda.syncthreads()
        index = i32(cuda.threadIdx.x)
        while index < C.count * params.tiles.value:
            reduce_and_store(out, params, split * params.batches + batch, index)
            index = i32(index + cuda.blockDim.x)

    @device
    def stage_address(params: LongKParams, k_iter: int) -> int:
        return i32(smem.stages() + pipeline.stage(k_iter) * params.stage_bytes)

    @device
    def tile_coordinates(params: LongKParams, tile: int) -> tuple[int, int]:
        if params.symmetric:
            return triangular_order(tile, params.threads_m, 1)
        return divide(tile, params.threads_n)

    @device
    def slot(params: LongKParams, i: int, tile: int, slice_k: int) -> int:
        """The address of a thread's accumulator number `i`. An odd pitch spreads the readers over the banks."""
        return i32(smem.partials() + (i * (cuda.blockDim.x + 1) + slice_k * params.tiles.value + tile) * partial.size)

    @device
    def reduce_and_store(out: EpilogueParams, params: LongKParams, batch: int, index: int) -> None:
        i, tile = fast_divide(index, params.tiles)
        thread_m, thread_n = tile_coordinates(params, tile)
        row, column = A.row(i // B.rows, thread_m, params.threads_m), B.row(i % B.rows, thread_n, params.threads_n)
        repeated = (params.symmetric != 0) & (thread_m == thread_n) & (row < column)
        if (row < out.m) & (column < out.n) and not repeated:
            value, first = registers(1, epilogue.value), slot(params, i, tile, 0)
            value[0] = 0
            for other in range(params.slices.value):
                value[0] += partial.read(first + other * params.tiles.value * partial.size)
            epilogue.finish(value, out, batch, row, column)
            if params.symmetric:
                epilogue.store(value, out, batch, column, row)

    return gemm_long_k


def build_combine(config: EpilogueConfig) -> Any:
    """The reduction of many splits: a block adds up one element's partials, in a tree, and applies the epilogue."""
    epilogue, partial = Epilogue(config, 1), Elements(config.accumulator)
    reduction = Reduction(add, config.accumulator, COMBINE_THREADS)

    @cuda.jit(launch_bounds=COMBINE_THREADS)
    def split_k_combine(partials: Tensor3, out: EpilogueParams, batches: I32, splits: I32) -> None:
        rest, column = divide(cuda.blockIdx.x, out.n)
        batch, row = divide(rest, out.m)
        value, split = registers(1, epilogue.value), i32(cuda.threadIdx.x)
        value[0] = 0
        while split < splits:
            value[0] += partial.read(at(partials, split * batches + batch, row, column))
            split = i32(split + COMBINE_THREADS)
        value[0] = reduction.in_block(value[0], smem.partials())
        if cuda.threadIdx.x == 0:
            epilogue.finish(value, out, batch, row, column)

    return split_k_combine
