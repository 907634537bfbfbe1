"""The search of `nearest` for Hopper: a persistent, warp-specialized float16 product on TMA and wgmma.

    list[i, split] = the least of  term[j] - x[i] · y[j]  over the split's j

A work tile is `block_m` queries and one split of the corpus, which it walks in tiles of 128 points. A K tile has 64
coordinates. Nothing of the product is stored: nearest_epilogue.py takes it from the accumulator.

- The producer is one thread of the last warpgroup. If x's stages hold all of its K tiles, it loads them once for each
  work tile, and they stay resident. Otherwise they stream beside y's.
- Each of one to three consumer warpgroups has 64 of the queries. No barrier orders them. They drift apart
  by a few stages, so that one's epilogue overlaps the others' products. That is faster than a strict ping-pong.
"""

from typing import Any

from numba import cuda

from numbakern.base.dtypes import FLOAT16
from numbakern.compiler.language import Registers, device, f32, i32, registers
from numbakern.compiler.parameters import Address, TensorMap
from numbakern.gemm.pairwise.nearest_epilogue import BestK, BestOne, C, load_terms, warp_heaps
from numbakern.gemm.pairwise.nearest_lists import split_range
from numbakern.gemm.pairwise.nearest_params import BLOCK_N, WGMMA_BLOCK_K, Lists, Tiling, WgmmaConfig
from numbakern.ptx import sync, tma
from numbakern.ptx.arithmetic import divide
from numbakern.ptx.warp import WARPGROUP, warp, warpgroup
from numbakern.tiles.pipeline import TmaPipeline
from numbakern.tiles.shared import SharedMemory
from numbakern.tiles.swizzled import SwizzledTile
from numbakern.tiles.wgmma import Wgmma, wait_all, wait_all_but_one


def build(config: WgmmaConfig) -> Any:
    consumers, block_m, x_stages = config.consumers, config.block_m, config.x_stages
    smem, best = SharedMemory(config.layout), BestK() if config.heaps else BestOne()
    X, Y = SwizzledTile(FLOAT16, block_m, WGMMA_BLOCK_K), SwizzledTile(FLOAT16, BLOCK_N, WGMMA_BLOCK_K)
    x_pipeline = TmaPipeline(x_stages, config.layout["x_barriers"], 4 * consumers)
    y_pipeline = TmaPipeline(config.stages, config.layout["y_barriers"], 4 * consumers)
    gemm, overwrites_acc = Wgmma(X, Y), config.heaps
    setmaxnreg_dec, setmaxnreg_inc = sync.setmaxnreg_dec(32), sync.setmaxnreg_inc(160)

    @cuda.jit(launch_bounds=(config.threads, 1))
    def nearest_wgmma(x: TensorMap, y: TensorMap, terms: Address, lists: Lists, tiling: Tiling) -> None:
        # Prefetch the tensor maps and initialise the barriers, while the previous launch is still running
        is_producer = cuda.threadIdx.x == consumers * WARPGROUP
        if is_producer:
            tma.prefetch_tensormap(x)
            tma.prefetch_tensormap(y)
            x_pipeline.init()
            y_pipeline.init()
        cuda.syncthreads()
        sync.griddepcontrol_wait()

        # Specialize the warpgroups
        group = warpgroup()
        if group == consumers:
            if consumers > 2:
                setmaxnreg_dec()
            if is_producer:
                producer(x, y, lists, tiling)
        else:
            if consumers > 2:
                setmaxnreg_inc()
            consumer(terms, lists, tiling, group)

    @device
    def work_tile(index: int, lists: Lists, tiling: Tiling) -> tuple[int, int, int, int]:
        """Its first query, its split, and that one's range of tiles. Blocks that run together share a split."""
        split, tile_m = divide(index, tiling.tiles_m)
        first, end = split_range(tiling.tiles_n, split, lists.most_splits)
        return i32(tile_m * block_m), split, first, end

    @device
    def producer(x: int, y: int, lists: Lists, tiling: Tiling) -> None:
        index, x_iter, y_iter = i32(cuda.blockIdx.x), i32(0), i32(0)
        while index < tiling.tiles_m * lists.most_splits:
            m0, _, first, end = work_tile(index, lists, tiling)
            for tile_n in range(first, end):
                for k_tile in range(tiling.k_tiles):
                    if tile_n == first or tiling.k_tiles > x_stages:
                        stage, full_barrier = x_pipeline.producer_acquire(x_iter, X.nbytes)
                        X.load(smem.x(stage), x, full_barrier, m0, k_tile * WGMMA_BLOCK_K, ())
                        x_iter = i32(x_iter + 1)
                    stage, full_barrier = y_pipeline.producer_acquire(y_iter, Y.nbytes)
                    Y.load(smem.y(stage), y, full_barrier, tile_n * BLOCK_N, k_tile * WGMMA_BLOCK_K, ())
                    y_iter = i32(y_iter + 1)
            index = i32(index + cuda.gridDim.x)

    @device
    def consumer(source: int, lists: Lists, tiling: Tiling, group: int) -> None:
        acc, terms, state = C.registers(), C.column_vector(), registers(best.registers, f32)
        index, x_iter, y_iter = i32(cuda.blockIdx.x), i32(0), i32(0)
        heaps = warp_heaps(smem.heaps(), lists, warp())
        while index < tiling.tiles_m * lists.most_splits:
            m0, split, tile_n, end = work_tile(index, lists, tiling)
            m0 = i32(m0 + C.rows * warp())
            best.start(state, heaps, lists, tiling.m - m0)
            while tile_n < end:
                n0, tile_n = i32(tile_n * BLOCK_N), i32(tile_n + 1)
                frees_x = (tile_n == end) | (tiling.k_tiles > x_stages)
                load_terms(terms, source, n0)
                if (
                    overwrites_acc
                ):  # ptxas would otherwise carry the epilogue's costs into the wgmmas, and serialize them
                    C.zero(acc)
                product(acc, group, x_iter, y_iter, tiling.k_tiles, frees_x)
                best.update(state, acc, terms, n0, heaps, lists)
                x_iter, y_iter = i32(x_iter + tiling.k_tiles * frees_x), i32(y_iter + tiling.k_tiles)
            best.finish(state, heaps, lists, tiling, m0, split)
            index = i32(index + cuda.gridDim.x)

    @device
    def product(acc: Registers, group: int, x_iter: int, y_iter: int, k_tiles: int, frees_x: bool) -> None:
        """One tile's. Each K tile is released once the wgmmas of the next have been issued."""
        k_tile = i32(0)
        while True:  # a loop that might not run would copy `acc`, for which ptxas waits for each group of wgmmas
            x_stage, y_stage = x_pipeline.consumer_wait(x_iter + k_tile), y_pipeline.consumer_wait(y_iter + k_tile)
            gemm.mma_async(acc, i32(smem.x(x_stage)), i32(64 * group), i32(smem.y(y_stage)), k_tile > 0)
            wait_all_but_one()
            if k_tile > 0:
                release(x_iter + k_tile - 1, y_iter + k_tile - 1, frees_x)
            k_tile = i32(k_tile + 1)
            if k_tile == k_tiles:
                break
        wait_all()
        gemm.fence_operand(acc)
        release(x_iter + k_tiles - 1, y_iter + k_tiles - 1, frees_x)

    @device
    def release(x_iter: int, y_iter: int, frees_x: bool) -> None:
        y_pipeline.consumer_release(y_iter)
        if frees_x:
            x_pipeline.consumer_release(x_iter)

    return nearest_wgmma
