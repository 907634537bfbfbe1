"""`mma.sync`, `ldmatrix`, `stmatrix` and `movmatrix`, and the layouts of their fragments.

Every layout is made of tiles of 8 rows. Lanes 4r to 4r + 3 hold row r, each a run of neighbouring elements.
"""

from typing import Any

import numpy as np

from numbakern.emulator import state_spaces
from numbakern.emulator.control_flow import Action
from numbakern.emulator.faults import Violation
from numbakern.emulator.instructions.integers import clamp
from numbakern.emulator.instructions.warp_level import WARP_SYNC
from numbakern.emulator.launch import CHUNK
from numbakern.emulator.opcodes import instruction
from numbakern.emulator.operands import Instruction
from numbakern.emulator.ptx_types import DTYPES, UNITS, WARP, Array, widen
from numbakern.emulator.rounding import narrow
from numbakern.emulator.warps import Lanes, LockstepWarps

TILE = 8
_QUAD = 4
_MMA_SHAPES = {
    "f16": ("m16n8k8", "m16n8k16"),
    "bf16": ("m16n8k8", "m16n8k16"),
    "tf32": ("m16n8k4", "m16n8k8"),
    "f64": ("m8n8k4", "m16n8k4", "m16n8k8", "m16n8k16"),
    **dict.fromkeys(("s8", "u8"), ("m8n8k16", "m16n8k16", "m16n8k32")),
    **dict.fromkeys(("s4", "u4"), ("m8n8k32", "m16n8k32", "m16n8k64")),
    **dict.fromkeys(("e4m3", "e5m2"), ("m16n8k16", "m16n8k32")),
}


def operand_values(bits: Array, kind: str) -> Array:
    """The elements of operand A or B, in a float type that holds their products and sums. tf32 is truncated."""
    values = widen(bits, kind)
    return values if values.dtype.kind == "f" else values.astype(np.float64)


def fragments_to_matrices(registers: Array, kind: str, rows: int) -> Array:
    """Each warp's `rows` x K operand. Its registers step through the tiles of rows first, then along K."""
    warps, tiles = registers.shape[1] // WARP, rows // TILE
    values = operand_values(registers, kind).reshape(len(registers) // tiles, tiles, warps, TILE, -1)
    return values.transpose(2, 1, 3, 0, 4).reshape(warps, rows, -1)


def accumulate(products: Array, addend: Array | None, kind: str, saturates: bool) -> Array:
    """Add each warp's M x N product to the accumulator's registers, of which `addend` has one in each row."""
    warps, rows, columns = products.shape
    tiles = products.reshape(warps, rows // TILE, TILE, columns // TILE, _QUAD, 2)
    if kind == "f16":  # a register holds both of a lane's neighbouring elements
        acc = tiles.transpose(3, 1, 0, 2, 4, 5).reshape(-1, 2 * warps * WARP)
        return narrow(acc if addend is None else acc + widen(addend, kind), kind).view(np.uint32)
    acc = np.ascontiguousarray(tiles.transpose(3, 1, 5, 0, 2, 4)).reshape(-1, warps * WARP)
    if addend is not None:
        acc = acc + addend
    if kind == "s32":
        return clamp(acc.astype(np.int64), kind) if saturates else acc.astype(np.int64).astype(np.int32)
    return acc.astype(DTYPES[kind], copy=False)


def accumulator_register(kind: str) -> str:
    return "b32" if kind == "f16" else kind


@instruction("mma.sync.aligned")
def mma(op: Instruction) -> list[Action]:
    result, a_type, b_type, addend = op.types
    shape = op.choice(_MMA_SHAPES.get(a_type, ()))
    if [word for word in op.qualifiers if word in ("row", "col")] != ["row", "col"] or result != addend:
        raise Violation("the emulator knows only .row.col, with the same type for C and D")
    op.has("row", "col", "rn")
    rows, saturates = 16 if shape.startswith("m16") else TILE, op.has("satfinite")
    word, register = "f64" if a_type == "f64" else "b32", accumulator_register(result)
    a, b, c = op.read_all(1, word), op.read_all(2, word), op.read_all(3, register)
    dsts = op.dsts(0, register)

    def execute(warps: LockstepWarps) -> None:
        registers = warps.registers
        a_matrices, b_matrices = (
            fragments_to_matrices(a(registers), a_type, rows),
            fragments_to_matrices(b(registers), b_type, TILE),
        )
        products = matmul(a_matrices, b_matrices.swapaxes(1, 2))
        for dst, values in zip(dsts, accumulate(products, c(registers), result, saturates), strict=True):
            dst.write(warps, values)

    return [WARP_SYNC, execute]


def _transposed(words: Array) -> Array:
    """Transpose each 8 x 8 tile of 16-bit elements, given as 32 consecutive words."""
    tiles = words.view(np.uint16).reshape(-1, TILE, TILE)
    return np.ascontiguousarray(tiles.swapaxes(1, 2)).view(np.uint32).reshape(words.shape)


def _tile_count(op: Instruction) -> int:
    op.has("sync", "aligned")
    op.choice(("m8n8",))
    return int(op.choice(("x1", "x2", "x4"))[1])


def _row_lanes(warps: LockstepWarps, tiles: int) -> Lanes:
    """The active lanes whose addresses are used: each gives one row of one tile."""
    return warps.lanes if tiles * TILE == WARP else (warps.active_mask & (warps.lane < tiles * TILE)).nonzero()[0]


@instruction("ldmatrix", types=("b16",))
def ldmatrix(op: Instruction) -> list[Action]:
    tiles, transposes, source, dsts = (
        _tile_count(op),
        op.has("trans"),
        state_spaces.address_operand(op, 1),
        op.dsts(0, "b32"),
    )

    def execute(warps: LockstepWarps) -> None:
        if warps.launch.hardware.capability < (8, 0):  # there, even the unused addresses must be valid
            source.translate(warps, CHUNK)
        words = state_spaces.load(source.translate(warps, CHUNK, _row_lanes(warps, tiles)), CHUNK).view(np.uint32)
        by_tile = (_transposed(words) if transposes else words).reshape(-1, tiles, WARP).swapaxes(0, 1)
        for dst, values in zip(dsts, np.ascontiguousarray(by_tile).reshape(tiles, -1), strict=True):
            dst.scatter(warps, values)

    return [WARP_SYNC, execute]


@instruction("stmatrix", types=("b16",))
def stmatrix(op: Instruction) -> list[Action]:
    tiles, transposes, destination, source = (
        _tile_count(op),
        op.has("trans"),
        state_spaces.address_operand(op, 0),
        op.read_all(1, "b32"),
    )

    def execute(warps: LockstepWarps) -> None:
        words = source(warps.registers)[:, warps.lanes].reshape(tiles, -1, WARP).swapaxes(0, 1).flatten()
        lanes, rows = _row_lanes(warps, tiles), (_transposed(words) if transposes else words).view(UNITS[CHUNK])
        state_spaces.store(warps, lanes, destination.translate(warps, CHUNK, lanes), rows)

    return [WARP_SYNC, execute]


@instruction("movmatrix.sync.aligned.m8n8.trans")
def movmatrix(op: Instruction) -> list[Action]:
    return [WARP_SYNC, op.compute(_transposed, "b32")]


def matmul(a: Any, b: Any) -> Any:
    """`a @ b`, rounded once. A float32 BLAS would round equal sums differently by their place in the result."""
    return (a.astype(np.float64) @ b).astype(np.float32) if a.dtype == np.float32 else a @ b
