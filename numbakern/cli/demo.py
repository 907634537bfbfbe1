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
    print(f"{'op':<42}{'kernel':<10}{'error':>8}{'numbakern':>13}{'NumPy':>13}{'speed-up':>10}")
    for label, op, arrays, plain in _jobs(size):
        got, want = op(*arrays), plain(*(_dense(x, np.float64) for x in arrays))
        error = np.linalg.norm(got.astype(np.float64) - want) / np.linalg.norm(want)
        ours, theirs = _seconds(op, *arrays), _seconds(plain, *(_dense(x, np.float32) for x in arrays))
        figures = f"{error:>8.1e}{ours * 1e3:>10.2f} ms{theirs * 1e3:>10.2f} ms{theirs / ours:>9.1f}x"
        print(f"{label:<42}{nk.explain(op, *arrays).kernel:<10}{figures}", flush=True)
    return 0


def _jobs(size: int) -> Iterator[Job]:
    random = functools.partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    a, b = random((size, size)), random((size, size))
    yield Job(f"matmul, float32, {size} x {size}", nk.matmul, (a, b), np.matmul)
    halves = a.astype(nk.bfloat16), b.astype(nk.bfloat16)
    yield Job(f"matmul, bfloat16, {size} x {size}", nk.matmul, halves, np.matmul)


def _dense(x: Any, dtype: Any) -> Any:
    return x.astype(dtype)


def _seconds(function: Callable[..., Any], *arrays: Any) -> float:
    """The best of three calls, or of fewer if they are slow."""
    times: list[float] = []
    while len(times) < 3 and sum(times) < 1:
        start = time.perf_counter()
        function(*arrays)
        times.append(time.perf_counter() - start)
    return min(times)
