"""The passes by rows, in the form of the forward kernel: some warps prepare chunks, and the others hold the state.

Forward, which a `summary` form asks for, it leaves the corrections and a checkpoint at the start of each segment.
Backward it takes the same prepared chunks, last first and with their matrices transposed. It leaves the gradients
of v and of the corrections, and a checkpoint at the end of each span.
"""

from dataclasses import replace
from typing import Any

from numba import cuda

from numbakern.compiler.language import Registers, device, f32, i32, part, registers, u32, unrolled
from numbakern.compiler.parameters import F32, I32
from numbakern.ptx import memory
from numbakern.ptx.arithmetic import divide, opaque
from numbakern.ptx.sync import barrier_sync
from numbakern.ptx.warp import lane, shfl_idx, syncwarp, warp
from numbakern.scans.adjoint.chunked.rotation import TEAM_TOKENS, Rotation, first_phases, own_steps
from numbakern.scans.adjoint.chunked.strips import Strip, transpose
from numbakern.scans.adjoint.frame import LANE_PAIRS
from numbakern.scans.adjoint.parameters import Work
from numbakern.scans.adjoint.spans import first_slot
from numbakern.scans.chunked import head_decay, key_decay
from numbakern.scans.chunked.layout import CHUNK, MATRIX_BYTES, WARP_ROWS, Layout
from numbakern.scans.chunked.tiles import FRAGMENT, PAIR, Chunk, column_index, column_of, gather, row_of
from numbakern.scans.recurrent.access import Place, locate
from numbakern.scans.recurrent.parameters import Sizes, States, Tokens
from numbakern.scans.recurrent.recurrence import GATE_WORDS
from numbakern.scans.recurrent.states import Share
from numbakern.scans.varlen import Varlen
from numbakern.tiles.elements import fill

_TURN = 2
"""The name of the barrier that ends a turn. Number 0 is for threads that all wait at one place."""
_load_matrix, _store_matrix = memory.load("shared", 16), memory.store("shared", 16)


@device
def _transpose_mixing(matrix: int) -> None:
    words = registers(4, u32)
    _load_matrix(words, matrix + 16 * lane())
    transpose(words)
    _store_matrix(matrix + 16 * lane(), words)


@device
def _decay(chunk: Chunk, strip: Strip, state: Registers, decays: Registers, weights: Registers, slot: int) -> None:
    """Over the whole chunk. With a decay for each token, it also fetches the lane's `decays` and `weights`."""
    if chunk.form.keyed_decay:
        for step in unrolled(chunk.keys // 8):
            PAIR.load(decays, slot + chunk.decays + 4 * (8 * step + column_of(0)))
            for i in unrolled(4):
                state[4 * step + i] *= decays[i & 1]
        fill(decays, 4, f32(1))
        fill(weights, 4, f32(1))
    else:
        gather(decays, slot + chunk.decays)
        gather(weights, slot + chunk.weights)
        whole = shfl_idx(decays[3], 3)
        strip.decay(state, whole, whole)


@device
def _write(strip: Strip, state: Registers, values: Registers, factors: Registers, scale: float, tile: int) -> None:
    weighted = registers(FRAGMENT, f32)
    for i in unrolled(FRAGMENT):
        weighted[i] = values[i] * (factors[column_index(i)] * scale)
    strip.write(state, weighted, tile)


@device
def _solve(chunk: Chunk, values: Registers, words: Registers, slot: int) -> None:
    """Replace `values` by their product with the chunk's inverse, which `words` gets too."""
    chunk.fragment.pack(words, values)
    fill(values, FRAGMENT, f32(0))
    chunk.mixing.apply_split(values, slot + chunk.inverse, words)
    chunk.fragment.pack(words, values)


@device
def _advance(chunk: Chunk, strip: Strip, state: Registers, slot: int, row: int) -> None:
    """The corrections take the place of the warp's columns of v."""
    form = chunk.form
    v, u, words = registers(FRAGMENT, f32), registers(FRAGMENT, f32), registers(4, u32)
    decays, weights = registers(4, f32), registers(4, f32)
    chunk.value_tile.by_token.load_a(words, slot + chunk.v, row, 0)
    chunk.fragment.unpack(v, words)
    if form.corrects:
        strip.read(u, state, i32(slot + (chunk.a if form.rwkv else chunk.k)), slot)
    _decay(chunk, strip, state, decays, weights, slot)
    if form.rwkv:
        chunk.mixing.apply(u, slot + chunk.ak, words)
        _solve(chunk, u, words, slot)
        strip.write(state, u, slot + chunk.b)
    if form.delta:
        for i in unrolled(FRAGMENT):
            v[i] -= u[i] * decays[column_index(i)]
        _solve(chunk, v, words, slot)
        # The pass by keys adds up the corrections as they are stored. If this state holds just those, the next chunk
        # corrects their rounding too. So what weighting them rounds away is written as well.
        rounded = registers(4, u32)
        chunk.fragment.unpack(u, words)
        for i in unrolled(FRAGMENT):
            u[i] *= weights[column_index(i)]
        chunk.fragment.pack(rounded, u)
        chunk.fragment.unpack(v, rounded)
        for i in unrolled(FRAGMENT):
            v[i] = u[i] - v[i]
        strip.write(state, u, slot + chunk.k)
        strip.write(state, v, slot + chunk.k)
    else:
        _write(strip, state, v, weights, f32(1), slot + chunk.k)
    if form.corrects:
        chunk.value_tile.put_transposed(slot + chunk.v, row, words)


@device
def _retreat(chunk: Chunk, strip: Strip, dstate: Registers, slot: int, row: int, scale: float, skip: float) -> None:
    """The tile of v holds dy, and gets v's gradient. That of z gets the gradient of RWKV-7's corrections."""
    form = chunk.form
    dy, dv = registers(FRAGMENT, f32), registers(2 * FRAGMENT, f32)
    du, given, words = part(dv, FRAGMENT), registers(4, u32), registers(4, u32)
    decays, weights = registers(4, f32), registers(4, f32)
    chunk.value_tile.by_token.load_a(given, slot + chunk.v, row, 0)
    chunk.fragment.unpack(dy, given)
    strip.read(dv, dstate, i32(slot + chunk.k), i32(slot + chunk.b))
    _decay(chunk, strip, dstate, decays, weights, slot)
    for i in unrolled(FRAGMENT):
        dv[i] *= weights[column_index(i)]
        if form.skips:
            dv[i] += skip * dy[i]
    chunk.mixing.apply(dv, slot + chunk.qk, given)
    _write(strip, dstate, dy, decays, scale, slot + chunk.q)
    if form.rwkv:
        chunk.mixing.apply(du, slot + chunk.qb, given)
        _solve(chunk, du, words, slot)
        chunk.mixing.apply(dv, slot + chunk.ak, words)
        strip.write(dstate, du, slot + chunk.a)
        chunk.value_tile.put_transposed(slot + chunk.z, row, words)
    if form.delta:
        _solve(chunk, dv, words, slot)
        _write(strip, dstate, dv, decays, f32(-1), slot + chunk.k)
    chunk.fragment.pack(words, dv)
    chunk.value_tile.put_transposed(slot + chunk.v, row, words)


def build(layout: Layout) -> Any:
    chunk, chunks, threads, rows = Chunk.of(layout), layout.chunks, layout.threads, layout.rows
    form, ahead, backward = chunk.form, layout.stages - 2, layout.form.outputs
    plain = replace(form, types=(), summary=False)
    share = Share(plain, rows=2, row_step=8, run=2, runs=layout.keys // 8, run_step=8)
    strip, wait_for_oldest = Strip(chunk.key_tile, 1 + (backward and form.rwkv)), memory.cp_async_wait(ahead)
    rotation, rotates = Rotation(chunk.key_tile, chunk.angle_tile, queries=backward), layout.pairs > 0
    lane_phases = max(LANE_PAIRS * rotation.groups, 1)

    @device
    def first_token(place: Place, index: int) -> int:
        """Of the chunk that is taken as number `index`. If there is none, it is past the end."""
        first = i32((place.length - 1 & -CHUNK) - CHUNK * index if backward else CHUNK * index)
        return i32(first if first >= 0 else place.length)

    @device
    def load(tokens: Tokens, sizes: Sizes, place: Place, slot: int, first: int) -> None:
        keys, start, row = chunk.key_tile, i32(0), i32(place.slice * rows)
        keys.load(slot + chunk.k, tokens.k, place, first, place.group, start, sizes.keys)
        chunk.value_tile.load(
            slot + chunk.v, tokens.y if backward else tokens.v, place, first, place.head, row, sizes.values
        )
        if backward:
            keys.load(slot + chunk.q, tokens.q, place, first, place.group, start, sizes.keys)
        if form.rwkv:
            keys.load(slot + chunk.a, tokens.a, place, first, place.group, start, sizes.keys)
            keys.load(slot + chunk.b, tokens.b, place, first, place.group, start, sizes.keys)
        if form.keyed_decay:
            chunk.decay_tile.load(slot + chunk.log_decay, tokens.log_decay, place, first, place.head, start, sizes.keys)
        if rotates:
            chunk.angle_tile.load(slot + chunk.angles, tokens.angles, place, first, place.head, start, sizes.pairs)

    @device
    def store(found: Tokens, work: Work, sizes: Sizes, place: Place, slot: int, first: int) -> None:
        values, row = chunk.value_tile, i32(place.slice * rows)
        if backward:
            values.store(slot + chunk.v, found.v, place, first, row, sizes.values)
            if form.rwkv:
                values.store(slot + chunk.z, work.dwritten, place, first, row, sizes.values)
        elif form.corrects:
            values.store(slot + chunk.v, work.written, place, first, row, sizes.values)

    @device
    def rotate(
        phases: Registers,
        work: Work,
        origin: int,
        sizes: Sizes,
        place: Place,
        slot: int,
        index: int,
        own: int,
        step: float,
    ) -> None:
        """Backward it finds the chunk's phases, which lie from `origin` on. Forward it fetches those of the next."""
        first = first_token(place, index if backward else i32(index + chunks))
        address = origin + (first >> 4) * work.phases.first
        pairs = i32(sizes.pairs * ((first < place.length) & (place.slice * backward == 0)))
        angles, steps = registers(rotation.words, u32), registers(TEAM_TOKENS, f32)
        rotation.get_angles(angles, i32(slot + chunk.angles))
        own_steps(steps, step)
        if backward:
            rotation.turn_back(chunk, slot, own, angles, steps, phases, address, pairs)
        else:
            rotation.turn(slot, i32(slot + chunk.k), angles, steps, phases)
            rotation.fetch_phases(phases, address, pairs)

    @device
    def prepare_chunks(
        tokens: Tokens,
        found: Tokens,
        work: Work,
        varlen: Varlen,
        sizes: Sizes,
        place: Place,
        turns: int,
        scale: float,
    ) -> None:
        own, bias, words = warp(), form.head_constants(tokens, place)[0], registers(GATE_WORDS, u32)
        token = i32(first_token(place, own) + (lane() & CHUNK - 1))
        form.fetch_gates(words, tokens, place, token)
        phases, origin = registers(lane_phases, f32), first_phases(work.phases, varlen, place)
        if rotates:
            pairs = i32(0 if backward or CHUNK * own >= place.length else sizes.pairs)
            rotation.fetch_phases(phases, origin + own * work.phases.first, pairs)
        for turn in range(i32(-ahead), i32(turns + 2)):
            index, slot = i32(turn * chunks + own), chunk.slot(turn + ahead, own)
            if turn >= 2:
                store(found, work, sizes, place, slot, first_token(place, i32(index - 2 * chunks)))
            if turn + ahead < turns:
                load(tokens, sizes, place, slot, first_token(place, i32(index + ahead * chunks)))
            memory.cp_async_commit()

            if 0 <= turn < turns:
                gates, slot = form.gates(words, bias, token < place.length), chunk.slot(turn, own)
                token = i32(first_token(place, i32(index + chunks)) + (lane() & CHUNK - 1))
                form.fetch_gates(words, tokens, place, token)
                wait_for_oldest()
                syncwarp()
                if rotates:
                    rotate(phases, work, origin, sizes, place, slot, index, own, gates.step)
                if form.keyed_decay:
                    key_decay.prepare(chunk, slot, chunk.workspace(own), scale)
                else:
                    head_decay.prepare(chunk, slot, chunk.workspace(own), gates, scale)
                if backward:
                    _transpose_mixing(i32(slot + chunk.qk))
                    if form.corrects:
                        _transpose_mixing(i32(slot + chunk.inverse))
                        _transpose_mixing(i32(slot + chunk.inverse + MATRIX_BYTES))
                    if form.rwkv:
                        _transpose_mixing(i32(slot + chunk.qb))
                        _transpose_mixing(i32(slot + chunk.ak))
            if 0 <= turn <= turns:
                barrier_sync(_TURN, threads)

    @device
    def hold_state(
        tokens: Tokens,
        work: Work,
        states: States,
        sizes: Sizes,
        place: Place,
        turns: int,
        slots: int,
        every: int,
        scale: float,
    ) -> None:
        """The sequence's checkpoints are `every` tokens apart, from slot number `slots` on."""
        own_row, skip = i32(WARP_ROWS * (warp() - chunks)), form.head_constants(tokens, place)[1]
        row, state = i32(place.slice * rows + own_row), registers(share.count, f32)
        share.load(state, tokens, states, sizes, place, i32(row + row_of(0)), column_of(0))
        checkpoints, wanted = work.dstates if backward else work.states, i32(sizes.keys if row < sizes.values else 0)
        last = divide(max(place.total - 1, 0), every)[0]
        saved = last if backward else i32(0)
        if place.total:
            strip.save(state, checkpoints, i32(slots + saved), place.head, row, wanted)
        barrier_sync(_TURN, threads)
        for turn in range(turns):
            slot, index = chunk.slot(turn, 0), i32(turn * chunks)
            end = i32(min(index + chunks, place.length + CHUNK - 1 >> 4))
            while index < end:
                first = first_token(place, index)
                if backward:
                    _retreat(chunk, strip, state, slot, own_row, scale, skip)
                    due = (first == i32(saved * every)) & (saved > 0)
                else:
                    _advance(chunk, strip, state, slot, own_row)
                    due = (i32(first + CHUNK) == i32((saved + 1) * every)) & (saved < last)
                if due:
                    saved = i32(saved - 1 if backward else saved + 1)
                    strip.save(state, checkpoints, i32(slots + saved), place.head, row, wanted)
                slot, index = i32(slot + chunk.slot_bytes), i32(index + 1)
            barrier_sync(_TURN, threads)
        if backward:  # if it shared the columns' numbers with the load, they would take up registers throughout
            share.store(state, tokens, states, sizes, place, i32(row + row_of(0)), i32(opaque(column_of(0))))

    whole = backward or form.corrects

    @cuda.jit(launch_bounds=(threads, 1))
    def adjoint_rows(
        tokens: Tokens,
        found: Tokens,
        work: Work,
        varlen: Varlen,
        sizes: Sizes,
        states: States,
        every: I32,
        scale: F32,
    ) -> None:
        # With no corrections to find, the forward pass ends at its last checkpoint.
        at = locate(varlen, sizes, False)
        length = at.length if whole else i32(divide(max(at.length - 1, 0), every)[0] * every)
        place = Place(
            at.sequence, at.segment, at.head, at.group, at.slice, at.batch, at.start, length, at.left, at.total
        )
        turns = divide(length + CHUNK * chunks - 1, CHUNK * chunks)[0]
        if warp() < chunks:
            prepare_chunks(tokens, found, work, varlen, sizes, place, turns, scale)
        else:
            slots = first_slot(varlen, place.sequence, every)
            hold_state(tokens, work, states, sizes, place, turns, slots, every, scale)

    return adjoint_rows
