"""The conjugate of each element's neighbour along an axis, times a factor. All the arrays are contiguous."""

from typing import Any

from numba import cuda

from numbakern.base import dtypes
from numbakern.compiler.language import registers, unrolled
from numbakern.compiler.parameters import I64, Address
from numbakern.ptx.arithmetic import divide_wide
from numbakern.scans.prefix.backward.op import ROUNDS, THREADS, ShiftConfig
from numbakern.tiles.elements import Elements


def build(config: ShiftConfig) -> Any:
    sources, factors, results = map(Elements, (config.source, config.factor, config.result))
    edges, number = Elements(dtypes.computed_as(config.result)), results.value
    conjugates = config.result.kind == "c"

    @cuda.jit(launch_bounds=THREADS)
    def shift_conjugates(
        result: Address,
        source: Address,
        factor: Address,
        edge: Address,
        offset: I64,
        inner: I64,
        line: I64,
        total: I64,
    ) -> None:
        """Neighbours are `offset` elements apart, and no block of `line` elements reads from another."""
        first = cuda.blockIdx.x * THREADS * ROUNDS + cuda.threadIdx.x
        values, weights = registers(ROUNDS, sources.value), registers(ROUNDS, factors.value)
        for i in unrolled(ROUNDS):
            index = min(first + i * THREADS, total - 1)
            values[i] = sources.read(source + min(max(index + offset, 0), total - 1) * sources.size)
            weights[i] = factors.read(factor + index * factors.size)
        outer, place = divide_wide(first, line)
        for i in unrolled(ROUNDS):
            value, index = number(values[i]), first + i * THREADS
            if place >= line:
                outer, place = divide_wide(index, line)
            if index < total:
                if not 0 <= place + offset < line:
                    own = outer * inner + divide_wide(place, inner)[1]
                    value = number(edges.read(edge + own * edges.size)) if edge else number(0)
                if conjugates:
                    value = value.conjugate()
                value *= weights[i]
                results.write(result + index * results.size, value)
            place += THREADS

    return shift_conjugates
