"""Software pipelines: circular buffers of stages in shared memory, whose loads run ahead of the math.

All take a running count `k_iter` from 0. It uses stage `k_iter % stages`, in the phase `k_iter // stages % 2`.
"""

from collections.abc import Callable
from dataclasses import dataclass

from numba import cuda

from numbakern.base.shared_layout import MBARRIER_BYTES, Buffer
from numbakern.compiler.language import Static, architecture, device, i32, shared_memory, unrolled
from numbakern.ptx import mbarrier, memory, tma
from numbakern.ptx.arithmetic import divide
from numbakern.ptx.warp import lane, syncwarp, uniform


@dataclass(frozen=True)
class TmaPipeline(Static):
    """A producer fills stages by TMA and consumer warps empty them, as with CUTLASS's `PipelineTmaAsync`.

    Each stage has a full barrier, which the loads complete, and an empty barrier, at which the consumers arrive.
    """

    stages: int
    barriers: Buffer
    """The full and empty barriers, which take `pipeline_barriers(stages)` bytes."""
    consumer_warps: int
    """In one block, the warps that release each stage."""
    cluster: int = 1
    """Blocks that multicast into each other's stages, so that a stage is empty only once all have released it."""
    producer_arrivals: int = 1
    """Those at a full barrier. There are more where threads also load by `cp.async`, and then arrive."""

    @device
    def init(self) -> None:
        """One thread calls this. The block, or the cluster, must then synchronise."""
        for stage in unrolled(self.stages):
            mbarrier.init(self.full_barrier(stage), self.producer_arrivals)
            mbarrier.init(self.empty_barrier(stage), self.consumer_warps * self.cluster)
        mbarrier.fence_init()

    @device
    def producer_wait(self, k_iter: int) -> int:
        """Wait for an empty stage, and return its index. The producer arrives at its full barrier in its own time."""
        phase, stage = divide(k_iter, self.stages)
        mbarrier.wait(self.empty_barrier(stage), phase & 1 ^ 1)
        return stage

    @device
    def producer_acquire(self, k_iter: int, nbytes: int) -> tuple[int, int]:
        """Wait for an empty stage. Returns its index, and its full barrier, which expects loads of `nbytes` in all."""
        stage = self.producer_wait(k_iter)
        mbarrier.arrive_expect_tx(self.full_barrier(stage), nbytes)
        return stage, self.full_barrier(stage)

    @device
    def producer_tail(self, k_iter: int) -> None:
        """After its last stage, wait for every release: a block must outlive the arrivals that its neighbours send."""
        for last in range(max(k_iter - self.stages, 0), k_iter):
            phase, stage = divide(last, self.stages)
            mbarrier.wait(self.empty_barrier(stage), phase & 1)

    @device
    def consumer_wait(self, k_iter: int) -> int:
        """Wait for a stage's loads to complete, and return its index."""
        phase, stage = divide(k_iter, self.stages)
        mbarrier.wait(self.full_barrier(stage), phase & 1)
        return stage

    @device
    def consumer_release(self, k_iter: int) -> None:
        """Each consumer warp calls this once its wgmmas have finished reading the stage."""
        barrier = self.empty_barrier(self.stage(k_iter))
        if lane() < self.cluster:
            if self.cluster > 1:
                mbarrier.arrive_cluster(barrier, lane())
            else:
                mbarrier.arrive(barrier)

    @device
    def consumer_release_fenced(self, k_iter: int) -> None:
        """The release after loads from the stage whose values may not have been used yet. An arrival can pass those."""
        tma.fence_proxy_async()
        syncwarp()
        self.consumer_release(k_iter)

    @device
    def consumer_release_after(self, k_iter: int, word: int) -> None:
        """The same for one block, without the fence. `word` must depend on every load that is not yet used.

        It picks the lane that arrives, so the arrival cannot be issued until those loads have returned.
        """
        if lane() == uniform(word) & 31:
            mbarrier.arrive(self.empty_barrier(self.stage(k_iter)))

    @device
    def stage(self, k_iter: int) -> int:
        return divide(k_iter, self.stages)[1]

    @device
    def full_barrier(self, stage: int) -> int:
        return i32(shared_memory() + self._start + MBARRIER_BYTES * stage)

    @device
    def empty_barrier(self, stage: int) -> int:
        return self.full_barrier(self.stages + stage)

    @property
    def _start(self) -> int:
        return self.barriers.start


@dataclass(frozen=True)
class AsyncPipeline(Static):
    """Threads fill the stages with their own stores, as with CUTLASS's `PipelineAsync`. Every thread arrives."""

    stages: int
    barriers: Buffer
    """The full and empty barriers, which take `pipeline_barriers(stages)` bytes."""
    producer_threads: int
    """The threads that fill one stage."""
    consumer_threads: int

    @device
    def init(self) -> None:
        """One thread calls this. The block must then synchronise."""
        for stage in unrolled(self.stages):
            mbarrier.init(self._barrier(stage), self.producer_threads)
            mbarrier.init(self._barrier(self.stages + stage), self.consumer_threads)

    @device
    def producer_acquire(self, k_iter: int) -> None:
        phase, stage = divide(k_iter, self.stages)
        self._wait(self._barrier(self.stages + stage), phase & 1 ^ 1)

    @device
    def producer_commit(self, k_iter: int) -> None:
        mbarrier.arrive(self._barrier(divide(k_iter, self.stages)[1]))

    @device
    def consumer_wait(self, k_iter: int) -> int:
        """Wait for a full stage, and return its index."""
        phase, stage = divide(k_iter, self.stages)
        self._wait(self._barrier(stage), phase & 1)
        return stage

    @device
    def consumer_release(self, k_iter: int) -> None:
        mbarrier.arrive(self._barrier(self.stages + divide(k_iter, self.stages)[1]))

    @device
    def _barrier(self, index: int) -> int:
        return i32(shared_memory() + self._start + MBARRIER_BYTES * index)

    @device
    def _wait(self, barrier: int, parity: int) -> None:
        if architecture() >= 90:
            mbarrier.wait(barrier, parity)
        else:
            mbarrier.poll(barrier, parity)

    @property
    def _start(self) -> int:
        return self.barriers.start


@dataclass(frozen=True)
class CpAsyncPipeline(Static):
    """The multistage pipeline of cards without TMA: all threads load by `cp.async`, and all do the math.

    Iteration `i` calls `consumer_wait`, starts the loads of tile `i + stages - 1`, calls `producer_commit` even if
    there were none, and then works on tile `i`.
    """

    stages: int

    @device
    def stage(self, k_iter: int) -> int:
        return divide(k_iter, self.stages)[1]

    @device
    def producer_commit(self) -> None:
        memory.cp_async_commit()

    @device
    def consumer_wait(self) -> None:
        """Wait for the oldest tile in flight. The barrier also frees the stage that the block has just read."""
        self._wait_for_oldest()
        cuda.syncthreads()

    @device
    def producer_tail(self) -> None:
        """Wait for every load, so that the stages can be put to another use."""
        self.wait_for_all()
        cuda.syncthreads()

    @property
    def _wait_for_oldest(self) -> Callable[[], None]:
        return memory.cp_async_wait(self.stages - 2)

    @property
    def wait_for_all(self) -> Callable[[], None]:
        """`wait_for_all()` waits for this thread's own loads, with no barrier."""
        return memory.cp_async_wait(0)
