"""Planning the `mma.sync` kernel, in its two shapes: for many queries, and for decoding."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from numbakern.attention.flash.plans.folded import FoldedKernel
from numbakern.attention.flash.problem import Problem
from numbakern.attention.flash.variants import MmaConfig
from numbakern.base import dtypes
from numbakern.base.hardware import Hardware
from numbakern.base.kernel_ref import KernelRef

if TYPE_CHECKING:
    import numbakern.attention.flash.mma

_LARGEST_HEAD = 256
MOST_DECODED_ROWS = 64


def declines_tensor_cores(problem: Problem, hardware: Hardware) -> str | None:
    features = problem.features
    if features.dtype not in dtypes.HALVES:
        return "it takes bfloat16 and float16"
    if features.dtype == dtypes.BFLOAT16 and hardware.capability < (8, 0):
        return "bfloat16 needs compute capability 8.0"
    if max(features.depth, features.width) > _LARGEST_HEAD:
        return f"it takes head sizes up to {_LARGEST_HEAD}"
    return None


class Mma(FoldedKernel[MmaConfig]):
    name = "mma"
    builder = KernelRef("attention_mma", lambda: numbakern.attention.flash.mma.build)

    def declines(self, problem: Problem, hardware: Hardware) -> str | None:
        return declines_tensor_cores(problem, hardware)

    def tiles(self, problem: Problem) -> Iterator[MmaConfig]:
        features = problem.features
        if features.width <= 128:
            yield MmaConfig(4, 1, 64, 2)
            yield MmaConfig(8, 1, 64, 2)
        yield MmaConfig(4, 1, 32, 2)
        yield MmaConfig(2, 1, 16, 2)


class Decode(Mma):
    name = "decode"

    def defers(self, problem: Problem, hardware: Hardware) -> str | None:
        if problem.typical_queries * problem.group > MOST_DECODED_ROWS:
            return f"a group's heads have more than {MOST_DECODED_ROWS} queries between them"
        return None

    def tiles(self, problem: Problem) -> Iterator[MmaConfig]:
        rows = problem.typical_queries * problem.group
        row_warps = 1 if rows <= 16 else 2 if rows <= 32 else 4
        if problem.features.width <= 128:
            yield MmaConfig(row_warps, 4 // row_warps, 64, 3)
        for stages in (3, 2):
            yield MmaConfig(row_warps, min(4 // row_warps, 2), 32, stages)
        yield MmaConfig(min(row_warps, 2), 1, 16, 2)
