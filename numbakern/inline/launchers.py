"""`parallel_for` and `@nk.kernel`, and the launch shapes that `cuda_kernel` shares with the latter."""

import functools
import itertools
import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import numpy as np

from numbakern.base import options
from numbakern.base.axes import as_integer
from numbakern.base.fifo_cache import FifoCache
from numbakern.base.functions import UserFunction, current
from numbakern.base.hardware import Hardware
from numbakern.base.integers import ceil_div, round_up
from numbakern.base.launch import Binary, Geometry, Pointer
from numbakern.call.op import Planned
from numbakern.call.program import KernelLaunch
from numbakern.compiler import cache, host, sources
from numbakern.inline import wrappers
from numbakern.inline.arguments import UserArguments, describe
from numbakern.inline.plans import THREADS
from numbakern.runtime.device import Device, Launch

_COMPILER = "numbakern.compiler.user.gpu"
_WARP = 32
_MOST_BLOCKS, _MOST_THREADS = (2**31 - 1, 65535, 65535), (1024, 1024, 64)
_BLOCK_THREADS, _BLOCK_REGISTERS, _REGISTER_GRAIN = 1024, 1 << 16, 8
_LAUNCH_DEFAULTS: tuple[Any, ...] = (None, 0)  # the stream, and the shared memory

_binaries: FifoCache[tuple[Any, ...], Binary] = FifoCache(512)


def parallel_for(n: int, body: Callable[..., Any], /, *args: Any, stream: Any = None) -> None:
    """Call `body(i, *args)` for each `i` in `range(n)`, in parallel and in no order.

    `args` are arrays, scalars, None, and tuples or named tuples of these. The body may write any array that is not
    read-only. NumPy arrays are copied to the GPU and back, so a call with one waits.

    >>> def square(i, y):
    ...     y[i] = i * i
    >>> y = nk.empty(4, int)
    >>> nk.parallel_for(4, square, y); y
    Array([0, 1, 4, 9])
    """
    n = n if type(n) is int else as_integer("n", n)
    if not 0 <= n <= _MOST_BLOCKS[0] * THREADS:
        raise ValueError(f"n is {n}; expected a count from 0 to {_MOST_BLOCKS[0] * THREADS}")
    function = current("body", body if type(body) is FunctionType else wrappers.python_function("body", body))
    function.require_arguments(1 + len(args))
    count, values = int(n), _with_defaults(function, (int(n), *args))
    names = function.function.__code__.co_varnames[: len(values)]
    arguments = UserArguments(values, names)
    device = arguments.device()
    if device.hardware is None and options.current.get().hardware is None:
        if options.current.get().explaining:
            raise Planned(None)
        if options.current.get().capture is None and arguments.hosted:
            arguments = UserArguments(values, names, in_place=True)
        if count:
            arguments.launch(device, (function.digest, count), lambda _: _HostStep(function, arguments, names), stream)
    elif count:

        def plan(hardware: Hardware) -> KernelLaunch:
            # Smaller blocks spread a short loop over every multiprocessor.
            threads = min(THREADS, round_up(ceil_div(count, hardware.multiprocessors), _WARP))
            geometry = Geometry((ceil_div(count, threads), 1, 1), (threads, 1, 1))
            return _step(THREADS, function, arguments, names, geometry, hardware)

        arguments.launch(device, (function.digest, count), plan, stream)


class Launchable(ABC):
    """`kernel[grid, block](*args)`, or as in Numba `kernel[grid, block, stream, shared_bytes](*args)`."""

    name: str

    @abstractmethod
    def _launch(self, geometry: Geometry, args: tuple[Any, ...], stream: Any) -> None: ...

    def __getitem__(self, shape: tuple[Any, ...]) -> Callable[..., None]:
        if not isinstance(shape, tuple) or not 2 <= len(shape) <= 4:
            raise TypeError(f"the launch is [{shape!r}]; expected [grid, block] or [grid, block, stream, shared_bytes]")
        grid, block, default_stream, shared = shape + _LAUNCH_DEFAULTS[len(shape) - 2 :]
        geometry = _geometry(
            tuple(grid) if type(grid) is list else grid, tuple(block) if type(block) is list else block, shared
        )

        def launch(*args: Any, stream: Any = default_stream) -> None:
            self._launch(geometry, args, stream)

        return launch

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError(f"{self.name} was called with no launch shape; expected `{self.name}[grid, block](...)`")

    def _refuse_host(self) -> ValueError:
        return ValueError(
            f"the back end is numpy; expected cuda or an emulator, since {self.name} is written for blocks of threads. "
            "nk.parallel_for and nk.elementwise run on every back end."
        )


class PythonKernel(Launchable):
    def __init__(self, function: Any) -> None:
        self.py_func = wrappers.python_function("function", function)
        functools.update_wrapper(self, self.py_func)
        self.name = self.py_func.__name__

    def __reduce__(self) -> tuple[Any, ...]:
        return PythonKernel, (wrappers.for_pickling(self),)

    def _launch(self, geometry: Geometry, args: tuple[Any, ...], stream: Any) -> None:
        function = current(self.name, self.py_func)
        function.require_arguments(len(args))
        values = _with_defaults(function, args)
        names = self.py_func.__code__.co_varnames[: len(values)]
        arguments = UserArguments(values, names)
        device = arguments.device()
        if device.hardware is None and options.current.get().hardware is None:
            raise self._refuse_host()
        if 0 not in geometry.grid:
            plan = functools.partial(_step, None, function, arguments, names, geometry)
            arguments.launch(device, (function.digest, geometry), plan, stream)


def kernel(function: Callable[..., Any], /) -> PythonKernel:
    """A Numba-CUDA kernel on numbakern's cache and launcher: `k[grid, block](*args, stream=None)`.

    It takes what `parallel_for` does, and may call plain Python functions. It needs `cuda` or an emulator.

    >>> from numba import cuda
    >>> @nk.kernel
    ... def count(x):
    ...     x[cuda.grid(1)] = cuda.grid(1)
    >>> x = np.zeros(4, np.int32)
    >>> with nk.options(backend="emulator:sm_90"):  # or on a GPU
    ...     count[2, 2](x)
    >>> x
    array([0, 1, 2, 3], dtype=int32)
    """
    return PythonKernel(function)


def _with_defaults(function: UserFunction, values: tuple[Any, ...]) -> tuple[Any, ...]:
    missing = function.function.__code__.co_argcount - len(values)
    return (*values, *function.function.__defaults__[-missing:]) if missing else values


@functools.lru_cache(maxsize=1024, typed=True)
def _geometry(grid: Any, block: Any, shared: Any) -> Geometry:
    blocks, threads = _dimensions("grid", grid, 0, _MOST_BLOCKS), _dimensions("block", block, 1, _MOST_THREADS)
    if math.prod(threads) > _BLOCK_THREADS:
        raise ValueError(f"block is {block!r}; expected at most {_BLOCK_THREADS} threads")
    if not isinstance(shared, int | np.integer) or shared < 0:
        raise ValueError(f"shared_bytes is {shared!r}; expected a number of bytes")
    return Geometry(blocks, threads, int(shared))


def _dimensions(name: str, value: Any, least: int, most: tuple[int, ...]) -> tuple[int, int, int]:
    try:
        extents = [operator.index(extent) for extent in (value if isinstance(value, tuple) else (value,))]
    except TypeError:
        raise TypeError(f"{name} is {value!r}; expected an integer, or a tuple of up to three") from None
    x, y, z, *_ = (*extents, 1, 1, 1)
    if not 1 <= len(extents) <= 3 or not all(least <= n <= top for n, top in zip((x, y, z), most, strict=True)):
        raise ValueError(f"{name} is {value!r}; expected one to three lengths, from {least} up to {most}")
    return x, y, z


def require_fit(binary: Binary, geometry: Geometry, hardware: Hardware) -> None:
    """Raise for a block that the card cannot hold, in place of the driver's bare refusal."""
    resources, threads = binary.resources, math.prod(geometry.block)
    most = _BLOCK_REGISTERS // round_up(max(resources.registers, 1), _REGISTER_GRAIN) // _WARP * _WARP
    if threads > most:
        raise ValueError(
            f"block has {threads} threads; expected at most {most}, at {resources.registers} registers each"
        )
    if geometry.shared_bytes > (room := hardware.shared_per_block - resources.static_shared_bytes):
        raise ValueError(f"shared_bytes is {geometry.shared_bytes}; expected at most {room} on the {hardware.name}")


def _flattened(arguments: UserArguments, names: Sequence[str]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """The arguments' kinds, and the parameters that they become."""
    slots = itertools.count()
    described = [describe(name, node, slots) for name, node in zip(names, arguments.layout, strict=True)]
    return tuple(kind for kind, _ in described), tuple(value for _, flat in described for value in flat)


class _HostStep:
    """The loop of `parallel_for` on the `numpy` back end, in place of a `KernelLaunch`."""

    def __init__(self, function: UserFunction, arguments: UserArguments, names: Sequence[str]) -> None:
        kinds, self._parameters = _flattened(arguments, names)
        self.source = host.load("parallel_for", function, kinds)

    def bind(self, device: Device) -> Launch:
        run = self.source.run
        return lambda slots, stream: run([slots[x.slot] if type(x) is Pointer else x for x in self._parameters])


def _step(
    threads: int | None,
    function: UserFunction,
    arguments: UserArguments,
    names: Sequence[str],
    geometry: Geometry,
    hardware: Hardware,
) -> KernelLaunch:
    """`threads` is the most in a block of `parallel_for`, and None for a whole kernel."""
    kinds, parameters = _flattened(arguments, names)
    key = function, kinds, hardware.architecture, threads

    def compile_afresh() -> Binary:
        from numbakern.compiler.user.gpu import compile_body

        return compile_body(*key)

    binary = _binaries.get(key) or _binaries.remember(
        key, cache.stored(f"{key!r} {sources.digest(_COMPILER)}", compile_afresh, lambda: sources.unchanged(_COMPILER))
    )
    require_fit(binary, geometry, hardware)
    return KernelLaunch(binary, geometry._replace(early=hardware.capability >= (9, 0)), parameters)
