"""Integer arithmetic. It wraps around, so it runs on unsigned values wherever the sign makes no difference."""

from collections.abc import Callable
from typing import Any

import numpy as np

from numbakern.emulator.control_flow import Handler
from numbakern.emulator.opcodes import instruction
from numbakern.emulator.operands import Destination, Instruction
from numbakern.emulator.ptx_types import DTYPES, INTEGERS, UNITS, Array, bit_count, unsigned
from numbakern.emulator.warps import LockstepWarps

_LOW_WORD = 0xFFFFFFFF


def clamp(values: Array, kind: str) -> Array:
    """Convert integers to type `kind`, saturating."""
    have, want = np.iinfo(values.dtype), np.iinfo(DTYPES[kind])
    return np.minimum(np.maximum(values, max(have.min, want.min)), min(have.max, want.max)).astype(DTYPES[kind])


def _doubled(kind: str) -> str:
    return f"{kind[0]}{2 * bit_count(kind)}"


def _high_product(a: Array, b: Array) -> Array:
    bits = 8 * a.itemsize
    if bits < 64:
        wide = np.dtype(f"{a.dtype.kind}{2 * a.itemsize}")
        return (a.astype(wide) * b.astype(wide) >> bits).astype(a.dtype)
    x, y = a.view(np.uint64), b.view(np.uint64)
    x_low, x_high, y_low, y_high = x & _LOW_WORD, x >> 32, y & _LOW_WORD, y >> 32
    middle = x_high * y_low + (x_low * y_low >> 32)
    high = x_high * y_high + (middle >> 32) + (x_low * y_high + (middle & _LOW_WORD) >> 32)
    if a.dtype.kind == "i":
        high = high - y * (a < 0) - x * (b < 0)
    return high.view(a.dtype)


def _product(op: Instruction) -> tuple[Callable[[Array, Array], Array], str, str]:
    """The function that `.lo`, `.hi` or `.wide` asks for, the type of its result and that of its factors."""
    part = op.choice(("lo", "hi", "wide"))
    if part == "lo":
        return np.multiply, unsigned(op.kind), unsigned(op.kind)
    if part == "hi":
        return _high_product, op.kind, op.kind
    wide = DTYPES[_doubled(op.kind)]
    return lambda a, b: a.astype(wide) * b.astype(wide), _doubled(op.kind), op.kind


def _with_carry(op: Instruction, subtracts: bool, first: Callable[[list[Array]], Array]) -> Handler:
    """Add or subtract the last operand, taking the carry flag in if the name ends in c, and setting it on `.cc`."""
    kind, slot = unsigned(op.kind), op.scope.allocator.named("carry flag", "pred")
    takes, sets = op.name.endswith("c"), op.has("cc")
    last, dst, flag = op.read(len(op.operands) - 1, kind), op.dst(0, kind), Destination(slot, None)

    def execute(warps: LockstepWarps) -> None:
        a, b = first(warps.registers), last(warps.registers)
        carry = warps.registers[slot] & takes
        result = a - b - carry if subtracts else a + b + carry
        dst.write(warps, result)
        if sets:
            before, after = (b, a) if subtracts else (a, result)
            flag.write(warps, (after < before) | (carry & (after == before)))

    return execute


@instruction("add", "sub", "addc", "subc", types=INTEGERS)
def add(op: Instruction) -> Handler:
    subtracts = op.name.startswith("sub")
    function = np.subtract if subtracts else np.add
    if op.has("cc") or op.name.endswith("c"):
        return _with_carry(op, subtracts, op.read(1, unsigned(op.kind)))
    if op.has("sat"):
        return op.compute(lambda a, b: clamp(function(a.astype(np.int64), b), "s32"), "s32")
    return op.compute(function, unsigned(op.kind))


@instruction("mul", types=INTEGERS)
def multiply(op: Instruction) -> Handler:
    product, result, factor = _product(op)
    return op.compute(product, result, factor, factor)


@instruction("mad", "madc", types=INTEGERS)
def multiply_add(op: Instruction) -> Handler:
    product, result, factor = _product(op)
    if op.has("cc") or op.name == "madc":
        a, b, dtype = op.read(1, factor), op.read(2, factor), DTYPES[unsigned(result)]
        return _with_carry(op, False, lambda registers: product(a(registers), b(registers)).view(dtype))
    return op.compute(lambda a, b, c: product(a, b) + c, result, factor, factor, result)


@instruction("mul24", "mad24")
def multiply_24_bits(op: Instruction) -> Handler:
    shift, dtype = 16 if op.choice(("lo", "hi")) == "hi" else 0, DTYPES[op.kind]

    def function(a: Array, b: Array, c: Any = 0) -> Array:
        return ((a << 8 >> 8).astype(np.int64) * (b << 8 >> 8) >> shift).astype(dtype) + c

    return op.compute(function, op.kind)


@instruction("div", "rem", types=INTEGERS)
def divide(op: Instruction) -> Handler:
    """`div` and `rem` both truncate. Division by zero has no defined result, and gives all ones."""
    ones = ~DTYPES[op.kind].type(0)

    def quotient(a: Array, b: Array) -> Array:
        return (a if a.dtype.kind == "u" else a - np.fmod(a, b)) // b

    function: Callable[[Array, Array], Array] = quotient if op.name == "div" else np.fmod
    return op.compute(lambda a, b: np.where(b == 0, ones, function(a, b)), op.kind)


@instruction("abs", "neg", "min", "max", types=INTEGERS)
def simple(op: Instruction) -> Handler:
    functions: dict[str, Callable[..., Array]] = {
        "abs": np.abs,
        "neg": np.negative,
        "min": np.minimum,
        "max": np.maximum,
    }
    function = functions[op.name]
    if op.has("relu"):
        return op.compute(lambda a, b: np.maximum(function(a, b), 0), op.kind)
    return op.compute(function, op.kind)


@instruction("sad")
def sum_of_absolute_difference(op: Instruction) -> Handler:
    return op.compute(lambda a, b, c: np.maximum(a, b) - np.minimum(a, b) + c, op.kind)


@instruction("dp4a", "dp2a")
def dot_product(op: Instruction) -> Handler:
    terms = int(op.name[2])
    first = 2 if terms == 2 and op.choice(("lo", "hi")) == "hi" else 0
    left, right = DTYPES[f"{op.types[0][0]}{32 // terms}"], DTYPES[f"{op.types[1][0]}8"]

    def function(a: Array, b: Array, c: Array) -> Array:
        products = (
            a.view(left).reshape(-1, terms).astype(np.int32) * b.view(right).reshape(-1, 4)[:, first : first + terms]
        )
        return (products @ np.ones(terms, np.int32)).view(UNITS[4]) + c

    return op.compute(function, "u32")
