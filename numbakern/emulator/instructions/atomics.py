"""Atomic operations. Lanes that name the same address take effect one after another."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from numbakern.emulator import spaces
from numbakern.emulator.crew import EVERY, Crew, Lanes
from numbakern.emulator.formats import DTYPES, FLOATS, Array, element, widen
from numbakern.emulator.instructions.bits import LOGIC
from numbakern.emulator.instructions.floats import extremum
from numbakern.emulator.instructions.loads import ignore_hints, vector_length
from numbakern.emulator.instructions.moves import interleaved
from numbakern.emulator.operands import Instruction
from numbakern.emulator.program import Step, Trait
from numbakern.emulator.rounding import flush, narrow
from numbakern.emulator.table import instruction

Update = Callable[..., Any]

UPDATES: dict[str, Update] = {
    **LOGIC,
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
    "exch": lambda old, new: new,
    "cas": lambda old, expected, new: np.where(old == expected, new, old),
}


def update_function(name: str, kind: str, in_global: bool) -> Update:
    """The new value of memory, from the old one and the operands."""
    if kind not in FLOATS:
        return UPDATES[name]
    function, part = extremum(name) if name in ("min", "max") else UPDATES[name], element(kind)
    if kind == "f32" and in_global:
        return lambda old, new: flush(function(flush(old), flush(new)))
    if kind in ("f32", "f64"):
        return function
    return lambda old, new: narrow(function(widen(old, part), widen(new, part)), part).view(old.dtype)


def _turns(index: Array) -> Iterator[Lanes]:
    """Split the accesses into turns, in none of which an address comes twice."""
    order = index.argsort(kind="stable")
    starts = np.flatnonzero(np.diff(index[order], prepend=-1))
    if len(starts) == len(index):
        yield EVERY
        return
    ends = np.append(starts[1:], len(index))
    while len(starts):
        yield order[starts]
        unfinished = starts + 1 < ends
        starts, ends = starts[unfinished] + 1, ends[unfinished]


@instruction("atom", "red", types=DTYPES)
def atomic(op: Instruction) -> Step:
    ignore_hints(op)
    op.has("noftz")
    name, dtype, line = op.choice(UPDATES), DTYPES[op.kind], op.statement.line
    targets = op.targets(0, op.kind) if op.name == "atom" else []
    first = 2 if targets else 1
    where, length = spaces.place(op, first - 1), vector_length(op, first)
    operands = [[op.read(part, op.kind) for part in op.parts(first + i)] for i in range(2 if name == "cas" else 1)]
    updates = [update_function(name, op.kind, in_global) for in_global in (False, True)]
    size = length * dtype.itemsize
    if targets:
        op.needs(Trait.POLLS)

    def step(crew: Crew) -> None:
        values = [interleaved([read(crew.registers) for read in readers])[crew.lanes] for readers in operands]
        before, pieces = np.empty_like(values[0]), where.locate(crew, size)
        for data, offsets, which in pieces:
            cells, index = data.view(dtype).reshape(-1, length), offsets // size
            update, positions = updates[data is not crew.batch.shared], np.arange(len(before))[which]
            for turn in _turns(index):
                old = before[positions[turn]] = cells[index[turn]]
                cells[index[turn]] = update(old, *[value[positions[turn]] for value in values])
        if targets:
            crew.observe((line, pieces[0].offsets.tobytes(), before.tobytes()))
        else:
            crew.launch.progress += 1
        for target, row in zip(targets, before.T.copy(), strict=False):
            target.scatter(crew, row)

    return step
