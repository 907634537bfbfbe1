"""The records that pass from the compiler, through a plan, to a device."""

from dataclasses import dataclass
from typing import NamedTuple

Dimensions = tuple[int, int, int]


@dataclass(frozen=True)
class Resources:
    """What ptxas reported for a kernel."""

    registers: int
    spilled_bytes: int
    stack_bytes: int
    static_shared_bytes: int
    warnings: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Binary:
    """A compiled kernel."""

    name: str
    """The entry's name in `ptx` and `cubin`."""
    architecture: str
    parameters: tuple[str, ...]
    """A `struct` code for each parameter, in order. A tensor map's is `128s`."""
    ptx: str
    cubin: bytes
    resources: Resources
    names: tuple[str, ...] = ()
    """The `parameter_names` of one of our own kernels."""
    written: int = -1
    """For a user's kernel, a bit for each of its array arguments that it may write."""


class Geometry(NamedTuple):
    """The shape of one launch."""

    grid: Dimensions
    block: Dimensions
    shared_bytes: int = 0
    """Dynamic shared memory."""
    cluster: int = 1
    """Blocks in a cluster, along x."""
    early: bool = False
    """Programmatic dependent launch: the kernel may start before the previous one ends, and waits for it itself."""


class TensorLayout(NamedTuple):
    """All of a TMA tensor map but its address. Axes run innermost first, as in CUDA."""

    itemsize: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In bytes, for every axis but the first, which is dense."""
    box: tuple[int, ...]
    swizzle: int
    """0, 32, 64 or 128 bytes."""
    round_to_tf32: bool = False
    """Whether a load rounds float32 to the nearest tf32. wgmma itself would truncate."""


class Pointer(NamedTuple):
    """An argument that is known only at launch: `offset` bytes into the call's buffer number `slot`."""

    slot: int
    offset: int
    layout: TensorLayout | None = None
    """If given, the argument is a tensor map of that address, not the address itself."""


STATUS_BYTES = 4096
"""The size and alignment of a status word's page."""


@dataclass(frozen=True)
class Fault:
    """An argument that lets a kernel raise `error` on the host. `message` may have the fields `value` and `limit`."""

    error: type[Exception]
    message: str


Argument = bytes | Pointer
"""A kernel argument: packed already, or to be filled in at launch."""
