"""Codes of any format, decoded into half precision in registers.

The weight is wgmma's A, from registers, so that few rows of `x` waste little. A sum does not care about the order of
K, so a thread takes 32 neighbouring codes of each of its rows as they are stored, and arrange.py has put `x` in the
matching order. A *unit* of work is one step of K for one tile of 64 rows.
"""

from typing import Any

from numba import cuda

from numbakern.base import dtypes
from numbakern.compiler.language import Registers, device, f32, i32, part, registers, u32, unrolled
from numbakern.compiler.parameters import TensorMap
from numbakern.gemm.epilogue import Epilogue
from numbakern.gemm.params import EpilogueParams
from numbakern.gemm.quantized.plans.unpacking import RUN, SHARED_STEPS, box_bytes
from numbakern.gemm.quantized.plans.wgmma import DecodingVariant
from numbakern.gemm.quantized.plans.wgmma_config import TILE_ROWS
from numbakern.gemm.quantized.problem import STEP
from numbakern.gemm.quantized.unpacker import Unpacker
from numbakern.gemm.quantized.warpgroups.helping import Handover, Share, Work, first_row, is_helper, own_share
from numbakern.gemm.scales import scale_at
from numbakern.ptx import memory, sync, tma, wgmma
from numbakern.ptx.arithmetic import divide
from numbakern.ptx.warp import WARPGROUP, lane, shfl, warpgroup
from numbakern.quantization.source import Source
from numbakern.tiles.elements import fill
from numbakern.tiles.ring import Ring
from numbakern.tiles.swizzled import SwizzledTile
from numbakern.tiles.wgmma import Wgmma, wait_all, wait_all_but_one

_FRAGMENTS = RUN
"""Words of A in a unit: the pairs of a run of each of two rows."""
_LOADER_REGISTERS = 24
_share_factors = shfl("idx", 2)


def build(variant: DecodingVariant) -> Any:
    config, unpacking, format = variant.config, variant.unpacking, variant.unpacking.decoding.format
    rows, consumers, tiles, sides, block_n = config.rows, config.consumers, config.tiles, config.sides, config.block_n
    unpacker, epilogue, x_is_scaled = Unpacker(unpacking), Epilogue(variant.finish, 2), bool(variant.finish.scaling)
    decoder, bits, scales_sums = unpacker.decoder, format.bits, unpacking.scales_sums
    stepwise, has_points = variant.stepwise and scales_sums, format.has_zero_points
    size, lines, steps_in_stage, units = decoder.words, 2 * tiles, config.steps, config.steps * tiles

    stages, stage_bytes, code_bytes = config.stages(bits), config.stage_bytes(bits), config.code_bytes(bits)
    codes_tile = SwizzledTile(
        dtypes.UINT8, block_n, code_bytes, swizzle=box_bytes(code_bytes), evict_first=variant.once
    )
    x_tile, x_step = (SwizzledTile(unpacking.dtype, rows, count * STEP) for count in (steps_in_stage, 1))
    ring, product = Ring(stages, stage_bytes, 0, stages * stage_bytes, 4 * consumers), Wgmma(None, x_step)
    count, piece = product.count, min(4 * bits, 16)
    load_codes, pin_fragments = memory.load("shared", piece), wgmma.fence_operand(_FRAGMENTS, unpacking.dtype)
    handover = Handover(ring, consumers * WARPGROUP, tiles * count)
    reach = SHARED_STEPS if scales_sums else steps_in_stage
    setmaxnreg_dec = sync.setmaxnreg_dec(_LOADER_REGISTERS)
    setmaxnreg_inc = sync.setmaxnreg_inc(config.registers_beside(_LOADER_REGISTERS))

    @device
    def own_row(line: int) -> int:
        """Within the block. Two neighbours for each tile, dealt out so that lanes read different banks."""
        group, warp = lane() >> 2, cuda.threadIdx.x >> 5
        first = (warp >> 2) * tiles * TILE_ROWS + (warp & 3) * 16 + 2 * (group & 4 | (group & 1) << 1 | group >> 1 & 1)
        return i32(first + (line >> 1) * TILE_ROWS + (line & 1))

    @device
    def inside(source: Source, to: EpilogueParams, row: int, column: int) -> tuple[int, int]:
        """Past an edge, the last run's scales stand in, and `x` is zero."""
        return min(i32(row), i32(to.n - 1)), min(i32(column), i32(source.columns - 1 & -RUN))

    @device
    def corner(work: Work, to: EpilogueParams, block: int) -> tuple[int, int]:
        """A block's first row of `x`, and of the weight."""
        across, down = divide(block, work.row_blocks)
        return i32(down * rows), first_row(to, across, block_n)

    @device
    def produce(x: int, codes: int, work: Work, to: EpilogueParams, share: Share) -> None:
        block, turn = share.first, i32(0)
        while block < share.end:
            (top, first), step = corner(work, to, block), share.start
            while step < i32(share.start + share.steps):
                stage, landed = ring.claim(turn, stage_bytes)
                codes_tile.load(stage, codes, landed, first, step * (STEP * bits // 8), ())
                if turn == 0:  # the weight is older than the launch that arranges `x`
                    sync.griddepcontrol_wait()
                x_tile.load(stage + codes_tile.nbytes, x, landed, top, step * STEP, ())
                turn, step = i32(turn + 1), i32(step + steps_in_stage)
            block = i32(block + 1)
        handover.fetch(work, share.first, turn)

    @device
    def fetch_scales(words: Registers, source: Source, to: EpilogueParams, first: int, tile: int, column: int) -> None:
        for line in unrolled(2):
            row, within = inside(source, to, first + own_row(2 * tile + line), column)
            decoder.fetch_scales(part(words, line * size), source, row, within)

    @device
    def read_codes(words: Registers, first_run: int, unit: int) -> None:
        """`first_run` is the address of the first unit's first line."""
        for line in unrolled(2):
            for i in unrolled(4 * bits // piece):
                address = codes_tile.offset_address(first_run, line, unit // tiles * 16 * bits + i * piece)
                tile = unit % tiles * TILE_ROWS * codes_tile.swizzle
                load_codes(part(words, (2 * unit + line) * size + 4 * i), address + tile)

    @device
    def decode(a: Registers, words: Registers, factors: Registers, source: Source, column: int) -> None:
        halves = registers(RUN // 2, u32)
        for line in unrolled(2):
            own = part(words, line * size)
            zero = factors[2 * line + 1] if scales_sums else decoder.zero_point(own, 0)
            unpacker.unpack(halves, own, zero, source, column)
            for i in unrolled(RUN // 2):
                a[2 * i + line] = halves[i]
        pin_fragments(a)

    @device
    def settle(total: Registers, sums: Registers, a: Registers, factors: Registers, unit: int) -> None:
        """After the wait for a unit's product. `factors` has each line's scale and zero point."""
        side = unit % sides
        pin_fragments(part(a, side * _FRAGMENTS))
        if scales_sums:
            product.fence_operand(part(sums, side * count))
            for i in unrolled(count):
                term, own = sums[side * count + i], part(factors, 4 * side + (i & 2))
                total[unit % tiles * count + i] += term * own[0] if stepwise else term

    @device
    def multiply_stage(
        total: Registers, words: Registers, fetched: Registers, stage: int, step: int, weight: Any
    ) -> None:
        """Shared memory is read while the tensor cores work. Each unit then fetches its scales for the next stage."""
        a, sums = registers(sides * _FRAGMENTS, u32), registers(sides * count, f32)
        factors, (source, to, ahead, run) = registers(4 * sides, f32), weight
        read_codes(words, i32(stage + run), 0)
        for unit in unrolled(units):
            within, tile, side = unit // tiles, unit % tiles, unit % sides
            own, own_factors = part(words, 2 * unit * size), part(factors, 4 * side)
            column = (step + within) * STEP + (lane() & 3) * RUN
            for line in unrolled(2 * scales_sums):
                sent = part(fetched, 4 * tile + 2 * line)
                holder = lane() & -4 | step & SHARED_STEPS - steps_in_stage | within
                if stepwise:
                    _share_factors(part(own_factors, 2 * line), sent, holder)
                if not stepwise or not has_points:
                    own_factors[2 * line + 1] = sent[1]
            decode(part(a, side * _FRAGMENTS), own, own_factors, source, column)
            if unit < units - 1:
                read_codes(words, i32(stage + run), unit + 1)
            into = part(sums, side * count) if scales_sums else part(total, tile * count)
            b = stage + codes_tile.nbytes + within * x_step.nbytes
            product.mma_async(into, part(a, side * _FRAGMENTS), 0, b, not scales_sums)
            if not scales_sums:
                fetch_scales(own, source, to, ahead[0], tile, (ahead[1] + within) * STEP + (lane() & 3) * RUN)
            if sides > 1 and unit > 0:
                wait_all_but_one()
                settle(total, sums, a, factors, unit - 1)
            if sides == 1 or unit == units - 1:
                wait_all()
                settle(total, sums, a, factors, unit)
        for tile in unrolled(0 if scales_sums else tiles):
            product.fence_operand(part(total, tile * count))

    @device
    def fetch_first_scales(words: Registers, source: Source, to: EpilogueParams, first: int, start: int) -> None:
        for unit in unrolled(tiles if scales_sums else units):
            column = (start + unit // tiles) * STEP + (lane() & 3) * (STEP if scales_sums else RUN)
            fetch_scales(part(words, 2 * unit * size), source, to, first, unit % tiles, column)

    @device
    def multiply_block(total: Registers, held: Any, turn: int, share: Share, weight: Any) -> int:
        """Returns the next turn. Scales are fetched `reach` steps ahead: at the end, those of the `following` block."""
        (words, scales), (source, to, first, following), fetched = held, weight, registers(2 * lines, f32)
        run, step = codes_tile.address(0, own_row(0), (lane() & 3) * 4 * bits), share.start
        fill(total, tiles * count, 0)
        while step < i32(share.start + share.steps):
            wraps = i32(step + reach) >= i32(share.start + share.steps)
            ahead = following if wraps else first, share.start if wraps else i32(step + reach)
            if scales_sums and (not stepwise or step & SHARED_STEPS - steps_in_stage == 0):
                for line in unrolled(lines):
                    fetched[2 * line] = decoder.affine(part(scales, line * size), 0)[0]
                    fetched[2 * line + 1] = decoder.zero_point(part(scales, line * size), 0)
                if stepwise:
                    fetch_first_scales(scales, source, to, ahead[0], ahead[1])
            multiply_stage(total, words, fetched, ring.wait_full(turn), step, (source, to, ahead, run))
            ring.release(turn)
            turn, step = i32(turn + 1), i32(step + steps_in_stage)

        if scales_sums and not stepwise:
            for i in unrolled(tiles * count):
                total[i] *= decoder.affine(part(scales, (i // count * 2 + (i >> 1 & 1)) * size), 0)[0]
            fetch_first_scales(scales, source, to, following, share.start)
        return turn

    @device
    def finish(total: Registers, to: EpilogueParams, top: int, first: int) -> None:
        """The accumulators hold the result's transpose. Each of a thread's tiles gives it two neighbours in a row."""
        values = registers(tiles * count, f32)
        for storing in unrolled(2):
            for i in unrolled(tiles * count // 2):
                at, tile = 2 * i - (i & 1), 2 * i // count
                row, column = top + 8 * (at % count >> 2) + 2 * (lane() & 3) + (i & 1), first + own_row(2 * tile)
                if storing:
                    epilogue.store(part(values, 2 * i), to, cuda.blockIdx.y, row, column)
                else:
                    factor = scale_at(to.a_scales, row, to.m, 0) if x_is_scaled else f32(1)
                    values[2 * i], values[2 * i + 1] = total[at] * factor, total[at + 2] * factor
                    epilogue.apply(part(values, 2 * i), to, cuda.blockIdx.y, row, column)

    @device
    def consume(source: Source, to: EpilogueParams, work: Work, share: Share) -> None:
        """A sum's scale is fetched, into `scales`, by one of the four lanes of a row. A run's goes into `words`."""
        words, scales = registers(2 * units * size, u32), registers(lines * size, u32)
        total, block, turn = registers(tiles * count, f32), share.first, i32(0)
        top, first = corner(work, to, block)
        fetch_first_scales(scales if scales_sums else words, source, to, first, share.start)
        while True:
            following = corner(work, to, min(i32(block + 1), i32(share.end - 1)))[1]
            turn = multiply_block(total, (words, scales), turn, share, (source, to, first, following))
            if is_helper(work):
                handover.send(work, block, total)
            block, first = i32(block + 1), following
            if block == share.end:
                break
        if is_helper(work):
            handover.finish_sending(work)
        else:
            handover.add(work, total, turn)
            finish(total, to, top, first)

    @cuda.jit(launch_bounds=(config.threads, 1))
    def linear_decoding_wgmma(x: TensorMap, codes: TensorMap, source: Source, to: EpilogueParams, work: Work) -> None:
        loader = cuda.threadIdx.x == consumers * WARPGROUP
        if loader:
            tma.prefetch_tensormap(codes)
            tma.prefetch_tensormap(x)
            ring.init()
        share = own_share(work)
        if cuda.threadIdx.x < block_n:
            row, column = inside(source, to, corner(work, to, share.first)[1] + cuda.threadIdx.x, share.start * STEP)
            decoder.prefetch_scales(source, row, column)
        cuda.syncthreads()

        if warpgroup() == consumers:
            setmaxnreg_dec()
            if loader:
                produce(x, codes, work, to, share)
        else:
            setmaxnreg_inc()
            sync.griddepcontrol_wait()
            consume(source, to, work, share)

    return linear_decoding_wgmma
