"""Loads and stores, in every state space."""

from numbakern.emulator import spaces
from numbakern.emulator.crew import Crew
from numbakern.emulator.faults import Violation
from numbakern.emulator.formats import DTYPES, INTEGERS, UNITS, unsigned
from numbakern.emulator.instructions.moves import interleaved
from numbakern.emulator.operands import Instruction
from numbakern.emulator.program import Step, Trait
from numbakern.emulator.table import instruction

ORDERINGS = ("relaxed", "acquire", "release", "acq_rel", "sc")
SCOPES = ("cta", "cluster", "gpu", "sys")


def ignore_hints(op: Instruction) -> None:
    """Accept the qualifiers that concern only caches and ordering: emulated memory is sequentially consistent."""
    op.has("weak", "nc", "ca", "cg", "cs", "lu", "cv", "wb", "wt", *ORDERINGS, *SCOPES)
    op.matching(r"L[12]::\w+")


def vector_length(op: Instruction, position: int) -> int:
    length = int(op.choice(("v2", "v4", "v8"), "v1")[1])
    if length != len(op.parts(position)) or length * DTYPES[op.kind].itemsize not in UNITS:
        raise Violation("the vector does not fit the instruction")
    return length


@instruction("ld", "ldu", types=DTYPES)
def load(op: Instruction) -> Step:
    ignore_hints(op)
    polls = op.has("volatile", "relaxed", "acquire", "cv", "mmio")
    if polls:
        op.needs(Trait.POLLS)
    dtype, length, line = DTYPES[op.kind], vector_length(op, 0), op.statement.line
    source, targets, size = spaces.place(op, 1), op.targets(0, op.kind), length * dtype.itemsize

    def step(crew: Crew) -> None:
        pieces = source.locate(crew, size)
        values = spaces.load(pieces, size).view(dtype)
        if polls:
            crew.observe((line, pieces[0].offsets.tobytes(), values.tobytes()))
        if length == 1:
            targets[0].scatter(crew, values)
        else:
            for target, row in zip(targets, values.reshape(-1, length).T.copy(), strict=True):
                target.scatter(crew, row)

    return step


@instruction("st", types=DTYPES)
def store(op: Instruction) -> Step:
    ignore_hints(op)
    op.has("volatile", "mmio")
    kind = unsigned(op.kind) if op.kind in INTEGERS else op.kind
    size = vector_length(op, 1) * DTYPES[kind].itemsize
    destination, readers, unit = spaces.place(op, 0), [op.read(part, kind) for part in op.parts(1)], UNITS[size]

    def step(crew: Crew) -> None:
        rows = [read(crew.registers) for read in readers]
        values = rows[0].view(unit) if len(rows) == 1 else interleaved(rows).view(unit).reshape(-1)
        spaces.store(crew, crew.lanes, destination.locate(crew, size), values[crew.lanes])

    return step
