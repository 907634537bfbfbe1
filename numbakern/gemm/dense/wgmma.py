"""The GEMM for Hopper: a persistent, warp-specialized kernel on TMA and wgmma.

    result[m, n] = activation(alpha * sum over k of a[m, k] * b[n, k] + bias[m, n]) + beta * residual[m, n]

A block takes work tiles of `block_m` by `block_n`, one after another. A K tile is 128 bytes of each row of A and B.

- The producer is one thread of the last warpgroup. It loads K tiles by TMA, and runs ahead into the next work tile
  while this one is still being stored. The blocks of a cluster multicast the operand that they have in common.
- The consumers are the other one to three warpgroups. In the cooperative schedule they divide a tile's rows. In the
  ping-pong schedule two take alternate tiles, so that one's epilogue overlaps the other's mainloop.
- Each consumer warp stores its own rows by TMA, an epilogue subtile of 16 rows by up to 128 bytes at a time.

With swap-AB the launch computes the transposed product, so that M can be cut into tiles of any multiple of 8. The
result's rows then run down the accumulator, and threads store it straight from their registers.

For most quantized operands, each K tile's sum is promoted: it is scaled, and added to the accumulator outside the
tensor cores, as in DeepGEMM. Under split-K, either a tile's splits are one cluster, which adds them up in shared
memory, or gemm/split_k.py adds them and applies the epilogue.

In a grouped product, a warp whose 16 rows run past its expert's last stores from registers instead, and a consumer with
no rows skips its wgmmas. Where A is gathered, the producer's whole warpgroup loads it by `cp.async`. For a gated linear
unit, B's tile has two halves, which start N rows apart in B.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numba import cuda

from numbakern.base.dtypes import FLOAT32, DType
from numbakern.compiler.language import (
    Registers,
    Static,
    device,
    f32,
    i32,
    part,
    registers,
    shared_memory,
    u32,
    unrolled,
)
from numbakern.compiler.parameters import TensorMap
from numbakern.gemm.dense.plans import Traits
from numbakern.gemm.dense.wgmma_epilogues import ClusterReduce, Origin, SubtileEpilogue, SwapAbEpilogue
from numbakern.gemm.dense.wgmma_plans import WGMMA_BLOCK_K_BYTES, Edges, TmaOperand, WgmmaConfig
from numbakern.gemm.dense.wgmma_repair import OverflowRepair
from numbakern.gemm.epilogue import Scaler
from numbakern.gemm.grouped.scheduler import Gather, TileScheduler
from numbakern.gemm.params import EpilogueParams
from numbakern.gemm.scheduler import WorkTile
from numbakern.ptx import mbarrier, sync, tma
from numbakern.ptx.arithmetic import divide
from numbakern.ptx.warp import WARPGROUP, lane, shfl, uniform, warp, warpgroup
from numbakern.tiles.pipeline import TmaPipeline
from numbakern.tiles.prefetch import prefetch_block_slice
from numbakern.tiles.shared import SharedMemory
from numbakern.tiles.swizzled import SwizzledTile
from numbakern.tiles.wgmma import TmaStore, Wgmma, wait_all, wait_all_but_one

_WORKING_REGISTERS = 56
"""The registers that a consumer needs beside its accumulator and the terms that it has fetched."""


def build(traits: Traits[WgmmaConfig]) -> Any:
    config, promote, scaling = traits.config, traits.promote, traits.epilogue.scaling
    block_m, block_n, block_k = config.block_m, config.block_n, WGMMA_BLOCK_K_BYTES // traits.dtype.itemsize
    consumers, pingpong, warpgroup_m = config.consumers, config.pingpong, config.warpgroup_m
    cluster, cluster_m, cluster_n = config.cluster, config.cluster_m, config.cluster_n
    scheduler, glu = TileScheduler(traits.grouping, block_m, block_k, traits.triangle), traits.epilogue.glu
    stored_n, skips_rows = block_n // 2 if glu else block_n, scheduler.by_rows and warpgroup_m < block_m

    # The mainloop's tiles
    smem = SharedMemory(config.layout)
    releases, copiers = 4 if pingpong else 4 * consumers, WARPGROUP if scheduler.gathered else 0
    pipeline = TmaPipeline(config.stages, config.layout["barriers"], releases, cluster, producer_arrivals=1 + copiers)
    A = Operand(traits.dtype, block_m, block_k, traits.a_transposed, cluster_n, cluster_m)
    B = Operand(traits.dtype, block_n, block_k, traits.b_transposed, cluster_m, 1)
    gemm = Wgmma(A.tile, B.tile, warpgroup_m, A.transposed, B.transposed)
    gather, half_b = Gather(scheduler, A.tile, WARPGROUP), replace(B, block_mn=stored_n)
    C, scaler = gemm.accumulator, Scaler(scaling, block_n)
    blockwise, shfl_firsts = scaling is not None and scaling.blockwise, shfl("idx", scaler.count)
    tma_rounds, repair = traits.dtype == FLOAT32, OverflowRepair(C.count, block_n, glu)

    # The epilogue's tiles
    tma_store = TmaStore(traits.epilogue.dtype, 3, config.subtile_bytes(traits.epilogue.dtype, glu))
    epilogue, subtile_scaler = SubtileEpilogue(traits.epilogue, tma_store), Scaler(scaling, tma_store.columns)
    subtiles, subtiles_n = warpgroup_m // 64 * stored_n // tma_store.columns, stored_n // tma_store.columns
    subtiles_start = config.layout["subtiles"].start  # as a bare constant, it folds into each store's address
    acc_type = epilogue.pairs.value if promote else C.value
    swap_ab, swap_ab_epilogue = config.swap_ab, SwapAbEpilogue(traits.epilogue, C)
    cluster_split_k, cluster_reduce = config.cluster_split_k, ClusterReduce(np.dtype(acc_type), C.count, consumers)

    # The register budget: the consumers get what the producer gives up
    even_split, producer_registers = 512 // (consumers + 1) & -8, 40 if promote or C.count > 176 else 56
    consumer_registers = min(even_split + (even_split - producer_registers) // consumers & -8, 240)
    setmaxnreg_dec, setmaxnreg_inc = sync.setmaxnreg_dec(producer_registers), sync.setmaxnreg_inc(consumer_registers)
    spare_registers = consumer_registers - C.count - _WORKING_REGISTERS
    lookahead = min(max(spare_registers // epilogue.words, 2), subtiles)  # subtiles whose terms are in flight
    partials_in_flight = 2 if block_n <= 128 and not (scaling and scaling.blockwise_by_column) else 1

    @cuda.jit(launch_bounds=(config.threads, config.blocks_per_sm))
    def gemm_wgmma(
        a: TmaOperand,
        b: TmaOperand,
        result_map: TensorMap,
        out: EpilogueParams,
        schedule: scheduler.params,  # type: ignore[name-defined]
        edges: Edges,
    ) -> None:
        # Prefetch the tensor maps and initialise the barriers, while the previous launch is still running
        is_producer = cuda.threadIdx.x == consumers * WARPGROUP
        if is_producer:
            tma.prefetch_tensormap(a.map)
            tma.prefetch_tensormap(b.map)
            if not swap_ab:
                tma.prefetch_tensormap(result_map)
            pipeline.init()
        if cluster > 1:
            sync.cluster_arrive()
            sync.cluster_wait()
        cuda.syncthreads()
        sync.griddepcontrol_wait()
        if epilogue.pairs.is_cancelled(out):
            return

        # Specialize the warpgroups
        group = warpgroup()
        if group == consumers:
            if consumers > 1:
                setmaxnreg_dec()
            if scheduler.gathered or is_producer:
                producer(a, b, out, schedule, edges, is_producer)
        else:
            if consumers > 1:
                setmaxnreg_inc()
            if cuda.threadIdx.x == 0:
                prefetch_block_slice(a.address, a.prefetch_bytes)
                prefetch_block_slice(b.address, b.prefetch_bytes)
            consumer(a, b, result_map, out, schedule, edges, group)

    @device
    def first_index(edges: Edges) -> int:
        if cluster_split_k:
            tile, split = divide(cuda.blockIdx.x, edges.splits)
            return i32(split * divide(cuda.gridDim.x, edges.splits)[0] + tile)
        return i32(cuda.blockIdx.x // cluster)

    @device
    def block_origin(schedule: Any, tile: WorkTile, out: EpilogueParams, edges: Edges) -> tuple[int, int, Any]:
        """The row and column at which this block's part of the cluster's tile starts, and the tile's own `out`."""
        rank = sync.cluster_rank() if cluster > 1 else 0
        tile_m, tile_n = tile.tile_m * cluster_m + rank % cluster_m, tile.tile_n * cluster_n + rank // cluster_m
        if scheduler.by_rows:
            m0, tile_out = scheduler.rows(schedule, tile, out)
            return m0, min(i32(tile_n * stored_n), edges.last_n0), tile_out
        return min(i32(tile_m * block_m), edges.last_m0), min(i32(tile_n * stored_n), edges.last_n0), out

    @device
    def warp_row(group_row: int) -> int:
        """This warp's first row in the block's tile, given that of its warpgroup."""
        return i32(group_row + 16 * (warp() & 3))

    @device
    def producer(a: TmaOperand, b: TmaOperand, out: EpilogueParams, schedule: Any, edges: Edges, leads: bool) -> None:
        """Only the thread that `leads` uses TMA."""
        index, k_iter, tiles = first_index(edges), i32(0), scheduler.count(schedule)
        while index < tiles:
            tile = scheduler.work_tile(schedule, index)
            m0, n0, tile_out = block_origin(schedule, tile, out, edges)
            if scheduler.gathered:
                sources = registers(gather.rows_per_thread, i32)
                gather.find_sources(sources, schedule, m0, tile_out.m)
            if scheduler.by_k:
                k_range = scheduler.k_range(schedule, tile)
            k_tile = tile.first_k_tile
            while k_tile < i32(tile.first_k_tile + tile.k_tiles):
                if scheduler.gathered:
                    stage = pipeline.producer_wait(k_iter)
                    full_barrier = pipeline.full_barrier(stage)
                    if leads:
                        mbarrier.arrive_expect_tx(full_barrier, edges.tma_bytes)
                        load_b(smem.b(stage), b, full_barrier, tile.batch, n0, out.n, k_tile)
                    gather.load(smem.a(stage), sources, a.address, a.row_stride, k_tile, edges.k)
                    mbarrier.arrive_after_cp_async(full_barrier)
                else:
                    stage, full_barrier = pipeline.producer_acquire(k_iter, edges.tma_bytes)
                    if scheduler.by_k:
                        A.load_ragged(smem.a(stage), a, full_barrier, m0, k_tile, k_range)
                        B.load_ragged(smem.b(stage), b, full_barrier, n0, k_tile, k_range)
                    else:
                        A.load(smem.a(stage), a, full_barrier, tile.batch, m0, k_tile)
                        load_b(smem.b(stage), b, full_barrier, tile.batch, n0, out.n, k_tile)
                k_tile, k_iter = i32(k_tile + 1), i32(k_iter + 1)
            index = i32(index + cuda.gridDim.x // cluster)
        if cluster > 1 or scheduler.gathered:
            pipeline.producer_tail(k_iter)

    @device
    def load_b(tile: int, b: TmaOperand, full_barrier: int, batch: int, n0: int, n: int, k_tile: int) -> None:
        half_b.load(tile, b, full_barrier, batch, n0, k_tile)
        if glu:
            half_b.load(tile + half_b.tile.nbytes, b, full_barrier, batch, n + n0, k_tile)

    @device
    def consumer(
        a: TmaOperand,
        b: TmaOperand,
        result_map: int,
        whole_out: EpilogueParams,
        schedule: Any,
        edges: Edges,
        group: int,
    ) -> None:
        acc = registers(C.count, acc_type)
        group_row = 0 if pingpong else group * warpgroup_m
        index, k_iter, tile_iter, tiles_stored = first_index(edges), i32(0), i32(0), i32(0)
        tiles = scheduler.count(schedule)
        while index < tiles:
            tile = scheduler.work_tile(schedule, index)
            index = i32(index + cuda.gridDim.x // cluster)
            if not pingpong or tile_iter & 1 == group:
                # Start the loads of the epilogue's terms, which are the bias and the residual
                m0, n0, out = block_origin(schedule, tile, whole_out, edges)
                terms = registers(subtiles * epilogue.words, u32)
                origin = tile.batch if cluster_split_k else tile.out_batch, m0 + warp_row(group_row), n0
                if not promote:
                    fetch_first_terms(terms, out, origin)
                if not swap_ab:
                    epilogue.pairs.prefetch(out, origin[0], m0 + group_row, n0, warpgroup_m, stored_n, WARPGROUP)

                # Mainloop. In ping-pong, an order barrier holds it until the other consumer has issued all its wgmmas
                if pingpong and tile_iter > 0:
                    sync.bar_sync(1 + group, 2 * WARPGROUP)
                if promote:
                    promoting_mainloop(acc, group_row, k_iter, tile, m0, n0, out)
                elif skips_rows and uniform(out.m - m0) <= group_row:
                    idle_mainloop(k_iter, tile.k_tiles)
                else:
                    mainloop(acc, group_row, k_iter, tile.k_tiles)
                if pingpong and index < tiles:
                    sync.bar_arrive(2 - group, 2 * WARPGROUP)

                # Mainloop tail
                if promote:  # only here are there registers for the terms
                    fetch_first_terms(terms, out, origin)
                else:
                    wait_all()
                    gemm.fence_operand(acc)
                    pipeline.consumer_release(k_iter + tile.k_tiles - 1)
                if tma_rounds:
                    k_begin = i32(tile.first_k_tile * block_k)
                    k_end = min(i32(k_begin + tile.k_tiles * block_k), edges.k)
                    repair.apply(acc, a, b, tile.batch, origin, k_begin, k_end)

                # Epilogue
                if cluster_reduce.gather(acc, smem.stage(0), edges.splits) if cluster_split_k else True:
                    if swap_ab:
                        swap_ab_epilogue.finish(acc, out, origin)
                    else:
                        store_tile(acc, terms, result_map, out, origin, tiles_stored)
                tiles_stored = i32(tiles_stored + 1)
            k_iter, tile_iter = i32(k_iter + tile.k_tiles), i32(tile_iter + 1)
        if cluster_split_k:  # a block's shared memory must outlive the others' reads
            sync.cluster_wait()
        tma_store.store_tail()

    @device
    def mainloop(acc: Registers, group_row: int, first_iter: int, k_tiles: int) -> None:
        """Issue the wgmmas of every K tile. Each stage is released once those of the next one have been issued."""
        k_iter = first_iter
        while k_iter < i32(first_iter + k_tiles):
            stage = pipeline.consumer_wait(k_iter)
            if scheduler.gathered:
                tma.fence_proxy_async()
            gemm.mma_async(acc, smem.a(stage), group_row, smem.b(stage), k_iter != first_iter)
            wait_all_but_one()
            if k_iter != first_iter:
                pipeline.consumer_release(k_iter - 1)
            k_iter = i32(k_iter + 1)

    @device
    def idle_mainloop(first_iter: int, k_tiles: int) -> None:
        for k_iter in range(first_iter, i32(first_iter + k_tiles)):
            pipeline.consumer_wait(k_iter)
            if k_iter != first_iter:
                pipeline.consumer_release(k_iter - 1)

    @device
    def promoting_mainloop(
        acc: Registers, group_row: int, first_iter: int, tile: WorkTile, m0: int, n0: int, out: EpilogueParams
    ) -> None:
        C.zero(acc)
        firsts, ahead = registers(scaler.count, i32), registers(partials_in_flight * scaler.count, f32)
        scaler.locate(firsts, out, m0 + warp_row(group_row), n0)
        if blockwise:  # a shuffle's result stays in a register. ptxas would work these out again for each K tile
            shfl_firsts(firsts, firsts, lane())
        fetch_scales(ahead, firsts, out, tile, i32(0))
        done = i32(0)
        while done + partials_in_flight <= tile.k_tiles:
            promote_several(acc, group_row, first_iter + done, ahead, firsts, out, tile, done)
            done = i32(done + partials_in_flight)
        if partials_in_flight > 1:  # noqa: SIM102 (the outer test is folded away)
            if done < tile.k_tiles:
                promote_one(acc, group_row, first_iter + done, ahead, firsts, out, tile, done)

    @device
    def fetch_scales(scales: Registers, firsts: Registers, out: EpilogueParams, tile: WorkTile, done: int) -> None:
        """Those of the K tiles after the first `done`. Past the end, the last one's stand in."""
        for i in unrolled(partials_in_flight):
            k_tile = i32(tile.first_k_tile + min(i32(done + i), i32(tile.k_tiles - 1)))
            scaler.fetch(part(scales, i * scaler.count), firsts, out, k_tile * block_k)

    def promotion_of(count: int) -> Any:
        @device
        def promotion(
            acc: Registers,
            group_row: int,
            k_iter: int,
            ahead: Registers,
            firsts: Registers,
            out: EpilogueParams,
            tile: WorkTile,
            done: int,
        ) -> None:
            """`count` K tiles are summed apart, and each sum is scaled and added while the next one's wgmmas run."""
            partials, scales = registers(count * C.count, C.value), registers(count * scaler.count, f32)
            for i in unrolled(count):
                stage = pipeline.consumer_wait(k_iter + i)
                gemm.mma_async(part(partials, i * C.count), i32(smem.a(stage)), group_row, smem.b(stage), False)
            for i in unrolled(count * scaler.count):
                scales[i] = ahead[i]
            if count == partials_in_flight:
                fetch_scales(ahead, firsts, out, tile, done + count)
            for i in unrolled(count):
                if i < count - 1:
                    wait_all_but_one()
                else:
                    if count > 1:  # this passes at once, but as a branch it keeps the additions before the wait
                        gemm.fence_operand(acc)
                        pipeline.consumer_wait(k_iter + i)
                    wait_all()
                gemm.fence_operand(part(partials, i * C.count))
                pipeline.consumer_release(k_iter + i)
                scaler.promote(acc, part(partials, i * C.count), part(scales, i * scaler.count))

        return promotion

    promote_several, promote_one = promotion_of(partials_in_flight), promotion_of(1)

    @device
    def store_tile(
        acc: Registers, terms: Registers, result_map: int, out: EpilogueParams, origin: Origin, tiles_stored: int
    ) -> None:
        """Apply the epilogue and store, a subtile at a time. The terms of the first `lookahead` are on their way."""
        buffer = shared_memory() + subtiles_start + warp() * tma_store.nbytes
        for subtile in unrolled(subtiles):
            (batch, m0, n0), store_iter = subtile_origin(origin, subtile), tiles_stored * subtiles + subtile
            if not scheduler.by_rows or m0 < out.m:
                values = registers(tma_store.count, epilogue.pairs.value)
                sums = part(acc, C.index(subtile // subtiles_n * 2, subtile % subtiles_n * tma_store.columns // 4))
                subtile_scaler.apply(values, sums, out, m0, n0)
                if glu:
                    epilogue.apply_glu(values, part(sums, C.index(0, stored_n // 4)), out, (batch, m0, n0))
                else:
                    words = part(terms, subtile * epilogue.words)
                    epilogue.apply(values, words, buffer, store_iter, out, (batch, m0, n0))
                if not scheduler.by_rows or m0 + 16 <= out.m:
                    tma_store.store(
                        buffer, store_iter, values, result_map, m0, n0, (0 if scheduler.by_rows else batch,)
                    )
                else:
                    epilogue.store_ragged(values, out, (batch, m0, n0))
            if scheduler.by_rows and m0 + 16 > out.m:  # the two buffers still take turns, so the last must be free
                tma_store.store_tail()
            if subtile + lookahead < subtiles:
                epilogue.fetch(terms, subtile + lookahead, out, subtile_origin(origin, subtile + lookahead))

    @device
    def fetch_first_terms(terms: Registers, out: EpilogueParams, origin: Origin) -> None:
        for subtile in unrolled(lookahead):
            epilogue.fetch(terms, subtile, out, subtile_origin(origin, subtile))

    @device
    def subtile_origin(origin: Origin, subtile: int) -> Origin:
        row, column = C.row_step * (subtile // subtiles_n), subtile % subtiles_n * tma_store.columns
        return origin[0], i32(origin[1] + row), i32(origin[2] + column)

    return gemm_wgmma


@dataclass(frozen=True)
class Operand(Static):
    """One K tile of A or of B in shared memory."""

    dtype: DType
    block_mn: int
    block_k: int
    transposed: bool
    multicast: int
    multicast_stride: int

    @property
    def tile(self) -> SwizzledTile:
        shape = (self.block_k, self.block_mn) if self.transposed else (self.block_mn, self.block_k)
        return SwizzledTile(self.dtype, *shape, 3, multicast=self.multicast, multicast_stride=self.multicast_stride)

    @device
    def load(self, tile: int, source: TmaOperand, full_barrier: int, batch: int, mn0: int, k_tile: int) -> None:
        row, column = (k_tile * self.block_k, mn0) if self.transposed else (mn0, k_tile * self.block_k)
        if self.multicast == 1 or self.tile.multicast_first_row() < source.loaded_rows:
            self.tile.load(tile, source.map, full_barrier, row, column, (batch * source.batched,))

    @device
    def load_ragged(
        self, tile: int, source: TmaOperand, full_barrier: int, mn0: int, k_tile: int, k_range: tuple[int, int]
    ) -> None:
        """Load from a range of K whose end is no edge of the tensor.

        The map's matrix i is a window of `block_k` rows from row i on. A box that starts before its window gets zeros
        there, and as many rows fewer.
        """
        k0 = i32(k_range[0] + k_tile * self.block_k)
        self.tile.load(tile, source.map, full_barrier, min(k_range[1] - k0 - self.block_k, 0), mn0, (k0,))
