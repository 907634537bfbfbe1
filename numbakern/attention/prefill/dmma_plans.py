"""Planning the float64 forward kernel on tensor cores: which problems it takes, and its tiles."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from numbakern.attention.prefill.plans import SplitKV
from numbakern.attention.problem import Features, Problem
from numbakern.base.dtypes import FLOAT64
from numbakern.base.hardware import Hardware
from numbakern.base.kernel_ref import KernelRef
from numbakern.base.shared_layout import SharedLayout, padded_pitch

if TYPE_CHECKING:
    import numbakern.attention.prefill.dmma

_LARGEST_HEAD = 128
_LEAST_ROWS = 33


@dataclass(frozen=True)
class DmmaConfig:
    warps: int
    block_n: int
    splits: int = 1

    @property
    def block_m(self) -> int:
        return 16 * self.warps

    @property
    def threads(self) -> int:
        return 32 * self.warps

    def layout(self, features: Features) -> SharedLayout:
        qk_row, v_row = (padded_pitch(size, FLOAT64.itemsize) for size in (features.head_dim, features.head_dim_v))
        return SharedLayout(q=self.block_m * qk_row, k=self.block_n * qk_row, v=self.block_n * v_row)


class Dmma(SplitKV[DmmaConfig]):
    name = "dmma"
    builder = KernelRef("attention_dmma", lambda: numbakern.attention.prefill.dmma.build)

    def declines(self, problem: Problem, hardware: Hardware) -> str | None:
        features = problem.features
        if features.dtype != FLOAT64:
            return "it takes float64"
        if hardware.capability < (8, 0):
            return "it needs compute capability 8.0"
        if max(features.head_dim, features.head_dim_v) > _LARGEST_HEAD:
            return f"it takes head sizes up to {_LARGEST_HEAD}"
        return None

    def defers(self, problem: Problem, hardware: Hardware) -> str | None:
        if hardware.capability not in ((8, 0), (9, 0)):
            return "this card's tensor cores are no faster in float64 than its ordinary cores"
        if problem.typical_queries * problem.group < _LEAST_ROWS:
            return "so few queries would leave most of a tile empty"
        return None

    def tiles(self, problem: Problem) -> Iterator[DmmaConfig]:
        if problem.features.head_dim_v <= 64 and not problem.features.capped and problem.features.mask is None:
            yield DmmaConfig(8, 64)
        yield from (DmmaConfig(8, 32), DmmaConfig(4, 32), DmmaConfig(2, 16))
