"""`cdist` and `kernel_sum`: their checks, their definitions in NumPy, and how they are cut into blocks."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numbakern.base import dtypes
from numbakern.base.dtypes import FLOAT64, DType
from numbakern.base.functions import Signature, UserFunction, input_dtype
from numbakern.call import copies
from numbakern.call.declaration import declare
from numbakern.call.op import Op
from numbakern.call.program import Program
from numbakern.call.runtime_scalars import pack_scalar, unpack_scalar
from numbakern.call.split import Block, Split
from numbakern.call.view import Spec, View
from numbakern.compiler import host
from numbakern.gemm.pairwise import metrics
from numbakern.gemm.pairwise.params import Metric
from numbakern.gemm.pairwise.plans import KERNELS, Operands, Problem
from numbakern.gemm.pairwise.problem import as_metric, check_points, distance_dtype, require_real
from numbakern.inline.scalars import is_scalar, kind_of


@declare(lambda x, y: (x[0], y[0]))
def cdist(x: Any, y: Any, metric: str = "euclidean", *, out: Any = None, stream: Any = None) -> Any:
    """The (M, N) distances from each point of x, (M, D), to each of y, (N, D), as SciPy's `cdist` gives them.

    `metric` is "euclidean", "sqeuclidean", "cosine" or "dot". The result is float64 for float64 or integer points, and
    otherwise float32. Distances do not cancel, however close the points or far from the origin: equal ones give 0.

    >>> nk.cdist(np.array([[0.0, 0.0], [3.0, 0.0]]), np.array([[3.0, 4.0]]))
    array([[5.],
           [4.]])
    """
    return _CDIST(x, y, metric=as_metric(metric), out=out, stream=stream)


@declare(lambda x, weights: (x[0], *(weights or ())[1:]))
def kernel_sum(
    f: Callable[..., Any],
    x: Any,
    y: Any,
    weights: Any = None,
    *,
    metric: str = "sqeuclidean",
    args: Sequence[Any] = (),
    out: Any = None,
    stream: Any = None,
) -> Any:
    """`Σ_j f(metric(x_i, y_j), *args) * weights_j` for each point of x, with no matrix of all the pairs.

    `f` is a Python function of scalars, which is compiled in. `args` are real numbers that are passed at launch, so new
    values compile nothing. `weights` is (N,) or (N, E), and gives (M,) or (M, E). The distances are those of `cdist`,
    and the result has their dtype.

    >>> points = np.array([[0.0], [1.0], [5.0]])
    >>> nk.kernel_sum(lambda d, radius: d <= radius, points, points, metric="euclidean", args=(2.0,))
    array([2., 2., 1.])
    """
    function = UserFunction("f", f)
    if not isinstance(args, tuple | list):
        raise TypeError(f"args is {args!r}; expected a tuple of numbers")
    function.require_arguments(1 + len(args))
    kinds = tuple(_kind(f"args[{i}]", value) for i, value in enumerate(args))
    words = (pack_scalar(f"args[{i}]", value, input_dtype(kinds[i])) for i, value in enumerate(args))
    settings = {"function": function, "kinds": kinds, "metric": as_metric(metric)}
    return _KERNEL_SUM(x, y, weights, scalars=sum(words, ()), out=out, stream=stream, **settings)


def _kind(name: str, value: Any) -> str:
    """How one of `args` travels, by its name in a `Signature`. Any float travels as float64."""
    kind = kind_of(name, value) if is_scalar(value) else complex
    if kind is int:
        return "int"
    dtype = dtypes.computed_as(np.dtype(kind))
    if dtype.kind == "c":
        raise TypeError(f"{name} is {value!r}; expected a real number")
    return "float64" if dtype.kind == "f" else "np." * (dtype.kind != "b") + dtype.name


def _signature(function: UserFunction, kinds: tuple[str, ...], dtype: DType) -> Signature:
    """Floats reach the function in the distances' dtype."""
    inputs = (dtype.name if kind == "float64" else kind for kind in kinds)
    return Signature(function, (dtype.name, *inputs), (dtype.name,))


def _cdist_on_host(x: NDArray[Any], y: NDArray[Any], metric: str) -> NDArray[Any]:
    result = np.empty((len(x), len(y)), distance_dtype(x.dtype, y.dtype))
    for rows, columns, distances in metrics.blocks(x, y, metric, result.dtype):
        result[rows, columns] = distances
    return result


def _lower_cdist(program: Program, result: View, x: View, y: View, metric: str) -> None:
    problem = Problem(x.shape[0], y.shape[0], x.shape[1], Metric(metric, result.dtype), None)
    program.dispatch(KERNELS, problem, Operands(result, x, y))


def _check_sum(
    x: View,
    y: View,
    weights: View | None,
    function: UserFunction,
    kinds: tuple[str, ...],
    metric: str,
    wide: bool = False,
) -> Spec:
    """A `wide` result is float64, for a block that others are added to."""
    dtype = check_points(x, y)
    if weights is not None:
        require_real("weights", weights.dtype)
        if weights.ndim > 2 or weights.shape[:1] != y.shape[:1]:
            n = y.shape[0]
            raise ValueError(
                f"weights has shape {weights.shape}; expected ({n},) or ({n}, E), as y has shape {y.shape}"
            )
    returned, _ = host.returned(_signature(function, kinds, dtype)._replace(results=()))
    if len(returned) > 1 or returned[0].kind == "c":
        raise TypeError(f"f returns {'a tuple' if len(returned) > 1 else 'a complex number'}; expected a real number")
    return Spec((x.shape[0], *(weights.shape[1:] if weights else ())), FLOAT64 if wide else dtype)


def _sum_on_host(
    x: NDArray[Any],
    y: NDArray[Any],
    weights: NDArray[Any] | None,
    function: UserFunction,
    kinds: tuple[str, ...],
    metric: str,
    wide: bool = False,
    scalars: Sequence[int] = (),
) -> NDArray[Any]:
    dtype = distance_dtype(x.dtype, y.dtype)
    signature = _signature(function, kinds, dtype)
    args = [unpack_scalar(scalars[2 * i : 2 * i + 2], input_dtype(kind)) for i, kind in enumerate(kinds)]
    weights = np.ones(len(y)) if weights is None else weights.astype(dtype).astype(FLOAT64)
    sums = np.zeros((len(x), *weights.shape[1:]))
    for rows, columns, distances in metrics.blocks(x, y, metric, dtype) if sums.size else ():
        sums[rows] += host.apply(signature, [distances, *args])[0].astype(FLOAT64, copy=False) @ weights[columns]
    return sums


def _lower_sum(
    program: Program,
    result: View,
    x: View,
    y: View,
    weights: View | None,
    function: UserFunction,
    kinds: tuple[str, ...],
    metric: str,
    wide: bool = False,
) -> None:
    if not y.shape[0]:
        copies.fill(program, result)
        return
    dtype = distance_dtype(x.dtype, y.dtype)
    weights = weights[:, None] if weights and weights.ndim == 1 else weights
    problem = Problem(x.shape[0], y.shape[0], x.shape[1], Metric(metric, dtype), weights.shape[1] if weights else 0)
    program.dispatch(KERNELS, problem, Operands(result, x, y, weights, _signature(function, kinds, dtype)))


def _split_sum(x: View, y: View, weights: View | None, wide: bool = False, **settings: Any) -> Split:
    def step(block: Block, total: Any, *arrays: Any) -> tuple[list[Any], Any]:
        sums = _KERNEL_SUM(*arrays, wide=True, scalars=block.scalars, **settings)
        total = sums if total is None else total + sums
        return ([total], None) if block.last else ([None], total)

    columns = [None] * (weights.ndim - 1 if weights else 0)
    return Split((x.shape[0], y.shape[0]), [(0, None), (1, None), (1, *columns)], [(0, *columns)], [1], step)


_CDIST = Op(
    "cdist",
    ("x", "y"),
    lambda x, y, metric: Spec(x.shape[:1] + y.shape[:1], check_points(x, y)),
    _cdist_on_host,
    _lower_cdist,
    split=lambda x, y, metric: Split((x.shape[0], y.shape[0]), [(0, None), (1, None)], [(0, 1)]),
)
_KERNEL_SUM = Op("kernel_sum", ("x", "y", "weights?"), _check_sum, _sum_on_host, _lower_sum, split=_split_sum)
