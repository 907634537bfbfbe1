"""The forward pass of the norms and softmax. For each row, with s = x + residual:

    rms_norm    y = s / sqrt(mean(s²) + eps) * weight * silu(gate),    or with `gate_first`, of s * silu(gate)
    layer_norm  y = (s - mean(s)) / sqrt(var(s) + eps) * weight + bias
    normalize   y = x / max(‖x‖, eps)
    softmax     y = exp(x - row_max) / row_sum,    log_softmax  y = x - row_max - log(row_sum)

A group of 1 to 1024 threads loads a row into registers, reduces it (`statistics.py`), and stores the results. Each
thread holds `vectors` vectors of `vec_size` elements, in a striped arrangement, and all warps have the same role.
A row that is too long for one block is split over several, whose statistics must be combined:

    cluster     The blocks exchange them through distributed shared memory, so the row is still read once.
    two_passes  A first launch writes them, `build_combine`'s kernel combines them, and a second reads the row again.
"""

from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import numpy as np
from numba import cuda

from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.call.view import VECTOR_BYTES
from numbakern.compiler.language import (
    Registers,
    Static,
    device,
    i32,
    part,
    registers,
    reinterpret,
    shared_memory,
    u32,
    unrolled,
)
from numbakern.compiler.parameters import F32, F64, I32, I64, Address, Tensor
from numbakern.nn.norm_softmax.plans import (
    MAX_CLUSTER,
    STATS_FIELDS,
    Cluster,
    CombineTraits,
    KernelTraits,
    RowSplits,
    TwoPasses,
)
from numbakern.nn.norm_softmax.statistics import Stats, formula_for, length_of_split
from numbakern.ptx import mbarrier, memory
from numbakern.ptx.arithmetic import divide, divide_wide, opaque
from numbakern.ptx.sync import cluster_arrive, cluster_wait
from numbakern.tiles.activations import activation_function
from numbakern.tiles.elements import Elements
from numbakern.tiles.group_shape import MAX_THREADS, ThreadGroups
from numbakern.tiles.order import offset_of
from numbakern.tiles.thread_groups import group_and_rank, warp_partition

_LOG2_MAX_THREADS = MAX_THREADS.bit_length() - 1


class ThreadSlice(NamedTuple):
    """A thread's part of a split: every `group_size`-th vector from number `rank`, and one peeled element."""

    rank: int
    group_size: int
    head: int
    """The elements before the split's first aligned vector."""
    num_vectors: int
    """The aligned vectors in the whole split."""
    edge: int
    """The column of the peeled element, before or after the vectors."""


@dataclass(frozen=True)
class ClusterAllGather(Static):
    """Gives each block of a cluster the `Stats` of all its splits, by `st.async` to distributed shared memory.

    They follow the mbarrier, from the next 16 bytes on, as [groups, splits]. A block waits for all of them, so none is
    sent to a block that has exited.
    """

    dtype: DType

    @property
    def stats_bytes(self) -> int:
        return STATS_FIELDS * self.dtype.itemsize

    @property
    def _real(self) -> type:
        return self.dtype.type

    @device
    def init(self, barrier: int, groups: ThreadGroups, splits: int) -> None:
        """Call it early, so that `exchange` finds every block ready."""
        if cuda.threadIdx.x == 0:
            mbarrier.init(barrier, 1)
            mbarrier.arrive_expect_tx(barrier, groups.per_block * splits * self.stats_bytes)
            mbarrier.fence_init()
        cluster_arrive()

    @device
    def exchange(self, barrier: int, partial: Stats, groups: ThreadGroups, split: int, splits: int) -> int:
        """Send `partial` to every block, and return the address of all the `Stats` of this group's row."""
        group, peer = group_and_rank(groups)
        gathered = i32(barrier + VECTOR_BYTES + group * splits * self.stats_bytes)
        words = registers(self.stats_bytes // 4, u32)
        fields = reinterpret(words, self._real)
        fields[0], fields[1], fields[2], fields[3] = partial
        cluster_wait()
        while peer < splits:
            for i in unrolled(self.stats_bytes // VECTOR_BYTES):
                slot = gathered + split * self.stats_bytes + i * VECTOR_BYTES
                mbarrier.st_async(slot, part(words, 4 * i), barrier, peer)
            peer = i32(peer + groups.size)
        mbarrier.wait(barrier, 0)
        return gathered


def build(compiled: KernelTraits) -> Any:
    traits, vectors, vec_size = compiled.op, compiled.vectors, compiled.op.vec_size
    clustered, two_passes = compiled.kernel == Cluster.name, compiled.kernel == TwoPasses.name
    is_split, return_sum, vectorized = clustered or two_passes, traits.return_sum, vec_size > 1
    block_per_row, prefetches, peeled = compiled.block_per_row, compiled.prefetches, traits.peeled
    optional = traits.residual, traits.weight, traits.bias
    has_residual, has_weight, has_bias = (dtype is not None for dtype in optional)
    # Single elements share their sectors with other loads, so only whole vectors bypass the L1 cache.
    hints = memory.READ_ONCE if vectorized else ""
    x_vec = Elements(traits.dtype, vec_size, hints=hints)
    residual_vec = Elements(traits.dtype if traits.residual is None else traits.residual, vec_size, hints=hints)
    weight_vec, bias_vec = (Elements(traits.dtype if dtype is None else dtype, vec_size) for dtype in optional[1:])
    gated, gate_first, grouped = traits.gate is not None, traits.gate_first, traits.grouped
    gate_vec = Elements(traits.gate or traits.dtype, vec_size, hints=hints)
    silu = activation_function("silu", traits.computed)
    bounded, items = (
        traits.dtype == residual_vec.dtype == dtypes.FLOAT16 and not gate_first,
        vectors * vec_size + peeled,
    )
    formula = formula_for(
        traits.formula, traits.computed, items, vec_size, bounded, "shared" if clustered else "global"
    )
    all_gather, real = ClusterAllGather(traits.computed), formula.real
    outer_axes, last_axis, ndim = ("q",) * traits.rank, traits.rank, traits.rank + 1
    Real: Any = F64 if traits.dtype == dtypes.FLOAT64 else F32

    @device
    def address_of(tensor: Tensor, row: int, shape: tuple[int, ...], column: int) -> int:
        return tensor.address + offset_of(row, shape, tensor.strides) + column * tensor.strides[last_axis]

    @device
    def prefetch(tensor: Tensor, row: int, shape: tuple[int, ...], column: int, nbytes: int) -> None:
        """Ask the L2 cache for the whole vectors of a split that a later block will read."""
        start = address_of(tensor, row, shape, column)
        skipped = -start & VECTOR_BYTES - 1
        if nbytes - skipped >= VECTOR_BYTES:
            memory.prefetch_bulk(start + skipped, nbytes - skipped & -VECTOR_BYTES)

    @device
    def fetch(vec: Elements, words: Registers, start: int, stride: int, thread: ThreadSlice, valid: Registers) -> None:
        """Issue all of a thread's loads. Past the split's end, an earlier vector is read again."""
        vec_stride = vec.nbytes if vectorized else stride
        address = start + thread.head * vec.size + (thread.rank if valid[0] else 0) * vec_stride
        for i in unrolled(vectors):
            if vec.nbytes < 4:
                words[i] = 0
            if i > 0:
                address = opaque(address + (thread.group_size * vec_stride if valid[i] else 0))
            vec.fetch(part(words, i * vec.words), address)

    @device
    def load(
        values: Registers, x: int, x_stride: int, residual: int, stride: int, thread: ThreadSlice, valid: Registers
    ) -> None:
        """Load the thread's part of `x + residual`."""
        x_words, residual_words = registers(vectors * x_vec.words, u32), registers(vectors * residual_vec.words, u32)
        if not peeled or thread.num_vectors > 0:
            fetch(x_vec, x_words, x, x_stride, thread, valid)
            if has_residual:
                fetch(residual_vec, residual_words, residual, stride, thread, valid)
        if peeled:
            edge = thread.edge * x_vec.size if valid[vectors] else 0
            values[vectors * vec_size] = x_vec.read(x + edge)
            if has_residual:
                values[vectors * vec_size] += real(residual_vec.read(residual + edge))
        addends = registers(vec_size, residual_vec.value)
        for i in unrolled(vectors):
            x_vec.unpack(part(values, i * vec_size), part(x_words, i * x_vec.words))
            if has_residual:
                residual_vec.unpack(addends, part(residual_words, i * residual_vec.words))
                for j in unrolled(vec_size):
                    values[i * vec_size + j] += real(addends[j])

    @device
    def apply_gate(values: Registers, words: Registers) -> None:
        """Multiply by `silu(gate)`. Gated rows are never peeled."""
        gates = registers(vec_size, gate_vec.value)
        for i in unrolled(vectors):
            gate_vec.unpack(gates, part(words, i * gate_vec.words))
            for j in unrolled(vec_size):
                values[i * vec_size + j] *= silu(real(gates[j]))

    @device
    def apply_affine(values: Registers, count: int, weight: int, bias: int, column: int) -> None:
        """Beside a peeled row `weight` and `bias` are not aligned, so they are read one element at a time."""
        w, b = registers(vec_size, weight_vec.value), registers(vec_size, bias_vec.value)
        w_address, b_address = weight + column * weight_vec.size, bias + column * bias_vec.size
        if has_weight and not peeled:
            weight_vec.load(w, w_address)
        if has_bias and not peeled:
            bias_vec.load(b, b_address)
        for j in unrolled(count):
            if has_weight:
                values[j] *= real(weight_vec.read(w_address + j * weight_vec.size) if peeled else w[j])
            if has_bias:
                values[j] += real(bias_vec.read(b_address + j * bias_vec.size) if peeled else b[j])

    @device
    def store(
        start: int,
        stride: int,
        values: Registers,
        thread: ThreadSlice,
        valid: Registers,
        affine: bool,
        weight: int,
        bias: int,
    ) -> None:
        """Store the thread's part of a result. `weight` and `bias` apply only if it is `affine`."""
        column, vec_stride = thread.head + thread.rank * vec_size, x_vec.nbytes if vectorized else stride
        address = start + thread.head * x_vec.size + thread.rank * vec_stride
        for i in unrolled(vectors):
            address = opaque(address + (thread.group_size * vec_stride if i else 0))
            if valid[i]:
                vector = part(values, i * vec_size)
                if affine:
                    apply_affine(vector, vec_size, weight, bias, i32(column + i * vec_size * thread.group_size))
                x_vec.store(address, vector)
        if peeled and valid[vectors]:
            if affine:
                apply_affine(part(values, vectors * vec_size), 1, weight, bias, thread.edge)
            x_vec.write(start + thread.edge * x_vec.size, values[vectors * vec_size])

    @cuda.jit(launch_bounds=traits.max_threads(vectors))
    def norm_forward(
        x: Annotated[Tensor, ndim],
        y: Annotated[Tensor, ndim],
        residual: Annotated[Tensor, ndim],
        s: Address,
        weight: Address,
        bias: Address,
        shape: Annotated[tuple[int, ...], outer_axes],
        problem: RowSplits,
        planned: ThreadGroups,
        floor: Real,
        partial_stats: Address,
        row_stats: Address,
        barrier_offset: I32,
        prefetch_distance: I32,
        gate: Annotated[Tensor, ndim],
        weight_rows: I64,
    ) -> None:
        # Find this thread's row and split. A group beyond the last row repeats that row, but stores nothing
        groups = ThreadGroups(planned.size, i32(1), i32(0), i32(_LOG2_MAX_THREADS)) if block_per_row else planned
        group, rank = (i32(0), i32(cuda.threadIdx.x)) if block_per_row else group_and_rank(groups)
        row_block, split = divide(cuda.blockIdx.x, problem.splits) if is_split else (i32(cuda.blockIdx.x), i32(0))
        group_row = row_block * groups.per_block + group
        row, column = min(group_row, problem.rows - 1), split * problem.split_length
        length = i32(length_of_split(problem, split)) if is_split else problem.split_length
        src, dst = address_of(x, row, shape, column), address_of(y, row, shape, column)

        # Divide the split into aligned vectors and peeled edges
        head = i32(min(divide(-src & x_vec.nbytes - 1, x_vec.size)[0], length)) if peeled else i32(0)
        num_vectors = divide(length - head, vec_size)[0]
        edge = i32(rank if rank < head else rank + num_vectors * vec_size)
        thread, valid = ThreadSlice(rank, groups.size, head, num_vectors, edge), registers(vectors + 1, np.uint8)
        for i in unrolled(vectors):
            valid[i] = i32(i * groups.size) < i32(num_vectors - rank)
        valid[vectors] = edge < length

        barrier = i32(shared_memory() + barrier_offset)
        if clustered:
            all_gather.init(barrier, groups, problem.splits)

        # Prefetch a later row into L2
        if prefetches and rank == 0 and group_row + prefetch_distance < problem.rows:
            prefetch(x, group_row + prefetch_distance, shape, column, length * x_vec.size)
            if has_residual:
                prefetch(residual, group_row + prefetch_distance, shape, column, length * residual_vec.size)

        # Load s = x + residual, store it if it is wanted, gate it, and pad it with the reduction's identity
        values, residual_src = registers(items, real), address_of(residual, row, shape, column)
        gate_words = registers(vectors * gate_vec.words, u32)
        if gated:
            fetch(gate_vec, gate_words, address_of(gate, row, shape, column), gate.strides[last_axis], thread, valid)
        load(values, src, x.strides[last_axis], residual_src, residual.strides[last_axis], thread, valid)
        if return_sum and group_row < problem.rows and not (two_passes and row_stats == 0):
            store(s + (dst - y.address), y.strides[last_axis], values, thread, valid, False, 0, 0)
        if gate_first:
            apply_gate(values, gate_words)
        if not valid[vectors - 1]:
            for i in unrolled(vectors * vec_size):
                values[i] = values[i] if valid[i // vec_size] else real(formula.padding)
        if peeled and not valid[vectors]:
            values[vectors * vec_size] = formula.padding

        # Reduce the split, and combine its statistics with those of the row's other splits
        partial = formula.reduce(values, valid, length, groups, floor)
        stats = partial
        if clustered:
            gathered = all_gather.exchange(barrier, partial, groups, split, problem.splits)
            splits = min(problem.splits, i32(MAX_CLUSTER))  # with this bound, the loops compile to one iteration
            few = RowSplits(problem.rows, problem.width, splits, problem.split_length)
            stats = formula.combine(gathered, few, warp_partition(groups))
        elif two_passes:
            if row_stats == 0:
                if rank == 0 and group_row < problem.rows:
                    formula.write(partial_stats, row * problem.splits + split, partial)
                return
            stats = formula.read(row_stats, row)

        # Normalize, apply the gate, weight and bias, and store
        formula.normalize(values, partial, stats, problem.width, floor)
        if gated and not gate_first:
            apply_gate(values, gate_words)
        if group_row < problem.rows:
            w, b = weight + column * weight_vec.size, bias + column * bias_vec.size
            if grouped:
                w += divide_wide(row, weight_rows)[1] * problem.width * weight_vec.size
            store(dst, y.strides[last_axis], values, thread, valid, True, w, b)

    return norm_forward


def build_combine(compiled: CombineTraits) -> Any:
    """Between the two passes, one group combines the statistics of each row's splits."""
    formula = formula_for(compiled.formula, compiled.computed)

    @cuda.jit
    def norm_combine(partial_stats: Address, row_stats: Address, problem: RowSplits, groups: ThreadGroups) -> None:
        group, rank = group_and_rank(groups)
        row = cuda.blockIdx.x * groups.per_block + group
        first = min(row, problem.rows - 1) * problem.splits
        stats = formula.combine(partial_stats + first * formula.stats_io.nbytes, problem, groups)
        if rank == 0 and row < problem.rows:
            formula.write(row_stats, row, stats)

    return norm_combine
