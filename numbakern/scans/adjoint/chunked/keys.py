"""Both passes by keys, a span at a time, so that each token is read once.

A warp holds 16 columns of the state. It takes them forward through the span, and then takes the same columns of the
state's gradient back through it, from the checkpoint at its end. The warps share only the span's tiles and tables.
"""

from typing import Any

from numba import cuda

from numbakern.base import dtypes
from numbakern.compiler.language import Registers, device, f32, i32, registers, u32, unrolled
from numbakern.compiler.parameters import F32, I32
from numbakern.ptx import memory
from numbakern.ptx.arithmetic import divide
from numbakern.ptx.warp import LANES, lane, shuffle_xor, warp
from numbakern.scans.adjoint.chunked import head_decay, key_decay, twists
from numbakern.scans.adjoint.chunked.layout import WARP_KEYS, SpanLayout
from numbakern.scans.adjoint.chunked.rotation import first_phases
from numbakern.scans.adjoint.chunked.tiles import Span, Spot
from numbakern.scans.adjoint.frame import LANE_PAIRS
from numbakern.scans.adjoint.parameters import Work
from numbakern.scans.adjoint.spans import first_slot, locate_span
from numbakern.scans.chunked.layout import CHUNK
from numbakern.scans.chunked.tiles import SINGLE, row_of
from numbakern.scans.recurrent.access import Place, at, at_token
from numbakern.scans.recurrent.parameters import Sizes, Tensor, Tokens
from numbakern.scans.recurrent.recurrence import GATE_WORDS
from numbakern.scans.sequences import Packing
from numbakern.tiles.elements import Elements, fill
from numbakern.tiles.padded import PaddedTile
from numbakern.tiles.reductions import Reduction, add

_ALONG_LINE, _OVER_WARP = Reduction(add, dtypes.FLOAT32, 4), Reduction(add, dtypes.FLOAT32)
_wait_for_copies = memory.wait_for_copies(0)


def build(layout: SpanLayout) -> Any:
    span, threads, length, keys = Span.of(layout), LANES * layout.warps, CHUNK * layout.chunks, layout.keys
    form, strip, carries = span.form, span.state, layout.carries
    key_tile, value_tile, decay_tile = span.key_tile.plain, span.value_tile.plain, span.decay_tile.plain
    rotation, turns = span.rotation, layout.pairs > 0
    angle_words, lane_phases = max(rotation.words, 1), max(LANE_PAIRS * rotation.groups, 1)
    twist_entry = Elements(dtypes.FLOAT32, space="shared" if turns else "global")

    @device
    def load_keys(tile: PaddedTile, offset: int, tensor: Tensor, place: Place, spot: Spot, head: int) -> None:
        key, target = i32(place.slice * keys), tile.address(spot.stage + offset, CHUNK * spot.chunk, 0)
        source = at_token(tensor, place, spot.first, head, key)
        tile.load(target, source, tensor.second, i32(place.length - spot.first), i32(spot.keys - key), threads)

    @device
    def load_values(offset: int, tensor: Tensor, place: Place, spot: Spot, values: int) -> None:
        source, left = at_token(tensor, place, spot.first, place.head, 0), i32(place.length - spot.first)
        value_tile.load(span.values(spot, offset), source, tensor.second, left, values, threads)

    @device
    def load(tokens: Tokens, work: Work, place: Place, spot: Spot, values: int) -> None:
        """The whole block starts to copy one chunk."""
        load_values(span.dy, tokens.y, place, spot, values)
        load_values(span.v, work.written if form.delta else tokens.v, place, spot, values)
        load_keys(key_tile, span.q, tokens.q, place, spot, place.group)
        load_keys(key_tile, span.k, tokens.k, place, spot, place.group)
        if form.corrects:
            load_values(span.du, work.dwritten, place, spot, values)
        if form.rwkv:
            load_values(span.u, work.written, place, spot, values)
            load_keys(key_tile, span.a, tokens.a, place, spot, place.group)
            load_keys(key_tile, span.b, tokens.b, place, spot, place.group)
        if form.keyed_decay:
            load_keys(decay_tile, span.log_decay, tokens.log_decay, place, spot, place.head)
        memory.commit_copies()

    @device
    def spot_of(sizes: Sizes, place: Place, own: int, index: int, chunk: int) -> Spot:
        column, first = i32(WARP_KEYS * own), i32(index * length + CHUNK * chunk)
        return Spot(
            span.stage(index), span.own(own), chunk, first, column, i32(place.slice * keys + column), sizes.keys
        )

    @device
    def fetch_turn(
        angles: Registers,
        phases: Registers,
        tokens: Tokens,
        work: Work,
        packing: Packing,
        sizes: Sizes,
        place: Place,
        first: int,
    ) -> None:
        """Start the loads for rotating the chunk that begins at token `first`."""
        pair = i32(place.slice * (keys // 2))
        rotation.fetch_angles(angles, tokens.angles, place, first, pair, sizes.pairs)
        source = first_phases(work.phases, packing, place) + (first >> 4) * work.phases.first + 4 * pair
        rotation.fetch_phases(phases, source, i32(sizes.pairs - pair if first < place.length else 0))

    @device
    def put_twists(state: Registers, dstate: Registers, target: int, key: int, pairs: int) -> None:
        """A pair's two keys are in lanes four apart."""
        if key >= 2 * pairs:
            return
        halves = registers(2, f32)
        fill(halves, 2, f32(0))
        for i in unrolled(strip.count):
            halves[i >> 1 & 1] += state[i] * shuffle_xor(dstate[i], 4)
        for line in unrolled(2):
            half, pair = _ALONG_LINE.in_warp(halves[line]), key + row_of(2 * line) >> 1
            twist = half - shuffle_xor(half, 4)
            if lane() & 7 == 0 and pair < pairs:
                twist_entry.write(target + 4 * pair, twist)

    @device
    def anchor(later: Registers, state: Registers, dstate: Registers, own: int) -> None:
        """`Σ G ⊙ S` at the span's end: for each of the lane's keys, or else for the warp."""
        fill(later, 2, f32(0))
        for i in unrolled(strip.count):
            later[i >> 1 & 1] += state[i] * dstate[i]
        if form.keyed_decay:
            later[0], later[1] = _ALONG_LINE.in_warp(later[0]), _ALONG_LINE.in_warp(later[1])
        else:
            total = _OVER_WARP.in_warp(later[0] + later[1])
            if lane() == 0:
                SINGLE.write(span.own(own) + span.anchor, total)

    @cuda.jit(launch_bounds=(threads, layout.blocks))
    def adjoint_keys(
        tokens: Tokens, found: Tokens, work: Work, packing: Packing, sizes: Sizes, segment: I32, scale: F32
    ) -> None:
        (place, start), own = locate_span(packing, sizes, segment), warp()
        if place.length == 0:
            return
        spans, key = divide(place.length + length - 1, length)[0], i32(place.slice * keys + WARP_KEYS * own)
        slots = i32(first_slot(packing, place.sequence, length) + divide(place.total - place.left, length)[0])
        values, bias = i32(sizes.values if key < sizes.keys else 0), form.head_constants(tokens, place)[0]
        state, dstate, later = registers(strip.count, f32), registers(strip.count, f32), registers(2, f32)
        stored, words = registers(strip.stored_words, u32), registers(GATE_WORDS, u32)
        token = i32(CHUNK * own + (lane() & CHUNK - 1))
        form.fetch_gates(words, tokens, place, token)
        angles, phases, step = registers(angle_words, u32), registers(lane_phases, f32), f32(0)
        if turns:  # noqa: SIM102 (the outer test is folded away)
            if own < span.chunks:
                fetch_turn(angles, phases, tokens, work, packing, sizes, place, i32(CHUNK * own))
        strip.fetch(stored, work.states, start, place.head, key, values)
        strip.restore(state, stored)

        for index in range(i32(spans + 1 if carries else 2)):
            # With the last span done, write its sums. With one stage, the next span can only now be loaded.
            ended = index == (spans if carries else 1)
            if span.stages > 1:
                _wait_for_copies()
            cuda.syncthreads()
            if turns:
                if index > 0 and own < span.chunks:
                    spot = spot_of(sizes, place, own, i32(index - 1), own)
                    twists.turn_gradients(span, spot, step, found, work.steps, place, sizes.pairs)
                if span.stages == 1:
                    cuda.syncthreads()
            loads = not ended and (span.stages == 1 or index == 0)
            for chunk in range(i32(span.chunks if loads else 0)):
                load(tokens, work, place, spot_of(sizes, place, own, index, chunk), sizes.values)
            if not form.keyed_decay:  # noqa: SIM102
                if index > 0 and own == span.warps - 1:
                    head_decay.finish(span, span.stage(index - 1), work.sums, place, i32((index - 1) * length))
            if ended:
                break
            if loads:
                _wait_for_copies()
                cuda.syncthreads()

            if own < span.chunks:
                if form.keyed_decay:
                    key_decay.prepare(span, spot_of(sizes, place, own, index, own), scale)
                else:
                    gates = form.gates(words, bias, token + index * length < place.length)
                    head_decay.prepare(span, spot_of(sizes, place, own, index, own), gates, scale)
                    if turns:
                        step = gates.step
                        twists.turn(span, spot_of(sizes, place, own, index, own), angles, phases, step)
            cuda.syncthreads()
            if own < span.chunks:
                form.fetch_gates(words, tokens, place, i32(token + (index + 1) * length))
            if carries:
                strip.fetch(stored, work.dstates, i32(slots + index), place.head, key, values)

            chunks = i32(min(place.length - index * length + CHUNK - 1 >> 4, span.chunks))
            for chunk in range(chunks):
                # A whole span's copies at once would hold up every other access behind them.
                if span.stages > 1 and index + 1 < spans:
                    load(tokens, work, place, spot_of(sizes, place, own, i32(index + 1), chunk), sizes.values)
                spot = spot_of(sizes, place, own, index, chunk)
                if form.keyed_decay:
                    key_decay.advance(span, state, spot, found, place, scale)
                else:
                    head_decay.advance(span, state, spot, found, place, scale)

            if not carries:
                strip.fetch(stored, work.dstates, i32(slots + index), place.head, key, values)
            strip.restore(dstate, stored)
            anchor(later, state, dstate, own)
            if turns:
                put_twists(state, dstate, span.state_twists(), i32(WARP_KEYS * own), span.pairs)
                first = i32((index + 1) * length + CHUNK * own if own < span.chunks else place.length)
                fetch_turn(angles, phases, tokens, work, packing, sizes, place, first)
            elif form.rotates:
                put_twists(state, dstate, at(work.twists, slots + index, place.head, 0, 0), key, sizes.pairs)
            for done in range(chunks):
                spot = spot_of(sizes, place, own, index, i32(chunks - 1 - done))
                if form.keyed_decay:
                    key_decay.retreat(span, dstate, later, spot, found, place, scale)
                else:
                    head_decay.retreat(span, dstate, spot, found, place, scale)

    return adjoint_keys
