"""`mbarrier` and `st.async`. A copy that an mbarrier tracks is written only when a thread sees its phase complete."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from numbakern.emulator import state_spaces
from numbakern.emulator.control_flow import Action, Handler, Yield
from numbakern.emulator.faults import Violation
from numbakern.emulator.instructions.barriers import release_shared_writes
from numbakern.emulator.instructions.load_store import ignore_hints, vector_length
from numbakern.emulator.kernel_info import Trait
from numbakern.emulator.launch import Launch, Wave
from numbakern.emulator.opcodes import instruction
from numbakern.emulator.operands import Instruction
from numbakern.emulator.parser import Statement
from numbakern.emulator.ptx_types import DTYPES, UNITS, unsigned
from numbakern.emulator.warps import LockstepWarps

_NBYTES = 8
_MAX_COUNT = (1 << 20) - 1


class AsyncCopy(NamedTuple):
    """A copy in flight."""

    phase: int
    complete: Callable[[], None]
    bulk: Statement | None
    """The instruction, if it is a bulk copy or an `st.async`, which its block must outlive."""


class MBarrier:
    def __init__(self, launch: Launch, count: int) -> None:
        self.launch = launch
        self.expected = self.pending = count
        self.phase = self.tx_count = 0
        self.copies: list[AsyncCopy] = []

    def update(self, arrivals: int = 0, nbytes: int = 0) -> None:
        """Count arrivals, and add to the tx-count: bytes to expect or, if negative, bytes that have come."""
        self.pending -= arrivals
        self.tx_count += nbytes
        if self.pending < 0:
            raise Violation(f"an mbarrier got more than the {self.expected} arrivals of one phase")
        if abs(self.tx_count) > _MAX_COUNT:
            raise Violation(f"an mbarrier cannot count {self.tx_count} bytes: the most is {_MAX_COUNT}")
        if self.pending == self.tx_count == 0:
            self.pending = self.expected
            self.phase += 1
            self.launch.progress += 1

    def track(self, complete: Callable[[], None], nbytes: int = 0, bulk: Statement | None = None) -> None:
        """Attach a copy to the current phase."""
        self.copies.append(AsyncCopy(self.phase, complete, bulk))
        if nbytes:
            self.update(nbytes=-nbytes)

    def complete_copies(self) -> None:
        while self.copies and self.copies[0].phase < self.phase:
            self.copies.pop(0).complete()


class MBarriers:
    """The mbarriers of a wave, by their offset in its shared memory."""

    def __init__(self, wave: Wave) -> None:
        self.wave = wave
        self.by_offset: dict[int, MBarrier] = {}
        wave.on_block_exit.append(self._check_completed)

    def at(self, offset: int) -> MBarrier:
        if offset not in self.by_offset:
            block, within = divmod(offset, self.wave.stride)
            raise Violation(f"no mbarrier has been initialised at offset {within} of block {block} of the cluster")
        return self.by_offset[offset]

    def _check_completed(self, block: int) -> None:
        for offset, barrier in self.by_offset.items():
            for copy in barrier.copies:
                if copy.bulk and offset // self.wave.stride == block:
                    raise Violation(f"a block exits without waiting for {copy.bulk} to write its shared memory")


def barrier_offsets(op: Instruction, position: int, space: str | None = None) -> Callable[[LockstepWarps], list[int]]:
    """Decode an mbarrier operand, to a function that gives its offset for each active lane."""
    op.needs(Trait.COOPERATES | Trait.ONE_CLUSTER)
    where = state_spaces.address_operand(op, position, space)

    def offsets(warps: LockstepWarps) -> list[int]:
        accesses = where.translate(warps, _NBYTES)
        if len(accesses) > 1 or accesses[0].data is not warps.wave.shared:
            raise Violation("an mbarrier must lie in shared memory")
        return accesses[0].offsets.tolist()

    return offsets


def per_lane(op: Instruction, operand: int | str, kind: str) -> Callable[[LockstepWarps], list[int]]:
    """Decode an operand, to a function that gives its value in each active lane."""
    read = op.address(operand, kind)
    return lambda warps: read(warps.registers)[warps.lanes].tolist()


@instruction("mbarrier.init")
def initialise(op: Instruction) -> Handler:
    offsets, counts = barrier_offsets(op, 0), per_lane(op, 1, "u32")

    def execute(warps: LockstepWarps) -> None:
        for offset, count in zip(offsets(warps), counts(warps), strict=True):
            if not 1 <= count <= _MAX_COUNT:
                raise Violation(f"an mbarrier's count must be 1 to {_MAX_COUNT}, not {count}")
            warps.wave.state(MBarriers).by_offset[offset] = MBarrier(warps.launch, count)

    return execute


@instruction("mbarrier.inval")
def invalidate(op: Instruction) -> Handler:
    offsets = barrier_offsets(op, 0)

    def execute(warps: LockstepWarps) -> None:
        for offset in offsets(warps):
            warps.wave.state(MBarriers).by_offset.pop(offset, None)

    return execute


@instruction("mbarrier.expect_tx", "mbarrier.complete_tx")
def update_tx_count(op: Instruction) -> Handler:
    ignore_hints(op)
    offsets, sizes, sign = barrier_offsets(op, 0), per_lane(op, 1, "u32"), 1 if "expect" in op.name else -1

    def execute(warps: LockstepWarps) -> None:
        for offset, nbytes in zip(offsets(warps), sizes(warps), strict=True):
            warps.wave.state(MBarriers).at(offset).update(nbytes=sign * nbytes)

    return execute


@instruction("mbarrier.arrive", "mbarrier.arrive_drop")
def arrive(op: Instruction) -> list[Action]:
    ignore_hints(op)
    op.has("noComplete")
    expects, drops = op.has("expect_tx"), op.name.endswith("drop")
    offsets, amounts = barrier_offsets(op, 1), per_lane(op, 2 if op.operands[2:] else "1", "u32")
    token = op.dst(0, "b64") if op.operands[0] != "_" else None

    def execute(warps: LockstepWarps) -> None:
        barriers, phases = warps.wave.state(MBarriers), []
        for offset, amount in zip(offsets(warps), amounts(warps), strict=True):
            barrier = barriers.at(offset)
            phases.append(barrier.phase)
            arrivals, nbytes = (1, amount) if expects else (amount, 0)
            barrier.expected -= arrivals * drops
            barrier.update(arrivals, nbytes)
        release_shared_writes(warps)
        if token:
            token.scatter(warps, np.array(phases, np.uint64))

    return [execute] if expects else [execute, Yield()]


@instruction("st.async", types=DTYPES)
def st_async(op: Instruction) -> Handler:
    ignore_hints(op)
    op.choice(("mbarrier::complete_tx::bytes",))
    space, kind, statement = op.choice(("shared::cluster",)), unsigned(op.kind), op.statement
    size = vector_length(op, 1) * DTYPES[kind].itemsize
    destination, mbarriers = state_spaces.address_operand(op, 0, space), barrier_offsets(op, 2, space)
    readers = [op.read(part, kind) for part in op.parts(1)]

    def execute(warps: LockstepWarps) -> None:
        wave, cells = warps.wave, warps.wave.shared.view(UNITS[size])
        values = np.stack([read(warps.registers)[warps.lanes] for read in readers], axis=1).view(UNITS[size])
        offsets = destination.translate(warps, size)[0].offsets.tolist()
        for offset, mbarrier, value in zip(offsets, mbarriers(warps), values, strict=True):
            if offset // wave.stride != mbarrier // wave.stride:
                raise Violation("the mbarrier and the destination lie in different blocks")
            wave.state(MBarriers).at(mbarrier).track(partial(cells.put, offset // size, value), size, statement)

    return execute


@instruction("mbarrier.try_wait", "mbarrier.test_wait")
def wait(op: Instruction) -> Handler:
    ignore_hints(op)
    kind = "u32" if op.has("parity") else "b64"  # a token is the number of its phase, so only its parity matters too
    offsets, phases, dst = barrier_offsets(op, 1), per_lane(op, 2, kind), op.dst(0, "pred")
    if "shared::cluster" in op.qualifiers:
        raise Violation("a thread can wait only on an mbarrier of its own block")

    def execute(warps: LockstepWarps) -> None:
        barriers, addresses, awaited = warps.wave.state(MBarriers), offsets(warps), phases(warps)
        uniform = addresses.count(addresses[0]) == awaited.count(awaited[0]) == len(addresses)
        done = []
        for offset, phase in [(addresses[0], awaited[0])] if uniform else zip(addresses, awaited, strict=True):
            barrier = barriers.at(offset)
            done.append(bool((barrier.phase ^ phase) & 1))
            if done[-1]:
                barrier.complete_copies()
            else:
                warps.spinning = True
        dst.scatter(warps, np.array(done).repeat(len(addresses) // len(done)))

    return execute
