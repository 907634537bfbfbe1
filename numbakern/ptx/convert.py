"""Conversions. Half types travel as integers, since Numba's own arithmetic on them links in C++."""

from collections.abc import Callable

from numbakern.compiler.language import architecture, device, f32, instruction, reinterpret, u32

_pack_float16 = instruction("cvt.rn.f16x2.f32 $0, $2, $1;", "f f", "r", pure=True)
_pack_float16_singly = instruction(
    "{ .reg .b16 low, high; cvt.rn.f16.f32 low, $1; cvt.rn.f16.f32 high, $2; mov.b32 $0, {low, high}; }",
    "f f",
    "r",
    pure=True,
)
_pack_bfloat16 = instruction("cvt.rn.bf16x2.f32 $0, $2, $1;", "f f", "r", pure=True)

unpack_float16: Callable[[int], tuple[float, float]] = instruction(
    "{ .reg .b16 low, high; mov.b32 {low, high}, $2; cvt.f32.f16 $0, low; cvt.f32.f16 $1, high; }",
    "r",
    "f f",
    pure=True,
)
"""The two float16 in a word, low bits first."""

unpack_float16_wide: Callable[[int], tuple[float, float]] = instruction(
    "{ .reg .b16 low, high; mov.b32 {low, high}, $2; cvt.f64.f16 $0, low; cvt.f64.f16 $1, high; }",
    "r",
    "d d",
    pure=True,
)
"""The same as float64, in one instruction each."""

round_to_float16: Callable[[float], float] = instruction(
    "{ .reg .b16 half; cvt.rn.f16.f64 half, $1; cvt.f32.f16 $0, half; }", "d", "f", pure=True
)
"""A float64 rounded once, where going through float32 would round twice."""

round_to_int32: Callable[[float], int] = instruction("cvt.rni.s32.f32 $0, $1;", "f", "i", pure=True)

round_to_tf32: Callable[[float], int] = instruction(
    "{ .reg .pred fits; .reg .f32 size; abs.f32 size, $1; setp.lt.f32 fits, size, 0f7F7FF000; "
    "mov.b32 $0, $1; @fits add.u32 $0, $0, 0x1000; }",
    "f",
    "r",
    pure=True,
)
"""A tensor core's operand: the nearest float32 with 10 bits of mantissa, above 13 bits that tensor cores ignore.

It is `cvt.rna.tf32.f32`, except that the largest finite numbers round down and not to infinity.
"""


@device
def pack_float16(low: float, high: float) -> int:
    if architecture() >= 80:
        return _pack_float16(low, high)
    return _pack_float16_singly(low, high)


@device
def _round_to_bfloat16(value: float) -> int:
    bits = reinterpret(f32(value), u32)
    return u32((bits + 0x7FFF + (bits >> 16 & 1)) >> 16 if value == value else 0x7FFF)


@device
def pack_bfloat16(low: float, high: float) -> int:
    if architecture() >= 80:
        return _pack_bfloat16(low, high)
    return u32(_round_to_bfloat16(high) << 16 | _round_to_bfloat16(low))


@device
def unpack_bfloat16(word: int) -> tuple[float, float]:
    return reinterpret(u32(word << 16), f32), reinterpret(u32(word & 0xFFFF0000), f32)
