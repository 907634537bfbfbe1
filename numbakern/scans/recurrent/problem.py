"""One description of five ops. For each head, with a state S of values by keys, a token does:

    S = S diag(exp(log_decay · Δ)) + weight · v kᵀ + correction
    y = (scale · S q + D v) silu(z)

The weight is Δ · blend, and what is absent counts as 1. The rules differ in their correction. Mamba-3 also rotates
q and k, and writes each token a second time just before the next one's decay, with the weight (1 - blend) · Δ of that
next token. That second weight is called the carry.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.base.stable_ids import stable_ids
from numbakern.call.view import View

Rule = Literal["additive", "delta", "rwkv"]
"""The correction: none; `-weight · (S k) kᵀ` of the decayed state; or `(S a) bᵀ` of the state before its decay."""

ABSENT = np.dtype("V0")
"""The dtype of an input that is not given. None would not do, since NumPy holds it equal to float64."""


class Inputs(NamedTuple):
    """Each has four axes, and may be broadcast."""

    q: View
    """(B, T, G, K), as are `k`, `a` and `b`."""
    k: View
    v: View
    """(B, T, H, V), as is `z`."""
    log_decay: View | None = None
    """(B, T, H, 1), or (B, T, H, K) for a decay of each key."""
    dt: View | None = None
    """(B, T, H, 1), as are `dt_bias`, `blend` and `D`."""
    dt_bias: View | None = None
    blend: View | None = None
    D: View | None = None
    z: View | None = None
    angles: View | None = None
    """(B, T, H, R)."""
    a: View | None = None
    b: View | None = None

    @property
    def types(self) -> tuple[tuple[str, DType], ...]:
        return tuple((name, view.dtype) for name, view in self._asdict().items() if view is not None)


class State(NamedTuple):
    """Views of a state, with a row for each sequence. Only Mamba-3 has more than the matrix."""

    matrix: View | None = None
    """(S, H, V, K)."""
    phase: View | None = None
    """(S, H, 1, R)."""
    last_k: View | None = None
    """(S, H, 1, K)."""
    last_v: View | None = None
    """(S, H, V, 1)."""


class Operands(NamedTuple):
    y: View
    inputs: Inputs
    initial: State
    final: State
    cu_seqlens: View | None
    scale: float


@dataclass(frozen=True)
class Form:
    """What is compiled into a kernel."""

    rule: Rule
    dtype: DType
    """Of the result."""
    types: tuple[tuple[str, DType], ...]
    """Of the inputs that are given, by name."""
    keyed_decay: bool
    softplus: bool
    summary: bool = False
    """Whether only the final state is wanted, for `segments`."""

    def type_of(self, name: str) -> DType:
        return dict(self.types).get(name, ABSENT)

    @property
    def accumulator(self) -> DType:
        return dtypes.computed_as(self.dtype)

    @property
    def outputs(self) -> bool:
        return not self.summary

    @property
    def delta(self) -> bool:
        return self.rule == "delta"

    @property
    def rwkv(self) -> bool:
        return self.rule == "rwkv"

    @property
    def corrects(self) -> bool:
        return self.rule != "additive"

    @property
    def rotates(self) -> bool:
        """Whether it is Mamba-3."""
        return self.type_of("angles") != ABSENT

    @property
    def skips(self) -> bool:
        return self.outputs and self.type_of("D") != ABSENT

    @property
    def gated(self) -> bool:
        return self.outputs and self.type_of("z") != ABSENT


@stable_ids("linear_attention")
@dataclass(frozen=True)
class Problem:
    form: Form
    sequences: int
    tokens: int
    """Of all the sequences together."""
    heads: int
    keys: int
    values: int
    pairs: int
    """Of keys that are rotated."""

    @property
    def mean_length(self) -> int:
        return self.tokens // max(self.sequences, 1)
