"""The total of all earlier tiles of a line, combined in an order that timing cannot change.

The totals form a tree whose radix is the number of lanes along a line. Every tile publishes its own, and the last
tile of each full group publishes the group's, one level up. The tiles before number `n` are then, at each level, as
many totals as that digit of `n` says. No total waits for a chain of earlier ones, as in the usual look-back, only
for its own children. Blocks start in the order of their indices, so what a block waits for is running or done.
"""

from dataclasses import dataclass

from numba import cuda

from numbakern.compiler.language import Registers, Static, device, i32, registers, u32, unrolled
from numbakern.ptx.polling import load_flagged, store_flagged
from numbakern.ptx.warp import LANES, lane, warp
from numbakern.scans.prefix.items import Items
from numbakern.scans.prefix.plans import RECORD_BYTES, WARPS


@dataclass(frozen=True)
class LookBack(Static):
    """`records` and `shared` are the addresses of this thread's own lines, within the first entry."""

    items: Items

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
        self, total: Registers, records: int, shared: int, tile: int, tiles: int, levels: int, position: int
    ) -> None:
        """Publish the tile's `total`, and leave what precedes it at each level in shared memory."""
        siblings = registers(self.items.words, u32)
        if warp() == WARPS - 1:
            level, closes = i32(0), True
            while closes and level < levels:
                if position == 0:
                    self._publish(self._entry(records, tiles, level, tile >> level * self.items.rounds), total)
                closes = self._digit(tile, level) == self.items.along - 1
                if closes:
                    self._gather(siblings, records, tile, tiles, level, position)
                    self.items.combine(total, siblings, total)
                level = i32(level + 1)
        level = warp()
        while level < levels:
            if self._digit(tile, level):
                self._gather(siblings, records, tile, tiles, level, position)
                if position == 0:
                    self.items.store_shared(shared + level * self.shared_pitch, siblings)
            level = i32(level + WARPS)
        cuda.syncthreads()

    @device
    def extend(self, total: Registers, begun: bool, shared: int, tile: int, levels: int) -> None:
        """Add all the earlier tiles to a running total."""
        siblings = registers(self.items.words, u32)
        level = levels
        while level > 0:
            level = i32(level - 1)
            if self._digit(tile, level):
                self.items.load_shared(siblings, shared + level * self.shared_pitch)
                self.items.extend(total, begun, siblings)
                begun = True

    @device
    def _digit(self, tile: int, level: int) -> int:
        return i32(tile >> level * self.items.rounds & self.items.along - 1)

    @device
    def _entry(self, records: int, tiles: int, level: int, index: int) -> int:
        """Each level has half the room of the one below."""
        return records + (2 * tiles - (2 * tiles >> level) + index) * self.entry_bytes

    @device
    def _publish(self, entry: int, total: Registers) -> None:
        for i in unrolled(self.items.words):
            store_flagged(entry + i * self.across * RECORD_BYTES, total[i])

    @device
    def _gather(self, siblings: Registers, records: int, tile: int, tiles: int, level: int, position: int) -> None:
        """The total of the earlier members of the tile's group at one level. There must be some."""
        digit = self._digit(tile, level)
        first = (tile >> level * self.items.rounds) - digit
        entry = self._entry(records, tiles, level, first + min(position, i32(digit - 1)))
        own = registers(self.items.words, u32)
        ready = u32(0)
        while not ready:
            ready = u32(1)
            for i in unrolled(self.items.words):
                own[i], flag = load_flagged(entry + i * self.across * RECORD_BYTES)
                ready = u32(ready & flag)
        self.items.scan_lanes(own, position)
        self.items.take_from(siblings, own, lane() + (digit - 1 - position) * self.items.spacing)
