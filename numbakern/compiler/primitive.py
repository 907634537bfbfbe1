"""Functions whose calls are written straight as LLVM IR.

Numba's `@intrinsic` does the same, but registers each one for good, and packs `*args` into a tuple at every call.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from numba.cuda import types
from numba.cuda.core.errors import TypingError
from numba.cuda.datamodel import models
from numba.cuda.extending import lower_builtin, register_model, typeof_impl
from numba.cuda.typing import signature

_KEY = "numbakern primitive"


class Site(NamedTuple):
    """One call, as it is lowered."""

    context: Any
    builder: Any
    types: Sequence[Any]
    values: Sequence[Any]

    def cast(self, index: int, kind: Any) -> Any:
        """The argument at `index`, converted to a Numba type."""
        return self.context.cast(self.builder, self.values[index], self.types[index], kind)


class Primitive:
    """`result` maps the arguments' Numba types to the result's. `emit` writes a call, and returns its value."""

    def __init__(self, name: str, result: Callable[..., Any], emit: Callable[[Site], Any]) -> None:
        self.name, self.result, self.emit = name, result, emit

    def __call__(self, *arguments: Any) -> Any:
        raise TypeError(f"{self.name} can be called only in a kernel")


class _PrimitiveType(types.Dummy, types.Callable):
    def __init__(self, primitive: Primitive) -> None:
        self.primitive = primitive
        super().__init__(f"primitive_{id(primitive):x}")

    def get_call_type(self, context: Any, arguments: Any, keywords: Any) -> Any:
        if keywords:
            raise TypingError(f"{self.primitive.name} takes no keywords")
        return signature(self.primitive.result(*arguments), *arguments, recvr=self)

    def get_call_signatures(self) -> tuple[tuple[()], bool]:
        return (), True

    def get_impl_key(self, signature: Any) -> str:
        return _KEY


@lower_builtin(_KEY, _PrimitiveType, types.VarArg(types.Any))
def _lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    value = signature.args[0].primitive.emit(Site(context, builder, signature.args[1:], values[1:]))
    return context.get_dummy_value() if value is None else value


register_model(_PrimitiveType)(models.OpaqueModel)
typeof_impl.register(Primitive)(lambda value, context: _PrimitiveType(value))
