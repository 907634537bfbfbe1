"""Fences, hints, sleeping, traps and printing."""

import re

import numpy as np

from numbakern.base.integers import round_up
from numbakern.emulator import spaces
from numbakern.emulator.crew import Crew
from numbakern.emulator.faults import Violation
from numbakern.emulator.formats import DTYPES, Array
from numbakern.emulator.operands import Instruction
from numbakern.emulator.program import Action, Step
from numbakern.emulator.table import instruction

_CONVERSION = re.compile(r"%([-+ #0]*\d*(?:\.\d+)?)(h*|l*)([diuxXocpeEfgGs%])")


@instruction(
    "fence",
    "membar",
    "prefetch",
    "prefetchu",
    "applypriority",
    "griddepcontrol",
    "pmevent",
    "cp.async.bulk.prefetch",
)
def no_effect(op: Instruction) -> list[Action]:
    """Memory here is sequentially consistent and has no caches, and kernels never overlap."""
    op.has(*op.qualifiers)
    return []


@instruction("fence.proxy.async")
def proxy_fence(op: Instruction) -> list[Action]:
    def step(crew: Crew) -> None:
        if crew.batch.recent:
            for block in range(len(crew.batch.blocks)) if whole_cluster else [crew.home]:
                crew.batch.recent.fence(block)

    space = op.choice(("global", "shared::cta", "shared::cluster"), "")
    whole_cluster = space != "shared::cta"
    return [] if space == "global" else [step]


@instruction("createpolicy")
def create_policy(op: Instruction) -> Step:
    op.has(*op.qualifiers)
    return op.assign(op.target(0, "b64"), np.copy, [op.read("0", "b64")])


@instruction("nanosleep")
def sleep(op: Instruction) -> Step:
    duration = op.read(0, "u32")

    def step(crew: Crew) -> None:
        crew.launch.clock += int(duration(crew.registers)[crew.lanes].max())

    return step


@instruction("trap", "brkpt", "call.__assertfail")
def trap(op: Instruction) -> Step:
    def step(crew: Crew) -> None:
        raise Violation("the kernel trapped")

    return step


@instruction("call.vprintf")
def print_formatted(op: Instruction) -> Step:
    """What Numba's `print` calls. Its operands are the result, the format and a pointer to the packed values."""
    template, values = spaces.place(op, len(op.operands) - 2, "param"), spaces.place(op, len(op.operands) - 1, "param")

    def step(crew: Crew) -> None:
        pointers = (spaces.load(where.locate(crew, 8), 8).tolist() for where in (template, values))
        for lane, text, packed in zip(crew.active(), *pointers, strict=True):
            print(_formatted(crew, np.array([lane]), text, packed), end="")

    return step


def _formatted(crew: Crew, lane: Array, template: int, cursor: int) -> str:
    def fetch(address: int, kind: str) -> int:
        size = DTYPES[kind].itemsize
        pieces = spaces.in_generic(crew, lane, np.array([address], np.uint64), size)
        return spaces.load(pieces, size).view(DTYPES[kind]).item()

    def string(address: int) -> str:
        text = bytearray()
        while byte := fetch(address + len(text), "u8"):
            text.append(byte)
        return text.decode(errors="replace")

    def convert(match: re.Match[str]) -> str:
        nonlocal cursor
        flags, length, letter = match.groups()
        if letter == "%":
            return "%"
        bits = 64 if "l" in length or letter in "ps" else 32
        kind = "f64" if letter in "eEfgG" else f"{'s' if letter in 'di' else 'u'}{bits}"
        address = round_up(cursor, DTYPES[kind].itemsize)
        value, cursor = fetch(address, kind), address + DTYPES[kind].itemsize
        return f"%{flags}{'#x' if letter == 'p' else letter}".replace("##", "#") % (
            string(value) if letter == "s" else value
        )

    return _CONVERSION.sub(convert, string(template))
