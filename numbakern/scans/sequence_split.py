"""Splitting sequences into segments that run in parallel, where there are too few sequences to fill the card.

It is to a scan what split-K is to a GEMM. A first pass summarises each segment from a zero state, the summaries give
each segment its starting state, and a second pass computes the outputs.
"""

from numbakern.base.hardware import Hardware
from numbakern.base.integers import ceil_div, round_up


def count_segments(spare: int, length: int, shortest: int, *, fewest: int = 3, most: int = 64) -> int:
    """Into how many segments, of at least `shortest` tokens, to split a sequence of `length`.

    `spare` is how many times over the card could hold the unsplit work. Two passes take twice the time of one, so a
    split into fewer than `fewest` gains nothing. Combining the summaries takes time for each segment, hence `most`.
    """
    segments = min(spare, length // shortest, most)
    return segments if segments >= fewest else 1


def segments_to_fill(hardware: Hardware, blocks: int, length: int, shortest: int) -> int:
    """`count_segments` for a grid of `blocks` per segment, of which an SM runs two at once."""
    return count_segments(2 * hardware.multiprocessors // max(blocks, 1), length, shortest)


def segment_length(length: int, segments: int, chunk: int) -> int:
    """The tokens in each segment but the last: a whole number of chunks."""
    return round_up(ceil_div(max(length, 1), segments), chunk)
