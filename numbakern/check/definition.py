"""A check: one function, which runs once on the device and once in NumPy, on the same seeded values."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import numbakern as nk
from numbakern.base import trees


class Inputs:
    """A check's arrays. Values are rounded to their dtype, which the reference then takes in float64."""

    def __init__(self, *, reference: bool) -> None:
        self.reference, self.rng = reference, np.random.default_rng(0)

    def normal(self, shape: tuple[int, ...], dtype: Any, std: float = 1.0) -> Any:
        values = self.rng.normal(0, std, shape)
        if np.dtype(dtype).kind == "c":
            values = values + 1j * self.rng.normal(0, std, shape)
        return self._widened(values.astype(dtype))

    def uniform(self, shape: tuple[int, ...], dtype: Any, low: float, high: float) -> Any:
        return self._widened(self.rng.uniform(low, high, shape).astype(dtype))

    def quantized(self, shape: tuple[int, ...], format: str) -> Any:
        """Weights that keep their input's scale. NumPy quantizes them, so that both sides have the same codes."""
        with nk.options(backend="numpy"):
            weight = nk.quantize(self.rng.normal(0, shape[-1] ** -0.5, shape).astype(nk.bfloat16), format)
        return nk.dequantize(weight, np.float64) if self.reference else nk.asarray(weight)

    def exact(self, values: Any) -> Any:
        """Values that have the same dtype on both sides."""
        return values if self.reference else nk.asarray(values)

    def _widened(self, values: Any) -> Any:
        wide = np.complex128 if values.dtype.kind == "c" else np.float64
        return values.astype(wide) if self.reference else nk.asarray(values)


class Check(NamedTuple):
    name: str
    bound: float
    """The most relative RMS error."""
    function: Callable[..., Any]
    """It takes `Inputs` and `arguments`, and returns arrays. It goes to a child process by its name."""
    arguments: tuple[Any, ...] = ()

    def compute(self) -> list[Any]:
        """The results on the back end in force."""
        return self._results(Inputs(reference=False))

    def reference(self) -> list[Any]:
        with nk.options(backend="numpy"):
            return self._results(Inputs(reference=True))

    def _results(self, inputs: Inputs) -> list[Any]:
        return [leaf for _, leaf in trees.leaves(self.function(inputs, *self.arguments))]
