"""A PTX statement, given as text, as a function that kernels can call."""

import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir
from numba.cuda import types
from numba.cuda.core.errors import TypingError

from numbakern.compiler.primitive import Primitive, Site

_KINDS = {  # letter: Numba's type, and LLVM's constraint
    "b": (types.uint8, "h"),
    "h": (types.uint16, "h"),
    "r": (types.uint32, "r"),
    "i": (types.int32, "r"),
    "l": (types.int64, "l"),
    "f": (types.float32, "f"),
    "d": (types.float64, "d"),
}
_BYTE, _HALF_WORD = ir.IntType(8), ir.IntType(16)


class _Operand(NamedTuple):
    access: str  # "" to read, "=" to write, "+" for both
    length: int  # of consecutive registers; 0 for a plain value
    letter: str

    @classmethod
    def parse(cls, word: str) -> "_Operand":
        access, count, letter = re.findall(r"^([=+]?)(\d*)([a-z])$", word)[0]
        return cls(access, int(count or 0), letter)


@functools.cache
def instruction(template: str, operands: str = "", returns: str = "", pure: bool = False) -> Callable[..., Any]:
    """Make a device function of a PTX statement.

    `returns` and `operands` have a word for each result and argument, and `$0`, `$1`, ... name them in that order.
    A word is a letter: `b` uint8, `h` uint16, `r` uint32, `i` int32, `l` int64, `f` float32 or `d` float64. With a
    count, as in `4r`, the argument is `registers`, whose first bytes are read as that many values whatever their
    own dtype. It is then written as a vector `{a, b, c, d}`, and `$1.2` is its third value alone. `=4r` writes the
    registers and `+4r` updates them. A `pure` statement has no side effect, so it may be moved or dropped.
    """
    results = [_Operand("=", 0, letter) for letter in returns.split()]
    arguments = [_Operand.parse(word) for word in operands.split()]
    text, constraints = _number(template, results + arguments)
    kinds = [_KINDS[result.letter][0] for result in results]
    result_type = types.BaseTuple.from_types(kinds) if len(kinds) > 1 else kinds[0] if kinds else types.none

    def emit(site: Site) -> Any:
        context, builder = site.context, site.builder
        inputs, slots = [], []
        for index, operand in enumerate(arguments):
            kind = _KINDS[operand.letter][0]
            if not operand.length:
                inputs.append(site.cast(index, kind))
                continue
            first = builder.bitcast(site.values[index], context.get_value_type(kind).as_pointer())
            places = [builder.gep(first, [ir.IntType(32)(i)]) for i in range(operand.length)]
            inputs += [builder.load(place) for place in places if operand.access != "="]
            slots += places if operand.access else []
        outputs = [context.get_value_type(kind) for kind in kinds] + [slot.type.pointee for slot in slots]
        values = _call(builder, text, constraints, inputs, outputs, pure)
        for slot, value in zip(slots, values[len(kinds) :], strict=True):
            builder.store(value, slot)
        if len(kinds) > 1:
            return context.make_tuple(builder, result_type, values[: len(kinds)])
        return values[0] if kinds else None

    def check(*given: Any) -> Any:
        if len(given) != len(arguments) or not all(map(_accepts, arguments, given)):
            raise TypingError(f"`{template[:80]}` takes ({operands}), not {given}")
        return result_type

    return Primitive(template[:80], check, emit)


def _accepts(operand: _Operand, given: Any) -> bool:
    """A float is refused for an integer: it is the mark of int64 and uint64 having been unified."""
    if operand.length:
        return isinstance(given, types.CPointer)
    return isinstance(given, types.Integer | types.Boolean) or (
        operand.letter in "fd" and isinstance(given, types.Float)
    )


def _number(template: str, operands: list[_Operand]) -> tuple[str, list[str]]:
    """Renumber the operands as LLVM does, with every output first, and list their constraints."""
    numbers: list[list[int]] = [[] for _ in operands]
    constraints: list[str] = []
    for writing in (True, False):
        for own, operand in zip(numbers, operands, strict=True):
            count, letter = max(operand.length, 1), _KINDS[operand.letter][1]
            if writing == bool(operand.access):
                own += range(len(constraints), len(constraints) + count)
                constraints += ["=" * writing + letter] * count
            elif operand.access == "+":
                constraints += map(str, own)

    def spell(match: re.Match[str]) -> str:
        names = [f"${number}" for number in numbers[int(match[1])]]
        if match[2]:
            return names[int(match[2])]
        return names[0] if len(names) == 1 else "{" + ", ".join(names) + "}"

    return re.sub(r"\$(\d+)(?:\.(\d+))?", spell, template), constraints


def _call(builder: Any, text: str, constraints: list[str], inputs: list[Any], outputs: list[Any], pure: bool) -> Any:
    # PTX has no 8-bit registers, so bytes travel in 16-bit ones.
    inputs = [builder.zext(value, _HALF_WORD) if value.type == _BYTE else value for value in inputs]
    wide = [_HALF_WORD if kind == _BYTE else kind for kind in outputs]
    returns = ir.LiteralStructType(wide) if len(wide) > 1 else wide[0] if wide else ir.VoidType()
    signature = ir.FunctionType(returns, [value.type for value in inputs])
    statement = ir.InlineAsm(signature, text, ",".join(constraints + ["~{memory}"] * (not pure)), side_effect=not pure)
    result = builder.call(statement, inputs, attrs=("readnone", "nounwind") if pure else ("convergent",))
    values = [builder.extract_value(result, i) for i in range(len(wide))] if len(wide) > 1 else [result] * len(wide)
    return [builder.trunc(value, kind) for value, kind in zip(values, outputs, strict=True)]
