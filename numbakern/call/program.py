"""The launches of one call, recorded once for its shapes and then replayed with each call's addresses."""

import contextlib
import math
import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from numbakern.base.dtypes import DType
from numbakern.base.functions import faults_of
from numbakern.base.hardware import Hardware
from numbakern.base.integers import round_up
from numbakern.base.kernel_ref import Config, KernelRef
from numbakern.base.launch import Argument, Binary, Dimensions, Fault, Geometry, Pointer
from numbakern.base.options import Options
from numbakern.call.view import VECTOR_BYTES, View
from numbakern.compiler import cache
from numbakern.compiler.parameters import Arguments, argument_names
from numbakern.dispatch.kernel import Kernel
from numbakern.dispatch.selection import Choice, select
from numbakern.runtime import status
from numbakern.runtime import strides as arithmetic
from numbakern.runtime.device import Device, Launch
from numbakern.runtime.strides import Shape

_SCRATCH_ALIGNMENT = 256
_MOST_BLOCKS = (2**31 - 1, 65535, 65535)


class KernelLaunch(NamedTuple):
    """One launch of a kernel, before it is compiled and bound to a device."""

    source: cache.Request | Binary
    geometry: Geometry
    arguments: tuple[Any, ...]

    def binary(self) -> Binary:
        return self.source if isinstance(self.source, Binary) else cache.load(self.source)

    def bind(self, device: Device) -> Launch:
        binary = self.binary()
        if isinstance(self.arguments, Arguments):
            given = argument_names(self.arguments)
            assert given == binary.names, f"{binary.name} takes {binary.names}, not {given}"
        values = [*_flatten(self.arguments), *faults_of(binary.ptx)]
        assert len(values) == len(binary.parameters), f"{binary.name} takes {binary.parameters}, not {values}"
        checks = any(isinstance(value, Fault) for value in values)
        if checks:
            values = list(map(_behind_status_word, values))
        launch = device.bind(binary, self.geometry, list(map(_pack, binary.parameters, values)))
        if not checks:
            return launch

        def checking(addresses: Sequence[int], stream: int) -> int:
            word = device.status.for_launch()
            launch([word.address, *addresses], stream)
            return word.bit

        return checking


class Program:
    """What an op's `lower` writes to. Recording is pure: it needs no GPU, and compiles and allocates nothing."""

    def __init__(self, hardware: Hardware, options: Options, scratch_slot: int, name: str = "") -> None:
        self.hardware, self.options, self.name = hardware, options, name
        self.launches: list[KernelLaunch] = []
        self.choices: list[Choice] = []
        self.spans: list[slice] = []
        """The launches of each choice. They take in those of the choices that its kernel makes in turn."""
        self.scratch_bytes = 0
        self.before: list[KernelLaunch] = []
        self.after: list[KernelLaunch] = []
        self.temporary_bytes = 0
        """With `before` and `after`, the copies that overlap and `out` call for. Only `explain` fills them in."""
        self._scratch_slot, self._next_waits = scratch_slot, False

    def scratch(self, shape: Shape, dtype: DType, *, aligned_rows: bool = False) -> View:
        """Uninitialised memory for the length of the call. With `aligned_rows`, each row starts on 16 bytes."""
        padded = (*shape[:-1], round_up(shape[-1], VECTOR_BYTES // dtype.itemsize)) if aligned_rows else shape
        start = round_up(self.scratch_bytes, _SCRATCH_ALIGNMENT)
        self.scratch_bytes = start + max(math.prod(padded) * dtype.itemsize, 1)  # an empty view needs an address too
        return View(self._scratch_slot, shape, arithmetic.dense(padded, dtype.itemsize), dtype, start)

    @contextlib.contextmanager
    def reusing_scratch(self, start: int) -> Iterator[None]:
        """Lay the scratch taken in this block over all that was taken since `scratch_bytes` was `start`.

        Launches run in order, so that is safe if no launch from here on reads what lay there.
        """
        end, self.scratch_bytes = self.scratch_bytes, start
        yield
        self.scratch_bytes = max(self.scratch_bytes, end)

    def forgo_early_launch(self) -> None:
        """Have the next kernel launched only once the one before it has ended."""
        self._next_waits = True

    def scalar(self, index: int) -> Any:
        """The argument that is number `index` of a call's runtime scalars. They follow its addresses, last first."""
        return Pointer(-1 - index, 0)

    def fault(self, error: type[Exception], message: str) -> Any:
        """The `Address` argument with which `tiles.status.report` raises `error` at the host's next wait.

        `message` is fixed text that names the argument. Its fields `{value}` and `{limit}` come from the kernel.
        """
        return Fault(error, f"{self.name}: {message}" if self.name else message)

    def dispatch(self, kernels: Sequence[Kernel[Any, Any]], problem: Any, operands: Any) -> None:
        """Choose one of `kernels` for the problem, and record its launches."""
        choice = select(kernels, problem, self.hardware, self.options)
        place, first = len(self.choices), len(self.launches)
        self.choices.append(choice)
        self.spans.append(slice(first, first))
        choice.kernel.launch(self, problem, choice.config, operands)
        self.spans[place] = slice(first, len(self.launches))

    def launch(
        self,
        builder: KernelRef[Config] | Binary,
        config: Config,
        arguments: Arguments,
        *,
        grid: int | Shape,
        block: int | Shape,
        shared: int = 0,
        cluster: int = 1,
    ) -> None:
        """Record a launch of the kernel that `builder` builds from `config`. An empty grid does nothing.

        `arguments` is `Arguments(...)`, of numbers, addresses, tensor maps, faults and the kernel's own structs.
        """
        blocks = _dimensions(grid)
        if any(count > most for count, most in zip(blocks, _MOST_BLOCKS, strict=True)):
            raise ValueError(f"the arrays need a grid of {blocks} blocks; expected at most {_MOST_BLOCKS}")
        if 0 in blocks:
            return
        # What we compile waits for the previous kernel itself, so it may be launched before that one ends.
        early = isinstance(builder, KernelRef) and self.hardware.capability >= (9, 0) and not self._next_waits
        self._next_waits = False
        source = (
            cache.Request(builder, config, self.hardware.architecture) if isinstance(builder, KernelRef) else builder
        )
        self.launches.append(
            KernelLaunch(source, Geometry(blocks, _dimensions(block), shared, cluster, early), arguments)
        )


def _dimensions(extent: int | Shape) -> Dimensions:
    x, y, z, *_ = (*(extent if isinstance(extent, tuple) else (extent,)), 1, 1)
    return x, y, z


def _flatten(values: tuple[Any, ...]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, View):
            yield Pointer(value.slot, value.offset)
        elif isinstance(value, tuple) and not isinstance(value, Pointer):
            yield from _flatten(value)
        else:
            yield value


def _behind_status_word(value: Any) -> Any:
    """An argument of a launch whose buffer number 0 is the status word."""
    if isinstance(value, Fault):
        return Pointer(0, status.offset_of(value))
    return value._replace(slot=value.slot + 1) if isinstance(value, Pointer) and value.slot >= 0 else value


def _pack(code: str, value: Any) -> Argument:
    if isinstance(value, Pointer | bytes):
        return value
    if value is None:
        return bytes(struct.calcsize(code))
    try:
        return struct.pack("=" + code, value)
    except OverflowError:  # a float beyond float32 rounds to infinity, as in NumPy
        return struct.pack("=" + code, math.copysign(math.inf, value))
    except struct.error:
        raise ValueError(
            f"a length or scalar is {value!r}; expected one that fits {struct.calcsize(code)} bytes"
        ) from None
