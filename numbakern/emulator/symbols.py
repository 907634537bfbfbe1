"""The symbol table: a kernel's registers, variables and labels, scope by scope."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from numbakern.base.integers import round_up
from numbakern.emulator.control_flow import BasicBlock, Provider
from numbakern.emulator.faults import Violation
from numbakern.emulator.kernel_info import KernelInfo
from numbakern.emulator.parser import Declaration
from numbakern.emulator.ptx_types import DTYPES, literal, unsigned
from numbakern.emulator.special_registers import SPECIAL_REGISTERS


class Symbol(NamedTuple):
    """A name that an operand can use. The slot of a variable holds its address."""

    slot: int
    space: str


class RegisterAllocator:
    """The allocator gives each register, constant and variable's address a slot in the register file."""

    def __init__(self, kernel: KernelInfo) -> None:
        self.kernel = kernel
        self.providers: dict[int, Provider] = {}
        self._known: dict[Hashable, int] = {}

    def new(self, dtype: np.dtype[Any]) -> int:
        self.kernel.dtypes.append(dtype)
        return len(self.kernel.dtypes) - 1

    def named(self, key: Hashable, kind: str) -> int:
        """The one slot that goes by `key`."""
        if key not in self._known:
            self._known[key] = self.new(DTYPES[kind])
        return self._known[key]

    def constant(self, text: str, kind: str) -> int:
        slot = self.named((text, kind), kind)
        if slot not in self.kernel.constants:
            self.kernel.constants[slot] = literal(text, kind)
        return slot

    def provided(self, key: Hashable, kind: str, provider: Provider) -> int:
        slot = self.named(key, kind)
        self.providers[slot] = provider
        return slot


class Scope:
    """The names declared between one pair of braces. Each gets its slot or its memory when it is first used."""

    def __init__(self, allocator: RegisterAllocator, parent: Scope | None = None) -> None:
        self.allocator, self.parent = allocator, parent
        self.symbols: dict[str, Symbol] = {}
        self.labels: dict[str, BasicBlock] = {}
        self.frame_top: int = parent.frame_top if parent else 0
        self._declared: dict[str, Declaration] = {}
        self._numbered: dict[str, Declaration] = {}

    def declare(self, declaration: Declaration) -> None:
        if declaration.space in ("local", "param"):  # the arguments of a call live in the thread's frame
            offset = round_up(self.frame_top, declaration.alignment)
            self.frame_top = offset + declaration.nbytes
            kernel = self.allocator.kernel
            kernel.frame_bytes = max(kernel.frame_bytes, self.frame_top)
            self.symbols[declaration.name] = Symbol(self.allocator.constant(str(offset), "u64"), "local")
        else:
            (self._numbered if declaration.numbered else self._declared)[declaration.name] = declaration

    def find(self, name: str) -> Symbol | None:
        if symbol := self.symbols.get(name):
            return symbol
        if declaration := self._declared.get(name) or self._numbered.get(name.rstrip("0123456789")):
            symbol = self.symbols[name] = Symbol(self._allocate(declaration), declaration.space)
            return symbol
        if self.parent:
            return self.parent.find(name)
        if name in SPECIAL_REGISTERS:
            return Symbol(self.allocator.provided(name, "u32", SPECIAL_REGISTERS[name]), "reg")
        return None

    def label(self, name: str) -> BasicBlock:
        if name in self.labels:
            return self.labels[name]
        if not self.parent:
            raise Violation(f"there is no label {name}")
        return self.parent.label(name)

    def _allocate(self, declaration: Declaration) -> int:
        kernel, kind, name = self.allocator.kernel, declaration.kind, declaration.name
        if declaration.space == "reg":
            if kind not in DTYPES or declaration.length != 1:
                raise Violation(f"the emulator has no registers of the type of {name}")
            return self.allocator.new(DTYPES[kind if kind in ("pred", "f32", "f64") else unsigned(kind)])
        if declaration.space != "shared":
            kernel.variables[name] = declaration
            return self.allocator.provided(name, "u64", lambda warps: warps.launch.symbols[name])
        if not declaration.length:
            kernel.dynamic_alignment = max(kernel.dynamic_alignment, declaration.alignment)
            return self.allocator.provided(
                name, "u32", lambda warps: warps.shared_origin + kernel.dynamic_shared_offset
            )
        offset = round_up(kernel.static_shared_bytes, declaration.alignment)
        kernel.static_shared_bytes = offset + declaration.nbytes
        return self.allocator.provided((name, offset), "u32", lambda warps: warps.shared_origin + offset)
