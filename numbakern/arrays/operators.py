"""`Array`'s operators, the NumPy ufuncs behind them, and `where`."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from numbakern.arrays.protocols import binary_methods, implements
from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.base.kernel_ref import KernelRef
from numbakern.call.declaration import broadcast, declare
from numbakern.inline import scalars
from numbakern.inline.engine import Elementwise, Loop
from numbakern.inline.scalars import Kind
from numbakern.runtime.array import Array, register

if TYPE_CHECKING:
    import numbakern.arrays.operator_kernels

OPERATOR_KERNEL = KernelRef("operator", lambda: numbakern.arrays.operator_kernels.build)
_NEGATIVE_EXPONENT = "the exponent is {value}; expected one that is not negative, since the base is an integer"

_ARITHMETIC = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.divide,
    "floordiv": np.floor_divide,
    "mod": np.remainder,
    "pow": np.power,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "lshift": np.left_shift,
    "rshift": np.right_shift,
}
_COMPARISONS = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
_UNARY = {"neg": np.negative, "pos": np.positive, "abs": np.absolute, "invert": np.invert}
_LOGICAL = (np.logical_and, np.logical_or, np.logical_xor, np.logical_not)
_ELEMENTARY = (np.square, np.sqrt, np.exp, np.log, np.sin, np.cos, np.tanh)
_OTHERS = (np.maximum, np.minimum, np.conjugate, *_ELEMENTARY, np.isnan, np.isfinite)
_FOR_COMPLEX = (
    np.add,
    np.subtract,
    np.multiply,
    np.divide,
    np.square,
    np.negative,
    np.positive,
    np.absolute,
    np.conjugate,
    np.equal,
    np.not_equal,
)


def _describe(kinds: tuple[Kind, ...]) -> str:
    return " and ".join(f"a Python {kind.__name__}" if isinstance(kind, type) else str(kind) for kind in kinds)


def _resolve(ufunc: np.ufunc, kinds: tuple[Kind, ...]) -> Loop:
    """NumPy's own choice of a loop, with float16 standing in for bfloat16."""
    strong = [kind for kind in kinds if not isinstance(kind, type)]
    if ufunc in _LOGICAL:
        return Loop((dtypes.BOOL,) * len(kinds), (dtypes.BOOL,))
    integers = bool(strong) and all(dtype.kind in "biu" for dtype in strong)
    if ufunc in _COMPARISONS.values() and integers and any(kind is int for kind in kinds):
        # A Python integer is compared by its value, even where the array's dtype cannot hold it.
        widest = (kind if not isinstance(kind, type) and kind == np.uint64 else dtypes.INT64 for kind in kinds)
        return Loop(tuple(widest), (dtypes.BOOL,))
    half = dtypes.FLOAT16
    if dtypes.BFLOAT16 in strong:
        half = dtypes.FLOAT32 if dtypes.FLOAT16 in strong else dtypes.BFLOAT16
    known = [np.dtype(kind) for kind in kinds] if not strong else kinds
    stand_ins = [dtypes.FLOAT16 if not isinstance(x, type) and x == dtypes.BFLOAT16 else x for x in known]
    try:
        loop = [half if dtype == dtypes.FLOAT16 else dtype for dtype in ufunc.resolve_dtypes((*stand_ins, None))]
    except TypeError:
        raise TypeError(f"{ufunc.__name__} was given {_describe(kinds)}; expected dtypes that NumPy's takes") from None
    if loop[0].kind == "c" and ufunc not in _FOR_COMPLEX:
        raise TypeError(f"{ufunc.__name__} was given {_describe(kinds)}; expected real numbers")
    # NumPy has two names for a 64-bit integer. One is enough for the cache's keys.
    loop = [np.dtype(dtype.name) if dtype.kind in "iu" else dtype for dtype in loop]
    fault = (ValueError, _NEGATIVE_EXPONENT) if ufunc is np.power and loop[0].kind == "i" else None
    return Loop(tuple(loop[:-1]), (loop[-1],), fault)


def _from_ufunc(ufunc: np.ufunc, reference: Callable[..., Any] | None = None) -> Callable[..., Any]:
    name, operands = ufunc.__name__, ("x",) if ufunc.nin == 1 else ("x1", "x2")
    op = Elementwise(name, operands, lambda *kinds: _resolve(ufunc, kinds), reference or ufunc, OPERATOR_KERNEL, name)
    return op.as_function()


def _kind(value: Any) -> str:
    return value.dtype.kind if isinstance(getattr(value, "dtype", None), np.dtype) else ""


def _comparing(op: Callable[..., Any]) -> Callable[..., Any]:
    def comparable(value: Any, other: Any) -> Any:
        if type(value) is not int or -(2**63) <= value < 2**63 or _kind(other) not in ("b", "i", "u"):
            return value
        return np.uint64(value) if 0 < value < 2**64 else math.inf if value > 0 else -math.inf

    def compare(x1: Any, x2: Any, *, out: Any = None, stream: Any = None) -> Any:
        if type(x1) is int or type(x2) is int:
            x1, x2 = comparable(x1, x2), comparable(x2, x1)
        return op(x1, x2, out=out, stream=stream)

    return compare


def _power(x1: Any, x2: Any, *, out: Any = None, stream: Any = None) -> Any:
    if type(x2) is int and x2 < 0 and _kind(x1) in ("b", "i", "u"):
        raise ValueError(_NEGATIVE_EXPONENT.format(value=x2))
    # NumPy takes the same two short cuts. The root differs from `pow` at -0 and -inf.
    if type(x2) in (int, float) and x2 in (2, 0.5) and _kind(x1) not in ("", "b", "i", "u"):
        return UFUNCS[np.square if x2 == 2 else np.sqrt](x1, out=out, stream=stream)
    return _POWER(x1, x2, out=out, stream=stream)


def _power_on_host(x1: NDArray[Any], x2: NDArray[Any]) -> Any:
    if x2.dtype.kind == "i" and x1.size and (least := x2.min(initial=0)) < 0:
        raise ValueError(_NEGATIVE_EXPONENT.format(value=least))
    return np.power(x1, x2)


_POWER = _from_ufunc(np.power, _power_on_host)
UFUNCS: dict[np.ufunc, Callable[..., Any]] = {
    **{ufunc: _from_ufunc(ufunc) for ufunc in (*_ARITHMETIC.values(), *_UNARY.values(), *_LOGICAL, *_OTHERS)},
    **{ufunc: _comparing(_from_ufunc(ufunc)) for ufunc in _COMPARISONS.values()},
    np.power: _power,
}
"""The op for each of NumPy's ufuncs that has one."""


def _resolve_where(condition: Kind, x: Kind, y: Kind) -> Loop:
    common: DType = scalars.promote(x, y)
    return Loop((dtypes.BOOL, common, common), (common,))


_WHERE = Elementwise("where", ("condition", "x", "y"), _resolve_where, np.where, OPERATOR_KERNEL, "where")


@declare(lambda condition, x, y: broadcast(condition, x, y))
def where(condition: Any, x: Any, y: Any, *, out: Any = None, stream: Any = None) -> Any:
    """`x` where `condition` holds, and `y` elsewhere. All three broadcast, and any may be a scalar."""
    return _WHERE(condition, x, y, out=out, stream=stream)


def _any(self: Array, axis: Any = None, *, keepdims: bool = False) -> Any:
    """`np.any`."""
    return self.astype(bool, copy=False).sum(axis, keepdims=keepdims) > 0


def _all(self: Array, axis: Any = None, *, keepdims: bool = False) -> Any:
    """`np.all`."""
    return ~_any(~self.astype(bool, copy=False), axis, keepdims=keepdims)


def _comparison_method(ufunc: np.ufunc) -> Callable[[Array, Any], Any]:
    compare = binary_methods("compare", ufunc, UFUNCS[ufunc])["__compare__"]
    return lambda self, other: NotImplemented if other is None or isinstance(other, str) else compare(self, other)


def _install() -> None:
    for name, ufunc in _ARITHMETIC.items():
        register(**binary_methods(name, ufunc, UFUNCS[ufunc]))
    register(**{f"__{name}__": _comparison_method(ufunc) for name, ufunc in _COMPARISONS.items()})
    register(**{f"__{name}__": UFUNCS[ufunc] for name, ufunc in _UNARY.items()})
    for function, op in UFUNCS.items():
        implements(function, op)
    implements(np.where, where)
    implements(np.any, _any)
    implements(np.all, _all)
    register(any=_any, all=_all)


_install()
