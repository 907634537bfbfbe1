"""The kernels around a float16 GEMM on a dequantized copy, which add what float16 cannot hold of the weight.

    dense = float16(dequantize(w)),    but 0 in each *lost* vector of 8: one that overflows, or lies under 2⁻¹⁴
    flags[n] = whether row n has a lost vector

`build_copy` runs before the GEMM. After it runs `build_redo` for `x @ w.T`, or `build_add_lost` for a gradient's
`x @ w`. Both exit at once where there is no flag. In a grouped product, z in their grids is the expert.
"""

import math
from typing import Any

from numba import cuda

from numbakern.base.dtypes import FLOAT16, INT32, DType
from numbakern.compiler.language import Registers, at, device, f32, i32, part, registers, u32, unrolled
from numbakern.compiler.parameters import I32, Tensor1, Tensor2
from numbakern.gemm.grouped.params import Grouping, Groups
from numbakern.gemm.params import EpilogueConfig, EpilogueParams
from numbakern.gemm.quantized.dequant import Float32Redo
from numbakern.gemm.quantized.params import COPY_SMEM, COPY_THREADS, LEAST_NORMAL, VEC_SIZE, may_underflow
from numbakern.gemm.quantized.rows import Rows
from numbakern.ptx.arithmetic import maximum
from numbakern.ptx.warp import LANES, lane, vote_any, warp
from numbakern.quantization.decoder import Decoder
from numbakern.quantization.params import CodeTraits, QTensor
from numbakern.tiles.elements import Elements, fill
from numbakern.tiles.reductions import Reduction, larger
from numbakern.tiles.shared import SharedMemory

_LOADS, _WARPS = 4, COPY_THREADS // LANES
_LARGEST = f32(65504)
_halves, _flag = Elements(FLOAT16, VEC_SIZE), Elements(INT32)
_block_any, _smem = Reduction(larger, INT32, COPY_THREADS), SharedMemory(COPY_SMEM)


@device
def _is_lost(values: Registers, underflows: bool) -> bool:
    absmax = f32(0)
    for i in unrolled(VEC_SIZE):
        absmax = maximum(absmax, abs(values[i]))
    return (absmax > _LARGEST) | (underflows & (absmax > f32(0)) & (absmax < f32(LEAST_NORMAL)))


def build_copy(codes: CodeTraits) -> Any:
    """A block takes one row."""
    decoder, underflows = Decoder(codes), may_underflow(codes.format)

    @cuda.jit(launch_bounds=COPY_THREADS)
    def dequant_copy(dense: Tensor1, flags: Tensor1, w: QTensor) -> None:
        words, values = registers(_LOADS * decoder.words, u32), registers(VEC_SIZE, f32)
        n, k0, flagged = i32(cuda.blockIdx.x), i32(cuda.threadIdx.x * VEC_SIZE), False

        # Dequantize the row, with several loads in flight
        while k0 < w.columns:
            for i in unrolled(_LOADS):
                k = min(i32(k0 + i * COPY_THREADS * VEC_SIZE), i32(w.columns - 1 & -VEC_SIZE))
                decoder.fetch(part(words, i * decoder.words), w, n, k)
            for i in unrolled(_LOADS):
                if k0 < w.columns:
                    decoder.decode(values, part(words, i * decoder.words), w, k0)
                    if _is_lost(values, underflows):
                        fill(values, VEC_SIZE, 0)
                        flagged = True
                    _halves.store(at(dense, n) + k0 * _halves.size, values)
                k0 = i32(k0 + COPY_THREADS * VEC_SIZE)

        # Flag the row if any thread lost a vector
        flag = _block_any.in_block(i32(flagged), _smem.votes())
        if cuda.threadIdx.x == 0:
            _flag.write(at(flags, n), flag)

    return dequant_copy


def build_redo(traits: tuple[CodeTraits, EpilogueConfig, Grouping | None]) -> Any:
    """Each flagged row's column of the result is computed again. A block takes 32 columns, and its warps some rows."""
    redo, rows = Float32Redo(traits[0], FLOAT16), Rows(traits[2], 0, traits[1])

    @cuda.jit(launch_bounds=COPY_THREADS)
    def dequant_redo(x: Tensor2, flags: Tensor1, w: QTensor, out: EpilogueParams, groups: Groups) -> None:
        expert, m0, m_end = rows.tile(groups, cuda.blockIdx.z, out.m)
        m, n = i32(m0 + cuda.blockIdx.y * _WARPS + warp()), i32(cuda.blockIdx.x * LANES + lane())
        w_row, value = rows.weight_row(out, expert, n), registers(2, f32)
        flagged = n < rows.n(out) and _flag.read(at(flags, w_row)) != 0
        if rows.glu:
            flagged = n < rows.n(out) and (flagged or _flag.read(at(flags, rows.weight_row(out, expert, n ^ 1))) != 0)
        while m < m_end and vote_any(flagged):
            x_row = rows.x_row(groups, m, m_end)
            value[0] = redo.recompute(f32(math.nan) if flagged else f32(0), x, w, x_row, w_row, 0, w.columns)
            rows.finish_lanes(value, out, expert, m, n, flagged)
            m = i32(m + cuda.gridDim.y * _WARPS)

    return dequant_redo


def build_add_lost(traits: tuple[CodeTraits, DType, Grouping | None]) -> Any:
    """`y += x @ lost`. A block takes 32 vectors of columns, and its warps some rows."""
    decoder, underflows, row_tiles = Decoder(traits[0]), may_underflow(traits[0].format), Rows(traits[2], 0)
    result = Elements(traits[1])

    @cuda.jit(launch_bounds=COPY_THREADS)
    def dequant_add_lost(
        x: Tensor2, flags: Tensor1, w: QTensor, y: Tensor2, rows: I32, w_rows: I32, groups: Groups
    ) -> None:
        expert, m0, m_end = row_tiles.tile(groups, cuda.blockIdx.z, rows)
        first = i32(expert * w_rows)
        m, k = i32(m0 + cuda.blockIdx.y * _WARPS + warp()), i32((cuda.blockIdx.x * LANES + lane()) * VEC_SIZE)
        acc, values, words = registers(VEC_SIZE, f32), registers(VEC_SIZE, f32), registers(decoder.words, u32)

        # Exit unless some row of the weight is flagged
        flagged, n = i32(0), i32(cuda.threadIdx.x)
        while n < w_rows:
            flagged, n = i32(flagged | _flag.read(at(flags, first + n))), i32(n + COPY_THREADS)
        if not _block_any.in_block(flagged, _smem.votes()):
            return

        # For each row of x, sum its products with the flagged rows' lost vectors, and add that to y
        while m < m_end:
            fill(acc, VEC_SIZE, 0)
            for chunk in range((w_rows + LANES - 1) // LANES):
                n, end = i32(chunk * LANES), min(i32((chunk + 1) * LANES), w_rows)
                any_flag = vote_any(n + lane() < end and _flag.read(at(flags, first + n + lane())) != 0)
                while any_flag and n < end and k < w.columns:
                    decoder.fetch(words, w, i32(first + n), k)
                    decoder.decode(values, words, w, k)
                    if _is_lost(values, underflows):
                        for i in unrolled(VEC_SIZE):
                            acc[i] += _halves.read(at(x, m, n)) * values[i]
                    n = i32(n + 1)
            for i in unrolled(VEC_SIZE):
                if k + i < w.columns:
                    result.write(at(y, m, k + i), result.read(at(y, m, k + i)) + acc[i])
            m = i32(m + cuda.gridDim.y * _WARPS)

    return dequant_add_lost
