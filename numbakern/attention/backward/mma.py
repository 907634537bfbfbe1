"""Attention backward by `mma.sync`: FlashAttention-2's recomputation, in one sweep for dQ and another for dK and dV.

    queries resident, keys streamed                 keys resident, queries streamed
    s = q @ k.T,    dp = dO @ v.T                   s.T = k @ q.T,    dp.T = v @ dO.T       [rows, columns]
    p = exp(s * scale - lse),    ds = p * (dp - delta)
    dq += ds @ k                                    dk += ds.T @ q,    dv += p.T @ dO       [rows, head_dim]

The two are one code, in which `qk` is q or k and `dov` is dO or v. All warps load, through a double buffer, and each
takes 16 resident rows, whose p and ds never leave its registers. No atomics are needed.
"""

from dataclasses import replace
from typing import Any

from numba import cuda

from numbakern.attention.backward.epilogue import GradientStore
from numbakern.attention.backward.plans import PLANES, MmaSweep, Sides, SweepArguments, Workspace
from numbakern.attention.backward.scheduler import Sweep, SweepWork
from numbakern.attention.problem import KernelTraits
from numbakern.compiler.language import device, f32, i32, registers
from numbakern.ptx.warp import warp
from numbakern.tiles.accumulator import Accumulator, fragment_row
from numbakern.tiles.padded import PaddedTile
from numbakern.tiles.pipeline import CpAsyncPipeline
from numbakern.tiles.shared import SharedMemory


def build(kernel: KernelTraits[MmaSweep]) -> Any:
    traits, config = kernel.traits, kernel.config
    dtype, head_dims, columns = traits.dtype, (traits.head_dim, traits.head_dim_v), config.columns
    keys_resident, wants_d_qk, wants_dv = config.wanted != "q", config.wanted != "v", "v" in config.wanted

    layout = config.layout(traits)
    smem, pipeline = SharedMemory(layout), CpAsyncPipeline(2)
    dov_offset, statistics_offset = layout["streamed_dov"].offset, layout["statistics"].offset  # within a stage
    resident_qk, resident_dov = (PaddedTile(dtype, config.rows, size) for size in head_dims)
    streamed_qk, streamed_dov = (PaddedTile(dtype, columns, size) for size in head_dims)
    transposed_qk, transposed_dov = (replace(tile, transposed=True) for tile in (streamed_qk, streamed_dov))
    S, DQK, DV = (Accumulator(16, size, dtype) for size in (columns, *head_dims))
    sweep = Sweep(traits, keys_resident, config.rows, columns, config.threads, traits.masked)
    d_qk_store, dv_store = (GradientStore(dtype, n) for n in head_dims)

    @device
    def load_streamed(sides: Sides, workspace: Workspace, work: SweepWork, k_iter: int) -> None:
        if k_iter < work.iters:
            stage, coords = i32(smem.stage(i32(k_iter & 1))), sweep.coordinates(sides, work, k_iter)
            sweep.load_streamed(streamed_qk, stage, sides, work.tile, False, 0, coords)
            sweep.load_streamed(streamed_dov, stage + dov_offset, sides, work.tile, True, 0, coords)
            sweep.load_statistics(stage + statistics_offset, workspace, work.tile, coords)
        pipeline.producer_commit()

    @cuda.jit(launch_bounds=(config.threads, 1))
    def attention_bwd_mma(args: SweepArguments) -> None:
        # Find the work tile, and start loading it and the first streamed block
        sides, d_qk, dv, workspace, params, seqlen_info, schedule = args
        seqlens = sweep.oriented(seqlen_info)
        work = sweep.work(sides, seqlens, schedule, cuda.blockIdx.x)
        tile, row0 = work.tile, i32(16 * warp())
        if tile.first_row >= tile.rows:
            return
        sweep.load_resident(resident_qk, smem.resident_qk(), sides, tile, False, 0)
        sweep.load_resident(resident_dov, smem.resident_dov(), sides, tile, True, 0)
        load_streamed(sides, workspace, work, 0)

        # Find what this thread's two rows see, and their statistics if they are queries
        statistics = registers(2 * PLANES, f32)
        rows = sweep.thread_rows(statistics, workspace, seqlens, tile, i32(row0 + fragment_row()))
        s, dp, operand = S.registers(), S.registers(), S.operand()
        acc_d_qk, acc_dv = DQK.registers(), DV.registers()
        DQK.zero(acc_d_qk)
        DV.zero(acc_dv)

        for k_iter in range(work.iters):
            pipeline.consumer_wait()
            load_streamed(sides, workspace, work, k_iter + 1)
            stage, block = i32(smem.stage(i32(k_iter & 1))), sweep.coordinates(sides, work, k_iter)

            # s and dp
            S.zero(s)
            S.zero(dp)
            S.mma_shared(s, resident_qk, smem.resident_qk(), row0, streamed_qk, stage, 0)
            if wants_d_qk:
                S.mma_shared(dp, resident_dov, smem.resident_dov(), row0, streamed_dov, stage + dov_offset, 0)

            # p and ds, in their registers
            sweep.p_and_ds(s, dp, params, tile, rows, block, stage + statistics_offset)

            # The gradients
            if wants_dv:
                S.to_operand(operand, s)
                DV.mma(acc_dv, operand, transposed_dov, stage + dov_offset, 0)
            if wants_d_qk:
                S.to_operand(operand, dp)
                DQK.mma(acc_d_qk, operand, transposed_qk, stage, 0)

        # Epilogue
        pipeline.producer_tail()
        buffer = smem.store(warp())
        if wants_d_qk:
            d_qk_store.store(acc_d_qk, d_qk, tile, (row0, 0), True, buffer)
        if wants_dv:
            dv_store.store(acc_dv, dv, tile, (row0, 0), True, buffer)

    return attention_bwd_mma
