"""What the names in a kernel stand for: registers, variables and labels, scope by scope."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from numbakern.base.integers import round_up
from numbakern.emulator.faults import Violation
from numbakern.emulator.formats import DTYPES, Array, literal, unsigned
from numbakern.emulator.program import Program, Segment
from numbakern.emulator.specials import SPECIAL_REGISTERS
from numbakern.emulator.syntax import Declaration

if TYPE_CHECKING:
    from numbakern.emulator.crew import Crew


class Symbol(NamedTuple):
    """A name that an operand can use. The slot of a variable holds its address."""

    slot: int
    space: str


class Slots:
    """Hands out the slots of a program's register file."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self._known: dict[Hashable, int] = {}

    def new(self, dtype: np.dtype[Any]) -> int:
        self.program.dtypes.append(dtype)
        return len(self.program.dtypes) - 1

    def named(self, key: Hashable, kind: str) -> int:
        """The one slot that goes by `key`."""
        if key not in self._known:
            self._known[key] = self.new(DTYPES[kind])
        return self._known[key]

    def constant(self, text: str, kind: str) -> int:
        slot = self.named((text, kind), kind)
        if slot not in self.program.constants:
            self.program.constants[slot] = literal(text, kind)
        return slot

    def provided(self, key: Hashable, kind: str, provider: Callable[[Crew], Array | int]) -> int:
        slot = self.named(key, kind)
        self.program.provided[slot] = provider
        return slot


class Scope:
    """The names declared between one pair of braces. Each gets its slot or its memory when it is first used."""

    def __init__(self, slots: Slots, parent: Scope | None = None) -> None:
        self.slots, self.parent = slots, parent
        self.symbols: dict[str, Symbol] = {}
        self.labels: dict[str, Segment] = {}
        self.frame_top: int = parent.frame_top if parent else 0
        self._declared: dict[str, Declaration] = {}
        self._numbered: dict[str, Declaration] = {}

    def declare(self, declaration: Declaration) -> None:
        if declaration.space in ("local", "param"):  # the arguments of a call live in the thread's frame
            offset = round_up(self.frame_top, declaration.alignment)
            self.frame_top = offset + declaration.nbytes
            program = self.slots.program
            program.frame_bytes = max(program.frame_bytes, self.frame_top)
            self.symbols[declaration.name] = Symbol(self.slots.constant(str(offset), "u64"), "local")
        else:
            (self._numbered if declaration.numbered else self._declared)[declaration.name] = declaration

    def find(self, name: str) -> Symbol | None:
        if symbol := self.symbols.get(name):
            return symbol
        if declaration := self._declared.get(name) or self._numbered.get(name.rstrip("0123456789")):
            symbol = self.symbols[name] = Symbol(self._place(declaration), declaration.space)
            return symbol
        if self.parent:
            return self.parent.find(name)
        if name in SPECIAL_REGISTERS:
            return Symbol(self.slots.provided(name, "u32", SPECIAL_REGISTERS[name]), "reg")
        return None

    def label(self, name: str) -> Segment:
        if name in self.labels:
            return self.labels[name]
        if not self.parent:
            raise Violation(f"there is no label {name}")
        return self.parent.label(name)

    def _place(self, declaration: Declaration) -> int:
        program, kind, name = self.slots.program, declaration.kind, declaration.name
        if declaration.space == "reg":
            if kind not in DTYPES or declaration.length != 1:
                raise Violation(f"the emulator has no registers of the type of {name}")
            return self.slots.new(DTYPES[kind if kind in ("pred", "f32", "f64") else unsigned(kind)])
        if declaration.space != "shared":
            program.variables[name] = declaration
            return self.slots.provided(name, "u64", lambda crew: crew.launch.symbols[name])
        if not declaration.length:
            program.dynamic_alignment = max(program.dynamic_alignment, declaration.alignment)
            return self.slots.provided(name, "u32", lambda crew: crew.shared_origin + program.dynamic_shared_offset)
        offset = round_up(program.static_shared_bytes, declaration.alignment)
        program.static_shared_bytes = offset + declaration.nbytes
        return self.slots.provided((name, offset), "u32", lambda crew: crew.shared_origin + offset)
