"""Scattering new tokens into a cache: a thread moves one piece of a key, and the same piece of its value."""

from typing import Any, NamedTuple

from numba import cuda

from numbakern.attention.addressing import Heads, Indices, Pages, find_page, index_at, row_of
from numbakern.attention.append.plans import THREADS, AppendConfig
from numbakern.compiler.language import device, registers, u32
from numbakern.compiler.parameters import I64
from numbakern.ptx import memory
from numbakern.ptx.arithmetic import divide_wide


class Move(NamedTuple):
    cache: Heads
    new: Heads
    cache_step: I64
    new_step: I64
    pieces: I64


class Extents(NamedTuple):
    threads: I64
    heads: I64
    tokens: I64
    pieces: I64
    room: I64
    """Tokens that one sequence may have."""


def _mover(nbytes: int) -> Any:
    load, store = memory.load("global", nbytes), memory.store("global", nbytes)

    @device
    def move(what: Move, matrix: int, slot: int, batch: int, head: int, token: int, piece: int) -> None:
        if piece < what.pieces:
            words = registers(4, u32)
            load(words, row_of(what.new, batch, head, token) + piece * what.new_step)
            store(row_of(what.cache, matrix, head, slot) + piece * what.cache_step, words)

    return move


def build(config: AppendConfig) -> Any:
    move_key, move_value, paged = _mover(config.key_bytes), _mover(config.value_bytes), config.paged

    @cuda.jit(launch_bounds=THREADS)
    def append_kv(keys: Move, values: Move, positions: Indices, pages: Pages, extents: Extents) -> None:
        index = cuda.blockIdx.x * THREADS + cuda.threadIdx.x
        if index >= extents.threads:
            return
        row, piece = divide_wide(index, extents.pieces)
        sequence, token = divide_wide(row, extents.tokens)
        batch, head = divide_wide(sequence, extents.heads)
        first = index_at(positions, batch, 0)
        matrix, slot, exists = batch, first + token, (first >= 0) & (first + token < extents.room)
        if paged and exists:
            matrix, slot, exists = find_page(pages, batch, slot)
        if exists:
            move_key(keys, matrix, slot, batch, head, token, piece)
            move_value(values, matrix, slot, batch, head, token, piece)

    return append_kv
