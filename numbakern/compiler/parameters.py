"""The types of a kernel's parameters, read from its annotations.

To a type checker each is an `int` or a `float`. Its metadata is the `struct` code that packs it. A parameter may
also be a `NamedTuple` of these, or `Annotated[tuple[int, ...], ("q",) * rank]` where its length comes from the config.
Nothing here imports Numba, so that a plan can build the same structs that its kernel reads.
"""

import inspect
from collections.abc import Callable, Iterator
from typing import Annotated, Any, NamedTuple, Self

from numbakern.base.launch import Pointer

TENSOR_MAP = "128s"

I32 = Annotated[int, "i"]
I64 = Annotated[int, "q"]
F32 = Annotated[float, "f"]
F64 = Annotated[float, "d"]
Address = Annotated[int, "q"]
"""A byte address in global memory. Signed, because Numba unifies int64 with uint64 as float64."""
TensorMap = Annotated[int, TENSOR_MAP]
"""A TMA descriptor, passed by value. In the kernel it is the descriptor's address, as with `__grid_constant__`."""
Scalar = Annotated[tuple[int, int], ("q", "q")]
"""A value of any dtype, as 16 raw bytes. `as_scalar` makes one, and `tiles.elements.scalar` reads it."""


class Tensor(NamedTuple):
    """A strided array. `View.tensor()` makes one, and `at(tensor, i, j)` is the address of an element."""

    address: int
    """0 for an array that was not given."""
    strides: tuple[int, ...]
    """In bytes. A kernel that knows its last axis to be contiguous may leave that one out."""


Tensor1 = Annotated[Tensor, 1]
Tensor2 = Annotated[Tensor, 2]
Tensor3 = Annotated[Tensor, 3]
Tensor4 = Annotated[Tensor, 4]
"""A `Tensor` with that many strides. Where the config gives the number, write `Annotated[Tensor, rank]`."""


class FastDivmod(NamedTuple):
    """Division by a multiplication, as in CUTLASS. For `0 <= n < 2**31`, `n // divisor == n * multiplier >> shift`."""

    divisor: I32
    multiplier: I64
    shift: I32


def divmod_by(divisor: int) -> FastDivmod:
    divisor = max(divisor, 1)
    shift = 31 + (divisor - 1).bit_length()
    return FastDivmod(divisor=divisor, multiplier=-(-(1 << shift) // divisor), shift=shift)


class Arguments(tuple[Any, ...]):
    """A launch's arguments, by the names of the kernel's parameters and in their order."""

    _fields: tuple[str, ...]

    def __new__(cls, **arguments: Any) -> Self:
        self = super().__new__(cls, arguments.values())
        self._fields = tuple(arguments)
        return self


def parameter_names(function: Callable[..., None]) -> tuple[str, ...]:
    """A kernel's parameters, with each field of a struct spelled out, as in `problem.head_dim`."""

    def names(path: str, annotation: Any) -> Iterator[str]:
        struct = getattr(annotation, "__origin__", annotation)
        if not hasattr(struct, "_fields"):
            yield path
        for field in getattr(struct, "_fields", ()):
            yield from names(f"{path}.{field}", struct.__annotations__[field])

    parameters = inspect.signature(function).parameters.values()
    return tuple(name for parameter in parameters for name in names(parameter.name, parameter.annotation))


def argument_names(struct: Any, prefix: str = "") -> tuple[str, ...]:
    """The same of `Arguments`. A launch must match its kernel, so two numbers cannot change places unnoticed."""
    found: list[str] = []
    for field, value in zip(struct._fields, struct, strict=True):
        nested = hasattr(value, "_fields") and not isinstance(value, Pointer)
        found += argument_names(value, f"{prefix}{field}.") if nested else [prefix + field]
    return tuple(found)


def as_scalar(raw: bytes) -> tuple[bytes, bytes]:
    padded = raw.ljust(16, b"\0")
    return padded[:8], padded[8:]
