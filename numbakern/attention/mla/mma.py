"""Latent attention by `mma.sync`, for any tensor cores and any page size.

The heads are the tile's rows, and one copy of the keys in shared memory serves as the values too. 16 rows of q and of
the result are too much for one warp's registers, so four warps share them, and warp w has a quarter of the columns of
each. For each block j of the keys:

    s = mask(Σ_w q[:, w] @ k[j][:, w].T)            [16, block_n]      summed through shared memory, by every warp
    p = exp((s - row_max) * softmax_scale)          the online softmax, which all four take alike
    acc_o += p @ k[j][:, w]                         [16, head_dim_v / 4]

All warps load, through a `cp.async` pipeline. `segments.py` divides the work.
"""

from dataclasses import replace
from typing import Any

from numba import cuda

from numbakern.attention.mask import Mask
from numbakern.attention.mla.plans import SLICES, MlaArguments, MlaMmaConfig
from numbakern.attention.mla.segments import MlaScheduler, SlicedEpilogue
from numbakern.attention.paged_kv import check_lengths
from numbakern.attention.params import Inputs
from numbakern.attention.problem import KernelTraits
from numbakern.attention.scheduler import WorkTile, gqa_queries
from numbakern.attention.softmax import ROW_STATS, STATE, OnlineSoftmax
from numbakern.attention.tiles import COPY_THREADS, KVCache, copy_row, load_q
from numbakern.base import dtypes
from numbakern.base.integers import round_up
from numbakern.compiler.language import Registers, device, f32, i32, i64, part, registers, u32, unrolled
from numbakern.ptx import memory
from numbakern.ptx.arithmetic import divide
from numbakern.ptx.warp import LANES, lane, warp
from numbakern.tiles.accumulator import Accumulator, fragment_row
from numbakern.tiles.elements import Elements
from numbakern.tiles.padded import PaddedTile
from numbakern.tiles.pipeline import CpAsyncPipeline
from numbakern.tiles.shared import SharedMemory

_VECTOR = Elements(dtypes.FLOAT32, 4, "shared")


def build(kernel: KernelTraits[MlaMmaConfig]) -> Any:
    traits, config = kernel.traits, kernel.config
    dtype, block_n, stages, threads = traits.dtype, config.block_n, config.stages, config.threads
    head_dim, columns = round_up(traits.head_dim, 16 * SLICES), traits.head_dim_v // SLICES
    k_steps, rows_per_copy = head_dim // SLICES // 16, threads // COPY_THREADS
    copies = block_n // rows_per_copy

    smem, pipeline = SharedMemory(config.layout(traits)), CpAsyncPipeline(stages)
    q_tile, k_tile = PaddedTile(dtype, config.block_m, head_dim), PaddedTile(dtype, block_n, head_dim)
    v_tile = replace(k_tile, transposed=True)
    S, O = Accumulator(16, block_n, dtype), Accumulator(16, columns, dtype)  # noqa: E741
    scheduler, cache = MlaScheduler(block_n, 1, False, config.block_m), KVCache(True)
    mask, epilogue = Mask(traits, block_n), SlicedEpilogue(traits, columns)
    softmax = OnlineSoftmax(S, O, mask.guards_late)
    wait_for_q = memory.cp_async_wait(stages - 1)

    @cuda.jit(launch_bounds=(threads, 1))
    def attention_mla_mma(args: MlaArguments) -> None:
        check_lengths(args.seqlens, args.faults, cuda.threadIdx.x, threads)
        cursor = scheduler.first(args.seqlens, 1)
        while True:
            segment = scheduler.segment(args.seqlens, 1, cursor)
            if segment.iters <= 0:
                break
            scheduler.write_split_range(args.split_ranges, segment.batch, cursor, segment)
            tile, n_blocks = scheduler.work(args.seqlens, segment)
            attend(args, tile, segment.start, n_blocks, segment.iters == segment.tile_iters)
            cursor = scheduler.advance(args.seqlens, cursor, segment)

    @device
    def attend(args: MlaArguments, tile: WorkTile, first_key: int, n_blocks: int, whole: bool) -> None:
        # Prologue: Q passes through the last stage on its way to registers, while the others start to fill
        inputs, (warp_m, warp_k) = args.inputs, divide(warp(), SLICES)
        load_q(q_tile, smem.k(stages - 1), inputs, args.seqlens, tile, threads)
        sources, valid, missing = registers(copies, i64), registers(copies, i32), registers(1, i32)
        missing[0] = -1
        for n_block in range(stages - 1):
            find_k(sources, valid, missing, inputs, tile, first_key + n_block * block_n)
            load_k(sources, valid, inputs, n_block, n_blocks)
        row, softmax_scale = 16 * warp_m + fragment_row(), mask.softmax_scale(args.params)
        queries = gqa_queries(args.seqlens, tile, row)
        s, p, acc_o, state = S.registers(), S.operand(), O.registers(), registers(STATE, f32)
        q, row_stats = registers(4 * k_steps, u32), registers(ROW_STATS, f32)
        O.zero(acc_o)
        softmax.reset(state)
        wait_for_q()
        cuda.syncthreads()
        for i in unrolled(k_steps):
            q_tile.load_a(part(q, 4 * i), q_tile.address(smem.k(stages - 1), 0, warp_k * 16 * k_steps), 16 * warp_m, i)

        for n_block in range(n_blocks):
            # Load ahead. Pages are looked up first, while the loads that are in flight hide the delay
            find_k(sources, valid, missing, inputs, tile, first_key + (n_block + stages - 1) * block_n)
            pipeline.consumer_wait()
            load_k(sources, valid, inputs, n_block + stages - 1, n_blocks)

            # s = q @ k.T
            k_smem = smem.k(pipeline.stage(n_block))
            S.zero(s)
            for i in unrolled(k_steps):
                S.mma_step(s, part(q, 4 * i), k_tile, k_tile.address(k_smem, 0, warp_k * 16 * k_steps), 0, i)
            sum_slices(s, warp_m, warp_k)

            # The online softmax
            unguarded = mask.apply(s, args.params, tile.batch, queries, i32(first_key + n_block * block_n))
            if softmax.update(state, s, softmax_scale, unguarded):
                softmax.rescale(state, acc_o)

            # acc_o += p @ v
            S.to_operand(p, s)
            O.mma(acc_o, p, v_tile, v_tile.address(k_smem, 0, warp_k * columns), 0)

        # Epilogue
        pipeline.producer_tail()
        cache.report(inputs, args.seqlens, args.faults, tile, missing)
        softmax.finalize(row_stats, state)
        epilogue.store(acc_o, row_stats, softmax_scale, args, tile, whole, row, i32(warp_k * columns))

    @device
    def find_k(
        sources: Registers, valid: Registers, missing: Registers, inputs: Inputs, tile: WorkTile, first: int
    ) -> None:
        for i in unrolled(copies):
            key = i32(first + i * rows_per_copy + cuda.threadIdx.x // COPY_THREADS)
            sources[i], _, valid[i] = cache.find(inputs, tile, key, missing)

    @device
    def load_k(sources: Registers, valid: Registers, inputs: Inputs, n_block: int, n_blocks: int) -> None:
        if n_block < n_blocks:
            for i in unrolled(copies):
                row = i * rows_per_copy + cuda.threadIdx.x // COPY_THREADS
                copy_row(k_tile, smem.k(pipeline.stage(n_block)), row, sources[i], inputs.head_dim, valid[i] != 0)
        pipeline.producer_commit()

    @device
    def sum_slices(s: Registers, warp_m: int, warp_k: int) -> None:
        """Each of the four warps adds in the same order, so all get the same bits."""
        theirs, offset = S.registers(), lane() * _VECTOR.nbytes
        for i in unrolled(S.count // 4):
            _VECTOR.store(smem.s(SLICES * warp_m + warp_k) + i * LANES * _VECTOR.nbytes + offset, part(s, 4 * i))
        cuda.syncthreads()
        for other in unrolled(SLICES):
            for i in unrolled(S.count // 4):
                _VECTOR.load(part(theirs, 4 * i), smem.s(SLICES * warp_m + other) + i * LANES * _VECTOR.nbytes + offset)
            if other == 0:
                S.copy(s, theirs)
            else:
                S.add(s, theirs)

    return attention_mla_mma
