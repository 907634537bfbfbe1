"""The second step of a compaction. For each element i that the mask selects, with r selected before it:

    compress: compact[r] = x[i]        expand: x[i] = compact[r]        positions: compact[r] = i // inner % extent

A warp takes a span, 32 consecutive elements at a time, so that its accesses are coalesced on both sides.
"""

from typing import Any

from numba import cuda

from numbakern.arrays.compaction.params import SPAN, THREADS, PackedMask, SelectConfig
from numbakern.base import dtypes
from numbakern.compiler.language import at, i32, part, registers, u32, unrolled
from numbakern.compiler.parameters import I64, Address, Tensor1
from numbakern.ptx.arithmetic import divide_wide
from numbakern.ptx.warp import LANES, lane, lanemask_lt, shfl
from numbakern.tiles.elements import Elements
from numbakern.tiles.status import report
from numbakern.tiles.thread_groups import block_group, exclusive_sum, warp_partition

_WORD, _RANK = Elements(dtypes.UINT32), Elements(dtypes.INT64)
_shfl_pair = shfl("idx", 2)


def build(config: SelectConfig) -> Any:
    unit, compresses, expands = Elements(config.unit), config.mode == "compress", config.mode == "expand"
    in_flight = 1 if config.mode == "positions" else 16 // max(unit.words // 2, 1)

    @cuda.jit(launch_bounds=THREADS)
    def select_masked(
        packed: PackedMask,
        x: Tensor1,
        compact: Tensor1,
        spans: I64,
        count: I64,
        inner: I64,
        extent: I64,
        fault: Address,
    ) -> None:
        """With a `fault`, `compact` must have as many elements as are selected. They come in groups of `inner`."""
        span = cuda.blockIdx.x * THREADS + cuda.threadIdx.x >> 5
        if span >= spans:
            return
        if expands and fault and _RANK.read(packed.ranks + spans * _RANK.size) != count:
            if span == 0:
                selected = _RANK.read(packed.ranks + spans * _RANK.size)
                report(fault, divide_wide(count, inner)[0], divide_wide(selected, inner)[0])
            return

        # Each lane holds a word of the mask, and the rank in the span at which it starts
        own, shared = registers(2, u32), registers(2, u32)
        own[0] = _WORD.read(packed.words + (span * LANES + lane()) * _WORD.size)
        start = at(compact, _RANK.read(packed.ranks + span * _RANK.size))
        own[1], total = exclusive_sum(warp_partition(block_group(THREADS)), i32(cuda.popc(own[0])), 0)

        # Move, with several loads in flight
        values, ranks, word = registers(in_flight * unit.words, u32), registers(in_flight, i32), i32(0)
        while word < LANES and total:
            position = span * SPAN + word * LANES + lane()
            for i in unrolled(in_flight):
                _shfl_pair(shared, own, word + i)
                rank = i32(shared[1] + cuda.popc(u32(shared[0] & lanemask_lt())))
                ranks[i] = rank if shared[0] & u32(lanemask_lt() + 1) else -1
                if ranks[i] >= 0 and (compresses or expands):
                    source = at(x, position + i * LANES) if compresses else start + rank * compact.strides[0]
                    unit.fetch(part(values, i * unit.words), source)
            for i in unrolled(in_flight):
                if ranks[i] >= 0:
                    target = at(x, position + i * LANES) if expands else start + ranks[i] * compact.strides[0]
                    if compresses or expands:
                        unit.put(target, part(values, i * unit.words))
                    elif extent:
                        _RANK.write(target, divide_wide(divide_wide(position, inner)[0], extent)[1])
                    else:
                        _RANK.write(target, position)
            word = i32(word + in_flight)

    return select_masked
