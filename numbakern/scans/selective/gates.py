"""What both of Mamba-1's kernels take, and what they compute for each token of a channel."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from numbakern.base import dtypes
from numbakern.compiler.language import Static, device, f32, unrolled
from numbakern.compiler.parameters import Address
from numbakern.ptx.arithmetic import LOG2_E, exp2, maximum
from numbakern.scans.powers import Powers, times
from numbakern.scans.selective.plans import Features
from numbakern.scans.tokens import TokenTensor
from numbakern.tiles.activations import activation_function
from numbakern.tiles.elements import Elements

# log(1 + u) / u from 0 to 1, highest power first: a Chebyshev fit, within 1e-7. The approximate logarithm of the
# hardware would lose a small Δ's digits, and would take a turn of the unit that the decays keep busy.
_LOG1P = tuple(
    map(
        f32,
        (
            0.005126102,
            -0.029074065,
            0.07751609,
            -0.13602248,
            0.19076881,
            -0.24835399,
            0.3331812,
            -0.49999446,
            0.99999994,
        ),
    )
)
_LARGEST = 3e38


class Tokens(NamedTuple):
    y: TokenTensor
    x: TokenTensor
    dt: TokenTensor
    z: TokenTensor
    B: TokenTensor
    C: TokenTensor


class Parameters(NamedTuple):
    """All but `A` may be 0."""

    A: Address
    D: Address
    dt_bias: Address
    initial: Address
    final: Address


@dataclass(frozen=True)
class Gates(Static):
    features: Features

    @property
    def state(self) -> Elements:
        return Elements(self.features.working)

    @property
    def gated(self) -> bool:
        return self.features.z is not None

    @property
    def silu(self) -> Any:
        return activation_function("silu", self.features.working)

    @device
    def optional(self, address: int, index: int) -> float:
        """An element of an array that is all zeros if it is absent."""
        return self.state.read(address + index * self.state.size) if address else self.state.value(0)

    @device
    def step_size(self, biased: float) -> float:
        if not self._softplus:
            return biased
        if self._wide:
            return (0.0 if biased < 0 else biased) + math.log1p(math.exp(-abs(biased)))
        small = exp2(abs(biased) * -LOG2_E)
        ratio = _LOG1P[0]
        for i in unrolled(len(_LOG1P) - 1):
            ratio = ratio * small + _LOG1P[i + 1]
        return maximum(biased, f32(0)) + ratio * small

    @device
    def rate(self, A: float) -> float:
        """`A` as `decay` wants it. It is kept finite, so that a Δ of 0 leaves the state as it is."""
        scaled = A if self._wide else A * LOG2_E
        return self.state.value(-_LARGEST) if scaled == self.state.value(-math.inf) else scaled

    @device
    def decay(self, exponent: float) -> float:
        if self._wide:
            return math.exp(exponent)
        return exp2(exponent)

    @device
    def decay_over(self, state: float, exponent: float) -> float:
        """`state * decay(exponent)`, for an exponent that is the sum of many."""
        return times(state, self._powers.split(self.decay(exponent), self.decay(exponent * self.state.value(0.25))))

    @property
    def _powers(self) -> Powers:
        return Powers(self.features.working)

    @property
    def _wide(self) -> bool:
        return self.features.working == dtypes.FLOAT64

    @property
    def _softplus(self) -> bool:
        return self.features.softplus
