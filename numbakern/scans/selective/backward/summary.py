"""What a segment of time does to the state and to its cotangent, so that the segments can run side by side.

Both are multiplied by the product of its decays, which is kept as its exponent. To the state it adds its last state
from zero, and to the cotangent each token's `g C`, decayed back to its start.
"""

from typing import Any

from numba import cuda

from numbakern.compiler.language import i32, registers, u32, unrolled
from numbakern.compiler.parameters import Address
from numbakern.scans.selective.backward.chunks import Chunks, Shape, find_place
from numbakern.scans.selective.backward.plans import ENTRIES, GradientVariant
from numbakern.scans.selective.gates import Parameters, Tokens
from numbakern.scans.varlen import Varlen
from numbakern.tiles.elements import fill


def build(variant: GradientVariant) -> Any:
    chunks = Chunks.of(variant)
    gates, real, entries, channels = chunks.gates, chunks.real, chunks.entries, chunks.channels

    @cuda.jit(launch_bounds=(chunks.threads, 1))
    def selective_summary(
        tokens: Tokens, parameters: Parameters, varlen: Varlen, shape: Shape, summaries: Address
    ) -> None:
        place, words = find_place(varlen, shape, chunks.width), registers(6 * chunks.words, u32)
        rates, product, h, G = (
            registers(entries, real),
            registers(entries, real),
            registers(entries, real),
            registers(entries, real),
        )
        exponents, pulled, elapsed = registers(entries, real), registers(entries, real), registers(channels, real)
        steps, gated = registers(2 * channels, real), registers(channels, real)
        B, C = registers(ENTRIES, real), registers(ENTRIES, real)
        fill(words, 6 * chunks.words, 0)
        fill(exponents, entries, 0)
        fill(elapsed, channels, 0)
        fill(h, entries, 0)
        fill(G, entries, 0)
        chunks.load_rates(rates, parameters, shape, place)
        token, bias = place.first, gates.optional(parameters.dt_bias, chunks.column_channel(place))
        if token < place.end:
            chunks.fetch(words, tokens, shape, place, token, True)
        while token < place.end:
            chunks.stage(words, shape, place, token, bias, True)
            token = i32(token + chunks.tokens)
            chunks.fetch(words, tokens, shape, place, token, True)
            cuda.syncthreads()
            fill(product, entries, 1)
            fill(pulled, entries, 0)
            for t in unrolled(chunks.tokens):
                chunks.load_steps(steps, B, t)
                chunks.load_readings(gated, C, t)
                for i in unrolled(entries):
                    c, n = i // ENTRIES, i % ENTRIES
                    decay = gates.decay(steps[2 * c] * rates[i])
                    h[i] = decay * h[i] + steps[2 * c + 1] * B[n]
                    product[i] *= decay
                    pulled[i] += product[i] * gated[c] * C[n]
                for c in unrolled(channels):
                    elapsed[c] += steps[2 * c]
            for i in unrolled(entries):
                G[i] += gates.decay_over(pulled[i], exponents[i])
                exponents[i] = elapsed[i // ENTRIES] * rates[i]
            cuda.syncthreads()
        row = 3 * (place.sequence * shape.segments + place.segment)
        chunks.store_state(exponents, summaries, shape, place, row)
        chunks.store_state(h, summaries, shape, place, row + 1)
        chunks.store_state(G, summaries, shape, place, row + 2)

    return selective_summary
