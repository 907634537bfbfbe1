"""The gradient of a gated activation. A thread takes the same run of both halves of a row."""

from typing import Any

from numba import cuda

from numbakern.base import dtypes
from numbakern.compiler.language import device, registers, unrolled
from numbakern.compiler.parameters import I64
from numbakern.inline.plans import THREADS
from numbakern.nn.slopes.op import GatedVariant
from numbakern.ptx.arithmetic import divide_wide
from numbakern.tiles.activations import activation_function
from numbakern.tiles.elements import Elements
from numbakern.tiles.rows import Rows
from numbakern.tiles.slopes import times_slope


def build(variant: GatedVariant) -> Any:
    run, computed, elements = variant.run, dtypes.computed_as(variant.dtype), Elements(variant.dtype, variant.run)
    function, sloped = activation_function(variant.activation, computed), times_slope(variant.activation, computed)

    @device
    def locate(matrix: Rows, place: tuple[int, int]) -> int:
        return matrix.address + place[0] * matrix.stride + place[1] * elements.nbytes

    @cuda.jit(launch_bounds=THREADS)
    def gated_backward(gate: Rows, value: Rows, dy: Rows, dgate: Rows, dvalue: Rows, runs: I64, total: I64) -> None:
        position = cuda.blockIdx.x * THREADS + cuda.threadIdx.x
        if position >= total:
            return
        place = divide_wide(position, runs)
        gates, values = registers(run, elements.value), registers(run, elements.value)
        cotangents = registers(run, elements.value)
        elements.load(gates, locate(gate, place))
        elements.load(values, locate(value, place))
        elements.load(cotangents, locate(dy, place))
        for i in unrolled(run):
            gates[i], values[i] = sloped(gates[i], cotangents[i] * values[i]), cotangents[i] * function(gates[i])
        elements.store(locate(dgate, place), gates)
        elements.store(locate(dvalue, place), values)

    return gated_backward
