"""The gradient of `einsum`: for each operand, another `einsum` of the cotangent and the other operands' conjugates."""

from typing import Any

import numpy as np

from numbakern.call.creation import resident, zeros
from numbakern.call.gradient import RESULTS, Backward, Rule
from numbakern.gemm.einsum.op import einsum
from numbakern.gemm.einsum.subscripts import Equation, parse, relabelled


def _einsum(step: Backward) -> dict[str, Any]:
    dy, *operands = resident(step.cotangent, *step.arguments["operands"])
    terms, output = parse(step.arguments["subscripts"], tuple(x.ndim for x in operands))
    conjugates, gradients = [np.conjugate(x) if x.dtype.kind == "c" else x for x in operands], []
    for own, (x, term) in enumerate(zip(operands, terms, strict=True)):
        others = (output, *terms[:own], *terms[own + 1 :])
        # Along a letter that no other array has the gradient is constant, and off a diagonal it is zero.
        letters = "".join(dict.fromkeys(term))
        known = "".join(c for c in letters if c in "".join(others) and x.shape[term.index(c)] != 1)
        factors = dy, *conjugates[:own], *conjugates[own + 1 :]
        gradient = einsum(str(Equation(others, known)), *factors, precision=step.arguments["precision"])
        if letters == term and gradient.size == x.size:
            gradients.append(gradient.reshape(x.shape))
        else:
            gradients.append(zeros(x.shape, gradient.dtype, device=x.device))
            relabelled(gradients[-1], term, letters)[...] = relabelled(gradient, known, letters)
    return {"operands": tuple(gradients)}


RULES = (Rule(einsum, ("operands",), _einsum, unread=RESULTS, tuples=("operands",)),)
