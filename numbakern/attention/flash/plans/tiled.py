"""Planning the kernel that takes every problem."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from numbakern.attention.flash.plans.folded import FoldedKernel
from numbakern.attention.flash.problem import Problem
from numbakern.attention.flash.variants import TEAM, TiledConfig
from numbakern.base.kernel_ref import KernelRef

if TYPE_CHECKING:
    import numbakern.attention.flash.tiled

_SUM_BYTES = 256
"""The most registers, in bytes, that a thread gives to its sums."""


class Tiled(FoldedKernel[TiledConfig]):
    name = "tiled"
    builder = KernelRef("attention_tiled", lambda: numbakern.attention.flash.tiled.build)

    def tiles(self, problem: Problem) -> Iterator[TiledConfig]:
        features, rows = problem.features, problem.typical_queries * problem.group
        row_bytes = features.width // TEAM * features.accumulator.itemsize
        for teams, own_rows in ((16, 4), (16, 2), (8, 2)):
            if own_rows * row_bytes <= _SUM_BYTES and rows > teams * own_rows // 2:
                yield TiledConfig(teams, own_rows, 64)
        for keys in (64, 32, 16):
            yield TiledConfig(8, 1, keys)
