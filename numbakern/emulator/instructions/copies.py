"""`cp.async`: each thread's small copies from global to shared memory, which land when that thread waits."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from numbakern.emulator import spaces
from numbakern.emulator.crew import EVERY, Crew
from numbakern.emulator.faults import Violation
from numbakern.emulator.formats import DTYPES, UNITS, Array, poisoned
from numbakern.emulator.instructions.loads import ignore_hints
from numbakern.emulator.instructions.mbarriers import MBarriers, barrier_offsets
from numbakern.emulator.operands import Instruction
from numbakern.emulator.program import Reader, Step
from numbakern.emulator.table import instruction


@dataclass(eq=False)
class _Copy:
    """The part of one instruction that is still in flight. Each array has an entry for each of `lanes`."""

    lanes: Array
    groups: Array
    offsets: Array
    values: Array


class _Queue:
    def __init__(self, crew: Crew) -> None:
        self.committed = np.zeros(crew.width, np.int64)
        self.copies: list[_Copy] = []

    def land(self, crew: Crew, before: Array, copies: list[_Copy] | None = None) -> None:
        """Complete each lane's copies whose group is numbered below its entry in `before`."""
        for copy in self.copies if copies is None else copies:
            due = copy.groups < before.take(copy.lanes)
            count = np.count_nonzero(due)
            if not count:
                continue
            which = EVERY if count == len(due) else due
            piece = spaces.Piece(crew.batch.shared, copy.offsets[which], EVERY)
            spaces.store(crew, copy.lanes[which], [piece], copy.values[which])
            rest = slice(0) if count == len(due) else ~due
            copy.lanes, copy.groups = copy.lanes[rest], copy.groups[rest]
            copy.offsets, copy.values = copy.offsets[rest], copy.values[rest]
        self.copies = [copy for copy in self.copies if len(copy.lanes)]


def _source_size(op: Instruction, size: int) -> Reader | None:
    """How many bytes each lane reads, if an operand says: a count, or a predicate that means none."""
    if len(op.operands) - op.has("L2::cache_hint") < 4:
        return None
    symbol = op.scope.find(op.operands[3].lstrip("!"))
    if symbol and op.scope.slots.program.dtypes[symbol.slot] == DTYPES["pred"]:
        ignored = op.read(3, "pred")
        return lambda registers: np.where(ignored(registers), 0, size)
    return op.read(3, "u32")


def _read_partly(crew: Crew, source: spaces.Place, size: int, wanted: Array) -> Array:
    """Read the first `wanted` bytes of each lane's source, and fill up with zeros."""
    lanes, values = crew.index[crew.lanes], np.zeros(len(wanted), UNITS[size])
    if wanted[worst := wanted.argmax()] > size:
        raise Violation(f"it reads {wanted[worst]} bytes for a copy of {size}", int(lanes[worst]))
    if (whole := (wanted == size).nonzero()[0]).size:
        values[whole] = spaces.load(source.locate(crew, size, lanes[whole]), size)
    if (ragged := ((wanted > 0) & (wanted < size)).nonzero()[0]).size:
        starts = source.address(crew.registers)[lanes[ragged]]
        spaces.check_alignment(crew, lanes[ragged], starts, size, "global")
        rows, columns = (np.arange(size) < wanted[ragged, None]).nonzero()
        pieces = spaces.in_global(crew, lanes[ragged][rows], starts[rows] + columns.astype(np.uint64), 1)
        values.view(np.uint8).reshape(-1, size)[ragged[rows], columns] = spaces.load(pieces, 1)
    return values


@instruction("cp.async.ca", "cp.async.cg")
def copy_async(op: Instruction) -> Step:
    ignore_hints(op)
    op.has("shared", "shared::cta", "global")
    destination, source, size = spaces.place(op, 0, "shared"), spaces.place(op, 1, "global"), op.constant(2)
    if size not in ((16,) if op.name.endswith("cg") else (4, 8, 16)):
        raise Violation(f"it cannot copy {size} bytes")
    wanted, poison = _source_size(op, size), poisoned(1, UNITS[size])

    def step(crew: Crew) -> None:
        if wanted:
            values = _read_partly(crew, source, size, wanted(crew.registers)[crew.lanes])
        else:
            values = spaces.load(source.locate(crew, size), size)
        queue, lanes, offsets = crew.state(_Queue), crew.index[crew.lanes], destination.locate(crew, size)[0].offsets
        crew.batch.shared.view(poison.dtype).put(offsets // size, poison)
        queue.copies.append(_Copy(lanes, queue.committed.take(lanes), offsets, values))

    return step


def _commit(crew: Crew) -> None:
    crew.state(_Queue).committed += crew.mask


@instruction("cp.async.commit_group")
def commit(op: Instruction) -> Step:
    return _commit


@instruction("cp.async.wait_group", "cp.async.wait_all")
def wait(op: Instruction) -> Step:
    everything = op.name.endswith("all")
    allowed = 0 if everything else op.constant(0)

    def step(crew: Crew) -> None:
        if everything:
            _commit(crew)
        queue = crew.state(_Queue)
        queue.land(crew, (queue.committed - allowed) * crew.mask)

    return step


@instruction("cp.async.mbarrier.arrive")
def arrive_when_done(op: Instruction) -> Step:
    offsets, counts = barrier_offsets(op, 0), op.has("noinc")

    def step(crew: Crew) -> None:
        queue, places = crew.state(_Queue), np.array(offsets(crew))
        for offset in np.unique(places).tolist():
            barrier, lanes = crew.batch.state(MBarriers).at(offset), crew.index[crew.lanes][places == offset]
            before = np.zeros_like(queue.committed)
            before[lanes] = queue.committed[lanes] + 1
            barrier.deliver(partial(queue.land, crew, before, list(queue.copies)))
            if counts:
                barrier.signal(len(lanes))

    return step
