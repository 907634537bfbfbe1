"""The kernels of `slots`: the check of `state_indices`, and the gather and scatter of states.

    slots[b] = state_indices[b], or -1 if sequence b is empty or the call has a fault
    gather:  states[b] = pool[slots[b]], or zeros        scatter:  pool[slots[b]] = states[b]

One block checks, with a histogram of the slots in shared memory. The others zero the skipped sequences' outputs.
"""

from typing import Annotated, Any

from numba import cuda

from numbakern.base import dtypes
from numbakern.compiler.language import at, device, i32, i64, part, registers, unrolled
from numbakern.compiler.parameters import I32, Address, Tensor4
from numbakern.ptx.arithmetic import divide, divide_wide
from numbakern.ptx.memory import red_inc_shared
from numbakern.scans.slots import CHECK_LAYOUT, MOST_PARTS, THREAD_VECTORS, THREADS, WINDOW, Indices, MoveConfig, Part
from numbakern.scans.varlen import Varlen
from numbakern.scans.varlen_device import fault_at, read_index, sequence_bounds
from numbakern.tiles import status
from numbakern.tiles.elements import Elements, fill
from numbakern.tiles.reductions import Reduction
from numbakern.tiles.shared import SharedMemory

_SLOT, _COUNT, _HALF = Elements(dtypes.INT32), Elements(dtypes.INT32, 1, "shared"), Elements(dtypes.FLOAT16)
_smem, _minimum = SharedMemory(CHECK_LAYOUT), Reduction(device(lambda a, b: min(a, b)), dtypes.INT32, THREADS)


@device
def slot_of(slots: int, sequence: int) -> int:
    """A sequence's slot, once it has been checked, or -1."""
    return _SLOT.read(slots + sequence * _SLOT.size)


@device
def _named(indices: Indices, sequence: int) -> int:
    """The slot that the caller named, which may be any number."""
    return read_index(at(indices.entries, sequence), indices.is_int64) if indices.entries.address else i64(sequence)


@device
def _first_bad_entry(indices: Indices, sequences: int) -> int:
    """The first of this thread's entries that is out of range or names a slot twice, or else `sequences`."""
    first, window = sequences, i64(0)
    while window == 0 or window < indices.slots:
        for i in unrolled(WINDOW // THREADS):
            _COUNT.write(_smem.counts() + (i * THREADS + cuda.threadIdx.x) * _COUNT.size, 0)
        cuda.syncthreads()
        for sequence in range(cuda.threadIdx.x, sequences, THREADS):
            slot = _named(indices, sequence)
            if slot < -1 or slot >= indices.slots:
                first = min(first, i32(sequence))
            elif window <= slot < window + WINDOW:
                red_inc_shared(_smem.counts() + (slot - window) * _COUNT.size)
        cuda.syncthreads()
        for sequence in range(cuda.threadIdx.x, sequences, THREADS):
            slot = _named(indices, sequence)
            if window <= slot < window + WINDOW and _COUNT.read(_smem.counts() + (slot - window) * _COUNT.size) > 1:
                first = min(first, i32(sequence))
        cuda.syncthreads()
        window += WINDOW
    return first


@device
def _check(slots: int, indices: Indices, varlen: Varlen) -> None:
    first = _first_bad_entry(indices, varlen.sequences)
    if varlen.cu_seqlens:  # the op's own kernel reports a fault in it, which comes first
        for index in range(cuda.threadIdx.x, varlen.sequences + 1, THREADS):
            first = i32(-1) if fault_at(varlen, index)[0] else first
    first = _minimum.in_block(first, _smem.warp_minima())
    if 0 <= first < varlen.sequences and cuda.threadIdx.x == 0:
        slot = _named(indices, first)
        status.report(indices.named_twice if 0 <= slot < indices.slots else indices.out_of_range, slot, indices.slots)
    for sequence in range(cuda.threadIdx.x, varlen.sequences, THREADS):
        runs = first == varlen.sequences and sequence_bounds(varlen, sequence)[2] > 0
        _SLOT.write(slots + sequence * _SLOT.size, _named(indices, sequence) if runs else -1)


def build_check(_: None) -> Any:
    @cuda.jit(launch_bounds=THREADS)
    def check_slots(slots: Address, indices: Indices, varlen: Varlen, tiles: I32) -> None:
        """Without `slots` it only zeros. Each sequence's output has `tiles` blocks for that."""
        if cuda.blockIdx.x == 0:
            if slots:
                _check(slots, indices, varlen)
            return
        sequence, tile = divide(cuda.blockIdx.x - 1, tiles)
        if _named(indices, sequence) == -1:
            (batch, start, length), y = sequence_bounds(varlen, sequence), varlen.result
            first = y.address + (i64(batch) * varlen.length + start) * y.nbytes
            offset = (tile * THREADS + cuda.threadIdx.x) * _HALF.size
            while offset < length * y.nbytes:
                _HALF.write(first + offset, 0)
                offset += tiles * THREADS * _HALF.size

    return check_slots


def build_move(config: MoveConfig) -> Any:
    vec_size = config.vec_size
    sources, targets = Elements(config.source, vec_size), Elements(config.target, vec_size)

    @device
    def vector_at(tensor: Tensor4, array: Part, row: int, vector: int) -> int:
        rest, column = divide_wide(vector, array.columns)
        plane, line = divide_wide(rest, array.rows)
        return at(tensor, row, plane, line, column)

    @cuda.jit(launch_bounds=THREADS)
    def move_slots(
        parts: Annotated[tuple[Part, ...], (Part,) * MOST_PARTS], slots: Address, tiles: I32, gathers: I32
    ) -> None:
        array = parts[0]
        for i in unrolled(MOST_PARTS):  # parameters that were indexed at run time would be copied to local memory
            array = parts[i] if cuda.blockIdx.y == i else array
        sequence, tile = divide(cuda.blockIdx.x, tiles)
        slot, first = slot_of(slots, sequence), tile * THREADS * THREAD_VECTORS + cuda.threadIdx.x
        source_row, target_row = (slot, sequence) if gathers else (sequence, slot)

        values = registers(THREAD_VECTORS * vec_size, sources.value)
        fill(values, THREAD_VECTORS * vec_size, 0)
        for i in unrolled(THREAD_VECTORS):
            if slot >= 0 and first + i * THREADS < array.vectors:
                sources.load(
                    part(values, i * vec_size), vector_at(array.source, array, source_row, first + i * THREADS)
                )
        for i in unrolled(THREAD_VECTORS):
            if target_row >= 0 and first + i * THREADS < array.vectors:
                targets.store(
                    vector_at(array.target, array, target_row, first + i * THREADS), part(values, i * vec_size)
                )

    return move_slots
