"""`ld` and `st`, in every state space."""

from numbakern.emulator import state_spaces
from numbakern.emulator.control_flow import Handler
from numbakern.emulator.faults import Violation
from numbakern.emulator.instructions.moves import interleaved
from numbakern.emulator.kernel_info import Trait
from numbakern.emulator.opcodes import instruction
from numbakern.emulator.operands import Instruction
from numbakern.emulator.ptx_types import DTYPES, INTEGERS, UNITS, unsigned
from numbakern.emulator.warps import LockstepWarps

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
def load(op: Instruction) -> Handler:
    ignore_hints(op)
    polls = op.has("volatile", "relaxed", "acquire", "cv", "mmio")
    if polls:
        op.needs(Trait.POLLS)
    dtype, length, line = DTYPES[op.kind], vector_length(op, 0), op.statement.line
    source, dsts, size = state_spaces.address_operand(op, 1), op.dsts(0, op.kind), length * dtype.itemsize

    def execute(warps: LockstepWarps) -> None:
        accesses = source.translate(warps, size)
        values = state_spaces.load(accesses, size).view(dtype)
        if polls:
            warps.observe((line, accesses[0].offsets.tobytes(), values.tobytes()))
        if length == 1:
            dsts[0].scatter(warps, values)
        else:
            for dst, row in zip(dsts, values.reshape(-1, length).T.copy(), strict=True):
                dst.scatter(warps, row)

    return execute


@instruction("st", types=DTYPES)
def store(op: Instruction) -> Handler:
    ignore_hints(op)
    op.has("volatile", "mmio")
    kind = unsigned(op.kind) if op.kind in INTEGERS else op.kind
    size = vector_length(op, 1) * DTYPES[kind].itemsize
    destination, readers, unit = (
        state_spaces.address_operand(op, 0),
        [op.read(part, kind) for part in op.parts(1)],
        UNITS[size],
    )

    def execute(warps: LockstepWarps) -> None:
        rows = [read(warps.registers) for read in readers]
        values = rows[0].view(unit) if len(rows) == 1 else interleaved(rows).view(unit).reshape(-1)
        state_spaces.store(warps, warps.lanes, destination.translate(warps, size), values[warps.lanes])

    return execute
