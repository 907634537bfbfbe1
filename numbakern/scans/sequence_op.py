"""What the sequence ops share on the host: the checks of their arguments, their state, and their references' loops.

An op's last operands are the arrays of its initial state and `cu_seqlens`, and one of its settings is `return_state`.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numbakern.base import dtypes
from numbakern.base.activations import activate
from numbakern.base.dtypes import DType
from numbakern.call import copies
from numbakern.call.declaration import Function, Lengths, ShapeRule, declare, second_result_if
from numbakern.call.op import Op
from numbakern.call.program import Program
from numbakern.call.view import Spec, View
from numbakern.runtime.strides import Shape
from numbakern.scans.slots import Slots, check_state_indices
from numbakern.scans.varlen import check_cu_seqlens, count_sequences, make_varlen, record_padding

Values = NDArray[Any]
_BLOCK, _FEWEST_STEPS = 1 << 15, 16


def sequence_op(name: str, operands: tuple[str, ...], check: Any, reference: Any, lower: Any) -> Op:
    """An op whose first operand is (B, T, ...). A bad `cu_seqlens` gives one error on the host and on the device."""

    def check_values(x: Any, *others: Any, **_: Any) -> None:
        if isinstance(others[-1], np.ndarray):
            check_cu_seqlens(name, others[-1].astype(np.int64), x.shape[1])

    def lower_with_check(program: Program, result: Any, x: View, *others: Any, **settings: Any) -> None:
        sizes = _sizes(result)
        if any(sizes):
            lower(program, result, x, *others, **settings)
        if not (x.size and sizes[0]):  # there may be no kernel, which would check `cu_seqlens`
            record_padding(program, make_varlen(program, 1, x.shape[1], others[-1]))

    checks: dict[str, Any] = {"check_values": check_values, "sees_shapes": True, "checks_when_empty": True}
    return Op(name, operands, check, reference, lower_with_check, **checks)


class StatefulOp:
    """A sequence op, whose state is given and returned by value, or else updated in place in slots.

    `tokens` names the operands before the state, and `parts` is the named tuple of a state that has several arrays.
    `check`, `reference` and `lower` are those of the call by value. On slots, `lower` gets no state, but `slots=`.
    """

    def __init__(
        self, name: str, tokens: tuple[str, ...], check: Any, reference: Any, lower: Any, parts: Any = None
    ) -> None:
        self._parts, self._count, self._names = parts, len(tokens), state_names("state", parts)
        initial = (f"{part}?" for part in state_names("initial_state", parts))
        self._by_value = sequence_op(name, (*tokens, *initial, "cu_seqlens?"), check, reference, lower)
        self._on_slots = Op(
            name,
            (*tokens, *self._names, "cu_seqlens?", "state_indices?"),
            self._check,
            self._reference,
            self._lower,
            updates=self._names,
            check_values=self._check_values,
            sees_shapes=True,
            checks_when_empty=True,
        )

    def __call__(
        self, tokens: tuple[Any, ...], keywords: tuple[Any, ...], out: Any, stream: Any, **settings: Any
    ) -> Any:
        """`keywords` are those that every sequence op has, in the order of its signature."""
        initial_state, return_state, cu_seqlens, state, state_indices = keywords
        if state is None:
            if state_indices is not None:
                raise ValueError("state_indices is given without state; expected the slots that it names")
            operands = (*tokens, *state_parts(initial_state, self._parts, "initial_state"), cu_seqlens)
            return self._by_value.apply(
                operands, (*settings.items(), ("return_state", bool(return_state))), out, stream
            )
        if initial_state is not None or return_state:
            name = "return_state" if initial_state is None else "initial_state"
            raise ValueError(f"{name} is given with state; expected only one of them, as state is updated in place")
        operands = (*tokens, *state_parts(state, self._parts, "state"), cu_seqlens, state_indices)
        return self._on_slots.apply(operands, tuple(settings.items()), out, stream)

    def _split(self, operands: tuple[Any, ...]) -> tuple[tuple[Any, ...], tuple[Any, ...], Any, Any]:
        """The operands on slots: those before the state, its pools, `cu_seqlens` and `state_indices`."""
        return operands[: self._count], operands[self._count : -2], operands[-2], operands[-1]

    def _check(self, *operands: Any, **settings: Any) -> Spec:
        tokens, pools, cu_seqlens, indices = self._split(operands)
        y: Spec
        y, state = self._by_value.check(*tokens, *[None] * len(pools), cu_seqlens, **settings, return_state=True)
        specs = state_parts(state, self._parts, "state")
        rows = specs[0].shape[:1]
        if indices is not None:
            if indices.size:  # an empty list is read as floats
                dtypes.require_dtype("state_indices", indices.dtype, dtypes.INTEGERS)
            if indices.shape != rows:
                raise ValueError(f"state_indices has shape {indices.shape}; expected {rows}, one for each sequence")
            rows = pools[0].shape[:1] if pools[0].ndim == len(specs[0].shape) else rows
        for name, pool, spec in zip(self._names, pools, specs, strict=True):
            check_shape(name, pool, (*rows, *spec.shape[1:]))
        if rows[0] >= 2**31:
            raise ValueError(f"{self._names[0]} has {rows[0]} slots; expected fewer than 2³¹")
        return y

    def _check_values(self, *operands: Any, **_: Any) -> None:
        pools, indices = self._split(operands)[1::2]
        self._by_value.check_host_values(operands[:-1], {})
        if isinstance(indices, np.ndarray):
            check_state_indices(self._on_slots.name, indices.astype(np.int64), pools[0].shape[0])

    def _reference(self, *operands: Any, **settings: Any) -> Values:
        tokens, pools, cu_seqlens, indices = self._split(operands)
        batch, length = tokens[0].shape[:2]
        slots = np.arange(len(pools[0])) if indices is None else indices.astype(np.int64)
        lengths = np.full(batch, length) if cu_seqlens is None else np.diff(cu_seqlens.astype(np.int64))
        initial = [pool[slots] if len(pool) else None for pool in pools]
        y: Values
        y, final = self._by_value.reference(*tokens, *initial, cu_seqlens, **settings, return_state=True)
        for pool, states in zip(pools, state_parts(final, self._parts, "state"), strict=True):
            for sequence in np.flatnonzero((slots >= 0) & (lengths > 0)):
                pool[slots[sequence]] = states[sequence]
        skipped = slots < 0
        y[skipped if cu_seqlens is None else (0, np.flatnonzero(np.repeat(skipped, lengths)))] = 0
        return y

    def _lower(self, program: Program, y: View, *operands: Any, **settings: Any) -> None:
        tokens, pools, cu_seqlens, indices = self._split(operands)
        slots, lower = Slots(program, y, pools, indices, cu_seqlens), self._by_value.lower
        if all(view.size for view in (y, *pools)):
            lower(program, y, *tokens, *[None] * len(pools), cu_seqlens, **settings, return_state=False, slots=slots)
        else:
            with slots.gathered(*pools) as (initial, final):
                state = final[0] if self._parts is None else self._parts(*final)
                lower(program, (y, state), *tokens, *initial, cu_seqlens, **settings, return_state=True)
            slots.zero_skipped()


def state_parts(state: Any, parts: Any, name: str = "initial_state") -> Sequence[Any]:
    """The arrays of a state, or a None for each. `parts` is its named tuple, if it has several."""
    if parts is None:
        return (state,)
    if state is not None and not (isinstance(state, tuple | list) and len(state) == len(parts._fields)):
        raise TypeError(f"{name} is {type(state).__name__}; expected a tuple ({', '.join(parts._fields)})")
    return state or (None,) * len(parts._fields)


def state_names(parameter: str, parts: Any) -> tuple[str, ...]:
    """What errors call the arrays of a state."""
    return (parameter,) if parts is None else tuple(f"{parameter}.{field}" for field in parts._fields)


def declare_stateful(shape: ShapeRule, parts: Any = None) -> Callable[[Function], Function]:
    """`declare`, for the public function of a `StatefulOp`."""
    return declare(shape, structure=second_result_if("return_state", parts), state=state_names("state", parts))


def _sizes(tree: Any) -> list[int]:
    return (
        [size for branch in tree for size in _sizes(branch)] if isinstance(tree, tuple) else [tree.size] if tree else []
    )


def check_axes(name: str, view: View, axes: str) -> Shape:
    """The shape of a float array whose axes are named, as in `"B, T, H"`."""
    dtypes.require_dtype(name, view.dtype, dtypes.FLOATS)
    if view.ndim != len(axes.split(",")):
        raise ValueError(f"{name} has shape {view.shape}; expected ({axes})")
    return view.shape


def check_shape(name: str, view: View | None, *shapes: Shape) -> None:
    """An array, unless it is None, must be of floats and have one of `shapes`."""
    if view is not None:
        dtypes.require_dtype(name, view.dtype, dtypes.FLOATS)
        if view.shape not in shapes:
            expected = " or ".join(map(str, dict.fromkeys(shapes)))
            raise ValueError(f"{name} has shape {view.shape}; expected {expected}")


def check_state(
    y: Spec, row: Shape, initial_state: View | None, cu_seqlens: View | None, name: str = "initial_state"
) -> Spec:
    """The state that goes with the result `y`, which is (B, T, ...). `row` is its shape for one sequence."""
    shape = (count_sequences(y.shape[0], cu_seqlens), *row)
    if not shape[0] and y.shape[0] and y.shape[1]:
        raise ValueError(f"cu_seqlens has one entry; expected at least two, for {y.shape[1]} tokens")
    check_shape(name, initial_state, shape)
    return Spec(shape, dtypes.computed_as(y.dtype))


def with_state(y: Any, state: Any, return_state: bool) -> Any:
    """An op's result, whether of specs or of arrays."""
    return (y, state) if return_state else y


def result_shapes(y: Lengths, cu_seqlens: Lengths | None, *rows: Lengths) -> list[Lengths]:
    """For a shape rule: the shape of `y`, then that of each part of the state, from its shape for one sequence."""
    count = y[0] if cu_seqlens is None else cu_seqlens[0] - 1
    return [y, *((count, *row) for row in rows)]


def split_result(result: Any, return_state: bool) -> tuple[View, Any]:
    """The reverse of `with_state`. The state is None if it is not wanted."""
    return result if return_state else (result, None)


def packed_as(program: Program, dtype: DType | None, *views: View | None) -> list[Any]:
    """Contiguous views in `dtype`, or each in its own. None stays None."""
    return [view and copies.contiguous(program, view, dtype) for view in views]


def record_no_tokens(program: Program, results: Iterable[View | None], target: View | None, state: View | None) -> None:
    """What a pass gives when nothing touches its `state`, or the state's gradient: that in `target`, and else zeros."""
    for view in filter(None, results):
        copies.fill(program, view)
    if target is not None and state is not None:
        copies.copy(program, target, state)


# The arguments that the three Mamba scans share


def check_projections(x: View, B: View, C: View, members: str) -> tuple[int, int]:
    """The groups G and the state size N of B and C, which are (B, T, N) or (B, T, G, N).

    The groups share out the third axis of `x`, whose entries are called `members`.
    """
    check_axes("B", B, "B, T, N" if B.ndim == 3 else "B, T, G, N")
    check_shape("B", B, (*x.shape[:2], *B.shape[2:]))
    check_shape("C", C, B.shape)
    groups = B.shape[2] if B.ndim == 4 else 1
    if x.shape[2] % groups if groups else x.shape[2]:
        raise ValueError(f"B has shape {B.shape}; expected groups that divide the {x.shape[2]} {members} of x")
    return groups, B.shape[-1]


def check_gates(x: View, dt: View, D: View | None, z: View | None, dt_bias: View | None) -> None:
    """`dt` has the first three axes of `x`; `D` and `dt_bias` have its third; `z` has them all."""
    check_shape("dt", dt, x.shape[:3])
    check_shape("D", D, x.shape[2:3])
    check_shape("dt_bias", dt_bias, x.shape[2:3])
    check_shape("z", z, x.shape)


def grouped(projection: View) -> View:
    """B or C as (B, T, G, N)."""
    return projection if projection.ndim == 4 else projection[:, :, None]


# What the NumPy references share: the loop over tokens, padding, and Mamba's gates


def blocks(shape: Shape, axis: int, size: int = _BLOCK) -> Iterator[tuple[slice, ...]]:
    """Cuts an array into pieces that stay in the CPU's cache. Neighbours along `axis` come one after another."""
    room = [size // _FEWEST_STEPS if other > axis else size for other in range(len(shape))]
    extents = [
        max(room[i] // max(math.prod(shape[i + 1 :]), 1), _FEWEST_STEPS if i == axis else 1) for i in range(len(shape))
    ]
    cuts = [[slice(i, i + extent) for i in range(0, n, extent)] for n, extent in zip(shape, extents, strict=True)]
    for *others, steps in itertools.product(*cuts[:axis], *cuts[axis + 1 :], cuts[axis]):
        yield (*others[:axis], steps, *others[axis:])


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


def step_sizes(
    dt: Values, dt_bias: Values | None, dt_softplus: bool, dt_limit: tuple[float, float] | None = None
) -> Values:
    """The step size Δ = clip(softplus(dt + dt_bias), *dt_limit)."""
    biased = dt if dt_bias is None else dt + dt_bias
    delta = np.logaddexp(biased, 0) if dt_softplus else biased
    return delta if dt_limit is None else np.clip(delta, *dt_limit)


def gated_output(y: Values, x: Values, D: Values | None, z: Values | None) -> Values:
    """`(y + D x) silu(z)`, where `D` lies along the third axis."""
    if D is not None:
        y = y + D.reshape(-1, *[1] * (x.ndim - 3)) * x
    return y if z is None else y * activate("silu", z)
