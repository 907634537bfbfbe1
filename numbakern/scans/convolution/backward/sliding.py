"""The convolution's gradients in one pass, with a window of x and one of the sums' gradients in registers.

A token's dx is complete K - 1 tokens later, so a thread walks that far past its piece.
"""

from typing import Any

from numba import cuda

from numbakern.compiler.language import Registers, device, i32, part, registers, u32, unrolled
from numbakern.ptx.arithmetic import mad_wide
from numbakern.scans.convolution.backward.pieces import (
    Cuts,
    Inputs,
    Results,
    find_piece,
    is_idle,
    through_activation,
)
from numbakern.scans.convolution.backward.plans import SlidingVariant
from numbakern.scans.convolution.plans import THREADS
from numbakern.scans.tokens_device import token_at
from numbakern.tiles.elements import Elements, fill

_CHUNK = 8
_HALF = _CHUNK // 2
"""While one half of a chunk is computed, the other half's registers are being loaded."""


def build(variant: SlidingVariant) -> Any:
    kind, run, taps, stateful = variant.filter, variant.run, variant.taps, variant.stateful
    xs, tap_runs, biases, sums = (Elements(dtype, run) for dtype in (kind.x, kind.weight, kind.bias, kind.working))
    real, newest, slope = kind.working.type, (taps - 1) * run, through_activation(kind)

    @device
    def fetch_half(words: Registers, slot: int, line: int, stride: int, token: int, last: int) -> None:
        for i in unrolled(_HALF):
            xs.fetch(part(words, (slot + i) * xs.words), mad_wide(line, min(i32(token + i), last), stride))

    @cuda.jit(launch_bounds=(THREADS, 3))
    def sliding_gradients(inputs: Inputs, results: Results, cuts: Cuts) -> None:
        if is_idle(cuts):
            return
        piece = find_piece(cuts, run)
        channel, pitch = piece.channel, cuts.channels * sums.size
        state = piece.sequence * (taps - 1) * pitch + channel * sums.size
        # An empty sequence reads no token, but still passes its state's cotangent on.
        start, last = piece.start, i32(piece.length - 1)
        x_at, dy_at = (
            token_at(inputs.x, piece.batch, start, 0, channel),
            token_at(inputs.dy, piece.batch, start, 0, channel),
        )
        dx_at = token_at(results.x, piece.batch, start, 0, channel)

        weights, offsets = registers(run * taps, tap_runs.value), registers(run, biases.value)
        window, pulls, values = registers(taps * run, real), registers(taps * run, real), registers(run, real)
        dweight, dbias = registers(run * taps, real), registers(run, real)
        fill(offsets, run, 0)
        fill(pulls, taps * run, 0)
        fill(dweight, run * taps, 0)
        fill(dbias, run, 0)
        if inputs.bias:
            biases.load(offsets, inputs.bias + channel * biases.size)
        for i in unrolled(taps):
            tap_runs.load(part(weights, i * run), inputs.weight + (channel * taps + i * run) * tap_runs.size)
        for tap in unrolled(taps - 1):
            earlier = i32(piece.first - taps + 1 + tap)
            fill(values, run, 0)
            if earlier >= 0:
                xs.load(values, mad_wide(x_at, earlier, inputs.x.token_stride))
            elif stateful and inputs.initial:
                sums.load(values, inputs.initial + state + (piece.first + tap) * pitch)
            for c in unrolled(run):
                window[(tap + 1) * run + c] = values[c]

        x_words, dy_words = registers(_CHUNK * xs.words, u32), registers(_CHUNK * xs.words, u32)
        fill(x_words, _CHUNK * xs.words, 0)
        fill(dy_words, _CHUNK * xs.words, 0)
        token, dfinal = piece.first, registers(run, real)
        stop = i32(piece.end + taps - 1 if piece.first < piece.end or piece.leading else 0)
        fetched = i32(stop if piece.length else 0)
        if piece.length:
            fetch_half(x_words, 0, x_at, inputs.x.token_stride, token, last)
            fetch_half(dy_words, 0, dy_at, inputs.dy.token_stride, token, last)
        while token < stop:
            for step in unrolled(_CHUNK):
                t, done = i32(token + step), i32(token + step - taps + 1)
                if step % _HALF == 0 and i32(t + _HALF) < fetched:
                    fetch_half(x_words, _HALF - step, x_at, inputs.x.token_stride, t + _HALF, last)
                    fetch_half(dy_words, _HALF - step, dy_at, inputs.dy.token_stride, t + _HALF, last)
                for i in unrolled(newest):
                    window[i], pulls[i] = window[i + run], pulls[i + run]
                xs.unpack(part(window, newest), part(x_words, step * xs.words))
                xs.unpack(values, part(dy_words, step * xs.words))
                for c in unrolled(run):
                    total = real(offsets[c])
                    for tap in unrolled(taps):
                        total += real(weights[c * taps + tap]) * window[tap * run + c]
                    pull = slope(total, values[c])
                    pulls[newest + c], own = pull if t < piece.length else real(0), pull if t < piece.end else real(0)
                    dbias[c], values[c] = dbias[c] + own, 0
                    for tap in unrolled(taps):
                        dweight[c * taps + tap] += own * window[tap * run + c]
                        values[c] += real(weights[c * taps + tap]) * pulls[newest - tap * run + c]
                if stateful and inputs.dfinal and piece.length <= t < stop:
                    sums.load(dfinal, inputs.dfinal + state + (t - piece.length) * pitch)
                    for c in unrolled(run):
                        values[c] += dfinal[c]
                if piece.first <= done < piece.end:
                    xs.store(mad_wide(dx_at, done, results.x.token_stride), values)
                elif stateful and results.initial and piece.leading and done < 0:
                    sums.store(results.initial + state + t * pitch, values)
            token = i32(token + _CHUNK)

        share = piece.row * cuts.channels + channel
        for i in unrolled(taps):
            sums.store(results.weight + (share * taps + i * run) * sums.size, part(dweight, i * run))
        if results.bias:
            sums.store(results.bias + share * sums.size, dbias)

    return sliding_gradients
