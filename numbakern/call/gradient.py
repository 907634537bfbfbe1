"""What an op's gradient is made of. A `grad.py` beside the op lists its `RULES`, for `vjp` and `numbakern.torch`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from numbakern.call.declaration import Arguments, ShapeRule

RESULTS = ("y", "state")
"""What `Rule.unread` calls the first result and the rest."""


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

    @property
    def cotangents(self) -> tuple[Any, Any]:
        """That of the first result, and that of the second or None."""
        return self.cotangent if isinstance(self.cotangent, tuple) else (self.cotangent, None)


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
    unread: tuple[str, ...] | Callable[[Arguments], tuple[str, ...]] = ()
    """What `backward` needs only the shape and dtype of: parameters, and `RESULTS`. It may depend on the settings.

    These are not kept: `vjp` makes no copy of them, and PyTorch lets them be changed in place.
    """
    saved_shape: ShapeRule | None = None
    """The shapes of the arrays that `forward` saves, unless they have the first result's."""
    tuples: tuple[str, ...] = ("initial_state",)
    """The parameters for which a tuple or list of arrays is several arrays, each with its own gradient."""

    def unread_for(self, arguments: Arguments) -> tuple[str, ...]:
        return self.unread(arguments) if callable(self.unread) else self.unread
