"""Where a kernel's buffers lie in dynamic shared memory. Its plan reads the size, and the kernel the addresses.

    SharedLayout(q=q_bytes, stage=Repeated(3, k=k_bytes, v=v_bytes), barriers=pipeline_barriers(3))

Buffers follow one another in the order given. `tiles.shared.SharedMemory` turns a layout into `smem.q()` and
`smem.k(stage)`. Nothing here imports Numba.
"""

from typing import NamedTuple

from numbakern.base.integers import round_up

MBARRIER_BYTES = 8


class Buffer(NamedTuple):
    """Copy number `i` of it starts at `start + i * stride + offset`."""

    start: int
    nbytes: int
    copies: int | None = None
    """None if it is not repeated."""
    stride: int = 0
    offset: int = 0


class SharedLayout:
    """Each buffer is a size in bytes, which may be 0 for one that a variant lacks, or one of the classes below."""

    def __init__(self, **buffers: "int | SharedLayout") -> None:
        self.buffers: dict[str, Buffer] = {}
        self.nbytes, self.alignment = 0, 1
        for name, part in buffers.items():
            self._place(name, part, self.nbytes)

    def _place(self, name: str, part: "int | SharedLayout", start: int) -> None:
        if isinstance(part, SharedLayout):
            start = round_up(start, part.alignment)
            found = {inner: each._replace(start=start + each.start) for inner, each in part.buffers.items()}
            found[name], nbytes = part._whole(start), part.nbytes
        else:
            found, nbytes = {name: Buffer(start, part)}, part
        assert not found.keys() & self.buffers.keys(), f"two buffers are named {found.keys() & self.buffers.keys()}"
        self.buffers |= found
        self.nbytes = max(self.nbytes, start + nbytes)

    def _whole(self, start: int) -> Buffer:
        return Buffer(start, self.nbytes)

    def __getitem__(self, name: str) -> Buffer:
        return self.buffers[name]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SharedLayout) and self.buffers == other.buffers

    def __hash__(self) -> int:
        return hash(tuple(self.buffers.items()))


class Repeated(SharedLayout):
    """`count` copies, as for a pipeline's stages or a block's warps: of `nbytes` each, or of the named `buffers`."""

    def __init__(self, count: int, nbytes: int = 0, /, **buffers: "int | SharedLayout") -> None:
        super().__init__(**buffers)
        self._count, self._stride = count, max(nbytes, self.nbytes)
        for name, each in self.buffers.items():
            # Of a repeat within a repeat, this names the first inner copy. Its `nbytes` lead to the next.
            self.buffers[name] = Buffer(0, each.nbytes, count, self._stride, each.start + each.offset)
        self.nbytes = count * self._stride

    def _whole(self, start: int) -> Buffer:
        return Buffer(start, self._stride, self._count, self._stride)


class Union(SharedLayout):
    """Buffers that are never in use at the same time, and so start at the same address."""

    def __init__(self, **buffers: "int | SharedLayout") -> None:
        super().__init__()
        for name, part in buffers.items():
            self._place(name, part, 0)


def aligned(alignment: int, part: int | SharedLayout) -> SharedLayout:
    """`part`, moved up to the next multiple of `alignment`."""
    if not isinstance(part, SharedLayout):
        nbytes, part = part, SharedLayout()
        part.nbytes = nbytes
    part.alignment = alignment
    return part


def pipeline_barriers(stages: int) -> int:
    """The bytes of a `TmaPipeline`'s full and empty barriers."""
    return 2 * stages * MBARRIER_BYTES


def padded_pitch(columns: int, itemsize: int, transposed: bool = False) -> int:
    """The bytes from one row of a `PaddedTile` to the next.

    `ldmatrix` reads 8 rows of 16 bytes at once. Where it cannot be used, a load reads 4 rows of 32 bytes.
    """
    return columns * itemsize + (32 if itemsize == 8 or (itemsize == 4 and transposed) else 16)


def is_swizzled(columns: int, itemsize: int, transposed: bool = False) -> bool:
    """Whether a `PaddedTile` that may go without padding does: `ldmatrix` reads it, and its rows are whole lines."""
    return columns * itemsize % 128 == 0 and (itemsize == 2 or (itemsize != 8 and not transposed))


def swizzled_pitch(columns: int, itemsize: int, transposed: bool = False) -> int:
    """`padded_pitch` for a tile that is `swizzled`."""
    return (
        columns * itemsize
        if is_swizzled(columns, itemsize, transposed)
        else padded_pitch(columns, itemsize, transposed)
    )
