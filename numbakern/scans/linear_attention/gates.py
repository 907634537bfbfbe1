"""The `Traits` inside a kernel, and the scalars that govern each token: its decay, its weights and its phases."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from numba.cuda import libdevice

from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.compiler.language import Registers, Static, device, i32, part, registers, u32
from numbakern.scans.linear_attention.access import Block, Run, at_token
from numbakern.scans.linear_attention.params import Tokens
from numbakern.scans.linear_attention.problem import ABSENT, Traits

GATE_WORDS = 10
"""Room for five scalars of any dtype."""


class Gates(NamedTuple):
    """One token's scalars, as `problem` defines them. Past the end of the segment all are 0."""

    g: float
    dt: float
    weight: float
    carry: float


@dataclass(frozen=True)
class Phases(Static):
    """Mamba-3's angles, to the full precision of their dtype."""

    dtype: DType

    @device
    def wrap(self, phase: float) -> float:
        """The phase modulo 2π."""
        return phase - self._real(math.tau) * self._floor(phase * self._real(1 / math.tau))

    @device
    def rotate(self, first: float, second: float, phase: float) -> tuple[float, float]:
        # In half turns, since `sin` and `cos` keep a table on the stack for huge arguments.
        half_turns = phase * self._real(1 / math.pi)
        if self._double:
            sine, cosine = libdevice.sinpi(half_turns), libdevice.cospi(half_turns)
        else:
            sine, cosine = libdevice.sinpif(half_turns), libdevice.cospif(half_turns)
        return first * cosine - second * sine, first * sine + second * cosine

    @device
    def _floor(self, x: float) -> float:
        return libdevice.floor(x) if self._double else libdevice.floorf(x)

    @property
    def _real(self) -> Any:
        return self.dtype.type

    @property
    def _double(self) -> bool:
        return self.dtype == dtypes.FLOAT64


@dataclass(frozen=True)
class Recurrence(Traits, Static):
    """`Traits` as a kernel's constant."""

    @classmethod
    def of(cls, traits: Traits) -> Self:
        return cls(**vars(traits))

    @property
    def real(self) -> Any:
        """The scalar type that it computes in."""
        return self.accumulator.type

    @property
    def phases(self) -> Phases:
        return Phases(self.accumulator)

    @device
    def fetch_gates(self, words: Registers, tokens: Tokens, block: Block, token: int) -> None:
        """Start the loads for `gates`."""
        valid = i32(token < block.length)
        self._log_decay.fetch(words, at_token(tokens.log_decay, block, token, block.head, 0), 0, valid)
        dt = at_token(tokens.dt, block, token, block.head, 0)
        beta = at_token(tokens.beta, block, token, block.head, 0)
        self._dt.fetch(part(words, 2), dt, 0, valid)
        self._beta.fetch(part(words, 4), beta, 0, valid)
        if self.rotates:
            valid = i32(valid & (token + 1 < block.remaining))
            self._dt.fetch(part(words, 6), dt + tokens.dt.strides[1], 0, valid)
            self._beta.fetch(part(words, 8), beta + tokens.beta.strides[1], 0, valid)

    @device
    def gates(self, words: Registers, bias: float, valid: bool) -> Gates:
        zero, one = self.real(0), self.real(1)
        delta, carry = one, zero
        if self._dt.present:
            delta = self.real(self._dt.value_of(part(words, 2))) + bias
        if self.softplus:
            delta = (delta if delta > zero else zero) + math.log1p(math.exp(-abs(delta)))
        delta = delta if valid else zero
        weight = delta * self.real(self._beta.value_of(part(words, 4))) if self._beta.present else delta
        if self.rotates:
            carry = self.real(self._dt.value_of(part(words, 6)))
            carry *= one - self.real(self._beta.value_of(part(words, 8)))
        return Gates(self.real(self._log_decay.value_of(words)) * delta, delta, weight, carry)

    @device
    def first_carry(self, tokens: Tokens, block: Block) -> float:
        """The weight with which the sequence's first token writes the one before it."""
        words = registers(GATE_WORDS, u32)
        self.fetch_gates(words, tokens, block, i32(0))
        gates = self.gates(words, self.real(0), block.length > 0)
        return gates.dt - gates.weight

    @device
    def head_constants(self, tokens: Tokens, block: Block) -> tuple[float, float]:
        """The head's `dt_bias` and `D`."""
        bias = self._dt_bias.read(tokens.dt_bias.address + block.head * tokens.dt_bias.strides[2], True)
        return self.real(bias), self.real(self._skip.read(tokens.D.address + block.head * tokens.D.strides[2], True))

    @property
    def _log_decay(self) -> Run:
        return Run(ABSENT if self.per_key_decay else self.type_of("log_decay"))

    @property
    def _dt(self) -> Run:
        return Run(self.type_of("dt"))

    @property
    def _beta(self) -> Run:
        return Run(self.type_of("beta"))

    @property
    def _dt_bias(self) -> Run:
        return Run(self.type_of("dt_bias"))

    @property
    def _skip(self) -> Run:
        return Run(self.type_of("D"))
