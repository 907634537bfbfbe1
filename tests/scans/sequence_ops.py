"""Random arguments for each sequence op, by keyword, and a comparison with its float64 definition."""

import numpy as np

import numbakern as nk
from tests.support.checks import assert_close, epsilon, guarded, random, wide

TOKENS = ("x", "dt", "B", "C", "z", "q", "v")
"""The arguments that have a time axis."""


def causal_conv1d(rng, dtype, batch, length, channels=12, taps=4):
    x, weight = random(rng, (batch, length, channels), dtype), random(rng, (channels, taps), dtype)
    return {"x": x, "weight": weight, "bias": random(rng, channels, dtype), "activation": "silu"}


def mamba1_scan(rng, dtype, batch, length, channels=10, size=16, groups=2):
    given = {name: random(rng, (batch, length, channels), dtype) for name in ("x", "dt", "z")}
    given |= {name: random(rng, (batch, length, groups, size), dtype) for name in "BC"}
    constants = {"A": -rng.random((channels, size)), "D": rng.random(channels), "dt_bias": rng.uniform(-7, 0, channels)}
    return given | {name: value.astype(np.float32) for name, value in constants.items()} | {"dt_softplus": True}


def recurrent_attention(rng, dtype, batch, length, heads=2, keys=44, values=19, value_heads=2):
    q, v = random(rng, (batch, length, heads, keys), dtype), random(rng, (batch, length, value_heads, values), dtype)
    return {"q": q, "v": v, "decay": rng.uniform(0.95, 1, heads).astype(np.float32)}


def rwkv8(rng, dtype, batch, length, **sizes):
    given = recurrent_attention(rng, dtype, batch, length, **sizes)
    return given | {"q": abs(given["q"]), "decay": (rng.random(given["q"].shape[2:]) ** 0.1).astype(np.float32)}


def arrays_of(tree):
    return [leaf for branch in tree for leaf in arrays_of(branch)] if isinstance(tree, tuple) else [tree]


def each(function, state):
    return tuple(map(function, state)) if isinstance(state, tuple) else function(state)


def tokens_of(given, start, end):
    return {name: value[:, start:end] if name in TOKENS else value for name, value in given.items()}


def expected(model, given):
    """`(y, state)` by the definition, in float64."""
    widened = {name: wide(value) if name in (*TOKENS, "weight") else value for name, value in given.items()}
    with nk.options(backend="numpy"):
        return getattr(nk, model.__name__)(**widened, return_state=True)


def with_random_state(rng, model, given):
    state = expected(model, given)[1]
    return given | {"initial_state": each(lambda part: rng.random(part.shape).astype(np.float32), state)}


def assert_same_run(model, got, want, dtype):
    """`y` is rounded to `dtype`, and a state never to less than float32."""
    exact = 8 * epsilon(np.float64 if dtype == np.float64 else np.float32)
    for index, (ours, theirs) in enumerate(zip(arrays_of(got), arrays_of(want), strict=True)):
        bound = exact if index else max(exact, epsilon(dtype) / 2)
        if model is mamba1_scan and bound > exact and theirs.size:
            # Its largest results are 100 times their RMS, so each is allowed its own rounding.
            assert_close(ours, theirs, bound, np.inf)
            np.testing.assert_allclose(wide(ours), theirs, rtol=bound, atol=bound * np.sqrt(np.mean(theirs**2)))
        else:
            assert_close(ours, theirs, bound, 40 * bound)


def check(model, given):
    dtype, want = given.get("x", given.get("q")).dtype, expected(model, given)
    with guarded(want[0].shape, dtype) as y:
        got = getattr(nk, model.__name__)(**given, return_state=True, out=(y, None))
        assert_same_run(model, got, want, dtype)
    assert all(part.dtype == (np.float64 if dtype == np.float64 else np.float32) for part in arrays_of(got[1]))
