"""Integer instructions, against Python's own integers."""

import numpy as np
import pytest

from tests.emulator.harness import apply

pytestmark = pytest.mark.usefixtures("backend")

COUNT = 256


def values(dtype, seed):
    """Random integers of every magnitude, after every pair of edge values. "count" gives small shift counts."""
    random = np.random.default_rng(seed)
    if dtype == "count":
        return random.integers(0, 70, COUNT, np.uint32)
    limits = np.iinfo(dtype)
    result = random.integers(limits.min, limits.max, COUNT, dtype, endpoint=True)
    result[128:] >>= random.integers(0, limits.bits, COUNT - 128).astype(dtype)
    edges = np.array(
        [0, 1, 2, limits.min, limits.max, limits.max // 2 + 1, -1 if limits.min else limits.max - 1], dtype
    )
    result[:49] = np.tile(edges, 7) if seed % 2 else edges.repeat(7)
    return result


def truncated_quotient(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def clamp(value, least, most):
    return max(least, min(value, most))


def signed(value, bits):
    value &= (1 << bits) - 1
    return value - (value >> bits - 1 << bits)


def permute(a, b, selector):
    source, result = (a | b << 32).to_bytes(8, "little"), 0
    for position in range(4):
        nibble = selector >> 4 * position & 15
        byte = source[nibble & 7]
        result |= (255 * (byte >> 7) if nibble & 8 else byte) << 8 * position
    return result


def insert(field, base, start, length, bits):
    mask = ((1 << length) - 1 << start) % (1 << bits)
    return base & ~mask | field << start & mask


def byte_products(a, b):
    return sum(signed(a >> 8 * i, 8) * (b >> 8 * i & 255) for i in range(4))


CASES = {
    "add.s16": ("i2 i2 i2", lambda a, b: a + b),
    "sub.s64": ("i8 i8 i8", lambda a, b: a - b),
    "add.sat.s32": ("i4 i4 i4", lambda a, b: clamp(a + b, -(2**31), 2**31 - 1)),
    "mul.lo.s32": ("i4 i4 i4", lambda a, b: a * b),
    "mul.hi.s32": ("i4 i4 i4", lambda a, b: a * b >> 32),
    "mul.hi.u32": ("u4 u4 u4", lambda a, b: a * b >> 32),
    "mul.hi.s64": ("i8 i8 i8", lambda a, b: a * b >> 64),
    "mul.hi.u64": ("u8 u8 u8", lambda a, b: a * b >> 64),
    "mul.wide.s16": ("i4 i2 i2", lambda a, b: a * b),
    "mad.wide.s32": ("i8 i4 i4 i8", lambda a, b, c: a * b + c),
    "mad.hi.u32": ("u4 u4 u4 u4", lambda a, b, c: (a * b >> 32) + c),
    "mul24.lo.s32": ("i4 i4 i4", lambda a, b: signed(a, 24) * signed(b, 24)),
    "abs.s32": ("i4 i4", abs),
    "neg.s64": ("i8 i8", lambda a: -a),
    "min.s32": ("i4 i4 i4", min),
    "max.u64": ("u8 u8 u8", max),
    "sad.u32": ("u4 u4 u4 u4", lambda a, b, c: abs(a - b) + c),
    "dp4a.s32.u32": ("i4 u4 u4 i4", lambda a, b, c: byte_products(a, b) + c),
    "dp2a.hi.u32.u32": ("u4 u4 u4 u4", lambda a, b, c: a % 65536 * (b >> 16 & 255) + (a >> 16) * (b >> 24) + c),
    "shl.b16": ("u2 u2 count", lambda a, n: a << n),
    "shl.b32": ("u4 u4 count", lambda a, n: a << n),
    "shr.s32": ("i4 i4 count", lambda a, n: a >> n),
    "shr.s64": ("i8 i8 count", lambda a, n: a >> n),
    "shr.u64": ("u8 u8 count", lambda a, n: a >> n),
    "shf.l.wrap.b32": ("u4 u4 u4 count", lambda a, b, n: (b << 32 | a) << n % 32 >> 32),
    "shf.r.clamp.b32": ("u4 u4 u4 count", lambda a, b, n: (b << 32 | a) >> min(n, 32)),
    "prmt.b32": ("u4 u4 u4 u4", permute),
    "prmt.b32 {0}, {1}, {2}, 0x7250;": ("u4 u4 u4", lambda a, b: permute(a, b, 0x7250)),
    "shl.b64 {0}, {1}, 37;": ("u8 u8", lambda a: a << 37),
    "prmt.b32.f4e": ("u4 u4 u4 u4", lambda a, b, c: (b << 32 | a) >> 8 * (c & 3)),
    "lop3.b32 {0}, {1}, {2}, {3}, 0xEA;": ("u4 u4 u4 u4", lambda a, b, c: a & b | c),
    "lop3.b32 {0}, {1}, {2}, {3}, (0xF0 & ~0xCC) ^ 0xAA;": ("u4 u4 u4 u4", lambda a, b, c: a & ~b ^ c),
    "bfe.u32": ("u4 u4 count count", lambda a, at, n: a >> at & (1 << n) - 1),
    "bfe.s32": ("i4 i4 count count", lambda a, at, n: signed(a >> at, n) if n else 0),
    "bfe.u64": ("u8 u8 count count", lambda a, at, n: a >> at & (1 << n) - 1),
    "bfi.b32": ("u4 u4 u4 count count", lambda a, b, at, n: insert(a, b, at, n, 32)),
    "bfi.b64": ("u8 u8 u8 count count", lambda a, b, at, n: insert(a, b, at, n, 64)),
    "popc.b64": ("u4 u8", int.bit_count),
    "clz.b32": ("u4 u4", lambda a: 32 - a.bit_length()),
    "clz.b64": ("u4 u8", lambda a: 64 - a.bit_length()),
    "bfind.s32": ("u4 i4", lambda a: (~a if a < 0 else a).bit_length() - 1),
    "bfind.shiftamt.u32": ("u4 u4", lambda a: 32 - a.bit_length() if a else -1),
    "brev.b32": ("u4 u4", lambda a: int(f"{a:032b}"[::-1], 2)),
    "cvt.s64.s32": ("i8 i4", lambda a: a),
    "cvt.u64.u16": ("u8 u2", lambda a: a),
    "cvt.s32.s8": ("i4 u4", lambda a: signed(a, 8)),
    "cvt.sat.u8.s32": ("u4 i4", lambda a: clamp(a, 0, 255)),
    "cvt.sat.s32.u64": ("i4 u8", lambda a: min(a, 2**31 - 1)),
    "cvt.pack.sat.s8.s32.b32": (
        "u4 i4 i4 u4",
        lambda a, b, c: c << 16 | clamp(a, -128, 127) % 256 << 8 | clamp(b, -128, 127) % 256,
    ),
    "set.lt.u32.s32": ("u4 i4 i4", lambda a, b: -(a < b)),
    "slct.u32.s32": ("u4 u4 u4 i4", lambda a, b, c: a if c >= 0 else b),
    "setp.hi.u32 %p0|%p1, {1}, {2}; selp.u32 {0}, 7, 9, %p1;": ("u4 u4 u4", lambda a, b: 9 if a > b else 7),
    "mov.b64 {0}, {{{1}, {2}}};": ("u8 u4 u4", lambda low, high: high << 32 | low),
    "mov.b32 {{%h9, {0}}}, {1};": ("u2 u4", lambda a: a >> 16),
    "add.cc.u32 %r9, {1}, {2}; addc.u32 {0}, {3}, 0;": ("u4 u4 u4 u4", lambda a, b, c: c + (a + b >> 32)),
    "sub.cc.u32 %r9, {1}, {2}; subc.cc.u32 %r9, {3}, {3}; subc.u32 {0}, 5, 0;": (
        "u4 u4 u4 u4",
        lambda a, b, c: 5 - (a < b),
    ),
    "mad.lo.cc.u32 %r9, {1}, {2}, {3}; madc.hi.u32 {0}, {1}, {2}, 0;": ("u4 u4 u4 u4", lambda a, b, c: a * b + c >> 32),
}


def check(text, result, operands, expected):
    got = apply(text, result, *operands)
    modulus = 1 << 8 * got.itemsize
    want = [expected(*row) % modulus for row in zip(*(array.tolist() for array in operands), strict=True)]
    assert [value % modulus for value in got.tolist()] == want


@pytest.mark.parametrize("text", CASES)
def test_instruction(text):
    result, *kinds = CASES[text][0].split()
    check(text, result, [values(kind, seed) for seed, kind in enumerate(kinds)], CASES[text][1])


@pytest.mark.parametrize(("kind", "dtype"), [("s32", "i4"), ("u32", "u4"), ("s64", "i8"), ("u64", "u8")])
def test_division_truncates(kind, dtype):
    a, b = values(dtype, 0), values(dtype, 1)
    b[(b == 0) | (b == -1)] = 3
    check(f"div.{kind}", dtype, [a, b], truncated_quotient)
    check(f"rem.{kind}", dtype, [a, b], lambda a, b: a - b * truncated_quotient(a, b))
