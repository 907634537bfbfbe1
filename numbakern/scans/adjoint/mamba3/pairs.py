"""A lane's pairs of keys in the kernels of `rotation`. A warp has a team of lanes for each of a few heads."""

from dataclasses import dataclass
from typing import Any, Self

from numba.cuda import libdevice

from numbakern.compiler.language import Registers, Static, device, i32, part, unrolled
from numbakern.ptx.arithmetic import divide
from numbakern.ptx.warp import LANES, lane
from numbakern.scans.adjoint.frame import LANE_PAIRS, TEAM, Variant
from numbakern.scans.recurrent.access import Place, Run, at, at_token
from numbakern.scans.recurrent.parameters import Sizes, Tensor
from numbakern.scans.recurrent.phases import Phases


@device
def teams_of(sizes: Sizes) -> Sizes:
    """For locating a warp: its heads count as one."""
    heads = divide(sizes.heads + LANES // TEAM - 1, LANES // TEAM)[0]
    return Sizes(heads, i32(1), sizes.keys, sizes.values, sizes.pairs, sizes.rows, sizes.slices, sizes.segments)


@device
def own_place(warp: Place, sizes: Sizes) -> Place:
    """A lane's, whose slice is its first pair. A team with no head is put beyond the last pair."""
    team, member = divide(lane(), TEAM)
    head = i32(warp.head * (LANES // TEAM) + team)
    pair = i32(LANE_PAIRS * (TEAM * warp.slice + member) if head < sizes.heads else sizes.keys)
    group = divide(head, sizes.heads_in_group)[0]
    return Place(
        warp.sequence, warp.segment, head, group, pair, warp.batch, warp.start, warp.length, warp.left, warp.total
    )


@dataclass(frozen=True)
class Stream(Static):
    """A lane's run of one array for `together` tokens, whose loads are in flight at once. Past the span it is 0."""

    run: Run
    together: int

    @property
    def words(self) -> int:
        return self.together * self.run.words

    @property
    def per_pair(self) -> int:
        """Entries: 2 of keys, 1 of angles, and 0 of a token's scalar."""
        return self.run.count // LANE_PAIRS

    @device
    def fetch(self, words: Registers, tensor: Tensor, place: Place, first: int, head: int, size: int) -> None:
        """`size` is that of the last axis, or for a scalar the count of pairs that need it."""
        address, valid = self._find(tensor, place, first, head, size)
        for i in unrolled(self.together):
            own = i32(valid if first + i < place.length else 0)
            self.run.fetch(part(words, i * self.run.words), address + i * tensor.second, tensor.last, own)

    @device
    def unpack(self, values: Registers, words: Registers, index: int) -> None:
        for i in unrolled(self.run.pieces):
            self.run.piece.unpack(part(values, i), part(words, index * self.run.words + i * self.run.piece.words))

    @device
    def store(self, values: Registers, tensor: Tensor, place: Place, token: int, size: int) -> None:
        address, valid = self._find(tensor, place, token, place.head, size)
        self.run.store(address, tensor.last, i32(valid if token < place.length else 0), values)

    @device
    def _find(self, tensor: Tensor, place: Place, token: int, head: int, size: int) -> tuple[int, int]:
        column = i32(self.per_pair * place.slice)
        return at_token(tensor, place, token, head, column), i32(size - (column if self.per_pair else place.slice))


@dataclass(frozen=True)
class Pairs(Static):
    phases: Phases
    together: int
    dt: Stream
    angles: Stream
    q: Stream
    k: Stream
    turned: Stream

    @classmethod
    def of(cls, variant: Variant) -> Self:
        form, vectors = variant.form, variant.vectors
        together = 8 // form.dtype.itemsize if vectors else 1
        runs = (
            Run(form.type_of("dt")),
            Run(form.type_of("angles"), LANE_PAIRS, vectors),
            *(Run(dtype, 2 * LANE_PAIRS, vectors) for dtype in (form.type_of("q"), form.type_of("k"), form.dtype)),
        )
        return cls(Phases(form.accumulator), together, *(Stream(run, together) for run in runs))

    @property
    def real(self) -> Any:
        return self.phases.dtype.type

    @property
    def stored_keys(self) -> Run:
        return Run(self.phases.dtype, 2 * LANE_PAIRS)

    @device
    def load_phases(self, values: Registers, tensor: Tensor, index: int, sizes: Sizes, place: Place) -> None:
        """The lane's entries of an array like the phases. One that is absent is zeros."""
        valid = i32(sizes.pairs - place.slice if tensor.address else 0)
        self._stored.load(values, at(tensor, index, place.head, 0, place.slice), tensor.last, valid)

    @device
    def store_phases(self, values: Registers, tensor: Tensor, index: int, sizes: Sizes, place: Place) -> None:
        valid = i32(sizes.pairs - place.slice if tensor.address else 0)
        self._stored.store(at(tensor, index, place.head, 0, place.slice), tensor.last, valid, values)

    @device
    def turn(self, phase: Registers, angles: Registers, step: float) -> None:
        for i in unrolled(LANE_PAIRS):
            phase[i] = self.phases.wrap(phase[i] + angles[i] * step)

    @device
    def rotate(self, q: Registers, k: Registers, phase: Registers, sign: float, pairs: int) -> None:
        """The first `pairs` of the lane's."""
        for i in unrolled(LANE_PAIRS):
            if self._coarse:
                cosine, sine = libdevice.fast_cosf(phase[i]), libdevice.fast_sinf(phase[i])
            else:
                cosine, sine = self.phases.rotate(self.real(1), self.real(0), phase[i])
            sine, even, odd = sign * sine, 2 * i, 2 * i + 1
            if i < pairs:
                q[even], q[odd] = q[even] * cosine - q[odd] * sine, q[even] * sine + q[odd] * cosine
                k[even], k[odd] = k[even] * cosine - k[odd] * sine, k[even] * sine + k[odd] * cosine

    @property
    def _stored(self) -> Run:
        return Run(self.phases.dtype, LANE_PAIRS)

    @property
    def _coarse(self) -> bool:
        """Whether the rotated keys are rounded to a half type, for which the quick sine is enough."""
        return self.turned.run.dtype.itemsize == 2
