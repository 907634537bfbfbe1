"""The statistics of a row that each formula needs, and how those of a row's splits combine.

A formula has three steps. `reduce` turns a split's values, in place, into a form that cannot overflow, and returns
their statistics. `combine` merges the statistics of a row's splits. `normalize` turns the values into results.

The formulas that take an `axis` can also stream values that a thread does not hold. `extend_max` finds the one that
sets `row_max`, `term` gives each one's part of `row_sum`, and `gain` and `result` normalize them.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.compiler.language import Registers, Static, device, registers, reinterpret, unrolled
from numbakern.nn.norm_softmax.plans import STATS_FIELDS, RowSplits
from numbakern.ptx import arithmetic, exact
from numbakern.ptx.arithmetic import LOG2_E, exp2
from numbakern.tiles.elements import Elements, fill
from numbakern.tiles.group_shape import ThreadGroups
from numbakern.tiles.reductions import add
from numbakern.tiles.thread_groups import GroupReduce, group_and_rank


class Stats(NamedTuple):
    row_max: float
    """The largest value, or for `Moments` the power of two that is the unit of the other fields."""
    row_sum: float
    """The sum of the exponentials, or for `Moments` that of the squared deviations (Welford's M2)."""
    mean: float
    correction: float
    """The true mean is `mean + correction`, which holds twice the digits of one float."""


_exp_single, _exp_double = device(lambda x: exp2(x * LOG2_E)), device(lambda x: math.exp(x))
_fma_double = device(lambda a, b, c: a * b + c)
_max_double, _rsqrt_double = device(lambda a, b: max(a, b)), device(lambda x: 1.0 / math.sqrt(x))


def _exp_coefficients() -> tuple[float, ...]:
    """Of the polynomial of degree 11 that is nearest exp on ±ln(2) / 2, by Chebyshev economization. Highest first."""
    tail = np.polynomial.Polynomial([1 / math.factorial(n) for n in range(2, 20)])
    economized = tail.convert([-_LN2 / 2, _LN2 / 2], np.polynomial.Chebyshev).cutdeg(9)
    return (*map(float, economized.convert(kind=np.polynomial.Polynomial).coef[::-1]), 1.0, 1.0)


_LN2 = math.log(2)
_LN2_HIGH, _LN2_LOW = float.fromhex("0x1.62e42feep-1"), 1.9082149292705877e-10
"""Cody and Waite's split of ln(2): the product of the high part with an exponent is exact."""
_EXP_COEFFICIENTS = _exp_coefficients()
_ROUNDER = 1.5 * 2.0**52
"""Adding it rounds to an integer, which is then the low word of the sum."""


@device
def _exp_not_positive(x: float) -> float:
    """A float64 exp with no branch, so that an unrolled loop of them interleaves, and loads the coefficients once."""
    x = -746.0 if x < -746.0 else x
    rounded = _fma_double(x, 1 / _LN2, _ROUNDER)
    r = _fma_double(rounded - _ROUNDER, -_LN2_LOW, _fma_double(rounded - _ROUNDER, -_LN2_HIGH, x))
    p = _EXP_COEFFICIENTS[0]
    for i in unrolled(len(_EXP_COEFFICIENTS) - 1):
        p = _fma_double(p, r, _EXP_COEFFICIENTS[i + 1])
    # The power of two comes in two factors, so that a subnormal result is rounded once.
    return p * reinterpret(reinterpret(rounded, np.int64) + (1023 + 64) << 52, np.float64) * 2.0**-64


@device
def length_of_split(problem: RowSplits, split: int) -> int:
    return min(problem.width - split * problem.split_length, problem.split_length)


@dataclass(frozen=True)
class _Formula(Static):
    formula: str
    dtype: DType
    count: int
    """The values that each thread holds."""
    vec_size: int
    space: str
    """The state space in which `Stats` are stored."""

    @property
    def real(self) -> Any:
        return self.dtype.type

    @property
    def stats_io(self) -> Elements:
        return Elements(self.dtype, STATS_FIELDS, self.space)

    @device
    def read(self, address: int, index: int) -> Stats:
        fields = registers(STATS_FIELDS, self.real)
        self.stats_io.load(fields, address + index * self.stats_io.nbytes)
        return Stats(fields[0], fields[1], fields[2], fields[3])

    @device
    def write(self, address: int, index: int, stats: Stats) -> None:
        fields = registers(STATS_FIELDS, self.real)
        fields[0], fields[1], fields[2], fields[3] = stats
        self.stats_io.store(address + index * self.stats_io.nbytes, fields)

    @device
    def _combined_max(self, address: int, problem: RowSplits, groups: ThreadGroups) -> float:
        row_max, split = self.real(-math.inf), group_and_rank(groups)[1]
        while split < problem.splits:
            row_max = self._max(row_max, self.read(address, split).row_max)
            split += groups.size
        return self._reduce_max.all_reduce(groups, row_max, -math.inf, 0)

    @property
    def _single(self) -> bool:
        return self.dtype == dtypes.FLOAT32

    @property
    def _max(self) -> Callable[[float, float], float]:
        """The maximum may drop a NaN, which still reaches the sum."""
        return arithmetic.maximum if self._single else _max_double

    @property
    def _reduce_max(self) -> GroupReduce:
        return GroupReduce(self._max, self.dtype)

    @property
    def _reduce_sum(self) -> GroupReduce:
        return GroupReduce(add, self.dtype)


@dataclass(frozen=True)
class OnlineSoftmax(_Formula):
    """The formula of `softmax` and `log_softmax`. Splits i combine as in online softmax:

    row_max = max(row_max_i),    row_sum = sum(row_sum_i * exp(row_max_i - row_max))
    """

    partial: bool
    """Whether `combine` gets only some of a row's splits. Others may then have finite values where these have none."""

    padding = -math.inf

    @device
    def reduce(self, values: Registers, valid: Registers, length: int, groups: ThreadGroups, floor: float) -> Stats:
        row_max = values[0]
        for i in unrolled(self.count - 1):
            row_max = self._max(row_max, values[i + 1])
        row_max = self._reduce_max.all_reduce(groups, row_max, -math.inf, 0)
        base = self.real(0) if row_max == self.real(-math.inf) else row_max  # other splits may have finite values
        row_sum = self.real(0)
        for i in unrolled(self.count):
            p = self._exp(values[i] - base)
            values[i] = values[i] - base if self._logarithm else p
            row_sum += p
        return Stats(row_max, self._reduce_sum.all_reduce(groups, row_sum, 0, 1), self.real(0), self.real(0))

    @device
    def combine(self, address: int, problem: RowSplits, groups: ThreadGroups) -> Stats:
        row_max = self._combined_max(address, problem, groups)
        base = self.real(0) if self.partial and row_max == self.real(-math.inf) else row_max
        row_sum, split = self.real(0), group_and_rank(groups)[1]
        while split < problem.splits:
            stats = self.read(address, split)
            row_sum += stats.row_sum * self._exp(stats.row_max - base)
            split += groups.size
        return Stats(row_max, self._reduce_sum.all_reduce(groups, row_sum, 0, 1), self.real(0), self.real(0))

    @device
    def normalize(self, values: Registers, partial: Stats, row: Stats, width: int, floor: float) -> None:
        if self._logarithm:
            shift = partial.row_max - row.row_max - math.log(row.row_sum)
            for i in unrolled(self.count):
                values[i] += shift
        else:
            gain = self._exp(partial.row_max - row.row_max) / row.row_sum
            for i in unrolled(self.count):
                values[i] *= gain

    @device
    def normalize_whole(self, values: Registers, row: Stats, floor: float) -> None:
        """`normalize` for a thread that holds the whole row, which saves an exponential."""
        gain = self.gain(row, self.count, floor)
        for i in unrolled(self.count):
            values[i] = values[i] + gain if self._logarithm else values[i] * gain

    @device
    def extend_max(self, row_max: float, value: float) -> float:
        return self._max(row_max, value)

    @device
    def term(self, value: float, row_max: float) -> float:
        return self._streamed_exp(value - (self.real(0) if row_max == self.real(-math.inf) else row_max))

    @device
    def gain(self, row: Stats, width: int, floor: float) -> float:
        """For `log_softmax`, its logarithm."""
        return -math.log(row.row_sum) if self._logarithm else self.real(1) / row.row_sum

    @device
    def result(self, value: float, row: Stats, gain: float) -> float:
        return (value - row.row_max) + gain if self._logarithm else self._streamed_exp(value - row.row_max) * gain

    @property
    def _logarithm(self) -> bool:
        return self.formula == "log_softmax"

    @property
    def _exp(self) -> Callable[[float], float]:
        return _exp_single if self._single else _exp_double

    @property
    def _streamed_exp(self) -> Callable[[float], float]:
        return _exp_single if self._single else _exp_not_positive


@dataclass(frozen=True)
class Moments(_Formula):
    """The formula of `rms_norm`, `layer_norm` and `normalize`.

    Values are scaled by a power of two near the largest, which is exact, so their squares stay in range. The variance
    is that of the corrected two-pass algorithm: deviations from a first mean, less their own mean. Splits i of n_i
    values combine as in the parallel form of Welford's algorithm (Chan et al.):

    M2 = sum(M2_i + n_i * (mean_i - mean)²)
    """

    bounded: bool
    """Whether the values come from float16, whose squares are in range as they are."""

    padding = 0.0

    @device
    def reduce(self, values: Registers, valid: Registers, length: int, groups: ThreadGroups, floor: float) -> Stats:
        """`valid` has a flag for each vector of the values, which is 0 for padding."""
        unit, zero = self.real(1), self.real(0)
        if not self.bounded:
            absmax = self._max(floor, self._tiny)
            for i in unrolled(self.count):
                absmax = self.extend_max(absmax, values[i])
            absmax = min(self._reduce_max.all_reduce(groups, absmax, 0, 0), self._largest_unit)
            unit = reinterpret(self._bits(reinterpret(absmax, self._bits) & self._exponent_mask), self.real)
        scale, row_sum = self._inverse(unit), zero
        if not self._centred:
            for i in unrolled(self.count):
                values[i] *= scale
                row_sum += values[i] * values[i]
            return Stats(unit, self._reduce_sum.all_reduce(groups, row_sum, 0, 1), zero, zero)

        for i in unrolled(self.count):
            row_sum = self._fma(values[i], scale, row_sum)
        mean = self._reduce_sum.all_reduce(groups, row_sum, 0, 1) / self.real(length)
        deviations, m2 = zero, zero
        for i in unrolled(self.count):
            values[i] = self._fma(values[i], scale, -mean if valid[i // self.vec_size] else zero)
            deviations += values[i]
            m2 += values[i] * values[i]
        return self._corrected(unit, mean, deviations, m2, length, groups)

    @device
    def combine(self, address: int, problem: RowSplits, groups: ThreadGroups) -> Stats:
        unit, zero = self._combined_max(address, problem, groups), self.real(0)
        scale, mean = self._inverse(unit), zero
        if self._centred:
            split = group_and_rank(groups)[1]
            while split < problem.splits:
                stats = self.read(address, split)
                mean += stats.mean * (stats.row_max * scale) * self.real(length_of_split(problem, split))
                split += groups.size
            mean = self._reduce_sum.all_reduce(groups, mean, 0, 1) / self.real(problem.width)
        deviations, m2, split = zero, zero, group_and_rank(groups)[1]
        while split < problem.splits:
            stats = self.read(address, split)
            ratio = stats.row_max * scale
            m2 += stats.row_sum * ratio * ratio
            if self._centred:
                deviation = (stats.mean * ratio - mean) + stats.correction * ratio
                deviations += deviation * self.real(length_of_split(problem, split))
                m2 += deviation * deviation * self.real(length_of_split(problem, split))
            split += groups.size
        if self._centred:
            return self._corrected(unit, mean, deviations, m2, problem.width, groups)
        return Stats(unit, self._reduce_sum.all_reduce(groups, m2, 0, 1), zero, zero)

    @device
    def normalize(self, values: Registers, partial: Stats, row: Stats, width: int, floor: float) -> None:
        scale = self._inverse(row.row_max)
        ratio, least = partial.row_max * scale, floor * scale
        if self._euclidean:
            norm = math.sqrt(row.row_sum)
            gain = self.real(1) / (least if norm < least else norm)
        else:
            variance = row.row_sum / self.real(width) + least * least
            # Beside huge values `eps` underflows, yet it must still keep a constant row from 0 / 0.
            gain = self._rsqrt(self._tiny if variance < self._tiny and floor > self.real(0) else variance)
        shift = (partial.mean * ratio - row.mean) - row.correction
        for i in unrolled(self.count):
            values[i] = (values[i] * ratio + shift) * gain if self._centred else values[i] * (ratio * gain)

    @device
    def normalize_whole(self, values: Registers, row: Stats, floor: float) -> None:
        self.normalize(values, row, row, self.count, floor)

    @device
    def extend_max(self, absmax: float, value: float) -> float:
        return self._max(absmax, abs(value))

    @device
    def term(self, value: float, unit: float) -> float:
        scaled = value * self._inverse(unit)
        return scaled * scaled

    @device
    def gain(self, row: Stats, width: int, floor: float) -> float:
        """The result for a value of one unit."""
        values = registers(self.count, self.real)
        fill(values, self.count, 1)
        self.normalize(values, row, row, width, floor)
        return values[0]

    @device
    def result(self, value: float, row: Stats, gain: float) -> float:
        return value * self._inverse(row.row_max) * gain

    @device
    def _corrected(
        self, unit: float, mean: float, deviations: float, m2: float, count: int, groups: ThreadGroups
    ) -> Stats:
        sums = self._reduce_pair.all_reduce(groups, complex(deviations, m2), 0, 0)
        correction = sums.real / self.real(count)
        row_sum = sums.imag - correction * sums.real
        return Stats(unit, self.real(0) if row_sum < self.real(0) else row_sum, mean, correction)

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
    def _reduce_pair(self) -> GroupReduce:
        """Two sums share one barrier as the parts of a complex number."""
        return GroupReduce(add, dtypes.COMPLEX64 if self._single else dtypes.COMPLEX128)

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


def formula_for(
    formula: str,
    dtype: DType,
    count: int = 1,
    vec_size: int = 1,
    bounded: bool = False,
    space: str = "global",
    partial: bool = False,
) -> Any:
    """The formula for a thread that holds `count` values of float32 or float64, in vectors of `vec_size`."""
    if formula in ("softmax", "log_softmax"):
        return OnlineSoftmax(formula, dtype, count, vec_size, space, partial)
    return Moments(formula, dtype, count, vec_size, space, bounded)
