"""A running count across the blocks of one launch, by a chained scan with decoupled look-back (Merrill and Garland).

Each tile has an int64 record, which is zero at first. It publishes its own count there, adds up the records before it
as far as one that is inclusive, and then publishes its inclusive count. Integers add exactly, so timing cannot change
the sum. Blocks start in the order of their indices, so what a block waits for is running or done.

A record is `count << 8 | epoch << 1 | inclusive`. Launches that use epochs 1, 2, ... share records with no clearing.
"""

from numbakern.compiler.language import device, i32, i64, registers, unrolled
from numbakern.ptx.polling import load_relaxed, store_relaxed

_WINDOW = 8
"""The records that are loaded at once. One at a time, the look-back would fall behind the tiles."""


@device
def publish(record: int, tile: int, epoch: int, count: int) -> None:
    """Publish the tile's own count. That of tile 0 is inclusive already."""
    store_relaxed(record, i64(count) << 8 | epoch << 1 | (tile == 0))


@device
def look_back(record: int, pitch: int, tile: int, epoch: int, count: int) -> int:
    """The sum of the earlier tiles' counts, after `publish`. Records are `pitch` bytes apart."""
    words = registers(_WINDOW, i64)
    prefix, seen, done = i64(0), i32(0), tile == 0
    while not done:
        for i in unrolled(_WINDOW):
            words[i] = load_relaxed(record - min(i32(seen + i + 1), tile) * pitch)
        stop = False
        for i in unrolled(_WINDOW):
            if not stop and i32(words[i] & 0xFE) == epoch << 1:
                prefix, seen = prefix + (words[i] >> 8), i32(seen + 1)
                done = stop = words[i] & 1 != 0
            else:
                stop = True
    store_relaxed(record, prefix + count << 8 | epoch << 1 | 1)
    return prefix
