"""The gradients of `y = wᵀρ`, `ρ_l = d_l ρ_l + g k_l v`, where BDH has w = k = q and `rwkv8` has k = q.

The state's cotangent follows the same recurrence from the end: `G_l = d_l G_l + w_l dy`. With the ρ before a token
and the G after it, `dw = ρ dy`, `dk = g G v` and `dv = g kᵀG`. None needs both states, so none needs a checkpoint.

The decay's would. But it is the same at every token, so the state's derivative σ = ∂ρ/∂d is carried forward beside
the state, and `dd_l` is the sum of `w_l σ_l · dy`.
"""

from dataclasses import asdict, dataclass
from typing import NamedTuple, Self

from numbakern.base.stable_ids import stable_ids
from numbakern.call.view import View
from numbakern.scans.wide.backward.reference import Gradients
from numbakern.scans.wide.plans import problem as forward


class Operands(NamedTuple):
    """States and their cotangents are contiguous, in the working dtype."""

    given: forward.Operands
    """With dy in the place of y. `v` has its dtype, and `q` has that of the readers, or else that too."""
    drho: View | None
    n: View | None
    dn: View | None
    eps: float
    found: Gradients

    @property
    def readers(self) -> View:
        return self.given.readers or self.given.q


@stable_ids("wide_keys_backward")
@dataclass(frozen=True)
class GradientProblem(forward.Problem):
    """It is not `fresh` if the final state has a cotangent."""

    derives: bool
    """Whether the decay's gradient is wanted."""

    @classmethod
    def for_operands(cls, operands: Operands, dense: bool) -> Self:
        fields = asdict(forward.Problem.of(operands.given, dense))
        fields["fresh"] &= operands.drho is None
        return cls(**fields, derives=operands.found.decay is not None)
