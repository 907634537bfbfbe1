"""A thread's place, and what the 32 lanes of a warp do together. Every lane must take part."""

from collections.abc import Callable

from numba import cuda

from numbakern.compiler.language import Registers, device, i32, instruction

LANES = 32
WARPGROUP = 128

sync_warp: Callable[[], None] = instruction("bar.warp.sync -1;")

uniform: Callable[[int], int] = instruction("shfl.sync.idx.b32 $0, $1, 0, 31, -1;", "i", "i")
"""Lane 0's value. The assembler then knows that all lanes agree, and can keep it in a uniform register."""

shuffle_xor: Callable[[float, int], float] = instruction("shfl.sync.bfly.b32 $0, $1, $2, 31, -1;", "f r", "f")
"""`shuffle_xor(value, mask)`: the float32 of lane `lane ^ mask`."""

sum_lanes: Callable[[int], int] = instruction("redux.sync.add.s32 $0, $1, -1;", "i", "i")
"""The sum of every lane's int32. It needs sm_80."""


def shuffle(mode: str, words: int) -> Callable[[Registers, Registers, int], None]:
    """`shuffle(received, sent, lane)` for registers of any dtype. `mode` is `"idx"`, `"bfly"`, `"up"` or `"down"`."""
    edge = 0 if mode == "up" else 31
    moves = " ".join(f"shfl.sync.{mode}.b32 $0.{i}, $1.{i}, $2, {edge}, -1;" for i in range(words))
    return instruction(moves, f"={words}r {words}r r")


@device
def lane() -> int:
    return i32(cuda.threadIdx.x & 31)


@device
def warp() -> int:
    return uniform(cuda.threadIdx.x >> 5)


@device
def warpgroup() -> int:
    return uniform(cuda.threadIdx.x >> 7)
