"""What decoding finds out about a kernel: its registers, its memory, and how its threads cooperate."""

from dataclasses import dataclass, field
from enum import Flag, auto
from typing import Any

import numpy as np

from numbakern.base.integers import round_up
from numbakern.emulator.parser import Declaration, Function, Statement
from numbakern.emulator.ptx_types import Array


class Trait(Flag):
    """What a kernel does that limits how its threads may be grouped."""

    NONE = 0
    COOPERATES = auto()
    """The kernel's warps share memory or barriers, so their order matters."""
    POLLS = auto()
    """The kernel may wait for other blocks through memory."""
    ONE_CLUSTER = auto()
    """Warps that run in lockstep must come from one block, and a wave must be one cluster."""
    WARPGROUPS = auto()
    """The kernel has warpgroup instructions, so each warpgroup runs in lockstep."""
    ASYNC_PROXY_READS = auto()
    """The asynchronous proxy reads the kernel's shared memory."""


@dataclass(eq=False)
class KernelInfo:
    """The resources and traits of a kernel, which are the same in every launch."""

    entry: Function
    dtypes: list[np.dtype[Any]] = field(default_factory=list)
    """The dtype of each slot of the register file. Constants and special registers have slots too."""
    constants: dict[int, Array] = field(default_factory=dict)
    live_out: set[int] = field(default_factory=set)
    """The slots that may be live across basic blocks. A write to any other need not preserve the inactive lanes."""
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
