"""`vjp`: an op's result, and the function that carries gradients back through it."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from numbakern.autodiff import rules
from numbakern.autodiff.ownership import Snapshots, stand_in, storages, unshared
from numbakern.autodiff.shaping import as_cotangent, map_leaves
from numbakern.base import dtypes, options
from numbakern.base.trees import present
from numbakern.call.creation import asarray, asnumpy, zeros
from numbakern.call.declaration import Arguments, variadic
from numbakern.call.gradient import Backward, Rule
from numbakern.quantization.array import QuantizedArray
from numbakern.runtime import streams
from numbakern.runtime.array import Array
from numbakern.runtime.device import Storage
from numbakern.runtime.importing import adopt

_INEXACT = (*dtypes.FLOATS, dtypes.COMPLEX64, dtypes.COMPLEX128)
_signature = functools.cache(inspect.signature)


def vjp(op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> tuple[Any, Callable[..., dict[str, Any]]]:
    """`op(*args, **kwargs)`, and its `pullback`.

    `pullback(dy)`, or `pullback(dy, dstate)` for a result of two parts, gives the gradient of each array of floats that
    the op was given, by parameter name and in that array's shape and dtype. It may be called many times, and it keeps
    its own copy of what it reads, so the arguments and the result may change meanwhile. With `deterministic=False` it
    may vary its bits for speed.

    >>> y, pullback = nk.vjp(nk.matmul, np.array([[1.0, 2.0]]), np.array([[3.0], [4.0]]))
    >>> pullback(np.ones_like(y))["a"]
    array([[3., 4.]])
    """
    rule = rules.find(op)
    bound = _signature(op).bind(*args, **kwargs)
    bound.apply_defaults()
    arguments = dict(bound.arguments)
    if arguments.pop("out", None) is not None:
        raise ValueError("out is given; expected None, as vjp returns a new result")
    stream = streams.for_call(arguments.pop("stream", None))

    for name in variadic(op)[-1:]:
        arguments[name] = tuple(adopt(f"{name}[{index}]", x) for index, x in enumerate(arguments[name]))
    given = {name: _adopted(name, arguments[name], name in rule.tuples) for name in rule.parameters}
    given = {name: value for name, value in given.items() if value is not None}
    wanted = frozenset(name for name, value in given.items() if any(map(_inexact, present(value))))
    if not wanted:
        names = ", ".join(rule.parameters)
        raise TypeError(f"this call of {op.__name__} has no gradient: expected an array of floats among {names}")
    device = _device_of(tuple((arguments | given).values()))
    with options.override(stream=stream):
        # An array that is on another GPU stays there, for the op to refuse.
        arguments |= {name: map_leaves(lambda x: _moved(x, device), value) for name, value in given.items()}
        result, saved = rules.run_forward(rule, arguments)
        returned = map_leaves(_to_host, result) if device is None else result
        private = storages(*(arguments[name] for name in given), result, saved) - storages(*given.values(), returned)
        kept, result, saved = _keep(rule, arguments, result, saved, private)
    backend, held = options.current.get().backend, storages(*kept.values(), result, saved)

    def pullback(dy: Any, dstate: Any = None, *, deterministic: bool = True, stream: Any = stream) -> dict[str, Any]:
        if dy is None and dstate is None:
            raise TypeError("dy is None; expected an array with the result's shape")
        if dstate is not None and not isinstance(result, tuple):
            raise TypeError(f"dstate is given; expected None, as this call of {op.__name__} has one result")
        with options.override(backend=backend, stream=streams.for_call(stream)):
            if isinstance(result, tuple):
                y = result[0]
                first = zeros(y.shape, y.dtype, device=y.device) if dy is None else as_cotangent("dy", dy, y)
                cotangent = first, as_cotangent("dstate", dstate, result[1])
            else:
                cotangent = as_cotangent("dy", dy, result)
            found = rules.run_backward(rule, Backward(kept, result, saved, cotangent, wanted, bool(deterministic)))
            for name in variadic(op)[-1:]:
                found[name] = tuple(dx if _inexact(dx) else None for dx in found[name])
            if device is None and _device_of((dy, dstate)) is None:
                return {name: map_leaves(_to_host, value) for name, value in found.items()}
            return unshared(found, held | storages(cotangent))

    return returned, pullback


def _keep(
    rule: Rule, arguments: Arguments, result: Any, saved: tuple[Any, ...], private: set[Storage]
) -> tuple[Arguments, Any, tuple[Any, ...]]:
    """The arguments, result and saved arrays for the backward pass, in memory that no caller can write."""
    unread, snapshots = rule.unread_for(arguments), Snapshots(private)

    def keep(name: str, value: Any) -> Any:
        return map_leaves(stand_in, value) if name in unread else snapshots.take(name, value)

    result = (keep("y", result[0]), keep("state", result[1])) if isinstance(result, tuple) else keep("y", result)
    return {name: keep(name, value) for name, value in arguments.items()}, result, snapshots.take("saved", saved)


def _adopted(name: str, value: Any, may_be_tuple: bool) -> Any:
    """A Python number is a constant."""
    if value is None or (isinstance(value, int | float | complex) and not hasattr(value, "dtype")):
        return None
    if isinstance(value, tuple | list) and may_be_tuple and all(hasattr(part, "shape") for part in value):
        return map_leaves(lambda part: adopt(name, part), value if isinstance(value, tuple) else tuple(value))
    return value if isinstance(value, QuantizedArray) else adopt(name, value)


def _inexact(array: Any) -> bool:
    return not isinstance(array, QuantizedArray) and dtypes.as_dtype("an argument", array.dtype) in _INEXACT


def _moved(array: Any, device: int | None) -> Any:
    return asarray(array, device=device if _device_of(array) is None else None)


def _device_of(tree: Any) -> int | None:
    """The GPU of the first array that is on one."""
    for leaf in present(tree):
        array = leaf.codes if isinstance(leaf, QuantizedArray) else leaf
        if type(array) is not Array and (hasattr(array, "__dlpack__") or hasattr(array, "__cuda_array_interface__")):
            array = adopt("an argument", array)
        if isinstance(array, Array):
            return array.device
    return None


def _to_host(array: Any) -> Any:
    return asnumpy(array)[()]
