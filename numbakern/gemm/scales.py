"""The scales of quantized operands, applied to a tensor-core accumulator: `acc[m, n] * a_scale[m] * b_scale[n]`."""

from dataclasses import dataclass

from numbakern.base.dtypes import FLOAT32
from numbakern.compiler.language import Registers, Static, device, f32, i32, registers, unrolled
from numbakern.gemm.params import EpilogueParams, ScaleParams, Scaling
from numbakern.ptx.arithmetic import divide
from numbakern.tiles.accumulator import Accumulator, fragment_column
from numbakern.tiles.elements import Elements

_scale = Elements(FLOAT32)


@device
def scale_at(scales: ScaleParams, row: int, rows: int, group: int) -> float:
    """The scale of one group along K of a row. Past the last row it is that row's."""
    clamped = min(i32(row), i32(rows - 1))
    return _scale.read(scales.address + 4 * ((clamped >> scales.row_shift) * scales.groups + group))


@dataclass(frozen=True)
class Scaler(Static):
    """Scales a warp's 16 rows by `columns`. Blockwise scales go on each K tile's partial sum, and others at the end.

    With no `scaling` it only copies.
    """

    scaling: Scaling | None
    columns: int

    @property
    def count(self) -> int:
        """The scales that a thread holds: those of its two rows, and then those of its columns."""
        return 2 + self._column_scales

    @device
    def fetch(self, scales: Registers, out: EpilogueParams, m0: int, n0: int, k0: int) -> None:
        """Start loading the blockwise scales of the K tile that starts at `k0`."""
        if self._a_blockwise:
            self._fetch_rows(scales, out, m0, divide(k0, out.a_scales.group_k)[0])
        if self._b_blockwise:
            self._fetch_columns(scales, out, n0, divide(k0, out.b_scales.group_k)[0])

    @device
    def promote(self, acc: Registers, partial: Registers, scales: Registers) -> None:
        """`acc += partial * scales`, in ordinary arithmetic."""
        for i in unrolled(self._tile.count):
            acc[i] += f32(partial[i]) * self._product(scales, i, self._a_blockwise, self._b_blockwise)

    @device
    def apply(self, values: Registers, acc: Registers, out: EpilogueParams, m0: int, n0: int) -> None:
        """`values = acc * scales`, with the scales that are the same all along K."""
        scales = registers(self.count, f32)
        if self._a_at_end:
            self._fetch_rows(scales, out, m0, 0)
        if self._b_at_end:
            self._fetch_columns(scales, out, n0, 0)
        for i in unrolled(self._tile.count):
            if self._scaled:
                values[i] = f32(acc[i]) * self._product(scales, i, self._a_at_end, self._b_at_end)
            else:
                values[i] = acc[i]

    @device
    def _product(self, scales: Registers, i: int, by_row: bool, by_column: bool) -> float:
        slot = self._tile.column_slot(i) if self._granularity == 1 else i // 4 * 8 // self._granularity
        return (scales[self._tile.row_slot(i)] if by_row else f32(1)) * (scales[2 + slot] if by_column else f32(1))

    @device
    def _fetch_rows(self, scales: Registers, out: EpilogueParams, m0: int, group: int) -> None:
        for slot in unrolled(2):
            scales[slot] = scale_at(out.a_scales, m0 + self._tile.slot_row(slot), out.m, group)

    @device
    def _fetch_columns(self, scales: Registers, out: EpilogueParams, n0: int, group: int) -> None:
        for slot in unrolled(self._column_scales):
            # This is `slot_column`, but the order of its terms changes how ptxas schedules the loads.
            column = (
                8 * (slot >> 1) + fragment_column() + (slot & 1) if self._granularity == 1 else slot * self._granularity
            )
            scales[2 + slot] = scale_at(out.b_scales, n0 + column, out.n, group)

    @property
    def _tile(self) -> Accumulator:
        return Accumulator(16, self.columns)

    @property
    def _scaled(self) -> bool:
        return self.scaling is not None

    @property
    def _a_blockwise(self) -> bool:
        return self.scaling is not None and self.scaling.a_blockwise

    @property
    def _b_blockwise(self) -> bool:
        return self.scaling is not None and self.scaling.b_blockwise

    @property
    def _a_at_end(self) -> bool:
        return self._scaled and not self._a_blockwise

    @property
    def _b_at_end(self) -> bool:
        return self._scaled and not self._b_blockwise

    @property
    def _granularity(self) -> int:
        return 1 if self.scaling is None else self.scaling.granularity_n

    @property
    def _column_scales(self) -> int:
        return self._tile.thread_columns if self._granularity == 1 else max(self.columns // self._granularity, 1)
