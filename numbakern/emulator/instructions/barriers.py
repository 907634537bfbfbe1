"""The sixteen barriers of each block, and the barrier of a cluster."""

import numpy as np

from numbakern.emulator.blocks import Batch
from numbakern.emulator.crew import Crew
from numbakern.emulator.faults import Violation
from numbakern.emulator.formats import WARP, Array
from numbakern.emulator.instructions.warps import ballot, live_lanes_meet
from numbakern.emulator.operands import Instruction
from numbakern.emulator.program import Action, Gate, Pause, Trait
from numbakern.emulator.table import instruction

_PER_BLOCK = 16
_WHOLE_BLOCK = 0


class _Barriers:
    """Every barrier of a batch. Barrier `i` of block `b` has the key `16 b + i`."""

    def __init__(self, batch: Batch) -> None:
        self.batch, self.exits = batch, batch.exits
        self.size = _PER_BLOCK * len(batch.blocks)
        self.arrived, self.expected, self.generation = np.zeros((3, self.size), np.int64)
        self.tally, self.outcome = np.zeros((2, 2, self.size), np.int64)
        """The false and the true votes of `bar.red`: so far, and when the barrier last opened."""

    def settle(self) -> None:
        """Open the barriers at which everyone has arrived. With no thread count, exited threads are excused."""
        self.exits = self.batch.exits
        needed = np.where(self.expected == _WHOLE_BLOCK, self.batch.live.repeat(_PER_BLOCK), self.expected)
        full = ((self.arrived >= needed) & (self.arrived > 0)).nonzero()[0]
        if full.size:
            if np.count_nonzero(extra := self.arrived[full] > needed[full]):
                key = full[extra.argmax()]
                raise Violation(
                    f"{self.arrived[key]} threads came to barrier {key % _PER_BLOCK}, which expects {needed[key]}"
                )
            self.generation[full] += 1
            self.outcome[:, full] = self.tally[:, full]
            self.arrived[full] = self.tally[:, full] = 0


class _Tickets:
    """The barrier at which each lane last arrived, and its generation then."""

    def __init__(self, crew: Crew) -> None:
        self.key, self.generation, self.cluster_generation = np.zeros((3, crew.width), np.int64)


def publish_writes(crew: Crew) -> None:
    """Note that the crew has signalled other warps, which may now rely on what was written to shared memory."""
    if crew.batch.recent:
        crew.batch.recent.synchronise(crew.home)


def _opened(crew: Crew) -> Array:
    barriers, tickets = crew.batch.state(_Barriers), crew.state(_Tickets)
    if barriers.exits != crew.batch.exits:
        barriers.settle()
    return crew.mask & (barriers.generation.take(tickets.key) > tickets.generation)


@instruction("bar", "barrier")
def barrier(op: Instruction) -> list[Action]:
    op.has("cta", "aligned")
    op.needs(Trait.COOPERATES)
    action = op.choice(("sync", "arrive", "red"))
    operands = op.operands[1:-1] if action == "red" else op.operands
    name, count = op.read(operands[0], "u32"), op.read(operands[1], "u32") if operands[1:] else None
    vote = op.read(op.operands[-1], "pred") if action == "red" else None

    def arrive(crew: Crew) -> None:
        barriers, tickets, lanes = crew.batch.state(_Barriers), crew.state(_Tickets), crew.lanes
        names = name(crew.registers)[lanes]
        if (highest := names[names.argmax()]) >= _PER_BLOCK:
            raise Violation(f"a block has barriers 0 to {_PER_BLOCK - 1}, not {highest}")
        keys = crew.block[lanes] * _PER_BLOCK + names
        tickets.key[lanes], tickets.generation[lanes] = keys, barriers.generation.take(keys)
        if vote:
            np.add.at(barriers.tally, (vote(crew.registers)[lanes].astype(np.int64), keys), 1)
        if count:
            _arrive_by_warp(crew, barriers, keys, count(crew.registers)[lanes])
        else:
            barriers.expected[keys] = _WHOLE_BLOCK
            barriers.arrived += np.bincount(keys, minlength=barriers.size)
        publish_writes(crew)
        barriers.settle()

    actions: list[Action] = [Gate(live_lanes_meet), arrive] if count else [arrive]
    if action != "red":
        return [*actions, Pause() if action == "arrive" else Gate(_opened)]
    reduction, target = op.choice(("popc", "and", "or")), op.target(0, op.kind)

    def report(crew: Crew) -> None:
        against, in_favour = crew.batch.state(_Barriers).outcome[:, crew.state(_Tickets).key]
        target.write(crew, {"popc": in_favour.astype(np.uint32), "and": against == 0, "or": in_favour > 0}[reduction])

    return [*actions, Gate(_opened), report]


def _arrive_by_warp(crew: Crew, barriers: _Barriers, keys: Array, counts: Array) -> None:
    """With a thread count, a warp counts as 32 threads however many of its lanes are left."""
    if np.count_nonzero(wrong := (counts % WARP != 0) | (counts == 0)):
        raise Violation(f"a barrier's thread count must be a positive multiple of {WARP}, not {counts[wrong.argmax()]}")
    earlier = barriers.expected.take(keys)
    if np.count_nonzero(differs := (barriers.arrived.take(keys) > 0) & (earlier != counts) & (earlier != _WHOLE_BLOCK)):
        at = differs.argmax()
        raise Violation(f"it expects {counts[at]} threads at a barrier where others expect {earlier[at]}")
    barriers.expected[keys] = counts
    leaders = (ballot(crew.mask) & (1 << crew.lane) - 1 == 0)[crew.lanes]
    barriers.arrived += WARP * np.bincount(keys[leaders], minlength=barriers.size)


class _ClusterBarrier:
    def __init__(self, batch: Batch) -> None:
        self.generation = 0
        self.arrived: dict[Crew, Array] = {}


@instruction("barrier.cluster")
def cluster_barrier(op: Instruction) -> list[Action]:
    op.has("aligned", "release", "acquire", "relaxed")
    op.needs(Trait.COOPERATES | Trait.ONE_CLUSTER)

    def settled(crew: Crew) -> _ClusterBarrier:
        state = crew.batch.state(_ClusterBarrier)
        present = sum(np.count_nonzero(mask & other.live) for other, mask in state.arrived.items())
        if present == crew.batch.live.sum():
            state.generation += 1
            state.arrived.clear()
        return state

    def arrive(crew: Crew) -> None:
        state = crew.batch.state(_ClusterBarrier)
        before = state.arrived.get(crew, np.zeros_like(crew.mask))
        if np.count_nonzero(before & crew.mask):
            raise Violation("the thread arrives at the cluster's barrier twice without waiting")
        state.arrived[crew] = before | crew.mask
        crew.state(_Tickets).cluster_generation[crew.lanes] = state.generation
        publish_writes(crew)
        settled(crew)

    def opened(crew: Crew) -> Array:
        return crew.mask & (crew.state(_Tickets).cluster_generation < settled(crew).generation)

    return [arrive] if op.choice(("arrive", "wait")) == "arrive" else [Gate(opened)]
