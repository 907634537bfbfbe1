"""Storing a warp's 16 rows of a gradient from a tensor core's accumulators, through shared memory, in whole lines."""

from dataclasses import dataclass
from typing import NamedTuple

from numbakern.attention.addressing import Heads, row_of
from numbakern.attention.flash.sequences import Tile
from numbakern.attention.flash.variants import BOX_COLUMNS
from numbakern.base.dtypes import DType
from numbakern.compiler.language import Registers, Static, architecture, device, f32, part, registers, u32, unrolled
from numbakern.compiler.parameters import I32, Scalar
from numbakern.ptx import memory, mma
from numbakern.ptx.arithmetic import opaque
from numbakern.ptx.warp import lane, syncwarp
from numbakern.tiles.elements import Elements, scalar
from numbakern.tiles.swizzled import SwizzledTile

_stmatrix, _store_word = mma.stmatrix(), memory.store("shared", 4)
_load_vector, _store_vector = memory.load("shared", 16), memory.store("global", 16)


class Gradient(NamedTuple):
    values: Heads
    """Its rows are whole vectors, with padding after `width` if need be."""
    width: I32
    factor: Scalar
    """What the sums are multiplied by on their way out."""


@dataclass(frozen=True)
class Gradients(Static):
    dtype: DType
    width: int

    @device
    def write(self, sums: Registers, to: Gradient, tile: Tile, corner: tuple[int, int], live: bool, room: int) -> None:
        """To the tile's row and column `corner`. Padding gets zeros, and so does all unless `live`.

        `room` is the warp's own `STAGING_BYTES` of shared memory.
        """
        row, column = tile.first_row + corner[0] + (lane() >> 3), corner[1] + 8 * (lane() & 7)
        address = opaque(row_of(to.values, tile.batch, tile.head, tile.q_start + row) + 2 * column)
        values, words, factor = registers(8, f32), registers(16, u32), scalar(to.factor, f32)
        for chunk in unrolled((self.width + BOX_COLUMNS - 1) // BOX_COLUMNS):
            for i in unrolled(BOX_COLUMNS // 16):
                if chunk * BOX_COLUMNS + 16 * i < self.width:
                    for j in unrolled(8):
                        values[j] = sums[32 * chunk + 8 * i + j] * factor
                    self._eight.pack(words, values)
                    self._stage(room, 16 * i, words)
            syncwarp()
            for i in unrolled(4):
                _load_vector(part(words, 4 * i), self._tile.address(room, 4 * i + (lane() >> 3), 8 * (lane() & 7)))
            syncwarp()
            inside = (column + chunk * BOX_COLUMNS < to.width) & (8 * (lane() & 7) + chunk * BOX_COLUMNS < self.width)
            for i in unrolled(4):
                for j in unrolled(4):
                    words[4 * i + j] = words[4 * i + j] if live & (row + 4 * i < tile.q_length) else u32(0)
                if inside & (row + 4 * i < tile.rows):
                    _store_vector(
                        address + 4 * i * to.values.token_stride + 2 * BOX_COLUMNS * chunk, part(words, 4 * i)
                    )

    @device
    def _stage(self, room: int, column: int, words: Registers) -> None:
        if architecture() >= 90:
            _stmatrix(self._tile.address(room, lane() & 15, column + 8 * (lane() >> 4)), words)
        else:
            for i in unrolled(4):
                down, across = (lane() >> 2) + 8 * (i & 1), column + 8 * (i >> 1) + 2 * (lane() & 3)
                _store_word(self._tile.address(room, down, across), part(words, i))

    @property
    def _tile(self) -> SwizzledTile:
        return SwizzledTile(self.dtype, 16, BOX_COLUMNS)

    @property
    def _eight(self) -> Elements:
        return Elements(self.dtype, 8)
