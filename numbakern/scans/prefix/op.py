"""`cumsum` and its kin, `associative_scan` and `linear_recurrence`."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from numbakern.arrays.joining import concatenate
from numbakern.arrays.protocols import implements
from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.base.errors import CompileError
from numbakern.base.functions import Signature, UserFunction
from numbakern.call import copies
from numbakern.call.declaration import Arguments, Lengths, broadcast, declare, second_result_if, with_axis
from numbakern.call.op import Op
from numbakern.call.program import Program
from numbakern.call.split import Block, Scaled, Split, broadcasting, loops
from numbakern.call.view import Spec, View
from numbakern.compiler import host
from numbakern.compiler.kinds import Returned
from numbakern.inline.plans import record_elementwise
from numbakern.inline.user_elementwise import BUILDER, elementwise
from numbakern.runtime.importing import adopt
from numbakern.runtime.strides import Shape
from numbakern.scans.prefix import reference
from numbakern.scans.prefix.plans import Component, Operands, Scan, record_item_scan, record_scan
from numbakern.scans.sequence_op import split_result

_REAL = tuple(dtype for dtype in dtypes.NUMBERS if dtype.kind != "c")
_LOGICAL = {"sum": "max", "product": "min"}
"""What a sum and a product are for bool."""
_MOST_ARRAYS, _MOST_ELEMENTS = 8, 256


def _as_axis(axis: Any) -> int:
    try:
        return operator.index(axis)
    except TypeError:
        raise TypeError(f"axis is {axis!r}; expected an integer") from None


def _check_axis(axis: int, shape: tuple[int, ...]) -> int:
    if not -len(shape) <= axis < len(shape):
        raise np.exceptions.AxisError(f"axis is {axis}; expected one of the {len(shape)} axes of shape {shape}")
    return normalize_axis_index(axis, len(shape))


def _cumulative_shape(x: Lengths, *, axis: int | None) -> Lengths:
    return (math.prod(x),) if axis is None or not x else x


def _check_cumulative(x: View, combine: str, axis: int | None, dtype: DType | None, **_: bool) -> Spec:
    dtypes.require_dtype("x", x.dtype, _REAL if combine == "logsumexp" else dtypes.NUMBERS)
    result = reference.result_dtype(combine, x.dtype, dtype)
    if combine == "logsumexp":
        dtypes.require_dtype("the result", result, dtypes.FLOATS)
    shape = _cumulative_shape(x.shape, axis=axis)
    _check_axis(axis or 0, shape)
    return Spec(shape, result)


def _lower_cumulative(
    program: Program, y: View, x: View, combine: str, axis: int | None, dtype: Any, reverse: bool, exclusive: bool
) -> None:
    if dtypes.promote(x.dtype, y.dtype) != y.dtype:  # a cast that loses something comes first, as in NumPy
        x = copies.contiguous(program, x, y.dtype)
    value = dtypes.computed_as(y.dtype)
    combine = _LOGICAL.get(combine, combine) if value == dtypes.BOOL else combine
    scan = Scan(combine, (Component(x.dtype, value, y.dtype),), exclusive=exclusive)
    source = x if x.shape == y.shape else copies.reshape(program, x, *y.shape)
    operands = Operands((source,), (y,), reference.identity(combine, value).tobytes(), None, None)
    record_scan(program, scan, operands, (axis or 0) % y.ndim, reverse)


def _continued(
    scan: Any, arrays: Sequence[Any], carry: Any, axis: int, reverse: bool, exclusive: bool = False
) -> tuple[list[Any], list[Any]]:
    """Scan a block with the carry as one more element before it. It gives the results and the next carry.

    `scan(*arrays)` is the inclusive scan of each, in its own dtype.
    """
    count, outer = arrays[0].shape[axis], (slice(None),) * axis
    if carry is not None:
        arrays = [concatenate((x, c) if reverse else (c, x), axis) for x, c in zip(arrays, carry, strict=True)]
    scanned = scan(*arrays)
    own = slice(count) if reverse != exclusive else slice(-count, None)
    last = slice(1) if reverse else slice(-1, None)
    return [y[(*outer, own)] for y in scanned], [y[(*outer, last)].copy() for y in scanned]


@elementwise(dtype=(np.float64, np.int64))
def _frexp(x: float) -> tuple[float, int]:
    return math.frexp(x)


def _scaled_product(earlier: tuple[float, int], later: tuple[float, int]) -> tuple[float, int]:
    mantissa, exponent = math.frexp(earlier[0] * later[0])
    return mantissa, earlier[1] + later[1] + exponent


@elementwise(dtype=np.float64)
def _ldexp(mantissa: float, exponent: int) -> Any:
    return np.ldexp(mantissa, exponent)


def _split_cumulative(
    scan: Any, x: View, combine: str, axis: int | None, dtype: DType | None, reverse: bool, exclusive: bool
) -> Split:
    """How host arrays are cut into blocks, each of which starts from the last one's result. `scan` is the op itself."""
    result = reference.result_dtype(combine, x.dtype, dtype)
    flat, along = axis is None or not x.ndim, (axis or 0) % max(x.ndim, 1)
    # A running float is carried in float64, so that many blocks lose no more than one tree does.
    floats = dtypes.computed_as(result).kind in "fc" and combine not in ("max", "min")
    wide = dtypes.promote(result, dtypes.FLOAT64) if floats else result
    # As in the kernel, a product's exponent is kept apart, so that only a result can be out of range.
    apart = floats and combine == "product"

    def inclusive(*arrays: Any) -> Any:
        if apart:
            return associative_scan(_scaled_product, arrays, along, reverse=reverse)
        return [scan(arrays[0], along, dtype=wide, reverse=reverse)]

    def step(block: Block, carry: Any, part: Any) -> tuple[list[Any], Any]:
        part = (part.reshape(-1) if flat else part).astype(result, copy=False).astype(wide, copy=False)
        if carry is None:
            first = part[(slice(None),) * along + (slice(1),)].copy()
            first[...] = reference.identity(combine, dtypes.computed_as(wide))[()]
            carry = _frexp(first) if apart else [first]
        ys, carry = _continued(inclusive, _frexp(part) if apart else [part], carry, along, reverse, exclusive)
        return [_ldexp(*ys)] if apart else ys, carry

    if apart and wide.kind == "c":
        return Split((), [()], [()]) if flat else broadcasting(x, whole=[along])
    if not flat:
        return broadcasting(x)._replace(carried=[along], step=step, reverse=reverse)
    # The flattened array is cut only along its first axis that is longer than 1.
    first = next((axis for axis, n in enumerate(x.shape) if n > 1), 0)
    rows, rest = math.prod(x.shape[: first + 1]), x.shape[first + 1 :]
    return Split((rows,), [[0, *[None] * len(rest)]], [[Scaled(0, Fraction(math.prod(rest)))]], [0], step, reverse)


def _cumulative(name: str, combine: str, summary: str, example: str) -> Callable[..., Any]:
    parts: tuple[Callable[..., Any], ...] = _check_cumulative, reference.cumulative, _lower_cumulative

    def split(x: View, **settings: Any) -> Split:
        return _split_cumulative(scan, x, combine, **settings)

    op = Op(name, ("x",), *(partial(part, combine=combine) for part in parts), split=split)

    @declare(_cumulative_shape)
    def scan(
        x: Any,
        axis: int | None = None,
        *,
        dtype: Any = None,
        reverse: bool = False,
        exclusive: bool = False,
        out: Any = None,
        stream: Any = None,
    ) -> Any:
        axis = None if axis is None else _as_axis(axis)
        dtype = None if dtype is None else dtypes.as_dtype("dtype", dtype, dtypes.NUMBERS)
        settings = ("axis", axis), ("dtype", dtype), ("reverse", bool(reverse)), ("exclusive", bool(exclusive))
        return op.apply_to_one(x, settings, out, stream)

    scan.__name__ = scan.__qualname__ = name
    scan.__doc__ = f"""{summary}

    `axis=None` flattens `x`, and `dtype` is that of the result. Half types accumulate in float32. `reverse` scans
    from the end. `exclusive` leaves each element out of its own result, so that the first is the identity.

    >>> nk.{name}([2.0, 1.0, 3.0]).round(2)
    array({example})
    """
    return scan


cumsum = _cumulative(
    "cumsum", "sum", "The running sum along `axis`. Integers widen to 64 bits, as in NumPy.", "[2., 3., 6.]"
)
cumprod = _cumulative(
    "cumprod", "product", "The running product along `axis`. Integers widen to 64 bits, as in NumPy.", "[2., 2., 6.]"
)
cummax = _cumulative(
    "cummax", "max", "The running maximum along `axis`. It is NaN from the first NaN on.", "[2., 2., 3.]"
)
cummin = _cumulative(
    "cummin", "min", "The running minimum along `axis`. It is NaN from the first NaN on.", "[2., 1., 1.]"
)
logcumsumexp = _cumulative(
    "logcumsumexp", "logsumexp", "`log(cumsum(exp(x)))` along `axis`, without overflow.", "[2.  , 2.31, 3.41]"
)
implements(np.cumsum, cumsum)
implements(np.cumprod, cumprod)


class _Combination(NamedTuple):
    signature: Signature
    """It is typed for the `carried` dtypes."""
    carried: tuple[DType, ...]
    """The dtype in which each array is carried. An integer that may outgrow its own is carried in 64 bits."""
    results: tuple[DType, ...]
    faults: bool
    on_host: Signature
    """It is typed for the `results`, since a loop forms no totals of stretches."""


@functools.lru_cache(maxsize=256)
def _combination(
    combine: UserFunction, given: tuple[DType, ...], shapes: tuple[Shape, ...], tupled: bool
) -> _Combination:
    """Dtypes are widened until they hold what `combine` returns for items of these shapes."""
    owners = [index for index, shape in enumerate(shapes) for _ in range(math.prod(shape))]

    def signature_for(carried: Sequence[DType]) -> Signature:
        names = tuple(dtypes.computed_as(carried[owner]).name for owner in owners)
        if any(shapes):
            return Signature(combine, (names, names), names, shapes=shapes if tupled else shapes[0])
        return Signature(combine, (names, names) if tupled else names * 2, names)

    def returned(carried: Sequence[DType]) -> list[tuple[int, Returned]]:
        return list(zip(owners, host.returned(signature_for(carried))[0], strict=True))

    results: list[DType] = []
    wider = list(given)
    while wider != results:
        results = wider.copy()
        for i, each in returned(results):
            wider[i] = dtypes.promote(wider[i], each.stored_as(results[i]))
    outgrown = {i for i, each in returned(results) if each.kind == "i" and not each.fits(results[i])}
    carried = [
        dtypes.INT64 if i in outgrown and x.kind in "iu" and x.itemsize < 8 else x for i, x in enumerate(results)
    ]
    unfit = any(each.flawed or (each.kind == "i" and not each.fits(carried[i])) for i, each in returned(carried))
    signature, computed = signature_for(carried), tuple(map(dtypes.computed_as, carried))
    return _Combination(
        signature, computed, tuple(results), unfit or host.returned(signature)[1], signature_for(results)
    )


@functools.lru_cache(maxsize=256)
def _for_either(
    combine: UserFunction, given: tuple[DType, ...], shapes: tuple[Shape, ...], tupled: bool
) -> _Combination:
    """For scalars, if the arrays have one shape and `combine` takes scalars. Otherwise for items of `shapes`."""
    for_scalars = ""
    if len(set(shapes)) == 1:
        try:
            return _combination(combine, given, ((),) * len(shapes), tupled)
        except CompileError as error:
            for_scalars = str(error)
    if not any(shapes):
        raise CompileError(
            f"{for_scalars}\n\nThe items are scalars. For small arrays, give the `axis` before their own."
        )
    listed = ", ".join(map(str, shapes))
    if not all(map(math.prod, shapes)) or sum(map(math.prod, shapes)) > _MOST_ELEMENTS:
        expected = f"expected 1 to {_MOST_ELEMENTS} elements in all, with any batch before `axis`"
        cause = f"x has items of shape {listed}; {expected}"
        raise (
            CompileError(f"{for_scalars}\n\nIf `combine` is for arrays: {cause}") if for_scalars else ValueError(cause)
        )
    try:
        return _combination(combine, given, shapes, tupled)
    except CompileError as error:
        if for_scalars in ("", str(error)):
            raise
        raise CompileError(f"For scalars: {for_scalars}\n\nFor items of shape {listed}: {error}") from None


def _resolved(arrays: Sequence[Any], combine: UserFunction, axis: int, tupled: bool) -> tuple[_Combination, int]:
    """A negative `axis` counts from the end of the first array."""
    axis = _check_axis(axis, arrays[0].shape)
    shapes = tuple(x.shape[axis + 1 :] for x in arrays)
    return _for_either(combine, tuple(x.dtype for x in arrays), shapes, tupled), axis


def _check_associative(*arrays: View, combine: UserFunction, axis: int, tupled: bool, **_: Any) -> Any:
    leading = arrays[0].shape[: _check_axis(axis, arrays[0].shape) + 1]
    for index, array in enumerate(arrays):
        name = f"x[{index}]" if tupled else "x"
        dtypes.require_dtype(name, array.dtype, dtypes.NUMBERS)
        if array.shape[: len(leading)] != leading:
            raise ValueError(f"{name} has shape {array.shape}; expected one that starts with {leading}, as x[0]'s does")
    results = _resolved(arrays, combine, axis, tupled)[0].results
    specs = tuple(Spec(x.shape, dtype) for x, dtype in zip(arrays, results, strict=True))
    return specs if tupled else specs[0]


def _associative_on_host(*arrays: Any, combine: UserFunction, axis: int, reverse: bool, tupled: bool) -> Any:
    found, axis = _resolved(arrays, combine, axis, tupled)
    scan = reference.item_scan if found.signature.shapes else reference.associative_scan
    results = scan(arrays, found.on_host, axis, reverse)
    return results if tupled else results[0]


def _lower_associative(
    program: Program, result: Any, *arrays: View, combine: UserFunction, axis: int, reverse: bool, tupled: bool
) -> None:
    (signature, values, _, faults, _), axis = _resolved(arrays, combine, axis, tupled)
    finals = result if tupled else (result,)
    outputs: list[Any] = [
        y
        if (y.dtype if signature.shapes else dtypes.computed_as(y.dtype)) == value
        else program.scratch(y.shape, value)
        for y, value in zip(finals, values, strict=True)
    ]
    if signature.shapes:
        lines = math.prod(arrays[0].shape[:axis]), arrays[0].shape[axis]
        targets = [y.reshape(*lines, y.size // math.prod(lines)) for y in outputs]
        sources = [copies.contiguous(program, x, value) for x, value in zip(arrays, values, strict=True)]
        record_item_scan(program, signature, targets, sources, reverse)
    else:
        components = [Component(x.dtype, value, y.dtype) for x, value, y in zip(arrays, values, outputs, strict=True)]
        if faults:  # the kernel pads with zeros, which must not reach `combine`. One more component tells them apart.
            inside = program.scratch((), dtypes.BOOL)
            copies.fill(program, inside, True)
            arrays += (inside.broadcast_to(arrays[0].shape),)
            components.append(Component(dtypes.BOOL, dtypes.BOOL, None))
        operands = Operands(arrays, (*outputs, *[None] * faults), b"", None, None)
        record_scan(program, Scan(signature, tuple(components), tupled), operands, axis, reverse)
    for y, wide in zip(finals, outputs, strict=True):
        if wide is not y:
            narrowing = Signature(combine, (wide.dtype.name,), (y.dtype.name,), narrows=True)
            record_elementwise(program, BUILDER, narrowing, (y,), (wide,), (wide.dtype,))


def _split_associative(*views: View, combine: UserFunction, axis: int, reverse: bool, tupled: bool) -> Split:
    found, axis = _resolved(views, combine, axis, tupled)

    def scan(*arrays: Any) -> Any:
        result = _ASSOCIATIVE(*arrays, combine=combine, axis=axis, reverse=reverse, tupled=tupled)
        return result if tupled else (result,)

    def step(block: Block, carry: Any, *parts: Any) -> tuple[list[Any], Any]:
        wide = [x.astype(dtypes.computed_as(dtype), copy=False) for x, dtype in zip(parts, found.results, strict=True)]
        return _continued(scan, wide, carry, axis, reverse)

    rank = axis + 1 if found.signature.shapes else views[0].ndim
    axes = [loops(x.ndim, whole=range(rank, x.ndim)) for x in views]
    return Split(views[0].shape[:rank], axes, axes, [axis], step, reverse)


_ASSOCIATIVE = Op(
    "associative_scan", ("x",), _check_associative, _associative_on_host, _lower_associative, split=_split_associative
)


def _like_x(arguments: Arguments, arrays: Sequence[Any]) -> Any:
    return tuple(arrays) if isinstance(arguments["x"], (tuple, list)) else arrays[0]


@declare(lambda x: x, structure=_like_x)
def associative_scan(
    combine: Callable[[Any, Any], Any],
    x: Any,
    axis: int = -1,
    *,
    reverse: bool = False,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """The running result of `combine(earlier, later)` along `axis`.

    `combine` is a Python function, which is compiled into the kernel. It must be associative, but need not commute or
    have an identity. If `x` is a tuple of arrays, `combine` takes two tuples and returns one, and so the result is a
    tuple. A dtype is kept unless `combine` returns a wider kind or NumPy type. With `reverse`, "earlier" is nearer the
    end.

    The items are scalars. But if `combine` treats them as arrays, or the shapes in a tuple differ, they are the small
    vectors and matrices that lie along the axes after `axis`, with up to 256 elements in all.

    >>> nk.associative_scan(max, np.array([3, 1, 4])).tolist()
    [3, 3, 4]
    >>> nk.associative_scan(lambda a, b: b @ a, np.array([[[1, 1], [1, 0]]] * 10), axis=0)[-1].tolist()
    [[89, 55], [55, 34]]
    """
    function = UserFunction("combine", combine)
    function.require_arguments(2)
    tupled = isinstance(x, tuple)
    if tupled and not 0 < len(x) <= _MOST_ARRAYS:
        raise ValueError(f"x is a tuple of {len(x)}; expected 1 to {_MOST_ARRAYS} arrays")
    arrays = x if tupled else (x,)
    settings = {"combine": function, "axis": _as_axis(axis), "reverse": bool(reverse), "tupled": tupled}
    return _ASSOCIATIVE(*arrays, out=out, stream=stream, **settings)


def _check_recurrence(
    a: View, b: View, initial_state: View | None, axis: int, return_state: bool, weak: bool, **_: bool
) -> Any:
    dtypes.require_dtype("a", a.dtype, dtypes.NUMBERS)
    dtypes.require_dtype("b", b.dtype, dtypes.NUMBERS)
    try:
        shape = np.broadcast_shapes(a.shape, b.shape)
    except ValueError:
        raise ValueError(f"a has shape {a.shape}; expected one that broadcasts against b's {b.shape}") from None
    axis = _check_axis(axis, shape)
    result, working = reference.recurrence_dtypes(a.dtype, b.dtype, weak)
    state = Spec(shape[:axis] + shape[axis + 1 :], working)
    if initial_state is not None:
        initial_state.broadcast_to(state.shape, "initial_state")
        dtypes.require_dtype("initial_state", initial_state.dtype, dtypes.NUMBERS if working.kind == "c" else _REAL)
    return (Spec(shape, result), state) if return_state else Spec(shape, result)


def lower_recurrence(
    program: Program, result: Any, a: View, b: View, initial: View | None, combine: str = "linear", **settings: Any
) -> None:
    (y, final), axis = split_result(result, settings["return_state"]), settings["axis"]
    axis, working = axis % y.ndim, dtypes.computed_as(y.dtype)
    initial = initial and initial.broadcast_to(y.shape[:axis] + y.shape[axis + 1 :])
    if not y.size:
        return copies.fill(program, final) if initial is None else copies.copy(program, final, initial)
    # Real gains stay real, even where the values are complex.
    gain = working if a.dtype.kind == "c" else np.finfo(working).dtype
    scan = Scan(combine, (Component(a.dtype, gain, None), Component(b.dtype, working, y.dtype)), True, stateful=True)
    sources = a.broadcast_to(y.shape), b.broadcast_to(y.shape)
    initial = initial and copies.contiguous(program, initial, working)
    operands = Operands(sources, (None, y), np.ones((), gain).tobytes(), initial, final)
    return record_scan(program, scan, operands, axis, settings["reverse"])


def _split_recurrence(a: View, b: View, initial_state: View | None, *, return_state: bool, **settings: Any) -> Split:
    """The op's own state is the carry."""
    shape = np.broadcast_shapes(a.shape, b.shape)
    axis, every = settings["axis"] % len(shape), loops(len(shape))
    state = [loop for loop in every if loop != axis]

    def step(block: Block, carry: Any, a: Any, b: Any, initial: Any) -> tuple[list[Any], Any]:
        y, carry = _RECURRENCE(a, b, initial if carry is None else carry, return_state=True, **settings)
        return [y, carry if block.last else None][: 1 + return_state], carry

    return Split(shape, [every, every, state], [every, state][: 1 + return_state], [axis], step, settings["reverse"])


_PARTS = _check_recurrence, reference.linear_recurrence, lower_recurrence
_RECURRENCE: Op = Op("linear_recurrence", ("a", "b", "initial_state?"), *_PARTS, split=_split_recurrence)


def as_gain(a: Any, b: Any) -> tuple[Any, Any, bool]:
    """`a` and `b`, with a Python number for `a` made an array, and whether that must leave b's half type as it is."""
    if type(a) not in (int, float, complex):
        return a, b, False
    b = adopt("b", b)
    working = dtypes.computed_as(dtypes.as_dtype("b", b.dtype, dtypes.NUMBERS))
    return np.asarray(a, np.result_type(working, a)), b, b.dtype in dtypes.HALVES and type(a) is not complex


def _recurrence_shapes(a: Lengths, b: Lengths, *, axis: int) -> list[Lengths]:
    return [broadcast(a, b), with_axis(broadcast(a, b), axis)]


@declare(_recurrence_shapes, structure=second_result_if("return_state"))
def linear_recurrence(
    a: Any,
    b: Any,
    *,
    axis: int = -1,
    reverse: bool = False,
    initial_state: Any = None,
    return_state: bool = False,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """Every `h` of `h = a * h + b` along `axis`, computed in parallel along it. Values may be complex.

    `a` broadcasts against `b`, and their dtypes promote; a Python number for `a` does so weakly, as in NumPy. `h`
    starts from `initial_state`, which broadcasts to their shape without `axis`, or from zero. With `return_state`
    the result is `(all of h, the last h)`, and for half types the last is in float32.

    >>> nk.linear_recurrence(0.5, [8.0, 0.0, 1.0])
    array([8., 4., 3.])
    """
    a, b, weak = as_gain(a, b)
    settings = {"axis": _as_axis(axis), "reverse": bool(reverse), "return_state": bool(return_state), "weak": weak}
    return _RECURRENCE(a, b, initial_state, out=out, stream=stream, **settings)
