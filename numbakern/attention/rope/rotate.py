"""Rotary position embedding (RoPE), and the gradients of its tables. For each pair (x1, x2) of a row:

    y1 = x1 * cos - x2 * sin        d_cos[position] += dy1 * x1 + dy2 * x2
    y2 = x2 * cos + x1 * sin        d_sin[position] += dy2 * x1 - dy1 * x2

The gradient of x is the forward kernel with the sign of `sin` reversed.
"""

from typing import Any

from numba import cuda

from numbakern.attention.paged_kv import exact_index_at, index_at
from numbakern.attention.params import Indices
from numbakern.attention.rope.op import HEADS, THREADS, Extents, RopeConfig, TableExtents
from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.compiler.language import Registers, at, device, part, registers, u32, unrolled
from numbakern.compiler.parameters import F32, I64, Address, Tensor2, Tensor3
from numbakern.ptx.arithmetic import divide_wide
from numbakern.ptx.warp import LANES, lane, vote_any
from numbakern.tiles.elements import Elements, fill
from numbakern.tiles.status import report


def build(config: RopeConfig) -> Any:
    """A thread rotates `count` pairs at one token of `HEADS` heads, or copies a vector of what lies beyond them."""
    count, interleaved = config.count, config.interleaved
    entries, angles = Elements(config.dtype, count), Elements(config.table, count)
    value = entries.value

    @cuda.jit(launch_bounds=THREADS)
    def rope(
        y: Tensor3,
        x: Tensor3,
        x_stride: I64,
        cos: Tensor2,
        sin: Tensor2,
        positions: Indices,
        extents: Extents,
        sign: F32,
        fault: Address,
    ) -> None:
        index = cuda.blockIdx.x * THREADS + cuda.threadIdx.x
        if index >= extents.threads:
            return
        row, vector = divide_wide(index, extents.vectors)
        matrix, token = divide_wide(row, extents.tokens)
        batch, head_block = divide_wide(matrix, (extents.heads + HEADS - 1) // HEADS)
        column, heads = vector * count, extents.heads - head_block * HEADS
        source, target = at(x, batch, head_block * HEADS, token), at(y, batch, head_block * HEADS, token)
        words = registers(2 * HEADS * entries.words, u32)
        fill(words, 2 * HEADS * entries.words, 0)

        # Copy the entries that are not rotated
        if column >= extents.pairs:
            for head in range(min(heads, HEADS)):
                entries.fetch(words, source + head * x.strides[1] + (column + extents.pairs) * x_stride)
                entries.put(target + head * y.strides[1] + (column + extents.pairs) * entries.size, words)
            return

        # Start the loads of x, and look up the angles meanwhile
        starts = (2 * column, 2 * column + count) if interleaved else (column, column + extents.pairs)
        for i in unrolled(2 * HEADS):
            if i >> 1 < heads:
                address = source + (i >> 1) * x.strides[1] + starts[i & 1] * x_stride
                entries.fetch(part(words, i * entries.words), address)
        position = exact_index_at(positions, batch, token) if positions.array.address else token
        if (position < 0) | (position >= extents.positions):
            report(fault, position, extents.positions - 1)
            return
        cosines, sines = registers(count, angles.value), registers(count, angles.value)
        angles.load(cosines, at(cos, position, column))
        angles.load(sines, at(sin, position, column))

        # Rotate and store
        values = registers(2 * count, value)
        for head in unrolled(HEADS):
            if head < heads:
                for half in unrolled(2):
                    entries.unpack(part(values, half * count), part(words, (2 * head + half) * entries.words))
                for i in unrolled(count):
                    first, second = (2 * i, 2 * i + 1) if interleaved else (i, i + count)
                    x1, x2 = values[first], values[second]
                    cosine, sine = value(cosines[i]), value(sines[i]) * value(sign)
                    values[first], values[second] = x1 * cosine - x2 * sine, x2 * cosine + x1 * sine
                for half in unrolled(2):
                    entries.store(
                        target + head * y.strides[1] + starts[half] * entries.size, part(values, half * count)
                    )

    return rope


def build_table_gradients(dtype: DType) -> Any:
    """A warp takes 32 pairs of one row of the tables, and adds up that position's tokens in order, with no atomics."""
    entries, results = Elements(dtype), Elements(dtypes.computed_as(dtype))
    value = entries.value

    @device
    def check_positions(positions: Indices, extents: TableExtents, fault: int) -> None:
        index = cuda.blockIdx.x * THREADS + cuda.threadIdx.x
        while index < extents.batch * extents.tokens:
            batch, token = divide_wide(index, extents.tokens)
            position = exact_index_at(positions, batch, token)
            if (position < 0) | (position >= extents.positions):
                report(fault, position, extents.positions - 1)
            index += cuda.gridDim.x * THREADS

    @device
    def stands_at(positions: Indices, batch: int, token: int, position: int) -> bool:
        return (index_at(positions, batch, token) if positions.array.address else token) == position

    @device
    def add_token(
        acc: Registers, dy: Tensor3, x: Tensor3, extents: TableExtents, batch: int, token: int, pair: int
    ) -> None:
        values, d_cos, d_sin = registers(4 * HEADS, value), value(0), value(0)
        for first in range(0, extents.heads, HEADS):
            fill(values, 4 * HEADS, 0)
            for i in unrolled(4 * HEADS):
                if (first + (i >> 2) < extents.heads) & (pair < extents.pairs):
                    row = at(x if i & 2 else dy, batch, first + (i >> 2), token)
                    values[i] = entries.read(row + pair * extents.pair_stride + (i & 1) * extents.partner)
            for i in unrolled(HEADS):
                dy1, dy2, x1, x2 = values[4 * i], values[4 * i + 1], values[4 * i + 2], values[4 * i + 3]
                d_cos += dy1 * x1 + dy2 * x2
                d_sin += dy2 * x1 - dy1 * x2
        acc[0] += d_cos
        acc[1] += d_sin

    @cuda.jit(launch_bounds=THREADS)
    def rope_bwd_tables(
        d_cos: Address,
        d_sin: Address,
        dy: Tensor3,
        x: Tensor3,
        positions: Indices,
        extents: TableExtents,
        fault: Address,
    ) -> None:
        given = positions.array.address
        if given:
            check_positions(positions, extents, fault)
        index = (cuda.blockIdx.x * THREADS + cuda.threadIdx.x) >> 5
        if index >= extents.warps:
            return
        position, pair_block = divide_wide(index, (extents.pairs + LANES - 1) >> 5)
        pair, acc = pair_block * LANES + lane(), registers(2, value)
        fill(acc, 2, 0)

        # Search the tokens, 32 at a time, for those at this position
        begin, end = (0, extents.tokens) if given else (position, min(position + 1, extents.tokens))
        for batch in range(extents.batch):
            for first in range(begin, end, LANES):
                if vote_any(stands_at(positions, batch, min(first + lane(), end - 1), position)):
                    for token in range(first, min(first + LANES, end)):
                        if stands_at(positions, batch, token, position):
                            add_token(acc, dy, x, extents, batch, token, pair)
        if pair < extents.pairs:
            results.write(d_cos + (position * extents.pairs + pair) * results.size, acc[0])
            results.write(d_sin + (position * extents.pairs + pair) * results.size, acc[1])

    return rope_bwd_tables
