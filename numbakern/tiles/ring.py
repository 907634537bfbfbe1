"""A ring of stages in shared memory, which a producer fills by TMA and consumer warps empty."""

from dataclasses import dataclass

from numbakern.compiler.language import Static, device, i32, shared_memory, unrolled
from numbakern.ptx import mbarrier, tma
from numbakern.ptx.arithmetic import divide
from numbakern.ptx.warp import lane, syncwarp, uniform


@dataclass(frozen=True)
class Ring(Static):
    """Each side counts its own `turn` from 0. A stage has a barrier for being full and one for being empty."""

    stages: int
    stage_bytes: int
    start: int
    """Of the first stage, from the start of shared memory."""
    barriers: int
    """Of the barriers, which take 16 bytes a stage."""
    warps: int
    """In one block, the consumer warps that release each stage."""
    cluster: int = 1
    """Blocks that fill each other's stages, so that a stage is empty only once all of them have released it."""

    @device
    def init(self) -> None:
        """One thread calls this. The block, or the cluster, must then synchronise."""
        for stage in unrolled(self.stages):
            mbarrier.init(self.full(stage), 1)
            mbarrier.init(self._empty(stage), self.warps * self.cluster)
        mbarrier.fence_init()

    @device
    def claim(self, turn: int, nbytes: int) -> tuple[int, int]:
        """The producer waits for an empty stage. Returns its address, and the barrier for loads of `nbytes` in all."""
        lap, stage = divide(turn, self.stages)
        mbarrier.wait(self._empty(stage), lap & 1 ^ 1)
        mbarrier.arrive_expect_tx(self.full(stage), nbytes)
        return self._address(stage), self.full(stage)

    @device
    def drain(self, turn: int) -> None:
        """After its last claim, the producer waits for every release. A block must outlive those of its neighbours."""
        for last in range(max(turn - self.stages, 0), turn):
            lap, stage = divide(last, self.stages)
            mbarrier.wait(self._empty(stage), lap & 1)

    @device
    def wait_full(self, turn: int) -> int:
        """A consumer waits for a stage's loads to land. Returns its address."""
        lap, stage = divide(turn, self.stages)
        mbarrier.wait(self.full(stage), lap & 1)
        return self._address(stage)

    @device
    def release(self, turn: int) -> None:
        """Each consumer warp calls this once its products have finished reading the stage."""
        barrier = self._empty(divide(turn, self.stages)[1])
        if lane() < self.cluster:
            if self.cluster > 1:
                mbarrier.arrive_cluster(barrier, lane())
            else:
                mbarrier.arrive(barrier)

    @device
    def release_read(self, turn: int) -> None:
        """`release`, after loads from the stage whose values may not have been used yet. An arrival can pass those."""
        tma.fence_proxy_async()
        syncwarp()
        self.release(turn)

    @device
    def release_after(self, turn: int, word: int) -> None:
        """`release_read` for one block, without its fence. `word` must depend on every load not yet used.

        It picks the lane that arrives, so the arrival cannot be issued until those loads have returned.
        """
        if lane() == uniform(word) & 31:
            mbarrier.arrive(self._empty(divide(turn, self.stages)[1]))

    @device
    def full(self, stage: int) -> int:
        return i32(shared_memory() + self.barriers + mbarrier.BYTES * stage)

    @device
    def _empty(self, stage: int) -> int:
        return self.full(self.stages + stage)

    @device
    def _address(self, stage: int) -> int:
        return i32(shared_memory() + self.start + stage * self.stage_bytes)
