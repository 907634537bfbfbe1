"""Flash-Decoding's second kernel: it combines the partial results of split-KV, in a fixed order.

    w[i] = exp((row_max[i] - max(row_max)) * scale),    o = sum(w[i] * acc_o[i]) / sum(w[i] * row_sum[i])

A warp takes `columns` of one row. Each lane has 4 of them, so the warp reads several splits at once.
"""

import math
from typing import Any

from numba import cuda

from numbakern.attention.problem import COMBINE_THREADS, CombineConfig, Indices, Output, Partials
from numbakern.attention.scheduler import Row, length_of, start_and_length
from numbakern.attention.sinks import Sinks
from numbakern.base import dtypes
from numbakern.compiler.language import Registers, architecture, at, device, i32, part, registers, unrolled
from numbakern.compiler.parameters import I32, I64, Scalar
from numbakern.ptx import sync
from numbakern.ptx.arithmetic import divide, divide_wide, opaque
from numbakern.ptx.warp import LANES, lane, shfl
from numbakern.tiles.elements import Elements, fill, scalar
from numbakern.tiles.lanes import warp_index

_VECTOR = 4
_IN_FLIGHT = 4
_SPLIT_RANGE = Elements(dtypes.INT32, 2)
_ROW_MAX, _ROW_SUM, _ENTRY = _VECTOR, _VECTOR + 1, _VECTOR + 2
"""An entry is a vector of `acc_o`, its `row_max` and its `row_sum`. A `row_max` is scaled only after subtraction."""


def build(config: CombineConfig) -> Any:
    dtype, columns, mixed = config.dtype, config.columns, config.mixed
    splits_at_once = LANES * _VECTOR // columns
    shuffles = splits_at_once.bit_length() - 1
    accumulator = dtypes.computed_as(dtype)
    value, single, result = accumulator.type, Elements(accumulator), Elements(dtype)
    vectors, pairs, sinks = Elements(accumulator, _VECTOR), Elements(accumulator, 2), Sinks(accumulator, config.sinks)
    shfl_bfly = shfl("bfly", _ENTRY * accumulator.itemsize // 4)

    @device
    def combine(acc: Registers, other: Registers, softmax_scale: Any) -> None:
        row_max = max(acc[_ROW_MAX], other[_ROW_MAX])
        base = row_max if row_max > value(-math.inf) else value(0)
        w = math.exp((acc[_ROW_MAX] - base) * softmax_scale)
        w_other = math.exp((other[_ROW_MAX] - base) * softmax_scale)
        for i in unrolled(_ENTRY):
            acc[i] = row_max if i == _ROW_MAX else acc[i] * w + other[i] * w_other

    @device
    def is_live(q_lengths: Indices, sequences: int, batch: int, token: int, tokens: int) -> bool:
        """Whether a row is no padding. Packed `sequences`, if there are any, end at the last entry of `cu_seqlens`."""
        return token < length_of(q_lengths, sequences if sequences else batch, tokens)

    @cuda.jit(launch_bounds=COMBINE_THREADS)
    def attention_combine(
        partials: Partials,
        out: Output,
        scale: Scalar,
        batches: I32,
        heads: I32,
        seqlen_q: I32,
        padded_dim: I32,
        warps: I64,
        q_lengths: Indices,
        sequences: I32,
        tokens: I32,
    ) -> None:
        # Work out the addresses, while the previous kernel is still running
        index = cuda.blockIdx.x * (COMBINE_THREADS // LANES) + warp_index()
        if index >= warps:
            return
        row, chunk = divide_wide(index, (padded_dim + columns - 1) // columns)
        batch_head, token = divide_wide(row, seqlen_q)
        batch, head = divide_wide(batch_head, heads)
        split, vector = divide(lane(), LANES // splits_at_once)
        head_set, head_in_set = divide(head, partials.heads_in_set)
        column, splits = chunk * columns + vector * _VECTOR, partials.splits
        source = opaque(at(partials.o, 0 if partials.split_ranges else batch, head_in_set, token))
        range_address = opaque(partials.split_ranges + (head_set * batches + batch) * _SPLIT_RANGE.nbytes)
        target = opaque(at(out.o, batch, head, token))
        if architecture() >= 90:
            sync.griddepcontrol_wait()
        if mixed:
            q_start, q_length = start_and_length(q_lengths, batch, tokens)
            if (token >= q_length) | (q_length > seqlen_q):
                return
            token, target = token + q_start, target + q_start * out.o.strides[2]
        if partials.split_ranges:
            split_range = registers(2, i32)
            _SPLIT_RANGE.load(split_range, range_address)
            source, splits = source + split_range[0] * partials.split_stride, split_range[1]
        if splits == 1:
            return

        # Combine this lane's splits, and then the lanes
        acc, others = registers(_ENTRY, value), registers(_IN_FLIGHT * _ENTRY, value)
        softmax_scale = scalar(scale, value)
        fill(acc, _ENTRY, 0)
        acc[_ROW_MAX] = -math.inf
        while split < splits:
            for i in unrolled(_IN_FLIGHT):
                address = source + min(split + i * splits_at_once, splits - 1) * partials.split_stride
                vectors.load(part(others, i * _ENTRY), address + min(column, padded_dim - _VECTOR) * single.size)
                pairs.load(part(others, i * _ENTRY + _ROW_MAX), address + padded_dim * single.size)
            for i in unrolled(_IN_FLIGHT):
                if split + i * splits_at_once < splits:
                    combine(acc, part(others, i * _ENTRY), softmax_scale)
            split = i32(split + _IN_FLIGHT * splits_at_once)
        for i in unrolled(shuffles):
            shfl_bfly(others, acc, LANES // splits_at_once << i)
            combine(acc, others, softmax_scale)

        # Normalise and store, unless a split has found the row's sum to be NaN and has written its result
        if (lane() < LANES // splits_at_once) & (acc[_ROW_SUM] == acc[_ROW_SUM]):
            row_sum = value(1) if acc[_ROW_SUM] == value(0) else acc[_ROW_SUM]
            live = is_live(q_lengths, sequences, batch, token, tokens) if sinks.given else True
            out_row = Row(batch, head, token, True, live)
            share = sinks.share_of_keys(out, out_row, acc[_ROW_MAX], softmax_scale, row_sum)
            for i in unrolled(_VECTOR):
                if column + i < out.head_dim_v:
                    result.write(target + (column + i) * result.size, acc[i] / row_sum * share)
            if ((out.lse.address | out.statistics.address) != 0) & (column == 0):
                sinks.store_lse(out, out_row, acc[_ROW_MAX], softmax_scale, math.log(row_sum))

    return attention_combine
