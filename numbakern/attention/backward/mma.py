"""Attention backward by `mma.sync`: FlashAttention-2's recomputation, in one sweep for dQ and another for dK and dV.

    queries resident, keys streamed                 keys resident, queries streamed
    s = q @ k.T,    dp = dO @ v.T                   s.T = k @ q.T,    dp.T = v @ dO.T       [rows, columns]
    p = exp(s * scale - lse),    ds = p * (dp - delta)
    dq += ds @ k                                    dk += ds.T @ q,    dv += p.T @ dO       [rows, head_dim]

The two are one code, in which `qk` is q or k and `dov` is dO or v. All warps load, and each takes 16 or 32 resident
rows, whose p and ds never leave its registers. No atomics are needed.

A streamed tile has one buffer, which leaves room for a second block on an A100, and is loaded while the other tile is
multiplied. Only q, where keys are resident, has two: it is read by both the first product and the last.
"""

from dataclasses import replace
from typing import Any

from numba import cuda

from numbakern.attention.backward.epilogue import GradientStore
from numbakern.attention.backward.params import PLANES, Sides, SweepArguments, Workspace
from numbakern.attention.backward.plans import MmaSweep
from numbakern.attention.backward.scheduler import Sweep, SweepWork
from numbakern.attention.problem import KernelTraits
from numbakern.compiler.language import device, f32, i32, part, registers, unrolled
from numbakern.ptx.warp import warp
from numbakern.tiles.accumulator import Accumulator, fragment_row
from numbakern.tiles.padded import PaddedTile
from numbakern.tiles.pipeline import CpAsyncPipeline
from numbakern.tiles.shared import SharedMemory


def build(kernel: KernelTraits[MmaSweep]) -> Any:
    traits, config = kernel.traits, kernel.config
    dtype, head_dims, columns = traits.dtype, (traits.head_dim, traits.head_dim_v), config.columns
    keys_resident, wants_d_qk, wants_dv = config.wanted != "q", config.wanted != "v", "v" in config.wanted

    smem, pipeline = SharedMemory(config.layout(traits)), CpAsyncPipeline(2)
    resident_qk, resident_dov = (PaddedTile(dtype, config.rows, size, swizzled=True) for size in head_dims)
    streamed_qk, streamed_dov = (PaddedTile(dtype, columns, size, swizzled=True) for size in head_dims)
    transposed_qk, transposed_dov = (replace(tile, transposed=True) for tile in (streamed_qk, streamed_dov))
    warp_rows, mmas_m = config.warp_rows, config.warp_rows // 16  # p and the stores take one MMA tile at a time
    S, DQK, DV = (Accumulator(warp_rows, size, dtype) for size in (columns, *head_dims))
    sweep = Sweep(traits, keys_resident, config.rows, columns, config.threads, traits.masked, unrolled=True)
    d_qk_store, dv_store = (GradientStore(dtype, n) for n in head_dims)

    @device
    def qk_buffer(k_iter: int) -> int:
        return i32(smem.streamed_qk(k_iter & 1 if keys_resident else 0))

    @device
    def load_qk(sides: Sides, work: SweepWork, block: Any, k_iter: int) -> None:
        sweep.load_streamed(streamed_qk, qk_buffer(k_iter), sides, work.tile, False, 0, block)
        pipeline.producer_commit()

    @device
    def load_dov(sides: Sides, workspace: Workspace, work: SweepWork, block: Any) -> None:
        sweep.load_streamed(streamed_dov, smem.streamed_dov(), sides, work.tile, True, 0, block)
        sweep.load_statistics(smem.statistics(), workspace, work.tile, block)
        pipeline.producer_commit()

    @cuda.jit(launch_bounds=(config.threads, 1))
    def attention_bwd_mma(args: SweepArguments) -> None:
        # Find the work tile, and start loading it and the first streamed block
        sides, d_qk, dv, workspace, params, seqlen_info, schedule = args
        seqlens = sweep.oriented(seqlen_info)
        work = sweep.work(sides, seqlens, schedule, cuda.blockIdx.x)
        tile, row0 = work.tile, i32(warp_rows * warp())
        if tile.first_row >= tile.rows:
            return
        sweep.load_resident(resident_qk, smem.resident_qk(), sides, tile, False, 0)
        sweep.load_resident(resident_dov, smem.resident_dov(), sides, tile, True, 0)
        block = sweep.coordinates(sides, work, 0) if work.iters > 0 else (i32(0), i32(0), False)
        if work.iters > 0:
            load_dov(sides, workspace, work, block)
            if keys_resident:
                load_qk(sides, work, block, 0)

        # Find what this thread's rows see, and their statistics if they are queries
        statistics, row = registers(4 * PLANES, f32), i32(row0 + fragment_row())
        upper = sweep.thread_rows(statistics, workspace, seqlens, tile, row)
        lower = sweep.thread_rows(part(statistics, 2 * PLANES), workspace, seqlens, tile, i32(row + warp_rows - 16))
        s, dp, operand = S.registers(), S.registers(), S.operand()
        acc_d_qk, acc_dv = DQK.registers(), DV.registers()
        DQK.zero(acc_d_qk)
        DV.zero(acc_dv)

        for k_iter in range(work.iters):
            # dp, and then s
            S.zero(s)
            S.zero(dp)
            more = k_iter + 1 < work.iters
            following = sweep.coordinates(sides, work, k_iter + 1) if more else block
            pipeline.consumer_wait()
            if not keys_resident:
                load_qk(sides, work, block, k_iter)
            elif more:
                load_qk(sides, work, following, k_iter + 1)
            if wants_d_qk:
                S.mma_shared(dp, resident_dov, smem.resident_dov(), row0, streamed_dov, smem.streamed_dov(), 0)
            if not keys_resident:
                pipeline.consumer_wait()
                if more:
                    load_dov(sides, workspace, work, following)
            S.mma_shared(s, resident_qk, smem.resident_qk(), row0, streamed_qk, qk_buffer(k_iter), 0)

            # p and ds, in their registers
            for mma_m in unrolled(mmas_m):
                first, rows = mma_m * (S.count // mmas_m), lower if mma_m else upper
                sweep.p_and_ds(part(s, first), part(dp, first), params, tile, rows, block, smem.statistics())

            # The gradients
            if wants_dv:
                S.to_operand(operand, s)
                DV.mma(acc_dv, operand, transposed_dov, smem.streamed_dov(), 0)
            if keys_resident and more:
                cuda.syncthreads()
                load_dov(sides, workspace, work, following)
            if wants_d_qk:
                S.to_operand(operand, dp)
                DQK.mma(acc_d_qk, operand, transposed_qk, qk_buffer(k_iter), 0)
            block = following

        # Epilogue
        pipeline.producer_commit()
        pipeline.producer_tail()
        buffer = smem.store(warp())
        for mma_m in unrolled(mmas_m):
            corner = i32(row0 + 16 * mma_m), 0
            if wants_d_qk:
                d_qk_store.store(part(acc_d_qk, mma_m * (DQK.count // mmas_m)), d_qk, tile, corner, True, buffer)
            if wants_dv:
                dv_store.store(part(acc_dv, mma_m * (DV.count // mmas_m)), dv, tile, corner, True, buffer)

    return attention_bwd_mma
