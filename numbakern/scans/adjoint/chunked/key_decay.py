"""The pass by keys through one chunk, where each key has its own decay.

With G the running sum of the log decays, token t takes `exp(G_t - G_s)` of what token s wrote. As in the forward
pass, the two factors go to the two sides of a tf32 product. Where the decay is too steep for that, the tokens take
part one at a time.
"""

from numbakern.base import dtypes
from numbakern.compiler.language import Registers, device, f32, i32, part, registers, reinterpret, u32, unrolled
from numbakern.ptx import mma
from numbakern.ptx.arithmetic import exp2, maximum
from numbakern.ptx.warp import lane, shfl_idx, vote_any
from numbakern.scans.adjoint.chunked.layout import VECTOR_BYTES
from numbakern.scans.adjoint.chunked.tiles import Span, Spot, Targets
from numbakern.scans.chunked.head_decay import clamped_log2
from numbakern.scans.chunked.layout import CHUNK
from numbakern.scans.chunked.tiles import FRAGMENT, QUAD, column_index, column_of, row_of
from numbakern.scans.recurrent.access import Place, at_token
from numbakern.scans.recurrent.parameters import Tensor
from numbakern.tiles.elements import fill

_STEEPEST = f32(60)
"""The log2 of the largest factor. Gradients can be tiny, so this leaves them more range than the forward pass does."""
_VANISHED = f32(-126)
_HALF_UNIT = 1 << 12
"""Of tf32. Tensor cores truncate, so adding this rounds."""
_BOTH = 2 * FRAGMENT
_multiply_tf32 = mma.mma_sync(dtypes.FLOAT32)


@device
def prepare(span: Span, spot: Spot, scale: float) -> None:
    factors = registers(FRAGMENT, f32)
    fill(factors, FRAGMENT, f32(1))
    span.prepare_matrices(spot, factors, scale)


@device
def _running_sums(values: Registers, carried: Registers, backward: bool) -> None:
    """Along the tokens of a fragment. `carried` has what came before for the lane's two keys, and moves on."""
    own = lane() & 3
    for step in unrolled(4):
        line, half = step & 1, 1 - (step >> 1) if backward else step >> 1
        early, late = 4 * half + 2 * line + backward, 4 * half + 2 * line + 1 - backward
        total = values[early] + values[late]
        for i in unrolled(2):
            source = own + (1 << i) if backward else own - (1 << i)
            other = shfl_idx(total, lane() & 28 | source & 3)
            total += other if source & 4 == 0 else f32(0)
        values[early], values[late] = carried[line] + (total - values[late]), carried[line] + total
        carried[line] += shfl_idx(total, lane() & 28 | (0 if backward else 3))


@device
def _sum_decays(span: Span, logs: Registers, whole: Registers, spot: Spot) -> bool:
    """The log2 of the decay from the chunk's start to each token, then to just before it. Returns if it is steep."""
    steps, largest = part(logs, FRAGMENT), f32(0)
    if span.decays_like_keys:
        span.load_keys(steps, spot, span.log_decay)
    else:
        for i in unrolled(FRAGMENT):
            token, key = CHUNK * spot.chunk + column_of(i), spot.column + row_of(i)
            steps[i] = span.decay_tile.pair.read(span.decay_tile.address(spot.stage + span.log_decay, token, key))
    for i in unrolled(FRAGMENT):
        logs[i] = steps[i] = clamped_log2(steps[i])
    fill(whole, 2, f32(0))
    _running_sums(logs, whole, False)
    for i in unrolled(FRAGMENT):
        steps[i], largest = logs[i] - steps[i], maximum(largest, abs(logs[i]))
    return vote_any(largest > _STEEPEST)


@device
def _multiply(span: Span, products: Registers, sources: Registers, spot: Spot, backward: bool) -> None:
    """Each kind of token's products with each kind of source. A lane's two tokens stand for those that tf32 expects."""
    rows, words, matrix = registers(4, u32), registers(4, u32), registers(FRAGMENT, f32)
    for n in unrolled(span.writers * span.writers):
        target, source = (n & 1, n >> 1) if backward else (n >> 1, n & 1)
        span.load_matrix(words, spot, n, backward)
        span.fragment.unpack(matrix, words)
        for quarter in unrolled(4):
            if quarter != (2 if backward else 1):  # that one is wholly beyond the diagonal
                for i in unrolled(4):
                    value = sources[FRAGMENT * source + 4 * (quarter & 1) + (i >> 1) + 2 * (i & 1)]
                    rows[i] = reinterpret(value, u32) + _HALF_UNIT
                total = part(products, FRAGMENT * target + 4 * (quarter >> 1))
                _multiply_tf32(total, rows, reinterpret(part(matrix, 2 * quarter), u32))


@device
def _mix(
    span: Span, totals: Registers, keys: Registers, logs: Registers, steep: bool, spot: Spot, backward: bool
) -> None:
    """Add what the chunk's own tokens give: forward from k and b to q and a, and `backward` the other way."""
    count = span.writers * FRAGMENT
    sources, products, pivots = registers(count, f32), registers(count, f32), registers(2, f32)
    if not steep:
        for i in unrolled(count):
            sources[i] = keys[i] * exp2(logs[i] if backward else -logs[i % FRAGMENT])
        fill(products, count, f32(0))
        _multiply(span, products, sources, spot, backward)
        for i in unrolled(count):
            totals[i] += products[i] * exp2(-logs[i % FRAGMENT] if backward else logs[i])
    pivot = i32(0 if steep else CHUNK)
    while pivot < CHUNK:
        # `a` sees the state as the token before it left it.
        for i in unrolled(count):
            sources[i] = keys[i] if column_of(i % FRAGMENT) == pivot + (backward & (i >= FRAGMENT)) else f32(0)
        fill(products, count, f32(0))
        _multiply(span, products, sources, spot, backward)
        for line in unrolled(2):
            near = logs[2 * line + 1] if pivot & 1 else logs[2 * line]
            far = logs[2 * line + 5] if pivot & 1 else logs[2 * line + 4]
            pivots[line] = shfl_idx(far if pivot & 8 else near, lane() & 28 | pivot >> 1 & 3)
        for i in unrolled(count):
            log = pivots[i >> 1 & 1] - logs[i % FRAGMENT] if backward else logs[i] - pivots[i >> 1 & 1]
            totals[i] += products[i] * exp2(log) if products[i] != f32(0) else f32(0)
        pivot = i32(pivot + 1)


@device
def advance(span: Span, state: Registers, spot: Spot, found: Targets, scale: float) -> None:
    """The gradients of q and a. They are also kept, without what a token takes from itself."""
    logs, keys, seen, weighted = (
        registers(_BOTH, f32),
        registers(_BOTH, f32),
        registers(_BOTH, f32),
        registers(FRAGMENT, f32),
    )
    whole, diagonal = registers(2, f32), registers(4, f32)
    steep = _sum_decays(span, logs, whole, spot)
    span.state.read(seen, state, span.values(spot, span.dy), span.values(spot, span.du))
    span.state.decay(state, exp2(whole[0]), exp2(whole[1]))
    for n in unrolled(span.writers):
        span.load_keys(part(keys, n * FRAGMENT), spot, span.b if n else span.k)
        for i in unrolled(FRAGMENT):
            weighted[i] = keys[n * FRAGMENT + i] * exp2(whole[i >> 1 & 1] - logs[i])
            seen[n * FRAGMENT + i] *= exp2(logs[n * FRAGMENT + i]) * (f32(1) if n else scale)
        span.state.write(state, weighted, span.values(spot, span.u if n else span.v))
    _mix(span, seen, keys, logs, steep, spot, False)

    for n in unrolled(span.writers):
        span.fragment.store(span.kept_at(spot, n), part(seen, n * FRAGMENT))
    for n in unrolled(span.writers):
        QUAD.load(diagonal, span.vectors(spot) + span.diagonals + n * VECTOR_BYTES)
        for i in unrolled(FRAGMENT):
            seen[i] += keys[n * FRAGMENT + i] * (scale * diagonal[column_index(i)])
    span.store_keys(seen, spot, found.q)
    if span.form.rwkv:
        span.store_keys(part(seen, FRAGMENT), spot, found.a)


@device
def _store_decays(span: Span, dlog: Registers, spot: Spot, found: Targets, tensor: Tensor, place: Place) -> None:
    if span.staged_decay:
        span.store_keys(dlog, spot, found.log_decay)
    else:
        corner = at_token(tensor, place, spot.first, place.head, spot.key)
        for i in unrolled(FRAGMENT):
            if (column_of(i) < place.length - spot.first) & (row_of(i) < spot.keys - spot.key):
                span.decay_entry.write(corner + column_of(i) * tensor.second + row_of(i) * tensor.last, dlog[i])


@device
def retreat(
    span: Span,
    dstate: Registers,
    later: Registers,
    spot: Spot,
    found: Targets,
    decays: Tensor,
    place: Place,
    scale: float,
) -> None:
    """The gradients of k, b and the decay. `later` is `Σ G ⊙ S` of the lane's keys, and moves to the chunk's start."""
    logs, keys, seen, weighted = (
        registers(_BOTH, f32),
        registers(_BOTH, f32),
        registers(_BOTH, f32),
        registers(FRAGMENT, f32),
    )
    whole, diagonal, dlog, kept = (
        registers(2, f32),
        registers(4, f32),
        registers(FRAGMENT, f32),
        registers(FRAGMENT, f32),
    )
    steep = _sum_decays(span, logs, whole, spot)
    span.dstate.read(seen, dstate, span.values(spot, span.v), span.values(spot, span.u))
    for n in unrolled(span.writers):
        span.load_keys(part(keys, n * FRAGMENT), spot, span.a if n else span.q)
        for i in unrolled(FRAGMENT):
            seen[n * FRAGMENT + i] *= exp2(whole[i >> 1 & 1] - logs[i])
    span.dstate.decay(dstate, exp2(whole[0]), exp2(whole[1]))
    for n in unrolled(span.writers):
        for i in unrolled(FRAGMENT):
            weighted[i] = keys[n * FRAGMENT + i] * exp2(logs[n * FRAGMENT + i]) * (f32(1) if n else scale)
        span.dstate.write(dstate, weighted, span.values(spot, span.du if n else span.dy))
    _mix(span, seen, keys, logs, steep, spot, True)

    fill(dlog, FRAGMENT, f32(0))
    for n in unrolled(span.writers):
        own = part(seen, n * FRAGMENT)
        span.load_keys(weighted, spot, span.b if n else span.k)
        span.fragment.load(kept, span.kept_at(spot, n))
        QUAD.load(diagonal, span.vectors(spot) + span.diagonals + n * VECTOR_BYTES)
        for i in unrolled(FRAGMENT):
            kept[i] *= keys[n * FRAGMENT + i]
            dlog[i] += kept[i] - weighted[i] * own[i]
            own[i] += keys[i] * (scale * diagonal[column_index(i)])
        span.store_keys(own, spot, found.b if n else found.k)
    _running_sums(dlog, later, True)
    for i in unrolled(FRAGMENT):
        if span.form.rwkv:  # `a` reads the state before its own token's decay
            dlog[i] -= kept[i]
        dlog[i] = f32(0) if logs[i] - logs[FRAGMENT + i] < _VANISHED else dlog[i]
    _store_decays(span, dlog, spot, found, decays, place)
