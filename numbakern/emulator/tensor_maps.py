"""Tensor maps: the driver's rules for making one, the emulator's own encoding, and the boxes that they describe."""

import struct
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from numbakern.base.errors import DeviceError
from numbakern.base.launch import TensorLayout
from numbakern.emulator.faults import Violation
from numbakern.emulator.global_memory import GlobalMemory
from numbakern.emulator.launch import CHUNK
from numbakern.emulator.ptx_types import UNITS, Array

NBYTES = 128
_MAX_RANK = 5
_MAX_BOX = 256
_MAX_LENGTH = 1 << 32
_STRIDE_LIMIT = 1 << 40
_SIGNATURE = b"emulated"
# Signature, address, item size, rank, swizzle, rounding, then shape, strides and box, padded to the greatest rank.
_ENCODING = struct.Struct("<8sQ3H?5Q4Q5H23x")


class InBounds(NamedTuple):
    """The part of a box that lies inside its tensor. Axes run outermost first, as in NumPy."""

    elements: Array
    """A view of global memory."""
    within: tuple[slice, ...]
    """The slices of the box that those elements fill."""


def swizzled(offsets: Array, swizzle: int) -> Array:
    """Where a swizzle of so many bytes puts these shared offsets: the bits from 4 up are XORed with those from 7 up."""
    return offsets ^ (offsets >> 3 & swizzle - CHUNK) if swizzle else offsets


def encode(address: int, layout: TensorLayout) -> bytes:
    """Check what `cuTensorMapEncodeTiled` checks, and pack the description."""
    if problem := _problem(address, layout):
        raise DeviceError(f"cannot encode a tensor map of {layout} at {address:#x}: {problem}")
    padding = (0,) * (_MAX_RANK - len(layout.shape))
    axes = (*layout.shape, *padding, *layout.strides, *padding, *layout.box, *padding)
    header = _SIGNATURE, address, layout.itemsize, len(layout.shape), layout.swizzle, layout.round_to_tf32
    return _ENCODING.pack(*header, *axes)


@lru_cache(256)
def decode(encoded: bytes) -> tuple[int, TensorLayout]:
    signature, address, itemsize, rank, swizzle, rounds, *axes = _ENCODING.unpack(encoded)
    if signature != _SIGNATURE:
        raise Violation("the tensor map operand does not point at a tensor map")
    shape, strides, box = axes[:_MAX_RANK], axes[_MAX_RANK:-_MAX_RANK], axes[-_MAX_RANK:]
    return address, TensorLayout(
        itemsize, tuple(shape[:rank]), tuple(strides[: rank - 1]), tuple(box[:rank]), swizzle, rounds
    )


def in_bounds(memory: GlobalMemory, address: int, layout: TensorLayout, coordinates: list[int]) -> InBounds | None:
    """The elements of the box at `coordinates`, if any lie inside the tensor."""
    strides = (layout.itemsize, *layout.strides)
    within, lengths, span = [], [], layout.itemsize
    for start, length, box, stride in zip(coordinates, layout.shape, layout.box, strides, strict=True):
        first, last = max(start, 0), min(start + box, length)
        if first >= last:
            return None
        within.append(slice(first - start, last - start))
        lengths.append(last - first)
        address += first * stride
        span += (last - first - 1) * stride
    elements = np.ndarray(lengths[::-1], UNITS[layout.itemsize], memory.view(address, span).data, 0, strides[::-1])
    return InBounds(elements, tuple(within[::-1]))


def _problem(address: int, layout: TensorLayout) -> str | None:
    rank = len(layout.shape)
    if not 1 <= rank <= _MAX_RANK:
        return f"the rank must be 1 to {_MAX_RANK}"
    if len(layout.box) != rank or len(layout.strides) != rank - 1:
        return "the box needs a length for every axis, and the strides one for every axis but the first"
    row = layout.box[0] * layout.itemsize
    rules = {
        "the item size must be 1, 2, 4 or 8": layout.itemsize in (1, 2, 4, 8),
        "only items of 4 bytes can be rounded to tf32": layout.itemsize == 4 or not layout.round_to_tf32,
        f"the address must be a multiple of {CHUNK}, and not null": address > 0 and address % CHUNK == 0,
        "each length must be 1 to 2**32": all(1 <= length <= _MAX_LENGTH for length in layout.shape),
        f"each stride must be a multiple of {CHUNK} below 2**40": all(
            0 <= stride < _STRIDE_LIMIT and stride % CHUNK == 0 for stride in layout.strides
        ),
        f"each length of the box must be 1 to {_MAX_BOX}": all(1 <= length <= _MAX_BOX for length in layout.box),
        f"a row of the box must be a multiple of {CHUNK} bytes": row % CHUNK == 0,
        "the swizzle must be 0, 32, 64 or 128": layout.swizzle in (0, 32, 64, 128),
        "a row of the box must not be longer than the swizzle": not layout.swizzle or row <= layout.swizzle,
    }
    return next((rule for rule, holds in rules.items() if not holds), None)
