"""What Mamba-1's plans and kernels share: compile-time traits, tile shapes, shared memory and parameter structs."""

from dataclasses import dataclass
from typing import NamedTuple

from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.base.shared_layout import Repeated, SharedLayout
from numbakern.call.view import VECTOR_BYTES
from numbakern.compiler.parameters import I32, Address
from numbakern.scans.tokens import TokenTensor

STEP_THREADS, STEP_LANES = 128, 4
BWD_LANES, BWD_ENTRIES = 4, 4
"""In the backward pass, `BWD_LANES` lanes share a channel, and each has `BWD_ENTRIES` entries of its state."""
BWD_BLOCK_N = BWD_LANES * BWD_ENTRIES


@dataclass(frozen=True)
class Traits:
    """What is compiled into every kernel. `projections` is the dtype of B and C."""

    x: DType
    dt: DType
    projections: DType
    z: DType | None
    softplus: bool

    @property
    def working(self) -> DType:
        return dtypes.computed_as(self.x)


class Tokens(NamedTuple):
    """The arrays that have a time axis. In the backward pass `y` is dy."""

    y: TokenTensor
    x: TokenTensor
    dt: TokenTensor
    z: TokenTensor
    B: TokenTensor
    C: TokenTensor


class Parameters(NamedTuple):
    """All but `A` may be 0. In the backward pass `final` is the final state's gradient."""

    A: Address
    D: Address
    dt_bias: Address
    initial: Address
    final: Address


@dataclass(frozen=True)
class FusedConfig:
    lanes: int
    """The threads that share a channel."""
    entries: int
    """The entries of the state that each thread holds."""
    chunk: int
    """The tokens that are loaded at once: a multiple of `lanes`."""
    threads: int = 128
    segments: int = 1
    """The parts of a sequence that run side by side."""

    @property
    def block_e(self) -> int:
        return self.threads // self.lanes

    @property
    def block_n(self) -> int:
        return self.lanes * self.entries

    def layout(self, working: DType) -> SharedLayout:
        tile, scalars = (self.chunk * width * working.itemsize for width in (self.block_n, self.block_e))
        return SharedLayout(
            stage=Repeated(2, B=tile, C=tile),
            deltas=Repeated(self.chunk // self.lanes, 2 * self.threads * working.itemsize),  # pairs of Δ and Δx
            gate=scalars,
            partials=Repeated(self.lanes, scalars + VECTOR_BYTES),  # of h · C, in a row for each lane that sums some
        )


@dataclass(frozen=True)
class FusedTraits:
    op: Traits
    config: FusedConfig
    summarizes: bool = False
    """Whether the kernel only finds what each segment adds to the state, and the sum of its Δ."""
    continues: bool = False
    """Whether it adds the partial y of earlier entries, of a state that is too large for one launch."""
    finishes: bool = True
    """Whether it writes y, and not a partial y."""


@dataclass(frozen=True)
class BackwardConfig:
    channels: int
    """The channels whose state each thread holds a part of."""
    threads: int
    chunk: int
    """The tokens between checkpoints. A thread has all their states in registers at once."""
    segments: int = 1

    @property
    def block_e(self) -> int:
        return self.threads // BWD_LANES * self.channels

    def layout(self, working: DType) -> SharedLayout:
        scalars, tile = (self.chunk * width * working.itemsize for width in (self.block_e, BWD_BLOCK_N))
        return SharedLayout(
            deltas=2 * scalars,  # Δ and Δx
            g=scalars,  # dy through the gate
            saved=4 * scalars,  # for the epilogue: x, Δ, dΔ/ddt, and dy silu'(z)
            B=tile,
            C=tile,
            y=scalars,  # h · C
            ddeltas=2 * scalars,  # the gradients of Δ and Δx
            dBC=self.threads // 32 * 2 * tile,  # each warp's dB and dC
            dA=self.block_e * BWD_BLOCK_N * working.itemsize,
        )


@dataclass(frozen=True)
class BackwardTraits:
    op: Traits
    config: BackwardConfig
    accumulates: bool = False
    """Whether dx, ddt and dz are added to sums in the working dtype."""


class BackwardShape(NamedTuple):
    channels: I32
    groups: I32
    blocks_per_group: I32
    threads_per_group: I32
    """It counts only the threads that have a channel."""
    d_state: I32
    first_entry: I32
    segments: I32
    segment_length: I32


class BackwardOutputs(NamedTuple):
    """`dA`, `dD`, `dbias` and `dBC` are partial sums, which later launches add up."""

    dx: TokenTensor
    ddt: TokenTensor
    dz: TokenTensor
    dA: Address
    dD: Address
    dbias: Address
    dinitial: Address
    dBC: Address
