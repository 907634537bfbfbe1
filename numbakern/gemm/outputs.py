"""Planning the way from a product's accumulators to its result, for dense and quantized kernels alike.

The result is `activation(alpha * product + bias) + beta * residual`. epilogue.py is the kernels' side of it.
"""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from numbakern.base.activations import Activation
from numbakern.base.dtypes import FLOAT32, HALVES, DType, can_cast
from numbakern.base.integers import ceil_div
from numbakern.base.kernel_ref import KernelRef
from numbakern.call.program import Program
from numbakern.call.view import View
from numbakern.compiler.parameters import as_scalar

if TYPE_CHECKING:
    import numbakern.gemm.reduce

REDUCE_THREADS = 256
LONGEST_RUN = 4

_SPLIT_K_REDUCE = KernelRef("split_k_reduce", lambda: numbakern.gemm.reduce.build)


@dataclass(frozen=True)
class Scaling:
    """How the scales of two quantized operands vary."""

    a_stepwise: bool
    b_stepwise: bool
    """Whether an operand's scale changes along K."""
    b_granule: int
    """Columns that are sure to share a scale: 1 or 64."""

    @property
    def stepwise(self) -> bool:
        return self.a_stepwise or self.b_stepwise


class Scales(NamedTuple):
    """An operand's float32 scales: row r's at depth k is number `(r >> shift) * across + k // width`."""

    view: View | None = None
    shift: int = 0
    across: int = 0
    width: int = 1


@dataclass(frozen=True)
class Finish:
    """What an epilogue is compiled for."""

    accumulator: DType
    dtype: DType
    bias: DType | None = None
    residual: DType | None = None
    activation: Activation | None = None
    scaled: bool = False
    """Whether `alpha` and `beta` may differ from 1."""
    run: int = 1
    """How many neighbours along a row can be read and written as one vector: 1, 2 or 4."""
    scaling: Scaling | None = None
    coalesced: bool = False
    """As `Output.coalesced`, for a kernel that has a use for it."""

    def in_runs_of(self, run: int) -> "Finish":
        """The same for a kernel that has no use for longer runs, so that it is not compiled again for them."""
        return replace(self, run=min(self.run, run))


class Output(NamedTuple):
    """Where a product goes, and what joins it on the way. Every view has the shape (batch, M, N)."""

    result: View
    accumulator: DType
    bias: View | None = None
    residual: View | None = None
    activation: Activation | None = None
    alpha: complex = 1
    beta: complex = 1
    scales: tuple[Scales, Scales] = (Scales(), Scales())
    """Of A and of B, if they are quantized."""

    @property
    def finish(self) -> Finish:
        views = [view for view in (self.result, self.bias, self.residual) if view is not None]
        run = next(count for count in (LONGEST_RUN, 2, 1) if all(view.vectorizable(count) for view in views))
        bias, residual = (None if view is None else view.dtype for view in (self.bias, self.residual))
        scaled = self.alpha != 1 or self.beta != 1
        a, b = self.scales
        scaling = None if a.view is None else Scaling(a.across > 1, b.across > 1, 64 if b.shift >= 6 else 1)
        return Finish(self.accumulator, self.result.dtype, bias, residual, self.activation, scaled, run, scaling)

    @property
    def coalesced(self) -> bool:
        """Whether there are terms that a warp can load whole: a bias of one row, a residual of halves by 16 bytes."""
        bias, residual = self.bias, self.residual
        if self.accumulator != FLOAT32 or self.finish.run == 1 or (bias is None and residual is None):
            return False
        return (bias is None or (bias.distinct().shape[1] == 1 and bias.dtype in (*HALVES, FLOAT32))) and (
            residual is None or (residual.dtype in HALVES and self.result.dtype in HALVES and residual.vectorizable(8))
        )

    @property
    def argument(self) -> tuple[Any, ...]:
        """As a kernel's `Destination`."""
        factors = (as_scalar(np.array(factor).astype(self.accumulator).tobytes()) for factor in (self.alpha, self.beta))
        views = map(as_matrices, (self.result, self.bias, self.residual))
        return (*views, *factors, *self.result.shape[1:], *self.scales)

    def transposed(self) -> "Output":
        """The output of the transposed product."""
        result, bias, residual = (view and view.mT for view in (self.result, self.bias, self.residual))
        return self._replace(result=result, bias=bias, residual=residual)  # type: ignore[arg-type]


def check_term(name: str, term: View | None, shape: tuple[int, ...], accumulator: DType) -> None:
    """Check something that is added to a product."""
    if term is not None:
        term.broadcast_to(shape, name)
        if not can_cast(term.dtype, accumulator):
            raise TypeError(f"{name} has dtype {term.dtype}; expected one that can be added to {accumulator} sums")


def as_matrices(view: View | None) -> tuple[Any, ...]:
    """A view of three axes as a kernel's `Matrices`."""
    return (None, 0, 0, 0) if view is None else (view, *view.strides)


def partial_output(program: Program, output: Output, splits: int) -> Output:
    """Where a kernel that splits K writes: matrix `split * batch + i` is a share of matrix `i`, not yet finished."""
    batch, rows, columns = output.result.shape
    shares = program.scratch((splits * batch, rows, columns), output.accumulator, aligned_rows=True)
    return Output(shares, output.accumulator, scales=output.scales)


def reduce_partials(program: Program, shares: View, output: Output) -> None:
    """Add up the shares in a fixed order, so that the bits repeat, and finish the sums."""
    batch, rows, columns = output.result.shape
    finish = replace(output.finish, scaling=None)
    runs = batch * rows * (columns // finish.run)
    arguments = as_matrices(shares), output.argument, batch, shares.shape[0] // batch
    program.launch(_SPLIT_K_REDUCE, finish, arguments, grid=ceil_div(runs, REDUCE_THREADS), block=REDUCE_THREADS)
