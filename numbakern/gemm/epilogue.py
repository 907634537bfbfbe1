"""The epilogue of every GEMM kernel: `activation(alpha * acc + bias) + beta * residual`, and the store.

Before it come the scales of quantized operands, if there are any: `acc[m, n] * a_scale[m] * b_scale[n]`.
A gated linear unit has two accumulators for each result: `activation(gate + bias[n]) * (up + bias[N + n]) + residual`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from numba import cuda

from numbakern.base.dtypes import FLOAT32, INT32
from numbakern.base.integers import ceil_div
from numbakern.compiler.language import Registers, Static, at, device, f32, i32, part, registers, u32, u64, unrolled
from numbakern.compiler.parameters import Tensor3
from numbakern.gemm.params import EpilogueConfig, EpilogueParams, ScaleParams, Scaling
from numbakern.ptx.arithmetic import divide, fast_divmod, mul_hi
from numbakern.ptx.memory import prefetch_to_l2
from numbakern.ptx.warp import LANES, lane, shfl_idx
from numbakern.tiles.accumulator import Accumulator, fragment_column
from numbakern.tiles.activations import activation_function
from numbakern.tiles.elements import Elements, scalar

_LINE_BYTES = 128
_GATE, _SCALE = Elements(INT32), Elements(FLOAT32)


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
        terms = self._has_bias, self._has_residual, self._scaled, self.config.activation, self._modular, self._glu
        return not any(terms)

    @device
    def is_cancelled(self, out: EpilogueParams) -> bool:
        """Whether the launch's `Gate` is shut. Every thread gets the same answer."""
        if self._gate == 0:
            return False
        return (_GATE.read(out.a_scales.address) < 0) != (self._gate < 0)

    @device
    def apply(self, values: Registers, out: EpilogueParams, batch: int, row: int, column: int) -> None:
        """Apply the epilogue in place. Past an edge it reads the last element again, which spares a branch."""
        self.apply_glu(values, values, out, batch, row, column)

    @device
    def apply_glu(self, gate: Registers, up: Registers, out: EpilogueParams, batch: int, row: int, column: int) -> None:
        """`apply`, in place in `gate`. `up` has the sums that lie N columns further in B; only a GLU reads them."""
        for i in unrolled(self.count // self._width):
            if self._has_bias:
                bias, up_bias = registers(self._width, self._bias.value), registers(self._width, self._bias.value)
                address = self.clamped(out.bias, self._bias, out, batch, row, column + i * self._width)
                self._bias.load(bias, address)
                if self._glu:
                    self._bias.load(up_bias, address + out.n * out.bias.strides[2])
            if self._has_residual:
                residual = registers(self._width, self._residual.value)
                address = self.clamped(out.residual, self._residual, out, batch, row, column + i * self._width)
                self._residual.load(residual, address)
            vector = part(gate, i * self._width)
            for j in unrolled(self._width):
                vector[j] = self.activated(vector[j], bias[j] if self._has_bias else 0, out)
                if self._glu:
                    factor = up[i * self._width + j]
                    vector[j] *= factor + self.value(up_bias[j]) if self._has_bias else factor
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
    def finish(self, values: Registers, out: EpilogueParams, batch: int, row: int, column: int) -> None:
        self.apply(values, out, batch, row, column)
        self.store(values, out, batch, row, column)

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
    def _glu(self) -> bool:
        return self.config.glu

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


@device
def _first_scale(scales: ScaleParams, row: int, rows: int) -> int:
    """The index of a row's first scale. Past the last row it is that row's."""
    return i32((min(i32(row), i32(rows - 1)) >> scales.row_shift) * scales.row_stride)


@device
def _group_offset(scales: ScaleParams, k: int) -> int:
    return i32(fast_divmod(k, scales.group_k)[0] * scales.group_stride)


@device
def row_scale(scales: ScaleParams, row: int, rows: int) -> float:
    """That of an operand whose scales do not change along K."""
    return _SCALE.read(scales.address + _SCALE.size * _first_scale(scales, row, rows))


@dataclass(frozen=True)
class Scaler(Static):
    """Scales a warp's 16 rows by `columns`. Blockwise scales go on each K tile's partial sum, and others at the end.

    Where each column has its own scale, a lane loads one of each 32, and shuffles hand them round. With no `scaling`
    it only copies.
    """

    scaling: Scaling | None
    columns: int

    @property
    def count(self) -> int:
        """The scales that a thread loads: those of its two rows, and then those of columns."""
        return 2 + ceil_div(self.columns, self._column_step)

    @device
    def locate(self, firsts: Registers, out: EpilogueParams, m0: int, n0: int) -> None:
        """The index of the first scale along K, for each of the thread's `count`."""
        for slot in unrolled(2):
            firsts[slot] = _first_scale(out.a_scales, m0 + self._tile.slot_row(slot), out.m)
        for i in unrolled(self.count - 2):
            firsts[2 + i] = _first_scale(out.b_scales, n0 + i * self._column_step + lane() * self._per_column, out.n)

    @device
    def fetch(self, scales: Registers, firsts: Registers, out: EpilogueParams, k0: int) -> None:
        """Start loading the blockwise scales of the K tile that starts at `k0`."""
        steps = _group_offset(out.a_scales, k0), _group_offset(out.b_scales, k0)
        self._load(scales, firsts, out, steps, self._a_blockwise, self._b_blockwise)

    @device
    def promote(self, acc: Registers, partial: Registers, scales: Registers) -> None:
        """`acc += partial * scales`, in ordinary arithmetic."""
        factors = registers(self._tile.count, f32)
        self._outer_product(factors, scales, self._a_blockwise, self._b_blockwise)
        for i in unrolled(self._tile.count):
            acc[i] += f32(partial[i]) * factors[i]

    @device
    def apply(self, values: Registers, acc: Registers, out: EpilogueParams, m0: int, n0: int) -> None:
        """`values = acc * scales`, with the scales that are the same all along K."""
        firsts, scales = registers(self.count, i32), registers(self.count, f32)
        factors = registers(self._tile.count, f32)
        self.locate(firsts, out, m0, n0)
        self._load(scales, firsts, out, (0, 0), self._a_at_end, self._b_at_end)
        self._outer_product(factors, scales, self._a_at_end, self._b_at_end)
        for i in unrolled(self._tile.count):
            if self._scaled:
                values[i] = f32(acc[i]) * factors[i]
            else:
                values[i] = acc[i]

    @device
    def _load(
        self, scales: Registers, firsts: Registers, out: EpilogueParams, steps: tuple[int, int], of_a: bool, of_b: bool
    ) -> None:
        for i in unrolled(self.count):
            if of_a if i < 2 else of_b:
                address, step = (out.a_scales.address, steps[0]) if i < 2 else (out.b_scales.address, steps[1])
                scales[i] = _SCALE.read(address + _SCALE.size * i32(firsts[i] + step))

    @device
    def _outer_product(self, factors: Registers, scales: Registers, of_a: bool, of_b: bool) -> None:
        for slot in unrolled(self._tile.thread_columns):
            index, within = divide(self._tile.column_offset(slot), self._column_step)
            scale = scales[2 + index] if of_b else f32(1)
            if of_b and self._per_column:
                scale = shfl_idx(scale, fragment_column() + within)
            for row in unrolled(2):
                factors[self._tile.index(row, slot)] = (scales[row] if of_a else f32(1)) * scale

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
    def _per_column(self) -> bool:
        return self.scaling is not None and self.scaling.granularity_n == 1

    @property
    def _column_step(self) -> int:
        """The columns between two of a thread's scales."""
        return LANES if self.scaling is None or self._per_column else self.scaling.granularity_n
