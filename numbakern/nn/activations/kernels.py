"""The activations' kernels, forward and backward. For an activation f:

    y = f(x)                 dx = dy * f'(x)
    y = f(gate) * value      dgate = dy * value * f'(gate),  dvalue = dy * f(gate)      (SwiGLU and GeGLU)

Each thread takes one 16-byte vector of each operand. All but the last gradient are functions of the elementwise kernel.
"""

from typing import TYPE_CHECKING, Any

from numba import cuda

from numbakern.base import dtypes
from numbakern.compiler.language import at, device, registers, unrolled
from numbakern.compiler.parameters import I64, Tensor1
from numbakern.inline.elementwise_kernel import elementwise_kernel
from numbakern.inline.plans import THREADS
from numbakern.ptx.arithmetic import divide_wide
from numbakern.tiles.activations import activation_function, activation_vjp
from numbakern.tiles.elements import Elements

if TYPE_CHECKING:
    from numbakern.nn.activations.grad import GatedConfig


def build_forward(config: Any) -> Any:
    name, gated = config.operation
    f = activation_function(name, dtypes.computed_as(config.results[0]))
    return elementwise_kernel(config, device(lambda gate, value: f(gate) * value) if gated else f)


def build_backward(config: Any) -> Any:
    """`dy * f'(x)`, or in a forward pass that saves the derivative, `f(x) + residual` and `f'(x)`."""
    name, forward = config.operation
    dtype = dtypes.computed_as(config.sources[0].given)
    f, vjp, one = activation_function(name, dtype), activation_vjp(name, dtype), dtype.type(1)
    return elementwise_kernel(config, device(lambda x, residual: (f(x) + residual, vjp(x, one))) if forward else vjp)


def build_gated_backward(config: "GatedConfig") -> Any:
    vec_size, computed, vec = config.vec_size, dtypes.computed_as(config.dtype), Elements(config.dtype, config.vec_size)
    f, vjp = activation_function(config.activation, computed), activation_vjp(config.activation, computed)

    @cuda.jit(launch_bounds=THREADS)
    def gated_backward(
        gate: Tensor1, value: Tensor1, dy: Tensor1, dgate: Tensor1, dvalue: Tensor1, per_row: I64, num_vectors: I64
    ) -> None:
        index = cuda.blockIdx.x * THREADS + cuda.threadIdx.x
        if index >= num_vectors:
            return
        row, vector = divide_wide(index, per_row)
        gates, values = registers(vec_size, vec.value), registers(vec_size, vec.value)
        dys = registers(vec_size, vec.value)
        vec.load(gates, at(gate, row) + vector * vec.nbytes)
        vec.load(values, at(value, row) + vector * vec.nbytes)
        vec.load(dys, at(dy, row) + vector * vec.nbytes)
        for i in unrolled(vec_size):
            gates[i], values[i] = vjp(gates[i], dys[i] * values[i]), dys[i] * f(gates[i])
        vec.store(at(dgate, row) + vector * vec.nbytes, gates)
        vec.store(at(dvalue, row) + vector * vec.nbytes, values)

    return gated_backward
