"""Hopper's mixed-input GEMM for a small M, in one launch: TMA streams the codes, and `mma.sync` takes them, swap-AB.

    acc[n, m] += scale[n, g] * ((codes[n, g] - zero_point[n, g]) @ x[m, g])      for each group g

A block takes up to `block_n` rows of the weight and all of K, which it cuts into `k_slices` (sliced-K). Each slice has
its own stages, of 1, 2 or 4 K tiles, and its own warps. The slices' partials are added up in shared memory.

    producer warp     one thread loads the slice's codes by TMA
    consumer warps    each takes `warp_tiles` tiles of 16 rows. A thread reads 32 neighbouring codes of each of its rows

`_kernel_body` is that much. `build_half` and `build_int8` give it their way to load `x` and to multiply.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from numba import cuda

from numbakern.base import dtypes
from numbakern.compiler.language import Registers, at, device, f32, i32, part, registers, reinterpret, u32, unrolled
from numbakern.compiler.parameters import Tensor1, Tensor2, TensorMap
from numbakern.gemm.epilogue import Epilogue, scale_at
from numbakern.gemm.params import EpilogueParams
from numbakern.gemm.quantized.dequant import PAIRS, Dequantizer, Float32Redo
from numbakern.gemm.quantized.params import (
    LIMB_TILE_BYTES,
    LIMB_WARP_K,
    QUAD_K_TILES,
    THREAD_K,
    TILE_K,
    X_BOX_COLUMNS,
    SmallMParams,
    SmallMTraits,
    swizzle_bytes,
)
from numbakern.ptx import memory, mma, sync, tma
from numbakern.ptx.arithmetic import divide, maximum, power_of_two
from numbakern.ptx.bits import prmt
from numbakern.ptx.convert import round_to_int32
from numbakern.ptx.warp import LANES, lane, shfl, warp
from numbakern.quantization.decoder import Decoder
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


class _MathPolicy(NamedTuple):
    """The device functions in which the two kernels differ."""

    prepare_x: Callable[..., None]
    """`(x, m, k)` is called once by the consumers. A barrier follows."""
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


def _kernel_body(traits: SmallMTraits, policy: _MathPolicy) -> Any:
    config, bits, blockwise, scale_acc = traits.config, traits.dequant.bits, traits.blockwise, traits.dequant.scale_acc
    block_m, block_n, tiles, warps_n = config.block_m, config.block_n, config.warp_tiles, config.warps_n
    k_slices, stage_k_tiles = config.k_slices, config.stage_k_tiles
    threads, pitch = config.threads, config.partials_pitch
    prepare_x, load_x, read_x, mma_tile, b_words, columns_per_m = policy
    decoder, epilogue = Decoder(traits.dequant.codes), Epilogue(traits.epilogue, 1)
    acc_tile, x_is_scaled = Accumulator(16 * tiles, block_m), bool(traits.epilogue.scaling)
    row_words, slots, tile_count, load_bytes = decoder.words, acc_tile.thread_rows, block_m // 2, min(4 * bits, 16)
    redo, redoes = Float32Redo(traits.dequant.redo), traits.dequant.redo is not None
    fetches = slots * (1 if scale_acc else stage_k_tiles)

    smem, row_bytes = SharedMemory(traits.smem), config.row_bytes(bits)
    pipeline = TmaPipeline(config.stages, traits.smem["barriers"], warps_n)
    load_codes = memory.load("shared", load_bytes)
    codes_tile = SwizzledTile(dtypes.UINT8, block_n, row_bytes, swizzle=swizzle_bytes(row_bytes), evict_first=True)

    @device
    def slot_n(slot: int) -> int:
        """A thread's rows within the block. The rows of each eight are permuted so that lanes read different banks."""
        g, warp_n = fragment_row(), divide(warp_index(), warps_n)[1]
        return i32((warp_n * slots + slot) * 8 + ((g & 1) << 2 | g & 2 | g >> 2))

    @device
    def producer(x: Any, work: SmallMParams, k_slice: int, n0: int, k_begin: int, k_end: int) -> None:
        k_iter, k_tile = k_slice, k_begin
        while k_tile < k_end:
            stage, full_barrier = pipeline.producer_acquire(k_iter, work.transaction_bytes)
            codes_tile.load(smem.codes(stage), work.codes, full_barrier, n0, k_tile * (TILE_K * bits // 8), ())
            load_x(x, stage, full_barrier, k_tile)
            k_iter, k_tile = i32(k_iter + k_slices), i32(k_tile + stage_k_tiles)

    @device
    def fetch_scales(words: Registers, w: QTensor, out: EpilogueParams, n0: int, k_tile: int) -> None:
        """With `scale_acc`, each lane of a quad takes one of four K tiles. Otherwise it takes its own in a stage."""
        for i in unrolled(fetches):
            k = (k_tile + i // slots) * TILE_K + quad_lane() * (TILE_K if scale_acc else THREAD_K)
            n = min(i32(n0 + slot_n(i % slots)), i32(out.n - 1))  # past an edge, `x` is zero
            decoder.fetch_scales(part(words, i * row_words), w, n, min(i32(k), i32(w.columns - THREAD_K)))

    @device
    def to_affine(affine: Registers, words: Registers) -> None:
        for slot in unrolled(slots):
            affine[2 * slot] = decoder.affine(part(words, slot * row_words), 0)[0]
            affine[2 * slot + 1] = decoder.zero_point(part(words, slot * row_words), 0)

    @device
    def read_codes(words: Registers, first_vector: int, k_inner: int) -> None:
        """`first_vector` is the address of this thread's codes in its first row of the stage's first K tile."""
        for slot in unrolled(slots):
            for i in unrolled(4 * bits // load_bytes):
                address = codes_tile.offset_address(first_vector, 0, k_inner * 16 * bits + i * load_bytes)
                load_codes(part(words, slot * row_words + 4 * i), address + slot * 8 * codes_tile.swizzle)

    @device
    def consumer(
        acc: Registers, x: Any, w: QTensor, out: EpilogueParams, k_slice: int, n0: int, k_begin: int, k_end: int
    ) -> None:
        words, next_scales = registers(fetches * row_words, u32), registers(fetches * row_words, u32)
        b, affine, quad_affine = registers(b_words, u32), registers(2 * slots, f32), registers(2 * slots, f32)

        # Prologue
        fill(next_scales, fetches * row_words, 0)
        prepare_x(x, out.m, w.columns)
        fetch_scales(next_scales, w, out, n0, k_begin)
        sync.bar_sync(1, LANES * k_slices * warps_n)
        if not blockwise:
            to_affine(affine, next_scales)

        codes_offset, k_iter, k_tile = codes_tile.address(0, slot_n(0), quad_lane() * 4 * bits), k_slice, k_begin
        while k_tile < k_end:
            # Take the scales that were fetched ahead, and fetch the next
            if scale_acc and blockwise and k_tile - k_begin & QUAD_K_TILES - stage_k_tiles == 0:
                to_affine(quad_affine, next_scales)
                fetch_scales(next_scales, w, out, n0, k_tile + QUAD_K_TILES)
            if not scale_acc:
                for i in unrolled(fetches * row_words):
                    words[i] = next_scales[i]
                fetch_scales(next_scales, w, out, n0, k_tile + stage_k_tiles)

            # Multiply a stage
            stage = pipeline.consumer_wait(k_iter)
            for k_inner in unrolled(stage_k_tiles):
                for slot in unrolled(slots * scale_acc * blockwise):
                    holder = quad_leader() | k_tile - k_begin & QUAD_K_TILES - stage_k_tiles | k_inner
                    _shfl_scale_and_zero(part(affine, 2 * slot), part(quad_affine, 2 * slot), holder)
                rows = part(words, k_inner * slots % fetches * row_words)
                read_x(b, stage, k_inner, k_tile + k_inner, i32(out.m - 1))
                read_codes(rows, i32(smem.codes(stage) + codes_offset), k_inner)
                for tile in unrolled(tiles):
                    mma_tile(
                        part(acc, tile * tile_count), part(rows, 2 * tile * row_words), part(affine, 4 * tile), b, w
                    )
            pipeline.consumer_release_fenced(k_iter)
            k_iter, k_tile = i32(k_iter + k_slices), i32(k_tile + stage_k_tiles)

    @device
    def reduce_and_store(plain_x: Any, w: QTensor, out: EpilogueParams, n0: int, rows: int) -> None:
        """The whole block adds up the slices' partials, in order, and applies the epilogue."""
        value, index = registers(1, f32), i32(cuda.threadIdx.x)
        while index < out.m * block_n:
            m, n = divide(index, block_n)
            value[0] = 0
            if n < rows:
                for i in unrolled(k_slices * columns_per_m):
                    column = i // columns_per_m * block_m + m * columns_per_m + i % columns_per_m
                    value[0] += _partial.read(smem.partials() + 4 * (column * pitch + n))
            if redoes:
                value[0] = redo.mended(value[0], plain_x, w, m, n0 + n, 0, w.columns)
            if n < rows:
                if x_is_scaled:
                    value[0] *= scale_at(out.a_scales, m, out.m, 0)
                epilogue.finish(value, out, 0, m, n0 + n)
            index = i32(index + threads)

    @device
    def body(x: Any, work: SmallMParams, w: QTensor, out: EpilogueParams, plain_x: Any) -> None:
        # Initialise the barriers
        if cuda.threadIdx.x == threads - 1:
            tma.prefetch_tensormap(work.codes)
            pipeline.init()
        cuda.syncthreads()
        sync.griddepcontrol_wait()

        # Specialize the warps. The last block moves inside, since TMA is slow past an edge
        is_producer = warp() >= k_slices * warps_n
        k_slice = i32(warp() - k_slices * warps_n) if is_producer else divide(warp(), warps_n)[0]
        n0 = min(i32(cuda.blockIdx.x * work.rows_per_block), i32(out.n - work.rows_per_block))
        k_begin = i32(k_slice * work.k_tiles_per_slice)
        k_end = min(i32(k_begin + work.k_tiles_per_slice), divide(w.columns + TILE_K - 1, TILE_K)[0])
        acc = acc_tile.registers()
        acc_tile.zero(acc)
        if not is_producer:
            consumer(acc, x, w, out, k_slice, n0, k_begin, k_end)
        elif lane() == 0:
            producer(x, work, k_slice, n0, k_begin, k_end)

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
    def prepare_x(x: int, m: int, k: int) -> None:
        """`x` arrives with each stage."""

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

    body = _kernel_body(traits, _MathPolicy(prepare_x, load_x, read_x, mma_tile, block_m // 8 * PAIRS, 1))

    @cuda.jit(launch_bounds=(traits.config.threads, 1))
    def small_m_half(x: TensorMap, work: SmallMParams, w: QTensor, out: EpilogueParams, plain_x: Tensor2) -> None:
        body(x, work, w, out, plain_x)

    return small_m_half


_LIMBS, _FRAGMENTS = 4, THREAD_K // 4
_TOP_EXPONENT = 28
"""The exponent that is given to the largest element of a K tile."""
_LIMB_BIAS = 0x808080
"""Adding it, and then flipping its bits, makes the three low bytes signed."""
_STATS_OFFSET = _LIMBS * TILE_K
"""A K tile of a row is (half of a vector, limb, vector, 4 fragments), then a scale and a sum for each quad lane."""
_quad_max = Reduction(device(lambda a, b: maximum(a, b)), dtypes.FLOAT32, 4)
_quad_sum = Reduction(add, dtypes.FLOAT32, 4)


def build_int8(traits: SmallMTraits) -> Any:
    """One or two rows, on int8 tensor cores, where one mask decodes four unsigned codes.

    Each K tile of `x` becomes 29-bit integers under one power of two, and each integer four int8 limbs, as in the Ozaki
    scheme. A code is masked where it lies in its byte, so the element that it meets is first divided by `1 << shift`.

        x = x_scale * (limb0 + 2⁸ limb1 + 2¹⁶ limb2 + 2²⁴ limb3) * 2^shift

    With `scale_acc`, the eight columns of B are the four limbs of two rows. If a scale holds only for a vector, they
    are two limbs of each vector, with zeros against the other vectors' codes, and a second B has the other two.
    """
    config, bits, scale_acc = traits.config, traits.dequant.bits, traits.dequant.scale_acc
    decoder, smem = Decoder(traits.dequant.codes), SharedMemory(traits.smem)
    x_vector = Elements(traits.dequant.dtype, 8)
    per_byte, mask, gain = 8 // bits, 0x01010101 * ((1 << bits) - 1), f32(decoder.format.gain)
    consumer_threads, mmas = LANES * config.k_slices * config.warps_n, 1 if scale_acc else 2

    @device
    def limbs_at(k_tile: int, m: int, last_m: int) -> int:
        return i32(smem.limbs() + (k_tile * (last_m + 1) + min(i32(m), last_m)) * LIMB_TILE_BYTES)

    @device
    def write_limbs(target: int, values: Registers) -> None:
        """Fragment `f` has the elements whose codes are number `f % per_byte` in the bytes of word `f // per_byte`."""
        fixed, limbs = registers(4, u32), registers(_LIMBS * _FRAGMENTS, u32)
        for f in unrolled(_FRAGMENTS):
            factor = power_of_two(127 + _TOP_EXPONENT - f % per_byte * bits)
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
        absmax, x_sum, stats = f32(0), f32(0), registers(2, f32)
        for i in unrolled(THREAD_K):
            absmax = maximum(absmax, abs(values[i]))
        exponent = min(max(reinterpret(_quad_max.in_warp(absmax), i32) >> 23, _TOP_EXPONENT - 22), 253)
        for i in unrolled(THREAD_K):
            values[i] *= power_of_two(254 - exponent)
            x_sum += values[i]
        write_limbs(target + 16 * vector, values)
        if scale_acc:  # an even lane has the low limbs and no part in the sum, and an odd one the high limbs
            x_sum = _quad_sum.in_warp(x_sum) * f32(vector & 1)
        shift = 16 if not scale_acc or vector & 1 else 0
        stats[0] = power_of_two(exponent) * (power_of_two(127 - _TOP_EXPONENT + shift) * gain)
        stats[1] = x_sum * (power_of_two(127 + _TOP_EXPONENT - 16) / gain) + (x_sum - x_sum)  # NaN for an infinity too
        _store_8(target + _STATS_OFFSET + 8 * vector, stats)

    @device
    def prepare_x(x: Tensor1, m: int, k: int) -> None:
        """Split all of `x` into limbs, with zeros up to a whole number of vectors for each warp."""
        loaded, values = registers(THREAD_K, x_vector.value), registers(THREAD_K, f32)
        vectors = divide(k + LIMB_WARP_K - 1, LIMB_WARP_K)[0] * (LIMB_WARP_K // THREAD_K) * m
        index = i32(cuda.threadIdx.x)
        while index < vectors:
            (k_tile, row), vector = divide(index >> 2, m), quad_lane()
            column = i32(k_tile * TILE_K + vector * THREAD_K)
            address = at(x, row) + min(column, i32(k - THREAD_K)) * x_vector.size
            for i in unrolled(THREAD_K // 8):
                x_vector.load(part(loaded, 8 * i), address + i * x_vector.nbytes)
            for i in unrolled(THREAD_K):
                values[i] = f32(loaded[i]) if column < k else f32(0)
            write_vector(limbs_at(k_tile, row, i32(m - 1)), vector, values)
            index = i32(index + consumer_threads)

    @device
    def load_x(x: Tensor1, stage: int, full_barrier: int, k_tile: int) -> None:
        """All of `x` is in shared memory already."""

    @device
    def read_x(b: Registers, stage: int, k_inner: int, k_tile: int, last_m: int) -> None:
        """`b` has the lane's scale and sum, then its fragments. It supplies one column, and gets the results of two."""
        _load_8(b, limbs_at(k_tile, quad_lane() >> 1, last_m) + _STATS_OFFSET + 8 * quad_lane())
        for i in unrolled(2 * mmas):
            words, half = part(b, 2 + 4 * i), 256 * (i & 1)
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
    def mma_tile(acc: Registers, words: Registers, affine: Registers, b: Registers, w: QTensor) -> None:
        # Mask the codes, and multiply in int32
        a, partial = registers(4, u32), registers(4 * mmas, i32)
        fill(partial, 4 * mmas, 0)
        for k_step in unrolled(_FRAGMENTS // 2):
            for i in unrolled(4):
                f = 2 * k_step + (i >> 1)
                a[i] = words[(i & 1) * decoder.words + f // per_byte] & mask << f % per_byte * bits
            for i in unrolled(mmas):
                mma.mma_sync_unsigned(part(partial, 4 * i), a, part(b, 2 + i * _FRAGMENTS + 2 * k_step))

        # Join the limbs, and apply the zero point and the scales
        x_scale, x_sum = reinterpret(b[0], f32), reinterpret(b[1], f32)
        for slot in unrolled(2):
            dot, row = join_limbs(part(partial, 2 * slot)), part(words, slot * decoder.words)
            if scale_acc:
                scale, zero_point = affine[2 * slot], affine[2 * slot + 1]
            else:
                (scale, minimum), zero_point = decoder.affine(row, 0), decoder.zero_point(row, 0)
                dot = dot * f32(2**-16) + join_limbs(part(partial, 4 + 2 * slot))
                if decoder.has_minimum:
                    acc[2 * slot] += x_sum * x_scale * minimum
            acc[2 * slot] += (dot - zero_point * x_sum) * x_scale * scale

    body = _kernel_body(traits, _MathPolicy(prepare_x, load_x, read_x, mma_tile, 2 + mmas * _FRAGMENTS, 4 * mmas))

    @cuda.jit(launch_bounds=(config.threads, 1))
    def small_m_int8(x: Tensor1, work: SmallMParams, w: QTensor, out: EpilogueParams) -> None:
        body(x, work, w, out, None)

    return small_m_int8
