"""The backward pass of the norms and softmax. For each row of n elements, with wdy = dy * weight:

    layer_norm   x_hat = (x - mean(x)) * rstd,  c1 = mean(wdy * x_hat),  c2 = mean(wdy)
                 dx = (wdy - c2 - x_hat * c1) * rstd + dsum,  dweight += dy * x_hat,  dbias += dy
    rms_norm     The same with mean(x) = c2 = 0. `normalize` also has sums in place of means.
    gate         dy * silu(gate) takes the place of dy,  dgate = dy * silu'(gate) * weight * x_hat
    gate first   x * silu(gate) takes that of x, with a gradient d:  dx = d * silu(gate),  dgate = d * x * silu'(gate)
    softmax      dx = y * (dy - sum(dy * y)),    log_softmax  dx = dy - exp(y) * sum(dy),    with y given as x

The kernel is persistent. A group of up to 512 threads holds a row of x and of dy in registers, striped as `vectors`
vectors for each thread, while the next row's loads are in flight. All warps have the same role. Each group accumulates
a partial dweight and dbias over its rows, and a second launch sums those, so there are no atomics.

The statistics are recomputed, in a single pass. Only if that is ill-conditioned is the row scaled and centred, and
reduced again. A `streamed` row is too long to hold, so each pass reads it again, one tile at a time.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.compiler.language import (
    Registers,
    Static,
    at,
    device,
    i32,
    i64,
    part,
    registers,
    reinterpret,
    u32,
    unrolled,
)
from numbakern.compiler.parameters import F32, F64, I64, Address, Tensor1
from numbakern.nn.norm_softmax.backward_plans import MAX_THREADS, KernelTraits, shared_layout
from numbakern.ptx import arithmetic, memory
from numbakern.ptx.warp import vote_any
from numbakern.tiles.activations import activation_function, activation_vjp
from numbakern.tiles.elements import Elements, fill
from numbakern.tiles.group_shape import ThreadGroups
from numbakern.tiles.reductions import add, larger
from numbakern.tiles.shared import SharedMemory
from numbakern.tiles.thread_groups import GroupReduce, group_and_rank

NUM_SUMS = 4
SUM_XX, SUM_WDY_X, SUM_X, SUM_WDY = range(NUM_SUMS)
"""The indices of a row's sums. Only `layer_norm` needs the last two."""
_SAFE = 1e18
"""A variance from its reciprocal up to it leaves room for the products with cotangents."""

_exp_single = device(lambda x: arithmetic.exp2(x * arithmetic.LOG2_E))
_exp_double, _rsqrt_double = device(lambda x: math.exp(x)), device(lambda x: 1.0 / math.sqrt(x))


class Factors(NamedTuple):
    """With these, `x_hat = (x - mean) * rstd` and `dx = (wdy - c2 - x_hat * c1) * gain`."""

    mean: float
    rstd: float
    c2: float
    c1: float
    gain: float


@dataclass(frozen=True)
class Formula(Static):
    """What is summed along a row, and how an element's gradient follows from the sums."""

    name: str
    dtype: DType

    @property
    def real(self) -> Any:
        return self.dtype.type

    @property
    def moments(self) -> bool:
        """Whether the values are the op's input, whose size must be found. Otherwise they are its result."""
        return self.name not in ("softmax", "log_softmax")

    @property
    def centred(self) -> bool:
        return self.name == "layer_norm"

    @device
    def accumulate(self, sums: Registers, x: float, wdy: float) -> None:
        sums[SUM_WDY_X] += wdy if self._logarithm else wdy * x
        if self.moments:
            sums[SUM_XX] += x * x
        if self.centred:
            sums[SUM_X] += x
            sums[SUM_WDY] += wdy

    @device
    def ill_conditioned(self, sums: Registers, inv_n: float, floor: float) -> bool:
        """Whether the squares left the safe range, or the mean swamps the spread."""
        mean = sums[SUM_X] * inv_n
        variance = sums[SUM_XX] * inv_n - mean * mean + floor * floor
        return not (self.real(1 / _SAFE) < variance < self.real(_SAFE) and mean * mean <= variance)

    @device
    def factors(self, sums: Registers, inv_n: float, scale: float, floor: float) -> Factors:
        """The values were multiplied by `scale`, a power of two."""
        zero, one, least = self.real(0), self.real(1), floor * scale
        if not self.moments:
            return Factors(zero, one, zero, sums[SUM_WDY_X], one)
        if self._euclidean:
            length = math.sqrt(sums[SUM_XX])
            rstd = one / (least if length < least else length)
            return Factors(zero, rstd, zero, zero if length < least else sums[SUM_WDY_X] * rstd, rstd * scale)
        mean, c2 = sums[SUM_X] * inv_n, sums[SUM_WDY] * inv_n
        variance = sums[SUM_XX] * inv_n - mean * mean
        if variance <= zero and least * least < self._tiny and floor > zero:  # constant, and so large that eps is lost
            return Factors(zero, zero, c2, zero, one / floor)
        rstd = self._rsqrt((zero if variance < zero else variance) + least * least)
        return Factors(mean, rstd, c2, (sums[SUM_WDY_X] * inv_n - mean * c2) * rstd, rstd * scale)

    @device
    def normalize(self, factors: Factors, x: float) -> float:
        return (x - factors.mean if self.centred else x) * factors.rstd

    @device
    def gradient(self, factors: Factors, x_hat: float, wdy: float) -> float:
        if self._logarithm:
            return wdy - self._exp(x_hat) * factors.c1
        if not self.moments:
            return x_hat * (wdy - factors.c1)
        return ((wdy - factors.c2 if self.centred else wdy) - x_hat * factors.c1) * factors.gain

    @property
    def _logarithm(self) -> bool:
        return self.name == "log_softmax"

    @property
    def _euclidean(self) -> bool:
        return self.name == "normalize"

    @property
    def _tiny(self) -> Any:
        return np.finfo(self.dtype).tiny

    @property
    def _exp(self) -> Callable[[float], float]:
        return _exp_single if self.dtype == dtypes.FLOAT32 else _exp_double

    @property
    def _rsqrt(self) -> Callable[[float], float]:
        return arithmetic.rsqrt if self.dtype == dtypes.FLOAT32 else _rsqrt_double


class ThreadSlice(NamedTuple):
    """A thread's part of a row's tile: a vector at each `stride`-th of the `remaining` columns from `column`."""

    row: int
    column: int
    stride: int
    remaining: int


class RowRegisters(NamedTuple):
    """A thread's registers for its row."""

    words: Registers
    """The raw loads of x, the residual, dy and the gate."""
    x: Registers
    dy: Registers
    silu: Registers
    dsilu: Registers
    """silu'(gate), times the x or dy that was gated."""
    phase: Registers
    """The count of reductions so far."""


def build(compiled: KernelTraits) -> Any:
    traits, vectors, vec_size, streamed = compiled.op, compiled.vectors, compiled.op.vec_size, compiled.streamed
    has_residual, has_weight, has_dsum = traits.residual is not None, traits.weight is not None, traits.dsum
    has_dweight, has_dbias, prefetch = traits.dweight, traits.dbias, compiled.prefetch
    formula, items, num_outputs = Formula(traits.formula, traits.computed), vectors * vec_size, has_dweight + has_dbias
    real, single = formula.real, traits.computed == dtypes.FLOAT32
    Real: Any = F32 if single else F64

    hints = memory.READ_ONCE if vec_size > 1 else ""
    x_vec, partial_vec = Elements(traits.dtype, vec_size, hints=hints), Elements(traits.computed, vec_size)
    residual_vec = Elements(traits.dtype if traits.residual is None else traits.residual, vec_size, hints=hints)
    weight_vec = Elements(traits.dtype if traits.weight is None else traits.weight, vec_size)
    loads = max(weight_vec.nbytes // 16, 1)
    smem_vec = Elements(weight_vec.dtype, vec_size // loads, "shared")
    dy_at, residual_at = vectors * x_vec.words, 2 * vectors * x_vec.words
    gated, gate_first, grouped = traits.gate is not None, traits.gate_first, traits.grouped
    gate_vec, gate_at = (
        Elements(traits.gate or traits.dtype, vec_size, hints=hints),
        residual_at + vectors * residual_vec.words,
    )
    silu, silu_vjp = activation_function("silu", traits.computed), activation_vjp("silu", traits.computed)
    all_words = gate_at + vectors * gate_vec.words * gated
    reduce_sum, reduce_max = GroupReduce(add, traits.computed), GroupReduce(larger, traits.computed)
    reduce_pair = GroupReduce(add, dtypes.COMPLEX64 if single else dtypes.COMPLEX128)
    bits, tiny = np.int32 if single else np.int64, np.finfo(traits.computed).tiny
    smem = SharedMemory(shared_layout())
    exponent_mask, largest_unit = int(real(math.inf).view(bits)), 1 / tiny

    @device
    def slice_of(row: int, rows: int, first: int, width: int, groups: ThreadGroups) -> ThreadSlice:
        """Past the last row a thread has nothing."""
        column, stride = first + group_and_rank(groups)[1] * vec_size, i32(groups.size * vec_size)
        return ThreadSlice(row, column, stride, i32(min(width - column, vectors * stride) if row < rows else 0))

    @device
    def fetch(vec: Elements, words: Registers, matrix: Tensor1, thread: ThreadSlice) -> None:
        address = at(matrix, thread.row) + thread.column * vec.size
        for i in unrolled(vectors):
            if vec.nbytes < 4:
                words[i] = 0
            if i32(i * thread.stride) < thread.remaining:
                vec.fetch(part(words, i * vec.words), address + i32(i * thread.stride * vec.size))

    @device
    def prefetch_l2(vec: Elements, matrix: Tensor1, thread: ThreadSlice) -> None:
        address = at(matrix, thread.row) + thread.column * vec.size
        for i in unrolled(vectors):
            if i32(i * thread.stride) < thread.remaining:
                memory.prefetch_to_l2(address + i32(i * thread.stride * vec.size))

    @device
    def issue_loads(regs: RowRegisters, inputs: tuple[Tensor1, ...], thread: ThreadSlice) -> None:
        fetch(x_vec, regs.words, inputs[0], thread)
        if has_residual:
            fetch(residual_vec, part(regs.words, residual_at), inputs[1], thread)
        fetch(x_vec, part(regs.words, dy_at), inputs[2], thread)
        if gated:
            fetch(gate_vec, part(regs.words, gate_at), inputs[3], thread)

    @device
    def apply_gate(regs: RowRegisters, values: Registers) -> None:
        gates = registers(items, gate_vec.value)
        for i in unrolled(vectors):
            gate_vec.unpack(part(gates, i * vec_size), part(regs.words, gate_at + i * gate_vec.words))
        for i in unrolled(items):
            regs.silu[i], regs.dsilu[i] = silu(real(gates[i])), silu_vjp(real(gates[i]), values[i])
            values[i] *= regs.silu[i]

    @device
    def unpack(regs: RowRegisters) -> None:
        addends = registers(vec_size, residual_vec.value)
        for i in unrolled(vectors):
            x_vec.unpack(part(regs.x, i * vec_size), part(regs.words, i * x_vec.words))
            x_vec.unpack(part(regs.dy, i * vec_size), part(regs.words, dy_at + i * x_vec.words))
            if has_residual:
                residual_vec.unpack(addends, part(regs.words, residual_at + i * residual_vec.words))
                for j in unrolled(vec_size):
                    regs.x[i * vec_size + j] += real(addends[j])
        if gated:
            apply_gate(regs, regs.x if gate_first else regs.dy)

    @device
    def load_tile(
        regs: RowRegisters, inputs: Any, row: int, shape: tuple[int, int], first: int, groups: ThreadGroups
    ) -> ThreadSlice:
        """Have the thread's part of the tile from column `first` in its registers."""
        thread = slice_of(row, shape[0], first if streamed else 0, shape[1], groups)
        if streamed:
            issue_loads(regs, inputs, thread)
            unpack(regs)
        return thread

    @device
    def weight_slot(index: int) -> int:
        """The thread's part of the weight in shared memory, whose loads never queue behind those of the next row."""
        return i32(smem.weight() + (index * i32(cuda.blockDim.x) + cuda.threadIdx.x) * smem_vec.nbytes)

    @device
    def cache_weight(weight: int, thread: ThreadSlice) -> None:
        words = registers(weight_vec.words, u32)
        for i in unrolled(vectors):
            if i32(i * thread.stride) < thread.remaining:
                fill(words, weight_vec.words, 0)
                weight_vec.fetch(words, weight + (thread.column + i * thread.stride) * weight_vec.size)
                for k in unrolled(loads):
                    smem_vec.put(weight_slot(i * loads + k), part(words, k * smem_vec.words))

    @device
    def times_weight(wdy: Registers, dy: Registers, weight: int, thread: ThreadSlice, i: int) -> None:
        """Compute `wdy = dy * weight` for the thread's vector number `i`."""
        w = registers(vec_size, weight_vec.value)
        if has_weight and streamed:
            weight_vec.load(w, weight + (thread.column + i * thread.stride) * weight_vec.size)
        elif has_weight:
            for k in unrolled(loads):
                smem_vec.load(part(w, k * smem_vec.count), weight_slot(i * loads + k))
        for j in unrolled(vec_size):
            wdy[j] = dy[j] * real(w[j]) if has_weight else dy[j]

    @device
    def all_reduce(reduction: GroupReduce, regs: RowRegisters, groups: ThreadGroups, value: Any) -> Any:
        regs.phase[0] += 1
        return reduction.all_reduce(groups, value, 0, regs.phase[0])

    @device
    def reduce_row(
        sums: Registers, regs: RowRegisters, inputs: Any, weight: int, row: int, shape: Any, groups: Any, frame: Any
    ) -> None:
        """Take the formula's sums of `x * scale - shift` along the row, where `frame` is `(scale, shift)`."""
        fill(sums, NUM_SUMS, 0)
        wdy, first = registers(vec_size, real), i64(0)
        while True:
            thread = load_tile(regs, inputs, row, shape, first, groups)
            for i in unrolled(vectors):
                if i32(i * thread.stride) < thread.remaining:
                    times_weight(wdy, part(regs.dy, i * vec_size), weight, thread, i)
                    for j in unrolled(vec_size):
                        formula.accumulate(sums, regs.x[i * vec_size + j] * frame[0] - frame[1], wdy[j])
            first += vectors * thread.stride
            if not streamed or first >= shape[1]:
                break
        if formula.moments:
            pair = all_reduce(reduce_pair, regs, groups, complex(sums[SUM_XX], sums[SUM_WDY_X]))
            sums[SUM_XX], sums[SUM_WDY_X] = pair.real, pair.imag
        else:
            sums[SUM_WDY_X] = all_reduce(reduce_sum, regs, groups, sums[SUM_WDY_X])
        if formula.centred:
            pair = all_reduce(reduce_pair, regs, groups, complex(sums[SUM_X], sums[SUM_WDY]))
            sums[SUM_X], sums[SUM_WDY] = pair.real, pair.imag

    @device
    def scale_of(regs: RowRegisters, inputs: Any, row: int, shape: Any, groups: ThreadGroups, floor: float) -> float:
        """The power of two that brings the row's largest magnitude near 1."""
        absmax, first = max(floor, tiny), i64(0)
        while True:
            thread = load_tile(regs, inputs, row, shape, first, groups)
            for i in unrolled(items):
                if i32(i // vec_size * thread.stride) < thread.remaining:
                    absmax = max(absmax, abs(regs.x[i]))
            first += vectors * thread.stride
            if not streamed or first >= shape[1]:
                break
        absmax = min(all_reduce(reduce_max, regs, groups, absmax), largest_unit)
        return real(1) / reinterpret(bits(reinterpret(absmax, bits) & exponent_mask), real)

    @device
    def move_partials(acc: Registers, address: int, width: int, thread: ThreadSlice, store: bool) -> None:
        """Load or store the group's partial dweight, and then its partial dbias."""
        for output in unrolled(num_outputs):
            for i in unrolled(vectors):
                if i32(i * thread.stride) < thread.remaining:
                    partial = address + (output * width + thread.column + i * thread.stride) * partial_vec.size
                    if store:
                        partial_vec.store(partial, part(acc, output * items + i * vec_size))
                    else:
                        partial_vec.load(part(acc, output * items + i * vec_size), partial)

    @device
    def store_dx(
        dx: Tensor1,
        dgate: Tensor1,
        acc: Registers,
        regs: RowRegisters,
        dsum_words: Registers,
        weight: int,
        thread: ThreadSlice,
        frame: Any,
        factors: Factors,
    ) -> None:
        wdy, dx_values, addends = registers(vec_size, real), registers(vec_size, real), registers(vec_size, real)
        dgate_values = registers(vec_size, real)
        address = at(dx, thread.row) + thread.column * x_vec.size
        for i in unrolled(vectors):
            if i32(i * thread.stride) < thread.remaining:
                times_weight(wdy, part(regs.dy, i * vec_size), weight, thread, i)
                if gated and not gate_first:
                    times_weight(dgate_values, part(regs.dsilu, i * vec_size), weight, thread, i)
                if has_dsum:
                    x_vec.unpack(addends, part(dsum_words, i * x_vec.words))
                for j in unrolled(vec_size):
                    x_hat = formula.normalize(factors, regs.x[i * vec_size + j] * frame[0] - frame[1])
                    gradient = formula.gradient(factors, x_hat, wdy[j])
                    if gate_first:
                        dgate_values[j] = gradient * regs.dsilu[i * vec_size + j]
                        gradient *= regs.silu[i * vec_size + j]
                    elif gated:
                        dgate_values[j] *= x_hat
                    dx_values[j] = gradient + addends[j] if has_dsum else gradient
                    if has_dweight:
                        acc[i * vec_size + j] += regs.dy[i * vec_size + j] * x_hat
                    if has_dbias:
                        acc[(num_outputs - 1) * items + i * vec_size + j] += regs.dy[i * vec_size + j]
                x_vec.store(address + i32(i * thread.stride * x_vec.size), dx_values)
                if gated:
                    column = thread.column + i * thread.stride
                    gate_vec.store(at(dgate, thread.row) + column * gate_vec.size, dgate_values)

    acc_count = max(num_outputs, 1) * items

    @cuda.jit(launch_bounds=MAX_THREADS)
    def norm_backward(
        x: Tensor1,
        residual: Tensor1,
        dy: Tensor1,
        dsum: Tensor1,
        dx: Tensor1,
        weight: Address,
        partials: Address,
        rows: I64,
        width: I64,
        groups: ThreadGroups,
        floor: Real,
        gate: Tensor1,
        dgate: Tensor1,
        weight_rows: I64,
    ) -> None:
        inputs, shape, inv_n = (x, residual, dy, gate), (rows, width), real(1) / real(width)
        regs = RowRegisters(
            registers(all_words, u32),
            registers(items, real),
            registers(items, real),
            registers(items, real),
            registers(items, real),
            registers(1, i32),
        )
        sums, acc, dsum_words = registers(NUM_SUMS, real), registers(acc_count, real), registers(dy_at, u32)
        fill(regs.words, all_words, 0)
        fill(acc, acc_count, 0)
        regs.phase[0] = 0
        group, row_stride = group_and_rank(groups)[0], i64(cuda.gridDim.x * groups.per_block)
        row = i64(cuda.blockIdx.x * groups.per_block + group)
        group_partials = partials + row * width * (num_outputs * partial_vec.size)
        if grouped:
            weight += arithmetic.divide_wide(row, weight_rows)[1] * width * weight_vec.size

        # Prologue: issue the first row's loads, and cache the weight in shared memory
        if not streamed:
            issue_loads(regs, inputs, slice_of(row, rows, 0, width, groups))
            if has_weight:
                cache_weight(weight, slice_of(0, 1, 0, width, groups))

        while row - group < rows:  # a block's groups iterate together, as they share its barriers
            # Unpack the row that has arrived, issue the next one's loads, and prefetch the one after into L2
            if not streamed:
                unpack(regs)
                if has_dsum:
                    fetch(x_vec, dsum_words, dsum, slice_of(row, rows, 0, width, groups))
                issue_loads(regs, inputs, slice_of(row + row_stride, rows, 0, width, groups))
            if prefetch:
                later = slice_of(row + 2 * row_stride, rows, 0, width, groups)
                prefetch_l2(x_vec, x, later)
                prefetch_l2(x_vec, dy, later)
                if has_residual:
                    prefetch_l2(residual_vec, residual, later)
                if gated:
                    prefetch_l2(gate_vec, gate, later)
                if has_dsum:
                    prefetch_l2(x_vec, dsum, slice_of(row + row_stride, rows, 0, width, groups))

            # Reduce the row. If that is ill-conditioned, scale it, and reduce it again: twice for layer_norm
            frame = real(1), real(0)
            reduce_row(sums, regs, inputs, weight, row, shape, groups, frame)
            if formula.moments and vote_any(formula.ill_conditioned(sums, inv_n, floor)):
                frame = scale_of(regs, inputs, row, shape, groups, floor), real(0)
                for second in range(1 + formula.centred):
                    frame = frame[0], sums[SUM_X] * inv_n if second else real(0)
                    reduce_row(sums, regs, inputs, weight, row, shape, groups, frame)
            factors = formula.factors(sums, inv_n, frame[0], floor)

            # Store dx, and accumulate dweight and dbias
            first = i64(0)
            while True:
                thread = load_tile(regs, inputs, row, shape, first, groups)
                if streamed:
                    move_partials(acc, group_partials, width, thread, False)
                    if has_dsum:
                        fetch(x_vec, dsum_words, dsum, thread)
                store_dx(dx, dgate, acc, regs, dsum_words, weight, thread, frame, factors)
                if streamed:
                    move_partials(acc, group_partials, width, thread, True)
                first += vectors * thread.stride
                if not streamed or first >= width:
                    break
            row += row_stride

        # Epilogue: store the partial dweight and dbias
        if not streamed:
            move_partials(acc, group_partials, width, slice_of(0, 1, 0, width, groups), True)

    return norm_backward
