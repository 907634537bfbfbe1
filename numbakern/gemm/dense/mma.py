"""The GEMM for the tensor cores of any card: `mma.sync` behind a multistage `cp.async` pipeline, as in CUTLASS 2.

    result[m, n] = activation(alpha * sum over k of a[m, k] * b[n, k] + bias[m, n]) + beta * residual[m, n]

A block takes one tile of `block_m` by `block_n`, in K tiles of `block_k_bytes`. Its warps form a grid of `warps_m` by
`warps_n`. Each of them loads, multiplies, and stores its own tile straight from registers.

For a gated linear unit, B's tile has two halves, which start N rows apart in B, and each warp takes columns of both.
"""

from dataclasses import dataclass
from typing import Any

from numba import cuda

from numbakern.base.dtypes import DType
from numbakern.compiler.language import Registers, Static, at, device, f32, i32, part, registers, u32, unrolled
from numbakern.compiler.parameters import I32, Tensor3
from numbakern.gemm.dense.plans import MmaConfig, Traits
from numbakern.gemm.epilogue import Epilogue, Scaler
from numbakern.gemm.grouped.scheduler import Gather, TileScheduler
from numbakern.gemm.params import EpilogueParams
from numbakern.ptx.arithmetic import divide
from numbakern.ptx.warp import warp
from numbakern.tiles.accumulator import Accumulator, fragment_column, fragment_row
from numbakern.tiles.padded import PaddedTile
from numbakern.tiles.pipeline import CpAsyncPipeline
from numbakern.tiles.shared import SharedMemory


def build(traits: Traits[MmaConfig]) -> Any:
    config, promote, stages = traits.config, traits.promote, traits.config.stages
    block_m, block_n, block_k = config.block_m, config.block_n, config.block_k_bytes // traits.dtype.itemsize
    warps_n, warp_m, warp_n = config.warps_n, block_m // config.warps_m, block_n // config.warps_n
    mmas_m, mmas_n, glu = warp_m // 16, warp_n // 8, traits.epilogue.glu
    halves, stored_mmas = (2, mmas_n // 2) if glu else (1, mmas_n)

    smem = SharedMemory(config.layout(traits.dtype, traits.a_transposed, traits.b_transposed, glu))
    A = Operand(traits.dtype, block_m, block_k, traits.a_transposed, config.threads)
    B = Operand(traits.dtype, block_n // halves, block_k, traits.b_transposed, config.threads)
    C, pipeline = Accumulator(warp_m, warp_n, traits.dtype), CpAsyncPipeline(stages)
    epilogue, scaler = Epilogue(traits.epilogue, 2), Scaler(traits.epilogue.scaling, warp_n)
    scheduler = TileScheduler(traits.grouping, block_m, block_k, traits.triangle)
    gather = Gather(scheduler, A.tile, config.threads)
    b_offset = smem.layout["b"].offset
    acc_type = epilogue.value if promote else C.value

    @cuda.jit(launch_bounds=(config.threads, 1))
    def gemm_mma(a: Tensor3, b: Tensor3, out: EpilogueParams, schedule: scheduler.params, k: I32) -> None:  # type: ignore[name-defined]
        if scheduler.is_spare(schedule, cuda.blockIdx.x):
            return
        tile = scheduler.work_tile(schedule, cuda.blockIdx.x)
        m0, out = scheduler.rows(schedule, tile, out)
        a, b, k = scheduler.operands(schedule, tile, a, b, k)
        n0 = i32(tile.tile_n * (block_n // halves))
        warp_i, warp_j = divide(warp(), warps_n)
        warp_m0, warp_n0 = warp_i * warp_m, warp_j * (warp_n // halves)
        if scheduler.gathered:
            sources = registers(gather.rows_per_thread, i32)
            gather.find_sources(sources, schedule, m0, out.m)
        acc = registers(C.count, acc_type)
        C.zero(acc)

        # Mainloop: each iteration loads one K tile, and multiplies the one that was loaded `stages - 1` before
        for k_iter in range(i32(tile.k_tiles + stages - 1)):
            pipeline.consumer_wait()
            if k_iter < tile.k_tiles:
                k_tile = tile.first_k_tile + k_iter
                if scheduler.gathered:
                    gather.load(stage_address(k_iter), sources, a.address, a.strides[1], k_tile, k)
                else:
                    A.load(stage_address(k_iter), a, tile.batch, m0, out.m, k_tile, k)
                B.load(stage_address(k_iter) + b_offset, b, tile.batch, n0, out.n, k_tile, k)
                if glu:
                    up = stage_address(k_iter) + b_offset + B.tile.nbytes
                    B.load(up, b, tile.batch, out.n + n0, 2 * out.n, k_tile, k)
            pipeline.producer_commit()
            if k_iter >= stages - 1:
                if promote:  # the K tile is summed apart, and then scaled and added outside the tensor cores
                    partial, scales = C.registers(), registers(scaler.count, f32)
                    C.zero(partial)
                    mma_k_tile(partial, stage_address(k_iter + 1), warp_m0, warp_n0)
                    k0 = (tile.first_k_tile + k_iter - (stages - 1)) * block_k
                    for i in unrolled(mmas_m):
                        scaler.fetch(scales, out, m0 + warp_m0 + 16 * i, n0 + warp_n0, k0)
                        scaler.promote(part(acc, C.index(2 * i, 0)), part(partial, C.index(2 * i, 0)), scales)
                else:
                    mma_k_tile(acc, stage_address(k_iter + 1), warp_m0, warp_n0)

        # Epilogue: scale 16 rows at a time, and store each of the thread's rows in pairs of neighbours
        values = registers(4 * mmas_n, epilogue.value)
        for slot in unrolled(C.thread_rows):
            if slot & 1 == 0:
                scaler.apply(values, part(acc, C.index(slot, 0)), out, m0 + warp_m0 + 8 * slot, n0 + warp_n0)
            row, column = m0 + warp_m0 + 8 * slot + fragment_row(), n0 + warp_n0 + fragment_column()
            for j in unrolled(stored_mmas):
                pair = part(values, C.index(slot & 1, 2 * j))
                if glu:
                    epilogue.apply_glu(pair, part(pair, 4 * stored_mmas), out, tile.out_batch, row, column + 8 * j)
                else:
                    epilogue.apply(pair, out, tile.out_batch, row, column + 8 * j)
            for j in unrolled(stored_mmas):
                epilogue.store(part(values, C.index(slot & 1, 2 * j)), out, tile.out_batch, row, column + 8 * j)

    @device
    def stage_address(k_iter: int) -> int:
        return i32(smem.stage(pipeline.stage(k_iter)))

    @device
    def mma_k_tile(acc: Registers, stage: int, warp_m0: int, warp_n0: int) -> None:
        a, b = registers(4 * mmas_m, u32), registers(2 * mmas_n, u32)
        for k_step in unrolled(A.tile.k_steps):
            for i in unrolled(mmas_m):
                A.tile.load_a(part(a, 4 * i), stage, warp_m0 + 16 * i, k_step)
            for j in unrolled(stored_mmas // 2):
                B.tile.load_b(part(b, 4 * j), stage + b_offset, warp_n0 + 16 * j, k_step)
                if glu:
                    B.tile.load_b(part(b, mmas_n + 4 * j), stage + b_offset + B.tile.nbytes, warp_n0 + 16 * j, k_step)
            C.mma_fragments(acc, a, b)

    return gemm_mma


@dataclass(frozen=True)
class Operand(Static):
    """One K tile of A or of B in shared memory."""

    dtype: DType
    block_mn: int
    block_k: int
    transposed: bool
    threads: int

    @property
    def tile(self) -> PaddedTile:
        shape = (self.block_k, self.block_mn) if self.transposed else (self.block_mn, self.block_k)
        return PaddedTile(self.dtype, *shape, self.transposed)

    @device
    def load(self, tile: int, source: Tensor3, batch: int, mn0: int, mn: int, k_tile: int, k: int) -> None:
        first_row = at(source, batch, mn0)
        mn_left, k_left = i32(mn - mn0), i32(k - k_tile * self.block_k)
        if self.transposed:
            start = first_row + k_tile * self.block_k * source.strides[2]
            self.tile.load(tile, start, source.strides[2], k_left, mn_left, self.threads)
        else:
            start = first_row + k_tile * (self.block_k * self.tile.size)
            self.tile.load(tile, start, source.strides[1], mn_left, k_left, self.threads)
