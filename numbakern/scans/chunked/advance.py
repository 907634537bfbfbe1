"""Taking a warp's 16 rows of the state through one prepared chunk.

The state is an accumulator of rows by keys, so once rounded it is an A operand as it lies. Everything else here is
a fragment of those rows by the chunk's tokens, so nothing passes between warps.
"""

import math

from numbakern.base import dtypes
from numbakern.compiler.language import Registers, device, f32, part, registers, u32, unrolled
from numbakern.ptx.warp import shfl_idx, vote_any
from numbakern.scans.chunked.tiles import FRAGMENT, PAIR, Chunk, column_index, column_of, gather
from numbakern.scans.recurrent.retry import not_finite
from numbakern.tiles.activations import activation_function
from numbakern.tiles.elements import fill

_silu = activation_function("silu", dtypes.FLOAT32)
_SHRINK, _GROW = f32(2.0**-24), f32(2.0**24)


@device
def _read(chunk: Chunk, seen: Registers, state: Registers, slot: int, shrink: float) -> None:
    """What each token's q sees of the state, and then what its correction does."""
    rows, queries, scaled = registers(4, u32), registers(4, u32), registers(FRAGMENT, f32)
    fill(seen, 2 * FRAGMENT, f32(0))
    for step in unrolled(chunk.keys // 16):
        for i in unrolled(FRAGMENT):
            scaled[i] = state[FRAGMENT * step + i] * shrink
        chunk.fragment.pack(rows, scaled)
        if chunk.form.outputs:
            chunk.key_tile.plain.load_b(queries, slot + chunk.q, 0, step)
            chunk.multiply(seen, rows, queries)
            chunk.multiply(part(seen, 4), rows, part(queries, 2))
        if chunk.form.corrects:
            chunk.key_tile.plain.load_b(queries, slot + (chunk.a if chunk.form.rwkv else chunk.k), 0, step)
            chunk.multiply(part(seen, FRAGMENT), rows, queries)
            chunk.multiply(part(seen, FRAGMENT + 4), rows, part(queries, 2))


@device
def _read_without_overflow(chunk: Chunk, seen: Registers, state: Registers, slot: int) -> None:
    """A state may outgrow float16 though the outputs do not. It is then read again, scaled down."""
    _read(chunk, seen, state, slot, f32(1))
    if chunk.narrow:
        total, again = f32(0), registers(2 * FRAGMENT, f32)
        for i in unrolled(2 * FRAGMENT):
            total += seen[i]
        if vote_any(not math.isfinite(total)):
            _read(chunk, again, state, slot, _SHRINK)
            for i in unrolled(2 * FRAGMENT):
                seen[i] = seen[i] if math.isfinite(seen[i]) else again[i] * _GROW


@device
def _write(chunk: Chunk, state: Registers, vectors: Registers, tile: int) -> None:
    keys = registers(4, u32)
    for step in unrolled(chunk.keys // 16):
        chunk.key_tile.by_token.load_b(keys, tile, 16 * step, 0)
        chunk.multiply(part(state, FRAGMENT * step), vectors, keys)
        chunk.multiply(part(state, FRAGMENT * step + 4), vectors, part(keys, 2))


@device
def advance(chunk: Chunk, state: Registers, slot: int, row: int, scale: float, skip: float) -> bool:
    """`row` is the warp's first in the block. The outputs take the place of its columns of v.

    Returns whether any of them is infinite or NaN.
    """
    form = chunk.form
    seen, values = registers(2 * FRAGMENT, f32), registers(FRAGMENT, f32)
    y, correction = seen, part(seen, FRAGMENT)
    v, u, decays, weights = registers(4, u32), registers(4, u32), registers(4, f32), registers(4, f32)
    chunk.value_tile.by_token.load_a(v, slot + chunk.v, row, 0)
    chunk.fragment.unpack(values, v)
    if not form.keyed_decay:
        gather(decays, slot + chunk.decays)
        gather(weights, slot + chunk.weights)

    # Read the state as it was at the chunk's start, and then decay it to the end.
    _read_without_overflow(chunk, seen, state, slot)
    if form.keyed_decay:
        for step in unrolled(chunk.keys // 8):
            PAIR.load(decays, slot + chunk.decays + 4 * (8 * step + column_of(0)))
            for i in unrolled(4):
                state[4 * step + i] *= decays[i & 1]
    else:
        whole = shfl_idx(decays[3], 3)
        for i in unrolled(chunk.keys // 2):
            state[i] *= whole
        for i in unrolled(2 * FRAGMENT):
            seen[i] *= decays[column_index(i % FRAGMENT)]

    # Solve for what the tokens write: under the delta rule in place of v, and in RWKV-7 beside it.
    if form.corrects:
        if form.rwkv:
            chunk.mixing.apply(correction, slot + chunk.ak, v)
        else:
            for i in unrolled(FRAGMENT):
                correction[i] = values[i] - correction[i]
        chunk.fragment.pack(u, correction)
        fill(values, FRAGMENT, f32(0))
        chunk.mixing.apply_split(values, slot + chunk.inverse, u)
        chunk.fragment.pack(u if form.rwkv else v, values)

    if form.keyed_decay:
        _write(chunk, state, v, slot + chunk.k)
        if form.rwkv:
            _write(chunk, state, u, slot + chunk.b)
    else:
        weighted, words = registers(FRAGMENT, f32), registers(4, u32)
        for i in unrolled(FRAGMENT):
            weighted[i] = values[i] * weights[column_index(i)]
        chunk.fragment.pack(words, weighted)
        _write(chunk, state, words, slot + chunk.k)

    failed = False
    if form.outputs:
        for i in unrolled(FRAGMENT):
            y[i] = y[i] * scale + skip * values[i] if form.skips else y[i] * scale
        chunk.mixing.apply(y, slot + chunk.qk, v)
        if form.rwkv:
            chunk.mixing.apply(y, slot + chunk.qb, u)
        failed = not_finite(y, FRAGMENT)
        if form.gated:
            chunk.value_tile.by_token.load_a(u, slot + chunk.z, row, 0)
            chunk.fragment.unpack(values, u)
            for i in unrolled(FRAGMENT):
                y[i] *= _silu(values[i])
        chunk.fragment.pack(u, y)
        chunk.value_tile.put_transposed(slot + chunk.v, row, u)
    return failed
