"""Scatters that give the same bits on every run. They use no atomics: the entries come stably sorted by their slots.

    assign:  target[slot] = the last of the slot's rows
    reduce:  target[slot] = apply(target[slot], row ∘ row ∘ ... ∘ row)        in the entries' order
    fold:    target[slot] = apply(apply(apply(target[slot], row), row), ...)  where the terms cannot be grouped

In the segmented reduction, a thread takes one column of a chunk of entries, so its work does not depend on their skew.
It applies each run of equal slots that starts in its chunk. What continues a run from the chunk before is its *carry*.
The carries are the entries of the next launch, which has a 32nd as many.
"""

from dataclasses import dataclass
from typing import Any

from numba import cuda

from numbakern.arrays.scatter.combine import combination
from numbakern.arrays.scatter.params import CHUNK, THREADS, ScatterConfig, scatter_params
from numbakern.base import dtypes
from numbakern.compiler.language import Registers, Static, device, i64, part, registers, u32, unrolled
from numbakern.compiler.parameters import Address
from numbakern.ptx.arithmetic import divide_wide
from numbakern.tiles.elements import Elements
from numbakern.tiles.order import offset_of

_ORDER = Elements(dtypes.INT64)
_IN_FLIGHT = 8


@dataclass(frozen=True)
class Entries(Static):
    slots: Elements

    @device
    def locate(self, p: Any, groups: int) -> tuple[int, int]:
        """This thread's group of entries, and its column. The group is -1 if it has no work."""
        high, low = divide_wide(cuda.blockIdx.x * THREADS + cuda.threadIdx.x, groups if p.across else p.columns)
        group, column = (low, high) if p.across else (high, low)
        return group if group < groups and column < p.columns else -1, column

    @device
    def slot(self, p: Any, entry: int) -> int:
        inside = 0 <= entry < p.entries
        return self.slots.read(p.slots + entry * self.slots.size) if inside else self.slots.value(-1)

    @device
    def row(self, p: Any, entry: int) -> int:
        return _ORDER.read(p.order + min(entry, p.entries - 1) * _ORDER.size) if p.order else entry


@device
def _columns(p: Any, column: int) -> tuple[int, int]:
    """The addresses of a column in the first rows of the source and the target."""
    source, target = offset_of(column, p.shape, p.source.strides), offset_of(column, p.shape, p.target.strides)
    return p.source.address + source, p.target.address + target


def build_assign(config: ScatterConfig) -> Any:
    entries, unit = Entries(Elements(config.slot)), Elements(config.target)
    params: Any = scatter_params(config.rank)

    @cuda.jit(launch_bounds=THREADS)
    def scatter(p: params) -> None:
        entry, column = entries.locate(p, p.entries)
        if entry < 0:
            return
        slot, row, words = entries.slot(p, entry), entries.row(p, entry), registers(unit.words, u32)
        if slot >= 0 and not (p.order and slot == entries.slot(p, entry + 1)):
            source, target = _columns(p, column)
            unit.fetch(words, source + row * p.source_pitch)
            unit.put(target + slot * p.target_pitch, words)

    return scatter


def build_fold(config: ScatterConfig) -> Any:
    sources, targets = Elements(config.source), Elements(config.target)
    params: Any = scatter_params(config.rank)
    entries, apply = Entries(Elements(config.slot)), combination(config.apply, config.source)
    cast = device((lambda value: value != 0) if config.target == dtypes.BOOL else (lambda value: value.real))

    @cuda.jit(launch_bounds=THREADS)
    def segment_fold(p: params) -> None:
        """The thread of a slot's first entry takes all of them, and casts to the target's dtype after each."""
        entry, column = entries.locate(p, p.entries)
        slot = entries.slot(p, entry)
        if slot >= 0 and slot != entries.slot(p, entry - 1):
            source, target = _columns(p, column)
            target += slot * p.target_pitch
            while entries.slot(p, entry) == slot:
                term = sources.read(source + entries.row(p, entry) * p.source_pitch)
                targets.write(target, cast(apply(sources.value(targets.read(target)), term)))
                entry += 1

    return segment_fold


def build_reduce(config: ScatterConfig) -> Any:
    vec_size, wide, slots = config.vec_size, dtypes.computed_as(config.source), Elements(config.slot)
    params: Any = scatter_params(config.rank)
    sources, targets, carry = (Elements(dtype, vec_size) for dtype in (config.source, config.target, wide))
    combine, apply = (combination(name, wide) for name in (config.combine, config.apply))
    entries = Entries(slots)

    @device
    def finish(acc: Registers, target: int, carried: bool, carry_address: int) -> None:
        if carried:
            carry.store(carry_address, acc)
        else:
            old = registers(vec_size, targets.value)
            targets.load(old, target)
            for i in unrolled(vec_size):
                acc[i] = apply(carry.value(old[i]), acc[i])
            targets.store(target, acc)

    @cuda.jit(launch_bounds=THREADS)
    def segment_reduce(p: params, carries: Address, carry_slots: Address) -> None:
        chunk, column = entries.locate(p, (p.entries + CHUNK - 1) // CHUNK)
        if chunk < 0:
            return
        source, target = _columns(p, column)
        first, carry_address = chunk * CHUNK, carries + (chunk * p.columns + column) * carry.nbytes
        continued = entries.slot(p, first - 1)
        if column == 0:
            slots.write(carry_slots + chunk * slots.size, continued if continued == entries.slot(p, first) else -1)

        own, rows = registers(_IN_FLIGHT, slots.value), registers(_IN_FLIGHT, i64)
        words = registers(_IN_FLIGHT * sources.words, u32)
        acc, values, current = registers(vec_size, carry.value), registers(vec_size, carry.value), slots.value(-1)
        end = min(first + CHUNK, p.entries)
        while first < end:
            for i in unrolled(_IN_FLIGHT):
                own[i], rows[i] = entries.slot(p, first + i), entries.row(p, first + i)
            for i in unrolled(_IN_FLIGHT):
                if own[i] >= 0:
                    sources.fetch(part(words, i * sources.words), source + rows[i] * p.source_pitch)
            for i in unrolled(_IN_FLIGHT):
                if own[i] != current and current >= 0:
                    finish(acc, target + current * p.target_pitch, current == continued, carry_address)
                sources.unpack(values, part(words, i * sources.words))
                for j in unrolled(vec_size):
                    acc[j] = carry.value(combine(acc[j], values[j])) if own[i] == current else values[j]
                current = own[i]
            first += _IN_FLIGHT
        if current >= 0:
            finish(acc, target + current * p.target_pitch, current == continued, carry_address)

    return segment_reduce
