"""The GEMM without tensor cores, for exact float32 and every other dtype: outer products into register tiles.

    result[m, n] = activation(alpha * sum over k of a[m, k] * b[n, k] + bias[m, n]) + beta * residual[m, n]

A block takes one tile of `block_m` by `block_n`, and each thread `thread_m` by `thread_n` of that. A warp's lanes form
a grid of 4 by 8, and all warps do the same job. Shared memory is double-buffered: one K tile is multiplied while the
next travels from global memory, through registers, into the other stage. Fragments are double-buffered too.

For a gated linear unit, B's tile takes its columns in pairs from each half of B in turn.
"""

from dataclasses import dataclass
from typing import Any

from numba import cuda

from numbakern.base.dtypes import DType
from numbakern.compiler.language import Registers, Static, at, device, i32, i64, part, registers, u32, unrolled
from numbakern.compiler.parameters import I32, Address, Tensor3
from numbakern.gemm.dense.bf16x6_guards import is_flagged, is_screened_out
from numbakern.gemm.dense.bf16x6_plans import STRIP_M, STRIP_N, Flags
from numbakern.gemm.dense.plans import SIMT_PADDING, SimtConfig, Traits
from numbakern.gemm.epilogue import Epilogue
from numbakern.gemm.grouped.scheduler import TileScheduler
from numbakern.gemm.params import EpilogueParams, SchedulerParams
from numbakern.gemm.scheduler import WorkTile, tile_scheduler
from numbakern.ptx.arithmetic import divide
from numbakern.ptx.warp import lane, vote_any
from numbakern.tiles.elements import Elements, fill
from numbakern.tiles.lanes import lane_in_group, warp_index
from numbakern.tiles.shared import SharedMemory

VECTOR = 4
"""A thread's rows, and its columns, come in vectors of neighbours, each read from shared memory at once."""
LANES_M, LANES_N = 4, 8


def build(traits: Traits[SimtConfig]) -> Any:
    config, multiply, scheduler = traits.config, _tile_multiplier(traits, False), _scheduler(traits)

    @cuda.jit(launch_bounds=(config.threads, config.blocks_per_sm))
    def gemm_simt(a: Tensor3, b: Tensor3, out: EpilogueParams, schedule: scheduler.params, k: I32) -> None:  # type: ignore[name-defined]
        if scheduler.is_spare(schedule, cuda.blockIdx.x):
            return
        tile = scheduler.work_tile(schedule, cuda.blockIdx.x)
        m0, out = scheduler.rows(schedule, tile, out)
        a, b, k = scheduler.operands(schedule, tile, a, b, k)
        multiply(a, b, out, schedule, tile, m0, k, None, 0)

    return gemm_simt


def build_redo(traits: Traits[SimtConfig]) -> Any:
    """The kernel that stores only the strips which a faster kernel has flagged. A block with none exits at once."""
    config, multiply, work_tile = traits.config, _tile_multiplier(traits, True), tile_scheduler(None)
    block_m, block_n = config.block_m, config.block_n
    strips_m, strips_n, epilogue = block_m // STRIP_M, max(block_n // STRIP_N, 1), Epilogue(traits.epilogue, VECTOR)

    @cuda.jit(launch_bounds=(config.threads, config.blocks_per_sm))
    def gemm_simt_redo(
        a: Tensor3, b: Tensor3, out: EpilogueParams, schedule: SchedulerParams, k: I32, flags: Flags, verdicts: Address
    ) -> None:
        tile = work_tile(schedule, cuda.blockIdx.x)
        if epilogue.is_cancelled(out):
            return
        i, j = divide(lane_in_group(strips_m * strips_n), strips_n)
        row, column = tile.tile_m * block_m + i * STRIP_M, tile.tile_n * block_n + j * STRIP_N
        if vote_any(is_flagged(flags, out, tile.out_batch, row, column, is_screened_out(verdicts))):
            multiply(a, b, out, schedule, tile, i32(tile.tile_m * block_m), k, flags, verdicts)

    return gemm_simt_redo


def _scheduler(traits: Traits[SimtConfig]) -> TileScheduler:
    return TileScheduler(traits.grouping, traits.config.block_m, traits.config.block_k, traits.triangle)


def _tile_multiplier(traits: Traits[SimtConfig], only_flagged: bool) -> Any:
    config, accumulator = traits.config, traits.epilogue.accumulator
    block_m, block_n, block_k = config.block_m, config.block_n, config.block_k
    thread_m, thread_n, width = config.thread_m, config.thread_n, VECTOR if config.vectorized else 1
    warps_n, layout = block_n // (thread_n * LANES_N), config.layout(accumulator)
    smem, stage_bytes, epilogue = SharedMemory(layout), layout["stage"].stride, Epilogue(traits.epilogue, VECTOR)
    strip_values = min(STRIP_N // LANES_N, thread_n)  # a thread's, in one row of a strip
    A = Operand(traits.dtype, accumulator, block_m, block_k, traits.a_transposed, config.threads, width)
    b_dtype = traits.dtype if traits.b_dtype is None else traits.b_dtype
    B = Operand(b_dtype, accumulator, block_n, block_k, traits.b_transposed, config.threads, width)
    scheduler, glu, pairs = _scheduler(traits), traits.epilogue.glu, Epilogue(traits.epilogue, 2)

    @device
    def multiply(
        a: Tensor3,
        b: Tensor3,
        out: EpilogueParams,
        schedule: Any,
        tile: WorkTile,
        m0: int,
        k: int,
        flags: Any,
        verdicts: int,
    ) -> None:
        n0 = i32(tile.tile_n * block_n)
        warp_i, warp_j = divide(warp_index(), warps_n)
        # A warp's lanes lie 4 by 8: bits 0 and 4 of the lane give its row, and bits 1 to 3 its column.
        thread_m0 = warp_i * thread_m * LANES_M + VECTOR * ((lane() & 1) + (lane() >> 4 << 1))
        thread_n0 = warp_j * thread_n * LANES_N + VECTOR * (lane() >> 1 & 7)
        k0 = i32(tile.first_k_tile * block_k)
        k_left = min(i32(k - k0), i32(tile.k_tiles * block_k))
        a_pointers, b_pointers = registers(A.loads, i64), registers(B.loads, i64)
        for load in unrolled(A.loads):
            row, k_step = A.coordinates(load)
            source = scheduler.source(schedule, A.clamped(m0 + row, out.m))
            a_pointers[load] = at(a, tile.batch, source, k0 + k_step)
        for load in unrolled(B.loads):
            row, k_step = B.coordinates(load)
            b_pointers[load] = at(b, tile.batch, b_row(n0 + row, out.n), k0 + k_step)

        # Prologue: load the first K tile, and its first fragments
        acc = registers(thread_m * thread_n, epilogue.value)
        a_words, b_words = registers(A.words, u32), registers(B.words, u32)
        a_frag, b_frag = registers(2 * thread_m, epilogue.value), registers(2 * thread_n, epilogue.value)
        fill(acc, thread_m * thread_n, 0)
        stage_offset = i32(0)
        A.load_global(a_words, a_pointers, a, k_left)
        B.load_global(b_words, b_pointers, b, k_left)
        A.store_shared(smem.a(0), a_words)
        B.store_shared(smem.b(0), b_words)
        cuda.syncthreads()
        A.load_fragment(a_frag, smem.a(0), thread_m0, 0, thread_m, LANES_M)
        B.load_fragment(b_frag, smem.b(0), thread_n0, 0, thread_n, LANES_N)

        # Mainloop
        while k_left > 0:
            k_left = i32(k_left - block_k)
            A.load_global(a_words, a_pointers, a, k_left)
            B.load_global(b_words, b_pointers, b, k_left)
            for k_step in unrolled(block_k):
                # Before the last outer product, put the next K tile in the other stage
                if k_step == block_k - 1:
                    stage_offset = i32(stage_bytes - stage_offset)
                    A.store_shared(smem.a(0) + stage_offset, a_words)
                    B.store_shared(smem.b(0) + stage_offset, b_words)
                    cuda.syncthreads()
                # Load the fragments of the next k, and multiply those of this one
                this, other, next_k = k_step & 1, k_step + 1 & 1, (k_step + 1) % block_k
                a_next, b_next = part(a_frag, other * thread_m), part(b_frag, other * thread_n)
                A.load_fragment(a_next, smem.a(0) + stage_offset, thread_m0, next_k, thread_m, LANES_M)
                B.load_fragment(b_next, smem.b(0) + stage_offset, thread_n0, next_k, thread_n, LANES_N)
                for i in unrolled(thread_m):
                    for nth in unrolled(thread_n):
                        j = thread_n - 1 - nth if i & 1 else nth  # serpentine, so that one operand is always reused
                        acc[i * thread_n + j] += a_frag[this * thread_m + i] * b_frag[this * thread_n + j]

        # Epilogue, a row at a time
        screened_out = is_screened_out(verdicts) if only_flagged else False
        for i in unrolled(thread_m):
            row, values = m0 + thread_m0 + i // VECTOR * VECTOR * LANES_M + i % VECTOR, part(acc, i * thread_n)
            column = n0 + thread_n0
            if only_flagged:
                for j in unrolled(thread_n // strip_values):
                    if is_flagged(flags, out, tile.out_batch, row, column + j * STRIP_N, screened_out):
                        store(part(values, strip_values * j), strip_values, out, tile, row, column + j * STRIP_N)
            elif glu:
                for j in unrolled(thread_n // VECTOR):
                    gate, n = part(values, VECTOR * j), column + j * VECTOR * LANES_N >> 1
                    pairs.apply_glu(gate, part(gate, 2), out, tile.out_batch, row, n)
                    pairs.store(gate, out, tile.out_batch, row, n)
            else:
                store(values, thread_n, out, tile, row, column)

    @device
    def b_row(column: int, n: int) -> int:
        """The row of B for a column of the accumulators."""
        if glu:
            return i32(B.clamped((column >> 2 << 1) + (column & 1), n) + (column >> 1 & 1) * n)
        return B.clamped(column, n)

    @device
    def store(values: Registers, count: int, out: EpilogueParams, tile: WorkTile, row: int, column: int) -> None:
        for j in unrolled(count // VECTOR):
            epilogue.apply(part(values, VECTOR * j), out, tile.out_batch, row, column + j * VECTOR * LANES_N)
        for j in unrolled(count // VECTOR):
            epilogue.store(part(values, VECTOR * j), out, tile.out_batch, row, column + j * VECTOR * LANES_N)

    return multiply


@dataclass(frozen=True)
class Operand(Static):
    """One K tile of A or of B. In shared memory it has a row for each k, in the accumulator's dtype."""

    dtype: DType
    accumulator: DType
    block_mn: int
    block_k: int
    transposed: bool
    threads: int
    width: int
    """The elements in one load from global memory."""

    @property
    def loads(self) -> int:
        return self.block_mn * self.block_k // (self.threads * self.width)

    @property
    def words(self) -> int:
        return self.loads * self._global.words

    @property
    def pitch(self) -> int:
        return (self.block_mn + SIMT_PADDING) * self.accumulator.itemsize

    @device
    def clamped(self, row: int, rows: int) -> int:
        """Past the last row, a load reads that again."""
        return min(i32(row), i32((rows - 1) & -self.width if self.transposed else rows - 1))

    @device
    def load_global(self, words: Registers, pointers: Registers, source: Tensor3, k_left: int) -> None:
        """Start the loads of one K tile, and advance the pointers. Those past `k_left` get zeros."""
        for load in unrolled(self.loads):
            loaded = part(words, load * self._global.words)
            fill(loaded, self._global.words, 0)
            if self.coordinates(load)[1] < k_left:
                self._global.fetch(loaded, pointers[load])
            pointers[load] += self.block_k * source.strides[2]

    @device
    def store_shared(self, tile: int, words: Registers) -> None:
        values = registers(self.width, self._global.value)
        for load in unrolled(self.loads):
            row, k = self.coordinates(load)
            self._global.unpack(values, part(words, load * self._global.words))
            address = tile + k * self.pitch + row * self._shared.size
            if self.transposed and self.width == VECTOR:
                self._shared.store(address, values)
            else:
                for i in unrolled(self.width):
                    self._shared.write(address + i * self.pitch, values[i])

    @device
    def load_fragment(self, values: Registers, tile: int, first: int, k: int, count: int, lanes: int) -> None:
        """Load a thread's `count` values at one k. The vectors of `lanes` neighbouring threads interleave."""
        for i in unrolled(count // VECTOR):
            address = tile + k * self.pitch + (first + i * VECTOR * lanes) * self._shared.size
            self._shared.load(part(values, VECTOR * i), address)

    @device
    def coordinates(self, load: int) -> tuple[int, int]:
        """The row and the k of one of this thread's loads. Neighbouring threads take neighbours in memory."""
        index = cuda.threadIdx.x + load * self.threads
        if self.transposed:
            k, row = divide(index, self.block_mn // self.width)
            return i32(row * self.width), k
        row, k = divide(index, self.block_k // self.width)
        return row, i32(k * self.width)

    @property
    def _global(self) -> Elements:
        return Elements(self.dtype, self.width)

    @property
    def _shared(self) -> Elements:
        return Elements(self.accumulator, VECTOR, "shared")
