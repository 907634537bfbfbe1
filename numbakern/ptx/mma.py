"""`mma.sync`, and the loads and stores of its fragments. A warp runs each of them together.

One MMA multiplies 16 rows of A by 8 columns of B, over 32 bytes of K whatever the dtype. Lane `4 g + t` holds:

- of A, 4 words: word t of the first 16 bytes of rows g and g + 8, and then the same of the second 16 bytes;
- of B, 2 words: word t of each 16 bytes of column g;
- of the accumulator, 4 values: columns 2 t and 2 t + 1 of row g, and then of row g + 8.

In float64 the words pair up: A is element t of rows g and g + 8, and B is element t of column g.
"""

import functools
from collections.abc import Callable

from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.compiler.language import Registers, architecture, device, f64, instruction, part, reinterpret, unrolled

Step = Callable[[Registers, Registers, Registers], None]

MMA_K_BYTES = 32
TYPES = {
    dtypes.FLOAT16: "f16",
    dtypes.BFLOAT16: "bf16",
    dtypes.FLOAT32: "tf32",
    dtypes.FLOAT64: "f64",
    dtypes.INT8: "s8",
    dtypes.FP8_E4M3: "e4m3",
    dtypes.FP8_E5M2: "e5m2",
}

# The same MMA from smaller instructions, below the given architecture: their shape, and the operands of each.
_PIECES = {
    dtypes.FLOAT16: (80, "m16n8k8", ["$0, {$1.0, $1.1}, {$2.0}, $0", "$0, {$1.2, $1.3}, {$2.1}, $0"]),
    dtypes.INT8: (
        80,
        "m8n8k16",
        [
            f"{{$0.{2 * row}, $0.{2 * row + 1}}}, {{$1.{row + 2 * k}}}, {{$2.{k}}}, {{$0.{2 * row}, $0.{2 * row + 1}}}"
            for k in range(2)
            for row in range(2)
        ],
    ),
    dtypes.FLOAT64: (
        90,
        "m8n8k4",
        ["{$0.0, $0.1}, {$1.0}, {$2.0}, {$0.0, $0.1}", "{$0.2, $0.3}, {$1.1}, {$2.0}, {$0.2, $0.3}"],
    ),
}


def accumulator_of(dtype: DType) -> DType:
    return {dtypes.FLOAT64: dtypes.FLOAT64, dtypes.INT8: dtypes.INT32}.get(dtype, dtypes.FLOAT32)


@functools.cache
def mma_sync(dtype: DType) -> Step:
    """`mma_sync(accumulator, a, b)` is one MMA. sm_75 has float16 and int8; fp8 needs sm_89; the rest, sm_80."""
    acc, operands = {"f64": ("f64", "+4d 2d 1d"), "s8": ("s32", "+4i 4r 2r")}.get(TYPES[dtype], ("f32", "+4f 4r 2r"))
    kinds = f"row.col.{acc}.{TYPES[dtype]}.{TYPES[dtype]}.{acc}"
    b = "{$2}" if dtype == dtypes.FLOAT64 else "$2"
    whole = instruction(f"mma.sync.aligned.m16n8k{MMA_K_BYTES // dtype.itemsize}.{kinds} $0, $1, {b}, $0;", operands)
    if dtype not in _PIECES:
        return whole
    oldest, shape, pieces = _PIECES[dtype]
    in_pieces = instruction(" ".join(f"mma.sync.aligned.{shape}.{kinds} {piece};" for piece in pieces), operands)

    @device
    def step(accumulator: Registers, a: Registers, b: Registers) -> None:
        if architecture() >= oldest:
            whole(accumulator, a, b)
        else:
            in_pieces(accumulator, a, b)

    return step


@functools.cache
def mma_sync_f64(k: int) -> Step:
    """`mma(accumulator, a, b)` in float64, over a `k` of 4, 8 or 16. Below sm_90 it is made of m8n8k4 instructions.

    For each 4 of K in turn, `a` has a value of row g and one of row g + 8, and `b` has one of column g.
    """
    shortest = mma_sync(dtypes.FLOAT64)
    if k == 4:
        return shortest
    text = f"mma.sync.aligned.m16n8k{k}.row.col.f64.f64.f64.f64 $0, $1, $2, $0;"
    whole = instruction(text, f"+4d {k // 2}d {k // 4}d")

    @device
    def step(accumulator: Registers, a: Registers, b: Registers) -> None:
        if architecture() >= 90:
            whole(accumulator, a, b)
        else:
            for i in unrolled(k // 4):
                shortest(accumulator, part(reinterpret(a, f64), 2 * i), part(reinterpret(b, f64), i))

    return step


mma_sync_f64_into: Callable[[Registers, Registers, Registers, Registers], None] = instruction(
    "mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 $0, $1, {$2}, $3;", "=4d 2d 1d 4d"
)
"""`mma(d, a, b, c)` is `d = a @ b + c` over a K of 4, for a `c` that is used again. It needs sm_90."""

mma_sync_unsigned: Step = instruction("mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32 $0, $1, $2, $0;", "+4i 4r 2r")
"""This is the MMA for int8, with an A of uint8. It needs sm_80."""


def ldmatrix(count: int = 4, *, transposed: bool = False) -> Callable[[Registers, int], None]:
    """`load(words, address)` 8×8 matrices of 16-bit values. Lane `8 i + r` gives the address of row r of matrix i."""
    words = "$0" if count > 1 else "{$0}"
    return instruction(
        f"ldmatrix.sync.aligned.m8n8.x{count}{'.trans' * transposed}.shared.b16 {words}, [$1];", f"={count}r r"
    )


def stmatrix(count: int = 4, *, transposed: bool = False) -> Callable[[int, Registers], None]:
    """`store(address, words)`: the reverse of `ldmatrix`. It needs sm_90."""
    words = "$1" if count > 1 else "{$1}"
    return instruction(
        f"stmatrix.sync.aligned.m8n8.x{count}{'.trans' * transposed}.shared.b16 [$0], {words};", f"r {count}r"
    )
