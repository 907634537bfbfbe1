"""One description of five ops. For each head, with a state h of V values by K keys, a token does:

    h = h diag(exp(g)) + weight · v kᵀ + (the rule's rank-one term),    g = log_decay · Δ,    weight = Δ · beta
    o = (scale · h q + D v) silu(z)

A factor that is absent counts as 1. Mamba-3 also rotates q and k, and writes each token a second time just before the
next one's decay, with the weight (1 - beta) · Δ of that next token. That second weight is called the carry.

The letters are flash-linear-attention's, but h is the transpose of its state, and the ops call o `y`.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.base.stable_ids import stable_ids
from numbakern.call.view import View
from numbakern.scans.sequence_op import Values

UpdateRule = Literal["additive", "delta", "rwkv"]
"""The rank-one term: none; `-weight · (h k) kᵀ` of the decayed state; or `(h a) bᵀ` of the state before its decay."""

ABSENT = np.dtype("V0")
"""The dtype of an input that is not given. None would not do, since NumPy holds it equal to float64."""


class Inputs(NamedTuple):
    """The tokens' arrays. Each has four axes, and may be broadcast."""

    q: View
    """(B, T, G, K), as are `k`, `a` and `b`."""
    k: View
    v: View
    """(B, T, H, V), as is `z`."""
    log_decay: View | None = None
    """(B, T, H, 1), or (B, T, H, K) for a decay of each key."""
    dt: View | None = None
    """(B, T, H, 1), as are `dt_bias`, `beta` and `D`."""
    dt_bias: View | None = None
    beta: View | None = None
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
    o: View
    inputs: Inputs
    initial: State
    final: State
    cu_seqlens: View | None
    scale: float


@stable_ids(None, {"beta": "blend"}, per_key_decay="keyed_decay")
@dataclass(frozen=True)
class Traits:
    """What is known of a call at compile time."""

    rule: UpdateRule
    dtype: DType
    """The result's dtype."""
    types: tuple[tuple[str, DType], ...]
    """The names and dtypes of the inputs that are given."""
    per_key_decay: bool
    softplus: bool
    summary: bool = False
    """Whether only the final state is wanted, as in the first pass over segments."""

    def type_of(self, name: str) -> DType:
        return dict(self.types).get(name, ABSENT)

    @property
    def accumulator(self) -> DType:
        return dtypes.computed_as(self.dtype)

    @property
    def float16(self) -> bool:
        return self.dtype == dtypes.FLOAT16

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
    def dplr(self) -> bool:
        """Whether the transition is diagonal plus low rank, so that what a token writes depends on the state."""
        return self.rule != "additive"

    @property
    def rotates(self) -> bool:
        """Whether it is Mamba-3."""
        return self.type_of("angles") != ABSENT

    @property
    def skips(self) -> bool:
        """Whether the output has the skip connection `D v`."""
        return self.outputs and self.type_of("D") != ABSENT

    @property
    def gated(self) -> bool:
        return self.outputs and self.type_of("z") != ABSENT


@stable_ids("linear_attention", traits="form", dim_k="keys", dim_v="values")
@dataclass(frozen=True)
class Problem:
    traits: Traits
    sequences: int
    tokens: int
    """The tokens of all the sequences together."""
    heads: int
    dim_k: int
    dim_v: int
    pairs: int
    """The pairs of keys that are rotated."""
    precision: str = "highest"
    """Only a float32 problem has another."""

    @property
    def mean_length(self) -> int:
        return self.tokens // max(self.sequences, 1)


@stable_ids("linear_attention_backward")
@dataclass(frozen=True)
class BackwardProblem(Problem):
    """The backward pass has a type of its own, so that a tuned table of the forward pass does not apply."""


class BackwardOperands(NamedTuple):
    do: View
    inputs: Inputs
    initial: State
    dfinal: State
    cu_seqlens: View | None
    scale: float
    gradients: Inputs
    """They have a row for each token and head, whatever the input repeats. A scalar's is in the accumulator's dtype."""
    dinitial: State


def traits_for(rule: UpdateRule, dtype: DType, inputs: Inputs, softplus: bool) -> Traits:
    per_key_decay = inputs.log_decay is not None and (inputs.log_decay.shape[3] != 1 or rule == "rwkv")
    return Traits(rule, dtype, inputs.types, per_key_decay, softplus)


def outer(rows: Values, columns: Values) -> Values:
    """The references' outer product, of the last axes."""
    return rows[..., None] * columns[..., None, :]
