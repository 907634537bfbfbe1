"""`cuda_kernel`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from numbakern.base import dtypes, options
from numbakern.base.hardware import Hardware
from numbakern.base.launch import Binary, Geometry, Pointer
from numbakern.call.op import _device_of
from numbakern.call.program import Step
from numbakern.compiler import cache, cpp, sources
from numbakern.inline import scalars
from numbakern.inline.arguments import Arguments, as_array, read_only, require_aligned
from numbakern.inline.launchers import Launchable, require_fit
from numbakern.runtime.array import Array

_COMPILER = "numbakern.compiler.cpp"


class CppKernel(Launchable):
    def __init__(self, source: str, name: str, flags: tuple[str, ...]) -> None:
        self.name, self._source, self._flags = name, source, flags
        self._compiled: dict[str, tuple[Binary, list[cpp.Parameter], list[str]]] = {}

    def _load(self, architecture: str) -> tuple[Binary, list[cpp.Parameter], list[str]]:
        if architecture not in self._compiled:
            request = self._source, self.name, self._flags, architecture
            identity = f"{request!r} {sources.digest(_COMPILER)}"
            binary = cache.stored(identity, lambda: cpp.compile_cpp(*request), lambda: sources.unchanged(_COMPILER))
            parameters = cpp.parameters_of(binary.ptx)
            self._compiled[architecture] = binary, parameters, [f"argument {i + 1}" for i in range(len(parameters))]
        return self._compiled[architecture]

    def _launch(self, geometry: Geometry, args: tuple[Any, ...], stream: Any) -> None:
        given = [
            value
            if type(value) is Array or value is None or scalars.is_scalar(value)
            else as_array(f"argument {number}", value)
            for number, value in enumerate(args, 1)
        ]
        device = _device_of([(f"argument {i}", value) for i, value in enumerate(given, 1) if isinstance(value, Array)])
        hardware = options.current.get().hardware or device.hardware
        if hardware is None:
            raise self._refuse_host()
        binary, parameters, names = self._load(hardware.architecture)
        if len(given) != len(parameters):
            raise TypeError(f"{self.name} was given {len(given)} arguments; expected {len(parameters)}")
        values = list(map(_convert, names, parameters, given))
        # The kernel knows nothing of strides, so a NumPy array in another order goes through a contiguous copy.
        packed = [
            np.array(x, order="C") if isinstance(x, np.ndarray) and not x.flags.c_contiguous else x for x in values
        ]
        arguments = Arguments(packed, names)

        def plan(hardware: Hardware) -> Step:
            require_fit(binary, geometry, hardware)
            return Step(binary, geometry, tuple(Pointer(slot, 0) for slot in range(len(parameters))))

        if 0 not in geometry.grid:
            arguments.launch(device, (binary, geometry), plan, stream)
            for value, copy in zip(values, packed, strict=True):
                if copy is not value and value.flags.writeable:
                    value[...] = copy


def _convert(name: str, parameter: cpp.Parameter, value: Any) -> Any:
    """The argument as its parameter's type."""
    if not parameter.pointer:
        assert parameter.dtype is not None
        whole = isinstance(value, int | np.integer | np.bool_)
        if not (whole or (parameter.dtype.kind == "f" and _is_real(value))):
            raise TypeError(f"{name} is {value!r}; expected a number of the parameter's type, {parameter.dtype}")
        try:
            return parameter.dtype.type(int(value) if whole else value)
        except OverflowError:
            raise ValueError(f"{name} is {value!r}; expected a number that fits {parameter.dtype}") from None
    if value is None:
        return 0
    if not isinstance(value, Array | np.ndarray):
        raise TypeError(f"{name} is {value!r}; expected an array or None, since the parameter is a pointer")
    if (
        parameter.dtype is not None
        and value.dtype != parameter.dtype
        and not _may_point_at(parameter.dtype, value.dtype)
    ):
        raise TypeError(f"{name} has dtype {value.dtype}; expected {parameter.dtype}, which the parameter points to")
    if isinstance(value, Array):
        require_aligned(name, value._signature)
        if not value._dense:
            raise ValueError(f"{name} has strides {value.strides}; expected a C-contiguous array, as from `.copy()`")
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
    """
    for argument, value in (("source", source), ("name", name)):
        if not isinstance(value, str):
            raise TypeError(f"{argument} is {type(value).__name__}; expected a string")
    if isinstance(options, str) or not all(isinstance(flag, str) for flag in options):
        raise TypeError(f"options is {options!r}; expected a sequence of strings")
    return CppKernel(source, name, tuple(options))
