"""`cp.async`: each thread's small copies from global to shared memory, which complete when that thread waits."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from numbakern.emulator import state_spaces
from numbakern.emulator.control_flow import Handler, Reader
from numbakern.emulator.faults import Violation
from numbakern.emulator.instructions.load_store import ignore_hints
from numbakern.emulator.instructions.mbarriers import MBarriers, barrier_offsets
from numbakern.emulator.opcodes import instruction
from numbakern.emulator.operands import Instruction
from numbakern.emulator.ptx_types import DTYPES, UNITS, Array, poisoned
from numbakern.emulator.warps import ALL_LANES, LockstepWarps


@dataclass(eq=False)
class _Copy:
    """The part of one instruction that is still in flight. Each array has an entry for each of `lanes`."""

    lanes: Array
    groups: Array
    offsets: Array
    values: Array


class _Queue:
    def __init__(self, warps: LockstepWarps) -> None:
        self.committed = np.zeros(warps.width, np.int64)
        self.copies: list[_Copy] = []

    def complete(self, warps: LockstepWarps, before: Array, copies: list[_Copy] | None = None) -> None:
        """Complete each lane's copies whose group is numbered below its entry in `before`."""
        for copy in self.copies if copies is None else copies:
            due = copy.groups < before.take(copy.lanes)
            count = np.count_nonzero(due)
            if not count:
                continue
            which = ALL_LANES if count == len(due) else due
            access = state_spaces.Access(warps.wave.shared, copy.offsets[which], ALL_LANES)
            state_spaces.store(warps, copy.lanes[which], [access], copy.values[which])
            rest = slice(0) if count == len(due) else ~due
            copy.lanes, copy.groups = copy.lanes[rest], copy.groups[rest]
            copy.offsets, copy.values = copy.offsets[rest], copy.values[rest]
        self.copies = [copy for copy in self.copies if len(copy.lanes)]


def _source_size(op: Instruction, size: int) -> Reader | None:
    """How many bytes each lane reads, if an operand says: a count, or a predicate that means none."""
    if len(op.operands) - op.has("L2::cache_hint") < 4:
        return None
    symbol = op.scope.find(op.operands[3].lstrip("!"))
    if symbol and op.scope.allocator.kernel.dtypes[symbol.slot] == DTYPES["pred"]:
        ignored = op.read(3, "pred")
        return lambda registers: np.where(ignored(registers), 0, size)
    return op.read(3, "u32")


def _read_partly(warps: LockstepWarps, source: state_spaces.AddressOperand, size: int, wanted: Array) -> Array:
    """Read the first `wanted` bytes of each lane's source, and fill up with zeros."""
    lanes, values = warps.index[warps.lanes], np.zeros(len(wanted), UNITS[size])
    if wanted[worst := wanted.argmax()] > size:
        raise Violation(f"the instruction reads {wanted[worst]} bytes for a copy of {size}", int(lanes[worst]))
    if (whole := (wanted == size).nonzero()[0]).size:
        values[whole] = state_spaces.load(source.translate(warps, size, lanes[whole]), size)
    if (ragged := ((wanted > 0) & (wanted < size)).nonzero()[0]).size:
        starts = source.address(warps.registers)[lanes[ragged]]
        state_spaces.check_alignment(warps, lanes[ragged], starts, size, "global")
        rows, columns = (np.arange(size) < wanted[ragged, None]).nonzero()
        accesses = state_spaces.in_global(warps, lanes[ragged][rows], starts[rows] + columns.astype(np.uint64), 1)
        values.view(np.uint8).reshape(-1, size)[ragged[rows], columns] = state_spaces.load(accesses, 1)
    return values


@instruction("cp.async.ca", "cp.async.cg")
def cp_async(op: Instruction) -> Handler:
    ignore_hints(op)
    op.has("shared", "shared::cta", "global")
    destination, source, size = (
        state_spaces.address_operand(op, 0, "shared"),
        state_spaces.address_operand(op, 1, "global"),
        op.constant(2),
    )
    if size not in ((16,) if op.name.endswith("cg") else (4, 8, 16)):
        raise Violation(f"the instruction cannot copy {size} bytes")
    wanted, poison = _source_size(op, size), poisoned(1, UNITS[size])

    def execute(warps: LockstepWarps) -> None:
        if wanted:
            values = _read_partly(warps, source, size, wanted(warps.registers)[warps.lanes])
        else:
            values = state_spaces.load(source.translate(warps, size), size)
        queue, lanes, offsets = (
            warps.state(_Queue),
            warps.index[warps.lanes],
            destination.translate(warps, size)[0].offsets,
        )
        warps.wave.shared.view(poison.dtype).put(offsets // size, poison)
        queue.copies.append(_Copy(lanes, queue.committed.take(lanes), offsets, values))

    return execute


def _commit(warps: LockstepWarps) -> None:
    warps.state(_Queue).committed += warps.active_mask


@instruction("cp.async.commit_group")
def commit(op: Instruction) -> Handler:
    return _commit


@instruction("cp.async.wait_group", "cp.async.wait_all")
def wait(op: Instruction) -> Handler:
    everything = op.name.endswith("all")
    allowed = 0 if everything else op.constant(0)

    def execute(warps: LockstepWarps) -> None:
        if everything:
            _commit(warps)
        queue = warps.state(_Queue)
        queue.complete(warps, (queue.committed - allowed) * warps.active_mask)

    return execute


@instruction("cp.async.mbarrier.arrive")
def mbarrier_arrive(op: Instruction) -> Handler:
    offsets, counts = barrier_offsets(op, 0), op.has("noinc")

    def execute(warps: LockstepWarps) -> None:
        queue, addresses = warps.state(_Queue), np.array(offsets(warps))
        for offset in np.unique(addresses).tolist():
            barrier, lanes = warps.wave.state(MBarriers).at(offset), warps.index[warps.lanes][addresses == offset]
            before = np.zeros_like(queue.committed)
            before[lanes] = queue.committed[lanes] + 1
            barrier.track(partial(queue.complete, warps, before, list(queue.copies)))
            if writes := warps.wave.generic_writes:  # the arrival orders the copies before whoever waits for it
                barrier.track(partial(writes.synchronise, offset // warps.wave.stride))
            if counts:
                barrier.update(len(lanes))

    return execute
