"""Rearranging packed codes on the host, a word at a time, in pieces that stay in the CPU's cache."""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numbakern.compiler import host

Bytes = NDArray[np.uint8]

_PIECE_BYTES = 1 << 19
_THREADS = min(4, os.cpu_count() or 1)
"""NumPy's loops and ours release the GIL. Between them more threads would only wait for it."""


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
    """Put codes in order, where `interleave` neighbours take the low bits of a byte each, and the next higher bits."""
    runs = source.reshape(-1, interleave).view(f"<u{8 // bits}")
    host.for_each(_deinterleaver(bits, interleave), len(runs), target.reshape(-1, interleave), runs)


@functools.cache
def _deinterleaver(bits: int, interleave: int) -> Callable[..., None]:
    """A word has as many bytes as a byte has codes. One product gathers a code from each of them in its top byte."""
    per_byte = 8 // bits
    word, words, top = np.dtype(f"u{per_byte}").type, interleave // per_byte, 8 * (per_byte - 1)
    mask = word(sum((1 << bits) - 1 << 8 * i for i in range(per_byte)))
    gather = word(sum(1 << top - (8 - bits) * i for i in range(per_byte)))

    def body(run: int, target: Any, source: Any) -> None:
        """It runs backwards, so that the checks of the first indices cover the others."""
        for plane in range(per_byte - 1, -1, -1):
            for place in range(words - 1, -1, -1):
                codes = word((source[run, place] >> word(plane * bits) & mask) * gather)
                target[run, plane * words + place] = np.uint8(codes >> word(top))

    return body


def transpose_nibbles(i: int, words: Any) -> None:
    """A loop's body, which transposes in place the 8×8 matrix of nibbles in each column of `words[i]`."""
    for distance, mask in ((1, 0x0F0F0F0F), (2, 0x00FF00FF), (4, 0x0000FFFF)):
        shift = np.uint32(4 * distance)
        for row in range(8):
            if not row & distance:
                for n in range(words.shape[2]):
                    changed = (words[i, row, n] >> shift ^ words[i, row + distance, n]) & np.uint32(mask)
                    words[i, row, n] ^= np.uint32(changed << shift)
                    words[i, row + distance, n] ^= changed
