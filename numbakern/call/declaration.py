"""What a public op declares about itself, and `numbakern.torch` is generated from. Its gradient is in `gradient.py`."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, TypeVar

Arguments = Mapping[str, Any]
"""All of an op's parameters by name, with their defaults, except `out` and `stream`."""

Lengths = tuple[Any, ...]
"""A shape whose lengths may be symbolic. They allow arithmetic, but each comparison constrains the traced graph."""

ShapeRule = Callable[..., Lengths | list[Lengths]]
"""It gives a shape, or a list with one for each array in order, whose last stands for any further ones.

Its parameters are some of the op's, by name. Those before a `*` get an array's shape, None for an absent array, or a
list of shapes for a sequence of arrays. Those after it get the argument itself. The op has already checked them all.
"""

Structure = Callable[[Arguments, Sequence[Any]], Any]
"""It builds the result from the start of a flat list of arrays. `torch.compile` traces it, so it must be plain."""

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Declaration:
    """The defaults describe an op that returns one array, in the shape of its first argument."""

    shape: ShapeRule | None = None
    """The shapes of the results. Their dtypes, and every error, come from the `check` of the `Op` that is called."""
    structure: Structure | None = None
    """For a result that may be a tuple."""
    quantized: Callable[[Arguments], tuple[str, Lengths, Any]] | None = None
    """For a result that is a `QuantizedArray`: its format, shape and group size. `shape` is then that of its parts."""
    updates: tuple[str, ...] = ()
    """The parameters that an op always changes in place. It then has no result, unless `returns_if`."""
    returns_if: str = ""
    """With `updates`: a parameter that makes the op return one array, if it is given."""
    state: tuple[str, ...] = ()
    """For an op that changes its parameter `state` in place, if that is given: the names of the arrays in it."""
    autocast: tuple[str, ...] = ()
    """The parameters that `torch.autocast` casts to its half type."""
    discrete: bool = False
    """Whether the result holds only positions or flags, so that nobody can miss its gradient."""


DECLARED: dict[Callable[..., Any], Declaration] = {}


def declare(shape: ShapeRule | None = None, **fields: Any) -> Callable[[Function], Function]:
    """The decorator of an op's public function. It takes the fields of `Declaration`, and adds nothing to a call."""
    declaration = Declaration(shape, **fields)

    def register(function: Function) -> Function:
        DECLARED[function] = declaration
        return function

    return register


@functools.cache
def variadic(op: Callable[..., Any]) -> tuple[str, ...]:
    """The names of an op's positional parameters if the last of them is starred, as `*operands` is. Else none."""
    spec = inspect.getfullargspec(op)
    return (*spec.args, spec.varargs) if spec.varargs else ()


def invoke(op: Callable[..., Any], arguments: Arguments) -> Any:
    """Call an op with its arguments by name. A starred parameter's is a tuple."""
    if not (names := variadic(op)):
        return op(**arguments)
    *leading, starred = (arguments[name] for name in names)
    return op(*leading, *starred, **{name: value for name, value in arguments.items() if name not in names})


def second_result_if(flag: str, parts: Any = None) -> Structure:
    """The structure `(y, second)` if the argument `flag` is true, and else `y`. `second` may be a named tuple."""
    end = 2 if parts is None else 1 + len(parts._fields)

    def structure(arguments: Arguments, arrays: Sequence[Any]) -> Any:
        if not arguments[flag]:
            return arrays[0]
        return arrays[0], arrays[1] if parts is None else parts(*arrays[1:end])

    return structure


def broadcast(*shapes: Lengths) -> Lengths:
    """`np.broadcast_shapes`, for symbolic shapes that are known to fit."""
    axes = zip_longest(*map(reversed, shapes), fillvalue=1)
    return tuple(next((length for length in lengths if length != 1), 1) for lengths in axes)[::-1]


def with_axis(shape: Lengths, axis: int, *lengths: Any) -> Lengths:
    """`shape` with any number of `lengths` in place of `axis`."""
    axis %= len(shape)
    return (*shape[:axis], *lengths, *shape[axis + 1 :])
