"""A thread's way through an array of tokens, worked out once so that each chunk's copies take few instructions."""

from dataclasses import dataclass
from typing import NamedTuple

from numba import cuda

from numbakern.compiler.language import Static, device, i32, i64, registers, u32, unrolled
from numbakern.ptx import memory
from numbakern.ptx.arithmetic import opaque
from numbakern.scans.chunked.layout import CHUNK
from numbakern.scans.chunked.tiles import TokenTile
from numbakern.scans.recurrent.access import Place, at_token
from numbakern.scans.recurrent.parameters import Tensor

_load_shared, _store_global = memory.load("shared", 16), memory.store("global", 16)


class Cursor(NamedTuple):
    address: int
    """Of the thread's own token and column in the segment's first chunk."""
    stride: int
    tokens: int
    """From its own to the segment's end, or none if the array lacks its column."""


@device
def cursor_at(tensor: Tensor, place: Place, token: int, head: int, column: int, columns: int) -> Cursor:
    tokens = i32(place.length - token if column < columns else 0)
    return Cursor(opaque(at_token(tensor, place, token, head, column)), tensor.second, tokens)


@device
def seek(cursor: Cursor, tokens: int) -> tuple[int, bool]:
    """The address that many tokens on, and whether it exists."""
    return cursor.address + i64(u32(tokens)) * cursor.stride, i32(tokens) < cursor.tokens


@dataclass(frozen=True)
class Copier(Static):
    """`threads` move a chunk's `tile` together, 16 bytes at a time. They cover a whole number of its rows."""

    tile: TokenTile
    threads: int

    @device
    def cursor(self, tensor: Tensor, place: Place, head: int, column: int, columns: int) -> Cursor:
        """For tiles that start at `column`, of an array with `columns`."""
        token, own = self._piece()
        return cursor_at(tensor, place, token, head, i32(column + own), columns)

    @device
    def load(self, tile: int, cursor: Cursor, first: int) -> None:
        """Start copying from token `first` on. What does not exist is zeros."""
        token, own = self._piece()
        for turn in unrolled((CHUNK + self._rows - 1) // self._rows):
            if self._rows <= CHUNK or token < CHUNK:
                source, valid = seek(cursor, first + turn * self._rows)
                memory.cp_async(self.tile.address(tile, token + turn * self._rows, own), source, valid)

    @device
    def store(self, tile: int, cursor: Cursor, first: int) -> None:
        (token, own), words = self._piece(), registers(4, u32)
        for turn in unrolled(CHUNK // self._rows):
            _load_shared(words, self.tile.address(tile, token + turn * self._rows, own))
            target, valid = seek(cursor, first + turn * self._rows)
            if valid:
                _store_global(target, words)

    @device
    def _piece(self) -> tuple[int, int]:
        """The thread's first token, and its column."""
        own = u32(cuda.threadIdx.x & self.threads - 1)
        return i32(own // u32(self._across)), i32((own & self._across - 1) * (16 // self.tile.plain.size))

    @property
    def _across(self) -> int:
        return self.tile.columns * self.tile.dtype.itemsize // 16

    @property
    def _rows(self) -> int:
        return self.threads // self._across
