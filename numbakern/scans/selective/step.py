"""One token of Mamba-1. Its cost is moving the state, so a few lanes share each channel's and read it in vectors."""

from typing import Any

from numba import cuda

from numbakern.compiler.language import i32, registers, unrolled
from numbakern.compiler.parameters import I32, I64
from numbakern.ptx.arithmetic import divide, divide_wide
from numbakern.scans.selective.gates import Gates, Parameters, Tokens
from numbakern.scans.selective.plans import STEP_LANES, STEP_THREADS, Features, StepConfig
from numbakern.scans.tokens_device import token_at
from numbakern.tiles.elements import Elements, fill
from numbakern.tiles.reductions import Reduction, add


def build(variant: tuple[Features, StepConfig]) -> Any:
    features, run = variant[0], variant[1].run
    gates, real, states = Gates(features), features.working.type, Elements(features.working, run)
    xs, dts, zs, projections = map(Elements, (features.x, features.dt, features.z or features.x, features.projections))
    across_lanes = Reduction(add, features.working, STEP_LANES)

    @cuda.jit(launch_bounds=STEP_THREADS)
    def selective_step(
        tokens: Tokens, parameters: Parameters, rows: I64, channels: I32, members: I32, size: I32
    ) -> None:
        index, position = divide_wide(cuda.blockIdx.x * STEP_THREADS + cuda.threadIdx.x, STEP_LANES)
        row = min(index, rows - 1)
        batch, channel = divide_wide(row, channels)
        group = divide(channel, members)[0]
        x = real(xs.read(token_at(tokens.x, batch, 0, 0, channel)))
        dt = real(dts.read(token_at(tokens.dt, batch, 0, 0, channel)))
        delta = gates.step_size(dt + gates.optional(parameters.dt_bias, channel))

        h, A = registers(run, real), registers(run, real)
        y, entry = real(0), i32(position * run)
        while entry < size:
            fill(h, run, 0)
            if parameters.initial:
                states.load(h, parameters.initial + (row * size + entry) * states.size)
            states.load(A, parameters.A + (channel * size + entry) * states.size)
            for n in unrolled(run):
                B = real(projections.read(token_at(tokens.B, batch, 0, group, entry + n)))
                h[n] = gates.decay(delta * gates.rate(A[n])) * h[n] + delta * x * B
                y += h[n] * real(projections.read(token_at(tokens.C, batch, 0, group, entry + n)))
            if parameters.final and index < rows:
                states.store(parameters.final + (row * size + entry) * states.size, h)
            entry = i32(entry + STEP_LANES * run)

        y = across_lanes.in_warp(y) + gates.optional(parameters.D, channel) * x
        if gates.gated:
            y *= gates.silu(real(zs.read(token_at(tokens.z, batch, 0, 0, channel))))
        if position == 0 and index < rows:
            xs.write(token_at(tokens.y, batch, 0, 0, channel), y)

    return selective_step
