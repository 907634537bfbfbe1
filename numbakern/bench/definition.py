"""A benchmark: a function of a `State`, with its axes and its target. Each choice of the axes' values is a case."""

import itertools
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, overload

import numpy as np

Body = Callable[[Any], None]
Value = int | float | str

_MOST_VALUES = 10_000
_LARGEST_EXPONENT = 62
_OVERRIDE = re.compile(r"\s*(\w+)\s*(\[pow2\])?\s*=(.+)", re.DOTALL)


def powers_of_two(first: int, last: int, step: int = 1) -> tuple[int, ...]:
    """An axis from `2**first` to `2**last`, both included.

    >>> nk.bench.powers_of_two(4, 8, 2)
    (16, 64, 256)
    """
    if not 0 <= first <= last <= _LARGEST_EXPONENT or step < 1:
        raise ValueError(
            f"first, last and step are {first}, {last} and {step}; "
            f"expected 0 <= first <= last <= {_LARGEST_EXPONENT} and a positive step"
        )
    return tuple(1 << exponent for exponent in range(first, last + 1, step))


def as_axis(name: str, given: Iterable[Any]) -> tuple[Value, ...]:
    """Distinct values of one type: integers, floats, strings or booleans."""
    if not isinstance(name, str) or not name.isidentifier():
        raise ValueError(f"an axis is called {name!r}; expected an identifier")
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise TypeError(f"axis {name} is {given!r}; expected a list of values")
    values = [value.item() if isinstance(value, np.generic) else value for value in given]
    kinds = {type(value) for value in values}
    if kinds == {int, float}:
        values = [float(value) for value in values]
    elif kinds not in ({int}, {float}, {str}, {bool}):
        raise TypeError(f"axis {name} is {values!r}; expected one or more integers, floats, strings or booleans")
    if float in kinds and not all(map(math.isfinite, values)):
        raise ValueError(f"axis {name} is {values!r}; expected finite numbers")
    return tuple(dict.fromkeys(values))


def split_list(text: str) -> list[str]:
    """The items of `a,b`, also as people type it: `a, b,` or `["a", "b"]`."""
    text = text.strip()
    if text[:1] + text[-1:] in ("[]", "()", "{}"):
        text = text[1:-1]
    return [item for piece in text.split(",") if (item := piece.strip().strip("'\""))]


class Override(NamedTuple):
    """`name=1,2`, `name=first:last[:step]`, or either with `[pow2]` after the name, to give exponents."""

    name: str
    exponents: bool
    text: str

    @classmethod
    def parse(cls, text: str) -> "Override":
        match = _OVERRIDE.fullmatch(text)
        if match is None:
            raise ValueError(f"--axis is {text!r}; expected name=1,2, name=first:last[:step] or name[pow2]=10:20")
        return cls(match[1], bool(match[2]), match[3])

    def values(self, kind: type) -> tuple[Value, ...]:
        """The values, read as the type that the axis has."""
        if self.exponents and kind is not int:
            raise ValueError(f"axis {self.name} holds {kind.__name__} values; [pow2] expects an axis of integers")
        try:
            values = [value for piece in split_list(self.text) for value in _expand(piece, kind)]
            if not values:
                raise ValueError(self.text)
        except (ValueError, OverflowError):
            raise ValueError(
                f"axis {self.name} is {self.text!r}; expected {kind.__name__} values, "
                f"or a rising range first:last[:step] of at most {_MOST_VALUES}"
            ) from None
        return as_axis(self.name, [powers_of_two(value, value)[0] for value in values] if self.exponents else values)


def _expand(piece: str, kind: type) -> list[Any]:
    if kind is bool:
        return [bool(("false", "true").index(piece.lower()))]
    if kind is str or ":" not in piece:
        return [kind(piece)]
    first, last, step = map(kind, piece.split(":") + ["1"] * (piece.count(":") == 1))
    count = math.floor(round((last - first) / step, 9)) + 1 if step > 0 else 0
    if not 0 < count <= _MOST_VALUES:
        raise ValueError(piece)
    return [round(first + index * step, 12) for index in range(count)]


@dataclass(frozen=True)
class Target:
    """Ratios of the best peer's time to ours: the least that is acceptable, and what is aimed for."""

    row: str
    floor: float
    goal: float
    worst: tuple[float, float] | None = None
    """The floor and goal of a set's worst case. With these, `floor` and `goal` are for the set's geomean."""


@dataclass(frozen=True, eq=False)
class Benchmark:
    """What `@benchmark` makes of a function."""

    name: str
    function: Body
    axes: dict[str, tuple[Value, ...]]
    target: Target | None = None
    tunable: bool = True

    @property
    def built_in(self) -> bool:
        """The library's own benchmarks allow a dry run, and are too large for the CPU even to set up."""
        return self.function.__module__.startswith("numbakern.")

    def cases(self, overrides: Sequence[Override] = ()) -> list["Case"]:
        axes = dict(self.axes)
        for name, values in self.axes.items():
            if given := [value for each in overrides if each.name == name for value in each.values(type(values[0]))]:
                axes[name] = as_axis(name, given)
        return [Case(self, dict(zip(axes, values, strict=True))) for values in itertools.product(*axes.values())]


class Case(NamedTuple):
    benchmark: Benchmark
    values: dict[str, Value]

    @property
    def name(self) -> str:
        return case_name(self.benchmark.name, self.values)


def case_name(benchmark: str, values: Mapping[str, Value]) -> str:
    """A name such as `gemm.float32[shape=4096x4096x4096]`. Saved results and asv's history are matched by it."""
    listed = ",".join(f"{name}={value}" for name, value in values.items())
    return f"{benchmark}[{listed}]" if listed else benchmark


@overload
def benchmark(function: Body, /) -> Benchmark: ...
@overload
def benchmark(
    *,
    axes: Mapping[str, Iterable[Value]] | None = None,
    name: str | None = None,
    target: Target | None = None,
    tunable: bool = True,
) -> Callable[[Body], Benchmark]: ...
def benchmark(
    function: Body | None = None,
    /,
    *,
    axes: Mapping[str, Iterable[Value]] | None = None,
    name: str | None = None,
    target: Target | None = None,
    tunable: bool = True,
) -> Any:
    """Make a benchmark of `function(state)`. It is run once for each combination of the values of `axes`.

    `name` defaults to `module.function`. `numbakern tune` leaves out a benchmark that is not `tunable`.

    >>> @nk.bench.benchmark(axes={"n": [1000, 2000]}, name="relu")
    ... def relu(state):
    ...     x = state.normal((state["n"],), np.float32)
    ...     state.exec(lambda launch: nk.relu(x))
    >>> [case.name for case in relu.cases()]
    ['relu[n=1000]', 'relu[n=2000]']
    """
    if not isinstance(axes, Mapping | None):
        raise TypeError(f"axes is {axes!r}; expected a dictionary from names to lists of values")
    if not isinstance(target, Target | None):
        raise TypeError(f"target is {target!r}; expected a Target")
    checked = {axis: as_axis(axis, values) for axis, values in (axes or {}).items()}

    def define(function: Body) -> Benchmark:
        if not callable(function):
            raise TypeError(f"function is {function!r}; expected a function of a State")
        full_name = name or f"{function.__module__.rpartition('.')[2]}.{function.__name__}"
        return Benchmark(full_name, function, checked, target, tunable)

    return define if function is None else define(function)
