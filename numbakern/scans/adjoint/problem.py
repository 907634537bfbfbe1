"""The backward pass of `recurrent.problem`'s recurrence, as its kernels see it.

The gradient G of the state S follows a recurrence of the same kind, from the last token to the first. Both are linear
in each row of values, and once the corrections are known they are also linear in each column of keys. So there are
two kinds of pass, each in both directions, and none has to add up across warps:

- Passes by rows find what is a vector of values: forward the corrections, and backward their gradients and that of v.
- Passes by keys find what is a vector of keys: forward the gradients of q and a, and backward those of k and b.

The gradient of a log decay is `Σ G ⊙ S` at its token. That is computed outright at the end of each span of tokens,
from checkpoints. From there back it changes by `q ⊙ dq - k ⊙ dk` at each token, and likewise for a and b.
"""

from dataclasses import dataclass
from typing import NamedTuple

from numbakern.base.stable_ids import stable_ids
from numbakern.call.view import View
from numbakern.scans.recurrent import problem as forward
from numbakern.scans.recurrent.problem import Inputs, State

SUMS = 4
"""A token's scalars: the gradients of its log decay, its weight, its carry and D. Each may be in several parts."""


@stable_ids("linear_attention_backward")
@dataclass(frozen=True)
class Problem(forward.Problem):
    """A type of its own, so that a tuned table of the forward pass does not apply."""


class Operands(NamedTuple):
    dy: View
    inputs: Inputs
    initial: State
    dfinal: State
    cu_seqlens: View | None
    scale: float
    gradients: Inputs
    """For each token and head, whatever the input repeats. The scalars' are in the accumulator's dtype."""
    dinitial: State


class Core(NamedTuple):
    """What is left once the gate is undone and, unless it has `steps`, q and k are rotated and the carry is added."""

    dy: View
    inputs: Inputs
    initial: View | None
    dfinal: View | None
    dinitial: View | None
    gradients: Inputs
    """Of which the core writes the vectors."""
    sums: View
    """(B, T, H, parts · SUMS)."""
    twists: View | None = None
    """(slots, H, 1, R): how the loss would change if each pair of the state's keys were rotated at a span's end."""
    steps: View | None = None
    """(B, T, H, parts): Δ's gradient through the angles. A core that is given it does the whole rotation itself."""
