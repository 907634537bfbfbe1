"""`vjp`: an op's result, and the function that carries gradients back through it."""

import inspect
from collections.abc import Callable
from typing import Any

from numbakern.autodiff import rules
from numbakern.autodiff.rule import Backward
from numbakern.autodiff.shaping import as_cotangent, map_leaves
from numbakern.base import options
from numbakern.call.creation import asarray, asnumpy
from numbakern.runtime import streams
from numbakern.runtime.array import Array
from numbakern.runtime.importing import adopt

_INEXACT = "fcV"
"""Kinds of dtype. bfloat16 is a V."""


def vjp(op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> tuple[Any, Callable[..., dict[str, Any]]]:
    """`op(*args, **kwargs)`, and its `pullback`.

    `pullback(dy)`, or `pullback(dy, dstate)` for a result of two parts, gives the gradient of each array of floats that
    the op was given, by parameter name and in that array's shape and dtype. It may be called many times, as long as
    the arguments and the result have not been changed. With `deterministic=False` it may vary its bits for speed.
    """
    rule = rules.find(op)
    bound = inspect.signature(op).bind(*args, **kwargs)
    bound.apply_defaults()
    arguments = dict(bound.arguments)
    if arguments.pop("out", None) is not None:
        raise ValueError("out is given; expected None, as the backward pass may read the result")
    stream = streams.for_call(arguments.pop("stream", None))

    given = {name: _adopted(name, value) for name, value in arguments.items() if name in rule.parameters}
    wanted = frozenset(name for name, value in given.items() if value is not None and _inexact(value))
    resident = _any_resident((*given.values(), *arguments.values()))
    with options.override(stream=stream):
        arguments |= {name: map_leaves(asarray, given[name]) for name in wanted}
        result, saved = rule.run_forward(arguments)
        returned = result if resident else map_leaves(_to_host, result)
    backend = options.current.get().backend

    def pullback(dy: Any, dstate: Any = None, *, deterministic: bool = True, stream: Any = stream) -> dict[str, Any]:
        if dy is None:
            raise TypeError("dy is None; expected an array with the result's shape")
        if dstate is not None and not isinstance(result, tuple):
            raise TypeError(f"dstate is given; expected None, as this call of {op.__name__} has one result")
        with options.override(backend=backend, stream=streams.for_call(stream)):
            if isinstance(result, tuple):
                cotangent = as_cotangent("dy", dy, result[0]), as_cotangent("dstate", dstate, result[1])
            else:
                cotangent = as_cotangent("dy", dy, result)
            found = rule.run_backward(Backward(arguments, result, saved, cotangent, wanted, bool(deterministic)))
            stays = resident or _any_resident((dy, dstate))
            return found if stays else {name: map_leaves(_to_host, value) for name, value in found.items()}

    return returned, pullback


def _adopted(name: str, value: Any) -> Any:
    """A Python number is a constant, and a state may be a tuple of arrays."""
    if isinstance(value, int | float | complex) and not hasattr(value, "dtype"):
        return None
    if isinstance(value, tuple | list) and name == "initial_state" and all(hasattr(part, "shape") for part in value):
        return map_leaves(lambda part: adopt(name, part), value if isinstance(value, tuple) else tuple(value))
    return None if value is None else adopt(name, value)


def _inexact(value: Any) -> bool:
    return all(map(_inexact, value)) if isinstance(value, tuple) else value.dtype.kind in _INEXACT


def _any_resident(tree: Any) -> bool:
    if isinstance(tree, tuple):
        return any(map(_any_resident, tree))
    return hasattr(tree, "__dlpack__") and isinstance(adopt("an argument", tree), Array)


def _to_host(array: Any) -> Any:
    return asnumpy(array)[()]
