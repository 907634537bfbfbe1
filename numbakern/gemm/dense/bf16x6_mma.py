"""The float32 GEMM for other cards with fast bfloat16 tensor cores: bf16x6 on `mma.sync`.

    a = a0 + a1 + a2,  b = b0 + b1 + b2                                     bfloat16 planes, as in tiles/split.py
    partial = a0 b2 + a1 b1 + a2 b0 + a0 b1 + a1 b0 + a0 b0                 over one K tile, in the tensor cores
    result = activation(alpha * sum of the partials + bias) + beta * residual

With two planes it keeps the last three products (bf16x3). A block takes one tile of `block_m` by `block_n`, in K tiles
of 32. Its warps form a grid of `warps_m` by `warps_n`, and all do the same job. Three K tiles are under way at once:
one is multiplied from one stage of planes, the next is split into the other stage, and a third arrives as float32 by
`cp.async`. Each is taken in pieces, in turn, so that one warp's splitting overlaps another's products.

bf16x6_guards.py finds the results that the plain kernel must compute instead.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from numba import cuda

from numbakern.base.dtypes import BFLOAT16, FLOAT32
from numbakern.compiler.language import Registers, Static, at, device, f32, i32, part, registers, u32, unrolled
from numbakern.compiler.parameters import I32, Address, Tensor3
from numbakern.gemm.dense.bf16x6_guards import GuardedEpilogue, Range, is_screened_out
from numbakern.gemm.dense.bf16x6_plans import BLOCK_K, Bf16x6MmaConfig, Flags
from numbakern.gemm.dense.plans import Traits
from numbakern.gemm.params import EpilogueParams, SchedulerParams
from numbakern.gemm.scheduler import tile_scheduler
from numbakern.ptx.arithmetic import divide
from numbakern.ptx.memory import cp_async, cp_async_commit, cp_async_wait
from numbakern.ptx.warp import warp
from numbakern.tiles.accumulator import Accumulator, fragment_row
from numbakern.tiles.elements import Elements
from numbakern.tiles.padded import PaddedTile
from numbakern.tiles.shared import SharedMemory
from numbakern.tiles.split import Split

_K_STEPS, _PIECE_N = BLOCK_K // 16, 16
_four_floats, _four_halves, _ranges = Elements(FLOAT32, 4, "shared"), Elements(BFLOAT16, 4, "shared"), Range()
_wait_for_all = cp_async_wait(0)


class Cursor(NamedTuple):
    """Where a thread's first load of a K tile lies, and the operand's rows and columns that are left from there."""

    address: int
    stride: int
    rows: int
    columns: int


def build(traits: Traits[Bf16x6MmaConfig]) -> Any:
    config = traits.config
    work_tile = tile_scheduler(traits.triangle)
    block_m, block_n, threads, planes = config.block_m, config.block_n, config.threads, config.planes
    warps_n, warp_m, warp_n = config.warps_n, block_m // config.warps_m, block_n // config.warps_n
    mmas_m, pieces = warp_m // 16, warp_n // _PIECE_N

    smem, split = SharedMemory(config.layout(traits.a_transposed, traits.b_transposed)), Split(planes)
    A = Operand(block_m, traits.a_transposed, threads, pieces, split)
    B = Operand(block_n, traits.b_transposed, threads, pieces, split)
    wait_for_oldest = cp_async_wait(pieces - 1)
    C, Piece = Accumulator(warp_m, warp_n, BFLOAT16), Accumulator(warp_m, _PIECE_N, BFLOAT16)
    epilogue = GuardedEpilogue(traits.epilogue, warp_n)

    @cuda.jit(launch_bounds=(threads, 1))
    def gemm_bf16x6_mma(
        a: Tensor3, b: Tensor3, out: EpilogueParams, schedule: SchedulerParams, k: I32, flags: Flags, verdicts: Address
    ) -> None:
        if is_screened_out(verdicts):
            return
        tile = work_tile(schedule, cuda.blockIdx.x)
        m0, n0 = i32(tile.tile_m * block_m), i32(tile.tile_n * block_n)
        warp_i, warp_j = divide(warp(), warps_n)
        warp_m0, warp_n0 = warp_i * warp_m, warp_j * warp_n
        acc, seen = C.registers(), registers(2, u32)
        k0, k_end = i32(tile.first_k_tile * BLOCK_K), min(k, i32((tile.first_k_tile + tile.k_tiles) * BLOCK_K))
        cursors = A.cursor(a, tile.batch, m0, out.m, k0, k_end), B.cursor(b, tile.batch, n0, out.n, k0, k_end)
        C.zero(acc)
        _ranges.reset(seen)

        # Prologue: split the first K tile, and start loading the second
        for piece in unrolled(pieces):
            load(cursors, piece)
        cursors = A.advance(cursors[0]), B.advance(cursors[1])
        for piece in unrolled(pieces):
            split_piece(0, seen, piece)
            load(cursors, piece)

        # Mainloop: multiply one K tile, a piece at a time. Between pieces, split the next and load the one after that
        a_frag, this, other = registers(planes * _K_STEPS * mmas_m * 4, u32), i32(1), i32(0)
        while k0 < k_end:
            k0, this, other = i32(k0 + BLOCK_K), other, this
            cursors = A.advance(cursors[0]), B.advance(cursors[1])
            cuda.syncthreads()
            for step in unrolled(planes * _K_STEPS):
                for i in unrolled(mmas_m):
                    fragment, plane = part(a_frag, 4 * (step * mmas_m + i)), step // _K_STEPS * A.plane.nbytes
                    A.plane.load_a(fragment, smem.a(this) + plane, warp_m0 + 16 * i, step % _K_STEPS)
            for piece in unrolled(pieces):
                mma_piece(acc, a_frag, smem.b(this), warp_n0, piece)
                if k0 < k_end:
                    split_piece(other, seen, piece)
                    load(cursors, piece)
        _wait_for_all()
        _ranges.publish(smem.ranges(), cuda.threadIdx.x, seen)
        cuda.syncthreads()

        # Epilogue, 16 rows at a time
        _ranges.reset(seen)
        _ranges.gather(seen, smem.ranges(), threads)
        lost_below = _ranges.lost_below(seen)
        for i in unrolled(mmas_m):
            row = i32(m0 + warp_m0 + 16 * i + fragment_row())
            epilogue.store(
                part(acc, C.index(2 * i, 0)), lost_below, out, flags, tile, (row, i32(row + 8)), i32(n0 + warp_n0)
            )

    @device
    def load(cursors: tuple[Cursor, Cursor], piece: int) -> None:
        A.load(smem.a_floats(), cursors[0], piece)
        B.load(smem.b_floats(), cursors[1], piece)
        cp_async_commit()

    @device
    def split_piece(stage: int, seen: Registers, piece: int) -> None:
        """A thread splits only what it has loaded itself, so it needs no barrier."""
        wait_for_oldest()
        A.to_planes(smem.a(stage), smem.a_floats(), seen, piece)
        B.to_planes(smem.b(stage), smem.b_floats(), seen, piece)

    @device
    def mma_piece(acc: Registers, a: Registers, b_planes: int, warp_n0: int, piece: int) -> None:
        """Sum one K tile apart for 16 of the warp's columns, and promote that."""
        b, partial = registers(planes * _K_STEPS * 4, u32), Piece.registers()
        for step in unrolled(planes * _K_STEPS):
            plane = b_planes + step // _K_STEPS * B.plane.nbytes
            B.plane.load_b(part(b, 4 * step), plane, warp_n0 + _PIECE_N * piece, step % _K_STEPS)
        Piece.zero(partial)
        for product in unrolled(split.products):
            for k_step in unrolled(_K_STEPS):
                i, j = split.a_plane(product) * _K_STEPS + k_step, split.b_plane(product) * _K_STEPS + k_step
                Piece.mma_fragments(partial, part(a, 4 * mmas_m * i), part(b, 4 * j))
        for i in unrolled(Piece.count):
            acc[C.index(Piece.row_slot(i), Piece.thread_columns * piece + Piece.column_slot(i))] += partial[i]

    return gemm_bf16x6_mma


@dataclass(frozen=True)
class Operand(Static):
    """One K tile of A or of B, on its way from float32 in global memory to planes in shared memory."""

    block_mn: int
    transposed: bool
    threads: int
    pieces: int
    split: Split

    @property
    def plane(self) -> PaddedTile:
        shape = (BLOCK_K, self.block_mn) if self.transposed else (self.block_mn, BLOCK_K)
        return PaddedTile(BFLOAT16, *shape, self.transposed)

    @device
    def cursor(self, source: Tensor3, batch: int, mn0: int, mn: int, k0: int, k_end: int) -> Cursor:
        row, column = self._first_vector()
        if self.transposed:
            at_mn, at_k = i32(mn0 + column), i32(k0 + row)
            return Cursor(at(source, batch, at_mn, at_k), source.strides[2], i32(k_end - at_k), i32(mn - at_mn))
        at_mn, at_k = i32(mn0 + row), i32(k0 + column)
        return Cursor(at(source, batch, at_mn, at_k), source.strides[1], i32(mn - at_mn), i32(k_end - at_k))

    @device
    def advance(self, cursor: Cursor) -> Cursor:
        """The cursor of the next K tile."""
        address, stride, rows, columns = cursor
        if self.transposed:
            return Cursor(address + BLOCK_K * stride, stride, i32(rows - BLOCK_K), columns)
        return Cursor(address + BLOCK_K * 4, stride, rows, i32(columns - BLOCK_K))

    @device
    def load(self, floats: int, cursor: Cursor, piece: int) -> None:
        """Start this thread's loads of one piece. Past the operand's edges they get zeros."""
        for i in unrolled(self._loads):
            vector = piece * self._loads + i
            valid = (i32(vector * self._row_step) < cursor.rows) & (cursor.columns > 0)
            cp_async(self._slot(floats, vector), cursor.address + vector * self._row_step * cursor.stride, valid)

    @device
    def to_planes(self, planes: int, floats: int, seen: Registers, piece: int) -> None:
        values, words = registers(4, f32), registers(2 * self.split.planes, u32)
        row, column = self._first_vector()
        for i in unrolled(self._loads):
            vector = piece * self._loads + i
            _four_floats.load(values, self._slot(floats, vector))
            _ranges.observe(seen, values, 4)
            self.split.to_planes(words, values, 4)
            target = self.plane.address(planes, row, column) + vector * self._row_step * self.plane.pitch
            for plane in unrolled(self.split.planes):
                _four_halves.put(target + plane * self.plane.nbytes, part(words, 2 * plane))

    @device
    def _slot(self, floats: int, vector: int) -> int:
        return i32(floats + cuda.threadIdx.x * _four_floats.nbytes) + vector * self.threads * _four_floats.nbytes

    @device
    def _first_vector(self) -> tuple[int, int]:
        """The row and column in a tile of this thread's first load. Neighbouring threads take neighbours in memory."""
        row, vector = divide(cuda.threadIdx.x, self.plane.columns // 4)
        if not self.transposed:  # a half-warp's two rows must be four apart, or their stores would share banks
            row = row & -8 | (row & 1) << 2 | row >> 1 & 3
        return i32(row), i32(4 * vector)

    @property
    def _loads(self) -> int:
        """The vectors of 4 that a thread loads for each piece."""
        return self.block_mn * BLOCK_K // (4 * self.threads * self.pieces)

    @property
    def _row_step(self) -> int:
        """The rows from one of a thread's loads to its next."""
        return 4 * self.threads // self.plane.columns
