"""Turn a kernel's PTX into a `Program`. Calls are expanded in place, so a thread needs no stack."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

import numbakern.emulator.instructions  # noqa: F401  (fills the opcode table)
from numbakern.base.garbage import collector_paused
from numbakern.emulator.control_flow import (
    Action,
    BasicBlock,
    Handler,
    Program,
    Reader,
    WaitUntil,
    Yield,
    topological_order,
)
from numbakern.emulator.faults import Violation
from numbakern.emulator.kernel_info import KernelInfo
from numbakern.emulator.opcodes import look_up
from numbakern.emulator.operands import Instruction
from numbakern.emulator.parser import Body, Declaration, Module, Statement, parse, split_operands
from numbakern.emulator.symbols import RegisterAllocator, Scope, Symbol
from numbakern.emulator.warps import LockstepWarps

_PROGRAMS_KEPT = 24


@lru_cache(_PROGRAMS_KEPT)
@collector_paused()  # decoding makes many closures and no garbage, and each full collection walks the whole heap
def decode(ptx: str, name: str) -> Program:
    """Decode the entry called `name`."""
    module = parse(ptx)
    if name not in module.functions:
        raise Violation(f"its PTX defines only {', '.join(module.functions) or 'variables'}")
    return _Decoder(module, name).program


class _Decoder:
    def __init__(self, module: Module, name: str) -> None:
        self.module = module
        self.kernel = KernelInfo(module.functions[name])
        self.allocator = RegisterAllocator(self.kernel)
        self.blocks = [BasicBlock()]
        self.written: set[int] = set()
        """The slots that the current basic block has set for all its lanes."""
        self.end = BasicBlock()
        self.calls = [(name, self.end)]
        """Each function being expanded, and where it returns to."""

        self.globals = Scope(self.allocator)
        for variable in module.variables:
            self.globals.declare(variable)
        scope = Scope(self.allocator, self.globals)
        for parameter in self.kernel.entry.parameters:
            scope.symbols[parameter.name] = self._parameter(parameter.name)
        self._body(self.kernel.entry.body, scope)
        self._jump(self.end, None)
        self.program = Program(self.kernel, topological_order(self.blocks), self.allocator.providers)
        for variable in module.variables:  # an initialiser may point at a variable that no instruction names
            if variable.space in ("global", "const") and variable.initialiser:
                self.kernel.variables[variable.name] = variable

    def _parameter(self, name: str) -> Symbol:
        return Symbol(self.allocator.provided(name, "u64", lambda warps: warps.launch.symbols[name]), "param")

    def _body(self, body: Body, outer: Scope) -> None:
        scope = Scope(self.allocator, outer)
        scope.labels = {item: BasicBlock() for item in body.items if isinstance(item, str)}
        for item in body.items:
            if isinstance(item, Statement):
                try:
                    self._statement(item, scope)
                except Violation as violation:
                    raise Violation(f"{violation}, at {item}") from None
            elif isinstance(item, Declaration):
                scope.declare(item)
            elif isinstance(item, Body):
                self._body(item, scope)
            else:
                self._begin(scope.labels[item])

    def _begin(self, block: BasicBlock) -> None:
        """Start a basic block, into which the current one falls unless it has jumped."""
        self.blocks[-1].fallthrough = self.blocks[-1].fallthrough or block
        self.blocks.append(block)
        self.written = set()

    def _jump(self, target: BasicBlock, condition: Reader | None) -> None:
        if condition:
            self.blocks[-1].condition, self.blocks[-1].target = condition, target
        else:
            self.blocks[-1].fallthrough = target
        self._begin(BasicBlock())

    def _guard(self, statement: Statement, scope: Scope, holds: bool = True) -> Reader | None:
        if not statement.guard:
            return None
        op = Instruction(statement, statement.opcode, scope)
        reader = op.read(statement.guard if holds else f"!{statement.guard}".removeprefix("!!"), "pred")
        self.kernel.live_out.update(set(op.reads) - self.written)
        return reader

    def _statement(self, statement: Statement, scope: Scope) -> None:
        self.kernel.opcodes.setdefault(statement.opcode, statement)
        self.blocks[-1].origin = self.blocks[-1].origin or statement
        name = statement.opcode.removesuffix(".uni")
        if name == "bra":
            self._jump(scope.label(statement.operands[0]), self._guard(statement, scope))
        elif name in ("ret", "exit"):
            self._jump(self.calls[-1][1] if name == "ret" else self.end, self._guard(statement, scope))
        elif name == "call":
            self._call(statement, scope)
        else:
            self._instruction(statement, scope)

    def _instruction(self, statement: Statement, scope: Scope) -> None:
        name, decoder = look_up(statement.opcode)
        op = Instruction(statement, name, scope)
        decoded = decoder(op)
        if op.unhandled:
            raise Violation(f"the emulator does not know the qualifier .{min(op.unhandled)} of this instruction")
        actions = decoded if isinstance(decoded, list) else [decoded]
        waits = any(isinstance(action, WaitUntil) for action in actions)

        self.kernel.live_out.update(op.reads if waits else set(op.reads) - self.written)
        if statement.guard:
            self.kernel.live_out.update(op.writes)
        if waits and statement.guard:
            self._jump(after := BasicBlock(), self._guard(statement, scope, holds=False))
            self._emit(actions, statement, None)
            self._begin(after)
        else:
            self._emit(actions, statement, self._guard(statement, scope))
            self.written.update(op.writes if callable(actions[-1] if actions else None) else ())

    def _emit(self, actions: Sequence[Action], statement: Statement, guard: Reader | None) -> None:
        for action in actions:
            if isinstance(action, WaitUntil):
                self._begin(BasicBlock(statement, action.ready))
            elif isinstance(action, Yield):
                self.blocks[-1].yields = True
                self._begin(BasicBlock())
            else:
                self.blocks[-1].handlers.append(_guarded(action, guard) if guard else action)
                self.blocks[-1].statements.append(statement)

    def _call(self, statement: Statement, scope: Scope) -> None:
        operands = list(statement.operands)
        results = split_operands(operands.pop(0)[1:-1]) if operands[0][0] == "(" else []
        name, arguments = operands[0], split_operands(operands[1][1:-1]) if operands[1:] else []
        if name not in self.module.functions:
            self._instruction(statement._replace(opcode=f"call.{name}", operands=results + arguments), scope)
            return
        if any(name == caller for caller, _ in self.calls):
            raise Violation("the emulator cannot run recursive calls")
        function, inner, after = self.module.functions[name], Scope(self.allocator, self.globals), BasicBlock()
        inner.frame_top = scope.frame_top
        for formal, actual in zip(function.results + function.parameters, results + arguments, strict=True):
            symbol = scope.find(actual)
            if not symbol or symbol.space != "local":
                raise Violation("the emulator passes arguments only in .param variables")
            inner.symbols[formal.name] = symbol
        if statement.guard:
            self._jump(after, self._guard(statement, scope, holds=False))
        self.calls.append((name, after))
        self._body(function.body, inner)
        self.calls.pop()
        self._begin(after)


def _guarded(execute: Handler, guard: Reader) -> Handler:
    def guarded(warps: LockstepWarps) -> None:
        before = warps.active_mask
        mask = guard(warps.registers) & before
        count = np.count_nonzero(mask)
        if count == warps.active_count:
            execute(warps)
        elif count:
            warps.select(mask)
            execute(warps)
            warps.select(before)

    return guarded
