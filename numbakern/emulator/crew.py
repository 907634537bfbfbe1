"""A crew: warps that run in step, as the lanes of NumPy arrays."""

from collections.abc import Hashable

import numpy as np

from numbakern.base.integers import round_up
from numbakern.emulator.blocks import RANK_SHIFT, SHARED_START, Batch, Launch, Stateful
from numbakern.emulator.faults import KernelFault, Violation
from numbakern.emulator.formats import POISON, UNITS, WARP, Array
from numbakern.emulator.program import EXIT, Segment
from numbakern.emulator.specials import coordinates
from numbakern.emulator.syntax import Statement

Lanes = slice | Array
"""An index that picks some lanes of a crew."""
EVERY = slice(None)

_LOOP_TURNS_PER_RUN = 200
_OBSERVATIONS_KEPT = 1 << 16


class Crew(Stateful):
    """Whole warps, from one block of a batch or from several. Lanes that diverge form paths, which run in turn."""

    def __init__(self, batch: Batch, warps: list[tuple[int, int]]) -> None:
        """Each of `warps` is a block's position in the batch, and a warp's in that block."""
        super().__init__()
        self.batch: Batch = batch
        self.launch: Launch = batch.launch
        self.width = WARP * len(warps)
        self.index = np.arange(self.width)
        self.lane: Array = self.index % WARP
        self.block: Array = np.repeat([block for block, _ in warps], WARP)
        self.warp: Array = np.repeat([warp for _, warp in warps], WARP)
        self.home = warps[0][0]
        """The block of the first lane: of every lane, in a kernel with the trait `ONE_CLUSTER`."""
        self.thread: Array = self.warp * WARP + self.lane
        self.rank: Array = batch.blocks[self.block] % self.launch.geometry.cluster
        self.shared_origin = (SHARED_START + (self.rank << RANK_SHIFT)).astype(np.uint32)
        """The address of the start of each lane's shared memory."""
        self.shared_base = self.block * batch.stride
        """Where that lies in `batch.shared`."""
        frame = round_up(self.launch.program.frame_bytes, max(UNITS))
        self.local = np.full(self.width * frame, POISON, np.uint8)
        self.local_base = self.index * frame

        self.live = self.thread < self.launch.threads
        self.live_count = int(np.count_nonzero(self.live))
        self.paths = {0: self.live}
        """The lanes that stand at the start of each segment, by its rank."""
        self.spinning = False
        """Set by an instruction that looked for a change and found none. The loop around it then gives way."""
        self.late_moves: list[tuple[Array, Array, Array, Array]] | None = None
        """While wgmma is in flight: each move by only some lanes, as its result, mask, source and old value."""
        self._stalled: set[int] = set()
        self._observations: set[int] = set()
        self.select(self.live)

        self.registers = self.launch.fresh_registers(self.width)
        for slot, provide in self.launch.program.provided.items():
            self.registers[slot] = np.full(self.width, provide(self)).astype(self.launch.program.dtypes[slot])

    def select(self, mask: Array) -> None:
        """Make these lanes the active ones."""
        self.mask = mask
        self.count = int(np.count_nonzero(mask))
        self.lanes: Lanes = EVERY if self.count == self.width else mask.nonzero()[0]
        self.alone = self.count == self.live_count

    def active(self) -> list[int]:
        return self.index[self.lanes].tolist()

    def observe(self, observation: Hashable) -> None:
        """Note what a read of memory that others may write has seen. To see the same again is to spin."""
        key = hash(observation)
        if key in self._observations:
            self.spinning = True
            return
        if len(self._observations) > _OBSERVATIONS_KEPT:
            self._observations.clear()
        self._observations.add(key)
        self.launch.progress += 1

    def run(self) -> bool:
        """Run until every path waits, or it is time to give way. Return whether any instruction ran."""
        segments, paths, stalled = self.launch.program.segments, self.paths, self._stalled
        stalled.clear()
        ran, turns = False, 0
        while ready := paths.keys() - stalled:
            segment = segments[min(ready)]
            self.select(paths.pop(segment.rank))
            while self._enter(segment):
                ran = True
                following = self._execute(segment)
                if paths or following.rank <= segment.rank or segment.pauses:
                    self._move(self.mask, segment, following)
                    turns += following.rank <= segment.rank
                    if segment.pauses or turns > _LOOP_TURNS_PER_RUN:
                        return True
                    break
                segment = following
        return ran

    def describe(self, lane: int, statement: Statement | None) -> str:
        """Where a lane is, for a message."""
        geometry = self.launch.geometry
        block = coordinates(int(self.batch.blocks[self.block[lane]]), geometry.grid)
        thread = coordinates(int(self.thread[lane]), geometry.block)
        return f"block {block}, thread {thread}, at {statement or 'its exit'}"

    def _enter(self, segment: Segment) -> bool:
        """Leave behind the lanes that the segment's gate holds back. Return whether any remain."""
        if not segment.gate:
            return True
        try:
            admitted = segment.gate(self)
        except Violation as violation:
            raise self._fault(violation, segment.origin) from None
        if admitted is self.mask or (count := np.count_nonzero(admitted)) == self.count:
            return True
        self.paths[segment.rank] = self.mask ^ admitted
        self._stalled.add(segment.rank)
        if count:
            self.select(admitted)
        return bool(count)

    def _execute(self, segment: Segment) -> Segment:
        """Run a segment, and return where the lanes that are still active go next."""
        try:
            for step in segment.steps:
                step(self)
        except Violation as violation:
            raise self._fault(violation, segment.statements[segment.steps.index(step)]) from None
        if segment.condition and segment.target:
            taken = segment.condition(self.registers) & self.mask
            count = np.count_nonzero(taken)
            if count == self.count:
                return segment.target
            if count:
                self._move(taken, segment, segment.target)
                self.select(self.mask ^ taken)
        assert segment.following
        return segment.following

    def _move(self, mask: Array, origin: Segment, destination: Segment) -> None:
        rank = destination.rank
        if rank == EXIT:
            self._retire(mask)
            return
        self.paths[rank] = self.paths[rank] | mask if rank in self.paths else mask
        if self.spinning and rank <= origin.rank:
            self.spinning = False
            self._stalled.add(rank)
        else:
            self._stalled.discard(rank)

    def _retire(self, mask: Array) -> None:
        self.live = self.live ^ mask
        self.live_count = int(np.count_nonzero(self.live))
        self._stalled.clear()
        try:
            self.batch.retire(self.block[mask])
        except Violation as violation:
            raise self._fault(Violation(str(violation), int(mask.argmax())), None) from None

    def _fault(self, violation: Violation, statement: Statement | None) -> KernelFault:
        lane = int(self.mask.argmax()) if violation.lane is None else violation.lane
        return KernelFault(f"{violation}\n  in kernel {self.launch.binary.name}, {self.describe(lane, statement)}")
