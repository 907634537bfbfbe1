"""A thread's share of a state or of its gradient, and of a token's vectors, in the kernel that takes one at a time."""

import math
from dataclasses import dataclass
from typing import Any

from numba import cuda

from numbakern.base.dtypes import DType
from numbakern.compiler.language import Registers, Static, device, i32, part, shared_memory, unrolled
from numbakern.ptx.arithmetic import divide
from numbakern.ptx.memory import prefetch_to_l2
from numbakern.scans.recurrent.access import Place, Run, at, at_token
from numbakern.scans.recurrent.parameters import Sizes, Tensor
from numbakern.scans.recurrent.plans import RUN
from numbakern.tiles.reductions import Reduction, add

_LOOKAHEAD = 8
"""Tokens from the one that is being read to the one that is being brought into L2."""


@dataclass(frozen=True)
class Share(Static):
    """It is `held` lines of the matrix, which are rows or columns, and `runs` runs along each. A team has the rest."""

    dtype: DType
    lanes: int
    runs: int
    held: int
    by_keys: bool
    """Whether the lines are columns."""

    @property
    def width(self) -> int:
        return RUN * self.runs

    @property
    def count(self) -> int:
        return self.held * self.width

    @property
    def run_step(self) -> int:
        return RUN * self.lanes

    @device
    def line(self, place: Place) -> int:
        """The thread's first."""
        teams, team = divide(cuda.blockDim.x, self.lanes)[0], divide(cuda.threadIdx.x, self.lanes)[0]
        return i32((place.slice * teams + team) * self.held)

    @device
    def start(self) -> int:
        """Of the thread's first run."""
        return i32(RUN * divide(cuda.threadIdx.x, self.lanes)[1])

    @device
    def lines_left(self, sizes: Sizes, place: Place) -> int:
        return i32((sizes.keys if self.by_keys else sizes.values) - self.line(place))

    @device
    def length_left(self, sizes: Sizes) -> int:
        return i32((sizes.values if self.by_keys else sizes.keys) - self.start())

    @device
    def load(self, state: Registers, matrix: Tensor, index: int, sizes: Sizes, place: Place) -> None:
        """The last two axes of `matrix` are across the lines and along them. An absent one is zeros."""
        for i in unrolled(self.held * self.runs):
            address, valid = self._find(matrix, index, sizes, place, i)
            self._run.load(part(state, RUN * i), address, matrix.last, valid)

    @device
    def store(self, state: Registers, matrix: Tensor, index: int, sizes: Sizes, place: Place) -> None:
        for i in unrolled(self.held * self.runs):
            address, valid = self._find(matrix, index, sizes, place, i)
            self._run.store(address, matrix.last, valid, part(state, RUN * i))

    @device
    def dot(self, first: Registers, second: Registers) -> Any:
        """Of two vectors along the lines. The whole block takes part."""
        total = self._real(0)
        for i in unrolled(self.width):
            total += first[i] * second[i]
        total = self._across_team.in_block(total, shared_memory())
        if self.lanes > 32:
            cuda.syncthreads()
        return total

    @device
    def read(self, result: Registers, state: Registers, along: Registers) -> None:
        for r in unrolled(self.held):
            result[r] = self.dot(part(state, r * self.width), along)

    @device
    def write(self, state: Registers, across: Registers, along: Registers, weight: float) -> None:
        for r in unrolled(self.held):
            for i in unrolled(self.width):
                state[r * self.width + i] += weight * across[r] * along[i]

    @device
    def decay(self, state: Registers, log_decays: Registers) -> None:
        """By one for each of the thread's keys."""
        for i in unrolled(self.count):
            state[i] *= math.exp(log_decays[i // self.width if self.by_keys else i % self.width])

    @device
    def _find(self, matrix: Tensor, index: int, sizes: Sizes, place: Place, i: int) -> tuple[int, int]:
        r, skipped = i // self.runs, i % self.runs * self.run_step
        exists = (matrix.address != 0) & (r < self.lines_left(sizes, place))
        address = at(matrix, index, place.head, i32(self.line(place) + r), i32(self.start() + skipped))
        return address, i32(self.length_left(sizes) - skipped if exists else 0)

    @property
    def _run(self) -> Run:
        return Run(self.dtype, RUN)

    @property
    def _real(self) -> Any:
        return self.dtype.type

    @property
    def _across_team(self) -> Reduction:
        return Reduction(add, self.dtype, self.lanes)


@dataclass(frozen=True)
class Vector(Static):
    """The entries of a token's vector that go with a `Share`: those `across` its lines, or those along them."""

    share: Share
    dtype: DType
    across: bool
    aligned: bool
    direction: int
    """In which the tokens are taken: 1 or -1."""
    grouped: bool = False
    """Whether a group of heads has one."""

    @device
    def load(self, values: Registers, tensor: Tensor, sizes: Sizes, place: Place, token: int) -> None:
        address, valid = self._find(tensor, sizes, place, token)
        ahead = self.direction * _LOOKAHEAD
        for j in unrolled(self._runs):
            skipped = j * self.share.run_step
            self._run.load(part(values, RUN * j), address + skipped * tensor.last, tensor.last, i32(valid - skipped))
            if valid > skipped and 0 <= token + ahead < place.length:
                prefetch_to_l2(address + skipped * tensor.last + ahead * tensor.second)

    @device
    def store(self, values: Registers, tensor: Tensor, sizes: Sizes, place: Place, token: int) -> None:
        """Of a vector across the lines, which the team's first thread writes."""
        address, valid = self._find(tensor, sizes, place, token)
        self._run.store(address, tensor.last, i32(0 if self.share.start() else valid), values)

    @device
    def reload(self, values: Registers, tensor: Tensor, sizes: Sizes, place: Place, token: int) -> None:
        """For that thread alone, what `store` wrote."""
        address, valid = self._find(tensor, sizes, place, token)
        self._run.load(values, address, tensor.last, i32(0 if self.share.start() else valid))

    @device
    def _find(self, tensor: Tensor, sizes: Sizes, place: Place, token: int) -> tuple[int, int]:
        first = self.share.line(place) if self.across else self.share.start()
        valid = self.share.lines_left(sizes, place) if self.across else self.share.length_left(sizes)
        return at_token(tensor, place, token, place.group if self.grouped else place.head, first), valid

    @property
    def _run(self) -> Run:
        return Run(self.dtype, self.share.held if self.across else RUN, self.aligned)

    @property
    def _runs(self) -> int:
        return 1 if self.across else self.share.runs
