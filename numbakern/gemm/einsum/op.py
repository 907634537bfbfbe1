"""`einsum`: its checks, and its definition in NumPy."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.base.precision import as_precision
from numbakern.call.declaration import Lengths, declare
from numbakern.call.op import Op
from numbakern.call.program import Program
from numbakern.call.split import Block, Split
from numbakern.call.view import Spec, View
from numbakern.gemm.einsum.lowering import lower_einsum
from numbakern.gemm.einsum.subscripts import Equation, contraction_order, parse


def _equation(subscripts: str, arrays: Any) -> Equation:
    return parse(subscripts, tuple(x.ndim for x in arrays))


def _shape(operands: list[Lengths], *, subscripts: str) -> Lengths:
    equation = parse(subscripts, tuple(map(len, operands)))
    return tuple(map(equation.lengths(operands).get, equation.output))


@declare(_shape, autocast=("operands",))
def einsum(subscripts: str, *operands: Any, precision: str = "highest", out: Any = None, stream: Any = None) -> Any:
    """`np.einsum`, as matrix products: with ellipses, repeated letters, broadcasting and any number of operands.

    The operands are contracted in pairs, in the order that takes the least work. The result is a new array of their
    promoted dtype. Half types add up in float32, and so are their intermediates. `precision` is that of `matmul`.

    >>> nk.einsum("ij,ij->i", np.eye(2), [[1.0, 2.0], [3.0, 4.0]])
    array([1., 4.])
    """
    if not isinstance(subscripts, str):
        raise TypeError(f"subscripts is {type(subscripts).__name__}; expected a string, such as 'ij,jk->ik'")
    if not operands:
        raise ValueError("operands is empty; expected at least one array")
    # A plan sees no addresses, so it is told which operands are one array. Their product may be symmetric.
    identities = list(map(id, operands))
    settings = {"subscripts": subscripts, "precision": as_precision(precision), "wide": False}
    return _EINSUM(*operands, out=out, stream=stream, firsts=tuple(map(identities.index, identities)), **settings)


def _result_dtype(arrays: Any, wide: bool) -> DType:
    """With `wide` it is not rounded to a half type, as the blocks of a streamed call need."""
    dtype = dtypes.promote(*(x.dtype for x in arrays))
    return dtypes.computed_as(dtype) if wide else dtype


def _check(*views: View, subscripts: str, wide: bool, **_: Any) -> Spec:
    for number, view in enumerate(views):
        dtypes.require_dtype(f"operands[{number}]", view.dtype, dtypes.NUMBERS)
    shapes = [view.shape for view in views]
    _equation(subscripts, views).check(shapes)
    return Spec(_shape(shapes, subscripts=subscripts), _result_dtype(views, wide))


def _reference(*arrays: NDArray[Any], subscripts: str, **_: Any) -> Any:
    equation, dtype = _equation(subscripts, arrays), _result_dtype(arrays, wide=True)
    # Where one operand has every letter, no element is used twice, and NumPy's plain loops are the quickest.
    plain = any(set(term) == set("".join(equation.terms)) for term in equation.terms) and len(arrays) <= 3
    path = not plain and ["einsum_path", *contraction_order(equation, tuple(x.shape for x in arrays))]
    return np.einsum(str(equation), *(x.astype(dtype, copy=False) for x in arrays), optimize=path)


def _lower(program: Program, y: View, *views: View, subscripts: str, firsts: tuple[int, ...], **settings: Any) -> None:
    lower_einsum(program, y, [views[first] for first in firsts], _equation(subscripts, views), settings["precision"])


def _split(*views: View, **settings: Any) -> Split:
    """Each letter is a loop. Along one that is summed, each block's result is added to a running one."""
    equation = _equation(settings["subscripts"], views)
    lengths = equation.lengths([view.shape for view in views])
    loops, apart = {letter: loop for loop, letter in enumerate(lengths)}, {"firsts": tuple(range(len(views)))}

    def step(block: Block, total: Any, *arrays: Any) -> tuple[list[Any], Any]:
        part = _EINSUM(*arrays, **settings | apart | {"wide": True})
        total = part if total is None else total + part
        return [total if block.last else None], total

    *operands, result = ([loops[letter] for letter in term] for term in (*equation.terms, equation.output))
    carried = [loop for letter, loop in loops.items() if letter not in equation.output]
    return Split(tuple(lengths.values()), operands, [result], carried, step, settings=lambda shape: apart)


_EINSUM = Op("einsum", ("operands[]",), _check, _reference, _lower, split=_split)
