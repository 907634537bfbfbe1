"""A single-pass prefix scan with decoupled look-back (Merrill and Garland), which reads and writes each element once.

    y[t] = x[0] ∘ x[1] ∘ ... ∘ x[t]        for any associative ∘; `operators` has them

A block of 8 warps takes a tile of `lanes_along * warps_along * accesses` vectors along each of its lines; the other
lanes and warps take other lines. A thread holds a few *runs* of consecutive steps. It reduces each run to an aggregate,
and the aggregates are scanned across lanes, warps and tiles. It then scans each run again, from its exclusive prefix.
Every warp does all of that. In the look-back, the last warp also publishes, and each warp gathers one level.

The linear recurrence first tries each tile in the cheap arithmetic of `Decays`. Only if its values rule that out does
the block take it again with the separate exponents of `Products`. In `cumprod`, each warp takes the cheaper
`ModerateProducts` if its factors allow. A float sum either has the scaled copies of `Sums`, or `watches` for the huge
values that need them, and is then followed by a launch that `retries`.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Annotated, Any, NamedTuple

from numba import cuda

from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.compiler.language import Registers, Static, device, i32, i64, part, registers, u32, unrolled
from numbakern.compiler.parameters import I32, I64, Address, Scalar
from numbakern.ptx.arithmetic import divide, divide_wide
from numbakern.ptx.memory import prefetch_to_l2
from numbakern.ptx.polling import load_flagged, store_flagged
from numbakern.ptx.warp import LANES, lane, shfl, vote_any, warp
from numbakern.scans.prefix.operators import (
    Combine,
    Decays,
    Field,
    ModerateProducts,
    Products,
    combination,
    fields_of,
    float_arithmetic,
    huge_test,
)
from numbakern.scans.prefix.plans import RECORD_BYTES, THREADS, WARPS, ScanTraits, scan_tensor_type, shared_layout
from numbakern.tiles.elements import Elements, fill, scalar
from numbakern.tiles.order import offset_of
from numbakern.tiles.shared import SharedMemory


class ThreadTile(NamedTuple):
    """Where a thread's part of a tile starts, and how much of it lies inside the arrays."""

    shape: tuple[int, ...]
    outer: int
    column: int
    step: int
    columns_left: int
    steps_left: int


Move = Callable[[Registers, Any, Any], None]


@dataclass(frozen=True)
class TileIO(Static):
    """Loads or stores a thread's items of one array. It makes `accesses` of `vector` elements, `gap` steps apart.

    A vector runs along a line if `rows`, and else across lines. Arrays that allow no vectors, and the ends of those
    that do, go element by element.
    """

    dtype: DType
    field: Field
    index: int
    item_words: int
    accesses: int
    vector: int
    gap: int
    rows: bool
    flipped: bool

    @device
    def load(self, items: Registers, tensors: Any, where: ThreadTile) -> None:
        tensor = tensors[self.index]
        address, values = self._start(tensor, where), registers(self.vector, self._elements.value)
        if self._vectorized(tensor, where):
            words = registers(self.accesses * self._elements.words, u32)
            for access in unrolled(self.accesses):
                self._elements.fetch(
                    part(words, access * self._elements.words), self._vector_at(address, tensor, access)
                )
            for access in unrolled(self.accesses):
                self._elements.unpack(values, part(words, access * self._elements.words))
                for i in unrolled(self.vector):
                    self.field.set(self._item(items, access, i), values[self._slot(i)])
        else:
            for access in unrolled(self.accesses):
                for i in unrolled(self.vector):
                    values[0] = 0
                    if self._inside(where, access, i):
                        values[0] = self._elements.read(
                            address + i * (tensor.step_stride if self.rows else tensor.line_stride)
                        )
                    self.field.set(self._item(items, access, i), values[0])
                address += self.gap * tensor.step_stride

    @device
    def store(self, items: Registers, tensors: Any, where: ThreadTile) -> None:
        tensor = tensors[self.index]
        address, values = self._start(tensor, where), registers(self.vector, self._elements.value)
        if self._vectorized(tensor, where):
            for access in unrolled(self.accesses):
                for i in unrolled(self.vector):
                    values[self._slot(i)] = self.field.get(self._item(items, access, i))
                self._elements.store(self._vector_at(address, tensor, access), values)
        else:
            for access in unrolled(self.accesses):
                for i in unrolled(self.vector):
                    if self._inside(where, access, i):  # a result is contiguous, so the spacing is known
                        value = self.field.get(self._item(items, access, i))
                        self._elements.write(address + i * self._direction * self._elements.size, value)
                address += self.gap * tensor.step_stride

    @device
    def prefetch(self, items: Registers, tensors: Any, where: ThreadTile) -> None:
        """Prefetch into the L2 cache what is to be loaded later."""
        tensor = tensors[self.index]
        if self._vectorized(tensor, where):
            address = self._start(tensor, where)
            for access in unrolled(self.accesses):
                prefetch_to_l2(self._vector_at(address, tensor, access))

    @device
    def _start(self, tensor: Any, where: ThreadTile) -> int:
        line = tensor.address + offset_of(where.outer, where.shape, tensor.strides) + where.column * tensor.line_stride
        return line + where.step * tensor.step_stride

    @device
    def _vectorized(self, tensor: Any, where: ThreadTile) -> bool:
        return tensor.vectorized != 0 and self._inside(where, self.accesses - 1, self.vector - 1)

    @device
    def _inside(self, where: ThreadTile, access: int, i: int) -> bool:
        if self.rows:
            return i32(access * self.gap + i) < where.steps_left
        return (i32(access * self.gap) < where.steps_left) & (i32(i) < where.columns_left)

    @device
    def _vector_at(self, start: int, tensor: Any, access: int) -> int:
        if self.rows:
            return start + (access * self.gap + self._slot(0)) * self._direction * self._elements.size
        return start + access * tensor.step_stride

    @device
    def _slot(self, i: int) -> int:
        return self.vector - 1 - i if self.flipped else i

    @device
    def _item(self, items: Registers, access: int, i: int) -> Registers:
        return part(items, (access * self.vector + i) * self.item_words)

    @property
    def _direction(self) -> int:
        return -1 if self.flipped else 1

    @property
    def _elements(self) -> Elements:
        return Elements(self.dtype, self.vector)


def all_of(ios: list[Any], method: Callable[..., None]) -> Move:
    """`move(items, tensors, where)`, which calls a method of each array's `TileIO` or `ItemIO`."""
    last = ios[-1]
    earlier = all_of(ios[:-1], method) if ios[1:] else device(lambda items, tensors, where: None)

    @device
    def move(items: Registers, tensors: Any, where: Any) -> None:
        earlier(items, tensors, where)
        method(last, items, tensors, where)

    return move


@dataclass(frozen=True)
class WarpScan(Static):
    """Operations on a thread's items at one step, of which it has one for each of its `columns` lines.

    `along` lanes of a warp share those lines, and they are `spacing` lanes apart. A scan need have no identity, so a
    running prefix comes with a flag that says whether it holds anything yet.
    """

    combine_one: Combine
    item_words: int
    columns: int
    along: int
    spacing: int

    @property
    def words(self) -> int:
        return self.item_words * self.columns

    @property
    def rounds(self) -> int:
        return self.along.bit_length() - 1

    @property
    def shfl_up(self) -> Callable[[Registers, Registers, int], None]:
        return shfl("up", self.words)

    @property
    def shfl_idx(self) -> Callable[[Registers, Registers, int], None]:
        return shfl("idx", self.words)

    @device
    def load_shared(self, target: Registers, address: int) -> None:
        for i in unrolled(self.words // self._vector.count):
            self._vector.fetch(part(target, i * self._vector.count), address + i * self._vector.nbytes)

    @device
    def store_shared(self, address: int, source: Registers) -> None:
        for i in unrolled(self.words // self._vector.count):
            self._vector.put(address + i * self._vector.nbytes, part(source, i * self._vector.count))

    @device
    def copy(self, target: Registers, source: Registers) -> None:
        for i in unrolled(self.words):
            target[i] = source[i]

    @device
    def combine(self, result: Registers, first: Registers, second: Registers) -> None:
        for column in unrolled(self.columns):
            start = column * self.item_words
            self.combine_one(part(result, start), part(first, start), part(second, start))

    @device
    def extend(self, aggregate: Registers, has_prefix: bool, more: Registers) -> None:
        """Combine `more` into the end of a running prefix."""
        if has_prefix:
            self.combine(aggregate, aggregate, more)
        else:
            self.copy(aggregate, more)

    @device
    def scan_lanes(self, partial: Registers, lane_along: int) -> None:
        """An inclusive Kogge-Stone scan over the lanes, in place."""
        earlier = registers(self.words, u32)
        for i in unrolled(self.rounds):
            self.shfl_up(earlier, partial, self.spacing << i)
            if lane_along >= 1 << i:
                self.combine(partial, earlier, partial)

    @property
    def _vector(self) -> Elements:
        return Elements(dtypes.INT32, self.words if self.words & (self.words - 1) == 0 else 1, "shared")


@dataclass(frozen=True)
class LookBack(Static):
    """Decoupled look-back that combines the earlier tiles of a line in an order that timing cannot change.

    The aggregates form a tree whose radix is the number of lanes along a line. Every tile publishes its own, and the
    last tile of each full group publishes the group's, one level up. The tiles before number `n` are then, at each
    level, as many aggregates as that digit of `n` says. No aggregate waits for a chain of earlier ones, as in CUB, only
    for its children. Blocks start in the order of their indices, so what a block waits for is running or done.

    `records` and `shared` are the addresses of this thread's lines, within the first entry.
    """

    items: WarpScan

    @property
    def across(self) -> int:
        return LANES // self.items.along

    @property
    def entry_bytes(self) -> int:
        return self.items.words * self.across * RECORD_BYTES

    @property
    def shared_pitch(self) -> int:
        return self.items.words * self.across * 4

    @device
    def exchange(
        self, aggregate: Registers, records: int, shared: int, tile: int, tiles: int, levels: int, lane_along: int
    ) -> None:
        """Publish the tile's `aggregate`, and leave what precedes it at each level in shared memory."""
        siblings = registers(self.items.words, u32)
        if warp() == WARPS - 1:
            level, last_of_group = i32(0), True
            while last_of_group and level < levels:
                if lane_along == 0:
                    self._publish(self._entry(records, tiles, level, tile >> level * self.items.rounds), aggregate)
                last_of_group = self._digit(tile, level) == self.items.along - 1
                if last_of_group:
                    self._gather(siblings, records, tile, tiles, level, lane_along)
                    self.items.combine(aggregate, siblings, aggregate)
                level = i32(level + 1)
        level = warp()
        while level < levels:
            if self._digit(tile, level):
                self._gather(siblings, records, tile, tiles, level, lane_along)
                if lane_along == 0:
                    self.items.store_shared(shared + level * self.shared_pitch, siblings)
            level = i32(level + WARPS)
        cuda.syncthreads()

    @device
    def extend(self, aggregate: Registers, has_prefix: bool, shared: int, tile: int, levels: int) -> None:
        """Add all the earlier tiles to a running prefix."""
        siblings = registers(self.items.words, u32)
        level = levels
        while level > 0:
            level = i32(level - 1)
            if self._digit(tile, level):
                self.items.load_shared(siblings, shared + level * self.shared_pitch)
                self.items.extend(aggregate, has_prefix, siblings)
                has_prefix = True

    @device
    def _digit(self, tile: int, level: int) -> int:
        return i32(tile >> level * self.items.rounds & self.items.along - 1)

    @device
    def _entry(self, records: int, tiles: int, level: int, index: int) -> int:
        """Each level has half the room of the one below."""
        return records + (2 * tiles - (2 * tiles >> level) + index) * self.entry_bytes

    @device
    def _publish(self, entry: int, aggregate: Registers) -> None:
        for i in unrolled(self.items.words):
            store_flagged(entry + i * self.across * RECORD_BYTES, aggregate[i])

    @device
    def _gather(self, siblings: Registers, records: int, tile: int, tiles: int, level: int, lane_along: int) -> None:
        """The aggregate of the earlier members of the tile's group at one level. There must be some."""
        digit = self._digit(tile, level)
        first = (tile >> level * self.items.rounds) - digit
        entry = self._entry(records, tiles, level, first + min(lane_along, i32(digit - 1)))
        partial = registers(self.items.words, u32)
        ready = u32(0)
        while not ready:
            ready = u32(1)
            for i in unrolled(self.items.words):
                partial[i], flag = load_flagged(entry + i * self.across * RECORD_BYTES)
                ready = u32(ready & flag)
        self.items.scan_lanes(partial, lane_along)
        self.items.shfl_idx(siblings, partial, lane() + (digit - 1 - lane_along) * self.items.spacing)


@dataclass(frozen=True)
class TileScan(Static):
    """The two sweeps over a tile, of which a thread holds `runs` of `steps` steps in `values`.

    `shared` is the address of the thread's lines in the first warp's aggregate, and the others are `pitch` apart.
    """

    items: WarpScan
    lane_items: WarpScan
    """It combines the runs of a warp's lanes, which may take cheaper arithmetic."""
    floats: Any
    """The `Sums` or `Products` that take the single steps, if `has_floats`."""
    has_floats: bool
    exclusive: bool
    runs: int
    steps: int
    warps_along: int
    pitch: int
    folds_carry: bool = False
    """Whether the block's scan starts from the carry, so that it needs no products of the warps' gains."""

    @device
    def scan_warp(self, run_prefixes: Registers, aggregate: Registers, values: Registers, lane_along: int) -> None:
        """Find the warp's `aggregate`, and each run's exclusive prefix within the warp."""
        partial, other = registers(self.items.words, u32), registers(self.items.words, u32)
        for run in unrolled(self.runs):
            prefix = part(run_prefixes, run * self.items.words)
            for step in unrolled(self.steps):
                value = part(values, (run * self.steps + step) * self.items.words)
                if self.has_floats:
                    self.floats.extend(partial, step, value)
                else:
                    self.items.extend(partial, step > 0, value)
            self.lane_items.scan_lanes(partial, lane_along)
            if run > 0:
                self.items.combine(partial, aggregate, partial)
            self.items.shfl_up(prefix, partial, self.items.spacing)
            if run > 0 and lane_along == 0:
                self.items.copy(prefix, aggregate)
            self.items.shfl_idx(other, partial, lane() + (self.items.along - 1 - lane_along) * self.items.spacing)
            self.items.copy(aggregate, other)

    @device
    def scan_block(self, warp_prefix: Registers, aggregate: Registers, carry: Registers, shared: int) -> None:
        """Turn the warp's `aggregate` into the block's, and find the warp's exclusive prefix within the block."""
        if self.warps_along > 1:
            other, warp_index = registers(self.items.words, u32), warp()
            self.items.store_shared(shared + warp_index * self.pitch, aggregate)
            cuda.syncthreads()
            if self.folds_carry:
                self.items.copy(aggregate, carry)
            for index in unrolled(WARPS):
                if index == warp_index:
                    self.items.copy(warp_prefix, aggregate)
                self.items.load_shared(other, shared + index * self.pitch)
                self.items.extend(aggregate, self.folds_carry | (index > 0), other)

    @device
    def down_sweep(
        self,
        values: Registers,
        carry: Registers,
        prefixes: tuple[Registers, Registers],
        aggregate: Registers,
        has_prefix: bool,
        warp_along: int,
        lane_along: int,
    ) -> None:
        """Replace each step with its result, and take `carry`, the prefix of the tile, past the tile."""
        (run_prefixes, warp_prefix), start = prefixes, registers(self.items.words, u32)
        running, partial = registers(self.items.words, u32), registers(self.items.words, u32)
        self.items.copy(start, carry)
        if self.folds_carry:
            self.items.copy(start, warp_prefix)
            self.items.copy(carry, aggregate)
        else:
            if self.warps_along > 1 and warp_along > 0:
                self.items.extend(start, has_prefix, warp_prefix)
            self.items.extend(carry, has_prefix, aggregate)
        has_start = has_prefix | (warp_along > 0)
        for run in unrolled(self.runs):
            self.items.copy(running, start)
            if run > 0 or lane_along > 0:
                self.items.extend(running, has_start, part(run_prefixes, run * self.items.words))
            for step in unrolled(self.steps):
                value = part(values, (run * self.steps + step) * self.items.words)
                follows = has_start | (run + step > 0) | (lane_along > 0)
                if self.has_floats:
                    self.floats.advance(running, follows, step, value)
                else:
                    self.items.copy(partial, value)
                    if self.exclusive:
                        self.items.copy(value, running)
                    self.items.extend(running, follows, partial)
                    if not self.exclusive:
                        self.items.copy(value, running)


def build(traits: ScanTraits) -> Any:
    scan, config, rows = traits.scan, traits.config, traits.rows
    along, across, warps_along = config.lanes_along, config.lanes_across, config.warps_along
    vector_size = scan.vector(rows)
    runs, steps, columns = (config.accesses, vector_size, 1) if rows else (1, config.accesses, vector_size)
    exclusive, stateful, threads_across = scan.exclusive, scan.stateful, config.threads_across
    warp_steps = runs * along * steps

    floats, products = float_arithmetic(scan, steps, columns), Products(scan, steps, columns)
    items = WarpScan(combination(scan), scan.offsets[-1], columns, along, 1 if rows else across)
    look_back, words, fields = LookBack(items), items.words, fields_of(scan)
    first_field, last_field, states = fields[0], fields[-1], Elements(fields[-1].dtype)
    identity_type = Elements(first_field.dtype).value
    layout = (items.item_words, config.accesses, vector_size, along * steps if rows else 1, rows, traits.flipped)
    components = list(enumerate(scan.components))
    loaded = [TileIO(each.source, fields[i], i, *layout) for i, each in components]
    stored = [TileIO(each.result, fields[i], i, *layout) for i, each in components if each.result is not None]
    load, store = all_of(loaded, TileIO.load), all_of(stored, TileIO.store)
    prefetches, prefetch = config.prefetch_tiles > 0, all_of(loaded, TileIO.prefetch)
    tensors = (scan_tensor_type(traits.rank),) * len(components)
    looks_back, pitch = config.look_back, look_back.shared_pitch
    smem_layout = shared_layout(scan, pitch)
    smem = SharedMemory(smem_layout)
    warp_gains, level_prefixes = smem_layout["warp_gains"].start, smem_layout["level_prefixes"].start

    gain_items = replace(items, combine_one=device(lambda result, a, b: products.multiply_exact(result, a, b)))
    real_product, moderates = scan.is_real_product, ModerateProducts(scan, steps, columns)
    lane_items = gain_items if real_product else items
    tile_scan = TileScan(items, lane_items, floats, floats is not None, exclusive, runs, steps, warps_along, pitch)
    moderate_scan = replace(tile_scan, floats=moderates)
    recurrence, decays = scan.is_recurrence, Decays(scan, steps, columns)
    decay_items = replace(items, combine_one=device(lambda result, a, b: decays.combine(result, a, b)))
    folds_carry = warps_along > 1 and not looks_back
    decay_scan = replace(tile_scan, items=decay_items, lane_items=decay_items, floats=decays, folds_carry=folds_carry)

    watches, retries = scan.watches, traits.retries
    is_huge = huge_test(first_field.dtype if watches else dtypes.FLOAT32)

    @device
    def watch(values: Registers, flag: int) -> None:
        huge = False
        for i in unrolled(runs * steps * columns):
            huge |= is_huge(first_field.get(part(values, i * items.item_words)))
        if huge:
            store_flagged(flag, 0)

    @device
    def share_warp_gain(values: Registers, address: int, lane_along: int) -> None:
        """A later tile may take a huge h through this one, so the gain that is published needs its exponent."""
        product, gain = registers(words, u32), registers(words, u32)
        decays.exact_gains(product, values, runs * steps)
        gain_items.scan_lanes(product, lane_along)
        fill(gain, words, 0)
        decays.normalize_exact(gain, product)
        if lane_along == along - 1:
            items.store_shared(address, gain)

    @device
    def collect_tile_gain(aggregate: Registers, shared: int) -> None:
        product, gain = registers(words, u32), registers(words, u32)
        for index in unrolled(WARPS):
            items.load_shared(gain, shared + warp_gains + index * pitch)
            gain_items.extend(product, index > 0, gain)
        decays.normalize_exact(aggregate, product)

    @device
    def store_final_state(final: int, values: Registers, where: ThreadTile) -> None:
        for run in unrolled(runs):
            for step in unrolled(steps):
                for column in unrolled(columns):
                    if run * along * steps + step + 1 == where.steps_left and column < where.columns_left:
                        item = part(values, (run * steps + step) * words + column * items.item_words)
                        states.write(final + column * states.size, last_field.get(item))

    @cuda.jit(launch_bounds=(THREADS, config.blocks_per_sm))
    def prefix_scan(
        sources: Annotated[tuple[Any, ...], tensors],
        results: Annotated[tuple[Any, ...], tensors],
        shape: Annotated[tuple[int, ...], ("q",) * traits.rank],
        sets: I64,
        width: I64,
        length: I64,
        tiles: I32,
        line_blocks: I32,
        identity: Scalar,
        initial: Address,
        final: Address,
        records: Address,
        flag: Address,
        levels: I32,
        prefetch_steps: I64,
    ) -> None:
        if retries and not load_flagged(flag)[1]:
            return

        # Find the thread's lines, and its steps within each tile
        tile, line_block = divide(cuda.blockIdx.x, line_blocks) if looks_back else (i32(0), i32(cuda.blockIdx.x))
        lane_across, lane_along = divide(lane(), along) if rows else divide(lane(), across)[::-1]
        warp_across, warp_along = divide(warp(), warps_along)
        group = line_block * threads_across + warp_across * across + lane_across
        outer, vector = divide_wide(group, i64(width + columns - 1) // columns)
        column = vector * columns
        columns_left = i32(min(width - column, columns) if outer < sets else 0)
        state = (outer * width + column) * states.size
        shared = i32(smem.warp_aggregates() + lane_across * words * 4)

        # Seed the running prefix with the identity or the initial state
        carry = registers(words, u32)
        fill(carry, words, 0)
        seeded = exclusive or (stateful and initial != 0)
        if exclusive or stateful:
            for i in unrolled(columns):
                first_field.set(part(carry, i * items.item_words), scalar(identity, identity_type))
                if stateful and seeded and i < columns_left:
                    last_field.set(part(carry, i * items.item_words), states.read(initial + state + i * states.size))

        values, run_prefixes = registers(runs * steps * words, u32), registers(runs * words, u32)
        aggregate, warp_prefix = registers(words, u32), registers(words, u32)
        while True:
            # Load the tile
            step = (tile * warps_along + warp_along) * warp_steps + lane_along * steps
            steps_left = i32(max(min(length - step, warp_steps + 1), 0) if columns_left else 0)
            where = ThreadTile(shape, outer, column, step, columns_left, steps_left)
            if prefetches:
                left = i32(max(min(length - step - prefetch_steps, warp_steps + 1), 0) if columns_left else 0)
                prefetch(values, sources, ThreadTile(shape, outer, column, step + prefetch_steps, columns_left, left))
            load(values, sources, where)
            if watches:
                watch(values, flag)

            # Up-sweep: reduce each run, then scan over lanes, warps and tiles
            # A block that loops over tiles alternates between two buffers, so that one barrier a tile is enough.
            buffer, decaying = shared + (0 if looks_back else tile & 1) * level_prefixes, False
            if recurrence:
                decay_scan.scan_warp(run_prefixes, aggregate, values, lane_along)
                if vote_any(not decays.applies_to(values, runs * steps, carry)):
                    decays.poison(aggregate)
                if looks_back:
                    share_warp_gain(values, shared + warp_gains + warp_along * pitch, lane_along)
                decay_scan.scan_block(warp_prefix, aggregate, carry, buffer)
                if folds_carry:
                    decays.drop_gains(warp_prefix)
                    decays.drop_gains(aggregate)
                # All the warps of a line agree. The vote tells ptxas that a warp's lanes do too.
                decaying = not vote_any(decays.is_poisoned(aggregate))
                if warps_along > 1 and not decaying:
                    cuda.syncthreads()  # before the buffer is written again
                if looks_back and decaying and warp_along == WARPS - 1:
                    collect_tile_gain(aggregate, shared)
            if real_product:
                moderate = not vote_any(not moderates.applies_to(values, runs * steps))
            if not decaying:
                if real_product and moderate:
                    moderate_scan.scan_warp(run_prefixes, aggregate, values, lane_along)
                else:
                    tile_scan.scan_warp(run_prefixes, aggregate, values, lane_along)
                tile_scan.scan_block(warp_prefix, aggregate, carry, buffer)

            # Look back. The prefix that it finds may be too large for `Decays` after all.
            if looks_back:
                line_records = records + line_block * 2 * tiles * look_back.entry_bytes + lane_across * RECORD_BYTES
                earlier = shared + level_prefixes
                look_back.exchange(aggregate, line_records, earlier, tile, tiles, levels, lane_along)
                look_back.extend(carry, seeded, earlier, tile, levels)
                if recurrence and decaying and vote_any(not decays.may_follow(carry)):
                    decaying = False
                    tile_scan.scan_warp(run_prefixes, aggregate, values, lane_along)
                    tile_scan.scan_block(warp_prefix, aggregate, carry, buffer)

            # Down-sweep: scan each run from its prefix, and store
            prefixes, has_prefix = (run_prefixes, warp_prefix), seeded | (tile > 0)
            if recurrence and decaying:
                decay_scan.down_sweep(values, carry, prefixes, aggregate, has_prefix, warp_along, lane_along)
            elif real_product and moderate:
                moderate_scan.down_sweep(values, carry, prefixes, aggregate, has_prefix, warp_along, lane_along)
            else:
                tile_scan.down_sweep(values, carry, prefixes, aggregate, has_prefix, warp_along, lane_along)
            store(values, results, where)

            tile = i32(tile + 1)
            if stateful and final != 0 and tile == tiles:
                store_final_state(final + state, values, where)
            if looks_back or tile == tiles:
                break

    return prefix_scan
