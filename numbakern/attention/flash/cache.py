"""Finding rows in a dense, packed or paged cache, and copying them to shared memory by `cp.async`."""

from dataclasses import dataclass
from typing import NamedTuple

from numba import cuda

from numbakern.attention.addressing import Heads, Pages, find_page, row_of
from numbakern.attention.flash.checks import Faults, report_page
from numbakern.attention.flash.sequences import Sequences, Tile, unfold
from numbakern.compiler.language import Registers, Static, device, i32, shared_memory, unrolled
from numbakern.compiler.parameters import I32
from numbakern.ptx import memory
from numbakern.ptx.warp import lane
from numbakern.tiles.padded import PaddedTile

ROW_LANES = 8
"""Neighbouring threads that copy one row, 128 bytes at a time."""


class Inputs(NamedTuple):
    q: Heads
    k: Heads
    v: Heads
    """In a paged cache, the pages stand where the batch would."""
    pages: Pages
    depth: I32
    width: I32


@dataclass(frozen=True)
class Cache(Static):
    paged: bool

    @device
    def find(self, inputs: Inputs, tile: Tile, key: int, missing: Registers) -> tuple[int, int, bool]:
        """The addresses of a key and of its value, and whether they may be read. If not, they count as zeros.

        `missing` keeps the last key whose page does not exist, or -1. A branch here would make the lookups serial.
        """
        matrix, token, valid = tile.batch, i32(tile.k_start + key), key < tile.kv_length
        if self.paged:
            matrix, token, exists = find_page(inputs.pages, tile.batch, key if valid else 0)
            missing[0] = max(missing[0], i32(key if valid & (not exists) else -1))
            valid &= exists
        return row_of(inputs.k, matrix, tile.head, token), row_of(inputs.v, matrix, tile.head, token), valid

    @device
    def report(self, inputs: Inputs, sequences: Sequences, faults: Faults, tile: Tile, missing: Registers) -> None:
        if self.paged and missing[0] >= 0:
            report_page(sequences, inputs.pages, faults, tile.batch, missing[0])


@device
def copy_row(shape: PaddedTile, tile: int, row: int, source: int, columns: int, valid: bool) -> None:
    """`ROW_LANES` threads start copying one row. It gets zeros past `columns`, and throughout unless `valid`."""
    run = 16 // shape.size
    for i in unrolled((shape.columns + run * ROW_LANES - 1) // (run * ROW_LANES)):
        column = run * (i * ROW_LANES + (lane() & ROW_LANES - 1))
        if shape.columns % (run * ROW_LANES) == 0 or column < shape.columns:
            memory.cp_async(shape.address(tile, row, column), source + column * shape.size, valid & (column < columns))


@device
def load_queries(shape: PaddedTile, inputs: Inputs, sequences: Sequences, tile: Tile, threads: int) -> None:
    """Start copying a tile that a group's heads share to the start of shared memory, as one group of copies."""
    row = i32(cuda.threadIdx.x // ROW_LANES)
    while row < shape.rows:
        head, index = unfold(sequences, tile, row)
        source = row_of(inputs.q, tile.batch, head, tile.q_start + index)
        copy_row(shape, shared_memory(), row, source, inputs.depth, index < tile.q_length)
        row = i32(row + threads // ROW_LANES)
    memory.cp_async_commit()
