"""Autograd: the operators `<op>_forward` and `<op>_backward` of a rule, and the function that joins them."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from numbakern.autodiff import rules
from numbakern.base import options
from numbakern.base.trees import present
from numbakern.call.creation import zeros
from numbakern.call.gradient import Backward, Rule
from numbakern.runtime import backends
from numbakern.runtime.array import Array
from numbakern.torch import calls, operators, shapes
from numbakern.torch.calls import Settings
from numbakern.torch.interface import Interface
from numbakern.torch.quantized import QuantizedTensor
from numbakern.torch.results import distinct, resolved

_MOST_RESULTS = 64
_UNCHANGED = contextlib.nullcontext()
_deterministic = True


def set_deterministic(deterministic: bool) -> None:
    """Whether backward passes must repeat their bits, as they do by default. It holds for the whole process.

    With False they may use atomics for speed, unless `torch.use_deterministic_algorithms(True)` is in force.
    """
    global _deterministic
    if not isinstance(deterministic, bool):
        raise TypeError(f"deterministic is {deterministic!r}; expected True or False")
    _deterministic = deterministic


def _is_deterministic() -> bool:
    return _deterministic or torch.are_deterministic_algorithms_enabled()


class _Call(NamedTuple):
    """What autograd needs to know of a call, whatever its tensors."""

    owners: tuple[str, ...]
    """The parameter that each tensor belongs to."""
    constant: tuple[int, ...]
    """The places of the tensors that get no gradient."""
    results: int
    unread: frozenset[int]
    """The places, among its tensors and then its results, of those that the backward pass does not read."""

    def places(self, names: Sequence[str]) -> list[int]:
        return [place for name in names for place, owner in enumerate(self.owners) if owner == name]


class Gradient:
    """The two operators of one op's rule."""

    def __init__(self, interface: Interface, rule: Rule) -> None:
        self.interface, self.rule, self.name = interface, rule, interface.name
        self.forward = operators.define(
            f"{self.name}_forward(Tensor[] tensors, {calls.SCHEMA}) -> Tensor[]",
            functools.partial(operators.run, self._forward),
            self._traced_forward,
        )
        self.backward = operators.define(
            f"{self.name}_backward(Tensor?[] tensors, {calls.SCHEMA}, int given, str[] wanted) -> Tensor[]",
            lambda tensors, *rest: operators.run(self._backward, tensors, *rest, _is_deterministic()),
            self._traced_backward,
        )
        self._described = functools.lru_cache(maxsize=256)(self._describe)

    def describe(self, given: int, layout: Sequence[str], integers: Sequence[int], floats: Sequence[float]) -> _Call:
        """The call with these settings and `given` tensors."""
        return self._described(given, tuple(layout), tuple(integers), tuple(floats))

    def _describe(self, given: int, *settings: Any) -> _Call:
        outline = calls.outline(given, settings)
        arguments, owners, parameters = self.interface.complete(outline), calls.owners(outline), self.rule.parameters
        for name in parameters:
            if isinstance(arguments[name], tuple) and not calls.slots(arguments[name]):
                raise TypeError(f"{name} is a list; expected a tensor, as the backward pass may read it")
        dense = [name for name in parameters if not isinstance(arguments[name], QuantizedTensor)]
        results = len(present(self.interface.assemble(arguments, range(_MOST_RESULTS))))
        names, unread = (*owners, "y", *("state",) * (results - 1)), self.rule.unread_for(arguments)
        return _Call(
            owners,
            tuple(place for place, name in enumerate(owners) if name not in dense),
            results,
            frozenset(place for place, name in enumerate(names) if name in unread),
        )

    def _forward(self, arrays: Sequence[Any], *settings: Any) -> list[Array]:
        """The results, then what the rule saves."""
        result, saved = rules.run_forward(self.rule, self.interface.arguments(arrays, settings))
        results = present(result)
        return distinct([*results, *saved], arrays, len(results))

    def _traced_forward(self, tensors: Sequence[Any], *settings: Any) -> list[Any]:
        arrays, count = (
            shapes.dry_run(self._forward, tensors, *settings),
            self.describe(len(tensors), *settings).results,
        )
        arguments = self.interface.arguments(tensors, settings, QuantizedTensor)
        results = self.interface.result_shapes(arguments, count)
        saved = shapes.evaluate(self.rule.saved_shape or (lambda: results[0]), arguments, len(arrays) - count)
        return shapes.fakes(self.name, arrays, results + saved, tensors)

    def _backward(self, arrays: Sequence[Any], *rest: Any) -> list[Array]:
        """`arrays` are the `given` ones of the call, its results, what was saved, and the cotangents."""
        *settings, given, wanted, deterministic = rest
        arguments, count = self.interface.arguments(arrays, settings), self.describe(given, *settings).results
        outputs, cotangents = arrays[given:-count], list(arrays[-count:])
        if cotangents[0] is None:
            cotangents[0] = zeros(outputs[0].shape, outputs[0].dtype)
        result, cotangent = (self.interface.assemble(arguments, flat) for flat in (outputs[:count], cotangents))
        if count > 2 and len(cotangent) == 2 and not present(cotangent[1]):  # a whole state that was not used
            cotangent = cotangent[0], None
        step = Backward(arguments, result, tuple(outputs[count:]), cotangent, frozenset(wanted), deterministic)
        found = rules.run_backward(self.rule, step)
        gradients = [leaf for name in wanted for leaf in present(found[name])]
        return distinct(gradients, arrays, len(gradients))

    def _traced_backward(self, tensors: Sequence[Any], *rest: Any) -> list[Any]:
        shapes.dry_run(self._backward, tensors, *rest, _is_deterministic())
        *settings, given, wanted = rest
        arguments = [tensors[place] for place in self.describe(given, *settings).places(wanted)]
        return [argument.new_empty(argument.shape) for argument in arguments]

    def apply(self, tensors: Sequence[Any], settings: Settings) -> list[Any]:
        call = self.describe(len(tensors), *settings)
        for place in call.constant:
            if tensors[place].requires_grad:
                name = call.owners[place]
                raise ValueError(
                    f"{name} requires a gradient, which {self.name} does not give it; expected `{name}.detach()`"
                )
        return list(_Numbakern.apply((self, call, settings), *tensors))


class _Numbakern(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, described: tuple[Gradient, _Call, Settings], *tensors: Any) -> tuple[Any, ...]:
        gradient, (_, _, count, unread), settings = described
        flat = operators.directly(gradient._forward, tensors, *settings) or gradient.forward(tensors, *settings)
        outputs = resolved(flat, tensors, count)
        needed = [*tensors, *outputs]
        context.call = *described, backends.backend()
        context.forms = {place: (needed[place].shape, needed[place].dtype, needed[place].device) for place in unread}
        context.save_for_backward(*[None if place in unread else tensor for place, tensor in enumerate(needed)])
        context.set_materialize_grads(False)
        return tuple(outputs[:count])

    @staticmethod
    def backward(context: Any, *cotangents: Any) -> tuple[Any, ...]:
        gradient, call, settings, backend = context.call
        if torch.is_grad_enabled():
            raise RuntimeError(f"create_graph is True; expected False, as {gradient.name} has no second derivative")
        dense = [dy if dy is None or dy.layout == torch.strided else dy.to_dense() for dy in cotangents]
        tensors = [*context.saved_tensors, *dense]
        for place, (shape, dtype, device) in context.forms.items():
            tensors[place] = torch.empty_strided(shape, [0] * len(shape), dtype=dtype, device=device)
        needs = context.needs_input_grad[1:]
        wanted = list(dict.fromkeys(name for name, needed in zip(call.owners, needs, strict=True) if needed))
        # Autograd's own threads know nothing of the caller's options.
        with _UNCHANGED if backend == backends.backend() else options.override(backend=backend):
            given: Any = tensors, *settings, len(needs), wanted
            found = operators.directly(gradient._backward, *given, _is_deterministic()) or gradient.backward(*given)
        by_place = dict(zip(call.places(wanted), found, strict=True))
        return None, *[by_place[place] if needed else None for place, needed in enumerate(needs)]
