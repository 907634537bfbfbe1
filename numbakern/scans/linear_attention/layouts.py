"""What a plan and its kernel must agree on: tile shapes, the threads' parts of them, and shared memory."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.base.integers import round_up
from numbakern.base.shared_layout import Repeated, SharedLayout, padded_pitch, pipeline_barriers
from numbakern.scans.linear_attention.problem import Traits

CHUNK = 16
"""The tokens in a chunk: the K of one `mma.sync`."""
WARP_ROWS = WARP_KEYS = 16
"""The rows of the state that one warp holds, or in the pass by keys its columns."""
MATRIX_BYTES, TOKEN_VECTOR_BYTES = CHUNK * CHUNK * 2, 4 * CHUNK
"""The sizes of a chunk's matrix of halves, and of a float32 for each of its tokens."""
SOLVER_PITCH = 4 * CHUNK + 16
SQUARE_PITCH = 96
SQUARE_BYTES = CHUNK * SQUARE_PITCH + 64
"""16 tokens by 16 keys of float32, with room for their three planes. Both paddings avoid bank conflicts."""

RUN = 4
"""The neighbouring entries of the state that a thread of a recurrent kernel holds together."""
THREADS, MOST_THREADS = 128, 256
"""The threads in a recurrent kernel's block: as a rule, and where all of them hold one row."""
REDUCTION_BYTES = 8 * MOST_THREADS // 32
"""The shared memory for one sum over a block."""
PREFETCH_TOKENS = 8
"""How far ahead of the token that it reads a recurrent kernel brings one into L2."""

MOST_COMBINED_KEYS = 1024
"""A block of `segments_combine` has up to that many threads, one for each entry of its rows of the state."""

AUX_THREADS, GATE_RUN = 256, 8
"""The threads in a block of an elementwise backward kernel, and the values that each takes of the output's gate."""
LANE_PAIRS, HEAD_LANES, GROUP_PAIRS = 4, 8, 32
"""In the backward pass, a lane rotates 4 pairs of keys, and 8 lanes together a group of 32."""


@dataclass(frozen=True)
class ChunkLayout:
    """A block of `chunk_fwd` or `chunk_bwd_values` has `chunks` producer warps, and `state_warps` consumers.

    Each producer has a slot for one chunk in each of `stages` stages, and a workspace.
    """

    traits: Traits
    block_k: int
    """The keys, padded, as `pairs` is."""
    pairs: int
    state_warps: int
    chunks: int
    stages: int

    @property
    def block_v(self) -> int:
        return WARP_ROWS * self.state_warps

    @property
    def threads(self) -> int:
        return 32 * (self.chunks + self.state_warps)

    @property
    def g_pitch(self) -> int:
        return padded_pitch(self.block_k, 4, transposed=True)

    def slots(self, keys: int, matrix: int, **rest: int) -> Repeated:
        """A slot has the chunk's inputs and scores, and the `rest`. `keys` and `matrix` are sizes in bytes."""
        traits, values = self.traits, CHUNK * padded_pitch(self.block_v, self.traits.dtype.itemsize)
        return Repeated(
            self.stages * self.chunks,
            q=keys * traits.outputs,
            k=keys,
            a=keys * traits.rwkv,
            b=keys * traits.rwkv,
            v=values,
            z=values * traits.gated,
            log_decay=CHUNK * padded_pitch(self.block_k, traits.type_of("log_decay").itemsize) * traits.per_key_decay,
            angles=CHUNK * padded_pitch(self.pairs, traits.type_of("angles").itemsize) * traits.rotates,
            Aqk=matrix * traits.outputs,
            Aqb=matrix * (traits.rwkv and traits.outputs),
            Aak=matrix * traits.rwkv,
            **rest,
        )

    @cached_property
    def shared(self) -> SharedLayout:
        traits, per_key = self.traits, self.traits.per_key_decay
        slots = self.slots(
            CHUNK * padded_pitch(self.block_k, 2),
            MATRIX_BYTES,
            inverse=2 * MATRIX_BYTES * traits.dplr,  # a high and a low part
            decay=4 * (self.block_k if per_key else CHUNK),  # exp(g_last) of each key, or exp(g) of each token
            weight_at_end=TOKEN_VECTOR_BYTES * (not per_key),  # weight · exp(g_last - g)
        )
        workspaces = Repeated(
            self.chunks,
            solver=CHUNK * SOLVER_PITCH * traits.dplr,
            g=(CHUNK + 1) * self.g_pitch * per_key,
            angle_sums=4 * self.pairs,
        )
        return SharedLayout(slot=slots, workspace=workspaces)


@dataclass(frozen=True)
class Bf16x6Layout(ChunkLayout):
    """A block of `chunk_fwd_bf16x6` has one stage, and operands of `planes` planes."""

    planes: int

    @cached_property
    def shared(self) -> SharedLayout:
        traits, per_key = self.traits, self.traits.per_key_decay
        matrix, vector = self.planes * MATRIX_BYTES, TOKEN_VECTOR_BYTES * (not per_key)
        keys = self.block_k // 16 * SQUARE_BYTES
        slots = self.slots(
            keys,
            matrix,
            phases=8 * self.pairs,  # at the chunk's start, in float64
            inverse=max(matrix, CHUNK * SOLVER_PITCH) * traits.dplr,  # the solver works in it
            diagonal=2 * TOKEN_VECTOR_BYTES * traits.outputs,  # of Aqk, as a high and a low part
            decay=4 * self.block_k if per_key else 2 * vector,  # exp(g_last) of each key, or exp(g) as two factors
            scaled_decay=2 * vector,  # scale · exp(g), likewise
            weight_at_end=2 * vector,  # weight · exp(g_last - g), likewise
            weight=TOKEN_VECTOR_BYTES * traits.has_scalars,
            decayed_k=keys * (traits.delta and per_key),  # k · exp(g), which reads the state
            given_up=round_up(4 * (self.state_warps + 1), 16),  # a word from each consumer, and one from the producer
        )
        barriers = pipeline_barriers(self.chunks)
        return SharedLayout(slot=slots, slot_barriers=barriers, phase_barriers=barriers * traits.rotates)


@dataclass(frozen=True)
class KeysLayout:
    """A block of `chunk_bwd_keys` has `stages` intervals of `chunks` chunks, and at least as many `warps` as chunks."""

    traits: Traits
    block_v: int
    """The values, padded."""
    warps: int
    chunks: int
    stages: int
    keeps_state: bool
    """Whether a block keeps h from interval to interval. If not, each interval is a segment."""
    blocks_per_sm: int
    """The least that must fit, which caps the registers."""
    staged_decay: bool = False
    """Whether the gradient of each key's decay has the dtype and alignment of the others."""
    roles: int = 1
    """The groups of `warps` warps. With two, the forward and backward sweeps run side by side."""
    pairs: int = 0
    """The pairs of its keys that a block rotates itself. They are whole groups."""

    @property
    def threads(self) -> int:
        return 32 * self.warps * self.roles

    @property
    def block_k(self) -> int:
        return WARP_KEYS * self.warps

    @cached_property
    def table_layout(self) -> SharedLayout:
        """What is prepared for one chunk."""
        traits, vector = self.traits, TOKEN_VECTOR_BYTES * (not self.traits.per_key_decay)
        return SharedLayout(
            dA=MATRIX_BYTES * (1 + traits.dplr) * (1 + traits.rwkv),  # do and du, times each earlier token's v and u
            diagonals=TOKEN_VECTOR_BYTES * (1 + traits.rwkv),  # do times its own token's v and u
            decay=vector,  # exp(g)
            decay_to_end=vector,  # exp(g_last - g)
            weight_at_end=vector,
            weight=TOKEN_VECTOR_BYTES * traits.has_scalars,
            weight_later=vector,  # weight + carry, with which later tokens see a token
        )

    @cached_property
    def shared(self) -> SharedLayout:
        traits, tokens, per_key = self.traits, CHUNK * self.chunks, self.traits.per_key_decay
        keys, values = (tokens * padded_pitch(columns, 2) for columns in (self.block_k, self.block_v))
        stages = Repeated(
            self.stages,
            q=keys,
            k=keys,
            a=keys * traits.rwkv,
            b=keys * traits.rwkv,
            log_decay=tokens * padded_pitch(self.block_k, traits.type_of("log_decay").itemsize) * per_key,
            v=values,  # under the delta rule, v_new
            do=values,
            u=values * traits.rwkv,
            du=values * traits.dplr,
            tables=self.chunks * self.table_layout.nbytes,
        )
        workspaces = Repeated(  # the two warps that have the same keys use one
            self.warps,
            outgoing=self.roles * MATRIX_BYTES,
            kept=self.chunks * MATRIX_BYTES * (per_key + traits.dplr),  # from the forward sweep, for the backward one
            sums=self.chunks * TOKEN_VECTOR_BYTES * (2 + traits.rotates) * traits.has_scalars,
            dg_last=16,
        )
        rotated = CHUNK * padded_pitch(2 * self.pairs, 2)
        rotations = Repeated(
            self.chunks if self.pairs else 0,
            dq=rotated,
            dk=rotated,
            angles=CHUNK * padded_pitch(self.pairs, traits.type_of("angles").itemsize),
            dt=TOKEN_VECTOR_BYTES,
            phases=4 * self.pairs,
            dphase=4 * self.pairs,
        )
        return SharedLayout(stage=stages, workspace=workspaces, rotation=rotations, dphase_of_state=4 * self.pairs)


def checkpoint_planes(dtype: DType) -> int:
    """A checkpoint is bfloat16, for its range. Beside float16 operands, a second plane holds what the first lost."""
    return 2 if dtype == dtypes.FLOAT16 else 1


@dataclass(frozen=True)
class RecurrentLayout:
    """In `recurrent_fwd`, `lanes` threads hold `rows` rows of the state, and each has `runs` runs of keys of them."""

    traits: Traits
    lanes: int
    runs: int
    rows: int
    vectors: bool
    """Whether the tokens' runs are aligned vectors."""
    state_axis: int | None
    """The axis along which the runs of every state are aligned vectors, if any."""
    blocks_per_sm: int
    """The least that must fit, which caps the registers."""
    pool_dtype: DType | None = None
    """The dtype of the matrix's slots, if it works in their pool."""
    interleave: int = 1
    """The groups of `lanes` threads that alternate across a warp's lanes."""


@dataclass(frozen=True)
class RecurrentBackwardLayout:
    """In `recurrent_bwd`, `lanes` threads hold `lines` rows or columns of the state, and each `runs` runs of them."""

    traits: Traits
    do: DType
    lanes: int
    runs: int
    lines: int
    vectors: bool

    @property
    def carried(self) -> int:
        """What a thread of `retry_bwd` has of a checkpoint: its entries of the state, and its phases."""
        return RUN * self.runs * self.lines + RUN // 2 * self.runs * self.traits.rotates

    @property
    def summed(self) -> int:
        """Its entries of the gradients that are summed over the rows: dq, dk and dg, and RWKV-7's da and db."""
        return RUN * self.runs * (3 + 2 * self.traits.rwkv)


@dataclass(frozen=True)
class CombineConfig:
    dtype: DType
    dense: bool
    """Whether a segment's transition is a full matrix, and not a diagonal one."""
    rotates: bool
    columns: int
    """The keys, padded."""

    @property
    def rows(self) -> int:
        """The rows of the state that a block takes."""
        return min(MOST_COMBINED_KEYS // self.columns, 32 // self.dtype.itemsize)

    @cached_property
    def shared(self) -> SharedLayout:
        nbytes = self.rows * self.columns * self.dtype.itemsize * self.dense
        return SharedLayout(h=nbytes, partials=Repeated(self.rows, nbytes))


@dataclass(frozen=True)
class AuxConfig:
    """What is compiled into a kernel of `gates_bwd` or `mamba3_bwd`."""

    traits: Traits
    vectors: bool = False
    """Whether its runs are aligned vectors."""


class OutputGateConfig(NamedTuple):
    o: DType
    z: DType
    ungated: DType
    """The dtype of the gradient before the gate, which may be written over o."""
    vectors: bool
