"""The product on Hopper's tensor cores: persistent blocks, in which one warp loads and warpgroups multiply.

The loads run ahead through a ring of stages, into the next tile while this one is still being stored.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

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
from numbakern.compiler.parameters import I32, I64, Address, TensorMap
from numbakern.gemm.dense.params import Variant
from numbakern.gemm.dense.plans.wgmma_model import DEPTH_BYTES, WgmmaConfig
from numbakern.gemm.dense.strips import StripEpilogue
from numbakern.gemm.dense.tf32_overflow import OverflowRepair
from numbakern.gemm.epilogue import Epilogue
from numbakern.gemm.params import EpilogueParams
from numbakern.gemm.scales import Scaler
from numbakern.gemm.work import Tile, Work, locate
from numbakern.ptx import sync, tma
from numbakern.ptx.warp import WARPGROUP, warp, warpgroup
from numbakern.tiles.elements import fill
from numbakern.tiles.prefetch import prefetch_block_slice
from numbakern.tiles.ring import Ring
from numbakern.tiles.swizzled import SwizzledTile
from numbakern.tiles.wgmma import TmaStore, Wgmma, wait_all, wait_all_but_one

_WORKING_REGISTERS = 56
"""That a consumer needs beside its accumulator and the terms that it has fetched."""


class Source(NamedTuple):
    map: TensorMap
    batched: I32
    """1, or 0 if one matrix serves the whole batch."""
    loaded: I32
    """Of a tile's rows. Few rows leave a box cut short, or a block of a cluster with no share to load."""
    address: Address
    prefetched: I32
    """Bytes. A small product asks for its operands whole, since the memory is quicker in order than by boxes."""
    rows: I32
    batch_stride: I64
    row_stride: I64
    """These three describe the matrices to `OverflowRepair`."""


class Edges(NamedTuple):
    """TMA is several times slower for a row outside its tensor than for one inside, so no tile has many of those."""

    last_row: I32
    last_column: I32
    """The last tile starts here. Where it overlaps the one before, both store the same bits."""
    stage_bytes: I32
    """That are loaded."""
    k: I32


@dataclass(frozen=True)
class Operand(Static):
    """One step of A or of B in shared memory."""

    dtype: DType
    extent: int
    transposed: bool
    sharers: int
    apart: int

    @property
    def depth(self) -> int:
        return DEPTH_BYTES // self.dtype.itemsize

    @property
    def tile(self) -> SwizzledTile:
        rows, columns = (self.depth, self.extent) if self.transposed else (self.extent, self.depth)
        return SwizzledTile(self.dtype, rows, columns, rank=3, multicast=self.sharers, multicast_stride=self.apart)

    @device
    def load(self, tile: int, source: Source, barrier: int, batch: int, first: int, step: int) -> None:
        row, column = (step * self.depth, first) if self.transposed else (first, step * self.depth)
        if self.sharers == 1 or self.tile.multicast_first_row() < source.loaded:
            self.tile.load(tile, source.map, barrier, row, column, (batch * source.batched,))


def build(variant: Variant[WgmmaConfig]) -> Any:
    config, promote = variant.config, variant.promote
    block_m, block_n, rows, consumers = config.block_m, config.block_n, config.rows, config.consumers
    cluster, cluster_m, cluster_n, pingpong = config.cluster, config.cluster_m, config.cluster_n, config.pingpong

    left = Operand(variant.dtype, block_m, variant.a_transposed, cluster_n, cluster_m)
    right = Operand(variant.dtype, block_n, variant.b_transposed, cluster_m, 1)
    product = Wgmma(left.tile, right.tile, rows, left.transposed, right.transposed)
    epilogue, outlet = (
        Epilogue(variant.finish, 2),
        TmaStore(variant.finish.dtype, 3, config.store_bytes(variant.finish.dtype)),
    )
    step_scaler, chunk_scaler = Scaler(variant.finish.scaling, block_n), Scaler(variant.finish.scaling, outlet.columns)
    total_type = epilogue.value if promote else product.value
    staging = config.stages * config.stage_bytes
    releasing_warps = 4 if pingpong else 4 * consumers
    ring = Ring(config.stages, config.stage_bytes, 0, staging + config.staging_bytes, releasing_warps, cluster)
    together = 2 if block_n <= 128 and step_scaler.count <= 4 else 1  # partial sums that there are registers for
    loader_registers = 40 if promote or product.count > 176 else 56  # the consumers have the rest
    each = 512 // (consumers + 1) & -8
    setmaxnreg_dec = sync.setmaxnreg_dec(loader_registers)
    consumer_registers = min(each + (each - loader_registers) // consumers & -8, 240)
    setmaxnreg_inc = sync.setmaxnreg_inc(consumer_registers)
    strips, chunks = StripEpilogue(variant.finish, outlet), product.count // outlet.count
    spare_registers = consumer_registers - product.count - _WORKING_REGISTERS
    ahead = min(max(spare_registers // strips.words, 2), chunks)  # chunks whose bias and residual are in flight
    tma_rounds, repair = variant.dtype == FLOAT32 and not promote, OverflowRepair(product.count, block_n)

    @device
    def corner(tile: Tile, edges: Edges) -> tuple[int, int]:
        rank = sync.cluster_rank() if cluster > 1 else 0
        down, across = tile.down * cluster_m + rank % cluster_m, tile.across * cluster_n + rank // cluster_m
        return min(i32(down * block_m), edges.last_row), min(i32(across * block_n), edges.last_column)

    @device
    def own_row(first_row: int) -> int:
        """Of this warp, from that of its warpgroup."""
        return i32(first_row + 16 * (warp() & 3))

    @device
    def produce(a: Source, b: Source, work: Work, edges: Edges) -> None:
        index, turn = i32(cuda.blockIdx.x // cluster), i32(0)
        while index < work.tiles:
            tile = locate(work, index)
            row, column = corner(tile, edges)
            step = tile.first_step
            while step < i32(tile.first_step + tile.steps):
                stage, landed = ring.claim(turn, edges.stage_bytes)
                left.load(stage, a, landed, tile.batch, row, step)
                right.load(stage + left.tile.nbytes, b, landed, tile.batch, column, step)
                step, turn = i32(step + 1), i32(turn + 1)
            index = i32(index + cuda.gridDim.x // cluster)
        if cluster > 1:
            ring.drain(turn)

    @device
    def multiply(total: Registers, first_row: int, turn: int, steps: int) -> None:
        """Start all of a tile's steps. Each stage is released once the step after it has started."""
        now = turn
        while now < i32(turn + steps):
            stage = ring.wait_full(now)
            product.mma_async(total, stage, first_row, stage + left.tile.nbytes, now != turn)
            wait_all_but_one()
            if now != turn:
                ring.release(now - 1)
            now = i32(now + 1)

    def promoting(count: int) -> Any:
        @device
        def take_steps(total: Registers, first_row: int, turn: int, own: Any, deep: int, to: EpilogueParams) -> None:
            """`count` steps are summed apart, and each is scaled and added while the next one runs."""
            partials = registers(count * product.count, product.value)
            factors = registers(count * step_scaler.count, f32)
            for i in unrolled(count):
                step_scaler.fetch(part(factors, i * step_scaler.count), to, own[0], own[1], deep + i * left.depth)
            for i in unrolled(count):
                stage = ring.wait_full(turn + i)
                product.mma_async(part(partials, i * product.count), stage, first_row, stage + left.tile.nbytes, False)
            for i in unrolled(count):
                if i < count - 1:
                    wait_all_but_one()
                else:
                    if count > 1:  # this passes at once, but as a branch it keeps the additions before the wait
                        product.fence_operand(total)
                        ring.wait_full(turn + i)
                    wait_all()
                product.fence_operand(part(partials, i * product.count))
                ring.release(turn + i)
                step_scaler.promote(total, part(partials, i * product.count), part(factors, i * step_scaler.count))

        return take_steps

    take_several, take_one = promoting(together), promoting(1)

    @device
    def multiply_promoting(
        total: Registers, first_row: int, turn: int, tile: Tile, origin: Any, to: EpilogueParams
    ) -> None:
        fill(total, product.count, 0)
        own, step = (origin[0] + own_row(first_row), origin[1]), i32(0)
        while step + together <= tile.steps:
            take_several(total, first_row, turn + step, own, (tile.first_step + step) * left.depth, to)
            step = i32(step + together)
        if together > 1:  # noqa: SIM102 (the outer test is folded away)
            if step < tile.steps:
                take_one(total, first_row, turn + step, own, (tile.first_step + step) * left.depth, to)

    @device
    def chunk_corner(origin: Any, chunk: int) -> tuple[int, int, int]:
        """From a warp's `origin`, (matrix, row, column). It has 16 rows of each 64."""
        block, across = chunk // (block_n // outlet.columns), chunk % (block_n // outlet.columns)
        return origin[0], i32(origin[1] + 64 * block), i32(origin[2] + across * outlet.columns)

    @device
    def fetch_terms(terms: Registers, to: EpilogueParams, origin: Any, chunk: int) -> None:
        matrix, top, first = chunk_corner(origin, chunk)
        strips.fetch(part(terms, chunk * strips.words), to, matrix, top, first)

    @device
    def fetch_first_terms(terms: Registers, to: EpilogueParams, origin: Any) -> None:
        for chunk in unrolled(ahead):
            fetch_terms(terms, to, origin, chunk)

    @device
    def finish(total: Registers, terms: Registers, result: int, to: EpilogueParams, origin: Any, done: int) -> None:
        """Finish and store a chunk of columns at a time. The terms of the first `ahead` are on their way."""
        buffer = shared_memory() + staging + warp() * outlet.nbytes
        for chunk in unrolled(chunks):
            (matrix, top, first), turn = chunk_corner(origin, chunk), done * chunks + chunk
            values = registers(outlet.count, epilogue.value)
            chunk_scaler.apply(values, part(total, chunk * outlet.count), to, top, first)
            strips.apply(values, part(terms, chunk * strips.words), buffer, turn, to, (matrix, top, first))
            outlet.store(buffer, turn, values, result, top, first, (matrix,))
            if chunk + ahead < chunks:
                fetch_terms(terms, to, origin, chunk + ahead)

    @device
    def consume(a: Source, b: Source, result: int, to: EpilogueParams, work: Work, edges: Edges, group: int) -> None:
        total = registers(product.count, total_type)
        first_row = 0 if pingpong else group * rows
        index, turn, seen, done = i32(cuda.blockIdx.x // cluster), i32(0), i32(0), i32(0)
        while index < work.tiles:
            tile = locate(work, index)
            index = i32(index + cuda.gridDim.x // cluster)
            if not pingpong or seen & 1 == group:
                row, column = corner(tile, edges)
                terms, origin = registers(chunks * strips.words, u32), (tile.matrix, row + own_row(first_row), column)
                if not promote:
                    fetch_first_terms(terms, to, origin)
                epilogue.prefetch(to, tile.matrix, row + first_row, column, rows, block_n, WARPGROUP)
                if pingpong and seen > 0:  # wait until the other consumer has started all its steps
                    sync.bar_sync(1 + group, 2 * WARPGROUP)
                if promote:
                    multiply_promoting(total, first_row, turn, tile, (row, column), to)
                else:
                    multiply(total, first_row, turn, tile.steps)
                if pingpong and index < work.tiles:
                    sync.bar_arrive(2 - group, 2 * WARPGROUP)
                if promote:  # only now are there registers for them
                    fetch_first_terms(terms, to, origin)
                else:
                    wait_all()
                    product.fence_operand(total)
                    ring.release(turn + tile.steps - 1)
                if tma_rounds:
                    first = i32(tile.first_step * left.depth)
                    end = min(i32(first + tile.steps * left.depth), edges.k)
                    repair.apply(total, a, b, tile.batch, (origin[1], column), first, end)
                finish(total, terms, result, to, origin, done)
                done = i32(done + 1)
            turn, seen = i32(turn + tile.steps), i32(seen + 1)
        outlet.store_tail()

    @cuda.jit(launch_bounds=(config.threads, config.resident))
    def gemm_wgmma(a: Source, b: Source, result: TensorMap, to: EpilogueParams, work: Work, edges: Edges) -> None:
        loader = cuda.threadIdx.x == consumers * WARPGROUP
        if loader:
            tma.prefetch_tensormap(a.map)
            tma.prefetch_tensormap(b.map)
            tma.prefetch_tensormap(result)
            ring.init()
        if cluster > 1:
            sync.cluster_arrive()
            sync.cluster_wait()
        cuda.syncthreads()
        sync.griddepcontrol_wait()

        group = warpgroup()
        if group == consumers:
            if consumers > 1:
                setmaxnreg_dec()
            if loader:
                produce(a, b, work, edges)
        else:
            if consumers > 1:
                setmaxnreg_inc()
            if cuda.threadIdx.x == 0:
                prefetch_block_slice(a.address, a.prefetched)
                prefetch_block_slice(b.address, b.prefetched)
            consume(a, b, result, to, work, edges, group)

    return gemm_wgmma
