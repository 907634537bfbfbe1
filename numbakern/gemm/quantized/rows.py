"""Which rows of `x` and of the weight a block multiplies. Nothing here depends on the weight's format.

In a grouped product the weight is (experts, N, K), and a *row tile* of `x` has one expert. A `QTensor` numbers its rows
through all its matrices, so an expert is only an offset to a row's number. A plain product is expert 0.

The kernels count a gated weight's rows *interleaved*: `n = 2 j` is row j of the gate, and `n = 2 j + 1` row j of the up
projection. So the two factors of a result lie in one thread, or in neighbouring lanes.
"""

from dataclasses import dataclass
from typing import NamedTuple

from numba import cuda

from numbakern.base.dtypes import FLOAT32
from numbakern.compiler.language import Registers, Static, device, f32, i32, part
from numbakern.gemm.epilogue import Epilogue, row_scale
from numbakern.gemm.grouped.params import Grouping, Groups
from numbakern.gemm.grouped.scheduler import RowTiles, cut_off
from numbakern.gemm.params import EpilogueConfig, EpilogueParams
from numbakern.ptx.arithmetic import divide
from numbakern.ptx.warp import shfl_xor

_NO_EPILOGUE = EpilogueConfig(FLOAT32, FLOAT32)


class Row(NamedTuple):
    """A row of the weight."""

    expert: int
    n: int


@dataclass(frozen=True)
class Rows(Static):
    """With no `grouping`, nothing of the groups is compiled."""

    grouping: Grouping | None
    block_m: int
    epilogue: EpilogueConfig = _NO_EPILOGUE
    hints: str = ""
    """The cache hints for the loads of the row tiles."""

    # The rows of x

    @device
    def count(self, groups: Groups) -> int:
        return self._tiles.count(groups)

    @device
    def is_unused(self, groups: Groups, tile_m: int) -> bool:
        """A grouped launch allows for the most row tiles that there could be."""
        return tile_m >= self.count(groups) if self.grouped else False

    @device
    def block_tile(self, groups: Groups) -> tuple[int, int]:
        """This block's tile along M and along N. Neighbouring blocks share the operand that is too large for L2."""
        if self.grouped:
            return divide(cuda.blockIdx.x, divide(cuda.gridDim.x, groups.most_tiles)[0])
        tile_n, tile_m = divide(cuda.blockIdx.x, groups.most_tiles)
        return tile_m, tile_n

    @device
    def tile(self, groups: Groups, tile_m: int, m: int) -> tuple[int, int, int]:
        """A row tile's expert, its first row, and the end of the rows that it may use. `x` has `m` in all."""
        return self._tiles.tile(groups, tile_m) if self.grouped else (i32(0), i32(tile_m * self.block_m), i32(m))

    @device
    def until(self, out: EpilogueParams, m_end: int) -> EpilogueParams:
        return cut_off(out, m_end) if self.grouped else out

    @device
    def x_row(self, groups: Groups, m: int, m_end: int) -> int:
        """Where row `m` lies in the caller's `x`. Past `m_end`, a gather reads the last row again."""
        return self._tiles.source(groups, max(min(m, m_end - 1), 0)) if self.grouped else m

    # The rows of the weight

    @device
    def n(self, out: EpilogueParams) -> int:
        """The rows of one expert."""
        return i32(2 * out.n) if self.glu else out.n

    @device
    def weight_row(self, out: EpilogueParams, expert: int, n: int) -> int:
        """The number in the `QTensor` of an expert's row `n`. Past the last row it is that row's."""
        row = min(i32(n), i32(self.n(out) - 1))
        if self.glu:
            row = i32((row >> 1) + (row & 1) * out.n)
        return i32(expert * self.n(out) + row) if self.grouped else row

    # The epilogue

    @device
    def scale(self, out: EpilogueParams, expert: int, m: int) -> float:
        """A factor of the sums: that of a quantized `x`'s row, or the global scale of a weight's matrix."""
        if not self._scaled:
            return f32(1)
        return row_scale(out.a_scales, expert, expert + 1) if self.grouped else row_scale(out.a_scales, m, out.m)

    @device
    def finish(self, values: Registers, out: EpilogueParams, expert: int, m: int, n: int) -> None:
        """Apply the epilogue to the sum for row `n` and store it. If gated, `values` has that for `n + 1` too."""
        if self.glu:
            self._epilogue.apply_glu(values, part(values, 1), out, expert, m, n >> 1)
            self._epilogue.store(values, out, expert, m, n >> 1)
        else:
            self._epilogue.finish(values, out, expert, m, n)

    @device
    def finish_lanes(self, values: Registers, out: EpilogueParams, expert: int, m: int, n: int, wanted: bool) -> None:
        """The same where a warp's lanes have neighbouring `n`, each in the first of its two `values`."""
        if self.glu:
            values[1] = shfl_xor(values[0], 1)
            wanted = wanted & (n & 1 == 0)
        if wanted:
            self.finish(values, out, expert, m, n)

    @property
    def grouped(self) -> bool:
        return self.grouping is not None

    @property
    def glu(self) -> bool:
        return self.epilogue.glu

    @property
    def _scaled(self) -> bool:
        return self.epilogue.scaling is not None

    @property
    def _epilogue(self) -> Epilogue:
        return Epilogue(self.epilogue, 1)

    @property
    def _tiles(self) -> RowTiles:
        assert self.grouping is not None
        return RowTiles(self.grouping, self.hints)
