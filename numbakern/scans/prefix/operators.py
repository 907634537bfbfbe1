"""The binary operators of the prefix scans, and the items that they combine.

An *item* holds one value of each component, as raw words in registers. Raw words can be shuffled, shared and published
without regard to their dtypes, so one kernel serves every scan. An *aggregate* is a stretch of items, combined.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.compiler.language import Registers, Static, device, i32, i64, part, reinterpret, u32, unrolled
from numbakern.compiler.user.gpu import device_function
from numbakern.scans.prefix.plans import Scan
from numbakern.tiles.exponents import Exponents
from numbakern.tiles.reductions import add, larger

Combine = Callable[[Registers, Registers, Registers], None]


@device
def _log_add_exp(first: float, second: float) -> float:
    top = larger(first, second)
    return top if math.isinf(top) else top + math.log1p(math.exp(-abs(first - second)))


@device
def _beats(first: complex, second: complex, at_least: bool) -> bool:
    """Whether `first` is the maximum, or else the minimum. As in NumPy, real parts come first, and a NaN stays."""
    a, b = (first.imag, second.imag) if first.real == second.real else (first.real, second.real)
    return first != first or (second == second and (a >= b if at_least else a <= b))


_COMPLEX_FUNCTIONS = {
    "max": device(lambda first, second: first if _beats(first, second, True) else second),
    "min": device(lambda first, second: first if _beats(first, second, False) else second),
}
_FUNCTIONS = {
    "sum": add,
    "product": device(lambda first, second: first * second),
    "max": larger,
    "min": device(lambda first, second: first if first < second or first != first else second),
    "logsumexp": _log_add_exp,
}


@dataclass(frozen=True)
class Field(Static):
    """One component of an item. A value of under 4 bytes takes a whole word."""

    dtype: DType
    offset: int

    @device
    def get(self, item: Registers) -> Any:
        return self._value(reinterpret(part(item, self.offset), self.held)[0])

    @device
    def set(self, item: Registers, value: Any) -> None:
        reinterpret(part(item, self.offset), self.held)[0] = self._value(value)

    @property
    def held(self) -> Any:
        return self.dtype.type if self.dtype.itemsize >= 4 else np.int32

    @property
    def _value(self) -> Any:
        return np.bool_ if self.dtype == dtypes.BOOL else self.dtype.type


def fields_of(scan: Scan) -> list[Field]:
    return [Field(component.value, offset) for component, offset in zip(scan.components, scan.offsets, strict=False)]


def _reader(fields: list[Field]) -> Callable[[Registers], tuple[Any, ...]]:
    if len(fields) == 1:
        only = fields[0]
        return device(lambda item: (only.get(item),))
    front, back = _reader(fields[: len(fields) // 2]), _reader(fields[len(fields) // 2 :])
    return device(lambda item: front(item) + back(item))


def _writer(fields: list[Field], index: int = 0) -> Callable[[Registers, tuple[Any, ...]], None]:
    """`index` is the first field's, among the values."""
    first, half = fields[0], len(fields) // 2
    if not half:
        return device(lambda item, values: first.set(item, values[index]))
    front, back = _writer(fields[:half], index), _writer(fields[half:], index + half)

    @device
    def write(item: Registers, values: tuple[Any, ...]) -> None:
        front(item, values)
        back(item, values)

    return write


def combination(scan: Scan) -> Combine:
    """`combine(result, first, second)` for aggregates. `result` may be either of the others."""
    fields, floats = fields_of(scan), float_arithmetic(scan, 1, 1)
    if floats is not None:
        return device(lambda result, first, second: floats.combine(result, first, second))
    if isinstance(scan.combine, str):
        functions = _FUNCTIONS | _COMPLEX_FUNCTIONS if fields[0].dtype.kind == "c" else _FUNCTIONS
        return _applying(functions[scan.combine], fields, scan.tupled)
    count = len(scan.combine.results)
    combine, inside = _applying(device_function(scan.combine), fields[:count], scan.tupled), fields[-1]

    @device
    def unless_padding(result: Registers, first: Registers, second: Registers) -> None:
        both = inside.get(first) & inside.get(second)
        if both:
            combine(result, first, second)
        inside.set(result, both)

    return combine if count == len(fields) else unless_padding


def _applying(function: Callable[..., Any], fields: list[Field], tupled: bool) -> Combine:
    if not tupled:
        only = fields[0]
        return device(lambda result, first, second: only.set(result, function(only.get(first), only.get(second))))
    read, write = _reader(fields), _writer(fields)
    return device(lambda result, first, second: write(result, function(read(first), read(second))))


# Floats. A tree forms the sums and products of stretches of steps, which may be out of range where a loop's are not.

_HEADROOM = 2.0**32
"""A sum is also kept divided by this."""
_STEPS_UNNORMALIZED = 4
"""The mantissas of this many subnormal numbers have a normal product."""
_MODERATE_FRACTION = 6
"""A moderate factor's exponent is at most the largest divided by this."""


_if_finite = device(lambda value, otherwise: value if math.isfinite(value) else otherwise)


def huge_test(dtype: DType) -> Callable[[Any], bool]:
    """The test of whether a float is finite, but within 2**40 of overflowing. It compares only integers."""
    real = np.finfo(dtype)
    bits, shift = (i64, 32) if real.bits == 64 else (i32, 0)
    least, end = (int(x.view(bits)) >> shift for x in np.array([real.max / 2**40, np.inf], real.dtype))
    is_huge = device(lambda x: u32((i32(reinterpret(x, bits) >> shift) & 0x7FFFFFFF) - least) < u32(end - least))
    return device(lambda z: is_huge(z.real) | is_huge(z.imag)) if dtype.kind == "c" else is_huge


@dataclass(frozen=True)
class Sums(Static):
    """`cumsum` of floats, for a thread that has runs of `steps` steps on each of its `columns` lines.

    # Floats. A tree forms sums and products of stretches of steps, which may be out of range where a loop stays in it.
        overflow. The second lacks the last bits of tiny values, so it is read only where the first is not finite.
    """

    scan: Scan
    steps: int
    columns: int

    @device
    def combine(self, result: Registers, first: Registers, second: Registers) -> None:
        """Two aggregates of one line, as one. `result` may be either of the others."""
        self._term.set(result, self._term.get(first) + self._term.get(second))
        self._scaled.set(result, self._scaled.get(first) + self._scaled.get(second))

    @device
    def extend(self, aggregates: Registers, step: int, loaded: Registers) -> None:
        """Add a step at the end of its run's aggregate."""
        for column in unrolled(self.columns):
            self._extend(part(aggregates, column * self._words), step > 0, step, part(loaded, column * self._words))

    @device
    def advance(self, running: Registers, has_prefix: bool, step: int, loaded: Registers) -> None:
        """Take the aggregate of all the earlier steps past this one, and replace the step with its result."""
        for column in unrolled(self.columns):
            self._advance(part(running, column * self._words), has_prefix, step, part(loaded, column * self._words))

    @device
    def _extend(self, aggregate: Registers, has_prefix: bool, step: int, item: Registers) -> None:
        value, scaled = self._term.get(item), self._scaled_down(self._term.get(item))
        self._term.set(aggregate, self._term.get(aggregate) + value if has_prefix else value)
        self._scaled.set(aggregate, self._scaled.get(aggregate) + scaled if has_prefix else scaled)

    @device
    def _advance(self, aggregate: Registers, has_prefix: bool, step: int, item: Registers) -> None:
        before = self._result(aggregate)
        self._extend(aggregate, has_prefix, step, item)
        self._term.set(item, before if self._exclusive else self._result(aggregate))

    @device
    def _result(self, aggregate: Registers) -> Any:
        return self._finite(self._term.get(aggregate), self._scaled_up(self._scaled.get(aggregate)))

    @device
    def _scaled_up(self, value: Any) -> Any:
        return self._term_math.times(value, self._real(_HEADROOM))

    @device
    def _scaled_down(self, value: Any) -> Any:
        return self._term_math.times(value, self._real(1 / _HEADROOM))

    @device
    def _finite(self, value: Any, otherwise: Any) -> Any:
        if self._complex_term:
            return complex(_if_finite(value.real, otherwise.real), _if_finite(value.imag, otherwise.imag))
        return _if_finite(value, otherwise)

    @property
    def _term(self) -> Field:
        return fields_of(self.scan)[-1]

    @property
    def _scaled(self) -> Field:
        return Field(self._term.dtype, self.scan.offsets[1])

    @property
    def _term_math(self) -> Exponents:
        return Exponents(self._term.dtype)

    @property
    def _complex_term(self) -> bool:
        return self._term.dtype.kind == "c"

    @property
    def _real(self) -> Any:
        return np.finfo(self._term.dtype).dtype.type

    @property
    def _words(self) -> int:
        return self.scan.offsets[-1]

    @property
    def _exclusive(self) -> bool:
        return self.scan.exclusive


@dataclass(frozen=True)
class Products(Sums):
    """The scans that multiply floats. The gain of an aggregate has an exponent of its own.

    A recurrence's aggregate also has a term, which is a sum. There are no registers for two copies of it, so it is
    scaled down where it has overflowed, and the lowest bit of the exponent's word says so.

    The backward recurrence is `G = conj(a_before) G_before + dy`, from items that hold `a` and `dy` of the same step.
    What is scanned is `P = conj(a) G`, which a step hands to the next. As `P = conj(a) P_before + conj(a) dy`, it is a
    linear recurrence that needs no neighbour's gain, and `G = P_before + dy`.
    """

    @device
    def combine(self, result: Registers, first: Registers, second: Registers) -> None:
        gain, exponent = self._gain.get(second), self._exponent_of(second)
        if self._has_term:
            plain = scaled = self._math.multiply(self._plain_term(first), gain, exponent) + self._plain_term(second)
            if not self._is_finite(plain):
                scaled = self._math.multiply(self._scaled_term(first), gain, exponent) + self._scaled_term(second)
            self._set_term(result, plain, scaled)
        self._multiply(result, first, gain, exponent, True)

    @device
    def multiply_exact(self, result: Registers, first: Registers, second: Registers) -> None:
        """The product of two normalized gains. The mantissas of a whole warp stay in range with no normalizing."""
        self._multiply(result, first, self._gain.get(second), self._exponent_of(second), False)

    @device
    def _extend(self, aggregate: Registers, has_prefix: bool, step: int, item: Registers) -> None:
        self._start_gain(aggregate, has_prefix)
        if self._has_term:
            gain, term = self._step_gain(item), self._term.get(item)
            plain = self._recur(self._plain_term(aggregate), has_prefix, gain, term)[1]
            scaled = self._recur(self._scaled_term(aggregate), has_prefix, gain, self._scaled_down(term))[1]
            self._set_term(aggregate, plain, scaled)
        self._extend_gain(aggregate, step, item)

    @device
    def _advance(self, aggregate: Registers, has_prefix: bool, step: int, item: Registers) -> None:
        if self._has_term:
            before = self._plain_term(aggregate) if step == 0 else self._term.get(aggregate)
            result, after = self._recur(before, has_prefix, self._step_gain(item), self._term.get(item))
            self._term.set(item, result)
            self._term.set(aggregate, after)
        else:
            before = self._plain_gain(aggregate)
            self._extend(aggregate, has_prefix, step, item)
            self._gain.set(item, before if self._exclusive else self._plain_gain(aggregate))

    @device
    def _plain_term(self, aggregate: Registers) -> Any:
        term = self._term.get(aggregate)
        return self._scaled_up(term) if self._exponent.get(aggregate) & 1 else term

    @device
    def _scaled_term(self, aggregate: Registers) -> Any:
        term = self._term.get(aggregate)
        return term if self._exponent.get(aggregate) & 1 else self._scaled_down(term)

    @device
    def _set_term(self, aggregate: Registers, plain: Any, scaled: Any) -> None:
        plain = self._finite(plain, self._scaled_up(scaled))
        fits = self._is_finite(plain)
        self._term.set(aggregate, plain if fits else scaled)
        self._exponent.set(aggregate, self._exponent.get(aggregate) & -2 | (not fits))

    @device
    def _is_finite(self, value: Any) -> bool:
        return math.isfinite(value.real) & math.isfinite(value.imag)

    @device
    def _exponent_of(self, aggregate: Registers) -> int:
        return i32(self._exponent.get(aggregate) >> self._has_term)

    @device
    def _set_gain(self, aggregate: Registers, gain: Any, exponent: int) -> None:
        self._gain.set(aggregate, gain)
        self._exponent.set(aggregate, 2 * exponent | self._exponent.get(aggregate) & 1 if self._has_term else exponent)

    @device
    def _recur(self, before: Any, has_prefix: bool, gain: Any, value: Any) -> tuple[Any, Any]:
        """A step's h or G, and the term that it hands to the next."""
        if has_prefix:
            value += before if self._backward else gain * before
        return value, gain * value if self._backward else value

    @device
    def _start_gain(self, aggregate: Registers, has_prefix: bool) -> None:
        if not has_prefix:
            self._gain.set(aggregate, 1)
            self._exponent.set(aggregate, 0)

    @device
    def _extend_gain(self, aggregate: Registers, step: int, item: Registers) -> None:
        gain, exponent = self._split_gain(item)
        normalize = ((step + 1) % _STEPS_UNNORMALIZED == 0) | (step + 1 == self.steps)
        self._multiply(aggregate, aggregate, gain, exponent, normalize)

    @device
    def _split_gain(self, item: Registers) -> tuple[Any, int]:
        return self._math.frexp(self._step_gain(item))

    @device
    def _multiply(self, result: Registers, aggregate: Registers, gain: Any, exponent: int, normalize: bool) -> None:
        product, power = self._gain.get(aggregate) * gain, i32(self._exponent_of(aggregate) + exponent)
        if normalize:
            product, power = self._math.normalize(product, power)
        self._set_gain(result, product, power)

    @device
    def _plain_gain(self, aggregate: Registers) -> Any:
        return self._math.ldexp(self._gain.get(aggregate), self._exponent.get(aggregate))

    @device
    def _step_gain(self, item: Registers) -> Any:
        if self._conjugates:
            return self._gain.get(item).conjugate()
        return self._gain.get(item)

    @property
    def _gain(self) -> Field:
        return fields_of(self.scan)[0]

    @property
    def _exponent(self) -> Field:
        return Field(dtypes.INT32, self.scan.offsets[-2])

    @property
    def _math(self) -> Exponents:
        return Exponents(self._gain.dtype)

    @property
    def _has_term(self) -> bool:
        return len(self.scan.components) > 1

    @property
    def _backward(self) -> bool:
        return self.scan.backward

    @property
    def _conjugates(self) -> bool:
        return self.scan.backward and self._gain.dtype.kind == "c"


@dataclass(frozen=True)
class ModerateProducts(Products):
    """A real `cumprod` whose factors are from 2**-21 to 2**21 in size in float32, or 2**-170 to 2**170 in float64.

    Four of them multiply in range as they are, so they need no exponents of their own, and their results share that of
    the prefix. The aggregates are those of `Products`, so threads need not agree on which to use.
    """

    @device
    def is_moderate(self, factor: float) -> bool:
        return (abs(factor) >= self._least_factor) & (abs(factor) <= self._largest_factor)

    @device
    def applies_to(self, loaded: Registers, steps: int) -> bool:
        applies = True
        for i in unrolled(steps * self.columns):
            applies &= self.is_moderate(self._gain.get(part(loaded, i * self._words)))
        return applies

    @device
    def _advance(self, aggregate: Registers, has_prefix: bool, step: int, item: Registers) -> None:
        self._start_gain(aggregate, has_prefix)
        before, exponent = self._gain.get(aggregate), self._exponent.get(aggregate)
        result = self._math.ldexp(before if self._exclusive else before * self._gain.get(item), exponent)
        self._extend_gain(aggregate, step, item)
        self._gain.set(item, result)

    @device
    def _split_gain(self, item: Registers) -> tuple[float, int]:
        return self._gain.get(item), i32(0)

    @property
    def _largest_factor(self) -> Any:
        return self._gain.dtype.type(2.0 ** (np.finfo(self._gain.dtype).maxexp // _MODERATE_FRACTION))

    @property
    def _least_factor(self) -> Any:
        return 1 / self._largest_factor


@dataclass(frozen=True)
class Decays(Products):
    """The recurrence in nearly plain arithmetic, for a tile whose gains are at most 1 and whose terms are not huge.

    Such products cannot overflow. An aggregate holds its gain times a fixed S, 2**63 in float32, and every h is below
    S. So a gain underflows only where its product with h would too, as in a loop. The exponent's word is zero.
    """

    @device
    def applies_to(self, loaded: Registers, steps: int, prefix: Registers) -> bool:
        """Whether it is right for the thread's `steps` loaded steps, after `prefix`. It is not for a NaN."""
        applies = self.may_follow(prefix)
        for i in unrolled(steps * self.columns):
            item = part(loaded, i * self._words)
            applies &= (self._gain_size(item) <= self._real(1)) & self._has_small_term(item)
        return applies

    @device
    def may_follow(self, prefix: Registers) -> bool:
        small = True
        for column in unrolled(self.columns):
            small &= self._has_small_term(part(prefix, column * self._words))
        return small

    @device
    def combine(self, result: Registers, first: Registers, second: Registers) -> None:
        gain = self._gain.get(second)
        carried = self._term_math.times(self._term.get(first) * gain, self._inverse_scale)
        self._term.set(result, carried + self._term.get(second))
        self._gain.set(result, self._math.times(self._gain.get(first) * gain, self._inverse_scale))

    @device
    def poison(self, aggregate: Registers) -> None:
        """Mark an aggregate as wrong, with a NaN that reaches every aggregate that it enters."""
        self._term.set(aggregate, math.nan)

    @device
    def is_poisoned(self, aggregate: Registers) -> bool:
        return math.isnan(self._term.get(aggregate).real)

    @device
    def drop_gains(self, prefix: Registers) -> None:
        """Nothing reads the gain of a prefix that starts where the line does. ptxas only knows once it is zeroed."""
        for column in unrolled(self.columns):
            self._gain.set(part(prefix, column * self._words), 0)
            self._exponent.set(part(prefix, column * self._words), 0)

    @device
    def exact_gains(self, products: Registers, loaded: Registers, steps: int) -> None:
        """The product of the thread's gains on each line, with an exponent as in `Products`."""
        for column in unrolled(self.columns):
            product, items = part(products, column * self._words), part(loaded, column * self._words)
            gain = self._step_gain(items) * (self._scale * self._scale)
            for step in unrolled(steps - 1):
                gain *= self._step_gain(part(items, (step + 1) * self.columns * self._words))
            self._start_gain(product, False)
            if abs(gain.real) + abs(gain.imag) >= self._least_normal:
                self._multiply(product, product, gain, -2 * self._scale_exponent, True)
            else:
                for step in unrolled(steps):
                    gain, exponent = self._math.frexp(self._step_gain(part(items, step * self.columns * self._words)))
                    self._multiply(product, product, gain, exponent, True)

    @device
    def normalize_exact(self, target: Registers, source: Registers) -> None:
        """Give `target` the gains of `source`, normalized. It keeps its terms."""
        for column in unrolled(self.columns):
            to, item = part(target, column * self._words), part(source, column * self._words)
            gain, exponent = self._math.normalize(self._gain.get(item), self._exponent_of(item))
            self._set_gain(to, gain, exponent)

    @device
    def _extend(self, aggregate: Registers, has_prefix: bool, step: int, item: Registers) -> None:
        after = self._recur(self._term.get(aggregate), has_prefix, self._step_gain(item), self._term.get(item))[1]
        self._term.set(aggregate, after)
        if has_prefix:
            self._gain.set(aggregate, self._gain.get(aggregate) * self._step_gain(item))
        else:
            self._gain.set(aggregate, self._math.times(self._step_gain(item), self._scale))
            self._exponent.set(aggregate, 0)

    @device
    def _plain_term(self, aggregate: Registers) -> Any:
        return self._term.get(aggregate)

    @device
    def _gain_size(self, item: Registers) -> float:
        gain = self._gain.get(item)
        if self._complex_gain:
            return gain.real * gain.real + gain.imag * gain.imag
        return abs(gain)

    @device
    def _has_small_term(self, item: Registers) -> bool:
        term = self._term.get(item)
        return (abs(term.real) <= self._largest_term) & (abs(term.imag) <= self._largest_term)

    @property
    def _complex_gain(self) -> bool:
        return self._gain.dtype.kind == "c"

    @property
    def _least_normal(self) -> Any:
        return np.finfo(self._gain.dtype).tiny

    @property
    def _scale_exponent(self) -> int:
        return np.finfo(self._gain.dtype).maxexp // 2 - 1

    @property
    def _scale(self) -> Any:
        return self._real(2.0**self._scale_exponent)

    @property
    def _inverse_scale(self) -> Any:
        return 1 / self._scale

    @property
    def _largest_term(self) -> Any:
        """A tile has fewer than 2**16 steps, so the sum of its terms stays below S."""
        return self._scale / 2**17


def float_arithmetic(scan: Scan, steps: int, columns: int) -> Sums | None:
    """It is None for the scans whose aggregates are plain items."""
    return (
        Products(scan, steps, columns) if scan.multiplies else Sums(scan, steps, columns) if scan.is_float_sum else None
    )
