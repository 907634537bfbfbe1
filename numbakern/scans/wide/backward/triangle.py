"""dw, dk and the decay's gradient from the overlaps. A thread takes a tile of tokens for its own few keys.

Other tiles are taken nearest first, so that a token's decay as far as the tile's edge is a running product, and each
pair of tokens costs one multiply-add. Within the tile, Horner's rule carries the sums on to each token.
"""

from typing import Any

from numba import cuda

from numbakern.base import dtypes
from numbakern.compiler.language import (
    Registers,
    device,
    f32,
    i32,
    i64,
    part,
    registers,
    shared_memory,
    u32,
    unrolled,
)
from numbakern.compiler.parameters import I32, I64, Address
from numbakern.ptx import memory
from numbakern.ptx.arithmetic import divide, mad_wide
from numbakern.scans.tokens import TokenTensor
from numbakern.scans.tokens_device import Column, token_at
from numbakern.scans.wide.backward.plans.quadratic import TILE, TriangleVariant
from numbakern.tiles.elements import Elements, fill

_NUMBERS, _ROWS = Elements(dtypes.FLOAT32), Elements(dtypes.FLOAT32, TILE, "shared")
_wait_for_strip = memory.cp_async_wait(0)


def _sweep(variant: TriangleVariant, direction: int, derives: bool) -> Any:
    """`sweep(sums, slopes, ...)` over the tokens before a tile, if `direction` is -1, or after it."""
    keys, column = variant.config.keys, Column(variant.dtype, TILE, 1)

    @device
    def fetch(words: Registers, lines: Registers, stride: int, token: int, length: int) -> None:
        for k in unrolled(keys):
            column.fetch(part(words, k * TILE), lines[k], stride, token, i32(length - 1))

    @device
    def sweep(
        sums: Registers, slopes: Registers, decays: Registers, lines: Registers, stride: int, top: int, length: int
    ) -> None:
        words, values, overlaps = registers(keys * TILE, u32), registers(keys * TILE, f32), registers(TILE, f32)
        power, slope = registers(keys, f32), registers(keys, f32)
        fill(words, keys * TILE, 0)
        fill(sums, keys * TILE, 0)
        fill(slopes, keys * TILE, 0)
        fill(power, keys, 1)
        fill(slope, keys, 0)
        token = i32(top + direction * TILE)
        fetch(words, lines, stride, token if 0 <= token < length else top, length)
        while 0 <= token < length:
            for i in unrolled(keys * TILE):
                values[i] = column.value(words, i)
            ahead = i32(token + direction * TILE)
            fetch(words, lines, stride, ahead if 0 <= ahead < length else top, length)
            for step in unrolled(TILE):
                j = step if direction > 0 else TILE - 1 - step
                _ROWS.load(overlaps, shared_memory() + (token + j) * _ROWS.nbytes)
                for k in unrolled(keys):
                    decayed, derived = values[k * TILE + j] * power[k], values[k * TILE + j] * slope[k]
                    for i in unrolled(TILE):
                        sums[k * TILE + i] += overlaps[i] * decayed
                        if derives:
                            slopes[k * TILE + i] += overlaps[i] * derived
                    slope[k], power[k] = slope[k] * decays[k] + power[k], power[k] * decays[k]
            token = ahead

        for step in unrolled(TILE - 1):
            j = TILE - 1 - step if direction > 0 else step
            _ROWS.load(overlaps, shared_memory() + (top + j) * _ROWS.nbytes)
            for k in unrolled(keys):
                value = column.value(words, k * TILE + j)
                for i in unrolled(TILE):
                    if (j - i) * direction > 0:
                        if derives:
                            slopes[k * TILE + i] = slopes[k * TILE + i] * decays[k] + sums[k * TILE + i]
                        sums[k * TILE + i] = sums[k * TILE + i] * decays[k] + overlaps[i] * value

    return sweep


def build(variant: TriangleVariant) -> Any:
    own, threads, normalised, derives = variant.config.keys, variant.config.threads, variant.normalised, variant.derives
    over_earlier, over_later = _sweep(variant, -1, derives), _sweep(variant, 1, False)
    column = Column(variant.dtype, TILE, 1)

    @cuda.jit(launch_bounds=(threads, 1))
    def triangle_gradients(
        dw: TokenTensor,
        dk: TokenTensor,
        readers: TokenTensor,
        q: TokenTensor,
        overlaps: Address,
        decay: Address,
        shares: Address,
        between_heads: I64,
        between_sequences: I64,
        length: I32,
        heads: I32,
        keys: I32,
    ) -> None:
        tiles = divide(length + TILE - 1, TILE)[0]
        rest, tile = divide(cuda.blockIdx.x, tiles)
        matrix, block = divide(rest, divide(keys + own * threads - 1, own * threads)[0])
        batch, head = divide(matrix, heads)
        top, key, strip_bytes = i32(tile * TILE), block * own * threads + cuda.threadIdx.x, tiles * TILE * _ROWS.nbytes
        strip, place = overlaps + (i64(matrix) * tiles + tile) * strip_bytes, i32(cuda.threadIdx.x * 16)
        while place < strip_bytes:
            memory.cp_async(shared_memory() + place, strip + place, True)
            place = i32(place + threads * 16)
        memory.cp_async_commit()

        decays, w_lines, k_lines = registers(own, f32), registers(own, i64), registers(own, i64)
        for k in unrolled(own):
            clamped = min(key + k * threads, keys - 1)
            index = i64(head) * keys + clamped if normalised else head
            decays[k] = _NUMBERS.read(decay + index * 4) if decay else f32(1)
            w_lines[k], k_lines[k] = token_at(readers, batch, 0, head, clamped), token_at(q, batch, 0, head, clamped)
        _wait_for_strip()
        cuda.syncthreads()

        read, written = registers(own * TILE, f32), registers(own * TILE, f32)
        slopes, words = registers(own * TILE, f32), registers(TILE, u32)
        fill(words, TILE, 0)
        over_earlier(read, slopes, decays, k_lines, q.token_stride, top, length)
        for k in unrolled(own):
            wanted, total = key + k * threads < keys, f32(0)
            if derives:
                column.fetch(words, w_lines[k], readers.token_stride, top, i32(length - 1))
                for i in unrolled(TILE):  # BDH decays what it writes at once, so its lags are longer by one
                    slope = (
                        slopes[k * TILE + i] if normalised else slopes[k * TILE + i] * decays[k] + read[k * TILE + i]
                    )
                    total += column.value(words, i) * slope
                if wanted:
                    row = shares + head * between_heads + batch * between_sequences
                    _NUMBERS.write(row + (tile * keys + key + k * threads) * 4, total)
            if normalised:
                line = token_at(dw, batch, top, head, key + k * threads)
                for i in unrolled(TILE):
                    column.store(mad_wide(line, i, dw.token_stride), read[k * TILE + i], wanted & (top + i < length))

        over_later(written, slopes, decays, w_lines, readers.token_stride, top, length)
        for k in unrolled(own):
            line, wanted = token_at(dk, batch, top, head, key + k * threads), key + k * threads < keys
            for i in unrolled(TILE):
                value = (
                    written[k * TILE + i] if normalised else decays[k] * (read[k * TILE + i] + written[k * TILE + i])
                )
                column.store(mad_wide(line, i, dk.token_stride), value, wanted & (top + i < length))

    return triangle_gradients
