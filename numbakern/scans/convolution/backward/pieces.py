"""What the convolution's backward kernels take, and the piece of a sequence that a thread works on."""

from typing import Any, NamedTuple

from numba import cuda

from numbakern.compiler.language import device, i32
from numbakern.compiler.parameters import I32, I64, Address
from numbakern.ptx.arithmetic import divide, divide_wide
from numbakern.scans.convolution.plans import THREADS, Filter
from numbakern.scans.tokens import TokenTensor
from numbakern.scans.varlen import Varlen
from numbakern.scans.varlen_device import sequence_bounds
from numbakern.tiles.activations import activation_vjp


class Inputs(NamedTuple):
    dy: TokenTensor
    x: TokenTensor
    weight: Address
    bias: Address
    initial: Address
    dfinal: Address


class Results(NamedTuple):
    """Those of the weight and the bias have a row for each piece."""

    x: TokenTensor
    weight: Address
    bias: Address
    initial: Address


class Cuts(NamedTuple):
    varlen: Varlen
    channels: I32
    pieces: I32
    """Of each sequence."""
    threads: I64


class Piece(NamedTuple):
    """`first` and `end` count from the sequence's `start`. The `leading` piece also takes the initial state."""

    row: int
    channel: int
    sequence: int
    batch: int
    start: int
    length: int
    first: int
    end: int
    leading: bool


@device
def is_idle(cuts: Cuts) -> bool:
    return cuda.blockIdx.x * THREADS + cuda.threadIdx.x >= cuts.threads


@device
def find_piece(cuts: Cuts, run: int) -> Piece:
    row, own = divide_wide(cuda.blockIdx.x * THREADS + cuda.threadIdx.x, divide(cuts.channels, run)[0])
    sequence, piece = divide_wide(row, cuts.pieces)
    batch, start, length = sequence_bounds(cuts.varlen, sequence)
    tokens = divide(length + cuts.pieces - 1, cuts.pieces)[0]
    first, end = i32(min(piece * tokens, length)), i32(min((piece + 1) * tokens, length))
    return Piece(row, own * run, sequence, batch, start, length, first, end, piece == 0)


def through_activation(kind: Filter) -> Any:
    """The device function `(sum, dy)`, which gives the gradient of the sum."""
    return (
        activation_vjp(kind.activation, kind.working) if isinstance(kind.activation, str) else device(lambda _, dy: dy)
    )
