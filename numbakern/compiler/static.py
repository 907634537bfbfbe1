"""Python objects as compile-time constants, so that a kernel can say `ring.wait_full(turn)`.

Before Numba infers types, a rewrite works out each attribute of a `Static`, and integer arithmetic on constants.
Numba then drops the branches that they rule out.
"""

import collections
import operator
from typing import Any

from numba.cuda import types
from numba.cuda.core import ir
from numba.cuda.datamodel import models
from numba.cuda.extending import register_model, typeof_impl

from numbakern.compiler.functions import DeviceFunction
from numbakern.compiler.primitive import Primitive, Site

_ARITHMETIC = (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, operator.neg)
_COMPARISONS = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)
_FOLDED = {*_ARITHMETIC, *_COMPARISONS, operator.lshift, operator.rshift, operator.not_}


class Static:
    """The base of a frozen dataclass that kernels use as a constant.

    In a kernel its fields and properties are constants, which Python works out while compiling, and its `@device`
    methods are inlined. `if self.flag:` compiles one branch only. Equal objects share their compiled methods.
    """


class _StaticType(types.Dummy):
    def __init__(self, value: Static) -> None:
        self.value = value
        super().__init__(f"{type(value).__name__}_{hash(value) % 2**32:x}")

    @property
    def key(self) -> tuple[int, Static]:
        # NumPy's float64 dtype equals None, and Numba compares types without hashing them.
        return hash(self.value), self.value


class _Failure:
    """An attribute that raised. That matters only if its branch is compiled."""

    def __init__(self, error: Exception) -> None:
        self.error = error


def _fail(value: _Failure, context: Any) -> None:
    raise RuntimeError("A compile-time attribute could not be worked out") from value.error


register_model(_StaticType)(models.OpaqueModel)
typeof_impl.register(Static)(lambda value, context: _StaticType(value))
typeof_impl.register(_Failure)(_fail)


def _attribute(owner: Static, name: str) -> Any:
    method = getattr(type(owner), name, None)
    if isinstance(method, DeviceFunction):
        return _bound(owner, method)
    try:
        return getattr(owner, name)
    except Exception as error:
        return _Failure(error)


def _bound(owner: Static, method: DeviceFunction) -> Primitive:
    def arguments(given: Any) -> tuple[Any, ...]:
        return (_StaticType(owner), *map(types.unliteral, given))

    def emit(site: Site) -> Any:
        kinds = arguments(site.types)
        values = [site.context.get_dummy_value(), *(site.cast(index, kind) for index, kind in enumerate(kinds[1:]))]
        return method.emit(site._replace(types=kinds, values=values))

    return Primitive(method.name, lambda *given: method.result(*arguments(given)), emit)


def fold_constants(function: Any, arguments: tuple[Any, ...]) -> None:
    """Rewrite a function's IR in place. It is not among Numba's registered rewrites, which apply to everyone's code."""
    assignments = [step for _, block in sorted(function.blocks.items()) for step in block.find_insts(ir.Assign)]
    counts = collections.Counter(step.target.name for step in assignments)
    known: dict[str, Any] = {}
    for step in assignments:
        value = _evaluate(step.value, known, arguments)
        if value is NotImplemented:
            continue
        if counts[step.target.name] == 1:
            known[step.target.name] = value
        if isinstance(step.value, ir.Expr):
            plain = value is None or type(value) in (bool, int)
            folded = ir.Const(value, step.loc) if plain else ir.Global("constant", value, step.loc)
            definitions = function._definitions[step.target.name]
            definitions[:] = [*(other for other in definitions if other is not step.value), folded]
            step.value = folded


def _evaluate(node: Any, known: dict[str, Any], arguments: tuple[Any, ...]) -> Any:
    if isinstance(node, ir.Const | ir.Global | ir.FreeVar):
        return node.value
    if isinstance(node, ir.Var):
        return known.get(node.name, NotImplemented)
    if isinstance(node, ir.Arg) and isinstance(arguments[node.index], _StaticType):
        return arguments[node.index].value
    if isinstance(node, ir.Expr):
        values = [known.get(variable.name, NotImplemented) for variable in node.list_vars()]
        if node.op == "getattr" and isinstance(values[0], Static):
            return _attribute(values[0], node.attr)
        if node.op in ("binop", "unary") and node.fn in _FOLDED and all(type(x) in (bool, int) for x in values):
            operands = [known[node.lhs.name], known[node.rhs.name]] if node.op == "binop" else values
            return _fold_integers(node.fn, operands)
    return NotImplemented


def _fold_integers(function: Any, operands: list[int]) -> Any:
    """What int64 arithmetic would give, or `NotImplemented` where Python's could differ."""
    try:
        value = function(*operands)
    except (ZeroDivisionError, ValueError):
        return NotImplemented
    return value if abs(value) < 2**63 else NotImplemented
