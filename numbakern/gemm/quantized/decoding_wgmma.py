"""A half-precision `x` times a quantized weight on Hopper: TMA streams the codes, and warpgroups decode them.

The weight is wgmma's A, from registers, so that few rows of `x` waste little. A sum does not care about the order of
K, so a thread takes 32 neighbouring codes of each of its rows as they are stored, and arrange.py has put `x` in the
matching order. One tile's step is multiplied while the next is decoded.
"""

from typing import Any

from numba import cuda

from numbakern.base import dtypes
from numbakern.compiler.language import Registers, device, f32, i32, part, registers, u32, unrolled
from numbakern.compiler.parameters import I32, TensorMap
from numbakern.gemm.epilogue import Destination, Epilogue
from numbakern.gemm.quantized.plans.unpacking import RUN
from numbakern.gemm.quantized.plans.wgmma import SHARED_STEPS, TILE_ROWS, DecodingVariant
from numbakern.gemm.quantized.problem import STEP
from numbakern.gemm.quantized.unpacker import Unpacker
from numbakern.gemm.scaling import scale_at
from numbakern.ptx import memory, sync, tma, wgmma
from numbakern.ptx.arithmetic import divide
from numbakern.ptx.warp import WARPGROUP, lane, shuffle, warpgroup
from numbakern.quantization.source import Source
from numbakern.tiles.elements import fill
from numbakern.tiles.ring import Ring
from numbakern.tiles.swizzled import SwizzledTile
from numbakern.tiles.warpgroup import Product, wait_all, wait_all_but_one

_FRAGMENTS = RUN
"""Words of A in a step: the pairs of a run of each of two rows."""


def build(variant: DecodingVariant) -> Any:
    config, unpacking, stepwise = variant.config, variant.unpacking, variant.stepwise
    rows, consumers, tiles, block_n = config.rows, config.consumers, config.tiles, config.block_n
    unpacker, epilogue = Unpacker(unpacking), Epilogue(variant.finish, 2)
    decoder, bits, x_is_scaled = unpacker.decoder, unpacking.decoding.format.bits, variant.finish.scaling is not None
    by_step, by_run = stepwise and unpacking.scales_sums, not unpacking.scales_sums
    size, lines, steps_in_stage = decoder.words, 2 * tiles, config.steps
    sets, sides = steps_in_stage if by_run else 1, config.sides

    stages, stage_bytes, code_bytes = config.stages(bits), config.stage_bytes(bits), config.code_bytes(bits)
    codes_tile = SwizzledTile(dtypes.UINT8, block_n, code_bytes, swizzle=min(code_bytes, 128))
    x_tile, x_step = (SwizzledTile(unpacking.dtype, rows, count * STEP) for count in (steps_in_stage, 1))
    ring, product = Ring(stages, stage_bytes, 0, stages * stage_bytes, 4 * consumers), Product(None, x_step)
    count, piece = product.count, min(4 * bits, 16)
    load_codes, share_scales = memory.load("shared", piece), shuffle("idx", size - bits)
    pin_fragments = wgmma.pin(_FRAGMENTS, unpacking.dtype)
    give_up_registers = sync.give_up_registers(config.registers[0])
    take_registers = sync.take_registers(config.registers[1])

    @device
    def own_row(line: int) -> int:
        """Within the block. Two neighbours for each tile, dealt out so that lanes read different banks."""
        group, warp = lane() >> 2, cuda.threadIdx.x >> 5
        first = (warp >> 2) * tiles * TILE_ROWS + (warp & 3) * 16 + 2 * (group & 4 | (group & 1) << 1 | group >> 1 & 1)
        return i32(first + (line >> 1) * TILE_ROWS + (line & 1))

    @device
    def produce(x: int, codes: int, top: int, first: int, start: int, turns: int) -> None:
        """The weight is older than the launch that arranges `x`, so its first loads need not wait for that."""
        for turn in range(min(turns, stages)):
            stage, landed = ring.claim(turn)
            codes_tile.load(stage, codes, landed, first, (start + turn * steps_in_stage) * (STEP * bits // 8), ())
        sync.wait_for_previous()
        for turn in range(turns):
            step = start + turn * steps_in_stage
            stage, landed = ring.claim(turn) if turn >= stages else ring.locate(turn)
            if turn >= stages:
                codes_tile.load(stage, codes, landed, first, step * (STEP * bits // 8), ())
            x_tile.load(stage + codes_tile.nbytes, x, landed, top, step * STEP, ())

    @device
    def fetch_scales(words: Registers, source: Source, to: Destination, first: int, tile: int, column: int) -> None:
        """Of one tile's two rows. Past an edge they are the last ones, and `x` is zero."""
        for line in unrolled(2):
            row = min(i32(first + own_row(2 * tile + line)), i32(to.columns - 1))
            decoder.fetch_scales(
                part(words, line * size), source, row, min(i32(column), i32(source.columns - 1 & -RUN))
            )

    @device
    def decode(a: Registers, words: Registers, stage: int, tile: int, within: int, source: Source, step: int) -> None:
        halves = registers(RUN // 2, u32)
        for line in unrolled(2):
            own = part(words, line * size)
            for i in unrolled(4 * bits // piece):
                byte = (4 * within + (lane() & 3)) * 4 * bits + i * piece
                load_codes(part(own, 4 * i), codes_tile.address(stage, own_row(2 * tile + line), byte))
            unpacker.unpack(halves, own, source, step * STEP + (lane() & 3) * RUN)
            for i in unrolled(RUN // 2):
                a[2 * i + line] = halves[i]

    @device
    def settle(total: Registers, sums: Registers, fragments: Registers, factors: Registers, unit: int) -> None:
        """After the wait for a unit's product."""
        side = unit % sides
        pin_fragments(part(fragments, side * _FRAGMENTS))
        if by_step:
            product.pin(part(sums, side * count))
            for i in unrolled(count):
                total[unit % tiles * count + i] += sums[side * count + i] * factors[2 * side + (i >> 1 & 1)]

    @device
    def consume(total: Registers, source: Source, to: Destination, first: int, start: int, turns: int) -> None:
        words, fragments = registers(sets * lines * size, u32), registers(2 * _FRAGMENTS, u32)
        scales, next_scales = registers(lines * size, u32), registers(lines * size, u32)
        sums, factors = registers(2 * count, f32), registers(4, f32)
        fill(total, tiles * count, 0)
        fill(next_scales, lines * size, 0)
        for unit in unrolled(sets * tiles):
            column = (start + (lane() & 3)) * STEP if by_step else (start + unit // tiles) * STEP + (lane() & 3) * RUN
            fetch_scales(
                part(next_scales if by_step else words, 2 * unit * size), source, to, first, unit % tiles, column
            )

        for turn in range(turns):
            step = i32(start + turn * steps_in_stage)
            if by_step and step % SHARED_STEPS == 0:
                for i in unrolled(lines * size):
                    scales[i] = next_scales[i]
                for tile in unrolled(tiles):
                    column = (step + SHARED_STEPS + (lane() & 3)) * STEP
                    fetch_scales(part(next_scales, 2 * tile * size), source, to, first, tile, column)
            stage = ring.wait_full(turn)
            # A unit is one step of one tile. They take turns with two sets of registers.
            for unit in unrolled(steps_in_stage * tiles):
                within, tile, side = unit // tiles, unit % tiles, unit % sides
                own, a = part(words, 2 * (unit if by_run else tile) * size), part(fragments, side * _FRAGMENTS)
                if by_step:
                    for line in unrolled(2):
                        holder = lane() & -4 | step + within & SHARED_STEPS - 1
                        share_scales(
                            part(own, line * size + bits), part(scales, (2 * tile + line) * size + bits), holder
                        )
                        factors[2 * side + line] = decoder.affine(part(own, line * size), 0)[0]
                decode(a, own, stage, tile, within, source, step + within)
                pin_fragments(a)
                b = stage + codes_tile.nbytes + within * x_step.nbytes
                product.start(part(sums, side * count) if by_step else part(total, tile * count), a, 0, b, not by_step)
                if by_run:
                    column = (step + within + steps_in_stage) * STEP + (lane() & 3) * RUN
                    fetch_scales(own, source, to, first, tile, column)
                if sides == 1:
                    wait_all()
                    settle(total, sums, fragments, factors, unit)
                elif unit > 0:
                    wait_all_but_one()
                    settle(total, sums, fragments, factors, unit - 1)
            if sides > 1:
                wait_all()
                settle(total, sums, fragments, factors, steps_in_stage * tiles - 1)
            ring.release(turn)
            if not by_step:
                for tile in unrolled(tiles):
                    product.pin(part(total, tile * count))

        if not stepwise:
            for i in unrolled(tiles * count):
                total[i] *= decoder.affine(part(words, (i // count * 2 + (i >> 1 & 1)) * size), 0)[0]

    @device
    def finish(total: Registers, to: Destination, top: int, first: int) -> None:
        """The accumulators hold the result's transpose. Each of a thread's tiles gives it two neighbours in a row."""
        values = registers(tiles * count, f32)
        for storing in unrolled(2):
            for i in unrolled(tiles * count // 2):
                at, tile = 2 * i - (i & 1), 2 * i // count
                row, column = top + 8 * (at % count >> 2) + 2 * (lane() & 3) + (i & 1), first + own_row(2 * tile)
                if storing:
                    epilogue.store(part(values, 2 * i), to, cuda.blockIdx.y, row, column)
                else:
                    factor = scale_at(to.a_scales, row, to.rows, 0) if x_is_scaled else f32(1)
                    values[2 * i], values[2 * i + 1] = total[at] * factor, total[at + 2] * factor
                    epilogue.apply(part(values, 2 * i), to, cuda.blockIdx.y, row, column)

    @cuda.jit(launch_bounds=(config.threads, config.resident))
    def linear_decoding_wgmma(
        x: TensorMap, codes: TensorMap, source: Source, to: Destination, steps: I32, steps_each: I32, row_blocks: I32
    ) -> None:
        loader = cuda.threadIdx.x == consumers * WARPGROUP
        if loader:
            tma.prefetch_map(codes)
            tma.prefetch_map(x)
            ring.init()
        cuda.syncthreads()

        across, down = divide(cuda.blockIdx.x, row_blocks)
        top, first, start = i32(down * rows), i32(across * block_n), i32(cuda.blockIdx.y * steps_each)
        turns = divide(min(steps_each, i32(steps - start)) + steps_in_stage - 1, steps_in_stage)[0]
        if warpgroup() == consumers:
            give_up_registers()
            if loader:
                produce(x, codes, top, first, start, turns)
        else:
            take_registers()
            sync.wait_for_previous()
            total = registers(tiles * count, f32)
            consume(total, source, to, first, start, turns)
            finish(total, to, top, first)

    return linear_decoding_wgmma
