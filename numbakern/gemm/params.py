"""The host's side of the epilogue, the tile scheduler and split-K. Nothing here imports Numba.

An `Output` holds a call's views. From it come the `EpilogueConfig` that a kernel is compiled for, and the
`EpilogueParams` that it is launched with.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from numbakern.base.activations import Activation
from numbakern.base.dtypes import COMPLEX128, FLOAT32, HALVES, DType, can_cast
from numbakern.base.integers import ceil_div
from numbakern.base.kernel_ref import KernelRef
from numbakern.base.shared_layout import SharedLayout
from numbakern.base.stable_ids import stable_ids
from numbakern.call.program import Program
from numbakern.call.view import View, tensor_of
from numbakern.compiler.parameters import I32, Address, Arguments, FastDivmod, Scalar, Tensor3, as_scalar, divmod_by

if TYPE_CHECKING:
    import numbakern.gemm.mirror
    import numbakern.gemm.split_k

REDUCE_THREADS = 256
MIRROR_THREADS, MIRROR_TILE = 128, 32

_SPLIT_K_REDUCE = KernelRef("split_k_reduce", lambda: numbakern.gemm.split_k.build)
_SPLIT_K_REDUCE_LOWER = KernelRef("split_k_reduce_lower", lambda: numbakern.gemm.split_k.build_lower)
_GEMM_MIRROR = KernelRef("gemm_mirror", lambda: numbakern.gemm.mirror.build)


@stable_ids(a_blockwise="a_stepwise", b_blockwise="b_stepwise", granularity_n="b_granule")
@dataclass(frozen=True)
class Scaling:
    """How the scales of two quantized operands vary. An operand is scaled blockwise if its scale changes along K."""

    a_blockwise: bool
    b_blockwise: bool
    granularity_n: int
    """The columns that are sure to share a scale of B: 1 or 64."""

    @property
    def blockwise(self) -> bool:
        return self.a_blockwise or self.b_blockwise

    @property
    def blockwise_by_column(self) -> bool:
        """Whether each column has its own scale in each K tile, which takes the most registers."""
        return self.b_blockwise and self.granularity_n == 1


class ScaleParams(NamedTuple):
    """An operand's float32 scales. That of element (row, k) is at `[row >> row_shift, k // group_k]`."""

    address: Address = 0
    """It is 0 for an operand that is not quantized."""
    row_shift: I32 = 0
    row_stride: I32 = 0
    group_stride: I32 = 0
    """It is 0 where a row has one scale."""
    group_k: FastDivmod = divmod_by(1)


@stable_ids(vector_width="run")
@dataclass(frozen=True)
class EpilogueConfig:
    """What an epilogue is compiled for."""

    accumulator: DType
    dtype: DType
    bias: DType | None = None
    residual: DType | None = None
    activation: Activation | None = None
    scaled: bool = False
    """Whether `alpha` and `beta` may differ from 1."""
    vector_width: int = 1
    """How many neighbours along a row can be read and written as one vector: 1, 2 or 4."""
    scaling: Scaling | None = None
    coalesced: bool = False
    """This is `Output.coalesced`, for a kernel that has a use for it."""
    moduli: tuple[int, ...] = ()
    gate: int = 0
    """These two are `Output.moduli` and `Gate.sign`."""
    glu: bool = False
    """This is `Output.glu`."""

    def narrowed(self, vector_width: int) -> "EpilogueConfig":
        """The config for a kernel that has no use for wider vectors, so that it is not compiled again for them."""
        return replace(self, vector_width=min(self.vector_width, vector_width))


class EpilogueParams(NamedTuple):
    """The epilogue's kernel parameter. Each tensor is (batch, m, n)."""

    result: Tensor3
    bias: Tensor3
    residual: Tensor3
    alpha: Scalar
    beta: Scalar
    m: I32
    n: I32
    a_scales: ScaleParams
    b_scales: ScaleParams


class SchedulerParams(NamedTuple):
    """The work tiles of a launch: one for each tile of each matrix of the result, and for each split of K."""

    tiles: I32
    batches: I32
    tiles_m: I32
    tiles_n: I32
    group_m: I32
    """The tiles along M in one group of the threadblock swizzle."""
    k_tiles: I32
    k_tiles_per_split: I32


class Triangle(NamedTuple):
    """The tiles that a symmetric product computes. They form squares of `square_m` by `square_n` tiles.

    It takes the squares on or below the diagonal, and then whole rows of any tiles that are left under them.
    """

    square_m: int
    square_n: int

    @classmethod
    def of(cls, block_m: int, block_n: int) -> "Triangle":
        side = math.lcm(block_m, block_n)
        return cls(side // block_m, side // block_n)

    def tiles(self, tiles_m: int, tiles_n: int) -> int:
        side = min(tiles_m // self.square_m, tiles_n // self.square_n)
        return side * (side + 1) // 2 * self.square_m * self.square_n + (tiles_m - side * self.square_m) * tiles_n


class Gate(NamedTuple):
    """It leaves the choice between two products to the device: a launch does nothing unless `word` has its sign."""

    word: View
    """An int32 that an earlier launch writes. 0 counts as positive."""
    sign: int


class Output(NamedTuple):
    """`result = activation(alpha * product + bias) + beta * residual`. Every view has the shape (batch, M, N)."""

    result: View
    accumulator: DType
    bias: View | None = None
    residual: View | None = None
    activation: Activation | None = None
    alpha: complex = 1
    beta: complex = 1
    a_scales: ScaleParams = ScaleParams()
    b_scales: ScaleParams = ScaleParams()
    moduli: tuple[int, ...] = ()
    """16 numbers from 129 to 256, or none. Matrix i of int32 sums within 2²⁹ is then stored modulo number i % 16."""
    gate: Gate | None = None
    """Only the `wgmma`, `dmma` and `simt` kernels heed it, without split-K. It travels in the place of A's scales."""
    glu: bool = False
    """Whether it is a gated linear unit. B and the bias then have 2 N columns, and the activation of the first half is
    multiplied by the second. There is no `alpha`. Of the dense kernels, `wgmma`, `mma`, `simt` and `gemv` heed it;
    any other writes a `partial_output`, and `reduce_partials` gates that."""

    @property
    def epilogue(self) -> EpilogueConfig:
        views = [view for view in (self.result, self.bias, self.residual) if view is not None]
        width = next(count for count in (4, 2, 1) if all(view.vectorizable(count) for view in views))
        bias, residual = (None if view is None else view.dtype for view in (self.bias, self.residual))
        scaled, a, b = self.alpha != 1 or self.beta != 1, self.a_scales, self.b_scales
        scaling = Scaling(a.group_stride > 0, b.group_stride > 0, 64 if b.row_shift >= 6 else 1) if a.address else None
        dtype = self.result.dtype
        config = EpilogueConfig(self.accumulator, dtype, bias, residual, self.activation, scaled, width, scaling)
        return replace(config, moduli=self.moduli, gate=self.gate.sign if self.gate else 0, glu=self.glu)

    @property
    def coalesced(self) -> bool:
        """Whether there are terms that a warp can load whole: a bias of one row, a residual of halves by 16 bytes."""
        bias, residual = self.bias, self.residual
        if self.accumulator != FLOAT32 or self.epilogue.vector_width == 1 or self.glu or not (bias or residual):
            return False
        return (bias is None or (bias.distinct().shape[1] == 1 and bias.dtype in (*HALVES, FLOAT32))) and (
            residual is None or (residual.dtype in HALVES and self.result.dtype in HALVES and residual.vectorizable(8))
        )

    @property
    def params(self) -> EpilogueParams:
        alpha, beta = (as_scalar(np.array(x).astype(self.accumulator).tobytes()) for x in (self.alpha, self.beta))
        return EpilogueParams(
            result=self.result.tensor(),
            bias=tensor_of(self.bias, 3),
            residual=tensor_of(self.residual, 3),
            alpha=cast("Scalar", alpha),
            beta=cast("Scalar", beta),
            m=self.result.shape[1],
            n=self.result.shape[2],
            a_scales=ScaleParams(self.gate.word.address) if self.gate else self.a_scales,
            b_scales=self.b_scales,
        )

    def transposed(self) -> "Output":
        """The output of the transposed product."""
        return self._mapped(lambda view: view.mT)

    def part(self, key: tuple[Any, ...]) -> "Output":
        return self._mapped(lambda view: view[key])

    def _mapped(self, change: Callable[[View], View]) -> "Output":
        bias, residual = (view and change(view) for view in (self.bias, self.residual))
        return self._replace(result=change(self.result), bias=bias, residual=residual)


def are_uniform(*terms: View | None) -> bool:
    """Whether each of an epilogue's terms has one value for a whole matrix, so that a symmetric product stays so."""
    return all(view is None or math.prod(view.distinct().shape[-2:]) == 1 for view in terms)


def check_term(name: str, term: View | None, shape: tuple[int, ...], accumulator: DType) -> None:
    """Check something that is added to a product."""
    if term is not None:
        term.broadcast_to(shape, name)
        if not can_cast(term.dtype, accumulator):
            raise TypeError(f"{name} has dtype {term.dtype}; expected one that can be added to {accumulator} sums")


def check_gated(weight: tuple[int, ...], glu: bool) -> int:
    """The columns of the result, for a weight whose shape ends in (N, K)."""
    if glu and weight[-2] % 2:
        raise ValueError(f"weight has shape {weight}; expected an even number of rows, as gated is True")
    return weight[-2] // 2 if glu else weight[-2]


def ungated_shape(result: tuple[int, ...], glu: bool) -> tuple[int, ...]:
    """The shape of the sums that give a result, which is also the shape that the bias broadcasts to."""
    return (*result[:-1], 2 * result[-1]) if glu else result


def partial_output(program: Program, output: Output, splits: int) -> Output:
    """Where a split-K kernel writes, with no epilogue: matrix `split * batch + i` is a partial sum of matrix `i`."""
    batch, m, n = ungated_shape(output.result.shape, output.glu)
    partials = program.scratch((splits * batch, m, n), output.accumulator, aligned_rows=True)
    return Output(partials, output.accumulator, a_scales=output.a_scales, b_scales=output.b_scales)


def reduce_partials(program: Program, partials: View, output: Output, *, lower: bool = False) -> None:
    """Add up the split-K partials in a fixed order, so that the bits repeat, and apply the epilogue.

    With `lower`, only the lower triangle is read and written.
    """
    (batch, m, n), config = output.result.shape, replace(output.epilogue, scaling=None)
    splits, vectors = partials.shape[0] // batch, batch * m * (n // config.vector_width)
    arguments = Arguments(partials=partials.tensor(), out=output.params, batches=batch, splits=splits)
    kernel = _SPLIT_K_REDUCE_LOWER if lower else _SPLIT_K_REDUCE
    program.launch(kernel, config, arguments, grid=ceil_div(vectors, REDUCE_THREADS), block=REDUCE_THREADS)


def mirror_layout(dtype: DType) -> SharedLayout:
    return SharedLayout(tile=MIRROR_TILE * (MIRROR_TILE + 1) * dtype.itemsize)


def mirror(program: Program, result: View) -> None:
    """Copy the lower triangle of each matrix over its upper one."""
    batch, n, _ = result.shape
    bits, side = np.dtype(f"u{result.itemsize}") if result.itemsize <= 8 else COMPLEX128, ceil_div(n, MIRROR_TILE)
    tiles, shared = side * (side + 1) // 2, mirror_layout(bits).nbytes
    arguments = Arguments(result=result.tensor(), n=n, side=side, tiles=tiles)
    program.launch(_GEMM_MIRROR, bits, arguments, grid=batch * tiles, block=MIRROR_THREADS, shared=shared)
