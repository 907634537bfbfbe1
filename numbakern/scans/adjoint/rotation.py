"""Mamba-3's rotation: applied to q and k before the core, and taken out of their gradients after it.

A warp takes 32 pairs of keys of one head through one span. An angle moves the phase of every later token, so its
gradient is a sum over them. Rotating all their keys together with the state changes only the final state, so at a
span's end that sum is the final state's twist less the twist there. Rounding thus piles up over one span at most.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from numba import cuda
from numba.cuda import libdevice

from numbakern.compiler.language import Registers, Static, device, i32, part, registers, unrolled
from numbakern.compiler.parameters import I32
from numbakern.ptx.arithmetic import divide
from numbakern.ptx.warp import LANES, lane
from numbakern.scans.adjoint.frame import Variant
from numbakern.scans.adjoint.parameters import Ends
from numbakern.scans.adjoint.spans import first_slot, locate_span
from numbakern.scans.recurrent.access import Place, Run, at, at_token, locate
from numbakern.scans.recurrent.parameters import Sizes, Tensor, Tokens
from numbakern.scans.recurrent.phases import Phases
from numbakern.scans.sequences import Packing
from numbakern.tiles.reductions import Reduction, add

_TOGETHER = 8
"""Tokens whose loads are in flight at once."""


class Turned(NamedTuple):
    q: Tensor
    """Rotated, as `k` is."""
    k: Tensor
    phases: Tensor
    """For each slot: first the turn over its span, and then the phase at its end."""
    twists: Tensor
    steps: Tensor
    """(B, T, H, warps): the parts of Δ's gradient that come through the angles."""


@dataclass(frozen=True)
class _Rotation(Static):
    phases: Phases
    entry: Run
    stored_pair: Run
    dt: Run
    angle: Run
    q: Run
    k: Run
    turned: Run

    @property
    def real(self) -> Any:
        return self.entry.dtype.type

    @property
    def coarse(self) -> bool:
        """Whether the rotated keys are rounded to a half type, for which the quick sine is enough."""
        return self.turned.dtype.itemsize == 2

    @device
    def load_angles(
        self, angles: Registers, steps: Registers, tokens: Tokens, sizes: Sizes, place: Place, first: int
    ) -> None:
        """Of the tokens from `first` on. Past the span they are 0."""
        for i in unrolled(_TOGETHER):
            token, pair = i32(first + i), _pair(place)
            valid = (token < place.length) & (pair < sizes.pairs)
            angles[i] = self.angle.read(at_token(tokens.angles, place, token, place.head, pair), valid)
            steps[i] = self.dt.read(at_token(tokens.dt, place, token, place.head, 0), valid)

    @device
    def load_pairs(
        self, run: Run, values: Registers, tensor: Tensor, sizes: Sizes, place: Place, first: int, head: int
    ) -> None:
        for i in unrolled(_TOGETHER):
            address, valid = _find(tensor, sizes, place, i32(first + i), head)
            run.load(part(values, 2 * i), address, tensor.last, valid)

    @device
    def store_pairs(self, run: Run, values: Registers, tensor: Tensor, sizes: Sizes, place: Place, first: int) -> None:
        for i in unrolled(_TOGETHER):
            address, valid = _find(tensor, sizes, place, i32(first + i), place.head)
            run.store(address, tensor.last, valid, part(values, 2 * i))

    @device
    def of_pair(self, tensor: Tensor, index: int, sizes: Sizes, place: Place) -> float:
        """The lane's entry of an array of phases, or 0."""
        valid = (tensor.address != 0) & (_pair(place) < sizes.pairs)
        return self.entry.read(at(tensor, index, place.head, 0, _pair(place)), valid)

    @device
    def set_pair(self, tensor: Tensor, index: int, sizes: Sizes, place: Place, value: float) -> None:
        if tensor.address and _pair(place) < sizes.pairs:
            self.entry.piece.write(at(tensor, index, place.head, 0, _pair(place)), value)

    @device
    def rotate(self, pair: Registers, phase: float) -> None:
        if self.coarse:
            sine, cosine = libdevice.fast_sinf(phase), libdevice.fast_cosf(phase)
            pair[0], pair[1] = pair[0] * cosine - pair[1] * sine, pair[0] * sine + pair[1] * cosine
        else:
            pair[0], pair[1] = self.phases.rotate(pair[0], pair[1], phase)


@device
def _pair(place: Place) -> int:
    return i32(LANES * place.slice + lane())


@device
def _find(tensor: Tensor, sizes: Sizes, place: Place, token: int, head: int) -> tuple[int, int]:
    key = i32(2 * _pair(place))
    return at_token(tensor, place, token, head, key), i32(sizes.keys - key if token < place.length else 0)


@device
def _twist(keys: Registers, gradient: Registers) -> float:
    return keys[0] * gradient[1] - keys[1] * gradient[0]


def _rotation(variant: Variant) -> _Rotation:
    form = variant.form
    pairs = (Run(dtype, 2, variant.vectors) for dtype in (form.type_of("q"), form.type_of("k"), form.dtype))
    singles = Run(form.type_of("dt")), Run(form.type_of("angles"))
    return _Rotation(Phases(form.accumulator), Run(form.accumulator), Run(form.accumulator, 2), *singles, *pairs)


def build_totals(variant: Variant) -> Any:
    on = _rotation(variant)

    @cuda.jit(launch_bounds=LANES)
    def total_turns(
        tokens: Tokens, _: Tokens, ends: Ends, turned: Turned, packing: Packing, sizes: Sizes, span: I32
    ) -> None:
        (place, slot), total = locate_span(packing, sizes, span), on.real(0)
        angles, steps = registers(_TOGETHER, on.real), registers(_TOGETHER, on.real)
        for first in range(0, place.length, _TOGETHER):
            on.load_angles(angles, steps, tokens, sizes, place, i32(first))
            for i in unrolled(_TOGETHER):
                total += angles[i] * steps[i]
            total = on.phases.wrap(total)
        on.set_pair(turned.phases, slot, sizes, place, total)

    return total_turns


def build_phases(variant: Variant) -> Any:
    on = _rotation(variant)

    @cuda.jit(launch_bounds=LANES)
    def join_turns(
        tokens: Tokens, _: Tokens, ends: Ends, turned: Turned, packing: Packing, sizes: Sizes, span: I32
    ) -> None:
        place = locate(packing, sizes, False)
        start, phase = (
            first_slot(packing, place.sequence, span),
            on.of_pair(ends.initial.phase, place.sequence, sizes, place),
        )
        totals, end = registers(_TOGETHER, on.real), i32(start + divide(place.length + span - 1, span)[0])
        for first in range(start, end, _TOGETHER):
            for i in unrolled(_TOGETHER):
                totals[i] = on.of_pair(turned.phases, i32(min(first + i, end - 1)), sizes, place)
            for i in unrolled(_TOGETHER):
                phase = on.phases.wrap(phase + totals[i])
                if first + i < end:
                    on.set_pair(turned.phases, i32(first + i), sizes, place, phase)

    return join_turns


def build_turn(variant: Variant) -> Any:
    on = _rotation(variant)

    @cuda.jit(launch_bounds=LANES)
    def turn_keys(
        tokens: Tokens, _: Tokens, ends: Ends, turned: Turned, packing: Packing, sizes: Sizes, span: I32
    ) -> None:
        place, slot = locate_span(packing, sizes, span)
        angles, steps = registers(_TOGETHER, on.real), registers(_TOGETHER, on.real)
        q, k = registers(2 * _TOGETHER, on.real), registers(2 * _TOGETHER, on.real)
        phase = on.of_pair(turned.phases, slot, sizes, place)
        for first in range(place.length - 1 & -_TOGETHER, -1, -_TOGETHER):
            on.load_angles(angles, steps, tokens, sizes, place, i32(first))
            on.load_pairs(on.q, q, tokens.q, sizes, place, i32(first), place.group)
            on.load_pairs(on.k, k, tokens.k, sizes, place, i32(first), place.group)
            if _pair(place) < sizes.pairs:
                for back in unrolled(_TOGETHER):
                    i = _TOGETHER - 1 - back
                    on.rotate(part(q, 2 * i), phase)
                    on.rotate(part(k, 2 * i), phase)
                    phase = on.phases.wrap(phase - angles[i] * steps[i])
            on.store_pairs(on.turned, q, turned.q, sizes, place, i32(first))
            on.store_pairs(on.turned, k, turned.k, sizes, place, i32(first))

    return turn_keys


def build_unturn(variant: Variant) -> Any:
    on, across_pairs = _rotation(variant), Reduction(add, variant.form.accumulator)

    @device
    def later_twist(
        dlast: Registers, ends: Ends, turned: Turned, sizes: Sizes, place: Place, slot: int, span: int
    ) -> float:
        """The gradient of the phase after the span. `dlast` gets the lane's pair of that of the last k."""
        last, key, given = registers(2, on.real), i32(2 * _pair(place)), ends.dfinal.last_k
        valid = i32(sizes.keys - key if given.address else 0)
        on.stored_pair.load(dlast, at(given, place.sequence, place.head, 0, key), given.last, valid)
        on.turned.load(last, at_token(turned.k, place, i32(place.left - 1), place.head, key), turned.k.last, valid)
        final = on.of_pair(turned.twists, i32(slot + divide(place.left - 1, span)[0]), sizes, place)
        dphase = on.of_pair(ends.dfinal.phase, place.sequence, sizes, place) + _twist(last, dlast)
        return dphase + (final - on.of_pair(turned.twists, slot, sizes, place))

    @cuda.jit(launch_bounds=LANES)
    def unturn_keys(
        tokens: Tokens, found: Tokens, ends: Ends, turned: Turned, packing: Packing, sizes: Sizes, span: I32
    ) -> None:
        place, slot = locate_span(packing, sizes, span)
        if place.length == 0:
            return
        angles, steps = registers(_TOGETHER, on.real), registers(_TOGETHER, on.real)
        q, k = registers(2 * _TOGETHER, on.real), registers(2 * _TOGETHER, on.real)
        dq, dk, dlast = registers(2 * _TOGETHER, on.real), registers(2 * _TOGETHER, on.real), registers(2, on.real)
        phase, dphase = (
            on.of_pair(turned.phases, slot, sizes, place),
            later_twist(dlast, ends, turned, sizes, place, slot, span),
        )
        rotates = _pair(place) < sizes.pairs
        for first in range(place.length - 1 & -_TOGETHER, -1, -_TOGETHER):
            on.load_angles(angles, steps, tokens, sizes, place, i32(first))
            on.load_pairs(on.turned, q, turned.q, sizes, place, i32(first), place.head)
            on.load_pairs(on.turned, k, turned.k, sizes, place, i32(first), place.head)
            on.load_pairs(on.q, dq, found.q, sizes, place, i32(first), place.head)
            on.load_pairs(on.k, dk, found.k, sizes, place, i32(first), place.head)
            for back in unrolled(_TOGETHER):
                i = _TOGETHER - 1 - back
                token = i32(first + i)
                dphase += _twist(part(q, 2 * i), part(dq, 2 * i)) + _twist(part(k, 2 * i), part(dk, 2 * i))
                if token == place.left - 1:
                    dk[2 * i], dk[2 * i + 1] = dk[2 * i] + dlast[0], dk[2 * i + 1] + dlast[1]
                if rotates:
                    on.rotate(part(dq, 2 * i), -phase)
                    on.rotate(part(dk, 2 * i), -phase)
                phase = on.phases.wrap(phase - angles[i] * steps[i])
                dstep = across_pairs.in_warp(dphase * angles[i] if rotates else on.real(0))
                if rotates & (token < place.length):
                    on.angle.piece.write(
                        at_token(found.angles, place, token, place.head, _pair(place)), dphase * steps[i]
                    )
                    if lane() == 0:
                        on.entry.piece.write(at_token(turned.steps, place, token, place.head, place.slice), dstep)
            on.store_pairs(on.q, dq, found.q, sizes, place, i32(first))
            on.store_pairs(on.k, dk, found.k, sizes, place, i32(first))
        if place.segment == 0:
            on.set_pair(ends.dinitial.phase, place.sequence, sizes, place, dphase)

    return unturn_keys
