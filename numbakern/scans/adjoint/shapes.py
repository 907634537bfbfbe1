"""How the five ops' arguments fit the recurrence's four axes. These take views and NumPy arrays alike."""

from typing import Any

from numbakern.scans.recurrent.problem import Inputs, State


def split_operands(operands: tuple[Any, ...]) -> tuple[Any, Inputs, State, State, Any]:
    """`dy`, the inputs, the initial state, the final state's cotangent, and `cu_seqlens`."""
    end, parts = 1 + len(Inputs._fields), len(State._fields)
    states = State(*operands[end : end + parts]), State(*operands[end + parts : -1])
    return operands[0], Inputs(*operands[1:end]), *states, operands[-1]


def inputs_on_four_axes(inputs: Inputs) -> Inputs:
    """With an axis of 1 wherever an input repeats."""

    def widen(name: str, x: Any) -> Any:
        if x is None or x.ndim == 4:
            return x
        if x.ndim == 1:
            return x[None, None, :, None]
        return x[:, :, None] if name in ("q", "k") else x[..., None]

    return Inputs._make(map(widen, Inputs._fields, inputs))


def state_on_four_axes(state: State, transposed: bool) -> State:
    """`transposed` says that the op keeps its matrix as keys by values."""
    matrix, phase, last_k, last_v = state
    return State(
        matrix.swapaxes(2, 3) if transposed and matrix is not None else matrix,
        None if phase is None else phase[:, :, None],
        None if last_k is None else last_k[:, :, None],
        None if last_v is None else last_v[..., None],
    )


def repeats(full: tuple[int, ...], own: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """`full`, (B, T, H, X), with its heads split by group, and the axes of that to sum over to get the shape `own`."""
    shape = (*full[:2], own[2], full[2] // max(own[2], 1), full[3])
    return shape, (*(axis for axis in (0, 1) if own[axis] != full[axis]), 3)
