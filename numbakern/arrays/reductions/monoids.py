"""The term, the monoid and the finish of each reduction, as device functions that both kernels call.

A state is a tuple of fields, all of the accumulator's type. Functions also take one that lies in registers.

    sum_and_count   (Σ x, n)
    scaled_prod     (m, e) for a product m 2ᵉ, so that no partial product overflows or vanishes before the whole does
    moments         (n, pivot, mean - pivot, Σ |x - mean|²)

Moments merge by the parallel form of Welford's algorithm, that of Chan, Golub and LeVeque. With δ = mean_b - mean_a:

    n = n_a + n_b        mean = mean_a + δ n_b / n        M₂ = M₂_a + M₂_b + |δ|² n_a n_b / n

The pivot is the first element, and the mean is kept as its distance from that. So δ is accurate to the data's spread
rather than to their size, and a mean far above the spread costs no digits.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from numbakern.arrays.reductions.params import LARGEST_EXPONENT, Constants, Reduction, monoid_of, neutral_element
from numbakern.base.dtypes import DType
from numbakern.compiler.language import device, i32, registers, unrolled
from numbakern.ptx.arithmetic import reciprocal
from numbakern.tiles.elements import Elements, scalar
from numbakern.tiles.exponents import Exponents
from numbakern.tiles.reductions import add, larger
from numbakern.tiles.status import report

Function = Callable[..., Any]
State = tuple[Any, ...]

smaller = device(lambda first, second: first if first < second or first != first else second)


class Monoid(NamedTuple):
    identity: State
    single: Function
    """`single(value)` is the state of one term."""
    merge: Function


def at_most(dtype: DType) -> Function:
    """`a <= b`, which is false for NaN. As in NumPy, complex numbers are ordered by their real parts first."""
    if dtype.kind != "c":
        return device(lambda a, b: a <= b)
    return device(lambda a, b: (a == a) & (b == b) & ((a.real < b.real) | (a.real == b.real) & (a.imag <= b.imag)))


def _dot(dtype: DType) -> Function:
    """The real part of `a * conj(b)`."""
    return device((lambda a, b: a.real * b.real + a.imag * b.imag) if dtype.kind == "c" else lambda a, b: a * b)


def _of_one_field(dtype: DType, identity: Any, combine: Function) -> Monoid:
    kind = dtype.type
    return Monoid((kind(identity),), device(lambda value: (value,)), device(lambda a, b: (kind(combine(a[0], b[0])),)))


def _extreme(name: str, dtype: DType) -> Monoid:
    is_max, is_at_most = name.endswith("max"), at_most(dtype)
    wins = device(lambda a, b: is_at_most(b, a) if is_max else is_at_most(a, b))
    identity = neutral_element(name.removeprefix("arg"), dtype)
    if name.startswith("nan"):
        return _of_one_field(dtype, identity, device(lambda a, b: a if wins(a, b) | (b != b) else b))
    if dtype.kind == "c":
        return _of_one_field(dtype, identity, device(lambda a, b: a if wins(a, b) | (a != a) else b))
    return _of_one_field(dtype, identity, larger if is_max else smaller)


def _sum_and_count(dtype: DType) -> Monoid:
    zero, one = dtype.type(0), dtype.type(1)
    return Monoid((zero, zero), device(lambda value: (value, one)), device(lambda a, b: (a[0] + b[0], a[1] + b[1])))


def _scaled_prod(dtype: DType) -> Monoid:
    kind, exponents = dtype.type, Exponents(dtype)

    @device
    def single(value: Any) -> State:
        mantissa, exponent = exponents.frexp(value)
        return mantissa, kind(exponent)

    @device
    def merge(a: State, b: State) -> State:
        mantissa, exponent = single(a[0] * b[0])
        return mantissa, a[1] + b[1] + exponent

    return Monoid((kind(1), kind(0)), single, merge)


def _moments(dtype: DType) -> Monoid:
    kind, real, exponents, dot = dtype.type, np.finfo(dtype).dtype.type, Exponents(dtype), _dot(dtype)
    inverse = reciprocal if real is np.float32 else device(lambda n: 1 / n)
    zero, one = kind(-0.0), kind(1)  # adding -0 changes nothing, so the compiler drops it

    @device
    def merge(a: State, b: State) -> State:
        n_a, n_b = a[0].real, b[0].real
        n, pivot = n_a + n_b, a[1] if n_a else b[1]
        delta = (b[1] - pivot) + (b[2] - a[2])
        step = exponents.times(delta, n_b * inverse(n if n else real(1)))
        return kind(n), pivot, a[2] + step, kind(a[3].real + b[3].real + dot(exponents.times(step, n_a), delta))

    return Monoid((zero,) * 4, device(lambda value: (one, value, zero, zero)), merge)


@functools.cache
def _monoid(name: str, dtype: DType) -> Monoid:
    if name in ("sum", "wrapping_prod"):
        return _of_one_field(dtype, 0, add) if name == "sum" else _of_one_field(dtype, 1, device(lambda a, b: a * b))
    if name.endswith(("max", "min")):
        return _extreme(name, dtype)
    return {"sum_and_count": _sum_and_count, "scaled_prod": _scaled_prod, "moments": _moments}[name](dtype)


def _term(reduction: Reduction) -> Function:
    """`term(value, p)`, in the accumulator's type."""
    kind, is_complex, dot = reduction.accumulator.type, reduction.source.kind == "c", _dot(reduction.source)
    widened = device((lambda z: z) if is_complex else lambda x: kind(x))
    magnitude = device((lambda z: kind(math.hypot(z.real, z.imag))) if is_complex else lambda x: abs(kind(x)))
    terms: dict[str, Function] = {
        "nonzero": lambda value, p: kind(bool(value)),
        "magnitude": lambda value, p: magnitude(value),
        "square": lambda value, p: kind(dot(widened(value), widened(value))),
        "power": lambda value, p: math.pow(magnitude(value), p),
    }
    return device(terms.get(reduction.term, lambda value, p: kind(value)))


def _require(state: State, constants: Constants) -> bool:
    if state[0] != constants.elements:
        report(constants.fault, 0, 0)
    return True


def _finish(name: str, dtype: DType) -> Function:
    """`finish(state, constants)`."""
    kind = dtype.type
    if dtype.kind in "iu":
        counting: dict[str, Function] = {
            "any": lambda state, constants: state[0] != 0,
            "all": lambda state, constants: state[0] == constants.elements,
            "require": _require,
        }
        return device(counting.get(name, lambda state, constants: state[0]))
    real, exponents, skips_nan = np.finfo(dtype).dtype.type, Exponents(dtype), name.startswith("nan")
    zero, nan, limit = real(0), real(np.nan), real(LARGEST_EXPONENT)
    # Numba's complex division ends the thread on a zero divisor.
    over = device((lambda z, n: complex(z.real / n, z.imag / n)) if dtype.kind == "c" else lambda x, n: x / n)

    @device
    def variance(state: State, constants: Constants) -> Any:
        freedom, mean = state[0].real - scalar(constants.parameter, kind).real, state[1] + state[2]
        if mean - mean != zero or (skips_nan and freedom <= zero):
            return nan
        return state[3].real / (freedom if freedom > zero else zero)

    finishes: dict[str, Function] = {
        "mean": lambda state, constants: over(state[0], real(constants.elements)),
        "nanmean": lambda state, constants: over(state[0], state[1].real),
        "norm": lambda state, constants: math.sqrt(state[0]),
        "p_norm": lambda state, constants: math.pow(state[0], real(1) / scalar(constants.parameter, kind)),
        "prod": lambda state, constants: exponents.ldexp(state[0], i32(max(min(state[1].real, limit), -limit))),
        **dict.fromkeys(("var", "nanvar"), lambda state, constants: variance(state, constants)),
        **dict.fromkeys(("std", "nanstd"), lambda state, constants: math.sqrt(variance(state, constants))),
    }
    return device(finishes.get(name, lambda state, constants: state[0]))


class MapReduce(NamedTuple):
    """The device functions of one pass."""

    identity: State
    state_of: Function
    """`state_of(value, constants)`, for one element of the source."""
    merge: Function
    store: Function
    """`store(address, state, constants)` finishes a state, or leaves it whole for a later pass."""


def map_reduce(reduction: Reduction) -> MapReduce:
    kind, monoid = reduction.accumulator.type, _monoid(monoid_of(reduction.name), reduction.accumulator)
    identity, single, term, skips_nan = monoid.identity, monoid.single, _term(reduction), reduction.term == "skip_nan"
    fields, keeps_state = len(identity), reduction.result.names is not None
    out_io = Elements(reduction.accumulator, fields) if keeps_state else Elements(reduction.result)
    finish = _finish(reduction.name, reduction.accumulator)

    @device
    def state_of(value: Any, constants: Constants) -> State:
        state = single(term(value, scalar(constants.parameter, kind)))
        if skips_nan:
            return state if value == value else identity
        return state

    @device
    def store(address: int, state: State, constants: Constants) -> None:
        if keeps_state:
            values = registers(fields, kind)
            for i in unrolled(fields):
                values[i] = state[i]
            out_io.store(address, values)
        else:
            out_io.write(address, finish(state, constants))

    return MapReduce(identity, state_of, monoid.merge, store)
