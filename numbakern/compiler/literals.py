"""Weak literals, as in NumPy 2, for users' functions: `x * 0.5 + 1` stays float32 where Numba would make it float64.

A value is weak if it comes only from Python numbers. Where one meets a value that is not, in an operator or in a
call of `min`, `max` or a `math` function, a rewrite first casts it to that value's precision.

The rewrite also makes a complex divisor of zero NaN. Numba would raise, which ends a thread with its work undone.
"""

import collections
import operator
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import numpy as np
from numba.cuda import types
from numba.cuda.core import ir
from numba.cuda.core.rewrites import Rewrite, register_rewrite

from numbakern.compiler.language import users_device
from numbakern.compiler.primitive import Primitive, Site

_MARK = "numbakern has weak literals here"
_NUMBERS = (int, float, complex)
_OPERATORS = ("binop", "inplace_binop")


def with_weak_literals(function: FunctionType) -> Any:
    """A device function. `function` must have globals of its own, as `UserFunction.rebuilt` gives it."""
    function.__globals__[_MARK] = True
    return users_device(function)


def _matched_type(weak: Any, other: Any) -> Any:
    single = other == types.complex64 or (isinstance(other, types.Float) and other.bitwidth == 32)
    if single and isinstance(weak, types.Number):
        return types.complex64 if isinstance(weak, types.Complex) else types.float32
    return types.unliteral(weak)


_match = Primitive("match", _matched_type, lambda site: site.cast(0, _matched_type(*site.types)))


def _emit_divisor(site: Site) -> Any:
    kind, (value,), builder = site.types[0], site.values, site.builder
    if not isinstance(kind, types.Complex):
        return value
    not_a_number = site.context.get_constant_generic(builder, kind, complex("nan"))
    return builder.select(site.context.is_true(builder, kind, value), value, not_a_number)


_divisor = Primitive("divisor", types.unliteral, _emit_divisor)


def _call(function: Any, block: Any, primitive: Primitive, operands: list[Any], place: Any) -> list[Any]:
    """The statements of a call. The last one's target is its result."""
    callee, result = (block.scope.redefine(f"${primitive.name}", place) for _ in range(2))
    steps = [
        ir.Assign(ir.Global(primitive.name, primitive, place), callee, place),
        ir.Assign(ir.Expr.call(callee, operands, (), place), result, place),
    ]
    function._definitions.update({step.target.name: [step.value] for step in steps})
    return steps


def _guards(function: Any, block: Any, step: Any) -> list[Any]:
    node = step.value if isinstance(step, ir.Assign) else None
    if not (isinstance(node, ir.Expr) and node.op in _OPERATORS and node.fn in (operator.truediv, operator.itruediv)):
        return []
    steps = _call(function, block, _divisor, [node.rhs], step.loc)
    node.rhs = steps[-1].target
    return steps


def _keeps_weakness(callee: Any) -> bool:
    in_math = isinstance(callee, BuiltinFunctionType) and callee.__module__ == "math" and callee.__name__ != "ldexp"
    return in_math or isinstance(callee, np.ufunc) or callee is min or callee is max or callee is abs


@register_rewrite("before-inference")
class _WeakenLiterals(Rewrite):
    def __init__(self, state: Any) -> None:
        self.done = False

    def match(self, function: Any, block: Any, typemap: Any, calltypes: Any) -> bool:
        """Rewrite the whole function, in place, when first asked about any block."""
        if not self.done and _MARK in function.func_id.func.__globals__:
            self.done = True
            self.definitions = collections.defaultdict(list)
            for each in function.blocks.values():
                for step in each.find_insts(ir.Assign):
                    self.definitions[step.target.name].append(step.value)
            for each in function.blocks.values():
                each.body = [new for step in each.body for new in (*self._casts(function, each, step), step)]
            for each in function.blocks.values():
                each.body = [new for step in each.body for new in (*_guards(function, each, step), step)]
        return False

    def _constant(self, node: Any) -> Any:
        """The Python object that a node always is, or None."""
        if isinstance(node, ir.Var) and len(self.definitions[node.name]) == 1:
            return self._constant(self.definitions[node.name][0])
        if isinstance(node, ir.Expr) and node.op == "getattr":
            owner = self._constant(node.value)
            return getattr(owner, node.attr, None) if isinstance(owner, ModuleType) else None
        return node.value if isinstance(node, ir.Const | ir.Global | ir.FreeVar) else None

    def _operands(self, node: Any) -> list[Any]:
        """Those of an operator, or of a call whose result is weak if they all are."""
        if not isinstance(node, ir.Expr):
            return []
        if node.op == "call":
            return list(node.args) if not node.kws and _keeps_weakness(self._constant(node.func)) else []
        return [node.lhs, node.rhs] if node.op in _OPERATORS else [node.value] if node.op == "unary" else []

    def _is_weak(self, node: Any, known: dict[str, bool]) -> bool:
        if isinstance(node, ir.Var):
            if node.name not in known:
                known[node.name] = False  # what a loop carries is taken as strong
                values = self.definitions[node.name]
                known[node.name] = bool(values) and all(self._is_weak(value, known) for value in values)
            return known[node.name]
        if operands := self._operands(node):
            return all(self._is_weak(operand, known) for operand in operands)
        return type(self._constant(node)) in _NUMBERS

    def _casts(self, function: Any, block: Any, step: Any) -> list[Any]:
        """The statements that cast a step's weak operands. The step is changed to read their results."""
        node = step.value if isinstance(step, ir.Assign) else None
        operands = self._operands(node)
        weak = [self._is_weak(operand, {}) for operand in operands]
        if node is None or all(weak) or not any(weak):
            return []
        if node.op in _OPERATORS and node.fn in (operator.pow, operator.ipow) and type(self._constant(node.rhs)) is int:
            return []  # Numba multiplies it out, in the base's type
        strong, casts = operands[weak.index(False)], []
        for index in (index for index, flag in enumerate(weak) if flag):
            casts += _call(function, block, _match, [operands[index], strong], step.loc)
            operands[index] = casts[-1].target
        if node.op == "call":
            node.args = operands
        else:
            node.lhs, node.rhs = operands
        return casts
