"""Multiplying in integers, for one or two rows of `x`: a code takes one mask to decode, for four at a time.

Each step of `x` becomes 29-bit integers under one power of two, and each integer four signed bytes, its *digits*. A
code is masked where it lies in its byte, so the element that it meets is first divided by the worth of that place.

If a scale holds for a whole step, the eight columns of `mma.sync`'s B are the four digits of two rows. If it holds only
for a run, they are two digits of each run, with zeros against the other runs' codes, and a second B has the other two.
"""

from typing import Any

from numba import cuda

from numbakern.base import dtypes
from numbakern.compiler.language import (
    Registers,
    device,
    f32,
    i32,
    part,
    registers,
    reinterpret,
    shared_memory,
    u32,
    unrolled,
)
from numbakern.gemm.params import EpilogueParams
from numbakern.gemm.quantized.plans.streaming import DIGIT_STEP_BYTES, PREPARED_COLUMNS, StreamVariant
from numbakern.gemm.quantized.plans.unpacking import RUN
from numbakern.gemm.quantized.problem import STEP
from numbakern.gemm.quantized.streaming.block import Multiplier, Stream, streaming
from numbakern.ptx import memory, mma
from numbakern.ptx.arithmetic import divide, maximum, power_of_two
from numbakern.ptx.bits import prmt
from numbakern.ptx.convert import round_to_int32
from numbakern.ptx.warp import LANES, lane
from numbakern.quantization.decoder import Decoder
from numbakern.quantization.source import Dense, Source
from numbakern.tiles.elements import Elements, fill
from numbakern.tiles.reductions import Reduction, add

_DIGITS, _FRAGMENTS = 4, RUN // 4
_TOP = 28
"""The exponent that the largest element of a step is given."""
_CENTRE = 0x808080
"""Adding it, and then flipping its bits, makes the three low bytes signed."""
_NOTES_AT = _DIGITS * STEP
"""A step of a row is (half of a run, digit, run, 4 fragments), and then a weight and a sum for each lane of four."""

_largest, _sum = Reduction(device(lambda a, b: maximum(a, b)), dtypes.FLOAT32, 4), Reduction(add, dtypes.FLOAT32, 4)
_load_words, _store_words = memory.load("shared", 16), memory.store("shared", 16)
_load_note, _store_note = memory.load("shared", 8), memory.store("shared", 8)


def build(variant: StreamVariant) -> Any:
    config, bits, decoder = variant.config, variant.bits, Decoder(variant.unpacking.decoding)
    places, threads = 8 // bits, LANES * config.teams * config.warps
    mask, by_step, has_minimum = 0x01010101 * ((1 << bits) - 1), variant.unpacking.scales_sums, decoder.has_minimum
    products = 1 if by_step else 2
    eight, gain, digits_at = Elements(variant.unpacking.dtype, 8), f32(decoder.format.gain), variant.ring_bytes

    @device
    def locate(step: int, row: int, last_row: int) -> int:
        return i32(shared_memory() + digits_at + (step * (last_row + 1) + min(i32(row), last_row)) * DIGIT_STEP_BYTES)

    @device
    def write_digits(target: int, values: Registers) -> None:
        """Fragment f has the elements whose codes have place `f % places` in word `f // places`."""
        whole, digits = registers(4, u32), registers(_DIGITS * _FRAGMENTS, u32)
        for f in unrolled(_FRAGMENTS):
            worth = power_of_two(127 + _TOP - f % places * bits)
            for i in unrolled(4):
                whole[i] = round_to_int32(values[(f // places * 4 + i) * places + f % places] * worth) + _CENTRE
            for digit in unrolled(_DIGITS):
                pick = 0x7362 if digit >> 1 else 0x5140
                low, high = prmt(whole[0], whole[1], pick), prmt(whole[2], whole[3], pick)
                column = prmt(low, high, 0x7632 if digit & 1 else 0x5410)
                digits[digit * _FRAGMENTS + f] = column ^ 0x80808080 if digit < 3 else column
        for i in unrolled(2 * _DIGITS):
            _store_words(target + 256 * (i & 1) + 64 * (i >> 1), part(digits, 4 * i))

    @device
    def write_run(target: int, run: int, values: Registers) -> None:
        """Four neighbouring lanes have the runs of a step."""
        largest, total, note = f32(0), f32(0), registers(2, f32)
        for i in unrolled(RUN):
            largest = maximum(largest, abs(values[i]))
        exponent = min(max(reinterpret(_largest.in_warp(largest), i32) >> 23, _TOP - 22), 253)
        for i in unrolled(RUN):
            values[i] *= power_of_two(254 - exponent)
            total += values[i]
        write_digits(target + 16 * run, values)
        if by_step:  # an even lane has the low digits and no part in the sum, and an odd one the high digits
            total = _sum.in_warp(total) * f32(run & 1)
        shift = 16 if not by_step or run & 1 else 0
        note[0] = power_of_two(exponent) * (power_of_two(127 - _TOP + shift) * gain)
        note[1] = total * (power_of_two(127 + _TOP - 16) / gain) + (total - total)  # NaN, for an infinity too
        _store_note(target + _NOTES_AT + 8 * run, note)

    @device
    def prepare_x(x: Dense, rows: int, k: int) -> None:
        """All of it, with zeros up to a whole number of runs for each warp."""
        loaded, values = registers(RUN, eight.value), registers(RUN, f32)
        count = divide(k + PREPARED_COLUMNS - 1, PREPARED_COLUMNS)[0] * (PREPARED_COLUMNS // RUN) * rows
        index = i32(cuda.threadIdx.x)
        while index < count:
            (step, row), run = divide(index >> 2, rows), lane() & 3
            column = i32(step * STEP + run * RUN)
            address = x.address + row * x.row_stride + min(column, i32(k - RUN)) * eight.size
            for i in unrolled(RUN // 8):
                eight.load(part(loaded, 8 * i), address + i * eight.nbytes)
            for i in unrolled(RUN):
                values[i] = f32(loaded[i]) if column < k else f32(0)
            write_run(locate(step, row, i32(rows - 1)), run, values)
            index = i32(index + threads)

    @device
    def load_x(x: Dense, stage: int, landed: int, step: int) -> None:
        """It is all there already."""

    @device
    def read_x(b: Registers, stage: int, within: int, step: int, last_row: int) -> None:
        """`b` has the lane's note, and then its fragments. It supplies one column, and is given the sums of two."""
        _load_note(b, locate(step, lane() >> 1 & 1, last_row) + _NOTES_AT + 8 * (lane() & 3))
        for i in unrolled(2 * products):
            words, half = part(b, 2 + 4 * i), 256 * (i & 1)
            if by_step:
                _load_words(words, locate(step, lane() >> 4, last_row) + half + 16 * (lane() & 15))
            else:
                fill(words, 4, 0)
                if lane() >> 3 == lane() & 3:
                    _load_words(words, locate(step, 0, 0) + half + 128 * (i >> 1) + 16 * (lane() & 7))

    @device
    def two_digits(sums: Registers) -> float:
        return f32(i32(sums[0] + 256 * sums[1]))

    @device
    def multiply(total: Registers, words: Registers, factors: Registers, b: Registers, source: Source) -> None:
        a, sums = registers(4, u32), registers(4 * products, i32)
        fill(sums, 4 * products, 0)
        for j in unrolled(_FRAGMENTS // 2):
            for i in unrolled(4):
                f = 2 * j + (i >> 1)
                a[i] = words[(i & 1) * decoder.words + f // places] & mask << f % places * bits
            for i in unrolled(products):
                mma.mma_sync_unsigned(part(sums, 4 * i), a, part(b, 2 + i * _FRAGMENTS + 2 * j))
        weight, x_sum = reinterpret(b[0], f32), reinterpret(b[1], f32)
        for line in unrolled(2):
            codes, own = two_digits(part(sums, 2 * line)), part(words, line * decoder.words)
            if by_step:
                scale, zero = factors[2 * line], factors[2 * line + 1]
            else:
                (scale, least), zero = decoder.affine(own, 0), decoder.zero_point(own, 0)
                codes = codes * f32(2**-16) + two_digits(part(sums, 4 + 2 * line))
                if has_minimum:
                    total[2 * line] += x_sum * weight * least
            total[2 * line] += (codes - zero * x_sum) * weight * scale

    run = streaming(variant, Multiplier(prepare_x, load_x, read_x, multiply, 2 + products * _FRAGMENTS, 4 * products))

    @cuda.jit(launch_bounds=(config.threads, 1))
    def linear_streaming_digits(x: Dense, stream: Stream, source: Source, to: EpilogueParams) -> None:
        run(x, stream, source, to)

    return linear_streaming_digits
