"""Codes of 1, 2 or 4 bits, between one byte each and their packed form."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from numbakern.base.integers import round_up


def pack(codes: NDArray[Any], bits: int, span: int = 1) -> NDArray[np.uint8]:
    """Along the last axis, low bits first, padded with zeros. `span` is that of `formats.Field`."""
    per_byte, lines = 8 // bits, codes.shape[:-1]
    padded = np.zeros((*lines, round_up(codes.shape[-1], per_byte * span)), np.uint8)
    padded[..., : codes.shape[-1]] = codes
    nbytes = padded.shape[-1] // per_byte
    planes = padded.reshape(*lines, nbytes // span, per_byte, span)
    packed = planes[..., 0, :].copy()
    for place in range(1, per_byte):
        packed |= planes[..., place, :] << place * bits
    return packed.reshape(*lines, nbytes)


def unpack(packed: NDArray[Any], bits: int, span: int = 1) -> NDArray[np.uint8]:
    """The inverse of `pack`, with the padding."""
    lines, nbytes = packed.shape[:-1], packed.shape[-1]
    spans = packed.reshape(*lines, nbytes // span, span)
    planes = [spans >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
    return np.stack(planes, axis=-2).reshape(*lines, nbytes * 8 // bits)
