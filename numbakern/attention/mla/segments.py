"""What the two kernels share: a block's segments, and storing a result whose columns are divided among warps.

`blockIdx.y` is a tile of `block_m` rows, which run over the heads and then the queries. Along `blockIdx.x`, the blocks
of keys of all sequences are divided evenly, as in `decode/stream.py`. So the blocks that want the same keys read them
at the same time, and all but one find them in L2.
"""

from dataclasses import dataclass, replace

from numba import cuda

from numbakern.attention.decode.scheduler import Segment, StreamKScheduler, in_slot
from numbakern.attention.mask import WithTraits
from numbakern.attention.mla.plans import MlaArguments
from numbakern.attention.overflow import Call, Overflow
from numbakern.attention.params import Output, SeqlenInfo
from numbakern.attention.scheduler import TileScheduler, WorkTile
from numbakern.attention.softmax import ROW_MAX, ROW_SUM, Epilogue, gqa_row
from numbakern.compiler.language import Registers, at, device, i32, part, unrolled
from numbakern.compiler.parameters import Tensor
from numbakern.ptx.arithmetic import divide
from numbakern.tiles.accumulator import quad_lane


@dataclass(frozen=True)
class MlaScheduler(StreamKScheduler):
    block_m: int

    @device
    def work(self, seqlens: SeqlenInfo, segment: Segment) -> tuple[WorkTile, int]:
        """The segment's work tile, and its blocks of keys up to the last that any of the tile's queries sees."""
        zero, first_row = i32(0), i32(cuda.blockIdx.y * self.block_m)
        rows = i32(seqlens.seqlen_q * seqlens.group)
        tile = WorkTile(segment.batch, zero, first_row, rows, zero, seqlens.seqlen_q, zero, segment.kv_length)
        keys = max(self._tiles.key_range(seqlens, tile, seqlens.group)[1] - segment.start, 0)
        return tile, min(divide(keys + self.block_n - 1, self.block_n)[0], segment.iters)

    @property
    def _tiles(self) -> TileScheduler:
        return TileScheduler(self.block_m, False)


@dataclass(frozen=True)
class _Slice(Epilogue):
    @device
    def store_stats(self, address: int, row_max: float, row_sum: float) -> None:
        """They follow the whole row, and not a slice."""


@dataclass(frozen=True)
class SlicedEpilogue(WithTraits):
    """Each warp has `columns` of its 16 rows in `acc_o`, and the same `row_stats` as the others."""

    columns: int

    @device
    def store(
        self,
        acc_o: Registers,
        row_stats: Registers,
        softmax_scale: float,
        args: MlaArguments,
        tile: WorkTile,
        whole: bool,
        row: int,
        column: int,
    ) -> None:
        """Store the result if the segment is the `whole` sequence, and otherwise a partial one."""
        rows = gqa_row(args.seqlens, tile, row), gqa_row(args.seqlens, tile, row + 8)
        if whole:
            out = _from_column(args.out, column, 2)
            self._slice.normalize(acc_o, row_stats, softmax_scale, out, rows)
            self._slice.store(acc_o, out, rows)
        else:
            slot = i32(tile.batch + cuda.blockIdx.x)
            slot_rows = in_slot(rows[0], slot, 0), in_slot(rows[1], slot, 0)
            self._slice.store_partial(acc_o, row_stats, _from_column(args.partials, column, 4), slot_rows, 0)
            for i in unrolled(2):
                if rows[i].exists & (column == 0) & (quad_lane() == 0):
                    address = at(args.partials.o, slot, rows[i].head, rows[i].token)
                    self._whole.store_stats(address, row_stats[ROW_MAX + i], row_stats[ROW_SUM + i])
        marked = self._overflow.quads_row(rows, part(row_stats, ROW_SUM))
        self._overflow.redo_columns(Call(args.inputs, args.out, args.params, args.seqlens), tile, marked, column)

    @property
    def _overflow(self) -> Overflow:
        return Overflow(replace(self.traits, head_dim_v=self.columns))

    @property
    def _slice(self) -> Epilogue:
        return _Slice(replace(self.traits, head_dim_v=self.columns))

    @property
    def _whole(self) -> Epilogue:
        return Epilogue(self.traits)


@device
def _from_column(out: Output, column: int, itemsize: int) -> Output:
    o = Tensor(out.o.address + column * itemsize, out.o.strides)
    return Output(o, out.lse, out.statistics, i32(out.head_dim_v - column), out.splits, out.split_stride, out.sinks)
