"""The last step of `moe`: each token gathers its experts' rows, and adds them up in the order of its choices.

    y[t] = sum over j of weights[t, j] * rows[positions[t, j]],  leaving out each j whose choice is -1

A thread takes one vector of a token, and has the loads of up to 8 rows in flight. This kernel also reports a choice
that is out of range, which every kernel before it has skipped.
"""

from typing import Any

from numba import cuda

from numbakern.base import dtypes
from numbakern.compiler.language import at, i32, part, registers, u32, unrolled
from numbakern.compiler.parameters import I32, Address, Tensor1, Tensor2
from numbakern.gemm.grouped.params import COMBINE_THREADS, CombineConfig
from numbakern.gemm.grouped.scheduler import INDEX, Choices
from numbakern.ptx import memory
from numbakern.ptx.arithmetic import divide
from numbakern.tiles.elements import Elements, fill
from numbakern.tiles.status import report

_IN_FLIGHT = 8
_SCALE = Elements(dtypes.FLOAT32)


def build(config: CombineConfig) -> Any:
    width, is_sorted, scaled = config.vector_width, config.sorted, config.scaled
    value = dtypes.computed_as(config.dtype).type
    result, row = Elements(config.dtype, width), Elements(config.rows, width, hints=memory.READ_ONCE)
    weight, reader, lowest = Elements(config.weights), Choices(config.experts), -(config.experts.kind == "i")

    @cuda.jit(launch_bounds=COMBINE_THREADS)
    def moe_combine(
        y: Tensor1,
        rows: Tensor1,
        weights: Tensor2,
        choices: Tensor2,
        positions: Address,
        scales: Address,
        columns: I32,
        blocks_per_token: I32,
        top_k: I32,
        experts: I32,
        fault: Address,
    ) -> None:
        token, block = divide(cuda.blockIdx.x, blocks_per_token)
        column = i32((block * COMBINE_THREADS + cuda.threadIdx.x) * width)
        acc, values = registers(width, value), registers(width, row.value)
        words, factors = registers(_IN_FLIGHT * row.words, u32), registers(_IN_FLIGHT, value)
        sources = registers(_IN_FLIGHT, i32)
        fill(acc, width, 0)
        for first in range(0, top_k, _IN_FLIGHT):
            # Look up the rows. One that is left out gets -1, and adds 0 * 0
            for i in unrolled(_IN_FLIGHT):
                j = min(i32(first + i), i32(top_k - 1))
                choice, factor = reader.read(at(choices, token, j)), value(weight.read(at(weights, token, j)))
                source = INDEX.read(positions + 4 * (token * top_k + j)) if is_sorted else i32(token * top_k + j)
                used = (first + i < top_k) & (choice >= 0) & (choice < experts) & (column < columns)
                sources[i], factors[i] = source if used else i32(-1), factor if used else value(0)

            # Load them, and add them
            fill(words, _IN_FLIGHT * row.words, 0)
            for i in unrolled(_IN_FLIGHT):
                if sources[i] >= 0:
                    row.fetch(part(words, i * row.words), at(rows, sources[i]) + column * row.size)
                    if scaled:
                        factors[i] *= _SCALE.read(scales + 4 * sources[i])
            for i in unrolled(_IN_FLIGHT):
                row.unpack(values, part(words, i * row.words))
                for c in unrolled(width):
                    acc[c] += factors[i] * value(values[c])
        if column < columns:
            result.store(at(y, token) + column * result.size, acc)

        # Check the choices
        j = i32(cuda.threadIdx.x)
        while block == 0 and j < top_k:
            choice = reader.read(at(choices, token, j))
            if choice < lowest or choice >= experts:
                report(fault, choice, experts - 1)
            j = i32(j + COMBINE_THREADS)

    return moe_combine
