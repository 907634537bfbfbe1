"""The gradients of the gates, by two elementwise kernels.

The output's gate, with o before it:   dz = do * o * silu'(z),   do = do * silu(z)
The scalars, from the core's dg, dweight and dcarry, with a thread for each token and head:

    dlog_decay = dg * Δ,    dbeta = (dweight - dcarry) * Δ
    dΔ = dg * log_decay + dweight * beta + dcarry * (1 - beta) + (the angles' part),    or 0 if Δ was clipped
"""

import math
from typing import Any

from numba import cuda

from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.compiler.language import Registers, at, device, i32, i64, registers, unrolled
from numbakern.compiler.parameters import I32, Tensor4
from numbakern.ptx.arithmetic import divide_wide
from numbakern.scans.linear_attention.access import Run
from numbakern.scans.linear_attention.layouts import AUX_THREADS, GATE_RUN, AuxConfig, OutputGateConfig
from numbakern.scans.linear_attention.problem import ABSENT, SUMS, Shape, Tokens
from numbakern.scans.linear_attention.recurrence import Recurrence
from numbakern.tiles.activations import activation_function, activation_vjp, sigmoid
from numbakern.tiles.elements import Elements, fill


@device
def _position(shape: Shape, count: int) -> tuple[int, int, int, int]:
    """The thread's batch, token and head, and which of `count` it is there."""
    rest, index = divide_wide(i64(cuda.blockIdx.x) * AUX_THREADS + cuda.threadIdx.x, count)
    rest, head = divide_wide(rest, shape.heads)
    batch, token = divide_wide(rest, shape.length)
    return batch, token, head, index


def _sigmoid_for(dtype: DType) -> Any:
    return device(lambda x: 1.0 / (1.0 + math.exp(-x))) if dtype == dtypes.FLOAT64 else sigmoid


def build_output_gate(config: OutputGateConfig) -> Any:
    o_run, z_run, ungated_run = (Run(dtype, GATE_RUN, config.vectors) for dtype in (config.o, config.z, config.ungated))
    computed, narrow = dtypes.computed_as(config.o), config.o == dtypes.FLOAT16
    real, silu, silu_vjp = computed.type, activation_function("silu", computed), activation_vjp("silu", computed)

    @cuda.jit(launch_bounds=AUX_THREADS)
    def output_gate_bwd(do: Tensor4, z: Tensor4, o: Tensor4, ungated: Tensor4, dz: Tensor4, shape: Shape) -> None:
        batch, token, head, run = _position(shape, (shape.columns + GATE_RUN - 1) // GATE_RUN)
        first = run * GATE_RUN
        if batch < shape.batch:
            given, gates, outputs = registers(GATE_RUN, real), registers(GATE_RUN, real), registers(GATE_RUN, real)
            valid = i32(shape.columns - first)
            o_run.load(given, at(do, batch, token, head, first), do.strides[3], valid)
            z_run.load(gates, at(z, batch, token, head, first), z.strides[3], valid)
            o_run.load(outputs, at(o, batch, token, head, first), o.strides[3], valid)
            for i in unrolled(GATE_RUN):
                outputs[i] *= silu_vjp(gates[i], given[i])
                given[i] *= silu(gates[i])
                if narrow:  # o may have overflowed where dz would not. The NaN that this leaves asks for the retry
                    given[i] += real(0) * outputs[i]
            ungated_run.store(at(ungated, batch, token, head, first), ungated.strides[3], valid, given)
            z_run.store(at(dz, batch, token, head, first), dz.strides[3], valid, outputs)

    return output_gate_bwd


def build_scalar_gates(config: AuxConfig) -> Any:
    traits = Recurrence.of(config.traits)
    real, logistic = traits.accumulator.type, _sigmoid_for(traits.accumulator)
    softplus, clips, rotates = traits.softplus, traits.dt_limit is not None, traits.rotates
    entry, record = Elements(traits.accumulator), Elements(traits.accumulator, SUMS)
    log_decay, dt, dt_bias, beta = (Run(traits.type_of(name)) for name in ("log_decay", "dt", "dt_bias", "beta"))
    has_dt, has_beta = traits.type_of("dt") != ABSENT, traits.type_of("beta") != ABSENT

    @device
    def sum_partials(summed: Registers, address: int, count: int) -> None:
        partial = registers(SUMS, real)
        fill(summed, SUMS, real(0))
        for index in range(count):
            record.load(partial, address + index * record.nbytes)
            for i in unrolled(SUMS):
                summed[i] += partial[i]

    @device
    def store(gradient: Tensor4, batch: int, token: int, head: int, value: float) -> None:
        if gradient.address:
            entry.write(at(gradient, batch, token, head, 0), value)

    @cuda.jit(launch_bounds=AUX_THREADS)
    def scalar_gates_bwd(
        tokens: Tokens, grads: Tokens, sums: Tensor4, ddt_partials: Tensor4, shape: Shape, groups: I32
    ) -> None:
        batch, token, head, _ = _position(shape, 1)
        if batch >= shape.batch:
            return
        summed, before, zero, one = registers(SUMS, real), registers(SUMS, real), real(0), real(1)
        sum_partials(summed, at(sums, batch, token, head, 0), shape.columns)
        delta, derivative, beta_value, ddelta, dcarry = one, one, one, zero, zero
        if has_dt:
            delta = real(dt.read(at(tokens.dt, batch, token, head, 0), True))
            delta += real(dt_bias.read(at(tokens.dt_bias, batch, token, head, 0), True))
        if softplus:
            delta, derivative = traits.activated(delta), logistic(delta)
        unclipped, delta = delta, traits.clipped(delta)
        if has_beta:
            beta_value = real(beta.read(at(tokens.beta, batch, token, head, 0), True))
        if rotates:
            # The carry of the token before is made of this one's gates. A sequence's last token has none.
            sum_partials(before, at(sums, batch, token - 1, head, 0), i32(shape.columns if token else 0))
            dcarry = before[2]
            for index in range(groups):
                ddelta += entry.read(at(ddt_partials, batch, token, head, index))

        # A decay that is 0 has no gradient, whatever rounding has left in the sum.
        rate = real(log_decay.read(at(tokens.log_decay, batch, token, head, 0), True))
        dg, rate = (zero, zero) if math.exp(rate * delta) == 0 else (summed[0], rate)
        ddelta = (ddelta + dg * rate + summed[1] * beta_value + dcarry * (one - beta_value)) * derivative
        if clips:
            ddelta = zero if unclipped < delta or unclipped > delta else ddelta
        if log_decay.present:
            store(grads.log_decay, batch, token, head, dg * delta)
        store(grads.dt, batch, token, head, ddelta)
        store(grads.dt_bias, batch, token, head, ddelta)
        store(grads.beta, batch, token, head, (summed[1] - dcarry) * delta)
        store(grads.D, batch, token, head, summed[3])

    return scalar_gates_bwd
