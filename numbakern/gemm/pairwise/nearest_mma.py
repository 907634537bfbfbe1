"""The search of `nearest` for the tensor cores of any card: `mma.sync` behind a multistage `cp.async` pipeline.

    list[i, split] = the least of  term[j] - x[i] · y[j]  over the split's j

A block takes `block_m` queries and one split of the corpus, which it walks in tiles of 128 points by 32 coordinates.
All warps load, and each multiplies 16 of the queries and keeps their best, by nearest_epilogue.py. A quantized corpus
is decoded and rounded to float16 on its way to shared memory, exactly as nearest_prepare.py did for its terms.
"""

from typing import Any

from numba import cuda

from numbakern.base.dtypes import FLOAT16, FLOAT64
from numbakern.base.hardware import REGISTERS_PER_SM
from numbakern.compiler.language import at, device, f32, i32, i64, registers, u32, unrolled
from numbakern.compiler.parameters import I32, Address, Tensor1
from numbakern.gemm.pairwise.nearest_epilogue import BestK, BestOne, C, load_terms, warp_heaps
from numbakern.gemm.pairwise.nearest_lists import split_range
from numbakern.gemm.pairwise.nearest_params import (
    BLOCK_N,
    MMA_BLOCK_K,
    VECTOR,
    Lists,
    MmaTraits,
    PointsParams,
    Tiling,
)
from numbakern.gemm.pairwise.points import Points
from numbakern.ptx.arithmetic import divide
from numbakern.ptx.warp import warp
from numbakern.tiles.accumulator import warp_row
from numbakern.tiles.elements import Elements
from numbakern.tiles.padded import PaddedTile
from numbakern.tiles.pipeline import CpAsyncPipeline
from numbakern.tiles.shared import SharedMemory

_ROW_VECTORS = MMA_BLOCK_K // VECTOR
_halves, _float64 = Elements(FLOAT16, VECTOR, "shared"), Elements(FLOAT64)


def build(traits: MmaTraits) -> Any:
    config, quantized = traits.config, traits.quantized is not None
    block_m, threads, stages = config.block_m, config.threads, config.stages
    smem, pipeline = SharedMemory(config.layout), CpAsyncPipeline(stages)
    best = BestK() if config.heaps else BestOne(slots=4)
    X, Y = PaddedTile(FLOAT16, block_m, MMA_BLOCK_K), PaddedTile(FLOAT16, BLOCK_N, MMA_BLOCK_K)
    blocks_per_sm = min(REGISTERS_PER_SM // (config.registers(quantized) * threads), 4)
    if traits.quantized is not None:
        points = Points(traits.quantized.points, traits.quantized.work)

    @cuda.jit(launch_bounds=(threads, blocks_per_sm))
    def nearest_mma(
        x: Tensor1,
        y: PointsParams,
        centre: Address,
        factors: Address,
        source: Address,
        lists: Lists,
        tiling: Tiling,
        padded_dimensions: I32,
    ) -> None:
        split, tile_m = divide(cuda.blockIdx.x, tiling.tiles_m)
        first, end = split_range(tiling.tiles_n, split, lists.most_splits)
        m0, heaps = i32(tile_m * block_m), warp_heaps(smem.heaps(), lists, warp())
        acc, terms, state = C.registers(), C.column_vector(), registers(best.registers, f32)
        best.start(state, heaps, lists, tiling.m - m0 - warp_row())
        C.zero(acc)

        # Each iteration loads one K tile, and multiplies the one that was loaded `stages - 1` before
        k_iter, load_n, load_k, tile_n, k_tile = i32(0), first, i32(0), first, i32(0)
        while tile_n < end:
            pipeline.consumer_wait()
            if load_n < end:
                stage, n0, k0 = pipeline.stage(k_iter), i32(load_n * BLOCK_N), i32(load_k * MMA_BLOCK_K)
                k_left = i32(padded_dimensions - k0)
                X.load(smem.x(stage), at(x, m0) + 2 * k0, x.strides[0], tiling.m - m0, k_left, threads)
                if quantized:
                    decode_tile(smem.y(stage), y, centre, factors, n0, k0)
                else:
                    Y.load(smem.y(stage), at(y.dense, n0) + 2 * k0, y.dense.strides[0], tiling.n - n0, k_left, threads)
                load_n, load_k = advance(load_n, load_k, tiling)
            pipeline.producer_commit()
            k_iter = i32(k_iter + 1)
            if k_iter >= stages:
                if m0 + C.rows * warp() < tiling.m:
                    stage = pipeline.stage(k_iter)
                    C.mma_shared(acc, X, smem.x(stage), warp_row(), Y, smem.y(stage), 0)

                    # Epilogue, after a tile's last K tile
                    if k_tile == tiling.k_tiles - 1:
                        load_terms(terms, source, tile_n * BLOCK_N)
                        best.update(state, acc, terms, i32(tile_n * BLOCK_N), heaps, lists)
                        C.zero(acc)
                tile_n, k_tile = advance(tile_n, k_tile, tiling)
        best.finish(state, heaps, lists, tiling, i32(m0 + warp_row()), split)

    @device
    def advance(tile_n: int, k_tile: int, tiling: Tiling) -> tuple[int, int]:
        last = k_tile == tiling.k_tiles - 1
        return i32(tile_n + last), i32(0) if last else i32(k_tile + 1)

    @device
    def decode_tile(tile: int, y: PointsParams, centre: int, factors: int, n0: int, k0: int) -> None:
        """Past the corpus's edges it loads the last vector, with no branch, so that all the loads are in flight."""
        values, words = registers(VECTOR, points.value), registers(_halves.words, u32)
        for i in unrolled(BLOCK_N * _ROW_VECTORS // threads):
            row, vector = divide(cuda.threadIdx.x + i * threads, _ROW_VECTORS)
            n, column = (
                min(i32(n0 + row), i32(y.rows - 1)),
                min(i32(k0 + vector * VECTOR), i32(y.dimensions - 1 & -VECTOR)),
            )
            points.load(values, y, n, column)
            points.transform(values, centre, column, points.value(_float64.read(factors + 8 * i64(n))))
            points.to_halves(words, values)
            _halves.put(Y.address(tile, row, vector * VECTOR), words)

    return nearest_mma
