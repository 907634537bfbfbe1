"""One description of five ops. For each head, with a state h of V values by K keys, a token does:

    h = h diag(exp(g)) + weight · v kᵀ + (the rule's rank-one term),    g = log_decay · Δ,    weight = Δ · beta
    o = (scale · h q + D v) silu(z)

A factor that is absent counts as 1. Δ is `dt + dt_bias`, through any softplus and `dt_limit`, and `normalize_qk` first
gives q and k a length of 1. Mamba-3 also rotates q and k, and writes each token a second time just before the next
one's decay, with the weight (1 - beta) · Δ of that next token. That second weight is called the carry.

The letters are flash-linear-attention's, but h is the transpose of its state, and the ops call o `y`.
"""

import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.base.stable_ids import stable_ids
from numbakern.call.view import View, tensor_of
from numbakern.compiler.parameters import I32, Address, Tensor, Tensor4
from numbakern.nn.norm_softmax.reference import rescaled
from numbakern.scans.sequence_op import Values
from numbakern.scans.slots import Pool
from numbakern.scans.varlen import Varlen, count_sequences

UpdateRule = Literal["additive", "delta", "rwkv"]
"""The rank-one term: none; `-weight · (h k) kᵀ` of the decayed state; or `(h a) bᵀ` of the state before its decay."""

QK_EPS = 1e-6
"""`normalize_qk` divides by `sqrt(‖x‖² + QK_EPS)`, as flash-linear-attention and transformers do."""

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
    pool: Pool | None = None
    """It is given where both states' matrix is a pool of slots."""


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
    dt_limit: tuple[float, float] | None = None
    normalize_qk: bool = False

    def type_of(self, name: str) -> DType:
        return dict(self.types).get(name, ABSENT)

    def gradient_type(self, name: str) -> DType:
        """The dtype in which the kernels write an input's gradient. `types` has it, as "dq" for q, where it differs."""
        return dict(self.types).get(f"d{name}", self.type_of(name))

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
    def has_scalars(self) -> bool:
        """Whether a token has a decay or a weight that all its keys share."""
        return self.delta or not self.per_key_decay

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
    """The precision of the products. It is "highest" unless the problem is float32."""
    packed: bool = False
    """Whether several sequences share the tokens, in lengths that only the device knows. Only forward plans ask."""

    @classmethod
    def of(cls, traits: Traits, inputs: Inputs, cu_seqlens: View | None, precision: str = "highest") -> Self:
        (batch, length, heads, values), pairs = inputs.v.shape, 0 if inputs.angles is None else inputs.angles.shape[3]
        sequences = count_sequences(batch, cu_seqlens)
        packed = cls is Problem and cu_seqlens is not None and sequences > 1
        return cls(traits, sequences, batch * length, heads, inputs.k.shape[3], values, pairs, precision, packed)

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


def traits_for(rule: UpdateRule, dtype: DType, inputs: Inputs, softplus: bool = False, **optional: Any) -> Traits:
    per_key_decay = inputs.log_decay is not None and (inputs.log_decay.shape[3] != 1 or rule == "rwkv")
    return Traits(rule, dtype, inputs.types, per_key_decay, softplus, **optional)


def outer(rows: Values, columns: Values) -> Values:
    """The references' outer product, of the last axes."""
    return rows[..., None] * columns[..., None, :]


def normalized(x: Values) -> Values:
    """The references' `normalize_qk`, along the last axis."""
    scaled, floor, _ = rescaled(x, -1, math.sqrt(QK_EPS))
    return np.asarray(scaled / np.sqrt((scaled * scaled).sum(-1, keepdims=True) + floor * floor), x.dtype)


def rotated(keys: Values, phase: Values) -> Values:
    """The references' rotation of the first pairs of `keys`."""
    result, end = keys.copy(), 2 * phase.shape[-1]
    first, second = keys[..., 0:end:2], keys[..., 1:end:2]
    result[..., 0:end:2] = first * np.cos(phase) - second * np.sin(phase)
    result[..., 1:end:2] = first * np.sin(phase) + second * np.cos(phase)
    return result


# From an op's arguments to these. They take views and NumPy arrays alike


def inputs_on_four_axes(inputs: Inputs) -> Inputs:
    """The inputs with an axis of 1 wherever one repeats."""

    def widen(name: str, x: Any) -> Any:
        if x is None or x.ndim == 4:
            return x
        if x.ndim == 1:
            return x[None, None, :, None]
        return x[:, :, None] if name in ("q", "k") else x[..., None]

    return Inputs._make(map(widen, Inputs._fields, inputs))


def state_on_four_axes(state: State, transposed: bool) -> State:
    """`transposed` says that the op keeps its matrix as keys by values."""
    matrix, phase, last_k, last_v = state
    return State(
        matrix.swapaxes(2, 3) if transposed and matrix is not None else matrix,
        None if phase is None else phase[:, :, None],
        None if last_k is None else last_k[:, :, None],
        None if last_v is None else last_v[..., None],
    )


def as_parts(state: Any) -> State:
    """An op's state: None, a matrix, or Mamba-3's tuple."""
    if isinstance(state, tuple | list):
        phase, matrix, last_k, last_x = state
        return State(matrix, phase, last_k, last_x)
    return State(state)


def for_each_head(inputs: Inputs, tokens: tuple[int, ...]) -> Inputs:
    """Views on four axes, broadcast to `tokens`, which is (B, T, H). Only q and k stay in their groups."""
    return Inputs._make([*inputs[:2], *(view and view.broadcast_to((*tokens, view.shape[3])) for view in inputs[2:])])


# The structs that the kernels take as parameters

SUMS = 4
"""A token's scalar gradients: those of g, its weight, its carry and D. Each may be left in several partial sums."""


class Tokens(NamedTuple):
    """`Inputs` and the output, or their gradients. Among a backward kernel's inputs, `o` holds do."""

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
    """The parts of a `State`."""

    matrix: Tensor4
    phase: Tensor4
    last_k: Tensor4
    last_v: Tensor4


class States(NamedTuple):
    initial: StateTensors
    starts: StateTensors
    """The state at each cut between two segments."""
    final: StateTensors
    """The state at the end of each sequence, or in a summary at each cut."""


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
    segments: I32 = 1
    """The most in one row of the batch, of `segment_length` tokens each."""
    segment_length: I32 = 1
    longest_uncut: I32 = 2**31 - 1
    """A sequence of up to that many tokens stays whole."""


class Flags(NamedTuple):
    """(sequences, heads, per_head) of int32. A head with any of them set is run again. Absent ones have address 0."""

    address: Address = 0
    per_head: I32 = 0


class Retry(NamedTuple):
    only: Flags = Flags()
    """The flags of an earlier pass, which pick the heads that this one runs. Without them it runs all."""
    failed: Flags = Flags()
    """This pass's own flags, with one for each of a head's warps. Its segments share them."""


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
    failed: Flags


class BackwardParams(NamedTuple):
    """What every kernel of the backward pass's core takes."""

    tokens: Tokens
    grads: Tokens
    work: Scratch
    varlen: Varlen
    sizes: Sizes


class Rotated(NamedTuple):
    """What passes between the kernels of `mamba3_bwd`."""

    q: Tensor4
    k: Tensor4
    phases: Tensor4
    """(checkpoints, H, 1, R): first the angle that each interval adds, and then the phase at its end."""
    dphase: Tensor4
    """This and `ddt` are as in `Scratch`."""
    ddt: Tensor4
    failed: Flags


class Stack(NamedTuple):
    """The scratch of each block of `retry_bwd`."""

    states: Tensor4
    """(blocks, slots, entries of a thread, `MOST_THREADS`)."""
    partials: Tensor4
    """(blocks, 1, entries of a thread, `MOST_THREADS`): terms of sums over the state's rows."""
    sum_partials: I32
    """How many partial sums `Scratch.sums` has, and `ddt_partials` how many `Scratch.ddt`."""
    ddt_partials: I32


class EndStates(NamedTuple):
    """The states at the two ends of each sequence."""

    initial: StateTensors
    dfinal: StateTensors
    dinitial: StateTensors


class RotationParams(NamedTuple):
    """What the rotating kernels of `mamba3_bwd` take."""

    tokens: Tokens
    grads: Tokens
    ends: EndStates
    rotated: Rotated
    varlen: Varlen
    sizes: Sizes
    interval: I32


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


def sizes_of(problem: Problem, inputs: Inputs, *, tiles: int, rows: int | None = None) -> Sizes:
    return Sizes(
        heads=problem.heads,
        heads_in_group=problem.heads // max(inputs.k.shape[2], 1),
        dim_k=problem.dim_k,
        dim_v=problem.dim_v,
        pairs=problem.pairs,
        rows=problem.dim_v if rows is None else rows,
        tiles=tiles,
    )
