"""The structs that the kernels take as parameters."""

from typing import NamedTuple

from numbakern.call.view import View, tensor_of
from numbakern.compiler.parameters import I32, Address, Tensor, Tensor4
from numbakern.scans.linear_attention.problem import Inputs, Problem, State

SUMS = 4
"""A token's scalar gradients: those of g, its weight, its carry and D. Each may be left in several partial sums."""


class Tokens(NamedTuple):
    """`problem.Inputs` and the output, or their gradients. Among a backward kernel's inputs, `o` holds do."""

    q: Tensor4
    k: Tensor4
    v: Tensor4
    log_decay: Tensor4
    dt: Tensor4
    dt_bias: Tensor4
    beta: Tensor4
    D: Tensor4
    z: Tensor4
    angles: Tensor4
    a: Tensor4
    b: Tensor4
    o: Tensor4


class StateTensors(NamedTuple):
    """The parts of a `problem.State`."""

    matrix: Tensor4
    phase: Tensor4
    last_k: Tensor4
    last_v: Tensor4


class States(NamedTuple):
    initial: StateTensors
    starts: StateTensors
    """The state at the start of every segment but the first of its sequence."""
    final: StateTensors
    """The state at the end of each sequence, or in a summary of every segment but the last."""


class Sizes(NamedTuple):
    heads: I32
    heads_in_group: I32
    dim_k: I32
    dim_v: I32
    pairs: I32
    rows: I32
    """The state's rows: the values, and in a summary the probes after them."""
    tiles: I32
    """The blocks among which one head's state is divided."""
    segments: I32


class Retry(NamedTuple):
    flags: Address = 0
    """(sequences, segments, heads, warps): a flag for each warp of the fast pass."""
    segments: I32 = 0
    warps: I32 = 0
    rerun: I32 = 0
    """Whether this is the second run, which reads the flags."""


class Scratch(NamedTuple):
    """What passes between the passes by values and by keys."""

    u: Tensor4
    """(B, T, H, V): v_new = `v - h k` under the delta rule, and `h a` in RWKV-7."""
    du: Tensor4
    """The gradient through which u acts on the state: dv under the delta rule, and u's own in RWKV-7."""
    h0: Tensor4
    dht: Tensor4
    dh0: Tensor4
    h: Tensor4
    """(checkpoints, H, ...): the state's checkpoints, as each kernel lays them out. `dh` has its gradient's."""
    dh: Tensor4
    sums: Tensor4
    """(B, T, H, partials · SUMS)."""
    dphase: Tensor4
    """(checkpoints, H, 1, R): the gradient of a rotation of each pair of the state's keys, at an interval's end."""
    ddt: Tensor4
    """(B, T, H, partials): the gradient of Δ through the angles."""
    phases: Tensor4
    """(chunks, H, 1, R): the phases at the start of each chunk, where the rotation is fused."""


class Rotated(NamedTuple):
    """What passes between the kernels of `mamba3_bwd`."""

    q: Tensor4
    k: Tensor4
    phases: Tensor4
    """(checkpoints, H, 1, R): first the angle that each interval adds, and then the phase at its end."""
    dphase: Tensor4
    """This and `ddt` are as in `Scratch`."""
    ddt: Tensor4


class EndStates(NamedTuple):
    """The states at the two ends of each sequence."""

    initial: StateTensors
    dfinal: StateTensors
    dinitial: StateTensors


class Shape(NamedTuple):
    batch: I32
    length: I32
    heads: I32
    columns: I32


def tensors(**views: View | None) -> dict[str, Tensor]:
    """The keywords of a struct of tensors."""
    return {name: tensor_of(view, 4) for name, view in views.items()}


def as_tokens(inputs: Inputs, o: View | None = None) -> Tokens:
    return Tokens(**tensors(**inputs._asdict(), o=o))


def as_state(state: State) -> StateTensors:
    return StateTensors(**tensors(**state._asdict()))


def as_states(initial: State, starts: State, final: State) -> States:
    return States(initial=as_state(initial), starts=as_state(starts), final=as_state(final))


def sizes_of(problem: Problem, inputs: Inputs, *, tiles: int, rows: int | None = None, segments: int = 1) -> Sizes:
    return Sizes(
        heads=problem.heads,
        heads_in_group=problem.heads // max(inputs.k.shape[2], 1),
        dim_k=problem.dim_k,
        dim_v=problem.dim_v,
        pairs=problem.pairs,
        rows=problem.dim_v if rows is None else rows,
        tiles=tiles,
        segments=segments,
    )
