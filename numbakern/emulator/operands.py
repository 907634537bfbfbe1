"""One instruction as its decoder sees it: qualifiers to ask about, and operands to read and write."""

import re
from collections.abc import Callable, Iterable, Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from numbakern.emulator.control_flow import Handler, Reader
from numbakern.emulator.faults import Violation
from numbakern.emulator.kernel_info import Trait
from numbakern.emulator.parser import Statement, number, split_operands
from numbakern.emulator.ptx_types import DTYPES, TYPE_NAMES, UNITS, Array
from numbakern.emulator.symbols import Scope
from numbakern.emulator.warps import LockstepWarps

_NAME_AND_OFFSET = re.compile(r"([A-Za-z_$%][\w$.]*)([+-].+)?")


class Destination:
    """A destination register. Its array is replaced, never changed, so registers may share arrays."""

    __slots__ = ("convert", "slot")

    def __init__(self, slot: int, convert: Callable[[Array], Array] | None) -> None:
        self.slot, self.convert = slot, convert

    def write(self, warps: LockstepWarps, values: Array) -> None:
        """Set the active lanes from a value for every lane."""
        if self.convert:
            values = self.convert(values)
        registers = warps.registers
        registers[self.slot] = values if warps.converged else np.where(warps.active_mask, values, registers[self.slot])

    def scatter(self, warps: LockstepWarps, values: Array) -> None:
        """Set the active lanes from a value for each of them."""
        if self.convert:
            values = self.convert(values)
        if warps.active_count < warps.width:
            merged = warps.registers[self.slot].copy()
            merged[warps.lanes] = values
            values = merged
        warps.registers[self.slot] = values


class Instruction:
    """A statement being decoded. An operand is given by its position or by its text."""

    def __init__(self, statement: Statement, name: str, scope: Scope) -> None:
        self.statement, self.name, self.scope = statement, name, scope
        self.operands = statement.operands
        words = statement.opcode[len(name) :].split(".")[1:]
        self.types = [word for word in words if word in TYPE_NAMES]
        self.qualifiers = [word for word in words if word not in TYPE_NAMES]
        self.unhandled = set(self.qualifiers)
        """Qualifiers that the decoder has not asked about. Any left at the end make the instruction unknown."""
        self.reads: list[int] = []
        self.writes: list[int] = []

    @property
    def kind(self) -> str:
        """The last type in the opcode."""
        return self.types[-1]

    def has(self, *qualifiers: str) -> bool:
        """Whether any of these qualifiers is present. They all count as understood."""
        self.unhandled.difference_update(qualifiers)
        return any(qualifier in self.qualifiers for qualifier in qualifiers)

    def choice(self, options: Iterable[str], default: str | None = None) -> str:
        """The first qualifier that is among `options`."""
        found = next((word for word in self.qualifiers if word in options), default)
        if found is None:
            raise Violation("the emulator does not know this form of the instruction")
        self.unhandled.discard(found)
        return found

    def matching(self, pattern: str) -> re.Match[str] | None:
        """The first qualifier that fits a regular expression. All that fit count as understood."""
        matches = [match for word in self.qualifiers if (match := re.fullmatch(pattern, word))]
        self.unhandled.difference_update(match[0] for match in matches)
        return matches[0] if matches else None

    def needs(self, traits: Trait) -> None:
        self.scope.allocator.kernel.traits |= traits

    def parts(self, position: int) -> list[str]:
        """The elements of `{a, b}`, `[a, b]` or `a|b`. A plain operand is its only element."""
        text = self.operands[position]
        return split_operands(text[1:-1]) if text[0] in "{[" else text.split("|")

    def is_constant(self, position: int) -> bool:
        return self.scope.find(self.operands[position]) is None

    def constant(self, position: int) -> int:
        return int(number(self.operands[position]))

    def read(self, operand: int | str, kind: str) -> Reader:
        """A reader of the operand as type `kind`. A wider register gives its low bits."""
        text = self.operands[operand] if isinstance(operand, int) else operand
        if text[0] == "!":
            plain = self.read(text[1:], kind)
            return lambda registers: ~plain(registers)
        if text[0] == "{":
            return self.read(text[1:-1], kind)
        symbol, dtype = self.scope.find(text), DTYPES[kind]
        if not symbol:
            named = _NAME_AND_OFFSET.fullmatch(text)
            if named and named[2] and self.scope.find(named[1]):
                return self._sum(named[1], named[2], kind)
            return itemgetter(self.scope.allocator.constant(text, kind))
        slot = symbol.slot
        self.reads.append(slot)
        stored = self.scope.allocator.kernel.dtypes[slot]
        if stored == dtype:
            return itemgetter(slot)
        if stored.itemsize == dtype.itemsize:
            return lambda registers: registers[slot].view(dtype)
        whole, part = UNITS[stored.itemsize], UNITS[dtype.itemsize]
        return lambda registers: registers[slot].view(whole).astype(part).view(dtype)

    def read_all(self, position: int, kind: str) -> Callable[[list[Array]], Array]:
        """A reader of a vector operand, with a row for each element."""
        readers = [self.read(part, kind) for part in self.parts(position)]
        return lambda registers: np.array([read(registers) for read in readers])

    def address(self, operand: int | str, kind: str) -> Reader:
        """A reader of the address in `[base+offset]`."""
        text = self.operands[operand] if isinstance(operand, int) else operand
        return self.read(text.strip("[]").removesuffix("+0"), kind)

    def space_of(self, position: int) -> str | None:
        """The state space in which the name at the start of an address was declared."""
        named = _NAME_AND_OFFSET.fullmatch(self.operands[position].strip("[]"))
        symbol = self.scope.find(named[1]) if named else None
        return symbol.space if symbol else None

    def dst(self, operand: int | str, kind: str) -> Destination:
        """A destination for values of type `kind`. A wider register is filled by extension."""
        text = (self.operands[operand] if isinstance(operand, int) else operand).strip("{}")
        dtype = DTYPES[kind]
        if text == "_":
            return Destination(self.scope.allocator.named(("_", kind), kind), None)
        symbol = self.scope.find(text)
        if not symbol or symbol.space != "reg":
            raise Violation(f"{text} is not a register")
        self.writes.append(symbol.slot)
        stored = self.scope.allocator.kernel.dtypes[symbol.slot]
        if stored == dtype:
            return Destination(symbol.slot, None)
        if stored.itemsize == dtype.itemsize:
            return Destination(symbol.slot, lambda values: values.view(stored))
        part, whole = dtype if dtype.kind == "i" else UNITS[dtype.itemsize], UNITS[stored.itemsize]
        return Destination(symbol.slot, lambda values: values.view(part).astype(whole).view(stored))

    def dsts(self, position: int, kind: str) -> list[Destination]:
        return [self.dst(part, kind) for part in self.parts(position)]

    def compute(self, function: Callable[..., Array], result: str, *sources: str) -> Handler:
        """The handler of `d = function(a, b, ...)`, given each operand's type. `sources` default to `result`."""
        kinds = sources or (result,) * (len(self.operands) - 1)
        if len(kinds) != len(self.operands) - 1:
            raise Violation(f"expected {len(kinds) + 1} operands")
        readers = [self.read(position, kind) for position, kind in enumerate(kinds, 1)]
        return self.assign(self.dst(0, result), function, readers)

    def assign(self, dst: Destination, function: Callable[..., Array], readers: Sequence[Reader]) -> Handler:
        """The handler of `dst = function(...)`. The function sees every lane, and must not mind the inactive ones."""
        slot, convert, live_out = dst.slot, dst.convert, self.scope.allocator.kernel.live_out
        evaluate = _applied(function, readers)

        def execute(warps: LockstepWarps) -> None:
            registers = warps.registers
            values = evaluate(registers)
            if convert:
                values = convert(values)
            if warps.converged or slot not in live_out:
                registers[slot] = values
            else:
                registers[slot] = np.where(warps.active_mask, values, registers[slot])

        return execute

    def _sum(self, name: str, offset: str, kind: str) -> Reader:
        base, addend = self.read(name, kind), self.read(offset, kind)
        return lambda registers: base(registers) + addend(registers)


def unchanged(values: Array) -> Array:
    return values


def _applied(function: Callable[..., Any], readers: Sequence[Reader]) -> Reader:
    """The usual numbers of operands are spelled out, because nearly every instruction runs through here."""
    if function is unchanged:
        return readers[0]
    match readers:
        case [a]:
            return lambda registers: function(a(registers))
        case [a, b]:
            return lambda registers: function(a(registers), b(registers))
        case [a, b, c]:
            return lambda registers: function(a(registers), b(registers), c(registers))
    return lambda registers: function(*[read(registers) for read in readers])
