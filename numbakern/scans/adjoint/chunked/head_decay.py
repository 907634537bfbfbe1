"""The pass by keys through one chunk, where the decay is one number for each token.

Each product of two tokens is added to the decay's gradient at the reader, and taken off again at the writer. What
fails to cancel stays for the rest of the span, so within a chunk both sweeps use the same matrices and exact keys.
"""

from numbakern.base import dtypes
from numbakern.compiler.language import Registers, device, f32, i32, part, registers, u32, unrolled
from numbakern.ptx.arithmetic import exp2
from numbakern.ptx.warp import LANES, lane, shfl_idx, shfl_xor
from numbakern.scans.adjoint.chunked.tiles import Span, Spot, Targets
from numbakern.scans.adjoint.problem import SUMS
from numbakern.scans.chunked.head_decay import clamped_log2
from numbakern.scans.chunked.layout import CHUNK
from numbakern.scans.chunked.tiles import FRAGMENT, QUAD, SINGLE, column_index, column_of, row_of, spread_index
from numbakern.scans.recurrent.access import Place, at_token
from numbakern.scans.recurrent.parameters import Tensor
from numbakern.scans.recurrent.recurrence import Gates
from numbakern.tiles.elements import Elements, fill

_READ, _WEIGHT, _CARRY = range(3)
"""A warp's sums over its keys: what the readers add to the decay's gradient, and the gradients of the two weights."""
_RECORD = Elements(dtypes.FLOAT32, SUMS)


@device
def prepare(span: Span, spot: Spot, gates: Gates, scale: float) -> None:
    """Each half of the warp has the gates of the chunk's tokens, one in each lane."""
    token, summed, factors = lane() & CHUNK - 1, clamped_log2(gates.log_decay), registers(FRAGMENT, f32)
    for i in unrolled(4):
        earlier = shfl_idx(summed, token - (1 << i) & CHUNK - 1)
        summed += earlier if token >= 1 << i else f32(0)
    until, lasting = exp2(shfl_idx(summed, CHUNK - 1) - summed), gates.weight + gates.carry
    entry = span.table(spot.stage, spot.chunk) + 4 * spread_index(token)
    if lane() < CHUNK:
        SINGLE.write(entry + span.since, exp2(summed))
        SINGLE.write(entry + span.until, until)
        SINGLE.write(entry + span.written, lasting * until)
        SINGLE.write(entry + span.weight, gates.weight)
        SINGLE.write(entry + span.lasting, lasting)
    for i in unrolled(FRAGMENT):
        factors[i] = exp2(shfl_idx(summed, row_of(i)) - shfl_idx(summed, column_of(i)))
    span.prepare_matrices(spot, factors, scale)


@device
def _sum_at(span: Span, own: int, which: int, token: int) -> int:
    return i32(own + span.sums + 4 * (which * span.chunks * CHUNK + token))


@device
def add_four(terms: Registers, nearest: int) -> float:
    """Sum each of four terms over eight lanes, `nearest` apart. Two neighbours among them get each sum, in order.

    Each exchange halves what a lane has to carry.
    """
    far, odd = lane() & 4 * nearest != 0, lane() & 2 * nearest != 0
    for i in unrolled(2):
        terms[i] = (terms[i + 2] if far else terms[i]) + shfl_xor(terms[i] if far else terms[i + 2], 4 * nearest)
    total = (terms[1] if odd else terms[0]) + shfl_xor(terms[0] if odd else terms[1], 2 * nearest)
    return total + shfl_xor(total, nearest)


@device
def _put_sums(span: Span, spot: Spot, which: int, total: float) -> None:
    """What `add_four` made of the terms of the lanes' four tokens. They are kept in `spread_index`'s order."""
    if lane() & 4 == 0:
        SINGLE.write(_sum_at(span, spot.own, which, i32(CHUNK * spot.chunk + 4 * (lane() & 3) + (lane() >> 3))), total)


@device
def _mix(span: Span, total: Registers, keys: Registers, spot: Spot, matrix: int, backward: bool) -> None:
    rows, words = registers(4, u32), registers(4, u32)
    span.fragment.pack(rows, keys)
    span.load_matrix(words, spot, matrix, backward)
    span.state.multiply(total, rows, words)


@device
def advance(span: Span, state: Registers, spot: Spot, found: Targets, scale: float) -> None:
    """q's gradient. Under the delta rule it also keeps what reading the state takes from k's."""
    q, k, weighted, seen = (
        registers(FRAGMENT, f32),
        registers(FRAGMENT, f32),
        registers(FRAGMENT, f32),
        registers(16, f32),
    )
    since, written, weight, lasting = registers(4, f32), registers(4, f32), registers(4, f32), registers(4, f32)
    rounded, words = registers(FRAGMENT, f32), registers(4, u32)
    dq, taken, diagonal, terms = seen, part(seen, FRAGMENT), registers(4, f32), registers(4, f32)
    span.load_keys(q, spot, span.q)
    span.load_keys(k, spot, span.k)
    vectors = span.vectors(spot)
    QUAD.load(since, vectors + span.since)
    QUAD.load(written, vectors + span.written)
    QUAD.load(lasting, vectors + span.lasting)
    if span.form.rotates:
        QUAD.load(weight, vectors + span.weight)
    QUAD.load(diagonal, vectors + span.diagonals)
    whole = SINGLE.read(span.table(spot.stage, spot.chunk) + span.since + 4 * (CHUNK - 1))

    span.state.read(seen, state, span.values(spot, span.dy), span.values(spot, span.du))
    span.state.decay(state, whole, whole)
    for i in unrolled(FRAGMENT):
        weighted[i] = k[i] * written[column_index(i)]
    span.state.write(state, weighted, span.values(spot, span.v))

    for i in unrolled(FRAGMENT):
        t = column_index(i)
        weighted[i] = k[i] * lasting[t]
        own = weight[t] if span.form.rotates else lasting[t]
        dq[i] = dq[i] * (scale * since[t]) + k[i] * (scale * own * diagonal[t])
        if span.form.delta:
            taken[i] *= since[t]
    for _ in unrolled(2):  # the second time, with what rounding took from the first
        _mix(span, dq, weighted, spot, 0, False)
        if span.form.delta:
            _mix(span, taken, weighted, spot, 1, False)
        span.fragment.pack(words, weighted)
        span.fragment.unpack(rounded, words)
        for i in unrolled(FRAGMENT):
            weighted[i] -= rounded[i]
    if span.form.delta:
        span.fragment.store(span.kept_at(spot, 0), taken)
    fill(terms, 4, f32(0))
    for i in unrolled(FRAGMENT):
        terms[column_index(i)] += q[i] * dq[i] - k[i] * taken[i] if span.form.delta else q[i] * dq[i]
    _put_sums(span, spot, _READ, add_four(terms, 4))
    span.put_gradient(dq, spot, found.q, False)


@device
def retreat(span: Span, dstate: Registers, spot: Spot, found: Targets, scale: float) -> None:
    """k's gradient, and those of its weights."""
    q, k, dk = registers(FRAGMENT, f32), registers(FRAGMENT, f32), registers(FRAGMENT, f32)
    since, until, weight, lasting = registers(4, f32), registers(4, f32), registers(4, f32), registers(4, f32)
    weighted, diagonal, dweight, dcarry = (
        registers(FRAGMENT, f32),
        registers(4, f32),
        registers(4, f32),
        registers(4, f32),
    )
    span.load_keys(q, spot, span.q)
    span.load_keys(k, spot, span.k)
    vectors = span.vectors(spot)
    QUAD.load(since, vectors + span.since)
    whole = SINGLE.read(span.table(spot.stage, spot.chunk) + span.since + 4 * (CHUNK - 1))

    span.dstate.read(dk, dstate, span.values(spot, span.v), spot.stage)
    if span.dstate.blocks <= 4 or spot.chunk:  # the first need not, but a branch costs more than a short strip
        span.dstate.decay(dstate, whole, whole)
        for i in unrolled(FRAGMENT):
            weighted[i] = q[i] * (scale * since[column_index(i)])
        span.dstate.write(dstate, weighted, span.values(spot, span.dy))
        if span.form.delta:
            for i in unrolled(FRAGMENT):
                weighted[i] = -k[i] * since[column_index(i)]
            span.dstate.write(dstate, weighted, span.values(spot, span.du))

    QUAD.load(until, vectors + span.until)
    for i in unrolled(FRAGMENT):
        dk[i], weighted[i] = dk[i] * until[column_index(i)], -k[i]
    _mix(span, dk, q, spot, 0, True)
    if span.form.delta:
        _mix(span, dk, weighted, spot, 1, True)
        span.fragment.load(weighted, span.kept_at(spot, 0))
    if span.form.rotates:
        QUAD.load(lasting, vectors + span.lasting)
    QUAD.load(weight, vectors + span.weight)
    QUAD.load(diagonal, vectors + span.diagonals)
    fill(dweight, 4, f32(0))
    fill(dcarry, 4, f32(0))
    for i in unrolled(FRAGMENT):
        t = column_index(i)
        later, with_own = dk[i], dk[i] + q[i] * (scale * diagonal[t])
        dweight[t] += k[i] * with_own
        dk[i] = weight[t] * with_own
        if span.form.rotates:
            dcarry[t] += k[i] * later
            dk[i] += (lasting[t] - weight[t]) * later
        if span.form.delta:
            dk[i] -= weighted[i]
    sums = add_four(dweight, 4), add_four(dcarry, 4) if span.form.rotates else f32(0)
    _put_sums(span, spot, _WEIGHT, sums[0])
    if span.form.rotates:
        _put_sums(span, spot, _CARRY, sums[1])
    span.put_gradient(dk, spot, found.k, True)


@device
def _over_warps(span: Span, shared: int, which: int, token: int) -> float:
    total = f32(0)
    for warp in unrolled(span.warps):
        total += SINGLE.read(_sum_at(span, span.own(shared, warp), which, token))
    return total


@device
def finish(span: Span, shared: int, stage: int, sums: Tensor, place: Place, first: int) -> None:
    """One warp writes the sums of a span's tokens, from the last to the one that is the segment's `first`."""
    record, later = registers(SUMS, f32), f32(0)
    for warp in unrolled(span.warps):
        later += SINGLE.read(span.own(shared, warp) + span.anchor)
    for turn in unrolled((span.chunks + 1) // 2):
        token, change = i32(CHUNK * span.chunks - 1 - LANES * turn - lane()), f32(0)
        valid = (token >= 0) & (first + token < place.length)
        fill(record, SUMS, f32(0))
        if valid:
            index = spread_index(token & CHUNK - 1)
            entry, kept = span.table(stage, token >> 4) + 4 * index, i32(token & -CHUNK | index)
            weight, record[1] = SINGLE.read(entry + span.weight), _over_warps(span, shared, _WEIGHT, kept)
            change = _over_warps(span, shared, _READ, kept) - weight * record[1]
            if span.form.rotates:
                record[2] = _over_warps(span, shared, _CARRY, kept) if first + token + 1 < place.left else f32(0)
                change -= (SINGLE.read(entry + span.lasting) - weight) * record[2]
            record[3] = f32(0) if place.slice else SINGLE.read(entry + span.diagonals)
        for i in unrolled(5):
            other = shfl_idx(change, lane() - (1 << i) & LANES - 1)
            change += other if lane() >= 1 << i else f32(0)
        record[0], later = later + change, later + shfl_idx(change, LANES - 1)
        if valid:
            _RECORD.store(at_token(sums, place, i32(first + token), place.head, i32(SUMS * place.slice)), record)
