"""Scattering new tokens into a cache: a thread moves one piece of a key, and the same piece of its value."""

from typing import Any, NamedTuple

from numba import cuda

from numbakern.attention.addressing import Heads, Indices, Pages, exact_index_at, find_page, row_of
from numbakern.attention.append.plans import THREADS, AppendConfig
from numbakern.compiler.language import device, registers, u32
from numbakern.compiler.parameters import I32, I64, Address
from numbakern.ptx import memory
from numbakern.ptx.arithmetic import divide, divide_wide
from numbakern.tiles.status import report


class Move(NamedTuple):
    cache: Heads
    new: Heads
    cache_step: I64
    new_step: I64
    pieces: I64


class Places(NamedTuple):
    positions: Indices
    lengths: Indices
    signed: I32
    """Whether a position can be negative. An unsigned one that looks so is out of range."""


class Faults(NamedTuple):
    length: Address
    position: Address
    page: Address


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
    def append_kv(keys: Move, values: Move, places: Places, pages: Pages, extents: Extents, faults: Faults) -> None:
        index = cuda.blockIdx.x * THREADS + cuda.threadIdx.x
        if index >= extents.threads:
            return
        row, piece = divide_wide(index, extents.pieces)
        sequence, token = divide_wide(row, extents.tokens)
        batch, head = divide_wide(sequence, extents.heads)
        first, longest = exact_index_at(places.positions, batch, 0), min(extents.tokens, extents.room)
        length = exact_index_at(places.lengths, batch, 0) if places.lengths.address else extents.tokens
        if (length < 0) | (length > longest):
            report(faults.length, length, longest)
            return
        if (token >= length) | ((first < 0) & (places.signed != 0)):
            return
        if (first < 0) | (first > extents.room - length):
            report(faults.position, first, extents.room - length)
            return
        matrix, slot = batch, first + token
        if paged:
            matrix, slot, exists = find_page(pages, batch, first + token)
            if not exists:
                entry = divide(first + token, pages.size)[0]
                report(faults.page, exact_index_at(pages.table, batch, entry), pages.total - 1)
                return
        move_key(keys, matrix, slot, batch, head, token, piece)
        move_value(values, matrix, slot, batch, head, token, piece)

    return append_kv
