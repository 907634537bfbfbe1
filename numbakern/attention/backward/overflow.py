"""The backward pass's plain path, for the heads in which the forward pass redid a row whose q · k overflowed.

It runs last, and a thread block exits at once unless the preprocess kernel has marked its sequence and KV head. Then it
computes that head's gradients again with the scores of `attention/overflow.py`, one query and one key at a time:

    each warp takes a query:    row_max,  row_sum,  delta = sum(p * dp) - d_lse,    dq = scale * sum(ds * k)
    each warp takes a key:      dk = scale * sum(ds * q),    dv = sum(p * dO)

delta comes from the same dp as ds does, so a query that gives one key all its weight has a ds of exactly 0.
"""

import math
from typing import Any

from numba import cuda

from numbakern.attention.backward.params import PROCESS_THREADS, OverflowArguments, ProcessConfig
from numbakern.attention.backward.scheduler import BackwardScheduler, visible
from numbakern.attention.overflow import PlainPath, Score
from numbakern.attention.problem import KernelTraits
from numbakern.attention.scheduler import Query, WorkTile, query_of, transposed
from numbakern.base.dtypes import INT64
from numbakern.compiler.language import Registers, at, device, i32, registers
from numbakern.ptx.arithmetic import divide
from numbakern.ptx.warp import LANES, lane
from numbakern.tiles.elements import Elements, fill, scalar
from numbakern.tiles.lanes import warp_index

_WARPS = PROCESS_THREADS // LANES
_MARKS = Elements(INT64)
"""A block of queries has a byte for each warp of the preprocess kernel."""
_ROW_MAX, _SHRUNK, _NORMALIZER, _DELTA = range(4)


def build(kernel: KernelTraits[ProcessConfig]) -> Any:
    traits, block_m = kernel.traits, kernel.config.block_m
    plain, scheduler, value = PlainPath(traits), BackwardScheduler(block_m, traits.packed), traits.accumulator.type
    single, four, sinks = Elements(traits.accumulator), Elements(traits.accumulator, 4), plain.sinks

    @cuda.jit(launch_bounds=(PROCESS_THREADS, 1))
    def attention_bwd_overflow(args: OverflowArguments) -> None:
        # Look for a mark on any block of this KV head's queries
        seqlens, workspace = args.seqlens, args.workspace
        batch, kv_head = divide(cuda.blockIdx.x, divide(workspace.heads, seqlens.group)[0])
        tile, first_head = scheduler.sequence(seqlens, batch, kv_head), i32(kv_head * seqlens.group)
        m_blocks, marked = divide(tile.q_length + block_m - 1, block_m)[0], False
        for index in range(cuda.threadIdx.x, seqlens.group * m_blocks, PROCESS_THREADS):
            head, m_block = divide(index, m_blocks)
            block = scheduler.workspace_block(workspace, batch, first_head + head, tile.q_start, m_block * block_m)
            marked |= _MARKS.read(workspace.marks + block * _MARKS.size) != 0
        if not cuda.syncthreads_or(i32(marked)):
            return

        # The queries, and then the keys, which need their statistics
        for index in range(warp_index(), seqlens.group * tile.q_length, _WARPS):
            head, token = divide(index, tile.q_length)
            find_dq(args, tile, query_of(seqlens, tile, first_head + head, token))
        cuda.syncthreads()
        for key in range(warp_index(), tile.kv_length, _WARPS):
            find_dk_dv(args, tile, i32(key))

    @device
    def of_query(array: Any, tile: WorkTile, query: Query) -> int:
        return at(array, tile.batch, query.head, tile.q_start + query.token)

    @device
    def of_key(array: Any, tile: WorkTile, key: int) -> int:
        return at(array, tile.batch, tile.head, tile.k_start + key)

    @device
    def score_and_dp(args: OverflowArguments, tile: WorkTile, query: Query, key: int) -> tuple[Score, Any, bool, Any]:
        inputs = args.inputs
        qk = plain.dot(of_query(inputs.q, tile, query), of_key(inputs.k, tile, key), inputs.head_dim)
        dp = plain.dot(of_query(args.saved.do, tile, query), of_key(inputs.v, tile, key), inputs.head_dim_v).value
        score, d_softcap, admitted = plain.score_of(qk, args.params, tile.batch, query, key)
        return score, d_softcap, admitted, dp

    @device
    def p_and_ds(args: OverflowArguments, tile: WorkTile, query: Query, key: int, statistics: Registers) -> Any:
        score, d_softcap, admitted, dp = score_and_dp(args, tile, query, key)
        p = math.exp(plain.gap(score, Score(statistics[_ROW_MAX], statistics[_SHRUNK]))) * statistics[_NORMALIZER]
        return (p, p * (dp - statistics[_DELTA]) * d_softcap) if admitted else (value(0), value(0))

    @device
    def find_dq(args: OverflowArguments, tile: WorkTile, query: Query) -> None:
        row_max, row_sum, weighted, empty, saved = plain.no_score(), value(0), value(0), True, args.saved
        for key in range(query.first_key, query.end_key):
            score, _, admitted, dp = score_and_dp(args, tile, query, i32(key))
            if admitted:
                row_max, rescale, p = plain.weigh(score, row_max)
                row_sum, weighted, empty = row_sum * rescale + p, weighted * rescale + p * dp, False
        row_sum, share = value(1) if empty else row_sum, value(1)
        if sinks.given:
            share = sinks.share(sinks.read(saved.sinks, query.head), row_max.value, value(1), row_sum)
        d_lse = single.read(of_query(saved.d_lse, tile, query)) if saved.d_lse.address else value(0)
        statistics = registers(4, value)
        statistics[_ROW_MAX], statistics[_SHRUNK] = row_max
        statistics[_NORMALIZER], statistics[_DELTA] = share / row_sum, weighted / row_sum * share - d_lse
        if lane() == 0:
            four.store(of_query(args.statistics, tile, query), statistics)
            if sinks.given:
                single.write(of_query(saved.sink_terms, tile, query), (share - value(1)) * statistics[_DELTA])

        acc_dq = registers(plain.lane_columns, value)
        fill(acc_dq, plain.lane_columns, 0)
        for key in range(query.first_key, query.end_key):
            ds = p_and_ds(args, tile, query, i32(key), statistics)[1] * scalar(args.scale, value)
            plain.accumulate(acc_dq, value(1), ds, of_key(args.inputs.k, tile, key), args.inputs.head_dim)
        plain.store(of_query(args.dq, tile, query), acc_dq, value(1), args.inputs.head_dim)

    @device
    def find_dk_dv(args: OverflowArguments, tile: WorkTile, key: int) -> None:
        inputs, seqlens, statistics = args.inputs, args.seqlens, registers(4, value)
        acc_dk, acc_dv = registers(plain.lane_columns, value), registers(plain.lane_columns, value)
        fill(acc_dk, plain.lane_columns, 0)
        fill(acc_dv, plain.lane_columns, 0)
        begin, end = visible(transposed(seqlens), scheduler.sequence(transposed(seqlens), tile.batch, tile.head), key)
        for head in range(seqlens.group):
            for token in range(begin, end):
                query = query_of(seqlens, tile, tile.head * seqlens.group + head, token)
                four.load(statistics, of_query(args.statistics, tile, query))
                p, ds = p_and_ds(args, tile, query, key, statistics)
                ds *= scalar(args.scale, value)
                plain.accumulate(acc_dk, value(1), ds, of_query(inputs.q, tile, query), inputs.head_dim)
                plain.accumulate(acc_dv, value(1), p, of_query(args.saved.do, tile, query), inputs.head_dim_v)
        plain.store(of_key(args.dk, tile, key), acc_dk, value(1), inputs.head_dim)
        plain.store(of_key(args.dv, tile, key), acc_dv, value(1), inputs.head_dim_v)

    return attention_bwd_overflow
