"""Attention backward on ordinary cores, for any dtype, any head size and any card. It is the kernel `tiled`.

It makes the two sweeps of `mma.py`, in which `qk` is q or k and `dov` is dO or v. For each streamed block:

    s = resident.qk @ streamed.qk.T,    dp = resident.dov @ streamed.dov.T              [rows, rows]
    p = exp(s * scale - lse),    ds = p * (dp - delta)                                  through shared memory
    d_qk += ds @ streamed.qk,    and with keys resident, dv += p @ streamed.dov         [rows, chunks * chunk]

All threads load and multiply, and each 16 share a few rows. Both sides pass through a double buffer a chunk of columns
at a time, so a large head needs no more room than a small one. A block's chunks are those of s, of dp, and then of
each gradient.
"""

from typing import Any

from numba import cuda

from numbakern.attention.backward.params import PLANES, Gradient, Sides, SweepArguments, Workspace
from numbakern.attention.backward.plans import SimtSweep
from numbakern.attention.backward.scheduler import Sweep, SweepWork, redo_flags, visible
from numbakern.attention.backward.softmax import SoftmaxBackward
from numbakern.attention.params import ROW_THREADS, ScoreParams, SeqlenInfo
from numbakern.attention.problem import KernelTraits
from numbakern.attention.scheduler import WorkTile, clamp
from numbakern.attention.tiles import SimtMma
from numbakern.base.dtypes import INT64
from numbakern.compiler.language import Registers, at, device, i32, part, registers, unrolled
from numbakern.compiler.parameters import Tensor2
from numbakern.ptx import memory
from numbakern.ptx.arithmetic import divide
from numbakern.tiles.elements import Elements, fill, scalar
from numbakern.tiles.padded import PaddedTile
from numbakern.tiles.pipeline import CpAsyncPipeline
from numbakern.tiles.shared import SharedMemory

_wait_for_all = memory.cp_async_wait(0)


def build(kernel: KernelTraits[SimtSweep]) -> Any:
    find_work, run = _sweep(kernel, kernel.traits.masked)

    @cuda.jit(launch_bounds=(kernel.config.threads, 1))
    def attention_bwd_tiled(args: SweepArguments) -> None:
        seqlens, work, head_split = find_work(args)
        if work.tile.first_row < work.tile.rows:
            run(args, seqlens, work, head_split)

    return attention_bwd_tiled


def build_redo(kernel: KernelTraits[SimtSweep]) -> Any:
    """The same for only the heads that the bf16x6 kernel has flagged."""
    (find_work, run), both_flags = _sweep(kernel, False), Elements(INT64)

    @cuda.jit(launch_bounds=(kernel.config.threads, 1))
    def attention_bwd_tiled_redo(args: SweepArguments, redo: Tensor2) -> None:
        seqlens, work, head_split = find_work(args)
        if work.tile.first_row < work.tile.rows and both_flags.read(redo_flags(redo, args.sides, seqlens, work.tile)):
            run(args, seqlens, work, head_split)

    return attention_bwd_tiled_redo


def _sweep(kernel: KernelTraits[SimtSweep], listed: bool) -> tuple[Any, Any]:
    """The device functions that find a block's work tile, and that compute it."""
    traits, config = kernel.traits, kernel.config
    dtype, accumulator, rows, chunks = traits.dtype, traits.accumulator, config.rows, config.chunks
    masked = traits.masked
    value, chunk, keys_resident = accumulator.type, traits.chunk_columns, config.wanted != "q"
    thread_rows, vector, gradient_chunks = rows // ROW_THREADS, chunk // ROW_THREADS, chunks * len(config.wanted)
    s_count, chunk_count = thread_rows * thread_rows, thread_rows * vector  # a thread's registers

    smem, pipeline = SharedMemory(config.layout(traits)), CpAsyncPipeline(2)
    chunk_tile, s_tile = PaddedTile(dtype, rows, chunk), PaddedTile(accumulator, rows, rows)
    gemm, outputs, single = SimtMma(thread_rows, chunk_tile), Elements(dtype, vector), Elements(accumulator)
    sweep, softmax = Sweep(traits, keys_resident, rows, rows, config.threads, listed), SoftmaxBackward(traits)

    @device
    def chunks_in(head_dim: int) -> int:
        return divide(head_dim + chunk - 1, chunk)[0]

    @device
    def load_chunk(sides: Sides, work: SweepWork, head_split: int, block: int, index: int, k_iter: int) -> None:
        """`index` counts the chunks of the streamed `block`, and `k_iter` those of all blocks."""
        s_end, dp_end = chunks_in(sides.head_dim), chunks_in(sides.head_dim) + chunks_in(sides.head_dim_v)
        if index == dp_end + gradient_chunks:
            block, index = block + 1, 0
        if block < work.iters:
            if index < dp_end:
                dov = index >= s_end
                dim = (index - dov * s_end) * chunk
                sweep.load_resident(chunk_tile, smem.resident(k_iter & 1), sides, work.tile, dov, dim)
            else:
                dov = index >= dp_end + chunks
                dim = (head_split * chunks + index - dp_end - dov * chunks) * chunk
            coords = sweep.coordinates(sides, work, block)
            sweep.load_streamed(chunk_tile, smem.streamed(k_iter & 1), sides, work.tile, dov, dim, coords)
        pipeline.producer_commit()

    @device
    def next_chunk(sides: Sides, work: SweepWork, head_split: int, block: int, index: int) -> int:
        """Wait for this chunk, start loading the next, and return this one's stage."""
        k_iter = block * (chunks_in(sides.head_dim) + chunks_in(sides.head_dim_v) + gradient_chunks) + index
        pipeline.consumer_wait()
        load_chunk(sides, work, head_split, block, index + 1, k_iter + 1)
        return k_iter & 1

    @device
    def p_and_ds(s: Any, dp: Any, workspace: Workspace, params: ScoreParams, tile: WorkTile, coords: Any) -> Any:
        """`coords` is a head, a row and a column of the sequence, and whether a mask must be read."""
        head, row, column = coords[0], clamp(coords[1], 0, tile.q_length - 1), clamp(coords[2], 0, tile.kv_length - 1)
        query, key = (column, row) if keys_resident else (row, column)
        statistics = registers(PLANES, value)
        for plane in unrolled(PLANES):
            statistics[plane] = single.read(sweep.statistic_address(workspace, tile, head, query, plane))
        entry = (
            softmax.mask_entry(params, tile.batch, head, query, key) if masked and coords[3] else softmax.plain_entry
        )
        return softmax.element(s, dp, entry, statistics, params)

    @device
    def store(acc: Registers, to: Gradient, tile: WorkTile, row0: int, first_dim: int) -> None:
        for i in unrolled(chunks * thread_rows):
            row, dim = tile.first_row + row0 + i % thread_rows, first_dim + i // thread_rows * chunk
            values = part(acc, i * vector)
            for j in unrolled(vector):
                values[j] = values[j] * scalar(to.scale, value) if row < tile.q_length else value(0)
            if (row < tile.rows) & (dim < to.head_dim):
                outputs.store(at(to.array, tile.batch, tile.head, tile.q_start + row) + dim * outputs.size, values)

    @device
    def find_work(args: SweepArguments) -> tuple[SeqlenInfo, SweepWork, int]:
        seqlens, (head_split, index) = sweep.oriented(args.seqlens), divide(cuda.blockIdx.x, args.schedule.tiles)
        return seqlens, sweep.work(args.sides, seqlens, args.schedule, index), head_split

    @device
    def run(args: SweepArguments, seqlens: SeqlenInfo, work: SweepWork, head_split: int) -> None:
        # Start loading the first chunk
        sides, d_qk, dv, workspace, params, _, _ = args
        tile, (row_group, thread) = work.tile, divide(cuda.threadIdx.x, ROW_THREADS)
        load_chunk(sides, work, head_split, 0, 0, 0)
        row0, s_end = i32(row_group * thread_rows), chunks_in(sides.head_dim)
        dp_end = s_end + chunks_in(sides.head_dim_v)
        s, dp = registers(s_count, value), registers(s_count, value)
        acc = registers(gradient_chunks * chunk_count, value)
        fill(acc, gradient_chunks * chunk_count, 0)

        for block in range(work.iters):
            # s and dp
            fill(s, s_count, 0)
            fill(dp, s_count, 0)
            for index in range(dp_end):
                stage = next_chunk(sides, work, head_split, block, index)
                if index < s_end:
                    gemm.qk(s, chunk_tile, smem.resident(stage), 0, smem.streamed(stage), row0, thread)
                else:
                    gemm.qk(dp, chunk_tile, smem.resident(stage), 0, smem.streamed(stage), row0, thread)

            # p and ds, to shared memory
            head, first, partial = sweep.coordinates(sides, work, block)
            for i in unrolled(s_count):
                row, column = row0 + i // thread_rows, thread + i % thread_rows * ROW_THREADS
                begin, end = visible(seqlens, tile, row)
                coords = head, i32(tile.first_row + row), i32(first + column), partial
                p, ds = p_and_ds(s[i], dp[i], workspace, params, tile, coords)
                unmasked = (first + column >= begin) & (first + column < end)
                gemm.p_elements.write(s_tile.address(smem.ds(), row, column), ds if unmasked else value(0))
                if keys_resident:
                    gemm.p_elements.write(s_tile.address(smem.p(), row, column), p if unmasked else value(0))

            # The gradients: the chunks of d_qk, and then those of dv
            for i in unrolled(gradient_chunks):
                stage = next_chunk(sides, work, head_split, block, dp_end + i)
                a = smem.p() if i >= chunks else smem.ds()
                gemm.pv(part(acc, i * chunk_count), vector, s_tile, a, smem.streamed(stage), row0, thread)

        # Epilogue
        _wait_for_all()
        store(acc, d_qk, tile, row0, head_split * chunks * chunk + thread * vector)
        if keys_resident:
            store(part(acc, chunks * chunk_count), dv, tile, row0, head_split * chunks * chunk + thread * vector)

    return find_work, run
