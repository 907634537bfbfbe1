"""Barriers in shared memory. A copy that signals one lands only when some thread sees its phase complete."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from numbakern.emulator import spaces
from numbakern.emulator.blocks import Batch, Launch
from numbakern.emulator.crew import Crew
from numbakern.emulator.faults import Violation
from numbakern.emulator.formats import DTYPES, UNITS, unsigned
from numbakern.emulator.instructions.barriers import publish_writes
from numbakern.emulator.instructions.loads import ignore_hints, vector_length
from numbakern.emulator.operands import Instruction
from numbakern.emulator.program import Action, Pause, Step, Trait
from numbakern.emulator.syntax import Statement
from numbakern.emulator.table import instruction

_NBYTES = 8
_MAX_COUNT = (1 << 20) - 1


class Delivery(NamedTuple):
    """A copy in flight."""

    phase: int
    land: Callable[[], None]
    bulk: Statement | None
    """The instruction, if it is a bulk copy or a store from afar, which its block must outlive."""


class MBarrier:
    def __init__(self, launch: Launch, count: int) -> None:
        self.launch = launch
        self.expected = self.pending = count
        self.phase = self.bytes_due = 0
        self.deliveries: list[Delivery] = []

    def signal(self, arrivals: int = 0, nbytes: int = 0) -> None:
        """Count arrivals, and bytes to expect or (if negative) that have come."""
        self.pending -= arrivals
        self.bytes_due += nbytes
        if self.pending < 0:
            raise Violation(f"an mbarrier got more than the {self.expected} arrivals of one phase")
        if abs(self.bytes_due) > _MAX_COUNT:
            raise Violation(f"an mbarrier cannot count {self.bytes_due} bytes: the most is {_MAX_COUNT}")
        if self.pending == self.bytes_due == 0:
            self.pending = self.expected
            self.phase += 1
            self.launch.progress += 1

    def deliver(self, land: Callable[[], None], nbytes: int = 0, bulk: Statement | None = None) -> None:
        """Attach a copy to the current phase."""
        self.deliveries.append(Delivery(self.phase, land, bulk))
        if nbytes:
            self.signal(nbytes=-nbytes)

    def land_completed(self) -> None:
        while self.deliveries and self.deliveries[0].phase < self.phase:
            self.deliveries.pop(0).land()


class MBarriers:
    """The mbarriers of a batch, by their offset in its shared memory."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.by_offset: dict[int, MBarrier] = {}
        batch.on_block_exit.append(self._check_landed)

    def at(self, offset: int) -> MBarrier:
        if offset not in self.by_offset:
            block, within = divmod(offset, self.batch.stride)
            raise Violation(f"no mbarrier has been initialised at offset {within} of block {block} of the cluster")
        return self.by_offset[offset]

    def _check_landed(self, block: int) -> None:
        for offset, barrier in self.by_offset.items():
            for delivery in barrier.deliveries:
                if delivery.bulk and offset // self.batch.stride == block:
                    raise Violation(f"a block exits without waiting for {delivery.bulk} to write its shared memory")


def barrier_offsets(op: Instruction, position: int, space: str | None = None) -> Callable[[Crew], list[int]]:
    """Decode an mbarrier operand, to a function that gives its offset for each active lane."""
    op.needs(Trait.COOPERATES | Trait.ONE_CLUSTER)
    where = spaces.place(op, position, space)

    def offsets(crew: Crew) -> list[int]:
        pieces = where.locate(crew, _NBYTES)
        if len(pieces) > 1 or pieces[0].data is not crew.batch.shared:
            raise Violation("an mbarrier must lie in shared memory")
        return pieces[0].offsets.tolist()

    return offsets


def per_lane(op: Instruction, operand: int | str, kind: str) -> Callable[[Crew], list[int]]:
    """Decode an operand, to a function that gives its value in each active lane."""
    read = op.address(operand, kind)
    return lambda crew: read(crew.registers)[crew.lanes].tolist()


@instruction("mbarrier.init")
def initialise(op: Instruction) -> Step:
    offsets, counts = barrier_offsets(op, 0), per_lane(op, 1, "u32")

    def step(crew: Crew) -> None:
        for offset, count in zip(offsets(crew), counts(crew), strict=True):
            if not 1 <= count <= _MAX_COUNT:
                raise Violation(f"an mbarrier's count must be 1 to {_MAX_COUNT}, not {count}")
            crew.batch.state(MBarriers).by_offset[offset] = MBarrier(crew.launch, count)

    return step


@instruction("mbarrier.inval")
def invalidate(op: Instruction) -> Step:
    offsets = barrier_offsets(op, 0)

    def step(crew: Crew) -> None:
        for offset in offsets(crew):
            crew.batch.state(MBarriers).by_offset.pop(offset, None)

    return step


@instruction("mbarrier.expect_tx", "mbarrier.complete_tx")
def count_bytes(op: Instruction) -> Step:
    ignore_hints(op)
    offsets, sizes, sign = barrier_offsets(op, 0), per_lane(op, 1, "u32"), 1 if "expect" in op.name else -1

    def step(crew: Crew) -> None:
        for offset, nbytes in zip(offsets(crew), sizes(crew), strict=True):
            crew.batch.state(MBarriers).at(offset).signal(nbytes=sign * nbytes)

    return step


@instruction("mbarrier.arrive", "mbarrier.arrive_drop")
def arrive(op: Instruction) -> list[Action]:
    ignore_hints(op)
    op.has("noComplete")
    expects, drops = op.has("expect_tx"), op.name.endswith("drop")
    offsets, amounts = barrier_offsets(op, 1), per_lane(op, 2 if op.operands[2:] else "1", "u32")
    token = op.target(0, "b64") if op.operands[0] != "_" else None

    def step(crew: Crew) -> None:
        barriers, phases = crew.batch.state(MBarriers), []
        for offset, amount in zip(offsets(crew), amounts(crew), strict=True):
            barrier = barriers.at(offset)
            phases.append(barrier.phase)
            arrivals, nbytes = (1, amount) if expects else (amount, 0)
            barrier.expected -= arrivals * drops
            barrier.signal(arrivals, nbytes)
        publish_writes(crew)
        if token:
            token.scatter(crew, np.array(phases, np.uint64))

    return [step] if expects else [step, Pause()]


@instruction("st.async", types=DTYPES)
def store_and_signal(op: Instruction) -> Step:
    ignore_hints(op)
    op.choice(("mbarrier::complete_tx::bytes",))
    space, kind, statement = op.choice(("shared::cluster",)), unsigned(op.kind), op.statement
    size = vector_length(op, 1) * DTYPES[kind].itemsize
    destination, signals = spaces.place(op, 0, space), barrier_offsets(op, 2, space)
    readers = [op.read(part, kind) for part in op.parts(1)]

    def step(crew: Crew) -> None:
        batch, cells = crew.batch, crew.batch.shared.view(UNITS[size])
        values = np.stack([read(crew.registers)[crew.lanes] for read in readers], axis=1).view(UNITS[size])
        offsets = destination.locate(crew, size)[0].offsets.tolist()
        for offset, signal, value in zip(offsets, signals(crew), values, strict=True):
            if offset // batch.stride != signal // batch.stride:
                raise Violation("its mbarrier and its destination lie in different blocks")
            batch.state(MBarriers).at(signal).deliver(partial(cells.put, offset // size, value), size, statement)

    return step


@instruction("mbarrier.try_wait", "mbarrier.test_wait")
def wait(op: Instruction) -> Step:
    ignore_hints(op)
    kind = "u32" if op.has("parity") else "b64"  # a token is the number of its phase, so only its parity matters too
    offsets, phases, target = barrier_offsets(op, 1), per_lane(op, 2, kind), op.target(0, "pred")
    if "shared::cluster" in op.qualifiers:
        raise Violation("a thread can wait only on an mbarrier of its own block")

    def step(crew: Crew) -> None:
        barriers, places, awaited = crew.batch.state(MBarriers), offsets(crew), phases(crew)
        uniform = places.count(places[0]) == awaited.count(awaited[0]) == len(places)
        done = []
        for offset, phase in [(places[0], awaited[0])] if uniform else zip(places, awaited, strict=True):
            barrier = barriers.at(offset)
            done.append(bool((barrier.phase ^ phase) & 1))
            if done[-1]:
                barrier.land_completed()
            else:
                crew.spinning = True
        target.scatter(crew, np.array(done).repeat(len(places) // len(done)))

    return step
