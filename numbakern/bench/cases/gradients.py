"""The backward passes of the norms, softmax, gated activations and `linear`. The forward pass is not timed."""

from collections.abc import Callable
from typing import Any

import numpy as np

import numbakern as nk
from numbakern.bench import State, benchmark
from numbakern.bench.cases.nn import HIDDEN
from numbakern.bench.peers import to_torch

_HALF_ERROR = 6e-3
_CHECKED = 16


def _backward(state: State, op: Callable[..., Any], eager: Callable[..., Any], *arrays: nk.Array, **given: Any) -> None:
    """Time every gradient, and check some rows of the first. `eager` takes `torch.nn.functional`, then tensors."""
    y, pullback = nk.vjp(op, *arrays, **given)
    dy, rows = state.normal(y.shape, y.dtype), slice(None, None, -max(len(y) // _CHECKED, 1))

    def peer(torch: Any) -> Callable[[], Any]:
        tensors, cotangent = [to_torch(array).requires_grad_() for array in arrays], to_torch(dy)
        result = eager(torch.nn.functional, *tensors)
        return lambda: torch.autograd.grad(result, tensors, cotangent, retain_graph=True)

    def pair(gradients: dict[str, Any]) -> tuple[Any, Any]:
        cotangent, *operands = (nk.asnumpy(x).astype(np.float64) for x in (dy[rows], arrays[0][rows], *arrays[1:]))
        with nk.options(backend="numpy"):
            want = nk.vjp(op, *operands, **given)[1](cotangent)
        return gradients["x"][rows], want["x"]

    state.peer("PyTorch", peer, needs="torch", counts=state.flops is not None)
    state.check(pair, _HALF_ERROR)
    state.exec(lambda launch: pullback(dy))


def _rowwise(
    state: State, op: Callable[..., Any], eager: Callable[..., Any], *, vectors: int = 0, traffic: float = 3
) -> None:
    """`traffic` counts the bytes read and written, in units of `x`."""
    shape = state.extents()
    arrays = [state.normal(extents, nk.bfloat16) for extents in (shape, *shape[-1:] * vectors)]
    state.bytes = int(traffic * arrays[0].nbytes)
    state.copy_peer()
    _backward(state, op, eager, *arrays)


@benchmark(axes={"shape": [HIDDEN, "65536x1024"]})
def rms_norm_backward(state: State) -> None:
    _rowwise(state, nk.rms_norm, lambda functional, x, w: functional.rms_norm(x, w.shape, w, 1e-6), vectors=1)


@benchmark(axes={"shape": [HIDDEN, "65536x1024"]})
def layer_norm_backward(state: State) -> None:
    _rowwise(state, nk.layer_norm, lambda functional, x, w, b: functional.layer_norm(x, w.shape, w, b), vectors=2)


@benchmark(axes={"shape": [HIDDEN, "1024x131072"]})
def softmax_backward(state: State) -> None:
    _rowwise(state, nk.softmax, lambda functional, x: functional.softmax(x, -1))


@benchmark(axes={"shape": [HIDDEN]})
def silu_and_mul_backward(state: State) -> None:
    def eager(functional: Any, x: Any) -> Any:
        gate, values = x.chunk(2, -1)
        return functional.silu(gate) * values

    _rowwise(state, nk.silu_and_mul, eager, traffic=2.5)


@benchmark(axes={"shape": ["4096x14336x4096", "8192x1536x384"]})
def linear_backward(state: State) -> None:
    """With a bias and GELU. A shape is M x N x K."""
    m, n, k = state.extents()
    x, weight = state.normal((m, k), nk.bfloat16), state.normal((n, k), nk.bfloat16, std=k**-0.5)
    state.flops = 4 * m * n * k

    def eager(functional: Any, *tensors: Any) -> Any:
        return functional.gelu(functional.linear(*tensors))

    _backward(state, nk.linear, eager, x, weight, state.normal(n, nk.bfloat16), activation="gelu")
