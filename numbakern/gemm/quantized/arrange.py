"""Lays `x` out for the kernels that decode a weight, with K in the order that their threads unpack it.

In each step of K, lane `4 g + t` has run t, and unpacks it into 16 pairs. There are zeros past every edge.
"""

from typing import Any, NamedTuple

from numba import cuda

from numbakern.base.dtypes import FLOAT32, INT32, DType
from numbakern.compiler.language import Registers, device, f32, i32, registers, reinterpret, unrolled
from numbakern.compiler.parameters import I32, Address, TensorMap
from numbakern.gemm.epilogue import Matrices
from numbakern.gemm.quantized.plans.unpacking import ARRANGE_THREADS, RAW_GAIN, RAW_TOP, RUN
from numbakern.ptx import tma
from numbakern.ptx.arithmetic import divide, maximum, power_of_two
from numbakern.ptx.warp import lane, shuffle_xor
from numbakern.tiles.elements import Elements
from numbakern.tiles.prefetch import prefetch_share

Arrangement = tuple[DType, DType, int]
"""The dtypes of `x` and of its copy, and the distance within a pair."""

_notes, _counter, _prefetch_box = Elements(FLOAT32, 2), Elements(INT32), tma.prefetch(2)


class HeadStart(NamedTuple):
    """What the product will want first. The memory would otherwise stand idle until that launch begins."""

    codes: TensorMap
    boxes: I32
    box_rows: I32
    box_column: I32
    """Of the first column of boxes."""
    scales: Address
    scale_bytes: I32
    zeros: Address
    zero_bytes: I32
    counters: Address
    helpers: I32
    """The counters, one for each helper, are cleared here to save a launch."""


@device
def _prepare(head: HeadStart) -> None:
    if cuda.blockIdx.x == 0 and cuda.threadIdx.x < head.helpers:
        _counter.write(head.counters + _counter.size * cuda.threadIdx.x, 0)
    if cuda.threadIdx.x == 0:
        box = i32(cuda.blockIdx.x)
        while box < head.boxes:
            _prefetch_box(head.codes, head.box_column, box * head.box_rows)
            box = i32(box + cuda.gridDim.x)
    if cuda.threadIdx.x == 32:
        prefetch_share(head.scales, head.scale_bytes)
        prefetch_share(head.zeros, head.zero_bytes)


def build_fragments(arrangement: Arrangement) -> Any:
    """For `mma.sync`: (tile of 8 rows, step, quarter of a run, lane, 4 pairs), so that a warp loads 512 bytes."""

    @device
    def locate(steps: int, i: int) -> tuple[int, int, int]:
        tile, step = divide(cuda.blockIdx.x, steps)
        return 8 * tile + (lane() >> 2), 4 * step + (lane() & 3), 4 * (cuda.threadIdx.x >> 5) + i

    write = _writing(arrangement, locate)

    @cuda.jit(launch_bounds=ARRANGE_THREADS)
    def arrange(arranged: Address, x: Matrices, rows: I32, k: I32, steps: I32) -> None:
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
    def arrange(arranged: Address, x: Matrices, rows: I32, k: I32, steps: I32, head: HeadStart) -> None:
        _prepare(head)
        write(arranged, x, rows, k, steps)

    return arrange


def build_raw(arrangement: Arrangement) -> Any:
    """The same, for codes that are multiplied raw.

    A code that is masked where it lies in a half's low byte is a subnormal number: the code, times the worth of its
    place, times the least half. So each step of `x` is scaled to the top of the halves' range, and each element divided
    by the worth of its code's place. `notes` has (step, row): the step's sum, for the zero point, and its scale.
    """
    gather, target, (_, dtype, distance) = _gathering(arrangement, _in_rows), Elements(arrangement[1], 8), arrangement
    top, gain = f32(2.0 ** RAW_TOP[dtype]), f32(RAW_GAIN[dtype])

    @cuda.jit(launch_bounds=ARRANGE_THREADS)
    def arrange_raw(
        arranged: Address, x: Matrices, rows: I32, k: I32, steps: I32, notes: Address, pitch: I32, head: HeadStart
    ) -> None:
        values, note, largest = registers(8, f32), registers(2, f32), f32(0)
        gather(values, x, rows, k, steps)
        _prepare(head)
        for i in unrolled(8):
            largest = maximum(largest, abs(values[i]))
        for i in unrolled(4):
            largest = maximum(largest, shuffle_xor(largest, 1 << i))
        exponent = min(max(reinterpret(largest, i32) >> 23, 1), 253)
        row, run, pair = _in_rows(steps, 0)
        place = pair % distance * (16 // distance) & 7
        note[0], note[1] = 0, power_of_two(exponent)
        for i in unrolled(8):
            values[i] *= power_of_two(254 - exponent)
            note[0] += values[i] / gain
            values[i] *= top * power_of_two(127 - place)
        for i in unrolled(4):
            note[0] += shuffle_xor(note[0], 1 << i)
        target.store(arranged + (cuda.blockIdx.x * ARRANGE_THREADS + cuda.threadIdx.x) * target.nbytes, values)
        if pair == 0:
            _notes.store(notes + (run >> 2) * pitch + row * _notes.nbytes, note)

    return arrange_raw


def _writing(arrangement: Arrangement, locate: Any) -> Any:
    gather, target = _gathering(arrangement, locate), Elements(arrangement[1], 8)

    @device
    def write(arranged: int, x: Matrices, rows: int, k: int, steps: int) -> None:
        values = registers(8, f32)
        gather(values, x, rows, k, steps)
        target.store(arranged + (cuda.blockIdx.x * ARRANGE_THREADS + cuda.threadIdx.x) * target.nbytes, values)

    return write


def _gathering(arrangement: Arrangement, locate: Any) -> Any:
    """`locate(steps, i)` gives the row, the run and the number in it of each of the 4 pairs that a thread writes."""
    source, distance = Elements(arrangement[0]), arrangement[2]

    @device
    def gather(values: Registers, x: Matrices, rows: int, k: int, steps: int) -> None:
        for i in unrolled(8):
            row, run, pair = locate(steps, i >> 1)
            column = run * RUN + pair // distance * 2 * distance + pair % distance + (i & 1) * distance
            value = source.read(x.address + min(row, rows - 1) * x.row_stride + min(column, k - 1) * x.column_stride)
            values[i] = f32(value) if (row < rows) & (column < k) else f32(0)

    return gather
