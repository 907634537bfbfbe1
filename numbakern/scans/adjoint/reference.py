"""The recurrence's gradients in NumPy: each step of the definition, undone in turn."""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from numbakern.base.activations import SLOPES, activate
from numbakern.scans.adjoint.shapes import inputs_on_four_axes, repeats, split_operands, state_on_four_axes
from numbakern.scans.chunked.reference import outer
from numbakern.scans.recurrent.problem import Inputs, Rule, State
from numbakern.scans.reference import Values, step_sizes, widened

_SPAN = 64
"""Tokens from one checkpoint to the next."""


class _Carried(NamedTuple):
    """A state or its gradient, with leading axes of sequences and heads."""

    matrix: Values
    phase: Values
    last_k: Values
    last_v: Values


class _Definition(NamedTuple):
    """Its methods take one token `x`, which has a row for each head. An absent input is 0, or 1 if it is a factor."""

    rule: Rule
    scale: float
    softplus: bool
    rotates: bool

    def advance(self, old: _Carried, x: Any) -> tuple[_Carried, tuple[Values, ...]]:
        """The next state, and what was found on the way."""
        step = step_sizes(x.dt, x.dt_bias, self.softplus)
        phase = (old.phase + x.angles * step) % math.tau
        q, k, decay = _rotated(x.q, phase), _rotated(x.k, phase), np.exp(x.log_decay * step)[..., None, :]
        before = old.matrix + outer((1 - x.blend) * step * old.last_v, old.last_k) if self.rotates else old.matrix
        decayed = before * decay
        written = x.v - np.matvec(decayed, k) if self.rule == "delta" else x.v
        matrix = decayed + outer(x.blend * step * written, k)
        if self.rule == "rwkv":
            matrix += outer(np.matvec(before, x.a), x.b)
        return _Carried(matrix, phase, k, x.v), (step, q, decay, decayed, written)

    def retreat(self, old: _Carried, x: Any, dy: Values, later: _Carried) -> tuple[_Carried, dict[str, Values]]:
        """The gradients of `old` and of `x`, given that of the next state."""
        (matrix, phase, k, _), (step, q, decay, decayed, written) = self.advance(old, x)
        d: dict[str, Values] = {}
        if x.z is not None:
            y = self.scale * np.matvec(matrix, q) + x.D * x.v
            d["z"], dy = dy * y * SLOPES["silu"](x.z), dy * activate("silu", x.z)
        d["D"] = _dot(dy, x.v)
        dq, G = self.scale * np.vecmat(dy, matrix), later.matrix + outer(self.scale * dy, q)

        weight, seen = x.blend * step, np.matvec(G, k)
        dweight, dk = _dot(seen, written), weight * np.vecmat(written, G) + later.last_k
        d["v"] = weight * seen + x.D * dy + later.last_v
        if self.rule == "delta":
            dk, G = dk - np.vecmat(weight * seen, decayed), G - outer(weight * seen, k)
        dlog = (G * decayed).sum(-2) if x.log_decay.shape[-1] != 1 else (G * decayed).sum((-2, -1))[..., None]
        earlier = G * decay
        if self.rule == "rwkv":
            du = np.matvec(G, x.b)
            d["a"], d["b"] = np.vecmat(du, old.matrix), np.vecmat(np.matvec(old.matrix, x.a), G)
            earlier += outer(du, x.a)

        carry, carried = (1 - x.blend) * step * self.rotates, np.matvec(earlier, old.last_k)
        dcarry = _dot(carried, old.last_v) * self.rotates
        dphase = later.phase + _twist(q, dq, phase.shape[-1]) + _twist(k, dk, phase.shape[-1])
        d["q"], d["k"], d["angles"] = _rotated(dq, -phase), _rotated(dk, -phase), dphase * step
        d["log_decay"], d["blend"] = dlog * step, (dweight - dcarry) * step
        dstep = _dot(dlog, np.where(dlog == 0, 0, x.log_decay)) + _dot(dphase, x.angles)
        dstep += dweight * x.blend + dcarry * (1 - x.blend)
        d["dt"] = d["dt_bias"] = dstep * _sigmoid(x.dt + x.dt_bias) if self.softplus else dstep
        return _Carried(earlier, dphase, carry * np.vecmat(old.last_v, earlier), carry * carried), d


def _dot(first: Values, second: Values) -> Values:
    return (first * second).sum(-1, keepdims=True)


def _sigmoid(x: Values) -> Values:
    return 1 / (1 + np.exp(-x))


def _rotated(keys: Values, phase: Values) -> Values:
    result, end = keys.copy(), 2 * phase.shape[-1]
    turned = (keys[..., 0:end:2] + 1j * keys[..., 1:end:2]) * np.exp(1j * phase)
    result[..., 0:end:2], result[..., 1:end:2] = turned.real, turned.imag
    return result


def _twist(keys: Values, gradient: Values, pairs: int) -> Values:
    """The gradient of the angle by which each pair of `keys` has been rotated."""
    even, odd = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
    return keys[..., even] * gradient[..., odd] - keys[..., odd] * gradient[..., even]


def _for_each_head(given: Any, dy: Values) -> dict[str, Any]:
    def spread(name: str, x: Values | None) -> Values | None:
        if x is None and name in ("z", "a", "b"):
            return None
        if x is None:
            x = np.full((1, 1, 1, int(name != "angles")), name in ("dt", "blend"), dy.dtype)
        x = np.repeat(x, dy.shape[2] // max(x.shape[2], 1), axis=2)
        return np.broadcast_to(x, (*dy.shape[:3], x.shape[3]))

    return {name: spread(name, x) for name, x in given._asdict().items()}


def _filled(state: Any, shapes: list[tuple[int, ...]], dtype: Any) -> _Carried:
    pairs = zip(state, shapes, strict=True)
    return _Carried(*(np.zeros(shape, dtype) if x is None else x.astype(dtype).reshape(shape) for x, shape in pairs))


def gradients(*operands: Any, rule: Rule, scale: float, softplus: bool, transposed: bool) -> tuple[Inputs, State]:
    dy, given, initial, dfinal, cu_seqlens = split_operands(operands)
    arrays: tuple[Any, ...] = inputs_on_four_axes(given)
    dy, *rest = widened(dy.dtype, dy, *arrays)
    narrow = Inputs(*rest)
    inputs, definition = _for_each_head(narrow, dy), _Definition(rule, scale, softplus, given.angles is not None)
    found = {name: np.zeros(x.shape, dy.dtype) for name, x in inputs.items() if getattr(given, name) is not None}

    (batch, length, heads, values), keys = dy.shape, narrow.k.shape[3]
    rows = (batch if cu_seqlens is None else len(cu_seqlens) - 1, heads)
    shapes = [(*rows, values, keys), (*rows, inputs["angles"].shape[3]), (*rows, keys), (*rows, values)]
    first, dstate = (_filled(state_on_four_axes(each, transposed), shapes, dy.dtype) for each in (initial, dfinal))
    sequences = [(slice(None), 0, length)]
    if cu_seqlens is not None:
        sequences = [(slice(i, i + 1), *ends) for i, ends in enumerate(itertools.pairwise(cu_seqlens.tolist()))]

    def token(t: int) -> Any:
        return Inputs._make(x if x is None else x[:, t] for x in inputs.values())

    def advanced(state: _Carried, t: int) -> _Carried:
        return definition.advance(state, token(t))[0]

    for own, start, end in sequences:
        state, later = (_Carried(*(part[own] for part in each)) for each in (first, dstate))
        states = itertools.accumulate(range(start, end - 1), advanced, initial=state)
        checkpoints = list(zip(range(start, end, _SPAN), itertools.islice(states, 0, None, _SPAN), strict=False))
        for begin, checkpoint in reversed(checkpoints):
            tokens = range(begin, min(begin + _SPAN, end))
            states = itertools.accumulate(tokens[:-1], advanced, initial=checkpoint)
            for t, state in reversed(list(zip(tokens, states, strict=True))):
                later, d = definition.retreat(state, token(t), dy[:, t], later)
                for name, gradient in found.items():
                    gradient[:, t] = d[name]
        for part, value in zip(dstate, later, strict=True):
            part[own] = value

    for name, gradient in found.items():
        shape, axes = repeats(gradient.shape, getattr(narrow, name).shape)
        found[name] = gradient.reshape(shape).sum(axes).reshape(getattr(given, name).shape)
    parts: list[Any] = [dstate.matrix.swapaxes(2, 3) if transposed else dstate.matrix, *dstate[1:]]
    dinitial = State._make(None if x is None else part for x, part in zip(initial, parts, strict=True))
    return Inputs._make(map(found.get, Inputs._fields)), dinitial
