"""The launches of a grouped product, and of a whole expert layer.

The kernels are those of `gemm/dense`, compiled with a `Grouping`. None of them copies a weight: one that the fast
kernels cannot read as it lies goes to `simt`, which takes any strides and dtype.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from numbakern.base import dtypes
from numbakern.base.activations import Activation
from numbakern.base.dtypes import FLOAT16, FLOAT32, FLOAT64, HALVES, DType
from numbakern.base.hardware import Hardware
from numbakern.base.integers import ceil_div
from numbakern.base.kernel_ref import KernelRef
from numbakern.base.stable_ids import stable_ids
from numbakern.call import copies
from numbakern.call.program import Program
from numbakern.call.view import VECTOR_BYTES, View
from numbakern.compiler.parameters import Arguments
from numbakern.dispatch.kernel import Kernel
from numbakern.gemm.dense import plans as dense
from numbakern.gemm.dense.plans import Config, DenseKernel, Gemm, GemvConfig, MmaConfig, SimtConfig, is_transposed
from numbakern.gemm.dense.wgmma_plans import Wgmma, WgmmaConfig
from numbakern.gemm.grouped.params import WARP_PER_ROW_THREADS, GroupedSchedule, Grouping, RouteConfig
from numbakern.gemm.grouped.routing import WHOLE, ByChoices, ByOffsets, Routing, combine
from numbakern.gemm.params import Output, SchedulerParams

if TYPE_CHECKING:
    import numbakern.gemm.grouped.rescale
    import numbakern.gemm.grouped.route

_MOE_ROUTE = KernelRef("moe_route", lambda: numbakern.gemm.grouped.route.build)
_MOE_RESCALE = KernelRef("moe_rescale", lambda: numbakern.gemm.grouped.rescale.build)

_GROUP_M = 16
"""The row tiles in one group of the threadblock swizzle."""
_MOST_UNSORTED_PAIRS = 32


@stable_ids("grouped_gemm")
@dataclass(frozen=True)
class Problem:
    product: dense.Problem
    """Its batch is the experts."""
    grouping: Grouping
    b_dtype: DType
    aligned: bool
    """Whether B lies in whole vectors of the product's dtype, so that every kernel can read it."""

    @property
    def rows_per_expert(self) -> float:
        """The mean over the experts that have any, if the rows are spread evenly."""
        if self.grouping.axis == "k":
            return self.product.m
        return 1 if self.grouping.unsorted else max(self.product.m / self.product.batch, 1)


class Operands(NamedTuple):
    """`a` is (M, K), or (tokens, K) if it is gathered. `b` is (experts, N, K), and `output` (experts, M, N)."""

    routing: Routing
    a: View
    b: View
    output: Output


class GroupedKernel(Kernel[Problem, Config]):
    """A dense kernel with the grouped tile scheduler."""

    kernel: ClassVar[DenseKernel[Any]]

    def launch(self, program: Program, problem: Problem, config: Config, operands: Operands) -> None:
        (routing, a, b, output), product, by_k = operands, problem.product, problem.grouping.axis == "k"
        block_m, block_n, block_k = self.kernel.tile_shape(product, config)
        groups = routing.groups(program, WHOLE if by_k else block_m)
        tiles_m = ceil_div(product.m, block_m) if by_k else groups.most_tiles
        tiles_n, k_tiles = ceil_div(product.n, block_n), ceil_div(product.k, block_k)
        batches = product.batch if by_k else 1
        bound = SchedulerParams(
            tiles=batches * tiles_m * tiles_n,
            batches=batches,
            tiles_m=tiles_m,
            tiles_n=tiles_n,
            group_m=min(_GROUP_M, tiles_m),
            k_tiles=k_tiles,
            k_tiles_per_split=k_tiles,
        )
        a = a[None] if by_k else self.prepare(program, product.dtype, config, a[None])
        a = a.broadcast_to((product.batch, *a.shape[1:]))
        traits = dense.Traits(config, product.dtype, product.a_transposed, product.b_transposed, output.epilogue)
        traits = replace(traits, grouping=problem.grouping, b_dtype=None if b.dtype == product.dtype else b.dtype)
        schedule: Any = GroupedSchedule(bound, groups)
        self.kernel.multiply(product, Gemm(program, traits, dense.Operands(a, b, output), schedule))

    def prepare(self, program: Program, dtype: DType, config: Config, a: View) -> View:
        """A as the kernel can read it."""
        return dense.vectorized(program, a, dtype, transposable=False)

    def declines(self, problem: Problem, hardware: Hardware) -> str | None:
        if not problem.aligned:
            return "it takes weights in the product's dtype, whose rows or columns are whole 16-byte vectors"
        return self.declines_aligned(problem, hardware)

    @abstractmethod
    def declines_aligned(self, problem: Problem, hardware: Hardware) -> str | None: ...


class GroupedGemv(GroupedKernel[GemvConfig]):
    name, kernel = "gemv", dense.Gemv()

    def declines_aligned(self, problem: Problem, hardware: Hardware) -> str | None:
        return "it takes no weight's gradient" if problem.grouping.axis == "k" else None

    def defers(self, problem: Problem, hardware: Hardware) -> str | None:
        tensor_cores = problem.product.dtype in HALVES and GroupedMma().declines(problem, hardware) is None
        if problem.grouping.unsorted is None and (tensor_cores or problem.rows_per_expert > 4):
            return "tiles are quicker where experts have several rows"
        return None

    def candidates(self, problem: Problem, hardware: Hardware) -> Iterator[GemvConfig]:
        block_m = 1 if problem.grouping.unsorted else 4
        shapes = [(16, 16, 8), (32, 8, 8)] if problem.product.b_transposed else [(32, 4, 4), (32, 4, 2), (64, 2, 4)]
        return (GemvConfig(block_m, *shape) for shape in shapes)


class GroupedWgmma(GroupedKernel[WgmmaConfig]):
    name, kernel = "wgmma", Wgmma()

    def declines_aligned(self, problem: Problem, hardware: Hardware) -> str | None:
        product = problem.product
        if not hardware.hopper:
            return "it needs compute capability 9.0"
        if product.dtype not in HALVES or product.epilogue.dtype == FLOAT64:
            return "it takes float16 and bfloat16, and gives no float64"
        if product.n // (1 + product.epilogue.glu) * product.epilogue.dtype.itemsize % VECTOR_BYTES:
            return "TMA stores rows of whole 16-byte vectors"
        return None

    def candidates(self, problem: Problem, hardware: Hardware) -> Iterator[WgmmaConfig]:
        few = [WgmmaConfig(64, 128, consumers=1), WgmmaConfig(64, 256, consumers=1)]
        many = [WgmmaConfig(128, 256), WgmmaConfig(128, 128, pingpong=True)]
        if problem.product.n <= 128:
            many.reverse()
        return iter(few + many if problem.rows_per_expert <= 48 else many + few)

    def prepare(self, program: Program, dtype: DType, config: WgmmaConfig, a: View) -> View:
        return dense.tma_operand(program, super().prepare(program, dtype, config, a), dtype, False)


class GroupedMma(GroupedKernel[MmaConfig]):
    name, kernel = "mma", dense.Mma()

    def declines_aligned(self, problem: Problem, hardware: Hardware) -> str | None:
        return self.kernel.declines(problem.product, hardware)

    def candidates(self, problem: Problem, hardware: Hardware) -> Iterator[MmaConfig]:
        """The shortest tile that holds an expert's rows comes first."""
        tiles = [tile for tile in self.kernel.candidates(problem.product, hardware) if tile.splits == 1]
        wanted = min(1.25 * problem.rows_per_expert, max(tile.block_m for tile in tiles))
        return iter(sorted(tiles, key=lambda tile: (tile.block_m < wanted, tile.block_m)))


class GroupedSimt(GroupedKernel[SimtConfig]):
    name, kernel = "simt", dense.Simt()

    def declines(self, problem: Problem, hardware: Hardware) -> str | None:
        return None

    declines_aligned = declines

    def candidates(self, problem: Problem, hardware: Hardware) -> Iterator[SimtConfig]:
        tiles = [tile for tile in self.kernel.candidates(problem.product, hardware) if tile.splits == 1]
        tiles = [tile for tile in tiles if problem.aligned or not tile.vectorized]
        return iter(sorted(tiles, key=lambda tile: tile.block_m > max(2 * problem.rows_per_expert, 16)))

    def prepare(self, program: Program, dtype: DType, config: SimtConfig, a: View) -> View:
        return super().prepare(program, dtype, config, a) if config.vectorized else dense.cast(program, a, dtype)


KERNELS = (GroupedGemv(), GroupedWgmma(), GroupedMma(), GroupedSimt())
"""The kernels are in order of preference."""


def multiply(
    program: Program,
    routing: Routing,
    y: View,
    x: View,
    weight: View,
    dtype: DType,
    bias: View | None = None,
    activation: Activation | None = None,
    *,
    glu: bool = False,
    gathered: bool = False,
) -> None:
    """Record `y[row] = activation(weight[e] @ x[row] + bias[e])` for each row that has an expert e, in `dtype`.

    `y` is contiguous, and `bias` is (experts, N). If `x` is `gathered`, it has a row for each token.
    """
    (experts, n, k), rows = weight.shape, routing.rows
    if not y.size or not experts:
        routing.groups(program, WHOLE)  # which checks the offsets, and zeroes the result
        return
    if not k:
        zero = program.scratch((1,), dtype)
        copies.fill(program, zero)
        x, weight, k = zero.broadcast_to((x.shape[0], 1)), zero.broadcast_to((experts, n, 1)), 1
    output = grouped_output(y, weight.shape, dtype, bias, activation, glu)
    transposed = is_transposed(weight)
    product = dense.Problem(experts, rows, n, k, dtype, "highest", False, transposed, output.epilogue)
    stored = (weight[:, : y.shape[1]].mT if transposed else weight, weight.mT if transposed else weight)
    aligned = weight.dtype == dtype and all(map(_in_vectors, stored))
    problem = Problem(product, routing.grouping(gathered=gathered), weight.dtype, aligned)
    program.dispatch(KERNELS, problem, Operands(routing, x, weight, output))


def grouped_output(
    y: View, weight: tuple[int, ...], dtype: DType, bias: View | None, activation: Activation | None, glu: bool
) -> Output:
    """A batch with a matrix for each expert of a `weight` of that shape, all of which are `y`."""
    (experts, n, _), rows = weight, y.shape[0]
    bias = bias and bias[:, None].broadcast_to((experts, rows, n))
    return Output(y.broadcast_to((experts, *y.shape)), dtypes.computed_as(dtype), bias, None, activation, glu=glu)


def _in_vectors(view: View) -> bool:
    """Whether both `cp.async` and TMA can load its matrices."""
    whole = view.distinct().shape[-2:] == view.shape[-2:]
    return whole and view.mappable and view.vectorizable(VECTOR_BYTES // view.itemsize)


def record_weight_gradient(program: Program, dweight: View, dy: View, x: View, offsets: View) -> None:
    """Record `dweight[e] = dy[rows].T @ x[rows]`, over the rows of each expert e."""
    (experts, m, n), rows, dtype = dweight.shape, x.shape[0], dtypes.promote(dy.dtype, x.dtype)
    if not rows:
        copies.fill(program, dweight)
        return
    a, b = (
        view
        if view.dtype == dtype and rows > 1 and _in_vectors(view)
        else copies.repack(program, view, dtype, zero_padding=True)
        for view in (dy, x)
    )
    output = Output(dweight, dtypes.computed_as(dtype))
    product = dense.Problem(experts, m, n, rows, dtype, "highest", True, True, output.epilogue)
    operands = Operands(ByOffsets(rows, offsets), a.T[:m], b.T[:n].broadcast_to((experts, n, rows)), output)
    program.dispatch(KERNELS, Problem(product, Grouping("k"), dtype, True), operands)


def record_moe(
    program: Program,
    y: View,
    x: View,
    gate_up: Any,
    down: Any,
    weights: View,
    choices: View,
    activation: Activation | None,
    multiply: Callable[..., None],
) -> None:
    """Record the sort, the two products by `multiply`, and the combination. `y` and `x` are (tokens, H)."""
    (experts, width, inner), (tokens, _), pairs = down.shape, choices.shape, choices.size
    # Pairs that are not sorted read an expert's weights once each, so few of them should have one in common.
    sort = tokens > 1 and pairs > min(experts // 4, _MOST_UNSORTED_PAIRS)
    routing = ByChoices(program, choices, experts, sort=sort)
    # Neither a hidden layer nor an expert's output need lie within float16 for their sum to.
    held, scales = FLOAT32 if y.dtype == FLOAT16 else y.dtype, None
    hidden, outputs = program.scratch((pairs, inner), held), program.scratch((pairs, width), held)
    multiply(program, routing, hidden, x, gate_up, y.dtype, None, activation, glu=True, gathered=True)
    if held != y.dtype:
        hidden, scales = _rescaled(program, hidden)
    multiply(program, routing, outputs, hidden, down, y.dtype)
    combine(program, y, outputs, weights, routing.choices, routing.positions if sort else None, experts, scales)


def _rescaled(program: Program, rows: View) -> tuple[View, View]:
    """Contiguous float32 rows in float16, and the scale of each."""
    count, columns = rows.shape
    rounded, scales = program.scratch(rows.shape, FLOAT16), program.scratch((count,), FLOAT32)
    views = {"rounded": rounded.tensor(1), "scales": scales.tensor(), "rows": rows.tensor(1)}
    _warp_per_row(program, _MOE_RESCALE, 1 if columns % 4 else 4, count, **views, count=count, columns=columns)
    return rounded, scales


def _warp_per_row(program: Program, kernel: KernelRef[Any], config: Any, rows: int, /, **arguments: Any) -> None:
    grid = ceil_div(32 * rows, WARP_PER_ROW_THREADS)
    program.launch(kernel, config, Arguments(**arguments), grid=grid, block=WARP_PER_ROW_THREADS)


def record_route(program: Program, config: RouteConfig, logits: View, weights: View, choices: View) -> None:
    tokens, experts = logits.shape
    views = {"logits": logits.tensor(), "weights": weights.tensor(), "choices": choices.tensor()}
    _warp_per_row(program, _MOE_ROUTE, config, tokens, **views, tokens=tokens, experts=experts, k=choices.shape[1])
