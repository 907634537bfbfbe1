"""Merging the splits of the keys, in a fixed order. A warp takes 16 columns of a row, and 8 splits at a time."""

import math
from typing import Any

from numba import cuda

from numbakern.attention.addressing import Heads, row_of
from numbakern.attention.flash.results import Output
from numbakern.attention.flash.variants import MERGE_COLUMNS, MERGE_THREADS
from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.compiler.language import Registers, device, i32, part, registers, unrolled
from numbakern.compiler.parameters import I32, I64
from numbakern.ptx.arithmetic import divide, divide_wide
from numbakern.ptx.warp import LANES, lane, shuffle
from numbakern.tiles.elements import Elements, fill

_RUN = 4
_SPLIT_LANES = LANES * _RUN // MERGE_COLUMNS
_IN_FLIGHT = 4
_PEAK, _TOTAL, _ENTRY = _RUN, _RUN + 1, _RUN + 2
"""An entry is a run of sums, their peak and their total."""


def build(dtype: DType) -> Any:
    accumulator = dtypes.computed_as(dtype)
    value, sums, statistics = accumulator.type, Elements(accumulator, _RUN), Elements(accumulator, 2)
    result, exchange = Elements(dtype), shuffle("bfly", _ENTRY * accumulator.itemsize // 4)

    @device
    def absorb(mine: Registers, theirs: Registers) -> None:
        peak = max(mine[_PEAK], theirs[_PEAK])
        base = peak if peak > value(-math.inf) else value(0)
        own, other = math.exp(mine[_PEAK] - base), math.exp(theirs[_PEAK] - base)
        for i in unrolled(_ENTRY):
            mine[i] = peak if i == _PEAK else mine[i] * own + theirs[i] * other

    @cuda.jit(launch_bounds=MERGE_THREADS)
    def attention_merge(parts: Heads, to: Output, heads: I32, tokens: I32, padded: I32, warps: I64) -> None:
        index = cuda.blockIdx.x * (MERGE_THREADS // LANES) + (cuda.threadIdx.x >> 5)
        if index >= warps:
            return
        row, chunk = divide_wide(index, padded // MERGE_COLUMNS)
        matrix, token = divide_wide(row, tokens)
        batch, head = divide_wide(matrix, heads)
        split, run = divide(lane(), LANES // _SPLIT_LANES)
        column, source = chunk * MERGE_COLUMNS + run * _RUN, row_of(parts, batch, head, token)

        mine, theirs = registers(_ENTRY, value), registers(_IN_FLIGHT * _ENTRY, value)
        fill(mine, _ENTRY, 0)
        mine[_PEAK] = -math.inf
        while split < to.splits:
            for i in unrolled(_IN_FLIGHT):
                address = source + min(split + i * _SPLIT_LANES, to.splits - 1) * to.split_stride
                sums.load(part(theirs, i * _ENTRY), address + column * sums.size)
                statistics.load(part(theirs, i * _ENTRY + _PEAK), address + padded * sums.size)
            for i in unrolled(_IN_FLIGHT):
                if split + i * _SPLIT_LANES < to.splits:
                    absorb(mine, part(theirs, i * _ENTRY))
            split = i32(split + _IN_FLIGHT * _SPLIT_LANES)
        for i in unrolled(3):
            exchange(theirs, mine, LANES // _SPLIT_LANES << i)
            absorb(mine, theirs)

        if lane() < LANES // _SPLIT_LANES:
            total, target = (
                value(1) if mine[_TOTAL] == value(0) else mine[_TOTAL],
                row_of(to.values, batch, head, token),
            )
            for i in unrolled(_RUN):
                if column + i < to.width:
                    result.write(target + (column + i) * result.size, mine[i] / total)
            if (to.lse.address != 0) & (column == 0):
                sums.write(row_of(to.lse, batch, head, token), mine[_PEAK] + math.log(total))

    return attention_merge
