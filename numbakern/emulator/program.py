"""A decoded kernel: straight runs of closures, and the jumps between them."""

from __future__ import annotations

import heapq
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Flag, auto
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from numbakern.base.integers import round_up
from numbakern.emulator.formats import Array
from numbakern.emulator.syntax import Declaration, Function, Statement

if TYPE_CHECKING:
    from numbakern.emulator.crew import Crew

Step = Callable[["Crew"], None]
"""Carries out one instruction for a crew's active lanes."""
Reader = Callable[[list[Array]], Array]
"""Takes a crew's registers, and gives an operand's value in every lane."""

EXIT = -1
"""The rank of the place where threads end."""


class Gate(NamedTuple):
    """A point where lanes wait. `admit` gives the mask of the active lanes that may go on, and is asked again later."""

    admit: Callable[[Crew], Array]


class Pause:
    """A point where the crew lets the others run, so that they act on a signal as early as they could."""


Action = Step | Gate | Pause


class Trait(Flag):
    """What a kernel does that limits how its threads may be grouped."""

    NONE = 0
    COOPERATES = auto()
    """Its warps share memory or barriers, so their order matters."""
    POLLS = auto()
    """It may wait for other blocks through memory."""
    ONE_CLUSTER = auto()
    """Its instructions need every crew to lie in one block, and a batch to be one cluster."""
    WARPGROUPS = auto()
    ASYNC_READS = auto()
    """The asynchronous proxy reads its shared memory."""


@dataclass(eq=False, slots=True)
class Segment:
    """Instructions that run one after another, with no label or wait between them."""

    origin: Statement | None = None
    """The first instruction, which is the gate's if there is one."""
    gate: Callable[[Crew], Array] | None = None
    steps: list[Step] = field(default_factory=list)
    statements: list[Statement] = field(default_factory=list)
    """The source of each step."""
    condition: Reader | None = None
    """Lanes where this holds go to `target`, and the others to `following`."""
    target: Segment | None = None
    following: Segment | None = None
    pauses: bool = False
    rank: int = EXIT
    """Lanes that have diverged run lowest rank first, which brings them together again."""


@dataclass(eq=False)
class Program:
    """All that is known of a kernel before it is launched."""

    entry: Function
    segments: list[Segment] = field(default_factory=list)
    dtypes: list[np.dtype[Any]] = field(default_factory=list)
    """The dtype of each slot of the register file. Constants and special registers have slots too."""
    constants: dict[int, Array] = field(default_factory=dict)
    provided: dict[int, Callable[[Crew], Array | int]] = field(default_factory=dict)
    """Slots whose value is fixed when a crew starts."""
    carried: set[int] = field(default_factory=set)
    """Slots whose value may outlive a segment. A write to any other need not preserve the inactive lanes."""
    variables: dict[str, Declaration] = field(default_factory=dict)
    """The module's variables in global and constant memory."""
    static_shared_bytes: int = 0
    dynamic_alignment: int = 16
    frame_bytes: int = 0
    traits: Trait = Trait.NONE
    opcodes: dict[str, Statement] = field(default_factory=dict)
    """The first use of each opcode."""

    @property
    def dynamic_shared_offset(self) -> int:
        return round_up(self.static_shared_bytes, self.dynamic_alignment)


def ranked(segments: list[Segment]) -> list[Segment]:
    """Number the reachable segments so that only loops jump backwards, and otherwise keep the order of the text."""
    position = {segment: index for index, segment in enumerate(segments)}

    def successors(segment: Segment) -> list[Segment]:
        return [after for after in (segment.following, segment.target) if after is not None and after in position]

    # A depth-first walk finds the forward edges: those that do not lead to a segment still being walked.
    forward: dict[Segment, list[Segment]] = {segments[0]: []}
    incoming = dict.fromkeys(segments, 0)
    walk = {segments[0]: successors(segments[0])}
    while walk:
        segment = next(reversed(walk))
        if not walk[segment]:
            del walk[segment]
        elif (after := walk[segment].pop()) not in walk:
            forward[segment].append(after)
            incoming[after] += 1
            if after not in forward:
                forward[after], walk[after] = [], successors(after)

    order: list[Segment] = []
    ready = [0]
    while ready:
        segment = segments[heapq.heappop(ready)]
        segment.rank = len(order)
        order.append(segment)
        for after in forward[segment]:
            incoming[after] -= 1
            if not incoming[after]:
                heapq.heappush(ready, position[after])
    return order
