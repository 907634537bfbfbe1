"""`Array`'s operators, an op for each of NumPy's ufuncs, and `where`."""

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from numbakern.arrays.protocols import binary_methods, implements
from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.base.kernel_ref import KernelRef
from numbakern.call.creation import asnumpy, full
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
_OTHERS = """
    arccos arccosh arcsin arcsinh arctan arctan2 arctanh bitwise_count cbrt ceil conjugate copysign cos cosh deg2rad
    degrees divmod exp exp2 expm1 fabs float_power floor fmax fmin fmod frexp gcd heaviside hypot isfinite isinf isnan
    lcm ldexp log log10 log1p log2 logaddexp logaddexp2 maximum minimum modf nextafter rad2deg radians reciprocal rint
    sign signbit sin sinh sqrt square tan tanh trunc
"""
_BLOCK = 1 << 15
"""The elements that a reference computes at a time, so that its temporaries stay in the cache."""


def _describe(kinds: tuple[Kind, ...]) -> str:
    return " and ".join(f"a Python {kind.__name__}" if isinstance(kind, type) else str(kind) for kind in kinds)


def resolve(ufunc: np.ufunc, kinds: tuple[Kind, ...], dtype: DType | None = None, casting: Any = "same_kind") -> Loop:
    """NumPy's own choice of a loop, with float16 standing in for bfloat16."""
    strong = [kind for kind in kinds if not isinstance(kind, type)]
    if ufunc in _LOGICAL and (dtype is None or dtype.kind == "b"):
        return Loop((dtypes.BOOL,) * len(kinds), (dtypes.BOOL,))
    half = dtypes.FLOAT16
    if dtype is not None and dtype in dtypes.HALVES:
        half = dtype
    elif dtypes.BFLOAT16 in strong:
        half = dtypes.FLOAT32 if dtypes.FLOAT16 in strong else dtypes.BFLOAT16
    known = [np.dtype(kind) for kind in kinds] if not strong else kinds
    *given, wanted = (
        dtypes.FLOAT16 if isinstance(x, np.dtype) and x == dtypes.BFLOAT16 else x for x in (*known, dtype)
    )
    signature: Any = (None,) * ufunc.nin + (wanted,) * ufunc.nout
    try:
        found = ufunc.resolve_dtypes((*given, *(None,) * ufunc.nout), signature=signature, casting=casting)
    except TypeError as error:
        expected = "dtypes that NumPy's takes" if (dtype, casting) == (None, "same_kind") else f"others. {error}"
        raise TypeError(f"{ufunc.__name__} was given {_describe(kinds)}; expected {expected}") from None
    # NumPy has two names for a 64-bit integer. One is enough for the cache's keys.
    loop = tuple(half if each == dtypes.FLOAT16 else np.dtype(each.name) for each in found)
    fault = (ValueError, _NEGATIVE_EXPONENT) if ufunc is np.power and loop[0].kind == "i" else None
    return Loop(loop[: ufunc.nin], loop[ufunc.nin :], fault)


def in_blocks(function: Callable[..., Any]) -> Callable[..., Any]:
    """A reference that is `like_ufunc`, from a function of arrays that returns a new one."""

    def reference(*arrays: Any, signature: tuple[DType, ...], casting: Any, out: tuple[NDArray[Any]]) -> Any:
        flags: Any = ["external_loop", "buffered", "zerosize_ok", "copy_if_overlap"]
        uses: Any = [[use, "overlap_assume_elementwise"] for use in ("readonly",) * len(arrays) + ("writeonly",)]
        with np.nditer((*arrays, *out), flags, uses, signature, casting=casting, buffersize=_BLOCK) as blocks:
            for *inputs, result in blocks:
                result[...] = function(*inputs)
        return out[0]

    return reference


def elementwise_op(
    name: str, operands: tuple[str, ...], resolve: Callable[..., Loop], reference: Callable[..., Any]
) -> Elementwise:
    """The op whose device function has this name in `operator_kernels`. Its reference is `like_ufunc`."""
    return Elementwise(name, operands, resolve, reference, OPERATOR_KERNEL, name, like_ufunc=True)


def _power_on_host(x1: NDArray[Any], x2: NDArray[Any], **keywords: Any) -> Any:
    if keywords["signature"][0].kind == "i" and keywords["out"][0].size and (least := x2.min()) < 0:
        raise ValueError(_NEGATIVE_EXPONENT.format(value=least))
    return np.power(x1, x2, **keywords)


def _nextafter_on_host(*arrays: Any, **keywords: Any) -> Any:
    """A half type cannot be computed in float32 here. Of two zeros, NumPy's float16 alone would choose the first."""
    if (dtype := keywords["out"][0].dtype) not in dtypes.HALVES:
        return np.nextafter(*arrays, **keywords)
    step = in_blocks(lambda a, b: np.where(a == b, b, np.nextafter(a, b)))
    return step(*arrays, **keywords | {"signature": (dtype,) * 3})


def _comparing_on_host(ufunc: np.ufunc) -> Callable[..., Any]:
    def compare(*arrays: Any, signature: tuple[DType, ...], **keywords: Any) -> Any:
        """NumPy knows its loops for int64 with uint64 only by the names of `long long`."""
        mixed = {"iu": "qQ->?", "ui": "Qq->?"}.get(signature[0].kind + signature[1].kind)
        return ufunc(*arrays, signature=mixed or signature, **keywords)

    return compare


def _except(kinds: str, ufunc: np.ufunc, function: Callable[..., Any]) -> Callable[..., Any]:
    """The ufunc as a reference, but `function` for these kinds of dtype."""
    other = in_blocks(function)
    return lambda *arrays, **keywords: (other if keywords["signature"][0].kind in kinds else ufunc)(*arrays, **keywords)


def _complex_expm1(z: NDArray[Any]) -> Any:
    """NumPy's misses the standard's results at the infinities, and overflows early."""
    result, far = np.expm1(z), ~(abs(z.real) < 80)
    result[far] = np.exp(z[far]) - 1
    return result


_REFERENCES: dict[np.ufunc, Callable[..., Any]] = {
    **{ufunc: _comparing_on_host(ufunc) for ufunc in _COMPARISONS.values()},
    np.power: _power_on_host,
    np.nextafter: _nextafter_on_host,
    np.expm1: _except("c", np.expm1, _complex_expm1),
    # For an integer 0, NumPy's result depends on the CPU. For a complex 0 it is not the standard's 1 / 0.
    np.reciprocal: _except(
        "iuc", np.reciprocal, lambda x: 1 / x if x.dtype.kind == "c" else x * ((x == 1) | (x == -1))
    ),
}


@functools.cache
def op_of(ufunc: np.ufunc, dtype: DType | None = None, casting: str = "same_kind") -> Callable[..., Any]:
    """The op of a ufunc with these of its keywords."""
    operands, reference = ("x",) if ufunc.nin == 1 else ("x1", "x2"), _REFERENCES.get(ufunc, ufunc)
    op = elementwise_op(ufunc.__name__, operands, lambda *kinds: resolve(ufunc, kinds, dtype, casting), reference)
    return op.as_function()


@functools.cache
def masked_op_of(ufunc: np.ufunc, dtype: DType | None, casting: str) -> Elementwise | None:
    """The op of `(*inputs, where, old)` that gives `old` where it is masked out, for a ufunc with a plain reference."""
    if ufunc in _REFERENCES or ufunc.nout > 1:
        return None

    def resolve_masked(*kinds: Kind) -> Loop:
        loop = resolve(ufunc, kinds[:-2], dtype, casting)
        return Loop((*loop.inputs, dtypes.BOOL, *loop.results), loop.results)

    def reference(*arrays: Any, signature: tuple[DType, ...], casting: Any, out: tuple[NDArray[Any]]) -> Any:
        np.copyto(out[0], arrays[-1])  # this costs nothing where they are the same array
        return ufunc(
            *arrays[:-2], where=arrays[-2], signature=signature[:-3] + signature[-1:], casting=casting, out=out
        )

    return elementwise_op(
        f"masked {ufunc.__name__}", (*("x1", "x2")[: ufunc.nin], "where", "out"), resolve_masked, reference
    )


def _kind(value: Any) -> str:
    return value.dtype.kind if isinstance(getattr(value, "dtype", None), np.dtype) else ""


def _comparing(op: Callable[..., Any]) -> Callable[..., Any]:
    """A Python integer is compared by its value, even where the other operand's dtype cannot hold it."""

    def comparable(value: Any, other: Any) -> Any:
        if type(value) is not int or 0 <= value < 128 or _kind(other) not in ("b", "i", "u"):
            return value
        low, high = _LIMITS.get(other.dtype, (0, 0))
        if low <= value <= high:
            return value
        if -(2**63) <= value < 2**64:
            return np.int64(value) if value < 2**63 else np.uint64(value)
        return math.inf if value > 0 else -math.inf

    def compare(x1: Any, x2: Any, *, out: Any = None, stream: Any = None) -> Any:
        if type(x1) is int or type(x2) is int:
            x1, x2 = comparable(x1, x2), comparable(x2, x1)
        return op(x1, x2, out=out, stream=stream)

    return compare


def _power(x1: Any, x2: Any, *, out: Any = None, stream: Any = None) -> Any:
    if type(x2) is int and x2 < 0 and _kind(x1) in ("b", "i", "u"):
        raise ValueError(_NEGATIVE_EXPONENT.format(value=x2))
    # NumPy takes the same short cuts. The root differs from `pow` at -0 and -inf.
    if type(x2) in (int, float) and x2 in _POWERS and _kind(x1) not in ("", "b", *"iu" * (type(x2) is float)):
        return UFUNCS[_POWERS[x2]](x1, out=out, stream=stream)
    return _POWER(x1, x2, out=out, stream=stream)


_LIMITS = {dtype: (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)) for dtype in dtypes.INTEGERS}
_POWERS = {2: np.square, 0.5: np.sqrt, -1: np.reciprocal}
_POWER = op_of(np.power)
UFUNCS: dict[np.ufunc, Callable[..., Any]] = {
    **{ufunc: op_of(ufunc) for ufunc in (*_ARITHMETIC.values(), *_UNARY.values(), *_LOGICAL)},
    **{getattr(np, name): op_of(getattr(np, name)) for name in _OTHERS.split()},
    **{ufunc: _comparing(op_of(ufunc)) for ufunc in _COMPARISONS.values()},
    np.power: _power,
}
"""The op for each of NumPy's ufuncs that has one."""


def _resolve_where(condition: Kind, x: Kind, y: Kind) -> Loop:
    common: DType = scalars.promote(x, y)
    return Loop((dtypes.BOOL, common, common), (common,))


_WHERE = elementwise_op("where", ("condition", "x", "y"), _resolve_where, in_blocks(np.where))


@declare(lambda condition, x, y: broadcast(condition, x, y))
def where(condition: Any, x: Any, y: Any, *, out: Any = None, stream: Any = None) -> Any:
    """`x` where `condition` holds, and `y` elsewhere. All three broadcast, and any may be a scalar.

    >>> print(nk.where(nk.asarray([1, -2, 3]) > 0, 1.5, 0))
    [1.5 0.  1.5]
    """
    return _WHERE(condition, x, y, out=out, stream=stream)


def _comparison_method(ufunc: np.ufunc) -> Callable[[Array, Any], Any]:
    compare = binary_methods("compare", ufunc, UFUNCS[ufunc])["__compare__"]

    def method(self: Array, other: Any) -> Any:
        if other is not None and not isinstance(other, str):
            return compare(self, other)
        if self.shape and ufunc in (np.equal, np.not_equal):  # no number equals it
            return full(self.shape, ufunc is np.not_equal, device=self.device)
        return NotImplemented

    return method


def _numpys_where(condition: Any, *choices: Any) -> Any:
    if any(x is None or isinstance(x, str | bytes) for x in choices):  # labels, which only NumPy holds
        return np.where(asnumpy(condition), *(asnumpy(x) if isinstance(x, Array) else x for x in choices))
    return where(condition, *choices) if choices else np.nonzero(condition)


def _install() -> None:
    for name, ufunc in _ARITHMETIC.items():
        register(**binary_methods(name, ufunc, UFUNCS[ufunc]))
    register(**{f"__{name}__": _comparison_method(ufunc) for name, ufunc in _COMPARISONS.items()})
    register(**{f"__{name}__": UFUNCS[ufunc] for name, ufunc in _UNARY.items()})
    for function, op in UFUNCS.items():
        implements(function, op)
    implements(np.where, _numpys_where)
    divmods = binary_methods("divmod", np.divmod, UFUNCS[np.divmod])
    register(__divmod__=divmods["__divmod__"], __rdivmod__=divmods["__rdivmod__"])


_install()
