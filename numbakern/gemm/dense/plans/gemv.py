"""Planning the kernel for few rows, or few columns."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.base.hardware import Hardware
from numbakern.base.integers import ceil_div, next_power_of_two
from numbakern.base.kernel_ref import KernelRef
from numbakern.call.program import Program
from numbakern.call.view import VECTOR_BYTES, View
from numbakern.gemm.dense.params import DenseKernel, Operands, Problem, Variant, fitting_splits, vectorized, work_for

if TYPE_CHECKING:
    import numbakern.gemm.dense.gemv

MOST_ROWS = 8
_BLOCKS_WANTED, _MOST_SPLITS = 4, 512

_GEMV = KernelRef("gemv", lambda: numbakern.gemm.dense.gemv.build)


@dataclass(frozen=True)
class GemvConfig:
    rows: int
    threads_k: int
    threads_n: int
    lines: int
    """Vectors of B that a thread loads in one step: from that many columns or, if B is transposed, at that many K."""
    splits: int = 1

    @property
    def threads(self) -> int:
        return self.threads_k * self.threads_n

    def patch(self, dtype: DType, transposed: bool) -> tuple[int, int]:
        """The columns and the K of one thread's step."""
        vector = VECTOR_BYTES // dtype.itemsize
        return (vector, self.lines) if transposed else (self.lines, vector)


def _wide(problem: Problem) -> Problem:
    """A product with few columns is run as its transpose."""
    if problem.m <= problem.n:
        return problem
    return replace(
        problem, m=problem.n, n=problem.m, a_transposed=problem.b_transposed, b_transposed=problem.a_transposed
    )


class Gemv(DenseKernel[GemvConfig]):
    name = "gemv"

    def declines(self, problem: Problem, hardware: Hardware) -> str | None:
        if problem.finish.scaling is not None:
            return "it takes no scales"
        if min(problem.m, problem.n) > MOST_ROWS:
            return f"it takes at most {MOST_ROWS} rows or columns"
        return None

    def defers(self, problem: Problem, hardware: Hardware) -> str | None:
        if (
            problem.dtype in (*dtypes.HALVES, dtypes.INT8)
            and min(problem.m, problem.n) > 2
            and hardware.capability >= (8, 0)
        ):
            return "tensor cores are quicker from 3 rows"
        if problem.k * max(problem.m, problem.n) < 4096:
            return "the matrices are too small to be worth aligning"
        return None

    def choose(self, problem: Problem, hardware: Hardware) -> GemvConfig:
        return next(self.candidates(problem, hardware))

    def candidates(self, problem: Problem, hardware: Hardware) -> Iterator[GemvConfig]:
        problem = _wide(problem)
        rows = 1 if problem.m == 1 else max(next_power_of_two(problem.m), 2)
        if problem.b_transposed:
            shapes = [(16, 16, 8), (32, 8, 8), (8, 32, 4)]
        elif problem.n < 16:
            shapes = [(256, 1, 1)]
        else:
            shapes = [(32, 4, 4), (32, 4, 2), (128, 1, 4), (128, 1, 8)]
        for threads_k, threads_n, lines in shapes:
            config = GemvConfig(rows, threads_k, threads_n, lines if problem.dtype.itemsize > 1 else min(lines, 4))
            columns = config.patch(problem.dtype, problem.b_transposed)[0] * threads_n
            wanted = _BLOCKS_WANTED * hardware.multiprocessors // (problem.batch * ceil_div(problem.n, columns))
            splits = fitting_splits(problem.k, 8 * self.depth(problem, config), min(wanted, _MOST_SPLITS))
            yield replace(config, splits=splits)

    def launch(self, program: Program, problem: Problem, config: GemvConfig, operands: Operands) -> None:
        a, b, output = operands
        if problem.m > problem.n:
            a, b, output = b, a, output.transposed()
        a, b = vectorized(program, a, problem.dtype, transposable=False), vectorized(program, b, problem.dtype)
        super().launch(program, _wide(problem), config, Operands(a, b, output))

    def depth(self, problem: Problem, config: GemvConfig) -> int:
        return config.patch(problem.dtype, problem.b_transposed)[1] * config.threads_k

    def prepare(self, program: Program, problem: Problem, config: GemvConfig, view: View) -> View:
        return view

    def multiply(
        self, program: Program, problem: Problem, variant: Variant[GemvConfig], operands: Operands, splits: int
    ) -> None:
        config, (a, b, output) = variant.config, operands
        columns = config.patch(problem.dtype, problem.b_transposed)[0]
        work = work_for(problem, config.rows, columns * config.threads_n, self.depth(problem, config), splits)
        program.launch(
            _GEMV,
            replace(variant, b_transposed=problem.b_transposed, finish=variant.finish.narrowed(1)),
            (a.tensor(), b.tensor(), output.params, work, problem.k),
            grid=work[0],
            block=config.threads,
            shared=(config.threads_k + 1) * config.threads_n * columns * output.accumulator.itemsize,
        )
