"""`mov` between registers, and `cvta`, `isspacep` and `mapa` between kinds of address."""

import numpy as np

from numbakern.emulator.control_flow import Handler
from numbakern.emulator.kernel_info import Trait
from numbakern.emulator.launch import RANK_SHIFT
from numbakern.emulator.opcodes import instruction
from numbakern.emulator.operands import Instruction, unchanged
from numbakern.emulator.ptx_types import DTYPES, INTEGERS, Array, bit_count, unsigned
from numbakern.emulator.state_spaces import SPACE_NAMES, WINDOWS, in_window
from numbakern.emulator.warps import LockstepWarps

# Each clock, and how far to shift the time to get it.
_CLOCKS = {"%clock": 0, "%clock64": 0, "%clock_hi": 32, "%globaltimer": 0, "%globaltimer_lo": 0, "%globaltimer_hi": 32}
_NANOSECONDS_PER_READING = 1000
_RANK_BITS = 0xFF << RANK_SHIFT


def interleaved(rows: list[Array]) -> Array:
    """A row for each lane, made of its element from each of `rows`."""
    joined = np.empty((len(rows[0]), len(rows)), rows[0].dtype)
    for position, row in enumerate(rows):
        joined[:, position] = row
    return joined


@instruction("mov")
def move(op: Instruction) -> Handler:
    kind = unsigned(op.kind) if op.kind in INTEGERS else op.kind
    dtype, outputs, inputs = DTYPES[kind], op.parts(0), op.parts(1)
    if op.operands[1] in _CLOCKS:
        return _read_clock(op, kind)
    if len(outputs) == len(inputs) == 1:
        return _move_whole(op, kind)
    part = f"b{bit_count(kind) // max(len(outputs), len(inputs))}"
    if len(inputs) > 1:
        readers = [op.read(text, part) for text in inputs]
        return op.assign(op.dst(0, kind), lambda *parts: interleaved(list(parts)).view(dtype).reshape(-1), readers)
    whole, dsts = op.read(1, kind), op.dsts(0, part)

    def unpack(warps: LockstepWarps) -> None:
        parts = whole(warps.registers).view(DTYPES[part]).reshape(-1, len(dsts)).T.copy()
        for dst, values in zip(dsts, parts, strict=True):
            dst.write(warps, values)

    return unpack


def _move_whole(op: Instruction, kind: str) -> Handler:
    source, dst = op.read(1, kind), op.dst(0, kind)
    slot, convert = dst.slot, dst.convert or unchanged

    def execute(warps: LockstepWarps) -> None:
        registers = warps.registers
        values = convert(source(registers))
        if not warps.converged:
            merged = np.where(warps.active_mask, values, registers[slot])
            if warps.pending_moves is not None:
                warps.pending_moves.append((merged, warps.active_mask, values, registers[slot]))
            values = merged
        registers[slot] = values

    return execute


def _read_clock(op: Instruction, kind: str) -> Handler:
    dst, shift = op.dst(0, kind), _CLOCKS[op.operands[1]]

    def execute(warps: LockstepWarps) -> None:
        warps.launch.clock += _NANOSECONDS_PER_READING
        dst.write(warps, np.full(warps.width, warps.launch.clock >> shift).astype(DTYPES[kind]))

    return execute


@instruction("cvta")
def convert_address(op: Instruction) -> Handler:
    from_generic, space = op.has("to"), op.choice(SPACE_NAMES).partition("::")[0]
    if space == "shared":
        op.needs(Trait.COOPERATES)
    if space not in WINDOWS:
        return op.compute(unchanged, op.kind)
    window = np.array(WINDOWS[space], np.uint64)
    return op.compute((lambda a: a - window) if from_generic else (lambda a: a + window), "u64")


@instruction("isspacep")
def is_in_space(op: Instruction) -> Handler:
    space = op.choice(("global", "local", "shared", "shared::cta", "shared::cluster")).partition("::")[0]
    return op.compute(lambda a: in_window(a, space) if space in WINDOWS else a < WINDOWS["shared"], "pred", "u64")


@instruction("mapa")
def map_to_block(op: Instruction) -> Handler:
    op.has("shared::cluster")
    op.needs(Trait.ONE_CLUSTER | Trait.COOPERATES)
    address, rank, dst = op.read(1, op.kind), op.read(2, "u32"), op.dst(0, op.kind)
    kept = ~DTYPES[op.kind].type(_RANK_BITS)

    def execute(warps: LockstepWarps) -> None:
        dst.write(warps, address(warps.registers) & kept | rank(warps.registers) << RANK_SHIFT)

    return execute


@instruction("getctarank")
def rank_of_address(op: Instruction) -> Handler:
    op.has("shared::cluster")
    return op.compute(lambda a: a >> RANK_SHIFT, "u32")
