"""Device code that summarises a group and finds its scale, as the rules of `reference.py` do."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from numbakern.base.dtypes import FLOAT16, FLOAT32, FLOAT64, FP8_E4M3, HALVES
from numbakern.compiler.language import (
    Registers,
    Static,
    architecture,
    device,
    f32,
    f64,
    part,
    registers,
    reinterpret,
    shared_memory,
    u32,
    unrolled,
)
from numbakern.ptx import exact, pairs
from numbakern.ptx.arithmetic import minimum
from numbakern.ptx.convert import pack_float16
from numbakern.quantization.formats import (
    ABSMAX_OF_ZEROS,
    COARSE_SCALE_BITS,
    E2M1_EXPONENT,
    FP8_NAN,
    LARGEST_E4M3,
    Format,
)
from numbakern.quantization.small_floats import UNITS, Float8
from numbakern.quantization.source import Source
from numbakern.quantization.storage import Constant, Number, divided
from numbakern.tiles.elements import Elements, fill
from numbakern.tiles.reductions import Reduction, add
from numbakern.tiles.status import report

_NAN, _INFINITY = f32(math.nan), f32(math.inf)
_FLOAT16_NAN, _E8M0_NAN = 0x7E00, 0xFF
_E4M3, _E4M3_NUMBER, _FLOAT32_NUMBER = Float8(FP8_E4M3), Number(FP8_E4M3), Number(FLOAT32)
_SECOND_SCRATCH = 128
_SINGLES = Elements(FLOAT32)

Fit = tuple[int, int, float, float]
"""The bits of a group's scale and of its zero, then the step and the offset that `encoder.Encoder` takes."""


@device
def _finite(value: float) -> float:
    return value if exact.magnitude(value) < _INFINITY else _NAN


@device
def _beyond_float16(bits: int) -> bool:
    return bits & 0x7C00 == 0x7C00


@device
def _as_float16(value: float) -> int:
    return u32(pack_float16(value, f32(0)) if value == value else u32(_FLOAT16_NAN))


@dataclass(frozen=True)
class Rule(Static):
    """For teams of `team` neighbouring threads.

    A *summary* is 8 bytes in `registers(2, kind)`: the float64 sum of the magnitudes, the largest magnitude, or the
    largest value and the largest negated value. For "gguf extreme" it is the first value of the largest magnitude,
    and one thread must see the whole group as one run. Padding with zeros changes no summary but "gguf range"'s.
    """

    described: Format
    team: int
    elements: Elements = _SINGLES
    """The runs that `include` is given."""

    @property
    def kind(self) -> Any:
        return f64 if self._sums else f32

    @device
    def clear(self, summary: Registers) -> None:
        fill(summary, 2, self._start)

    @device
    def include(self, summary: Registers, words: Registers, runs: int) -> None:
        """Add `runs` of `elements`, as they were fetched."""
        values = registers(self.elements.count, f32)
        if self._in_pairs and architecture() >= 86:
            self._include_pairs(summary, words, runs * self.elements.words)
        else:
            for run in unrolled(runs):
                self.elements.unpack(values, part(words, run * self.elements.words))
                self._include_values(summary, values, self.elements.count)
        if self._signed:
            self.elements.unpack(values, words)
            largest = summary[0]
            for i in unrolled(self.elements.count):
                value = values[self.elements.count - 1 - i]
                summary[0] = value if exact.magnitude(value) == largest else summary[0]

    @device
    def _include_pairs(self, summary: Registers, words: Registers, count: int) -> None:
        """Half types are compared two at a time."""
        extremes, values = registers(2, u32), registers(4, f32)
        extremes[0] = extremes[1] = words[0]
        for i in unrolled(count - 1):
            extremes[0] = self._larger_pair(extremes[0], words[i + 1])
            if self._two_sided:
                extremes[1] = self._smaller_pair(extremes[1], words[i + 1])
        self._two_pairs.unpack(values, extremes)
        if self._two_sided:
            for i in unrolled(2):
                summary[0] = exact.maximum_or_nan(summary[0], values[i])
                summary[1] = exact.maximum_or_nan(summary[1], exact.negate(values[2 + i]))
        else:
            self._include_values(summary, values, 2)

    @device
    def _include_values(self, summary: Registers, values: Registers, count: int) -> None:
        for i in unrolled(count):
            if self._sums:
                summary[0] += f64(exact.magnitude(values[i]))
            elif self._two_sided:
                summary[0] = exact.maximum_or_nan(summary[0], values[i])
                summary[1] = exact.maximum_or_nan(summary[1], exact.negate(values[i]))
            else:
                summary[0] = exact.maximum_or_nan(summary[0], exact.magnitude(values[i]))

    @device
    def merge(self, summary: Registers, other: Registers) -> None:
        for i in unrolled(1 + self._two_sided):
            summary[i] = self._combine(summary[i], other[i])

    @device
    def share(self, summary: Registers) -> None:
        """Merge the team's summaries. A team of several warps may do so once, in `plans.SHARED_BYTES`."""
        for i in unrolled(1 + self._two_sided):
            summary[i] = self._reduction.in_block(summary[i], shared_memory() + i * _SECOND_SCRATCH)

    @device
    def reach(self, summary: Registers) -> tuple[float, float]:
        """How far above and below zero a group's values go, if its summary is of their extremes."""
        return f32(summary[0]), f32(summary[1 if self._two_sided else 0])

    @device
    def fetch_global_scale(self, to: Source, row: int) -> float:
        if self.format.global_scale:
            return _FLOAT32_NUMBER.value(_FLOAT32_NUMBER.fetch(to.global_scale, divided(row, to.rows)[0]))
        return f32(1)

    @device
    def settle(
        self, summary: Registers, size: int, overall: float, to: Source, group: int, writes: bool, too_large: int
    ) -> Any:
        """The step and the offset of a group of `size` elements.

        The thread that `writes` stores its scale and zero, and reports `too_large` if finite values overflow them.
        """
        scale, zero, step, offset = self._fit(self, summary, size, overall)
        if writes:
            self.scale.put(to.scales, group, scale)
            if self.format.has_zeros:
                self._zero.put(to.zeros, group, zero)
            if self.halves:
                lost = _beyond_float16(scale) or (self._has_minimum and _beyond_float16(zero))
                above, below = self.reach(summary)
                if lost and math.isfinite(above) and math.isfinite(below):
                    report(too_large, 0, 0)
        return step, offset

    @device
    def stored(self, scale: float) -> int:
        """The bits of a scale, with one NaN for all that are not finite."""
        if self.halves:
            word = pack_float16(scale, f32(0))
            return u32(u32(_FLOAT16_NAN) if _beyond_float16(word) else word)
        return reinterpret(_finite(scale), u32)

    @device
    def per_level(self, extent: float) -> float:
        return exact.divide(extent, f32(self.format.largest))

    @property
    def format(self) -> Any:
        return Constant(self.described)

    @property
    def scale(self) -> Number:
        return Number(self.described.scale)

    @property
    def _zero(self) -> Number:
        return Number(self.described.zeros_dtype)

    @property
    def halves(self) -> bool:
        """Whether the scales are float16."""
        return self.described.scale == FLOAT16

    @property
    def _has_minimum(self) -> bool:
        return self.described.zeros == "minimum"

    @property
    def _sums(self) -> bool:
        return self.described.rule == "mean"

    @property
    def _two_sided(self) -> bool:
        return self.described.has_zeros

    @property
    def _in_pairs(self) -> bool:
        return self.elements.dtype in HALVES and self.elements.count > 1 and not self._sums

    @property
    def _two_pairs(self) -> Elements:
        return Elements(self.elements.dtype, 4)

    @property
    def _larger_pair(self) -> Callable[[int, int], int]:
        dtype = self.elements.dtype
        return pairs.extremum("max", dtype) if self._two_sided else pairs.larger_magnitude(dtype)

    @property
    def _smaller_pair(self) -> Callable[[int, int], int]:
        return pairs.extremum("min", self.elements.dtype)

    @property
    def _signed(self) -> bool:
        return self.described.rule == "gguf extreme"

    @property
    def _start(self) -> float:
        return f32(-math.inf if self.described.rule == "gguf range" else 0)

    @property
    def absmax_of_zeros(self) -> float:
        return f32(ABSMAX_OF_ZEROS if self.described.rule == "floored absmax" else 0)

    @property
    def _combine(self) -> Callable[[Any, Any], Any]:
        return add if self._sums else exact.maximum_or_nan

    @property
    def _reduction(self) -> Reduction:
        return Reduction(self._combine, FLOAT64 if self._sums else FLOAT32, self.team)

    @property
    def _fit(self) -> Callable[..., Fit]:
        return _FITS[self.described.rule]


@device
def _absmax(rule: Rule, summary: Registers, size: int, overall: float) -> Fit:
    absmax = rule.absmax_of_zeros if summary[0] == f32(0) else summary[0]
    word = rule.stored(rule.per_level(absmax))
    if not rule.halves:
        word = u32(word + u32((word < COARSE_SCALE_BITS) & (absmax > f32(0))))
        word = u32(word - u32(math.isinf(exact.multiply(rule.scale.value(word), f32(rule.format.largest)))))
    return word, 0, rule.scale.value(word), f32(0)


@device
def _range(rule: Rule, summary: Registers, size: int, overall: float) -> Fit:
    word = rule.stored(rule.per_level(exact.add(summary[0], summary[1])))
    step = rule.scale.value(word)
    point = minimum(exact.divide_by_known(summary[1], step, exact.inverse(step)), f32(rule.format.largest))
    rounded = exact.add(point if step > f32(0) else f32(0), f32(UNITS))
    return word, reinterpret(rounded, u32), step, rounded - f32(UNITS)


@device
def _two_levels(rule: Rule, summary: Registers, size: int, overall: float) -> Fit:
    wanted = registers(4, f32)
    fill(wanted, 4, 0)
    if overall > f32(0):
        wanted[0] = minimum(exact.divide(rule.per_level(summary[0]), overall), f32(LARGEST_E4M3))
    word = u32(_E4M3.pack(wanted) if overall == overall else u32(FP8_NAN))
    return word, 0, exact.multiply(_E4M3_NUMBER.value(word), overall), f32(0)


@device
def _power_of_two(rule: Rule, summary: Registers, size: int, overall: float) -> Fit:
    exponent = max(u32(reinterpret(summary[0], u32) >> 23) - E2M1_EXPONENT, 0)
    word = u32(exponent if summary[0] < _INFINITY else _E8M0_NAN)
    return word, 0, rule.scale.value(word), f32(0)


@device
def _mean(rule: Rule, summary: Registers, size: int, overall: float) -> Fit:
    step = _finite(f32(summary[0] / f64(size)))
    return reinterpret(step, u32), 0, step, f32(0)


@device
def _gguf_symmetric(rule: Rule, summary: Registers, size: int, overall: float) -> Fit:
    step = _finite(rule.per_level(summary[0]))
    return _as_float16(step), 0, step, f32(0)


@device
def _gguf_range(rule: Rule, summary: Registers, size: int, overall: float) -> Fit:
    step = _finite(rule.per_level(exact.magnitude(exact.add(summary[0], summary[1]))))
    least = exact.negate(summary[1]) if step == step else f32(0)
    return _as_float16(step), _as_float16(least), step, least


_FITS: dict[str | None, Callable[..., Fit]] = {
    "absmax": _absmax,
    "floored absmax": _absmax,
    "range": _range,
    "two levels": _two_levels,
    "power of two": _power_of_two,
    "mean": _mean,
    "gguf absmax": _gguf_symmetric,
    "gguf extreme": _gguf_symmetric,
    "gguf range": _gguf_range,
}
