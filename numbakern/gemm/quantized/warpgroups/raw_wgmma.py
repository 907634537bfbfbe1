"""Small unsigned codes, multiplied as they are. A group's zero point and scale are applied to its sum.

The weight is wgmma's A, from registers, and lane `4 g + t` has word t of every 16 bytes of rows g and g + 8.
arrange_raw.py has put `x` in the matching order. K goes by in *passes* of four steps, and a *batch* is the groups that
one wait covers.

The memory sets the pace, so each warpgroup has stages of codes to itself, and releases one as soon as it has read it.
"""

from typing import Any

from numba import cuda

from numbakern.base import dtypes
from numbakern.compiler.language import Registers, device, f32, i32, part, registers, reinterpret, u32, unrolled
from numbakern.compiler.parameters import Address, TensorMap
from numbakern.gemm.epilogue import Epilogue
from numbakern.gemm.params import EpilogueParams
from numbakern.gemm.quantized.plans.raw import PASS, RAW_GAIN, RawVariant
from numbakern.gemm.quantized.plans.unpacking import RUN, SHARED_STEPS, box_bytes
from numbakern.gemm.quantized.plans.wgmma_config import TILE_ROWS
from numbakern.gemm.quantized.problem import STEP
from numbakern.gemm.quantized.warpgroups.factors import Factors
from numbakern.gemm.quantized.warpgroups.helping import Handover, Share, Work, first_row, is_helper, own_share
from numbakern.gemm.scales import scale_at
from numbakern.ptx import bulk, memory, mma, sync, tma, wgmma
from numbakern.ptx.arithmetic import divide
from numbakern.ptx.warp import WARPGROUP, lane, uniform, warpgroup
from numbakern.quantization.source import Source
from numbakern.tiles.elements import Elements, fill
from numbakern.tiles.ring import Ring
from numbakern.tiles.swizzled import SwizzledTile
from numbakern.tiles.wgmma import wait_all, wait_all_but_one

_PAIRS = RUN // 2
"""That a thread has of one row, in a step."""
_LOADER_REGISTERS = 32
_SCALES_ASKED_FOR = 1
"""A barrier that holds back the first codes. Behind those, the first scales would take 7 µs."""
_load_codes = mma.ldmatrix()


def build(variant: RawVariant) -> Any:
    config, layout, bits, dtype = variant.config, variant.layout, variant.bits, variant.layout.dtype
    consumers, sides, block_n, count = config.consumers, config.sides, config.block_n, config.rows // 2
    threads, factors, first_factors = config.threads, Factors(variant), Factors(variant, memory.PAST_L1)
    epilogue, x_is_scaled = Epilogue(variant.finish, 1), bool(variant.finish.scaling)
    stepwise, has_minimum, x_bytes = variant.stepwise, factors.decoder.has_minimum, layout.nbytes
    groups, together, span = layout.groups, variant.groups_together, variant.unrolled_steps
    group_pairs, word_pairs, batches = _PAIRS // groups, _PAIRS // bits, span * groups // together
    fragments, sum_count, word_count = 2 * together * group_pairs, together * count, 2 * span * bits
    term_count, gain = 4 * together + sum_count // 2, f32(RAW_GAIN[dtype] * factors.decoder.format.gain)

    code_bytes = variant.code_bytes
    codes_tile = SwizzledTile(dtypes.UINT8, TILE_ROWS, code_bytes, swizzle=box_bytes(code_bytes), evict_first=True)
    x_tile, x_step = SwizzledTile(dtype, config.rows, PASS), SwizzledTile(dtype, config.rows, STEP)
    ring = Ring(variant.code_stages, codes_tile.nbytes, 0, variant.barriers_at, 4)
    x_barriers = variant.barriers_at + 16 * ring.stages
    x_ring = Ring(variant.x_stages, variant.x_stage_bytes, variant.x_at, x_barriers, 4 * consumers)
    note, handover = Elements(dtypes.FLOAT32, count // 2, "shared"), Handover(x_ring, consumers * WARPGROUP, count)
    multiply = wgmma.mma_async(dtype, config.rows, a_in_registers=True)
    pin_fragments, pin_sums = wgmma.fence_operand(fragments, dtype), wgmma.fence_operand(sum_count)
    setmaxnreg_dec = sync.setmaxnreg_dec(_LOADER_REGISTERS)
    setmaxnreg_inc = sync.setmaxnreg_inc(config.registers_beside(_LOADER_REGISTERS))

    @device
    def own_row(to: EpilogueParams, block: int) -> int:
        """The first of this thread's two rows of the weight."""
        return i32(first_row(to, block, block_n) + (cuda.threadIdx.x >> 5) * 16 + (lane() >> 2))

    @device
    def produce(x: int, codes: int, work: Work, to: EpilogueParams, share: Share) -> None:
        block, turn = share.first, i32(0)
        while block < share.end:
            first, step = first_row(to, block, block_n), share.start
            while step < i32(share.start + share.steps):
                for tile in unrolled(consumers):
                    stage, landed = ring.claim(turn * consumers + tile, codes_tile.nbytes)
                    codes_tile.load(stage, codes, landed, first + tile * TILE_ROWS, step * (STEP * bits // 8), ())
                if turn == 0:  # the weight is older than the launch that arranges `x`
                    sync.griddepcontrol_wait()
                stage, landed = x_ring.claim(turn, x_bytes)
                bulk.load(stage, x + divide(step, SHARED_STEPS)[0] * x_bytes, x_bytes, landed)
                turn, step = i32(turn + 1), i32(step + SHARED_STEPS)
            block = i32(block + 1)
        handover.fetch(work, share.first, turn)

    @device
    def read_note(values: Registers, x: int, index: int) -> None:
        note.load(values, x + x_tile.nbytes + i32((4 * index + (lane() & 3)) * note.nbytes))

    @device
    def start_batch(sums: Registers, a: Registers, words: Registers, x: int, batch: int) -> None:
        """A code is masked where it lies in its half's low byte."""
        for i in unrolled(fragments):
            pair = (batch * fragments + i) >> 1
            first = pair % word_pairs * bits
            a[i] = words[pair // word_pairs * 2 + (i & 1)] >> (first & 8) & 0x10001 * ((1 << bits) - 1) << (first & 7)
        pin_fragments(a)
        wgmma.fence()
        for i in unrolled(fragments // 4):
            b = x_tile.k_major_descriptor(x, 0, batch * (fragments // 4) + i)
            multiply(part(sums, 2 * i // group_pairs * count), part(a, 4 * i), b, 2 * i % group_pairs > 0)
        wgmma.commit_group()

    @device
    def settle(subtotal: Registers, sums: Registers, a: Registers, terms: Registers) -> None:
        """After the wait for a batch. `terms` has its groups' factors, and then their sums of `x`."""
        pin_fragments(a)
        pin_sums(sums)
        for i in unrolled(sum_count):
            own, x_sum = part(terms, i // count * 4 + (i & 2)), terms[4 * together + (i >> 2) * 2 + (i & 1)]
            if has_minimum:
                subtotal[i % count] = subtotal[i % count] + sums[i] * own[0] + x_sum * own[1]
            else:
                subtotal[i % count] += (sums[i] - x_sum * own[1]) * own[0]

    @device
    def multiply_steps(subtotal: Registers, words: Registers, x: int, table: int, within: int) -> None:
        """From step `within` of a pass. With two sides, a batch is masked while the one before it is multiplied."""
        a, sums = registers(sides * fragments, u32), registers(sides * sum_count, f32)
        terms = registers(sides * term_count, f32)
        for batch in unrolled(batches + sides - 1):
            side, done = batch % sides, (batch + 1) % sides
            if batch < batches:
                b = i32(x + within * x_step.nbytes)
                start_batch(part(sums, side * sum_count), part(a, side * fragments), words, b, batch)
                for i in unrolled(together):
                    factors.read(part(terms, side * term_count + 4 * i), table, within, batch * together + i)
                    x_sums = part(terms, side * term_count + 4 * together + i * (count // 2))
                    read_note(x_sums, x, 1 + within * groups + batch * together + i)
            if batch >= sides - 1:
                if sides > 1 and batch < batches:
                    wait_all_but_one()
                else:
                    wait_all()
                its_sums, its_terms = part(sums, done * sum_count), part(terms, done * term_count)
                settle(subtotal, its_sums, part(a, done * fragments), its_terms)

    @device
    def multiply_pass(total: Registers, turn: int, tile: int, piece: int, table: int) -> None:
        """`piece` is where this lane's row of `ldmatrix` starts in a stage. A load gives two words of both rows."""
        words, subtotal, units = registers(word_count, u32), registers(count, f32), registers(count // 2, f32)
        codes_turn, within, mixed = i32(turn * consumers + tile), i32(0), u32(0)
        stage, x = ring.wait_full(codes_turn), x_ring.wait_full(turn)
        fill(subtotal, count, -0.0)
        while within < SHARED_STEPS:
            for i in unrolled(word_count // 4):
                box, column = divide(within * (STEP * bits // 8) + 32 * i, codes_tile.swizzle)
                _load_codes(part(words, 4 * i), (i32(stage + piece) ^ column) + box * codes_tile.box_bytes)
                mixed = u32(mixed ^ words[4 * i]) if i else words[0]
            if within == SHARED_STEPS - span:
                ring.release_after(codes_turn, mixed)
            multiply_steps(subtotal, words, x, table, within)
            within = uniform(within + span) if span < SHARED_STEPS else i32(span)  # `uniform` keeps the loop rolled
        read_note(units, x, 0)
        x_ring.release_after(turn, reinterpret(subtotal[0] * units[0], u32))
        for i in unrolled(count):
            total[i] += subtotal[i] * units[(i >> 2) * 2 + (i & 1)]

    @device
    def finish(total: Registers, to: EpilogueParams, first: int) -> None:
        """The accumulators hold the result's transpose."""
        for storing in unrolled(2):
            for i in unrolled(count):
                row, column = 8 * (i >> 2) + 2 * (lane() & 3) + (i & 1), first + 4 * (i & 2)
                if storing:
                    epilogue.store(part(total, i), to, cuda.blockIdx.y, row, column)
                else:
                    total[i] = total[i] * gain * (scale_at(to.a_scales, row, to.m, 0) if x_is_scaled else f32(1))
                    epilogue.apply(part(total, i), to, cuda.blockIdx.y, row, column)

    @device
    def consume(source: Source, to: EpilogueParams, work: Work, share: Share) -> None:
        """Scales are fetched a table ahead: at the end of a block, those of the following one."""
        total, scales = registers(count, f32), registers(factors.words, u32)
        block, turn, end = share.first, i32(0), i32(share.start + share.steps)
        tile, piece = warpgroup(), codes_tile.address(0, (cuda.threadIdx.x >> 5 & 3) * 16 + (lane() & 15), lane() & 16)
        first_factors.fetch(scales, source, to, own_row(to, block), share.start)
        sync.bar_arrive(_SCALES_ASKED_FOR, threads)
        sync.griddepcontrol_wait()
        while True:
            step = share.start
            fill(total, count, 0)
            while step < end:
                table, stop = factors.write(scales), min(i32(step + factors.steps), end) if stepwise else end
                following = block if stop < end else min(i32(block + 1), i32(share.end - 1))
                factors.fetch(scales, source, to, own_row(to, following), stop if stop < end else share.start)
                while step < stop:
                    multiply_pass(total, turn, tile, piece, table)
                    turn, step = i32(turn + 1), i32(step + SHARED_STEPS)
                    table = i32(table + stepwise * factors.pass_bytes)
            if is_helper(work):
                handover.send(work, block, total)
            block = i32(block + 1)
            if block == share.end:
                break
        if is_helper(work):
            handover.finish_sending(work)
        else:
            handover.add(work, total, turn)
            finish(total, to, own_row(to, block - 1))

    @cuda.jit(launch_bounds=(threads, 1))
    def linear_raw_wgmma(x: Address, codes: TensorMap, source: Source, to: EpilogueParams, work: Work) -> None:
        loader = cuda.threadIdx.x == consumers * WARPGROUP
        if loader:
            tma.prefetch_tensormap(codes)
            ring.init()
            x_ring.init()
        cuda.syncthreads()

        # Each branch finds its own share: a value that is alive across the change of registers tends to be spilled.
        if warpgroup() == consumers:
            setmaxnreg_dec()
            sync.bar_sync(_SCALES_ASKED_FOR, threads)
            if loader:
                produce(x, codes, work, to, own_share(work))
        else:
            setmaxnreg_inc()
            consume(source, to, work, own_share(work))

    return linear_raw_wgmma
