"""`cdist` and `kernel_sum` on Hopper's tensor cores, in float32 by the bf16x6 products of tiles/split.py.

For 128 points of x, and each 128 points of one split of y, with both sets centred by prepare.py:

    s = ‖x‖² - 2 x @ y.T + ‖y‖²      [128, 128]      the products leave the tensor cores at every 32 of D
    d = the metric of s, where s > ‖x‖² / 4, and else computed again from the points themselves
    the epilogue stores d, or adds f(d) @ weights to the warp's sums

The error of s is a few roundings of ‖x‖² + ‖y‖². Where s passes the test, ‖y‖ ≤ ‖x‖ + √s bounds that sum by 13 s. An
infinity, a NaN, an overflow or an underflow fails it. A warp with few doubtful entries computes them one by one, and
one with many computes its whole tile term by term, as the SIMT kernel does.

| Warps | Role |
|---|---|
| 2 consumer warpgroups | Each multiplies 64 rows and runs their epilogue, while the other has the tensor cores |
| The last warpgroup | The producer: one thread loads planes by TMA. Up to D = 128, x stays in the stages |
"""

from typing import Annotated, Any

from numba import cuda

from numbakern.base.dtypes import BFLOAT16, FLOAT32
from numbakern.compiler.language import Registers, device, f32, f64, i32, i64, part, registers, unrolled
from numbakern.compiler.parameters import I32, TensorMap
from numbakern.gemm.pairwise.direct import UNDERFLOW, Direct
from numbakern.gemm.pairwise.epilogue import epilogue_of, work_tile
from numbakern.gemm.pairwise.params import (
    BLOCK,
    BLOCK_K,
    CONSUMERS,
    PLANES,
    STAGES,
    SWIZZLE,
    TILE_BYTES,
    WGMMA_LAYOUT,
    WGMMA_THREADS,
    Norms,
    Output,
    Packed,
    PairsTraits,
    Schedule,
)
from numbakern.ptx import sync, wgmma
from numbakern.ptx.exact import fma
from numbakern.ptx.warp import WARPGROUP, uniform, vote_any, warpgroup
from numbakern.tiles.accumulator import Accumulator, fragment_column, warp_row
from numbakern.tiles.elements import Elements
from numbakern.tiles.pipeline import TmaPipeline
from numbakern.tiles.shared import SharedMemory
from numbakern.tiles.split import Split
from numbakern.tiles.swizzled import SwizzledTile
from numbakern.tiles.wgmma import wait_all

_MOST_ONE_BY_ONE = 6
"""A lane's doubtful entries that cost about as much as the whole tile does term by term."""
_K_STEPS = BLOCK_K // 16
_setmaxnreg_dec, _setmaxnreg_inc = sync.setmaxnreg_dec(24), sync.setmaxnreg_inc(240)
_floats = Elements(FLOAT32, 2)


def build(traits: PairsTraits) -> Any:
    S, plane = Accumulator(16, BLOCK, BFLOAT16), SwizzledTile(BFLOAT16, BLOCK, BLOCK_K, rank=3, swizzle=SWIZZLE)
    smem, pipeline = SharedMemory(WGMMA_LAYOUT), TmaPipeline(STAGES, WGMMA_LAYOUT["barriers"], 4 * CONSUMERS)
    direct, epilogue, planes = Direct(S, traits.metric), epilogue_of(traits, S, WGMMA_LAYOUT), Split(PLANES)
    mma_async, fence = wgmma.mma_async(BFLOAT16, BLOCK), wgmma.fence_operand(S.count)
    words = ("q",) * traits.words

    @cuda.jit(launch_bounds=(WGMMA_THREADS, 1))
    def pairs_wgmma(
        x: TensorMap,
        y: TensorMap,
        norms: Norms,
        k_blocks: I32,
        points: Packed,
        schedule: Schedule,
        out: Output,
        args: Annotated[tuple[int, ...], words],
    ) -> None:
        if cuda.threadIdx.x == 0:
            pipeline.init()
        cuda.syncthreads()

        # Specialize the warpgroups
        wg = warpgroup()
        if wg == CONSUMERS:
            _setmaxnreg_dec()
            if cuda.threadIdx.x == CONSUMERS * WARPGROUP:
                producer(x, y, k_blocks, schedule)
        else:
            _setmaxnreg_inc()
            consumer(norms, k_blocks, points, schedule, out, args, wg)

    @device
    def producer(x: TensorMap, y: TensorMap, k_blocks: int, schedule: Schedule) -> None:
        tile_m, _, _, begin, end = work_tile(schedule, cuda.blockIdx.x)
        x_stays, k_iter = (k_blocks <= STAGES) & (k_blocks & k_blocks - 1 == 0), i32(0)
        for tile_n in range(begin, end):
            for k_block in range(k_blocks):
                with_x = k_iter < STAGES or not x_stays
                stage, barrier = pipeline.producer_acquire(k_iter, 2 * TILE_BYTES if with_x else TILE_BYTES)
                for i in unrolled(PLANES):
                    if with_x:
                        plane.load(
                            smem.x(stage) + i * plane.nbytes, x, barrier, tile_m * BLOCK, k_block * BLOCK_K, (i,)
                        )
                    plane.load(smem.y(stage) + i * plane.nbytes, y, barrier, tile_n * BLOCK, k_block * BLOCK_K, (i,))
                k_iter = i32(k_iter + 1)

    @device
    def consumer(
        norms: Norms, k_blocks: int, points: Packed, schedule: Schedule, out: Output, args: Any, wg: int
    ) -> None:
        # Prologue
        tile_m, split, tile_e, tile_n, end = work_tile(schedule, cuda.blockIdx.x)
        m0, x_norms, k_iter = i32(tile_m * BLOCK + warp_row()), S.row_vector(), i32(0)
        for row in unrolled(S.thread_rows):
            x_norms[row] = _floats.read(norms.x + (m0 + S.slot_row(row)) * _floats.size)
        run, total = registers(epilogue.count, f32), registers(epilogue.count, f64)
        epilogue.start(run, total)

        # Mainloop
        while tile_n < end:
            s, y_norms, n0 = S.registers(), S.column_vector(), i32(tile_n * BLOCK)
            address = norms.y + (n0 + fragment_column()) * _floats.size
            for pair in unrolled(S.thread_columns // 2):
                _floats.load(part(y_norms, 2 * pair), address + S.column_offset(2 * pair) * _floats.size)
            multiply(s, k_iter, wg)
            for k_block in range(1, k_blocks):
                partial = S.registers()
                multiply(partial, i32(k_iter + k_block), wg)
                S.add(s, partial)
            k_iter = i32(k_iter + k_blocks)

            to_distances(s, x_norms, y_norms, points, m0, n0)
            epilogue.take(run, total, s, out, args, m0, tile_n, tile_e, n0 + BLOCK <= out.n)
            tile_n = i32(tile_n + 1)
        epilogue.finish(run, total, out, m0, split, tile_e)

    @device
    def multiply(acc: Registers, k_iter: int, wg: int) -> None:
        """`acc = x @ y.T` over one stage, with the smallest products first."""
        stage = uniform(pipeline.consumer_wait(k_iter))
        wgmma.fence()
        for product in unrolled(planes.products):
            for k_step in unrolled(_K_STEPS):
                a = plane.k_major_descriptor(smem.x(stage), wg * wgmma.ROWS, k_step)
                b = plane.k_major_descriptor(smem.y(stage), 0, k_step)
                a, b = (
                    a + planes.a_plane(product) * (plane.nbytes >> 4),
                    b + planes.b_plane(product) * (plane.nbytes >> 4),
                )
                mma_async(acc, a, b, product + k_step > 0)
        wgmma.commit_group()
        wait_all()
        fence(acc)
        pipeline.consumer_release(k_iter)

    @device
    def to_distances(s: Registers, x_norms: Registers, y_norms: Registers, points: Packed, m0: int, n0: int) -> None:
        sure, doubtful = True, i64(0)
        for i in unrolled(S.count):
            s[i] = fma(s[i], f32(-2), y_norms[S.column_slot(i)]) + x_norms[S.row_slot(i)]
            sure &= is_sure(s[i], x_norms[S.row_slot(i)])
        if vote_any(not sure):
            for i in unrolled(S.count):
                doubtful |= i64(not is_sure(s[i], x_norms[S.row_slot(i)])) << i
            if vote_any(cuda.popc(doubtful) > _MOST_ONE_BY_ONE):
                direct.sums(s, points, m0, n0)
                doubtful = direct.doubtful(s)
        direct.to_distances(s)
        direct.recompute(s, doubtful, points, m0, n0)

    @device
    def is_sure(s: float, x_norm: float) -> bool:
        return s > f32(0.25) * x_norm + UNDERFLOW

    return pairs_wgmma
