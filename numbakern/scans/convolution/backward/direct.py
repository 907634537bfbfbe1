"""The convolution's gradients for any number of taps: those of the sums first, and then all that follows from them."""

from typing import Any

from numba import cuda

from numbakern.compiler.language import device
from numbakern.compiler.parameters import I32
from numbakern.scans.convolution.backward.pieces import (
    Cuts,
    Inputs,
    Piece,
    Results,
    find_piece,
    is_idle,
    through_activation,
)
from numbakern.scans.convolution.plans import THREADS, Filter
from numbakern.scans.tokens import TokenTensor
from numbakern.scans.tokens_device import token_at
from numbakern.tiles.elements import Elements


def _parts(kind: Filter) -> tuple[Any, ...]:
    xs, weights, sums, real = Elements(kind.x), Elements(kind.weight), Elements(kind.working), kind.working.type

    @device
    def at(stream: TokenTensor, piece: Piece, token: int) -> int:
        return token_at(stream, piece.batch, piece.start + token, 0, piece.channel)

    @device
    def in_state(piece: Piece, cuts: Cuts, taps: int, row: int) -> int:
        return ((piece.sequence * (taps - 1) + row) * cuts.channels + piece.channel) * sums.size

    @device
    def history(inputs: Inputs, piece: Piece, cuts: Cuts, taps: int, token: int) -> float:
        if token >= 0:
            return xs.read(at(inputs.x, piece, token))
        return sums.read(inputs.initial + in_state(piece, cuts, taps, token + taps - 1)) if inputs.initial else real(0)

    @device
    def weight(inputs: Inputs, piece: Piece, taps: int, tap: int) -> float:
        return real(weights.read(inputs.weight + (piece.channel * taps + tap) * weights.size))

    return xs, sums, at, in_state, history, weight


def build_slopes(kind: Filter) -> Any:
    xs, sums, at, _, history, weight = _parts(kind)
    biases, real, slope = Elements(kind.bias), kind.working.type, through_activation(kind)

    @cuda.jit(launch_bounds=THREADS)
    def direct_slopes(inputs: Inputs, results: Results, cuts: Cuts, pulls: TokenTensor, taps: I32) -> None:
        if is_idle(cuts):
            return
        piece = find_piece(cuts, 1)
        bias = real(biases.read(inputs.bias + piece.channel * biases.size)) if inputs.bias else real(0)
        dbias = real(0)
        for token in range(piece.first, piece.end):
            total = bias
            for tap in range(taps):
                total += weight(inputs, piece, taps, tap) * history(inputs, piece, cuts, taps, token - taps + 1 + tap)
            pull = slope(total, xs.read(at(inputs.dy, piece, token)))
            sums.write(at(pulls, piece, token), pull)
            dbias += pull
        if results.bias:
            sums.write(results.bias + (piece.row * cuts.channels + piece.channel) * sums.size, dbias)

    return direct_slopes


def build_sums(kind: Filter) -> Any:
    (xs, sums, at, in_state, history, weight), real = _parts(kind), kind.working.type

    @cuda.jit(launch_bounds=THREADS)
    def direct_gradients(inputs: Inputs, results: Results, cuts: Cuts, pulls: TokenTensor, taps: I32) -> None:
        if is_idle(cuts):
            return
        piece = find_piece(cuts, 1)
        for token in range(1 - taps if piece.leading and results.initial else piece.first, piece.end):
            reach, total = token + taps - 1, real(0)
            if inputs.dfinal and reach >= piece.length:
                total = sums.read(inputs.dfinal + in_state(piece, cuts, taps, reach - piece.length))
            for later in range(max(token, 0), min(reach + 1, piece.length)):
                total += weight(inputs, piece, taps, reach - later) * sums.read(at(pulls, piece, later))
            if token >= 0:
                xs.write(at(results.x, piece, token), total)
            else:
                sums.write(results.initial + in_state(piece, cuts, taps, reach), total)
        for tap in range(taps):
            total = real(0)
            for token in range(piece.first, piece.end):
                total += sums.read(at(pulls, piece, token)) * history(inputs, piece, cuts, taps, token - taps + 1 + tap)
            sums.write(results.weight + ((piece.row * cuts.channels + piece.channel) * taps + tap) * sums.size, total)

    return direct_gradients
