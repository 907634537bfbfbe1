"""Run float32, float64 and complex products and an op of each family, and show their errors and speed beside NumPy."""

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
    """The same in NumPy: timed in at least float32, and the oracle in float64."""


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
    print(
        "Errors are relative, against NumPy in float64. Times are for arrays on the device, and from NumPy to NumPy.\n"
    )
    print(f"{'op':<42}{'kernel':<14}{'error':>8}{'on device':>13}{'with copies':>13}{'NumPy':>13}{'speed-up':>10}")
    for label, op, arrays, plain in _jobs(size):
        got, want = op(*arrays), plain(*(_dense(x, np.float64) for x in arrays))
        error = np.linalg.norm(got.astype(want.dtype) - want) / np.linalg.norm(want)
        resident = [nk.asarray(x) for x in arrays]
        on_device, ours = _seconds(op, *resident), _seconds(op, *arrays)
        theirs = _seconds(plain, *(_dense(x, np.float32) for x in arrays))
        times = "".join(f"{seconds * 1e3:>10.2f} ms" for seconds in (on_device, ours, theirs))
        print(
            f"{label:<42}{nk.explain(op, *resident).kernel:<14}{error:>8.1e}{times}{theirs / ours:>9.1f}x", flush=True
        )
    return 0


def _jobs(size: int) -> Iterator[Job]:
    random: Callable[..., Any] = functools.partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    a, b = random((size, size)), random((size, size))
    yield Job(f"matmul, float32, {size} x {size}", nk.matmul, (a, b), np.matmul)
    wide = a.astype(np.float64) / 3, b.astype(np.float64) / 3
    yield Job(f"matmul, float64, {size} x {size}", nk.matmul, wide, np.matmul)
    half = max(size // 2, 1)
    complexes = (a + 1j * b)[:half, :half].copy(), (b - 1j * a)[:half, :half].copy()
    yield Job(f"matmul, complex64, {half} x {half}", nk.matmul, complexes, np.matmul)
    heads = tuple(random((1, 4, half, 64)) for _ in range(3))
    yield Job(f"attention, float32, 4 heads of {half} x 64", nk.scaled_dot_product_attention, heads, _attend)
    yield Job(f"softmax, float32, {size} x {size}", nk.softmax, (a,), _softmax)
    yield Job(f"cumsum, float32, {size} x {size}", functools.partial(nk.cumsum, axis=1), (a,), lambda x: x.cumsum(1))
    rows, weight = a[:16].astype(nk.bfloat16), nk.quantize(b, "int4", group_size=128)
    yield Job(f"linear, int4 weight, 16 x {size}", nk.linear, (rows, weight), lambda x, weight: x @ weight.T)


def _softmax(x: Any) -> Any:
    weights = np.exp(x - x.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def _attend(q: Any, k: Any, v: Any) -> Any:
    return _softmax(q @ k.mT / q.shape[-1] ** 0.5) @ v


def _dense(x: Any, least: Any) -> Any:
    """As an array that NumPy computes with, in at least that precision."""
    if isinstance(x, nk.QuantizedArray):
        return nk.dequantize(x, least)
    return x.astype(np.result_type(x.dtype, least) if x.itemsize > 2 else least)


def _seconds(function: Callable[..., Any], *arrays: Any) -> float:
    """The best of three calls, or of fewer if they are slow."""
    times: list[float] = []
    while len(times) < 3 and sum(times) < 1:
        start = time.perf_counter()
        function(*arrays)
        nk.synchronize()
        times.append(time.perf_counter() - start)
    return min(times)
