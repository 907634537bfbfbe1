"""What each formula needs to know about a row, and how that is put together from pieces of the row.

A statistic has three steps. `measure` turns a piece's values, in place, into a form that cannot overflow, and
summarises them. `merge` combines the summaries of a row's pieces. `finish` turns the values into results.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.compiler.language import Registers, Static, device, registers, reinterpret, unrolled
from numbakern.compiler.parameters import I32, I64
from numbakern.nn.rows.plans import SUMMARY_FIELDS
from numbakern.ptx import arithmetic, exact
from numbakern.ptx.arithmetic import LOG2_E, exp2
from numbakern.tiles.elements import Elements
from numbakern.tiles.reductions import add
from numbakern.tiles.teams import TeamReduction, Teams, place


class Extent(NamedTuple):
    rows: I64
    width: I64
    pieces: I32
    length: I32
    """Of each piece but the last."""


class Summary(NamedTuple):
    peak: float
    """The largest value, or for `Moments` the power of two that is the unit of the other fields."""
    total: float
    """Of the exponentials, or of the squared deviations."""
    centre: float
    drift: float
    """The mean is `centre + drift`, which holds twice the digits of one float."""


_exp_single, _exp_double = device(lambda x: exp2(x * LOG2_E)), device(lambda x: math.exp(x))
_fma_double = device(lambda a, b, c: a * b + c)
_larger_double, _rsqrt_double = device(lambda a, b: max(a, b)), device(lambda x: 1.0 / math.sqrt(x))


@device
def piece_length(extent: Extent, piece: int) -> int:
    return min(extent.width - piece * extent.length, extent.length)


@dataclass(frozen=True)
class _Statistic(Static):
    formula: str
    dtype: DType
    count: int
    """Of the values in each thread."""
    run: int
    space: str
    """Where summaries are kept."""

    @property
    def real(self) -> Any:
        return self.dtype.type

    @property
    def summaries(self) -> Elements:
        return Elements(self.dtype, SUMMARY_FIELDS, self.space)

    @device
    def read(self, address: int, index: int) -> Summary:
        fields = registers(SUMMARY_FIELDS, self.real)
        self.summaries.load(fields, address + index * self.summaries.nbytes)
        return Summary(fields[0], fields[1], fields[2], fields[3])

    @device
    def write(self, address: int, index: int, summary: Summary) -> None:
        fields = registers(SUMMARY_FIELDS, self.real)
        fields[0], fields[1], fields[2], fields[3] = summary
        self.summaries.store(address + index * self.summaries.nbytes, fields)

    @device
    def _merged_peak(self, address: int, extent: Extent, teams: Teams) -> float:
        peak, piece = self.real(-math.inf), place(teams)[1]
        while piece < extent.pieces:
            peak = self._larger(peak, self.read(address, piece).peak)
            piece += teams.size
        return self._maximum.over(teams, peak, -math.inf, 0)

    @property
    def _single(self) -> bool:
        return self.dtype == dtypes.FLOAT32

    @property
    def _larger(self) -> Callable[[float, float], float]:
        """It may drop a NaN, which still reaches the total."""
        return arithmetic.maximum if self._single else _larger_double

    @property
    def _maximum(self) -> TeamReduction:
        return TeamReduction(self._larger, self.dtype)

    @property
    def _sum(self) -> TeamReduction:
        return TeamReduction(add, self.dtype)


@dataclass(frozen=True)
class Exponentials(_Statistic):
    """For `softmax` and `log_softmax`."""

    padding = -math.inf

    @device
    def measure(self, values: Registers, live: Registers, length: int, teams: Teams, floor: float) -> Summary:
        peak = values[0]
        for i in unrolled(self.count - 1):
            peak = self._larger(peak, values[i + 1])
        peak = self._maximum.over(teams, peak, -math.inf, 0)
        base = self.real(0) if peak == self.real(-math.inf) else peak  # other pieces may have finite values
        total = self.real(0)
        for i in unrolled(self.count):
            power = self._exp(values[i] - base)
            values[i] = values[i] - base if self._logarithm else power
            total += power
        return Summary(peak, self._sum.over(teams, total, 0, 1), self.real(0), self.real(0))

    @device
    def merge(self, address: int, extent: Extent, teams: Teams) -> Summary:
        peak = self._merged_peak(address, extent, teams)
        total, piece = self.real(0), place(teams)[1]
        while piece < extent.pieces:
            part = self.read(address, piece)
            total += part.total * self._exp(part.peak - peak)
            piece += teams.size
        return Summary(peak, self._sum.over(teams, total, 0, 1), self.real(0), self.real(0))

    @device
    def finish(self, values: Registers, own: Summary, whole: Summary, width: int, floor: float) -> None:
        if self._logarithm:
            shift = own.peak - whole.peak - math.log(whole.total)
            for i in unrolled(self.count):
                values[i] += shift
        else:
            gain = self._exp(own.peak - whole.peak) / whole.total
            for i in unrolled(self.count):
                values[i] *= gain

    @property
    def _logarithm(self) -> bool:
        return self.formula == "log_softmax"

    @property
    def _exp(self) -> Callable[[float], float]:
        return _exp_single if self._single else _exp_double


@dataclass(frozen=True)
class Moments(_Statistic):
    """For `rms_norm`, `layer_norm` and `normalize`.

    Values are scaled by a power of two near the largest, which is exact, so their squares stay in range. The variance
    is that of the corrected two-pass algorithm: deviations from a first mean, less their own mean.
    """

    bounded: bool
    """Whether the values come from float16, whose squares are in range as they are."""

    padding = 0.0

    @device
    def measure(self, values: Registers, live: Registers, length: int, teams: Teams, floor: float) -> Summary:
        """`live` has a flag for each run of the values, which is 0 for padding."""
        unit, zero = self.real(1), self.real(0)
        if not self.bounded:
            peak = self._larger(floor, self._tiny)
            for i in unrolled(self.count):
                peak = self._larger(peak, abs(values[i]))
            peak = min(self._maximum.over(teams, peak, 0, 0), self._largest_unit)
            unit = reinterpret(self._bits(reinterpret(peak, self._bits) & self._exponent_mask), self.real)
        scale, total = self._inverse(unit), zero
        if not self._centred:
            for i in unrolled(self.count):
                values[i] *= scale
                total += values[i] * values[i]
            return Summary(unit, self._sum.over(teams, total, 0, 1), zero, zero)

        for i in unrolled(self.count):
            total = self._fma(values[i], scale, total)
        centre = self._sum.over(teams, total, 0, 1) / self.real(length)
        deviations, squares = zero, zero
        for i in unrolled(self.count):
            values[i] = self._fma(values[i], scale, -centre if live[i // self.run] else zero)
            deviations += values[i]
            squares += values[i] * values[i]
        return self._corrected(unit, centre, deviations, squares, length, teams)

    @device
    def merge(self, address: int, extent: Extent, teams: Teams) -> Summary:
        unit, zero = self._merged_peak(address, extent, teams), self.real(0)
        scale, centre = self._inverse(unit), zero
        if self._centred:
            piece = place(teams)[1]
            while piece < extent.pieces:
                part = self.read(address, piece)
                centre += part.centre * (part.peak * scale) * self.real(piece_length(extent, piece))
                piece += teams.size
            centre = self._sum.over(teams, centre, 0, 1) / self.real(extent.width)
        deviations, squares, piece = zero, zero, place(teams)[1]
        while piece < extent.pieces:
            part = self.read(address, piece)
            ratio = part.peak * scale
            squares += part.total * ratio * ratio
            if self._centred:
                deviation = (part.centre * ratio - centre) + part.drift * ratio
                deviations += deviation * self.real(piece_length(extent, piece))
                squares += deviation * deviation * self.real(piece_length(extent, piece))
            piece += teams.size
        if self._centred:
            return self._corrected(unit, centre, deviations, squares, extent.width, teams)
        return Summary(unit, self._sum.over(teams, squares, 0, 1), zero, zero)

    @device
    def finish(self, values: Registers, own: Summary, whole: Summary, width: int, floor: float) -> None:
        scale = self._inverse(whole.peak)
        ratio, least = own.peak * scale, floor * scale
        if self._euclidean:
            norm = math.sqrt(whole.total)
            gain = self.real(1) / (least if norm < least else norm)
        else:
            variance = whole.total / self.real(width) + least * least
            # Beside huge values `eps` underflows, yet it must still keep a constant row from 0 / 0.
            gain = self._rsqrt(self._tiny if variance < self._tiny and floor > self.real(0) else variance)
        shift = (own.centre * ratio - whole.centre) - whole.drift
        for i in unrolled(self.count):
            values[i] = (values[i] * ratio + shift) * gain if self._centred else values[i] * (ratio * gain)

    @device
    def _corrected(
        self, unit: float, centre: float, deviations: float, squares: float, count: int, teams: Teams
    ) -> Summary:
        sums = self._paired_sum.over(teams, complex(deviations, squares), 0, 0)
        drift = sums.real / self.real(count)
        total = sums.imag - drift * sums.real
        return Summary(unit, self.real(0) if total < self.real(0) else total, centre, drift)

    @device
    def _inverse(self, power_of_two: float) -> float:
        bits = reinterpret(power_of_two, self._bits)
        return reinterpret(self._bits(self._one - bits + self._one), self.real)

    @property
    def _centred(self) -> bool:
        return self.formula == "layer_norm"

    @property
    def _euclidean(self) -> bool:
        return self.formula == "normalize"

    @property
    def _paired_sum(self) -> TeamReduction:
        """Two sums share one barrier as the parts of a complex number."""
        return TeamReduction(add, dtypes.COMPLEX64 if self._single else dtypes.COMPLEX128)

    @property
    def _fma(self) -> Callable[[float, float, float], float]:
        """Left to itself, the compiler shares a product between two sums, which takes an instruction more."""
        return exact.fma if self._single else _fma_double

    @property
    def _rsqrt(self) -> Callable[[float], float]:
        return arithmetic.rsqrt if self._single else _rsqrt_double

    @property
    def _bits(self) -> Any:
        return np.int32 if self._single else np.int64

    @property
    def _one(self) -> int:
        return int(self.real(1).view(self._bits))

    @property
    def _exponent_mask(self) -> int:
        return int(self.real(math.inf).view(self._bits))

    @property
    def _tiny(self) -> Any:
        return np.finfo(self.dtype).tiny

    @property
    def _largest_unit(self) -> Any:
        return 1 / self._tiny


def statistic_for(
    formula: str, dtype: DType, count: int = 1, run: int = 1, bounded: bool = False, space: str = "global"
) -> Any:
    """For a thread that holds `count` values of float32 or float64, in runs of `run`."""
    if formula in ("softmax", "log_softmax"):
        return Exponentials(formula, dtype, count, run, space)
    return Moments(formula, dtype, count, run, space, bounded)
