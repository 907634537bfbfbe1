"""The functions and attributes that a user's function may use: Python's, `math`'s, `cmath`'s and NumPy's."""

import cmath
import contextlib
import enum
import functools
import math
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from numbakern.base import dtypes
from numbakern.compiler.user import arithmetic, arrays, integers, merging, prelude
from numbakern.compiler.user.arithmetic import COMPARISONS, binary, plain, unary
from numbakern.compiler.user.conversions import (
    as_integer,
    cast,
    converted,
    from_parts,
    from_register,
    in_register,
    index,
    parts,
    promote,
    register_type,
    truncated,
    truth,
    wrapped,
)
from numbakern.compiler.user.values import (
    BIT,
    INT32,
    INT64,
    Array,
    Maybe,
    Number,
    Refusal,
    Sequence,
    describe,
    here,
    integer,
    is_constant,
    number,
)


class Builtin:
    """A function that runs when compiling, and emits code."""

    def __init__(self, emit: Callable[..., Any], *bound: Any) -> None:
        self.emit = functools.partial(emit, *bound)


FUNCTIONS: dict[Any, Callable[..., Any]] = {}
"""Each emits a call of its key."""

_BINARY_IN_C = "atan2", "copysign", "fmod", "hypot", "nextafter", "pow", "remainder"
_IN_C = (
    *_BINARY_IN_C, "acos", "acosh", "asin", "asinh", "atan", "atanh", "cbrt", "cos", "cosh", "erf", "erfc", "exp",
    "exp2", "expm1", "fabs", "fma", "lgamma", "log", "log10", "log1p", "log2", "sin", "sinh", "sqrt", "tan", "tanh",
)  # fmt: skip
_NUMPY_NAMES = {f"arc{name[1:]}": name for name in _IN_C if name[0] == "a"} | {
    "deg2rad": "radians",
    "rad2deg": "degrees",
}
_NUMPY_OPERATORS = {
    "add": "add", "subtract": "sub", "multiply": "mul", "divide": "truediv", "floor_divide": "floordiv",
    "remainder": "mod", "power": "pow", "left_shift": "lshift", "right_shift": "rshift", "bitwise_and": "and_",
    "bitwise_or": "or_", "bitwise_xor": "xor", "less": "lt", "less_equal": "le", "equal": "eq", "not_equal": "ne",
    "greater_equal": "ge", "greater": "gt",
}  # fmt: skip


def _is_known(value: Any) -> bool:
    """Whether Python itself can compute with it."""
    if isinstance(value, tuple):
        return all(map(_is_known, value))
    return is_constant(value) or value is None or isinstance(value, str | range | type | np.dtype | enum.Enum)


def call(function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    if _is_known((*arguments, *keywords.values())) and function not in (print, range, zip, enumerate, reversed):
        # What raises is left to run, since the path to it may never be taken.
        with contextlib.suppress(ArithmeticError, ValueError, TypeError, IndexError), np.errstate(all="ignore"):
            result = function(*arguments, **keywords)
            weak = not isinstance(function, type) and not any(isinstance(each, np.generic) for each in arguments)
            if not isinstance(result, np.ndarray) and not (function is operator.invert and type(arguments[0]) is bool):
                return result.item() if weak and isinstance(result, np.number) else result
    return FUNCTIONS[function](*arguments, **keywords)


def condition(value: Any) -> Any:
    """`bool(value)`."""
    if isinstance(value, Maybe):
        return here.call(lambda x: x is not None and bool(x + 0), value)
    if isinstance(value, Number):
        return Number(truth(value), "b")
    if not _is_known(value) and not isinstance(value, tuple):
        raise Refusal(f"This is {describe(value)}, which is neither true nor false")
    return bool(value)


def _operator(function: Any, a: Any, b: Any) -> Any:
    if isinstance(a, tuple) and isinstance(b, tuple) and function in COMPARISONS:
        return here.call(prelude.ordered, function, a, b)
    if (
        isinstance(a, tuple)
        and function is (operator.add if isinstance(b, tuple) else operator.mul)
        and (isinstance(b, tuple | int))
    ):
        return function(a, b)
    if function in (operator.eq, operator.ne) and (a is None or b is None):
        return _is(function is operator.ne, a, b)
    return binary(function, a, b)


def _contains(items: Any, wanted: Any) -> Any:
    either = Builtin(lambda found, item: here.call(operator.or_, found, here.call(operator.eq, item, wanted)))
    return condition(_fold(either, items, False))


def _is(negated: bool, a: Any, b: Any) -> Any:
    a, b = (b, a) if isinstance(b, Number | Maybe) else (a, b)
    if isinstance(a, Maybe) and b is None:
        return a.present if negated else _not(a.present)
    if isinstance(a, Number) and type(b) is bool and a.kind == "b" and not a.strict:
        return binary(operator.ne if negated else operator.eq, a, b)
    if isinstance(a, Number | Maybe | Array) and b is not None:
        raise Refusal("`is` has no meaning here; expected `==`, or `is None`")
    return (a is b) != negated


def _not(value: Any) -> Any:
    x = condition(value)
    return Number(here.builder.not_(x.value), "b") if isinstance(x, Number) else not x


def _floating(operands: list[Number], numpy: bool) -> Number:
    """The type that a function of floats is computed in."""
    like = promote(*(operands if numpy else map(plain, operands)))
    if like.kind in "fc":
        return like
    if like.strict and like.dtype is not None:
        return Number(None, "f", dtypes.promote(like.dtype, dtypes.FLOAT16), True)
    return Number(None, "f")


def function_of_floats(name: str, module: Any, *arguments: Any) -> Any:
    operands = [number(float(x) if type(x) is int else x) for x in arguments]
    like = _floating(operands, module is np)
    if module is cmath and name != "rect":
        like = promote(like, number(0j))
    if like.kind == "c" and (module is math or not hasattr(prelude, f"complex_{name}")):
        raise Refusal(f"{module.__name__}.{name} is not available for complex numbers")
    values = [plain(converted(x, like)) for x in operands]
    if like.kind == "f" and (name in _IN_C or not hasattr(prelude, f"real_{name}")):
        count = 3 if name == "fma" else 2 if name in _BINARY_IN_C else 1
        if len(values) != count:
            raise Refusal(f"{name} takes {count} arguments, not {len(values)}")
        result = replace(values[0], value=here.target.math(name, *(x.value for x in values)))
    else:
        result = here.call(getattr(prelude, f"{'real' if like.kind == 'f' else 'complex'}_{name}"), *values)
    if module is not np or isinstance(result, tuple):
        return result
    return cast(result, dtypes.BOOL) if number(result).kind == "b" else converted(number(result), like)


def _log(module: Any, x: Any, base: Any = None) -> Any:
    result = function_of_floats("log", module, x)
    return result if base is None else binary(operator.truediv, result, here.call(module.log, base))


def _to_whole(name: str, value: Any) -> Number:
    """`int`, `round`, `math.floor` and their like."""
    x = number(value)
    if x.kind in "bi":
        return replace(as_integer(x), strict=False, dtype=None)
    if x.kind == "c":
        raise Refusal("This is complex; expected a real number")
    return truncated(replace(x, value=here.target.math(name, x.value)))


def _numpy_whole(name: str, value: Any) -> Any:
    return value if number(value).kind in "bi" else function_of_floats(name, np, value)


def _round(number: Any, ndigits: Any = None) -> Any:
    x = arithmetic.number(number)
    if ndigits is None:
        return _to_whole("rint", x)
    if x.strict or x.kind != "f":
        return _numpy_round(x, ndigits)
    return converted(here.call(prelude.round_real, x, ndigits, Builtin(function_of_floats, "fma", np)), x)


def _numpy_round(a: Any, decimals: Any = 0) -> Any:
    x = number(a)
    if x.kind == "c":
        real, imaginary = (_numpy_round(part, decimals) for part in parts(x))
        return from_parts(real, imaginary, x)
    definition = prelude.numpy_round_real if x.kind == "f" else prelude.round_integer
    return converted(number(here.call(definition, plain(x), decimals)), x if x.kind != "b" else as_integer(x))


def _float(x: Any = 0.0) -> Number:
    value = plain(number(x))
    return converted(value, value if value.kind == "f" else Number(None, "f"))


def _complex(real: Any = 0, imag: Any = 0) -> Any:
    a, b = plain(number(real)), plain(number(imag))
    if "c" in (a.kind, b.kind):
        return a if type(imag) is int and not imag else here.call(lambda x, y: x + y * 1j, a, b)
    return from_parts(a, b, promote(a, b, number(0j)))


def _fold(function: Any, items: Any, total: Any) -> Any:
    if isinstance(items, tuple):  # its items may differ in type
        return functools.reduce(functools.partial(here.call, function), items, total)
    return here.call(prelude.fold, function, items, total)


def _extreme(compare: Any, *items: Any) -> Any:
    """`max` or `min`. As in Python, the first stays unless a later one compares beyond it, which NaN never does."""
    if len(items) == 1 and not (isinstance(items[0], tuple) and items[0]):
        every = arrays.sequence(items[0])
        here.fail_if(integers.compare("==", index(every.length), number(0)), "value")
        return _fold(Builtin(_extreme, compare), every, every.item(0))
    best, *others = items[0] if len(items) == 1 else items
    for other in others:
        pair = best, other
        best = merging.select(number(condition(here.call(compare, other, best))).value, other, best)
        if isinstance(best, Number) and best.kind == "i" and not best.strict:
            choose, (a, b) = max if compare is operator.gt else min, map(number, pair)
            low, high = max(choose(a.low, b.low), best.low), min(choose(a.high, b.high), best.high)
            best = replace(best, low=low, high=high)
    return best


def _power(base: Any, exp: Any, mod: Any = None) -> Any:
    return binary(operator.pow, base, exp) if mod is None else here.call(prelude.modular_power, base, exp, mod)


def _enumerate(iterable: Any, start: Any = 0) -> Sequence:
    items = arrays.sequence(iterable)
    return Sequence(items.length, lambda i: (here.call(operator.add, i, start), items.item(i)))


def _zip(*iterables: Any, strict: bool = False) -> Sequence:
    every = list(map(arrays.sequence, iterables))
    for other in every[1:] if strict else ():
        here.fail_if(integers.compare("!=", index(other.length), index(every[0].length)), "value")
    return Sequence(here.call(min, tuple(x.length for x in every)), lambda i: tuple(x.item(i) for x in every))


def _reversed(iterable: Any) -> Sequence:
    items = arrays.sequence(iterable)
    return Sequence(items.length, lambda i: items.item(here.call(lambda n, i: n - 1 - i, items.length, i)))


def _isinstance(value: Any, classes: Any) -> bool:
    if isinstance(value, Number):
        sample = {"b": False, "i": 0, "f": 0.0, "c": 0j}[value.kind]
        value = value.dtype.type(sample) if value.strict and value.dtype else sample
    return isinstance(np.empty(0) if isinstance(value, Array) else value, classes)


def _ldexp(module: Any, x: Any, exponent: Any) -> Number:
    value = converted(number(x), _floating([number(x)], module is np))
    count = index(here.call(lambda n: max(min(n, 9999), -9999), index(exponent)))
    scaled = here.target.math("ldexp", value.value, here.builder.trunc(count.value, INT32))
    return converted(replace(value, value=scaled), value)


def _frexp(module: Any, x: Any) -> tuple[Number, Number]:
    value, exponent = converted(number(x), _floating([number(x)], module is np)), here.variable(INT32)
    fraction = replace(value, value=here.target.math("frexp", value.value, exponent))
    return fraction, integer(here.builder.sext(here.builder.load(exponent), INT64), -1074, 1024)


def _count_bits(name: str, value: Any) -> Number:
    bits = integers.absolute(index(value)).value
    if name == "ctpop":
        return integer(here.external("llvm.ctpop.i64", INT64, bits), 0, 64)
    return integer(here.builder.sub(INT64(64), here.external("llvm.ctlz.i64", INT64, bits, BIT(0))), 0, 64)


def _on_integers(definition: Any, *arguments: Any) -> Number:
    """A NumPy function whose definition is for Python's integers."""
    like = promote(*map(number, arguments))
    result = number(here.call(definition, *(plain(converted(number(x), like)) for x in arguments)))
    return wrapped(result, like.dtype) if like.strict and like.dtype else replace(result, dtype=like.dtype)


def _numpy_fmod(a: Any, b: Any) -> Any:
    whole = promote(number(a), number(b)).kind in "bi"
    return _on_integers(prelude.integer_fmod, a, b) if whole else function_of_floats("fmod", np, a, b)


def _float_power(a: Any, b: Any) -> Number:
    return binary(operator.pow, cast(a, dtypes.COMPLEX128 if number(a).kind == "c" else dtypes.FLOAT64), b)


def _numpy_unary(function: Any, value: Any) -> Number:
    x = number(value)
    return unary(function, cast(x, dtypes.BOOL) if x.kind == "b" else x)


def _numpy_promoting(definition: Any, *arguments: Any) -> Any:
    like = promote(*map(number, arguments))
    return converted(number(here.call(definition, *(converted(number(x), like) for x in arguments))), like)


def _reduce(name: str, array: Any) -> Any:
    """`array.sum()` and its like."""
    if name in ("max", "min"):
        here.fail_if(integers.compare("==", index(arrays.size_of(array)), number(0)), "value")
        function, start = getattr(np, f"{name}imum"), arrays.getitem(array, (0,) * len(array.shape))
    else:
        folds = {"sum": (operator.add, 0), "prod": (operator.mul, 1)}
        function, start = (folds | {"any": (prelude.either, False), "all": (prelude.both, True)})[name]
    return here.call(prelude.fold_array, function, array, start)


def _view(x: Number, dtype: Any) -> Number:
    """The bits of a NumPy scalar, as another type."""
    dtype = arrays.as_dtype(dtype)
    if x.dtype is None or x.dtype.itemsize != dtype.itemsize or not {x.dtype.kind, dtype.kind} <= set("iuf"):
        raise Refusal(f"This views {describe(x)} as {dtype}; expected a NumPy integer or float of the same size")
    bits = here.target.to_half(x.value, x.dtype) if x.dtype in dtypes.HALVES else in_register(x, x.dtype)
    half = dtype in dtypes.HALVES
    value = here.target.from_half(bits, dtype) if half else here.builder.bitcast(bits, register_type(dtype))
    return replace(from_register(value, dtype), dtype=dtype, strict=True)


def attribute(owner: Any, name: str) -> Any:
    """Of a number or an array, or None."""
    if isinstance(owner, Array):
        found: dict[str, Callable[[], Any]] = {
            "shape": lambda: owner.shape,
            "strides": lambda: owner.strides,
            "ndim": lambda: len(owner.shape),
            "size": lambda: arrays.size_of(owner),
            "dtype": lambda: owner.dtype,
            "itemsize": lambda: owner.dtype.itemsize,
            "T": lambda: replace(owner, shape=owner.shape[::-1], strides=owner.strides[::-1], contiguous=False),
            "reshape": lambda: Builtin(arrays.reshape, owner),
            "ravel": lambda: Builtin(arrays.reshape, owner, -1),
            "view": lambda: Builtin(arrays.reinterpret, owner),
            "fill": lambda: Builtin(arrays.setitem, owner, ...),
        }
        if name in ("sum", "prod", "max", "min", "any", "all"):
            return Builtin(_reduce, name, owner)
        return found[name]() if name in found else None
    x = number(owner)
    if name in ("real", "imag"):
        pair = parts(x) if x.kind == "c" else (owner, converted(number(False), x))
        return pair[name == "imag"]
    if name == "conjugate":
        return Builtin(lambda: converted(here.call(prelude.complex_conjugate, x), x) if x.kind == "c" else owner)
    if name in ("bit_count", "bit_length") and x.kind in "bi":
        return Builtin(_count_bits, "ctpop" if name == "bit_count" else "ctlz", x)
    if name == "is_integer":
        return Builtin(here.call, lambda value: value % 1 == 0, x)
    if name == "astype":
        return Builtin(lambda dtype: cast(x, arrays.as_dtype(dtype)))
    return Builtin(_view, x) if name == "view" else x.dtype if name == "dtype" and x.strict else None


def _register() -> None:
    partial = functools.partial
    for numpy_name, name in _NUMPY_OPERATORS.items():
        function = getattr(operator, name)
        FUNCTIONS[function] = partial(_operator, function)
        FUNCTIONS[getattr(np, numpy_name)] = partial(binary, function, lenient=True)
    for function, twin in ((operator.neg, np.negative), (operator.pos, np.positive), (operator.invert, np.invert)):
        FUNCTIONS[function], FUNCTIONS[twin] = partial(unary, function), partial(_numpy_unary, function)
    for module in (math, cmath, np):
        for name in (*_IN_C, *_NUMPY_NAMES, *(x.partition("_")[2] for x in vars(prelude) if x.startswith("real_"))):
            if callable(function := vars(module).get(name)) and function not in FUNCTIONS:
                FUNCTIONS[function] = partial(function_of_floats, _NUMPY_NAMES.get(name, name), module)
    for name in ("floor", "ceil", "trunc"):
        FUNCTIONS[getattr(math, name)], FUNCTIONS[getattr(np, name)] = (
            partial(_to_whole, name),
            partial(_numpy_whole, name),
        )
    for name, definition in vars(prelude).items():
        if name.startswith("numpy_") and hasattr(np, name[6:]):
            promotes = name[6:] in ("maximum", "minimum", "fmax", "fmin", "sign", "reciprocal")
            FUNCTIONS[getattr(np, name[6:])] = partial(_numpy_promoting if promotes else _inline, definition)
    for name in ("sum", "prod", "max", "min", "any", "all"):
        FUNCTIONS[getattr(np, name)] = partial(_reduce, name)
    for dtype in (*dtypes.NUMBERS, np.dtype(np.longlong), np.dtype(np.ulonglong)):
        FUNCTIONS[dtype.type] = partial(cast, dtype=dtype)
    for module in (math, np):
        FUNCTIONS[module.ldexp], FUNCTIONS[module.frexp] = partial(_ldexp, module), partial(_frexp, module)
    FUNCTIONS.update({
        abs: partial(unary, abs),
        all: lambda items: _fold(prelude.both, items, True),
        any: lambda items: _fold(prelude.either, items, False),
        bool: condition,
        complex: _complex,
        divmod: lambda a, b: (binary(operator.floordiv, a, b), binary(operator.mod, a, b)),
        enumerate: _enumerate,
        float: _float,
        int: partial(_to_whole, "trunc"),
        isinstance: _isinstance,
        len: lambda items: arrays.sequence(items).length,
        max: partial(_extreme, operator.gt),
        min: partial(_extreme, operator.lt),
        pow: _power,
        print: lambda *items: here.target.print(items),
        range: arrays.make_range,
        reversed: _reversed,
        round: _round,
        slice: slice,
        sum: lambda items, start=0: _fold(operator.add, items, start),
        tuple: lambda items: tuple(arrays.unpack(items, len(items) if isinstance(items, tuple) else -1)),
        zip: _zip,
        operator.abs: partial(unary, abs),
        operator.contains: _contains,
        operator.getitem: arrays.getitem,
        operator.index: index,
        operator.is_: partial(_is, False),
        operator.is_not: partial(_is, True),
        operator.not_: _not,
        operator.truth: condition,
        math.gamma: partial(function_of_floats, "tgamma", math),
        math.gcd: lambda *items: _fold(prelude.gcd, tuple(map(index, items)), 0),
        math.hypot: lambda first, *rest: _fold(Builtin(function_of_floats, "hypot", math), rest or (0.0,), first),
        math.isclose: partial(_inline, prelude.isclose),
        math.isqrt: lambda n: here.call(prelude.isqrt, index(n)),
        math.lcm: lambda *items: _fold(prelude.lcm, tuple(map(index, items)), 1),
        math.log: partial(_log, math),
        math.prod: lambda items, *, start=1: _fold(operator.mul, items, start),
        cmath.isclose: partial(_inline, prelude.isclose),
        cmath.log: partial(_log, cmath),
        cmath.phase: partial(function_of_floats, "phase", cmath),
        cmath.polar: partial(function_of_floats, "polar", cmath),
        np.absolute: partial(_numpy_unary, abs),
        np.around: _numpy_round,
        np.bitwise_count: partial(_count_bits, "ctpop"),
        np.dtype: arrays.as_dtype,
        np.fix: partial(_numpy_whole, "trunc"),
        np.float_power: _float_power,
        np.fmod: _numpy_fmod,
        np.gcd: partial(_on_integers, prelude.gcd),
        np.lcm: partial(_on_integers, prelude.lcm),
        np.finfo: lambda dtype: np.finfo(arrays.as_dtype(dtype)),
        np.iinfo: lambda dtype: np.iinfo(arrays.as_dtype(dtype)),
        np.rint: partial(function_of_floats, "rint", np),
        np.round: _numpy_round,
    })  # fmt: skip


def _inline(definition: Any, *arguments: Any, **keywords: Any) -> Any:
    return here.call(definition, *arguments, **keywords)


_register()
