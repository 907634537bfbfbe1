"""The reduction kernel: a team streams one piece of a line, or of a few neighbouring lines."""

from typing import Annotated, Any, NamedTuple

import numpy as np
from numba import cuda

from numbakern.arrays.reductions.plans import THREADS, Variant
from numbakern.base import dtypes
from numbakern.call.view import VECTOR_BYTES
from numbakern.compiler.language import Registers, device, i32, part, registers, u32, unrolled
from numbakern.compiler.parameters import I32, I64, Address
from numbakern.ptx.arithmetic import divide
from numbakern.tiles.elements import Elements, fill
from numbakern.tiles.order import offset_of
from numbakern.tiles.reductions import add, larger
from numbakern.tiles.teams import TeamReduction, Teams, place

_VECTORS_IN_FLIGHT, _ELEMENTS_IN_FLIGHT = 4, 8
_NOWHERE = np.iinfo(np.int32).max
_POSITIONS = Elements(dtypes.INT64)

_smaller = device(lambda first, second: first if first < second or first != first else second)
_earliest = TeamReduction(_smaller, dtypes.INT32)


class Extent(NamedTuple):
    lines: I64
    length: I64
    groups: I32
    """Blocks for each piece."""
    pieces: I32
    piece_length: I32


def _identity(name: str, dtype: dtypes.DType) -> Any:
    if name in ("sum", "mean"):
        return dtype.type(0)
    low, high = (-np.inf, np.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return dtype.type(low if name.endswith("max") else high)


def build(variant: Variant) -> Any:
    run, along, own = variant.run, variant.along, variant.accumulator.type
    adding, averaging, locating = variant.name in ("sum", "mean"), variant.name == "mean", "arg" in variant.name
    seeking_largest = variant.name.endswith("max")
    xs, results = Elements(variant.source, run), Elements(variant.result)
    held, in_flight = 1 if along else run, _VECTORS_IN_FLIGHT if run > 1 else _ELEMENTS_IN_FLIGHT
    combine = add if adding else larger if seeking_largest else _smaller
    identity, reduction = _identity(variant.name, variant.accumulator), TeamReduction(combine, variant.accumulator)
    real = np.finfo(variant.accumulator).dtype.type if averaging else None
    axes = ("q",) * variant.rank

    class Lines(NamedTuple):
        address: Address
        strides: Annotated[tuple[int, ...], axes]
        step: I64

    @device
    def absorb(totals: Registers, positions: Registers, slot: int, value: Any, position: int) -> None:
        """A thread meets its elements in order, so only a strictly better one, or the first NaN, is located."""
        if locating:
            no_better = value <= totals[slot] if seeking_largest else value >= totals[slot]
            better = (not no_better) & (totals[slot] == totals[slot])
            positions[slot] = i32(position) if better else positions[slot]
            totals[slot] = value if better else totals[slot]
        else:
            totals[slot] = combine(totals[slot], value)

    @device
    def absorb_singly(totals: Registers, positions: Registers, start: int, first: int, end: int, stride: int) -> None:
        position = i32(first)
        while position < end:
            absorb(totals, positions, 0, own(xs.read(start + position * xs.size)), position)
            position = i32(position + stride)

    @device
    def absorb_run(totals: Registers, positions: Registers, words: Registers, position: int) -> None:
        values = registers(run, xs.value)
        xs.unpack(values, words)
        if along and not locating:
            subtotal = own(values[0])
            for j in unrolled(run - 1):
                subtotal = own(combine(subtotal, own(values[j + 1])))
            absorb(totals, positions, 0, subtotal, position)
        else:
            for j in unrolled(run):
                absorb(totals, positions, 0 if along else j, own(values[j]), position + j if along else position)

    @cuda.jit(launch_bounds=THREADS)
    def reduce_lines(
        x: Lines,
        shape: Annotated[tuple[int, ...], axes],
        extent: Extent,
        teams: Teams,
        values_to: Address,
        positions_to: Address,
        sources: Address,
        divisor: I64,
    ) -> None:
        team, member = place(teams)
        piece, group = divide(cuda.blockIdx.x, extent.groups)
        line, first = group * teams.per_block + team, piece * extent.piece_length
        start = x.address + offset_of(min(line, extent.lines - 1), shape, x.strides) + first * x.step
        length = i32(min(extent.length - first, extent.piece_length))
        totals, positions = registers(held, own), registers(held, i32)
        fill(totals, held, identity)
        fill(positions, held, 0)  # the answer if every element equals the identity

        # Along a line, the elements before the first aligned vector and after the last are read singly.
        head, count, step = i32(0), length, VECTOR_BYTES if along else x.step
        if along:
            head = i32(min(divide(-start & VECTOR_BYTES - 1, xs.size)[0], length))
            count = divide(length - head, run)[0]
            absorb_singly(totals, positions, start, member, head, teams.size)
        words, index = registers(in_flight * xs.words, u32), member
        while index < count:
            for i in unrolled(in_flight):
                if xs.nbytes < 4:
                    words[i] = 0
                clamped = min(i32(index + i * teams.size), i32(count - 1))
                xs.fetch(part(words, i * xs.words), start + head * xs.size + clamped * step)
            for i in unrolled(in_flight):
                if i32(index) < count:
                    absorb_run(totals, positions, part(words, i * xs.words), head + index * run if along else index)
                index = i32(index + teams.size)
        if along:
            absorb_singly(totals, positions, start, head + count * run + member, length, teams.size)

        for slot in unrolled(held):
            total = reduction.over(teams, totals[slot], identity, 0 if locating else slot)
            if locating:
                tied = totals[slot] == total or totals[slot] != totals[slot]
                positions[slot] = _earliest.over(teams, positions[slot] if tied else _NOWHERE, _NOWHERE, 1)
            totals[slot] = total / real(divisor) if averaging else total  # type: ignore[misc]
        if member == 0 and line < extent.lines:
            for slot in unrolled(held):
                row = line * held + slot
                if values_to:
                    results.write(values_to + (row * extent.pieces + piece) * results.size, totals[slot])
                if locating:
                    position = first + positions[slot]
                    if sources:
                        position = _POSITIONS.read(sources + (row * extent.length + position) * _POSITIONS.size)
                    _POSITIONS.write(positions_to + (row * extent.pieces + piece) * _POSITIONS.size, position)

    return reduce_lines
