"""Byte permutes, bit logic and funnel shifts, and loads and stores of at most one word."""

from collections.abc import Callable

from numbakern.compiler.language import instruction

prmt: Callable[[int, int, int], int] = instruction("prmt.b32 $0, $1, $2, $3;", "r r r", "r", pure=True)
"""`prmt(low, high, selector)`: each of the selector's low four nibbles picks one of the eight bytes."""

lop3_and_or: Callable[[int, int, int], int] = instruction("lop3.b32 $0, $1, $2, $3, 0xEA;", "r r r", "r", pure=True)
"""`lop3_and_or(word, mask, bits)`: `word & mask | bits`, in one instruction."""

lop3_select: Callable[[int, int, int], int] = instruction("lop3.b32 $0, $1, $2, $3, 0xCA;", "r r r", "r", pure=True)
"""`lop3_select(mask, ones, zeros)`: `ones & mask | zeros & ~mask`, in one instruction."""

funnel_shift_left: Callable[[int, int, int], int] = instruction(
    "shf.l.wrap.b32 $0, $2, $1, $3;", "r r r", "r", pure=True
)
"""`funnel_shift_left(word, other, count)`: `word << count`, filled with the top bits of `other`."""

funnel_shift_right: Callable[[int, int, int], int] = instruction(
    "shf.r.wrap.b32 $0, $1, $2, $3;", "r r r", "r", pure=True
)
"""`funnel_shift_right(word, other, count)`: `word >> count % 32`, filled with the low bits of `other`."""

shr64: Callable[[int, int], int] = instruction("shr.u64 $0, $1, $2;", "l r", "l", pure=True)
"""`shr64(bits, count)` fills with zeros. Unlike Numba's `>>`, it takes any count, and gives 0 from 64 on."""

clz64: Callable[[int], int] = instruction("clz.b64 $0, $1;", "l", "i", pure=True)
"""The zeros above the highest bit that is set."""


def load_word(nbytes: int, hints: str = "") -> Callable[[int], int]:
    """`load(address)`: 1, 2 or 4 bytes of global memory, extended with zeros."""
    return instruction(f"ld.global{hints}.u{8 * nbytes} $0, [$1];", "l", "r")


def store_word(nbytes: int) -> Callable[[int, int], None]:
    """`store(address, word)`: its low 1, 2 or 4 bytes, to global memory."""
    return instruction(f"st.global.u{8 * nbytes} [$0], $1;", "l r")
