"""The epilogue of every GEMM kernel: `activation(alpha * acc + bias) + beta * residual`, and the store."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from numba import cuda

from numbakern.compiler.language import Registers, Static, at, device, i32, part, registers, unrolled
from numbakern.compiler.parameters import Tensor3
from numbakern.gemm.params import EpilogueConfig, EpilogueParams
from numbakern.ptx.arithmetic import divide
from numbakern.ptx.memory import prefetch_to_l2
from numbakern.tiles.activations import activation_function
from numbakern.tiles.elements import Elements, scalar

_LINE_BYTES = 128


@dataclass(frozen=True)
class Epilogue(Static):
    """The epilogue of a thread that holds `count` neighbours along a row, from a column that is a multiple of `count`.

    A load cannot pass an earlier store, so a kernel should `apply` it to many values before it `store`s any.
    """

    config: EpilogueConfig
    count: int

    @property
    def value(self) -> Any:
        return self.config.accumulator.type

    @property
    def is_identity(self) -> bool:
        return not (self._has_bias or self._has_residual or self._scaled or self.config.activation)

    @device
    def apply(self, values: Registers, out: EpilogueParams, batch: int, row: int, column: int) -> None:
        """Apply the epilogue in place. Past an edge it reads the last element again, which spares a branch."""
        for i in unrolled(self.count // self._width):
            if self._has_bias:
                bias = registers(self._width, self._bias.value)
                self._bias.load(bias, self.clamped(out.bias, self._bias, out, batch, row, column + i * self._width))
            if self._has_residual:
                residual = registers(self._width, self._residual.value)
                address = self.clamped(out.residual, self._residual, out, batch, row, column + i * self._width)
                self._residual.load(residual, address)
            vector = part(values, i * self._width)
            for j in unrolled(self._width):
                vector[j] = self.activated(vector[j], bias[j] if self._has_bias else 0, out)
                if self._has_residual:
                    vector[j] = self.with_residual(vector[j], residual[j], out)

    @device
    def activated(self, acc: Any, bias: Any, out: EpilogueParams) -> Any:
        """`activation(alpha * acc + bias)` for one value. `bias` is ignored if there is none."""
        scaled = self.value(acc * scalar(out.alpha, self.value)) if self._scaled else acc
        return self.value(self._activate(self.value(scaled + self.value(bias)) if self._has_bias else scaled))

    @device
    def with_residual(self, value: Any, residual: Any, out: EpilogueParams) -> Any:
        """`value + beta * residual`."""
        term = self.value(residual)
        return value + (scalar(out.beta, self.value) * term if self._scaled else term)

    @device
    def store(self, values: Registers, out: EpilogueParams, batch: int, row: int, column: int) -> None:
        """Store those of the values that lie inside the result."""
        for i in unrolled(self.count // self._width):
            first = column + i * self._width
            if (row < out.m) & (first < out.n):
                address = self._address(out.result, self._result, batch, row, first)
                self._result.store(address, part(values, i * self._width))

    @device
    def prefetch(
        self, out: EpilogueParams, batch: int, m0: int, n0: int, rows: int, columns: int, threads: int
    ) -> None:
        """A group of `threads` asks L2 for the tile of the residual at (`m0`, `n0`), ahead of `apply`."""
        if self._has_residual:
            index, per_line = i32(cuda.threadIdx.x & threads - 1), _LINE_BYTES // self._residual.size
            while index < rows * columns // per_line:
                row, line = divide(index, columns // per_line)
                prefetch_to_l2(self.clamped(out.residual, self._residual, out, batch, m0 + row, n0 + line * per_line))
                index = i32(index + threads)

    @device
    def clamped(self, tensor: Tensor3, vector: Elements, out: EpilogueParams, batch: int, row: int, column: int) -> int:
        """The address of a `vector` of the bias or the residual. Past an edge it is that of the last one."""
        inside = min(i32(row), i32(out.m - 1)), min(i32(column), i32(out.n - vector.count))
        return self._address(tensor, vector, batch, inside[0], inside[1])

    @device
    def _address(self, tensor: Tensor3, vector: Elements, batch: int, row: int, column: int) -> int:
        stride = vector.size if self._width > 1 else tensor.strides[2]
        return at(tensor, batch, row) + column * stride

    @property
    def _width(self) -> int:
        return min(self.count, self.config.vector_width)

    @property
    def _scaled(self) -> bool:
        return self.config.scaled

    @property
    def _has_bias(self) -> bool:
        return self.config.bias is not None

    @property
    def _has_residual(self) -> bool:
        return self.config.residual is not None

    @property
    def _result(self) -> Elements:
        return Elements(self.config.dtype, self._width)

    @property
    def _bias(self) -> Elements:
        assert self.config.bias is not None
        return Elements(self.config.bias, self._width)

    @property
    def _residual(self) -> Elements:
        assert self.config.residual is not None
        return Elements(self.config.residual, self._width)

    @cached_property
    def _activate(self) -> Callable[[Any], Any]:
        return activation_function(self.config.activation, self.config.accumulator)
