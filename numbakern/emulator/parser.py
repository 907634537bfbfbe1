"""Parse PTX text into declarations, labels and statements. Operands stay as text."""

import ast
import math
import operator
import re
import struct
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from numbakern.emulator.faults import Violation

_COMMENT = re.compile(r'//[^\n]*|/\*.*?\*/|("[^"\n]*")', re.S)
_MODULE_ITEM = re.compile(
    r"""\s*(?:
        \.(?:version|target|address_size|file)\b[^\n]*
      | \.section\b[^{]*\{[^}]*\}
      | (?:\.\w+\s+)*?\.(?:entry|func)\b\s*(?:\((?P<results>[^)]*)\))?\s*(?P<name>[\w$]+)\s*
        (?:\((?P<parameters>[^)]*)\))?(?P<directives>(?:\.pragma[^;]*;|[^{;])*)(?P<opening>[{;])
      | (?P<declaration>[^;]+);
    )""",
    re.X,
)
_BODY_ITEM = re.compile(r"\s*(?:([{}])|([\w$]+)\s*:(?!:)|\.loc\b[^\n]*|([^;]*);)")
_STATEMENT = re.compile(r"(?:@\s*(!?\s*[\w$%]+)\s+)?([\w.:]+)\s*(.*)", re.S)
_OPERAND = re.compile(r"\[[^\]]*\]|\{[^}]*\}|\([^)]*\)(?=,|$)|[^,]+")
_DECLARATION = re.compile(r"((?:\s*\.(?:align\s+\d+|\w+))+)\s*([^=]*)(?:=(.*))?", re.S)
_DECLARED_NAME = re.compile(r"([\w$%]+)\s*(?:<(\d+)>)?((?:\s*\[\d*\])*)")
_SPACES = ("reg", "param", "local", "shared", "const", "global")
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
    ast.LShift: operator.lshift,
    ast.RShift: operator.rshift,
    ast.BitOr: operator.or_,
    ast.BitAnd: operator.and_,
    ast.BitXor: operator.xor,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Invert: operator.invert,
}


class Statement(NamedTuple):
    """One instruction, as written."""

    line: int
    guard: str | None
    opcode: str
    operands: list[str]

    def __str__(self) -> str:
        operands = [text if len(text) < 60 else f"{text[:24]}...{text[-24:]}" for text in self.operands]
        text = f"{'@' + self.guard if self.guard else ''} {self.opcode} {', '.join(operands)}"
        return f"`{text.strip()}` (PTX line {self.line})"


class Declaration(NamedTuple):
    """A variable, a register, or a numbered run of registers."""

    space: str
    kind: str
    name: str
    numbered: bool
    """Whether the declaration stands for `name0`, `name1` and so on."""
    length: int
    """The number of elements. An array of open length has none."""
    alignment: int
    initialiser: tuple[str, ...]

    @property
    def nbytes(self) -> int:
        return self.length * _itemsize(self.kind)


@dataclass
class Body:
    """What lies between a pair of braces. A string is a label."""

    items: list["Statement | Declaration | Body | str"] = field(default_factory=list)


class Function(NamedTuple):
    parameters: list[Declaration]
    results: list[Declaration]
    directives: dict[str, tuple[int, ...]]
    body: Body


class Module(NamedTuple):
    variables: list[Declaration]
    functions: dict[str, Function]


def parse(text: str) -> Module:
    """Parse a whole PTX module."""
    text = _COMMENT.sub(lambda match: '""' if match[1] else "\n" * match[0].count("\n"), text).rstrip()
    module, position = Module([], {}), 0
    while position < len(text):
        item = _MODULE_ITEM.match(text, position)
        if not item:
            raise Violation(f"cannot parse {text[position : position + 80].strip()!r}")
        position = item.end()
        if item["declaration"]:
            module.variables.extend(_declarations(item["declaration"]))
        elif item["opening"] == "{":
            body, position = _body(text, position)
            directives = {
                name: tuple(map(int, re.findall(r"\d+", values)))
                for name, values in re.findall(r"\.(\w+)([\d\s,]*)", item["directives"])
            }
            module.functions[item["name"]] = Function(
                _parameters(item["parameters"]), _parameters(item["results"]), directives, body
            )
    return module


def split_operands(text: str) -> list[str]:
    """Split at the commas that lie outside any brackets."""
    return _OPERAND.findall("".join(text.split()))


def number(text: str) -> int | float:
    """The value of a literal or a constant expression."""
    if text.isdecimal():
        return int(text, 8 if text[0] == "0" else 10)
    if bits := re.fullmatch(r"(-?)0([fd])([0-9a-f]+)", text.lower()):
        value = struct.unpack(">" + bits[2], bytes.fromhex(bits[3]))[0]
        return -value if bits[1] else value
    try:
        return _evaluate(ast.parse(text.replace("WARP_SZ", "32").replace("U", ""), mode="eval").body)
    except (SyntaxError, KeyError):
        raise Violation(f"{text!r} is neither a declared name nor a constant") from None


def _evaluate(node: ast.expr) -> int | float:
    if isinstance(node, ast.Constant) and isinstance(node.value, int | float):
        return node.value
    if isinstance(node, ast.UnaryOp):
        return _OPERATORS[type(node.op)](_evaluate(node.operand))
    if isinstance(node, ast.BinOp):
        return _OPERATORS[type(node.op)](_evaluate(node.left), _evaluate(node.right))
    raise SyntaxError


def _body(text: str, position: int) -> tuple[Body, int]:
    """Parse from just after an opening brace to just after its partner."""
    outermost = Body()
    nest, line, counted = [outermost], 1, 0
    while nest:
        item = _BODY_ITEM.match(text, position)
        if not item:
            raise Violation("a function has no closing brace")
        position = item.end()
        brace, label, statement = item.groups()
        if brace == "{":
            nest[-1].items.append(inner := Body())
            nest.append(inner)
        elif brace:
            nest.pop()
        elif label:
            nest[-1].items.append(label)
        elif statement and statement[0] == ".":
            nest[-1].items.extend(_declarations(statement))
        elif statement:
            line, counted = line + text.count("\n", counted, item.start(3)), item.start(3)
            parts = _STATEMENT.match(statement)
            if not parts:
                raise Violation(f"cannot parse {statement!r} (PTX line {line})")
            guard = parts[1] and parts[1].replace(" ", "")
            nest[-1].items.append(Statement(line, guard, parts[2], split_operands(parts[3])))
    return outermost, position


def _parameters(text: str | None) -> list[Declaration]:
    # What follows `.ptr` describes the memory pointed at, not the parameter.
    text = re.sub(r"\.ptr\s*(\.(?!align)\w+\s*)?(\.align\s+\d+)?", "", text or "")
    return [declaration for part in text.split(",") for declaration in _declarations(part)]


def _declarations(text: str) -> list[Declaration]:
    """The names that a directive declares: none, for the likes of `.pragma`."""
    parts = _DECLARATION.match(text)
    words = re.findall(r"\w+", parts[1]) if parts else []
    space = next((word for word in words if word in _SPACES), None)
    if not parts or not space:
        return []
    kind = next((word for word in words if re.fullmatch(r"pred|(?:[busf]|bf)\d+(?:x2)?", word)), words[-1])
    vector = next((int(word[1]) for word in words if re.fullmatch(r"v\d", word)), 1)
    alignment = int(words[words.index("align") + 1]) if "align" in words else _itemsize(kind) * vector
    initialiser = tuple(re.findall(r"[^\s,{}]+", parts[3] or ""))
    declarations = []
    for name, count, extents in _DECLARED_NAME.findall(parts[2]):
        length = vector * math.prod(int(extent or 0) for extent in re.findall(r"\[(\d*)\]", extents))
        declarations.append(
            Declaration(space, kind, name, bool(count), length or len(initialiser), alignment, initialiser)
        )
    return declarations


def _itemsize(kind: str) -> int:
    bits = re.search(r"\d+", kind)
    return int(bits[0]) // 8 * (2 if kind.endswith("x2") else 1) if bits else 1
