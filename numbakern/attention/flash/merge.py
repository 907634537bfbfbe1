"""Merging the splits of the keys, in a fixed order. A warp takes some columns of a row, of several splits at once."""

import math
from typing import Any, NamedTuple

from numba import cuda

from numbakern.attention.addressing import Heads, row_of
from numbakern.attention.flash.results import Output, Row, store_statistics
from numbakern.attention.flash.variants import MERGE_THREADS, MergeConfig
from numbakern.base import dtypes
from numbakern.compiler.language import Registers, architecture, device, i32, part, registers, unrolled
from numbakern.compiler.parameters import I32, I64, Address, Scalar
from numbakern.ptx import sync
from numbakern.ptx.arithmetic import divide, divide_wide, opaque
from numbakern.ptx.warp import LANES, lane, shfl
from numbakern.tiles.elements import Elements, fill, scalar

_RUN = 4
_IN_FLIGHT = 4
_SPAN = Elements(dtypes.INT32, 2)
_PEAK, _TOTAL, _ENTRY = _RUN, _RUN + 1, _RUN + 2
"""An entry is a run of sums, their peak and their total. A peak is scaled by `unit` only after the subtraction."""


class Parts(NamedTuple):
    sums: Heads
    splits: I32
    stride: I64
    spans: Address
    """0, or for each set of heads and each sequence, the slot of its first split and its count of them.

    Slots then stand for the batch in `sums`. A count of 1 means that the result is already written.
    """
    heads: I32
    """In a set."""


def build(config: MergeConfig) -> Any:
    dtype, columns = config.dtype, config.columns
    split_lanes = LANES * _RUN // columns
    exchanges = split_lanes.bit_length() - 1
    accumulator = dtypes.computed_as(dtype)
    value, sums, statistics = accumulator.type, Elements(accumulator, _RUN), Elements(accumulator, 2)
    single = Elements(accumulator)
    result, exchange = Elements(dtype), shfl("bfly", _ENTRY * accumulator.itemsize // 4)

    @device
    def absorb(mine: Registers, theirs: Registers, unit: Any) -> None:
        peak = max(mine[_PEAK], theirs[_PEAK])
        base = peak if peak > value(-math.inf) else value(0)
        own, other = math.exp((mine[_PEAK] - base) * unit), math.exp((theirs[_PEAK] - base) * unit)
        for i in unrolled(_ENTRY):
            mine[i] = peak if i == _PEAK else mine[i] * own + theirs[i] * other

    @cuda.jit(launch_bounds=MERGE_THREADS)
    def attention_merge(
        parts: Parts, to: Output, scale: Scalar, batches: I32, heads: I32, tokens: I32, padded: I32, warps: I64
    ) -> None:
        index = cuda.blockIdx.x * (MERGE_THREADS // LANES) + (cuda.threadIdx.x >> 5)
        if index >= warps:
            return
        row, chunk = divide_wide(index, (padded + columns - 1) // columns)
        matrix, token = divide_wide(row, tokens)
        batch, head = divide_wide(matrix, heads)
        split, run = divide(lane(), LANES // split_lanes)
        head_set, member = divide(head, parts.heads)
        column, splits = chunk * columns + run * _RUN, parts.splits
        source = opaque(row_of(parts.sums, 0 if parts.spans else batch, member, token))
        span_at = opaque(parts.spans + (head_set * batches + batch) * _SPAN.nbytes)
        target = opaque(row_of(to.values, batch, head, token))
        if architecture() >= 90:  # the addresses are worked out while the splits are still being summed
            sync.griddepcontrol_wait()
        if parts.spans:
            span = registers(2, i32)
            _SPAN.load(span, span_at)
            source, splits = source + span[0] * parts.stride, span[1]
        if splits == 1:
            return

        mine, theirs = registers(_ENTRY, value), registers(_IN_FLIGHT * _ENTRY, value)
        unit = scalar(scale, value)
        fill(mine, _ENTRY, 0)
        mine[_PEAK] = -math.inf
        while split < splits:
            for i in unrolled(_IN_FLIGHT):
                address = source + min(split + i * split_lanes, splits - 1) * parts.stride
                sums.load(part(theirs, i * _ENTRY), address + min(column, padded - _RUN) * sums.size)
                statistics.load(part(theirs, i * _ENTRY + _PEAK), address + padded * sums.size)
            for i in unrolled(_IN_FLIGHT):
                if split + i * split_lanes < splits:
                    absorb(mine, part(theirs, i * _ENTRY), unit)
            split = i32(split + _IN_FLIGHT * split_lanes)
        for i in unrolled(exchanges):
            exchange(theirs, mine, LANES // split_lanes << i)
            absorb(mine, theirs, unit)

        if lane() < LANES // split_lanes:
            total = value(1) if mine[_TOTAL] == value(0) else mine[_TOTAL]
            for i in unrolled(_RUN):
                if column + i < to.width:
                    result.write(target + (column + i) * result.size, mine[i] / total)
            if ((to.lse.address | to.statistics.address) != 0) & (column == 0):
                store_statistics(single, to, Row(batch, head, token, True, True), mine[_PEAK], unit, math.log(total))

    return attention_merge
