"""A prefix scan that reads and writes each element once.

A thread holds a few *runs* of consecutive steps. It totals each run, and the totals are scanned across lanes, warps
and tiles. It then goes through each run again, starting from the total of all that precedes it.
"""

from typing import Annotated, Any, NamedTuple

from numba import cuda

from numbakern.compiler.language import Registers, device, i32, i64, part, registers, shared_memory, u32, unrolled
from numbakern.compiler.parameters import I32, I64, Address, Scalar
from numbakern.ptx.arithmetic import divide, divide_wide
from numbakern.ptx.warp import lane, warp
from numbakern.scans.prefix.items import Items, combination, fields_of
from numbakern.scans.prefix.look_back import LookBack
from numbakern.scans.prefix.plans import RECORD_BYTES, THREADS, WARPS, Variant
from numbakern.scans.prefix.products import Products
from numbakern.scans.prefix.transfers import Cursor, Transfer, all_of
from numbakern.tiles.elements import Elements, fill, scalar


def build(variant: Variant) -> Any:
    scan, config, rows = variant.scan, variant.config, variant.rows
    along, across, warps_along, looks_back = (
        config.lanes_along,
        config.lanes_across,
        config.warps_along,
        config.look_back,
    )
    vector_size = scan.vector(rows)
    runs, steps, columns = (config.accesses, vector_size, 1) if rows else (1, config.accesses, vector_size)
    exclusive, stateful, threads_across = scan.exclusive, scan.stateful, config.threads_across
    warp_steps = runs * along * steps

    multiplies, products = scan.multiplies, Products(scan, steps, columns)
    combine = device(lambda result, a, b: products.combine(result, a, b)) if multiplies else combination(scan)
    items = Items(combine, scan.offsets[-1], columns, along, 1 if rows else across)
    look_back, words, fields = LookBack(items), items.words, fields_of(scan)
    first_field, last_field, states = fields[0], fields[-1], Elements(fields[-1].dtype)
    identity_type = Elements(first_field.dtype).value
    layout = (items.item_words, config.accesses, vector_size, along * steps if rows else 1, rows, variant.flipped)
    components = list(enumerate(scan.components))
    loaded = [Transfer(each.source, fields[i], i, *layout) for i, each in components]
    stored = [Transfer(each.result, fields[i], i, *layout) for i, each in components if each.result is not None]
    load, store = all_of(loaded, Transfer.load), all_of(stored, Transfer.store)
    prefetches, prefetch = config.ahead > 0, all_of(loaded, Transfer.prefetch)
    axes = ("q",) * variant.rank

    class Place(NamedTuple):
        address: Address
        strides: Annotated[tuple[int, ...], axes]
        across: I64
        along: I64
        whole: I32
        """Whether its vectors are contiguous and aligned."""

    places = (Place,) * len(components)

    @device
    def scan_warp(before: Registers, total: Registers, values: Registers, position: int) -> None:
        """Find the warp's `total`, and for each run the part of it that comes `before`."""
        own, other = registers(words, u32), registers(words, u32)
        for run in unrolled(runs):
            for step in unrolled(steps):
                value = part(values, (run * steps + step) * words)
                if multiplies:
                    products.extend(own, step, value)
                else:
                    items.extend(own, step > 0, value)
            items.scan_lanes(own, position)
            if run > 0:
                items.combine(own, total, own)
            items.shift_up(part(before, run * words), own, items.spacing)
            if run > 0 and position == 0:
                items.copy(part(before, run * words), total)
            items.take_from(other, own, lane() + (along - 1 - position) * items.spacing)
            items.copy(total, other)

    @device
    def scan_block(before: Registers, total: Registers, shared: int) -> None:
        """Turn the warp's `total` into the block's, and find the part of it that comes `before` the warp."""
        other, own_warp = registers(words, u32), warp()
        items.store_shared(shared + own_warp * look_back.shared_pitch, total)
        cuda.syncthreads()
        for index in unrolled(WARPS):
            if index == own_warp:
                items.copy(before, total)
            items.load_shared(other, shared + index * look_back.shared_pitch)
            items.extend(total, index > 0, other)

    @device
    def finish_runs(values: Registers, before: Registers, start: Registers, begun: bool, position: int) -> None:
        running, own = registers(words, u32), registers(words, u32)
        for run in unrolled(runs):
            items.copy(running, start)
            if run > 0 or position > 0:
                items.extend(running, begun, part(before, run * words))
            for step in unrolled(steps):
                value = part(values, (run * steps + step) * words)
                follows = begun | (run + step > 0) | (position > 0)
                if multiplies:
                    products.advance(running, follows, step, value)
                else:
                    items.copy(own, value)
                    if exclusive:
                        items.copy(value, running)
                    items.extend(running, follows, own)
                    if not exclusive:
                        items.copy(value, running)

    @device
    def leave_state(final: int, values: Registers, cursor: Cursor) -> None:
        for run in unrolled(runs):
            for step in unrolled(steps):
                for column in unrolled(columns):
                    if run * along * steps + step + 1 == cursor.steps_left and column < cursor.columns_left:
                        item = part(values, (run * steps + step) * words + column * items.item_words)
                        states.write(final + column * states.size, last_field.get(item))

    @cuda.jit(launch_bounds=(THREADS, config.resident))
    def prefix_scan(
        sources: Annotated[tuple[Place, ...], places],
        results: Annotated[tuple[Place, ...], places],
        shape: Annotated[tuple[int, ...], axes],
        sets: I64,
        width: I64,
        length: I64,
        tiles: I32,
        line_blocks: I32,
        identity: Scalar,
        initial: Address,
        final: Address,
        records: Address,
        levels: I32,
        ahead: I64,
    ) -> None:
        # Which lines, and which steps of each tile
        tile, line_block = divide(cuda.blockIdx.x, line_blocks) if looks_back else (i32(0), i32(cuda.blockIdx.x))
        side, position = divide(lane(), along) if rows else divide(lane(), across)[::-1]
        warp_side, warp_position = divide(warp(), warps_along)
        group = line_block * threads_across + warp_side * across + side
        outer, vector = divide_wide(group, i64(width + columns - 1) // columns)
        column = vector * columns
        columns_left = i32(min(width - column, columns) if outer < sets else 0)
        state = (outer * width + column) * states.size
        shared = i32(shared_memory() + side * words * 4)

        carry, start = registers(words, u32), registers(words, u32)
        fill(carry, words, 0)
        seeded = exclusive or (stateful and initial != 0)
        if exclusive or stateful:
            for i in unrolled(columns):
                first_field.set(part(carry, i * items.item_words), scalar(identity, identity_type))
                if stateful and seeded and i < columns_left:
                    last_field.set(part(carry, i * items.item_words), states.read(initial + state + i * states.size))

        values, before_run = registers(runs * steps * words, u32), registers(runs * words, u32)
        total, before_warp = registers(words, u32), registers(words, u32)
        while True:
            step = (tile * warps_along + warp_position) * warp_steps + position * steps
            steps_left = i32(max(min(length - step, warp_steps + 1), 0) if columns_left else 0)
            cursor = Cursor(shape, outer, column, step, columns_left, steps_left)
            if prefetches:
                left = i32(max(min(length - step - ahead, warp_steps + 1), 0) if columns_left else 0)
                prefetch(values, sources, Cursor(shape, outer, column, step + ahead, columns_left, left))
            load(values, sources, cursor)

            scan_warp(before_run, total, values, position)
            if warps_along > 1:
                # A walking block uses two buffers in turn, so that one barrier a tile is enough.
                scan_block(
                    before_warp, total, shared + (0 if looks_back else tile & 1) * WARPS * look_back.shared_pitch
                )
            if looks_back:
                own_records = records + line_block * 2 * tiles * look_back.entry_bytes + side * RECORD_BYTES
                earlier = shared + WARPS * look_back.shared_pitch
                look_back.exchange(total, own_records, earlier, tile, tiles, levels, position)
                look_back.extend(carry, seeded, earlier, tile, levels)

            begun = seeded | (tile > 0)
            items.copy(start, carry)
            if warps_along > 1 and warp_position > 0:
                items.extend(start, begun, before_warp)
            items.extend(carry, begun, total)
            finish_runs(values, before_run, start, begun | (warp_position > 0), position)
            store(values, results, cursor)

            tile = i32(tile + 1)
            if stateful and final != 0 and tile == tiles:
                leave_state(final + state, values, cursor)
            if looks_back or tile == tiles:
                break

    return prefix_scan
