"""`cuda_kernel`."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from numbakern.base import dtypes, options
from numbakern.base.hardware import Hardware
from numbakern.base.launch import Binary, Geometry, Pointer
from numbakern.call.program import KernelLaunch
from numbakern.call.staged import write_changes
from numbakern.compiler import cache, cpp, sources
from numbakern.inline import scalars
from numbakern.inline.arguments import UserArguments, as_array, read_only, require_aligned
from numbakern.inline.launchers import Launchable, require_fit
from numbakern.runtime.array import Array
from numbakern.runtime.device import Device

_COMPILER = "numbakern.compiler.cpp"
_WHOLE_NUMBERS = (int, np.integer, np.bool_)


class CppKernel(Launchable):
    def __init__(self, source: str, name: str, flags: tuple[str, ...]) -> None:
        self.name, self._source, self._flags = name, source, flags
        self._binaries: dict[str, Binary] = {}
        self._parameters: list[cpp.Parameter] | None = None
        self._names: list[str] = []

    @functools.cached_property
    def _headers(self) -> str:
        return cpp.headers_digest(self._source, self._flags)

    def _binary(self, hardware: Hardware) -> Binary:
        if hardware.architecture not in self._binaries:
            request = self._source, self.name, self._flags, hardware.architecture
            identity = f"{request!r} {self._headers} {sources.digest(_COMPILER)}"
            binary = cache.stored(identity, lambda: cpp.compile_cpp(*request), lambda: sources.unchanged(_COMPILER))
            self._binaries[hardware.architecture] = binary
        return self._binaries[hardware.architecture]

    def _hardware(self, device: Device) -> Hardware:
        hardware = options.current.get().hardware or device.hardware
        if hardware is None:
            raise self._refuse_host()
        return hardware

    def _launch(self, geometry: Geometry, args: tuple[Any, ...], stream: Any) -> None:
        if self._parameters is None:  # they are the same for every card
            names = [f"argument {number}" for number in range(1, len(args) + 1)]
            found = cpp.parameters_of(self._binary(self._hardware(UserArguments(args, names).device())).ptx)
            self._names, self._parameters = [f"argument {number}" for number in range(1, len(found) + 1)], found
        if len(args) != len(self._parameters):
            raise TypeError(f"{self.name} was given {len(args)} arguments; expected {len(self._parameters)}")
        values = list(map(_convert, self._names, self._parameters, args))
        # The kernel knows nothing of strides, so a NumPy array in another order goes through a contiguous copy.
        packed = [x.copy() if isinstance(x, np.ndarray) and not x.flags.c_contiguous else x for x in values]
        before = [
            None if copy is value or not value.flags.writeable else copy.copy()
            for value, copy in zip(values, packed, strict=True)
        ]
        arguments = UserArguments(packed, self._names)
        device = arguments.device()
        self._hardware(device)

        def plan(hardware: Hardware) -> KernelLaunch:
            for name, value in zip(self._names, values, strict=True):
                if isinstance(value, Array):
                    _require_plain(name, value)
            binary = self._binary(hardware)
            require_fit(binary, geometry, hardware)
            return KernelLaunch(binary, geometry, tuple(Pointer(slot, 0) for slot in range(len(values))))

        if 0 not in geometry.grid:
            arguments.launch(device, (self._source, self.name, self._flags, self._headers, geometry), plan, stream)
            for value, old, new in zip(values, before, packed, strict=True):
                if old is not None:
                    write_changes(value, old, new)


def _require_plain(name: str, array: Array) -> None:
    require_aligned(name, array._signature)
    if not array._dense:
        raise ValueError(f"{name} has strides {array.strides}; expected a C-contiguous array, as from `.copy()`")


def _convert(name: str, parameter: cpp.Parameter, value: Any) -> Any:
    """The argument as its parameter's type."""
    dtype = parameter.dtype
    if not parameter.pointer:
        assert dtype is not None
        whole = isinstance(value, _WHOLE_NUMBERS)
        if not (whole or (dtype.kind == "f" and _is_real(value))):
            raise TypeError(f"{name} is {value!r}; expected a number of the parameter's type, {dtype}")
        try:
            return dtype.type(int(value) if whole else value)
        except OverflowError:
            raise ValueError(f"{name} is {value!r}; expected a number that fits {dtype}") from None
    if type(value) is not Array:
        if value is None:
            return 0
        if scalars.is_scalar(value) and not isinstance(value, np.ndarray):
            raise TypeError(f"{name} is {value!r}; expected an array or None, since the parameter is a pointer")
        value = as_array(name, value)
    if dtype is not None and value.dtype != dtype and not _may_point_at(dtype, value.dtype):
        raise TypeError(f"{name} has dtype {value.dtype}; expected {dtype}, which the parameter points to")
    if not parameter.writable:
        return read_only(value)
    if not (value._writable if isinstance(value, Array) else value.flags.writeable):
        raise ValueError(f"{name} is read-only; expected an array that can be written, or a `const` pointer")
    return value


def _is_real(value: Any) -> bool:
    return isinstance(value, float) or (isinstance(value, np.generic) and value.dtype in dtypes.FLOATS)


def _may_point_at(pointee: dtypes.DType, dtype: dtypes.DType) -> bool:
    """Bytes stand for anything, and an integer for another of its size or for the bits of a half type."""
    dtype = dtypes.as_dtype("dtype", dtype)
    bits = dtype.itemsize == pointee.itemsize and (dtype.kind in "iu" or dtype in dtypes.HALVES)
    return dtype == pointee or (pointee.kind in "iu" and (pointee.itemsize == 1 or bits))


def cuda_kernel(source: str, name: str, *, options: Sequence[str] = ()) -> CppKernel:
    """The `__global__` function `name` of a CUDA C++ string: `k[grid, block](*args, stream=None)`.

    `name` may have a namespace or template arguments, and `options` are NVRTC's, such as `"-DTILE=32"`. It is compiled
    at its first launch. Pointers take contiguous arrays or None, and numbers are converted to their parameters' types.

    >>> count = nk.cuda_kernel("__global__ void count(int* x) { x[threadIdx.x] = threadIdx.x; }", "count")
    >>> x = np.zeros(4, np.int32)
    >>> with nk.options(backend="emulator:sm_90"):  # or on a GPU
    ...     count[1, 4](x)
    >>> x
    array([0, 1, 2, 3], dtype=int32)
    """
    for argument, value in (("source", source), ("name", name)):
        if not isinstance(value, str):
            raise TypeError(f"{argument} is {type(value).__name__}; expected a string")
    if isinstance(options, str) or not all(isinstance(flag, str) for flag in options):
        raise TypeError(f"options is {options!r}; expected a sequence of strings")
    return CppKernel(source, name, tuple(options))
