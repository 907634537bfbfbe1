"""The float32 GEMM for Hopper: bf16x6 on wgmma, with both operands split inside the kernel.

    a = a0 + a1 + a2,  b = b0 + b1 + b2                                     bfloat16 planes, as in tiles/split.py
    partial = a0 b2 + a1 b1 + a2 b0 + a0 b1 + a1 b0 + a0 b0                 over one K tile, in the tensor cores
    result = activation(alpha * sum of the partials + bias) + beta * residual

With two planes it keeps the last three products (bf16x3). It is persistent and warp-specialized. A block takes work
tiles of `block_m` by `block_n`, one after another, in K tiles of 32.

- The producer is the last warpgroup. It loads float32 tiles of A and B by TMA. Some K tiles behind that, it splits
  B's tile into planes in shared memory.
- The two consumers divide a tile's rows. Each splits 64 rows of A in registers, multiplies them by B's planes, and
  promotes the partial sum. They take turns on the tensor cores (ping-pong), so one splits while the other multiplies.

So no plane ever reaches global memory. bf16x6_guards.py finds the results that the plain kernel must compute instead.
"""

from dataclasses import dataclass
from typing import Any

from numba import cuda

from numbakern.base.dtypes import BFLOAT16, FLOAT32
from numbakern.compiler.language import Registers, Static, device, f32, i32, part, registers, u32, unrolled
from numbakern.compiler.parameters import Address
from numbakern.gemm.dense.bf16x6_guards import GuardedEpilogue, Range, is_screened_out
from numbakern.gemm.dense.bf16x6_plans import BLOCK_K, PLANE_STAGES, Bf16x6WgmmaConfig, Flags
from numbakern.gemm.dense.plans import MappedOperand, Traits
from numbakern.gemm.params import EpilogueParams, SchedulerParams
from numbakern.gemm.scheduler import WorkTile, tile_scheduler
from numbakern.ptx import mbarrier, sync, tma, wgmma
from numbakern.ptx.warp import WARPGROUP, lane, syncwarp, warp, warpgroup
from numbakern.tiles.accumulator import Accumulator, fragment_column, fragment_row
from numbakern.tiles.elements import Elements
from numbakern.tiles.pipeline import TmaPipeline
from numbakern.tiles.shared import SharedMemory
from numbakern.tiles.split import Split
from numbakern.tiles.swizzled import SwizzledTile
from numbakern.tiles.wgmma import wait_all

_CONSUMERS, _K_STEPS = 2, BLOCK_K // 16
_A_VALUES = 8 * _K_STEPS
"""A thread's share of 64 rows of one K tile."""
_PRODUCER_WARPS, _ORDER_BARRIER = 4, 1

_setmaxnreg_dec, _setmaxnreg_inc = sync.setmaxnreg_dec(40), sync.setmaxnreg_inc(232)
_two_floats, _four_floats = Elements(FLOAT32, 2, "shared"), Elements(FLOAT32, 4, "shared")
_eight_halves = Elements(BFLOAT16, 8, "shared")


def build(traits: Traits[Bf16x6WgmmaConfig]) -> Any:
    config, b_transposed = traits.config, traits.b_transposed
    block_m, block_n, planes = config.block_m, config.block_n, config.planes
    warpgroup_m, lookahead = block_m // _CONSUMERS, config.stages - PLANE_STAGES
    wgmmas_m = warpgroup_m // wgmma.ROWS
    work_tile = tile_scheduler(traits.triangle)

    smem, split, ranges = SharedMemory(config.layout), Split(planes), Range()
    loads = TmaPipeline(config.stages, config.layout["barriers"], 4 * _CONSUMERS)
    b_planes = TmaPipeline(PLANE_STAGES, config.layout["plane_barriers"], 4 * _CONSUMERS)
    A, B = Operand(block_m, traits.a_transposed), Operand(block_n, b_transposed)
    C, epilogue = Accumulator(16, block_n, BFLOAT16), GuardedEpilogue(traits.epilogue, block_n)
    mma_async = wgmma.mma_async(BFLOAT16, block_n, a_in_registers=True, b_transposed=b_transposed)
    fence_sums, fence_planes = wgmma.fence_operand(C.count), wgmma.fence_operand(planes * _A_VALUES // 2, BFLOAT16)

    @cuda.jit(launch_bounds=(config.threads, 1))
    def gemm_bf16x6_wgmma(
        a: MappedOperand,
        b: MappedOperand,
        out: EpilogueParams,
        schedule: SchedulerParams,
        flags: Flags,
        verdicts: Address,
    ) -> None:
        # Prefetch the tensor maps and initialise the barriers, while the previous launch is still running
        if cuda.threadIdx.x == _CONSUMERS * WARPGROUP:
            tma.prefetch_tensormap(a.map)
            tma.prefetch_tensormap(b.map)
            loads.init()
            for stage in unrolled(PLANE_STAGES):  # these are filled by warps, not by TMA
                mbarrier.init(b_planes.full_barrier(stage), _PRODUCER_WARPS)
                mbarrier.init(b_planes.empty_barrier(stage), 4 * _CONSUMERS)
        cuda.syncthreads()
        sync.griddepcontrol_wait()
        if is_screened_out(verdicts):
            return

        # Specialize the warpgroups
        group = warpgroup()
        if group == _CONSUMERS:
            _setmaxnreg_dec()
            producer(a, b, schedule)
        else:
            _setmaxnreg_inc()
            consumer(out, schedule, flags, group)

    @device
    def producer(a: MappedOperand, b: MappedOperand, schedule: SchedulerParams) -> None:
        """Each iteration loads one K tile, and splits B in the one that was loaded `lookahead` before.

        The consumers are done with a stage of loads once they release the planes that were made from it. So the wait
        for a stage of planes also frees the stage that is loaded next.
        """
        seen = registers(2, u32)
        ranges.reset(seen)
        index, k_iter, issuer = i32(cuda.blockIdx.x), i32(-lookahead), i32(warp() & 3)
        firsts = i32(0)  # a bit for each of the latest loads, which is set if that began a work tile
        while index < schedule.tiles:
            tile = work_tile(schedule, index)
            for k_tile in range(tile.first_k_tile, i32(tile.first_k_tile + tile.k_tiles)):
                firsts = i32(firsts << 1 | (k_tile == tile.first_k_tile))
                if k_iter >= 0:
                    b_planes.producer_wait(k_iter)
                load(a, b, tile, k_tile, loads.stage(k_iter + lookahead), issuer)
                if k_iter >= 0:
                    split_b(seen, k_iter, firsts)
                k_iter = i32(k_iter + 1)
            index = i32(index + cuda.gridDim.x)

        # Tail: split the last K tiles
        end = i32(k_iter + lookahead)
        while k_iter < end:
            firsts = i32(firsts << 1)
            if k_iter >= 0:
                b_planes.producer_wait(k_iter)
                split_b(seen, k_iter, firsts)
            k_iter = i32(k_iter + 1)

    @device
    def load(a: MappedOperand, b: MappedOperand, tile: WorkTile, k_tile: int, stage: int, issuer: int) -> None:
        """The warps share out the boxes, since each takes a while to issue. A's start with the first, B's the last."""
        if lane() == 0:
            full_barrier = loads.full_barrier(stage)
            if issuer == 1:
                mbarrier.arrive_expect_tx(full_barrier, A.tile.nbytes + B.tile.nbytes)
            A.load(smem.a(stage), a, full_barrier, tile.batch, tile.tile_m * block_m, k_tile, issuer)
            B.load(smem.b(stage), b, full_barrier, tile.batch, tile.tile_n * block_n, k_tile, 3 - issuer)

    @device
    def split_b(seen: Registers, k_iter: int, firsts: int) -> None:
        """Split a K tile of B, and publish the range of the work tile's B so far."""
        if firsts >> lookahead & 1:
            ranges.reset(seen)
        source, stage = smem.b(loads.consumer_wait(k_iter)), b_planes.stage(k_iter)
        thread = i32(cuda.threadIdx.x & WARPGROUP - 1)
        values, words = registers(8, f32), registers(4 * planes, u32)
        # Both tiles are boxes of 32 columns, one after another. So each is `block_n` rows, however B is laid out.
        first = B.as_rows.address(source, thread >> 2, 8 * (thread & 3))
        target = B.plane_as_rows.address(smem.b_planes(stage), thread >> 2, 8 * (thread & 3))
        for i in unrolled(block_n // 32):
            _four_floats.load(values, first + i * 32 * B.tile.swizzle)
            _four_floats.load(part(values, 4), (first ^ 16) + i * 32 * B.tile.swizzle)
            ranges.observe(seen, values, 8)
            split.to_planes(words, values, 8)
            for plane in unrolled(planes):
                _eight_halves.put(target + i * 32 * B.plane.swizzle + plane * B.plane.nbytes, part(words, 4 * plane))
        ranges.publish(smem.b_ranges(stage), thread, seen)
        tma.fence_proxy_async()
        syncwarp()
        if lane() == 0:
            mbarrier.arrive(b_planes.full_barrier(stage))

    @device
    def consumer(out: EpilogueParams, schedule: SchedulerParams, flags: Flags, group: int) -> None:
        acc, seen = registers(wgmmas_m * C.count, f32), registers(2, u32)
        warp_m0 = i32(group * warpgroup_m + 16 * (warp() & 3))
        index, k_iter = i32(cuda.blockIdx.x), i32(0)
        if group == 1:
            sync.bar_arrive(_ORDER_BARRIER, 2 * WARPGROUP)
        while index < schedule.tiles:
            for i in unrolled(wgmmas_m):
                C.zero(part(acc, i * C.count))
            ranges.reset(seen)

            # Mainloop, 64 rows at a time
            end = i32(k_iter + work_tile(schedule, index).k_tiles)
            a_tile = smem.a(loads.consumer_wait(k_iter))
            while k_iter < end:
                b_tile = smem.b_planes(b_planes.stage(k_iter))
                for i in unrolled(wgmmas_m):
                    # Split A in registers
                    values, a = registers(_A_VALUES, f32), registers(planes * _A_VALUES // 2, u32)
                    A.load_fragments(values, a_tile, warp_m0, i * wgmma.ROWS)
                    ranges.observe(seen, values, _A_VALUES)
                    split.to_planes(a, values, _A_VALUES)
                    fence_planes(a)

                    # Wait for B's planes. A second wait passes at once, but as a branch it keeps the assembler from
                    # putting off the split until this consumer's turn. With two planes, that comes at once.
                    if i == 0 or planes == 3:
                        b_planes.consumer_wait(k_iter)
                    partial = C.registers()
                    multiply(partial, a, b_tile, group)
                    if i == wgmmas_m - 1:
                        a_tile = smem.a(loads.consumer_wait(min(i32(k_iter + 1), i32(end - 1))))

                    # Promote
                    wait_all()
                    fence_sums(partial)
                    if i == wgmmas_m - 1 and i32(k_iter + 1) < end:
                        b_planes.consumer_release(k_iter)
                    C.add(part(acc, i * C.count), partial)
                    fence_sums(part(acc, i * C.count))
                k_iter = i32(k_iter + 1)

            # The last stage holds the range of all of B's K tiles
            ranges.gather(seen, smem.b_ranges(b_planes.stage(k_iter - 1)), WARPGROUP)
            b_planes.consumer_release_fenced(k_iter - 1)

            store_tile(acc, ranges.lost_below(seen), out, flags, work_tile(schedule, index), warp_m0)
            index = i32(index + cuda.gridDim.x)
        if group == 0:
            sync.bar_sync(_ORDER_BARRIER, 2 * WARPGROUP)

    @device
    def multiply(partial: Registers, a: Registers, b_tile: int, group: int) -> None:
        """Issue the products of one K tile, the smallest first, once the other consumer has issued its own."""
        sync.bar_sync(_ORDER_BARRIER + group, 2 * WARPGROUP)
        wgmma.fence()
        for product in unrolled(split.products):
            for k_step in unrolled(_K_STEPS):
                a_words = part(a, 4 * (split.a_plane(product) * _K_STEPS + k_step))
                mma_async(partial, a_words, B.descriptor(b_tile, split.b_plane(product), k_step), product + k_step > 0)
        wgmma.commit_group()
        sync.bar_arrive(_ORDER_BARRIER + 1 - group, 2 * WARPGROUP)

    @device
    def store_tile(
        acc: Registers, lost_below: float, out: EpilogueParams, flags: Flags, tile: WorkTile, warp_m0: int
    ) -> None:
        for i in unrolled(wgmmas_m):
            m0 = tile.tile_m * block_m + warp_m0 + i * wgmma.ROWS
            rows = i32(m0 + A.fragment_row(0)), i32(m0 + A.fragment_row(1))
            epilogue.store(part(acc, i * C.count), lost_below, out, flags, tile, rows, i32(tile.tile_n * block_n))

    return gemm_bf16x6_wgmma


@dataclass(frozen=True)
class Operand(Static):
    """One K tile of A or of B in shared memory: as float32, and for B as planes too."""

    block_mn: int
    transposed: bool

    @property
    def tile(self) -> SwizzledTile:
        return SwizzledTile(FLOAT32, *self._shape, rank=3)

    @property
    def plane(self) -> SwizzledTile:
        return SwizzledTile(BFLOAT16, *self._shape, swizzle=64)

    @property
    def as_rows(self) -> SwizzledTile:
        return Operand(self.block_mn, False).tile

    @property
    def plane_as_rows(self) -> SwizzledTile:
        return Operand(self.block_mn, False).plane

    @device
    def load(
        self, tile: int, source: MappedOperand, full_barrier: int, batch: int, mn0: int, k_tile: int, first_box: int
    ) -> None:
        """Start loading every fourth box, from `first_box` on."""
        for i in unrolled((self._boxes + _PRODUCER_WARPS - 1) // _PRODUCER_WARPS):
            box = first_box + i * _PRODUCER_WARPS
            if self._boxes % _PRODUCER_WARPS == 0 or box < self._boxes:
                row, column = (k_tile * BLOCK_K, mn0 + box * BLOCK_K) if self.transposed else (mn0, k_tile * BLOCK_K)
                target = tile + box * self._box.nbytes
                self._box.load(target, source.map, full_barrier, row, column, (batch * source.batched,))

    @device
    def descriptor(self, planes: int, plane: int, k_step: int) -> int:
        if self.transposed:
            return self.plane.mn_major_descriptor(planes, 0, k_step) + plane * (self.plane.nbytes >> 4)
        return self.plane.k_major_descriptor(planes, 0, k_step) + plane * (self.plane.nbytes >> 4)

    @device
    def fragment_row(self, slot: int) -> int:
        """Which of a warp's 16 rows a thread takes as its first or second, so that its loads have no bank conflict."""
        g = fragment_row()
        return i32(2 * g + slot if self.transposed else 2 * (g & 3) + (g >> 2) + 8 * slot)

    @device
    def load_fragments(self, values: Registers, tile: int, warp_m0: int, offset: int) -> None:
        """Load A's fragments for the warp's 16 rows from `warp_m0 + offset` on. `offset` is a multiple of 32."""
        m, k, pair = warp_m0 + self.fragment_row(0), fragment_column(), registers(2, f32)
        start = i32(tile + offset * self.tile.swizzle)
        first = self.tile.address(start, k, m) if self.transposed else self.tile.address(start, m, k)
        for i in unrolled(_A_VALUES // 4):
            for j in unrolled(2):
                if self.transposed:  # both rows at one k
                    _two_floats.load(pair, self.tile.offset_address(first, j, 0) + 8 * i * self.tile.swizzle)
                    values[4 * i + j], values[4 * i + j + 2] = pair[0], pair[1]
                else:  # one row at both k
                    address = self.tile.offset_address(first, 0, 8 * i) + 8 * j * self.tile.swizzle
                    _two_floats.load(part(values, 4 * i + 2 * j), address)

    @property
    def _box(self) -> SwizzledTile:
        return SwizzledTile(FLOAT32, self._shape[0], BLOCK_K, rank=3)

    @property
    def _boxes(self) -> int:
        return self._shape[1] // BLOCK_K

    @property
    def _shape(self) -> tuple[int, int]:
        return (BLOCK_K, self.block_mn) if self.transposed else (self.block_mn, BLOCK_K)
