"""The parameters that the backward kernels take, beside those of the forward ones."""

from typing import NamedTuple

from numbakern.scans.recurrent.parameters import Stored, Tensor


class Work(NamedTuple):
    """What passes between the kernels of the core. `problem.Core` describes most of it."""

    written: Tensor
    """(B, T, H, V): `v - S k` under the delta rule, and `S a` in RWKV-7."""
    dwritten: Tensor
    """The gradient through which that acts on the state: v's under the delta rule, and its own in RWKV-7."""
    initial: Tensor
    dfinal: Tensor
    dinitial: Tensor
    states: Tensor
    """(slots, H, ...): a checkpoint for each span, as each kernel lays it out."""
    dstates: Tensor
    sums: Tensor
    twists: Tensor
    steps: Tensor
    phases: Tensor
    """(slots, H, 1, R): those at the start of each chunk, where the core rotates."""


class Ends(NamedTuple):
    """The states at the two ends of each sequence."""

    initial: Stored
    dfinal: Stored
    dinitial: Stored
