"""The recurrence's gradients in NumPy: each step of the definition, undone in turn.

The first functions fit the five ops' arguments to the recurrence's four axes. They take views and NumPy arrays alike.
"""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from numbakern.base.activations import DERIVATIVES, activate
from numbakern.scans.linear_attention.problem import Inputs, State, UpdateRule, outer
from numbakern.scans.sequence_op import Values, sequence_ranges, step_sizes, widened

_INTERVAL = 64
"""The tokens from one checkpoint to the next."""


def split_operands(operands: tuple[Any, ...]) -> tuple[Any, Inputs, State, State, Any]:
    """`dy`, the inputs, the initial state, the final state's cotangent, and `cu_seqlens`."""
    end, parts = 1 + len(Inputs._fields), len(State._fields)
    states = State(*operands[end : end + parts]), State(*operands[end + parts : -1])
    return operands[0], Inputs(*operands[1:end]), *states, operands[-1]


def inputs_on_four_axes(inputs: Inputs) -> Inputs:
    """The inputs with an axis of 1 wherever one repeats."""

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


def repeats(full: tuple[int, ...], given: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """`full`, (B, T, H, X), with its heads split by group, and the axes to sum over to get the shape `given`."""
    shape = (*full[:2], given[2], full[2] // max(given[2], 1), full[3])
    return shape, (*(axis for axis in (0, 1) if given[axis] != full[axis]), 3)


class _Carried(NamedTuple):
    """A state or its gradient, with leading axes of sequences and heads."""

    matrix: Values
    phase: Values
    last_k: Values
    last_v: Values


class _Definition(NamedTuple):
    """Its methods take one token `x`, which has a row for each head. An absent input is 0, or 1 if it is a factor."""

    rule: UpdateRule
    scale: float
    softplus: bool
    rotates: bool

    def forward(self, old: _Carried, x: Any) -> tuple[_Carried, tuple[Values, ...]]:
        """The next state, and what was found on the way."""
        delta = step_sizes(x.dt, x.dt_bias, self.softplus)
        phase = (old.phase + x.angles * delta) % math.tau
        q, k, decay = _rotated(x.q, phase), _rotated(x.k, phase), np.exp(x.log_decay * delta)[..., None, :]
        before = old.matrix + outer((1 - x.beta) * delta * old.last_v, old.last_k) if self.rotates else old.matrix
        decayed = before * decay
        v_new = x.v - np.matvec(decayed, k) if self.rule == "delta" else x.v
        matrix = decayed + outer(x.beta * delta * v_new, k)
        if self.rule == "rwkv":
            matrix += outer(np.matvec(before, x.a), x.b)
        return _Carried(matrix, phase, k, x.v), (delta, q, decay, decayed, v_new)

    def backward(self, old: _Carried, x: Any, dy: Values, later: _Carried) -> tuple[_Carried, dict[str, Values]]:
        """The gradients of `old` and of `x`, given that of the next state."""
        (matrix, phase, k, _), (delta, q, decay, decayed, v_new) = self.forward(old, x)
        d: dict[str, Values] = {}
        if x.z is not None:
            y = self.scale * np.matvec(matrix, q) + x.D * x.v
            d["z"], dy = dy * y * DERIVATIVES["silu"](x.z), dy * activate("silu", x.z)
        d["D"] = _dot(dy, x.v)
        dq, dh = self.scale * np.vecmat(dy, matrix), later.matrix + outer(self.scale * dy, q)

        weight, dh_k = x.beta * delta, np.matvec(dh, k)
        dweight, dk = _dot(dh_k, v_new), weight * np.vecmat(v_new, dh) + later.last_k
        d["v"] = weight * dh_k + x.D * dy + later.last_v
        if self.rule == "delta":
            dk, dh = dk - np.vecmat(weight * dh_k, decayed), dh - outer(weight * dh_k, k)
        dg = (dh * decayed).sum(-2) if x.log_decay.shape[-1] != 1 else (dh * decayed).sum((-2, -1))[..., None]
        earlier = dh * decay
        if self.rule == "rwkv":
            du = np.matvec(dh, x.b)
            d["a"], d["b"] = np.vecmat(du, old.matrix), np.vecmat(np.matvec(old.matrix, x.a), dh)
            earlier += outer(du, x.a)

        carry, carried = (1 - x.beta) * delta * self.rotates, np.matvec(earlier, old.last_k)
        dcarry = _dot(carried, old.last_v) * self.rotates
        dphase = later.phase + _dphase(q, dq, phase.shape[-1]) + _dphase(k, dk, phase.shape[-1])
        d["q"], d["k"], d["angles"] = _rotated(dq, -phase), _rotated(dk, -phase), dphase * delta
        d["log_decay"], d["beta"] = dg * delta, (dweight - dcarry) * delta
        ddelta = _dot(dg, np.where(dg == 0, 0, x.log_decay)) + _dot(dphase, x.angles)
        ddelta += dweight * x.beta + dcarry * (1 - x.beta)
        d["dt"] = d["dt_bias"] = ddelta * _sigmoid(x.dt + x.dt_bias) if self.softplus else ddelta
        return _Carried(earlier, dphase, carry * np.vecmat(old.last_v, earlier), carry * carried), d


def _dot(first: Values, second: Values) -> Values:
    return (first * second).sum(-1, keepdims=True)


def _sigmoid(x: Values) -> Values:
    return 1 / (1 + np.exp(-x))


def _rotated(keys: Values, phase: Values) -> Values:
    result, end = keys.copy(), 2 * phase.shape[-1]
    rotated = (keys[..., 0:end:2] + 1j * keys[..., 1:end:2]) * np.exp(1j * phase)
    result[..., 0:end:2], result[..., 1:end:2] = rotated.real, rotated.imag
    return result


def _dphase(keys: Values, gradient: Values, pairs: int) -> Values:
    """The gradient of the angle by which each pair of `keys` has been rotated."""
    even, odd = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
    return keys[..., even] * gradient[..., odd] - keys[..., odd] * gradient[..., even]


def _for_each_head(given: Any, dy: Values) -> dict[str, Any]:
    def spread(name: str, x: Values | None) -> Values | None:
        if x is None and name in ("z", "a", "b"):
            return None
        if x is None:
            x = np.full((1, 1, 1, int(name != "angles")), name in ("dt", "beta"), dy.dtype)
        x = np.repeat(x, dy.shape[2] // max(x.shape[2], 1), axis=2)
        return np.broadcast_to(x, (*dy.shape[:3], x.shape[3]))

    return {name: spread(name, x) for name, x in given._asdict().items()}


def _filled(state: Any, shapes: list[tuple[int, ...]], dtype: Any) -> _Carried:
    pairs = zip(state, shapes, strict=True)
    return _Carried(*(np.zeros(shape, dtype) if x is None else x.astype(dtype).reshape(shape) for x, shape in pairs))


def reference_gradients(
    *operands: Any, rule: UpdateRule, scale: float, softplus: bool, transposed: bool
) -> tuple[Inputs, State]:
    dy, given, initial, dfinal, cu_seqlens = split_operands(operands)
    arrays: tuple[Any, ...] = inputs_on_four_axes(given)
    dy, *rest = widened(dy.dtype, dy, *arrays)
    narrow = Inputs(*rest)
    inputs, definition = _for_each_head(narrow, dy), _Definition(rule, scale, softplus, given.angles is not None)
    grads = {name: np.zeros(x.shape, dy.dtype) for name, x in inputs.items() if getattr(given, name) is not None}

    (batch, length, heads, values), keys = dy.shape, narrow.k.shape[3]
    rows = (batch if cu_seqlens is None else len(cu_seqlens) - 1, heads)
    shapes = [(*rows, values, keys), (*rows, inputs["angles"].shape[3]), (*rows, keys), (*rows, values)]
    first, dstate = (_filled(state_on_four_axes(each, transposed), shapes, dy.dtype) for each in (initial, dfinal))

    def token(t: int) -> Any:
        return Inputs._make(x if x is None else x[:, t] for x in inputs.values())

    def advanced(state: _Carried, t: int) -> _Carried:
        return definition.forward(state, token(t))[0]

    for batch_rows, start, end in sequence_ranges(cu_seqlens, length):
        state, later = (_Carried(*(part[batch_rows] for part in each)) for each in (first, dstate))
        states = itertools.accumulate(range(start, end - 1), advanced, initial=state)
        checkpoints = list(
            zip(range(start, end, _INTERVAL), itertools.islice(states, 0, None, _INTERVAL), strict=False)
        )
        for begin, checkpoint in reversed(checkpoints):
            tokens = range(begin, min(begin + _INTERVAL, end))
            states = itertools.accumulate(tokens[:-1], advanced, initial=checkpoint)
            for t, state in reversed(list(zip(tokens, states, strict=True))):
                later, d = definition.backward(state, token(t), dy[:, t], later)
                for name, gradient in grads.items():
                    gradient[:, t] = d[name]
        for part, value in zip(dstate, later, strict=True):
            part[batch_rows] = value

    for name, gradient in grads.items():
        shape, axes = repeats(gradient.shape, getattr(narrow, name).shape)
        grads[name] = gradient.reshape(shape).sum(axes).reshape(getattr(given, name).shape)
    parts: list[Any] = [dstate.matrix.swapaxes(2, 3) if transposed else dstate.matrix, *dstate[1:]]
    dinitial = State._make(None if x is None else part for x, part in zip(initial, parts, strict=True))
    return Inputs._make(map(grads.get, Inputs._fields)), dinitial
