"""The kernels around users' functions."""

from collections.abc import Sequence
from typing import Any

from numba import cuda

from numbakern.base import dtypes
from numbakern.base.functions import UserFunction
from numbakern.base.launch import Binary
from numbakern.compiler.kinds import TupleKind
from numbakern.compiler.language import i64, on_device
from numbakern.compiler.user_code import compile_for_kinds, scalar_function
from numbakern.inline.elementwise_kernel import elementwise_kernel
from numbakern.inline.plans import THREADS, ElementwiseConfig


def build(config: ElementwiseConfig) -> Any:
    assert isinstance(config.operation, UserFunction)
    return elementwise_kernel(config, scalar_function(config.operation))


def compile_loop(function: UserFunction, kinds: Sequence[Any], architecture: str) -> Binary:
    """The kernel of `parallel_for`. The first of `kinds` is that of the count."""
    body = scalar_function(function)

    @cuda.jit(launch_bounds=THREADS)
    def parallel_for(count: int, arguments: tuple[Any, ...]) -> None:
        index = i64(cuda.blockIdx.x) * cuda.blockDim.x + cuda.threadIdx.x
        if index < count:
            body(index, *arguments)

    return compile_for_kinds(parallel_for, (dtypes.INT64, TupleKind(tuple, tuple(kinds[1:]))), architecture)


def compile_whole(function: UserFunction, kinds: Sequence[Any], architecture: str) -> Binary:
    """The kernel of `@nk.kernel`, with Numba's own typing."""
    return compile_for_kinds(on_device(function), kinds, architecture)
