"""`arange`, `linspace` and `eye`. They compute their elements on the device, so they work inside `capture`."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from numbakern.arrays.operators import where
from numbakern.base import dtypes, options
from numbakern.base.axes import as_integer
from numbakern.base.dtypes import DType
from numbakern.base.kernel_ref import KernelRef
from numbakern.call.creation import asarray, asnumpy, empty, resident, zeros
from numbakern.call.op import Op
from numbakern.call.program import Program
from numbakern.call.runtime_scalars import SCALARS, pack_scalar, unpack_scalar
from numbakern.call.view import Spec, View
from numbakern.inline import scalars
from numbakern.inline.plans import Addresses, Constant, record_elementwise
from numbakern.runtime import streams
from numbakern.runtime.array import Array
from numbakern.runtime.importing import adopt

if TYPE_CHECKING:
    import numbakern.arrays.arange_kernel

_ARANGE_KERNEL = KernelRef("arange", lambda: numbakern.arrays.arange_kernel.build)
_HOST_BLOCK = 1 << 16
"""The elements that stay in the cache between two passes."""


def arange(
    start: Any, stop: Any = None, step: Any = 1, dtype: Any = None, *, device: int | None = None, stream: Any = None
) -> Array:
    """`np.arange`, bit for bit: the real numbers from `start` by `step`, up to but without `stop`.

    >>> nk.arange(1, 10, 3).tolist()
    [1, 4, 7]
    """
    bounds = {"start": 0, "stop": start} if stop is None else {"start": start, "stop": stop}
    start, stop, step = (_real(*item) for item in (bounds | {"step": 1 if step is None else step}).items())
    if dtype is None:
        dtype = dtypes.promote(dtypes.INT64, *(np.asarray(value).dtype for value in (start, stop, step)))
    dtype = dtypes.as_dtype("dtype", dtype, dtypes.NUMBERS)
    if not step:
        raise ZeroDivisionError("step is 0; expected a number that is not")
    steps = float((stop - start) / step)
    if not steps < 2**63:
        raise ValueError(f"start, stop and step are {start}, {stop} and {step}; expected a finite length")
    # A quotient that underflows still has its first element.
    length = math.ceil(steps) if steps > 0 else int(steps == 0 and stop != start and math.copysign(1, steps) > 0)
    if dtype == dtypes.BOOL and length > 2:
        raise TypeError(f"dtype is bool; expected one that holds {length} different elements")
    packed: list[int] = []
    for name, value in (("start", start), ("start + step", start + step))[:length]:
        packed += pack_scalar(name, np.asarray(_element(name, value, dtype)).astype(_working(dtype)), _working(dtype))
    anchor = empty(0, dtype, device=device, stream=stream)
    return _ARANGE.apply_to_one(anchor, (("length", length),), None, stream, (*packed, 0, 0, 0, 0)[:4])


def _real(name: str, value: Any) -> Any:
    """A length depends on it, so a number on the device is waited for."""
    if type(value) in (int, float):
        return value
    array = asnumpy(adopt(name, value))
    if array.ndim or array.dtype.kind == "c":
        raise TypeError(f"{name} is {value!r}; expected a real number")
    return array.item() if array.dtype.kind in "biu" else array[()]


def _element(name: str, value: Any, dtype: DType) -> Any:
    return unpack_scalar(pack_scalar(name, value, dtype), dtype).real


def _working(dtype: DType) -> DType:
    """The dtype that the terms are computed in. Integers wrap around when they are stored."""
    return dtypes.INT64 if dtype.kind in "biu" else np.finfo(dtypes.computed_as(dtype)).dtype


def _reference(anchor: NDArray[Any], *, length: int, scalars: Sequence[int]) -> NDArray[Any]:
    working = _working(anchor.dtype)
    head = np.array([unpack_scalar(scalars[:2], working), unpack_scalar(scalars[2:], working)])
    head = head.astype(anchor.dtype) if anchor.dtype.kind in "iu" else head
    y, offsets = np.empty(length, head.dtype), np.arange(min(length, _HOST_BLOCK), dtype=head.dtype)
    for start in range(0, length, _HOST_BLOCK):
        block = y[start : start + _HOST_BLOCK]
        np.add(offsets[: block.size], np.int64(start).astype(y.dtype), out=block)
        if head[0] or head[1] != 1:
            block *= head[1] - head[0]
            block += head[0]
    y[:2] = head[:length]
    return y


def _lower(program: Program, y: View, anchor: View, *, length: int) -> None:
    working = _working(y.dtype)
    head = [Constant(working, program.scalar(index), program.scalar(index + 1)) for index in (0, 2)]
    operands: list[Any] = [Addresses(y.restride(y.shape, (1,))), Constant(dtypes.INT64, y.address), *head]
    record_elementwise(program, _ARANGE_KERNEL, None, (y,), operands, (dtypes.INT64, dtypes.INT64, working, working))


_ARANGE = Op("arange", ("anchor",), lambda anchor, length: Spec((length,), anchor.dtype), _reference, _lower)
"""Its one operand is an empty array, which gives the result its device and its dtype."""


def linspace(
    start: Any,
    stop: Any,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
    axis: int = 0,
    *,
    device: int | None = None,
    stream: Any = None,
) -> Any:
    """`np.linspace`: `num` evenly spaced numbers from `start` to `stop`, which may be arrays that broadcast.

    >>> nk.linspace(0, 1, 5).tolist()
    [0.0, 0.25, 0.5, 0.75, 1.0]
    """
    if (num := as_integer("num", num)) < 0:
        raise ValueError(f"num is {num}; expected a number of samples that is not negative")
    ends = {name: x if isinstance(x, SCALARS) else adopt(name, x) for name, x in (("start", start), ("stop", stop))}
    kinds = (scalars.kind_of(name, x) if isinstance(x, SCALARS) else x.dtype for name, x in ends.items())
    working, intervals = scalars.promote(*kinds, float), num - 1 if endpoint else num
    dtype = working if dtype is None else dtypes.as_dtype("dtype", dtype, dtypes.NUMBERS)
    with options.override(stream=streams.for_call(stream)):
        if all(isinstance(x, SCALARS) for x in ends.values()):
            start, stop = map(working.type, ends.values())
        else:
            start, stop = (asarray(x, working, device=device) for x in resident(*ends.values(), dtype=working))
            device = start.device
        delta = stop - start
        y, step = arange(num, dtype=working, device=device).reshape(num, *(1,) * delta.ndim), math.nan
        if intervals <= 0:
            y = y * delta
        elif isinstance(step := delta / intervals, Array):  # a step may underflow, though its multiples do not
            y = y / where(step == 0, working.type(intervals), 1)
            y *= where(step == 0, delta, step)
        elif step:
            y *= step
        else:
            y = y / intervals * delta
        y += start
        if endpoint and num > 1:
            y[-1] = stop
        if dtype.kind in "iu":
            y = np.floor(y)
        y = (np.moveaxis(y, 0, axis) if axis else y).astype(dtype, copy=False)
    return (y, step) if retstep else y


def eye(
    N: int, M: int | None = None, k: int = 0, dtype: Any = np.float64, *, device: int | None = None, stream: Any = None
) -> Array:
    """`np.eye`: an (N, M) matrix of zeros, with ones on the diagonal that lies `k` above the main one.

    >>> nk.eye(2, 3, k=1, dtype=int).tolist()
    [[0, 1, 0], [0, 0, 1]]
    """
    rows, columns, k = as_integer("N", N), as_integer("M", N if M is None else M), as_integer("k", k)
    with options.override(stream=streams.for_call(stream)):
        y = zeros((rows, columns), dtype, device=device)
        diagonal_of(y[max(-k, 0) :, max(k, 0) :])[...] = 1
    return y


def diagonal_of(x: Array) -> Array:
    """The elements whose indices are all equal, as a view that can be written."""
    return x._derive(0, (min(x.shape),), (sum(x.strides),), x.dtype)
