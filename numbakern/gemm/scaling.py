"""The scales of quantized operands, applied to a tensor-core accumulator."""

from dataclasses import dataclass

from numbakern.base.dtypes import FLOAT32
from numbakern.compiler.language import Registers, Static, device, f32, i32, registers, unrolled
from numbakern.gemm.epilogue import Destination, Scales
from numbakern.gemm.outputs import Scaling
from numbakern.ptx.arithmetic import divide
from numbakern.ptx.warp import lane
from numbakern.tiles.elements import Elements

_scale = Elements(FLOAT32)


@device
def scale_at(scales: Scales, row: int, rows: int, group: int) -> float:
    """Past the last row, that one's."""
    return _scale.read(scales.address + 4 * ((min(i32(row), i32(rows - 1)) >> scales.shift) * scales.across + group))


@dataclass(frozen=True)
class Scaler(Static):
    """For a warp's strip of 16 rows by `columns`. A scale that changes along K goes on each step, others at the end.

    With no `scaling` it only adds and copies.
    """

    scaling: Scaling | None
    columns: int

    @property
    def factors(self) -> int:
        """Of a thread's two rows, and then of its columns."""
        return 2 + self._column_factors

    @device
    def fetch(self, factors: Registers, to: Destination, row: int, column: int, deep: int) -> None:
        """Start loading the scales of the step at depth `deep`."""
        if self._a_stepwise:
            self._fetch_rows(factors, to, row, divide(deep, to.a_scales.width)[0])
        if self._b_stepwise:
            self._fetch_columns(factors, to, column, divide(deep, to.b_scales.width)[0])

    @device
    def add(self, total: Registers, step: Registers, factors: Registers) -> None:
        for i in unrolled(self.columns // 2):
            if self._scaled:
                total[i] += f32(step[i]) * self._factor(factors, i, self._a_stepwise, self._b_stepwise)
            else:
                total[i] += step[i]

    @device
    def finish(self, values: Registers, total: Registers, to: Destination, row: int, column: int) -> None:
        factors = registers(self.factors, f32)
        if self._a_at_end:
            self._fetch_rows(factors, to, row, 0)
        if self._b_at_end:
            self._fetch_columns(factors, to, column, 0)
        for i in unrolled(self.columns // 2):
            if self._scaled:
                values[i] = f32(total[i]) * self._factor(factors, i, self._a_at_end, self._b_at_end)
            else:
                values[i] = total[i]

    @device
    def _factor(self, factors: Registers, i: int, by_row: bool, by_column: bool) -> float:
        own = i // 4 * 2 + (i & 1) if self._granule == 1 else i // 4 * 8 // self._granule
        return (factors[i >> 1 & 1] if by_row else f32(1)) * (factors[2 + own] if by_column else f32(1))

    @device
    def _fetch_rows(self, factors: Registers, to: Destination, row: int, group: int) -> None:
        for i in unrolled(2):
            factors[i] = scale_at(to.a_scales, row + (lane() >> 2) + 8 * i, to.rows, group)

    @device
    def _fetch_columns(self, factors: Registers, to: Destination, column: int, group: int) -> None:
        for i in unrolled(self._column_factors):
            along = 8 * (i >> 1) + 2 * (lane() & 3) + (i & 1) if self._granule == 1 else i * self._granule
            factors[2 + i] = scale_at(to.b_scales, column + along, to.columns, group)

    @property
    def _scaled(self) -> bool:
        return self.scaling is not None

    @property
    def _a_stepwise(self) -> bool:
        return self.scaling is not None and self.scaling.a_stepwise

    @property
    def _b_stepwise(self) -> bool:
        return self.scaling is not None and self.scaling.b_stepwise

    @property
    def _a_at_end(self) -> bool:
        return self._scaled and not self._a_stepwise

    @property
    def _b_at_end(self) -> bool:
        return self._scaled and not self._b_stepwise

    @property
    def _granule(self) -> int:
        return 1 if self.scaling is None else self.scaling.b_granule

    @property
    def _column_factors(self) -> int:
        return self.columns // 4 if self._granule == 1 else max(self.columns // self._granule, 1)
