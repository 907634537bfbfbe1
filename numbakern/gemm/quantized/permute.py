"""The kernels that copy `x` with K permuted, into the order in which a GEMM's threads dequantize the weight.

In each K tile, lane `t` of a quad has vector `t`, of 32 codes, and converts it to 16 pairs. With `d = pair_distance`,

    pair p of vector v holds the columns    k = 32 v + 2 d (p // d) + p % d    and    k + d

The copy has zeros past every edge. In a grouped product it also gathers each row from its token.
"""

from typing import Any

from numba import cuda

from numbakern.base.dtypes import FLOAT32, INT32, DType
from numbakern.compiler.language import device, f32, i32, part, registers, reinterpret, unrolled
from numbakern.compiler.parameters import I32, Address, Tensor3
from numbakern.gemm.grouped.params import Groups
from numbakern.gemm.quantized.dequant import PAIRS
from numbakern.gemm.quantized.params import (
    PERMUTE_THREADS,
    RAW_BLOCK_K,
    RAW_GAIN,
    RAW_TOP_EXPONENT,
    THREAD_K,
    PermuteTraits,
    RawX,
    Semaphores,
    WeightPrefetch,
)
from numbakern.gemm.quantized.rows import Rows
from numbakern.ptx import tma
from numbakern.ptx.arithmetic import divide, maximum, power_of_two
from numbakern.ptx.warp import LANES, lane
from numbakern.tiles.accumulator import fragment_row, quad_lane
from numbakern.tiles.elements import Elements
from numbakern.tiles.lanes import group_in_warp, lane_in_group, warp_index
from numbakern.tiles.reductions import Reduction, add
from numbakern.tiles.swizzled import SwizzledTile

_int32, _float32, _prefetch_box = Elements(INT32), Elements(FLOAT32), tma.prefetch(2)
_warp_max = Reduction(device(lambda a, b: maximum(a, b)), FLOAT32)


@device
def _clear(semaphores: Semaphores) -> None:
    if cuda.blockIdx.x == 0 and cuda.threadIdx.x < semaphores.blocks:
        _int32.write(semaphores.address + _int32.size * cuda.threadIdx.x, 0)


@device
def _read(element: Elements, x: Tensor3, row: int, exists: bool, k: int, column: int) -> float:
    """An element as float32, or zero past an edge. `row` is in `x` even if the copy's row does not exist."""
    value = element.read(x.address + row * x.strides[1] + min(column, k - 1) * x.strides[2])
    return f32(value) if exists & (column < k) else f32(0)


def _permutation(traits: PermuteTraits, coords: Any) -> Any:
    """Each thread stores the next 4 pairs of the copy, which are of one row. `coords(i)` gives `v` and `p` of each."""
    element, output, distance = Elements(traits.x_dtype), Elements(traits.dtype, 8), traits.pair_distance
    rows = Rows(traits.grouping, 1)

    @device
    def permute(permuted: int, x: Tensor3, m: int, k: int, row: int, k_tile: int, groups: Groups) -> None:
        values, source = registers(8, f32), rows.x_row(groups, min(row, m - 1), m)
        for i in unrolled(8):
            vector, pair = coords(i >> 1)
            column = pair // distance * 2 * distance + pair % distance + (i & 1) * distance
            values[i] = _read(element, x, source, row < m, k, (4 * k_tile + vector) * THREAD_K + column)
        output.store(permuted + (cuda.blockIdx.x * PERMUTE_THREADS + cuda.threadIdx.x) * output.nbytes, values)

    return permute


def build_fragments(traits: PermuteTraits) -> Any:
    """dequant_mma.py takes (8 rows, K tile, quarter of a vector, lane, 4 pairs), so that a warp loads 512 bytes.

    Each row tile starts at a multiple of `block_m`.
    """
    permute = _permutation(traits, device(lambda i: (quad_lane(), 4 * warp_index() + i)))
    rows, grouped = Rows(traits.grouping, 8), traits.grouping is not None

    @cuda.jit(launch_bounds=PERMUTE_THREADS)
    def permute_fragments(
        permuted: Address, x: Tensor3, m: I32, k: I32, k_tiles: I32, block_m: I32, groups: Groups
    ) -> None:
        eighth, k_tile = divide(cuda.blockIdx.x, k_tiles)
        tile_m, within = divide(8 * eighth, block_m) if grouped else (eighth, i32(0))
        if not rows.is_unused(groups, tile_m):
            _, m0, m_end = rows.tile(groups, tile_m, m)
            permute(permuted, x, m_end, k, m0 + within + fragment_row(), k_tile, groups)

    return permute_fragments


def build_rows(traits: PermuteTraits) -> Any:
    """dequant_wgmma.py takes (row, K tile, pair, vector), which is a plain matrix."""
    permute = _permutation(traits, device(lambda i: (i, lane_in_group(PAIRS))))

    @cuda.jit(launch_bounds=PERMUTE_THREADS)
    def permute_rows(
        permuted: Address,
        x: Tensor3,
        m: I32,
        k: I32,
        k_tiles: I32,
        prefetch: WeightPrefetch,
        semaphores: Semaphores,
        groups: Groups,
    ) -> None:
        # Prepare for the GEMM: clear its semaphores, and ask L2 for its first codes
        _clear(semaphores)
        if cuda.threadIdx.x == 0:
            tile_n = i32(cuda.blockIdx.x)
            while tile_n < prefetch.tiles_n:
                _prefetch_box(prefetch.codes, prefetch.first_byte, tile_n * prefetch.block_n)
                tile_n = i32(tile_n + cuda.gridDim.x)
        row, k_tile = divide(cuda.blockIdx.x * (PERMUTE_THREADS // PAIRS) + divide(cuda.threadIdx.x, PAIRS)[0], k_tiles)
        permute(permuted, x, m, k, row, k_tile, groups)

    return permute_rows


def build_raw(traits: tuple[DType, RawX]) -> Any:
    """raw_wgmma.py takes the very bytes of its stages of `x`, swizzle included. A warp writes one row of one stage.

    A code that is masked where it lies in a half's low byte is a subnormal number: `code << shift` times the least
    half. So the row is scaled to the top of the halves' range, and each element is divided by its code's `1 << shift`.
    The row's scale follows the elements, and then each group's sum of `x`, scaled as the products are.
    """
    element, layout = Elements(traits[0]), traits[1]
    block_m, bits, distance, stage_bytes = layout.block_m, layout.bits, 16 // layout.bits, layout.nbytes
    tile, output = SwizzledTile(layout.dtype, block_m, RAW_BLOCK_K), Elements(layout.dtype, 8)
    top, gain = f32(2.0 ** RAW_TOP_EXPONENT[layout.dtype]), f32(RAW_GAIN[layout.dtype])
    # A lane has two neighbouring pairs for each lane of the GEMM's quads.
    count, group_lanes = RAW_BLOCK_K // LANES, 8 // layout.groups
    group_sum = Reduction(add, FLOAT32, group_lanes)

    @cuda.jit(launch_bounds=PERMUTE_THREADS)
    def permute_raw(permuted: Address, x: Tensor3, m: I32, k: I32, semaphores: Semaphores) -> None:
        values, absmax, x_sum = registers(count, f32), f32(0), f32(0)
        k_block, row = divide(cuda.blockIdx.x * (PERMUTE_THREADS // LANES) + warp_index(), block_m)

        # Gather
        for i in unrolled(count):
            word, pair = divide(2 * lane() + (i >> 3), distance)
            column = k_block * RAW_BLOCK_K + (8 * word + (i & 7)) * distance + pair
            values[i] = _read(element, x, min(row, m - 1), row < m, k, i32(column))
        _clear(semaphores)

        # Scale by powers of two, and store
        for i in unrolled(count):
            absmax = maximum(absmax, abs(values[i]))
        exponent = min(max(reinterpret(_warp_max.in_warp(absmax), i32) >> 23, 1), 253)
        for i in unrolled(count):
            values[i] *= power_of_two(254 - exponent)
            x_sum += values[i]
            values[i] *= top * power_of_two(127 - ((2 * lane() + (i >> 3)) * bits & 7))
        stage, x_sum = permuted + k_block * stage_bytes, group_sum.in_warp(x_sum) / gain
        for i in unrolled(2):
            output.store(stage + tile.address(0, row, count * lane() + 8 * i), part(values, 8 * i))

        # Store the scale and the sums, with the rows in the order of the GEMM's column vectors
        stats = stage + tile.nbytes + 4 * ((row >> 1 & 3) * (block_m // 4) + (row >> 3) * 2 + (row & 1))
        if lane() == 0:
            _float32.write(stats, power_of_two(exponent))
        if lane_in_group(group_lanes) == 0:
            _float32.write(stats + 4 * block_m * (1 + group_in_warp(group_lanes)), x_sum)

    return permute_raw
