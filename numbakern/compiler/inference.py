"""One of our functions to typed Numba IR, by the few of Numba's passes that kernels need.

Numba's own pipeline has two dozen passes, and works out the variables' lifetimes after most of them. A kernel of
ours is made of a hundred small functions, which have no closures, `with`, `try`, generators or counted references.
"""

import collections
import contextlib
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

from numba.cuda.compiler import CUDABytecodeInterpreter
from numba.cuda.core import analysis, bytecode, interpreter, ir, ir_utils, ssa, transforms, typed_passes, typeinfer
from numba.cuda.core.errors import TypingError
from numba.cuda.core.rewrites import rewrite_registry
from numba.cuda.descriptor import cuda_target

from numbakern.compiler.contexts import call_signature

_CONSTANTS = (ir.Const, ir.Global, ir.FreeVar)
_PEEPHOLES = (interpreter.peep_hole_list_to_tuple,)  # for `f(a, *b)`
_UNFILTERED = SimpleNamespace(catch_warnings=lambda **place: contextlib.nullcontext())
"""In place of Numba's `WarningsFixer`, which resets the warning filters around each statement."""


class Typed(NamedTuple):
    """A function's IR with no phi nodes, and Numba's types for its variables, its result and its calls."""

    body: Any
    variables: Any
    result: Any
    calls: Any


def infer(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Typed:
    """Type a function for these Numba types. Every parameter needs an argument."""
    identity = bytecode.FunctionIdentity.from_function(function)
    if len(arguments) != identity.arg_count:
        raise TypingError(f"{identity.func_qualname} takes {identity.arg_count} arguments, not {len(arguments)}")
    body = _Interpreter(identity).interpret(bytecode.ByteCode(identity))
    _simplify(body, arguments)
    inferer = _Inferer(cuda_target.typing_context, body, _UNFILTERED)
    for index, (name, kind) in enumerate(zip(body.arg_names, arguments, strict=True)):
        inferer.seed_argument(name, index, kind)
    inferer.build_constraint()
    inferer.propagate()
    variables, result, calls = inferer.unify()
    return Typed(typed_passes.PreLowerStripPhis()._strip_phi_nodes(body), variables, result, calls)


class _Interpreter(CUDABytecodeInterpreter):
    def post_process(self, peepholes: Any, body: Any) -> Any:
        return super().post_process(_PEEPHOLES, body)


class _Inferer(typeinfer.TypeInferer):
    def resolve_call(self, callee: Any, arguments: Any, keywords: Any) -> Any:
        if keywords:
            return super().resolve_call(callee, arguments, keywords)
        return call_signature(callee, tuple(arguments))


def _simplify(body: Any, arguments: tuple[Any, ...]) -> None:
    """Fold constants, drop what they rule out, and give each variable one assignment."""
    body.blocks = transforms.canonicalize_cfg(body.blocks)
    analysis.rewrite_semantic_constants(body, arguments)
    _prune(body, arguments)
    from numbakern.compiler.static import fold_constants  # which needs `DeviceFunction`, and so this module

    for rule in rewrite_registry.rewrites["before-inference"]:
        rewrite = rule(SimpleNamespace(args=arguments))
        for label in list(body.blocks):
            while rewrite.match(body, body.blocks[label], None, None):
                body.blocks[label] = rewrite.apply()
    fold_constants(body, arguments)
    _prune(body, arguments)
    _drop_unread_constants(body)
    if len(body.blocks) > 1:
        ssa.reconstruct_ssa(body)
        body._definitions = ir_utils.build_definitions(body.blocks)
        _prune(body, arguments)


def _prune(body: Any, arguments: tuple[Any, ...]) -> None:
    if len(body.blocks) > 1:
        analysis.dead_branch_prune(body, arguments)


def _drop_unread_constants(body: Any) -> None:
    """Folding `self.tile.rows * 2` leaves a constant for each of its steps."""
    steps = [step for block in body.blocks.values() for step in block.body]
    mentions = collections.Counter(variable.name for step in steps for variable in step.list_vars())

    def is_unread(step: Any) -> bool:
        return isinstance(step, ir.Assign) and isinstance(step.value, _CONSTANTS) and mentions[step.target.name] == 1

    for block in body.blocks.values():
        block.body = [step for step in block.body if not is_unread(step)]
