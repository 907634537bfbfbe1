"""`chunk_fwd`'s recurrence for float32: each product is bf16x6 (`tiles/split.py`), or bf16x3 with two planes.

    o = scale * exp(g) * (q @ h.T) + Aqk @ v
    h = exp(g_last) * h + (v * weight * exp(g_last - g)).T @ k

    a decay for each key:  q is q * exp(g), k is k / exp(g), and h = (h + v.T @ k) * exp(g_last)

The delta rule and RWKV-7 use the WY form, as there. A block takes `block_v` rows of one head's state:

- Each of `chunks` producer warps owns one slot, and takes every `chunks`-th chunk. It loads the tiles by `cp.async`,
  rotates or decays the keys, splits them into planes in place, works out Aqk, the inverse and the decays,
  and stores the outputs.
- `state_warps` consumers hold 16 rows of h each, split as they are read. They go round the slots.

The slots are the stages of a pipeline on mbarriers. The split's guards are these:

- Each product of the top planes covers 16 of K, and is added to its sum outside the tensor core, which truncates.
  So is a token's own term, which is all that counts under a steep decay.
- A plain loop rounds only two or three times where a few terms outweigh the rest, and the delta rule erases its own
  earlier errors. To stay below that, the producers work out Aqk, the decays and the phases in float64. What rounding
  takes from Aqk and from v_new goes into their last plane, which has three bits to spare.
- Operands are scaled up by `_UP`, so that even a subnormal float32 splits exactly. h and the scores carry that factor
  twice, and o three times.
- What overflows on the way leaves a NaN, and what might have underflowed sets the flag too. The retry redoes both.

A warp in doubt gives the head up at once, and tells the others through its slot. They then only go round the barriers.
"""

import math
from dataclasses import dataclass
from typing import Any

from numba import cuda
from numba.cuda import libdevice

from numbakern.base import dtypes
from numbakern.compiler.language import Registers, device, f32, f64, i32, part, registers, u32, unrolled
from numbakern.compiler.parameters import F32
from numbakern.ptx import convert, memory
from numbakern.ptx.arithmetic import divide, maximum, opaque, reciprocal
from numbakern.ptx.warp import LANES, lane, shfl, shfl_idx, syncwarp, vote_any, warp
from numbakern.scans.linear_attention.access import Block, clear_flag, find_segment, not_finite, set_flag
from numbakern.scans.linear_attention.chunk_prepare import (
    ChunkSmem,
    decay_per_key,
    load_chunk,
    normalize_qk,
    prefetch_chunk,
    rotate_tile,
    solve_tril,
)
from numbakern.scans.linear_attention.chunk_tiles import (
    FRAGMENT,
    PAIR,
    SINGLE,
    TILE,
    TokenTile,
    chunk_token,
    load_fragments,
    load_quarters,
    load_token_vector,
    own_pair,
    store_fragments,
    store_quarters,
    store_token_vector,
    token_slot,
)
from numbakern.scans.linear_attention.layouts import (
    CHUNK,
    MATRIX_BYTES,
    SQUARE_BYTES,
    SQUARE_PITCH,
    TOKEN_VECTOR_BYTES,
    WARP_ROWS,
    Bf16x6Layout,
)
from numbakern.scans.linear_attention.problem import Retry, Sizes, States, Tokens
from numbakern.scans.linear_attention.recurrence import GATE_WORDS, Gates, Phases, Recurrence
from numbakern.scans.varlen import Varlen
from numbakern.scans.varlen_device import check_and_pad
from numbakern.tiles.accumulator import Accumulator
from numbakern.tiles.activations import activation_function
from numbakern.tiles.elements import Elements, fill
from numbakern.tiles.pipeline import AsyncPipeline
from numbakern.tiles.split import Split

_UP, _DOWN = f32(2.0**16), f32(2.0**-16)
_UP2, _DOWN2, _DOWN3 = f32(2.0**32), f32(2.0**-32), f32(2.0**-48)
_LARGEST = f32(2.0**40) * _UP
"""A score is kept to 2⁻¹⁶⁶. Times a value up to this, what it loses is less than the smallest normal number."""
_SMALLEST_NORMAL = f32(2.0**-126)
_LOWEST = f32(-256)
"""The log of a decay that is 0 already."""
_STEEP = 2.0**-100
"""A decay below this is kept as two factors, since it may underflow where its product with a large value does not."""

_WORDS = FRAGMENT // 2
"""A thread's words of one plane of a `TILE`."""
_QB, _AK, _AB, _SCORES = (FRAGMENT * i for i in range(4))
"""A producer's scores beside Aqk. The delta rule's k @ k.T takes the place of a @ b.T."""
_TWO_TILES = Accumulator(WARP_ROWS, 2 * CHUNK)

_DOUBLE, _PHASES, _shfl_double = Elements(dtypes.FLOAT64, 1, "shared"), Phases(dtypes.FLOAT64), shfl("idx", 2)
_WORD = Elements(dtypes.INT32, 1, "shared")
_silu = activation_function("silu", dtypes.FLOAT32)


@dataclass(frozen=True)
class KeyTile(TokenTile):
    """A tile in squares of 16 tokens by 16 keys. Each holds float32 at first, and then its planes as 8×8 matrices."""

    @device
    def address(self, tile: int, token: int, column: int) -> int:
        return i32(tile + (column >> 4) * SQUARE_BYTES + token * SQUARE_PITCH + 4 * (column & 15))


@dataclass(frozen=True)
class Planes(Split):
    """The planes of a `TILE`, as an operand of 16×16."""

    @property
    def words(self) -> int:
        return self.planes * _WORDS

    @device
    def split_square(self, a: Registers, tile: int, k_step: int) -> None:
        """Replace a square of a `KeyTile` by its planes, which are also left in `a`."""
        values, square = TILE.registers(), i32(tile + k_step * SQUARE_BYTES)
        for i in unrolled(_WORDS):
            PAIR.load(part(values, 2 * i), square + TILE.row(2 * i) * SQUARE_PITCH + 4 * TILE.column(2 * i))
        TILE.scale(values, _UP)
        self.to_planes(a, values, FRAGMENT)
        syncwarp()
        for plane in unrolled(self.planes):
            store_quarters(square + plane * MATRIX_BYTES, part(a, _WORDS * plane))

    @device
    def load_square(self, b: Registers, tile: int, k_step: int, by_token: bool) -> None:
        """Load a square's planes as B, whose K runs over the keys, or `by_token`."""
        for plane in unrolled(self.planes):
            load_quarters(part(b, _WORDS * plane), i32(tile + k_step * SQUARE_BYTES + plane * MATRIX_BYTES), by_token)

    @device
    def transpose(self, b: Registers, a: Registers) -> None:
        """The B operand `a.T`."""
        for i in unrolled(self.words):
            b[i] = a[(i & -4) + (i >> 1 & 1) + 2 * (i & 1)]

    @device
    def refine(self, a: Registers, low: Registers) -> None:
        """Add to the last plane what rounding to float32 took from the values."""
        last = part(a, self.words - _WORDS)
        for i in unrolled(_WORDS):
            first, second = convert.unpack_bfloat16(last[i])
            last[i] = convert.pack_bfloat16(first + low[2 * i], second + low[2 * i + 1])

    @device
    def store_matrix(self, matrix: int, acc: Registers, diagonal: int) -> None:
        """Store `tril(acc, diagonal)`, of float32 or float64."""
        a, b, high, low = registers(self.words, u32), registers(self.words, u32), TILE.registers(), TILE.registers()
        for i in unrolled(FRAGMENT):
            high[i] = f32(acc[i])
            low[i] = f32(acc[i] - high[i])
        TILE.tril(high, diagonal)
        TILE.tril(low, diagonal)
        self.to_planes(a, high, FRAGMENT)
        self.refine(a, low)
        self.transpose(b, a)
        for plane in unrolled(self.planes):
            store_fragments(matrix + plane * MATRIX_BYTES, part(b, _WORDS * plane))

    @device
    def multiply(
        self, top: Registers, rest: Registers, a: Registers, a_stride: int, b: Registers, count: int, exact: int
    ) -> None:
        """For `count` tiles side by side, `top` gets the top planes' part of `a @ b`, and `rest` adds the others.

        With three planes, the first `exact` tiles also add what truncation took from `top`: the same product once
        more, added to `-top`. Two tiles keep the tensor core busy, where one waits on itself.
        """
        lost = _TWO_TILES.registers()
        fill(top, FRAGMENT * count, f32(0))
        self._product(top, a, a_stride, b, count, self.products - 1)
        if self.planes == 3:
            for i in unrolled(FRAGMENT * exact):
                lost[i] = -top[i]
            self._product(lost, a, a_stride, b, exact, self.products - 1)
            for i in unrolled(FRAGMENT * exact):
                rest[i] += lost[i]
        for product in unrolled(self.products - 1):
            self._product(rest, a, a_stride, b, count, product)

    @device
    def _product(self, acc: Registers, a: Registers, a_stride: int, b: Registers, count: int, product: int) -> None:
        for n in unrolled(2 * count):
            a_words = part(a, (n >> 1) * a_stride + _WORDS * self.a_plane(product))
            b_words = part(b, (n >> 1) * self.words + _WORDS * self.b_plane(product) + 2 * (n & 1))
            self._mma(part(acc, 4 * n), a_words, b_words)

    @device
    def add_step(
        self, acc: Registers, small: Registers, a: Registers, a_stride: int, b: Registers, count: int, exact: int
    ) -> None:
        """`multiply` as one step of a long sum, `acc + small`."""
        top = _TWO_TILES.registers()
        self.multiply(top, small, a, a_stride, b, count, exact)
        for i in unrolled(FRAGMENT * count):
            acc[i] += top[i]

    @device
    def add_scores(self, acc: Registers, small: Registers, readers: Registers, writers: Registers) -> None:
        """`acc + small += readers @ writers.T`."""
        b = registers(self.words, u32)
        self.transpose(b, writers)
        self.add_step(acc, small, readers, 0, b, 1, 1)

    @device
    def add_matrix(self, acc: Registers, small: Registers, a: Registers, matrix: int) -> None:
        """`acc + small += a @ matrix.T`."""
        b = registers(self.words, u32)
        for plane in unrolled(self.planes):
            load_fragments(part(b, _WORDS * plane), matrix + plane * MATRIX_BYTES)
        self.add_step(acc, small, a, 0, b, 1, 1)


@dataclass(frozen=True)
class Bf16x6Smem(Bf16x6Layout, ChunkSmem):
    """A `Bf16x6Layout` in a kernel."""

    traits: Recurrence

    @property
    def key_tile(self) -> TokenTile:
        return KeyTile(self.traits.dtype, self.block_k)

    @property
    def decayed_k(self) -> int:
        return self.shared["decayed_k"].offset

    @property
    def split(self) -> Planes:
        return Planes(self.planes)

    @property
    def pipeline(self) -> AsyncPipeline:
        return AsyncPipeline(self.chunks, self.shared["slot_barriers"], LANES, LANES * self.state_warps)

    @property
    def phase_pipeline(self) -> AsyncPipeline:
        """Each producer passes Mamba-3's phases on to the next. They go round in a ring, so none needs a release."""
        return AsyncPipeline(self.chunks, self.shared["phase_barriers"], LANES, LANES)


# The producers' work on one chunk


@device
def _rotate(smem: Bf16x6Smem, slot: int, chunk: int, dt: float, pairs: int) -> None:
    """Mamba-3: rotate q and k, and pass the phases on to the next producer. Lane t has the `dt` of token t."""
    half_turns = registers(CHUNK * (smem.pairs // LANES), f32)
    sines, cosines = registers(CHUNK, f32), registers(CHUNK, f32)
    following = divide(smem.phase_pipeline.consumer_wait(chunk) + 1, smem.chunks)[1]
    for n in unrolled(smem.pairs // LANES):
        pair = own_pair(n)
        phase = _DOUBLE.read(slot + smem.phases + 8 * pair)
        for t in unrolled(CHUNK):
            angle = smem.angle_tile.pair.read(smem.angle_tile.address(slot + smem.angles, t, pair))
            phase += f64(angle) * shfl_idx(dt, t)
            turns = phase * (1 / math.tau)
            half_turns[CHUNK * n + t] = f32(2 * (turns - libdevice.rint(turns)))
        _DOUBLE.write(smem.slot(0, following) + smem.phases + 8 * pair, _PHASES.wrap(phase))
    smem.phase_pipeline.producer_commit(i32(chunk + 1))

    for n in unrolled(smem.pairs // LANES):
        pair = own_pair(n)
        if pair < pairs:
            for t in unrolled(CHUNK):
                angle = half_turns[CHUNK * n + t]
                cosines[t], sines[t] = libdevice.cospif(angle), libdevice.sinpif(angle)
            rotate_tile(smem.key_tile, slot + smem.k, pair, sines, cosines)
            if smem.traits.outputs:
                rotate_tile(smem.key_tile, slot + smem.q, pair, sines, cosines)


@device
def _rescale(keys: TokenTile, target: int, tile: int, key: int, decays: Registers, divides: bool) -> bool:
    """Multiply two keys of each token by their `decays`, or divide them. Returns whether any underflows."""
    values, lost = registers(2 * CHUNK, f32), False
    for t in unrolled(CHUNK):
        PAIR.load(part(values, 2 * t), keys.address(tile, t, key))
    for i in unrolled(2 * CHUNK):
        if divides:
            inverse = reciprocal(decays[i])
            scaled = values[i] * inverse
            scaled += inverse * (values[i] - scaled * decays[i])
        else:
            scaled = values[i] * decays[i]
        lost |= (abs(scaled) < _SMALLEST_NORMAL) & (values[i] != f32(0))
        values[i] = scaled
    for t in unrolled(CHUNK):
        PAIR.store(keys.address(target, t, key), part(values, 2 * t))
    return lost


@device
def _decay_keys(smem: Bf16x6Smem, slot: int) -> bool:
    """Multiply q and a by each key's decay since the chunk's start, and divide k and b. Returns whether any underflows.

    The delta rule's k is kept both ways. The decay is a running product, so the ratio of two has only the rounding
    errors of the tokens between them.
    """
    traits, keys, lost = smem.traits, smem.key_tile, False
    before, key = registers(2 * CHUNK + 2, f32), i32(2 * own_pair(0))
    after = part(before, 2)
    while key < smem.block_k:
        fill(before, 2, f32(1))
        for t in unrolled(CHUNK):
            smem.decay_tile.pair.load(part(after, 2 * t), smem.decay_tile.address(slot + smem.log_decay, t, key))
        for i in unrolled(2 * CHUNK):
            after[i] = before[i] * math.exp(after[i])
        PAIR.store(slot + smem.decay + 4 * key, part(before, 2 * CHUNK))
        if traits.delta:
            lost |= _rescale(keys, slot + smem.solved, slot + smem.k, key, after, False)
        lost |= _rescale(keys, slot + smem.k, slot + smem.k, key, after, True)
        if traits.rwkv:
            lost |= _rescale(keys, slot + smem.b, slot + smem.b, key, after, True)
            lost |= _rescale(keys, slot + smem.a, slot + smem.a, key, before, False)
        if traits.outputs:
            lost |= _rescale(keys, slot + smem.q, slot + smem.q, key, after, False)
        key = i32(key + 2 * LANES)
    return lost


@device
def _split_and_score(smem: Bf16x6Smem, Aqk: Registers, scores: Registers, slot: int) -> None:
    traits, split, small = smem.traits, smem.split, registers(_SCORES + FRAGMENT, f32)
    q, k = registers(split.words, u32), registers(split.words, u32)
    a, b = registers(split.words, u32), registers(split.words, u32)
    fill(scores, _SCORES, f32(0))
    fill(small, _SCORES + FRAGMENT, f32(0))
    TILE.zero(Aqk)
    k_step = i32(0)
    while k_step < smem.block_k // 16:
        split.split_square(k, slot + smem.k, k_step)
        if traits.outputs:
            split.split_square(q, slot + smem.q, k_step)
            split.add_scores(Aqk, part(small, _SCORES), q, k)
        if traits.delta:
            if traits.per_key_decay:
                split.split_square(a, slot + smem.solved, k_step)
            split.add_scores(part(scores, _AB), part(small, _AB), a if traits.per_key_decay else k, k)
        if traits.rwkv:
            split.split_square(a, slot + smem.a, k_step)
            split.split_square(b, slot + smem.b, k_step)
            split.add_scores(part(scores, _AK), part(small, _AK), a, k)
            split.add_scores(part(scores, _AB), part(small, _AB), a, b)
            if traits.outputs:
                split.add_scores(part(scores, _QB), part(small, _QB), q, b)
        k_step = i32(k_step + 1)
    for i in unrolled(_SCORES):
        scores[i] += small[i]
    TILE.add(Aqk, part(small, _SCORES))


@device
def _of_token(value: float, token: int) -> float:
    """`shfl_idx` for a float64."""
    mine, other = registers(1, f64), registers(1, f64)
    mine[0] = value
    _shfl_double(other, mine, token)
    return other[0]


@device
def _eighth_power(root: float) -> float:
    """A chunk's decay can leave even float64's range, but its eighth root cannot."""
    square = root * root
    return square * square * (square * square)


@device
def _store_factors(address: int, value: float) -> None:
    steep = abs(value) < _STEEP
    store_token_vector(address, f32(value * (1 / _STEEP) if steep else value))
    store_token_vector(address + TOKEN_VECTOR_BYTES, f32(_STEEP) if steep else f32(1))


@device
def _decay_scores(smem: Bf16x6Smem, Aqk: Registers, L: Registers, slot: int, gates: Gates, scale: float) -> None:
    """With one decay for each token: decay and weight the scores, and store the consumers' vectors."""
    traits, token = smem.traits, chunk_token()
    g, weight_later = f64(_LOWEST if gates.g < _LOWEST else gates.g), f64(gates.weight) + gates.carry
    for i in unrolled(4):
        earlier = _of_token(g, token - (1 << i) & CHUNK - 1)
        g += earlier if token >= 1 << i else 0.0
    root, inverse_root = math.exp(g * 0.125), math.exp(g * -0.125)
    decay = _eighth_power(root)
    _store_factors(slot + smem.decay, decay)
    _store_factors(slot + smem.scaled_decay, scale * decay)
    _store_factors(slot + smem.weight_at_end, weight_later * _eighth_power(_of_token(root, CHUNK - 1) * inverse_root))
    store_token_vector(slot + smem.weight, f32(weight_later))
    for i in unrolled(FRAGMENT):
        if i >> 1 != 2:  # that quarter is wholly above the diagonal
            t, s = TILE.row(i), TILE.column(i)
            factor = _eighth_power(_of_token(root, t) * _of_token(inverse_root, s)) * _of_token(weight_later, s)
            if traits.rotates:
                own = shfl_idx(gates.weight, s)
                factor = own if s == t else factor
            Aqk[i], L[i] = Aqk[i] * factor, f32(-L[i] * factor)


@device
def _weigh_scores(smem: Bf16x6Smem, Aqk: Registers, L: Registers, slot: int, weight: float) -> None:
    """`_decay_scores` for the delta rule with a decay for each key, whose tiles hold the decays."""
    store_token_vector(slot + smem.weight, weight)
    for i in unrolled(FRAGMENT):
        factor = shfl_idx(weight, TILE.column(i))
        Aqk[i], L[i] = Aqk[i] * factor, -L[i] * factor


@device
def _store_scores(smem: Bf16x6Smem, Aqk: Registers, scores: Registers, slot: int, scale: float, D: float) -> None:
    """Mask and store the matrices. Aqk's diagonal goes into a vector, with D, and the inverse is without its own."""
    traits, split, L = smem.traits, smem.split, part(scores, _AB)
    if traits.outputs:
        TILE.scale(Aqk, scale)
        for i in unrolled(FRAGMENT):
            if TILE.row(i) == TILE.column(i):
                own, address = Aqk[i] + D * _UP2, slot + smem.diagonal + 4 * token_slot(TILE.row(i))
                SINGLE.write(address, f32(own))
                SINGLE.write(address + TOKEN_VECTOR_BYTES, f32(own - f32(own)))
        split.store_matrix(slot + smem.Aqk, Aqk, -1)
    if traits.rwkv:
        split.store_matrix(slot + smem.Aak, part(scores, _AK), -1)
        if traits.outputs:
            TILE.scale(part(scores, _QB), scale)
            split.store_matrix(slot + smem.Aqb, part(scores, _QB), 0)
    if traits.dplr:
        TILE.scale(L, _DOWN2)
        solve_tril(L, slot + smem.inverse)
        TILE.scale(L, _UP)
        syncwarp()
        split.store_matrix(slot + smem.inverse, L, -1)


# The consumers' step


@device
def _load_values(smem: Bf16x6Smem, values: Registers, tile: int, row: int) -> None:
    """The `TILE` of v.T or z.T from the block's `row` on."""
    for i in unrolled(FRAGMENT):
        values[i] = SINGLE.read(smem.value_tile.address(tile, TILE.column(i), row + TILE.row(i)))


@device
def _decay_tokens(acc: Registers, decay: Registers, factors: int) -> None:
    """Multiply a `TILE`'s columns by the second of two `factors`. `decay` gets the first, for an FMA to apply."""
    load_token_vector(decay, factors + TOKEN_VECTOR_BYTES)
    TILE.mul_columns(acc, decay)
    load_token_vector(decay, factors)


@device
def _too_large(values: Registers) -> bool:
    largest = abs(values[0])
    for i in unrolled(FRAGMENT - 1):
        largest = maximum(largest, abs(values[i + 1]))
    return largest > _LARGEST


@device
def _read_state(smem: Bf16x6Smem, o_and_u: Registers, h: Registers, slot: int) -> None:
    """`h @ q.T`, and `h @ k.T` or `h @ a.T`. Where only one is wanted, the two tiles take alternate steps of it."""
    traits, split, small = smem.traits, smem.split, _TWO_TILES.registers()
    a, b = registers(2 * split.words, u32), registers(2 * split.words, u32)
    solved = slot + smem.solved
    _TWO_TILES.zero(o_and_u)
    _TWO_TILES.zero(small)
    for k_step in unrolled(smem.block_k // 16):
        if traits.outputs and traits.dplr:
            split.to_planes(a, part(h, FRAGMENT * k_step), FRAGMENT)
            split.load_square(b, slot + smem.q, k_step, False)
            split.load_square(part(b, split.words), solved, k_step, False)
            split.add_step(o_and_u, small, a, 0, b, 2, 1)
        elif traits.outputs or traits.dplr:
            words = (k_step & 1) * split.words
            split.to_planes(part(a, words), part(h, FRAGMENT * k_step), FRAGMENT)
            split.load_square(part(b, words), solved if traits.dplr else slot + smem.q, k_step, False)
            if k_step & 1:
                split.add_step(o_and_u, small, a, split.words, b, 2, 2 * traits.outputs)
    if traits.outputs and traits.dplr:
        _TWO_TILES.add(o_and_u, small)
    else:
        for i in unrolled(FRAGMENT):
            both = (o_and_u[i] + (small[i] + small[FRAGMENT + i])) + o_and_u[FRAGMENT + i]
            o_and_u[i] = o_and_u[FRAGMENT + i] = both


@device
def _write_state(smem: Bf16x6Smem, h: Registers, decay: float, values: Registers, keys: int) -> None:
    """`h = decay * h + values @ keys`."""
    split, top, small = smem.split, _TWO_TILES.registers(), _TWO_TILES.registers()
    b = registers(2 * split.words, u32)
    for n in unrolled(smem.block_k // 32):
        for i in unrolled(2):
            split.load_square(part(b, i * split.words), keys, 2 * n + i, True)
        _TWO_TILES.zero(small)
        split.multiply(top, small, values, 0, b, 2, 0)
        for i in unrolled(_TWO_TILES.count):
            h[_TWO_TILES.count * n + i] = decay * h[_TWO_TILES.count * n + i] + (top[i] + small[i])


@device
def _apply_inverse(smem: Bf16x6Smem, x: Registers, low: Registers, operand: Registers, slot: int) -> None:
    """`x + low = x @ inverse.T`, which `operand` gets too. `low` is what rounding took from x (Knuth's two-sum)."""
    top = TILE.registers()
    TILE.zero(top)
    TILE.zero(low)
    smem.split.to_planes(operand, x, FRAGMENT)
    smem.split.add_matrix(top, low, operand, slot + smem.inverse)
    for i in unrolled(FRAGMENT):
        term = top[i] * _DOWN
        rough = x[i] + term
        added = rough - x[i]
        rest = (x[i] - (rough - added)) + (term - added) + low[i] * _DOWN
        x[i] = rough + rest
        low[i] = rough - x[i] + rest
    smem.split.to_planes(operand, x, FRAGMENT)
    smem.split.refine(operand, low)


@device
def chunk_step(smem: Bf16x6Smem, h: Registers, slot: int, row: int, scale: float) -> bool:
    """Take the warp's 16 rows of h, which start at the block's `row`, through one chunk.

    The outputs replace those columns of v in shared memory. Returns whether they need the retry.
    """
    traits, split = smem.traits, smem.split
    o_and_u, v, low = _TWO_TILES.registers(), TILE.registers(), TILE.registers()
    o, u, decay = o_and_u, part(o_and_u, FRAGMENT), TILE.column_vector()
    v_operand, operand = registers(split.words, u32), registers(split.words, u32)

    # Inter-chunk: read the state as it was at the chunk's start
    _read_state(smem, o_and_u, h, slot)

    # WY form: solve for v_new, which replaces v, or for RWKV-7's u
    _load_values(smem, v, slot + smem.v, row)
    TILE.scale(v, _UP)
    if traits.delta:
        if traits.per_key_decay:
            fill(decay, TILE.thread_columns, f32(1))
        else:
            _decay_tokens(u, decay, slot + smem.decay)
        for i in unrolled(FRAGMENT):
            v[i] -= u[i] * _DOWN2 * decay[TILE.column_slot(i)]
        _apply_inverse(smem, v, low, v_operand, slot)
    else:
        split.to_planes(v_operand, v, FRAGMENT)
    failed = _too_large(v)
    if traits.rwkv:
        TILE.zero(low)
        split.add_matrix(u, low, v_operand, slot + smem.Aak)
        TILE.add(u, low)
        TILE.scale(u, _DOWN2)
        _apply_inverse(smem, u, low, operand, slot)
        failed |= _too_large(u)

    if traits.outputs:
        # Intra-chunk
        top, small, z = TILE.registers(), TILE.registers(), TILE.registers()
        diagonal, diagonal_low = TILE.column_vector(), TILE.column_vector()
        fill(top, FRAGMENT, f32(-0.0))  # to which the compiler need not add
        TILE.zero(small)
        split.add_matrix(top, small, v_operand, slot + smem.Aqk)
        if traits.rwkv:
            split.add_matrix(top, small, operand, slot + smem.Aqb)

        # Add up the output, from its least part to the token's own
        if traits.per_key_decay:
            fill(decay, TILE.thread_columns, scale)
        else:
            _decay_tokens(o, decay, slot + smem.scaled_decay)
        load_token_vector(diagonal, slot + smem.diagonal)
        load_token_vector(diagonal_low, slot + smem.diagonal + TOKEN_VECTOR_BYTES)
        for i in unrolled(FRAGMENT):
            t = TILE.column_slot(i)
            small[i] += diagonal_low[t] * v[i]
            if traits.delta:
                small[i] += diagonal[t] * low[i]
            others = libdevice.fmaf(decay[t], o[i], small[i]) + top[i]
            o[i] = libdevice.fmaf(diagonal[t], v[i], others) * _DOWN3
        failed |= not_finite(o, FRAGMENT)

        # Gate the output, and leave it for the producer
        if traits.gated:
            _load_values(smem, z, slot + smem.z, row)
            for i in unrolled(FRAGMENT):
                o[i] *= _silu(z[i])
        for i in unrolled(FRAGMENT):
            SINGLE.write(smem.value_tile.address(slot + smem.v, TILE.column(i), row + TILE.row(i)), o[i])

    # Update the state
    weighted, weight = TILE.registers(), TILE.column_vector()
    if traits.has_scalars:
        load_token_vector(weight, slot + smem.weight)
        TILE.times_columns(weighted, v, weight)
        failed |= _too_large(weighted)
    if traits.per_key_decay:
        if traits.delta:
            split.to_planes(v_operand, weighted, FRAGMENT)
        _write_state(smem, h, f32(1), v_operand, slot + smem.k)
        if traits.rwkv:
            _write_state(smem, h, f32(1), operand, slot + smem.b)
        decay_per_key(smem, h, slot)
    else:
        TILE.copy(weighted, v)
        _decay_tokens(weighted, weight, slot + smem.weight_at_end)
        TILE.mul_columns(weighted, weight)
        split.to_planes(operand, weighted, FRAGMENT)
        last = slot + smem.decay + 4 * token_slot(CHUNK - 1)
        smem.H.scale(h, SINGLE.read(last + TOKEN_VECTOR_BYTES))  # mostly by 1, but a branch would cost more
        _write_state(smem, h, SINGLE.read(last), operand, slot + smem.k)
    return failed


def build(layout: Bf16x6Layout) -> Any:
    smem, chunks, block_v = Bf16x6Smem.of(layout), layout.chunks, layout.block_v
    traits, state = smem.traits, smem.thread_state
    pipeline, phase_pipeline, wait_for_loads = smem.pipeline, smem.phase_pipeline, memory.cp_async_wait(0)

    @device
    def prepare(slot: int, chunk: int, gates: Gates, pairs: int, scale: float, D: float) -> bool:
        """Returns whether the chunk needs the retry."""
        Aqk, scores, lost = registers(FRAGMENT, f64), registers(_SCORES, f32), False

        # Normalize, rotate or decay the keys, in float32
        if traits.normalize_qk:
            normalize_qk(smem, slot)
        if traits.rotates:
            _rotate(smem, slot, chunk, gates.dt, pairs)
        if traits.per_key_decay:
            lost = vote_any(_decay_keys(smem, slot))
        syncwarp()

        # Split them, and work out the chunk's matrices
        _split_and_score(smem, Aqk, scores, slot)
        if not traits.per_key_decay:
            _decay_scores(smem, Aqk, part(scores, _AB), slot, gates, scale)
        elif traits.delta:
            _weigh_scores(smem, Aqk, part(scores, _AB), slot, gates.weight)
        _store_scores(smem, Aqk, scores, slot, scale, D)
        return lost

    @device
    def producer(tokens: Tokens, states: States, sizes: Sizes, block: Block, count: int, scale: float) -> None:
        chunk, slot, (dt_bias, D) = warp(), smem.slot(0, warp()), traits.head_constants(tokens, block)
        gate_words, given_up = registers(GATE_WORDS, u32), False
        if traits.rotates:  # noqa: SIM102 (the outer test is folded away)
            if chunk == 0:
                for n in unrolled(smem.pairs // LANES):
                    pair = own_pair(n)
                    _DOUBLE.write(slot + smem.phases + 8 * pair, f64(state.load_phase(states, sizes, block, pair)))
                phase_pipeline.producer_commit(chunk)

        while True:
            # Once the consumers have left the slot, store their outputs, and load the next chunk
            first, row = i32(CHUNK * chunk), i32(block.tile * block_v)
            token = i32(first + chunk_token())
            traits.fetch_gates(gate_words, tokens, block, token)
            if chunk >= chunks:
                pipeline.producer_acquire(chunk)
                given_up = vote_any(_WORD.read(slot + smem.given_up + 4 * min(lane(), smem.state_warps - 1)) != 0)
                if traits.outputs and not given_up:
                    smem.value_tile.store(slot + smem.v, tokens.o, block, i32(first - CHUNK * chunks), row, sizes.dim_v)
            if chunk >= count:
                break
            if not given_up:
                load_chunk(smem, tokens, tokens.v, sizes, block, slot, first)
                memory.cp_async_commit()
                prefetch_chunk(smem, tokens, sizes, block, i32(first + CHUNK * chunks))
                gates = traits.gates(gate_words, dt_bias, token < block.length)
                wait_for_loads()
                syncwarp()
                given_up = prepare(slot, chunk, gates, sizes.pairs, scale, D)
            elif traits.rotates:  # the next producer waits for phases
                phase_pipeline.consumer_wait(chunk)
                phase_pipeline.producer_commit(i32(chunk + 1))
            if lane() == 0:
                _WORD.write(slot + smem.given_up + 4 * smem.state_warps, given_up)
            pipeline.producer_commit(chunk)
            chunk = i32(chunk + chunks)

        # The producer whose chunk would be next gets the final phases
        if traits.rotates:  # noqa: SIM102
            if chunk == count:
                phase_pipeline.consumer_wait(chunk)
                if block.tile == 0:
                    for n in unrolled(smem.lane_pairs):
                        pair = own_pair(n)
                        phase = f32(_DOUBLE.read(slot + smem.phases + 8 * pair)) if pair < sizes.pairs else f32(0)
                        state.store_pair(phase, tokens, states, sizes, block, pair)

    @device
    def consumer(
        tokens: Tokens, states: States, sizes: Sizes, block: Block, count: int, scale: float, retry: Retry
    ) -> None:
        index = i32(warp() - chunks)
        first_row = i32(WARP_ROWS * index)
        row, h = i32(block.tile * block_v + first_row + TILE.row(0)), smem.H.registers()
        state.load(h, tokens, states, sizes, block, row, TILE.column(0))
        smem.H.scale(h, _UP2)
        failed = False
        for chunk in range(count):
            slot = smem.slot(0, pipeline.consumer_wait(i32(chunk)))
            failed |= _WORD.read(slot + smem.given_up + 4 * smem.state_warps) != 0
            if not failed:
                failed = vote_any(chunk_step(smem, h, slot, first_row, scale))
            if lane() == 0:
                _WORD.write(slot + smem.given_up + 4 * index, failed)
            pipeline.consumer_release(i32(chunk))
        if failed or not_finite(h, smem.H.count):
            set_flag(retry.failed, sizes, block)
        smem.H.scale(h, f32(math.nan) if failed else _DOWN2)  # a summary has no flags, and the NaN fails the last pass
        state.store(h, tokens, states, sizes, block, row, i32(opaque(TILE.column(0))))

    @cuda.jit(launch_bounds=(layout.threads, 1))
    def chunk_fwd_bf16x6(
        tokens: Tokens, states: States, varlen: Varlen, sizes: Sizes, scale: F32, retry: Retry
    ) -> None:
        check_and_pad(varlen)
        block = find_segment(varlen, sizes, traits.summary)
        if block.length < 0:
            return
        clear_flag(retry.failed, sizes, block)
        count = divide(block.length + CHUNK - 1, CHUNK)[0]
        if cuda.threadIdx.x == 0:
            pipeline.init()
            if traits.rotates:
                phase_pipeline.init()
        cuda.syncthreads()
        if warp() < chunks:
            producer(tokens, states, sizes, block, count, scale)
        else:
            consumer(tokens, states, sizes, block, count, scale, retry)

    return chunk_fwd_bf16x6
