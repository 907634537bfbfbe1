"""The state of warps that run in lockstep. Each register is one NumPy array, with an element for each lane."""

from collections.abc import Hashable

import numpy as np

from numbakern.base.integers import round_up
from numbakern.emulator.launch import RANK_SHIFT, SHARED_START, Launch, Stateful, Wave, coordinates
from numbakern.emulator.parser import Statement
from numbakern.emulator.ptx_types import POISON, UNITS, WARP, Array

Lanes = slice | Array
"""An index that picks some of the lanes."""
ALL_LANES = slice(None)

_OBSERVATIONS_KEPT = 1 << 16


class LockstepWarps(Stateful):
    """Whole warps, from one block of a wave or from several, that execute each instruction together."""

    def __init__(self, wave: Wave, members: list[tuple[int, int]]) -> None:
        """Each of `members` is a block's position in the wave, and a warp's in that block."""
        super().__init__()
        self.wave: Wave = wave
        self.launch: Launch = wave.launch
        self.width = WARP * len(members)
        self.index = np.arange(self.width)
        self.lane: Array = self.index % WARP
        self.block: Array = np.repeat([block for block, _ in members], WARP)
        self.warp: Array = np.repeat([warp for _, warp in members], WARP)
        self.first_block = members[0][0]
        """The block of the first lane. In a kernel with the trait `ONE_CLUSTER`, it is that of every lane."""
        self.thread: Array = self.warp * WARP + self.lane
        self.rank: Array = wave.blocks[self.block] % self.launch.geometry.cluster
        self.shared_origin = (SHARED_START + (self.rank << RANK_SHIFT)).astype(np.uint32)
        """The address of the start of each lane's shared memory."""
        self.shared_base = self.block * wave.stride
        """The offset of that start in `wave.shared`."""
        frame = round_up(self.launch.kernel.frame_bytes, max(UNITS))
        self.local = np.full(self.width * frame, POISON, np.uint8)
        self.local_base = self.index * frame

        self.live = self.thread < self.launch.threads
        self.live_count = int(np.count_nonzero(self.live))
        self.spinning = False
        """An instruction that polls and finds no change sets this flag. The spin loop around it then yields."""
        self.pending_moves: list[tuple[Array, Array, Array, Array]] | None = None
        """The divergent moves made while wgmma is in flight, each as its result, mask, source and old value."""
        self._observations: set[int] = set()
        self.select(self.live)

        self.registers = self.launch.new_register_file(self.width)

    def select(self, mask: Array) -> None:
        """Make these lanes the active ones."""
        self.active_mask = mask
        self.active_count = int(np.count_nonzero(mask))
        self.lanes: Lanes = ALL_LANES if self.active_count == self.width else mask.nonzero()[0]
        self.converged = self.active_count == self.live_count

    def active_lane_list(self) -> list[int]:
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

    def describe(self, lane: int, statement: Statement | None) -> str:
        """A lane's block, thread and instruction, as a message gives them."""
        geometry = self.launch.geometry
        block = coordinates(int(self.wave.blocks[self.block[lane]]), geometry.grid)
        thread = coordinates(int(self.thread[lane]), geometry.block)
        return f"block {block}, thread {thread}, at {statement or 'its exit'}"
