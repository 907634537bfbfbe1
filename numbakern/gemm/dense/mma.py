"""The product on the tensor cores of any card: `cp.async` fills a ring of stages, and each warp runs `mma.sync`."""

from dataclasses import dataclass
from typing import Any

from numba import cuda

from numbakern.base.dtypes import DType
from numbakern.compiler.language import (
    Registers,
    Static,
    device,
    f32,
    i32,
    part,
    registers,
    shared_memory,
    u32,
    unrolled,
)
from numbakern.compiler.parameters import I32, Tensor3
from numbakern.gemm.dense.params import Variant
from numbakern.gemm.dense.plans.mma import MmaConfig
from numbakern.gemm.epilogue import Epilogue
from numbakern.gemm.params import EpilogueParams
from numbakern.gemm.scales import Scaler
from numbakern.gemm.work import Work, locate
from numbakern.ptx import memory, mma
from numbakern.ptx.arithmetic import divide
from numbakern.ptx.warp import lane, warp
from numbakern.tiles.elements import fill
from numbakern.tiles.padded import PaddedTile


@dataclass(frozen=True)
class Operand(Static):
    """One step of A or of B in shared memory."""

    dtype: DType
    extent: int
    depth: int
    transposed: bool
    threads: int

    @property
    def tile(self) -> PaddedTile:
        rows, columns = (self.depth, self.extent) if self.transposed else (self.extent, self.depth)
        return PaddedTile(self.dtype, rows, columns, self.transposed)

    @device
    def load(self, tile: int, source: Tensor3, batch: int, first: int, rows: int, step: int, k: int) -> None:
        corner = source.address + batch * source.strides[0] + first * source.strides[1]
        rows_left, depth_left = i32(rows - first), i32(k - step * self.depth)
        if self.transposed:
            start = corner + step * self.depth * source.strides[2]
            self.tile.load(tile, start, source.strides[2], depth_left, rows_left, self.threads)
        else:
            start = corner + step * (self.depth * self.tile.size)
            self.tile.load(tile, start, source.strides[1], rows_left, depth_left, self.threads)


def build(variant: Variant[MmaConfig]) -> Any:
    config, promote = variant.config, variant.promote
    block_m, block_n, stages, warps_n = config.block_m, config.block_n, config.stages, config.warps_n
    depth, steps_in_stage = config.depth_bytes // variant.dtype.itemsize, config.depth_bytes // mma.MMA_K_BYTES
    down, across = block_m // config.warps_m // 16, block_n // warps_n // 8  # a warp's tile, in fragments
    count = 4 * down * across

    left = Operand(variant.dtype, block_m, depth, variant.a_transposed, config.threads)
    right = Operand(variant.dtype, block_n, depth, variant.b_transposed, config.threads)
    stage_bytes = left.tile.nbytes + right.tile.nbytes
    epilogue, scaler = Epilogue(variant.finish, 2), Scaler(variant.finish.scaling, 8 * across)
    sum_type = mma.accumulator_of(variant.dtype).type
    total_type = epilogue.value if promote else sum_type
    multiply, wait_for_oldest = mma.mma_sync(variant.dtype), memory.cp_async_wait(stages - 2)

    @device
    def stage_of(step: int) -> int:
        return i32(shared_memory() + divide(step, stages)[1] * stage_bytes)

    @device
    def multiply_stage(total: Registers, stage: int, row: int, column: int) -> None:
        a, b = registers(4 * down, u32), registers(2 * across, u32)
        for step in unrolled(steps_in_stage):
            for i in unrolled(down):
                left.tile.load_a(part(a, 4 * i), stage, row + 16 * i, step)
            for j in unrolled(across // 2):
                right.tile.load_b(part(b, 4 * j), stage + left.tile.nbytes, column + 16 * j, step)
            for i in unrolled(down):
                for j in unrolled(across):
                    multiply(part(total, 4 * (i * across + j)), part(a, 4 * i), part(b, 2 * j))

    @cuda.jit(launch_bounds=(config.threads, 1))
    def gemm_mma(a: Tensor3, b: Tensor3, to: EpilogueParams, work: Work, k: I32) -> None:
        tile = locate(work, cuda.blockIdx.x)
        top, first = i32(tile.down * block_m), i32(tile.across * block_n)
        warp_row, warp_column = divide(warp(), warps_n)
        row, column = warp_row * 16 * down, warp_column * 8 * across
        total = registers(count, total_type)
        fill(total, count, 0)

        # Each turn loads one step, and multiplies the one that was loaded `stages - 1` turns before.
        for turn in range(i32(tile.steps + stages - 1)):
            wait_for_oldest()
            cuda.syncthreads()
            if turn < tile.steps:
                step = tile.first_step + turn
                left.load(stage_of(turn), a, tile.batch, top, to.m, step, k)
                right.load(stage_of(turn) + left.tile.nbytes, b, tile.batch, first, to.n, step, k)
            memory.cp_async_commit()
            if turn >= stages - 1:
                if promote:
                    partial, factors = registers(count, sum_type), registers(scaler.count, f32)
                    fill(partial, count, 0)
                    multiply_stage(partial, stage_of(turn + 1), row, column)
                    deep = (tile.first_step + turn - (stages - 1)) * depth
                    for i in unrolled(down):
                        scaler.fetch(factors, to, top + row + 16 * i, first + column, deep)
                        scaler.promote(part(total, 4 * across * i), part(partial, 4 * across * i), factors)
                else:
                    multiply_stage(total, stage_of(turn + 1), row, column)

        # A thread holds pairs of neighbours. They are finished and stored one row at a time.
        strip = registers(4 * across, epilogue.value)
        for line in unrolled(2 * down):
            if line & 1 == 0:
                scaler.apply(strip, part(total, 2 * across * line), to, top + row + 8 * line, first + column)
            own_row, own_column = top + row + 8 * line + (lane() >> 2), first + column + 2 * (lane() & 3)
            pairs = part(strip, 2 * (line & 1))
            for j in unrolled(across):
                epilogue.apply(part(pairs, 4 * j), to, tile.matrix, own_row, own_column + 8 * j)
            for j in unrolled(across):
                epilogue.store(part(pairs, 4 * j), to, tile.matrix, own_row, own_column + 8 * j)

    return gemm_mma
