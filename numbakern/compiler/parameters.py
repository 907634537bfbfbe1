"""The types of a kernel's parameters, read from its annotations.

To a type checker each is an `int` or a `float`. Its metadata is the `struct` code that packs it. A parameter may
also be a `NamedTuple` of these, or `Annotated[tuple[int, ...], ("q",) * rank]` where its length comes from the config.
"""

from typing import Annotated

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


def as_scalar(raw: bytes) -> tuple[bytes, bytes]:
    padded = raw.ljust(16, b"\0")
    return padded[:8], padded[8:]
