"""From the summaries of a sequence's segments to the state at which each starts. `segments` has the method."""

from typing import Any

from numba import cuda

from numbakern.compiler.language import Registers, device, i32, registers, shared_memory, unrolled
from numbakern.ptx.arithmetic import divide
from numbakern.scans.recurrent.access import Run, at
from numbakern.scans.recurrent.parameters import Sizes, Stored
from numbakern.scans.recurrent.phases import Phases
from numbakern.scans.recurrent.segments import JOINED_ROWS, MOST_JOINED_KEYS, JoinConfig
from numbakern.tiles.elements import Elements, fill

_BATCH = 16
"""Rows of M whose loads are in flight together."""


def build(config: JoinConfig) -> Any:
    real, dense, rotates, phases = config.dtype.type, config.dense, config.rotates, Phases(config.dtype)
    entry, column, batch = Run(config.dtype), Run(config.dtype, JOINED_ROWS), Run(config.dtype, _BATCH)
    shared_column = Elements(config.dtype, JOINED_ROWS, "shared")

    @device
    def transform(state: Registers, probes: int, stride: int, key: int, keys: int) -> None:
        """S M, for a thread that holds one column of S. `probes` is the top of that column of M."""
        others, factors = registers(JOINED_ROWS, real), registers(_BATCH, real)
        cuda.syncthreads()
        if key < keys:
            shared_column.store(shared_memory() + key * shared_column.nbytes, state)
        cuda.syncthreads()
        fill(state, JOINED_ROWS, real(0))
        first = i32(0)
        while first < keys and key < keys:
            batch.load(factors, probes + first * stride, stride, i32(keys - first))
            for i in unrolled(_BATCH):
                shared_column.load(others, shared_memory() + min(first + i, keys - 1) * shared_column.nbytes)
                for r in unrolled(JOINED_ROWS):
                    state[r] += others[r] * factors[i]
            first = i32(first + _BATCH)

    @cuda.jit(launch_bounds=(MOST_JOINED_KEYS, 1))
    def join_segments(summaries: Stored, starts: Stored, sizes: Sizes) -> None:
        rest, own_slice = divide(cuda.blockIdx.x, sizes.slices)
        sequence, head = divide(rest, sizes.heads)
        row, key = i32(own_slice * JOINED_ROWS), i32(cuda.threadIdx.x)
        rows, stride = i32(sizes.values - row if key < sizes.keys else 0), summaries.matrix.third
        state, local, partner = registers(JOINED_ROWS, real), registers(JOINED_ROWS, real), registers(JOINED_ROWS, real)
        fill(state, JOINED_ROWS, real(0))
        phase, pair = real(0), i32(key >> 1)

        # The first summary began from the initial state, so it is the second segment's start already.
        for segment in range(i32(sizes.segments - 1)):
            index = i32(sequence * (sizes.segments - 1) + segment)
            column.load(local, at(summaries.matrix, index, head, row, key), stride, rows)
            probes = at(summaries.matrix, index, head, sizes.values, key)
            if dense:
                if segment:
                    transform(state, probes, stride, key, sizes.keys)
            else:
                factor = entry.read(probes, (key < sizes.keys) & (segment > 0))
                for r in unrolled(JOINED_ROWS):
                    state[r] *= factor

            # A later summary began from a phase of 0, so its keys are turned on to where the phase really stood.
            if rotates:  # noqa: SIM102 (the outer test is folded away)
                if pair < sizes.pairs:
                    column.load(partner, at(summaries.matrix, index, head, row, i32(key ^ 1)), stride, rows)
                    for r in unrolled(JOINED_ROWS):
                        local[r] = phases.rotate(local[r], partner[r], -phase if key & 1 else phase)[0]
                    phase = phases.wrap(phase + entry.read(at(summaries.phase, index, head, 0, pair), True))
                    if row == 0 and key & 1 == 0:
                        entry.piece.write(at(starts.phase, index, head, 0, pair), phase)
            for r in unrolled(JOINED_ROWS):
                state[r] += local[r]
            column.store(at(starts.matrix, index, head, row, key), starts.matrix.third, rows, state)

    return join_segments
