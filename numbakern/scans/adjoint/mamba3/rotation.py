"""Mamba-3's rotation: applied to q and k before the core, and taken out of their gradients after it.

These kernels serve the calls that the core cannot rotate by itself, as `chunked.rotation` does.

A lane takes a few pairs of keys of one head through one span. An angle moves the phase of every later token, so its
gradient is a sum over them. Rotating all their keys together with the state changes only the final state, so at a
span's end that sum is the final state's twist less the twist there. Rounding thus piles up over one span at most.
"""

from typing import Any, NamedTuple

from numba import cuda

from numbakern.compiler.language import Registers, device, i32, part, registers, u32, unrolled
from numbakern.compiler.parameters import I32
from numbakern.ptx.arithmetic import divide
from numbakern.ptx.warp import LANES, lane
from numbakern.scans.adjoint.frame import LANE_PAIRS, TEAM, Variant
from numbakern.scans.adjoint.mamba3.pairs import Pairs, own_place, teams_of
from numbakern.scans.adjoint.parameters import Ends
from numbakern.scans.adjoint.spans import first_slot, locate_span
from numbakern.scans.recurrent.access import Place, at, at_token, locate
from numbakern.scans.recurrent.parameters import Sizes, Tensor, Tokens
from numbakern.scans.varlen import Varlen
from numbakern.tiles.elements import Elements, fill
from numbakern.tiles.reductions import Reduction, add

_KEYS = 2 * LANE_PAIRS
_JOINED = 8
"""Spans whose loads are in flight at once."""


class Turned(NamedTuple):
    q: Tensor
    """Rotated, as `k` is."""
    k: Tensor
    phases: Tensor
    """For each slot: first the turn over its span, and then the phase at its end."""
    twists: Tensor
    steps: Tensor
    """(B, T, H, teams): the parts of Δ's gradient that come through the angles."""


@device
def _add_twists(dphase: Registers, keys: Registers, gradient: Registers) -> None:
    for i in unrolled(LANE_PAIRS):
        dphase[i] += keys[2 * i] * gradient[2 * i + 1] - keys[2 * i + 1] * gradient[2 * i]


def _for_each_span(body: Any) -> Any:
    @cuda.jit(launch_bounds=LANES)
    def rotation(
        tokens: Tokens, found: Tokens, ends: Ends, turned: Turned, varlen: Varlen, sizes: Sizes, span: I32
    ) -> None:
        warp, slot = locate_span(varlen, teams_of(sizes), span)
        if warp.length:
            body(tokens, found, ends, turned, sizes, own_place(warp, sizes), slot, span)

    return rotation


def build_totals(variant: Variant) -> Any:
    on = Pairs.of(variant)

    @device
    def body(
        tokens: Tokens, _: Tokens, ends: Ends, turned: Turned, sizes: Sizes, place: Place, slot: int, span: int
    ) -> None:
        total, angles = registers(LANE_PAIRS, on.real), registers(LANE_PAIRS, on.real)
        angle_words, step_words, step = (
            registers(on.angles.words, u32),
            registers(on.dt.words, u32),
            registers(1, on.real),
        )
        fill(total, LANE_PAIRS, on.real(0))
        for first in range(0, place.length, on.together):
            on.angles.fetch(angle_words, tokens.angles, place, i32(first), place.head, sizes.pairs)
            on.dt.fetch(step_words, tokens.dt, place, i32(first), place.head, sizes.pairs)
            for i in unrolled(on.together):
                on.angles.unpack(angles, angle_words, i)
                on.dt.unpack(step, step_words, i)
                on.turn(total, angles, step[0])
        on.store_phases(total, turned.phases, slot, sizes, place)

    return _for_each_span(body)


def build_phases(variant: Variant) -> Any:
    on = Pairs.of(variant)

    @cuda.jit(launch_bounds=LANES)
    def join_turns(
        tokens: Tokens, _: Tokens, ends: Ends, turned: Turned, varlen: Varlen, sizes: Sizes, span: I32
    ) -> None:
        place = own_place(locate(varlen, teams_of(sizes), False), sizes)
        phase, totals = registers(LANE_PAIRS, on.real), registers(_JOINED * LANE_PAIRS, on.real)
        on.load_phases(phase, ends.initial.phase, place.sequence, sizes, place)
        start = first_slot(varlen, place.sequence, span)
        end = i32(start + divide(place.length + span - 1, span)[0])
        for first in range(start, end, _JOINED):
            for i in unrolled(_JOINED):
                on.load_phases(part(totals, LANE_PAIRS * i), turned.phases, i32(min(first + i, end - 1)), sizes, place)
            for i in unrolled(_JOINED):
                on.turn(phase, part(totals, LANE_PAIRS * i), on.real(1))
                if first + i < end:
                    on.store_phases(phase, turned.phases, i32(first + i), sizes, place)

    return join_turns


def build_turn(variant: Variant) -> Any:
    on = Pairs.of(variant)

    @device
    def body(
        tokens: Tokens, _: Tokens, ends: Ends, turned: Turned, sizes: Sizes, place: Place, slot: int, span: int
    ) -> None:
        phase, angles, step = registers(LANE_PAIRS, on.real), registers(LANE_PAIRS, on.real), registers(1, on.real)
        angle_words, step_words = registers(on.angles.words, u32), registers(on.dt.words, u32)
        q_words, k_words = registers(on.q.words, u32), registers(on.k.words, u32)
        q, k = registers(_KEYS, on.real), registers(_KEYS, on.real)
        on.load_phases(phase, turned.phases, slot, sizes, place)
        for first in range(place.length - 1 & -on.together, -1, -on.together):
            on.angles.fetch(angle_words, tokens.angles, place, i32(first), place.head, sizes.pairs)
            on.dt.fetch(step_words, tokens.dt, place, i32(first), place.head, sizes.pairs)
            on.q.fetch(q_words, tokens.q, place, i32(first), place.group, sizes.keys)
            on.k.fetch(k_words, tokens.k, place, i32(first), place.group, sizes.keys)
            for back in unrolled(on.together):
                i = on.together - 1 - back
                on.angles.unpack(angles, angle_words, i)
                on.dt.unpack(step, step_words, i)
                on.q.unpack(q, q_words, i)
                on.k.unpack(k, k_words, i)
                on.rotate(q, k, phase, on.real(1), i32(sizes.pairs - place.slice))
                on.turn(phase, angles, -step[0])
                on.turned.store(q, turned.q, place, i32(first + i), sizes.keys)
                on.turned.store(k, turned.k, place, i32(first + i), sizes.keys)

    return _for_each_span(body)


def build_unturn(variant: Variant) -> Any:
    on, entry = Pairs.of(variant), Elements(variant.form.accumulator)
    across_team = Reduction(add, variant.form.accumulator, TEAM)

    @device
    def later_twists(
        dphase: Registers,
        dlast: Registers,
        ends: Ends,
        turned: Turned,
        sizes: Sizes,
        place: Place,
        slot: int,
        span: int,
    ) -> None:
        """The gradient of the phase after the span. `dlast` gets the lane's part of that of the last k."""
        last, final, own = registers(_KEYS, on.real), registers(LANE_PAIRS, on.real), registers(LANE_PAIRS, on.real)
        key, given = i32(2 * place.slice), ends.dfinal.last_k
        valid = i32(sizes.keys - key if given.address else 0)
        on.stored_keys.load(dlast, at(given, place.sequence, place.head, 0, key), given.last, valid)
        on.turned.run.load(last, at_token(turned.k, place, i32(place.left - 1), place.head, key), turned.k.last, valid)
        on.load_phases(final, turned.twists, i32(slot + divide(place.left - 1, span)[0]), sizes, place)
        on.load_phases(own, turned.twists, slot, sizes, place)
        on.load_phases(dphase, ends.dfinal.phase, place.sequence, sizes, place)
        _add_twists(dphase, last, dlast)
        for i in unrolled(LANE_PAIRS):
            dphase[i] += final[i] - own[i]

    @device
    def put_gradients(
        dphase: Registers,
        angles: Registers,
        step: float,
        found: Tokens,
        turned: Turned,
        sizes: Sizes,
        place: Place,
        token: int,
    ) -> None:
        """Of one token's angles and its Δ."""
        dangles, dstep = registers(LANE_PAIRS, on.real), on.real(0)
        for i in unrolled(LANE_PAIRS):
            dangles[i] = dphase[i] * step
            dstep += dphase[i] * angles[i] if place.slice + i < sizes.pairs else on.real(0)
        on.angles.store(dangles, found.angles, place, token, sizes.pairs)
        dstep, team = across_team.in_warp(dstep), divide(place.slice, TEAM * LANE_PAIRS)[0]
        if (lane() & TEAM - 1 == 0) & (place.slice < sizes.pairs) & (token < place.length):
            entry.write(at_token(turned.steps, place, token, place.head, team), dstep)

    @device
    def body(
        tokens: Tokens, found: Tokens, ends: Ends, turned: Turned, sizes: Sizes, place: Place, slot: int, span: int
    ) -> None:
        phase, angles, step = registers(LANE_PAIRS, on.real), registers(LANE_PAIRS, on.real), registers(1, on.real)
        angle_words, step_words = registers(on.angles.words, u32), registers(on.dt.words, u32)
        q_words, k_words = registers(on.turned.words, u32), registers(on.turned.words, u32)
        dq_words, dk_words = registers(on.q.words, u32), registers(on.k.words, u32)
        keys, dq, dk = registers(_KEYS, on.real), registers(_KEYS, on.real), registers(_KEYS, on.real)
        dphase, dlast = registers(LANE_PAIRS, on.real), registers(_KEYS, on.real)
        on.load_phases(phase, turned.phases, slot, sizes, place)
        later_twists(dphase, dlast, ends, turned, sizes, place, slot, span)
        for first in range(place.length - 1 & -on.together, -1, -on.together):
            on.angles.fetch(angle_words, tokens.angles, place, i32(first), place.head, sizes.pairs)
            on.dt.fetch(step_words, tokens.dt, place, i32(first), place.head, sizes.pairs)
            on.turned.fetch(q_words, turned.q, place, i32(first), place.head, sizes.keys)
            on.turned.fetch(k_words, turned.k, place, i32(first), place.head, sizes.keys)
            on.q.fetch(dq_words, found.q, place, i32(first), place.head, sizes.keys)
            on.k.fetch(dk_words, found.k, place, i32(first), place.head, sizes.keys)
            for back in unrolled(on.together):
                i = on.together - 1 - back
                token = i32(first + i)
                on.angles.unpack(angles, angle_words, i)
                on.dt.unpack(step, step_words, i)
                on.q.unpack(dq, dq_words, i)
                on.k.unpack(dk, dk_words, i)
                on.turned.unpack(keys, q_words, i)
                _add_twists(dphase, keys, dq)
                on.turned.unpack(keys, k_words, i)
                _add_twists(dphase, keys, dk)
                if token == place.left - 1:
                    for j in unrolled(_KEYS):
                        dk[j] += dlast[j]
                on.rotate(dq, dk, phase, on.real(-1), i32(sizes.pairs - place.slice))
                on.turn(phase, angles, -step[0])
                on.q.store(dq, found.q, place, token, sizes.keys)
                on.k.store(dk, found.k, place, token, sizes.keys)
                put_gradients(dphase, angles, step[0], found, turned, sizes, place, token)
        if place.segment == 0:
            on.store_phases(dphase, ends.dinitial.phase, place.sequence, sizes, place)

    return _for_each_span(body)
