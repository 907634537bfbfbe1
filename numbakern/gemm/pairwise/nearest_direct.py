"""The direct search of `nearest`, term by term and without tensor cores: for low dimensions, and for rows in doubt.

    cost[i, j] = Σ_d (x[i, d] - y[j, d])²   of the points, or for the cosine of their unit vectors;   or  -x[i] · y[j]

In float32 nothing cancels, so a cost has a small relative error wherever the points lie. In float64 it is the
definition. Warps work alone. One takes 32 queries, a lane each, and one split of the corpus, in tiles of 32 points by 8
coordinates, which pass through shared memory. Each lane keeps a heap, or for a large k stores every distance.

The queries may be a list that an earlier kernel wrote, so the number of splits is decided here, from their count.
"""

import math
from typing import Any

from numba import cuda

from numbakern.base.dtypes import FLOAT64
from numbakern.compiler.language import Registers, at, device, i32, part, registers, u32, unrolled
from numbakern.compiler.parameters import I32, Tensor2
from numbakern.gemm.pairwise.nearest_lists import Entries, Heap, count_of, row_of, split_range, splits_of
from numbakern.gemm.pairwise.nearest_params import (
    DIRECT_TILE,
    THREADS,
    VECTOR,
    DirectTraits,
    Lists,
    PointsParams,
    Queries,
)
from numbakern.gemm.pairwise.points import Direction, Pairs
from numbakern.ptx.arithmetic import divide, selp, selp_float64
from numbakern.ptx.bits import clz64
from numbakern.ptx.warp import LANES, lane, syncwarp, warp
from numbakern.tiles.elements import Elements, fill
from numbakern.tiles.shared import SharedMemory

_WARPS = THREADS // LANES


def build(traits: DirectTraits) -> Any:
    pairs, smem, work = Pairs(traits.pairs, traits.cost), SharedMemory(traits.layout), traits.cost.type
    stores_all, shared_heaps = traits.heaps is None, traits.heaps == "shared"
    entries, coordinates = Entries(traits.cost), Elements(traits.cost, 16 // traits.cost.itemsize, "shared")
    heap = Heap(Entries(traits.cost, traits.heaps or "global"), entries.nbytes * (THREADS if shared_heaps else 1))
    select, distance_at = selp_float64 if traits.cost == FLOAT64 else selp, Elements(FLOAT64)

    @cuda.jit(launch_bounds=(THREADS, 3))
    def nearest_direct(
        x: PointsParams, y: PointsParams, queries: Queries, lists: Lists, distances: Tensor2, take_root: I32
    ) -> None:
        count = count_of(queries, x.rows)
        splits, tiles_m = splits_of(lists, count), divide(count + LANES - 1, LANES)[0]
        task, costs = i32(cuda.blockIdx.x + cuda.gridDim.x * warp()), registers(DIRECT_TILE, work)
        while task < tiles_m * splits:
            split, tile_m = divide(task, tiles_m)
            position = i32(tile_m * LANES + lane())
            valid, row = position < count, row_of(queries, min(position, i32(count - 1)))
            pairs.x.prefetch(x, row, 0, 1)
            direction = pairs.x_direction(x, row, 0, 1)
            target, root = entries.list_of(lists, position, split, splits), entries.empty
            mine = smem.heaps() + cuda.threadIdx.x * entries.nbytes if shared_heaps else target
            if valid and not stores_all:
                heap.clear(mine, lists.capacity)

            tile_n, end = split_range(divide(y.rows + DIRECT_TILE - 1, DIRECT_TILE)[0], split, splits)
            while tile_n < end:
                n0, tile_n = i32(tile_n * DIRECT_TILE), i32(tile_n + 1)
                tile_costs(costs, x, y, row, direction, n0)
                if stores_all:
                    for j in unrolled(DIRECT_TILE):
                        if valid and n0 + j < y.rows:
                            distance_at.write(at(distances, row, n0 + j), pairs.distance(costs[j], take_root))
                elif valid:
                    root = keep_best(costs, mine, lists.capacity, root, n0, y.rows)

            if valid and not stores_all:
                heap.sort_into(mine, lists.capacity, target)
            task = i32(task + cuda.gridDim.x * _WARPS)

    @device
    def tile_costs(costs: Registers, x: PointsParams, y: PointsParams, row: int, direction: Direction, n0: int) -> None:
        """Each lane loads one of the tile's points for all, and its own query for itself."""
        a, b, others = registers(VECTOR, work), registers(VECTOR, work), registers(DIRECT_TILE, work)
        point, tile, column = min(i32(n0 + lane()), i32(y.rows - 1)), smem.y(warp()), i32(0)
        pairs.y.prefetch(y, point, 0, 1)
        point_direction = pairs.y_direction(y, point, 0, 1)
        fill(costs, DIRECT_TILE, pairs.empty_sum(x))
        while column < x.dimensions:
            pairs.load(a, b, x, y, (row, point), column, (direction, point_direction))
            syncwarp()
            for d in unrolled(VECTOR):
                if column + d < x.dimensions:
                    coordinates.write(tile + (d * DIRECT_TILE + lane()) * coordinates.size, b[d])
            syncwarp()
            for d in unrolled(VECTOR):
                if column + d < x.dimensions:
                    for v in unrolled(DIRECT_TILE // coordinates.count):
                        first = v * coordinates.count
                        coordinates.load(part(others, first), tile + (d * DIRECT_TILE + first) * coordinates.size)
                    for j in unrolled(DIRECT_TILE):
                        costs[j] = pairs.add_term(costs[j], a[d], others[j])
            column = i32(column + VECTOR)

    @device
    def keep_best(costs: Registers, mine: int, capacity: int, root: int, n0: int, n: int) -> int:
        """Insert what beats the heap's root, in the order of the columns. Returns the root's new key."""
        worst, beaten = entries.cost_of(root), False
        for j in unrolled(DIRECT_TILE):
            beaten |= costs[j] < worst
        if beaten | math.isnan(worst):
            pending, is_open = u32(0), root == entries.empty  # the highest bit is the first column
            for j in unrolled(DIRECT_TILE):
                wanted = is_open | (costs[j] == costs[j]) & (not costs[j] >= worst)
                pending = u32(pending | u32(wanted) << DIRECT_TILE - 1 - j)
            while pending:
                column, cost = i32(clz64(pending) - 32), costs[0]
                for j in unrolled(DIRECT_TILE):  # an index that is not constant would move `costs` to memory
                    cost = select(column == j, costs[j], cost)
                if entries.key_of(cost) < root and n0 + column < n:
                    root = heap.replace_root(mine, capacity, entries.key_of(cost), i32(n0 + column))
                pending = u32(pending ^ 1 << DIRECT_TILE - 1 - column)
        return root

    return nearest_direct
