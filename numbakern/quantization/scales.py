"""Device code that reduces a group's statistics and finds its scale, as the rules of `reference.py` do."""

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
    u32,
    unrolled,
)
from numbakern.ptx import exact, pairs
from numbakern.ptx.arithmetic import fast_divmod, minimum
from numbakern.ptx.convert import pack_float16
from numbakern.quantization.formats import (
    ABSMAX_OF_ZEROS,
    COARSE_SCALE_BITS,
    E2M1_EXPONENT,
    FP8_NAN,
    LARGEST_E4M3,
    Format,
)
from numbakern.quantization.params import QTensor
from numbakern.quantization.plans import REDUCTION_SMEM
from numbakern.quantization.small_floats import MAGIC, Float8
from numbakern.quantization.storage import Constant, ScaleType
from numbakern.tiles.elements import Elements, fill
from numbakern.tiles.reductions import Reduction, add
from numbakern.tiles.shared import SharedMemory
from numbakern.tiles.status import report

_NAN, _INFINITY = f32(math.nan), f32(math.inf)
_FLOAT16_NAN, _E8M0_NAN = 0x7E00, 0xFF
_E4M3, _E4M3_NUMBER, _FLOAT32_NUMBER = Float8(FP8_E4M3), ScaleType(FP8_E4M3), ScaleType(FLOAT32)
_smem = SharedMemory(REDUCTION_SMEM)
_SINGLES = Elements(FLOAT32)

Fit = tuple[int, int, float, float]
"""The bits of a group's scale and of its zero, then the values of both that `encoder.Encoder` takes."""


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
class ScaleRule(Static):
    """Finds the scale of a group that so many neighbouring `threads` share.

    `stats` is 8 bytes in `registers(2, value)`: the float64 sum of the magnitudes, the absmax, or the maximum and the
    negated minimum. For "gguf extreme" it is the first value of the largest magnitude, and one thread must see the
    whole group as one vector. Padding with zeros changes no statistics but those of "gguf range".
    """

    described: Format
    threads: int
    elements: Elements = _SINGLES
    """The vectors that `update` is given."""

    @property
    def value(self) -> Any:
        return f64 if self._sums else f32

    @device
    def init(self, stats: Registers) -> None:
        fill(stats, 2, self._start)

    @device
    def update(self, stats: Registers, words: Registers, vectors: int) -> None:
        """Add `vectors` of `elements`, as they were fetched."""
        values = registers(self.elements.count, f32)
        if self._in_pairs and architecture() >= 86:
            self._update_pairs(stats, words, vectors * self.elements.words)
        else:
            for vector in unrolled(vectors):
                self.elements.unpack(values, part(words, vector * self.elements.words))
                self._update_values(stats, values, self.elements.count)
        if self._signed:
            self.elements.unpack(values, words)
            largest = stats[0]
            for i in unrolled(self.elements.count):
                value = values[self.elements.count - 1 - i]
                stats[0] = value if exact.magnitude(value) == largest else stats[0]

    @device
    def _update_pairs(self, stats: Registers, words: Registers, count: int) -> None:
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
                stats[0] = exact.maximum_or_nan(stats[0], values[i])
                stats[1] = exact.maximum_or_nan(stats[1], exact.negate(values[2 + i]))
        else:
            self._update_values(stats, values, 2)

    @device
    def _update_values(self, stats: Registers, values: Registers, count: int) -> None:
        for i in unrolled(count):
            if self._sums:
                stats[0] += f64(exact.magnitude(values[i]))
            elif self._two_sided:
                stats[0] = exact.maximum_or_nan(stats[0], values[i])
                stats[1] = exact.maximum_or_nan(stats[1], exact.negate(values[i]))
            else:
                stats[0] = exact.maximum_or_nan(stats[0], exact.magnitude(values[i]))

    @device
    def merge(self, stats: Registers, other: Registers) -> None:
        for i in unrolled(1 + self._two_sided):
            stats[i] = self._combine(stats[i], other[i])

    @device
    def all_reduce(self, stats: Registers) -> None:
        """Merge the statistics of the group's threads. If they are several warps, a kernel may do so only once."""
        for i in unrolled(1 + self._two_sided):
            stats[i] = self._reduction.in_block(stats[i], _smem.partials(i))

    @device
    def extremes(self, stats: Registers) -> tuple[float, float]:
        """How far above and below zero a group's values go, if its statistics are their extremes."""
        return f32(stats[0]), f32(stats[1 if self._two_sided else 0])

    @device
    def fetch_global_scale(self, q: QTensor, row: int) -> float:
        if self.format.global_scale:
            return _FLOAT32_NUMBER.value(_FLOAT32_NUMBER.fetch(q.global_scale, fast_divmod(row, q.matrix_rows)[0]))
        return f32(1)

    @device
    def finalize(
        self, stats: Registers, size: int, global_scale: float, q: QTensor, group: int, leader: bool, too_large: int
    ) -> Any:
        """The scale and the zero of a group of `size` elements.

        The `leader` thread stores them, and reports `too_large` if finite values overflow them.
        """
        scale_bits, zero_bits, scale, zero = self._fit(self, stats, size, global_scale)
        if leader:
            self.scale.put(q.scales, group, scale_bits)
            if self.format.has_zeros:
                self._zero.put(q.zeros, group, zero_bits)
            if self.halves:
                lost = _beyond_float16(scale_bits) or (self._has_minimum and _beyond_float16(zero_bits))
                above, below = self.extremes(stats)
                if lost and math.isfinite(above) and math.isfinite(below):
                    report(too_large, 0, 0)
        return scale, zero

    @device
    def stored(self, scale: float) -> int:
        """The bits of a scale, with one NaN for all that are not finite."""
        if self.halves:
            word = pack_float16(scale, f32(0))
            return u32(u32(_FLOAT16_NAN) if _beyond_float16(word) else word)
        return reinterpret(_finite(scale), u32)

    @device
    def over_largest(self, extent: float) -> float:
        return exact.divide(extent, f32(self.format.largest))

    @property
    def format(self) -> Any:
        return Constant(self.described)

    @property
    def scale(self) -> ScaleType:
        return ScaleType(self.described.scale)

    @property
    def _zero(self) -> ScaleType:
        return ScaleType(self.described.zeros_dtype)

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
        return Reduction(self._combine, FLOAT64 if self._sums else FLOAT32, self.threads)

    @property
    def _fit(self) -> Callable[..., Fit]:
        return _FITS[self.described.rule]


@device
def _absmax(rule: ScaleRule, stats: Registers, size: int, global_scale: float) -> Fit:
    absmax = rule.absmax_of_zeros if stats[0] == f32(0) else stats[0]
    word = rule.stored(rule.over_largest(absmax))
    if not rule.halves:
        word = u32(word + u32((word < COARSE_SCALE_BITS) & (absmax > f32(0))))
        word = u32(word - u32(math.isinf(exact.multiply(rule.scale.value(word), f32(rule.format.largest)))))
    return word, 0, rule.scale.value(word), f32(0)


@device
def _range(rule: ScaleRule, stats: Registers, size: int, global_scale: float) -> Fit:
    word = rule.stored(rule.over_largest(exact.add(stats[0], stats[1])))
    scale = rule.scale.value(word)
    point = minimum(exact.divide_by_known(stats[1], scale, exact.inverse(scale)), f32(rule.format.largest))
    rounded = exact.add(point if scale > f32(0) else f32(0), f32(MAGIC))
    return word, reinterpret(rounded, u32), scale, rounded - f32(MAGIC)


@device
def _two_levels(rule: ScaleRule, stats: Registers, size: int, global_scale: float) -> Fit:
    wanted = registers(4, f32)
    fill(wanted, 4, 0)
    if global_scale > f32(0):
        wanted[0] = minimum(exact.divide(rule.over_largest(stats[0]), global_scale), f32(LARGEST_E4M3))
    word = u32(_E4M3.pack(wanted) if global_scale == global_scale else u32(FP8_NAN))
    return word, 0, exact.multiply(_E4M3_NUMBER.value(word), global_scale), f32(0)


@device
def _power_of_two(rule: ScaleRule, stats: Registers, size: int, global_scale: float) -> Fit:
    exponent = max(u32(reinterpret(stats[0], u32) >> 23) - E2M1_EXPONENT, 0)
    word = u32(exponent if stats[0] < _INFINITY else _E8M0_NAN)
    return word, 0, rule.scale.value(word), f32(0)


@device
def _mean(rule: ScaleRule, stats: Registers, size: int, global_scale: float) -> Fit:
    scale = _finite(f32(stats[0] / f64(size)))
    return reinterpret(scale, u32), 0, scale, f32(0)


@device
def _gguf_symmetric(rule: ScaleRule, stats: Registers, size: int, global_scale: float) -> Fit:
    scale = _finite(rule.over_largest(stats[0]))
    return _as_float16(scale), 0, scale, f32(0)


@device
def _gguf_range(rule: ScaleRule, stats: Registers, size: int, global_scale: float) -> Fit:
    scale = _finite(rule.over_largest(exact.magnitude(exact.add(stats[0], stats[1]))))
    least = exact.negate(stats[1]) if scale == scale else f32(0)
    return _as_float16(scale), _as_float16(least), scale, least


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
