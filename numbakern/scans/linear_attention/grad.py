"""The five ops' gradient rules, and `recurrence_gradients`, the op behind them, with its definition in NumPy."""

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from numbakern.arrays.reductions.lowering import lower_reduction
from numbakern.base import dtypes
from numbakern.base.activations import DERIVATIVES, activate
from numbakern.base.dtypes import DType
from numbakern.call import copies
from numbakern.call.declaration import Arguments
from numbakern.call.gradient import RESULTS, Backward, Rule
from numbakern.call.program import Program
from numbakern.call.staging import copy_back, stand_in
from numbakern.call.view import Spec, View
from numbakern.nn.norm_softmax.backward_plans import Operands as NormOperands
from numbakern.nn.norm_softmax.backward_plans import lower_backward
from numbakern.nn.norm_softmax.plans import Operands as RowOperands
from numbakern.nn.norm_softmax.plans import lower_rows
from numbakern.nn.norm_softmax.reference import norm_backward
from numbakern.scans.linear_attention.op import (
    Mamba3State,
    as_dt_limit,
    as_scale,
    gated_delta_rule,
    linear_attention,
    mamba2_scan,
    mamba3_scan,
    rwkv7,
    scale_for,
)
from numbakern.scans.linear_attention.plans import state_as
from numbakern.scans.linear_attention.plans_bwd import BACKWARD_KERNELS
from numbakern.scans.linear_attention.problem import (
    QK_EPS,
    BackwardOperands,
    BackwardProblem,
    Inputs,
    State,
    UpdateRule,
    as_parts,
    for_each_head,
    inputs_on_four_axes,
    normalized,
    outer,
    rotated,
    state_on_four_axes,
    traits_for,
)
from numbakern.scans.sequence_op import Values, sequence_op, sequence_ranges, step_sizes, widened, zero_padding
from numbakern.scans.varlen import make_varlen, record_padding

# The definition: each step of the recurrence, undone in turn

_INTERVAL = 64
"""The tokens from one checkpoint to the next."""


def split_operands(operands: tuple[Any, ...]) -> tuple[Any, Inputs, State, State, Any]:
    """`dy`, the inputs, the initial state, the final state's cotangent, and `cu_seqlens`."""
    end, parts = 1 + len(Inputs._fields), len(State._fields)
    states = State(*operands[end : end + parts]), State(*operands[end + parts : -1])
    return operands[0], Inputs(*operands[1:end]), *states, operands[-1]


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
    dt_limit: tuple[float, float] | None
    rotates: bool

    def forward(self, old: _Carried, x: Any) -> tuple[_Carried, tuple[Values, ...]]:
        """The next state, and what was found on the way."""
        delta = step_sizes(x.dt, x.dt_bias, self.softplus, self.dt_limit)
        phase = (old.phase + x.angles * delta) % math.tau
        q, k, decay = rotated(x.q, phase), rotated(x.k, phase), np.exp(x.log_decay * delta)[..., None, :]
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

        dcarry, dlast = np.zeros_like(delta), (np.zeros_like(k), np.zeros_like(x.v))
        if self.rotates:
            carry, carried = (1 - x.beta) * delta, np.matvec(earlier, old.last_k)
            dcarry, dlast = _dot(carried, old.last_v), (carry * np.vecmat(old.last_v, earlier), carry * carried)
        dphase = later.phase + _dphase(q, dq, phase.shape[-1]) + _dphase(k, dk, phase.shape[-1])
        d["q"], d["k"], d["angles"] = rotated(dq, -phase), rotated(dk, -phase), dphase * delta
        d["log_decay"], d["beta"] = dg * delta, (dweight - dcarry) * delta
        ddelta = _dot(dg, np.where(dg == 0, 0, x.log_decay)) + _dot(dphase, x.angles)
        ddelta += dweight * x.beta + dcarry * (1 - x.beta)
        if self.dt_limit is not None:
            unclipped = step_sizes(x.dt, x.dt_bias, self.softplus)
            ddelta = np.where((unclipped < delta) | (unclipped > delta), 0, ddelta)
        d["dt"] = d["dt_bias"] = ddelta * _sigmoid(x.dt + x.dt_bias) if self.softplus else ddelta
        return _Carried(earlier, dphase, *dlast), d


def _dot(first: Values, second: Values) -> Values:
    return (first * second).sum(-1, keepdims=True)


def _sigmoid(x: Values) -> Values:
    return 1 / (1 + np.exp(-x))


def _dphase(keys: Values, gradient: Values, pairs: int) -> Values:
    """The gradient of the angle by which each pair of `keys` has been rotated."""
    even, odd = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
    return keys[..., even] * gradient[..., odd] - keys[..., odd] * gradient[..., even]


def _spread(given: Any, dy: Values) -> dict[str, Any]:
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
    *operands: Any, rule: UpdateRule, scale: float, softplus: bool, transposed: bool, dt_limit: Any = None
) -> tuple[Inputs, State]:
    dy, given, initial, dfinal, cu_seqlens = split_operands(operands)
    arrays: tuple[Any, ...] = inputs_on_four_axes(given)
    dy, *rest = widened(dy.dtype, dy, *arrays)
    narrow = Inputs(*rest)
    inputs, definition = _spread(narrow, dy), _Definition(rule, scale, softplus, dt_limit, given.angles is not None)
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


# The op, and the rules, each of which only names its own op's arguments in it

_VECTORS = ("q", "k", "v", "z", "a", "b", "angles")


def recurrence_gradients(
    dy: Any,
    inputs: Inputs,
    initial: State,
    dfinal: State,
    cu_seqlens: Any,
    *,
    rule: UpdateRule,
    scale: float = 1.0,
    softplus: bool = False,
    transposed: bool = False,
    dt_limit: tuple[float, float] | None = None,
    normalize_qk: bool = False,
) -> tuple[Inputs, State]:
    """The gradients of the inputs and of the initial state, each in its own shape and dtype, or None if it is absent.

    The arrays are those that a forward op has accepted, in that op's shapes, and `dy` is in its result's dtype.
    `transposed` says that the op keeps its state as keys by values.
    """
    settings = {"rule": rule, "scale": scale, "softplus": softplus, "transposed": transposed, "dt_limit": dt_limit}
    op = _NORMALIZED_GRADIENTS if normalize_qk else _GRADIENTS
    return op(dy, *inputs, *initial, *dfinal, cu_seqlens, **settings)


def _check(*operands: Any, **_: Any) -> Any:
    trees: tuple[Any, ...] = split_operands(operands)[1:3]
    return tuple(tree._make(view and Spec(view.shape, view.dtype) for view in tree) for tree in trees)


def _lower(program: Program, result: Any, *operands: Any, rule: UpdateRule, scale: float, **settings: Any) -> None:
    dy, given, initial, dfinal, cu_seqlens = split_operands(operands)
    given, results, tokens = inputs_on_four_axes(given), inputs_on_four_axes(result[0]), dy.shape[:3]
    traits = traits_for(rule, dy.dtype, given, settings["softplus"], dt_limit=settings["dt_limit"])
    initial, dfinal, dinitial = (state_on_four_axes(x, settings["transposed"]) for x in (initial, dfinal, result[1]))

    # The kernels write a gradient for each token and head. That is the result itself, unless the input repeats.
    inputs, gradients = for_each_head(given, tokens), results._asdict()
    for name, view in given._asdict().items():
        if view is not None:
            full, vector = (*tokens, view.shape[3]), name in _VECTORS or (name == "log_decay" and traits.per_key_decay)
            summed_halves = (
                view.shape != full and view.dtype == dtypes.FLOAT16
            )  # a part may outgrow it, and the sum not
            dtype = view.dtype if vector and not summed_halves else traits.accumulator
            if (view.shape, view.dtype) != (full, dtype):
                gradients[name] = program.scratch(full, dtype)

    kind = traits.accumulator
    dstate = State._make(stand_in(program, x, kind) for x in dinitial)
    states = state_as(program, initial, kind), state_as(program, dfinal, kind)
    backward = BackwardOperands(dy, inputs, *states, cu_seqlens, scale, Inputs(**gradients), dstate)
    program.dispatch(BACKWARD_KERNELS, BackwardProblem.of(traits, inputs, cu_seqlens), backward)

    for target, partial in zip((*results, *dinitial), (*gradients.values(), *dstate), strict=True):
        if target is not None and partial is not None and partial is not target:
            _add_up(program, target, partial)


def _add_up(program: Program, target: View, partial: View) -> None:
    """Sum over the tokens and heads that share an input, and cast."""
    if partial.shape != target.shape and target.size:
        shape, axes = repeats(partial.shape, target.shape)
        dtype: DType = target.dtype if partial.dtype == target.dtype else dtypes.promote(partial.dtype, target.dtype)
        summed = stand_in(program, target, dtype)
        lower_reduction(program, "sum", summed, partial.reshape(*shape), axes)
        partial = summed
    if partial is not target and target.size:
        copies.copy(program, target, partial)


# `normalize_qk` is an RMS norm with a weight of K^-½, before the recurrence


def _reference_normalized(dy: Values, q: Values, k: Values, *operands: Any, **settings: Any) -> tuple[Inputs, State]:
    (q, k), keys = widened(dy.dtype, q, k), max(k.shape[3], 1)
    grads, dinitial = reference_gradients(dy, normalized(q), normalized(k), *operands, **settings)
    dq, dk = (
        norm_backward(x, None, None, dx * keys**-0.5, None, formula="rms_norm", eps=QK_EPS / keys)[0]
        for x, dx in zip((q, k), grads[:2], strict=True)
    )
    padded: dict[str, Any] = {"q": zero_padding(dq, operands[-1]), "k": zero_padding(dk, operands[-1])}
    return grads._replace(**padded), dinitial


def _lower_normalized(program: Program, result: Any, dy: View, q: View, k: View, *rest: Any, **settings: Any) -> None:
    if not k.size:
        return _lower(program, result, dy, q, k, *rest, **settings)
    grads, keys = result[0], k.shape[3]
    weight, floor = program.scratch((keys,), dtypes.computed_as(dy.dtype)), math.sqrt(QK_EPS / keys)
    copies.fill(program, weight, keys**-0.5)
    raw = [x if x.dtype == dy.dtype else copies.contiguous(program, x, dy.dtype) for x in (q, k)]
    units, dunits = ([program.scratch(k.shape, dy.dtype) for _ in raw] for _ in range(2))
    for x, unit in zip(raw, units, strict=True):
        lower_rows(program, "rms_norm", RowOperands(x, unit, weight=weight, floor=floor))
    _lower(program, (grads._replace(q=dunits[0], k=dunits[1]), result[1]), dy, *units, *rest, **settings)
    for x, dunit, target in zip(raw, dunits, grads[:2], strict=True):
        dx = stand_in(program, target, dy.dtype)
        lower_backward(program, "rms_norm", NormOperands(x, dunit, dx, weight=weight, floor=floor))
        copy_back(program, (target, dx))
    return record_padding(program, make_varlen(program, dy.shape[0], dy.shape[1], rest[-1]), *grads[:2])


_STATES = tuple(f"{state}.{part}" for state in ("initial_state", "dstate") for part in State._fields)
_OPERANDS = ("dy", *(f"{name}?" for name in (*Inputs._fields, *_STATES, "cu_seqlens")))
_GRADIENTS = sequence_op("recurrence_gradients", _OPERANDS, _check, reference_gradients, _lower)
_NORMALIZED_GRADIENTS = sequence_op("recurrence_gradients", _OPERANDS, _check, _reference_normalized, _lower_normalized)


def _rule(op: Callable[..., Any], settings: Callable[[Arguments], dict[str, Any]], **names: str) -> Rule:
    """`names` gives the op's parameter for each of the recurrence's inputs."""

    def backward(step: Backward) -> dict[str, Any]:
        arguments = step.arguments
        dy, dfinal = step.cotangents
        inputs = Inputs(**{role: arguments[name] for role, name in names.items()})
        states = as_parts(arguments["initial_state"]), as_parts(dfinal)
        grads, (matrix, phase, *last) = recurrence_gradients(
            dy, inputs, *states, arguments["cu_seqlens"], **settings(arguments)
        )
        dinitial = Mamba3State(phase, matrix, *last) if op is mamba3_scan else matrix
        return {name: getattr(grads, role) for role, name in names.items()} | {"initial_state": dinitial}

    return Rule(op, (*names.values(), "initial_state"), backward, unread=RESULTS)


def _with_scale(rule: str) -> Callable[[Arguments], dict[str, Any]]:
    """The settings of an op that has queries and a `scale`."""

    def settings(arguments: Arguments) -> dict[str, Any]:
        scale = scale_for(as_scale(arguments["scale"]), arguments["k"].shape[3])
        return {"rule": rule, "scale": scale, "transposed": True, "normalize_qk": arguments.get("normalize_qk", False)}

    return settings


_MAMBA = {"v": "x", "dt": "dt", "log_decay": "A", "k": "B", "q": "C", "D": "D", "z": "z"}
_ATTENTION = {"q": "q", "k": "k", "v": "v", "log_decay": "log_decay"}

RULES = (
    _rule(
        mamba2_scan,
        lambda given: {
            "rule": "additive",
            "softplus": bool(given["dt_softplus"]),
            "dt_limit": as_dt_limit(given["dt_limit"]),
        },
        **_MAMBA,
        dt_bias="dt_bias",
    ),
    _rule(mamba3_scan, lambda _: {"rule": "additive"}, **_MAMBA, beta="trapezoid", angles="angles"),
    _rule(linear_attention, _with_scale("additive"), **_ATTENTION),
    _rule(gated_delta_rule, _with_scale("delta"), **_ATTENTION, beta="beta"),
    _rule(rwkv7, lambda _: {"rule": "rwkv"}, **_ATTENTION | {"q": "r"}, a="a", b="b"),
)
