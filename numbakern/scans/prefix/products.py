"""The scans that multiply floats: `cumprod`, the linear recurrence and its adjoint.

A parallel scan forms the products of stretches of steps, which may overflow or vanish where the running value does
not. So the gain of a total has an exponent of its own. A step is a plain item, as it was loaded.

The adjoint is `G = conj(a_before) G_before + dy`, from items that hold `a` and `dy` of one and the same step. What is
scanned is `P = conj(a) G`, which a step hands to the next. As `P = conj(a) P_before + conj(a) dy`, it is a linear
recurrence that needs no neighbour's gain, and `G = P_before + dy`.
"""

from dataclasses import dataclass
from typing import Any

from numbakern.base import dtypes
from numbakern.compiler.language import Registers, Static, device, i32, part, unrolled
from numbakern.scans.prefix.exponents import Exponents
from numbakern.scans.prefix.items import Field, fields_of
from numbakern.scans.prefix.plans import Scan

_STEPS_UNNORMALIZED = 4
"""The mantissas of this many subnormal numbers have a normal product."""


@dataclass(frozen=True)
class Products(Static):
    """For a thread that has runs of `steps` steps on each of its `columns` lines."""

    scan: Scan
    steps: int
    columns: int

    @device
    def combine(self, result: Registers, first: Registers, second: Registers) -> None:
        """Two totals of one line, as one. `result` may be either of the others."""
        gain, exponent = self._gain.get(second), self._exponent.get(second)
        if self._has_term:
            self._term.set(result, self._math.multiply(self._term.get(first), gain, exponent) + self._term.get(second))
        self._multiply(result, first, gain, exponent, True)

    @device
    def extend(self, totals: Registers, step: int, loaded: Registers) -> None:
        """Add a step at the end of its run's total."""
        for column in unrolled(self.columns):
            total, item = part(totals, column * self._words), part(loaded, column * self._words)
            if self._has_term:
                self._recur(total, step > 0, item)
            self._extend_gain(total, step > 0, step, item)

    @device
    def advance(self, running: Registers, begun: bool, step: int, loaded: Registers) -> None:
        """Take the total of all the earlier steps past this one, and replace the step with its result."""
        for column in unrolled(self.columns):
            total, item = part(running, column * self._words), part(loaded, column * self._words)
            if self._has_term:
                self._term.set(item, self._recur(total, begun, item))
            elif self._exclusive:
                before = self._plain_gain(total)
                self._extend_gain(total, begun, step, item)
                self._gain.set(item, before)
            else:
                self._extend_gain(total, begun, step, item)
                self._gain.set(item, self._plain_gain(total))

    @device
    def _recur(self, total: Registers, begun: bool, item: Registers) -> Any:
        """Take the term of a total through one step, and return the step's h or G."""
        gain, value = self._step_gain(item), self._term.get(item)
        if self._adjoint:
            if begun:
                value += self._term.get(total)
            self._term.set(total, gain * value)
        else:
            if begun:
                value += gain * self._term.get(total)
            self._term.set(total, value)
        return value

    @device
    def _extend_gain(self, total: Registers, begun: bool, step: int, item: Registers) -> None:
        if not begun:
            self._gain.set(total, 1)
            self._exponent.set(total, 0)
        gain, exponent = self._math.frexp(self._step_gain(item))
        self._multiply(total, total, gain, exponent, ((step + 1) % _STEPS_UNNORMALIZED == 0) | (step + 1 == self.steps))

    @device
    def _multiply(self, result: Registers, total: Registers, gain: Any, exponent: int, normalize: bool) -> None:
        product, power = self._gain.get(total) * gain, i32(self._exponent.get(total) + exponent)
        if normalize:
            product, power = self._math.normalize(product, power)
        self._gain.set(result, product)
        self._exponent.set(result, power)

    @device
    def _plain_gain(self, total: Registers) -> Any:
        return self._math.ldexp(self._gain.get(total), self._exponent.get(total))

    @device
    def _step_gain(self, item: Registers) -> Any:
        if self._conjugates:
            return self._gain.get(item).conjugate()
        return self._gain.get(item)

    @property
    def _gain(self) -> Field:
        return fields_of(self.scan)[0]

    @property
    def _term(self) -> Field:
        return fields_of(self.scan)[-1]

    @property
    def _exponent(self) -> Field:
        return Field(dtypes.INT32, self.scan.offsets[-2])

    @property
    def _math(self) -> Exponents:
        return Exponents(self._gain.dtype)

    @property
    def _words(self) -> int:
        return self.scan.offsets[-1]

    @property
    def _has_term(self) -> bool:
        return len(self.scan.components) > 1

    @property
    def _exclusive(self) -> bool:
        return self.scan.exclusive

    @property
    def _adjoint(self) -> bool:
        return self.scan.adjoint

    @property
    def _conjugates(self) -> bool:
        return self.scan.adjoint and self._gain.dtype.kind == "c"
