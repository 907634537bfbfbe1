"""The words that kernels are written in, beside `numba.cuda` itself. docs/kernel-language.md lists them."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np

from numbakern.compiler import intrinsics
from numbakern.compiler.functions import DeviceFunction
from numbakern.compiler.instruction import instruction
from numbakern.compiler.static import Static

__all__ = [
    "Registers",
    "Static",
    "architecture",
    "at",
    "device",
    "f32",
    "f64",
    "i32",
    "i64",
    "instruction",
    "part",
    "registers",
    "registers_of",
    "reinterpret",
    "shared_memory",
    "u32",
    "u64",
    "unrolled",
]

Function = TypeVar("Function", bound=Callable[..., Any])
Registers = Any
"""A thread's own array. It stays in registers as long as every index is a constant once loops are unrolled."""

# Numba widens `int32 + int32` to int64, and `float32 * 2` to float64. These casts narrow a value again.
i32, u32, i64, u64 = cast("list[Callable[[Any], int]]", [np.int32, np.uint32, np.int64, np.uint64])
f32, f64 = cast("list[Callable[[Any], float]]", [np.float32, np.float64])

registers: Callable[[int, Any], Registers] = intrinsics.registers
"""`registers(count, f32)`: uninitialised, and with no bounds or negative indices."""

registers_of: Callable[[int, Any], Callable[[], Registers]] = intrinsics.registers_of
"""`registers_of(count, f32)`, in Python, gives a function of no arguments that does the same in a kernel."""

at: Callable[..., int] = intrinsics.at
"""`at(tensor, i, j)`: the address of an element of a `Tensor` parameter. Indices that are left out are 0."""

part: Callable[[Registers, int], Registers] = intrinsics.part
"""`part(values, start)`: the same registers from `start` on."""

reinterpret: Callable[[Any, Any], Any] = intrinsics.reinterpret
"""`reinterpret(x, u32)`: the bits of a value, or of registers, as another dtype."""

unrolled: Callable[[int], range] = intrinsics.unrolled
"""`for i in unrolled(count)`: `range(count)`, unrolled whatever its size. `count` must fold to a constant."""

shared_memory: Callable[[], int] = intrinsics.shared_memory
"""The 32-bit address of the block's dynamic shared memory, which is aligned to 1024 bytes."""

architecture: Callable[[], int] = intrinsics.architecture
"""The target as a constant, such as 75 or 90. A branch that it rules out may hold instructions the target lacks."""


def device(function: Function) -> Function:
    """A device function, or a method of a `Static`, that is always inlined. See `inference` for its limits."""
    return cast("Function", DeviceFunction(function))
