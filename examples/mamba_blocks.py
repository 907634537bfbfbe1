"""Whole Mamba-1, -2 and -3 blocks on random weights: a prompt in one call, and then one token at a time.

    python examples/mamba_blocks.py [--dtype float32] [--width 256] [--prompt 512] [--steps 8]

A block takes hidden states of (batch, time, width) and its cache, and returns both anew. The weights of the first two
have the names and shapes of `MambaBlock` and `Mamba2Block` in transformers, so a `state_dict` of theirs fits.
"""

import argparse
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

import numbakern as nk

Weights = dict[str, Any]
Block = Callable[..., tuple[Any, Any]]

EPS = 1e-5
EXPAND, TAPS, HEAD_SIZE = 2, 4, 32
MAMBA1_STATE, STATE, GROUPS, PAIRS = 16, 64, 2, 16


def split(x: Any, *widths: int) -> list[Any]:
    """Views along the last axis. The ops take them as they are, with no copy."""
    return [x[..., start:end] for start, end in itertools.pairwise(itertools.accumulate(widths, initial=0))]


def in_heads(x: Any, heads: int) -> Any:
    return x.reshape(*x.shape[:2], heads, -1)


def project_in(weights: Weights, hidden: Any) -> Any:
    return nk.linear(nk.rms_norm(hidden, weights["norm.weight"], eps=EPS), weights["mixer.in_proj.weight"])


def convolve(weights: Weights, x: Any, state: Any) -> tuple[Any, Any]:
    taps, bias = weights["mixer.conv1d.weight"][:, 0], weights["mixer.conv1d.bias"]
    return nk.causal_conv1d(x, taps, bias, activation="silu", initial_state=state, return_state=True)


def normalize_and_project(weights: Weights, gated: Any, hidden: Any) -> Any:
    """The scan has applied the gate already, so the gated norm is a plain one."""
    y = nk.rms_norm(gated.reshape(*hidden.shape[:2], -1), weights["mixer.norm.weight"], eps=EPS)
    return nk.linear(y, weights["mixer.out_proj.weight"], residual=hidden)


def mamba1_block(weights: Weights, hidden: Any, cache: Any = (None, None)) -> tuple[Any, Any]:
    channels, size = weights["A"].shape
    x, z = split(project_in(weights, hidden), channels, channels)
    x, window = convolve(weights, x, cache[0])
    rank = weights["mixer.dt_proj.weight"].shape[1]
    dt, B, C = split(nk.linear(x, weights["mixer.x_proj.weight"]), rank, size, size)
    dt = nk.linear(dt, weights["mixer.dt_proj.weight"])
    gates = {"D": weights["mixer.D"], "z": z, "dt_bias": weights["mixer.dt_proj.bias"], "dt_softplus": True}
    y, state = nk.mamba1_scan(x, dt, weights["A"], B, C, **gates, initial_state=cache[1], return_state=True)
    return nk.linear(y, weights["mixer.out_proj.weight"], residual=hidden), (window, state)


def mamba2_block(weights: Weights, hidden: Any, cache: Any = (None, None)) -> tuple[Any, Any]:
    heads, inner, keys = len(weights["A"]), len(weights["mixer.norm.weight"]), GROUPS * STATE
    z, mixed, dt = split(project_in(weights, hidden), inner, inner + 2 * keys, heads)
    mixed, window = convolve(weights, mixed, cache[0])
    x, B, C = map(in_heads, split(mixed, inner, keys, keys), (heads, GROUPS, GROUPS))
    gates = {"D": weights["mixer.D"], "z": in_heads(z, heads), "dt_bias": weights["mixer.dt_bias"], "dt_softplus": True}
    y, state = nk.mamba2_scan(x, dt, weights["A"], B, C, **gates, initial_state=cache[1], return_state=True)
    return normalize_and_project(weights, y, hidden), (window, state)


def softplus(x: float) -> float:
    return max(x, 0.0) + math.log1p(math.exp(-abs(x)))


def negative_softplus(x: float) -> float:
    return -softplus(x)


def sigmoid(x: float) -> float:
    return 0.5 + 0.5 * math.tanh(0.5 * x)


def half_turn(x: float) -> float:
    return math.pi * math.tanh(x)


def mamba3_block(weights: Weights, hidden: Any, cache: Any = None) -> tuple[Any, Any]:
    """It needs no convolution: the trapezoidal rule mixes each token with the one before."""
    heads, inner, keys = len(weights["mixer.D"]), len(weights["mixer.norm.weight"]), GROUPS * STATE
    normed = nk.rms_norm(hidden, weights["norm.weight"], eps=EPS)
    wide = split(nk.linear(normed, weights["mixer.in_proj.weight"]), inner, inner, keys, keys)
    z, x, B, C = map(in_heads, wide, (heads, heads, GROUPS, GROUPS))
    B, C = (
        nk.rms_norm(B, weights["mixer.B_norm.weight"], eps=EPS),
        nk.rms_norm(C, weights["mixer.C_norm.weight"], eps=EPS),
    )

    def gate(name: str, activation: Callable[[float], float]) -> Any:
        weight, bias = weights[f"mixer.{name}_proj.weight"], weights.get(f"mixer.{name}_bias")
        return nk.linear(normed, weight, bias, activation=activation, out_dtype=np.float32)

    dt, A, trapezoid = gate("dt", softplus), gate("A", negative_softplus), gate("trapezoid", sigmoid)
    angles = in_heads(gate("angles", half_turn), 1)
    y, state = nk.mamba3_scan(
        x, dt, A, B, C, trapezoid, angles, D=weights["mixer.D"], z=z, initial_state=cache, return_state=True
    )
    return normalize_and_project(weights, y, hidden), state


BLOCKS: dict[str, Block] = {"Mamba-1": mamba1_block, "Mamba-2": mamba2_block, "Mamba-3": mamba3_block}


def random_weights(model: str, width: int, rng: np.random.Generator) -> Weights:
    """In float64, on the host."""
    inner, keys, rank = EXPAND * width, GROUPS * STATE, math.ceil(width / 16)
    heads = inner // HEAD_SIZE

    def dense(*shape: int) -> Any:
        return rng.standard_normal(shape) / math.sqrt(shape[-1])

    def gain(size: int) -> Any:
        return rng.uniform(0.5, 1.5, size)

    def convolution(channels: int) -> Weights:
        return {"conv1d.weight": dense(channels, 1, TAPS), "conv1d.bias": dense(channels)}

    if model == "Mamba-1":
        mixer = convolution(inner) | {"in_proj.weight": dense(2 * inner, width), "D": gain(inner)}
        mixer |= {"x_proj.weight": dense(rank + 2 * MAMBA1_STATE, inner), "A_log": rng.random((inner, MAMBA1_STATE))}
        mixer |= {"dt_proj.weight": dense(inner, rank), "dt_proj.bias": rng.uniform(-5, -2, inner)}
    else:
        mixer = {"D": gain(heads), "dt_bias": rng.uniform(-5, -2, heads), "norm.weight": gain(inner)}
    if model == "Mamba-2":
        mixer |= convolution(inner + 2 * keys)
        mixer |= {"in_proj.weight": dense(2 * (inner + keys) + heads, width), "A_log": rng.random(heads)}
    if model == "Mamba-3":
        outputs = {"in": 2 * (inner + keys), "dt": heads, "A": heads, "trapezoid": heads, "angles": PAIRS}
        mixer |= {f"{name}_proj.weight": dense(count, width) for name, count in outputs.items()}
        mixer |= {"B_norm.weight": gain(STATE), "C_norm.weight": gain(STATE)}
    mixer["out_proj.weight"] = dense(width, inner)
    return {"norm.weight": gain(width)} | {f"mixer.{name}": value for name, value in mixer.items()}


def upload(weights: Weights, dtype: Any) -> Weights:
    """On the device, with the decay rates `A` worked out once, in float32."""
    resident = {name: nk.asarray(value.astype(dtype)) for name, value in weights.items()}
    if "mixer.A_log" in weights:
        resident["A"] = nk.asarray(-np.exp(weights["mixer.A_log"]).astype(np.float32))
    return resident


def prefill_and_step(block: Block, weights: Weights, hidden: Any, prompt: int) -> Any:
    """The outputs for all of `hidden`, on the host. Tokens after the first `prompt` go in one at a time."""
    y, cache = block(weights, hidden[:, :prompt])
    outputs = [y]
    for t in range(prompt, hidden.shape[1]):
        y, cache = block(weights, hidden[:, t : t + 1], cache)
        outputs.append(y)
    return np.concatenate([nk.asnumpy(y) for y in outputs], axis=1)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Run Mamba blocks whole and token by token, and compare.")
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--width", type=int, default=256, help=f"a multiple of {HEAD_SIZE}")
    parser.add_argument("--prompt", type=int, default=512)
    parser.add_argument("--steps", type=int, default=8)
    args = parser.parse_args(argv)
    if min(args.width, args.prompt, args.steps) < 1 or args.width % HEAD_SIZE:
        parser.error(f"expected positive sizes, and a width that is a multiple of {HEAD_SIZE}")

    rng = np.random.default_rng(0)
    hidden = nk.asarray(rng.standard_normal((2, args.prompt + args.steps, args.width)).astype(args.dtype))
    for model, block in BLOCKS.items():
        weights = upload(random_weights(model, args.width, rng), args.dtype)
        whole = nk.asnumpy(block(weights, hidden)[0])[:, args.prompt :].astype(np.float64)
        stepped = prefill_and_step(block, weights, hidden, args.prompt)[:, args.prompt :].astype(np.float64)
        difference = np.linalg.norm(stepped - whole) / np.linalg.norm(whole)
        print(f"{model} on {nk.backend()}: stepping differs from one pass by {difference:.1e}")


if __name__ == "__main__":
    main()
