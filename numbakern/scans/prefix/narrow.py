"""`cumsum` and its kin, along either axis of a matrix with a few columns.

A block stages a `NarrowTile`, replaces its values with their results, and stores it. All warps have the same role.

    Along the rows      A thread scans whole rows.
    Along the columns   A thread reduces a segment of a column. The aggregates are scanned across the segments, and by
                        decoupled look-back across the tiles. The thread then scans its segment from its prefix.

These operators commute and have a neutral element, which the general kernel of `one_pass.py` cannot assume.
"""

import functools
from dataclasses import dataclass
from typing import Any

from numba import cuda

from numbakern.base import dtypes
from numbakern.compiler.language import Registers, Static, device, i32, registers, shared_memory, u32, unrolled
from numbakern.compiler.parameters import I32, Address, Tensor2
from numbakern.ptx.arithmetic import divide
from numbakern.ptx.polling import load_flagged, store_flagged
from numbakern.scans.prefix import reference
from numbakern.scans.prefix.one_pass import WarpScan
from numbakern.scans.prefix.operators import (
    Field,
    ModerateProducts,
    combination,
    fields_of,
    float_arithmetic,
    huge_test,
)
from numbakern.scans.prefix.plans import RECORD_BYTES, NarrowTraits, Scan
from numbakern.tiles.elements import fill
from numbakern.tiles.narrow import NarrowTile, rows_in_tile
from numbakern.tiles.narrow_shape import THREADS, NarrowShape


@dataclass(frozen=True)
class SerialScan(Static):
    """One thread's scan of `steps` consecutive values."""

    scan: Scan
    steps: int
    moderate: bool = False
    """Whether it multiplies as `ModerateProducts`."""

    @functools.cached_property
    def items(self) -> WarpScan:
        return WarpScan(combination(self.scan), self.scan.offsets[-1], 1, 1, 1)

    @property
    def neutral(self) -> Any:
        """It changes no value, whereas adding 0.0 would change -0.0."""
        return -self._identity if self.scan.combine == "sum" and self._field.dtype.kind == "f" else self._identity

    @device
    def clear(self, item: Registers) -> None:
        self._set(item, self.neutral)

    @device
    def seed(self, item: Registers) -> None:
        """What precedes a line's first step."""
        self._set(item, self._identity if self._exclusive else self.neutral)

    @device
    def advance(self, running: Registers, step: int, value: Any) -> Any:
        """Take `running` past one step, and return the step's result."""
        item, before = registers(self.items.words, u32), self._field.get(running)
        self._set(item, value)
        if self._has_floats:
            self._floats.advance(running, True, step, item)
            return self._field.get(item)
        self.items.combine(running, running, item)
        return before if self._exclusive else self._field.get(running)

    @device
    def _set(self, item: Registers, value: Any) -> None:
        fill(item, self.items.words, 0)
        self._field.set(item, value)

    @property
    def _exclusive(self) -> bool:
        return self.scan.exclusive

    @property
    def _has_floats(self) -> bool:
        return self._floats is not None

    @property
    def _field(self) -> Field:
        return fields_of(self.scan)[0]

    @property
    def _identity(self) -> Any:
        return reference.identity(str(self.scan.combine), self._field.dtype)[()]

    @property
    def _floats(self) -> Any:
        return (ModerateProducts if self.moderate else float_arithmetic)(self.scan, self.steps, 1)


def build_rows(traits: NarrowTraits) -> Any:
    columns, reverse, dtype = traits.columns, traits.reverse, traits.scan.components[0].value
    X, serial, value_type = NarrowTile(dtype, columns), SerialScan(traits.scan, columns), dtype.type

    @cuda.jit(launch_bounds=THREADS)
    def scan_narrow_rows(x: Tensor2, y: Tensor2, shape: NarrowShape) -> None:
        tile, row = cuda.blockIdx.x, i32(cuda.threadIdx.x)
        values, running = registers(columns, value_type), registers(serial.items.words, u32)
        X.load_rows(x, shape, tile)
        while row < rows_in_tile(shape, tile):
            X.read_row(values, x, shape, tile, row)
            serial.seed(running)
            for step in unrolled(columns):
                column = columns - 1 - step if reverse else step
                values[column] = serial.advance(running, step, values[column])
            X.write_row(shape, row, values)
            row = i32(row + THREADS)
        X.store(y, shape, tile)

    return scan_narrow_rows


def build_columns(traits: NarrowTraits) -> Any:
    reverse, words = traits.reverse, traits.scan.offsets[-1]
    X = NarrowTile(traits.scan.components[0].value, partial_bytes=traits.partial_bytes)
    length = X.segment_length
    serial = SerialScan(traits.scan, length)
    items, item_bytes, direction = serial.items, 4 * words, -1 if reverse else 1
    real_product, moderate_serial = traits.scan.is_real_product, SerialScan(traits.scan, length, moderate=True)
    moderates, watches = ModerateProducts(traits.scan, length, 1), traits.scan.watches
    is_huge = huge_test(traits.scan.components[0].value if watches else dtypes.FLOAT32)

    @device
    def sweep(scan: SerialScan, running: Registers, shape: NarrowShape, first: int, column: int, down: bool) -> bool:
        """Take `running` through a segment, and return whether all its factors or terms were moderate."""
        moderate = real_product or watches
        for step in unrolled(length):
            value = X.read(shape, first + direction * step, column)
            result = scan.advance(running, step, value)
            if down:
                X.write(shape, first + direction * step, column, result)
            if real_product:
                moderate &= moderates.is_moderate(value)
            if watches:
                moderate &= not is_huge(value)
        return moderate

    @device
    def partial_at(index: int) -> int:
        return shared_memory() + index * item_bytes  # `narrow_layout` puts the partials first

    @device
    def scan_segments(prefix: Registers, total: Registers, item: Registers, columns: int, segments: int) -> None:
        """A Kogge-Stone scan of the threads' items down each column, through two buffers in shared memory."""
        tid, distance, buffer = i32(cuda.threadIdx.x), columns, i32(0)
        while True:
            items.store_shared(partial_at(buffer + tid), item)
            cuda.syncthreads()
            if distance >= segments * columns:
                break
            if tid >= distance:
                items.load_shared(prefix, partial_at(buffer + tid - distance))
                items.combine(item, prefix, item)
            distance, buffer = i32(2 * distance), i32(THREADS - buffer)
        serial.clear(prefix)
        if tid >= columns:
            items.load_shared(prefix, partial_at(buffer + tid - columns))
        last = (segments - 1) * columns + divide(tid, columns)[1]
        items.load_shared(total, partial_at(buffer + last))
        cuda.syncthreads()

    @device
    def record_of(records: int, level: int, index: int, columns: int) -> int:
        """This thread's record, counting from entry `index` of a level. Each level has half the room of the last."""
        room = 2 * cuda.gridDim.x
        return records + ((room - (room >> level) + index) * columns + cuda.threadIdx.x) * words * RECORD_BYTES

    @device
    def add_sibling(item: Registers, records: int, level: int, radix_bits: int, columns: int) -> None:
        """Segment s waits for member s of the tile's group at one level, if that is earlier, and adds it to `item`."""
        entry, sibling, ready = i32(cuda.blockIdx.x >> level * radix_bits), registers(words, u32), u32(0)
        digit = entry & (1 << radix_bits) - 1
        if cuda.threadIdx.x < digit * columns:
            record = record_of(records, level, entry - digit, columns)
            while not ready:
                ready = u32(1)
                for i in unrolled(words):
                    sibling[i], flag = load_flagged(record + i * RECORD_BYTES)
                    ready = u32(ready & flag)
            items.combine(item, item, sibling)

    @cuda.jit(launch_bounds=THREADS)
    def scan_narrow_columns(
        x: Tensor2,
        y: Tensor2,
        shape: NarrowShape,
        records: Address,
        flag: Address,
        levels: I32,
        radix_bits: I32,
        prefetch_tiles: I32,
    ) -> None:
        # Load the tile. A reverse scan numbers the tiles, and the rows in each, from the end
        index, columns = i32(cuda.blockIdx.x), shape.columns
        tile = i32(cuda.gridDim.x - 1 - index if reverse else index)
        (segment, column), segments = divide(cuda.threadIdx.x, columns), divide(shape.tile_rows, length)[0]
        first_row = i32(shape.tile_rows - 1 - segment * length if reverse else segment * length)
        if prefetch_tiles > 0 and index + prefetch_tiles < cuda.gridDim.x:
            X.prefetch(x, shape, tile + direction * prefetch_tiles)
        X.load(x, shape, tile)
        X.pad(shape, tile, serial.neutral)

        # Up-sweep: reduce each segment, and scan over the segments
        item, prefix, aggregate = registers(words, u32), registers(words, u32), registers(words, u32)
        serial.clear(item)
        moderate = False
        if segment < segments:
            if real_product:
                moderate = sweep(moderate_serial, item, shape, first_row, column, False)
            if not moderate:
                serial.clear(item)
                if not sweep(serial, item, shape, first_row, column, False) and watches:
                    store_flagged(flag, 0)
        scan_segments(prefix, aggregate, item, columns, segments)

        # Publish the tile's aggregate in a tree like `LookBack`'s. The last of a group also publishes the group's
        level, earlier, unused = i32(0), registers(words, u32), registers(words, u32)
        while level < levels:
            entry = index >> level * radix_bits
            if segment == 0:
                for i in unrolled(words):
                    store_flagged(record_of(records, level, entry, columns) + i * RECORD_BYTES, aggregate[i])
            if entry + 1 & (1 << radix_bits) - 1:
                break
            serial.clear(item)
            add_sibling(item, records, level, radix_bits, columns)
            scan_segments(unused, earlier, item, columns, 1 << radix_bits)
            items.combine(aggregate, earlier, aggregate)
            level = i32(level + 1)

        # Look back at every level, from the oldest entries to the newest
        serial.clear(item)
        level = levels
        while level > 0:
            level = i32(level - 1)
            add_sibling(item, records, level, radix_bits, columns)
        scan_segments(unused, earlier, item, columns, 1 << radix_bits)

        # Down-sweep: scan each segment from its prefix, and store
        if segment < segments:
            serial.seed(item)
            items.combine(item, item, earlier)
            items.combine(item, item, prefix)
            if real_product and moderate:
                sweep(moderate_serial, item, shape, first_row, column, True)
            else:
                sweep(serial, item, shape, first_row, column, True)
        X.store(y, shape, tile)

    return scan_narrow_columns
