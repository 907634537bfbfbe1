"""The recurrence in chunks of 16 tokens on tensor cores, with the state in registers from first token to last.

All that a chunk needs and that does not depend on the state is worked out ahead by preparing warps, one chunk each.
They also move the tokens in and out. The other warps hold 16 rows of the state each, and take them through the
chunks that were prepared a turn before. One barrier ends each turn.
"""

from typing import Any

from numba import cuda

from numbakern.compiler.language import device, f32, i32, registers, u32, unrolled
from numbakern.compiler.parameters import F32
from numbakern.ptx import memory
from numbakern.ptx.arithmetic import divide, opaque
from numbakern.ptx.sync import barrier_sync
from numbakern.ptx.warp import LANES, lane, syncwarp, warp
from numbakern.scans.chunked import head_decay, key_decay
from numbakern.scans.chunked.advance import advance
from numbakern.scans.chunked.layout import CHUNK, WARP_ROWS, Layout
from numbakern.scans.chunked.rotation import rotate
from numbakern.scans.chunked.tiles import Chunk, column_of, row_of
from numbakern.scans.recurrent.access import Place, locate
from numbakern.scans.recurrent.parameters import Retry, Sizes, States, Tokens
from numbakern.scans.recurrent.recurrence import GATE_WORDS
from numbakern.scans.recurrent.retry import clear_flag, not_finite, set_flag
from numbakern.scans.recurrent.states import Share
from numbakern.scans.varlen import Varlen
from numbakern.scans.varlen_device import check_and_pad

_TURN = 2
"""The name of the barrier that ends a turn. Number 0 is for threads that all wait at one place."""


def build(layout: Layout) -> Any:
    chunk, chunks, threads, rows = Chunk.of(layout), layout.chunks, layout.threads, layout.rows
    form, ahead = chunk.form, layout.stages - 2
    share = Share(form, rows=2, row_step=8, run=2, runs=layout.keys // 8, run_step=8)
    wait_for_oldest, all_groups = memory.cp_async_wait(ahead), max(layout.keys // 2 // LANES, 1)

    @device
    def load(tokens: Tokens, sizes: Sizes, place: Place, slot: int, first: int) -> None:
        start, row = i32(0), i32(place.slice * rows)
        chunk.key_tile.load(slot + chunk.k, tokens.k, place, first, place.group, start, sizes.keys)
        chunk.value_tile.load(slot + chunk.v, tokens.v, place, first, place.head, row, sizes.values)
        if form.outputs:
            chunk.key_tile.load(slot + chunk.q, tokens.q, place, first, place.group, start, sizes.keys)
        if form.gated:
            chunk.value_tile.load(slot + chunk.z, tokens.z, place, first, place.head, row, sizes.values)
        if form.keyed_decay:
            chunk.decay_tile.load(slot + chunk.log_decay, tokens.log_decay, place, first, place.head, start, sizes.keys)
        if form.rwkv:
            chunk.key_tile.load(slot + chunk.a, tokens.a, place, first, place.group, start, sizes.keys)
            chunk.key_tile.load(slot + chunk.b, tokens.b, place, first, place.group, start, sizes.keys)
        if form.rotates:
            chunk.angle_tile.load(slot + chunk.angles, tokens.angles, place, first, place.head, start, sizes.pairs)

    @device
    def prepare_chunks(tokens: Tokens, states: States, sizes: Sizes, place: Place, turns: int, scale: float) -> None:
        own, bias = warp(), form.head_constants(tokens, place)[0]
        words, phases = registers(GATE_WORDS, u32), registers(all_groups, f32)
        token = i32(CHUNK * own + (lane() & CHUNK - 1))
        form.fetch_gates(words, tokens, place, token)
        if form.rotates:
            for group in unrolled(all_groups):
                phases[group] = share.load_phase(states, sizes, place, i32(LANES * group + lane()))

        for turn in range(i32(-ahead), i32(turns + 2)):
            # The slot whose outputs were finished in the last turn is emptied, and starts to fill again.
            first, slot = i32(CHUNK * (turn * chunks + own)), chunk.slot(turn + ahead, own)
            if form.outputs:  # noqa: SIM102 (the outer test is folded away)
                if turn >= 2:
                    done = i32(first - 2 * CHUNK * chunks)
                    chunk.value_tile.store(slot + chunk.v, tokens.y, place, done, i32(place.slice * rows), sizes.values)
            if turn + ahead < turns:
                load(tokens, sizes, place, slot, i32(first + ahead * CHUNK * chunks))
            memory.cp_async_commit()

            if 0 <= turn < turns:
                gates = form.gates(words, bias, token < place.length)
                token, slot = i32(token + CHUNK * chunks), chunk.slot(turn, own)
                form.fetch_gates(words, tokens, place, token)
                wait_for_oldest()
                syncwarp()
                if form.rotates:
                    rotate(chunk, phases, slot, own, gates.step, sizes.pairs)
                if form.keyed_decay:
                    key_decay.prepare(chunk, slot, chunk.workspace(own), scale)
                else:
                    head_decay.prepare(chunk, slot, chunk.workspace(own), gates, scale)
            if 0 <= turn <= turns:
                barrier_sync(_TURN, threads)

        if form.rotates:  # noqa: SIM102
            if own == 0 and place.slice == 0:
                for group in unrolled(all_groups):
                    share.store_pair(phases[group], tokens, states, sizes, place, i32(LANES * group + lane()))

    @device
    def hold_state(
        tokens: Tokens, states: States, sizes: Sizes, place: Place, turns: int, scale: float, retry: Retry
    ) -> None:
        first_row, skip = i32(WARP_ROWS * (warp() - chunks)), form.head_constants(tokens, place)[1]
        row, state = i32(place.slice * rows + first_row + row_of(0)), registers(share.count, f32)
        share.load(state, tokens, states, sizes, place, row, column_of(0))
        barrier_sync(_TURN, threads)
        for turn in range(turns):
            slot, left = chunk.slot(turn, 0), i32(min(place.length - turn * CHUNK * chunks, CHUNK * chunks))
            while left > 0:
                if advance(chunk, state, slot, first_row, scale, skip):
                    set_flag(retry)
                slot, left = i32(slot + chunk.slot_bytes), i32(left - CHUNK)
            barrier_sync(_TURN, threads)
        # If it shared the columns' numbers with the load, they would take up registers throughout.
        share.store(state, tokens, states, sizes, place, row, i32(opaque(column_of(0))))
        if not_finite(state, share.count):
            set_flag(retry)

    @cuda.jit(launch_bounds=(threads, 1))
    def chunked_scan(tokens: Tokens, states: States, varlen: Varlen, sizes: Sizes, scale: F32, retry: Retry) -> None:
        check_and_pad(varlen)
        clear_flag(retry)
        place = locate(varlen, sizes, form.summary)
        turns = divide(place.length + CHUNK * chunks - 1, CHUNK * chunks)[0]
        if warp() < chunks:
            prepare_chunks(tokens, states, sizes, place, turns, scale)
        else:
            hold_state(tokens, states, sizes, place, turns, scale, retry)

    return chunked_scan
