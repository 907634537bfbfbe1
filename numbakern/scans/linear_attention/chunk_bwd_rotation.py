"""Mamba-3's rotation, around an interval whose q and k `chunk_bwd_keys` rotates itself. A warp takes one chunk.

The sweeps leave the gradients of the rotated keys in shared memory, and they are rotated back on their way out.
For a rotated pair x, the gradient of its angle is `x[0] dx[1] - x[1] dx[0]`. A phase's gradient dphase is the sum of
those of the later tokens' q and k, and at the interval's end that sum is the state's own, negated.
"""

from typing import NamedTuple

from numbakern.base import dtypes
from numbakern.compiler.language import (
    Registers,
    device,
    f32,
    i32,
    part,
    registers,
    u32,
    unrolled,
)
from numbakern.ptx.arithmetic import opaque
from numbakern.ptx.sync import bar_sync
from numbakern.ptx.warp import LANES, lane
from numbakern.scans.linear_attention.access import (
    Block,
)
from numbakern.scans.linear_attention.chunk_bwd_interval import Cursor, KeysSmem, WarpCoord, cursor_at, seek, sum_four
from numbakern.scans.linear_attention.chunk_bwd_tiles import (
    LANE_KEYS,
    LANE_TOKENS,
    first_phases,
    gather_dts,
    lane_pair,
    lane_token,
    rotate_keys,
    sum_over_tokens,
)
from numbakern.scans.linear_attention.chunk_prepare import ROTATION_BARRIER
from numbakern.scans.linear_attention.chunk_tiles import (
    QUAD,
    SINGLE,
)
from numbakern.scans.linear_attention.layouts import (
    CHUNK,
    GROUP_PAIRS,
    HEAD_LANES,
    LANE_PAIRS,
)
from numbakern.scans.linear_attention.problem import BackwardParams
from numbakern.tiles.elements import Elements, fill

_DDT = Elements(dtypes.FLOAT32)


class RotationCursors(NamedTuple):
    """A lane's cursors, at its first token and pair. Those that it reads start at its warp's chunk."""

    angles: Cursor
    phases: Cursor
    """This cursor counts chunks."""
    dq: Cursor
    dk: Cursor
    dangles: Cursor
    ddt: Cursor
    """This one is at the token whose sum the lane gets from `sum_four`."""
    pairs: int
    """The pairs that the arrays have from the block's first on, and likewise `keys`."""
    keys: int


@device
def rotation_cursors(params: BackwardParams, smem: KeysSmem, block: Block, chunk: int) -> RotationCursors:
    """A warp past the last `chunk` reads nothing."""
    tokens, grads, work, varlen, sizes = params
    first, head, token = i32(block.tile * (smem.key_tile.columns // 2)), block.head, lane_token(0)
    pair, pairs = i32(first + lane_pair(0)), i32(sizes.pairs if chunk < smem.chunks else 0)
    phases = first_phases(work.phases, varlen, block) + chunk * work.phases.strides[0] + 4 * first
    return RotationCursors(
        cursor_at(tokens.angles, block, i32(CHUNK * chunk + token), head, pair, pairs),
        Cursor(opaque(phases), work.phases.strides[0], i32((block.length + CHUNK - 1 >> 4) - chunk)),
        cursor_at(grads.q, block, token, head, i32(2 * pair), sizes.dim_k),
        cursor_at(grads.k, block, token, head, i32(2 * pair), sizes.dim_k),
        cursor_at(grads.angles, block, token, head, pair, pairs),
        cursor_at(work.ddt, block, lane_token(lane() >> 1 & 3), head, i32(first >> 5), sizes.pairs),  # as `sum_four`
        i32(pairs - first),
        i32(sizes.dim_k - 2 * first),
    )


@device
def fetch_rotation(smem: KeysSmem, words: Registers, phases: Registers, cursors: RotationCursors, first: int) -> None:
    """Start the loads for `rotate_chunk`, of the interval that begins at token `first`."""
    rotation = smem.rotation
    for group in unrolled(rotation.groups):
        for i in unrolled(LANE_TOKENS):
            source, valid = seek(cursors.angles, first + i)
            valid &= lane_pair(group) < cursors.pairs
            source += group * GROUP_PAIRS * rotation.angles.size
            rotation.global_angles.fetch(rotation.words_of(words, group, i), source, 0, i32(valid))
    source, valid = seek(cursors.phases, first >> 4)
    rotation.fetch_phases(phases, source, i32(cursors.pairs if valid else 0))


@device
def rotate_chunk(smem: KeysSmem, coord: WarpCoord, words: Registers, phases: Registers, dt: float) -> None:
    """Rotate the chunk's q and k. Lane t has the `dt` of token t."""
    dts = registers(LANE_TOKENS, f32)
    gather_dts(dts, dt)
    smem.rotation.rotate(smem.keys(coord, smem.q), smem.keys(coord, smem.k), words, dts, phases)


@device
def keep_rotation(smem: KeysSmem, coord: WarpCoord, words: Registers, phases: Registers, dt: float) -> None:
    """Keep what `rotate_chunk` was given for `unrotate_gradients`, which must have finished the interval before."""
    buffers = smem.rotation_of(coord.shared, coord.chunk)
    smem.rotation.store_angles(i32(buffers + smem.angles), words)
    if lane() < CHUNK:
        SINGLE.write(buffers + smem.dt + 4 * lane(), dt)
    for group in unrolled(smem.rotation.groups):
        if lane() < HEAD_LANES:
            QUAD.store(buffers + smem.phases + 4 * lane_pair(group), part(phases, LANE_PAIRS * group))


@device
def _store_keys(
    smem: KeysSmem, terms: Registers, within: Registers, coord: WarpCoord, group: int, cursors: RotationCursors
) -> None:
    """Write dq and dk, given the tokens' phases `within` the chunk. `terms` gets their parts of dphase."""
    rotation, buffers, column = smem.rotation, smem.rotation_of(coord.shared, coord.chunk), i32(2 * lane_pair(group))
    start, keys, both = registers(LANE_PAIRS, f32), registers(LANE_KEYS, f32), registers(2 * LANE_KEYS, f32)
    QUAD.load(start, buffers + smem.phases + 2 * column)
    for i in unrolled(LANE_TOKENS):
        for which in unrolled(2):
            gradient, staged = part(both, LANE_KEYS * which), buffers + (smem.dk if which else smem.dq)
            rotation.keys.load(gradient, smem.rotated_tile.address(staged, lane_token(i), column))
            rotation.keys.load(
                keys, rotation.key_tile.address(smem.keys(coord, smem.k if which else smem.q), lane_token(i), column)
            )
            for j in unrolled(LANE_PAIRS):
                terms[LANE_PAIRS * i + j] += keys[2 * j] * gradient[2 * j + 1]
                terms[LANE_PAIRS * i + j] -= keys[2 * j + 1] * gradient[2 * j]
        for j in unrolled(LANE_PAIRS):
            within[LANE_PAIRS * i + j] += start[j]
        rotate_keys(both, part(within, LANE_PAIRS * i), f32(-1))
        for which in unrolled(2):
            target, valid = seek(cursors.dk if which else cursors.dq, coord.first + i)
            if valid & (column < cursors.keys):
                smem.lane_dkeys.store(
                    target + group * 2 * GROUP_PAIRS * smem.lane_dkeys.size, part(both, LANE_KEYS * which)
                )


@device
def _later_dphase(smem: KeysSmem, dphase: Registers, terms: Registers, coord: WarpCoord, group: int) -> None:
    """The gradient of the phase after the lane's last token. All the chunks' warps call this together."""
    partial, offset = registers(LANE_PAIRS, f32), 4 * lane_pair(group)
    for j in unrolled(LANE_PAIRS):
        partial[j] = terms[j]
        for i in unrolled(LANE_TOKENS - 1):
            partial[j] += terms[LANE_PAIRS * (i + 1) + j]
    sum_over_tokens(partial, dphase, True)
    if lane() < HEAD_LANES:
        QUAD.store(smem.rotation_of(coord.shared, coord.chunk) + smem.dphase + offset, partial)
    bar_sync(ROTATION_BARRIER, LANES * smem.chunks)
    for other in unrolled(smem.chunks - 1):
        QUAD.load(partial, smem.rotation_of(coord.shared, other + 1) + smem.dphase + offset)
        for j in unrolled(LANE_PAIRS):
            dphase[j] = dphase[j] + partial[j] if other + 1 > coord.chunk else dphase[j]
    QUAD.load(partial, smem.state_dphase(coord.shared) + offset)
    for j in unrolled(LANE_PAIRS):
        dphase[j] -= partial[j]


@device
def unrotate_gradients(smem: KeysSmem, coord: WarpCoord, cursors: RotationCursors, block: Block) -> None:
    """Write the chunk's dq and dk, the gradients of its angles, and each group's part of that of Δ."""
    rotation, buffers = smem.rotation, smem.rotation_of(coord.shared, coord.chunk)
    terms, within = registers(LANE_TOKENS * LANE_PAIRS, f32), registers(LANE_TOKENS * LANE_PAIRS, f32)
    words, dts, ddts = registers(rotation.words, u32), registers(LANE_TOKENS, f32), registers(LANE_TOKENS, f32)
    dphase, angles, dangles = registers(LANE_PAIRS, f32), registers(LANE_PAIRS, f32), registers(LANE_PAIRS, f32)
    QUAD.load(dts, buffers + smem.dt + 4 * lane_token(0))
    for group in unrolled(rotation.groups):
        fill(terms, LANE_TOKENS * LANE_PAIRS, f32(0))
        if coord.first < block.length:
            rotation.load_angles(words, i32(buffers + smem.angles))
            rotation.cumsum(within, dphase, words, dts, group)
            _store_keys(smem, terms, within, coord, group, cursors)
        _later_dphase(smem, dphase, terms, coord, group)

        rotation.load_angles(words, i32(buffers + smem.angles))  # again, to spare the registers
        fill(ddts, LANE_TOKENS, f32(0))
        for back in unrolled(LANE_TOKENS):
            i = LANE_TOKENS - 1 - back
            rotation.angles.unpack(angles, rotation.words_of(words, group, i))
            for j in unrolled(LANE_PAIRS):
                dphase[j] += terms[LANE_PAIRS * i + j]
                dangles[j] = dphase[j] * dts[i]
                ddts[i] += dphase[j] * angles[j]
            target, valid = seek(cursors.dangles, coord.first + i)
            valid &= lane_pair(group) < cursors.pairs
            smem.lane_dangles.store(
                target + group * GROUP_PAIRS * smem.lane_dangles.access.size, 0, i32(valid), dangles
            )
        ddt, (target, valid) = sum_four(ddts, 1), seek(cursors.ddt, coord.first)
        if valid & (lane() & 1 == 0) & (GROUP_PAIRS * group < cursors.pairs):  # two lanes got each sum
            _DDT.write(target + 4 * group, ddt)
