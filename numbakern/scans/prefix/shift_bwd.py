"""The elementwise part of `linear_recurrence`'s gradient. All the arrays are contiguous.

result[t] = conj(source[t + by]) * factor[t],    where the source is `edge`, or 0, past the end of the axis
"""

from typing import Any

from numba import cuda

from numbakern.base import dtypes
from numbakern.compiler.language import registers, unrolled
from numbakern.compiler.parameters import I64, Address
from numbakern.ptx.arithmetic import divide_wide
from numbakern.scans.prefix.plans import SHIFT_ROUNDS, THREADS, ShiftTraits
from numbakern.tiles.elements import Elements


def build(traits: ShiftTraits) -> Any:
    sources, factors, results = map(Elements, (traits.source, traits.factor, traits.result))
    edges, number = Elements(dtypes.computed_as(traits.result)), results.value
    conjugates = traits.result.kind == "c"

    @cuda.jit(launch_bounds=THREADS)
    def shift_conjugates(
        result: Address,
        source: Address,
        factor: Address,
        edge: Address,
        offset: I64,
        inner: I64,
        line: I64,
        size: I64,
    ) -> None:
        """Neighbours are `offset` elements apart, and no block of `line` elements reads from another."""
        # Start every load, at a clamped index
        first = cuda.blockIdx.x * THREADS * SHIFT_ROUNDS + cuda.threadIdx.x
        values, weights = registers(SHIFT_ROUNDS, sources.value), registers(SHIFT_ROUNDS, factors.value)
        for i in unrolled(SHIFT_ROUNDS):
            index = min(first + i * THREADS, size - 1)
            values[i] = sources.read(source + min(max(index + offset, 0), size - 1) * sources.size)
            weights[i] = factors.read(factor + index * factors.size)
        # Replace a neighbour that lies past the end, multiply and store
        outer, in_line = divide_wide(first, line)
        for i in unrolled(SHIFT_ROUNDS):
            value, index = number(values[i]), first + i * THREADS
            if in_line >= line:
                outer, in_line = divide_wide(index, line)
            if index < size:
                if not 0 <= in_line + offset < line:
                    edge_index = outer * inner + divide_wide(in_line, inner)[1]
                    value = number(edges.read(edge + edge_index * edges.size)) if edge else number(0)
                if conjugates:
                    value = value.conjugate()
                value *= weights[i]
                results.write(result + index * results.size, value)
            in_line += THREADS

    return shift_conjugates
