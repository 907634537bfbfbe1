"""Numba's look-ups of a call's signature and implementation, each made once.

Numba tries every template of an operator at each use, in each round of type inference, and again when it lowers.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from numba.cuda import types, utils
from numba.cuda.core import callconv
from numba.cuda.core.errors import NumbaNotImplementedError
from numba.cuda.core.targetconfig import ConfigStack
from numba.cuda.descriptor import cuda_target
from numba.cuda.flags import CUDAFlags
from numba.cuda.target import CUDATargetContext

_implementation_keys: dict[tuple[Any, tuple[Any, ...]], Any] = {}
"""As they were when each signature was found. Numba's record changes when others compile with other flags."""


@functools.lru_cache(maxsize=8192)
def call_signature(callee: Any, arguments: tuple[Any, ...]) -> Any:
    """The signature of a call with no keywords, or None."""
    signature = cuda_target.typing_context.resolve_function_type(callee, arguments, {})
    if signature is not None and isinstance(callee, types.Function):
        _implementation_keys[callee, signature.args] = callee.get_impl_key(signature)
    return signature


class _TargetContext(CUDATargetContext):
    """Numba inspects an implementation's Python signature at each use, and reads a pair through the stack."""

    def get_function(self, callee: Any, signature: Any, _firstcall: bool = True) -> Callable[..., Any]:
        signature = signature.as_function()
        key = callee
        if isinstance(callee, types.Callable):
            key = _implementation_keys.get((callee, signature.args)) or callee.get_impl_key(signature)
        try:
            implementation = self._defns[key].find(signature.args)
        except NumbaNotImplementedError:
            # Numba would read its registries again, but misses of a name such as "static_getitem" are routine.
            return super().get_function(callee, signature, _firstcall and not isinstance(callee, str))

        def emit(builder: Any, values: Any, loc: Any = None) -> Any:
            value = implementation(self, builder, signature, values)
            self.add_linking_libs(getattr(implementation, "libs", ()))
            return value

        return emit

    def pair_first(self, builder: Any, pair: Any, kind: Any) -> Any:
        return builder.extract_value(pair, 0)

    def pair_second(self, builder: Any, pair: Any, kind: Any) -> Any:
        return builder.extract_value(pair, 1)


@functools.cache
def target_context() -> Any:
    """A view of numba-cuda's own, with the same registries."""
    shared = cuda_target.target_context
    context = shared.subtarget(error_model=callconv.create_error_model("numpy", callconv.CUDACallConv(shared)))
    context.__class__ = _TargetContext
    return context


@contextlib.contextmanager
def configured(capability: tuple[int, int]) -> Iterator[None]:
    """The state that Numba's pipeline sets up around its passes."""
    flags = CUDAFlags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.forceinline = True
    flags.error_model, flags.compute_capability = "numpy", capability
    with utils.numba_target_override(), ConfigStack().enter(flags):
        cuda_target.typing_context.refresh()
        cuda_target.target_context.refresh()
        yield
