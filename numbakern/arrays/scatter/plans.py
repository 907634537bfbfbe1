"""Planning a scatter: indices become *slots*, a stable sort groups the entries by slot, and a kernel writes each once.

The target is a list of rows, one for each slot, and so is the source, with one for each entry.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from numbakern.arrays.gathers import Step, chosen_shape, record_slots
from numbakern.arrays.scatter.params import CHUNK, THREADS, ReduceatConfig, ScatterConfig, scatter_params
from numbakern.arrays.sort.params import Order
from numbakern.arrays.sort.plans import record_sort
from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.base.integers import ceil_div, next_power_of_two
from numbakern.base.kernel_ref import KernelRef
from numbakern.call import copies
from numbakern.call.program import Program
from numbakern.call.view import VECTOR_BYTES, View, tensor_of
from numbakern.compiler.parameters import Arguments, Tensor, as_scalar
from numbakern.runtime import strides as arithmetic
from numbakern.tiles.group_shape import LANES, MAX_THREADS, GroupShape

if TYPE_CHECKING:
    import numbakern.arrays.scatter.kernels
    import numbakern.arrays.scatter.reduceat

_ASSIGN = KernelRef("scatter", lambda: numbakern.arrays.scatter.kernels.build_assign)
_FOLD = KernelRef("segment_fold", lambda: numbakern.arrays.scatter.kernels.build_fold)
_REDUCE = KernelRef("segment_reduce", lambda: numbakern.arrays.scatter.kernels.build_reduce)
_REDUCEAT = KernelRef("reduceat", lambda: numbakern.arrays.scatter.reduceat.build)

_FOR_BOOL = {"add": "bitwise_or", "multiply": "bitwise_and"}
_KINDS = {"b": 0, "i": 1, "u": 1, "f": 2, "c": 3}
_MOST_VECTOR = 4


def slot_dtype(count: int) -> DType:
    return dtypes.INT32 if count < 2**31 else dtypes.INT64


def record_scatter(program: Program, x: View, axis: int, indices: Sequence[View], values: View, ufunc: str) -> None:
    """`x[:, ..., :, *indices] = values`, or `ufunc.at` of the same. `values` has the shape of what is selected."""
    chosen, end = chosen_shape(indices), axis + len(indices)
    if 0 in chosen:
        return
    # A slot is an offset, in units that divide every indexed stride, from the lowest address that they reach.
    lengths = x.shape[axis:end]
    strides = tuple(stride * (length > 1) for length, stride in zip(lengths, x.strides[axis:end], strict=True))
    pitch, (low, high) = math.gcd(*strides) or x.itemsize, arithmetic.span(lengths, strides, 1) if x.size else (0, 1)
    row_shape, count = (*x.shape[:axis], *x.shape[end:]), (high - 1 - low) // pitch + 1
    target = x.restride((count, *row_shape), (pitch, *x.strides[:axis], *x.strides[end:]), low)
    slots = program.scratch(chosen, slot_dtype(count))
    steps = [Step(*step) for step in zip(indices, lengths, (stride // pitch for stride in strides), strict=True)]
    record_slots(program, slots, steps, -low // pitch)
    if not x.size:
        return

    moved = values.transpose([*range(axis, axis + len(chosen)), *range(axis), *range(axis + len(chosen), values.ndim)])
    source = copies.reshape(program, moved, slots.size, *row_shape)
    if ufunc:
        record_segment_reduce(program, target, source, slots.reshape(-1), ufunc)
    else:
        _record_assign(program, target, source, slots.reshape(-1))


def _record_assign(program: Program, target: View, source: View, slots: View) -> None:
    order = None
    if source.strides[0]:  # or else it does not matter which entry wins
        slots, order = _grouped(program, slots, target.shape[0])
    target, source = _merged(target, source)
    whole = VECTOR_BYTES // target.itemsize
    vectors = target.vectorizable(whole) and source.vectorizable(whole)
    target, source = (
        view.view(dtypes.COMPLEX128 if vectors else dtypes.bits_of(view.dtype)) for view in (target, source)
    )
    params = _params(target, source, slots, order, 1)
    config = ScatterConfig(target.dtype, source.dtype, slots.dtype, target.ndim - 1)
    grid = ceil_div(slots.size * params.columns, THREADS)
    program.launch(_ASSIGN, config, Arguments(p=params), grid=grid, block=THREADS)


def record_segment_reduce(program: Program, target: View, source: View, slots: View, ufunc: str) -> None:
    """`ufunc.at(target, slots, source)`, computed in the dtype of `source`. A slot of -1 is skipped."""
    slots, order = _grouped(program, slots, target.shape[0])
    target, source = _merged(target, source)
    wide = dtypes.computed_as(source.dtype)
    if ufunc == "divide" or _KINDS[wide.kind] > _KINDS[target.dtype.kind]:  # a cast would lose more than rounding does
        params = _params(target, source, slots, order, 1)
        config = ScatterConfig(target.dtype, source.dtype, slots.dtype, target.ndim - 1, apply=ufunc)
        program.launch(
            _FOLD, config, Arguments(p=params), grid=ceil_div(slots.size * params.columns, THREADS), block=THREADS
        )
        return
    vec_size = min(VECTOR_BYTES // wide.itemsize, _MOST_VECTOR)
    vec_size = vec_size if target.vectorizable(vec_size) and source.vectorizable(vec_size) else 1
    apply = _named(ufunc, wide)
    combine = "add" if apply == "subtract" else apply
    config = ScatterConfig(target.dtype, source.dtype, slots.dtype, target.ndim - 1, vec_size, combine, apply)
    while True:
        chunks, params = ceil_div(slots.size, CHUNK), _params(target, source, slots, order, vec_size)
        source, slots = program.scratch((chunks, *source.shape[1:]), wide), program.scratch((chunks,), slots.dtype)
        arguments = Arguments(p=params, carries=source.address, carry_slots=slots.address)
        program.launch(_REDUCE, config, arguments, grid=ceil_div(chunks * params.columns, THREADS), block=THREADS)
        if chunks == 1:
            return
        config, order = replace(config, source=wide), None


def _grouped(program: Program, slots: View, count: int) -> tuple[View, View | None]:
    """The slots sorted, and the entry that each came from. -1 differs from every slot in the bits that are sorted."""
    if slots.size == 1:
        return slots, None
    grouped, order = program.scratch(slots.shape, slots.dtype), program.scratch(slots.shape, dtypes.INT64)
    record_sort(program, slots, Order.of(slots.dtype), values=grouped, indices=order, bits=count.bit_length())
    return grouped, order


def _merged(target: View, source: View) -> tuple[View, View]:
    """The same lists, with rows of as few axes as possible, and at least one."""
    shape, (first, second) = arithmetic.merged(target.shape[1:], target.strides[1:], source.strides[1:])
    target, source = (
        view.restride((view.shape[0], *(shape or (1,))), (view.strides[0], *(strides or (view.itemsize,))))
        for view, strides in ((target, first), (source, second))
    )
    return target, source


def _params(target: View, source: View, slots: View, order: View | None, vec_size: int) -> Any:
    shape = (*target.shape[1:-1], target.shape[-1] // vec_size)
    first_rows = [Tensor(view.address, (*view.strides[1:-1], view.strides[-1] * vec_size)) for view in (target, source)]
    return scatter_params(len(shape))(
        target=first_rows[0],
        source=first_rows[1],
        target_pitch=target.strides[0],
        source_pitch=source.strides[0],
        shape=shape,
        columns=math.prod(shape),
        slots=slots.address,
        order=tensor_of(order, 0).address,
        entries=slots.size,
        across=abs(target.strides[0]) < abs(target.strides[-1]),
    )


def _named(ufunc: str, dtype: DType) -> str:
    return _FOR_BOOL.get(ufunc, ufunc) if dtype == dtypes.BOOL else ufunc


def record_reduceat(program: Program, y: View, x: View, starts: View, axis: int, ufunc: str) -> None:
    """`starts` holds int64 positions along `axis`, or -1."""
    length, inner = x.shape[axis], math.prod(x.shape[axis + 1 :])
    x = copies.reshape(program, x if x.dtype == y.dtype else copies.contiguous(program, x, y.dtype), -1, length, inner)
    interleave = min(next_power_of_two(inner), LANES)
    size = min(max(length // (4 * starts.size), LANES // 4 // interleave, 1), MAX_THREADS // interleave)
    groups, config = GroupShape.of_at_least(size, interleave), ReduceatConfig(y.dtype, _named(ufunc, y.dtype))
    arguments = Arguments(
        x=x.tensor(),
        indices=starts.address,
        y=y.address,
        length=length,
        count=starts.size,
        inner=inner,
        size=y.size,
        groups=groups.params,
        identity=as_scalar(_identity(config.combine, config.accumulator).tobytes()),
    )
    grid = ceil_div(y.size, groups.per_block)
    program.launch(_REDUCEAT, config, arguments, grid=grid, block=groups.threads, shared=groups.shared_bytes)


def _identity(ufunc: str, dtype: DType) -> Any:
    if (identity := getattr(np, ufunc).identity) is not None:
        return np.asarray(identity).astype(dtype)
    lowest = ufunc in ("maximum", "fmax")
    if dtype.kind in "iu":
        return np.asarray(np.iinfo(dtype).min if lowest else np.iinfo(dtype).max, dtype)
    extreme = np.nan if ufunc.startswith("f") else -np.inf if lowest else np.inf
    return np.asarray(complex(extreme, extreme) if dtype.kind == "c" else extreme, dtype)
