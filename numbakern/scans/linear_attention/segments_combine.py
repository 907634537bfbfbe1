"""From the summaries of a sequence's segments to the state at which each starts, as `plans` describes:

    h[s + 1] = h[s] @ M[s] + L[s]

A block takes 8 rows of one head's state through the segments in order, with a thread for each key.
"""

from typing import Any

from numba import cuda

from numbakern.compiler.language import Registers, at, device, i32, registers, shared_memory, unrolled
from numbakern.ptx.arithmetic import divide
from numbakern.scans.linear_attention.access import FLAG, Run, flag_at, is_skipped
from numbakern.scans.linear_attention.layouts import COMBINE_ROWS, MOST_COMBINED_KEYS, CombineConfig
from numbakern.scans.linear_attention.problem import Retry, Sizes, StateTensors
from numbakern.scans.linear_attention.recurrence import Phases
from numbakern.tiles.elements import Elements, fill

_BATCH = 16
"""The rows of M whose loads are in flight together."""


def build(config: CombineConfig) -> Any:
    real, dense, rotates, phases = config.dtype.type, config.dense, config.rotates, Phases(config.dtype)
    entry, column, batch = Run(config.dtype), Run(config.dtype, COMBINE_ROWS), Run(config.dtype, _BATCH)
    shared_column = Elements(config.dtype, COMBINE_ROWS, "shared")

    @device
    def transform(h: Registers, probes: int, stride: int, key: int, keys: int) -> None:
        """h = h @ M, for a thread that holds one column of h. `probes` is the top of that column of M."""
        others, factors = registers(COMBINE_ROWS, real), registers(_BATCH, real)
        cuda.syncthreads()
        if key < keys:
            shared_column.store(shared_memory() + key * shared_column.nbytes, h)
        cuda.syncthreads()
        fill(h, COMBINE_ROWS, real(0))
        first = i32(0)
        while first < keys and key < keys:
            batch.load(factors, probes + first * stride, stride, i32(keys - first))
            for i in unrolled(_BATCH):
                shared_column.load(others, shared_memory() + min(first + i, keys - 1) * shared_column.nbytes)
                for r in unrolled(COMBINE_ROWS):
                    h[r] += others[r] * factors[i]
            first = i32(first + _BATCH)

    @cuda.jit(launch_bounds=(MOST_COMBINED_KEYS, 1))
    def segments_combine(summaries: StateTensors, starts: StateTensors, sizes: Sizes, retry: Retry) -> None:
        rest, tile = divide(cuda.blockIdx.x, sizes.tiles)
        sequence, head = divide(rest, sizes.heads)
        row, key = i32(tile * COMBINE_ROWS), i32(cuda.threadIdx.x)
        index = i32(key if tile == 0 else retry.failed.per_head)
        while index < retry.failed.per_head:  # clear the flags that the last pass's segments share
            FLAG.write(flag_at(retry.failed, sizes.heads, sequence, head, index), 0)
            index = i32(index + cuda.blockDim.x)
        if is_skipped(retry.only, sizes.heads, sequence, head):
            return
        rows, stride = i32(sizes.dim_v - row if key < sizes.dim_k else 0), summaries.matrix.strides[2]
        h, local, partner = registers(COMBINE_ROWS, real), registers(COMBINE_ROWS, real), registers(COMBINE_ROWS, real)
        fill(h, COMBINE_ROWS, real(0))
        phase, pair = real(0), i32(key >> 1)

        # The first summary began from the initial state, so it is the second segment's start already.
        for segment in range(i32(sizes.segments - 1)):
            index = i32(sequence * (sizes.segments - 1) + segment)
            column.load(local, at(summaries.matrix, index, head, row, key), stride, rows)
            probes = at(summaries.matrix, index, head, sizes.dim_v, key)
            if dense:
                if segment:
                    transform(h, probes, stride, key, sizes.dim_k)
            else:
                factor = entry.read(probes, (key < sizes.dim_k) & (segment > 0))
                for r in unrolled(COMBINE_ROWS):
                    h[r] *= factor

            # A later summary began from a phase of 0, so its keys are rotated on to where the phase really stood.
            if rotates:  # noqa: SIM102 (the outer test is folded away)
                if pair < sizes.pairs:
                    column.load(partner, at(summaries.matrix, index, head, row, i32(key ^ 1)), stride, rows)
                    for r in unrolled(COMBINE_ROWS):
                        local[r] = phases.rotate(local[r], partner[r], -phase if key & 1 else phase)[0]
                    phase = phases.wrap(phase + entry.read(at(summaries.phase, index, head, 0, pair), True))
                    if row == 0 and key & 1 == 0:
                        entry.access.write(at(starts.phase, index, head, 0, pair), phase)
            for r in unrolled(COMBINE_ROWS):
                h[r] += local[r]
            column.store(at(starts.matrix, index, head, row, key), starts.matrix.strides[2], rows, h)

    return segments_combine
