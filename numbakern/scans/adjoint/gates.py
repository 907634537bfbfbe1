"""The gradients of the gates: z, which gates the output, and the scalars that make up a token's decay and weights."""

import math
from typing import Any, NamedTuple

from numba import cuda

from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.compiler.language import Registers, device, i32, i64, registers, unrolled
from numbakern.compiler.parameters import I32
from numbakern.ptx.arithmetic import divide_wide
from numbakern.scans.adjoint.frame import GATED_RUN, THREADS, Variant
from numbakern.scans.adjoint.problem import SUMS
from numbakern.scans.recurrent.access import Run, at
from numbakern.scans.recurrent.parameters import Tensor, Tokens
from numbakern.scans.recurrent.problem import ABSENT
from numbakern.tiles.activations import activation_function, activation_vjp, sigmoid
from numbakern.tiles.elements import Elements, fill


class Shape(NamedTuple):
    batch: I32
    length: I32
    heads: I32
    last: I32


@device
def _position(shape: Shape, count: int) -> tuple[int, int, int, int]:
    """The thread's batch, token and head, and which of `count` it is there."""
    rest, own = divide_wide(i64(cuda.blockIdx.x) * THREADS + cuda.threadIdx.x, count)
    rest, head = divide_wide(rest, shape.heads)
    batch, token = divide_wide(rest, shape.length)
    return batch, token, head, own


def _sigmoid_for(dtype: DType) -> Any:
    return device(lambda x: 1.0 / (1.0 + math.exp(-x))) if dtype == dtypes.FLOAT64 else sigmoid


def build_output(config: tuple[DType, DType, DType, bool]) -> Any:
    """The dtypes are those of y, of z and of the gradient before the gate, which may take y's place."""
    y_run, z_run, ungated_run = (Run(dtype, GATED_RUN, config[3]) for dtype in config[:3])
    computed = dtypes.computed_as(config[0])
    real, silu, times_silu_slope = (
        computed.type,
        activation_function("silu", computed),
        activation_vjp("silu", computed),
    )

    @cuda.jit(launch_bounds=THREADS)
    def undo_gate(dy: Tensor, z: Tensor, y: Tensor, ungated: Tensor, dz: Tensor, shape: Shape) -> None:
        batch, token, head, run = _position(shape, (shape.last + GATED_RUN - 1) // GATED_RUN)
        first = run * GATED_RUN
        if batch < shape.batch:
            given, gates, outputs = registers(GATED_RUN, real), registers(GATED_RUN, real), registers(GATED_RUN, real)
            valid = i32(shape.last - first)
            y_run.load(given, at(dy, batch, token, head, first), dy.last, valid)
            z_run.load(gates, at(z, batch, token, head, first), z.last, valid)
            y_run.load(outputs, at(y, batch, token, head, first), y.last, valid)
            for i in unrolled(GATED_RUN):
                outputs[i] *= times_silu_slope(gates[i], given[i])
                given[i] *= silu(gates[i])
            ungated_run.store(at(ungated, batch, token, head, first), ungated.last, valid, given)
            z_run.store(at(dz, batch, token, head, first), dz.last, valid, outputs)

    return undo_gate


def build_scalars(variant: Variant) -> Any:
    form = variant.form
    real, logistic, softplus, rotates = (
        form.accumulator.type,
        _sigmoid_for(form.accumulator),
        form.softplus,
        form.rotates,
    )
    entry, record = Elements(form.accumulator), Elements(form.accumulator, SUMS)
    log_decay, dt, dt_bias, blend = (Run(form.type_of(name)) for name in ("log_decay", "dt", "dt_bias", "blend"))
    stepped, blended = form.type_of("dt") != ABSENT, form.type_of("blend") != ABSENT

    @device
    def add_parts(total: Registers, address: int, parts: int) -> None:
        own = registers(SUMS, real)
        fill(total, SUMS, real(0))
        for index in range(parts):
            record.load(own, address + index * record.nbytes)
            for i in unrolled(SUMS):
                total[i] += own[i]

    @device
    def put(gradient: Tensor, batch: int, token: int, head: int, value: float) -> None:
        if gradient.address:
            entry.write(at(gradient, batch, token, head, 0), value)

    @cuda.jit(launch_bounds=THREADS)
    def finish_gates(tokens: Tokens, found: Tokens, sums: Tensor, steps: Tensor, shape: Shape, turning: I32) -> None:
        batch, token, head, _ = _position(shape, 1)
        if batch >= shape.batch:
            return
        total, before, zero, one = registers(SUMS, real), registers(SUMS, real), real(0), real(1)
        add_parts(total, at(sums, batch, token, head, 0), shape.last)
        step, slope, share, dstep, dcarry = one, one, one, zero, zero
        if stepped:
            step = real(dt.read(at(tokens.dt, batch, token, head, 0), True))
            step += real(dt_bias.read(at(tokens.dt_bias, batch, token, head, 0), True))
        if softplus:
            step, slope = (step if step > zero else zero) + math.log1p(math.exp(-abs(step))), logistic(step)
        if blended:
            share = real(blend.read(at(tokens.blend, batch, token, head, 0), True))
        if rotates:
            # The carry of the token before is made of this one's gates. A sequence's last token has none.
            add_parts(before, at(sums, batch, token - 1, head, 0), i32(shape.last if token else 0))
            dcarry = before[2]
            for index in range(turning):
                dstep += entry.read(at(steps, batch, token, head, index))

        # A decay that is 0 has no slope, whatever rounding has left in the sum.
        rate = real(log_decay.read(at(tokens.log_decay, batch, token, head, 0), True))
        dlog, rate = (zero, zero) if math.exp(rate * step) == 0 else (total[0], rate)
        dstep = (dstep + dlog * rate + total[1] * share + dcarry * (one - share)) * slope
        if log_decay.present:
            put(found.log_decay, batch, token, head, dlog * step)
        put(found.dt, batch, token, head, dstep)
        put(found.dt_bias, batch, token, head, dstep)
        put(found.blend, batch, token, head, (total[1] - dcarry) * step)
        put(found.D, batch, token, head, total[3])

    return finish_gates
