"""Lays `x` out for the kernels that decode a weight, with K in the order that their threads unpack it.

In each step of K, lane `4 g + t` has run t, and unpacks it into 16 pairs. There are zeros past every edge.
"""

from typing import Any, NamedTuple

from numba import cuda

from numbakern.base.dtypes import INT32, DType
from numbakern.compiler.language import Registers, device, f32, i32, registers, unrolled
from numbakern.compiler.parameters import I32, Address, Tensor3, TensorMap
from numbakern.gemm.quantized.plans.unpacking import ARRANGE_THREADS, RUN
from numbakern.ptx import tma
from numbakern.ptx.arithmetic import divide
from numbakern.ptx.warp import lane
from numbakern.tiles.elements import Elements

Arrangement = tuple[DType, DType, int]
"""The dtypes of `x` and of its copy, and the distance within a pair."""

_counter, _prefetch_box = Elements(INT32), tma.prefetch(2)


class Counters(NamedTuple):
    """One for each of the product's helpers. They are cleared here to save a launch."""

    address: Address
    helpers: I32


class HeadStart(NamedTuple):
    """What the product will want first. The memory would otherwise stand idle until that launch begins."""

    codes: TensorMap
    boxes: I32
    box_rows: I32
    box_column: I32
    """Of the first column of boxes."""


@device
def clear(counters: Counters) -> None:
    if cuda.blockIdx.x == 0 and cuda.threadIdx.x < counters.helpers:
        _counter.write(counters.address + _counter.size * cuda.threadIdx.x, 0)


@device
def _prefetch(head: HeadStart) -> None:
    if cuda.threadIdx.x == 0:
        box = i32(cuda.blockIdx.x)
        while box < head.boxes:
            _prefetch_box(head.codes, head.box_column, box * head.box_rows)
            box = i32(box + cuda.gridDim.x)


def build_fragments(arrangement: Arrangement) -> Any:
    """For `mma.sync`: (tile of 8 rows, step, quarter of a run, lane, 4 pairs), so that a warp loads 512 bytes."""

    @device
    def locate(steps: int, i: int) -> tuple[int, int, int]:
        tile, step = divide(cuda.blockIdx.x, steps)
        return 8 * tile + (lane() >> 2), 4 * step + (lane() & 3), 4 * (cuda.threadIdx.x >> 5) + i

    write = _writing(arrangement, locate)

    @cuda.jit(launch_bounds=ARRANGE_THREADS)
    def arrange(arranged: Address, x: Tensor3, rows: I32, k: I32, steps: I32) -> None:
        write(arranged, x, rows, k, steps)

    return arrange


@device
def _in_rows(steps: int, i: int) -> tuple[int, int, int]:
    row, step = divide(cuda.blockIdx.x * (ARRANGE_THREADS // 16) + (cuda.threadIdx.x >> 4), steps)
    return row, 4 * step + i, cuda.threadIdx.x & 15


def build_rows(arrangement: Arrangement) -> Any:
    """For wgmma: (row, step, pair, run), which is a plain matrix."""
    write = _writing(arrangement, _in_rows)

    @cuda.jit(launch_bounds=ARRANGE_THREADS)
    def arrange(
        arranged: Address, x: Tensor3, rows: I32, k: I32, steps: I32, head: HeadStart, counters: Counters
    ) -> None:
        clear(counters)
        _prefetch(head)
        write(arranged, x, rows, k, steps)

    return arrange


def _writing(arrangement: Arrangement, locate: Any) -> Any:
    gather, target = _gathering(arrangement, locate), Elements(arrangement[1], 8)

    @device
    def write(arranged: int, x: Tensor3, rows: int, k: int, steps: int) -> None:
        values = registers(8, f32)
        gather(values, x, rows, k, steps)
        target.store(arranged + (cuda.blockIdx.x * ARRANGE_THREADS + cuda.threadIdx.x) * target.nbytes, values)

    return write


def _gathering(arrangement: Arrangement, locate: Any) -> Any:
    """`locate(steps, i)` gives the row, the run and the number in it of each of the 4 pairs that a thread writes."""
    read, distance = reading(arrangement[0]), arrangement[2]

    @device
    def gather(values: Registers, x: Tensor3, rows: int, k: int, steps: int) -> None:
        for i in unrolled(8):
            row, run, pair = locate(steps, i >> 1)
            column = run * RUN + pair // distance * 2 * distance + pair % distance + (i & 1) * distance
            values[i] = read(x, rows, k, row, column)

    return gather


def reading(dtype: DType) -> Any:
    """`read(x, rows, k, row, column)`: an element as float32, or zero past an edge."""
    source = Elements(dtype)

    @device
    def read(x: Tensor3, rows: int, k: int, row: int, column: int) -> float:
        value = source.read(x.address + min(row, rows - 1) * x.strides[1] + min(column, k - 1) * x.strides[2])
        return f32(value) if (row < rows) & (column < k) else f32(0)

    return read
