"""The table of row tiles, from `offsets`. Expert e has ceil((offsets[e + 1] - offsets[e]) / block_m) of them.

One warp of the first block checks the offsets and writes the table. The other blocks zero the rows of the result that
lie past the last offset. Bad offsets give every expert no rows.
"""

from typing import Any

import numpy as np
from numba import cuda

from numbakern.base.dtypes import INT32, DType
from numbakern.compiler.language import at, device, i32, i64, registers, u32, unrolled
from numbakern.compiler.parameters import I32, I64, Address, Tensor1
from numbakern.gemm.grouped.params import ENTRY_BYTES, TABLE_THREADS, Groups, OffsetFaults
from numbakern.gemm.grouped.scheduler import ENTRY, INDEX
from numbakern.ptx.arithmetic import divide
from numbakern.ptx.warp import LANES, lane
from numbakern.tiles.elements import Elements, assign, fill
from numbakern.tiles.reductions import Reduction
from numbakern.tiles.status import report
from numbakern.tiles.thread_groups import block_group, exclusive_sum, warp_partition

_WARP_MIN = Reduction(device(lambda first, second: min(first, second)), INT32)
_HALFWORD, _VECTOR = Elements(np.dtype(np.uint16)), Elements(np.dtype(np.uint32), 4)


@device
def warp_scan(value: int) -> tuple[int, int]:
    """The sum of `value` over the lanes before this one, and over all."""
    return exclusive_sum(warp_partition(block_group(LANES)), i32(value), 0)


@device
def append_tiles(groups: Groups, listed: int, expert: int, begin: int, end: int, block_m: int) -> int:
    """Each lane of a warp lists its expert's tiles, after the `listed` that the table has. Returns their new number.

    A `block_m` of 0 gives each expert one tile.
    """
    tiles = divide(end - begin + block_m - 1, block_m)[0] if block_m else i32(expert < groups.experts)
    before, total = warp_scan(tiles)
    entry = registers(ENTRY.count, i32)
    for i in range(tiles):
        first = i32(begin + i * block_m)
        assign(entry, (i32(expert), first, i32(min(end, first + block_m) if block_m else end), i32(0)))
        ENTRY.store(groups.table + (1 + listed + before + i) * ENTRY_BYTES, entry)
    return i32(listed + total)


def build(dtype: DType) -> Any:
    element = Elements(dtype)

    @cuda.jit(launch_bounds=TABLE_THREADS)
    def grouped_table(
        offsets: Tensor1,
        groups: Groups,
        rows: I32,
        block_m: I32,
        latest_start: I32,
        result: Address,
        row_bytes: I64,
        faults: OffsetFaults,
    ) -> None:
        if cuda.blockIdx.x > 0:
            used = min(max(offset(offsets, groups.experts), 0), rows)
            zero(result + used * row_bytes, result + rows * row_bytes)
        elif cuda.threadIdx.x < LANES:
            valid, listed, first = are_valid(offsets, groups.experts, rows, latest_start, faults), i32(0), i32(0)
            while first < groups.experts:
                expert = min(first + lane(), groups.experts)
                begin, end = offset(offsets, expert), offset(offsets, min(expert + 1, groups.experts))
                listed = append_tiles(groups, listed, expert, i32(begin * valid), i32(end * valid), block_m)
                first = i32(first + LANES)
            if lane() == 0:
                INDEX.write(groups.table, listed)

    @device
    def offset(offsets: Tensor1, index: int) -> int:
        return i64(element.read(at(offsets, index)))

    @device
    def are_valid(offsets: Tensor1, experts: int, rows: int, latest_start: int, faults: OffsetFaults) -> bool:
        """The warp reports the first offset that is wrong."""
        index = lane()
        while index <= experts:
            value = offset(offsets, index)
            if (
                value < offset(offsets, max(index - 1, 0))
                or value > rows
                or (index == 0 and not 0 <= value <= latest_start)
            ):
                break
            index = i32(index + LANES)
        index = _WARP_MIN.in_warp(index)
        if index <= experts and lane() == 0:
            value, before = offset(offsets, index), offset(offsets, max(index - 1, 0))
            fault = faults.start if index == 0 else faults.order if value < before else faults.end
            report(fault, value, before if value < before else rows)
        return index > experts

    @device
    def zero(begin: int, end: int) -> None:
        """By whole vectors, and by 16 bits where the range cuts one."""
        zeros = registers(_VECTOR.count, u32)
        fill(zeros, _VECTOR.count, 0)
        thread = (cuda.blockIdx.x - 1) * TABLE_THREADS + cuda.threadIdx.x
        address = (begin & -_VECTOR.nbytes) + thread * _VECTOR.nbytes
        while address < end:
            if address >= begin and address + _VECTOR.nbytes <= end:
                _VECTOR.put(address, zeros)
            else:
                for i in unrolled(_VECTOR.nbytes // 2):
                    if begin <= address + 2 * i < end:
                        _HALFWORD.write(address + 2 * i, 0)
            address += (cuda.gridDim.x - 1) * TABLE_THREADS * _VECTOR.nbytes

    return grouped_table
