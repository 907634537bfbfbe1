"""A quantized array as a kernel's parameter, with what is compiled in to read it."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from numbakern.call import copies
from numbakern.call.program import Program
from numbakern.compiler.parameters import I32, I64, Address
from numbakern.quantization.formats import Format
from numbakern.quantization.scheme import Parts, Scheme


class Divisor(NamedTuple):
    """For `0 <= n < 2**31`, `n // value` is `n * multiplier >> shift`."""

    value: I32
    multiplier: I64
    shift: I32


def divisor(value: int) -> Divisor:
    value = max(value, 1)
    shift = 31 + (value - 1).bit_length()
    return Divisor(value, -(-(1 << shift) // value), shift)


class Source(NamedTuple):
    """The parts, all contiguous, and their `Scheme`. Kernels number the rows straight through all the matrices."""

    codes: Address
    scales: Address
    zeros: Address
    global_scale: Address
    high_codes: Address
    block_scales: Address
    columns: I32
    rows: Divisor
    """Of one matrix."""
    height: Divisor
    width: Divisor
    """Of a group."""
    down: Divisor
    across: Divisor
    """The groups of one matrix."""


class Dense(NamedTuple):
    """A matrix whose rows are contiguous."""

    address: Address
    row_stride: I64


@dataclass(frozen=True)
class Decoding:
    """What `decoder.Decoder` is compiled for."""

    format: Format
    count: int
    """The elements of a run: 4, 8, 16 or 32, or more if only its scales are read."""
    piece: int
    """So many neighbours in a run are sure to share a scale."""
    tall: bool
    """Whether a group has several rows."""
    ragged: bool
    """Whether a row's last run is short."""
    row_alignment: int
    """Of the codes, in bytes, up to 4. It matters only if rows are ragged."""


def decoding_for(scheme: Scheme, count: int) -> Decoding:
    (height, width), columns = scheme.group, scheme.shape[-1]
    piece = count if width >= columns else math.gcd(count, width)
    ragged = columns % count != 0
    alignment = math.gcd(scheme.specs.codes.shape[-1], 4) if ragged else 4
    return Decoding(scheme.format, count, piece, height > 1, ragged, alignment)


def source_of(parts: Parts, scheme: Scheme) -> Source:
    """The argument for views that are contiguous and aligned."""
    lengths = (scheme.stack[1], *scheme.group, *scheme.groups[1:])
    return Source._make((*parts, scheme.shape[-1], *map(divisor, lengths)))


def as_source(program: Program, parts: Parts, scheme: Scheme, count: int) -> tuple[Decoding, Source]:
    """The config and the argument with which a kernel reads runs of `count` elements from views of any layout."""
    dense = Parts(*(part and copies.contiguous(program, part) for part in parts))
    return decoding_for(scheme, count), source_of(dense, scheme)
