"""A thread's share of the state, on its way in at the start of a segment and out at the end."""

from dataclasses import dataclass

from numbakern.compiler.language import Registers, Static, device, i32, part, registers, unrolled
from numbakern.scans.recurrent.access import Place, Run, at, at_token
from numbakern.scans.recurrent.parameters import Sizes, States, Tokens
from numbakern.scans.recurrent.recurrence import Recurrence


@dataclass(frozen=True)
class Share(Static):
    """`rows` rows, `row_step` apart, by `runs` runs of `run` keys, `run_step` apart.

    The registers go run by run, and within a run row by row. Entries outside the state are 0.
    """

    form: Recurrence
    rows: int
    row_step: int
    run: int
    runs: int
    run_step: int
    vector_axis: int | None = None
    """The axis of the stored matrices along which a thread's neighbours are an aligned vector."""

    @property
    def count(self) -> int:
        return self.runs * self.rows * self.run

    @device
    def load(
        self, state: Registers, tokens: Tokens, states: States, sizes: Sizes, place: Place, row: int, key: int
    ) -> None:
        """`row` and `key` are the thread's first."""
        matrix = states.starts.matrix if place.segment else states.initial.matrix
        corner = at(matrix, self._source(sizes, place), place.head, row, key)
        rows, keys = i32(sizes.values - row if matrix.address else 0), i32(sizes.keys - key)
        line = registers(self._line.count, self.form.real)
        for j in unrolled(self.runs):
            for n in unrolled(self._lines):
                offset, valid = self._find(matrix.third, matrix.last, rows, keys, j, n)
                self._line.load(line, corner + offset, matrix.last, valid)
                for i in unrolled(self._line.count):
                    state[self._index(j, n, i)] = line[i]
        if self.form.summary:
            self._set_probes(state, i32(row - sizes.values), key)
        if self.form.rotates:  # noqa: SIM102 (the outer test is folded away)
            if place.segment == 0 and rows > 0 and place.length > 0:
                self._add_carry(state, self.form.first_carry(tokens, place), states, place, row, key, rows, keys)

    @device
    def store(
        self, state: Registers, tokens: Tokens, states: States, sizes: Sizes, place: Place, row: int, key: int
    ) -> None:
        matrix, target = states.final.matrix, self._target(sizes, place)
        if matrix.address and target >= 0:
            corner, line = at(matrix, target, place.head, row, key), registers(self._line.count, self.form.real)
            for j in unrolled(self.runs):
                for n in unrolled(self._lines):
                    offset, valid = self._find(
                        matrix.third, matrix.last, i32(sizes.rows - row), i32(sizes.keys - key), j, n
                    )
                    for i in unrolled(self._line.count):
                        line[i] = state[self._index(j, n, i)]
                    self._line.store(corner + offset, matrix.last, valid, line)
        if self._keeps_last_token:  # noqa: SIM102
            if states.final.last_v.address and target >= 0 and key == 0:
                for r in range(self.rows):
                    self._store_last_v(tokens, states, sizes, place, i32(row + r * self.row_step))

    @device
    def load_phase(self, states: States, sizes: Sizes, place: Place, pair: int) -> float:
        phase = states.starts.phase if place.segment else states.initial.phase
        address = at(phase, self._source(sizes, place), place.head, 0, pair)
        return self._entry.read(address, (phase.address != 0) & (pair < sizes.pairs))

    @device
    def store_pair(self, phase: float, tokens: Tokens, states: States, sizes: Sizes, place: Place, pair: int) -> None:
        """The phase of a pair of keys, and that pair of the last k. One thread of each head does so for every pair."""
        target, final = self._target(sizes, place), states.final
        if target >= 0 and final.phase.address and pair < sizes.pairs:
            self._entry.piece.write(at(final.phase, target, place.head, 0, pair), phase)
        if self._keeps_last_token:  # noqa: SIM102
            if target >= 0 and final.last_k.address:
                k, valid, before = registers(2, self.form.real), i32(sizes.keys - 2 * pair), states.initial.last_k
                if place.total:
                    source = at_token(tokens.k, place, i32(place.left - 1), place.group, i32(2 * pair))
                    self._key_pair.load(k, source, tokens.k.last, valid)
                    if pair < sizes.pairs:
                        k[0], k[1] = self.form.phases.rotate(k[0], k[1], phase)
                else:
                    source = at(before, target, place.head, 0, i32(2 * pair))
                    self._pair.load(k, source, before.last, i32(valid if before.address else 0))
                self._pair.store(at(final.last_k, target, place.head, 0, i32(2 * pair)), final.last_k.last, valid, k)

    @device
    def _store_last_v(self, tokens: Tokens, states: States, sizes: Sizes, place: Place, row: int) -> None:
        if row < sizes.values:
            before = states.initial.last_v
            if place.total:
                source = at_token(tokens.v, place, i32(place.left - 1), place.head, row)
                value = self.form.real(self._value.read(source, True))
            else:
                value = self._entry.read(at(before, place.sequence, place.head, row, 0), before.address != 0)
            self._entry.piece.write(at(states.final.last_v, place.sequence, place.head, row, 0), value)

    @device
    def _set_probes(self, state: Registers, probe: int, key: int) -> None:
        for i in unrolled(self.count):
            own = probe + i // self.run % self.rows * self.row_step
            if own == (key + i // (self.run * self.rows) * self.run_step + i % self.run if self.form.corrects else 0):
                state[i] = 1

    @device
    def _add_carry(
        self, state: Registers, carry: float, states: States, place: Place, row: int, key: int, rows: int, keys: int
    ) -> None:
        last_k, last_v = states.initial.last_k, states.initial.last_v
        k_start, v_start = (
            at(last_k, place.sequence, place.head, 0, key),
            at(last_v, place.sequence, place.head, row, 0),
        )
        v = registers(self.rows, self.form.real)
        for r in unrolled(self.rows):
            v[r] = carry * self._entry.read(v_start + r * self.row_step * last_v.third, r * self.row_step < rows)
        for j in unrolled(self.runs):
            for i in unrolled(self.run):
                own = j * self.run_step + i
                k = self._entry.read(k_start + own * last_k.last, own < keys)
                for r in unrolled(self.rows):
                    part(state, j * self.rows * self.run)[r * self.run + i] += v[r] * k

    @device
    def _source(self, sizes: Sizes, place: Place) -> int:
        return i32(place.sequence * (sizes.segments - 1) + place.segment - 1 if place.segment else place.sequence)

    @device
    def _target(self, sizes: Sizes, place: Place) -> int:
        """The row of the final state that this segment writes, or -1."""
        if self.form.summary:
            return i32(place.sequence * (sizes.segments - 1) + place.segment)
        return i32(place.sequence if place.segment == i32(sizes.segments - 1) else -1)

    @device
    def _find(self, row_stride: int, key_stride: int, rows: int, keys: int, j: int, n: int) -> tuple[int, int]:
        """The offset of line `n` of run `j`, and how many of its entries exist."""
        if self._down:
            key = j * self.run_step + n
            return key * key_stride, i32(rows if key < keys else 0)
        row, key = n * self.row_step, j * self.run_step
        return row * row_stride + key * key_stride, i32(keys - key if row < rows else 0)

    @device
    def _index(self, j: int, n: int, i: int) -> int:
        return j * self.rows * self.run + (i * self.run + n if self._down else n * self.run + i)

    @property
    def _down(self) -> bool:
        """Whether a line, which is moved together, runs down the rows and not along the keys."""
        return self.vector_axis == 2

    @property
    def _line(self) -> Run:
        return Run(self.form.accumulator, self.rows if self._down else self.run, self.vector_axis is not None)

    @property
    def _lines(self) -> int:
        return self.run if self._down else self.rows

    @property
    def _keeps_last_token(self) -> bool:
        return self.form.rotates and self.form.outputs

    @property
    def _entry(self) -> Run:
        return Run(self.form.accumulator)

    @property
    def _pair(self) -> Run:
        return Run(self.form.accumulator, 2)

    @property
    def _key_pair(self) -> Run:
        return Run(self.form.type_of("k"), 2)

    @property
    def _value(self) -> Run:
        return Run(self.form.type_of("v"))
