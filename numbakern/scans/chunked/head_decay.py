"""Preparing a chunk whose decay is one number for each token."""

from numbakern.compiler.language import Registers, device, f32, part, registers, u32, unrolled
from numbakern.ptx.arithmetic import LOG2_E, exp2
from numbakern.ptx.warp import lane, shfl_idx
from numbakern.scans.chunked.layout import CHUNK
from numbakern.scans.chunked.tiles import FRAGMENT, Chunk, column_of, row_of, spread
from numbakern.scans.delta.solve import invert
from numbakern.scans.recurrent.recurrence import Gates
from numbakern.tiles.elements import fill

_LOWEST = f32(-128)
"""A log2 of a decay that is 0 already. Clamping to it keeps -inf, and any loss of precision, out of the sums."""


@device
def clamped_log2(log_decay: float) -> float:
    scaled = f32(log_decay) * LOG2_E
    return _LOWEST if scaled < _LOWEST else scaled


@device
def _multiply_keys(chunk: Chunk, qk: Registers, kk: Registers, slot: int) -> None:
    """Q Kᵀ, and for the delta rule K Kᵀ."""
    q, k, k_rows = registers(4, u32), registers(4, u32), registers(4, u32)
    fill(qk, FRAGMENT, f32(0))
    fill(kk, FRAGMENT, f32(0))
    for step in unrolled(chunk.keys // 16):
        chunk.key_tile.plain.load_b(k, slot + chunk.k, 0, step)
        if chunk.form.outputs:
            chunk.key_tile.plain.load_a(q, slot + chunk.q, 0, step)
            chunk.multiply(qk, q, k)
            chunk.multiply(part(qk, 4), q, part(k, 2))
        if chunk.form.delta:
            k_rows[0], k_rows[1], k_rows[2], k_rows[3] = k[0], k[2], k[1], k[3]
            chunk.multiply(kk, k_rows, k)
            chunk.multiply(part(kk, 4), k_rows, part(k, 2))


@device
def prepare(chunk: Chunk, slot: int, workspace: int, gates: Gates, scale: float) -> None:
    """Each half of the warp has the gates of the chunk's tokens, one in each lane."""
    token, summed = lane() & CHUNK - 1, clamped_log2(gates.log_decay)
    for i in unrolled(4):
        earlier = shfl_idx(summed, token - (1 << i) & CHUNK - 1)
        summed += earlier if token >= 1 << i else f32(0)
    lasting = gates.weight + gates.carry if chunk.form.rotates else gates.weight
    spread(slot + chunk.decays, exp2(summed))
    spread(slot + chunk.weights, exp2(shfl_idx(summed, CHUNK - 1) - summed) * lasting)

    qk, kk = registers(FRAGMENT, f32), registers(FRAGMENT, f32)
    _multiply_keys(chunk, qk, kk, slot)
    for i in unrolled(FRAGMENT):
        t, s = row_of(i), column_of(i)
        if i >> 1 == 2:  # this quarter is wholly above the diagonal
            qk[i] = 0
        else:
            factor = exp2(shfl_idx(summed, t) - shfl_idx(summed, s)) * shfl_idx(lasting, s)
            if chunk.form.rotates:
                own = shfl_idx(gates.weight, s)
                factor = own if s == t else factor
            qk[i] = qk[i] * factor * scale if s <= t else f32(0)
            kk[i] *= -factor
    if chunk.form.outputs:
        chunk.mixing.put(slot + chunk.qk, qk)
    if chunk.form.delta:
        invert(kk, workspace + chunk.solver)
        chunk.mixing.put_split(slot + chunk.inverse, kk)
