"""The float64 GEMM for Hopper: a persistent, warp-specialized kernel on TMA and float64 `mma.sync` (DMMA).

    result[m, n] = activation(alpha * sum over k of a[m, k] * b[n, k] + bias[m, n]) + beta * residual[m, n]

wgmma has no float64, so the operands pass through registers. A block takes work tiles of `block_m` by `block_n`, one
after another, in K tiles of 32. Under Stream-K it shares up to two of them with its neighbours.

- The producer is the first thread after the consumers. It loads K tiles by TMA, and runs ahead into the next work tile.
- The consumers are a grid of `warps_m` by `warps_n` warps, which never wait for each other. Each multiplies by
  m16n8k16, loads its fragments one step ahead, and stores its own tile straight from registers.

Stream-K has the hybrid schedule of Osama et al. The tiles of all but the last two waves are taken whole. The K tiles of
the rest are divided evenly, so each block gets at least one tile's worth, and a tile is cut at most once.

A block takes its range backward. It starts with the head of its last tile, and hands that accumulator to the next
block. It ends with the tail of its first tile, which goes on from the accumulator that the block before handed over
early on. So a block seldom waits, and the bits are those of a tile that was never cut.


"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from numba import cuda

from numbakern.base.dtypes import FLOAT64
from numbakern.compiler.language import Registers, Static, at, device, f64, i32, part, registers, unrolled
from numbakern.gemm.dense.dmma_plans import BLOCK_K, DmmaConfig, StreamKParams
from numbakern.gemm.dense.plans import MappedOperand, Traits
from numbakern.gemm.epilogue import Epilogue
from numbakern.gemm.params import EpilogueParams, SchedulerParams
from numbakern.gemm.scheduler import tile_scheduler
from numbakern.ptx import bulk, mbarrier, memory, sync, tma
from numbakern.ptx.arithmetic import divide
from numbakern.ptx.mma import mma_sync_f64
from numbakern.ptx.warp import LANES, lane, warp
from numbakern.tiles.accumulator import Accumulator, fragment_column, fragment_row, quad_lane
from numbakern.tiles.elements import Elements
from numbakern.tiles.pipeline import TmaPipeline
from numbakern.tiles.shared import SharedMemory
from numbakern.tiles.swizzled import SwizzledTile

_MMA_K, _A_VALUES, _B_VALUES = 16, 8, 4
"""The K of one MMA, and a lane's values of its operands."""

_mma, _load_value = mma_sync_f64(_MMA_K), memory.load("shared", 8, unit=8)
_PAIR = Elements(FLOAT64, 2, hints=memory.PAST_L1)
_setmaxnreg_dec, _setmaxnreg_inc = sync.setmaxnreg_dec(40), sync.setmaxnreg_inc(232)


def build(traits: Traits[DmmaConfig]) -> Any:
    config = traits.config
    block_m, block_n, warps_n = config.block_m, config.block_n, config.warps_n
    warp_m, warp_n = block_m // config.warps_m, block_n // warps_n
    consumer_warps, moves_registers, stage_bytes = config.consumer_warps, config.moves_registers, config.stage_bytes

    smem = SharedMemory(config.layout)
    pipeline = TmaPipeline(config.stages, config.layout["barriers"], consumer_warps)
    A, B = Operand(block_m, traits.a_transposed), Operand(block_n, traits.b_transposed)
    C, epilogue = Accumulator(warp_m, warp_n, FLOAT64), Epilogue(traits.epilogue, 2)
    work_tile, handover = tile_scheduler(traits.triangle), Handover(C.count)

    # A step of the mainloop multiplies 16 of the warp's rows by all of its columns, over 16 of K
    mmas_m, mmas_n = warp_m // 16, warp_n // 8
    steps = BLOCK_K // _MMA_K * mmas_m

    @cuda.jit(launch_bounds=(config.threads, config.blocks_per_sm))
    def gemm_dmma(
        a: MappedOperand, b: MappedOperand, out: EpilogueParams, schedule: SchedulerParams, stream_k: StreamKParams
    ) -> None:
        # Prefetch the tensor maps and initialise the barriers, while the previous launch is still running
        is_producer = cuda.threadIdx.x == LANES * consumer_warps
        if is_producer:
            tma.prefetch_tensormap(a.map)
            tma.prefetch_tensormap(b.map)
            pipeline.init()
        cuda.syncthreads()
        sync.griddepcontrol_wait()
        if epilogue.is_cancelled(out):
            return

        # Specialize the warps
        if warp() >= consumer_warps:
            if moves_registers:
                _setmaxnreg_dec()
            if is_producer:
                producer(a, b, schedule, stream_k)
        else:
            if moves_registers:
                _setmaxnreg_inc()
            consumer(out, schedule, stream_k)

    @device
    def producer(a: MappedOperand, b: MappedOperand, schedule: SchedulerParams, stream_k: StreamKParams) -> None:
        work, work_iter, k_iter = segment(schedule, stream_k, 0), i32(0), i32(0)
        while work.tile >= 0:
            tile = work_tile(schedule, work.tile)
            k_tile = i32(tile.first_k_tile + work.skipped_first)
            while k_tile < i32(tile.first_k_tile + tile.k_tiles - work.skipped_last):
                stage, full_barrier = pipeline.producer_acquire(k_iter, stage_bytes)
                A.load(smem.a(stage), a, full_barrier, tile.batch, tile.tile_m * block_m, k_tile)
                B.load(smem.b(stage), b, full_barrier, tile.batch, tile.tile_n * block_n, k_tile)
                k_tile, k_iter = i32(k_tile + 1), i32(k_iter + 1)
            work, work_iter = segment(schedule, stream_k, work_iter + 1), i32(work_iter + 1)

    @device
    def consumer(out: EpilogueParams, schedule: SchedulerParams, stream_k: StreamKParams) -> None:
        warp_i, warp_j = divide(warp(), warps_n)
        warp_m0, warp_n0 = i32(warp_i * warp_m), i32(warp_j * warp_n)
        work, work_iter, k_iter = segment(schedule, stream_k, 0), i32(0), i32(0)
        while work.tile >= 0:
            tile = work_tile(schedule, work.tile)
            m0, n0 = i32(tile.tile_m * block_m), i32(tile.tile_n * block_n)
            epilogue.prefetch(out, tile.out_batch, m0, n0, block_m, block_n, LANES * consumer_warps)

            # Start from zero, or from where the block before left this tile
            acc = C.registers()
            if work.skipped_first > 0:
                handover.receive(acc, stream_k)
            else:
                C.zero(acc)

            # Mainloop
            end_iter = i32(k_iter + tile.k_tiles - work.skipped_first - work.skipped_last)
            mainloop(acc, A.lane_offset(warp_m0), B.lane_offset(warp_n0), k_iter, end_iter)

            # Epilogue, unless the next block finishes this tile
            if work.skipped_last > 0:
                handover.send(acc, stream_k)
            else:
                store_tile(acc, out, tile.out_batch, i32(m0 + warp_m0), i32(n0 + warp_n0))
            work, work_iter, k_iter = segment(schedule, stream_k, work_iter + 1), i32(work_iter + 1), end_iter

    @device
    def mainloop(acc: Registers, a_offset: int, b_offset: int, first_iter: int, end_iter: int) -> None:
        """A has two fragments, which take turns. Each fragment of B is loaded again right after its last MMA.

        The warps of a scheduler run in step, so the tensor cores idle at every branch. To spare two, the release takes
        a predicate, and the last K tile loads ahead from its own stage.
        """
        a, b = registers(2 * _A_VALUES, f64), registers(mmas_n * _B_VALUES, f64)
        k_iter = first_iter
        stage = next_stage = pipeline.consumer_wait(k_iter)
        load_a(a, smem.a(stage) + a_offset, 0)
        for j in unrolled(mmas_n):
            load_b(b, smem.b(stage) + b_offset, 0, j)
        while k_iter < end_iter:
            # The MMAs of the stage before have all been issued, so the loads that they use have returned
            mbarrier.arrive_if(pipeline.empty_barrier(pipeline.stage(k_iter - 1)), (lane() == 0) & (k_iter > 0))
            k_iter = i32(k_iter + 1)
            for step in unrolled(steps):
                if step == 3 * steps // 4:
                    next_stage = pipeline.consumer_wait(min(k_iter, i32(end_iter - 1)))
                if step == steps - 1:
                    stage = next_stage
                load_a(a, smem.a(stage) + a_offset, (step + 1) % steps)
                for j in unrolled(mmas_n):
                    fragment = part(acc, C.index(2 * (step % mmas_m), 2 * j))
                    _mma(fragment, part(a, (step & 1) * _A_VALUES), part(b, j * _B_VALUES))
                    if step % mmas_m == mmas_m - 1:
                        load_b(b, smem.b(stage) + b_offset, (step + 1) % steps, j)

    @device
    def load_a(a: Registers, first: int, step: int) -> None:
        for i in unrolled(_A_VALUES):
            row = 16 * (step % mmas_m) + 8 * (i & 1)
            A.load_value(part(a, (step & 1) * _A_VALUES + i), first, row, step // mmas_m, i >> 1)

    @device
    def load_b(b: Registers, first: int, step: int, j: int) -> None:
        for i in unrolled(_B_VALUES):
            B.load_value(part(b, j * _B_VALUES + i), first, 8 * j, step // mmas_m, i)

    @device
    def store_tile(acc: Registers, out: EpilogueParams, batch: int, m0: int, n0: int) -> None:
        """Each of the thread's rows goes out in pairs of neighbours."""
        for slot in unrolled(C.thread_rows):
            row, column = i32(m0 + C.slot_row(slot)), i32(n0 + fragment_column())
            for j in unrolled(mmas_n):
                epilogue.apply(part(acc, C.index(slot, 2 * j)), out, batch, row, i32(column + 8 * j))
            for j in unrolled(mmas_n):
                epilogue.store(part(acc, C.index(slot, 2 * j)), out, batch, row, i32(column + 8 * j))

    return gemm_dmma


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


@dataclass(frozen=True)
class Operand(Static):
    """One K tile of A or of B in shared memory.

    Any lane may hold any K, if A and B agree. So the four lanes of a quad hold K = 0, 3, 12 and 15, and then these XOR
    1, 4 and 5. Under TMA's swizzle, that order has no bank conflicts in either layout.
    """

    block_mn: int
    transposed: bool

    @property
    def tile(self) -> SwizzledTile:
        shape = (BLOCK_K, self.block_mn) if self.transposed else (self.block_mn, BLOCK_K)
        return SwizzledTile(FLOAT64, *shape, 3)

    @device
    def load(self, tile: int, source: MappedOperand, full_barrier: int, batch: int, mn0: int, k_tile: int) -> None:
        row, column = (k_tile * BLOCK_K, mn0) if self.transposed else (mn0, k_tile * BLOCK_K)
        self.tile.load(tile, source.map, full_barrier, row, column, (batch * source.batched,))

    @device
    def lane_offset(self, warp_mn0: int) -> int:
        """The offset of a lane's first value in the tile."""
        mn, k = warp_mn0 + fragment_row(), 3 * (quad_lane() & 1) + 6 * (quad_lane() & 2)
        return self.tile.address(0, k, mn) if self.transposed else self.tile.address(0, mn, k)

    @device
    def load_value(self, value: Registers, first: int, mn: int, k_step: int, i: int) -> None:
        """Load value `i` of the lane's 4 along K, for MMA number `k_step`, `mn` rows after its `first` value."""
        k, k0 = (i & 1) + 2 * (i & 2), _MMA_K * k_step
        if self.transposed:
            _load_value(value, self.tile.offset_address(first, k, mn) + k0 * self.tile.swizzle)
        else:
            _load_value(value, self.tile.offset_address(first, 0, k0 + k) + mn * self.tile.swizzle)
