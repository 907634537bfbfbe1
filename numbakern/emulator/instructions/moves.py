"""Moves between registers, and between kinds of address."""

import numpy as np

from numbakern.emulator.blocks import RANK_SHIFT
from numbakern.emulator.crew import Crew
from numbakern.emulator.formats import DTYPES, INTEGERS, Array, bit_count, unsigned
from numbakern.emulator.operands import Instruction, unchanged
from numbakern.emulator.program import Step, Trait
from numbakern.emulator.spaces import SPACE_NAMES, WINDOWS, in_window
from numbakern.emulator.table import instruction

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
def move(op: Instruction) -> Step:
    kind = unsigned(op.kind) if op.kind in INTEGERS else op.kind
    dtype, outputs, inputs = DTYPES[kind], op.parts(0), op.parts(1)
    if op.operands[1] in _CLOCKS:
        return _read_clock(op, kind)
    if len(outputs) == len(inputs) == 1:
        return _move_whole(op, kind)
    part = f"b{bit_count(kind) // max(len(outputs), len(inputs))}"
    if len(inputs) > 1:
        readers = [op.read(text, part) for text in inputs]
        return op.assign(op.target(0, kind), lambda *parts: interleaved(list(parts)).view(dtype).reshape(-1), readers)
    whole, targets = op.read(1, kind), op.targets(0, part)

    def unpack(crew: Crew) -> None:
        parts = whole(crew.registers).view(DTYPES[part]).reshape(-1, len(targets)).T.copy()
        for target, values in zip(targets, parts, strict=True):
            target.write(crew, values)

    return unpack


def _move_whole(op: Instruction, kind: str) -> Step:
    source, target = op.read(1, kind), op.target(0, kind)
    slot, convert = target.slot, target.convert or unchanged

    def step(crew: Crew) -> None:
        registers = crew.registers
        values = convert(source(registers))
        if not crew.alone:
            merged = np.where(crew.mask, values, registers[slot])
            if crew.late_moves is not None:
                crew.late_moves.append((merged, crew.mask, values, registers[slot]))
            values = merged
        registers[slot] = values

    return step


def _read_clock(op: Instruction, kind: str) -> Step:
    target, shift = op.target(0, kind), _CLOCKS[op.operands[1]]

    def step(crew: Crew) -> None:
        crew.launch.clock += _NANOSECONDS_PER_READING
        target.write(crew, np.full(crew.width, crew.launch.clock >> shift).astype(DTYPES[kind]))

    return step


@instruction("cvta")
def convert_address(op: Instruction) -> Step:
    from_generic, space = op.has("to"), op.choice(SPACE_NAMES).partition("::")[0]
    if space == "shared":
        op.needs(Trait.COOPERATES)
    if space not in WINDOWS:
        return op.compute(unchanged, op.kind)
    window = np.array(WINDOWS[space], np.uint64)
    return op.compute((lambda a: a - window) if from_generic else (lambda a: a + window), "u64")


@instruction("isspacep")
def is_in_space(op: Instruction) -> Step:
    space = op.choice(("global", "local", "shared", "shared::cta", "shared::cluster")).partition("::")[0]
    return op.compute(lambda a: in_window(a, space) if space in WINDOWS else a < WINDOWS["shared"], "pred", "u64")


@instruction("mapa")
def map_to_block(op: Instruction) -> Step:
    op.has("shared::cluster")
    op.needs(Trait.ONE_CLUSTER | Trait.COOPERATES)
    address, rank, target = op.read(1, op.kind), op.read(2, "u32"), op.target(0, op.kind)
    kept = ~DTYPES[op.kind].type(_RANK_BITS)

    def step(crew: Crew) -> None:
        target.write(crew, address(crew.registers) & kept | rank(crew.registers) << RANK_SHIFT)

    return step


@instruction("getctarank")
def rank_of_address(op: Instruction) -> Step:
    op.has("shared::cluster")
    return op.compute(lambda a: a >> RANK_SHIFT, "u32")
