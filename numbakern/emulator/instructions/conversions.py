"""`cvt`: between integers, floats and packed pairs."""

from collections.abc import Callable

import ml_dtypes
import numpy as np

from numbakern.emulator import rounding
from numbakern.emulator.control_flow import Handler
from numbakern.emulator.instructions.integers import clamp
from numbakern.emulator.opcodes import instruction
from numbakern.emulator.operands import Instruction
from numbakern.emulator.ptx_types import DTYPES, FLOAT_FORMATS, INTEGERS, TF32_BITS, Array, element, unsigned, widen

_Conversion = Callable[[Array], Array]

_TO_WHOLE: dict[str, _Conversion] = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
_TF32_DROPPED_BITS = 13
_TF32_LARGEST = float(np.uint32(0x7F7FE000).view(np.float32))


@instruction("cvt")
def convert(op: Instruction) -> Handler:
    result, source = op.types
    if result in INTEGERS and source in INTEGERS:
        if op.has("sat"):
            return op.compute(lambda a: clamp(a, result), result, source)
        result = unsigned(result) if DTYPES[result].itemsize == 8 else result
        dtype = DTYPES[result]
        return op.compute(lambda a: a.astype(dtype), result, source)
    if result in INTEGERS:
        return op.compute(_to_integer(op, result, source), result, source)
    if source in INTEGERS:
        return op.compute(_from_integer(op, result), result, source)
    function, dtype = _between_floats(op, element(result), element(source)), DTYPES[result]
    if len(op.operands) == 2:
        return op.compute(lambda a: function(a).view(dtype), result, source)

    def pair(high: Array, low: Array) -> Array:
        both = np.empty(2 * len(low), low.dtype)
        both[::2], both[1::2] = low, high
        return function(both).view(dtype)

    return op.compute(pair, result, source, source)


@instruction("cvt.pack.sat")
def pack_integers(op: Instruction) -> Handler:
    width, signed = int(op.types[0][1:]), op.types[0][0] == "s"
    least = -(1 << width - 1) if signed else 0

    def function(high: Array, low: Array, *rest: Array) -> Array:
        high, low = (
            np.clip(x, least, least + (1 << width) - 1).view(np.uint32) & (1 << width) - 1 for x in (high, low)
        )
        return high << width | low | (rest[0] << 2 * width if rest else 0)

    return op.compute(function, "u32", "s32", "s32", *op.types[2:])


def _to_integer(op: Instruction, result: str, source: str) -> _Conversion:
    op.has("sat")  # it always saturates
    whole, flushes, dtype = _TO_WHOLE[op.choice(_TO_WHOLE)], op.has("ftz"), DTYPES[result]
    limits = np.iinfo(dtype)
    of_nan = np.array(1 << limits.bits - 1 if source == "f64" or limits.bits == 64 else 0).astype(dtype)

    def function(a: Array) -> Array:
        a = widen(a, source)
        a = whole(rounding.flush(a) if flushes else a).astype(np.float64)
        converted = np.maximum(a, float(limits.min)).astype(dtype)
        converted[a >= float(limits.max)] = limits.max
        converted[np.isnan(a)] = of_nan
        return converted

    return function


def _from_integer(op: Instruction, result: str) -> _Conversion:
    op.has("ftz")  # no integer is subnormal
    mode, saturates = op.choice(rounding.MODES, "rn"), op.has("sat")

    def function(a: Array) -> Array:
        if saturates:
            a = np.clip(a, 0, 1)
        if mode == "rn" and result in ("f32", "f64"):
            return a.astype(DTYPES[result])
        if a.itemsize < 8:
            return rounding.narrow(a.astype(np.float64), result, mode)
        high, low = (a >> 32 << 32).astype(np.float64), a.astype(np.uint32).astype(np.float64)
        if result == "f64":
            return rounding.redirect(*rounding.two_sum(high, low), mode)
        return rounding.narrow(rounding.odd_sum(high, low), result, mode)

    return function


def _between_floats(op: Instruction, result: str, source: str) -> _Conversion:
    mode = op.choice((*rounding.MODES, "rna", *_TO_WHOLE), "rn")
    flushes = op.has("ftz")
    stages: list[_Conversion] = [lambda a: widen(a, source)]
    if flushes and source == "f32":
        stages.append(rounding.flush)
    if mode in _TO_WHOLE:
        stages.append(_TO_WHOLE[mode])
        mode = "rn"
    if op.has("sat"):
        stages.append(rounding.saturate)
    if op.has("relu"):
        stages.append(lambda a: np.where(a <= 0, 0, a))
    if op.has("satfinite"):
        largest = _TF32_LARGEST if result == "tf32" else float(ml_dtypes.finfo(FLOAT_FORMATS[result]).max)
        stages.append(lambda a: np.minimum(np.maximum(a, -largest), largest))
    if result == "tf32":
        stages.append(lambda a: to_tf32(a, mode))
    elif result != "f32" or source == "f64":
        stages.append(lambda a: rounding.narrow(a, result, mode))
    if flushes and result == "f32":
        stages.append(rounding.flush)

    def function(a: Array) -> Array:
        for stage in stages:
            a = stage(a)
        return a

    return function


def to_tf32(a: Array, mode: str) -> Array:
    bits: Array = a.view(np.uint32)
    half = 1 << _TF32_DROPPED_BITS - 1
    if mode != "rz":
        bits = bits + (half if mode == "rna" else half - 1 + (bits >> _TF32_DROPPED_BITS & 1))
    return np.where(np.isnan(a), 0x7FFFFFFF, bits) & TF32_BITS
