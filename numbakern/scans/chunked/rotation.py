"""Mamba-3's rotation of a chunk's q and k, in place. A lane has one pair of keys in each 32."""

from numba.cuda import libdevice

from numbakern.compiler.language import Registers, device, f32, i32, part, registers, unrolled
from numbakern.ptx.sync import bar_sync
from numbakern.ptx.warp import LANES, lane, shfl_idx, syncwarp
from numbakern.scans.chunked.layout import CHUNK
from numbakern.scans.chunked.tiles import SINGLE, Chunk, TokenTile

_PREPARERS = 1
"""The name of the barrier between the preparing warps."""


@device
def _turn(keys: TokenTile, tile: int, pair: int, sines: Registers, cosines: Registers) -> None:
    values = registers(2 * CHUNK, f32)
    for t in unrolled(CHUNK):
        keys.pair.load(part(values, 2 * t), keys.address(tile, t, 2 * pair))
    for t in unrolled(CHUNK):
        first, second = values[2 * t], values[2 * t + 1]
        values[2 * t] = first * cosines[t] - second * sines[t]
        values[2 * t + 1] = first * sines[t] + second * cosines[t]
        keys.pair.store(keys.address(tile, t, 2 * pair), part(values, 2 * t))


@device
def _rotate_pair(chunk: Chunk, phase: float, slot: int, own: int, step: float, pair: int, pairs: int) -> float:
    turned, sines, cosines, total = registers(CHUNK, f32), registers(CHUNK, f32), registers(CHUNK, f32), f32(0)
    for t in unrolled(CHUNK):
        angle = chunk.angle_tile.pair.read(chunk.angle_tile.address(slot + chunk.angles, t, pair))
        total += f32(angle) * shfl_idx(step, t)
        turned[t] = total
    SINGLE.write(chunk.workspace(own) + chunk.turned + 4 * pair, total)
    bar_sync(_PREPARERS, LANES * chunk.chunks)

    start = end = phase
    for other in unrolled(chunk.chunks):
        start = end if other == own else start
        end += SINGLE.read(chunk.workspace(other) + chunk.turned + 4 * pair)
    if pair < pairs:
        for t in unrolled(CHUNK):
            sines[t], cosines[t] = libdevice.fast_sinf(start + turned[t]), libdevice.fast_cosf(start + turned[t])
        _turn(chunk.key_tile, slot + chunk.k, pair, sines, cosines)
        if chunk.form.outputs:
            _turn(chunk.key_tile, slot + chunk.q, pair, sines, cosines)
    return chunk.form.phases.wrap(end)


@device
def rotate(chunk: Chunk, phases: Registers, slot: int, own: int, step: float, pairs: int) -> None:
    """All the preparing warps call this together, and each moves its `phases` on by all their chunks.

    `own` is the warp's chunk, and lane t has the `step` of token t.
    """
    for group in unrolled(chunk.pairs // LANES):
        phases[group] = _rotate_pair(chunk, phases[group], slot, own, step, i32(LANES * group + lane()), pairs)
    syncwarp()
