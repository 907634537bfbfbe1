"""Hopper's asynchronous matrix multiply, which the four warps of a warpgroup run together.

One wgmma multiplies 64 rows of A by `n` columns of B, over 32 bytes of K. Warp w holds rows 16 w to 16 w + 15. Its
accumulator is `n / 8` of those of `mma.sync` side by side, and an A in registers is laid out as there too.
"""

from collections.abc import Callable

from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.compiler.language import Registers, instruction
from numbakern.ptx.mma import MMA_K_BYTES, TYPES

ROWS = 64
_SWIZZLE_CODES = {128: 1, 64: 2, 32: 3}

fence: Callable[[], None] = instruction("wgmma.fence.sync.aligned;")
"""It goes before a group of wgmmas whose registers other instructions have touched."""

commit_group: Callable[[], None] = instruction("wgmma.commit_group.sync.aligned;")


def wait_group(pending: int) -> Callable[[], None]:
    """`wait_group()` waits until at most `pending` groups are unfinished."""
    return instruction(f"wgmma.wait_group.sync.aligned {pending};")


def fence_operand(count: int, dtype: DType = dtypes.FLOAT32) -> Callable[[Registers], None]:
    """`fence_operand(registers)` emits nothing, but keeps the compiler from moving their uses across a wait."""
    return instruction("", f"+{count}{'f' if dtype == dtypes.FLOAT32 else 'r'}")


def mma_async(
    dtype: DType, n: int, *, a_in_registers: bool = False, a_transposed: bool = False, b_transposed: bool = False
) -> Callable[[Registers, Registers | int, int, bool | int], None]:
    """`mma_async(accumulator, a, b, add)` issues one wgmma, which overwrites the accumulator unless `add`.

    `b` is a descriptor, and `a` a descriptor or 4 words. An operand is transposed (MN-major) if K is not its contiguous
    axis, which only the 16-bit types allow.
    """
    acc, letter = ("s32", "i") if dtype == dtypes.INT8 else ("f32", "f")
    tail = "" if dtype == dtypes.INT8 else ", 1, 1"
    if dtype in dtypes.HALVES:
        tail += f", {a_transposed:d}" * (not a_in_registers) + f", {b_transposed:d}"
    kind = f"m64n{n}k{MMA_K_BYTES // dtype.itemsize}.{acc}.{TYPES[dtype]}.{TYPES[dtype]}"
    return instruction(
        f"{{ .reg .pred add; setp.ne.u32 add, $3, 0; wgmma.mma_async.sync.aligned.{kind} $0, $1, $2, add{tail}; }}",
        f"+{n // 2}{letter} {'4r' if a_in_registers else 'l'} l r",
    )


def make_descriptor(swizzle: int, leading_bytes: int, stride_bytes: int) -> Callable[[int], int]:
    """`make_descriptor(address)`: the descriptor of an operand in shared memory. Adding 1 to it moves on by 16 bytes.

    `stride_bytes` separates groups of 8 rows. `leading_bytes` separates the boxes of a transposed operand.
    """
    high = _SWIZZLE_CODES[swizzle] << 30 | stride_bytes >> 4
    low = f"bfe.u32 low, $1, 4, 14; or.b32 low, low, {leading_bytes >> 4 << 16};"
    return instruction(f"{{ .reg .u32 low; {low} mov.b64 $0, {{low, {high:#x}}}; }}", "r", "l", pure=True)
