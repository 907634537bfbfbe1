"""Hopper's mixed-input GEMM for a small M, in one launch: TMA streams the codes, and `mma.sync` takes them, swap-AB.

    acc[n, m] += scale[n, g] * ((codes[n, g] - zero_point[n, g]) @ x[m, g])      for each group g

A block takes up to `block_n` rows of the weight and all of K, which it cuts into `k_slices` (sliced-K). Each slice has
its own stages, of 1, 2 or 4 K tiles, and its own warps. The slices' partials are added up in shared memory.

    producer warp     one thread loads the slice's codes by TMA, and their high bits
    consumer warps    each takes `warp_tiles` tiles of 16 rows. A thread reads 32 neighbouring codes of each of its rows

Scales come straight from global memory. A block asks L2 for them before the launch before it has ended, which is
harmless even if that launch is writing them. Doing so for the codes too is slower on an H200.

`_kernel_body` is that much. `build_half` and `build_int8` give it their way to load `x` and to multiply.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from numba import cuda

from numbakern.base import dtypes
from numbakern.compiler.language import (
    Registers,
    Static,
    at,
    device,
    f32,
    i32,
    part,
    registers,
    reinterpret,
    u32,
    unrolled,
)
from numbakern.compiler.parameters import Tensor1, Tensor2, TensorMap
from numbakern.gemm.params import EpilogueParams
from numbakern.gemm.quantized.dequant import PAIRS, Dequantizer, Float32Redo
from numbakern.gemm.quantized.params import (
    LIMB_TILE_BYTES,
    LIMB_WARP_K,
    THREAD_K,
    TILE_K,
    X_BOX_COLUMNS,
    NormParams,
    SmallMConfig,
    SmallMParams,
    SmallMTraits,
    swizzle_bytes,
)
from numbakern.gemm.quantized.rows import Rows
from numbakern.gemm.quantized.scale_loader import ScaleLoader
from numbakern.ptx import memory, mma, sync, tma
from numbakern.ptx.arithmetic import divide, maximum, power_of_two, rsqrt
from numbakern.ptx.bits import prmt
from numbakern.ptx.convert import round_to_int32
from numbakern.ptx.warp import LANES, lane, shfl, warp
from numbakern.quantization.decoder import Decoder, look_up_four
from numbakern.quantization.params import QTensor
from numbakern.tiles.accumulator import Accumulator, fragment_column, fragment_row, quad_lane, quad_leader
from numbakern.tiles.elements import Elements, fill
from numbakern.tiles.lanes import lane_in_group, warp_index
from numbakern.tiles.pipeline import TmaPipeline
from numbakern.tiles.reductions import Reduction, add
from numbakern.tiles.shared import SharedMemory
from numbakern.tiles.swizzled import SwizzledTile

_partial, _shfl_scale_and_zero = Elements(dtypes.FLOAT32, 1, "shared"), shfl("idx", 2)
_load_16, _store_16 = memory.load("shared", 16), memory.store("shared", 16)
_load_8, _store_8 = memory.load("shared", 8), memory.store("shared", 8)


@dataclass(frozen=True)
class _Plane(Static):
    """A stage's codes, or their high bits. A gated weight's map is (row, gate or up, byte), which interleaves it."""

    config: SmallMConfig
    bits: int
    glu: bool

    @device
    def load(self, target: int, source: int, full_barrier: int, n0: int, k_tile: int) -> None:
        if self.glu:
            self._tile.load(target, source, full_barrier, 0, k_tile * self._k_tile_bytes, (n0 >> 1,))
        else:
            self._tile.load(target, source, full_barrier, n0, k_tile * self._k_tile_bytes, ())

    @device
    def read(self, words: Registers, stage: int, first_row: int, slot: int, k_inner: int) -> None:
        """This thread's part of one K tile, in the row that lies `8 * slot` after its first."""
        first = i32(stage + self._tile.address(0, first_row, quad_lane() * 4 * self.bits))
        for i in unrolled(4 * self.bits // self._load_bytes):
            address = self._tile.offset_address(first, 0, k_inner * self._k_tile_bytes + i * self._load_bytes)
            self._load(part(words, 4 * i), address + slot * 8 * self._tile.swizzle)

    @property
    def _tile(self) -> SwizzledTile:
        width = self.config.row_bytes(self.bits)
        return SwizzledTile(
            dtypes.UINT8, self.config.block_n, width, 2 + self.glu, swizzle_bytes(width), evict_first=True
        )

    @property
    def _k_tile_bytes(self) -> int:
        return TILE_K * self.bits // 8

    @property
    def _load_bytes(self) -> int:
        return min(4 * self.bits, 16)

    @property
    def _load(self) -> memory.Load:
        return memory.load("shared", self._load_bytes)


class _MathPolicy(NamedTuple):
    """The device functions in which the two kernels differ."""

    prepare_x: Any
    """`(x, m, k)` is called once by the consumers, and a barrier follows. It is None if `x` comes with each stage."""
    load_x: Callable[..., None]
    """`(x, stage, full_barrier, k_tile)` is called by the producer for each stage."""
    read_x: Callable[..., None]
    """`(b, stage, k_inner, k_tile, last_m)` reads one K tile of `x` into `b_words` registers."""
    mma_tile: Callable[..., None]
    """`(acc, words, affine, b, w)` multiplies 16 rows by one K tile.

    `words` has the decoder's words for two rows. With `scale_acc`, `affine` has their scales and zero points.
    """
    b_words: int
    columns_per_m: int
    """So many columns of the accumulator add up to one row of the result."""


def _kernel_body(traits: SmallMTraits, policy: _MathPolicy, redo: Float32Redo) -> Any:
    config, blockwise, scale_acc = traits.config, traits.blockwise, traits.dequant.scale_acc
    block_m, block_n, tiles, warps_n = config.block_m, config.block_n, config.warp_tiles, config.warps_n
    k_slices, stage_k_tiles = config.k_slices, config.stage_k_tiles
    threads, pitch, prepares = config.threads, config.partials_pitch, policy.prepare_x is not None
    prepare_x, load_x, read_x, mma_tile, b_words, columns_per_m = policy
    decoder, rows = Decoder(traits.dequant.codes), Rows(None, block_m, traits.epilogue)
    acc_tile, glu = Accumulator(16 * tiles, block_m), rows.glu
    row_words, slots, tile_count = decoder.words, acc_tile.thread_rows, block_m // 2

    smem, bits, high_bits = SharedMemory(traits.smem), decoder.format.low_bits, decoder.format.high_bits
    pipeline = TmaPipeline(config.stages, traits.smem["barriers"], warps_n)
    low, high = (_Plane(config, each, glu) for each in (bits, high_bits))

    @device
    def slot_n(slot: int) -> int:
        """A thread's rows within the block. The rows of each eight are permuted so that lanes read different banks."""
        g, warp_n = fragment_row(), divide(warp_index(), warps_n)[1]
        return i32((warp_n * slots + slot) * 8 + ((g & 1) << 2 | g & 2 | g >> 2))

    @device
    def weight_row(place: tuple[EpilogueParams, int], slot: int) -> int:
        out, n0 = place
        return rows.weight_row(out, 0, n0 + slot_n(slot))

    loader = ScaleLoader(traits.dequant, traits.tile_scales, slots, stage_k_tiles, weight_row)
    packed, by_quad, lookahead = loader.packed, loader.by_quad, loader.lookahead

    @device
    def prefetch_scales(w: QTensor, out: EpilogueParams, n0: int, count: int) -> None:
        for half in unrolled(1 + glu):
            last = n0 + count - 1 - glu + half
            decoder.prefetch_rows(w, rows.weight_row(out, 0, n0 + half), rows.weight_row(out, 0, last))

    @device
    def producer(x: Any, work: SmallMParams, k_iter: int, n0: int, k_tile: int, k_end: int) -> None:
        while k_tile < k_end:
            stage, full_barrier = pipeline.producer_acquire(k_iter, work.transaction_bytes)
            low.load(smem.codes(stage), work.codes, full_barrier, n0, k_tile)
            if high_bits:
                high.load(smem.high_codes(stage), work.high_codes, full_barrier, n0, k_tile)
            load_x(x, stage, full_barrier, k_tile)
            k_iter, k_tile = i32(k_iter + k_slices), i32(k_tile + stage_k_tiles)

    @device
    def to_affine(affine: Registers, words: Registers) -> None:
        for slot in unrolled(slots):
            affine[2 * slot] = decoder.affine(part(words, slot * row_words), 0)[0]
            affine[2 * slot + 1] = decoder.zero_point(part(words, slot * row_words), 0)

    @device
    def consumer(
        acc: Registers,
        next_scales: Registers,
        w: QTensor,
        out: EpilogueParams,
        k_slice: int,
        n0: int,
        k_begin: int,
        k_end: int,
    ) -> None:
        scales = registers(loader.words, u32)
        b, affine, quad_affine = registers(b_words, u32), registers(2 * slots, f32), registers(2 * slots, f32)
        if scale_acc and not blockwise:
            to_affine(affine, next_scales)

        k_iter, k_tile = k_slice, k_begin
        while k_tile < k_end:
            # Take the scales that were fetched ahead, and fetch the next
            k_in_fetch = k_tile - k_begin & lookahead - stage_k_tiles
            if (blockwise or not scale_acc) and k_in_fetch == 0:
                if scale_acc:
                    to_affine(quad_affine, next_scales)
                for i in unrolled(0 if scale_acc else loader.words):
                    scales[i] = next_scales[i]
                loader.load(next_scales, w, (out, n0), k_tile + lookahead)

            # Multiply a stage
            stage = pipeline.consumer_wait(k_iter)
            for k_inner in unrolled(stage_k_tiles):
                holder = quad_leader() | k_in_fetch | k_inner
                words = registers(slots * row_words, u32) if by_quad else part(scales, k_inner * slots * row_words)
                read_x(b, stage, k_inner, k_tile + k_inner, i32(out.m - 1))
                for slot in unrolled(slots):
                    row = part(words, slot * row_words)
                    if scale_acc and blockwise:
                        _shfl_scale_and_zero(part(affine, 2 * slot), part(quad_affine, 2 * slot), holder)
                    if packed:
                        loader.unpack(row, scales, slot, holder)
                    low.read(row, smem.codes(stage), slot_n(0), slot, k_inner)
                    if high_bits:
                        high.read(part(row, bits), smem.high_codes(stage), slot_n(0), slot, k_inner)
                for tile in unrolled(tiles):
                    mma_tile(
                        part(acc, tile * tile_count), part(words, 2 * tile * row_words), part(affine, 4 * tile), b, w
                    )
            pipeline.consumer_release_fenced(k_iter)
            k_iter, k_tile = i32(k_iter + k_slices), i32(k_tile + stage_k_tiles)

    @device
    def reduce_and_store(plain_x: Any, w: QTensor, out: EpilogueParams, n0: int, count: int) -> None:
        """The whole block adds up the slices' partials, in order, and applies the epilogue."""
        value, index = registers(2, f32), i32(cuda.threadIdx.x)
        while index & -LANES < out.m * block_n:  # the redo takes whole warps
            m, n = divide(index, block_n)
            value[0] = 0
            if (m < out.m) & (n < count):
                for i in unrolled(k_slices * columns_per_m):
                    column = i // columns_per_m * block_m + m * columns_per_m + i % columns_per_m
                    value[0] += _partial.read(smem.partials() + 4 * (column * pitch + n))
            if redo.needed:
                value[0] = redo.recompute(value[0], plain_x, w, m, rows.weight_row(out, 0, n0 + n), 0, w.columns)
            value[0] *= rows.scale(out, 0, m)
            rows.finish_lanes(value, out, 0, m, n0 + n, n < count)
            index = i32(index + threads)

    @device
    def body(x: Any, work: SmallMParams, w: QTensor, out: EpilogueParams, plain_x: Any) -> None:
        # Find the work. The last block moves inside, since TMA is slow past an edge
        is_producer = warp() >= k_slices * warps_n
        k_slice = i32(warp() - k_slices * warps_n) if is_producer else divide(warp(), warps_n)[0]
        n0 = min(i32(cuda.blockIdx.x * work.rows_per_block), i32(rows.n(out) - work.rows_per_block))
        k_begin = i32(k_slice * work.k_tiles_per_slice)
        k_end = min(i32(k_begin + work.k_tiles_per_slice), divide(w.columns + TILE_K - 1, TILE_K)[0])

        # Initialise the barriers, and prefetch
        if cuda.threadIdx.x == threads - 1:
            tma.prefetch_tensormap(work.codes)
            pipeline.init()
        if cuda.threadIdx.x == 0:
            prefetch_scales(w, out, n0, work.rows_per_block)
        cuda.syncthreads()
        sync.griddepcontrol_wait()

        # Prepare `x` while only the first stages load. Its loads would wait for a whole pipeline's, or the scales'
        first_scales = registers(loader.words, u32)
        fill(first_scales, loader.words, 0)
        if not is_producer:
            if prepares:
                prepare_x(x, out.m, w.columns)
            loader.load(first_scales, w, (out, n0), k_begin)
        elif prepares and lane() == 0:
            producer(x, work, k_slice, n0, k_begin, min(i32(k_begin + stage_k_tiles), k_end))
        if prepares:
            cuda.syncthreads()

        # Specialize the warps
        acc = acc_tile.registers()
        acc_tile.zero(acc)
        if not is_producer:
            consumer(acc, first_scales, w, out, k_slice, n0, k_begin, k_end)
        elif lane() == 0:
            producer(x, work, i32(k_slice + prepares * k_slices), n0, i32(k_begin + prepares * stage_k_tiles), k_end)

        # Reduce the slices where the stages were, transposed so that a warp stores along a row of the result
        cuda.syncthreads()
        if not is_producer:
            for i in unrolled(acc_tile.count):
                column = acc_tile.column_offset(acc_tile.column_slot(i)) + fragment_column()
                index = (k_slice * block_m + column) * pitch + slot_n(acc_tile.row_slot(i))
                _partial.write(smem.partials() + 4 * index, acc[i])
        cuda.syncthreads()
        reduce_and_store(plain_x, w, out, n0, work.rows_per_block)

    return body


def build_half(traits: SmallMTraits) -> Any:
    """Up to 16 rows, in any format. Codes are dequantized to pairs of halves, and `x` is permuted in registers."""
    dtype, scale_acc, distance = traits.dequant.dtype, traits.dequant.scale_acc, traits.dequant.pair_distance
    block_m, stage_k_tiles, folds = traits.config.block_m, traits.config.stage_k_tiles, TILE_K // X_BOX_COLUMNS
    dequantizer, smem, mma_sync = Dequantizer(traits.dequant), SharedMemory(traits.smem), mma.mma_sync(dtype)
    decoder, acc_tile = dequantizer.decoder, Accumulator(16, block_m, dtype)
    x_tile = SwizzledTile(dtype, block_m * folds, X_BOX_COLUMNS, rank=3)

    @device
    def load_x(x: int, stage: int, full_barrier: int, k_tile: int) -> None:
        for i in unrolled(stage_k_tiles):
            x_tile.load(smem.x(stage) + i * x_tile.nbytes, x, full_barrier, (k_tile + i) * folds, 0, (0,))

    @device
    def read_x(b: Registers, stage: int, k_inner: int, k_tile: int, last_m: int) -> None:
        words, tile = registers(PAIRS, u32), smem.x(stage) + k_inner * x_tile.nbytes
        for m_tile in unrolled(block_m // 8):
            row = folds * min(i32(8 * m_tile + fragment_row()), last_m) + (quad_lane() >> 1)
            for i in unrolled(4):
                _load_16(part(words, 4 * i), x_tile.address(tile, row, (quad_lane() & 1) * THREAD_K + 8 * i))
            for i in unrolled(PAIRS):
                low = i // distance * 2 * distance + i % distance
                paired = prmt(words[low >> 1], words[low + distance >> 1], 0x7632 if low & 1 else 0x5410)
                b[m_tile * PAIRS + i] = words[i] if distance == 1 else paired

    @device
    def mma_tile(acc: Registers, words: Registers, affine: Registers, b: Registers, w: QTensor) -> None:
        # Dequantize
        halves, a = registers(2 * PAIRS, u32), registers(4, u32)
        for slot in unrolled(2):
            row = part(words, slot * decoder.words)
            zero_point = affine[2 * slot + 1] if scale_acc else decoder.zero_point(row, 0)
            dequantizer.dequantize(part(halves, slot * PAIRS), row, zero_point, w, 0)

        # Multiply, and scale
        partial = acc_tile.registers() if scale_acc else acc
        if scale_acc:
            acc_tile.zero(partial)
        for k_step in unrolled(PAIRS // 2):
            for i in unrolled(4):
                a[i] = halves[(i & 1) * PAIRS + 2 * k_step + (i >> 1)]
            for m_tile in unrolled(block_m // 8):
                mma_sync(part(partial, 4 * m_tile), a, part(b, m_tile * PAIRS + 2 * k_step))
        for i in unrolled(acc_tile.count * scale_acc):
            acc[i] += partial[i] * affine[2 * acc_tile.row_slot(i)]

    policy = _MathPolicy(None, load_x, read_x, mma_tile, block_m // 8 * PAIRS, 1)
    body = _kernel_body(traits, policy, Float32Redo(traits.dequant.redo, dtype))

    @cuda.jit(launch_bounds=(traits.config.threads, 1))
    def small_m_half(x: TensorMap, work: SmallMParams, w: QTensor, out: EpilogueParams, plain_x: Tensor2) -> None:
        body(x, work, w, out, plain_x)

    return small_m_half


_LIMBS, _FRAGMENTS = 4, THREAD_K // 4
_TOP_EXPONENT = 28
"""The exponent that is given to the largest element of a K tile."""
_LIMB_BIAS = 0x808080
"""Adding it, and then flipping its bits, makes the three low bytes signed."""
_STATS, _STATS_OFFSET = 4, _LIMBS * TILE_K
"""A K tile of a row is (half of a vector, limb, vector, 4 fragments), then each quad lane's `_STATS`: a scale, and the
sum of each group."""
_quad_max = Reduction(device(lambda a, b: maximum(a, b)), dtypes.FLOAT32, 4)
_quad_sum, _warp_sum = Reduction(add, dtypes.FLOAT32, 4), Reduction(add, dtypes.FLOAT32)
_SHRINK = f32(2.0**-80)


def build_int8(traits: SmallMTraits) -> Any:
    """One or two rows, on int8 tensor cores, where one mask decodes four unsigned codes.

    Each K tile of `x` becomes 29-bit integers under one power of two, and each integer four int8 limbs, as in the Ozaki
    scheme. A code is masked where it lies in its byte, so the element that it meets is first divided by `1 << shift`.

        x = x_scale * (limb0 + 2⁸ limb1 + 2¹⁶ limb2 + 2²⁴ limb3) * 2^shift

    With `scale_acc`, the eight columns of B are the four limbs of two rows. If a scale holds only for a vector, they
    are two limbs of each vector, with zeros against the other vectors' codes, and a second B has the other two.
    Codes with high bits, and a codebook's levels, are first put together as whole bytes.

    With a `norm`, x is one row, and is first replaced by `x / sqrt(mean(x²) + eps) * weight`, rounded to its dtype.
    """
    config, bits, scale_acc = traits.config, traits.dequant.bits, traits.dequant.scale_acc
    decoder, smem = Decoder(traits.dequant.codes), SharedMemory(traits.smem)
    codebook, joined, groups = decoder.format.codebook, decoder.format.high_bits > 0, decoder.num_scales
    x_vector, normed = Elements(traits.dequant.dtype, 8), traits.norm is not None
    norm_vector = Elements(traits.norm or dtypes.FLOAT32, 8)
    per_byte, step = (1, 0) if codebook else (4, 0) if joined else (8 // bits, bits)
    load_stats = _load_8 if groups == 1 else _load_16
    mask, gain = 0x01010101 * ((1 << bits) - 1), f32(decoder.format.gain)
    consumer_threads, mmas = LANES * config.k_slices * config.warps_n, 1 if scale_acc else 2

    @device
    def limbs_at(k_tile: int, m: int, last_m: int) -> int:
        return i32(smem.limbs() + (k_tile * (last_m + 1) + min(i32(m), last_m)) * LIMB_TILE_BYTES)

    @device
    def write_limbs(target: int, values: Registers) -> None:
        """Fragment `f` has the elements whose codes are number `f % per_byte` in the bytes of word `f // per_byte`."""
        fixed, limbs = registers(4, u32), registers(_LIMBS * _FRAGMENTS, u32)
        for f in unrolled(_FRAGMENTS):
            factor = power_of_two(127 + _TOP_EXPONENT - f % per_byte * step)
            for i in unrolled(4):
                fixed[i] = (
                    round_to_int32(values[(f // per_byte * 4 + i) * per_byte + f % per_byte] * factor) + _LIMB_BIAS
                )
            for limb in unrolled(_LIMBS):  # a transpose of 4 by 4 bytes
                selector = 0x7362 if limb >> 1 else 0x5140
                low, high = prmt(fixed[0], fixed[1], selector), prmt(fixed[2], fixed[3], selector)
                word = prmt(low, high, 0x7632 if limb & 1 else 0x5410)
                limbs[limb * _FRAGMENTS + f] = word ^ 0x80808080 if limb < 3 else word
        for i in unrolled(2 * _LIMBS):
            _store_16(target + 256 * (i & 1) + 64 * (i >> 1), part(limbs, 4 * i))

    @device
    def write_vector(target: int, vector: int, values: Registers) -> None:
        """A quad has the four vectors of a K tile."""
        absmax, stats = f32(0), registers(_STATS, f32)
        fill(stats, _STATS, 0)
        for i in unrolled(THREAD_K):
            absmax = maximum(absmax, abs(values[i]))
        exponent = min(max(reinterpret(_quad_max.in_warp(absmax), i32) >> 23, _TOP_EXPONENT - 22), 253)
        for i in unrolled(THREAD_K):
            values[i] *= power_of_two(254 - exponent)
            stats[1 + i * groups // THREAD_K] += values[i]
        write_limbs(target + 16 * vector, values)
        if scale_acc:  # an even lane has the low limbs and no part in the sum, and an odd one the high limbs
            stats[1] = _quad_sum.in_warp(stats[1]) * f32(vector & 1)
        shift = 16 if not scale_acc or vector & 1 else 0
        stats[0] = power_of_two(exponent) * (power_of_two(127 - _TOP_EXPONENT + shift) * gain)
        for i in unrolled(groups):
            x_sum = stats[1 + i]  # an infinity gives NaN too, which brings in the redo
            stats[1 + i] = x_sum * (power_of_two(127 + _TOP_EXPONENT - 16) / gain) + (x_sum - x_sum)
        _store_16(target + _STATS_OFFSET + 16 * vector, stats)

    @device
    def inverse_rms(x: Tensor1, norm: NormParams, k: int) -> float:
        """The squares are summed twice: as they are, and shrunk, in case those overflow."""
        loaded, sums, column = registers(8, x_vector.value), registers(2, f32), i32(8 * cuda.threadIdx.x)
        fill(sums, 2, 0)
        while column < k:
            x_vector.load(loaded, x.address + column * x_vector.size)
            for i in unrolled(8):
                value = f32(loaded[i])
                sums[0], sums[1] = sums[0] + value * value, sums[1] + (value * _SHRINK) * (value * _SHRINK)
            column = i32(column + 8 * consumer_threads)
        sums[0], sums[1] = _warp_sum.in_warp(sums[0]), _warp_sum.in_warp(sums[1])
        if lane() == 0:
            _store_8(smem.squares() + 8 * warp_index(), sums)
        sync.bar_sync(1, consumer_threads)
        plain, shrunk = f32(0), f32(0)
        for i in unrolled(consumer_threads // LANES):
            _load_8(sums, smem.squares() + 8 * i)
            plain, shrunk = plain + sums[0], shrunk + sums[1]
        return rsqrt(plain / f32(k) + norm.eps) if math.isfinite(plain) else rsqrt(shrunk / f32(k)) * _SHRINK

    @device
    def normalize(values: Registers, norm: NormParams, factor: float, column: int) -> None:
        """Eight values, in place."""
        scaled, halves = registers(8, f32), registers(x_vector.words, u32)
        norm_vector.load(scaled, norm.weight + column * norm_vector.size)
        for j in unrolled(8):
            scaled[j] *= values[j] * factor
        x_vector.pack(halves, scaled)
        x_vector.unpack(values, halves)

    @device
    def prepare_x(source: tuple[Tensor1, NormParams], m: int, k: int) -> None:
        """Split all of `x` into limbs, with zeros up to a whole number of vectors for each warp."""
        (x, norm), loaded, values = source, registers(THREAD_K, x_vector.value), registers(THREAD_K, f32)
        factor = inverse_rms(x, norm, k) if normed else f32(1)
        if normed and cuda.threadIdx.x == 0:
            _partial.write(smem.norm_factor(), factor)
        vectors = divide(k + LIMB_WARP_K - 1, LIMB_WARP_K)[0] * (LIMB_WARP_K // THREAD_K) * m
        index = i32(cuda.threadIdx.x)
        while index < vectors:
            (k_tile, row), vector = divide(index >> 2, m), quad_lane()
            column = i32(k_tile * TILE_K + vector * THREAD_K)
            address = at(x, row) + min(column, i32(k - THREAD_K)) * x_vector.size
            for i in unrolled(THREAD_K // 8):
                x_vector.load(part(loaded, 8 * i), address + i * x_vector.nbytes)
            for i in unrolled(normed * THREAD_K // 8):
                normalize(part(loaded, 8 * i), norm, factor, min(column, i32(k - THREAD_K)) + 8 * i)
            for i in unrolled(THREAD_K):
                values[i] = f32(loaded[i]) if column < k else f32(0)
            write_vector(limbs_at(k_tile, row, i32(m - 1)), vector, values)
            index = i32(index + consumer_threads)

    @device
    def load_x(x: Any, stage: int, full_barrier: int, k_tile: int) -> None:
        """All of `x` is in shared memory already."""

    @device
    def read_x(b: Registers, stage: int, k_inner: int, k_tile: int, last_m: int) -> None:
        """`b` has the lane's `_STATS`, then its fragments. It supplies one column, and gets the results of two."""
        load_stats(b, limbs_at(k_tile, quad_lane() >> 1, last_m) + _STATS_OFFSET + 16 * quad_lane())
        for i in unrolled(2 * mmas):
            words, half = part(b, _STATS + 4 * i), 256 * (i & 1)
            if scale_acc:
                _load_16(words, limbs_at(k_tile, fragment_row() >> 2, last_m) + half + 16 * lane_in_group(16))
            else:
                fill(words, 4, 0)
                if fragment_row() >> 1 == quad_lane():
                    _load_16(words, limbs_at(k_tile, 0, 0) + half + 128 * (i >> 1) + 16 * lane_in_group(8))

    @device
    def join_limbs(partial: Registers) -> float:
        return f32(i32(partial[0] + 256 * partial[1]))

    @device
    def fragment(row: Registers, f: int) -> int:
        if codebook:
            return look_up_four(row[f >> 1] >> 16 * (f & 1))
        return decoder.join_planes(row, f >> 2, f & 3) if joined else row[f // per_byte] & mask << f % per_byte * bits

    @device
    def mma_tile(acc: Registers, words: Registers, affine: Registers, b: Registers, w: QTensor) -> None:
        a, partial, x_scale = registers(4, u32), registers(4 * mmas, i32), reinterpret(b[0], f32)
        for group in unrolled(groups):
            # Multiply in int32
            fill(partial, 4 * mmas, 0)
            for k_step in unrolled(_FRAGMENTS // 2 // groups):
                f = group * _FRAGMENTS // groups + 2 * k_step
                for i in unrolled(4):
                    a[i] = fragment(part(words, (i & 1) * decoder.words), f + (i >> 1))
                for i in unrolled(mmas):
                    mma.mma_sync_unsigned(part(partial, 4 * i), a, part(b, _STATS + i * _FRAGMENTS + f))

            # Join the limbs, and apply the zero point and the scales
            x_sum = reinterpret(b[1 + group], f32)
            for slot in unrolled(2):
                dot, row = join_limbs(part(partial, 2 * slot)), part(words, slot * decoder.words)
                if scale_acc:
                    scale, zero_point = affine[2 * slot], affine[2 * slot + 1]
                else:
                    (scale, minimum), zero_point = decoder.affine(row, group), decoder.zero_point(row, group)
                    dot = dot * f32(2**-16) + join_limbs(part(partial, 4 + 2 * slot))
                    if decoder.has_minimum:
                        acc[2 * slot] += x_sum * x_scale * minimum
                if scale_acc or not decoder.has_minimum:
                    dot -= (f32(0x80) if codebook else zero_point) * x_sum
                acc[2 * slot] += dot * x_scale * scale

    @device
    def read_element(source: tuple[Tensor1, NormParams], m: int, k: int) -> float:
        (x, norm), values = source, registers(8, x_vector.value)
        x_vector.load(values, at(x, m) + (k & -8) * x_vector.size)
        if normed:
            normalize(values, norm, _partial.read(smem.norm_factor()), k & -8)
        value = values[0]
        for i in unrolled(8):
            value = values[i] if k & 7 == i else value
        return f32(value)

    policy = _MathPolicy(prepare_x, load_x, read_x, mma_tile, _STATS + mmas * _FRAGMENTS, 4 * mmas)
    body = _kernel_body(traits, policy, Float32Redo(traits.dequant.redo, traits.dequant.dtype, read_element))

    @cuda.jit(launch_bounds=(config.threads, 1))
    def small_m_int8(x: Tensor1, work: SmallMParams, w: QTensor, out: EpilogueParams, norm: NormParams) -> None:
        if normed and cuda.threadIdx.x == 0:
            memory.prefetch_bulk(norm.weight, w.columns * norm_vector.size)
        body((x, norm), work, w, out, (x, norm))

    return small_m_int8
