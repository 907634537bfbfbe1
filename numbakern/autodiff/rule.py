"""What an op's gradient is made of. `vjp` and `numbakern.torch` both follow these rules."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from numbakern.autodiff.shaping import shaped_like
from numbakern.base import options

Arguments = Mapping[str, Any]
"""All of an op's parameters by name, with their defaults, except `out` and `stream`."""


class Backward(NamedTuple):
    """One backward pass. Its arrays of floats are `Array`s."""

    arguments: Arguments
    result: Any
    saved: tuple[Any, ...]
    cotangent: Any
    """It mirrors the result, in shapes and dtypes. None stands for zeros, in any place but the first."""
    wanted: frozenset[str]
    """Parameters of `Rule.parameters` that were given. Working out the others is a waste, but no fault."""
    deterministic: bool


def results_unread(arguments: Arguments) -> tuple[str, ...]:
    """The `Rule.unread` of a backward pass that works from the arguments alone."""
    return "y", "state"


@dataclass(frozen=True)
class Rule:
    """A rule only calls ops, with no `stream`, and reads no values, so it can be captured and traced."""

    op: Callable[..., Any]
    parameters: tuple[str, ...]
    """Those that have a gradient."""
    backward: Callable[[Backward], Mapping[str, Any]]
    """Each gradient has its argument's shape, or one that it broadcasts to, which is then summed. Any float dtype."""
    forward: Callable[[Arguments], tuple[Any, tuple[Any, ...]]] | None = None
    """The result, and further arrays to save for the backward pass. By default the op is called, and none are."""
    refuses: Callable[[Arguments], str | None] = lambda arguments: None
    """Why these arguments have no gradient, if so, as in `"activation is a function; expected a name"`."""
    unread: Callable[[Arguments], tuple[str, ...]] = lambda arguments: ()
    """What `backward` needs only the shape and dtype of: parameters, `"y"` (the first result), `"state"` (the rest).

    These are not kept: `vjp` makes no copy of them, and PyTorch lets them be changed in place.
    """

    def run_forward(self, arguments: Arguments) -> tuple[Any, tuple[Any, ...]]:
        if reason := self.refuses(arguments):
            raise ValueError(f"this call of {self.op.__name__} has no gradient: {reason}")
        return self.forward(arguments) if self.forward else (self.op(**arguments), ())

    def run_backward(self, backward: Backward) -> dict[str, Any]:
        """The wanted gradients, each with the shape and dtype of its argument."""
        found = self.backward(backward)
        wanted = (name for name in self.parameters if name in backward.wanted)
        with options.override(kernel=None, config=None):  # a forced kernel is the op's own, and none of the sums'
            return {name: shaped_like(found[name], backward.arguments[name]) for name in wanted}
