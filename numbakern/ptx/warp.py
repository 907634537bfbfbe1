"""A thread's lane and warp, and what the 32 lanes of a warp do together. Every lane must take part."""

from collections.abc import Callable

from numba import cuda

from numbakern.compiler.language import Registers, architecture, device, i32, instruction

LANES = 32
WARPGROUP = 128

syncwarp: Callable[[], None] = instruction("bar.warp.sync -1;")

uniform: Callable[[int], int] = instruction("shfl.sync.idx.b32 $0, $1, 0, 31, -1;", "i", "i")
"""Lane 0's value. The assembler then knows that all lanes agree, and can keep it in a uniform register."""

shfl_xor: Callable[[float, int], float] = instruction("shfl.sync.bfly.b32 $0, $1, $2, 31, -1;", "f r", "f")
"""`shfl_xor(value, mask)`: the float32 of lane `lane ^ mask`."""

_redux_add = instruction("redux.sync.add.s32 $0, $1, -1;", "i", "i")
_add_xor = instruction(
    "{ .reg .s32 other; shfl.sync.bfly.b32 other, $1, $2, 31, -1; add.s32 $0, $1, other; }", "i r", "i"
)


@device
def redux_add(value: int) -> int:
    """The sum of every lane's int32. sm_75 takes five shuffles."""
    if architecture() >= 80:
        return _redux_add(value)
    return _add_xor(_add_xor(_add_xor(_add_xor(_add_xor(value, 1), 2), 4), 8), 16)


def shfl(mode: str, words: int) -> Callable[[Registers, Registers, int], None]:
    """`shfl(received, sent, lane)` for registers of any dtype. `mode` is `"idx"`, `"bfly"`, `"up"` or `"down"`."""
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


shfl_idx: Callable[[float, int], float] = instruction("shfl.sync.idx.b32 $0, $1, $2, 31, -1;", "f r", "f")
"""`shfl_idx(value, lane)`: that lane's float32."""

movmatrix: Callable[[int], int] = instruction("movmatrix.sync.aligned.m8n8.trans.b16 $0, $1;", "r", "r")
"""The transpose of 8×8 16-bit values, where lane `4 g + t` holds word t of row g."""

_any = instruction(
    "{ .reg .pred mine, some; setp.ne.u32 mine, $1, 0; vote.sync.any.pred some, mine, -1; selp.u32 $0, 1, 0, some; }",
    "r",
    "r",
)

warp_atomic_inc: Callable[[int], int] = instruction(
    "{ .reg .pred first; .reg .u32 drawn; mov.u32 drawn, %laneid; setp.eq.u32 first, drawn, 0; "
    "@first atom.global.add.u32 drawn, [$1], 1; shfl.sync.idx.b32 $0, drawn, 0, 31, -1; }",
    "l",
    "i",
)
"""`warp_atomic_inc(counter)`, by a whole warp: the value of an int32 in global memory, which goes up by one."""


@device
def vote_any(condition: bool) -> bool:
    """Whether the condition holds in any lane."""
    return _any(condition) != 0


ballot: Callable[[bool], int] = instruction(
    "{ .reg .pred mine; setp.ne.u32 mine, $1, 0; vote.sync.ballot.b32 $0, mine, -1; }", "r", "r"
)
"""A bit for each lane in which the condition holds."""

lanemask_lt: Callable[[], int] = instruction("mov.u32 $0, %lanemask_lt;", returns="r", pure=True)
"""A bit for each lane below this one."""

_AGREE = (
    "and.b32 votes, $1, {}; setp.ne.u32 mine, votes, 0; vote.sync.ballot.b32 votes, mine, -1; "
    "@!mine not.b32 votes, votes; and.b32 peers, peers, votes; "
)
match_byte: Callable[[int], int] = instruction(
    "{ .reg .pred mine; .reg .b32 votes, peers; mov.b32 peers, -1; "
    + "".join(_AGREE.format(1 << bit) for bit in range(8))
    + "mov.b32 $0, peers; }",
    "r",
    "r",
)
"""A bit for each lane whose word has the same low byte. `match.any` takes a step for each distinct value."""
