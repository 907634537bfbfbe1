"""`counts[b]` is how many of the ids equal b. Ids outside the bins are skipped.

The blocks are persistent. Where the bins fit in shared memory, each block counts into its own copy of them
(privatization) and adds that to the result at its end. Integers add exactly, so the atomics may come in any order.
"""

from typing import Any

from numba import cuda

from numbakern.arrays.binning.plans import THREADS, CountConfig, count_layout
from numbakern.base import dtypes
from numbakern.call.view import VECTOR_BYTES
from numbakern.compiler.language import device, i32, i64, part, registers, u32, u64, unrolled
from numbakern.compiler.parameters import I64, Address
from numbakern.ptx.memory import red_add_wide, red_inc_shared
from numbakern.tiles.elements import Elements
from numbakern.tiles.shared import SharedMemory

_COUNTER = Elements(dtypes.UINT32, 1, "shared")
_IN_FLIGHT = 4
smem = SharedMemory(count_layout(bins=0))  # no address depends on their number


def build(config: CountConfig) -> Any:
    vector, private = Elements(config.dtype, VECTOR_BYTES // config.dtype.itemsize), config.private

    @device
    def count(counts: int, bins: int, value: int) -> None:
        if u64(i64(value)) < u64(bins):
            if private:
                red_inc_shared(smem.counters(i32(value)))
            else:
                red_add_wide(counts + 8 * i64(value), 1)

    @cuda.jit(launch_bounds=(THREADS, 1))
    def bincount(ids: Address, counts: Address, size: I64, bins: I64) -> None:
        if private:
            for index in range(cuda.threadIdx.x, bins, THREADS):
                _COUNTER.write(smem.counters(index), 0)
            cuda.syncthreads()

        # Whole vectors, and then the elements after the last
        words, values = registers(_IN_FLIGHT * vector.words, u32), registers(vector.count, vector.value)
        vectors, first = size // vector.count, cuda.blockIdx.x * (THREADS * _IN_FLIGHT) + cuda.threadIdx.x
        while first < vectors:
            for i in unrolled(_IN_FLIGHT):
                vector.fetch(part(words, i * vector.words), ids + min(first + i * THREADS, vectors - 1) * VECTOR_BYTES)
            for i in unrolled(_IN_FLIGHT):
                vector.unpack(values, part(words, i * vector.words))
                if first + i * THREADS < vectors:
                    for j in unrolled(vector.count):
                        count(counts, bins, values[j])
            first += cuda.gridDim.x * (THREADS * _IN_FLIGHT)
        last = vectors * vector.count + cuda.threadIdx.x
        if cuda.blockIdx.x == 0 and last < size:
            count(counts, bins, vector.read(ids + last * vector.size))

        if private:
            cuda.syncthreads()
            for index in range(cuda.threadIdx.x, bins, THREADS):
                found = _COUNTER.read(smem.counters(index))
                if found:
                    red_add_wide(counts + 8 * index, found)

    return bincount
