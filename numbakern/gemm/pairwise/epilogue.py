"""What becomes of a warp's tiles of distances, d, as it moves along N.

    cdist:       result = d
    kernel_sum:  p = f(d, *args),    result[split] = Σ over the split's tiles of p @ weights

Up to 4 columns of weights are multiplied by FMA, in the distances' dtype. A thread adds 64 terms so, and then adds
their sum to a float64 total. More columns go to the float64 tensor cores, where p is the A operand as it lies in
registers. Either way the order is fixed, and the error does not grow with N.

Padding repeats the last point, so `f` sees no distance that the call does not have, and raises no fault for one.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from numbakern.base.dtypes import FLOAT64, DType
from numbakern.base.functions import Signature, input_dtype
from numbakern.base.shared_layout import SharedLayout
from numbakern.compiler.language import Registers, Static, at, device, f64, i32, part, registers, unrolled
from numbakern.compiler.user.gpu import device_function
from numbakern.gemm.pairwise.params import (
    MOST_FMA_WEIGHTS,
    STAGING_PITCH,
    STAGING_ROW_BYTES,
    WEIGHT_ROWS,
    Output,
    PairsTraits,
    Schedule,
)
from numbakern.ptx import mma
from numbakern.ptx.arithmetic import divide
from numbakern.ptx.warp import LANES, lane, syncwarp
from numbakern.tiles.accumulator import Accumulator, fragment_column, fragment_row, quad_lane
from numbakern.tiles.elements import Elements, fill, scalar
from numbakern.tiles.lanes import warp_index
from numbakern.tiles.reductions import Reduction, add
from numbakern.tiles.shared import SharedMemory

_RUN, _SECTOR_BYTES = 64, 32
_doubles, _quad, _dmma = Elements(FLOAT64, 2), Reduction(add, FLOAT64, 4), mma.mma_sync(FLOAT64)


@device
def work_tile(schedule: Schedule, index: int) -> tuple[int, int, int, int, int]:
    """`(tile_m, split, tile_e)` of work tile number `index`, and where its tiles along N begin and end."""
    rest, tile_m = divide(index, schedule.tiles_m)
    tile_e, split = divide(rest, schedule.splits)
    begin = i32(split * schedule.tiles_per_split)
    return tile_m, split, tile_e, begin, i32(min(begin + schedule.tiles_per_split, schedule.tiles_n))


def epilogue_of(traits: PairsTraits, tile: Accumulator, layout: SharedLayout) -> Any:
    if traits.summand is None:
        return Store(tile, traits.metric.dtype, SharedMemory(layout))
    kind = MmaSum if traits.summand.block_e > MOST_FMA_WEIGHTS else FmaSum
    return kind(tile, traits.metric.dtype, traits.summand.function, traits.summand.block_e)


@dataclass(frozen=True)
class Epilogue(Static):
    """A kernel calls `start`, then `take` for each tile of distances, and then `finish`.

    It keeps `count` registers of the distances' dtype for it, `run`, and as many of float64, `total`. A tile is `whole`
    if none of its columns is padding.
    """

    tile: Accumulator
    dtype: DType

    @property
    def count(self) -> int:
        return 1

    @device
    def start(self, run: Registers, total: Registers) -> None:
        fill(run, self.count, 0)
        fill(total, self.count, 0)

    @device
    def finish(self, run: Registers, total: Registers, out: Output, m0: int, split: int, tile_e: int) -> None:
        pass

    @property
    def _pair(self) -> Elements:
        return Elements(self.dtype, 2)


@dataclass(frozen=True)
class Store(Epilogue):
    """A quad's pairs fill whole sectors if the rows start on them. Otherwise the warp stores one row at a time."""

    smem: SharedMemory

    @device
    def take(
        self,
        run: Registers,
        total: Registers,
        d: Registers,
        out: Output,
        args: Any,
        m0: int,
        tile_n: int,
        tile_e: int,
        whole: bool,
    ) -> None:
        n0 = i32(tile_n * self.tile.columns)
        if (out.result.strides[0] & _SECTOR_BYTES - 1 != 0) | (not whole):
            self._store_by_rows(d, out, m0, n0)
            return
        for row in unrolled(self.tile.thread_rows):
            if m0 + self.tile.slot_row(row) < out.m:
                address = at(out.result, m0 + self.tile.slot_row(row)) + (n0 + fragment_column()) * self._pair.size
                for pair in unrolled(self.tile.thread_columns // 2):
                    offset = self.tile.column_offset(2 * pair) * self._pair.size
                    self._pair.store(address + offset, part(d, self.tile.index(row, 2 * pair)))

    @device
    def _store_by_rows(self, d: Registers, out: Output, m0: int, n0: int) -> None:
        staging, size = self.smem.staging(warp_index()), self._pair.size
        mine = i32(staging + fragment_row() * STAGING_PITCH + fragment_column() * size)
        first_row, column = divide(lane(), self._width)
        for row in unrolled(self.tile.thread_rows):
            for piece in unrolled(self.tile.columns // self._width):
                syncwarp()
                for pair in unrolled(self._width // 8):
                    values = part(d, self.tile.index(row, piece * self._width // 4 + 2 * pair))
                    self._staged.store(mine + 8 * pair * size, values)
                syncwarp()
                m, n = i32(m0 + 8 * row + first_row), i32(n0 + piece * self._width + column)
                address, rows = at(out.result, m) + n * size, i32(out.m - m if n < out.n else 0)
                for i in unrolled(8 * self._width // LANES):
                    below = i * (LANES // self._width)
                    value = self._staged.read(staging + (first_row + below) * STAGING_PITCH + column * size)
                    if below < rows:
                        self._pair.write(address + below * out.result.strides[0], value)

    @property
    def _width(self) -> int:
        return STAGING_ROW_BYTES // self.dtype.itemsize

    @property
    def _staged(self) -> Elements:
        return Elements(self.dtype, 2, "shared")


@dataclass(frozen=True)
class Args(Static):
    """The user's `args` from number `index` on, out of two runtime scalars each."""

    function: Signature
    index: int = 0

    @device
    def values(self, words: Any) -> Any:
        if self._more:
            value = scalar((words[2 * self.index], words[2 * self.index + 1]), self._kind)
            return (value, *self._rest.values(words))
        return ()

    @property
    def _more(self) -> bool:
        return 1 + self.index < len(self.function.inputs)

    @property
    def _kind(self) -> Any:
        """Any float travels as float64, and the call of the function rounds it."""
        dtype = input_dtype(self.function.inputs[1 + self.index])
        return Elements(FLOAT64 if dtype.kind == "f" else dtype).value

    @property
    def _rest(self) -> "Args":
        return Args(self.function, self.index + 1)


@dataclass(frozen=True)
class Sum(Epilogue, ABC):
    function: Signature
    block_e: int

    @abstractmethod
    def _add(self, run: Registers, total: Registers, p: Registers, out: Output, tile_n: int, tile_e: int) -> None:
        """Add `p @ weights` for one tile."""

    @device
    def take(
        self,
        run: Registers,
        total: Registers,
        d: Registers,
        out: Output,
        args: Any,
        m0: int,
        tile_n: int,
        tile_e: int,
        whole: bool,
    ) -> None:
        values = self._args.values(args)
        for i in unrolled(self.tile.count):
            d[i] = self._f(d[i], *values)
        if not whole:
            for row in unrolled(self.tile.thread_rows):
                self.tile.mask(d, row, 0, out.n - tile_n * self.tile.columns, self.tile.value(0))
        self._add(run, total, d, out, tile_n, tile_e)

    @device
    def _weights(self, out: Output, tile_n: int, tile_e: int, size: int) -> int:
        """The address of the weight of the thread's first column."""
        return at(out.weights, tile_e) + (tile_n * (self.tile.columns * self.block_e) + fragment_column()) * size

    @device
    def _write(self, out: Output, split: int, row: int, e: int, value: float) -> None:
        if row < out.m and e < out.e:
            _doubles.write(at(out.result, split, row) + e * _doubles.size, value)

    @property
    def _f(self) -> Any:
        return device_function(self.function)

    @property
    def _args(self) -> Args:
        return Args(self.function)


@dataclass(frozen=True)
class FmaSum(Sum):
    """Each thread sums its own columns, for each of its rows and each column of weights."""

    @property
    def count(self) -> int:
        return self.tile.thread_rows * self._columns

    @device
    def _add(self, run: Registers, total: Registers, p: Registers, out: Output, tile_n: int, tile_e: int) -> None:
        weights, address = registers(2, self.tile.value), self._weights(out, tile_n, tile_e, self._pair.size)
        for pair in unrolled(self.tile.thread_columns // 2):
            for e in unrolled(self._columns):
                fill(weights, 2, 1)
                if self.block_e > 0:
                    self._pair.load(weights, address + (pair * self.block_e + e) * (WEIGHT_ROWS * self._pair.size))
                for row in unrolled(self.tile.thread_rows):
                    for i in unrolled(2):
                        run[row * self._columns + e] += p[self.tile.index(row, 2 * pair + i)] * weights[i]
        if (tile_n + 1) & _RUN // self.tile.thread_columns - 1 == 0:
            self._flush(run, total)

    @device
    def finish(self, run: Registers, total: Registers, out: Output, m0: int, split: int, tile_e: int) -> None:
        self._flush(run, total)
        for row in unrolled(self.tile.thread_rows):
            for e in unrolled(self._columns):
                value = _quad.in_warp(total[row * self._columns + e])
                if quad_lane() == 0:
                    self._write(out, split, m0 + self.tile.slot_row(row), tile_e * self._columns + e, value)

    @device
    def _flush(self, run: Registers, total: Registers) -> None:
        for i in unrolled(self.count):
            total[i] += run[i]
            run[i] = 0

    @property
    def _columns(self) -> int:
        return max(self.block_e, 1)


@dataclass(frozen=True)
class MmaSum(Sum):
    """The K of one MMA is a column of each lane of a quad, so p needs no exchange. The weights are float64."""

    @property
    def count(self) -> int:
        return self._sums.count

    @device
    def _add(self, run: Registers, total: Registers, p: Registers, out: Output, tile_n: int, tile_e: int) -> None:
        address = self._weights(out, tile_n, tile_e, _doubles.size) + fragment_row() * (WEIGHT_ROWS * _doubles.size)
        a, b = registers(2, f64), registers(2, f64)
        for pair in unrolled(self.tile.thread_columns // 2):
            for n in unrolled(self.block_e // 8):
                _doubles.load(b, address + (pair * self.block_e + 8 * n) * (WEIGHT_ROWS * _doubles.size))
                for i in unrolled(2):
                    for m in unrolled(self.tile.rows // 16):
                        a[0] = p[self.tile.index(2 * m, 2 * pair + i)]
                        a[1] = p[self.tile.index(2 * m + 1, 2 * pair + i)]
                        _dmma(part(total, self._sums.index(2 * m, 2 * n)), a, part(b, i))

    @device
    def finish(self, run: Registers, total: Registers, out: Output, m0: int, split: int, tile_e: int) -> None:
        for i in unrolled(self.count):
            self._write(out, split, m0 + self._sums.row(i), tile_e * self.block_e + self._sums.column(i), total[i])

    @property
    def _sums(self) -> Accumulator:
        return Accumulator(self.tile.rows, self.block_e, FLOAT64)
