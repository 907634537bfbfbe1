"""Comparison and selection: `setp`, `set`, `selp`, `slct` and `testp`."""

from collections.abc import Callable

import numpy as np

from numbakern.emulator.control_flow import Handler
from numbakern.emulator.instructions.logic import LOGIC
from numbakern.emulator.opcodes import instruction
from numbakern.emulator.operands import Instruction
from numbakern.emulator.ptx_types import DTYPES, FLOATS, UNITS, Array, element, unsigned, widen
from numbakern.emulator.rounding import flush, narrow
from numbakern.emulator.warps import LockstepWarps

_Test = Callable[..., Array]

_ORDERED: dict[str, _Test] = {
    "eq": np.equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
_OF_INTEGERS: dict[str, _Test] = {
    **_ORDERED,
    "ne": np.not_equal,
    "lo": np.less,
    "ls": np.less_equal,
    "hi": np.greater,
    "hs": np.greater_equal,
}
_OF_FLOATS: dict[str, _Test] = {
    **_ORDERED,
    "ne": lambda a, b: (a < b) | (a > b),
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": np.not_equal,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: ~(np.isnan(a) | np.isnan(b)),
    "nan": lambda a, b: np.isnan(a) | np.isnan(b),
}
_CLASSES: dict[str, _Test] = {
    "finite": np.isfinite,
    "infinite": np.isinf,
    "number": lambda a: ~np.isnan(a),
    "notanumber": np.isnan,
    "normal": lambda a: np.isfinite(a) & ((np.abs(a) >= np.finfo(a.dtype).smallest_normal) | (a == 0)),
    "subnormal": lambda a: (np.abs(a) < np.finfo(a.dtype).smallest_normal) & (a != 0),
}


def _comparison(op: Instruction) -> _Test:
    """The test of two registers. A packed pair gives two results for each lane."""
    if op.kind not in FLOATS:
        return _OF_INTEGERS[op.choice(_OF_INTEGERS)]
    test, kind = _OF_FLOATS[op.choice(_OF_FLOATS)], element(op.kind)
    if op.has("ftz"):
        return lambda a, b: test(flush(widen(a, kind), kind), flush(widen(b, kind), kind))
    return test if kind in ("f32", "f64") else lambda a, b: test(widen(a, kind), widen(b, kind))


@instruction("setp")
def set_predicate(op: Instruction) -> Handler:
    test, combine, dsts = _comparison(op), LOGIC.get(op.choice(LOGIC, "")), op.dsts(0, "pred")
    a, b = op.read(1, op.kind), op.read(2, op.kind)
    if len(dsts) == 1 and not combine:
        return op.assign(dsts[0], test, [a, b])
    other, packed = op.read(3 if combine else "1", "pred"), op.kind.endswith("x2")

    def execute(warps: LockstepWarps) -> None:
        holds, third = test(a(warps.registers), b(warps.registers)), other(warps.registers)
        for dst, value in zip(dsts, (holds[::2], holds[1::2]) if packed else (holds, ~holds), strict=False):
            dst.write(warps, (combine or np.bitwise_and)(value, third))

    return execute


@instruction("set")
def set_value(op: Instruction) -> Handler:
    test, combine, result = _comparison(op), LOGIC.get(op.choice(LOGIC, "")), op.types[0]
    dtype, parts = DTYPES[result], 2 if op.kind.endswith("x2") else 1

    def function(a: Array, b: Array, *third: Array) -> Array:
        holds = combine(test(a, b), third[0].repeat(parts)) if combine else test(a, b)
        if result in FLOATS:
            return narrow(holds.astype(np.float32), element(result)).view(dtype)
        return (-holds.astype(UNITS[dtype.itemsize // parts])).view(dtype)

    return op.compute(function, result, op.kind, op.kind, *(["pred"] if combine else []))


@instruction("selp")
def select(op: Instruction) -> Handler:
    kind = op.kind if op.kind in FLOATS else unsigned(op.kind)
    return op.assign(op.dst(0, kind), np.where, [op.read(3, "pred"), op.read(1, kind), op.read(2, kind)])


@instruction("slct")
def select_by_sign(op: Instruction) -> Handler:
    flushes, kind = op.has("ftz"), op.types[0]

    def function(a: Array, b: Array, c: Array) -> Array:
        return np.where((flush(c) if flushes else c) >= 0, a, b)

    return op.compute(function, kind, kind, kind, op.kind)


@instruction("testp")
def classify(op: Instruction) -> Handler:
    return op.compute(_CLASSES[op.choice(_CLASSES)], "pred", op.kind)
