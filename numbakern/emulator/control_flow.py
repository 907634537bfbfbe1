"""A decoded kernel's control-flow graph: basic blocks of closures, and the branches between them."""

from __future__ import annotations

import heapq
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from numbakern.emulator.kernel_info import KernelInfo
from numbakern.emulator.parser import Statement
from numbakern.emulator.ptx_types import Array
from numbakern.emulator.warps import LockstepWarps

Handler = Callable[[LockstepWarps], None]
"""A handler executes one instruction for the active lanes."""
Reader = Callable[[list[Array]], Array]
"""A reader takes the register file, and gives an operand's value in every lane."""
Provider = Callable[[LockstepWarps], Array | int]
"""A provider gives the value of a special register, or the address of a variable, when warps start."""

EXIT = -1
"""The program counter of a thread that has exited."""


class WaitUntil(NamedTuple):
    """A point where lanes stall. `ready` gives the mask of the active lanes that may go on, and is polled."""

    ready: Callable[[LockstepWarps], Array]


class Yield:
    """A point where warps let the others run, so that those act on a signal as early as they could."""


Action = Handler | WaitUntil | Yield


@dataclass(eq=False, repr=False, slots=True)  # the repr of a graph would grow exponentially
class BasicBlock:
    """Instructions that run one after another, with no label or wait between them."""

    origin: Statement | None = None
    """The first instruction. If the block starts with a wait, this is the instruction that waits."""
    ready: Callable[[LockstepWarps], Array] | None = None
    """The condition of the `WaitUntil` that the block starts with."""
    handlers: list[Handler] = field(default_factory=list)
    statements: list[Statement] = field(default_factory=list)
    """The source of each handler."""
    condition: Reader | None = None
    """Lanes where this predicate holds go to `target`, and the others to `fallthrough`."""
    target: BasicBlock | None = None
    fallthrough: BasicBlock | None = None
    yields: bool = False
    pc: int = EXIT
    """The block's position in topological order, which serves as its program counter."""


class Program(NamedTuple):
    """A decoded kernel, ready to run."""

    kernel: KernelInfo
    basic_blocks: list[BasicBlock]
    """The reachable blocks, indexed by their `pc`."""
    providers: dict[int, Provider]
    """The provider of each register slot whose value is fixed when warps start."""


def topological_order(blocks: list[BasicBlock]) -> list[BasicBlock]:
    """Number the reachable blocks so that only loops jump backwards, and otherwise keep the order of the text."""
    position = {block: index for index, block in enumerate(blocks)}

    def successors(block: BasicBlock) -> list[BasicBlock]:
        return [after for after in (block.fallthrough, block.target) if after is not None and after in position]

    # A depth-first walk finds the forward edges: those that do not lead to a block still being walked.
    forward: dict[BasicBlock, list[BasicBlock]] = {blocks[0]: []}
    incoming = dict.fromkeys(blocks, 0)
    walk = {blocks[0]: successors(blocks[0])}
    while walk:
        block = next(reversed(walk))
        if not walk[block]:
            del walk[block]
        elif (after := walk[block].pop()) not in walk:
            forward[block].append(after)
            incoming[after] += 1
            if after not in forward:
                forward[after], walk[after] = [], successors(after)

    order: list[BasicBlock] = []
    ready = [0]
    while ready:
        block = blocks[heapq.heappop(ready)]
        block.pc = len(order)
        order.append(block)
        for after in forward[block]:
            incoming[after] -= 1
            if not incoming[after]:
                heapq.heappush(ready, position[after])
    return order
