"""The end of every product's kernel: `activation(alpha * product + bias) + beta * residual`, and the store."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from numba import cuda

from numbakern.compiler.language import Registers, Static, device, i32, part, registers, unrolled
from numbakern.compiler.parameters import I32, I64, Address, Scalar
from numbakern.gemm.outputs import Finish
from numbakern.ptx.arithmetic import divide
from numbakern.ptx.memory import prefetch_to_l2
from numbakern.tiles.activations import activation_function
from numbakern.tiles.elements import Elements, scalar

_LINE_BYTES = 128


class Matrices(NamedTuple):
    """A batch of matrices, with strides in bytes."""

    address: Address
    batch_stride: I64
    row_stride: I64
    column_stride: I64


class Scales(NamedTuple):
    """As `outputs.Scales`."""

    address: Address
    shift: I32
    across: I32
    width: I32


class Destination(NamedTuple):
    result: Matrices
    bias: Matrices
    residual: Matrices
    alpha: Scalar
    beta: Scalar
    rows: I32
    columns: I32
    a_scales: Scales
    b_scales: Scales


@dataclass(frozen=True)
class Epilogue(Static):
    """For a thread that holds `count` neighbours along a row, from a column that is a multiple of `count`.

    A load cannot pass an earlier store, so a kernel should `apply` to many values before it `store`s any.
    """

    finish: Finish
    count: int

    @property
    def value(self) -> Any:
        return self.finish.accumulator.type

    @property
    def plain(self) -> bool:
        """Whether `apply` does nothing."""
        return not (self._has_bias or self._has_residual or self._scaled or self.finish.activation)

    @device
    def apply(self, values: Registers, to: Destination, batch: int, row: int, column: int) -> None:
        """Finish values in place. Past an edge it reads the last element again, which spares a branch."""
        for i in unrolled(self.count // self._run):
            if self._has_bias:
                bias = registers(self._run, self._bias.value)
                self._bias.load(bias, self.nearest(to.bias, self._bias, to, batch, row, column + i * self._run))
            if self._has_residual:
                residual = registers(self._run, self._residual.value)
                place = self.nearest(to.residual, self._residual, to, batch, row, column + i * self._run)
                self._residual.load(residual, place)
            run = part(values, i * self._run)
            for j in unrolled(self._run):
                run[j] = self.activated(run[j], bias[j] if self._has_bias else 0, to)
                if self._has_residual:
                    run[j] = self.with_residual(run[j], residual[j], to)

    @device
    def activated(self, product: Any, bias: Any, to: Destination) -> Any:
        """The first half of `apply`, for one value. `bias` is ignored if there is none."""
        scaled = self.value(product * scalar(to.alpha, self.value)) if self._scaled else product
        return self.value(self._activate(self.value(scaled + self.value(bias)) if self._has_bias else scaled))

    @device
    def with_residual(self, value: Any, residual: Any, to: Destination) -> Any:
        """The second half."""
        term = self.value(residual)
        return value + (scalar(to.beta, self.value) * term if self._scaled else term)

    @device
    def store(self, values: Registers, to: Destination, batch: int, row: int, column: int) -> None:
        """Store finished values, those that lie inside the result."""
        for i in unrolled(self.count // self._run):
            first = column + i * self._run
            if (row < to.rows) & (first < to.columns):
                self._result.store(
                    self._locate(to.result, self._result, batch, row, first), part(values, i * self._run)
                )

    @device
    def prefetch(self, to: Destination, batch: int, row: int, column: int, rows: int, columns: int, team: int) -> None:
        """A `team` of threads asks L2 for a tile of the residual, ahead of `apply`."""
        if self._has_residual:
            index, in_line = i32(cuda.threadIdx.x & team - 1), _LINE_BYTES // self._residual.size
            while index < rows * columns // in_line:
                down, across = divide(index, columns // in_line)
                prefetch_to_l2(
                    self.nearest(to.residual, self._residual, to, batch, row + down, column + across * in_line)
                )
                index = i32(index + team)

    @device
    def nearest(
        self, matrices: Matrices, elements: Elements, to: Destination, batch: int, row: int, column: int
    ) -> int:
        """The address of a run of `elements`, or past an edge that of the last one."""
        inside = min(i32(row), i32(to.rows - 1)), min(i32(column), i32(to.columns - elements.count))
        return self._locate(matrices, elements, batch, inside[0], inside[1])

    @device
    def _locate(self, matrices: Matrices, elements: Elements, batch: int, row: int, column: int) -> int:
        step = elements.size if self._run > 1 else matrices.column_stride
        return matrices.address + batch * matrices.batch_stride + row * matrices.row_stride + column * step

    @property
    def _run(self) -> int:
        return min(self.count, self.finish.run)

    @property
    def _scaled(self) -> bool:
        return self.finish.scaled

    @property
    def _has_bias(self) -> bool:
        return self.finish.bias is not None

    @property
    def _has_residual(self) -> bool:
        return self.finish.residual is not None

    @property
    def _result(self) -> Elements:
        return Elements(self.finish.dtype, self._run)

    @property
    def _bias(self) -> Elements:
        assert self.finish.bias is not None
        return Elements(self.finish.bias, self._run)

    @property
    def _residual(self) -> Elements:
        assert self.finish.residual is not None
        return Elements(self.finish.residual, self._run)

    @cached_property
    def _activate(self) -> Callable[[Any], Any]:
        return activation_function(self.finish.activation, self.finish.accumulator)
