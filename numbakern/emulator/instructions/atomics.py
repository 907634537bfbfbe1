"""`atom` and `red`. Lanes that name the same address take effect one after another."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from numbakern.emulator import state_spaces
from numbakern.emulator.control_flow import Handler
from numbakern.emulator.instructions.floats import extremum
from numbakern.emulator.instructions.load_store import ignore_hints, vector_length
from numbakern.emulator.instructions.logic import LOGIC
from numbakern.emulator.instructions.moves import interleaved
from numbakern.emulator.kernel_info import Trait
from numbakern.emulator.opcodes import instruction
from numbakern.emulator.operands import Instruction
from numbakern.emulator.ptx_types import DTYPES, FLOATS, Array, element, widen
from numbakern.emulator.rounding import flush, narrow
from numbakern.emulator.warps import ALL_LANES, Lanes, LockstepWarps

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


def _conflict_free_rounds(index: Array) -> Iterator[Lanes]:
    """Serialise conflicts: split the lanes into rounds, in none of which an address comes twice."""
    order = index.argsort(kind="stable")
    starts = np.flatnonzero(np.diff(index[order], prepend=-1))
    if len(starts) == len(index):
        yield ALL_LANES
        return
    ends = np.append(starts[1:], len(index))
    while len(starts):
        yield order[starts]
        unfinished = starts + 1 < ends
        starts, ends = starts[unfinished] + 1, ends[unfinished]


@instruction("atom", "red", types=DTYPES)
def atomic(op: Instruction) -> Handler:
    ignore_hints(op)
    op.has("noftz")
    name, dtype, line = op.choice(UPDATES), DTYPES[op.kind], op.statement.line
    dsts = op.dsts(0, op.kind) if op.name == "atom" else []
    first = 2 if dsts else 1
    where, length = state_spaces.address_operand(op, first - 1), vector_length(op, first)
    operands = [[op.read(part, op.kind) for part in op.parts(first + i)] for i in range(2 if name == "cas" else 1)]
    updates = [update_function(name, op.kind, in_global) for in_global in (False, True)]
    size = length * dtype.itemsize
    if dsts:
        op.needs(Trait.POLLS)

    def execute(warps: LockstepWarps) -> None:
        values = [interleaved([read(warps.registers) for read in readers])[warps.lanes] for readers in operands]
        before, accesses = np.empty_like(values[0]), where.translate(warps, size)
        for data, offsets, which in accesses:
            cells, index = data.view(dtype).reshape(-1, length), offsets // size
            update, positions = updates[data is not warps.wave.shared], np.arange(len(before))[which]
            for lanes in _conflict_free_rounds(index):
                old = before[positions[lanes]] = cells[index[lanes]]
                cells[index[lanes]] = update(old, *[value[positions[lanes]] for value in values])
        if dsts:
            warps.observe((line, accesses[0].offsets.tobytes(), before.tobytes()))
        else:
            warps.launch.progress += 1
        for dst, row in zip(dsts, before.T.copy(), strict=False):
            dst.scatter(warps, row)

    return execute
