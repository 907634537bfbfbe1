"""Checking a timed call's result in the same run."""

import math
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from numbakern.bench.peers import to_torch
from numbakern.call.creation import asnumpy

_WORST_ALLOWANCE = 4
"""The worst element's error, relative to the largest value, may be so many times the tolerance."""


class WrongResult(AssertionError):
    pass


class Check(NamedTuple):
    pair: Callable[[Any], tuple[Any, Any]]
    """A function from our result to a part of it and that part's reference."""
    tolerance: float
    against: str = "the reference"

    def error(self, result: Any) -> float:
        """The relative RMS error. It raises if that, or the worst element, is beyond the tolerance."""
        rms, worst = errors(*self.pair(result))
        if not within(rms, worst, self.tolerance):
            raise WrongResult(
                f"the result differs from {self.against} by {rms:.2e} (RMS) and {worst:.2e} (worst element); "
                f"expected at most {self.tolerance:.2e} and {_WORST_ALLOWANCE * self.tolerance:.2e}"
            )
        return rms


def within(rms: float, worst: float, tolerance: float) -> bool:
    """Whether what `errors` gave is small enough. NaN is not."""
    return rms <= tolerance and worst <= _WORST_ALLOWANCE * tolerance


def errors(got: Any, want: Any) -> tuple[float, float]:
    """The RMS error over the RMS of `want`, and the largest error over its largest value. Tuples give their worst."""
    if isinstance(got, tuple | list) and isinstance(want, tuple | list):
        rms, worst = np.max([errors(*pair) for pair in zip(got, want, strict=True)], axis=0).tolist()
        return rms, worst
    if tuple(got.shape) != tuple(want.shape):
        raise WrongResult(f"the result has shape {tuple(got.shape)}; expected {tuple(want.shape)}")
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(want, torch.Tensor) and want.is_cuda and not isinstance(got, np.ndarray):
        got = to_torch(got)
        wide = torch.float32 if want.is_floating_point() and want.element_size() < 8 else torch.float64
        got, want = (x if x.is_complex() else x.detach().to(wide) for x in (got, want))
        norm = torch.linalg.vector_norm
    else:
        got, want = (asnumpy(x.detach() if hasattr(x, "detach") else x) for x in (got, want))
        got, want = (x.astype(np.complex128 if x.dtype.kind == "c" else np.float64).ravel() for x in (got, want))
        norm = np.linalg.norm
    difference = got - want
    rms, worst = (float(norm(difference, order)) / (float(norm(want, order)) or 1.0) for order in (2, math.inf))
    return rms, worst
