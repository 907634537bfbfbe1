"""The gradients of the tables. A warp takes 32 pairs of one row, and adds up that position's tokens in order."""

from typing import Any, NamedTuple

from numba import cuda

from numbakern.attention.addressing import Heads, Indices, exact_index_at, index_at, row_of
from numbakern.attention.rope.plans import THREADS
from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.compiler.language import Registers, device, registers, unrolled
from numbakern.compiler.parameters import I64, Address
from numbakern.ptx.arithmetic import divide_wide
from numbakern.ptx.warp import LANES, lane, vote_any
from numbakern.tiles.elements import Elements, fill
from numbakern.tiles.status import report

_HEADS = 4
"""Whose loads are in flight together."""


class Extents(NamedTuple):
    warps: I64
    positions: I64
    batch: I64
    heads: I64
    tokens: I64
    pairs: I64
    pair_stride: I64
    partner: I64
    """Bytes from a pair's first entry to its second."""


def build(dtype: DType) -> Any:
    entries, totals = Elements(dtype), Elements(dtypes.computed_as(dtype))
    value = entries.value

    @device
    def add_token(sums: Registers, dy: Heads, x: Heads, extents: Extents, batch: int, token: int, pair: int) -> None:
        values, cosine, sine = registers(4 * _HEADS, value), value(0), value(0)
        for first in range(0, extents.heads, _HEADS):
            fill(values, 4 * _HEADS, 0)
            for i in unrolled(4 * _HEADS):
                if (first + (i >> 2) < extents.heads) & (pair < extents.pairs):
                    row = row_of(x if i & 2 else dy, batch, first + (i >> 2), token)
                    values[i] = entries.read(row + pair * extents.pair_stride + (i & 1) * extents.partner)
            for i in unrolled(_HEADS):
                d_real, d_imaginary, real, imaginary = (
                    values[4 * i],
                    values[4 * i + 1],
                    values[4 * i + 2],
                    values[4 * i + 3],
                )
                cosine += d_real * real + d_imaginary * imaginary
                sine += d_imaginary * real - d_real * imaginary
        sums[0] += cosine
        sums[1] += sine

    @cuda.jit(launch_bounds=THREADS)
    def rope_tables(
        d_cos: Address, d_sin: Address, dy: Heads, x: Heads, positions: Indices, extents: Extents, fault: Address
    ) -> None:
        if positions.address:
            _check_positions(positions, extents, fault)
        index = (cuda.blockIdx.x * THREADS + cuda.threadIdx.x) >> 5
        if index >= extents.warps:
            return
        position, piece = divide_wide(index, (extents.pairs + LANES - 1) >> 5)
        pair, sums = piece * LANES + lane(), registers(2, value)
        fill(sums, 2, 0)
        begin, end = (0, extents.tokens) if positions.address else (position, min(position + 1, extents.tokens))
        for batch in range(extents.batch):
            for first in range(begin, end, LANES):
                if vote_any(_stands_at(positions, batch, min(first + lane(), end - 1), position)):
                    for token in range(first, min(first + LANES, end)):
                        if _stands_at(positions, batch, token, position):
                            add_token(sums, dy, x, extents, batch, token, pair)
        if pair < extents.pairs:
            totals.write(d_cos + (position * extents.pairs + pair) * totals.size, sums[0])
            totals.write(d_sin + (position * extents.pairs + pair) * totals.size, sums[1])

    return rope_tables


@device
def _check_positions(positions: Indices, extents: Extents, fault: int) -> None:
    index = cuda.blockIdx.x * THREADS + cuda.threadIdx.x
    while index < extents.batch * extents.tokens:
        batch, token = divide_wide(index, extents.tokens)
        position = exact_index_at(positions, batch, token)
        if (position < 0) | (position >= extents.positions):
            report(fault, position, extents.positions - 1)
        index += cuda.gridDim.x * THREADS


@device
def _stands_at(positions: Indices, batch: int, token: int, position: int) -> bool:
    return (index_at(positions, batch, token) if positions.address else token) == position
