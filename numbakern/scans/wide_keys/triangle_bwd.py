"""The backward pass of the quadratic form, in exact float32. dv is the forward op reversed; here, for j < t:

    dp[t, j] = dy[t] · v[j]
    dw[t] = g Σ_j dp[t, j] d^(t-1-j) k[j],    dk[j] = g Σ_t dp[t, j] d^(t-1-j) w[t]

`build_dp`: a block takes a `BWD_TILE` × `BWD_TILE` tile of dp, with a thread for each pair of tokens. It stores dp as a
symmetric matrix, in strips of `BWD_TILE` columns with zeros past its ends.

`build`: a block has one strip in shared memory, and a thread takes its `BWD_TILE` tokens for `thread_k` keys. Other
tiles are taken nearest first, so that a token's decay as far as the tile's edge is a running product, and each pair of
tokens costs one multiply-add. Within the tile, Horner's rule carries the sums on to each token. The decay's gradient
comes from the sums' derivatives by d, which are carried beside them. In both kernels all warps are alike.
"""

import math
from typing import Any

from numba import cuda

from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.compiler.language import (
    Registers,
    at,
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
from numbakern.compiler.parameters import I32, Address, Tensor2
from numbakern.ptx import memory
from numbakern.ptx.arithmetic import divide, mad_wide
from numbakern.scans.varlen import TokenTensor
from numbakern.scans.varlen_device import Column, token_at
from numbakern.scans.wide_keys.plans import VECTOR
from numbakern.scans.wide_keys.plans_bwd import BWD_TILE, DP_BLOCK_V, DP_LAYOUT, DP_PITCH, TriangleBackwardTraits
from numbakern.tiles.elements import Elements, fill
from numbakern.tiles.pipeline import CpAsyncPipeline
from numbakern.tiles.shared import SharedMemory

_GLOBAL, _SHARED = Elements(dtypes.FLOAT32), Elements(dtypes.FLOAT32, VECTOR, "shared")
_STRIP_ROW = Elements(dtypes.FLOAT32, BWD_TILE, "shared")


@device
def _strip_row(token: int) -> int:
    """The address of a row of the block's strip of dp, which is all its shared memory."""
    return shared_memory() + token * _STRIP_ROW.nbytes


def build_dp(dtype: DType) -> Any:
    inputs, loads, smem = Elements(dtype), DP_BLOCK_V // BWD_TILE, SharedMemory(DP_LAYOUT)

    @cuda.jit(launch_bounds=BWD_TILE * BWD_TILE)
    def dp_tile(
        dp: Address, flags: Address, dy: TokenTensor, v: TokenTensor, length: I32, heads: I32, head_dim_v: I32
    ) -> None:
        tiles = divide(length + BWD_TILE - 1, BWD_TILE)[0]
        rest, tile_n = divide(cuda.blockIdx.x, tiles)
        batch_head, tile_m = divide(rest, tiles)
        if tile_n > tile_m:
            return
        batch, head = divide(batch_head, heads)
        row, column = divide(cuda.threadIdx.x, BWD_TILE)
        dy_at = token_at(dy, batch, min(tile_m * BWD_TILE + row, length - 1), head, 0)
        v_at = token_at(v, batch, min(tile_n * BWD_TILE + row, length - 1), head, 0)
        dy_tile, v_tile = smem.dy(), smem.v()

        # acc = dy @ v.T, through shared memory
        loaded, acc = registers(2 * loads, f32), registers(VECTOR, f32)
        a, b = registers(VECTOR, f32), registers(VECTOR, f32)
        fill(acc, VECTOR, 0)
        first = i32(0)
        while first < head_dim_v:
            for i in unrolled(loads):
                value = min(first + i * BWD_TILE + column, head_dim_v - 1)
                loaded[2 * i] = inputs.read(dy_at + value * dy.channel_stride)
                loaded[2 * i + 1] = inputs.read(v_at + value * v.channel_stride)
            for i in unrolled(loads):
                valid, offset = first + i * BWD_TILE + column < head_dim_v, row * DP_PITCH + (i * BWD_TILE + column) * 4
                _SHARED.write(dy_tile + offset, loaded[2 * i] if valid else f32(0))
                _SHARED.write(v_tile + offset, loaded[2 * i + 1] if valid else f32(0))
            cuda.syncthreads()
            for i in unrolled(DP_BLOCK_V // VECTOR):
                _SHARED.load(a, dy_tile + row * DP_PITCH + i * _SHARED.nbytes)
                _SHARED.load(b, v_tile + column * DP_PITCH + i * _SHARED.nbytes)
                for e in unrolled(VECTOR):
                    acc[e] += a[e] * b[e]
            cuda.syncthreads()
            first = i32(first + DP_BLOCK_V)

        # Clear the head's flag. Mask, and store on both sides of the diagonal
        if tile_m == 0 and cuda.threadIdx.x == 0:
            _GLOBAL.write(flags + batch_head * 4, 0)
        t, j, strips = tile_m * BWD_TILE + row, tile_n * BWD_TILE + column, i64(batch_head) * tiles
        result = (acc[0] + acc[1]) + (acc[2] + acc[3]) if j < t and t < length else f32(0)
        if j <= t:
            _GLOBAL.write(dp + (((strips + tile_n) * tiles * BWD_TILE + t) * BWD_TILE + column) * 4, result)
        if j < t:
            _GLOBAL.write(dp + (((strips + tile_m) * tiles * BWD_TILE + j) * BWD_TILE + row) * 4, result)

    return dp_tile


def _sweep(traits: TriangleBackwardTraits, direction: int, decay_grad: bool) -> Any:
    """`sweep(acc, dacc, ...)` sums over the tokens before each of a tile's, if `direction` is -1, or after it."""
    thread_k, column = traits.config.thread_k, Column(traits.dtype, BWD_TILE, 1)
    count = thread_k * BWD_TILE

    @device
    def prefetch(words: Registers, bases: Registers, stride: int, token: int, length: int) -> None:
        for c in unrolled(thread_k):
            column.fetch(part(words, c * BWD_TILE), bases[c], stride, token, i32(length - 1))

    @device
    def sweep(
        acc: Registers, dacc: Registers, decays: Registers, bases: Registers, stride: int, m0: int, length: int
    ) -> None:
        words, values, dp = registers(count, u32), registers(count, f32), registers(BWD_TILE, f32)
        power, dpower = registers(thread_k, f32), registers(thread_k, f32)
        fill(words, count, 0)
        fill(acc, count, 0)
        fill(dacc, count, 0)
        fill(power, thread_k, 1)
        fill(dpower, thread_k, 0)

        # The other tiles, nearest first. The last prefetch is of the diagonal one
        token = i32(m0 + direction * BWD_TILE)
        prefetch(words, bases, stride, token if 0 <= token < length else m0, length)
        while 0 <= token < length:
            for i in unrolled(count):
                values[i] = column.value(words, i)
            ahead = i32(token + direction * BWD_TILE)
            prefetch(words, bases, stride, ahead if 0 <= ahead < length else m0, length)
            for done in unrolled(BWD_TILE):
                j = done if direction > 0 else BWD_TILE - 1 - done
                _STRIP_ROW.load(dp, _strip_row(token + j))
                for c in unrolled(thread_k):
                    decayed, derived = values[c * BWD_TILE + j] * power[c], values[c * BWD_TILE + j] * dpower[c]
                    for i in unrolled(BWD_TILE):
                        acc[c * BWD_TILE + i] += dp[i] * decayed
                        if decay_grad:
                            dacc[c * BWD_TILE + i] += dp[i] * derived
                    dpower[c], power[c] = dpower[c] * decays[c] + power[c], power[c] * decays[c]
            token = ahead

        # The diagonal tile, by Horner's rule
        for done in unrolled(BWD_TILE - 1):
            j = BWD_TILE - 1 - done if direction > 0 else done
            _STRIP_ROW.load(dp, _strip_row(m0 + j))
            for c in unrolled(thread_k):
                value = column.value(words, c * BWD_TILE + j)
                for i in unrolled(BWD_TILE):
                    if (j - i) * direction > 0:
                        if decay_grad:
                            dacc[c * BWD_TILE + i] = dacc[c * BWD_TILE + i] * decays[c] + acc[c * BWD_TILE + i]
                        acc[c * BWD_TILE + i] = acc[c * BWD_TILE + i] * decays[c] + dp[i] * value

    return sweep


def build(traits: TriangleBackwardTraits) -> Any:
    thread_k, threads, block_k = traits.config.thread_k, traits.config.threads, traits.config.block_k
    normalised, decay_grad, count = traits.normalised, traits.decay_grad, thread_k * BWD_TILE
    over_earlier, over_later = _sweep(traits, -1, decay_grad), _sweep(traits, 1, False)
    column, pipeline = Column(traits.dtype, BWD_TILE, 1), CpAsyncPipeline(1)

    @cuda.jit(launch_bounds=(threads, 1))
    def triangle_bwd(
        dw: TokenTensor,
        dk: TokenTensor,
        w: TokenTensor,
        k: TokenTensor,
        dp: Address,
        flags: Address,
        decay: Address,
        ddecay: Tensor2,
        length: I32,
        heads: I32,
        head_dim: I32,
    ) -> None:
        # Load the block's strip of dp
        tiles = divide(length + BWD_TILE - 1, BWD_TILE)[0]
        rest, tile_m = divide(cuda.blockIdx.x, tiles)
        batch_head, tile_k = divide(rest, divide(head_dim + block_k - 1, block_k)[0])
        batch, head = divide(batch_head, heads)
        m0, key = i32(tile_m * BWD_TILE), tile_k * block_k + cuda.threadIdx.x
        strip_bytes = tiles * BWD_TILE * _STRIP_ROW.nbytes
        strip, offset = dp + (i64(batch_head) * tiles + tile_m) * strip_bytes, i32(cuda.threadIdx.x * 16)
        while offset < strip_bytes:
            memory.cp_async(_strip_row(0) + offset, strip + offset, True)
            offset = i32(offset + threads * 16)
        pipeline.producer_commit()
        decays, w_at, k_at = registers(thread_k, f32), registers(thread_k, i64), registers(thread_k, i64)
        for c in unrolled(thread_k):
            clamped = min(key + c * threads, head_dim - 1)
            index = i64(head) * head_dim + clamped if normalised else head
            decays[c] = _GLOBAL.read(decay + index * 4) if decay else f32(1)
            w_at[c], k_at[c] = token_at(w, batch, 0, head, clamped), token_at(k, batch, 0, head, clamped)
        pipeline.producer_tail()

        # dw, from the earlier tokens' k, and the tile's partial sum of the decay's gradient
        acc_dw, acc_dk = registers(count, f32), registers(count, f32)
        dacc, words, checksum = registers(count, f32), registers(BWD_TILE, u32), f32(0)
        fill(words, BWD_TILE, 0)
        over_earlier(acc_dw, dacc, decays, k_at, k.token_stride, m0, length)
        for c in unrolled(thread_k):
            valid, partial = key + c * threads < head_dim, f32(0)
            if decay_grad:
                column.fetch(words, w_at[c], w.token_stride, m0, i32(length - 1))
                for i in unrolled(BWD_TILE):  # BDH decays what it writes at once, so its lags are longer by one
                    r = c * BWD_TILE + i
                    derivative = dacc[r] if normalised else dacc[r] * decays[c] + acc_dw[r]
                    partial += column.value(words, i) * derivative
                checksum += partial
                if valid:
                    _GLOBAL.write(at(ddecay, head, batch) + (tile_m * head_dim + key + c * threads) * 4, partial)
            if normalised:
                base = token_at(dw, batch, m0, head, key + c * threads)
                for i in unrolled(BWD_TILE):
                    value = acc_dw[c * BWD_TILE + i]
                    column.store(mad_wide(base, i, dw.token_stride), value, valid & (m0 + i < length))
                    checksum += value

        # dk, from the later tokens' w. BDH stores dq = dw + dk
        over_later(acc_dk, dacc, decays, w_at, w.token_stride, m0, length)
        for c in unrolled(thread_k):
            base, valid = token_at(dk, batch, m0, head, key + c * threads), key + c * threads < head_dim
            for i in unrolled(BWD_TILE):
                r = c * BWD_TILE + i
                value = acc_dk[r] if normalised else decays[c] * (acc_dw[r] + acc_dk[r])
                column.store(mad_wide(base, i, dk.token_stride), value, valid & (m0 + i < length))
                checksum += value
        if not math.isfinite(checksum):
            _GLOBAL.write(flags + batch_head * 4, 1)

    return triangle_bwd
