"""The arguments that the three Mamba scans share: their checks, and their definitions in NumPy."""

import numpy as np

from numbakern.base.activations import activate
from numbakern.call.view import View
from numbakern.scans.sequences import Values, check_axes, check_shape


def check_projections(x: View, B: View, C: View, members: str) -> tuple[int, int]:
    """The groups G and the state size N of B and C, which are (B, T, N) or (B, T, G, N).

    The groups share out the third axis of `x`, whose entries are called `members`.
    """
    check_axes("B", B, "B, T, N" if B.ndim == 3 else "B, T, G, N")
    check_shape("B", B, (*x.shape[:2], *B.shape[2:]))
    check_shape("C", C, B.shape)
    groups = B.shape[2] if B.ndim == 4 else 1
    if x.shape[2] % groups if groups else x.shape[2]:
        raise ValueError(f"B has shape {B.shape}; expected groups that divide the {x.shape[2]} {members} of x")
    return groups, B.shape[-1]


def check_gates(x: View, dt: View, D: View | None, z: View | None, dt_bias: View | None) -> None:
    """`dt` has the first three axes of `x`; `D` and `dt_bias` have its third; `z` has them all."""
    check_shape("dt", dt, x.shape[:3])
    check_shape("D", D, x.shape[2:3])
    check_shape("dt_bias", dt_bias, x.shape[2:3])
    check_shape("z", z, x.shape)


def grouped(projection: View) -> View:
    """B or C as (B, T, G, N)."""
    return projection if projection.ndim == 4 else projection[:, :, None]


def spread_groups(projection: Values, members: int) -> Values:
    """One token's B or C, (B, N) or (B, G, N), with a row for each head or channel."""
    groups = projection if projection.ndim == 3 else projection[:, None]
    return np.repeat(groups, members // max(groups.shape[1], 1), axis=1)


def step_sizes(dt: Values, dt_bias: Values | None, dt_softplus: bool) -> Values:
    """Δ."""
    biased = dt if dt_bias is None else dt + dt_bias
    return np.logaddexp(biased, 0) if dt_softplus else biased


def gated_output(y: Values, x: Values, D: Values | None, z: Values | None) -> Values:
    """`(y + D x) silu(z)`, where `D` lies along the third axis."""
    if D is not None:
        y = y + D.reshape(-1, *[1] * (x.ndim - 3)) * x
    return y if z is None else y * activate("silu", z)
