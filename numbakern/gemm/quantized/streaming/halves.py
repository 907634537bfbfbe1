"""Multiplying in half precision, for any format: codes are decoded into pairs, and `x` is paired up to match."""

from typing import Any

from numba import cuda

from numbakern.compiler.language import Registers, device, f32, i32, part, registers, u32, unrolled
from numbakern.compiler.parameters import TensorMap
from numbakern.gemm.params import EpilogueParams
from numbakern.gemm.quantized.plans.streaming import X_COLUMNS, StreamVariant
from numbakern.gemm.quantized.plans.unpacking import RUN
from numbakern.gemm.quantized.problem import STEP
from numbakern.gemm.quantized.streaming.block import Multiplier, Stream, streaming
from numbakern.gemm.quantized.unpacker import Unpacker
from numbakern.ptx import memory, mma
from numbakern.ptx.bits import prmt
from numbakern.ptx.warp import lane
from numbakern.quantization.source import Source
from numbakern.tiles.elements import fill
from numbakern.tiles.swizzled import SwizzledTile

_PAIRS, _FOLDS = RUN // 2, STEP // X_COLUMNS
_load_words = memory.load("shared", 16)


def build(variant: StreamVariant) -> Any:
    unpacking, rows, steps = variant.unpacking, variant.config.rows, variant.config.steps
    unpacker, multiply_step = Unpacker(unpacking), mma.mma_sync(unpacking.dtype)
    decoder, scales_sums, distance, count = unpacker.decoder, unpacking.scales_sums, unpacking.pair_distance, rows // 2
    x_tile, x_at = SwizzledTile(unpacking.dtype, rows * _FOLDS, X_COLUMNS, rank=3), variant.config.x_at(variant.bits)

    @device
    def prepare_x(x: int, rows: int, k: int) -> None:
        """It arrives with each stage."""

    @device
    def load_x(x: int, stage: int, landed: int, step: int) -> None:
        for i in unrolled(steps):
            x_tile.load(stage + x_at + i * x_tile.nbytes, x, landed, (step + i) * _FOLDS, 0, (0,))

    @device
    def read_x(b: Registers, stage: int, within: int, step: int, last_row: int) -> None:
        words, tile = registers(_PAIRS, u32), stage + x_at + within * x_tile.nbytes
        for eight in unrolled(rows // 8):
            fold = _FOLDS * min(i32(8 * eight + (lane() >> 2)), last_row) + (lane() >> 1 & 1)
            for i in unrolled(4):
                _load_words(part(words, 4 * i), x_tile.address(tile, fold, (lane() & 1) * RUN + 8 * i))
            for i in unrolled(_PAIRS):
                low = i // distance * 2 * distance + i % distance
                paired = prmt(words[low >> 1], words[low + distance >> 1], 0x7632 if low & 1 else 0x5410)
                b[eight * _PAIRS + i] = words[i] if distance == 1 else paired

    @device
    def multiply(total: Registers, words: Registers, factors: Registers, b: Registers, source: Source) -> None:
        halves, a = registers(2 * _PAIRS, u32), registers(4, u32)
        for line in unrolled(2):
            own = part(words, line * decoder.words)
            zero = factors[2 * line + 1] if scales_sums else decoder.zero_point(own, 0)
            unpacker.unpack(part(halves, line * _PAIRS), own, zero, source, 0)
        sums = registers(count, f32) if scales_sums else total
        if scales_sums:
            fill(sums, count, 0)
        for j in unrolled(_PAIRS // 2):
            for i in unrolled(4):
                a[i] = halves[(i & 1) * _PAIRS + 2 * j + (i >> 1)]
            for eight in unrolled(rows // 8):
                multiply_step(part(sums, 4 * eight), a, part(b, eight * _PAIRS + 2 * j))
        for i in unrolled(count * scales_sums):
            total[i] += sums[i] * factors[i & 2]

    run = streaming(variant, Multiplier(prepare_x, load_x, read_x, multiply, rows // 8 * _PAIRS, 1))

    @cuda.jit(launch_bounds=(variant.config.threads, 1))
    def linear_streaming_halves(x: TensorMap, stream: Stream, source: Source, to: EpilogueParams) -> None:
        run(x, stream, source, to)

    return linear_streaming_halves
