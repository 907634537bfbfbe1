"""The epilogue of `nearest`'s products: a warp keeps the least costs of its 16 rows, a tile of 128 columns at a time.

    cost[i, j] = term[j] - acc[i, j]

A cost of NaN is passed over. Both classes have a thread's `state` in float32 registers, and the same methods. At
D = 128 the tensor cores give a multiprocessor 16 costs in each cycle, in which its ALUs do 64 comparisons. So an
epilogue has 4 for each cost. The subtraction runs in the other pipe.
"""

import math
from dataclasses import dataclass

from numbakern.base.dtypes import FLOAT32
from numbakern.compiler.language import (
    Registers,
    Static,
    device,
    f32,
    i32,
    i64,
    part,
    registers,
    reinterpret,
    u32,
    unrolled,
)
from numbakern.gemm.pairwise.nearest_lists import Entries, Heap
from numbakern.gemm.pairwise.nearest_params import BLOCK_N, FILTER_ENTRY_BYTES, NONE, Lists, Tiling
from numbakern.ptx.arithmetic import maximum, minimum, minimum_above, selp
from numbakern.ptx.bits import lop3_and_or
from numbakern.ptx.warp import shfl_xor, vote_any
from numbakern.tiles.accumulator import Accumulator, fragment_column, quad_lane
from numbakern.tiles.elements import Elements, fill

C = Accumulator(16, BLOCK_N)
_INF = f32(math.inf)
_entries, _two_terms = Entries(FLOAT32), Elements(FLOAT32, 2)


@device
def load_terms(terms: Registers, source: int, n0: int) -> None:
    """The column vector of a tile's terms. They are padded to whole tiles."""
    first = source + 4 * i64(n0 + fragment_column())
    for pair in unrolled(C.thread_columns // 2):
        _two_terms.load(part(terms, 2 * pair), first + 4 * C.column_offset(2 * pair))


@device
def _quad_min(value: float) -> float:
    value = minimum(value, shfl_xor(value, 1))
    return minimum(value, shfl_xor(value, 2))


@device
def _keep_two(best: Registers, cost: float, label: int) -> None:
    """`best` is the least cost so far, the second least, and the label of the least. `cost` is not NaN."""
    best[1] = minimum(best[1], maximum(best[0], cost))
    best[2] = selp(cost < best[0], reinterpret(i32(label), f32), best[2])
    best[0] = minimum(best[0], cost)


@dataclass(frozen=True)
class BestOne(Static):
    """For k = 1, in registers and with no branch: 2.6 comparisons for each cost, and no index beside each.

    A thread's costs of one row form a matrix, with a *group* of 8 in each of its rows, and the 8 *slots* as its
    columns. It keeps the least of each slot, and the two least of the groups' minima. The least cost then lies where
    the best slot crosses the best group, and the second least is that of the second best slot or group.
    """

    slots: int = 8
    """Fewer take fewer registers, and more comparisons."""

    @property
    def registers(self) -> int:
        return C.thread_rows * (self.slots + 3)

    @device
    def start(self, state: Registers, heaps: int, lists: Lists, rows_left: int) -> None:
        fill(state, self.registers, _INF)

    @device
    def update(self, state: Registers, acc: Registers, terms: Registers, n0: int, heaps: int, lists: Lists) -> None:
        for group in unrolled(C.thread_columns // self.slots):
            for row in unrolled(C.thread_rows):
                minima, least = part(state, row * (self.slots + 3)), _INF
                for slot in unrolled(self.slots):
                    cost = terms[group * self.slots + slot] - acc[C.index(row, group * self.slots + slot)]
                    minima[slot], least = minimum(minima[slot], cost), minimum(least, cost)
                _keep_two(part(minima, self.slots), least, n0 + C.column_offset(group * self.slots))

    @device
    def finish(self, state: Registers, heaps: int, lists: Lists, tiling: Tiling, m0: int, split: int) -> None:
        """A row's list has the best of two of its quad's threads, and ends with the least of all other costs."""
        for row in unrolled(C.thread_rows):
            minima, by_slot = part(state, row * (self.slots + 3)), registers(3, f32)
            fill(by_slot, 3, _INF)
            for slot in unrolled(self.slots):
                _keep_two(by_slot, minima[slot], C.slot_column(slot))
            by_group, cost, rank = part(minima, self.slots), by_slot[0], i32(0)
            index = i64(reinterpret(by_group[2], i32)) + reinterpret(by_slot[2], i32)
            for mask in unrolled(3):
                other = shfl_xor(cost, mask + 1)
                rank = i32(rank + ((other < cost) | (other == cost) & (quad_lane() ^ mask + 1 < quad_lane())))
            rest = _quad_min(cost if rank >= 2 else minimum(by_group[1], by_slot[1]))
            listed = (rank < 2) & (cost <= rest) & (cost < _INF) & (index < tiling.n)
            if rank <= 2 and m0 + C.slot_row(row) < tiling.m:
                target = _entries.list_of(lists, m0 + C.slot_row(row), split, lists.most_splits)
                key = _entries.key_of(minimum(cost, rest))
                _entries.write(target + rank * _entries.nbytes, key, index if listed else NONE)


@dataclass(frozen=True)
class BestK(Static):
    """For any k, in a heap in shared memory for each row. The first two lanes of a quad each keep one of its two.

    A cost's column replaces the low 7 bits of its mantissa. That makes a row's costs distinct, and a minimum then
    brings its column along, for 2 comparisons for each cost. Only while some row's least cost beats the root of its
    heap does the warp go round: the 16 rows insert theirs at once, and look for their next least.
    """

    registers: int = 1
    """The cost at the root of the thread's heap. Nothing is below that of a thread that has none."""

    @device
    def start(self, state: Registers, heaps: int, lists: Lists, rows_left: int) -> None:
        """`heaps` is the address of the warp's 16."""
        state[0] = -_INF
        if quad_lane() < 2 and C.slot_row(quad_lane()) < rows_left:
            state[0] = _INF
            self._heap.clear(self._mine(heaps), lists.capacity)

    @device
    def update(self, state: Registers, acc: Registers, terms: Registers, n0: int, heaps: int, lists: Lists) -> None:
        # The bits of `fragment_column()`, which all of a thread's costs share, are set only in their minimum
        mine, least = C.row_vector(), C.row_vector()
        for i in unrolled(C.count):
            cost = reinterpret(terms[C.column_slot(i)] - acc[i], u32)
            acc[i] = reinterpret(lop3_and_or(cost, -BLOCK_N, C.column_offset(C.column_slot(i))), f32)
        for row in unrolled(C.thread_rows):
            mine[row] = self._least_above(acc, row, f32(0), False)
            least[row] = _quad_min(self._with_lane(mine[row]))

        offered = least[1] if quad_lane() & 1 else least[0]
        while vote_any(offered < state[0]):
            inserts = offered < state[0]
            for row in unrolled(C.thread_rows):
                if vote_any(inserts & (quad_lane() == row)):
                    following = self._least_above(acc, row, mine[row], True)
                    mine[row] = selp(self._with_lane(mine[row]) == least[row], following, mine[row])
                    least[row] = _quad_min(self._with_lane(mine[row]))
            if inserts:
                index = n0 + (reinterpret(offered, i32) & BLOCK_N - 1)
                root = self._heap.replace_root(self._mine(heaps), lists.capacity, _entries.key_of(offered), i32(index))
                state[0] = minimum(_entries.cost_of(root), _INF)
            offered = least[1] if quad_lane() & 1 else least[0]

    @device
    def finish(self, state: Registers, heaps: int, lists: Lists, tiling: Tiling, m0: int, split: int) -> None:
        row = m0 + C.slot_row(quad_lane())
        if quad_lane() < 2 and row < tiling.m:
            target = _entries.list_of(lists, row, split, lists.most_splits)
            self._heap.sort_into(self._mine(heaps), lists.capacity, target)

    @device
    def _least_above(self, acc: Registers, row: int, floor: float, bounded: bool) -> float:
        """The least of the thread's costs in a row, or of those above `floor`. Four chains hide the latency."""
        chains = registers(4, f32)
        fill(chains, 4, _INF)
        for slot in unrolled(C.thread_columns):
            cost = acc[C.index(row, slot)]
            chains[slot & 3] = (
                minimum_above(chains[slot & 3], cost, floor) if bounded else minimum(chains[slot & 3], cost)
            )
        return minimum(minimum(chains[0], chains[1]), minimum(chains[2], chains[3]))

    @device
    def _with_lane(self, cost: float) -> float:
        return reinterpret(u32(reinterpret(cost, u32) | fragment_column()), f32)

    @device
    def _mine(self, heaps: int) -> int:
        return i32(heaps + C.slot_row(quad_lane()) * FILTER_ENTRY_BYTES)

    @property
    def _heap(self) -> Heap:
        return Heap(Entries(FLOAT32, "shared"), C.rows * FILTER_ENTRY_BYTES)


@device
def warp_heaps(heaps: int, lists: Lists, warp: int) -> int:
    return i32(heaps + warp * lists.capacity * (C.rows * FILTER_ENTRY_BYTES))
