"""Typed Numba IR to an LLVM module, with none of Numba's book-keeping for debuggers and counted references."""

import collections
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from numba.cuda import cgutils, lowering, typing
from numba.cuda.core import callconv, funcdesc, imputils, ir

from numbakern.compiler.contexts import call_signature, target_context
from numbakern.compiler.inference import Typed


class Lowered(NamedTuple):
    library: Any
    """Numba's `CodeLibrary`: the function's module, and the libraries of those that it calls."""
    descriptor: Any

    def call(self, context: Any, builder: Any, values: Sequence[Any]) -> Any:
        """Emit a call, and return its value."""
        context.add_linking_libs([self.library])
        signature = typing.signature(self.descriptor.restype, *self.descriptor.argtypes)
        return imputils.user_function(self.descriptor, ())(context, builder, signature, values)


def lower(typed: Typed, *, inline: bool) -> Lowered:
    """The functions that it calls are lowered on the way, if they have not been."""
    context = target_context()
    descriptor = funcdesc.PythonFunctionDescriptor.from_specialized_function(
        *typed, _short_name, inline, noalias=False, abi_tags=(), call_conv=_Convention(context), abi_info={}
    )
    library = context.codegen().create_library(descriptor.qualname)
    with context.push_code_library(library):
        _Lower(context, library, descriptor, typed.body).lower()
    library.finalize()
    return Lowered(library, descriptor)


def _short_name(name: str, arguments: Any, *, abi_tags: Any, uid: int) -> str:
    return f"{re.sub(r'[^A-Za-z0-9]', '_', name)}_{uid}"


class _Convention(callconv.CUDACallConv):
    """Numba's, less a global variable for each function."""

    needs_env = False


class _Lower(lowering.Lower):
    """A variable is a plain LLVM value, unless it is assigned twice or read in a block that is lowered earlier."""

    def init(self) -> None:
        self.values: dict[str, Any] = {}
        steps = (step for block in self.blocks.values() for step in block.find_insts(ir.Assign))
        self.assignments = collections.Counter(step.target.name for step in steps)

    def pre_block(self, block: Any) -> None:
        pass

    def lower_inst(self, step: Any) -> None:
        if isinstance(step, ir.Assign):
            self.storevar(self.lower_assign(self.typeof(step.target.name), step), step.target.name)
        else:
            super().lower_inst(step)

    def getvar(self, name: str) -> Any:
        if name not in self.varmap:
            self.varmap[name] = cgutils.alloca_once(self.builder, self.context.get_value_type(self.typeof(name)))
        return self.varmap[name]

    def loadvar(self, name: str) -> Any:
        return self.values[name] if name in self.values else self.builder.load(self.getvar(name))

    def storevar(self, value: Any, name: str) -> None:
        if name in self.varmap or self.assignments[name] > 1:
            self.builder.store(value, self.getvar(name))
        else:
            self.values[name] = value

    def lower_binop(self, result: Any, expression: Any, operator: Any) -> Any:
        if expression.static_rhs is not ir.UNDEFINED:  # a constant power
            return super().lower_binop(result, expression, operator)
        signature = self.fndesc.calltypes[expression]
        values = list(map(self._cast_var, (expression.lhs, expression.rhs), signature.args))
        callee = self.context.typing_context.resolve_value_type(operator)
        value = self.context.get_function(callee, call_signature(callee, signature.args))(self.builder, values)
        return self.context.cast(self.builder, value, signature.return_type, result)
