"""The last step of Flash-Decoding: combining the partial results of split-KV, in a fixed order.

    w[i] = exp((row_max[i] - max(row_max)) * scale),    o = sum(w[i] * acc_o[i]) / sum(w[i] * row_sum[i])

A warp takes `columns` of one row. Each lane has 4 of them, so the warp reads several splits at once. That is a kernel
of its own, unless a tile's splits are the blocks of one cluster, which do it themselves in distributed shared memory.
"""

import math
from dataclasses import dataclass
from typing import Any

from numba import cuda

from numbakern.attention.launches import CombineConfig
from numbakern.attention.params import COMBINE_THREADS, PARTIAL_EXTRAS, Indices, Output, Partials, SeqlenInfo
from numbakern.attention.prefill.plans import MmaConfig
from numbakern.attention.problem import Traits
from numbakern.attention.scheduler import Row, WorkTile, length_of, start_and_length
from numbakern.attention.sinks import Sinks
from numbakern.attention.softmax import Epilogue, gqa_row
from numbakern.base import dtypes
from numbakern.compiler.language import Registers, Static, architecture, at, device, f32, i32, part, registers, unrolled
from numbakern.compiler.parameters import I32, I64, Scalar
from numbakern.ptx import sync
from numbakern.ptx.arithmetic import LOG2_E, divide, divide_wide, exp2, opaque
from numbakern.ptx.warp import LANES, lane, shfl, warp
from numbakern.tiles.accumulator import fragment_row
from numbakern.tiles.elements import Elements, fill, scalar
from numbakern.tiles.lanes import group_in_warp, lane_in_group, warp_index
from numbakern.tiles.shared import SharedMemory

_VECTOR = 4
_IN_FLIGHT = 4
_SPLIT_RANGE = Elements(dtypes.INT32, 2)
_ROW_MAX, _ROW_SUM, _ENTRY = _VECTOR, _VECTOR + 1, _VECTOR + 2
"""An entry is a vector of `acc_o`, its `row_max` and its `row_sum`. A `row_max` is scaled only after subtraction."""
_CLUSTER_COLUMNS = 16
"""So a warp has a group of lanes for each of a cluster's blocks, of which there are 8 at most."""


@dataclass(frozen=True)
class Combine(Static):
    """One warp's work. It is cut into groups of `lanes`, each of which reads its own splits."""

    config: CombineConfig
    space: str = "global"

    @device
    def reduce(
        self, acc: Registers, source: int, stride: int, count: int, column: int, padded_dim: int, softmax_scale: Any
    ) -> None:
        """Combine this lane's `count` splits, which lie `stride` apart from `source` on, and then the groups."""
        others, split, size = registers(_IN_FLIGHT * _ENTRY, self.value), i32(0), self._vectors.size
        fill(acc, _ENTRY, 0)
        acc[_ROW_MAX] = -math.inf
        while split < count:
            for i in unrolled(_IN_FLIGHT):
                address = source + min(split + i, count - 1) * stride
                self._vectors.load(part(others, i * _ENTRY), address + min(column, padded_dim - _VECTOR) * size)
                self._pairs.load(part(others, i * _ENTRY + _ROW_MAX), address + padded_dim * size)
            for i in unrolled(_IN_FLIGHT):
                if split + i < count:
                    self._add(acc, part(others, i * _ENTRY), softmax_scale)
            split = i32(split + _IN_FLIGHT)
        for i in unrolled(self._shuffles):
            self._shfl_bfly(others, acc, self.lanes << i)
            self._add(acc, others, softmax_scale)

    @device
    def store(self, acc: Registers, out: Output, row: Row, target: int, column: int, softmax_scale: Any) -> None:
        """Normalise and store, unless a split has found the row's sum to be NaN and has written its result."""
        if (lane() < self.lanes) & (acc[_ROW_SUM] == acc[_ROW_SUM]):
            row_sum = self.value(1) if acc[_ROW_SUM] == self.value(0) else acc[_ROW_SUM]
            factor = self.sinks.share_of_keys(out, row, acc[_ROW_MAX], softmax_scale, row_sum) / row_sum
            for i in unrolled(_VECTOR):
                if column + i < out.head_dim_v:
                    self._result.write(target + (column + i) * self._result.size, acc[i] * factor)
            if ((out.lse.address | out.statistics.address) != 0) & (column == 0):
                self.sinks.store_lse(out, row, acc[_ROW_MAX], softmax_scale, math.log(row_sum))

    @device
    def _add(self, acc: Registers, other: Registers, softmax_scale: Any) -> None:
        row_max = max(acc[_ROW_MAX], other[_ROW_MAX])
        base = row_max if row_max > self.value(-math.inf) else self.value(0)
        w = self._exp((acc[_ROW_MAX] - base) * softmax_scale)
        w_other = self._exp((other[_ROW_MAX] - base) * softmax_scale)
        for i in unrolled(_ENTRY):
            acc[i] = row_max if i == _ROW_MAX else acc[i] * w + other[i] * w_other

    @device
    def _exp(self, x: Any) -> Any:
        return exp2(x * LOG2_E) if self._half else math.exp(x)

    @property
    def lanes(self) -> int:
        return self.config.columns // _VECTOR

    @property
    def value(self) -> Any:
        return self._vectors.value

    @property
    def sinks(self) -> Sinks:
        return Sinks(self._vectors.dtype, self.config.sinks)

    @property
    def _half(self) -> bool:
        return self.config.dtype in dtypes.HALVES

    @property
    def _shuffles(self) -> int:
        return (LANES // self.lanes).bit_length() - 1

    @property
    def _shfl_bfly(self) -> Any:
        return shfl("bfly", _ENTRY * self._vectors.size // 4)

    @property
    def _vectors(self) -> Elements:
        return Elements(dtypes.computed_as(self.config.dtype), _VECTOR, self.space)

    @property
    def _pairs(self) -> Elements:
        return Elements(self._vectors.dtype, 2, self.space)

    @property
    def _result(self) -> Elements:
        return Elements(self.config.dtype)


@dataclass(frozen=True)
class ClusterCombine(Static):
    """Each warp of each block of a cluster is a split. Its partial result lies in its own block's `smem.exchange`."""

    traits: Traits
    config: MmaConfig
    smem: SharedMemory

    @device
    def share(self, acc_o: Registers, row_stats: Registers, rows: tuple[Row, Row]) -> None:
        """All the cluster's threads must call it, and then `combine`."""
        upper = i32(self.smem.exchange() + (16 * warp() + fragment_row()) * self._pitch)
        cuda.syncthreads()
        self._epilogue.store_partial_at(acc_o, row_stats, rows, (upper, i32(upper + 8 * self._pitch)))
        sync.cluster_sync()

    @device
    def combine(self, out: Output, seqlens: SeqlenInfo, tile: WorkTile, softmax_scale: float) -> None:
        """The cluster's warps take the tile's rows and columns in turn."""
        rank, acc = group_in_warp(self._combine.lanes), registers(_ENTRY, f32)
        exchange = sync.mapa(self.smem.exchange(), rank & self._cluster - 1)
        splits, stride = self._warps_n if rank < self._cluster else 0, self._block_m * self._pitch
        task = i32(sync.cluster_rank() * self._warps + warp())
        while task < min(tile.rows - tile.first_row, self._block_m) * self._chunks:
            index, chunk = divide(task, self._chunks)
            column = i32(chunk * _CLUSTER_COLUMNS + lane_in_group(self._combine.lanes) * _VECTOR)
            source, row = exchange + index * self._pitch, gqa_row(seqlens, tile, index)
            self._combine.reduce(acc, source, stride, splits, column, self._chunks * _CLUSTER_COLUMNS, softmax_scale)
            self._combine.store(acc, out, row, at(out.o, row.batch, row.head, row.token), column, softmax_scale)
            task = i32(task + self._cluster * self._warps)
        sync.cluster_arrive()
        sync.cluster_wait()  # a block must outlive the loads from its memory

    @property
    def _combine(self) -> Combine:
        return Combine(CombineConfig(self.traits.dtype, _CLUSTER_COLUMNS, self.traits.sinks), "shared::cluster")

    @property
    def _epilogue(self) -> Epilogue:
        return Epilogue(self.traits, partials_in="shared")

    @property
    def _pitch(self) -> int:
        return (self.traits.head_dim_v + PARTIAL_EXTRAS) * dtypes.FLOAT32.itemsize

    @property
    def _chunks(self) -> int:
        return self.traits.head_dim_v // _CLUSTER_COLUMNS

    @property
    def _cluster(self) -> int:
        return self.config.cluster

    @property
    def _block_m(self) -> int:
        return self.config.block_m

    @property
    def _warps_n(self) -> int:
        return self.config.warps_n

    @property
    def _warps(self) -> int:
        return self.config.threads // LANES


def build(config: CombineConfig) -> Any:
    combine, columns, mixed = Combine(config), config.columns, config.mixed
    value, splits_at_once = combine.value, LANES // combine.lanes

    @device
    def is_live(q_lengths: Indices, sequences: int, batch: int, token: int, tokens: int) -> bool:
        """Whether a row is no padding. Packed `sequences`, if there are any, end at the last entry of `cu_seqlens`."""
        return token < length_of(q_lengths, sequences if sequences else batch, tokens)

    @cuda.jit(launch_bounds=COMBINE_THREADS)
    def attention_combine(
        partials: Partials,
        out: Output,
        scale: Scalar,
        batches: I32,
        heads: I32,
        seqlen_q: I32,
        padded_dim: I32,
        warps: I64,
        q_lengths: Indices,
        sequences: I32,
        tokens: I32,
    ) -> None:
        # Work out the addresses, while the previous kernel is still running
        index = cuda.blockIdx.x * (COMBINE_THREADS // LANES) + warp_index()
        if index >= warps:
            return
        row, chunk = divide_wide(index, (padded_dim + columns - 1) // columns)
        batch_head, token = divide_wide(row, seqlen_q)
        batch, head = divide_wide(batch_head, heads)
        split, vector = divide(lane(), combine.lanes)
        head_set, head_in_set = divide(head, partials.heads_in_set)
        column, splits = chunk * columns + vector * _VECTOR, partials.splits
        source = opaque(at(partials.o, 0 if partials.split_ranges else batch, head_in_set, token))
        range_address = opaque(partials.split_ranges + (head_set * batches + batch) * _SPLIT_RANGE.nbytes)
        target = opaque(at(out.o, batch, head, token))
        if architecture() >= 90:
            sync.griddepcontrol_wait()
        if mixed:
            q_start, q_length = start_and_length(q_lengths, batch, tokens)
            if (token >= q_length) | (q_length > seqlen_q):
                return
            token, target = token + q_start, target + q_start * out.o.strides[2]
        if partials.split_ranges:
            split_range = registers(2, i32)
            _SPLIT_RANGE.load(split_range, range_address)
            source, splits = source + split_range[0] * partials.split_stride, split_range[1]
        if splits == 1:
            return

        # Combine the splits, and store the row
        acc, softmax_scale = registers(_ENTRY, value), scalar(scale, value)
        count, stride = divide(splits - split + splits_at_once - 1, splits_at_once)[0], partials.split_stride
        live = is_live(q_lengths, sequences, batch, token, tokens) if combine.sinks.given else True
        combine.reduce(acc, source + split * stride, splits_at_once * stride, count, column, padded_dim, softmax_scale)
        combine.store(acc, out, Row(batch, head, token, True, live), target, column, softmax_scale)

    return attention_combine
