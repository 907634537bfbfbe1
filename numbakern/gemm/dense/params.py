"""A product as dispatch sees it, and what the plans of all its kernels share."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Any, Generic, NamedTuple, TypeVar

from numbakern.base.dtypes import INT8, DType
from numbakern.base.integers import ceil_div
from numbakern.base.stable_ids import stable_ids
from numbakern.call import copies
from numbakern.call.program import Program
from numbakern.call.view import VECTOR_BYTES, View
from numbakern.dispatch.kernel import Kernel
from numbakern.gemm.params import EpilogueConfig, Output, partial_output, reduce_partials

Config = TypeVar("Config", bound=Any)

_BAND_ROWS = 2048
_LONGEST_INT8_SUM = 2**17 - 1


@stable_ids("gemm", finish="epilogue")
@dataclass(frozen=True)
class Problem:
    batch: int
    m: int
    n: int
    k: int
    dtype: DType
    """That both operands have, or are cast to."""
    precision: str
    a_transposed: bool
    b_transposed: bool
    """An operand is transposed if its contiguous axis is not K. Neither is in `x @ w.T`."""
    finish: EpilogueConfig

    @property
    def promotes(self) -> bool:
        """Whether sums must leave the tensor cores at each step: for accuracy, to be scaled, or before int32 wraps."""
        scaling = self.finish.scaling
        if scaling is None:
            return self.precision == "tf32x3"
        return scaling.blockwise or self.dtype != INT8 or self.k > _LONGEST_INT8_SUM

    def tiles(self, block_m: int, block_n: int) -> int:
        return self.batch * ceil_div(self.m, block_m) * ceil_div(self.n, block_n)


class Operands(NamedTuple):
    a: View
    """(batch, M, K)."""
    b: View
    """(batch, N, K)."""
    output: Output


@dataclass(frozen=True)
class Variant(Generic[Config]):
    """What a kernel is compiled for."""

    config: Config
    dtype: DType
    a_transposed: bool
    b_transposed: bool
    finish: EpilogueConfig
    promote: bool = False
    """Whether each step's sum joins the total by an ordinary addition. Tensor cores round their sums toward zero."""


def is_transposed(view: View) -> bool:
    """Whether an operand's rows lie closer together in memory than its elements along K."""
    (rows, depth), (row_stride, stride) = view.shape[-2:], view.strides[-2:]
    return not view.unit_stride() and rows > 1 and depth > 1 and 0 < abs(row_stride) < abs(stride)


def in_vectors(view: View, dtype: DType) -> bool:
    return view.dtype == dtype and view.vectorizable(VECTOR_BYTES // dtype.itemsize, -2 if is_transposed(view) else -1)


def vectorized(program: Program, view: View, dtype: DType, *, transposable: bool = True) -> View:
    """The operand in `dtype` and in whole vectors, repacked and padded with zeros if it is not so already."""
    transposed = transposable and is_transposed(view)
    if in_vectors(view, dtype) and transposed == is_transposed(view):
        return view
    packed = copies.repack(program, view.mT if transposed else view, dtype, zero_padding=True)
    return packed.mT[:, : view.shape[1]] if transposed else packed[..., : view.shape[2]]


def work_for(problem: Problem, block_m: int, block_n: int, depth: int, splits: int) -> tuple[int, ...]:
    """A kernel's `Work`. It starts with the number of tiles."""
    down, across, steps = ceil_div(problem.m, block_m), ceil_div(problem.n, block_n), ceil_div(problem.k, depth)
    band = max(1, min(_BAND_ROWS // block_m, down))
    return problem.tiles(block_m, block_n) * splits, problem.batch, down, across, band, steps, ceil_div(steps, splits)


def fitting_splits(k: int, depth: int, splits: int) -> int:
    """The most splits, up to `splits`, that leave none of them empty."""
    steps = ceil_div(k, depth)
    return ceil_div(steps, ceil_div(steps, max(splits, 1)))


class DenseKernel(Kernel[Problem, Config]):
    """Every config has `splits`, the number of blocks that share the K of one tile."""

    def launch(self, program: Program, problem: Problem, config: Config, operands: Operands) -> None:
        a, b = (self.prepare(program, problem, config, view) for view in (operands.a, operands.b))
        splits = fitting_splits(problem.k, self.depth(problem, config), config.splits)
        output = operands.output if splits == 1 else partial_output(program, operands.output, splits)
        # The splits are a run-time argument, so they are left out of what is compiled.
        layout = is_transposed(a), is_transposed(b)
        variant = Variant(replace(config, splits=1), problem.dtype, *layout, output.epilogue, problem.promotes)
        self.multiply(program, problem, variant, Operands(a, b, output), splits)
        if splits > 1:
            reduce_partials(program, output.result, operands.output)

    @abstractmethod
    def depth(self, problem: Problem, config: Config) -> int:
        """The elements of K in one step."""

    @abstractmethod
    def prepare(self, program: Program, problem: Problem, config: Config, view: View) -> View:
        """An operand as the kernel can read it."""

    @abstractmethod
    def multiply(
        self, program: Program, problem: Problem, variant: Variant[Config], operands: Operands, splits: int
    ) -> None:
        """Record the kernel's launch."""
