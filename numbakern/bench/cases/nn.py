"""Norms, softmax, gated activations and reductions, against the rate of a copy. A shape is rows x width."""

from collections.abc import Callable
from typing import Any

import numpy as np

import numbakern as nk
from numbakern.bench import State, Target, benchmark

HIDDEN, SMALL = "32768x8192", "32x32"
_HALF_ERROR, _SUM_ERROR = 4e-3, 1e-6
_CHECKED = 16


def _target(name: str) -> Target:
    return Target(name, floor=0.85, goal=0.97)


def _host_target(name: str) -> Target:
    return Target(f"Host time of a small {name}", floor=0.8, goal=1.0)


def check_rows(state: State, op: Callable[..., Any], *arrays: nk.Array, tolerance: float = _HALF_ERROR) -> None:
    """Some rows, against the `numpy` back end in float64. Operands with one axis are shared by the rows."""
    count = len(arrays[0])
    rows = slice(None, None, -max(count // _CHECKED, 1))

    def pair(result: Any) -> tuple[Any, Any]:
        operands = [nk.asnumpy(x if x.ndim == 1 else x[rows]).astype(np.float64) for x in arrays]
        with nk.options(backend="numpy"):
            want = op(*operands)
        return (result[0][rows], want[0]) if isinstance(result, tuple) else (result[rows], want)

    state.check(pair, tolerance)


def _rowwise(
    state: State, op: Callable[..., Any], eager: Callable[..., Any], *, vectors: int = 0, traffic: float = 2
) -> None:
    """`traffic` counts the bytes read and written, in units of `x`."""
    rows, width = state.extents()
    arrays = [state.normal((rows, width), nk.bfloat16), *(state.normal(width, nk.bfloat16) for _ in range(vectors))]
    state.bytes = int(traffic * arrays[0].nbytes)
    state.copy_peer()
    state.torch_peer("PyTorch", lambda torch, *tensors: eager(torch.nn.functional, *tensors), *arrays, counts=False)
    check_rows(state, op, *arrays)
    state.exec(lambda launch: op(*arrays))


@benchmark(axes={"shape": [HIDDEN]}, target=_target("rms_norm"))
def rms_norm(state: State) -> None:
    _rowwise(state, nk.rms_norm, lambda functional, x, w: functional.rms_norm(x, w.shape, w, 1e-6), vectors=1)


@benchmark(axes={"shape": [HIDDEN]}, target=_target("layer_norm"))
def layer_norm(state: State) -> None:
    _rowwise(state, nk.layer_norm, lambda functional, x, w, b: functional.layer_norm(x, w.shape, w, b), vectors=2)


@benchmark(axes={"shape": [HIDDEN], "group_size": [128, 1024]})
def gated_rms_norm(state: State) -> None:
    def fused(x: Any, gate: Any, weight: Any) -> Any:
        return nk.rms_norm(x, weight, gate=gate, gate_first=True, group_size=int(state["group_size"]))

    shape = state.extents()
    arrays = [state.normal(extents, nk.bfloat16) for extents in (shape, shape, shape[-1])]
    state.bytes = 3 * arrays[0].nbytes
    state.copy_peer()
    check_rows(state, fused, *arrays)
    state.exec(lambda launch: fused(*arrays))


@benchmark(axes={"shape": [HIDDEN]}, target=_target("rms_norm with a residual"))
def add_rms_norm(state: State) -> None:
    def fused(x: Any, residual: Any, weight: Any) -> Any:
        return nk.rms_norm(x, weight, residual=residual, return_sum=True)

    shape = state.extents()
    arrays = [state.normal(extents, nk.bfloat16) for extents in (shape, shape, shape[-1])]
    state.bytes = 4 * arrays[0].nbytes
    state.copy_peer()
    check_rows(state, fused, *arrays)
    state.exec(lambda launch: fused(*arrays))


@benchmark(axes={"shape": [HIDDEN]}, target=_target("softmax"))
def softmax(state: State) -> None:
    _rowwise(state, nk.softmax, lambda functional, x: functional.softmax(x, -1))


@benchmark(axes={"shape": ["1048576x128", "2048x50257", "1024x131072"]})
def softmax_widths(state: State) -> None:
    _rowwise(state, nk.softmax, lambda functional, x: functional.softmax(x, -1))


@benchmark(axes={"shape": [HIDDEN]}, target=_target("silu_and_mul"))
def silu_and_mul(state: State) -> None:
    def eager(functional: Any, x: Any) -> Any:
        gate, values = x.chunk(2, -1)
        return functional.silu(gate) * values

    _rowwise(state, nk.silu_and_mul, eager, traffic=1.5)


@benchmark(axes={"shape": ["16384x16384"], "axis": [0, 1]})
def sum_along(state: State) -> None:
    x, axis = state.normal(state.extents(), np.float32), int(state["axis"])
    state.bytes = x.nbytes
    state.torch_peer("PyTorch", lambda torch, x: x.sum(axis), x)
    check_rows(state, lambda lines: nk.sum(lines, 1), x if axis else x.T, tolerance=_SUM_ERROR)
    state.exec(lambda launch: nk.sum(x, axis))


@benchmark(axes={"shape": ["1x131072", "256x131072"], "k": [50]})
def topk(state: State) -> None:
    x, k = state.normal(state.extents(), nk.bfloat16), int(state["k"])
    state.bytes = x.nbytes
    state.torch_peer("PyTorch", lambda torch, x: x.topk(k).values, x)
    check_rows(state, lambda rows: nk.topk(rows, k).values, x, tolerance=0)
    state.exec(lambda launch: nk.topk(x, k).values)


@benchmark(axes={"shape": [SMALL]}, target=_host_target("softmax"))
def host_time_softmax(state: State) -> None:
    x = state.normal(state.extents(), np.float32)
    state.torch_peer("PyTorch", lambda torch, x: torch.softmax(x, -1), x)
    check_rows(state, nk.softmax, x, tolerance=_SUM_ERROR)
    state.exec(lambda launch: nk.softmax(x), mode="host")


@benchmark(axes={"shape": [SMALL]}, target=_host_target("rms_norm"))
def host_time_rms_norm(state: State) -> None:
    rows, width = state.extents()
    x, weight = state.normal((rows, width), np.float32), state.normal(width, np.float32)
    state.torch_peer("PyTorch", lambda torch, x, weight: torch.rms_norm(x, (width,), weight, 1e-6), x, weight)
    check_rows(state, nk.rms_norm, x, weight, tolerance=_SUM_ERROR)
    state.exec(lambda launch: nk.rms_norm(x, weight), mode="host")
