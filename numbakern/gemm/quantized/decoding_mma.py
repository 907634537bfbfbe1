"""A half-precision `x` times a quantized weight that is decoded in registers, on tensor cores.

The weight is `mma.sync`'s A, so that few rows of `x` waste little. A sum does not care about the order of K, so each
thread simply loads a run of 32 neighbouring codes from each of its 4 rows, straight from their stored form, and
arrange.py has put `x` in the matching order. Warps run alone until they add up their shares of K at the end.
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
    shared_memory,
    u32,
    unrolled,
)
from numbakern.compiler.parameters import I32, Address
from numbakern.gemm.epilogue import Epilogue
from numbakern.gemm.params import EpilogueParams
from numbakern.gemm.quantized.plans.decoding import WARP_ROWS, MmaVariant
from numbakern.gemm.quantized.plans.unpacking import RUN
from numbakern.gemm.quantized.problem import STEP
from numbakern.gemm.quantized.unpacker import Unpacker
from numbakern.gemm.scales import scale_at
from numbakern.ptx import memory, mma
from numbakern.ptx.arithmetic import divide
from numbakern.ptx.warp import lane, shfl, warp
from numbakern.quantization.source import Source
from numbakern.tiles.elements import Elements, fill

_PITCH = WARP_ROWS + 4
_sums = Elements(dtypes.FLOAT32, 1, "shared")
_load_fragments = memory.load("global", 16)


def build(variant: MmaVariant) -> Any:
    rows, unpacking, x_is_scaled = variant.config.rows, variant.unpacking, variant.finish.scaling is not None
    unpacker, epilogue, multiply = Unpacker(unpacking), Epilogue(variant.finish, 1), mma.mma_sync(unpacking.dtype)
    decoder, scales_sums = unpacker.decoder, unpacking.scales_sums
    tiles, size, code_words = rows // 8, decoder.words, unpacking.decoding.format.bits
    count, share_scales = 8 * tiles, shfl("idx", size - code_words)

    @device
    def place(source: Source, to: EpilogueParams, first: int, line: int, step: int, run: int) -> tuple[int, int]:
        """The row and column of one of a thread's 4 runs. Past an edge it is the last one, and `x` is zero."""
        row = min(i32(first + (lane() >> 2) + 8 * line), i32(to.n - 1))
        return row, min(i32(step * STEP + run * RUN), i32(source.columns - 1 & -RUN))

    @device
    def fetch(words: Registers, source: Source, to: EpilogueParams, first: int, step: int) -> None:
        for line in unrolled(4):
            row, column = place(source, to, first, line, step, lane() & 3)
            decoder.fetch_codes(part(words, line * size), source, row, column)
            if not scales_sums:
                decoder.fetch_scales(part(words, line * size), source, row, column)

    @device
    def fetch_scales(words: Registers, source: Source, to: EpilogueParams, first: int, step: int) -> None:
        """Four lanes share a row, so each takes the scales of one of four steps."""
        for line in unrolled(4):
            row, column = place(source, to, first, line, step + (lane() & 3), 0)
            decoder.fetch_scales(part(words, line * size), source, row, column)

    @device
    def multiply_step(total: Registers, words: Registers, x: int, stride: int, source: Source, column: int) -> None:
        sums, a, b = registers(count, f32) if scales_sums else total, registers(16, u32), registers(4, u32)
        if scales_sums:
            fill(sums, count, 0)
        halves = registers(4 * RUN // 2, u32)
        for line in unrolled(4):
            own = part(words, line * size)
            unpacker.unpack(part(halves, line * RUN // 2), own, decoder.zero_point(own, 0), source, column)
        for quarter in unrolled(4):
            for i in unrolled(16):  # 2 tiles of 16 rows by 2 steps of `mma`, of 4 words each
                line, index = 2 * (i >> 3) + (i & 1), 4 * quarter + (i >> 1 & 3)
                a[i] = halves[line * RUN // 2 + index]
            for tile in unrolled(tiles):
                _load_fragments(b, x + tile * stride + 512 * quarter)
                for i in unrolled(4):
                    half, upper = i >> 1, i & 1
                    multiply(part(sums, 8 * tile + 4 * upper), part(a, 8 * upper + 4 * half), part(b, 2 * half))
        if scales_sums:
            for i in unrolled(count):
                total[i] += sums[i] * decoder.affine(part(words, (i >> 1 & 3) * size), 0)[0]

    @cuda.jit(launch_bounds=(32 * variant.config.most_warps, 1))
    def linear_decoding_mma(
        x: Address,
        source: Source,
        to: EpilogueParams,
        steps: I32,
        steps_each: I32,
        row_warps: I32,
        k_warps: I32,
        row_blocks: I32,
    ) -> None:
        (across, down), (k_warp, row_warp) = divide(cuda.blockIdx.x, row_blocks), divide(warp(), row_warps)
        first, step = i32((across * row_warps + row_warp) * WARP_ROWS), i32(k_warp * steps_each)
        end, stride = min(steps, i32(step + steps_each)), steps * (16 * STEP)
        fragments = x + down * tiles * stride + 16 * lane()
        total, words = registers(count, f32), registers(2 * 4 * size, u32)
        scales, next_scales = registers(4 * size, u32), registers(4 * size, u32)
        fill(total, count, 0)
        fill(next_scales, 4 * size, 0)

        # Loads run two steps ahead of their use.
        for turn in unrolled(2):
            fetch(part(words, 4 * size * turn), source, to, first, step + turn)
        if scales_sums:
            fetch_scales(next_scales, source, to, first, step)
        while step < end:
            if scales_sums and step & 3 == 0:
                for i in unrolled(4 * size):
                    scales[i] = next_scales[i]
                fetch_scales(next_scales, source, to, first, step + 4)
            for turn in unrolled(2):
                own = part(words, 4 * size * turn)
                if scales_sums:
                    for line in unrolled(4):
                        at = line * size + code_words
                        share_scales(part(own, at), part(scales, at), lane() & -4 | step & 3)
                if step < end:
                    column = step * STEP + (lane() & 3) * RUN
                    multiply_step(total, own, fragments + step * (16 * STEP), stride, source, column)
                fetch(own, source, to, first, min(i32(step + 2), i32(end - 1)))
                step = i32(step + 1)

        # The shares of K meet in shared memory, transposed so that a warp stores along a row of the result.
        for i in unrolled(count):
            row, line = 8 * (i >> 3) + 2 * (lane() & 3) + (i & 1), (lane() >> 2) + 8 * (i >> 1 & 3)
            _sums.write(shared_memory() + 4 * ((warp() * rows + row) * _PITCH + line), total[i])
        cuda.syncthreads()
        value, row = registers(1, f32), k_warp
        while row < rows and down * rows + row < to.m:
            value[0] = 0
            for other in range(k_warps):
                slot = ((other * row_warps + row_warp) * rows + row) * _PITCH + lane()
                value[0] += _sums.read(shared_memory() + 4 * slot)
            if x_is_scaled:
                value[0] *= scale_at(to.a_scales, down * rows + row, to.m, 0)
            epilogue.apply(value, to, 0, down * rows + row, first + lane())
            epilogue.store(value, to, 0, down * rows + row, first + lane())
            row += k_warps

    return linear_decoding_mma
