"""The product without tensor cores, for exact float32 and for every other dtype.

Each thread keeps a tile of the result in registers. Shared memory has two stages: one is multiplied while the next
step's values travel from global memory, through registers, into the other.
"""

from dataclasses import dataclass
from typing import Any

from numba import cuda

from numbakern.base.dtypes import DType
from numbakern.compiler.language import (
    Registers,
    Static,
    device,
    i32,
    i64,
    part,
    registers,
    shared_memory,
    u32,
    unrolled,
)
from numbakern.compiler.parameters import I32, Tensor3
from numbakern.gemm.dense.params import Variant
from numbakern.gemm.dense.plans.simt import PADDING, SimtConfig
from numbakern.gemm.epilogue import Epilogue
from numbakern.gemm.params import EpilogueParams
from numbakern.gemm.work import Work, locate
from numbakern.ptx.arithmetic import divide
from numbakern.ptx.warp import lane
from numbakern.tiles.elements import Elements, fill

RUN = 4
"""A thread's rows, and its columns, come in runs of neighbours, each read from shared memory at once."""
LANES_M, LANES_N = 4, 8


@dataclass(frozen=True)
class Operand(Static):
    """One step of A or of B. In shared memory it has a row for each K, in the accumulator's dtype."""

    dtype: DType
    accumulator: DType
    extent: int
    depth: int
    transposed: bool
    threads: int
    width: int
    """Of one load from global memory."""

    @property
    def loads(self) -> int:
        return self.extent * self.depth // (self.threads * self.width)

    @property
    def words(self) -> int:
        return self.loads * self._source.words

    @property
    def pitch(self) -> int:
        return (self.extent + PADDING) * self.accumulator.itemsize

    @property
    def nbytes(self) -> int:
        return self.depth * self.pitch

    @device
    def aim(self, addresses: Registers, source: Tensor3, batch: int, first: int, rows: int, start: int) -> None:
        """Point this thread's loads at their first step. Past the last row they read that again."""
        last = (rows - 1) & -self.width if self.transposed else rows - 1
        for load in unrolled(self.loads):
            row, deep = self._place(load)
            down = min(i32(first + row), i32(last)) * source.strides[1]
            addresses[load] = source.address + batch * source.strides[0] + down + (start + deep) * source.strides[2]

    @device
    def fetch(self, words: Registers, addresses: Registers, source: Tensor3, left: int) -> None:
        """Start the loads of one step, and move on. With `left` of K to go, those past it get zeros."""
        for load in unrolled(self.loads):
            own = part(words, load * self._source.words)
            fill(own, self._source.words, 0)
            if self._place(load)[1] < left:
                self._source.fetch(own, addresses[load])
            addresses[load] += self.depth * source.strides[2]

    @device
    def deposit(self, tile: int, words: Registers) -> None:
        values = registers(self.width, self._source.value)
        for load in unrolled(self.loads):
            row, deep = self._place(load)
            self._source.unpack(values, part(words, load * self._source.words))
            address = tile + deep * self.pitch + row * self._run.size
            if self.transposed and self.width == RUN:
                self._run.store(address, values)
            else:
                for i in unrolled(self.width):
                    self._run.write(address + i * self.pitch, values[i])

    @device
    def read(self, values: Registers, tile: int, first: int, deep: int, count: int, lanes: int) -> None:
        """A thread's `count` values at one K, in runs that its `lanes` neighbours fill the gaps between."""
        for i in unrolled(count // RUN):
            self._run.load(part(values, RUN * i), tile + deep * self.pitch + (first + i * RUN * lanes) * self._run.size)

    @device
    def _place(self, load: int) -> tuple[int, int]:
        """The row and the K of one of this thread's loads. Neighbouring threads take neighbours in memory."""
        index = cuda.threadIdx.x + load * self.threads
        if self.transposed:
            deep, row = divide(index, self.extent // self.width)
            return i32(row * self.width), deep
        row, deep = divide(index, self.depth // self.width)
        return row, i32(deep * self.width)

    @property
    def _source(self) -> Elements:
        return Elements(self.dtype, self.width)

    @property
    def _run(self) -> Elements:
        return Elements(self.accumulator, RUN, "shared")


def build(variant: Variant[SimtConfig]) -> Any:
    config, accumulator = variant.config, variant.finish.accumulator
    block_m, block_n, depth, down, across = (
        config.block_m,
        config.block_n,
        config.depth,
        config.thread_m,
        config.thread_n,
    )
    width = RUN if config.vectors else 1
    left = Operand(variant.dtype, accumulator, block_m, depth, variant.a_transposed, config.threads, width)
    right = Operand(variant.dtype, accumulator, block_n, depth, variant.b_transposed, config.threads, width)
    stage_bytes, warps_n = left.nbytes + right.nbytes, block_n // (across * LANES_N)
    epilogue = Epilogue(variant.finish, RUN)

    @cuda.jit(launch_bounds=(config.threads, config.resident))
    def gemm_simt(a: Tensor3, b: Tensor3, to: EpilogueParams, work: Work, k: I32) -> None:
        tile = locate(work, cuda.blockIdx.x)
        top, first = i32(tile.down * block_m), i32(tile.across * block_n)
        warp_row, warp_column = divide(cuda.threadIdx.x >> 5, warps_n)
        row = warp_row * down * LANES_M + RUN * ((lane() & 1) + (lane() >> 4 << 1))
        column = warp_column * across * LANES_N + RUN * (lane() >> 1 & 7)
        start = i32(tile.first_step * depth)
        remaining = min(i32(k - start), i32(tile.steps * depth))
        a_addresses, b_addresses = registers(left.loads, i64), registers(right.loads, i64)
        left.aim(a_addresses, a, tile.batch, top, to.m, start)
        right.aim(b_addresses, b, tile.batch, first, to.n, start)

        total = registers(down * across, epilogue.value)
        a_words, b_words = registers(left.words, u32), registers(right.words, u32)
        # Two sets of values: those of the next K are read while these are multiplied.
        a_values, b_values = registers(2 * down, epilogue.value), registers(2 * across, epilogue.value)
        fill(total, down * across, 0)
        stage = i32(0)
        left.fetch(a_words, a_addresses, a, remaining)
        right.fetch(b_words, b_addresses, b, remaining)
        left.deposit(shared_memory(), a_words)
        right.deposit(shared_memory() + left.nbytes, b_words)
        cuda.syncthreads()
        left.read(a_values, shared_memory(), row, 0, down, LANES_M)
        right.read(b_values, shared_memory() + left.nbytes, column, 0, across, LANES_N)

        while remaining > 0:
            remaining = i32(remaining - depth)
            left.fetch(a_words, a_addresses, a, remaining)
            right.fetch(b_words, b_addresses, b, remaining)
            for deep in unrolled(depth):
                if deep == depth - 1:
                    stage = i32(stage_bytes - stage)
                    left.deposit(shared_memory() + stage, a_words)
                    right.deposit(shared_memory() + stage + left.nbytes, b_words)
                    cuda.syncthreads()
                now, later, ahead = deep & 1, deep + 1 & 1, (deep + 1) % depth
                left.read(part(a_values, later * down), shared_memory() + stage, row, ahead, down, LANES_M)
                right.read(
                    part(b_values, later * across),
                    shared_memory() + stage + left.nbytes,
                    column,
                    ahead,
                    across,
                    LANES_N,
                )
                for i in unrolled(down):
                    for turn in unrolled(across):
                        j = across - 1 - turn if i & 1 else turn  # back and forth, so that one operand is always reused
                        total[i * across + j] += a_values[now * down + i] * b_values[now * across + j]

        for i in unrolled(down):
            own_row, line = top + row + i // RUN * RUN * LANES_M + i % RUN, part(total, i * across)
            for j in unrolled(across // RUN):
                epilogue.apply(part(line, RUN * j), to, tile.matrix, own_row, first + column + j * RUN * LANES_N)
            for j in unrolled(across // RUN):
                epilogue.store(part(line, RUN * j), to, tile.matrix, own_row, first + column + j * RUN * LANES_N)

    return gemm_simt
