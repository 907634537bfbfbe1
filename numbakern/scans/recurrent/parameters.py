"""The parameters that the kernels of the recurrence take."""

from typing import Any, NamedTuple

from numbakern.call.view import View
from numbakern.compiler.parameters import I32, I64, Address


class Tensor(NamedTuple):
    """Four axes, with strides in bytes. The address of one that is absent is 0."""

    address: Address
    first: I64
    second: I64
    third: I64
    last: I64


class Tokens(NamedTuple):
    """`problem.Inputs`, and the result."""

    q: Tensor
    k: Tensor
    v: Tensor
    log_decay: Tensor
    dt: Tensor
    dt_bias: Tensor
    blend: Tensor
    D: Tensor
    z: Tensor
    angles: Tensor
    a: Tensor
    b: Tensor
    y: Tensor


class Stored(NamedTuple):
    """`problem.State`."""

    matrix: Tensor
    phase: Tensor
    last_k: Tensor
    last_v: Tensor


class States(NamedTuple):
    initial: Stored
    starts: Stored
    """Of every segment but the first of its sequence."""
    final: Stored
    """Of each sequence, or in a summary of every segment but the last."""


class Sizes(NamedTuple):
    heads: I32
    heads_in_group: I32
    keys: I32
    values: I32
    pairs: I32
    rows: I32
    """Of the state: the values, and in a summary the probes after them."""
    slices: I32
    """Blocks that share out the rows."""
    segments: I32


class Retry(NamedTuple):
    flags: Address = 0
    """(sequences, segments, heads, warps): one for each warp of the fast pass."""
    segments: I32 = 0
    warps: I32 = 0
    second: I32 = 0
    """Whether this is the second run, which reads the flags."""


def as_tensors(*views: View | None) -> tuple[tuple[Any, ...], ...]:
    return tuple((0,) * len(Tensor._fields) if view is None else (view, *view.strides) for view in views)
