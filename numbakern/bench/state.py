"""What a benchmark's function is given: its case's values, and the means to say what to time."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, NoReturn, overload

from numbakern.base.dtypes import as_dtype
from numbakern.base.hardware import Hardware
from numbakern.base.integers import as_shape
from numbakern.bench import inputs, peers
from numbakern.bench.checks import Check
from numbakern.bench.definition import Case, Target
from numbakern.bench.peers import Peer
from numbakern.bench.sampling import Launch, Launcher, Timer
from numbakern.bench.timing import check_mode
from numbakern.runtime import backends
from numbakern.runtime.array import Array


class Skipped(Exception):
    pass


class ExecCall(NamedTuple):
    """What `exec` or `report` was asked to time."""

    launcher: Launcher
    mode: str
    batched: bool = False
    reports: bool = False
    """Whether the callable times itself, and returns its samples."""


class State:
    """Set `flops`, `bytes`, `elements` and `target`, add peers and checks, and then call `exec` once."""

    def __init__(self, case: Case, on_exec: Callable[["State", ExecCall], None]) -> None:
        self.flops: float | None = None
        self.bytes: float | None = None
        """The fewest bytes that the call must read and write."""
        self.elements: float | None = None
        self.target: Target | None = case.benchmark.target
        self._case, self._values, self._on_exec = case, case.values, on_exec
        self._peers: list[Peer] = []
        self._checks: list[Check] = []
        self._arrays = 0
        self._executed = False

    def __getitem__(self, axis: str) -> Any:
        """This case's value of an axis."""
        if axis not in self._values:
            raise KeyError(f"axis is {axis!r}; expected one of {', '.join(self._values) or 'none'}")
        return self._values[axis]

    def extents(self, axis: str = "shape") -> tuple[int, ...]:
        """A value such as `"4096x512"`, as integers."""
        pieces = str(self[axis]).split("x")
        if not all(piece.isdecimal() for piece in pieces):
            raise ValueError(f"axis {axis} is {self[axis]!r}; expected lengths such as 4096x512")
        return tuple(map(int, pieces))

    @property
    def hardware(self) -> Hardware:
        """The card. Where there is none, reading this skips the case."""
        return backends.device().hardware or self.skip("it needs a GPU")

    def skip(self, why: str) -> NoReturn:
        """End the case here, with no measurement."""
        raise Skipped(why)

    def normal(self, shape: Any, dtype: Any, *, mean: float = 0.0, std: float = 1.0) -> Array:
        """A random array on the device. It differs from the case's other arrays, and is the same in every run."""
        return self._random(shape, dtype, False, std, mean)

    def uniform(self, shape: Any, dtype: Any, low: float = 0.0, high: float = 1.0) -> Array:
        """As `normal`, from `low` up to but not including `high`. The dtype may be an integer."""
        return self._random(shape, dtype, True, high - low, low)

    def _random(self, shape: Any, dtype: Any, uniform: bool, scale: float, shift: float) -> Array:
        self._arrays += 1
        return inputs.random_array(as_shape(shape), as_dtype("dtype", dtype), uniform, scale, shift, self._arrays)

    def peer(
        self,
        name: str,
        make: Callable[..., Callable[[], Any]],
        *,
        needs: str | Sequence[str] = (),
        tolerance: float | None = None,
        counts: bool = True,
        sync: bool = False,
    ) -> None:
        """Time what `make(*modules)` returns in turn with our call. `needs` names the modules to import.

        With a `tolerance`, our result must agree with the peer's. The ratio is to the fastest peer that `counts`.
        """
        modules = (needs,) if isinstance(needs, str) else tuple(needs)
        self._add(Peer(name, make, modules, counts=counts, sync=sync, tolerance=tolerance))

    def torch_peer(self, name: str, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> None:
        """A `peer` that is `function(torch, *arguments)`, with each `Array` among them as a tensor."""

        def make(torch: Any) -> Callable[[], Any]:
            return functools.partial(function, torch, *map(peers.to_torch, arguments))

        self.peer(name, make, needs="torch", **keywords)

    def copy_peer(self, *, counts: bool = True) -> None:
        """A peer that moves `state.bytes` at the rate of a large copy on the device."""
        self._add(Peer("copy", counts=counts))

    def limit(self, name: str, seconds: float) -> None:
        """A peer whose time is computed."""
        self._add(Peer(name, seconds=seconds))

    def limit_in_cycles(self, name: str, cycles: float) -> None:
        """A `limit` in cycles of the card's full clock."""
        if backends.backend() == "cuda":
            self.limit(name, cycles / self.hardware.clock)

    def _add(self, peer: Peer) -> None:
        self._require_unexecuted(f"the peer {peer.name}")
        if any(other.name == peer.name for other in self._peers):
            raise ValueError(f"name is {peer.name!r}; expected one that no other peer of the case has")
        self._peers.append(peer)

    def check(self, pair: Callable[[Any], tuple[Any, Any]], tolerance: float) -> None:
        """`pair(result)` returns `(got, want)`: some of our result, and its reference. `tolerance` is relative RMS."""
        self._require_unexecuted("a check")
        self._checks.append(Check(pair, tolerance))

    @overload
    def exec(
        self,
        fn: Callable[[Launch], Any],
        *,
        batched: bool | None = None,
        timer: Literal[False] = False,
        sync: bool = False,
        mode: str = "cold",
    ) -> None: ...
    @overload
    def exec(
        self,
        fn: Callable[[Launch, Timer], Any],
        *,
        batched: Literal[False] | None = None,
        timer: Literal[True],
        sync: bool = False,
        mode: str = "cold",
    ) -> None: ...
    def exec(
        self,
        fn: Callable[..., Any],
        *,
        batched: bool | None = None,
        timer: bool = False,
        sync: bool = False,
        mode: str = "cold",
    ) -> None:
        """Time `fn(launch)`, or with `timer=True` the part of `fn(launch, timer)` from its start to its stop.

        Cold samples are followed by batch samples if `batched`, which defaults to `not timer`. `sync` and `mode` are
        as in `measure`. What `fn` returns goes to the checks.
        """
        if not callable(fn):
            raise TypeError(f"fn is {fn!r}; expected a callable")
        check_mode(mode)
        if timer and (batched or mode in ("batch", "host")):
            setting = "batched is True" if batched else f"mode is {mode!r}"
            raise ValueError(f"{setting} with timer=True; expected single calls, as a batch has no start and stop")
        batched = (not timer if batched is None else batched) and mode == "cold"
        self._execute(ExecCall(Launcher(functools.partial(fn, Launch(0)), timer, sync), mode, batched))

    def report(self, take_samples: Callable[[], Sequence[float]]) -> None:
        """In place of `exec`, for what must time itself, as in another process. It returns samples in seconds."""
        self._execute(ExecCall(Launcher(take_samples), "wall", reports=True))

    def _execute(self, exec_call: ExecCall) -> None:
        self._require_unexecuted("a second exec")
        self._executed = True
        self._on_exec(self, exec_call)

    def _require_unexecuted(self, what: str) -> None:
        if self._executed:
            raise ValueError(f"{what} came after state.exec; expected one exec, at the end of the case")

    def _run(self) -> None:
        self._case.benchmark.function(self)
        if not self._executed:
            raise ValueError(f"{self._case.name} returned without calling state.exec or state.skip")


def run_benchmark(case: Case, on_exec: Callable[[State, ExecCall], None]) -> None:
    """Run a case's function, with `on_exec` in the place of its `exec`."""
    State(case, on_exec)._run()
