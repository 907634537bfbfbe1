"""Each op as a PyTorch operator, and the function that users call, both made from the op's signature and its rule."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch

from numbakern.autodiff import rules
from numbakern.runtime.array import Array
from numbakern.torch import operators, shapes
from numbakern.torch.backward import Gradient
from numbakern.torch.calls import parse, spell
from numbakern.torch.quantized import QuantizedTensor
from numbakern.torch.results import assemble, distinct, flatten, resolved

_UPDATED = {"append_kv": ("k_cache", "v_cache")}
"""The first parameters of the ops that change them in place."""
_POSITIONS = ("argmax", "argmin")
_AUTOCAST = {
    **dict.fromkeys(("matmul", "addmm"), ("a", "b")),
    **dict.fromkeys(("scaled_dot_product_attention", "varlen_attention"), ("q", "k", "v")),
    "linear": ("x", "weight"),
}
"""The operands that `torch.autocast` casts, as it does those of PyTorch's own such ops."""


def define(op: Callable[..., Any]) -> Callable[..., Any]:
    name, signature = op.__name__, inspect.signature(op)
    signature = signature.replace(
        parameters=[p for p in signature.parameters.values() if p.name not in ("out", "stream")]
    )
    known = tuple(signature.parameters)
    positional = tuple(p.name for p in signature.parameters.values() if p.kind is not p.KEYWORD_ONLY)
    updated, cast = _UPDATED.get(name, ()), _AUTOCAST.get(name, ())
    operator = _updating(op, len(updated)) if updated else _returning(op)

    def function(*args: Any, **kwargs: Any) -> Any:
        arguments = dict(zip(positional, args))  # noqa: B905
        if len(args) > len(positional):
            raise TypeError(f"{name} was given {len(args)} arguments by position; expected ({', '.join(positional)})")
        for key, value in kwargs.items():
            if key not in known or key in arguments:
                raise TypeError(f"{name} was given {key}; expected each of {', '.join(known)} at most once")
            arguments[key] = value
        if cast and torch._C._is_any_autocast_enabled():
            arguments = {key: _autocast(value) if key in cast else value for key, value in arguments.items()}
        tensors: list[Any] = []
        text = ", ".join([f"{key}={spell(key, arguments[key], tensors)}" for key in known if key in arguments])
        for key in updated or known[:1] * (not tensors):
            if not isinstance(arguments.get(key), torch.Tensor):
                raise TypeError(f"{key} is {type(arguments.get(key)).__name__}; expected a tensor")
        if updated:
            return operator(*tensors[: len(updated)], tensors[len(updated) :], text)
        flat = operator(tensors, text)
        if name == "quantize":
            group = arguments.get("group_size")
            group = "tensor" if group is None and arguments.get("scale") else group
            fields: list[Any] = [arguments["format"], tuple(tensors[0].shape), *resolved(flat, ()), group]
            return QuantizedTensor(*fields)
        return assemble(name, arguments, flat)

    function.__code__ = function.__code__.replace(co_name=name)  # torch.compile limits its traces for each code
    function.__name__ = function.__qualname__ = name
    function.__module__, function.__doc__ = "numbakern.torch", op.__doc__
    function.__signature__ = signature  # type: ignore[attr-defined]
    return function


def _autocast(x: Any) -> Any:
    eligible = isinstance(x, torch.Tensor) and x.is_floating_point() and x.dtype != torch.float64
    return x.to(torch.get_autocast_dtype(x.device.type)) if eligible and torch.is_autocast_enabled(x.device.type) else x


def _tracked(tensors: Sequence[Any]) -> bool:
    if torch.autograd.forward_ad._current_level >= 0:
        raise RuntimeError("forward-mode differentiation is in force; numbakern's ops have only a backward pass")
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def _no_gradient(op: Callable[..., Any], tensors: Sequence[Any], text: str) -> ValueError:
    name = next(owner for owner, x in zip(parse(op, text).owners, tensors, strict=True) if x.requires_grad)
    return ValueError(
        f"{name} requires a gradient, but {op.__name__} has none; expected `{name}.detach()` or torch.no_grad()"
    )


def _returning(op: Callable[..., Any]) -> Any:
    name, rule = op.__name__, rules.every().get(op)
    gradient = None if rule is None else Gradient(rule)

    def work(text: str, arrays: Sequence[Any]) -> list[Array]:
        flat = flatten(op(**parse(op, text).arguments(arrays)))
        return distinct(flat, arrays, len(flat))

    def differentiated(tensors: Sequence[Any], call: str) -> list[Any]:
        if _tracked(tensors) and name not in _POSITIONS:
            if gradient is None:
                raise _no_gradient(op, tensors, call)
            return gradient.apply(tensors, call)
        with torch._C._AutoDispatchBelowAutograd():
            return operator(tensors, call)

    operator = operators.define(
        f"{name}(Tensor[] tensors, str call) -> Tensor[]",
        lambda tensors, call: operators.run(functools.partial(work, call), tensors),
        lambda tensors, call: shapes.infer(functools.partial(work, call), tensors),
    )
    operators.LIBRARY.impl(name, differentiated, "Autograd")
    return operator


def _updating(op: Callable[..., Any], count: int) -> Any:
    def work(text: str, arrays: Sequence[Any]) -> list[Array]:
        op(**parse(op, text).arguments(arrays))
        return []

    def through(run: Callable[..., Any]) -> Callable[..., None]:
        def kernel(*given: Any) -> None:
            run(functools.partial(work, given[-1]), [*given[:count], *given[count]])

        return kernel

    def differentiated(*given: Any) -> None:
        if _tracked(tensors := [*given[:count], *given[count]]):
            raise _no_gradient(op, tensors, given[-1])
        with torch._C._AutoDispatchBelowAutograd():
            operator(*given)

    written = "".join(f"Tensor(a{index}!) {name}, " for index, name in enumerate(_UPDATED[op.__name__]))
    schema = f"{op.__name__}({written}Tensor[] tensors, str call) -> ()"
    operator = operators.define(
        schema, through(functools.partial(operators.run, updated=count)), through(shapes.rehearse)
    )
    operators.LIBRARY.impl(op.__name__, differentiated, "Autograd")
    return operator
