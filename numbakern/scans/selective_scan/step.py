"""One token of Mamba-1, as in decoding: `mamba_ssm`'s `selective_state_update`.

    h = exp(Δ A) h + Δ x B,    y = (h · C + D x) silu(z)

Its cost is moving the state, so `STEP_LANES` lanes share each channel's h [N] and read it in vectors.
"""

from typing import Any

from numba import cuda

from numbakern.base.dtypes import DType
from numbakern.compiler.language import i32, i64, registers, unrolled
from numbakern.compiler.parameters import I32, I64
from numbakern.ptx.arithmetic import divide, divide_wide
from numbakern.scans.selective_scan.gates import Gates
from numbakern.scans.selective_scan.plans import STEP_LANES, STEP_THREADS, Parameters, Tokens, Traits
from numbakern.scans.slots import Pool
from numbakern.scans.slots_device import slot_of
from numbakern.scans.varlen_device import token_at
from numbakern.tiles.elements import Elements, fill
from numbakern.tiles.reductions import Reduction, add


def build(traits: tuple[Traits, int, DType | None]) -> Any:
    op, vector, pool_dtype = traits
    gates, real, pooled = Gates(op), op.working.type, pool_dtype is not None
    states, rates = Elements(pool_dtype or op.working, vector), Elements(op.working, vector)
    xs, dts, zs, projections = map(Elements, (op.x, op.dt, op.z or op.x, op.projections))
    over_lanes = Reduction(add, op.working, STEP_LANES)

    @cuda.jit(launch_bounds=STEP_THREADS)
    def step(
        tokens: Tokens, parameters: Parameters, rows: I64, channels: I32, group_channels: I32, d_state: I32, pool: Pool
    ) -> None:
        # The channel's x and Δ
        index, channel_lane = divide_wide(cuda.blockIdx.x * STEP_THREADS + cuda.threadIdx.x, STEP_LANES)
        row = min(index, rows - 1)
        batch, channel = divide_wide(row, channels)
        group = divide(channel, group_channels)[0]
        x = real(xs.read(token_at(tokens.x, batch, 0, 0, channel)))
        dt = real(dts.read(token_at(tokens.dt, batch, 0, 0, channel)))
        delta = gates.delta(dt + gates.read_optional(parameters.dt_bias, channel))

        # Stream the state through
        h, A = registers(vector, real), registers(vector, real)
        y, entry = real(0), i32(channel_lane * vector)
        active, first, start = index < rows, row * d_state, i64(0)
        if pooled:
            slot = slot_of(pool.slots, batch)
            active, first, start = active and slot >= 0, i64(channel) * d_state, slot * pool.stride
            entry = entry if active else d_state
        while entry < d_state:
            fill(h, vector, 0)
            if parameters.initial:
                states.load(h, parameters.initial + start + (first + entry) * states.size)
            rates.load(A, parameters.A + (channel * d_state + entry) * rates.size)
            for n in unrolled(vector):
                B = real(projections.read(token_at(tokens.B, batch, 0, group, entry + n)))
                h[n] = gates.decay(delta * gates.scale_A(A[n])) * h[n] + delta * x * B
                y += h[n] * real(projections.read(token_at(tokens.C, batch, 0, group, entry + n)))
            if parameters.final and active:
                states.store(parameters.final + start + (first + entry) * states.size, h)
            entry = i32(entry + STEP_LANES * vector)

        # Epilogue: the skip and the gate
        y = over_lanes.in_warp(y) + gates.read_optional(parameters.D, channel) * x
        if gates.gated:
            y *= gates.silu(real(zs.read(token_at(tokens.z, batch, 0, 0, channel))))
        if channel_lane == 0 and active:
            xs.write(token_at(tokens.y, batch, 0, 0, channel), y)

    return step
