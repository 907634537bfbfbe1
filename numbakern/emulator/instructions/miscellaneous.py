"""Fences, hints, sleeping, traps and printing."""

import re

import numpy as np

from numbakern.base.integers import round_up
from numbakern.emulator import state_spaces
from numbakern.emulator.control_flow import Action, Handler
from numbakern.emulator.faults import Violation
from numbakern.emulator.opcodes import instruction
from numbakern.emulator.operands import Instruction
from numbakern.emulator.ptx_types import DTYPES, Array
from numbakern.emulator.warps import LockstepWarps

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
    def execute(warps: LockstepWarps) -> None:
        if warps.wave.generic_writes:
            for block in range(len(warps.wave.blocks)) if whole_cluster else [warps.first_block]:
                warps.wave.generic_writes.fence(block)

    space = op.choice(("global", "shared::cta", "shared::cluster"), "")
    whole_cluster = space != "shared::cta"
    return [] if space == "global" else [execute]


@instruction("createpolicy")
def create_policy(op: Instruction) -> Handler:
    op.has(*op.qualifiers)
    return op.assign(op.dst(0, "b64"), np.copy, [op.read("0", "b64")])


@instruction("nanosleep")
def sleep(op: Instruction) -> Handler:
    duration = op.read(0, "u32")

    def execute(warps: LockstepWarps) -> None:
        warps.launch.clock += int(duration(warps.registers)[warps.lanes].max())

    return execute


@instruction("trap", "brkpt", "call.__assertfail")
def trap(op: Instruction) -> Handler:
    def execute(warps: LockstepWarps) -> None:
        raise Violation("the kernel trapped")

    return execute


@instruction("call.vprintf")
def print_formatted(op: Instruction) -> Handler:
    """Numba's `print` calls `vprintf`. The operands are the result, the format and a pointer to the packed values."""
    template, values = (
        state_spaces.address_operand(op, len(op.operands) - 2, "param"),
        state_spaces.address_operand(op, len(op.operands) - 1, "param"),
    )

    def execute(warps: LockstepWarps) -> None:
        pointers = (state_spaces.load(where.translate(warps, 8), 8).tolist() for where in (template, values))
        for lane, text, packed in zip(warps.active_lane_list(), *pointers, strict=True):
            print(_formatted(warps, np.array([lane]), text, packed), end="")

    return execute


def _formatted(warps: LockstepWarps, lane: Array, template: int, cursor: int) -> str:
    def fetch(address: int, kind: str) -> int:
        size = DTYPES[kind].itemsize
        accesses = state_spaces.in_generic(warps, lane, np.array([address], np.uint64), size)
        return state_spaces.load(accesses, size).view(DTYPES[kind]).item()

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
