"""`route`, `grouped_linear` and `moe` in plain NumPy. Only the experts that have rows are read."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numbakern.arrays.topk.op import best_positions
from numbakern.base import dtypes
from numbakern.base.activations import Activation
from numbakern.base.dtypes import DType
from numbakern.gemm.dense.reference import product

Values = NDArray[Any]
Matrices = Callable[[int], Values]
"""It gives one expert's dense weight."""


def route(logits: Values, k: int, sigmoid: bool, normalize: bool) -> tuple[Values, Values]:
    """For (tokens, experts) logits."""
    experts = best_positions(logits, k, largest=True)
    computed = dtypes.computed_as(logits.dtype)
    scores = np.take_along_axis(logits, experts, 1).astype(computed)
    with np.errstate(all="ignore"):
        if sigmoid:
            scores = np.minimum(scores, 0) - np.log1p(np.exp(-np.abs(scores)))
        top = scores[:, :1] if normalize or not sigmoid else 0
        weights = np.exp(scores - top)
        if normalize:
            weights /= weights.sum(1, keepdims=True)
        elif k and not sigmoid:
            shifted = np.subtract(logits, top, dtype=computed)
            weights /= np.exp(shifted, out=shifted).sum(1, keepdims=True)
    return weights, experts


def spans(offsets: Values) -> Iterator[tuple[int, slice]]:
    """Each expert that has rows, and those rows."""
    for expert in np.flatnonzero(offsets[1:] > offsets[:-1]):
        yield int(expert), slice(int(offsets[expert]), int(offsets[expert + 1]))


def grouped_linear(
    x: Values, weight: Matrices, offsets: Values, bias: Values | None, columns: int, dtype: DType, **epilogue: Any
) -> Values:
    """`bias` is (experts, N)."""
    y = np.zeros((len(x), columns), dtype)
    for expert, rows in spans(offsets):
        y[rows] = product(x[rows], weight(expert).T, dtype, bias=None if bias is None else bias[expert], **epilogue)
    return y


def weight_gradient(dy: Values, x: Values, offsets: Values, dtype: DType) -> Values:
    dweight = np.zeros((len(offsets) - 1, dy.shape[1], x.shape[1]), dtype)
    for expert, rows in spans(offsets):
        dweight[expert] = product(dy[rows].T, x[rows], dtype)
    return dweight


def sort(choices: Values, experts: int) -> tuple[Values, Values]:
    """The first row of each expert, and the pair of each row. Skipped pairs come last."""
    keys = np.where(choices < 0, experts, choices.astype(np.int32)).ravel().astype(np.int16)
    pairs = np.argsort(keys, kind="stable")
    return np.searchsorted(keys[pairs], np.arange(experts + 1)), pairs


def moe(
    x: Values,
    gate_up: Matrices,
    down: Matrices,
    weights: Values,
    choices: Values,
    experts: int,
    dtype: DType,
    activation: Activation | None,
) -> Values:
    """For (tokens, H) `x`. It adds up in the type that `dtype` is computed in, and rounds nothing on the way."""
    offsets, pairs = sort(choices, experts)
    y = np.zeros(x.shape, dtypes.computed_as(dtype))
    for expert, rows in spans(offsets):
        tokens, slots = np.divmod(pairs[rows], choices.shape[1])
        hidden = product(x[tokens], gate_up(expert).T, y.dtype, activation=activation, glu=True)
        z = product(hidden, down(expert).T, y.dtype)
        z *= weights[tokens, slots, None].astype(y.dtype)
        if (tokens[1:] == tokens[:-1]).any():  # a token has chosen this expert twice
            np.add.at(y, tokens, z)
        else:
            y[tokens] += z
    return y
