"""Rescoring in float64, and the proof that no other point is nearer: the multi-step search of Seidl and Kriegel.

A group of `lanes` takes a query, and goes down its list. Each entry's cost gives a lower bound on the exact key of
that point and of all that follow it, listed or not. The row is finished once a bound exceeds the k-th best key. If the
list ends first, the row is *in doubt*, and joins the queries of the next search.

The direct search's float32 cost has the relative error γ. For the products, let a and b be the points in their frame,
u and v their roundings to float16, ρ the relative errors of those, η their underflow, and γ the relative error of a
float32 sum of products on the tensor cores and of the norms. Then, by the triangle inequality,

    cost = (1 - γ) ‖v‖² / 2 - u·v       ‖u - v‖² ≥ (1 - γ) ‖u‖² + 2 cost = r²
                                        ‖a - b‖ ≥ (1 - ρ_y) r - (ρ_x + ρ_y) ‖u‖ - η

For `"dot"` the term is itself the bound on the error, so that `-a·b ≥ cost`.
"""

import math
from typing import Any

from numba import cuda

from numbakern.base.dtypes import FLOAT32, FLOAT64, INT32, INT64
from numbakern.compiler.language import device, f32, f64, i32, i64, part, registers, unrolled
from numbakern.compiler.parameters import I32
from numbakern.gemm.pairwise.nearest_lists import Entries, count_of, precedes, row_of, splits_of
from numbakern.gemm.pairwise.nearest_params import (
    EXACT,
    NONE,
    PRODUCT,
    THREADS,
    UNIT,
    VECTOR,
    Bound,
    Lists,
    PointsParams,
    Queries,
    RescoreTraits,
    Results,
)
from numbakern.gemm.pairwise.points import Direction, Pairs, scale_of, sum_over_lanes
from numbakern.ptx import memory
from numbakern.ptx.arithmetic import divide, minimum
from numbakern.ptx.warp import lane, shfl, vote_any
from numbakern.tiles.elements import Elements

_COLUMN_BITS_ERROR, _SLACK = 2.0**-15, 2.0**-30
"""Of a cost whose low bits are its column; and what covers the roundings of float64 itself."""
_LEAST_BOUND, _LARGEST_COST = 2.0**-900, f32(2.0**126)
"""Below the first, exact keys may have underflowed. A cost above the second may have overflowed."""
_SUBNORMAL_TERMS = 2.0**-20
"""A tensor core aligns a subnormal operand as if it were the least normal one. This covers what that adds."""
_IN_FLIGHT = 2
"""The vectors of each point that a lane loads before it uses one."""
_approximate, _exact = Entries(FLOAT32), Entries(FLOAT64)
_int32, _int64, _float32, _float64 = map(Elements, (INT32, INT64, FLOAT32, FLOAT64))
_shfl_idx = shfl("idx", 2)


def build(traits: RescoreTraits) -> Any:
    pairs, distance_at = Pairs(traits.pairs, FLOAT64), Elements(traits.distances)
    dot, cosine = traits.pairs.metric == "dot", traits.pairs.metric == "cosine"
    plain = all(
        each.vectorized and not each.codes and each.dtype.itemsize < 8 for each in (pairs.x.traits, pairs.y.traits)
    )

    # Its loads depend on each other, so it gains from more blocks, where their share of the registers is enough
    @cuda.jit(launch_bounds=(THREADS, 8 if plain and not cosine else 1))
    def nearest_rescore(
        x: PointsParams,
        y: PointsParams,
        queries: Queries,
        lists: Lists,
        bound: Bound,
        out: Results,
        doubtful: Queries,
        lanes: I32,
    ) -> None:
        count, groups = count_of(queries, x.rows), divide(THREADS, lanes)[0]
        (group, member), merged = divide(cuda.threadIdx.x, lanes), splits_of(lists, count) > 1
        entry_bytes = _exact.nbytes if bound.kind == EXACT else _approximate.nbytes
        list_bytes = (lists.merged_capacity if merged else lists.capacity) * entry_bytes
        holds = bound.void == 0 or _int32.read(bound.void) == 0
        first, stride, worst = i64(cuda.blockIdx.x) * groups, i64(cuda.gridDim.x) * groups, registers(1, i64)
        while first < count:
            position = min(first + group, count - 1)
            row, entry = row_of(queries, position), (lists.merged if merged else lists.entries) + position * list_bytes
            if queries.rows == 0 and position + stride < count:
                memory.prefetch_to_l2(entry + stride * list_bytes)
                pairs.x.prefetch(x, position + stride, member, lanes)
            direction = pairs.x_direction(x, row, member, lanes)
            busy, proven, found, squares = first + group < count, bound.kind == EXACT, i32(0), 0.0
            worst[0] = _exact.empty
            while True:
                # The next entry either proves the row, ends its list, or is a candidate
                index = i32(NONE)
                if busy and bound.kind == EXACT:
                    index = _exact.read(entry)[1]
                elif busy and holds:
                    cost_key, index = _approximate.read(entry)
                    if found == out.k:
                        proven = lower_bound(bound, cost_key, row, squares) > _exact.cost_of(worst[0])
                        index = i32(NONE) if proven else index
                busy = index != NONE
                if not vote_any(busy):
                    break

                # Rescore it. The group's first lane keeps the results sorted
                key, squares = exact_key(x, y, (row, index if busy else i32(0)), direction, member, lanes)
                if busy and member == 0:
                    worst[0] = insert(out, row, found, worst[0], _exact.key_of(key), index)
                _shfl_idx(worst, worst, lane() - member)
                found, entry = min(i32(found + 1), out.k) if busy else found, entry + entry_bytes

            if member == 0 and first + group < count and not proven:
                _int32.write(doubtful.rows + 4 * i64(memory.atom_add(doubtful.size, 1)), row)
            first += stride

    @device
    def exact_key(
        x: PointsParams, y: PointsParams, rows: tuple[int, int], direction: Direction, member: int, lanes: int
    ) -> tuple[float, float]:
        """The pair's key, and `‖x‖²`. The order of its sum depends on D alone, so equal points tie exactly."""
        a, b = registers(_IN_FLIGHT * VECTOR, f64), registers(_IN_FLIGHT * VECTOR, f64)
        directions = direction, pairs.y_direction(y, rows[1], member, lanes)
        column, key, squares = i32(member * VECTOR), pairs.empty_sum(x), 0.0
        while column < x.dimensions:
            for v in unrolled(_IN_FLIGHT):  # past the end it loads the last vector, so that no branch parts the loads
                start = min(i32(column + v * lanes * VECTOR), i32(x.dimensions - 1 & -VECTOR))
                pairs.load(part(a, v * VECTOR), part(b, v * VECTOR), x, y, rows, start, directions)
            for v in unrolled(_IN_FLIGHT):
                if column < x.dimensions:
                    for i in unrolled(VECTOR):
                        mine, theirs = a[v * VECTOR + i], b[v * VECTOR + i]
                        key, squares = pairs.add_term(key, mine, theirs), squares + mine * mine
                column = i32(column + lanes * VECTOR)
        return sum_over_lanes(key, lanes), sum_over_lanes(squares, lanes)

    @device
    def lower_bound(bound: Bound, cost_key: int, row: int, squares: float) -> float:
        """It is NaN or minus infinity where nothing can be proven."""
        cost = f64(minimum(_approximate.cost_of(cost_key), _LARGEST_COST))
        least = cost * (1 - bound.accumulation) - bound.underflow
        if bound.kind == PRODUCT:
            cost -= abs(cost) * _COLUMN_BITS_ERROR
            squares = f64(_float32.read(bound.x_norms + 4 * i64(row))) if bound.x_norms else squares
            if dot:  # `squares` is NaN for a query that could not be normalised
                factor = scale_of(bound.scale) * _float64.read(bound.x_factors + 8 * i64(row))
                least = cost / factor if squares > 0 else math.nan
            else:
                least = squares - bound.accumulation * (squares + _SUBNORMAL_TERMS) + 2 * cost
                if bound.x_norms:  # otherwise nothing was rounded
                    apart = (1 - bound.y_rounding) * root_below(least) - bound.underflow
                    apart -= (bound.x_rounding + bound.y_rounding) * root_above(squares)
                    apart /= UNIT if cosine else scale_of(bound.scale)
                    least = apart * abs(apart)
        return least - abs(least) * _SLACK - _LEAST_BOUND if math.isfinite(least) else -math.inf

    @device
    def root_below(value: float) -> float:
        return f64(math.sqrt(f32(min(value, f64(_LARGEST_COST))))) * (1 - 2.0**-22)

    @device
    def root_above(value: float) -> float:
        return f64(math.sqrt(f32(value))) * (1 + 2.0**-22)

    @device
    def insert(out: Results, row: int, found: int, worst: int, key: int, index: int) -> int:
        """One step of an insertion sort, into the row's `found` results. Returns the key of the last of them."""
        start = i64(row) * out.k
        place, last = start + min(found, out.k - 1), key
        if found == out.k and not precedes(key, index, worst, _int64.read(out.indices + 8 * place)):
            return worst
        while place > start:
            other_key, other_index = _int64.read(out.keys + 8 * place - 8), _int64.read(out.indices + 8 * place - 8)
            if not precedes(key, index, other_key, other_index):
                break
            store(out, place, other_key, other_index)
            place, last = place - 1, max(last, other_key)
        store(out, place, key, index)
        return last

    @device
    def store(out: Results, place: int, key: int, index: int) -> None:
        if out.k > 1:
            _int64.write(out.keys + 8 * place, key)
        _int64.write(out.indices + 8 * place, index)
        distance_at.write(out.distances + place * distance_at.size, pairs.distance(_exact.cost_of(key), out.take_root))

    return nearest_rescore
