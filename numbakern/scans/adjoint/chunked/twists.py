"""The pass by keys around a span whose q and k it rotates itself. A warp takes one chunk, as in `rotation`.

The sweeps leave the gradients of the rotated keys in shared memory, and they are turned back on their way out. A
phase's gradient is the sum of the later tokens' twists, and at the span's end that is the state's twist, negated.
"""

from numbakern.base import dtypes
from numbakern.compiler.language import Registers, device, f32, i32, part, registers, unrolled
from numbakern.ptx.lanes import from_lane
from numbakern.ptx.sync import barrier_sync
from numbakern.ptx.warp import LANES, lane
from numbakern.scans.adjoint.chunked.rotation import (
    CHUNK_WARPS,
    LANE_KEYS,
    TEAM_TOKENS,
    add_over_teams,
    own_pair,
    own_token,
    rotate_keys,
)
from numbakern.scans.adjoint.chunked.tiles import Span, Spot
from numbakern.scans.adjoint.frame import LANE_PAIRS, TEAM
from numbakern.scans.chunked.layout import CHUNK
from numbakern.scans.chunked.tiles import QUAD
from numbakern.scans.recurrent.access import Place, at_token
from numbakern.scans.recurrent.parameters import Tensor, Tokens
from numbakern.tiles.elements import Elements, fill
from numbakern.tiles.reductions import Reduction, add

_OVER_TEAM, _STEP = Reduction(add, dtypes.FLOAT32, TEAM), Elements(dtypes.FLOAT32)


@device
def turn(span: Span, spot: Spot, words: Registers, phases: Registers, step: float) -> None:
    """Rotate the chunk's q and k, and keep its angles and its first `phases` for `turn_gradients`."""
    on, angles = span.rotation, span.turning(spot.chunk) + span.angles
    on.put_angles(angles, words)
    for group in unrolled(on.groups):
        if lane() < TEAM:
            QUAD.store(span.turning(spot.chunk) + span.phases + 4 * own_pair(group), part(phases, LANE_PAIRS * group))
    on.turn(_rows(span, spot, span.q), _rows(span, spot, span.k), angles, phases, step)


@device
def _rows(span: Span, spot: Spot, tile: int) -> int:
    return span.key_tile.address(spot.stage + tile, CHUNK * spot.chunk, 0)


@device
def _put_keys(span: Span, twists: Registers, spot: Spot, group: int, step: float, found: Tokens, place: Place) -> None:
    """Write dq and dk. `twists` gets those of each of the lane's tokens."""
    on, own, column = span.rotation, span.turning(spot.chunk), i32(2 * own_pair(group))
    phase, start = registers(TEAM_TOKENS * LANE_PAIRS, f32), registers(LANE_PAIRS, f32)
    keys, both = registers(LANE_KEYS, f32), registers(2 * LANE_KEYS, f32)
    on.sweep(phase, start, i32(own + span.angles), group, step)
    QUAD.load(start, own + span.phases + 2 * column)
    token, key = i32(spot.first + own_token(0)), i32(spot.key - spot.column + column)
    dq, dk = at_token(found.q, place, token, place.head, key), at_token(found.k, place, token, place.head, key)
    for i in unrolled(TEAM_TOKENS):
        for which in unrolled(2):
            gradient, staged = part(both, LANE_KEYS * which), own + (span.dk if which else span.dq)
            on.keys.load(gradient, span.turned_tile.address(staged, own_token(i), column))
            on.keys.load(
                keys, on.key_tile.address(_rows(span, spot, span.k if which else span.q), own_token(i), column)
            )
            for j in unrolled(LANE_PAIRS):
                twists[LANE_PAIRS * i + j] += keys[2 * j] * gradient[2 * j + 1]
                twists[LANE_PAIRS * i + j] -= keys[2 * j + 1] * gradient[2 * j]
        for j in unrolled(LANE_PAIRS):
            phase[LANE_PAIRS * i + j] += start[j]
        rotate_keys(both, part(phase, LANE_PAIRS * i), f32(-1))
        valid = i32((token + i < place.length) & (key < spot.keys))
        span.outgoing_keys.store(dq + i * found.q.second, 0, valid, both)
        span.outgoing_keys.store(dk + i * found.k.second, 0, valid, part(both, LANE_KEYS))


@device
def _later_twists(span: Span, dphase: Registers, twists: Registers, chunk: int, group: int) -> None:
    """The gradient of the phase after the lane's last token. All the chunks' warps call this together."""
    total, offset = registers(LANE_PAIRS, f32), 4 * own_pair(group)
    for j in unrolled(LANE_PAIRS):
        total[j] = twists[j]
        for i in unrolled(TEAM_TOKENS - 1):
            total[j] += twists[LANE_PAIRS * (i + 1) + j]
    add_over_teams(total, dphase, True)
    if lane() < TEAM:
        QUAD.store(span.turning(chunk) + span.twists + offset, total)
    barrier_sync(CHUNK_WARPS, LANES * span.chunks)
    for other in unrolled(span.chunks - 1):
        if other + 1 > chunk:
            QUAD.load(total, span.turning(other + 1) + span.twists + offset)
            for j in unrolled(LANE_PAIRS):
                dphase[j] += total[j]
    QUAD.load(total, span.state_twists() + offset)
    for j in unrolled(LANE_PAIRS):
        dphase[j] -= total[j]


@device
def turn_gradients(span: Span, spot: Spot, step: float, found: Tokens, steps: Tensor, place: Place, pairs: int) -> None:
    """Write the chunk's dq and dk, and the gradients of its angles. `steps` gets each group's part of that of Δ."""
    on, twists, dphase = span.rotation, registers(TEAM_TOKENS * LANE_PAIRS, f32), registers(LANE_PAIRS, f32)
    angles, dangles, token = registers(LANE_PAIRS, f32), registers(LANE_PAIRS, f32), i32(spot.first + own_token(0))
    for group in unrolled(on.groups):
        fill(twists, TEAM_TOKENS * LANE_PAIRS, f32(0))
        if spot.first < place.length:
            _put_keys(span, twists, spot, group, step, found, place)
        _later_twists(span, dphase, twists, spot.chunk, group)

        pair, member, dstep = i32((spot.key - spot.column >> 1) + own_pair(group)), lane() & TEAM - 1, f32(0)
        target = at_token(found.angles, place, token, place.head, pair)
        for back in unrolled(TEAM_TOKENS):
            i = TEAM_TOKENS - 1 - back
            own, through = from_lane(step, own_token(i)), f32(0)
            on.angles.load(angles, on.angle_at(span.turning(spot.chunk) + span.angles, group, i))
            for j in unrolled(LANE_PAIRS):
                dphase[j] += twists[LANE_PAIRS * i + j]
                dangles[j] = dphase[j] * own
                through += dphase[j] * angles[j]
            valid = i32((token + i < place.length) & (pair < pairs))
            on.global_angles.store(target + i * found.angles.second, 0, valid, dangles)
            through = _OVER_TEAM.in_warp(through)
            dstep = through if member == i else dstep
        if (member < TEAM_TOKENS) & (token + member < place.length) & (pair - LANE_PAIRS * member < pairs):
            _STEP.write(at_token(steps, place, i32(token + member), place.head, pair >> 5), dstep)
