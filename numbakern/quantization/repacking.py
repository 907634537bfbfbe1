"""Rearranging packed codes on the host, a word at a time, in pieces that stay in the CPU's cache."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]

_PIECE_BYTES = 1 << 19
_THREADS = min(4, os.cpu_count() or 1)
"""NumPy's loops release the GIL. Between them more threads would only wait for it."""
_TILE = 128


def in_pieces(work: Callable[[slice], None], count: int, nbytes: int, multiple: int = 1) -> None:
    """Call `work` on threads, with slices that cover `count` items of `nbytes` each."""
    step = max(_PIECE_BYTES // max(nbytes, 1) // multiple, 1) * multiple
    with ThreadPoolExecutor(_THREADS) as pool:
        for _ in pool.map(work, (slice(start, start + step) for start in range(0, count, step))):
            pass


def as_records(rows: NDArray[Any]) -> NDArray[np.void]:
    """Each row as one element. NumPy copies short rows many times faster so."""
    return rows.view(f"V{rows.shape[-1] * rows.itemsize}")[..., 0]


def deinterleave(target: Bytes, source: Bytes, bits: int, interleave: int) -> None:
    """Put codes in order, where `interleave` neighbours take the low bits of a byte each, and the next the higher bits.

    A word has as many bytes as a byte has codes. One product gathers a code from each of them in its top byte.
    """
    per_byte = 8 // bits
    words, top = source.reshape(-1).view(f"<u{per_byte}"), 8 * (per_byte - 1)
    mask = sum((1 << bits) - 1 << 8 * i for i in range(per_byte))
    gather = sum(1 << top - (8 - bits) * i for i in range(per_byte))
    runs = as_records(target.reshape(-1, per_byte, interleave // per_byte))
    for plane in range(per_byte):
        codes = words & mask << plane * bits
        codes *= gather >> plane * bits
        codes >>= top
        runs[:, plane] = codes.astype(np.uint8).view(runs.dtype)


def transposed(x: NDArray[Any], change: Callable[[NDArray[Any]], NDArray[Any]] = lambda band: band) -> NDArray[Any]:
    """A contiguous copy of the transpose of `change(x)`, which keeps the shape of a band of rows."""
    result = np.empty(x.shape[::-1], x.dtype)

    def work(rows: slice) -> None:
        band = change(x[rows])
        for start in range(0, x.shape[1], _TILE):
            result[start : start + _TILE, rows] = band[:, start : start + _TILE].T

    in_pieces(work, len(x), x[:1].nbytes, multiple=32)
    return result


def transpose_nibbles(words: NDArray[np.uint32]) -> None:
    """Transpose, in place, each 8×8 matrix of nibbles that eight words along the second of three axes hold."""
    for distance, mask in ((1, 0x0F0F0F0F), (2, 0x00FF00FF), (4, 0x0000FFFF)):
        pairs = words.reshape(-1, 2, distance * words.shape[-1])
        first, second = pairs[:, 0], pairs[:, 1]
        changed = first >> 4 * distance
        changed ^= second
        changed &= mask
        second ^= changed
        changed <<= 4 * distance
        first ^= changed
