"""A few rows of `x` times a quantized weight on Hopper, in one launch: TMA streams both, and warps decode the codes.

A block has some rows of the weight, and its *teams* of warps each take a stretch of K. The weight is `mma.sync`'s A,
which for so few rows is quicker than wgmma's. A sum does not care about the order of K, so a thread takes 32
neighbouring codes of each of its rows as they are stored, and pairs up the same 32 columns of `x` to match.
"""

from typing import Any

from numba import cuda

from numbakern.base import dtypes
from numbakern.compiler.language import Registers, device, f32, i32, part, registers, shared_memory, u32, unrolled
from numbakern.compiler.parameters import I32, TensorMap
from numbakern.gemm.epilogue import Destination, Epilogue
from numbakern.gemm.quantized.plans.stream import X_COLUMNS, StreamVariant
from numbakern.gemm.quantized.plans.unpacking import RUN
from numbakern.gemm.quantized.problem import STEP
from numbakern.gemm.quantized.unpacker import Unpacker
from numbakern.gemm.scaling import scale_at
from numbakern.ptx import memory, mma, sync, tma
from numbakern.ptx.arithmetic import divide
from numbakern.ptx.bits import permute
from numbakern.ptx.warp import lane, shuffle, warp
from numbakern.quantization.source import Source
from numbakern.tiles.elements import Elements, fill
from numbakern.tiles.ring import Ring
from numbakern.tiles.swizzled import SwizzledTile

_PAIRS = RUN // 2
_sums, _load_x, _share_factors = Elements(dtypes.FLOAT32, 1, "shared"), memory.load("shared", 16), shuffle("idx", 2)


def build(variant: StreamVariant) -> Any:
    config, unpacking, bits = variant.config, variant.unpacking, variant.unpacking.decoding.format.bits
    rows, tiles, warps, teams, block_n = config.rows, config.tiles, config.warps, config.teams, config.block_n
    unpacker, epilogue, x_is_scaled = Unpacker(unpacking), Epilogue(variant.finish, 1), bool(variant.finish.scaling)
    decoder, scales_sums, distance = unpacker.decoder, unpacking.scales_sums, unpacking.pair_distance
    size, lines, count, steps_in_stage, threads = decoder.words, 2 * tiles, rows // 2, config.steps, config.threads
    stepwise, pitch, multiply = variant.stepwise, block_n + 4, mma.multiply(unpacking.dtype)

    stages, stage_bytes, code_bytes = config.stages(bits), config.stage_bytes(bits), config.code_bytes(bits)
    ring = Ring(stages, stage_bytes, 0, config.shared_bytes(bits) - 16 * stages, warps)
    codes_tile = SwizzledTile(dtypes.UINT8, block_n, code_bytes, swizzle=min(code_bytes, 128))
    x_tile = SwizzledTile(unpacking.dtype, rows * STEP // X_COLUMNS, X_COLUMNS, rank=3)  # one step, with rows folded
    x_at, piece = config.x_at(bits), min(4 * bits, 16)
    load_codes = memory.load("shared", piece)

    @device
    def own_row(line: int) -> int:
        """Within the block. The rows of each eight are dealt out so that lanes read different banks."""
        group, place = lane() >> 2, divide(cuda.threadIdx.x >> 5, warps)[1]
        return i32((place * lines + line) * 8 + ((group & 1) << 2 | group & 2 | group >> 2))

    @device
    def produce(x: int, codes: int, team: int, first: int, start: int, end: int, nbytes: int) -> None:
        turn, step = team, start
        while step < end:
            stage, landed = ring.claim(turn, nbytes)
            codes_tile.load(stage, codes, landed, first, step * (STEP * bits // 8), ())
            for i in unrolled(steps_in_stage):
                x_tile.load(stage + x_at + i * x_tile.nbytes, x, landed, (step + i) * (STEP // X_COLUMNS), 0, (0,))
            turn, step = i32(turn + teams), i32(step + steps_in_stage)

    @device
    def fetch_scales(words: Registers, source: Source, to: Destination, first: int, step: int) -> None:
        """A lane fetches those of its run or, if sums are scaled, of one of four steps. Past an edge, `x` is zero."""
        column = min(i32(step * STEP + (lane() & 3) * (STEP if scales_sums else RUN)), i32(source.columns - RUN))
        for line in unrolled(lines):
            row = min(i32(first + own_row(line)), i32(to.columns - 1))
            decoder.fetch_scales(part(words, line * size), source, row, column)

    @device
    def read_x(b: Registers, tile: int, last_row: int) -> None:
        words = registers(_PAIRS, u32)
        for eight in unrolled(rows // 8):
            row = 2 * min(i32(8 * eight + (lane() >> 2)), last_row) + (lane() >> 1 & 1)
            for i in unrolled(4):
                _load_x(part(words, 4 * i), x_tile.address(tile, row, (lane() & 1) * RUN + 8 * i))
            for i in unrolled(_PAIRS):
                low = i // distance * 2 * distance + i % distance
                paired = permute(words[low >> 1], words[low + distance >> 1], 0x7632 if low & 1 else 0x5410)
                b[eight * _PAIRS + i] = words[i] if distance == 1 else paired

    @device
    def multiply_tile(sums: Registers, halves: Registers, b: Registers) -> None:
        a = registers(4, u32)
        for j in unrolled(_PAIRS // 2):
            for i in unrolled(4):
                a[i] = halves[(i & 1) * _PAIRS + 2 * j + (i >> 1)]
            for eight in unrolled(rows // 8):
                multiply(part(sums, 4 * eight), a, part(b, eight * _PAIRS + 2 * j))

    @device
    def multiply_step(
        total: Registers, words: Registers, factors: Registers, stage: int, within: int, source: Source, last_row: int
    ) -> None:
        """`factors` has each line's scale and zero point if sums are scaled. Otherwise they are among its `words`."""
        b, halves, sums = registers(rows // 8 * _PAIRS, u32), registers(2 * _PAIRS, u32), registers(count, f32)
        read_x(b, stage + x_at + within * x_tile.nbytes, last_row)
        for line in unrolled(lines):
            for i in unrolled(4 * bits // piece):
                byte = (4 * within + (lane() & 3)) * 4 * bits + i * piece
                load_codes(part(words, line * size + 4 * i), codes_tile.address(stage, own_row(line), byte))
        for tile in unrolled(tiles):
            for i in unrolled(2):
                own = part(words, (2 * tile + i) * size)
                zero = factors[4 * tile + 2 * i + 1] if scales_sums else decoder.zero_point(own, 0)
                unpacker.unpack(part(halves, i * _PAIRS), own, zero, source, 0)
            if scales_sums:
                fill(sums, count, 0)
                multiply_tile(sums, halves, b)
                for i in unrolled(count):
                    total[tile * count + i] += sums[i] * factors[4 * tile + (i & 2)]
            else:
                multiply_tile(part(total, tile * count), halves, b)

    @device
    def consume(total: Registers, source: Source, to: Destination, team: int, first: int, start: int, end: int) -> None:
        words, ahead = registers(lines * size, u32), registers(lines * size, u32)
        factors, fetched = registers(2 * lines, f32), registers(2 * lines, f32)
        fill(ahead, lines * size, 0)
        fetch_scales(ahead, source, to, first, start)
        done = i32(0)
        while done < i32(end - start):
            if not scales_sums or (done & 3 if stepwise else done) == 0:
                for i in unrolled(lines * size):
                    words[i] = ahead[i]
                for line in unrolled(lines * scales_sums):
                    fetched[2 * line] = decoder.affine(part(words, line * size), 0)[0]
                    fetched[2 * line + 1] = decoder.zero_point(part(words, line * size), 0)
                if stepwise:
                    fetch_scales(ahead, source, to, first, start + done + (4 if scales_sums else 1))
            for line in unrolled(lines * scales_sums * stepwise):
                _share_factors(part(factors, 2 * line), part(fetched, 2 * line), lane() & -4 | done & 3)
            index, within = divide(done, steps_in_stage)
            stage = ring.wait_full(index * teams + team)
            multiply_step(total, words, factors if stepwise else fetched, stage, within, source, i32(to.rows - 1))
            if within == steps_in_stage - 1:
                ring.release_read(index * teams + team)
            done = i32(done + 1)

    @device
    def finish(to: Destination, first: int, width: int) -> None:
        """Add up the teams' shares, in order."""
        value, index = registers(1, f32), i32(cuda.threadIdx.x)
        while index < to.rows * block_n:
            row, column = divide(index, block_n)
            if column < width:
                value[0] = 0
                for team in unrolled(teams):
                    value[0] += _sums.read(shared_memory() + 4 * ((team * rows + row) * pitch + column))
                if x_is_scaled:
                    value[0] *= scale_at(to.a_scales, row, to.rows, 0)
                epilogue.apply(value, to, 0, row, first + column)
                epilogue.store(value, to, 0, row, first + column)
            index = i32(index + threads)

    @cuda.jit(launch_bounds=(threads, 1))
    def linear_decoding_stream(
        x: TensorMap, codes: TensorMap, source: Source, to: Destination, width: I32, steps_each: I32, nbytes: I32
    ) -> None:
        if cuda.threadIdx.x == threads - 1:
            tma.prefetch_map(codes)
            tma.prefetch_map(x)
            ring.init()
        cuda.syncthreads()
        sync.wait_for_previous()

        loads = warp() >= teams * warps
        team = i32(warp() - teams * warps) if loads else divide(warp(), warps)[0]
        first = min(i32(cuda.blockIdx.x * width), i32(to.columns - width))  # TMA is slow past an edge
        start = i32(team * steps_each)
        end = min(i32(start + steps_each), divide(source.columns + STEP - 1, STEP)[0])
        total = registers(tiles * count, f32)
        fill(total, tiles * count, 0)
        if not loads:
            consume(total, source, to, team, first, start, end)
        elif lane() == 0:
            produce(x, codes, team, first, start, end, nbytes)

        # The shares meet where the stages were, transposed so that a warp stores along a row of the result.
        cuda.syncthreads()
        if not loads:
            for i in unrolled(tiles * count):
                row, line = 8 * (i % count >> 2) + 2 * (lane() & 3) + (i & 1), i // count * 2 + (i >> 1 & 1)
                _sums.write(shared_memory() + 4 * ((team * rows + row) * pitch + own_row(line)), total[i])
        cuda.syncthreads()
        finish(to, first, width)

    return linear_decoding_stream
