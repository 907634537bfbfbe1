"""Stream-K, for a persistent GEMM whose tiles would leave its last wave partly empty.

This is the hybrid schedule of Osama et al. The tiles of all but the last two waves are taken whole. The K tiles of the
rest are divided evenly, so each block gets at least one tile's worth, and a tile is cut at most once.

A block takes its range backward. It starts with the head of its last tile, and hands that accumulator to the next
block. It ends with the tail of its first tile, which goes on from the accumulator that the block before handed over
early on. So a block seldom waits, and the bits are those of a tile that was never cut.
"""

from dataclasses import dataclass
from typing import NamedTuple

from numba import cuda

from numbakern.base.dtypes import FLOAT64
from numbakern.compiler.language import Registers, Static, at, device, i32, part, unrolled
from numbakern.gemm.dense.dmma_params import StreamKParams
from numbakern.gemm.params import SchedulerParams
from numbakern.ptx import bulk, memory
from numbakern.ptx.arithmetic import divide
from numbakern.ptx.warp import LANES, lane, warp
from numbakern.tiles.elements import Elements

_PAIR = Elements(FLOAT64, 2, hints=memory.PAST_L1)


class Segment(NamedTuple):
    """What a block computes of one work tile."""

    tile: int
    """The index for the tile scheduler, or -1 once the block has done its work."""
    skipped_first: int
    skipped_last: int
    """The K tiles that are left to the block before, and to the block after."""


@device
def segment(schedule: SchedulerParams, stream_k: StreamKParams, work_iter: int) -> Segment:
    """This block's segment number `work_iter`."""
    block, k_tiles = i32(cuda.blockIdx.x), schedule.k_tiles
    index = i32(block + work_iter * cuda.gridDim.x)
    if index < stream_k.whole_tiles:
        return Segment(index, i32(0), i32(0))
    begin = i32(block * stream_k.k_tiles_per_block + min(block, stream_k.longer_blocks))
    end = i32(begin + stream_k.k_tiles_per_block + (block < stream_k.longer_blocks))
    tile = i32(divide(end + k_tiles - 1, k_tiles)[0] - 1 - (work_iter - stream_k.whole_waves))
    tile_begin, tile_end = i32(tile * k_tiles), i32((tile + 1) * k_tiles)
    index = i32(stream_k.whole_tiles + tile if tile_end > begin else -1)
    return Segment(index, i32(max(begin - tile_begin, 0)), i32(max(tile_end - end, 0)))


@dataclass(frozen=True)
class Handover(Static):
    """A warp passes `count` float64 registers of each lane to the same warp of the next block."""

    count: int

    @device
    def send(self, acc: Registers, stream_k: StreamKParams) -> None:
        address = at(stream_k.partials, cuda.blockIdx.x, warp()) + lane() * _PAIR.nbytes
        for i in unrolled(self.count // 2):
            _PAIR.store(address + i * LANES * _PAIR.nbytes, part(acc, 2 * i))
        bulk.semaphore_increment(at(stream_k.semaphores, cuda.blockIdx.x, warp()))

    @device
    def receive(self, acc: Registers, stream_k: StreamKParams) -> None:
        bulk.semaphore_wait(at(stream_k.semaphores, cuda.blockIdx.x - 1, warp()), LANES)
        address = at(stream_k.partials, cuda.blockIdx.x - 1, warp()) + lane() * _PAIR.nbytes
        for i in unrolled(self.count // 2):
            _PAIR.load(part(acc, 2 * i), address + i * LANES * _PAIR.nbytes)
