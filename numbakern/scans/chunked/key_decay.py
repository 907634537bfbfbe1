"""Preparing a chunk in which each key has its own decay.

With G the running sum of the log decays, token t takes `Σ q_t k_s exp(G_t - G_s)` from token s. Tensor cores compute
that as `(q exp(G)) (k exp(-G))ᵀ`, in tf32 for its range. Where the decay is too steep even for that, it is summed
term by term. The tiles are then rescaled in place by factors of at most 1: q and a by the decay since the chunk's
start, and k and b by the decay until its end.
"""

from numbakern.base import dtypes
from numbakern.compiler.language import Registers, device, f32, i32, part, registers, reinterpret, u32, unrolled
from numbakern.ptx import mma
from numbakern.ptx.arithmetic import exp2, maximum
from numbakern.ptx.warp import LANES, lane, syncwarp, vote_any
from numbakern.scans.chunked.head_decay import clamped_log2
from numbakern.scans.chunked.layout import CHUNK
from numbakern.scans.chunked.tiles import FRAGMENT, PAIR, Chunk, TokenTile, column_of, row_of
from numbakern.scans.delta.solve import invert
from numbakern.tiles.elements import fill

_STEEPEST = f32(80)
"""The log2 of the largest factor. It leaves the operands 46 bits of float32's range either way."""
_TRUNCATED = f32(2**-10)
"""Tensor cores truncate both sides to tf32. This is the log2 of what that takes from a product, on average."""
_QK, _QB, _AK, _AB, _SCORES = (FRAGMENT * i for i in range(5))
_multiply_tf32 = mma.mma_sync(dtypes.FLOAT32)


@device
def _sum_decays(chunk: Chunk, slot: int, sums: int) -> bool:
    """Row t of `sums` gets the log2 of the decay before token t. Returns whether any is too steep."""
    steps, summed, largest = registers(2 * CHUNK, f32), registers(2, f32), f32(0)
    for turn in unrolled((chunk.keys + 2 * LANES - 1) // (2 * LANES)):
        key = i32(2 * (lane() + LANES * turn))
        if chunk.keys >= 2 * LANES or key < chunk.keys:
            for t in unrolled(CHUNK):
                chunk.decay_tile.pair.load(part(steps, 2 * t), chunk.decay_tile.address(slot + chunk.log_decay, t, key))
            fill(summed, 2, f32(0))
            PAIR.store(sums + 4 * key, summed)
            for t in unrolled(CHUNK):
                for i in unrolled(2):
                    summed[i] += clamped_log2(steps[2 * t + i])
                    largest = maximum(largest, abs(summed[i]))
                PAIR.store(sums + (t + 1) * chunk.sums_pitch + 4 * key, summed)
            summed[0], summed[1] = exp2(summed[0]), exp2(summed[1])
            PAIR.store(slot + chunk.decays + 4 * key, summed)
    syncwarp()
    return vote_any(largest > _STEEPEST)


@device
def _score_exactly(chunk: Chunk, scores: Registers, sums: int, reader: int, writer: int, lag: int) -> None:
    """With a `lag` of 1, the reader sees the state before its own token's decay."""
    read, written, until, since = registers(2, f32), registers(2, f32), registers(2, f32), registers(2, f32)
    fill(scores, FRAGMENT, f32(0))
    key = i32(0)
    while key < chunk.keys:
        for i in unrolled(FRAGMENT):
            if i >> 1 != 2:
                t, s = row_of(i), column_of(i)
                chunk.key_tile.pair.load(read, chunk.key_tile.address(reader, t, key))
                chunk.key_tile.pair.load(written, chunk.key_tile.address(writer, s, key))
                PAIR.load(until, sums + (t + 1 - lag) * chunk.sums_pitch + 4 * key)
                PAIR.load(since, sums + (s + 1) * chunk.sums_pitch + 4 * key)
                for j in unrolled(2):
                    scores[i] += read[j] * written[j] * exp2(until[j] - since[j])
        key = i32(key + 2)


@device
def _rescale(keys: TokenTile, words: Registers, tile: int, key: int, kept: Registers, scored: Registers) -> None:
    """A lane's two keys of two tokens: times `kept` in the tile, and times `scored` in `words`."""
    values = registers(4, f32)
    for i in unrolled(2):
        keys.pair.load(part(values, 2 * i), keys.address(tile, row_of(2 * i), key))
    for i in unrolled(4):
        words[i] = reinterpret(values[i] * scored[i], u32)
        values[i] *= kept[i]
    for i in unrolled(2):
        keys.pair.store(keys.address(tile, row_of(2 * i), key), part(values, 2 * i))


@device
def _score(scores: Registers, readers: Registers, writers: Registers) -> None:
    """A lane's two keys stand for the two that tf32 expects of it. That reorders the sum alike on both sides."""
    rows = registers(4, u32)
    rows[0], rows[1], rows[2], rows[3] = readers[0], readers[2], readers[1], readers[3]
    _multiply_tf32(scores, rows, writers)
    _multiply_tf32(part(scores, 4), rows, part(writers, 2))


@device
def _rescale_and_score(chunk: Chunk, scores: Registers, slot: int, sums: int, key: int) -> None:
    """For 8 keys, of which the lane has `key` and the next."""
    q, k, a, b = registers(4, u32), registers(4, u32), registers(4, u32), registers(4, u32)
    after, before, undone, until_end = registers(4, f32), registers(4, f32), registers(4, f32), registers(4, f32)
    total = registers(2, f32)
    PAIR.load(total, sums + CHUNK * chunk.sums_pitch + 4 * key)
    for i in unrolled(2):
        row = sums + row_of(2 * i) * chunk.sums_pitch + 4 * key
        PAIR.load(part(after, 2 * i), row + chunk.sums_pitch)
        if chunk.form.rwkv:
            PAIR.load(part(before, 2 * i), row)
    for i in unrolled(4):
        undone[i], until_end[i], after[i] = exp2(_TRUNCATED - after[i]), exp2(total[i & 1] - after[i]), exp2(after[i])
    _rescale(chunk.key_tile, k, slot + chunk.k, key, until_end, undone)
    if chunk.form.outputs:
        _rescale(chunk.key_tile, q, slot + chunk.q, key, after, after)
        _score(part(scores, _QK), q, k)
    if chunk.form.rwkv:
        for i in unrolled(4):
            before[i] = exp2(before[i])
        _rescale(chunk.key_tile, a, slot + chunk.a, key, before, before)
        _rescale(chunk.key_tile, b, slot + chunk.b, key, until_end, undone)
        _score(part(scores, _AK), a, k)
        _score(part(scores, _AB), a, b)
        if chunk.form.outputs:
            _score(part(scores, _QB), q, b)


@device
def prepare(chunk: Chunk, slot: int, workspace: int, scale: float) -> None:
    sums, scores, exact = i32(workspace + chunk.sums), registers(_SCORES, f32), registers(_SCORES, f32)
    steep = _sum_decays(chunk, slot, sums)
    fill(exact, _SCORES, f32(0))
    if steep:
        if chunk.form.outputs:
            _score_exactly(chunk, part(exact, _QK), sums, slot + chunk.q, slot + chunk.k, i32(0))
        if chunk.form.rwkv:
            _score_exactly(chunk, part(exact, _AK), sums, slot + chunk.a, slot + chunk.k, i32(1))
            _score_exactly(chunk, part(exact, _AB), sums, slot + chunk.a, slot + chunk.b, i32(1))
            if chunk.form.outputs:
                _score_exactly(chunk, part(exact, _QB), sums, slot + chunk.q, slot + chunk.b, i32(0))
        syncwarp()
    fill(scores, _SCORES, f32(0))
    for step in unrolled(chunk.keys // 8):
        _rescale_and_score(chunk, scores, slot, sums, i32(8 * step + column_of(0)))

    for i in unrolled(_SCORES):
        t, s = row_of(i % FRAGMENT), column_of(i % FRAGMENT)
        score = exact[i] if steep else scores[i]
        scores[i] = (score * scale if s <= t else f32(0)) if i < _AK else (score if s < t else f32(0))
    if chunk.form.outputs:
        chunk.mixing.put(slot + chunk.qk, part(scores, _QK))
    if chunk.form.rwkv:
        if chunk.form.outputs:
            chunk.mixing.put(slot + chunk.qb, part(scores, _QB))
        chunk.mixing.put(slot + chunk.ak, part(scores, _AK))
        invert(part(scores, _AB), workspace + chunk.solver)
        chunk.mixing.put_split(slot + chunk.inverse, part(scores, _AB))
