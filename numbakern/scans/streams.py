"""Arrays of shape (B, T, channels) or (B, T, heads, channels) as parameters of kernels that walk along time."""

from typing import Any, NamedTuple

from numbakern.base.dtypes import DType
from numbakern.base.hardware import Hardware
from numbakern.base.integers import ceil_div, round_up
from numbakern.call import copies
from numbakern.call.program import Program
from numbakern.call.view import View
from numbakern.compiler.parameters import I32, I64, Address

_LONGEST_STEP = 2**31
_MOST_SEGMENTS = 64
_LEAST_SEGMENTS = 3
"""Cutting time repeats much of the work, so fewer pieces than this gain nothing."""


class Stream(NamedTuple):
    """Strides are in bytes. That of time has 32 bits, so that a token's address is one multiply-add."""

    address: Address
    batch: I64
    time: I32
    head: I64
    channel: I64


def walkable(program: Program, view: View, dtype: DType | None = None) -> View:
    """`view`, or a copy if it is not of `dtype` or its tokens lie too far apart for a `Stream`."""
    fits = view.shape[1] <= 1 or abs(view.strides[1]) < _LONGEST_STEP
    return view if fits and (dtype is None or view.dtype == dtype) else copies.contiguous(program, view, dtype)


def as_stream(view: View | None) -> Stream:
    if view is None:
        return Stream(0, 0, 0, 0, 0)
    address: Any = view
    time = view.strides[1] if view.shape[1] > 1 else 0
    return Stream(address, view.strides[0], time, view.strides[2] if view.ndim == 4 else 0, view.strides[-1])


def segments_to_fill(hardware: Hardware, blocks: int, length: int, shortest: int) -> int:
    """Into how many pieces to cut time, so that a grid of `blocks` for each piece fills the card."""
    segments = min(2 * hardware.multiprocessors // max(blocks, 1), length // shortest, _MOST_SEGMENTS)
    return segments if segments >= _LEAST_SEGMENTS else 1


def segment_length(length: int, segments: int, chunk: int) -> int:
    return round_up(ceil_div(max(length, 1), segments), chunk)
