"""What the NumPy references of the sequence ops share: the loop over tokens, padding, and Mamba's gates."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numbakern.base import dtypes
from numbakern.base.activations import activate
from numbakern.base.dtypes import DType
from numbakern.runtime.strides import Shape

Values = NDArray[Any]


def unpadded(cu_seqlens: Values | None, *arrays: Values | None) -> list[Any]:
    """The (B, T, ...) arrays without the tokens after the end of `cu_seqlens`. None stays None."""
    return [x if x is None or cu_seqlens is None else x[:, : cu_seqlens[-1]] for x in arrays]


def padded(x: Values, length: int) -> Values:
    """The reverse of `unpadded`, with zeros."""
    return x if x.shape[1] == length else np.pad(x, [(0, 0), (0, length - x.shape[1]), *[(0, 0)] * (x.ndim - 2)])


def zero_padding(y: Values, cu_seqlens: Values | None) -> Values:
    return padded(unpadded(cu_seqlens, y)[0], y.shape[1])


def widened(dtype: DType, *arrays: Values | None) -> list[Any]:
    """The arrays in the type that results of `dtype` are computed in. None stays None."""
    return [None if array is None else np.asarray(array).astype(dtypes.computed_as(dtype)) for array in arrays]


def starting_state(initial_state: Values | None, y: Values, row: Shape, cu_seqlens: Values | None) -> Values:
    """A copy of the initial state in the dtype of `y`, or zeros."""
    if initial_state is not None:
        return np.array(initial_state, y.dtype)
    return np.zeros((len(y) if cu_seqlens is None else len(cu_seqlens) - 1, *row), y.dtype)


def sequence_ranges(cu_seqlens: Values | None, length: int) -> list[tuple[slice, int, int]]:
    """The rows of the state that run together, with their first token and the end of their tokens."""
    if cu_seqlens is None:
        return [(slice(None), 0, length)]
    return [(slice(i, i + 1), start, end) for i, (start, end) in enumerate(itertools.pairwise(cu_seqlens.tolist()))]


def run_steps(
    step: Callable[..., Values],
    y: Values,
    states: Sequence[Values],
    inputs: Sequence[Values | None],
    cu_seqlens: Values | None,
) -> None:
    """Fill `y`, one token at a time, with `step(*states, *inputs at that token)`, which updates the states in place.

    `y` and the inputs are (B, T, ...). `step` sees them without T, and a packed sequence as a batch of one.
    """
    y[...] = 0
    for rows, start, end in sequence_ranges(cu_seqlens, y.shape[1]):
        current = [state[rows] for state in states]
        for t in range(start, end):
            y[:, t] = step(*current, *(None if x is None else x[:, t] for x in inputs))


def run_steps_backward(
    step: Callable[..., Values], y: Values, states: Sequence[Values], inputs: Sequence[Values], cu_seqlens: Any
) -> None:
    """`run_steps`, from each sequence's last token to its first."""
    if cu_seqlens is not None:
        states, cu_seqlens = [state[::-1] for state in states], y.shape[1] - cu_seqlens[::-1].astype(dtypes.INT64)
    run_steps(step, y[:, ::-1], states, [x[:, ::-1] for x in inputs], cu_seqlens)


def spread_groups(projection: Values, members: int) -> Values:
    """One token's B or C, (B, N) or (B, G, N), with a row for each head or channel."""
    groups = projection if projection.ndim == 3 else projection[:, None]
    return np.repeat(groups, members // max(groups.shape[1], 1), axis=1)


def step_sizes(dt: Values, dt_bias: Values | None, dt_softplus: bool) -> Values:
    """The step size Δ = softplus(dt + dt_bias)."""
    biased = dt if dt_bias is None else dt + dt_bias
    return np.logaddexp(biased, 0) if dt_softplus else biased


def gated_output(y: Values, x: Values, D: Values | None, z: Values | None) -> Values:
    """`(y + D x) silu(z)`, where `D` lies along the third axis."""
    if D is not None:
        y = y + D.reshape(-1, *[1] * (x.ndim - 3)) * x
    return y if z is None else y * activate("silu", z)
