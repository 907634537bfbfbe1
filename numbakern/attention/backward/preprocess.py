"""The kernel that runs first: each query's statistics, and zeros for whatever the next kernel adds to.

    delta = dO · O - d_lse,    lse_log2 = (row_max * scale + log(row_sum)) * log2(e),    sink_term = -p_sink * delta

A block takes `block_m` queries of one head, and 8 threads share a row. `softmax.py` describes the planes.
"""

import math
from typing import Any

from numba import cuda

from numbakern.attention.backward.params import (
    CONSUMERS,
    DELTA,
    DQ_PART_BYTES,
    LOG_SUM,
    LSE_LOG2,
    PROCESS_THREADS,
    ROW_MAX,
    ProcessConfig,
    Saved,
    Workspace,
)
from numbakern.attention.backward.scheduler import BackwardScheduler
from numbakern.attention.backward.softmax import HUGE
from numbakern.attention.checks import Faults
from numbakern.attention.mask import Mask
from numbakern.attention.paged_kv import check_lengths
from numbakern.attention.params import Schedule, ScoreParams, SeqlenInfo
from numbakern.attention.problem import KernelTraits
from numbakern.attention.scheduler import WorkTile
from numbakern.attention.sinks import Sinks
from numbakern.attention.softmax import LARGEST_SHIFT
from numbakern.attention.tiles import COPY_THREADS
from numbakern.base import dtypes
from numbakern.base.integers import ceil_div
from numbakern.compiler.language import at, device, f32, i32, part, registers, u32, unrolled
from numbakern.ptx import exact
from numbakern.ptx.arithmetic import LOG2_E
from numbakern.ptx.warp import LANES, lane, vote_any
from numbakern.tiles.elements import Elements, fill
from numbakern.tiles.lanes import warp_index
from numbakern.tiles.reductions import Reduction, add

_COUNTER, _ZEROS = Elements(dtypes.INT32), Elements(dtypes.INT32, 4)
_MARK = Elements(dtypes.UINT8)


def build(kernel: KernelTraits[ProcessConfig]) -> Any:
    traits, block_m, planes = kernel.traits, kernel.config.block_m, kernel.config.planes
    scheduler, value = BackwardScheduler(block_m, traits.packed), traits.accumulator.type
    vector, single = Elements(traits.dtype, 16 // traits.dtype.itemsize), Elements(traits.accumulator)
    pair, log_base = Elements(traits.accumulator, 2), value(LOG2_E if traits.dtype in dtypes.HALVES else 1)
    thread_vectors = ceil_div(ceil_div(traits.head_dim_v, vector.count), COPY_THREADS)
    in_flight, reduce_sum = min(thread_vectors, 2), Reduction(add, traits.accumulator, COPY_THREADS)
    mask, sinks = Mask(traits), Sinks(traits.accumulator, traits.sinks)

    @device
    def clear(workspace: Workspace, block: int) -> None:
        """Ordered additions to dQ start with a store, so they need only their semaphores cleared."""
        if workspace.dq_semaphores:
            if cuda.threadIdx.x < CONSUMERS:
                _COUNTER.write(workspace.dq_semaphores + (block * CONSUMERS + cuda.threadIdx.x) * _COUNTER.size, 0)
        elif workspace.dq_accum:
            zeros, start = registers(_ZEROS.count, i32), workspace.dq_accum + block * (CONSUMERS * DQ_PART_BYTES)
            fill(zeros, _ZEROS.count, 0)
            for i in unrolled(CONSUMERS * DQ_PART_BYTES // (PROCESS_THREADS * _ZEROS.nbytes)):
                _ZEROS.store(start + (i * PROCESS_THREADS + cuda.threadIdx.x) * _ZEROS.nbytes, zeros)

    @device
    def is_huge(saved: Saved, tile: WorkTile, scale: float) -> bool:
        """Whether the block has a `row_max` that is too large for `LSE_LOG2`. Each warp finds that out for itself."""
        huge = False
        for i in unrolled(block_m // LANES):
            query = tile.first_row + i * LANES + lane()
            if query < tile.q_length:
                row_max = single.read(at(saved.statistics, tile.batch, tile.head, tile.q_start + query))
                huge |= (abs(row_max * scale) > f32(LARGEST_SHIFT)) & (row_max > f32(-math.inf))
        return vote_any(huge)

    @device
    def partial_delta(saved: Saved, tile: WorkTile, query: int, thread: int) -> Any:
        """This thread's part of dO · O."""
        o, do = registers(in_flight * vector.count, value), registers(in_flight * vector.count, value)
        words, acc = registers(8 * in_flight, u32), value(0)
        for first in range(0, thread_vectors, in_flight):
            fill(words, 8 * in_flight, 0)
            for i in unrolled(in_flight):
                column = ((first + i) * COPY_THREADS + thread) * vector.count
                if (query < tile.q_length) & (column < saved.head_dim_v):
                    for j in unrolled(2):
                        row = at(saved.do if j else saved.o, tile.batch, tile.head, tile.q_start + query)
                        vector.fetch(part(words, 8 * i + 4 * j), row + column * vector.size)
            for i in unrolled(in_flight):
                vector.unpack(part(o, i * vector.count), part(words, 8 * i))
                vector.unpack(part(do, i * vector.count), part(words, 8 * i + 4))
            for i in unrolled(in_flight * vector.count):
                acc += o[i] * do[i]
        return acc

    @cuda.jit(launch_bounds=PROCESS_THREADS)
    def attention_bwd_preprocess(
        saved: Saved, workspace: Workspace, params: ScoreParams, seqlens: SeqlenInfo, schedule: Schedule, faults: Faults
    ) -> None:
        # Check the lengths, and clear the workspace
        check_lengths(seqlens, faults, cuda.threadIdx.x, PROCESS_THREADS)
        if (cuda.blockIdx.x == 0) & (cuda.threadIdx.x == 0) & (workspace.tile_counter != 0):
            _COUNTER.write(workspace.tile_counter, 0)
        tile = scheduler.work_tile(seqlens, schedule, cuda.blockIdx.x)
        if tile.first_row >= tile.rows:
            return
        block = scheduler.workspace_block(workspace, tile.batch, tile.head, tile.q_start, tile.first_row)
        clear(workspace, block)

        # Write each row's statistics
        row, thread = i32(cuda.threadIdx.x // COPY_THREADS), i32(cuda.threadIdx.x & COPY_THREADS - 1)
        if planes > LSE_LOG2:
            scale = mask.softmax_scale(params) * LOG2_E
            huge = is_huge(saved, tile, scale)
        forward, marked = registers(2, value), False
        while row < block_m:
            query, d_lse = i32(tile.first_row + row), value(0)
            fill(forward, 2, -math.inf)
            if query < tile.q_length:
                pair.load(forward, at(saved.statistics, tile.batch, tile.head, tile.q_start + query))
                if saved.d_lse.address:
                    d_lse = single.read(at(saved.d_lse, tile.batch, tile.head, tile.q_start + query))
            delta = reduce_sum.in_warp(partial_delta(saved, tile, query, thread)) - d_lse
            marked |= (forward[0] != forward[0]) & (forward[1] == value(0))
            dead = forward[0] == value(-math.inf)
            row_max, log_sum = value(math.inf) if dead else forward[0], value(0) if dead else forward[1] * log_base
            target = workspace.statistics + (block * planes * block_m + row) * single.size
            if thread == 0:
                single.write(target + ROW_MAX * block_m * single.size, row_max)
                single.write(target + LOG_SUM * block_m * single.size, log_sum)
                single.write(target + DELTA * block_m * single.size, value(0) if dead else delta)
                if planes > LSE_LOG2:
                    lse = exact.add(row_max * scale + log_sum, f32(0))  # which is never -0
                    single.write(target + LSE_LOG2 * block_m * single.size, f32(HUGE) if huge else lse)
            if sinks.given and (thread == 0) & (query < tile.rows):
                p_sink = sinks.probability(saved.sinks, tile.head, forward[0], mask.softmax_scale(params), forward[1])
                term = (
                    p_sink * (d_lse if dead else -delta) if (query < tile.q_length) & (p_sink != value(0)) else value(0)
                )
                single.write(at(saved.sink_terms, tile.batch, tile.head, tile.q_start + query), term)
            row = i32(row + PROCESS_THREADS // COPY_THREADS)

        # Tell the overflow kernel whether the forward pass redid a row
        marked = vote_any(marked)
        if lane() == 0:
            _MARK.write(workspace.marks + block * (PROCESS_THREADS // LANES) + warp_index(), marked)

    return attention_bwd_preprocess
