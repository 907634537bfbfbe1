"""`bar` and `barrier`: the sixteen named barriers of each block, and the barrier of a cluster."""

import numpy as np

from numbakern.emulator.control_flow import Action, WaitUntil, Yield
from numbakern.emulator.faults import Violation
from numbakern.emulator.instructions.warp_level import ballot, live_lanes_converged
from numbakern.emulator.kernel_info import Trait
from numbakern.emulator.launch import Wave
from numbakern.emulator.opcodes import instruction
from numbakern.emulator.operands import Instruction
from numbakern.emulator.ptx_types import WARP, Array
from numbakern.emulator.warps import LockstepWarps

_PER_BLOCK = 16
_WHOLE_BLOCK = 0


class _Barriers:
    """Every barrier of a wave. Barrier `i` of block `b` has the key `16 b + i`."""

    def __init__(self, wave: Wave) -> None:
        self.wave, self.exits = wave, wave.exits
        self.size = _PER_BLOCK * len(wave.blocks)
        self.arrived, self.expected, self.phase = np.zeros((3, self.size), np.int64)
        self.votes, self.outcome = np.zeros((2, 2, self.size), np.int64)
        """The false and the true votes of `bar.red`: so far, and when the barrier last completed a phase."""

    def complete_phases(self) -> None:
        """Complete each barrier at which all have arrived. With no thread count, exited threads are excused."""
        self.exits = self.wave.exits
        needed = np.where(self.expected == _WHOLE_BLOCK, self.wave.live.repeat(_PER_BLOCK), self.expected)
        full = ((self.arrived >= needed) & (self.arrived > 0)).nonzero()[0]
        if full.size:
            if np.count_nonzero(extra := self.arrived[full] > needed[full]):
                key = full[extra.argmax()]
                raise Violation(
                    f"{self.arrived[key]} threads came to barrier {key % _PER_BLOCK}, which expects {needed[key]}"
                )
            self.phase[full] += 1
            self.outcome[:, full] = self.votes[:, full]
            self.arrived[full] = self.votes[:, full] = 0


class _Arrivals:
    """The barrier at which each lane last arrived, and that barrier's phase then."""

    def __init__(self, warps: LockstepWarps) -> None:
        self.key, self.phase, self.cluster_phase = np.zeros((3, warps.width), np.int64)


def release_shared_writes(warps: LockstepWarps) -> None:
    """Note that these warps have signalled others, which may now rely on what was written to shared memory."""
    if warps.wave.generic_writes:
        warps.wave.generic_writes.synchronise(warps.first_block)


def _phase_completed(warps: LockstepWarps) -> Array:
    barriers, arrivals = warps.wave.state(_Barriers), warps.state(_Arrivals)
    if barriers.exits != warps.wave.exits:
        barriers.complete_phases()
    return warps.active_mask & (barriers.phase.take(arrivals.key) > arrivals.phase)


@instruction("bar", "barrier")
def barrier(op: Instruction) -> list[Action]:
    op.has("cta", "aligned")
    op.needs(Trait.COOPERATES)
    action = op.choice(("sync", "arrive", "red"))
    operands = op.operands[1:-1] if action == "red" else op.operands
    name, count = op.read(operands[0], "u32"), op.read(operands[1], "u32") if operands[1:] else None
    vote = op.read(op.operands[-1], "pred") if action == "red" else None

    def arrive(warps: LockstepWarps) -> None:
        barriers, arrivals, lanes = warps.wave.state(_Barriers), warps.state(_Arrivals), warps.lanes
        names = name(warps.registers)[lanes]
        if (highest := names[names.argmax()]) >= _PER_BLOCK:
            raise Violation(f"a block has barriers 0 to {_PER_BLOCK - 1}, not {highest}")
        keys = warps.block[lanes] * _PER_BLOCK + names
        arrivals.key[lanes], arrivals.phase[lanes] = keys, barriers.phase.take(keys)
        if vote:
            np.add.at(barriers.votes, (vote(warps.registers)[lanes].astype(np.int64), keys), 1)
        if count:
            _arrive_by_warp(warps, barriers, keys, count(warps.registers)[lanes])
        else:
            barriers.expected[keys] = _WHOLE_BLOCK
            barriers.arrived += np.bincount(keys, minlength=barriers.size)
        release_shared_writes(warps)
        barriers.complete_phases()

    actions: list[Action] = [WaitUntil(live_lanes_converged), arrive] if count else [arrive]
    if action != "red":
        return [*actions, Yield() if action == "arrive" else WaitUntil(_phase_completed)]
    reduction, dst = op.choice(("popc", "and", "or")), op.dst(0, op.kind)

    def write_result(warps: LockstepWarps) -> None:
        false_votes, true_votes = warps.wave.state(_Barriers).outcome[:, warps.state(_Arrivals).key]
        dst.write(
            warps, {"popc": true_votes.astype(np.uint32), "and": false_votes == 0, "or": true_votes > 0}[reduction]
        )

    return [*actions, WaitUntil(_phase_completed), write_result]


def _arrive_by_warp(warps: LockstepWarps, barriers: _Barriers, keys: Array, counts: Array) -> None:
    """With a thread count, a warp counts as 32 threads however many of its lanes are left."""
    if np.count_nonzero(wrong := (counts % WARP != 0) | (counts == 0)):
        raise Violation(f"a barrier's thread count must be a positive multiple of {WARP}, not {counts[wrong.argmax()]}")
    earlier = barriers.expected.take(keys)
    if np.count_nonzero(differs := (barriers.arrived.take(keys) > 0) & (earlier != counts) & (earlier != _WHOLE_BLOCK)):
        at = differs.argmax()
        raise Violation(f"the instruction expects {counts[at]} threads at a barrier where others expect {earlier[at]}")
    barriers.expected[keys] = counts
    leaders = (ballot(warps.active_mask) & (1 << warps.lane) - 1 == 0)[warps.lanes]
    barriers.arrived += WARP * np.bincount(keys[leaders], minlength=barriers.size)


class _ClusterBarrier:
    def __init__(self, wave: Wave) -> None:
        self.phase = 0
        self.arrived: dict[LockstepWarps, Array] = {}


@instruction("barrier.cluster")
def cluster_barrier(op: Instruction) -> list[Action]:
    op.has("aligned", "release", "acquire", "relaxed")
    op.needs(Trait.COOPERATES | Trait.ONE_CLUSTER)

    def updated(warps: LockstepWarps) -> _ClusterBarrier:
        state = warps.wave.state(_ClusterBarrier)
        present = sum(np.count_nonzero(mask & other.live) for other, mask in state.arrived.items())
        if present == warps.wave.live.sum():
            state.phase += 1
            state.arrived.clear()
        return state

    def arrive(warps: LockstepWarps) -> None:
        state = warps.wave.state(_ClusterBarrier)
        before = state.arrived.get(warps, np.zeros_like(warps.active_mask))
        if np.count_nonzero(before & warps.active_mask):
            raise Violation("the thread arrives at the cluster's barrier twice without waiting")
        state.arrived[warps] = before | warps.active_mask
        warps.state(_Arrivals).cluster_phase[warps.lanes] = state.phase
        release_shared_writes(warps)
        updated(warps)

    def phase_completed(warps: LockstepWarps) -> Array:
        return warps.active_mask & (warps.state(_Arrivals).cluster_phase < updated(warps).phase)

    return [arrive] if op.choice(("arrive", "wait")) == "arrive" else [WaitUntil(phase_completed)]
