"""A benchmark: a function of a `State`, with its axes and its target. Each choice of the axes' values is a case."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, overload

from numbakern.bench.axes import Override, Value, as_axis

Body = Callable[[Any], None]


@dataclass(frozen=True)
class Target:
    """Ratios of the best peer's time to ours: the least that is acceptable, and what is aimed for."""

    row: str
    floor: float
    goal: float
    worst: tuple[float, float] | None = None
    """Makes the cases with this target a set. `floor` and `goal` are then for its geomean, and these for its worst."""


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
        """The library's own can be rehearsed, and are too large for the CPU even to set up."""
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
    """Such as `gemm.float32[shape=4096x4096x4096]`. Saved results and asv's history are matched by it."""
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
