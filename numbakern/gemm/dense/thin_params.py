"""What the two kernels for thin products, `short_k` and `long_k`, and their plans both read. It imports no Numba.

Both stage *panels* of A and B in shared memory. A panel is a block's part of an operand: some matrices, some rows of
each, and some of K. It keeps the memory order that the operand has, so it is made of *runs*, along K or along the rows.
Its lengths and pitches are run-time arguments.
"""

from dataclasses import dataclass
from typing import NamedTuple

from numbakern.base.dtypes import DType
from numbakern.base.integers import ceil_div
from numbakern.compiler.parameters import I32, I64, Tensor3
from numbakern.gemm.params import EpilogueConfig

MOST_THREADS, LONG_K_STAGES, COMBINE_THREADS = 256, 4, 128
DIVISOR_SHIFT = 30


@dataclass(frozen=True)
class ShortKConfig:
    thread_m: int
    thread_n: int
    threads: int = 128
    shared_bytes: int = 32 << 10
    """The shared memory that a block's panels should come near."""


@dataclass(frozen=True)
class LongKConfig:
    thread_m: int
    thread_n: int
    threads: int = 128
    blocks_per_sm: int = 4
    shared_bytes: int = 48 << 10
    """The shared memory that a block's stages should come near."""


@dataclass(frozen=True)
class PanelLayout:
    """What is compiled in of an operand's panel."""

    thread_rows: int
    transposed: bool
    """Whether its runs lie along the rows (MN-major)."""
    flat: bool
    """Whether it is one contiguous stream that is kept as it is. Otherwise each run is padded to whole vectors."""
    cached: bool
    """Whether its vectors are loaded through L1."""


@dataclass(frozen=True)
class ThinVariant:
    dtype: DType
    a: PanelLayout
    b: PanelLayout
    epilogue: EpilogueConfig
    flat_result: bool = False
    """For `short_k`: whether the output is given as one long row, of which each block writes a contiguous part."""


class Divisor(NamedTuple):
    """A divisor with its reciprocal in fixed point, which is exact while dividend times divisor is under 2³⁰."""

    value: I32
    reciprocal: I32

    @classmethod
    def of(cls, value: int) -> "Divisor":
        return cls(value, ceil_div(1 << DIVISOR_SHIFT, value))


class PanelParams(NamedTuple):
    """An operand, its panel in shared memory, and how the threads divide the copy. All but the counts are in bytes.

    A run is copied in *pieces*. A thread keeps its *position*, which is a piece of a matrix, and steps through the
    matrices. In a panel of one matrix, a position is a piece of a run, and the thread steps through the runs.
    """

    source: Tensor3
    start: I32
    matrix_pitch: I32
    """It is 0 for a panel of one matrix, which may serve a whole batch."""
    run_pitch: I32
    piece_bytes: I32
    """A piece is 16 bytes where alignment allows, and else one element."""
    piece_stride: I64
    pieces: Divisor
    positions: Divisor
    step: I32
    """The threads that share a position."""
    pitch: I32
    stride: I64
    """These lead from one matrix, or run, that a position is in to the next: in shared memory, and in global."""
    step_pitch: I32
    step_stride: I64
    """The same times `step`. The compiler would multiply again for each copy."""


class ShortKParams(NamedTuple):
    batches: I32
    m: I32
    n: I32
    k: I32
    block_batches: I32
    block_m: I32
    block_n: I32
    blocks_m: I32
    blocks_n: I32
    threads_m: Divisor
    threads_n: Divisor
    """The thread tiles of one matrix of a block."""
    rows: Divisor
    vectors: Divisor
    """`block_m`, and the vectors that one row of a block is stored in."""
    matrix_pitch: I32
    row_pitch: I32
    """These are of the block's result in shared memory."""


class LongKParams(NamedTuple):
    batches: I32
    k: I32
    block_k: I32
    splits: I32
    stage_bytes: I32
    threads_m: I32
    threads_n: I32
    tiles: Divisor
    """The thread tiles that are computed."""
    slices: Divisor
    """The threads that share each of them."""
    symmetric: I32
