"""Our own device functions."""

from collections.abc import Callable
from typing import Any

from numbakern.compiler.inference import Typed, infer
from numbakern.compiler.lowering import Lowered, lower
from numbakern.compiler.primitive import Primitive, Site


class DeviceFunction(Primitive):
    """It is typed once for each tuple of argument types, and lowered only for those that inference settles on."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function.__qualname__, self._result, self._emit)
        self.py_func = function
        self._typed: dict[tuple[Any, ...], Typed] = {}
        self._lowered: dict[tuple[Any, ...], Lowered] = {}

    def _result(self, *arguments: Any) -> Any:
        if arguments not in self._typed:
            self._typed[arguments] = infer(self.py_func, arguments)
        return self._typed[arguments].result

    def _emit(self, site: Site) -> Any:
        arguments = tuple(site.types)
        if arguments not in self._lowered:
            self._lowered[arguments] = lower(self._typed[arguments], inline=True)
        return self._lowered[arguments].call(site.context, site.builder, site.values)
