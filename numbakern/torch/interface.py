"""`Interface`: an op's signature and `Declaration`, as its operators read them."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from numbakern.call.declaration import DECLARED, Arguments, Lengths
from numbakern.quantization.array import QuantizedArray
from numbakern.torch import calls, shapes


class Interface:
    def __init__(self, op: Callable[..., Any]) -> None:
        self.op, self.name, self.declaration = op, op.__name__, DECLARED[op]
        signature = inspect.signature(op)
        parameters = [p for p in signature.parameters.values() if p.name not in ("out", "stream")]
        self.signature = signature.replace(parameters=parameters)
        self.defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        self._count = len(parameters)

    def complete(self, given: Arguments) -> dict[str, Any]:
        """The arguments with their defaults."""
        arguments = {**self.defaults, **given}
        if len(arguments) < self._count:
            self.signature.bind(**given)  # which names the one that is missing
        return arguments

    def arguments(self, arrays: Sequence[Any], settings: Any, quantized: Any = QuantizedArray) -> dict[str, Any]:
        """All the arguments of an operator's call, with `arrays` for its tensors."""
        return self.complete(calls.unflatten(arrays, settings, quantized))

    def assemble(self, arguments: Arguments, arrays: Sequence[Any]) -> Any:
        """The op's result, from the start of `arrays`."""
        return arrays[0] if self.declaration.structure is None else self.declaration.structure(arguments, arrays)

    def result_shapes(self, arguments: Arguments, count: int) -> list[Lengths]:
        first = next(iter(self.signature.parameters))
        return shapes.evaluate(self.declaration.shape or (lambda: shapes.shape_of(arguments[first])), arguments, count)
