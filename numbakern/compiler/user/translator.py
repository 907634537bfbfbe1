"""A user's function to LLVM, by running Numba's IR of its bytecode on `values`.

Helpers are translated in line, and Python itself works out whatever is known when compiling. A loop's types are found
by trial: if its end gives a variable a type that its head lacks, the head is widened and the translation starts over.
"""

import builtins
import dis
import enum
import functools
import inspect
import linecache
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir as llvm
from numba.cuda.compiler import CUDABytecodeInterpreter
from numba.cuda.core import analysis, bytecode, ir
from numba.cuda.core.compiler_lock import global_compiler_lock

from numbakern.base.errors import CompileError, DeviceError
from numbakern.base.functions import MISSING, UserFunction, from_library, is_device_array
from numbakern.compiler.user import arrays, library, matrices, merging, threads
from numbakern.compiler.user.library import Builtin
from numbakern.compiler.user.merging import ANY, UNBOUND, Conflict
from numbakern.compiler.user.targets import Target
from numbakern.compiler.user.values import (
    INT32,
    Array,
    DeadEnd,
    Maybe,
    Number,
    Opaque,
    Refusal,
    describe,
    here,
    is_constant,
    present,
)

_DEEPEST_CALL, _MOST_PASSES = 40, 200
_RESULT = "return value"
_REFUSED = {
    "PUSH_EXC_INFO": "`try` and `with` are not available",
    "YIELD_VALUE": "Generators are not available; expected a loop",
    "STORE_GLOBAL": "A global cannot be assigned; expected an array to write to",
    "STORE_ATTR": "An attribute cannot be assigned; expected an array to write to",
    "IMPORT_NAME": "`import` is not available in the function; expected it outside",
}
_RAISING = "A GPU cannot report `raise` or `assert`. Return or store a flag instead."

Variables = dict[str, Any]
Edge = tuple[Any, Variables]
"""An LLVM block that has no end yet, and the variables there."""


class _Outer(NamedTuple):
    """In the IR, in place of the value of a global or of a cell."""

    name: str


class _Body(NamedTuple):
    blocks: dict[int, Any]
    """Each after all that lead to it, but for the ends of loops."""
    live: dict[int, set[str]]
    function: Any


@dataclass(eq=False)
class _Frame:
    code: CodeType
    owner: Any
    """The function whose globals it reads."""
    parent: "_Frame | None"
    """For a nested function, the one that defined it."""
    variables: Variables = field(default_factory=dict)


@dataclass(eq=False)
class _Closure:
    code: CodeType
    parent: _Frame
    defaults: Any


def refusal(code: CodeType | None, line: int, cause: object) -> CompileError:
    if code is None:
        return CompileError(f"This cannot be compiled: {cause}")
    text = linecache.getline(code.co_filename, line).strip()
    return CompileError(f'This cannot be compiled:\n  File "{code.co_filename}", line {line}\n    {text}\n{cause}')


@functools.lru_cache(maxsize=512)
def _read(code: CodeType, file: str) -> _Body:
    for step in dis.get_instructions(code):
        outer = step.opname == "STORE_DEREF" and step.argval in code.co_freevars
        if cause := "`nonlocal` is not available; expected a returned value" if outer else _REFUSED.get(step.opname):
            raise refusal(code, (step.positions and step.positions.lineno) or code.co_firstlineno, cause)
    scope = {"__name__": __name__} | {name: _Outer(f"global {name}") for name in code.co_names}
    cells = tuple(CellType(_Outer(f"cell {name}")) for name in code.co_freevars)
    function = FunctionType(code, scope, closure=cells)
    try:
        identity = bytecode.FunctionIdentity.from_function(function)
        blocks = CUDABytecodeInterpreter(identity).interpret(bytecode.ByteCode(identity)).blocks
    except Exception as error:  # what Numba lacks may fail as any kind of error
        line = getattr(getattr(error, "loc", None), "line", None) or code.co_firstlineno
        raise refusal(code, line, f"Numba cannot read this function: {str(error).strip().splitlines()[0]}") from None
    graph, uses = analysis.compute_cfg_from_blocks(blocks), analysis.compute_use_defs(blocks)
    live = analysis.compute_live_map(graph, blocks, uses.usemap, uses.defmap)
    return _Body({label: blocks[label] for label in graph.topo_order()}, live, function)


def translate(
    function: UserFunction, target: Target, parameters: Sequence[Any], body: Callable[..., Any]
) -> tuple[Any, Any]:
    """Write `body(*parameters)`, which calls the function through `here.call`, into a new module of the target's.

    Returns the LLVM function, and what `body` returned.
    """
    with global_compiler_lock:
        translator = _Translator(function)
        for _ in range(_MOST_PASSES):
            result = translator.attempt(target, parameters, body)
            if not translator.widened:
                return result
        raise refusal(*translator.place, "The types of this loop's variables do not settle")


class _Translator:
    def __init__(self, function: UserFunction) -> None:
        self.snapshot = function.snapshot
        self.heads: dict[tuple[Any, ...], Variables] = {}
        """For each loop, under the calls that lead to it, the outlines of the variables that it changes."""
        self.widened = False
        self.path: tuple[Any, ...] = ()
        self.step = 0, 0
        self.calls: dict[tuple[Any, ...], int] = {}
        self.tables: dict[int, Array] = {}
        code = getattr(function.function, "__code__", None)
        self.place = code, code.co_firstlineno if code else 0

    def attempt(self, target: Target, parameters: Sequence[Any], body: Callable[..., Any]) -> tuple[Any, Any]:
        function, result = target.begin(llvm.FunctionType(INT32, parameters)), None
        here.target, here.call, here.line = target, self.call, self.place[1]
        here.builder = llvm.IRBuilder(function.append_basic_block())
        self.widened, self.path, self.step, self.calls, self.tables = False, (), (0, 0), {}, {}
        start = function.append_basic_block()
        here.builder.branch(start)
        here.builder.position_at_end(start)
        try:
            result = body(*function.args)
            here.builder.ret(INT32(0))
        except DeadEnd:
            pass
        except DeviceError:
            raise
        except Exception as error:  # a wrong argument of a library's function may fail as any kind of error
            if not self.widened:
                if isinstance(error, CompileError):
                    raise
                cause = error if isinstance(error, Refusal) else f"This is not available ({error!r:.200})"
                raise refusal(*self.place, cause) from None
        return function, result

    # Calls

    def call(self, callee: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if isinstance(callee, Builtin):
            return callee.emit(*arguments, **keywords)
        if isinstance(callee, _Closure):
            frame = _Frame(callee.code, callee.parent.owner, callee.parent)
            return self.inline(frame, callee.defaults, None, arguments, keywords)
        if isinstance(callee, type) and issubclass(callee, BaseException):
            raise Refusal(_RAISING)
        if callable(callee) and from_library(callee):
            if matrices.takes(callee, arguments, keywords):
                return matrices.call(callee, arguments, keywords)
            if callee in library.FUNCTIONS:
                return library.call(callee, arguments, keywords)
            return threads.call(callee, arguments, keywords)
        if isinstance(callee, FunctionType):
            code, defaults, named = (self.member(callee, f"__{name}__") for name in ("code", "defaults", "kwdefaults"))
            named = None if named in (None, MISSING) else {name: self.admit(item) for name, item in dict(named).items()}
            return self.inline(_Frame(code, callee, None), self.admit(defaults), named, arguments, keywords)
        if isinstance(callee, type) and issubclass(callee, tuple):
            maker = next(each for each in callee.__mro__ if "__new__" in vars(each))
            if "_fields" in vars(maker):
                fields, defaults = vars(maker)["_fields"], self.admit(self.snapshot.get(callee, "__defaults__")) or ()
                given = dict(zip(fields[::-1], defaults[::-1], strict=False))
                return callee(
                    *arguments, **{name: given[name] for name in fields[len(arguments) :] if name in given} | keywords
                )
        raise Refusal(f"{describe(callee)} cannot be called here; expected a function")

    def member(self, function: FunctionType, name: str) -> Any:
        """Our own definitions are no part of the snapshot: the cache knows their source."""
        if not _is_ours(function.__code__):
            return self.snapshot.get(function, name)
        if not name.startswith("global "):
            return getattr(function, name)
        return function.__globals__.get(name[7:], vars(builtins).get(name[7:]))

    def inline(self, frame: _Frame, defaults: Any, named: Any, arguments: Any, keywords: Any) -> Any:
        if len(self.path) > _DEEPEST_CALL:
            raise Refusal("Recursion is not available; expected a loop")
        body = _read(frame.code, frame.code.co_filename)
        body.function.__defaults__, body.function.__kwdefaults__ = defaults, named
        try:
            bound = inspect.signature(body.function).bind(*arguments, **keywords)
        except TypeError as error:
            raise Refusal(f"In the call of {frame.code.co_name}: {error}") from None
        bound.apply_defaults()
        outer, place, line = self.path, self.place, here.line
        site, step = (*outer, self.step, frame.code), self.step
        self.calls[site] = self.calls.get(site, 0) + 1
        self.path = *outer, (step, frame.code, self.calls[site])
        try:
            result = self.run(frame, body, bound.arguments)
        finally:
            self.path, self.step = outer, step
        if len(outer) > 0:  # what becomes of the outermost result is reported at its `return`
            self.place, here.line = place, line
        return result

    # Control flow

    def run(self, frame: _Frame, body: _Body, arguments: Variables) -> Any:
        builder, cells, first = here.builder, set(frame.code.co_cellvars), next(iter(body.blocks))
        waiting: dict[int, list[Edge]] = {first: [(builder.block, {})]}
        begun: dict[int, tuple[Any, Variables, list[Any]]] = {}
        returns: list[Edge] = []

        def jump(label: int) -> None:
            edge = builder.block, dict(frame.variables)
            if label in begun:
                self.close_loop((*self.path, label), edge, *begun[label])
            else:
                waiting.setdefault(label, []).append(edge)

        for label, block in body.blocks.items():
            if label not in waiting:
                continue
            head = self.heads.get((*self.path, label), {})
            frame.variables, pattern, phis = _merge(waiting.pop(label), body.live[label] | cells, head)
            begun[label] = builder.block, pattern, phis
            try:
                for position, step in enumerate(block.body):
                    self.step = label, position
                    if not _is_ours(frame.code):
                        self.place, here.line = (frame.code, step.loc.line), step.loc.line
                    if isinstance(step, ir.Jump):
                        jump(step.target)
                    elif isinstance(step, ir.Branch):
                        self.branch(library.condition(self.read(frame, step.cond)), step, jump, frame)
                    elif isinstance(step, ir.Return):
                        returns.append((builder.block, frame.variables | {_RESULT: self.read(frame, step.value)}))
                    else:
                        self.execute(frame, step, arguments)
            except DeadEnd:
                continue
        if not returns:
            raise DeadEnd
        frame.variables = _merge(returns, cells | {_RESULT}, {})[0]
        return _bound(frame.variables[_RESULT])

    def branch(self, condition: Any, step: Any, jump: Callable[[int], None], frame: _Frame) -> None:
        if not isinstance(condition, Number):
            return jump(step.truebr if condition else step.falsebr)
        builder, variables = here.builder, frame.variables
        taken, other = builder.append_basic_block(), builder.append_basic_block()
        builder.cbranch(condition.value, taken, other)
        builder.position_at_end(other)
        jump(step.falsebr)
        builder.position_at_end(taken)
        items = {id(item): item for item in variables.values() if isinstance(item, arrays.Pending)}
        read = {key: item.read() for key, item in items.items()}
        frame.variables = {name: read.get(id(value), value) for name, value in variables.items()}
        return jump(step.truebr)

    def close_loop(self, key: Any, edge: Edge, block: Any, pattern: Variables, phis: list[Any]) -> None:
        wider = {name: merging.join(old, edge[1].get(name, UNBOUND), loop=True) for name, old in pattern.items()}
        changed = [name for name in wider if merging.fingerprint(wider[name]) != merging.fingerprint(pattern[name])]
        if changed:
            head = self.heads.setdefault(key, {})
            head |= {
                name: merging.join(head.get(name, ANY), merging.outline(wider[name]), loop=True) for name in changed
            }
            self.widened = True
            here.builder.unreachable()
        else:
            _connect(edge, block, pattern, phis)

    # Statements and expressions

    def read(self, frame: _Frame, variable: Any) -> Any:
        return _bound(frame.variables.get(variable.name, UNBOUND))

    def execute(self, frame: _Frame, step: Any, arguments: Variables) -> None:
        if isinstance(step, ir.Assign):
            node = step.value
            if isinstance(node, ir.Var) and step.target.is_temp:  # it may only be passing between blocks
                value = frame.variables.get(node.name, UNBOUND)
            elif isinstance(node, ir.Var):
                value = self.read(frame, node)
            elif isinstance(node, ir.Arg):
                value = arguments[node.name]
            elif isinstance(node, ir.Expr):
                value = self.evaluate(frame, node)
            else:
                value = self.outer(frame, node.value.name) if isinstance(node.value, _Outer) else node.value
                value = tuple(value) if isinstance(value, frozenset) else value
            frame.variables[step.target.name] = value
        elif isinstance(step, ir.SetItem):
            arrays.setitem(*(self.read(frame, each) for each in (step.target, step.index, step.value)))
        elif isinstance(step, ir.Raise):
            raise Refusal(_RAISING)
        elif not isinstance(step, ir.Del):
            raise Refusal("This statement is not available")

    def outer(self, frame: _Frame, name: str) -> Any:
        while name.startswith("cell ") and frame.parent is not None:
            frame = frame.parent
            if name[5:] in frame.code.co_cellvars:
                return _bound(frame.variables.get(name[5:], UNBOUND))
        value = self.member(frame.owner, name)
        if value is MISSING:
            raise Refusal(f"The name {name.partition(' ')[2]!r} is not defined")
        return self.admit(value)

    def evaluate(self, frame: _Frame, node: Any) -> Any:
        read = functools.partial(self.read, frame)
        match node.op:
            case "binop":
                return self.call(node.fn, read(node.lhs), read(node.rhs))
            case "inplace_binop":
                return self.call(node.immutable_fn, arrays.not_in_place(read(node.lhs)), read(node.rhs))
            case "unary":
                return self.call(node.fn, read(node.value))
            case "call" if not node.varkwarg:
                more = read(node.vararg) if node.vararg else ()
                keywords = {name: read(value) for name, value in node.kws}
                return self.call(read(node.func), *map(read, node.args), *more, **keywords)
            case "getattr":
                return self.attribute(present(read(node.value)), node.attr)
            case "getitem":
                return matrices.getitem(read(node.value), read(node.index))
            case "static_getitem":
                return matrices.getitem(read(node.value), node.index)
            case "build_tuple":
                return tuple(map(read, node.items))
            case "exhaust_iter":
                return arrays.unpack(read(node.value), node.count)
            case "getiter":
                return arrays.Iterator(read(node.value))
            case "iternext":
                return read(node.value).advance()
            case "pair_first" | "pair_second":
                return read(node.value)[node.op == "pair_second"]
            case "cast":
                return read(node.value)
            case "make_function":
                defaults = node.defaults and (
                    tuple(map(read, node.defaults)) if isinstance(node.defaults, tuple) else read(node.defaults)
                )
                return _Closure(node.code, frame, defaults or None)
            case "null" | "undef":
                return UNBOUND
        raise Refusal("Lists, sets and dictionaries are not available; expected a tuple, or cuda.local.array")

    # What the function reads from outside itself

    def admit(self, value: Any) -> Any:
        """The value that stands for an object of the snapshot."""
        if (wrapped := self.snapshot.get(value, "py_func")) is not MISSING:
            return self.admit(wrapped)
        if (contents := self.snapshot.get(value, "")) is not MISSING:
            if isinstance(contents, tuple):
                return self.admit(contents)
            if id(value) not in self.tables:
                with here.builder.goto_entry_block():
                    self.tables[id(value)] = arrays.table(contents)
            table = self.tables[id(value)]
            return table if table.shape else arrays.getitem(table, ())
        if isinstance(value, tuple | frozenset):
            return tuple.__new__(type(value) if isinstance(value, tuple) else tuple, map(self.admit, value))
        if is_device_array(value):  # its address would be compiled in for good
            raise Refusal(f"This reads a {type(value).__name__} from outside; expected it as an argument")
        return threads.register(value)

    def attribute(self, owner: Any, name: str) -> Any:
        if isinstance(owner, tuple) and name in getattr(owner, "_fields", ()):
            return owner[owner._fields.index(name)]  # type: ignore[attr-defined]
        found = self.snapshot.get(type(owner) if isinstance(owner, tuple) else owner, name)
        if found is not MISSING:
            return self.bind(found, owner, name)
        if isinstance(owner, Number | Array) or (is_constant(owner) and not isinstance(owner, enum.Enum)):
            found = library.attribute(owner, name)
        elif isinstance(owner, Opaque | np.dtype | slice) or from_library(owner):
            found = threads.attribute(owner, name)
        if found is MISSING or found is None:
            found = matrices.attribute(owner, name)
        if found is None:
            raise Refusal(f"Unknown attribute {name!r} of {describe(owner)}")
        return found

    def bind(self, found: Any, owner: Any, name: str) -> Any:
        """An attribute as it is stored, made what Python would give."""
        instance = not isinstance(owner, type | ModuleType)
        if isinstance(found, staticmethod | classmethod) or (isinstance(found, property) and instance):
            function = self.admit(self.snapshot.get(found, "function"))
            if isinstance(found, classmethod):
                return Builtin(self.call, function, type(owner) if instance else owner)
            return self.call(function, owner) if isinstance(found, property) else function
        if instance and isinstance(found, FunctionType) and found is self.snapshot.get(type(owner), name):
            return Builtin(self.call, found, owner)
        return self.admit(found)


def _is_ours(code: CodeType) -> bool:
    return code.co_filename.startswith(__file__.removesuffix("translator.py"))


def _bound(value: Any) -> Any:
    if value is UNBOUND:
        raise here.fail("unbound")
    if isinstance(value, Maybe) and value.absent is UNBOUND:
        here.fail_if(library.call(operator.not_, (merging.number(value.present),), {}).value, "unbound")
        value = value.value
    if isinstance(value, Conflict):
        raise Refusal(value.cause)
    return value


def _merge(edges: list[Edge], names: set[str], head: Variables) -> tuple[Variables, Variables, list[Any]]:
    """Begin the block that the edges lead to. Returns its variables, their patterns and its phi nodes."""
    builder, pattern = here.builder, {}
    for name in sorted(names):
        joined = functools.reduce(merging.join, (variables.get(name, UNBOUND) for _, variables in edges))
        pattern[name] = merging.join(head[name], joined, loop=True) if name in head else joined
    block, phis = builder.append_basic_block(), []
    builder.position_at_end(block)

    def phi(kind: Any) -> Any:
        phis.append(builder.phi(kind))
        return phis[-1]

    variables = {name: merging.filled(each, phi) for name, each in pattern.items()}
    for edge in edges:
        _connect(edge, block, pattern, phis)
    builder.position_at_end(block)
    return variables, pattern, phis


def _connect(edge: Edge, block: Any, pattern: Variables, phis: list[Any]) -> None:
    here.builder.position_at_end(edge[0])
    values = [leaf for name, each in pattern.items() for leaf in merging.leaves(edge[1].get(name, UNBOUND), each)]
    for phi, value in zip(phis, values, strict=True):
        phi.add_incoming(value, here.builder.block)
    here.builder.branch(block)
