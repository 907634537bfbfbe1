"""Reading `einsum`'s subscripts, and choosing the order of its contractions."""

import functools
import string
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from numbakern.runtime.strided import Strided
from numbakern.runtime.strides import REMEMBERED, Shape

LETTERS = string.ascii_uppercase + string.ascii_lowercase
"""The subscripts, in the order in which NumPy numbers them."""
_MOST_SEARCHED = 5
"""Up to this many operands every order is tried. For more, each step is the one that looks best by itself."""

AnyArray = TypeVar("AnyArray", bound=Strided)


class Equation(NamedTuple):
    """Subscripts with a letter for every axis, those of an ellipsis too, and with the result's spelled out."""

    terms: tuple[str, ...]
    output: str

    def __str__(self) -> str:
        return f"{','.join(self.terms)}->{self.output}"

    def lengths(self, shapes: Sequence[Sequence[Any]]) -> dict[str, Any]:
        """The length of each letter. An axis of length 1 broadcasts against those of other operands."""
        found: dict[str, Any] = {}
        for term, shape in zip(self.terms, shapes, strict=True):
            found |= {letter: shape[term.index(letter)] for letter in term if found.get(letter, 1) == 1}
        return found

    def check(self, shapes: Sequence[Shape]) -> None:
        lengths = self.lengths(shapes)
        for number, (term, shape) in enumerate(zip(self.terms, shapes, strict=True)):
            for axis, (letter, n) in enumerate(zip(term, shape, strict=True)):
                if n != (expected := shape[term.index(letter)]) or n not in (1, expected := lengths[letter]):
                    raise ValueError(f"operands[{number}] has shape {shape}; expected {expected} along axis {axis}")


@functools.lru_cache(REMEMBERED)
def parse(subscripts: str, ranks: tuple[int, ...]) -> Equation:
    """The equation of `subscripts`, for operands with these numbers of axes."""

    def refuse(expected: str) -> ValueError:
        return ValueError(f"subscripts is {subscripts!r}; expected {expected}")

    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    terms = inputs.split(",")
    if not all(set(term.replace("...", "", 1)) <= set(LETTERS) for term in (*terms, output)):
        raise refuse("terms of letters, each with at most one '...', parted by commas, and at most one '->'")
    if len(terms) != len(ranks):
        raise refuse(f"a term for each of the {len(ranks)} operands")
    covered = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]
    for number, (term, count) in enumerate(zip(terms, covered, strict=True)):
        if count < 0 or (count and "..." not in term):
            raise refuse(f"a letter for each of the {ranks[number]} axes of operands[{number}], or '...' for some")
    spare = "".join(letter for letter in LETTERS if letter not in subscripts)[: max(covered)]
    if len(spare) < max(covered):
        raise refuse(f"at most {len(LETTERS)} different axes")
    if not arrow:
        output = "..." + "".join(letter for letter in LETTERS if inputs.count(letter) == 1)
    elif spare and "..." not in output:
        raise refuse("'...' in the result, for the axes that it stands for in the operands")
    if any(output.count(letter) > 1 or letter not in inputs for letter in output.replace("...", "")):
        raise refuse("a result whose letters all differ, and all belong to an operand")
    spelled = (term.replace("...", spare[len(spare) - count :]) for term, count in zip(terms, covered, strict=True))
    return Equation(tuple(spelled), output.replace("...", spare))


def relabelled(x: AnyArray, term: str, wanted: str) -> AnyArray:
    """A view with an axis for each letter that is `wanted`.

    A letter that `term` repeats gives the diagonal of its axes, and one that `term` lacks an axis of length 1.
    """
    shape = tuple(x.shape[term.index(letter)] if letter in term else 1 for letter in wanted)
    strides = (sum(stride for own, stride in zip(term, x.strides, strict=True) if own == letter) for letter in wanted)
    return x._derive(0, shape, tuple(strides), x.dtype)


@functools.lru_cache(REMEMBERED)
def contraction_order(equation: Equation, shapes: tuple[Shape, ...]) -> tuple[tuple[int, int], ...]:
    """The places of the pair that each step takes from the list of operands, to whose end it adds their product."""
    if len(shapes) <= 2:
        return ((0, 1),) * (len(shapes) - 1)
    search = "optimal" if len(shapes) <= _MOST_SEARCHED else "greedy", 2**62  # with no limit on an intermediate
    path = np.einsum_path(str(equation), *(np.broadcast_to(0, shape) for shape in shapes), optimize=search)[0]
    pairs, count = [], len(shapes)
    for step in path[1:]:  # one may have more operands than two, which are then folded from the last
        *rest, last = sorted(step)
        for place in reversed(rest):
            pairs.append((place, last))
            count -= 1
            last = count - 1
    return tuple(pairs)
