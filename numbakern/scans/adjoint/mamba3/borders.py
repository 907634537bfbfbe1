"""The ends of a Mamba-3 sequence, where the state holds a token apart from its matrix. A block takes one head's."""

from typing import Any

from numba import cuda

from numbakern.compiler.language import device, i32, registers, shared_memory, u32
from numbakern.ptx.arithmetic import divide_wide
from numbakern.ptx.warp import LANES, lane, warp
from numbakern.scans.adjoint.frame import THREADS, Variant
from numbakern.scans.adjoint.parameters import Ends
from numbakern.scans.recurrent.access import Place, Run, at, at_token, locate
from numbakern.scans.recurrent.parameters import Sizes, Tensor, Tokens
from numbakern.scans.recurrent.recurrence import GATE_WORDS, Recurrence
from numbakern.scans.varlen import Varlen
from numbakern.tiles.elements import Elements
from numbakern.tiles.reductions import Reduction, add


def _accessors(form: Recurrence) -> tuple[Any, Any]:
    """For an entry of a part of a state. One that is absent reads as 0."""
    entry = Run(form.accumulator)

    @device
    def read(tensor: Tensor, place: Place, row: int, key: int) -> float:
        return entry.read(at(tensor, place.sequence, place.head, row, key), tensor.address != 0)

    @device
    def write(tensor: Tensor, place: Place, row: int, key: int, value: float) -> None:
        entry.piece.write(at(tensor, place.sequence, place.head, row, key), value)

    return read, write


def build_carry(variant: Variant) -> Any:
    form = Recurrence.of(variant.form)
    read, write = _accessors(form)

    @cuda.jit(launch_bounds=THREADS)
    def add_carry(tokens: Tokens, _: Tokens, ends: Ends, matrix: Tensor, varlen: Varlen, sizes: Sizes) -> None:
        place, initial = locate(varlen, sizes, False), ends.initial
        carry = form.first_carry(tokens, place)
        for index in range(cuda.threadIdx.x, sizes.values * sizes.keys, THREADS):
            row, key = divide_wide(index, sizes.keys)
            carried = carry * read(initial.last_v, place, row, 0) * read(initial.last_k, place, 0, key)
            write(matrix, place, row, key, read(initial.matrix, place, row, key) + carried)

    return add_carry


def build_gradients(variant: Variant) -> Any:
    """It adds to gradients that are otherwise complete."""
    form = Recurrence.of(variant.form)
    (read, write), real = _accessors(form), form.real
    entry, value, blend = Elements(form.accumulator), Elements(form.type_of("v")), Run(form.type_of("blend"))
    across_block = Reduction(add, form.accumulator, THREADS)

    @device
    def undo_carry(tokens: Tokens, found: Tokens, ends: Ends, sizes: Sizes, place: Place) -> None:
        """An empty sequence hands the cotangents on as they are."""
        initial, dfinal, dinitial = ends
        carry, dcarry, empty = form.first_carry(tokens, place), real(0), place.length == 0
        for row in range(warp(), sizes.values, THREADS // LANES):
            total = real(0)
            for key in range(lane(), sizes.keys, LANES):
                total += read(dinitial.matrix, place, row, key) * read(initial.last_k, place, 0, key)
            total = across_block.in_warp(total)
            if lane() == 0:
                dcarry += total * read(initial.last_v, place, row, 0)
                write(dinitial.last_v, place, row, 0, read(dfinal.last_v, place, row, 0) if empty else carry * total)
        for key in range(cuda.threadIdx.x, sizes.keys, THREADS):
            total = real(0)
            for row in range(sizes.values):
                total += read(dinitial.matrix, place, row, key) * read(initial.last_v, place, row, 0)
            write(dinitial.last_k, place, 0, key, read(dfinal.last_k, place, 0, key) if empty else carry * total)
            if empty and key < sizes.pairs:
                write(dinitial.phase, place, 0, key, read(dfinal.phase, place, 0, key))

        dcarry = across_block.in_block(dcarry, shared_memory())
        if cuda.threadIdx.x == 0 and not empty:
            words = registers(GATE_WORDS, u32)
            form.fetch_gates(words, tokens, place, i32(0))
            share = real(blend.read(at_token(tokens.blend, place, 0, place.head, 0), True))
            ddt, dblend = at_token(found.dt, place, 0, place.head, 0), at_token(found.blend, place, 0, place.head, 0)
            entry.write(ddt, entry.read(ddt) + dcarry * (real(1) - share))
            entry.write(dblend, entry.read(dblend) - dcarry * form.gates(words, real(0), True).step)

    @cuda.jit(launch_bounds=THREADS)
    def border_gradients(tokens: Tokens, found: Tokens, ends: Ends, _: Tensor, varlen: Varlen, sizes: Sizes) -> None:
        place = locate(varlen, sizes, False)
        if ends.initial.last_k.address or ends.initial.last_v.address:  # one that is empty has no address
            undo_carry(tokens, found, ends, sizes, place)
        for row in range(cuda.threadIdx.x, sizes.values if place.length else 0, THREADS):
            dv = at_token(found.v, place, i32(place.length - 1), place.head, row)
            value.write(dv, value.read(dv) + read(ends.dfinal.last_v, place, row, 0))

    return border_gradients
