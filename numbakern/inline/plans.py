"""Planning an elementwise launch: how each operand is read, for contiguous results."""

import enum
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

from numbakern.base.dtypes import DType
from numbakern.base.integers import ceil_div
from numbakern.base.kernel_ref import KernelRef
from numbakern.call import copies
from numbakern.call.program import Program
from numbakern.call.view import VECTOR_BYTES, View
from numbakern.compiler.parameters import I32, I64, Arguments, Tensor, divmod_by
from numbakern.runtime import strides as arithmetic
from numbakern.runtime.strides import Shape

THREADS = 256
UNROLL = 1
_NARROW_BITS = 31
_SMALLEST_REPACKED = 1 << 20
"""Below this many elements a transposed operand stays in L2, and a second launch costs more than it saves."""


class Access(enum.Enum):
    """How a thread reads an operand for its vector of the result."""

    DENSE = "one vector, at the result's own position"
    ROW = "one vector, inside a row"
    REPEATED = "one element, which the whole row shares"
    SCATTERED = "each element from its own address"
    ADDRESS = "not at all: the function gets each element's address"
    CONSTANT = "from the kernel's arguments"


class Constant(NamedTuple):
    """An operand that is one value. Its bytes are two int64, each a number or a `program.scalar`."""

    dtype: DType
    low: Any
    high: Any = 0


class Addresses(NamedTuple):
    """An operand whose values are the addresses of a view's elements."""

    view: View


class FastDivmod(NamedTuple):
    """An axis's length, for which `n * multiplier >> shift` is `n // divisor` for every n below 2³¹, as in CUTLASS."""

    divisor: I64
    multiplier: Annotated[int, "I"] = 0
    shift: I32 = 0


class Source(NamedTuple):
    stored: DType
    given: DType
    """What it is cast to for the function."""
    access: Access


@dataclass(frozen=True)
class ElementwiseConfig:
    operation: Hashable
    """What the builder needs to choose the function."""
    sources: tuple[Source, ...]
    results: tuple[DType, ...]
    vec_size: int
    """The consecutive elements of the result in a vector."""
    unroll: int
    """The vectors that each thread computes."""
    rank: int
    wide: bool
    """Whether a position may need more than 31 bits."""


def record_elementwise(
    program: Program,
    builder: KernelRef[ElementwiseConfig],
    operation: Hashable,
    results: Sequence[View],
    operands: Sequence[View | Constant | Addresses],
    given: Sequence[DType],
) -> None:
    """Record `results = function(*operands)`. Results are contiguous, and operands broadcast to their shape.

    `builder` refers to a `build(config)` that returns `elementwise_kernel(config, function)`. The function gets
    each operand in its dtype of `given`, or in float32 for a half type.
    """
    shape, size = results[0].shape, results[0].size
    if not size:
        return
    views = {
        index: operand.view.broadcast_to(shape)
        if isinstance(operand, Addresses)
        else _coalescing(program, operand).broadcast_to(shape)
        for index, operand in enumerate(operands)
        if not isinstance(operand, Constant)
    }
    shape, strides = arithmetic.merged(shape, *(view.strides for view in views.values()))
    rank = _compiled_rank(len(shape))
    shape = _padded(shape, rank, 1)
    for index, view_strides in zip(list(views), strides, strict=True):
        views[index] = views[index].restride(shape, _padded(view_strides, rank, 0))

    # An operand that a whole row shares is read once, so its width does not limit the vector.
    moved = [view for index, view in views.items() if isinstance(operands[index], View) and view.strides[-1]]
    vec_size = VECTOR_BYTES // max(view.itemsize for view in (*results, *moved))
    sources, tensors = [], []
    for index, (operand, dtype) in enumerate(zip(operands, given, strict=True)):
        if isinstance(operand, Constant):
            sources.append(Source(operand.dtype, dtype, Access.CONSTANT))
            tensors.append(Tensor(operand.low, _padded((operand.high,), rank, 0)))
        else:
            view = views[index]
            access = Access.ADDRESS if isinstance(operand, Addresses) else _access(view, vec_size)
            sources.append(Source(dtype if access is Access.ADDRESS else view.dtype, dtype, access))
            tensors.append(view.tensor())

    wide = size >> _NARROW_BITS > 0 and rank > 1
    dtypes = tuple(result.dtype for result in results)
    config = ElementwiseConfig(operation, tuple(sources), dtypes, vec_size, UNROLL, rank, wide)
    axes = tuple(FastDivmod(divisor=extent) if wide or rank == 1 else _fast_divmod(extent) for extent in shape)
    addresses = tuple(result.address for result in results)
    arguments = Arguments(outputs=addresses, inputs=tuple(tensors), axes=axes, size=size)
    program.launch(builder, config, arguments, grid=ceil_div(size, THREADS * UNROLL * vec_size), block=THREADS)


def _coalescing(program: Program, view: View) -> View:
    """`view`, or a copy through the transposing kernel if it is large and contiguous only across its rows."""
    view = view.distinct()
    view_strides = [abs(stride) for extent, stride in zip(view.shape, view.strides, strict=True) if extent > 1]
    if view.size >= _SMALLEST_REPACKED and view_strides[-1] > 2 * VECTOR_BYTES and view.itemsize in view_strides:
        return copies.contiguous(program, view)
    return view


def _compiled_rank(rank: int) -> int:
    """Few ranks are compiled. The others are padded with axes of length 1."""
    return 1 if rank <= 1 else rank + rank % 2


def _padded(values: tuple[Any, ...], rank: int, filler: int) -> Shape:
    return (filler,) * (rank - len(values)) + values


def _access(view: View, vec_size: int) -> Access:
    in_one_row = view.shape[-1] % vec_size == 0 or math.prod(view.shape[:-1]) == 1
    if view.contiguous and vec_size * view.itemsize <= VECTOR_BYTES and view.offset % (vec_size * view.itemsize) == 0:
        return Access.DENSE
    if in_one_row and not view.strides[-1]:
        return Access.REPEATED
    return Access.ROW if view.vectorizable(vec_size) else Access.SCATTERED


def _fast_divmod(divisor: int) -> FastDivmod:
    return FastDivmod(*divmod_by(divisor))
