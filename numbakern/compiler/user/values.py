"""What a variable of a user's function holds while it is translated, and the LLVM function that is being written.

A value that is known when compiling is the Python object itself, and a tuple is a tuple of values. The classes here
stand for what is known only when the code runs.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from llvmlite import ir

from numbakern.base import dtypes
from numbakern.base.dtypes import DType

BIT, BYTE, INT16, INT32, INT64, INT128 = map(ir.IntType, (1, 8, 16, 32, 64, 128))
FLOAT, DOUBLE, POINTER = ir.FloatType(), ir.DoubleType(), BYTE.as_pointer()
SMALLEST, LARGEST, LARGEST_UNSIGNED = -(2**63), 2**63 - 1, 2**64 - 1
UINT64 = np.dtype(np.uint64)


class Refusal(Exception):
    """Why a line cannot be compiled. The translator adds the line."""


class DeadEnd(Exception):
    """The current block has ended, and no path leads on from it."""


@dataclass(frozen=True, eq=False)
class Number:
    """A bool, integer, float or complex number: one of Python's, or with `strict` a NumPy scalar.

    Every integer is held in 64 bits. They are read as unsigned if `high` needs it, and as signed otherwise.
    """

    value: Any
    """None where only the type is meant."""
    kind: str
    """b, i, f or c."""
    dtype: DType | None = None
    """A NumPy scalar's type. For a Python number, that of the arrays that it came from, or None if it is weak."""
    strict: bool = False
    low: int = 0
    high: int = 1
    """The bounds of an integer. They decide which checks are needed."""
    flaws: tuple[tuple[Any, str], ...] = ()
    """Conditions under which the bits are not the true integer, each with its fault. They are checked where the integer
    is used, so that a mask can discard an overflow first."""
    as_float: Callable[[], Any] | None = None
    """Emits the true value as a float64, flawed or not: `x * 2 ** -1` and `x - math.floor(1e30)` need no integer."""

    @property
    def type(self) -> Any:
        if self.kind in "bi":
            return BIT if self.kind == "b" else INT64
        part = DOUBLE if self.dtype is None or self.dtype in (dtypes.FLOAT64, dtypes.COMPLEX128) else FLOAT
        return part if self.kind == "f" else ir.LiteralStructType([part, part])


@dataclass(frozen=True, eq=False)
class Opaque:
    """An address, or a value of one of numba-cuda's own types."""

    value: Any
    type: Any = POINTER
    numba_type: Any = None


@dataclass(frozen=True, eq=False)
class Array:
    data: Opaque
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    dtype: DType
    writable: int
    """0 if it is read-only. Else bit `1 + i` is set if it may lie in array argument `i`, and bit 0 if in none."""
    contiguous: bool


@dataclass(frozen=True, eq=False)
class Sequence:
    """What a loop can run over."""

    length: Any
    item: Callable[[Any], Any]


@dataclass(frozen=True, eq=False)
class Maybe:
    """A value that only some paths provide. On the others it is `absent`: None, or no value at all."""

    present: Any
    value: Any
    absent: Any


class Function:
    """The LLVM function that is being written. It returns 0, or leaves early with the code of a fault."""

    builder: Any
    target: Any
    """A `targets.Target`."""
    line: int
    call: Callable[..., Any]
    """Translate a call of any function, in line."""

    def fail_if(self, condition: Any, fault: str, *details: Any) -> None:
        if isinstance(condition, ir.Constant) and not condition.constant:
            return
        with self.builder.if_then(condition, likely=False):
            self.target.report(fault, *details)

    def fail(self, fault: str, *details: Any) -> DeadEnd:
        self.target.report(fault, *details)
        return DeadEnd()

    def variable(self, kind: Any) -> Any:
        """Memory of the thread's own."""
        with self.builder.goto_entry_block():
            return self.builder.alloca(kind)

    def external(self, name: str, result: Any, *arguments: Any) -> Any:
        """Call a function of LLVM's or of the C library."""
        module, kind = self.builder.module, ir.FunctionType(result, [argument.type for argument in arguments])
        return self.builder.call(module.globals.get(name) or ir.Function(module, kind, name), arguments)


here = Function()
"""One function is translated at a time, under Numba's compiler lock."""


def kind_of(dtype: DType) -> str:
    return dtypes.computed_as(dtype).kind.replace("u", "i")


def bounds(dtype: DType) -> tuple[int, int]:
    return (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)) if dtype.kind in "iu" else (0, 1)


def integer(value: Any, low: int = SMALLEST, high: int = LARGEST, dtype: DType | None = None) -> Number:
    return Number(value, "i", dtype, False, low, high)


def is_constant(value: Any) -> bool:
    """Whether it is a number that is known when compiling."""
    return isinstance(value, int | float | complex) or (isinstance(value, np.generic) and value.dtype in dtypes.NUMBERS)


def describe(value: Any) -> str:
    if isinstance(value, Number):
        return str(value.dtype) if value.strict else {"b": "bool", "i": "int", "f": "float", "c": "complex"}[value.kind]
    if isinstance(value, Maybe):
        return f"{describe(value.value)} or None"
    if isinstance(value, tuple):
        return f"({', '.join(map(describe, value))})"
    return "None" if value is None else getattr(value, "__name__", type(value).__name__.lower())


def present(value: Any) -> Any:
    if not isinstance(value, Maybe):
        return value
    here.fail_if(here.builder.not_(number(value.present).value), "none" if value.absent is None else "unbound")
    return present(value.value)


def number(value: Any) -> Number:
    value = present(value)
    if isinstance(value, Number):
        return value
    if isinstance(value, Array) and not value.shape:
        return here.call(lambda array: array[()], value)
    if not is_constant(value):
        raise Refusal(f"This is {describe(value)}; expected a number")
    strict = isinstance(value, np.generic)
    dtype = value.dtype if strict else None
    plain = value.item() if strict else value
    if isinstance(plain, int):
        if not SMALLEST <= plain <= LARGEST_UNSIGNED:
            raise Refusal(f"This integer has {plain.bit_length()} bits; expected one that fits 64")
        kind = "b" if isinstance(plain, bool) else "i"
        return Number((BIT if kind == "b" else INT64)(int(plain)), kind, dtype, strict, int(plain), int(plain))
    typed = Number(None, "f" if isinstance(plain, float) else "c", dtype, strict)
    constant = typed.type(float(plain) if isinstance(plain, float) else [plain.real, plain.imag])
    return Number(constant, typed.kind, dtype, strict)
