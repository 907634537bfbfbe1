"""Work for the multiprocessors that a product's blocks would leave idle.

Each *helper* multiplies the first steps of K for several blocks in turn, and leaves its sums in global memory. A block
gets them through its ring, as one stage more, and adds them to its own. Helpers come first in the grid and wait for
nobody, so a block waits only for one that is already running.
"""

from dataclasses import dataclass
from typing import NamedTuple

from numba import cuda

from numbakern.base.dtypes import FLOAT32
from numbakern.compiler.language import Registers, Static, device, f32, i32, part, registers, unrolled
from numbakern.compiler.parameters import I32, Address
from numbakern.gemm.params import EpilogueParams
from numbakern.ptx import bulk
from numbakern.ptx.arithmetic import divide
from numbakern.ptx.warp import LANES, lane, syncwarp
from numbakern.tiles.elements import Elements
from numbakern.tiles.ring import Ring

_sent, _received = Elements(FLOAT32, 4), Elements(FLOAT32, 4, "shared")


class Work(NamedTuple):
    """K is counted in steps."""

    blocks: I32
    row_blocks: I32
    steps: I32
    steps_each: I32
    """Of one split of K."""
    helpers: I32
    blocks_each: I32
    helped_steps: I32
    sums: Address
    counters: Address
    """Of each helper's warps that have finished. They start at 0."""


class Share(NamedTuple):
    """What one block of the grid multiplies: the same steps for each of a range of the result's blocks."""

    first: int
    end: int
    start: int
    steps: int


@device
def is_helper(work: Work) -> bool:
    return cuda.blockIdx.x < work.helpers


@device
def own_share(work: Work) -> Share:
    if is_helper(work):
        first = i32(cuda.blockIdx.x * work.blocks_each)
        return Share(first, min(i32(first + work.blocks_each), work.blocks), i32(0), work.helped_steps)
    first, start = i32(cuda.blockIdx.x - work.helpers), i32(work.helped_steps + cuda.blockIdx.y * work.steps_each)
    return Share(first, i32(first + 1), start, min(work.steps_each, i32(work.steps - start)))


@device
def first_row(to: EpilogueParams, across: int, block_n: int) -> int:
    """Of a block, in the weight. The last moves inside, since TMA is slow past an edge."""
    return min(i32(across * block_n), i32(max(to.n - block_n, 0) + 1 & -2))


@dataclass(frozen=True)
class Handover(Static):
    """Of `count` sums for each of the `threads` that multiply, from a thread of a helper to the same of a block."""

    ring: Ring
    threads: int
    count: int

    @device
    def send(self, work: Work, block: int, total: Registers) -> None:
        for i in unrolled(self.count // 4):
            _sent.store(work.sums + block * self._nbytes + self._place(i), part(total, 4 * i))

    @device
    def finish_sending(self, work: Work) -> None:
        """Once for all of a helper's blocks, since it waits for the stores to land."""
        syncwarp()
        if lane() == 0:
            bulk.semaphore_increment(work.counters + 4 * cuda.blockIdx.x)

    @device
    def fetch(self, work: Work, block: int, turn: int) -> None:
        """By the producer, after its last stage. Like `add`, it does nothing for a block that has no help."""
        if work.helpers > 0 and not is_helper(work):
            bulk.semaphore_wait(work.counters + 4 * divide(block, work.blocks_each)[0], self.threads // LANES)
            stage, landed = self.ring.claim(turn, self._nbytes)
            bulk.load(stage, work.sums + block * self._nbytes, self._nbytes, landed)

    @device
    def add(self, work: Work, total: Registers, turn: int) -> None:
        if work.helpers > 0:
            stage, four = self.ring.wait_full(turn), registers(4, f32)
            for i in unrolled(self.count // 4):
                _received.load(four, stage + self._place(i))
                for j in unrolled(4):
                    total[4 * i + j] += four[j]

    @device
    def _place(self, four: int) -> int:
        return i32((four * self.threads + cuda.threadIdx.x) * _sent.nbytes)

    @property
    def _nbytes(self) -> int:
        return 4 * self.threads * self.count
