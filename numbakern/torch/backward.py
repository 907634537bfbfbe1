"""Autograd: the operators `<op>_forward` and `<op>_backward` of a rule, and the function that joins them."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from numbakern.autodiff.rule import Backward, Rule
from numbakern.autodiff.shaping import leaves
from numbakern.base import options
from numbakern.call.creation import zeros
from numbakern.runtime import backends
from numbakern.runtime.array import Array
from numbakern.torch import operators, shapes
from numbakern.torch.calls import Call, parse
from numbakern.torch.results import assemble, distinct, resolved

_MOST_RESULTS = 16
_deterministic = True


def set_deterministic(deterministic: bool) -> None:
    """Whether backward passes must repeat their bits, as they do by default. It holds for the whole process.

    With False they may use atomics for speed, unless `torch.use_deterministic_algorithms(True)` is in force.
    """
    global _deterministic
    if not isinstance(deterministic, bool):
        raise TypeError(f"deterministic is {deterministic!r}; expected True or False")
    _deterministic = deterministic


class Gradient:
    """Of one op."""

    def __init__(self, rule: Rule) -> None:
        self.rule, self.name = rule, rule.op.__name__
        self.forward = operators.define(
            f"{self.name}_forward(Tensor[] tensors, str call) -> Tensor[]",
            lambda tensors, call: operators.run(functools.partial(self._forward, call), tensors),
            lambda tensors, call: shapes.infer(functools.partial(self._forward, call), tensors),
        )
        self.backward = operators.define(
            f"{self.name}_backward(Tensor?[] tensors, str call, str wanted) -> Tensor[]",
            lambda tensors, call, wanted: operators.run(functools.partial(self._backward, call, wanted), tensors),
            self._traced_backward,
        )
        self.layout = functools.lru_cache(maxsize=256)(self._layout)

    def _layout(self, text: str) -> tuple[Call, int, frozenset[int]]:
        """The call, its number of results, and the places among its tensors and results that are not read again."""
        call = parse(self.rule.op, text)
        for name in set(self.rule.parameters) - call.varying.keys():
            if isinstance(call.constants[name], tuple):
                raise TypeError(f"{name} is a list; expected a tensor, as the backward pass may read it")
        count = len(leaves(assemble(self.name, call.constants, range(_MOST_RESULTS))))
        names, unread = (*call.owners, "y", *("state",) * (count - 1)), self.rule.unread(call.constants)
        return call, count, frozenset(index for index, name in enumerate(names) if name in unread)

    def _forward(self, text: str, arrays: Sequence[Any]) -> list[Array]:
        """The results, then what the rule saves."""
        call, count, _ = self.layout(text)
        result, saved = self.rule.run_forward(call.arguments(arrays))
        return distinct([*leaves(result), *saved], arrays, count)

    def _backward(self, text: str, wanted: str, arrays: Sequence[Any]) -> list[Array]:
        """`arrays` are the call's, its results, what was saved, and the cotangents."""
        call, count, _ = self.layout(text)
        outputs, cotangents = arrays[len(call.owners) : -count], list(arrays[-count:])
        if cotangents[0] is None:
            cotangents[0] = zeros(outputs[0].shape, outputs[0].dtype)
        result, cotangent = (assemble(self.name, call.constants, flat) for flat in (outputs, cotangents))
        if count > 1 and not leaves(cotangent[1]):
            cotangent = cotangent[0], None
        deterministic, names = _deterministic or torch.are_deterministic_algorithms_enabled(), wanted.split()
        step = Backward(
            call.arguments(arrays), result, tuple(outputs[count:]), cotangent, frozenset(names), deterministic
        )
        found = self.rule.run_backward(step)
        gradients = [leaf for name in names for leaf in leaves(found[name])]
        return distinct(gradients, arrays, len(gradients))

    def _traced_backward(self, tensors: Sequence[Any], text: str, wanted: str) -> list[Any]:
        call = self.layout(text)[0]
        shapes.rehearse(functools.partial(self._backward, text, wanted), tensors)
        arguments = [tensors[place] for name in wanted.split() for place in call.places(name)]
        return [argument.new_empty(argument.shape) for argument in arguments]

    def apply(self, tensors: Sequence[Any], text: str) -> list[Any]:
        call = self.layout(text)[0]
        for tensor, name in zip(tensors, call.owners, strict=True):
            if tensor.requires_grad and (name not in self.rule.parameters or name in call.quantized):
                raise ValueError(
                    f"{name} requires a gradient, which {self.name} does not give it; expected `{name}.detach()`"
                )
        return list(_Numbakern.apply(self, text, *tensors))


class _Numbakern(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, gradient: Gradient, text: str, *tensors: Any) -> tuple[Any, ...]:
        _, count, unread = gradient.layout(text)
        outputs = resolved(gradient.forward(tensors, text), tensors, count)
        needed = [*tensors, *outputs]
        context.call = gradient, text, backends.backend()
        context.forms = {place: (needed[place].shape, needed[place].dtype, needed[place].device) for place in unread}
        context.save_for_backward(*[None if place in unread else tensor for place, tensor in enumerate(needed)])
        context.set_materialize_grads(False)
        return tuple(outputs[:count])

    @staticmethod
    def backward(context: Any, *cotangents: Any) -> tuple[Any, ...]:
        gradient, text, backend = context.call
        if torch.is_grad_enabled():
            raise RuntimeError(f"create_graph is True; expected False, as {gradient.name} has no second derivative")
        dense = [dy if dy is None or dy.layout == torch.strided else dy.to_dense() for dy in cotangents]
        call, tensors = gradient.layout(text)[0], [*context.saved_tensors, *dense]
        for place, (shape, dtype, device) in context.forms.items():
            tensors[place] = torch.empty_strided(shape, [0] * len(shape), dtype=dtype, device=device)
        needs = context.needs_input_grad[2:]
        wanted = list(dict.fromkeys(name for name, needed in zip(call.owners, needs, strict=True) if needed))
        with options.override(backend=backend):  # autograd's own threads know nothing of the caller's options
            found = gradient.backward(tensors, text, " ".join(wanted))
        by_place = dict(zip([place for name in wanted for place in call.places(name)], found, strict=True))
        return None, None, *[by_place[place] if needed else None for place, needed in enumerate(needs)]
