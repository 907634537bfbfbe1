"""The epilogue of every GEMM kernel: `activation(alpha * acc + bias) + beta * residual`, and the store."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from numba import cuda

from numbakern.base.dtypes import INT32
from numbakern.compiler.language import Registers, Static, at, device, i32, part, registers, u32, u64, unrolled
from numbakern.compiler.parameters import Tensor3
from numbakern.gemm.params import EpilogueConfig, EpilogueParams
from numbakern.ptx.arithmetic import divide, mul_hi
from numbakern.ptx.memory import prefetch_to_l2
from numbakern.tiles.activations import activation_function
from numbakern.tiles.elements import Elements, scalar

_LINE_BYTES = 128
_GATE = Elements(INT32)


def _packed(moduli: tuple[int, ...]) -> int:
    """Eight moduli, each less one, as the bytes of an int64."""
    return int.from_bytes(bytes(p - 1 for p in moduli), "little", signed=True)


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
        return not (self._has_bias or self._has_residual or self._scaled or self.config.activation or self._modular)

    @device
    def is_cancelled(self, out: EpilogueParams) -> bool:
        """Whether the launch's `Gate` is shut. Every thread gets the same answer."""
        if self._gate == 0:
            return False
        return (_GATE.read(out.a_scales.address) < 0) != (self._gate < 0)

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
                if self._modular:
                    vector[j] = self._residue(vector[j], batch)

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
    def _residue(self, acc: int, batch: int) -> int:
        """`acc` modulo the matrix's modulus p, from 0 up. The division is by Granlund and Montgomery's multiplier."""
        p = u32(((self._last_moduli if batch & 8 else self._first_moduli) >> 8 * (batch & 7) & 255) + 1)
        positive = u32(acc + (p << 22))
        return i32(positive - p * (mul_hi(positive, u32(u64(1 << 39) // u64(p) + u64(1))) >> 7))

    @device
    def _address(self, tensor: Tensor3, vector: Elements, batch: int, row: int, column: int) -> int:
        stride = vector.size if self._width > 1 else tensor.strides[2]
        return at(tensor, batch, row) + column * stride

    @property
    def _width(self) -> int:
        return min(self.count, self.config.vector_width)

    @property
    def _gate(self) -> int:
        return self.config.gate

    @property
    def _modular(self) -> bool:
        return bool(self.config.moduli)

    @property
    def _first_moduli(self) -> int:
        return _packed(self.config.moduli[:8])

    @property
    def _last_moduli(self) -> int:
        return _packed(self.config.moduli[8:])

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
