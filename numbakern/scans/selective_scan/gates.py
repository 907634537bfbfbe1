"""The scalar math of all Mamba-1's kernels: Δ = softplus(dt + dt_bias), the decay exp(Δ A), and the gate silu(z)."""

import math
from dataclasses import dataclass
from typing import Any

from numbakern.base import dtypes
from numbakern.compiler.language import Static, device, f32, unrolled
from numbakern.ptx.arithmetic import LOG2_E, exp2, maximum
from numbakern.scans.powers import Powers, times
from numbakern.scans.selective_scan.plans import Traits
from numbakern.tiles.activations import activation_function
from numbakern.tiles.elements import Elements

# log(1 + u) / u from 0 to 1, highest power first: a Chebyshev fit, within 1e-7. The approximate logarithm of the
# hardware would lose a small Δ's digits, and would compete with the decays for the special function unit.
_LOG1P = tuple(map(f32, (
    0.005126102, -0.029074065, 0.07751609, -0.13602248, 0.19076881, -0.24835399, 0.3331812, -0.49999446, 0.99999994
)))  # fmt: skip
_LARGEST = 3e38


@dataclass(frozen=True)
class Gates(Static):
    traits: Traits

    @property
    def scalars(self) -> Elements:
        return Elements(self.traits.working)

    @property
    def gated(self) -> bool:
        return self.traits.z is not None

    @property
    def silu(self) -> Any:
        return activation_function("silu", self.traits.working)

    @device
    def read_optional(self, address: int, index: int) -> float:
        """An element of an array that is all zeros if it is absent."""
        return self.scalars.read(address + index * self.scalars.size) if address else self.scalars.value(0)

    @device
    def delta(self, biased: float) -> float:
        """Δ, from `dt + dt_bias`."""
        if not self._softplus:
            return biased
        if self._float64:
            return (0.0 if biased < 0 else biased) + math.log1p(math.exp(-abs(biased)))
        small = exp2(abs(biased) * -LOG2_E)
        ratio = _LOG1P[0]
        for i in unrolled(len(_LOG1P) - 1):
            ratio = ratio * small + _LOG1P[i + 1]
        return maximum(biased, f32(0)) + ratio * small

    @device
    def scale_A(self, A: float) -> float:
        """`A` in the base of `decay`: 2 in float32. It is kept finite, so that a Δ of 0 leaves the state alone."""
        scaled = A if self._float64 else A * LOG2_E
        return self.scalars.value(-_LARGEST) if scaled == self.scalars.value(-math.inf) else scaled

    @device
    def decay(self, exponent: float) -> float:
        if self._float64:
            return math.exp(exponent)
        return exp2(exponent)

    @device
    def decay_over(self, state: float, exponent: float) -> float:
        """`state * decay(exponent)`, for an exponent that is the sum of many."""
        return times(state, self._powers.split(self.decay(exponent), self.decay(exponent * self.scalars.value(0.25))))

    @property
    def _powers(self) -> Powers:
        return Powers(self.traits.working)

    @property
    def _float64(self) -> bool:
        return self.traits.working == dtypes.FLOAT64

    @property
    def _softplus(self) -> bool:
        return self.traits.softplus
