"""Run an op of each family on NumPy arrays, and show its kernel, its error and its speed beside NumPy's."""

import argparse
import functools
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

import numbakern as nk
from numbakern.runtime import backends

_SIZES = {"cuda": 4096, "numpy": 1024}
_EMULATED_SIZE = 128


class Job(NamedTuple):
    label: str
    op: Callable[..., Any]
    arrays: tuple[Any, ...]
    plain: Callable[..., Any]
    """The same in NumPy: timed in float32, and the oracle in float64."""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--size", type=int, help="the side of the matrices (default: 4096 on a GPU, or else 1024)")


def run(arguments: argparse.Namespace) -> int:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", nk.BackendWarning)
        backend = nk.backend()
    size = _SIZES.get(backend, _EMULATED_SIZE) if arguments.size is None else arguments.size
    if size < 1:
        raise ValueError(f"--size is {size}; expected at least 1")
    if caught:
        print(f"No GPU can be used. {backends.why_no_gpu()}")
    hardware = backends.device().hardware
    print(f"Back end: {backend}" + (f" ({hardware.name})" if hardware else ""))
    print("Times include the copies to and from NumPy. Errors are relative, against float64.\n")
    print(f"{'op':<42}{'kernel':<14}{'error':>8}{'numbakern':>13}{'NumPy':>13}{'speed-up':>10}")
    for label, op, arrays, plain in _jobs(size):
        got, want = op(*arrays), plain(*(_dense(x, np.float64) for x in arrays))
        error = np.linalg.norm(got.astype(np.float64) - want) / np.linalg.norm(want)
        ours, theirs = _seconds(op, *arrays), _seconds(plain, *(_dense(x, np.float32) for x in arrays))
        figures = f"{error:>8.1e}{ours * 1e3:>10.2f} ms{theirs * 1e3:>10.2f} ms{theirs / ours:>9.1f}x"
        print(f"{label:<42}{nk.explain(op, *arrays).kernel:<14}{figures}", flush=True)
    return 0


def _jobs(size: int) -> Iterator[Job]:
    random: Callable[..., Any] = functools.partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    a, b = random((size, size)), random((size, size))
    yield Job(f"matmul, float32, {size} x {size}", nk.matmul, (a, b), np.matmul)
    halves = a.astype(nk.bfloat16), b.astype(nk.bfloat16)
    yield Job(f"matmul, bfloat16, {size} x {size}", nk.matmul, halves, np.matmul)
    rows, weight = a[:16].astype(nk.bfloat16), nk.quantize(b, "int4", group_size=128)
    yield Job(f"linear, int4 weight, 16 x {size}", nk.linear, (rows, weight), lambda x, weight: x @ weight.T)
    heads = tuple(random((1, 4, max(size // 2, 1), 64)).astype(np.float16) for _ in range(3))
    yield Job(
        f"attention, float16, 4 heads of {heads[0].shape[2]} x 64", nk.scaled_dot_product_attention, heads, _attend
    )
    yield Job(f"softmax, float32, {size} x {size}", nk.softmax, (a,), _softmax)
    k_major_descriptor = functools.partial(nk.cumsum, axis=1)
    yield Job(f"cumsum, float32, {size} x {size}", k_major_descriptor, (a,), lambda x: x.cumsum(axis=1))


def _softmax(x: Any) -> Any:
    weights = np.exp(x - x.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def _attend(q: Any, k: Any, v: Any) -> Any:
    return _softmax(q @ k.mT / q.shape[-1] ** 0.5) @ v


def _dense(x: Any, dtype: Any) -> Any:
    return nk.dequantize(x, dtype) if isinstance(x, nk.QuantizedArray) else x.astype(dtype)


def _seconds(function: Callable[..., Any], *arrays: Any) -> float:
    """The best of three calls, or of fewer if they are slow."""
    times: list[float] = []
    while len(times) < 3 and sum(times) < 1:
        start = time.perf_counter()
        function(*arrays)
        times.append(time.perf_counter() - start)
    return min(times)
