"""Each op as a PyTorch operator, and the function that users call, both made from its declaration and its rule."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from numbakern.autodiff import rules
from numbakern.base.trees import present
from numbakern.call.declaration import DECLARED, invoke, variadic
from numbakern.quantization.array import QuantizedArray
from numbakern.runtime.array import Array
from numbakern.torch import calls, operators, shapes, updates
from numbakern.torch.backward import Gradient
from numbakern.torch.calls import flatten
from numbakern.torch.interface import Interface
from numbakern.torch.observers import reaches_autograd, unobserved
from numbakern.torch.quantized import QuantizedTensor
from numbakern.torch.replays import replayed
from numbakern.torch.results import distinct, resolved


def define(op: Callable[..., Any]) -> Callable[..., Any]:
    interface = Interface(op)
    name, signature, defaults, declared = interface.name, interface.signature, interface.defaults, interface.declaration
    updated, cast, structure, quantized = declared.updates, declared.autocast, declared.structure, declared.quantized
    known = tuple(signature.parameters)
    positional = tuple(p.name for p in signature.parameters.values() if p.kind is not p.KEYWORD_ONLY)
    starred = variadic(op)[-1:]
    first = ("state",) if declared.state else updated
    order = (*first, *(key for key in known if key not in first))
    operator = _updating(interface, name, updated) if updated else _returning(interface)
    returns_if = declared.returns_if
    with_result = _updating(interface, f"{name}_with_{returns_if}", updated, returns=True) if returns_if else operator
    state_count = len(declared.state)
    on_slots = _updating(interface, f"{name}_on_slots", declared.state, returns=True) if state_count else None

    def function(*args: Any, **kwargs: Any) -> Any:
        if starred and len(args) >= len(positional) - 1:
            args = (*args[: len(positional) - 1], args[len(positional) - 1 :])
        arguments = dict(zip(positional, args))  # noqa: B905
        if len(args) > len(positional):
            raise TypeError(f"{name} was given {len(args)} arguments by position; expected ({', '.join(positional)})")
        for key, value in kwargs.items():
            if key not in known or key in arguments:
                raise TypeError(f"{name} was given {key}; expected each of {', '.join(known)} at most once")
            arguments[key] = value
        if cast and torch._C._is_any_autocast_enabled():
            arguments = {key: _autocast(value) if key in cast else value for key, value in arguments.items()}
        lists: Any = [], [], [], []
        tensors, layout, integers, floats = lists
        for key in order:
            if key in arguments:
                layout.append(key)
                flatten(key, arguments[key], lists)
        changed = [key for key in updated if key == updated[0] or arguments.get(key) is not None]
        for key in changed or (starred or known[:1]) * (not tensors):
            if not isinstance(arguments.get(key), torch.Tensor):
                raise TypeError(f"{key} is {type(arguments.get(key)).__name__}; expected a tensor")
        if on_slots is not None and arguments.get("state") is not None:
            _check_state(arguments["state"], state_count)
            return on_slots(*tensors[:state_count], tensors[state_count:], layout, integers, floats)
        if updated:
            chosen = operator if arguments.get(returns_if) is None else with_result
            return chosen(*[arguments.get(key) for key in updated], tensors[len(changed) :], layout, integers, floats)
        flat = operator(tensors, layout, integers, floats)
        if quantized is not None:
            format, shape, group_size = quantized({**defaults, **arguments})
            fields: list[Any] = [format, shape, *resolved(flat, ()), group_size]
            return QuantizedTensor(*fields)
        return flat[0] if structure is None else structure({**defaults, **arguments}, flat)

    function.__code__ = function.__code__.replace(co_name=name)  # torch.compile limits its traces for each code
    function.__name__ = function.__qualname__ = name
    function.__module__, function.__doc__ = "numbakern.torch", op.__doc__
    function.__signature__ = signature  # type: ignore[attr-defined]
    return function


def _check_state(state: Any, count: int) -> None:
    parts = state if count > 1 and isinstance(state, (tuple, list)) else (state,)
    if len(parts) != count or not all(isinstance(part, torch.Tensor) for part in parts):
        expected = f"a tuple of {count} tensors" if count > 1 else "a tensor"
        raise TypeError(f"state is {type(state).__name__}; expected {expected}")


def _autocast(x: Any) -> Any:
    if type(x) is tuple:
        return tuple(_autocast(member) for member in x)
    eligible = isinstance(x, torch.Tensor) and x.is_floating_point() and x.element_size() in (2, 4)
    return x.to(torch.get_autocast_dtype(x.device.type)) if eligible and torch.is_autocast_enabled(x.device.type) else x


def _tracked(tensors: Sequence[Any]) -> bool:
    if torch.autograd.forward_ad._current_level >= 0:
        raise RuntimeError("forward-mode differentiation is in force; numbakern's ops have only a backward pass")
    return torch.is_grad_enabled() and torch._C._any_requires_grad(*tensors)


def _no_gradient(op: str, tensors: Sequence[Any], settings: Any) -> ValueError:
    owners = calls.owners(calls.outline(len(tensors), settings))
    name = next(owner for owner, x in zip(owners, tensors, strict=True) if x.requires_grad)
    return ValueError(f"{name} requires a gradient, but {op} has none; expected `{name}.detach()` or torch.no_grad()")


def _returning(interface: Interface) -> Any:
    op, name, declared, rule = interface.op, interface.name, interface.declaration, rules.every().get(interface.op)
    gradient = None if rule is None else Gradient(interface, rule)

    def work(arrays: Sequence[Any], *settings: Any) -> list[Array]:
        result = invoke(op, interface.arguments(arrays, settings))
        if isinstance(result, QuantizedArray) and not declared.quantized:
            raise TypeError(f"{name} was given a QuantizedTensor; expected tensors. nk.{name} takes quantized arrays")
        flat = result._parts if declared.quantized else present(result)
        return distinct(flat, arrays, len(flat))

    def traced(tensors: Sequence[Any], *settings: Any) -> list[Any]:
        arrays = shapes.dry_run(work, tensors, *settings)
        arguments = interface.arguments(tensors, settings, QuantizedTensor)
        return shapes.fakes(name, arrays, interface.result_shapes(arguments, len(arrays)), tensors)

    def differentiated(tensors: Sequence[Any], *settings: Any) -> list[Any]:
        if _tracked(tensors) and not declared.discrete:
            if gradient is None:
                raise _no_gradient(name, tensors, settings)
            return gradient.apply(tensors, settings)
        with torch._C._AutoDispatchBelowAutograd():
            return operator(tensors, *settings)

    schema = f"{name}(Tensor[] tensors, {calls.SCHEMA}) -> Tensor[]"
    operator = operators.define(schema, functools.partial(operators.run, work), traced)
    operators.LIBRARY.impl(name, differentiated, "Autograd")

    def call(tensors: Sequence[Any], *settings: Any) -> list[Any]:
        if torch.compiler.is_compiling():
            return operator(tensors, *settings)
        if _tracked(tensors):
            return (differentiated if reaches_autograd(tensors) else operator)(tensors, *settings)
        return (unobserved() and replayed(work, tensors, settings)) or differentiated(tensors, *settings)

    return call


def _updating(interface: Interface, name: str, updated: tuple[str, ...], *, returns: bool = False) -> Any:
    """The operator takes each tensor that it changes by itself, then the list of the others, then its views.

    Of those that it changes, any but the first may be None. It `returns` one tensor, as on state slots, or none.
    """
    count, subject = len(updated), f"{interface.name} with state=" if interface.declaration.state else interface.name

    def work(arrays: Sequence[Any], *settings: Any) -> list[Array]:
        result = interface.op(**interface.arguments(arrays, settings))
        return distinct([result], arrays, 1) if returns else []

    def operands(given: Sequence[Any]) -> tuple[Any, ...]:
        return [*present(tuple(updates.to_views(given[:count], given[-1]))), *given[count]], *given[count + 1 : -1]

    def real(*given: Any) -> Any:
        results = operators.run(work, *operands(given), updated=len(present(given[:count])))
        return results[0] if returns else None

    def traced(*given: Any) -> Any:
        tensors, *settings = operands(given)
        arrays = shapes.dry_run(work, tensors, *settings)
        if not returns:
            return None
        lengths = interface.result_shapes(interface.arguments(tensors, settings), 1)
        return shapes.fakes(name, arrays, lengths, tensors)[0]

    def differentiated(*given: Any) -> Any:
        if _tracked(tensors := [*present(given[:count]), *given[count]]):
            raise _no_gradient(subject, tensors, given[count + 1 : -1])
        with torch._C._AutoDispatchBelowAutograd():
            return operator(*given)

    def through_bases(*given: Any) -> Any:
        bases, layouts = updates.to_bases(given[:count])
        return operator(*bases, *given[count:], layouts)

    written = "".join(f"Tensor(a{i}!){'?' * (i > 0)} {array.replace('.', '_')}, " for i, array in enumerate(updated))
    parameters, result = f"{written}Tensor[] tensors, {calls.SCHEMA}", "Tensor" if returns else "()"
    operator = operators.define(f"{name}({parameters}, SymInt[] views) -> {result}", real, traced)
    operators.LIBRARY.impl(name, differentiated, "Autograd")
    in_graphs = operators.define_composite(f"{name}_views({parameters}) -> {result}", through_bases)

    def call(*given: Any) -> Any:
        if torch.compiler.is_compiling():
            return in_graphs(*given)
        changed = [tensor for tensor in given[:count] if tensor is not None]
        tensors = changed + given[count]
        direct = not _tracked(tensors) and unobserved()
        if direct and (results := replayed(work, tensors, given[count + 1 :], len(changed))) is not None:
            return results[0] if returns else None
        return operator(*given, [])

    return call


FUNCTIONS = {op.__name__: define(op) for op in DECLARED}
