"""Both passes by keys, a span at a time, so that each token is read once.

A warp holds 16 columns of the state. It takes them forward through the span, and then takes the same columns of the
state's gradient back through it, from the checkpoint at its end. The warps share only the span's tiles and tables.
Where neither sweep needs the other's results and the registers allow, each has a crew of warps, and they run together.
"""

from typing import Any, NamedTuple

from numba import cuda

from numbakern.base import dtypes
from numbakern.compiler.language import Registers, device, f32, i32, registers, shared_memory, u32, unrolled
from numbakern.compiler.parameters import F32, I32
from numbakern.ptx import memory
from numbakern.ptx.arithmetic import divide
from numbakern.ptx.sync import barrier_sync
from numbakern.ptx.warp import LANES, lane, shfl_xor, uniform, warp
from numbakern.scans.adjoint.chunked import head_decay, key_decay, twists
from numbakern.scans.adjoint.chunked.cursors import Copier, Cursor
from numbakern.scans.adjoint.chunked.layout import WARP_KEYS, SpanLayout
from numbakern.scans.adjoint.chunked.tiles import Span, Spot
from numbakern.scans.adjoint.frame import LANE_PAIRS
from numbakern.scans.adjoint.parameters import Work
from numbakern.scans.adjoint.spans import first_slot, locate_span
from numbakern.scans.chunked.layout import CHUNK
from numbakern.scans.chunked.tiles import SINGLE, row_of
from numbakern.scans.recurrent.access import Place, at
from numbakern.scans.recurrent.parameters import Sizes, Tokens
from numbakern.scans.recurrent.recurrence import GATE_WORDS
from numbakern.scans.varlen import Varlen
from numbakern.tiles.elements import Elements, fill
from numbakern.tiles.reductions import Reduction, add

_ALONG_LINE, _OVER_WARP = Reduction(add, dtypes.FLOAT32, 4), Reduction(add, dtypes.FLOAT32)
_BLOCK = 2
"""The name of the barrier for the whole block."""
_cp_async_wait = memory.cp_async_wait(0)


class _Sources(NamedTuple):
    """Of a stage's tiles."""

    q: Cursor
    k: Cursor
    a: Cursor
    b: Cursor
    log_decay: Cursor
    v: Cursor
    dy: Cursor
    u: Cursor
    du: Cursor


def _build_crew(layout: SpanLayout, forward: bool, backward: bool) -> Any:
    """The work of warps that make one sweep or both. The forward crew prepares, and the backward one loads."""
    span, threads, length, keys = Span.of(layout), LANES * layout.warps, CHUNK * layout.chunks, layout.keys
    form, strip, carries = span.form, span.state, layout.carries
    key_copier, value_copier = Copier(span.key_tile, threads), Copier(span.value_tile, threads)
    decay_copier = Copier(span.decay_tile, threads)
    rotation, turns = span.rotation, layout.pairs > 0
    everyone, turns_back, finishes = layout.threads, turns and backward, forward and not form.keyed_decay
    angle_words, lane_phases = max(rotation.words, 1), max(LANE_PAIRS * rotation.groups, 1)
    twist_entry = Elements(dtypes.FLOAT32, space="shared" if turns else "global")

    @device
    def sources_of(tokens: Tokens, work: Work, sizes: Sizes, place: Place) -> _Sources:
        key, head, group, start = i32(place.slice * keys), place.head, place.group, i32(0)
        return _Sources(
            key_copier.cursor(tokens.q, place, group, key, sizes.keys),
            key_copier.cursor(tokens.k, place, group, key, sizes.keys),
            key_copier.cursor(tokens.a, place, group, key, sizes.keys),
            key_copier.cursor(tokens.b, place, group, key, sizes.keys),
            decay_copier.cursor(tokens.log_decay, place, head, key, sizes.keys),
            value_copier.cursor(work.written if form.delta else tokens.v, place, head, start, sizes.values),
            value_copier.cursor(tokens.y, place, head, start, sizes.values),
            value_copier.cursor(work.written, place, head, start, sizes.values),
            value_copier.cursor(work.dwritten, place, head, start, sizes.values),
        )

    @device
    def load(sources: _Sources, spot: Spot) -> None:
        """The whole crew starts to copy one chunk."""
        key_copier.load(span.keys(spot, span.q), sources.q, spot.first)
        key_copier.load(span.keys(spot, span.k), sources.k, spot.first)
        if form.rwkv:
            key_copier.load(span.keys(spot, span.a), sources.a, spot.first)
            key_copier.load(span.keys(spot, span.b), sources.b, spot.first)
        if form.keyed_decay:
            decays = span.decay_tile.address(spot.stage + span.log_decay, CHUNK * spot.chunk, 0)
            decay_copier.load(decays, sources.log_decay, spot.first)
        value_copier.load(span.values(spot, span.dy), sources.dy, spot.first)
        value_copier.load(span.values(spot, span.v), sources.v, spot.first)
        if form.corrects:
            value_copier.load(span.values(spot, span.du), sources.du, spot.first)
        if form.rwkv:
            value_copier.load(span.values(spot, span.u), sources.u, spot.first)
        memory.cp_async_commit()

    @device
    def spot_of(home: Spot, index: int, chunk: int) -> Spot:
        stage, first = span.stage(home.shared, index), i32(index * length + CHUNK * chunk)
        return Spot(home.shared, stage, home.own, chunk, first, home.column, home.key, home.keys)

    @device
    def put_twists(state: Registers, dstate: Registers, target: int, key: int, pairs: int) -> None:
        """A pair's two keys are in lanes four apart."""
        if key >= 2 * pairs:
            return
        halves = registers(2, f32)
        fill(halves, 2, f32(0))
        for i in unrolled(strip.count):
            halves[i >> 1 & 1] += state[i] * shfl_xor(dstate[i], 4)
        for line in unrolled(2):
            half, pair = _ALONG_LINE.in_warp(halves[line]), key + row_of(2 * line) >> 1
            twist = half - shfl_xor(half, 4)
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
                SINGLE.write(own + span.anchor, total)

    @device
    def run(
        tokens: Tokens,
        found: Tokens,
        work: Work,
        varlen: Varlen,
        sizes: Sizes,
        place: Place,
        start: int,
        own: int,
        scale: float,
    ) -> None:
        """`start` is the segment's slot, and `own` the warp's number in its crew."""
        spans, key = divide(place.length + length - 1, length)[0], i32(place.slice * keys + WARP_KEYS * own)
        slots = i32(first_slot(varlen, place.sequence, length) + divide(place.total - place.left, length)[0])
        values, bias = i32(sizes.values if key < sizes.keys else 0), form.head_constants(tokens, place)[0]
        # Through `uniform` they stay in registers. The assembler would work them out again at each use.
        shared, zero = uniform(shared_memory()), i32(0)
        home = Spot(shared, shared, uniform(span.own(shared, own)), zero, zero, i32(WARP_KEYS * own), key, sizes.keys)
        state, dstate, later = registers(strip.count, f32), registers(strip.count, f32), registers(2, f32)
        stored, words = registers(strip.stored_words, u32), registers(GATE_WORDS, u32)
        angles, phases, step = registers(angle_words, u32), registers(lane_phases, f32), f32(0)
        token = i32(CHUNK * own + (lane() & CHUNK - 1))
        sources, targets = sources_of(tokens, work, sizes, place), span.targets(found, place, key, sizes.keys)
        if turns:
            turning = twists.cursors(span, tokens, found, work, varlen, sizes, place, own)
        if forward:
            form.fetch_gates(words, tokens, place, token)
            if turns:
                twists.fetch(span, angles, phases, turning, zero)
            strip.fetch(stored, work.states, start, place.head, key, values)
            strip.restore(state, stored)

        for index in range(i32(spans + 1 if carries else 2)):
            # Write what the last span has left. With one stage, this span can only then be loaded.
            ended, slot = index == (spans if carries else 1), i32(slots + index)
            if span.stages > 1:
                _cp_async_wait()
            barrier_sync(_BLOCK, everyone)
            if not forward:
                strip.fetch(stored, work.dstates, slot, place.head, key, zero if ended else values)
            if turns_back:
                if index > 0 and own < span.chunks:
                    twists.turn_gradients(span, spot_of(home, i32(index - 1), own), turning, place)
                if span.stages == 1:
                    barrier_sync(_BLOCK, everyone)
            loads = not ended and (span.stages == 1 or index == 0)
            if backward:
                for chunk in range(i32(span.chunks if loads else 0)):
                    load(sources, spot_of(home, index, chunk))
            if finishes:  # noqa: SIM102 (the outer test is folded away)
                if index > 0 and own == span.warps - 1:
                    before = i32((index - 1) * length)
                    head_decay.finish(span, shared, span.stage(shared, index - 1), work.sums, place, before)
            if ended:
                break
            if loads:
                _cp_async_wait()
                barrier_sync(_BLOCK, everyone)

            # A warp prepares each chunk, and then starts the loads for its next.
            if forward:  # noqa: SIM102
                if own < span.chunks:
                    if form.keyed_decay:
                        key_decay.prepare(span, spot_of(home, index, own), scale)
                    else:
                        gates = form.gates(words, bias, token + index * length < place.length)
                        head_decay.prepare(span, spot_of(home, index, own), gates, scale)
                        if turns:
                            step = gates.step
                            twists.turn(span, spot_of(home, index, own), angles, phases, step)
            barrier_sync(_BLOCK, everyone)
            if forward:
                if own < span.chunks:
                    form.fetch_gates(words, tokens, place, i32(token + (index + 1) * length))
                    if turns:
                        twists.keep(span, spot_of(home, index, own), angles, phases, step)
                if carries:
                    strip.fetch(stored, work.dstates, slot, place.head, key, values)

            # The next span is loaded a chunk at a time. All at once, its copies would hold up every other access.
            chunks = i32(min(place.length - index * length + CHUNK - 1 >> 4, span.chunks))
            more = span.stages > 1 and index + 1 < spans
            if forward:
                chunk = zero
                while chunk < chunks:
                    if backward:  # noqa: SIM102
                        if more:
                            load(sources, spot_of(home, i32(index + 1), chunk))
                    if form.keyed_decay:
                        key_decay.advance(span, state, spot_of(home, index, chunk), targets, scale)
                    else:
                        head_decay.advance(span, state, spot_of(home, index, chunk), targets, scale)
                    chunk = i32(chunk + 1)

            if not carries:
                strip.fetch(stored, work.dstates, slot, place.head, key, values)
            strip.restore(dstate, stored)
            if forward:
                anchor(later, state, dstate, home.own)
                if turns:
                    put_twists(state, dstate, span.state_twists(shared), home.column, span.pairs)
                    twists.fetch(span, angles, phases, turning, i32((index + 1) * length))
                elif form.rotates:
                    put_twists(state, dstate, at(work.twists, slot, place.head, 0, 0), key, sizes.pairs)

            if backward:
                chunk = chunks
                while chunk > 0:
                    chunk = i32(chunk - 1)
                    if not forward:  # noqa: SIM102
                        if more:
                            load(sources, spot_of(home, i32(index + 1), chunk))
                    spot = spot_of(home, index, chunk)
                    if form.keyed_decay:
                        key_decay.retreat(span, dstate, later, spot, targets, found.log_decay, place, scale)
                    else:
                        head_decay.retreat(span, dstate, spot, targets, scale)

    return run


def build(layout: SpanLayout) -> Any:
    warps, split = layout.warps, layout.crews == 2
    first_crew, second_crew = _build_crew(layout, True, not split), _build_crew(layout, False, True)

    @cuda.jit(launch_bounds=(layout.threads, layout.blocks))
    def adjoint_keys(
        tokens: Tokens, found: Tokens, work: Work, varlen: Varlen, sizes: Sizes, segment: I32, scale: F32
    ) -> None:
        (place, start), own = locate_span(varlen, sizes, segment), warp()
        if place.length == 0:
            return
        if split:  # noqa: SIM102 (the outer test is folded away)
            if own >= warps:
                # Counting these from the end spreads the warps that have a chunk evenly over the schedulers.
                second_crew(tokens, found, work, varlen, sizes, place, start, i32(2 * warps - 1 - own), scale)
                return
        first_crew(tokens, found, work, varlen, sizes, place, start, own, scale)

    return adjoint_keys
