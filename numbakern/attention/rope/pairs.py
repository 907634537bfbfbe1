"""Rotating pairs: a thread takes one run of them, at one token of a few heads, or copies a run of what lies beyond."""

from typing import Any, NamedTuple

from numba import cuda

from numbakern.attention.addressing import Heads, Indices, exact_index_at, row_of
from numbakern.attention.rope.plans import HEADS, THREADS, RopeConfig
from numbakern.compiler.language import part, registers, u32, unrolled
from numbakern.compiler.parameters import F32, I32, I64, Address
from numbakern.ptx.arithmetic import divide_wide
from numbakern.tiles.elements import Elements, fill
from numbakern.tiles.status import report


class Table(NamedTuple):
    address: Address
    row_stride: I64
    column_stride: I64


class Extents(NamedTuple):
    threads: I64
    heads: I64
    tokens: I64
    runs: I64
    positions: I64
    pairs: I32


def build(config: RopeConfig) -> Any:
    count, interleaved = config.count, config.interleaved
    entries, angles = Elements(config.dtype, count), Elements(config.table, count)
    value = entries.value

    @cuda.jit(launch_bounds=THREADS)
    def rope(
        result: Heads,
        x: Heads,
        step: I64,
        cos: Table,
        sin: Table,
        positions: Indices,
        extents: Extents,
        sense: F32,
        fault: Address,
    ) -> None:
        index = cuda.blockIdx.x * THREADS + cuda.threadIdx.x
        if index >= extents.threads:
            return
        row, run = divide_wide(index, extents.runs)
        matrix, token = divide_wide(row, extents.tokens)
        batch, bundle = divide_wide(matrix, (extents.heads + HEADS - 1) // HEADS)
        column, heads = run * count, extents.heads - bundle * HEADS
        source, target = row_of(x, batch, bundle * HEADS, token), row_of(result, batch, bundle * HEADS, token)
        words = registers(2 * HEADS * entries.words, u32)
        fill(words, 2 * HEADS * entries.words, 0)
        if column >= extents.pairs:
            for head in range(min(heads, HEADS)):
                entries.fetch(words, source + head * x.head_stride + (column + extents.pairs) * step)
                entries.put(target + head * result.head_stride + (column + extents.pairs) * entries.size, words)
            return

        starts = (2 * column, 2 * column + count) if interleaved else (column, column + extents.pairs)
        for i in unrolled(2 * HEADS):
            if i >> 1 < heads:
                entries.fetch(part(words, i * entries.words), source + (i >> 1) * x.head_stride + starts[i & 1] * step)
        position = exact_index_at(positions, batch, token) if positions.address else token
        if (position < 0) | (position >= extents.positions):
            report(fault, position, extents.positions - 1)
            return
        cosines, sines, values = (
            registers(count, angles.value),
            registers(count, angles.value),
            registers(2 * count, value),
        )
        angles.load(cosines, cos.address + position * cos.row_stride + column * cos.column_stride)
        angles.load(sines, sin.address + position * sin.row_stride + column * sin.column_stride)
        for head in unrolled(HEADS):
            if head < heads:
                for half in unrolled(2):
                    entries.unpack(part(values, half * count), part(words, (2 * head + half) * entries.words))
                for i in unrolled(count):
                    first, second = (2 * i, 2 * i + 1) if interleaved else (i, i + count)
                    real, imaginary = values[first], values[second]
                    cosine, sine = value(cosines[i]), value(sines[i]) * value(sense)
                    values[first], values[second] = real * cosine - imaginary * sine, imaginary * cosine + real * sine
                for half in unrolled(2):
                    entries.store(
                        target + head * result.head_stride + starts[half] * entries.size, part(values, half * count)
                    )

    return rope
