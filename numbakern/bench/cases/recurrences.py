"""The recurrences on a matrix state. A shape is batch x time x heads x keys x values."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

import numbakern as nk
from numbakern.bench import State, Target, benchmark
from numbakern.bench.first_call import time_first_call
from numbakern.bench.peers import to_torch

MAMBA, DELTA, RWKV = "4x4096x32x128x64", "4x4096x32x128x128", "4x4096x32x64x64"
_TOLERANCES = {"bfloat16": 8e-3, "float32": 4e-6}
_PEER_TOLERANCE = 2e-2
"""Both sides round their operands to bfloat16."""

Arguments = tuple[Any, ...]


def mamba2_inputs(state: State, dtype: str = "bfloat16") -> Arguments:
    *tokens, keys, values = state.extents()
    B, C = (state.normal((*tokens, keys), dtype) for _ in range(2))
    dt, A = state.uniform(tokens, "float32", 0.001, 0.1), state.uniform(tokens[2], "float32", -4, -0.1)
    return state.normal((*tokens, values), dtype), dt, A, B, C


def mamba3_inputs(state: State) -> Arguments:
    *tokens, keys, _ = state.extents()
    return *mamba2_inputs(state), state.uniform(tokens, "float32"), state.normal((*tokens, keys // 4), "float32")


def linear_inputs(state: State, dtype: str = "bfloat16") -> Arguments:
    *tokens, keys, values = state.extents()
    q, k = state.normal((*tokens, keys), dtype), nk.normalize(state.normal((*tokens, keys), dtype))
    return q, k, state.normal((*tokens, values), dtype), state.uniform(tokens, "float32", -0.1, 0)


def delta_inputs(state: State, dtype: str = "bfloat16") -> Arguments:
    return *linear_inputs(state, dtype), state.uniform(state.extents()[:3], dtype)


def kimi_inputs(state: State, dtype: str = "bfloat16") -> Arguments:
    q, k, v, _, beta = delta_inputs(state, dtype)
    return q, k, v, state.uniform(k.shape, "float32", -0.1, 0), beta


def rwkv7_inputs(state: State, dtype: str = "bfloat16") -> Arguments:
    r, removed, v, _ = linear_inputs(state, dtype)
    log_decay = state.uniform(r.shape, dtype, -np.exp(-0.5), 0)  # all that the model's gate can give
    return r, log_decay, state.normal(r.shape, dtype), v, -removed, removed * state.uniform(r.shape, dtype)


_MODELS = {"mamba2_scan": mamba2_inputs, "gated_delta_rule": delta_inputs}


def last_head(array: Any) -> Any:
    return array[-1:] if array.ndim == 1 else array[-1:, :, -1:]


def _check(state: State, op: Callable[..., Any], arguments: Arguments) -> None:
    """The last head of the last sequence, against float64 on the host."""

    def pair(result: Any) -> tuple[Any, Any]:
        given = [nk.asnumpy(last_head(array)).astype(np.float64) for array in arguments]
        with nk.options(backend="numpy"):
            want = op(*given)
        return last_head(result), want

    state.check(pair, _TOLERANCES[arguments[0].dtype.name])


def _run(state: State, op: Callable[..., Any], arguments: Arguments) -> None:
    batch, length, heads, _, values = state.extents()
    state.bytes = sum(array.nbytes for array in arguments) + batch * length * heads * values * arguments[0].itemsize
    _check(state, op, arguments)
    state.exec(lambda launch: op(*arguments))


def _fla_peer(state: State, family: str, arguments: Callable[[], Arguments], **keywords: Any) -> None:
    """flash-linear-attention's chunked kernels. `arguments` is worked out before the timing."""
    name = f"chunk_{family}"

    def make(torch: Any, module: Any) -> Callable[[], Any]:
        call = functools.partial(getattr(module, name), *map(to_torch, arguments()), **keywords)
        return lambda: call()[0]

    state.peer(f"fla {name}", make, needs=("torch", f"fla.ops.{family}"), tolerance=_PEER_TOLERANCE)


@benchmark(axes={"shape": [MAMBA]}, target=Target("Mamba-2", floor=1.3, goal=3))
def mamba2(state: State) -> None:
    arguments = x, dt, A, B, C = mamba2_inputs(state)
    _fla_peer(state, "simple_gla", lambda: (C, B, (x * dt[..., None]).astype(x.dtype), dt * A), scale=1.0)
    _run(state, nk.mamba2_scan, arguments)


@benchmark(axes={"shape": [MAMBA]}, target=Target("linear_attention", floor=1.3, goal=3))
def linear_attention(state: State) -> None:
    arguments = linear_inputs(state)
    _fla_peer(state, "simple_gla", lambda: arguments)
    _run(state, nk.linear_attention, arguments)


@benchmark(axes={"shape": [MAMBA]}, target=Target("Mamba-3", floor=0.5, goal=0.85))
def mamba3(state: State) -> None:
    arguments = mamba3_inputs(state)
    state.peer("our Mamba-2", lambda: functools.partial(nk.mamba2_scan, *arguments[:5]))
    _run(state, nk.mamba3_scan, arguments)


@benchmark(axes={"shape": [DELTA]}, target=Target("Gated delta rule", floor=1.0, goal=2))
def gated_delta_rule(state: State) -> None:
    arguments = delta_inputs(state)

    def cudnn(torch: Any, ops: Any) -> Callable[[], Any]:
        """It takes packed sequences, and both gates in float32."""
        shape, packed = arguments[0].shape[:2], [to_torch(x).flatten(0, 1) for x in arguments]
        (batch, length), packed[3:] = shape, [gate.float() for gate in packed[3:]]
        starts = torch.arange(0, (batch + 1) * length, length, dtype=torch.int32, device="cuda")
        return lambda: ops.gated_delta_net(*packed, starts, plan_name="gdn_hopper_cuda")[0].unflatten(0, shape)

    state.peer("cuDNN", cudnn, needs=("torch", "cudnn.linear_attention.ops"), tolerance=_PEER_TOLERANCE)
    _fla_peer(state, "gated_delta_rule", lambda: arguments)
    _run(state, nk.gated_delta_rule, arguments)


@benchmark(axes={"shape": [DELTA]}, target=Target("Kimi delta attention", floor=0.55, goal=0.85))
def kimi_delta_attention(state: State) -> None:
    arguments = q, k, v, log_decay, beta = kimi_inputs(state)
    state.peer(
        "our gated delta rule", lambda: functools.partial(nk.gated_delta_rule, q, k, v, log_decay[..., 0].copy(), beta)
    )
    _run(state, nk.gated_delta_rule, arguments)


@benchmark(axes={"shape": [RWKV]}, target=Target("RWKV-7", floor=1.2, goal=3))
def rwkv7(state: State) -> None:
    arguments = rwkv7_inputs(state)
    _fla_peer(state, "rwkv7", lambda: arguments)
    _run(state, nk.rwkv7, arguments)


@benchmark(axes={"op": list(_MODELS), "shape": ["1x32768x4x128x128"]})
def long_sequence(state: State) -> None:
    state.copy_peer()
    _run(state, getattr(nk, state["op"]), _MODELS[state["op"]](state))


def _beside_a_full_batch(state: State) -> None:
    """The peer has 4 sequences of 4096 tokens and 32 heads, so ours is repeated until it has done as much work."""
    arguments, (batch, length, heads, _, _) = delta_inputs(state), state.extents()
    repeats = 4 * 4096 * 32 // (batch * length * heads)

    def make() -> Callable[[], Any]:
        full = (nk.concatenate([x] * repeats).reshape(4, 4096, 32, *x.shape[3:]) for x in arguments)
        return functools.partial(nk.gated_delta_rule, *full)

    state.peer("our 4x4096x32, a token and head", make)
    _check(state, nk.gated_delta_rule, arguments)
    state.exec(lambda launch: [nk.gated_delta_rule(*arguments) for _ in range(repeats)][-1])


@benchmark(axes={"shape": ["1x8192x32x128x128"]}, target=Target("Gated delta rule, one sequence", floor=0.5, goal=0.8))
def one_sequence(state: State) -> None:
    _beside_a_full_batch(state)


@benchmark(axes={"shape": ["1x32768x4x128x128"]}, target=Target("Gated delta rule, few heads", floor=0.2, goal=0.4))
def few_heads(state: State) -> None:
    _beside_a_full_batch(state)


@benchmark(
    axes={"op": ["gated_delta_rule", "rwkv7"], "shape": [RWKV]},
    target=Target("float32 recurrences, every head given up", floor=1 / 1.5, goal=0.9),
    tunable=False,
)
def given_up(state: State) -> None:
    """The last token's values are too large for the bfloat16 split. That is the worst case, as it is found last."""
    op = getattr(nk, state["op"])
    arguments = (rwkv7_inputs if op is nk.rwkv7 else delta_inputs)(state, "float32")
    arguments[3 if op is nk.rwkv7 else 2][:, -1] *= 1e15

    def plain() -> Any:
        with nk.options(kernel="recurrent"):
            return op(*arguments)

    state.peer("our recurrent kernel", lambda: plain)
    _run(state, op, arguments)


@benchmark(axes={"op": list(_MODELS), "shape": [MAMBA]}, target=Target("float32 recurrences", floor=0.16, goal=0.3))
def float32(state: State) -> None:
    op, make = getattr(nk, state["op"]), _MODELS[state["op"]]
    state.peer("our bfloat16", lambda: functools.partial(op, *make(state)))
    _run(state, op, make(state, "float32"))


@benchmark(axes={"op": list(_MODELS), "shape": ["256x1x32x128x64"]})
def step(state: State) -> None:
    """The second of two equal tokens."""
    op, arguments = getattr(nk, state["op"]), _MODELS[state["op"]](state)
    before = op(*arguments, return_state=True)[1]
    state.bytes = 2 * before.nbytes
    state.copy_peer()
    twice = tuple(x if x.ndim == 1 else nk.concatenate([x, x], axis=1) for x in arguments)
    state.check(lambda result: (result[0], op(*twice)[:, 1:]), _TOLERANCES["bfloat16"])
    state.exec(lambda launch: op(*arguments, initial_state=before, return_state=True))


_STEPPED = _MODELS | {"mamba3_scan": mamba3_inputs, "linear_attention": linear_inputs, "rwkv7": rwkv7_inputs}
_ON_SLOTS = Target("A step on state slots", floor=0.8, goal=0.95)


@benchmark(axes={"op": list(_STEPPED), "shape": ["64x1x32x128x128"]}, target=_ON_SLOTS)
def step_on_slots(state: State) -> None:
    """The requests have every other slot, last first. Each call moves their states on, so the check takes its own."""
    op, arguments, batch = getattr(nk, state["op"]), _STEPPED[state["op"]](state), state.extents()[0]
    before, slots = op(*arguments, return_state=True)[1], nk.arange(2 * batch - 1, 0, -2)
    parts = before if isinstance(before, tuple) else (before,)

    def new_pool() -> Any:
        pools = tuple(nk.take(part, nk.arange(2 * batch)[::-1] // 2, 0) for part in parts)
        return pools if len(pools) > 1 else pools[0]

    pool = new_pool()
    state.bytes = 2 * sum(part.nbytes for part in parts)
    state.copy_peer()
    state.check(
        lambda _: (op(*arguments, state=new_pool(), state_indices=slots), op(*arguments, initial_state=before)),
        _TOLERANCES["bfloat16"],
    )
    state.exec(lambda launch: op(*arguments, state=pool, state_indices=slots))


@benchmark(axes={"shape": [DELTA]})
def normalize_qk(state: State) -> None:
    q, k, *others = arguments = delta_inputs(state)
    state.peer("our separate norms", lambda: lambda: nk.gated_delta_rule(nk.normalize(q), nk.normalize(k), *others))
    _run(state, functools.partial(nk.gated_delta_rule, normalize_qk=True), arguments)


@benchmark(axes={"cache": ["cold", "warm"]})
def first_rwkv7(state: State) -> None:
    """Its kernel is the slowest of the forward ones to compile."""
    time_first_call(state, "x = nk.zeros((4, 256, 32, 64), nk.bfloat16)", "nk.rwkv7(x, x, x, x, x, x)")
