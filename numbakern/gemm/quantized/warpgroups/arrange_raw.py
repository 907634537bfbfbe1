"""Lays `x` out for codes that are multiplied raw, as the very bytes of the product's stages.

A code that is masked where it lies in a half's low byte is a subnormal number: the code, times the worth of its place,
times the least half. So each pass of a row is scaled to the top of the halves' range, and each element divided by the
worth of its code's place. There are zeros past every edge.

*Notes* follow the elements, each with a float32 for every row: the pass's unit, and each group's sum, which is scaled
as the products are.
"""

from typing import Any

from numba import cuda

from numbakern.base.dtypes import FLOAT32, DType
from numbakern.compiler.language import device, f32, i32, part, registers, reinterpret, unrolled
from numbakern.compiler.parameters import I32, Address, Tensor3
from numbakern.gemm.quantized.arrange import Counters, clear, reading
from numbakern.gemm.quantized.plans.raw import PASS, RAW_GAIN, RAW_TOP, RawLayout
from numbakern.gemm.quantized.plans.unpacking import ARRANGE_THREADS
from numbakern.ptx.arithmetic import divide, maximum, power_of_two
from numbakern.ptx.warp import LANES, lane
from numbakern.tiles.elements import Elements
from numbakern.tiles.reductions import Reduction, add
from numbakern.tiles.swizzled import SwizzledTile

_EACH = PASS // LANES
"""The elements of a lane: two neighbouring pairs for each of the product's four lanes."""
_note, _largest = Elements(FLOAT32), Reduction(device(lambda a, b: maximum(a, b)), FLOAT32)


def build(config: tuple[DType, RawLayout]) -> Any:
    read, layout = reading(config[0]), config[1]
    rows, bits, distance, nbytes = layout.rows, layout.bits, 16 // layout.bits, layout.nbytes
    tile, eight, group_lanes = SwizzledTile(layout.dtype, rows, PASS), Elements(layout.dtype, 8), 8 // layout.groups
    top, gain = f32(2.0 ** RAW_TOP[layout.dtype]), f32(RAW_GAIN[layout.dtype])
    group_sum = Reduction(add, FLOAT32, group_lanes)

    @cuda.jit(launch_bounds=ARRANGE_THREADS)
    def arrange_raw(arranged: Address, x: Tensor3, m: I32, k: I32, counters: Counters) -> None:
        """A warp has one pass of one row."""
        values, largest, total = registers(_EACH, f32), f32(0), f32(0)
        stage, row = divide(cuda.blockIdx.x * (ARRANGE_THREADS // LANES) + (cuda.threadIdx.x >> 5), rows)
        for i in unrolled(_EACH):
            word, within = divide(2 * lane() + (i >> 3), distance)
            column = stage * PASS + (8 * word + (i & 7)) * distance + within
            values[i] = read(x, m, k, row, i32(column))
        clear(counters)
        for i in unrolled(_EACH):
            largest = maximum(largest, abs(values[i]))
        exponent = min(max(reinterpret(_largest.in_warp(largest), i32) >> 23, 1), 253)
        for i in unrolled(_EACH):
            values[i] *= power_of_two(254 - exponent)
            total += values[i]
            values[i] *= top * power_of_two(127 - ((2 * lane() + (i >> 3)) * bits & 7))
        target, total = arranged + stage * nbytes, group_sum.in_warp(total) / gain
        for i in unrolled(2):
            eight.store(target + tile.address(0, row, _EACH * lane() + 8 * i), part(values, 8 * i))

        # The rows of a note are in the order of the lanes that hold them.
        notes = target + tile.nbytes + 4 * ((row >> 1 & 3) * (rows // 4) + (row >> 3) * 2 + (row & 1))
        if lane() == 0:
            _note.write(notes, power_of_two(exponent))
        if lane() % group_lanes == 0:
            _note.write(notes + 4 * rows * (1 + lane() // group_lanes), total)

    return arrange_raw
