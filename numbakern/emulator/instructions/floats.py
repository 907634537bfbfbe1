"""Floating-point arithmetic. The approximate instructions are computed as closely as NumPy can."""

from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np

from numbakern.emulator import rounding
from numbakern.emulator.control_flow import Handler
from numbakern.emulator.opcodes import instruction
from numbakern.emulator.operands import Instruction
from numbakern.emulator.ptx_types import DTYPES, FLOATS, UNITS, Array, bit_count, element, unsigned, widen

Function = Callable[..., Array]

_HIGH_WORD = np.uint64(0xFFFFFFFF_00000000)

# For each operation: its value rounded to nearest, and exact minus rounded (or anything of that sign).
_ROUNDED: dict[str, tuple[Function, Callable[..., Fraction]]] = {
    "add": (np.add, lambda result, a, b: a + b - result),
    "sub": (np.subtract, lambda result, a, b: a - b - result),
    "mul": (np.multiply, lambda result, a, b: a * b - result),
    "fma": (rounding.fma64, lambda result, a, b, c: a * b + c - result),
    "div": (np.divide, lambda result, a, b: a / b - result),
    "rcp": (np.reciprocal, lambda result, a: 1 / a - result),
    "sqrt": (np.sqrt, lambda result, a: a - result * result),
}
# In float64 from narrower operands, closely enough that one more rounding is correct.
_WIDE: dict[str, Function] = {
    "add": rounding.odd_sum,
    "sub": lambda a, b: rounding.odd_sum(a, -b),
    "fma": lambda a, b, c: rounding.odd_sum(a * b, c),
}
_APPROXIMATE: dict[str, Function] = {
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "rcp.approx": np.reciprocal,
    "sqrt.approx": np.sqrt,
    "div.full": np.divide,
    # A huge divisor's reciprocal is flushed. A subnormal one is scaled first, so its own does not overflow.
    "div.approx": lambda a, b: np.where(abs(b) > 2.0**126, a * np.copysign(0, b), a / b),
}


def lifted(op: Instruction, function: Function) -> Function:
    """Make a function of float arrays into one of registers, with the instruction's `.ftz`, `.sat` and `.relu`."""
    kind, dtype = element(op.kind), DTYPES[op.kind]
    flushes, saturates, rectifies = op.has("ftz"), op.has("sat"), op.has("relu")
    is_half = kind in ("f16", "bf16")
    if not (flushes or saturates or is_half):
        return function

    def on_registers(*registers: Array) -> Array:
        operands = [widen(values, kind) for values in registers] if is_half else registers
        if flushes:
            result = rounding.flush(function(*[rounding.flush(values, kind) for values in operands]), kind)
        else:
            result = function(*operands)
        if saturates:
            result = rounding.saturate(result)
        if rectifies:
            result = np.where(result <= 0, 0, result)
        return rounding.narrow(result, kind).view(dtype) if is_half else result

    return on_registers


def _correctly_rounded(name: str, kind: str, mode: str) -> Function:
    nearest, residual = _ROUNDED[name]
    wide = _WIDE.get(name, nearest)
    if mode == "rn" and (name != "fma" or kind == "f64"):
        return nearest  # for halves too: float32 has enough bits that rounding twice does no harm
    if kind not in ("f32", "f64"):
        return lambda *operands: wide(*[values.astype(np.float64) for values in operands])
    if mode == "rn":
        return rounding.fma32

    def directed(*operands: Array) -> Array:
        if kind == "f32":
            return rounding.narrow(wide(*[values.astype(np.float64) for values in operands]), kind, mode)
        result = nearest(*operands)
        error = rounding.fma_residual(result, *operands) if name == "fma" else None
        if error is None:
            error = rounding.exact_residual(result, operands, residual)
        return rounding.redirect(result, error, mode)

    if mode != "rm" or name not in _WIDE:
        return directed
    # A sum that cancels is -0 when rounding down: the negative of the negated sum rounded up.
    upwards = _correctly_rounded(name, kind, "rp")
    if name == "fma":
        return lambda a, b, c: -upwards(-a, b, -c)
    return lambda a, b: -upwards(-a, -b)


@instruction(*_ROUNDED, "mad", types=FLOATS)
def arithmetic(op: Instruction) -> Handler:
    name = "fma" if op.name == "mad" else op.name
    return op.compute(lifted(op, _correctly_rounded(name, element(op.kind), op.choice(rounding.MODES, "rn"))), op.kind)


@instruction(*_APPROXIMATE, types=FLOATS)
def approximate(op: Instruction) -> Handler:
    op.has("approx")
    function = lifted(op, _APPROXIMATE[op.name])
    if op.kind == "f64" and op.has("ftz"):  # these see and set only the upper 32 bits

        def upper(values: Array) -> Array:
            return (values.view(np.uint64) & _HIGH_WORD).view(np.float64)

        return op.compute(lambda a: upper(function(upper(a))), "f64")
    return op.compute(function, op.kind)


def extremum(name: str, keeps_nan: bool = False) -> Function:
    """PTX's `min` or `max`, for which -0 is less than +0."""
    choices: dict[str, Any] = {
        "min": (np.fmin, np.minimum, np.bitwise_or),
        "max": (np.fmax, np.maximum, np.bitwise_and),
    }
    choose, merge_signs = choices[name][keeps_nan], choices[name][2]

    def function(a: Array, b: Array) -> Array:
        result, equal = choose(a, b), a == b
        if np.count_nonzero(equal):
            bits = UNITS[a.itemsize]
            return np.where(equal, merge_signs(a.view(bits), b.view(bits)).view(a.dtype), result)
        return result

    return function


@instruction("min", "max", types=FLOATS)
def minimum_or_maximum(op: Instruction) -> Handler:
    choose = extremum(op.name, op.has("NaN"))

    def of_magnitudes(a: Array, b: Array) -> Array:
        return np.copysign(choose(np.abs(a), np.abs(b)), np.where(np.signbit(a) ^ np.signbit(b), -1, 1).astype(a.dtype))

    function = of_magnitudes if op.has("xorsign") and op.has("abs") else choose
    return op.compute(lifted(op, function), op.kind, op.kind, op.kind)


@instruction("abs", "neg", types=FLOATS)
def change_sign(op: Instruction) -> Handler:
    if op.kind in ("f32", "f64") or op.has("ftz"):
        return op.compute(lifted(op, np.abs if op.name == "abs" else np.negative), op.kind)
    signs = DTYPES[unsigned(op.kind)].type(0x80008000 >> 32 - bit_count(op.kind))
    return op.compute((lambda a: a & ~signs) if op.name == "abs" else (lambda a: a ^ signs), op.kind)


@instruction("copysign")
def copy_sign(op: Instruction) -> Handler:
    return op.compute(lambda sign, magnitude: np.copysign(magnitude, sign), op.kind)
