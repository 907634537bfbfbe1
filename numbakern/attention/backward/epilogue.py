"""Storing a gradient from tensor-core accumulators, and the postprocess kernel, which stores the Hopper kernel's dQ."""

from dataclasses import dataclass
from typing import Any

from numba import cuda

from numbakern.attention.backward.params import (
    CONSUMERS,
    DQ_PART_BYTES,
    POSTPROCESS_LAYOUT,
    PROCESS_THREADS,
    Gradient,
    ProcessConfig,
    Workspace,
)
from numbakern.attention.backward.scheduler import BackwardScheduler
from numbakern.attention.params import BOX_COLUMNS, Schedule, SeqlenInfo
from numbakern.attention.problem import KernelTraits
from numbakern.attention.scheduler import WorkTile
from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.compiler.language import Registers, Static, architecture, at, device, f32, part, registers, u32, unrolled
from numbakern.ptx import memory, mma, wgmma
from numbakern.ptx.arithmetic import divide, opaque
from numbakern.ptx.warp import WARPGROUP, lane, syncwarp
from numbakern.tiles.accumulator import fragment_column, fragment_row, ldmatrix_a
from numbakern.tiles.elements import Elements, scalar
from numbakern.tiles.shared import SharedMemory
from numbakern.tiles.swizzled import SwizzledTile

_SEMAPHORE, _DQ_VECTOR = Elements(dtypes.INT32), Elements(dtypes.FLOAT32, 4, hints=memory.READ_ONCE)
_stmatrix, _store_word = mma.stmatrix(), memory.store("shared", 4)
_load_vector, _store_vector = memory.load("shared", 16), memory.store("global", 16)


@dataclass(frozen=True)
class GradientStore(Static):
    """Scales and rounds a warp's 16 rows, and transposes them in shared memory so that 8 lanes store a whole line."""

    dtype: DType
    head_dim: int

    @device
    def store(
        self, acc: Registers, to: Gradient, tile: WorkTile, corner: tuple[int, int], live: bool, buffer: int
    ) -> None:
        """Store at the tile's row and column `corner`. Padding gets zeros, and so does all unless `live`.

        `buffer` is 2 KiB of shared memory that only this warp uses.
        """
        lane_row, lane_column = lane() >> 3, 8 * (lane() & 7)  # of this lane's vector, in each 4 rows of a subtile
        row, column = tile.first_row + corner[0] + lane_row, corner[1] + lane_column
        address = opaque(at(to.array, tile.batch, tile.head, tile.q_start + row) + 2 * column)
        values, words, scale = registers(8, f32), registers(16, u32), scalar(to.scale, f32)
        for subtile in unrolled((self.head_dim + BOX_COLUMNS - 1) // BOX_COLUMNS):
            first = subtile * BOX_COLUMNS
            for i in unrolled(BOX_COLUMNS // 16):
                if first + 16 * i < self.head_dim:
                    for j in unrolled(8):
                        values[j] = acc[32 * subtile + 8 * i + j] * scale
                    self._eight.pack(words, values)
                    self._to_shared(buffer, 16 * i, words)
            syncwarp()
            for i in unrolled(4):
                _load_vector(part(words, 4 * i), self._tile.address(buffer, 4 * i + lane_row, lane_column))
            syncwarp()
            inside = (column + first < to.head_dim) & (lane_column + first < self.head_dim)
            for i in unrolled(4):
                for j in unrolled(4):
                    words[4 * i + j] = words[4 * i + j] if live & (row + 4 * i < tile.q_length) else u32(0)
                if inside & (row + 4 * i < tile.rows):
                    _store_vector(address + 4 * i * to.array.strides[2] + 2 * first, part(words, 4 * i))

    @device
    def _to_shared(self, buffer: int, column: int, words: Registers) -> None:
        if architecture() >= 90:
            m, n = ldmatrix_a()
            _stmatrix(self._tile.address(buffer, m, column + n), words)
        else:
            for i in unrolled(4):
                m, n = fragment_row() + 8 * (i & 1), column + 8 * (i >> 1) + fragment_column()
                _store_word(self._tile.address(buffer, m, n), part(words, i))

    @property
    def _tile(self) -> SwizzledTile:
        return SwizzledTile(self.dtype, 16, BOX_COLUMNS)

    @property
    def _eight(self) -> Elements:
        return Elements(self.dtype, 8)


def build_postprocess(kernel: KernelTraits[ProcessConfig]) -> Any:
    """`dq = scale * dq_accum`, for one block of queries. Each warpgroup reads a 64×64 part, in accumulator order."""
    traits, block_m, side = kernel.traits, kernel.config.block_m, wgmma.ROWS
    scheduler, dq_store = BackwardScheduler(block_m, traits.packed), GradientStore(traits.dtype, side)
    smem, stacked = SharedMemory(POSTPROCESS_LAYOUT), block_m > side  # otherwise the parts lie side by side

    @cuda.jit(launch_bounds=PROCESS_THREADS)
    def attention_bwd_postprocess(dq: Gradient, workspace: Workspace, seqlens: SeqlenInfo, schedule: Schedule) -> None:
        tile = scheduler.work_tile(seqlens, schedule, cuda.blockIdx.x)
        if tile.first_row >= tile.rows:
            return

        # Load the part
        wg, thread = divide(cuda.threadIdx.x, WARPGROUP)
        index = (
            scheduler.workspace_block(workspace, tile.batch, tile.head, tile.q_start, tile.first_row) * CONSUMERS + wg
        )
        acc = registers(side // 2, f32)
        for i in unrolled(side // 8):
            _DQ_VECTOR.load(
                part(acc, 4 * i), workspace.dq_accum + index * DQ_PART_BYTES + (i * WARPGROUP + thread) * 16
            )

        # Scale and store it, or zeros if no tile of keys wrote it
        semaphores = workspace.dq_semaphores
        written = _SEMAPHORE.read(semaphores + index * _SEMAPHORE.size) > 0 if semaphores else True
        row, column = (side * wg, 0) if stacked else (0, side * wg)
        buffer = smem.store(cuda.threadIdx.x >> 5)
        dq_store.store(acc, dq, tile, (row + 16 * (thread >> 5), column), written, buffer)

    return attention_bwd_postprocess
