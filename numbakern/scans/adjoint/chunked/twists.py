"""The pass by keys around a span whose q and k it rotates itself. A warp takes one chunk, as in `rotation`.

The sweeps leave the gradients of the rotated keys in shared memory, and they are turned back on their way out. A
phase's gradient is the sum of the later tokens' twists, and at the span's end that is the state's twist, negated.
"""

from typing import NamedTuple

from numbakern.base import dtypes
from numbakern.compiler.language import Registers, device, f32, i32, part, registers, u32, unrolled
from numbakern.ptx import memory
from numbakern.ptx.arithmetic import opaque
from numbakern.ptx.sync import bar_sync
from numbakern.ptx.warp import LANES, lane
from numbakern.scans.adjoint.chunked.cursors import Cursor, cursor_at, seek
from numbakern.scans.adjoint.chunked.head_decay import add_four
from numbakern.scans.adjoint.chunked.layout import GROUP_PAIRS
from numbakern.scans.adjoint.chunked.rotation import (
    CHUNK_WARPS,
    LANE_KEYS,
    TEAM_TOKENS,
    add_over_teams,
    first_phases,
    own_pair,
    own_steps,
    own_token,
    rotate_keys,
)
from numbakern.scans.adjoint.chunked.tiles import Span, Spot
from numbakern.scans.adjoint.frame import LANE_PAIRS, TEAM
from numbakern.scans.adjoint.parameters import Work
from numbakern.scans.chunked.layout import CHUNK
from numbakern.scans.chunked.tiles import QUAD, SINGLE
from numbakern.scans.recurrent.access import Place
from numbakern.scans.recurrent.parameters import Sizes, Tokens
from numbakern.scans.varlen import Varlen
from numbakern.tiles.elements import Elements, fill

_STEP, _store_global = Elements(dtypes.FLOAT32), memory.store("global", 16)


class Turning(NamedTuple):
    """A lane's cursors, at its first token and pair. Those that it reads start at its warp's chunk."""

    angles: Cursor
    phases: Cursor
    """It counts chunks."""
    dq: Cursor
    dk: Cursor
    dangles: Cursor
    steps: Cursor
    """At the token whose sum the lane gets from `add_four`."""
    pairs: int
    """That the arrays have from the block's first on, and likewise `keys`."""
    keys: int


@device
def cursors(
    span: Span, tokens: Tokens, found: Tokens, work: Work, varlen: Varlen, sizes: Sizes, place: Place, own: int
) -> Turning:
    """`own` is the warp. One that has no chunk reads nothing."""
    first, head, token = i32(place.slice * (span.key_tile.columns // 2)), place.head, own_token(0)
    pair, pairs = i32(first + own_pair(0)), i32(sizes.pairs if own < span.chunks else 0)
    phases = first_phases(work.phases, varlen, place) + own * work.phases.first + 4 * first
    return Turning(
        cursor_at(tokens.angles, place, i32(CHUNK * own + token), head, pair, pairs),
        Cursor(opaque(phases), work.phases.first, i32((place.length + CHUNK - 1 >> 4) - own)),
        cursor_at(found.q, place, token, head, i32(2 * pair), sizes.keys),
        cursor_at(found.k, place, token, head, i32(2 * pair), sizes.keys),
        cursor_at(found.angles, place, token, head, pair, pairs),
        cursor_at(work.steps, place, own_token(lane() >> 1 & 3), head, i32(first >> 5), sizes.pairs),
        i32(pairs - first),
        i32(sizes.keys - 2 * first),
    )


@device
def fetch(span: Span, words: Registers, phases: Registers, turning: Turning, first: int) -> None:
    """Start the loads for `turn`, of the span that begins at token `first`."""
    on = span.rotation
    for group in unrolled(on.groups):
        for i in unrolled(TEAM_TOKENS):
            source, valid = seek(turning.angles, first + i)
            valid &= own_pair(group) < turning.pairs
            source += group * GROUP_PAIRS * on.angles.size
            on.global_angles.fetch(on.words_of(words, group, i), source, 0, i32(valid))
    source, valid = seek(turning.phases, first >> 4)
    on.fetch_phases(phases, source, i32(turning.pairs if valid else 0))


@device
def turn(span: Span, spot: Spot, words: Registers, phases: Registers, step: float) -> None:
    """Rotate the chunk's q and k. Lane t has the `step` of token t."""
    steps = registers(TEAM_TOKENS, f32)
    own_steps(steps, step)
    span.rotation.turn(span.keys(spot, span.q), span.keys(spot, span.k), words, steps, phases)


@device
def keep(span: Span, spot: Spot, words: Registers, phases: Registers, step: float) -> None:
    """What `turn` was given, for `turn_gradients`. That must have finished with the span before."""
    own = span.turning(spot.shared, spot.chunk)
    span.rotation.put_angles(i32(own + span.angles), words)
    if lane() < CHUNK:
        SINGLE.write(own + span.steps + 4 * lane(), step)
    for group in unrolled(span.rotation.groups):
        if lane() < TEAM:
            QUAD.store(own + span.phases + 4 * own_pair(group), part(phases, LANE_PAIRS * group))


@device
def _put_keys(span: Span, twists: Registers, turned: Registers, spot: Spot, group: int, turning: Turning) -> None:
    """Write dq and dk, given how far the lane's tokens are `turned` within the chunk. `twists` gets theirs."""
    on, own, column = span.rotation, span.turning(spot.shared, spot.chunk), i32(2 * own_pair(group))
    start, keys, both = registers(LANE_PAIRS, f32), registers(LANE_KEYS, f32), registers(2 * LANE_KEYS, f32)
    words = registers(4, u32)
    QUAD.load(start, own + span.phases + 2 * column)
    for i in unrolled(TEAM_TOKENS):
        for which in unrolled(2):
            gradient, staged = part(both, LANE_KEYS * which), own + (span.dk if which else span.dq)
            on.keys.load(gradient, span.turned_tile.address(staged, own_token(i), column))
            on.keys.load(keys, on.key_tile.address(span.keys(spot, span.k if which else span.q), own_token(i), column))
            for j in unrolled(LANE_PAIRS):
                twists[LANE_PAIRS * i + j] += keys[2 * j] * gradient[2 * j + 1]
                twists[LANE_PAIRS * i + j] -= keys[2 * j + 1] * gradient[2 * j]
        for j in unrolled(LANE_PAIRS):
            turned[LANE_PAIRS * i + j] += start[j]
        rotate_keys(both, part(turned, LANE_PAIRS * i), f32(-1))
        for which in unrolled(2):
            on.keys.pack(words, part(both, LANE_KEYS * which))
            target, valid = seek(turning.dk if which else turning.dq, spot.first + i)
            if valid & (column < turning.keys):
                _store_global(target + group * 2 * GROUP_PAIRS * on.keys.size, words)


@device
def _later_twists(span: Span, dphase: Registers, twists: Registers, spot: Spot, group: int) -> None:
    """The gradient of the phase after the lane's last token. All the chunks' warps call this together."""
    total, offset = registers(LANE_PAIRS, f32), 4 * own_pair(group)
    for j in unrolled(LANE_PAIRS):
        total[j] = twists[j]
        for i in unrolled(TEAM_TOKENS - 1):
            total[j] += twists[LANE_PAIRS * (i + 1) + j]
    add_over_teams(total, dphase, True)
    if lane() < TEAM:
        QUAD.store(span.turning(spot.shared, spot.chunk) + span.twists + offset, total)
    bar_sync(CHUNK_WARPS, LANES * span.chunks)
    for other in unrolled(span.chunks - 1):
        QUAD.load(total, span.turning(spot.shared, other + 1) + span.twists + offset)
        for j in unrolled(LANE_PAIRS):
            dphase[j] = dphase[j] + total[j] if other + 1 > spot.chunk else dphase[j]
    QUAD.load(total, span.state_twists(spot.shared) + offset)
    for j in unrolled(LANE_PAIRS):
        dphase[j] -= total[j]


@device
def turn_gradients(span: Span, spot: Spot, turning: Turning, place: Place) -> None:
    """Write the chunk's dq and dk, the gradients of its angles, and each group's part of that of Δ."""
    on, own = span.rotation, span.turning(spot.shared, spot.chunk)
    twists, turned = registers(TEAM_TOKENS * LANE_PAIRS, f32), registers(TEAM_TOKENS * LANE_PAIRS, f32)
    words, steps, dsteps = registers(on.words, u32), registers(TEAM_TOKENS, f32), registers(TEAM_TOKENS, f32)
    dphase, angles, dangles = registers(LANE_PAIRS, f32), registers(LANE_PAIRS, f32), registers(LANE_PAIRS, f32)
    QUAD.load(steps, own + span.steps + 4 * own_token(0))
    for group in unrolled(on.groups):
        fill(twists, TEAM_TOKENS * LANE_PAIRS, f32(0))
        if spot.first < place.length:
            on.get_angles(words, i32(own + span.angles))
            on.sweep(turned, dphase, words, steps, group)
            _put_keys(span, twists, turned, spot, group, turning)
        _later_twists(span, dphase, twists, spot, group)

        on.get_angles(words, i32(own + span.angles))  # again, to spare the registers
        fill(dsteps, TEAM_TOKENS, f32(0))
        for back in unrolled(TEAM_TOKENS):
            i = TEAM_TOKENS - 1 - back
            on.angles.unpack(angles, on.words_of(words, group, i))
            for j in unrolled(LANE_PAIRS):
                dphase[j] += twists[LANE_PAIRS * i + j]
                dangles[j] = dphase[j] * steps[i]
                dsteps[i] += dphase[j] * angles[j]
            target, valid = seek(turning.dangles, spot.first + i)
            valid &= own_pair(group) < turning.pairs
            on.global_angles.store(target + group * GROUP_PAIRS * on.angles.size, 0, i32(valid), dangles)
        dstep, (target, valid) = add_four(dsteps, 1), seek(turning.steps, spot.first)
        if valid & (lane() & 1 == 0) & (GROUP_PAIRS * group < turning.pairs):
            _STEP.write(target + 4 * group, dstep)
