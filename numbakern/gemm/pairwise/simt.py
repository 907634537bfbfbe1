"""`cdist` and `kernel_sum` term by term, for low dimensions, float64 and any card.

    d = metric(x, y)      [block_m, block_n]     as in direct.py, dot.py or lifted.py
    the epilogue stores d, or adds f(d) @ weights to the warp's sums

Each warp takes a work tile of its own: 32 points of x, and one split of y. It holds d as the tensor cores would, so
that it shares its epilogues with the wgmma kernel. Packed points are read straight through L1, with no
barrier. With up to 4 coordinates, x stays in registers.
"""

from typing import Annotated, Any

from numba import cuda

from numbakern.base.dtypes import FLOAT32
from numbakern.compiler.language import Registers, at, device, f64, i32, registers
from numbakern.gemm.pairwise.direct import Direct
from numbakern.gemm.pairwise.dot import CompensatedDot, MmaDot
from numbakern.gemm.pairwise.epilogue import epilogue_of, work_tile
from numbakern.gemm.pairwise.lifted import Lifted
from numbakern.gemm.pairwise.params import (
    CHUNK,
    LIFTED_BYTES,
    SIMT_LAYOUT,
    SIMT_WARPS,
    LiftedPoints,
    Output,
    Packed,
    PairsTraits,
    Schedule,
)
from numbakern.ptx.memory import prefetch_to_l1
from numbakern.ptx.warp import LANES, lane, warp
from numbakern.tiles.accumulator import Accumulator

_AHEAD = 2
"""The tiles by which the prefetch of y leads."""


def build(traits: PairsTraits) -> Any:
    S = Accumulator(traits.block_m, traits.block_n, traits.metric.dtype)
    direct, epilogue = Direct(S, traits.metric, traits.dims or CHUNK), epilogue_of(traits, S, SIMT_LAYOUT)
    dot = (MmaDot if traits.float64_mma else CompensatedDot)(direct)
    by_dot = traits.metric.name == "dot" and (traits.float64_mma or traits.metric.dtype == FLOAT32)
    lifting, by_lifting = Lifted(S), traits.float64_mma and not by_dot
    one_chunk, words = traits.dims > 0, ("q",) * traits.words
    peeled, keeps_x = one_chunk and traits.summand is not None, one_chunk and not by_lifting
    tile_bytes = S.columns * (LIFTED_BYTES if by_lifting else CHUNK * traits.metric.dtype.itemsize)
    x_count, x_type = (lifting.a_count, f64) if by_lifting else (direct.x_count, S.value)

    @cuda.jit(launch_bounds=SIMT_WARPS * LANES)
    def pairs_simt(
        points: Packed, schedule: Schedule, out: Output, args: Annotated[tuple[int, ...], words], lifted: LiftedPoints
    ) -> None:
        tile_m, split, tile_e, tile_n, end = work_tile(schedule, cuda.blockIdx.x * SIMT_WARPS + warp())
        if tile_e >= schedule.tiles_e:
            return

        # Prologue
        m0, x, limit = i32(tile_m * S.rows), registers(x_count, x_type), i32(0)
        if keeps_x:
            direct.load_x(x, points, m0, 0)
        if by_lifting:
            limit = lifting.load_x(x, lifted.x, m0)
        run, total = registers(epilogue.count, S.value), registers(epilogue.count, f64)
        epilogue.start(run, total)

        # Mainloop. Peeling the ragged tile leaves straight code, in which distances, f and sums interleave
        s, whole_end = S.registers(), min(end, i32(out.n // S.columns))
        if peeled:
            y = lifted.y if by_lifting else at(points.y)
            while tile_n < whole_end:
                if tile_n + _AHEAD < end:
                    prefetch_to_l1(y + (tile_n + _AHEAD) * tile_bytes + lane() * (tile_bytes // LANES))
                distances(s, x, limit, points, lifted, m0, tile_n)
                epilogue.take(run, total, s, out, args, m0, tile_n, tile_e, True)
                tile_n = i32(tile_n + 1)
        while tile_n < end:
            distances(s, x, limit, points, lifted, m0, tile_n)
            epilogue.take(run, total, s, out, args, m0, tile_n, tile_e, tile_n < whole_end)
            tile_n = i32(tile_n + 1)
        epilogue.finish(run, total, out, m0, split, tile_e)

    @device
    def distances(
        s: Registers, x: Registers, limit: int, points: Packed, lifted: LiftedPoints, m0: int, tile_n: int
    ) -> None:
        n0 = i32(tile_n * S.columns)
        if by_dot:
            dot.distances(s, points, m0, n0)
        elif not by_lifting:
            term_by_term(s, x, points, m0, n0)
        elif lifting.squares(s, x, limit, lifted.y, n0):
            direct.to_distances(s)
        else:
            narrow = registers(direct.x_count, S.value)
            direct.load_x(narrow, points, m0, 0)
            term_by_term(s, narrow, points, m0, n0)

    @device
    def term_by_term(s: Registers, x: Registers, points: Packed, m0: int, n0: int) -> None:
        if one_chunk:
            direct.add_chunk(s, x, points, n0, 0, True)
        else:
            direct.sums(s, points, m0, n0)
        doubtful = direct.doubtful(s)
        direct.to_distances(s)
        if direct.has_doubts:
            direct.recompute(s, doubtful, points, m0, n0)

    return pairs_simt
