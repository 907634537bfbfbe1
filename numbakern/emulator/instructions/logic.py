"""Logic, shifts and bit fields. NumPy's shifts, like PTX's, saturate when the count reaches the width."""

from collections.abc import Callable

import numpy as np

from numbakern.emulator.control_flow import Handler
from numbakern.emulator.instructions.moves import interleaved
from numbakern.emulator.opcodes import instruction
from numbakern.emulator.operands import Instruction
from numbakern.emulator.ptx_types import DTYPES, UNITS, Array, bit_count, unsigned

LOGIC: dict[str, Callable[..., Array]] = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}

_REVERSED_BYTES = np.array([int(f"{byte:08b}"[::-1], 2) for byte in range(256)], np.uint8)
_NIBBLE_SHIFTS = np.array([0, 4, 8, 12], np.uint32)
_SIGN_SELECTORS = 0x8888
# The selector that each mode of prmt stands for, by the low two bits of its third operand.
_PERMUTE_MODES = {
    "f4e": (0x3210, 0x4321, 0x5432, 0x6543),
    "b4e": (0x5670, 0x6701, 0x7012, 0x0123),
    "rc8": (0x0000, 0x1111, 0x2222, 0x3333),
    "ecl": (0x3210, 0x3211, 0x3222, 0x3333),
    "ecr": (0x0000, 0x1110, 0x2210, 0x3210),
    "rc16": (0x1010, 0x3232, 0x1010, 0x3232),
}


def _low_ones(count: Array) -> Array:
    return ~(~np.zeros_like(count) << count)


def _bit_length(values: Array) -> Array:
    for shift in (1, 2, 4, 8, 16, 32):
        values = values | values >> shift
    return np.bitwise_count(values).astype(np.uint32)


@instruction(*LOGIC, "not")
def logic(op: Instruction) -> Handler:
    return op.compute(LOGIC.get(op.name, np.invert), op.kind)


@instruction("cnot")
def logical_not(op: Instruction) -> Handler:
    return op.compute(lambda a: (a == 0).astype(a.dtype), op.kind)


@instruction("lop3")
def lop3(op: Instruction) -> Handler:
    table = op.constant(4)
    rows = [row for row in range(8) if table >> row & 1]

    def function(a: Array, b: Array, c: Array) -> Array:
        firsts, seconds, thirds, result = (~a, a), (~b, b), (~c, c), np.zeros_like(a)
        for row in rows:
            result |= firsts[row >> 2] & seconds[row >> 1 & 1] & thirds[row & 1]
        return result

    return op.assign(op.dst(0, "b32"), function, [op.read(position, "b32") for position in (1, 2, 3)])


@instruction("shl", "shr")
def shift(op: Instruction) -> Handler:
    function, width = np.left_shift if op.name == "shl" else np.right_shift, bit_count(op.kind)
    if width == 32 or (op.is_constant(2) and 0 <= op.constant(2) <= width):
        return op.compute(function, op.kind)
    return op.compute(lambda a, count: function(a, np.minimum(count, width).astype(a.dtype)), op.kind, op.kind, "u32")


@instruction("shf")
def funnel_shift(op: Instruction) -> Handler:
    left, clamps = op.choice(("l", "r")) == "l", op.choice(("clamp", "wrap")) == "clamp"

    def function(low: Array, high: Array, count: Array) -> Array:
        count = np.minimum(count, 32) if clamps else count & 31
        return high << count | low >> 32 - count if left else high << 32 - count | low >> count

    return op.compute(function, "b32")


@instruction("prmt")
def permute(op: Instruction) -> Handler:
    mode = op.choice(_PERMUTE_MODES, "")
    if not mode and op.is_constant(3) and not op.constant(3) & _SIGN_SELECTORS:
        picks = op.constant(3) % (1 << 16) >> _NIBBLE_SHIFTS & 7

        def pick(low: Array, high: Array) -> Array:
            return interleaved([low, high]).view(np.uint8).take(picks, axis=1).view(np.uint32).reshape(-1)

        return op.assign(op.dst(0, "b32"), pick, [op.read(1, "b32"), op.read(2, "b32")])

    def function(low: Array, high: Array, selector: Array) -> Array:
        if mode:
            selector = np.array(_PERMUTE_MODES[mode], np.uint32)[selector & 3]
        nibbles = selector[:, None] >> _NIBBLE_SHIFTS
        source = low.astype(np.uint64) | high.astype(np.uint64) << 32
        picked = (source[:, None] >> (nibbles & 7) * 8).astype(np.int8)
        return np.where(nibbles & 8, picked >> 7, picked).view(np.uint32).reshape(-1)

    return op.compute(function, "b32")


@instruction("bfe")
def extract_field(op: Instruction) -> Handler:
    dtype, width = DTYPES[op.kind], bit_count(op.kind)
    bits = UNITS[dtype.itemsize]

    def function(a: Array, start: Array, length: Array) -> Array:
        start, length = start & 0xFF, length & 0xFF
        shifted = a >> start.astype(dtype)
        if dtype.kind == "u":
            return shifted & _low_ones(length.astype(bits))
        spare = (width - np.minimum(length, width)).astype(dtype)
        return shifted << spare >> spare

    return op.compute(function, op.kind, op.kind, "u32", "u32")


@instruction("bfi")
def insert_field(op: Instruction) -> Handler:
    def function(field: Array, base: Array, start: Array, length: Array) -> Array:
        start = (start & 0xFF).astype(base.dtype)
        mask = _low_ones((length & 0xFF).astype(base.dtype)) << start
        return base & ~mask | field << start & mask

    return op.compute(function, op.kind, op.kind, op.kind, "u32", "u32")


@instruction("bmsk", "szext")
def mask_or_extend(op: Instruction) -> Handler:
    clamps = op.choice(("clamp", "wrap")) == "clamp"

    def limited(count: Array) -> Array:
        return np.minimum(count, 32) if clamps else count & 31

    def extend(a: Array, length: Array) -> Array:
        spare = (32 - limited(length)).view(a.dtype)
        return a << spare >> spare

    if op.name == "szext":
        return op.compute(extend, op.kind, op.kind, "u32")
    return op.compute(lambda start, length: _low_ones(limited(length)) << limited(start), "b32")


@instruction("popc")
def count_ones(op: Instruction) -> Handler:
    return op.compute(lambda a: np.bitwise_count(a).astype(np.uint32), "u32", op.kind)


@instruction("clz")
def count_leading_zeros(op: Instruction) -> Handler:
    width = bit_count(op.kind)
    return op.compute(lambda a: width - _bit_length(a), "u32", op.kind)


@instruction("bfind")
def find_highest_bit(op: Instruction) -> Handler:
    as_shift, width, bits = op.has("shiftamt"), bit_count(op.kind), DTYPES[unsigned(op.kind)]

    def function(a: Array) -> Array:
        length = _bit_length(np.where(a < 0, ~a, a).view(bits))
        return np.where(length > 0, width - length, length - 1) if as_shift else length - 1

    return op.compute(function, "u32", op.kind)


@instruction("brev")
def reverse(op: Instruction) -> Handler:
    return op.compute(lambda a: _REVERSED_BYTES.take(a.byteswap().view(np.uint8)).view(a.dtype), op.kind)
