"""`default_rng` and its `Generator`, with NumPy's signatures."""

import math
import operator
import struct
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from numbakern.arrays.reductions.op import require
from numbakern.base import dtypes, options
from numbakern.base.dtypes import DType
from numbakern.base.functions import is_device_array
from numbakern.base.integers import as_shape
from numbakern.call.creation import asarray, zeros
from numbakern.inline.scalars import is_scalar
from numbakern.random.op import DRAW
from numbakern.random.params import Draw
from numbakern.random.reference import argsort_in_place, first_distinct, scaled_wide
from numbakern.runtime.array import Array, host_view
from numbakern.runtime.backends import HOST
from numbakern.runtime.importing import adopt
from numbakern.scans.prefix.op import cummax

_FLOATS = (dtypes.FLOAT64, dtypes.FLOAT32)
_UINT64 = np.dtype(np.uint64)
_LEAST_DRAWS = 1 << 15
"""From this size on, the `numpy` back end finds a sample's repeats with a hash table, and sorts keys in place."""
_AS_DOUBLES, _AS_INT64 = struct.Struct("dd"), struct.Struct("qq")


def default_rng(seed: Any = None, *, device: int | None = None) -> "Generator":
    """A generator whose results are `Array`s on GPU number `device`, by default the current one.

    `seed` is an integer, a sequence of them or a `np.random.SeedSequence`. With None it comes from the system.

    >>> print(nk.random.default_rng(0).random(3))
    [0.01406704 0.25776725 0.47156538]
    >>> print(np.random.Generator(np.random.Philox(0)).random(3))
    [0.01406704 0.25776725 0.47156538]
    """
    return seed if isinstance(seed, Generator) else Generator(seed, device=device)


class Generator:
    """A stream of random numbers. Its position lives on the device, so each replay of a graph draws new ones.

    `size` is a shape, and None gives a 0-d `Array`, or the shape of the parameters if they are arrays.

    >>> rng = nk.random.default_rng(0)
    >>> rng.normal([0, 100], 2, size=(5, 2)).shape
    (5, 2)
    """

    def __init__(self, seed: Any = None, *, device: int | None = None) -> None:
        self._seeds = seed if isinstance(seed, np.random.SeedSequence) else np.random.SeedSequence(seed)
        self._key = self._seeds.generate_state(2, np.uint64).view(np.int64).tolist()
        self._position = zeros((), np.int64, device=device)

    def __repr__(self) -> str:
        return "numbakern.random.Generator(Philox)"

    def spawn(self, n_children: int) -> list["Generator"]:
        """Generators that are independent of this one and of each other.

        >>> len(nk.random.default_rng(0).spawn(3))
        3
        """
        return [Generator(seeds, device=self._position.device) for seeds in self._seeds.spawn(n_children)]

    def random(self, size: Any = None, dtype: Any = np.float64, out: Any = None) -> Any:
        """Uniform in [0, 1), in float64 or float32.

        >>> print(nk.random.default_rng(0).random(2, np.float32))
        [0.13562292 0.01406699]
        """
        return self._standard("uniform", size, dtype, out)

    def standard_normal(self, size: Any = None, dtype: Any = np.float64, out: Any = None) -> Any:
        """Normal with mean 0 and variance 1, in float64 or float32.

        >>> round(float(nk.random.default_rng(0).standard_normal(100_000).std()), 1)
        1.0
        """
        return self._standard("normal", size, dtype, out)

    def standard_exponential(
        self, size: Any = None, dtype: Any = np.float64, method: str = "zig", out: Any = None
    ) -> Any:
        """Exponential with mean 1, in float64 or float32. Every `method` inverts the distribution function.

        >>> round(float(nk.random.default_rng(0).standard_exponential(100_000).mean()), 1)
        1.0
        """
        return self._standard("exponential", size, dtype, out)

    def uniform(self, low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Any:
        """Uniform in [low, high).

        >>> print(nk.random.default_rng(0).uniform(10, 20, 2))
        [10.14067036 12.57767246]
        """
        low = self._real(low)
        scale = self._real(high) - low
        _check(abs(scale) < math.inf, OverflowError, "high - low is not finite; expected a range that float64 holds")
        return self._scaled("uniform", low, scale, size, "high is less than low; expected it to be at least low")

    def normal(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
        """Normal with mean `loc` and standard deviation `scale`.

        >>> round(float(nk.random.default_rng(0).normal(5, 2, 100_000).mean()), 1)
        5.0
        """
        return self._scaled("normal", self._real(loc), self._real(scale), size)

    def lognormal(self, mean: Any = 0.0, sigma: Any = 1.0, size: Any = None) -> Any:
        """`exp(normal(mean, sigma))`.

        >>> bool(nk.random.default_rng(0).lognormal(size=100).min() > 0)
        True
        """
        negative = "sigma is negative; expected 0 or more"
        return np.exp(self._scaled("normal", self._real(mean), self._real(sigma), size, negative))

    def exponential(self, scale: Any = 1.0, size: Any = None) -> Any:
        """Exponential with mean `scale`.

        >>> round(float(nk.random.default_rng(0).exponential(3, 100_000).mean()), 1)
        3.0
        """
        return self._scaled("exponential", 0.0, self._real(scale), size)

    def integers(
        self, low: Any, high: Any = None, size: Any = None, dtype: Any = np.int64, endpoint: bool = False
    ) -> Any:
        """Uniform in [low, high), or [low, high] with `endpoint`. With no `high`, they are from 0 to `low`.

        >>> print(nk.random.default_rng(0).integers(1, 7, 5))
        [1 2 3 1 6]
        """
        dtype = dtypes.as_dtype("dtype", dtype, (*dtypes.INTEGERS, dtypes.BOOL))
        least, most = (0, 1) if dtype == dtypes.BOOL else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        bounds = (0, low) if high is None else (low, high)
        low, high = (int(bound) if is_scalar(bound) else self._whole(bound) for bound in bounds)
        shape = _shape(size, low, high)
        if math.prod(shape):
            _check(low >= least, ValueError, f"low is out of bounds for {dtype}; expected at least {least}")
            _check(high <= most + (not endpoint), ValueError, f"high is out of bounds for {dtype}")
            _check(low <= high if endpoint else low < high, ValueError, "low >= high; expected a range of integers")
        if type(low) is int and type(high) is int:
            count = high - low + bool(endpoint)
            draw = Draw("integers" if count <= 2**32 else "wide_integers", dtype)
            return self._draw(draw, shape, ((bound + 2**63) % 2**64 - 2**63 for bound in (low, count)))

        # In uint64, a count of 2⁶⁴ wraps to 0
        low, high = (np.uint64(x % 2**64) if type(x) is int else x.astype(_UINT64) for x in (low, high))
        count, words = high - low + int(bool(endpoint)), self._words((2, *shape))
        return (np.where(count == 0, words[0], scaled_wide(words[0], words[1], count)) + low).astype(dtype)

    def permutation(self, x: Any, axis: int = 0) -> Any:
        """A copy of `x` in a random order along `axis`. An integer stands for `arange(x)`.

        >>> print(np.sort(nk.random.default_rng(0).permutation(5)))
        [0 1 2 3 4]
        """
        if isinstance(x, int | np.integer):
            keys = self._words((max(int(x), 0),))
            if not _has_host_values(keys):
                return np.argsort(keys)
            argsort_in_place(host_view(keys))
            return keys.view(np.int64)
        x = self._array(x)
        return np.take(x, self.permutation(x.shape[normalize_axis_index(axis, x.ndim, "axis")]), axis)

    def shuffle(self, x: Any, axis: int = 0) -> None:
        """Put an array, or a list, in a random order along `axis`.

        >>> x = nk.asarray([1, 2, 3])
        >>> nk.random.default_rng(0).shuffle(x)
        >>> print(np.sort(x))
        [1 2 3]
        """
        if isinstance(x, list):
            normalize_axis_index(axis, 1, "axis")
            x[:] = [x[i] for i in np.asarray(self.permutation(len(x)))]
        elif isinstance(x, np.ndarray):
            order = self.permutation(x.shape[normalize_axis_index(axis, x.ndim, "axis")])
            x[...] = np.take(x, np.asarray(order), axis)
        elif is_device_array(x):
            asarray(x)[...] = self.permutation(x, axis)
        else:
            raise TypeError(f"x is a {type(x).__name__}; expected an array or a list, which can be changed in place")

    def choice(
        self, a: Any, size: Any = None, replace: bool = True, p: Any = None, axis: int = 0, shuffle: bool = True
    ) -> Any:
        """A sample along `axis` of `a`, with probabilities `p`. An integer stands for `arange(a)`.

        The sample is in a random order, whatever `shuffle` is.

        >>> print(nk.random.default_rng(0).choice([10, 20, 30], 4, p=[0, 1, 0]))
        [20 20 20 20]
        """
        a = a if is_scalar(a) else self._array(a)
        is_count, shape = not np.ndim(a), _shape(size)
        if is_count and np.result_type(a).kind not in "iu":
            raise ValueError(f"a is {a!r}; expected an array or an integer")
        population = operator.index(a) if is_count else a.shape[normalize_axis_index(axis, a.ndim, "axis")]
        count = math.prod(shape)
        if count > (max(population, 0) * count if replace else max(population, 0)):
            raise ValueError(f"a has {population} members; expected enough for a sample of {count}")
        if p is not None:
            chosen = self._weighted(self._array(p), population, count, replace)
        elif replace:
            chosen = self.integers(population, size=count)
        else:
            chosen = self._distinct(population, count)
        return chosen.reshape(shape) if is_count else np.take(a, chosen.reshape(shape), axis)

    def _distinct(self, population: int, count: int) -> Any:
        """Unless it is most of them, a sample is the first distinct ones of enough draws.

        Those have `expected` distinct ones on average. By McDiarmid's inequality, the odds of too few are under 2⁻¹⁹⁰.
        """
        expected = count + 12 * math.sqrt(count) + 128
        if 4 * expected > 3 * population:
            return self.permutation(population)[:count].copy()
        draws = self.integers(population, size=math.ceil(-population * math.log1p(-expected / population)))
        if _has_host_values(draws):
            return self._array(first_distinct(host_view(draws), population, count))
        order = np.argsort(draws, stable=True)
        ordered = draws[order]
        order[1:] += draws.size * (ordered[1:] == ordered[:-1])  # a repeat goes to the end
        return draws[np.sort(order)[:count]]

    def _weighted(self, p: Array, population: int, count: int, replace: bool) -> Any:
        if p.shape != (population,):
            raise ValueError(f"p has shape {p.shape}; expected ({population},), a probability for each member of a")
        tolerance = math.sqrt(np.finfo(p.dtype if p.dtype.kind == "f" else np.float64).eps)
        p = p.astype(np.float64, copy=False)
        _check(p >= 0, ValueError, "p holds a negative number or NaN; expected probabilities")
        _check(abs(p.sum() - 1) <= tolerance, ValueError, "p does not sum to 1; expected probabilities that do")
        if replace:
            # A parallel scan rounds out of order, so its sums must be made to rise only where p is not 0
            bounds = cummax(np.where(p > 0, np.cumsum(p), 0))
            return np.searchsorted(bounds / bounds[-1], self.random(count), side="right")
        _check(np.count_nonzero(p) >= count, ValueError, "p has too few that are not 0; expected one for each sample")
        # The first to arrive, of exponential clocks with rates p (Efraimidis and Spirakis, 2006)
        return np.argsort(np.log(self.standard_exponential(population)) - np.log(p))[:count].copy()

    def _array(self, value: Any, dtype: DType | None = None) -> Array:
        return asarray(value, dtype, device=self._position.device)

    def _real(self, value: Any) -> Any:
        return float(value) if is_scalar(value) else self._array(value, dtypes.FLOAT64)

    def _whole(self, value: Any) -> Array:
        array = self._array(value)
        return array if array.dtype.kind in "iu" else array.astype(np.int64)

    def _words(self, shape: tuple[int, ...]) -> Array:
        return self._draw(Draw("integers", _UINT64), shape, (0, 0))

    def _standard(self, distribution: str, size: Any, dtype: Any, out: Any) -> Any:
        dtype = dtypes.as_dtype("dtype", dtype, _FLOATS)
        if out is not None and (found := adopt("out", out).dtype) != dtype:  # a cast could round up to 1
            raise TypeError(f"out has dtype {found}; expected {dtype}, which is the dtype argument")
        shape = np.shape(out) if size is None and out is not None else _shape(size)
        return self._draw(Draw(distribution, dtype), tuple(shape), (0, 0), out)

    def _scaled(
        self,
        distribution: str,
        shift: Any,
        scale: Any,
        size: Any,
        negative: str = "scale is negative; expected 0 or more",
    ) -> Any:
        shape = _shape(size, shift, scale)
        _check((scale >= 0) | (scale != scale), ValueError, negative)
        if type(shift) is float and type(scale) is float:
            bits = _AS_INT64.unpack(_AS_DOUBLES.pack(shift, scale))
            return self._draw(Draw(distribution, dtypes.FLOAT64, scaled=True), shape, bits)
        values = self._standard(distribution, shape, dtypes.FLOAT64, None)
        values *= scale
        values += shift
        return values

    def _draw(self, draw: Draw, shape: tuple[int, ...], shift_and_scale: Any, out: Any = None) -> Any:
        scalars = (*self._key, *shift_and_scale)
        return DRAW.apply((self._position,), (("draw", draw), ("shape", shape)), out, None, scalars)


def _has_host_values(draws: Array) -> bool:
    """Whether NumPy may read them now, and they are enough for that to pay."""
    return draws._storage.device is HOST and draws.size >= _LEAST_DRAWS and options.current.get().capture is None


def _check(condition: Any, error: type[Exception], message: str) -> None:
    """A condition on the GPU is not waited for."""
    if isinstance(condition, Array):
        require(condition, error, message)
    elif not condition:
        raise error(message)


def _shape(size: Any, *parameters: Any) -> tuple[int, ...]:
    common = np.broadcast_shapes(*(each.shape for each in parameters if isinstance(each, Array)))
    shape = common if size is None else as_shape(size)
    if min(shape, default=0) < 0 or np.broadcast_shapes(common, shape) != shape:
        raise ValueError(f"size is {size}; expected a shape that the parameters, of shape {common}, broadcast to")
    return shape
