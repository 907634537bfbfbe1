"""A `Form` inside a kernel: its flags, and the scalars that govern each token."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from numbakern.compiler.language import Registers, Static, device, i32, part, registers, u32
from numbakern.scans.recurrent.access import Place, Run, at_token
from numbakern.scans.recurrent.parameters import Tokens
from numbakern.scans.recurrent.phases import Phases
from numbakern.scans.recurrent.problem import ABSENT, Form

GATE_WORDS = 10
"""Room for five scalars of any dtype."""


class Gates(NamedTuple):
    """Of one token. Past the end of the segment all are 0."""

    log_decay: float
    step: float
    weight: float
    carry: float


@dataclass(frozen=True)
class Recurrence(Form, Static):
    @classmethod
    def of(cls, form: Form) -> Self:
        return cls(**vars(form))

    @property
    def real(self) -> Any:
        """The scalar type that it computes in."""
        return self.accumulator.type

    @property
    def phases(self) -> Phases:
        return Phases(self.accumulator)

    @device
    def fetch_gates(self, words: Registers, tokens: Tokens, place: Place, token: int) -> None:
        """Start the loads for `gates`."""
        valid = i32(token < place.length)
        self._log_decay.fetch(words, at_token(tokens.log_decay, place, token, place.head, 0), 0, valid)
        dt, blend = (
            at_token(tokens.dt, place, token, place.head, 0),
            at_token(tokens.blend, place, token, place.head, 0),
        )
        self._dt.fetch(part(words, 2), dt, 0, valid)
        self._blend.fetch(part(words, 4), blend, 0, valid)
        if self.rotates:
            valid = i32(valid & (token + 1 < place.left))
            self._dt.fetch(part(words, 6), dt + tokens.dt.second, 0, valid)
            self._blend.fetch(part(words, 8), blend + tokens.blend.second, 0, valid)

    @device
    def gates(self, words: Registers, bias: float, valid: bool) -> Gates:
        zero, one = self.real(0), self.real(1)
        step, carry = one, zero
        if self._dt.present:
            step = self.real(self._dt.value_of(part(words, 2))) + bias
        if self.softplus:
            step = (step if step > zero else zero) + math.log1p(math.exp(-abs(step)))
        step = step if valid else zero
        weight = step * self.real(self._blend.value_of(part(words, 4))) if self._blend.present else step
        if self.rotates:
            carry = self.real(self._dt.value_of(part(words, 6)))
            carry *= one - self.real(self._blend.value_of(part(words, 8)))
        return Gates(self.real(self._log_decay.value_of(words)) * step, step, weight, carry)

    @device
    def first_carry(self, tokens: Tokens, place: Place) -> float:
        """The weight with which the sequence's first token writes the one before it."""
        words = registers(GATE_WORDS, u32)
        self.fetch_gates(words, tokens, place, i32(0))
        gates = self.gates(words, self.real(0), place.length > 0)
        return gates.step - gates.weight

    @device
    def head_constants(self, tokens: Tokens, place: Place) -> tuple[float, float]:
        """`dt_bias` and `D`."""
        bias = self._dt_bias.read(tokens.dt_bias.address + place.head * tokens.dt_bias.third, True)
        return self.real(bias), self.real(self._skip.read(tokens.D.address + place.head * tokens.D.third, True))

    @property
    def _log_decay(self) -> Run:
        return Run(ABSENT if self.keyed_decay else self.type_of("log_decay"))

    @property
    def _dt(self) -> Run:
        return Run(self.type_of("dt"))

    @property
    def _blend(self) -> Run:
        return Run(self.type_of("blend"))

    @property
    def _dt_bias(self) -> Run:
        return Run(self.type_of("dt_bias"))

    @property
    def _skip(self) -> Run:
        return Run(self.type_of("D"))
