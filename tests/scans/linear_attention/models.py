"""Inputs for the five ops, in the ranges that their models use, and the comparison with a float64 run."""

import numpy as np
import pytest

import numbakern as nk
from tests.support.checks import assert_close, epsilon, guarded, random, wide

BF16 = nk.bfloat16
OPS = {
    "mamba2": nk.mamba2_scan,
    "mamba3": nk.mamba3_scan,
    "linear": nk.linear_attention,
    "keyed": nk.linear_attention,
    "delta": nk.gated_delta_rule,
    "kimi": nk.gated_delta_rule,
    "rwkv7": nk.rwkv7,
}
"""`keyed` is linear attention with a decay for each key, and `kimi` the delta rule with one."""


def inputs(rng, model, dtype, batch=1, length=37, heads=2, keys=32, values=32, groups=None):
    """Keyword arguments. Gates are float32, or float64 beside float64."""
    tokens, gate = (batch, length, heads), np.result_type(np.float32, np.float64 if dtype == np.float64 else "f4")
    q, k = (rng.standard_normal((batch, length, groups or heads, keys)) for _ in range(2))
    v = random(rng, (*tokens, values), dtype)
    unit = k / np.linalg.norm(k, axis=-1, keepdims=True)

    def uniform(low, high, shape=tokens):
        return rng.uniform(low, high, shape).astype(gate)

    if model.startswith("mamba"):
        given = {"x": v, "B": k.astype(dtype), "C": q.astype(dtype), "D": uniform(-1, 1, heads)}
        given["z"] = random(rng, v.shape, dtype)
        if model == "mamba2":
            gates = {"dt": uniform(-4, 0), "A": uniform(-1, -0.05, heads), "dt_bias": uniform(-1, 0, heads)}
            return given | gates | {"dt_softplus": True}
        gates = {"dt": uniform(0.01, 0.4), "A": uniform(-0.4, 0), "trapezoid": uniform(0, 1)}
        return given | gates | {"angles": uniform(-2, 3, (*tokens, keys // 3))}
    if model == "rwkv7":
        removed = {"a": (-unit).astype(dtype), "b": (unit * uniform(0, 1, k.shape)).astype(dtype)}
        k = random(rng, k.shape, dtype)
        return {"r": q.astype(dtype), "log_decay": -0.6 * uniform(0, 1, k.shape) ** 4, "k": k, "v": v} | removed
    log_decay = uniform(-0.1, 0, (*tokens, keys) if model in ("keyed", "kimi") else tokens)
    given = {"q": q.astype(dtype), "k": unit.astype(dtype), "v": v, "log_decay": log_decay}
    return given | ({"beta": uniform(0, 1)} if model in ("delta", "kimi") else {})


def some(values, *usual):
    """All of `values`, of which those that are not `usual` are exhaustive."""
    return [value if value in usual else pytest.param(value, marks=pytest.mark.exhaustive) for value in values]


def stand_ins(rng, model, dtype, batch, length, heads, keys, values):
    """Arguments of a real size that take no memory."""
    small = inputs(rng, model, dtype, length=1, heads=heads, keys=keys, values=values)
    return {
        name: np.empty((batch, length, *x.shape[2:]), x.dtype) if np.ndim(x) >= 3 else x for name, x in small.items()
    }


def each_part(function, state):
    return type(state)(*map(function, state)) if isinstance(state, tuple) else function(state)


def expected(model, given):
    """`(y, state)` in float64."""

    def widen(name, value):
        return (
            each_part(wide, value)
            if name != "cu_seqlens" and isinstance(value, tuple | np.ndarray | nk.Array)
            else value
        )

    arguments = {name: widen(name, value) for name, value in given.items()}
    with nk.options(backend="numpy"):
        return OPS[model](**arguments, return_state=True)


def with_random_state(rng, model, given):
    state = expected(model, given)[1]
    dtype = np.float64 if main_operand(given).dtype == np.float64 else np.float32
    return given | {"initial_state": each_part(lambda part: rng.random(part.shape).astype(dtype), state)}


def main_operand(given):
    return given["x" if "x" in given else "v"]


def tokens_of(given, start, end):
    return {name: value[:, start:end] if np.ndim(value) >= 3 else value for name, value in given.items()}


def assert_same_run(got, want, dtype):
    """A half type rounds the operands of two or three products in a row, and then the result."""
    rms = epsilon(dtype) * (0.9 if np.dtype(dtype).itemsize == 2 else 16)
    (y, state), (want_y, want_state) = got, want
    assert y.dtype == dtype
    assert_close(y, want_y, rms, 40 * rms)
    if isinstance(state, tuple):
        assert state._fields == ("phase", "matrix", "last_k", "last_x")
        assert_close(np.exp(1j * wide(state.phase)), np.exp(1j * wide(want_state.phase)), min(rms, 1e-5))
        state, want_state = state[1:], want_state[1:]
    else:
        state, want_state = [state], [want_state]
    for part, want_part in zip(state, want_state, strict=True):
        assert part.dtype == (np.float64 if dtype == np.float64 else np.float32)
        assert_close(part, want_part, rms, 40 * rms)


def check(model, given):
    """Run into a guarded output, and compare with the definition."""
    want, dtype = expected(model, given), main_operand(given).dtype
    with guarded(want[0].shape, dtype) as y:
        got = OPS[model](**given, return_state=True, out=(y, None))
        assert_same_run(got, want, dtype)
    return got
