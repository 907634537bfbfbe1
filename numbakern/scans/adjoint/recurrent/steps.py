"""The four passes of `problem`, one token at a time and with the state in registers. They take any dtype and size."""

import math
from dataclasses import dataclass
from typing import Any, Self

from numba import cuda

from numbakern.compiler.language import Registers, Static, device, i32, part, registers, u32, unrolled
from numbakern.compiler.parameters import F32, F64, I32
from numbakern.ptx.arithmetic import divide
from numbakern.scans.adjoint.parameters import Work
from numbakern.scans.adjoint.problem import SUMS
from numbakern.scans.adjoint.recurrent.plans import Steps
from numbakern.scans.adjoint.recurrent.shares import Share, Vector
from numbakern.scans.adjoint.spans import first_slot
from numbakern.scans.recurrent.access import Place, Run, at, at_token, locate
from numbakern.scans.recurrent.parameters import Sizes, Tokens
from numbakern.scans.recurrent.plans import THREADS
from numbakern.scans.recurrent.recurrence import GATE_WORDS, Gates, Recurrence
from numbakern.scans.varlen import Varlen
from numbakern.tiles.elements import Elements, fill


@dataclass(frozen=True)
class _Pass(Static):
    form: Recurrence
    share: Share
    q: Vector
    k: Vector
    a: Vector
    b: Vector
    log_decay: Vector
    v: Vector
    dy: Vector
    keys: Vector
    """Any of the passes' own vectors of keys, as `values` is of values."""
    values: Vector

    @classmethod
    def of(cls, steps: Steps, by_keys: bool, direction: int) -> Self:
        form = Recurrence.of(steps.form)
        share, own = Share(form.accumulator, steps.lanes, steps.runs, steps.held, by_keys), form.accumulator

        def vector(dtype: Any, of_keys: bool, grouped: bool = False) -> Vector:
            return Vector(share, dtype, of_keys == by_keys, steps.vectors, direction, grouped)

        q, k, a, b = (vector(form.type_of(name), True, True) for name in "qkab")
        v, dy, values = (vector(dtype, False) for dtype in (form.type_of("v"), steps.dy, own))
        return cls(form, share, q, k, a, b, vector(form.type_of("log_decay"), True), v, dy, vector(own, True), values)

    @property
    def size(self) -> int:
        """Room for a vector of either kind."""
        return max(self.share.width, self.share.held)

    @property
    def sums(self) -> Elements:
        return Elements(self.form.accumulator, SUMS)

    @property
    def twist(self) -> Run:
        return Run(self.form.accumulator)

    @device
    def gates(self, logs: Registers, tokens: Tokens, sizes: Sizes, place: Place, token: int, bias: float) -> Gates:
        """It also gives each of the thread's keys its log decay."""
        words = registers(GATE_WORDS, u32)
        self.form.fetch_gates(words, tokens, place, token)
        gates = self.form.gates(words, bias, True)
        if self.form.keyed_decay:
            self.log_decay.load(logs, tokens.log_decay, sizes, place, token)
        else:
            fill(logs, self.size, gates.log_decay)
        return gates


def _kernel(on: _Pass, body: Any) -> Any:
    Scale: Any = F64 if on.form.accumulator.itemsize == 8 else F32

    @cuda.jit(launch_bounds=(max(on.share.lanes, THREADS), 1))
    def adjoint_steps(
        tokens: Tokens, found: Tokens, work: Work, varlen: Varlen, sizes: Sizes, span: I32, scale: Scale
    ) -> None:
        place = locate(varlen, sizes, False)
        body(tokens, found, work, sizes, place, first_slot(varlen, place.sequence, span), span, scale)

    return adjoint_steps


def build_rows_forward(steps: Steps) -> Any:
    on = _Pass.of(steps, False, 1)
    form, share, real, n = on.form, on.share, on.form.real, on.size

    @device
    def body(
        tokens: Tokens, _: Tokens, work: Work, sizes: Sizes, place: Place, slot: int, span: int, scale: Any
    ) -> None:
        state, logs, u = registers(share.count, real), registers(n, real), registers(n, real)
        k, a, b, v = registers(n, real), registers(n, real), registers(n, real), registers(n, real)
        share.load(state, work.initial, place.sequence, sizes, place)
        for token in range(place.length):
            on.k.load(k, tokens.k, sizes, place, token)
            on.v.load(v, tokens.v, sizes, place, token)
            gates = on.gates(logs, tokens, sizes, place, token, real(0))
            if form.rwkv:
                on.a.load(a, tokens.a, sizes, place, token)
                on.b.load(b, tokens.b, sizes, place, token)
                share.read(u, state, a)
                share.decay(state, logs)
                share.write(state, u, b, real(1))
                share.write(state, v, k, real(1))
            else:
                share.decay(state, logs)
                share.read(u, state, k)
                for r in unrolled(share.held):
                    u[r] = v[r] - u[r]
                share.write(state, u, k, gates.weight)
            on.values.store(u, work.written, sizes, place, token)

    return _kernel(on, body)


def build_rows_backward(steps: Steps) -> Any:
    on = _Pass.of(steps, False, -1)
    form, share, real, n = on.form, on.share, on.form.real, on.size

    @device
    def body(
        tokens: Tokens, found: Tokens, work: Work, sizes: Sizes, place: Place, slot: int, span: int, scale: Any
    ) -> None:
        dstate, logs, dy = registers(share.count, real), registers(n, real), registers(n, real)
        q, k, a, b = registers(n, real), registers(n, real), registers(n, real), registers(n, real)
        dv, seen = registers(n, real), registers(n, real)
        share.load(dstate, work.dfinal, place.sequence, sizes, place)
        bias, skip = form.head_constants(tokens, place)
        for done in range(place.length):
            token = i32(place.length - 1 - done)
            on.q.load(q, tokens.q, sizes, place, token)
            on.k.load(k, tokens.k, sizes, place, token)
            on.dy.load(dy, tokens.y, sizes, place, token)
            if form.rwkv:
                on.a.load(a, tokens.a, sizes, place, token)
                on.b.load(b, tokens.b, sizes, place, token)
            gates = on.gates(logs, tokens, sizes, place, token, bias)

            if form.rotates:
                share.read(seen, dstate, k)
            share.write(dstate, dy, q, scale)
            share.read(dv, dstate, k)
            for r in unrolled(share.held):
                dv[r] *= gates.weight
                if form.rotates:
                    dv[r] += gates.carry * seen[r]
                if form.skips:
                    dv[r] += skip * dy[r]
            on.values.store(dv, found.v, sizes, place, token)
            if form.delta:
                share.write(dstate, dv, k, real(-1))
            if form.rwkv:
                share.read(seen, dstate, b)
                on.values.store(seen, work.dwritten, sizes, place, token)
            share.decay(dstate, logs)
            if form.rwkv:
                share.write(dstate, seen, a, real(1))
        share.store(dstate, work.dinitial, place.sequence, sizes, place)

    return _kernel(on, body)


def _loader(on: _Pass) -> Any:
    """Both passes by keys read what each token writes with its k."""

    @device
    def load_written(v: Registers, tokens: Tokens, work: Work, sizes: Sizes, place: Place, token: int) -> None:
        if on.form.delta:
            on.values.load(v, work.written, sizes, place, token)
        else:
            on.v.load(v, tokens.v, sizes, place, token)

    return load_written


def build_keys_forward(steps: Steps) -> Any:
    """Under the delta rule, it leaves in k's gradient the part that comes of reading the state."""
    on = _Pass.of(steps, True, 1)
    form, share, real, n, load_written = on.form, on.share, on.form.real, on.size, _loader(on)

    @device
    def body(
        tokens: Tokens, found: Tokens, work: Work, sizes: Sizes, place: Place, slot: int, span: int, scale: Any
    ) -> None:
        state, logs, seen = registers(share.count, real), registers(n, real), registers(n, real)
        k, b, v, dy = registers(n, real), registers(n, real), registers(n, real), registers(n, real)
        u, du, bias = registers(n, real), registers(n, real), form.head_constants(tokens, place)[0]
        share.load(state, work.initial, place.sequence, sizes, place)
        for token in range(place.length):
            on.k.load(k, tokens.k, sizes, place, token)
            on.dy.load(dy, tokens.y, sizes, place, token)
            load_written(v, tokens, work, sizes, place, token)
            if form.corrects:
                on.values.load(du, work.dwritten, sizes, place, token)
            if form.rwkv:
                on.b.load(b, tokens.b, sizes, place, token)
                on.values.load(u, work.written, sizes, place, token)
            gates = on.gates(logs, tokens, sizes, place, token, bias)

            if form.rwkv:
                share.read(seen, state, du)
                on.keys.store(seen, found.a, sizes, place, token)
            share.decay(state, logs)
            if form.delta:
                share.read(seen, state, du)
                on.keys.store(seen, found.k, sizes, place, token)
            if form.rwkv:
                share.write(state, b, u, real(1))
            share.write(state, k, v, gates.weight)
            share.read(seen, state, dy)
            for r in unrolled(share.held):
                seen[r] *= scale
            on.keys.store(seen, found.q, sizes, place, token)
            if form.rotates:
                share.write(state, k, v, gates.carry)
            if (token + 1) & (span - 1) == 0 or token + 1 == place.length:
                share.store(state, work.states, i32(slot + divide(token, span)[0]), sizes, place)

    return _kernel(on, body)


def build_keys_backward(steps: Steps) -> Any:
    on = _Pass.of(steps, True, -1)
    form, share, real, n, load_written = on.form, on.share, on.form.real, on.size, _loader(on)
    held, width = share.held, share.width

    @device
    def anchor(dlog: Registers, dstate: Registers, work: Work, sizes: Sizes, place: Place, slot: int) -> None:
        """`Σ G ⊙ S` for each key at the end of a span, and the twists."""
        state = registers(share.count, real)
        share.load(state, work.states, slot, sizes, place)
        for r in unrolled(held):
            dlog[r] = share.dot(part(state, r * width), part(dstate, r * width))
        if form.rotates:
            for i in unrolled(held // 2):
                even, odd, pair = 2 * i * width, (2 * i + 1) * width, i32((share.line(place) >> 1) + i)
                twist = share.dot(part(state, even), part(dstate, odd)) - share.dot(
                    part(state, odd), part(dstate, even)
                )
                if pair < sizes.pairs and share.start() == 0:
                    on.twist.piece.write(at(work.twists, slot, place.head, 0, pair), twist)

    @device
    def body(
        tokens: Tokens, found: Tokens, work: Work, sizes: Sizes, place: Place, slot: int, span: int, scale: Any
    ) -> None:
        dstate, logs, dlog = registers(share.count, real), registers(n, real), registers(n, real)
        q, k, a, b = registers(n, real), registers(n, real), registers(n, real), registers(n, real)
        dq, dk, da, db = registers(n, real), registers(n, real), registers(n, real), registers(n, real)
        v, dy, u, du = registers(n, real), registers(n, real), registers(n, real), registers(n, real)
        carried, sums, bias = registers(n, real), registers(SUMS, real), form.head_constants(tokens, place)[0]
        share.load(dstate, work.dfinal, place.sequence, sizes, place)
        fill(dlog, held, real(0))
        for done in range(place.length):
            token = i32(place.length - 1 - done)
            if (token + 1) & (span - 1) == 0 or done == 0:
                anchor(dlog, dstate, work, sizes, place, i32(slot + divide(token, span)[0]))
            on.q.load(q, tokens.q, sizes, place, token)
            on.k.load(k, tokens.k, sizes, place, token)
            on.dy.load(dy, tokens.y, sizes, place, token)
            on.keys.load(dq, found.q, sizes, place, token)
            load_written(v, tokens, work, sizes, place, token)
            if form.corrects:
                on.values.load(du, work.dwritten, sizes, place, token)
                on.keys.reload(da, found.a if form.rwkv else found.k, sizes, place, token)
            if form.rwkv:
                on.a.load(a, tokens.a, sizes, place, token)
                on.b.load(b, tokens.b, sizes, place, token)
                on.values.load(u, work.written, sizes, place, token)
            gates = on.gates(logs, tokens, sizes, place, token, bias)

            if form.rotates:
                share.read(carried, dstate, v)
            share.write(dstate, q, dy, scale)
            share.read(dk, dstate, v)
            if form.rwkv:
                share.read(db, dstate, u)
                on.keys.store(db, found.b, sizes, place, token)
            if form.delta:
                share.write(dstate, k, du, real(-1))
            share.decay(dstate, logs)
            if form.rwkv:
                share.write(dstate, a, du, real(1))

            fill(sums, SUMS, real(0))
            for r in unrolled(held):
                sums[1] += k[r] * dk[r]
                dk[r] *= gates.weight
                if form.rotates:
                    sums[2] += k[r] * carried[r] if done else real(0)
                    dk[r] += gates.carry * carried[r]
                dlog[r] += q[r] * dq[r] - k[r] * dk[r]
                if form.delta:
                    dlog[r], dk[r] = dlog[r] - k[r] * da[r], dk[r] - da[r]
                if form.rwkv:
                    dlog[r] -= b[r] * db[r]
                dlog[r] = dlog[r] if math.exp(logs[r]) != 0 else real(0)
                sums[0] += dlog[r]
            on.keys.store(dk, found.k, sizes, place, token)
            if form.keyed_decay:
                on.keys.store(dlog, found.log_decay, sizes, place, token)
            if form.rwkv:
                for r in unrolled(held):
                    dlog[r] += a[r] * da[r]
            if form.skips:
                skipped = share.dot(dy, v)
                sums[3] = real(0) if share.line(place) else skipped
            if share.start() == 0 and (share.line(place) == 0 or share.lines_left(sizes, place) > 0):
                column = i32(SUMS * divide(share.line(place), held)[0])
                on.sums.store(at_token(work.sums, place, token, place.head, column), sums)

    return _kernel(on, body)
