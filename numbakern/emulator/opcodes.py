"""The opcode table: which function decodes which opcode."""

from collections.abc import Callable, Collection
from functools import cache
from typing import TypeVar

from numbakern.emulator.control_flow import Action
from numbakern.emulator.faults import Violation
from numbakern.emulator.operands import Instruction

Decoder = Callable[[Instruction], Action | list[Action]]
_Decoder = TypeVar("_Decoder", bound=Decoder)

_TABLE: dict[str, list[tuple[Collection[str] | None, Decoder]]] = {}


def instruction(*names: str, types: Collection[str] | None = None) -> Callable[[_Decoder], _Decoder]:
    """Register the decoder of the opcodes that start with one of `names` and, if given, end with one of `types`."""

    def register(decoder: _Decoder) -> _Decoder:
        for name in names:
            _TABLE.setdefault(name, []).append((types, decoder))
        return decoder

    return register


@cache
def look_up(opcode: str) -> tuple[str, Decoder]:
    """The longest registered name that starts `opcode`, and its decoder."""
    words = opcode.split(".")
    for length in range(len(words), 0, -1):
        name = ".".join(words[:length])
        for types, decoder in _TABLE.get(name, ()):
            if types is None or words[-1] in types:
                return name, decoder
    raise Violation("the emulator does not know this instruction")
