"""The GEMM for the tensor cores of any card: `mma.sync` behind a multistage `cp.async` pipeline, as in CUTLASS 2.

    result[m, n] = activation(alpha * sum over k of a[m, k] * b[n, k] + bias[m, n]) + beta * residual[m, n]

A block takes one tile of `block_m` by `block_n`, in K tiles of `block_k_bytes`. Its warps form a grid of `warps_m` by
`warps_n`. Each of them loads, multiplies, and stores its own tile straight from registers. It reads the fragments of
each MMA step during the step before, also across the barrier between two K tiles.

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
from numbakern.tiles.elements import fill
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
    b_offset, fragment_words = smem.layout["b"].offset, 4 * mmas_m + 2 * mmas_n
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
        sources = registers(gather.rows_per_thread, i32)
        if scheduler.gathered:
            gather.find_sources(sources, schedule, m0, out.m)
        acc = registers(C.count, acc_type)
        C.zero(acc)

        # Prologue: fill all the stages but one. Past the split's last K tile, loads bring only zeros
        k = min(k, i32((tile.first_k_tile + tile.k_tiles) * block_k))
        for k_iter in range(stages - 1):
            load_a(stage_address(k_iter), a, sources, tile.batch, m0, out.m, tile.first_k_tile + k_iter, k)
            load_b(stage_address(k_iter), b, tile.batch, n0, out.n, tile.first_k_tile + k_iter, k)
            pipeline.producer_commit()

        # Mainloop. Fragments are double-buffered, so a K tile's last MMAs come after the next one's barrier
        fragments = registers(2 * fragment_words, u32)
        fill(fragments, 2 * fragment_words, 0)
        for k_iter in range(tile.k_tiles):
            stage, free = stage_address(k_iter), stage_address(k_iter + stages - 1)
            k_tile, sums = i32(tile.first_k_tile + k_iter), C.registers() if promote else acc
            if promote:  # the K tile is summed apart, and then scaled and added outside the tensor cores
                C.zero(sums)
            pipeline.consumer_wait()
            for k_step in unrolled(A.tile.k_steps):
                load_fragments(part(fragments, (k_step & 1) * fragment_words), stage, warp_m0, warp_n0, k_step)
                if k_step == 0:
                    load_a(free, a, sources, tile.batch, m0, out.m, k_tile + stages - 1, k)
                if k_step == (stages > 2):
                    load_b(free, b, tile.batch, n0, out.n, k_tile + stages - 1, k)
                    pipeline.producer_commit()
                multiply(sums, fragments, k_step if promote else k_step + 1)
            if promote:
                firsts, scales = registers(scaler.count, i32), registers(scaler.count, f32)
                for i in unrolled(mmas_m):
                    scaler.locate(firsts, out, m0 + warp_m0 + 16 * i, n0 + warp_n0)
                    scaler.fetch(scales, firsts, out, k_tile * block_k)
                    scaler.promote(part(acc, C.index(2 * i, 0)), part(sums, C.index(2 * i, 0)), scales)
        if not promote:
            multiply(acc, fragments, 1)
        pipeline.wait_for_all()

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
    def load_a(stage: int, a: Tensor3, sources: Registers, batch: int, m0: int, m: int, k_tile: int, k: int) -> None:
        if scheduler.gathered:
            gather.load(stage, sources, a.address, a.strides[1], i32(k_tile), k)
        else:
            A.load(stage, a, batch, m0, m, i32(k_tile), k)

    @device
    def load_b(stage: int, b: Tensor3, batch: int, n0: int, n: int, k_tile: int, k: int) -> None:
        for half in unrolled(halves):
            B.load(stage + b_offset + half * B.tile.nbytes, b, batch, n0 + half * n, n + half * n, i32(k_tile), k)

    @device
    def load_fragments(words: Registers, stage: int, warp_m0: int, warp_n0: int, k_step: int) -> None:
        """A's, and then B's."""
        for i in unrolled(mmas_m):
            A.tile.load_a(part(words, 4 * i), stage, warp_m0 + 16 * i, k_step)
        for j in unrolled(mmas_n // 2):
            half, n = j // (stored_mmas // 2), 16 * (j % (stored_mmas // 2))
            B.tile.load_b(part(words, 4 * (mmas_m + j)), stage + b_offset + half * B.tile.nbytes, warp_n0 + n, k_step)

    @device
    def multiply(acc: Registers, fragments: Registers, buffer: int) -> None:
        words = part(fragments, (buffer & 1) * fragment_words)
        C.mma_fragments(acc, words, part(words, 4 * mmas_m))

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
        return PaddedTile(self.dtype, *shape, self.transposed, swizzled=True)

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
