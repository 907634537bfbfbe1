"""What a block does, however it multiplies: TMA streams some rows of the weight, and warps take the codes as they land.

The block's *teams* of warps each have a stretch of K. The weight is `mma.sync`'s A, so that few rows of `x` waste
little. A sum does not care about the order of K, so a thread takes a run of 32 neighbouring codes of each of its rows,
its *lines*, as they are stored.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from numba import cuda

from numbakern.base import dtypes
from numbakern.compiler.language import Registers, device, f32, i32, part, registers, shared_memory, u32, unrolled
from numbakern.compiler.parameters import I32, TensorMap
from numbakern.gemm.epilogue import Epilogue
from numbakern.gemm.params import EpilogueParams
from numbakern.gemm.quantized.plans.streaming import StreamVariant
from numbakern.gemm.quantized.plans.unpacking import RUN, SHARED_STEPS, box_bytes
from numbakern.gemm.quantized.problem import STEP
from numbakern.gemm.scales import scale_at
from numbakern.ptx import memory, sync, tma
from numbakern.ptx.arithmetic import divide
from numbakern.ptx.warp import lane, shfl, warp
from numbakern.quantization.decoder import Decoder
from numbakern.quantization.source import Source
from numbakern.tiles.elements import Elements, fill
from numbakern.tiles.ring import Ring
from numbakern.tiles.swizzled import SwizzledTile

_sums, _share_factors = Elements(dtypes.FLOAT32, 1, "shared"), shfl("idx", 2)


class Stream(NamedTuple):
    codes: TensorMap
    width: I32
    """The rows of the weight that each block has."""
    steps_each: I32
    """Of a team."""
    stage_bytes: I32
    """That are loaded."""


class Multiplier(NamedTuple):
    """The device functions in which the kernels differ."""

    prepare_x: Callable[..., None]
    """`(x, rows, k)`, once, by the warps that multiply. A barrier follows."""
    load_x: Callable[..., None]
    """`(x, stage, landed, step)`, by the thread that fills a stage."""
    read_x: Callable[..., None]
    """`(b, stage, within, step, last_row)`: a step of `x`, into `x_words` registers."""
    multiply: Callable[..., None]
    """`(total, words, factors, b, source)` adds one step of a tile.

    `words` has the decoder's words for two lines. If sums are scaled, `factors` has their scales and zero points.
    """
    x_words: int
    columns: int
    """Of the accumulators, that add up to one row of the result."""


def streaming(variant: StreamVariant, multiplier: Multiplier) -> Any:
    """The whole of a kernel, as the device function `run(x, stream, source, to)`."""
    config, bits, stepwise = variant.config, variant.bits, variant.stepwise
    rows, tiles, warps, teams, block_n = config.rows, config.tiles, config.warps, config.teams, config.block_n
    prepare_x, load_x, read_x, multiply, x_words, columns = multiplier
    decoder, scales_sums = Decoder(variant.unpacking.decoding), variant.unpacking.scales_sums
    epilogue, x_is_scaled = Epilogue(variant.finish, 1), bool(variant.finish.scaling)
    size, lines, count, steps, threads = decoder.words, 2 * tiles, rows // 2, config.steps, config.threads
    pitch, piece, fetches = block_n + 4, min(4 * bits, 16), lines * (1 if scales_sums else steps)

    ring = Ring(config.stages, variant.stage_bytes, 0, config.stages * variant.stage_bytes, warps)
    code_bytes = config.code_bytes(bits)
    codes_tile = SwizzledTile(dtypes.UINT8, block_n, code_bytes, swizzle=box_bytes(code_bytes), evict_first=True)
    load_codes = memory.load("shared", piece)

    @device
    def own_row(line: int) -> int:
        """Within the block. The rows of each eight are dealt out so that lanes read different banks."""
        group, place = lane() >> 2, divide(cuda.threadIdx.x >> 5, warps)[1]
        return i32((place * lines + line) * 8 + ((group & 1) << 2 | group & 2 | group >> 2))

    @device
    def produce(x: Any, stream: Stream, team: int, first: int, start: int, end: int) -> None:
        turn, step = team, start
        while step < end:
            stage, landed = ring.claim(turn, stream.stage_bytes)
            codes_tile.load(stage, stream.codes, landed, first, step * (STEP * bits // 8), ())
            load_x(x, stage, landed, step)
            turn, step = i32(turn + teams), i32(step + steps)

    @device
    def fetch_scales(words: Registers, source: Source, to: EpilogueParams, first: int, step: int) -> None:
        """A lane fetches those of its runs in a stage or, if sums are scaled, those of one of four steps."""
        for i in unrolled(fetches):
            column = (step + i // lines) * STEP + (lane() & 3) * (STEP if scales_sums else RUN)
            row = min(i32(first + own_row(i % lines)), i32(to.n - 1))  # past an edge, `x` is zero
            decoder.fetch_scales(part(words, i * size), source, row, min(i32(column), i32(source.columns - RUN)))

    @device
    def take_factors(factors: Registers, words: Registers) -> None:
        for line in unrolled(lines):
            factors[2 * line] = decoder.affine(part(words, line * size), 0)[0]
            factors[2 * line + 1] = decoder.zero_point(part(words, line * size), 0)

    @device
    def read_codes(words: Registers, first_run: int, within: int) -> None:
        """`first_run` is the address of the first line's first."""
        for line in unrolled(lines):
            for i in unrolled(4 * bits // piece):
                address = codes_tile.offset_address(first_run, 0, within * 16 * bits + i * piece)
                load_codes(part(words, line * size + 4 * i), address + line * 8 * codes_tile.swizzle)

    @device
    def consume(
        total: Registers, x: Any, source: Source, to: EpilogueParams, team: int, first: int, start: int, end: int
    ) -> None:
        words, ahead, b = registers(fetches * size, u32), registers(fetches * size, u32), registers(x_words, u32)
        factors, fetched = registers(2 * lines, f32), registers(2 * lines, f32)
        fill(ahead, fetches * size, 0)
        prepare_x(x, to.m, source.columns)
        fetch_scales(ahead, source, to, first, start)
        sync.bar_sync(1, 32 * teams * warps)
        if not stepwise:
            take_factors(factors, ahead)
        first_run, turn, step = codes_tile.address(0, own_row(0), (lane() & 3) * 4 * bits), team, start
        while step < end:
            if scales_sums and stepwise and step - start & SHARED_STEPS - steps == 0:
                take_factors(fetched, ahead)
                fetch_scales(ahead, source, to, first, step + SHARED_STEPS)
            if not scales_sums:
                for i in unrolled(fetches * size):
                    words[i] = ahead[i]
                fetch_scales(ahead, source, to, first, step + steps)
            stage = ring.wait_full(turn)
            for within in unrolled(steps):
                for line in unrolled(lines * scales_sums * stepwise):
                    holder = lane() & -4 | step - start & SHARED_STEPS - steps | within
                    _share_factors(part(factors, 2 * line), part(fetched, 2 * line), holder)
                own = part(words, within * lines % fetches * size)
                read_x(b, stage, within, step + within, i32(to.m - 1))
                read_codes(own, i32(stage + first_run), within)
                for tile in unrolled(tiles):
                    multiply(part(total, tile * count), part(own, 2 * tile * size), part(factors, 4 * tile), b, source)
            ring.release_read(turn)
            turn, step = i32(turn + teams), i32(step + steps)

    @device
    def finish(to: EpilogueParams, first: int, width: int) -> None:
        """Add up the teams' shares, in order."""
        value, index = registers(1, f32), i32(cuda.threadIdx.x)
        while index < to.m * block_n:
            row, column = divide(index, block_n)
            if column < width:
                value[0] = 0
                for i in unrolled(teams * columns):
                    share = i // columns * rows + row * columns + i % columns
                    value[0] += _sums.read(shared_memory() + 4 * (share * pitch + column))
                if x_is_scaled:
                    value[0] *= scale_at(to.a_scales, row, to.m, 0)
                epilogue.apply(value, to, 0, row, first + column)
                epilogue.store(value, to, 0, row, first + column)
            index = i32(index + threads)

    @device
    def run(x: Any, stream: Stream, source: Source, to: EpilogueParams) -> None:
        if cuda.threadIdx.x == threads - 1:
            tma.prefetch_tensormap(stream.codes)
            ring.init()
        cuda.syncthreads()
        sync.griddepcontrol_wait()

        loads = warp() >= teams * warps
        team = i32(warp() - teams * warps) if loads else divide(warp(), warps)[0]
        first = min(i32(cuda.blockIdx.x * stream.width), i32(to.n - stream.width))  # TMA is slow past an edge
        start = i32(team * stream.steps_each)
        end = min(i32(start + stream.steps_each), divide(source.columns + STEP - 1, STEP)[0])
        total = registers(tiles * count, f32)
        fill(total, tiles * count, 0)
        if not loads:
            consume(total, x, source, to, team, first, start, end)
        elif lane() == 0:
            produce(x, stream, team, first, start, end)

        # The shares meet where the stages were, transposed so that a warp stores along a row of the result.
        cuda.syncthreads()
        if not loads:
            for i in unrolled(tiles * count):
                row, line = 8 * (i % count >> 2) + 2 * (lane() & 3) + (i & 1), i // count * 2 + (i >> 1 & 1)
                _sums.write(shared_memory() + 4 * ((team * rows + row) * pitch + own_row(line)), total[i])
        cuda.syncthreads()
        finish(to, first, stream.width)

    return run
