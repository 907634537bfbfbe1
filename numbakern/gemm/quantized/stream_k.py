"""Stream-K for the wgmma kernels, in a last wave whose output tiles are fewer than the multiprocessors.

Each of those tiles has a data-parallel block. On each multiprocessor that would be idle, a Stream-K block multiplies
the first K tiles of several output tiles, one after another, and leaves its partials in global memory. In the *fixup*,
a data-parallel block loads them through its pipeline, as further stages, and adds them to its accumulator. Stream-K
blocks come first in the grid and wait for nobody, so a block waits only for one that is already running.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from numba import cuda

from numbakern.base.dtypes import FLOAT32
from numbakern.compiler.language import Registers, Static, device, f32, i32, part, registers, unrolled
from numbakern.gemm.quantized.params import StreamKParams
from numbakern.ptx import bulk
from numbakern.ptx.arithmetic import divide
from numbakern.ptx.warp import LANES, lane, syncwarp
from numbakern.tiles.elements import Elements
from numbakern.tiles.pipeline import TmaPipeline

_global, _shared = Elements(FLOAT32, 4), Elements(FLOAT32, 4, "shared")


class WorkRange(NamedTuple):
    """What one block multiplies in the last wave: the same K tiles of each of a range of output tiles."""

    tile_begin: int
    tile_end: int
    k_begin: int
    k_tiles: int


@device
def _is_sk_block(work: StreamKParams) -> bool:
    return cuda.blockIdx.x < work.sk_blocks


@device
def work_range(work: StreamKParams) -> WorkRange:
    if _is_sk_block(work):
        tile = i32(cuda.blockIdx.x * work.tiles_per_sk_block)
        return WorkRange(tile, min(i32(tile + work.tiles_per_sk_block), work.tiles), i32(0), work.sk_k_tiles)
    tile = i32(cuda.blockIdx.x - work.sk_blocks)
    k_begin = i32(work.sk_k_tiles + cuda.blockIdx.y * work.k_tiles_per_split)
    return WorkRange(
        min(tile, work.tiles),
        min(i32(tile + 1), work.tiles),
        k_begin,
        min(work.k_tiles_per_split, i32(work.k_tiles - k_begin)),
    )


@device
def first_n(n: int, tile_n: int, block_n: int) -> int:
    """A tile's first of the weight's `n` rows. The last tile moves inside, since TMA is slow past an edge."""
    return min(i32(tile_n * block_n), i32(max(n - block_n, 0) + 1 & -2))


@dataclass(frozen=True)
class Fixup(Static):
    """Passes `count` partials from each consumer thread of a Stream-K block to the same thread of a tile's block."""

    pipeline: TmaPipeline
    stage_address: Callable[[int], int]
    threads: int
    count: int
    stages: int = 1
    """The partials take so many stages."""

    @device
    def store_partials(self, work: StreamKParams, tile: int, acc: Registers) -> None:
        """Consumers call this after each output tile."""
        if _is_sk_block(work):
            for i in unrolled(self.count // 4):
                _global.store(work.partials + tile * self._nbytes + self._offset(i), part(acc, 4 * i))

    @device
    def load_partials(self, work: StreamKParams, tile: int, k_iter: int) -> None:
        """The producer calls this after its last stage. It does nothing without Stream-K."""
        if work.sk_blocks > 0 and not _is_sk_block(work) and tile < work.tiles:
            bulk.semaphore_wait(work.semaphores + 4 * divide(tile, work.tiles_per_sk_block)[0], self.threads // LANES)
            for i in unrolled(self.stages):
                stage, full_barrier = self.pipeline.producer_acquire(k_iter + i, self._stage_bytes)
                source = work.partials + tile * self._nbytes + i * self._stage_bytes
                bulk.load(self.stage_address(stage), source, self._stage_bytes, full_barrier)

    @device
    def finish(self, work: StreamKParams, acc: Registers, k_iter: int) -> bool:
        """Consumers call this after their last output tile. It returns whether `acc` is then a result to store.

        A Stream-K block signals only here, once for all its tiles, since that waits for the stores to complete.
        """
        if _is_sk_block(work):
            syncwarp()
            if lane() == 0:
                bulk.semaphore_increment(work.semaphores + 4 * cuda.blockIdx.x)
            return False
        if work.sk_blocks > 0:
            for stage in unrolled(self.stages):
                partials, vector = self.stage_address(self.pipeline.consumer_wait(k_iter + stage)), registers(4, f32)
                for i in unrolled(self.count // self.stages // 4):
                    _shared.load(vector, partials + self._offset(i))
                    for j in unrolled(4):
                        acc[stage * (self.count // self.stages) + 4 * i + j] += vector[j]
        return True

    @device
    def _offset(self, vector: int) -> int:
        return i32((vector * self.threads + cuda.threadIdx.x) * _global.nbytes)

    @property
    def _nbytes(self) -> int:
        return 4 * self.threads * self.count

    @property
    def _stage_bytes(self) -> int:
        return self._nbytes // self.stages
